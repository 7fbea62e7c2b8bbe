"""Seeded synthetic text files of about 1 GB, for the loading and end-to-end sections. `write_file` is a worker task."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks import synthetic
from benchmarks.cache import get_cached_path
from benchmarks.text_files import write_text_file

_BLOCK_ROW_COUNT = 50_000


def sample_zipf(rng: np.random.Generator, value_count: int, shape: Any) -> np.ndarray:
    """Sample integers k in [0, value_count), with probability roughly proportional to 1 / (k + 1)."""
    return np.exp(rng.uniform(0, np.log(value_count + 1), shape)).astype(np.int64) - 1


def _sample_labels(log_odds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (log_odds + rng.logistic(size=len(log_odds)) > 0).astype(np.int8)


def _generate_mixed_table(rng: np.random.Generator, row_count: int) -> pa.Table:
    """12 numeric columns with missing values, 6 quoted text columns and a timestamp."""
    values = rng.lognormal(3, 1, (12, row_count)).round(2)
    columns = {"y": _sample_labels(np.log(values[0]) - 3, rng)}
    columns |= {f"x{index}": pa.array(x, mask=rng.random(row_count) < 0.05) for index, x in enumerate(values)}
    for index, level_count in enumerate((3, 10, 30, 100, 300, 1000)):
        levels = pa.array([f"Level {level}, of {level_count}" for level in range(level_count)])
        columns[f"t{index}"] = levels.take(sample_zipf(rng, level_count, row_count))
    return pa.table(columns | {"timestamp": rng.integers(1.5e9, 1.7e9, row_count).astype("datetime64[s]")})


def _generate_click_log(rng: np.random.Generator, row_count: int) -> pa.Table:
    """Criteo's layout: a label, 13 counts and 26 hexadecimal identifiers, with missing values."""
    counts = sample_zipf(rng, 10_000, (13, row_count))
    columns = {"y": _sample_labels(np.log1p(counts[0]) - 5, rng)}
    columns |= {f"n{index}": pa.array(x, mask=rng.random(row_count) < 0.2) for index, x in enumerate(counts)}
    for index, level_count in enumerate(np.geomspace(4, 1e7, 26).astype(int)):
        codes = ((sample_zipf(rng, level_count, row_count) + index + 1) * 2654435761).astype(">u4")
        cells = np.frombuffer(codes.tobytes().hex().encode(), "S8")
        columns[f"c{index}"] = pa.array(cells, mask=rng.random(row_count) < 0.1).cast(pa.string())
    return pa.table(columns)


def _write_rows(name: str, row_count: int, path: Path) -> None:
    if name in ("mixed.csv", "click-log.tsv"):
        generate = _generate_mixed_table if name == "mixed.csv" else _generate_click_log
        options = {} if name == "mixed.csv" else {"delimiter": "\t", "quoting_style": "none", "include_header": False}
        rng = np.random.default_rng(0)
        with csv.CSVWriter(path, generate(rng, 1).schema, write_options=csv.WriteOptions(**options)) as writer:
            for start in range(0, row_count, _BLOCK_ROW_COUNT):
                writer.write_table(generate(rng, min(_BLOCK_ROW_COUNT, row_count - start)))
        return
    is_text = name.startswith("text.")
    X, y = synthetic.generate_text(row_count, 47_236, seed=7) if is_text else synthetic.generate_dense(row_count, 28, 7)
    write_text_file(path, X, 2 * y - 1)


def write_file(name: str, row_count: int) -> None:
    get_cached_path(f"files/{row_count}-{name}", partial(_write_rows, name, row_count))
