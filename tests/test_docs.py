"""The manual's examples run, and its links resolve."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from launching import ROOT, get_public_data_path, require_module, require_path, run_process, run_python

from mpisgd.losses import LOSSES
from mpisgd.optimizers import OPTIMIZERS
from mpisgd.schedules import SCHEDULES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def find_runnable_blocks(page):
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in blocks if not code.startswith("scripts/")]


@pytest.mark.parametrize("page", list(filter(find_runnable_blocks, PAGES)), ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks run in order, as one program, in a directory with the public data."""
    if page.name == "pytorch.md":
        require_module("torch")
    for path in [*get_public_data_path("a9a").parent.iterdir(), ROOT / "docs"]:
        (tmp_path / path.name).symlink_to(path.resolve())
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    # A process that has started MPI cannot launch a job, so the shell blocks keep the environment from before.
    program = "import os as _os, subprocess as _subprocess\n_before = dict(_os.environ)\n"
    for language, code in find_runnable_blocks(page):
        in_shell = f"_subprocess.run(['sh', '-euc', {code!r}], env=_before, check=True)\n"
        program += in_shell if language == "sh" else code
    run_python(None, "-c", program, cwd=tmp_path, timeout=300)


@pytest.mark.slow
def test_demo_reaches_expected_accuracy(tmp_path):
    """scripts/setup.sh is stubbed: the test command has already run it."""
    (tmp_path / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/demo.sh", tmp_path / "scripts")
    (tmp_path / "scripts/setup.sh").symlink_to(shutil.which("true"))
    (tmp_path / ".venv").symlink_to(sys.prefix)
    output = run_process("scripts/demo.sh", cwd=tmp_path).stdout
    assert float(re.search(r"accuracy\s+([\d.]+)", output)[1]) > 0.95


@pytest.mark.slow
def test_convolutional_example_reaches_expected_accuracy():
    require_module("torch")
    require_path(Path("/usr/share/datasets/fashion-mnist"))
    output = run_python(2, ROOT / "docs/examples/fashion_mnist.py", timeout=400).stdout
    assert float(re.search(r"accuracy ([\d.]+)", output)[1]) >= 0.91


@pytest.mark.slow
def test_jax_example_fits_its_points():
    require_module("jax")
    assert float(run_python(2, ROOT / "docs/examples/jax_gradient.py").stdout.split()[-1]) < 1e-3


@pytest.mark.slow
def test_documented_loss_and_optimizer_extensions_train(tmp_path):
    shutil.copytree(ROOT / "mpisgd", tmp_path / "mpisgd")
    for name, code in zip(("losses", "optimizers"), find_code_blocks(ROOT / "docs/extending.md", "text"), strict=True):
        with open(tmp_path / "mpisgd" / f"{name}.py", "a") as file:
            file.write("\n\n" + code)
    (tmp_path / "rows.svm").write_text("".join(f"{0.5 * row + 0.1} 1:{row}\n" for row in range(1, 50)))
    command = "train rows.svm --loss log-cosh --optimizer peak-scaled --l2 0 -o model.npz".split()
    run_python(None, "-m", "mpisgd", *command, cwd=tmp_path)
    output = run_python(None, "-c", "import mpisgd; print(mpisgd.load_model('model.npz').coef.item())", cwd=tmp_path)
    assert float(output.stdout) == pytest.approx(0.5, rel=0.01)


def test_every_choice_is_documented():
    text = (ROOT / "docs/training.md").read_text()
    assert [name for name in (*LOSSES, *OPTIMIZERS, *SCHEDULES) if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
