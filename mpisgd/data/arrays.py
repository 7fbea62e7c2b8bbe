"""Building a shard from in-memory arrays, sparse matrices and data frames."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from mpisgd.data import matrices
from mpisgd.data.labels import LabelAccumulator, convert_labels, convert_sample_weights, format_array_row
from mpisgd.data.offsets import EXPOSURE, OFFSET, OFFSET_ROLES, add_offsets, check_roles, convert_offsets, record_roles
from mpisgd.data.options import COLUMN_OPTIONS, ReadOptions
from mpisgd.data.rescaling import HEAD_ROW_COUNT, Rescaling, fit_rescaling, gather_sample, take_head
from mpisgd.data.shard import Encoding, Shard
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.threads import resolve_thread_count
lazy from mpisgd.data.frames import build_shard_from_frame


class _NonNumericError(InputError, TypeError):
    """Also a TypeError, which is what scikit-learn's callers expect of an entry such as a dict."""


def is_frame(data: Any) -> bool:
    """Return whether `data` is a pandas, polars or Arrow table."""
    return hasattr(data, "columns") and hasattr(data, "__arrow_c_stream__")


def _convert_matrix(data: Any) -> Any:
    """Return `data` as a SciPy CSR matrix or a 2-D array, of any numeric dtype."""
    scipy_sparse = sys.modules.get("scipy.sparse")  # imported if the caller has a sparse matrix
    if scipy_sparse and scipy_sparse.issparse(data):
        matrices.check_shape(data.shape, data.dtype, "X")
        return data.tocsr()
    if np.ma.is_masked(data):
        raise InputError("X has masked entries. Fill them in, or pass a data frame, where they are imputed.")
    try:
        array = np.asarray(data)
        array = array.astype(np.float64) if array.dtype.kind == "O" else array
    except (TypeError, ValueError) as error:
        raise _NonNumericError(f"X must be a 2-D numeric array or a data frame: {error}") from None
    array = array.reshape(0, 0) if array.shape == (0,) else array
    matrices.check_shape(array.shape, array.dtype, "X")
    return array


def _resolve_feature_count(shapes: list[tuple[int, ...]], encoding: Encoding | None) -> int:
    feature_counts = {shape[1]: rank for rank, shape in reversed(list(enumerate(shapes))) if shape[0]}
    if len(feature_counts) > 1:
        details = ", ".join(f"{feature_count} on rank {rank}" for feature_count, rank in sorted(feature_counts.items()))
        raise InputError(f"X must have the same number of features on every rank, but has {details}")
    if encoding is None:
        if not feature_counts:
            raise InputError(f"X has no rows (shape={shapes[0]})")
        if 0 in feature_counts:
            raise InputError(f"X has 0 feature(s) (shape={shapes[0]}) while a minimum of 1 is required.")
        return next(iter(feature_counts))
    if feature_counts and encoding["width"] not in feature_counts:
        raise InputError(  # in scikit-learn's words, which its checks look for
            f"X has {next(iter(feature_counts))} features, but mpisgd is expecting {encoding['width']} features "
            "as input, as in training"
        )
    return encoding["width"]


def _build_shard_from_matrix(
    data: Any, communicator: Communicator, encoding: Encoding | None, options: ReadOptions, thread_count: int
) -> Shard:
    with communicator.propagate_errors():
        original = _convert_matrix(data)
        # `from_scipy` validates it.
        matrix = original if isinstance(original, np.ndarray) else matrices.from_scipy(original, thread_count)
    feature_count = _resolve_feature_count(communicator.allgather(matrix.shape), encoding)
    row_range = communicator.compute_row_range(matrix.shape[0])
    if not row_range.row_count:
        matrix = original = np.empty((0, feature_count), np.float32)
    if encoding is None:
        head_row_count = min(HEAD_ROW_COUNT - row_range.start, row_range.row_count)
        heads = communicator.allgather(take_head([original], head_row_count) if head_row_count > 0 else None)
        head = take_head(head for head in heads if head is not None)
        rescaling = fit_rescaling(head, read_blocks := partial(_split_rows, original), communicator)
        if row_range.global_row_count > HEAD_ROW_COUNT and not options.rescales_by_head:
            sample = gather_sample([original], row_range, communicator)
            rescaling = rescaling.add_columns(fit_rescaling(sample, read_blocks, communicator))
        encoding = rescaling.update_encoding({"width": feature_count})
    if rescaling := Rescaling.from_encoding(encoding):
        with communicator.propagate_errors():
            matrix = rescaling.transform(original)
    if "sparse" not in encoding:
        is_sparse = matrices.is_sparse(partial(matrices.count_nonzeros, matrix), row_range, feature_count, communicator)
        encoding = encoding | {"sparse": is_sparse}
    with communicator.propagate_errors():
        features = matrices.to_storage(matrix, feature_count, encoding["sparse"])
    return Shard(features, None, row_range, encoding)


