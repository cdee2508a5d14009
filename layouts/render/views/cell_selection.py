"""The user's selection of cells: a range, a mode or a tile of one view of a result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from layouts.core import limits
from layouts.core.errors import LayoutError, NoLayoutError
from layouts.core.int_tuple import format_tuple, to_linear_index
from layouts.core.inverse_lookup import has_separable_modes, locate_offsets
from layouts.core.layout import Layout
from layouts.core.result import Result
from layouts.core.table import Table
from layouts.render.views.algebra import OperandView, ResultView
from layouts.render.views.base import OffsetGridView, TableView
from layouts.render.views.cell_sets import (
    CellSet,
    PlaneWindow,
    PredicateSet,
    map_between_views,
)
from layouts.render.views.pairs import OperationPair
from layouts.render.views.plane import (
    Coordinate,
    GridPlane,
    PlaneAxis,
    expand_axes,
    get_top_level_axes,
)
from layouts.render.views.view_selection import ViewSettings, get_view_factories
from layouts.render.views.window_layouts import MAX_VERIFIED_CELLS, derive_window_layout


@dataclass(frozen=True, eq=False)
class CellSelection:
    """The cells in `rows` and `columns` of `view`, which is a view of `result` or of its operand.

    The plane of `view` is the one in which the selection is a rectangle. For a nested mode or a
    tile, that need not be the displayed plane.
    """

    result: Result[object]
    view: TableView
    rows: range
    columns: range

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    @cached_property
    def cells(self) -> CellSet:
        """The selected coordinates of the table of `view`."""
        view = self.view
        if not isinstance(view, OffsetGridView):
            return PlaneWindow(view.table.extents, view.plane, self.rows, self.columns)
        offsets = view.make_offset_layout(self.rows, self.columns)
        return PredicateSet(
            view.table.extents,
            lambda coordinate: locate_offsets(offsets, view.table.evaluate_at(coordinate))[0] >= 0,
        )

    def map_to_view(self, view: TableView) -> CellSet:
        """Return the selected elements in `view`, another view of `result` or of its operand."""
        assert isinstance(self.result.value, Table)
        return map_between_views(self.cells, self.view, view, self.result.value.extents)

    def derive_layout(self) -> Layout:
        """Return the layout of the selected cells, with the offset of the first.

        Raise NoLayoutError if there is none, and LayoutError if that is too costly to decide.
        """
        if isinstance(self.view, OffsetGridView):
            offsets = self.view.make_offset_layout(self.rows, self.columns)
            _require_used_offsets(self.view.layout, offsets)
            return offsets
        if (table := self.view.offset_table) is None:
            raise NoLayoutError(f"the cells of the {self.view.name} view are labels, not offsets")
        assert isinstance(self.cells, PlaneWindow)
        return derive_window_layout(table, self.cells)

    @cached_property
    def layout_text(self) -> str:
        """The selection's layout as a sheet expression, or the reason that it has none."""
        try:
            return self.derive_layout().text
        except NoLayoutError as error:
            return f"not a layout: {error.message}"
        except LayoutError as error:
            return f"layout unknown: {error.message}"

    @cached_property
    def region_text(self) -> str:
        """The cell count and the selected coordinates, such as `6 cells at (1..2,3..5)`."""
        view = self.view
        count_text = f"{self.size:,} cell{'s' * (self.size > 1)}"
        if isinstance(view, OffsetGridView):
            first_row, last_row = (view.format_row_label(self.rows[index]) for index in (0, -1))
            row_text = f"rows {first_row}..{last_row}" if len(self.rows) > 1 else f"row {first_row}"
            column_text = f"column{'s' * (len(self.columns) > 1)} {_format_range(self.columns)}"
            return f"{count_text} at {row_text}, {column_text} of the {view.name} view"
        assert isinstance(self.cells, PlaneWindow)
        table_text = f" of {view.table_description}" if view.table_description else ""
        return f"{count_text} at {_format_window(view.table, self.cells)}{table_text}"

    def rebind_result(self, result: Result[object], settings: ViewSettings) -> CellSelection | None:
        """Return the same cells of `result`, an edit of `self.result`, or None if shapes differ."""
        old_view = self.view
        is_operand = isinstance(old_view, OperandView)
        view_name = (
            old_view.result_view.name if isinstance(old_view, OperandView) else old_view.name
        )
        factory = get_view_factories(result, settings).get(view_name)
        if factory is None or not _has_same_shape(self.result.value, result.value):
            return None
        try:
            view = factory()
        except LayoutError:  # for example, a thread-value layout too large to enumerate
            return None
        if is_operand:
            if not isinstance(view, ResultView):
                return None
            view = OperationPair(view).first
        has_moved_offsets = isinstance(view, OffsetGridView) and view.table != old_view.table
        if has_moved_offsets or not _has_same_shape(old_view.table, view.table):
            return None
        return replace(self, result=result, view=view.replace_plane(old_view.plane))


def _has_same_shape(first: object, second: object) -> bool:
    assert isinstance(first, Table)
    assert isinstance(second, Table)
    return get_top_level_axes(first) == get_top_level_axes(second)


def _require_used_offsets(layout: Layout, offsets: Layout) -> None:
    """Raise NoLayoutError if `layout` maps no coordinate to one of `offsets`."""
    (low, high), (first, last) = layout.bounds, offsets.bounds
    is_dense = has_separable_modes(layout) and layout.size == high - low + 1
    if is_dense and low <= first and last <= high:
        return
    sample = offsets.evaluate_at_index(np.arange(min(offsets.size, MAX_VERIFIED_CELLS)))
    sample = np.append(sample, last)
    if len(unused := sample[locate_offsets(layout, sample)[0] < 0]):
        raise NoLayoutError(f"no coordinate maps to offset {unused.min()}")
    limits.require_cell_limit(offsets.size, MAX_VERIFIED_CELLS, "a search for unused offsets")


