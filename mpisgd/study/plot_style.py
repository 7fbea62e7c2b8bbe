"""The style and file output that all figures share. This is the first module to import matplotlib."""

import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mpisgd.errors import InputError
from mpisgd.runtime.files import atomic_write
from mpisgd.study.formatting import format_count

try:
    import matplotlib as mpl
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
except ImportError:
    raise InputError("`mpisgd plot` requires matplotlib: `pip install matplotlib`") from None

# Okabe and Ito's palette, which colour-blind readers can distinguish.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
REFERENCE_LINE: dict[str, Any] = {"color": "0.55", "linestyle": ":", "linewidth": 1.2, "zorder": 1}
_MARKERS = "osD^vPXh"
_RC_PARAMETERS: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "text.parse_math": False,  # a file name is not a formula
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "mpisgd",  # makes the file reproducible
    "pdf.fonttype": 42,  # TrueType: many publishers reject Type 3 fonts
}
# By file format: metadata that is omitted, to make the file reproducible.
_OMITTED_METADATA = {"png": ["Software"], "svg": ["Date", "Creator"], "pdf": ["CreationDate"]}
_WIDTH_INCHES = 9


def use_plot_style() -> Any:
    """Return the context in which figures must be created and saved."""
    return mpl.rc_context(_RC_PARAMETERS)


def create_figure(title: str, axes_count: int, column_count: int = 2, height: float = 3.4) -> tuple[Figure, list[Any]]:
    column_count = min(column_count, axes_count)
    row_count = math.ceil(axes_count / column_count)
    lines = [wrapped for line in title.splitlines() for wrapped in textwrap.wrap(line, 125)]
    figure = Figure((_WIDTH_INCHES, 0.8 + 0.15 * len(lines) + row_count * height), layout="constrained")
    figure.suptitle("\n".join(lines), fontsize=9)
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(axes_count)]


def get_line_style(index: int) -> dict[str, Any]:
    """Return a colour and a marker. The pair is unique among the first 56 lines."""
    return {"color": COLORS[index % len(COLORS)], "marker": _MARKERS[index % len(_MARKERS)]}


def add_legend(figure: Figure, handles: list[Any], labels: list[str]) -> None:
    column_count = max(1, min(len(labels), 125 // (max(map(len, labels)) + 8)))
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count)
    figure.set_figheight(figure.get_figheight() + 0.17 * (math.ceil(len(labels) / column_count) - 1))


def set_count_axis(axes: Any, counts: list[int], label: str) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.set_xticks([], minor=True)
    axes.set_xlabel(label)


def set_log_axis(axes: Any, name: str, format_tick: Callable[[float], str] = format_count) -> None:
    """Make the axis `name` ("x" or "y") logarithmic. Call it after plotting, since the ticks depend on the range."""
    axes.set(**{f"{name}scale": "log"})
    axis = getattr(axes, f"{name}axis")
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_tick(value)))
    axis.set_minor_formatter(NullFormatter())


def list_figure_paths(stem: Path) -> list[Path]:
    return [stem.with_suffix(f".{file_format}") for file_format in _OMITTED_METADATA]


def save_figure(figure: Figure, stem: Path) -> None:
    for path, keys in zip(list_figure_paths(stem), _OMITTED_METADATA.values(), strict=True):
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:], dpi=150, metadata=dict.fromkeys(keys))
        figure.set_layout_engine("none")  # the other formats reuse the layout, which takes most of the time
