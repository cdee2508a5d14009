"""Launch orders, which assign the tiles of a grid to blocks. Tables are indexed by (y, x)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from layouts.core import limits
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import format_coordinate, format_tuple
from layouts.core.pluralize import pluralize
from layouts.core.table import IntArray, Table, find_first_coordinate, iter_chunks
from layouts.formulas.formula import Formula
from layouts.hardware.waves import Wave

MAX_SAMPLED_BLOCKS = 1 << 14  # blocks evaluated for each panel width; a larger grid is sampled
MAX_WAVE_BLOCKS = 1 << 12


def require_grid(grid: tuple[int, ...]) -> tuple[int, int]:
    """Return `grid` as (gx, gy), or raise LayoutError if it is not two positive integers."""
    if len(grid) != 2 or not all(isinstance(extent, int) and extent > 0 for extent in grid):
        raise LayoutError(f"the grid must be (gx, gy), both at least 1, not {format_tuple(grid)}")
    limits.require_cell_limit(grid[0] * grid[1], 1 << 62, "a grid")
    return grid[0], grid[1]


@dataclass(frozen=True)
class Raster(Table):
    """TileLang's threadblock swizzle, as a table from tile (y, x) to launch index.

    The grid is traversed in serpentine panels of `panel_width` rows or cluster columns.
    """

    gx: int
    gy: int
    panel_width: int
    order: str
    cluster_width: int
    wave_size: int | None = None  # the number of blocks that run concurrently

    def __post_init__(self) -> None:
        if self.order not in ("row", "column"):
            raise LayoutError(f'the order must be "row" or "column", not "{self.order}"')
        if self.panel_width < 1 or self.cluster_width < 1:
            raise LayoutError("panel and cluster must each be at least 1")
        if self.gx % self.cluster_width:
            raise LayoutError(f"the cluster width {self.cluster_width} must divide gx = {self.gx}")
        if self.wave_size is not None and not 1 <= self.wave_size <= MAX_WAVE_BLOCKS:
            raise LayoutError(f"blocks must be from 1 to {MAX_WAVE_BLOCKS}, not {self.wave_size}")

    def __str__(self) -> str:
        cluster_text = f", cluster={self.cluster_width}" if self.cluster_width > 1 else ""
        return (
            f'raster(({self.gx},{self.gy}), {self.panel_width}, order="{self.order}"{cluster_text})'
        )

    @property
    def extents(self) -> tuple[int, ...]:
        return self.gy, self.gx

    @property
    def panel_extents(self) -> tuple[int, int]:
        """The grid extent that is split into panels, and the length of each panel."""
        cluster_count = self.gx // self.cluster_width
        return (self.gy, cluster_count) if self.order == "row" else (cluster_count, self.gy)

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        y, x = coordinate
        split_extent, panel_length = self.panel_extents
        panel_width = min(self.panel_width, split_extent)
        split_index, length_index = (
            (y, x // self.cluster_width) if self.order == "row" else (x // self.cluster_width, y)
        )
        panel_index = split_index // panel_width
        length_index = np.where(panel_index % 2, panel_length - 1 - length_index, length_index)
        actual_width = np.minimum(panel_width, split_extent - panel_index * panel_width)
        cluster_index = (
            panel_index * panel_width * panel_length
            + length_index * actual_width
            + split_index % panel_width
        )
        return np.asarray(cluster_index * self.cluster_width + x % self.cluster_width)

    def resolve_wave(self, get_default_wave: Callable[[], Wave]) -> Wave:
        """Return the wave of `wave_size` blocks if that is set, else `get_default_wave()`."""
        return Wave(self.wave_size, "set by blocks=") if self.wave_size else get_default_wave()

    def compute_tile_coordinates(self, launch_indices: IntArray) -> tuple[IntArray, IntArray]:
        """Return the tile (x, y) that is assigned to each of `launch_indices`."""
        split_extent, panel_length = self.panel_extents
        panel_width = min(self.panel_width, split_extent)
        cluster_index, rank_in_cluster = np.divmod(launch_indices, self.cluster_width)
        panel_index, index_in_panel = np.divmod(cluster_index, panel_width * panel_length)
        length_index, split_index = np.divmod(
            index_in_panel, np.minimum(panel_width, split_extent - panel_index * panel_width)
        )
        split_index += panel_index * panel_width
        length_index = np.where(panel_index % 2, panel_length - 1 - length_index, length_index)
        x, y = (length_index, split_index) if self.order == "row" else (split_index, length_index)
        return x * self.cluster_width + rank_in_cluster, y


class WaveFootprint(NamedTuple):
    """The mean number of distinct A tile rows and B tile columns that a wave reads."""

    rows: float
    columns: float

    def __str__(self) -> str:
        return f"{self.rows:.4g} A rows + {self.columns:.4g} B columns = {sum(self):.4g}"


def sample_waves(block_count: int, wave_size: int) -> IntArray:
    """Return the launch indices of the full waves, as a [wave, block] array.

    If they exceed `MAX_SAMPLED_BLOCKS` blocks, return a seeded sample of the waves.
    """
    wave_size = min(wave_size, block_count)
    wave_count, max_wave_count = block_count // wave_size, max(MAX_SAMPLED_BLOCKS // wave_size, 1)
    wave_indices = (
        np.arange(wave_count)
        if wave_count <= max_wave_count
        else np.random.default_rng(0).integers(wave_count, size=max_wave_count)
    )
    return np.add.outer(wave_indices * wave_size, np.arange(wave_size))


def compute_wave_footprint(x: IntArray, y: IntArray) -> WaveFootprint:
    """Return the mean footprint of the waves whose tiles are the [wave, block] arrays `x`, `y`."""
    return WaveFootprint(
        *(
            1 + float((np.diff(np.sort(coordinates)) != 0).sum(axis=1).mean())
            for coordinates in (y, x)
        )
    )


def format_wave_report(raster: Raster, wave_size: int) -> list[str]:
    """Return lines that compare the footprint of `raster` with linear order and the best width."""
    launch_indices = sample_waves(raster.size, wave_size)
    footprint_by_width = {
        width: compute_wave_footprint(
            *replace(raster, panel_width=width).compute_tile_coordinates(launch_indices)
        )
        for width in range(1, min(raster.panel_extents[0], wave_size) + 1)
    }
    best_width = min(footprint_by_width, key=lambda width: sum(footprint_by_width[width]))
    full_wave_count = raster.size // launch_indices.shape[1]
    sample_text = (
        f"the {full_wave_count}"
        if full_wave_count == len(launch_indices)
        else f"a sample of {len(launch_indices)} of the {full_wave_count}"
    )
    footprint = compute_wave_footprint(*raster.compute_tile_coordinates(launch_indices))
    linear_footprint = compute_wave_footprint(
        launch_indices % raster.gx, launch_indices // raster.gx
    )
    return [
        f"a wave of {launch_indices.shape[1]} blocks reads {footprint} "
        f"(the mean of {sample_text} full {pluralize('wave', full_wave_count)})",
        f"in linear launch order: {linear_footprint}",
        f"minimum at panel width {best_width}: {footprint_by_width[best_width]}",
        "these figures are tile counts, not timings",
    ]


@dataclass(frozen=True, eq=False)
class LaunchOrder(Table):
    """A user-defined launch order, as a table from tile (y, x) to launch index.

    A tile that no block is assigned is masked, and `violation` describes the first cause.
    """

    launch_indices: IntArray
    violation: str | None

    def __str__(self) -> str:
        return f"launch_order({format_tuple(self.extents[::-1])}, ...)"

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(self.launch_indices.shape)

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        indices = self.launch_indices[tuple(coordinate)]
        return np.ma.masked_less(indices, 0) if self.violation else indices


def build_launch_order(gx: int, gy: int, formula: Formula) -> LaunchOrder:
    """Tabulate `formula`, which maps a launch index to (x, y), on a `gx` x `gy` grid."""
    limits.require_cell_limit(gx * gy, limits.MAX_EXPORT_CELLS, "a launch order")
    if not isinstance(formula.body, tuple) or len(formula.terms) != 2:
        raise LayoutError("a launch order must return two integers, as in lambda i: (x, y)")
    table = formula.to_table((gx * gy,))
    launch_indices, violation = np.full(gx * gy, -1), None
    for (chunk,) in iter_chunks((gx * gy,)):
        block_indices = chunk.ravel()
        x, y = table.evaluate_at([block_indices]).T
        is_in_grid = (x >= 0) & (x < gx) & (y >= 0) & (y < gy)
        if not violation and not is_in_grid.all():
            block = find_first_coordinate(~is_in_grid, [block_indices])
            violation = (
                f"block {block[0]} maps to (x, y) = {format_coordinate(table.get_cell(block))}, "
                "outside the grid"
            )
        block_indices, tile_indices = block_indices[is_in_grid], (y * gx + x)[is_in_grid]
        is_unassigned = launch_indices[tile_indices] < 0
        # reversed, so that the lowest launch index is written last
        launch_indices[tile_indices[is_unassigned][::-1]] = block_indices[is_unassigned][::-1]
        if not violation and len(
            duplicates := np.flatnonzero(launch_indices[tile_indices] != block_indices)
        ):
            tile_index = int(tile_indices[duplicates[0]])
            violation = (
                f"blocks {launch_indices[tile_index]} and {block_indices[duplicates[0]]} both map "
                "to "
                f"(x, y) = {format_coordinate(divmod(tile_index, gx)[::-1])}"
            )
    return LaunchOrder(launch_indices.reshape(gy, gx), violation)
