"""Tables computed by a Python function, which receives `int` arguments and may branch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layouts.core.errors import LayoutError
from layouts.core.int_tuple import IntTuple, format_coordinate, format_tuple, get_leaves
from layouts.core.limits import INT64_MAX, INT64_MIN
from layouts.core.pluralize import format_count
from layouts.core.result import Remark, make_info
from layouts.core.table import IntArray, Table, broadcast_cells

MAX_OUTPUT_LINES = 5


@dataclass(frozen=True)
class CallbackTable(Table):
    """A table of `shape` whose cell at a coordinate is `function(*coordinate)`."""

    function: Callable[..., Any]
    shape: tuple[int, ...]
    cell_profile: IntTuple = 0

    @property
    def extents(self) -> tuple[int, ...]:
        return self.shape

    @property
    def profile(self) -> IntTuple:
        return self.cell_profile

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        index_arrays = [broadcast_cells(index, coordinate) for index in coordinate]
        points = list(zip(*(index.ravel().tolist() for index in index_arrays), strict=True))
        return_values: list[Any] = []
        try:
            for point in points:
                return_values.append(self.function(*point))
        except (Exception, SystemExit) as error:
            location = format_coordinate(points[len(return_values)])
            raise LayoutError(
                f"the callback raised {type(error).__name__} at {location}: {error}"
            ) from error
        cells = convert_return_values(return_values, points.__getitem__, self.profile)
        return cells.reshape((*index_arrays[0].shape, *cells.shape[1:]))


@dataclass(frozen=True, eq=False)
class ComputedTable(Table):
    """The stored `cells` that the function `name` returned over `shape`, and what it printed."""

    name: str
    cells: IntArray
    shape: tuple[int, ...]
    cell_profile: IntTuple
    output: str

    def __str__(self) -> str:
        return f"{self.name} over {format_tuple(self.shape)}"

    @property
    def extents(self) -> tuple[int, ...]:
        return self.shape

    @property
    def profile(self) -> IntTuple:
        return self.cell_profile

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        match [np.shape(index) for index in coordinate]:
            case [(_, 1), (1, _)]:  # rows and columns, for which `take` is several times faster
                cells: IntArray = self.cells.take(coordinate[0][:, 0], 0).take(coordinate[1][0], 1)
            case _:
                cells = self.cells[tuple(coordinate)]
        return cells.astype(np.int64, copy=False)


def get_output_notes(table: Table) -> list[Remark]:
    """Return a note for each of the last lines that the callback of `table` printed, if any."""
    if not isinstance(table, ComputedTable):
        return []
    lines = table.output.splitlines()[-MAX_OUTPUT_LINES:]
    return [make_info(f"{table.name} printed: {line[:200]}") for line in lines]


def convert_return_values(
    return_values: list[Any],
    get_point: Callable[[int], tuple[int, ...]],
    profile: IntTuple,
    name: str = "the callback",
) -> IntArray:
    """Return the `return_values` of the function `name` as cells of `profile`, with one row each.

    `get_point` maps the index of an invalid value to its coordinate, for the `LayoutError`.
    """
    has_components = isinstance(profile, tuple)
    are_all_ints = not has_components and set(map(type, return_values)) == {int}
    if are_all_ints and INT64_MIN <= min(return_values) <= max(return_values) <= INT64_MAX:
        return np.array(return_values, dtype=np.int64)
    component_count, rows = len(get_leaves(profile)), list[list[int]]()
    try:
        for return_value in return_values:
            rows.append(_parse_return_value(return_value, component_count))
    except LayoutError as error:
        location = format_coordinate(get_point(len(rows)))
        raise LayoutError(
            f"{name} returned {return_values[len(rows)]!r:.60} at {location}{error.message}"
        ) from None
    cells: IntArray = np.ma.masked_array(
        [row or [0] * component_count for row in rows],
        [[not row] * component_count for row in rows],
        np.int64,
    )
    return cells if has_components else cells.reshape(len(rows))


def _parse_return_value(return_value: Any, component_count: int) -> list[int]:
    """Return the `component_count` integers of the callback's `return_value`.

    None means padding, and gives an empty list. For an invalid value, raise a `LayoutError` whose
    message continues a sentence about that value.
    """
    if return_value is None:
        return []
    try:
        components = get_leaves(
            tuple(return_value) if isinstance(return_value, list) else return_value
        )
        integers = [operator.index(component) for component in components]
    except TypeError:
        hint = "; use // for integer division" if isinstance(return_value, float) else ""
        raise LayoutError(f", which is not an integer{hint}") from None
    if len(integers) != component_count:
        raise LayoutError(f", but each cell has {format_count(component_count, 'component')}")
    if not all(INT64_MIN <= value <= INT64_MAX for value in integers):
        raise LayoutError(": signed 64-bit overflow")
    return integers
