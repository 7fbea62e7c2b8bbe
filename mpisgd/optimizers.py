"""Optimizers. Each is a function of one weight's gradient and state (docs/extending.md).

It takes the gradient g, including the L2 penalty, and returns (direction, step_scale). The weight moves by
-learning_rate * direction. The step scale is the direction that a constant gradient of 1 would give, by which the L1
threshold is multiplied. The equations are those of torch.optim, on SIMD vectors (runtime/simd.py).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mpisgd.runtime.jit import inline
from mpisgd.runtime.simd import Vector, load, maximum, sqrt, store, where


class Hyperparameters(NamedTuple):
    """The inputs of an update besides the gradient and the state."""

    step: float  # t, from 1
    momentum: float  # b1
    beta2: float  # b2
    epsilon: float


class State(NamedTuple):
    """The location of `lane_count` weights' state: slot k is at `start + k * stride`. Slots start at zero."""

    fields: np.ndarray
    start: int
    stride: int
    lane_count: int


@inline
def load_slot(state: State, slot: int) -> Vector:
    return load(state.fields, state.start + slot * state.stride, state.lane_count)


@inline
def store_slot(state: State, slot: int, value: Vector) -> Vector:
    """Store and return `value`. A decaying value is flushed to zero before it becomes denormal, which is slow."""
    store(state.fields, state.start + slot * state.stride, state.lane_count, where(abs(value) < 1e-33, 0.0, value))
    return value


@inline
def update_running_mean(state: State, slot: int, value: Vector, decay: float) -> Vector:
    """m = decay * m + (1 - decay) * value"""
    return store_slot(state, slot, decay * load_slot(state, slot) + (1 - decay) * value)


@dataclass(frozen=True)
class Optimizer:
    name: str
    function: Callable[..., Any]
    slot_count: int
    learning_rate: float | None  # for linear models; None if the update is linear in g, so it follows the curvature
    network_learning_rate: float
    beta2: float
    epsilon: float
    is_decoupled: bool  # whether L2 shrinks the weight directly, and stays out of g


OPTIMIZERS: dict[str, Optimizer] = {}


