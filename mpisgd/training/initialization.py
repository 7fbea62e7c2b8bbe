"""The weights that training starts from, and their conversion to and from a model's layers."""

import math

import numpy as np

from mpisgd.activations import ACTIVATIONS
from mpisgd.errors import InputError, format_option
from mpisgd.model import Layer, Model, load_model
from mpisgd.objectives.mlp import count_weights, split_layers
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.randomness import RandomStream, derive_key, generate_uniform
from mpisgd.settings import Settings
from mpisgd.targets import TargetTransform
from mpisgd.training.plan import TrainingPlan
from mpisgd.training.preparation import TrainingData


def load_initial_model(settings: Settings, communicator: Communicator) -> Model | None:
    """Return the saved model that `init` names, if it names one (collective)."""
    if settings.init in (None, "zeros", "random"):
        return None
    return communicator.run_on_root(lambda: load_model(str(settings.init)))


def _generate_weights(sizes: tuple[int, ...], feature_scale: np.ndarray, settings: Settings) -> np.ndarray:
    """Return flat uniform weights that keep the scores' variance from layer to layer, and zero biases."""
    flat = generate_uniform(derive_key(settings.seed, RandomStream.WEIGHTS), 0, count_weights(sizes)) * 2 - 1
    for k, (weights, biases) in enumerate(split_layers(flat, sizes)):
        gain = ACTIVATIONS[settings.activation].gain if k else 1.0
        weights *= math.sqrt(3 * gain / weights.shape[1]) * (1.0 if k else feature_scale)
        biases[:] = 0
    return flat


def _sum_center_shift(weights: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Return `weights @ center`, with correctly rounded sums."""
    centered = np.flatnonzero(center)
    return np.array([math.fsum(row) for row in (weights[:, centered] * center[centered]).tolist()])


def export_weights(
    flat: np.ndarray, sizes: tuple[int, ...], center: np.ndarray, transform: TargetTransform
) -> list[Layer]:
    """Return layers in the input's and the target's units, from flat weights for centered rows and scaled targets."""
    layers = split_layers(flat.astype(np.float64), sizes)
    layers[0][1][:] -= _sum_center_shift(layers[0][0], center)
    weights, biases = layers[-1]
    weights *= transform.scale
    weights += 0.0  # no negative zeros
    biases[:] = biases * transform.scale + transform.center
    return layers


def import_weights(data: TrainingData, sizes: tuple[int, ...], center: np.ndarray) -> np.ndarray:
    """Return the flat weights of `data.initial_model`: the inverse of `export_weights`."""
    model, transform = data.initial_model, data.target_transform
    assert model
    if (model_sizes := (model.layers[0][0].shape[1], *model.hidden, model.target_transform.output_count)) != sizes:
        raise InputError(
            f"{format_option('init')}: that model's layers have the sizes {model_sizes}, and this run's {sizes}"
        )
    flat = np.concatenate([part.ravel() for layer in model.stored_layers for part in layer])
    layers = split_layers(flat, sizes)
    weights, biases = layers[-1]
    weights /= transform.scale
    biases[:] = (biases - transform.center) / transform.scale
    layers[0][1][:] += _sum_center_shift(layers[0][0], center)
    return flat


def initialize_weights(plan: TrainingPlan, data: TrainingData) -> np.ndarray:
    """Return the flat initial weights."""
    settings = plan.settings
    if data.initial_model is not None:
        return import_weights(data, plan.layer_sizes, plan.center)
    if settings.hidden or settings.init == "random":
        flat = _generate_weights(plan.layer_sizes, (plan.sgd.feature_scale > 0) / plan.scaling.scale, settings)
    else:
        flat = np.zeros(plan.weight_count, settings.precision)
    if plan.intercept_fit and settings.init is None:
        flat[-plan.layer_sizes[-1] :] = plan.intercept_fit.scores
    return flat
