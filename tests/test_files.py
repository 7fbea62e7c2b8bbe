"""Replacing a file keeps its permissions, and no output may be an input."""

import errno
import os
import stat
import struct

import pytest

from mpisgd.errors import InputError
from mpisgd.runtime.files import atomic_write, check_outputs


@pytest.fixture
def target(tmp_path):
    (path := tmp_path / "model.npz").write_bytes(b"old")
    return path


def replace_content(path):
    with atomic_write(path) as file:
        file.write(b"new")
    assert path.read_bytes() == b"new"


def get_mode(file):
    return stat.S_IMODE(os.stat(file).st_mode)


def make_failing_call(code):
    def raise_error(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return raise_error


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_mode_is_kept_during_and_after_write(mode, target):
    target.chmod(mode)
    with atomic_write(target) as file:
        assert get_mode(file.fileno()) == mode
    assert get_mode(target) == mode


@pytest.mark.skipif(os.geteuid() != 0, reason="chown needs root")
def test_owner_and_group_are_kept(target):
    os.chown(target, 1234, 5678)
    replace_content(target)
    assert (target.stat().st_uid, target.stat().st_gid) == (1234, 5678)


@pytest.mark.skipif(os.geteuid() != 0, reason="chown needs root")
def test_other_group_gains_no_access_if_chown_fails(target, monkeypatch):
    os.chown(target, -1, 5678)
    target.chmod(0o660)
    monkeypatch.setattr(os, "chown", make_failing_call(errno.EPERM))
    replace_content(target)
    assert get_mode(target) == 0o600


def test_acl_is_kept(target):
    entries = [(0x01, 6, -1), (0x02, 4, 1234), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]  # user 1234 may read
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(target, "system.posix_acl_access", acl)
    except AttributeError, OSError:
        pytest.skip("the file system has no POSIX ACLs")
    replace_content(target)
    assert os.getxattr(target, "system.posix_acl_access") == acl


@pytest.mark.parametrize(("call", "code"), [("chmod", errno.EPERM), ("chown", errno.ENOTSUP), ("fsync", errno.EINVAL)])
def test_write_succeeds_where_mount_rejects_call(call, code, target, monkeypatch):
    target.chmod(0o600)
    monkeypatch.setattr(os, call, make_failing_call(code))
    replace_content(target)
    assert get_mode(target) == 0o600


def test_failed_sync_keeps_old_content(target, monkeypatch):
    monkeypatch.setattr(os, "fsync", make_failing_call(errno.EIO))
    with pytest.raises(InputError, match="cannot write"):
        replace_content(target)
    assert list(target.parent.iterdir()) == [target] and target.read_bytes() == b"old"


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_link_to_input_is_rejected_as_output(create_link, target, tmp_path):
    create_link(target, tmp_path / "link")
    with pytest.raises(InputError, match="already reads or writes"):
        check_outputs([tmp_path / "link"], [target])


def test_duplicate_outputs_are_rejected_unless_streams(tmp_path):
    check_outputs([os.devnull, os.devnull, None], [None])
    with pytest.raises(InputError, match="already reads or writes"):
        check_outputs([tmp_path / "new", f"{tmp_path}/./new"], [])
