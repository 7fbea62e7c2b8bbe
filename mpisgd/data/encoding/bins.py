"""Binned columns: a number, one-hot encoded by the interval between quantiles in which it lies."""

from itertools import pairwise

import numpy as np

from mpisgd.data.encoding.cell_parser import ParsedNumbers
from mpisgd.data.encoding.column_encoder import EncodedFeatures, FeatureGroup, RowBlocks, UnencodedFeatures
from mpisgd.data.encoding.key_table import ABSENT
from mpisgd.data.encoding.numeric import NumericEncoder
from mpisgd.data.encoding.schema import BINNED, Entry
from mpisgd.data.encoding.table import Batch
from mpisgd.runtime.communicator import Communicator

_SAMPLE_SIZE = 100_000  # with more rows, a quantile's rank has a standard error of at most 0.16%


def _compute_edges(values: np.ndarray, bin_count: int) -> list[float]:
    """Return the upper edges of all bins but the last. Equal values share a bin, so there may be fewer bins."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) <= bin_count:
        return distinct[:-1].tolist()
    indices = np.searchsorted(counts.cumsum() * bin_count, np.arange(1, bin_count) * counts.sum())
    return distinct[np.unique(np.minimum(indices, len(distinct) - 2))].tolist()


class BinEncoder(NumericEncoder):
    """Its columns have `is_forced` and `needs_float64`, so that they are buffered as vectors."""

    def parse(self, batch: Batch) -> tuple[UnencodedFeatures, ParsedNumbers]:
        features, parsed = super().parse(batch)
        return features._replace(matrix=None), parsed

    def check_cells(self, batch: Batch, features: UnencodedFeatures, parsed: ParsedNumbers) -> None:
        self._check_numeric(batch, parsed)

    def accumulate(self, batch: Batch, features: UnencodedFeatures, parsed: ParsedNumbers) -> None:
        self._statistics.missing_counts += np.isnan(parsed.values).sum(axis=1)
        self._record_non_numeric(batch, parsed)

    def merge_across_ranks(self, blocks: RowBlocks, communicator: Communicator) -> bool:
        self._statistics.merge_across_ranks(blocks.row_range.global_row_count, communicator)
        for index in np.flatnonzero(communicator.allreduce_sum(self._non_numeric_counts)).tolist():
            self._revise_column_type(index, communicator)  # raises, because the type is forced
        with communicator.propagate_errors():
            parts = [block.vectors for block, _ in blocks.sample_rows(_SAMPLE_SIZE)]
        sample = np.hstack([np.empty((len(self.columns), 0)), *parts])
        # Each rank sorts the samples of its part of the columns.
        ranks, bin_count = range(communicator.size), self.cell_parser.options.bins
        sample = np.hstack(communicator.alltoall([sample[rank :: communicator.size] for rank in ranks]))
        edges = communicator.allgather([_compute_edges(values, bin_count) for values in sample])
        self._edges = [edges[index % len(ranks)][index // len(ranks)] for index in range(len(self.columns))]
        return False

    def serialize(self) -> list[tuple[Entry, str]]:
        results: list[tuple[Entry, str]] = []
        for edges, missing_count in zip(self._edges, self._statistics.missing_counts.tolist(), strict=True):
            missing = f", and one for the {missing_count:,} missing" * bool(missing_count)
            entry: Entry = {
                "kind": BINNED,
                "bins": self.cell_parser.options.bins,
                "edges": edges,
                "flag": missing_count > 0,
            }
            results.append((entry, f"{len(edges) + 1:,} quantile bins{missing}"))
        return results

    def deserialize(self, entries: list[Entry]) -> None:
        self._entries, self.indicator_groups = entries, []
        for entry in entries:
            bounds = [repr(edge).removesuffix(".0") for edge in (-np.inf, *entry["edges"], np.inf)]
            levels = [f"({lower}, {upper}]" for lower, upper in pairwise(bounds)] + [""] * entry["flag"]
            self.indicator_groups.append(FeatureGroup(entry["name"], len(levels), levels))

    def transform(self, features: UnencodedFeatures, row_count: int) -> EncodedFeatures:
        levels = np.empty(features.vectors.shape, np.int32)
        for entry, values, out in zip(self._entries, features.vectors, levels, strict=True):
            out[:] = np.searchsorted(entry["edges"], values)
            out[np.isnan(values)] = len(entry["edges"]) + 1 if entry["flag"] else ABSENT
        return EncodedFeatures(levels=levels)
