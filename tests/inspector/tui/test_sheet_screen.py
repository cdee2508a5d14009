"""Tests of the sheet screen, driven by user input and checked against the rendered text."""

import itertools
import re
import time

import pytest
from textual import events

import layouts
from inspector.files import EXAMPLES, TUTORIAL_PATH
from inspector.tui.keys import SHEET_COMMANDS
from inspector.tui.models.document import list_drafts
from layouts.algebra.engine import ENGINE
from layouts.render.export.formats import EXPORT_FORMATS
from layouts.sheets.registry import OPERATION_REGISTRY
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

TILED = "((2,2),(2,2)):((2,8),(1,4))"


async def paste_text(pilot, text):
    pilot.app.post_message(events.Paste(text))
    await wait_until_idle(pilot)


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
async def test_first_screen_shows_tutorial_and_key_hints(size):
    async with run_sheet_app(TUTORIAL_PATH.read_text(), size=size) as pilot:
        await wait_until(pilot, lambda text: "f1 Help" in text)
        text = get_screen_text(pilot.app)
        for expected in ("Type a layout", "Paste a", "Open a kernel", "PASS", "f1 Help", "Export"):
            assert expected in text
        assert get_cell_labels(pilot)[3] == ["12", "13", "14", "15"]
        assert "agrees on all 16 cells" in text


async def test_grid_updates_per_keystroke_and_dims_on_error():
    async with run_sheet_app("(2,3):(1,2)", is_pasted=True) as pilot:
        assert get_cell_labels(pilot) == [["0", "2", "4"], ["1", "3", "5"]]
        await press_keys(pilot, "backspace")
        assert get_cell_labels(pilot) == [["0", "2", "4"], ["1", "3", "5"]]
        assert pilot.app.main_screen.viewer.grid.is_dimmed
        assert "column 7: unclosed '('" in get_details_text(pilot)
        highlighted = [
            segment.text
            for segment in pilot.app.main_screen.editor.render_line(0)
            if segment.style and segment.style.reverse
        ]
        assert highlighted == ["("]
        await press_keys(pilot, "0", ")")
        assert get_cell_labels(pilot) == [["0", "20", "40"], ["1", "21", "41"]]
        assert not pilot.app.main_screen.viewer.grid.is_dimmed


async def test_keys_and_mouse_move_grid_cursor():
    async with run_sheet_app(TILED) as pilot:
        assert "┼" in get_widget_text(pilot.app.main_screen.viewer.grid)
        await press_keys(pilot, "tab", "down", "right", "right")
        assert "(1, 2) = ((1,0),(0,1)) -> 1*2 + 0*8 + 0*1 + 1*4 = 6" in get_details_text(pilot)
        lines = get_widget_text(pilot.app.main_screen.viewer.grid).splitlines()
        y = next(y for y, line in enumerate(lines) if " 14 " in line)
        await pilot.click("#result", offset=(lines[y].index("14"), y))
        await wait_until_idle(pilot)
        assert get_cursor_labels(pilot.app.main_screen.viewer.grid) == ["14"]


async def test_go_to_selects_cell_and_memory_view_preserves_selection():
    async with run_sheet_app(TILED) as pilot:
        await press_keys(pilot, "ctrl+g", *"99", "enter")
        assert "no cell has offset 99" in get_screen_text(pilot.app)
        await press_keys(pilot, "backspace", "enter")
        assert get_details_text(pilot).startswith("(2, 1)")
        await press_keys(pilot, "ctrl+g", *"(1,1),2", "enter")
        assert get_details_text(pilot).startswith("(3, 2)")
        await press_keys(pilot, "f2")
        assert get_cell_labels(pilot)[0][:5] == ["(0,0)", "(0,1)", "(1,0)", "(1,1)", "(0,2)"]
        assert "[(3,2)]" in get_widget_text(pilot.app.main_screen.viewer.grid)


async def test_rank_three_layout_supports_slices_and_mode_selection():
    async with run_sheet_app("(2,3,4)") as pilot:
        await press_keys(pilot, "tab", "]")
        assert get_cell_labels(pilot) == [["6", "8", "10"], ["7", "9", "11"]]
        await press_keys(pilot, "m", *"2,0", "enter", "[")
        assert get_cell_labels(pilot) == [["4", "5"], ["10", "11"], ["16", "17"], ["22", "23"]]


