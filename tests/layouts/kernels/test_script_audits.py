"""Tests of `audit` on scripts.

$AUDIT_PYTHON selects another interpreter for tracing, as `make tracer` does.
"""

import functools
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

import layouts
from inspector.files import EXAMPLES
from inspector.tui.app import InspectorApp
from inspector.tui.open_requests import OpenAuditRequest
from layouts.kernels.subprocesses import PrewarmedProcess, run_subprocess
from tests.support.cli_runner import run_cli_in_process
from tests.support.evaluation import DATA_DIRECTORY, evaluate_layout
from tests.support.tui_driver import (
    get_details_text,
    go_to_line,
    press_keys,
    wait_until,
    wait_until_idle,
)

PYTHON = os.environ.get("AUDIT_PYTHON", sys.executable)
TRANSPOSE_SCRIPT = (EXAMPLES / "transpose.py").read_text().replace("(1024, 1024)", "(128, 128)")
AUDIT_COMMAND = [sys.executable, "-m", "inspector", "audit", "--python", PYTHON]
SAVED_AUDIT_PATH = DATA_DIRECTORY / "audit-format-1.json"
PTX_ARGUMENTS = [str(DATA_DIRECTORY / "kernels" / "cuda-transpose-0.ptx"), "--block", "32,8"]
pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="the DSL has no wheel for macOS")


run_audit_cli = functools.partial(run_cli_in_process, "audit", "--python", PYTHON)


def audit_script(directory, source, *arguments):
    """Audit `source` as a script in `directory`, and return the process and its JSON report."""
    (directory / "script.py").write_text(source)
    process = run_audit_cli("script.py", "--format", "json", *arguments, cwd=directory)
    return process, json.loads(process.stdout)


def find_line_number(text, substring):
    return next(
        line_number for line_number, line in enumerate(text.splitlines(), 1) if substring in line
    )


def test_suggested_fix_removes_transpose_bank_conflict(tmp_path):
    process, report = audit_script(tmp_path, TRANSPOSE_SCRIPT, "--check")
    (kernel,) = report["kernels"]
    # Nsight Compute's counts for dsl-transpose-plain.ptx and dsl-transpose-swizzled.ptx.
    assert (process.returncode, kernel["wavefronts"], kernel["ideal"], kernel["sectors"]) == (
        1,
        1056,
        64,
        256,
    )
    expected_access = {
        "line": find_line_number(TRANSPOSE_SCRIPT, "= tile[lane"),
        "op": "ld",
        "tensor": "transpose.tile",
    }
    assert expected_access.items() <= kernel["accesses"][0].items()
    tile = next(value for value in kernel["values"] if value["name"] == "transpose.tile")
    assert (tile["line"], tile["layout"]) == (
        find_line_number(TRANSPOSE_SCRIPT, "alloc_smem"),
        "(32,32):(32,1)",
    )
    declaration = "tile_layout = cute.make_layout((32, 32), stride=(32, 1))"
    process, report = audit_script(
        tmp_path,
        TRANSPOSE_SCRIPT.replace(declaration, kernel["fixes"][0]["declaration"]),
        "--check",
    )
    assert (process.returncode, report["kernels"][0]["wavefronts"]) == (0, 64)


def test_padded_tile_overrun_reports_required_bytes(tmp_path):
    _, report = audit_script(
        tmp_path, TRANSPOSE_SCRIPT.replace("stride=(32, 1))", "stride=(33, 1))")
    )
    (overrun,) = report["kernels"][0]["findings"]
    assert overrun["fix"].startswith(f"allocate {4 * (31 * 33 + 32):,} bytes")


def test_partial_fix_reports_saved_wavefronts():
    file = DATA_DIRECTORY / "kernels" / "cuda-stencil-1.ptx"
    (kernel,) = layouts.audit(file, block=(16, 16), param=(1 << 28, 1 << 29, 50)).kernels
    (finding,) = (finding for finding in kernel.findings if finding.code == "bank-conflict")
    assert finding.fix.endswith("which removes 2 of 32 excess wavefronts")


