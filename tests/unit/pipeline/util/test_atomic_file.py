"""Atomic file writes."""

import pytest

from tasktap.util.atomic_file import write_file_atomically


def test_write_with_stale_temporary_file_replaces_path_with_given_mode(tmp_path):
    path = tmp_path / "file"
    temporary_path = tmp_path / ".file"
    path.write_bytes(b"old")
    temporary_path.write_bytes(b"stale")
    write_file_atomically(path, b"new", temporary_path=temporary_path, fsync=True, mode=0o600)
    assert path.read_bytes() == b"new"
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(tmp_path.iterdir()) == [path]


def test_write_that_fails_before_rename_leaves_only_old_file(tmp_path):
    def raise_error(temporary_path):
        raise PermissionError(temporary_path)

    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(PermissionError):
        write_file_atomically(
            path, b"new", temporary_path=tmp_path / ".file", fsync=False, before_rename=raise_error
        )
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]
