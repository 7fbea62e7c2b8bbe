"""A trained model: applying it, and its file (docs/formats.md)."""

import warnings
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mpisgd.activations import ACTIVATIONS
from mpisgd.data.arrays import build_shard_from_arrays
from mpisgd.data.matrices import partition_rows, slice_rows
from mpisgd.data.rescaling import Rescaling
from mpisgd.data.shard import Csr, Encoding, Matrix, Shard
from mpisgd.errors import InputError, format_option
from mpisgd.losses import LOSSES, evaluate_loss
from mpisgd.objectives.layer_factory import compute_linear_scores
from mpisgd.runtime.archives import read_archive, write_archive
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.launcher import get_launch
from mpisgd.runtime.threads import resolve_thread_count
from mpisgd.settings import LOSS_PARAMETERS
from mpisgd.sklearn_protocol import FittedEstimatorMixin, require_probabilities
from mpisgd.targets import TargetTransform
lazy from mpisgd.data.encoding.updating import map_features  # pyarrow is slow to import

FORMAT_VERSION = 1
_NON_INPUT_KINDS = ("target", "weight", "offset", "exposure")
_STANDARD_ERROR_KEYS = ("standard_errors", "intercept_standard_errors", "unshifted_intercept_errors")

Layer = tuple[np.ndarray, np.ndarray]  # float64 weights (outputs, inputs) and biases (outputs,)


