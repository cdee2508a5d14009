"""CuTe's functions on integer tuples. In a sheet, the same names treat a shape as a layout."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from layouts.core import limits
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import (
    DynamicInt,
    NonShapeTuple,
    depth,
    format_tuple,
    get_leaves,
    get_modes,
    mark_non_shape,
    product,
)
from layouts.core.layout import Layout
from layouts.core.result import Result
from layouts.core.tensor import Tensor, ThreadValueLayout, get_layout
from layouts.frontend.interpreter.dynamic_layouts import to_coordinate
from layouts.frontend.interpreter.integers import may_be_unsigned
from layouts.frontend.interpreter.interpreter_state import InterpreterState
from layouts.frontend.values import UNKNOWN_SIGNEDNESS, NotLayoutError
from layouts.sheets.value_types import to_int_tuple
from layouts.sheets.values import (
    Value,
    make_apply_node,
    make_call_node,
    make_member_node,
    make_value,
    to_node,
)
from layouts.syntax import ast

# Takes the tuple, the other arguments, and how many of those are template arguments.
TupleFunction = Callable[[tuple[Any, ...], Sequence[Any], int], object]


def get_mode(int_tuple: Any, index: object) -> Any:
    """Return mode `index` of `int_tuple`, or raise `LayoutError` if there is none."""
    top_modes = get_modes(int_tuple)
    if not isinstance(index, int) or not -len(top_modes) <= index < len(top_modes):
        raise LayoutError(f"{format_tuple(int_tuple)} has no mode {format_tuple(index)}")
    mode = top_modes[index]
    return mark_non_shape(mode) if isinstance(int_tuple, NonShapeTuple) else mode


def propagate_signedness(value: Value, sources: Sequence[Value]) -> Value:
    """Return `value` typed as `UNKNOWN_SIGNEDNESS` if any of `sources` may be unsigned.

    A tuple or a layout does not keep the types of its integers, only that one may be unsigned.
    """
    return (
        value.with_type(UNKNOWN_SIGNEDNESS)
        if any(may_be_unsigned(source.type) for source in sources)
        else value
    )


def make_tuple_value(values: Sequence[Value]) -> Value:
    """Return the tuple of `values`, or raise `LayoutError` past the mode or nesting limit."""
    payload = tuple(value.payload for value in values)
    if len(get_leaves(payload)) > limits.MAX_MODES or depth(payload) > limits.MAX_DEPTH:
        raise LayoutError(
            f"the tuple exceeds the limit of {limits.MAX_MODES} modes or "
            f"{limits.MAX_DEPTH} nesting levels"
        )
    expression = ast.Bracket(0, tuple(map(to_node, values)), False)
    return propagate_signedness(Value(Result(payload), expression).inherit_notes(values), values)


def get_tuple_item(tuple_value: Value, index: object) -> Value:
    if not isinstance(payload := tuple_value.payload, tuple):
        raise LayoutError(f"{str(payload)[:60]} is not a tuple")
    item_value = Value(
        Result(get_mode(payload, index)),
        make_apply_node(to_node(tuple_value), "[", [make_value(index)]),
    )
    return propagate_signedness(item_value.inherit_notes([tuple_value]), [tuple_value])


def get_tuple_items(tuple_value: Value) -> list[Value]:
    return [
        get_tuple_item(tuple_value, index) for index in range(len(get_modes(tuple_value.payload)))
    ]


def normalize_slice(interpreter: InterpreterState, source: Value, slice_value: Value) -> Value:
    """Return `slice_value`, a slice of `source`, as CuTe does: only a tensor keeps the offset.

    Raise `NotLayoutError` for a single element of a tensor, which is data.
    """
    payload, layout = source.payload, get_layout(slice_value.payload)
    if isinstance(payload, Tensor) and not payload.pointer.is_placeholder and not layout:
        raise NotLayoutError("a tensor element is run-time data")
    is_unswizzled_layout = (
        isinstance(payload, Layout | ThreadValueLayout) and layout and not layout.swizzle
    )
    if is_unswizzled_layout and layout and isinstance(layout.offset, int) and layout.offset:
        return interpreter.evaluate_node(make_member_node(slice_value, "layout"))
    return slice_value


def apply_coordinate(interpreter: InterpreterState, source: Value, coordinate: Value) -> Value:
    """Return the slice or the offset of the layout or tensor `source` at `coordinate`."""
    result = normalize_slice(
        interpreter,
        source,
        interpreter.evaluate_node(make_call_node("slice_", source, to_coordinate(coordinate))),
    )
    if type(result.payload) is int and DynamicInt in map(type, get_leaves(coordinate.payload)):
        result = result.with_payload(DynamicInt(result.payload))
    return propagate_signedness(result, [source, coordinate])


def _get_nested_mode(int_tuple: Any, path: Sequence[Any], _: int = 0) -> Any:
    return functools.reduce(
        get_mode, (index for index in get_leaves(tuple(path)) if index is not None), int_tuple
    )


def _select_modes(int_tuple: tuple[Any, ...], indices: Sequence[Any], _: int) -> object:
    return type(int_tuple)(get_mode(int_tuple, index) for index in get_leaves(tuple(indices)))


def _resolve_mode_range(
    int_tuple: tuple[Any, ...], bounds: Sequence[Any], template_count: int
) -> tuple[int, int]:
    """Return the half-open range of modes of `int_tuple` that `bounds` selects.

    In C++, an end of -1 means the rank. The DSL counts a negative index from the end, as Python
    does.
    """
    if not template_count and len(bounds) in (1, 2) and None in (*bounds, None)[1:2]:
        bounds = bounds[0], len(int_tuple)
    if len(bounds) != 2 or not all(isinstance(end, int) for end in bounds):
        raise LayoutError("expected a mode range: two integers, begin and end (exclusive)")
    begin, end = bounds[0], len(int_tuple) if bounds[1] == -1 else bounds[1]
    if not template_count:
        begin, end = (bound + len(int_tuple) if bound < 0 else bound for bound in bounds)
    if not 0 <= begin < end <= len(int_tuple):
        raise LayoutError(f"invalid mode range [{begin}, {end}) for {format_tuple(int_tuple)}")
    return begin, end


def _group_modes(int_tuple: tuple[Any, ...], bounds: Sequence[Any], template_count: int) -> object:
    begin, end = _resolve_mode_range(int_tuple, bounds, template_count)
    return type(int_tuple)((*int_tuple[:begin], int_tuple[begin:end], *int_tuple[end:]))


def _replace_mode(
    int_tuple: tuple[Any, ...], arguments: Sequence[Any], template_count: int
) -> object:
    if (len(arguments), template_count) != (2, 1):
        raise LayoutError("expected replace<I>(tuple, element)")
    get_mode(int_tuple, arguments[0])
    return type(int_tuple)(
        (*int_tuple[: arguments[0]], arguments[1], *int_tuple[arguments[0] + 1 :])
    )


def _compute_extension(
    int_tuple: tuple[Any, ...], arguments: Sequence[Any], template_count: int
) -> tuple[Any, ...]:
    """Return the modes that `append` or `prepend` adds to `int_tuple`."""
    if not 1 <= len(arguments) <= 2 or template_count >= len(arguments):
        raise LayoutError("append and prepend need the element to add")
    element, rank = arguments[::-1] if template_count else (*arguments, None)[:2]
    rank = len(int_tuple) + 1 if rank is None else rank
    if not isinstance(rank, int) or not len(int_tuple) <= rank <= limits.MAX_MODES:
        raise LayoutError(f"{format_tuple(int_tuple)} cannot be extended to rank {rank}")
    return (element,) * (rank - len(int_tuple))


def _compute_product(int_tuple: Any) -> int:
    """Return the product of `int_tuple`, which is dynamic if any factor is."""
    factors = get_leaves(to_int_tuple(int_tuple))
    return (
        DynamicInt(product(int_tuple)) if DynamicInt in map(type, factors) else product(int_tuple)
    )


def _splice_mode(
    int_tuple: tuple[Any, ...], arguments: Sequence[Any], template_count: int, *, is_removal: bool
) -> object:
    """Insert a mode into `int_tuple`, or remove one, at the index `arguments[0]`."""
    if (len(arguments), template_count) != (1 if is_removal else 2, 1) or not 0 <= arguments[
        0
    ] <= len(int_tuple) - is_removal:
        raise LayoutError("expected insert<I>(tuple, element) or remove<I>(tuple), with I in range")
    return type(int_tuple)(
        (*int_tuple[: arguments[0]], *arguments[1:], *int_tuple[arguments[0] + is_removal :])
    )


def _compute_ceil_div(dividend: Any, divisor: Any) -> Any:
    """Return CuTe's `ceil_div` of `dividend` and `divisor`.

    A scalar `divisor` divides the modes of a tuple in turn, each by the factor that remains.
    """
    if not isinstance(dividend, tuple):
        dividend, divisor = _compute_product(dividend), _compute_product(divisor)
        if divisor < 1:
            raise LayoutError(f"cannot divide a shape by {divisor}; the divisor must be positive")
        return (
            DynamicInt(-(-dividend // divisor))
            if DynamicInt in (type(dividend), type(divisor))
            else -(-dividend // divisor)
        )
    if not isinstance(divisor, tuple):
        divisor = tuple(itertools.accumulate(dividend[:-1], _compute_ceil_div, initial=divisor))
    if len(divisor) > len(dividend):
        raise LayoutError(f"{format_tuple(divisor)} has more modes than {format_tuple(dividend)}")
    return tuple(
        _compute_ceil_div(*pair) for pair in itertools.zip_longest(dividend, divisor, fillvalue=1)
    )


def _divide_tuple(int_tuple: tuple[Any, ...], arguments: Sequence[Any], _: int) -> object:
    if len(arguments) != 1:
        raise LayoutError("division of a tuple needs exactly one divisor")
    return _compute_ceil_div(int_tuple, arguments[0])


def _get_end_leaf(int_tuple: Any, index: int) -> Any:
    """Return the first leaf of `int_tuple` if `index` is 0, or the last if it is -1."""
    return (
        _get_end_leaf(get_mode(int_tuple, index), index)
        if isinstance(int_tuple, tuple)
        else int_tuple
    )


def _get_profile(tree: object) -> object:
    """Return the nesting structure of `tree`, with 0 for each leaf."""
    return tuple(map(_get_profile, tree)) if isinstance(tree, tuple) else 0


def _filter_modes(int_tuple: Any, coordinate: Any, keeps_wildcards: bool) -> list[Any]:
    """Return the modes where `coordinate` has `_` if `keeps_wildcards`, else the other modes."""
    if not isinstance(coordinate, tuple):
        return [int_tuple] if (coordinate is None) == keeps_wildcards else []
    if not isinstance(int_tuple, tuple) or len(int_tuple) != len(coordinate):
        raise LayoutError(
            f"coordinate {format_tuple(coordinate)} does not match the modes of "
            f"{format_tuple(int_tuple)}"
        )
    return [
        mode
        for pair in zip(int_tuple, coordinate, strict=True)
        for mode in _filter_modes(*pair, keeps_wildcards)
    ]


def _slice_tuple(
    int_tuple: tuple[Any, ...], arguments: Sequence[Any], _: int, keeps_wildcards: bool = True
) -> object:
    """Return CuTe's `slice` of `int_tuple` if `keeps_wildcards`, else its `dice`."""
    if len(arguments) != 1:
        raise LayoutError("slice and dice need exactly one coordinate")
    selected_modes = _filter_modes(int_tuple, arguments[0], keeps_wildcards)
    return (
        type(int_tuple)(selected_modes)
        if isinstance(arguments[0], tuple) or not selected_modes
        else int_tuple
    )


