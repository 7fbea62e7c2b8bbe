"""Formatting of numbers and text tables."""

from mpisgd.runtime.text_table import format_table


def select_time_unit(seconds: float) -> tuple[str, float]:
    """Return the unit in which to print `seconds`, and its length in seconds."""
    return next((unit for unit in (("µs", 1e-6), ("ms", 1e-3)) if seconds < 999.5 * unit[1]), ("s", 1.0))


def format_duration(seconds: float) -> str:
    unit, unit_seconds = select_time_unit(seconds)
    return f"{seconds / unit_seconds:.3g} {unit}" if seconds < 999.5 else f"{seconds:,.0f} s"


def format_count(value: float) -> str:
    """Return three digits and an SI prefix, such as 1.5M."""
    for prefix, factor in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 0.9995 * factor:
            return f"{value / factor:.3g}{prefix}"
    return f"{value:.3g}"


def format_records(records: list[dict[str, str]]) -> str:
    """Return a table whose headings are the keys."""
    return format_table([list(records[0]), *(list(record.values()) for record in records)])
