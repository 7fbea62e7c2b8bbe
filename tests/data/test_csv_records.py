"""Splitting CSV text among ranks and into blocks, and finding a row's line again."""

import csv
import io
from itertools import pairwise
from unittest.mock import patch

import pytest
from data.reading import get_error_message, read_rows, write_file
from hypothesis import given, settings
from hypothesis import strategies as st

from mpisgd.data.readers import csv_files
from mpisgd.data.readers.csv_records import Dialect, compute_quote_transition, read_record_blocks, split_records
from mpisgd.data.readers.splitting import FileSplit
from mpisgd.data.readers.streams import File

QUOTED = st.text('ab,"\n ', max_size=6).map(lambda text: '"' + text.replace('"', '""') + '"')
PLAIN = st.from_regex(r'([ab ][ab" ]{0,3})?', fullmatch=True)  # a quote inside a cell is an ordinary character
RECORDS = st.lists(st.lists(QUOTED | PLAIN, min_size=2, max_size=3).map(",".join), min_size=1, max_size=16)


def parse_reference(text):
    return list(csv.reader(io.StringIO(text.decode(), newline="")))


@settings(max_examples=200)
@given(RECORDS, st.sampled_from(["\n", "\r\n"]), st.booleans(), st.data())
def test_any_split_gives_the_same_rows(tmp_path_factory, records, line_end, omit_final_newline, data):
    text = (line_end.join(records) + line_end * (not omit_final_newline)).encode()
    file = File(str(write_file(tmp_path_factory.getbasetemp() / "split.csv", text)), len(text))
    boundaries = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    size, dialect, in_quotes, found = data.draw(st.integers(1, 150)), Dialect(","), False, []
    for start, stop in pairwise([0, *boundaries, len(text)]):
        part = FileSplit(file, start, stop)
        for offset, block in read_record_blocks(part, dialect, in_quotes, size):
            assert (text + b"\n")[offset:].startswith(block)
            found += parse_reference(block)
        with patch("mpisgd.data.readers.csv_records.TAIL_BYTES", size):
            in_quotes = compute_quote_transition(part, dialect)[in_quotes]
    assert found == parse_reference(text)
    assert [len(record.cells) for record in split_records(text, dialect)] == list(map(len, found))


@pytest.mark.parametrize("block_bytes", [16, 100, 2**20])
def test_lines_are_counted_through_line_breaks_and_empty_rows(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(csv_files, "BLOCK_BYTES", block_bytes)
    top = "Title\n\nx,note,y\n" + '1.5,"two\nlines",0\n\n,,\n  \n2,plain,1\n' * 30  # 3 + 6 * 30 lines
    assert len(read_rows(write_file(tmp_path / "a.csv", top), target="y").y) == 60
    for line, cause in [
        ("oops,plain,1", "column 'x' holds numbers, but here it has 'oops'"),
        ("1,plain", "has 2 cells, but the table has 3 columns"),
        ("1,plain,1,1", "has 4 cells"),
        ("1,plain,", "the target 'y' is missing"),
        ('1,"open,1', "a quote opens here"),
        ('1,"open,1\n2,"open again,0', "a quote opens here"),
        ("note,x,y", "repeats the header with the columns in another order"),
    ]:
        message = get_error_message(write_file(tmp_path / "a.csv", f"{top}{line}\n3,plain,1\n"), target="y")
        assert message.startswith(f"{tmp_path / 'a.csv'}, line 184: ")
        assert cause in message


def test_quotes_can_be_ordinary_characters(tmp_path):
    path = write_file(tmp_path / "a.tsv", 'size\ty\n"big\t1\nsmall\t0\n"huge\t1\n')
    assert "--no-quotes" in get_error_message(path, target="y")
    assert read_rows(path, target="y", no_quotes=True).y.tolist() == [1, 0, 1]
