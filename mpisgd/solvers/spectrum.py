"""The leading eigenpairs of H = Z'Z / m + diag(d), for a sample Z whose m rows are distributed over the ranks.

They determine SGD's steps, so their bits may not depend on the ranks. Factors are therefore rounded to small
integers, which BLAS multiplies and adds exactly. Every rank repeats the rest on the same operands.
"""

import numpy as np

from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.randomness import RandomStream, derive_key, generate_uniform
from mpisgd.runtime.reproducible_sum import sum_columns

MAX_FULL_SPECTRUM_SIZE = 256


class SubsampledHessian:
    """Every method is collective."""

    def __init__(self, z: np.ndarray, sample_size: int, communicator: Communicator) -> None:
        """`z` is this rank's float64 rows, out of `sample_size`. It is overwritten."""
        self._sample_size, self._size, self._communicator = sample_size, z.shape[1], communicator
        self._bit_count = (52 - max(sample_size, self._size).bit_length()) // 2
        self._z, self._unit = self._round_to_integers(z)
        self.squared_norms = np.einsum("ij,ij->i", self._z, self._z) * self._unit**2  # of each local row

    def _round_to_integers(self, values: np.ndarray) -> tuple[np.ndarray, float]:
        """Return `values` as integers, in place, and the unit that they count."""
        max_abs = self._communicator.allreduce_max(np.array([max(values.max(initial=0), -values.min(initial=0))]))[0]
        unit = 2.0 ** (int(np.frexp(max_abs)[1]) - self._bit_count)
        values *= 1 / unit
        return np.rint(values, out=values), unit

    def compute_mean(self, values: np.ndarray) -> float:
        """Return the mean of one value per row."""
        return sum_columns(values, self._sample_size, self._communicator)[0] / self._sample_size

    def project_rows(self, vectors: np.ndarray) -> np.ndarray:
        """Return Z @ vectors for this rank's rows."""
        integers, unit = self._round_to_integers(vectors.copy())
        return self._z @ integers * (unit * self._unit)

    def _multiply(self, vectors: np.ndarray) -> np.ndarray:
        """Return Z'Z @ vectors / m."""
        integers, unit = self._round_to_integers(self.project_rows(vectors))
        product = self._communicator.allreduce_sum(np.ascontiguousarray(integers.T @ self._z))
        return product.T * (unit * self._unit / self._sample_size)

    def _generate_signs(self, column_count: int) -> np.ndarray:
        uniform = generate_uniform(derive_key(0, RandomStream.CURVATURE), 0, self._size * column_count)
        return np.where(uniform < 0.5, -1.0, 1.0).reshape(self._size, column_count)

    def estimate_squared_norm(self) -> float:
        """Return an estimate of the squared Frobenius norm of E[z z'], without the bias from sampling."""
        products = self._multiply(self._generate_signs(16))
        return float((products**2).sum()) / 16 - self.compute_mean(self.squared_norms**2) / self._sample_size

    def compute_eigenpairs(self, diagonal: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """Return descending eigenvalues (k,) and eigenvectors (size, k): all if there are few, else about `rank`."""
        if self._size <= MAX_FULL_SPECTRUM_SIZE:
            gram = self._communicator.allreduce_sum(self._z.T @ self._z) * (self._unit**2 / self._sample_size)
            values, vectors = np.linalg.eigh(gram + np.diag(diagonal))
            return values[::-1], vectors[:, ::-1]
        signs = self._generate_signs(rank)
        basis = np.linalg.qr(self._multiply(signs) + diagonal[:, None] * signs)[0]  # one subspace iteration
        return _compute_nystrom_eigenpairs(basis, self._multiply(basis) + diagonal[:, None] * basis)


def _compute_nystrom_eigenpairs(basis: np.ndarray, products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenpairs of Y (Q'Y)^-1 Y' for Y = HQ, which is closer to H than its projection on Q."""
    values, vectors = np.linalg.eigh(basis.T @ products)
    is_significant = values > 1e-5 * values[-1]  # the rest is rounding
    root = products @ (vectors[:, is_significant] / np.sqrt(values[is_significant]))
    values, vectors = np.linalg.eigh(root.T @ root)
    return values[::-1], (root @ (vectors / np.sqrt(values)))[:, ::-1]
