"""Resolving the user's paths to an ordered list of files and their format."""

import codecs
import glob
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from mpisgd.data.options import ReadOptions
from mpisgd.data.readers.streams import BYTE_ORDER_MARK, File, Pipe, list_zip_members
from mpisgd.data.shard import Encoding
from mpisgd.errors import InputError, format_option
from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.files import is_stream

MANIFEST = "mpisgd-prepared.json"  # marks a directory as the output of `prepare`
STANDARD_INPUT = "-"

_SIGNATURES = {
    "npy": rb"\x93NUMPY",
    "parquet": rb"PAR1\x15",
    "zip": rb"PK\x03\x04",
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d(1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
}
_TRANSACTION_LOGS = {"_delta_log": "a Delta table", ".hoodie": "a Hudi table"}
_TABLE_NAME = re.compile(r"\.(csv|tsv)(\.\w+)?$", re.IGNORECASE)
_LIBSVM_LINE = re.compile(rb"^[ \t]*([^\s:;#]+[ \t]+)?(qid:\S+[ \t]+)?-?\d+:[^\s,;:|]+( |\t\d+:|\r?$)", re.M)
_NO_FEATURES = re.compile(rb"([ \t]*+[-+.\deE]*+[ \t\r]*+(#.*+)?(\n|\Z))*+")


class Source(NamedTuple):
    """One data set."""

    files: list[File]
    format: str  # libsvm, csv, parquet, npy, npz or prepared
    name: str  # for messages
    partition_keys: frozenset[str] = frozenset()  # of the key=value directories that were expanded


class ReadRequest(NamedTuple):
    """The arguments of every reader."""

    source: Source
    options: ReadOptions
    labelled: bool  # whether targets are required; otherwise they are not read
    communicator: Communicator
    thread_count: int = 1


def list_partition_keys(path: str) -> list[str]:
    """Return the keys of the key=value directories in `path`."""
    return re.findall(r"([^/=]+)=[^/]*/", path)


def _is_prepared(path: str) -> bool:
    return os.path.isfile(os.path.join(path, MANIFEST))


def _expand_entry(path: str) -> list[str]:
    """Return the files of a directory entry or pattern match, which may be a key=value partition directory."""
    if os.path.isfile(path):
        return [path]
    if not (os.path.isdir(path) and "=" in Path(path).name):
        raise InputError(f"{path}: is not a file. Name the files by a pattern, such as 'data/*/*.csv'.")
    return _list_directory(path)


def _list_directory(directory: str) -> list[str]:
    _reject_transaction_log(Path(directory))
    # Spark and Hadoop leave _SUCCESS, _metadata and .crc files beside the data.
    names = [name for name in sorted(os.listdir(directory)) if "=" in name[1:] or not name.startswith((".", "_"))]
    return [path for name in names if name[0] != "." for path in _expand_entry(os.path.join(directory, name))]


def _reject_transaction_log(directory: Path) -> None:
    """Raise InputError if `directory` is part of a table whose log, not its directory, says which files are current."""
    while "=" in directory.name:
        directory = directory.parent
    for name, description in _TRANSACTION_LOGS.items():
        if (directory / name).is_dir():
            raise InputError(
                f"{directory}: is {description} ({name}), whose files may hold deleted or replaced rows. "
                "Export its current version as plain Parquet."
            )


def list_files(path: str) -> list[str]:
    """Return `path` if it is a file, or else the data files of the directory or pattern, sorted by name."""
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        found = _list_directory(path)
    elif os.path.exists(path) or path == STANDARD_INPUT:
        raise InputError(
            f"{path}: is standard input, a pipe or a device, which only `predict` and `evaluate` read, "
            "in one process and as their only data. Save it to a file first."
        )
    elif matches := sorted(glob.glob(path, recursive=True)):
        for directory in dict.fromkeys(map(os.path.dirname, matches)):
            _reject_transaction_log(Path(directory))
        matches = [match for match in matches if Path(match).name not in ("_metadata", "_common_metadata")]
        found = [file for match in matches for file in _expand_entry(match)]
    else:
        raise InputError(f"{path}: no such file")
    if not (found := sorted(name for name in set(found) if os.path.getsize(name))):
        raise InputError(f"{path}: holds no file with data")
    return found


def list_source_files(paths: list[str], options: ReadOptions) -> list[str]:
    """Return every file that reading `paths` opens, with those of prepared directories and `options`."""
    found = [path for path in options.list_vector_paths() if os.path.isfile(path)]
    for path in map(os.fspath, paths):
        if path == STANDARD_INPUT or is_stream(path):
            found.append("/dev/stdin" if path == STANDARD_INPUT else path)  # it may be redirected from a file
        else:
            found += [entry.path for entry in os.scandir(path)] if _is_prepared(path) else list_files(path)
    return found


def _match_signature(file: File) -> str | None:
    with file.open() as stream:
        magic = stream.read(16)
    if not magic:
        raise InputError(f"{file.path}: the file is empty")
    default = "brotli" if file.path.endswith(".br") else None  # it has no signature
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, magic)), default)


