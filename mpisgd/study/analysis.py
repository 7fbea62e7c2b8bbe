"""The analysis of a study: its series, its cost model, that model's holdout errors, and its forecasts."""

from typing import NamedTuple

import numpy as np

from mpisgd.errors import InputError
from mpisgd.study.cost_model import CostModel, Workload, get_interconnect
from mpisgd.study.interconnect import InterconnectModel
from mpisgd.study.scaling import Measurement, Series, group_series
from mpisgd.study.storage import Study

MAX_FORECAST_RANKS = 1024
_MIN_LEAVE_ONE_OUT_COUNT = 3


class HoldoutPrediction(NamedTuple):
    """The cost model's prediction for a measurement that it was not fitted to."""

    label: str
    measurement: Measurement
    predicted_seconds: float

    @property
    def relative_error(self) -> float:
        return self.predicted_seconds / self.measurement.seconds - 1


class Forecast(NamedTuple):
    """Predictions for one series, on every rank count from its first up."""

    rank_counts: np.ndarray
    seconds: np.ndarray
    efficiency: np.ndarray

    def find_half_efficiency(self) -> int | None:
        """Return the smallest rank count whose efficiency is below 0.5."""
        return next(iter(self.rank_counts[self.efficiency < 0.5].tolist()), None)


def _list_timed(study: Study) -> list[tuple[str, Measurement]]:
    return [(series.label, measurement) for series in group_series(study) for measurement in series.timed]


def _predict_holdout(model: CostModel, label: str, measurement: Measurement) -> HoldoutPrediction:
    seconds = model.predict_seconds(Workload.from_measurement(measurement), get_interconnect(measurement))
    return HoldoutPrediction(label, measurement, seconds)


def _get_largest_interconnect(measurements: list[Measurement]) -> InterconnectModel | None:
    max_rank_count = max((measurement.rank_count for measurement in measurements), default=1)
    probes = [get_interconnect(measurement) for measurement in measurements if measurement.rank_count == max_rank_count]
    return InterconnectModel(*np.median(probes, axis=0).tolist()) if max_rank_count > 1 else None


class Analysis:
    def __init__(self, study: Study, interconnect: InterconnectModel | None = None, holdouts: tuple[Study, ...] = ()):
        """Forecasts use `interconnect`, or else the one measured on the most ranks. `holdouts` test the model."""
        for candidate in (study, *holdouts):
            if not candidate.runs:
                raise InputError(f"{candidate.directory}: this study has no finished run")
        self.study, self.series = study, group_series(study)
        self.timed_series = [series for series in self.series if series.timed]
        self.is_whole_fit = self.series[0].baseline.is_whole_fit
        labelled = _list_timed(study)
        measurements = [measurement for _, measurement in labelled]
        self.was_preempted = any(measurement.was_preempted for measurement in measurements)
        self.model = CostModel.fit(measurements) if measurements else None
        self.is_interconnect_given = interconnect is not None
        self.interconnect = interconnect or _get_largest_interconnect(measurements)

        # Forecasts vary the rank count, so they omit a series over thread counts.
        self.forecast_series = [
            series for series in self.timed_series if series.timed[0].thread_count == series.timed[-1].thread_count
        ] * bool(self.interconnect)

        self.leave_one_out: list[HoldoutPrediction] = []
        for label, held_out in labelled if len(measurements) >= _MIN_LEAVE_ONE_OUT_COUNT else ():
            model = CostModel.fit([measurement for measurement in measurements if measurement is not held_out])
            self.leave_one_out.append(_predict_holdout(model, label, held_out))
        self.holdouts: list[tuple[str, list[HoldoutPrediction]]] = []
        for holdout in holdouts:
            if not (self.model and (timed := _list_timed(holdout))):
                raise InputError(f"--check {holdout.directory}: both studies need runs that are not oversubscribed")
            if timed[0][1].is_whole_fit != self.is_whole_fit:
                raise InputError(f"--check {holdout.directory}: both studies must use --whole-fit, or neither")
            predictions = [_predict_holdout(self.model, *item) for item in timed]
            self.holdouts.append((holdout.directory.resolve().name, predictions))

    @property
    def prediction_groups(self) -> list[tuple[str, list[HoldoutPrediction]]]:
        return [("leave-one-out", self.leave_one_out)] * bool(self.leave_one_out) + self.holdouts

    def compute_forecast(self, series: Series) -> Forecast:
        assert self.model and self.interconnect
        first = Workload.from_measurement(series.timed[0])
        rank_counts = np.arange(first.rank_count, max(MAX_FORECAST_RANKS, series.timed[-1].rank_count) + 1)
        workloads = [first.scale_to(rank_count, series.is_weak) for rank_count in rank_counts.tolist()]
        seconds = np.array([self.model.predict_seconds(workload, self.interconnect) for workload in workloads])
        speedup = self.model.predict_seconds(Workload.from_measurement(series.baseline), self.interconnect) / seconds
        speedup *= rank_counts / series.baseline.rank_count if series.is_weak else 1
        ideal = rank_counts * first.thread_count / series.baseline.core_count
        return Forecast(rank_counts, seconds, speedup / ideal)
