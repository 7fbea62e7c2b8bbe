"""Learning the encoding of training data: in one pass, unless later rows contradict the inferred schema."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpisgd.data import matrices
from mpisgd.data.encoding.cell_parser import ParsedNumbers
from mpisgd.data.encoding.column_encoder import RowBlocks, UnencodedFeatures
from mpisgd.data.encoding.crosses import SAMPLE_SIZE
from mpisgd.data.encoding.encoder import ParsedBatch, TableEncoder
from mpisgd.data.encoding.layout import FeatureLayout
from mpisgd.data.encoding.names import ColumnResolver, format_names
from mpisgd.data.encoding.schema import (
    DATE,
    DROPPED,
    PROSE,
    TARGET,
    UNUSED,
    WEIGHT,
    CrossEntry,
    Entry,
    Schema,
    select_version,
)
from mpisgd.data.encoding.schema_inference import infer_schema
from mpisgd.data.encoding.table import Table
from mpisgd.data.offsets import list_given_roles, record_roles
from mpisgd.data.options import ReadOptions
from mpisgd.data.shard import Encoding, Labels, Matrix
from mpisgd.data.shard_builder import (
    BlockStore,
    BufferedBlock,
    ShardBuilder,
    TargetAccumulator,
    buffer_matrix,
    check_estimated_size,
    compute_min_bytes,
)
from mpisgd.errors import InputError, format_option
from mpisgd.runtime.communicator import Communicator

_MAX_SUMMARY_LINES = 60


def _buffer_features(features: UnencodedFeatures, store: BlockStore) -> Callable[[], UnencodedFeatures]:
    block = None if features.matrix is None else buffer_matrix(features.matrix, store)
    width = features.matrix.shape[1] if block else 0
    loaders = [None if array is None else store.store_array(array) for array in features[1:]]
    return lambda: UnencodedFeatures(
        block and matrices.to_dense(block.load_matrix(), width), *(load and load() for load in loaders)
    )


class _UnencodedBlock(NamedTuple):
    loaders: list[Callable[[], UnencodedFeatures]]  # one per feature encoder
    row_count: int
    max_entry_count: int  # an upper bound on the non-zeros, without those of indicator groups and crosses

    def transform_rows(self, layout: FeatureLayout, rows: np.ndarray | None = None) -> Matrix:
        features = [load() if rows is None else load().take_rows(rows) for load in self.loaders]
        row_count = self.row_count if rows is None else len(rows)
        return layout.assemble_rows(layout.transform_columns(features, row_count), row_count)

    def bind_layout(self, layout: FeatureLayout) -> BufferedBlock:
        return BufferedBlock(
            self.row_count,
            self.max_entry_count + self.row_count * (len(layout.indicator_groups) + len(layout.crosses)),
            partial(self.transform_rows, layout),
            lambda rows: matrices.count_nonzeros(self.transform_rows(layout, rows)),
        )


def _count_max_entries(features: UnencodedFeatures) -> int:
    """Count the non-zero values, their missing-value indicators and the terms."""
    matrix, vectors, terms = features
    count = 0 if matrix is None else np.count_nonzero(matrix != 0) + np.count_nonzero(np.isnan(matrix))
    if vectors is not None and vectors.dtype == np.float64:  # a shift may make any of these non-zero
        count += vectors.size + np.count_nonzero(np.isnan(vectors))
    return int(count) + (0 if terms is None else len(terms))


class TrainingPass:
    """One pass over this rank's rows, which buffers them and accumulates their statistics. Collective.

    With `is_update`, the types are those of a stored encoding, and a cell that contradicts them is an error.
    """

    def __init__(
        self,
        table: Table,
        schema: Schema,
        encoder: TableEncoder,
        store: BlockStore,
        communicator: Communicator,
        is_update: bool = False,
    ) -> None:
        self.encoder, self._is_update = encoder, is_update
        self.targets = TargetAccumulator(table.name, self.encoder.get_label_key)
        self.blocks: list[_UnencodedBlock] = []
        counts = np.zeros(2, np.int64)
        batches = table.map_batches(self.encoder.parse, schema.column_indices)
        batches = check_estimated_size(batches, self._estimate_shard_bytes, table.name, store, communicator)
        with communicator.propagate_errors():
            for parsed in batches:
                counts += parsed.batch.row_count, parsed.skipped_row_count
                if parsed.batch.row_count:
                    self._accumulate_batch(parsed, store)
        self.row_range = communicator.compute_row_range(int(counts[0]))
        self.skipped_row_count = int(communicator.allreduce_sum(counts)[1])

    def merge_statistics(self, communicator: Communicator) -> bool:
        """Return whether all ranks' rows changed the schema, which needs another pass. Collective."""
        is_changed = False
        for index, encoder in enumerate(self.encoder.encoders):
            is_changed |= encoder.merge_across_ranks(self.select_blocks(index), communicator)
        return is_changed

    def select_blocks(self, encoder_index: int) -> RowBlocks:
        """Return the buffered features of one encoder. Those of the target and the weight have none."""
        blocks = [block for block in self.blocks if encoder_index < len(block.loaders)]
        loaders, row_counts = [b.loaders[encoder_index] for b in blocks], [b.row_count for b in blocks]
        return RowBlocks(loaders, row_counts, self.row_range)

    def _estimate_shard_bytes(self, parsed: ParsedBatch) -> float:
        parts = self.encoder.get_features(parsed) if parsed.batch.row_count else []
        byte_count = sum(compute_min_bytes(matrix) for matrix, *_ in parts if matrix is not None)
        byte_count += sum(array.nbytes for part in parts for array in part[1:] if array is not None)
        return byte_count / parsed.batch.input_fraction

    def _accumulate_batch(self, parsed: ParsedBatch, store: BlockStore) -> None:
        details: Any
        is_valid = True
        for encoder, (features, details) in parsed.results.items():
            if self._is_update:
                encoder.check_cells(parsed.batch, features, details)
            encoder.accumulate(parsed.batch, features, details)
            is_valid &= not (isinstance(details, ParsedNumbers) and len(details.non_numeric_cells))
        if is_valid:  # otherwise an error or another pass follows
            labels, get_original_text = self.encoder.extract_labels(parsed)
            vectors = self.encoder.extract_sample_weights(parsed), self.encoder.extract_offsets(parsed)
            self.targets.add(labels, get_original_text, *vectors)
            parts = self.encoder.get_features(parsed)
            loaders = [_buffer_features(part, store) for part in parts]
            self.blocks.append(_UnencodedBlock(loaders, parsed.batch.row_count, sum(map(_count_max_entries, parts))))


