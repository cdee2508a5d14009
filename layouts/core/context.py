"""What a computation needs from its caller: the DSL engine, cancellation and progress."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from layouts.core.dsl_requests import make_cute_call

# Called with the number of cells processed and the total number of cells.
ProgressCallback = Callable[[int, int], None]


class WouldBlock(Exception):
    """Raised before slow work when the caller's `Context` does not allow blocking."""


class DslEngine(Protocol):
    """Evaluates requests with the CuTe DSL. Tests substitute one that corrupts results."""

    def send_request(self, request: object, architecture: str | None, context: Context) -> Any: ...


@dataclass(frozen=True)
class Context:
    """The DSL engine and the callbacks that a computation runs with.

    `checkpoint` is called periodically during slow work, and cancels it by raising.
    """

    engine: DslEngine
    progress: ProgressCallback | None = None
    checkpoint: Callable[[], None] | None = None
    can_block: bool = True  # False on the UI thread
    is_cache_only: bool = False  # allows cached DSL replies, but no new request to the worker

    def check_interruption(self) -> None:
        """Raise `WouldBlock` unless `can_block` is set, then call `checkpoint`.

        Call this before slow work, and periodically during it.
        """
        if not self.can_block:
            raise WouldBlock
        if self.checkpoint:
            self.checkpoint()

    def report_progress(self, done_count: int, total_count: int) -> None:
        """Check for interruption, then report that `done_count` cells are processed."""
        self.check_interruption()
        if self.progress:
            self.progress(done_count, total_count)

    def send_request(self, request: object, architecture: str | None = None) -> Any:
        """Return the engine's value for `request`, evaluated for `architecture`."""
        return self.engine.send_request(request, architecture, self)

    def call_dsl(self, function_name: str, *arguments: object, **keywords: object) -> Any:
        """Return `cutlass.cute.<function_name>(*arguments, **keywords)`.

        The arguments and the result are converted between this package's types and the DSL's.
        """
        return self.send_request(make_cute_call(function_name, *arguments, **keywords))
