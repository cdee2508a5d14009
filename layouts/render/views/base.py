"""The base class of views, which renders cells one window at a time and describes them."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from layouts.core.arrays import BoolArray
from layouts.core.int_tuple import (
    IntTuple,
    format_coordinate,
    format_tuple,
    get_leaves,
    get_modes,
    idx2crd,
    product,
)
from layouts.core.layout import Layout, make_flat_layout
from layouts.core.table import IntArray, Table
from layouts.render.views import palette
from layouts.render.views.plane import Coordinate, GridPlane, PlaneAxis, get_top_level_axes

EMPTY_LABEL = "·"
DIFFERENCE_MARKER = "≠"


class RenderedCells(NamedTuple):
    """The palette indices of a window's cells, and a function that returns their labels.

    Labels are computed lazily, because the overview needs only colors.
    """

    color_ids: IntArray
    get_labels: Callable[[], list[list[str]]]


class ElementMap(NamedTuple):
    """The map from the `value_size` 1-D indices of a value to those of the table that a view shows.

    An index without a counterpart maps to -1. `to_value_index` is the inverse, or None if several
    indices may map to one.
    """

    value_size: int
    to_view_index: Callable[[IntArray], IntArray]
    to_value_index: Callable[[IntArray], IntArray] | None = None


def add_marker(labels: list[list[str]], mask: BoolArray, marker: str) -> list[list[str]]:
    """Prefix `marker` to each of `labels` where `mask` is true, in place, and return `labels`.

    A marker identifies cells in output that has no color.
    """
    for row, column in np.argwhere(mask).tolist():
        labels[row][column] = marker + labels[row][column]
    return labels


def _get_inner_tile_size(shape: IntTuple) -> int:
    """Return the size of the first submode of `shape` above 1, or 0 unless there are two."""
    sizes = [size for submode in get_modes(shape) if (size := product(submode)) > 1]
    return sizes[0] if len(sizes) > 1 else 0


class TableView:
    """A grid of a table's cells, colored by value. Subclasses change the colors or labels."""

    name = "offsets"
    legend = ""
    # Whether rows and columns are table coordinates. In the memory view they are offsets.
    is_coordinate_grid = True
    # In a pair of views, a table with the same coordinates that is 1 where the two differ.
    difference_mask: Table | None = None
    # What the coordinates index, if that is not the value itself.
    table_description = ""

    def __init__(self, table: Table, plane: GridPlane) -> None:
        self.table, self.plane = table, plane

    def replace_plane(self, plane: GridPlane) -> Self:
        """Return a copy that shows `plane`, and marks no differences."""
        view = copy.copy(self)
        view.plane, view.difference_mask = plane, None
        return view

    @property
    def element_map(self) -> ElementMap | None:
        """The map from the value's cells to those of `table`, or None if they are the same."""
        return None

    @property
    def offset_table(self) -> Table | None:
        """The table of which a selection is a layout, or None if the cells are only labels."""
        return self.table

    @property
    def grid_shape(self) -> tuple[int, int]:
        return self.plane.grid_shape

    @property
    def border_periods(self) -> tuple[int, int]:
        """The number of rows and of columns between tile borders, or 0 for no borders."""
        row_axis, (first_axis, *other_axes) = self.plane.row_axis, self.plane.column_axes
        column_period = self._get_axis_period(first_axis) or (
            first_axis.extent if other_axes else 0
        )
        row_period = self._get_axis_period(row_axis) if row_axis else 0
        return row_period, column_period if column_period > 1 else 0

    def _get_axis_period(self, axis: PlaneAxis) -> int:
        """Return the distance between tile borders along `axis`, or 0 for no borders."""
        return (
            self.get_border_period(axis.mode)
            if len(axis.path) == 1
            else _get_inner_tile_size(axis.shape)
        )

    def get_border_period(self, mode: int) -> int:
        """Return the distance between tile borders along the top-level `mode`, or 0 for none."""
        table = self.table
        return (
            _get_inner_tile_size(get_modes(table.shape)[mode]) if isinstance(table, Layout) else 0
        )

    @property
    def focus_coordinate(self) -> Coordinate | None:
        """The coordinate to show first, such as that of a conflict, or None for no preference."""
        return None

    def format_row_label(self, row: int) -> str:
        return str(row)

    def format_column_label(self, column: int) -> str:
        return str(column)

    def format_cell_caption(self, row: int, column: int) -> str:
        """Return the natural coordinate at `row` and `column`, shown under a large cell's label."""
        coordinate = self.to_coordinate(row, column) or ()
        shapes = [axis.shape for axis in get_top_level_axes(self.table)]
        return format_tuple(tuple(map(idx2crd, coordinate, shapes)))

    def format_nested_header(self, grid_axis: int, index: int) -> str:
        """Return the natural coordinate of row (`grid_axis` 0) or column (1) `index`.

        The result is empty if that direction has a single leaf mode.
        """
        axes = (self.plane.row_axis,) if grid_axis == 0 else self.plane.column_axes
        shapes = tuple(axis.shape for axis in axes if axis)
        shape = shapes[0] if len(shapes) == 1 else shapes
        return format_tuple(idx2crd(index, shape)) if len(get_leaves(shape)) > 1 else ""

    def render_window(self, rows: IntArray, columns: IntArray) -> RenderedCells:
        """Return the colors and labels of the grid cells in `rows` and `columns`."""
        coordinate = self.plane.to_coordinate(rows[:, None], columns[None, :])
        return self.mark_differences(self.render_cells(coordinate), coordinate)

    def mark_differences(
        self,
        rendered: RenderedCells,
        coordinate: list[IntArray],
        is_mapped: BoolArray | bool = True,
    ) -> RenderedCells:
        """Return `rendered` with the cells of `difference_mask` marked, if there is a mask.

        `is_mapped` is false for the grid cells that have no coordinate.
        """
        if self.difference_mask is None:
            return rendered
        color_ids, get_labels = rendered
        # Equal cells lose their color, so differing cells stand out and keep their own colors.
        differs = (self.difference_mask.evaluate_at(coordinate) > 0) & is_mapped
        return RenderedCells(
            np.where(differs, color_ids, palette.NO_COLOR),
            lambda: add_marker(get_labels(), differs, DIFFERENCE_MARKER),
        )

    def render_cells(self, coordinate: list[IntArray]) -> RenderedCells:
        """Return the colors and labels at `coordinate`, which has one index array per mode."""
        cells = self.table.evaluate_at(coordinate)
        color_ids = self.compute_color_ids(coordinate, cells)
        if type(cells) is not np.ndarray:
            is_masked = np.ma.getmaskarray(cells).reshape(*color_ids.shape, -1).any(axis=-1)
            color_ids = np.where(is_masked, palette.NO_COLOR, color_ids)
        return RenderedCells(color_ids, lambda: self.format_labels(cells))

    def compute_color_ids(self, coordinate: list[IntArray], cells: IntArray) -> IntArray:
        """Return the palette indices for `cells`, the table's values at `coordinate`.

        Offsets use the gradient. Tuples use a categorical color for their last component.
        """
        values = np.asarray(cells)
        if isinstance(self.table.profile, tuple):
            return palette.map_to_categories(values[..., -1])
        return palette.map_to_gradient(values, *self.estimate_value_range())

    def estimate_value_range(self) -> tuple[int, int]:
        """Return the minimum and maximum cell values: a layout's bounds, or those of a sample."""
        if isinstance(self.table, Layout):
            return self.table.bounds
        # The sample is seeded, so a cell keeps its color when the window moves.
        rng = np.random.default_rng(0)
        coordinate = [
            np.append(rng.integers(extent, size=256), (0, extent - 1))
            for extent in self.table.extents
        ]
        sample = np.ma.compressed(self.table.evaluate_at(coordinate))
        return (int(sample.min()), int(sample.max())) if len(sample) else (0, 0)

    def format_labels(self, cells: IntArray) -> list[list[str]]:
        """Return the label of each of `cells`, row by row."""
        if type(cells) is np.ndarray and cells.ndim == 2:
            return [list(map(str, row)) for row in cells.tolist()]
        return [
            [self.format_value(self.table.unflatten_cell(cell)) for cell in row]
            for row in cells.tolist()
        ]

    def format_value(self, cell: Any) -> str:
        """Return the label for the value `cell`, which is None if it is masked."""
        return EMPTY_LABEL if cell is None else format_tuple(cell)

    def to_coordinate(self, row: int, column: int) -> Coordinate | None:
        """Return the table coordinate at `row` and `column`, or None if that cell has none."""
        return tuple(self.plane.to_coordinate(row, column))

    def to_grid_position(self, coordinate: Coordinate) -> tuple[int, int]:
        """Return the row and the column at which `coordinate` is shown."""
        return self.plane.to_grid_position(coordinate)

    def describe_position(self, row: int, column: int) -> list[str]:
        """Return the lines that describe the grid cell at `row` and `column`."""
        coordinate = self.to_coordinate(row, column)
        return self.describe_coordinate(coordinate) if coordinate else []

    def list_registers(self, row: int, column: int) -> list[str]:
        """Return the register list of the thread at `row` and `column`, if the view has threads.

        The list can be long, so it is shown after all other details of the result.
        """
        return []

    def describe_coordinate(self, coordinate: Coordinate) -> list[str]:
        """Return the lines that describe the table's cell at `coordinate`."""
        if isinstance(self.table, Layout):
            return [format_offset_calculation(self.table, coordinate)]
        cell = self.table.get_cell(coordinate)
        return [
            f"{format_coordinate(coordinate)} -> "
            + ("no value" if cell is None else format_tuple(cell))
        ]