def _format_range(index_range: range) -> str:
    return f"{index_range[0]}..{index_range[-1]}" if len(index_range) > 1 else str(index_range[0])


def _format_window(table: Table, window: PlaneWindow) -> str:
    """Return `window` as a coordinate of `table`, with `_` for a whole mode: `((_,1),2..5)`."""
    plane, suffix = window.plane, ""
    corner = plane.to_coordinate(window.rows[0], window.columns[0])
    text_by_axis = {axis: str(axis.get_index(corner)) for axis in plane.axes}
    for axes, index_range in window.directions:
        if len(index_range) == np.prod([axis.extent for axis in axes], dtype=object) > 1:
            text_by_axis |= dict.fromkeys(axes, "_")
        elif len(axes) == 1:
            text_by_axis[axes[0]] = _format_range(index_range)
        elif len(index_range) > 1:
            text_by_axis |= dict.fromkeys(axes, "_")
            suffix = f", columns {_format_range(index_range)}"

    def format_axes(axes: Sequence[PlaneAxis]) -> str:
        texts = (text_by_axis.get(axis) or format_axes(axis.children) for axis in axes)
        return f"({','.join(texts)})"

    return format_axes(get_top_level_axes(table)) + suffix


def select_range(
    result: Result[object], view: TableView, anchor: tuple[int, int], cursor: tuple[int, int]
) -> CellSelection:
    """Return the rectangle of `view` with the grid positions `anchor` and `cursor` as corners."""
    rows, columns = (range(min(ends), max(ends) + 1) for ends in zip(anchor, cursor, strict=True))
    return CellSelection(result, view, rows, columns)


def select_modes(
    result: Result[object], view: TableView, coordinate: Coordinate, free_axes: Sequence[PlaneAxis]
) -> CellSelection:
    """Return the slice of `view` through `coordinate` in which only `free_axes` vary."""
    if isinstance(view, OffsetGridView):
        view = TableView(view.table, view.plane)
    plane = replace(view.plane, slice_coordinate=coordinate)
    row, column = plane.to_grid_position(coordinate)
    if list(free_axes) == [plane.row_axis]:
        rows, columns = range(plane.grid_shape[0]), range(column, column + 1)
    elif tuple(free_axes) == plane.column_axes:
        rows, columns = range(row, row + 1), range(plane.grid_shape[1])
    else:
        axes = expand_axes(get_top_level_axes(view.table), [axis.path for axis in free_axes])
        row_axis = free_axes[0] if len(free_axes) > 1 else None
        plane = GridPlane(tuple(axes), row_axis, tuple(free_axes[bool(row_axis) :]), coordinate)
        rows, columns = map(range, plane.grid_shape)
    return CellSelection(result, view.replace_plane(plane), rows, columns)


def select_block(
    result: Result[object], view: TableView, cursor: tuple[int, int], tile_shape: Sequence[int]
) -> CellSelection:
    """Return the tile at `cursor` when the grid of `view` is divided into tiles of `tile_shape`."""
    if len(tile_shape) != 2 or min(tile_shape) < 1:
        raise LayoutError(
            f"the tile shape {format_tuple(tuple(tile_shape))} must be two positive integers"
        )
    rows, columns = (
        range(extent)[index - index % tile_extent :][:tile_extent]
        for index, tile_extent, extent in zip(cursor, tile_shape, view.grid_shape, strict=True)
    )
    return CellSelection(result, view, rows, columns)


def select_tile(
    result: Result[object], view: TableView, cursor: tuple[int, int]
) -> CellSelection | None:
    """Return the tile at `cursor`: the operation's, or else the one between the grid's borders.

    Return None if `view` has neither.
    """
    result_view = view.result_view if isinstance(view, OperandView) else view
    if isinstance(result_view, ResultView) and (tile_axes := _find_tile_axes(result_view)):
        coordinate = view.to_coordinate(*cursor)
        if coordinate and isinstance(view, OperandView):
            coordinate = view.to_result_coordinate(coordinate)
        if coordinate is None:
            raise LayoutError("no tile of the result contains the operand's cell at the cursor")
        return select_modes(result, result_view, coordinate, tile_axes)
    if not any(periods := view.border_periods):
        return None
    tile_shape = [period or extent for period, extent in zip(periods, view.grid_shape, strict=True)]
    return select_block(result, view, cursor, tile_shape)


def _find_tile_axes(view: ResultView) -> list[PlaneAxis]:
    """Return the outermost modes of `view` along which the index of the tile does not change."""
    if view.index_map.tile_index is None:
        return []
    extents = view.table.extents

    def is_inside_tile(axis: PlaneAxis) -> bool:
        if children := axis.children:
            return all(map(is_inside_tile, children))
        coordinate = [np.zeros(3, np.int64)] * len(extents)
        coordinate[axis.mode] = np.minimum([0, 1, axis.extent], axis.extent - 1) * axis.index_stride
        tiles = view.compute_tile_indices(to_linear_index(coordinate, extents))
        return bool((tiles == tiles[0]).all())

    return [*_iter_outermost_axes(get_top_level_axes(view.table), is_inside_tile)]


def _iter_outermost_axes(
    axes: Sequence[PlaneAxis], predicate: Callable[[PlaneAxis], bool]
) -> Iterator[PlaneAxis]:
    """Yield the outermost of `axes` and their descendants that satisfy `predicate`."""
    for axis in axes:
        if axis.extent > 1:
            yield from [axis] if predicate(axis) else _iter_outermost_axes(axis.children, predicate)
