"""The package outside its checkout: from a wheel or a git URL, read-only, and with a cold kernel cache."""

import shutil
import sys
from functools import partial
from types import SimpleNamespace

import pytest
from launching import ROOT, run_process, run_python

from mpisgd import load_model

TRAIN = ["train", "rows.svm", "-o", "model.npz", "--epochs", "1", "--optimizer", "adagrad"]
CALL_KERNEL = """
import numpy as np
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.reproducible_sum import sum_exactly
print(sum_exactly(np.array([1e20, 1, -1e20]), Communicator()))
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree's package."""
    directory = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "mpisgd", directory / "mpisgd", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
        run_process("git", *command.split(), cwd=directory)
    return directory


def install_package(requirement, directory):
    """Install into `directory`/site, and return a function that trains there and returns the model's bytes."""
    run_process(sys.executable, "-m", "pip", "install", "--no-deps", "--target", directory / "site", requirement)
    (directory / "rows.svm").write_text("".join(f"{row % 2} 1:{row % 2 + row / 50} 2:1\n" for row in range(40)))
    environment = {"PYTHONPATH": str(directory / "site")}
    module_path = run_python(None, "-c", "import mpisgd; print(mpisgd.__file__)", cwd=directory, env=environment).stdout
    assert module_path.startswith(str(directory / "site"))

    def train_model(**variables):
        run_python(2, directory / "site" / "bin" / "mpisgd", *TRAIN, cwd=directory, env=environment | variables)
        return (directory / "model.npz").read_bytes()

    return train_model


@pytest.fixture(scope="module")
def wheel_install(source, tmp_path_factory):
    """A wheel's installation, after two ranks have trained with it from an empty kernel cache."""
    directory = tmp_path_factory.mktemp("wheel")
    run_process(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", directory, source)
    site, cache = directory / "site", directory / "cache"
    train_model = partial(install_package(next(directory.glob("*.whl")), directory), MPISGD_CACHE_DIR=str(cache))
    files = set(site.rglob("*"))
    return SimpleNamespace(site=site, cache=cache, files=files, train_model=train_model, model=train_model())


@pytest.mark.slow
def test_install_from_git_url_trains_model(source, tmp_path):
    install_package(f"git+{source.as_uri()}", tmp_path)()
    assert load_model(tmp_path / "model.npz").coef[0, 0] > 0


@pytest.mark.slow
def test_concurrent_compilation_populates_kernel_cache(wheel_install):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in wheel_install.cache.iterdir()}

    before = get_modification_times()
    assert wheel_install.train_model() == wheel_install.model
    assert before and get_modification_times() == before


@pytest.mark.slow
def test_training_does_not_modify_install_directory(wheel_install):
    assert set(wheel_install.site.rglob("*")) == wheel_install.files


def test_corrupt_cache_entry_is_recompiled(tmp_path):
    environment = {"MPISGD_CACHE_DIR": str(tmp_path)}
    assert run_python(None, "-c", CALL_KERNEL, env=environment).stdout == "1.0\n"
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(truncated := entry.read_bytes()[:-9])
    assert run_python(None, "-c", CALL_KERNEL, env=environment).stdout == "1.0\n"
    assert len(entry.read_bytes()) > len(truncated)


def test_unwritable_cache_directory_is_ignored(tmp_path):
    (tmp_path / "file").touch()
    assert run_python(None, "-c", CALL_KERNEL, env={"MPISGD_CACHE_DIR": str(tmp_path / "file/cache")}).stdout == "1.0\n"
