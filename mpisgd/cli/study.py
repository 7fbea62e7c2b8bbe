"""Measure how training scales with ranks, threads and problem size, on your data or on synthetic rows.

    mpisgd study --ranks 1,2,4 --features 100,1000 -o study
    mpisgd study a9a --ranks 1,2,4 --mode weak --batch-size 512 -o study
    mpisgd study --ranks 1,2,4 --threads 1,4 --features 1000000 --nonzeros 40 --whole-fit -o study
    mpisgd plot study

Run it without mpiexec: it launches each configuration of the grid itself, for a warm-up and then --repeats
timed runs. If a study is interrupted or a configuration fails, the same command resumes it.
"""

import argparse
import math
import shlex
import signal
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mpisgd.cli.input_options import DATA_HELP, add_input_arguments, get_read_options
from mpisgd.cli.setting_options import add_setting_arguments, get_settings, parse_integers
from mpisgd.cli.train import EXIT_INTERRUPTED
from mpisgd.data.matrices import MAX_FEATURE_COUNT
from mpisgd.data.options import ReadOptions
from mpisgd.data.readers.sources import find_source
from mpisgd.errors import InputError, format_flag
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.launcher import get_launch
from mpisgd.runtime.threads import count_usable_cores
from mpisgd.settings import DEFAULTS, SPECS
from mpisgd.study.analysis import Analysis
from mpisgd.study.config import MODES, GridPoint, StudyConfig, build_grid
from mpisgd.study.launching import parse_launcher
from mpisgd.study.running import run_grid
from mpisgd.study.storage import LOG_DIRECTORY, SUMMARY_FILE, Study, write_text
from mpisgd.study.summary import format_summary

