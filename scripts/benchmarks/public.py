"""Readers of the public data sets. Only tables go through mpisgd, whose encoding all contenders then share."""

import gzip
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.cache import DATA_DIRECTORY, FASHION_MNIST_DIRECTORY, scale_row_count
from benchmarks.downloads import SOURCES, fetch_table
from benchmarks.launching import get_python_command, run_task
from benchmarks.synthetic import Data, Matrix

_MIN_DENSITY = 0.25  # for dense storage


def _select_storage(X: Matrix) -> Matrix:
    if not sparse.issparse(X):
        return X
    return X.toarray() if X.nnz >= _MIN_DENSITY * np.prod(X.shape) else sparse.csr_matrix(X)


def read_libsvm(file_name: str) -> Data:
    from sklearn.datasets import load_svmlight_file

    X, y = load_svmlight_file(str(DATA_DIRECTORY / file_name), dtype=np.float32)
    return _select_storage(X), y


def read_table(name: str, **read_options: Any) -> Data:
    """Encode a packaged table, or a file of the data directory, with `mpisgd.load_shard(**read_options)`."""
    path = fetch_table(name) if name in SOURCES else DATA_DIRECTORY / name
    with TemporaryDirectory() as directory:
        arguments = {"path": str(path), "read_options": read_options, "output_directory": directory}
        run_task(get_python_command("mpisgd"), "mpisgd_tasks.encode_table", **arguments)
        X, y = load_arrays(Path(directory))
    row_count = scale_row_count(len(y))
    return _select_storage(X[:row_count]), y[:row_count]


def read_clothing_reviews() -> Data:
    """Tf-idf of the words and word pairs in each title and review."""
    import pandas as pd
    from sklearn.feature_extraction.text import TfidfVectorizer

    frame = pd.read_parquet(fetch_table("clothing_reviews"))
    documents = frame["Title"].fillna("") + " " + frame["Review Text"].fillna("")
    X = TfidfVectorizer(ngram_range=(1, 2), min_df=2, dtype=np.float32).fit_transform(documents)
    return sparse.csr_matrix(X), frame["Recommended IND"].to_numpy()


def read_fashion_mnist() -> Data:
    """The training set, with pixels in [0, 1]."""

    def read_idx(content_name: str, header_bytes: int) -> np.ndarray:
        with gzip.open(FASHION_MNIST_DIRECTORY / f"train-{content_name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header_bytes)

    images, labels = read_idx("images-idx3", 16).reshape(-1, 784), read_idx("labels-idx1", 8)
    row_count = scale_row_count(len(labels))
    return images[:row_count] / np.float32(255), labels[:row_count].astype(np.int32)


def save_arrays(directory: Path, X: Matrix, y: np.ndarray) -> None:
    """Write y.npy, and X.npy or an uncompressed X.npz."""
    directory.mkdir(exist_ok=True)
    np.save(directory / "y.npy", y)
    if sparse.issparse(X):
        sparse.save_npz(directory / "X.npz", X, compressed=False)
    else:
        np.save(directory / "X.npy", X)


def load_arrays(directory: Path, rank: int = 0, rank_count: int = 1) -> Data:
    """Read the shard of `rank` from the files of `save_arrays` into memory."""
    y = np.load(directory / "y.npy")
    rows = slice(len(y) * rank // rank_count, len(y) * (rank + 1) // rank_count)
    if (directory / "X.npy").exists():
        return np.array(np.load(directory / "X.npy", mmap_mode="r")[rows]), y[rows]
    X = sparse.load_npz(directory / "X.npz")
    return (X[rows] if rank_count > 1 else X), y[rows]
