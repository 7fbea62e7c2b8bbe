"""Fit y = a exp(-b t) to synthetic points: mpiexec -n 2 python custom_gradient.py"""

import numpy as np
from mpi4py import MPI

import mpisgd

rank = MPI.COMM_WORLD.rank
rng = np.random.default_rng(rank)  # each rank has points of its own
t = rng.uniform(0, 4, 5000)
y = 2.5 * np.exp(-1.3 * t) + 0.05 * rng.standard_normal(len(t))


def compute_gradient(w, rows):
    """Return the loss and its gradient, both summed over `rows`."""
    a, b = w
    decay = np.exp(-b * t[rows])
    residual = a * decay - y[rows]
    return residual @ residual / 2, np.array([residual @ decay, -a * (residual * decay) @ t[rows]])


result = mpisgd.minimize(compute_gradient, w0=[1.0, 1.0], n_local=len(t))
assert np.allclose(result.weights, [2.5, 1.3], atol=0.02)
if rank == 0:
    print(f"a, b = {result.weights.round(3)}")
