"""The latency of a change of selection, in a 200x50 pseudo-terminal."""

import contextlib
import itertools
import tempfile
from pathlib import Path

from tests.benchmarks.measurement import BenchmarkRow, format_ms, sample_medians, time_call
from tests.benchmarks.screen import END, INSPECTOR_COMMAND, LEFT, make_edit_sampler
from tests.support.pseudo_terminal import PseudoTerminal

SHIFT_DOWN, SHIFT_END = b"\x1b[1;2B", b"\x1b[1;2F"
SHEET_BY_WORKLOAD = {
    "128x128": ("A = (128,128):(128,1)", 128),
    "2^40 cells": ("A = (1048576,1048576):(1048576,1)", 2**20),
    "a result and its operand": ("zipped_divide((128,128):(128,1), (64,2))", 128),
}


def make_selection_sampler(terminal, column_count):
    """Return a function that adds a row to the selection, and times it until its size is shown."""
    row_counts = itertools.count(2)

    def time_selection():
        marker = f"{next(row_counts) * column_count:,} cells at".encode()
        duration = time_call(lambda: (terminal.send(SHIFT_DOWN), terminal.read_until(marker)))
        terminal.drain(0.4)
        return duration

    return time_selection


def measure_selection_change():
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start_app(name, text):
            (path := directory / f"{name}.cute").write_text(text)
            terminal = stack.enter_context(PseudoTerminal([*INSPECTOR_COMMAND, path], 200, 50))
            terminal.read_until(b"agrees")
            return terminal

        edit_terminal = start_app("edit", "A = (128,128):(128,1)")
        edit_terminal.send(END + LEFT)
        samplers = []
        for index, (text, column_count) in enumerate(SHEET_BY_WORKLOAD.values()):
            terminal = start_app(index, text)
            terminal.send(b"\t")
            terminal.drain(1)
            terminal.send(SHIFT_END)
            terminal.read_until(b"cells at")
            terminal.drain(1)
            samplers.append(make_selection_sampler(terminal, column_count))
        edit_terminal.drain(1)
        edit_time, *selection_times = sample_medians(
            16, make_edit_sampler(edit_terminal, 128), *samplers
        )
    for workload, selection_time in zip(SHEET_BY_WORKLOAD, selection_times, strict=True):
        detail = f"{format_ms(selection_time)}; a plain edit {format_ms(edit_time)}"
        yield BenchmarkRow(
            f"extend a selection, {workload}", detail, selection_time / edit_time, "x", 1.5
        )
