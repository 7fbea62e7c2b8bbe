#!/bin/sh
# Make .venv with mpisgd, an MPI from a wheel and the given extras. usage: scripts/setup.sh [EXTRA,...]
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 15) and "mpisgd needs Python 3.15 or later: set PYTHON")'
[ -x .venv/bin/pip ] || "$python" -m venv .venv
.venv/bin/pip install --quiet --editable ".[mpich,${1:-sklearn,plot}]"
