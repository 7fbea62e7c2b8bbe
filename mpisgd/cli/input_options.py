"""The input flags of every command that reads data, derived from ReadOptions."""

import argparse
from dataclasses import fields
from typing import Any

from mpisgd.data.options import COLUMNS, LABELLED, TEXT_FILES, TRAINING, ReadOptions
from mpisgd.errors import format_flag

DATA_HELP = (
    "LIBSVM text or CSV/TSV (plain or compressed), Parquet, .npy, SciPy .npz or a prepared directory. "
    "Several files, a directory or a quoted pattern are one data set"
)


def add_model_and_data(parser: argparse.ArgumentParser, labelled: bool) -> None:
    """Add the arguments of a command that applies a model."""
    parser.add_argument("model", metavar="MODEL", help="a .npz file from `mpisgd train`")
    parser.add_argument("data", metavar="DATA", nargs="+", help=DATA_HELP)
    add_input_arguments(parser, training=False, labelled=labelled)


def add_input_arguments(parser: argparse.ArgumentParser, training: bool, labelled: bool = True) -> None:
    """Add the input flags. Those that determine the encoding are for `training` only, since a model stores it."""
    column_help = "COL is a name, or an index from 0 (negative from the end). Lists take ranges: 1,14-39."
    text_help = "These are detected from the file. Where it is ambiguous, the error names the flag."
    columns, text = parser.add_argument_group(COLUMNS, column_help), parser.add_argument_group(TEXT_FILES, text_help)
    is_offered = {COLUMNS: True, TEXT_FILES: True, LABELLED: labelled, TRAINING: training}
    for option in fields(ReadOptions):
        if is_offered.get(scope := option.metadata["scope"]):
            keywords: dict[str, Any]
            match option.metadata["metavar"]:
                case None:
                    keywords = {"action": argparse.BooleanOptionalAction if option.default is None else "store_true"}
                case tuple(choices):
                    keywords = {"choices": choices, "type": type(choices[0])}
                case metavar:
                    keywords = {"metavar": metavar, "type": int if metavar == "N" else str}
                    keywords["action"] = "append" if option.default == () else "store"
            group = text if scope == TEXT_FILES else columns
            group.add_argument(format_flag(option.name), help=option.metadata["help"], **keywords)


def get_read_options(args: argparse.Namespace) -> ReadOptions:
    given = {field.name: getattr(args, field.name, None) for field in fields(ReadOptions)}
    return ReadOptions(**{name: value for name, value in given.items() if value is not None})
