"""Tests of thread selection in the TUI."""

import pytest

from tests.support.tui_driver import (
    get_screen_text,
    get_widget_text,
    go_to_line,
    press_keys,
    run_sheet_app,
    wait_until_idle,
)

SHEET_TEMPLATE = """mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN, (2,2,1), (32,32,16))
sC = smem_ptr[32b](0) o (128,128):(128,1)
{}
tCsC = thr.partition_C(sC)
first = tCsC(0)
"""


def compute_first_offset(thread):
    """Return the offset of `thread`'s first accumulator element by the PTX manual (2x2 warps)."""
    warp, lane = divmod(thread, 32)
    return (16 * (warp % 2) + lane // 4) * 128 + 8 * (warp // 2) + lane % 4 * 2


def is_thread_selected(app, thread):
    """Return whether both the sheet's last value and the legend correspond to `thread`."""
    sheet = app.main_screen.evaluation.sheet
    return sheet.get_cached_outcome(len(sheet.statements) - 1).value == compute_first_offset(
        thread
    ) and (f"registers of T{thread} " in get_screen_text(app))


@pytest.mark.parametrize(
    ("slice_source", "initial_thread", "expected_source"),
    [
        ("thr = mma.get_slice(9)", 9, "thr = mma.get_slice(41)"),
        (
            "tid = 9\nthr = mma.get_thread_slice(tid)",
            9,
            "tid = 41\nthr = mma.get_thread_slice(tid)",
        ),
        ("thr = mma.get_slice(threadIdx.x % 128)", 0, None),
        ("tidx, _, _ = cute.arch.thread_idx()\nthr = mma.get_slice(tidx)", 0, None),
    ],
)
async def test_keys_step_thread_and_update_dependent_lines(
    slice_source, initial_thread, expected_source
):
    async with run_sheet_app(SHEET_TEMPLATE.format(slice_source)) as pilot:
        app = pilot.app
        await go_to_line(pilot, "tCsC")
        assert is_thread_selected(app, initial_thread)
        assert ("threadIdx.x = 0" in get_screen_text(app)) == (expected_source is None)
        await press_keys(pilot, "f3")
        assert is_thread_selected(app, initial_thread + 1)
        app.main_screen.viewer.grid.focus()
        await press_keys(pilot, "N", "p")
        assert is_thread_selected(app, initial_thread + 32)
        assert app.main_screen.editor.text == SHEET_TEMPLATE.format(expected_source or slice_source)


async def test_go_to_thread_lists_registers():
    async with run_sheet_app(SHEET_TEMPLATE.format("thr = mma.get_slice(0)")) as pilot:
        await go_to_line(pilot, "tCsC")
        await press_keys(pilot, "ctrl+g", "T", "3", "7", "enter")
        assert is_thread_selected(
            pilot.app, 37
        ) and pilot.app.main_screen.viewer.cursor_coordinate == (17, 2)
        lines = [
            " ".join(text.split()) for _, text, _ in pilot.app.main_screen.details_pane.details
        ]
        assert f"V4 (49,2) offset {49 * 128 + 2}, byte {4 * (49 * 128 + 2)}" in lines
        assert sum(line.startswith("V") for line in lines) == 128
        await press_keys(pilot, "ctrl+g", "T", "1", "2", "8", "enter")
        assert "thread 128 is outside 0..127" in get_screen_text(pilot.app)


async def test_click_selects_owning_thread():
    async with run_sheet_app(SHEET_TEMPLATE.format("thr = mma.get_slice(0)")) as pilot:
        await go_to_line(pilot, "tCsC")
        grid = pilot.app.main_screen.viewer.grid
        x, y = next(
            (x, y) for x in range(80) for y in range(9) if grid.frame.find_cell_at(x, y) == (1, 11)
        )
        await pilot.click(grid, (x + 1, y + 1))
        await wait_until_idle(pilot)
        assert is_thread_selected(pilot.app, 69) and grid.cursor == (1, 11)
        assert "[ 1]" in get_widget_text(grid)
