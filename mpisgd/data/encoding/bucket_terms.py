"""The words and levels behind hashed features. A model stores only their hashes, so they are looked up in data."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from mpisgd.data import arrow
from mpisgd.data.arrow import Array
from mpisgd.data.encoding.cell_parser import CellParser
from mpisgd.data.encoding.prose import tokenize_column
from mpisgd.data.encoding.schema import PROSE, Entry
from mpisgd.data.encoding.table import trim_cell
from mpisgd.data.encoding.tokenizer import list_terms

_MAX_TERM_COUNT = 3  # listed per bucket


class BucketTerms:
    """Counts the terms of one prose or hashed column that fall into the selected `buckets`."""

    def __init__(self, entry: Entry, buckets: Iterable[int], cell_parser: CellParser) -> None:
        self._entry, self._cell_parser = entry, cell_parser
        self._is_selected = np.zeros(entry["buckets"], bool)
        self._is_selected[list(buckets)] = True
        self._counts, self._texts = Counter[int](), dict[int, str]()  # by 32-bit hash

    def accumulate(self, cells: Array) -> None:
        if is_prose := self._entry["kind"] == PROSE:
            rows, hashes = np.divmod(tokenize_column(cells, self._cell_parser).terms, 2**32)
        else:
            rows, hashes = np.arange(len(cells)), self._cell_parser.hash_cells(cells) >> 32
        selected = np.flatnonzero(self._is_selected[hashes * len(self._is_selected) >> 32])
        distinct, first, counts = np.unique(hashes[selected], return_index=True, return_counts=True)
        self._counts.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
        new = selected[first[[key not in self._texts for key in distinct.tolist()]]]
        new_rows, row_indices = np.unique(rows[new].astype(np.int64), return_inverse=True)
        terms = [
            list_terms(text) if is_prose else [trim_cell(text)] for text in arrow.take(cells, new_rows).to_pylist()
        ]
        positions = new - np.searchsorted(rows, rows[new])  # among the terms of their cell
        for key, index, position in zip(hashes[new].tolist(), row_indices.tolist(), positions.tolist(), strict=True):
            self._texts[key] = terms[index][position]

    def list_terms(self) -> dict[int, list[str]]:
        """Return the most frequent terms of each selected bucket that has any, the most frequent first."""
        terms = defaultdict[int, list[str]](list)
        for key, _ in self._counts.most_common():
            terms[key * len(self._is_selected) >> 32].append(self._texts[key])
        return {bucket: texts[:_MAX_TERM_COUNT] for bucket, texts in terms.items()}
