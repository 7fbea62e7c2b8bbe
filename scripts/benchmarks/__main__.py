"""Time mpisgd and its peers on two cores, and merge the measurements into results/benchmark/.

    scripts/benchmark.sh                                everything
    scripts/benchmark.sh epoch scaling -w text,click    some sections, on some workloads
    scripts/benchmark.sh convergence --only-mpisgd      compare with the stored peers, and store nothing

docs/performance.md describes the method.
"""

import argparse
import os
import sys
from pathlib import Path
from time import perf_counter

from benchmarks.contenders import get_search_results
from benchmarks.launching import CommandError, get_python_command, run_task
from benchmarks.results import DEFAULT_DIRECTORY, Results
from benchmarks.sections import SECTIONS
from benchmarks.workloads import WORKLOADS, is_prepared


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/benchmark.sh", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    add("-w", "--workloads", type=lambda text: text.split(","), metavar="NAME,...", help="measure only these")
    add("--only-mpisgd", action="store_true", help="run no peer, and store nothing")
    add("--only-search", action="store_true", help="time nothing: cache the data, optima and peers' settings")
    add("--redraw", action="store_true", help="measure nothing: rewrite the tables and plots")
    add("-o", "--output", type=Path, default=DEFAULT_DIRECTORY, help="output directory")
    args = parser.parse_args()
    args.sections = args.sections or list(SECTIONS)
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown section {min(unknown)}: choose from {', '.join(SECTIONS)}")
    names = dict.fromkeys(name for section in args.sections for name in SECTIONS[section].WORKLOADS)
    if unknown := set(args.workloads or []) - set(names):
        parser.error(f"these sections have no workload {min(unknown)}: choose from {', '.join(names)}")
    return args


def _prepare_workload(name: str) -> bool:
    """Fill the cache, in a worker, since a child's peak memory starts from this process's. Return if it succeeded."""
    if name not in WORKLOADS or is_prepared(name):
        return True
    try:
        if not WORKLOADS[name].is_available:
            raise CommandError(f"{WORKLOADS[name].required_path} does not exist")
        run_task(get_python_command("peers"), "workloads.prepare_workload", name=name)
    except CommandError as error:
        print(f"skipping {name}: {error}", file=sys.stderr)
        return False
    return True


def _select_workloads(section: str, args: argparse.Namespace) -> list[str]:
    return [name for name in SECTIONS[section].WORKLOADS if name in (args.workloads or [name])]


def _measure_section(section: str, args: argparse.Namespace, results: Results) -> None:
    names = _select_workloads(section, args)
    for name in filter(_prepare_workload, names):
        start_time = perf_counter()
        results.add_measurements(section, name, SECTIONS[section].measure_workload(name, not args.only_mpisgd))
        print(f"{section}, {name}: took {perf_counter() - start_time:.0f} s", file=sys.stderr)
        if not args.only_mpisgd:
            results.save_files()
    if names:
        print(results.format_section(section, names), flush=True)


def main() -> None:
    args = _parse_arguments()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    if args.only_search:
        for name in filter(_prepare_workload, _select_workloads("convergence", args)):
            converged_count = sum("effort" in variant for variant in get_search_results(name))
            print(f"{name}: {converged_count} variants converged", flush=True)
        return
    results = Results(args.output)
    for section in [] if args.redraw else args.sections:
        _measure_section(section, args, results)
    if not args.only_mpisgd:
        from benchmarks.plots import plot_results  # imported late, to keep this process small

        results.save_files()
        plot_results(results.get_section("convergence"), results.get_section("epoch"), args.output)


main()
