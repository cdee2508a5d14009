"""The child process's entry point: runs the script and reports its compilations and launches."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import re
import runpy
import signal
import sys
import threading
import traceback
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from . import torch_stubs
from .child_processes import ProcessHooks
from .cute_dsl.remaining_launches import may_launch_more
from .file_hooks import FileHooks
from .overlay import OverlaySettings
from .protocol import (
    DeviceProperties,
    DslMissing,
    ScriptEnded,
    ScriptFailed,
)

if TYPE_CHECKING:
    from .cute_dsl.compiled_function_stub import CuteDslRecorder

_PR_SET_PDEATHSIG = 1
# The exceptions that a reference computation or a comparison of results raises, as opposed to a
# programming error in the script.
_RESULT_ERROR_TYPES = (AssertionError, RuntimeError, ValueError, ArithmeticError, MemoryError)
_SLOW_IMPORTS = ("numpy", "torch", "cutlass.torch")
_ANSI_COLOR = re.compile(r"\x1b\[[0-9;]*m")
# The compiler's errors quote the source. Their column numbers are our stack ids, not columns.
_SOURCE_EXCERPT = re.compile(r"(?m)^[ >]*(\d* *\||--> |in function `).*")
_COLUMN_MARKER = re.compile(r"(?m)(?<=\d):\d+$(?=\n +in function)|^ +\| +\^+\n")
_INTERNAL_FILE_PREFIXES = (str(Path(__file__).parent), runpy.__file__, "<frozen runpy>", "<string>")


class _PrefixedStdout:
    """A wrapper of standard output that prefixes a warning to each line after the first launch.

    No kernel runs, so such output can only describe results that were never computed.
    """

    def __init__(self, stream: TextIO, stub_state: torch_stubs.StubState) -> None:
        self._stream, self._stub_state, self._is_at_line_start = stream, stub_state, True

    def write(self, text: str) -> int:
        for line in text.splitlines(keepends=True):
            needs_prefix = self._is_at_line_start and self._stub_state.has_launched and line.strip()
            self._stream.write(f"[meaningless: no kernel ran] {line}" if needs_prefix else line)
            self._is_at_line_start = line.endswith("\n")
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _report_failure(error: BaseException, script: str, recorder: CuteDslRecorder) -> None:
    """Send the record for `error`, which ended `script`, and the values of a failed function."""
    from .cute_dsl.interrupted_trace import describe_failure, recover_trace

    located = describe_failure(error, recorder.trace_state)
    if isinstance(error, Exception):
        recorder.send_record(_diagnose_failure(error, script, recorder, located))
    else:
        cause = f"the script called sys.exit({getattr(error, 'code', None)!r})"
        recorder.send_record(replace(located, cause=cause))
    if recorder.trace_state and located.phase != "script":
        # The IR may be invalid. Without this record, the audit uses the values of the crash log.
        with contextlib.suppress(Exception):
            recorder.send_record(recover_trace(recorder.trace_state))


def _diagnose_failure(
    error: Exception, script: str, recorder: CuteDslRecorder, located: ScriptFailed
) -> ScriptFailed:
    """Return `located` with the cause and the kind of `error`, which `script` did not catch.

    The traceback is printed to standard error, unless the CUDA driver was missing or the error is a
    consequence of running no kernel and no launch remains.
    """
    exception_trace = traceback.TracebackException.from_exception(error)
    exception_trace.stack[:] = [
        frame
        for frame in exception_trace.stack
        if not frame.filename.startswith(_INTERNAL_FILE_PREFIXES)
    ]
    # The DSL formats an error as a multi-line colored box. Its `message` attribute has the reason.
    reason = _ANSI_COLOR.sub("", str(getattr(error, "message", None) or error))
    line_numbers = [frame.lineno for frame in exception_trace.stack if frame.filename == script]
    line_numbers += [line for file, line in located.stack if file == script][:1]
    words = _SOURCE_EXCERPT.sub("", reason).split()
    cause = f"{type(error).__name__}: {' '.join(words)}".removesuffix(": ")[:600]
    line_prefix = f"line {line_numbers[-1]}: " if line_numbers else ""
    if type(error).__name__ == "DynamicLibNotFoundError" and not recorder.stub_state.has_launched:
        return replace(located, cause=line_prefix, kind="driver")
    is_result_error = recorder.stub_state.has_launched and isinstance(error, _RESULT_ERROR_TYPES)
    is_result_error = is_result_error or isinstance(error, torch_stubs.NotRunError)
    if (
        is_result_error
        and not recorder.is_trace_incomplete
        and located.phase == "script"
        and not may_launch_more(exception_trace.stack, recorder.traced_kernels)
    ):
        is_assertion = isinstance(error, AssertionError)
        return ScriptFailed(
            line_prefix + cause[:200], "comparison" if is_assertion else "afterwards"
        )
    traceback_text = _ANSI_COLOR.sub("", "".join(exception_trace.format()))
    print(_COLUMN_MARKER.sub("", traceback_text), end="", file=sys.stderr)
    return replace(located, cause=line_prefix + cause)


def _set_parent_death_signal() -> None:
    """On Linux, have this process killed when its parent exits."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def main() -> None:
    """Run the script under the recorder, and append each record to the records file.

    The arguments are the records file, the journal file, the scratch directory, the device
    properties as JSON, the modules to preload as JSON, and the script's command line. Unless the
    modules are null, the process imports them and waits for a line on standard input before it runs
    the script.
    """
    _, records_file, journal_file, scratch_directory, device_json, preload_json, *sys.argv = (
        sys.argv
    )
    # A prewarmed process may outlive the thread that started it, which prctl treats as its parent.
    if (preload_modules := json.loads(preload_json)) is None:
        _set_parent_death_signal()
    gc.set_threshold(100_000)  # garbage collection takes a fifth of torch's import time
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    project_directories = [os.getcwd(), sys.path[0]]
    file_hooks = FileHooks(OverlaySettings(scratch_directory, journal_file, project_directories))
    file_hooks.install()
    process_hooks = ProcessHooks(file_hooks, records_file, process_id := os.getpid())
    process_hooks.install()
    try:
        from .cute_dsl.compiled_function_stub import CuteDslRecorder

        recorder = CuteDslRecorder(process_hooks, DeviceProperties(**json.loads(device_json)))
    except (ImportError, AttributeError) as error:
        process_hooks.send_record(DslMissing(f"{type(error).__name__}: {error}"))
        return
    torch_stubs.call_after_import(
        "torch", functools.partial(torch_stubs.patch_torch, recorder.stub_state)
    )
    if preload_modules is not None:
        for module_name in preload_modules:
            importlib.import_module(module_name)
        if not sys.stdin.readline():  # the parent process has exited
            return
        importlib.invalidate_caches()  # a file may have been added during the wait
        _set_parent_death_signal()
    sys.stdout = _PrefixedStdout(sys.stdout, recorder.stub_state)
    script = os.path.abspath(sys.argv[0])

    def finish_script() -> None:
        if os.getpid() == process_id:  # skip this in a forked child
            recorder.record_uncalled_functions()
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            recorder.send_record(
                ScriptEnded([name for name in _SLOW_IMPORTS if name in sys.modules])
            )

    def report_thread_failure(failure: Any) -> None:
        if isinstance(failure.exc_value, Exception):
            _report_failure(failure.exc_value, script, recorder)

    threading.excepthook = report_thread_failure
    # This runs after the script's threads and exit handlers, which may launch kernels and write
    # files.
    atexit.register(finish_script)
    # If a library has imported multiprocessing, its handler that joins workers would run too late.
    if multiprocessing_util := sys.modules.get("multiprocessing.util"):
        atexit.register(multiprocessing_util._exit_function)
    with file_hooks.use_overlay() as overlay:
        overlay.record_start()
    try:
        runpy.run_path(script, run_name="__main__")
        return
    except SystemExit as exit_request:
        if not exit_request.code or os.getpid() != process_id:
            raise
        _report_failure(exit_request, script, recorder)
    except Exception as error:
        _report_failure(error, script, recorder)
    # Finish now, since a script that failed may never stop its threads.
    atexit.unregister(finish_script)
    finish_script()
