"""Operations that return a number or a coordinate."""

from __future__ import annotations

from typing import Any

from layouts.algebra import laws
from layouts.algebra.modes import require_modes
from layouts.algebra.slices import split_free_modes
from layouts.core import int_tuple, limits
from layouts.core.context import Context
from layouts.core.dynamic import copy_dynamic_flags
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import DynamicInt, IntTuple, mark_non_shape
from layouts.core.layout import Layout, make_compact_layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.properties import compute_offset_range
from layouts.core.result import Result, make_warning

GROUP = "Sizes and coordinates"


@operation("Regroup", "get((4,(2,3)):(1,(4,8)), [1])", PreservedAttributes.ALL)
def get(context: Context, layout: Layout, mode: IntTuple) -> Result[Layout]:
    """The sublayout at the index path `mode`. Also written `A[1]`."""
    expected = _get_mode(layout, mode)
    result = context.call_dsl("get", layout.strided_part, mode=int_tuple.get_leaves(mode))
    law = laws.check_equal("R is the mode of A at the index path", result, expected)
    return Result(layout.replace_modes(copy_dynamic_flags(result, expected)), (law,))


def _get_mode(layout: Layout, path: IntTuple) -> Layout:
    """Return the shape and stride of the mode of `layout` at `path`."""
    for mode_index in int_tuple.get_leaves(path):
        require_modes(layout, [mode_index])
        layout = layout.modes[mode_index]
    return layout.strided_part


def _call_integer_function(
    context: Context, function_name: str, layout: Layout, law: str, expected: int
) -> Result[int]:
    """Return the DSL's `function_name(layout)`, with the `law` that it equals `expected`.

    A size or cosize is dynamic if one of its inputs is.
    """
    if expected > limits.INT64_MAX:
        raise LayoutError(f"the {function_name} {expected} exceeds the signed 64-bit range")
    actual = context.call_dsl(function_name, layout)
    inputs = {"size": layout.shape, "cosize": (layout.shape, layout.stride)}.get(function_name, ())
    is_dynamic = DynamicInt in map(type, int_tuple.get_leaves(inputs))
    return Result(
        DynamicInt(actual) if is_dynamic else actual, (laws.check_equal(law, actual, expected),)
    )


@operation(GROUP, "size((4,(2,3)))", PreservedAttributes.NONE)
def size(context: Context, layout: Layout, mode: IntTuple = ()) -> Result[int]:
    """The number of coordinates of the layout, or of the sublayout at `mode`."""
    selected = _get_mode(layout, mode)
    return _call_integer_function(
        context, "size", selected, "the size is the product of the extents", selected.size
    )


@operation(GROUP, "cosize((4,8):(9,1))", PreservedAttributes.NONE)
def cosize(context: Context, layout: Layout, mode: IntTuple = ()) -> Result[int]:
    """The size of the codomain: 1 + the span of the strides, ignoring any swizzle and offset."""
    selected = _get_mode(layout, mode)
    result = _call_integer_function(
        context,
        "cosize",
        selected,
        "the cosize is 1 + the sum of (extent-1)*|stride|",
        selected.cosize,
    )
    offset_range = compute_offset_range(layout) if layout.swizzle and mode == () else None
    if offset_range and offset_range[1] >= selected.cosize:
        return result.add_notes(
            make_warning(f"cosize ignores the swizzle, whose maximum offset is {offset_range[1]}")
        )
    return result


@operation(GROUP, "rank((4,(2,3)))", PreservedAttributes.NONE)
def rank(context: Context, layout: Layout, mode: IntTuple = ()) -> Result[int]:
    """The number of top-level modes."""
    selected = _get_mode(layout, mode)
    return _call_integer_function(
        context, "rank", selected, "the rank is the number of top-level modes", selected.rank
    )


@operation(GROUP, "depth((4,(2,3)))", PreservedAttributes.NONE)
def depth(context: Context, layout: Layout, mode: IntTuple = ()) -> Result[int]:
    """The nesting depth of the shape, which is 0 for an integer."""
    selected = _get_mode(layout, mode)
    return _call_integer_function(
        context,
        "depth",
        selected,
        "the depth is the shape's nesting depth",
        int_tuple.depth(selected.shape),
    )


@operation(GROUP, "idx2crd(11, (4,(2,3)))", PreservedAttributes.NONE)
def idx2crd(context: Context, idx: IntTuple, shape: Layout) -> Result[IntTuple]:
    """The natural (nested) coordinate of a 1-D index, with the leftmost mode fastest."""
    _, index = split_free_modes(make_compact_layout(shape.shape), idx)
    actual: Any = context.call_dsl("idx2crd", idx, shape.shape)
    expected = int_tuple.idx2crd(index, shape.shape)
    return Result(
        mark_non_shape(actual),
        (laws.check_equal("the coordinate's 1-D index is idx", actual, expected),),
    )


def _find_index(layout: Layout, offset: int) -> int:
    """Return the 1-D index of `layout` that maps to `offset`, by CuTe's rule.

    CuTe divides `offset` by each stride, which works only if the modes do not interleave. Raise
    `LayoutError` if it fails.
    """
    if layout != layout.strided_part or layout.profile != 0:
        raise LayoutError(
            "expected a shape:stride with integer strides and no swizzle "
            f"or offset, not {layout.text}"
        )
    coordinate = [offset // stride % extent if stride else 0 for extent, stride in layout.leaves]
    index: int = int_tuple.to_linear_index(coordinate, int_tuple.get_leaves(layout.shape))
    if layout(index) != offset:
        raise LayoutError(f"CuTe's rule finds no coordinate of {layout} with the offset {offset}")
    return index


@operation(GROUP, "get_hier_coord((2,(2,3)):(6,(1,2)), 9)", PreservedAttributes.NONE)
def get_hier_coord(layout: Layout, idx: int) -> Result[IntTuple]:
    """The natural (nested) coordinate that the layout maps to the offset `idx`."""
    return Result(mark_non_shape(int_tuple.idx2crd(_find_index(layout, idx), layout.shape)))


@operation(GROUP, "get_flat_coord((2,(2,3)):(6,(1,2)), 9)", PreservedAttributes.NONE)
def get_flat_coord(layout: Layout, idx: int) -> Result[IntTuple]:
    """The coordinate that the layout maps to the offset `idx`, one integer per top-level mode."""
    return Result(
        mark_non_shape(tuple(int_tuple.split_index(_find_index(layout, idx), layout.extents)))
    )
