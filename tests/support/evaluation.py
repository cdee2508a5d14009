"""Repository paths, and shortcuts for evaluating sheets and simulating PTX."""

import shutil
from pathlib import Path

import pytest

from layouts import LayoutError
from layouts.core.tensor import get_layout
from layouts.kernels.ptx.parser import parse_ptx
from layouts.kernels.simulator.kernel_program import KernelProgram
from layouts.kernels.simulator.launch import Launch
from layouts.kernels.simulator.scheduler import Simulator
from layouts.sheets.sheet import Sheet

REPOSITORY_ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = REPOSITORY_ROOT / "tests" / "data"
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="it needs nvcc")


def evaluate_result(text, **overrides):
    """Evaluate the sheet `text` with `overrides` and return its last statement's result."""
    sheet = Sheet(text, overrides)
    return sheet.compute_display_result(sheet.find_result_index())


def evaluate_layout(text, **overrides):
    """Return the layout of the last statement of the sheet `text`."""
    return get_layout(evaluate_result(text, **overrides).value)


def capture_layout_error(text):
    """Assert that evaluating the sheet `text` raises `LayoutError`, and return the error."""
    with pytest.raises(LayoutError) as error_info:
        evaluate_result(text)
    return error_info.value


def evaluate_notes(text):
    """Return the notes of the last statement of the sheet `text`, joined by " | "."""
    return " | ".join(note.text for note in evaluate_result(text).notes)


def simulate_ptx(ptx, thread_count, *, block_index=(0,), **launch_options):
    """Simulate the first kernel of `ptx` and return the events of `block_index`'s cluster."""
    module = parse_ptx(ptx, "a.ptx")
    program = KernelProgram(module, module.kernels[0])
    return list(
        Simulator(program, Launch((thread_count,), **launch_options), block_index).iter_events()
    )
