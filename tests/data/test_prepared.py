"""Prepared directories. Those that earlier releases stored are synthetic, and must never be regenerated."""

import shutil

import numpy as np
import pytest
from data.reading import assert_same_rows, get_error_message, read_rows, run_in_process, write_file
from launching import ROOT

from mpisgd.data.loading import read_shard
from mpisgd.data.options import ReadOptions
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator

VERSION_1 = ROOT / "tests" / "stored" / "prepared-1"


def test_a_version_1_table_opens_and_its_encoding_applies():
    rows = read_rows(VERSION_1 / "table")
    levels = ["colour=blue", "colour=red", "sold:weekday=Monday", "sold:weekday=Tuesday"]
    assert rows.feature_names == ["size", "sold", "size is missing", *levels]
    assert rows.X.tolist() == [
        [1.5, 19723, 0, 0, 1, 1, 0],
        [3.0, 19724, 1, 1, 0, 0, 1],
        [4.5, 19730, 0, 0, 1, 1, 0],
    ]
    assert (rows.y.tolist(), rows.weights.tolist()) == (["yes", "no", "no"], [1, 2, 0.5])
    assert_same_rows(read_rows(VERSION_1 / "table.csv", like=rows), rows)


def test_version_1_sparse_rows_open():
    shard = read_shard([str(VERSION_1 / "libsvm")], ReadOptions(), Communicator())
    assert [array.tolist() for array in shard.features[:3]] == [[0, 2, 2, 3], [0, 19, 2], [0.5, 2, -1]]
    assert shard.features.feature_count == 20
    assert (shard.labels.values.tolist(), shard.labels.original_text) == ([1, -1, -1], {-1: "-1", 1: "+1"})


@pytest.fixture
def prepared(tmp_path):
    text = "x,w,y\n" + "".join(f"{n},{n % 3},{n % 2}\n" for n in range(20_000))
    run_in_process(
        "prepare", write_file(tmp_path / "a.csv", text), "--target=y", "--weight=w", "-o", tmp_path / "ready"
    )
    return tmp_path / "ready"


@pytest.mark.parametrize("name", ["features.npy", "labels.npy", "weights.npy"])
@pytest.mark.parametrize("damage", ["zeroed", "bit", "swapped", "truncated"])
def test_damaged_array_is_rejected(prepared, name, damage):
    content = bytearray((prepared / name).read_bytes())
    if damage == "zeroed":
        content[4096:8192] = bytes(4096)
    elif damage == "bit":
        content[-1] ^= 128
    elif damage == "swapped":
        content[200:216] = content[208:216] + content[200:208]
    else:
        del content[-8:]
    write_file(prepared / name, bytes(content))
    assert f"is damaged ({name} does not match its checksum)" in get_error_message(prepared)


def test_edited_manifest_and_missing_array_are_rejected(prepared):
    (prepared / "labels.npy").unlink()
    assert "labels.npy: No such file" in get_error_message(prepared)
    manifest = prepared / "mpisgd-prepared.json"
    write_file(manifest, manifest.read_text().replace('"x"', '"z"'))
    assert "mpisgd-prepared.json does not match its checksum" in get_error_message(prepared)


def test_replacing_keeps_permissions(prepared):
    prepared.chmod(0o700)
    (prepared / "labels.npy").chmod(0o600)
    run_in_process("prepare", prepared.parent / "a.csv", "--target=y", "-o", prepared)
    assert (prepared.stat().st_mode & 0o777, (prepared / "labels.npy").stat().st_mode & 0o777) == (0o700, 0o600)


def test_directory_that_is_read_is_not_replaced(prepared):
    features, labels, table = prepared / "features.npy", prepared / "labels.npy", prepared.parent / "a.csv"
    outside = shutil.copy(features, prepared.parent)
    for arguments in ([features, "--unlabelled"], [outside, "--labels", labels], [table, "--like", prepared]):
        with pytest.raises(InputError, match="reads"):
            run_in_process("prepare", *arguments, "-o", prepared)
    np.testing.assert_array_equal(read_rows(prepared).weights, np.arange(20_000) % 3)


def test_version_2_table_opens():
    assert_same_rows(read_rows(VERSION_1.with_name("prepared-2") / "table"), read_rows(VERSION_1 / "table"))


def test_column_option_is_rejected_in_a_warm_start(prepared):
    assert "--drop does not apply" in get_error_message(prepared, like=read_rows(prepared), warm_start=True, drop="x")
