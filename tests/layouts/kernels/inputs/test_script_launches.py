"""Each distinct launch of a script is audited, repeats are counted, and the rest are gaps."""

import os
import subprocess
import sys

import pytest

import layouts

PYTHON = os.environ.get("AUDIT_PYTHON", sys.executable)
pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="the DSL has no wheel for macOS")

SCALE = """
import numpy as np, cutlass, cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.runtime import from_dlpack

@cute.kernel
def scale(x: cute.Tensor, y: cute.Tensor, shift: Int32, alpha: Float32, seed: Int32):
    thread = cute.arch.thread_idx()[0]
    y[thread + shift] = x[thread] * alpha + Float32(seed)

@cute.jit
def launch(x, y, shift: Int32, alpha: Float32, seed: Int32, count: Int32):
    for step in range(count):
        scale(x, y, shift * step, alpha, seed).launch(grid=(1, 1, 1), block=(32, 1, 1))

def make_tensor(size=64):
    return from_dlpack(np.zeros(size, np.float32)).mark_layout_dynamic()

x, y = make_tensor(), make_tensor()
compiled = cute.compile(launch, x, y, 0, 1.0, 0, 1)
"""


def audit_source(directory, source):
    (directory / "script.py").write_text(source)
    audit = layouts.audit(directory / "script.py", python=PYTHON, timeout=120)
    assert audit.failure is None
    return audit


def summarize_launches(audit):
    """Return the launch count and the error codes of each distinct launch."""
    return [
        (
            kernel.launch_count,
            {finding.code for finding in kernel.findings if finding.severity == "error"},
        )
        for kernel in audit.kernels
    ]


def test_values_that_no_address_depends_on_make_repeats(tmp_path):
    calls = """
for step in range(1000):
    compiled(x, y, 0, 1.0, 0, 1)
for step in range(50):
    compiled(make_tensor(), make_tensor(), 0, step / 7, step, 2)
"""
    audit = audit_source(tmp_path, SCALE + calls)
    assert (summarize_launches(audit), audit.gaps) == ([(1100, set())], ())


def test_a_later_launch_with_another_size_argument_or_aliasing_is_audited(tmp_path):
    calls = """
compiled(x, y, 0, 1.0, 0, 1)
compiled(x, make_tensor(31), 0, 1.0, 0, 1)
compiled(x, y, 20, 1.0, 0, 3)  # the shifts are 0, 20 and 40
array = np.zeros(256, np.float32)
array = array[-array.ctypes.data % 256 // 4 :]
source, target = (from_dlpack(array[i : i + 64]).mark_layout_dynamic() for i in (0, 4))
compiled(source, target, 0, 1.0, 0, 1)
"""
    audit = audit_source(tmp_path, SCALE + calls)
    overrun = (1, {"out-of-bounds"})
    assert summarize_launches(audit) == [(2, set()), overrun, (1, set()), overrun, (1, {"race"})]


def test_launches_past_the_budget_are_a_gap_at_their_call(tmp_path):
    audit = audit_source(tmp_path, SCALE + "compiled(x, y, 1, 1.0, 0, 34)")  # the last overruns
    assert summarize_launches(audit) == [(1, set())] * 16
    (gap,) = audit.gaps
    assert "omits 18 more" in gap.message and gap.line == SCALE.count("\n") + 1
    assert audit.verdict == "UNKNOWN"


def test_calls_that_are_not_captured_are_gaps(tmp_path):
    calls = """
import sys
sys.modules["_cute_inspect_tracer.cute_dsl.compiled_function_stub"]._MAX_CAPTURED_CALLS = 3
compiled = cute.compile(launch, *[from_dlpack(np.zeros(64, np.float32))] * 2, 0, 1.0, 0, 1)
x, y = (from_dlpack(np.zeros(64, np.float32)) for _ in "xy")
compiled(x, y, 0, 1.0, 0, 1)
compiled(x, y, 0)
for seed in range(9):
    compiled(x, y, 0, 1.0, seed, 1)
"""
    audit = audit_source(tmp_path, SCALE + calls)
    failed_call, omitted_calls = audit.gaps
    assert "could not be captured" in failed_call.message
    assert "later ones are not audited" in omitted_calls.message


