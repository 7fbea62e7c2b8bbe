"""The entry point: command dispatch, and termination of every rank after an error."""

import argparse
import os
import sys
import time
import traceback
from contextlib import nullcontext
from importlib import import_module
from typing import Any, NoReturn

from mpisgd import __version__
from mpisgd.errors import InputError, MpisgdError, is_command_line
from mpisgd.runtime.launcher import get_launch
from mpisgd.runtime.signals import InterruptState
lazy from mpisgd.cli.context import CommandContext
lazy from mpisgd.runtime.communicator import open_communicator

COMMANDS = {
    "train": "train a model on a data set",
    "evaluate": "evaluate a model on labelled data",
    "predict": "write one prediction per row",
    "inspect": "show a model's settings, columns and coefficients",
    "prepare": "encode a data set once, for later runs to memory-map",
    "study": "measure how training scales with ranks and problem size",
    "plot": "plot a study, or learning curves",
    "doctor": "check the MPI library, the launcher and the hosts",
}
_COMMANDS_WITHOUT_MPI = ("inspect", "study", "plot")  # a process that has initialized MPI cannot launch a job

_OVERVIEW = """Mini-batch SGD over MPI, with the same model on any number of ranks.

    mpiexec -n 2 mpisgd train housing.csv --target median_house_value -o model.npz
    mpisgd evaluate model.npz housing.csv

`mpisgd COMMAND --help` describes a command. Exit status: 0 success, 2 invalid usage or input,
75 interrupted with a checkpoint, 1 any other failure."""


def _is_reporting_process() -> bool:
    """Return whether this process prints messages that precede MPI's initialization."""
    launch = get_launch()
    return launch.rank == 0 or launch.rank == launch.size == 1  # without a count, rank 0 cannot detect a mismatch


class _ArgumentParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")

    def print_help(self, file: Any = None) -> None:
        if _is_reporting_process():
            super().print_help(file)


def _import_numpy() -> None:
    """Import NumPy with one OpenBLAS thread, not one per core in every rank. Training raises the limit as needed."""
    user_variables = {"OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"} & set(os.environ)
    if not user_variables:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import_module("numpy")
    if not user_variables:
        del os.environ["OPENBLAS_NUM_THREADS"]


def _parse_arguments(argv: list[str]) -> tuple[Any, argparse.Namespace]:
    """Import only the selected command's module, and return it with the parsed arguments."""
    if not argv or argv[0] not in COMMANDS:
        parser = _ArgumentParser(prog="mpisgd", description=_OVERVIEW)
        parser.add_argument("--version", action="version", version=f"mpisgd {__version__}")
        subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
        for name, summary in COMMANDS.items():
            subparsers.add_parser(name, help=summary)
        parser.parse_args(argv[:1])
    _import_numpy()
    command = import_module(f"mpisgd.cli.{argv[0]}")
    parser = _ArgumentParser(prog=f"mpisgd {argv[0]}", description=command.__doc__)
    command.add_arguments(parser)
    return command, parser.parse_intermixed_args(argv[1:])


def _print_error(error: MpisgdError) -> None:
    print(f"mpisgd: error: {error}", file=sys.stderr, flush=True)


def _run_on_ranks(command: Any, args: argparse.Namespace, interrupt_state: InterruptState, start_time: float) -> int:
    with open_communicator() as communicator:
        try:
            status = command.run(args, CommandContext(communicator, interrupt_state, start_time)) or 0
            sys.stdout.flush()
        except MpisgdError as error:
            status = error.exit_status
            if communicator.rank == 0 and error.args:
                _print_error(error)
        except BaseException as error:
            if isinstance(error, MemoryError):
                _print_error(MpisgdError(f"out of memory on rank {communicator.rank}: {error}"))
            elif not isinstance(error, KeyboardInterrupt | BrokenPipeError):
                print(f"mpisgd: rank {communicator.rank} failed\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            communicator.abort(1)
            return 1
        communicator.barrier()  # a launcher may kill the job at the first failing exit, before rank 0 has printed
    return status


def main(argv: list[str] | None = None) -> int:
    start_time = time.perf_counter() - time.process_time()  # start-up so far was CPU-bound
    argv = sys.argv[1:] if argv is None else argv
    interrupt_state = InterruptState()
    is_command_line.set(True)
    has_checkpoint = any(argument.partition("=")[0] == "--checkpoint" for argument in argv)
    try:
        with interrupt_state.install_signal_handlers(restore=False) if has_checkpoint else nullcontext():
            command, args = _parse_arguments(argv)
            if argv[0] in _COMMANDS_WITHOUT_MPI:
                return command.run(args) or 0
            return _run_on_ranks(command, args, interrupt_state, start_time)
    except MpisgdError as error:
        if _is_reporting_process():
            _print_error(error)
        else:
            time.sleep(1)  # let the first process print, since no barrier is available
        return error.exit_status
    except KeyboardInterrupt:
        return 1