TWO_KERNEL_SCRIPT = """
import sys, numpy, cutlass, cutlass.cute as cute
from cutlass.cute.runtime import from_dlpack, make_fake_tensor
from helper import put

@cute.kernel
def rows(a: cute.Tensor, count: cutlass.Int32):
    thread, _, _ = cute.arch.thread_idx()
    tiles = cute.local_tile(a, (32, 4), (0, None))
    op = cute.nvgpu.warp.MmaF16BF16Op(cutlass.Float16, cutlass.Float32, (16, 8, 16))
    mma = cute.make_tiled_mma(op)
    for k in range(count):
        put(tiles, thread, k)

@cute.kernel
def columns(a: cute.Tensor):
    a[0, cute.arch.thread_idx()[0]] = 1.0

@cute.jit
def both(a, count: cutlass.Int32):
    rows(a, count).launch(grid=(cute.ceil_div(a.shape[0], 32), 1, 1), block=(32, 1, 1))
    columns(a).launch(grid=(1, 1, 1), block=(32, 1, 1))

print("the script's own output", sys.argv[1:], open("helper.py").readline())
if sys.argv[1] == "fake":
    cute.compile(both, make_fake_tensor(cutlass.Float32, (cute.sym_int(), 40), (40, 1)), 0)
else:
    both(from_dlpack(numpy.zeros((96, 40), numpy.float32)).mark_layout_dynamic(), 5)
    raise KeyError("too late")
"""
HELPER_MODULE = "def put(tiles, thread, k):\n    tiles[thread, 0, k] = 0.0\n"


def test_launch_supplies_sizes_and_trace_survives_script_failure(tmp_path, capfd):
    (tmp_path / "helper.py").write_text(HELPER_MODULE)
    process, report = audit_script(tmp_path, TWO_KERNEL_SCRIPT, "real", "--flag", "--", "--format")
    assert process.returncode == 2 and "KeyError" in report["failure"]
    stderr = capfd.readouterr().err
    assert "['real', '--flag', '--format']" in stderr and 'raise KeyError("too' in stderr
    rows, columns = report["kernels"]
    assert (rows["name"], rows["grid"], rows["sectors"]) == ("rows", [3, 1, 1], 5 * 32)
    assert columns["sectors"] in (4, 5)  # NumPy does not align an array to a sector
    assert rows["accesses"][0]["line"] == find_line_number(TWO_KERNEL_SCRIPT, "put(tiles")
    values = {value["name"]: value for value in rows["values"]}
    assert values["rows.tiles"]["layout"] == "(32,4,10):(40,1,4)"
    assert values["rows.mma.A"]["layout"] == "((4,8),((2,2,2),(1,1))):((32,1),((16,8,128),(0,0)))"


def test_fake_tensor_of_unknown_size_marks_audit_incomplete(tmp_path):
    (tmp_path / "helper.py").write_text(HELPER_MODULE)
    rows = audit_script(tmp_path, TWO_KERNEL_SCRIPT, "fake")[1]["kernels"][0]
    access = rows["accesses"][0]
    assert (rows["complete"], access["status"], access["cut"]) == (False, "needs-parameter", True)


HOST_LOGIC_SCRIPT = """
import argparse, cutlass, cutlass.cute as cute

@cute.kernel
def fill(step: cutlass.Int32):
    layout = cute.make_layout(4096)
    tile = cute.make_tensor(cute.arch.get_dyn_smem(cutlass.Float32), layout)
    tile[cute.arch.thread_idx()[0] * step] = 1.0

@cute.jit
def launch(n: cutlass.Int32, cluster: cutlass.Constexpr):
    step = cutlass.Int32(0)
    for k in range(n):
        step += k
    if n > 2:
        step += 2
    fill(step).launch(
        grid=(n * cluster, 2, 1), block=(32, 1, 1), cluster=(cluster, 1, 1), smem=n * 1024
    )

parser = argparse.ArgumentParser()
parser.add_argument("--cluster", type=int)
launch(4, parser.parse_args().cluster)
"""


