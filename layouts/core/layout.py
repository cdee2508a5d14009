"""`Layout`: a nested shape and stride, with an offset and an optional swizzle."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from layouts.core import limits
from layouts.core.basis import Basis, extend_origin, get_leaf_paths
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import (
    DynamicInt,
    IntTuple,
    depth,
    format_tuple,
    get_leaves,
    get_modes,
    has_empty_tuple,
    prefix_product,
    product,
    split_index,
    unflatten,
)
from layouts.core.swizzle import Swizzle
from layouts.core.table import IntArray, Table, broadcast_cells

type Stride = int | Basis | tuple[Stride, ...]


@dataclass(frozen=True)
class Layout(Table):
    """Maps a coordinate c to `base + swizzle(offset + c . stride)`, in elements.

    `Layout((4, 8), (8, 1))` is a row-major 4x8 matrix. With basis strides the offset is a tuple,
    the origin. `offset` is added before the swizzle and `base` after it; with no swizzle, `base`
    is folded into `offset`.
    """

    shape: IntTuple
    stride: Stride
    _: KW_ONLY
    offset: IntTuple = 0
    swizzle: Swizzle | None = None
    base: int = 0

    def __post_init__(self) -> None:
        for name in ("shape", "stride", "offset", "base"):
            object.__setattr__(self, name, to_python_ints(getattr(self, name)))
        require_shape(self.shape)
        _require_congruent(self.shape, self.stride, ())
        self._normalize_offsets()
        if max(self.grid_shape) > limits.INT64_MAX:
            raise LayoutError(
                f"the indices of the shape {format_tuple(self.shape)} "
                "exceed the signed 64-bit range"
            )
        if isinstance(self.offset, tuple):
            self.components  # noqa: B018 - building the components validates their range
            return
        low, high = self.bounds
        strides = [stride for _, stride in self.leaves]
        extremes = (low, high, low - self.base, high - self.base, high - low, *strides)
        if not all(limits.INT64_MIN <= value <= limits.INT64_MAX for value in extremes):
            raise LayoutError(
                f"the offset {max(extremes, key=abs)} exceeds the signed 64-bit range"
            )

    def _normalize_offsets(self) -> None:
        """Canonicalize `offset`, `swizzle` and `base`, so that equal layouts compare equal."""
        basis_paths = [
            stride.path if isinstance(stride, Basis) else ()
            for stride in get_leaves(self.stride)
            if stride != 0
        ]
        offset, swizzle, base = extend_origin(self.offset, basis_paths), self.swizzle, self.base
        swizzle = swizzle if swizzle and swizzle.bits else None
        if isinstance(offset, tuple):
            if swizzle or base:
                raise LayoutError("a swizzle acts on offsets, but basis strides map to coordinates")
        elif swizzle is None or base % (1 << swizzle.bit_span) == 0:
            offset, base = offset + base, 0
        for name, value in (("offset", offset), ("swizzle", swizzle), ("base", base)):
            object.__setattr__(self, name, value)

    def __str__(self) -> str:
        """Return the text that CuTe prints, which includes `offset` only under a swizzle."""
        text = f"{format_tuple(self.shape)}:{format_tuple(self.stride)}"
        if self.swizzle:
            text = f"{self.swizzle} o {self.offset} o {text}"
        return f"{self.base} o {text}" if self.base else text

    @property
    def text(self) -> str:
        """The text that parses back to this layout, with its offset: `96 o (32,8):(1,256)`."""
        is_offset_implied = self.swizzle or self.offset == self.strided_part.offset
        return str(self) if is_offset_implied else f"{format_tuple(self.offset)} o {self}"

    def __call__(self, *coordinate: int) -> Any:
        """Return the cell at `coordinate`: an index per top-level mode, or one 1-D index."""
        extents = (self.size,) if len(coordinate) == 1 else self.extents
        in_bounds = (0 <= index < extent for index, extent in zip(coordinate, extents, strict=True))
        if len(coordinate) != len(extents) or not all(in_bounds):
            raise LayoutError(
                f"the coordinate {format_tuple(coordinate)} is outside the shape "
                f"{format_tuple(self.shape)}"
            )
        return self.get_cell(
            split_index(coordinate[0], self.extents) if len(extents) == 1 else coordinate
        )

    @cached_property
    def extents(self) -> tuple[int, ...]:
        return tuple(product(mode) for mode in get_modes(self.shape))

    @property
    def profile(self) -> IntTuple:
        return self.offset

    @cached_property
    def leaves(self) -> list[tuple[int, Any]]:
        """The (extent, stride) pair of each innermost mode."""
        return list(zip(get_leaves(self.shape), get_leaves(self.stride), strict=True))

    @cached_property
    def modes(self) -> tuple[Layout, ...]:
        """The top-level modes, without the offset and the swizzle."""
        return tuple(map(Layout, get_modes(self.shape), get_modes(self.stride)))

    @property
    def strided_part(self) -> Layout:
        """The shape:stride layout alone, without the offset and the swizzle."""
        return self if self.offset == 0 and not self.swizzle else Layout(self.shape, self.stride)

    @property
    def integer_offset(self) -> int:
        """`offset` as an int. Raises `LayoutError` if the cells are coordinates."""
        self.require_offsets()
        assert isinstance(self.offset, int)
        return self.offset

    def require_offsets(self) -> None:
        """Raise `LayoutError` if the cells are coordinates instead of offsets."""
        if isinstance(self.offset, tuple):
            raise LayoutError(f"expected a layout of offsets, but {self} maps to coordinates")

    @cached_property
    def components(self) -> tuple[Layout, ...]:
        """One integer-valued layout for each component of a cell."""
        if not isinstance(self.offset, tuple):
            return (self,)
        components = []
        for path, offset in zip(get_leaf_paths(self.offset), get_leaves(self.offset), strict=True):
            strides = (
                stride.scale if stride and stride.path == path else 0 for _, stride in self.leaves
            )
            components.append(Layout(self.shape, unflatten(strides, self.shape), offset=offset))
        return tuple(components)

    @property
    def bounds(self) -> tuple[int, int]:
        """Inclusive lower and upper bounds of the offsets. They are exact without a swizzle."""
        terms = [(extent - 1) * stride for extent, stride in self.leaves]
        low = self.integer_offset + sum(term for term in terms if term < 0)
        high = self.integer_offset + sum(term for term in terms if term > 0)
        if self.swizzle:
            low, high = low & -self.swizzle.block_size, high | (self.swizzle.block_size - 1)
        return self.base + low, self.base + high

    @property
    def cosize(self) -> int:
        """CuTe's cosize, which ignores the offset, the swizzle and the signs of the strides."""
        integer_leaves = (
            (extent, stride.scale if isinstance(stride, Basis) else stride)
            for extent, stride in self.leaves
        )
        return 1 + sum((extent - 1) * abs(stride) for extent, stride in integer_leaves)

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        if isinstance(self.offset, tuple):
            return np.stack(
                [component.evaluate_at(coordinate) for component in self.components], axis=-1
            )
        # Sum modes whose index arrays have the same shape first, so that only the final sum is
        # broadcast.
        sums_by_shape: dict[tuple[int, ...], Any] = {}
        for mode, index in zip(self.modes, coordinate, strict=True):
            partial_sum = sums_by_shape.get(index.shape, 0 if sums_by_shape else self.offset)
            sums_by_shape[index.shape] = partial_sum + mode._compute_inner_product(index)
        first_sum, *other_sums = sums_by_shape.values()
        return self._apply_swizzle_and_base(broadcast_cells(sum(other_sums, first_sum), coordinate))

    def evaluate_at_index(self, index: IntArray) -> IntArray:
        """Return the cells at the 1-D indices in `index`.

        As in CuTe, an index past the end extends the last mode.
        """
        if isinstance(self.offset, tuple):
            return np.stack(
                [component.evaluate_at_index(index) for component in self.components], axis=-1
            )
        return self._apply_swizzle_and_base(
            broadcast_cells(self._compute_inner_product(index) + self.offset, [index])
        )

    @cached_property
    def _index_terms(self) -> list[tuple[int, int, int]]:
        """The (index stride, extent, stride) of each coalesced leaf with a nonzero stride.

        The last leaf is given extent 0, because it does not wrap.
        """
        coalesced, last_leaf = coalesce_leaves(self), self.leaves[-1]
        if last_leaf[0] == 1:
            coalesced.append(last_leaf)
        extents = [extent for extent, _ in coalesced]
        terms = zip(prefix_product(extents), [*extents[:-1], 0], coalesced, strict=True)
        return [
            (index_stride, extent, stride) for index_stride, extent, (_, stride) in terms if stride
        ]

    def _compute_inner_product(self, index: IntArray) -> Any:
        """Return the inner product of the strides and the coordinate of each 1-D `index`."""
        total: Any = 0
        for index_stride, extent, stride in self._index_terms:
            digit = index // index_stride if index_stride > 1 else index
            if extent:
                digit = digit & (extent - 1) if extent.bit_count() == 1 else digit % extent
            total = total + digit * stride
        return total

    def _apply_swizzle_and_base(self, offsets: IntArray) -> IntArray:
        swizzled: IntArray = self.swizzle(offsets) if self.swizzle else offsets
        return swizzled + self.base if self.base else swizzled

    def replace_modes(self, other: Layout) -> Layout:
        """Return a copy with the shape and stride of `other`, keeping offset and swizzle."""
        return replace(self, shape=other.shape, stride=other.stride)

    def add_offset(self, offset: IntTuple) -> Layout:
        """Return a copy with `offset` added before the swizzle is applied."""
        return replace(self, offset=_add_offsets(self.offset, offset))

    def add_outer_offset(self, offset: IntTuple) -> Layout:
        """Return a copy with `offset` added to every cell, after the swizzle is applied."""
        if self.swizzle and isinstance(offset, int):
            return replace(self, base=self.base + offset)
        return self.add_offset(offset)

    def apply_swizzle(self, swizzle: Swizzle) -> Layout:
        """Return `swizzle o self`. Raise `LayoutError` if that would need two swizzles."""
        if not swizzle.bits:
            return self
        if self.swizzle:
            raise LayoutError(
                f"cannot apply {swizzle} after {self.swizzle}: a layout has at most one swizzle"
            )
        return replace(self, swizzle=swizzle)


