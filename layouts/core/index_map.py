"""Maps from each cell of an operation's result to the operand's cell that it came from.

An `IndexMap` is the operation's definition, stated on 1-D indices. The law check compares the DSL's
result with it, and the TUI uses it to link the cursors of operand and result.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from layouts.core import limits
from layouts.core.arrays import BoolArray
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import format_tuple, prefix_product
from layouts.core.inverse_lookup import has_separable_modes, locate_offsets
from layouts.core.layout import Layout, make_flat_layout
from layouts.core.table import IntArray
from layouts.core.tiler import Tiler

# A result's modes in order, each with a tag that identifies what it indexes.
TaggedModes = Sequence[tuple[Hashable, Layout]]


class ModeTiling(NamedTuple):
    """One mode of an operand, with the part of the tiler that applies to it.

    `path` locates `mode` in the operand, and `index_stride` is its stride in the operand's 1-D
    index.
    """

    path: tuple[int, ...]
    mode: Layout
    index_stride: int
    tiler: Layout | None
    is_past_tiler: bool = False  # the tiler has no entry for this mode
    is_partial: bool = False  # `mode` is only the leading leaves of the mode at `path`

    @property
    def description(self) -> str:
        """The mode's name in a message, such as `mode 0.1`."""
        name = f"mode {'.'.join(map(str, self.path))}" if self.path else "the layout"
        return f"the inner part of {name}" if self.is_partial else name


def iter_mode_tilings(
    layout: Layout, tiler: Tiler | None, path: tuple[int, ...] = (), index_stride: int = 1
) -> Iterator[ModeTiling]:
    """Yield each mode of `layout` with the part of `tiler` that applies to it.

    A tuple tiler applies mode by mode, and a layout tiler to all of `layout`. `path` and
    `index_stride` locate `layout` in the operand during recursion.
    """
    if not isinstance(tiler, tuple):
        yield ModeTiling(path, layout.strided_part, index_stride, tiler)
        return
    if len(tiler) > layout.rank:
        raise LayoutError(
            f"the tiler {format_tuple(tiler)} has rank {len(tiler)}, but {layout.strided_part} "
            f"has only rank {layout.rank}"
        )
    mode_strides = prefix_product(layout.extents)
    for index, mode in enumerate(layout.modes):
        if index < len(tiler):
            yield from iter_mode_tilings(
                mode, tiler[index], (*path, index), index_stride * mode_strides[index]
            )
        else:
            yield ModeTiling(
                (*path, index), mode, index_stride * mode_strides[index], None, is_past_tiler=True
            )


def select_tagged_modes(tagged_modes: TaggedModes, tag: Hashable) -> Layout:
    """Return the layout from a 1-D index over `tagged_modes` to the sum of those with `tag`."""
    return make_flat_layout(
        [
            (extent, stride if mode_tag == tag else 0)
            for mode_tag, mode in tagged_modes
            for extent, stride in mode.leaves
        ]
    )


def make_submode_index(tagged_modes: TaggedModes, is_selected: Sequence[bool]) -> Layout:
    """Return the layout from a 1-D index over `tagged_modes` to one over the selected modes.

    `is_selected` has one flag for each of `tagged_modes`.
    """
    leaves, stride = [], 1
    for (_, mode), selected in zip(tagged_modes, is_selected, strict=True):
        leaves.append((mode.size, stride if selected else 0))
        stride *= mode.size if selected else 1
    return make_flat_layout(leaves)