def test_host_code_determines_launch_and_script_receives_cluster_flag(tmp_path):
    (kernel,) = audit_script(tmp_path, HOST_LOGIC_SCRIPT, "--cluster", "2")[1]["kernels"]
    launch = [kernel[key] for key in ("grid", "cluster", "dynamic_shared")]
    assert launch == [[8, 2, 1], [2, 1, 1], 4096]
    assert kernel["wavefronts"] == 8  # the stride is 0 + 1 + 2 + 3 + 2 words


def test_torch_tensors_need_no_gpu(tmp_path):
    if subprocess.run([PYTHON, "-c", "import torch"], capture_output=True).returncode:
        pytest.skip("needs torch")
    epilogue = """
    import torch
    a = torch.randn(64, 64, device="cuda")
    b = torch.empty_like(a).cuda()
    assert a.is_cuda and torch.cuda.is_available()
    launch(*(cute.runtime.from_dlpack(x) for x in (a, b)))
    torch.cuda.synchronize()
    torch.testing.assert_close(b, a.T)
    assert (b == a.T).all()
"""
    process, report = audit_script(tmp_path, TRANSPOSE_SCRIPT + epilogue)
    assert process.returncode == 0 and "check of the results" in report["notes"][0]
    assert [(kernel["wavefronts"], kernel["sectors"]) for kernel in report["kernels"]] == [
        (1056, 256)
    ] * 2


HANGING_SCRIPT = """import os, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(500)"])
open("pids.part", "w").write(f"{os.getpid()} {child.pid}")
os.rename("pids.part", "pids")
time.sleep(500)"""


@pytest.mark.parametrize("stop_reason", ["ctrl+c", "time"])
def test_interrupt_or_timeout_kills_all_subprocesses(tmp_path, stop_reason):
    (tmp_path / "stuck.py").write_text(HANGING_SCRIPT)
    timeout = "10" if stop_reason == "time" else "400"
    command = [*AUDIT_COMMAND, "stuck.py", "--timeout", timeout]
    # A shell's background job ignores SIGINT, and the child process would inherit that.
    restore_sigint = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint
    ) as process:
        while not (tmp_path / "pids").exists() and process.poll() is None:
            time.sleep(0.05)
        pids = (tmp_path / "pids").read_text().split() if (tmp_path / "pids").exists() else []
        descendants = [psutil.Process(int(pid)) for pid in pids]
        if stop_reason == "ctrl+c":
            process.send_signal(signal.SIGINT)
        stderr = process.communicate()[1]
    assert process.returncode and ("timed out" in stderr) == (stop_reason == "time")
    for survivor in psutil.wait_procs(descendants, timeout=2)[1]:
        assert survivor.status() == psutil.STATUS_ZOMBIE


def contains_json(actual, expected):
    """Return whether `actual` equals `expected`, ignoring keys that a later release added."""
    if isinstance(expected, dict):
        return all(key in actual and contains_json(actual[key], expected[key]) for key in expected)
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(contains_json, actual, expected))
    return actual == expected


def test_saved_audit_format_1_loads_without_loss():
    saved, reloaded = (
        json.loads(SAVED_AUDIT_PATH.read_text()),
        json.loads(run_audit_cli(SAVED_AUDIT_PATH, "--format", "json").stdout),
    )
    assert contains_json(reloaded, saved | {"audit_format": 2})
    assert [
        (finding["code"], finding["line"]) for finding in reloaded["kernels"][0]["findings"]
    ] == [("bank-conflict", 24)]


