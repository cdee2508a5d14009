"""A Python file whose functions a sheet may use. Its code runs only in a child process.

A function's table is computed whole, so that displaying it never waits for the user's code.
"""

from __future__ import annotations

import contextlib
import linecache
import math
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from layouts.core import limits
from layouts.core.context import Context, WouldBlock
from layouts.core.errors import CancelledError, LayoutError
from layouts.core.int_tuple import IntTuple, format_coordinate, get_leaves, unflatten
from layouts.core.pluralize import format_count
from layouts.core.table import IntArray
from layouts.formulas.callback import ComputedTable, convert_return_values
from layouts.formulas.callback_process import CallbackProcess, Location
from layouts.formulas.callback_worker import CHUNK_CELLS
from layouts.formulas.formula import Callback, Formula

POLL_INTERVAL = 0.05  # seconds between checks for cancellation
ABANDONED_CALL_TIMEOUT = 0.1  # seconds for which an interrupted call may keep its process
MAX_CACHED_CELLS = 1 << 22


class _ForeignValue(str):
    """The repr of a return value of an unsupported type."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class FileCallback(Callback):
    """The function `name` of `file`. `arguments`, if any, map a coordinate to its arguments."""

    file: CallbackFile
    name: str
    arity: tuple[int, int]
    arguments: Formula | None = None

    def bind_arguments(self, arguments: Formula) -> Callback:
        if self.arguments:
            raise LayoutError(f"{self.name} already has arguments")
        self.require_arity(len(arguments.terms), "the call has {}", "argument")
        return replace(self, arguments=arguments)

    def accepts_rank(self, rank: int) -> bool:
        if not self.arguments:
            return self.arity[0] <= rank <= self.arity[1]
        try:
            self.arguments.bind_variables(rank)
        except LayoutError:
            return False
        return True

    def require_arity(self, count: int, template: str, noun: str) -> None:
        """Raise `LayoutError` unless the function accepts `count` arguments.

        The message has `count` and `noun` in the placeholder of `template`.
        """
        least, greatest = self.arity
        if not least <= count <= greatest:
            bound = "" if least == greatest else "at least " if count < least else "at most "
            expected = format_count(least if count < least else greatest, "argument")
            actual = template.format(format_count(count, noun))
            raise LayoutError(f"{self.name} takes {bound}{expected}, but {actual}")

    def compute_table(
        self, context: Context, extents: tuple[int, ...], profile: IntTuple | None
    ) -> ComputedTable:
        if not self.arguments:
            self.require_arity(len(extents), "the shape has {}", "top-level mode")
        limits.require_cell_limit(math.prod(extents), limits.MAX_EXPORT_CELLS, "one callback")
        return self.file.compute_table(context, self, tuple(map(int, extents)), profile)


class CallbackFile:
    """The functions of the Python file `path`, which is executed at once in a child process.

    Tables and failures are cached, so a changed file needs a new instance. With `captures_output`,
    what a function prints is attached to its table instead of being written to stderr.
    """

    def __init__(self, path: Path, *, captures_output: bool = False) -> None:
        self.path, self._absolute_path = path, path.resolve()
        self.arities: dict[str, tuple[int, int]] | None = None  # None until the file is loaded
        self.load_error: LayoutError | None = None
        self.source_files = [self._absolute_path]  # with the modules that it imports
        self._captures_output = captures_output
        self._cache: dict[Hashable, ComputedTable | LayoutError] = {}
        self._cached_cell_count = 0
        self._lock = threading.Lock()  # held by the thread that receives messages
        self._is_loading = self._is_calling = self._is_cancelled = self._is_closed = False
        self._start_process()

    def close(self) -> None:
        """Kill the process, and start no other."""
        self._is_closed = self._is_cancelled = True
        self._process.kill()

    def cancel_execution(self) -> bool:
        """Kill the process if the user's code is running, and return whether it was."""
        is_running = (self._is_loading or self._is_calling) and self._process.is_alive
        if is_running:
            self._is_cancelled = True
            self._process.kill()
        return is_running

    def wait_until_loaded(self, context: Context) -> dict[str, tuple[int, int]]:
        """Return the arity of each function by name, or raise the error of executing the file."""
        if self.arities is None and not self.load_error:
            with self._acquire_lock(context):
                self._finish_loading(context)
        if self.arities is None:
            assert self.load_error
            raise self.load_error.replace_message(self.load_error.message)
        return self.arities

    def find_callback(self, context: Context, name: str) -> Callback | None:
        """Return the function `name`, or None if the file has none."""
        arity = self.wait_until_loaded(context).get(name)
        return FileCallback(self, name, arity) if arity else None

    def compute_table(
        self,
        context: Context,
        callback: FileCallback,
        extents: tuple[int, ...],
        profile: IntTuple | None,
    ) -> ComputedTable:
        """Return the table of `callback` over `extents`, from the cache or from the process."""
        key = callback, extents, profile
        if (outcome := self._cache.get(key)) is None:
            with self._acquire_lock(context):
                try:
                    outcome = self._call_function(context, callback, extents, profile)
                except LayoutError as error:
                    outcome = error.with_traceback(None)
                if self._cached_cell_count > MAX_CACHED_CELLS:
                    self._cache, self._cached_cell_count = {}, 0
                self._cache[key] = outcome
                self._cached_cell_count += math.prod(extents)
        if isinstance(outcome, LayoutError):
            raise outcome.replace_message(outcome.message)  # a copy, which gets its own position
        return outcome

    @contextlib.contextmanager
    def _acquire_lock(self, context: Context) -> Iterator[None]:
        context.check_interruption()
        if context.is_cache_only:
            raise WouldBlock
        while not self._lock.acquire(timeout=POLL_INTERVAL):
            context.report_progress(0, 1)
        try:
            yield
        finally:
            self._lock.release()

    def _start_process(self) -> None:
        self._process = CallbackProcess(self._absolute_path, captures_output=self._captures_output)
        self._is_loading, self._is_cancelled = True, False
        if self._is_closed:
            self.close()

    def _receive_message(self, context: Context, cell_count: int) -> tuple[Any, ...]:
        """Return the next message, reporting the progress through `cell_count` cells until then."""
        while (message := self._process.receive_message(POLL_INTERVAL)) is None:
            context.report_progress(min(self._process.position[0], cell_count - 1), cell_count)
        return message

    def _finish_loading(self, context: Context) -> None:
        """Wait until the process has executed the file. An interruption leaves it running."""
        if not self._is_loading:
            return
        message = self._receive_message(context, 1)
        if message[0] == "loaded":
            self.source_files = [self._absolute_path, *map(Path, message[2])]
            self.arities = message[1]
        else:
            self._process.kill()
            error = self._make_error(message, lambda _: "the top-level code")
            self.load_error = error.replace_message(f"cannot load {self.path}: {error.message}")
            if message[0] == "raised" and message[2]:
                self.source_files.append(Path(message[2][0]))
        self._is_loading = False

    def _call_function(
        self,
        context: Context,
        callback: FileCallback,
        extents: tuple[int, ...],
        profile: IntTuple | None,
    ) -> ComputedTable:
        """Call `callback` at each coordinate of `extents`, in a new process if the last exited."""
        if not self._process.is_alive and not self.load_error:
            self._process.kill()
            self._start_process()
        self._finish_loading(context)
        if self.load_error:
            raise self.load_error
        columns = _evaluate_arguments(callback.arguments, extents) if callback.arguments else None

        def get_point(index: int) -> tuple[int, ...]:
            index = min(index, math.prod(extents) - 1)
            point = np.unravel_index(index, extents) if columns is None else columns[:, index]
            return tuple(map(int, point))

        domain = extents if columns is None else [column.tobytes() for column in columns]
        runs, message = self._exchange_messages(context, callback.name, domain, math.prod(extents))
        if message[0] != "done":
            raise self._make_error(
                message, lambda index: f"{callback.name} at {format_coordinate(get_point(index))}"
            ) from None
        cells, profile = _convert_runs(runs + message[1], get_point, profile, callback.name)
        return ComputedTable(
            callback.name, cells.reshape(*extents, *cells.shape[1:]), extents, profile, message[2]
        )

    def _exchange_messages(
        self, context: Context, name: str, domain: object, cell_count: int
    ) -> tuple[list[bytes | list[Any]], tuple[Any, ...]]:
        """Request `name` over `domain`. Return the runs of cells, and the final message."""
        runs: list[bytes | list[Any]] = []
        self._is_calling, done_count = True, 0
        try:
            self._process.send_request(name, domain)
            while (message := self._receive_message(context, cell_count))[0] == "cells":
                runs += message[1]
                context.report_progress(done_count, cell_count)
                done_count += CHUNK_CELLS
        except BaseException:
            self._abandon_call()
            raise
        finally:
            self._is_calling = False
        if message[0] == "exited" and not self._is_cancelled:
            raise LayoutError(f"{name} crashed the process of {self.path} ({message[1]})")
        return runs, message

    def _abandon_call(self) -> None:
        """Discard the reply to the running call, or kill the process if that takes too long."""
        deadline = time.monotonic() + ABANDONED_CALL_TIMEOUT
        while (timeout := deadline - time.monotonic()) > 0:
            message = self._process.receive_message(timeout)
            if message and message[0] != "cells":
                return
        self._process.kill()

    def _make_error(
        self, message: tuple[Any, ...], describe_call: Callable[[int], str]
    ) -> LayoutError:
        """Return the error for the final `message`. `describe_call` names a call by its index."""
        if message[0] == "raised":
            _, index, location, description = message
            return LayoutError(
                self._add_location(location, f"{describe_call(index)} raised {description}")
            )
        if not self._is_cancelled:
            return LayoutError(f"its process crashed ({message[1]})")
        index, location = self._process.position
        text = self._add_location(location, f"{describe_call(index)} was cancelled")
        return CancelledError(f"{text}; save {self.path} to run it again")

    def _add_location(self, location: Location, text: str) -> str:
        """Return `text` between the file and line of `location`, and the code on that line."""
        if location is None:
            return text
        file, line = location
        linecache.checkcache(file)
        code = linecache.getline(file, line).strip()[:120]
        name = os.path.relpath(file, self._absolute_path.parent)
        return f"{name}:{line}: {text}" + (f", in `{code}`" if code else "")


def _evaluate_arguments(arguments: Formula, extents: tuple[int, ...]) -> IntArray:
    """Return a row for each of `arguments`, with its values over `extents` in row-major order."""
    cells = arguments.to_table(extents).evaluate_at(np.indices(extents, sparse=True))
    return cells.reshape(math.prod(extents), -1).T.astype(np.int64)


def _convert_runs(
    runs: list[bytes | list[Any]],
    get_point: Callable[[int], tuple[int, ...]],
    profile: IntTuple | None,
    name: str,
) -> tuple[IntArray, IntTuple]:
    """Return the cells in `runs` with one row each, and their profile.

    If `profile` is None, it is that of the first cell that is not padding.
    """
    if list not in set(map(type, runs)) and not isinstance(profile, tuple):
        return np.frombuffer(b"".join(cast("list[bytes]", runs)), np.int32), 0
    values = [
        _ForeignValue(value) if isinstance(value, str) else value
        for run in runs
        for value in (memoryview(run).cast("i") if isinstance(run, bytes) else run)
    ]
    if profile is None:
        first = next((value for value in values if value is not None), 0) or 0
        profile = unflatten([0] * len(get_leaves(first)), first)
    return convert_return_values(values, get_point, profile, name), profile
