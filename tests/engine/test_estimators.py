import pickle
import pydoc
import signal

import joblib
import numpy as np
import pandas as pd
import pytest
import reference
import sklearn
from launching import run_python
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_info, threadpool_limits

import mpisgd
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.threads import THREAD_VARIABLES, resolve_thread_count

_REPETITION_REASON = "repeating a row changes the batches, the scaling and the default l2, and weighting it does not"
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": _REPETITION_REASON,
    "check_sample_weight_equivalence_on_sparse_data": _REPETITION_REASON,
}


@pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")
@parametrize_with_checks([mpisgd.Classifier(), mpisgd.Regressor()], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_pipeline_grid_search_clone_and_pickle():
    X, y = reference.make_data("dense")
    pipeline = make_pipeline(PCA(whiten=True), mpisgd.Classifier())
    search = GridSearchCV(pipeline, {"classifier__l2": [1e-3, 1e3]}, scoring="neg_log_loss", cv=2).fit(X, y)
    assert search.best_params_ == {"classifier__l2": 1e-3}
    expected = search.predict_proba(X)
    assert (pickle.loads(pickle.dumps(search.best_estimator_)).predict_proba(X) == expected).all()
    assert (clone(search.best_estimator_).fit(X, y).predict_proba(X) == expected).all()


def test_containers_give_identical_model_and_are_not_modified(tmp_path):
    sparse_rows, y = reference.make_data("narrow")
    X = sparse_rows.toarray()
    np.save(tmp_path / "X.npy", X)
    originals = X.copy(), y.copy()
    classifier = mpisgd.Classifier(scale="standard")  # "auto" scales the columns of a frame differently
    expected = classifier.fit(X, y).coef_
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    for container in (
        mapped,
        sparse_rows,
        sparse_rows.tocoo(),
        np.asfortranarray(X, float),
        X.tolist(),
        pd.DataFrame(X),
    ):
        assert (classifier.fit(container, y).coef_ == expected).all(), type(container)
    assert (originals[0] == X).all() and (originals[1] == y).all() and (sparse_rows.toarray() == X).all()


def test_scores_and_probabilities():
    X, y = reference.make_data("dense", class_count=3)
    labels, weights = np.array(["b", "c", "a"])[y], np.arange(len(y))
    fitted = mpisgd.Classifier().fit(X, labels)
    scores = X.astype(float) @ fitted.coef_.T + fitted.intercept_
    np.testing.assert_allclose(fitted.predict_proba(X), np.exp(scores) / np.exp(scores).sum(1, keepdims=True))
    predicted = np.array(["a", "b", "c"])[scores.argmax(1)]
    assert fitted.score(X, labels, weights) == pytest.approx(accuracy_score(labels, predicted, sample_weight=weights))
    assert not hasattr(mpisgd.Classifier(loss="hinge"), "predict_proba")
    counts = mpisgd.Regressor(loss="poisson").fit(X, y)
    means = np.exp(X.astype(float) @ counts.coef_ + counts.intercept_)
    assert counts.score(X, y, weights) == pytest.approx(r2_score(y, means, sample_weight=weights))


def test_integer_sample_weights_match_repeated_rows():
    X, y = reference.make_data("dense", "squared")
    X, repeats = reference.standardize_features(X), np.arange(len(y)) % 4
    options = {"l2": 0.1, "scale": "none", "epochs": 300}
    weighted = mpisgd.Regressor(**options).fit(X, y, repeats)
    repeated = mpisgd.Regressor(**options).fit(X.repeat(repeats, 0), y.repeat(repeats))
    np.testing.assert_allclose(weighted.coef_, repeated.coef_, atol=0.02)


@pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")
@pytest.mark.parametrize("layout", ["dense", "wide"])
def test_partial_fit_equals_one_epoch_at_constant_learning_rate(layout):
    X, y = reference.make_data(layout, class_count=3)
    options = {"optimizer": "adam", "lr": 0.01, "batch_size": 16}
    incremental = mpisgd.Classifier(**options)
    for _ in range(3):
        incremental = pickle.loads(pickle.dumps(incremental.partial_fit(X, y)))
    batch_trained = mpisgd.Classifier(**options, epochs=3, schedule="constant").fit(X, y)
    assert (incremental.coef_ == batch_trained.coef_).all() and len(incremental.history_) == incremental.n_iter_ == 3


@pytest.mark.parametrize("chunk_size", [pytest.param(1, marks=pytest.mark.slow), 500])
@pytest.mark.parametrize("name", ["logistic", "squared"])
def test_partial_fit_approaches_batch_score(name, chunk_size):
    X, y = reference.make_data("dense", name, row_count=5000 if chunk_size > 1 else 700)
    stream, options = reference.make_estimator(name), {"classes": [0, 1]} if name == "logistic" else {}
    stream.partial_fit(X[:100], y[:100], **options)
    scale = stream.model_.feature_scale
    for start in range(100, len(y), chunk_size):
        stream.partial_fit(X[start : start + chunk_size], y[start : start + chunk_size])
    assert (stream.model_.feature_scale == scale).all() and stream.settings_["l2"] == 1 / 100
    assert stream.score(X, y) > reference.make_estimator(name).fit(X, y).score(X, y) - 0.06


def test_partial_fit_rejects_unseen_class():
    X, y = reference.make_data("dense", class_count=3)
    stream = mpisgd.Classifier().partial_fit(X[y < 2], y[y < 2])
    with pytest.raises(mpisgd.InputError, match="label 2"):
        stream.partial_fit(X, y)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"l2": -1}, "^l2 must be"),
        ({"random_state": -1}, "^random_state must be"),
        ({"loss": "squared"}, "one of logistic"),
        ({"epochs": 1, "steps": 1}, "not both"),
    ],
)
def test_invalid_parameter_is_named_in_error(parameters, message):
    with pytest.raises(mpisgd.InputError, match=message):
        mpisgd.Classifier(**parameters).fit(*reference.make_data("dense"))


