"""C++ CuTe's algebra on layouts with dynamic integers, which the DSL would treat as static.

The compiler determines a result's modes from the static integers alone. Modes therefore never merge
across a dynamic integer, and a mode whose dynamic extent is 1 is not dropped.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from layouts.core.basis import Basis
from layouts.core.context import Context
from layouts.core.dynamic import contains_dynamic
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import DynamicInt, IntTuple, get_leaves, unflatten
from layouts.core.layout import Layout, concatenate_layouts, make_compact_layout, make_flat_layout
from layouts.core.tiler import Tiler

Leaf = tuple[int, Any]


def _is_static_value(number: object, value: int) -> bool:
    """Return whether `number` is static and equal to `value`."""
    return type(number) is int and number == value


def _propagate_dynamic(value: int, *operands: object) -> int:
    """Return `value` as a `DynamicInt` if any of `operands` is dynamic, or else as an int."""
    return DynamicInt(value) if DynamicInt in map(type, operands) else int(value)


def _multiply_values(a: int, b: Any) -> Any:
    """Return `a * b`, which is dynamic if either factor is, unless one is a static 0.

    `b` may be a `Basis`.
    """
    if isinstance(b, Basis):
        return replace(b, scale=a * b.scale) if a else 0
    return (
        0 if _is_static_value(a, 0) or _is_static_value(b, 0) else _propagate_dynamic(a * b, a, b)
    )


def _ceil_div(a: int, b: int) -> int:
    return _propagate_dynamic(-(-a // b), a, b)


def _compute_size(shape: IntTuple) -> int:
    return functools.reduce(_multiply_values, get_leaves(shape), 1)


def _compute_cosize(layout: Layout) -> int:
    operands = [
        number
        for extent, stride in layout.leaves
        if not _is_static_value(extent, 1) and not _is_static_value(stride, 0)
        for number in (extent, stride)
    ]
    return _propagate_dynamic(
        1 + sum((extent - 1) * abs(stride) for extent, stride in layout.leaves), *operands
    )


def _coalesce_static_leaves(leaves: Sequence[Leaf]) -> list[Leaf]:
    """Return `leaves` without static extents of 1, merging those known to be contiguous."""
    coalesced: list[Leaf] = []
    for extent, stride in reversed([leaf for leaf in leaves if not _is_static_value(leaf[0], 1)]):
        next_stride = _multiply_values(extent, stride)
        is_static = coalesced and DynamicInt not in map(type, (next_stride, *coalesced[0]))
        if (
            is_static
            and next_stride == coalesced[0][1]
            and (type(extent) is int or _is_static_value(stride, 0))
        ):
            coalesced[0] = _multiply_values(extent, coalesced[0][0]), stride
        else:
            coalesced.insert(0, (extent, stride))
    return coalesced


def _apply_by_mode(
    rule: Callable[..., Layout], layout: Layout, arguments: tuple[Any, ...]
) -> list[Layout]:
    """Return `rule(mode, argument)` for the modes of `layout` that have an entry in `arguments`.

    An entry of None leaves its mode unchanged.
    """
    pairs = zip(layout.modes, arguments, strict=False)
    return [mode if argument is None else rule(mode, argument) for mode, argument in pairs]


def _coalesce(layout: Layout, target_profile: IntTuple | None = None) -> Layout:
    if not isinstance(target_profile, tuple):
        return make_flat_layout(_coalesce_static_leaves(layout.leaves))
    trailing_modes = layout.modes[len(target_profile) :]
    return concatenate_layouts(
        [*_apply_by_mode(_coalesce, layout, target_profile), *trailing_modes]
    )


def _filter_zeros(layout: Layout) -> Layout:
    extents = (1 if _is_static_value(stride, 0) else extent for extent, stride in layout.leaves)
    return Layout(unflatten(extents, layout.shape), layout.stride)


def _filter(layout: Layout) -> Layout:
    return _coalesce(_filter_zeros(layout))


def _compose_with_leaf(leaves: Sequence[Leaf], rhs_extent: int, rhs_stride: int) -> Layout:
    """Return the flat layout `leaves` composed with `rhs_extent:rhs_stride`.

    The last of `leaves` extends past its extent.
    """
    result_leaves: list[Leaf] = []
    for extent, stride in leaves[:-1] if not _is_static_value(rhs_stride, 0) else ():
        if rhs_stride <= 0:
            raise LayoutError(
                f"composition of dynamic layouts is unsupported for the stride {rhs_stride}"
            )
        step_count = _ceil_div(extent, rhs_stride)
        if not _is_static_value(step_count, 1) and not _is_static_value(rhs_extent, 1):
            result_extent = _propagate_dynamic(min(step_count, rhs_extent), step_count, rhs_extent)
            result_leaves.append((result_extent, _multiply_values(rhs_stride, stride)))
            rhs_extent = _propagate_dynamic(rhs_extent // result_extent, rhs_extent, result_extent)
        rhs_stride = _ceil_div(rhs_stride, extent)
    last_leaves = (
        []
        if result_leaves and _is_static_value(rhs_extent, 1)
        else [(rhs_extent, _multiply_values(rhs_stride, leaves[-1][1]))]
    )
    return make_flat_layout([*result_leaves, *last_leaves])


def _composition(lhs: Layout, rhs: Tiler) -> Layout:
    if isinstance(rhs, tuple):
        # An extent of 1 in a shape was converted to 1:0, but C++ composes it as 1:1.
        mode_tilers = tuple(Layout(1, 1) if tiler == Layout(1, 0) else tiler for tiler in rhs)
        return concatenate_layouts(_apply_by_mode(_composition, lhs, mode_tilers))
    if isinstance(rhs.shape, tuple):
        return concatenate_layouts(_composition(lhs, mode) for mode in rhs.modes)
    *leading_leaves, (extent, stride) = lhs.leaves
    lhs_leaves = _coalesce_static_leaves(
        [*leading_leaves, (2 if _is_static_value(extent, 1) else extent, stride)]
    )
    return _compose_with_leaf(lhs_leaves, *rhs.leaves[0])


def _complement(layout: Layout, cotarget: IntTuple) -> Layout:
    active_leaves = sorted(
        _coalesce_static_leaves(_filter_zeros(layout).leaves), key=lambda leaf: leaf[1]
    )
    if len(active_leaves) > 1 and DynamicInt in (type(stride) for _, stride in active_leaves):
        raise LayoutError(f"C++ CuTe has no complement of {layout}, because a stride is dynamic")
    gap_leaves, span = [], 1
    for extent, stride in active_leaves:
        gap_leaves.append((_propagate_dynamic(stride // span, stride, span), span))
        span = _multiply_values(extent, stride)
    if not span:
        raise LayoutError(f"{layout} has no complement, because its dynamic stride is 0")
    repeat_counts: list[int] = []
    divisor = span
    for extent in get_leaves(cotarget):
        repeat_count, divisor = (
            _ceil_div(extent, divisor) if active_leaves else extent,
            _ceil_div(divisor, extent),
        )
        can_merge = repeat_counts and type(repeat_counts[-1]) is type(repeat_count)
        repeat_counts.append(
            _multiply_values(repeat_counts.pop(), repeat_count) if can_merge else repeat_count
        )
    repeat_leaves = [
        (repeat_count, _multiply_values(index_stride, span))
        for repeat_count, index_stride in make_compact_layout(tuple(repeat_counts)).leaves
    ]
    return make_flat_layout(_coalesce_static_leaves([*gap_leaves, *repeat_leaves]))


def _apply_by_tiler(
    rule: Callable[[Layout, Layout], Layout], layout: Layout, tiler: Tiler
) -> Layout:
    """Return `rule(layout, tiler)`, applied mode by mode if `tiler` is a tuple."""
    if not isinstance(tiler, tuple):
        return rule(layout, tiler)
    tiled_modes = _apply_by_mode(functools.partial(_apply_by_tiler, rule), layout, tiler)
    return concatenate_layouts([*tiled_modes, *layout.modes[len(tiler) :]])


def _logical_divide(layout: Layout, tiler: Layout) -> Layout:
    return _composition(
        layout, concatenate_layouts([tiler, _complement(tiler, _coalesce(layout).shape)])
    )


def _logical_product(block: Layout, tiler: Layout) -> Layout:
    complement = _complement(
        block, _multiply_values(_compute_size(block.shape), _compute_cosize(tiler))
    )
    return concatenate_layouts([block, _composition(complement, tiler)])


def unzip_modes(logical: Layout, tiler: Tiler | None) -> tuple[Layout, ...]:
    """Return the modes of `logical` within a tile, and those that index tiles.

    `logical` is a logical divide or product by `tiler`.
    """
    if not isinstance(tiler, tuple):
        return logical.modes
    inner_modes, outer_modes = zip(*map(unzip_modes, logical.modes, tiler), strict=False)
    return (
        concatenate_layouts(inner_modes),
        concatenate_layouts([*outer_modes, *logical.modes[len(tiler) :]]),
    )


def _apply_with_grouping(
    rule: Callable[[Layout, Layout], Layout], grouping: str, layout: Layout, tiler: Tiler
) -> Layout:
    """Return the divide or product `rule` of `layout` by `tiler`, arranged by `grouping`."""
    logical = _apply_by_tiler(rule, layout, tiler)
    if grouping == "logical":
        return logical
    unpack_flags = (grouping == "flat", grouping != "zipped")
    pairs = zip(unzip_modes(logical, tiler), unpack_flags, strict=True)
    return concatenate_layouts(
        result_mode
        for mode, should_unpack in pairs
        for result_mode in (mode.modes if should_unpack and mode.rank > 1 else [mode])
    )


def _compute_modewise_product(direction: int, block: Layout, tiler: Layout) -> Layout:
    """Return the blocked product if `direction` is 1, or the raked product if it is -1."""
    rank = max(block.rank, tiler.rank)
    padded = (
        concatenate_layouts([*operand.modes, *[Layout(1, 0)] * (rank - operand.rank)])
        for operand in (block, tiler)
    )
    halves = _logical_product(*padded).modes[::direction]
    return concatenate_layouts(
        map(concatenate_layouts, zip(*(half.modes for half in halves), strict=True))
    )


def _right_inverse(layout: Layout) -> Layout:
    flat = _coalesce(layout)
    pairs = zip(flat.leaves, get_leaves(make_compact_layout(flat.shape).stride), strict=True)
    inverse_leaves, next_stride = [], 1
    for (extent, stride), index_stride in sorted(pairs, key=lambda pair: pair[0][1]):
        if type(stride) is int and _is_static_value(next_stride, stride):
            inverse_leaves.append((extent, index_stride))
            next_stride = _multiply_values(extent, stride)
    return make_flat_layout(_coalesce_static_leaves(inverse_leaves))


def _max_common_layout(a: Layout, b: Layout) -> Layout:
    inverse = _right_inverse(b)
    extent, stride = _coalesce(_composition(a, inverse)).leaves[0]
    is_vector = type(extent) is int and _is_static_value(stride, 1)
    return _composition(inverse, Layout(extent, 1)) if is_vector else Layout(1, 0)


def _recast_layout(new_bits: int, old_bits: int, layout: Layout) -> Layout:
    """Return `layout` recast from elements of `old_bits` to elements of `new_bits`.

    A dynamic stride is assumed to be a multiple of the new width, and never 1.
    """
    upcast_factor, downcast_factor = (
        bits // math.gcd(new_bits, old_bits) for bits in (new_bits, old_bits)
    )

    def recast_leaf(extent: int, stride: int) -> Leaf:
        if type(stride) is DynamicInt:
            return extent, DynamicInt(
                abs(stride) // upcast_factor * downcast_factor * (-1 if stride < 0 else 1)
            )
        if stride:
            extent = _ceil_div(extent, _ceil_div(upcast_factor, abs(stride)))
            stride = _ceil_div(abs(stride), upcast_factor) * (-1 if stride < 0 else 1)
        return (
            (_multiply_values(extent, downcast_factor), stride)
            if abs(stride) == 1
            else (extent, stride * downcast_factor)
        )

    shape_and_stride = zip(*(recast_leaf(*leaf) for leaf in layout.leaves), strict=True)
    return Layout(*(unflatten(values, layout.shape) for values in shape_and_stride))


_DYNAMIC_IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    "coalesce": _coalesce,
    "filter": _filter,
    "filter_zeros": _filter_zeros,
    "composition": _composition,
    "complement": _complement,
    "right_inverse": _right_inverse,
    "max_common_layout": _max_common_layout,
    "max_common_vector": lambda a, b: _max_common_layout(a, b).size,
    "recast_layout": _recast_layout,
    "blocked_product": functools.partial(_compute_modewise_product, 1),
    "raked_product": functools.partial(_compute_modewise_product, -1),
    **{
        f"{grouping}_{name}": functools.partial(_apply_with_grouping, rule, grouping)
        for grouping in ("logical", "zipped", "tiled", "flat")
        for name, rule in (("divide", _logical_divide), ("product", _logical_product))
    },
}


def call_algebra(context: Context, function_name: str, *arguments: Any, **keywords: Any) -> Any:
    """Return the result of the CuTe function `function_name` for `arguments`.

    The DSL computes it, unless an argument has a dynamic integer: then this module's implementation
    does.
    """
    # The dynamic implementations support basis strides only in the first argument of a divide, a
    # composition or coalesce.
    checked_arguments = get_leaves(
        arguments[function_name.endswith(("divide", "composition", "coalesce")) :]
    )
    has_basis = any(
        isinstance(argument, Layout) and isinstance(argument.offset, tuple)
        for argument in checked_arguments
    )
    if has_basis or not contains_dynamic(*arguments):
        return context.call_dsl(function_name, *arguments, **keywords)
    return _DYNAMIC_IMPLEMENTATIONS[function_name](*arguments, **keywords)
