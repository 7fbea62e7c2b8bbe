"""Apply a model to data, and write one prediction per row, in input order.

    mpisgd predict model.npz new.csv -o predictions.txt
    mpiexec -n 4 mpisgd predict model.npz 'logs/*.tsv' --proba --keep user_id -o scores.csv

Labels come back as they were written in the training data. With --proba or --keep the output is CSV (TSV if
so named) with a header; otherwise it has none. A table's columns are matched to the model's by name, and the
target may be absent. The data is streamed, so it need not fit in memory, and the output appears only once it
is complete. In one process, - reads standard input, and with -o - each row is answered as it arrives.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO

import numpy as np

from mpisgd.cli.context import CommandContext
from mpisgd.cli.input_options import get_read_options
from mpisgd.cli.model_input import ModelInput, add_model_arguments
from mpisgd.data.loading import list_source_files
from mpisgd.data.shard_builder import Chunk
from mpisgd.errors import InputError, MpisgdError
from mpisgd.evaluation.prediction import predict_classes
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.files import atomic_write, check_outputs
lazy from mpisgd.cli import prediction_format
lazy from mpisgd.data import arrow  # they load pyarrow, which other commands may not need

_BLOCK_BYTES = 2**23


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, labelled=False)
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", required=True, help="where to write; - is standard output")
    add("--proba", action="store_true", help="write each class's probability (logistic models)")
    add("--keep", metavar="COL,...", action="append", help="a table's columns to copy, such as an identifier")


def _open_spool_file(output: str) -> IO[bytes]:
    """Return an unnamed file in the directory of `output` if that is writable, since TMPDIR is often small."""
    directory = os.path.dirname(os.path.abspath(output))
    return tempfile.TemporaryFile(dir=directory if os.access(directory, os.W_OK) and directory != "/dev" else None)


def _write_block(file: IO[bytes], block: bytes, output: str) -> None:
    try:
        file.write(block)
        file.flush()  # a consumer of standard output gets each row's prediction as the row arrives
    except BrokenPipeError:  # as after `| head`: stop without a message, also at the final flush
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())
        raise MpisgdError() from None
    except OSError as error:
        raise InputError(f"{output}: cannot write: {error.strerror}") from None


def _write_in_order(output: str, blocks: Iterable[bytes], data: ModelInput, communicator: Communicator) -> int:
    """Write all ranks' `blocks` in rank order, and return the global row count. Collective.

    Only rank 0 opens `output`, so it may be a pipe, or on a disk that other hosts do not mount.
    """
    with ExitStack() as stack:
        with communicator.propagate_errors():
            if communicator.rank > 0:
                file = stack.enter_context(_open_spool_file(output))
            else:
                file = sys.stdout.buffer if output == "-" else stack.enter_context(atomic_write(output))
            for block in blocks:
                _write_block(file, block, output)
        row_count = data.finish_reading()
        for rank, size in enumerate(communicator.allgather(file.tell() if communicator.rank else 0)):
            for offset in range(0, size, _BLOCK_BYTES):
                with communicator.propagate_errors():
                    block = os.pread(file.fileno(), _BLOCK_BYTES, offset) if communicator.rank == rank else b""
                block = communicator.send_to_root(block, rank)
                with communicator.propagate_errors():
                    _write_block(file, block, output)
        with communicator.propagate_errors():
            stack.close()
    return row_count


def run(args: argparse.Namespace, context: CommandContext) -> None:
    communicator = context.communicator
    data = ModelInput(args, False, communicator)
    model = data.model
    if args.output == "/dev/stdout":  # a redirection such as >> must not be replaced
        args.output = "-"
    if args.proba and not model.has_probabilities:
        raise InputError(
            f"--proba needs a model trained with --loss logistic, and {args.model} has --loss {model.loss}"
        )
    if args.output != "-":
        communicator.run_on_root(
            lambda: check_outputs([args.output], [args.model, *list_source_files(args.data, get_read_options(args))])
        )
    has_header = bool(args.proba or args.keep)
    as_csv = has_header or args.output.lower().endswith((".csv", ".tsv"))
    separator = "\t" if args.output.lower().endswith(".tsv") else ","
    labels = prediction_format.format_labels(model.class_names or [], as_csv)

    has_predictions = not args.proba or args.threshold is not None

    def format_chunk(chunk: Chunk, scores: np.ndarray) -> bytes:
        columns = list(map(prediction_format.format_text, chunk.kept))
        if model.classes is None:
            columns.append(prediction_format.format_numbers(model.predict_from_scores(scores)))
        elif has_predictions:
            columns.append(arrow.take(labels, predict_classes(model, scores, args.threshold)))
        if args.proba:
            columns.append(prediction_format.format_probabilities(model.compute_probabilities(scores), separator))
        return prediction_format.format_lines(columns, separator)

    def format_chunks() -> Iterable[bytes]:
        if has_header and communicator.rank == 0:
            names = ["prediction"] * has_predictions + [f"p({name})" for name in model.class_names if args.proba]
            yield prediction_format.format_header([*data.reader.kept, *names], separator)
        yield from data.map_scores(format_chunk)

    row_count = _write_in_order(args.output, format_chunks(), data, communicator)
    if communicator.rank == 0 and args.output != "-":
        print(f"wrote {row_count:,} predictions to {args.output}", file=sys.stderr)
