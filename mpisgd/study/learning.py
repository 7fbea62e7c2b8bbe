"""Learning curves and penalty paths, from the reports of `mpisgd train --report`."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpisgd.study.formatting import format_duration
from mpisgd.study.plot_style import Figure, add_legend, create_figure, get_line_style
from mpisgd.study.serialization import read_versioned_json
from mpisgd.training.report import FORMAT_VERSION


class LearningCurve(NamedTuple):
    name: str
    history: dict[str, np.ndarray]
    summary: dict[str, str]
    penalty_path: dict[str, Any] | None


def _deserialize_curve(name: str, report: dict[str, Any]) -> LearningCurve:
    records = report["history"]
    columns = ["epoch", "seconds", "objective", *["valid_loss"] * any("valid_loss" in record for record in records)]
    history = {column: np.array([record[column] for record in records], float) for column in columns}
    # Start-up would dominate a short run, and the clock restarts when a run is resumed.
    seconds = history["seconds"]
    intervals = np.diff(seconds, prepend=seconds[:1])
    history["seconds"] = np.cumsum(np.where(intervals < 0, seconds, intervals))
    summary = {
        "report": name,
        "ranks": f"{report['ranks']:,}",
        "epochs": f"{report['epochs']:.4g}",
        "steps": f"{report['steps']:,}",
        "objective": "unfinished" if report["objective"] is None else f"{report['objective']:.6g}",
        "time": format_duration(report["seconds"]["total"]),
    }
    return LearningCurve(name, history, summary, report.get("path"))


def read_learning_curve(path: str) -> LearningCurve:
    return read_versioned_json(Path(path), "report", FORMAT_VERSION, partial(_deserialize_curve, path))


def plot_learning_curves(curves: list[LearningCurve]) -> Figure:
    figure, all_axes = create_figure("Learning curves: the objective on the training rows", 2)
    lines, labels = [], []
    for index, (name, history, *_) in enumerate(curves):
        line_style = get_line_style(index) | {"markevery": max(1, len(history["epoch"]) // 12)}
        for column, dashes, suffix in (("objective", "-", ""), ("valid_loss", "--", ": validation loss")):
            if column in history:
                fill = "none" if suffix else "full"
                for axes, x in zip(all_axes, ("epoch", "seconds"), strict=True):
                    (line,) = axes.plot(history[x], history[column], linestyle=dashes, fillstyle=fill, **line_style)
                lines.append(line)
                labels.append(name + suffix)
    all_axes[0].set(xlabel="epochs", ylabel="objective")
    all_axes[1].set(xlabel="seconds after the first record")
    add_legend(figure, lines, labels)
    return figure


def plot_penalty_paths(paths: dict[str, dict[str, Any]]) -> Figure:
    """`paths` maps a report's name to its `path`."""
    title = "Penalty paths: the band is one standard error over the folds, and the dashed line marks the selected value"
    figure, (loss_axes, count_axes) = create_figure(title, 2)
    lines = []
    for index, path in enumerate(paths.values()):
        line_style, losses, errors = get_line_style(index), np.array(path["valid_loss"]), path["valid_loss_error"]
        lines += loss_axes.plot(path["values"], losses, **line_style)
        if errors:
            loss_axes.fill_between(
                path["values"], losses - errors, losses + errors, color=line_style["color"], alpha=0.2
            )
        count_axes.plot(path["values"], path["nonzero_weights"], **line_style)
        for axes in (loss_axes, count_axes):
            axes.axvline(path["selected"], color=line_style["color"], linestyle="--")
    values = np.concatenate([path["values"] for path in paths.values()])
    scale = {"value": "log"} if values.all() else {"value": "symlog", "linthresh": values[values > 0].min(initial=1)}
    for axes, label in ((loss_axes, "validation loss"), (count_axes, "non-zero weights")):
        axes.set_xscale(**scale)
        axes.xaxis.set_major_formatter("{x:.0e}")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.set(xlabel=" or ".join(sorted({path["parameter"] for path in paths.values()})), ylabel=label)
    add_legend(figure, lines, list(paths))
    return figure
