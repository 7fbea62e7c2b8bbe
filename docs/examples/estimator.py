"""Train and score on all ranks: mpiexec -n 2 python estimator.py TRAIN TEST"""

import sys

from mpi4py import MPI

import mpisgd

X, y = train = mpisgd.load_shard(sys.argv[1])  # this rank's rows
X_test, y_test = mpisgd.load_shard(sys.argv[2], like=train)

classifier = mpisgd.Classifier().fit(X, y)
accuracy = classifier.score(X_test, y_test)  # over all ranks' rows
classifier.save("model.npz")
if MPI.COMM_WORLD.rank == 0:
    print(f"accuracy {accuracy:.4f} after {classifier.n_iter_} passes")
