"""Every training setting, declared once with its default, limits and help. Flags and parameters derive from this."""

import math
import os
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from mpisgd.activations import ACTIVATIONS
from mpisgd.errors import InputError, format_option
from mpisgd.losses import LOSSES
from mpisgd.optimizers import OPTIMIZERS
from mpisgd.runtime.communicator import Communicator
from mpisgd.schedules import SCHEDULES

DEFAULT_FOLD_COUNT = 5
# The settings that are None under any other loss than their own, which they select by default
LOSS_PARAMETERS = {"tweedie_power": "tweedie", "quantile": "quantile"}


class PenaltyPath(NamedTuple):
    """The values of a penalty to select from."""

    name: str  # l2 or l1
    values: tuple[float, ...]  # descending; empty for `auto`


@dataclass(frozen=True)
class SettingSpec:
    """A setting's valid values. `kind` is int, float, bool, str (one of `choices`), tuple (of sizes) or PathLike."""

    group: str
    kind: type
    help: str
    choices: Collection[str] = ()
    minimum: float = 0
    maximum: float = math.inf
    excludes_minimum: bool = False
    affects_result: bool = True
    accepts_path: bool = False  # whether `auto` or a list of values requests a PenaltyPath

    def describe_valid_values(self) -> str:
        if self.kind in (int, float):
            lower = f"{'(' if self.excludes_minimum else '['}{self.minimum}"
            upper = f"{self.maximum}]" if self.maximum < math.inf else "inf)"
            number = f"{'an integer' if self.kind is int else 'a number'} in {lower}, {upper}"
            return number + ", a list of them or auto" * self.accepts_path
        descriptions = {bool: "True or False", tuple: "positive layer sizes", str: f"one of {', '.join(self.choices)}"}
        return descriptions.get(self.kind, "a path")

    def coerce_value(self, value: Any) -> Any:
        """Return `value` as a plain Python object, or None if it is invalid."""
        if self.kind in (int, float):
            if not isinstance(value, Integral if self.kind is int else Real) or isinstance(value, bool):
                return None
            number: Any = int(value) if isinstance(value, Integral) and self.kind is int else float(value)
            is_above = number > self.minimum if self.excludes_minimum else number >= self.minimum
            return number if is_above and number <= self.maximum and number < math.inf else None
        if self.kind is tuple:
            sizes = np.atleast_1d(value)
            is_valid = sizes.ndim == 1 and (sizes.size == 0 or (sizes.dtype.kind in "iu" and sizes.min() >= 1))
            return tuple(sizes.tolist()) if is_valid else None
        if self.kind is bool:
            return bool(value) if isinstance(value, bool | np.bool_) else None
        if self.kind is str:
            if isinstance(value, dict) and "balanced" in self.choices:
                return value
            return value if isinstance(value, str) and value in self.choices else None
        return os.fspath(value) if isinstance(value, str | os.PathLike) else None

    def coerce_path(self, value: Any) -> tuple[float, ...] | None:
        """Return the values of the PenaltyPath that `value` requests, or None if it requests no valid one."""
        if isinstance(value, str):
            return () if value == "auto" else None
        items = np.atleast_1d(value) if isinstance(value, np.ndarray) else value
        numbers = [self.coerce_value(item) for item in items] if isinstance(items, Collection) else []
        return tuple(sorted(set(numbers), reverse=True)) if numbers and None not in numbers else None


def _declare(group: str, default: Any, kind: type, help: str, **constraints: Any) -> Any:
    return field(default=default, metadata={"spec": SettingSpec(group, kind, help, **constraints)})


