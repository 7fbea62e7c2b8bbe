#!/bin/bash
# One training job. The arguments are those of `mpisgd train`, and sbatch's options override the lines below:
#
#   sbatch --ntasks=16 slurm/train.sbatch a9a -o model.npz
#   sbatch --nodes=2 --ntasks-per-node=32 slurm/train.sbatch a9a -o model.npz
#
# No script sets --ntasks, since it would take precedence over --nodes and --ntasks-per-node.
# Site details come from the environment that you submit from (docs/cluster.md):
#   MPISGD_VENV   the virtual environment, unless mpisgd is on PATH
#   MPISGD_MPI    for `srun --mpi=`: pmi2 (the default) for MPICH and its relatives, pmix for Open MPI,
#                 cray_shasta for Cray MPICH
#
#SBATCH --job-name=mpisgd
#SBATCH --time=1:00:00
set -eu
PATH=${MPISGD_VENV:+$MPISGD_VENV/bin:}$PATH

# Without --kill-on-bad-exit, the other ranks wait for one that has died until the time limit.
# Some versions of srun do not take --cpus-per-task from sbatch.
srun --mpi="${MPISGD_MPI:-pmi2}" --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    mpisgd train "$@"
