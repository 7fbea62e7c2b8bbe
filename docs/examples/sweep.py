"""Try several penalties at once, each on its own pair of ranks: mpiexec -n 4 python sweep.py TRAIN TEST"""

import sys

from mpi4py import MPI

import mpisgd

PENALTIES = [1e-4, 1e-3, 1e-2, 1e-1]

world = MPI.COMM_WORLD
group, group_count = world.rank // 2, (world.size + 1) // 2
pair = world.Split(group)

X, y = train = mpisgd.load_shard(sys.argv[1], comm=pair)
X_test, y_test = mpisgd.load_shard(sys.argv[2], comm=pair, like=train)
scores = {}
for l2 in PENALTIES[group::group_count]:
    scores[l2] = mpisgd.Classifier(l2=l2, comm=pair).fit(X, y).score(X_test, y_test)

scores = {l2: score for part in world.allgather(scores) for l2, score in part.items()}
if world.rank == 0:
    for l2 in PENALTIES:
        print(f"l2 {l2:g}: accuracy {scores[l2]:.4f}")