def test_a_host_branch_on_device_memory_is_a_gap(tmp_path):
    calls = """
@cute.jit
def launch_twice(x, y):
    scale(x, y, 0, 1.0, 0).launch(grid=(1, 1, 1), block=(32, 1, 1))
    if x[0] > 0:
        scale(x, y, 99, 1.0, 0).launch(grid=(1, 1, 1), block=(32, 1, 1))

launch_twice(x, y)
"""
    (gap,) = audit_source(tmp_path, SCALE + calls).gaps
    assert "after the first" in gap.message and "branches" in gap.message


def test_a_launch_in_a_thread_or_an_exit_handler_is_audited(tmp_path):
    calls = """
import atexit, threading
compiled(x, y, 0, 1.0, 0, 1)
threading.Timer(0.2, compiled, [x, make_tensor(31), 0, 1.0, 0, 1]).start()
atexit.register(compiled, x, y, 40, 1.0, 0, 2)
"""
    overrun = (1, {"out-of-bounds"})
    assert summarize_launches(audit_source(tmp_path, SCALE + calls)) == [(2, set()), *[overrun] * 2]


WORKER = """
import multiprocessing, time

def run_worker():
    time.sleep(0.5)
    {statement}

if __name__ == "__main__":
    launch(x, y, 0, 1.0, 0, 1)
    multiprocessing.get_context("{method}").Process(target=run_worker).start()
"""


@pytest.mark.parametrize(
    ("method", "statement", "gap_count"),
    [
        ("fork", "launch(x, y, 0, 1.0, 0, 1)", 2),  # the trace and the launch
        ("spawn", "cute.compile(launch, x, y, 0, 1.0, 0, 1)", 1),
        ("spawn", "pass", 0),
    ],
)
def test_kernel_in_worker_process_is_a_gap(tmp_path, method, statement, gap_count):
    definitions = SCALE.partition("compiled =")[0]
    audit = audit_source(tmp_path, definitions + WORKER.format(method=method, statement=statement))
    assert ["worker process" in gap.message for gap in audit.gaps] == [True] * gap_count
    assert audit.verdict == ("UNKNOWN" if gap_count else "PASS")


def test_python_subprocess_is_a_gap_even_without_kernels(tmp_path):
    source = """import os, subprocess, sys, cutlass
subprocess.run(["true", "other.py"])
subprocess.run([sys.executable, "-c", "pass"])
os.system(f"cd . && {sys.executable} -c pass")
"""
    audit = audit_source(tmp_path, source)
    assert [gap.line for gap in audit.gaps] == [3, 4] and audit.verdict == "UNKNOWN"


GATHER = """
import torch, cutlass.cute as cute
from cutlass.cute.runtime import from_dlpack

@cute.kernel
def gather(x: cute.Tensor, indices: cute.Tensor, y: cute.Tensor):
    thread = cute.arch.thread_idx()[0]
    y[thread] = x[indices[thread]]

@cute.jit
def launch(x, indices, y):
    gather(x, indices, y).launch(grid=(1, 1, 1), block=(32, 1, 1))

indices = torch.arange(32, dtype=torch.int32, device="cuda")
rows = torch.zeros(40, 64, device="cuda")
tensors = [from_dlpack(x) for x in (torch.zeros(32, device="cuda"), indices)]
compiled = cute.compile(launch, *tensors, from_dlpack(rows[0]))
for row in rows:
    compiled(*tensors, from_dlpack(row))
indices[5] = 32
compiled(*tensors, from_dlpack(row))
"""


def test_the_same_pointers_with_other_indices_are_another_launch(tmp_path):
    if subprocess.run([PYTHON, "-c", "import torch"], capture_output=True).returncode:
        pytest.skip("needs torch")
    audit = audit_source(tmp_path, GATHER)
    assert summarize_launches(audit) == [(40, set()), (1, {"out-of-bounds"})]


def test_an_old_python_is_refused_in_one_line(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 11, 7)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(layouts.LayoutError, match=r"is Python 3\.11, .* needs 3\.12 or later"):
        audit_source(tmp_path, SCALE)
