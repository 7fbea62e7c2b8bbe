"""The result does not depend on the number of ranks."""

import numpy as np
import pytest
import reference
from hard_problems import IDENTITY_PROBLEMS

import mpisgd
from mpisgd.losses import LOSSES
from mpisgd.optimizers import OPTIMIZERS
from mpisgd.runtime.communicator import load_mpi

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")]


def assert_same_file(communicator, shared_directory, loss, *arrays, **options):
    """Train on uneven shards of `arrays`, and on one rank with all rows."""
    distributed = reference.make_estimator(loss, **options).fit(*reference.get_local_rows(communicator, *arrays))
    distributed.save(shared_directory / "distributed.npz")
    if communicator.rank == communicator.size - 1:
        serial = reference.make_estimator(loss, **options, comm=load_mpi().COMM_SELF).fit(*arrays)
        serial.save(shared_directory / "serial.npz")
        assert (shared_directory / "distributed.npz").read_bytes() == (shared_directory / "serial.npz").read_bytes()
        assert (distributed.objective_, distributed.n_iter_) == (serial.objective_, serial.n_iter_)
        assert distributed.coef_.any()


@pytest.mark.parametrize("layout", ["dense", "narrow", "filled", "wide"])
@pytest.mark.parametrize("loss", LOSSES)
def test_model_is_identical_for_every_loss_on_rows_sorted_by_label(loss, layout, communicator, shared_directory):
    X, y = reference.make_data(layout, loss)
    order = np.argsort(y)
    assert_same_file(communicator, shared_directory, loss, X[order], y[order], epochs=4)


@pytest.mark.parametrize("layout", ["dense", "wide"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_model_is_identical_for_every_optimizer(optimizer, layout, communicator, shared_directory):
    assert_same_file(
        communicator, shared_directory, "logistic", *reference.make_data(layout), optimizer=optimizer, epochs=3
    )


@pytest.mark.parametrize("layout", ["dense", "wide"])
@pytest.mark.parametrize(
    "options",
    [
        {"l1": 0.002, "l2": 0.001},
        {"batch_size": 2},
        {"shuffle": "uniform", "init": "random"},
        {"clip": 0.1, "average": 2, "class_weight": "balanced"},
        {"patience": 2, "check_every": 3, "precision": "float64"},
    ],
    ids="-".join,
)
def test_model_is_identical_for_options_with_weighted_classes(options, layout, communicator, shared_directory):
    X, y = reference.make_data(layout, class_count=3)
    weights = np.random.default_rng(0).exponential(size=len(y))
    assert_same_file(communicator, shared_directory, "logistic", X, y, weights, epochs=3, **options)


@pytest.mark.parametrize("layout", ["dense", "narrow", "wide"])
@pytest.mark.parametrize("loss", LOSSES)
def test_model_is_identical_after_both_stages(loss, layout, communicator, shared_directory):
    assert_same_file(communicator, shared_directory, loss, *reference.make_data(layout, loss, row_count=600))


@pytest.mark.slow
@pytest.mark.parametrize("problem", IDENTITY_PROBLEMS, ids=lambda problem: problem.name)
def test_model_is_identical_for_sampled_and_partitioned_work(problem, communicator, shared_directory):
    arrays = [array for array in problem.make_data() if array is not None]
    assert_same_file(communicator, shared_directory, problem.loss, *arrays, **problem.settings)


@pytest.mark.parametrize("common_factor", [0, 1])
def test_model_is_identical_for_many_dense_columns(common_factor, communicator, shared_directory):
    """The preconditioner uses BLAS, on a sample of rows from all ranks."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2500, 300)) + common_factor * rng.standard_normal((2500, 1))
    assert_same_file(communicator, shared_directory, "squared", X, X[:, :9].sum(1))


@pytest.mark.parametrize("layout", ["dense", "wide"])
def test_model_is_identical_with_more_ranks_than_rows(layout, communicator, shared_directory):
    X, _ = reference.make_data(layout, row_count=3)
    assert_same_file(communicator, shared_directory, "logistic", X, np.array([0, 1, 0]), epochs=5)


@pytest.mark.parametrize("layout", ["dense", "wide"])
def test_float64_network_differs_only_by_rounding(layout, communicator):
    X, y = reference.make_data(layout, class_count=3)
    options = {"hidden": (8, 5), "precision": "float64", "steps": 100}
    distributed = mpisgd.Classifier(**options).fit(*reference.get_local_rows(communicator, X, y))
    serial = mpisgd.Classifier(**options, comm=load_mpi().COMM_SELF).fit(X, y)
    for one, other in zip(sum(distributed.model_.layers, ()), sum(serial.model_.layers, ()), strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=1e-9)


def test_user_gradient_differs_only_by_rounding(communicator):
    X, y = reference.make_data("dense", "squared")

    def solve(X, y, comm):
        def compute_gradient(w, rows):
            residual = X[rows] @ w - y[rows]
            return residual @ residual / 2, residual @ X[rows]

        return mpisgd.minimize(compute_gradient, np.zeros(X.shape[1]), len(y), comm=comm, batch_size=3, steps=100)

    X = reference.standardize_features(X)
    distributed, serial = (
        solve(*reference.get_local_rows(communicator, X, y), communicator.comm),
        solve(X, y, load_mpi().COMM_SELF),
    )
    np.testing.assert_allclose(distributed.weights, serial.weights, rtol=0, atol=1e-9)
