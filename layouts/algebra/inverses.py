"""Left and right inverses, the nullspace, and the common vector of two layouts."""

from __future__ import annotations

from typing import Any

import numpy as np

from layouts.algebra import laws
from layouts.algebra.composition import GROUP
from layouts.algebra.dynamic_algebra import call_algebra
from layouts.algebra.preconditions import explain_composition_errors, require_strided
from layouts.core.context import Context
from layouts.core.dynamic import contains_dynamic, has_dynamic_leaf
from layouts.core.errors import DslRejectedError, LayoutError
from layouts.core.index_map import iter_mode_tilings
from layouts.core.int_tuple import prefix_product
from layouts.core.inverse_lookup import sort_modes_by_stride
from layouts.core.layout import Layout, coalesce_leaves, make_flat_layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.properties import analyze_injectivity
from layouts.core.result import LawOutcome, Note, Result, make_warning
from layouts.core.swizzle import Swizzle


@operation(GROUP, "right_inverse((4,2):(2,1))", PreservedAttributes.NONE)
def right_inverse(context: Context, layout: Layout) -> Result[Layout]:
    """The layout R with A(R(i)) = i, which maps the offsets 0, 1, 2, ... to indices of A."""
    if layout.swizzle:
        return _invert_swizzled(
            layout, right_inverse(context, layout.strided_part), is_right_inverse=True
        )
    require_strided(layout, "the layout to invert")
    result = call_algebra(context, "right_inverse", layout)
    law = _check_inverse_law("A(R(i)) = i", "A(R({i}))", result, layout)
    if (
        law.status != "broken"
        and not has_dynamic_leaf(layout)
        and any(stride == result.size for _, stride in coalesce_leaves(layout))
    ):
        law = LawOutcome(law.law, f"R ends at i={result.size}, but A also has that offset")
    return Result(result, (law,))


@operation(GROUP, "left_inverse((4,2):(1,12))", PreservedAttributes.NONE)
def left_inverse(context: Context, layout: Layout) -> Result[Layout]:
    """The layout R with A(R(A(i))) = A(i). If A is one-to-one, then R(A(i)) = i."""
    if layout.swizzle:
        return _invert_swizzled(
            layout, left_inverse(context, layout.strided_part), is_right_inverse=False
        )
    require_strided(layout, "the layout to invert")
    try:
        result = context.call_dsl("left_inverse", layout)
    except DslRejectedError as error:
        raise error.replace_message(
            f"{_explain_no_left_inverse(layout)}; {error.message}"
        ) from None
    collision = analyze_injectivity(layout).collision
    if collision is None:
        return Result(result, (_check_inverse_law("R(A(i)) = i", "R(A({i}))", layout, result),))
    message = f"{layout} is not one-to-one ({collision}), so R(A(i)) = i fails for some i"
    return Result(result, (_check_generalized_inverse(layout, result), make_warning(message)))


def _invert_swizzled(
    layout: Layout, strided_inverse: Result[Layout], *, is_right_inverse: bool
) -> Result[Layout]:
    """Return the inverse of the swizzled `layout`, given that of its shape and stride.

    A swizzle is its own inverse, so the result is `strided_inverse o swizzle`. As in CuTe, that is
    expressed as another swizzle over `strided_inverse`, on the bits to which `strided_inverse` maps
    the original swizzle's bits. Raise `LayoutError` if no such swizzle exists.
    """
    swizzle, inverse = layout.swizzle, strided_inverse.value
    assert swizzle
    error = LayoutError(f"the inverse of {layout.text} is not a swizzle over a layout")
    if strided_inverse.broken_law:
        return strided_inverse
    field_mask = ((1 << swizzle.bits) - 1) << swizzle.base
    masks = [field_mask << max(swizzle.shift, 0), field_mask << max(-swizzle.shift, 0)]
    source_mask, target_mask = inverse.evaluate_at_index(np.array(masks)).tolist()
    lowest_bit = min((mask & -mask).bit_length() - 1 for mask in (source_mask, target_mask))
    if layout.offset or layout.base or lowest_bit < 0:
        raise error
    try:
        mapped_swizzle = Swizzle(
            swizzle.bits, lowest_bit, source_mask.bit_length() - target_mask.bit_length()
        )
    except LayoutError:
        raise error from None
    result = inverse.apply_swizzle(mapped_swizzle)
    if is_right_inverse:
        law = _check_inverse_law("A(R(i)) = i", "A(R({i}))", result, layout)
    else:
        law = _check_generalized_inverse(layout, result)
    if law.status == "broken":
        raise error
    return Result(result, (law,)).inherit_notes([strided_inverse])


def _check_generalized_inverse(layout: Layout, inverse: Layout) -> LawOutcome:
    """Check the law `layout(inverse(layout(i))) = layout(i)`.

    As in CuTe's own test, each layout's last mode extends past its end.
    """
    law_text, indices = "A(R(A(i))) = A(i)", laws.sample_indices(layout)
    cells = layout.evaluate_at_index(indices)
    round_trip = layout.evaluate_at_index(inverse.evaluate_at_index(cells))
    for position in np.flatnonzero(round_trip != cells)[:1]:
        index = indices[position]
        return LawOutcome(
            law_text,
            f"at i={index}, A(R(A({index}))) = {round_trip[position]}, not {cells[position]}",
        )
    return LawOutcome(law_text, None, len(indices), layout.size)


