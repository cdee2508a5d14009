"""Tests of the audit screen for a script or a CUDA file that does not compile."""

import functools
import shutil
import sys

import pytest

import layouts
from inspector.tui.app import InspectorApp
from inspector.tui.open_requests import OpenAuditRequest
from layouts.kernels.subprocesses import PrewarmedProcess
from tests.support.evaluation import DATA_DIRECTORY
from tests.support.tui_driver import (
    get_details_text,
    get_screen_text,
    press_keys,
    run_sheet_app,
    wait_until,
    wait_until_idle,
)

SCRIPT_TEXT = (DATA_DIRECTORY / "failures" / "faults.py").read_text()
CUDA_TEXT = """#include "store.h"
__global__ void fill(float* y) {
  store<BYTES>(y);
}
void launch(float* y) { fill<<<1, 32>>>(y); }
"""
HEADER_TEXT = """template <int N> __device__ void store(float* y) {
  static_assert(N == 4, "N is not 4");
  y[threadIdx.x] = 0;
}
"""


def get_cursor_text(pilot):
    editor = pilot.app.main_screen.editor
    return editor.document.lines[editor.cursor_location[0]]


@pytest.mark.skipif(sys.platform == "darwin", reason="the DSL has no wheel for macOS")
async def test_script_opens_at_failure_and_is_audited_on_save(tmp_path, monkeypatch):
    def write_script(fault):
        (tmp_path / "gemm.py").write_text(SCRIPT_TEXT.replace("sys.argv[1]", repr(fault)))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")
    write_script("overflow")
    async with run_sheet_app() as pilot:
        await press_keys(pilot, "ctrl+o", *"audit gemm", "enter")
        await wait_until(pilot, lambda text: "shared memory: 335,872 of 232,448 bytes" in text)
        assert get_cursor_text(pilot) == "@cute.kernel"
        assert "(64,64):(128,1)" in get_screen_text(pilot.app)  # the label of `block`
        await press_keys(pilot, "f8")
        assert "needs a compiled kernel" in get_screen_text(pilot.app)
        write_script("none")
        await wait_until(pilot, lambda text: "PASS" in text)
        await wait_until_idle(pilot)
        write_script("swizzle")
        await wait_until(pilot, lambda text: "FAILED at line" in text)
        await wait_until_idle(pilot)
        assert "make_fragment_A" in get_cursor_text(pilot)
        assert "not a hardware swizzle mode" in get_details_text(pilot, "Finding")
        assert "PASS" not in get_screen_text(pilot.app)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
@pytest.mark.parametrize(
    ("argument", "statement", "message"),
    [("8", "static_assert", "N is not 4"), ("4 4", "store<", "expected")],
)
async def test_cuda_file_opens_at_first_error(argument, statement, message, tmp_path):
    (tmp_path / "store.h").write_text(HEADER_TEXT)
    (source := tmp_path / "fill.cu").write_text(CUDA_TEXT.replace("BYTES", argument))
    run_audit = functools.partial(layouts.audit, source, _prewarmed_process=PrewarmedProcess())
    request = OpenAuditRequest(run_audit(quiet=True), run_audit)
    async with InspectorApp(request).run_test(size=(120, 40)) as pilot:
        await wait_until_idle(pilot)
        assert statement in get_cursor_text(pilot)
        assert message in get_details_text(pilot, "Finding")
    assert request.audit.failure_details.stack[-1][:2] == (str(source), 3)
