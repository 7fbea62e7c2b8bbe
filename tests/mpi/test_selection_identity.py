"""A penalty path, the selected model and its standard errors do not depend on the number of ranks."""

import numpy as np
import pytest
import reference

from mpisgd.runtime.communicator import load_mpi

pytestmark = pytest.mark.mpi(min_size=2)


@pytest.mark.parametrize(
    ("layout", "loss", "options"),
    [
        ("dense", "squared", {"l1": "auto", "standard_errors": True}),
        ("narrow", "poisson", {"l2": [0.1, 0.01], "standard_errors": True}),
        ("wide", "logistic", {"l2": [0.1, 0.01, 0.001], "class_weight": "balanced"}),
    ],
)
def test_path_is_identical_on_rows_sorted_by_label(layout, loss, options, communicator):
    X, y = reference.make_data(layout, loss)
    arrays = X[np.argsort(y)], np.sort(y), np.sin(np.arange(len(y)))
    *local_arrays, local_offsets = reference.get_local_rows(communicator, *arrays)
    distributed = reference.make_estimator(loss, **options, cv=3).fit(*local_arrays, offset=local_offsets)
    serial = reference.make_estimator(loss, **options, cv=3, comm=load_mpi().COMM_SELF).fit(
        *arrays[:2], offset=arrays[2]
    )
    assert distributed.path_ == serial.path_
    assert distributed.coef_.tobytes() == serial.coef_.tobytes()
    for name in ("standard_errors", "intercept_standard_errors"):
        np.testing.assert_array_equal(getattr(distributed.model_, name), getattr(serial.model_, name))


def test_statistics_of_held_out_and_wild_rows_are_identical(communicator):
    X, y = reference.make_data("wide", "squared")
    X.data[X.indptr[-3] :] *= 1e6  # in rows of the last rank
    distributed, serial = (
        reference.make_estimator("squared", valid_fraction=0.2, epochs=1, comm=comm).fit(*rows).model_
        for comm, rows in [(None, reference.get_local_rows(communicator, X, y)), (load_mpi().COMM_SELF, (X, y))]
    )
    assert distributed.coef.tobytes() == serial.coef.tobytes()
    assert (serial.feature_scale < 1e-4 * abs(X).max(axis=0).toarray()).any()
