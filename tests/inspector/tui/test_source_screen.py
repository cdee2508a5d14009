"""Tests of source files in the CLI and on the source screen."""

import contextlib
import json
import shutil

from textual import events

from inspector.tui.app import InspectorApp
from inspector.tui.open_requests import OpenSourceRequest
from tests.support.cli_runner import run_cli_in_process
from tests.support.evaluation import DATA_DIRECTORY, evaluate_layout
from tests.support.tui_driver import (
    get_details_text,
    get_screen_text,
    go_to_line,
    press_keys,
    run_sheet_app,
    wait_until,
    wait_until_idle,
)

TRAITS_PATH, COPY_PATH = (str(DATA_DIRECTORY / "source" / name) for name in ("traits.h", "copy.cu"))


def test_scan_lists_values_by_name_and_line():
    values = json.loads(
        run_cli_in_process(
            "scan", TRAITS_PATH, "--instance", "Tile<64,64>", "--format", "json"
        ).stdout
    )["values"]
    padded = next(value for value in values if value["name"] == "demo::Tile::Padded")
    expected = {
        "file": TRAITS_PATH,
        "line": 32,
        "kind": "layout",
        "layout": "(64,16):(77,1)",
        "error": None,
    }
    assert expected.items() <= padded.items()


def test_show_selects_value_by_name():
    process = run_cli_in_process(
        "show",
        COPY_PATH,
        "--name",
        "from",
        "--instance",
        "wide",
        "--set",
        "threadIdx.x=37",
        "--format",
        "json",
    )
    assert json.loads(process.stdout)["table"][0][0] == 4 * 4096 + 40
    assert (
        "thread 0 and block 0 are assumed"
        in run_cli_in_process("show", COPY_PATH, "--name", "to").stdout
    )
    assert (
        "narrow::copy, wide::copy" in run_cli_in_process("show", COPY_PATH, "--name", "copy").stderr
    )


def test_check_reports_assertions_by_file_and_line():
    processes = [
        run_cli_in_process("check", TRAITS_PATH, *flags)
        for flags in (["--instance", "Tile<64,64>"], ["--instance", "Tile<64,48>"], [])
    ]
    assert [process.returncode for process in processes] == [0, 1, 2]
    assert f"{TRAITS_PATH}:21: Columns % 32 == 0: FAIL" in processes[1].stdout


@contextlib.asynccontextmanager
async def run_source_app(file, **options):
    """Start the app on the source `file` and yield its pilot once the app is idle."""
    async with InspectorApp(OpenSourceRequest(str(file), **options)).run_test(
        size=(200, 50)
    ) as pilot:
        await wait_until_idle(pilot)
        yield pilot


async def test_source_screen_updates_on_override_and_file_change(tmp_path):
    shutil.copytree(DATA_DIRECTORY / "source", tmp_path / "source")
    file = tmp_path / "source" / "traits.h"
    async with run_source_app(file) as pilot:
        await go_to_line(pilot, "  typedef Layout")
        assert "unknown names Rows, Columns" in get_screen_text(pilot.app)
        await press_keys(pilot, "f4", "tab", "8", "tab", "3", "2", "enter")
        assert "demo::Tile::Padded  (8,16):(45,1)" in get_screen_text(pilot.app)
        file.write_text(file.read_text().replace("JOIN(_, 16)", "_4"))
        await wait_until(pilot, lambda text: "demo::Tile::Padded  (8,4):(45,1)" in text)
        await press_keys(pilot, "x", "backspace")
        assert pilot.app.main_screen.editor.text == file.read_text()
    async with run_source_app(file) as pilot:  # the overrides persist between sessions
        await go_to_line(pilot, "  typedef Layout")
        await press_keys(pilot, "f5")
    assert str(evaluate_layout(pilot.app.document.text)) == "(8,4):(45,1)"


async def test_thread_defaults_to_0_and_f3_increments():
    async with run_source_app(COPY_PATH, instance="wide") as pilot:
        await go_to_line(pilot, "  Tensor from")
        assert "registers of T0 " in get_screen_text(pilot.app)
        await press_keys(pilot, "f3")
        assert "threadIdx.x = 1" in get_screen_text(
            pilot.app
        ) and "registers of T1 " in get_screen_text(pilot.app)


async def test_values_update_while_instance_is_edited():
    async with run_source_app(TRAITS_PATH, instance="Tile<64,64>") as pilot:
        await go_to_line(pilot, "  typedef Layout")
        await press_keys(pilot, "ctrl+t", "end", "backspace")
        assert get_details_text(pilot, "Error")
        await press_keys(pilot, "0", ">")
        assert "demo::Tile::Padded  (64,16):(653,1)" in get_screen_text(pilot.app)


async def test_source_table_supports_search_and_export(tmp_path):
    async with run_source_app(TRAITS_PATH, instance="Tile<64,64>") as pilot:
        await go_to_line(pilot, "  typedef Layout")
        await press_keys(pilot, "ctrl+g", "7", "9", "enter")
        assert pilot.app.main_screen.viewer.cursor_coordinate == (1, 2)
        await press_keys(pilot, "ctrl+r", *"csv", "enter", "enter", "ctrl+u")
        await press_keys(pilot, *str(tmp_path / "t.csv"), "enter")
        assert (tmp_path / "t.csv").read_text().splitlines()[1].startswith("77,78,")
        await press_keys(pilot, "f1")
        assert "Edit the template arguments" in get_screen_text(pilot.app)


async def test_paste_prompts_for_all_unknowns_in_one_dialog():
    code = "constexpr int c = sizeof(T) < kLimit ? 16 : 32;\nauto A = Layout<Shape<_4, Int<c>>>{};"
    async with run_sheet_app() as pilot:
        pilot.app.main_screen.editor.post_message(events.Paste(code))
        await wait_until(pilot, lambda text: "kLimit" in text and "Values" in text)
        await press_keys(pilot, *"half_t", "tab", "4", "enter")
        assert str(evaluate_layout(pilot.app.main_screen.editor.text)) == "(4,16):(1,4)"


async def test_f3_increments_thread_argument_of_local_partition():
    async with run_sheet_app("t = local_partition((8,8):(1,8), (4,2):(1,4), 3)") as pilot:
        await go_to_line(pilot, "t =")
        await press_keys(pilot, "f3")
        assert pilot.app.main_screen.editor.text.endswith(", 4)")


async def test_f6_and_f7_cycle_through_layouts(tmp_path):
    template = "using {} = Layout<Shape<_2,_3>>;"
    lines = [template.format("A"), "// nothing", template.format("B"), "", template.format("C")]
    (tmp_path / "a.h").write_text("\n".join(lines))
    async with run_source_app(tmp_path / "a.h") as pilot:
        await go_to_line(pilot, "// nothing")
        visited_lines = []
        for key in ("f7", "f7", "f7", "f6", "f6"):
            await press_keys(pilot, key)
            visited_lines.append(pilot.app.main_screen.editor.cursor_location[0])
    assert visited_lines == [2, 4, 0, 4, 2]