async def test_huge_layout_scrolls_and_zooms_from_overview():
    async with run_sheet_app("(1048576,1048576)") as pilot:
        await press_keys(pilot, "tab", "ctrl+end", "pageup", "pagedown")
        assert get_cell_labels(pilot)[-1][-1] == str(2**40 - 1)
        await press_keys(pilot, "f9")
        assert "▀▀▀▀" in get_widget_text(pilot.app.main_screen.viewer.grid)
        await press_keys(pilot, "+")
        assert pilot.app.main_screen.viewer.grid.frame.rows == range(2**19, 2**20)
        await press_keys(pilot, *"+" * 20)
        assert get_cell_labels(pilot)[-1][-1] == str(2**40 - 1)


async def test_failed_check_infers_layout_and_exports_cpp(monkeypatch, tmp_path):
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.chdir(tmp_path)
    async with run_sheet_app(f"check (4,4):(4,1) == {TILED}", size=(80, 24)) as pilot:
        assert get_cell_labels(pilot)[0] == ["0", "1", "2≠4", "3≠5"]
        await press_keys(pilot, "f3", "f3", "f3")
        assert "(1, 0) -> 1*4 + 0*1 = 4   MISMATCH: expected 2, got 4" in get_details_text(pilot)
        await press_keys(pilot, "f4")
        assert pilot.app.main_screen.editor.text.endswith(f"\ninferred = {TILED}")
        await press_keys(pilot, "ctrl+r", *"c++", "enter", "down", "enter")
        assert pilot.app.clipboard.startswith("auto layout = Layout<Shape<Shape<_2,_2>")
        await press_keys(pilot, "escape", "ctrl+r", *"csv", "enter", "enter", "enter")
        assert (tmp_path / "inferred.csv").read_text().startswith("0,1,4,5\n")


async def test_pasted_compiler_error_yields_table():
    error = (
        'a.cu(4): error: class "cute::Layout<cute::tuple<cute::C<kM>, int>, '
        'cute::tuple<int64_t, cute::_1>>" has no member "x"\r1 error detected'
    )
    async with run_sheet_app("a = 4:1", is_pasted=True) as pilot:
        await paste_text(pilot, error)
        await press_keys(pilot, "f4", "2", "enter", "3", "enter", "5", "enter")
        assert get_cell_labels(pilot) == [["0", "1", "2"], ["5", "6", "7"]]
        assert pilot.app.main_screen.editor.text.startswith("kM = 2\na = 4:1\nlayout_1 = Layout<")


async def test_dynamic_value_must_satisfy_divisibility():
    async with run_sheet_app("A = ?{div=8}:1\ncoalesce(A)", is_pasted=True) as pilot:
        await press_keys(pilot, "f4", "4", "enter")
        assert "must be a multiple of 8" in get_screen_text(pilot.app)
        await press_keys(pilot, "0", "enter")
        assert pilot.app.main_screen.editor.text == "A = 40:1\ncoalesce(A)"


async def test_f4_reinterprets_swizzle_as_byte_swizzle():
    async with run_sheet_app("s = S<3,4,3> o 0 o (8,64):(64,1)  # atom") as pilot:
        assert get_cell_labels(pilot)[1][0] == "64"
        await press_keys(pilot, "f4", "enter")
        assert get_cell_labels(pilot)[1][0] == "72"
        assert "warning" not in get_details_text(pilot)


async def test_f4_fixes_bank_conflict_with_tuned_swizzle():
    async with run_sheet_app((EXAMPLES / "gemm_smem.cute").read_text()) as pilot:
        await go_to_line(pilot, "reads")
        assert "8-way conflict" in get_details_text(pilot)
        assert get_cell_labels(pilot)[7][0] == "✗0"
        await press_keys(pilot, "f3")
        assert "phase 1 (lanes 8-15)" in get_details_text(pilot)
        await press_keys(pilot, "f4", "f4")
        assert "sA = Sw<3,3,3> o 0 o (128,64):(64,1)" in pilot.app.main_screen.editor.text
        await go_to_line(pilot, "reads")
        assert "no conflict: 256 wavefronts" in get_details_text(pilot)