_declare_model = partial(_declare, "model")
_declare_solver = partial(_declare, "optimisation")
_declare_stopping = partial(_declare, "stopping")
_declare_job = partial(_declare, "batch jobs", affects_result=False)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Settings:
    """What the user requested. None means "resolved from the data" or "off", as the help says."""

    loss: str | None = _declare_model(
        None,
        str,
        "the loss (default: logistic for two labels or text labels, squared for fractions, poisson with an exposure)",
        choices=LOSSES,
    )
    hidden: tuple[int, ...] = _declare_model((), tuple, "hidden layer sizes, such as 256,128 (default: a linear model)")
    activation: str = _declare_model("relu", str, "the activation of the hidden layers", choices=ACTIVATIONS)
    l2: float | None = _declare_model(
        None,
        float,
        "adds l2/2 |w|^2 to the objective; from a list or auto, the best is selected (default: 1/rows, or 0 with l1)",
        maximum=1e12,
        accepts_path=True,
    )
    l1: float = _declare_model(
        0.0,
        float,
        "adds l1 |w|_1, which makes weights exactly zero; from a list or auto, the best is selected",
        maximum=1e12,
        accepts_path=True,
    )
    cv: int | None = _declare_model(
        None,
        int,
        f"the number of folds that select a penalty (default: validation data if given, else {DEFAULT_FOLD_COUNT})",
        minimum=2,
    )
    huber_delta: float = _declare_model(
        1.35, float, "the scaled residual at which Huber's loss becomes linear", excludes_minimum=True
    )
    tweedie_power: float | None = _declare_model(
        None,
        float,
        "the power of the mean in the variance of the tweedie loss, which it selects (default: 1.5)",
        minimum=1.001,
        maximum=1.999,
    )
    quantile: float | None = _declare_model(
        None,
        float,
        "the quantile to predict, which selects the quantile loss (default: 0.5)",
        minimum=0.0001,
        maximum=0.9999,
    )
    scale: str = _declare_model(
        "auto",
        str,
        "the feature scaling that the penalty applies to; auto standardizes numeric columns and keeps the scale of "
        "indicators; none leaves the target unscaled too",
        choices=("auto", "none", "standard", "maxabs"),
    )
    intercept: bool = _declare_model(True, bool, "fit an unpenalized intercept")
    class_weight: str | dict | None = _declare_model(  # noqa: RUF009
        None, str, "balanced gives every class the same total weight", choices=("balanced",)
    )
    precision: str = _declare_model("float32", str, "the type of the weights in SGD", choices=("float32", "float64"))
    standard_errors: bool = _declare_model(False, bool, "compute the coefficients' standard errors, for `inspect`")

    optimizer: str = _declare_solver(
        "auto",
        str,
        "the SGD update; auto selects it from the data, and lbfgs skips the SGD stage",
        choices=("auto", *OPTIMIZERS, "lbfgs"),
    )
    lr: float | None = _declare_solver(
        None, float, "the peak learning rate (default: from the data)", excludes_minimum=True
    )
    schedule: str = _declare_solver(
        "auto",
        str,
        "the learning rate schedule; auto is linear decay, adapted to the data unless lr is given",
        choices=("auto", *SCHEDULES),
    )
    warmup: int = _declare_solver(0, int, "the number of steps over which the learning rate rises to its peak")
    batch_size: int | None = _declare_solver(
        None, int, "rows per step, over all ranks together (default: grows with the row count)", minimum=1
    )
    momentum: float = _declare_solver(0.9, float, "the decay of the mean gradient: Adam's beta1", maximum=0.99999)
    beta2: float | None = _declare_solver(
        None, float, "the decay of the mean squared gradient (default: the optimizer's)", maximum=0.99999
    )
    epsilon: float | None = _declare_solver(
        None, float, "added to an adaptive optimizer's divisor (default: the optimizer's)", minimum=1e-15
    )
    clip: float | None = _declare_solver(
        None, float, "clip the norm of a batch's mean gradient to this value", excludes_minimum=True
    )
    average: int | None = _declare_solver(
        None, int, "return the mean of the weights at the ends of this epoch and all later ones", minimum=1
    )
    shuffle: str = _declare_solver(
        "blocks",
        str,
        "blocks gives every rank an equal slice of each batch; uniform is one permutation of all rows",
        choices=("blocks", "uniform"),
    )
    seed: int = _declare_solver(
        0, int, "the seed of the shuffle, the random initialization and the validation split", maximum=2**63 - 1
    )
    init: str | None = _declare_solver(
        None,
        os.PathLike,
        "zeros, random, or a saved model for a warm start (default: the intercept-only model; random for a network)",
    )

    epochs: int | None = _declare_stopping(
        None, int, "run pure SGD for this many epochs (default: a linear model runs until converged)", minimum=1
    )
    steps: int | None = _declare_stopping(None, int, "run pure SGD for this many steps", minimum=1)
    tol: float | None = _declare_stopping(
        None,
        float,
        "stop within this fraction of the optimal objective; in pure SGD, when the objective changes by less than "
        "this fraction between evaluations",
    )
    patience: int | None = _declare_stopping(
        None,
        int,
        "early stopping: stop after this many evaluations with no better validation loss, and keep the best weights",
        minimum=1,
    )
    valid_fraction: float | None = _declare_stopping(
        None, float, "the fraction of the rows to hold out for validation", excludes_minimum=True, maximum=0.9
    )
    check_every: int | None = _declare_stopping(
        None, int, "record history and validate every this many SGD steps, as well as after each epoch", minimum=1
    )

    checkpoint: str | None = _declare_job(None, os.PathLike, "save progress here, and resume from it if it exists")
    checkpoint_every: float = _declare_job(300.0, float, "seconds between checkpoints")
    max_time: float | None = _declare_job(None, float, "write the checkpoint and stop after this many seconds")
    catch_signals: bool = _declare_job(False, bool, "write the checkpoint and stop on SIGUSR1, SIGTERM or SIGINT")
    threads: int | None = _declare_job(
        None, int, "threads per rank (default: the host's cores divided among its ranks)", minimum=1
    )

    penalty_path: PenaltyPath | None = None  # if l2 or l1 was given as a list or auto

    def values(self) -> dict[str, Any]:
        path = {self.penalty_path.name: self.penalty_path.values or "auto"} if self.penalty_path else {}
        return {name: getattr(self, name) for name in SPECS} | path


