"""Parsers for the prompts that select part of a table: a coordinate, an offset, or two modes."""

from __future__ import annotations

import re

import numpy as np

from layouts.algebra.slices import split_free_modes
from layouts.core import limits
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import format_tuple, get_modes, split_index
from layouts.core.inverse_lookup import locate_offsets
from layouts.core.layout import Layout, make_compact_layout
from layouts.core.table import Table, find_first_coordinate, iter_chunks
from layouts.core.tensor import get_layout
from layouts.render.views.plane import Coordinate, ModeChoice, get_top_level_axes, iter_nested_axes
from layouts.sheets.sheet import Sheet
from layouts.sheets.value_types import to_int_tuple
from layouts.tiling.raster import Raster
from layouts.tiling.tile_views import TileView


def parse_goto_target(table: Table, text: str) -> Coordinate:
    """Return the coordinate in `table` that `text` specifies, as a coordinate or as an offset."""
    table = get_layout(table) or table
    is_offset = "," not in text and not text.startswith("(")
    sheet = Sheet(text if is_offset else f"({text})")
    value = to_int_tuple(sheet.compute_result(sheet.find_result_index()).value)
    if is_offset:
        return _find_offset_coordinate(table.array if isinstance(table, TileView) else table, value)
    coordinate = get_modes(value)
    first_mode = coordinate[0]
    if (
        len(coordinate) == 1
        and isinstance(first_mode, tuple)
        and (table.rank > 1 or len(first_mode) == 1)
    ):
        coordinate = first_mode
    if len(coordinate) != table.rank:
        raise LayoutError(
            f"{format_tuple(coordinate)} needs one index for each of the {table.rank} modes"
        )
    shapes = [mode.shape for mode in table.modes] if isinstance(table, Layout) else table.extents
    pairs = zip(shapes, coordinate, strict=True)
    return tuple(
        split_free_modes(make_compact_layout(shape), mode_coordinate)[1]
        for shape, mode_coordinate in pairs
    )


def _find_offset_coordinate(table: Table, offset: object) -> Coordinate:
    """Return the coordinate of a cell of `table` that has `offset`, or raise LayoutError."""
    if isinstance(table.profile, tuple) or not isinstance(offset, int):
        raise LayoutError(
            "the cells of this table are not offsets; enter a coordinate such as (1,2)"
        )
    if isinstance(table, Layout):
        if (index := int(locate_offsets(table, np.array([offset]))[0][0])) >= 0:
            return tuple(split_index(index, table.extents))
    elif isinstance(table, Raster):
        if 0 <= offset < table.size:
            x, y = table.compute_tile_coordinates(np.array(offset))
            return int(y), int(x)
    else:
        limits.require_cell_limit(table.size, limits.MAX_ENUMERATED_CELLS, "a search by offset")
        for coordinate in iter_chunks(table.extents):
            if (is_match := np.ma.filled(table.evaluate_at(coordinate) == offset, False)).any():
                return find_first_coordinate(is_match, coordinate)
    raise LayoutError(f"no cell has offset {offset}")


def format_mode_list(table: Table) -> str:
    """Return a line for each top-level mode of `table`, with its shape and its nested modes.

    Raise LayoutError if `table` has only one leaf mode.
    """
    axes = get_top_level_axes(table)
    if sum(not axis.children for axis in iter_nested_axes(axes)) < 2:
        raise LayoutError("this table has only one mode")
    return "\n".join(
        ",  ".join(
            f"{nested_axis.name} is {format_tuple(nested_axis.shape)}"
            for nested_axis in iter_nested_axes([axis])
        )
        for axis in axes
    )


def parse_mode_selection(table: Table, text: str) -> ModeChoice:
    """Parse `text`: `all`, `auto`, or the row mode and the column mode of `table`."""
    if text in ("all", "auto"):
        return "all" if text == "all" else "auto"
    path_by_name = {axis.name: axis.path for axis in iter_nested_axes(get_top_level_axes(table))}
    names = re.findall(r"[^\s,()]+", text)
    if len(names) != 2:
        raise LayoutError("enter two modes, such as 0, 1")
    if unknown_names := [name for name in names if name not in path_by_name]:
        raise LayoutError(f"the table has no mode {unknown_names[0]}")
    row_path, column_path = (path_by_name[name] for name in names)
    if all(
        row_index == column_index
        for row_index, column_index in zip(row_path, column_path, strict=False)
    ):
        raise LayoutError("enter two different modes, neither nested in the other")
    return row_path, column_path
