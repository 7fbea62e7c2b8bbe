"""scikit-learn estimators. `fit`, `partial_fit`, `score` and `save` are collective; predicting is not."""

import inspect
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.validation import check_is_fitted, column_or_1d
except ImportError as error:
    raise ImportError("mpisgd.Classifier and mpisgd.Regressor need scikit-learn: pip install scikit-learn") from error

from mpisgd.data.arrays import build_shard_from_arrays
from mpisgd.data.digest import has_duplicate_shards
from mpisgd.data.options import ReadOptions
from mpisgd.data.shard import Encoding, Shard
from mpisgd.errors import ConvergenceWarning, InputError
from mpisgd.estimators.columns import describe_input_columns
from mpisgd.estimators.meta_estimators import check_meta_estimators
from mpisgd.estimators.parameters import (
    FRAME_OPTIONS,
    PARAMETER_DEFAULTS,
    SETTING_BY_PARAMETER,
    document_parameters,
    list_losses,
)
from mpisgd.evaluation.scoring import ScoredChunk, evaluate_model
from mpisgd.evaluation.validation import compute_validation_scores
from mpisgd.losses import LOSSES
from mpisgd.model import Model
from mpisgd.runtime.communicator import Communicator, load_mpi, open_communicator
from mpisgd.runtime.launcher import is_pool_worker
from mpisgd.selection.session import create_session
from mpisgd.settings import Settings, check_equal_across_ranks, validate_settings
from mpisgd.training.initialization import load_initial_model
from mpisgd.training.migration import read_scaling_version
from mpisgd.training.plan import resolve_plan
from mpisgd.training.preparation import prepare_dataset
from mpisgd.training.session import IncrementalState, TrainingHooks, TrainingResult, TrainingSession


class _Rows(NamedTuple):
    """The per-row arguments of `fit` and `score`."""

    X: Any
    y: Any
    sample_weight: Any = None
    offset: Any = None
    exposure: Any = None


