"""Model files, and the stored models and report that every release must open."""

import numpy as np
import pytest
from launching import ROOT, run_mpisgd
from matplotlib.image import imread
from stored.make_fixtures import CHECKPOINTS, DROPPED_COLUMN

from mpisgd import InputError, load_model, load_shard

STORED = ROOT / "tests/stored/models-1"  # synthetic rows, models of them, and their predictions


@pytest.mark.parametrize("model", sorted(STORED.glob("*.npz")), ids=lambda path: path.stem)
def test_stored_model_reproduces_stored_predictions(model, tmp_path):
    rows = STORED / ("rows.csv" if model.stem.startswith("table") else "rows.svm")
    run_mpisgd(None, "predict", model, rows, "-o", tmp_path / "actual.txt")
    actual, expected = (path.read_text().split() for path in (tmp_path / "actual.txt", model.with_suffix(".txt")))
    if load_model(model).classes is None:
        actual, expected = list(map(float, actual)), pytest.approx(list(map(float, expected)), rel=1e-6)
    assert actual == expected


@pytest.mark.parametrize("rows", [DROPPED_COLUMN / "prepared", CHECKPOINTS / "table.csv"], ids=["prepared", "csv"])
@pytest.mark.parametrize("is_saved_again", [False, True])
def test_stored_model_with_dropped_columns_accepts_its_data(rows, is_saved_again, tmp_path):
    path = DROPPED_COLUMN / "model.npz"
    if is_saved_again:
        load_model(path).save(path := tmp_path / "model.npz")
    model = load_model(path)
    expected = np.loadtxt(DROPPED_COLUMN / "probabilities.txt", delimiter=",", skiprows=1)
    np.testing.assert_allclose(model.predict_proba(load_shard(rows, like=model).X), expected, rtol=1e-6)


@pytest.mark.slow
def test_stored_report_is_plotted(tmp_path):
    run_mpisgd(None, "plot", STORED / "run.json", "-o", tmp_path)
    images = [imread(path)[..., :3] for path in tmp_path.glob("*.png")]
    # Axes and text are grey, so saturated pixels belong to the data.
    assert images and all((np.ptp(image, axis=2) > 0.3).sum() > 200 for image in images)


def test_corrupt_or_newer_model_is_refused(tmp_path):
    content, path = (STORED / "linear.npz").read_bytes(), tmp_path / "model.npz"
    for corrupt in (b"", content[:-30], content.replace(b"logistic", b"logistiC")):
        path.write_bytes(corrupt)
        with pytest.raises(InputError, match=r"damaged|corrupt"):
            load_model(path)
    np.savez(path, format_version=1000)
    with pytest.raises(InputError, match="Upgrade mpisgd"):
        load_model(path)
