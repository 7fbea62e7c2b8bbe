"""A rank's copy of the model: its parameters, buffers and modes, and how they are kept equal across the ranks."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from mpisgd.data.digest import digest_bytes
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator
from mpisgd.torch.objective import unwrap_compiled
from mpisgd.torch.serialization import compute_checksums, view_bytes


class Replica:
    """The module, a loss function that is a module, and any other tensors that the optimizer updates."""

    def __init__(self, module: nn.Module, loss_function: Any, optimizer: torch.optim.Optimizer) -> None:
        self.modules = nn.ModuleDict({"module": unwrap_compiled(module)})
        if isinstance(loss_function, nn.Module):
            self.modules["loss"] = loss_function
        self._module, self._optimizer, own = module, optimizer, list(self.modules.parameters())
        self.parameters = list(dict.fromkeys([*own, *self._list_optimized()]))
        self._others = self.parameters[len(own) :]
        if any(map(nn.parameter.is_lazy, [*own, *self.modules.buffers()])):
            raise InputError("module has uninitialized lazy parameters: call it on one batch before training")
        if not set(own) & set(self.list_trainable()):
            raise InputError("optimizer holds none of module's parameters that require a gradient")
        if len(devices := {tensor.device for tensor in self.parameters}) > 1:
            raise InputError(f"the parameters must lie on one device, got {sorted(map(str, devices))}")
        self.device = devices.pop()
        if self.device.type not in ("cpu", "cuda"):
            raise InputError(f"the parameters must lie on the CPU or on a CUDA device, got {self.device}")

    def _list_optimized(self) -> list[torch.Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def list_trainable(self) -> list[torch.Tensor]:
        """Return the parameters that the next step may update, in the module's order."""
        optimized = set(self._list_optimized())
        return [parameter for parameter in self.parameters if parameter.requires_grad and parameter in optimized]

    def list_embeddings(self) -> list[nn.Module]:
        return [layer for layer in self.modules.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def digest_layout(self, includes_strides: bool = False) -> str:
        """Return a digest of the parameters' shapes and dtypes."""
        layout = [(tuple(item.shape), item.dtype, includes_strides and item.stride()) for item in self.parameters]
        return digest_bytes(repr(layout).encode())

    def compute_checksum(self) -> int:
        return zlib.crc32(repr(compute_checksums(self.parameters)).encode())

    def has_nan(self) -> bool:
        return bool(torch.stack([parameter.isnan().any() for parameter in self.parameters]).any())

    @contextmanager
    def set_mode(self, is_training: bool | None) -> Iterator[None]:
        """Run a block in training, evaluation or (with None) the current mode, and then restore each layer's."""
        modes = {layer: layer.training for layer in (self._module, *self.modules.modules())}
        if is_training is not None:
            self._module.train(is_training)
            self.modules.train(is_training)
        try:
            yield
        finally:
            for layer, mode in modes.items():  # from the root down, since `train` also sets the children
                if layer.training != mode:
                    layer.train(mode)

    def get_state(self) -> dict[str, Any]:
        return {"modules": dict(self.modules.state_dict()), "others": self._others}

    @torch.no_grad()
    def set_state(self, state: dict[str, Any]) -> None:
        current = self.modules.state_dict()  # for its metadata, the versions of the layers
        current.update(state["modules"])
        self.modules.load_state_dict(current)
        for tensor, saved in zip(self._others, state["others"], strict=True):
            tensor.copy_(saved)

    @torch.no_grad()
    def broadcast_weights(self, communicator: Communicator) -> None:
        """Replace the parameters and buffers by rank 0's (collective)."""
        if communicator.size == 1:
            return
        tensors = [*self.parameters, *self.modules.buffers()]
        for tensor, *checksums in zip(tensors, *communicator.allgather(compute_checksums(tensors)), strict=True):
            if len(set(checksums)) > 1:
                _broadcast_tensor(tensor, 0, communicator)

    def find_unequal_buffers(self, communicator: Communicator) -> dict[str, torch.Tensor]:
        """Return this rank's persistent buffers that differ between any ranks, by name (collective)."""
        if communicator.size == 1:
            return {}
        buffers = dict(self.modules.named_buffers())
        names = [name for name in self.modules.state_dict() if name in buffers] if buffers else []
        checksums = communicator.allgather({name: compute_checksums(buffers[name])[0] for name in names})
        shared = [name for name in checksums[0] if all(name in other for other in checksums)]
        return {name: buffers[name] for name in shared if len({other[name] for other in checksums}) > 1}

    @torch.no_grad()
    def merge_buffers(self, row_count: int, communicator: Communicator) -> None:
        """Average unequal buffers by the ranks' `row_count`. Integers come from the largest rank (collective)."""
        if not (buffers := self.find_unequal_buffers(communicator)):
            return
        row_counts = communicator.allgather(row_count)
        for buffer in buffers.values():
            if buffer.is_floating_point() and len(set(communicator.allgather(buffer.shape))) == 1:
                total = torch.zeros(buffer.shape, dtype=torch.float64, device="cpu")
                if row_count:
                    total.add_(buffer.cpu(), alpha=row_count / sum(row_counts))
                communicator.allreduce_sum(total.numpy())
                buffer.copy_(total)
            else:
                _broadcast_tensor(buffer, row_counts.index(max(row_counts)), communicator)


def _broadcast_tensor(tensor: torch.Tensor, root: int, communicator: Communicator) -> None:
    """Overwrite a dense `tensor` by that of rank `root`. A buffer also takes its shape."""
    if tensor.layout != torch.strided:
        return
    is_root = communicator.rank == root
    message: Any = (tensor.shape, view_bytes(tensor)) if is_root else None
    shape, content = communicator.broadcast(message, root)
    if not is_root:
        view_bytes(received := torch.empty(shape, dtype=tensor.dtype, device="cpu"))[:] = content
        (tensor if shape == tensor.shape else tensor.resize_(shape)).copy_(received)
