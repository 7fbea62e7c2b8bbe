"""PyTorch with autograd and fused optimizers, on batches gathered from memory without a DataLoader."""

import os
from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
from torch import distributed, nn

from benchmarks.peers.peer import GetWeights, Peer, Settings
from benchmarks.timing import time_call
from benchmarks.workloads import EPOCH_BATCH_SIZE

_OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {}),
    "nesterov": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "adam": (torch.optim.Adam, {}),
    "adagrad": (torch.optim.Adagrad, {}),
}


class _SparseLinear(nn.Module):
    """Its gradient is dense, since PyTorch's optimizers reject weight decay with a sparse one."""

    def __init__(self, feature_count: int, output_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(feature_count, output_count))
        self.bias = nn.Parameter(torch.zeros(output_count))

    def forward(self, indices: torch.Tensor, indptr: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        if self.weight.shape[1] > 1:
            sums = nn.functional.embedding_bag(indices, self.weight, indptr[:-1], mode="sum", per_sample_weights=values)
            return sums + self.bias
        # With one output this is several times as fast as an embedding bag, whose backward pass sorts.
        products = self.weight.view(-1).gather(0, indices.long()) * values
        rows = torch.repeat_interleave(indptr.long().diff())
        return torch.zeros(len(indptr) - 1).scatter_add(0, rows, products)[:, None] + self.bias


class Torch(Peer):
    epoch_settings: ClassVar[Settings] = {"optimizer": "sgd", "batch_size": EPOCH_BATCH_SIZE, "learning_rate": 0.01}
    rank, rank_count = 0, 1

    def list_variants(self) -> list[Settings]:
        problem = self.problem
        if self.objective.l1 or not problem.workload.is_large:
            return []
        batch_sizes = {min(2 ** round(np.log2(problem.row_count / step_count)), 16384) for step_count in (16, 128)}
        learning_rates = {"adagrad": 0.1, "adam": 0.03} if problem.is_sparse else {"nesterov": 0.1, "adam": 0.01}
        return [
            {"optimizer": optimizer, "batch_size": batch_size, "learning_rate": learning_rate}
            for optimizer, learning_rate in learning_rates.items()
            for batch_size in sorted(batch_sizes, reverse=True)
        ]

    def prepare_data(self, settings: Settings) -> None:
        problem = self.problem
        start, stop = (problem.row_count * rank // self.rank_count for rank in (self.rank, self.rank + 1))
        X = problem.X[start:stop] if self.rank_count > 1 else problem.X
        self._features = X if problem.is_sparse else torch.from_numpy(X)
        labels = torch.from_numpy(problem.y[start:stop])
        self._labels = labels.long() if problem.output_count > 1 else labels.float()[:, None]
        torch.optim.SGD(nn.Linear(1, 1).parameters()).step()  # the first optimizer triggers seconds of imports

    def describe_effort(self, settings: Settings, effort: int) -> Settings:
        return {"epochs": effort}

    def _create_model(self) -> nn.Module:
        problem = self.problem
        if units := problem.workload.hidden_units:
            return nn.Sequential(
                nn.Linear(problem.feature_count, units), nn.ReLU(), nn.Linear(units, problem.output_count)
            )
        model = (_SparseLinear if problem.is_sparse else nn.Linear)(problem.feature_count, problem.output_count)
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        return model

    def _wrap_model(self, model: nn.Module) -> nn.Module:
        return model

    def _gather_batch(self, rows: torch.Tensor) -> list[torch.Tensor]:
        if not self.problem.is_sparse:
            return [self._features.index_select(0, rows)]
        batch = self._features[rows.numpy()]
        return [torch.from_numpy(array) for array in (batch.indices, batch.indptr, batch.data)]

    def _compute_loss(self, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self.objective.loss == "squared":
            return nn.functional.mse_loss(scores, labels) / 2
        if self.objective.loss == "poisson":
            return nn.functional.poisson_nll_loss(scores, labels)
        if self.problem.output_count > 1:
            return nn.functional.cross_entropy(scores, labels)
        return nn.functional.binary_cross_entropy_with_logits(scores, labels)

    def fit(self, settings: Settings, effort: int) -> GetWeights:
        torch.set_num_threads(self.thread_count)
        torch.manual_seed(self.rank)
        model = self._create_model()
        forward = self._wrap_model(model)
        optimizer_class, options = _OPTIMIZERS[settings["optimizer"]]
        groups = [
            {
                "params": [weight for weight in model.parameters() if weight.ndim == 2],
                "weight_decay": self.objective.l2,
            },
            {"params": [bias for bias in model.parameters() if bias.ndim == 1]},
        ]
        optimizer = optimizer_class(groups, lr=settings["learning_rate"], fused=True, **options)
        step_count = -(-self.problem.row_count // settings["batch_size"])
        for epoch in range(effort):
            for step, rows in enumerate(torch.randperm(len(self._labels)).tensor_split(step_count), epoch * step_count):
                for group in optimizer.param_groups:
                    group["lr"] = settings["learning_rate"] * (1 - step / (effort * step_count))
                optimizer.zero_grad()
                self._compute_loss(forward(*self._gather_batch(rows)), self._labels.index_select(0, rows)).backward()
                optimizer.step()
        return lambda: (
            (model.weight.T if self.problem.is_sparse else model.weight).detach().numpy(),
            model.bias.detach().numpy(),
        )


class DistributedTorch(Torch):
    """Two single-threaded processes, each with half of the rows and of every batch, on gloo over loopback."""

    rank_count = 2

    def supports_threads(self, settings: Settings) -> bool:
        return False

    def prepare_data(self, settings: Settings) -> None:
        self.rank = int(os.environ["RANK"])
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = distributed.FileStore(os.environ["RENDEZVOUS_FILE"], self.rank_count)
        distributed.init_process_group("gloo", store=store, rank=self.rank, world_size=self.rank_count)
        super().prepare_data(settings)

    def _wrap_model(self, model: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)

    def time_call(self, function: Callable[[], object]) -> float:
        distributed.barrier()
        seconds = torch.tensor(time_call(function), dtype=torch.float64)
        distributed.all_reduce(seconds, distributed.ReduceOp.MAX)
        return seconds.item()
