"""The benchmark's directories and its file cache. Environment variables set them, so that workers inherit them."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

PROJECT_DIRECTORY = Path(__file__).resolve().parents[2]
BENCH_DIRECTORY = Path(os.environ.get("MPISGD_BENCH_DIR", PROJECT_DIRECTORY / "scripts/benchmarks/cache")).resolve()
DATA_DIRECTORY = Path(os.environ.get("MPISGD_DATA", BENCH_DIRECTORY / "data")).resolve()
FASHION_MNIST_DIRECTORY = Path(os.environ.get("MPISGD_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

SIZE_FRACTION = float(os.environ.get("MPISGD_BENCH_SIZE", 1))
CACHE_DIRECTORY = BENCH_DIRECTORY / f"size-{SIZE_FRACTION:g}"
_MIN_ROW_COUNT = 2000


def scale_row_count(row_count: int) -> int:
    return max(round(row_count * SIZE_FRACTION), min(row_count, _MIN_ROW_COUNT))


def get_cached_path(name: str, write: Callable[[Path], object]) -> Path:
    """Return the path of the cache entry `name`. If it is missing, `write(path)` creates it, atomically."""
    path = CACHE_DIRECTORY / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(f"partial-{os.getpid()}-{path.name}")
        write(temporary_path)
        temporary_path.replace(path)
    return path


def get_cached_json(name: str, compute: Callable[[], Any]) -> Any:
    path = get_cached_path(name, lambda path: path.write_text(json.dumps(compute(), indent=1)))
    return json.loads(path.read_text())
