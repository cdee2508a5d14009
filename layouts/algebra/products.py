"""The six products, (A, complement(A) o B) grouped in six ways, and `tile_to_shape`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from layouts.algebra import laws
from layouts.algebra.composition import compute_complement, make_identity_tiler
from layouts.algebra.constructors import make_ordered_layout
from layouts.algebra.divides import make_mode_labels, require_groupable
from layouts.algebra.dynamic_algebra import call_algebra, unzip_modes
from layouts.algebra.preconditions import explain_composition_errors, require_strided
from layouts.core.context import Context
from layouts.core.dynamic import contains_dynamic
from layouts.core.errors import DslRejectedError, LayoutError
from layouts.core.index_map import (
    ModeTiling,
    build_index_map,
    iter_mode_tilings,
    make_submode_index,
    select_tagged_modes,
)
from layouts.core.int_tuple import DynamicInt, IntTuple, format_tuple, get_modes, product
from layouts.core.layout import (
    Layout,
    concatenate_layouts,
    make_compact_layout,
    make_flat_layout,
    require_shape,
)
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.properties import Collision, analyze_injectivity
from layouts.core.result import LawOutcome, Note, Result, make_warning
from layouts.core.table import IntArray
from layouts.core.tiler import Tiler

GROUP = "Product"
INTRA_BLOCK_LABEL, COPY_INDEX_LABEL = "index in block", "copy index"
_LAW = "R = (A, complement(A) o B), and the copies of A are disjoint"


class _ProductMode(NamedTuple):
    """One mode of a product, for the block's mode at `path`.

    It indexes copies of the block if `is_copy` is set, or else cells within the block.
    """

    path: tuple[int, ...]
    layout: Layout
    is_copy: bool


@operation(GROUP, "logical_product((2,2):(4,1), 6)", PreservedAttributes.POINTER)
def logical_product(context: Context, block: Layout, tiler: Tiler) -> Result[Layout]:
    """Repeats `block` at the positions of `tiler`. The modes are (index in block, copy index)."""
    return _build_grouped_product(context, "logical", block, tiler)


@operation(GROUP, "zipped_product((2,2):(1,2), (3,4):(1,3))", PreservedAttributes.POINTER)
def zipped_product(context: Context, block: Layout, tiler: Tiler) -> Result[Layout]:
    """A logical_product with the modes grouped as ((M, N), (TileM, TileN, ...))."""
    return _build_grouped_product(context, "zipped", block, tiler)


@operation(GROUP, "tiled_product((2,2):(1,2), (3,4):(1,3))", PreservedAttributes.POINTER)
def tiled_product(context: Context, block: Layout, tiler: Tiler) -> Result[Layout]:
    """A logical_product with the modes grouped as ((M, N), TileM, TileN, ...)."""
    return _build_grouped_product(context, "tiled", block, tiler)


@operation(GROUP, "flat_product((2,2):(1,2), (3,4):(1,3))", PreservedAttributes.POINTER)
def flat_product(context: Context, block: Layout, tiler: Tiler) -> Result[Layout]:
    """A logical_product with the modes flattened to (M, N, TileM, TileN, ...)."""
    return _build_grouped_product(context, "flat", block, tiler)


@operation(GROUP, "blocked_product((2,3):(3,1), (2,2):(1,2))", PreservedAttributes.POINTER)
def blocked_product(context: Context, block: Layout, tiler: Layout) -> Result[Layout]:
    """Repeats `block` by mode, with the elements of each copy adjacent: a block distribution."""
    return _build_modewise_product(
        context, block, tiler, partial(_call_modewise_product, context, "blocked", block, tiler)
    )


@operation(GROUP, "raked_product((2,3):(3,1), (2,2):(1,2))", PreservedAttributes.POINTER)
def raked_product(context: Context, block: Layout, tiler: Layout) -> Result[Layout]:
    """Repeats `block` by mode, with the copies interleaved: a cyclic distribution."""
    compute_product = partial(_call_modewise_product, context, "raked", block, tiler)
    return _build_modewise_product(context, block, tiler, compute_product, is_raked=True)


def _call_modewise_product(context: Context, kind: str, block: Layout, tiler: Layout) -> Any:
    """Return the blocked or raked product of `block` and `tiler`, as `kind` selects."""
    try:
        return call_algebra(context, f"{kind}_product", block.strided_part, tiler)
    except DslRejectedError:  # the DSL rejects some integer shapes, but accepts them as 1-tuples
        return call_algebra(
            context,
            f"{kind}_product",
            concatenate_layouts(block.modes),
            concatenate_layouts(tiler.modes),
        )


@operation(GROUP, "tile_to_shape(Sw<3,3,3> o (8,64):(64,1), (32,128))", PreservedAttributes.POINTER)
def tile_to_shape(
    context: Context, atom: Layout, trg_shape: IntTuple, order: IntTuple | str | None = None
) -> Result[Layout]:
    """Repeats `atom` to fill a shape. `order` sorts the modes; by default mode 0 is fastest."""
    require_shape(trg_shape)
    extents = tuple(map(product, get_modes(trg_shape)))
    if len(extents) < atom.rank:
        raise LayoutError(
            f"the atom has rank {atom.rank}, but the shape "
            f"{format_tuple(trg_shape)} has rank {len(extents)}"
        )
    atom_extents = atom.extents + (1,) * (len(extents) - atom.rank)
    for mode, (extent, atom_extent) in enumerate(zip(extents, atom_extents, strict=True)):
        if extent % atom_extent:
            raise LayoutError(
                f"in mode {mode}, the target's extent {extent} is not a multiple of the atom's "
                f"extent {atom_extent}"
            )
    ranks = tuple(range(len(extents)))
    if isinstance(order, str) and order not in ("LayoutLeft", "LayoutRight"):
        raise LayoutError(f"order must be a tuple, LayoutLeft or LayoutRight, not {order}")
    if order is None or isinstance(order, str):
        order = ranks[::-1] if order == "LayoutRight" else ranks
    mode_order = get_modes(order)
    mode_entries = zip(
        extents, atom_extents, get_modes(trg_shape), [*atom.modes, *atom_extents], strict=False
    )
    copy_counts = tuple(
        DynamicInt(extent // atom_extent)
        if contains_dynamic(target_mode, getattr(atom_mode, "shape", 1))
        else extent // atom_extent
        for extent, atom_extent, target_mode, atom_mode in mode_entries
    )
    copies = make_ordered_layout(context, copy_counts, mode_order)

    def compute_product() -> Any:
        if contains_dynamic(atom, trg_shape):
            return call_algebra(context, "blocked_product", atom.strided_part, copies.value)
        return context.call_dsl("tile_to_shape", atom.strided_part, extents, mode_order)

    return _build_modewise_product(context, atom, copies.value, compute_product).inherit_notes(
        [copies]
    )


def _build_grouped_product(
    context: Context, grouping: str, block: Layout, tiler: Tiler
) -> Result[Layout]:
    """Return the checked product of `block` and `tiler`, with modes arranged by `grouping`.

    `grouping` is "logical", "zipped", "tiled" or "flat".
    """
    tilings = list(iter_mode_tilings(block, tiler))
    require_groupable(grouping, tilings)
    result_modes = []
    for tiling in tilings:
        result_modes.append(_ProductMode(tiling.path, make_identity_tiler(tiling), False))
        if tiling.tiler:
            result_modes.append(_ProductMode(tiling.path, tiling.tiler, True))
    if grouping != "logical":
        untiled_paths = {tiling.path for tiling in tilings if not tiling.tiler}
        result_modes.sort(key=lambda mode: mode.is_copy or mode.path in untiled_paths)

    def compute_product() -> Any:
        if grouping == "logical" or isinstance(tiler, Layout) or contains_dynamic(block, tiler):
            return call_algebra(context, f"{grouping}_product", block.strided_part, tiler)
        # The DSL accepts a tuple tiler only in logical_product, so regroup its modes here.
        block_mode, copy_mode = unzip_modes(
            call_algebra(context, "logical_product", block.strided_part, tiler), tiler
        )
        block_modes = block_mode.modes if grouping == "flat" else [block_mode]
        return concatenate_layouts(
            [*block_modes, *([copy_mode] if grouping == "zipped" else copy_mode.modes)]
        )

    result = _check_product(context, block, tilings, result_modes, compute_product)
    return replace(
        result,
        labels=make_mode_labels(grouping, result.value, tiler, INTRA_BLOCK_LABEL, COPY_INDEX_LABEL),
    )


def _build_modewise_product(
    context: Context,
    block: Layout,
    tiler: Layout,
    compute_product: Callable[[], Any],
    *,
    is_raked: bool = False,
) -> Result[Layout]:
    """Return the checked and labelled blocked or raked product of `block` and `tiler`.

    `compute_product` returns its shape and stride.
    """
    block_modes = make_compact_layout(block.extents).modes
    result_modes = []
    for mode in range(max(block.rank, tiler.rank)):
        pair = [
            *(_ProductMode((), layout, False) for layout in block_modes[mode : mode + 1]),
            *(_ProductMode((), layout, True) for layout in tiler.modes[mode : mode + 1]),
        ]
        result_modes += pair[::-1] if is_raked else pair
    result = _check_product(
        context, block, list(iter_mode_tilings(block, tiler)), result_modes, compute_product
    )
    label = (
        f"({COPY_INDEX_LABEL}, {INTRA_BLOCK_LABEL})"
        if is_raked
        else f"({INTRA_BLOCK_LABEL}, {COPY_INDEX_LABEL})"
    )
    return replace(result, labels=(label,) * result.value.rank)


def _check_product(
    context: Context,
    block: Layout,
    tilings: list[ModeTiling],
    result_modes: list[_ProductMode],
    compute_product: Callable[[], Any],
) -> Result[Layout]:
    """Return the result of `compute_product`, checked against the product law.

    `result_modes` are the modes that the result must have, and `tilings` pair the modes of `block`
    with their tilers.
    """
    tagged_modes: list[tuple[Hashable, Layout]] = [
        (("copy", mode.path) if mode.is_copy else mode.path, mode.layout) for mode in result_modes
    ]
    placements = []  # per mode: (tiling, complement, result index -> complement index)
    for tiling in tilings:
        if tiling.tiler:
            require_strided(tiling.tiler, "the tiler")
            if tiling.tiler.bounds[0] < 0:
                raise LayoutError(f"the tiler {tiling.tiler} has a negative stride")
            complement = compute_complement(
                context, tiling.mode, tiling.mode.size * tiling.tiler.cosize, "the block"
            )
            placements.append(
                (tiling, complement, select_tagged_modes(tagged_modes, ("copy", tiling.path)))
            )
    index_map = build_index_map(
        block,
        tilings,
        tagged_modes,
        make_submode_index(tagged_modes, [mode.is_copy for mode in result_modes]),
    )
    with explain_composition_errors(
        (tiling._replace(mode=complement), tiling.tiler)
        for tiling, complement, _ in placements
        if tiling.tiler
    ):
        strided = compute_product()

    def compute_expected(index: IntArray) -> IntArray:
        cells = block.strided_part.evaluate_at_index(index_map.to_operand_index(index))
        for _, complement, complement_index in placements:
            cells = cells + complement.evaluate_at_index(complement_index.evaluate_at_index(index))
        return cells

    law = laws.check_cells(_LAW, strided, index_map.size, compute_expected, "(A, A* o B)({i})")
    notes: list[Note] = [law]
    if law.status != "broken":
        notes = _check_copy_overlap(context, placements) or notes
    operands = [block, *(tiling.tiler for tiling in tilings if tiling.tiler)]
    if (
        len(tilings) > 1
        and not any(map(_find_overlap, operands))
        and (overlap := _find_overlap(strided))
    ):
        notes.append(
            make_warning(
                "a tuple tiler repeats each mode independently, so "
                f"copies overlap at offset {overlap.cell}"
            )
        )
    return Result(block.replace_modes(strided), tuple(notes), index_map=index_map)


def _check_copy_overlap(
    context: Context, placements: list[tuple[ModeTiling, Layout, Layout]]
) -> list[Note]:
    """Return a broken law if copies of the block overlap, or else an empty list.

    Copies can overlap only where a tiler indexes past the end of its complement in `placements`.
    """
    for tiling, complement, _ in placements:
        if (
            tiling.tiler
            and tiling.tiler.cosize > complement.size
            and not _find_overlap(tiling.tiler)
        ):
            copies = context.call_dsl("composition", complement, tiling.tiler)
            if overlap := _find_overlap(concatenate_layouts([tiling.mode, copies])):
                return [
                    LawOutcome(
                        _LAW, f"copies of {tiling.description} overlap at offset {overlap.cell}"
                    )
                ]
    return []


def _find_overlap(layout: Layout) -> Collision | None:
    """Return a collision in `layout` that is not caused by a stride of 0, or None."""
    return analyze_injectivity(
        make_flat_layout([leaf for leaf in layout.leaves if leaf[1]])
    ).collision
