"""A model of the time of a step or of a whole fit, fitted to a study's runs (docs/studies.md has the equations).

The time is the interconnect model's Allreduce time, plus a non-negative combination of the terms of `Workload`.
Each phase's coefficients are fitted to that phase's measured time.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import nnls

from mpisgd.study.interconnect import InterconnectModel
from mpisgd.study.scaling import Measurement

_GRADIENT_ENTRY_BYTES = 8


@dataclass(frozen=True)
class Workload:
    """The work of one step, or of a whole fit if `fit_row_count` is positive."""

    rank_count: int
    thread_count: int
    mean_batch_size: float
    flops_per_row: float
    weight_count: float
    updated_weight_count: float  # the mean over steps, as is message_bytes
    message_bytes: float
    step_count: float = 1
    iteration_count: float = 0  # of the full-batch stage
    fit_row_count: float = 0

    @classmethod
    def from_measurement(cls, measurement: Measurement) -> Self:
        batch_size = measurement["rows"] / math.ceil(measurement["rows"] / measurement["batch_size"])
        columns = ["flops_per_row", "weights", "updated_weights", "message_bytes"]
        columns += ["steps", "iterations", "rows"] if measurement.is_whole_fit else []
        return cls(measurement.rank_count, measurement.thread_count, batch_size, *map(measurement.__getitem__, columns))

    def scale_to(self, rank_count: int, is_weak: bool) -> Self:
        factor = rank_count / self.rank_count if is_weak else 1
        batch_size, row_count = self.mean_batch_size * factor, self.fit_row_count * factor
        return replace(self, rank_count=rank_count, mean_batch_size=batch_size, fit_row_count=row_count)

    def compute_transfer_seconds(self, interconnect: InterconnectModel) -> dict[str, float]:
        """Return the Allreduce time by phase: one call per step, and one of the whole gradient per iteration."""
        gradient_bytes = _GRADIENT_ENTRY_BYTES * self.weight_count
        return {
            "exchange": self.step_count * interconnect.predict_allreduce(self.rank_count, self.message_bytes),
            "full_batch": self.iteration_count * interconnect.predict_allreduce(self.rank_count, gradient_bytes),
        }

    def _compute_step_terms(self) -> dict[str, dict[str, float]]:
        core_count, has_exchange = self.rank_count * self.thread_count, self.rank_count > 1
        row_count = max(self.mean_batch_size / core_count, 1)
        flops = row_count * self.flops_per_row
        return {
            "compute": {
                "per_flop": flops,
                "per_row": row_count,
                "contention": (core_count > 1) * flops,
                "fixed": 1,
                "per_weight": self.updated_weight_count,
                "unthreaded": (self.thread_count - 1) * flops,
                "fixed_threads": self.thread_count > 1,
            },
            "update": {"per_updated": self.updated_weight_count, "fixed_update": 1},
            "exchange": {"per_byte": has_exchange * self.message_bytes, "fixed_exchange": has_exchange},
        }

    def _compute_pass_terms(self, phase: str, pass_count: float) -> dict[str, float]:
        row_count = self.fit_row_count / (self.rank_count * self.thread_count)
        terms = {
            "per_flop": row_count * self.flops_per_row,
            "per_row": row_count,
            "serial": self.fit_row_count * self.flops_per_row,
            "per_weight": self.weight_count,
            "per_round": self.weight_count * math.log2(self.rank_count),
            "unthreaded": (self.thread_count - 1) * row_count * self.flops_per_row,
            "fixed": 1,
        }
        return {f"{phase}_{name}": pass_count * multiplier for name, multiplier in terms.items()}

    def compute_terms(self) -> dict[str, dict[str, float]]:
        """Return the multiplier of each coefficient, by phase, in order of importance."""
        terms = {
            phase: {name: self.step_count * multiplier for name, multiplier in step_terms.items()}
            for phase, step_terms in self._compute_step_terms().items()
        }
        if self.fit_row_count:
            terms["full_batch"] = self._compute_pass_terms("full_batch", self.iteration_count)
            terms["setup"] = self._compute_pass_terms("setup", 1)
        return terms


def get_interconnect(measurement: Measurement) -> InterconnectModel:
    if measurement.rank_count == 1:
        return InterconnectModel(0, math.inf)
    return InterconnectModel(measurement["latency"], measurement["bandwidth"])


def _compute_phase_seconds(measurement: Measurement) -> dict[str, float]:
    """Return the measured time of each phase, less the part that the interconnect model explains."""
    seconds = measurement.compute_phase_seconds()
    seconds["compute"] += seconds.pop("shuffle") + seconds.pop("wait")
    seconds["exchange"] = seconds.pop("allreduce")
    transfer = Workload.from_measurement(measurement).compute_transfer_seconds(get_interconnect(measurement))
    return {phase: value - transfer.get(phase, 0) for phase, value in seconds.items()}


def _fit_phase(phase: str, measurements: list[Measurement]) -> dict[str, float]:
    """Fit by non-negative least squares on relative errors. A term collinear with earlier ones is omitted."""
    terms = [Workload.from_measurement(measurement).compute_terms()[phase] for measurement in measurements]
    weights = np.array([1 / measurement.seconds for measurement in measurements])
    columns: dict[str, np.ndarray] = {}
    norms: dict[str, float] = {}
    for name in terms[0]:
        column = weights * [row[name] for row in terms]
        norms[name] = float(np.linalg.norm(column)) or 1.0
        # The tolerance hides the small differences between requested and mean batch sizes.
        if np.linalg.matrix_rank([*columns.values(), column / norms[name]], tol=0.01) > len(columns):
            columns[name] = column / norms[name]
    if not columns:
        return {}
    seconds = [_compute_phase_seconds(measurement)[phase] for measurement in measurements]
    solution = nnls(np.transpose(list(columns.values())), weights * seconds)[0]
    return {name: float(value) / norms[name] for name, value in zip(columns, solution, strict=True)}


@dataclass
class CostModel:
    coefficients: dict[str, float]  # seconds

    @classmethod
    def fit(cls, measurements: list[Measurement]) -> Self:
        phases = _compute_phase_seconds(measurements[0])
        return cls({name: value for phase in phases for name, value in _fit_phase(phase, measurements).items()})

    def predict_seconds(self, workload: Workload, interconnect: InterconnectModel) -> float:
        terms = (term for phase in workload.compute_terms().values() for term in phase.items())
        transfer_seconds = sum(workload.compute_transfer_seconds(interconnect).values())
        return transfer_seconds + sum(self.coefficients.get(name, 0) * multiplier for name, multiplier in terms)
