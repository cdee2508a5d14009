"""Run a subprocess in a pseudo-terminal."""

import contextlib
import os
import select
import subprocess

TIMEOUT_SECONDS = 120


class PseudoTerminal:
    """A process attached to a new pseudo-terminal. Leaving the context kills the process."""

    def __init__(self, command, column_count, row_count, cwd=None):
        import fcntl
        import struct
        import termios

        self.master_fd, slave_fd = os.openpty()
        fcntl.ioctl(
            slave_fd, termios.TIOCSWINSZ, struct.pack("HHHH", row_count, column_count, 0, 0)
        )
        environment = {
            name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")
        }
        self.process = subprocess.Popen(
            command,
            cwd=cwd,
            stdin=slave_fd,
            stdout=slave_fd,
            stderr=slave_fd,
            env=environment | {"TERM": "xterm-256color", "COLORTERM": "truecolor"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave_fd)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.hang_up()

    def send(self, keys):
        os.write(self.master_fd, keys)

    def read(self, timeout):
        """Return the next chunk of output, or b"" if none arrives within `timeout` seconds."""
        readable, _, _ = select.select([self.master_fd], [], [], timeout)
        return os.read(self.master_fd, 1 << 20) if readable else b""

    def read_until(self, expected):
        """Read until the bytes `expected` appear, and return the last part of the output."""
        output = b""
        while expected not in output:
            chunk = self.read(TIMEOUT_SECONDS)
            assert chunk, f"{expected} did not appear before the timeout"
            output = output[-len(expected) :] + chunk
        return output

    def drain(self, timeout):
        """Discard output until none arrives for `timeout` seconds."""
        while self.read(timeout):
            pass

    def hang_up(self):
        """Close the master side, as closing a terminal window does."""
        if self.master_fd is not None:
            os.close(self.master_fd)
            self.master_fd = None

    def wait(self):
        """Discard the remaining output and return the process's exit status."""
        if self.master_fd is not None:
            with contextlib.suppress(OSError):  # Linux raises EIO once the slave side is closed
                self.drain(TIMEOUT_SECONDS)
        return self.process.wait(TIMEOUT_SECONDS)
