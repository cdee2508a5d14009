"""The commands that select a mode or a tile through the cursor of the viewer's active grid."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from inspector.tui.screens.dialogs import PickerDialog, PickerItem, make_item_search
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import format_tuple
from layouts.render.views import cell_selection
from layouts.render.views.plane import get_top_level_axes, iter_nested_axes

if TYPE_CHECKING:
    from collections.abc import Callable

    from inspector.tui.widgets.viewer import ResultViewer


def select_mode(viewer: ResultViewer) -> None:
    """List the modes at every depth, and select the chosen one through the cursor."""
    result, view, cursor = viewer.get_selection_target()
    if (coordinate := view.to_coordinate(*cursor)) is None:
        raise LayoutError("no coordinate maps to the cell at the cursor, so it is in no mode")
    items = []
    for axis in iter_nested_axes(get_top_level_axes(view.table)):
        selection = cell_selection.select_modes(result, view, coordinate, [axis])
        items.append(PickerItem(f"mode {axis.name}", selection.region_text, selection))
    viewer.app.push_screen(
        PickerDialog("Select a mode", make_item_search(items), viewer.set_selection)
    )


def select_tile(
    viewer: ResultViewer, show_prompt: Callable[..., None], *, should_prompt: bool
) -> None:
    """Select the tile at the cursor. Ask for its shape if `should_prompt` or there are no tiles."""
    target = viewer.get_selection_target()
    if not should_prompt and (selection := cell_selection.select_tile(*target)):
        viewer.set_selection(selection)
        return

    def handle_submit(text: str) -> None:
        match = re.fullmatch(r"\s*\(?\s*([0-9]{1,19})\s*[,x ]\s*([0-9]{1,19})\s*\)?\s*", text)
        if not match:
            raise LayoutError("enter the tile's row count and column count, such as 8,8")
        tile_shape = [int(extent) for extent in match.groups()]
        viewer.set_selection(
            cell_selection.select_block(*viewer.get_selection_target(), tile_shape)
        )

    hint = f"Rows and columns, such as 8,8. The grid is {format_tuple(target[1].grid_shape)}."
    show_prompt("Tile shape", hint, handle_submit)
