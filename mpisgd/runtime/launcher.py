"""How this process was started, read from the environment without initializing MPI."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Each launcher's variables for the rank and the process count. An inner launcher precedes the scheduler around it.
# SLURM_NTASKS is not among them: a plain command in a batch script has it too.
_LAUNCHER_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PALS_RANKID", "PALS_LOCAL_SIZE"),  # Cray PALS gives the count per host only
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("PMIX_RANK", ""),
)


class Launch(NamedTuple):
    """The rank and process count according to the launcher, and the variables that state them."""

    rank: int = 0
    size: int = 1  # 1 if the launcher does not state it
    variables: str = ""

    @property
    def is_parallel(self) -> bool:
        return self.size > 1 or self.rank > 0


def _detach_from_srun_terminal() -> None:
    """In the shell of `srun --pty`, whose sibling tasks have exited, unset the variables that describe that step."""
    task_pid = os.environ.get("SLURM_TASK_PID", "unknown")
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID", "0") != "0" or task_pid == str(os.getpid()):
        return
    task, arguments = Path("/proc", task_pid), []
    with suppress(OSError):
        if not (task / "fd/0").readlink().is_relative_to("/dev/pts"):
            return  # a step that was started from that shell inherits its variables, but not its terminal
        arguments = (task / "cmdline").read_bytes().split(b"\0")[1:-1]
    os.environ.pop("SLURM_STEP_NUM_TASKS", None)
    # MPI_Init would wait for the siblings. But a script's siblings run it too, and mpiexec sets its own variables.
    is_interactive = all(argument.startswith(b"-") for argument in arguments)
    if is_interactive and not {"MPI_LOCALNRANKS", "OMPI_COMM_WORLD_SIZE", "PALS_RANKID"} & set(os.environ):
        for name in [name for name in os.environ if name.startswith(("PMI_", "PMIX_"))]:
            del os.environ[name]


def get_launch() -> Launch:
    """Return what the innermost launcher states about this process. Call it before MPI is initialized."""
    _detach_from_srun_terminal()
    launches = []
    for names in _LAUNCHER_VARIABLES:
        values = {name: int(text) for name in names if (text := os.environ.get(name, "")).isdigit()}
        if values:
            variables = ", ".join(f"{name}={value}" for name, value in values.items())
            launches.append(Launch(values.get(names[0], 0), values.get(names[1], 1), variables))
            if names[1] in values:
                return launches[-1]
    return launches[0] if launches else Launch()


def is_pool_worker() -> bool:
    """Return whether this is a multiprocessing or joblib worker, which has a rank's environment but is not a rank."""
    multiprocessing, joblib = sys.modules.get("multiprocessing"), sys.modules.get("joblib.parallel")
    if multiprocessing and multiprocessing.parent_process():
        return True
    return bool(joblib and joblib.get_active_backend()[0].nesting_level)
