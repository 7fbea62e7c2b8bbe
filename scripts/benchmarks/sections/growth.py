"""Time and memory of the other code paths, through both interfaces, at a typical size and at ten times that."""

from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks import synthetic
from benchmarks.cache import CACHE_DIRECTORY, get_cached_path, scale_row_count
from benchmarks.contenders import run_mpisgd_task, try_measurement
from benchmarks.launching import get_mpisgd_command, get_python_command, run_command, run_task
from benchmarks.tables import format_megabytes, format_ratio, format_table, format_time
from benchmarks.timing import Measurement, Measurements, summarize_runs

TITLE = "Growth with the row count"
FILE_NAME = "features.json"
_ROW_COUNT, _SIZE_FACTORS = scale_row_count(30_000), (1, 10)
_TABLE_ROW_COUNT = scale_row_count(50_000)
_DENSE_FEATURE_COUNT, _SPARSE_FEATURE_COUNT, _CLASS_COUNT = 100, 20_000, 105
_FIXED_SETTINGS = {"loss": "logistic", "epochs": 2}  # makes the work proportional to the row count
_OPTIMIZERS = "sgd momentum nesterov adagrad adadelta rmsprop adam adamw amsgrad adamax nadam".split()


@dataclass
class Case:
    file_name: str
    command: str = "train"
    labels_name: str = "y.npy"
    settings: dict[str, Any] = field(default_factory=dict)


_CASES = {
    "dense": Case("dense.npy"),
    "dense-csv": Case("dense.csv"),
    "dense-softmax": Case("dense.npy", labels_name="classes.npy"),
    "dense-predict": Case("dense.npy", "predict"),
    "sparse": Case("sparse.npz"),
    "sparse-softmax": Case("sparse.npz", labels_name="classes.npy"),
    "sparse-evaluate": Case("sparse.npz", "evaluate"),
    "sparse-l1": Case("sparse.npz", settings={"l1": 1e-5}),
    **{f"sparse-{name}": Case("sparse.npz", settings={"optimizer": name}) for name in _OPTIMIZERS},
}


@dataclass
class TableCase:
    """A run to convergence on the table of feature_table.py, or another command on its model."""

    options: dict[str, Any] = field(default_factory=dict)
    command: str = "train"
    thread_count: int | None = None  # of one process, in place of 2 ranks

    @property
    def rank_count(self) -> int | None:
        return None if self.thread_count or self.command == "inspect" else 2

    def get_training_options(self) -> dict[str, Any]:
        options = {"target": "label"} | self.options
        unused = {"label", "count", "amount", "cost", "years", "note"} - {*map(str, options.values())}
        return options | {"drop": ",".join(sorted(unused))}


_TEXT = {"text": "note"}
_TABLE_CASES = {
    "table": TableCase(),
    "table-text": TableCase(_TEXT),
    "table-cross": TableCase({"cross": "site:device,region:x0,x1:x2"}),
    "table-bin": TableCase({"bin": "x0,x1,x2,x3,x4,x5,x6,x7"}),
    "table-init": TableCase({"init": None}),
    "table-exposure": TableCase({"target": "count", "loss": "poisson", "exposure": "years"}),
    "table-gamma": TableCase({"target": "amount", "loss": "gamma"}),
    "table-tweedie": TableCase({"target": "cost", "loss": "tweedie", "exposure": "years"}),
    "table-quantile": TableCase({"target": "amount", "quantile": 0.9}),
    "table-l2-path": TableCase({"l2": "auto"}),
    "table-l1-path": TableCase({"l1": "auto"}),
    "table-standard-errors": TableCase({"standard_errors": True}),
    "table-inspect": TableCase(_TEXT, "inspect"),
    "table-evaluate": TableCase(_TEXT, "evaluate"),
    "table-predict": TableCase(_TEXT, "predict"),
    "table-predict-1-thread": TableCase(_TEXT, "predict", 1),
    "table-predict-2-threads": TableCase(_TEXT, "predict", 2),
}
WORKLOADS = [*_CASES, *_TABLE_CASES]


def write_data(size_factor: int) -> None:
    """A worker task."""
    from benchmarks.text_files import write_text_file

    def write_files(directory: Path) -> None:
        directory.mkdir()
        rng = np.random.default_rng(8)
        dense_data = synthetic.generate_dense(_ROW_COUNT * size_factor, _DENSE_FEATURE_COUNT, seed=8)
        sparse_data = synthetic.generate_text(_ROW_COUNT * size_factor, _SPARSE_FEATURE_COUNT, seed=9)
        np.save(directory / "dense.npy", dense_data[0])
        write_text_file(directory / "dense.csv", *dense_data)
        sparse.save_npz(directory / "sparse.npz", sparse_data[0], compressed=False)
        for stem, (X, y) in {"dense": dense_data, "sparse": sparse_data}.items():
            scores = X @ rng.standard_normal((X.shape[1], _CLASS_COUNT), np.float32)
            classes = (3 * scores / scores.std() + rng.gumbel(size=scores.shape)).argmax(1)
            np.save(directory / f"{stem}-classes.npy", classes)
            np.save(directory / f"{stem}-y.npy", y)

    get_cached_path(f"growth-{size_factor}", write_files)


def write_table(size_factor: int) -> None:
    """A worker task."""
    from benchmarks import feature_table

    row_count = _TABLE_ROW_COUNT * size_factor
    get_cached_path(f"growth-table-{size_factor}.csv", lambda path: feature_table.write_table(path, row_count))


