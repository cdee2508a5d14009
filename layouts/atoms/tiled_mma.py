"""Tiled MMAs: an MMA atom replicated over threads and a tile, using the DSL's algebra."""

from __future__ import annotations

import operator
from dataclasses import replace

from layouts.algebra.composition import complement
from layouts.algebra.preconditions import require_bijection
from layouts.algebra.products import tiled_product
from layouts.atoms.atom import OPERAND_MODES, Atom, MmaAtom
from layouts.atoms.constructors import (
    GROUP,
    annotate_operand,
    format_operand_title,
    require_untiled,
)
from layouts.atoms.legacy_tiled_mma import convert_value_layout
from layouts.atoms.operation_chain import OperationChain, make_1d_layout
from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import IntTuple, format_tuple, get_modes, product
from layouts.core.layout import Layout, concatenate_layouts, make_compact_layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.result import Note, Result, make_warning
from layouts.core.tensor import ThreadValueLayout
from layouts.core.tiler import Tiler

_K_TILING_WARNING = (
    "with several atoms along K, CuTe's TV layout of C assigns the threads of the later atoms "
    "different elements than partition_C does; .C matches partition_C"
)


def partition_operand(
    chain: OperationChain, mma: MmaAtom, operand_name: str, tensor_layout: Layout
) -> Layout:
    """Partition `tensor_layout`, as `operand_name`, among all threads of `mma`.

    The result has the modes ((thread in atom, (atom row, atom column)), (value, (rest, rest,
    ...))), like CuTe's `thrfrg_A`, `thrfrg_B` and `thrfrg_C`.
    """
    axes, operand = OPERAND_MODES[operand_name], mma.get_operand_traits(operand_name)
    permuted = chain.divide("logical", tensor_layout, tuple(mma.tiler[axis] for axis in axes))
    atom_tiles = chain.divide(
        "zipped", permuted, tuple(make_1d_layout(mma.traits.shape[axis]) for axis in axes)
    )
    tv_tiles = chain.compose(atom_tiles, (operand.layout, None))
    atom_tv, rest_mode = tv_tiles.modes
    atom_tiler = tuple(make_1d_layout(mma.thread_layout.extents[1 + axis]) for axis in axes)
    atom_mode, value_rest = chain.divide("zipped", rest_mode, atom_tiler).modes
    thread_mode, value_mode = atom_tv.modes
    return tv_tiles.replace_modes(
        concatenate_layouts(
            [
                concatenate_layouts([thread_mode, atom_mode]),
                concatenate_layouts([value_mode, value_rest]),
            ]
        )
    )


def make_slot_layout(mma: MmaAtom, operand_name: str) -> Layout:
    """Map a coordinate of `mma.thread_layout` to its slot for `operand_name`.

    A slot is a 1-D index in the first mode of the result of `partition_operand`.
    """
    extents, strides, stride = mma.thread_layout.extents, [0] * 4, 1
    for mode in (0, *(1 + axis for axis in OPERAND_MODES[operand_name])):
        strides[mode], stride = stride, stride * extents[mode]
    return Layout(extents, tuple(strides))


def _build_operand_tv(
    chain: OperationChain, mma: MmaAtom, operand_name: str, slot_layout: Layout
) -> ThreadValueLayout:
    """Return the (thread index, value) layout of `operand_name` over the tile of `mma`."""
    tile_shape = tuple(mma.tile_shape[axis] for axis in OPERAND_MODES[operand_name])
    thread_mode, value_mode = partition_operand(
        chain, mma, operand_name, make_compact_layout(tile_shape)
    ).modes
    unused_threads = chain.unwrap_result(complement(chain.context, mma.thread_layout))
    inverse_threads = chain.invert(concatenate_layouts([mma.thread_layout, unused_threads]))
    thread_to_coordinate = chain.compose(
        Layout((mma.thread_layout.size, 1), (1, 0)), inverse_threads
    )
    indexed_thread_mode = chain.compose(
        chain.compose(thread_mode, slot_layout), thread_to_coordinate
    )
    return ThreadValueLayout(
        concatenate_layouts([indexed_thread_mode, value_mode]),
        tile_shape,
        repeat_counts=value_mode.modes[1].extents,
        tensor_core_read=mma.traits.get_direct_read(mma.get_operand_traits(operand_name)),
    )


