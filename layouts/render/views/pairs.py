"""Pairs of views shown side by side: their corresponding cells and their differences."""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from layouts.atoms.ownership import OwnershipTable
from layouts.core import limits
from layouts.core.arrays import BoolArray
from layouts.core.context import ProgressCallback
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import (
    format_coordinate,
    format_tuple,
    get_leaves,
    split_index,
    to_linear_index,
)
from layouts.core.layout import Layout
from layouts.core.linear_layout import LinearLayout
from layouts.core.result import Result
from layouts.core.table import IntArray, Table, broadcast_cells
from layouts.core.tensor import ThreadValueLayout
from layouts.formulas.comparison import compare_cells, find_next_mismatch, iter_mismatches
from layouts.render.views.algebra import OperandView, ResultView
from layouts.render.views.base import TableView
from layouts.render.views.plane import Coordinate, GridPlane
from layouts.render.views.view_selection import ViewSettings, get_view_factories


class ViewPair(ABC):
    """Two linked views. `first` shows a pinned value or an operand, `second` the current value."""

    first: TableView
    second: TableView

    @abstractmethod
    def map_coordinate(self, view: TableView, coordinate: Coordinate) -> Coordinate | None:
        """Return the other view's coordinate for `coordinate` of `view`, or None if it has none."""


class OperationPair(ViewPair):
    """An operation's operand and result, linked through the operation's index map."""

    first: OperandView
    second: ResultView

    def __init__(self, result_view: ResultView) -> None:
        self.first = OperandView(result_view, GridPlane.from_table(result_view.index_map.operand))
        self.second = result_view

    def map_coordinate(self, view: TableView, coordinate: Coordinate) -> Coordinate | None:
        return (
            self.first.to_result_coordinate
            if view is self.first
            else self.second.to_operand_coordinate
        )(coordinate)


def match_coordinates(
    coordinate: Sequence[IntArray], extents: tuple[int, ...], other_extents: tuple[int, ...]
) -> tuple[list[IntArray], BoolArray]:
    """Return `coordinate` mapped and clamped to `other_extents`, and whether it is in bounds.

    Elements correspond by coordinate or, as in CuTe, by 1-D index if the ranks differ.
    """
    if len(extents) != len(other_extents):
        limits.require_cell_limit(math.prod(extents), limits.INT64_MAX, "a comparison by 1-D index")
        coordinate = split_index(to_linear_index(coordinate, extents), other_extents)
    is_in_bounds = [index < extent for index, extent in zip(coordinate, other_extents, strict=True)]
    clamped = [
        np.minimum(index, extent - 1)
        for index, extent in zip(coordinate, other_extents, strict=True)
    ]
    return clamped, np.logical_and.reduce(np.broadcast_arrays(*is_in_bounds))


@dataclass(frozen=True, eq=False)
class _DifferenceMask(Table):
    """A table that is 1 where `primary` differs from `other` or is outside its extents."""

    primary: Table
    other: Table

    @property
    def extents(self) -> tuple[int, ...]:
        return self.primary.extents

    @cached_property
    def _owner_differences(self) -> BoolArray | None:
        """For each element, whether any of its owners differ, not only the first.

        None unless both tables are ownership tables.
        """
        primary, other = self.primary, self.other
        if not (isinstance(primary, OwnershipTable) and isinstance(other, OwnershipTable)):
            return None
        coordinate, is_in_bounds = match_coordinates(
            split_index(other.element_indices, other.extents), other.extents, primary.extents
        )
        index_arrays = (
            primary.element_indices,
            np.where(is_in_bounds, primary.to_linear_index(coordinate), -1),
        )
        shape = np.maximum(*(element_indices.shape for element_indices in index_arrays))
        limits.require_cell_limit(
            int(shape.prod()), 4 * limits.MAX_ENUMERATED_CELLS, "a comparison of owners"
        )
        primary_indices, other_indices = (
            np.pad(
                element_indices,
                [(0, padding) for padding in shape - element_indices.shape],
                constant_values=-1,
            )
            for element_indices in index_arrays
        )
        flags = np.zeros(primary.size + 1, dtype=bool)  # the extra entry absorbs index -1
        differs = primary_indices != other_indices
        flags[primary_indices[differs]] = flags[other_indices[differs]] = True
        return flags

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        other_coordinate, is_in_bounds = match_coordinates(
            coordinate, self.extents, self.other.extents
        )
        if self._owner_differences is not None:
            differs = self._owner_differences[to_linear_index(coordinate, self.extents)]
        else:
            has_tuple_cells = isinstance(self.primary.profile, tuple)
            differs = compare_cells(
                self.primary.evaluate_at(coordinate),
                self.other.evaluate_at(other_coordinate),
                has_tuple_cells,
            )
        return broadcast_cells(differs | ~is_in_bounds, coordinate).astype(np.int64)


