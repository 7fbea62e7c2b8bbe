"""Deserializing a stored encoding, and reading a table in it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from mpisgd.data.encoding.cell_parser import CellParser
from mpisgd.data.encoding.encoder import TableEncoder
from mpisgd.data.encoding.layout import FeatureLayout
from mpisgd.data.encoding.names import ColumnResolver, format_names
from mpisgd.data.encoding.number_format import detect_number_format
from mpisgd.data.encoding.schema import (
    BINNED,
    DATE,
    FEATURE,
    HASHED,
    NUMBER,
    TARGET,
    TEXT,
    UNUSED,
    VERSIONS,
    WEIGHT,
    Column,
    Entry,
    Schema,
)
from mpisgd.data.encoding.schema_inference import infer_column_types, infer_date_order
from mpisgd.data.encoding.table import Batch, Table
from mpisgd.data.encoding.unseen_levels import UnseenLevels
from mpisgd.data.offsets import OFFSET_ROLES, check_roles, list_given_roles
from mpisgd.data.options import ReadOptions
from mpisgd.data.shard import Encoding
from mpisgd.data.shard_builder import Chunk
from mpisgd.errors import InputError, format_option
from mpisgd.runtime.communicator import Communicator


def get_entries(encoding: Encoding) -> list[Entry]:
    """Return a model's columns. A model of a matrix takes numbers, and has no fill values."""
    if "columns" not in encoding:
        entries = [Entry(name=str(n), kind=NUMBER, fill=np.nan, flag=False) for n in range(encoding["width"])]
        if rescaling := encoding.get("rescaling"):
            for index, shift, scale in zip(rescaling["columns"], rescaling["shift"], rescaling["scale"], strict=True):
                entries[index] |= {"shift": shift, "scale": scale}
        return entries
    if (version := encoding.get("version")) not in VERSIONS:
        raise InputError(f"the model's encoding has version {version}, and this mpisgd reads up to {VERSIONS[-1]}")
    return encoding["columns"]


def is_feature(entry: Entry) -> bool:
    return entry["kind"] not in (TARGET, WEIGHT, UNUSED, *OFFSET_ROLES)


def deserialize_column(entry: Entry, name: str, index: int) -> Column:
    """Return how to parse the column `name`, at `index` in some table, as the feature column of `entry`."""
    column_type = TEXT if entry["kind"] == HASHED else entry["kind"]
    column = Column(name, index, column_type, is_logarithmic=entry.get("log", False), date_order=entry.get("order"))
    column.needs_float64 = "shift" in entry or column_type == BINNED
    column.accepts_booleans = 0 <= entry.get("fill", -1) <= 1 and not (column.needs_float64 or column.is_logarithmic)
    return column


def merge_stored_options(options: ReadOptions, encoding: Encoding) -> ReadOptions:
    return replace(
        options,
        missing=(*options.missing, *encoding.get("missing", ())),
        not_missing=(*options.not_missing, *encoding.get("not_missing", ())),
        match_case=encoding.get("match_case", False),
    )


def get_input_names(encoding: Encoding) -> list[str]:
    """Return the names of the columns from which features are made."""
    return [entry["name"] for entry in get_entries(encoding) if is_feature(entry)]


def deserialize_layout(encoding: Encoding) -> FeatureLayout:
    entries = {index: entry for index, entry in enumerate(get_entries(encoding)) if is_feature(entry)}
    columns = [deserialize_column(entry, entry["name"], index) for index, entry in entries.items()]
    encoder = TableEncoder(Schema(CellParser(merge_stored_options(ReadOptions(), encoding)), columns))
    return encoder.deserialize(entries, encoding.get("crosses", []))


def get_feature_names(encoding: Encoding) -> list[str]:
    return list(deserialize_layout(encoding).generate_feature_names())


def _match_by_position(table: Table, entries: list[Entry], extra_indices: set[int]) -> list[int | None]:
    """Return each entry's column index, with or without the target. `extra_indices` are not the model's columns."""
    candidates = [index for index in range(len(table.column_names)) if index not in extra_indices]
    min_count = sum(index < table.column_count for index in candidates)
    without_target = [entry for entry in entries if entry["kind"] != TARGET]
    for expected in [without_target] if extra_indices else [entries, without_target]:
        if min_count <= len(expected) <= len(candidates):
            indices = {entry["name"]: index for entry, index in zip(expected, candidates, strict=False)}
            return [indices.get(entry["name"]) for entry in entries]
    hint = f" (name it with {format_option('target')})" * (len(without_target) == len(entries))
    raise InputError(
        f"{table.name}: has {table.column_count:,} columns, but the model takes {len(without_target):,} by "
        f"position, besides the target{hint}"
    )


def _match_columns(
    table: Table, resolver: ColumnResolver, encoding: Encoding, options: ReadOptions
) -> list[int | None]:
    """Return the table's column index for each of the model's entries, or None where the table has none."""
    entries = get_entries(encoding)
    names = [entry["name"] for entry in entries]
    if encoding.get("named") and table.has_header:
        indices = resolver.match_names(names)
        if absent := [e["name"] for e, index in zip(entries, indices, strict=True) if index is None and is_feature(e)]:
            raise InputError(
                f"{table.name}: lacks the model's column {format_names(absent, 10)}. {resolver.describe_columns()}"
            )
        return indices
    if encoding.get("named") and options.header is not False:
        raise InputError(
            f"{table.name}: has no header, and the model's columns are matched by name: {format_names(names)}. "
            f"If they are in that order, give {format_option('header', False)}."
        )
    extra_indices = set() if options.target is None else {resolver.resolve_column(options.target, "target")}
    for role in set(list_given_roles(options)) - {entry["kind"] for entry in entries}:
        extra_indices.add(resolver.resolve_column(getattr(options, role), role))
    if "columns" not in encoding:
        extra_indices.update(resolver.resolve_columns([*options.drop, *filter(None, [options.weight])], "drop"))
        if table.column_count - len(extra_indices) > len(entries):
            extra_indices.update(resolver.resolve_columns(options.keep, "keep"))
    return _match_by_position(table, entries, extra_indices)


