"""NumPy's .npy and SciPy's sparse .npz, with targets and sample weights in separate .npy files."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import IO, Any

import numpy as np
lazy from scipy import sparse

from mpisgd.data import matrices
from mpisgd.data.labels import convert_labels, convert_sample_weights, format_file_row
from mpisgd.data.offsets import add_offsets, check_roles, convert_offsets, list_given_roles, record_roles
from mpisgd.data.pipeline import map_ordered
from mpisgd.data.readers.sources import ReadRequest
from mpisgd.data.readers.splitting import partition_ranges
from mpisgd.data.rescaling import HEAD_ROW_COUNT, Rescaling, take_head
from mpisgd.data.shard import Encoding, Matrix
from mpisgd.data.shard_builder import BlockStore, Chunk, ShardBuilder, buffer_chunks, buffer_rescaled_rows
from mpisgd.errors import InputError, format_option


@contextmanager
def _translate_errors(path: str, expected: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: is not {expected}, or is damaged: {error}") from None


def map_array(path: str) -> np.ndarray:
    """Memory-map a .npy file read-only. Object arrays are rejected, so no pickle is loaded."""
    with _translate_errors(path, "a .npy array of numbers or strings"):
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))


class _DenseFile:
    def __init__(self, path: str) -> None:
        self.path = path
        array = map_array(path)
        self.shape = array.shape
        matrices.check_shape(array.shape, array.dtype, path)

    def read_rows(self, start: int, stop: int) -> Iterator[Any]:
        for begin, end in matrices.partition_rows(start, stop, self.shape[1]):
            # Mapped again for each chunk, so that the pages already read leave this process's memory.
            yield map_array(self.path)[begin:end]


class _ArchiveArray:
    """A 1-D array in a .npz archive, read sequentially in bounded memory."""

    def __init__(self, stream: IO[bytes]) -> None:
        version = np.lib.format.read_magic(stream)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        self._stream, self.dtype = stream, read_header(stream)[2]
        self._data_offset = stream.tell()

    def read_range(self, start: int, stop: int) -> np.ndarray:
        self._stream.seek(self._data_offset + int(start) * self.dtype.itemsize)
        count = int(stop - start)
        return np.frombuffer(bytearray(self._stream.read(count * self.dtype.itemsize)), self.dtype, count)


def _load_csr(path: str) -> Any:
    matrix = sparse.load_npz(path)
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    return matrix.tocsr()


class _SparseFile:
    _EXPECTED = "a sparse matrix from scipy.sparse.save_npz"

    def __init__(self, path: str, load_csr: Callable[[str], Any]) -> None:
        self.path, self._load_csr = path, load_csr
        with _translate_errors(path, self._EXPECTED), np.load(path, allow_pickle=False) as archive:
            if not {"format", "shape", "data"} <= set(archive.files):
                raise InputError(f"is an archive, but not {self._EXPECTED}. Unpack it, or save it as CSV or .npy.")
            self.shape = tuple(archive["shape"].tolist())
            self._is_csr = archive["format"].item() in (b"csr", "csr")
            with archive.zip.open("data.npy") as stream:
                matrices.check_shape(self.shape, _ArchiveArray(stream).dtype, "the matrix")

    def read_rows(self, start: int, stop: int) -> Iterator[Any]:
        with _translate_errors(self.path, self._EXPECTED), ExitStack() as stack:
            if not self._is_csr:  # a row's entries may be anywhere in the file
                rows = self._load_csr(self.path)[start:stop]
                for begin, end in matrices.partition_rows(0, stop - start, rows.nnz / (stop - start)):
                    yield rows[begin:end]
                return
            archive = stack.enter_context(zipfile.ZipFile(self.path))
            names = ("indptr.npy", "indices.npy", "data.npy")
            pointers, indices, values = (_ArchiveArray(stack.enter_context(archive.open(name))) for name in names)
            indptr = pointers.read_range(start, stop + 1)
            if indptr[0] < 0 or (np.diff(indptr) < 0).any():
                raise ValueError("its row pointers do not ascend")
            for begin, end in matrices.partition_rows(0, stop - start, (indptr[-1] - indptr[0]) / (stop - start)):
                low, high = indptr[begin], indptr[end]
                arrays = values.read_range(low, high), indices.read_range(low, high), indptr[begin : end + 1] - low
                block = sparse.csr_array(arrays, shape=(end - begin, self.shape[1]))
                block.check_format(full_check=True)
                yield block


class _ArrayFiles:
    """The files of a data set, concatenated by rows. Creating it is collective."""

    def __init__(self, request: ReadRequest) -> None:
        self._request, (source, options, labelled, communicator, _) = request, request
        self._options = options = options if labelled else replace(options, labels=None, weight=None)
        if labelled and options.labels is None:
            raise InputError(f"{source.name} holds features only. Give its targets with {format_option('labels')}.")
        open_file = _DenseFile if source.format == "npy" else partial(_SparseFile, load_csr=lru_cache(1)(_load_csr))
        with communicator.propagate_errors():
            files: list[Any] = [open_file(file.path) for file in source.files]
            self._files = files
            self.feature_count, self._row_counts = files[0].shape[1], [file.shape[0] for file in files]
            for file in files:
                if (count := file.shape[1]) != self.feature_count:
                    raise InputError(f"{file.path} has {count:,} features, but {files[0].path} {self.feature_count:,}")
            for path in options.list_vector_paths():
                if (shape := map_array(path).shape) not in ((row_count := sum(self._row_counts),), (row_count, 1)):
                    raise InputError(f"{path} has shape {shape}, but {source.name} has {row_count:,} rows")
        self._ranges = partition_ranges(self._row_counts, communicator)

    def _read_blocks(self, ranges: list[tuple[int, int, int]]) -> Iterator[tuple[int, int, Any]]:
        """Yield each block's file index, its first row in that file, and its values in the file's dtype."""
        for file_index, start, stop in ranges:
            for block in self._files[file_index].read_rows(start, stop):
                yield file_index, start, block
                start += block.shape[0]

    def read_head(self) -> Matrix:
        """Collective."""
        ranges = [(index, 0, min(count, HEAD_ROW_COUNT)) for index, count in enumerate(self._row_counts) if count]
        return self._request.communicator.run_on_root(
            lambda: take_head(block for *_, block in self._read_blocks(ranges))
        )

    def read_exactly(self) -> Iterator[Any]:
        return (block for *_, block in self._read_blocks(self._ranges))

    def _read_vector(self, path: str | None, convert: Callable, start: int, row_count: int) -> Any:
        if not path:
            return None
        values = map_array(path)[start : start + row_count].copy()
        return convert(values, row_count, path, partial(format_file_row, path, start))

    def read_chunks(self, rescaling: Rescaling) -> Iterator[Chunk]:
        options, local_row_count = self._options, sum(stop - start for _, start, stop in self._ranges)

        def convert_block(item: tuple[int, int, Any]) -> Chunk:
            file_index, start, block = item
            if invalid := matrices.find_non_finite(matrix := rescaling.transform(block)):
                location = format_file_row(self._files[file_index].path, start, invalid[0])
                raise InputError(f"{location}: feature {invalid[1]} is NaN, infinite or too large for float32")
            start, row_count = start + sum(self._row_counts[:file_index]), matrix.shape[0]
            labels = self._read_vector(options.labels, convert_labels, start, row_count)
            sample_weights = self._read_vector(options.weight, convert_sample_weights, start, row_count)
            offsets = add_offsets(
                self._read_vector(getattr(options, role), partial(convert_offsets, role), start, row_count)
                for role in list_given_roles(options)
            )
            return Chunk(matrix, labels, sample_weights, row_count / local_row_count, offsets=offsets)

        return map_ordered(convert_block, self._read_blocks(self._ranges), self._request.thread_count)


def read_training_data(request: ReadRequest, store: BlockStore) -> ShardBuilder:
    files, (source, options, _, communicator, _) = _ArrayFiles(request), request

    def buffer_rows(rescaling: Rescaling) -> ShardBuilder:
        encoding = record_roles(rescaling.update_encoding({"width": files.feature_count}), list_given_roles(options))
        return buffer_chunks(files.read_chunks(rescaling), encoding, source.name, store, communicator)

    head = files.read_head()
    return buffer_rescaled_rows(buffer_rows, head, files.read_exactly, options.rescales_by_head, communicator)[0]


def read_chunks(request: ReadRequest, encoding: Encoding) -> Iterator[Chunk]:
    check_roles(list_given_roles(request.options), encoding, request.source.name)
    files = _ArrayFiles(request)
    if files.feature_count != (expected := encoding["width"]):
        raise InputError(f"{request.source.name} has {files.feature_count:,} features, but the model has {expected:,}")
    return files.read_chunks(Rescaling.from_encoding(encoding))
