"""Reading standard input: rows are yielded as they arrive, in bounded memory."""

import gzip
import os
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from data.reading import get_error_message, make_shop_frame, read_rows, write_file

from mpisgd.data import matrices
from mpisgd.data.loading import open_chunk_reader
from mpisgd.data.options import ReadOptions
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator

TABLE = make_shop_frame(30).to_csv(index=False).replace("New York", '"New\nYork"')
LIBSVM = "".join(f"{row % 2} {row % 5 + 1}:{row}\n" for row in range(30))
FORMATS = pytest.mark.parametrize(
    ("text", "options"), [(TABLE, {"target": "bought"}), (LIBSVM, {})], ids=["csv", "svm"]
)


@pytest.fixture
def pipe(monkeypatch):
    """The writing end of standard input."""
    reading, writing = os.pipe()
    with open(reading, "rb") as stdin, open(writing, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield writer


def read_chunks(encoding, path="-"):
    for chunk in open_chunk_reader([path], ReadOptions(), Communicator(), encoding):
        yield matrices.to_dense(chunk.features, encoding["width"])


@FORMATS
def test_each_row_is_yielded_before_the_next_is_complete(tmp_path, pipe, text, options):
    expected, content = read_rows(write_file(tmp_path / "data", text), **options), text.encode()
    ends = [n + 1 for n, byte in enumerate(content) if byte == 10 and content[:n].count(b'"') % 2 == 0][-30:]
    watchdog = threading.Timer(60, pipe.close)  # a reader that waits for more input then fails instead of hanging
    watchdog.start()
    chunks, start = read_chunks(expected.encoding), 0
    for row, stop in enumerate(ends):
        pipe.write(content[start : (start := stop + 3)])
        np.testing.assert_array_equal(next(chunks), expected.X[row : row + 1])
    watchdog.cancel()


@FORMATS
def test_memory_is_bounded_and_a_late_error_names_its_line(tmp_path, pipe, text, options):
    encoding = read_rows(write_file(tmp_path / "data", text), **options).encoding
    padded = (text.replace(",C0", f",{' ' * 1000}C0") if options else text.replace(" ", " " * 1000)).encode()
    list(read_chunks(encoding, tmp_path / "data"))  # loads the kernels

    def write_rows():
        with pipe:
            for _ in range(1000):
                pipe.write(padded)
            pipe.write(b"1 x,y")

    threading.Thread(target=write_rows).start()
    tracemalloc.start()
    with pytest.raises(InputError, match=f"standard input, line {1000 * text.count('\n') + 1}: "):
        sum(map(len, read_chunks(encoding)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1000 * len(padded) * 0.8


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "is empty"), (gzip.compress(b"1 1:1\n"), "is gzip"), (b"#\n", "holds no rows")]
)
def test_unreadable_input_names_the_cause(pipe, content, cause):
    with pipe:
        pipe.write(content)
    with pytest.raises(InputError, match=f"standard input: .*{cause}"):
        reader = open_chunk_reader(["-"], ReadOptions(), Communicator(), {"width": 1, "index_base": 1, "sparse": True})
        list(reader)
        reader.count_global_rows(Communicator())


def test_training_data_cannot_be_standard_input():
    assert "only `predict` and `evaluate` read" in get_error_message("-")
