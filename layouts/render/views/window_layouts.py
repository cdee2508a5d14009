"""The layout of a window of a table, or the reason that it has none.

A window of a layout is sliced from its modes, so its size does not matter. Any other window has one
candidate, which its first row and column determine, and that is verified at every cell.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from layouts.core.basis import Basis, get_leaf_paths
from layouts.core.errors import LayoutError, NoLayoutError
from layouts.core.int_tuple import format_coordinate, format_tuple
from layouts.core.layout import Layout, coalesce_leaves, concatenate_layouts, make_flat_layout
from layouts.core.table import IntArray, Table, to_index_array
from layouts.core.tensor import get_layout
from layouts.render.views.cell_sets import PlaneWindow
from layouts.render.views.plane import PlaneAxis

MAX_VERIFIED_CELLS = 1 << 18  # few enough to verify between two key presses
_DIRECTION_NAMES = ("rows", "columns")

type _Leaves = list[tuple[int, Any]]


def derive_window_layout(table: Table, window: PlaneWindow) -> Layout:
    """Return the layout whose 1-D index runs over `window` of `table`, rows fastest.

    Raise NoLayoutError if there is none, and LayoutError if that is too costly to decide.
    """
    layout = get_layout(table)
    if layout is None:
        return _fit_layout(table, window)
    unswizzled = replace(layout, swizzle=None, base=0)
    try:
        modes = [_slice_direction(unswizzled, window, direction) for direction in (0, 1)]
    except NoLayoutError:
        if not layout.swizzle:
            raise
        return _fit_layout(layout, window)  # the swizzle may cancel the irregular step
    origin = unswizzled.get_cell(window.plane.to_coordinate(window.rows[0], window.columns[0]))
    return replace(_join_modes(modes), offset=origin, swizzle=layout.swizzle, base=layout.base)


def _join_modes(modes: Sequence[Layout]) -> Layout:
    """Return `modes` concatenated, without those of size 1. A single mode is not nested."""
    nontrivial_modes = [mode for mode in modes if mode.size > 1] or [Layout(1, 0)]
    is_single_mode = len(nontrivial_modes) == 1
    return nontrivial_modes[0] if is_single_mode else concatenate_layouts(nontrivial_modes)


def _get_submode(layout: Layout, axis: PlaneAxis) -> Layout:
    return reduce(lambda mode, index: mode.modes[index], axis.path, layout)


def _slice_direction(layout: Layout, window: PlaneWindow, direction: int) -> Layout:
    """Return the mode for the rows (`direction` 0) or the columns (1) of `window` of `layout`."""
    axes, index_range = window.directions[direction]
    mode = _join_modes([_get_submode(layout, axis) for axis in axes])
    if len(index_range) == mode.size:
        return mode
    leaves = _slice_leaves(coalesce_leaves(mode), index_range.start, len(index_range))
    if leaves is not None:
        return make_flat_layout(leaves)
    # A layout is a sum over its modes, so one row or column decides for all of them.
    edge = (
        replace(window, rows=window.rows[:1])
        if direction
        else replace(window, columns=window.columns[:1])
    )
    fitted = _fit_layout(layout, edge)
    return Layout(fitted.shape, fitted.stride)


def _slice_leaves(leaves: _Leaves, start: int, count: int) -> _Leaves | None:
    """Return the leaves of `count` consecutive indices from `start`, or None if they are unaligned.

    They are aligned if they cover whole inner leaves, and part of at most one further leaf.
    """
    sliced: _Leaves = []
    for extent, stride in leaves:
        if start % extent + count <= extent:
            return [*sliced, (count, stride)] if count > 1 else sliced
        if start % extent or count % extent:
            return None
        sliced.append((extent, stride))
        start, count = start // extent, count // extent
    return sliced


def _evaluate_window(
    table: Table, window: PlaneWindow, rows: IntArray, columns: IntArray
) -> IntArray:
    """Return the cells at `rows` and `columns`, which count from the corner of `window`.

    The last axis has a cell's components. Raise NoLayoutError if a cell has no value.
    """
    coordinate = window.plane.to_coordinate(
        window.rows.start + rows[:, None], window.columns.start + columns[None, :]
    )
    cells = table.evaluate_at(coordinate).reshape(len(rows), len(columns), -1)
    if np.ma.is_masked(cells):
        row, column, _ = np.argwhere(np.ma.getmaskarray(cells))[0]
        cell_text = _format_cell_coordinate(window, int(rows[row]), int(columns[column]))
        raise NoLayoutError(f"{cell_text} has no value")
    return np.asarray(cells)


def _format_cell_coordinate(window: PlaneWindow, row: int, column: int) -> str:
    return format_coordinate(window.plane.to_coordinate(window.rows[row], window.columns[column]))


def _to_stride(table: Table, step: IntArray) -> int | Basis:
    """Return the stride that adds `step`, which has one item for each component of a cell."""
    if not isinstance(table.profile, tuple):
        return int(step[0])
    strides = [
        Basis(scale, path)
        for scale, path in zip(step.tolist(), get_leaf_paths(table.profile), strict=True)
        if scale
    ]
    if len(strides) > 1:
        raise NoLayoutError(
            f"the step {format_tuple(table.unflatten_cell(step.tolist()))} changes several "
            "components, and a basis stride changes one"
        )
    return strides[0] if strides else 0


def _fit_mode(
    table: Table, evaluate_edge: Callable[[IntArray], IntArray], count: int, direction_name: str
) -> Layout:
    """Return the only coalesced mode that can produce the `count` cells of `evaluate_edge`.

    A run of constant stride that is longer than `MAX_VERIFIED_CELLS` is assumed not to end.
    """
    leaves: _Leaves = []
    index_stride = 1
    while (remaining_count := count // index_stride) > 1:
        indices = np.arange(min(remaining_count, MAX_VERIFIED_CELLS)) * index_stride
        steps = np.diff(evaluate_edge(indices), axis=0)
        differs = (steps != steps[0]).any(axis=-1)
        run_length = int(differs.argmax()) + 1 if differs.any() else remaining_count
        stride = _to_stride(table, steps[0])
        if remaining_count % run_length:
            raise NoLayoutError(
                f"the stride {stride} ends after {run_length * index_stride:,} {direction_name}, "
                f"which does not divide the {count:,} selected"
            )
        leaves.append((run_length, stride))
        index_stride *= run_length
    return make_flat_layout(leaves)


def _fit_layout(table: Table, window: PlaneWindow) -> Layout:
    """Return the layout of `window` of `table`, verified at every cell."""
    zero = np.zeros(1, np.int64)
    edge_evaluators: tuple[Callable[[IntArray], IntArray], ...] = (
        lambda rows: _evaluate_window(table, window, rows, zero)[:, 0],
        lambda columns: _evaluate_window(table, window, zero, columns)[0],
    )
    modes = [
        _fit_mode(table, evaluate_edge, len(index_range), name)
        for evaluate_edge, (_, index_range), name in zip(
            edge_evaluators, window.directions, _DIRECTION_NAMES, strict=True
        )
    ]
    # Of a window that is too large, a corner can still refute the candidate.
    row_count = min(len(window.rows), max(MAX_VERIFIED_CELLS // len(window.columns), 512))
    column_count = min(len(window.columns), MAX_VERIFIED_CELLS // row_count)
    rows, columns = to_index_array(range(row_count)), to_index_array(range(column_count))
    cells = _evaluate_window(table, window, rows, columns)
    origin = table.get_cell(window.plane.to_coordinate(window.rows[0], window.columns[0]))
    candidate = replace(concatenate_layouts(modes), offset=origin)
    expected = candidate.evaluate_at([rows[:, None], columns[None, :]]).reshape(cells.shape)
    if (differs := cells != expected).any():
        row, column, _ = map(int, np.unravel_index(differs.argmax(), differs.shape))
        actual = table.get_cell(
            window.plane.to_coordinate(window.rows[row], window.columns[column])
        )
        raise NoLayoutError(
            f"{_format_cell_coordinate(window, row, column)} is {format_tuple(actual)}, but the "
            f"strides before it give {format_tuple(candidate.get_cell((row, column)))}"
        )
    if window.size > MAX_VERIFIED_CELLS:
        raise LayoutError(
            f"{window.size:,} cells are not an aligned slice of a layout, and at most "
            f"{MAX_VERIFIED_CELLS:,} are verified one by one"
        )
    return replace(_join_modes(modes), offset=origin)
