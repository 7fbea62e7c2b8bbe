"""Losses: a function of the score, with its link, target domain and intercept-only fit (docs/extending.md).

The functions take SIMD vectors (runtime/simd.py), which have the operators of scalars.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from mpisgd.runtime.jit import call_function_pointer, compile_function_pointer, inline, kernel
from mpisgd.runtime.simd import VECTOR_WIDTH, Vector, cast_like, load, maximum, minimum, store, where
from mpisgd.runtime.simd_math import exp, log

type LossTerms = tuple[Vector, Vector, Vector]  # the value, and its first and second derivatives by the score


class Link(NamedTuple):
    """How a regression score relates to the prediction."""

    to_score: Callable[[float], float]
    to_prediction: Callable[[np.ndarray], np.ndarray]


IDENTITY_LINK = Link(float, np.asarray)
LOG_LINK = Link(lambda mean: math.log(mean or 1e-9), lambda scores: np.exp(np.minimum(scores, 700)))


@dataclass(frozen=True)
class Loss:
    """A classification loss takes the target +1 or -1. Beyond two classes it is applied one-against-the-rest,
    unless there is a `multinomial_function`, whose scores are log-probabilities.
    """

    name: str
    function: Callable[..., LossTerms]  # (score, target, parameter, smoothing)
    learning_rate: float  # Adagrad's default: how large a score's error can be differs by loss
    fit_class_scores: Callable[[np.ndarray], np.ndarray] | None = None  # class fractions -> intercept-only scores
    multinomial_function: Callable[..., Vector] | None = None
    link: Link = IDENTITY_LINK
    min_target: float = -math.inf
    target_scaling: Literal["standard", "robust", "none"] = "none"  # robust: by the median and its deviation
    homogeneity_degree: int = 2  # scaling the target by s scales the loss by s to this power
    has_bounded_gradient: bool = False  # whether |derivative| <= max(1, parameter)
    is_smooth: bool = True  # if not, the full-batch solver smooths its kink
    is_quadratic: bool = False  # whether the second derivative is constant
    parameter_name: str | None = None  # the setting that gives `parameter`, in the scaled target's units
    parameter: float = 0.0
    smoothing: float = 0.0  # the width over which a kink is smoothed
    dispersion: Literal["fixed", "estimated"] | None = None  # of the family, if this is a negative log-likelihood

    @property
    def is_classification(self) -> bool:
        return self.fit_class_scores is not None

    @property
    def has_probabilities(self) -> bool:
        return self.multinomial_function is not None

    @property
    def is_residual_based(self) -> bool:
        """Whether it depends only on target - score."""
        return not self.is_classification and self.link is IDENTITY_LINK

    def replace_smoothing(self, smoothing: float) -> Loss:
        return replace(self, smoothing=smoothing)

    def configure(self, **parameters: float | None) -> Loss:
        """Return this loss with the one of `parameters` that it takes, if that is given."""
        return replace(self, parameter=parameters.get(str(self.parameter_name)) or self.parameter)


LOSSES: dict[str, Loss] = {}


def register_loss[F: Callable[..., Any]](**properties: Any) -> Callable[[F], F]:
    """Register a loss under its function's name. `properties` are fields of Loss."""

    def register(function: F) -> F:
        name = function.__name__.replace("_", "-")
        LOSSES[name] = Loss(name, inline(function), **properties)
        return function

    return register


@inline
def softmax(scores: np.ndarray, curvatures: np.ndarray, label: Vector) -> Vector:
    """Return log(sum_c exp(z_c)) - z_label. `scores` (classes, 16) become p - [c = label], `curvatures` p (1 - p)."""
    max_score = load(scores, 0, VECTOR_WIDTH)
    for c in range(1, len(scores)):
        max_score = maximum(max_score, load(scores, c * VECTOR_WIDTH, VECTOR_WIDTH))
    partition = label_score = cast_like(0.0, scores)
    for c in range(len(scores)):
        shifted = load(scores, c * VECTOR_WIDTH, VECTOR_WIDTH) - max_score
        label_score = where(label == c, shifted, label_score)
        odds = exp(shifted)
        partition = partition + odds
        store(scores, c * VECTOR_WIDTH, VECTOR_WIDTH, odds)
    normalizer = 1.0 / partition
    for c in range(len(scores)):
        probability = load(scores, c * VECTOR_WIDTH, VECTOR_WIDTH) * normalizer
        store(scores, c * VECTOR_WIDTH, VECTOR_WIDTH, probability - where(label == c, 1.0, 0.0))
        store(curvatures, c * VECTOR_WIDTH, VECTOR_WIDTH, probability * (1.0 - probability))
    return log(partition) - label_score


