"""Vectorization of each thread's values into the memory instructions that a warp issues."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from layouts.atoms.ownership import compute_data_indices, tabulate_tv_layout
from layouts.core.arrays import AddressArray, BoolArray, IndexArray, LaneMask
from layouts.core.dtypes import DType
from layouts.core.errors import HardwareRuleError, LayoutError
from layouts.core.int_tuple import DynamicInt, format_tuple, split_index
from layouts.core.layout import Layout
from layouts.core.limits import INT64_MAX
from layouts.core.linear_layout import WARP_SIZE, LinearLayout
from layouts.core.pluralize import format_count
from layouts.core.swizzle import Swizzle
from layouts.core.table import IntArray
from layouts.core.tensor import ThreadValueLayout, get_warp_size
from layouts.core.thread_slice import ThreadSlice
from layouts.hardware.transactions import ADDRESS_LANE_COUNTS, count_wavefronts, require_known_op

if TYPE_CHECKING:  # importing it loads every atom, which would slow down commands on bare layouts
    from layouts.atoms.predicates import PredicateMask

MAX_VECTOR_BITS = 128
type OffsetLayout = Layout | LinearLayout
_MIN_BITS_BY_OP = {"cp.async.cg": 128, "cp.async.ca": 32}


@dataclass(frozen=True, eq=False)
class VectorAccess:
    """An access in which each thread moves `vector_length` consecutive values per instruction."""

    data: OffsetLayout
    indices: IndexArray  # [thread, value]: a 1-D index in `data`
    dtype: DType
    op: str
    vector_length: int
    limit_reason: str | None  # why the vector is narrower than 16 bytes
    base_address: int = 0  # the byte address of offset 0
    enabled_mask: BoolArray | None = None  # [thread, value]: False where a predicate disables it
    # the global addresses of a cp.async, shaped like `addresses`
    source_addresses: AddressArray | None = None
    repeat_counts: IntArray | None = None  # executions of each row of `addresses`; None means once

    @property
    def width(self) -> int:
        """The number of bytes that a lane moves in one instruction."""
        return max(self.vector_length * self.dtype.bits // 8, 1)

    @property
    def warp_count(self) -> int:
        return -(-len(self.indices) // WARP_SIZE)

    @property
    def instruction_count(self) -> int:
        """The number of instructions that each warp issues."""
        return int(self.indices.shape[1]) // self.vector_length

    def to_instruction_rows(self, values: IntArray) -> IntArray:
        """Reshape `values` from [thread, instruction] to 32 lanes per instruction of each warp."""
        padded = np.pad(
            values, ((0, self.warp_count * WARP_SIZE - len(values)), (0, 0)), mode="edge"
        )
        return (
            padded.reshape(self.warp_count, WARP_SIZE, -1).transpose(0, 2, 1).reshape(-1, WARP_SIZE)
        )

    @cached_property
    def start_indices(self) -> IndexArray:
        """The index in `data` at which each lane's vector starts, shaped like `addresses`."""
        return self.to_instruction_rows(self.indices[:, :: self.vector_length])

    @cached_property
    def active_mask(self) -> LaneMask:
        thread_indices = np.arange(self.warp_count * WARP_SIZE)
        is_participating = (thread_indices < len(self.indices)) & (
            thread_indices % WARP_SIZE < ADDRESS_LANE_COUNTS.get(self.op, WARP_SIZE)
        )
        active_mask = np.repeat(
            is_participating.reshape(-1, WARP_SIZE), self.instruction_count, axis=0
        )
        if self.enabled_mask is not None:
            active_mask &= self.to_instruction_rows(self.enabled_mask[:, :: self.vector_length])
        return active_mask

    @cached_property
    def addresses(self) -> AddressArray:
        """The byte address of each lane, with one row for each instruction of each warp."""
        return np.asarray(
            (self.data.evaluate_at_index(self.start_indices) * self.dtype.bits >> 3)
            + self.base_address
        )

    def count_wavefronts_at(self, offsets: AddressArray) -> tuple[IntArray, IntArray]:
        """Return each instruction's actual and ideal wavefronts for vectors at `offsets`."""
        addresses = (offsets * self.dtype.bits >> 3) + self.base_address
        actual, ideal = count_wavefronts(
            addresses, self.active_mask, self.op, self.width, self.source_addresses
        )
        return (
            (actual, ideal)
            if self.repeat_counts is None
            else (actual * self.repeat_counts, ideal * self.repeat_counts)
        )

    def make_swizzle_counter(
        self, offsets: AddressArray
    ) -> Callable[[Swizzle], tuple[IntArray, IntArray]]:
        """Return a function from a swizzle to the wavefronts of the swizzled `offsets`.

        Its totals equal those of `count_wavefronts_at`, but equivalent instructions are counted
        together. A swizzle is linear over XOR, and XORing every lane's offset with one constant
        only permutes the banks. Instructions that differ only by such a constant therefore cost the
        same under any swizzle.
        """
        if self.base_address or self.op.startswith(("cp.async", "atom")):
            return lambda swizzle: self.count_wavefronts_at(swizzle(offsets))
        patterns = np.concatenate([offsets ^ offsets[:, :1], self.active_mask], axis=1)
        _, distinct_rows, pattern_indices = np.unique(
            patterns, axis=0, return_index=True, return_inverse=True
        )
        pattern_counts = np.bincount(pattern_indices.ravel(), self.repeat_counts).astype(np.int64)
        distinct_offsets, active_mask = offsets[distinct_rows], self.active_mask[distinct_rows]

        def count_swizzled(swizzle: Swizzle) -> tuple[IntArray, IntArray]:
            addresses = swizzle(distinct_offsets) * self.dtype.bits >> 3
            actual, ideal = count_wavefronts(addresses, active_mask, self.op, self.width)
            return actual * pattern_counts, ideal * pattern_counts

        return count_swizzled

    def format_vector(self) -> str:
        """Return a line with the vector width and, if any, the reason that limits it."""
        text = f"vector: {format_count(self.width, 'byte')} ({self.vector_length} x {self.dtype})"
        return f"{text}, limited by {self.limit_reason}" if self.limit_reason else text


