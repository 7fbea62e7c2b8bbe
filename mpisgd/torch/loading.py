"""Loading batches: by indexing whole tensors where possible, and otherwise row by row, optionally in workers."""

import gc
import signal
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from mpisgd.errors import InputError
from mpisgd.torch.datasets import find_tensor_rows
from mpisgd.torch.denominators import LabelDenominator
from mpisgd.torch.devices import move_to_device
from mpisgd.torch.random_streams import fork_generators


class Batch(NamedTuple):
    row_count: int
    input: Any
    target: Any
    denominator: float  # of the loss's mean


class LoaderOptions(NamedTuple):
    device: torch.device
    collate_fn: Callable[[list], Any] | None
    num_workers: int
    denominator: Callable[[Any], Any] | None  # of a target
    catches_signals: bool


@dataclass
class _RowReader:
    """A dataset of collated batches. Random augmentation depends on a batch's key alone, in any process."""

    dataset: Any
    collate: Callable[[list], Any]

    def __getitem__(self, request: Any) -> Any:
        key, rows = request
        with fork_generators(key):
            read_rows = getattr(self.dataset, "__getitems__", None)
            return self.collate(read_rows(rows) if read_rows else [self.dataset[row] for row in rows])


class _Requests:
    """A sampler whose contents can be replaced, so that one set of workers serves every epoch."""

    iterator: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.iterator


def _keep_batch(batch: Any) -> Any:
    return batch


def _initialize_worker(catches_signals: bool, worker_index: int) -> None:
    gc.freeze()  # the parent's garbage may hold CUDA objects, which a forked process cannot release
    if catches_signals:  # a scheduler signals every process, and a rank fails if its worker dies before the checkpoint
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)


class BatchLoader:
    """It serves one iteration at a time. Its workers start with the first."""

    def __init__(self, dataset: Any, options: LoaderOptions) -> None:
        self._options, self._reader = options, _RowReader(dataset, options.collate_fn or default_collate)
        self._tensor_rows = rows = None if options.collate_fn else find_tensor_rows(dataset)
        self._denominator = denominator = options.denominator
        targets = [part[-1] for part in rows.parts] if rows else []
        if targets and isinstance(denominator, LabelDenominator) and all(map(denominator.equals_row_count, targets)):
            self._denominator = None
        self._has_host_targets = bool(rows and self._denominator and not rows.parts[0][-1].is_cpu)
        if rows and self._has_host_targets:  # a denominator on the device would synchronize it at each step
            self._tensor_rows = rows._replace(parts=[(*part, part[-1].cpu()) for part in rows.parts])
        self._requests, self._data_loader = _Requests(), None
        if options.num_workers and not rows:
            # Any other start method would run the user's script again, and initialize MPI outside the job.
            self._data_loader = DataLoader(
                self._reader, batch_size=None, sampler=self._requests, num_workers=options.num_workers,
                collate_fn=_keep_batch, pin_memory=options.device.type == "cuda", multiprocessing_context="fork",
                worker_init_fn=partial(_initialize_worker, options.catches_signals), persistent_workers=True,
                generator=torch.Generator(),
            )  # fmt: skip

    def close(self) -> None:
        """End the workers. PyTorch does that only when their iterator is collected, which a traceback prevents."""
        if self._data_loader is not None and self._data_loader._iterator is not None:
            self._data_loader._iterator._shutdown_workers()

    def _read_batches(self, rows: np.ndarray, edges: list[int], key: tuple[int, ...]) -> Iterator[Any]:
        if self._tensor_rows:
            return self._tensor_rows.gather_batches(rows, edges)
        requests = (((*key, start), rows[start:stop].tolist()) for start, stop in pairwise(edges))
        if self._data_loader is None:
            return map(self._reader.__getitem__, requests)
        self._requests.iterator = requests
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # a worker calls no MPI function
            return iter(self._data_loader)

    def load_batches(self, rows: np.ndarray, edges: list[int], key: tuple[int, ...]) -> Iterator[Batch]:
        """Yield the batch of `rows[edges[k] : edges[k + 1]]` for each k. `key` and `edges[k]` seed its loading."""
        device, denominator = self._options.device, self._denominator
        for (start, stop), items in zip(pairwise(edges), self._read_batches(rows, edges, key), strict=True):
            host_target = items.pop() if self._has_host_targets else None
            if not isinstance(items, tuple | list) or len(items) < 2:
                raise InputError(f"a dataset's row and collate_fn's result must be (input, target), got {items!r:.80}")
            *inputs, target = items
            total = float(denominator(target if host_target is None else host_target)) if denominator else stop - start
            if not 0 <= total < np.inf:
                raise InputError(f"denominator(target) must be finite and not negative, got {total}")
            batch_input = move_to_device(inputs[0] if len(inputs) == 1 else inputs, device)
            yield Batch(stop - start, batch_input, move_to_device(target, device), total)
