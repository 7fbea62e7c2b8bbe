"""Encoding free text, against scikit-learn's HashingVectorizer."""

from functools import partial

from benchmarks.contenders import try_measurement
from benchmarks.downloads import fetch_table
from benchmarks.launching import get_python_command, run_task
from benchmarks.tables import format_ratio, format_table, format_time
from benchmarks.timing import Measurement, Measurements, repeat_timing, time_call

TITLE = "Encoding free text"
FILE_NAME = "features.json"
WORKLOADS = ["reviews"]
_MAX_LENGTHS = {"words and pairs": 2, "words only": 1}  # of a term, in words
COLUMN = "Review Text"


def read_documents() -> list[str]:
    from pyarrow import parquet

    return parquet.read_table(fetch_table("clothing_reviews"))[COLUMN].fill_null("").to_pylist()


def time_vectorizer(max_length: int) -> Measurement:
    """A worker task."""
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(ngram_range=(1, max_length), binary=True, alternate_sign=False)
    return repeat_timing(partial(time_call, partial(vectorizer.transform, read_documents())))


def measure_workload(name: str, with_peers: bool) -> Measurements:
    time_peer = partial(run_task, get_python_command("peers"), "sections.text_encoding.time_vectorizer")
    time_own = partial(run_task, get_python_command("mpisgd"), "feature_tasks.time_text_encoding")
    peers = {name: try_measurement(time_peer, max_length=length) for name, length in _MAX_LENGTHS.items() if with_peers}
    return peers | {f"{count} threads": try_measurement(time_own, thread_count=count) for count in (1, 2)}


def format_report(results: dict[str, Measurements]) -> str:
    rows = []
    for row in results.values():
        own = row["1 threads"], row["2 threads"]
        rows += [
            [name, format_time(row.get(name)), *map(format_time, own), *(format_ratio(row.get(name), x) for x in own)]
            for name in _MAX_LENGTHS
        ]
    header = [
        "HashingVectorizer's terms",
        "its time",
        "mpisgd, 1 thread",
        "2 threads",
        "speed-up, 1 thread",
        "2 threads",
    ]
    return (
        "The 23,486 texts of clothing_reviews, from memory to a sparse matrix. HashingVectorizer has one thread. "
        f"mpisgd always encodes words and pairs.\n\n{format_table(header, rows)}"
    )
