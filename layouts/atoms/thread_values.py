"""Operations that construct thread-value layouts."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from layouts.algebra import laws
from layouts.algebra.preconditions import require_bijection
from layouts.atoms.ownership import GROUP, attach_tile, compute_tile_indices
from layouts.core.context import Context
from layouts.core.int_tuple import format_tuple, get_modes, product, split_index
from layouts.core.layout import Layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.result import LawOutcome, Note, Result, make_info
from layouts.core.tensor import ThreadValueLayout
from layouts.core.tiler import Tiler, get_tile_extents, is_contiguous


def annotate_tv_layout(tv: ThreadValueLayout, *notes: Note) -> Result[ThreadValueLayout]:
    """Return `tv` with `notes` and a note that it yields tile indices, not offsets."""
    description = (
        f"cells are column-major indices into the {format_tuple(tv.tile)} tile, not offsets"
    )
    return Result(tv, (*notes, make_info(description)))


@operation(GROUP, "make_layout_tv((4,8):(8,1), (2,2):(2,1))", PreservedAttributes.NONE)
def make_layout_tv(
    context: Context, thr_layout: Layout, val_layout: Layout
) -> Result[ThreadValueLayout]:
    """The (thread, value) layout in which each thread owns one block of values."""
    require_bijection(thr_layout, "the thread layout")
    require_bijection(val_layout, "the value layout")
    shape, layout = context.call_dsl("make_layout_tv", thr_layout, val_layout)
    tv = ThreadValueLayout(layout, tuple(map(product, get_modes(shape))))
    return annotate_tv_layout(tv, _check_tv_law(tv, thr_layout, val_layout))


def _check_tv_law(tv: ThreadValueLayout, thread_layout: Layout, value_layout: Layout) -> LawOutcome:
    """Check that `tv` gives each thread of `thread_layout` one block of `value_layout`.

    The elements of a large layout are sampled.
    """
    law = "TV(t, v) is element v of the block that thread t owns"
    extent_pairs = list(
        itertools.zip_longest(thread_layout.extents, value_layout.extents, fillvalue=1)
    )
    if tv.extents != (thread_layout.size, value_layout.size):
        return LawOutcome(law, f"the result's shape is {format_tuple(tv.extents)}")
    if tv.tile != tuple(thread_count * block_extent for thread_count, block_extent in extent_pairs):
        return LawOutcome(law, f"the result's tile is {format_tuple(tv.tile)}")
    sample_indices = laws.sample_indices(tv.layout)
    coordinates = split_index(tv.layout.evaluate_at_index(sample_indices), tv.tile)
    splits = [
        np.divmod(mode_index, block_extent)
        for mode_index, (_, block_extent) in zip(coordinates, extent_pairs, strict=True)
    ]
    thread = thread_layout.evaluate_at(
        [block_index for block_index, _ in splits[: thread_layout.rank]]
    )
    value = value_layout.evaluate_at(
        [block_offset for _, block_offset in splits[: value_layout.rank]]
    )
    for mismatch in np.flatnonzero(thread + value * thread_layout.size != sample_indices)[:1]:
        owner = f"T{thread[mismatch]} V{value[mismatch]}"
        return LawOutcome(
            law, f"at i={sample_indices[mismatch]} the result is the element of {owner}"
        )
    return LawOutcome(law, None, len(sample_indices), tv.size)


@operation(GROUP, "make_tv(((4,8),(2,2)):((32,1),(16,8)), (16,8))", PreservedAttributes.NONE)
def make_tv(tv: Layout | ThreadValueLayout, tile: Tiler) -> Result[ThreadValueLayout]:
    """A thread-value layout together with the tile that it indexes."""
    tiler_modes = get_modes(tile)
    if any(isinstance(mode, Layout) and not is_contiguous(mode) for mode in tiler_modes):
        # The tile consists of the elements that the tiler selects, indexed consecutively.
        mode_layouts = tuple(
            mode if isinstance(mode, Layout) else Layout(get_tile_extents((mode,))[0], 1)
            for mode in tiler_modes
        )
        tiled = replace(
            attach_tile(tv, tuple(mode.size for mode in mode_layouts)), scatter_layouts=mode_layouts
        )
    else:
        tiled = attach_tile(tv, get_tile_extents(tile))
    compute_tile_indices(tiled.layout, tiled.tile)
    return annotate_tv_layout(tiled)
