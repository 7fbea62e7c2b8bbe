"""train, predict, evaluate and prepare on tables, as a user runs them."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from data.reading import get_column_types, make_shop_frame, read_rows, run_in_process, write_click_log, write_file
from launching import get_public_data_path, run_mpisgd
from sklearn import metrics
from sklearn.linear_model import PoissonRegressor
from sklearn.preprocessing import StandardScaler

from mpisgd.data.loading import load_shard
from mpisgd.model import load_model

FRAME = make_shop_frame(600).assign(weight=np.arange(600) % 4)
OPTIONS = ["--target", "bought", "--weight", "weight"]
SHORT_RUN = ["--epochs", "3"]  # a step is slow where ranks outnumber cores


def train_model(rank_count, directory, *arguments, name="model.npz"):
    run_mpisgd(rank_count, "train", *arguments, "-o", directory / name)
    return directory / name


def evaluate_model(rank_count, *arguments):
    command = ["evaluate", *arguments, "--json"]
    return json.loads(run_mpisgd(rank_count, *command).stdout if rank_count else run_in_process(*command))


def run_failing(rank_count, *arguments):
    result = run_mpisgd(rank_count, *arguments, status=2)
    assert result.stderr.count("error:") == 1
    assert "Traceback" not in result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A directory with shop.csv and a model of it."""
    directory = tmp_path_factory.mktemp("shop")
    write_file(directory / "shop.csv", FRAME.to_csv(index=False))
    train_model(None, directory, directory / "shop.csv", *OPTIONS, *SHORT_RUN)
    return directory


@pytest.mark.slow
def test_model_is_identical_for_any_rank_count_and_format(shop, tmp_path):
    FRAME.to_parquet(tmp_path / "shop.parquet")
    for first in (0, 200, 400):
        FRAME[first : first + 200].to_csv(tmp_path / f"part-{first:03}.tsv.gz", sep="\t", index=False)
    run_in_process("prepare", shop / "shop.csv", *OPTIONS, "-o", tmp_path / "ready")
    for rank_count, *arguments in [
        (2, tmp_path / "ready"),
        (2, tmp_path / "part-*", *OPTIONS),
        (3, tmp_path / "shop.parquet", *OPTIONS),
        (5, shop / "shop.csv", *OPTIONS),
    ]:
        assert (
            train_model(rank_count, tmp_path, *arguments, *SHORT_RUN).read_bytes() == (shop / "model.npz").read_bytes()
        )


@pytest.mark.slow
def test_predictions_and_scores_match_numpy_and_scikit_learn(shop, tmp_path):
    model, data = shop / "model.npz", shop / "shop.csv"
    with np.load(model) as arrays:
        probability = 1 / (
            1 + np.exp(-read_rows(data, like=load_model(model)).X @ arrays["coef"][0] - arrays["intercept"])
        )
    labels = np.where(probability > 0.5, "yes", "no")
    assert run_mpisgd(2, "predict", model, data, "-o", "-").stdout.splitlines() == labels.tolist()

    FRAME.drop(columns="bought").to_parquet(tmp_path / "new.parquet")
    run_in_process("predict", model, data, "--proba", "--keep", "customer", "-o", tmp_path / "1.csv")
    run_mpisgd(3, "predict", model, tmp_path / "new.parquet", "--proba", "--keep", "1", "-o", tmp_path / "3.tsv")
    assert (tmp_path / "1.csv").read_bytes().replace(b",", b"\t") == (tmp_path / "3.tsv").read_bytes()
    written = pd.read_csv(tmp_path / "1.csv", index_col="customer")
    assert written.index.tolist() == FRAME.customer.tolist()
    np.testing.assert_allclose(written[["p(no)", "p(yes)"]], np.c_[1 - probability, probability], rtol=1e-6)

    found, weighted = evaluate_model(None, model, data, "--weight", "weight"), {"sample_weight": FRAME.weight}
    assert found == evaluate_model(3, model, data, "--weight", "weight")
    expected = {
        "rows": 600,
        "loss": metrics.log_loss(FRAME.bought, probability, **weighted),
        "accuracy": metrics.accuracy_score(FRAME.bought, labels, **weighted),
        "auc": metrics.roc_auc_score(FRAME.bought, probability, **weighted),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-9)


@pytest.mark.slow
def test_failed_prediction_preserves_existing_output(shop, tmp_path):
    bad = write_file(tmp_path / "bad.csv", FRAME.to_csv(index=False) + "old,C1,1,no,Oslo,2024-01-01,1\n")
    output = write_file(tmp_path / "out.txt", "earlier")
    assert "bad.csv, line 602: column 'age'" in run_failing(3, "predict", shop / "model.npz", bad, "-o", output)
    assert "already reads or writes" in run_failing(None, "predict", shop / "model.npz", bad, "-o", bad)
    assert sorted(tmp_path.iterdir()) == [bad, output]
    assert output.read_text() == "earlier"


