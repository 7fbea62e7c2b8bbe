"""Finding the rows of a CSV file that repeat its header, as concatenated files have them."""

import numpy as np
import pyarrow.compute as pc

from mpisgd.data import arrow
from mpisgd.data.encoding.names import normalize_name
from mpisgd.data.encoding.table import Batch, trim_cell
from mpisgd.errors import InputError


def _normalize_cell(cell: str) -> str:
    return normalize_name(trim_cell(cell.removeprefix("\ufeff")).removeprefix("# "))


class HeaderFilter:
    def __init__(self, header: list[str]) -> None:
        indices = {normalize_name(name): index for index, name in enumerate(header) if not name.startswith("Unnamed: ")}
        has_letters = any(character.isalpha() for name in indices for character in name)
        self._indices = indices if has_letters else {}  # a row of data may equal names that are numbers
        initials = {text.encode()[0] for name in header for text in (name.lower(), name.upper())}
        self._is_initial = np.isin(np.arange(256), [*b' "#', *range(128, 256), *initials])

    def _find_candidates(self, batch: Batch) -> np.ndarray:
        """Return the rows whose cells are all column names. The first bytes of a few cells rule out nearly all."""
        rows = np.arange(batch.row_count if self._indices else 0)
        for index in list(self._indices.values())[:8]:
            text, offsets = arrow.text_buffers(batch.columns[index])
            if not len(text) or not len(rows := rows[self._is_initial[text.take(offsets[rows], mode="clip")]]):
                return rows[:0]
        for index in self._indices.values():
            cells = pc.dictionary_encode(arrow.take(batch.columns[index], rows))
            is_name = np.array([_normalize_cell(cell) in self._indices for cell in cells.dictionary.to_pylist()])
            if not len(rows := rows[is_name[arrow.to_numpy(cells.indices, np.int32)]]):
                break
        return rows

    def drop_headers(self, batch: Batch) -> Batch:
        """Return `batch`, which has all of the file's columns, without the rows that repeat the header."""
        repeated = []
        for row in self._find_candidates(batch).tolist():
            names = [_normalize_cell(batch.get_cell(index, row)) for index in self._indices.values()]
            if names == list(self._indices):
                repeated.append(row)
            elif set(names) == set(self._indices):
                raise InputError(f"{batch.format_location(row)}: repeats the header with the columns in another order")
        return batch.take(np.delete(np.arange(batch.row_count), repeated)) if repeated else batch
