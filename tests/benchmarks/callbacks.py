"""Benchmark of a callback that runs in a child process, against a plain Python loop."""

import contextlib
import tempfile
from pathlib import Path

from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.formulas.callback_file import CallbackFile
from layouts.sheets.sheet import Sheet
from tests.benchmarks.measurement import BenchmarkRow, format_ms, time_medians

ROUND_COUNT = 101
# name: (layout, the expression that the callback returns)
CALLBACK_CASES = {
    "row-major": ("(128,128):(128,1)", "row * 128 + col"),
    "swizzled tiles": (
        "Sw<3,3,3> o (128,(64,2)):(64,(1,8192))",
        "col // 64 * 8192 + row * 64 + (col % 64 ^ row % 8 * 8)",
    ),
}


def time_callback(layout, expression, path):
    """Return the median seconds from a sheet's text to its verdict, and those of a plain loop."""
    # Tables are cached by name, so each round uses another one.
    names = [f"offset_{index}" for index in range(ROUND_COUNT)]
    source = f"def offset(row, col): return {expression}\n{' = '.join(names)} = offset"
    path.write_text(source)
    namespace, unused_names = {}, iter(names)
    exec(source, namespace)
    function = namespace["offset"]
    with contextlib.closing(CallbackFile(path, captures_output=True)) as callbacks:
        callbacks.wait_until_loaded(BLOCKING_CONTEXT)
        sheet = Sheet(f"smem = {layout}", callbacks=callbacks)

        def check_callback():
            nonlocal sheet
            text = f"smem = {layout}\ncheck smem == {next(unused_names)}"
            sheet = Sheet(text, previous=sheet, callbacks=callbacks)
            assert sheet.compute_result(1).report.headline == "PASS"

        return time_medians(
            ROUND_COUNT,
            check_callback,
            lambda: [function(row, col) for row in range(128) for col in range(128)],
        )


def measure_callbacks():
    with tempfile.TemporaryDirectory() as directory:
        for name, case in CALLBACK_CASES.items():
            verdict_time, loop_time = time_callback(*case, Path(directory, "kernel.py"))
            yield BenchmarkRow(
                f"callback on 128x128, {name}",
                f"verdict in {format_ms(verdict_time)}; a plain loop {format_ms(loop_time)}",
                verdict_time / loop_time,
                "x",
                2,
            )
