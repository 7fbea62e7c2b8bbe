"""An SGD epoch, including the shuffle, against the peers that run SGD and against hardware limits."""

from benchmarks.contenders import run_mpisgd_task, time_peer_epoch
from benchmarks.tables import format_ratio, format_table, format_time, format_workload, has_time
from benchmarks.timing import Measurement, Measurements
from benchmarks.workloads import EPOCH_BATCH_SIZE

TITLE = "Time of an epoch"
# PyTorch is timed on dense rows, where it is the fastest peer or close to it, and Vowpal Wabbit on sparse rows.
_PEERS = {
    "network": ["scikit-learn SGD", "PyTorch", "PyTorch DDP"],
    "narrow": ["scikit-learn SGD", "PyTorch"],
    "wide": ["scikit-learn SGD", "PyTorch"],
    "text": ["scikit-learn SGD", "Vowpal Wabbit"],
    "click": ["scikit-learn SGD", "Vowpal Wabbit"],
}
WORKLOADS = list(_PEERS)
_LIMITS = {
    "network": "the network's matrix products alone take",
    "wide": "one sequential read of wide takes",
}


def measure_workload(name: str, with_peers: bool) -> Measurements:
    measurements = {"mpisgd": run_mpisgd_task(2, "time_epoch", workload=name, batch_size=EPOCH_BATCH_SIZE)}
    if name == "wide":
        measurements["limit"] = run_mpisgd_task(2, "time_memory_limit", workload=name)
    if name == "network":
        measurements["limit"] = run_mpisgd_task(2, "time_blas_limit", workload=name, batch_size=EPOCH_BATCH_SIZE)
    return measurements | {peer: time_peer_epoch(peer, name) for peer in _PEERS[name] if with_peers}


def _format_peer(peer: Measurement | None, own: Measurement) -> str:
    return f"{format_time(peer)} ({format_ratio(peer, own)})" if has_time(peer) else format_time(peer)


def format_report(results: dict[str, Measurements]) -> str:
    peers = list(dict.fromkeys(peer for names in _PEERS.values() for peer in names))
    rows = (
        [format_workload(name), format_time(row["mpisgd"]), *(_format_peer(row.get(p), row["mpisgd"]) for p in peers)]
        for name, row in results.items()
    )
    parts = [
        f"Batch size {EPOCH_BATCH_SIZE:,}, on 2 ranks, with the default optimizer. The peers run plain SGD, their "
        "cheapest optimizer. mpisgd's speed-up is in parentheses.\n",
        format_table(["workload", "mpisgd", *peers], rows),
        "![Time of an epoch](epoch.png)\n",
    ]
    for name, row in results.items():
        if has_time(row.get("limit")) and has_time(row["mpisgd"]):
            fraction = row["limit"]["seconds"] / row["mpisgd"]["seconds"]
            limit = f"On two cores, {_LIMITS[name]} {format_time(row['limit'])}"
            parts.append(f"{limit}, so the epoch runs at {fraction:.0%} of that limit.\n")
    return "\n".join(parts)
