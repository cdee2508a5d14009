"""Splitting of a tile into TMA boxes as CuTe does, and derivation of their tensor map.

A box is the longest prefix of the tile, in shared-memory order, in which each mode advances by one
along a mode of the global tensor. The remainder of the tile is covered by further boxes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layouts.core.arrays import AddressArray, IndexArray
from layouts.core.dtypes import DType
from layouts.core.errors import HardwareRuleError
from layouts.core.int_tuple import DynamicInt, split_index
from layouts.core.inverse_lookup import locate_offsets
from layouts.core.layout import Layout, make_flat_layout
from layouts.core.properties import analyze_injectivity
from layouts.core.table import IntArray
from layouts.descriptors.shared_tile import CHUNK_BYTES, SharedTile, format_byte_size
from layouts.descriptors.tensor_maps import (
    BOX_ALIGNMENT,
    MAX_BOX_EXTENT,
    MAX_TENSOR_MAP_RANK,
    TensorMap,
)

STAGE_LEAF = -1


class TileLeaf(NamedTuple):
    """A leaf mode of the tile, which advances by `gmem_step` along one leaf of the tensor."""

    extent: int
    stride: int  # in shared memory
    gmem_leaf: int  # the index of the global tensor's leaf mode, or STAGE_LEAF
    gmem_step: int


class TensorMapAxis(NamedTuple):
    """The tensor-map dimension of a leaf mode of the tensor, and its stride in that dimension."""

    dimension: int
    scale: int


def compute_flat_tile_leaves(tile: Layout, rank: int) -> list[TileLeaf]:
    """Return the leaves of `tile` for a tensor whose first `rank` modes are not nested.

    The remaining modes of `tile` are pipeline stages.
    """
    tile_leaves = []
    for mode_index, mode in enumerate(tile.modes):
        gmem_step = 1
        for extent, stride in mode.leaves:
            tile_leaves.append(
                TileLeaf(extent, stride, mode_index if mode_index < rank else STAGE_LEAF, gmem_step)
            )
            gmem_step *= extent
    return tile_leaves


def _sort_and_merge_leaves(tile_leaves: Sequence[TileLeaf], gmem: Layout) -> list[TileLeaf]:
    """Sort `tile_leaves` by shared-memory stride, and merge those that are contiguous.

    A leaf that is broadcast in both the tile and `gmem` is copied once, so it is dropped.
    """
    merged: list[TileLeaf] = []
    for leaf in sorted(tile_leaves, key=lambda leaf: leaf.stride):
        is_broadcast = not leaf.stride and (
            leaf.gmem_leaf == STAGE_LEAF or not gmem.leaves[leaf.gmem_leaf][1]
        )
        if leaf.extent == 1 or is_broadcast:
            continue
        if (previous := merged[-1] if merged else None) and leaf[1:] == (
            previous.stride * previous.extent,
            previous.gmem_leaf,
            previous.gmem_step * previous.extent,
        ):
            merged[-1] = previous._replace(extent=previous.extent * leaf.extent)
        else:
            merged.append(leaf)
    return merged


@dataclass(frozen=True)
class BoxTiling:
    """A tile split into TMA boxes, with their tensor map.

    `tile_leaves` covers the whole tile in shared-memory order. `axes` has the tensor-map axis of
    each leaf of `gmem`, or None if it has none. `box_offsets` is the shared-memory offset of each
    box of each stage.
    """

    tensor_map: TensorMap
    tile: SharedTile
    gmem: Layout
    tile_leaves: tuple[TileLeaf, ...]
    axes: tuple[TensorMapAxis | None, ...]
    box_size: int  # elements in one box, before multicast divides it among CTAs
    box_offsets: Layout
    # why a box extent is shorter than its mode, which C++ CuTe does not support
    split_reason: str | None

    @property
    def stage_count(self) -> int:
        return math.prod(leaf.extent for leaf in self.tile_leaves if leaf.gmem_leaf == STAGE_LEAF)

    @property
    def instruction_count(self) -> int:
        """The number of TMA instructions, one for each box, that copy one stage."""
        return self.box_offsets.size // self.stage_count

    def _compute_last_tile_start(self, gmem_leaf: int) -> int:
        """Return the coordinate at which the last tile starts along `gmem_leaf`."""
        matching_leaves = (leaf for leaf in self.tile_leaves if leaf.gmem_leaf == gmem_leaf)
        tile_extent = max((leaf.extent * leaf.gmem_step for leaf in matching_leaves), default=1)
        return (int(self.gmem.leaves[gmem_leaf][0]) - 1) // tile_extent * tile_extent

    def locate_offsets(self, offsets: AddressArray) -> tuple[IndexArray, list[IntArray]]:
        """Return the box index and tensor-map coordinate of each of the unswizzled `offsets`.

        The coordinates are those of the tensor's last tile.
        """
        offsets = offsets - self.tile.unswizzled_layout.integer_offset
        index = locate_offsets(
            make_flat_layout([tile_leaf[:2] for tile_leaf in self.tile_leaves]), offsets
        )[0]
        coordinate = [np.zeros_like(index) for _ in self.tensor_map.dims]
        displacements = [
            (gmem_leaf, self._compute_last_tile_start(gmem_leaf))
            for gmem_leaf in range(len(self.axes))
        ]
        leaf_coordinates = split_index(index, [tile_leaf.extent for tile_leaf in self.tile_leaves])
        displacements += [
            (tile_leaf.gmem_leaf, leaf_coordinate * tile_leaf.gmem_step)
            for tile_leaf, leaf_coordinate in zip(self.tile_leaves, leaf_coordinates, strict=True)
        ]
        for gmem_leaf, displacement in displacements:
            if gmem_leaf != STAGE_LEAF and (axis := self.axes[gmem_leaf]):
                coordinate[axis.dimension] += displacement * axis.scale
        coordinate[0] = coordinate[0] * self.tile.dtype.bits // self.tensor_map.dtype.bits
        return index // self.box_size, coordinate


def _compute_max_row_length(tile: SharedTile, internal_dtype: DType) -> int:
    """Return the maximum number of elements of `tile` in one box row.

    A row has at most `MAX_BOX_EXTENT` elements of `internal_dtype`, and is no wider than the
    swizzle.
    """
    max_length = MAX_BOX_EXTENT * internal_dtype.bits // tile.dtype.bits
    return (
        min(max_length, tile.to_element_count(tile.swizzle_mode.row_bytes))
        if tile.swizzle_mode.byte_swizzle
        else max_length
    )


def _find_first_box(
    tile_leaves: list[TileLeaf], tile: SharedTile, internal_dtype: DType
) -> tuple[list[TileLeaf], str | None]:
    """Return the leaves of the first box, and the reason if the last of them was split.

    A leaf that is too long is reduced to its largest divisor within the limit.
    """
    box: list[TileLeaf] = []
    for leaf in tile_leaves:
        if (
            leaf.stride != math.prod(box_leaf.extent for box_leaf in box)
            or leaf.gmem_step != 1
            or leaf.gmem_leaf == STAGE_LEAF
        ):
            break
        max_extent = MAX_BOX_EXTENT if box else _compute_max_row_length(tile, internal_dtype)
        if leaf.extent > max_extent:
            box_extent = max(
                divisor for divisor in range(1, max_extent + 1) if leaf.extent % divisor == 0
            )
            reason = (
                f"a box extent is at most {max_extent}, but the mode has {leaf.extent} elements"
            )
            return [*box, leaf._replace(extent=box_extent)], reason
        box.append(leaf)
    return box, None


def _group_dimensions(
    box: list[TileLeaf], gmem: Layout, max_row_length: int
) -> list[tuple[int, list[int]]]:
    """Return, for each tensor-map dimension, its box extent and its leaf indices in `gmem`."""
    strides = [stride for _, stride in gmem.leaves]
    dimensions: list[tuple[int, list[int]]] = []
    for box_leaf in box:
        box_extent, gmem_leaves = dimensions[-1] if dimensions else (0, [box_leaf.gmem_leaf])
        first_stride, stride = strides[gmem_leaves[0]], strides[box_leaf.gmem_leaf]
        max_extent = max_row_length if len(dimensions) == 1 else MAX_BOX_EXTENT
        is_static = DynamicInt not in (type(first_stride), type(stride))
        if (
            dimensions
            and is_static
            and stride == box_extent * first_stride
            and box_extent * box_leaf.extent <= max_extent
        ):
            dimensions[-1] = (box_extent * box_leaf.extent, [*gmem_leaves, box_leaf.gmem_leaf])
        else:
            dimensions.append((box_leaf.extent, [box_leaf.gmem_leaf]))
    used_leaves = {box_leaf.gmem_leaf for box_leaf in box}
    for gmem_leaf, (extent, stride) in enumerate(gmem.leaves):
        is_trivial = (extent == 1 and type(extent) is int) or (not stride and type(stride) is int)
        if gmem_leaf not in used_leaves and not is_trivial:
            dimensions.append((1, [gmem_leaf]))
    return dimensions


def _divide_for_multicast(box_extents: list[int], cta_count: int) -> list[int]:
    """Return the extents of the part of a box that each of `cta_count` CTAs loads.

    A multicast divides the outermost `box_extents` first. Raise HardwareRuleError if they do not
    divide evenly.
    """
    divided_extents, remaining_count = [], cta_count
    for extent in reversed(box_extents):
        if extent % remaining_count and remaining_count % extent:
            break
        divided_extents.append(max(extent // remaining_count, 1))
        remaining_count = max(remaining_count // extent, 1)
    if remaining_count > 1:
        raise HardwareRuleError(
            "multicast", f"the box {box_extents} is not divisible among {cta_count} CTAs"
        )
    return divided_extents[::-1]


def split_into_boxes(
    gmem: Layout,
    tile: SharedTile,
    tile_leaves: Sequence[TileLeaf],
    multicast_count: int = 1,
    internal_dtype: DType | None = None,
    address: int = 0,
) -> BoxTiling:
    """Split `tile` into TMA boxes, and derive the tensor map for `gmem` at `address`.

    `internal_dtype` is the tensor map's element type, if it differs from that of `tile`. Raise
    HardwareRuleError if TMA cannot perform the copy.
    """
    dtype, internal_dtype = tile.dtype, internal_dtype or tile.dtype
    sorted_leaves = _sort_and_merge_leaves(tile_leaves, gmem)
    if analyze_injectivity(
        make_flat_layout([tile_leaf[:2] for tile_leaf in sorted_leaves])
    ).collision:
        raise HardwareRuleError(
            "overlap", "two elements of the tile have the same shared-memory offset"
        )
    box, split_reason = _find_first_box(sorted_leaves, tile, internal_dtype)
    if not box:
        raise HardwareRuleError(
            "contiguity", "box rows must be contiguous, but no mode of the tile has a stride of 1"
        )
    if (stride := gmem.leaves[box[0].gmem_leaf][1]) != 1:
        raise HardwareRuleError(
            "major",
            "TMA does not transpose: the mode that is contiguous in shared memory has stride "
            f"{stride} in global memory, not 1",
        )
    max_row_length = _compute_max_row_length(tile, internal_dtype)
    if len(_group_dimensions(box, gmem, max_row_length)) > MAX_TENSOR_MAP_RANK:
        box = box[: MAX_TENSOR_MAP_RANK - 1]  # the last dimension must cover all remaining modes
    dimensions = _group_dimensions(box, gmem, max_row_length)
    while len(dimensions) > MAX_TENSOR_MAP_RANK:
        _, excess_leaves = dimensions.pop()
        dimensions[-1][1].extend(excess_leaves)
    axes: list[TensorMapAxis | None] = [None] * len(gmem.leaves)
    dims, strides = [], []
    for dimension, (_, gmem_leaves) in enumerate(dimensions):
        modes = [gmem.leaves[gmem_leaf] for gmem_leaf in gmem_leaves]
        pitch = modes[0][1] if len(gmem_leaves) == 1 else math.gcd(*(stride for _, stride in modes))
        scales = [stride // pitch if pitch else 1 for _, stride in modes]
        for gmem_leaf, scale in zip(gmem_leaves, scales, strict=True):
            axes[gmem_leaf] = TensorMapAxis(dimension, scale)
        dims.append(
            1 + sum((extent - 1) * scale for (extent, _), scale in zip(modes, scales, strict=True))
        )
        strides.append(int(pitch))
    box_extents = [box_extent for box_extent, _ in dimensions]
    for stride in strides[1:]:
        if stride * dtype.bits % (8 * CHUNK_BYTES):
            raise HardwareRuleError(
                "global stride",
                f"each global stride must be a multiple of {CHUNK_BYTES} bytes, but {stride} x "
                f"{dtype} is {format_byte_size(stride, dtype)}",
            )
    if box_extents[0] * dtype.bits % (8 * CHUNK_BYTES):
        raise HardwareRuleError(
            "row",
            f"a box row must be a multiple of {CHUNK_BYTES} bytes, but the tile is contiguous for "
            f"{format_byte_size(box_extents[0], dtype)}",
        )
    box_size = math.prod(box_extents)
    box_extents[0], dims[0] = (
        -(-extent * dtype.bits // internal_dtype.bits) for extent in (box_extents[0], dims[0])
    )
    byte_strides = tuple(element_stride * dtype.bits // 8 for element_stride in strides[1:])
    cta_box = tuple(_divide_for_multicast(box_extents, multicast_count))
    tensor_map = TensorMap(
        internal_dtype,
        tuple(dims),
        byte_strides,
        cta_box,
        tile.swizzle_mode,
        (1,) * len(dims),
        address,
    )
    last_leaf = sorted_leaves[len(box) - 1]
    outer_leaves = [
        (last_leaf.extent // box[-1].extent, box_size),
        *(tile_leaf[:2] for tile_leaf in sorted_leaves[len(box) :]),
    ]
    box_offsets = make_flat_layout(outer_leaves).add_offset(tile.unswizzled_layout.offset)
    _require_legal_destinations(
        tensor_map, tile, [*outer_leaves, (multicast_count, box_size // multicast_count)]
    )
    return BoxTiling(
        tensor_map,
        tile,
        gmem,
        tuple(sorted_leaves),
        tuple(axes),
        box_size,
        box_offsets,
        split_reason,
    )


def _require_legal_destinations(
    tensor_map: TensorMap, tile: SharedTile, outer_leaves: Sequence[tuple[int, int]]
) -> None:
    """Raise HardwareRuleError if a box's row pitch or shared-memory alignment is illegal.

    `outer_leaves` has the (extent, stride) of each mode that advances from one box to another.
    """
    swizzle_mode, row_bytes = tile.swizzle_mode, tensor_map.row_bytes
    if (
        swizzle_mode.byte_swizzle
        and row_bytes < swizzle_mode.row_bytes
        and tensor_map.transaction_bytes > row_bytes
    ):
        raise HardwareRuleError(
            "row",
            f"with {swizzle_mode.description} the box's row pitch is {swizzle_mode.row_bytes} "
            "bytes, but the tile's rows "
            f"are {row_bytes} bytes apart",
        )
    first_offset = tile.unswizzled_layout.integer_offset
    for box_offset in (
        first_offset,
        *(first_offset + stride for extent, stride in outer_leaves if extent > 1),
    ):
        if box_offset % tile.to_element_count(BOX_ALIGNMENT):
            raise HardwareRuleError(
                "destination",
                f"each box must be aligned to {BOX_ALIGNMENT} bytes in shared memory, but one "
                f"{'x'.join(map(str, tensor_map.box))} box of the tile starts at "
                f"{format_byte_size(box_offset, tile.dtype)}",
            )
