"""Interactions: one feature per combination of the levels of some columns, times the values of the numeric ones."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from mpisgd.data.encoding.column_encoder import FeatureGroup
from mpisgd.data.encoding.key_table import ABSENT
from mpisgd.data.encoding.schema import CrossEntry, Entry
from mpisgd.runtime.communicator import Communicator

SAMPLE_SIZE = 10_000  # the rows from which numeric operands are standardized
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Cross:
    """Computes one stored cross from the other features: `value_entries` and `groups` describe those."""

    def __init__(self, entry: CrossEntry, value_entries: Sequence[Entry], groups: Sequence[FeatureGroup]) -> None:
        value_indices = {value_entry["name"]: index for index, value_entry in enumerate(value_entries)}
        group_indices = {group.name: index for index, group in enumerate(groups)}
        self.entry, names = entry, entry["columns"]
        self._value_indices = [value_indices[name] for name in names if name in value_indices]
        self._group_indices = [group_indices[name] for name in names if name not in value_indices]
        self._value_entries = [value_entries[index] for index in self._value_indices]
        self.groups = [groups[index] for index in self._group_indices]
        self.combination_count = math.prod(group.size for group in self.groups)

    @property
    def size(self) -> int:
        return self.entry.get("buckets") or self.combination_count

    def select_values(self, values: np.ndarray) -> np.ndarray:
        """Return the numeric operands among (row_count, any) `values`, as float64 without missing values."""
        selected = values[:, self._value_indices].astype(np.float64)
        return np.where(np.isnan(selected), [entry["fill"] for entry in self._value_entries], selected)

    def fit(self, samples: list[np.ndarray], hash_bits: int, communicator: Communicator) -> str:
        """Complete `entry` from this rank's `samples` of `select_values`, and return its description. Collective."""
        parts = communicator.allgather(np.vstack([np.empty((0, len(self._value_indices))), *samples]))
        sample = np.vstack(parts)
        # Rounded, so that the feature names state them exactly.
        scales = [float(f"{deviation:.2g}") or 1.0 for deviation in sample.std(axis=0)]
        means = zip(sample.mean(axis=0).tolist(), scales, strict=True)
        self.entry["centers"] = [round(mean, 2 - math.floor(math.log10(scale))) + 0.0 for mean, scale in means]
        self.entry["scales"] = scales
        if self.combination_count > 2**hash_bits:
            self.entry["buckets"] = 2**hash_bits
            return f"interaction of {self.combination_count:,} combinations, hashed into {self.size:,} features"
        return f"interaction, {self.size:,} feature{'s' * (self.size != 1)}"

    def transform(self, values: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's index among this cross's features, or ABSENT, and its value there."""
        operands = levels[self._group_indices]
        indices: np.ndarray = np.zeros(len(values), np.uint64)
        if bucket_count := self.entry.get("buckets"):
            for operand in operands:
                indices = (indices + operand.astype(np.uint64)) * _MULTIPLIER
                indices = (indices ^ indices >> 29) * _MULTIPLIER
            indices = (indices >> 32) * bucket_count >> 32
        else:
            for operand, group in zip(operands, self.groups, strict=True):
                indices = indices * group.size + operand.astype(np.uint64)
        factors = ((self.select_values(values) - self.entry["centers"]) / self.entry["scales"]).prod(axis=1)
        limit = np.finfo(np.float32).max
        return np.where((operands == ABSENT).any(axis=0), ABSENT, indices.astype(np.int32)), factors.clip(-limit, limit)

    def generate_feature_names(self) -> Iterator[str]:
        factors = [
            f"({entry['name']} {'+' if center < 0 else '-'} {abs(center):.12g}) / {scale:g}"
            for entry, center, scale in zip(
                self._value_entries, self.entry["centers"], self.entry["scales"], strict=True
            )
        ]
        groups = (
            [FeatureGroup(":".join(group.name for group in self.groups), self.size)]
            if "buckets" in self.entry
            else self.groups
        )
        for names in product(*(group.generate_feature_names() for group in groups)):
            yield " * ".join([*names, *factors])
