"""Fit a small JAX network to synthetic points: mpiexec -n 2 python jax_gradient.py"""

import jax
import numpy as np
from mpi4py import MPI

import mpisgd

rank = MPI.COMM_WORLD.rank
x = np.random.default_rng(rank).uniform(-3, 3, (4000, 1)).astype(np.float32)  # each rank has points of its own
y = np.sin(x[:, 0])

first_key, second_key = jax.random.split(jax.random.key(0))  # but the same initial weights
w0 = {
    "hidden": {"kernel": jax.random.normal(first_key, (1, 16)), "bias": np.zeros(16, np.float32)},
    "output": 0.1 * jax.random.normal(second_key, (16,)),
}


@jax.jit
@jax.value_and_grad
def sum_losses(w, x, y):
    prediction = jax.nn.tanh(x @ w["hidden"]["kernel"] + w["hidden"]["bias"]) @ w["output"]
    return ((prediction - y) ** 2).sum()


result = mpisgd.minimize(lambda w, rows: sum_losses(w, x[rows], y[rows]), w0, len(x), valid_rows=range(400))
assert result.history[-1]["valid_loss"] < 1e-3
if rank == 0:
    print(f"validation loss {result.history[-1]['valid_loss']:.2g}")
