"""Worker tasks that time the peers."""

from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

from benchmarks.peers import create_peer
from benchmarks.peers.peer import Peer, Problem, Settings
from benchmarks.timing import Measurement, Measurements, repeat_timing, select_fastest, summarize_runs, time_call

_LONG_EPOCH_SECONDS = 1.0
_MAX_EFFORT_INCREASES = 3


def _time_epoch(peer: Peer, thread_count: int) -> Measurement:
    def time_fit(epoch_count: int) -> float:
        return peer.time_call(partial(peer.fit, peer.epoch_settings, epoch_count))

    peer.thread_count = thread_count
    with threadpool_limits(thread_count):
        first_seconds = time_fit(1)
        if first_seconds > _LONG_EPOCH_SECONDS:
            measurement = summarize_runs([time_fit(2) - first_seconds])
        else:
            measurement = repeat_timing(lambda: (time_fit(3) - time_fit(1)) / 2)
    if measurement["seconds"] <= 0:
        return {"note": "below the timing noise"}
    return measurement | {"threads": thread_count, "settings": peer.epoch_settings}


def time_epoch(peer_name: str, workload: str) -> Measurement:
    """Time what one more epoch adds to a fit, so that set-up does not count."""
    peer = create_peer(peer_name, Problem(workload))
    peer.prepare_data(peer.epoch_settings)
    thread_counts = (2, 1) if peer.supports_threads(peer.epoch_settings) else (1,)
    return select_fastest([_time_epoch(peer, thread_count) for thread_count in thread_counts])


def _time_fit(peer: Peer, settings: Settings, effort: int, thread_count: int) -> Measurement:
    results = []

    def time_run() -> float:
        results.clear()
        return peer.time_call(lambda: results.append(peer.fit(settings, effort)))

    peer.thread_count = thread_count
    with threadpool_limits(thread_count):
        measurement = repeat_timing(time_run)
    gap_ratio, settings = (
        peer.problem.compute_gap_ratio(results[0]()),
        settings | peer.describe_effort(settings, effort),
    )
    return measurement | {"gap_ratio": gap_ratio, "threads": thread_count, "settings": settings}


def _time_converged_fit(peer: Peer, variant: dict[str, Any], thread_count: int) -> Measurement:
    """Threads change the iterates, so the effort that the search found may be slightly too low."""
    effort = variant["effort"]
    for _ in range(1 + _MAX_EFFORT_INCREASES):
        measurement = _time_fit(peer, variant["settings"], effort, thread_count)
        if measurement["gap_ratio"] <= 1:
            return measurement
        effort += 1 + effort // 8
    return {"note": f"stopped at {measurement['gap_ratio']:.2g} times the tolerance"}


def _time_default_solver(problem: Problem) -> Measurement:
    from benchmarks.peers.scikit import create_estimator

    def time_fit(thread_count: int) -> Measurement:
        with threadpool_limits(thread_count):
            fit = partial(model.fit, problem.X, problem.y)
            return repeat_timing(partial(time_call, fit)) | {"threads": thread_count}

    model = create_estimator(problem)
    measurement = select_fastest(map(time_fit, (2, 1)))
    return measurement | {"gap_ratio": problem.compute_gap_ratio((model.coef_, model.intercept_))}


def time_finalists(workload: str, finalists: list[dict[str, Any]]) -> Measurements:
    """Time the variants that the search selected, and on a small workload scikit-learn's default solver."""
    problem, measurements = Problem(workload), {}
    for variant in finalists:
        best_seconds = select_fastest([{}, *measurements.values()]).get("seconds", float("inf"))
        if problem.workload.is_large and variant["cpu_seconds"] / variant["max_speedup"] > 1.25 * best_seconds:
            continue
        peer = create_peer(variant["peer"], problem)
        peer.prepare_data(variant["settings"])
        candidates = [_time_converged_fit(peer, variant, variant["max_speedup"])]
        seconds = candidates[0].get("seconds", float("inf"))
        if variant["max_speedup"] > 1 and (not problem.workload.is_large or seconds > variant["cpu_seconds"]):
            candidates.append(_time_converged_fit(peer, variant, 1))
        measurements[variant["peer"]] = select_fastest([*candidates, measurements.get(variant["peer"], {})])
    if not problem.workload.is_large:
        measurements["scikit-learn default"] = _time_default_solver(problem)
    return measurements


def time_arrow_parse(warm_up_path: str, path: str) -> Measurement:
    from pyarrow import csv

    is_click_log = path.endswith(".tsv")
    delimiter = "\t" if is_click_log else ","
    options = csv.ReadOptions(autogenerate_column_names=is_click_log), csv.ParseOptions(delimiter=delimiter)
    csv.read_csv(warm_up_path, *options)
    return repeat_timing(partial(time_call, partial(csv.read_csv, path, *options)))
