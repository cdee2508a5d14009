"""Sets of a table's cells, and their images in the other views of the same elements.

A set is a membership test on coordinates, so it costs only as much as the window that is drawn. It
is enumerated only to find its image under a map that is not injective.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from layouts.core import limits
from layouts.core.arrays import BoolArray
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import split_index, to_linear_index
from layouts.core.inverse_lookup import has_separable_modes, locate_offsets
from layouts.core.table import IntArray, sort_unique, to_index_array
from layouts.render.views.base import ElementMap, OffsetGridView, TableView
from layouts.render.views.pairs import match_coordinates
from layouts.render.views.plane import GridPlane, PlaneAxis, compute_linear_index

# Returns which cells are selected, for arrays of a grid's rows and of its columns.
type WindowMask = Callable[[IntArray, IntArray], BoolArray]


def _require_enumerable(cell_count: int) -> None:
    limits.require_cell_limit(cell_count, limits.MAX_ENUMERATED_CELLS, "a many-to-one link")


class CellSet(ABC):
    """A set of the coordinates of a table with these `extents`."""

    extents: tuple[int, ...]

    @abstractmethod
    def contains(self, coordinate: Sequence[IntArray]) -> BoolArray:
        """Return which cells are in the set. `coordinate` has one index array for each mode."""

    def contains_index(self, index: IntArray) -> BoolArray:
        """Return which of the 1-D indices in `index` are in the set. -1 never is."""
        return self.contains(split_index(np.maximum(index, 0), self.extents)) & (index >= 0)

    def list_indices(self) -> IntArray:
        """Return the 1-D index of every member. Raise LayoutError if there are too many cells."""
        _require_enumerable(cell_count := math.prod(self.extents))
        return np.flatnonzero(self.contains_index(np.arange(cell_count)))


@dataclass(frozen=True)
class PredicateSet(CellSet):
    """The coordinates at which `predicate` is true."""

    extents: tuple[int, ...]
    predicate: Callable[[Sequence[IntArray]], BoolArray]

    def contains(self, coordinate: Sequence[IntArray]) -> BoolArray:
        return self.predicate(coordinate)


@dataclass(frozen=True)
class PlaneWindow(CellSet):
    """The cells in `rows` and `columns` of `plane`: a range, a mode or a tile."""

    extents: tuple[int, ...]
    plane: GridPlane
    rows: range
    columns: range

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    @cached_property
    def directions(self) -> list[tuple[tuple[PlaneAxis, ...], range]]:
        """The axes of the rows and of the columns, each with the range of their 1-D index."""
        row_axes = (self.plane.row_axis,) if self.plane.row_axis else ()
        return [(row_axes, self.rows), (self.plane.column_axes, self.columns)]

    def contains(self, coordinate: Sequence[IntArray]) -> BoolArray:
        is_member = np.asarray(True)
        for axes, index_range in self.directions:
            index = compute_linear_index(axes, coordinate)
            is_member = is_member & (index >= index_range.start) & (index < index_range.stop)
        for axis in self.plane.fixed_axes:
            fixed_index = axis.get_index(self.plane.slice_coordinate)
            is_member = is_member & (axis.get_index(coordinate) == fixed_index)
        return is_member

    def list_indices(self) -> IntArray:
        _require_enumerable(self.size)
        coordinate = self.plane.to_coordinate(
            to_index_array(self.rows)[:, None], to_index_array(self.columns)
        )
        return np.ravel(to_linear_index(coordinate, self.extents))


def _make_membership_test(members: IntArray) -> Callable[[IntArray], BoolArray]:
    """Return a function that tells which items of an array are among `members`."""
    if not members.size:
        return lambda items: np.zeros(np.shape(items), bool)
    sorted_members = sort_unique(members)
    return lambda items: (
        sorted_members.take(sorted_members.searchsorted(items), mode="clip") == items
    )


def _make_index_set(
    extents: tuple[int, ...], contains_index: Callable[[IntArray], BoolArray]
) -> CellSet:
    return PredicateSet(
        extents, lambda coordinate: contains_index(np.asarray(to_linear_index(coordinate, extents)))
    )


def _compute_preimage(cells: CellSet, element_map: ElementMap, extents: tuple[int, ...]) -> CellSet:
    """Return the cells of a value with `extents` that `element_map` maps into `cells`."""
    return _make_index_set(
        extents, lambda index: cells.contains_index(element_map.to_view_index(index))
    )


def _compute_image(cells: CellSet, element_map: ElementMap, extents: tuple[int, ...]) -> CellSet:
    """Return the cells of a view with `extents` to which `element_map` maps any of `cells`."""
    if to_value_index := element_map.to_value_index:
        return _make_index_set(extents, lambda index: cells.contains_index(to_value_index(index)))
    return _make_index_set(
        extents, _make_membership_test(element_map.to_view_index(cells.list_indices()))
    )


def map_between_views(
    cells: CellSet, source: TableView, target: TableView, value_extents: tuple[int, ...]
) -> CellSet:
    """Return the cells of `target` that show the same elements as `cells` of `source`.

    Both are views of one value with `value_extents`. Raise LayoutError if they cannot be linked.
    """
    source_map, target_map = source.element_map, target.element_map
    if source_map and target_map and source.table == target.table:
        return cells
    for element_map in filter(None, (source_map, target_map)):
        if element_map.value_size != math.prod(value_extents):
            raise LayoutError(
                f"the value has {math.prod(value_extents):,} cells, but its view maps "
                f"{element_map.value_size:,}"
            )
    if source_map:
        cells = _compute_preimage(cells, source_map, value_extents)
    return _compute_image(cells, target_map, target.table.extents) if target_map else cells


def map_to_compared_table(cells: CellSet, extents: tuple[int, ...]) -> CellSet:
    """Return the cells of a table with `extents` that a pinned pair compares with `cells`."""
    if extents == cells.extents:
        return cells

    def is_member(coordinate: Sequence[IntArray]) -> BoolArray:
        matched_coordinate, is_in_bounds = match_coordinates(coordinate, extents, cells.extents)
        return cells.contains(matched_coordinate) & is_in_bounds

    return PredicateSet(extents, is_member)


def build_window_mask(cells: CellSet, view: TableView) -> WindowMask:
    """Return the function that tells which grid cells of `view` show one of `cells`."""
    if not isinstance(view, OffsetGridView):
        return lambda rows, columns: np.broadcast_to(
            cells.contains(view.plane.to_coordinate(rows[:, None], columns[None, :])),
            (len(rows), len(columns)),
        )
    layout = view.layout

    def is_offset_selected(offsets: IntArray) -> BoolArray:
        return cells.contains_index(locate_offsets(layout, offsets)[0])

    contains_offset = (
        is_offset_selected
        if has_separable_modes(layout)
        else _make_membership_test(layout.evaluate_at_index(cells.list_indices()))
    )
    return lambda rows, columns: np.asarray(
        contains_offset(view.compute_offsets(rows[:, None], columns[None, :])).any(axis=-1)
    )
