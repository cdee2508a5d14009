"""The latency of one step of a derivation, in a 200x50 pseudo-terminal."""

import contextlib
import itertools
import tempfile
from pathlib import Path

from tests.benchmarks.measurement import BenchmarkRow, format_ms, sample_medians, time_call
from tests.benchmarks.screen import END, INSPECTOR_COMMAND, LEFT, make_edit_sampler
from tests.support.pseudo_terminal import PseudoTerminal

F5 = b"\x1b[15~"
DIVIDE = "zipped_divide((128,128):(128,1), (16,8))"
# The end of each step's equation, which is in the details pane, below the grids.
STEP_MARKERS = [
    b"B0* = complement",
    b"(B0,B0*) = make_layout",
    b"L0 = composition",
    b"B1* = complement",
    b"(B1,B1*) = make_layout",
    b"L1 = composition",
    b"L = make_layout",
    b"R = make_layout",
]


def measure_derivation_step():
    with contextlib.ExitStack() as stack:
        directory, terminals = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for name, text in (("plain", "A = (128,128):(128,1)"), ("divide", DIVIDE)):
            (path := directory / f"{name}.cute").write_text(text)
            terminal = stack.enter_context(PseudoTerminal([*INSPECTOR_COMMAND, path], 200, 50))
            terminal.read_until(b"agrees")
            terminal.send(END + LEFT)
            terminal.drain(3)
            terminals.append(terminal)
        layout_terminal, derivation_terminal = terminals
        derivation_terminal.send(F5)
        derivation_terminal.read_until(b"step 1 of 8")
        derivation_terminal.drain(2)
        markers = itertools.islice(itertools.cycle(STEP_MARKERS), 1, None)

        def time_step():
            marker = next(markers)
            duration = time_call(
                lambda: (derivation_terminal.send(F5), derivation_terminal.read_until(marker))
            )
            derivation_terminal.drain(0.8)
            return duration

        edit_time, step_time = sample_medians(
            24, make_edit_sampler(layout_terminal, 128), time_step
        )
    detail = f"{format_ms(step_time)}; a plain edit {format_ms(edit_time)}"
    yield BenchmarkRow("a step of a derivation, 128x128", detail, step_time / edit_time, "x", 1.5)
