"""A file of well-behaved and faulty callbacks, and a check that a process has ended."""

import time
from pathlib import Path

CALLBACK_SOURCE = """\
import ctypes, itertools, os, subprocess, sys

def kernel_offset(row, col):
    assert type(row) is type(col) is int
    return row * 64 + (col ^ (row % 8 * 8))

def divide(row, col):
    return 1 // (row * 64 + col - 131)

def spin(row, col):
    while (row, col) == (1, 2): pass
    return 0

def hold_gil(row, col):
    child = subprocess.Popen(["sleep", "60"])
    print(os.getpid(), child.pid, flush=True)
    return sum(itertools.repeat(1))

def print_offset(row, col):
    print("[bold]at", row, col)
    os.write(1, b"")
    return row * 64 + col

def raise_stop(row, col): raise StopIteration
def call_exit(row, col): sys.exit(3)
def read_input(row, col): return int(input())
def exit_process(row, col): os._exit(0)
def read_null(row, col): return ctypes.string_at(0)
def return_float(row, col): return row / 2
def return_text(row, col): return {}
def return_huge(row, col): return 1 << 63
def get_pid(index): return os.getpid()
def pad(row, col): return None if col > 2 else (row, col)
def scale(row, col, stride): return row * stride + col
counter = itertools.count()
def count_calls(*coordinate): return next(counter)
"""


def is_process_running(pid):
    """Return whether the process `pid` exists and is not a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def wait_until_exited(pid, timeout=10):
    deadline = time.monotonic() + timeout
    while is_process_running(pid):
        assert time.monotonic() < deadline, f"process {pid} is still running"
        time.sleep(0.01)
