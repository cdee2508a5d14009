"""Composition and complement."""

from __future__ import annotations

import itertools
import math

from layouts.algebra import laws
from layouts.algebra.dynamic_algebra import call_algebra
from layouts.algebra.preconditions import (
    explain_composition_errors,
    explain_not_composable,
    require_complement,
    require_strided,
)
from layouts.core import limits
from layouts.core.basis import get_leaf_paths
from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.core.index_map import IndexMap, ModeTiling, build_index_map, iter_mode_tilings
from layouts.core.int_tuple import IntTuple, product, unflatten
from layouts.core.inverse_lookup import sort_modes_by_stride
from layouts.core.layout import (
    Layout,
    concatenate_layouts,
    make_compact_layout,
    make_flat_layout,
    require_shape,
)
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.properties import analyze_injectivity
from layouts.core.result import LawOutcome, Note, Result, make_info, make_warning
from layouts.core.tiler import Tiler

GROUP = "Compose and invert"


@operation(GROUP, "composition((6,4):(4,1), (4,3):(6,1))", PreservedAttributes.ALL)
def composition(context: Context, lhs: Layout, rhs: Tiler) -> Result[Layout]:
    """The layout R = A o B, with R(i) = A(B(i)). A tuple of tilers composes by mode."""
    index_map = _build_composition_map(lhs, rhs)
    with explain_composition_errors(
        (tiling, tiling.tiler) for tiling, _ in index_map.mode_maps if tiling.tiler
    ):
        result = lhs.replace_modes(call_algebra(context, "composition", lhs.strided_part, rhs))
    law_text, expected_template = "R(i) = A(B(i))", "A(B({i}))"
    if isinstance(rhs, Layout) and rhs.offset == 0 and rhs.bounds[0] >= 0:
        # CuTe defines A past its end too, by extending the last mode.
        extents = rhs.extents if isinstance(rhs.shape, tuple) else None
        law = laws.check_cells(
            law_text,
            result,
            rhs.size,
            lambda index: lhs.evaluate_at_index(rhs.evaluate_at_index(index)),
            expected_template,
            extents,
        )
    else:
        law = laws.check_index_map(law_text, result, index_map, expected_template)
    notes: list[Note] = [law]
    if law.status == "broken":
        reasons = (
            explain_not_composable(tiling, tiling.tiler)
            for tiling, _ in index_map.mode_maps
            if tiling.tiler
        )
        notes += [make_info(reason) for reason in reasons if reason]
    for tiling, (low, high) in index_map.find_overhangs():
        notes.append(
            make_warning(
                f"the right operand selects index {low if low < 0 else high} of "
                f"{tiling.description}, whose size is {tiling.mode.size}; "
                "out-of-bounds cells are marked"
            )
        )
    return Result(result, tuple(notes), index_map=index_map)


@operation(GROUP, "with_shape((4,8):(8,1), (2,16))", PreservedAttributes.ALL)
def with_shape(context: Context, layout: Layout, *shape: IntTuple) -> Result[Layout]:
    """Reshapes a layout, keeping the offset of each 1-D index. Also a method."""
    return composition(context, layout, make_compact_layout(shape[0] if len(shape) == 1 else shape))


def _build_composition_map(lhs: Layout, rhs: Tiler) -> IndexMap:
    """Return the index map from `lhs o rhs` to `lhs`."""
    if isinstance(rhs, Layout) and isinstance(rhs.offset, tuple) and rhs == rhs.strided_part:
        # Each component of `rhs` indexes one mode of `lhs`.
        tiling_by_path = {
            tiling.path: tiling
            for tiling in iter_mode_tilings(lhs, unflatten(rhs.components, rhs.offset))
        }
        components = zip(get_leaf_paths(rhs.offset), rhs.components, strict=True)
        return IndexMap(
            lhs, tuple((tiling_by_path[path], component) for path, component in components)
        )
    tilings = [tiling for tiling in iter_mode_tilings(lhs, rhs) if not tiling.is_past_tiler]
    for tiling in tilings:
        if tiling.tiler:
            require_strided(tiling.tiler, "the right operand")
    return build_index_map(
        lhs,
        tilings,
        [(tiling.path, tiling.tiler or make_identity_tiler(tiling)) for tiling in tilings],
    )


