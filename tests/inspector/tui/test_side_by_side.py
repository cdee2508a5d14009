"""Tests of `diff`, the pinned line, and TTGIR files."""

import json
import xml.etree.ElementTree as ET

import pytest
from click.testing import CliRunner
from textual import events

from inspector.cli.commands import cli
from inspector.files import EXAMPLES
from inspector.tui.app import InspectorApp
from inspector.tui.open_requests import OpenSourceRequest
from layouts import LayoutError
from tests.support.evaluation import DATA_DIRECTORY, evaluate_result
from tests.support.tui_driver import (
    get_cursor_labels,
    get_screen_text,
    get_widget_text,
    go_to_line,
    press_keys,
    run_sheet_app,
    wait_until_idle,
)

SHEET = "N = 4\nplain = (4,N):(N,1)\nswizzled = Sw<2,0,2> o (4,4):(4,1)\n"
CONVERSIONS_PATH = str(EXAMPLES / "conversions.cute")
MATMUL_PATH = str(DATA_DIRECTORY / "matmul.ttgir")


def invoke_cli(*arguments):
    return CliRunner().invoke(cli, arguments, catch_exceptions=False).stdout


def invoke_cli_json(*arguments):
    return json.loads(invoke_cli(*arguments, "--format", "json"))


def test_diff_prints_both_tables_with_differences_marked():
    lines = invoke_cli("diff", "(2,2):(2,1)", "(2,2):(1,2)").splitlines()
    assert [line.split() for line in lines[3:5]] == [
        ["0", "|", "0", "≠1", "0", "|", "0", "≠2"],
        ["1", "|", "≠2", "3", "1", "|", "≠1", "3"],
    ]
    assert lines[-1] == "# 2 of 4 elements differ (≠), the first at (0, 1)"


@pytest.mark.parametrize(
    ("a", "b", "element_count", "difference_count"),
    [
        ("(4,4):(4,1)", "Sw<2,0,2> o (4,4):(4,1)", 16, 12),
        ("(4,2):(1,4)", "8:1", 8, 0),
        ("(2,3):(1,2)", "(3,2):(1,2)", 8, 4),
        ("(2,2):(1,2)", "(2,2):(1@0,1@1)", 4, None),
        # Each element has the same first owner in both layouts, and a different second owner.
        ("make_tv(((2,2),1):((1,0),0), (2))", "make_tv((2,2):(1,0), (2))", 2, 2),
    ],
)
def test_diff_counts_elements_and_differences(a, b, element_count, difference_count):
    report = invoke_cli_json("diff", a, b)
    assert (report["elements"], report["differences"]) == (element_count, difference_count)
    assert report["b"]["table"] == invoke_cli_json("show", b)["table"]


def test_diff_of_named_layouts_reports_data_movement():
    report = invoke_cli_json("diff", "acc", "next", "--in", CONVERSIONS_PATH)
    # Only the first two and last two of every 16 columns keep their owner, in half of the rows'
    # registers.
    assert (report["view"], report["differences"]) == ("owners", 2048 - 256)
    assert "between lanes" in report["notes"][-1]


def test_diff_marks_differences_in_memory_view():
    row = invoke_cli("diff", "(2,2):(2,1)", "(2,2):(1,2)", "--view", "memory").splitlines()[3]
    assert row.split()[2:6] == ["(0,0)", "≠(0,1)", "≠(1,0)", "(1,1)"]


def test_diff_exports_both_tables():
    arguments = ("diff", "a = (2,2):(2,1)", "(3,1):(1,0)", "--format")
    assert invoke_cli(*arguments, "csv") == "0,1,,0\n2,3,,1\n,,,2\n"
    texts = [
        element.text for element in ET.fromstring(invoke_cli(*arguments, "svg")) if element.text
    ]
    assert {"a = (2,2):(2,1)", "(3,1):(1,0)", "≠3"} <= {*texts}
    assert invoke_cli(*arguments, "markdown").count("|---:|") >= 2
    assert invoke_cli(*arguments, "latex").count(r"\begin{picture}") == 1


async def test_pinned_line_is_drawn_side_by_side_and_updates_on_edit():
    async with run_sheet_app(SHEET, size=(120, 40)) as pilot:
        viewer = pilot.app.main_screen.viewer
        await go_to_line(pilot, "plain")
        await press_keys(pilot, "f12")
        await go_to_line(pilot, "swizzled")
        assert viewer.secondary_grid.region.y == viewer.grid.region.y
        assert "12 of 16 elements differ" in get_screen_text(pilot.app)
        await press_keys(pilot, "f3")
        assert get_cursor_labels(viewer.grid) + get_cursor_labels(viewer.secondary_grid) == [
            "≠5",
            "≠4",
        ]
        viewer.secondary_grid.focus()
        await press_keys(pilot, "down")
        assert get_cursor_labels(viewer.grid) == ["≠10"]
        pilot.app.main_screen.editor.replace("2", (0, 4), (0, 5))
        await wait_until_idle(pilot)
        assert "(4,2):(2,1)" in get_widget_text(viewer.secondary_grid)
        await press_keys(pilot, "f12")
        assert not viewer.secondary_grid.display and "≠" not in get_widget_text(viewer.grid)