def test_thread_limits_and_signal_handlers_are_restored():
    def get_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"]}

    observed, handler = [], signal.getsignal(signal.SIGTERM)
    with threadpool_limits(2):
        before = get_thread_counts()
        fitted = mpisgd.Classifier(hidden=3, threads=1, epochs=1)
        fitted.callback = lambda *_: observed.append((get_thread_counts(), signal.getsignal(signal.SIGTERM)))
        fitted.fit(*reference.make_data("dense"))
        assert observed == [({1}, handler)] and get_thread_counts() == before


@pytest.mark.parametrize("estimator", [mpisgd.Classifier(), mpisgd.Regressor()], ids=repr)
def test_help_describes_every_parameter(estimator):
    text = pydoc.render_doc(type(estimator))
    assert [name for name in estimator.get_params() if f" {name} : " not in text] == []


def test_score_treats_unseen_labels_as_evaluate_does():
    X, y = reference.make_data(class_count=3)
    fitted, relabelled = mpisgd.Classifier().fit(X, y), np.r_[7, y[1:]]
    with pytest.warns(UserWarning, match="1 of 240 rows have labels that training never saw"):
        assert fitted.score(X, relabelled) == accuracy_score(relabelled, fitted.predict(X))
    with pytest.raises(mpisgd.InputError, match="240 of 240 rows"):
        fitted.score(X, y + 10)


@pytest.fixture
def frame_and_target():
    """A frame whose columns and encoded features are equally many, in another order. Only `signal` matters."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": [f"u{row}" for row in range(200)], "group": rng.choice(["a", "b"], 200)})
    frame["signal"] = rng.normal(size=200)
    return frame, 5 * frame.signal + 0.1 * rng.normal(size=200)


def test_feature_names_match_coefficients(frame_and_target):
    frame, y = frame_and_target
    fitted = mpisgd.Regressor().fit(frame, y)
    coefficients = dict(zip(fitted.get_feature_names_out(), fitted.coef_, strict=True))
    assert coefficients == pytest.approx({"signal": 5, "group=a": 0, "group=b": 0}, abs=0.1)
    assert fitted.feature_names_in_.tolist() == ["id", "group", "signal"]
    fitted.fit(frame[["signal"]].to_numpy(), y)
    assert [*fitted.get_feature_names_out(), *fitted.get_feature_names_out(["s"])] == ["x0", "s"]


def test_selector_never_picks_wrong_column(frame_and_target):
    frame, y = frame_and_target
    selector = SelectFromModel(mpisgd.Regressor())
    with pytest.raises(mpisgd.InputError, match="one entry per encoded feature"):
        selector.fit(frame, y).get_support()
    numeric = pd.DataFrame({"noise": np.cos(np.arange(200)), "signal": frame.signal})
    assert selector.fit(numeric, y).get_feature_names_out().tolist() == ["signal"]


def test_array_is_accepted_only_if_frame_was_not_encoded(frame_and_target):
    frame, y = frame_and_target
    numeric = frame[["signal"]].assign(noise=np.cos(np.arange(200)))
    fitted = mpisgd.Regressor().fit(numeric, y)
    assert (fitted.predict(numeric.to_numpy()) == fitted.predict(numeric)).all()
    reordered = numeric.assign(empty=np.nan, gaps=[np.nan, 1, 2, 3] * 50)[["empty", "signal", "gaps"]]
    fitted.fit(reordered, y)
    assert fitted.coef_.shape == (fitted.n_features_in_,)
    for method in (fitted.predict, lambda X: fitted.score(X, y), lambda X: fitted.partial_fit(X, y)):
        with pytest.raises(mpisgd.InputError, match="Pass a data frame"):
            method(reordered.fillna(0).to_numpy())


def test_partial_fit_rejects_changed_classes():
    X, y = reference.make_data()
    classifier = mpisgd.Classifier().partial_fit(X, y, classes=[0, 1]).partial_fit(X, y, classes=[1.0, 0.0])
    with pytest.raises(mpisgd.InputError, match="differs from the first call"):
        classifier.partial_fit(X, y, classes=[0, 1, 2])


@pytest.mark.parametrize("make_generator", [np.random.RandomState, np.random.default_rng])
def test_random_state_accepts_generator(make_generator):
    X, y = reference.make_data()
    first, repeated, other = (
        mpisgd.Classifier(epochs=1, random_state=make_generator(seed)).fit(X, y).coef_ for seed in (0, 0, 1)
    )
    assert (first == repeated).all() and (first != other).any()


def test_clone_keeps_metadata_routing_and_shares_callback():
    X, y = reference.make_data(loss="squared")
    weights, callback = np.arange(len(y)) % 3, [].insert
    assert clone(mpisgd.Regressor(callback=callback)).callback is callback
    with sklearn.config_context(enable_metadata_routing=True):
        regressor = mpisgd.Regressor().set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
        routed = make_pipeline(clone(regressor)).fit(X, y, sample_weight=weights)
    assert (routed[-1].coef_ == mpisgd.Regressor().fit(X, y, weights).coef_).all()


RUN_IN_JOBLIB_WORKERS = """
import joblib
import numpy as np, mpisgd
from mpi4py import MPI
from sklearn.model_selection import cross_validate
X = np.random.default_rng(0).normal(size=(60, 2))
for comm in [MPI.COMM_SELF] + [None] * (MPI.COMM_WORLD.size == 1):
    classifier = mpisgd.Classifier(comm=comm)
    serial, parallel = (cross_validate(classifier, X, X[:, 0] > 0, n_jobs=n, return_estimator=True) for n in (1, 2))
    assert (serial["estimator"][0].coef_ == parallel["estimator"][0].coef_).all()
    assert parallel["estimator"][0].comm is comm
