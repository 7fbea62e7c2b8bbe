"""The metrics of `mpisgd evaluate` against scikit-learn's, and `--threshold`."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import reference
from data.reading import run_in_process
from sklearn import metrics

import mpisgd
from mpisgd.evaluation import classification

WEIGHTS = np.random.default_rng(0).exponential(size=240) * (np.arange(240) % 7 > 0)


@pytest.fixture
def evaluate_estimator(tmp_path):
    def run_evaluate(estimator, X, y, sample_weight=None, *options):
        estimator.save(tmp_path / "model.npz")
        for name, array in {"X": X, "y": y, "w": sample_weight}.items():
            if array is not None:
                np.save(tmp_path / f"{name}.npy", array)
        options += () if sample_weight is None else ("--weight", tmp_path / "w.npy")
        files = [tmp_path / "model.npz", tmp_path / "X.npy", "--labels", tmp_path / "y.npy"]
        output = run_in_process("evaluate", *files, *options)
        return json.loads(output) if "--json" in options else output

    return run_evaluate


@pytest.mark.parametrize("sample_weight", [None, WEIGHTS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize(("class_count", "threshold"), [(2, None), (2, 0.9), (4, None)])
def test_classification_metrics_match_scikit_learn(class_count, threshold, sample_weight, evaluate_estimator):
    X, y = reference.make_data(class_count=class_count)
    fitted, weighted = mpisgd.Classifier(epochs=1).fit(X, y), {"sample_weight": sample_weight}
    result = evaluate_estimator(fitted, X, y, sample_weight, "--json", *["--threshold", threshold] * bool(threshold))
    probabilities = fitted.predict_proba(X)
    predictions = (probabilities[:, 1] >= threshold).astype(int) if threshold else fitted.predict(X)
    average = "binary" if class_count == 2 else "macro"
    rates = metrics.precision_recall_fscore_support(y, predictions, average=average, **weighted)
    expected = dict(zip(["precision", "recall", "f1"], rates[:3], strict=True)) | {
        "rows": len(y),
        "loss": metrics.log_loss(y, probabilities, **weighted),
        "accuracy": metrics.accuracy_score(y, predictions, **weighted),
        "explained_deviance": metrics.d2_log_loss_score(y, probabilities, **weighted),
    }
    if class_count == 2:
        expected["auc"] = metrics.roc_auc_score(y, probabilities[:, 1], **weighted)
        expected["average_precision"] = metrics.average_precision_score(y, probabilities[:, 1], **weighted)
    assert result.pop("classes") == list(map(str, range(class_count)))
    np.testing.assert_allclose(result.pop("confusion_matrix"), metrics.confusion_matrix(y, predictions, **weighted))
    assert result == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("loss", "power"), [("squared", 0), ("poisson", 1), ("tweedie", 1.5), ("gamma", 2), ("huber", None)]
)
def test_regression_metrics_match_scikit_learn(loss, power, evaluate_estimator):
    X, y = reference.make_data(loss=loss)
    fitted, weighted = mpisgd.Regressor(loss=loss, epochs=2).fit(X, y), {"sample_weight": WEIGHTS}
    result, predictions = evaluate_estimator(fitted, X, y, WEIGHTS, "--json"), fitted.predict(X)
    expected = {
        "rows": len(y),
        "loss": result["loss"],
        "rmse": metrics.root_mean_squared_error(y, predictions, **weighted),
        "r2": metrics.r2_score(y, predictions, **weighted),
        "mae": metrics.mean_absolute_error(y, predictions, **weighted),
    }
    if power is not None:
        expected["loss"] = metrics.mean_tweedie_deviance(y, predictions, power=power, **weighted) / 2
        expected["explained_deviance"] = metrics.d2_tweedie_score(y, predictions, power=power, **weighted)
    assert result == pytest.approx(expected, rel=1e-9)


def test_undefined_metrics_are_null(evaluate_estimator):
    X, y = reference.make_data()
    result = evaluate_estimator(mpisgd.Classifier(epochs=1).fit(X, y), X, 0 * y, None, "--json")
    undefined = {name for name, value in result.items() if value is None}
    assert undefined == {"auc", "average_precision", "recall", "explained_deviance"}
    result = evaluate_estimator(mpisgd.Regressor(epochs=1).fit(X, y), X, 0 * y + 3, None, "--json")
    assert result["r2"] is result["explained_deviance"] is None


def test_confusion_matrix_is_printed_unless_classes_are_too_many(evaluate_estimator, monkeypatch):
    X, y = reference.make_data(class_count=3)
    fitted = mpisgd.Classifier(epochs=1).fit(X, y)
    rows = [line.split()[1:] for line in evaluate_estimator(fitted, X, y).splitlines()[-3:]]
    assert (np.array(rows, int) == metrics.confusion_matrix(y, fitted.predict(X))).all()
    expected = evaluate_estimator(fitted, X, y, None, "--json")
    monkeypatch.setattr(classification, "MAX_CONFUSION_CLASS_COUNT", 2)
    del expected["confusion_matrix"], expected["classes"]
    assert evaluate_estimator(fitted, X, y, None, "--json") == expected


def test_predict_applies_threshold(tmp_path):
    X, y = reference.make_data()
    np.save(tmp_path / "X.npy", X)
    fitted = mpisgd.Classifier(epochs=1).fit(X, np.array(["no", "yes"])[y])
    fitted.save(tmp_path / "model.npz")
    command = ["predict", tmp_path / "model.npz", tmp_path / "X.npy", "-o", "-", "--threshold"]
    expected = np.where(fitted.predict_proba(X)[:, 1] >= 0.2, "yes", "no").tolist()
    assert run_in_process(*command, 0.2).split() == expected != fitted.predict(X).tolist()
    table = pd.read_csv(io.StringIO(run_in_process(*command, 0.2, "--proba")))
    assert list(table) == ["prediction", "p(no)", "p(yes)"] and table.prediction.tolist() == expected
    with pytest.raises(mpisgd.InputError, match=r"probability in \[0, 1\], got 20"):
        run_in_process(*command, 20)
    mpisgd.Regressor(epochs=1).fit(X, y).save(tmp_path / "model.npz")
    with pytest.raises(mpisgd.InputError, match="--threshold needs two classes"):
        run_in_process(*command, 0.2)


def test_exposure_enters_predictions_and_null_deviance(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=300), "years": rng.uniform(0.1, 9, 300)})
    y = rng.poisson(frame.years * np.exp(frame.x / 2))
    by_name = mpisgd.Regressor(loss="poisson", exposure="years").fit(frame, y)
    by_value = mpisgd.Regressor(loss="poisson").fit(frame[["x"]], y, exposure=frame.years)
    rates = np.exp(frame.x * by_name.coef_.item() + by_name.intercept_.item())
    np.testing.assert_allclose(by_value.predict(frame[["x"]], exposure=1), rates, rtol=1e-5)
    np.testing.assert_allclose(predictions := by_name.predict(frame), rates * frame.years, rtol=1e-5)
    assert by_value.score(frame[["x"]], y, exposure=frame.years) == pytest.approx(metrics.r2_score(y, predictions))

    by_name.save(model := tmp_path / "model.npz")
    frame.assign(y=y).to_csv(rows := tmp_path / "rows.csv", index=False)
    np.testing.assert_allclose(np.array(run_in_process("predict", model, rows, "-o", "-").split(), float), predictions)
    result = json.loads(run_in_process("evaluate", model, rows, "--target", "y", "--json"))
    expected = metrics.d2_tweedie_score(y / frame.years, predictions / frame.years, sample_weight=frame.years, power=1)
    assert result["explained_deviance"] == pytest.approx(expected, rel=1e-7)
