"""What scikit-learn's calibration and inspection tools need of a trained model."""

from collections.abc import Callable
from typing import Any, NoReturn

lazy from sklearn.metrics import accuracy_score, r2_score
lazy from sklearn.utils import ClassifierTags, InputTags, RegressorTags, Tags, TargetTags

from mpisgd.errors import InputError


class _NoProbabilitiesError(InputError, AttributeError):
    """Also an AttributeError, since scikit-learn selects a prediction method with `hasattr`."""


def require_probabilities(method: Callable[..., Any]) -> Any:
    """Make `method` an attribute of only those models that have probabilities."""

    def bind_method(model: Any) -> Callable[..., Any]:
        if not model.has_probabilities:
            raise _NoProbabilitiesError(
                f"{method.__name__} needs loss='logistic', but the model has loss={model.loss!r}"
            )
        return method.__get__(model)

    return property(bind_method, doc=method.__doc__)


class FittedEstimatorMixin:
    """Makes a Model a fitted estimator. scikit-learn is imported only when it calls one of these methods."""

    def __sklearn_tags__(self: Any) -> Any:
        is_classifier = self.classes is not None
        return Tags(
            "classifier" if is_classifier else "regressor",
            TargetTags(required=True),
            classifier_tags=ClassifierTags() if is_classifier else None,
            regressor_tags=None if is_classifier else RegressorTags(),
            input_tags=InputTags(sparse=True),
        )

    def __sklearn_is_fitted__(self) -> bool:
        return True

    @property
    def classes_(self: Any) -> Any:
        if self.classes is None:
            raise AttributeError("a regression model has no classes_")
        return self.classes

    def fit(self, X: Any, y: Any) -> NoReturn:
        """Raise InputError. scikit-learn takes only an object with this method for an estimator."""
        raise InputError(
            "a saved model cannot be fitted. Wrap it in sklearn.frozen.FrozenEstimator, "
            "or continue its training with Classifier(init=path) or Regressor(init=path)."
        )

    def score(self: Any, X: Any, y: Any, sample_weight: Any = None, **offsets: Any) -> float:
        """Return the accuracy or R^2 on these rows. It is not collective."""
        metric = r2_score if self.classes is None else accuracy_score
        return metric(y, self.predict(X, **offsets), sample_weight=sample_weight)