@pytest.mark.parametrize(
    ("old", "new", "expected_error"),
    [
        ('"audit_format": 1', '"audit_format": 3', "audit format 3"),
        ('"line": 24', '"line": "24"', ".line"),
        ('"tile": 0', '"tile": 7', "inconsistent fields"),
        ("}", "", "not a valid saved audit"),
    ],
)
def test_corrupt_saved_audit_is_rejected(tmp_path, old, new, expected_error):
    (tmp_path / "a.json").write_text(SAVED_AUDIT_PATH.read_text().replace(old, new))
    process = run_audit_cli(tmp_path / "a.json")
    assert process.returncode == 2 and expected_error in process.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (PTX_ARGUMENTS[:1], "--block"),
        ([*PTX_ARGUMENTS, *["--param", "1"] * 4], "takes 3 parameters"),
        ([*PTX_ARGUMENTS, "--kernel", "other"], "no kernel named other"),
        ([*PTX_ARGUMENTS, "--blok", "3"], "unrecognized argument --blok"),
        (["absent.py"], "cannot read"),
        ([EXAMPLES / "transpose.py", "--python", "/no/python"], "cannot run"),
    ],
)
def test_invalid_arguments_report_cause(arguments, expected_error):
    process = run_audit_cli(*arguments)
    assert process.returncode == 2 and expected_error in process.stderr


async def test_audit_screen_explains_conflict_and_suggests_swizzle():
    app = InspectorApp(OpenAuditRequest(layouts.audit(SAVED_AUDIT_PATH)))
    async with app.run_test(size=(200, 50)) as pilot:
        await wait_until_idle(pilot)
        assert "lanes 0-31 access 32 different" in get_details_text(pilot, "Why")
        assert (
            "= tile[lane"
            in app.main_screen.editor.document[app.main_screen.editor.cursor_location[0]]
        )
        await press_keys(pilot, "f4")
        await wait_until(pilot, lambda text: "cute.make_swizzle(5, 0, 5)" in text)
        await press_keys(pilot, "escape")
        await go_to_line(pilot, "    read =")
        await press_keys(pilot, "f5")
    assert str(evaluate_layout(app.document.text)) == "(32,32):(1024,1)"


async def test_audit_screen_reruns_on_file_change(tmp_path):
    file, kernel_directory = tmp_path / "k.ptx", DATA_DIRECTORY / "kernels"
    file.write_text((kernel_directory / "dsl-transpose-plain.ptx").read_text())
    run_audit = functools.partial(layouts.audit, file)
    async with InspectorApp(OpenAuditRequest(run_audit(), run_audit)).run_test(
        size=(200, 50)
    ) as pilot:
        await wait_until_idle(pilot)
        await wait_until(pilot, lambda _: "1,056 wavefronts" in get_details_text(pilot))
        file.write_text((kernel_directory / "dsl-transpose-padded.ptx").read_text())
        await wait_until(pilot, lambda _: "64 wavefronts (ideal 64)" in get_details_text(pilot))


TMA_SCRIPT = """
import cutlass
import cutlass.cute as cute
from cutlass.cute.nvgpu import cpasync

@cute.kernel
def load(atom: cute.CopyAtom):
    pass

@cute.jit
def launch(source: cute.Tensor):
    tile = cute.make_layout((32, 64), stride=(PITCH, 1))
    atom, _ = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), source, tile, (32, 64))
    load(atom).launch(grid=(1, 1, 1), block=(32, 1, 1))

source = cute.runtime.make_fake_compact_tensor(
    cutlass.Float16, (256, 128), stride_order=(1, 0), assumed_align=16
)
cute.compile(launch, source)
"""


@pytest.mark.parametrize(("pitch", "status", "verdict"), [(64, 0, "64x32 box"), (68, 1, "ILLEGAL")])
def test_descriptor_verdict_cites_source_line(tmp_path, pitch, status, verdict):
    (tmp_path / "script.py").write_text(TMA_SCRIPT.replace("PITCH", str(pitch)))
    process = run_audit_cli("script.py", "--check", cwd=tmp_path)
    line = process.stdout.partition("descriptors:\n")[2].splitlines()[0]
    assert f"script.py:{find_line_number(TMA_SCRIPT, 'make_tiled_tma_atom')}:" in line
    assert (process.returncode, verdict in line) == (status, True)


