"""The derivations of tiles and of threads' partitions, which are slices of a divide."""

from __future__ import annotations

from itertools import compress
from typing import Any

import numpy as np

from layouts.atoms.atom import OPERAND_MODES, CopyAtom, MmaAtom
from layouts.core.int_tuple import Coord, format_tuple, get_modes, split_index, to_linear_index
from layouts.core.inverse_lookup import locate_offsets
from layouts.core.layout import Layout, concatenate_layouts
from layouts.core.tensor import Tensor
from layouts.core.tiler import Tiler
from layouts.derivations.builder import DerivationBuilder, link_operand
from layouts.derivations.expressions import format_argument, format_call, format_tiler
from layouts.derivations.steps import Figure, Panel


def _make_free_coordinate(layout: Layout) -> Coord:
    """Return the coordinate that keeps each top-level mode of `layout` as a mode of a slice."""
    return (None,) * layout.rank if isinstance(layout.shape, tuple) else None


def _find_thread_coordinate(thread_layout: Layout, thread: int) -> tuple[int, ...] | None:
    """Return the flat coordinate that `thread_layout` maps to `thread`, or None if none does."""
    index = int(locate_offsets(thread_layout, np.array([thread]))[0][0])
    return None if index < 0 else tuple(split_index(index, thread_layout.extents))


def _add_zipped_divide(
    builder: DerivationBuilder, symbol: str, source: Panel, tiler: object, explanation: str
) -> Panel:
    """Record the step `zipped_divide(source, tiler)`, and return its panel."""
    layout = builder.add_call(
        symbol, "zipped_divide", source, format_tiler(tiler), explanation=explanation
    )
    return Panel(symbol, layout)


def derive_local_tile(
    builder: DerivationBuilder, layout: Layout, tiler: Tiler, coord: Coord, proj: Coord = None
) -> None:
    """Record the steps of `local_tile`."""
    projection_text = ""
    if proj is not None:
        kept = [entry is not None for entry in get_modes(proj)]
        if not (any(kept) and len(kept) == len(get_modes(tiler)) <= len(get_modes(coord))):
            return  # local_tile reports the ranks
        tiler = tuple(compress(get_modes(tiler), kept))
        coord = (*compress(get_modes(coord), kept), *get_modes(coord)[len(kept) :])
        projection_text = (
            f"The projection {format_tuple(proj).replace('_', 'X')} leaves the tiler "
            f"{format_tiler(tiler)} and the coordinate {format_tuple(coord)}. "
        )
    explanation = f"{projection_text}Mode 0 indexes within a tile, and mode 1 selects the tile."
    tiles = _add_zipped_divide(builder, "tiles", Panel("A", layout), tiler, explanation)
    tile_mode, rest_mode = tiles.layout.modes[0], tiles.layout.modes[-1]
    unpacks_tile = tile_mode.rank > 1 or (isinstance(tiler, tuple) and isinstance(coord, tuple))
    if isinstance(coord, tuple):
        coord += (None,) * (rest_mode.rank - len(coord))
        coord = coord if isinstance(rest_mode.shape, tuple) or len(coord) > 1 else coord[0]
    slice_coord = (_make_free_coordinate(tile_mode) if unpacks_tile else None, coord)
    explanation = (
        f"The slice keeps the whole tile, and indexes the tile grid "
        f"{format_tuple(rest_mode.extents)} with {format_tuple(coord)}."
    )
    builder.add_call("R", "slice_", tiles, slice_coord, explanation=explanation)


def derive_local_partition(
    builder: DerivationBuilder, target: Layout, tiler: Layout, index: int, proj: Coord = None
) -> None:
    """Record the steps of `local_partition`."""
    kept = [entry is not None for entry in get_modes((1,) * tiler.rank if proj is None else proj)]
    coordinate = _find_thread_coordinate(tiler, index)
    if coordinate is None or len(kept) != tiler.rank or not any(kept):
        return  # local_partition reports the thread or the projection
    thread_index = Layout(1, 0, offset=to_linear_index(coordinate, tiler.extents))
    builder.add_step(
        "threads",
        format_argument(tiler),
        f"The thread layout has the value {index} at the coordinate {format_tuple(coordinate)}.",
        build_figure=lambda threads: Figure(
            (link_operand("threads", threads, thread_index),), Layout(1, 0)
        ),
    )
    extents, kept_coordinate = (tuple(compress(item, kept)) for item in (tiler.extents, coordinate))
    explanation = f"Each tile of shape {format_tuple(extents)} has one element for each thread" + (
        "." if all(kept) else " coordinate that the projection keeps."
    )
    tiles = _add_zipped_divide(builder, "tiles", Panel("A", target), extents, explanation)
    slice_coord = (kept_coordinate, _make_free_coordinate(tiles.layout.modes[1]))
    explanation = (
        f"Thread {index} owns the element at {format_tuple(kept_coordinate)} of each tile."
    )
    builder.add_call("R", "slice_", tiles, slice_coord, explanation=explanation)


def _zip_modes(layout: Layout) -> tuple[Any, ...]:
    """Return the sublayouts of `layout`, ((a, b), (c, d)), as ((a, c), (b, d))."""
    return tuple(zip(*(mode.modes for mode in layout.modes), strict=True))


