"""The peak resident memory of a rank, against the size of its shard."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import workloads
from benchmarks.contenders import try_measurement
from benchmarks.launching import get_mpisgd_command, run_command
from benchmarks.tables import format_megabytes, format_table, format_workload
from benchmarks.timing import Measurement, Measurements

TITLE = "Peak memory per rank"
WORKLOADS = ["flights_3m", "network", "narrow", "wide", "text", "click"]
_RANK_COUNT = 2


def _measure_peak(*arguments: object) -> Measurement:
    with TemporaryDirectory() as directory:
        command = get_mpisgd_command(_RANK_COUNT, "train", *arguments, "-o", Path(directory, "model.npz"))
        run_command(command)  # compiles the kernels
        return {"peak_bytes": run_command(command)[1]}


def measure_workload(name: str, with_peers: bool) -> Measurements:
    workload, directory = workloads.WORKLOADS[name], workloads.get_data_directory(name)
    features_path, labels_path = next(directory.glob("X.np?")), directory / "y.npy"
    options = ["--hidden", workload.hidden_units, "--epochs", 2] if workload.hidden_units else []
    peak = try_measurement(_measure_peak, features_path, "--labels", labels_path, "--loss", workload.loss, *options)
    shard_bytes = (features_path.stat().st_size + labels_path.stat().st_size) / _RANK_COUNT  # uncompressed files
    return {"mpisgd": peak, "shard": {"bytes": shard_bytes}}


def format_report(results: dict[str, Measurements]) -> str:
    rows = (
        [format_workload(name), *map(format_megabytes, (row["shard"]["bytes"], row["mpisgd"].get("peak_bytes")))]
        for name, row in results.items()
    )
    return (
        f"`mpisgd train` on {_RANK_COUNT} ranks, from .npy or .npz files. The peak includes the interpreter, the model "
        f"and the solver's state.\n\n{format_table(['workload', 'shard', 'peak'], rows)}"
    )