TWO_TILES_SCRIPT = (DATA_DIRECTORY / "scripts" / "two_tiles.py").read_text()
ALTERNATING_TILES_SCRIPT = TWO_TILES_SCRIPT.replace(
    "cute.make_layout(32), 128", "cute.make_layout((32, 32)), 128"
).replace(
    "    for j in cutlass.range_constexpr(32):\n        y[j, t] = tile[t, j] * scale[31 - t]",
    "    for j in cutlass.range(32, unroll=1):\n"
    "        pointer = tile.iterator + (j % 2) * 1024\n"
    "        y[j, t] = cute.make_tensor(pointer, tile.layout)[t * (1 - j % 2), t * (j % 2)]",
)


def test_access_is_attributed_to_tensor_by_address(tmp_path):
    (kernel,) = audit_script(tmp_path, TWO_TILES_SCRIPT)[1]["kernels"]
    loads = {
        access["tensor"]: access["wavefronts"]
        for access in kernel["accesses"]
        if access.get("rule") == "ld" and access["tensor"]
    }
    assert loads == {"kernel.tile": 256, "kernel.scale": 1}
    assert [(fix["given"], fix["wavefronts"]) for fix in kernel["fixes"]] == [(288, 64)]
    (kernel,) = audit_script(tmp_path, ALTERNATING_TILES_SCRIPT)[1]["kernels"]
    loads = {
        access["tensor"]: access["wavefronts"]
        for access in kernel["accesses"]
        if access.get("rule") == "ld" and access["tensor"]
    }
    assert loads == {"kernel.tile": 16 * 32, "kernel.scale": 16}


FIRST_LAUNCH_SCRIPT = TWO_TILES_SCRIPT.rpartition("cute.compile")[0] + (
    "x = make_fake_compact_tensor(cutlass.Float32, (32, 32))\ncute.compile(launch, x, x)(x, x)\n"
)
SECOND_COMPILE = (
    "y = make_fake_compact_tensor(cutlass.Float32, (64, 32))\ncute.compile(launch, y, y)\n"
)


def test_script_failure_before_last_kernel_marks_audit_incomplete(tmp_path):
    process, report = audit_script(tmp_path, f"{FIRST_LAUNCH_SCRIPT}assert False\n{SECOND_COMPILE}")
    assert (process.returncode, len(report["kernels"])) == (2, 1) and "AssertionError" in report[
        "failure"
    ]
    assert (
        audit_script(tmp_path, f"{FIRST_LAUNCH_SCRIPT}assert False\nprint('ok')")[0].returncode == 0
    )


CLEAN_KERNEL = """
@cute.kernel
def clean(x: cute.Tensor):
    x[0, cute.arch.thread_idx()[0]] = 1.0

@cute.jit
def launch_clean(x: cute.Tensor):
    clean(x).launch(grid=(1, 1, 1), block=(32, 1, 1))

cute.compile(
    launch_clean,
    make_fake_compact_tensor(cutlass.Float32, (32, 32), stride_order=(1, 0), assumed_align=32),
)
"""


