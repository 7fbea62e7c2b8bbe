"""The rows that a rank holds, in the layout that the kernels take."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mpisgd.runtime.communicator import RowRange


class Csr(NamedTuple):
    """Sparse rows. Within a row the indices ascend, and no stored value is zero."""

    indptr: np.ndarray  # (rows + 1,) int64; it need not start at 0
    indices: np.ndarray  # int32
    values: np.ndarray  # float32
    feature_count: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indptr) - 1, self.feature_count


# Dense rows are a C-contiguous float32 array (rows, feature_count). Either format may be read-only or memory-mapped.
Matrix = np.ndarray | Csr

# The mapping from input to features, as JSON values. A model stores it, to encode other files identically.
# It holds nothing about the run or the file: no paths, ranks or row counts.
Encoding = dict[str, Any]


@dataclass
class Labels:
    """Targets as read. Training decides whether numbers are classes or regression targets."""

    values: np.ndarray  # (rows,) finite numbers of any dtype; for text, integer indices into `names`
    names: list[str] | None = None  # text labels, sorted, the same on every rank
    original_text: dict[float, str] = field(default_factory=dict)  # numbers as first written, such as "+1"


@dataclass
class Shard:
    """This rank's interval of the global row order."""

    features: Matrix
    labels: Labels | None
    row_range: RowRange
    encoding: Encoding
    sample_weights: np.ndarray | None = None  # (rows,) finite and not negative
    source: str = "the data"  # the name in messages
    notes: list[str] = field(default_factory=list)  # how the input was read, one line per note, for the summary
    offsets: np.ndarray | None = None  # float64 (rows,) added to the scores: offset + log(exposure)
