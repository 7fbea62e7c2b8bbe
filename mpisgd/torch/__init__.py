"""Training PyTorch modules over MPI (docs/pytorch.md). No other part of mpisgd imports PyTorch."""

from mpisgd.torch.datasets import shard_dataset
from mpisgd.torch.devices import select_device
from mpisgd.torch.training import Result, train

__all__ = ["Result", "select_device", "shard_dataset", "train"]
