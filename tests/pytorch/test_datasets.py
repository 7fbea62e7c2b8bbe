"""Datasets of every shape give the same batches."""

import multiprocessing
import random

import numpy as np
import pytest
import torch_reference as reference
from torch_reference import DATASET, DEVICE, ROW_COUNT, X, Y, assert_matches_plain_loop, nn, torch

import mpisgd

data = torch.utils.data


class Negated(data.TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return -x, y


def create_nested_dataset(device):
    x, y = X.to(device), Y.to(device)
    parts = [data.Subset(data.TensorDataset(x, y), range(90, 3, -2)), data.TensorDataset(x[100:], y[100:])]
    return data.Subset(data.ConcatDataset(parts), torch.arange(-1, -140, -1).tolist())


@pytest.mark.parametrize("dataset", [create_nested_dataset(DEVICE), Negated(X, Y), list(DATASET)], ids=type)
def test_dataset_matches_its_own_indexing(dataset):
    assert_matches_plain_loop(reference.create_mlp(), dataset)


def test_tensors_are_not_indexed_by_row(monkeypatch):
    monkeypatch.setattr(data.TensorDataset, "__getitem__", lambda *_: pytest.fail("indexed by row"))
    assert reference.train_on_shards(reference.create_mlp(), dataset=create_nested_dataset("cpu"), epochs=1).history


def test_shards_partition_rows(communicator):
    shards = communicator.allgather(list(mpisgd.torch.shard_dataset(range(ROW_COUNT))))
    assert [row for shard in shards for row in shard] == list(range(ROW_COUNT))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


class TwoInputs(nn.Linear):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


class OneContainer(nn.Linear):
    def forward(self, batch):
        return super().forward(torch.cat(list(batch.values() if isinstance(batch, dict) else batch), 1))


@pytest.mark.parametrize("module_type", [TwoInputs, OneContainer])
@pytest.mark.parametrize(
    "dataset",
    [
        data.TensorDataset(X[:, :2], X[:, 2:], Y),
        [((x[:2], x[2:]), y) for x, y in DATASET],
        [({"left": x[:2].numpy(), "right": x[2:]}, int(y)) for x, y in DATASET],
    ],
    ids=["three tensors", "tuple", "dictionary"],
)
def test_inputs_are_unpacked_if_they_fit_forward(module_type, dataset):
    module, expected = reference.create_module(module_type(6, 3)), reference.create_module(nn.Linear(6, 3))
    reference.train_on_shards(module, dataset=dataset, epochs=1)
    reference.train_on_shards(expected, epochs=1)
    reference.assert_same_state(module, expected)


def test_collate_function_builds_batches():
    def collate_negated(rows):
        return -torch.stack([x for x, _ in rows]), torch.stack([y for _, y in rows])

    module, expected = reference.create_mlp(), reference.create_mlp()
    reference.train_on_shards(module, epochs=1, collate_fn=collate_negated)
    reference.train_on_shards(expected, dataset=Negated(X, Y), epochs=1)
    reference.assert_same_state(module, expected)


class Augmented(data.TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * (torch.randn(6) + np.random.normal() + random.random()), y


def test_workers_do_not_change_result():
    modules, worker_counts = [reference.create_mlp(nn.Dropout(0.2)) for _ in range(2)], set()
    for module, num_workers in zip(modules, (0, 2), strict=True):
        reference.train_on_shards(
            module, dataset=Augmented(X, Y), epochs=2, check_every=4, valid_fraction=0.2, num_workers=num_workers,
            callback=lambda *_: worker_counts.add(len(multiprocessing.active_children())),
        )  # fmt: skip
    reference.assert_same_state(*modules, 0)
    assert worker_counts == {0, 4} and not multiprocessing.active_children()


def test_batch_norm_learns_from_rows_sorted_by_class():
    labels = (torch.arange(ROW_COUNT) >= ROW_COUNT // 2).long()
    rows, module = X + 3 * labels[:, None], reference.create_mlp(nn.BatchNorm1d(8))
    history, _ = reference.train_on_shards(
        module, dataset=data.TensorDataset(rows, labels), batch_size=40, epochs=15, valid_fraction=0.2
    )
    assert (module.eval()(rows.to(DEVICE)).argmax(1).cpu() == labels).double().mean() > 0.95
    assert history[-1]["loss"] < 0.2


def test_batch_norm_sees_same_batches_on_any_rank_count():
    module = reference.create_mlp(nn.BatchNorm1d(8))
    module[1].eval()  # which makes it independent of the slices
    assert_matches_plain_loop(module)


def test_batch_norm_with_empty_and_single_row_slices(communicator):
    row_count = [2 * ROW_COUNT // 3, 0, 4][communicator.rank % 3] - (communicator.size == 1) * 130
    module, dataset = reference.create_mlp(nn.BatchNorm1d(8)), data.Subset(DATASET, range(row_count))
    mpisgd.torch.train(module, nn.CrossEntropyLoss(), dataset, reference.create_adam(module), batch_size=2, epochs=1)
    states = communicator.allgather({name: value.tolist() for name, value in module.state_dict().items()})
    assert states == states[:1] * communicator.size and module[1].running_mean.any() and module[1].training
