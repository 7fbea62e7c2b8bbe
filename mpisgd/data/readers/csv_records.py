"""Record boundaries in a CSV file whose quoted cells may contain line breaks.

The quoting rule is that of Arrow, which parses the cells: a quote opens a cell only as its first character, two quotes
inside it stand for one, and whatever follows the closing quote is plain text.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from mpisgd.data.bits import WINDOW, count_trailing_zeros, load_byte, match_byte
from mpisgd.data.readers.splitting import END, FileSplit, make_line_error, read_line_blocks
from mpisgd.data.readers.streams import File
from mpisgd.errors import InputError, format_option
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.jit import kernel

MAX_RECORD_BYTES = 2**25  # of several lines
TAIL_BYTES = 2**18
_QUOTE, _NEWLINE, _RETURN, _SPACE = b'"\n\r '


class Dialect(NamedTuple):
    separator: str  # a space stands for any run of spaces and tabs
    quotes: bool = True  # never with a separator of several characters

    @property
    def delimiter(self) -> str:
        """The single character that separates cells after `normalize_separators`."""
        return self.separator if len(self.separator) == 1 else "\x1f"


class _QuoteScan(NamedTuple):
    in_quotes: bool  # whether the text ends within quotes
    first_end: int  # of a record; 0 if none ends
    last_end: int
    last_opening_quote: int  # the last quote that opened a cell
    unclosed_quote: int  # a quote whose cell runs over a line break and then ends amid other text; -1 if none


@kernel
def _track_quotes(text: np.ndarray, separator: int, in_quotes: bool) -> tuple[bool, int, int, int, int]:
    """Return the fields of a _QuoteScan. `text` starts a line, quoted if `in_quotes`, and ends in a line feed."""
    first_end = last_end = last_opening_quote = 0
    unclosed_quote, escaped_quote, spans_lines = -1, -1, False
    for window in range(0, len(text), WINDOW):
        mask = match_byte(_QUOTE, text, window) | match_byte(_NEWLINE, text, window)
        while mask:
            position = window + count_trailing_zeros(mask)
            mask &= mask - np.uint64(1)
            if load_byte(text, position) == _NEWLINE:
                spans_lines = in_quotes
                if not in_quotes:
                    last_end = position + 1
                    first_end = first_end or last_end
            elif not in_quotes:
                before = load_byte(text, position - 1) if position else _NEWLINE
                if (before == separator) | (before == _NEWLINE) | (before == _RETURN):
                    in_quotes, last_opening_quote, spans_lines = True, position, False
            elif position != escaped_quote:
                after, escaped_quote = load_byte(text, position + 1), position + 1
                in_quotes = after == _QUOTE
                ends = (after == separator) | (after == _NEWLINE) | (after == _RETURN) | (after == _SPACE)
                if spans_lines and unclosed_quote < 0 and not (in_quotes or ends):
                    unclosed_quote = last_opening_quote
    return in_quotes, first_end, last_end, last_opening_quote, unclosed_quote


def _make_quote_error(file: File, offset: int) -> InputError:
    hint = f'If " is an ordinary character, give {format_option("no_quotes", True)}.'
    return make_line_error(file, offset, f"a quote opens here and is not closed properly. {hint}")


def _scan_quotes(text: bytes, dialect: Dialect, in_quotes: bool) -> _QuoteScan:
    if dialect.quotes and b'"' in text:
        return _QuoteScan(*_track_quotes(np.frombuffer(text, np.uint8), ord(dialect.separator), in_quotes))
    return _QuoteScan(True, 0, 0, 0, -1) if in_quotes else _QuoteScan(False, text.find(b"\n") + 1, len(text), 0, -1)


def compute_quote_transition(split: FileSplit, dialect: Dialect) -> tuple[bool, bool]:
    """Return whether `split` ends in quotes if it starts outside them, and if it starts inside."""
    if split.stop == END or not dialect.quotes:
        return False, False
    if split.file.is_seekable and split.stop - split.start > TAIL_BYTES:
        # Later ranks wait for this. A quoted cell or two usually bring both initial states to the same state.
        states = compute_quote_transition(FileSplit(split.file, split.stop - TAIL_BYTES, split.stop), dialect)
        if states[0] == states[1]:
            return states
    states = False, not split.aligned
    for _, text in read_line_blocks(split):
        after = {state: _scan_quotes(text, dialect, state).in_quotes for state in set(states)}
        states = after[states[0]], after[states[1]]
    return states


def begins_inside_quotes(last_split: tuple[FileSplit, Dialect] | None, communicator: Communicator) -> bool:
    """Return whether this rank's first line continues a quoted cell of an earlier rank. Collective."""
    with communicator.propagate_errors():
        states = compute_quote_transition(*last_split) if last_split else (False, True)
    in_quotes = False
    for earlier in communicator.allgather(states)[: communicator.rank]:
        in_quotes = earlier[in_quotes]
    return in_quotes


