"""Footprints: the bytes that one asynchronous instruction accesses.

The addressing rules come from the `descriptors` package.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from layouts.atoms.copy_atoms import TMEM_SHAPES, make_tmem_register_layout
from layouts.core.arrays import AddressArray, BoolArray, IndexArray
from layouts.core.dtypes import make_bits_dtype
from layouts.core.int_tuple import split_index
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.table import sort_unique
from layouts.descriptors.matrix_descriptor import DESCRIPTOR_FIELD_MASK, MajorMode, MatrixDescriptor
from layouts.descriptors.shared_tile import CHUNK_BYTES
from layouts.descriptors.tensor_maps import TensorMap
from layouts.hardware.tmem import TMEM_LANE_COUNT
from layouts.hardware.transactions import ROW_BYTES
from layouts.kernels.ptx.effects import Direction
from layouts.kernels.ptx.instructions import StateSpace

SWIZZLE_PERIOD = 1024  # bytes after which every swizzle pattern repeats
# Tensor memory is modeled as column-major, so 16 lanes of a column form one contiguous chunk.
TMEM_COLUMN_BYTES, TMEM_CHUNK_BYTES = 4 * TMEM_LANE_COUNT, 64
OperandRole = Literal["source", "target", "A", "B", "D", "scale"]


@dataclass(frozen=True, eq=False)
class AccessPattern:
    """The byte offset of each accessed element, in the hardware unit's element order.

    TMA skips the elements that are not in `in_bounds_mask`. None means that all are in bounds.
    """

    offsets: AddressArray
    width: int  # bytes per element
    chunk_size: int  # bytes that are always accessed together
    in_bounds_mask: BoolArray | None = None
    is_byte_range: bool = False  # contiguous untyped bytes, not tensor elements
    row_length: int = 0  # elements per row of a box

    @property
    def accessed_offsets(self) -> AddressArray:
        return self.offsets if self.in_bounds_mask is None else self.offsets[self.in_bounds_mask]

    @cached_property
    def chunk_offsets(self) -> AddressArray:
        """The distinct start offsets of the chunks that contain an in-bounds element."""
        return sort_unique(self.accessed_offsets // self.chunk_size * self.chunk_size)

    @cached_property
    def offset_range(self) -> range:
        """The smallest range of byte offsets that contains every in-bounds element."""
        offsets = self.accessed_offsets
        return range(offsets.min(), offsets.max() + self.width) if offsets.size else range(0)


class Footprint(NamedTuple):
    """The bytes of one operand of an asynchronous instruction: `pattern` at address `base`."""

    role: OperandRole
    space: StateSpace
    direction: Direction
    base: int
    pattern: AccessPattern

    @property
    def address_range(self) -> range:
        """The smallest range of addresses that contains every accessed byte."""
        return range(
            self.base + self.pattern.offset_range.start, self.base + self.pattern.offset_range.stop
        )


@functools.lru_cache(maxsize=64)
def make_contiguous_pattern(size: int, chunk_size: int = CHUNK_BYTES) -> AccessPattern:
    """Return the pattern of `size` contiguous bytes."""
    return AccessPattern(np.arange(size), 1, chunk_size, is_byte_range=True, row_length=size)


def _convert_to_byte_elements(tensor_map: TensorMap) -> TensorMap:
    """Return `tensor_map` with sub-byte elements replaced by the bytes that pack them."""
    if (bits := tensor_map.dtype.bits) >= 8:
        return tensor_map
    dims, box = (
        (inner_extent * bits // 8, *outer_extents)
        for inner_extent, *outer_extents in (tensor_map.dims, tensor_map.box)
    )
    return replace(tensor_map, dtype=make_bits_dtype(8), dims=dims, box=box, is_padded=False)


@functools.lru_cache(maxsize=256)
def compute_shared_box_pattern(tensor_map: TensorMap, swizzle_offset: int) -> AccessPattern:
    """Return the shared memory pattern of a box of `tensor_map`.

    The box starts `swizzle_offset` bytes past a multiple of `SWIZZLE_PERIOD`.
    """
    if tensor_map.is_padded:  # the padding at the end of each 16 bytes is not written
        padded_pattern = compute_shared_box_pattern(
            replace(tensor_map, dtype=make_bits_dtype(8), is_padded=False), swizzle_offset
        )
        chunks = padded_pattern.offsets.reshape(-1, CHUNK_BYTES)
        return replace(padded_pattern, offsets=chunks[:, : 2 * tensor_map.dtype.bits].ravel())
    byte_map = _convert_to_byte_elements(tensor_map)
    layout, width = byte_map.make_box_layout(swizzle_offset), byte_map.dtype.bits // 8
    return AccessPattern(
        layout.evaluate_at_index(np.arange(layout.size)) * width, width, CHUNK_BYTES
    )


@functools.lru_cache(maxsize=256)
def _compute_clipped_box_pattern(
    tensor_map: TensorMap, valid_ranges: tuple[range, ...]
) -> AccessPattern:
    """Return the global pattern of a box that is in bounds within `valid_ranges`, by dimension."""
    width, box_shape = tensor_map.dtype.bits // 8, tensor_map.copied_extents
    coordinates = split_index(np.arange(math.prod(box_shape)), box_shape)
    axes = zip(coordinates, tensor_map.traversal_strides, (width, *tensor_map.strides), strict=True)
    offsets = np.sum([indices * step * stride for indices, step, stride in axes], axis=0)
    in_bounds_mask = np.all(
        [
            (indices >= valid_range.start) & (indices < valid_range.stop)
            for indices, valid_range in zip(coordinates, valid_ranges, strict=True)
        ],
        axis=0,
    )
    return AccessPattern(
        offsets,
        width,
        CHUNK_BYTES,
        None if in_bounds_mask.all() else in_bounds_mask,
        row_length=box_shape[0],
    )


def locate_global_box(tensor_map: TensorMap, coordinates: list[int]) -> tuple[int, AccessPattern]:
    """Return the global address and the pattern of the box of `tensor_map` at `coordinates`.

    The address is that of the box's first element, which may be out of bounds.
    """
    byte_map = _convert_to_byte_elements(tensor_map)
    start_coordinates = [
        coordinates[0] * tensor_map.dtype.bits // byte_map.dtype.bits,
        *coordinates[1:],
    ]
    valid_ranges = tuple(
        range(
            min(max(-(start // step), 0), box_extent),
            max(min(-((start - extent) // step), box_extent), 0),
        )
        for start, extent, box_extent, step in zip(
            start_coordinates,
            byte_map.dims,
            byte_map.copied_extents,
            byte_map.traversal_strides,
            strict=True,
        )
    )
    strides = byte_map.dtype.bits // 8, *byte_map.strides
    offset = sum(map(math.prod, zip(start_coordinates, strides, strict=True)))
    return byte_map.address + offset, _compute_clipped_box_pattern(byte_map, valid_ranges)


@functools.lru_cache(maxsize=1024)
def _compute_matrix_pattern(
    descriptor: int, element_bits: int, shape: tuple[int, int], major: MajorMode
) -> AccessPattern:
    element_offsets = (
        MatrixDescriptor.from_bits(descriptor)
        .make_layout(make_bits_dtype(element_bits), shape, major)
        .table()
    )
    return AccessPattern(
        element_offsets[: shape[0], : shape[1]] * (element_bits // 8),
        element_bits // 8,
        CHUNK_BYTES,
    )


def locate_shared_matrix(
    descriptor: int, element_bits: int, shape: tuple[int, int], major: MajorMode
) -> tuple[int, AccessPattern]:
    """Return the base address and the [row, k] pattern that the matrix `descriptor` reads.

    The reserved bits between the descriptor's fields are ignored, as in hardware.
    """
    descriptor &= 0xE00E_7FFF_3FFF_3FFF
    base_field = descriptor & DESCRIPTOR_FIELD_MASK & -(SWIZZLE_PERIOD // CHUNK_BYTES)
    return base_field * CHUNK_BYTES, _compute_matrix_pattern(
        descriptor - base_field, element_bits, shape, major
    )


@functools.lru_cache(maxsize=256)
def locate_k96_matrix(descriptor: int, row_count: int) -> tuple[int, AccessPattern]:
    """Return the base address and pattern of an operand with 48 bytes (K = 96) per row.

    The bytes past the end of a 128-byte shared memory row continue at the address in the LBO field
    of `descriptor`.
    """
    start_field, lbo_field = (descriptor >> shift & DESCRIPTOR_FIELD_MASK for shift in (0, 16))
    chunks_per_row = ROW_BYTES // CHUNK_BYTES
    leading_count = min(chunks_per_row - start_field % chunks_per_row, 3)
    chunk_starts = [
        *range(start_field, start_field + leading_count),
        *range(lbo_field, lbo_field + 3 - leading_count),
    ]
    chunk_descriptors = (
        descriptor & ~DESCRIPTOR_FIELD_MASK | start & DESCRIPTOR_FIELD_MASK
        for start in chunk_starts
    )
    chunks = (
        locate_shared_matrix(chunk_descriptor, 8, (row_count, CHUNK_BYTES), "K")
        for chunk_descriptor in chunk_descriptors
    )
    offsets = np.hstack([base + pattern.offsets for base, pattern in chunks])
    base = int(offsets.min()) & -SWIZZLE_PERIOD
    return base, AccessPattern(offsets - base, 1, CHUNK_BYTES)


@functools.lru_cache(maxsize=256)
def compute_packed_pattern(pattern: AccessPattern, element_bits: int) -> AccessPattern:
    """Return `pattern` with each offset moved to the byte in which its packed element starts.

    Each 16-byte chunk begins with 16 packed elements of `element_bits` bits.
    """
    chunk_positions = pattern.offsets % CHUNK_BYTES
    return replace(
        pattern, offsets=pattern.offsets - chunk_positions + chunk_positions * element_bits // 8
    )


def compute_tmem_offset(address: int) -> int:
    """Return the byte offset of the tensor memory `address`, which is `lane << 16 | column`."""
    return (address & 0xFFFF) * TMEM_COLUMN_BYTES + (address >> 16 & 0xFFFF) * 4


def _make_tmem_pattern(
    tmem_lanes: IndexArray, lane_offsets: AddressArray, width: int
) -> AccessPattern:
    """Return the pattern of the elements at byte `lane_offsets` along `tmem_lanes`."""
    return AccessPattern(
        lane_offsets // 4 * TMEM_COLUMN_BYTES + tmem_lanes * 4 + lane_offsets % 4,
        width,
        TMEM_CHUNK_BYTES,
    )


@functools.lru_cache(maxsize=256)
def compute_tmem_matrix_pattern(
    row_count: int,
    column_count: int,
    width: int,
    cta_count: int = 1,
    *,
    is_accumulator: bool = False,
) -> AccessPattern:
    """Return the [row, column] pattern of a tensor memory matrix of `width`-byte elements.

    With 64 rows and one CTA, the matrix uses half of each warp's lanes. With 64 rows per CTA of a
    pair, an accumulator has the second half of its columns in lanes 64 to 127.
    """
    row, column = np.ogrid[:row_count, :column_count]
    if row_count == 64 and cta_count == 1:
        row = row % 16 + row // 16 * WARP_SIZE
    elif row_count == 64 and is_accumulator:
        row, column = row + column // (column_count // 2) * 64, column % (column_count // 2)
    return _make_tmem_pattern(row, column * width, width)


@functools.lru_cache(maxsize=256)
def compute_tmem_fragment_pattern(
    shape: str, repeat_count: int, is_packed: bool, half_split_offset: int
) -> AccessPattern:
    """Return the pattern of a `tcgen05.ld` or `tcgen05.st`, by [thread, 16-bit register half].

    If `is_packed`, each half has a column of its own.
    """
    row_bits = TMEM_SHAPES[shape][2] * repeat_count
    tmem_lanes, bit_offsets = np.divmod(
        make_tmem_register_layout(shape, repeat_count).table()[:, ::16], row_bits
    )
    stride = 2 if is_packed else 1
    if shape == "16x32bx2":  # threads 16 to 31 start at the column `half_split_offset`
        half_indices, bit_offsets = np.divmod(bit_offsets, row_bits // 2)
        return _make_tmem_pattern(
            tmem_lanes, bit_offsets // 8 * stride + half_indices * half_split_offset * 4, 2
        )
    return _make_tmem_pattern(tmem_lanes, bit_offsets // 8 * stride, 2)


@functools.lru_cache(maxsize=16)
def compute_tmem_copy_pattern(
    row_count: int, row_bits: int, has_sequential_rows: bool
) -> AccessPattern:
    """Return the destination pattern of a `tcgen05.cp`, indexed by [replica, row, byte].

    If `row_count` is below 128, the rows are replicated to fill the lanes of every warp.
    """
    replica, row, byte = np.ogrid[: TMEM_LANE_COUNT // row_count, :row_count, : row_bits // 8]
    tmem_lanes = (
        replica * row_count + row
        if has_sequential_rows
        else replica * WARP_SIZE + row % WARP_SIZE + row // WARP_SIZE * 64
    )
    return _make_tmem_pattern(tmem_lanes, byte, 1)
