"""End-to-end benchmarks of the CLI, and of the TUI in a 200x50 pseudo-terminal."""

import contextlib
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.measurement import (
    BenchmarkRow,
    format_ms,
    sample_medians,
    time_call,
    time_medians,
)
from tests.support.pseudo_terminal import PseudoTerminal

INSPECTOR_COMMAND = [sys.executable, "-m", "inspector"]
BASELINE_COMMAND = [sys.executable, str(Path(__file__).with_name("baseline_apps.py"))]
LAST_VISIBLE_ROW = 44
DOWN, F3 = b"\x1b[B", b"\x1bOR"
END, LEFT, BACKSPACE = b"\x1b[F", b"\x1b[D", b"\x7f"


def build_algebra_sheet():
    """Return a sheet of 200 lines, of which one in ten depends on the edited layout `A`."""
    templates = [
        "zipped_divide({}, (8,{}))",
        "logical_divide({}, (4,{}))",
        "local_tile({}, (8,{}), (1,0))",
    ]
    lines = ["A = (128,128):(128,1)"]
    for index, template in zip(range(199), itertools.cycle(templates)):
        lines.append(
            f"r{index} = "
            + template.format(f"(64,64):({64 + index},1)" if index % 10 else "A", 2 ** (index % 5))
        )
    return "\n".join(lines)


def make_edit_sampler(terminal, pitch):
    """Return a function that times one key press until the last visible row is repainted.

    Successive calls toggle the last stride between 1 and 11. `pitch` is the row stride.
    """
    strides = itertools.cycle([(b"1", 11), (BACKSPACE, 1)])

    def time_edit():
        key, stride = next(strides)
        marker = f" {LAST_VISIBLE_ROW * pitch + 5 * stride} ".encode()
        duration = time_call(lambda: (terminal.send(key), terminal.read_until(marker)))
        terminal.drain(0.8)
        return duration

    return time_edit


def make_echo_sampler(terminal):
    """Return a function that times the echo of one character in `terminal`."""
    terminal.read_until(b"ready")
    terminal.drain(1)

    def time_echo():
        duration = time_call(lambda: (terminal.send(b"@"), terminal.read_until(b"@")))
        terminal.send(BACKSPACE)
        terminal.drain(0.8)
        return duration

    return time_echo


def measure_key_latency():
    texts = ["A = (128,128):(128,1)", "A = (1048576,1048576):(1048576,1)", build_algebra_sheet()]
    with contextlib.ExitStack() as stack:
        directory, samplers = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for index, (text, pitch) in enumerate(zip(texts, (128, 2**20, 128), strict=True)):
            (path := directory / f"{index}.cute").write_text(text)
            terminal = stack.enter_context(PseudoTerminal([*INSPECTOR_COMMAND, path], 200, 50))
            terminal.read_until(b"agrees")
            terminal.send(END + LEFT)
            terminal.drain(3)
            samplers.append(make_edit_sampler(terminal, pitch))
        echo_samplers = []
        for frame_rate in ("60", "240"):  # Textual's default, and the rate that the app sets
            command = ["env", f"TEXTUAL_FPS={frame_rate}", *BASELINE_COMMAND, "echo"]
            echo_samplers.append(
                make_echo_sampler(stack.enter_context(PseudoTerminal(command, 200, 50)))
            )
        small_time, huge_time, long_sheet_time, echo_time, fast_echo_time = sample_medians(
            20, *samplers, *echo_samplers
        )
        baseline = stack.enter_context(PseudoTerminal([*BASELINE_COMMAND, "table"], 200, 50))
        baseline.read_until(f" {LAST_VISIBLE_ROW * 128 + 5} ".encode())
        baseline.drain(3)
        (refill_time,) = sample_medians(6, make_edit_sampler(baseline, 128))
    workload, small_detail = "key to repainted grid", f"128x128 {format_ms(small_time)}"
    detail = f"{format_ms(small_time)}; a bare TextArea's echo {format_ms(echo_time)}, "
    detail += f"or {format_ms(fast_echo_time)} at the app's frame rate"
    yield BenchmarkRow(f"{workload}, against an echo", detail, small_time / echo_time, "x", 1.5)
    yield BenchmarkRow(
        f"{workload}, against a DataTable",
        f"{format_ms(small_time)}; DataTable refill {format_ms(refill_time)}",
        refill_time / small_time,
        "x faster",
        30,
        True,
    )
    yield BenchmarkRow(
        f"{workload}, 2^40 cells",
        f"{format_ms(huge_time)}; {small_detail}",
        huge_time / small_time,
        "x",
        1.2,
    )
    yield BenchmarkRow(
        f"{workload}, 200 lines of algebra",
        f"{format_ms(long_sheet_time)}; {small_detail}",
        long_sheet_time / small_time,
        "x",
        1.5,
    )


PARTITION_SHEET = """tid = 0
mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN, (2,2,1), (32,32,16))
sC = (128,128):(128,1)
tCsC = mma.get_slice(tid).partition_C(sC)"""


def measure_thread_step():
    with contextlib.ExitStack() as stack:
        directory, terminals = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for name, text in (("plain", "A = (128,128):(128,1)"), ("part", PARTITION_SHEET)):
            (path := directory / f"{name}.cute").write_text(text)
            terminals.append(
                stack.enter_context(PseudoTerminal([*INSPECTOR_COMMAND, path], 200, 50))
            )
            terminals[-1].drain(6)
            terminals[-1].send(DOWN * text.count("\n") + END + LEFT)
            terminals[-1].drain(3)
        layout_terminal, partition_terminal = terminals
        threads = itertools.count(1)

        def time_step():
            # The legend is on the grid's last line.
            marker = f"registers of T{next(threads)} ".encode()
            duration = time_call(
                lambda: (partition_terminal.send(F3), partition_terminal.read_until(marker))
            )
            partition_terminal.drain(0.8)
            return duration

        edit_time, step_time = sample_medians(
            20, make_edit_sampler(layout_terminal, 128), time_step
        )
    detail = f"{format_ms(step_time)}; a plain edit {format_ms(edit_time)}"
    yield BenchmarkRow("step the thread, 128x128", detail, step_time / edit_time, "x", 1.5)


def measure_startup():
    def make_startup_sampler(command, marker):
        def time_startup():
            with contextlib.ExitStack() as stack:
                return time_call(
                    lambda: stack.enter_context(PseudoTerminal(command, 200, 50)).read_until(marker)
                )

        return time_startup

    baseline_samplers = (
        make_startup_sampler([*BASELINE_COMMAND, name], b"ready") for name in ("empty", "imports")
    )
    app_time, empty_time, imports_time = sample_medians(
        41, make_startup_sampler(INSPECTOR_COMMAND, b"(3,3)"), *baseline_samplers
    )
    detail = f"{format_ms(app_time)}; empty Textual app {format_ms(empty_time)}, "
    detail += f"or {format_ms(imports_time)} with the app's libraries"
    yield BenchmarkRow("start to first grid", detail, app_time / empty_time, "x", 1.5)


def measure_show():
    commands = [*INSPECTOR_COMMAND, "show", "(4,8):(8,1)"], [sys.executable, "-c", "import numpy"]
    show_time, numpy_time = time_medians(
        21,
        *(
            lambda command=command: subprocess.run(command, capture_output=True, check=True)
            for command in commands
        ),
    )
    yield BenchmarkRow(
        "`show` of a plain layout",
        f"{format_ms(show_time)}; `import numpy` {format_ms(numpy_time)}",
        show_time / numpy_time,
        "x",
        1.4,
    )
