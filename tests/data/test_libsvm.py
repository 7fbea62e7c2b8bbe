import bz2
import gzip
import lzma
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from data.reading import get_error_message, read_rows, write_file
from hypothesis import given
from hypothesis import strategies as st
from launching import get_public_data_path, run_python
from sklearn.datasets import load_svmlight_file

from mpisgd.data import matrices
from mpisgd.data.readers.libsvm import LibsvmParser
from mpisgd.data.readers.splitting import FileSplit
from mpisgd.data.readers.streams import File

CLEAN = "+1 1:0.5 3:-2\n-1\n-1 2:1e3\n"
FEATURES = [[0.5, 0, -2], [0, 0, 0], [0, 1000, 0]]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", " \t").replace("\n", "  \n\n"),
        "\ufeff" + CLEAN,
        "# made by hand\n+1 qid:7 1:.5 3:-2. # 4:1\n-1 qid:7\n-1 qid:8 2:1E+3#\n",
        "+1 3:-2 1:0.5\n-1 2:0\n-1 2:1000\n",
        "+1 0:0.5 2:-2\n-1\n-1 1:1e3\n",
        gzip.compress(CLEAN.encode(), mtime=0),
        bz2.compress(CLEAN.encode()),
        lzma.compress(CLEAN.encode()),
    ],
    ids=range(12),
)
def test_variants_of_one_file(tmp_path, content):
    X, y = read_rows(write_file(tmp_path / "data", content))
    assert X.tolist() == FEATURES
    assert y.tolist() == [1, -1, -1]


@pytest.mark.parametrize("name", ["w8a", "cpusmall", "svmguide1", "reuters.tst.bz2"])
@pytest.mark.slow
def test_public_files_match_scikit_learn(name):
    X, y = read_rows(get_public_data_path(name))
    expected_X, expected_y = load_svmlight_file(get_public_data_path(name), dtype=np.float32)
    np.testing.assert_array_equal(X, expected_X.toarray())
    np.testing.assert_array_equal(y, expected_y)


def test_numbers_are_rounded_as_python_rounds_them(tmp_path):
    random = np.random.default_rng(0)
    values = random.normal(size=6000) * 10.0 ** random.integers(-300, 300, 6000)
    tokens = [f"{value:.{digits}e}" for value, digits in zip(values, np.arange(6000) % 19, strict=True)]
    tokens += [f"{value:.{digits}f}" for digits in range(16) for value in random.normal(size=100)]
    tokens += ["9007199254740993", "9007199254740995", "1e23", "0.000000000000000000000000123", "1" + "0" * 30]
    _, y = read_rows(write_file(tmp_path / "data", "".join(f"{token} 1:1\n" for token in tokens)))
    assert y.tolist() == list(map(float, tokens))


@pytest.mark.parametrize("base", [1234567890123456789, -1234567890123456789, 2**64 - 10])
def test_long_integer_labels_stay_distinct(tmp_path, base):
    labels = [7] * 300_000 + [base, base + 1, base + 2]  # the first block has no long label
    assert read_rows(write_file(tmp_path / "data", "".join(f"{label} 1:1\n" for label in labels))).y.tolist() == labels


def test_narrower_and_wider_files_match_the_encoding(tmp_path):
    train = read_rows(write_file(tmp_path / "train", CLEAN))
    assert read_rows(write_file(tmp_path / "narrow", "1 2:5\n"), like=train).X.tolist() == [[0, 5, 0]]
    assert read_rows(write_file(tmp_path / "wide", "1 3:5 9:7\n"), like=train).X.tolist() == [[0, 0, 5]]
    shifted = write_file(tmp_path / "shifted", "1 1:1\n1 0:5\n")
    assert "line 2: feature index 0" in get_error_message(shifted, like=train)
    assert read_rows(shifted, like=train, index_base=0).X.tolist() == [[0, 1, 0], [5, 0, 0]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 2:abc", "'2:abc' is not a finite number"),
        ("1 2:nan", "'2:nan' is not a finite number"),
        ("1 2:-inf", "not a finite number"),
        ("1 2:1e39", "too large for float32"),
        ("1 2:", "not a finite number"),
        ("1 2:1,5", "not a finite number"),
        ("1 2", "expected index:value"),
        ("1 -2:1", "not a non-negative integer"),
        ("1 99999999999:1", "beyond the limit"),
        ("1 2:1 2:3", "feature 2 is given twice"),
        ("nan 2:1", "the label 'nan' is not a finite number"),
        ("1,2 2:1", "a row takes one label"),
        ("2:1", "the row has no label"),
        ("1:2.5 1:1", "'1:2.5' is label:weight"),
        ("0:2.5 1:1", "'0:2.5' is label:weight"),
        ("-1:2.5 1:1", "'-1:2.5' is label:weight"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, cause):
    message = get_error_message(write_file(tmp_path / "data", f"{CLEAN}\n{line}\n{CLEAN}"))
    assert message.startswith(f"{tmp_path / 'data'}, line 5: ")
    assert cause in message


def test_files_that_cannot_be_data(tmp_path):
    assert "no such file" in get_error_message(tmp_path / "absent")
    assert "is empty" in get_error_message(write_file(tmp_path / "empty", ""))
    assert "holds no rows" in get_error_message(write_file(tmp_path / "comments", "# nothing\n\n"))
    assert "holds no features" in get_error_message(write_file(tmp_path / "labels", "1\n0\n"))
    assert "cannot read" in get_error_message(
        write_file(tmp_path / "cut.gz", gzip.compress(CLEAN.encode() * 9999)[:-40])
    )
    assert "--charset utf-16" in get_error_message(write_file(tmp_path / "wide", CLEAN.encode("utf-16")))
    assert "--target does not apply" in get_error_message(write_file(tmp_path / "data", CLEAN), target="0")


ROW = st.tuples(st.integers(-3, 3), st.dictionaries(st.integers(0, 11), st.integers(-99, 99), max_size=5))


@given(st.lists(ROW, max_size=12), st.sampled_from(["\n", "\r\n", " # 1:1\n\n"]), st.booleans(), st.data())
def test_any_split_gives_the_same_rows(tmp_path_factory, rows, line_end, omit_final_newline, data):
    lines = [" ".join([str(label), *(f"{k}:{v}" for k, v in row.items())]) for label, row in rows]
    path = write_file(
        tmp_path_factory.getbasetemp() / "split", line_end.join(lines) + line_end * (not omit_final_newline)
    )
    file = File(str(path), path.stat().st_size)
    boundaries = sorted(data.draw(st.lists(st.integers(0, file.size), max_size=6)))
    splits = [FileSplit(file, start, stop) for start, stop in pairwise([0, *boundaries, file.size])]
    chunks = list(LibsvmParser(labelled=True, block_bytes=data.draw(st.integers(1, 60))).read_chunks(splits))
    assert [label for chunk in chunks for label in chunk.labels.values] == [label for label, _ in rows]
    found = [row for chunk in chunks for row in matrices.to_dense(chunk.features, 12).tolist()]
    assert found == [[row.get(index, 0) for index in range(12)] for _, row in rows]


@pytest.mark.slow
def test_mutated_text_is_read_or_rejected_within_bounds(tmp_path):
    result = run_python(None, Path(__file__).with_name("fuzzing.py"), tmp_path, env={"NUMBA_BOUNDSCHECK": "1"})
    counts = list(map(int, result.stdout.split()))  # read and rejected, of LIBSVM text and of tables
    assert len(counts) == 4
    assert min(counts) > 25
