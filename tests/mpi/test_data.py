"""Any number of ranks reads what one process reads, and fails as it does."""

import gzip
import json
import os

import numpy as np
import pandas as pd
import pytest
from data.reading import get_error_message, make_shop_frame, read_rows, run_in_process, write_file
from scipy import sparse

from mpisgd.data import arrow, matrices
from mpisgd.data.arrays import build_shard_from_arrays
from mpisgd.data.encoding.cell_parser import CellParser
from mpisgd.data.encoding.vocabulary import Vocabulary
from mpisgd.data.loading import load_shard
from mpisgd.data.options import ReadOptions
from mpisgd.data.paged_files import PAGE_BYTES
from mpisgd.data.readers import csv_files
from mpisgd.data.readers.sources import MANIFEST
from mpisgd.errors import InputError, format_flag
from mpisgd.runtime.communicator import Communicator, partition_evenly

pytestmark = pytest.mark.mpi

FRAME = make_shop_frame(1500)
FRAME["note"] = np.random.default_rng(0).choice(['a\n1,"b"\n\n,c', "plain", "x\n" * 40, '5" nail'], len(FRAME))
FRAME["late"] = [None] * 1400 + ["Red", "RED", "blue", "green"] * 25  # only the last rank sees these
FRAME["weight"] = np.arange(len(FRAME)) % 3
TABLE = FRAME.to_csv(index=False)
LIBSVM = "-1 2:0.5\n" * 300 + "+1 0:1 40:2\n"  # only the last rank sees a class, index 0 and the width
MATRIX = sparse.random_array((50, 20), density=0.1, rng=0, format="csr")
TABLE_OPTIONS = {"target": "bought", "weight": "weight"}


PRECISE = np.column_stack([1.79e12 + np.arange(300) * 7.0, np.arange(300) * 1e-40])


def write_parts(directory, save):
    for index, (start, stop) in enumerate([(0, 700), (700, 701), (701, 1500)]):
        save(FRAME[start:stop], directory / f"data-{index}")


def write_with_labels(directory, save):
    with open(directory / "data", "wb") as file:
        save(file)
    np.save(directory / "y.npy", np.array(["a"] * 49 + ["b"]))


WRITERS = {
    "csv": (lambda directory: write_file(directory / "data", "Title\n" + TABLE), TABLE_OPTIONS),
    "offsets": (
        lambda directory: write_file(directory / "data", "x,o,e,y\n1,-2,0.5,0\n2,3,4,1\n"),
        {"target": "y", "offset": "o", "exposure": "e"},
    ),
    "footer": (
        lambda directory: write_file(directory / "data", "x,y\n1,0\n2,1\nTotal,1\n" + 'A 5" remark\n' * 2),
        {"target": "y", "skip_footer": 3},
    ),
    "gzip": (lambda directory: write_file(directory / "data", gzip.compress(TABLE.encode())), TABLE_OPTIONS),
    "csv parts": (
        lambda directory: write_parts(directory, lambda rows, path: rows.to_csv(path, index=False)),
        TABLE_OPTIONS,
    ),
    "parquet": (lambda directory: FRAME.to_parquet(directory / "data"), TABLE_OPTIONS),
    "parquet parts": (
        lambda directory: write_parts(directory, lambda rows, path: rows.to_parquet(path, row_group_size=99)),
        TABLE_OPTIONS,
    ),
    "two rows": (
        lambda directory: write_file(directory / "data", "a long name,text,y\n1,a,no\n,b,yes\n"),
        {"target": "y"},
    ),
    "one long cell": (
        lambda directory: write_file(directory / "data", 'x,t,y\n1,"' + "2,b,1\n" * 99 + '",0\n3,c,1\n'),
        {"target": "y"},
    ),
    "libsvm": (lambda directory: write_file(directory / "data", LIBSVM), {}),
    "partitioned": (lambda directory: FRAME.to_parquet(directory / "data", partition_cols=["weight"]), TABLE_OPTIONS),
    "utf-16": (
        lambda directory: write_file(directory / "data", TABLE.encode("utf-16")),
        TABLE_OPTIONS | {"charset": "utf-16"},
    ),
    "precise libsvm": (
        lambda directory: write_file(
            directory / "data", "".join(f"{2**62 + n % 3} 1:{a} 2:{b}\n" for n, (a, b) in enumerate(PRECISE))
        ),
        {},
    ),
    "one libsvm row": (lambda directory: write_file(directory / "data", "1 1:2"), {}),
    "npy": (
        lambda directory: write_with_labels(directory, lambda file: np.save(file, MATRIX.toarray())),
        {"labels": "y.npy"},
    ),
    "npz": (
        lambda directory: write_with_labels(directory, lambda file: sparse.save_npz(file, MATRIX)),
        {"labels": "y.npy"},
    ),
}


def write_on_root(communicator, directory, writer):
    if communicator.rank == 0:
        writer(directory)
    communicator.barrier()
    return directory / "data*"


