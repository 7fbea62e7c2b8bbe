#!/bin/sh
# Set up .venv, then train and score a model of scikit-learn's handwritten digits on two ranks.
set -eu
cd "$(dirname "$0")/.."
scripts/setup.sh
PATH=$PWD/.venv/bin:$PATH
mkdir -p demo
cd demo
python - <<'END'
from sklearn.datasets import dump_svmlight_file, load_digits
from sklearn.model_selection import train_test_split

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
dump_svmlight_file(X, y, "digits.train", zero_based=False)
dump_svmlight_file(X_test, y_test, "digits.test", zero_based=False)
END
set -x
mpiexec -n 2 mpisgd train digits.train --loss logistic -o model.npz
mpiexec -n 2 mpisgd evaluate model.npz digits.test
