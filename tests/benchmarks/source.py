"""Benchmarks of scanning a traits header: latency, scaling, and editing a template argument."""

import contextlib
import itertools
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from layouts.frontend.cpp.parser import parse_cpp
from layouts.frontend.program_scan import ProgramScan
from layouts.frontend.scan_result import ScanOptions
from tests.benchmarks.measurement import (
    BenchmarkRow,
    format_ms,
    sample_medians,
    time_call,
    time_medians,
)
from tests.benchmarks.screen import BACKSPACE, END, INSPECTOR_COMMAND, LEFT, make_edit_sampler
from tests.support.evaluation import DATA_DIRECTORY
from tests.support.pseudo_terminal import PseudoTerminal

SOURCE_DIRECTORY = DATA_DIRECTORY / "source"
CTRL_T = b"\x14"
WORKER_COMMAND = [sys.executable, "-c", "from layouts.algebra.worker import DslBridge; DslBridge()"]


def generate_traits_header(line_count):
    """Return a header of at least `line_count` lines: copies of `Tile` with varying defaults."""
    prologue, _, remainder = (
        (SOURCE_DIRECTORY / "traits.h").read_text().partition("template <int Rows")
    )
    struct = "template <int Rows" + remainder.rpartition("}")[0]
    sizes = itertools.cycle(itertools.product((64, 128, 192, 256), (32, 64, 96, 128)))
    text = prologue.replace('"sizes.h"', f'"{SOURCE_DIRECTORY}/sizes.h"')
    for index, (rows, columns) in enumerate(sizes):
        if text.count("\n") >= line_count:
            break
        sized_struct = struct.replace(
            "int Rows, int Columns", f"int Rows = {rows}, int Columns = {columns}"
        )
        text += re.sub(r"\bTile\b", f"Tile{index}", sized_struct)
    return text + "}\n"


def evaluate_header(text):
    """Parse `text` with an empty parser cache and evaluate every entry."""
    parse_cpp.cache_clear()
    return [
        entry.outcome
        for entry in ProgramScan(text, "traits.h", ScanOptions(), Path.read_text).entries
    ]


def measure_scan():
    small_header, large_header = generate_traits_header(350), generate_traits_header(3500)
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "traits.h")).write_text(small_header)
        commands = [*INSPECTOR_COMMAND, "scan", path], WORKER_COMMAND
        scan_time, worker_time = time_medians(
            5,
            *(
                lambda command=command: subprocess.run(command, capture_output=True, check=True)
                for command in commands
            ),
        )
    yield BenchmarkRow(
        "`scan` of 350 lines",
        f"{format_ms(scan_time)}; the worker's start {format_ms(worker_time)}",
        scan_time / worker_time,
        "x",
        1.5,
    )
    small_time, large_time = time_medians(
        3, lambda: evaluate_header(small_header), lambda: evaluate_header(large_header)
    )
    yield BenchmarkRow(
        "scan of 3,500 lines",
        f"{format_ms(large_time)}; 350 lines {format_ms(small_time)}",
        large_time / small_time,
        "x",
        12,
    )


def measure_instance_edit():
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (directory / "a.cute").write_text("A = (128,128):(128,1)")
        (directory / "traits.h").write_text(generate_traits_header(350))
        sheet_terminal = stack.enter_context(
            PseudoTerminal([*INSPECTOR_COMMAND, directory / "a.cute"], 200, 50)
        )
        command = [*INSPECTOR_COMMAND, directory / "traits.h", "--instance", "Tile0<64,64>"]
        source_terminal = stack.enter_context(PseudoTerminal(command, 200, 50))
        source_terminal.drain(8)
        sheet_terminal.send(END + LEFT)
        source_terminal.send(b"\x1b[B" * 31)  # move to the line that defines Padded
        source_terminal.drain(2)
        source_terminal.send(CTRL_T)
        source_terminal.drain(1)
        source_terminal.send(END + LEFT * 4)
        source_terminal.drain(1)
        keys = itertools.cycle([(b"0", 640), (BACKSPACE, 64)])

        def time_instance_edit():
            key, row_count = next(keys)
            duration = time_call(
                lambda: (
                    source_terminal.send(key),
                    source_terminal.read_until(f"({row_count},16):".encode()),
                )
            )
            source_terminal.drain(1.5)
            return duration

        edit_time, instance_time = sample_medians(
            9, make_edit_sampler(sheet_terminal, 128), time_instance_edit
        )
    yield BenchmarkRow(
        "a new template argument",
        f"{format_ms(instance_time)}; a plain edit {format_ms(edit_time)}",
        instance_time / edit_time,
        "x",
        3,
    )
