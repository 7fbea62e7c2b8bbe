"""Train a linear model or a neural network, on one process or on many ranks.

    mpiexec -n 2 mpisgd train a9a -o model.npz
    mpiexec -n 2 mpisgd train housing.csv --target median_house_value -o model.npz
    mpisgd train X.npy --labels y.npy --loss logistic --hidden 256 -o model.npz

The defaults come from the data, and a linear model is trained until it has converged.
The batch size counts the rows of all ranks, so more ranks change the time and not the model.
With --checkpoint, an interrupted job exits with status 75, and the same command resumes it.
"""

import argparse
import json
import sys
from contextlib import closing
from dataclasses import replace

from mpisgd.cli.context import CommandContext
from mpisgd.cli.display import ProgressDisplay, describe_plan, describe_run
from mpisgd.cli.input_options import DATA_HELP, add_input_arguments, get_read_options
from mpisgd.cli.model_input import print_warnings
from mpisgd.cli.setting_options import add_setting_arguments, get_settings
from mpisgd.data.loading import list_source_files, read_shard
from mpisgd.data.options import ReadOptions
from mpisgd.errors import InputError
from mpisgd.evaluation.validation import compute_validation_scores
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.files import atomic_write, check_outputs
from mpisgd.runtime.timing import Timer
from mpisgd.selection.session import create_session
from mpisgd.settings import Settings, check_equal_across_ranks
from mpisgd.training.initialization import load_initial_model
from mpisgd.training.interrupts import INTERRUPT_REASONS
from mpisgd.training.migration import read_scaling_version
from mpisgd.training.preparation import prepare_dataset
from mpisgd.training.report import create_report
from mpisgd.training.session import TrainingHooks, TrainingSession

EXIT_INTERRUPTED = 75  # EX_TEMPFAIL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mpisgd train DATA... -o MODEL.npz [options]"
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help=DATA_HELP)
    add("-o", "--output", metavar="MODEL.npz", help="where to write the model")
    add("--valid", metavar="DATA", action="append", help="validation data; repeatable")
    add("--valid-labels", metavar="Y.npy", help="the targets of a validation matrix")
    add("--report", metavar="RUN.json", help="write the settings, history and times, for `mpisgd plot`")
    add("--dry-run", action="store_true", help="read the data, show columns, steps and memory, and stop")
    add("-q", "--quiet", action="store_true", help="show only warnings and errors")
    add_input_arguments(parser, training=True)
    add_setting_arguments(parser)


def _get_valid_options(args: argparse.Namespace) -> ReadOptions:
    options = get_read_options(args)
    if options.labels and not args.valid_labels:
        raise InputError("give the targets of the validation matrix with --valid-labels Y.npy")
    if options.labels:  # a matrix's companion files are for its own rows
        options = replace(options, weight=None, offset=None, exposure=None)
    return replace(options, labels=args.valid_labels)


def _check_paths(args: argparse.Namespace, settings: Settings) -> None:
    """Raise InputError if an output would replace an input. Only -o may replace the model of --init."""
    if not (args.output or args.dry_run):
        raise InputError("the model's path is required: -o MODEL.npz")
    inputs = list_source_files(args.data, get_read_options(args))
    inputs += list_source_files(args.valid, _get_valid_options(args)) if args.valid else []
    check_outputs([args.output, args.report, settings.checkpoint], inputs)
    if settings.init not in ("zeros", "random"):
        check_outputs([args.report, settings.checkpoint], [settings.init])


def _create_session(
    args: argparse.Namespace, settings: Settings, timer: Timer, communicator: Communicator
) -> TrainingSession:
    options, model, valid = get_read_options(args), load_initial_model(settings, communicator), None
    scaling_version = read_scaling_version(settings.checkpoint, communicator)
    with timer.measure_phase("load"):
        shard = read_shard(
            args.data,
            replace(options, warm_start=True, rescales_by_head=scaling_version < 3),
            communicator,
            model.encoding if model else None,
            True,
            settings.threads,
        )
        if args.valid:
            valid = read_shard(
                args.valid, _get_valid_options(args), communicator, shard.encoding, True, settings.threads
            )
            print_warnings([f"{valid.source}: {note}" for note in valid.notes], communicator)
    with timer.measure_phase("prepare"):
        data = prepare_dataset(
            shard, settings, communicator, valid_shard=valid, initial_model=model, scaling_version=scaling_version
        )
        return create_session(settings, data)


def run(args: argparse.Namespace, context: CommandContext) -> int:
    communicator, is_root = context.communicator, context.communicator.rank == 0
    with communicator.propagate_errors():
        settings = get_settings(args)
    communicator.run_on_root(lambda: _check_paths(args, settings))
    check_equal_across_ranks(settings.values(), communicator)
    timer, is_verbose = Timer(context.start_time), is_root and not args.quiet
    session = _create_session(args, settings, timer, communicator)
    if is_verbose:
        print(describe_plan(session), flush=True)
    if args.dry_run:
        return 0

    with closing(ProgressDisplay(session.plan)) as display:
        hooks = TrainingHooks(timer, context.interrupt_state, on_progress=display if is_verbose else None)
        hooks.on_notice = lambda notice: print(f"mpisgd: {notice}", file=sys.stderr)
        result = session.run(hooks)
    is_interrupted = result.reason in INTERRUPT_REASONS
    valid_scores = None
    if not is_interrupted:
        communicator.run_on_root(lambda: session.export_model().save(args.output))
        with timer.measure_phase("evaluate"):
            valid_scores = compute_validation_scores(session)
    report = create_report(session, result, timer, valid_scores)
    with communicator.propagate_errors():
        if is_root and args.report:
            with atomic_write(args.report) as file:
                file.write(json.dumps(report, indent=1).encode() + b"\n")

    if is_interrupted:
        if is_root:
            location = f"at step {result.step_count:,}, saved in {settings.checkpoint}"
            print(f"mpisgd: stopped by {result.reason} {location}. The same command resumes.", file=sys.stderr)
        return EXIT_INTERRUPTED
    if is_verbose:
        print(describe_run(report), flush=True)
    print_warnings([result.warning] if result.warning else [], communicator)
    return 0