def _split_rows(matrix: Any) -> Iterator[Any]:
    row_size = matrix.size / max(matrix.shape[0], 1)
    return (matrix[start:stop] for start, stop in matrices.partition_rows(0, matrix.shape[0], row_size))


def build_shard_from_arrays(
    X: Any,
    y: Any,
    weights: Any,
    communicator: Communicator,
    encoding: Encoding | None = None,
    options: ReadOptions | None = None,
    thread_count: int | None = None,
    offset: Any = None,
    exposure: Any = None,
) -> Shard:
    """Return this rank's rows as a Shard, in a model's `encoding` if one is given. Collective.

    The arguments are not modified. A matrix already in the kernels' layout is neither copied nor checked for NaN.
    `options` selects the columns of a data frame, and `weights`, `offset` and `exposure` may each be one number for all
    rows. The last two take the place of the frame's columns that `encoding` names for them.
    """
    vectors, options = {OFFSET: offset, EXPOSURE: exposure}, options or ReadOptions()
    flags = np.array([is_frame(X), *(values is not None for values in (y, weights, *vectors.values()))], np.int64)
    frame_count, labelled, weighted, *role_counts = communicator.allreduce_sum(flags)
    roles = [role for role, count in zip(OFFSET_ROLES, role_counts, strict=True) if count]
    if 0 < frame_count < communicator.size:
        raise InputError("X must be a data frame on every rank or on none")
    stored_roles = encoding.get("offsets", []) if encoding else roles
    if frame_count:
        options.reject_options(roles, "it is given both as a column and as an array")
        if encoding:
            check_roles([*roles, *stored_roles], encoding, "X")
        column_encoding = encoding and record_roles(encoding, set(stored_roles) - set(roles))
        thread_count = resolve_thread_count(thread_count, communicator)
        shard = build_shard_from_frame(X, options, column_encoding, thread_count, communicator)
    else:
        options.reject_options(COLUMN_OPTIONS, "X is a matrix, not a data frame")
        if encoding and not (roles and stored_roles):  # either may be their sum, as `load_shard` returns it
            check_roles(roles, encoding, "X")
        # Dividing a host's cores among several ranks takes a collective, which a small fit would notice.
        thread_count = thread_count or (resolve_thread_count(None, communicator) if communicator.size == 1 else 1)
        shard = _build_shard_from_matrix(X, communicator, encoding, options, thread_count)
    if roles:
        shard.encoding = record_roles(shard.encoding, [*stored_roles, *shard.encoding.get("offsets", [])])
    accumulator, row_count = LabelAccumulator("y"), shard.row_range.row_count

    def convert_vector(values: Any, name: str, convert: Callable) -> Any:
        if convert is not convert_labels and (np.isscalar(values) or getattr(values, "ndim", None) == 0):
            values = np.full(row_count, values)
        format_location = partial(format_array_row, name, 0, communicator)
        return convert([] if values is None else values, row_count, name, format_location)

    with communicator.propagate_errors():
        if labelled:
            accumulator.add(convert_vector(y, "y", convert_labels))
        shard.sample_weights = convert_vector(weights, "sample_weight", convert_sample_weights) if weighted else None
        terms = (convert_vector(vectors[role], role, partial(convert_offsets, role)) for role in roles)
        shard.offsets = add_offsets([shard.offsets, *terms])
    shard.labels = accumulator.merge_across_ranks(communicator) if labelled else None
    return shard
