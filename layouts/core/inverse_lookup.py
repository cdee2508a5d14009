"""Lookup of the 1-D index that maps to an offset, without enumerating a large layout."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from layouts.core import limits
from layouts.core.arrays import BoolArray
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import prefix_product
from layouts.core.layout import Layout
from layouts.core.table import IntArray

MAX_SEARCH_STEPS = 200_000


class ActiveMode(NamedTuple):
    """A leaf mode that affects the offset: its extent exceeds 1 and its stride is nonzero."""

    extent: int
    stride: int  # the absolute value; `is_negative` has the sign
    is_negative: bool
    index_stride: int  # its stride in the 1-D index
    inner_max_offset: int  # the largest offset of all modes of smaller stride combined

    def to_index(self, digit: IntArray | int) -> IntArray | int:
        """Return this mode's term of the 1-D index, `digit` steps above its lowest offset."""
        return (self.extent - 1 - digit if self.is_negative else digit) * self.index_stride


def sort_modes_by_stride(layout: Layout) -> list[ActiveMode]:
    """Return the active modes of `layout`, in order of increasing absolute stride."""
    index_strides = prefix_product([extent for extent, _ in layout.leaves])
    pairs = sorted(zip(layout.leaves, index_strides, strict=True), key=lambda pair: abs(pair[0][1]))
    active_modes, max_offset = [], 0
    for (extent, stride), index_stride in pairs:
        if extent > 1 and stride:
            active_modes.append(
                ActiveMode(extent, abs(stride), stride < 0, index_stride, max_offset)
            )
            max_offset += (extent - 1) * abs(stride)
    return active_modes


def find_interleaved_modes(active_modes: list[ActiveMode]) -> list[ActiveMode]:
    """Return the prefix of `active_modes` whose offsets may interleave.

    It ends at the last mode whose stride is within the offset range of the modes before it.
    """
    overlapping_indices = [
        index for index, mode in enumerate(active_modes) if mode.stride <= mode.inner_max_offset
    ]
    return active_modes[: overlapping_indices[-1] + 1] if overlapping_indices else []


def has_separable_modes(layout: Layout) -> bool:
    """Return whether no mode of `layout` broadcasts or interleaves, which makes it injective."""
    active_modes = sort_modes_by_stride(layout)
    has_broadcast = math.prod(mode.extent for mode in active_modes) < layout.size
    return not has_broadcast and not find_interleaved_modes(active_modes)


@lru_cache(maxsize=4)
def enumerate_sorted_offsets(active_modes: tuple[ActiveMode, ...]) -> tuple[IntArray, IntArray]:
    """Return every offset of `active_modes` in ascending order from 0, with its index."""
    offsets = indices = np.zeros(1, dtype=np.int64)
    for mode in active_modes:
        digit = np.arange(mode.extent)[:, None]
        offsets = (offsets + digit * mode.stride).ravel()
        indices = (indices + mode.to_index(digit)).ravel()
    sort_order = np.lexsort((indices, offsets))
    return offsets[sort_order], indices[sort_order]


def locate_offsets(layout: Layout, offsets: IntArray) -> tuple[IntArray, BoolArray]:
    """Return a 1-D index of `layout` for each of `offsets`, and whether it has several.

    The index is -1 for an offset that `layout` does not map to.
    """
    limits.require_cell_limit(layout.size, 1 << 62, "a search by offset")
    low, high = layout.bounds
    has_match = (offsets >= low) & (offsets <= high)
    remainder = np.where(has_match, offsets, low) - layout.base
    if layout.swizzle:
        remainder = layout.swizzle(remainder)
    remainder = remainder - (layout.integer_offset + layout.strided_part.bounds[0])
    has_match &= remainder >= 0
    active_modes = sort_modes_by_stride(layout)
    interleaved = find_interleaved_modes(active_modes)
    index = np.zeros_like(remainder)
    for mode in reversed(active_modes[len(interleaved) :]):
        digit = np.minimum(np.maximum(remainder // mode.stride, 0), mode.extent - 1)
        remainder = remainder - digit * mode.stride
        index += mode.to_index(digit)
    if not interleaved:
        match_count = np.where(remainder == 0, 1, 0)
    elif math.prod(mode.extent for mode in interleaved) <= limits.MAX_ENUMERATED_CELLS:
        sorted_offsets, sorted_indices = enumerate_sorted_offsets(tuple(interleaved))
        first_match = np.searchsorted(sorted_offsets, remainder)
        match_count = np.searchsorted(sorted_offsets, remainder, side="right") - first_match
        index += sorted_indices[np.minimum(first_match, len(sorted_offsets) - 1)]
    else:
        budget = [MAX_SEARCH_STEPS]
        matches_by_offset = [
            _search_indices(interleaved, int(offset), budget) for offset in remainder.ravel()
        ]
        match_count = np.reshape([len(matches) for matches in matches_by_offset], remainder.shape)
        index += np.reshape(
            [matches[0] if matches else 0 for matches in matches_by_offset], remainder.shape
        )
    has_match &= match_count > 0
    has_broadcast = any(extent > 1 and not stride for extent, stride in layout.leaves)
    return np.where(has_match, index, -1), has_match & ((match_count > 1) | has_broadcast)


def _search_indices(active_modes: list[ActiveMode], offset: int, budget: list[int]) -> list[int]:
    """Return up to two indices at which `active_modes` give `offset`, by depth-first search.

    `budget[0]` is decremented at each step, and `LayoutError` is raised when it is exhausted.
    """
    if not active_modes:
        return [] if offset else [0]
    *inner_modes, mode = active_modes
    if offset % math.gcd(*(active_mode.stride for active_mode in active_modes)):
        return []
    indices: list[int] = []
    min_digit = max(-((mode.inner_max_offset - offset) // mode.stride), 0)
    for digit in range(min(offset // mode.stride, mode.extent - 1), min_digit - 1, -1):
        budget[0] -= 1
        if budget[0] < 0:
            raise LayoutError(
                f"the search by offset exceeds the limit of {MAX_SEARCH_STEPS:,} steps, because "
                "the layout's modes interleave"
            )
        inner_indices = _search_indices(inner_modes, offset - digit * mode.stride, budget)
        indices += [int(mode.to_index(digit)) + index for index in inner_indices]
        if len(indices) > 1:
            break
    return indices[:2]