class AccessedElements(NamedTuple):
    """The element that each [thread, value] of an access refers to."""

    indices: IndexArray  # 1-D indices in the data
    # offsets before any swizzle, which may be past the end of the data
    unswizzled_offsets: AddressArray
    enabled_mask: BoolArray | None = None


def require_nvidia_warp_size(warp_size: int) -> None:
    """Raise LayoutError unless `warp_size` is 32, which the cost model assumes."""
    if warp_size != WARP_SIZE:
        raise LayoutError(
            f"the layout's warps have {warp_size} lanes, but the bank and sector models require "
            f"NVIDIA's {WARP_SIZE}"
        )


def compute_tv_elements(
    data: OffsetLayout,
    tv: Layout | ThreadValueLayout | LinearLayout | None,
    mask: PredicateMask | None = None,
) -> AccessedElements:
    """Return the elements of `data` that each [thread, value] of `tv` accesses.

    If `tv` is None, `data` itself maps (thread, value) to an offset.
    """
    if isinstance(data, Layout):
        data.require_offsets()
    require_nvidia_warp_size(get_warp_size(data if tv is None else tv))
    if tv is None:
        thread_count = data.extents[0]
        indices = tabulate_tv_layout(
            Layout((thread_count, data.size // thread_count), (1, thread_count))
        )
    else:
        indices = compute_data_indices(data, tv)
    enabled_mask = _evaluate_mask(mask, data, indices) if mask else None
    return AccessedElements(indices, compute_unswizzled_offsets(data, indices), enabled_mask)


def compute_partition_elements(
    thread_slice: ThreadSlice, mask: PredicateMask | None
) -> AccessedElements:
    """Return the elements that all threads access, given one thread's `thread_slice`.

    Raise LayoutError if a register that `mask` does not disable is outside the tensor.
    """
    partitioning = thread_slice.partitioning
    if partitioning.unsupported_atom:
        raise LayoutError(f"no cost model exists for {partitioning.unsupported_atom}")
    partitioning.cells.require_offsets()
    partition_indices, is_participating = thread_slice.compute_all_thread_indices()
    indices = partitioning.index_map.to_clamped_operand_index(partition_indices)
    enabled_mask = np.broadcast_to(is_participating[:, None], indices.shape)
    if mask:
        enabled_mask = enabled_mask & _evaluate_mask(mask, thread_slice.source_layout, indices)
    is_in_bounds = partitioning.index_map.to_operand_index(partition_indices) >= 0
    if mask and not mask.thread_slice:  # an unpartitioned mask is undefined past its own extents
        enabled_mask = enabled_mask & is_in_bounds
    if out_of_bounds_count := np.count_nonzero(enabled_mask & ~is_in_bounds):
        raise LayoutError(
            f"{out_of_bounds_count} registers are outside the tensor; pass mask=elem_less(...) to "
            "predicate them"
        )
    return AccessedElements(
        indices,
        compute_unswizzled_offsets(partitioning.cells, partition_indices),
        None if enabled_mask.all() else enabled_mask,
    )


def compute_unswizzled_offsets(data: OffsetLayout, indices: IndexArray) -> AddressArray:
    """Return the offsets of `data` at the 1-D `indices`, before any swizzle."""
    unswizzled_layout = replace(data, swizzle=None, base=0) if isinstance(data, Layout) else data
    return unswizzled_layout.evaluate_at_index(indices)


def _evaluate_mask(mask: PredicateMask, data: OffsetLayout, indices: IndexArray) -> BoolArray:
    """Return whether `mask` enables each of `indices` in `data`.

    `mask` may lack the trailing modes of `data`, such as stages. It then repeats along them.
    """
    mask_domain = mask.thread_slice.source_layout if mask.thread_slice else mask
    if mask_domain.extents != data.extents[: mask_domain.rank]:
        raise LayoutError(
            f"the mask is for the shape {format_tuple(mask_domain.extents)}, but the data has "
            f"{format_tuple(data.extents)}"
        )
    if mask.thread_slice is None:
        return mask.evaluate_at_index(indices % mask.size)
    partition_indices, _ = mask.thread_slice.compute_all_thread_indices()
    elements = mask.thread_slice.partitioning.index_map.to_clamped_operand_index(partition_indices)
    repeat_count = indices.shape[1] // partition_indices.shape[1]
    if not np.array_equal(np.tile(elements, repeat_count), indices % mask_domain.size):
        raise LayoutError("the mask and the data must be partitioned and sliced identically")
    return np.tile(mask.evaluate_registers(partition_indices), repeat_count)


def plan_access(
    data: OffsetLayout,
    elements: AccessedElements,
    dtype: DType,
    op: str,
    max_bits: int,
    base_address: int,
    alignment: int,
    min_bits: int = 0,
) -> VectorAccess:
    """Return the access to `elements` with the widest legal vector, up to `max_bits`.

    `base_address` is the byte address of offset 0, and `alignment` is its known alignment in bytes.
    `min_bits` is the width of a fixed-width atom. Raise HardwareRuleError if the vector is narrower
    than that or than `op` requires.
    """
    require_known_op(op)
    if base_address * 8 % dtype.bits:
        raise LayoutError(f"the pointer is not aligned to its {dtype.bits}-bit elements")
    if dtype.bits.bit_count() != 1 or dtype.bits > MAX_VECTOR_BITS:
        raise LayoutError(f"an access needs elements of 1, 2, 4, ... or 128 bits, not {dtype.bits}")
    if alignment < max(dtype.bits // 8, 1) or alignment.bit_count() != 1:
        raise LayoutError(
            f"the alignment must be a power of two of at least the size of {dtype}, not {alignment}"
        )
    if max(map(abs, data.bounds)) * dtype.bits > INT64_MAX:
        raise LayoutError("the layout's addresses exceed the signed 64-bit range")
    indices, unswizzled_offsets, enabled_mask = elements
    swizzle, base = (data.swizzle, data.base) if isinstance(data, Layout) else (None, 0)
    relative_offsets = (swizzle(unswizzled_offsets) if swizzle else unswizzled_offsets) + base
    offsets = relative_offsets + base_address * 8 // dtype.bits
    vector_length, limit_reason = _find_max_vector_length(offsets, dtype)
    offsets_without_swizzle = unswizzled_offsets + base + base_address * 8 // dtype.bits
    if (
        limit_reason
        and swizzle
        and _find_max_vector_length(offsets_without_swizzle, dtype)[0] > vector_length
    ):
        limit_reason = f"the swizzle: {swizzle} keeps only {vector_length} elements contiguous"
    if (
        limit_reason
        and base_address
        and _find_max_vector_length(relative_offsets, dtype)[0] > vector_length
    ):
        limit_reason = f"alignment: the pointer is {base_address % 16} bytes past a multiple of 16"
    if limit_reason:
        reordered_length, _ = _find_max_vector_length(offsets[:, np.argsort(offsets[0])], dtype)
        if reordered_length > vector_length:
            limit_reason += f" (reordering the values would allow vectors of {reordered_length})"
    if (
        isinstance(data, Layout)
        and (static_length := _compute_static_vector_length(data, indices[0, :vector_length]))
        < vector_length
    ):
        vector_length = static_length
        limit_reason = "a stride known only at run time, which C++ cannot vectorize; write _1"
    for cap_bits, cause in (
        (max_bits, "the copy atom"),
        (alignment * 8, f"alignment to {alignment} bytes"),
    ):
        if vector_length * dtype.bits > cap_bits:
            vector_length, limit_reason = max(cap_bits // dtype.bits, 1), cause
    if enabled_mask is not None and not enabled_mask.any():
        raise LayoutError("every register is masked, so there is no access")
    while (
        enabled_mask is not None
        and (enabled_mask != np.repeat(enabled_mask[:, ::vector_length], vector_length, 1)).any()
    ):
        vector_length //= 2
        limit_reason = "the mask, which ends inside a wider vector"
    if "matrix" in op:
        if enabled_mask is not None and not enabled_mask.all():
            raise LayoutError(f"{op} takes an address from every lane, so it cannot be masked")
        op = _resolve_matrix_op(op, len(indices))
    min_bits = max(min_bits, MAX_VECTOR_BITS if "matrix" in op else _MIN_BITS_BY_OP.get(op, 0))
    if vector_length * dtype.bits < min_bits:
        raise _build_width_error(offsets, dtype, op, min_bits, limit_reason)
    return VectorAccess(
        data, indices, dtype, op, vector_length, limit_reason, base_address, enabled_mask
    )


def _compute_static_vector_length(data: Layout, indices: IndexArray) -> int:
    """Return the length of the prefix of `indices` that is adjacent at compile time.

    The prefix ends at the first step along a dynamic stride of `data`, and is then rounded down to
    a power of two.
    """
    leaf_coordinates = split_index(indices, [extent for extent, _ in data.leaves])
    uses_dynamic_stride = sum(
        (
            coordinate != coordinate[0]
            for coordinate, (_, stride) in zip(leaf_coordinates, data.leaves, strict=True)
            if type(stride) is DynamicInt
        ),
        np.zeros(len(indices), dtype=bool),
    )
    return (
        1 << int(uses_dynamic_stride.argmax()).bit_length() - 1
        if uses_dynamic_stride.any()
        else len(indices)
    )


def _build_width_error(
    offsets: AddressArray, dtype: DType, op: str, required_bits: int, limit_reason: str | None
) -> HardwareRuleError:
    """Return the error for an access whose vectors are narrower than `required_bits`.

    It names the first vector that is not contiguous or not aligned, or else the first vector.
    """
    vector_length, width = required_bits // dtype.bits, required_bits // 8
    vectors = offsets[:, : offsets.shape[1] // vector_length * vector_length].reshape(
        len(offsets), -1, vector_length
    )
    is_discontiguous = (np.diff(vectors) != 1).any(axis=2)
    is_misaligned = vectors[..., 0] % vector_length != 0
    thread, vector_index = next(
        iter(np.argwhere(is_discontiguous | is_misaligned).tolist()), (0, 0)
    )
    address = int(offsets[thread, vector_index * vector_length]) * dtype.bits // 8
    rule, problem = "width", "cannot be accessed in one instruction"
    if is_discontiguous.size and is_discontiguous[thread, vector_index]:
        rule, problem = "contiguity", "are not adjacent"
    elif is_misaligned.size and is_misaligned[thread, vector_index]:
        rule, problem = "alignment", f"start {address % width} bytes past a multiple of {width}"
    matrix_hint = ". Pass the shared-memory operand's layout: .src for ldmatrix, .dst for stmatrix"
    return HardwareRuleError(
        rule,
        f"{op if op not in ('ld', 'st') else 'the copy'} needs an aligned {width}-byte row from "
        f"each lane, but the values of thread {thread} at byte {address} {problem}; the vector is "
        "limited by "
        f"{limit_reason}{matrix_hint if 'matrix' in op else ''}",
    )


def _resolve_matrix_op(op: str, thread_count: int) -> str:
    """Return `op`, with `.x1` or `.x2` appended if it has no suffix and 8 or 16 threads.

    Raise LayoutError if `thread_count` is neither whole warps nor the lane count of the op.
    """
    if thread_count in (8, 16) and "." not in op:
        op += f".x{thread_count // 8}"
    if thread_count % WARP_SIZE and thread_count != ADDRESS_LANE_COUNTS[op]:
        raise LayoutError(f"{op} needs whole warps, not {thread_count} threads")
    return op


def _find_max_vector_length(offsets: AddressArray, dtype: DType) -> tuple[int, str | None]:
    """Return the longest vector that is contiguous and aligned in every thread of `offsets`.

    The second item is the reason why it is narrower than `MAX_VECTOR_BITS`, or None.
    """
    vector_length, value_count = 1, offsets.shape[1]
    while vector_length * dtype.bits < MAX_VECTOR_BITS:
        doubled_length = 2 * vector_length
        if value_count % doubled_length:
            return (
                vector_length,
                f"the value count: a thread has {format_count(value_count, 'value')}",
            )
        start_offsets = offsets[:, ::doubled_length]
        distances = offsets[:, vector_length::doubled_length] - start_offsets
        if (distances != vector_length).any():
            thread, vector_index = np.argwhere(distances != vector_length)[0]
            value = vector_index * doubled_length
            return vector_length, (
                f"a stride: values {value} and {value + vector_length} of thread {thread} "
                f"are {distances[thread, vector_index]} elements apart, not {vector_length}"
            )
        if (start_offsets % doubled_length).any():
            thread, vector_index = np.argwhere(start_offsets % doubled_length)[0]
            return vector_length, (
                f"alignment: value {vector_index * doubled_length} of thread {thread} is at offset "
                f"{start_offsets[thread, vector_index]}, not a multiple of {doubled_length}"
            )
        vector_length = doubled_length
    return vector_length, None