def test_summary_line_covers_every_kernel(tmp_path):
    """The last kernel has no finding, and must not determine the verdict alone."""
    (tmp_path / "two.py").write_text(TWO_TILES_SCRIPT + CLEAN_KERNEL)
    summary = run_audit_cli("two.py", cwd=tmp_path).stdout.splitlines()[-1]
    assert summary == "WARN: 1 warning (bank-conflict); 2 kernels, with findings in kernel"


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
@pytest.mark.parametrize(
    ("tensor_expression", "pitch"),
    [
        ("torch.zeros(32, 33)[:, 1:].cuda()", 32),
        ("torch.zeros(32, 33)[:, 1:].to('cuda')", 32),
        ("torch.zeros(32, 33, device='cuda')[:, 1:].cuda()", 33),
    ],
)
def test_host_to_device_copy_is_contiguous(tmp_path, tensor_expression, pitch):
    epilogue = f"import torch\nx = cute.runtime.from_dlpack({tensor_expression})\nlaunch(x, x)\n"
    (kernel,) = audit_script(tmp_path, TWO_TILES_SCRIPT.rpartition("cute.compile")[0] + epilogue)[
        1
    ]["kernels"]
    assert kernel["values"][0]["layout"] == f"(32,32):({pitch},1)"


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_non_ascii_path_preserves_source_lines(tmp_path):
    line = "__global__ void k(float* p) { p[32 * threadIdx.x] = 0; }"
    (tmp_path / "café.cu").write_text(line)
    assert f"1 | {line}" in run_audit_cli("café.cu", "--block", "32", cwd=tmp_path).stdout


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGHUP])
def test_signal_removes_nvcc_processes_and_temporary_files(tmp_path, signal_number):
    os.mkfifo(tmp_path / "never.h")  # the preprocessor blocks on it indefinitely
    (tmp_path / "k.cu").write_text('#include "never.h"\n')
    (temp_directory := tmp_path / "scratch").mkdir()
    restore_handler = functools.partial(signal.signal, signal_number, signal.SIG_DFL)
    environment = os.environ | {"TMPDIR": str(temp_directory)}
    with subprocess.Popen(
        [*AUDIT_COMMAND, "k.cu", "--block", "32"],
        cwd=tmp_path,
        env=environment,
        preexec_fn=restore_handler,
    ) as process:
        while not [*temp_directory.rglob("tmpxft*")] and process.poll() is None:
            time.sleep(0.05)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal_number)
    assert (process.returncode, [*temp_directory.iterdir()]) == (128 + signal_number, [])
    assert all(
        survivor.status() == psutil.STATUS_ZOMBIE
        for survivor in psutil.wait_procs(descendants, timeout=2)[1]
    )


BLOCK_COPY_SCRIPT = """
from typing import NamedTuple
import cutlass, cutlass.cute as cute
from cutlass.cute.nvgpu import cpasync
from cutlass.utils import block_copy

class Options(NamedTuple):
    first: cutlass.Int32

@cute.kernel
def spread(atom: cute.CopyAtom, source: cute.Tensor, y: cute.Tensor, first: cutlass.Int32):
    t, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    layout = cute.make_layout((32, 64), stride=(64, 1))
    tile = cute.make_tensor(cute.arch.alloc_smem(cutlass.Float16, 2048, 128), layout)
    full = cute.arch.alloc_smem(cutlass.Int64, 1, 8)
    if t == 0:
        cute.arch.mbarrier_init(full, 1)
        cute.arch.mbarrier_arrive_and_expect_tx(full, 4096)
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()
    if cute.arch.warp_idx() == 0:
        part = cute.group_modes(cute.local_tile(source, (32, 64), (first, 0)), 0, 2)
        both = {"cluster_shape": (2, 1), "multicast_dim": "N"}
        block_copy(atom, part, cute.group_modes(tile, 0, 2), tma_multicast=both, tma_bar_ptr=full)
    cute.arch.mbarrier_wait(full, 0)
    for row in range(32):
        y[block, row, t] = tile[row, t]
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()

@cute.jit
def launch(x: cute.Tensor, y: cute.Tensor, options: Options):
    tile = cute.make_layout((32, 64), stride=(64, 1))
    atom, source = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), x, tile, (32, 64))
    pair = 2, 1, 1
    spread(atom, source, y, options.first).launch(grid=pair, block=(64, 1, 1), cluster=pair)

x, y = (
    cute.runtime.make_fake_tensor(cutlass.Float16, *each, assumed_align=16)
    for each in [((64, 64), (64, 1)), ((2, 32, 64), (2048, 64, 1))]
)
cute.compile(launch, x, y, Options(cutlass.Int32(0)))(x, y, Options(1))  # as TVM FFI allows
"""


def test_multicast_block_copy_with_int_in_named_tuple_passes(tmp_path):
    process, report = audit_script(
        tmp_path, BLOCK_COPY_SCRIPT, "--expect", "y[b,m,n] = x[m+32,n]", "--strict"
    )
    assert (process.returncode, report["kernels"][0]["findings"]) == (0, [])


