"""Helpers of the input tests: small synthetic data sets, and loading them."""

import io
from argparse import ArgumentParser
from contextlib import redirect_stdout
from importlib import import_module

import numpy as np
import pandas as pd
import pytest

from mpisgd.cli.context import CommandContext
from mpisgd.data import matrices
from mpisgd.data.loading import LoadedShard, read_shard
from mpisgd.data.options import ReadOptions
from mpisgd.errors import InputError, is_command_line
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.signals import InterruptState


def write_file(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_rows(*paths, like=None, labelled=True, communicator=None, **options):
    """Return this rank's rows, with dense features."""
    encoding = getattr(like, "encoding", like)
    shard = read_shard(
        list(map(str, paths)), ReadOptions(**options), communicator or Communicator(), encoding, labelled
    )
    shard.features = matrices.to_dense(shard.features, shard.encoding["width"])
    return LoadedShard.from_shard(shard)


def get_error_message(*paths, **options):
    """Return the message with which reading fails, with options named as on the command line."""
    with is_command_line.set(True), pytest.raises(InputError) as caught:
        read_rows(*paths, **options)
    return str(caught.value)


def run_in_process(name, *arguments, communicator=None):
    """Run the command `name` in this process, which avoids a launch, and return its standard output."""
    command, parser = import_module(f"mpisgd.cli.{name}"), ArgumentParser()
    command.add_arguments(parser)
    with is_command_line.set(True), redirect_stdout(output := io.TextIOWrapper(io.BytesIO(), write_through=True)):
        context = CommandContext(communicator or Communicator(), InterruptState(), 0)
        command.run(parser.parse_args(list(map(str, arguments))), context)
    return output.buffer.getvalue().decode()


def get_column_types(rows):
    return {entry["name"]: entry["kind"] for entry in rows.encoding["columns"]}


def assert_same_rows(found, expected):
    assert found.encoding == expected.encoding
    np.testing.assert_array_equal(found.X, expected.X)
    np.testing.assert_array_equal(found.y, expected.y)


def make_shop_frame(row_count=120, seed=0):
    """Return a frame of numbers, blanks, text, dates and an identifier. The target `bought` is not last."""
    random = np.random.default_rng(seed)
    income, age = random.normal(3000, 2500, row_count).round(2), random.integers(18, 80, row_count)
    city = random.choice(["Oslo", "New York", "São Paulo"], row_count)
    score = (income - 3000) / 1500 + (city == "Oslo") + random.logistic(size=row_count)
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(random.integers(0, 700, row_count), "D")
    return pd.DataFrame(
        {
            "age": age,
            "customer": [f"C{number:05}" for number in range(row_count)],
            "income": np.where(np.arange(row_count) % 11 == 5, np.nan, income),
            "bought": np.where(score > 0, "yes", "no"),
            "city": city,
            "joined": days.strftime("%Y-%m-%d"),
        }
    )


def write_click_log(directory, file_count=3, row_count=5000):
    """Write Criteo's layout: no header, tabs, a label, 13 counts with blanks and 26 hexadecimal identifiers."""
    random = np.random.default_rng(0)
    total = file_count * row_count
    counts = np.exp(random.uniform(0, 8, (13, total))).astype(int) - 2
    sizes = [2, 3, *np.geomspace(4, 400, 22).astype(int), 30_000, 10**9]
    levels = [random.integers(0, size, total) for size in sizes]
    score = 2 * (levels[1] == 0) + 1.5 * np.sin(levels[8]) + 0.3 * np.log1p(abs(counts[0])) - 2
    columns = [(score + random.logistic(size=total) > 0).astype(int)]
    columns += [np.where(random.random(total) < 0.2, "", count.astype(str)) for count in counts]
    codes = [np.char.mod("%08x", (level + 7 * n + 1) * 2654435761 % 2**32) for n, level in enumerate(levels)]
    codes[0] = np.where(random.random(total) < 0.99, "12345678", "68fd1e64")  # nearly always all digits
    columns += [np.where(random.random(total) < 0.03, "", code) for code in codes]
    frame = pd.DataFrame(dict(enumerate(columns)))
    directory.mkdir(exist_ok=True)
    for day in range(file_count):
        frame[day * row_count : (day + 1) * row_count].to_csv(
            directory / f"day_{day}", sep="\t", header=False, index=False
        )
    return directory
