"""The container of models and checkpoints: a NumPy .npz with a format version and a JSON header, and no pickle."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from mpisgd.errors import InputError
from mpisgd.runtime.files import atomic_write

# What zipfile and NumPy raise on a file that is truncated, modified, or of another format.
_CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, TypeError, RuntimeError, OSError)


def write_archive(path: str | Path, kind: str, version: int, header: dict, arrays: dict[str, Any]) -> None:
    """Write atomically. The bytes depend on the arguments alone."""
    header_json = json.dumps({"kind": kind, "arrays": list(arrays), **header}).encode()
    with atomic_write(path) as file:
        np.savez(file, format_version=np.int64(version), header=np.array(header_json), allow_pickle=False, **arrays)


def read_archive(path: str | Path, kind: str, max_version: int) -> tuple[dict, dict[str, np.ndarray]]:
    """Return the header and arrays of an archive of this `kind`, after verifying the zip's checksums."""
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    try:
        with file, np.lib.npyio.NpzFile(file) as archive:
            assert archive.zip
            if corrupt_member := archive.zip.testzip():  # NumPy can stop reading before a member's checksum
                raise zipfile.BadZipFile(f"bad checksum of {corrupt_member}")
            version = int(archive["format_version"])
            if version <= max_version:
                header = json.loads(archive["header"].item())
                arrays = {name: archive[name] for name in header.pop("arrays")}
                stored_kind = header.pop("kind")
    except _CORRUPTION_ERRORS as error:
        raise InputError(f"{path}: not an mpisgd {kind}, or a damaged one ({error})") from None
    if version > max_version:
        raise InputError(f"{path}: format version {version} is newer than this mpisgd reads. Upgrade mpisgd.")
    if stored_kind != kind:
        raise InputError(f"{path}: this is a {stored_kind}, not a {kind}")
    return header, arrays
