"""Files that several ranks write at once without sharing a page, and a checksum that any ranks can verify.

An NFS client writes whole pages back, so two hosts that write parts of one page can overwrite each other's bytes.
"""

import mmap
import os
from typing import BinaryIO

import numpy as np

from mpisgd.data.pipeline import map_ordered
from mpisgd.runtime.communicator import Communicator, partition_evenly
from mpisgd.runtime.jit import kernel

PAGE_BYTES = 2**16  # the largest page size of common Linux kernels
_WINDOW_PAGE_COUNT = 256  # mapped at a time
_MULTIPLIER = 0x9E3779B97F4A7C15
_POWERS = np.cumprod(np.full(PAGE_BYTES // 8, _MULTIPLIER, np.uint64))


@kernel
def _hash_pages(words: np.ndarray, powers: np.ndarray) -> np.uint64:
    total, factor = np.uint64(0), np.uint64(1)
    for start in range(0, len(words), len(powers)):
        page, page_total = words[start : start + len(powers)], np.uint64(0)
        for index in range(len(page)):
            page_total += (page[index] ^ page[index] >> np.uint64(32)) * powers[index]
        total, factor = total + page_total * factor, factor * powers[-1]
    return total


def compute_checksum(content: bytes | memoryview, offset: int) -> int:
    """Return the term of a file's checksum for `content` at `offset`, a multiple of 8.

    The checksum is sum((w[i] ^ w[i] >> 32) * _MULTIPLIER ** (i + 1)) % 2**64 over the zero-padded 64-bit words w,
    so the terms of a file's parts add up to it however the file is cut.
    """
    padded = bytes(content) + bytes(-len(content) % 8) if len(content) % 8 else content
    words = np.frombuffer(memoryview(padded).toreadonly(), np.uint64)
    return int(_hash_pages(words, _POWERS)) * pow(_MULTIPLIER, offset // 8, 2**64) % 2**64


def _add_checksums(term: int, communicator: Communicator) -> int:
    return int(communicator.allreduce_sum(np.array([term % 2**64], np.uint64))[0])


def compute_file_checksum(path: str, thread_count: int, communicator: Communicator) -> int:
    """Return the checksum of a file, of which each rank reads an equal part. Collective."""
    with communicator.propagate_errors(), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        start, stop = partition_evenly(-(-size // PAGE_BYTES), communicator.rank, communicator.size)

        def hash_window(page: int) -> int:
            offset, end = page * PAGE_BYTES, min(min(page + _WINDOW_PAGE_COUNT, stop) * PAGE_BYTES, size)
            window = mmap.mmap(file.fileno(), end - offset, access=mmap.ACCESS_READ, offset=offset)
            return compute_checksum(memoryview(window), offset)

        term = sum(map_ordered(hash_window, range(start, stop, _WINDOW_PAGE_COUNT), thread_count))
    return _add_checksums(term, communicator)


class PageWriter:
    """Writes this rank's consecutive bytes of an existing file. The ranks' ranges must be adjacent, in rank order.

    A rank writes only the pages that lie within its range. Rank 0 assembles and writes the others in `finish`.
    """

    def __init__(self, file: BinaryIO, offset: int) -> None:
        self._file, self._offset, self._checksum = file, offset, 0
        self._head_size = -offset % PAGE_BYTES
        self._head_offset, self._head, self._tail = offset, b"", b""

    def write(self, content: bytes | memoryview) -> None:
        content = memoryview(content)
        if missing := self._head_size - len(self._head):
            self._head += content[:missing]
            self._offset, content = self._head_offset + len(self._head), content[missing:]
        if self._tail:
            missing = PAGE_BYTES - len(self._tail)
            self._tail, content = self._tail + content[:missing], content[missing:]
            if len(self._tail) < PAGE_BYTES:
                return
            self._write_pages(self._tail)
        size = len(content) - len(content) % PAGE_BYTES
        self._write_pages(content[:size])
        self._tail = bytes(content[size:])

    def _write_pages(self, content: bytes | memoryview) -> None:
        if len(content):
            self._write_at(self._offset, content)
            self._offset += len(content)

    def _write_at(self, offset: int, content: bytes | memoryview) -> None:
        remainder = memoryview(content)
        while len(remainder):  # not through a mapping, so that a full disk is an error and not a signal
            remainder = remainder[os.pwrite(self._file.fileno(), remainder, offset + len(content) - len(remainder)) :]
        self._checksum += compute_checksum(content, offset)

    def finish(self, communicator: Communicator) -> int:
        """Write the pages that ranks share, sync the file, and return its checksum. Collective."""
        pages: dict[int, bytes] = {}
        for rank, offsets in enumerate(communicator.allgather((self._head_offset, self._offset))):
            for offset, own_fragment in zip(offsets, (self._head, self._tail), strict=True):
                fragment = communicator.send_to_root(own_fragment, rank) if rank else own_fragment
                if communicator.rank == 0:
                    page_offset = offset - offset % PAGE_BYTES
                    pages[page_offset] = pages.get(page_offset, b"") + fragment
        with communicator.propagate_errors():
            for offset, page in pages.items():
                self._write_at(offset, page)
            os.fsync(self._file.fileno())
        return _add_checksums(self._checksum, communicator)