def make_compact_layout(shape: IntTuple, *, row_major: bool = False) -> Layout:
    """Return the gapless layout of `shape`, column-major unless `row_major` is set.

    As in CuTe, a mode of static extent 1 gets stride 0.
    """
    shape = to_python_ints(shape)
    require_shape(shape)
    direction = -1 if row_major else 1
    extents = get_leaves(shape)
    compact_strides = prefix_product(extents[::direction])[::direction]
    # A stride is the product of the faster modes' extents, so it is dynamic if one of those is.
    is_extent_dynamic = [type(extent) is DynamicInt for extent in extents[::direction]]
    is_stride_dynamic = [
        *itertools.accumulate(is_extent_dynamic[:-1], operator.or_, initial=False)
    ][::direction]
    strides = (
        0 if extent == 1 and type(extent) is int else DynamicInt(stride) if is_dynamic else stride
        for extent, stride, is_dynamic in zip(
            extents, compact_strides, is_stride_dynamic, strict=True
        )
    )
    return Layout(shape, unflatten(strides, shape))


def concatenate_layouts(layouts: Iterable[Layout]) -> Layout:
    """Return the layout whose top-level modes are the shapes and strides of `layouts`."""
    modes = list(layouts)
    return Layout(tuple(mode.shape for mode in modes), tuple(mode.stride for mode in modes))


