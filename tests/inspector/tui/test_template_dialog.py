"""The template dialog (F7), and the fix (F4) for an uncoalesced access."""

import pytest

from inspector.tui.models.document import list_drafts
from inspector.tui.models.quick_fixes import find_quick_fix
from layouts.sheets.sheet import Sheet
from tests.support.tui_driver import get_screen_text, go_to_line, press_keys, run_sheet_app

VECTOR_ATOM = "make_copy_atom(UniversalCopy<uint128_t>, f16)"
SCALAR_ATOM = "make_copy_atom(UniversalCopy<uint16_t>, f16)"


async def test_template_replaces_sheet_and_keeps_unsaved_text_as_draft():
    async with run_sheet_app("", size=(80, 24)) as pilot:
        await press_keys(pilot, *"4:2", "f7", "up", "enter", *"20,32", "enter")
        assert "--tile 16,32" in get_screen_text(pilot.app)
        await press_keys(pilot, "ctrl+u", *"32,32", "enter")
        assert "template transpose --tile 32,32" in pilot.app.main_screen.editor.text
        assert pilot.app.document.path is None
        assert pilot.app.main_screen.editor.text_after_selection.startswith("g2s = ")
    assert "4:2" in [path.read_text() for path in list_drafts()]


async def test_f4_redefines_uncoalesced_layout():
    text = "tv = (32,32):(1,32)\ncost = coalescing((32,32):(4096,1), f32, tv)"
    async with run_sheet_app(text) as pilot:
        await go_to_line(pilot, "cost")
        await press_keys(pilot, "f4")
        assert pilot.app.main_screen.editor.text.startswith("tv = ((8,4),(4,8)):((128,1),(32,4))\n")


def find_last_fix(text):
    sheet = Sheet(text)
    result = sheet.compute_result(index := len(sheet.statements) - 1)
    assert result.report.status == "costly"
    return result.report, find_quick_fix(sheet, index, result)


@pytest.mark.parametrize(
    "definition, arguments, expected_width",
    [
        (f"make_tiled_copy_tv({VECTOR_ATOM}, (32,4), (1,8))", "(64,64):(4096,1), f16, tv", 16),
        (f"make_tiled_copy_tv({SCALAR_ATOM}, (4,32):(32,1))", "(48,64):(1,4096), f16, tv", 2),
        (f"make_tiled_copy_tv({VECTOR_ATOM}, (64,1), (1,8))", "(64,8,4):(512,1,8), f16, tv", 16),
        (f"make_tiled_copy_tv({SCALAR_ATOM}, (64,1))", "((8,8),4):((512,1),8), f16, tv", 2),
        ("make_tv((32,4):(1,32), (32,4))", "(64,24):(4096,1), f32, tv", 16),
        ("(32,16):(1,1024)", "(1024,1024):(1024,1), f32, tv, align=8", 8),
        ("SM80_16x8x16_F32F16F16F32_TN", "(32,32):(4096,1), f16, tv.C", 16),
        ("0", "(32,8):(8,1), f32, (32,8):(1,32), align=4", 4),
    ],
)
def test_fix_is_coalesced_with_same_threads_and_elements(definition, arguments, expected_width):
    text = f"tv = {definition}\ncoalescing({arguments})"
    old_cost, fix = find_last_fix(text)
    edit, lines = fix.build_edit(""), text.splitlines()
    lines[edit.first_line : edit.last_line + 1] = [edit.text]
    sheet = Sheet("\n".join(lines))
    new_cost = sheet.compute_result(len(sheet.statements) - 1).report
    assert (new_cost.status, new_cost.width) == ("ideal", expected_width)
    old_indices, new_indices = old_cost.access.indices, new_cost.access.indices
    assert len(new_indices) == len(old_indices)
    assert sorted(new_indices.flat) == sorted(old_indices.flat)


def test_no_fix_is_offered_if_data_has_no_contiguous_mode():
    assert find_last_fix("coalescing((32,32):(4096,16), f32, (32,32):(1,32))")[1] is None
