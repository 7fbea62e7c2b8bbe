"""Feature scaling, applied once, so that all contenders get the same arrays and penalise the same weights."""

import numpy as np
from scipy import sparse

from benchmarks.synthetic import Matrix


def _scale_dense(X: np.ndarray) -> np.ndarray:
    is_dense = np.count_nonzero(X, axis=0) > len(X) / 2
    X -= (X.mean(axis=0, dtype=np.float64) * is_dense).astype(np.float32)
    std = np.sqrt(np.einsum("ij,ij->j", X, X, dtype=np.float64) / len(X))
    divisor = np.where(is_dense, std, np.maximum(X.max(axis=0), -X.min(axis=0)))
    X /= np.where(divisor > 0, divisor, 1).astype(np.float32)
    return X


def scale_columns(X: Matrix) -> Matrix:
    """Standardise the columns of density over 0.5, and divide the others by their maximum magnitude. Overwrites `X`."""
    if not sparse.issparse(X):
        return _scale_dense(X)
    X.eliminate_zeros()
    row_count, feature_count = X.shape
    is_dense = np.bincount(X.indices, minlength=feature_count) > row_count / 2
    max_abs = np.zeros(feature_count, np.float32)
    np.maximum.at(max_abs, X.indices, abs(X.data))
    X.data /= max_abs[X.indices]
    if is_dense.any():
        # Centring makes these columns fully dense, but without it they would slow the peers' convergence.
        block = sparse.csr_matrix(_scale_dense(X[:, is_dense].toarray()))
        X.data[is_dense[X.indices]] = 0
        X = X + sparse.csr_matrix((block.data, np.flatnonzero(is_dense)[block.indices], block.indptr), X.shape)
    X = sparse.csr_matrix((X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)), X.shape)
    X.sort_indices()
    return X
