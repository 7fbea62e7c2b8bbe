"""Launching the ranks of a grid point, and terminating them on a timeout or a signal."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile

from mpisgd.errors import InputError
from mpisgd.runtime.threads import THREAD_VARIABLES
from mpisgd.study.config import GridPoint
from mpisgd.study.serialization import Run
from mpisgd.study.storage import Study

RESULT_PREFIX = "mpisgd-study-result "  # marks the worker's line in the launcher's output
_GRACE_SECONDS = 10  # for a launcher to terminate its ranks


@dataclass
class WorkerResult:
    runs: list[Run] = field(default_factory=list)
    error: str = ""
    is_input_error: bool = False
    output: str = ""


def parse_launcher(launcher: str | None) -> list[str]:
    """Split `launcher` by shell rules, without running a shell. The result contains the placeholder {ranks}."""
    try:
        arguments = ["mpiexec"] if launcher is None else shlex.split(launcher)
    except ValueError as error:
        raise InputError(f"--launcher: {error}") from None
    # A virtual environment's own mpiexec belongs to the MPI library that its mpi4py loads.
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not (arguments and (program := shutil.which(arguments[0], path=search_path))):
        name = " ".join(arguments[:1])
        raise InputError(f"the launcher {name!r} was not found. Load or install an MPI library, or pass --launcher.")
    return [program, *arguments[1:]] + ([] if "{ranks}" in (launcher or "") else ["-n", "{ranks}"])


def _terminate_group(process: subprocess.Popen) -> None:
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, signal_number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)


def launch_worker(study: Study, point: GridPoint, timeout: float) -> WorkerResult:
    launcher = [part.replace("{ranks}", str(point.rank_count)) for part in parse_launcher(study.config.launcher)]
    worker = [sys.executable, "-P", "-m", "mpisgd.study.worker", str(study.directory.absolute())]
    thread_variables = dict.fromkeys(THREAD_VARIABLES, str(point.thread_count))
    # Files instead of pipes, which a rank that outlived its launcher would hold open.
    with TemporaryFile("w+", errors="replace") as stdout, TemporaryFile("w+", errors="replace") as stderr:
        try:
            process = subprocess.Popen(
                [*launcher, *worker, *map(json.dumps, point)],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=os.environ | thread_variables,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(f"cannot run the launcher {launcher[0]}: {error.strerror}") from None
        try:
            failure = f"the launcher exited with status {process.wait(timeout)} and no result"
        except subprocess.TimeoutExpired:
            failure = f"timed out after {timeout:g} s (--timeout)"
        finally:
            _terminate_group(process)
        stdout.seek(0), stderr.seek(0)
        output = stdout.read()
        with suppress(ValueError):
            return WorkerResult(**json.JSONDecoder().raw_decode(output.partition(RESULT_PREFIX)[2])[0])
        return WorkerResult(error=failure, output=output + stderr.read())
