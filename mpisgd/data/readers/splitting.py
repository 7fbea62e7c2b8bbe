"""Partitioning files over the ranks, and reading a split of text in blocks of complete lines."""

import os
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import BinaryIO, NamedTuple

import numpy as np

from mpisgd.data.readers.streams import BYTE_ORDER_MARK, MAX_LINE_BYTES, File
from mpisgd.errors import InputError, format_option
from mpisgd.runtime.communicator import Communicator, partition_evenly

BLOCK_BYTES = 2**20
END = 2**62  # the stop of a split that extends to the end of its file


class FileSplit(NamedTuple):
    """The lines of a file that begin at (decompressed) offsets in [start, stop)."""

    file: File
    start: int = 0
    stop: int = END
    aligned: bool = False  # whether a line is known to begin at `start`

    @property
    def min_bytes(self) -> int:
        """The split's length, or a lower bound if the file is compressed."""
        return max(0, (self.file.size if self.stop == END else self.stop) - self.start)


def partition_ranges(sizes: list[int], communicator: Communicator) -> list[tuple[int, int, int]]:
    """Return this rank's equal part of concatenated sequences of `sizes`, as (sequence index, start, stop)."""
    start, stop = partition_evenly(sum(sizes), communicator.rank, communicator.size)
    extents = enumerate(zip(sizes, accumulate(sizes, initial=0), strict=False))
    overlaps = [(index, max(start - offset, 0), min(stop - offset, size)) for index, (size, offset) in extents]
    return [overlap for overlap in overlaps if overlap[1] < overlap[2]]


def map_over_ranks[T, R](function: Callable[[T], R], items: list[T], communicator: Communicator) -> list[R]:
    """Return `function` of every item on every rank, with the calls distributed round-robin. Collective."""
    with communicator.propagate_errors():
        local_results = [function(item) for item in items[communicator.rank :: communicator.size]]
    results = communicator.allgather(local_results)
    return [results[index % communicator.size][index // communicator.size] for index in range(len(items))]


def _measure_file(file: File) -> int:
    with file.open() as stream:
        return stream.seek(0, os.SEEK_END)


def partition_text_files(files: list[File], communicator: Communicator) -> list[FileSplit]:
    """Return this rank's splits of `files`, in order. Collective."""
    sizes = np.array([file.size for file in files])
    if communicator.size == 1:
        return [FileSplit(file) for file in files]
    if not all(file.is_seekable for file in files):
        # Seeking in a compressed or transcoded file decodes everything before the offset, so prefer whole files.
        owners = ((sizes.cumsum() - sizes / 2) / sizes.sum() * communicator.size).astype(int)
        if np.bincount(owners, sizes).max() <= 1.25 * sizes.mean() * len(files) / communicator.size:
            return [FileSplit(file) for file, owner in zip(files, owners, strict=True) if owner == communicator.rank]
        sizes[:] = map_over_ranks(_measure_file, files, communicator)
    return [
        FileSplit(files[index]._replace(size=int(sizes[index])), start, END if stop == sizes[index] else stop)
        for index, start, stop in partition_ranges(sizes.tolist(), communicator)
    ]


def _read_rest_of_line(stream: BinaryIO, file: File) -> bytes:
    line = stream.readline(MAX_LINE_BYTES)
    if len(line) == MAX_LINE_BYTES:
        raise make_line_error(file, stream.tell() - 1, f"the line is longer than {MAX_LINE_BYTES >> 20} MB")
    return line


def read_line_blocks(split: FileSplit, block_bytes: int = BLOCK_BYTES) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, text) blocks of `split`, each of complete lines and ending in a line feed."""
    with split.file.open() as stream:
        if split.aligned:
            stream.seek(split.start)
        elif split.start:
            stream.seek(split.start - 1)
            _read_rest_of_line(stream, split.file)
        while (offset := stream.tell()) < split.stop:
            if not (text := stream.read(min(block_bytes, split.stop - offset))):
                return
            if not text.endswith(b"\n"):
                text += _read_rest_of_line(stream, split.file)
            if offset == 0 and text.startswith(BYTE_ORDER_MARK):
                offset, text = len(BYTE_ORDER_MARK), text.removeprefix(BYTE_ORDER_MARK)
            yield offset, text if text.endswith(b"\n") else text + b"\n"


def find_line_number(file: File, offset: int) -> int:
    """Return the 1-based line of the byte at `offset`. It reads the file up to there, so use it only for errors."""
    line = 1 + (file.pipe.released_line_count if file.pipe else 0)
    with file.open() as stream:
        offset -= stream.tell()
        while offset > 0 and (text := stream.read(min(offset, BLOCK_BYTES))):
            line += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
            offset -= len(text)
    return line


def decode_text(text: bytes, file: File, offset: int, charset: str) -> str:
    try:
        return text.decode(charset)
    except UnicodeDecodeError as error:
        hint = f"Name the file's character set, as in {format_option('charset', 'cp1252')}."
        raise make_line_error(file, offset + error.start, f"is not {charset} text. {hint}") from None


def make_line_error(file: File, offset: int, message: str) -> InputError:
    return InputError(f"{file.path}, line {find_line_number(file, offset)}: {message}")