def _add_thread_value_tiles(builder: DerivationBuilder, tiles: Panel, tv_layout: Layout) -> Panel:
    """Record the step that indexes mode 0 of `tiles` by `tv_layout`, and return its panel."""
    explanation = (
        f"The thread-value layout {tv_layout} replaces the index in a tile by (thread, value)."
    )
    layout = builder.add_composition("TV tiles", tiles, (tv_layout, None), "", explanation)
    return Panel("TV tiles", layout)


def derive_copy_partition(
    operand_name: str, builder: DerivationBuilder, thr_copy: CopyAtom, tensor: Tensor
) -> None:
    """Record the steps of the partition of `tensor` as `operand_name`, "src" or "dst"."""
    if thr_copy.thread_index is None:
        return
    reference = thr_copy.get_atom_layout(thr_copy.traits.reference)
    operand_layout = thr_copy.get_atom_layout(operand_name)
    atoms = _add_zipped_divide(
        builder,
        "atoms",
        Panel("copy TV", thr_copy.layout_tv),
        reference.extents,
        f"The copy's thread-value layout is divided into atoms of {format_tuple(reference.extents)}"
        " (threads, values).",
    )
    conversion = builder.add_step(
        f"ref to {operand_name}",
        format_call("composition", format_call("right_inverse", reference), operand_layout),
        f"This maps a (thread, value) of the atom's {operand_name} layout to the (thread, value) "
        "of its reference layout that has the same element.",
    )
    explanation = f"Within each atom, (thread, value) now refers to the {operand_name} operand."
    converted = builder.add_composition(
        f"{operand_name} atoms", atoms, (conversion, None), "", explanation
    )

    zipped = builder.add_regrouping(
        "zipped",
        Panel(f"{operand_name} atoms", converted),
        _zip_modes,
        "The modes are regrouped as ((thread in atom, atom), (value in atom, atom)).",
    )
    explanation = "The threads become one mode. The values of one instruction remain separate."
    tv_layout = builder.add_call(
        "TV", "coalesce", Panel("zipped", zipped), (1, (1, 1)), explanation=explanation
    )
    explanation = (
        f"The tensor is divided into the copy's {format_tuple(thr_copy.tile_shape)} tiles."
    )
    tiles = _add_zipped_divide(
        builder, "tiles", Panel("tensor", tensor.mapping), thr_copy.tiler, explanation
    )
    tv_tiles = _add_thread_value_tiles(builder, tiles, tv_layout)
    thread = thr_copy.thread_index
    slice_coord = ((thread, None), _make_free_coordinate(tv_tiles.layout.modes[1]))
    explanation = f"The slice keeps every value of thread {thread}, in every tile."
    builder.add_call("R", "slice_", tv_tiles, slice_coord, explanation=explanation)


def derive_mma_partition(
    operand_name: str, builder: DerivationBuilder, thr_mma: MmaAtom, tensor: Tensor
) -> None:
    """Record the steps of the partition of `tensor` as `operand_name`, "A", "B" or "C"."""
    if thr_mma.thread_index is None:
        return
    axes, thread_layout = OPERAND_MODES[operand_name], thr_mma.thread_layout
    axis_names = ", ".join("MNK"[axis] for axis in axes)
    permuted = builder.add_call(
        "permuted",
        "logical_divide",
        Panel("tensor", tensor.mapping),
        format_tiler(tuple(thr_mma.tiler[axis] for axis in axes)),
        explanation=f"The tiled MMA's permutation orders the ({axis_names}) indices of each tile.",
    )
    atom_shape = tuple(thr_mma.traits.shape[axis] for axis in axes)
    explanation = f"One instruction covers {format_tuple(atom_shape)} of operand {operand_name}."
    tiles = _add_zipped_divide(
        builder, "atoms", Panel("permuted", permuted), atom_shape, explanation
    )
    tv_tiles = _add_thread_value_tiles(
        builder, tiles, thr_mma.get_operand_traits(operand_name).layout
    )
    (atom_tv, rest_mode), atom_counts = (
        tv_tiles.layout.modes,
        tuple(thread_layout.extents[1 + axis] for axis in axes),
    )
    explanation = (
        f"The atoms are distributed over {format_tuple(atom_counts)} groups of threads along "
        f"({axis_names}). Mode 1 has the atoms that one group repeats."
    )
    groups = _add_zipped_divide(
        builder, "groups", Panel("atom grid", rest_mode), atom_counts, explanation
    )
    pair = tv_tiles.layout.replace_modes(concatenate_layouts([atom_tv, groups.layout]))
    fragments = builder.add_regrouping(
        "fragments",
        Panel("(TV, groups)", pair),
        _zip_modes,
        "The modes are regrouped as ((thread in atom, group), (value, repeats)).",
    )
    thread = thr_mma.thread_index
    coordinate = _find_thread_coordinate(thread_layout, thread)
    assert coordinate
    slice_coord = (
        (coordinate[0], tuple(coordinate[1 + axis] for axis in axes)),
        (None, _make_free_coordinate(groups.layout.modes[1])),
    )
    explanation = (
        f"Thread {thread} has the coordinate (V, M, N, K) = {format_tuple(coordinate)} in the "
        f"thread layout {thread_layout}. The slice fixes V, {axis_names}."
    )
    builder.add_call(
        "R", "slice_", Panel("fragments", fragments), slice_coord, explanation=explanation
    )
