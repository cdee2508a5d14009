"""Python callbacks in the app."""

from pathlib import Path

import pytest

from tests.support.callback_files import CALLBACK_SOURCE, is_process_running
from tests.support.tui_driver import (
    get_cell_labels,
    get_details_text,
    go_to_line,
    press_keys,
    run_sheet_app,
    wait_until,
)


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def test_saving_the_file_or_its_import_checks_again():
    Path("strides.py").write_text("ROW = 8")
    source = "from strides import ROW\ndef kernel_offset(row, col): return row * ROW + col"
    Path("kernel.py").write_text(source)
    text = "check (4,8):(8,1) == kernel_offset"
    async with run_sheet_app(text, callback_path=Path("kernel.py")) as pilot:
        await wait_until(pilot, lambda screen: "PASS" in screen)
        Path("strides.py").write_text("ROW = 9")
        await wait_until(pilot, lambda screen: "expected 9, got 8" in screen)
        Path("kernel.py").write_text("def kernel_offset(:")
        await wait_until(pilot, lambda screen: "SyntaxError" in screen and "not loaded" in screen)
        Path("kernel.py").write_text(source.replace("* ROW", "* 8"))
        await wait_until(pilot, lambda screen: "PASS" in screen)


async def test_chosen_file_completes_cancels_and_ends_with_the_app():
    Path("kernel.py").write_text(CALLBACK_SOURCE)
    async with run_sheet_app("pid = get_pid(0)\n") as pilot:
        screen = pilot.app.main_screen
        await wait_until(pilot, lambda text: "unknown name get_pid" in text)
        await press_keys(pilot, "f6", *"ker", "enter", "down", *"ker", "right")
        assert screen.editor.text.endswith("\nkernel_offset")
        assert get_cell_labels(pilot)[1][:2] == ["72", "73"]
        first_pid = screen.evaluation.sheet.compute_result(0).value
        screen.editor.insert("\nspin")
        await wait_until(pilot, lambda text: "% (esc cancels)" in text and " 0% (" not in text)
        await press_keys(pilot, "escape")
        assert "kernel.py:11: spin at (1, 2) was cancelled" in get_details_text(pilot, "Error")
        assert screen.editor.text.endswith("spin") and not is_process_running(first_pid)
        screen.editor.insert("\nget_pid(1)")
        await press_keys(pilot)
        second_pid = screen.evaluation.get_current_outcome().value
        assert is_process_running(second_pid)
    assert not is_process_running(second_pid)


async def test_created_file_passes_and_never_overwrites():
    Path("taken.py").write_text("original")
    async with run_sheet_app("smem = Sw<2,0,2> o (4,(2,2),3):(4,(1,2),0)") as pilot:
        await go_to_line(pilot, "smem")
        await press_keys(pilot, "f6", "enter", *"taken", "enter")
        await wait_until(pilot, lambda text: "taken.py exists" in text)
        await press_keys(pilot, "2", "enter")
        await wait_until(pilot, lambda text: "PASS" in text)
        assert pilot.app.main_screen.editor.text.endswith("\ncheck smem == kernel_offset")
        await press_keys(pilot, "f6", "down", "enter")
        await wait_until(pilot, lambda text: "unknown name kernel_offset" in text)
    assert Path("taken.py").read_text() == "original"
    assert "def kernel_offset(i, j, k)" in Path("taken2.py").read_text()