def _serialize_columns(
    table: Table, schema: Schema, encoder: TableEncoder, labels: Labels | None
) -> list[tuple[Entry, str]]:
    """Return an entry and a description for every column, since a table without a header is matched by index."""
    results: dict[int, tuple[Entry, str]] = {}
    for column_encoder in encoder.feature_encoders:
        for column, (entry, description) in zip(column_encoder.columns, column_encoder.serialize(), strict=True):
            results[column.index] = entry, description + f" ({column.note})" * bool(column.note)
    options, resolver = schema.cell_parser.options, ColumnResolver.from_table(table)
    if options.target is not None:
        names = labels.names if labels else None
        description = f"the target, text with {len(names):,} values" if names else "the target"
        results[resolver.resolve_column(options.target, "target")] = {"kind": TARGET, "labels": names}, description
    if options.weight is not None:
        results[resolver.resolve_column(options.weight, "weight")] = {"kind": WEIGHT}, "the sample weights"
    for role in list_given_roles(options):
        results[resolver.resolve_column(getattr(options, role), role)] = {"kind": role}, f"the {role}"
    dropped: tuple[Entry, str] = {"kind": UNUSED, "why": DROPPED}, f"excluded: named in {format_option('drop')}"
    columns: list[tuple[Entry, str]] = []
    for index, name in enumerate(table.column_names):
        entry, description = results.get(index, dropped)
        columns.append(({"name": name, **entry}, description))
    while len(columns) > table.column_count and columns[-1][0]["kind"] == UNUSED:
        columns.pop()
    return columns


