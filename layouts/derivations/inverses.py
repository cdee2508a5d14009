"""The derivations of the inverses, and of the common layout of two layouts."""

from __future__ import annotations

from collections.abc import Sequence

from layouts.core.int_tuple import DynamicInt
from layouts.core.inverse_lookup import sort_modes_by_stride
from layouts.core.layout import Layout, concatenate_layouts
from layouts.derivations.builder import DerivationBuilder, link_operand
from layouts.derivations.composition import add_index_layout
from layouts.derivations.expressions import format_call, format_concatenation, format_flat_layout
from layouts.derivations.steps import Figure, Panel


def _add_coalesced(builder: DerivationBuilder, layout: Layout) -> Panel:
    """Record the step that coalesces the strided part of `layout`, and return its panel."""
    explanation = "An inverse depends only on the 1-D function, so A is coalesced first."
    source = Panel("A", layout.strided_part)
    return Panel("A'", builder.add_call("A'", "coalesce", source, explanation=explanation))


def _format_coalesced(modes: Sequence[Layout]) -> str:
    return format_call("coalesce", format_concatenation(tuple(modes) or Layout(1, 0)))


def _add_swizzle_step(builder: DerivationBuilder, name: str, layout: Layout) -> None:
    """Record the inverse `name` of `layout` itself, if `layout` has a swizzle."""
    if layout.swizzle:
        explanation = (
            f"{layout.swizzle} is its own inverse. It becomes a swizzle of the bits to which R "
            "maps the original bits."
        )
        builder.add_step("swizzled R", format_call(name, layout), explanation)


def derive_right_inverse(builder: DerivationBuilder, layout: Layout) -> None:
    """Record the steps of `right_inverse`."""
    if isinstance(layout.offset, tuple):
        return
    source = _add_coalesced(builder, layout)
    index_layout = add_index_layout(builder, source)
    modes, run_length = list[Layout](), 1
    for index, (extent, stride) in sorted(
        enumerate(source.layout.leaves), key=lambda item: item[1][1]
    ):
        if stride == run_length and type(stride) is not DynamicInt:
            run_length *= extent
            mode = index_layout.modes[index]
            modes.append(
                builder.add_step(
                    f"R{len(modes)}",
                    format_call("get", concatenate_layouts(index_layout.modes), index),
                    f"Mode {index} of A', {extent}:{stride}, extends the contiguous offsets to "
                    f"0..{run_length - 1}. Its mode of I has the indices of those offsets.",
                    [link_operand(source.name, source.layout, mode)],
                )
            )
    builder.add_step(
        "R",
        _format_coalesced(modes),
        f"No mode of A' has the static stride {run_length}, so the run ends. A(R(i)) = i for "
        f"each i below {run_length}.",
        build_figure=lambda inverse: Figure(
            (link_operand("A", layout.strided_part, inverse), Panel("R", inverse)), inverse
        ),
    )
    _add_swizzle_step(builder, "right_inverse", layout)


def derive_left_inverse(builder: DerivationBuilder, layout: Layout) -> None:
    """Record the steps of `left_inverse`."""
    if isinstance(layout.offset, tuple) or layout.strided_part.bounds[0] < 0:
        return
    source = _add_coalesced(builder, layout)
    add_index_layout(builder, source)
    modes: list[Layout] = []
    previous_stride, index_stride, last_extent = 1, 0, 1
    for mode in sort_modes_by_stride(source.layout):
        if mode.stride % previous_stride:  # the inverse reports the two strides
            return
        if mode.stride > previous_stride:
            explanation = (
                f"Below the next stride, {mode.stride}, each multiple of {previous_stride} in an "
                f"offset adds {index_stride} to the index."
            )
            expression = format_flat_layout([f"{mode.stride}//{previous_stride}"], [index_stride])
            modes.append(builder.add_step(f"R{len(modes)}", expression, explanation))
        previous_stride, index_stride, last_extent = mode.stride, mode.index_stride, mode.extent
    explanation = (
        f"In the mode with the largest stride, each multiple of {previous_stride} in an offset "
        f"adds {index_stride} to the index."
    )
    expression = format_flat_layout([last_extent], [index_stride])
    modes.append(builder.add_step(f"R{len(modes)}", expression, explanation))
    strided = layout.strided_part
    builder.add_step(
        "R",
        _format_coalesced(modes),
        "R is indexed by the offsets of A, and maps each to an index at which A has that offset.",
        build_figure=lambda inverse: Figure(
            (Panel("A", strided), link_operand("R", inverse, strided)), strided
        ),
    )
    _add_swizzle_step(builder, "left_inverse", layout)


def derive_max_common_layout(builder: DerivationBuilder, a: Layout, b: Layout) -> Layout:
    """Record the steps of `max_common_layout`."""
    inverse = builder.add_step(
        "B^-1",
        format_call("right_inverse", b),
        "These are the indices at which B has the offsets 0, 1, 2, ...",
        build_figure=lambda result: Figure(
            (link_operand("B", b, result), Panel("B^-1", result)), result
        ),
    )
    explanation = "These are the offsets of A at those indices."
    composed = builder.add_composition("A o B^-1", Panel("A", a), inverse, "B^-1", explanation)
    explanation = "After coalescing, a first mode of stride 1 is the run that both layouts share."
    source = Panel("A o B^-1", composed)
    first_mode = builder.add_call("C", "coalesce", source, explanation=explanation).modes[0]
    if first_mode.stride != 1 or DynamicInt in map(type, first_mode.leaves[0]):
        explanation = f"{first_mode} is not a static mode of stride 1, so only index 0 is common."
        return builder.add_step("R", "1:0", explanation)
    explanation = f"The first {first_mode.size} indices of B^-1 are contiguous in both layouts."
    return builder.add_composition("R", Panel("B^-1", inverse), first_mode, "C0", explanation)


def derive_max_common_vector(builder: DerivationBuilder, a: Layout, b: Layout) -> None:
    """Record the steps of `max_common_vector`."""
    common = derive_max_common_layout(builder, a, b)
    explanation = "The vector length is the number of common elements."
    builder.add_step("N", format_call("size", common), explanation, [Panel("R", common)])