@dataclass(frozen=True)
class IndexMap:
    """The map from each 1-D index of a result to a 1-D index of its `operand`."""

    operand: Layout
    mode_maps: tuple[tuple[ModeTiling, Layout], ...]  # result index -> index in each operand mode
    tile_index: Layout | None = None  # result index -> index of its tile
    slice_index: Layout | None = None  # index in a later slice -> unsliced result index

    def __post_init__(self) -> None:
        limits.require_cell_limit(self.size, 1 << 62, "an operation")
        for tiling, mode_map in self.mode_maps:
            # The DSL wraps silently on 64-bit overflow, and so would the law check.
            last_coordinate = max(map(abs, mode_map.bounds)) // (
                tiling.mode.size // tiling.mode.leaves[-1][0]
            )
            last_stride = make_flat_layout([(2, tiling.mode.leaves[-1][1])]).cosize - 1
            if last_coordinate * max(last_stride, 1) > limits.INT64_MAX:
                raise LayoutError("the result's offsets exceed the signed 64-bit range")

    @property
    def size(self) -> int:
        return (self.slice_index or self.mode_maps[0][1]).size

    def _map_to_operand(self, index: IntArray) -> tuple[IntArray, BoolArray]:
        """Return the clamped operand index for each result `index`, and an in-bounds mask."""
        index = self.slice_index.evaluate_at_index(index) if self.slice_index else index
        operand_index, in_bounds = np.zeros_like(index), np.ones(index.shape, dtype=bool)
        for tiling, mode_map in self.mode_maps:
            mode_index = mode_map.evaluate_at_index(index)
            clamped = np.minimum(np.maximum(mode_index, 0), tiling.mode.size - 1)
            in_bounds &= mode_index == clamped
            operand_index += clamped * tiling.index_stride
        return operand_index, in_bounds

    def to_operand_index(self, index: IntArray) -> IntArray:
        """Return the operand index for each result `index`, or -1 where it is out of bounds."""
        operand_index, in_bounds = self._map_to_operand(index)
        return np.where(in_bounds, operand_index, -1)

    def to_clamped_operand_index(self, index: IntArray) -> IntArray:
        """Return the operand index for each result `index`, clamped to each mode's range."""
        return self._map_to_operand(index)[0]

    @cached_property
    def _packed_layout(self) -> tuple[list[int], Layout]:
        """Each mode's scale, and the layout from a result index to the packed mode indices.

        The indices of all modes are packed into one integer, with room for any overhang.
        """
        first_leaves = self.mode_maps[0][1].leaves
        strides, scales = [0] * len(first_leaves), [1]
        for tiling, mode_map in self.mode_maps:
            scale, (low, high) = scales[-1], mode_map.bounds
            strides = [
                packed_stride + scale * stride
                for packed_stride, (_, stride) in zip(strides, mode_map.leaves, strict=True)
            ]
            scales.append(scale * (max(tiling.mode.size, high + 1) - min(low, 0)))
        return scales[:-1], make_flat_layout(
            [(extent, stride) for (extent, _), stride in zip(first_leaves, strides, strict=True)]
        )

    @cached_property
    def is_invertible(self) -> bool:
        """Whether `to_result_index` is known to find the only result index of an operand index."""
        layouts = (self._packed_layout[1], self.slice_index)
        return all(has_separable_modes(layout) for layout in layouts if layout)

    def to_result_index(self, index: IntArray) -> IntArray:
        """Return a result index for each operand `index`, or -1 where none maps to it."""
        scales, packed_layout = self._packed_layout
        packed, remainder = np.zeros_like(index), index.copy()
        for (tiling, _), scale in zip(self.mode_maps, scales, strict=True):
            mode_index = index // tiling.index_stride % tiling.mode.size
            packed += mode_index * scale
            remainder -= mode_index * tiling.index_stride
        result_index = np.where(remainder == 0, locate_offsets(packed_layout, packed)[0], -1)
        return (
            np.where(result_index < 0, -1, locate_offsets(self.slice_index, result_index)[0])
            if self.slice_index
            else result_index
        )

    def find_overhangs(self) -> list[tuple[ModeTiling, tuple[int, int]]]:
        """Return each operand mode that the result indexes out of bounds, with the index range."""
        mode_bounds = [(tiling, mode_map.bounds) for tiling, mode_map in self.mode_maps]
        return [
            (tiling, bounds)
            for tiling, bounds in mode_bounds
            if bounds[0] < 0 or bounds[1] >= tiling.mode.size
        ]


def build_index_map(
    operand: Layout,
    tilings: Sequence[ModeTiling],
    tagged_modes: TaggedModes,
    tile_index: Layout | None = None,
) -> IndexMap:
    """Return the index map of a result whose modes are `tagged_modes`.

    Each is tagged with the `path` of the entry of `tilings` that it indexes.
    """
    return IndexMap(
        operand,
        tuple((tiling, select_tagged_modes(tagged_modes, tiling.path)) for tiling in tilings),
        tile_index,
    )


def build_gather_map(operand: Layout, index_layout: Layout) -> IndexMap:
    """Return the index map of a result whose cell i is cell `index_layout(i)` of `operand`."""
    identity_map = build_index_map(
        operand, [*iter_mode_tilings(operand, None)], [((), Layout(operand.size, 1))]
    )
    return IndexMap(operand, identity_map.mode_maps, slice_index=index_layout)
