"""Matrices, in files and in memory."""

import numpy as np
import pytest
from data.reading import get_error_message, read_rows, write_file
from scipy import sparse

from mpisgd.data import matrices
from mpisgd.data.arrays import build_shard_from_arrays
from mpisgd.data.loading import load_shard
from mpisgd.data.shard import Csr
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator


def make_matrix(density):
    return sparse.random_array((40, 30), density=density, rng=0, dtype=np.float32).toarray()


def save_array(path, array):
    (sparse.save_npz if sparse.issparse(array) else np.save)(path, array)
    return path


CONVERTERS = [np.asarray, np.asfortranarray, np.float64, sparse.csr_array, sparse.csc_matrix, sparse.coo_array]


@pytest.mark.parametrize("convert", CONVERTERS)
@pytest.mark.parametrize("density", [0.05, 0.9])
def test_storage_format_depends_only_on_density(tmp_path, monkeypatch, convert, density):
    monkeypatch.setattr(matrices, "CHUNK_ENTRIES", 200)
    X, y = make_matrix(density), np.array(["a", "b"] * 20)
    features = build_shard_from_arrays(convert(X), y, None, Communicator()).features
    assert isinstance(features, Csr) == (density < 0.25)
    np.testing.assert_array_equal(matrices.to_dense(features, 30), X)
    suffix = "npz" if sparse.issparse(convert(X)) else "npy"
    files = [save_array(tmp_path / f"{n}.{suffix}", convert(part)) for n, part in enumerate((X[:25], X[25:]))]
    rows = read_rows(
        *files, labels=save_array(tmp_path / "y.npy", y), weight=save_array(tmp_path / "w.npy", np.arange(40))
    )
    np.testing.assert_array_equal(rows.X, X)
    assert rows.encoding == {"width": 30, "sparse": density < 0.25}
    assert (rows.y.tolist(), rows.weights.tolist()) == (y.tolist(), list(range(40)))


def test_non_canonical_sparse_matrix_is_read_and_not_modified():
    X = sparse.csr_array(([1.0, 0.0, 2.0, 3.0], [9, 1, 0, 9], [0, 4]), shape=(1, 20))
    features = build_shard_from_arrays(X, None, None, Communicator()).features
    assert (features.indices.tolist(), features.values.tolist()) == ([0, 9], [2, 4])
    assert X.indices.tolist() == [9, 1, 0, 9]
    X.indices[0] = 20
    with pytest.raises(InputError, match="damaged"):
        build_shard_from_arrays(X, None, None, Communicator())


def test_invalid_arrays_are_rejected(tmp_path):
    X, y = save_array(tmp_path / "X.npy", np.ones((3, 2))), save_array(tmp_path / "y.npy", np.arange(3))
    bad = tmp_path / "bad.npy"
    assert "--labels" in get_error_message(X)
    assert "has shape (4,), but" in get_error_message(X, labels=save_array(bad, np.arange(4)))
    assert "row 1 (from 0): the target is NaN" in get_error_message(X, labels=save_array(bad, np.array([0, np.nan, 1])))
    assert "numbers or strings" in get_error_message(X, labels=save_array(bad, np.array([1, "a", None], object)))
    assert "row 2 (from 0): feature 1 is NaN" in get_error_message(
        save_array(bad, np.array([[1, 1], [1, 1], [1, 1e39]])), labels=y
    )
    assert "(rows, features)" in get_error_message(y, labels=y)
    assert "damaged" in get_error_message(write_file(bad, X.read_bytes()[:-8]), labels=y)
    assert "but the model has 5" in get_error_message(X, labels=y, like={"width": 5, "sparse": False})
    np.savez(tmp_path / "both.npz", X=np.ones((3, 2)))
    assert "not a sparse matrix" in get_error_message(tmp_path / "both.npz", labels=y)


def test_scalar_sample_weight_applies_to_every_row():
    assert build_shard_from_arrays(np.ones((3, 2)), None, 2.5, Communicator()).sample_weights.tolist() == [2.5] * 3


def test_unknown_option_of_load_shard_is_an_input_error():
    with pytest.raises(InputError, match="unknown input option 'traget'"):
        load_shard("a.csv", traget="y")
