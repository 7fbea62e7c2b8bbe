"""A penalty path with cross-validation, against the peers' CV estimators."""

from benchmarks.contenders import try_measurement
from benchmarks.launching import get_python_command, run_task
from benchmarks.path_problems import DATA_NAMES, FOLD_COUNT, TEST_FRACTION, VALUE_COUNT
from benchmarks.tables import MISSING, find_fastest_peer, format_ratio, format_table, format_time
from benchmarks.timing import Measurement, Measurements

TITLE = "Penalty paths"
FILE_NAME = "features.json"
WORKLOADS = [f"path-{name}-{penalty}" for penalty in ("l2", "l1") for name in DATA_NAMES]
_PEERS = ["scikit-learn", "glum", "skglm"]


def measure_workload(name: str, with_peers: bool) -> Measurements:
    name, peers = name.removeprefix("path-"), {}
    if with_peers:  # first, since its environment can prepare the data
        peers = try_measurement(run_task, get_python_command("peers"), "peers.paths.time_peers", name=name)
    own = try_measurement(run_task, get_python_command("mpisgd", 2), "feature_tasks.time_path", name=name)
    return {"mpisgd": own} | (dict.fromkeys(_PEERS, peers) if "note" in peers else peers)


def _format_loss(measurement: Measurement) -> str:
    return f"{measurement['test_loss']:.4g}" if "test_loss" in measurement else MISSING


def format_report(results: dict[str, Measurements]) -> str:
    rows = []
    for name, row in results.items():
        own, fastest = row["mpisgd"], find_fastest_peer(row, _PEERS)
        times = [format_time(row.get(contender)) for contender in ("mpisgd", *_PEERS)]
        comparison = [fastest.get("solver", MISSING), format_ratio(fastest, own), *map(_format_loss, (own, fastest))]
        rows.append([name.removeprefix("path-"), *times, *comparison])
    header = ["problem", "mpisgd", *_PEERS, "fastest solver", "speed-up", "test loss", "the peer's"]
    return (
        f"Real data, scaled once for all contenders. Each fits the same {VALUE_COUNT} values on {FOLD_COUNT} folds, "
        f"and then the selected one on all training rows, at its default tolerance. A random {TEST_FRACTION:.0%} of "
        "the rows give the test loss: the log loss, or for nycflights13 the mean squared error. The L2 values are "
        "those of `--l2 auto`, and the L1 values span three decades. mpisgd has 2 ranks. A peer has the fastest of "
        "its solvers, on two folds at once or on two threads, with its workers started and its code compiled. A "
        "variant is stopped once it cannot be the fastest. skglm's solvers are called along a warm-started path, "
        f"since its CV estimator copies the rows for each value.\n\n{format_table(header, rows)}"
    )
