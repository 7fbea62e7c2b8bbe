#!/bin/bash
# Time whole fits of synthetic rows on up to all cores of this machine, and plot them. It needs idle cores and 16 GB.
# usage: scripts/study_this_machine.sh [OUTPUT_DIRECTORY]    (default: results/study; a partial study is resumed)
# PYTHON selects the interpreter, CORE_COUNT the cores, and LAUNCHER a launcher that does not bind ranks to cores.
set -euo pipefail
output_directory=${1:-results/study}
core_count=${CORE_COUNT:-$(env -u OMP_NUM_THREADS nproc)}
rank_counts=$core_count
for ((count = 1; count < core_count; count *= 2)); do
    rank_counts+=,$count
done
thread_counts=$(((core_count + 3) / 4)),$core_count
mkdir -p "$output_directory"
cd "$output_directory"

run_study() {
    "${PYTHON:-python3}" -m mpisgd study --whole-fit --repeats 2 --ranks "$rank_counts" \
        --launcher "${LAUNCHER:-mpiexec}" "$@"
}

dense=(--features 128 -o dense)
sparse=(--features 1048576 --nonzeros 40 -o sparse)
run_study "${dense[@]}" --rows 24000000
run_study "${sparse[@]}" --rows 4000000
run_study "${dense[@]}" --rows 24000000 --ranks 1 --threads "$thread_counts"
run_study "${sparse[@]}" --rows 4000000 --ranks 1 --threads "$thread_counts"
# A second size lets the cost model separate the costs per row from the fixed ones.
run_study "${dense[@]}" --rows 6000000
run_study "${sparse[@]}" --rows 1000000
"${PYTHON:-python3}" -m mpisgd plot dense sparse
