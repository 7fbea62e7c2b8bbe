"""A study's directory: its configuration, its runs and the logs of its failed launches."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mpisgd.errors import InputError
from mpisgd.runtime.files import atomic_write
from mpisgd.settings import find_differences
from mpisgd.study.config import GridPoint, StudyConfig
from mpisgd.study.serialization import Run, read_config, read_runs, serialize_config, serialize_runs

CONFIG_FILE, RUNS_FILE, SUMMARY_FILE, LOG_DIRECTORY = "study.json", "runs.csv", "summary.txt", "failed"


def create_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot create this directory: {error.strerror}") from None


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def _flatten_config(config: StudyConfig) -> dict[str, Any]:
    values = json.loads(serialize_config(config, []))["plan"]
    return values.pop("read_options") | values.pop("settings") | values


@dataclass
class Study:
    """Each method writes its change atomically before it returns."""

    directory: Path
    config: StudyConfig
    commands: list[str]
    runs: list[Run]

    @classmethod
    def open(cls, directory: Path) -> Self:
        return cls(directory, *read_config(directory / CONFIG_FILE), read_runs(directory / RUNS_FILE))

    @classmethod
    def create_or_resume(cls, directory: Path, config: StudyConfig, command: str) -> Self:
        """Return the study in `directory` if it has runs, which must be of the same `config`, or else a new one."""
        study, hint = cls(directory, config, [], []), "Choose another directory."
        if (directory / CONFIG_FILE).exists():
            if (existing := cls.open(directory)).runs:
                study = existing
            else:
                for log_path in existing._list_logs():
                    log_path.unlink()
        elif names := [name for name in (RUNS_FILE, SUMMARY_FILE, LOG_DIRECTORY) if (directory / name).exists()]:
            raise InputError(f"{directory}: contains {names[0]} but no {CONFIG_FILE}. {hint}")
        stored, requested = _flatten_config(study.config), _flatten_config(config)
        if differences := find_differences(stored, requested, "in the study", "in this command"):
            raise InputError(f"{directory}: contains a different study ({differences}). {hint}")
        create_directory(directory)
        study.commands = list(dict.fromkeys([*study.commands, command]))
        write_text(directory / CONFIG_FILE, serialize_config(config, study.commands))
        return study

    def has_runs(self, point: GridPoint) -> bool:
        return any(run["cell"] == point.name for run in self.runs)

    def add_runs(self, point: GridPoint, runs: list[Run]) -> None:
        self.runs += runs
        write_text(self.directory / RUNS_FILE, serialize_runs(self.runs))
        (self.directory / LOG_DIRECTORY / f"{point.name}.log").unlink(missing_ok=True)

    def add_failure(self, point: GridPoint, reason: str, output: str) -> None:
        create_directory(self.directory / LOG_DIRECTORY)
        write_text(self.directory / LOG_DIRECTORY / f"{point.name}.log", f"{' '.join(reason.splitlines())}\n\n{output}")

    def read_failures(self) -> dict[str, str]:
        """Return each failure's reason, by the name of its grid point."""
        return {path.stem: path.read_text(errors="replace").partition("\n")[0] for path in self._list_logs()}

    def _list_logs(self) -> list[Path]:
        return sorted((self.directory / LOG_DIRECTORY).glob("ranks*.log"))
