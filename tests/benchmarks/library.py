"""Benchmarks of the layout library."""

import itertools
import subprocess
import sys

import numpy as np

import layouts
from layouts.sheets.log_import import convert_log_to_sheet
from tests.benchmarks.measurement import BenchmarkRow, format_ms, time_call, time_medians

SHAPE, STRIDE = ((32, 32), (32, 32)), ((32, 32768), (1, 1024))
TILED_FORMULA = "((row/32)*{0} + col/32)*1024 + (row%32)*32 + col%32"


def measure_table():
    import tensor_layouts

    baseline_layout, indices = tensor_layouts.Layout(SHAPE, STRIDE), np.arange(1024)
    cells = []
    baseline_time = time_call(
        lambda: cells.extend(
            [baseline_layout(row, column) for column in range(1024)] for row in range(1024)
        )
    )
    assert layouts.Layout(SHAPE, STRIDE).table().tolist() == cells
    table_time, outer_sum_time = time_medians(
        101, lambda: layouts.Layout(SHAPE, STRIDE).table(), lambda: indices[:, None] + indices
    )
    workload = "1024x1024 nested table"
    yield BenchmarkRow(
        workload,
        f"{format_ms(table_time)}; tensor-layouts {format_ms(baseline_time)}",
        baseline_time / table_time,
        "x faster",
        5000,
        True,
    )
    yield BenchmarkRow(
        workload,
        f"{format_ms(table_time)}; one NumPy outer sum {format_ms(outer_sum_time)}",
        table_time / outer_sum_time,
        "x",
        1.5,
    )


def measure_check():
    layout = "((32,128),(32,128)):((32,131072),(1,1024))"
    (duration,) = time_medians(3, lambda: layouts.validate(layout, TILED_FORMULA.format(128)))
    yield BenchmarkRow("check of 4096x4096", "a tile-major formula", duration, " s", 1)
    source = (
        f"import layouts; assert layouts.validate({layout!r}, {TILED_FORMULA.format(128)!r});"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peak_kb = int(
        subprocess.run([sys.executable, "-c", source], capture_output=True, check=True).stdout
    )
    yield BenchmarkRow(
        "check of 4096x4096", "peak memory of the process", peak_kb / 1024, " MB", 300
    )


def measure_operations():
    templates = [
        "zipped_divide((128,128):({},1), (8,16))",
        "composition((128,128):({},1), (128,128):(128,1))",
        "blocked_product((16,16):(1,16), (8,8):(1,{}))",
        "local_tile((128,128):({},1), (8,16), (1,2))",
        "left_inverse((128,128):({},1))",
    ]
    layouts.evaluate("coalesce(4:1)")
    pitches = itertools.count(128, 128)  # a new pitch for each call prevents cache hits
    durations = time_medians(
        31,
        *(
            lambda template=template: layouts.evaluate(template.format(next(pitches)))
            for template in templates
        ),
    )
    slowest = templates[durations.index(max(durations))].partition("(")[0]
    yield BenchmarkRow(
        "operation and law, 128x128",
        f"the slowest of five, {slowest}",
        1000 * max(durations),
        " ms",
        10,
    )


def measure_paste():
    def generate_log(byte_count):
        lines = (
            f"[rank {index}] step {index} took {index % 97} ms\n"
            f"tAgA_{index}: gmem_ptr[16b](0x7f{index:08x}) o "
            f"((_8,_1),_4,{index + 1}):((_1,_0),2048,_64)\n"
            for index in itertools.count()
        )
        return "".join(itertools.islice(lines, byte_count // 100))[:byte_count].rpartition("\n")[0]

    large_log, small_log = generate_log(1 << 20), generate_log(1 << 18)
    large_time, small_time = time_medians(
        5, lambda: convert_log_to_sheet(large_log), lambda: convert_log_to_sheet(small_log)
    )
    yield BenchmarkRow("1 MB log", "converted to a sheet", large_time, " s", 2)
    yield BenchmarkRow(
        "1 MB log",
        f"time per byte, relative to 256 kB ({format_ms(small_time)})",
        large_time / small_time / 4,
        "x",
        1.2,
    )


def measure_inference():
    for name, formula, target in (
        ("nested", TILED_FORMULA.format(32), 1),
        ("swizzled", "row*1024 + (col ^ row%8*8)", 3),
    ):
        (duration,) = time_medians(3, lambda formula=formula: layouts.infer((1024, 1024), formula))
        yield BenchmarkRow("infer 1024x1024", name, duration, " s", target)


def measure_tuning():
    accesses = (
        "st=((8,32),(8,4)):((1024,1),(128,32)), ldmatrix=((16,2,8),(8,4)):((1,1024,16),(128,2048))"
    )
    (duration,) = time_medians(
        5, lambda: layouts.evaluate(f"tune((128,64):(64,1), f16, {accesses})")
    )
    yield BenchmarkRow("tune 128x64 f16", "two accesses over the whole tile", duration, " s", 0.5)


def measure_conversion():
    """Benchmark `convert` against tabulating its two layouts, both starting from text.

    The tuned shared-memory layout is computed lazily, so it is timed separately.
    """
    type_prefix = "tensor<256x256xf16, #ttg."
    mma = "nvidia_mma<{versionMajor = 2, warpsPerCTA = [4, 2], instrShape = [16, 8]}>"
    encodings = {
        "one thread per element": "blocked<{sizePerThread = [1, 8], threadsPerWarp = [1, 32], "
        "warpsPerCTA = [8, 1], order = [1, 0]}>",
        "two threads per element": f"dot_op<{{opIdx = 0, parent = #ttg.{mma}, kWidth = 2}}>",
    }
    for title, encoding in encodings.items():
        pair = [
            f"{layouts.evaluate(f'{type_prefix}{attribute}>')}" for attribute in (encoding, mma)
        ]
        call = "convert({}, {})".format(*pair)
        convert_time, tables_time, report_time = time_medians(
            21,
            lambda call=call: layouts.inspect(call).report.moves,
            lambda pair=pair: [layouts.evaluate(layout_text).table() for layout_text in pair],
            lambda call=call: layouts.inspect(call).report.format_lines(),
        )
        detail = f"{format_ms(convert_time)}; its two tables {format_ms(tables_time)}; "
        detail += f"with the tuned layout {format_ms(report_time)}"
        yield BenchmarkRow(
            f"`convert` of 256x256, {title}", detail, convert_time / tables_time, "x", 5
        )
