"""Tests of saving files: atomic replacement, links, permissions and ownership."""

import errno
import os
import sys

import pytest

from inspector.files import write_text
from layouts import LayoutError


def test_full_disk_leaves_original_file_intact(tmp_path, monkeypatch):
    path = tmp_path / "a.cute"
    path.write_text("old")

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(LayoutError, match="No space left"):
        write_text(path, ["new"])
    assert [(entry.name, entry.read_text()) for entry in tmp_path.iterdir()] == [("a.cute", "old")]


def test_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    path = tmp_path / "a.cute"
    path.write_text("old")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root ignores permission bits
    with pytest.raises(LayoutError, match="read-only"):
        write_text(path, ["new"])
    assert path.read_text() == "old"


def test_save_preserves_symlink_and_mode(tmp_path):
    target, link = tmp_path / "a.cute", tmp_path / "link.cute"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    write_text(link, ["new"])
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (
        True,
        "new",
        0o640,
    )


@pytest.mark.parametrize("text", ["", "a", "a longer text than the old"])
def test_save_preserves_hard_links(tmp_path, text):
    path, link = tmp_path / "a.cute", tmp_path / "b.cute"
    path.write_text("old")
    link.hardlink_to(path)
    write_text(path, [text])
    assert {entry.name: entry.read_text() for entry in tmp_path.iterdir()} == {
        "a.cute": text,
        "b.cute": text,
    }


@pytest.mark.skipif(
    sys.platform == "win32" or os.geteuid() != 0, reason="only root can change a file's owner"
)
def test_save_as_root_preserves_owner(tmp_path):
    path = tmp_path / "a.cute"
    path.write_text("old")
    os.chown(path, 1234, 5678)
    write_text(path, ["new"])
    assert (path.read_text(), path.stat().st_uid, path.stat().st_gid) == ("new", 1234, 5678)