@operation(
    GROUP,
    "make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN, (2,2,1), (32,32,16))",
    PreservedAttributes.NONE,
)
def make_tiled_mma(
    context: Context,
    atom: MmaAtom,
    atom_layout_mnk: Layout | None = None,
    permutation_mnk: Tiler | int | None = None,
    legacy_permutations: Tiler | None = None,
) -> Result[MmaAtom]:
    """An MMA atom repeated over warps and a tile. Has `.A` (MxK), `.B` (NxK) and `.C` (MxN)."""
    require_untiled(atom)
    atom_layout = atom_layout_mnk or Layout((1, 1, 1), (0, 0, 0))
    require_bijection(atom_layout, "the atom layout")
    if atom_layout.rank > 3 or len(get_modes(permutation_mnk)) > 3:
        raise LayoutError("the atom layout and the permutation must have at most 3 modes (M, N, K)")
    atom_layout = concatenate_layouts(
        [*atom_layout.modes, make_1d_layout(1), make_1d_layout(1)][:3]
    )
    chain, legacy_notes = OperationChain(context), tuple[Note, ...]()
    if isinstance(permutation_mnk, Layout):
        covered_extents = [*map(operator.mul, atom.traits.shape, atom_layout.extents)]
        converted = convert_value_layout(
            chain, covered_extents, permutation_mnk, legacy_permutations
        )
        permutation_mnk, legacy_notes = converted.value, converted.notes
    elif legacy_permutations is not None:
        raise LayoutError(
            "a fourth argument is valid only after a value layout, as before CUTLASS 3.4"
        )
    elif isinstance(permutation_mnk, int):
        permutation_mnk = (make_compact_layout(permutation_mnk),)
    permutation = []
    for axis, extent, atom_count, requested_tile in zip(
        "MNK",
        atom.traits.shape,
        atom_layout.extents,
        (*get_modes(permutation_mnk), None, None),
        strict=False,
    ):
        tile = requested_tile or make_1d_layout(extent * atom_count)
        if not isinstance(tile, Layout):
            raise LayoutError(f"the permutation's {axis} mode must be an integer or a layout")
        require_bijection(tile, f"the permutation's {axis} mode")
        if tile.size % (extent * atom_count):
            raise LayoutError(
                f"the tile's {axis} is {tile.size}, not a multiple of the {extent * atom_count} "
                "that "
                f"{atom_count} atoms cover"
            )
        permutation.append(tile)
    thread_layout = chain.unwrap_result(tiled_product(context, atom.traits.thr_id, atom_layout))
    mma = replace(
        atom,
        thread_layout=thread_layout,
        tiler=tuple(permutation),
        base_atom=atom,
        thread_index=None,
    )
    operands = {
        operand_name: annotate_operand(
            _build_operand_tv(chain, mma, operand_name, make_slot_layout(mma, operand_name)),
            format_operand_title(operand_name, mma.entry),
        )
        for operand_name in OPERAND_MODES
    }
    cute_operand_c = operands["C"]
    if atom_layout.extents[2] > 1:
        cute_tv = _build_operand_tv(chain, mma, "C", make_1d_layout(thread_layout.size))
        cute_operand_c = Result(cute_tv, (make_warning(_K_TILING_WARNING),))
    tiled_mma = replace(mma, operands=operands, cute_operand_c=cute_operand_c)
    return chain.build_result(tiled_mma, *legacy_notes)


@operation(GROUP, "tile_shape(SM80_16x8x16_F32F16F16F32_TN)", PreservedAttributes.NONE)
def tile_shape(tiled: Atom) -> Result[IntTuple]:
    """The extents of a tiled MMA's or a tiled copy's tile."""
    return Result(tiled.tile_shape)


@operation(GROUP, "tile_size(SM80_16x8x16_F32F16F16F32_TN, 2)", PreservedAttributes.NONE)
def tile_size(tiled: Atom, mode_idx: int | None = None) -> Result[int]:
    """The extent of one mode of the tile, or the tile's size. Also written `get_tile_size`."""
    if mode_idx is None:
        return Result(product(tiled.tile_shape))
    if not 0 <= mode_idx < len(tiled.tile_shape):
        raise LayoutError(f"the tile {format_tuple(tiled.tile_shape)} has no mode {mode_idx}")
    return Result(tiled.tile_shape[mode_idx])
