"""The flags of the training settings, derived from their declaration."""

import argparse
from collections.abc import Collection
from typing import Any

from mpisgd.errors import format_flag
from mpisgd.settings import DEFAULTS, SPECS, Settings, validate_settings

_METAVARS = {int: "N", float: "X", tuple: "N,N,..."}
_NAMED_METAVARS = {"init": "MODEL.npz", "checkpoint_every": "SECONDS", "max_time": "SECONDS"}
_PYTHON_ONLY = ("catch_signals",)  # with a checkpoint, a command always does


def parse_integers(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split(","))


def parse_penalty(text: str) -> float | tuple[float, ...] | str:
    if text.lower() == "auto":
        return "auto"
    try:
        return tuple(map(float, text.split(","))) if "," in text else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a number, a list such as 1e-3,1e-4, or auto, got {text!r}"
        ) from None


def normalize_choice(text: str) -> str:
    return text.lower().replace("_", "-")


def add_setting_arguments(parser: argparse.ArgumentParser, names: Collection[str] = SPECS) -> None:
    groups: dict[str, Any] = {}
    for name in names:
        if name in _PYTHON_ONLY:
            continue
        spec, default = SPECS[name], DEFAULTS[name]
        if spec.group not in groups:
            groups[spec.group] = parser.add_argument_group(spec.group)
        options: dict[str, Any] = {
            "help": spec.help + (f" (default: {default})" if default not in (None, ()) and default is not False else "")
        }
        if spec.kind is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif spec.accepts_path:
            options |= {"type": parse_penalty, "metavar": "X|X,Y,...|auto"}
        elif spec.kind is str:
            options |= {"choices": list(spec.choices), "type": normalize_choice}
        else:
            options["type"] = {int: int, float: float, tuple: parse_integers}.get(spec.kind, str)
            options["metavar"] = _NAMED_METAVARS.get(name) or _METAVARS.get(spec.kind, "FILE")
        groups[spec.group].add_argument(format_flag(name), **options)


def get_settings(args: argparse.Namespace, names: Collection[str] = SPECS) -> Settings:
    return validate_settings({name: value for name in names if (value := getattr(args, name, None)) is not None})
