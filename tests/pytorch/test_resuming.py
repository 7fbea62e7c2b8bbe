"""Checkpoints of modules."""

import collections
import multiprocessing
import os
import random
import shutil
import signal

import numpy as np
import pytest
import torch_reference as reference
from launching import ROOT
from torch_reference import DATASET, TOKENS, X, Y, nn, torch

import mpisgd
from mpisgd.runtime.communicator import load_mpi
from mpisgd.torch.serialization import pack_state, unpack_state

schedulers, TensorDataset = torch.optim.lr_scheduler, torch.utils.data.TensorDataset


class Noise(nn.Module):
    def forward(self, x):
        return x + 0.1 * (np.random.normal() + random.random()) * self.training


class Augmented(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + 0.1 * torch.randn(6), self.tensors[1][index]


def create_run(name, seed):
    """Return the module, the optimizer and the options of a run."""
    module, options = reference.create_mlp(nn.BatchNorm1d(8), nn.Dropout(0.3), Noise(), seed=seed), {}
    optimizer = reference.create_adam(module)
    match name:
        case "warm-up":
            parts = [schedulers.LambdaLR(optimizer, lambda step: step / 5), schedulers.MultiStepLR(optimizer, [9])]
            options = {"scheduler": schedulers.SequentialLR(optimizer, parts, [5]), "scheduler_interval": "step"}
        case "plateau":
            scheduler = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            options = {"scheduler": scheduler, "patience": 9, "dataset": Augmented(X, Y), "num_workers": 1}
        case "float16":
            dataset = TensorDataset(X.float(), 30 * X[:, :3].float())
            options = {"autocast": torch.float16, "dataset": dataset, "loss_function": nn.MSELoss()}
            module.float()
        case "sparse":
            module = reference.create_module(nn.EmbeddingBag(30, 3, sparse=True), nn.Dropout(0.3), seed=seed)
            optimizer, options = reference.create_sgd(module), {"dataset": TensorDataset(TOKENS, Y)}
    return module, optimizer, options | {"epochs": 3}


def drop_seconds(history):
    return [record | {"seconds": 0} for record in history]


def signal_at_call(module, call_number, is_sender):
    calls = []

    def count_call(*_):
        calls.append(None)
        if len(calls) == call_number and is_sender:
            os.kill(os.getpid(), signal.SIGUSR1)

    module.register_forward_hook(count_call)


@pytest.mark.parametrize("name", ["warm-up", "plateau", "float16", "sparse"])
def test_resuming_is_exact(name, communicator, checkpoint):
    if name == "sparse" and reference.DEVICE.type == "cuda":
        pytest.skip("PyTorch adds sparse gradients on a GPU in no fixed order")
    expected, optimizer, options = create_run(name, seed=0)
    expected_history, _ = reference.train_on_shards(expected, optimizer, **options)
    reasons = []
    while not reasons or reasons[-1] == "signal":
        module, optimizer, options = create_run(name, seed=len(reasons))  # only the first run's weights count
        signal_at_call(module, 6, communicator.rank == communicator.size - 1)
        history, reason = reference.train_on_shards(
            module, optimizer, checkpoint=checkpoint, catch_signals=True, **options
        )
        reasons.append(reason)
    assert len(reasons) > 3 and reason == "epochs" and drop_seconds(history) == drop_seconds(expected_history)
    reference.assert_same_state(module, expected, 0)

    module, optimizer, options = create_run(name, seed=9)
    history, _ = reference.train_on_shards(module, optimizer, checkpoint=checkpoint, **options)  # of a finished run
    assert drop_seconds(history) == drop_seconds(expected_history)
    reference.assert_same_state(module, expected, 0)


@pytest.mark.parametrize("starts_alone", [False, True])
@pytest.mark.parametrize("has_batch_norm", [False, True])
def test_resuming_on_another_rank_count(starts_alone, has_batch_norm, communicator, checkpoint):
    def run_job(is_alone, stop_call=0, **options):
        module = reference.create_mlp(*[nn.BatchNorm1d(8), nn.Dropout(0.1)] * has_batch_norm)
        comm = load_mpi().COMM_SELF if is_alone else communicator.comm
        signal_at_call(module, stop_call, True)
        result = mpisgd.torch.train(
            module, nn.CrossEntropyLoss(), mpisgd.torch.shard_dataset(DATASET, comm), reference.create_adam(module),
            batch_size=reference.BATCH_SIZE, epochs=6, comm=comm, catch_signals=True, **options,
        )  # fmt: skip
        return module.cpu(), [record["loss"] for record in result.history], result.reason

    def run_with_checkpoint(is_alone, stop_call=0):
        if is_alone:
            return communicator.run_on_root(lambda: run_job(True, stop_call, checkpoint=checkpoint)[1:])
        return run_job(False, stop_call, checkpoint=checkpoint)[1:]

    assert run_with_checkpoint(starts_alone, 13)[1] == "signal"
    losses, reason = run_with_checkpoint(not starts_alone)
    assert reason == "epochs" and losses == pytest.approx(run_job(True)[1], abs=0.15 if has_batch_norm else 1e-12)


def train_stored_run(**options):
    """tests/stored/checkpoint-torch.npz is this run on one rank of a CPU, stopped after step 13."""
    module = reference.create_mlp()
    for index, parameter in enumerate(module.parameters()):  # PyTorch's random streams may change between releases
        parameter.data.view(-1).copy_(torch.arange(index, index + parameter.numel()).double().sin())
    rows = torch.arange(203 * 6).double().square().sin().view(-1, 6)
    scheduler = schedulers.MultiStepLR(optimizer := reference.create_adam(module), [2])
    signal_at_call(module, options.pop("stop_call", 0), True)
    dataset = TensorDataset(rows, rows[:, :3].argmax(1))
    return module, reference.train_on_shards(module, optimizer, dataset, scheduler=scheduler, epochs=3, **options)


def test_stored_checkpoint_resumes(communicator, checkpoint):
    communicator.run_on_root(lambda: shutil.copy(ROOT / "tests/stored/checkpoint-torch.npz", checkpoint))
    assert len(train_stored_run(checkpoint=checkpoint, max_time=0)[1].history) == 1
    reference.assert_same_state(train_stored_run(checkpoint=checkpoint)[0], train_stored_run()[0])


def test_workers_survive_signal_to_whole_job(checkpoint):
    def signal_every_process(module, record):
        for process_id in [*(worker.pid for worker in multiprocessing.active_children()), os.getpid()]:
            os.kill(process_id, signal.SIGTERM)

    options = {"dataset": list(DATASET), "num_workers": 1, "checkpoint": checkpoint, "catch_signals": True}
    history, reason = reference.train_on_shards(
        reference.create_mlp(), epochs=3, callback=signal_every_process, **options
    )
    assert (len(history), reason) == (1, "signal") and not multiprocessing.active_children()


def test_same_objects_resume_after_max_time(checkpoint):
    module, optimizer, options = create_run("warm-up", seed=0)
    options |= {"checkpoint": checkpoint}
    assert reference.train_on_shards(module, optimizer, max_time=0, **options) == ([], "max-time")
    assert reference.train_on_shards(module, optimizer, **options).reason == "epochs"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": TensorDataset(X.flip(0), Y.flip(0))}, "the sample of the rows"),
        ({"dataset": TensorDataset(X[1:], Y[1:])}, "rows is 203 in the checkpoint and 202"),
        ({"epochs": 2}, "epochs is 1 in the checkpoint and 2"),
        ({"layers": [nn.Linear(8, 8)]}, "shapes and dtypes"),
        ({"lr": 0.5}, "lr is 0.1 in the checkpoint and 0.5"),
    ],
)
def test_checkpoint_of_another_run_is_refused(change, message, checkpoint):
    def run_job(layers=(), lr=0.1, epochs=1, **options):
        module = reference.create_mlp(*layers)
        optimizer = torch.optim.SGD(module.parameters(), lr)
        reference.train_on_shards(module, optimizer, checkpoint=checkpoint, epochs=epochs, **options)

    run_job()
    run_job(dataset=TensorDataset(X.float().double(), Y))  # rounding makes no other run
    with pytest.raises(mpisgd.InputError, match=message):
        run_job(**change)


def test_state_that_needs_pickle_is_refused_before_training(checkpoint):
    module = reference.create_mlp()
    scheduler = schedulers.StepLR(optimizer := reference.create_sgd(module), 1)
    scheduler.helper = object()
    with pytest.raises(mpisgd.InputError, match="without a pickle"):
        reference.train_on_shards(module, optimizer, scheduler=scheduler, epochs=1, checkpoint=checkpoint)
    reference.assert_same_state(module, reference.create_mlp(), 0)


def test_state_survives_packing():
    plain = {0: (1.5, None, ["a", {True}]), "b": collections.Counter([3, 3]), "c": float("inf"), "d": np.float32(0.1)}
    plain["e"] = collections.deque([1], maxlen=3)
    tensors = [X.T, X[:1, 0], X[:0], X[0, 0].bfloat16(), Y > 0, X.to_sparse(), X * 1j]
    unpacked, unpacked_tensors = unpack_state(pack_state([plain, tensors]))
    assert repr(unpacked) == repr(plain)
    torch.testing.assert_close(unpacked_tensors, tensors, rtol=0, atol=0)
