"""The figures of a study. Oversubscribed runs appear in none of them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mpisgd.study import plot_style as style
from mpisgd.study.analysis import Analysis
from mpisgd.study.formatting import format_duration, select_time_unit
from mpisgd.study.plot_style import REFERENCE_LINE, Figure, add_legend, create_figure, get_line_style
from mpisgd.study.scaling import Measurement, Series
from mpisgd.study.summary import ERROR_TOLERANCE, describe_forecast, describe_study

FigureFactories = dict[str, Callable[[], Figure]]  # by file name, without a suffix

_RANGE_CAPTION = "Measured: the median and range of the repeats"
_PHASE_LABELS = {
    "wait": "wait for the slowest rank",
    "allreduce": "Allreduce",
    "full_batch": "full-batch stage",
    "setup": "set-up and evaluation",
}
_PHASE_COLORS = [style.COLORS[index] for index in (5, 0, 4, 1, 2, 3)] + ["0.6"]


def _list_core_counts(*all_series: Series) -> list[int]:
    return sorted({measurement.core_count for series in all_series for measurement in series.timed})


def _get_core_label(*all_series: Series) -> str:
    has_threads = any(measurement.thread_count > 1 for series in all_series for measurement in series.timed)
    return "cores (ranks x threads)" if has_threads else "ranks"


def _plot_ranges(axes: Any, all_series: list[Series], compute_range: Callable[[Series, Measurement], Any]) -> list[Any]:
    """Plot one line per series through the medians, with error bars. Return the lines.

    `compute_range` returns a measurement's minimum, median and maximum, or None to omit it.
    """
    lines = []
    for index, series in enumerate(all_series):
        ranges = [compute_range(series, measurement) for measurement in series.timed]
        minimum, median, maximum = np.transpose([[np.nan] * 3 if values is None else values for values in ranges])
        errors = (median - minimum, maximum - median)
        lines.append(axes.errorbar(_list_core_counts(series), median, errors, capsize=3, **get_line_style(index)))
    style.set_count_axis(axes, _list_core_counts(*all_series), _get_core_label(*all_series))
    return lines


def _compute_efficiency(series: Series, measurement: Measurement) -> np.ndarray:
    return series.compute_speedup(measurement) / series.compute_ideal_speedup(measurement)


def _set_efficiency_axis(axes: Any, title: str) -> None:
    axes.set(title=title, ylim=(0, max(1.1, axes.get_ylim()[1])))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:.0%}")


def _plot_speedup(description: str, all_series: list[Series]) -> Figure:
    counts = _list_core_counts(*all_series)
    has_fraction = any(series.compute_serial_fraction(series.timed[-1]) is not None for series in all_series)
    figure, (left, right, *extra) = create_figure(f"{description}\n{_RANGE_CAPTION}", 2 + has_fraction, 3)
    lines = _plot_ranges(left, all_series, Series.compute_speedup)
    for series in all_series:
        left.plot(_list_core_counts(series), list(map(series.compute_ideal_speedup, series.timed)), **REFERENCE_LINE)
    left.set_title("Scaled speed-up" if all(series.is_weak for series in all_series) else "Speed-up")
    left.set_yscale("log", base=2)
    ticks = np.outer(2.0 ** np.arange(-8, 20), (1, 1.5) if counts[-1] <= 4 * counts[0] else 1).ravel()
    left.set_yticks(ticks[(left.get_ylim()[0] <= ticks) & (ticks <= left.get_ylim()[1])])
    left.yaxis.set_major_formatter(lambda value, _: f"{value:.2g}" if value < 10 else f"{value:,.0f}")
    _plot_ranges(right, all_series, _compute_efficiency)
    lines.append(right.axhline(1, **REFERENCE_LINE))
    _set_efficiency_axis(right, "Efficiency")
    for axes in extra:
        _plot_ranges(axes, all_series, Series.compute_serial_fraction)
        axes.axhline(0, **REFERENCE_LINE)
        axes.set(title="Serial fraction (Karp-Flatt)", xlim=left.get_xlim())
    add_legend(figure, lines, [*(series.label for series in all_series), "ideal"])
    return figure


def _plot_wall_time(description: str, all_series: list[Series]) -> Figure:
    def compute_target_range(_: Series, measurement: Measurement) -> np.ndarray | None:
        return measurement.compute_range("seconds_to_target") if measurement.has_reached_target else None

    figure, (left, right) = create_figure(f"{description}\n{_RANGE_CAPTION}", 2)
    lines = _plot_ranges(left, all_series, lambda _, measurement: measurement.compute_range("total_most"))
    left.set_title("Wall time of a run, without loading")
    style.set_log_axis(left, "y", format_duration)
    right.set_title("Time to the target objective")
    if any(measurement.has_reached_target for series in all_series for measurement in series.timed):
        _plot_ranges(right, all_series, compute_target_range)
        style.set_log_axis(right, "y", format_duration)
    else:
        right.text(0.5, 0.5, "no run reached the target", transform=right.transAxes, ha="center")
        right.set_axis_off()
    add_legend(figure, lines, [series.label for series in all_series])
    return figure


def _plot_phases(description: str, all_series: list[Series]) -> Figure:
    unit_name = "fit" if all_series[0].baseline.is_whole_fit else "step"
    title = f"{description}\nMeasured time of a {unit_name} by phase: the mean over ranks"
    figure, all_axes = create_figure(title, len(all_series), 2 if len(all_series) == 4 else 3, height=2.4)
    for axes, series in zip(all_axes, all_series, strict=True):
        unit, unit_seconds = select_time_unit(max(measurement.seconds for measurement in series.timed))
        phase_seconds = [measurement.compute_phase_seconds() for measurement in series.timed]
        names, top, bars = [f"{count:,}" for count in _list_core_counts(series)], np.zeros(len(series.timed)), []
        for phase, color in zip(phase_seconds[0], _PHASE_COLORS, strict=False):
            heights = np.array([seconds[phase] for seconds in phase_seconds]) / unit_seconds
            bars.append(axes.bar(names, heights, 0.6, top, color=color))
            top = top + heights
        axes.set(title=series.label, xlabel=_get_core_label(series), ylabel=f"{unit} per {unit_name}")
        axes.set_ylim(0, 1.05 * top.max())
        axes.grid(False, axis="x")
    add_legend(figure, bars, [_PHASE_LABELS.get(phase, phase) for phase in phase_seconds[0]])
    return figure


def _plot_performance(description: str, all_series: list[Series]) -> Figure:
    counts, labels = _list_core_counts(*all_series), [series.label for series in all_series]
    title = f"{description}\nMeasured performance by core count and problem size"
    figure, (left, right) = create_figure(title, 2, height=max(3.4, 0.2 * len(all_series)))
    lines = _plot_ranges(left, all_series, lambda _, measurement: measurement.compute_range("rows_per_second"))
    left.set_title("Rows per second")
    style.set_log_axis(left, "y")

    gflops = np.full((len(all_series), len(counts)), np.nan)
    for index, series in enumerate(all_series):
        gflops[index, np.searchsorted(counts, _list_core_counts(series))] = [item["gflops"] for item in series.timed]
    right.imshow(gflops, cmap="Blues", aspect="auto", vmin=0)
    for row, column in np.argwhere(~np.isnan(gflops)):
        color = "white" if gflops[row, column] > 0.6 * np.nanmax(gflops) else "black"
        right.text(column, row, f"{gflops[row, column]:.3g}", ha="center", va="center", color=color)
    right.set_xticks(range(len(counts)), [f"{count:,}" for count in counts])
    right.set_yticks(range(len(labels)), labels)
    right.set(title="GFLOP/s", xlabel=_get_core_label(*all_series))
    right.grid(False)
    add_legend(figure, lines, labels)
    return figure


def _plot_forecast(description: str, analysis: Analysis) -> Figure:
    title = f"{description}\nDashed lines are PREDICTIONS, for {describe_forecast(analysis)}"
    figure, (left, right) = create_figure(title, 2)
    markers = []
    for index, series in enumerate(all_series := analysis.forecast_series):
        counts, seconds, efficiency = analysis.compute_forecast(series)
        # Between powers of two the round count of a collective makes a sawtooth, which hides the trend.
        shown, line_style = (counts & (counts - 1) == 0) | (counts == counts[0]), get_line_style(index)
        core_counts = counts[shown] * series.timed[0].thread_count
        left.plot(core_counts, seconds[shown], "--", color=line_style["color"], linewidth=1.2)
        right.plot(core_counts, efficiency[shown], "--", color=line_style["color"], linewidth=1.2)
        measured = [_compute_efficiency(series, measurement)[1] for measurement in series.timed]
        right.plot(_list_core_counts(series), measured, linestyle="", **line_style)
        measured = [measurement.seconds for measurement in series.timed]
        markers += left.plot(_list_core_counts(series), measured, linestyle="", **line_style)
    right.axhline(0.5, **REFERENCE_LINE)
    left.set_title(f"Predicted time of a {'fit' if analysis.is_whole_fit else 'step'}")
    left.margins(y=0.1)
    style.set_log_axis(left, "y", format_duration)
    _set_efficiency_axis(right, "Predicted efficiency")
    for axes in (left, right):
        style.set_count_axis(axes, [4**power for power in range(6)], _get_core_label(*all_series))
        axes.axvspan(_list_core_counts(*all_series)[-1], core_counts[-1], color="0.96", zorder=0)
        axes.text(0.95, 0.99, "not measured", transform=axes.transAxes, ha="right", va="top", color="0.4")
    add_legend(figure, markers, [f"{series.label} (measured)" for series in all_series])
    return figure


def _plot_model_error(description: str, analysis: Analysis) -> Figure:
    title = f"{description}\nError of the cost model, on configurations that it was not fitted to"
    figure, (axes,) = create_figure(title, 1, height=2.8)
    band, markers = axes.axhspan(-ERROR_TOLERANCE, ERROR_TOLERANCE, color="0.93", zorder=0), []
    axes.axhline(0, **REFERENCE_LINE)
    for index, (_, predictions) in enumerate(analysis.prediction_groups):
        points = [(prediction.measurement.seconds, prediction.relative_error) for prediction in predictions]
        markers += axes.plot(*np.transpose(points), linestyle="", **get_line_style(index))
    limit = max(1.5 * ERROR_TOLERANCE, *map(abs, axes.get_ylim()))
    axes.set(xlabel="measured time", ylabel="relative error", ylim=(max(-limit, -1), limit))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:+.0%}" if abs(value) > 1e-9 else "0")
    style.set_log_axis(axes, "x", format_duration)
    labels = [name for name, _ in analysis.prediction_groups]
    add_legend(figure, [*markers, band], [*labels, f"within {ERROR_TOLERANCE:.0%}"])
    return figure


_OVERLAY_PLOTS = {"speed-up": _plot_speedup, "wall-time": _plot_wall_time, "performance": _plot_performance}


def list_study_figures(analysis: Analysis) -> FigureFactories:
    """Return the figures for which the study has runs."""
    if not analysis.timed_series:
        return {}
    description, plots = describe_study(analysis), _OVERLAY_PLOTS | {"phases": _plot_phases}
    figures: FigureFactories = {name: partial(plot, description, analysis.timed_series) for name, plot in plots.items()}
    if analysis.forecast_series:
        figures["prediction"] = partial(_plot_forecast, description, analysis)
    if analysis.prediction_groups:
        figures["model-error"] = partial(_plot_model_error, description, analysis)
    return figures


def list_comparison_figures(analyses: dict[str, Analysis]) -> FigureFactories:
    """Return the figures that overlay several studies, given by name. Each series keeps its own baseline."""
    description = "\n".join(f"{name}: {describe_study(analysis)}" for name, analysis in analyses.items())
    all_series = [
        replace(series, label=f"{name}: {series.label}")
        for name, analysis in analyses.items()
        for series in analysis.timed_series
    ]
    plots = _OVERLAY_PLOTS if all_series else {}
    return {f"comparison-{name}": partial(plot, description, all_series) for name, plot in plots.items()}
