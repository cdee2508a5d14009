"""Views of the TMA boxes of a tile, and of tensor memory as lanes by columns."""

from __future__ import annotations

import numpy as np

from layouts.core.arrays import BoolArray
from layouts.core.dtypes import DType
from layouts.core.int_tuple import format_coordinate, format_tuple, split_index
from layouts.core.inverse_lookup import locate_offsets
from layouts.core.layout import Layout
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.table import IntArray, broadcast_cells
from layouts.descriptors.tma import TensorMapReport
from layouts.hardware.tmem import TMEM_LANE_COUNT, TMEM_LANE_STRIDE, TmemReport
from layouts.render.views import palette
from layouts.render.views.base import (
    EMPTY_LABEL,
    OffsetGridView,
    RenderedCells,
    TableView,
    add_marker,
)
from layouts.render.views.plane import Coordinate, GridPlane


class TmaBoxView(TableView):
    """A view of a tile colored by TMA box.

    It shows the tensor's last tile, because that is the one that may extend out of bounds.
    """

    name = "boxes"
    legend = "the last tile, coloured by TMA box; ~ out of bounds"

    def __init__(self, layout: Layout, report: TensorMapReport, plane: GridPlane) -> None:
        super().__init__(layout, plane)
        self.report = report

    def _locate_elements(
        self, coordinate: list[IntArray]
    ) -> tuple[IntArray, list[IntArray], BoolArray]:
        """Return the box, the tensor map coordinate and the out-of-bounds flag at `coordinate`."""
        box_indices, map_coordinate = self.report.locate_elements(coordinate)
        exceeded_count = sum(
            index >= extent for index, extent in zip(map_coordinate, self.report.dims, strict=True)
        )
        return (
            broadcast_cells(box_indices, coordinate),
            map_coordinate,
            broadcast_cells(exceeded_count, coordinate) > 0,
        )

    def render_cells(self, coordinate: list[IntArray]) -> RenderedCells:
        box_indices, _, is_out_of_bounds = self._locate_elements(coordinate)
        color_ids = np.where(
            is_out_of_bounds, palette.NO_COLOR, palette.map_to_categories(box_indices)
        )
        return RenderedCells(
            color_ids,
            lambda: add_marker(
                self.format_labels(self.table.evaluate_at(coordinate)), is_out_of_bounds, "~"
            ),
        )

    def describe_coordinate(self, coordinate: Coordinate) -> list[str]:
        box_indices, map_coordinate, is_out_of_bounds = self._locate_elements(
            [np.array([index]) for index in coordinate]
        )
        map_text = format_coordinate(int(index[0]) for index in map_coordinate)
        return [
            *super().describe_coordinate(coordinate),
            f"box {box_indices[0]}, tensor map coordinate {map_text}"
            + "; out of bounds: zero-filled by a load, skipped by a store"
            * bool(is_out_of_bounds[0]),
        ]


class TmemView(OffsetGridView):
    """A view of tensor memory with one row per lane and one column per 32-bit column."""

    name = "tmem"
    legend = f"lanes by columns, coloured by warp; {EMPTY_LABEL} unused"

    def __init__(self, layout: Layout, dtype: DType, report: TmemReport, plane: GridPlane) -> None:
        super().__init__(layout, plane)
        self.element_bits, self.column_count = dtype.bits, report.allocate

    @property
    def grid_shape(self) -> tuple[int, int]:
        return TMEM_LANE_COUNT, self.column_count

    @property
    def border_periods(self) -> tuple[int, int]:
        return WARP_SIZE, 0

    def format_row_label(self, row: int) -> str:
        return f"w{row // WARP_SIZE} {row}"

    def compute_offsets(self, rows: IntArray, columns: IntArray) -> IntArray:
        first_offsets = (rows * TMEM_LANE_STRIDE + columns) * 32 // self.element_bits
        return np.asarray(first_offsets[..., None] + np.arange(max(32 // self.element_bits, 1)))

    def _find_element_indices(self, lanes: IntArray, columns: IntArray) -> IntArray:
        """Return the linear indices of the elements in each 32-bit cell, along a new last axis.

        The index is -1 where the layout has no element.
        """
        return locate_offsets(self.layout, self.compute_offsets(lanes, columns))[0]

    def _find_first_element(self, lanes: IntArray, columns: IntArray) -> IntArray:
        """Return the linear index of the first element in each 32-bit cell, or -1 for none."""
        element_indices = self._find_element_indices(lanes, columns)
        return np.take_along_axis(
            element_indices, (element_indices >= 0).argmax(axis=-1)[..., None], -1
        )[..., 0]

    def _format_element(self, index: int) -> str:
        """Return the coordinate at the linear `index`, or `EMPTY_LABEL` if `index` is negative."""
        return (
            EMPTY_LABEL
            if index < 0
            else format_tuple(tuple(split_index(index, self.layout.extents)))
        )

    def render_window(self, rows: IntArray, columns: IntArray) -> RenderedCells:
        index = self._find_first_element(rows[:, None], columns[None, :])
        color_ids = np.where(
            index < 0, palette.NO_COLOR, palette.map_to_categories(rows[:, None] // WARP_SIZE)
        )
        rendered = RenderedCells(
            color_ids, lambda: [[*map(self._format_element, row)] for row in index.tolist()]
        )
        coordinate = split_index(np.maximum(index, 0), self.layout.extents)
        return self.mark_differences(rendered, coordinate, index >= 0)

    def to_coordinate(self, row: int, column: int) -> Coordinate | None:
        index = int(self._find_first_element(np.array([row]), np.array([column]))[0])
        return None if index < 0 else tuple(split_index(index, self.layout.extents))

    def to_grid_position(self, coordinate: Coordinate) -> tuple[int, int]:
        lane, column = divmod(
            self.layout.get_cell(coordinate) * self.element_bits // 32, TMEM_LANE_STRIDE
        )
        return lane, column

    def describe_position(self, row: int, column: int) -> list[str]:
        indices = self._find_element_indices(np.array([row]), np.array([column]))[0].tolist()
        return [
            f"lane {row}, column {column} contains {' '.join(map(self._format_element, indices))}; "
            f"only warp {row // WARP_SIZE} of a warpgroup can access this lane",
            *super().describe_position(row, column),
        ]
