"""Tests of pane sizing and of how results are presented on the screen."""

import random

import pytest
from textual import events
from textual.geometry import Region

from inspector.files import EXAMPLES, TUTORIAL_PATH
from inspector.tui.widgets.pane_sizing import PaneDivider, PaneSplit, SizeHint, iter_placements
from inspector.tui.widgets.panes import build_split_tree
from tests.support.evaluation import DATA_DIRECTORY
from tests.support.tui_driver import (
    get_cell_labels,
    get_cursor_labels,
    get_details_text,
    get_screen_text,
    get_widget_text,
    go_to_line,
    press_keys,
    run_sheet_app,
    wait_until,
    wait_until_idle,
)

TERMINAL_SIZES = [(80, 24), (120, 40), (200, 50)]
LONG_SHEET = "A = (4,4):(4,1)\n" + "# a remark\n" * 80


def test_panes_tile_screen_exactly():
    rng = random.Random(0)
    for _ in range(500):
        screen = Region(0, 0, rng.randint(1, 220), rng.randint(1, 60))
        text_pane = rng.choice(["editor", PaneSplit(1, 0.7, "editor", "listing")])
        tree = build_split_tree(
            screen.width, text_pane, is_source=rng.random() < 0.5, has_pin=rng.random() < 0.5
        )
        size_hints = {
            name: [SizeHint(*sorted(rng.choices(range(1, 90), k=3))) for _ in range(2)]
            for name in ("editor", "listing", "viewer", "details")
        }
        placements = iter_placements(
            tree, screen, size_hints, {tree: rng.uniform(-1, 2)} if rng.random() < 0.3 else {}
        )
        regions = [
            placement[1] for placement in placements if not isinstance(placement, PaneDivider)
        ]
        covered = [
            (x, y) for region in regions for x in region.column_range for y in region.line_range
        ]
        assert sorted(covered) == [(x, y) for x in screen.column_range for y in screen.line_range]


@pytest.mark.parametrize(("size", "min_height"), [((80, 24), 9), ((120, 40), 24)])
async def test_long_sheet_expands_when_grid_is_small(size, min_height):
    async with run_sheet_app(LONG_SHEET, size=size) as pilot:
        assert (
            pilot.app.main_screen.editor.size.height >= min_height
            and len(get_cell_labels(pilot)) == 4
        )
        pilot.app.main_screen.editor.load_text(LONG_SHEET.replace("(4,4)", "(64,4)"))
        await wait_until_idle(pilot)
        assert (
            pilot.app.main_screen.editor.size.height < min_height
            and len(get_cell_labels(pilot)) > 4
        )


async def test_pane_resizes_maximizes_and_refits():
    async with run_sheet_app(LONG_SHEET, size=(120, 40)) as pilot:
        editor, grid = pilot.app.main_screen.editor, pilot.app.main_screen.viewer.grid
        initial_region = editor.region
        await press_keys(pilot, "ctrl+down", "ctrl+down", "ctrl+up")
        assert editor.region.height == initial_region.height - 2
        await pilot.mouse_down(offset=(30, editor.region.bottom - 1))
        await pilot.hover(offset=(30, 12))
        await pilot.mouse_up(offset=(30, 12))
        await wait_until_idle(pilot)
        assert grid.region.y == 12 and editor.cursor_location == (0, 0)
        await press_keys(pilot, "tab", "f10")
        assert grid.region == (0, 0, 120, 38) and "a remark" not in get_screen_text(pilot.app)
        await press_keys(pilot, "escape")
        assert grid.region.y == 12 and editor.has_focus
        await pilot.app.main_screen.run_action("reset_panes")
        await wait_until_idle(pilot)
        assert editor.region == initial_region


async def test_small_table_shows_nested_coordinates_in_cells():
    async with run_sheet_app("((2,2),3):((1,6),2)", size=(200, 50)) as pilot:
        lines = get_widget_text(pilot.app.main_screen.viewer.grid).splitlines()
        y = next(y for y, line in enumerate(lines) if "((0,1),2)" in line)
        x = lines[y].index("((0,1),2)")
        assert lines[y - 1][x : x + 9].strip() == "10"
        await pilot.click("#result", offset=(x, y))
        await wait_until_idle(pilot)
        assert get_cursor_labels(pilot.app.main_screen.viewer.grid) == ["10"]


@pytest.mark.parametrize("size", TERMINAL_SIZES)
async def test_verdict_and_name_stay_visible_on_long_lines(size):
    async with run_sheet_app(size=size) as pilot:
        for term_count in (*range(8, 45, 6), 900):
            line = "check 4:1 == i" + " + 0" * term_count + " + 1"
            pilot.app.main_screen.editor.load_text(line)
            await wait_until_idle(pilot)
            assert "FAIL" in get_widget_text(pilot.app.main_screen.editor), term_count
        pilot.app.main_screen.editor.load_text("")
        pilot.app.post_message(events.Paste("wide = (" + "1," * 70 + "4)"))
        await wait_until_idle(pilot)
        assert "1  wide =" in get_widget_text(pilot.app.main_screen.editor)


