"""The view of a layout's inverse: the coordinate that maps to each offset."""

from __future__ import annotations

import numpy as np

from layouts.core.int_tuple import format_tuple, split_index
from layouts.core.inverse_lookup import locate_offsets
from layouts.core.layout import Layout
from layouts.core.table import IntArray
from layouts.render.views import palette
from layouts.render.views.base import EMPTY_LABEL, OffsetGridView, RenderedCells, add_marker
from layouts.render.views.plane import Coordinate, GridPlane


class MemoryView(OffsetGridView):
    """A view with one cell per offset, in rows of `pitch`, labeled with its coordinate."""

    name = "memory"
    legend = f"the coordinate at each offset; {EMPTY_LABEL} unused, * aliased"

    def __init__(self, layout: Layout, plane: GridPlane) -> None:
        super().__init__(layout, plane)
        min_offset, self.max_offset = layout.bounds
        self.pitch = 8 if self.max_offset - min_offset < 256 else 16
        self.start_offset = min_offset - min_offset % self.pitch

    @property
    def grid_shape(self) -> tuple[int, int]:
        return (self.max_offset - self.start_offset) // self.pitch + 1, self.pitch

    @property
    def border_periods(self) -> tuple[int, int]:
        return 0, 0

    def format_row_label(self, row: int) -> str:
        return str(self.start_offset + row * self.pitch)

    def compute_offsets(self, rows: IntArray, columns: IntArray) -> IntArray:
        return (self.start_offset + rows * self.pitch + columns)[..., None]

    def render_window(self, rows: IntArray, columns: IntArray) -> RenderedCells:
        index, is_aliased = locate_offsets(
            self.layout, self.compute_offsets(rows[:, None], columns)[..., 0]
        )
        extents = self.layout.extents
        color_ids = np.where(
            index < 0, palette.NO_COLOR, palette.map_to_categories(split_index(index, extents)[0])
        )

        def get_labels() -> list[list[str]]:
            labels = [
                [
                    EMPTY_LABEL
                    if element_index < 0
                    else format_tuple(tuple(split_index(element_index, extents)))
                    for element_index in row
                ]
                for row in index.tolist()
            ]
            return add_marker(labels, is_aliased, "*")

        coordinate = split_index(np.maximum(index, 0), extents)
        return self.mark_differences(RenderedCells(color_ids, get_labels), coordinate, index >= 0)

    def _locate_offset(self, row: int, column: int) -> tuple[int, int, bool]:
        """Return `(offset, index, is_aliased)` for the grid cell at `row` and `column`.

        `index` is the linear index of a coordinate that maps to the offset, or -1 if none does.
        """
        offset = self.start_offset + row * self.pitch + column
        index, is_aliased = locate_offsets(self.layout, np.array([offset]))
        return offset, int(index[0]), bool(is_aliased[0])

    def to_coordinate(self, row: int, column: int) -> Coordinate | None:
        _, index, _ = self._locate_offset(row, column)
        return None if index < 0 else tuple(split_index(index, self.layout.extents))

    def to_grid_position(self, coordinate: Coordinate) -> tuple[int, int]:
        row, column = divmod(self.layout.get_cell(coordinate) - self.start_offset, self.pitch)
        return row, column

    def describe_position(self, row: int, column: int) -> list[str]:
        offset, index, is_aliased = self._locate_offset(row, column)
        if index < 0:
            return [f"no coordinate maps to offset {offset}"]
        return super().describe_position(row, column) + (
            [f"other coordinates also map to {offset}"] if is_aliased else []
        )
