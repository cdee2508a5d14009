"""Reports the kernels that a script may run in other processes, which the audit does not cover."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .file_hooks import FileHooks, find_script_frame, split_command
from .protocol import ProcessUntraced, TraceRecord, serialize_record
from .torch_stubs import call_after_import

_PYTHON_PROGRAM = re.compile(r"(.*/)?(i?python[\d.]*t?|torchrun|pytest|uvx?)")
# Installs the hooks in a process that multiprocessing starts with a new interpreter.
_WORKER_SOURCE = """\
import importlib, importlib.util, sys
spec = importlib.util.spec_from_file_location(package, package_file)
sys.modules[package] = importlib.util.module_from_spec(spec)
module = importlib.import_module(package + ".child_processes")
file_hooks = module.FileHooks(sys.modules[package + ".overlay"].OverlaySettings(*settings))
file_hooks.install()
module.ProcessHooks(file_hooks, records_file, main_process_id).install()"""


class _WorkerInstaller(NamedTuple):
    """Runs `_WORKER_SOURCE` with the globals `names` in the process that unpickles it."""

    names: dict[str, object]

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_WORKER_SOURCE, self.names)


def _call_before(owner: object, name: str, callback: Callable[..., None]) -> None:
    """Make the function `name` of `owner` first pass its arguments to `callback`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call_both(*args: Any, **kwargs: Any) -> Any:
        callback(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, call_both)


class ProcessHooks(NamedTuple):
    """The hooks on a script's workers and subprocesses, and the writer of `records_file`."""

    file_hooks: FileHooks
    records_file: str
    main_process_id: int

    def send_record(self, record: TraceRecord) -> None:
        with (
            self.file_hooks.use_overlay(),
            open(self.records_file, "a", encoding="utf-8") as stream,
        ):
            stream.write(serialize_record(record))

    def report_worker_kernel(self, *_: Any, **__: Any) -> None:
        """Report that a kernel is compiled or launched, unless this is the main process."""
        if os.getpid() != self.main_process_id:
            frame = find_script_frame(skip_packages=True)
            location = (frame.f_code.co_filename, frame.f_lineno) if frame else (None, 0)
            self.send_record(ProcessUntraced(*location))

    def _report_python_program(self, command: Any) -> None:
        """Report `command` if the script's own code starts it and it runs Python."""
        words = " ".join(split_command(command)).split() or [""]
        is_python = words[0].endswith(".py") or sys.executable in " ".join(words)
        if (is_python or any(map(_PYTHON_PROGRAM.fullmatch, words))) and (
            frame := find_script_frame()
        ):
            text = " ".join([os.path.basename(words[0]), *words[1:]])[:80]
            self.send_record(ProcessUntraced(frame.f_code.co_filename, frame.f_lineno, text))

    def _handle_command(self, command: Any) -> None:
        self.file_hooks.record_command(command)
        self._report_python_program(command)

    def _patch_multiprocessing(self, spawn: Any) -> None:
        """Make each process that multiprocessing spawns install the file and process hooks."""
        names: dict[str, object] = {
            "package": __package__,
            "package_file": os.path.join(os.path.dirname(__file__), "__init__.py"),
            "settings": tuple(self.file_hooks.overlay.settings),
            "records_file": self.records_file,
            "main_process_id": self.main_process_id,
        }
        original = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: (
            original(name) | {"hooks": _WorkerInstaller(names)}
        )

    def install(self) -> None:
        """Hook the functions that start a process, and the DSL's tracing of a kernel launch."""
        _call_before(
            subprocess.Popen, "__init__", lambda _, args, *__, **___: self._handle_command(args)
        )
        _call_before(os, "system", self._handle_command)
        for name in ("posix_spawn", "posix_spawnp", "execv", "execve"):
            _call_before(os, name, lambda _, argv, *__, **___: self._report_python_program(argv))
        call_after_import("multiprocessing.spawn", self._patch_multiprocessing)
        call_after_import(
            "cutlass.cutlass_dsl.cutlass",
            lambda dsl: _call_before(dsl.KernelLauncher, "launch", self.report_worker_kernel),
        )