def assert_shards_concatenate_to(rows, expected, communicator):
    assert rows.encoding == expected.encoding
    for name in ("X", "y", "weights", "offsets"):
        if getattr(expected, name) is not None:
            np.testing.assert_array_equal(
                np.concatenate(communicator.allgather(getattr(rows, name))), getattr(expected, name)
            )


def run_prepare(communicator, *arguments):
    run_in_process("prepare", *arguments, communicator=communicator)


@pytest.mark.parametrize("name", WRITERS)
def test_concatenated_shards_equal_the_single_rank_result(communicator, shared_directory, monkeypatch, name):
    monkeypatch.setattr(csv_files, "BLOCK_BYTES", 20_000)
    monkeypatch.chdir(shared_directory)
    writer, options = WRITERS[name]
    path = write_on_root(communicator, shared_directory, writer)
    path = shared_directory / "data" if name == "partitioned" else path
    expected, rows = read_rows(path, **options), read_rows(path, communicator=communicator, **options)
    assert_shards_concatenate_to(rows, expected, communicator)
    assert rows.notes == expected.notes
    assert len(expected.y) < 50 or len(rows.y) < 1.3 * len(expected.y) / communicator.size
    assert_shards_concatenate_to(
        read_rows(path, communicator=communicator, like=expected, **options), expected, communicator
    )
    run_prepare(communicator, path, "-o", "ready", *(f"{format_flag(name)}={value}" for name, value in options.items()))
    assert_shards_concatenate_to(read_rows("ready", communicator=communicator), expected, communicator)
    assert_shards_concatenate_to(read_rows("ready"), expected, Communicator())


@pytest.mark.parametrize("levels", [10_000, 10_001, 13_000])
def test_many_levels_of_which_each_rank_sees_few(communicator, shared_directory, levels):
    text = "t,y\n" + "".join(f"v{level},0\nv{level},1\n" for level in range(levels))
    path = write_on_root(communicator, shared_directory, lambda directory: write_file(directory / "data", text))
    rows, expected = (
        load_shard(path, target="y"),
        load_shard(path, target="y", comm=communicator.comm.Split(communicator.rank)),
    )
    assert rows.encoding == expected.encoding
    np.testing.assert_array_equal(np.concatenate(communicator.allgather(rows.X.indices)), expected.X.indices)


def test_rescaling_of_an_array_is_independent_of_the_ranks(communicator):
    start, stop = (
        (0, 0) if communicator.rank == 0 else partition_evenly(300, communicator.rank - 1, communicator.size - 1)
    )
    start, stop = (0, 300) if communicator.size == 1 else (start, stop)
    shard = build_shard_from_arrays(PRECISE[start:stop], None, None, communicator)
    expected = build_shard_from_arrays(PRECISE, None, None, Communicator())
    assert shard.encoding == expected.encoding
    assert shard.encoding["rescaling"]["columns"] == [0, 1]
    np.testing.assert_array_equal(shard.features, expected.features[start:stop])


def test_ranks_never_write_the_same_page_of_a_prepared_file(communicator, shared_directory, monkeypatch):
    text = "".join(f"{n % 2} {n % 97 + 1}:{n} 100:1\n" for n in range(50_001))
    path, pages, pwrite = (
        write_on_root(communicator, shared_directory, lambda directory: write_file(directory / "data", text)),
        set(),
        os.pwrite,
    )

    def record_write(descriptor, content, offset):
        inode, stop = os.fstat(descriptor).st_ino, offset + len(content)
        pages.update((inode, page) for page in range(offset // PAGE_BYTES, -(-stop // PAGE_BYTES)))
        return pwrite(descriptor, content, offset)

    monkeypatch.setattr(os, "pwrite", record_write)
    run_prepare(communicator, path, "-o", shared_directory / "ready")
    pages_by_rank = communicator.allgather(pages)
    assert all(pages_by_rank)
    assert len(set().union(*pages_by_rank)) == sum(map(len, pages_by_rank))
    assert_shards_concatenate_to(
        read_rows(shared_directory / "ready", communicator=communicator), read_rows(path), communicator
    )


def test_frames_of_which_the_first_is_empty(communicator):
    features = FRAME.drop(columns="bought")
    start, stop = (
        partition_evenly(len(FRAME), communicator.rank - 1, communicator.size - 1)
        if communicator.rank
        else (0, len(FRAME) * (communicator.size == 1))
    )
    shard = build_shard_from_arrays(features[start:stop], FRAME.bought[start:stop], None, communicator)
    expected = build_shard_from_arrays(features, FRAME.bought, None, Communicator())
    assert (shard.encoding, shard.labels.names) == (expected.encoding, expected.labels.names)
    local, reference = (matrices.to_dense(rows.features, rows.encoding["width"]) for rows in (shard, expected))
    np.testing.assert_array_equal(local, reference[start:stop])
    if communicator.size > 1:
        with pytest.raises(InputError, match="the same columns on every rank"):
            build_shard_from_arrays(pd.DataFrame({f"x{communicator.rank}": [1.0]}), None, None, communicator)


NUMBERS = "x,d,y\n" + "1.5,2024-01-31,0\n2.5,2024-02-01,1\n" * 1000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LIBSVM + "1 3:x\n", "line 302: the value in '3:x'"),
        ("1 1:1\n1 1:nan\n" + LIBSVM + "1 3:x\n", "line 2: the value in '1:nan'"),
        (NUMBERS + "oops,2024-01-31,1\n", "line 2002: column 'x' holds numbers"),
        (NUMBERS + "1,never,1\n", "line 2002: column 'd' holds dates"),
        (NUMBERS + "1,2024-01-31\n", "line 2002: has 2 cells"),
        (NUMBERS + '1,"2024-01-31,1\n', "line 2002: a quote opens here"),
        (NUMBERS + "1,2024-01-31,\n", "line 2002: the target 'y' is missing"),
        ("x,d,y\n", "holds no rows"),
        ("", "the file is empty"),
    ],
    ids=range(9),
)
def test_every_rank_raises_the_same_error(communicator, shared_directory, text, cause):
    write_on_root(communicator, shared_directory, lambda directory: write_file(directory / "data", text))
    message = get_error_message(
        shared_directory / "data", communicator=communicator, target="y" if text.startswith("x") else None
    )
    assert message.startswith(str(shared_directory / "data"))
    assert cause in message


