"""Detection of scikit-learn meta-estimators that would give a wrong result on several ranks.

scikit-learn runs on each rank with that rank's shard, so what it fits or scores itself is local. It does not tell an
estimator who calls it, so the callers are found on the stack. A caller that is not known to be correct is rejected.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

lazy import joblib  # type: ignore[import-untyped]
lazy from sklearn import compose, feature_selection, frozen, model_selection, multioutput, pipeline
lazy from sklearn.base import BaseEstimator
lazy from sklearn.utils import get_tags

from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator

_VALIDATION_FUNCTIONS = ("cross_val_score", "cross_validate", "cross_val_predict", "validation_curve")
# Splitters that are valid shard by shard. Those by group or by time are not, since both span shards.
_SPLITTERS = (
    *("KFold", "StratifiedKFold", "RepeatedKFold", "RepeatedStratifiedKFold", "ShuffleSplit", "StratifiedShuffleSplit"),
    *("PredefinedSplit", "_CVIterableWrapper"),
)
_STEP_HINT = (
    "mpisgd scales, imputes and one-hot encodes a data frame over all ranks, so remove the step, or fit it on the same "
    "rows on every rank and wrap it in sklearn.frozen.FrozenEstimator."
)
_LOOP_HINT = "Call fit and score in your own loop, since both cover all ranks."

type Fingerprint = tuple[str, str, object]  # what was fitted, a hint, and a value that must be equal on all ranks


def iterate_frames() -> Iterator[tuple[str, FrameType]]:
    """Yield the module name and the frame of each caller."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame.f_globals.get("__name__", ""), frame


def _raise_unsupported(problem: str, hint: str) -> NoReturn:
    raise InputError(f"on several ranks, {problem}. {hint} For separate models per rank, pass comm=MPI.COMM_SELF.")


def _contains_estimator(step: Any, estimator_type: type) -> bool:
    parameters = step.get_params().values() if hasattr(step, "get_params") else ()
    return any(isinstance(value, estimator_type) for value in (step, *parameters))


def _is_stateless(step: Any) -> bool:
    return (
        step is None or isinstance(step, str) or (hasattr(step, "__sklearn_tags__") and not get_tags(step).requires_fit)
    )


def _fingerprint_step(step: Any, estimator_type: type) -> Iterator[Fingerprint]:
    """Yield the fitted state of a transformer and of those inside it."""
    name, children = type(step).__name__, []
    if isinstance(step, pipeline.Pipeline):
        children = step.steps
    elif isinstance(step, frozen.FrozenEstimator):
        children = [(name, step.estimator)]
    elif isinstance(step, pipeline.FeatureUnion):
        children = step.transformer_list
    elif isinstance(step, compose.ColumnTransformer):
        children = getattr(step, "transformers_", [])
        yield name, _STEP_HINT, joblib.hash([columns for _, _, columns in children if not callable(columns)])
    elif not (_is_stateless(step) or _contains_estimator(step, estimator_type)):  # the latter checks its own callers
        parameters = step.get_params(deep=False) if hasattr(step, "get_params") else {}
        ignored = {*parameters, "_stop_words_id"}  # text vectorizers store that memory address
        try:
            yield (
                name,
                _STEP_HINT,
                joblib.hash({key: value for key, value in vars(step).items() if key not in ignored}),
            )
        except Exception:  # the state cannot be pickled, and so cannot be compared
            _raise_unsupported(f"{name} is fitted on each rank's shard alone", _STEP_HINT)
    for child in children:
        yield from _fingerprint_step(child[1], estimator_type)


def _fingerprint_validation(name: str, scoring: Any, cv: Any) -> Fingerprint:
    if scoring is not None:
        hint = "Leave scoring=None, which uses the estimator's score over all ranks."
        _raise_unsupported(f"{name} with scoring={scoring!r} scores each rank's shard alone", hint)
    splitter = model_selection.check_cv(cv)
    if type(splitter).__name__ not in _SPLITTERS:
        _raise_unsupported(f"{type(splitter).__name__} splits each rank's shard alone", "Use KFold or PredefinedSplit.")
    return f"the number of splits of {name}", "Give every rank rows of every fold.", splitter.get_n_splits()


def _fingerprint_callers(estimator_type: type) -> Iterator[Fingerprint]:
    functions, callers = {}, {}
    for module, frame in iterate_frames():
        caller, function_name = frame.f_locals.get("self"), frame.f_code.co_name
        if module.startswith("sklearn.model_selection") and function_name in model_selection.__all__:
            functions[function_name] = frame.f_locals
        elif module.startswith(("sklearn.", "imblearn.")) and isinstance(caller, BaseEstimator):
            callers[id(caller)] = caller
    for name, arguments in functions.items():
        if name not in _VALIDATION_FUNCTIONS or arguments.get("method", "predict") != "predict":
            _raise_unsupported(f"this use of {name} depends on each rank's shard", _LOOP_HINT)
        is_inner = name == "cross_validate" and "cross_val_score" in functions
        yield _fingerprint_validation(name, None if is_inner else arguments.get("scoring"), arguments["cv"])
    is_scored = bool(functions) or any(hasattr(caller, "n_splits_") for caller in callers.values())
    for caller in callers.values():
        name = type(caller).__name__
        if isinstance(caller, pipeline.Pipeline):
            for _, step in reversed(caller.steps):  # no later call of mpisgd would see these steps fitted
                if _contains_estimator(step, estimator_type):
                    break
                if not _is_stateless(step):
                    _raise_unsupported(f"{type(step).__name__} is fitted on each rank's shard alone", _STEP_HINT)
            yield from _fingerprint_step(caller, estimator_type)
        elif isinstance(caller, model_selection.GridSearchCV | model_selection.RandomizedSearchCV):
            yield *_fingerprint_validation(name, caller.scoring, caller.cv)[:2], caller.n_splits_
        elif isinstance(caller, compose.TransformedTargetRegressor) and not is_scored:  # its score is local
            yield from _fingerprint_step(caller.transformer_, estimator_type)
        elif not (
            isinstance(caller, estimator_type)
            or type(caller) in (feature_selection.SelectFromModel, feature_selection.RFE)
            or (
                isinstance(caller, multioutput.MultiOutputRegressor | multioutput.MultiOutputClassifier)
                and not is_scored
            )
        ):
            _raise_unsupported(f"{name} fits or scores on each rank's shard alone", _LOOP_HINT)


def check_meta_estimators(estimator_type: type, communicator: Communicator) -> None:
    """Raise InputError on every rank if a scikit-learn caller's result would depend on the rank. Collective."""
    if communicator.size == 1:
        return
    with communicator.propagate_errors():
        has_callers = any(module.startswith(("sklearn.", "imblearn.")) for module, _ in iterate_frames())
        fingerprints = list(_fingerprint_callers(estimator_type)) if has_callers else []
    for group in zip(*communicator.allgather(fingerprints), strict=False):
        if len(set(group)) > 1:
            _raise_unsupported(f"{group[0][0]} depends on each rank's shard, and differs between ranks", group[0][1])