class _Estimator(BaseEstimator):
    _default_loss: str
    comm: Any
    callback: Any
    allow_copies: bool
    loss: str | None
    random_state: Any
    threads: int | None
    _incremental_state: IncrementalState | None = None
    _session: TrainingSession | None = None

    def __init__(self, **parameters: Any) -> None:
        if unknown := set(parameters) - set(PARAMETER_DEFAULTS):
            raise TypeError(f"{type(self).__name__} has no parameter {min(unknown)!r}")
        self.__dict__.update(PARAMETER_DEFAULTS | parameters)

    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)]
        + [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value)
            for name, value in PARAMETER_DEFAULTS.items()
        ]
    )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self) or self._session is not None

    def __sklearn_clone__(self) -> Self:
        """Clones share the communicator and the callback, which must not be copied."""
        template = object.__new__(type(self))
        template.__dict__ = vars(self) | {"comm": None, "callback": None}
        return super(_Estimator, template).__sklearn_clone__().set_params(comm=self.comm, callback=self.callback)

    def __getstate__(self) -> dict[str, Any]:
        """Store COMM_SELF and COMM_WORLD by name, since unpickling them initializes MPI. Others are dropped."""
        name = self.comm
        if not (name is None or isinstance(name, str)):
            name = next((key for key in ("COMM_SELF", "COMM_WORLD") if self.comm == getattr(load_mpi(), key)), None)
        return super().__getstate__() | {"comm": name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.comm and not is_pool_worker():
            self.comm = getattr(load_mpi(), self.comm)

    def _open_communicator(self) -> AbstractContextManager[Communicator]:
        if not isinstance(self.comm, str):  # it is a name only in a pool worker
            return open_communicator(self.comm)
        return nullcontext(Communicator()) if self.comm == "COMM_SELF" else open_communicator()

    def _draw_seed(self, communicator: Communicator) -> Any:
        """Return `random_state`, or for a generator a seed that rank 0 draws from it. Collective."""
        seed: Any = 0 if self.random_state is None else self.random_state
        is_generator = isinstance(seed, np.random.RandomState | np.random.Generator)
        seed = int.from_bytes(seed.bytes(7)) if is_generator else seed
        root_seed = communicator.broadcast(seed if is_generator else None)
        return root_seed if is_generator and root_seed is not None else seed

    def _get_settings(self, seed: Any) -> Settings:
        values = {name: getattr(self, parameter) for parameter, name in SETTING_BY_PARAMETER.items()}
        settings = validate_settings(values | {"seed": seed})
        if settings.loss and settings.loss not in (losses := list_losses(is_classifier(self))):
            raise InputError(
                f"loss of a {type(self).__name__} must be one of {', '.join(losses)}, got {settings.loss!r}"
            )
        return settings

    def _select_default_loss(self, initial_model: Model | None, shard: Shard) -> str:
        if initial_model and initial_model.loss in list_losses(is_classifier(self)):
            return initial_model.loss
        has_exposure = "exposure" in shard.encoding.get("offsets", ())
        return "poisson" if has_exposure and not is_classifier(self) else self._default_loss

    def _build_shard(self, rows: _Rows, communicator: Communicator, encoding: Any, options: Any = None) -> Shard:
        X, y, weights, offset, exposure = rows
        if all(communicator.allgather(y is None)):
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        if getattr(y, "ndim", 1) == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        shard = build_shard_from_arrays(X, y, weights, communicator, encoding, options, self.threads, offset, exposure)
        shard.source = "X, y"
        return shard

    def _fit(self, rows: _Rows, valid: Any, is_incremental: bool, classes: Any = None) -> Self:
        hooks, previous = TrainingHooks(), self._incremental_state if is_incremental else None
        with self._open_communicator() as communicator:
            check_meta_estimators(_Estimator, communicator)
            seed = self._draw_seed(communicator)
            # partial_fit continues from the model that fit left.
            model = vars(self).get("_model") if is_incremental else None
            with communicator.propagate_errors():
                settings, classes = self._get_settings(seed), None if classes is None else _sort_classes(classes)
                options = ReadOptions(**{option.name: getattr(self, option.name) for option in FRAME_OPTIONS})
                if model:
                    self._columns.check_array(rows.X)
                if model and classes is not None and classes.tolist() != model.classes.tolist():
                    raise InputError(f"classes={classes} differs from the first call's classes {model.classes}")
                if is_incremental and (settings.checkpoint or settings.patience or settings.average):
                    raise InputError("partial_fit does not support checkpoint, patience or average")
            call = {"method": "partial_fit" if is_incremental else "fit", "validating": valid is not None}
            check_equal_across_ranks(
                settings.values() | vars(options) | call | {"allow_copies": self.allow_copies}, communicator
            )
            with hooks.install_signal_handlers(settings):
                is_first_call, model = model is None, model or load_initial_model(settings, communicator)
                scaling_version = read_scaling_version(settings.checkpoint, communicator)
                options = replace(options, warm_start=is_first_call, rescales_by_head=scaling_version < 3)
                shard = self._build_shard(rows, communicator, model and model.encoding, options)
                if not self.allow_copies and has_duplicate_shards(shard, communicator):
                    raise InputError(
                        f"all {communicator.size} ranks were given the same rows. Give each its own shard, such as "
                        "np.array_split(X, comm.size)[comm.rank], or from mpisgd.load_shard. For separate models, "
                        "pass comm=MPI.COMM_SELF. If the copies are intended, pass allow_copies=True."
                    )
                settings = replace(settings, loss=settings.loss or self._select_default_loss(model, shard))
                if is_first_call:
                    self._record_input_columns(rows.X, shard.encoding)
                if valid:
                    with communicator.propagate_errors():
                        self._columns.check_array(valid[0])
                    valid = self._build_shard(_Rows(*valid), communicator, shard.encoding)
                data = prepare_dataset(
                    shard,
                    settings,
                    communicator,
                    valid_shard=valid,
                    initial_model=model,
                    classes=classes,
                    is_incremental=is_incremental,
                    previous=previous.data if previous else None,
                    scaling_version=scaling_version,
                )
                if is_incremental:
                    plan = resolve_plan(
                        settings, data, is_incremental=True, previous=previous.plan if previous else None
                    )
                    session = TrainingSession(plan, data, previous)
                else:
                    session = create_session(settings, data)
                result = self._run_session(session, hooks)
                self.path_, self.valid_scores_ = session.summarize_path(), compute_validation_scores(session)
        self._model = session.export_model()
        self._model.threads = self.threads
        self._incremental_state = session.export_incremental_state() if is_incremental else None
        self.history_, self.objective_, self.stop_reason_ = result.history, result.objective, result.reason
        self.n_iter_, self.settings_ = result.pass_count, session.plan.settings.values()
        self.seconds_ = hooks.timer.get_seconds()
        if result.warning and not is_incremental:
            warnings.warn(result.warning, ConvergenceWarning, stacklevel=3)
        return self

    def _run_session(self, session: TrainingSession, hooks: TrainingHooks) -> TrainingResult:
        if self.callback:
            hooks.callback = lambda record: self.callback(self, record)
        self._session = session  # so that the callback can predict with the current weights
        try:
            return session.run(hooks)
        finally:
            del self._session

    def _record_input_columns(self, X: Any, encoding: Encoding) -> None:
        self._columns = describe_input_columns(X, encoding)
        self.n_features_in_ = self._columns.column_count
        self.__dict__.pop("feature_names_in_", None)
        if self._columns.names is not None:
            self.feature_names_in_ = np.array(self._columns.names, object)

    def _get_coefficients(self) -> np.ndarray:
        coefficients = self.model_.coef
        self._columns.check_selector_access()
        return coefficients

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the name of each entry of `coef_`, such as `age` or `city=Oslo`.

        input_features: names for the columns of an array (default: x0, x1, ...), or else `feature_names_in_`.
        """
        encoding = self.model_.encoding
        return np.array(self._columns.list_feature_names(encoding, input_features), object)

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, valid: Any = None, offset: Any = None, exposure: Any = None
    ) -> Self:
        """Train on this rank's rows; the data set is all ranks' rows in rank order. Collective.

        X: (rows, features) array, memory map, SciPy sparse matrix or data frame. It is not modified.
        valid: this rank's validation rows, as (X, y), optionally followed by sample_weight, offset and exposure.
        offset, exposure: (rows,) each; `offset + log(exposure)` is added to the scores.
        """
        return self._fit(_Rows(X, y, sample_weight, offset, exposure), valid, is_incremental=False)

    @property
    def model_(self) -> Model:
        check_is_fitted(self)
        return self._session.export_model() if self._session else self._model

    @property
    def standard_errors_(self) -> np.ndarray:
        """In the shape and the units of `coef_`, with NaN where a coefficient has none."""
        if (errors := self.model_.standard_errors) is None:
            raise AttributeError("standard_errors_ needs a finished fit with standard_errors=True")
        return errors if is_classifier(self) else errors[0]

    @property
    def intercept_standard_errors_(self) -> np.ndarray:
        """In the shape of `intercept_`, and NaN if there is no intercept."""
        if (errors := self.model_.intercept_standard_errors) is None:
            raise AttributeError("intercept_standard_errors_ needs a finished fit with standard_errors=True")
        return errors

    @property
    def intercept_(self) -> np.ndarray:
        return self.model_.intercept

    def predict(self, X: Any, *, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """Return labels or numbers (rows,) for `X`."""
        return self.model_.predict(self._columns.check_array(X), offset=offset, exposure=exposure)

    def save(self, path: str | Path) -> None:
        """Write the model, from rank 0, for `load_model` and the command line (collective)."""
        model = self.model_
        with self._open_communicator() as communicator:
            communicator.run_on_root(lambda: model.save(path))

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, exposure: Any = None) -> float:
        """Return the accuracy or R^2 over all ranks' rows (collective)."""
        model = self.model_
        with self._open_communicator() as communicator:
            with communicator.propagate_errors():
                self._columns.check_array(X)
            shard = self._build_shard(_Rows(X, y, sample_weight, offset, exposure), communicator, model.encoding)
            with communicator.propagate_errors():
                chunk = ScoredChunk(model.compute_finite_scores(shard), shard.labels, shard.sample_weights)
            evaluation = evaluate_model(model, [chunk], shard.source, communicator, all_metrics=False)
        metrics = evaluation.metrics
        if np.isnan(metrics["loss"]):
            raise InputError("sample_weight is zero for every row")
        for message in filter(None, [*shard.notes, evaluation.warning]):
            warnings.warn(message, stacklevel=2)
        if is_classifier(self):
            return metrics["accuracy"]
        return float(metrics["rmse"] == 0) if np.isnan(metrics["r2"]) else metrics["r2"]  # as r2_score, for constant y


def _sort_classes(classes: Any) -> np.ndarray:
    classes = np.unique(classes)
    return classes.astype(str) if classes.dtype.kind in "OS" else classes


@document_parameters
class Classifier(ClassifierMixin, _Estimator):
    """A linear classifier or a neural network, trained over MPI. docs/python.md lists the attributes."""

    _default_loss = "logistic"
    score = _Estimator.score  # the mixin's method covers only this rank's rows

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
    ) -> Self:
        """Run one SGD epoch at a constant learning rate. The first call fixes scaling and `classes`. Collective."""
        return self._fit(_Rows(X, y, sample_weight, offset, exposure), None, is_incremental=True, classes=classes)

    @property
    def classes_(self) -> np.ndarray:
        return self.model_.classes

    @property
    def coef_(self) -> np.ndarray:
        """(1, features) for two classes, else (classes, features), in the input's units."""
        return self._get_coefficients()

    def decision_function(self, X: Any, *, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """Return scores: (rows,) for two classes, else (rows, classes)."""
        return self.model_.decision_function(self._columns.check_array(X), offset=offset, exposure=exposure)

    @available_if(lambda self: getattr(LOSSES.get(self.loss or self._default_loss), "has_probabilities", False))
    def predict_proba(self, X: Any, *, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """Return probabilities (rows, classes), in the order of `classes_`."""
        return self.model_.predict_proba(self._columns.check_array(X), offset=offset, exposure=exposure)


@document_parameters
class Regressor(RegressorMixin, _Estimator):
    """A linear regressor or a neural network, trained over MPI. docs/python.md lists the attributes."""

    _default_loss = "squared"
    score = _Estimator.score

    def partial_fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, exposure: Any = None
    ) -> Self:
        """Run one SGD epoch at a constant learning rate. The first call fixes the scaling. Collective."""
        return self._fit(_Rows(X, y, sample_weight, offset, exposure), None, is_incremental=True)

    @property
    def coef_(self) -> np.ndarray:
        """(features,) in the input's units."""
        return self._get_coefficients()[0]
