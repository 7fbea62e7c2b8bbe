"""The analysis, on runs of a simulated machine whose costs are known."""

import math
from pathlib import Path

import pytest

from mpisgd.errors import InputError
from mpisgd.study.analysis import Analysis
from mpisgd.study.config import GridPoint, StudyConfig, build_grid
from mpisgd.study.interconnect import InterconnectModel
from mpisgd.study.storage import Study
from mpisgd.study.summary import format_summary

INTERCONNECT = InterconnectModel(latency=2e-6, bandwidth=1e9)
PER_FLOP, PER_ROW, PER_UPDATED = 1e-10, 2e-8, 1e-9


def simulate_run(point, interconnect, core_count, iteration_count=0):
    """With `iteration_count`, a whole fit: one epoch, that many full-batch iterations, and a set-up of one pass."""
    rank_count, row_count, feature_count, batch_size, thread_count = point
    weight_count, message_bytes = feature_count + 1, 8 * (feature_count + 5)
    row_seconds = (PER_FLOP * 4 * feature_count + PER_ROW) / point.core_count
    phases = {
        "step_shuffle": 0,
        "step_compute": batch_size * row_seconds,
        "step_wait": 1.0 * (point.core_count > core_count),
        "step_allreduce": interconnect.predict_allreduce(rank_count, message_bytes),
        "step_update": PER_UPDATED * weight_count,
    }
    step_seconds, step_count, pass_seconds = sum(phases.values()), row_count / batch_size, row_count * row_seconds
    batch_seconds = iteration_count * (pass_seconds + interconnect.predict_allreduce(rank_count, 8 * weight_count))
    total_seconds = step_count * step_seconds + batch_seconds + pass_seconds
    throughput = row_count * (1 + iteration_count) / total_seconds if iteration_count else batch_size / step_seconds
    return (
        {"ranks": rank_count, "rows": row_count, "features": feature_count, "batch_size": batch_size}
        | {"threads": thread_count, "oversubscribed": point.core_count > core_count}
        | interconnect._asdict()
        | phases
        | {"step_seconds": step_seconds, "rows_per_second": throughput, "total_most": total_seconds}
        | {"whole_fit": iteration_count > 0, "steps": step_count, "iterations": iteration_count}
        | {"full_batch_mean": batch_seconds, "flops_per_row": 4 * feature_count, "message_bytes": message_bytes}
        | dict.fromkeys(("weights", "updated_weights"), weight_count)
        | dict.fromkeys(("gflops", "peak_memory_most", "cpu_share_least"), 1)
        | dict.fromkeys(("digest", "machine", "mpi"), "simulated")
    )


def simulate_study(
    rank_counts,
    feature_counts,
    batch_sizes,
    mode="strong",
    interconnect=INTERCONNECT,
    core_count=64,
    thread_counts=(1,),
    iteration_count=0,
):
    points = build_grid(mode, rank_counts, [2**20], feature_counts, batch_sizes, thread_counts)
    runs = [simulate_run(point, interconnect, core_count, iteration_count) for point in points]
    return Study(Path("simulated"), StudyConfig(mode), [], runs)


def test_allreduce_time_matches_textbook_algorithms():
    assert INTERCONNECT.predict_allreduce(1, 1e6) == 0
    assert INTERCONNECT.predict_allreduce(2, 1e6) == pytest.approx(2e-6 + 1e-3)
    assert INTERCONNECT.predict_allreduce(1024, 8) == pytest.approx(10 * (2e-6 + 8e-9))
    assert INTERCONNECT.predict_allreduce(1024, 1e6) == pytest.approx(20 * 2e-6 + 2e-3 * 1023 / 1024)


def test_fit_recovers_coefficients_and_predicts_other_interconnect():
    holdout = simulate_study([8, 64], [3000], [512], interconnect=InterconnectModel(5e-5, 1e7))
    analysis = Analysis(simulate_study([1, 2, 4], [10, 100, 1000], [64, 4096]), holdouts=(holdout,))
    fitted = [analysis.model.coefficients[name] for name in ("per_flop", "per_row", "per_updated")]
    assert fitted == pytest.approx([PER_FLOP, PER_ROW, PER_UPDATED], rel=1e-6, abs=0)
    predictions = analysis.leave_one_out + analysis.holdouts[0][1]
    assert len(predictions) == 20 and max(abs(prediction.relative_error) for prediction in predictions) < 1e-6


