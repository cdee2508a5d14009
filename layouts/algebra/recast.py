"""Operations that express the same memory in elements of another width."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from layouts.algebra import laws
from layouts.algebra.constructors import GROUP
from layouts.algebra.dynamic_algebra import call_algebra
from layouts.core.arrays import BoolArray
from layouts.core.context import Context
from layouts.core.dtypes import DType, make_bits_dtype
from layouts.core.dynamic import DYNAMIC_UNIT_STRIDE_MESSAGE
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import DynamicInt, unflatten
from layouts.core.inverse_lookup import locate_offsets
from layouts.core.layout import Layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.result import LawOutcome, Note, Result, make_info, make_warning
from layouts.core.table import IntArray
from layouts.core.tensor import Tensor


@operation(GROUP, "recast_layout(32, 16, (4,8):(8,1))", PreservedAttributes.POINTER)
def recast_layout(
    context: Context, new_type_bits: int, old_type_bits: int, src_layout: Tensor
) -> Result[Tensor]:
    """The layout of the same memory, in elements of another width."""
    current_dtype, old_bits = src_layout.pointer.dtype, make_bits_dtype(old_type_bits).bits
    if current_dtype and current_dtype.bits != old_bits:
        raise LayoutError(
            f"the layout is in {current_dtype.bits}-bit elements, but old_type_bits is {old_bits}"
        )
    dtype = (
        current_dtype
        if current_dtype and current_dtype.bits == new_type_bits
        else make_bits_dtype(new_type_bits)
    )
    return recast_tensor(context, src_layout, old_bits, dtype)


def recast_tensor(context: Context, tensor: Tensor, old_bits: int, dtype: DType) -> Result[Tensor]:
    """Return `tensor`, whose elements have `old_bits`, recast to `dtype`.

    A swizzle on the pointer acts on bytes, so it is unchanged.
    """
    result = rescale_layout(context, tensor.layout, old_bits, dtype.bits)
    thread_slice = (
        tensor.thread_slice
        if old_bits == dtype.bits
        else tensor.thread_slice and tensor.thread_slice.apply_index_map(None)
    )
    return result.replace_value(
        Tensor(replace(tensor.pointer, dtype=dtype), result.value, thread_slice)
    )


def rescale_layout(
    context: Context, layout: Layout, old_width: int, new_width: int
) -> Result[Layout]:
    """Return `layout` recast from elements of `old_width` to elements of `new_width`."""
    if max(new_width, old_width) > 1 << 16:
        raise LayoutError(f"an element cannot be {max(new_width, old_width)} bits wide")
    unit = math.gcd(new_width, old_width)
    _require_divisible(layout, old_width // unit, new_width // unit)
    offset, base = (
        old_offset * old_width // new_width for old_offset in (layout.integer_offset, layout.base)
    )
    swizzle = layout.swizzle and layout.swizzle.recast_width(old_width, new_width)
    # rejects values that would overflow inside the DSL
    _ = Layout(layout.cosize, old_width // unit)
    strided = call_algebra(context, "recast_layout", new_width, old_width, layout.strided_part)
    rescaled = replace(strided, offset=offset, swizzle=swizzle, base=base)
    result = Result(
        rescaled, _check_same_memory(layout, old_width // unit, rescaled, new_width // unit)
    )
    has_dynamic_unit = any(
        type(stride) is DynamicInt and stride == 1 for _, stride in layout.leaves
    )
    return (
        result.add_notes(make_info(f"a recast {DYNAMIC_UNIT_STRIDE_MESSAGE}"))
        if result.broken_law and has_dynamic_unit
        else result
    )


def _require_divisible(layout: Layout, old_width: int, new_width: int) -> None:
    """Raise `LayoutError` if an offset or mode of `layout` would split a new element.

    `old_width` and `new_width` are in units of their greatest common divisor.
    """
    for offset in (layout.integer_offset, layout.base):
        if offset * old_width % new_width:
            raise LayoutError(f"the offset {offset} is not aligned to the new element width")
    for leaf_index, (extent, stride) in enumerate(layout.leaves):
        scaled_stride = abs(stride) * old_width
        if extent == 1 or scaled_stride % new_width == 0 or type(stride) is DynamicInt:
            continue
        description = f"mode {leaf_index} ({extent}:{stride})"
        if new_width % abs(stride):
            raise LayoutError(
                f"the stride of {description} is not aligned to the new element width"
            )
        if extent * scaled_stride % new_width and new_width % (extent * scaled_stride):
            raise LayoutError(
                f"{description} does not span a whole number of new elements: {extent} is not a "
                f"multiple of {new_width // math.gcd(new_width, scaled_stride)}"
            )


def _check_same_memory(
    source: Layout, old_width: int, result: Layout, new_width: int
) -> tuple[Note, ...]:
    """Check the law that `result` covers the same memory as `source`.

    Their elements have `new_width` and `old_width`. A new element that extends outside `source`
    adds a warning.
    """
    law_text = "R covers the same memory as A"

    def find_uncovered(
        layout: Layout, width: int, other: Layout, other_width: int
    ) -> tuple[IntArray, BoolArray]:
        """Return sampled offsets of `layout`, and whether `other` omits each one's end units."""
        offsets = layout.evaluate_at_index(laws.sample_indices(layout, max_exhaustive=1 << 16))
        units = offsets[:, None] * width + np.array([0, width - 1])
        return offsets, locate_offsets(other, units // other_width)[0] < 0

    if len(result.leaves) != len(source.leaves):
        return (
            LawOutcome(law_text, f"R has {len(result.leaves)} modes, not {len(source.leaves)}"),
        )
    offsets, is_lost = find_uncovered(source, old_width, result, new_width)
    if is_lost.any():
        return (LawOutcome(law_text, f"R omits bits of element {offsets[is_lost.any(axis=1)][0]}"),)
    law = LawOutcome(law_text, None, len(offsets), source.size)
    offsets, is_extra = find_uncovered(result, new_width, source, old_width)
    # CuTe widens every mode of stride 1, so with several such modes the result extends past the
    # source.
    is_exact = (
        sum(abs(stride) == 1 for _, stride in source.leaves) < 2
        and source.strided_part.bounds[0] == 0
    )
    if is_exact and is_extra[:, 0].any():
        return (
            LawOutcome(
                law_text, f"new element {offsets[is_extra[:, 0]][0]} starts outside the source"
            ),
        )
    if is_extra.any():
        return law, make_warning(
            f"new element {offsets[is_extra.any(axis=1)][0]} extends outside the source layout"
        )
    return (law,)


def upcast_modes(layout: Layout, factor: int) -> Layout:
    """Return CuTe's `upcast<factor>(layout)`, which the DSL lacks.

    The strides of `layout` must not be negative.
    """
    leaves = [
        (-(-extent // -(-factor // stride)), -(-stride // factor)) if stride else (extent, 0)
        for extent, stride in layout.leaves
    ]
    return Layout(*(unflatten(values, layout.shape) for values in zip(*leaves, strict=True)))


def _recast_by_ratio(
    context: Context, tensor: Tensor, old_width: int, new_width: int
) -> Result[Tensor | Layout]:
    """Return `tensor` recast from `old_width` to `new_width`, given in any common unit."""
    if min(old_width, new_width) < 1:
        raise LayoutError(f"the factor must be at least 1, not {min(old_width, new_width)}")
    dtype = tensor.pointer.dtype
    if dtype is None:
        return rescale_layout(context, tensor.layout, old_width, new_width)
    if dtype.bits % old_width:
        raise LayoutError(
            f"a {dtype.bits}-bit element cannot be split into {old_width} equal parts"
        )
    return recast_tensor(
        context, tensor, dtype.bits, make_bits_dtype(dtype.bits // old_width * new_width)
    )


@operation(GROUP, "upcast((16,64):(72,1), 8)", PreservedAttributes.POINTER)
def upcast(context: Context, layout: Tensor, factor: int) -> Result[Tensor | Layout]:
    """Recasts to elements `factor` times as wide. Also written `upcast<N>(A)`."""
    return _recast_by_ratio(context, layout, 1, factor)


@operation(GROUP, "downcast((8,16):(16,1), 2)", PreservedAttributes.POINTER)
def downcast(context: Context, layout: Tensor, factor: int) -> Result[Tensor | Layout]:
    """Recasts by splitting each element into `factor` parts. Also written `downcast<N>(A)`."""
    return _recast_by_ratio(context, layout, factor, 1)


@operation(GROUP, "recast(gmem_ptr[16b](0) o (16,64):(128,1), u128)", PreservedAttributes.POINTER)
def recast(context: Context, src: Tensor, dtype: DType) -> Result[Tensor]:
    """Reinterprets a tensor's memory as `dtype`. Also written `recast<T>(t)`, `recast_tensor`."""
    if src.pointer.dtype is None:
        raise LayoutError(
            "recast requires a tensor with an element type; for a layout, use "
            "recast_layout(new_type_bits, old_type_bits, layout)"
        )
    return recast_tensor(context, src, src.pointer.dtype.bits, dtype)
