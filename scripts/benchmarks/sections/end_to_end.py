"""From a large text file to a saved model of one epoch, as whole processes."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.contenders import try_measurement
from benchmarks.launching import get_mpisgd_command, get_python_command, time_command
from benchmarks.sections.loading import get_file
from benchmarks.tables import format_megabytes, format_ratio, format_table, format_time
from benchmarks.timing import Measurement, Measurements, select_fastest

TITLE = "From a file to a model"
FILE_NAME = "features.json"
WORKLOADS = ["text.svm"]
_PEER = "Vowpal Wabbit"
_HASH_BITS = 16  # the fewest for the file's 47,236 features


def _time_vowpal(model_path: Path) -> Measurement:
    command = [*get_python_command("peers"), "-m", "vowpalwabbit", "--data", get_file("text.vw"), "-f", model_path]
    command += ["--quiet", "--loss_function", "logistic", "-b", _HASH_BITS]
    measurement = select_fastest([time_command(command), time_command([*command, "--sgd"])])
    return measurement if model_path.exists() else {"note": "saved no model"}


def measure_workload(name: str, with_peers: bool) -> Measurements:
    path = get_file(name)
    with TemporaryDirectory() as directory:
        command = get_mpisgd_command(2, "train", path, "-o", Path(directory, "model.npz"), "--epochs", 1)
        measurements = {"mpisgd": try_measurement(time_command, command), "file": {"bytes": path.stat().st_size}}
        return measurements | (
            {_PEER: try_measurement(_time_vowpal, Path(directory, "model.vw"))} if with_peers else {}
        )


def format_report(results: dict[str, Measurements]) -> str:
    rows = []
    for name, row in results.items():
        own, peer, size = row["mpisgd"], row.get(_PEER), format_megabytes(row["file"]["bytes"])
        rows.append([f"{name} (synthetic)", size, format_time(own), format_time(peer), format_ratio(peer, own)])
    return (
        "One epoch, as a whole process, from the page cache. mpisgd has 2 ranks. Vowpal Wabbit reads the same rows in "
        "its own text format, with the faster of its default optimizer and plain SGD.\n\n"
        + format_table(["file", "size", "mpisgd", _PEER, "speed-up"], rows)
    )
