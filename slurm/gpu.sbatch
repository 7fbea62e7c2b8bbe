#!/bin/bash
# A PyTorch job with one rank per GPU. The arguments are a Python script and its own. Give as many tasks as GPUs:
#
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 slurm/gpu.sbatch train.py job.ckpt
#
# Every rank sees all of its node's GPUs, which lets a CUDA-aware MPI copy between them, and
# mpisgd.torch.select_device() selects one. Shortly before the time limit the ranks get SIGUSR1: a script that trains
# with checkpoint= and catch_signals=True then saves its state, and resumes when it is submitted again. The signal ends
# any other script. MPISGD_VENV and MPISGD_MPI are as in train.sbatch.
#
#SBATCH --job-name=mpisgd
#SBATCH --time=1:00:00
#SBATCH --signal=USR1@120
set -eu
PATH=${MPISGD_VENV:+$MPISGD_VENV/bin:}$PATH
: "${1:?usage: sbatch gpu.sbatch SCRIPT.py [arguments]}"

launch=(srun --mpi="${MPISGD_MPI:-pmi2}" --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}")
"${launch[@]}" mpisgd doctor # puts each node's GPUs in the log
# mpi4py aborts the job if a rank exits with an error before MPI.Finalize(), so that the others do not wait for it.
"${launch[@]}" python -m mpi4py "$@"
