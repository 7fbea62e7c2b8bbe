"""From arrays in memory to a model within the tolerance of the optimum."""

from dataclasses import asdict
from math import inf
from typing import Any

from benchmarks import workloads
from benchmarks.contenders import get_search_results, run_mpisgd_task, run_peer_task
from benchmarks.objective import Optimum
from benchmarks.peers import CONVERGENCE_PEERS
from benchmarks.tables import (
    MISSING,
    find_fastest_peer,
    format_duration,
    format_ratio,
    format_table,
    format_time,
    format_workload,
    has_time,
)
from benchmarks.timing import Measurement, Measurements

TITLE = "Time to the optimum"
_LINEAR_WORKLOADS = {name: workload for name, workload in workloads.WORKLOADS.items() if not workload.hidden_units}
WORKLOADS = sorted(
    _LINEAR_WORKLOADS, key=lambda name: (not _LINEAR_WORKLOADS[name].is_real, not _LINEAR_WORKLOADS[name].is_large)
)
_MAX_FINALIST_COUNT = 3


def _select_finalists(variants: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the converged variants that could be fastest on two cores, in the faster precision of each."""
    converged = sorted((variant for variant in variants if "effort" in variant), key=lambda item: item["cpu_seconds"])
    finalists: dict[tuple[str, str], dict[str, Any]] = {}
    for variant in converged:
        if variant["cpu_seconds"] <= 1.1 * variant["max_speedup"] * converged[0]["cpu_seconds"]:
            finalists.setdefault((variant["peer"], str(variant["settings"] | {"dtype": None})), variant)
    return list(finalists.values())[:_MAX_FINALIST_COUNT]


def _summarize_search(variants: list[dict[str, Any]]) -> dict[str, str]:
    summary = {}
    for name in dict.fromkeys(variant["peer"] for variant in variants):
        own = [variant for variant in variants if variant["peer"] == name]
        if (seconds := min(variant.get("cpu_seconds", inf) for variant in own)) < inf:
            summary[name] = format_duration(seconds)
        else:
            summary[name] = f"over {format_duration(max(variant['limit'] for variant in own))}"
    return summary


def measure_workload(name: str, with_peers: bool) -> Measurements:
    measurements = {"mpisgd": run_mpisgd_task(2, "time_default_fit", workload=name)}
    measurements["problem"] = {
        "objective": asdict(workloads.get_objective(name)),
        **asdict(workloads.get_optimum(name)),
    }
    if with_peers:
        variants = get_search_results(name)
        peers = run_peer_task("time_finalists", workload=name, finalists=_select_finalists(variants))
        measurements |= {peer: {} for peer in CONVERGENCE_PEERS} | ({} if "note" in peers else peers)
        measurements["search"] = _summarize_search(variants)
    return measurements


def _find_fastest_converged(row: Measurements) -> Measurement:
    names = [*CONVERGENCE_PEERS, "scikit-learn default"]
    return find_fastest_peer(row, [name for name in names if row.get(name, {}).get("gap_ratio", inf) <= 1])


def _format_gap(measurement: Measurement) -> str:
    return f"{max(measurement['gap_ratio'], 0):.2g}" if has_time(measurement) else MISSING


def _format_comparison(name: str, row: Measurements) -> list[str]:
    own, peer, problem = row["mpisgd"], _find_fastest_converged(row), row["problem"]
    speedup = "not converged" if own.get("gap_ratio", 0) > 1 else format_ratio(peer, own)
    shape = f"{problem['row_count']:,} x {problem['feature_count']:,}"
    details = [str(own.get("passes", MISSING)), _format_gap(own)]
    return [name, shape, format_time(own), peer["name"], format_time(peer), speedup, *details]


def _format_settings(name: str, row: Measurements) -> list[str]:
    peer, problem = _find_fastest_converged(row), dict(row["problem"])
    objective, optimum = problem.pop("objective"), Optimum(**problem)
    penalty = f"l1 {objective['l1']:g}" if objective["l1"] else "l2 1/rows"
    settings = peer.get("settings", {}) | {"threads": peer.get("threads", MISSING)}
    text = ", ".join(
        f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {value}" for key, value in settings.items()
    )
    tolerance = f"{optimum.tolerance / optimum.value:.2g}"
    return [format_workload(name), f"{objective['loss']}, {penalty}", tolerance, peer["name"], text, _format_gap(peer)]


def format_report(results: dict[str, Measurements]) -> str:
    parts = [
        "mpisgd's time is its whole default fit on 2 ranks, including set-up and the decision to stop. A peer has "
        "the best settings of a search, and is stopped as soon as it is within the tolerance. Below 1x the peer is "
        "faster. The gap is (F - F*) / tolerance, so a model has converged at 1 or less.\n"
    ]
    header = ["workload", "rows x features", "mpisgd", "fastest peer", "its time", "speed-up", "passes", "gap"]
    for title, is_real in (("Real data", True), ("Synthetic data", False)):
        rows = [_format_comparison(*item) for item in results.items() if _LINEAR_WORKLOADS[item[0]].is_real == is_real]
        image = f"![{title}]({title.lower().replace(' ', '-')}.png)\n"
        parts += [f"### {title}\n", format_table(header, rows), image] if rows else []
    rows = [
        [
            name,
            format_time(row["mpisgd"]),
            format_time(default),
            _format_gap(default),
            format_ratio(default, row["mpisgd"]),
        ]
        for name, row in results.items()
        if (default := row.get("scikit-learn default"))
    ]
    if rows:
        parts += [
            "### Against scikit-learn's default solver\n",
            format_table(["workload", "mpisgd", "scikit-learn", "its gap", "speed-up"], rows),
        ]
    search_rows = (
        [format_workload(name), *(row.get("search", {}).get(peer, MISSING) for peer in CONVERGENCE_PEERS)]
        for name, row in results.items()
    )
    header = ["workload", "objective", "tolerance / F*", "peer", "settings", "gap"]
    parts += [
        "### The fastest peer's settings\n",
        format_table(header, (_format_settings(*item) for item in results.items())),
        "### Every peer in the search\n",
        'CPU time on one thread. "over 2 s" means that no variant converged within that limit, and '
        f'"{MISSING}" that the peer was not run on this workload.\n',
        format_table(["workload", *CONVERGENCE_PEERS], search_rows),
    ]
    return "\n".join(parts)