def _fit_log_odds(fractions: np.ndarray) -> np.ndarray:
    logs = np.array([math.log(max(fraction, 1e-30)) for fraction in fractions])
    return logs - (logs[0] if len(logs) == 2 else logs.mean())


@register_loss(
    learning_rate=0.6,
    fit_class_scores=_fit_log_odds,
    multinomial_function=softmax,
    has_bounded_gradient=True,
    dispersion="fixed",
)
def logistic(score: Vector, sign: Vector, parameter: float, smoothing: float) -> LossTerms:
    """log(1 + exp(-y z))"""
    margin = sign * score
    odds = exp(-abs(margin))
    error = where(margin > 0.0, odds, 1.0) / (1.0 + odds)
    return log(1.0 + odds) + maximum(-margin, 0.0), -sign * error, error * (1.0 - error)


@register_loss(
    learning_rate=0.6, fit_class_scores=lambda p: np.sign(2 * p - 1), has_bounded_gradient=True, is_smooth=False
)
def hinge(score: Vector, sign: Vector, parameter: float, smoothing: float) -> LossTerms:
    """max(0, 1 - y z), smoothed as the maximum over a in [0, 1] of a (1 - y z) - smoothing a**2 / 2"""
    violation = maximum(1.0 - sign * score, 0.0)
    curvature = 1.0 / max(smoothing, 1e-100)
    dual = minimum(violation * curvature, 1.0)
    is_quadratic = dual * (1.0 - dual) > 0.0
    return dual * (violation - 0.5 * smoothing * dual), -sign * dual, where(is_quadratic, curvature, 0.0)


@register_loss(learning_rate=0.6, fit_class_scores=lambda p: 2 * p - 1)
def squared_hinge(score: Vector, sign: Vector, parameter: float, smoothing: float) -> LossTerms:
    """max(0, 1 - y z)**2"""
    violation = maximum(1.0 - sign * score, 0.0)
    return violation * violation, -2.0 * sign * violation, where(violation > 0.0, 2.0, 0.0)


@register_loss(learning_rate=0.15, target_scaling="standard", is_quadratic=True, dispersion="estimated")
def squared(score: Vector, target: Vector, parameter: float, smoothing: float) -> LossTerms:
    """(z - y)**2 / 2"""
    residual = score - target
    return 0.5 * residual * residual, residual, 1.0


@register_loss(learning_rate=0.2, target_scaling="robust", has_bounded_gradient=True, parameter_name="huber_delta")
def huber(score: Vector, target: Vector, delta: float, smoothing: float) -> LossTerms:
    """r**2 / 2 for |r| <= delta, else delta * (|r| - delta / 2), with r = z - y"""
    residual = score - target
    clipped = minimum(maximum(residual, -delta), delta)
    return clipped * (residual - 0.5 * clipped), clipped, where(clipped == residual, 1.0, 0.0)


@register_loss(learning_rate=0.06, link=LOG_LINK, min_target=0.0, dispersion="fixed")
def poisson(score: Vector, count: Vector, parameter: float, smoothing: float) -> LossTerms:
    """exp(z) - y + y (log(y) - z): half the deviance, which is zero for a perfect prediction"""
    mean = exp(score)
    residual = mean - count
    return residual + count * (log(maximum(count, 1e-300)) - score), residual, mean


@register_loss(learning_rate=0.15, link=LOG_LINK, min_target=1e-25, homogeneity_degree=0, dispersion="estimated")
def gamma(score: Vector, target: Vector, parameter: float, smoothing: float) -> LossTerms:
    """r - 1 - log(r), with r = y / exp(z): half the deviance"""
    log_ratio = log(maximum(target, 1e-300)) - score
    ratio = exp(log_ratio)
    return maximum(ratio - 1.0 - log_ratio, 0.0), 1.0 - ratio, ratio


@register_loss(
    learning_rate=0.06,
    link=LOG_LINK,
    min_target=0.0,
    parameter_name="tweedie_power",
    parameter=1.5,
    dispersion="estimated",
)
def tweedie(score: Vector, target: Vector, power: float, smoothing: float) -> LossTerms:
    """y (m**a - y**a) / -a + (m**b - y**b) / b, with m = exp(z), a = 1 - power, b = 2 - power: half the deviance"""
    a, b = 1.0 - power, 2.0 - power
    target_term, mean_term = target * exp(a * score), exp(b * score)
    saturated = target * exp(a * log(maximum(target, 1e-80)))
    value = (saturated - target_term) * (1.0 / a) + (mean_term - saturated) * (1.0 / b)
    return maximum(value, 0.0), mean_term - target_term, b * mean_term - a * target_term


