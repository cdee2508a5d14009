"""The parent's handle on one run of `callback_worker`."""

from __future__ import annotations

import atexit
import contextlib
import marshal
import os
import queue
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from layouts.core.errors import LayoutError

PIPE_BYTES = 1 << 18  # so that a table of 128x128 is sent in one write
type Location = tuple[str, int] | None  # a file and a 1-based line


class CallbackProcess:
    """A child process that executes `file`. It writes to stderr unless `captures_output` is set.

    `position` is the index of the running call and its location, as last reported.
    """

    def __init__(self, file: Path, *, captures_output: bool) -> None:
        self.position: tuple[int, Location] = 0, None
        self._messages: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._kill_lock, self._is_killed = threading.Lock(), False
        child_end, self._parent_pipe = os.pipe()
        worker = str(Path(__file__).with_name("callback_worker.py"))
        output_mode = "capture" if captures_output else "inherit"
        try:
            self._process = subprocess.Popen(
                # Without -B, an imported file that is saved twice in a second has stale bytecode.
                [sys.executable, "-B", "-P", worker, str(file), output_mode, str(child_end)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL if captures_output else None,
                pipesize=PIPE_BYTES,
                pass_fds=[child_end] if os.name == "posix" else [],
                start_new_session=True,  # so that it has no terminal, and its own process group
            )
        except OSError as error:
            os.close(self._parent_pipe)
            raise LayoutError(f"cannot start a process for {file}: {error.strerror}") from None
        finally:
            os.close(child_end)
        atexit.register(self.kill)
        threading.Thread(target=self._read_messages, daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return not self._is_killed and self._process.poll() is None

    def send_request(self, *request: Any) -> None:
        """Send `request`. If the process has exited, `receive_message` reports that."""
        assert self._process.stdin
        self.position = 0, None
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(marshal.dumps(request))
            self._process.stdin.flush()

    def receive_message(self, timeout: float) -> tuple[Any, ...] | None:
        """Return the next message, or None after `timeout` seconds.

        After the process has exited, the message is `("exited", cause)`.
        """
        with contextlib.suppress(queue.Empty):
            return self._messages.get(timeout=timeout)
        if self.is_alive:
            return None
        self.kill()
        status = self._process.returncode
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return "exited", cause

    def kill(self) -> None:
        """Kill and reap the process, on POSIX with any processes that it started."""
        with self._kill_lock:
            if self._is_killed:
                return
            self._is_killed, process = True, self._process
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
            process.wait()
            os.close(self._parent_pipe)
            assert process.stdin
            with contextlib.suppress(OSError):
                process.stdin.close()
            atexit.unregister(self.kill)

    def _read_messages(self) -> None:
        assert self._process.stdout
        with self._process.stdout as stream, contextlib.suppress(EOFError, OSError, ValueError):
            while True:
                message = marshal.loads(marshal.load(stream))
                if message[0] == "running":
                    self.position = message[1:]
                else:
                    self._messages.put(message)
