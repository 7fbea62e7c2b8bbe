"""The stored form of a study, study.json and runs.csv (docs/studies.md), and the migration from version 1."""

import csv
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mpisgd.errors import InputError
from mpisgd.study.config import StudyConfig

FORMAT_VERSION = 2

Run = dict[str, Any]  # a row of runs.csv, by stored column name

# Stored key: field of StudyConfig
_CONFIG_FIELDS = {
    "mode": "mode",
    "data": "data_paths",
    "data_bytes": "data_bytes",
    "read_options": "read_options",
    "settings": "settings",
    "repeats": "repeat_count",
    "target_objective": "target_objective",
    "launcher": "launcher",
    "most_ranks": "max_rank_count",
    "nonzeros": "nonzero_count",
}
_TEXT_COLUMNS = ("cell", "reason", "digest", "machine", "mpi", "mpisgd")
# The columns that the summary, the figures and the cost model read.
_NULLABLE_COLUMNS = ("seconds_to_target", "latency", "bandwidth")
_REQUIRED_COLUMNS = (
    *("cell", "ranks", "threads", "rows", "features", "batch_size", "steps", "digest", "machine", "mpi"),
    *("step_seconds", "step_shuffle", "step_compute", "step_wait", "step_allreduce", "step_update"),
    *("rows_per_second", "gflops", "total_most", "peak_memory_most", "oversubscribed", "cpu_share_least"),
    *("flops_per_row", "weights", "updated_weights", "message_bytes"),
    *("whole_fit", "iterations", "full_batch_mean"),
)


def read_versioned_json[T](path: Path, format_name: str, max_version: int, deserialize: Callable[[Any], T]) -> T:
    """Return `deserialize(content)`. A missing key or a wrong type in the content is an InputError."""
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) <= max_version:
            return deserialize(content)
    except OSError as error:
        raise InputError(f"{path}: cannot read this {format_name}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: not an mpisgd {format_name}, or a damaged one ({error!r})") from None
    raise InputError(f"{path}: format version {version} is newer than this mpisgd reads. Upgrade mpisgd.")


def serialize_config(config: StudyConfig, commands: list[str]) -> str:
    plan = {key: getattr(config, name) for key, name in _CONFIG_FIELDS.items()}
    return json.dumps({"format_version": FORMAT_VERSION, "commands": commands, "plan": plan}, indent=1) + "\n"


def read_config(path: Path) -> tuple[StudyConfig, list[str]]:
    """Return the configuration in study.json, and the commands that have added runs to the study."""

    def deserialize(content: dict[str, Any]) -> tuple[StudyConfig, list[str]]:
        plan = content["plan"]
        if content["format_version"] == 1:  # the thread count was not part of the grid
            settings = {name: value for name, value in dict(plan["settings"]).items() if name != "threads"}
            plan |= {"settings": settings, "nonzeros": None}
        return StudyConfig(**{name: plan[key] for key, name in _CONFIG_FIELDS.items()}), content["commands"]

    return read_versioned_json(path, "study", FORMAT_VERSION, deserialize)


def serialize_runs(runs: list[Run]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, dict.fromkeys(column for run in runs for column in run), lineterminator="\n")
    writer.writeheader()
    writer.writerows(runs)
    return text.getvalue()


def _migrate_run(run: Run) -> None:
    """Version 1 timed only SGD steps, and its sparse steps gathered the infrequent features separately."""
    run["weights"] = run["dense_weights"] + run["outputs"] * run["tail_features"]
    run["updated_weights"] = run["dense_weights"] + run["outputs"] * run["tail_per_batch"]
    run["message_bytes"] += run["gathered_bytes"]
    run["cell"] += f"-threads{run['threads']}" * (run["threads"] > 1)
    run |= {"whole_fit": 0, "iterations": 0, "full_batch_mean": 0.0}


def _parse_run(row: dict[str, str]) -> Run:
    run: Run = dict.fromkeys(_NULLABLE_COLUMNS)
    for column, text in row.items():
        if column in _TEXT_COLUMNS:
            run[column] = text
        elif text != "":
            run[column] = int(text) if str.isdigit(text) else float(text)
    if "tail_per_batch" in run and "whole_fit" not in run:
        _migrate_run(run)
    return {column: run[column] for column in (*run, *_REQUIRED_COLUMNS)}


def read_runs(path: Path) -> list[Run]:
    try:
        with open(path, newline="", encoding="utf-8-sig") as file:
            return list(map(_parse_run, csv.DictReader(file)))
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError, csv.Error) as error:
        cause = f"it has no column {error.args[0]}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: not a study's runs, or damaged ones ({cause})") from None
