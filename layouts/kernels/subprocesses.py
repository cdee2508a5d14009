"""Starts and terminates the subprocesses of an audit: the recorder, nvcc and ptxas."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from layouts.core.architectures import find_nearest_architecture, parse_compute_capability
from layouts.core.errors import LayoutError
from layouts.hardware.devices import detect_gpus
from layouts.kernels.recorders.protocol import DeviceProperties

_RECORDER_DIRECTORY = Path(__file__).parent / "recorders"
# Loads the recorder package under a name that cannot collide with the script's modules. The first
# lines run on any Python version, and write a `PythonUnsupported` record on an old one.
_BOOTSTRAP_CODE = """\
import sys
if sys.version_info < (3, 12):
    with open(sys.argv[2], "a") as records:
        records.write('PythonUnsupported {"version": "%d.%d"}\\n' % sys.version_info[:2])
    sys.exit()
import importlib, importlib.util
spec = importlib.util.spec_from_file_location("_cute_inspect_tracer", sys.argv.pop(1))
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module(spec.name + ".main").main()"""
# Unless these are 0, a library may load a kernel from its disk cache, so that it is never traced.
_CACHE_ENVIRONMENT_VARIABLES = ("QUACK_CACHE_ENABLED", "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED")


@contextlib.contextmanager
def _defer_termination_signals() -> Iterator[None]:
    """Defer the Python handlers of SIGINT, SIGTERM and SIGHUP until the block exits.

    A signal that ends this process while a child starts would orphan the child. Outside the main
    thread, this does nothing.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = [
        signal_number
        for signal_number in signal.Signals
        if is_main_thread and signal_number.name in ("SIGINT", "SIGTERM", "SIGHUP")
    ]
    handlers = {
        signal_number: handler
        for signal_number in signals
        if callable(handler := signal.getsignal(signal_number))
    }
    pending_signals: list[int] = []
    for signal_number in handlers:
        signal.signal(signal_number, lambda number, _: pending_signals.append(number))
    try:
        yield
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
        for number in pending_signals:
            signal.raise_signal(number)


def _kill_process_group(process: subprocess.Popen[bytes]) -> None:
    """Kill `process`, on POSIX with its process group, then reap it and close its stdin."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
    process.wait()
    if process.stdin:
        process.stdin.close()


@contextlib.contextmanager
def run_subprocess(
    command: list[str],
    quiet: bool,
    environment: dict[str, str] | None = None,
    output: IO[bytes] | None = None,
    *,
    pipe_stdin: bool = False,
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command` and yield its process. On exit, kill it and its process group.

    Its stdout and stderr go to `output`. Without that, they go to this process's stderr, or are
    discarded if `quiet` is set.
    """
    default_stdin, default_output = (subprocess.DEVNULL,) * 2 if quiet else (None, 2)
    with contextlib.ExitStack() as stack:
        with _defer_termination_signals():
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE if pipe_stdin else default_stdin,
                    stdout=output or default_output,
                    stderr=output or default_output,
                    env=environment,
                    start_new_session=True,
                )
            except OSError as error:
                raise LayoutError(f"cannot run {command[0]}: {error.strerror}") from None
            stack.callback(_kill_process_group, process)
        yield process


def _get_device_properties(architecture: str) -> DeviceProperties:
    """Return the properties of the local GPU, or else of a typical GPU of `architecture`."""
    gpu = detect_gpus().default_device
    capability = gpu.capability if gpu else divmod(parse_compute_capability(architecture), 10)
    defaults = find_nearest_architecture(10 * capability[0] + capability[1])
    return DeviceProperties(
        gpu.name if gpu else f"a typical {architecture} GPU",
        capability,
        (gpu and gpu.multiprocessor_count) or defaults.multiprocessor_count,
        defaults.max_shared_bytes,
        (gpu and gpu.memory_bytes) or defaults.memory_gib << 30,
        is_real=gpu is not None,
    )


class ScriptInvocation(NamedTuple):
    """The interpreter, script, arguments and target architecture of one run of a script."""

    python: str
    file: str
    args: tuple[str, ...]
    architecture: str


