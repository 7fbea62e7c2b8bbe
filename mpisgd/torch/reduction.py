"""Summing buckets over the ranks: in host memory, on the device, or through pinned memory; and in the background."""

import os
import queue
import threading
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch

from mpisgd.runtime.communicator import Communicator, load_mpi
from mpisgd.runtime.cuda import is_mpi_cuda_aware

# MPI transfers data only within its calls, a fragment at a time, and a blocking call would occupy a core.
_POLL_INTERVAL, _POLLS_PER_INTERVAL = 5e-4, 16  # seconds, and calls

Reduction = Iterator[bool]  # its first item starts a collective. It yields True until that has completed


class BucketReducer:
    """Sums flat tensors in host memory, in place. All ranks must start all of them, in the same order, in every step.

    Several buckets are reduced by a thread, the only caller of MPI from `start_bucket` until `wait_for_buckets`.
    """

    def __init__(self, buckets: list[torch.Tensor], communicator: Communicator) -> None:
        self._buckets, self._communicator = buckets, communicator
        self._arrays = self._create_host_arrays()
        self._queue: queue.Queue[Reduction | None] = queue.Queue()
        self._is_awaited, self._errors = threading.Event(), list[Exception]()
        self._has_thread = len(buckets) > 1 and load_mpi().Query_thread() >= load_mpi().THREAD_SERIALIZED
        if self._has_thread:  # a daemon, since an interrupted rank must exit even within a collective
            threading.Thread(target=self._run_reductions, name="mpisgd-allreduce", daemon=True).start()

    def close(self) -> None:
        self._queue.put(None)

    def _poll_reduction(self, reduction: Reduction, poll_count: int) -> bool:
        """Return whether it is still active."""
        try:
            if all(next(reduction, False) for _ in range(poll_count)):
                return True
        except Exception as error:
            self._errors.append(error)
        self._queue.task_done()
        return False

    def _run_reductions(self) -> None:
        """Several collectives are active at once, so that the link stays busy between their rounds."""
        active: deque[Reduction] = deque()
        while True:
            if not (active and self._queue.empty()):
                if (reduction := self._queue.get()) is None:
                    return
                if self._poll_reduction(reduction, 1):
                    active.append(reduction)
            elif not self._poll_reduction(active[0], _POLLS_PER_INTERVAL):  # which advances the others too
                active.popleft()
            elif self._is_awaited.wait(_POLL_INTERVAL):
                os.sched_yield()

    def _create_host_arrays(self) -> list[np.ndarray]:
        return [bucket.numpy() for bucket in self._buckets]

    def _create_reduction(self, index: int) -> Reduction:
        """Return the reduction of a bucket whose values have just been written, or queued on the device."""
        return self._reduce_on_host(index)

    def _reduce_on_host(self, index: int) -> Reduction:
        if len(self._buckets) == 1:
            self._communicator.allreduce_sum(self._arrays[index])
            return
        is_complete = self._communicator.start_allreduce_sum(self._arrays[index])
        while not is_complete():
            yield True

    def start_bucket(self, index: int) -> None:
        reduction = self._create_reduction(index)
        if self._has_thread:
            self._queue.put(reduction)
        else:
            all(reduction)

    def wait_for_buckets(self) -> None:
        if self._has_thread:
            self._is_awaited.set()
            self._queue.join()
            self._is_awaited.clear()
            if self._errors:
                raise self._errors[0]


class _StagedReducer(BucketReducer):
    """For a GPU and an MPI that is not CUDA-aware. Copies have their own streams, and overlap the backward pass."""

    def _create_host_arrays(self) -> list[np.ndarray]:
        self._device = self._buckets[0].device
        self._download, self._upload = torch.cuda.Stream(self._device), torch.cuda.Stream(self._device)
        self._pinned = [torch.empty_like(bucket, device="cpu", pin_memory=True) for bucket in self._buckets]
        return [tensor.numpy() for tensor in self._pinned]

    def _create_reduction(self, index: int) -> Reduction:
        self._download.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._download):
            self._pinned[index].copy_(self._buckets[index], non_blocking=True)
        return self._reduce_and_upload(index, self._download.record_event())

    def _reduce_and_upload(self, index: int, downloaded: torch.cuda.Event) -> Reduction:
        torch.cuda.set_device(self._device)  # a new thread starts on device 0
        downloaded.synchronize()
        yield from self._reduce_on_host(index)
        with torch.cuda.stream(self._upload):
            self._buckets[index].copy_(self._pinned[index], non_blocking=True)

    def wait_for_buckets(self) -> None:
        super().wait_for_buckets()
        torch.cuda.current_stream(self._device).wait_stream(self._upload)


class _DirectReducer(BucketReducer):
    """For a CUDA-aware MPI. The calls block, as Open MPI's nonblocking reductions take no device buffers."""

    def _create_host_arrays(self) -> list[np.ndarray]:
        return []

    def _create_reduction(self, index: int) -> Reduction:
        bucket = self._buckets[index]
        return self._reduce_on_device(bucket, torch.cuda.current_stream(bucket.device).record_event())

    def _reduce_on_device(self, bucket: torch.Tensor, written: torch.cuda.Event) -> Reduction:
        torch.cuda.set_device(bucket.device)
        written.synchronize()  # MPI does not know PyTorch's streams
        type_code = "d" if bucket.dtype == torch.float64 else "f"
        self._communicator.allreduce_sum_at(bucket.data_ptr(), bucket.nbytes, type_code)
        yield False


def create_reducer(buckets: list[torch.Tensor], communicator: Communicator) -> BucketReducer:
    """Return the reducer for the device of the float32 or float64 `buckets` (collective)."""
    if buckets[0].is_cpu:
        return BucketReducer(buckets, communicator)
    is_direct = all(communicator.allgather(is_mpi_cuda_aware()))
    return (_DirectReducer if is_direct else _StagedReducer)(buckets, communicator)