def _get_cell_signature(table: Table) -> tuple[bool, bool, int]:
    """Return a key that is equal for two tables if their cells can be compared."""
    return (
        isinstance(table, OwnershipTable),
        isinstance(table.profile, tuple),
        len(get_leaves(table.profile)),
    )


class PinnedPair(ViewPair):
    """A pinned view beside another. If their cells are comparable, both mark the differences."""

    def __init__(self, first: TableView, second: TableView) -> None:
        self.first, self.second = first, second
        self.is_comparable = _get_cell_signature(first.table) == _get_cell_signature(second.table)
        if self.is_comparable:
            first.difference_mask = _DifferenceMask(first.table, second.table)
            second.difference_mask = _DifferenceMask(second.table, first.table)

    def map_coordinate(self, view: TableView, coordinate: Coordinate) -> Coordinate | None:
        other = self.second if view is self.first else self.first
        arrays = [np.array(index) for index in coordinate]
        other_coordinate, is_in_bounds = match_coordinates(
            arrays, view.table.extents, other.table.extents
        )
        return tuple(map(int, other_coordinate)) if is_in_bounds else None

    def _make_zero_layout(self) -> Layout:
        """Return a layout with the second table's extents that is 0 everywhere."""
        return Layout(self.second.table.extents, (0,) * self.second.table.rank)

    def find_next_difference(
        self, after: Coordinate, progress: ProgressCallback | None
    ) -> Coordinate | None:
        """Return the second view's next differing coordinate past `after`, wrapping around."""
        mask = self.second.difference_mask
        return find_next_mismatch(mask, self._make_zero_layout(), after, progress) if mask else None

    def compare_tables(self, progress: ProgressCallback | None = None) -> ComparisonSummary:
        """Return the element count, the difference count and the first difference."""
        first, second = self.first.table, self.second.table
        has_same_rank = first.rank == second.rank
        common_count = (
            math.prod(map(min, first.extents, second.extents))
            if has_same_rank
            else min(first.size, second.size)
        )
        difference_count = first_difference = None
        if mask := self.second.difference_mask:
            difference_count = first.size - common_count
            for chunk_count, mismatch in iter_mismatches(mask, self._make_zero_layout(), progress):
                difference_count += chunk_count
                first_difference = first_difference or mismatch.coordinate
        return ComparisonSummary(
            first.size + second.size - common_count,
            difference_count,
            first_difference,
            (first.extents, second.extents),
        )


@dataclass(frozen=True)
class ComparisonSummary:
    """The outcome of comparing two tables with these `extents`.

    `difference_count` is None if their cells are not comparable. `first_difference` is a coordinate
    of the second table.
    """

    element_count: int
    difference_count: int | None
    first_difference: Coordinate | None
    extents: tuple[tuple[int, ...], tuple[int, ...]]

    def format_lines(self) -> list[str]:
        """Return the verdict, and how elements were matched if the shapes differ."""
        if self.difference_count is None:
            return ["not compared: the cells of the two tables have different types"]
        verdict = f"all {self.element_count} elements are equal"
        if self.difference_count:
            location = (
                f", the first at {format_coordinate(self.first_difference)}"
                if self.first_difference
                else ""
            )
            verdict = (
                f"{self.difference_count} of {self.element_count} elements differ (≠){location}"
            )
        first_extents, second_extents = self.extents
        if first_extents == second_extents:
            return [verdict]
        rule = "coordinate" if len(first_extents) == len(second_extents) else "1-D index"
        shapes = f"the shapes are {format_tuple(first_extents)} and {format_tuple(second_extents)}"
        return [verdict, f"{shapes}, and elements are matched by their {rule}"]


def build_pinned_pair(
    pinned: Result[object], view: TableView, settings: ViewSettings
) -> PinnedPair:
    """Return `view` paired with a view of `pinned` in the same slice.

    `pinned` is shown in the view with the same name if it has one, and otherwise in its default
    view.
    """
    factories = get_view_factories(pinned, replace(settings, phase=None))
    if not factories:
        raise LayoutError("the pinned value is not a table, so it cannot be compared")
    try:
        pinned_view = factories.get(view.name, next(iter(factories.values())))()
    except LayoutError:  # for example, a thread-value layout too large to enumerate
        pinned_view = factories["offsets"]()
    return PinnedPair(pinned_view, view)


def describe_conversion(first: Result[object], second: Result[object]) -> tuple[str, ...]:
    """Return a line on how far data moves in a conversion from `first` to `second`.

    The result is empty unless both are thread-value or linear layouts of the same tile.
    """
    from layouts.hardware.conversions import convert

    source, destination = first.value, second.value
    if (
        isinstance(source, ThreadValueLayout | LinearLayout)
        and isinstance(destination, ThreadValueLayout | LinearLayout)
        and source.tile == destination.tile
    ):
        with contextlib.suppress(LayoutError):  # raised if no conversion exists
            report = convert(source, destination).report
            return (
                f"conversion from the first layout to the second: {report and report.headline}",
            )
    return ()
