"""Replaces Python's file functions with ones that go through an `Overlay`.

`pathlib`, `shutil`, NumPy and most other libraries are built on these functions.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import glob
import io
import os
import sys
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from .overlay import Overlay, OverlaySettings
from .torch_stubs import call_after_import

type Function = Callable[..., Any]

_READING_FUNCTIONS = ("stat", "lstat", "access", "readlink", "chdir", "getxattr", "listxattr")
_MODIFYING_FUNCTIONS = ("truncate", "chmod", "chown", "lchown", "utime", "setxattr", "removexattr")
_NO_FOLLOW_FUNCTIONS = ("lstat", "readlink", "lchown")
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class _ThreadState(threading.local):
    is_in_hook = False


class _Hook:
    """A replacement for the function `original` that calls `handler(original, ...)`.

    Like a built-in function, it is never bound as a method.
    """

    def __init__(self, hooks: FileHooks, original: Function, handler: Function) -> None:
        functools.update_wrapper(self, original)
        self._hooks, self._original, self._handler = hooks, original, handler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._hooks.thread_state.is_in_hook:
            return self._original(*args, **kwargs)
        try:
            with self._hooks.use_overlay():
                return self._handler(self._original, *args, **kwargs)
        except OSError as error:
            if isinstance(error.filename, str):
                error.filename = error.filename.removeprefix(self._hooks.overlay.scratch_directory)
            raise

    def __reduce__(self) -> str:
        return self._original.__name__


class _DirectoryEntry:
    """An `os.DirEntry` for the absolute `visible_path`."""

    def __init__(self, name: Any, path: Any, visible_path: str) -> None:
        self.name, self.path, self._file = name, path, Path(visible_path)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return self._file.stat(follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._file.is_dir() and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._file.is_file() and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return self._file.is_symlink()

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self._file.lstat().st_ino


class _DirectoryIterator(contextlib.AbstractContextManager["_DirectoryIterator"]):
    """The result of `os.scandir` for a directory that has diverted entries."""

    def __init__(self, entries: list[_DirectoryEntry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _DirectoryIterator:
        return self

    def __next__(self) -> _DirectoryEntry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


def find_script_frame(*, skip_packages: bool = False) -> FrameType | None:
    """Return the nearest caller outside the standard library if it is the user's code, else None.

    An installed package and the recorder are not the user's code. With `skip_packages`, the search
    continues past them.
    """
    frame: FrameType | None = sys._getframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        is_hook = module in (__name__, f"{__package__}.child_processes")
        if not is_hook and module.partition(".")[0] not in sys.stdlib_module_names:
            if "-packages" not in frame.f_code.co_filename and not module.startswith(
                f"{__package__}."
            ):
                return frame
            if not skip_packages:
                break
        frame = frame.f_back
    return None


def split_command(command: Any) -> list[str]:
    """Return the arguments in `command`, which is a sequence or a single command line."""
    return [*map(os.fsdecode, command if isinstance(command, list | tuple) else [command])]


class FileHooks:
    """The hooks that route file operations through an `Overlay`.

    Each `_handle_` method takes the function that it replaces, followed by that function's
    arguments.
    """

    def __init__(self, settings: OverlaySettings) -> None:
        self.overlay, self.thread_state = Overlay(settings), _ThreadState()
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    @contextlib.contextmanager
    def use_overlay(self) -> Iterator[Overlay]:
        """Read new journal events, and yield the overlay with this thread's hooks suspended."""
        was_in_hook, self.thread_state.is_in_hook = self.thread_state.is_in_hook, True
        try:
            with self._lock:
                self.overlay.read_journal()
            yield self.overlay
        finally:
            self.thread_state.is_in_hook = was_in_hook

    def start_diverting(self) -> None:
        with self.use_overlay() as overlay, self._lock:
            overlay.activate()

    def _map_path(
        self,
        path: Any,
        flags: int = os.O_RDONLY,
        dir_fd: int | None = None,
        follow: bool = True,
    ) -> Any:
        """Return the path to use in place of `path`, for an access with `os.open`'s `flags`."""
        overlay, is_write = self.overlay, flags & _WRITE_FLAGS
        if isinstance(path, int) or not (is_write or overlay.has_changes):
            return path
        with self._lock:
            resolved = overlay.resolve_path(path, dir_fd, follow)
            if not is_write:
                real_path = overlay.locate_file(resolved)
            elif not overlay.is_active:
                overlay.back_up_file(resolved, loses_contents=bool(flags & os.O_TRUNC))
                return path
            elif flags & os.O_EXCL and flags & os.O_CREAT:
                real_path = overlay.prepare_creation(resolved)
            else:
                real_path = overlay.prepare_write(resolved, keep_contents=not flags & os.O_TRUNC)
        return os.fsencode(real_path) if isinstance(path, bytes) else real_path

    def _handle_open(
        self, original: Function, path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
        is_anonymous = flags & os.O_TMPFILE == os.O_TMPFILE  # `path` is then only its directory
        real_path = self._map_path(path, 0 if is_anonymous else flags, kwargs.get("dir_fd"), follow)
        return original(real_path, flags, *args, **kwargs)

    def _handle_path(
        self, flags: int, original: Function, path: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Call `original` on the mapped `path`. `flags` describes the access, as for `os.open`."""
        follow = kwargs.get("follow_symlinks", original.__name__ not in _NO_FOLLOW_FUNCTIONS)
        real_path = self._map_path(
            path, flags, kwargs.get("dir_fd"), follow and not flags & os.O_EXCL
        )
        return original(real_path, *args, **kwargs)

    def _handle_symlink(
        self, original: Function, src: Any, dst: Any, *args: Any, **kwargs: Any
    ) -> None:
        real_path = self._map_path(dst, os.O_CREAT | os.O_EXCL, kwargs.get("dir_fd"), False)
        original(src, real_path, *args, **kwargs)

    def _handle_link(self, original: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        """Link to a copy of `src`, since a write through a hard link would change `src`."""
        follow = kwargs.get("follow_symlinks", True)
        source = self._map_path(src, os.O_RDWR, kwargs.get("src_dir_fd"), follow)
        target = self._map_path(dst, os.O_CREAT | os.O_EXCL, kwargs.get("dst_dir_fd"), False)
        original(source, target, **kwargs)

    def _handle_removal(self, original: Function, path: Any, *, dir_fd: int | None = None) -> None:
        with self._lock:
            resolved = self.overlay.resolve_path(path, dir_fd, follow=False)
            if self.overlay.is_active:
                self.overlay.remove_path(resolved, is_directory=original.__name__ == "rmdir")
            else:
                self.overlay.back_up_file(resolved, loses_contents=True)
                original(path, dir_fd=dir_fd)

    def _handle_rename(self, original: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        with self._lock:
            source = self.overlay.resolve_path(src, kwargs.get("src_dir_fd"), follow=False)
            target = self.overlay.resolve_path(dst, kwargs.get("dst_dir_fd"), follow=False)
            if self.overlay.is_active:
                self.overlay.rename_path(source, target)
            else:
                self.overlay.back_up_file(target, loses_contents=True)
                original(src, dst, **kwargs)

    def _handle_listing(self, original: Function, path: Any = None) -> Any:
        overlay, path = self.overlay, "." if path is None else path
        if not overlay.has_changes:
            return original(path)
        directory = overlay.resolve_path(path)
        prefix = "" if isinstance(path, int) else os.fspath(path)
        convert: Function = os.fsencode if isinstance(prefix, bytes) else os.fsdecode
        entries = [
            _DirectoryEntry(
                convert(name), os.path.join(prefix, convert(name)), f"{directory}/{name}"
            )
            for name in overlay.list_directory(directory)
        ]
        is_scan = original.__name__ == "scandir"
        return _DirectoryIterator(entries) if is_scan else [entry.name for entry in entries]

    def _handle_getcwd(self, original: Function) -> str:
        return self.overlay.strip_scratch_directory(original())

    def _handle_sqlite(self, original: Function, database: Any, *args: Any, **kwargs: Any) -> Any:
        name, query = os.fsdecode(database), ""
        if is_uri := name.startswith("file:"):
            parts = urllib.parse.urlsplit(name)
            name, query = urllib.parse.unquote(parts.path), parts.query
        if name not in ("", ":memory:") and "mode=memory" not in query:
            flags = os.O_RDONLY if "mode=ro" in query else os.O_RDWR
            if os.path.exists(write_ahead_log := f"{name}-wal"):
                self._map_path(write_ahead_log, flags)
            name = self._map_path(name, flags)
            database = f"file:{urllib.parse.quote(name)}?{query}" if is_uri else name
        return original(database, *args, **kwargs)

    def _wrap_path_method(self, owner: type, name: str, flags: int) -> None:
        """Map the path that the native method `name` of `owner` takes as its first argument."""
        original = getattr(owner, name)

        def call_method(instance: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(file, str):
                with self.use_overlay():
                    file = self._map_path(file, flags)
            return original(instance, file, *args, **kwargs)

        setattr(owner, name, call_method)

    def _patch_torch(self, torch: Any) -> None:
        """Hook the zip writer, zip reader and `from_file` of `torch`, which open files in C++."""
        self._wrap_path_method(torch._C.PyTorchFileWriter, "__init__", os.O_WRONLY | os.O_TRUNC)
        self._wrap_path_method(torch._C.PyTorchFileReader, "__init__", os.O_RDONLY)
        for owner in (torch, torch.UntypedStorage):
            owner.from_file = _Hook(self, owner.from_file, self._handle_mapped_file)

    def _handle_mapped_file(
        self, original: Function, filename: Any, shared: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        real_path = self._map_path(filename, os.O_RDWR if shared else os.O_RDONLY)
        return original(real_path, shared, *args, **kwargs)

    def _patch_sqlite(self, module: Any) -> None:
        module.connect = module.dbapi2.connect = _Hook(self, module.connect, self._handle_sqlite)

    def record_command(self, command: Any) -> None:
        """Journal `command` if the script starts it after a launch: its writes are not diverted."""
        with self.use_overlay() as overlay:
            if overlay.is_active and find_script_frame():
                overlay.record_event("executed", " ".join(split_command(command)))

    def install(self) -> None:
        """Replace the file functions in every loaded module, since some hold references to them."""
        handlers: dict[tuple[str, ...], Function] = {
            ("open",): self._handle_open,
            _READING_FUNCTIONS: functools.partial(self._handle_path, os.O_RDONLY),
            _MODIFYING_FUNCTIONS: functools.partial(self._handle_path, os.O_RDWR),
            ("mkdir", "mkfifo"): functools.partial(self._handle_path, os.O_CREAT | os.O_EXCL),
            ("symlink",): self._handle_symlink,
            ("link",): self._handle_link,
            ("unlink", "remove", "rmdir"): self._handle_removal,
            ("rename", "replace"): self._handle_rename,
            ("listdir", "scandir"): self._handle_listing,
            ("getcwd",): self._handle_getcwd,
        }
        replacements: dict[int, Any] = {}
        capabilities = os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks
        for names, handler in handlers.items():
            for original in (getattr(os, name) for name in names):
                replacements[id(original)] = hook = _Hook(self, original, handler)
                for functions in (*capabilities, os.supports_effective_ids):
                    functions.update([hook] if original in functions else [])
        replacements[id(open)] = _OpenHook(open)
        # In Python 3.13, `Path.glob` uses static methods of these classes.
        glob_classes = [value for value in vars(glob).values() if isinstance(value, type)]
        for owner in [*sys.modules.values(), *glob_classes]:
            for name, value in [*getattr(owner, "__dict__", {}).items()]:
                function = value.__func__ if type(value) is staticmethod else value
                if id(function) in replacements:
                    setattr(owner, name, replacements[id(function)])
        io.FileIO = _FileIO  # type: ignore[misc]
        call_after_import("torch", self._patch_torch)
        call_after_import("sqlite3", self._patch_sqlite)


def _open_descriptor(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)


class _OpenHook:
    """`open`, with `os.open` as its default opener."""

    def __init__(self, original: Function) -> None:
        functools.update_wrapper(self, original)
        self._original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        opener = kwargs.pop("opener", None) or next(iter(args[7:]), None)
        return self._original(*args[:7], opener=opener or _open_descriptor, **kwargs)

    def __reduce__(self) -> str:
        return "open"


class _FileIOType(abc.ABCMeta):
    """A metaclass under which instances of the original `io.FileIO` are instances of `_FileIO`."""

    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(cls.__mro__[1] if cls is _FileIO else cls, instance)


class _FileIO(io.FileIO, metaclass=_FileIOType):
    """`io.FileIO`, with `os.open` as its default opener."""

    def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None):
        super().__init__(file, mode, closefd, opener or _open_descriptor)
