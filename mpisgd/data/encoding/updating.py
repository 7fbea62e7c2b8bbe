"""Warm starts: reading training data in a model's encoding, which gains the levels that it lacks."""

from copy import deepcopy

import numpy as np

from mpisgd.data import matrices
from mpisgd.data.encoding.fitting import TrainingPass
from mpisgd.data.encoding.schema import BINNED, EMPTY, HASHED, NUMBER, PROSE, TEXT, Entry
from mpisgd.data.encoding.schema_inference import resolve_column_options
from mpisgd.data.encoding.transform import EncodedTableReader, deserialize_layout, is_feature
from mpisgd.data.options import ReadOptions
from mpisgd.data.shard import Encoding
from mpisgd.data.shard_builder import BlockStore, ShardBuilder, buffer_chunks
from mpisgd.errors import InputError, format_option
from mpisgd.runtime.communicator import Communicator

# The kinds of entry that agree with each column option.
_COMPATIBLE_KINDS = {
    "target": (),
    "weight": (),
    "offset": (),
    "exposure": (),
    "drop": (),
    "categorical": (TEXT, HASHED),
    "numeric": (NUMBER, BINNED),
    "log": (NUMBER,),
    "text": (PROSE,),
    "bin": (BINNED,),
}


def _describe_entry(entry: Entry | None) -> str:
    if entry is None:
        return "is not a feature"
    kind = {TEXT: "categorical", PROSE: "free text", NUMBER: "numeric"}.get(entry["kind"], entry["kind"])
    return f"is a {kind} feature" + " with a logarithm" * entry.get("log", False)


def _find_conflict(reader: EncodedTableReader, options: ReadOptions) -> tuple[str, str] | None:
    """Return an option that asks for another encoding than the model's, and what the model has instead."""
    table, entries = reader.table, reader.entries
    selected, crosses = resolve_column_options(table, options)
    empty_names = {entry["name"] for entry in reader.encoding["columns"] if entry.get("why") == EMPTY}
    for option, kinds in _COMPATIBLE_KINDS.items():
        for index in sorted(selected[option]):
            entry = entries.get(index)
            is_compatible = entry["kind"] in kinds and (option != "log" or entry["log"]) if entry else not kinds
            is_exempt = index in selected["target"] | selected["drop"] or table.column_names[index] in empty_names
            if not (is_compatible or (entry is None and is_exempt)):
                return option, f"{table.column_names[index]!r} {_describe_entry(entry)}"
    stored_names = {table.column_names[index]: entry["name"] for index, entry in entries.items()}
    stored_crosses = [sorted(cross["columns"]) for cross in reader.encoding.get("crosses", [])]
    for names in crosses:
        if sorted(stored_names.get(name, name) for name in names) not in stored_crosses:
            return "cross", f"there is no {':'.join(names)}"
    for entry in entries.values():
        if options.bins not in (ReadOptions.bins, entry.get("bins", options.bins)):
            return "bins", f"{entry['name']!r} has {entry['bins']} bins"
    if options.hash_bits != ReadOptions.hash_bits:
        for kind in (HASHED, PROSE):
            count = sum(entry["buckets"] for entry in entries.values() if entry["kind"] == kind)
            if count and (
                count > 2**options.hash_bits + len(entries) or (kind == HASHED and 2 * count <= 2**options.hash_bits)
            ):
                return "hash_bits", f"there are {count:,} hashed features"
    if options.match_case and not reader.encoding["match_case"]:
        return "match_case", "case is ignored"
    return None


def update_transform(reader: EncodedTableReader, store: BlockStore, communicator: Communicator) -> ShardBuilder:
    """Read this rank's rows into `store`, in the reader's encoding with new levels appended. Collective."""
    table, options, reason = reader.table, reader.options, f"the encoding of the {format_option('init')} model"
    if "columns" not in reader.encoding:
        options.reject_options(("categorical", "log", "text", "bin", "cross"), f"{reason} is that of a matrix")
        return buffer_chunks(reader, reader.encoding, table.name, store, communicator)
    if conflict := _find_conflict(reader, options):
        option, fact = conflict
        raise InputError(
            f"{table.name}: {format_option(option)} conflicts with {reason}, in which {fact}. "
            f"Remove the option, or train without {format_option('init')}."
        )
    result = TrainingPass(table, reader.schema, reader.encoder, store, communicator, is_update=True)
    labels, sample_weights, offsets = result.targets.merge_across_ranks(communicator)
    encoding, notes = deepcopy(reader.encoding), list(table.notes)
    entries = dict(zip(reader.entries, filter(is_feature, encoding["columns"]), strict=True))
    for encoder in reader.encoder.feature_encoders:
        notes += encoder.extend_entries(
            [entries[column.index] for column in encoder.columns], result.row_range, communicator
        )
    layout = reader.encoder.deserialize(entries, encoding.get("crosses", []))
    if (width := int(layout.starts[-1])) > matrices.MAX_FEATURE_COUNT:
        raise InputError(f"{table.name}: its new levels yield over {matrices.MAX_FEATURE_COUNT:,} features")
    if width != encoding["width"]:
        encoding["width"] = width
        del encoding["sparse"]  # the new rows decide
    for key in ("missing", "not_missing"):
        encoding[key] = sorted([*encoding[key], *set(getattr(options, key)) - set(encoding[key])])
    blocks = [block.bind_layout(layout) for block in result.blocks]
    return ShardBuilder(blocks, labels, sample_weights, encoding, table.name, notes, offsets)


def map_features(encoding: Encoding, updated: Encoding) -> np.ndarray:
    """Return the index in `updated`, a result of `update_transform`, of each feature of `encoding`."""
    old, new = deserialize_layout(encoding), deserialize_layout(updated)
    offsets = list(map(np.arange, np.diff(old.starts)))
    for position, (cross, new_cross) in enumerate(
        zip(old.crosses, new.crosses, strict=True), len(old.indicator_groups)
    ):
        if cross.groups and "buckets" not in cross.entry:
            levels = np.unravel_index(offsets[position], [group.size for group in cross.groups])
            offsets[position] = np.ravel_multi_index(levels, [group.size for group in new_cross.groups])
    return np.concatenate([np.arange(old.starts[0]), *map(np.add, new.starts[:-1], offsets, strict=True)])
