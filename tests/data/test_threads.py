"""The thread count changes neither the rows that are read nor the error that is reported."""

import time

import numpy as np
import pytest
from data.reading import make_shop_frame, write_file

from mpisgd import InputError, load_shard
from mpisgd.data.pipeline import map_ordered
from mpisgd.data.readers import csv_files


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(("bad_item", "cause"), [(7, "function"), (None, "iterator")])
def test_results_and_errors_come_in_input_order(thread_count, bad_item, cause):
    def generate_items():
        yield from range(9)
        raise ValueError("iterator")

    def square(item):
        time.sleep(0.002 * (item % 3))
        if item == bad_item:
            raise ValueError("function")
        return item**2

    results = []
    with pytest.raises(ValueError, match=cause):
        results.extend(map_ordered(square, generate_items(), thread_count))
    assert results == [item**2 for item in range(bad_item or 9)]


@pytest.mark.parametrize("form", ["csv", "svm"])
def test_rows_and_errors_are_independent_of_the_thread_count(tmp_path, monkeypatch, form):
    monkeypatch.setattr(csv_files, "BLOCK_BYTES", 5000)
    if form == "csv":
        text, options = make_shop_frame(3000).to_csv(index=False), {"target": "bought"}
    else:
        text, options = "".join(f"{row % 3} {row % 3 + 1}:{row} #{' ' * 1000}\n" for row in range(5000)), {}
    path = write_file(tmp_path / "data", text)
    expected, found = (load_shard(path, threads=thread_count, **options) for thread_count in (1, 4))
    assert (found.encoding, found.notes) == (expected.encoding, expected.notes)
    assert (found.X != expected.X).sum() == 0
    np.testing.assert_array_equal(found.y, expected.y)
    with pytest.raises(InputError, match=f"line {text.count('\n') + 1}: "):
        load_shard(write_file(path, f"{text}1 x\n" * 2), threads=4, **options)
