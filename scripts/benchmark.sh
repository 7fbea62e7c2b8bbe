#!/bin/sh
# Install the peers, time them and mpisgd, and write results/benchmark/. usage: scripts/benchmark.sh --help
set -eu
scripts_directory=$(cd "$(dirname "$0")" && pwd)
project_directory=$(dirname "$scripts_directory")
environments_directory=${MPISGD_BENCH_DIR:-$scripts_directory/benchmarks/cache}/environments
export PYTHONPATH="$scripts_directory:$project_directory"

# Each library selects its own kernels and thread count, and starts from cached bytecode.
unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE OPENBLAS_NUM_THREADS MKL_NUM_THREADS OMP_NUM_THREADS
unset PYTHONDONTWRITEBYTECODE

# install_once ENVIRONMENT MARKER PIP-ARGUMENTS... A failure appears in the tables, and is retried on the next run.
install_once() {
    directory=$environments_directory/$1 marker=$2
    shift 2
    [ -e "$directory/installed-$marker" ] && return
    [ -x "$directory/bin/pip" ] || "$python" -m venv "$directory"
    echo "installing $marker" >&2
    "$directory/bin/pip" install --quiet "$@" && touch "$directory/installed-$marker" ||
        echo "could not install $marker" >&2
}

python=${PEERS_PYTHON:-python3.12}  # Snap ML has no build for a later version
install_once peers harness scikit-learn==1.10.0 matplotlib numba pandas pyarrow
for peer in torch==2.16.0 liblinear-multicore==2.50.0 vowpalwabbit==9.11.9 snapml==1.17.2 glum==3.4.1 skglm==0.5; do
    install_once peers "$peer" "$peer"
done
python=${PYTHON:-python3}
mpi_library=${MPISGD_MPI:-mpich}
install_once "$mpi_library" mpisgd --editable "$project_directory[$mpi_library,sklearn]"
# Only the pytorch section needs this, and it runs if it is named or no section is.
case " $* " in
*" --redraw "* | *" --help "*) ;;
*" pytorch "* | "  " | " -"*) install_once "$mpi_library" torch torch==2.16.0 ;;
esac
exec "$environments_directory/peers/bin/python" -m benchmarks "$@"