def _build_schema(table: Table, options: ReadOptions, labelled: bool, encoding: Encoding) -> Schema:
    """Return the schema that reads `table` as `encoding`. Its feature columns are in the order of the entries."""
    resolver, names = ColumnResolver.from_table(table), table.column_names
    columns, target_index, target_entry = [], None, None
    role_indices = {role: resolver.resolve_column(getattr(options, role), role) for role in list_given_roles(options)}
    for entry, index in zip(get_entries(encoding), _match_columns(table, resolver, encoding, options), strict=True):
        if entry["kind"] == TARGET:
            target_index, target_entry = index, entry
        elif entry["kind"] in encoding.get("offsets", ()) and entry["kind"] not in role_indices:
            if index is None:
                hint = f"Name its column with {format_option(entry['kind'])}. {resolver.describe_columns()}"
                raise InputError(f"{table.name}: lacks the model's {entry['kind']} {entry['name']!r}. {hint}")
            role_indices[entry["kind"]] = index
        elif is_feature(entry) and index is not None:
            columns.append(deserialize_column(entry, names[index], index))
    if labelled:
        target_index = target_index if options.target is None else resolver.resolve_column(options.target, "target")
        if target_index is None:
            problem = f"lacks the target {target_entry['name']!r}" if target_entry else "needs a target"
            hint = f"Name its column with {format_option('target')}"
            raise InputError(f"{table.name}: {problem}. {hint}. {resolver.describe_columns()}")
        target_type = TEXT if target_entry and target_entry["labels"] else NUMBER
        columns.append(
            Column(names[target_index], target_index, target_type, TARGET, accepts_booleans=bool(target_entry))
        )
    if labelled and options.weight is not None:
        weight_index = resolver.resolve_column(options.weight, "weight")
        columns.append(Column(names[weight_index], weight_index, NUMBER, WEIGHT))
    check_roles(list(role_indices), encoding, table.name)
    columns += [Column(names[index], index, NUMBER, role) for role, index in role_indices.items()]
    schema = Schema(CellParser(options), columns, resolver.resolve_columns(options.keep, "keep"))

    head = table.read_head(schema.column_indices)
    schema.cell_parser = detect_number_format(
        table, head, [c.index for c in schema.select_columns(NUMBER, BINNED)], options
    )
    for column in schema.select_columns(DATE):
        column.date_order = options.dates or infer_date_order(head.get_text([column.index])) or column.date_order
    if (target := schema.find_column(TARGET)) and not target_entry:
        infer_column_types([target], head, schema.cell_parser)
    return schema


class EncodedTableReader:
    """This rank's rows in a model's encoding. The constructor is collective, and iteration is not."""

    def __init__(
        self, table: Table, options: ReadOptions, labelled: bool, encoding: Encoding, communicator: Communicator
    ) -> None:
        self.options = options
        options, entries = merge_stored_options(options, encoding), get_entries(encoding)
        self.table, self.encoding = table, encoding
        self.schema = communicator.run_on_root(partial(_build_schema, table, options, labelled, encoding))
        labels = next((entry["labels"] for entry in entries if entry["kind"] == TARGET), None) or []
        self.encoder = TableEncoder(self.schema, labels)
        indices = [column.index for column in self.schema.columns if column.role == FEATURE]
        self.entries = dict(zip(indices, filter(is_feature, entries), strict=True))  # by index in `table`
        self._layout = self.encoder.deserialize(self.entries, encoding.get("crosses", []))
        self._unseen_levels = UnseenLevels(self.schema.columns)
        self.kept = [table.column_names[index] for index in self.schema.kept_indices]

    def _encode_batch(self, batch: Batch) -> Chunk | None:
        encoder, parsed = self.encoder, self.encoder.parse(batch)
        if not (batch := parsed.batch).row_count:
            return None
        for column_encoder, result in parsed.results.items():
            column_encoder.check_cells(batch, *result)
        features = encoder.get_features(parsed)
        if "columns" not in self.encoding and np.isnan(features[0].matrix).any():
            row, index = np.argwhere(np.isnan(features[0].matrix))[0].tolist()
            raise InputError(
                f"{batch.format_location(row)}: column {self.schema.columns[index].name!r} is missing or NaN, and a "
                "model that was not trained on a table has no fill value"
            )
        labels, get_original_text = encoder.extract_labels(parsed)
        kept = [batch.get_text([index]) for index in self.schema.kept_indices]
        parts = self._layout.transform_columns(features, batch.row_count)
        for column_encoder, unencoded, encoded in zip(encoder.feature_encoders, features, parts, strict=True):
            if (masks := column_encoder.find_unseen_levels(unencoded, encoded)) is not None:
                self._unseen_levels.accumulate(column_encoder.columns, batch, *masks)
        matrix = self._layout.assemble_rows(parts, batch.row_count)
        sample_weights, offsets = encoder.extract_sample_weights(parsed), encoder.extract_offsets(parsed)
        return Chunk(matrix, labels, sample_weights, batch.input_fraction, get_original_text, kept, offsets)

    def __iter__(self) -> Iterator[Chunk]:
        return filter(None, self.table.map_batches(self._encode_batch, self.schema.column_indices))

    def check_unseen_levels(self, communicator: Communicator) -> list[str]:
        """Return a note per column in which the rows read had levels that the model lacks. Collective."""
        return self._unseen_levels.check_counts(self.table.name, communicator)
