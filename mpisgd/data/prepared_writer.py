"""Writing a prepared directory from all ranks."""

import io
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from mpisgd.data import matrices
from mpisgd.data.paged_files import PageWriter
from mpisgd.data.pipeline import map_ordered
from mpisgd.data.prepared import Manifest
from mpisgd.data.readers.sources import MANIFEST
from mpisgd.data.shard import Csr
from mpisgd.data.shard_builder import BufferedBlock, ShardBuilder
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator, RowRange
from mpisgd.runtime.files import check_outputs, copy_permissions, make_temporary_path
from mpisgd.runtime.memory import format_bytes

_ARRAY_NAMES = ("features", "indptr", "indices", "values", "labels", "weights", "offsets")
_FILE_NAMES = {MANIFEST, *(f"{name}.npy" for name in _ARRAY_NAMES)}


def _view_bytes(array: np.ndarray, dtype: Any = None) -> memoryview:
    return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data


class DiskBlockStore:
    """Stores arrays in an unnamed temporary file, so that the data need not fit in memory."""

    def __init__(self, directory: Path, stack: ExitStack) -> None:
        self._directory, self._lock = directory, Lock()
        self._file = stack.enter_context(tempfile.TemporaryFile(dir=directory))  # noqa: SIM115

    def store_array(self, array: np.ndarray) -> Callable[[], np.ndarray]:
        with self._lock:
            offset, shape, dtype = self._file.seek(0, os.SEEK_END), array.shape, array.dtype
            self._file.write(_view_bytes(array))

        def load_array() -> np.ndarray:
            copy = np.empty(shape, dtype)
            with self._lock:
                self._file.seek(offset)
                self._file.readinto(_view_bytes(copy))
            return copy

        return load_array

    def check_capacity(self, size: float, description: str, communicator: Communicator) -> None:
        required_bytes = 2 * communicator.allreduce_sum(np.array([size], np.float64))[0]  # blocks and final arrays
        with communicator.propagate_errors():
            if required_bytes > (free := shutil.disk_usage(self._directory).free):
                raise InputError(
                    f"preparing {description} would take {format_bytes(required_bytes)} of disk, and "
                    f"{self._directory.parent} has {format_bytes(free)} free. Choose another location with -o."
                )


def _check_replaceable(name: str, inputs: list[str | None]) -> None:
    if os.path.exists(name) and not os.path.isdir(name):
        raise InputError(f"{name}: cannot write: it is a file, and the output is a directory")
    present = set(os.listdir(name) if os.path.exists(name) else ())
    if present and not (MANIFEST in present and present <= _FILE_NAMES):
        raise InputError(f"{name}: holds files that `prepare` did not write. Name a new or empty directory.")
    check_outputs([os.path.join(name, file_name) for file_name in sorted(present)], inputs)


@contextmanager
def create_directory(name: str, inputs: list[str | None], communicator: Communicator) -> Iterator[Path]:
    """Yield a temporary directory, the same on all ranks, that replaces `name` on success. Collective.

    It gets the permissions of the directory that it replaces, which must hold none of the files `inputs`.
    """
    directory = Path(os.path.realpath(name))
    temporary = communicator.broadcast(make_temporary_path(directory))

    def make_directory() -> None:
        _check_replaceable(name, inputs)
        try:
            temporary.mkdir()
        except OSError as error:
            raise InputError(f"{name}: cannot write: {error.strerror}") from None
        copy_permissions(directory, temporary)

    def replace_directory() -> None:
        _check_replaceable(name, inputs)
        for path in temporary.iterdir():
            copy_permissions(directory / (path.name if (directory / path.name).exists() else MANIFEST), path)
        old = make_temporary_path(directory)
        with suppress(FileNotFoundError):
            directory.rename(old)
        temporary.rename(directory)
        shutil.rmtree(old, ignore_errors=True)

    try:
        communicator.run_on_root(make_directory)
        yield temporary
        communicator.run_on_root(replace_directory)
    finally:
        if communicator.rank == 0:
            shutil.rmtree(temporary, ignore_errors=True)


