"""Selections in the app: keys, the mouse, linked grids, edits and export."""

import re

import pytest

from inspector.tui import keys
from inspector.tui.app import InspectorApp
from inspector.tui.open_requests import OpenSourceRequest
from inspector.tui.widgets.key_bar import KeyBar
from tests.support.evaluation import REPOSITORY_ROOT
from tests.support.tui_driver import (
    get_details_text,
    get_screen_text,
    get_widget_text,
    go_to_line,
    press_keys,
    run_sheet_app,
    wait_until_idle,
)


def get_selected_labels(pilot, grid_name="grid"):
    """Return the labels between selection markers. The cursor's cell has brackets instead."""
    text = get_widget_text(getattr(pilot.app.main_screen.viewer, grid_name))
    return re.findall(r"‹ *(.*?) *›", text)


def get_selection_lines(pilot):
    return get_details_text(pilot, "Selection").splitlines()


async def press_in_grid(pilot, *key_names):
    pilot.app.main_screen.viewer.grid.focus()
    await wait_until_idle(pilot)
    await press_keys(pilot, *key_names)


@pytest.mark.parametrize("is_monochrome", [False, True])
async def test_keys_select_and_escape_clears(is_monochrome, monkeypatch):
    if is_monochrome:
        monkeypatch.setenv("NO_COLOR", "1")
    async with run_sheet_app("(4,8):(8,1)", size=(80, 24)) as pilot:
        await press_in_grid(pilot, "j", "l", "shift+down", "shift+right", "L")
        assert get_selection_lines(pilot) == ["9 o (2,3):(8,1)", "6 cells at (1..2,1..3)"]
        assert get_selected_labels(pilot) == ["9", "10", "11", "17", "18"]
        assert "9 o (2,3):(8,1)" in get_screen_text(pilot.app)
        await press_keys(pilot, "c")
        assert get_selected_labels(pilot) == ["3", "11", "27"]
        await press_keys(pilot, "r", "f2")
        assert get_selected_labels(pilot) == [f"(2,{column})" for column in (0, 1, 2, 4, 5, 6, 7)]
        await press_keys(pilot, "escape")
        assert get_selection_lines(pilot) == get_selected_labels(pilot) == []
        assert pilot.app.main_screen.viewer.grid.has_focus
        await press_keys(pilot, "escape")
        assert pilot.app.main_screen.editor.has_focus


async def test_drag_selects_range_without_click():
    async with run_sheet_app("(64,64):(64,1)", size=(80, 24)) as pilot:
        grid = pilot.app.main_screen.viewer.grid
        frame = grid.frame

        def get_offset(row, column):
            x = frame.header_width + column * (frame.label_width + 2)
            return x + 2, frame.get_row_line(row) + 1

        await pilot.mouse_down(grid, get_offset(3, 4))
        await pilot.hover(grid, get_offset(1, 2))
        await pilot.mouse_up(grid, get_offset(1, 2))
        await pilot.hover(grid, get_offset(0, 0))
        await wait_until_idle(pilot)
        assert get_selection_lines(pilot)[0] == "66 o (3,3):(64,1)"
        await pilot.click(grid, get_offset(5, 4), shift=True)
        await wait_until_idle(pilot)
        assert get_selection_lines(pilot)[0] == "196 o 3:64"


async def test_tile_and_mode_are_marked_in_operand():
    async with run_sheet_app("zipped_divide((4,6):(6,1), (2,3))") as pilot:
        await press_in_grid(pilot, "l", "T")
        assert get_selection_lines(pilot) == ["12 o (2,3):(6,1)", "6 cells at (_,1)"]
        assert get_selected_labels(pilot, "secondary_grid") == ["13", "14", "18", "19", "20"]
        await press_keys(pilot, "M", *"1.1", "enter")
        assert get_selection_lines(pilot) == ["12 o 2:3", "2 cells at (0,(1,_))"]
        await press_keys(pilot, "shift+tab", "r")
        assert get_selection_lines(pilot) == ["12 o 6:1", "6 cells at (2,_) of the operand"]
        assert sorted(get_selected_labels(pilot)) == ["13", "14", "15", "16", "17"]


async def test_selection_follows_pin_and_is_cleared_with_it():
    async with run_sheet_app("A = (4,4):(4,1)\nB = (4,4):(1,4)") as pilot:
        await press_in_grid(pilot, "r", "f12")
        await go_to_line(pilot, "B")
        assert get_selection_lines(pilot)[0] == "pinned: 4:1"
        assert get_selected_labels(pilot) == ["≠4", "≠8", "≠12"]
        assert get_selected_labels(pilot, "secondary_grid") == ["≠1", "≠2", "≠3"]
        await press_keys(pilot, "f12")
        assert get_selection_lines(pilot) == get_selected_labels(pilot) == []


async def test_edit_keeps_selection_only_while_shape_is_same():
    async with run_sheet_app("A = (4,8):(8,1)") as pilot:
        editor = pilot.app.main_screen.editor
        await press_in_grid(pilot, "j", "r")
        editor.replace_lines(0, 0, "A = (4,8):(1,4)")
        await wait_until_idle(pilot)
        assert get_selection_lines(pilot)[0] == "1 o 8:4"
        editor.replace_lines(0, 0, "A = ((2,2),8):((1,2),4)")
        await wait_until_idle(pilot)
        assert get_selection_lines(pilot) == get_selected_labels(pilot) == []


async def test_huge_selection_is_sliced_and_visible_in_overview(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with run_sheet_app("(1048576,1048576):(1048576,1)", size=(80, 24)) as pilot:
        await press_in_grid(pilot, "j", "ctrl+shift+end")
        assert get_selection_lines(pilot)[0] == "1048576 o (1048575,1048576):(1048576,1)"
        await press_keys(pilot, "ctrl+r", "enter")
        assert "select fewer cells" in [*pilot.app._notifications][-1].message
        await press_keys(pilot, "r", "f9")
        assert "#" * 60 in get_widget_text(pilot.app.main_screen.viewer.grid)


async def test_export_writes_selection_to_clipboard_and_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with run_sheet_app("A = (4,8):(8,1)") as pilot:
        await press_in_grid(pilot, "T", *"2,2", "enter", "G", "K")
        await press_keys(pilot, "ctrl+r", "down", "down", "enter", "down", "enter")
        assert pilot.app.clipboard == "mode0,mode1,value\n2,7,23\n3,7,31\n"
        await press_keys(pilot, "ctrl+r", "enter", "enter", "enter")
        assert "3 | 31\n# selection: 2 cells at (2..3,7)\n" in (tmp_path / "A.txt").read_text()


async def test_kernel_screen_selects_cells():
    path = REPOSITORY_ROOT / "tests" / "data" / "source" / "copy.cu"
    request = OpenSourceRequest(str(path), "wide", {"threadIdx.x": "37"})
    async with InspectorApp(request).run_test(size=(120, 40)) as pilot:
        await wait_until_idle(pilot)
        await go_to_line(pilot, "  Tensor from")
        await press_in_grid(pilot, "L", "L")
        assert get_selection_lines(pilot)[1].startswith("3 cells at ")
        assert len(get_selected_labels(pilot)) == 2
        await press_keys(pilot, "escape")
        assert get_selection_lines(pilot) == []


@pytest.mark.parametrize("name", ["SHEET_COMMANDS", "SCAN_COMMANDS", "AUDIT_COMMANDS"])
def test_key_bar_fits_80_columns(name):
    assert 1 + len(KeyBar(getattr(keys, name)).content.plain) <= 80
