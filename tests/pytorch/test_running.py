"""Validation, early stopping, errors, and what a run leaves behind."""

import copy
import multiprocessing
import random
import threading

import numpy as np
import pytest
import torch_reference as reference
from torch_reference import DATASET, DEVICE, X, Y, nn, torch

import mpisgd

data = torch.utils.data


def test_early_stopping_restores_best_weights_and_buffers():
    module, states = reference.create_mlp(nn.BatchNorm1d(8), nn.Dropout(0.1)), []
    valid = data.TensorDataset(X[:50], (Y[:50] + 1) % 3)  # which training makes worse
    history, reason = reference.train_on_shards(
        module, epochs=50, patience=2, valid=mpisgd.torch.shard_dataset(valid),
        callback=lambda module, record: states.append(copy.deepcopy(module)),
    )  # fmt: skip
    losses = [record["valid_loss"] for record in history]
    assert reason == "patience" and np.argmin(losses) == len(losses) - 3
    reference.assert_same_state(module, states[-3], 0)
    loss = nn.functional.cross_entropy(module.eval()(X[:50].to(DEVICE)).cpu(), valid.tensors[1])
    assert loss.item() == pytest.approx(min(losses), abs=1e-12)


def test_tolerance_and_callback_stop_run(communicator):
    assert reference.train_on_shards(reference.create_mlp(), epochs=99, tol=0.05).reason == "tol"
    is_last = communicator.rank == communicator.size - 1
    history, reason = reference.train_on_shards(
        reference.create_mlp(), epochs=9, callback=lambda _, record: is_last and record["epoch"] == 2
    )
    assert (len(history), reason) == (2, "callback")


def test_plateau_scheduler_follows_validation_loss():
    module = reference.create_mlp()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer := reference.create_sgd(module), patience=0, threshold=0.99
    )
    history, _ = reference.train_on_shards(module, optimizer, scheduler=scheduler, epochs=3, valid_fraction=0.2)
    assert scheduler.best == history[0]["valid_loss"]
    assert [record["lr"] for record in history] == pytest.approx([0.1, 0.1, 0.01])


def test_modes_and_global_state_are_restored(buckets):
    def get_global_state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, torch.get_num_threads(), torch.is_grad_enabled()

    module, seen = reference.create_mlp(nn.Dropout(0.5)).eval(), set()
    module[1].register_forward_hook(lambda layer, *_: seen.add((layer.training, torch.get_num_threads())))
    with torch.no_grad():
        before = get_global_state()
        reference.train_on_shards(module, epochs=2, threads=3, callback=lambda module, _: module.eval() is None)
        assert get_global_state() == before
    assert seen == {(True, 3)} and not any(layer.training for layer in module.modules())
    assert all(item.grad is None and not item._post_accumulate_grad_hooks for item in module.parameters())
    for thread in threading.enumerate():
        if thread.name == "mpisgd-allreduce":
            thread.join(timeout=30)
            assert not thread.is_alive()


def test_ranks_draw_different_dropout_masks(communicator):
    module, masks = reference.create_mlp(nn.Dropout(0.5)), []
    module[1].register_forward_hook(lambda layer, inputs, output: masks.append(str((output[:4] == 0).tolist())))
    torch.manual_seed(0)
    reference.train_on_shards(module, steps=2)
    assert len({mask for part in communicator.allgather(masks) for mask in part}) == 2 * communicator.size


def test_progress_is_shown_on_rank_zero(communicator, capsys):
    reference.train_on_shards(reference.create_mlp(), epochs=2, progress=True)
    assert ("step 0 of 20" in capsys.readouterr().err) == (communicator.rank == 0)


@pytest.mark.parametrize("origin", ["dataset", "worker", "forward", "backward", "optimizer", "validation"])
def test_exception_on_one_rank_ends_every_rank(origin, communicator, buckets):
    calls, is_failing = [], communicator.rank == communicator.size - 1

    def fail_at(*origins):
        if origin in origins:
            calls.append(None)
            if is_failing and len(calls) == (1 if origin == "validation" else 13):
                raise ZeroDivisionError("planned")

    class Failing(data.TensorDataset):
        def __getitem__(self, index):
            fail_at("dataset", "worker")
            return super().__getitem__(index)

    def fail_in_pass(layer, inputs, output):
        fail_at("forward" if layer.training else "validation")
        if layer.training:
            output.register_hook(lambda gradient: fail_at("backward"))

    module = reference.create_mlp()
    module[0].register_forward_hook(fail_in_pass)
    optimizer = reference.create_sgd(module)
    optimizer.register_step_pre_hook(lambda *_: fail_at("optimizer"))
    with pytest.raises(ZeroDivisionError if is_failing else mpisgd.MpisgdError, match="planned"):
        reference.train_on_shards(
            module, optimizer, Failing(X, Y), epochs=2, valid_fraction=0.2, num_workers=int(origin == "worker")
        )
    assert not multiprocessing.active_children()


