"""The simulated address spaces, and the named allocations of a kernel within them."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from layouts.core.inverse_lookup import sort_modes_by_stride
from layouts.core.layout import Layout
from layouts.core.tensor import Tensor
from layouts.kernels.ptx.instructions import StateSpace
from layouts.kernels.ptx.parser import PtxVariable

# The base of each state space's window in the generic address space. Any other generic address is
# global.
GENERIC_WINDOWS: dict[StateSpace, int] = {
    "shared": 1 << 56,
    "local": 2 << 56,
    "param": 3 << 56,
    "const": 4 << 56,
}
WINDOW_MASK = 7 << 56
# As on the GPU, a shared::cluster address has the CTA rank in the bits above the offset.
CTA_RANK_SHIFT = 24
SHARED_OFFSET_MASK = (1 << CTA_RANK_SHIFT) - 1
CTA_MEMORY_SPAN = 1 << 19  # exceeds the shared or tensor memory size of any CTA
REGION_BITS = 40  # each tensor has its own region of 2**REGION_BITS bytes
SHARED_BASE_OFFSET = 1024  # CUDA reserves the first KiB of shared memory
POINTER_ALIGNMENT = 256  # guaranteed by cudaMalloc
# The address of the first variable in each state space.
_BASE_ADDRESSES = {"shared": SHARED_BASE_OFFSET, "global": 1 << 50, "local": 0, "const": 0}


@dataclass(frozen=True)
class Allocation:
    """A named address range in one state space.

    `size` is in bytes, or in columns for tensor memory, and is None if unspecified. Each CTA has
    its own instance of a shared allocation, and each thread of a local one.
    """

    name: str
    space: StateSpace
    start: int
    size: int | None
    tensor: Tensor | None = None  # the element type and layout, if known

    @cached_property
    def layout(self) -> Layout:
        """The layout from a coordinate to the element offset from `start`.

        It accounts for `start`, because a swizzle applies to complete addresses.
        """
        assert self.tensor
        pointer = replace(self.tensor.pointer, address=self.start % (1 << 32), align=1 << 32)
        return Tensor(pointer, self.tensor.layout).mapping

    @cached_property
    def min_offset(self) -> int:
        """The lowest byte offset from `start`: negative if a stride is negative, else 0."""
        dtype = self.tensor and self.tensor.pointer.dtype
        return (
            min(self.tensor.layout.strided_part.bounds[0], 0) * dtype.bits // 8
            if self.tensor and dtype
            else 0
        )

    @cached_property
    def has_gaps(self) -> bool:
        """Whether this is a global tensor whose strides skip some bytes of its address range."""
        modes = sort_modes_by_stride(self.layout) if self.tensor and self.space == "global" else ()
        return any(mode.stride > mode.inner_max_offset + 1 for mode in modes)

    def contains_range(self, address_range: range) -> bool:
        """Return whether `address_range` is within bounds. An unspecified size counts as 0."""
        return (
            self.start + self.min_offset <= address_range.start
            and address_range.stop <= self.start + (self.size or 0)
        )


def compact_shared_address(address: Any) -> Any:
    """Map a shared::cluster `address`, or an array, to `rank * CTA_MEMORY_SPAN + offset`.

    An out-of-bounds offset wraps modulo `CTA_MEMORY_SPAN`, so it is not preserved.
    """
    return (address >> CTA_RANK_SHIFT & 15) * CTA_MEMORY_SPAN + (address & CTA_MEMORY_SPAN - 1)


def make_tensor_allocation(
    name: str, start: int, tensor: Tensor, space: StateSpace = "global"
) -> Allocation:
    """Return the allocation at `start` that extends to the last byte of `tensor`.

    The size is rounded up to a multiple of the swizzle block, since a swizzle may move an element
    to the end of its block.
    """
    dtype, layout = tensor.pointer.dtype, tensor.mapping
    element_count = (
        tensor.layout.strided_part.bounds[1] + 1 + (layout.integer_offset if layout.swizzle else 0)
    )
    element_count += -element_count % layout.swizzle.block_size if layout.swizzle else 0
    return Allocation(
        name, space, start, -(-element_count * dtype.bits // 8) if dtype else None, tensor
    )


def assign_addresses(variables: Iterable[PtxVariable], start: int) -> dict[str, int]:
    """Lay out `variables` consecutively from `start`, and return their aligned addresses.

    Variables of size 0 (dynamic shared memory) come last and alias each other.
    """
    addresses = {}
    for variable in sorted(variables, key=lambda variable: not variable.size):
        start += -start % (variable.alignment if variable.size else max(variable.alignment, 16))
        addresses[variable.name], start = start, start + variable.size
    return addresses


def assign_symbol_addresses(variables: Collection[PtxVariable]) -> dict[str, int]:
    """Return the address of each of a kernel's `variables` within its state space."""
    addresses: dict[str, int] = {}
    for space, base_address in _BASE_ADDRESSES.items():
        space_variables = (
            variable._replace(alignment=POINTER_ALIGNMENT) if space == "global" else variable
            for variable in variables
            if variable.space == space
        )
        addresses |= assign_addresses(space_variables, base_address)
    return addresses


class MemoryMap:
    """The allocations of a launch, sorted for lookup by state space and address."""

    def __init__(self, allocations: Iterable[Allocation]) -> None:
        self.allocations = sorted(
            allocations, key=lambda allocation: (allocation.space, allocation.start)
        )
        self._sort_keys = [(allocation.space, allocation.start) for allocation in self.allocations]

    def find_allocation(self, space: StateSpace, address: int) -> Allocation | None:
        """Return the allocation in `space` that contains `address`, or None.

        If several do, return the one with the highest start. An allocation without a size is
        unbounded.
        """
        address &= SHARED_OFFSET_MASK if space == "shared" else -1
        for index in range(bisect.bisect(self._sort_keys, (space, address)) - 1, -1, -1):
            allocation = self.allocations[index]
            if allocation.space != space:
                break
            if allocation.size is None or address < allocation.start + allocation.size:
                return allocation
        return None
