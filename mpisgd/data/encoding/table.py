"""The interface between the readers of tables and the encoders."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpisgd.data import arrow
from mpisgd.data.arrow import Array
from mpisgd.data.labels import LocationFormatter
from mpisgd.data.pipeline import map_ordered
from mpisgd.errors import InputError, format_option

HEAD_ROW_COUNT = 1000
_BATCH_CELL_COUNT = 2**18


@dataclass
class Batch:
    """Consecutive rows."""

    columns: dict[int, Array]  # by index in the table: strings without nulls, integers or floats
    row_count: int
    format_location: LocationFormatter  # it references no cells, so it may outlive the batch
    input_fraction: float = 1.0  # an upper bound on this batch's fraction of this rank's input

    def take(self, rows: np.ndarray) -> Batch:
        format_location = self.format_location
        columns = {index: arrow.take(column, rows) for index, column in self.columns.items()}
        return Batch(columns, len(rows), lambda row: format_location(int(rows[row])), self.input_fraction)

    def get_text(self, indices: list[int]) -> Array:
        """Return the columns at `indices` as strings, concatenated."""
        columns = [cast_to_text(self.columns[index]) for index in indices]
        return columns[0] if len(columns) == 1 else pa.concat_arrays(columns or [arrow.from_strings([])])

    def get_cell(self, index: int, row: int) -> str:
        return trim_cell(str(self.columns[index][int(row)].as_py()))


@dataclass
class Table:
    """One data set. `read_head` and `read_batches` take the indices of the columns to read."""

    name: str
    column_names: list[str]  # distinct; the indices as text if there is no header
    has_header: bool
    column_count: int  # without the empty columns that result from a separator at the end of each line
    read_head: Callable[[list[int]], Batch]  # the first rows of the whole data set
    read_batches: Callable[[list[int]], Iterator[Callable[[], Batch]]]  # thread-safe loaders of this rank's rows
    categorical_indices: frozenset[int] = frozenset()  # the columns of a categorical Arrow or pandas type
    separator: str | None = None
    notes: tuple[str, ...] = ()
    thread_count: int = 1

    def map_batches[T](self, function: Callable[[Batch], T], indices: list[int]) -> Iterator[T]:
        """Yield `function` of each batch of this rank's rows, in order. The calls run in `thread_count` threads."""
        return map_ordered(lambda load_batch: function(load_batch()), self.read_batches(indices), self.thread_count)


def trim_cell(text: str) -> str:
    """Strip padding, and the quotes that remain on a cell that follows a separator and a space."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] == '"' else text


def cast_to_text(column: Array) -> Array:
    column = column if column.type == pa.string() else column.cast(pa.string())
    return pc.coalesce(column, arrow.scalar("")) if column.null_count else column


def compute_batch_size(column_count: int) -> int:
    """Return a row count that fits in the CPU cache and amortizes the overhead per column."""
    return max(_BATCH_CELL_COUNT // max(column_count, 1), min(2048, 2**23 // max(column_count, 1)), 1)


def normalize_column(column: Array, name: str, source: str) -> Array:
    """Convert an Arrow column of any type for a Batch. All types but numbers become text, as in a CSV file."""
    original_type = column.type
    try:
        column = pa.concat_arrays(column.chunks) if isinstance(column, pa.ChunkedArray) else column
        column = column.dictionary_decode() if pa.types.is_dictionary(original_type) else column
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            return column
        if pa.types.is_duration(column.type):
            return column.cast(pa.int64())
        return cast_to_text(pc.local_timestamp(column) if pa.types.is_timestamp(column.type) else column)
    except pa.ArrowException:
        raise InputError(
            f"{source}: column {name!r} holds {original_type}, which cannot be read as numbers, dates or text. "
            f"Exclude it with {format_option('drop')}."
        ) from None


def find_categorical_indices(schema: pa.Schema) -> frozenset[int]:
    return frozenset(index for index, arrow_type in enumerate(schema.types) if pa.types.is_dictionary(arrow_type))
