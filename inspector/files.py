"""Paths of the bundled examples, and file writes that keep the old contents on failure."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from layouts.core.errors import LayoutError

EXAMPLES = Path(__file__).with_name("examples")
TUTORIAL_PATH = EXAMPLES / "tutorial.cute"


def write_text(path: str | Path, chunks: Iterable[str]) -> None:
    """Write `chunks` to `path` as UTF-8, and raise LayoutError on failure.

    A regular file is written through a temporary file. A pipe or device is written directly.
    """
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device
            with open(path, "w", encoding="utf-8") as stream:
                stream.writelines(chunks)
        else:
            _replace_file(Path(os.path.realpath(path)), chunks)
    except OSError as error:
        raise LayoutError(f"cannot write {path}: {error.strerror}") from None


def _replace_file(target: Path, chunks: Iterable[str]) -> None:
    """Write `chunks` to a temporary file, and then rename it to `target`.

    If a rename would lose the owner or the hard links of `target`, overwrite it in place instead.
    """
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only")
    temporary_path = target.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary_path, "x", encoding="utf-8", errors="replace", newline="") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        if not target.exists() or _prepare_rename(temporary_path, target):
            os.replace(temporary_path, target)
        else:
            _write_existing_file(target, temporary_path)
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def _prepare_rename(temporary_path: Path, target: Path) -> bool:
    """Copy the owner and mode of `target` to `temporary_path`, ahead of a rename.

    Return False if the owner cannot be set, or if `target` has other hard links, which a rename
    would break.
    """
    target_stat, temporary_stat = target.stat(), temporary_path.stat()
    if (target_stat.st_uid, target_stat.st_gid) != (temporary_stat.st_uid, temporary_stat.st_gid):
        try:
            os.chown(temporary_path, target_stat.st_uid, target_stat.st_gid)
        except PermissionError:
            return False
    shutil.copymode(target, temporary_path)
    return target_stat.st_nlink == 1


def _write_existing_file(target: Path, temporary_path: Path) -> None:
    """Copy the contents of `temporary_path` into `target`, keeping its inode.

    The bytes past the old size are written first, so that a full disk fails before any old contents
    are overwritten.
    """
    with open(temporary_path, "rb") as source_file, open(target, "r+b") as target_file:
        old_size = target_file.seek(0, os.SEEK_END)
        try:
            source_file.seek(old_size)
            shutil.copyfileobj(source_file, target_file)
            target_file.flush()
        except OSError:
            os.truncate(target, old_size)
            raise
        source_file.seek(0)
        target_file.seek(0)
        shutil.copyfileobj(source_file, target_file)
        target_file.truncate()
        target_file.flush()
        os.fsync(target_file.fileno())
