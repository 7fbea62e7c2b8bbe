"""The workloads, scaled and cached: `load_workload(name)`, `get_objective(name)` and `get_optimum(name)`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import public, synthetic
from benchmarks.cache import (
    CACHE_DIRECTORY,
    DATA_DIRECTORY,
    FASHION_MNIST_DIRECTORY,
    get_cached_json,
    get_cached_path,
    scale_row_count,
)
from benchmarks.downloads import SOURCES
from benchmarks.objective import Objective, Optimum
from benchmarks.preprocessing import scale_columns
from benchmarks.reference_solver import find_optimum
from benchmarks.synthetic import Data

EPOCH_BATCH_SIZE = 1024
_L1_FRACTION = 0.01  # of the smallest L1 penalty at which every coefficient is zero


@dataclass(frozen=True)
class Workload:
    read_data: Callable[[], Data]
    loss: str = "logistic"  # softmax with more than two classes
    is_real: bool = True
    is_large: bool = False  # 100,000 rows or more, or a fit of over a second
    required_path: Path | None = None
    data_name: str | None = None  # the workload whose arrays this one shares
    has_l1: bool = False
    hidden_units: int = 0

    @property
    def is_available(self) -> bool:
        return self.required_path is None or self.required_path.exists()


def _define_synthetic(generate: Callable[..., Data], row_count: int, feature_count: int, **options: int) -> Workload:
    read_data = partial(generate, scale_row_count(row_count), feature_count, **options)
    return Workload(read_data, is_real=False, is_large=True)


def _define_libsvm(file_name: str, loss: str = "logistic", is_large: bool = False) -> Workload:
    path = DATA_DIRECTORY / file_name
    return Workload(partial(public.read_libsvm, file_name), loss, is_large=is_large, required_path=path)


def _define_table(name: str, loss: str, is_large: bool = True, **read_options: Any) -> Workload:
    path = None if name in SOURCES else DATA_DIRECTORY / name
    return Workload(partial(public.read_table, name, **read_options), loss, is_large=is_large, required_path=path)


_CLAIM_OUTCOMES = ["id", "claim", "amount", "average"]
WORKLOADS = {
    "flights_3m": _define_table("flights_3m", "squared", target="delay"),
    "nycflights13": _define_table("nycflights13", "squared", target="arr_delay", skip_unlabelled=True),
    "kddcup04_bio": _define_table("kddcup04_bio", "logistic", target="target", drop=["EXAMPLE_ID", "BLOCK_ID"]),
    "beMTPL97": _define_table("beMTPL97.parquet", "poisson", target="nclaims", drop=_CLAIM_OUTCOMES),
    "fashion-mnist": Workload(public.read_fashion_mnist, is_large=True, required_path=FASHION_MNIST_DIRECTORY),
    "sector": _define_libsvm("sector.scale.bz2", is_large=True),
    "clothing_reviews": Workload(public.read_clothing_reviews),
    "bike_hour": _define_table(
        "bike_hour.csv", "poisson", False, target="cnt", drop=["casual", "registered", "instant"]
    ),
    "a9a": _define_libsvm("a9a"),
    "w8a": _define_libsvm("w8a"),
    "reuters": _define_libsvm("reuters.trn.bz2"),
    "cpusmall": _define_libsvm("cpusmall", "squared"),
    "svmguide1": _define_libsvm("svmguide1"),
    "heart_scale": _define_libsvm("heart_scale"),
    "narrow": _define_synthetic(synthetic.generate_dense, 4_000_000, 28, seed=1),
    "narrow-correlated": _define_synthetic(synthetic.generate_dense, 4_000_000, 28, seed=2, correlated=True),
    "wide": _define_synthetic(synthetic.generate_dense, 100_000, 2_000, seed=3),
    "wide-correlated": _define_synthetic(synthetic.generate_dense, 100_000, 2_000, seed=4, correlated=True),
    "text": _define_synthetic(synthetic.generate_text, 500_000, 47_236, seed=5),
    "click": _define_synthetic(synthetic.generate_click, 2_000_000, 2**20, seed=6),
}
WORKLOADS |= {
    f"{name}-l1": replace(WORKLOADS[name], data_name=name, has_l1=True)
    for name in ("nycflights13", "kddcup04_bio", "reuters", "text")
}
WORKLOADS["network"] = replace(WORKLOADS["fashion-mnist"], data_name="fashion-mnist", hidden_units=256)


def _write_workload(workload: Workload, directory: Path) -> None:
    X, y = workload.read_data()
    if workload.loss == "logistic":
        y = np.unique(y, return_inverse=True)[1].astype(np.int32)
    elif workload.loss == "squared":
        y = ((y - y.mean()) / y.std()).astype(np.float32)
    else:
        y = y.astype(np.float32)
    public.save_arrays(directory, scale_columns(X), y)


def get_data_directory(name: str) -> Path:
    return get_cached_path(WORKLOADS[name].data_name or name, partial(_write_workload, WORKLOADS[name]))


def load_workload(name: str, rank: int = 0, rank_count: int = 1) -> Data:
    """Return the shard of `rank`: float32 features, and class indices, standardised targets or counts."""
    return public.load_arrays(get_data_directory(name), rank, rank_count)


@cache
def get_objective(name: str) -> Objective:
    """The default penalty, l2 = 1 / row_count, or L1 alone."""

    def compute_fields() -> dict[str, Any]:
        workload, (X, y) = WORKLOADS[name], load_workload(name)
        if not workload.has_l1:
            return asdict(Objective(workload.loss, l2=1 / len(y)))
        max_l1 = abs(X.T @ (y - y.mean(dtype=np.float64))).max() / len(y)
        return asdict(Objective(workload.loss, l1=float(f"{_L1_FRACTION * max_l1:.2g}")))

    return Objective(**get_cached_json(f"objectives/{name}.json", compute_fields))


@cache
def get_optimum(name: str) -> Optimum:
    def compute_fields() -> dict[str, Any]:
        return asdict(find_optimum(get_objective(name), *load_workload(name)))

    return Optimum(**get_cached_json(f"optima/{name}.json", compute_fields))


def prepare_workload(name: str) -> None:
    """Fill the cache."""
    get_objective(name)
    if not WORKLOADS[name].hidden_units:
        get_optimum(name)


def is_prepared(name: str) -> bool:
    return (CACHE_DIRECTORY / ("objectives" if WORKLOADS[name].hidden_units else "optima") / f"{name}.json").exists()
