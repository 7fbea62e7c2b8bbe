"""`train`: its arguments and their checks."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import nn

from mpisgd.errors import InputError
from mpisgd.runtime.communicator import open_communicator
from mpisgd.settings import SPECS, Settings, check_equal_across_ranks, validate_settings
from mpisgd.torch.datasets import count_rows
from mpisgd.torch.denominators import infer_denominator
from mpisgd.torch.loading import LoaderOptions
from mpisgd.torch.objective import ModuleObjective, unwrap_compiled
from mpisgd.torch.replica import Replica
from mpisgd.torch.session import ModuleSession, ModuleTask
from mpisgd.torch.update import Updater
from mpisgd.training.session import TrainingHooks
from mpisgd.training.user_plan import prepare_row_indices, resolve_user_plan
lazy from mpisgd.cli.display import ProgressDisplay

_LOOP_SETTINGS = {"batch_size", "clip", "shuffle", "seed"} | {
    name for name, spec in SPECS.items() if spec.group in ("stopping", "batch jobs")
}


class Result(NamedTuple):
    history: list[dict[str, Any]]
    reason: str  # epochs, steps, tol, patience, callback; or signal or max-time, with a checkpoint to resume


def _validate_options(options: dict[str, Any]) -> Settings:
    if "random_state" in options:
        options["seed"] = options.pop("random_state")
    if names := set(options) & set(SPECS) - _LOOP_SETTINGS:
        raise InputError(f"train has no setting {min(names)!r}: that is up to your module, optimizer or scheduler")
    settings = validate_settings(options)
    if not (settings.batch_size and (settings.epochs or settings.steps)):
        raise InputError("give batch_size, and epochs or steps")
    return settings


def _check_types(module: Any, loss_function: Any, optimizer: Any) -> None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise InputError(f"pass the module itself, without {type(module).__name__}")
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if not callable(loss_function) or isinstance(loss_function, type):
        raise InputError(f"loss_function must be a function or an instance of a loss, got {loss_function!r}")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")


def _check_count(name: str, value: Any, minimum: int) -> None:
    if not isinstance(value, Integral) or value < minimum:
        raise InputError(f"{name} must be an integer in [{minimum}, inf), got {value!r}")


def _resolve_autocast(autocast: Any, device: torch.device) -> torch.dtype | None:
    if autocast is None and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise InputError(f"autocast must be torch.bfloat16, torch.float16 or None, got {autocast!r}")
    return autocast


def train(
    module: nn.Module,
    loss_function: Callable[[Any, Any], torch.Tensor],
    dataset: Any,
    optimizer: torch.optim.Optimizer,
    *,
    batch_size: int,
    epochs: int | None = None,
    comm: Any = None,
    scheduler: Any = None,
    scheduler_interval: str | None = None,
    valid: Any = None,
    denominator: Callable[[Any], Any] | None = None,
    micro_batch_size: int | None = None,
    autocast: torch.dtype | None = None,
    collate_fn: Callable[[list], Any] | None = None,
    num_workers: int = 0,
    callback: Callable[[nn.Module, dict[str, Any]], object] | None = None,
    progress: bool = False,
    allow_copies: bool = False,
    **options: Any,
) -> Result:
    """Train `module` in place, on the device where it lies. Every rank of `comm` (default: all) must call it.

    loss_function: `loss_function(output, target)` returns the mean loss of a batch.
    dataset, valid: this rank's training and validation rows, possibly none, as map-style datasets of
        `(input, target)`. A tuple or dictionary input is unpacked if it fits the parameters of `forward`.
    optimizer: any optimizer that needs no closure.
    batch_size: the rows of a step, over all ranks together.
    scheduler, scheduler_interval: a learning rate scheduler, and whether it steps after each "step" or "epoch".
        The default is "step" for OneCycleLR and CyclicLR, and otherwise "epoch".
    denominator: `denominator(target)` returns what the loss's mean divides by, if not the row count. It is
        inferred for PyTorch's cross-entropy and negative log-likelihood.
    micro_batch_size: the most rows of one forward pass. A larger slice accumulates its gradient over several.
    autocast: torch.bfloat16, or torch.float16, which adds loss scaling.
    collate_fn, num_workers: as in a DataLoader.
    callback: `callback(module, record)` at each evaluation. A true result on any rank stops the run.
    progress: show a progress bar on rank 0, or a line now and then if stderr is no terminal.
    allow_copies: accept the same rows on every rank.
    options: these settings of `mpisgd train`: steps, clip, shuffle, seed (or random_state), tol, patience,
        valid_fraction, check_every, checkpoint, checkpoint_every, max_time, catch_signals and threads.
    """
    hooks = TrainingHooks(callback=(lambda record: callback(module, record)) if callback else None)
    with open_communicator(comm) as communicator:
        with communicator.propagate_errors():
            settings = _validate_options(options | {"batch_size": batch_size, "epochs": epochs})
            _check_types(module, loss_function, optimizer)
            _check_count("num_workers", num_workers, 0)
            _check_count("micro_batch_size", 1 if micro_batch_size is None else micro_batch_size, 1)
            row_count = count_rows(dataset, "dataset")
            valid_row_count = None if valid is None else count_rows(valid, "valid")
            replica = Replica(module, loss_function, optimizer)
            if communicator.size > 1 and any(layer.max_norm for layer in replica.list_embeddings()):
                raise InputError("an embedding with max_norm changes its weights by each rank's rows: remove max_norm")
            device, autocast = replica.device, _resolve_autocast(autocast, replica.device)
            updater = Updater(optimizer, scheduler, scheduler_interval, settings.clip, autocast, device)
            denominator = denominator or infer_denominator(unwrap_compiled(loss_function))
        description = updater.describe() | {
            "the digest of the parameters' shapes and dtypes": replica.digest_layout(),
            "autocast": autocast and str(autocast),
        }
        shared = {
            "the device type": device.type,
            "the digest of the parameters' strides": replica.digest_layout(includes_strides=True),
            "the buffer count": len(list(replica.modules.buffers())),
            "whether valid is given": valid is not None,
            "allow_copies": allow_copies,
        }
        check_equal_across_ranks(settings.values() | description | shared, communicator)

        data = prepare_row_indices(row_count, settings, communicator, valid_row_count=valid_row_count)
        plan = resolve_user_plan(settings, data, weight_count=0)  # the module holds the weights
        objective = ModuleObjective(module, loss_function, autocast, device)
        loader_options = LoaderOptions(device, collate_fn, num_workers, denominator, settings.catch_signals)
        task = ModuleTask(replica, objective, updater, dataset, valid, loader_options, micro_batch_size, description)
        with hooks.install_signal_handlers(settings), ExitStack() as stack:
            if progress and communicator.rank == 0:
                hooks.on_progress = stack.enter_context(closing(ProgressDisplay(plan)))
            session = ModuleSession(plan, data, task, hooks)
            if not allow_copies:
                session.reject_copies()
            reason = session.run()
    return Result(session.state.history, reason)
