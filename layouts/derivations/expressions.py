"""Formatting of values and calls as sheet expressions that use no names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from layouts.core.dynamic import has_dynamic_leaf
from layouts.core.int_tuple import DynamicInt, format_tuple, get_leaves, unflatten
from layouts.core.layout import Layout


def _mark_static(tree: Any) -> str:
    """Return the text of `tree` as C++ prints it, with `_` before each static integer."""
    leaves = (f"_{leaf}" if type(leaf) is int else leaf for leaf in get_leaves(tree))
    return format_tuple(unflatten(leaves, tree))


def _format_dynamic_layout(layout: Layout) -> str:
    """Return sheet text for the shape and stride of `layout` that keeps its dynamic integers.

    A bare integer is dynamic only beside one that is marked as static, so a layout that has none
    is written as a mode of a layout that has.
    """
    shape, stride = _mark_static(layout.shape), _mark_static(layout.stride)
    return f"{shape}:{stride}" if "_" in shape + stride else f"get(({shape},_1):({stride},_0), 0)"


def format_argument(value: object) -> str:
    """Return the sheet text of `value`: a layout, an integer, None, or a tuple of these.

    A string is already sheet text. A dynamic integer remains dynamic.
    """
    if isinstance(value, Layout):
        if not has_dynamic_leaf(value):
            return value.text
        prefix = value.text.removesuffix(str(value.strided_part))
        return prefix + _format_dynamic_layout(value)
    if isinstance(value, tuple):
        return f"({','.join(map(format_argument, value))}{',' * (len(value) == 1)})"
    return f"shape({value}:_1)" if type(value) is DynamicInt else format_tuple(value)


def format_call(name: str, *arguments: object, **keywords: object) -> str:
    """Return the sheet text of a call of the operation `name`."""
    keyword_texts = (f"{key}={format_argument(value)}" for key, value in keywords.items())
    return f"{name}({', '.join([*map(format_argument, arguments), *keyword_texts])})"


def format_concatenation(tree: Any) -> str:
    """Return the nested `make_layout` calls that concatenate `tree`, a nested tuple of layouts."""
    if not isinstance(tree, tuple):
        return format_argument(tree)
    return format_call("make_layout", *map(format_concatenation, tree))


def format_flat_layout(extents: Sequence[object], strides: Sequence[object]) -> str:
    """Return the `make_layout` call for `extents` and `strides`, which may be arithmetic text."""
    if len(extents) == 1:
        return format_call("make_layout", extents[0], stride=strides[0])
    return format_call("make_layout", tuple(extents), stride=tuple(strides))


def format_quotient(dividend: int, divisor: int) -> str:
    """Return the sheet text of `dividend` / `divisor`, rounded up."""
    if divisor == 1:
        return str(dividend)
    return f"ceil_div({dividend},{divisor})" if dividend % divisor else f"{dividend}//{divisor}"


def format_tiler(tiler: object) -> str:
    """Return the sheet text of `tiler`, with each static layout n:1 written as n."""
    leaves = (
        leaf.shape
        if isinstance(leaf, Layout)
        and leaf == Layout(leaf.size, 1)
        and leaf.size > 1
        and not has_dynamic_leaf(leaf)
        else leaf
        for leaf in get_leaves(tiler)
    )
    return format_argument(unflatten(leaves, tiler) if isinstance(tiler, tuple) else tiler)
