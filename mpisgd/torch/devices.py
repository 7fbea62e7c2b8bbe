"""Selecting a rank's device and thread count, and moving batches to the device."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from mpisgd.runtime.communicator import open_communicator
from mpisgd.runtime.launcher import get_launch


def select_device(comm: Any = None) -> torch.device:
    """Return this rank's GPU and make it the current one, or return the CPU if there is none (collective).

    The ranks of `comm` (default: all) on one host take the visible GPUs in turn.
    """
    with open_communicator(comm) as communicator:
        host_rank = communicator.allgather_on_host(communicator.rank).index(communicator.rank)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", host_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


@contextmanager
def limit_threads(thread_count: int, is_requested: bool) -> Iterator[None]:
    """Run PyTorch on `thread_count` threads. Unless that count was requested, a lower one of PyTorch's is kept."""
    previous = torch.get_num_threads()
    is_launcher_default = previous == 1 and get_launch().variables  # MKL selects one thread under any MPI launcher
    torch.set_num_threads(thread_count if is_requested or is_launcher_default else min(thread_count, previous))
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def move_to_device(value: Any, device: torch.device) -> Any:
    """Return `value` with its tensors on `device`. A copy to a GPU is queued, and does not synchronize it."""
    if isinstance(value, torch.Tensor):
        if value.device == device:
            return value
        is_upload = device.type == "cuda" and value.is_cpu and value.layout == torch.strided
        return value.contiguous().pin_memory().to(device, non_blocking=True) if is_upload else value.to(device)
    if hasattr(value, "to"):  # a packed sequence, a tokenizer's output or a graph
        return value.to(device)
    if isinstance(value, Mapping):
        return {key: move_to_device(item, device) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(move_to_device(item, device) for item in value)
    return value