@dataclass(eq=False, repr=False)
class Model(FittedEstimatorMixin):
    """A linear model (one layer) or a network. It maps features to scores, both in the input's units.

    No method is collective: each works on the rows that it is given. A model that was trained with offsets
    takes `offset` and `exposure`, each one value per row or a number, in place of a frame's columns for them.
    """

    stored_layers: list[Layer]  # for the stored features, which differ from the input where `encoding` rescales it
    activation: str
    target_transform: TargetTransform
    huber_delta: float
    encoding: Encoding
    feature_centre: np.ndarray  # the penalty was on the weights of (stored feature - feature_centre) / feature_scale
    feature_scale: np.ndarray
    _: KW_ONLY
    settings: dict[str, Any] = field(default_factory=dict)  # of the penalty; empty in files that predate this key
    tweedie_power: float | None = None
    quantile: float | None = None
    standard_errors: np.ndarray | None = None  # of `coef`, with NaN where a coefficient has none
    intercept_standard_errors: np.ndarray | None = None
    unshifted_intercept_errors: np.ndarray | None = None  # of the intercepts for a table's columns before any shift
    threads: int | None = None  # the limit for `predict` and its relatives; it is not saved

    @cached_property
    def layers(self) -> list[Layer]:
        """The weights and biases, in the input's units."""
        first, *others = self.stored_layers
        return [Rescaling.from_encoding(self.encoding).invert().transform_layer(*first), *others]

    def convert_encoding(self, encoding: Encoding) -> Model:
        """Return the same model for features that are stored under the rescaling of `encoding`.

        `encoding` may have gained levels in a warm start. Their features get zero weights.
        """
        if encoding["width"] != self.encoding["width"]:
            return self._insert_features(encoding)
        change = Rescaling.from_encoding(encoding).relative_to(Rescaling.from_encoding(self.encoding))
        layers = [change.transform_layer(*self.stored_layers[0]), *self.stored_layers[1:]]
        center, scale = change.transform_scaling(self.feature_centre, self.feature_scale)
        converted = replace(self, stored_layers=layers, encoding=encoding, feature_centre=center, feature_scale=scale)
        return converted if change else self

    def _insert_features(self, encoding: Encoding) -> Model:
        indices, (weights, biases) = map_features(self.encoding, encoding), self.stored_layers[0]

        def expand(values: np.ndarray, fill_value: float) -> np.ndarray:
            expanded = np.full((*values.shape[:-1], encoding["width"]), fill_value, values.dtype)
            expanded[..., indices] = values
            return expanded

        layers = [(expand(weights, 0), biases), *self.stored_layers[1:]]
        center, scale = expand(self.feature_centre, 0), expand(self.feature_scale, 1)
        return replace(self, stored_layers=layers, encoding=encoding, feature_centre=center, feature_scale=scale)

    @cached_property
    def _first_layer(self) -> Layer:
        """Derived from `layers`, which a file stores, so that a loaded model predicts the same bits."""
        return Rescaling.from_encoding(self.encoding).transform_layer(*self.layers[0])

    @property
    def loss(self) -> str:
        return self.target_transform.loss

    @property
    def classes(self) -> Any:
        """The sorted labels, or None for regression."""
        return self.target_transform.classes

    @property
    def class_names(self) -> list[str]:
        return self.target_transform.class_names

    @property
    def hidden(self) -> tuple[int, ...]:
        return tuple(len(biases) for _, biases in self.layers[:-1])

    @property
    def coef(self) -> np.ndarray:
        """(outputs, features). A linear model's scores are `X @ coef.T + intercept`."""
        return self._get_linear_layer()[0]

    @property
    def intercept(self) -> np.ndarray:
        return self._get_linear_layer()[1]

    def _get_linear_layer(self) -> Layer:
        if self.hidden:
            raise AttributeError("a network has `layers`, not one coef and intercept")
        return self.layers[0]

    @property
    def has_probabilities(self) -> bool:
        return LOSSES[self.loss].has_probabilities

    @cached_property
    def _weights_by_feature(self) -> np.ndarray:
        """The first layer's weights in Fortran order, in which sparse rows read them."""
        return np.asfortranarray(self._first_layer[0])

    def _apply_first_layer(self, features: Matrix, thread_count: int = 1) -> np.ndarray:
        if isinstance(features, Csr):
            return compute_linear_scores(features, self._weights_by_feature, None, thread_count)
        weights = self._first_layer[0]
        return features @ weights.T if self.hidden else compute_linear_scores(features, weights, None, thread_count)

    def compute_scores(self, features: Matrix, thread_count: int = 1, offsets: np.ndarray | None = None) -> np.ndarray:
        """Return the float64 scores (rows, outputs) of encoded rows, before the loss's inverse link."""
        if offsets is not None:
            return self.compute_scores(features, thread_count) + offsets[:, None]
        if not self.hidden:
            return self._apply_first_layer(features, thread_count) + self._first_layer[1]
        scores = np.empty((features.shape[0], self.target_transform.output_count))
        max_width = max(*self.hidden, 0 if isinstance(features, Csr) else features.shape[1])
        for start, stop in partition_rows(0, len(scores), max_width):
            values = self._apply_first_layer(slice_rows(features, start, stop)) + self._first_layer[1]
            for weights, biases in self.layers[1:]:
                ACTIVATIONS[self.activation].apply(values)
                values = values @ weights.T + biases
            scores[start:stop] = values
        return scores

    def predict_from_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return class indices or predicted numbers (rows,)."""
        if self.classes is None:
            return LOSSES[self.loss].link.to_prediction(scores[:, 0])
        return (scores[:, 0] > 0).astype(np.intp) if scores.shape[1] == 1 else scores.argmax(axis=1)

    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Return probabilities (rows, classes): the loss's gradient for a target that matches no class."""
        if not self.has_probabilities:
            raise InputError(f"a model with {format_option('loss', self.loss)} has no probabilities")
        scores = np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores
        return evaluate_loss(LOSSES[self.loss], scores, np.full(len(scores), -1))[1]

    def compute_losses(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return losses (rows,) for `targets`: class indices, or numbers in the target's own units."""
        delta = self.huber_delta * self.target_transform.scale
        loss = LOSSES[self.loss].configure(huber_delta=delta, tweedie_power=self.tweedie_power, quantile=self.quantile)
        return evaluate_loss(loss, scores, targets)[0]

    def decision_function(self, X: Any, *, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """Return the scores of an array, sparse matrix or data frame: (rows,) with one output, else (rows, classes)."""
        scores = self._score_input(X, offset, exposure)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any, *, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """Return labels or numbers (rows,)."""
        predictions = self.predict_from_scores(self._score_input(X, offset, exposure))
        return predictions if self.classes is None else self.classes[predictions]

    @require_probabilities
    def predict_proba(self, X: Any, *, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """Return probabilities (rows, classes), in the order of `classes`."""
        return self.compute_probabilities(self._score_input(X, offset, exposure))

    def _get_thread_count(self) -> int:
        """Predicting is not collective, so under a launcher the cores of the other ranks are unknown."""
        return resolve_thread_count(self.threads or (1 if get_launch().is_parallel else None), Communicator())

    def _score_input(self, X: Any, offset: Any, exposure: Any) -> np.ndarray:
        if (
            isinstance(X, np.ndarray | list)
            and getattr(X, "dtype", None) != np.float32
            and has_derived_features(self.encoding)
        ):
            raise InputError(
                "the model was trained on a table, and derives its features from the columns. "
                "X must be a data frame, or the float32 features that load_shard(like=model) returns."
            )
        shard = build_shard_from_arrays(
            X, None, None, Communicator(), self.encoding, None, self._get_thread_count(), offset, exposure
        )
        for note in shard.notes:
            warnings.warn(note, stacklevel=3)
        return self.compute_finite_scores(shard)

    def compute_finite_scores(self, shard: Shard) -> np.ndarray:
        """Return `compute_scores` of rows that were not checked for NaN, or raise InputError."""
        with np.errstate(invalid="ignore"):
            scores = self.compute_scores(shard.features, self._get_thread_count(), shard.offsets)
        if not np.isfinite(scores).all():
            raise InputError(f"X, row {np.argwhere(~np.isfinite(scores))[0, 0]}: a feature is NaN or infinity")
        return scores

    def save(self, path: str | Path) -> None:
        """Write the model atomically. Call it on one rank."""
        target_transform = self.target_transform
        header = {
            "loss": target_transform.loss,
            "class_names": target_transform.class_names,
            "target_centre": target_transform.center,
            "target_scale": target_transform.scale,
            "huber_delta": self.huber_delta,
            "layers": len(self.layers),
            "activation": self.activation,
            "encoding": self.encoding,
            "settings": self.settings,
        } | {name: value for name in LOSS_PARAMETERS if (value := getattr(self, name))}
        scaling = (
            Rescaling.from_encoding(self.encoding).invert().transform_scaling(self.feature_centre, self.feature_scale)
        )
        arrays = dict(zip(("feature_centre", "feature_scale"), scaling, strict=True))
        for names, layer in zip(_list_layer_keys(len(self.layers)), self.layers, strict=True):
            arrays.update(zip(names, layer, strict=True))
        if target_transform.classes is not None:
            arrays["classes"] = target_transform.classes
        arrays |= {key: errors for key in _STANDARD_ERROR_KEYS if (errors := getattr(self, key)) is not None}
        write_archive(path, "model", FORMAT_VERSION, header, arrays)


def has_derived_features(encoding: Encoding) -> bool:
    """Return whether the features of a table differ from its input columns, taken in order as plain numbers."""
    columns = [column for column in encoding.get("columns", ()) if column["kind"] not in _NON_INPUT_KINDS]
    is_transformed = any(c["kind"] != "number" or c["log"] or c.get("shift") or c.get("scale", 1) != 1 for c in columns)
    return is_transformed or 0 < len(columns) != encoding["width"]


def _list_layer_keys(layer_count: int) -> list[tuple[str, str]]:
    return (
        [("coef", "intercept")] if layer_count == 1 else [(f"weights_{k}", f"biases_{k}") for k in range(layer_count)]
    )


def load_model(path: str | Path) -> Model:
    """Read a saved model. It is not collective, and does not load MPI."""
    header, arrays = read_archive(path, "model", FORMAT_VERSION)
    if header["loss"] not in LOSSES:
        raise InputError(f"{path}: this mpisgd has no loss {header['loss']!r}. Upgrade mpisgd.")
    target_transform = TargetTransform(
        header["loss"],
        arrays.get("classes"),
        header["class_names"],
        header["target_centre"],
        header["target_scale"],
    )
    layers = [(arrays[weights], arrays[biases]) for weights, biases in _list_layer_keys(header["layers"])]
    if layers[0][0].shape[1] != header["encoding"]["width"]:  # kernels do not check bounds
        raise InputError(f"{path}: the model is damaged: its weights do not match its columns")
    rescaling = Rescaling.from_encoding(encoding := header["encoding"])
    scaling = rescaling.transform_scaling(arrays["feature_centre"], arrays["feature_scale"])
    stored_layers = [rescaling.transform_layer(*layers[0]), *layers[1:]]
    model = Model(stored_layers, header["activation"], target_transform, header["huber_delta"], encoding, *scaling)
    model.layers, model.settings = layers, header.get("settings", {})  # the layers exactly as saved
    model.tweedie_power, model.quantile = map(header.get, LOSS_PARAMETERS)
    vars(model).update({key: arrays.get(key) for key in _STANDARD_ERROR_KEYS})
    return model