class RecorderProcess(NamedTuple):
    """A running recorder `process`, and the `record_file` to which it appends its records."""

    process: subprocess.Popen[bytes]
    record_file: Path
    journal_file: Path  # lists the diverted writes
    scratch_directory: str  # receives the files that the script writes


@contextlib.contextmanager
def _make_scratch_directory() -> Iterator[str]:
    """Yield a new directory, which is removed afterwards only if it is empty."""
    directory = os.path.realpath(tempfile.mkdtemp(prefix="cute-inspect-writes-"))
    try:
        yield directory
    finally:
        with contextlib.suppress(OSError):
            os.rmdir(directory)


@contextlib.contextmanager
def start_recorder(
    invocation: ScriptInvocation, quiet: bool, preloaded_modules: Sequence[str] | None = None
) -> Iterator[RecorderProcess]:
    """Start the recorder on the script of `invocation`, yield it, and kill it on exit.

    With `preloaded_modules`, it imports those and waits for a line on stdin before it runs the
    script.
    """
    with (
        tempfile.TemporaryDirectory(prefix="cute-inspect-") as directory,
        _make_scratch_directory() as scratch_directory,
    ):
        record_file, journal_file = Path(directory, "records"), Path(directory, "journal")
        record_file.touch()
        journal_file.touch()
        settings = {
            "ARCH": invocation.architecture,
            "LINEINFO": "1",
            "KEEP": "ptx",
            "DUMP_DIR": directory,
        }
        settings |= {"NO_CACHE": "1", "CACHE_DIR": directory}
        environment = os.environ | {f"CUTE_DSL_{name}": value for name, value in settings.items()}
        environment |= dict.fromkeys(_CACHE_ENVIRONMENT_VARIABLES, "0")
        json_arguments = (
            msgspec.json.encode(argument).decode()
            for argument in (_get_device_properties(invocation.architecture), preloaded_modules)
        )
        command_prefix = [
            invocation.python,
            "-u",
            "-c",
            _BOOTSTRAP_CODE,
            str(_RECORDER_DIRECTORY / "__init__.py"),
            str(record_file),
        ]
        command_prefix += [str(journal_file), scratch_directory]
        command, pipe_stdin = (
            [*command_prefix, *json_arguments, invocation.file, *invocation.args],
            preloaded_modules is not None,
        )
        with run_subprocess(command, quiet, environment, pipe_stdin=pipe_stdin) as process:
            yield RecorderProcess(process, record_file, journal_file, scratch_directory)


class PrewarmedProcess:
    """Keeps a recorder ready for the next audit of a script, with torch and the DSL imported.

    Each process runs the script once, so no state carries over between runs.
    """

    def __init__(self) -> None:
        self._lock, self._is_closed = threading.Lock(), False
        self._ready: tuple[ScriptInvocation, RecorderProcess, contextlib.ExitStack] | None = None
        atexit.register(self.close)

    def start_process(self, invocation: ScriptInvocation, modules: Sequence[str]) -> None:
        """Start a recorder for `invocation` that imports `modules`, unless one is ready.

        After `close`, this does nothing.
        """
        with self._lock, contextlib.suppress(LayoutError):  # the next audit reports the error
            if not self._is_closed and not self._ready:
                stack = contextlib.ExitStack()
                recorder = stack.enter_context(start_recorder(invocation, True, modules))
                self._ready = invocation, recorder, stack

    def acquire_process(
        self, invocation: ScriptInvocation, stack: contextlib.ExitStack
    ) -> RecorderProcess | None:
        """Resume and return the ready recorder, or return None if none matches `invocation`.

        In either case, `stack` takes over the termination of the ready process.
        """
        with self._lock:
            ready, self._ready = self._ready, None
        if not ready:
            return None
        prepared_invocation, recorder, cleanup_stack = ready
        stack.enter_context(cleanup_stack)
        if prepared_invocation != invocation or not recorder.process.stdin:
            return None
        # the process may have exited
        with contextlib.suppress(OSError), recorder.process.stdin as stdin:
            stdin.write(b"\n")
            stdin.flush()
            return recorder
        return None

    def close(self) -> None:
        """Kill the ready process, if any, and start no more."""
        with self._lock:
            ready, self._ready, self._is_closed = self._ready, None, True
        if ready:
            ready[2].close()