def make_identity_tiler(tiling: ModeTiling) -> Layout:
    """Return the tiler that selects every cell of `tiling.mode` in order."""
    return Layout(tiling.mode.size, 1)


@operation(GROUP, "complement(3:2, 24)", PreservedAttributes.NONE)
def complement(
    context: Context, layout: Layout, cotarget: IntTuple | None = None
) -> Result[Layout]:
    """The ordered layout that fills the gaps of `layout` up to `cotarget` (default: cosize)."""
    cotarget = layout.cosize if cotarget is None else cotarget
    require_shape(cotarget)
    result, size = compute_complement(context, layout, cotarget, "the layout"), product(cotarget)
    law_text = f"strides increase, offsets are disjoint from A's, and (A, R) spans 0..{size - 1}"
    law = LawOutcome(law_text, _find_complement_violation(layout, result, size))
    gap = law.status != "broken" and find_tiling_violation(
        concatenate_layouts([layout, result]), size
    )
    if not gap:
        return Result(result, (law,))
    message = f"the layout and its complement have gaps ({gap}) that no layout can fill"
    return Result(result, (law, make_warning(message)))


def _find_complement_violation(layout: Layout, result: Layout, size: int) -> str | None:
    """Return the first of CuTe's postconditions for a complement that `result` violates.

    `result` should be the complement of `layout` up to `size`. A gap is allowed only where the
    strides of `layout` force one. Return None if all postconditions hold.
    """
    layout_modes, result_modes = sort_modes_by_stride(layout), sort_modes_by_stride(result)
    is_ordered = [mode.index_stride for mode in result_modes] == sorted(
        mode.index_stride for mode in result_modes
    )
    is_increasing = all(
        not mode.is_negative and mode.stride > mode.inner_max_offset for mode in result_modes
    )
    if not (
        is_ordered
        and is_increasing
        and math.prod(mode.extent for mode in result_modes) == result.size
    ):
        return "the strides of R do not increase"
    combined = make_flat_layout(
        [(mode.extent, mode.stride) for mode in (*layout_modes, *result_modes)]
    )
    if collision := analyze_injectivity(combined).collision:
        return f"offset {collision.cell} is repeated"
    if combined.cosize < size:
        return f"the maximum offset of (A, R) is {combined.cosize - 1}"
    period = layout_modes[-1].extent * layout_modes[-1].stride if layout_modes else 1
    if result.cosize > -(-size // period) * period:
        return f"R extends to {result.cosize - 1}, at least one repetition of A too far"
    has_forced_gap = any(
        outer.stride % (inner.extent * inner.stride)
        for inner, outer in itertools.pairwise(layout_modes)
    )
    return None if has_forced_gap else find_tiling_violation(combined, size)


def compute_complement(context: Context, layout: Layout, cotarget: IntTuple, role: str) -> Layout:
    """Return the complement of `layout` up to `cotarget`, without checking its law.

    `role` names `layout` in the error that is raised if it has no complement.
    """
    require_complement(layout, role)
    if product(cotarget) > limits.INT64_MAX:
        raise LayoutError("the result's offsets exceed the signed 64-bit range")
    result: Layout = call_algebra(context, "complement", layout, cotarget)
    return result


def find_tiling_violation(layout: Layout, size: int, noun: str = "offset") -> str | None:
    """Describe the first of 0..`size`-1 that the active modes of `layout` omit or repeat.

    Return None if there is none. The test is exact at any size. `noun` is what the message calls a
    cell.
    """
    covered_count = 1
    for mode in sort_modes_by_stride(layout):
        if mode.stride < min(covered_count, size):
            return f"{noun} {mode.stride} is repeated"
        if mode.stride > covered_count:
            break
        covered_count = max(covered_count, mode.extent * mode.stride)
    return f"{noun} {covered_count} is missing" if covered_count < size else None
