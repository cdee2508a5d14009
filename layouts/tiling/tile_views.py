"""cuTile's views of an array, and the tiles loaded through them.

With tile index I, coordinate e in the tile, steps V and axis order o, tile axis d lies on array
axis o[d], at I[d]*V[d] + e[d].
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layouts.core import limits
from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import IntTuple, format_coordinate, format_tuple, get_modes, split_index
from layouts.core.layout import Layout
from layouts.core.properties import analyze_injectivity
from layouts.core.table import IntArray, Table, broadcast_cells
from layouts.hardware.transactions import SECTOR_BYTES

MAX_COUNTED_TILE_SIZE = 1 << 20  # sectors are counted only for tiles up to this size


@dataclass(frozen=True)
class TileView(Table):
    """An array divided into tiles of `shape` that start `steps` apart.

    Its table is that of `array`. A gather/scatter view has a `gather_axis` and no grid of tiles.
    """

    array: Layout
    shape: tuple[int, ...]
    steps: tuple[int, ...]
    order: tuple[int, ...]
    gather_axis: int | None = None
    dtype: DType | None = None

    def __post_init__(self) -> None:
        self.array.require_offsets()
        rank = self.array.rank
        for label, values in (("tile shape", self.shape), ("steps", self.steps)):
            if len(values) != rank or not all(isinstance(value, int) for value in values):
                raise LayoutError(
                    f"the {label} {format_tuple(values)} must have {rank} integers, one per axis"
                )
        for axis, extent in enumerate(self.shape):
            if extent < 1 or extent.bit_count() != 1:
                raise LayoutError(
                    f"every tile dimension must be a power of two, but dimension {axis} is {extent}"
                )
        limits.require_cell_limit(math.prod(self.shape), 1 << 62, "a tile")
        if min(self.steps) < 1:
            raise LayoutError(f"each step must be at least 1, not {format_tuple(self.steps)}")
        if len(self.order) != rank or set(self.order) != set(range(rank)):
            raise LayoutError(f'the order must be "C", "F" or a permutation of the {rank} axes')
        if self.gather_axis is not None and not 0 <= self.gather_axis < rank:
            raise LayoutError(f"the array has no axis {self.gather_axis}: its rank is {rank}")

    def __str__(self) -> str:
        common_arguments = f"{self.array.text}, {format_tuple(self.shape)}"
        if self.gather_axis is not None:
            return f"gather_scatter_view({common_arguments}, {self.gather_axis})"
        order_text = (
            "" if list(self.order) == sorted(self.order) else f", order={format_tuple(self.order)}"
        )
        if self.steps == self.shape:
            return f"partition_view({common_arguments}{order_text})"
        return f"strided_view({common_arguments}, {format_tuple(self.steps)}{order_text})"

    @property
    def extents(self) -> tuple[int, ...]:
        return self.array.extents

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        return self.array.evaluate_at(coordinate)

    @property
    def array_extents(self) -> tuple[int, ...]:
        """The array's extent along each tile axis."""
        return tuple(self.extents[axis] for axis in self.order)

    @property
    def tile_counts(self) -> tuple[int, ...]:
        return tuple(
            -(-extent // step) for extent, step in zip(self.array_extents, self.steps, strict=True)
        )

    def find_containing_tiles(self, coordinate: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Return the first and last tile index, on each tile axis, that contain `coordinate`.

        For an element in a gap between tiles, the first exceeds the last.
        """
        axes = [
            (coordinate[array_axis], size, step)
            for array_axis, size, step in zip(self.order, self.shape, self.steps, strict=True)
        ]
        first_tiles = [np.maximum((index - size) // step + 1, 0) for index, size, step in axes]
        return first_tiles, [index // step for index, _, step in axes]

    def describe_element(self, coordinate: Sequence[int]) -> list[str]:
        """Return phrases that locate the array element at `coordinate` in the view's tiles."""
        if self.gather_axis is not None:
            return [f"in each tile whose index list contains {coordinate[self.gather_axis]}"]
        first_tiles, last_tiles = (
            [int(index) for index in tile_indices]
            for tile_indices in self.find_containing_tiles(coordinate)
        )
        if any(first > last for first, last in zip(first_tiles, last_tiles, strict=True)):
            return ["in a gap: no tile contains the element"]
        tile_coordinate = [
            coordinate[array_axis] - tile_index * step
            for array_axis, tile_index, step in zip(
                self.order, first_tiles, self.steps, strict=True
            )
        ]
        phrases = [
            f"tile {format_coordinate(first_tiles)}, element {format_coordinate(tile_coordinate)}"
        ]
        if first_tiles != last_tiles:
            phrases.append(f"also in each tile up to {format_coordinate(last_tiles)}")
        return phrases + self.load_tile(tuple(first_tiles)).describe_traffic()

    def format_summary(self) -> list[str]:
        """Return phrases for the tile counts, overlaps, gaps, and the first tile's traffic."""
        shape_text = "x".join(map(str, self.shape))
        if self.gather_axis is not None:
            return [
                f"{shape_text} tiles, indexed by a list on axis {self.gather_axis} and by element "
                "offsets on the other axes"
            ]
        axes = list(zip(self.array_extents, self.shape, self.steps, strict=True))
        tile_count = math.prod(self.tile_counts)
        full_tile_count = math.prod(
            max((extent - tile_extent) // step + 1, 0) for extent, tile_extent, step in axes
        )
        covered_count = math.prod(
            extent // step * min(tile_extent, step) + min(extent % step, tile_extent)
            for extent, tile_extent, step in axes
        )
        grid_text = f"{'x'.join(map(str, self.tile_counts))} = " if self.rank > 1 else ""
        phrases = [
            f"{grid_text}{tile_count} tiles of {shape_text}",
            f"{tile_count - full_tile_count} partial",
            "tiles overlap" if self.has_overlap else "no overlap",
            f"{self.size - covered_count} elements in gaps"
            if covered_count < self.size
            else "no gaps",
        ]
        return phrases + [
            f"tile {format_coordinate(self.rank * [0])}: {phrase}"
            for phrase in self.load_tile((0,) * self.rank).describe_traffic()
        ]

    @property
    def has_overlap(self) -> bool:
        return any(
            step < tile_extent and tile_count > 1
            for step, tile_extent, tile_count in zip(
                self.steps, self.shape, self.tile_counts, strict=True
            )
        )

    def describe_write_collision(self) -> str | None:
        """Return why storing every tile would write an element twice, or None."""
        if self.has_overlap:
            return (
                f"steps {format_tuple(self.steps)} are less than the tile "
                f"{format_tuple(self.shape)}"
            )
        collision = analyze_injectivity(self.array).collision
        return f"in the array, {collision}" if collision else None

    def load_tile(self, index: IntTuple) -> LoadedTile:
        """Return the tile at `index`, which has one entry for each axis."""
        axis_indices = get_modes(index)
        if (
            self.gather_axis is not None
            and self.rank == 1
            and not isinstance(axis_indices[0], tuple)
        ):
            axis_indices = (axis_indices,)
        if len(axis_indices) != self.rank:
            raise LayoutError(
                f"the index {format_tuple(index)} must have {self.rank} entries, one per axis"
            )
        return LoadedTile(
            self,
            axis_indices,
            tuple(
                self._compute_tile_start(*axis_and_index)
                for axis_and_index in enumerate(axis_indices)
            ),
        )

    def _compute_tile_start(self, axis: int, index: Any) -> Any:
        """Return the first element index of tile `index` on `axis`, or a gather's index list.

        Raise LayoutError if the tile is entirely outside the array.
        """
        extent, tile_extent = self.array_extents[axis], self.shape[axis]
        if axis == self.gather_axis:
            if len(get_modes(index)) != tile_extent or not all(
                isinstance(element_index, int) for element_index in get_modes(index)
            ):
                raise LayoutError(
                    f"axis {axis} takes a list of {tile_extent} indices, not {format_tuple(index)}"
                )
            start = get_modes(index)
            is_in_bounds = any(0 <= element_index < extent for element_index in start)
        elif isinstance(index, tuple):
            raise LayoutError(f"axis {axis} takes one integer, not {format_tuple(index)}")
        elif self.gather_axis is None:
            start, is_in_bounds = index * self.steps[axis], 0 <= index < self.tile_counts[axis]
        else:
            start, is_in_bounds = index, -tile_extent < index < extent
        if not is_in_bounds:
            count_text = (
                "" if self.gather_axis is not None else f" in {self.tile_counts[axis]} tiles"
            )
            raise LayoutError(
                f"a tile entirely outside the array is undefined: index {format_tuple(index)} on "
                f"axis {axis}, which has {extent} elements{count_text}"
            )
        return start


@dataclass(frozen=True)
class LoadedTile(Table):
    """The array offsets of one tile of `view`. Out-of-bounds padding is masked."""

    view: TileView
    index: tuple[Any, ...]
    starts: tuple[Any, ...]  # for each tile axis, the first element index or a gather's index list

    def __str__(self) -> str:
        return f"load({self.view}, {format_tuple(self.index)})"

    @property
    def extents(self) -> tuple[int, ...]:
        return self.view.shape

    def to_array_coordinate(self, coordinate: Sequence[Any]) -> list[Any]:
        """Convert `coordinate` in the tile to a coordinate in the array."""
        axis_indices = [
            np.array(start)[index] if isinstance(start, tuple) else start + index
            for start, index in zip(self.starts, coordinate, strict=True)
        ]
        return [axis_indices[self.view.order.index(axis)] for axis in range(self.rank)]

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        array, array_coordinate = self.view.array, self.to_array_coordinate(coordinate)
        clamped = [
            np.clip(index, 0, extent - 1)
            for index, extent in zip(array_coordinate, array.extents, strict=True)
        ]
        clamped_count = sum(
            index != clamped_index
            for index, clamped_index in zip(array_coordinate, clamped, strict=True)
        )
        offsets = array.evaluate_at(clamped)
        is_padding = broadcast_cells(clamped_count, coordinate) > 0
        return np.ma.masked_array(offsets, is_padding) if is_padding.any() else offsets

    def describe_traffic(self) -> list[str]:
        """Return phrases for the tile's padding and sector count, given a sector-aligned array.

        The list is empty if the tile is larger than `MAX_COUNTED_TILE_SIZE`.
        """
        if self.size > MAX_COUNTED_TILE_SIZE:
            return []
        offsets = np.ma.compressed(
            self.evaluate_at(split_index(np.arange(self.size), self.extents))
        )
        sector_texts = []
        for bits in [self.view.dtype.bits] if self.view.dtype else [16, 32]:
            sectors = np.unique(offsets // max(SECTOR_BYTES * 8 // bits, 1))
            sector_texts.append(f"{len(sectors)} of {bits}-bit elements")
        padding_texts = (
            [f"{self.size - len(offsets)} padding elements"] if len(offsets) < self.size else []
        )
        return [*padding_texts, f"32-byte sectors: {', '.join(sector_texts)}"]
