"""Projection of a table's modes onto the rows and columns of a 2-D grid."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from layouts.core.int_tuple import IntTuple, get_modes, product, split_index, to_linear_index
from layouts.core.table import Table
from layouts.core.tensor import get_layout

Coordinate = tuple[int, ...]
ModePath = tuple[int, ...]  # (0, 1) is mode 1 inside mode 0, CuTe's get<0,1>
# The paths of the row mode and the column mode. "all" maps every mode but the first to columns.
type ModeChoice = tuple[ModePath, ModePath] | Literal["auto", "all"]
LARGE_MODE_EXTENT = 32


class PlaneAxis(NamedTuple):
    """A mode at any nesting depth, identified by `path`.

    Incrementing its index adds `index_stride` to the index of its top-level mode.
    """

    path: ModePath
    shape: IntTuple
    index_stride: int = 1

    @property
    def mode(self) -> int:
        """The index of the top-level mode that contains this axis."""
        return self.path[0]

    @property
    def extent(self) -> int:
        return product(self.shape)

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def children(self) -> list[PlaneAxis]:
        """The axes of the modes directly inside this one. A leaf mode has none."""
        children, index_stride = [], self.index_stride
        for child_index, shape in enumerate(self.shape if isinstance(self.shape, tuple) else ()):
            children.append(PlaneAxis((*self.path, child_index), shape, index_stride))
            index_stride *= product(shape)
        return children

    def get_index(self, coordinate: Sequence[Any]) -> Any:
        """Return this axis's index in `coordinate`, which has one index per top-level mode."""
        return coordinate[self.mode] // self.index_stride % self.extent


def get_top_level_axes(table: Table) -> list[PlaneAxis]:
    """Return one axis for each top-level mode of `table`."""
    layout = get_layout(table)
    shapes = get_modes(layout.shape) if layout else table.extents
    return [PlaneAxis((mode,), shape) for mode, shape in enumerate(shapes)]


def iter_nested_axes(axes: Sequence[PlaneAxis]) -> Iterator[PlaneAxis]:
    """Yield each of `axes` followed by all of its descendants, in preorder."""
    for axis in axes:
        yield axis
        yield from iter_nested_axes(axis.children)


def expand_axes(axes: Sequence[PlaneAxis], paths: Sequence[ModePath]) -> Iterator[PlaneAxis]:
    """Yield `axes`, recursively replacing each ancestor of one of `paths` with its children."""
    for axis in axes:
        depth = len(axis.path)
        is_ancestor = any(len(path) > depth and path[:depth] == axis.path for path in paths)
        yield from expand_axes(axis.children, paths) if is_ancestor and axis.children else [axis]


def _choose_default_modes(axes: Sequence[PlaneAxis]) -> tuple[ModePath, ModePath] | None:
    """Return the paths of two modes with extents above 1 at any depth, or None."""
    nontrivial = [axis for axis in axes if axis.extent > 1]
    if not nontrivial:
        return None
    first = nontrivial[0]
    # In ((128,256),1,4), mode 0 is the matrix and the other modes only repeat it.
    should_descend = len(nontrivial) == 1 or (
        first.extent > LARGE_MODE_EXTENT and nontrivial[1] is not axes[1]
    )
    inner_paths = _choose_default_modes(first.children) if should_descend else None
    return inner_paths or ((first.path, nontrivial[1].path) if len(nontrivial) > 1 else None)


