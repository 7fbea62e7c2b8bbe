"""From a large text file to encoded rows in memory, against pyarrow's parse of the same file."""

from pathlib import Path

from benchmarks.cache import CACHE_DIRECTORY, scale_row_count
from benchmarks.contenders import run_mpisgd_task, run_peer_task
from benchmarks.launching import get_python_command, run_task
from benchmarks.tables import MISSING, format_megabytes, format_ratio, format_table, format_time, has_time
from benchmarks.timing import Measurements

TITLE = "Loading"
# By file: the row count for about 1 GB, and the target column.
_FILES = {
    "click-log.tsv": (3_900_000, "0"),
    "mixed.csv": (5_200_000, "y"),
    "dense.csv": (3_750_000, "y"),
    "text.svm": (1_150_000, None),
    "dense.svm": (2_900_000, None),
}
WORKLOADS = list(_FILES)
_WARM_UP_ROW_COUNT = 20_000


def get_file(name: str, row_count: int | None = None) -> Path:
    """Return the synthetic file `name`, generating it on first use. text.vw has the rows of text.svm."""
    row_count = row_count or scale_row_count(_FILES[name.replace(".vw", ".svm")][0])
    path = CACHE_DIRECTORY / f"files/{row_count}-{name}"
    if not path.exists():
        run_task(get_python_command("peers"), "synthetic_files.write_file", name=name, row_count=row_count)
    return path


def measure_workload(name: str, with_peers: bool) -> Measurements:
    path, target = get_file(name), _FILES[name][1]
    paths = {"warm_up_path": str(get_file(name, _WARM_UP_ROW_COUNT)), "path": str(path)}
    with path.open("rb") as file:  # fills the page cache
        while file.read(2**24):
            pass
    measurements = {"mpisgd": run_mpisgd_task(2, "time_loading", read_options={"target": target}, **paths)}
    if with_peers and target:
        measurements["pyarrow"] = run_peer_task("time_arrow_parse", **paths)
    return measurements | {"file": {"bytes": path.stat().st_size}}


def format_report(results: dict[str, Measurements]) -> str:
    rows = []
    for name, row in results.items():
        own, arrow, size = row["mpisgd"], row.get("pyarrow"), row["file"]["bytes"]
        rate = f"{format_megabytes(size / own['seconds'])}/s" if has_time(own) else MISSING
        rows.append([name, format_megabytes(size), format_time(own), rate, format_megabytes(own.get("peak_bytes"))])
        rows[-1] += [format_time(arrow), format_ratio(own, arrow)]
    header = ["file", "size", "mpisgd", "throughput", "peak per rank", "pyarrow", "time over pyarrow's"]
    return (
        "Synthetic files, from the page cache. `load_shard` parses and encodes them on 2 ranks; pyarrow only parses, "
        f"on 2 threads.\n\n{format_table(header, rows)}"
    )
