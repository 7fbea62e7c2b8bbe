"""Matrix columns that float32 cannot hold keep their information, and the model stays in the input's units."""

import numpy as np
import pandas as pd
import pytest
from data.reading import get_error_message, run_in_process, write_file
from scipy import sparse

from mpisgd import Regressor, load_model, load_shard
from mpisgd.data.arrays import build_shard_from_arrays
from mpisgd.runtime.communicator import Communicator

RANDOM = np.random.default_rng(0)
SIGNAL = RANDOM.normal(size=(600, 5))
X = SIGNAL * [5000, 1e-31, 1e40, 1e-9, 1] + [1.79e12, 0, 0, 1, 0]
Y = SIGNAL.sum(axis=1) + 0.1 * RANDOM.normal(size=600)


def write_matrix(directory, form, rows):
    """Return the arguments that name `rows` of X and Y in a file of the given form."""
    path = directory / f"{rows.start}.{form}"
    if form == "svm":
        entries = (" ".join(f"{k}:{v}" for k, v in enumerate(row, 1)) for row in X[rows].tolist())
        return [write_file(path, "".join(f"{y} {line}\n" for y, line in zip(Y[rows], entries, strict=True)))]
    np.save(path, X[rows]) if form == "npy" else sparse.save_npz(path, sparse.csc_array(X[rows]))
    np.save(labels := directory / f"{rows.start}-y.npy", Y[rows])
    return [path, "--labels", labels]


def assert_fits(predictions, expected):
    assert np.std(predictions - expected) < 0.15  # the noise is 0.1, and a lost column would add 1


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("zero_column_count", [0, 30], ids=["dense", "sparse"])
def test_coefficients_are_in_the_inputs_units(tmp_path, convert, zero_column_count):
    features = np.pad(X, [(0, 0), (0, zero_column_count)])
    estimator = Regressor().fit(convert(features[:500]), Y[:500])
    predictions = estimator.predict(convert(features[500:]))
    assert_fits(predictions, Y[500:])
    estimator.save(tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as arrays:
        np.testing.assert_allclose(features[500:] @ arrays["coef"][0] + arrays["intercept"], predictions, atol=1e-5)
        np.testing.assert_allclose(arrays["feature_centre"][0], 1.79e12, rtol=1e-8)
    model = load_model(tmp_path / "model.npz")
    np.testing.assert_array_equal(model.predict(convert(features[500:])), predictions)
    model.save(tmp_path / "again.npz")
    np.testing.assert_array_equal(load_model(tmp_path / "again.npz").intercept, model.intercept)
    warm = Regressor(init=str(tmp_path / "model.npz"), steps=1, lr=1e-6).fit(convert(features[:500]), Y[:500])
    np.testing.assert_allclose(warm.predict(convert(features[500:])), predictions, atol=1e-3)


@pytest.mark.parametrize("form", ["npy", "npz", "svm"])
def test_files_keep_their_precision(tmp_path, form):
    train, test = write_matrix(tmp_path, form, slice(0, 500)), write_matrix(tmp_path, form, slice(500, 600))
    run_in_process("prepare", *train, "-o", tmp_path / "train")
    run_in_process("prepare", *test, "-o", tmp_path / "test")  # with a rescaling of its own
    rows = load_shard(tmp_path / "train")
    np.testing.assert_allclose((rows.X - X[:500]) / X.std(axis=0), 0, atol=1e-5)
    Regressor().fit(*rows).save(model := tmp_path / "model.npz")
    table = write_file(tmp_path / "test.csv", pd.DataFrame(X[500:]).to_csv(index=False, header=False))
    for path in (test[0], tmp_path / "test", table):
        assert_fits(np.array(run_in_process("predict", model, path, "-o", "-").split(), float), Y[500:])


def test_model_without_an_intercept_has_no_shift():
    estimator = Regressor(intercept=False).fit(X, Y)
    assert estimator.intercept_ == 0
    assert np.corrcoef(estimator.predict(X), SIGNAL[:, [1, 2, 4]].sum(axis=1))[0, 1] > 0.98


def test_ordinary_columns_are_not_rescaled():
    indicator, tail = (SIGNAL[:, 0] > 1.5) * 3.3 - 0.3, np.exp(-100 * SIGNAL[:, 1] ** 2)
    late = np.where(np.arange(600) < 300, 1e-30, SIGNAL[:, 2])  # tiny only in the first rows
    features = np.column_stack(
        [indicator, tail, late, np.full(600, 0.1), 2020 + (SIGNAL[:, 3] > 0), 1e9 * SIGNAL[:, 4]]
    )
    assert build_shard_from_arrays(features, None, None, Communicator()).encoding == {"width": 6, "sparse": False}


def test_overflow_among_ordinary_values_names_its_line(tmp_path):
    path = write_file(tmp_path / "a.svm", "1 1:1790000000000 2:1\n0 1:1790000000001 2:1e300\n")
    assert "line 2: the value of feature 2 is too large for float32" in get_error_message(path)


def make_sorted_rows():
    """The first 150 rows hide what float32 loses: column 0 is constant there, and columns 1 and 2 are zero."""
    is_late = np.arange(600)[:, None] >= 150
    signal = SIGNAL[:, :3] * is_late
    return signal * [1e-7, 5000, 1e-31] + [45.1, 0, 0] + is_late * [0, 1.79e12, 0], signal


@pytest.mark.parametrize("form", ["array", "csr", "npy", "npz", "svm"])
def test_rescaling_sees_rows_after_the_first_hundred(tmp_path, monkeypatch, form):
    features, signal = make_sorted_rows()
    if form in ("array", "csr"):
        rows = features if form == "array" else sparse.csr_array(features)
    else:
        monkeypatch.setitem(globals(), "X", features)
        path, *flags = write_matrix(tmp_path, form, slice(0, 600))
        rows = load_shard(path, labels=flags[1] if flags else None).X
        np.testing.assert_allclose((rows - features)[150:] / features[150:].std(axis=0), 0, atol=1e-5)
    targets = signal[:, 0] + signal[:, 2]
    assert_fits(Regressor().fit(rows, targets).predict(rows), targets)
