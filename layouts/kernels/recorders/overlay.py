"""A copy-on-write view of the file system, which diverts a script's writes from the user's files.

The copy of `/a/b` is `scratch_directory/a/b`. All other state is in an append-only journal, so that
a script's processes share one view. Every method expects the unpatched functions of `os`.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import json
import mmap
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .protocol import JournalEvent

_MAX_SYMLINKS = 40
_MAP_FIXED = 0x10
_CLOCK_REALTIME_COARSE = 5  # the clock of file timestamps
_TEMPORARY_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm")
_CACHE_DIRECTORIES = ("~/.cache", "~/.nv", "~/.triton", "~/.tilelang")
_CACHE_VARIABLES: tuple[str, ...] = (
    "XDG_CACHE_HOME",
    "TORCH_EXTENSIONS_DIR",
    "CUDA_CACHE_PATH",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
)


class OverlaySettings(NamedTuple):
    """The paths that define an `Overlay`, which are the same in all of a script's processes."""

    scratch_directory: str
    journal_file: str  # its directory is private to the audit, and also holds the backups
    project_directories: list[str]  # protected even inside a temporary or cache directory


def make_os_error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def _iterate_ancestors(path: str) -> Iterator[str]:
    """Yield the absolute `path`, then each of its parent directories except the root."""
    while path:
        yield path
        path = path.rpartition("/")[0]


def _is_pseudo_file(path: str) -> bool:
    return path.startswith(("/proc/", "/sys/", "/dev/")) and not path.startswith("/dev/shm")


def _classify_directories(settings: OverlaySettings) -> dict[str, str]:
    """Return the role of each special directory, by real path.

    A later role overrides an earlier one.
    """
    inductor_cache = f"{tempfile.gettempdir()}/torchinductor_{os.environ.get('USER', 'root')}"
    caches = [*_CACHE_DIRECTORIES, inductor_cache, *map(os.environ.get, _CACHE_VARIABLES)]
    roles: dict[str, Sequence[str | None]] = {
        "cache": caches,
        "project": settings.project_directories,
        "temporary": [*_TEMPORARY_DIRECTORIES, tempfile.gettempdir()],
        "private": [os.path.dirname(settings.journal_file)],
    }
    return {
        os.path.realpath(os.path.expanduser(directory)): role
        for role, directories in roles.items()
        for directory in directories
        if directory
    }


