"""The `make_*_like` operations: compact layouts with a tensor's shape and stride order."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from layouts.algebra.constructors import GROUP, make_ordered_layout
from layouts.core.basis import Basis
from layouts.core.context import Context
from layouts.core.dtypes import DType
from layouts.core.errors import DslRejectedError
from layouts.core.int_tuple import DynamicInt, unflatten
from layouts.core.layout import Layout, make_compact_layout, make_flat_layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.pointer import Pointer
from layouts.core.result import Result, make_warning
from layouts.core.tensor import Tensor

# A placeholder for a stride that is dynamic in C++. It exceeds every real stride.
_DYNAMIC_STRIDE_SENTINEL = 1 << 40


def _compute_stride_keys(layout: Layout) -> list[tuple[int, ...]]:
    """Return a sort key for each leaf of `layout`, in CuTe's stride order.

    Static strides are ordered by value, followed by dynamic strides in order of position.
    """
    sort_keys = []
    for index, (_, stride) in enumerate(layout.leaves):
        if isinstance(stride, Basis):  # basis strides are ordered by component, then by scale
            sort_keys.append((0, *stride.path[::-1], stride.scale))
        else:
            sort_keys.append((1, index) if type(stride) is DynamicInt else (0, stride))
    return sort_keys


def _make_ordered_like(
    context: Context,
    layout: Layout,
    sort_keys: Sequence[tuple[int, ...]],
    broadcast_flags: Sequence[bool],
) -> Result[Layout]:
    """Return the compact layout in the shape of `layout`, with strides in `sort_keys` order.

    Leaves whose entry in `broadcast_flags` is set get stride 0.
    """
    extents = [
        1 if is_broadcast else extent
        for (extent, _), is_broadcast in zip(layout.leaves, broadcast_flags, strict=True)
    ]
    order = sorted(range(len(sort_keys)), key=sort_keys.__getitem__)
    result = make_ordered_layout(
        context, tuple(extents), tuple(map(order.index, range(len(order))))
    )
    if result.broken_law:
        return result
    pairs = zip(extents, result.value.leaves, strict=True)
    strides = (stride if extent > 1 else 0 for extent, (_, stride) in pairs)
    reordered = result.replace_value(Layout(layout.shape, unflatten(strides, layout.shape)))
    active_keys = [key for key, extent in zip(sort_keys, extents, strict=True) if extent > 1]
    if len(set(active_keys)) == len(active_keys):
        return reordered
    return reordered.add_notes(
        make_warning(
            "two modes have equal strides; they overlap in C++ CuTe, but not in this result"
        )
    )


@operation(GROUP, "make_layout_like((4,8):(64,2))", PreservedAttributes.NONE)
def make_layout_like(context: Context, layout: Layout) -> Result[Layout]:
    """The compact layout with the same shape and stride order. A stride of 0 is preserved."""
    return _make_ordered_like(
        context, layout, _compute_stride_keys(layout), [not stride for _, stride in layout.leaves]
    )


def _compute_varying_bits(layout: Layout) -> int:
    """Return the OR of the offsets that each coordinate bit of `layout` adds."""
    offsets = (
        stride << bit
        for extent, stride in layout.leaves
        for bit in range((extent - 1).bit_length())
    )
    return int(functools.reduce(operator.or_, offsets, 0))


def _fold_swizzle_into_strides(context: Context, tensor: Tensor) -> Layout:
    """Return the shape and stride that C++ CuTe gives `tensor`, a swizzled thread slice.

    If a thread's values vary only one of the swizzle's two bit fields, C++ folds the swizzle into
    the strides. A stride whose sign then depends on the thread is dynamic. In all other cases the
    shape and stride are unchanged.
    """
    layout, swizzle = tensor.layout, tensor.layout.swizzle
    if swizzle is None or tensor.thread_slice is None or swizzle.shift < swizzle.bits:
        return layout.strided_part
    field_mask = ((1 << swizzle.bits) - 1) << swizzle.base
    value_bits = _compute_varying_bits(layout)
    thread_bits = _compute_varying_bits(tensor.thread_slice.partitioning.cells.modes[0])
    if value_bits & field_mask & value_bits >> swizzle.shift:
        return layout.strided_part
    bit_leaves: list[tuple[int, int]] = []
    for bit in (1 << bit_index for bit_index in range(swizzle.bit_span)):
        paired_bit = bit << swizzle.shift if bit & field_mask else bit >> swizzle.shift & field_mask
        signed_paired_bit = -paired_bit if paired_bit & layout.integer_offset else paired_bit
        stride = (
            (-bit if signed_paired_bit < 0 else bit)
            if bit & field_mask
            else bit + signed_paired_bit
        )
        dynamic_stride = _DYNAMIC_STRIDE_SENTINEL + 3 * len(bit_leaves)
        bit_leaves.append((2, dynamic_stride if paired_bit & thread_bits else stride))
    try:
        folded = context.call_dsl(
            "composition",
            make_flat_layout([*bit_leaves, (1, 1 << swizzle.bit_span)]),
            layout.strided_part,
        )
    except DslRejectedError:
        return layout.strided_part
    strides = (
        DynamicInt(stride) if stride >= _DYNAMIC_STRIDE_SENTINEL else stride
        for _, stride in folded.leaves
    )
    return Layout(folded.shape, unflatten(strides, folded.shape))


def make_fragment_layout(context: Context, tensor: Tensor) -> Result[Layout]:
    """Return the layout of `make_fragment_like(tensor)`.

    Mode 0 is compact, and the other modes keep their stride order.
    """
    layout = _fold_swizzle_into_strides(context, tensor)
    if layout.rank == 1:
        return Result(make_compact_layout(layout.shape))
    leading_count = len(layout.modes[0].leaves)
    sort_keys = [
        (-1, index) if index < leading_count else key
        for index, key in enumerate(_compute_stride_keys(layout))
    ]
    broadcast_flags = [
        index < leading_count and not stride for index, (_, stride) in enumerate(layout.leaves)
    ]
    return _make_ordered_like(context, layout, sort_keys, broadcast_flags)


def _make_register_tensor(
    layout: Result[Layout], source: Tensor, dtype: DType | None
) -> Result[Tensor]:
    """Return a register tensor of `layout`, with `dtype` or else the type of `source`."""
    return layout.replace_value(
        Tensor(Pointer(dtype or source.pointer.dtype, "rmem"), layout.value)
    )


@operation(GROUP, "make_fragment_like((4,2,3):(64,8,1), f32)", PreservedAttributes.NONE)
def make_fragment_like(context: Context, src: Tensor, dtype: DType | None = None) -> Result[Tensor]:
    """A register tensor with the shape of `src`: mode 0 is contiguous, and the other modes keep
    their stride order. Also written `make_rmem_tensor_like`.
    """
    return _make_register_tensor(make_fragment_layout(context, src), src, dtype)


@operation(GROUP, "make_tensor_like((4,2,3):(64,8,1), f32)", PreservedAttributes.NONE)
def make_tensor_like(context: Context, src: Tensor, dtype: DType | None = None) -> Result[Tensor]:
    """A register tensor with the layout `make_layout_like(src)`."""
    return _make_register_tensor(
        make_layout_like(context, _fold_swizzle_into_strides(context, src)), src, dtype
    )


@operation(GROUP, "make_rmem_tensor((4,2), f32)", PreservedAttributes.NONE)
def make_rmem_tensor(layout_or_shape: Layout, dtype: DType) -> Result[Tensor]:
    """A register tensor of a layout. Also written `make_fragment` and `make_tensor<T>(layout)`."""
    return Result(Tensor(Pointer(dtype, "rmem"), layout_or_shape))
