"""Synthetic data, small modules and a plain PyTorch loop. Importing it skips a test module without PyTorch."""

import copy
import itertools

from launching import require_module

torch = require_module("torch")

from torch import nn  # noqa: E402
from torch.utils.data import TensorDataset, default_collate  # noqa: E402

from mpisgd.data.sampler import BatchSampler  # noqa: E402
from mpisgd.runtime.communicator import RowRange  # noqa: E402
from mpisgd.torch import select_device, shard_dataset, train  # noqa: E402

DEVICE = select_device()
ROW_COUNT, BATCH_SIZE = 203, 21  # 10 steps per epoch

_generator = torch.Generator().manual_seed(0)
X = torch.randn(ROW_COUNT, 6, dtype=torch.float64, generator=_generator)
Y = (X[:, :3] + torch.randn(ROW_COUNT, 3, generator=_generator)).argmax(1)
TOKENS = torch.randint(30, (ROW_COUNT, 4), generator=_generator)
DATASET = TensorDataset(X, Y)


def create_module(*layers, seed=0):
    """Return the sequence of `layers` in float64 on the device, with seeded weights."""
    module = layers[0] if len(layers) == 1 else nn.Sequential(*layers)
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.double().parameters():
        parameter.data.normal_(0, 0.4, generator=generator)
    return module.to(DEVICE)


def create_mlp(*middle, seed=0):
    return create_module(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3), seed=seed)


def create_adam(module):
    return torch.optim.AdamW(module.parameters(), lr=0.01, weight_decay=0.1)


def create_sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)


def iterate_batches(row_count, batch_size=BATCH_SIZE, shuffle="blocks"):
    """Yield the rows of every batch of one process, epoch after epoch."""
    sampler = BatchSampler(RowRange(0, row_count, row_count), batch_size, shuffle, seed=0)
    for epoch in itertools.count():
        sampler.shuffle(epoch)
        yield from (sampler.get_slice(step).tolist() for step in range(sampler.steps_per_epoch))


def train_plainly(module, loss_function, dataset, optimizer, steps, clip=None, after_step=None, **sampling):
    """Return the loss of each step."""
    losses = []
    for rows in itertools.islice(iterate_batches(len(dataset), **sampling), steps):
        *inputs, target = (item.to(DEVICE) for item in default_collate([dataset[row] for row in rows]))
        optimizer.zero_grad()
        loss = loss_function(module(*inputs), target)
        loss.backward()
        if clip:
            gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
            norm = sum(gradient.to_dense().square().sum() for gradient in gradients).sqrt()
            for gradient in gradients:
                gradient.mul_(min(1, clip / (norm.item() + 1e-6)))
        optimizer.step()
        losses.append(loss.item())
        if after_step:
            after_step(len(losses))
    return losses


def train_on_shards(module, optimizer=None, dataset=DATASET, loss_function=nn.functional.cross_entropy, **options):
    options = {"batch_size": BATCH_SIZE} | options
    return train(module, loss_function, shard_dataset(dataset), optimizer or create_adam(module), **options)


def assert_same_state(module, expected, tolerance=1e-9):
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)


def assert_matches_plain_loop(
    module, dataset=DATASET, loss_function=nn.functional.cross_entropy, create_optimizer=create_adam, steps=20,
    tolerance=1e-9, **options,
):  # fmt: skip
    expected, initial = copy.deepcopy(module), copy.deepcopy(module)
    shared = {name: options[name] for name in ("clip", "batch_size", "shuffle") if name in options}
    train_plainly(expected, loss_function, dataset, create_optimizer(expected), steps, **shared)
    train_on_shards(module, create_optimizer(module), dataset, loss_function, steps=steps, **options)
    assert_same_state(module, expected, tolerance)
    assert not all(torch.equal(*pair) for pair in zip(module.parameters(), initial.parameters(), strict=True))
