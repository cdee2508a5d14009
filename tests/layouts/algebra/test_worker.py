"""Tests that the DSL worker process restarts and never outlives its parent."""

import itertools
import os
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

import layouts
from layouts import Layout
from layouts.algebra import engine
from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.errors import DslCrashError, DslTimeoutError
from tests.support.evaluation import REPOSITORY_ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux signals")


UNIQUE_EXTENTS = itertools.count(1000)


def get_worker_process():
    """Start the worker if necessary, and return it as a psutil process."""
    assert is_worker_responsive()
    return psutil.Process(engine.ENGINE.process.pid)


def is_worker_responsive():
    """Send an uncached request and return whether the reply is correct."""
    extent = next(UNIQUE_EXTENTS)  # a new extent avoids the reply cache
    return str(layouts.evaluate(f"coalesce((2,{extent}):(1,2))")) == f"{2 * extent}:1"


def start_script(tmp_path, source, **options):
    """Start Python on `source`, with `tmp_path`/site and the project on PYTHONPATH."""
    path = tmp_path / "script.py"
    path.write_text(source)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}:{REPOSITORY_ROOT}"}
    command = [sys.executable, path]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, **options)


def test_worker_crash_raises_and_next_call_succeeds():
    with pytest.raises(DslCrashError):
        BLOCKING_CONTEXT.call_dsl("logical_product", Layout((2, 2), (3, 4)), Layout(3, 1))
    assert is_worker_responsive()


def test_worker_timeout_raises_and_next_call_succeeds(monkeypatch):
    worker = get_worker_process()
    worker.suspend()
    with monkeypatch.context() as patch:
        patch.setattr(engine, "REQUEST_TIMEOUT", 0.2)
        with pytest.raises(DslTimeoutError):
            is_worker_responsive()
    assert not worker.is_running()
    assert is_worker_responsive()


def test_suspended_worker_exits_when_parent_is_killed(tmp_path):
    source = "import layouts, time\nprint(layouts.evaluate('coalesce((2,4))'), flush=True)\n"
    with start_script(tmp_path, source + "time.sleep(600)") as program:
        assert program.stdout.readline() == "8:1\n"  # the script needs no __main__ guard
        (child,) = psutil.Process(program.pid).children()
        child.suspend()
        program.send_signal(signal.SIGKILL)
    exited, alive = psutil.wait_procs([child], timeout=5)
    assert exited or alive[0].status() == psutil.STATUS_ZOMBIE


def test_interrupt_leaves_no_stale_reply(tmp_path):
    source = """import random, signal, layouts
signal.signal(signal.SIGALRM, signal.default_int_handler)
layouts.evaluate("coalesce((2,2))")
rng, interrupts = random.Random(1), 0
for n in range(3, 300):
    try:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.0001, 0.004))
        layouts.evaluate(f"make_ordered_layout((2,3,{n}), (2,0,1))")
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        interrupts += 1
    assert str(layouts.evaluate(f"recast_layout(32, 16, ({n},8):(8,1))")) == f"({n},4):(4,1)"
print(interrupts > 0)
"""
    with start_script(tmp_path, source) as program:
        assert program.stdout.read() == "True\n"


def test_fork_during_concurrent_evaluation_succeeds(tmp_path):
    source = """import itertools, os, signal, threading, time, layouts
signal.alarm(150)
def work():
    for n in itertools.count(2):
        assert layouts.evaluate(f"coalesce((2,{n}))").size == 2 * n
threading.Thread(target=work, daemon=True).start()
for wait in (0.05, 0.1, 2):  # while it loads the operations, starts the DSL, and asks it
    time.sleep(wait)
    if not os.fork():
        signal.alarm(100)
        os.write(1, f"{layouts.evaluate('coalesce((3,5))')} ".encode())  # one write, so none mix
        os._exit(0)
for _ in range(3):
    os.wait()
print(layouts.evaluate("coalesce((7,5))"))
"""
    with start_script(tmp_path, source) as program:
        assert program.stdout.read().split() == ["15:1"] * 3 + ["35:1"]


def test_canceled_request_returns_without_killing_worker():
    worker, checkpoints = get_worker_process(), itertools.count()

    def cancel_request():
        if next(checkpoints):
            raise TimeoutError

    worker.suspend()
    with pytest.raises(TimeoutError):
        replace(BLOCKING_CONTEXT, checkpoint=cancel_request).call_dsl(
            "size", (next(UNIQUE_EXTENTS), 3)
        )
    worker.resume()
    assert is_worker_responsive() and worker.is_running()


def test_worker_never_imports_from_working_directory(tmp_path):
    sheets = tmp_path / "sheets"
    sheets.mkdir()
    (sheets / "cutlass.py").write_text("raise SystemExit")
    source = "import layouts\nprint(layouts.evaluate('coalesce((2,4))'))"
    with start_script(tmp_path, source, cwd=sheets) as program:
        assert program.stdout.read() == "8:1\n"


def test_without_dsl_literals_evaluate_and_operations_name_package(tmp_path):
    (tmp_path / "site").mkdir()
    block_import = "import sys\nsys.modules['cutlass'] = None"
    (tmp_path / "site" / "sitecustomize.py").write_text(block_import)
    source = """import layouts
print(layouts.validate("composition(Swizzle<1,0,1>{}, make_layout((2,2), (2,1)))", "i*2 + (i^j)"))
try:
    layouts.evaluate("coalesce((2,4))")
except layouts.LayoutError as error:
    print(error)
"""
    with start_script(tmp_path, source) as program:
        verdict, message = program.stdout.read().splitlines()
    assert verdict == "PASS"
    assert "nvidia-cutlass-dsl" in message