_SYNTHETIC_ROW_COUNT, _SYNTHETIC_FEATURE_COUNT = 200_000, 200
_STEP_COUNT = 1000
_WEAK_BATCH_SIZE = 512  # the default of `train` is not proportional to the rank count
_TRAINING_SETTINGS = [
    name
    for name, spec in SPECS.items()
    if spec.group in (SPECS["loss"].group, SPECS["optimizer"].group) and name not in ("batch_size", "init")
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mpisgd study [DATA...] -o DIRECTORY [options]"
    parser.add_argument("data", nargs="*", metavar="DATA", help=f"{DATA_HELP} (default: synthetic rows)")
    parser.add_argument("-o", "--output", metavar="DIRECTORY", required=True, help="output directory of the study")

    add = parser.add_argument_group("grid", "Every combination is one configuration.").add_argument
    for flag, description in {
        "--ranks": "rank counts (default: the powers of two that fit on this machine's cores)",
        "--threads": "thread counts per rank (default: 1)",
        "--rows": f"row counts (default: all of DATA, or {_SYNTHETIC_ROW_COUNT:,} synthetic rows)",
        "--features": f"feature counts of synthetic rows (default: {_SYNTHETIC_FEATURE_COUNT})",
        "--batch-size": f"batch sizes (default: that of `train`, or {_WEAK_BATCH_SIZE} in a weak study)",
    }.items():
        add(flag, type=parse_integers, metavar="N,N,...", help=description)
    mode_help = "strong scaling (the default) fixes the problem; in weak scaling, --rows and --batch-size are per rank"
    add("--mode", choices=MODES, default="strong", help=mode_help)
    add("--nonzeros", type=int, metavar="N", help="make the synthetic rows sparse, with N one-hot fields per row")

    add = parser.add_argument_group("runs").add_argument
    add("--steps", type=int, metavar="N", help=f"SGD steps per run (default: {_STEP_COUNT})")
    add("--whole-fit", action="store_true", help="time whole default fits, to convergence, instead of --steps steps")
    add("--repeats", type=int, default=3, metavar="N", help="timed runs per configuration (default: 3)")
    target_help = "record the time to reach this objective (default: 5%% above the run's final one)"
    add("--target-objective", type=float, metavar="X", help=target_help)
    launcher_help = "such as 'srun --mpi=pmi2'; the rank count replaces {ranks}, or follows as -n N (default: mpiexec)"
    add("--launcher", metavar="COMMAND", help=launcher_help)
    add("--timeout", type=float, default=3600, metavar="SECONDS", help="time limit per configuration (default: 3600)")
    add_input_arguments(parser, training=True)
    add_setting_arguments(parser, _TRAINING_SETTINGS)


def _validate_arguments(args: argparse.Namespace) -> None:
    if get_launch().is_parallel:
        raise InputError("run `mpisgd study` without mpiexec or srun: it launches the ranks itself")
    for name in ("ranks", "threads", "rows", "features", "nonzeros", "batch_size", "repeats", "timeout"):
        given = getattr(args, name)
        for value in given if isinstance(given, tuple) else [] if given is None else [given]:
            if not 0 < value < 2**62:
                raise InputError(f"{format_flag(name)} must be positive and below 2**62, got {value}")
    if not math.isfinite(args.target_objective or 0):
        raise InputError(f"--target-objective must be finite, got {args.target_objective}")
    for name in ("features", "nonzeros"):
        if args.data and getattr(args, name):
            raise InputError(f"--{name} applies to synthetic rows. Omit it, or omit DATA.")
    feature_counts = args.features or [_SYNTHETIC_FEATURE_COUNT]
    if args.nonzeros and not args.nonzeros <= min(feature_counts) <= max(feature_counts) <= MAX_FEATURE_COUNT:
        raise InputError(
            f"--features must be in [{args.nonzeros}, {MAX_FEATURE_COUNT}] with --nonzeros {args.nonzeros}"
        )
    if args.whole_fit and args.steps is not None:
        raise InputError("--steps and --whole-fit are mutually exclusive")
    if args.optimizer == "lbfgs" and not args.whole_fit:
        raise InputError("--optimizer lbfgs takes no SGD steps, so it requires --whole-fit")
    parse_launcher(args.launcher)


def _build_points(args: argparse.Namespace) -> list[GridPoint]:
    core_count, thread_counts = count_usable_cores(), args.threads or [1]
    rank_limit = max(core_count // min(thread_counts), 1)
    points = build_grid(
        args.mode,
        args.ranks or [*(2**power for power in range(rank_limit.bit_length())), rank_limit],
        args.rows or [None if args.data else _SYNTHETIC_ROW_COUNT],
        args.features or [None if args.data else _SYNTHETIC_FEATURE_COUNT],
        args.batch_size or [_WEAK_BATCH_SIZE if args.mode == "weak" else None],
        thread_counts,
    )
    return [point for point in points if args.ranks or point.rank_count == 1 or point.core_count <= core_count]


def _omit_defaults(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value != defaults[name]}


def _create_config(args: argparse.Namespace, points: list[GridPoint]) -> StudyConfig:
    options, settings = get_read_options(args), get_settings(args, [*_TRAINING_SETTINGS, "steps"])
    if not (args.whole_fit or settings.steps):
        settings = replace(settings, steps=_STEP_COUNT)
    given_options = _omit_defaults(asdict(options), asdict(ReadOptions()))
    if not args.data:
        options.reject_options(tuple(given_options), "there is no DATA to read")
    is_partitioned = args.mode == "weak" and args.data and not args.rows
    return StudyConfig(
        mode=args.mode,
        data_paths=args.data,
        data_bytes=sum(file.size for file in find_source(args.data, options, Communicator()).files) if args.data else 0,
        read_options=given_options,
        settings=_omit_defaults(settings.values(), DEFAULTS),
        repeat_count=args.repeats,
        target_objective=args.target_objective,
        launcher=args.launcher,
        max_rank_count=max(point.rank_count for point in points) if is_partitioned else None,
        nonzero_count=args.nonzeros,
    )


def run(args: argparse.Namespace) -> int:
    _validate_arguments(args)
    points, command = _build_points(args), shlex.join(["mpisgd", *sys.argv[1:]])
    with Communicator().propagate_errors():
        study = Study.create_or_resume(Path(args.output), _create_config(args, points), command)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        failure_count = run_grid(study, points, args.timeout)
    except KeyboardInterrupt:
        print("\nmpisgd: interrupted. The finished runs are saved, and the same command resumes.", file=sys.stderr)
        return EXIT_INTERRUPTED
    summary = format_summary(Analysis(study))
    write_text(study.directory / SUMMARY_FILE, summary)
    print(summary, end="")
    if failure_count:
        hint = f"The logs are in {study.directory / LOG_DIRECTORY}, and the same command retries them."
        print(f"mpisgd: {failure_count} of {len(points)} configurations failed. {hint}", file=sys.stderr)
    return 1 if failure_count else 0
