"""Plot studies, or the learning curves and penalty paths of runs, as PNG, SVG and PDF, with a summary table.

    mpisgd plot study
    mpisgd plot study --latency 2 --bandwidth 100 -o infiniband
    mpisgd plot ethernet infiniband -o comparison
    mpisgd plot first.json second.json -o curves

Several studies are overlaid. Without -o, each study's own figures are written to its directory, and overlays and
learning curves to the current directory.
"""

import argparse
import math
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mpisgd.errors import InputError
from mpisgd.runtime.files import check_outputs
from mpisgd.study.analysis import Analysis
from mpisgd.study.figures import FigureFactories, list_comparison_figures, list_study_figures
from mpisgd.study.formatting import format_records
from mpisgd.study.interconnect import InterconnectModel
from mpisgd.study.learning import plot_learning_curves, plot_penalty_paths, read_learning_curve
from mpisgd.study.plot_style import list_figure_paths, save_figure, use_plot_style
from mpisgd.study.storage import SUMMARY_FILE, Study, create_directory, write_text
from mpisgd.study.summary import format_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mpisgd plot DIRECTORY|RUN.json... [options]"
    add = parser.add_argument
    add("inputs", nargs="+", metavar="DIRECTORY|RUN.json", help="output of `mpisgd study` or of `train --report`")
    add("-o", "--output", metavar="DIRECTORY", help="output directory of the figures")
    add = parser.add_argument_group("cost model", "The default interconnect is the study's own.").add_argument
    add("--latency", type=float, metavar="MICROSECONDS", help="latency of a short message between two ranks")
    add("--bandwidth", type=float, metavar="GBIT/S", help="bandwidth at which each rank can send")
    add("--check", action="append", default=[], metavar="DIRECTORY", help="held-out study to predict; repeatable")


def _get_interconnect(args: argparse.Namespace) -> InterconnectModel | None:
    if args.latency is None and args.bandwidth is None:
        return None
    if not (args.latency and args.bandwidth and 0 < args.latency < math.inf and 0 < args.bandwidth < math.inf):
        raise InputError("--latency and --bandwidth must be given together, as finite positive numbers")
    return InterconnectModel(args.latency * 1e-6, args.bandwidth * 1e9 / 8)


class _Output(NamedTuple):
    directory: Path
    figures: FigureFactories
    text_name: str
    text: str

    def list_paths(self) -> list[Path]:
        figure_paths = (path for name in self.figures for path in list_figure_paths(self.directory / name))
        return [self.directory / self.text_name, *figure_paths]

    def write_files(self) -> None:
        write_text(self.directory / self.text_name, self.text)
        with use_plot_style():
            for name, plot in self.figures.items():
                save_figure(plot(), self.directory / name)
        message = f"wrote {', '.join(self.figures)} to {self.directory}, as PNG, SVG and PDF"
        print(message if self.figures else "nothing to plot: every run was oversubscribed", file=sys.stderr)


def _list_study_outputs(directories: list[Path], args: argparse.Namespace) -> list[_Output]:
    """The last output's text covers every study."""
    interconnect, holdouts = _get_interconnect(args), tuple(Study.open(Path(name)) for name in args.check)
    analyses = {str(path): Analysis(Study.open(path), interconnect, holdouts) for path in directories}
    outputs = [
        _Output(Path(args.output or name), list_study_figures(analysis), SUMMARY_FILE, format_summary(analysis))
        for name, analysis in analyses.items()
    ]
    if len(outputs) == 1:
        return outputs
    text = "\n".join(f"{name}\n{output.text}" for name, output in zip(analyses, outputs, strict=True))
    comparison = _Output(Path(args.output or "."), list_comparison_figures(analyses), "comparison.txt", text)
    return [comparison] if args.output else [*outputs, comparison]


def run(args: argparse.Namespace) -> None:
    directories = [Path(name) for name in args.inputs if Path(name).is_dir()]
    curves = [read_learning_curve(name) for name in args.inputs if Path(name) not in directories]
    if (_get_interconnect(args) or args.check) and not directories:
        raise InputError("--latency, --bandwidth and --check require a study's directory")
    outputs = _list_study_outputs(directories, args) if directories else []
    text = outputs[-1].text if outputs else ""
    if curves:
        table = format_records([curve.summary for curve in curves]) + "\n"
        figures: FigureFactories = {"learning": partial(plot_learning_curves, curves)}
        if paths := {curve.name: curve.penalty_path for curve in curves if curve.penalty_path}:
            figures["path"] = partial(plot_penalty_paths, paths)
        outputs.append(_Output(Path(args.output or "."), figures, "learning.txt", table))
        text += table
    for output in outputs:
        create_directory(output.directory)
    check_outputs([str(path) for output in outputs for path in output.list_paths()], [curve.name for curve in curves])
    print(text, end="", flush=True)
    for output in outputs:
        output.write_files()
