"""Slices, and the tiles and partitions that are slices of a divide. Each keeps its offset."""

from __future__ import annotations

from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from layouts.algebra import laws
from layouts.algebra.divides import (
    INTRA_TILE_LABEL,
    TILE_INDEX_LABEL,
    divide_layout,
    make_overhang_warnings,
)
from layouts.core.context import Context
from layouts.core.dsl_requests import DslCall, DslSymbol, make_cute_call
from layouts.core.dynamic import has_dynamic_leaf
from layouts.core.errors import LayoutError
from layouts.core.index_map import build_gather_map
from layouts.core.int_tuple import (
    Coord,
    IntTuple,
    depth,
    format_tuple,
    get_leaves,
    get_modes,
    mark_non_shape,
    prefix_product,
    split_index,
)
from layouts.core.inverse_lookup import locate_offsets
from layouts.core.layout import Layout, concatenate_layouts, make_compact_layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.result import Note, Result
from layouts.core.thread_slice import Partitioning, ThreadSlice
from layouts.core.tiler import Tiler

GROUP = "Slice"
_LAW = "R(c) is A at the coordinate with c substituted for each _"


def split_free_modes(index_layout: Layout, coord: Coord) -> tuple[list[Layout], int]:
    """Return the modes of `index_layout` that `coord` leaves free, and the fixed modes' sum.

    Raise `LayoutError` if `coord` does not fit the shape.
    """
    if coord is None:
        return [index_layout], 0
    if not isinstance(coord, tuple):
        if not 0 <= coord < index_layout.size:
            raise LayoutError(
                f"the coordinate {coord} is outside 0..{index_layout.size - 1}, the range of the "
                f"mode with shape {format_tuple(index_layout.shape)}"
            )
        return [], index_layout(coord)
    if depth(index_layout.shape) == 0 or len(coord) != index_layout.rank:
        raise LayoutError(
            f"the coordinate {format_tuple(coord)} does not match the shape "
            f"{format_tuple(index_layout.shape)}"
        )
    mode_results = list(map(split_free_modes, index_layout.modes, coord))
    free_modes = [mode for free, _ in mode_results for mode in free]
    return free_modes, sum(fixed for _, fixed in mode_results)


def _make_slice_index(shape: IntTuple, coord: Coord) -> Layout:
    """Return the layout from an index of the slice at `coord` to a 1-D index of `shape`."""
    free, fixed = split_free_modes(make_compact_layout(shape), coord)
    return (concatenate_layouts(free) if free else Layout(1, 0)).add_offset(fixed)


def _make_tensor_request(layout: Layout) -> DslCall:
    """Return the DSL request for a tensor with the shape and stride of `layout`.

    The DSL returns a slice's offset only for a tensor. The swizzle is not sent: it is applied to
    the slice afterwards.
    """
    return make_cute_call("make_tensor", layout.strided_part.offset, layout.strided_part)


def _get_free_modes(layout: Layout, coord: Coord) -> list[Layout]:
    """Return the modes of `layout` at which `coord` is None."""
    if not isinstance(coord, tuple):
        return [layout] if coord is None else []
    return [
        mode for pair in zip(layout.modes, coord, strict=True) for mode in _get_free_modes(*pair)
    ]


def _restore_slice_attributes(source: Layout, coord: Coord, dsl_slice: Layout) -> Layout:
    """Return `dsl_slice` with the offset, swizzle and dynamic integers of `source`.

    `dsl_slice` is the DSL's slice of `source` at `coord`, in which every integer is static.
    """
    strided = dsl_slice
    if has_dynamic_leaf(source) and None in get_leaves(coord):
        free_modes = _get_free_modes(source.strided_part, coord)
        strided = source if coord is None else concatenate_layouts(free_modes)
    return source.replace_modes(strided).add_offset(dsl_slice.offset)


@operation(GROUP, "slice_((4,(2,3)):(1,(4,8)), (1,(_,_)))", PreservedAttributes.ALL)
def slice_(context: Context, src: Layout, coord: Coord) -> Result[Layout | IntTuple]:
    """Fixes each mode at which `coord` has an integer. Also written `A(1,_)` and `A[1,None]`."""
    if None not in get_leaves(coord):
        return crd2idx(context, coord, src)
    index_layout = _make_slice_index(src.shape, coord)
    index_map = build_gather_map(src, index_layout)
    result = _restore_slice_attributes(
        src, coord, context.send_request(make_cute_call("slice_", _make_tensor_request(src), coord))
    )
    law = laws.check_index_map(
        _LAW, result, index_map, "the source cell", None if coord is None else index_layout.extents
    )
    return Result(result, (law,), index_map=index_map)


