"""Predefined `Context` objects that use the real DSL engine."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

from layouts.core.context import Context, WouldBlock
from layouts.core.dsl_requests import DslSymbol
from layouts.core.errors import LayoutError
from layouts.core.import_lock import IMPORT_LOCK


class _LazyEngine:
    """Imports the engine on the first request, so that sheets with no algebra start faster."""

    def send_request(self, request: object, architecture: str | None, context: Context) -> Any:
        context.check_interruption()
        with IMPORT_LOCK:
            from layouts.algebra.engine import ENGINE

        if context.is_cache_only and not ENGINE.has_cached_reply(request, architecture):
            raise WouldBlock
        return ENGINE.send_request(request, architecture, context)


def make_cache_only_context(timeout: float) -> Context:
    """Return a context that uses only cached DSL replies and expires after `timeout` seconds.

    It is for lines that were just evaluated with other values. A cache miss or the expiry raises
    `WouldBlock`.
    """
    deadline = time.monotonic() + timeout

    def check_deadline() -> None:
        if time.monotonic() > deadline:
            raise WouldBlock

    return Context(BLOCKING_CONTEXT.engine, checkpoint=check_deadline, is_cache_only=True)


BLOCKING_CONTEXT = Context(_LazyEngine())
NONBLOCKING_CONTEXT = Context(BLOCKING_CONTEXT.engine, can_block=False)


def prestart_worker() -> None:
    """Start the DSL's worker in the background, so that it is ready for the first request."""
    with IMPORT_LOCK:  # import on this thread, since the caller may import other modules next
        from layouts.algebra.engine import ENGINE

    def request_version() -> None:
        with contextlib.suppress(LayoutError):  # the first real request raises the error again
            ENGINE.send_request(DslSymbol("__version__"), None, BLOCKING_CONTEXT)

    threading.Thread(target=request_version, daemon=True).start()
