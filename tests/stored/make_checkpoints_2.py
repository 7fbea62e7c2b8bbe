"""Write checkpoints-2/ from the runs of make_fixtures.py. Release 0.2.0 wrote the stored files: never regenerate them.

python tests/stored/make_checkpoints_2.py
"""

import itertools
import signal

import numpy as np
from make_fixtures import CHECKPOINTS, train_run

# name: the history record at which it is interrupted.
RECORD_NUMBERS = {"default-dense": 2, "default-wide": 2, "l1": 1, "adam-wide": 1, "network": 1}


def make_interrupting_callback(record_number):
    counter = itertools.count(1)
    return lambda *_: next(counter) == record_number and signal.raise_signal(signal.SIGUSR1)


if __name__ == "__main__":
    directory, expected = CHECKPOINTS.with_name("checkpoints-2"), {}
    directory.mkdir()
    for name, record_number in RECORD_NUMBERS.items():
        options = {"checkpoint": directory / f"{name}.npz", "callback": make_interrupting_callback(record_number)}
        expected[f"{name}-stopped"], reason, _ = train_run(name, catch_signals=True, **options)
        assert reason == "signal"
        expected[f"{name}-final"] = train_run(name)[0]
    np.savez(directory / "scores.npz", **expected)
