"""The four divides: A o (B, complement(B)), with the modes grouped in four ways."""

from __future__ import annotations

from layouts.algebra import laws
from layouts.algebra.composition import (
    compute_complement,
    find_tiling_violation,
    make_identity_tiler,
)
from layouts.algebra.dynamic_algebra import call_algebra
from layouts.algebra.preconditions import explain_composition_errors, require_complement
from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.core.index_map import (
    IndexMap,
    ModeTiling,
    build_index_map,
    iter_mode_tilings,
    make_submode_index,
)
from layouts.core.int_tuple import depth, format_tuple
from layouts.core.inverse_lookup import sort_modes_by_stride
from layouts.core.layout import Layout, coalesce_leaves, concatenate_layouts, make_flat_layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.result import LawOutcome, Note, Result, make_warning
from layouts.core.tiler import Tiler

GROUP = "Divide"
INTRA_TILE_LABEL, TILE_INDEX_LABEL = "index in tile", "tile index"
_LAW = "R = A o (B, complement(B)), and R has each element of A once"


@operation(GROUP, "logical_divide((8,8):(8,1), (2,4))", PreservedAttributes.ALL)
def logical_divide(context: Context, target: Layout, tiler: Tiler) -> Result[Layout]:
    """Splits each mode into (Tile, Rest): the index in a tile, and the index of the tile."""
    return divide_layout(context, "logical", target, tiler)


@operation(GROUP, "zipped_divide((8,8):(8,1), (2,4))", PreservedAttributes.ALL)
def zipped_divide(context: Context, target: Layout, tiler: Tiler) -> Result[Layout]:
    """A logical_divide with the modes grouped as ((TileM, TileN), (RestM, RestN, ...))."""
    return divide_layout(context, "zipped", target, tiler)


@operation(GROUP, "tiled_divide((8,8):(8,1), (2,4))", PreservedAttributes.ALL)
def tiled_divide(context: Context, target: Layout, tiler: Tiler) -> Result[Layout]:
    """A logical_divide with the modes grouped as ((TileM, TileN), RestM, RestN, ...)."""
    return divide_layout(context, "tiled", target, tiler)


@operation(GROUP, "flat_divide((8,8):(8,1), (2,4))", PreservedAttributes.ALL)
def flat_divide(context: Context, target: Layout, tiler: Tiler) -> Result[Layout]:
    """A logical_divide with the modes flattened to (TileM, TileN, RestM, RestN, ...)."""
    return divide_layout(context, "flat", target, tiler)


def divide_layout(
    context: Context, grouping: str, target: Layout, tiler: Tiler, *, check_cells: bool = True
) -> Result[Layout]:
    """Return `target` divided by `tiler`, with the modes arranged by `grouping`.

    `grouping` is "logical", "zipped", "tiled" or "flat". If `check_cells` is false, only the tiling
    is verified, for callers that verify the cells of their own slice of the result.
    """
    tilings = [
        subtiling
        for tiling in iter_mode_tilings(target, tiler)
        for subtiling in _split_at_indivisible_leaf(tiling)
    ]
    require_groupable(grouping, tilings)
    complements = {
        tiling.path: compute_complement(context, tiling.tiler, tiling.mode.size, "the tiler")
        for tiling in tilings
        if tiling.tiler
    }
    # Each entry is (path, layout, whether it indexes tiles).
    result_modes = [
        result_mode
        for tiling in tilings
        for result_mode in (
            [(tiling.path, tiling.tiler, False), (tiling.path, complements[tiling.path], True)]
            if tiling.tiler
            else [(tiling.path, make_identity_tiler(tiling), tiling.is_past_tiler)]
        )
    ]
    if grouping != "logical":
        result_modes.sort(key=lambda result_mode: result_mode[2])
    tagged_modes = [result_mode[:2] for result_mode in result_modes]
    index_map = build_index_map(
        target,
        tilings,
        tagged_modes,
        make_submode_index(tagged_modes, [result_mode[2] for result_mode in result_modes]),
    )
    compositions = [
        (tiling, concatenate_layouts([tiling.tiler, complements[tiling.path]]))
        for tiling in tilings
        if tiling.tiler
    ]
    with explain_composition_errors(compositions):
        result = target.replace_modes(
            call_algebra(context, f"{grouping}_divide", target.strided_part, tiler)
        )
    notes = [
        _check_divide_law(index_map, result, compositions, check_cells),
        *make_overhang_warnings(index_map),
        *_make_tiler_warnings(target, tiler),
    ]
    labels = make_mode_labels(grouping, result, tiler, INTRA_TILE_LABEL, TILE_INDEX_LABEL)
    return Result(result, tuple(notes), labels=labels, index_map=index_map)