"""


@pytest.mark.slow
@pytest.mark.parametrize("rank_count", [1, 2])
def test_joblib_workers_run_under_mpiexec(rank_count):
    run_python(rank_count, "-m", "mpi4py", "-c", RUN_IN_JOBLIB_WORKERS)


def test_column_options_apply_to_frames_only(frame_and_target):
    frame, y = frame_and_target
    regressor = mpisgd.Regressor(drop="group", categorical=["code"])
    names = regressor.fit(frame.assign(code=[1, 2] * 100), y).get_feature_names_out()
    assert names.tolist() == ["signal", "code=1", "code=2"]
    with pytest.raises(mpisgd.InputError, match="drop does not apply"):
        regressor.fit(frame[["signal"]].to_numpy(), y)


def test_balanced_class_weight_accounts_for_sample_weights():
    X, y = reference.make_data()
    sample_weight = np.where(y, 5.0, 1.0) * (1 + np.arange(len(y)) % 3)
    class_weight = compute_class_weight("balanced", classes=np.array([0, 1]), y=y, sample_weight=sample_weight)
    balanced = mpisgd.Classifier(class_weight="balanced", epochs=2).fit(X, y, sample_weight)
    expected = mpisgd.Classifier(epochs=2).fit(X, y, sample_weight * class_weight[y])
    np.testing.assert_allclose(balanced.coef_, expected.coef_, rtol=1e-4, atol=1e-6)


def test_absent_class_weight_key_and_scalar_sample_weight_have_no_effect():
    X, y = reference.make_data()
    expected = mpisgd.Classifier(class_weight={0: 1, 1: 3}, epochs=1).fit(X, y).coef_
    fitted = mpisgd.Classifier(class_weight={0: 1, 1: 3, 2: 9}, epochs=1).fit(X, y, sample_weight=2.0)
    np.testing.assert_allclose(fitted.coef_, expected, rtol=1e-5)


def measure_second_call(sample_weight=None, **changes):
    """The change of the coefficients in a second call of `partial_fit`, which takes one step."""
    X, y = reference.make_data()
    classifier = mpisgd.Classifier(optimizer="sgd", lr=0.01, l2=0, batch_size=len(y)).partial_fit(X, y)
    before = classifier.coef_.copy()
    return classifier.set_params(**changes).partial_fit(X, y, sample_weight=sample_weight).coef_ - before


@pytest.mark.parametrize("change", [{"sample_weight": np.full(240, 3.0)}, {"class_weight": {0: 3, 1: 3}}, {"lr": 0.03}])
def test_partial_fit_step_scales_with_weights_and_learning_rate(change):
    np.testing.assert_allclose(measure_second_call(**change), 3 * measure_second_call(), rtol=1e-3, atol=1e-8)


def test_joblib_threads_train_with_one_thread_each(monkeypatch):
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    resolve = joblib.delayed(resolve_thread_count)
    assert joblib.Parallel(2, backend="threading")(resolve(None, Communicator()) for _ in range(2)) == [1, 1]


@pytest.mark.parametrize(("threads", "launcher_size", "expected"), [(3, 1, 3), (None, 4, 1), (2, 4, 2)])
def test_predict_respects_thread_limit_and_launcher(threads, launcher_size, expected, monkeypatch):
    X, y = reference.make_data()
    fitted, thread_counts = mpisgd.Classifier(threads=threads, epochs=1).fit(X, y), []
    compute_scores = fitted.model_.compute_scores
    fitted.model_.compute_scores = lambda rows, count, _: thread_counts.append(count) or compute_scores(rows)
    monkeypatch.setenv("PMI_SIZE", str(launcher_size))
    fitted.predict(X)
    assert thread_counts == [expected]
