"""The whole process on a tiny file, with a warm and a cold kernel cache."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import workloads
from benchmarks.contenders import try_measurement
from benchmarks.launching import get_mpisgd_command, run_command, time_command
from benchmarks.tables import format_table, format_time
from benchmarks.timing import Measurement, Measurements, summarize_runs

TITLE = "Start-up"
WORKLOADS = ["heart_scale"]
# The rank count, and whether the kernels are cached.
_CASES = {"no launcher": (None, True), "2 ranks": (2, True), "2 ranks, first run": (2, False)}


def _time_training(path: Path, rank_count: int | None, is_cached: bool) -> Measurement:
    with TemporaryDirectory() as directory:
        command = get_mpisgd_command(rank_count, "train", path, "-o", Path(directory, "model.npz"))
        if is_cached:
            return time_command(command)
        return summarize_runs([run_command(command, {"MPISGD_CACHE_DIR": directory})[0]])


def measure_workload(name: str, with_peers: bool) -> Measurements:
    path = workloads.WORKLOADS[name].required_path
    return {case: try_measurement(_time_training, path, *arguments) for case, arguments in _CASES.items()}


def format_report(results: dict[str, Measurements]) -> str:
    rows = ([name, *(format_time(row[case]) for case in _CASES)] for name, row in results.items())
    table = format_table(["file", *_CASES], rows)
    return f"`mpisgd train` with no options, as a whole process. The first run compiles the kernels.\n\n{table}"
