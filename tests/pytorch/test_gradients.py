"""On any number of ranks, the weights are those of a plain single-process loop on the same batches."""

import copy
from functools import partial

import pytest
import torch_reference as reference
from torch_reference import BATCH_SIZE, DATASET, DEVICE, ROW_COUNT, TOKENS, X, Y, assert_matches_plain_loop, nn, torch

import mpisgd

TensorDataset, functional = torch.utils.data.TensorDataset, nn.functional


@pytest.mark.parametrize("micro_batch_size", [None, 4])
def test_hundred_steps_match_plain_loop(buckets, micro_batch_size):
    assert_matches_plain_loop(reference.create_mlp(), steps=100, micro_batch_size=micro_batch_size)


@pytest.mark.parametrize("options", [{"batch_size": 2}, {"shuffle": "uniform"}, {"clip": 0.1}], ids=str)
def test_settings_match_plain_loop(options):
    assert_matches_plain_loop(reference.create_mlp(), create_optimizer=reference.create_sgd, **options)


def test_uneven_and_empty_shards_start_from_rank_zero(communicator, buckets):
    edges = [0, *([0, 5, *range(6, ROW_COUNT)][: communicator.size - 1]), ROW_COUNT]
    rows = slice(*edges[communicator.rank : communicator.rank + 2])
    module, expected = reference.create_mlp(seed=communicator.rank), reference.create_mlp()
    losses = reference.train_plainly(expected, functional.cross_entropy, DATASET, reference.create_sgd(expected), 20)
    history, reason = mpisgd.torch.train(
        module, nn.CrossEntropyLoss(), TensorDataset(X[rows], Y[rows]), reference.create_sgd(module),
        batch_size=BATCH_SIZE, epochs=2,
    )  # fmt: skip
    reference.assert_same_state(module, expected)
    first_epoch = sum(
        loss * len(rows) for loss, rows in zip(losses[:10], reference.iterate_batches(ROW_COUNT), strict=False)
    )
    assert history[0]["loss"] == pytest.approx(first_epoch / ROW_COUNT, abs=1e-12)
    assert (reason, [(record["epoch"], record["step"]) for record in history]) == ("epochs", [(1, 10), (2, 20)])


def test_used_optimizer_continues_from_rank_zero(communicator):
    module, expected = reference.create_mlp(seed=communicator.rank), reference.create_mlp()
    optimizer, expected_optimizer = reference.create_adam(module), reference.create_adam(expected)
    reference.train_plainly(module, functional.cross_entropy, DATASET, optimizer, 3)
    reference.train_on_shards(module, optimizer, steps=5)
    for steps in (3, 5):
        reference.train_plainly(expected, functional.cross_entropy, DATASET, expected_optimizer, steps)
    reference.assert_same_state(module, expected)


class Experts(nn.Module):
    """A row uses one expert: the second is rare, and the third is never used."""

    def __init__(self):
        super().__init__()
        self.frozen, self.first, self.tied = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 6), nn.Linear(6, 6)
        self.tied.weight = self.first.weight
        self.experts = nn.ModuleList(nn.Linear(6, 3) for _ in range(3))

    def forward(self, x):
        hidden, output = self.tied(self.first(self.frozen(x)).tanh()), x.new_zeros(len(x), 3)
        for index, expert in enumerate(self.experts):
            if (mask := (x[:, 0] > 1.7) == index).any():
                output[mask] = expert(hidden[mask])
        return output


@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_frozen_tied_and_unused_parameters(buckets, micro_batch_size):
    assert_matches_plain_loop(reference.create_module(Experts()), micro_batch_size=micro_batch_size)


class Recomputed(nn.Module):
    """Each reentrant backward pass adds to the gradient of the shared layer."""

    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Linear(6, 3), nn.Linear(3, 3)

    def forward(self, x):
        recompute = partial(torch.utils.checkpoint.checkpoint, self.shared, use_reentrant=True)
        return recompute(recompute(self.first(x)).tanh())


def test_gradient_that_grows_after_its_bucket_is_sent(buckets):
    assert_matches_plain_loop(reference.create_module(Recomputed()))


class Embedded(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.variant, self.table, self.head = (
            variant,
            nn.Embedding(30, 5, sparse=variant != "functional"),
            nn.Linear(5, 3),
        )

    def forward(self, tokens):
        hidden = functional.embedding(tokens, self.table.weight, sparse=True).mean(1)
        return self.head(hidden) + (hidden @ self.table.weight[:3].T if self.variant == "tied" else 0)


@pytest.mark.parametrize("variant", ["layer", "functional", "tied"])
@pytest.mark.parametrize("options", [{"batch_size": 2}, {"clip": 0.05, "micro_batch_size": 5}], ids=str)
def test_sparse_gradients(variant, options, buckets):
    module, dataset = reference.create_module(Embedded(variant)), TensorDataset(TOKENS, Y)
    assert_matches_plain_loop(module, dataset, create_optimizer=reference.create_sgd, **options)


def test_sparse_adam():
    module = reference.create_module(nn.EmbeddingBag(30, 3, sparse=True))
    assert_matches_plain_loop(
        module, TensorDataset(TOKENS, Y), create_optimizer=lambda module: torch.optim.SparseAdam(module.parameters())
    )


CLASS_WEIGHTS = torch.tensor([0.2, 1, 5], dtype=torch.float64, device=DEVICE)


@pytest.mark.parametrize(
    ("loss_function", "denominator"),
    [
        (nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1), None),
        (partial(functional.nll_loss, ignore_index=1), None),
        (lambda output, target: functional.cross_entropy(output, target, ignore_index=1), lambda y: (y != 1).sum()),
    ],
    ids=["class weights", "ignore_index", "hook"],
)
@pytest.mark.parametrize("micro_batch_size", [None, 2])
@pytest.mark.parametrize("data_device", ["cpu", DEVICE], ids=["host data", "device data"])
def test_mean_that_is_not_over_rows(loss_function, denominator, micro_batch_size, data_device):
    assert_matches_plain_loop(
        reference.create_mlp(), TensorDataset(X.to(data_device), Y.to(data_device)), loss_function,
        reference.create_sgd, denominator=denominator, micro_batch_size=micro_batch_size,
    )  # fmt: skip


class MixedTypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.rotation = nn.Parameter(torch.ones(3, dtype=torch.complex64))
        self.bias = nn.Parameter(torch.zeros(3, dtype=torch.bfloat16))
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, x):
        hidden = self.convolution(x.float().repeat(1, 2).view(-1, 2, 2, 3)).sum((2, 3))
        return ((hidden * self.rotation).real + self.bias).double() * self.scale


def test_mixed_dtypes_and_memory_formats(buckets):
    torch.manual_seed(0)
    assert_matches_plain_loop(MixedTypes().to(DEVICE), create_optimizer=reference.create_sgd, steps=5, tolerance=5e-3)


def test_parameter_outside_module_is_trained(communicator):
    def run_loop(is_plain):
        module = reference.create_mlp()
        scale = torch.full((), 1.0 + (0 if is_plain else communicator.rank), dtype=torch.float64, device=DEVICE)
        optimizer = torch.optim.SGD([*module.parameters(), scale.requires_grad_()], lr=0.1)

        def compute_loss(output, target):
            return functional.cross_entropy(output * scale, target)

        if is_plain:
            reference.train_plainly(module, compute_loss, DATASET, optimizer, 10)
        else:
            reference.train_on_shards(module, optimizer, loss_function=compute_loss, steps=10)
        return scale.item()

    assert run_loop(False) == pytest.approx(run_loop(True), abs=1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_outer_block", [False, True])
def test_autocast_is_close_to_full_precision(dtype, is_outer_block):
    module, dataset, output_types = reference.create_mlp().float(), TensorDataset(X.float(), Y), set()
    expected = copy.deepcopy(module)
    module.register_forward_hook(lambda module, inputs, output: output_types.add(output.dtype))
    reference.train_plainly(expected, functional.cross_entropy, dataset, reference.create_sgd(expected), 20, clip=0.3)
    with torch.autocast(DEVICE.type, dtype, enabled=is_outer_block):
        options = {"autocast": None if is_outer_block else dtype, "steps": 20, "clip": 0.3}
        reference.train_on_shards(module, reference.create_sgd(module), dataset, **options)
    reference.assert_same_state(module, expected, 0.02)
    assert output_types == {dtype}


def test_float16_overflow_skips_step_on_every_rank(communicator):
    module, targets = reference.create_mlp().float(), X[:, :3].float().clone()
    targets[-1] = 1e3  # its scaled gradient overflows, on the last rank only
    initial, dataset = copy.deepcopy(module), TensorDataset(X.float(), targets)
    options = {"loss_function": functional.mse_loss, "autocast": torch.float16, "batch_size": ROW_COUNT}
    reference.train_on_shards(module, dataset=dataset, steps=2, **options)
    reference.assert_same_state(module, initial, 0)
    history, _ = reference.train_on_shards(module, dataset=dataset, steps=20, **options)
    assert history[-1]["loss"] < history[0]["loss"]


@pytest.mark.parametrize(
    ("create_scheduler", "interval", "period"),
    [
        (partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8), None, 10),
        (partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8), "step", 1),
        (partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=30), None, 1),
    ],
)
def test_scheduler_steps_at_its_interval(create_scheduler, interval, period):
    module, expected = reference.create_mlp(), reference.create_mlp()
    scheduler = create_scheduler(optimizer := reference.create_sgd(expected))
    reference.train_plainly(
        expected, functional.cross_entropy, DATASET, optimizer, 30,
        after_step=lambda step: step % period or scheduler.step(),
    )  # fmt: skip
    scheduler = create_scheduler(optimizer := reference.create_sgd(module))
    options = {"scheduler": scheduler, "scheduler_interval": interval, "check_every": 4}
    reference.train_on_shards(module, optimizer, epochs=3, **options)
    reference.assert_same_state(module, expected)


def test_callback_can_unfreeze_parameters(buckets):
    module, expected = reference.create_mlp(), reference.create_mlp()
    module[0].requires_grad_(False), expected[0].requires_grad_(False)
    reference.train_plainly(
        expected, functional.cross_entropy, DATASET, reference.create_adam(expected), 20,
        after_step=lambda step: step == 10 and expected.requires_grad_(),
    )  # fmt: skip
    reference.train_on_shards(module, epochs=2, callback=lambda module, _: module.requires_grad_() is None)
    reference.assert_same_state(module, expected)


@pytest.mark.slow
def test_compiled_module(buckets):
    module, expected = reference.create_mlp(), reference.create_mlp()
    reference.train_on_shards(torch.compile(module, backend="aot_eager"), epochs=2)
    reference.train_on_shards(expected, epochs=2)
    reference.assert_same_state(module, expected)