def _split_at_indivisible_leaf(tiling: ModeTiling) -> list[ModeTiling]:
    """Return `tiling`, split in two after an inner leaf that the tile does not divide.

    Where a tile ends inside such a leaf, CuTe rounds the leaf up and repeats it over the later
    leaves. Those are therefore treated as a separate mode.
    """
    if tiling.tiler is None:
        return [tiling]
    require_complement(tiling.tiler, "the tiler")
    tile_span = max(
        (mode.extent * mode.stride for mode in sort_modes_by_stride(tiling.tiler)), default=1
    )
    leaves = coalesce_leaves(tiling.mode)
    for leaf_count, (extent, _) in enumerate(leaves[:-1], 1):
        if tile_span % extent == 0:
            tile_span //= extent
        elif (
            extent % tile_span
            and extent > tiling.tiler.bounds[1] // make_flat_layout(leaves[: leaf_count - 1]).size
        ):
            head = tiling._replace(mode=make_flat_layout(leaves[:leaf_count]), is_partial=True)
            tail = make_flat_layout(leaves[leaf_count:])
            return [
                head,
                ModeTiling(
                    (*tiling.path, -1),
                    tail,
                    tiling.index_stride * head.mode.size,
                    None,
                    is_past_tiler=True,
                ),
            ]
        else:
            break
    return [tiling]


def require_groupable(grouping: str, tilings: list[ModeTiling]) -> None:
    """Raise `LayoutError` if the tiler skips a mode with `_` and `grouping` is not logical."""
    for tiling in tilings:
        if grouping != "logical" and tiling.tiler is None and not tiling.is_past_tiler:
            raise LayoutError(
                f"the tiler has _ for {tiling.description}, which only logical_divide and "
                f"logical_product accept; use 1, or the mode's size {tiling.mode.size}"
            )


def make_mode_labels(
    grouping: str, result: Layout, tiler: Tiler, inner_label: str, outer_label: str
) -> tuple[str, ...]:
    """Return a label for each top-level mode of `result`, a divide or product by `tiler`.

    `inner_label` is for modes within a tile, and `outer_label` for modes that index tiles.
    """
    if grouping == "logical" and isinstance(tiler, tuple):
        split_flags = [mode < len(tiler) and tiler[mode] is not None for mode in range(result.rank)]
        return tuple(
            f"({inner_label}, {outer_label})" if is_split else "unchanged"
            for is_split in split_flags
        )
    inner_mode_count = 1
    if grouping == "flat":
        inner_mode_count = len(tiler) if isinstance(tiler, tuple) else tiler.rank
    return tuple(
        inner_label if mode < inner_mode_count else outer_label for mode in range(result.rank)
    )


def _check_divide_law(
    index_map: IndexMap,
    result: Layout,
    compositions: list[tuple[ModeTiling, Layout]],
    check_cells: bool,
) -> Note:
    """Check that `compositions` cover each mode once, and that `result` obeys `index_map`.

    Unless `check_cells` is set, only the size of `result` is compared with `index_map`.
    """
    for tiling, index_layout in compositions:
        if violation := find_tiling_violation(index_layout, tiling.mode.size, "element"):
            return LawOutcome(_LAW, f"in {tiling.description}, {violation}")
    if not check_cells and result.size == index_map.size:
        return LawOutcome(_LAW)
    return laws.check_index_map(_LAW, result, index_map, "A((B,B*)({i}))")


def make_overhang_warnings(index_map: IndexMap) -> list[Note]:
    """Return a warning for each operand mode that the tiles of `index_map` overhang."""
    return [
        make_warning(
            f"the tiles overhang {tiling.description}: they span {high + 1} elements, "
            f"but its size is {tiling.mode.size}, so accesses need predication; "
            "out-of-bounds cells are marked"
        )
        for tiling, (_, high) in index_map.find_overhangs()
    ]


def _make_tiler_warnings(target: Layout, tiler: Tiler) -> list[Note]:
    """Return warnings for a `tiler` with stride 0, or a layout that may be meant as a shape."""
    notes: list[Note] = [
        make_warning(f"the tiler {tiling.tiler} has a stride of 0, so it repeats elements")
        for tiling in iter_mode_tilings(target, tiler)
        if tiling.tiler and any(extent > 1 and not stride for extent, stride in tiling.tiler.leaves)
    ]
    if isinstance(tiler, Layout) and tiler.rank == target.rank > 1 and depth(tiler.shape) == 1:
        fits = all(
            tile_extent <= target_extent
            for tile_extent, target_extent in zip(tiler.extents, target.extents, strict=True)
        )
        if fits and tiler.cosize == tiler.size:
            notes.append(
                make_warning(
                    f"hint: the tiler {tiler} is a layout, so it divides the operand as 1-D; for "
                    f"{'x'.join(map(str, tiler.extents))} tiles pass the shape "
                    f"{format_tuple(tiler.shape)}"
                )
            )
    return notes
