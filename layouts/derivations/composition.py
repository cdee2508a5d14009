"""The derivations of coalesce, composition and complement, which the other operations use."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from layouts.core.dynamic import contains_dynamic, has_dynamic_leaf
from layouts.core.int_tuple import IntTuple, depth, format_tuple, product
from layouts.core.inverse_lookup import sort_modes_by_stride
from layouts.core.layout import (
    Layout,
    coalesce_leaves,
    concatenate_layouts,
    make_flat_layout,
)
from layouts.core.pluralize import format_count
from layouts.core.tiler import Tiler
from layouts.derivations.builder import (
    DerivationBuilder,
    evaluate_expression,
    format_mode_name,
    link_operand,
    make_mode_index,
    split_leaves,
)
from layouts.derivations.expressions import (
    format_call,
    format_concatenation,
    format_flat_layout,
    format_quotient,
)
from layouts.derivations.steps import Figure, Panel

type ModePath = tuple[int, ...]


def derive_coalesce(
    builder: DerivationBuilder,
    layout: Layout,
    target_profile: IntTuple | None = None,
    path: ModePath = (),
) -> Layout:
    """Record the steps of `coalesce` for `layout`, which is the mode at `path` of A."""
    name, symbol = format_mode_name("A", path), format_mode_name("R", path)
    layout = layout.strided_part
    if isinstance(target_profile, tuple):
        modes = {
            format_mode_name("R", (*path, index)): (
                derive_coalesce(builder, mode, target_profile[index], (*path, index))
                if index < len(target_profile)
                else mode
            )
            for index, mode in enumerate(layout.modes)
        }
        explanation = f"The profile {format_tuple(target_profile)} keeps these modes separate."
        return builder.add_concatenation(symbol, modes, explanation)
    source = Panel(name, layout)
    if len(layout.leaves) == 1:
        explanation = f"{name} has one mode, so there is no pair to combine."
        return builder.add_call(symbol, "coalesce", source, explanation=explanation)
    if depth(layout.shape) > 1:
        explanation = "Nesting does not affect the offset of a 1-D index, so it is removed."
        builder.add_call(f"flat {name}", "flatten", source, explanation=explanation)
    first, *others = (Layout(*leaf) for leaf in layout.leaves)
    merged = [first]
    for mode in others:
        previous = merged.pop()
        pair = Panel("pair", concatenate_layouts([previous, mode]))
        explanation = _explain_pair(previous, mode)
        merged += builder.add_call(
            f"{previous} ++ {mode}", "coalesce", pair, explanation=explanation
        ).modes
    explanation = f"The remaining modes map each 1-D index to the same offset as {name}."
    expression = format_concatenation(tuple(merged) if len(merged) > 1 else merged[0])
    return builder.add_step(symbol, expression, explanation, [source])


def _explain_pair(first: Layout, second: Layout) -> str:
    """Return the rule of coalesce that applies to the adjacent modes `first` and `second`."""
    (extent, stride), (_, next_stride) = first.leaves + second.leaves
    if contains_dynamic(first, second):
        return "Modes are dropped or merged only where their static integers prove it valid."
    if 1 in (first.size, second.size):
        return f"{second if second.size == 1 else first} has size 1, so it is dropped."
    if extent * stride == next_stride:
        return f"{extent}*{stride} equals the next stride, {next_stride}, so the modes merge."
    return f"{extent}*{stride} is not the next stride, {next_stride}, so both modes remain."


def derive_composition(
    builder: DerivationBuilder, lhs: Layout, rhs: Tiler, path: ModePath = ()
) -> Layout:
    """Record the steps of `composition` for `lhs`, which is the mode at `path` of A."""
    lhs = lhs.strided_part
    lhs_name, rhs_name, symbol = (format_mode_name(name, path) for name in "ABR")
    if isinstance(rhs, tuple):
        modes = {
            format_mode_name("R", (*path, index)): (
                derive_composition(builder, mode, tiler, (*path, index)) if tiler else mode
            )
            for index, (mode, tiler) in enumerate(zip(lhs.modes, rhs, strict=False))
        }
        explanation = f"A tuple of tilers composes by mode: each entry with its mode of {lhs_name}."
        builder.add_concatenation(symbol, modes, explanation)
        return _link_to_operands(builder, Panel(lhs_name, lhs), rhs, rhs_name)
    if isinstance(rhs.shape, tuple):
        builder.add_step(
            rhs_name,
            format_concatenation(split_leaves(rhs)),
            f"{rhs_name} is the concatenation of its modes, and each is composed with {lhs_name} "
            f"separately. The values of {rhs_name} are 1-D indices of {lhs_name}.",
            [] if isinstance(rhs.offset, tuple) else _link_if_in_bounds(lhs_name, lhs, rhs),
        )
    coalesced = lhs
    # CuTe keeps a last mode of size 1, which determines the offsets past the end.
    if (
        not isinstance(rhs.offset, tuple)
        and lhs.leaves[-1][0] > 1
        and lhs != make_flat_layout(coalesce_leaves(lhs))
    ):
        explanation = f"{lhs_name} is indexed as 1-D, so it is coalesced first."
        coalesced = builder.add_call(
            f"{lhs_name}'", "coalesce", Panel(lhs_name, lhs), explanation=explanation
        )
    source = Panel(lhs_name if coalesced == lhs else f"{lhs_name}'", coalesced)
    if not isinstance(rhs.shape, tuple):
        return _compose_leaf(builder, source, rhs, rhs_name, symbol)

    def compose_modes(tiler: Layout, tiler_path: ModePath) -> object:
        if isinstance(tiler.shape, tuple):
            return tuple(
                compose_modes(mode, (*tiler_path, index)) for index, mode in enumerate(tiler.modes)
            )
        mode_name, mode_symbol = (format_mode_name(name, tiler_path) for name in "BR")
        return _compose_leaf(builder, source, tiler, mode_name, mode_symbol)

    builder.add_step(
        symbol,
        format_concatenation(compose_modes(rhs, path)),
        f"Each mode of {rhs_name} is replaced by its composition with {lhs_name}, so "
        f"{symbol}(i) = {lhs_name}({rhs_name}(i)) should hold for each index i of {rhs_name}.",
    )
    return _link_to_operands(builder, Panel(lhs_name, lhs), rhs, rhs_name)


def _link_if_in_bounds(name: str, operand: Layout, index_layout: Layout) -> list[Panel]:
    """Return the panel of `operand`, whose indices are the values of `index_layout`.

    An index past the end of `operand` has no cell. The list is empty if an index is negative.
    """
    return [link_operand(name, operand, index_layout)] if index_layout.bounds[0] >= 0 else []


def _link_to_operands(builder: DerivationBuilder, lhs: Panel, rhs: Tiler, rhs_name: str) -> Layout:
    """Draw the operands of `lhs o rhs` in the last step, which assembles it; return its layout."""
    step = builder.steps[-1]
    assert step.layout
    outcome = evaluate_expression(builder.context, format_call("composition", lhs.layout, rhs))
    index_map = getattr(outcome, "index_map", None)
    if index_map and index_map.size == step.layout.size:
        panels = [Panel(lhs.name, lhs.layout, index_map)]
        panels += [Panel(rhs_name, rhs)] if isinstance(rhs, Layout) else []
        builder.replace_figure(Figure((*panels, Panel(step.symbol, step.layout)), step.layout))
    return step.layout


def _compose_leaf(
    builder: DerivationBuilder, lhs: Panel, rhs: Layout, rhs_name: str, symbol: str
) -> Layout:
    """Record the steps of the coalesced `lhs` composed with the single mode `rhs`."""
    ((extent, stride),) = rhs.leaves
    if stride == 0:
        explanation = f"{rhs} has stride 0, so it selects index 0 of {lhs.name} each time."
    elif not isinstance(stride, int):
        explanation = f"The basis stride {stride} selects the mode of {lhs.name} to compose with."
    elif len(lhs.layout.leaves) == 1:
        explanation = (
            f"{lhs.name} has one mode, so {rhs} keeps its extent, and the strides multiply: "
            f"{lhs.layout.leaves[0][1]}*{stride}."
        )
    else:
        explanation = (
            f"{rhs} selects {format_count(extent, 'element')} of {lhs.name}, {stride} apart."
        )
        is_static = not has_dynamic_leaf(lhs.layout)
        if stride > 0 and is_static and _divide_and_truncate(builder, lhs, extent, stride):
            explanation = f"Dropping the modes of size 1 leaves {lhs.name} o {rhs}."
    return builder.add_composition(symbol, lhs, rhs, rhs_name, explanation)


def _divide_and_truncate(builder: DerivationBuilder, lhs: Panel, extent: int, stride: int) -> bool:
    """Record the steps `lhs / stride` and `% extent`, and return whether both are defined.

    A step is omitted if its divisibility condition fails, which the composition then reports.
    """
    leaves = lhs.layout.leaves
    extent_texts, stride_texts, remaining_stride = [], [], stride
    for index, (leaf_extent, leaf_stride) in enumerate(leaves):
        is_divisible = remaining_stride % leaf_extent == 0 or leaf_extent % remaining_stride == 0
        if not is_divisible and index < len(leaves) - 1:
            return False
        extent_texts.append(format_quotient(leaf_extent, remaining_stride))
        is_plain = remaining_stride == 1 or not isinstance(leaf_stride, int)
        stride_texts.append(
            str(remaining_stride * leaf_stride) if is_plain else f"{leaf_stride}*{remaining_stride}"
        )
        remaining_stride = -(-remaining_stride // leaf_extent)
    strided_name = f"{lhs.name} / {stride}"
    strided = builder.add_step(
        strided_name,
        format_flat_layout(extent_texts, stride_texts),
        f"{extent}:{stride} steps by {stride} through {lhs.name}: divide the shape by {stride} "
        "from the left, and multiply each stride by the divisor that reaches its mode."
        if stride > 1
        else f"{extent}:1 steps by 1, so every element of {lhs.name} remains.",
        [link_operand(lhs.name, lhs.layout, Layout(-(-lhs.layout.size // stride), stride))],
    )
    extents, remaining_extent = [], extent
    for leaf_extent in strided.extents[:-1]:
        extents.append(min(leaf_extent, remaining_extent))
        if remaining_extent % extents[-1]:
            return False
        remaining_extent //= extents[-1]
    builder.add_step(
        f"({strided_name}) % {extent}",
        format_flat_layout([*extents, remaining_extent], [leaf[1] for leaf in strided.leaves]),
        f"Keep the first {extent} of those elements: take extents from the left until their "
        f"product is {extent}.",
        [
            link_operand(lhs.name, lhs.layout, Layout(extent, stride)),
            link_operand(strided_name, strided, Layout(extent, 1)),
        ],
    )
    return True


def derive_with_shape(builder: DerivationBuilder, layout: Layout, *shape: IntTuple) -> Layout:
    """Record the steps of `with_shape`."""
    tiler = builder.add_step(
        "B",
        format_call("make_layout", shape[0] if len(shape) == 1 else shape),
        "The column-major layout of the shape maps each coordinate to its 1-D index.",
    )
    explanation = "Each coordinate of the shape gets the offset that A has at that 1-D index."
    return builder.add_composition("R", Panel("A", layout), tiler, "B", explanation)


def derive_filter(builder: DerivationBuilder, layout: Layout) -> Layout:
    """Record the steps of `filter`."""
    explanation = "Each mode of stride 0 gets the extent 1."
    nonzero = builder.add_call("A'", "filter_zeros", Panel("A", layout), explanation=explanation)
    explanation = "Coalescing drops the modes of size 1, and merges contiguous modes."
    return builder.add_call("R", "coalesce", Panel("A'", nonzero), explanation=explanation)


def build_complement_figure(
    operand: Panel, earlier_modes: Sequence[Layout], offset_count: int, symbol: str, mode: Layout
) -> Figure:
    """Return the figure of the offsets that `operand` covers when it is repeated.

    It is repeated by `earlier_modes` and by `mode`, the step's result, which is named `symbol`.
    """
    modes = [operand.layout, *earlier_modes, mode]
    copies = make_flat_layout([leaf for layout in modes[1:] for leaf in layout.leaves])
    domain = concatenate_layouts([operand.layout, copies])
    panels = (
        link_operand(operand.name, operand.layout, make_mode_index(modes, 0)),
        Panel("offsets", domain, offset_count=max(offset_count, domain.cosize)),
        link_operand(symbol, mode, make_mode_index(modes, len(modes) - 1)),
    )
    return Figure(panels, domain, make_mode_index(domain.modes, 1))


def derive_complement(
    builder: DerivationBuilder, layout: Layout, cotarget: IntTuple | None = None
) -> Layout | None:
    """Record the steps of `complement`."""
    if layout != layout.strided_part or isinstance(layout.offset, tuple) or layout.bounds[0] < 0:
        return None
    size = layout.cosize if cotarget is None else product(cotarget)

    def build_gap_figure(filtered: Layout) -> Figure:
        domain = concatenate_layouts([filtered, Layout(1, 0)])
        offsets = Panel("offsets", domain, offset_count=max(size, domain.cosize))
        return Figure((offsets, Panel("A'", filtered)), domain, Layout(domain.size, 0))

    filtered = builder.add_step(
        "A'",
        format_call("filter", layout),
        "Modes of size 1 or stride 0 add no offset, so they are removed. The complement fills "
        f"the offsets below {size} that A omits.",
        build_figure=build_gap_figure,
    )
    fill_modes: list[Layout] = []

    def add_fill_step(symbol: str, expression: str, explanation: str) -> None:
        build_figure = partial(
            build_complement_figure, Panel("A'", filtered), [*fill_modes], size, symbol
        )
        fill_modes.append(
            builder.add_step(symbol, expression, explanation, build_figure=build_figure)
        )

    span = 1
    for mode in sort_modes_by_stride(filtered):
        copy_count, remainder = divmod(mode.stride, span)
        if copy_count == 0:  # the modes interleave, which the complement reports
            return None
        if copy_count > 1:
            gap = _format_range(span, copy_count * span)
            unfilled = _format_range(copy_count * span, mode.stride)
            add_fill_step(
                f"gap {len(fill_modes)}",
                format_flat_layout([f"{mode.stride}//{span}"], [span]),
                f"The mode {mode.extent}:{mode.stride} steps by {mode.stride}, but the modes "
                f"below it span only {_format_range(0, span)}, so {copy_count} copies of that "
                f"span fill the gap at {gap}."
                + (f" No whole copy fits in {unfilled}." if remainder else ""),
            )
        span = mode.extent * mode.stride
    copy_count = -(-size // span)
    add_fill_step(
        "rest",
        format_flat_layout([format_quotient(size, span)], [span]),
        f"With its gaps filled, A spans {_format_range(0, span)}. "
        + (
            f"The {copy_count} copies of that span add {_format_range(span, copy_count * span)}."
            if copy_count > 1
            else f"That reaches the cotarget {size}, so it is not repeated."
        ),
    )
    return builder.add_step(
        "R",
        format_call("coalesce", format_concatenation(tuple(fill_modes))),
        "The complement is those modes in order of stride. Each of its values is the first "
        "offset of one copy of A.",
        build_figure=partial(build_complement_figure, Panel("A", layout), [], size, "R"),
    )


def _format_range(start: int, stop: int) -> str:
    """Return the offsets from `start` up to, but not including, `stop`."""
    return f"offset {start}" if stop - start == 1 else f"offsets {start}..{stop - 1}"


def derive_nullspace(builder: DerivationBuilder, layout: Layout) -> Layout:
    """Record the steps of `nullspace`."""
    zero_modes = [index for index, (_, stride) in enumerate(layout.leaves) if not stride]
    index_layout = add_index_layout(builder, Panel("A", layout))
    if not zero_modes:
        return builder.add_step("R", "1:0", "No mode of A has stride 0, so only index 0 remains.")
    modes = tuple(index_layout.modes[index] for index in zero_modes)
    selected = concatenate_layouts(modes)
    return builder.add_step(
        "R",
        format_concatenation(modes if len(modes) > 1 else modes[0]),
        "Along the modes in which A has stride 0, the index changes and the offset does not.",
        [link_operand("A", layout, selected)],
    )


def add_index_layout(builder: DerivationBuilder, source: Panel) -> Layout:
    """Record and return the flat layout from each coordinate of `source` to its 1-D index."""
    shape = make_flat_layout(source.layout.leaves).shape
    explanation = (
        f"The stride of each mode of I is that mode's step in the 1-D index of {source.name}."
    )
    return builder.add_step("I", format_call("make_layout", shape), explanation, [source])
