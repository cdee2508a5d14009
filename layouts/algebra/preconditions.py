"""Preconditions of the algebra, with errors that name the mode and the values at fault."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from layouts.core.errors import DslRejectedError, LayoutError
from layouts.core.index_map import ModeTiling
from layouts.core.inverse_lookup import sort_modes_by_stride
from layouts.core.layout import Layout, coalesce_leaves
from layouts.core.properties import analyze_injectivity


def require_strided(layout: Layout, role: str) -> None:
    """Raise `LayoutError` if `layout` has a swizzle, an offset or basis strides.

    Tilers and inverses support none of these. `role` names `layout` in the message.
    """
    if layout.swizzle or layout.integer_offset:
        feature = "a swizzle" if layout.swizzle else f"the offset {layout.offset}"
        raise LayoutError(
            f"{role} must be a plain shape:stride, but {layout.text} has {feature}; its .outer is "
            "the shape:stride alone"
        )


def require_bijection(layout: Layout, role: str) -> None:
    """Raise `LayoutError`, naming `role`, unless `layout` is a permutation of 0..size-1."""
    require_strided(layout, role)
    collision = analyze_injectivity(layout).collision
    if collision or layout.bounds != (0, layout.size - 1):
        cause = collision or "its range is {}..{}".format(*layout.bounds)
        raise LayoutError(
            f"{role} {layout} must be a bijection onto 0..{layout.size - 1}, but {cause}"
        )


def require_complement(layout: Layout, role: str) -> None:
    """Raise `LayoutError`, naming `role`, if `layout` has a negative or interleaved stride.

    For such a layout the DSL returns a complement with a zero or negative extent, which crashes its
    next step.
    """
    require_strided(layout, role)
    min_stride, previous_mode = 1, ""
    for mode in sort_modes_by_stride(layout):
        if mode.is_negative:
            raise LayoutError(
                f"{role} {layout} has no complement: mode {mode.extent}:-{mode.stride} has a "
                "negative stride"
            )
        if mode.stride < min_stride:
            raise LayoutError(
                f"{role} {layout} has no complement: its modes {previous_mode} and "
                f"{mode.extent}:{mode.stride} interleave (the stride {mode.stride} is less than "
                f"{previous_mode.replace(':', '*')} = {min_stride})"
            )
        min_stride, previous_mode = mode.extent * mode.stride, f"{mode.extent}:{mode.stride}"


def explain_not_composable(tiling: ModeTiling, rhs: Layout) -> str | None:
    """Return the divisibility condition that `tiling.mode o rhs` violates, or None."""
    lhs_leaves = coalesce_leaves(tiling.mode)
    for leaf_index, (rhs_extent, rhs_stride) in enumerate(rhs.leaves):
        if not isinstance(rhs_stride, int) or not rhs_stride:
            continue
        rhs_description = f"mode {leaf_index} ({rhs_extent}:{rhs_stride}) of the right operand"
        remaining_extent, remaining_stride = rhs_extent, abs(rhs_stride)
        for extent, stride in lhs_leaves[:-1]:
            if remaining_extent == 1 or (remaining_extent - 1) * remaining_stride < extent:
                break
            lhs_description = (
                f"the extent {extent} of {extent}:{stride} in {tiling.description} {tiling.mode}"
            )
            if remaining_stride % extent and extent % remaining_stride:
                return (
                    f"stride divisibility fails: {rhs_description} steps by "
                    f"{remaining_stride} through {lhs_description}, and neither of "
                    f"{remaining_stride} and {extent} divides the other"
                )
            cell_count = max(extent // remaining_stride, 1)
            if remaining_extent % cell_count:
                return (
                    f"shape divisibility fails: {rhs_description} selects "
                    f"{cell_count} elements from {lhs_description}, and "
                    f"{remaining_extent} is not a multiple of {cell_count}"
                )
            remaining_extent, remaining_stride = (
                remaining_extent // cell_count,
                max(remaining_stride // extent, 1),
            )
    return None


@contextlib.contextmanager
def explain_composition_errors(compositions: Iterable[tuple[ModeTiling, Layout]]) -> Iterator[None]:
    """Prefix a `DslRejectedError` with the first condition that `compositions` violate."""
    try:
        yield
    except DslRejectedError as error:
        reason = next(filter(None, (explain_not_composable(*pair) for pair in compositions)), None)
        if reason is None:
            raise
        raise error.replace_message(f"{reason}; {error.message}") from None
