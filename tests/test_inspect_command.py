"""`mpisgd inspect`, and a loaded model in scikit-learn's calibration and inspection tools."""

import json

import numpy as np
import pandas as pd
import pytest
import reference
from data.reading import run_in_process
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import partial_dependence, permutation_importance

import mpisgd
from mpisgd.cli.main import main
from mpisgd.errors import is_command_line


@pytest.fixture
def run_inspect(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(*options, status=0):
        with is_command_line.set(False):
            assert main(["inspect", "model.npz", *options]) == status
        output, error = capsys.readouterr()
        return error if status else json.loads(output) if "--json" in options else output

    return run_command


def test_coefficients_are_named_ranked_and_in_input_units(run_inspect):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"weak": rng.normal(size=400), "time": 1.7e9 + 100 * rng.normal(size=400)})
    frame["=city"] = rng.choice(["Oslo", "Lima"], 400)
    y = 0.5 * frame.weak + 0.1 * (frame.time - 1.7e9) + 4 * (frame["=city"] == "Oslo")
    fitted = mpisgd.Regressor(l2=1e-6).fit(frame, y)
    fitted.save("model.npz")
    result = run_inspect("--json")
    coefficients = {record["feature"]: record["coefficient"] for record in result["coefficients"]}
    assert next(iter(coefficients)) == "time" and result["nonzero_weights"] == 4
    assert (coefficients["time"], coefficients["weak"]) == pytest.approx((0.1, 0.5), abs=0.01)
    features = pd.get_dummies(frame, prefix_sep="=")[list(coefficients)].to_numpy(float)
    np.testing.assert_allclose(
        features @ [*coefficients.values()] + result["intercept"], fitted.predict(frame), atol=1e-4
    )
    assert result["settings"] == {"loss": "squared", "l2": 1e-6, "l1": 0, "scale": "auto", "intercept": True}
    assert result["columns"][2] == {"name": "=city", "kind": "text", "levels": 2}

    text = run_inspect("--top", "1", "-o", "table.csv")
    assert [line.split()[0] for line in text.splitlines()[-2:]] == ["(intercept)", "time"]
    run_inspect("-o", "table.csv")
    table = pd.read_csv("table.csv", index_col="feature", float_precision="round_trip").coefficient
    assert table.tolist() == [result["intercept"], *coefficients.values()] and "'=city=Oslo" in table
    assert "already reads or writes" in run_inspect("-o", "model.npz", status=2)


def test_multiclass_coefficients_have_class_and_libsvm_index(run_inspect, tmp_path):
    (tmp_path / "rows.svm").write_text("7 1:1\n8 2:1\n9 3:1\n" * 10)
    run_in_process(*"train rows.svm --loss logistic --epochs 20 -q -o model.npz".split())
    result = run_inspect("--json", "--top", "3")
    assert {(record["feature"], record["class"]) for record in result["coefficients"]} == {
        ("1", "7"),
        ("2", "8"),
        ("3", "9"),
    }
    assert result["intercept"] == mpisgd.load_model("model.npz").intercept.tolist()


@pytest.mark.slow
def test_network_has_summary_but_no_coefficients(run_inspect):
    mpisgd.Classifier(hidden=3, epochs=1).fit(*reference.make_data()).save("model.npz")
    assert run_inspect("--json")["settings"].items() >= {"hidden": [3], "activation": "relu"}.items()
    assert "neural network" in run_inspect("-o", "table.csv", status=2)


@pytest.mark.parametrize("loss", ["logistic", "hinge", "squared"])
def test_loaded_model_matches_estimator_in_scikit_learn_tools(loss, tmp_path):
    X, y = reference.make_data(loss=loss)
    frame = pd.DataFrame(X[:, :3].astype(float), columns=list("abc")).assign(group=["u", "v"] * 120)
    estimator = reference.make_estimator(loss, epochs=2).fit(frame, y)
    estimator.save(tmp_path / "model.npz")

    def apply_tools(model):
        yield permutation_importance(model, frame, y, n_repeats=1, random_state=0).importances
        yield partial_dependence(model, frame, ["b"], grid_resolution=3).average
        if loss != "squared":
            yield CalibratedClassifierCV(FrozenEstimator(model), cv=2).fit(frame, y).predict_proba(frame)

    for result, expected in zip(
        apply_tools(mpisgd.load_model(tmp_path / "model.npz")), apply_tools(estimator), strict=True
    ):
        np.testing.assert_allclose(result, expected, atol=1e-12)


def test_words_and_levels_of_hashed_features_are_looked_up_in_data(run_inspect):
    rng = np.random.default_rng(0)
    y, users = rng.integers(2, size=12_000), np.arange(12_000) + 1
    words = rng.choice(["the", "Café", "isn't", "衣", "far", "away"], (len(y), 3))
    notes = [f"{a} {b}, {'NOT good' if label else 'good not'}! {c}" for (a, b, c), label in zip(words, y, strict=True)]
    users[np.flatnonzero(y)[:1000]] = 0
    frame = pd.DataFrame({"note": notes, "user": [f"u{user}" for user in users], "age": rng.random(len(y)), "y": y})
    frame.loc[5, "note"] = None
    frame.to_csv("rows.csv", index=False)
    run_in_process(*"train rows.csv --target y --text note --categorical user --cross age:age -q -o model.npz".split())
    text = run_inspect()
    assert "--data" in text and "age:age" in text
    records = run_inspect("--json", "--top", "300", "--data", "rows.csv")["coefficients"]
    weights = {term: record["coefficient"] for record in records for term in record["terms"]}
    assert {records[0]["terms"][0], records[1]["terms"][0]} == {"not good", "good not"}
    assert weights["not good"] > 1 > weights["u0"] > 0 > weights["good not"]
    assert weights.keys() >= {"cafe isnt", "衣", "衣 far"}
    assert "not good" in run_inspect("--data", "rows.csv")
    assert "already reads or writes" in run_inspect("--data", "rows.csv", "-o", "rows.csv", status=2)