@pytest.mark.slow
def test_formulas_are_escaped_and_unseen_labels_count_as_errors(tmp_path):
    labels, ids = ["=1+1", 'a, "b"', "-1"], ["@SUM(A1)", "+47 555", "-5", "two\nlines", "007", "a;=b"]
    frame = pd.DataFrame({"=id": ids * 5, "x": ["p", "q", "r"] * 10, "y": labels * 10})
    data = write_file(tmp_path / "a.csv", frame.to_csv(index=False))
    model = train_model(None, tmp_path, data, "--target", "y", "--drop", "0")
    assert run_in_process("predict", model, data, "-o", "-").splitlines() == labels * 10
    run_in_process("predict", model, data, "--keep", "=id", "-o", tmp_path / "out.csv")
    with open(tmp_path / "out.csv", newline="") as file:
        kept, predicted = zip(*list(csv.reader(file))[:7], strict=True)
    assert kept == ("'=id", "'@SUM(A1)", "'+47 555", "-5", "two\nlines", "007", "a;=b")
    assert predicted[:4] == ("prediction", "'=1+1", 'a, "b"', "-1")

    write_file(data, frame.to_csv(index=False) + "1,p,new\n")
    result = run_mpisgd(2, "evaluate", model, data, "--json")
    assert "1 of 31 rows have labels that training never saw, such as ['new']" in result.stderr
    assert json.loads(result.stdout)["accuracy"] == 30 / 31


@pytest.mark.slow
def test_numeric_labels_keep_their_original_text(tmp_path):
    data = write_file(tmp_path / "a.svm", "+1 1:1\n-1.0 2:1\n" * 5)
    model = train_model(None, tmp_path, data, "--loss", "hinge")
    assert (
        run_mpisgd(2, "predict", model, write_file(tmp_path / "b.svm", "2:1\n1:1 9:1\n"), "-o", "-").stdout
        == "-1.0\n+1\n"
    )
    assert "--loss logistic" in run_failing(None, "predict", model, data, "--proba", "-o", "-")
    assert evaluate_model(None, model, write_file(data, "1 1:1\n1 2:1\n"))["auc"] is None


@pytest.mark.slow
def test_a_click_log_trains_in_one_command(tmp_path):
    logs = write_click_log(tmp_path / "logs")
    model = train_model(2, tmp_path, logs, "--target", "0", "--log", "1-13", "--categorical", "14-39", "--epochs", "2")
    assert list(get_column_types(load_model(model)).values()) == [
        "target",
        *["number"] * 13,
        *["text"] * 24,
        "hashed",
        "hashed",
    ]
    assert evaluate_model(None, model, logs)["auc"] > 0.8
    inferred = load_shard(logs, target=0)
    assert list(get_column_types(inferred).values()) == ["target", *["number"] * 13, *["text"] * 24, "hashed", "unused"]


@pytest.mark.parametrize(
    ("name", "flags", "rmse"),
    [
        ("housing.csv", ["--target", "median_house_value"], 68_708),
        ("winequality-red.csv", ["--target", "quality", "--loss", "squared"], 0.6456),
    ],
)
@pytest.mark.slow
def test_public_regressions_reach_the_exact_solver(tmp_path, name, flags, rmse):
    model = train_model(None, tmp_path, get_public_data_path(name), *flags)
    found = evaluate_model(None, model, get_public_data_path(name))
    assert found["rmse"] <= 1.01 * rmse
    predicted = np.array(run_in_process("predict", model, get_public_data_path(name), "-o", "-").split(), float)
    targets = pd.read_csv(get_public_data_path(name), sep=None, engine="python")[flags[1]]
    error = metrics.root_mean_squared_error(targets, predicted)
    expected = {
        "rows": len(targets),
        "loss": error**2 / 2,
        "rmse": error,
        "r2": metrics.r2_score(targets, predicted),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-9)


@pytest.mark.slow
def test_higgs_reaches_the_exact_solver(tmp_path):
    model = train_model(2, tmp_path, get_public_data_path("higgs_train_10k.csv"), "--target", "response")
    assert evaluate_model(None, model, get_public_data_path("higgs_test_5k.csv"))["accuracy"] >= 0.6450 - 0.005


@pytest.mark.slow
def test_adult_reaches_the_exact_solver_and_its_test_labels_differ(tmp_path):
    model = train_model(None, tmp_path, get_public_data_path("adult.data"), "--target", "-1")
    assert evaluate_model(None, model, get_public_data_path("adult.data"))["accuracy"] >= 0.8531 - 0.005
    message = run_failing(None, "evaluate", model, get_public_data_path("adult.test"))
    assert "16,281 of 16,281 rows have labels that training never saw, such as ['<=50K.', '>50K.']" in message


@pytest.mark.slow
def test_poisson_on_bike_counts_matches_scikit_learn(tmp_path):
    data = get_public_data_path("bike_hour.csv")
    model = train_model(
        None, tmp_path, data, "--target", "cnt", "--drop", "casual,registered,instant", "--loss", "poisson"
    )
    X, y = read_rows(data, like=load_model(model))
    X = StandardScaler().fit_transform(X.astype(float))
    exact = PoissonRegressor(alpha=1 / len(y), solver="newton-cholesky").fit(X, y)
    assert 2 * evaluate_model(None, model, data)["loss"] <= 1.01 * metrics.mean_poisson_deviance(y, exact.predict(X))