class _ArrayLayout(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int  # this rank's first row

    def format_header(self) -> bytes:
        description = {"descr": self.dtype.str, "fortran_order": False, "shape": self.shape}
        np.lib.format.write_array_header_1_0(header := io.BytesIO(), description)
        return header.getvalue()

    def compute_offset(self, row: int) -> int:
        return len(self.format_header()) + row * self.dtype.itemsize * math.prod(self.shape[1:])


def write_directory(builder: ShardBuilder, directory: Path, thread_count: int, communicator: Communicator) -> RowRange:
    """Write all ranks' rows into `directory`. Collective."""
    row_range = builder.select_storage_format(communicator)
    feature_count, sparse, labels = builder.encoding["width"], builder.encoding["sparse"], builder.labels
    row_count, is_root = row_range.global_row_count, communicator.rank == 0
    thread_count = builder.limit_thread_count(thread_count)

    def load_block(block: BufferedBlock) -> Any:
        return matrices.to_storage(block.load_matrix(), feature_count, sparse)

    layouts = {"features": _ArrayLayout(np.dtype(np.float32), (row_count, feature_count), row_range.start)}
    entry_offset = 0
    if sparse:
        with communicator.propagate_errors():
            local_entry_count = sum(map(matrices.count_nonzeros, map_ordered(load_block, builder.blocks, thread_count)))
        entry_offset, _, entry_count = communicator.compute_row_range(local_entry_count)
        layouts = {
            "indptr": _ArrayLayout(np.dtype(np.int64), (row_count + 1,), row_range.start + 1),
            "indices": _ArrayLayout(np.dtype(np.int32), (entry_count,), entry_offset),
            "values": _ArrayLayout(np.dtype(np.float32), (entry_count,), entry_offset),
        }
    vectors = {
        "labels": labels.values if labels else None,
        "weights": builder.sample_weights,
        "offsets": builder.offsets,
    }
    layouts |= {
        key: _ArrayLayout(v.dtype, (row_count,), row_range.start) for key, v in vectors.items() if v is not None
    }

    def create_files() -> None:
        for name, layout in layouts.items():
            with open(directory / f"{name}.npy", "wb") as file:
                file.truncate(layout.compute_offset(layout.shape[0]))

    def append_rows(name: str, rows: np.ndarray) -> None:
        writers[name].write(_view_bytes(rows, layouts[name].dtype))

    communicator.run_on_root(create_files)
    writers = {}
    with ExitStack() as stack:
        with communicator.propagate_errors():
            for name, layout in layouts.items():
                file = stack.enter_context(open(directory / f"{name}.npy", "r+b", buffering=0))
                writers[name] = PageWriter(file, 0 if is_root else layout.compute_offset(layout.start))
                if is_root:
                    writers[name].write(layout.format_header().ljust(layout.compute_offset(layout.start), b"\0"))
                if (values := vectors.get(name)) is not None:
                    append_rows(name, values)
            for matrix in map_ordered(load_block, builder.blocks, thread_count):
                if isinstance(matrix, Csr):
                    append_rows("indptr", matrix.indptr[1:] + entry_offset)
                    append_rows("indices", matrix.indices[: matrix.indptr[-1]])
                    append_rows("values", matrix.values[: matrix.indptr[-1]])
                    entry_offset += int(matrix.indptr[-1])
                else:
                    append_rows("features", matrix)
        checksums = {name: writer.finish(communicator) for name, writer in writers.items()}
    names, original_text = (labels.names, labels.original_text) if labels else (None, {})
    manifest = Manifest(row_count, list(layouts), builder.encoding, names, original_text, builder.notes, checksums)
    communicator.run_on_root(lambda: manifest.save(directory))
    return row_range