async def test_line_change_resets_cursor_and_f5_exports_tensor_derivation():
    audit = layouts.audit(EXAMPLES / "transpose.py", python=PYTHON, quiet=True)
    app = InspectorApp(OpenAuditRequest(audit))
    async with app.run_test(size=(200, 50)) as pilot:
        await wait_until_idle(pilot)
        await go_to_line(pilot, "def transpose")
        app.main_screen.viewer.go_to_coordinate((5, 700))
        await go_to_line(pilot, "    read =")
        assert app.main_screen.viewer.cursor_coordinate == (0, 0)
        await press_keys(pilot, "f5")
        await wait_until(pilot, lambda _: app.document is not None)
    assert "read = local_tile(" in app.document.text
    assert str(evaluate_layout(app.document.text)) == "(32,32):(1024,1)"


def test_prewarmed_process_reads_current_files_and_has_fresh_state(tmp_path):
    script, helper, log = (tmp_path / name for name in ("script.py", "pitch.py", "log"))
    prologue = f"""import builtins, os, pitch
open({str(log)!r}, "a").write(f"{{os.getpid()}} {{hasattr(builtins, 'left')}} ")
builtins.left = True
"""
    script.write_text(prologue + TRANSPOSE_SCRIPT.replace("(32, 1))", "(pitch.PITCH, 1))"))
    prewarmed_process, wavefront_counts = PrewarmedProcess(), []
    for pitch in ("32", "0+1"):
        helper.write_text(f"PITCH = {pitch}")
        children_before = [*psutil.Process().children()]
        audit = layouts.audit(
            script, python=PYTHON, quiet=True, _prewarmed_process=prewarmed_process
        )
        wavefront_counts.append(audit.kernels[0].wavefronts)
    _, first_leaked, pid, second_leaked = log.read_text().split()
    assert (wavefront_counts, first_leaked, second_leaked) == ([1056, 64], "False", "False")
    assert int(pid) in [child.pid for child in children_before]
    (idle_child,) = (
        child for child in psutil.Process().children() if str(script) in child.cmdline()
    )
    prewarmed_process.close()
    assert not idle_child.is_running()


LOWERING_ERROR_SCRIPT = """
import cutlass, cutlass.cute as cute
from cutlass.cute.nvgpu import warpgroup

@cute.kernel
def kernel():
    half, major = cutlass.Float16, warpgroup.OperandMajorMode.K
    op = warpgroup.MmaF16BF16Op(half, half, (64, 8, 16), warpgroup.OperandSource.SMEM, major, major)
    mma = cute.make_tiled_mma(op)
    padded = cute.make_layout((64, 16), stride=(24, 1))
    tile = cute.make_tensor(cute.arch.alloc_smem(half, 2048), padded)
    described = mma.make_fragment_A(mma.get_slice(0).partition_A(tile))
    total = mma.make_fragment_C(mma.partition_shape_C((64, 8)))
    rows = cute.local_tile(tile, (8, 16), (0, 0))
    other = mma.make_fragment_B(mma.get_slice(0).partition_B(rows))
    cute.gemm(mma, total, described, other, total)

@cute.jit
def launch():
    kernel().launch(grid=(1, 1, 1), block=(128, 1, 1))

cute.compile(launch)
"""


def test_compiler_error_cites_kernel_line_without_quoting_source(tmp_path):
    failure = audit_script(tmp_path, LOWERING_ERROR_SCRIPT)[1]["failure"]
    assert "make_gmma_smem_desc" in failure and "get_slice" not in failure
    assert not failure.startswith(f"line {find_line_number(LOWERING_ERROR_SCRIPT, 'cute.compile')}")


def test_signal_during_spawn_kills_child(monkeypatch):
    children, original_popen = [], subprocess.Popen

    def spawn_and_signal(*args, **kwargs):
        children.append(original_popen(*args, **kwargs))
        signal.raise_signal(signal.SIGHUP)
        return children[0]

    monkeypatch.setattr(subprocess, "Popen", spawn_and_signal)
    previous_handler = signal.signal(
        signal.SIGHUP, lambda signal_number, _: sys.exit(signal_number)
    )
    try:
        with pytest.raises(SystemExit), run_subprocess(["sleep", "60"], quiet=True):
            pass
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert children[0].returncode == -signal.SIGKILL
