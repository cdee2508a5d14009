"""Operations that construct a layout from a shape."""

from __future__ import annotations

import itertools

from layouts.algebra import laws
from layouts.core.basis import Basis, get_leaf_paths
from layouts.core.context import Context
from layouts.core.dynamic import contains_dynamic, copy_dynamic_flags
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import IntTuple, format_tuple, get_leaves, unflatten
from layouts.core.layout import Layout, make_compact_layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.properties import analyze_injectivity
from layouts.core.result import LawOutcome, Result

GROUP = "Make"


@operation(GROUP, "make_ordered_layout((2,3,4), (2,0,1))", PreservedAttributes.NONE)
def make_ordered_layout(context: Context, shape: IntTuple, order: IntTuple) -> Result[Layout]:
    """The compact layout whose strides are sorted as `order` is: the least entry has stride 1."""
    size = make_compact_layout(shape).size  # also rejects shapes that would overflow inside the DSL
    ranks = _expand_order(shape, order)
    order_leaves = get_leaves(order)
    if len(set(order_leaves)) < len(order_leaves):
        raise LayoutError(
            f"the order {format_tuple(order)} repeats an entry, so two modes would overlap"
        )
    dense_order = unflatten((sorted(order_leaves).index(rank) for rank in order_leaves), order)
    result = context.call_dsl("make_ordered_layout", shape, dense_order)
    law_text = "R is compact, and its strides increase in the requested order"
    if result.shape != shape:
        return Result(
            result, (LawOutcome(law_text, f"the shape of R is {format_tuple(result.shape)}"),)
        )
    ranked_leaves = sorted(zip(ranks, result.leaves, strict=True), key=lambda pair: pair[0])
    strides = [stride for _, (extent, stride) in ranked_leaves if extent > 1]
    collision = analyze_injectivity(result).collision
    if collision or result.cosize != size or strides != sorted(strides):
        return Result(
            result,
            (LawOutcome(law_text, str(collision or f"the strides in that order are {strides}")),),
        )
    return Result(_mark_dynamic_strides(result, shape, ranks), (LawOutcome(law_text),))


def _mark_dynamic_strides(layout: Layout, shape: IntTuple, ranks: list[int]) -> Layout:
    """Return `layout` with each stride dynamic if the extent of a faster mode is dynamic.

    `ranks` orders the leaves of `shape`, fastest first.
    """
    extents = get_leaves(shape)
    order = sorted(range(len(extents)), key=ranks.__getitem__)
    compact_leaves = make_compact_layout(tuple(extents[index] for index in order)).leaves
    strides = (compact_leaves[order.index(index)][1] for index in range(len(order)))
    return Layout(shape, unflatten(strides, shape)) if contains_dynamic(shape) else layout


def _expand_order(shape: IntTuple, order: IntTuple) -> list[int]:
    """Return the rank in `order` of each leaf of `shape`. An integer covers a whole mode."""
    if not isinstance(order, tuple):
        return [order] * len(get_leaves(shape))
    if not isinstance(shape, tuple) or len(shape) != len(order):
        raise LayoutError(
            f"the order {format_tuple(order)} does not match the shape {format_tuple(shape)}"
        )
    return list(itertools.chain(*map(_expand_order, shape, order)))


@operation(GROUP, "make_identity_layout((4,3))", PreservedAttributes.NONE)
def make_identity_layout(context: Context, shape: IntTuple) -> Result[Layout]:
    """The layout that maps each coordinate to itself."""
    strides = (Basis(1, path) if path else 1 for path in get_leaf_paths(shape))
    identity = Layout(shape, unflatten(strides, shape))
    dsl_layout = context.call_dsl("make_identity_layout", shape)
    if isinstance(dsl_layout.offset, tuple) != isinstance(identity.offset, tuple):
        return Result(dsl_layout, (LawOutcome("R(c) = c", "R does not map to coordinates"),))
    result = identity.replace_modes(dsl_layout)
    law = laws.check_cells(
        "R(c) = c",
        result,
        identity.size,
        identity.evaluate_at_index,
        "coordinate {i}",
        identity.extents,
    )
    return Result(copy_dynamic_flags(result, identity), (law,))
