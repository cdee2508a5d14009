"""Tilers: a layout that applies to a whole operand, or a tuple that applies mode by mode."""

from __future__ import annotations

import math
from collections.abc import Sequence

from layouts.core.errors import LayoutError
from layouts.core.int_tuple import format_tuple, get_leaves, get_modes
from layouts.core.layout import Layout, coalesce_leaves

type Tiler = Layout | tuple[Tiler | None, ...]


def is_contiguous(tiler: Layout) -> bool:
    """Return whether `tiler` selects adjacent elements in order."""
    return coalesce_leaves(tiler) in ([], [(tiler.size, 1)])


def get_scatter_layouts(mode_tilers: Sequence[Layout]) -> tuple[Layout, ...]:
    """Return `mode_tilers` as a tuple, or an empty tuple if all of them are contiguous."""
    return () if all(map(is_contiguous, mode_tilers)) else tuple(mode_tilers)


def get_tile_extents(tiler: Tiler) -> tuple[int, ...]:
    """Return the shape of the tile of a contiguous `tiler`: (16, 64) for `(16:1,64:1)`."""
    for leaf in get_leaves(tiler):
        if leaf is None or not is_contiguous(leaf):
            raise LayoutError(
                f"the tile {format_tuple(tiler)} must be a plain shape, such as (16,64)"
            )
    return tuple(math.prod(leaf.size for leaf in get_leaves(mode)) for mode in get_modes(tiler))
