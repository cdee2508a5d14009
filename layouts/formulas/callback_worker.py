"""The child process that executes a file of callbacks, and calls its functions on request.

It is run as a script, and imports only the standard library so that it starts quickly. Messages are
marshalled tuples whose first item is their kind:

- `("loaded", arities, source_files)` follows the execution of the file.
- `("cells", runs)` holds return values, and `("done", runs, output)` ends the reply to a request.
- `("raised", index, location, description)` reports an exception in the call number `index`.
- `("running", index, location)` is sent periodically while the file's code runs.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import marshal
import operator
import os
import struct
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

CHUNK_CELLS = 1 << 16  # in one message
RUN_CELLS = 256
HEARTBEAT_INTERVAL = 0.1  # in seconds
MAX_OUTPUT_BYTES = 1 << 12
MAX_ARGUMENT_COUNT = 1024


class _OutputTail(io.RawIOBase):
    """A stream that keeps the last MAX_OUTPUT_BYTES written to it, in `content`."""

    content = b""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def write(self, chunk: Any) -> int:
        self.content = (self.content + bytes(chunk))[-MAX_OUTPUT_BYTES:]
        return len(chunk)


def _get_arity(function: Callable[..., Any]) -> tuple[int, int]:
    """Return the least and the greatest number of positional arguments of `function`."""
    import inspect

    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # some built-in functions have no signature
        return 0, MAX_ARGUMENT_COUNT
    positional = [item for item in parameters if item.kind <= item.POSITIONAL_OR_KEYWORD]
    is_variadic = any(item.kind == item.VAR_POSITIONAL for item in parameters)
    return (
        sum(item.default is item.empty for item in positional),
        MAX_ARGUMENT_COUNT if is_variadic else len(positional),
    )


def _encode_value(value: Any, depth: int = 0) -> Any:
    """Return `value` as None, an int, a float or a tuple of them, or else its repr as a string."""
    if value is None:
        return None
    if isinstance(value, tuple | list) and depth < 16:
        return tuple(_encode_value(item, depth + 1) for item in value)
    try:
        return float(value) if isinstance(value, float) else operator.index(value)
    except TypeError:
        return repr(value)[:80]


def _encode_run(values: list[Any]) -> bytes | list[Any]:
    """Return `values` as packed 32-bit integers if they all fit, or else as a list."""
    try:
        return _get_packer(len(values))(*values)
    except (struct.error, TypeError):
        return list(map(_encode_value, values))


@functools.cache
def _get_packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"{count}i").pack


def _iter_runs(domain: Any) -> Iterator[tuple[int | None, Sequence[Any]]]:
    """Return the points of `domain` in order, in runs that are short enough for the CPU's cache.

    `domain` is a tuple of extents, or a list with the packed values of each argument. A run is a
    row with its columns, or None with tuples of arguments.
    """
    points: Iterator[tuple[int, ...]]
    if isinstance(domain, list):
        points = zip(*(memoryview(column).cast("q") for column in domain), strict=True)
    elif len(domain) == 2 and 16 <= domain[1] <= CHUNK_CELLS:
        return zip(range(domain[0]), itertools.repeat([*range(domain[1])]))
    elif len(domain) == 1:
        points = zip(range(domain[0]))
    else:
        points = itertools.product(*map(range, domain))
    return ((None, batch) for batch in itertools.batched(points, RUN_CELLS))


class _Worker:
    """Executes `file` and serves requests. `captures_output` redirects what the file prints."""

    def __init__(self, file: str, captures_output: bool) -> None:
        self._file, self._directory = file, os.path.dirname(file)
        # The file's code gets no standard input, and its standard output is standard error.
        self._requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._output, sys.stdout = _OutputTail(), sys.stderr
        if captures_output:
            sys.stdout = sys.stderr = io.TextIOWrapper(
                self._output, "utf-8", "replace", write_through=True
            )
        self._reply_lock, self._is_running = threading.Lock(), True
        self._done_count = 0
        self._values: list[Any] = []  # the return values of the current run

    def serve_requests(self) -> None:
        """Execute the file, and then answer requests until the parent closes the pipe."""
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        namespace: dict[str, Any] = {}
        with self._report_exception():
            namespace = self._execute_file()
        while True:
            self._is_running = False
            name, domain = marshal.load(self._requests)
            self._is_running = True
            with self._report_exception():
                self._call_function(namespace[name], domain)

    def _send_message(self, *message: Any) -> None:
        with self._reply_lock:
            self._replies.write(marshal.dumps(marshal.dumps(message)))  # for one read
            self._replies.flush()

    def _execute_file(self) -> dict[str, Any]:
        """Execute the file as an imported module, send its functions, and return its globals."""
        module = types.ModuleType(os.path.splitext(os.path.basename(self._file))[0])
        module.__file__, sys.argv = self._file, [self._file]
        sys.modules.setdefault(module.__name__, module)
        sys.path.insert(0, self._directory)  # as `python FILE.py` does
        with open(self._file, "rb") as stream:
            code = compile(stream.read(), self._file, "exec", dont_inherit=True)
        exec(code, vars(module))
        arities = {
            name: _get_arity(value)
            for name, value in list(vars(module).items())
            if callable(value) and not isinstance(value, type) and not name.startswith("__")
        }
        files = (getattr(item, "__dict__", {}).get("__file__") for item in [*sys.modules.values()])
        self._send_message("loaded", arities, [*filter(self._is_user_file, files)])
        return vars(module)

    def _call_function(self, function: Callable[..., Any], domain: Any) -> None:
        """Call `function` once for each point of `domain`, and send the return values."""
        self._done_count, self._output.content = 0, b""
        runs: list[bytes | list[Any]] = []
        sent_count = 0
        for row, points in _iter_runs(domain):
            self._values = values = []
            if row is None:
                for point in points:
                    values.append(function(*point))
            else:  # a call without `*` is up to twice as fast
                for column in points:
                    values.append(function(row, column))
            runs.append(_encode_run(values))
            self._values, self._done_count = [], self._done_count + len(values)
            if self._done_count - sent_count >= CHUNK_CELLS:
                self._send_message("cells", runs)
                runs, sent_count = [], self._done_count
        self._send_message("done", runs, self._output.content.decode(errors="replace"))

    def _is_user_file(self, file: object) -> bool:
        """Return whether `file` is the callbacks' file, or a module under its directory."""
        return file == self._file or (
            isinstance(file, str)
            and file.startswith(self._directory + os.sep)
            and not file.startswith((sys.prefix, sys.base_prefix, __file__))
        )

    def _find_location(self, frames: Iterable[tuple[Any, int]]) -> tuple[str, int] | None:
        """Return the file and line of the first of `frames` that is in the user's files."""
        locations = ((frame.f_code.co_filename, line) for frame, line in frames)
        return next((location for location in locations if self._is_user_file(location[0])), None)

    @contextlib.contextmanager
    def _report_exception(self) -> Iterator[None]:
        """Send any exception of the block, including SystemExit, with its innermost location."""
        try:
            yield
        except BaseException as error:
            import traceback

            location = self._find_location([*traceback.walk_tb(error.__traceback__)][::-1])
            text = str(error)
            if isinstance(error, SyntaxError) and self._is_user_file(error.filename):
                location, text = (str(error.filename), error.lineno or 1), error.msg
            description = f"{type(error).__name__}: {text[:400]}".removesuffix(": ")
            index = self._done_count + len(self._values)
            self._send_message("raised", index, location, description)

    def _send_heartbeats(self) -> None:
        """Send the position of the main thread periodically. Exit if the parent has exited."""
        while True:
            time.sleep(HEARTBEAT_INTERVAL)
            if not self._is_running:
                continue
            frames = []
            frame: Any = sys._current_frames()[threading.main_thread().ident or 0]
            while frame:
                frames.append((frame, frame.f_lineno or frame.f_code.co_firstlineno))
                frame = frame.f_back
            index = self._done_count + len(self._values)
            try:
                self._send_message("running", index, self._find_location(frames))
            except OSError:
                os._exit(1)


def _exit_with_parent(parent_pipe: int) -> None:
    """Have Linux kill this process group when the other end of `parent_pipe` is closed.

    That needs no Python code to run, so it also ends a callback that holds the GIL.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, 9)  # SIGKILL
        fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)


if __name__ == "__main__":
    _exit_with_parent(int(sys.argv[3]))
    try:
        _Worker(sys.argv[1], sys.argv[2] == "capture").serve_requests()
    finally:
        os._exit(0)  # without waiting for threads that the file started
