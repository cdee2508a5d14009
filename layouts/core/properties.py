"""Global properties of a layout: offset range, collisions, gaps and contiguous run."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from layouts.core import limits
from layouts.core.int_tuple import format_coordinate, format_tuple, prefix_product, split_index
from layouts.core.inverse_lookup import (
    ActiveMode,
    enumerate_sorted_offsets,
    find_interleaved_modes,
    locate_offsets,
    sort_modes_by_stride,
)
from layouts.core.layout import Layout, coalesce_leaves
from layouts.core.pluralize import pluralize
from layouts.core.table import Table, to_index_array


class Collision(NamedTuple):
    """Two coordinates that map to the same `cell`."""

    first: tuple[int, ...]
    second: tuple[int, ...]
    cell: Any

    def __str__(self) -> str:
        return (
            f"{format_coordinate(self.first)} and {format_coordinate(self.second)} both map to "
            f"{format_tuple(self.cell)}"
        )


class Injectivity(NamedTuple):
    """The number of distinct cells of a table, and one collision if any was found.

    `distinct_count` is None if too many cells interleave to be counted.
    """

    distinct_count: int | None
    collision: Collision | None


def analyze_injectivity(table: Table) -> Injectivity:
    """Return the number of distinct cells in `table`, and a collision if one is found."""
    if isinstance(table, Layout) and not isinstance(table.offset, tuple):
        distinct_count, colliding_indices = _count_by_strides(table)
    elif table.size <= limits.MAX_EXPORT_CELLS:
        distinct_count, colliding_indices = _count_by_enumeration(table)
    else:
        distinct_count, colliding_indices = None, None
    if colliding_indices is None:
        return Injectivity(distinct_count, None)
    first, second = sorted(
        tuple(split_index(int(index), table.extents)) for index in colliding_indices
    )
    return Injectivity(distinct_count, Collision(first, second, table.get_cell(first)))


def _count_by_enumeration(table: Table) -> tuple[int, tuple[int, int] | None]:
    """Return the distinct cell count and two colliding indices, by evaluating every cell."""
    cells = table.evaluate_at(split_index(np.arange(table.size), table.extents)).reshape(
        table.size, -1
    )
    unmasked_indices = np.flatnonzero(~np.ma.getmaskarray(cells).any(axis=1))
    values = np.asarray(cells)[unmasked_indices]
    sort_order = np.lexsort(values.T)
    duplicates = np.flatnonzero((np.diff(values[sort_order], axis=0) == 0).all(axis=1))
    distinct_count = len(unmasked_indices) - len(duplicates)
    if not len(duplicates):
        return distinct_count, None
    first, second = unmasked_indices[sort_order[duplicates[0] : duplicates[0] + 2]].tolist()
    return distinct_count, (first, second)


def _count_by_strides(layout: Layout) -> tuple[int | None, tuple[int, int] | None]:
    """Return the distinct cell count and two colliding indices, by analyzing the strides.

    Only interleaved modes are enumerated. The count is None if they are too large for that.
    """
    active_modes = sort_modes_by_stride(layout)
    interleaved = find_interleaved_modes(active_modes)
    distinct_count: int | None = math.prod(mode.extent for mode in active_modes)
    colliding_indices = next(
        filter(
            None, itertools.starmap(_find_pair_collision, itertools.combinations(interleaved, 2))
        ),
        None,
    )
    interleaved_size = math.prod(mode.extent for mode in interleaved)
    if interleaved_size <= limits.MAX_ENUMERATED_CELLS and layout.size <= limits.INT64_MAX:
        offsets, indices = enumerate_sorted_offsets(tuple(interleaved))
        duplicates = np.flatnonzero(np.diff(offsets) == 0)
        distinct_count = (interleaved_size - len(duplicates)) * math.prod(
            mode.extent for mode in active_modes[len(interleaved) :]
        )
        if len(duplicates):
            colliding_indices = indices[duplicates[0]], indices[duplicates[0] + 1]
    elif colliding_indices or len(interleaved) > 2:
        distinct_count = None
    index_strides = prefix_product([extent for extent, _ in layout.leaves])
    for (extent, stride), index_stride in zip(layout.leaves, index_strides, strict=True):
        if extent > 1 and not stride:
            return distinct_count, (0, index_stride)
    return distinct_count, colliding_indices


def _find_pair_collision(first: ActiveMode, second: ActiveMode) -> tuple[int, int] | None:
    """Return two indices at which the modes `first` and `second` alone give the same offset."""
    common_offset = math.lcm(first.stride, second.stride)
    first_digit, second_digit = common_offset // first.stride, common_offset // second.stride
    if first_digit >= first.extent or second_digit >= second.extent:
        return None
    return (
        int(first.to_index(first_digit) + second.to_index(0)),
        int(first.to_index(0) + second.to_index(second_digit)),
    )


def compute_offset_range(layout: Layout) -> tuple[int, int] | None:
    """Return the exact minimum and maximum offset of `layout`.

    Return None if both the layout and its swizzle's block are too large to enumerate.
    """
    low, high = layout.bounds
    if layout.swizzle is None:
        return low, high
    block_size = layout.swizzle.block_size
    if layout.size <= max(min(block_size, limits.MAX_ENUMERATED_CELLS), 1 << 16):
        offsets = layout.evaluate_at_index(np.arange(layout.size))
    elif block_size <= limits.MAX_ENUMERATED_CELLS:
        end_blocks = (
            to_index_array(range(low, low + block_size)),
            to_index_array(range(high + 1 - block_size, high + 1)),
        )
        offsets = np.concatenate(end_blocks)
        offsets = offsets[locate_offsets(layout, offsets)[0] >= 0]
    else:
        return None
    return int(offsets.min()), int(offsets.max())


def find_contiguous_run(layout: Layout) -> tuple[int, int]:
    """Return the mode of `layout` with the longest leading unit-stride run, and its length."""
    leading_leaves = [coalesce_leaves(mode)[:1] for mode in layout.modes]
    run_lengths = [
        leading[0][0] if leading and leading[0][1] == 1 else 1 for leading in leading_leaves
    ]
    run_length = max(run_lengths)
    if swizzle := layout.swizzle:
        low, high = (layout.integer_offset + bound for bound in layout.strided_part.bounds)
        if low < 0 or high >= swizzle.source_mask & -swizzle.source_mask:
            run_length = min(run_length, 1 << swizzle.base)
    return run_lengths.index(max(run_lengths)), run_length


def describe_properties(layout: Layout) -> list[str]:
    """Return the size, offset range, injectivity and contiguity of `layout` as phrases."""
    phrases = [f"size {layout.size}"]
    distinct_count, collision = analyze_injectivity(layout)
    injectivity = (
        f"not one-to-one: {collision}"
        if collision
        else "one-to-one"
        if distinct_count
        else "too large to test if one-to-one"
    )
    if isinstance(layout.offset, tuple):
        return [*phrases, "cells are coordinates", injectivity]
    offset_range = compute_offset_range(layout)
    low, high = offset_range or layout.bounds
    phrases += [
        f"cosize {layout.cosize}",
        f"offsets {'' if offset_range else 'within '}{low}..{high}",
        injectivity,
    ]
    if offset_range and distinct_count:
        unused_count = high - low + 1 - distinct_count
        phrases.append(
            f"{unused_count} unused {pluralize('offset', unused_count)}"
            if unused_count
            else "no gaps"
        )
    mode, run_length = find_contiguous_run(layout)
    mode_suffix = f" along mode {mode}" if run_length > 1 and layout.rank > 1 else ""
    return [*phrases, f"contiguous run {run_length}{mode_suffix}"]
