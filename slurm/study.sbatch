#!/bin/bash
# A scaling study in one allocation, with one job step per configuration. The arguments are those of `mpisgd study`:
#
#   sbatch --ntasks=64 --exclusive slurm/study.sbatch a9a --batch-size 1024,8192 -o study
#
# The ranks are the powers of two up to the job's task count, and that count, unless you give --ranks.
# Each configuration is saved as it ends, so after the time limit the same command continues the study.
# MPISGD_VENV and MPISGD_MPI are as in train.sbatch.
#
#SBATCH --job-name=mpisgd-study
#SBATCH --time=1:00:00
set -eu
PATH=${MPISGD_VENV:+$MPISGD_VENV/bin:}$PATH

task_count=${SLURM_NTASKS:-$((SLURM_JOB_NUM_NODES * ${SLURM_NTASKS_PER_NODE:-1}))} # unset without --ntasks
ranks=$task_count
for ((count = 1; count < task_count; count *= 2)); do
    ranks+=,$count
done

# pack fills a node before it takes the next, as a job of that size would be placed.
cpus=${SLURM_CPUS_PER_TASK:-1}
launcher="srun --mpi=${MPISGD_MPI:-pmi2} --kill-on-bad-exit=1 --cpus-per-task=$cpus --distribution=block,pack"
exec mpisgd study --launcher="$launcher" --ranks="$ranks" --threads="$cpus" "$@"
