#!/bin/bash
# A training job longer than its time limit: shortly before the limit it saves a checkpoint and requeues itself.
# The first argument names the checkpoint, and the others are those of `mpisgd train`:
#
#   sbatch --ntasks=16 --time=4:00:00 slurm/requeue.sbatch job.ckpt a9a -o model.npz
#
# MPISGD_VENV and MPISGD_MPI are as in train.sbatch. Keep --time well above the loading time plus the three
# minutes by which the signal can precede the limit.
#
#SBATCH --job-name=mpisgd
#SBATCH --time=1:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu
PATH=${MPISGD_VENV:+$MPISGD_VENV/bin:}$PATH
checkpoint=${1:?usage: sbatch requeue.sbatch CHECKPOINT DATA... -o MODEL.npz [options]}
shift

read_saved_step() {
    python -c 'import json, numpy, sys
print(json.loads(numpy.load(sys.argv[1])["header"].item())["progress"]["step"])' "$checkpoint"
}

# MPICH names its shared memory after the job and step numbers, and fails on what a killed run left under that
# name. Steps count from 0 again after a requeue, so use up the numbers that earlier runs had.
for ((run = 0; run < ${SLURM_RESTART_COUNT:-0}; run++)); do
    srun --mpi=none --nodes=1 --ntasks=1 --ntasks-per-node=1 true
done

start_step=$(read_saved_step 2>/dev/null || echo 0) # mpisgd itself says what is wrong with an unreadable file
status=0
srun --mpi="${MPISGD_MPI:-pmi2}" --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    mpisgd train --checkpoint="$checkpoint" "$@" || status=$?

# scancel ends this shell too, so a cancelled job never gets here.
((status == 75)) || exit "$status"
end_step=$(read_saved_step)
if ((end_step > start_step)); then
    echo "requeueing job $SLURM_JOB_ID" >&2
    scontrol requeue "$SLURM_JOB_ID"
else
    echo "not requeued: this run took no step. Submit it again with a longer --time." >&2
    exit 75
fi