@register_loss(
    learning_rate=0.2,
    target_scaling="robust",
    homogeneity_degree=1,
    has_bounded_gradient=True,
    is_smooth=False,
    parameter_name="quantile",
    parameter=0.5,
)
def quantile(score: Vector, target: Vector, level: float, smoothing: float) -> LossTerms:
    """max(q r, (q - 1) r) with r = y - z, smoothed as the maximum over a in [q - 1, q] of a r - smoothing a**2 / 2"""
    residual = target - score
    unclipped = residual * (1.0 / max(smoothing, 1e-100))
    dual = minimum(maximum(unclipped, level - 1.0), level)
    curvature = smoothing / max(smoothing * smoothing, 1e-200)  # zero without smoothing
    return dual * (residual - 0.5 * smoothing * dual), -dual, where(dual == unclipped, curvature, 0.0)


@cache
def compile_loss_kernel(name: str) -> int:
    """Return the address of `f(scores, curvatures, targets, parameter, smoothing)` for 16 rows, all in float64.

    `scores` (outputs, 16) become the first derivatives, and `curvatures` (outputs, 16) the Hessian's diagonal.
    `targets` (16,), which are class indices or numbers, become the loss values.
    """
    loss = LOSSES[name]
    function, is_classification = loss.function, loss.is_classification
    multinomial_function, is_multinomial = loss.multinomial_function or softmax, loss.has_probabilities

    def apply_loss(
        scores: np.ndarray, curvatures: np.ndarray, targets: np.ndarray, parameter: float, smoothing: float
    ) -> None:
        label = load(targets, 0, VECTOR_WIDTH)
        if is_multinomial and len(scores) > 1:
            store(targets, 0, VECTOR_WIDTH, multinomial_function(scores, curvatures, label))
            return
        loss_sum = cast_like(0.0, scores)
        for c in range(len(scores)):
            positive_class = c if len(scores) > 1 else 1
            target = where(label == positive_class, 1.0, -1.0) if is_classification else label
            score = load(scores, c * VECTOR_WIDTH, VECTOR_WIDTH)
            value, derivative, curvature = function(score, target, parameter, smoothing)
            store(scores, c * VECTOR_WIDTH, VECTOR_WIDTH, derivative)
            store(curvatures, c * VECTOR_WIDTH, VECTOR_WIDTH, curvature)
            loss_sum = loss_sum + value
        store(targets, 0, VECTOR_WIDTH, loss_sum)

    tile = np.empty((1, VECTOR_WIDTH))
    return compile_function_pointer(apply_loss, f"loss_{function.__name__}", tile, tile, tile[0], 1.0, 1.0)


@kernel
def _evaluate_rows(
    loss_kernel: int,
    parameter: float,
    smoothing: float,
    scores: np.ndarray,
    curvatures: np.ndarray,
    values: np.ndarray,
    tile: np.ndarray,
) -> None:
    output_count, row_count = scores.shape
    for start in range(0, row_count, VECTOR_WIDTH):
        count = row_count - start
        for c in range(output_count):
            store(tile, c * VECTOR_WIDTH, VECTOR_WIDTH, load(scores, c * row_count + start, count))
        store(tile[-1], 0, VECTOR_WIDTH, load(values, start, count))
        call_function_pointer(loss_kernel, (tile[:output_count], tile[output_count:-1], tile[-1], parameter, smoothing))
        for c in range(output_count):
            store(scores, c * row_count + start, count, load(tile, c * VECTOR_WIDTH, VECTOR_WIDTH))
            store(curvatures, c * row_count + start, count, load(tile, (output_count + c) * VECTOR_WIDTH, VECTOR_WIDTH))
        store(values, start, count, load(tile[-1], 0, VECTOR_WIDTH))


def evaluate_loss(loss: Loss, scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the float64 values (rows,), and first and second derivatives (rows, outputs), at `scores`."""
    gradients, values = np.array(scores.T, np.float64, order="C"), np.array(targets, np.float64)
    curvatures, tile = np.empty_like(gradients), np.empty((2 * len(gradients) + 1, VECTOR_WIDTH))
    _evaluate_rows(
        compile_loss_kernel(loss.name),
        float(loss.parameter),
        float(loss.smoothing),
        gradients,
        curvatures,
        values,
        tile,
    )
    return values, gradients.T, curvatures.T