def test_prepare_replaces_only_a_prepared_directory_and_only_on_success(communicator, shared_directory):
    path = write_on_root(communicator, shared_directory, lambda directory: write_file(directory / "data", LIBSVM))
    with pytest.raises(InputError, match="holds files that `prepare` did not write"):
        run_prepare(communicator, path, "-o", shared_directory)
    run_prepare(communicator, path, "-o", shared_directory / "ready")
    write_on_root(communicator, shared_directory, lambda directory: write_file(directory / "data", "1 1:1\n1 x\n"))
    with pytest.raises(InputError, match="line 2"):
        run_prepare(communicator, path, "-o", shared_directory / "ready")
    communicator.barrier()
    assert sorted(child.name for child in shared_directory.iterdir()) == ["data", "ready"]
    assert len(read_rows(shared_directory / "ready").y) == 301
    communicator.barrier()
    write_on_root(communicator, shared_directory, lambda directory: write_file(directory / "data", "1 1:1 99:1\n"))
    run_prepare(communicator, path, "-o", shared_directory / "other")
    assert "--like" in get_error_message(
        shared_directory / "other", communicator=communicator, like=read_rows(shared_directory / "ready")
    )
    run_prepare(communicator, path, "-o", shared_directory / "other", "--like", shared_directory / "ready")
    assert read_rows(shared_directory / "other", like=read_rows(shared_directory / "ready")).X.tolist() == [
        [0, 1] + [0] * 39
    ]


def test_damaged_or_newer_prepared_directory_is_rejected(communicator, shared_directory):
    run_prepare(
        communicator,
        write_on_root(communicator, shared_directory, lambda directory: write_file(directory / "data", LIBSVM)),
        "-o",
        shared_directory / "ready",
    )
    ready = shared_directory / "ready"
    write_on_root(
        communicator,
        ready,
        lambda ready: np.save(ready / "indices.npy", np.load(ready / "indices.npy") + np.int32(1)),
    )
    assert "is damaged" in get_error_message(ready, communicator=communicator)
    write_on_root(communicator, ready, lambda ready: write_file(ready / MANIFEST, json.dumps({"version": 99})))
    assert "format 99" in get_error_message(ready, communicator=communicator)


@pytest.mark.parametrize("level_count", [10_500, 60_000])
def test_sample_of_too_many_levels_is_independent_of_ranks_and_batches(communicator, level_count):
    texts = np.array([f"{level:07}" for level in range(level_count)] + ["pending", "late"] * 50)

    def sample_levels(communicator, batch_count):
        vocabulary = Vocabulary(1)
        start, stop = partition_evenly(len(texts), communicator.rank, communicator.size)
        for cells in map(arrow.from_strings, np.array_split(texts[start:stop], batch_count)):
            vocabulary.accumulate(CellParser(ReadOptions()).hash_cells(cells)[None], cells, str)
        return vocabulary.merge_across_ranks(lambda _, levels: levels.texts.to_pylist(), len(texts), communicator)

    [sample] = sample_levels(communicator, 7)
    assert [sample] == sample_levels(Communicator(), 1)
    assert (len(sample) in (1000, 1001, 1002), sample[-2:]) == (True, ["pending", "late"])


def test_late_words_among_very_many_numbers_are_an_error(communicator, shared_directory, monkeypatch):
    monkeypatch.setattr(csv_files, "BLOCK_BYTES", 20_000)
    text = "x,y\n" + "".join(f"{row}.5,{row % 2}\n" for row in range(40_000)) + "pending,0\n" * 4000
    path = write_on_root(communicator, shared_directory, lambda directory: write_file(directory / "data", text))
    message = get_error_message(path, communicator=communicator, target="y")
    assert "line 40002: column 'x' holds numbers, but here it has 'pending'" in message