def test_leave_one_out_fit_excludes_held_out_point():
    study = simulate_study([1, 2, 4], [10, 100, 1000], [64, 4096])
    outlier = study.runs[0]
    outlier["step_compute"] += outlier["step_seconds"]
    outlier["step_seconds"] *= 2
    assert Analysis(study).leave_one_out[0].relative_error == pytest.approx(-0.5)


@pytest.mark.parametrize("mode", ["strong", "weak"])
def test_forecast_finds_rank_count_of_half_efficiency(mode):
    interconnect = InterconnectModel(2e-5, 1e9)
    analysis = Analysis(simulate_study([1, 2], [100], [2048], mode), interconnect)
    forecast = analysis.compute_forecast(analysis.series[0])

    def compute_throughput_per_rank(rank_count):
        (point,) = build_grid(mode, [rank_count], [2**20], [100], [2048])
        return simulate_run(point, interconnect, math.inf)["rows_per_second"] / rank_count

    threshold = compute_throughput_per_rank(1) / 2
    expected = next(rank_count for rank_count in range(1, 1025) if compute_throughput_per_rank(rank_count) < threshold)
    assert forecast.find_half_efficiency() == expected and forecast.rank_counts[-1] == 1024
    assert f"from {expected} ranks" in format_summary(analysis).partition("PREDICTED")[2]


def test_speedup_starts_at_fewest_ranks_and_excludes_oversubscribed_runs():
    study = simulate_study([2, 4, 8], [100], [4096], interconnect=InterconnectModel(1e-12, 1e18), core_count=4)
    analysis = Analysis(study)
    (series,) = analysis.series
    assert [measurement.rank_count for measurement in series.timed] == [2, 4]
    assert series.compute_speedup(series.timed[1]) == pytest.approx([2] * 3, rel=0.01)
    assert series.compute_ideal_speedup(series.timed[1]) == 2
    assert analysis.compute_forecast(series).seconds[8 - 2] < 1e-3 < series.measurements[-1]["step_seconds"]
    (line,) = (line for line in format_summary(analysis).splitlines() if "8*" in line)
    assert "%" not in line


def test_summary_reports_missing_forecast_and_unchecked_model():
    summary = format_summary(Analysis(simulate_study([1], [100], [64])))
    assert "No predictions" in summary and "unchecked" in summary


def test_weak_grid_scales_rows_and_batch_size_with_rank_count():
    assert build_grid("weak", [4, 1, 4], [10], [3], [2]) == [GridPoint(1, 10, 3, 2), GridPoint(4, 40, 3, 8)]
    assert build_grid("weak", [4], [10], [3], [2], [2]) == [GridPoint(4, 40, 3, 8, 2)]


def test_whole_fit_model_predicts_other_sizes_threads_and_iteration_counts():
    study = simulate_study([1, 2, 4], [10, 100, 1000], [64, 4096], thread_counts=[1, 2], iteration_count=5)
    holdout = simulate_study([16], [3000], [512], thread_counts=[4], iteration_count=9)
    analysis = Analysis(study, holdouts=(holdout,))
    (prediction,) = analysis.holdouts[0][1]
    assert prediction.predicted_seconds == pytest.approx(holdout.runs[0]["total_most"], rel=1e-6)
    assert "PREDICTED fit time" in format_summary(analysis)
    with pytest.raises(InputError, match="both studies must use --whole-fit"):
        Analysis(study, holdouts=(simulate_study([1], [10], [64]),))


def test_thread_series_share_baseline_of_one_core():
    single, double = Analysis(simulate_study([1, 2], [100], [4096], thread_counts=[1, 2])).series
    assert double.label == single.label + ", 2 threads" and double.baseline is single.timed[0]
    assert [double.compute_ideal_speedup(measurement) for measurement in double.timed] == [2, 4]
    (threads_only,) = Analysis(simulate_study([1], [100], [4096], thread_counts=[1, 2, 4])).series
    assert [measurement.core_count for measurement in threads_only.timed] == [1, 2, 4]


def test_karp_flatt_metric_recovers_amdahl_serial_fraction():
    study = simulate_study([1, 2, 16], [100], [8], interconnect=InterconnectModel(0, math.inf))
    (series,) = Analysis(study).series
    expected = study.runs[0]["step_update"] / study.runs[0]["step_seconds"]
    assert series.compute_serial_fraction(series.timed[0]) is None
    for measurement in series.timed[1:]:
        assert series.compute_serial_fraction(measurement) == pytest.approx([expected] * 3)
    assert f"{expected:.3f}" in format_summary(Analysis(study))
