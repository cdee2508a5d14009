"""Benchmarks of the audit: scripts, recorded PTX, and scaling with the instruction count."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import layouts
from inspector.files import EXAMPLES
from inspector.tui.app import InspectorApp
from inspector.tui.open_requests import OpenAuditRequest
from layouts.kernels.subprocesses import PrewarmedProcess
from tests.benchmarks.measurement import (
    BenchmarkRow,
    format_ms,
    sample_medians,
    time_call,
    time_medians,
)
from tests.benchmarks.screen import END, INSPECTOR_COMMAND, LEFT, make_edit_sampler
from tests.support.evaluation import DATA_DIRECTORY, REPOSITORY_ROOT
from tests.support.pseudo_terminal import PseudoTerminal
from tests.support.tui_driver import press_keys, wait_until_idle

GEMMS = {
    "Ampere": ("ampere/kernel/dense_gemm/tensorop_gemm.py", "sm_80"),
    "Hopper": ("hopper/kernel/dense_gemm/dense_gemm.py", "sm_90a"),
}
GEMM_CLAIM = "c[m,n] = a[m,k] * b[k,n]"
# Runs the CLI and prints its peak RSS in MB. getrusage would include the parent process's peak.
PEAK_MEMORY_PROGRAM = """
import atexit, runpy
get_peak_kb = lambda: open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
atexit.register(lambda: print(int(get_peak_kb()) >> 10))
runpy.run_module("inspector", run_name="__main__")"""
# Runs a script without the audit, until its first `cute.compile` returns. The stubs let torch run
# without a GPU and report its tensors as device tensors.
COMPILE_ONLY_PROGRAM = """
import os, runpy, sys
sys.path.insert(0, sys.argv.pop(1))
from recorders import protocol, torch_stubs
from recorders.cute_dsl import dsl_hooks
device = protocol.DeviceProperties("", (8, 0), 108, 163 << 10, 80 << 30, False)
stub_state = torch_stubs.StubState(device)
torch_stubs.call_after_import("torch", lambda torch: torch_stubs.patch_torch(stub_state, torch))
dsl_hooks.patch_tensor_device(stub_state)
import cutlass.cute as cute
original_compile = cute.compile
cute.compile = lambda *args, **kwargs: (original_compile(*args, **kwargs), os._exit(0))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")"""


def make_command_runner(*arguments, **options):
    """Return a function that runs the command `arguments` and raises if it fails."""
    return lambda: subprocess.run(arguments, capture_output=True, check=True, **options)


def _make_compile_runner(python, script, script_arguments, environment):
    """Return a function that runs `script` in `python` until its first compilation ends."""
    recorders_parent = REPOSITORY_ROOT / "layouts" / "kernels"
    arguments = "-c", COMPILE_ONLY_PROGRAM, recorders_parent, script, *script_arguments
    return make_command_runner(python, *arguments, env=environment)


def _compare_with_compile(
    title, script, architecture, target, script_arguments=(), audit_flags=(), max_memory_mb=None
):
    """Yield the time to audit `script`, relative to the time to import and compile it.

    If `max_memory_mb` is set, also yield the peak memory of the audit's main process.
    """
    python = os.environ.get("AUDIT_PYTHON", sys.executable)
    environment = os.environ | {"CUTE_DSL_ARCH": architecture}
    arguments = "audit", "--python", python, *audit_flags, script, *script_arguments
    audit_time, compile_time = time_medians(
        3,
        make_command_runner(*INSPECTOR_COMMAND, *arguments, env=environment),
        _make_compile_runner(python, script, script_arguments, environment),
    )
    yield BenchmarkRow(
        title,
        f"{format_ms(audit_time)}; its imports and compile {format_ms(compile_time)}",
        audit_time / compile_time,
        "x",
        target,
    )
    if max_memory_mb:
        peak_mb = make_command_runner(
            sys.executable, "-c", PEAK_MEMORY_PROGRAM, *arguments, env=environment
        )().stdout.split()[-1]
        yield BenchmarkRow(
            title, "peak memory of the main process", int(peak_mb), " MB", max_memory_mb
        )


def _get_gemm_path(name):
    return Path(os.environ.get("CUTLASS", ""), "examples/python/CuTeDSL/cute", GEMMS[name][0])


def measure_scripts():
    """Benchmark the audit of transpose.py, and of CUTLASS's GEMMs if $CUTLASS contains them.

    The GEMMs need torch in $AUDIT_PYTHON.
    """
    yield from _compare_with_compile(
        "`audit` of transpose.py", EXAMPLES / "transpose.py", "sm_80", 2
    )
    for name, (_, architecture) in GEMMS.items():
        for size, target in ((256, 2), (8192, 4)) if _get_gemm_path(name).exists() else ():
            title = f"`audit` of the {name} GEMM, {size} cubed"
            script_arguments = ("--mnkl", f"{size},{size},{size},1")
            yield from _compare_with_compile(
                title,
                _get_gemm_path(name),
                architecture,
                target,
                script_arguments,
                max_memory_mb=500,
            )


