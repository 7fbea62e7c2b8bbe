"""Map-style datasets: a rank's shard of one, the tensors behind one, and what identifies its rows."""

import zlib
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator, RowRange, open_communicator, partition_evenly
from mpisgd.settings import check_equal_across_ranks
from mpisgd.torch.devices import move_to_device

_FINGERPRINT_ROW_COUNT = 64


class DatasetShard(Subset):
    """Consecutive rows of a dataset that every rank can read."""


def count_rows(dataset: Any, name: str) -> int:
    """Return the length of the argument `name`, or raise InputError unless it is a map-style dataset."""
    if isinstance(dataset, DataLoader):
        raise InputError(f"{name} is a DataLoader: pass its dataset, with batch_size, collate_fn and num_workers")
    is_tensors = isinstance(dataset, tuple | list) and len(dataset) and isinstance(dataset[0], torch.Tensor)
    if is_tensors or isinstance(dataset, torch.Tensor):
        raise InputError(f"{name} must hold (input, target) rows: pass tensors as TensorDataset(inputs, targets)")
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(f"{name} must be a map-style dataset with a length, got {type(dataset).__name__}")
    return len(dataset)


def shard_dataset(dataset: Any, comm: Any = None) -> DatasetShard:
    """Return this rank's part of `dataset`, which must be the same on all ranks of `comm` (collective).

    The parts are consecutive, and their sizes differ by at most one. No row is repeated or dropped.
    """
    with open_communicator(comm) as communicator:
        with communicator.propagate_errors():
            row_count = count_rows(dataset, "dataset")
        description = {"the dataset's length": row_count}
        if isinstance(dataset, Subset):  # ranks that split differently would train on each other's test rows
            name = "the checksum of the Subset's indices (give random_split a seeded generator)"
            description[name] = zlib.crc32(_get_indices(dataset))
        check_equal_across_ranks(description, communicator)
        return DatasetShard(dataset, range(*partition_evenly(row_count, communicator.rank, communicator.size)))


def _get_indices(subset: Subset) -> np.ndarray:
    indices = subset.indices
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return np.ascontiguousarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices, np.int64)


class TensorRows(NamedTuple):
    """A dataset whose rows lie in tensors: row i is row `indices[i]` of the concatenation of `parts`."""

    parts: list[tuple[torch.Tensor, ...]]  # each has one tensor per item of a row
    indices: np.ndarray

    def gather_batches(self, rows: np.ndarray, edges: list[int]) -> Iterator[list[torch.Tensor]]:
        """Yield the tensors of `rows[edges[k] : edges[k + 1]]` for each k."""
        indices = torch.from_numpy(self.indices[rows])
        if len(self.parts) > 1:
            yield from (self._gather_from_parts(indices[start:stop]) for start, stop in pairwise(edges))
            return
        tensors = self.parts[0]
        devices = [tensor.device for tensor in tensors]
        copies = {device: move_to_device(indices, device) for device in devices}
        for start, stop in pairwise(edges):
            slices = {device: copy[start:stop] for device, copy in copies.items()}
            yield [tensor.index_select(0, slices[device]) for tensor, device in zip(tensors, devices, strict=True)]

    def _gather_from_parts(self, indices: torch.Tensor) -> list[torch.Tensor]:
        starts = np.cumsum([0, *(len(part[0]) for part in self.parts)])
        indices, order = indices.sort()
        bounds, pieces = np.searchsorted(indices.numpy(), starts), []
        for k in np.flatnonzero(np.diff(bounds)):
            pieces.append(_select_rows(self.parts[k], indices[bounds[k] : bounds[k + 1]] - starts[k]))
        return _select_rows(map(torch.cat, zip(*pieces, strict=True)), order.argsort())


def _select_rows(tensors: Iterable[torch.Tensor], indices: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.index_select(0, move_to_device(indices, tensor.device)) for tensor in tensors]


def find_tensor_rows(dataset: Any) -> TensorRows | None:
    """Return the tensors of a TensorDataset, also within Subsets and ConcatDatasets, unless a subclass alters rows."""

    def indexes_like(base: type) -> bool:
        methods = "__getitem__", "__getitems__", "__len__"
        return all(getattr(type(dataset), name, None) is getattr(base, name, None) for name in methods)

    if indexes_like(TensorDataset):
        return TensorRows([tuple(dataset.tensors)], np.arange(len(dataset)))
    if indexes_like(Subset) and (whole := find_tensor_rows(dataset.dataset)):
        return TensorRows(whole.parts, whole.indices[_get_indices(dataset)])
    if indexes_like(ConcatDataset):
        parts, indices, offset = [], [], 0
        for member in map(find_tensor_rows, dataset.datasets):
            if not member:
                return None
            parts += member.parts
            indices.append(member.indices + offset)
            offset += sum(len(part[0]) for part in member.parts)
        return TensorRows(parts, np.concatenate(indices))
    return None


def compute_fingerprint(dataset: Any, row_range: RowRange, communicator: Communicator) -> list[list[float]]:
    """Return a weighted sum and a sum of squares of each tensor over a sample of all ranks' rows (collective).

    Unlike a digest, it can be compared across preprocessing that rounds differently. It is empty unless the
    rows lie in tensors, since any other dataset may return other values at each access.
    """
    tensor_rows, rows = find_tensor_rows(dataset), row_range.sample_indices(_FINGERPRINT_ROW_COUNT)
    sums = []
    if tensor_rows and len(rows):
        factors = np.cos(rows + row_range.start)
        for tensor in next(tensor_rows.gather_batches(rows, [0, len(rows)])):
            values = tensor.detach().cpu().to_dense().reshape(len(rows), -1)
            values = np.nan_to_num((values.abs() if values.is_complex() else values).double().numpy(), False, 0, 0, 0)
            values = values * np.cos(np.arange(values.shape[1]))
            sums.append([factors @ values.sum(axis=1), np.square(values).sum()])
    parts = [part for part, row_count in communicator.allgather((sums, len(rows))) if row_count]
    return np.sum(parts, axis=0).tolist() if all(parts) else []


def are_fingerprints_close(first: list[list[float]], second: list[list[float]]) -> bool:
    if not (first and second):
        return True
    return len(first) == len(second) and all(
        abs(a - b) <= 1e-4 * max(square, other) ** 0.5 for (a, square), (b, other) in zip(first, second, strict=True)
    )
