"""A seeded synthetic table with free text, categories, numbers and a target for each kind of loss."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from benchmarks.synthetic_files import sample_zipf

TARGETS = ("label", "count", "amount", "cost")
_WORD_COUNT, _MEAN_LENGTH = 30_000, 25
_LEVEL_COUNTS = {"site": 300, "device": 12, "region": 40}


def _generate_documents(rng: np.random.Generator, row_count: int) -> tuple[pa.Array, np.ndarray]:
    """Return the documents, and the part of each row's score that their words give."""
    letters = rng.integers(ord("a"), ord("z") + 1, (_WORD_COUNT, 9), np.uint8)
    vocabulary = pa.array([word.tobytes().decode()[: rng.integers(2, 10)] for word in letters])
    offsets = np.append(0, np.cumsum(1 + rng.poisson(_MEAN_LENGTH - 1, row_count)))
    words = sample_zipf(rng, _WORD_COUNT, offsets[-1])
    scores = np.add.reduceat(rng.normal(0, 0.1, _WORD_COUNT)[words], offsets[:-1])
    return pc.binary_join(pa.ListArray.from_arrays(offsets, vocabulary.take(words)), " "), scores


def write_table(path: Path, row_count: int) -> None:
    rng = np.random.default_rng(10)
    columns = {"years": rng.uniform(0.1, 1, row_count).round(3)}
    columns["note"], scores = _generate_documents(rng, row_count)
    for name, level_count in _LEVEL_COUNTS.items():
        levels = sample_zipf(rng, level_count, row_count)
        columns[name] = pa.array([f"{name}-{level}" for level in range(level_count)]).take(levels)
        scores += rng.normal(0, 0.3, level_count)[levels]
    for index, values in enumerate(rng.standard_normal((8, row_count))):
        columns[f"x{index}"] = np.exp(3 + values / 2).round(2)
        scores += 0.3 * np.sin(values + index)
    counts = rng.poisson(columns["years"] * np.exp(scores - 1))
    amounts, costs = 1 + rng.gamma(2, 500 * np.exp(scores)).round(2), rng.gamma(2 * counts, 500).round(2)
    targets = (scores + rng.logistic(size=row_count) > 0).astype(np.int8), counts, amounts, costs
    csv.write_csv(pa.table(columns | dict(zip(TARGETS, targets, strict=True))), path)
