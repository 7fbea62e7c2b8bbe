"""Read damaged text: python fuzzing.py DIRECTORY. Under NUMBA_BOUNDSCHECK=1 an out-of-bounds index raises."""

import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from mpisgd.data import matrices
from mpisgd.data.loading import read_shard
from mpisgd.data.options import ReadOptions
from mpisgd.data.shard import Csr
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator

LIBSVM = b"+1 qid:3 1:0.5 7:-2e3 12:1 # note\r\n-1\n0 3:.25 2:12345678901234567890123\n1 1:1 2:1 3:1"
TABLE = b'y,x,t,d\n1,2.5,"a, ""b""\nc",2024-01-31 10:30\n0,,caf\xc3\xa9,31 Jan 2024\n'
TABLE += b"1,-3e2,a,2024-02-01\n0,4,12.0,\n"
INSERTIONS = [bytes([byte]) for byte in b' \t\r\n:#.-+eqid0123456789,;"/\x00\xff']
INSERTIONS += [b"qid:", b"nan", b"1e999", b"9" * 30, b"1:", b":1", b"1:1 ", b"\xef\xbb\xbf"]


def mutate_text(text, generator):
    for _ in range(generator.randint(1, 3)):
        start = generator.randrange(len(text) + 1)
        rest = b"" if generator.random() < 0.15 else text[start + generator.choice([0, 0, 1, 1, 5]) :]
        text = text[:start] + generator.choice([b"", *INSERTIONS]) + rest
    return text


def try_reading(path, options):
    try:
        features = read_shard([str(path)], options, Communicator()).features
    except InputError as error:
        assert str(path) in str(error), error
        return "rejected"
    assert not isinstance(features, Csr) or matrices.is_canonical(*features)
    assert np.isfinite(features.values if isinstance(features, Csr) else features).all()
    return "read"


if __name__ == "__main__":
    generator, path = random.Random(0), Path(sys.argv[1], "damaged")
    for text, options, run_count in (
        (LIBSVM, ReadOptions(format="libsvm"), 1500),
        (TABLE, ReadOptions(format="csv", target="0"), 300),
    ):
        outcomes = Counter()
        for _ in range(run_count):
            path.write_bytes(mutate_text(text, generator))
            outcomes[try_reading(path, options)] += 1
        print(outcomes["read"], outcomes["rejected"])