def _get_input(case: Case, size_factor: int) -> tuple[Path, dict[str, str]]:
    """Return the data file and its read options."""
    path = CACHE_DIRECTORY / f"growth-{size_factor}" / case.file_name
    if not path.exists():
        run_task(get_python_command("peers"), "sections.growth.write_data", size_factor=size_factor)
    labels_path = path.with_name(f"{path.stem}-{case.labels_name}")
    return path, {"target": "y"} if path.suffix == ".csv" else {"labels": str(labels_path)}


def _format_flags(options: dict[str, Any]) -> list[str]:
    return [f"--{name.replace('_', '-')}{f'={value}' * (value is not True)}" for name, value in options.items()]


def _time_process(command: list[object], size_factor: int) -> Measurement:
    if size_factor == 1:
        run_command(command)  # compiles the kernels
    seconds, peak_bytes = run_command(command)
    return summarize_runs([seconds]) | {"peak_bytes": peak_bytes}


def _time_command_line(case: Case, size_factor: int, model_path: Path) -> Measurement:
    path, read_options = _get_input(case, size_factor)
    arguments = {
        "train": [path, *_format_flags(read_options | _FIXED_SETTINGS | case.settings), "-o", model_path],
        "predict": [model_path, path, "-o", model_path.with_name("predictions.txt")],
        "evaluate": [model_path, path, *_format_flags(read_options)],
    }
    if case.command != "train":
        run_command(get_mpisgd_command(2, "train", *arguments["train"]))
    return _time_process(get_mpisgd_command(2, case.command, *arguments[case.command]), size_factor)


def _time_python(case: Case, size_factor: int, model_path: Path) -> Measurement:
    path, read_options = _get_input(case, size_factor)
    arguments = {"path": str(path), "read_options": read_options, "settings": _FIXED_SETTINGS | case.settings}
    return run_mpisgd_task(2, "time_operation", command=case.command, model_path=str(model_path), **arguments)


def _get_table(size_factor: int) -> Path:
    if not (path := CACHE_DIRECTORY / f"growth-table-{size_factor}.csv").exists():
        run_task(get_python_command("peers"), "sections.growth.write_table", size_factor=size_factor)
    return path


def _prepare_options(case: TableCase, model_path: Path) -> dict[str, Any]:
    """A warm start begins from a model of the small table."""
    options, initial_path = case.get_training_options(), model_path.with_name("initial.npz")
    if "init" in options and not initial_path.exists():
        flags = _format_flags(TableCase().get_training_options())
        run_command(get_mpisgd_command(2, "train", _get_table(1), *flags, "-o", initial_path))
    return options | ({"init": str(initial_path)} if "init" in options else {})


def _time_table_command_line(case: TableCase, size_factor: int, model_path: Path) -> Measurement:
    path, flags = _get_table(size_factor), _format_flags(_prepare_options(case, model_path))
    arguments = {
        "train": [path, *flags, "-o", model_path],
        "predict": [model_path, path, "--proba", "-o", model_path.with_name("predictions.csv")],
        "evaluate": [model_path, path],
        "inspect": [model_path, "--data", path],
    }
    if case.command != "train":
        run_command(get_mpisgd_command(2, "train", *arguments["train"]))
    threads = [f"--threads={case.thread_count}"] if case.thread_count else []
    command = get_mpisgd_command(case.rank_count, case.command, *arguments[case.command], *threads)
    return _time_process(command, size_factor)


def _time_table_python(case: TableCase, size_factor: int, model_path: Path) -> Measurement:
    arguments = {"path": str(_get_table(size_factor)), "options": _prepare_options(case, model_path)}
    python, task = get_python_command("mpisgd", case.rank_count), "feature_tasks.time_table_operation"
    return run_task(python, task, command=case.command, thread_count=case.thread_count, **arguments)


_INTERFACES = {
    "command line": (_time_command_line, _time_table_command_line),
    "Python": (_time_python, _time_table_python),
}


def measure_workload(name: str, with_peers: bool) -> Measurements:
    case = (_CASES | _TABLE_CASES)[name]
    with TemporaryDirectory() as directory:
        return {
            f"{interface}, {factor}x": try_measurement(
                functions[name in _TABLE_CASES], case, factor, Path(directory, "model.npz")
            )
            for interface, functions in _INTERFACES.items()
            for factor in _SIZE_FACTORS
        }


def format_report(results: dict[str, Measurements]) -> str:
    rows = []
    for name, row in results.items():
        for interface in _INTERFACES:
            small, large = (row[f"{interface}, {factor}x"] for factor in _SIZE_FACTORS)
            peaks = [format_megabytes(measurement.get("peak_bytes")) for measurement in (small, large)]
            rows.append([name, interface, format_time(small), format_time(large), format_ratio(large, small), *peaks])
    header = ["case", "interface", "time", "at 10x", "growth", "peak per rank", "at 10x"]
    return (
        f"Synthetic data on 2 ranks: {_ROW_COUNT:,} rows and ten times that, with {_DENSE_FEATURE_COUNT} dense or "
        f"{_SPARSE_FEATURE_COUNT:,} sparse features. Softmax has {_CLASS_COUNT} classes, and training runs "
        f"{_FIXED_SETTINGS['epochs']} epochs. The command line is timed as a whole process. Python is timed on rows "
        f"in memory, except that it reads the CSV file.\n\n"
        f"The cases named `table` have a CSV file of {_TABLE_ROW_COUNT:,} rows and ten times that, with 8 numbers, 3 "
        "categories of 352 levels in all and, where they use it, a text of about 25 words. They train until converged. "
        "Python has an Arrow table in memory. `inspect` is one process, and on the command line it looks up the words "
        f"with `--data`. The cases with a thread count are one process too.\n\n{format_table(header, rows)}"
    )
