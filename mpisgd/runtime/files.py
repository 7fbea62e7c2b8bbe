"""Atomic file replacement: a crash, a kill or a full disk never damages the previous content."""

import errno
import glob
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mpisgd.errors import InputError

_ACL_ATTRIBUTE = "system.posix_acl_access"


def make_temporary_path(path: Path) -> Path:
    """Return an unused hidden path in the directory of `path`, from which a rename is atomic."""
    return path.with_name(f".{path.name[:200]}.{secrets.token_hex(4)}.tmp")


def remove_temporary_files(path: str | Path) -> None:
    """Delete the temporary files that killed writers of `path` left."""
    target = Path(os.path.realpath(path))
    for temporary in target.parent.glob(f".{glob.escape(target.name[:200])}.{'[0-9a-f]' * 8}.tmp"):
        temporary.unlink(missing_ok=True)


def _make_write_error(path: str | Path, error: OSError) -> InputError:
    return InputError(f"{path}: cannot write: {error.strerror or error}")


def is_stream(path: str | Path) -> bool:
    """Return whether `path` is a device or a pipe, such as /dev/stdout, which must be written and not replaced."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def check_writable(path: str | Path) -> None:
    """Raise InputError, before any work is done, if `path` cannot be written. An existing file is not modified."""
    if is_stream(path):
        return
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise InputError(f"{path}: cannot write: it is a directory")
    if target.exists() and not os.access(target, os.W_OK):
        raise InputError(f"{path}: cannot write: it is read-only")
    probe = make_temporary_path(target)
    try:
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise _make_write_error(path, error) from None


def _identify_file(path: str | Path) -> object:
    """Return a key that is equal for all names of a file: links, other mounts, and other letter case."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def check_outputs(outputs: Iterable[str | Path | None], inputs: Iterable[str | Path | None]) -> None:
    """Raise InputError unless each output is writable, and is neither another output nor an input. None is skipped.

    `inputs` are the files that the command reads, with directories and patterns already expanded.
    """
    used_files = {_identify_file(path) for path in inputs if path}
    for output in filter(None, outputs):
        check_writable(output)
        if _identify_file(output) in used_files and not is_stream(output):
            raise InputError(f"{output}: this command already reads or writes that file. Choose another name.")
        used_files.add(_identify_file(output))


def copy_permissions(source: str | Path, destination: str | Path) -> None:
    """Copy the owner, group, mode and ACL of `source`, as far as the user and the file system allow."""
    with suppress(OSError):  # `source` does not exist, or a CIFS or FUSE mount rejects chmod
        status = os.stat(source)
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(destination, owner, group)
        if os.stat(destination).st_gid != status.st_gid:  # another group must not gain access
            os.chmod(destination, stat.S_IMODE(status.st_mode) & (~0o070 | (status.st_mode & 0o007) << 3))
            return
        os.chmod(destination, stat.S_IMODE(status.st_mode))
        if hasattr(os, "getxattr"):
            os.setxattr(destination, _ACL_ATTRIBUTE, os.getxattr(source, _ACL_ATTRIBUTE))


def _sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # the file system has no fsync
            raise


def _sync_directory(directory: Path) -> None:
    with suppress(OSError):  # some network file systems cannot sync a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path`, and keeps its permissions, only once it is complete and synced."""
    target = Path(os.path.realpath(path))  # write through a symbolic link
    temporary = make_temporary_path(target)
    try:
        if is_stream(path):
            with open(path, "wb") as file:
                yield file
            return
        mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else 0o666
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            copy_permissions(target, temporary)  # before any content is written
            yield file
            file.flush()
            _sync_descriptor(file.fileno())
        os.replace(temporary, target)
        _sync_directory(target.parent)
    except OSError as error:
        raise _make_write_error(path, error) from None
    finally:
        with suppress(OSError):
            temporary.unlink()
