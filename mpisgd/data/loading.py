"""Reading files of any format, either entirely into a rank's shard or as a stream of chunks.

A reader is a module with two collective functions: `read_training_data(request, store)` buffers this rank's rows and
fits their encoding, and `read_chunks(request, encoding)` yields them in a model's encoding.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mpisgd.data import matrices, prepared
from mpisgd.data.labels import NoRowsError
from mpisgd.data.options import COLUMN_OPTIONS, VECTOR_OPTIONS, ReadOptions
from mpisgd.data.readers.sources import ReadRequest, Source, find_source, identify_pipe, open_pipe
from mpisgd.data.readers.sources import list_source_files as list_source_files
from mpisgd.data.readers.streams import File
from mpisgd.data.rescaling import Rescaling
from mpisgd.data.shard import Csr, Encoding, Shard
from mpisgd.data.shard_builder import (
    BlockStore,
    Chunk,
    MemoryBlockStore,
    ShardBuilder,
    buffer_chunks,
    check_unseen_levels,
)
from mpisgd.errors import InputError, format_option
from mpisgd.runtime.communicator import Communicator, open_communicator
from mpisgd.runtime.threads import resolve_thread_count
lazy from mpisgd.data.encoding.transform import get_feature_names
lazy from mpisgd.data.encoding.updating import update_transform
lazy from mpisgd.data.readers import array_files, libsvm, tables  # pyarrow is slow to import


def create_request(
    paths: list[str], options: ReadOptions, labelled: bool, thread_count: int | None, communicator: Communicator
) -> ReadRequest:
    """Resolve `paths`, and `thread_count` if it is None. Collective."""
    if thread_count is not None and not (isinstance(thread_count, int) and thread_count > 0):
        raise InputError(f"{format_option('threads')} must be a positive integer, got {thread_count!r}")
    source = find_source(paths, options, communicator)
    return ReadRequest(source, options, labelled, communicator, resolve_thread_count(thread_count, communicator))


def _select_reader(request: ReadRequest, encoding: Encoding | None) -> Any:
    """Return the reader module for `request`, after rejecting the options that do not apply to its format."""
    reader: Any
    unused: tuple[str, ...] = (*COLUMN_OPTIONS, "labels")
    match request.source.format:
        case "csv" | "parquet":
            reader, unused = tables, ("labels",)
            description = f"a table, whose target is a column ({format_option('target')})"
        case "npy" | "npz":
            reader, description = array_files, "a matrix"
            unused = tuple(name for name in COLUMN_OPTIONS if name not in VECTOR_OPTIONS)
        case "libsvm":
            reader, description = libsvm, f"LIBSVM text (for a table, give {format_option('format', 'csv')})"
        case _:
            reader, description = prepared, "already encoded"
    if encoding is not None and not request.options.warm_start:  # a caller may pass on the options of the training data
        unused = tuple(name for name in unused if name in ("keep", "labels", "weight"))
    request.options.reject_options(unused, f"{request.source.name} is {description}")
    return reader


def read_blocks(request: ReadRequest, encoding: Encoding | None, store: BlockStore) -> ShardBuilder:
    """Read this rank's rows into `store`. Collective."""
    reader, name = _select_reader(request, encoding), request.source.name
    if encoding is None:
        return reader.read_training_data(request, store)
    chunks = reader.read_chunks(request, encoding)
    if request.options.warm_start and request.source.format in ("csv", "parquet"):
        return update_transform(chunks, store, request.communicator)
    return buffer_chunks(chunks, encoding, name, store, request.communicator)


def read_shard(
    paths: list[str],
    options: ReadOptions,
    communicator: Communicator,
    encoding: Encoding | None = None,
    labelled: bool = True,
    thread_count: int | None = None,
) -> Shard:
    """Return this rank's rows, in a model's `encoding` if one is given, with targets if `labelled`. Collective."""
    request = create_request(paths, options, labelled, thread_count, communicator)
    if request.source.format != "prepared":
        return read_blocks(request, encoding, MemoryBlockStore()).build_shard(communicator, request.thread_count)
    if encoding is None or options.warm_start:
        _select_reader(request, encoding)
    return prepared.map_shard(request, encoding)


@dataclass
class ChunkReader:
    """This rank's rows in a model's encoding and storage format, a few megabytes at a time.

    Iterating is not collective, so do it inside `communicator.propagate_errors()`.
    """

    name: str
    paths: list[str]
    kept: list[str]  # the names of the chunks' kept columns
    _chunks: Iterable[Chunk]
    _encoding: Encoding
    _output_count: int
    _row_count: int = 0
    notes: list[str] = field(default_factory=list)  # about unseen levels, after `count_global_rows`

    def __iter__(self) -> Iterator[Chunk]:
        feature_count, sparse = self._encoding["width"], self._encoding["sparse"]
        row_size = max(self._output_count, 0 if sparse else feature_count)
        for chunk in self._chunks:
            self._row_count += (row_count := chunk.features.shape[0])
            for start, stop in matrices.partition_rows(0, row_count, row_size):
                rows = chunk.slice_rows(start, stop)
                yield replace(rows, features=matrices.to_storage(rows.features, feature_count, sparse))

    def count_global_rows(self, communicator: Communicator) -> int:
        """Return the number of rows that all ranks have read, which must be positive. Collective."""
        if not (row_count := communicator.compute_row_range(self._row_count).global_row_count):
            raise NoRowsError(self.name)
        self.notes = check_unseen_levels(self._chunks, communicator)
        return row_count


