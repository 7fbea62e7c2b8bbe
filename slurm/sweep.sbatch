#!/bin/bash
# A sweep as a job array: task N trains with the options on line N of a file, such as `--l2 1e-4 --seed 3`.
# It writes DIRECTORY/N.npz and the report DIRECTORY/N.json. The other arguments are those of `mpisgd train`:
#
#   sbatch --array=1-3 --ntasks=2 slurm/sweep.sbatch options.txt DIRECTORY a9a --valid a9a.t
#
# Each task keeps DIRECTORY/N.ckpt, so submitting the sweep again resumes the tasks that were stopped.
# MPISGD_VENV and MPISGD_MPI are as in train.sbatch.
#
#SBATCH --job-name=mpisgd-sweep
#SBATCH --time=1:00:00
#SBATCH --signal=USR1@120
set -eu
PATH=${MPISGD_VENV:+$MPISGD_VENV/bin:}$PATH
usage="usage: sbatch --array=1-LINES sweep.sbatch OPTIONS_FILE DIRECTORY DATA... [options]"
file=${1:?$usage} directory=${2:?$usage} task=${SLURM_ARRAY_TASK_ID:?$usage}
shift 2

line=$(awk -v task="$task" 'NR == task' <"$file" | tr -d '\r')
if [[ ! $line =~ [^[:space:]] ]]; then
    echo "$file has no options on line $task: lines count from 1" >&2
    exit 2
fi
mkdir -p -- "$directory"

# xargs splits the line into words and honours quotes. It expands and runs nothing.
words=$(xargs printf '%s\n' <<<"$line")
mapfile -t options <<<"$words"
srun --mpi="${MPISGD_MPI:-pmi2}" --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    mpisgd train "$@" "${options[@]}" \
    --output="$directory/$task.npz" --report="$directory/$task.json" --checkpoint="$directory/$task.ckpt"
