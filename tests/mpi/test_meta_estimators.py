"""On several ranks, scikit-learn's pipelines and searches are either correct or rejected on every rank."""

import joblib
import numpy as np
import pytest
import reference
from sklearn import compose, ensemble, feature_selection, model_selection, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union

import mpisgd
from mpisgd.runtime.communicator import load_mpi

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")]

X, Y = reference.make_data("dense")
FOLDS = np.arange(len(Y)) % 3


def make_classifier(**parameters):
    return mpisgd.Classifier(epochs=2, **parameters)


def make_selector(**parameters):
    return feature_selection.SelectFromModel(make_classifier(**parameters))


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (make_pipeline(preprocessing.StandardScaler(), make_classifier()), "StandardScaler.*FrozenEstimator"),
        (make_pipeline(make_union("passthrough", preprocessing.MinMaxScaler()), make_classifier()), "MinMaxScaler"),
        (
            make_pipeline(compose.make_column_transformer((preprocessing.MaxAbsScaler(), [0, 1])), make_classifier()),
            "MaxAbsScaler",
        ),
        (make_pipeline(feature_selection.SelectKBest(k=2), make_classifier()), "SelectKBest"),
        (make_pipeline(make_selector(), LogisticRegression()), "LogisticRegression"),
        (compose.TransformedTargetRegressor(mpisgd.Regressor(), transformer=preprocessing.StandardScaler()), "Scaler"),
        (model_selection.GridSearchCV(make_classifier(), {"l2": [1]}, scoring="roc_auc"), "scoring=None"),
        (model_selection.GridSearchCV(make_classifier(), {"l2": [1]}, cv=model_selection.TimeSeriesSplit()), "Time"),
        (CalibratedClassifierCV(make_classifier()), "CalibratedClassifierCV"),
        (ensemble.BaggingClassifier(make_classifier()), "BaggingClassifier"),
    ],
)
def test_fitting_per_shard_is_rejected(estimator, message, communicator):
    with pytest.raises(ValueError, match=f"on several ranks.*{message}.*COMM_SELF"):
        estimator.fit(*reference.get_local_rows(communicator, X, Y))


def test_local_scorer_and_unequal_fold_counts_are_rejected(communicator):
    rows = reference.get_local_rows(communicator, X, Y)
    with pytest.raises(ValueError, match="scoring='accuracy' scores each rank's shard"):
        model_selection.cross_val_score(make_classifier(), *rows, scoring="accuracy")
    with pytest.raises(mpisgd.InputError, match="number of splits"):
        model_selection.cross_val_score(make_classifier(), *rows, cv=2 + communicator.rank, error_score="raise")


def test_parallel_jobs_are_rejected(communicator):
    rows = reference.get_local_rows(communicator, X, Y)
    with joblib.parallel_config("threading"), pytest.raises(ValueError, match="n_jobs=1"):
        model_selection.cross_val_score(make_classifier(), *rows, n_jobs=2)


def test_stateless_and_frozen_steps_match_single_process(communicator):
    def make_estimator(**parameters):
        steps = [
            FrozenEstimator(preprocessing.StandardScaler().fit(X)),
            preprocessing.FunctionTransformer(lambda rows: np.tanh(rows[:, :5])),
            preprocessing.PolynomialFeatures(include_bias=False),
        ]
        return make_pipeline(*steps, make_selector(**parameters), make_classifier(**parameters))

    distributed = make_estimator().fit(*reference.get_local_rows(communicator, X, Y))
    assert (distributed[-1].coef_ == make_estimator(comm=load_mpi().COMM_SELF).fit(X, Y)[-1].coef_).all()


def test_step_that_was_frozen_per_shard_is_rejected(communicator):
    rows, labels = reference.get_local_rows(communicator, X, Y)
    scaler = FrozenEstimator(preprocessing.StandardScaler().fit(rows))
    with pytest.raises(mpisgd.InputError, match="StandardScaler depends on each rank's shard"):
        make_pipeline(scaler, make_classifier()).fit(rows, labels)


def test_default_scorer_matches_single_process(communicator):
    def compute_scores(X, y, folds, **parameters):
        cv, classifier = model_selection.PredefinedSplit(folds), make_classifier(**parameters)
        search = model_selection.GridSearchCV(classifier, {"l2": [1e-3, 10]}, cv=cv).fit(X, y)
        return [*search.cv_results_["mean_test_score"], *model_selection.cross_val_score(classifier, X, y, cv=cv)]

    expected = compute_scores(X, Y, FOLDS, comm=load_mpi().COMM_SELF)
    assert compute_scores(*reference.get_local_rows(communicator, X, Y, FOLDS)) == expected


def test_comm_self_allows_any_pipeline(communicator):
    rows, labels = reference.get_local_rows(communicator, X, Y)
    scaler, classifier = preprocessing.StandardScaler(), make_classifier(comm=load_mpi().COMM_SELF)
    expected = classifier.fit(scaler.fit_transform(rows), labels).coef_
    assert (make_pipeline(scaler, classifier).fit(rows, labels)[-1].coef_ == expected).all()


def test_random_state_objects_give_one_seed(communicator):
    classifier = make_classifier(random_state=np.random.RandomState(communicator.rank))
    seed = classifier.fit(*reference.get_local_rows(communicator, X, Y)).settings_["seed"]
    assert len(set(communicator.allgather(seed))) == 1