def test_divergence_raises_and_keeps_checkpoint(checkpoint):
    rows, options = X.clone(), {"epochs": 2, "checkpoint": checkpoint, "checkpoint_every": 0}
    rows[100] = torch.nan
    with pytest.raises(mpisgd.DivergedError, match="not finite"):
        reference.train_on_shards(reference.create_mlp(), dataset=data.TensorDataset(rows, Y), **options)
    module = reference.create_mlp()
    reference.train_on_shards(module, dataset=data.TensorDataset(rows, Y), max_time=0, **options)
    assert all(parameter.isfinite().all() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": data.DataLoader(DATASET)}, "pass its dataset"),
        ({"dataset": (X, Y)}, "TensorDataset"),
        ({"dataset": iter(DATASET)}, "map-style"),
        ({"dataset": data.TensorDataset(X), "allow_copies": True}, r"must be \(input, target\)"),
        ({"dataset": []}, "no rank has any rows"),
        ({"valid": []}, "no rank has any validation rows"),
        ({"loss_function": nn.CrossEntropyLoss(reduction="sum")}, "must return a mean"),
        ({"loss_function": nn.CrossEntropyLoss}, "an instance"),
        ({"loss_function": lambda output, target: output}, "scalar tensor, got shape"),
        ({"optimizer": reference.create_sgd(reference.create_mlp())}, "none of module's parameters"),
        ({"module": nn.LazyLinear(3)}, "lazy parameters"),
        ({"epochs": None}, "epochs or steps"),
        ({"lr": 0.1}, "no setting 'lr'"),
        ({"micro_batch_size": 0}, "micro_batch_size must be"),
        ({"autocast": True}, "autocast must be"),
        ({"scheduler_interval": "batch"}, "scheduler_interval must be"),
    ],
)
def test_invalid_argument_is_named(change, message):
    module = reference.create_mlp()
    arguments = {"module": module, "loss_function": nn.CrossEntropyLoss(), "optimizer": reference.create_sgd(module)}
    arguments |= {"dataset": mpisgd.torch.shard_dataset(DATASET), "batch_size": 20, "epochs": 1}
    with pytest.raises(mpisgd.InputError, match=message):
        mpisgd.torch.train(**arguments | change)


def test_optimizer_with_closure_is_refused():
    module = reference.create_mlp()
    with pytest.raises(mpisgd.InputError, match="without a closure"):
        reference.train_on_shards(module, torch.optim.LBFGS(module.parameters()), epochs=1)


def test_mistakes_between_ranks_are_refused(communicator):
    if communicator.size == 1:
        pytest.skip("it needs several ranks")
    module, rank = reference.create_mlp(), communicator.rank
    with pytest.raises(mpisgd.InputError, match=r"lr is 0\.5 on rank 0 and 1\.5 on rank 1"):
        reference.train_on_shards(module, torch.optim.SGD(module.parameters(), 0.5 + rank), epochs=1)
    with pytest.raises(mpisgd.InputError, match="shapes and dtypes"):
        reference.train_on_shards(reference.create_mlp(*[nn.PReLU()] * rank), epochs=1)
    with pytest.raises(mpisgd.InputError, match="seeded generator"):
        mpisgd.torch.shard_dataset(data.random_split(DATASET, [0.5, 0.5], torch.Generator().manual_seed(rank))[0])
    with pytest.raises(mpisgd.InputError, match="max_norm"):
        reference.train_on_shards(nn.Embedding(3, 3, max_norm=1), epochs=1)
    for dataset in DATASET, list(DATASET):
        with pytest.raises(mpisgd.InputError, match="given the same rows"):
            mpisgd.torch.train(module, nn.NLLLoss(), dataset, reference.create_sgd(module), batch_size=9, epochs=1)
    optimizer = reference.create_sgd(module)
    optimizer.param_groups[0]["lr"] /= 1 + rank
    with pytest.raises(mpisgd.MpisgdError, match="differ from rank 0's"):
        reference.train_on_shards(module, optimizer, epochs=1)


@pytest.mark.parametrize("data_device", ["cpu", "cuda"])
def test_lone_rank_does_not_synchronize_device_in_steps(data_device, communicator):
    if DEVICE.type != "cuda" or communicator.size > 1:
        pytest.skip("it needs one rank with a GPU")
    module, modes = reference.create_mlp(), iter(["default"] * 2 + ["error"] * 7 + ["default"])
    module.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode(next(modes)))
    dataset = data.TensorDataset(X.to(data_device), Y.to(data_device))
    assert reference.train_on_shards(module, dataset=dataset, epochs=1, clip=1.0).reason == "epochs"