async def test_inline_result_is_abbreviated_without_truncation():
    text = "mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN)\n"
    text += "coalescing((32,32):(32,1), f32, 32:1)"
    async with run_sheet_app(text, size=(80, 24)) as pilot:
        first, second = get_widget_text(pilot.app.main_screen.editor).splitlines()[1:3]
        assert "tiled MMA" in first and "not coalesced" in second and "…" not in first + second


def has_current_description(evaluation):
    return (
        evaluation.description and evaluation.description.result is evaluation.get_current_outcome()
    )


@pytest.mark.parametrize("example", ["gemm_smem", "conversions", "hopper", "threads"])
async def test_details_start_with_verdict_and_have_no_duplicates(example):
    async with run_sheet_app((EXAMPLES / f"{example}.cute").read_text()) as pilot:
        for statement in pilot.app.main_screen.evaluation.sheet.statements:
            pilot.app.main_screen.editor.move_cursor((statement.last_line, 0))
            await pilot.pause()
            await wait_until(
                pilot, lambda _: has_current_description(pilot.app.main_screen.evaluation)
            )
            lines, result = (
                pilot.app.main_screen.details_pane.details,
                pilot.app.main_screen.evaluation.get_current_outcome(),
            )
            assert len({line.text for line in lines}) == len(lines)
            assert not result.report or lines[0][:2] == ("Verdict", result.report.headline)
            assert not result.report or len(result.report.brief) <= 15


async def test_expected_mismatch_displays_as_pass():
    async with run_sheet_app("check 4:1 != 4:2") as pilot:
        assert get_details_text(pilot, "Verdict").startswith("PASS")


async def test_default_view_expands_nested_mode_and_modes_are_selectable():
    async with run_sheet_app("((128,256),1,3):((256,1),0,100000)") as pilot:
        assert [row[:2] for row in get_cell_labels(pilot)[:2]] == [["0", "1"], ["256", "257"]]
        await press_keys(pilot, "tab", "]", "down")
        assert get_cursor_labels(pilot.app.main_screen.viewer.grid) == ["100256"]
        await press_keys(pilot, "m", *"0, 0.1", "enter")
        assert "neither nested in the other" in get_screen_text(pilot.app)
        await press_keys(pilot, "ctrl+u", *"2, 0.1", "enter", "]")
        assert [row[:2] for row in get_cell_labels(pilot)] == [
            [str(256 + 100000 * k + j) for j in (0, 1)] for k in range(3)
        ]
        await press_keys(pilot, "ctrl+g", *"(5,7),0,2", "enter")
        assert get_cursor_labels(pilot.app.main_screen.viewer.grid) == [str(5 * 256 + 7 + 200000)]


async def test_key_bar_entry_is_clickable():
    async with run_sheet_app("(2,2)") as pilot:
        x = get_screen_text(pilot.app).splitlines()[-1].index("View")
        await pilot.click("KeyBar", offset=(x, 0))
        await wait_until(pilot, lambda text: "[memory]" in text)


async def test_ctrl_home_and_ctrl_end_move_editor_cursor():
    async with run_sheet_app(LONG_SHEET) as pilot:
        await press_keys(pilot, "ctrl+end")
        assert pilot.app.main_screen.editor.cursor_location == (81, 0)
        await press_keys(pilot, "ctrl+home")
        assert pilot.app.main_screen.editor.cursor_location == (0, 0)


async def test_details_explain_offset_difference_from_cpp():
    async with run_sheet_app("GMMA::Layout_K_SW32_Atom<half_t>") as pilot:
        assert not get_details_text(pilot, "In C++")
        await press_keys(pilot, "ctrl+g", *"4,0", "enter")
        assert get_cursor_labels(pilot.app.main_screen.viewer.grid) == ["72"]
        assert "layout(4,0) returns 64" in get_details_text(pilot, "In C++")


async def test_opening_cuda_file_from_sheet_switches_to_source_screen():
    kernel_path = DATA_DIRECTORY / "source" / "copy.cu"
    async with run_sheet_app(TUTORIAL_PATH.read_text()) as pilot:
        await go_to_line(pilot, "tiled")
        await press_keys(pilot, "ctrl+o")
        pilot.app.screen.query_one("Input").value = str(kernel_path)
        await wait_until_idle(pilot)
        await pilot.press("enter")
        await wait_until(pilot, lambda text: "instance" in text)
        assert pilot.app.main_screen.editor.text == kernel_path.read_text()