def _list_writable_descriptors() -> Iterator[tuple[int, str]]:
    """Yield each file descriptor that is open for writing on a regular file, with its path."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE and os.path.isfile(path):
                yield descriptor, path


def _redirect_descriptor(descriptor: int, target: str) -> None:
    """Make `descriptor` refer to the file `target`, with the same flags and offset."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    replacement = os.open(target, flags)
    os.lseek(replacement, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(replacement, descriptor, os.get_inheritable(descriptor))
    os.close(replacement)


def _list_writable_mappings() -> Iterator[tuple[range, int, str]]:
    """Yield the addresses, the file offset and the path of each shared, writable memory map."""
    with open("/proc/self/maps", "rb") as stream:
        rows = [os.fsdecode(line).rstrip("\n").split(maxsplit=5) for line in stream]
    for addresses, permissions, offset, *_, path in rows:
        if permissions == "rw-s" and os.path.isfile(path):
            yield range(*(int(bound, 16) for bound in addresses.split("-"))), int(offset, 16), path


def _redirect_mapping(addresses: range, offset: int, target: str) -> None:
    """Map the file `target`, from byte `offset`, in place of the memory map at `addresses`."""
    map_file = ctypes.CDLL(None, use_errno=True).mmap
    map_file.argtypes, map_file.restype = [ctypes.c_long] * 6, ctypes.c_long
    modes = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    with open(target, "r+b") as stream:
        if map_file(addresses.start, len(addresses), *modes, stream.fileno(), offset) == -1:
            raise make_os_error(ctypes.get_errno(), target)


class Overlay:
    """A copy-on-write view of the file system.

    Each method's `path` must be a result of `resolve_path`, unless its docstring says otherwise.
    """

    def __init__(self, settings: OverlaySettings) -> None:
        self.settings, self.scratch_directory = settings, settings.scratch_directory
        self._backup_directory = f"{settings.journal_file}-backups"
        self._directory_roles = _classify_directories(settings)
        self._inherited_files = {path for _, path in _list_writable_descriptors()}
        self._journal_offset = 0
        self._events: dict[JournalEvent, set[str]] = {}
        self._start_time = 0

    def record_event(self, event: JournalEvent, argument: str = "") -> None:
        """Append `event` and its `argument` to the journal, unless they are already recorded."""
        if argument not in self._events.setdefault(event, set()):
            self._events[event].add(argument)
            with open(self.settings.journal_file, "a", encoding="ascii") as stream:
                stream.write(f"{json.dumps([event, argument])}\n")

    def read_journal(self) -> None:
        """Load the events that any process has appended to the journal since the last call."""
        if os.stat(self.settings.journal_file).st_size > self._journal_offset:
            with open(self.settings.journal_file, "rb") as stream:
                stream.seek(self._journal_offset)
                for line in (line for line in stream if line.endswith(b"\n")):
                    event, argument = json.loads(line)
                    self._events.setdefault(event, set()).add(argument)
                    self._journal_offset += len(line)
            self._start_time = int(min(self._events.get("started", ["0"])))

    @property
    def is_active(self) -> bool:
        return "launched" in self._events

    @property
    def has_changes(self) -> bool:
        return "written" in self._events or "hidden" in self._events

    def record_start(self) -> None:
        self.record_event("started", str(time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)))

    def activate(self) -> None:
        """Divert writes from now on, including those through open files and memory maps."""
        self.record_event("launched")
        diverted_paths = set()
        for descriptor, path in [*_list_writable_descriptors()]:
            if path not in self._inherited_files and self.is_protected(path):
                _redirect_descriptor(descriptor, self._copy_up(path))
                diverted_paths.add(path)
        for addresses, offset, path in _list_writable_mappings():
            if self.is_protected(path):
                _redirect_mapping(addresses, offset, self._copy_up(path))
                diverted_paths.add(path)
        for path in sorted(diverted_paths):
            self.prepare_write(path)

    def strip_scratch_directory(self, path: str) -> str:
        return path.removeprefix(self.scratch_directory) or "/"

    def resolve_path(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> str:
        """Return the absolute form of any `path` or descriptor, with symbolic links resolved.

        The last component is resolved only if `follow` is set.
        """
        name = os.readlink(f"/proc/self/fd/{path}") if isinstance(path, int) else os.fsdecode(path)
        if not name:
            raise make_os_error(errno.ENOENT, name)
        if not name.startswith("/"):
            base = os.getcwd() if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
            name = f"{base}/{name}"
        pending = self.strip_scratch_directory(name).rstrip("/").split("/")[::-1]
        resolved, link_count = "", 0
        while pending:
            if (component := pending.pop()) == "..":
                resolved = resolved.rpartition("/")[0]
            elif component not in ("", "."):
                child = f"{resolved}/{component}"
                is_followed = (follow or pending) and not _is_pseudo_file(child)
                if not (is_followed and os.path.islink(link := self.locate_file(child))):
                    resolved = child
                    continue
                if (link_count := link_count + 1) > _MAX_SYMLINKS:
                    raise make_os_error(errno.ELOOP, name)
                pending += (target := os.readlink(link)).split("/")[::-1]
                resolved = "" if target.startswith("/") else resolved
        return resolved or "/"

    def _is_hidden(self, path: str) -> bool:
        return not self._events.get("hidden", set()).isdisjoint(_iterate_ancestors(path))

    def locate_file(self, path: str) -> str:
        """Return the real path of the file that the script sees at `path`. It may not exist."""
        copy = self.scratch_directory + path
        has_copy = self.has_changes and os.path.lexists(copy)
        is_merged = has_copy and os.path.isdir(path) and not os.path.islink(copy)
        return copy if self._is_hidden(path) or (has_copy and not is_merged) else path

    def list_directory(self, path: str) -> list[str]:
        """Return the names that the script sees in the directory `path`."""
        names, copy = os.listdir(self.locate_file(path)), self.scratch_directory + path
        names += os.listdir(copy) if os.path.isdir(copy) else []
        return [
            name
            for name in dict.fromkeys(names)
            if os.path.lexists(self.locate_file(os.path.join(path, name)))
        ]

    def _predates_script(self, path: str) -> bool:
        """Return whether `path` existed before the script started."""
        if path in self._events.get("preexisting", ()):
            return True
        return os.path.lexists(path) and os.lstat(path).st_ctime_ns < self._start_time

    def is_protected(self, path: str) -> bool:
        """Return whether a change to `path` is to be diverted."""
        if self.locate_file(path) != path:
            return True
        if os.path.lexists(path):
            mode = os.lstat(path).st_mode
            if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)):
                return False
        if _is_pseudo_file(path) or "__pycache__" in path.split("/"):
            return False
        roles = map(self._directory_roles.get, _iterate_ancestors(path))
        role = next(filter(None, roles), "project")
        if role != "temporary":
            return role == "project"
        if os.path.isdir(path) and not os.path.islink(path):
            children = (os.path.join(path, name) for name in os.listdir(path))
            return self._predates_script(path) or any(map(self.is_protected, children))
        parent = os.path.dirname(path)
        return self._predates_script(path) or self.locate_file(parent) != parent

    def back_up_file(self, path: str, *, loses_contents: bool) -> None:
        """Before the first launch, record that the user's existing file `path` is about to change.

        If `loses_contents`, also copy it to the backup directory: the script may be clearing it for
        its results.
        """
        is_file = os.path.isfile(path) and not os.path.islink(path)
        if is_file and self._predates_script(path) and self.is_protected(path):
            self.record_event("preexisting", path)
            if loses_contents and not os.path.exists(backup := self._backup_directory + path):
                os.makedirs(os.path.dirname(backup), exist_ok=True)
                shutil.copy2(path, backup)

    def _restore_backup(self, path: str) -> None:
        """Restore the original at `path` from its backup, if it has one, and hide it from the
        script.
        """
        if os.path.isfile(backup := self._backup_directory + path):
            self.record_event("hidden", path)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.copy2(backup, path)
            os.unlink(backup)
            self.record_event("restored", path)

    def _copy_up(self, path: str, *, keep_contents: bool = True) -> str:
        """Return the scratch path for `path`, copying the original there first if it is visible.

        Unless `keep_contents`, a new copy of a regular file is empty.
        """
        copy, parent = self.scratch_directory + path, os.path.dirname(path)
        if not stat.S_ISDIR(os.stat(self.locate_file(parent)).st_mode):
            raise make_os_error(errno.ENOTDIR, path)
        os.makedirs(self.scratch_directory + parent, exist_ok=True)
        self.record_event("written", path)
        if os.path.lexists(copy) or self._is_hidden(path) or not os.path.lexists(path):
            return copy
        if os.path.isdir(path) and not os.path.islink(path):
            os.mkdir(copy)
        elif keep_contents or os.path.islink(path):
            shutil.copy2(path, copy, follow_symlinks=False)
        else:
            os.close(os.open(copy, os.O_CREAT, stat.S_IMODE(os.stat(path).st_mode)))
        return copy

    def prepare_write(self, path: str, *, keep_contents: bool = True) -> str:
        """Return the real path to which a write to `path` goes."""
        if not self.is_protected(path):
            return path
        copy = self._copy_up(path, keep_contents=keep_contents)
        self._restore_backup(path)
        return copy

    def prepare_creation(self, path: str) -> str:
        """Return the real path at which to create `path`, which must not exist."""
        if os.path.lexists(self.locate_file(path)):
            raise make_os_error(errno.EEXIST, path)
        return self.prepare_write(path)

    def _is_directory(self, path: str) -> bool:
        return stat.S_ISDIR(os.lstat(self.locate_file(path)).st_mode)

    def remove_path(self, path: str, *, is_directory: bool) -> None:
        """Emulate `os.rmdir` on `path` if `is_directory`, and otherwise `os.unlink`."""
        if self._is_directory(path) != is_directory:
            raise make_os_error(errno.ENOTDIR if is_directory else errno.EISDIR, path)
        if is_directory and self.list_directory(path):
            raise make_os_error(errno.ENOTEMPTY, path)
        is_protected = self.is_protected(path)
        real_path = self.scratch_directory + path if is_protected else path
        if os.path.lexists(real_path):
            (os.rmdir if is_directory else os.unlink)(real_path)
        if is_protected:
            self._hide_path(path)

    def _hide_path(self, path: str) -> None:
        os.makedirs(self.scratch_directory + os.path.dirname(path), exist_ok=True)
        self.record_event("hidden", path)

    def _copy_up_tree(self, path: str) -> str:
        copy = self._copy_up(path)
        for name in self.list_directory(path) if self._is_directory(path) else ():
            self._copy_up_tree(os.path.join(path, name))
        return copy

    def rename_path(self, source: str, target: str) -> None:
        """Emulate `os.replace(source, target)`."""
        is_directory, hides_source = self._is_directory(source), self.is_protected(source)
        if not (hides_source or self.is_protected(target)):
            os.replace(source, target)
        elif target.startswith(f"{source}/"):
            raise make_os_error(errno.EINVAL, target)
        elif source != target:
            if os.path.lexists(self.locate_file(target)):
                self.remove_path(target, is_directory=is_directory)
            real_target = self.prepare_write(target)
            shutil.move(self._copy_up_tree(source) if hides_source else source, real_target)
            if hides_source:
                self._hide_path(source)