async def test_atom_picker_inserts_atom_and_t_isolates_thread():
    async with run_sheet_app() as pilot:
        await press_keys(pilot, "ctrl+t", *"16x8x16 bf16", "enter")
        assert pilot.app.main_screen.editor.text == "mma = SM80_16x8x16_F32BF16BF16F32_TN"
        assert get_cell_labels(pilot)[1][:6] == ["T4", "V0", "T4", "V1", "T5", "V0"]
        await press_keys(pilot, "tab", "down", "t")
        assert set(re.findall(r"T\d+ ", get_widget_text(pilot.app.main_screen.viewer.grid))) == {
            "T4 "
        }
        await press_keys(pilot, "f3")
        title, *registers = get_details_text(pilot, "Registers").splitlines()
        assert title == "T5 (warp 0, lane 5) owns 4 registers:"
        assert registers == ["V0 (1,2)", "V1 (1,3)", "V2 (9,2)", "V3 (9,3)"]


async def test_operand_and_result_cursors_are_synchronized():
    async with run_sheet_app("zipped_divide((3,4):(4,1), (2,2))") as pilot:
        await press_keys(pilot, "tab", "down", "right", "right")
        assert get_cursor_labels(pilot.app.main_screen.viewer.secondary_grid) == ["6"]
        await press_keys(pilot, "shift+tab", "down")
        assert get_cursor_labels(pilot.app.main_screen.viewer.grid) == ["10"]
        assert "~12" in get_cell_labels(pilot)[1]


async def test_tab_completes_operation_and_shows_signature():
    async with run_sheet_app() as pilot:
        await press_keys(pilot, *"zipped_d", "tab", "(")
        assert pilot.app.main_screen.editor.text == "zipped_divide("
        assert "zipped_divide(target, tiler)" in get_screen_text(pilot.app)


async def test_user_text_is_not_parsed_as_markup(tmp_path):
    text = 'x[/2]\ncheck "[b]A[i][/2]": 4:1 == i'
    async with run_sheet_app(text, tmp_path / "[red].cute") as pilot:
        assert "[red].cute" in get_screen_text(pilot.app)
        await press_keys(pilot, "down")
        assert "[b]A[i][/2]" in get_widget_text(pilot.app.main_screen.viewer.grid)
        await press_keys(pilot, "ctrl+g", *"x[/2]", "enter", "escape", "ctrl+s")
        assert (tmp_path / "[red].cute").read_text() == text


async def test_long_check_shows_progress_and_is_cancellable():
    async with run_sheet_app() as pilot:
        pilot.app.main_screen.editor.load_text("check (65536,65536) == row + col*65536")
        await wait_until(pilot, lambda text: "% (esc cancels)" in text)
        await press_keys(pilot, "escape")
        assert "cancelled" in get_details_text(pilot)


