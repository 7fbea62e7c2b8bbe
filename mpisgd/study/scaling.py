"""Scaling curves: the repeats of a grid point form a Measurement, and the measurements of a problem a Series."""

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from mpisgd.study.formatting import format_count
from mpisgd.study.serialization import Run
from mpisgd.study.storage import Study

STEP_PHASES = ("shuffle", "compute", "wait", "allreduce", "update")
MIN_CPU_FRACTION = 0.9


@dataclass
class Measurement:
    runs: list[Run]

    def __getitem__(self, column: str) -> float:
        """Return the median of `column` over the repeats."""
        return statistics.median(run[column] for run in self.runs)

    def compute_range(self, column: str) -> np.ndarray:
        """Return the minimum, median and maximum of `column`."""
        return np.quantile([run[column] for run in self.runs], (0, 0.5, 1))

    @property
    def rank_count(self) -> int:
        return self.runs[0]["ranks"]

    @property
    def thread_count(self) -> int:
        return self.runs[0]["threads"]

    @property
    def core_count(self) -> int:
        return self.rank_count * self.thread_count

    @property
    def is_whole_fit(self) -> bool:
        return bool(self.runs[0]["whole_fit"])

    @property
    def seconds(self) -> float:
        """The time that the study compares and the cost model predicts: of a whole fit, or else of one step."""
        return self["total_most" if self.is_whole_fit else "step_seconds"]

    def compute_phase_seconds(self) -> dict[str, float]:
        """Split `seconds` by phase, as means over the ranks."""
        step_count = self["steps"] if self.is_whole_fit else 1
        phases = {name: step_count * self[f"step_{name}"] for name in STEP_PHASES}
        if self.is_whole_fit:
            phases["full_batch"] = self["full_batch_mean"]
            phases["setup"] = max(self.seconds - sum(phases.values()), 0)
        return phases

    @property
    def is_oversubscribed(self) -> bool:
        return bool(self.runs[0]["oversubscribed"])

    @property
    def has_reached_target(self) -> bool:
        return all(run["seconds_to_target"] is not None for run in self.runs)

    @property
    def was_preempted(self) -> bool:
        """Whether a rank with a core of its own got less than MIN_CPU_FRACTION of it."""
        return not self.is_oversubscribed and self["cpu_share_least"] < MIN_CPU_FRACTION


@dataclass
class Series:
    """One problem over rank counts, or over thread counts. In a weak study its sizes are per rank."""

    label: str
    is_weak: bool
    measurements: list[Measurement]  # by increasing core count
    baseline: Measurement  # of the speed-up: the problem's measurement on the fewest cores, in any series

    @property
    def timed(self) -> list[Measurement]:
        return [measurement for measurement in self.measurements if not measurement.is_oversubscribed]

    def compute_speedup(self, measurement: Measurement) -> np.ndarray:
        """Return the minimum, median and maximum throughput, over the baseline's median."""
        return measurement.compute_range("rows_per_second") / self.baseline["rows_per_second"]

    def compute_ideal_speedup(self, measurement: Measurement) -> float:
        return measurement.core_count / self.baseline.core_count

    def compute_serial_fraction(self, measurement: Measurement) -> np.ndarray | None:
        """Return the range of the Karp-Flatt metric (1/S - 1/p) / (1 - 1/p), which requires strong scaling, p > 1."""
        ideal = self.compute_ideal_speedup(measurement)
        if self.is_weak or ideal <= 1:
            return None
        return (1 / self.compute_speedup(measurement)[::-1] - 1 / ideal) / (1 - 1 / ideal)


def _split_problem(label: str, is_weak: bool, measurements: list[Measurement]) -> list[Series]:
    """Return one series per thread count. Thread counts with a single measurement form one series per rank count."""
    baseline = min(measurements, key=lambda item: (item.is_oversubscribed, item.core_count, item.thread_count))
    sizes = Counter(measurement.thread_count for measurement in measurements)
    groups = defaultdict(list)
    for item in measurements:
        if sizes[item.thread_count] > 1 or len(sizes) == 1:
            groups[f", {item.thread_count} threads" * (item.thread_count > 1)].append(item)
        else:
            groups[f", threads of {item.rank_count} rank{'s' * (item.rank_count > 1)}"].append(item)
    return [Series(label + suffix, is_weak, group, baseline) for suffix, group in groups.items()]


def group_series(study: Study) -> list[Series]:
    is_weak = study.config.mode == "weak"
    problems: dict[tuple[int, ...], dict[tuple[int, int], list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in study.runs:
        factor = run["ranks"] if is_weak else 1
        problem = run["features"], run["batch_size"] // factor, run["rows"] // factor
        problems[problem][run["threads"], run["ranks"]].append(run)
    all_series = []
    for (feature_count, batch_size, row_count), runs_by_placement in sorted(problems.items()):
        label = f"{format_count(row_count)} x {feature_count:,}, batch {batch_size:,}" + " per rank" * is_weak
        all_series += _split_problem(
            label, is_weak, [Measurement(runs) for _, runs in sorted(runs_by_placement.items())]
        )
    return all_series
