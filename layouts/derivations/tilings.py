"""The derivations of the divides, the products and `tile_to_shape`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from layouts.core.dynamic import contains_dynamic
from layouts.core.int_tuple import DynamicInt, IntTuple, format_tuple, get_modes, product
from layouts.core.layout import Layout
from layouts.core.tiler import Tiler
from layouts.derivations.builder import DerivationBuilder, evaluate_expression, format_mode_name
from layouts.derivations.composition import ModePath, build_complement_figure
from layouts.derivations.expressions import format_call, format_quotient
from layouts.derivations.steps import Panel

# Records the steps for one mode and its tiler, given the mode's path and the result's symbol.
type ModeDerivation = Callable[[DerivationBuilder, Layout, Layout, ModePath, str], Layout]

_GROUPING_PATTERNS = {
    "zipped": "(({0}0, {0}1, ...), ({1}0, {1}1, ...))",
    "tiled": "(({0}0, {0}1, ...), {1}0, {1}1, ...)",
    "flat": "({0}0, {0}1, ..., {1}0, {1}1, ...)",
}


def _add_complement(
    builder: DerivationBuilder, source: Panel, size: int, explanation: str, cotarget: str = ""
) -> Layout:
    """Record and return the complement of `source` up to `size`, or the `cotarget` of that size."""
    symbol = f"{source.name}*"
    return builder.add_step(
        symbol,
        format_call("complement", source.layout, cotarget or size),
        explanation,
        [source],
        build_figure=partial(build_complement_figure, source, [], size, symbol),
    )


def _divide_mode(
    builder: DerivationBuilder, target: Layout, tiler: Layout, path: ModePath, symbol: str
) -> Layout:
    """Record and return `target o (tiler, complement(tiler))`."""
    target_name, tiler_name = format_mode_name("A", path), format_mode_name("B", path)
    size = DynamicInt(target.size) if contains_dynamic(target.shape) else target.size
    explanation = (
        f"{tiler_name} selects one tile of the {size} indices of {target_name} = {target}. Its "
        "complement has the first index of each tile."
    )
    # CuTe's cotarget is this shape. Its size is easier to read, and usually equivalent.
    shape_text = format_call("shape", format_call("coalesce", target))
    by_size, by_shape = (
        evaluate_expression(builder.context, format_call("complement", tiler, cotarget))
        for cotarget in (size, shape_text)
    )
    needs_shape = getattr(by_size, "value", None) != getattr(by_shape, "value", None)
    if needs_shape:
        explanation += f" The cotarget is the shape of {target_name}, so each mode is rounded up."
    rest = _add_complement(
        builder, Panel(tiler_name, tiler), size, explanation, shape_text * needs_shape
    )
    pair_name = f"({tiler_name},{tiler_name}*)"
    indices = builder.add_concatenation(
        pair_name,
        {tiler_name: tiler, f"{tiler_name}*": rest},
        f"The concatenation maps (index in tile, tile index) to an index of {target_name}.",
    )
    builder.color_by_tile()
    explanation = f"{target_name} maps each of those indices to its offset. Each column is a tile."
    result = builder.add_composition(
        symbol, Panel(target_name, target), indices, pair_name, explanation
    )
    builder.color_by_tile()
    return result


def _multiply_mode(
    builder: DerivationBuilder, block: Layout, tiler: Layout, path: ModePath, symbol: str
) -> Layout:
    """Record and return `(block, complement(block) o tiler)`."""
    block_name, tiler_name = format_mode_name("A", path), format_mode_name("B", path)
    size = block.size * tiler.cosize
    size = DynamicInt(size) if contains_dynamic(block.shape, tiler) else size
    rest = _add_complement(
        builder,
        Panel(block_name, block),
        size,
        f"The complement has the first offset of each copy of {block_name} within "
        f"size({block_name}) * cosize({tiler_name}) = {block.size}*{tiler.cosize} offsets.",
    )
    copies_name = f"{block_name}* o {tiler_name}"
    explanation = f"{tiler_name} selects those copies and orders them."
    copies = builder.add_composition(
        copies_name, Panel(f"{block_name}*", rest), tiler, tiler_name, explanation
    )
    result = builder.add_concatenation(
        symbol,
        {block_name: block, copies_name: copies},
        "The concatenation maps (index in block, copy index) to an offset. Each column is a copy.",
    )
    builder.color_by_tile()
    return result


def _derive_by_mode(
    builder: DerivationBuilder,
    derive_mode: ModeDerivation,
    layout: Layout,
    tiler: Tiler,
    name: str,
    path: ModePath = (),
) -> Layout:
    """Apply `derive_mode` to each mode of `layout` that `tiler` has a layout for.

    Return the concatenated results, named `name`.
    """
    symbol = format_mode_name(name, path)
    if isinstance(tiler, Layout):
        return derive_mode(builder, layout, tiler, path, symbol)
    mode_tilers = (*tiler, *[None] * layout.rank)
    modes = {
        format_mode_name(name, (*path, index)): (
            _derive_by_mode(builder, derive_mode, mode, mode_tiler, name, (*path, index))
            if mode_tiler
            else mode
        )
        for index, (mode, mode_tiler) in enumerate(zip(layout.modes, mode_tilers, strict=False))
    }
    explanation = "A tuple of tilers applies by mode. A mode without a tiler is unchanged."
    return builder.add_concatenation(symbol, modes, explanation)


def _unzip_modes(layout: Layout, tiler: Tiler | None) -> tuple[Any, Any]:
    """Return the inner and the outer parts of `layout`, a logical divide or product by `tiler`."""
    if not isinstance(tiler, tuple):
        return layout.modes[0], layout.modes[1]
    inner, outer = zip(*map(_unzip_modes, layout.modes, tiler), strict=True)
    return inner, (*outer, *layout.modes[len(tiler) :])


def _group_modes(grouping: str, tiler: Tiler, layout: Layout) -> tuple[Any, ...]:
    """Return the modes of the logical divide or product `layout`, arranged by `grouping`."""

    def unpack_modes(tree: Any) -> tuple[Any, ...]:
        return tree if isinstance(tree, tuple) else tree.modes

    inner, outer = _unzip_modes(layout, tiler)
    if grouping == "zipped":
        return inner, outer
    return *(unpack_modes(inner) if grouping == "flat" else [inner]), *unpack_modes(outer)


def _derive_grouped(
    builder: DerivationBuilder,
    derive_mode: ModeDerivation,
    grouping: str,
    layout: Layout,
    tiler: Tiler,
    part_names: tuple[str, str],
) -> None:
    """Record the logical divide or product that `derive_mode` defines, then its `grouping`."""
    is_logical = grouping == "logical" or (grouping == "zipped" and isinstance(tiler, Layout))
    name = "R" if is_logical else "L"
    logical = _derive_by_mode(builder, derive_mode, layout.strided_part, tiler, name)
    if is_logical or _has_skipped_mode(tiler):
        return
    builder.add_regrouping(
        "R",
        Panel(name, logical),
        partial(_group_modes, grouping, tiler),
        f"The modes of L are regrouped as {_GROUPING_PATTERNS[grouping].format(*part_names)}.",
    )
    if grouping == "zipped":
        builder.color_by_tile()


def _has_skipped_mode(tiler: Tiler | None) -> bool:
    return tiler is None or (isinstance(tiler, tuple) and any(map(_has_skipped_mode, tiler)))


def derive_divide(grouping: str, builder: DerivationBuilder, target: Layout, tiler: Tiler) -> None:
    """Record the steps of the divide with the `grouping` logical, zipped, tiled or flat."""
    _derive_grouped(builder, _divide_mode, grouping, target, tiler, ("Tile", "Rest"))


def derive_product(grouping: str, builder: DerivationBuilder, block: Layout, tiler: Tiler) -> None:
    """Record the steps of the product with the `grouping` logical, zipped, tiled or flat."""
    _derive_grouped(builder, _multiply_mode, grouping, block, tiler, ("Block", "Copy"))


def _pad_rank(builder: DerivationBuilder, name: str, layout: Layout, rank: int) -> Layout:
    """Return `layout` extended to `rank` modes, and record that step if it has fewer."""
    if layout.rank >= rank:
        return layout
    explanation = f"Modes of size 1 extend {name} to rank {rank}, so that the modes pair up."
    expression = format_call("append", layout, up_to_rank=rank)
    return builder.add_step(name, expression, explanation)


def derive_modewise_product(
    kind: str, builder: DerivationBuilder, block: Layout, tiler: Layout
) -> None:
    """Record the steps of the product of the `kind` blocked or raked."""
    rank = max(block.rank, tiler.rank)
    block = _pad_rank(builder, "A", block.strided_part, rank)
    tiler = _pad_rank(builder, "B", tiler, rank)
    logical = _multiply_mode(builder, block, tiler, (), "L")

    def zip_modes(layout: Layout) -> tuple[Any, ...]:
        parts = [part.modes if rank > 1 else (part,) for part in layout.modes]
        return tuple(zip(*(parts[::-1] if kind == "raked" else parts), strict=True))

    explanation = (
        "Each mode becomes (copy index, index in block), so the copies interleave."
        if kind == "raked"
        else "Each mode becomes (index in block, copy index), so each copy is one block."
    )
    builder.add_regrouping("R", Panel("L", logical), zip_modes, explanation)


def derive_tile_to_shape(
    builder: DerivationBuilder,
    atom: Layout,
    trg_shape: IntTuple,
    order: IntTuple | str | None = None,
) -> None:
    """Record the steps of `tile_to_shape`."""
    extents = tuple(map(product, get_modes(trg_shape)))
    block = _pad_rank(builder, "A", atom.strided_part, len(extents))
    pairs = list(zip(extents, block.extents, strict=False))
    if block.rank > len(extents) or any(extent % divisor for extent, divisor in pairs):
        return  # tile_to_shape reports the mode and its extents
    if order is None or isinstance(order, str):
        order = tuple(range(len(extents)))[:: -1 if order == "LayoutRight" else 1]
    copies = builder.add_step(
        "B",
        format_call(
            "make_ordered_layout",
            tuple(format_quotient(*pair) for pair in pairs),
            get_modes(order),
        ),
        f"The shape {format_tuple(extents)} divided by the atom's {format_tuple(block.extents)} "
        f"is the number of copies in each mode. They are numbered in the order "
        f"{format_tuple(order)}.",
    )
    explanation = "Each cell of B is replaced by one copy of A."
    builder.add_call("R", "blocked_product", Panel("A", block), copies, explanation=explanation)
