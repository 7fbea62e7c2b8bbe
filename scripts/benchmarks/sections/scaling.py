"""The speed-up of the default fit from a second rank, and from a second thread."""

from benchmarks import workloads
from benchmarks.contenders import run_mpisgd_task
from benchmarks.sections import convergence
from benchmarks.tables import format_ratio, format_table, format_time, format_workload
from benchmarks.timing import Measurements

TITLE = "Two ranks or two threads against one"
WORKLOADS = [
    name
    for name in convergence.WORKLOADS
    if workloads.WORKLOADS[name].is_large and not workloads.WORKLOADS[name].has_l1
]
_CASES = {"1 core": (1, 1), "2 ranks": (2, 1), "2 threads": (1, 2)}  # rank count and thread count


def measure_workload(name: str, with_peers: bool) -> Measurements:
    return {
        case: run_mpisgd_task(rank_count, "time_default_fit", workload=name, thread_count=thread_count)
        for case, (rank_count, thread_count) in _CASES.items()
    }


def format_report(results: dict[str, Measurements]) -> str:
    rows = []
    for name, row in results.items():
        rows.append([format_workload(name), format_time(row["1 core"])])
        for case in ("2 ranks", "2 threads"):
            rows[-1] += [format_time(row[case]), format_ratio(row["1 core"], row[case])]
    header = ["workload", "1 core", "2 ranks", "speed-up", "2 threads", "speed-up"]
    return f"The whole default fit.\n\n{format_table(header, rows)}"