SPECS: dict[str, SettingSpec] = {item.name: item.metadata["spec"] for item in fields(Settings) if item.metadata}
DEFAULTS = Settings().values()


def validate_settings(values: dict[str, Any]) -> Settings:
    """Return Settings from `values`, or raise an InputError that names the invalid one."""
    coerced: dict[str, Any] = {}
    for name, value in values.items():
        if name not in SPECS:
            raise InputError(f"there is no setting {name!r}")
        if value is None and DEFAULTS[name] in (None, ()):
            continue
        if SPECS[name].accepts_path and (path_values := SPECS[name].coerce_path(value)) is not None:
            if "penalty_path" in coerced:
                raise InputError(f"only one of {format_option('l2')} and {format_option('l1')} may be a list or auto")
            coerced["penalty_path"] = PenaltyPath(name, path_values)
            continue
        coerced[name] = SPECS[name].coerce_value(value)
        if coerced[name] is None:
            raise InputError(f"{format_option(name)} must be {SPECS[name].describe_valid_values()}, got {value!r}")
    for name, loss in LOSS_PARAMETERS.items():
        if name in coerced:
            coerced.setdefault("loss", loss)
    settings = Settings(**coerced)
    if settings.epochs and settings.steps:
        raise InputError(f"give {format_option('epochs')} or {format_option('steps')}, not both")
    if settings.max_time is not None and not settings.checkpoint:
        raise InputError(
            f"{format_option('max_time')} needs {format_option('checkpoint')}, or the progress would be lost"
        )
    if settings.cv and not settings.penalty_path:
        raise InputError(
            f"{format_option('cv')} needs a list or auto for {format_option('l2')} or {format_option('l1')}"
        )
    if settings.penalty_path:
        _require_exact_linear_fit(settings, f"a list or auto for {format_option(settings.penalty_path.name)}")
    if settings.standard_errors:
        _require_exact_linear_fit(settings, format_option("standard_errors"))
    return settings


def _require_exact_linear_fit(settings: Settings, subject: str) -> None:
    options = [
        format_option(name) for name in ("hidden", "epochs", "steps", "average", "patience") if getattr(settings, name)
    ]
    if options := options + [format_option("optimizer", "adamw")] * (settings.optimizer == "adamw"):
        raise InputError(f"{subject} needs a linear model at its optimum, so it cannot be combined with {options[0]}")


def find_differences(first: dict[str, Any], second: dict[str, Any], first_label: str, second_label: str) -> str:
    """Describe the values that differ, as "seed is 0 in the checkpoint and 5 in this run". Empty if none does."""
    return "; ".join(
        f"{name} is {first.get(name)!r} {first_label} and {second.get(name)!r} {second_label}"
        for name in first | second
        if first.get(name) != second.get(name)
    )


def check_equal_across_ranks(values: dict[str, Any], communicator: Communicator) -> None:
    """Raise on every rank unless all have the same `values` (collective)."""
    root_values = communicator.broadcast(values)
    with communicator.propagate_errors():
        if differences := find_differences(root_values, values, "on rank 0", f"on rank {communicator.rank}"):
            raise InputError(f"the ranks disagree: {differences}")
