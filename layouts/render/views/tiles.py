"""Views of arrays colored by tile, of loaded tiles, and of launch grids colored by wave."""

from __future__ import annotations

import numpy as np

from layouts.core.int_tuple import format_coordinate
from layouts.core.table import IntArray, broadcast_cells
from layouts.render.views import palette
from layouts.render.views.base import EMPTY_LABEL, RenderedCells, TableView, add_marker
from layouts.render.views.plane import Coordinate, GridPlane
from layouts.tiling.raster import Raster
from layouts.tiling.tile_views import LoadedTile, TileView

_TILE_COLOR_STRIDES = (5, 1, 7, 3)  # tiles adjacent along any axis get different colors


class TiledArrayView(TableView):
    """A view of an array colored by tile, which marks elements in several tiles or in none."""

    name = "tiles"

    def __init__(self, tile_view: TileView, plane: GridPlane) -> None:
        super().__init__(tile_view, plane)
        self.tile_view = tile_view
        self.legend = "" if tile_view.steps == tile_view.shape else "* in several tiles, ~ in none"

    def get_border_period(self, mode: int) -> int:
        step = self.tile_view.steps[self.tile_view.order.index(mode)]
        return step if self.tile_view.gather_axis is None and step > 1 else 0

    def render_cells(self, coordinate: list[IntArray]) -> RenderedCells:
        get_labels = super().render_cells(coordinate).get_labels
        if self.tile_view.gather_axis is not None:  # a gather selects entire slices along this axis
            slice_indices = broadcast_cells(coordinate[self.tile_view.gather_axis], coordinate)
            return RenderedCells(palette.map_to_categories(slice_indices), get_labels)
        tile_ranges = list(zip(*self.tile_view.find_containing_tiles(coordinate), strict=True))
        category = sum(
            last * _TILE_COLOR_STRIDES[axis % 4] for axis, (_, last) in enumerate(tile_ranges)
        )
        is_gap = broadcast_cells(sum(first > last for first, last in tile_ranges), coordinate) > 0
        is_overlap = (
            broadcast_cells(sum(first < last for first, last in tile_ranges), coordinate) > 0
        ) & ~is_gap
        color_ids = np.where(
            is_gap,
            palette.NO_COLOR,
            palette.map_to_categories(broadcast_cells(category, coordinate)),
        )
        return RenderedCells(
            color_ids, lambda: add_marker(add_marker(get_labels(), is_overlap, "*"), is_gap, "~")
        )

    def describe_coordinate(self, coordinate: Coordinate) -> list[str]:
        tiles_text = ", ".join(self.tile_view.describe_element(coordinate))
        return [f"{super().describe_coordinate(coordinate)[0]}   {tiles_text}"]


class LoadedTileView(TableView):
    """A view of a tile loaded from an array, in which out-of-bounds cells are padding."""

    legend = f"{EMPTY_LABEL} padding"

    def describe_coordinate(self, coordinate: Coordinate) -> list[str]:
        assert isinstance(self.table, LoadedTile)
        element, cell = (
            format_coordinate(self.table.to_array_coordinate(coordinate)),
            self.table.get_cell(coordinate),
        )
        outcome = "out of bounds: padding" if cell is None else f"offset {cell}"
        return [f"{format_coordinate(coordinate)} is the array's {element}, {outcome}"]


class WaveView(TableView):
    """A view of a launch grid's tiles, colored by waves of `wave_size` concurrent blocks."""

    name = "waves"

    def __init__(self, raster: Raster, wave_size: int, plane: GridPlane) -> None:
        super().__init__(raster, plane)
        self.raster, self.wave_size = raster, wave_size
        self.legend = f"y down, x across, waves of {wave_size}"

    def get_border_period(self, mode: int) -> int:
        raster = self.raster
        panel_extents = (
            (raster.panel_width, 0)
            if raster.order == "row"
            else (0, raster.panel_width * raster.cluster_width)
        )
        return panel_extents[mode] if panel_extents[mode] > 1 else 0

    def compute_color_ids(self, coordinate: list[IntArray], cells: IntArray) -> IntArray:
        return palette.map_to_categories(cells // self.wave_size)

    def describe_coordinate(self, coordinate: Coordinate) -> list[str]:
        (y, x), launch_index = coordinate, self.table.get_cell(coordinate)
        block_y, block_x = divmod(launch_index, self.raster.gx)
        return [
            f"tile (x, y) = ({x}, {y}) is assigned to launch index {launch_index}: "
            f"blockIdx ({block_x}, {block_y}), wave {launch_index // self.wave_size}"
        ]