def make_flat_layout(leaves: Sequence[tuple[int, Any]]) -> Layout:
    """Return the flat layout of the (extent, stride) pairs in `leaves`.

    No leaves give `1:0`, and a single leaf is not wrapped in a tuple.
    """
    if len(leaves) < 2:
        return Layout(*leaves[0]) if leaves else Layout(1, 0)
    return Layout(tuple(extent for extent, _ in leaves), tuple(stride for _, stride in leaves))


def coalesce_leaves(layout: Layout) -> list[tuple[int, Any]]:
    """Return the leaves of `layout` without extents of 1, merging contiguous neighbours."""
    coalesced: list[tuple[int, Any]] = []
    for extent, stride in layout.leaves:
        if coalesced and stride == coalesced[-1][0] * coalesced[-1][1]:
            coalesced[-1] = (coalesced[-1][0] * extent, coalesced[-1][1])
        elif extent > 1:
            coalesced.append((extent, stride))
    return coalesced


def to_python_ints(tree: Any) -> Any:
    """Return `tree` with NumPy integers as `int` and tuple subclasses as `tuple`."""
    if isinstance(tree, tuple):
        return tuple([branch if type(branch) is int else to_python_ints(branch) for branch in tree])
    return int(tree) if isinstance(tree, np.integer) else tree