class OffsetGridView(TableView, ABC):
    """A view of `layout` whose grid positions are offsets instead of coordinates."""

    is_coordinate_grid = False

    def __init__(self, layout: Layout, plane: GridPlane) -> None:
        super().__init__(layout, plane)
        self.layout = layout

    @abstractmethod
    def compute_offsets(self, rows: IntArray, columns: IntArray) -> IntArray:
        """Return the offsets in each grid cell at `rows` and `columns`, along a new last axis."""

    def make_offset_layout(self, rows: range, columns: range) -> Layout:
        """Return the layout of every offset in the grid cells of `rows` and `columns`."""
        corners = self.compute_offsets(
            np.array([rows[0], rows[0], rows[-1]]), np.array([columns[0], columns[-1], columns[0]])
        )
        first, row_end, last_row_start = map(int, (corners[0, 0], corners[1, -1], corners[2, 0]))
        row_stride = (last_row_start - first) // max(len(rows) - 1, 1)
        leaves = [(len(rows), row_stride), (row_end - first + 1, 1)]
        return make_flat_layout([leaf for leaf in leaves if leaf[0] > 1]).add_offset(first)


def format_offset_calculation(layout: Layout, coordinate: Coordinate) -> str:
    """Return how `layout` maps `coordinate`, as in `(1, 2) = ((1,0),(0,1)) -> 1*2 + 1*4 = 6`."""
    natural_coordinate = tuple(
        idx2crd(index, mode.shape) for index, mode in zip(coordinate, layout.modes, strict=True)
    )
    pairs = zip(get_leaves(natural_coordinate), layout.leaves, strict=True)
    terms = [f"{index}*{stride}" for index, (extent, stride) in pairs if extent > 1]
    if layout.offset != layout.strided_part.offset:
        terms.insert(0, format_tuple(layout.offset))
    coordinate_text = format_coordinate(coordinate) + (
        f" = {format_tuple(natural_coordinate)}" if natural_coordinate != coordinate else ""
    )
    sum_text, value_text = " + ".join(terms) or "0", format_tuple(layout.get_cell(coordinate))
    if not layout.swizzle:
        return f"{coordinate_text} -> {sum_text} = {value_text}"
    unswizzled = layout.integer_offset + layout.strided_part.get_cell(coordinate)
    base_term = f" + {layout.base}" if layout.base else ""
    return (
        f"{coordinate_text} -> {sum_text} = {unswizzled} "
        f"-> {layout.swizzle}({unswizzled}){base_term} = {value_text}"
    )
