"""Stepping through a derivation in the app."""

import pytest

from inspector.tui.screens.derivation_screen import DerivationScreen
from tests.support.tui_driver import (
    get_cursor_labels,
    get_screen_text,
    press_keys,
    run_sheet_app,
    wait_until,
)

COMPOSITION = "composition((6,2):(8,2), (4,3):(3,1))"


def list_cursor_labels(pilot):
    grids = [grid for grid in pilot.app.screen.panes.grids if grid.view]
    return [label for grid in grids for label in get_cursor_labels(grid)]


async def open_derivation(pilot):
    await press_keys(pilot, "f5")
    await wait_until(pilot, lambda text: "step 1 of" in text)


@pytest.mark.parametrize("size", [(80, 24), (120, 40)])
async def test_f5_steps_with_linked_cursors_and_escape_returns(size):
    async with run_sheet_app(COMPOSITION, size=size) as pilot:
        await open_derivation(pilot)
        await press_keys(pilot, "f5")
        assert "A / 3 = (2,2):(24,2)" in get_screen_text(pilot.app)
        await press_keys(pilot, "f4", "f4", "down", "right")
        assert "step 8 of 8" in get_screen_text(pilot.app)
        assert list_cursor_labels(pilot) == ["32", "4", "32"]  # R(1,1) = A(B(1,1)) = A(4)
        await press_keys(pilot, "shift+tab", "down")
        assert list_cursor_labels(pilot) == ["10", "7", "10"]
        await press_keys(pilot, "escape")
        assert pilot.app.screen is pilot.app.main_screen
        assert pilot.app.main_screen.editor.text == COMPOSITION


async def test_enter_expands_a_step_and_a_selection_is_a_layout():
    async with run_sheet_app("logical_divide((4,2,3):(2,1,8), 4:2)", size=(120, 40)) as pilot:
        await open_derivation(pilot)
        await press_keys(pilot, "enter")
        await wait_until(pilot, lambda text: "step 1 of 4: complement(4:2, 24)" in text)
        await press_keys(pilot, "escape", "f4", "shift+down")
        assert "Selection 2:4" in get_screen_text(pilot.app)
        await press_keys(pilot, "escape")
        assert isinstance(pilot.app.screen, DerivationScreen)
        assert "Selection" not in get_screen_text(pilot.app)


async def test_a_line_with_an_error_shows_its_failing_step():
    async with run_sheet_app("logical_product((2,2):(2,3), 4:1)", size=(80, 24)) as pilot:
        await open_derivation(pilot)
        await press_keys(pilot, "f4")
        assert "FAIL" in get_screen_text(pilot.app)
        assert "2:2 and 2:3" in pilot.app.screen.panes.details_pane.details[0].text


async def test_a_literal_has_no_steps():
    async with run_sheet_app("(4,8):(8,1)") as pilot:
        await press_keys(pilot, "f5")
        await wait_until(pilot, lambda text: "(4,8):(8,1) has no steps" in text)
