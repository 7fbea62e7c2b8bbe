"""Timing mpisgd.torch against DistributedDataParallel, or on one rank against a plain loop. It runs on every rank.

All contenders train the same module on the same synthetic tensors, with the same fused optimizer and global batch.
They take turns within one process, so that a change in the machine's speed affects them alike.
"""

import os
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import Any

import torch
from mpi4py import MPI
from torch import distributed, nn
from torch.utils.data import TensorDataset

import mpisgd.torch
from benchmarks.timing import Measurements, summarize_runs

_DDP_VARIANTS = {
    f"DDP, {size} MB buckets{', static graph' * is_static}": {"bucket_cap_mb": size, "static_graph": is_static}
    for size in (1, 25)
    for is_static in (False, True)
}


class _Transformer(nn.Module):
    def __init__(self, width: int, layer_count: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(1000, width)
        layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(layer_count))
        self.encoder, self.head = nn.Sequential(*layers), nn.Linear(width, 10)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.embedding(tokens)).mean(1))


def _create_mlp(*sizes: int) -> nn.Module:
    layers = [layer for shape in pairwise(sizes) for layer in (nn.Linear(*shape), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _create_convolutional() -> nn.Module:
    def create_block(input_count: int, output_count: int) -> nn.Module:
        convolution = nn.Conv2d(input_count, output_count, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(output_count), nn.ReLU())

    module = nn.Sequential(create_block(1, 24), create_block(24, 48), nn.Flatten(), _create_mlp(48 * 7 * 7, 128, 10))
    return module.to(memory_format=torch.channels_last)


# The module, and the inputs of a number of rows.
MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[int], torch.Tensor]]] = {
    "small-mlp": (partial(_create_mlp, 784, 128, 10), lambda count: torch.randn(count, 784)),
    "large-mlp": (partial(_create_mlp, 784, 1024, 1024, 1024, 10), lambda count: torch.randn(count, 784)),
    "convolutional": (_create_convolutional, lambda count: torch.randn(count, 1, 28, 28)),
    "transformer": (partial(_Transformer, 128, 2), lambda count: torch.randint(1000, (count, 32))),
}


def _run_plain_loop(module: nn.Module, optimizer: Any, dataset: TensorDataset, step_count: int) -> None:
    inputs, targets = dataset.tensors
    for rows in torch.randperm(len(targets), device=targets.device).tensor_split(step_count):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(inputs.index_select(0, rows)), targets.index_select(0, rows)).backward()
        optimizer.step()


def time_steps(
    model: str, batch_size: int, step_count: int, run_count: int, with_peers: bool, store_path: str, uses_gpu: bool
) -> Measurements:
    """Return the seconds per step of an epoch. mpisgd's include the whole call, and a peer's only its loop."""
    comm, (create_module, create_inputs) = MPI.COMM_WORLD, MODELS[model]
    device = mpisgd.torch.select_device() if uses_gpu else torch.device("cpu")
    torch.set_num_threads(1)
    torch.manual_seed(comm.rank)
    row_count = step_count * batch_size // comm.size
    dataset = TensorDataset(create_inputs(row_count).to(device), torch.randint(10, (row_count,), device=device))

    def bind_epoch(ddp_options: dict[str, Any] | None, is_peer: bool = True) -> Callable[[], object]:
        module = create_module().to(device)
        optimizer = torch.optim.Adam(module.parameters(), 1e-4, fused=True)
        if not is_peer:
            options = {"batch_size": batch_size, "epochs": 1, "threads": 1}
            return partial(mpisgd.torch.train, module, nn.functional.cross_entropy, dataset, optimizer, **options)
        if ddp_options:
            shared = {"gradient_as_bucket_view": True, "forward_sync_buffers": False, "batched_grad_copy": True}
            module = nn.parallel.DistributedDataParallel(module, **shared, **ddp_options)
        return partial(_run_plain_loop, module, optimizer, dataset, step_count)

    def time_epoch(run_epoch: Callable[[], object]) -> float:
        comm.Barrier()
        start_time = perf_counter()
        run_epoch()
        torch.get_device_module(device).synchronize()
        return comm.allreduce(perf_counter() - start_time, MPI.MAX) / step_count

    epochs = {"mpisgd": bind_epoch(None, is_peer=False)}
    if with_peers and comm.size == 1:
        epochs["plain loop"] = bind_epoch(None)
    elif with_peers:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = distributed.FileStore(store_path, comm.size)
        distributed.init_process_group("gloo", store=store, rank=comm.rank, world_size=comm.size)
        epochs |= {name: bind_epoch(options) for name, options in _DDP_VARIANTS.items()}
    rounds = [{name: time_epoch(run_epoch) for name, run_epoch in epochs.items()} for _ in range(run_count + 1)]
    if distributed.is_initialized():
        distributed.destroy_process_group()
    return {name: summarize_runs([times[name] for times in rounds[1:]]) for name in epochs}  # the first warms up
