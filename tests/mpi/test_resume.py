"""A checkpoint resumes on any number of ranks, and diverging replicas end the run."""

import numpy as np
import pytest
from reference import get_local_rows
from resuming import SHORT_RUN, make_small_data, record_checkpoints, summarize_result

from mpisgd import Classifier, InputError, MpisgdError, minimize
from mpisgd.runtime.communicator import Communicator, load_mpi

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.filterwarnings("ignore::mpisgd.ConvergenceWarning")]


def fit_on_first_ranks(rank_count, communicator, data, **settings):
    """Train on the first `rank_count` ranks. Returns the result on them, and None on the others."""
    group, result = communicator.comm.Split(int(communicator.rank < rank_count)), None
    if communicator.rank < rank_count:
        result = summarize_result(Classifier(comm=group, **settings).fit(*get_local_rows(group, *data)))
    group.Free()
    return result


def generate_checkpoints(communicator, checkpoint, data, **settings):
    """Train on all ranks, then restore each step's checkpoint in turn and yield its index."""
    with record_checkpoints(checkpoint) as contents:
        fit_on_first_ranks(communicator.size, communicator, data, **settings, checkpoint=checkpoint, checkpoint_every=0)
        checkpoint_count = communicator.broadcast(len(contents))
        assert checkpoint_count > 3
        for index in range(checkpoint_count):
            if communicator.rank == 0:
                checkpoint.write_bytes(contents[index])
            yield index


@pytest.mark.parametrize(
    ("layout", "class_count", "settings"),
    [
        ("dense", 2, SHORT_RUN),
        ("dense", 3, {}),
        ("wide", 2, {"batch_size": 10}),
        ("wide", 12, {"optimizer": "lbfgs"}),
        ("wide", 2, SHORT_RUN | {"l1": 0.01}),
        ("dense", 3, SHORT_RUN | {"optimizer": "adam", "schedule": "cosine", "patience": 1, "valid_fraction": 0.3}),
    ],
    ids=str,
)
def test_every_step_resumes_on_another_rank_count(layout, class_count, settings, communicator, shared_directory):
    data, checkpoint = make_small_data(layout, class_count=class_count), shared_directory / "job.ckpt"
    expected = summarize_result(Classifier(comm=load_mpi().COMM_SELF, **settings).fit(*data))
    for index in generate_checkpoints(communicator, checkpoint, data, **settings):
        rank_count = 1 + index % communicator.size
        result = fit_on_first_ranks(rank_count, communicator, data, **settings, checkpoint=checkpoint)
        assert result == (expected if communicator.rank < rank_count else None)


def test_network_resumes_exactly_on_same_rank_count(communicator, shared_directory):
    data, checkpoint = make_small_data(class_count=3), shared_directory / "job.ckpt"
    settings = SHORT_RUN | {"hidden": (5,), "epochs": 2}
    expected = fit_on_first_ranks(communicator.size, communicator, data, **settings)
    for _ in generate_checkpoints(communicator, checkpoint, data, **settings):
        assert fit_on_first_ranks(communicator.size, communicator, data, **settings, checkpoint=checkpoint) == expected


def test_corrupt_checkpoint_raises_on_every_rank(communicator, shared_directory):
    if communicator.rank == 0:
        (shared_directory / "job.ckpt").write_text("notes")
    with pytest.raises(InputError, match=r"damaged|corrupt"):
        Classifier(checkpoint=shared_directory / "job.ckpt").fit(*get_local_rows(communicator, *make_small_data()))


def test_diverging_replica_fails_the_run(communicator, monkeypatch):
    def compute_gradient(w, rows):
        return len(rows) * w @ w, len(rows) * 2 * w

    def bind_faulty_allreduce(self, values):
        """The last rank receives a slightly wrong sum."""
        error = 0.1 * (self.rank == self.size - 1)
        return lambda: np.add(self.allreduce_sum(values), error * np.sign(values), out=values)

    monkeypatch.setattr(Communicator, "bind_allreduce_sum", bind_faulty_allreduce)
    with pytest.raises(MpisgdError, match=rf"weights on ranks \[{communicator.size - 1}\] differ"):
        minimize(compute_gradient, np.ones(3), 30, optimizer="sgd", **SHORT_RUN)
