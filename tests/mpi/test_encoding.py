"""The encoding of a table, and its errors, are independent of the rank count."""

import numpy as np
import pandas as pd
import pytest
from data.reading import get_error_message, read_rows

pytestmark = pytest.mark.mpi

ROW_COUNT = 3000
RANDOM = np.random.default_rng(0)
IS_LATE = np.arange(ROW_COUNT) >= 2500  # rows that only the last rank reads
FRAME = pd.DataFrame(
    {
        "time": np.where(IS_LATE, 1.79e12 + RANDOM.integers(0, 20_000, ROW_COUNT), np.nan),
        "tiny": 1e-50 * RANDOM.normal(size=ROW_COUNT),
        "when": (1_790_000_000 + np.arange(ROW_COUNT) * 61).astype("datetime64[s]"),
        "zip": np.where(IS_LATE, "02134", RANDOM.choice(["10001", "94105"], ROW_COUNT)),
        "member": np.where(IS_LATE, "True", RANDOM.choice(["0", "1"], ROW_COUNT)),
        "city": np.where(IS_LATE, "OSLO", RANDOM.choice(["Oslo", "Lima", ""], ROW_COUNT)),
        "y": RANDOM.integers(0, 2, ROW_COUNT),
    }
)


def write_frame(frame, directory, communicator):
    communicator.run_on_root(lambda: frame.to_csv(directory / "data.csv", index=False))
    return directory / "data.csv"


def check_equal_to_single_rank(path, communicator, **options):
    expected, rows = read_rows(path, **options), read_rows(path, communicator=communicator, **options)
    assert (rows.encoding, rows.notes) == (expected.encoding, expected.notes)
    np.testing.assert_array_equal(np.concatenate(communicator.allgather(rows.X)), expected.X)
    return expected


def test_rescaled_and_retyped_columns(communicator, shared_directory):
    path = write_frame(FRAME, shared_directory, communicator)
    entries = check_equal_to_single_rank(path, communicator, target="y").encoding["columns"]
    assert [entry["name"] for entry in entries if "shift" in entry] == ["time", "tiny", "when"]
    assert [len(entry["levels"]) for entry in entries if "levels" in entry] == [3, 2, 3]


def test_text_bins_and_crosses(communicator, shared_directory):
    messages = [" ".join(RANDOM.choice(["red", "fast", "car", "très", "old", "is"], 7)) for _ in range(ROW_COUNT)]
    frame = FRAME.assign(message=np.where(IS_LATE, messages, ""), size=RANDOM.lognormal(size=ROW_COUNT))
    path = write_frame(frame, shared_directory, communicator)
    options = {"bin": "time,size", "cross": "time:city,tiny:zip", "hash_bits": 8}
    encoding = check_equal_to_single_rank(path, communicator, target="y", **options).encoding
    assert [entry["kind"] for entry in encoding["columns"][-2:]] == ["prose", "binned"]


def test_warm_start_learns_levels_from_the_last_rank(communicator, shared_directory):
    like = read_rows(write_frame(FRAME[:100], shared_directory, communicator), target="y", drop="zip,member")
    communicator.barrier()
    frame = FRAME.assign(city=np.where(IS_LATE, "Rome", FRAME.city))
    rows = check_equal_to_single_rank(
        write_frame(frame, shared_directory, communicator), communicator, like=like, warm_start=True
    )
    assert "city=Rome" in rows.feature_names


@pytest.mark.parametrize("texts", [["1e300"], ["n.d.", "<0.1"] * 10, ["n.d.", "<0.1"] * 200])
def test_errors_from_the_last_rank(communicator, shared_directory, texts):
    cells = [*np.arange(ROW_COUNT - len(texts)) / 8, *texts]
    path = write_frame(FRAME.assign(x=cells), shared_directory, communicator)
    message = get_error_message(path, target="y", communicator=communicator)
    assert message == get_error_message(path, target="y")
    assert f"line {ROW_COUNT - len(texts) + 2}: column 'x'" in message


def test_libsvm_columns_that_only_later_rows_show_are_rescaled(communicator, shared_directory):
    path = shared_directory / "late.svm"
    lines = [f"{row % 2} 1:{45.1 + (row > 200) * (row % 9) * 1e-7!r} 2:{row % 5}" for row in range(ROW_COUNT)]
    lines[2500:] = [f"{line} 3:{len(line)}e-31" for line in lines[2500:]]
    communicator.run_on_root(lambda: path.write_text("\n".join(lines)))
    assert check_equal_to_single_rank(path, communicator).encoding["rescaling"]["columns"] == [0, 2]