async def test_open_and_quit_preserve_unsaved_text_as_draft(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with run_sheet_app() as pilot:
        await press_keys(pilot, *"4:2", "ctrl+s", *"mine", "enter")
        assert (tmp_path / "mine.cute").read_text() == "4:2"
        await press_keys(pilot, "0", "ctrl+o", *"algebra", "enter")
        assert "zipped_divide" in pilot.app.main_screen.editor.text
        assert [path.read_text() for path in list_drafts()] == ["4:20"]
        await press_keys(pilot, "ctrl+o", *"unsaved", "enter", "end", "0")
        await pilot.press("ctrl+q")
    assert [path.read_text() for path in list_drafts()] == ["4:200"]


async def test_text_survives_failed_save_worker_crash_and_resize(tmp_path):
    async with run_sheet_app(
        "coalesce((2,4", tmp_path / "gone" / "a.cute", is_pasted=True
    ) as pilot:
        layouts.evaluate("coalesce((7,9,11))")
        ENGINE.process.kill()
        ENGINE.process.wait()
        await press_keys(pilot, ")")
        await pilot.resize_terminal(20, 6)
        await press_keys(pilot, ")")
        await pilot.resize_terminal(80, 24)
        await press_keys(pilot, "ctrl+s")
        await wait_until(pilot, lambda text: "cannot write" in text)
        assert "(unsaved)" in get_screen_text(pilot.app)
        assert get_cell_labels(pilot) == [list("01234567")]


async def test_help_lists_all_commands_and_palette_runs_command():
    async with run_sheet_app("4:1") as pilot:
        await press_keys(pilot, "f1")
        help_text = "\n".join(
            text for _, text, _ in pilot.app.screen.query_one("DetailsPane").details
        )
        assert all(
            name in help_text
            for name in [*OPERATION_REGISTRY, *(command.title for command in SHEET_COMMANDS)]
        )
        await press_keys(pilot, "escape", "ctrl+p", *"memory order")
        await wait_until(pilot, lambda text: "Next view" in text and "Fix this line" not in text)
        await press_keys(pilot, "enter")
        await wait_until(pilot, lambda text: "[memory]" in text)


NO_TABLE, NO_RESULT = "there is no table yet", "the line under the cursor has no result"
THREAD_STEP_COMMANDS = ["Next thread", "Previous thread", "Next warp", "Previous warp"]
MESSAGES_WITHOUT_TABLE = {
    **dict.fromkeys(
        ["Next view", "Next mismatch, difference, phase or thread", "Overview", "Go to"], NO_TABLE
    ),
    **dict.fromkeys(["Zoom in", "Zoom out", "Choose the modes", "Next slice"], NO_TABLE),
    **dict.fromkeys(["Previous slice", "Isolate a thread", "Isolate a warp"], NO_TABLE),
    **dict.fromkeys(THREAD_STEP_COMMANDS, NO_TABLE),
    **{command.title: NO_TABLE for command in SHEET_COMMANDS if command.title.startswith("Select")},
    **dict.fromkeys(["Measure on the GPU", "Export"], NO_RESULT),
    "Fix this line": "nothing to fix",
    "Pin this line": "no table to pin",
}
MESSAGES_WITH_BASIC_TABLE = {
    "Derivation": "has no derivation",
    "Pin this line": "Move to another line",
    "Next mismatch, difference, phase or thread": "threads for F3",
    "Fix this line": "nothing to fix",
    "Measure on the GPU": "requires a banks(...)",
    **dict.fromkeys(["Next slice", "Previous slice"], "no other slice"),
    **dict.fromkeys(THREAD_STEP_COMMANDS, "has no thread"),
    **dict.fromkeys(["Isolate a thread", "Isolate a warp"], "in the owners view"),
}


@pytest.mark.parametrize(
    ("text", "expected_messages"),
    [
        ("", MESSAGES_WITHOUT_TABLE | {"Derivation": "the sheet is empty"}),
        ("(", MESSAGES_WITHOUT_TABLE | {"Derivation": "unclosed"}),
        ("raster((4,4),2)", MESSAGES_WITH_BASIC_TABLE),
        ("load((3,3),(1,1),(2,2))", MESSAGES_WITH_BASIC_TABLE),
    ],
)
async def test_every_command_runs_or_reports_reason(text, expected_messages):
    async with run_sheet_app(text, size=(80, 24)) as pilot:
        for command in SHEET_COMMANDS:
            if command.action in ("app.quit", "create_sheet"):
                continue
            pilot.app.clear_notifications()
            await pilot.app.main_screen.run_action(command.action)
            await wait_until_idle(pilot)
            messages = [notification.message for notification in pilot.app._notifications]
            if command.title in expected_messages:
                assert len(messages) == 1 and expected_messages[command.title] in messages[0], (
                    command.title
                )
            else:
                assert messages == [], command.title
            if len(pilot.app.screen_stack) > 1:
                await press_keys(pilot, "escape")
        assert pilot.app.main_screen.editor.text == text


@pytest.mark.parametrize(
    "text", ["8:3", "1:0", "(3,5,2)", "(2,3):(1@0,1@1)", "strided_view(9,2,3)"]
)
async def test_overview_of_small_table_shows_cursor(text):
    async with run_sheet_app(text, size=(80, 24)) as pilot:
        await press_keys(pilot, "f9", "right", "down")
        assert "+" in "".join(get_widget_text(pilot.app.main_screen.viewer.grid).splitlines()[1:-1])


async def test_save_warns_of_external_modification(tmp_path):
    path = tmp_path / "a.cute"
    path.write_text("4:1")
    async with run_sheet_app("4:1", path) as pilot:
        path.write_text("4:1\ntheirs")
        await press_keys(pilot, "1", "ctrl+s")
        await wait_until(pilot, lambda text: "another program changed" in text)
        assert "theirs" in path.read_text()
        await press_keys(pilot, "ctrl+s", "ctrl+n")
        assert path.read_text() == "14:1"
        assert "a layout, such as (4,8):(8,1)" in get_widget_text(pilot.app.main_screen.viewer.grid)


async def test_tuning_collects_only_accesses_of_same_tile():
    text = """sA = (64,64):(64,1)
old = banks(sA, f32, 32:1, op="st")
sA = (32,32):(32,1)
b = banks(sA, f32, op="ld", tv=32:1)"""
    async with run_sheet_app(text, is_pasted=True) as pilot:
        await press_keys(pilot, "f4")
        assert pilot.app.main_screen.editor.text.endswith("best = tune(sA, f32, ld=32:1)")


async def test_table_export_includes_every_slice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with run_sheet_app("(2,2,2)") as pilot:
        await press_keys(pilot, "tab", "]", "ctrl+r", *"csv", "enter", "enter", "enter")
        assert (tmp_path / "layout.csv").read_text() == "0,2,4,6\n1,3,5,7\n"


async def test_command_line_text_is_visible():
    async with run_sheet_app("a = 4:1\nb = (2,2):(1,3)", is_pasted=True) as pilot:
        await wait_until(pilot, lambda text: "a = 4:1" in text and "b = (2,2):(1,3)" in text)


async def test_single_undo_restores_raw_paste():
    log = "starting up\nsA: (_4,_8):(_8,_1)\nall done"
    async with run_sheet_app() as pilot:
        await paste_text(pilot, log)
        assert pilot.app.main_screen.editor.text == "sA = (_4,_8):(_8,_1)"
        await press_keys(pilot, "ctrl+z")
        assert pilot.app.main_screen.editor.text == log
        await press_keys(pilot, "ctrl+z")
        assert pilot.app.main_screen.editor.text == ""
    async with run_sheet_app(log, is_pasted=True) as pilot:
        assert (pilot.app.main_screen.editor.text, pilot.app.document.is_dirty) == (
            "sA = (_4,_8):(_8,_1)",
            False,
        )
        await press_keys(pilot, "ctrl+z")
        assert pilot.app.main_screen.editor.text == log


async def test_save_does_not_block_on_export_and_quit_removes_partial_export(tmp_path, monkeypatch):
    directory = tmp_path / "work"
    directory.mkdir()
    monkeypatch.chdir(directory)
    endless_format = EXPORT_FORMATS["csv"]._replace(
        write=lambda _: (time.sleep(0.01) or "0" for _ in itertools.count())
    )
    monkeypatch.setitem(EXPORT_FORMATS, "csv", endless_format)
    async with run_sheet_app("4:1", directory / "a.cute") as pilot:
        await press_keys(pilot, "ctrl+r", *"csv", "enter", "enter")
        await pilot.press("enter")
        await wait_until(pilot, lambda _: any(directory.iterdir()))
        await pilot.press("1", "ctrl+s", "ctrl+q")
        await wait_until(pilot, lambda text: "Quit again" in text)
        assert (directory / "a.cute").read_text() == "14:1"
        await pilot.press("ctrl+q")
    assert [entry.name for entry in directory.iterdir()] == ["a.cute"]


async def test_oversized_sheet_is_not_saved_but_draft_opens(tmp_path):
    path, text = tmp_path / "a.cute", "4:1\n" + ("#" * 4095 + "\n") * 256
    async with run_sheet_app("", path) as pilot:
        pilot.app.main_screen.editor.load_text(text)
        await press_keys(pilot, "ctrl+s")
        await wait_until(pilot, lambda screen: "not saved" in screen)
        await press_keys(pilot, "ctrl+n", "ctrl+o", *"unsaved", "enter")
        assert not path.exists() and pilot.app.main_screen.editor.text == text


async def test_f4_substitutes_nearest_legal_layout():
    async with run_sheet_app("sA = (64,64):(72,1)\nread = wgmma(sA, f16)") as pilot:
        await go_to_line(pilot, "read")
        assert "ILLEGAL" in get_screen_text(pilot.app)
        await press_keys(pilot, "f4")
        await go_to_line(pilot, "read")
        assert pilot.app.main_screen.editor.text.startswith("sA = Sw<3,3,3> o 0 o (64,64):(64,1)\n")
        assert "legal for wgmma" in get_screen_text(pilot.app)