def _explain_no_left_inverse(layout: Layout) -> str:
    """Return the reason that the DSL cannot compute a left inverse of `layout`."""
    previous_stride = 1
    for mode in sort_modes_by_stride(layout):
        if mode.is_negative:
            return f"mode {mode.extent}:-{mode.stride} has a negative stride"
        if mode.stride % previous_stride:
            return (
                f"the stride of mode {mode.extent}:{mode.stride} is not a multiple of the "
                f"next smaller stride, {previous_stride}"
            )
        previous_stride = mode.stride
    return f"the DSL cannot compute a left inverse of {layout}"


def _check_inverse_law(
    law_text: str, expression_template: str, inner: Layout, outer: Layout
) -> LawOutcome:
    """Check the law `outer(inner(i)) = i`, with `inner(i)` a valid index of `outer`.

    `expression_template` is the left side in a counterexample, with `{i}` for the index.
    """
    indices = laws.sample_indices(inner)
    inner_cells = inner.evaluate_at_index(indices)
    out_of_bounds = (inner_cells < 0) | (inner_cells >= outer.size)
    round_trip = outer.evaluate_at_index(inner_cells)
    failures = np.flatnonzero(out_of_bounds | (round_trip != indices))
    if not len(failures):
        return LawOutcome(law_text, None, len(indices), inner.size)
    position = failures[0]
    expression = expression_template.format(i=indices[position])
    if out_of_bounds[position]:
        cause = (
            f"{expression} uses index {inner_cells[position]} of {outer}, "
            f"whose size is {outer.size}"
        )
        return LawOutcome(law_text, f"at i={indices[position]}, {cause}")
    return LawOutcome(law_text, f"at i={indices[position]}, {expression} = {round_trip[position]}")


@operation(GROUP, "nullspace((2,4,3):(0,1,0))", PreservedAttributes.NONE)
def nullspace(context: Context, layout: Layout) -> Result[Layout]:
    """The layout of the 1-D indices that the modes of stride 0 span: A(R(i)) = A(0)."""
    index_strides = prefix_product([extent for extent, _ in layout.leaves])
    expected = make_flat_layout(
        [
            (extent, index_stride)
            for (extent, stride), index_stride in zip(layout.leaves, index_strides, strict=True)
            if not stride
        ]
    )
    result = context.call_dsl("nullspace", layout.strided_part)
    law = laws.check_cells(
        "R enumerates the indices of A's modes of stride 0",
        result,
        expected.size,
        expected.evaluate_at_index,
        "the expected index",
    )
    return Result(result, (law,))


@operation(GROUP, "max_common_layout((4,8):(1,4), (4,8):(1,5))", PreservedAttributes.NONE)
def max_common_layout(context: Context, a: Layout, b: Layout) -> Result[Layout]:
    """The largest layout R along which both layouts are contiguous: a(R(i)) = b(R(i)) = i."""
    result = _call_max_common(context, "max_common_layout", a, b)
    law_a = _check_inverse_law("a(R(i)) = i", "a(R({i}))", result, a)
    law_b = _check_inverse_law("b(R(i)) = i", "b(R({i}))", result, b)
    notes: tuple[Note, ...] = (law_a, law_b)
    if "broken" not in (law_a.status, law_b.status) and result.size < (
        run_length := _count_common_elements(a, b)
    ):
        notes += (
            LawOutcome(
                "R is maximal", f"the layouts have {run_length} contiguous elements in common"
            ),
        )
    return Result(result, notes)


def _count_common_elements(a: Layout, b: Layout) -> int:
    """Return a lower bound on the length of the common vector of `a` and `b`.

    It counts the contiguous modes that are identical in both layouts.
    """
    if (
        contains_dynamic(a, b)
        or analyze_injectivity(a).collision
        or analyze_injectivity(b).collision
    ):
        return 1
    run_length = 1
    for mode_a, mode_b in zip(sort_modes_by_stride(a), sort_modes_by_stride(b), strict=False):
        if mode_a != mode_b or mode_a.stride != run_length or mode_a.is_negative:
            break
        run_length *= mode_a.extent
    return run_length


@operation(GROUP, "max_common_vector((4,8):(1,4), (4,8):(1,5))", PreservedAttributes.NONE)
def max_common_vector(context: Context, a: Layout, b: Layout) -> Result[int]:
    """The number of elements contiguous in both layouts: the size of max_common_layout."""
    common = max_common_layout(context, a, b)
    count = _call_max_common(context, "max_common_vector", a, b)
    law = laws.check_equal("the result is size(max_common_layout(a, b))", count, common.value.size)
    return common.replace_value(count).add_notes(law)


def _call_max_common(context: Context, function_name: str, a: Layout, b: Layout) -> Any:
    """Return `function_name(a, b)`, for `max_common_layout` or `max_common_vector`."""
    require_strided(a, "a")
    require_strided(b, "b")
    with explain_composition_errors(
        (tiling, call_algebra(context, "right_inverse", b)) for tiling in iter_mode_tilings(a, None)
    ):
        return call_algebra(context, function_name, a, b)
