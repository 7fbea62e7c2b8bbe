"""`mpisgd plot`, on a study stored in each version of the format and on real reports."""

import csv
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from launching import ROOT, run_mpisgd, run_python
from matplotlib.image import imread

from mpisgd.cli.main import main
from mpisgd.errors import is_command_line
from mpisgd.study.analysis import Analysis
from mpisgd.study.config import GridPoint, StudyConfig
from mpisgd.study.storage import Study
from mpisgd.study.summary import format_summary
from mpisgd.study.synthetic import generate_dense_rows

FIGURES = ("speed-up", "wall-time", "phases", "performance", "prediction", "model-error")


@pytest.fixture
def study(tmp_path):
    return shutil.copytree(ROOT / "tests" / "stored" / "study-1", tmp_path / "study")


@pytest.fixture(autouse=True)
def restore_option_names():
    """`main` makes messages name flags, which later tests must not inherit."""
    with is_command_line.set(False):
        yield


def read_rows(directory):
    with open(directory / "runs.csv") as file:
        return list(csv.DictReader(file))


def extract_text(svg_path):
    return " ".join(ElementTree.parse(svg_path).getroot().itertext())


@pytest.mark.slow
def test_version_1_study_is_plotted_without_initializing_mpi(study):
    program = "import sys; from mpisgd.cli.main import main; sys.exit(main() or 'mpi4py' in sys.modules)"
    interconnect = ["--latency", 2, "--bandwidth", 100]
    stdout = run_python(None, "-c", program, "plot", study, *interconnect, "--check", study).stdout
    assert stdout == (study / "summary.txt").read_text()
    assert "3*" in stdout and "Times of study" in stdout
    for name in FIGURES:
        assert imread(study / f"{name}.png").std() > 0.05
        assert (study / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert "synthetic data" in extract_text(study / f"{name}.svg")
    assert "PREDICTIONS, for latency 2 µs, bandwidth 100 Gbit/s" in extract_text(study / "prediction.svg")
    assert "3" not in extract_text(study / "speed-up.svg").partition("ranks")[0].split()


def test_several_studies_are_overlaid(study, monkeypatch, capsys):
    monkeypatch.chdir(study.parent)
    shutil.copytree(study, "other")
    assert main(["plot", "study", "other", "-o", "both"]) == 0
    assert capsys.readouterr().out == Path("both/comparison.txt").read_text()
    text = extract_text("both/comparison-speed-up.svg")
    assert "study: 20k x 50, batch 256" in text and "other: 20k x 50, batch 256" in text and "Karp-Flatt" in text
    assert "Time to the target" in extract_text("both/comparison-wall-time.svg")
    assert sorted(path.name for path in study.iterdir()) == ["runs.csv", "study.json"]


def test_version_1_study_keeps_every_value_when_extended(study):
    original_rows = read_rows(study)
    resumed = Study.create_or_resume(study, StudyConfig(settings={"steps": 100}, repeat_count=2), "mpisgd study")
    assert resumed.has_runs(GridPoint(3, 20000, 50, 256)) and not resumed.has_runs(GridPoint(3, 20000, 50, 256, 2))
    resumed.add_runs(GridPoint(4, 20000, 50, 256), [resumed.runs[0] | {"ranks": 4, "other_bytes": 8}])
    assert Study.open(study) == resumed
    for original, rewritten in zip(original_rows, read_rows(study)[:-1], strict=True):
        assert {column: rewritten[column] for column in original} | {"message_bytes": "440"} == original
        assert float(rewritten["message_bytes"]) == 440


def test_version_2_study_is_summarized_and_keeps_every_value_when_extended(tmp_path):
    """Release 0.2.0 wrote the stored study."""
    directory = shutil.copytree(ROOT / "tests/stored/study-2", tmp_path / "study")
    original_rows = read_rows(directory)
    resumed = Study.create_or_resume(directory, StudyConfig(settings={"steps": 100}, repeat_count=2), "mpisgd study")
    assert len(resumed.runs) == 12 and resumed.has_runs(GridPoint(3, 20000, 50, 2048))
    assert "20k x 50, batch 2,048" in format_summary(Analysis(resumed))
    resumed.add_runs(GridPoint(4, 20000, 50, 256), [resumed.runs[0] | {"ranks": 4}])
    assert Study.open(directory) == resumed
    assert read_rows(directory)[:-1] == original_rows


def test_output_never_replaces_input_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    report = Path(shutil.copy(ROOT / "tests/stored/models-1/run.json", "learning.txt"))
    assert main(["plot", "learning.txt"]) == 2
    assert "learning.txt" in capsys.readouterr().err and json.loads(report.read_text())["history"]


def test_learning_curves_show_file_names_literally(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X, y = generate_dense_rows(0, 500, 4, seed=0)
    np.save("X.npy", X), np.save("y.npy", y)
    name = r"_$\frac$ <b>&.json"
    options = ["--epochs", 3, "--valid-fraction", 0.2, "--report", name]
    run_mpisgd(None, "train", "X.npy", "--labels", "y.npy", *options, "-o", "model.npz")
    assert main(["plot", name, "-o", "curves"]) == 0
    assert f"{name}: validation loss" in extract_text("curves/learning.svg")
    assert f"{json.loads((tmp_path / name).read_text())['objective']:.6g}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("study.json", lambda text: text.replace('version": 1', 'version": 99'), "version 99 is newer"),
        ("study.json", lambda text: text[:40], "damaged"),
        ("runs.csv", lambda text: text[:-300], "damaged"),
        ("runs.csv", lambda text: text.replace("step_wait", "other"), "no column step_wait"),
        ("runs.csv", lambda text: text.partition("\n")[0], "no finished run"),
    ],
)
def test_damaged_study_is_rejected(name, corrupt, message, study, capsys):
    (study / name).write_text(corrupt((study / name).read_text()))
    assert main(["plot", str(study)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["."], "cannot read this study"),
        (["absent.json"], "No such file"),
        (["study/study.json"], "not an mpisgd report"),
        (["study", "--latency", "1"], "together"),
        (["study", "--latency", "-1", "--bandwidth", "1"], "positive"),
        (["study", "-o", "study/runs.csv"], "cannot create this directory"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message, study, monkeypatch, capsys):
    monkeypatch.chdir(study.parent)
    assert main(["plot", *arguments]) == 2
    assert message in capsys.readouterr().err
