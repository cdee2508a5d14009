"""Views of an operation's result and operand, in which corresponding cells share a color."""

from __future__ import annotations

import numpy as np

from layouts.core.index_map import IndexMap
from layouts.core.int_tuple import format_coordinate, split_index, to_linear_index
from layouts.core.layout import Layout
from layouts.core.table import IntArray, broadcast_cells
from layouts.render.views import palette
from layouts.render.views.base import ElementMap, RenderedCells, TableView, add_marker
from layouts.render.views.plane import Coordinate, GridPlane


class ResultView(TableView):
    """A view of an operation's result that marks the cells outside the operand.

    If `color_by_tile` is true, cells are colored by tile instead of by offset.
    """

    def __init__(
        self, layout: Layout, index_map: IndexMap, plane: GridPlane, *, color_by_tile: bool
    ) -> None:
        super().__init__(layout, plane)
        self.index_map, self.color_by_tile = index_map, color_by_tile
        self.name = "tiles" if color_by_tile else "offsets"
        self.legend = "~ outside the operand" if index_map.find_overhangs() else ""

    def compute_tile_indices(self, index: IntArray) -> IntArray:
        """Return the index of the tile that contains each linear `index` of the result."""
        tile_index, slice_index = self.index_map.tile_index, self.index_map.slice_index
        assert tile_index
        return tile_index.evaluate_at_index(
            slice_index.evaluate_at_index(index) if slice_index else index
        )

    def render_cells(self, coordinate: list[IntArray]) -> RenderedCells:
        color_ids, get_labels = super().render_cells(coordinate)
        index = broadcast_cells(to_linear_index(coordinate, self.table.extents), coordinate)
        if self.color_by_tile:
            color_ids = palette.map_to_categories(self.compute_tile_indices(index))
        if not self.legend:
            return RenderedCells(color_ids, get_labels)
        is_out_of_bounds = self.index_map.to_operand_index(index) < 0
        return RenderedCells(
            np.where(is_out_of_bounds, palette.NO_COLOR, color_ids),
            lambda: add_marker(get_labels(), is_out_of_bounds, "~"),
        )

    def to_operand_coordinate(self, coordinate: Coordinate) -> Coordinate | None:
        """Return the operand's coordinate for the result's `coordinate`, or None if it has none."""
        index = int(
            self.index_map.to_operand_index(
                np.array([to_linear_index(coordinate, self.table.extents)])
            )[0]
        )
        return None if index < 0 else tuple(split_index(index, self.index_map.operand.extents))

    def describe_coordinate(self, coordinate: Coordinate) -> list[str]:
        operand_coordinate = self.to_operand_coordinate(coordinate)
        mapping_text = (
            f"from the operand's {format_coordinate(operand_coordinate)}"
            if operand_coordinate
            else "outside the operand"
        )
        return [f"{super().describe_coordinate(coordinate)[0]}   {mapping_text}"]


class OperandView(TableView):
    """A view of an operation's operand. Cells that are not in the result have no color."""

    name = "operand"
    table_description = "the operand"

    def __init__(self, result_view: ResultView, plane: GridPlane) -> None:
        super().__init__(result_view.index_map.operand, plane)
        self.result_view, self.index_map = result_view, result_view.index_map

    @property
    def element_map(self) -> ElementMap:
        index_map = self.index_map
        inverse = index_map.to_result_index if index_map.is_invertible else None
        return ElementMap(index_map.size, index_map.to_operand_index, inverse)

    def compute_color_ids(self, coordinate: list[IntArray], cells: IntArray) -> IntArray:
        result_index = self.index_map.to_result_index(
            broadcast_cells(to_linear_index(coordinate, self.table.extents), coordinate)
        )
        if self.result_view.color_by_tile:
            tile_indices = self.result_view.compute_tile_indices(np.maximum(result_index, 0))
            color_ids = palette.map_to_categories(tile_indices)
        else:
            color_ids = self.result_view.compute_color_ids(coordinate, cells)
        return np.where(result_index < 0, palette.NO_COLOR, color_ids)

    def to_result_coordinate(self, coordinate: Coordinate) -> Coordinate | None:
        """Return the result's coordinate for the operand's `coordinate`, or None if it has none."""
        index = int(
            self.index_map.to_result_index(
                np.array([to_linear_index(coordinate, self.table.extents)])
            )[0]
        )
        return None if index < 0 else tuple(split_index(index, self.result_view.table.extents))

    def describe_coordinate(self, coordinate: Coordinate) -> list[str]:
        result_coordinate = self.to_result_coordinate(coordinate)
        mapping_text = (
            f"at the result's {format_coordinate(result_coordinate)}"
            if result_coordinate
            else "not in the result"
        )
        return [f"operand {super().describe_coordinate(coordinate)[0]}   {mapping_text}"]