def require_shape(shape: Any) -> None:
    """Raise `LayoutError` unless `shape` is a nonempty int tuple of positive extents.

    Its depth and its number of leaves must also be within the limits.
    """
    if depth(shape) > limits.MAX_DEPTH:
        raise LayoutError(f"the shape exceeds the nesting limit of {limits.MAX_DEPTH}")
    if has_empty_tuple(shape):
        raise LayoutError(f"the shape {format_tuple(shape)} has an empty mode")
    extents = get_leaves(shape)
    if len(extents) > limits.MAX_MODES:
        raise LayoutError(f"the shape exceeds the limit of {limits.MAX_MODES} modes")
    for extent in extents:
        if type(extent) not in (int, DynamicInt):
            raise LayoutError(
                f"the shape {format_tuple(shape)} must contain only integers, not "
                f"{format_tuple(extent)}"
            )
        if extent < 1:
            raise LayoutError(
                f"the shape {format_tuple(shape)} has an extent of {extent}; each must "
                "be at least 1"
            )


def _require_congruent(shape: IntTuple, stride: Any, path: tuple[int, ...]) -> None:
    """Raise `LayoutError` unless `stride` is nested like `shape` and has valid leaves.

    `path` is the position of this mode in the whole layout, for the message.
    """
    if isinstance(shape, tuple) and isinstance(stride, tuple) and len(shape) == len(stride):
        for mode_index, (mode_shape, mode_stride) in enumerate(zip(shape, stride, strict=True)):
            if type(mode_shape) is not int or type(mode_stride) is not int:
                _require_congruent(mode_shape, mode_stride, (*path, mode_index))
    elif isinstance(shape, tuple) or isinstance(stride, tuple):
        location = f"in mode {'.'.join(map(str, path))}, " if path else ""
        raise LayoutError(
            f"shape and stride do not match: {location}the shape {format_tuple(shape)} and "
            f"the stride {format_tuple(stride)} are not congruent"
        )
    elif type(stride) not in (int, DynamicInt, Basis):
        raise LayoutError(f"a stride must be an integer, not {format_tuple(stride)}")


def _add_offsets(left: IntTuple, right: IntTuple) -> IntTuple:
    """Return the sum of two offsets or two origins, treating missing components as 0."""
    if not isinstance(left, tuple) and not isinstance(right, tuple):
        return left + right
    if left == 0 or right == 0:
        return left or right
    if not isinstance(left, tuple) or not isinstance(right, tuple):
        raise LayoutError(
            f"cannot add {format_tuple(left)} and {format_tuple(right)}: "
            "one is a coordinate and the other an offset"
        )
    common_length = min(len(left), len(right))
    return (*map(_add_offsets, left, right), *left[common_length:], *right[common_length:])
