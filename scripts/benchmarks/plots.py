"""Bar charts of mpisgd's time beside the fastest peers', with one panel per workload."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peers import CONVERGENCE_PEERS, EPOCH_PEERS
from benchmarks.tables import format_duration, format_workload, has_time
from benchmarks.timing import Measurements
from benchmarks.workloads import WORKLOADS

_COLUMN_COUNT, _MAX_PEER_COUNT = 3, 2
_MPISGD_COLOR, _PEER_COLOR = "#1f6fb4", "#b4b9bf"


def _plot_workload(axes: Axes, workload: str, measurements: Measurements) -> None:
    timed = {name: measurement for name, measurement in measurements.items() if has_time(measurement)}
    peers = sorted(timed.keys() & {*CONVERGENCE_PEERS, *EPOCH_PEERS}, key=lambda name: timed[name]["seconds"])
    names = ["mpisgd"] * ("mpisgd" in timed) + peers[:_MAX_PEER_COUNT]
    seconds = [timed[name]["seconds"] for name in names]
    bars = axes.barh(names, seconds, 0.7, color=[_MPISGD_COLOR if name == "mpisgd" else _PEER_COLOR for name in names])
    notes = [" (not converged)" * (timed[name].get("gap_ratio", 0) > 1) for name in names]
    axes.bar_label(bars, [format_duration(time) + note for time, note in zip(seconds, notes, strict=True)], padding=3)
    axes.set_title(format_workload(workload), loc="left", fontsize=11, fontweight="bold")
    axes.set(xticks=[], xlim=(0, 1.35 * max(seconds, default=1)), ylim=(_MAX_PEER_COUNT + 0.6, -0.6))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _plot_workloads(results: dict[str, Measurements], title: str, path: Path) -> None:
    if not results:
        return
    row_count = -(-len(results) // _COLUMN_COUNT)
    figure = Figure((12, 0.6 + 1.4 * row_count), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.12)
    figure.suptitle(title, fontsize=13)
    for index, item in enumerate(results.items(), 1):
        _plot_workload(figure.add_subplot(row_count, _COLUMN_COUNT, index), *item)
    figure.savefig(path, dpi=110)


def plot_results(convergence: dict[str, Measurements], epoch: dict[str, Measurements], directory: Path) -> None:
    title = "Time to the optimum on two cores: mpisgd's defaults against tuned peers"
    for file_name, is_real in (("real-data.png", True), ("synthetic-data.png", False)):
        results = {name: row for name, row in convergence.items() if WORKLOADS[name].is_real == is_real}
        _plot_workloads(results, title, directory / file_name)
    _plot_workloads(epoch, "Time of an SGD epoch on two cores", directory / "epoch.png")
