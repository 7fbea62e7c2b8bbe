"""Launching programs and MPI jobs, always with a timeout."""

import importlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))
PUBLIC_DATA = Path(os.environ.get("MPISGD_DATA", ROOT.parent / "shared" / "data"))


def require_path(path):
    """Return `path`. If it does not exist the test skips, except in CI, where it fails."""
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{path} does not exist")
    return path


def require_module(name):
    """Return an optional package. If it is not installed the test skips, except in CI, where it fails."""
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)


def get_public_data_path(name):
    return require_path(PUBLIC_DATA / name)


def start_process(*command, env=None, cwd=None, stdin=subprocess.DEVNULL):
    """Start any program in its own session, capturing its output. `env` extends the environment."""
    return subprocess.Popen(
        list(map(str, command)),
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
        cwd=cwd,
        start_new_session=True,
    )


def wait_for_job(process, timeout=180):
    """Wait for a started process. After `timeout` seconds its process group is killed, and the test fails."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        pytest.fail(f"timeout after {timeout} s: {process.args}\n{process.communicate(timeout=20)}")
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_process(*command, status=0, timeout=180, **options):
    """Run any program, and check its exit status unless `status` is None."""
    result = wait_for_job(start_process(*command, **options), timeout)
    assert status in (None, result.returncode), f"{result.args}\n{result.stdout}\n{result.stderr}"
    return result


def _make_python_command(ranks):
    return [sys.executable] if ranks is None else [MPIEXEC, "-n", ranks, sys.executable]


def start_job(ranks, *arguments, **options):
    """Start `python ARGUMENTS` on `ranks` ranks, or without a launcher if `ranks` is None."""
    return start_process(*_make_python_command(ranks), *arguments, **options)


def run_python(ranks, *arguments, **options):
    """`run_process` for `python ARGUMENTS` on `ranks` ranks, or without a launcher if `ranks` is None."""
    return run_process(*_make_python_command(ranks), *arguments, **options)


def run_mpisgd(ranks, *arguments, **options):
    """`run_python` for the command line."""
    return run_python(ranks, "-m", "mpisgd", *arguments, **options)


def wait_until(condition, description, timeout=180):
    """Poll `condition()` until it is true. The test fails after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail(f"timeout after {timeout} s waiting for {description}")
        time.sleep(0.1)
