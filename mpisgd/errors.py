"""Expected errors, which get one message and no traceback, and how messages name options."""

from contextvars import ContextVar

is_command_line = ContextVar("is_command_line", default=False)

_PYTHON_NAMES = {"seed": "random_state"}


def format_flag(name: str) -> str:
    """Return the command-line flag of the option `name`."""
    return "--" + name.replace("_", "-")


def format_option(name: str, value: object = None) -> str:
    """Return an option, with `value` if given, in the caller's syntax: `--loss huber` or `loss='huber'`."""
    if not is_command_line.get():
        return _PYTHON_NAMES.get(name, name) + ("" if value is None else f"={value!r}")
    if value is False:
        return format_flag(f"no_{name}")
    return format_flag(name) + ("" if value is None or value is True else f" {value}")


class MpisgdError(Exception):
    """A failure that is propagated, so that every rank raises it."""

    exit_status = 1


class InputError(MpisgdError, ValueError):
    """Invalid usage or input. The message names the cause, and the file and line where there is one."""

    exit_status = 2


class DivergedError(MpisgdError, ArithmeticError):
    """Training diverged. The message names the setting to change."""


class ConvergenceWarning(UserWarning):
    """Training ended far from the optimum."""
