"""What a study measures: a grid of configurations, and the conditions that they share."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

MODES = ("strong", "weak")


@dataclass(frozen=True)
class StudyConfig:
    """The conditions shared by all grid points. Runs under different conditions are not comparable."""

    mode: str = "strong"
    data_paths: list[str] = field(default_factory=list)  # empty for synthetic rows
    data_bytes: int = 0  # lets a resumed study detect that its files have changed
    read_options: dict[str, Any] = field(default_factory=dict)  # non-default values, by public option name
    settings: dict[str, Any] = field(default_factory=dict)  # likewise
    repeat_count: int = 1
    target_objective: float | None = None
    launcher: str | None = None
    max_rank_count: int | None = None  # over which a weak study without --rows partitions its data
    nonzero_count: int | None = None  # per synthetic row, or None for dense rows


class GridPoint(NamedTuple):
    """One launch. Sizes are global, and None leaves a size to the data or to the training default."""

    rank_count: int
    row_count: int | None
    feature_count: int | None
    batch_size: int | None
    thread_count: int = 1  # per rank

    @property
    def core_count(self) -> int:
        return self.rank_count * self.thread_count

    @property
    def name(self) -> str:
        """The `cell` column of runs.csv, and the name of a failure log."""
        sizes = {"ranks": self.rank_count, "rows": self.row_count, "features": self.feature_count}
        sizes |= {"batch": self.batch_size, "threads": self.thread_count if self.thread_count > 1 else None}
        return "-".join(f"{prefix}{size}" for prefix, size in sizes.items() if size)


def build_grid(
    mode: str,
    rank_counts: Iterable[int],
    row_counts: Iterable[int | None],
    feature_counts: Iterable[int | None],
    batch_sizes: Iterable[int | None],
    thread_counts: Iterable[int] = (1,),
) -> list[GridPoint]:
    """Return every combination. In a weak study `row_counts` and `batch_sizes` are per rank.

    The core counts of one problem are adjacent, which limits the effect of drift on their ratios.
    """
    points = []
    for row_count, feature_count, batch_size in product(row_counts, feature_counts, batch_sizes):
        for thread_count, rank_count in product(sorted(thread_counts), sorted(rank_counts)):
            factor = rank_count if mode == "weak" else 1
            sizes = row_count and row_count * factor, feature_count, batch_size and batch_size * factor
            points.append(GridPoint(rank_count, *sizes, thread_count))
    return list(dict.fromkeys(points))