def _open_pipe_chunks(
    file: File, options: ReadOptions, labelled: bool, encoding: Encoding, communicator: Communicator
) -> tuple[Source, Iterable[Chunk]]:
    """Detect the format of a pipe as soon as a row has arrived. One thread reads it, so that no row is held back."""
    assert file.pipe
    while True:
        file.pipe.receive_lines(2**18, timeout=0.1)
        try:
            request = ReadRequest(identify_pipe(file, options, encoding), options, labelled, communicator)
            chunks = _select_reader(request, encoding).read_chunks(request, encoding)
        except InputError as error:  # the lines so far may be only a title or a header
            is_early = isinstance(error, NoRowsError) or file.pipe.read_at(0, 2**18).count(b"\n") == 1
            if file.pipe.is_exhausted or not is_early:
                raise
        else:
            file.pipe.start_streaming()
            return request.source, chunks


def open_chunk_reader(
    paths: list[str],
    options: ReadOptions,
    communicator: Communicator,
    encoding: Encoding,
    labelled: bool = True,
    outputs: int = 1,
    thread_count: int | None = None,
) -> ChunkReader:
    """Open `paths` for a model, in chunks short enough to hold `outputs` scores per row. Collective.

    In one process, `paths` may be a pipe or ["-"] for standard input, whose rows are yielded as they arrive.
    """
    if pipe := open_pipe(paths, options, communicator):
        source, chunks = _open_pipe_chunks(pipe, options, labelled, encoding, communicator)
    else:
        request = create_request(paths, options, labelled, thread_count, communicator)
        source, chunks = request.source, _select_reader(request, encoding).read_chunks(request, encoding)
    files = [file.path for file in source.files]
    return ChunkReader(source.name, files, getattr(chunks, "kept", []), chunks, encoding, outputs)


class LoadedShard(tuple):
    """The result of `load_shard`. It unpacks as `X, y`, and has these attributes too.

    X: (rows, features), a NumPy array or a SciPy CSR array. It is float32, unless a matrix needs float64.
    y: (rows,) numbers or strings, or None.
    weights: (rows,) from the `weight` option, or None.
    offsets: (rows,) `offset` plus the logarithm of `exposure`, or None.
    encoding: the mapping from the file's columns to features.
    notes: a readable description of the encoding, one line per note.
    """

    X: Any
    y: np.ndarray | None
    weights: np.ndarray | None
    offsets: np.ndarray | None
    encoding: Encoding
    notes: list[str]

    @property
    def feature_names(self) -> list[str]:
        """A name for each column of X, such as `age`, `age is missing` or `city=Oslo`."""
        return get_feature_names(self.encoding)

    @classmethod
    def from_shard(cls, shard: Shard) -> LoadedShard:
        X = matrices.to_scipy(shard.features) if isinstance(shard.features, Csr) else shard.features
        if rescaling := Rescaling.from_encoding(shard.encoding):
            X = rescaling.invert().transform_exactly(X)
        labels = shard.labels
        y = labels and (labels.values if labels.names is None else np.array(labels.names, object)[labels.values])
        rows = cls((X, y))
        vars(rows).update(X=X, y=y, weights=shard.sample_weights, offsets=shard.offsets)
        vars(rows).update(encoding=shard.encoding, notes=shard.notes)
        return rows


def load_shard(
    path: Any, *, comm: Any = None, like: Any = None, labelled: bool = True, threads: int | None = None, **options: Any
) -> LoadedShard:
    """Read this rank's shard of a data set. Every rank of `comm` (default: all) must call it.

        X, y = train = mpisgd.load_shard("train.csv", target="price")
        X_test, y_test = mpisgd.load_shard("test.csv", like=train)

    path: a file, a directory, a pattern, or a list of them.
    like: an earlier result or a model, whose encoding is applied to this data set.
    labelled: False for a file without targets; `y` is then None.
    threads: per rank (default: the rank's part of the host's cores).
    options: the input flags of `mpisgd train` with underscores, such as target, drop, weight and labels.
    """
    paths: list[Any] = [path] if isinstance(path, str | os.PathLike) else list(path)
    encoding, read_options = getattr(like, "encoding", like), ReadOptions.from_keywords(options)
    if not (encoding is None or isinstance(encoding, dict)):
        raise InputError("`like` must be a result of load_shard, or a model from load_model")
    with open_communicator(comm) as communicator:
        return LoadedShard.from_shard(read_shard(paths, read_options, communicator, encoding, labelled, threads))