def register_optimizer(
    *,
    slot_count: int,
    learning_rate: float | None,
    network_learning_rate: float,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    is_decoupled: bool = False,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register an optimizer under its function's name."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__.replace("_", "-")
        OPTIMIZERS[name] = Optimizer(
            name, inline(function), slot_count, learning_rate, network_learning_rate, beta2, epsilon, is_decoupled
        )
        return function

    return register


@register_optimizer(slot_count=0, learning_rate=None, network_learning_rate=0.1)
def sgd(g: Vector, state: State, h: Hyperparameters) -> tuple[Vector, Vector]:
    """direction = g"""
    return g, 1.0


@register_optimizer(slot_count=1, learning_rate=None, network_learning_rate=0.02)
def momentum(g: Vector, state: State, h: Hyperparameters) -> tuple[Vector, Vector]:
    """direction = v, with v = b1 v + g"""
    return store_slot(state, 0, h.momentum * load_slot(state, 0) + g), 1 / (1 - h.momentum)


@register_optimizer(slot_count=1, learning_rate=None, network_learning_rate=0.02)
def nesterov(g: Vector, state: State, h: Hyperparameters) -> tuple[Vector, Vector]:
    """direction = g + b1 v"""
    velocity, step_scale = momentum(g, state, h)
    return g + h.momentum * velocity, step_scale


@register_optimizer(slot_count=1, learning_rate=0.3, network_learning_rate=0.03, epsilon=1e-10)
def adagrad(g: Vector, state: State, h: Hyperparameters) -> tuple[Vector, Vector]:
    """direction = g / (sqrt(s) + eps), with s = s + g**2"""
    step_scale = 1.0 / (sqrt(store_slot(state, 0, load_slot(state, 0) + g * g)) + h.epsilon)
    return step_scale * g, step_scale


@register_optimizer(slot_count=2, learning_rate=3.0, network_learning_rate=1.0, beta2=0.9, epsilon=1e-6)
def adadelta(g: Vector, state: State, h: Hyperparameters) -> tuple[Vector, Vector]:
    """direction = g sqrt((u + eps) / (s + eps)), where s and u are running means of g**2 and direction**2"""
    step_scale = sqrt((load_slot(state, 1) + h.epsilon) / (update_running_mean(state, 0, g * g, h.beta2) + h.epsilon))
    direction = step_scale * g
    update_running_mean(state, 1, direction * direction, h.beta2)
    return direction, step_scale


@register_optimizer(slot_count=1, learning_rate=0.01, network_learning_rate=0.001, beta2=0.99)
def rmsprop(g: Vector, state: State, h: Hyperparameters) -> tuple[Vector, Vector]:
    """direction = g / (sqrt(s) + eps), where s is a running mean of g**2"""
    step_scale = 1.0 / (sqrt(update_running_mean(state, 0, g * g, h.beta2)) + h.epsilon)
    return step_scale * g, step_scale


@inline
def _compute_adam_scale(mean_square: Vector, h: Hyperparameters) -> Vector:
    return 1.0 / (sqrt(mean_square * (1 / (1 - h.beta2**h.step))) + h.epsilon)


@inline
def _compute_adam_mean(g: Vector, state: State, h: Hyperparameters) -> Vector:
    return update_running_mean(state, 0, g, h.momentum) * (1 / (1 - h.momentum**h.step))


@register_optimizer(slot_count=2, learning_rate=0.03, network_learning_rate=0.002)
def adam(g: Vector, state: State, h: Hyperparameters) -> tuple[Vector, Vector]:
    """direction = m / (1 - b1**t) / (sqrt(s / (1 - b2**t)) + eps), for running means m of g and s of g**2"""
    step_scale = _compute_adam_scale(update_running_mean(state, 1, g * g, h.beta2), h)
    return step_scale * _compute_adam_mean(g, state, h), step_scale


@register_optimizer(slot_count=2, learning_rate=0.03, network_learning_rate=0.002, is_decoupled=True)
def adamw(g: Vector, state: State, h: Hyperparameters) -> tuple[Vector, Vector]:
    """Adam, with l2 as a weight decay: w = w - learning_rate * l2 * w"""
    return adam(g, state, h)


@register_optimizer(slot_count=3, learning_rate=0.03, network_learning_rate=0.002)
def amsgrad(g: Vector, state: State, h: Hyperparameters) -> tuple[Vector, Vector]:
    """Adam, with the largest s so far"""
    step_scale = _compute_adam_scale(
        store_slot(state, 2, maximum(update_running_mean(state, 1, g * g, h.beta2), load_slot(state, 2))), h
    )
    return step_scale * _compute_adam_mean(g, state, h), step_scale


@register_optimizer(slot_count=2, learning_rate=0.05, network_learning_rate=0.004)
def adamax(g: Vector, state: State, h: Hyperparameters) -> tuple[Vector, Vector]:
    """direction = m / (1 - b1**t) / u, with u = max(b2 u, |g| + eps)"""
    step_scale = 1.0 / store_slot(state, 1, maximum(abs(g) + h.epsilon, h.beta2 * load_slot(state, 1)))
    return step_scale * _compute_adam_mean(g, state, h), step_scale


@register_optimizer(slot_count=3, learning_rate=0.03, network_learning_rate=0.002)
def nadam(g: Vector, state: State, h: Hyperparameters) -> tuple[Vector, Vector]:
    """Adam with u(t+1) m / (1 - p(t+1)) + (1 - u(t)) g / (1 - p(t)) for its mean.

    u(t) = b1 (1 - 0.96**(t / 250) / 2), and p(t) is the product of u(1) to u(t).
    """
    current = h.momentum * (1 - 0.5 * 0.96 ** (h.step / 250))
    upcoming = h.momentum * (1 - 0.5 * 0.96 ** ((h.step + 1) / 250))
    product = 1.0 - store_slot(state, 2, 1.0 - (1.0 - load_slot(state, 2)) * current)  # kept as 1 - p, to start at 0
    mean = upcoming * update_running_mean(state, 0, g, h.momentum) / (1.0 - product * upcoming)
    step_scale = _compute_adam_scale(update_running_mean(state, 1, g * g, h.beta2), h)
    return step_scale * (mean + (1 - current) * g / (1.0 - product)), step_scale
