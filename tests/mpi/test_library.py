"""As a library, mpisgd works on any communicator, and raises errors on every rank."""

import numpy as np
import pytest
import reference

import mpisgd
from mpisgd.runtime.communicator import load_mpi

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")]

X, Y = reference.make_data("dense")


def test_split_communicators_train_independently(communicator):
    group = communicator.comm.Split(communicator.rank % 2)
    options = {"l2": [1e-3, 1.0][communicator.rank % 2], "epochs": 3}
    fitted = mpisgd.Classifier(**options, comm=group).fit(*reference.get_local_rows(group, X, Y))
    single_process = mpisgd.Classifier(**options, comm=load_mpi().COMM_SELF).fit(X, Y)
    assert (fitted.coef_ == single_process.coef_).all()
    assert fitted.score(*reference.get_local_rows(group, X, Y)) == (single_process.predict(X) == Y).mean()
    group.Free()


def test_callers_messages_are_not_intercepted(communicator):
    request = communicator.comm.irecv()
    mpisgd.Classifier(epochs=1, comm=communicator.comm).fit(*reference.get_local_rows(communicator, X, Y))
    communicator.comm.send("mine", (communicator.rank + 1) % communicator.size)
    assert request.wait() == "mine"


def test_inconsistent_arguments_raise_on_every_rank(communicator):
    rows, labels = reference.get_local_rows(communicator, X, Y)
    is_last_rank = communicator.rank == communicator.size - 1
    with pytest.raises(mpisgd.InputError, match=r"l2 is 0\.1 on rank 0 and 1\.1 on rank"):
        mpisgd.Classifier(l2=0.1 + is_last_rank).fit(rows, labels)
    with pytest.raises(mpisgd.InputError, match="l2 must be"):
        mpisgd.Classifier(l2=0.1 - is_last_rank).fit(rows, labels)
    with pytest.raises(mpisgd.InputError, match="same number of features"):
        mpisgd.Classifier().fit(rows[:, int(is_last_rank) :], labels)
    with pytest.raises(mpisgd.InputError, match="NaN"):
        mpisgd.Classifier().fit(rows * (np.nan if is_last_rank else 1), labels)


def test_duplicate_shards_are_rejected():
    with pytest.raises(mpisgd.InputError, match="given the same rows"):
        mpisgd.Classifier().fit(X, Y)
    assert mpisgd.Classifier(allow_copies=True, epochs=5).fit(X, Y).score(X, Y) > 0.8


def test_user_exception_propagates_to_every_rank(communicator):
    def fail_on_rank_one(*_):
        return 1 / (communicator.rank - 1) and None

    def gradient(w, rows):
        calls.append(len(calls) > 20 and fail_on_rank_one())
        return len(rows) * w @ w, len(rows) * 2 * w

    calls, expected = [], ZeroDivisionError if communicator.rank == 1 else mpisgd.MpisgdError
    with pytest.raises(expected, match="division by zero"):
        mpisgd.minimize(gradient, np.ones(2), 100)
    with pytest.raises(expected, match="division by zero"):
        mpisgd.Classifier(callback=fail_on_rank_one).fit(*reference.get_local_rows(communicator, X, Y))


def test_callback_on_one_rank_stops_every_rank(communicator):
    fitted = mpisgd.Classifier(callback=lambda _, record: communicator.rank == 1 and record["epoch"] == 2)
    assert fitted.fit(*reference.get_local_rows(communicator, X, Y)).n_iter_ == 2