async def test_pinned_grids_stack_on_narrow_screen_and_export_together():
    async with run_sheet_app(SHEET, size=(80, 24)) as pilot:
        viewer = pilot.app.main_screen.viewer
        await go_to_line(pilot, "plain")
        await press_keys(pilot, "f12")
        await go_to_line(pilot, "swizzled")
        assert viewer.secondary_grid.region.bottom == viewer.grid.region.y
        await press_keys(pilot, "ctrl+r", *"csv", "enter", "down", "enter")
        assert pilot.app.clipboard.splitlines()[1] == "4,5,6,7,,5,4,7,6"


async def test_f4_appends_conversion_for_failed_check():
    text = "m = SM80_16x8x8_F32TF32TF32F32_TN\ncheck m.C == m.A"
    async with run_sheet_app(text) as pilot:
        await go_to_line(pilot, "check")
        await press_keys(pilot, "f4")
        assert pilot.app.main_screen.editor.text.endswith("moves = convert(m.C, m.A)")
        assert "moves between lanes" in get_screen_text(pilot.app)


def test_ttgir_matmul_scans_without_errors():
    values = invoke_cli_json("scan", MATMUL_PATH)["values"]
    assert [value["error"] for value in values] == [None] * len(values)
    value_by_name = {value["name"]: value for value in values}
    assert value_by_name["#shared"]["layout"] == "Sw<3,3,3> o 0 o (128,64):(64,1)"
    assert [value["moves"] for value in values if value["kind"] == "conversion"] == ["warps"]
    assert invoke_cli_json("show", MATMUL_PATH, "--name", "mma")["tile"] == [128, 128]


def test_paste_converts_ttgir_module_to_sheet():
    lines = invoke_cli("paste", MATMUL_PATH).splitlines()
    assert lines[0].startswith("#blocked = ") and any("= convert(" in line for line in lines)
    assert evaluate_result("\n".join(lines)).report.moves == "warps"


def test_multi_pass_dump_uses_nearest_alias(tmp_path):
    pass_template = (
        "#b = #ttg.blocked<{sizePerThread = [N], threadsPerWarp = [32], warpsPerCTA = [1], "
        'order = [0]}>\n%0 = tt.load %p : tensor<64xf16, #b> loc("tensor<1xf16, #no>")\n'
    )
    path = tmp_path / "dump.mlir"
    path.write_text(
        pass_template.replace("N", "1")
        + pass_template.replace("N", "2")
        + "%1 = x.y : tensor<8xi1, #c>"
    )
    values = invoke_cli_json("scan", str(path))["values"]
    assert [value["layout"] for value in values[1::2]] == ["(32,2):(1,32)", "(32,2):(2,1)"]
    assert (len(values), values[-1]["error"]) == (5, "#c is not defined above this line")
    with pytest.raises(LayoutError, match="lines 1, 3"):
        invoke_cli("show", str(path), "--name", "#b")


async def test_source_screen_exports_ttgir_conversion_to_sheet():
    async with InspectorApp(OpenSourceRequest(MATMUL_PATH)).run_test(size=(200, 50)) as pilot:
        await wait_until_idle(pilot)
        lines = pilot.app.main_screen.editor.document.lines
        await go_to_line(pilot, next(line for line in lines if "convert_layout" in line))
        assert "store and load through" in get_screen_text(pilot.app)
        await pilot.press("f5")
    assert invoke_cli_json("show", pilot.app.document.text)["report"]["moves"] == "warps"


def test_scan_evaluates_gluon_layouts(tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text(
        "from triton.experimental.gluon import language as gl\n"
        "def kernel(warps: gl.constexpr = 4):\n"
        "    tile: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])\n"
        "    rows: gl.constexpr = gl.SliceLayout(dim=1, parent=tile)\n"
    )
    values = invoke_cli_json("scan", str(path))["values"]
    assert [value["layout"] for value in values if value["kind"] == "encoding"] == [
        "((8,16),8):((128,1),16)",
        "((8,16),1):((0,1),0)",
    ]


async def test_ttgir_paste_with_carriage_returns_preserves_existing_line():
    module = (DATA_DIRECTORY / "matmul.ttgir").read_text()
    async with run_sheet_app("mine = 4:1") as pilot:
        pilot.app.main_screen.editor.post_message(events.Paste(module.replace("\n", "\r")))
        await wait_until_idle(pilot)
        *_, last_pasted_line, existing_line = pilot.app.main_screen.editor.document.lines
        assert "= convert(" in last_pasted_line and existing_line == "mine = 4:1"
        assert pilot.app.main_screen.viewer.view.name == "moves"
