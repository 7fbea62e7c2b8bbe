"""Launching the grid points that a study has not measured yet."""

import sys

from mpisgd.errors import InputError, MpisgdError
from mpisgd.study.config import GridPoint
from mpisgd.study.formatting import format_duration
from mpisgd.study.launching import WorkerResult, launch_worker
from mpisgd.study.scaling import Measurement
from mpisgd.study.storage import LOG_DIRECTORY, Study


def _format_result(result: WorkerResult) -> str:
    if not result.runs:
        return "failed"
    measurement = Measurement(result.runs)
    unit = "fit" if measurement.is_whole_fit else "step"
    return f"{format_duration(measurement.seconds)} per {unit}" + ", oversubscribed" * measurement.is_oversubscribed


def run_grid(study: Study, points: list[GridPoint], timeout: float) -> int:
    """Store each point's runs as it finishes, and continue after a failure. Return the number of failures."""
    pending = [point for point in points if not study.has_runs(point)]
    if finished_count := len(points) - len(pending):
        print(f"{finished_count} of {len(points)} configurations are already measured", file=sys.stderr)
    failures: list[WorkerResult] = []
    for index, point in enumerate(pending, finished_count + 1):
        print(f"[{index}/{len(points)}] {point.name}: ", end="", file=sys.stderr, flush=True)
        result = launch_worker(study, point, timeout)
        if result.runs:
            study.add_runs(point, result.runs)
        else:
            study.add_failure(point, result.error, result.output)
            failures.append(result)
        print(_format_result(result), file=sys.stderr)
        # An input error that repeats, such as a wrong --target, would fail every other point too.
        if not study.runs and result.is_input_error and failures.count(result) > 1:
            break
    if not study.runs:
        if failures[-1].is_input_error:
            raise InputError(failures[-1].error)
        log_directory = study.directory / LOG_DIRECTORY
        raise MpisgdError(f"every configuration failed: {failures[-1].error}. The logs are in {log_directory}.")
    return len(failures)