@operation(GROUP, "local_tile((256,96):(1,256), (32,8), (3,_))", PreservedAttributes.ALL)
def local_tile(
    context: Context, layout: Layout, tiler: Tiler, coord: Coord, proj: Coord = None
) -> Result[Layout]:
    """The tile at `coord` of a zipped_divide. `_` selects every tile along a mode, a single integer
    is a 1-D tile index, and `X` in `proj` removes a mode.
    """
    if proj is not None:
        tiler, coord = _apply_projection(get_modes(tiler), get_modes(coord), get_modes(proj))
    zipped = divide_layout(context, "zipped", layout, tiler, check_cells=False)
    if zipped.value.rank != 2:
        return zipped
    tile_mode, tile_index_mode = zipped.value.modes
    if isinstance(coord, tuple):
        if len(coord) > tile_index_mode.rank:
            raise LayoutError(
                f"the coordinate {format_tuple(coord)} has rank {len(coord)}, but the tile grid "
                f"{format_tuple(tile_index_mode.shape)} has rank {tile_index_mode.rank}"
            )
        coord += (None,) * (tile_index_mode.rank - len(coord))  # as C++ does
        coord = coord if isinstance(tile_index_mode.shape, tuple) else coord[0]
    slice_coord = ((None,) * tile_mode.rank if tile_mode.rank > 1 else None, coord)
    if isinstance(tiler, tuple) and isinstance(coord, tuple):
        request = make_cute_call("local_tile", _make_tensor_request(layout), tiler, coord)
    else:  # the DSL's own local_tile accepts only some of these forms
        request = make_cute_call("slice_", _make_tensor_request(zipped.value), slice_coord)
    result = _slice_zipped_divide(context, zipped, slice_coord, request)
    rest_labels = (TILE_INDEX_LABEL,) * (result.value.rank - tile_mode.rank)
    return replace(result, labels=(INTRA_TILE_LABEL,) * tile_mode.rank + rest_labels)


@operation(GROUP, "domain_offset((2,3), (8,8):(8,1))", PreservedAttributes.ALL)
def domain_offset(context: Context, coord: IntTuple, tensor: Layout) -> Result[Layout]:
    """The same layout with its origin moved to `coord`. It may extend out of bounds."""
    expected = _evaluate_unbounded(tensor.strided_part, coord)
    actual = context.call_dsl("crd2idx", coord, tensor.strided_part)
    result = tensor.add_offset(actual)
    law = laws.check_equal(
        "R(0) = A(coord)",
        result.offset,
        tensor.add_offset(expected).offset,
    )
    return Result(result, (law,))


def _evaluate_unbounded(layout: Layout, coord: IntTuple) -> IntTuple:
    """Return the cell of `layout` at `coord`, which may be outside the shape.

    Past the end of a mode, its last leaf is extended.
    """
    if not isinstance(coord, tuple):
        if coord < 0 and len(layout.leaves) > 1:
            raise LayoutError(
                f"the negative coordinate {coord} is invalid in the nested mode {layout}"
            )
        _ = Layout(abs(coord) + 1, layout.leaves[-1][1])  # rejects values that would overflow
        cell: IntTuple = layout.unflatten_cell(
            layout.evaluate_at_index(np.array([coord]))[0].tolist()
        )
        return cell
    # rejects a coordinate of another rank
    split_free_modes(make_compact_layout(layout.shape), (None,) * len(coord))
    total = Layout(1, 0)
    for mode, mode_coord in zip(layout.modes, coord, strict=True):
        total = total.add_offset(_evaluate_unbounded(mode, mode_coord))
    return total.offset


def _apply_projection(
    tiler: tuple[Any, ...], coord: tuple[Any, ...], proj: tuple[Any, ...]
) -> tuple[Tiler, Coord]:
    """Return `tiler` and `coord` without the modes at which `proj` is None.

    As in the DSL, `coord` may have more modes than `tiler`.
    """
    if not len(proj) == len(tiler) <= len(coord) or set(proj) == {None}:
        raise LayoutError(
            f"tiler, coord and proj have the ranks {len(tiler)}, {len(coord)} and {len(proj)}; "
            "the ranks must be equal, and proj must keep at least one mode"
        )
    kept = [entry is not None for entry in proj]
    return tuple(compress(tiler, kept)), (*compress(coord, kept), *coord[len(proj) :])


