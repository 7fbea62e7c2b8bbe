"""Parse and encode data once, into a directory that later commands take as DATA.

    mpiexec -n 4 mpisgd prepare 'logs/*.tsv' --target 0 -o train-data
    mpisgd prepare held-out.tsv --like train-data -o test-data
    mpiexec -n 16 mpisgd train train-data -o model.npz

The directory is memory-mapped, on any number of ranks, so sweeps and requeued jobs start at once and the data
may exceed memory. It gives the same model as the original files, and that model applies to such files.
Test or validation data must be prepared --like the training data, so that it has the same features.
"""

import argparse
import os
import sys
from contextlib import ExitStack

from mpisgd.cli.context import CommandContext
from mpisgd.cli.input_options import DATA_HELP, add_input_arguments, get_read_options
from mpisgd.data import prepared, prepared_writer
from mpisgd.data.loading import create_request, list_source_files, read_blocks
from mpisgd.data.shard import Encoding
from mpisgd.errors import InputError
from mpisgd.model import load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", nargs="+", help=DATA_HELP)
    add("-o", "--output", metavar="DIRECTORY", required=True, help="a new directory, or a prepared one to replace")
    add("--like", metavar="MODEL|DIRECTORY", help="use the encoding of this model or prepared directory")
    add("--unlabelled", action="store_true", help="the data has no targets, and is for `predict` only")
    add("--threads", type=int, metavar="N", help="threads per rank (default: the rank's part of the host's cores)")
    add_input_arguments(parser, training=True)


def _read_encoding(path: str) -> Encoding:
    return (prepared.read_manifest(path) if os.path.isdir(path) else load_model(path)).encoding


def run(args: argparse.Namespace, context: CommandContext) -> None:
    communicator = context.communicator
    options = get_read_options(args)
    request = create_request(args.data, options, not args.unlabelled, args.threads, communicator)
    if request.source.format == "prepared":
        raise InputError(f"{request.source.name}: is already prepared")
    with communicator.propagate_errors():
        encoding = None if args.like is None else _read_encoding(args.like)
    paths = [*args.data, *filter(None, [args.like])]
    inputs: list = communicator.run_on_root(lambda: list_source_files(paths, options))
    with prepared_writer.create_directory(args.output, inputs, communicator) as directory, ExitStack() as stack:
        with communicator.propagate_errors():
            store = prepared_writer.DiskBlockStore(directory, stack)
        builder = read_blocks(request, encoding, store)
        row_range = prepared_writer.write_directory(builder, directory, request.thread_count, communicator)
    if communicator.rank == 0:
        for note in builder.notes:
            print(note, file=sys.stderr)
        feature_count, storage = builder.encoding["width"], "sparse" if builder.encoding["sparse"] else "dense"
        print(f"{args.output}: {row_range.global_row_count:,} rows, {feature_count:,} features, {storage}")
