#!/bin/sh
# Set up .venv, then run ruff, mypy and the quick tests. It needs no root.
# Arguments go to pytest: -m "" adds the tests that are marked slow.
set -eu
cd "$(dirname "$0")/.."
scripts/setup.sh test
PATH=$PWD/.venv/bin:$PATH
unset PYTHONDONTWRITEBYTECODE # every launched process would compile the package again
ruff check .
ruff format --check .
mypy
pytest -m "not slow" "$@"
