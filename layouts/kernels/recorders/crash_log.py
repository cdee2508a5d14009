"""The log from which the audit locates a crash of the recorder's process, or a timeout."""

from __future__ import annotations

import faulthandler
import json

from .protocol import CRASH_LOG_SUFFIX, DisplaySpec, FailurePhase


class CrashLog:
    """An unbuffered file beside `records_file`, with the state of the current compilation.

    Each line is a JSON string, which is a phase, or a JSON object, which is a `RecordedValue`. On a
    fatal signal, `faulthandler` appends the Python stack.
    """

    def __init__(self, records_file: str) -> None:
        self._stream = open(records_file + CRASH_LOG_SUFFIX, "ab", buffering=0)  # noqa: SIM115
        self._variable_keys: set[object] = set()
        faulthandler.enable(self._stream, all_threads=False)

    def set_phase(self, phase: FailurePhase) -> None:
        """Log `phase`. Unless it is `compilation`, first discard the logged variables."""
        if phase != "compilation":
            self._stream.truncate(0)
            self._variable_keys.clear()
        self._stream.write(f'"{phase}"\n'.encode())

    def add_variable(self, name: str, file: str, line: int, display: DisplaySpec) -> None:
        """Log the variable `name`, unless it repeats an earlier one."""
        if (key := (name, file, line, display.type)) not in self._variable_keys:
            self._variable_keys.add(key)
            fields = {"name": name, "file": file, "line": line, "kernel": None}
            self._stream.write(f"{json.dumps(fields | {'display': vars(display)})}\n".encode())
