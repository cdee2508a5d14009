"""Tracking of which extents and strides of a layout are dynamic (known at run time)."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from layouts.core.int_tuple import DynamicInt, format_tuple, get_leaves, prefix_product, unflatten
from layouts.core.layout import Layout


def has_dynamic_leaf(layout: Layout) -> bool:
    """Return whether any extent or stride of `layout` is a `DynamicInt`."""
    return any(type(number) is DynamicInt for leaf in layout.leaves for number in leaf)


def contains_dynamic(*trees: object) -> bool:
    """Return whether `trees` (integers, layouts or tuples of them) contain a `DynamicInt`."""
    return any(
        has_dynamic_leaf(leaf) if isinstance(leaf, Layout) else type(leaf) is DynamicInt
        for leaf in get_leaves(trees)
    )


def format_dynamic_tuple(tree: Any) -> str:
    """Return the text of `tree` with `?` for each dynamic integer."""
    masked_leaves = ("?" if type(number) is DynamicInt else number for number in get_leaves(tree))
    return format_tuple(unflatten(masked_leaves, tree))


def format_dynamic_layout(layout: Layout) -> str | None:
    """Return `layout` as the DSL prints it, `(?,64):(?,1)`, or None if it is static."""
    return (
        f"{format_dynamic_tuple(layout.shape)}:{format_dynamic_tuple(layout.stride)}"
        if has_dynamic_leaf(layout)
        else None
    )


def _apply_dynamic_flags(layout: Layout, dynamic_flags: list[tuple[bool, bool]]) -> Layout:
    """Return `layout` with each leaf's extent and stride made dynamic or static.

    `dynamic_flags` has an (extent is dynamic, stride is dynamic) pair for each leaf.
    """

    def convert_tree(tree: Any, flags: tuple[bool, ...]) -> Any:
        numbers = (
            (DynamicInt if is_dynamic else int)(number) if isinstance(number, int) else number
            for number, is_dynamic in zip(get_leaves(tree), flags, strict=True)
        )
        return unflatten(numbers, tree)

    shape, stride = map(
        convert_tree, (layout.shape, layout.stride), zip(*dynamic_flags, strict=True)
    )
    return replace(layout, shape=shape, stride=stride)


def to_static_layout(layout: Layout) -> Layout:
    """Return `layout` with each `DynamicInt` replaced by an `int` of the same value."""
    return (
        _apply_dynamic_flags(layout, [(False, False)] * len(layout.leaves))
        if has_dynamic_leaf(layout)
        else layout
    )


def copy_dynamic_flags(layout: Layout, reference: Layout) -> Layout:
    """Return `layout` with the same extents and strides dynamic as in `reference`.

    The leaves must correspond one to one. `layout` is returned unchanged if their counts differ or
    `reference` is static.
    """
    if not has_dynamic_leaf(reference) or len(layout.leaves) != len(reference.leaves):
        return layout
    return _apply_dynamic_flags(
        layout,
        [
            (type(extent) is DynamicInt, type(stride) is DynamicInt)
            for extent, stride in reference.leaves
        ],
    )


DYNAMIC_UNIT_STRIDE_MESSAGE = "requires a static stride of 1, but the stride is dynamic; write _1"


def has_dynamic_unit_stride(layout: Layout, cell_count: int) -> bool:
    """Return whether the first `cell_count` cells of `layout` step by a dynamic stride.

    If so, the compiler cannot know that they are contiguous.
    """
    index_strides = prefix_product(get_leaves(layout.shape))
    pairs = zip(layout.leaves, index_strides, strict=True)
    return any(
        type(stride) is DynamicInt and extent > 1 and index_stride < cell_count
        for (extent, stride), index_stride in pairs
    )
