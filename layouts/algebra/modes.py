"""Operations that merge, drop, reorder or group modes.

Each law is stated by applying the same operation to the layout of 1-D indices.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from layouts.algebra import laws
from layouts.algebra.dynamic_algebra import call_algebra
from layouts.core import limits
from layouts.core.context import Context
from layouts.core.dynamic import copy_dynamic_flags, has_dynamic_leaf
from layouts.core.errors import LayoutError
from layouts.core.index_map import build_gather_map
from layouts.core.int_tuple import (
    Coord,
    DynamicInt,
    IntTuple,
    depth,
    format_tuple,
    get_leaves,
    get_modes,
    unflatten,
)
from layouts.core.layout import (
    Layout,
    coalesce_leaves,
    concatenate_layouts,
    make_compact_layout,
    make_flat_layout,
)
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.result import LawOutcome, Result

GROUP = "Regroup"
_SAME_FUNCTION_LAW = "R(i) = A(i)"
_SELECTED_MODES_LAW = "R equals A restricted to the selected modes"


def _check_regrouped(
    layout: Layout, strided: Layout, index_layout: Layout, law: str
) -> Result[Layout]:
    """Return `layout` with the modes of `strided`, checked against `law`.

    `index_layout` has the shape that the result must have, and maps each result cell to its index
    in `layout`.
    """
    result, index_map = layout.replace_modes(strided), build_gather_map(layout, index_layout)
    outcome = laws.check_index_map(
        law, result, index_map, "A({i})" if law == _SAME_FUNCTION_LAW else "the source cell"
    )
    has_same_shape = _unwrap_singletons(strided.shape) == _unwrap_singletons(index_layout.shape)
    if outcome.status != "broken" and not has_same_shape:
        shapes = f"{format_tuple(strided.shape)}, not {format_tuple(index_layout.shape)}"
        outcome = LawOutcome(law, f"the shape of R is {shapes}")
    return Result(result, (outcome,), index_map=index_map)


def _unwrap_singletons(shape: IntTuple) -> IntTuple:
    """Return `shape` with each 1-tuple replaced by its item.

    The DSL sometimes wraps a single mode in a tuple, which does not change the table.
    """
    if not isinstance(shape, tuple):
        return shape
    return (
        _unwrap_singletons(shape[0]) if len(shape) == 1 else tuple(map(_unwrap_singletons, shape))
    )


def _check_same_function(
    layout: Layout, strided: Layout, expected_shape: IntTuple
) -> Result[Layout]:
    """Return `layout` with the modes of `strided`, checked to be the same function.

    `strided` must have `expected_shape`.
    """
    return _check_regrouped(
        layout, strided, make_compact_layout(expected_shape), _SAME_FUNCTION_LAW
    )


def _compute_coalesced_shape(layout: Layout, profile: IntTuple | None = None) -> IntTuple:
    """Return the shape that `coalesce(layout, profile)` must have."""
    if not isinstance(profile, tuple):
        return make_flat_layout(coalesce_leaves(layout)).shape
    coalesced_shapes = map(_compute_coalesced_shape, layout.modes, profile)
    return (*coalesced_shapes, *(mode.shape for mode in layout.modes[len(profile) :]))


@operation(GROUP, "coalesce((2,(1,6)):(1,(6,2)))", PreservedAttributes.ALL)
def coalesce(
    context: Context, layout: Layout, target_profile: IntTuple | None = None
) -> Result[Layout]:
    """The same 1-D function with the fewest modes. A profile such as (1,1) coalesces by mode."""
    if target_profile is not None:
        _require_profile(layout.shape, target_profile)
    strided = call_algebra(context, "coalesce", layout.strided_part, target_profile=target_profile)
    shape = (
        strided.shape
        if has_dynamic_leaf(layout)
        else _compute_coalesced_shape(layout, target_profile)
    )
    return _check_same_function(layout, strided, shape)


def _require_profile(shape: IntTuple, profile: IntTuple) -> None:
    """Raise `LayoutError` if a tuple in `profile` is empty or has more modes than `shape`."""
    if isinstance(profile, tuple):
        if not 0 < len(profile) <= len(get_modes(shape)):
            raise LayoutError(
                f"the profile {format_tuple(profile)} does not match the shape "
                f"{format_tuple(shape)}"
            )
        for pair in zip(get_modes(shape), profile, strict=False):
            _require_profile(*pair)


@operation(GROUP, "flatten((4,(2,3)):(1,(4,8)))", PreservedAttributes.ALL)
def flatten(context: Context, layout: Layout) -> Result[Layout]:
    """The same 1-D function, with the nested modes moved to the top level."""
    return _check_same_function(
        layout,
        copy_dynamic_flags(context.call_dsl("flatten", layout.strided_part), layout),
        tuple(get_leaves(layout.shape)),
    )


@operation(GROUP, "group_modes((4,2,3):(1,4,8), 0, 2)", PreservedAttributes.ALL)
def group_modes(
    context: Context, layout: Layout, begin: int, end: int | None = None
) -> Result[Layout]:
    """Groups the modes from `begin` up to, but not including, `end` into one mode."""
    end = layout.rank if end is None else end
    first, last = (bound + layout.rank if bound < 0 else bound for bound in (begin, end))
    if not 0 <= first < last <= layout.rank:
        raise LayoutError(
            f"invalid mode range {begin}:{end} for {layout}, whose rank is {layout.rank}"
        )
    mode_shapes = get_modes(layout.shape)
    expected_shape = (*mode_shapes[:first], mode_shapes[first:last], *mode_shapes[last:])
    return _check_same_function(
        layout,
        copy_dynamic_flags(
            context.call_dsl("group_modes", layout.strided_part, first, last), layout
        ),
        expected_shape,
    )


def _make_filtered_index(layout: Layout) -> Layout:
    """Return the layout of the 1-D indices of `layout`, with extent 1 where a stride is 0."""
    extents = (
        extent if stride or type(stride) is DynamicInt else 1 for extent, stride in layout.leaves
    )
    return Layout(unflatten(extents, layout.shape), make_compact_layout(layout.shape).stride)


@operation(GROUP, "filter((4,2,3):(0,1,2))", PreservedAttributes.ALL, name="filter")
def filter_modes(context: Context, layout: Layout) -> Result[Layout]:
    """Removes the modes of stride 0, then coalesces."""
    strided, index_layout = (
        call_algebra(context, "filter", layout.strided_part),
        _make_filtered_index(layout),
    )
    result, index_map = layout.replace_modes(strided), build_gather_map(layout, index_layout)
    extents = tuple(get_leaves(_compute_coalesced_shape(Layout(index_layout.shape, layout.stride))))
    law = laws.check_index_map(
        _SELECTED_MODES_LAW,
        result,
        index_map,
        "the source cell",
        None if has_dynamic_leaf(layout) else extents,
    )
    return Result(result, (law,), index_map=index_map)


@operation(GROUP, "filter_zeros((4,2):(0,1))", PreservedAttributes.ALL)
def filter_zeros(context: Context, layout: Layout) -> Result[Layout]:
    """Sets the extent of each mode of stride 0 to 1."""
    return _check_regrouped(
        layout,
        call_algebra(context, "filter_zeros", layout.strided_part),
        _make_filtered_index(layout),
        _SELECTED_MODES_LAW,
    )


@operation(GROUP, "select((4,2,3):(1,4,8), [2,0])", PreservedAttributes.ALL)
def select(context: Context, layout: Layout, mode: IntTuple) -> Result[Layout]:
    """The layout of the top-level modes listed in `mode`, in that order."""
    mode_indices = get_leaves(mode)
    require_modes(layout, mode_indices)
    index_modes = make_compact_layout(layout.shape).modes
    strided = copy_dynamic_flags(
        context.call_dsl("select", layout.strided_part, mode=mode_indices),
        concatenate_layouts(layout.strided_part.modes[mode_index] for mode_index in mode_indices),
    )
    index_layout = concatenate_layouts(index_modes[mode_index] for mode_index in mode_indices)
    if len(set(mode_indices)) == len(mode_indices):
        return _check_regrouped(layout, strided, index_layout, _SELECTED_MODES_LAW)
    return _check_concatenation(
        layout, strided, [layout.modes[mode_index] for mode_index in mode_indices]
    )


@operation(GROUP, "take((4,2,3):(1,4,8), 1, 3)", PreservedAttributes.ALL)
def take(context: Context, layout: Layout, begin: int, end: int) -> Result[Layout]:
    """The modes from `begin` up to, but not including, `end`. Also written `take<B,E>(A)`."""
    end = layout.rank if end == -1 else end
    if not 0 <= begin < end <= layout.rank:
        raise LayoutError(
            f"invalid mode range {begin}:{end} for {layout}, whose rank is {layout.rank}"
        )
    return select(context, layout, tuple(range(begin, end)))


@operation(GROUP, "replace((4,2,3):(1,4,8), 5:32, 1)", PreservedAttributes.ALL, name="replace")
def replace_mode(context: Context, layout: Layout, elem: Layout, mode: int) -> Result[Layout]:
    """Replaces one top-level mode with `elem`. Also written `replace<I>(A, elem)`."""
    require_modes(layout, [mode])
    concatenated = make_layout_from_modes(
        context, [*layout.modes[:mode], elem, *layout.modes[mode + 1 :]]
    )
    return concatenated.replace_value(layout.replace_modes(concatenated.value))


def require_modes(layout: Layout, mode_indices: Sequence[int]) -> None:
    """Raise `LayoutError` if `mode_indices` is empty or names a mode that `layout` lacks."""
    for mode_index in mode_indices or [-1]:
        if not 0 <= mode_index < layout.rank:
            raise LayoutError(f"{layout} has no mode {mode_index}: its rank is {layout.rank}")


@operation(GROUP, "dice((4,2,3):(1,4,8), (1,_,1))", PreservedAttributes.ALL)
def dice(context: Context, src: Layout, dicer: Coord) -> Result[Layout]:
    """Keeps the modes at which `dicer` has an integer, and removes those at which it has `_`."""
    index_modes = _dice_modes(make_compact_layout(src.shape), dicer)
    if not index_modes:
        raise LayoutError(f"the dicer {format_tuple(dicer)} selects no mode")
    strided = copy_dynamic_flags(
        context.call_dsl("dice", src.strided_part, dicer),
        concatenate_layouts(_dice_modes(src.strided_part, dicer)),
    )
    return _check_regrouped(src, strided, concatenate_layouts(index_modes), _SELECTED_MODES_LAW)


def _dice_modes(layout: Layout, dicer: Coord) -> list[Layout]:
    """Return the modes of `layout` at which `dicer` has an integer."""
    if not isinstance(dicer, tuple):
        return [] if dicer is None else [layout]
    if depth(layout.shape) == 0 or len(dicer) != layout.rank:
        raise LayoutError(
            f"the dicer {format_tuple(dicer)} does not match the shape {format_tuple(layout.shape)}"
        )
    return [mode for pair in zip(layout.modes, dicer, strict=True) for mode in _dice_modes(*pair)]


@operation(GROUP, "append((4,2):(1,4), 3:8)", PreservedAttributes.ALL)
def append(
    context: Context, layout: Layout, elem: Layout | None = None, up_to_rank: int | None = None
) -> Result[Layout]:
    """Adds `elem` (by default 1:0) as the last mode, repeated until the rank is `up_to_rank`."""
    new_modes, strided = _extend_rank(context, "append", layout, elem, up_to_rank)
    return _check_concatenation(layout, strided, [*layout.modes, *new_modes])


@operation(GROUP, "prepend((4,2):(3,12), 3:1)", PreservedAttributes.ALL)
def prepend(
    context: Context, layout: Layout, elem: Layout | None = None, up_to_rank: int | None = None
) -> Result[Layout]:
    """Adds `elem` (by default 1:0) as the first mode, repeated until the rank is `up_to_rank`."""
    new_modes, strided = _extend_rank(context, "prepend", layout, elem, up_to_rank)
    return _check_concatenation(layout, strided, [*new_modes, *layout.modes])


def _extend_rank(
    context: Context,
    function_name: str,
    layout: Layout,
    elem: Layout | None,
    up_to_rank: int | None,
) -> tuple[list[Layout], Any]:
    """Return the modes that `function_name` (append or prepend) adds, and the DSL's result."""
    elem = elem or Layout(1, 0)
    _require_valid_mode(elem)
    rank = layout.rank + 1 if up_to_rank is None else up_to_rank
    if not layout.rank <= rank <= limits.MAX_MODES:
        raise LayoutError(
            f"up_to_rank must be from {layout.rank} to {limits.MAX_MODES}, not {rank}"
        )
    new_modes = [elem] * (rank - layout.rank)
    concatenate_layouts([layout, *new_modes])  # rejects shapes that would overflow inside the DSL
    return new_modes, context.call_dsl(
        function_name, layout.strided_part, elem, up_to_rank=up_to_rank
    )


def make_layout_from_modes(context: Context, modes: Sequence[Layout]) -> Result[Layout]:
    """Return `make_layout(*modes)`, computed by the DSL and checked against its law."""
    for mode in modes:
        _require_valid_mode(mode)
    concatenated = concatenate_layouts(modes)
    return _check_concatenation(concatenated, context.call_dsl("make_layout", tuple(modes)), modes)


def _require_valid_mode(mode: Layout) -> None:
    """Raise `LayoutError` if `mode` has a swizzle or an offset."""
    if mode != mode.strided_part:
        raise LayoutError(f"{mode.text} cannot be a mode, because it has a swizzle or an offset")


def _check_concatenation(
    layout: Layout, strided: Layout, modes: Sequence[Layout]
) -> Result[Layout]:
    """Return `layout` with the modes of `strided`, checked to be the sum of `modes`."""
    result, expected = (
        layout.replace_modes(strided),
        layout.replace_modes(concatenate_layouts(modes)),
    )
    law = laws.check_cells(
        "R is the concatenation of the modes",
        result,
        expected.size,
        expected.evaluate_at_index,
        "the sum of the modes",
        expected.extents,
    )
    return Result(copy_dynamic_flags(result, expected), (law,))
