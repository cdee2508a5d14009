"""The client of the DSL's worker process, which restarts it after a crash or a timeout.

One I/O thread sends each request and reads its reply, and each caller waits for its own reply. An
interrupted caller can therefore neither truncate a request nor leave a reply in the pipe.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any

from layouts.algebra.protocol import WorkerReply, receive_message, send_message
from layouts.core.context import Context
from layouts.core.errors import (
    DslCrashError,
    DslError,
    DslMissingError,
    DslRejectedError,
    DslTimeoutError,
)

STARTUP_TIMEOUT = 180.0  # in seconds; the first import compiles the DSL's bytecode
REQUEST_TIMEOUT = 10.0
REPLY_CACHE_SIZE = 1024
POLL_INTERVAL = 0.05  # seconds between a waiting caller's checks for cancellation
# multiprocessing is not used, because it would rerun the caller's script. The working directory is
# removed from `sys.path`, so that a file beside a sheet is never imported.
_WORKER_BOOTSTRAP = (
    "import sys; sys.path[:] = [p for p in sys.path if p] + sys.argv[1:];"
    "from layouts.algebra.worker import main; main()"
)


class _PendingRequest:
    """A pickled request, and the queue that receives its reply or exception."""

    def __init__(self, message: bytes) -> None:
        self.message = message
        self.outcome: queue.SimpleQueue[WorkerReply | Exception] = queue.SimpleQueue()
        self.is_awaited = True


class WorkerEngine:
    """A `DslEngine` that evaluates requests in a worker process and caches the replies."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self._reply_cache: OrderedDict[bytes, WorkerReply] = OrderedDict()
        self._reset_state()
        atexit.register(self._stop_worker)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_state)

    def _reset_state(self) -> None:
        """Drop the worker and the request queue, initially and in a forked child.

        A forked child has no I/O thread, and the worker belongs to its parent.
        """
        if self.process:
            self.process.returncode = 0  # so that this process neither waits for it nor kills it
        self.process = None
        self._request_queue: queue.SimpleQueue[_PendingRequest] = queue.SimpleQueue()
        self._io_thread_lock = threading.Lock()

    def has_cached_reply(self, request: object, architecture: str | None) -> bool:
        return pickle.dumps((request, architecture)) in self._reply_cache

    def send_request(self, request: object, architecture: str | None, context: Context) -> Any:
        """Return the DSL's value for `request`, or raise `DslError`."""
        context.check_interruption()
        reply = self._get_reply(pickle.dumps((request, architecture)), context)
        if reply.kind == "invalid":
            raise DslRejectedError(f"the CuTe DSL returned an invalid layout: {reply.content}")
        if reply.kind == "refused":
            raise DslRejectedError(f"the CuTe DSL rejected the call: {reply.content}")
        return reply.content

    def _get_reply(self, message: bytes, context: Context) -> WorkerReply:
        """Return the reply to `message` from the LRU cache, or else from the worker.

        Most of a sheet's requests are unchanged after an edit.
        """
        reply = self._reply_cache.pop(message, None)
        if reply is None:
            reply = self._submit_request(message, context)
        self._reply_cache[message] = reply
        if len(self._reply_cache) > REPLY_CACHE_SIZE:
            self._reply_cache.popitem(last=False)
        return reply

    def _submit_request(self, message: bytes, context: Context) -> WorkerReply:
        """Queue `message` for the I/O thread, and return its reply or raise its error."""
        pending = _PendingRequest(message)
        try:
            self._request_queue.put(pending)
            outcome = self._wait_for_outcome(pending, context)
        finally:
            pending.is_awaited = False
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _wait_for_outcome(
        self, pending: _PendingRequest, context: Context
    ) -> WorkerReply | Exception:
        """Return the outcome of `pending`, starting the I/O thread if it is not running.

        `context` is polled for cancellation while waiting.
        """
        while True:
            if not self._io_thread_lock.locked():
                threading.Thread(target=self._run_io_loop, name="cute-dsl", daemon=True).start()
            with contextlib.suppress(queue.Empty):
                return pending.outcome.get(timeout=POLL_INTERVAL)
            context.check_interruption()

    def _run_io_loop(self) -> None:
        """Send queued requests to the worker forever, starting the worker when necessary."""
        # Linux sends the parent-death signal when the thread that started the child exits, so this
        # thread never exits.
        if not self._io_thread_lock.acquire(blocking=False):
            return
        while True:
            pending = self._request_queue.get()
            try:
                if self.process is None or self.process.poll() is not None:
                    self._start_worker()
                if pending.is_awaited:
                    pending.outcome.put(self._call_worker(pending.message, REQUEST_TIMEOUT))
            except Exception as error:
                self._stop_worker()
                pending.outcome.put(error)

    def _start_worker(self) -> None:
        """Replace the worker process, and wait until the new one has imported the DSL."""
        self._stop_worker()
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _WORKER_BOOTSTRAP, str(Path(__file__).parents[2])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,  # a buffer has a lock, which a fork can leave acquired
                start_new_session=True,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        except OSError as error:
            raise DslError(f"cannot start the CuTe DSL's process: {error.strerror}") from None
        if (handshake := self._call_worker(None, STARTUP_TIMEOUT)).kind == "missing":
            raise DslMissingError(
                f"the CuTe DSL is required, but failed to import ({handshake.content}); install "
                "nvidia-cutlass-dsl, which is available for Linux and Windows"
            )

    def _call_worker(self, message: bytes | None, timeout: float) -> WorkerReply:
        """Send `message` and return the worker's reply, or its handshake if `message` is None.

        Kill the worker and raise `DslTimeoutError` after `timeout` seconds. Raise `DslCrashError`
        if the worker exits.
        """
        process, timed_out = self.process, threading.Event()
        assert process and process.stdin and process.stdout

        def kill_worker() -> None:
            timed_out.set()
            process.kill()

        watchdog = threading.Timer(timeout, kill_worker)
        watchdog.daemon = True
        watchdog.start()
        try:
            if message is not None:
                send_message(process.stdin.fileno(), message)
            reply: WorkerReply = receive_message(process.stdout.fileno())
            return reply
        except (OSError, EOFError):
            exit_status = process.wait()
        finally:
            watchdog.cancel()
        if timed_out.is_set():
            raise DslTimeoutError(f"the CuTe DSL timed out after {timeout:g} s, and was restarted")
        cause = (
            signal.Signals(-exit_status).name if exit_status < 0 else f"exit status {exit_status}"
        )
        raise DslCrashError(f"the CuTe DSL crashed ({cause}), and was restarted")

    def _stop_worker(self) -> None:
        process, self.process = self.process, None
        if process:
            with process:  # closes the pipes and waits for the exit
                process.kill()


ENGINE = WorkerEngine()
