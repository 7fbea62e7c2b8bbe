"""A step of the user's optimizer, with clipping, float16 loss scaling and the user's scheduler."""

import inspect
from typing import Any

import torch
from torch.optim import lr_scheduler

from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator
from mpisgd.torch.serialization import compute_checksums, pack_state, unpack_state


def _clip_gradients(gradients: list[torch.Tensor], max_norm: float) -> None:
    """As `clip_grad_norm_`, which takes no sparse gradients. These must be coalesced."""
    values = [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]
    factor = (max_norm / (torch.nn.utils.get_total_norm(values) + 1e-6)).clamp(max=1.0)
    torch._foreach_mul_(values, factor)


def _drop_functions(state: Any) -> Any:
    """A scheduler's `load_state_dict` keeps the attributes that its argument lacks, so functions need no saving."""
    return {key: value for key, value in state.items() if not callable(value)}


class Updater:
    def __init__(
        self,
        optimizer: Any,
        scheduler: Any,
        interval: str | None,
        clip: float | None,
        autocast: torch.dtype | None,
        device: torch.device,
    ) -> None:
        """`interval` is "step", "epoch", or None to infer it from the scheduler's type."""
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if isinstance(optimizer, torch.optim.LBFGS) or (closure and closure.default is closure.empty):
            raise InputError(f"optimizer must step without a closure, which {type(optimizer).__name__} needs")
        if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
            raise InputError("scheduler must be a learning rate scheduler of the same optimizer")
        if interval not in (None, "step", "epoch"):
            raise InputError(f"scheduler_interval must be 'step' or 'epoch', got {interval!r}")
        self._needs_loss = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        if self._needs_loss and interval == "step":
            raise InputError("ReduceLROnPlateau follows each epoch's loss, so scheduler_interval cannot be 'step'")
        is_per_step = isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
        self._interval = None if scheduler is None else interval or ("step" if is_per_step else "epoch")
        self._optimizer, self._scheduler, self._clip = optimizer, scheduler, clip
        self.scaler = torch.amp.GradScaler(device.type, enabled=autocast == torch.float16)
        self.scaler.scale(torch.ones((), device=device))  # initializes it, also on a rank without rows

    def describe(self) -> dict[str, Any]:
        """Return the JSON values that identify the update. A scheduler does not change the optimizer's `defaults`."""
        description = {
            f"the optimizer's {name}": value
            for name, value in self._optimizer.defaults.items()
            if all(type(item) in (int, float) for item in (value if isinstance(value, tuple) else [value]))
        }
        return description | {
            "the optimizer's class": type(self._optimizer).__name__,
            "the scheduler's class": self._scheduler and type(self._scheduler).__name__,
            "scheduler_interval": self._interval,
        }

    def broadcast_optimizer_state(self, communicator: Communicator) -> None:
        """Replace the state of an optimizer that has already been used by rank 0's (collective)."""
        if communicator.size == 1:
            return
        if len(set(communicator.allgather(tuple(compute_checksums(self._optimizer.state))))) > 1:
            packed = communicator.run_on_root(lambda: pack_state(self._optimizer.state_dict()))
            self._optimizer.load_state_dict(unpack_state(packed))

    def get_learning_rate(self) -> float:
        return float(self._optimizer.param_groups[0].get("lr") or 0)

    def apply_gradients(self, parameters: list[torch.Tensor], factor: float) -> None:
        """Update `parameters` by `factor` times their gradients, which are the same on every rank."""
        if factor != 1 or self._clip:
            for parameter in parameters:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.coalesce()
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            if self._clip:
                self.scaler.unscale_(self._optimizer)
                _clip_gradients(gradients, self._clip)
        self.scaler.step(self._optimizer)
        self.scaler.update()

    def end_step(self) -> None:
        if self._interval == "step":
            self._scheduler.step()

    def end_epoch(self, loss: float) -> None:
        if self._interval == "epoch":
            self._scheduler.step(*[loss] * self._needs_loss)

    def get_state(self) -> dict[str, Any]:
        scheduler_state = self._scheduler and _drop_functions(self._scheduler.state_dict())
        return {
            "optimizer": self._optimizer.state_dict(),
            "scheduler": scheduler_state,
            "scaler": self.scaler.state_dict(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        if self._scheduler:
            self._scheduler.load_state_dict(state["scheduler"])
        self._optimizer.load_state_dict(state["optimizer"])
        self.scaler.load_state_dict(state["scaler"])
