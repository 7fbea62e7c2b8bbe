"""Directories of encoded rows, which any number of ranks can memory-map.

A directory holds a JSON manifest and plain .npy arrays over all rows: `features`, or `indptr`, `indices` and `values`
if sparse; then `labels`, `weights` and `offsets` if there are any.
"""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpisgd.data import matrices
from mpisgd.data.offsets import check_roles
from mpisgd.data.paged_files import compute_file_checksum
from mpisgd.data.readers.array_files import map_array
from mpisgd.data.readers.sources import MANIFEST, ReadRequest
from mpisgd.data.rescaling import convert_shard
from mpisgd.data.shard import Csr, Encoding, Labels, Matrix, Shard
from mpisgd.data.shard_builder import Chunk
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import RowRange, partition_evenly
from mpisgd.runtime.files import atomic_write

VERSION = 2  # version 1 has no checksums


def _hash_json(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


class Manifest(NamedTuple):
    row_count: int
    array_names: list[str]
    encoding: Encoding
    label_names: list[str] | None
    original_text: dict[float, str]
    notes: list[str]
    checksums: dict[str, int]  # by array name

    def save(self, directory: Path) -> None:
        content = {"version": VERSION, "rows": self.row_count, "arrays": self.array_names, "encoding": self.encoding}
        content |= {"label_names": self.label_names, "label_spellings": list(self.original_text.items())}
        content |= {"notes": self.notes, "checksums": {name: f"{value:016x}" for name, value in self.checksums.items()}}
        with atomic_write(directory / MANIFEST) as file:
            file.write(json.dumps(content | {"manifest_crc32": _hash_json(content)}, indent=1).encode())


def read_manifest(directory: str) -> Manifest:
    with _report_damage(directory):
        content = json.loads(Path(directory, MANIFEST).read_bytes())
        if content["version"] not in range(1, VERSION + 1):
            raise InputError(f"{directory}: prepared format {content['version']} is newer than this mpisgd reads")
        if content["version"] > 1 and content.pop("manifest_crc32") != _hash_json(content):
            raise ValueError(f"{MANIFEST} does not match its checksum")
        labels = content["label_names"], dict(content["label_spellings"])
        checksums = {name: int(value, 16) for name, value in content.get("checksums", {}).items()}
        return Manifest(content["rows"], content["arrays"], content["encoding"], *labels, content["notes"], checksums)


def _map_rows(directory: str, manifest: Manifest, start: int, stop: int) -> Shard:
    """Map rows [start, stop), checking every invariant that keeps kernels within bounds."""
    row_count, encoding, names = manifest.row_count, manifest.encoding, manifest.label_names

    def map_checked(name: str, dtype: Any = None, shape: tuple[int, ...] | None = None) -> np.ndarray:
        array = map_array(os.path.join(directory, f"{name}.npy"))
        matches = array.shape == (shape or (array.size,)) and array.dtype == (dtype or array.dtype)
        if not (matches and array.flags.c_contiguous):
            raise ValueError(f"{name}.npy does not match the manifest")
        return array

    features: Matrix
    if encoding["sparse"]:
        indptr = map_checked("indptr", np.int64, (row_count + 1,))[start : stop + 1]
        features = Csr(indptr, map_checked("indices", np.int32), map_checked("values", np.float32), encoding["width"])
        if not matrices.is_canonical(*features):
            raise ValueError("its sparse rows are out of order or out of range")
    else:
        features = map_checked("features", np.float32, (row_count, encoding["width"]))[start:stop]
    shard = Shard(features, None, RowRange(start, stop, row_count), encoding, None, directory, manifest.notes)
    if "labels" in manifest.array_names:
        values = map_checked("labels", None, (row_count,))[start:stop]
        if names and not 0 <= values.min(initial=0) <= values.max(initial=0) < len(names):
            raise ValueError("labels.npy does not match the manifest")
        shard.labels = Labels(values, names, manifest.original_text)
    if "weights" in manifest.array_names:
        shard.sample_weights = map_checked("weights", np.float64, (row_count,))[start:stop]
    if "offsets" in manifest.array_names:
        shard.offsets = map_checked("offsets", np.float64, (row_count,))[start:stop]
    return shard


@contextmanager
def _report_damage(directory: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{directory}: is damaged ({error}). Run `mpisgd prepare` again.") from None


def _open_manifest(request: ReadRequest, encoding: Encoding | None) -> tuple[Manifest, int, int]:
    """Verify the directory, and return its manifest and this rank's row interval. Collective."""
    directory, communicator = request.source.name, request.communicator
    with communicator.propagate_errors(), _report_damage(directory):
        manifest = read_manifest(directory)
        if request.labelled and "labels" not in manifest.array_names:
            raise InputError(f"{directory}: was prepared without targets")
        own_encoding = manifest.encoding
        if encoding is not None:
            check_roles(own_encoding.get("offsets", []), encoding, directory, "Prepare it again, with --like.")
            # A matrix matches any encoding of its width: its rescaling can be converted.
            shared: list[str] = [
                key for key in ("width", "index_base", "columns") if key in own_encoding and key in encoding
            ]
            shared += ["crosses"] * ("columns" in shared)
            if any(own_encoding.get(key) != encoding.get(key) for key in shared):
                raise InputError(
                    f"{directory}: was prepared with other features than the model's. Use the original files, "
                    "or prepare them with --like and the model or its training directory."
                )
    for name, expected in manifest.checksums.items():
        checksum = compute_file_checksum(os.path.join(directory, f"{name}.npy"), request.thread_count, communicator)
        with _report_damage(directory):
            if checksum != expected:
                raise ValueError(f"{name}.npy does not match its checksum")
    return manifest, *partition_evenly(manifest.row_count, communicator.rank, communicator.size)


def map_shard(request: ReadRequest, encoding: Encoding | None) -> Shard:
    """Map this rank's rows. Collective."""
    manifest, start, stop = _open_manifest(request, encoding)
    with request.communicator.propagate_errors(), _report_damage(request.source.name):
        shard = _map_rows(request.source.name, manifest, start, stop)
        return shard if encoding is None else replace(convert_shard(shard, encoding), notes=[])


def read_chunks(request: ReadRequest, encoding: Encoding) -> Iterator[Chunk]:
    """Return this rank's rows, mapped one chunk at a time so that they leave memory again. Collective."""
    manifest, start, stop = _open_manifest(request, encoding)

    def generate_chunks() -> Iterator[Chunk]:
        with _report_damage(request.source.name):
            row_size = manifest.encoding["width"]
            if manifest.encoding["sparse"]:
                row_size = map_array(os.path.join(request.source.name, "values.npy")).size / manifest.row_count
            for begin, end in matrices.partition_rows(start, stop, row_size):
                shard = _map_rows(request.source.name, manifest, begin, end)
                yield Chunk(
                    convert_shard(shard, encoding).features, shard.labels, shard.sample_weights, offsets=shard.offsets
                )

    return generate_chunks()
