"""Tensors and thread-value layouts, whose cells are element offsets or tile indices."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError, MemorySpaceError
from layouts.core.int_tuple import IntTuple
from layouts.core.layout import Layout
from layouts.core.linear_layout import WARP_SIZE, LinearLayout
from layouts.core.pointer import MEMORY_SPACE_NAMES, MemorySpace, Pointer
from layouts.core.table import IntArray, Table
from layouts.core.thread_slice import ThreadSlice


class LayoutWrapper(Table):
    """A table whose cells are those of the layout `mapping`."""

    @property
    @abstractmethod
    def mapping(self) -> Layout:
        """The layout that computes the cells."""

    @abstractmethod
    def replace_mapping(self, mapping: Layout) -> LayoutWrapper:
        """Return a value of the same kind whose cells are those of `mapping`."""

    def __str__(self) -> str:
        return str(self.mapping)

    @property
    def extents(self) -> tuple[int, ...]:
        return self.mapping.extents

    @property
    def profile(self) -> IntTuple:
        return self.mapping.profile

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        return self.mapping.evaluate_at(coordinate)


def get_layout(value: object) -> Layout | None:
    """Return the layout that computes the cells of `value`, or None if it has none."""
    if isinstance(value, LayoutWrapper):
        return value.mapping
    return value if isinstance(value, Layout) else None


@dataclass(frozen=True)
class Tensor(LayoutWrapper):
    """A pointer and a layout. Its cells are element offsets from the pointer, after any swizzle.

    Slicing keeps the pointer and adds to the layout's offset, so that all slices of a tensor have
    offsets from the same address.
    """

    pointer: Pointer
    layout: Layout
    # set if it is one thread's slice
    thread_slice: ThreadSlice | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if element_offset := self.pointer.element_offset:
            object.__setattr__(self, "layout", self.layout.add_outer_offset(element_offset))
            object.__setattr__(self, "pointer", replace(self.pointer, element_offset=0))
        self.mapping  # noqa: B018 - raises if the swizzle would split an element

    @cached_property
    def _swizzle_phase(self) -> int:
        """The pointer's offset within its swizzle's period, in elements."""
        assert self.pointer.swizzle
        bits = self.pointer.require_dtype().bits
        address = self.pointer.get_address_modulo(1 << self.pointer.swizzle.bit_span) or 0
        if address * 8 % bits:
            raise LayoutError(f"the address {address:#x} is not aligned to a {bits}-bit element")
        return address * 8 // bits

    @cached_property
    def mapping(self) -> Layout:
        """`layout`, with the pointer's byte swizzle recast to elements and applied."""
        byte_swizzle = self.pointer.swizzle
        if byte_swizzle is None:
            return self.layout
        swizzled = self.layout.apply_swizzle(
            byte_swizzle.recast_width(8, self.pointer.require_dtype().bits)
        )
        return replace(swizzled.add_offset(self._swizzle_phase), base=-self._swizzle_phase)

    def replace_mapping(self, mapping: Layout) -> Tensor:
        if self.pointer.swizzle is None:
            return Tensor(self.pointer, mapping)
        if mapping.swizzle != self.mapping.swizzle or mapping.base != self.mapping.base:
            # The pointer's swizzle no longer describes `mapping`, so the layout keeps the swizzle.
            return Tensor(replace(self.pointer, swizzle=None), mapping)
        return Tensor(
            self.pointer, replace(mapping, swizzle=None, base=0).add_offset(-self._swizzle_phase)
        )

    def require_space(self, space: MemorySpace, operation_name: str, hint: str = "") -> None:
        """Raise `MemorySpaceError` unless the pointer is in `space` or is generic.

        The message names `operation_name` and ends with `hint`.
        """
        if self.pointer.space not in (space, "generic"):
            raise MemorySpaceError(
                f"{operation_name} requires {MEMORY_SPACE_NAMES[space]}, but the tensor is in "
                f"{MEMORY_SPACE_NAMES[self.pointer.space]}" + (f"; {hint}" if hint else "")
            )

    def require_dtype_width(self, dtype: DType) -> None:
        """Raise `LayoutError` if the element type is known and differs in width from `dtype`."""
        require_same_width(self.pointer.dtype, dtype)

    def replace_dtype(self, dtype: DType) -> Tensor:
        """Return a copy whose pointer has the element type `dtype`, with the same layout."""
        return replace(self, pointer=replace(self.pointer, dtype=dtype))


def require_same_width(actual: DType | None, expected: DType) -> None:
    """Raise `LayoutError` if `actual` is known and differs in width from `expected`.

    Offsets and swizzles are valid only for the element width that they were written for.
    """
    if actual and actual.bits != expected.bits:
        raise LayoutError(
            f"the operand has {actual.bits}-bit elements, but {expected} has {expected.bits} "
            "bits; use recast_layout on a layout, or make_copy_atom(atom, dtype) on a copy"
        )


def make_placeholder_tensor(layout: Layout, dtype: DType) -> Tensor:
    """Return a tensor of `layout` and `dtype` that has no memory yet."""
    return Tensor(Pointer(dtype, is_placeholder=True), layout)


class TensorCoreRead(NamedTuple):
    """How a tensor core reads an operand directly, without per-lane addresses."""

    unit: Literal["wgmma", "tcgen05"]
    major: Literal["K", "MN"] | None
    rows: int  # per instruction; the field names are JSON keys
    in_tmem: bool


@dataclass(frozen=True)
class ThreadValueLayout(LayoutWrapper):
    """Maps (thread, value) to a column-major index in `tile`. Its cells are not memory offsets."""

    layout: Layout
    tile: tuple[int, ...]
    dtype: DType | None = None  # set for a copy, whose values are elements of one width
    # The value mode of an MMA ends with its repetitions along each mode of the tile. Further tiles
    # extend those modes.
    repeat_counts: tuple[int, ...] = ()
    # The positions of the tile's rows and columns. Empty if they are contiguous and in order.
    scatter_layouts: tuple[Layout, ...] = ()
    tensor_core_read: TensorCoreRead | None = None
    warp_size: int = WARP_SIZE  # 64 on AMD GPUs

    @property
    def mapping(self) -> Layout:
        return self.layout

    def replace_mapping(self, mapping: Layout) -> ThreadValueLayout:
        has_same_values = mapping.rank == 2 and mapping.modes[1] == self.layout.modes[-1]
        return replace(
            self, layout=mapping, repeat_counts=self.repeat_counts if has_same_values else ()
        )


def get_dtype(value: object) -> DType | None:
    """Return the element type of `value`, or None if it has none."""
    if isinstance(value, Tensor):
        return value.pointer.dtype
    return value.dtype if isinstance(value, ThreadValueLayout | LinearLayout) else None


def get_tile(value: object) -> tuple[int, ...] | None:
    """Return the tile that a CuTe or linear thread-value layout indexes, or else None."""
    return value.tile if isinstance(value, ThreadValueLayout | LinearLayout) else None


def get_warp_size(value: object) -> int:
    """Return the number of lanes per warp of `value`, or `WARP_SIZE` if it has none."""
    return value.warp_size if isinstance(value, ThreadValueLayout | LinearLayout) else WARP_SIZE
