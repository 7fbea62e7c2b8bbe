"""LIBSVM / svmlight text: `label [qid:n] index:value ... [# comment]`."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from mpisgd.data.bits import load_byte
from mpisgd.data.decimals import read_decimal, read_digits
from mpisgd.data.labels import format_excerpt, select_integer_dtype
from mpisgd.data.matrices import MAX_FEATURE_COUNT, find_non_finite, is_canonical, slice_columns, to_scipy
from mpisgd.data.offsets import OFFSET_ROLES, check_roles
from mpisgd.data.pipeline import map_ordered
from mpisgd.data.readers.sources import ReadRequest
from mpisgd.data.readers.splitting import FileSplit, make_line_error, partition_text_files, read_line_blocks
from mpisgd.data.readers.streams import File
from mpisgd.data.rescaling import Rescaling, take_head
from mpisgd.data.shard import Csr, Encoding, Labels, Matrix
from mpisgd.data.shard_builder import (
    BlockStore,
    BufferedBlock,
    Chunk,
    ShardBuilder,
    buffer_chunks,
    buffer_rescaled_rows,
)
from mpisgd.errors import InputError, format_option
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.jit import inline, kernel

_NEWLINE, _RETURN, _TAB, _SPACE, _HASH, _COLON, _POINT, _Q, _I, _D = b"\n\r\t #:.qid"
_TOKEN = re.compile(rb"[^ \t\r\n]*")
_NO_ERROR = -1  # in place of the position of an invalid token


@inline
def _is_blank(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB) | (byte == _RETURN)


@inline
def _ends_token(byte: int) -> bool:
    return _is_blank(byte) | (byte == _NEWLINE) | (byte == _HASH)


@kernel
def _parse_block(
    text: np.ndarray,
    min_allowed_index: int,
    starts: np.ndarray,
    labels: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    exact_values: np.ndarray,
) -> tuple[int, int, int, int]:
    """Fill the arrays from `text`, whose last byte must be a line feed: every scan stops there.

    A row takes at least 2 bytes and an entry 4, which bounds the arrays. A missing label is NaN. The entries go to the
    float64 `exact_values` unless it is empty, and otherwise to the float32 `values`. Return the position of the first
    invalid token or _NO_ERROR, the row count, and the minimum and maximum index.
    """
    stop = len(text)
    position = row_count = entry_count = 0
    min_index, max_index = MAX_FEATURE_COUNT, -1
    in_row = False
    while position < stop:
        byte = load_byte(text, position)
        if _ends_token(byte):
            if byte == _HASH:
                while load_byte(text, position) != _NEWLINE:
                    position += 1
            if in_row and load_byte(text, position) == _NEWLINE:
                row_count, in_row = row_count + 1, False
                indptr[row_count] = entry_count
            position += 1
            continue
        token = position
        digits, position = read_digits(text, token, min(stop, token + 18), np.uint64(0))
        index: Any = np.int64(digits)
        is_entry = position > token and load_byte(text, position) == _COLON
        if not in_row:
            starts[row_count], labels[row_count] = token, np.nan
        if not is_entry and byte == _Q and load_byte(text, token + 1) == _I and load_byte(text, token + 2) == _D:
            _, position = read_digits(text, token + 4, stop, np.uint64(0))
            if load_byte(text, token + 3) != _COLON or not _ends_token(load_byte(text, position)):
                return token, row_count, min_index, max_index
            in_row = True
            continue
        value_start = position + 1 if is_entry else token
        value, position = read_decimal(text, value_start, stop, _POINT)
        following = load_byte(text, position)
        if position == value_start or not _ends_token(following):
            return token, row_count, min_index, max_index
        if is_entry:
            rounded = value if len(exact_values) else np.float64(np.float32(value))
            if not min_allowed_index <= index <= MAX_FEATURE_COUNT or abs(rounded) == np.inf:
                return token, row_count, min_index, max_index
            min_index, max_index = min(min_index, index), max(max_index, index)
            indices[np.uint64(entry_count)], values[np.uint64(entry_count)] = index, rounded
            if len(exact_values):
                exact_values[np.uint64(entry_count)] = value
            entry_count += rounded != 0
        elif in_row or abs(value) == np.inf:
            return token, row_count, min_index, max_index
        else:
            labels[row_count] = value
        in_row = True
        position += following == _SPACE
    return _NO_ERROR, row_count, min_index, max_index


def _get_token(text: bytes, position: int) -> bytes:
    match = _TOKEN.match(text, position)
    return match[0].partition(b"#")[0] if match else b""


def _describe_missing_label(token: bytes | str) -> str:
    return (
        f"the row has no label, or {format_excerpt(token)} is label:weight, which is not supported. "
        f"Sample weights need a table or a matrix ({format_option('weight')})."
    )


def _describe_error(text: bytes, position: int, zero_index_error: str) -> str:
    """Return the error message for the token at `position`."""
    token = _get_token(text, position)
    index, colon, value = token.partition(b":")
    is_first = not text[text.rfind(b"\n", 0, position) + 1 : position].strip()
    if is_first and colon and re.fullmatch(rb"[-+.\d]+", index) and not index.isdigit():
        return _describe_missing_label(token)
    if not colon:
        if not is_first:
            return f"expected index:value, but found {format_excerpt(token)}"
        if re.fullmatch(rb"\d+(,\d+)+", token):
            return f"the label {format_excerpt(token)} has a comma: a row takes one label, with a decimal point"
        return f"the label {format_excerpt(token)} is not a finite number"
    if not index.isdigit():
        return f"the feature index in {format_excerpt(token)} is not a non-negative integer"
    if len(index) > 18 or int(index) > MAX_FEATURE_COUNT:
        return f"the feature index {format_excerpt(index)} is beyond the limit of {MAX_FEATURE_COUNT:,}"
    if not re.fullmatch(rb"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value):
        return f"the value in {format_excerpt(token)} is not a finite number"
    if abs(float(value)) > float(np.finfo(np.float32).max):
        return f"the value in {format_excerpt(token)} is too large for float32"
    return zero_index_error


def _sort_rows(matrix: Csr, make_error: Callable[[int, str], InputError]) -> Csr:
    csr = to_scipy(matrix)
    csr.sort_indices()
    repeats = np.flatnonzero(csr.indices[1:] == csr.indices[:-1]) + 1
    if len(repeats := repeats[~np.isin(repeats, csr.indptr)]):
        row = int(np.searchsorted(csr.indptr, repeats[0])) - 1
        raise make_error(row, f"feature {csr.indices[repeats[0]]} is given twice")
    return matrix._replace(indices=csr.indices.astype(np.int32, copy=False), values=csr.data)


def _restore_long_integers(labels: np.ndarray, get_text: Callable[[int], str]) -> np.ndarray:
    """Return float64 `labels` as 64-bit integers if they all are, and float64 may have merged some."""
    if abs(labels).max(initial=0) < 2**53 or abs(labels).max() > 2**64 or (labels != np.rint(labels)).any():
        return labels
    integers = [int(Decimal(get_text(row))) for row in range(len(labels))]
    dtype = select_integer_dtype(min(integers), max(integers))
    return np.array(integers, dtype) if dtype else labels


@dataclass
class LibsvmParser:
    """Parses splits into chunks whose columns are the indices as written, and records the index range."""

    labelled: bool
    zero_index_error: str = ""  # the message for index 0, or empty if that index is allowed
    rescaling: Rescaling | None = field(default_factory=Rescaling)  # by index as written. None keeps float64.
    thread_count: int = 1
    block_bytes: int = 2**20
    min_index: int = MAX_FEATURE_COUNT
    max_index: int = -1

    def read_chunks(self, splits: list[FileSplit]) -> Iterator[Chunk]:
        total_bytes = sum(split.min_bytes for split in splits)
        blocks = ((split.file, *block) for split in splits for block in read_line_blocks(split, self.block_bytes))
        for chunk, size, min_index, max_index in map_ordered(self._parse_chunk, blocks, self.thread_count):
            self.min_index, self.max_index = min(self.min_index, min_index), max(self.max_index, max_index)
            if chunk.features.shape[0]:
                yield replace(chunk, input_fraction=size / max(total_bytes, size))

    def _parse_chunk(self, block: tuple[File, int, bytes]) -> tuple[Chunk, int, int, int]:
        """Return the rows of a block, its size in bytes, and its minimum and maximum index."""
        file, offset, text = block
        file.release(offset)
        max_row_count, max_entry_count = len(text) // 2 + 1, len(text) // 4 + 1
        starts, labels = np.empty(max_row_count, np.int64), np.empty(max_row_count)
        indptr = np.empty(max_row_count + 1, np.int64)
        indptr[0] = 0
        indices, values = np.empty(max_entry_count, np.int32), np.empty(max_entry_count, np.float32)
        exact_values = np.empty(max_entry_count if self.rescaling is None or self.rescaling else 0)
        arrays = starts, labels, indptr, indices, values, exact_values
        min_allowed_index, codes = int(bool(self.zero_index_error)), np.frombuffer(text, np.uint8)
        error_position, row_count, min_index, max_index = _parse_block(codes, min_allowed_index, *arrays)

        def get_first_token(row: int) -> str:
            return _get_token(text, starts[row]).decode()

        def make_error(row: int, message: str) -> InputError:
            return make_line_error(file, offset + int(starts[row]), message)

        if error_position != _NO_ERROR:
            message = _describe_error(text, error_position, self.zero_index_error)
            raise make_line_error(file, offset + error_position, message)
        labels, entries = labels[:row_count].copy(), slice(indptr[row_count])
        if self.labelled and np.isnan(labels).any():
            raise make_error(row := int(np.isnan(labels).argmax()), _describe_missing_label(get_first_token(row)))
        matrix: Any = Csr(indptr[: row_count + 1], indices[entries], values[entries], max_index + 1)
        if len(exact_values):  # the order is checked on ones, since a rounded value may be zero
            is_sorted = is_canonical(matrix.indptr, matrix.indices, np.ones_like(matrix.values), max_index + 1)
            matrix = matrix._replace(values=exact_values[entries])
        else:
            is_sorted = is_canonical(*matrix)
        matrix = matrix if is_sorted else _sort_rows(matrix, make_error)
        if self.rescaling and (overflow := find_non_finite(matrix := self.rescaling.transform(matrix))):
            raise make_error(overflow[0], f"the value of feature {overflow[1]} is too large for float32")
        targets = Labels(_restore_long_integers(labels, get_first_token)) if self.labelled else None
        return Chunk(matrix, targets, get_original_text=get_first_token), len(text), min_index, max_index

    def reduce_index_range(self, communicator: Communicator) -> tuple[int, int]:
        """Return the minimum and maximum index that any rank has read. Collective."""
        negated_min_index, max_index = communicator.allreduce_max(np.array([-self.min_index, self.max_index])).tolist()
        return -negated_min_index, max_index


def _slice_block(block: BufferedBlock, base: int, feature_count: int) -> BufferedBlock:
    return block._replace(load_matrix=lambda: slice_columns(block.load_matrix(), base, feature_count))


def read_training_data(request: ReadRequest, store: BlockStore) -> ShardBuilder:
    """Indices count from 1 unless some row has index 0."""
    source, options, labelled, communicator, thread_count = request
    zero_index_error = f"feature index 0, but {format_option('index_base')} is 1" * (options.index_base == 1)
    splits = partition_text_files(source.files, communicator)

    def read_exactly(splits: list[FileSplit], thread_count: int, block_bytes: int) -> Iterator[Matrix]:
        parser = LibsvmParser(labelled, zero_index_error, None, thread_count, block_bytes)
        return (chunk.features for chunk in parser.read_chunks(splits))

    def buffer_rows(rescaling: Rescaling) -> ShardBuilder:
        parser.rescaling = rescaling
        return buffer_chunks(parser.read_chunks(splits), {}, source.name, store, communicator)

    parser = LibsvmParser(labelled, zero_index_error, thread_count=thread_count)
    head = communicator.run_on_root(lambda: take_head(read_exactly(list(map(FileSplit, source.files)), 1, 2**14)))
    read_blocks = partial(read_exactly, splits, thread_count, 2**20)
    builder, rescaling = buffer_rescaled_rows(buffer_rows, head, read_blocks, options.rescales_by_head, communicator)
    min_index, max_index = parser.reduce_index_range(communicator)
    base = min(min_index, 1) if options.index_base is None else options.index_base
    encoding = {"width": (feature_count := max(max_index + 1 - base, 0)), "index_base": base}
    builder.encoding = rescaling._replace(columns=rescaling.columns - base).update_encoding(encoding)
    builder.blocks = [_slice_block(block, base, feature_count) for block in builder.blocks]
    builder.notes = [f"LIBSVM text, feature indices from {base}"]
    return builder


def _infer_index_base(request: ReadRequest, splits: list[FileSplit], feature_count: int) -> int:
    """Return the index base of a file, for a model that was not trained on LIBSVM text. Collective."""
    parser = LibsvmParser(labelled=False, rescaling=None, thread_count=request.thread_count)
    with request.communicator.propagate_errors():
        deque(parser.read_chunks(splits), maxlen=0)
    min_index, max_index = parser.reduce_index_range(request.communicator)
    if min_index > 0 and 0 <= max_index != feature_count:
        raise InputError(
            f"{request.source.name}: its feature indices run from {min_index} to {max_index} and the model has "
            f"{feature_count} features, so they could count from 0 or from 1. Give {format_option('index_base')}."
        )
    return min(min_index, 1)


def read_chunks(request: ReadRequest, encoding: Encoding) -> Iterator[Chunk]:
    """Features that the model lacks are omitted."""
    source, options, labelled, communicator, thread_count = request
    if "columns" in encoding:
        hint = f"If it is a table, give {format_option('format', 'csv')}."
        raise InputError(f"{source.name}: reads as LIBSVM text, but the model was trained on a table. {hint}")
    check_roles([], encoding, source.name, "LIBSVM text cannot hold it: use a table or a matrix.")
    options.reject_options(OFFSET_ROLES, f"{source.name} is LIBSVM text")
    splits, feature_count = partition_text_files(source.files, communicator), encoding["width"]
    base = encoding.get("index_base") if options.index_base is None else options.index_base
    if base is None:
        base = _infer_index_base(request, splits, feature_count)
    zero_index_error = (
        f"feature index 0, but the training data counted from 1. Give {format_option('index_base', 0)} if this file "
        f"numbers the same features from 0, or {format_option('index_base', 1)} to ignore feature 0."
    ) * (base == 1 and options.index_base is None)
    rescaling = Rescaling.from_encoding(encoding)
    rescaling = rescaling._replace(columns=rescaling.columns + base)
    chunks = LibsvmParser(labelled, zero_index_error, rescaling, thread_count).read_chunks(splits)
    return (replace(chunk, features=slice_columns(chunk.features, base, feature_count)) for chunk in chunks)
