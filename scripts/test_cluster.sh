#!/bin/bash
# The tests that need root: a real two-node Slurm, four test hosts, Open MPI beside MPICH, SIGKILL and a full disk.
# For Debian 12. Arguments go to pytest.
#
# Missing Debian packages are installed, and stay. The tests run in namespaces of their own, so every daemon,
# host, mount and temporary file is gone when this ends, even after an interrupt.
set -euo pipefail
cd "$(dirname "$0")/.."
if ((EUID != 0)); then
    echo "$0 needs root. scripts/test.sh runs the tests that do not." >&2
    exit 2
fi

packages=(slurmctld slurmd slurm-client munge libpmix-dev iproute2)
if [[ $(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" 2>&1 | sort -u) != installed ]]; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${packages[@]}"
fi
[[ -x .venv/bin/pytest ]] || scripts/setup.sh test

unset PYTHONDONTWRITEBYTECODE # hundreds of ranks start, and each would compile the package again
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# A second environment, with Open MPI and otherwise the versions in .venv. It is installed without a network,
# as in docs/cluster.md.
export MPISGD_OPENMPI_VENV=$scratch/openmpi
mkdir "$scratch/source"
cp -r mpisgd pyproject.toml README.md "$scratch/source"
.venv/bin/pip list --format=freeze --exclude-editable >"$scratch/versions"
.venv/bin/pip wheel --quiet --constraint "$scratch/versions" --wheel-dir "$scratch/wheels" "${scratch}/source[openmpi]"
.venv/bin/python -m venv --without-pip "$MPISGD_OPENMPI_VENV"
unshare --net .venv/bin/pip --python "$MPISGD_OPENMPI_VENV/bin/python" install --quiet --no-compile \
    --no-index --find-links "$scratch/wheels" 'mpisgd[openmpi]'

# The shell stays as process 1 of the namespace, to reap the daemons' children.
mkdir "$scratch/tmp"
TMPDIR=$scratch/tmp unshare --mount --pid --fork --kill-child --mount-proc bash -ec '
    mount -t tmpfs -o mode=755 run /run
    mount -t tmpfs shm /dev/shm
    .venv/bin/pytest -o testpaths=tests/cluster "$@"
    exit' bash "$@"