def _summarize_columns(columns: list[tuple[Entry, str]], has_header: bool) -> list[str]:
    """Return one line per description, naming its columns. Excluded columns are listed even past the line limit."""
    groups: dict[str, list[Entry]] = {}
    for entry, description in columns:
        groups.setdefault(description, []).append(entry)
    lines, omitted_count = [], 0
    for index, (description, entries) in enumerate(groups.items()):
        if index < _MAX_SUMMARY_LINES or entries[0]["kind"] == UNUSED:
            lines.append(
                f"{'column ' * (not has_header)}{format_names([e['name'] for e in entries], 16)}: {description}"
            )
        else:
            omitted_count += len(entries)
    return lines + [f"and {omitted_count:,} more columns, which the model's encoding describes"] * bool(omitted_count)


def _check_cross_operands(table: Table, schema: Schema, columns: list[tuple[Entry, str]]) -> None:
    operands = {name for cross in schema.crosses for name in cross}
    for entry, description in columns:
        if entry["name"] in operands and entry["kind"] in (DATE, PROSE, UNUSED):
            reason = {DATE: "a date", PROSE: "free text"}.get(entry["kind"], description)
            raise InputError(
                f"{table.name}: {format_option('cross')} takes categorical, binned and numeric columns, but "
                f"{entry['name']!r} is {reason}"
            )


def _fit_crosses(
    layout: FeatureLayout, result: TrainingPass, options: ReadOptions, communicator: Communicator
) -> list[str]:
    """Complete the entries of the crosses, and return their descriptions. Collective."""
    if not layout.crosses:
        return []
    samples = [result.select_blocks(i).sample_rows(SAMPLE_SIZE) for i in range(len(result.encoder.feature_encoders))]
    operands: list[list[np.ndarray]] = [[] for _ in layout.crosses]
    with communicator.propagate_errors():
        for parts in zip(*samples, strict=True):
            row_count = parts[0][1]
            encoded = layout.transform_columns([features for features, _ in parts], row_count)
            values = layout.concatenate_values(encoded, row_count)
            for cross, blocks in zip(layout.crosses, operands, strict=True):
                blocks.append(cross.select_values(values))
    return [
        f"{':'.join(cross.entry['columns'])}: {cross.fit(blocks, options.hash_bits, communicator)}"
        for cross, blocks in zip(layout.crosses, operands, strict=True)
    ]


def fit_transform(
    table: Table, options: ReadOptions, labelled: bool, store: BlockStore, communicator: Communicator
) -> ShardBuilder:
    """Read this rank's rows into `store`, and learn their encoding from all ranks' rows. Collective."""
    schema = communicator.run_on_root(partial(infer_schema, table, options, labelled))
    while (result := TrainingPass(table, schema, TableEncoder(schema), store, communicator)).merge_statistics(
        communicator
    ):
        del result  # frees the rows before they are read again
    if not result.row_range.global_row_count:
        raise InputError(f"{table.name}: holds no rows with a target")
    encoder, (labels, sample_weights, offsets) = result.encoder, result.targets.merge_across_ranks(communicator)
    columns = _serialize_columns(table, schema, encoder, labels)
    entries = [entry for entry, _ in columns]
    crosses: list[CrossEntry] = [{"columns": names} for names in schema.crosses]
    _check_cross_operands(table, schema, columns)
    layout = encoder.deserialize(dict(enumerate(entries)), crosses)

    notes = [*table.notes, *["numbers have decimal commas"] * (schema.cell_parser.decimal_separator == ",")]
    notes += [f"{result.skipped_row_count:,} rows without a target were skipped"] * bool(result.skipped_row_count)
    notes += _summarize_columns(columns, table.has_header)
    notes += _fit_crosses(layout, result, options, communicator)
    if not 0 < (width := int(layout.starts[-1])) <= matrices.MAX_FEATURE_COUNT:
        problem = f"yields over {matrices.MAX_FEATURE_COUNT:,} features" if width else "has no column to learn from"
        raise InputError(f"{table.name}: {problem} ({'; '.join(notes)})")
    encoding: Encoding = {
        "version": select_version(entries, crosses),
        "width": width,
        "named": table.has_header,
        "missing": sorted(options.missing),
        "not_missing": sorted(options.not_missing),
        "match_case": options.match_case,
        "columns": entries,
    } | ({"crosses": crosses} if crosses else {})
    blocks = [block.bind_layout(layout) for block in result.blocks]
    encoding = record_roles(encoding, list_given_roles(options))
    return ShardBuilder(blocks, labels, sample_weights, encoding, table.name, notes, offsets)