@dataclass(frozen=True)
class GridPlane:
    """A 2-D slice of a table, and the mapping between its coordinates and grid positions.

    `row_axis` is None for a table of rank 1. The column index runs over all `column_axes`. Every
    other one of `axes` is fixed at its index in `slice_coordinate`.
    """

    axes: tuple[PlaneAxis, ...]
    row_axis: PlaneAxis | None
    column_axes: tuple[PlaneAxis, ...]
    slice_coordinate: Coordinate

    @classmethod
    def from_table(
        cls, table: Table, choice: ModeChoice = "all", coordinate: Coordinate = ()
    ) -> GridPlane:
        """Return the plane of `table` through `coordinate`, with the modes in `choice`.

        `coordinate` is padded with zeros and clamped to the extents. A `choice` of modes that
        `table` lacks is treated as "auto".
        """
        top_axes = get_top_level_axes(table)
        slice_coordinate = tuple(
            min(index, extent - 1)
            for index, extent in zip(
                (*coordinate, *[0] * len(top_axes)), table.extents, strict=False
            )
        )
        candidates = () if choice == "all" else (choice, _choose_default_modes(top_axes))
        for paths in (candidate for candidate in candidates if isinstance(candidate, tuple)):
            axes = {axis.path: axis for axis in expand_axes(top_axes, paths)}
            if paths[0] in axes and paths[1] in axes:
                return cls(
                    tuple(axes.values()), axes[paths[0]], (axes[paths[1]],), slice_coordinate
                )
        row_axis, column_axes = (
            (top_axes[0], top_axes[1:]) if len(top_axes) > 1 else (None, top_axes)
        )
        return cls(tuple(top_axes), row_axis, tuple(column_axes), slice_coordinate)

    @property
    def fixed_axes(self) -> list[PlaneAxis]:
        """The axes that are mapped to neither rows nor columns."""
        return [
            axis for axis in self.axes if axis != self.row_axis and axis not in self.column_axes
        ]

    @property
    def slice_count(self) -> int:
        return math.prod(axis.extent for axis in self.fixed_axes)

    @property
    def grid_shape(self) -> tuple[int, int]:
        column_count = math.prod(axis.extent for axis in self.column_axes)
        return self.row_axis.extent if self.row_axis else 1, column_count

    def to_coordinate(self, row: Any, column: Any) -> list[Any]:
        """Return the table coordinate at `row` and `column`: ints or broadcastable arrays."""
        column_indices = split_index(column, [axis.extent for axis in self.column_axes])
        axis_indices = {
            axis: axis.get_index(self.slice_coordinate) + 0 * row for axis in self.fixed_axes
        }
        axis_indices |= dict(zip(self.column_axes, column_indices, strict=True)) | (
            {self.row_axis: row} if self.row_axis else {}
        )
        return self._combine_indices(axis_indices)

    def _combine_indices(self, axis_indices: dict[PlaneAxis, Any]) -> list[Any]:
        """Return the coordinate with these `axis_indices`, and index 0 along every other axis."""
        coordinate: list[Any] = [0] * len(self.slice_coordinate)
        for axis, index in axis_indices.items():
            coordinate[axis.mode] = coordinate[axis.mode] + index * axis.index_stride
        return coordinate

    def to_grid_position(self, coordinate: Sequence[int]) -> tuple[int, int]:
        """Return the row and the column of `coordinate`, ignoring the fixed axes."""
        return (
            self.row_axis.get_index(coordinate) if self.row_axis else 0,
            int(compute_linear_index(self.column_axes, coordinate)),
        )

    def contains_coordinate(self, coordinate: Coordinate) -> bool:
        """Return whether `coordinate` lies in this slice."""
        return all(
            axis.get_index(coordinate) == axis.get_index(self.slice_coordinate)
            for axis in self.fixed_axes
        )

    def compute_slice_coordinate(self, slice_offset: int) -> Coordinate:
        """Return a coordinate `slice_offset` slices after this slice, wrapping around."""
        slice_index = (
            compute_linear_index(self.fixed_axes, self.slice_coordinate) + slice_offset
        ) % self.slice_count
        fixed_indices = split_index(slice_index, [axis.extent for axis in self.fixed_axes])
        return tuple(self._combine_indices(dict(zip(self.fixed_axes, fixed_indices, strict=True))))

    @property
    def caption(self) -> str:
        """The row and column modes and the fixed indices. Empty for the default 2-D projection."""
        if not self.row_axis or (not self.fixed_axes and self.row_axis.path == (0,)):
            return ""
        parts = [f"mode {self.row_axis.name} down, {self.column_axes[0].name} across"]
        parts += [
            f"mode {axis.name} at {axis.get_index(self.slice_coordinate)} of 0..{axis.extent - 1}"
            for axis in self.fixed_axes
            if axis.extent > 1
        ]
        return ", ".join(parts)


def compute_linear_index(axes: Sequence[PlaneAxis], coordinate: Sequence[Any]) -> Any:
    """Return the colexicographic index of `coordinate`, of ints or arrays, over `axes`."""
    return to_linear_index(
        [axis.get_index(coordinate) for axis in axes], [axis.extent for axis in axes]
    )
