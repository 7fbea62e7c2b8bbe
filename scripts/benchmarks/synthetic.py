"""Seeded synthetic classification data, in float32."""

import numpy as np
from scipy import sparse
from scipy.special import expit

Matrix = np.ndarray | sparse.csr_matrix
Data = tuple[Matrix, np.ndarray]

_CONDITION_NUMBER = 1e4


def convert_to_csr(X: Matrix) -> sparse.csr_matrix:
    """Store every entry of a dense `X`, which is much faster than SciPy's search for zeros."""
    if sparse.issparse(X):
        return X
    row_count, feature_count = X.shape
    indices = np.tile(np.arange(feature_count, dtype=np.int32), row_count)
    indptr = np.arange(row_count + 1, dtype=np.int32) * feature_count
    return sparse.csr_matrix((X.ravel(), indices, indptr), X.shape)


def _sample_labels(scores: np.ndarray, rng: np.random.Generator, std: float, mean: float = 0) -> np.ndarray:
    """Sample 0 or 1 from a logistic model whose log-odds are `scores`, rescaled to `mean` and `std`."""
    log_odds = (scores - scores.mean()) / scores.std() * std + mean
    return (rng.random(len(scores)) < expit(log_odds)).astype(np.int32)


def generate_dense(row_count: int, feature_count: int, seed: int, correlated: bool = False) -> Data:
    """Gaussian columns. With `correlated`, they mix factors whose variances follow a power law."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, feature_count), np.float32)
    coefficients = rng.standard_normal(feature_count, np.float32)
    if not correlated:
        return X, _sample_labels(X @ coefficients, rng, std=2)
    exponent = np.log(_CONDITION_NUMBER) / np.log(feature_count)
    factor_stds = (np.arange(1, feature_count + 1) ** (-exponent / 2)).astype(np.float32)
    rotation = np.linalg.qr(rng.standard_normal((feature_count, feature_count)))[0].astype(np.float32)
    # Low-variance factors carry signal too, so a solver cannot converge by fitting only the leading ones.
    labels = _sample_labels(X @ (coefficients * np.sqrt(factor_stds)), rng, std=2)
    return X @ (factor_stds[:, None] * rotation), labels


def _sample_power_law(
    sample_count: int, value_count: int, exponent: float, offset: float, rng: np.random.Generator
) -> np.ndarray:
    """Sample integers k in [0, value_count), with probability roughly proportional to (k + offset) ** -exponent."""
    high, low = offset ** (1 - exponent), (value_count + offset) ** (1 - exponent)
    samples = rng.uniform(low, high, sample_count) ** (1 / (1 - exponent)) - offset
    return samples.astype(np.int32).clip(0, value_count - 1)


def _build_count_matrix(indices: np.ndarray, row_lengths: np.ndarray, feature_count: int) -> sparse.csr_matrix:
    indptr = np.concatenate([[0], np.cumsum(row_lengths)])
    X = sparse.csr_matrix((np.ones(len(indices), np.float32), indices, indptr), (len(row_lengths), feature_count))
    X.sum_duplicates()
    return X


def generate_text(row_count: int, feature_count: int, seed: int) -> Data:
    """Unit-norm tf-idf rows of varying length, whose terms follow a power law."""
    rng = np.random.default_rng(seed)
    row_lengths = np.ceil(rng.lognormal(np.log(56), 0.6, row_count)).astype(np.int64)
    term_indices = rng.permutation(feature_count).astype(np.int32)
    terms = term_indices[_sample_power_law(row_lengths.sum(), feature_count, 1.05, 8, rng)]
    X = _build_count_matrix(terms, row_lengths, feature_count)
    idf = 1 + np.log(row_count / np.maximum(np.bincount(X.indices, minlength=feature_count), 1))
    X.data = (1 + np.log(X.data)) * idf.astype(np.float32)[X.indices]
    X.data /= np.repeat(np.sqrt(np.add.reduceat(X.data**2, X.indptr[:-1])), np.diff(X.indptr))
    return X, _sample_labels(X @ rng.standard_normal(feature_count, np.float32), rng, std=3)


def generate_click(row_count: int, feature_count: int, seed: int) -> Data:
    """35 categorical fields, of 8 to 4 million power-law levels each, hashed to `feature_count` binary columns."""
    rng = np.random.default_rng(seed)
    fields = []
    for level_count in np.geomspace(8, 4e6, 35).astype(int):
        hashes = rng.integers(feature_count, size=level_count, dtype=np.int32)
        fields.append(hashes[_sample_power_law(row_count, level_count, 1.1, 1, rng)])
    X = _build_count_matrix(np.stack(fields, axis=1).ravel(), np.full(row_count, len(fields)), feature_count)
    X.data[:] = 1
    return X, _sample_labels(X @ rng.standard_normal(feature_count, np.float32), rng, std=1.5, mean=-1.5)