# The DSL's parameter names of each function, in order.
TUPLE_FUNCTION_PARAMETERS = {
    "shape": ("input", "mode"),
    "group_modes": ("input", "begin", "end"),
    "slice_": ("src", "coord"),
    "dice": ("src", "dicer"),
    "ceil_div": ("input", "tiler"),
    "shape_div": ("lhs", "rhs"),
    "append": ("input", "elem", "up_to_rank"),
    "prepend": ("input", "elem", "up_to_rank"),
    **dict.fromkeys(("get", "select", "size", "rank"), ("obj", "mode")),
    **dict.fromkeys(("product", "product_each", "flatten", "depth"), ("a",)),
}
UNSUPPORTED_TUPLE_FUNCTIONS = (
    "coalesce",
    "filter",
    "filter_zeros",
    "composition",
    "stride",
    "layout",
)
TUPLE_FUNCTIONS: dict[str, TupleFunction] = {
    "get": _get_nested_mode,
    "shape": lambda int_tuple, path, _: to_int_tuple(_get_nested_mode(int_tuple, path)),
    "slice": _slice_tuple,
    "slice_": _slice_tuple,
    "dice": functools.partial(_slice_tuple, keeps_wildcards=False),
    "select": _select_modes,
    "take": lambda int_tuple, bounds, template_count: type(int_tuple)(
        int_tuple[slice(*_resolve_mode_range(int_tuple, bounds, template_count))]
    ),
    "group": _group_modes,
    "group_modes": _group_modes,
    "replace": _replace_mode,
    "insert": functools.partial(_splice_mode, is_removal=False),
    "remove": functools.partial(_splice_mode, is_removal=True),
    "reverse": lambda int_tuple, *_: type(int_tuple)(int_tuple[::-1]),
    "front": lambda int_tuple, *_: _get_end_leaf(int_tuple, 0),
    "back": lambda int_tuple, *_: _get_end_leaf(int_tuple, -1),
    "ceil_div": _divide_tuple,
    "shape_div": _divide_tuple,
    "append": lambda int_tuple, arguments, template_count: type(int_tuple)(
        (*int_tuple, *_compute_extension(int_tuple, arguments, template_count))
    ),
    "prepend": lambda int_tuple, arguments, template_count: type(int_tuple)(
        (*_compute_extension(int_tuple, arguments, template_count), *int_tuple)
    ),
    "flatten": lambda int_tuple, *_: type(int_tuple)(get_leaves(int_tuple)),
    "size": lambda int_tuple, path, _: _compute_product(_get_nested_mode(int_tuple, path)),
    "product": lambda int_tuple, *_: _compute_product(int_tuple),
    "product_each": lambda int_tuple, *_: tuple(map(_compute_product, int_tuple)),
    "rank": lambda int_tuple, path, _: len(get_modes(_get_nested_mode(int_tuple, path))),
    "depth": lambda int_tuple, path, _: depth(_get_nested_mode(int_tuple, path)),
    "congruent": lambda int_tuple, arguments, _: int(
        [_get_profile(int_tuple)] == [*map(_get_profile, arguments)]
    ),
}
