import errno
import os

from orchestrate.runs import files


def test_a_stale_handle_in_mid_read_is_tried_again(tmp_path, monkeypatch):
    """This stands in for NFS, where another host has replaced the file."""
    (tmp_path / "record").write_bytes(b"whole")
    errors = [OSError(errno.ESTALE, "Stale file handle")] * 2
    read = os.pread

    def flaky(*arguments):
        if errors:
            raise errors.pop()
        return read(*arguments)

    monkeypatch.setattr(os, "pread", flaky)
    assert files.read_bytes(tmp_path / "record") == b"whole"
    assert not errors
