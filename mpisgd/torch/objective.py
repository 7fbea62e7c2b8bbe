"""The user's module and loss function as a mean loss of a batch."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator
from mpisgd.torch.loading import Batch


def unwrap_compiled(module: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` was given, whose signature and state's keys are the user's."""
    return getattr(module, "_orig_mod", module)


def list_batch_norms(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]


class ModuleObjective:
    def __init__(
        self, module: nn.Module, loss_function: Callable, autocast: torch.dtype | None, device: torch.device
    ) -> None:
        self._module, self._loss_function, self._autocast, self._device = module, loss_function, autocast, device
        self._batch_norms = list_batch_norms(module)
        self._call_module: Callable[[Any], Any] = self._bind_and_call_module

    def _bind_and_call_module(self, batch_input: Any) -> Any:
        """From the first batch on, unpack a tuple or a dictionary if it fits the parameters of `forward`."""
        module, signature = self._module, inspect.signature(unwrap_compiled(self._module).forward)
        call: Callable[[Any], Any] = module
        with suppress(TypeError):
            if type(batch_input) in (tuple, list):
                signature.bind(*batch_input)
                call = lambda items: module(*items)  # noqa: E731
            elif isinstance(batch_input, Mapping):
                signature.bind(**batch_input)
                call = lambda items: module(**items)  # noqa: E731
        self._call_module = call
        return call(batch_input)

    @contextmanager
    def _allow_single_values(self) -> Iterator[None]:
        """Let batch normalization use its running statistics where a channel has one value, and so no variance."""

        def switch_mode(layer: nn.Module, arguments: tuple) -> None:
            layer.training = arguments[0].numel() > arguments[0].shape[1]

        with ExitStack() as stack:
            for layer in self._batch_norms:
                if layer.training:
                    stack.enter_context(layer.register_forward_pre_hook(switch_mode))
                    stack.callback(layer.train)
            yield

    def _compute_loss(self, batch: Batch) -> torch.Tensor:
        if self._autocast is None:
            return self._loss_function(self._call_module(batch.input), batch.target)
        with torch.autocast(self._device.type, self._autocast):
            loss = self._loss_function(self._call_module(batch.input), batch.target)
        torch.clear_autocast_cache()  # within the caller's own autocast block, the weights' casts would go stale
        return loss

    def compute_loss(self, batch: Batch) -> torch.Tensor:
        """Return the mean loss of `batch`, as a scalar."""
        if batch.row_count == 1 and self._batch_norms:
            with self._allow_single_values():
                loss = self._compute_loss(batch)
        else:
            loss = self._compute_loss(batch)
        if not isinstance(loss, torch.Tensor) or loss.ndim:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise InputError(f"loss_function must return the mean loss as a scalar tensor, got {found}")
        return loss


class LossSum:
    """A rank's sum of losses and of their denominators. Adding to it does not synchronize the device."""

    _denominator: Any  # a number, or a tensor if overflows are skipped

    def __init__(self, device: torch.device, skips_overflows: bool = False) -> None:
        self._device, self._skips_overflows = device, skips_overflows
        self.set_sums(0.0, 0.0)

    def add_loss(self, loss: torch.Tensor, denominator: float) -> None:
        loss = loss.detach()
        if self._skips_overflows:  # as the gradient scaler skips those steps
            self._denominator += loss.isfinite().double() * denominator
            loss = loss.nan_to_num(0, 0, 0)
        else:
            self._denominator += denominator
        self._loss.add_(loss, alpha=denominator)

    def get_sums(self) -> tuple[float, float]:
        return float(self._loss), float(self._denominator)

    def set_sums(self, loss: float, denominator: float) -> None:
        self._loss = torch.full((), loss, dtype=torch.float64, device=self._device)
        self._denominator = denominator

    def compute_mean(self, communicator: Communicator) -> float:
        """Return the mean over all ranks, which is NaN if they have summed nothing (collective)."""
        loss, denominator = map(sum, zip(*communicator.allgather(self.get_sums()), strict=True))
        return loss / denominator if denominator else math.nan
