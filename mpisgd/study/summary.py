"""A study as text: the measurements, the cost model's errors, and its forecasts."""

import statistics
import textwrap

from mpisgd.runtime.memory import format_bytes
from mpisgd.study.analysis import Analysis, HoldoutPrediction
from mpisgd.study.formatting import format_count, format_duration, format_records
from mpisgd.study.scaling import MIN_CPU_FRACTION, Measurement, Series

ERROR_TOLERANCE = 0.2  # the relative error up to which a prediction counts as accurate


def describe_study(analysis: Analysis) -> str:
    config, runs = analysis.study.config, analysis.study.runs
    paths = config.data_paths
    data = paths[0].rstrip("/").rpartition("/")[2] if paths else "synthetic data"
    data += f" with {config.nonzero_count:,} non-zeros per row" if config.nonzero_count else ""
    data += f" and {len(paths) - 1} more" * (len(paths) > 1)
    hidden_sizes = ",".join(map(str, config.settings.get("hidden", ())))
    model = f"hidden layers {hidden_sizes}" if hidden_sizes else "linear model"
    machines = "; ".join(sorted({f"{run['machine']}, {run['mpi']}" for run in runs}))
    warning = ", possibly under other load" * analysis.was_preempted
    length = "whole fits" if analysis.is_whole_fit else f"{runs[0]['steps']:,} steps"
    return f"{config.mode.capitalize()} scaling on {data}, {model}, {length}; {machines}{warning}"


def describe_forecast(analysis: Analysis) -> str:
    rank_count = max(series.timed[-1].rank_count for series in analysis.timed_series)
    origin = "given" if analysis.is_interconnect_given else f"measured on {rank_count} ranks"
    return f"{analysis.interconnect} ({origin}); unmeasured beyond {rank_count} rank{'s' * (rank_count > 1)}"


def _format_measurement(series: Series, measurement: Measurement) -> dict[str, str]:
    details = {"run": format_duration(measurement["total_most"])}
    if measurement.is_whole_fit:
        details = {"steps": f"{measurement['steps']:,.0f}", "iterations": f"{measurement['iterations']:,.0f}"}
    row = {
        "rows x features": series.label if measurement is series.measurements[0] else "",
        "ranks": f"{measurement.rank_count}{'*' * measurement.is_oversubscribed}{'!' * measurement.was_preempted}",
        "threads": str(measurement.thread_count),
        "fit" if measurement.is_whole_fit else "step": format_duration(measurement.seconds),
        "rows/s": format_count(measurement["rows_per_second"]),
        "GFLOP/s": f"{measurement['gflops']:.3g}",
        "speed-up (range)": "",
        "efficiency": "",
        "serial fraction": "",
        **details,
        "memory per rank": format_bytes(measurement["peak_memory_most"]),
        "digest": measurement.runs[0]["digest"][:8],
    }
    if not measurement.is_oversubscribed:
        minimum, median, maximum = series.compute_speedup(measurement)
        row["speed-up (range)"] = f"{median:.2f} ({minimum:.2f}-{maximum:.2f})"
        row["efficiency"] = f"{median / series.compute_ideal_speedup(measurement):.0%}"
        if (fractions := series.compute_serial_fraction(measurement)) is not None:
            row["serial fraction"] = f"{fractions[1]:.3f}"
    return row


def _format_measurements(analysis: Analysis) -> str:
    rows = [_format_measurement(series, item) for series in analysis.series for item in series.measurements]
    lines = [f"Measured: medians of {analysis.study.config.repeat_count} repeats", format_records(rows)]
    if any(run["oversubscribed"] for run in analysis.study.runs):
        lines.append("* oversubscribed: excluded from speed-ups, figures and the cost model")
    if analysis.was_preempted:
        lines.append(f"! a rank's CPU time was under {MIN_CPU_FRACTION:.0%} of the wall time")
    return "\n".join(lines)


def _format_error_statistics(name: str, predictions: list[HoldoutPrediction]) -> dict[str, str]:
    errors = [prediction.relative_error for prediction in predictions]
    return {
        "held out": name,
        f"within {ERROR_TOLERANCE:.0%}": f"{sum(abs(error) <= ERROR_TOLERANCE for error in errors)} of {len(errors)}",
        "median error": f"{statistics.median(map(abs, errors)):.0%}",
        "worst error": f"{max(errors, key=abs):+.0%}",
    }


def _format_model_errors(analysis: Analysis) -> str:
    if not analysis.prediction_groups:
        return "The cost model is unchecked: that requires at least three configurations."
    rows = [_format_error_statistics(*group) for group in analysis.prediction_groups]
    return f"Error of the cost model, on configurations that it was not fitted to\n{format_records(rows)}"


def _format_holdout(name: str, predictions: list[HoldoutPrediction]) -> str:
    rows = [
        {
            "rows x features": prediction.label,
            "ranks": str(prediction.measurement.rank_count),
            "threads": str(prediction.measurement.thread_count),
            "measured": format_duration(prediction.measurement.seconds),
            "predicted": format_duration(prediction.predicted_seconds),
            "error": f"{prediction.relative_error:+.0%}",
        }
        for prediction in predictions
    ]
    return f"Times of {name}\n{format_records(rows)}"


def _format_forecasts(analysis: Analysis) -> str:
    if not analysis.forecast_series:
        return "No predictions: they require a run on at least two ranks, or `mpisgd plot --latency --bandwidth`."
    rows = []
    for series in analysis.forecast_series:
        forecast = analysis.compute_forecast(series)
        seconds = dict(zip(forecast.rank_counts.tolist(), map(format_duration, forecast.seconds), strict=True))
        limit = forecast.find_half_efficiency()
        rows.append(
            {"rows x features": series.label}
            | {f"on {rank_count:,}": seconds.get(rank_count, "") for rank_count in (4, 16, 64, 256, 1024)}
            | {"efficiency under 50%": f"from {limit:,} ranks" if limit else "never"}
        )
    unit = "fit" if analysis.is_whole_fit else "step"
    return f"PREDICTED {unit} time, for {describe_forecast(analysis)}\n{format_records(rows)}"


def format_summary(analysis: Analysis) -> str:
    sections = [describe_study(analysis), _format_measurements(analysis)]
    if failures := analysis.study.read_failures():
        sections.append("\n".join(["Failed", *(f"{name}: {reason}" for name, reason in failures.items())]))
    if analysis.model:
        coefficients = ", ".join(f"{name} {value:.3g}" for name, value in analysis.model.coefficients.items() if value)
        sections += [_format_model_errors(analysis), *(_format_holdout(*holdout) for holdout in analysis.holdouts)]
        sections += [_format_forecasts(analysis), textwrap.fill(f"Cost model, in seconds: {coefficients}", 120)]
    return "\n\n".join(sections) + "\n"
