"""The sections of the benchmark, in the order of the report. Each module defines:

TITLE, and WORKLOADS, the names of its rows;
measure_workload(name, with_peers), which returns one row's measurements;
format_report(results), which returns Markdown for the measurements by row;
and optionally FILE_NAME, if its measurements are stored apart from the others.
"""

from importlib import import_module

_NAMES = "convergence paths scaling epoch small_batch loading text_encoding end_to_end startup memory growth pytorch"
SECTIONS = {name: import_module(f"{__name__}.{name}") for name in _NAMES.split()}
