"""Tests of the export menu's code items for an atom and for a whole sheet."""

from inspector.tui.app import InspectorApp
from inspector.tui.open_requests import OpenSourceRequest
from tests.support.tui_driver import go_to_line, press_keys, run_sheet_app, wait_until_idle

SHEET = """mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN, (2,2,1))
load = make_tiled_copy_A(SM75_U32x4_LDSM_N, mma)"""


async def test_the_menu_exports_a_constructor_and_the_sheet():
    async with run_sheet_app(SHEET) as pilot:
        await go_to_line(pilot, "mma")
        await press_keys(pilot, "ctrl+r", *"dsl decl", "enter", "down", "enter")
        assert pilot.app.clipboard.startswith("tiled_mma = cute.make_tiled_mma(cute.nvgpu.warp.")
        await press_keys(pilot, "escape", "ctrl+r", *"sheet as c++", "enter", "down", "enter")
        expected = "auto load = make_tiled_copy_A(Copy_Atom<SM75_U32x4_LDSM_N, half_t>{}, mma);\n"
        assert pilot.app.clipboard.endswith(expected)


async def test_a_source_file_exports_the_constructor_of_an_atom(tmp_path):
    path = tmp_path / "tile.h"
    path.write_text("using Mma = decltype(make_tiled_mma(SM80_16x8x8_F16F16F16F16_TN{}));\n")
    async with InspectorApp(OpenSourceRequest(str(path))).run_test(size=(120, 40)) as pilot:
        await wait_until_idle(pilot)
        await press_keys(pilot, "ctrl+r", *"dsl decl", "enter", "down", "enter")
        assert pilot.app.clipboard.startswith("tiled_mma = cute.make_tiled_mma(cute.nvgpu.warp.")