def measure_claims():
    if _get_gemm_path("Ampere").exists():
        title = "a claim on the Ampere GEMM, 256 cubed"
        script_arguments = ("--mnkl", "256,256,256,1")
        yield from _compare_with_compile(
            title,
            _get_gemm_path("Ampere"),
            "sm_80",
            3,
            script_arguments,
            ("--expect", GEMM_CLAIM),
            1000,
        )


def measure_dataflow_query():
    """Benchmark listing an element's dataflow path and drawing its first step in the app."""

    async def time_queries(audit):
        async with InspectorApp(OpenAuditRequest(audit)).run_test(size=(200, 50)) as pilot:
            await wait_until_idle(pilot)
            await press_keys(pilot, "ctrl+l", *"a[0,0]", "enter")
            screen, durations = pilot.app.main_screen, []
            for index in range(1, 12):
                start, element = time.perf_counter(), f"a[0,{index * 9},{index * 17}]"
                screen._run_query(element)
                while (
                    element not in screen.finding_list.titles[0]
                    or not screen._displayed_chart
                    or screen.is_busy
                ):
                    await asyncio.sleep(0.0005)
                durations.append(time.perf_counter() - start)
                await wait_until_idle(pilot)
            return statistics.median(durations)

    if _get_gemm_path("Ampere").exists():
        python = os.environ.get("AUDIT_PYTHON", sys.executable)
        audit = layouts.audit(
            _get_gemm_path("Ampere"),
            ["--mnkl", "256,256,256,1"],
            arch="sm_80",
            python=python,
            quiet=True,
        )
        query_time = asyncio.run(time_queries(audit))
        with tempfile.TemporaryDirectory() as directory:
            (sheet := Path(directory, "a.cute")).write_text("A = (128,128):(128,1)")
            with PseudoTerminal([*INSPECTOR_COMMAND, sheet], 200, 50) as terminal:
                terminal.drain(4)
                terminal.send(END + LEFT)
                terminal.drain(1)
                (edit_time,) = sample_medians(9, make_edit_sampler(terminal, 128))
        yield BenchmarkRow(
            "dataflow query of another element",
            f"{format_ms(query_time)}; a plain edit {format_ms(edit_time)}",
            query_time / edit_time,
            "x",
            3,
        )


def measure_recorded_ptx():
    detail_by_ratio = {}
    for case in json.loads((DATA_DIRECTORY / "kernels.json").read_text()):
        flags = [f"--block={','.join(map(str, case['block']))}"]
        flags += [f"--param={parameter}" for parameter in case["params"]]
        run_audit = make_command_runner(
            *INSPECTOR_COMMAND, "audit", DATA_DIRECTORY / "kernels" / case["file"], *flags
        )
        audit_time, help_time = time_medians(
            3, run_audit, make_command_runner(*INSPECTOR_COMMAND, "audit", "--help")
        )
        detail_by_ratio[audit_time / help_time] = (
            f"{case['file']} {format_ms(audit_time)}; `audit --help` {format_ms(help_time)}"
        )
    yield BenchmarkRow(
        "the slowest recorded PTX",
        detail_by_ratio[max(detail_by_ratio)],
        max(detail_by_ratio),
        "x",
        2,
    )

    def make_sgemm_runner(k_extent):
        file = str(DATA_DIRECTORY / "kernels" / "cuda-sgemm-0.ptx")
        return lambda: layouts.audit(file, block=(16, 16), param=(0, 0, k_extent))

    # both are within the analysis limit
    base_time, tenfold_time = time_medians(3, make_sgemm_runner(3200), make_sgemm_runner(32_000))
    yield BenchmarkRow(
        "a loop of 2,000 iterations",
        f"{format_ms(tenfold_time)}; 200 iterations {format_ms(base_time)}",
        tenfold_time / base_time,
        "x",
        11,
    )


def measure_audit_on_save():
    """Benchmark the audit that saving a file triggers, with a prewarmed recorder process."""
    python = os.environ.get("AUDIT_PYTHON", sys.executable)
    for name in (name for name in GEMMS if _get_gemm_path(name).exists()):
        script_arguments, architecture = ["--mnkl", "256,256,256,1"], GEMMS[name][1]
        prewarmed_process = PrewarmedProcess()
        options = {
            "arch": architecture,
            "python": python,
            "quiet": True,
            "_prewarmed_process": prewarmed_process,
        }

        def time_audit(name=name, script_arguments=script_arguments, options=options):
            duration = time_call(
                lambda: layouts.audit(_get_gemm_path(name), script_arguments, **options)
            )
            time.sleep(4)  # the next process warms up while the user edits
            return duration

        environment = os.environ | {"CUTE_DSL_ARCH": architecture}
        run_cold_compile = _make_compile_runner(
            python, _get_gemm_path(name), script_arguments, environment
        )
        time_audit()
        audit_time, compile_time = sample_medians(
            3, time_audit, lambda run_cold_compile=run_cold_compile: time_call(run_cold_compile)
        )
        prewarmed_process.close()
        detail = f"{format_ms(audit_time)}; its imports and compile {format_ms(compile_time)}"
        yield BenchmarkRow(
            f"audit on save of the {name} GEMM, 256 cubed",
            detail,
            audit_time / compile_time,
            "x",
            1,
        )