@operation(GROUP, "local_partition((8,8):(1,8), (2,4):(4,1), 5)", PreservedAttributes.ALL)
def local_partition(
    context: Context, target: Layout, tiler: Layout, index: int, proj: Coord = None
) -> Result[Layout]:
    """The elements of thread `index` when the thread layout `tiler` is repeated over `target`."""
    tiler_index = int(locate_offsets(tiler, np.array([index]))[0][0])
    if tiler_index < 0:
        raise LayoutError(f"the thread layout {tiler} has no thread {index}")
    if index >= 1 << 31:
        raise LayoutError(f"the thread index {index} exceeds the signed 32-bit range")
    proj = (1,) * tiler.rank if proj is None else get_modes(proj)
    if len(proj) != tiler.rank or set(proj) == {None} or depth(proj) > 1:
        raise LayoutError(
            f"the projection {format_tuple(proj)} needs a 1 or an X for each of the thread "
            f"layout's {tiler.rank} modes, and at least one 1"
        )
    projected_modes = [mode for mode, entry in enumerate(proj) if entry is not None]
    coord = tuple(split_index(tiler_index, tiler.extents)[mode] for mode in projected_modes)
    zipped = divide_layout(
        context,
        "zipped",
        target,
        tuple(make_compact_layout(tiler.extents[mode]) for mode in projected_modes),
        check_cells=False,
    )
    slice_coord = (coord, (None,) * target.rank)
    thread = DslCall(DslSymbol("Int32"), (index,), ())
    request = make_cute_call(
        "local_partition",
        _make_tensor_request(target),
        concatenate_layouts(tiler.modes),
        thread,
        proj,
    )
    result = _slice_zipped_divide(context, zipped, slice_coord, request)
    assert zipped.index_map
    projected_extents = [tiler.extents[mode] for mode in projected_modes]
    slot_strides = dict(zip(projected_modes, prefix_product(projected_extents), strict=True))
    slot_layout = Layout(
        tiler.extents, tuple(slot_strides.get(mode, 0) for mode in range(tiler.rank))
    )
    thread_slice = ThreadSlice(
        Partitioning(zipped.value, zipped.index_map, tiler.strided_part, slot_layout), int(index)
    )
    return replace(
        result, labels=(TILE_INDEX_LABEL,) * result.value.rank, thread_slice=thread_slice
    )


def _slice_zipped_divide(
    context: Context, zipped: Result[Layout], slice_coord: Coord, request: DslCall
) -> Result[Layout]:
    """Return the DSL's value for `request`, checked to be `zipped` sliced at `slice_coord`."""
    assert zipped.index_map
    index_map = replace(
        zipped.index_map, slice_index=_make_slice_index(zipped.value.shape, slice_coord)
    )
    result = _restore_slice_attributes(zipped.value, slice_coord, context.send_request(request))
    notes: list[Note] = [
        zipped.broken_law
        or laws.check_index_map(
            "R is a slice of zipped_divide", result, index_map, "the source cell"
        )
    ]
    if (
        result.size == index_map.size
        and (index_map.to_operand_index(laws.sample_indices(result)) < 0).any()
    ):
        notes += make_overhang_warnings(index_map)
    return Result(result, tuple(notes), index_map=index_map)


@operation("Sizes and coordinates", "crd2idx((1,5), (4,(2,3)):(1,(4,8)))", PreservedAttributes.NONE)
def crd2idx(context: Context, coord: Coord, layout: Layout) -> Result[IntTuple]:
    """The offset that the layout maps `coord` to. Also written `A(1,5)`."""
    if None in get_leaves(coord):
        raise LayoutError(f"crd2idx requires a coordinate with no _, not {format_tuple(coord)}")
    expected = layout(_make_slice_index(layout.shape, coord).integer_offset)
    actual = apply_offset_and_swizzle(
        layout, context.call_dsl("crd2idx", coord, layout.strided_part)
    )
    return Result(
        mark_non_shape(actual),
        (
            laws.check_equal(
                "the offset is the inner product of the coordinate and the stride", actual, expected
            ),
        ),
    )


def apply_offset_and_swizzle(layout: Layout, cell: IntTuple) -> Any:
    """Apply the offset and swizzle of `layout` to `cell`, a cell of its `strided_part`."""
    return layout.replace_modes(Layout(1, 0)).add_offset(cell)(0)