def read_record_blocks(
    split: FileSplit, dialect: Dialect, in_quotes: bool, block_bytes: int
) -> Iterator[tuple[int, bytes]]:
    """Yield the records that start in `split` as (offset, text) blocks of about `block_bytes`."""
    offset, unfinished = 0, b""

    def read_lines() -> Iterator[tuple[int, bytes, bool]]:
        for start, text in read_line_blocks(split, block_bytes):
            yield start, text, False
        if unfinished:
            rest = FileSplit(split.file, offset + len(unfinished), aligned=True)
            for start, text in read_line_blocks(rest, block_bytes):
                yield start, text, True

    for start, text, is_past_stop in read_lines():
        if in_quotes:
            if not (skipped := _scan_quotes(text, dialect, True).first_end):
                continue
            in_quotes, start, text = False, start + skipped, text[skipped:]
        offset, text = start - len(unfinished), unfinished + text
        scan = _scan_quotes(text, dialect, False)
        end = scan.first_end if is_past_stop else scan.last_end
        if scan.unclosed_quote >= 0:
            raise _make_quote_error(split.file, offset + scan.unclosed_quote)
        if end:
            yield offset, text[:end]
            if is_past_stop:
                return
        offset, unfinished = offset + end, text[end:]
        if len(unfinished) > MAX_RECORD_BYTES:
            break
    if unfinished:
        raise _make_quote_error(split.file, offset + _scan_quotes(unfinished, dialect, False).last_opening_quote)


def normalize_separators(text: bytes, dialect: Dialect) -> bytes:
    """Replace each separator, which may be a string or a run of spaces and tabs, by `dialect.delimiter`."""
    if len(dialect.separator) > 1:
        return text.replace(dialect.separator.encode(), dialect.delimiter.encode())
    if dialect.separator != " " or not text:
        return text
    codes = np.frombuffer(text.replace(b"\t", b" "), np.uint8)
    # Rolling wraps round at the text's final line feed, which suits both ends.
    before = np.roll(codes, 1)
    codes = codes[(codes != _SPACE) | ((before != _SPACE) & (before != _NEWLINE))]
    after = np.roll(codes, -1)
    return codes[(codes != _SPACE) | ((after != _NEWLINE) & (after != _RETURN))].tobytes()


class Record(NamedTuple):
    start: int
    stop: int
    cells: list[bytes]  # as written, with their quotes; none for an empty line

    @property
    def is_blank(self) -> bool:
        return not any(cell.strip(b' \t"\x1a') for cell in self.cells)


@cache
def _compile_patterns(dialect: Dialect) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    separator = re.escape(dialect.delimiter.encode())
    cell = rb'(?:"(?:[^"]++|"")*+"?)?+' * dialect.quotes + rb"[^%s\r\n]*+" % separator
    record = rb"(%s(?:%s%s)*+)(?:\r\n?|\n|\Z)" % (cell, separator, cell)
    return re.compile(record), re.compile(rb"(%s)%s" % (cell, separator))


def split_records(text: bytes, dialect: Dialect) -> Iterator[Record]:
    """Yield each record with its offsets in `text`. Slow: only for a file's head and for locating errors."""
    record, cell = _compile_patterns(dialect)
    separator = dialect.delimiter.encode()
    for match in record.finditer(text):
        if match.start() < len(text):
            line = normalize_separators(match[1] + b"\n", dialect)[:-1]
            cells = cell.findall(line + separator) if b'"' in line else line.split(separator)
            yield Record(match.start(), match.end(), cells if line else [])
