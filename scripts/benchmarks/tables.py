"""Measurements as Markdown tables."""

from collections.abc import Iterable

from benchmarks.timing import Measurement, Measurements, select_fastest
from benchmarks.workloads import WORKLOADS

MISSING = "-"


def format_table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def format_workload(name: str) -> str:
    return name if WORKLOADS[name].is_real else f"{name} (synthetic)"


def format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def format_megabytes(byte_count: float | None) -> str:
    return MISSING if byte_count is None else f"{byte_count / 1e6:,.0f} MB"


def has_time(measurement: Measurement | None) -> bool:
    return measurement is not None and measurement.get("seconds", 0) > 0


def format_time(measurement: Measurement | None) -> str:
    if not has_time(measurement):
        return (measurement or {}).get("note", MISSING)
    return format_duration(measurement["seconds"]) + "†" * (len(measurement.get("runs", [])) == 1)


def format_ratio(numerator: Measurement | None, denominator: Measurement | None) -> str:
    if not (has_time(numerator) and has_time(denominator)):
        return MISSING
    ratio = numerator["seconds"] / denominator["seconds"]
    return f"{ratio:.2g}x" if ratio < 9.95 else f"{ratio:.0f}x"


def find_fastest_peer(measurements: Measurements, peer_names: Iterable[str]) -> Measurement:
    """Return the fastest measurement, with the peer's "name" added."""
    timed = [measurements[name] | {"name": name} for name in peer_names if has_time(measurements.get(name))]
    return select_fastest([{"name": MISSING}, *timed])
