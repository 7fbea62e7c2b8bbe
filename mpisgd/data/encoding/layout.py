"""Placing the output of a table's encoders in one matrix.

The order of the features is: the values of all encoders, their missing-value indicators, the indicator groups of
all encoders, the crosses, and the terms of free text.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mpisgd.data.encoding.column_encoder import ColumnEncoder, EncodedFeatures, FeatureGroup, UnencodedFeatures
from mpisgd.data.encoding.crosses import Cross
from mpisgd.data.encoding.key_table import ABSENT
from mpisgd.data.encoding.schema import CrossEntry
from mpisgd.data.shard import Csr, Matrix
from mpisgd.runtime.jit import kernel


@kernel
def _assemble_rows(
    values: np.ndarray,
    fills: np.ndarray,
    flagged: np.ndarray,
    levels: np.ndarray,
    factors: np.ndarray,
    starts: np.ndarray,
    terms: Csr,
    out: Csr,
) -> None:
    """Store each row's non-zeros without a branch, which needs capacity for one more entry than there are.

    The last rows of `levels` are those of the crosses, whose values are `factors`.
    """
    indptr, indices, out_values, _ = out
    entry, indicator_count = np.uint64(0), len(levels) - len(factors)
    for row in range(len(values)):
        for column in range(len(fills)):
            value = fills[column] if np.isnan(values[row, column]) else values[row, column]
            indices[entry], out_values[entry] = column, value
            entry += np.uint64(value != 0)
        for flag in range(len(flagged)):
            indices[entry], out_values[entry] = len(fills) + flag, 1.0
            entry += np.uint64(np.isnan(values[row, np.uint64(flagged[flag])]))
        for group in range(indicator_count):
            indices[entry], out_values[entry] = starts[group] + levels[group, row], 1.0
            entry += np.uint64(levels[group, row] != ABSENT)
        for group in range(indicator_count, len(levels)):
            value = factors[group - indicator_count, row]
            indices[entry], out_values[entry] = starts[group] + levels[group, row], value
            entry += np.uint64((levels[group, row] != ABSENT) & (value != 0))
        for term in range(np.uint64(terms.indptr[row]), np.uint64(terms.indptr[row + 1])):
            indices[entry], out_values[entry] = starts[len(levels)] + terms.indices[term], terms.values[term]
            entry += np.uint64(1)
        indptr[row + 1] = entry


def _concatenate_arrays(arrays: list[Any], axis: int, empty: np.ndarray) -> np.ndarray:
    arrays = [array for array in arrays if array is not None]
    return arrays[0] if len(arrays) == 1 else np.concatenate([empty, *arrays], axis)


def _allocate_rows(row_count: int, capacity: int, feature_count: int) -> Csr:
    return Csr(
        np.zeros(row_count + 1, np.int64), np.empty(capacity, np.int32), np.empty(capacity, np.float32), feature_count
    )


class FeatureLayout:
    """The features of deserialized `encoders`, and of `crosses` of their columns."""

    def __init__(self, encoders: list[ColumnEncoder], crosses: list[CrossEntry]) -> None:
        self._encoders = encoders
        self.value_entries = [entry for encoder in encoders for entry in encoder.value_entries]
        self.indicator_groups = [group for encoder in encoders for group in encoder.indicator_groups]
        self.crosses = [Cross(entry, self.value_entries, self.indicator_groups) for entry in crosses]
        self._term_groups = [group for encoder in encoders for group in encoder.term_groups]
        self._fills = np.array([entry["fill"] for entry in self.value_entries], np.float32)
        self._flagged = np.flatnonzero([entry["flag"] for entry in self.value_entries])

    @property
    def starts(self) -> np.ndarray:
        """The first feature of each indicator group, of each cross and of each term group, then the feature count."""
        sizes = [group.size for group in self.indicator_groups] + [cross.size for cross in self.crosses]
        return np.cumsum([len(self._fills) + len(self._flagged), *sizes, *(g.size for g in self._term_groups)])

    def generate_feature_names(self) -> Iterator[str]:
        yield from (entry["name"] for entry in self.value_entries)
        yield from (f"{self.value_entries[index]['name']} is missing" for index in self._flagged)
        groups: list[FeatureGroup | Cross] = [*self.indicator_groups, *self.crosses, *self._term_groups]
        for group in groups:
            yield from group.generate_feature_names()

    def transform_columns(self, features: list[UnencodedFeatures], row_count: int) -> list[EncodedFeatures]:
        return [encoder.transform(part, row_count) for encoder, part in zip(self._encoders, features, strict=True)]

    def concatenate_values(self, parts: list[EncodedFeatures], row_count: int) -> np.ndarray:
        return _concatenate_arrays([part.values for part in parts], 1, np.empty((row_count, 0), np.float32))

    def assemble_rows(self, parts: list[EncodedFeatures], row_count: int) -> Matrix:
        values, starts = self.concatenate_values(parts, row_count), self.starts
        if starts[-1] == values.shape[1] and not np.isnan(values).any():
            return values
        no_levels = np.empty((0, row_count), np.int32)
        levels = _concatenate_arrays([part.levels for part in parts], 0, no_levels)
        crossed = [cross.transform(values, levels) for cross in self.crosses]
        levels = _concatenate_arrays([levels, *(indices[None] for indices, _ in crossed)], 0, no_levels)
        factors = np.array([factors for _, factors in crossed], np.float32).reshape(-1, row_count)
        terms = next((part.terms for part in parts if part.terms), None) or _allocate_rows(row_count, 0, 0)
        capacity = np.count_nonzero(values != 0) + row_count * len(self._flagged) + levels.size + terms.indptr[-1]
        out = _allocate_rows(row_count, capacity + 1, int(starts[-1]))
        _assemble_rows(values, self._fills, self._flagged, levels, factors, starts, terms, out)
        return out._replace(indices=out.indices[: out.indptr[-1]], values=out.values[: out.indptr[-1]])