def _identify_text(file: File, options: ReadOptions) -> tuple[File, str | None]:
    """Return a text file and its format, which is None if it could be LIBSVM or CSV."""
    with file.open() as stream:
        head = stream.read(2**16).removeprefix(BYTE_ORDER_MARK)
    if b"\0" in head[:64] or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(
            f"{file.path}: is not {options.charset} text (plain or compressed), Parquet, .npy or .npz. "
            f"If it is UTF-16 text, give {format_option('charset', 'utf-16')}."
        )
    if b"\r" in head.rstrip() and b"\n" not in head:
        file, head = file._replace(has_cr_line_ends=True), head.replace(b"\r", b"\n")
    if options.format or _TABLE_NAME.search(file.path):
        return file, options.format or "csv"
    if _NO_FEATURES.fullmatch(head):
        return file, None
    return file, "libsvm" if _LIBSVM_LINE.search(head) else "csv"


def _identify_file(path: str, options: ReadOptions, is_first: bool) -> tuple[File, str | None]:
    file = File(path, os.path.getsize(path))
    signature = _match_signature(file)
    if signature in ("npy", "parquet"):
        return file, signature
    if signature == "zip" and all(name.endswith(".npy") for name in list_zip_members(path)):
        return file, "npz"
    file = file._replace(compression=signature, charset=options.stream_charset)
    if is_first and signature:  # the layout and the column types are inferred from these bytes too
        with file.open() as stream:
            file = file._replace(head=stream.read(2**19))
    return _identify_text(file, options)


def _resolve_source(paths: list[str], options: ReadOptions) -> Source:
    if not paths:
        raise InputError("no data file was given")
    name = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
    if prepared := list(filter(_is_prepared, paths)):
        if len(paths) > 1:
            raise InputError(f"{prepared[0]}: a prepared directory cannot be joined with other data")
        return Source([File(paths[0], 0)], "prepared", name)
    for directory in dict.fromkeys(map(os.path.dirname, paths if len(paths) > 1 else ())):  # a shell's expansion
        _reject_transaction_log(Path(directory))
    found = {path: list_files(path) for path in paths}
    companion_paths = {os.path.realpath(path) for path in options.list_vector_paths()}
    data_paths = [f for path in paths for f in found[path] if f == path or os.path.realpath(f) not in companion_paths]
    identified = [_identify_file(path, options, index == 0) for index, path in enumerate(data_paths)]
    examples = {format_name: file.path for file, format_name in reversed(identified) if format_name}
    if len(examples) > 1:
        details = ", ".join(f"{path} is {format_name}" for format_name, path in sorted(examples.items()))
        raise InputError(f"the files of a data set must share a format, but {details}")
    if not identified:
        raise InputError(f"{name}: holds no file besides the labels and weights")
    # A key=value directory that every argument spells out, such as runs/seed=1/train.parquet, is not a column.
    literal = set.intersection(*(set(Path(path).parts) for path in paths))
    directories = {part for file, _ in identified for part in Path(file.path).parent.parts} - literal
    partition_keys = frozenset(key for directory in directories for key in list_partition_keys(f"{directory}/"))
    format_name = next(iter(examples), "libsvm" if options.target is None else "csv")
    return Source([file for file, _ in identified], format_name, name, partition_keys)


def find_source(paths: list[str], options: ReadOptions, communicator: Communicator) -> Source:
    """Resolve `paths` on rank 0, so that all ranks have the same file list. Collective."""
    return communicator.run_on_root(lambda: _resolve_source([os.fspath(path) for path in paths], options))


def open_pipe(paths: list[str], options: ReadOptions, communicator: Communicator) -> File | None:
    """Return the pipe that `paths` names, or None if it names files or there are several ranks."""
    if communicator.size > 1 or len(paths) != 1 or not (paths[0] == STANDARD_INPUT or is_stream(paths[0])):
        return None
    options.reject_options(["skip_footer"] * bool(options.skip_footer), "a pipe's end is not known in advance")
    if paths[0] == STANDARD_INPUT:
        return File("standard input", 0, pipe=Pipe(sys.stdin))
    with communicator.propagate_errors():
        return File(paths[0], 0, pipe=Pipe(open(paths[0], "rb", buffering=0)))


def identify_pipe(file: File, options: ReadOptions, encoding: Encoding) -> Source:
    """Return the source that a pipe is, judging by the lines received so far."""
    signature = _match_signature(file)
    if signature or options.stream_charset != "utf-8" or _identify_text(file, options)[0].has_cr_line_ends:
        raise InputError(
            f"{file.path}: is {signature or 'text in another form'}, and a pipe must carry uncompressed text with "
            "line feeds, in a character set that extends ASCII. Convert it first, or name the file."
        )
    return Source([file], _identify_text(file, options)[1] or ("csv" if "columns" in encoding else "libsvm"), file.path)
