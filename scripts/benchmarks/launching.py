"""Starting processes in the virtual environments that scripts/benchmark.sh creates."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import Timer
from time import perf_counter
from typing import Any

from benchmarks.cache import BENCH_DIRECTORY
from benchmarks.timing import Measurement, repeat_timing

MPI_LIBRARY = os.environ.get("MPISGD_MPI", "mpich")
SINGLE_THREAD_VARIABLES = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}

_TIMEOUT_SECONDS = 3600
# Unbound, Open MPI's ranks inherit the driver's CPU affinity, as all other processes do.
_LAUNCHER_OPTIONS = {"mpich": [], "openmpi": ["--allow-run-as-root", "--bind-to", "none"]}

Command = Sequence[object]


class CommandError(Exception):
    """A command failed. The message appears in the tables; the command's output goes to stderr."""


def get_environment_directory(environment: str) -> Path:
    """`environment` is "mpisgd" or "peers"."""
    return BENCH_DIRECTORY / "environments" / (MPI_LIBRARY if environment == "mpisgd" else environment)


def get_python_command(environment: str, rank_count: int | None = None) -> list[object]:
    """Return the Python of `environment`, under its mpiexec if `rank_count` is given."""
    bin_directory = get_environment_directory(environment) / "bin"
    launcher = [bin_directory / "mpiexec", *_LAUNCHER_OPTIONS[MPI_LIBRARY], "-n", rank_count] if rank_count else []
    return [*launcher, bin_directory / "python"]


def get_mpisgd_command(rank_count: int | None, *arguments: object) -> list[object]:
    return [*get_python_command("mpisgd", rank_count), "-m", "mpisgd", *arguments]


def _terminate_process(process: subprocess.Popen) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGTERM)  # mpiexec forwards it to the ranks


def run_command(command: Command, variables: dict[str, str] | None = None) -> tuple[float, int]:
    """Return the wall seconds of `command`, and the peak resident bytes of its largest process."""
    with tempfile.TemporaryFile("w+") as output:
        start_time = perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | (variables or {}),
        )
        watchdog = Timer(_TIMEOUT_SECONDS, _terminate_process, [process])
        watchdog.start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
            seconds = perf_counter() - start_time
            process.returncode = os.waitstatus_to_exitcode(status)
        finally:
            watchdog.cancel()
            _terminate_process(process)
        if process.returncode:
            output.seek(0)
            text = output.read()
            print(*command, "\n", text[-3000:], file=sys.stderr)
            is_missing = "ModuleNotFoundError" in text
            raise CommandError("not installed" if is_missing else f"failed with status {process.returncode}")
    return seconds, usage.ru_maxrss * 1024


def time_command(command: Command) -> Measurement:
    """Time whole processes. An untimed run first fills the page, bytecode and kernel caches."""
    peaks = []

    def time_run() -> float:
        seconds, peak_bytes = run_command(command)
        peaks.append(peak_bytes)
        return seconds

    run_command(command)
    return repeat_timing(time_run) | {"peak_bytes": max(peaks)}


def run_task(python_command: Command, task: str, variables: dict[str, str] | None = None, **arguments: Any) -> Any:
    """Return `task(**arguments)` from a new process. `task` is "module.function" in this package."""
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory, "result.json")
        run_command([*python_command, "-m", "benchmarks.worker", task, json.dumps(arguments), result_path], variables)
        return json.loads(result_path.read_text())
