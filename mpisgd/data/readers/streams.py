"""The bytes of a text file: decompressed, transcoded, or arriving through a pipe."""

import bz2
import io
import lzma
import os
import re
import select
import sys
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO, NamedTuple

lazy import pyarrow as pa

from mpisgd.errors import InputError, format_option

BYTE_ORDER_MARK = b"\xef\xbb\xbf"
MAX_LINE_BYTES = 2**28
_BUFFER_BYTES = 2**16


def list_zip_members(path: str) -> list[str]:
    """Return the files in a zip archive, without directories and macOS metadata."""
    try:
        with zipfile.ZipFile(path) as archive:
            return [name for name in archive.namelist() if not re.search("/$|^__MACOSX/", name)]
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError(f"{path}: the archive is damaged: {error}") from None


def _open_zip_member(path: str) -> Any:
    """Open the only file in a zip archive."""
    names = list_zip_members(path)
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise InputError(f"{path}: is a workbook or another office document. Save its table as CSV.")
    if len(names) != 1:
        raise InputError(f"{path}: is an archive of {len(names):,} files. Unpack it, and name the data.")
    try:
        with zipfile.ZipFile(path) as archive:  # the member keeps the file open
            return archive.open(names[0])
    except RuntimeError as error:  # a password, or a rare compression
        raise InputError(f"{path}: cannot read: {error}. Unpack it first.") from None


# Arrow lacks xz and zip, and its bzip2 stream decodes several slow blocks ahead when only the head is read.
_OPENERS: dict[str | None, Callable] = {"bz2": bz2.open, "xz": lzma.open, "zip": _open_zip_member}


class _DecodedStream(io.RawIOBase):
    """A file's decoded bytes. To reach an offset it decodes what precedes it, from the start if it lies behind."""

    def __init__(self, file: File) -> None:
        self._file, self._stack, self._offset = file, ExitStack(), 0
        self._stream: Any = None
        self._stream_offset = 0

    def _advance_stream(self, offset: int) -> None:
        """Position the decoder at `offset`, or at the end of the file if that comes first."""
        if self._stream is None or offset < self._stream_offset:
            self._stack.close()
            (path, _, compression, charset, *_), opener = self._file, _OPENERS.get(self._file.compression)
            stream = opener(path) if opener else pa.input_stream(os.path.abspath(path), compression)
            self._stream, self._stream_offset = self._stack.enter_context(stream), 0
            if charset != "utf-8":
                self._stream = pa.transcoding_input_stream(pa.input_stream(stream, None), charset, "utf-8")
        while (gap := offset - self._stream_offset) and (skipped := self._stream.read(min(gap, 2**20))):
            self._stream_offset += len(skipped)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            self._advance_stream(sys.maxsize)
        self._offset = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._stream_offset}[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        if not (text := self._file.head[self._offset : self._offset + len(buffer)]):
            self._advance_stream(self._offset)
            self._stream_offset += len(text := self._stream.read(len(buffer)))
        buffer[: len(text)] = text.replace(b"\r", b"\n") if self._file.has_cr_line_ends else text
        self._offset += len(text)
        return len(text)

    def close(self) -> None:
        self._stack.close()
        super().close()


class Pipe:
    """Text that can be read only once, such as standard input. Bytes stay buffered until they are released.

    Until `start_streaming`, a reader sees only the lines received so far, so that format detection never blocks.
    """

    def __init__(self, stream: Any) -> None:
        self._stream, self._buffer, self._is_streaming = stream, bytearray(), False
        self.start = 0  # the offset of the first buffered byte
        self.released_line_count = 0
        self.is_exhausted = False

    def receive_lines(self, max_bytes: int, timeout: float) -> None:
        """Wait for one more line, then receive up to about `max_bytes` of what arrives within `timeout` seconds."""
        initial_size, deadline = len(self._buffer), None
        while not self.is_exhausted and len(self._buffer) - initial_size < (max_bytes if deadline else MAX_LINE_BYTES):
            if deadline and not select.select([self._stream], [], [], max(0, deadline - time.monotonic()))[0]:
                return
            self._buffer += (received := os.read(self._stream.fileno(), _BUFFER_BYTES))
            self.is_exhausted = not received
            deadline = deadline or (time.monotonic() + timeout if b"\n" in received else None)

    def start_streaming(self) -> None:
        self._is_streaming = True

    def read_at(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes from `offset`, without a trailing line that has not arrived completely."""
        start = offset - self.start
        if self._is_streaming and self._buffer.find(b"\n", start) < 0:
            self.receive_lines(size, 0.01)
        is_complete = self.is_exhausted or len(self._buffer) - start >= MAX_LINE_BYTES
        stop = len(self._buffer) if is_complete else self._buffer.rfind(b"\n", start) + 1
        return bytes(self._buffer[start : min(stop, start + size)])

    def release(self, offset: int) -> None:
        """Discard the bytes before `offset`."""
        if self._is_streaming:
            self.released_line_count += self._buffer.count(b"\n", 0, offset - self.start)
            del self._buffer[: offset - self.start]
            self.start = offset


class _PipeCursor(io.RawIOBase):
    def __init__(self, pipe: Pipe) -> None:
        self._pipe, self._offset = pipe, pipe.start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + self._offset * (whence == os.SEEK_CUR)
        return self._offset

    def read(self, size: int = -1) -> bytes:
        text = self._pipe.read_at(self._offset, size)
        self._offset += len(text)
        return text


class File(NamedTuple):
    path: str
    size: int  # on disk
    compression: str | None = None
    charset: str = "utf-8"  # another one is transcoded while reading
    has_cr_line_ends: bool = False  # whether its lines end in a bare carriage return
    pipe: Pipe | None = None
    head: bytes = b""  # the first decoded bytes, where decoding them again would be slow

    @property
    def is_seekable(self) -> bool:
        """Whether any offset can be reached without decoding what precedes it."""
        return not (self.compression or self.pipe or self.has_cr_line_ends) and self.charset == "utf-8"

    def release(self, offset: int) -> None:
        """Declare that the bytes before `offset` will not be read again, so that a pipe can discard them."""
        if self.pipe:
            self.pipe.release(offset)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Yield a stream of the file's decoded bytes."""
        stream: Any
        try:
            if self.pipe:
                stream = _PipeCursor(self.pipe)
            elif self.is_seekable:
                stream = open(self.path, "rb")  # noqa: SIM115
            else:
                stream = io.BufferedReader(_DecodedStream(self), _BUFFER_BYTES)
            with stream:
                yield stream
        except UnicodeError as error:
            message = f"is not {self.charset} text ({getattr(error, 'reason', error)})"
            raise InputError(f"{self.path}: {message}. Check {format_option('charset')}.") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise InputError(f"{self.path}: cannot read: {getattr(error, 'strerror', 0) or error}") from None
