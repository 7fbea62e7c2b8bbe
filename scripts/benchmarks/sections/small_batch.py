"""Small batches, where the overhead per step dominates."""

from benchmarks.contenders import run_mpisgd_task, time_peer_epoch
from benchmarks.tables import format_ratio, format_table, format_time, format_workload
from benchmarks.timing import Measurements

TITLE = "Batch size 32"
WORKLOADS = ["narrow"]
_PEER = "scikit-learn SGD"


def measure_workload(name: str, with_peers: bool) -> Measurements:
    measurements = {"mpisgd": run_mpisgd_task(1, "time_epoch", workload=name, batch_size=32)}
    return measurements | ({_PEER: time_peer_epoch(_PEER, name)} if with_peers else {})


def format_report(results: dict[str, Measurements]) -> str:
    rows = []
    for name, row in results.items():
        own, peer = row["mpisgd"], row.get(_PEER)
        rows.append([format_workload(name), format_time(own), format_time(peer), format_ratio(peer, own)])
    return f"An epoch on one core.\n\n{format_table(['workload', 'mpisgd', _PEER, 'speed-up'], rows)}"
