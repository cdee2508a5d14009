"""Tiled copies: a copy atom replicated over threads and a tile, using the DSL's algebra."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from layouts.algebra import laws
from layouts.algebra.inverses import left_inverse
from layouts.algebra.modes import filter_modes
from layouts.algebra.recast import rescale_layout
from layouts.atoms.atom import CopyAtom, MmaAtom
from layouts.atoms.constructors import (
    COPY_OPERANDS,
    GROUP,
    annotate_operand,
    format_operand_title,
    make_copy_atom,
    require_untiled,
)
from layouts.atoms.copy_atoms import TMEM_LANE_STRIDE_BITS
from layouts.atoms.operation_chain import OperationChain, make_1d_layout
from layouts.atoms.ownership import require_inside_tile
from layouts.atoms.thread_values import make_layout_tv
from layouts.core.context import Context
from layouts.core.dynamic import DYNAMIC_UNIT_STRIDE_MESSAGE, has_dynamic_unit_stride
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import format_tuple, get_modes
from layouts.core.layout import Layout, coalesce_leaves, concatenate_layouts, make_compact_layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.result import Result
from layouts.core.tensor import Tensor, ThreadValueLayout
from layouts.core.tiler import Tiler, get_scatter_layouts, get_tile_extents


def _build_operand_tv(chain: OperationChain, copy: CopyAtom, operand_name: str) -> Layout:
    """Map (thread, (value in atom, atom)) of `operand_name` to an index in the tile of `copy`."""
    reference_layout = copy.get_atom_layout(copy.traits.reference)
    atom_tiles = chain.divide(
        "zipped", copy.layout_tv, tuple(map(make_1d_layout, reference_layout.extents))
    )
    to_reference = chain.compose(chain.invert(reference_layout), copy.get_atom_layout(operand_name))
    atom_tv, rest_tv = chain.compose(atom_tiles, (to_reference, None)).modes
    zipped = concatenate_layouts(
        map(concatenate_layouts, zip(atom_tv.modes, rest_tv.modes, strict=True))
    )
    return chain.coalesce(zipped, (1, (1, 1)))


def partition_operand(
    chain: OperationChain, copy: CopyAtom, operand_name: str, tensor_layout: Layout
) -> Layout:
    """Partition `tensor_layout`, as `operand_name`, among all threads of `copy`.

    The result has the modes (thread, (value, (rest, rest, ...))).
    """
    tiles = chain.divide("zipped", tensor_layout, copy.tiler)
    tv_tiles = chain.compose(tiles, (copy.operands[operand_name].value.layout, None))
    (thread_mode, value_mode), rest_mode = tv_tiles.modes[0].modes, tv_tiles.modes[1]
    return tv_tiles.replace_modes(
        concatenate_layouts([thread_mode, concatenate_layouts([value_mode, rest_mode])])
    )


def build_tiled_copy(
    chain: OperationChain, atom: CopyAtom, tv: Layout, tiler: tuple[Layout, ...]
) -> Result[CopyAtom]:
    """Tile the untiled `atom` with the thread-value layout `tv` over `tiler`."""
    require_untiled(atom)
    atom_extents = atom.get_atom_layout(atom.traits.reference).extents
    for label, tv_extent, atom_extent in zip(
        ("threads", "values per thread"), tv.extents, atom_extents, strict=True
    ):
        if tv_extent % atom_extent:
            raise LayoutError(
                f"{tv_extent} {label} is not a multiple of the {atom_extent} in {atom}"
            )
    # Each multicast CTA spans a whole tile from its own offset, so the last one overhangs.
    checked_layout = tv.modes[1] if atom.entry.family == "TMA" else tv
    require_inside_tile(checked_layout, tuple(mode.size for mode in tiler))
    thread_layout = make_1d_layout(tv.extents[0])
    copy = replace(
        atom,
        thread_layout=thread_layout,
        tiler=tiler,
        layout_tv=tv,
        base_atom=atom,
        thread_index=None,
    )
    operands = {}
    for operand_name in COPY_OPERANDS:
        layout = _build_operand_tv(chain, copy, operand_name)
        operand_tv = ThreadValueLayout(
            layout, copy.tile_shape, atom.dtype, scatter_layouts=get_scatter_layouts(tiler)
        )
        operands[operand_name] = annotate_operand(
            operand_tv, format_operand_title(operand_name, atom.entry)
        )
    return chain.build_result(replace(copy, operands=operands))


def _build_copy_from_tv(
    context: Context, atom: CopyAtom, tv: Result[ThreadValueLayout]
) -> Result[CopyAtom]:
    """Tile `atom` with `tv` over the tile that `tv` indexes."""
    tiler = tuple(map(make_1d_layout, tv.value.tile))
    return build_tiled_copy(OperationChain(context), atom, tv.value.layout, tiler).inherit_notes(
        [tv]
    )


@operation(
    GROUP,
    "make_tiled_copy_tv(Copy_Atom<UniversalCopy<uint128_t>, f16>, (16,8):(8,1), (1,8))",
    PreservedAttributes.NONE,
)
def make_tiled_copy_tv(
    context: Context, atom: CopyAtom, thr_layout: Layout, val_layout: Layout | None = None
) -> Result[CopyAtom]:
    """A copy atom tiled by a thread layout and a value layout. Has `.src` and `.dst`."""
    return _build_copy_from_tv(
        context, atom, make_layout_tv(context, thr_layout, val_layout or make_1d_layout(1))
    )


@operation(
    GROUP,
    "make_tiled_copy(SM75_U32x4_LDSM_N, SM80_16x8x16_F32F16F16F32_TN.A)",
    PreservedAttributes.NONE,
)
def make_tiled_copy(
    context: Context,
    atom: CopyAtom,
    layout_tv: Layout | ThreadValueLayout,
    tiler_mn: Tiler | None = None,
) -> Result[CopyAtom]:
    """A copy atom tiled by a thread-value layout, such as an MMA's operand. As in C++, a plain
    layout with no tiler is a layout of threads, each with one value.
    """
    if tiler_mn is None and isinstance(layout_tv, Layout):
        return make_tiled_copy_tv(context, atom, layout_tv)
    if layout_tv.rank != 2:
        raise LayoutError("layout_tv must be a layout with two modes, (thread, value)")
    if tiler_mn is None:
        assert isinstance(layout_tv, ThreadValueLayout)
        return _build_copy_from_tv(context, atom, Result(layout_tv))
    tiler = tuple(map(_to_mode_layout, get_modes(tiler_mn)))
    tv = layout_tv if isinstance(layout_tv, Layout) else layout_tv.layout
    return build_tiled_copy(OperationChain(context), atom, tv, tiler)


def _to_mode_layout(mode: Tiler | None) -> Layout:
    """Convert one `mode` of a tiler to a layout."""
    return mode if isinstance(mode, Layout) else make_1d_layout(get_tile_extents((mode,))[0])


def _register_mma_operand_copy(operand_name: str) -> None:
    """Register `make_tiled_copy_X` for the MMA operand X = `operand_name`."""

    def make_copy_for_mma(context: Context, atom: CopyAtom, tiled_mma: MmaAtom) -> Result[CopyAtom]:
        return _build_copy_from_tv(
            context,
            atom,
            tiled_mma.get_cute_operand(operand_name) or tiled_mma.operands[operand_name],
        )

    make_copy_for_mma.__doc__ = (
        f"A copy atom tiled by the thread-value layout of an MMA's operand {operand_name}."
    )
    example_atoms = {"A": "SM75_U32x4_LDSM_N", "B": "SM75_U32x2_LDSM_N", "C": "SM90_U32x2_STSM_N"}
    example = (
        f"make_tiled_copy_{operand_name}({example_atoms[operand_name]}, "
        "SM80_16x8x16_F32F16F16F32_TN)"
    )
    operation(GROUP, example, PreservedAttributes.NONE, name=f"make_tiled_copy_{operand_name}")(
        make_copy_for_mma
    )


def _register_copy_operand_copy(operand_name: str) -> None:
    """Register `make_tiled_copy_S` or `make_tiled_copy_D`, for `operand_name` "src" or "dst"."""

    def make_copy_for_copy(
        context: Context, atom: CopyAtom, tiled_copy: CopyAtom
    ) -> Result[CopyAtom]:
        tv = tiled_copy.operands[operand_name].value.layout
        return build_tiled_copy(OperationChain(context), atom, tv, tiled_copy.tiler)

    make_copy_for_copy.__doc__ = (
        f"A copy atom tiled by the {COPY_OPERANDS[operand_name]} layout of another tiled copy."
    )
    name = f"make_tiled_copy_{operand_name[0].upper()}"
    example = f"{name}(UniversalCopy<uint32_t>, SM75_U32x4_LDSM_N)"
    operation(GROUP, example, PreservedAttributes.NONE, name=name)(make_copy_for_copy)


for _operand_name in "ABC":
    _register_mma_operand_copy(_operand_name)
for _operand_name in COPY_OPERANDS:
    _register_copy_operand_copy(_operand_name)


def _build_minimal_copy(
    chain: OperationChain, atom: CopyAtom, tv: Layout, extents: tuple[int, ...]
) -> Result[CopyAtom]:
    """Build the tiled copy whose tile is only the elements of `extents` that `tv` accesses."""
    context, full_tile = chain.context, make_compact_layout(extents)
    projections = (
        Layout(extents, tuple(int(axis == selected_axis) for axis in range(len(extents))))
        for selected_axis in range(len(extents))
    )
    tiler = tuple(
        chain.unwrap_result(filter_modes(context, chain.compose(projection, tv)))
        for projection in projections
    )
    to_tile = chain.unwrap_result(left_inverse(context, chain.compose(full_tile, tiler)))
    return build_tiled_copy(chain, atom, chain.compose(to_tile, tv), tiler)


@operation(
    GROUP,
    "make_tiled_copy_C_atom(SM90_U32x1_STSM_N, SM80_16x8x16_F32F16F16F32_TN)",
    PreservedAttributes.NONE,
    name="make_tiled_copy_C_atom",
)
def make_tiled_copy_c_atom(context: Context, atom: CopyAtom, mma: MmaAtom) -> Result[CopyAtom]:
    """The smallest tiled copy that moves the first registers of each thread's accumulator."""
    operand = mma.get_cute_operand("C") or mma.operands["C"]
    accumulator_tv, chain = operand.value, OperationChain(context)
    value_count = atom.atom_layouts[0].extents[1]
    if value_count > accumulator_tv.extents[1]:
        raise LayoutError(
            f"{atom} copies {value_count} values per thread, but operand C has "
            f"{accumulator_tv.extents[1]}"
        )
    tv = chain.compose(
        accumulator_tv.layout, make_compact_layout((accumulator_tv.extents[0], value_count))
    )
    return _build_minimal_copy(chain, atom, tv, accumulator_tv.tile).inherit_notes([operand])


@operation(
    GROUP,
    "make_cotiled_copy(UniversalCopy<uint32_t>, (32,2):(2,1), (8,8):(8,1))",
    PreservedAttributes.NONE,
)
def make_cotiled_copy(
    context: Context, atom: CopyAtom, atom_layout_tv: Layout, data_layout: Layout
) -> Result[CopyAtom]:
    """A tiled copy from a layout that maps (thread, value) to offsets in `data_layout`."""
    if atom_layout_tv.rank != 2:
        raise LayoutError("atom_layout_tv must be a layout with two modes, (thread, value)")
    chain = OperationChain(context)
    inverse = concatenate_layouts(
        [chain.unwrap_result(left_inverse(context, data_layout)), make_1d_layout(1)]
    )
    tv = chain.compose(inverse, atom_layout_tv)
    expected_offsets, data_indices = atom_layout_tv.modes[1], tv.modes[1]
    sample_indices = laws.sample_indices(expected_offsets)
    element_indices = data_indices.evaluate_at_index(sample_indices) % data_layout.size
    actual_offsets = data_layout.evaluate_at_index(element_indices)
    is_missing = actual_offsets != expected_offsets.evaluate_at_index(sample_indices)
    if is_missing.any():
        offset = expected_offsets(int(sample_indices[is_missing.argmax()]))
        raise LayoutError(f"{atom} accesses offset {offset}, which is not in {data_layout}")
    return _build_minimal_copy(chain, atom, tv, data_layout.extents)


@operation(
    GROUP,
    "make_tmem_copy(SM100_TMEM_LOAD_32dp32b4x, tmem_ptr[32b](0) o (128,16):(65536,1))",
    PreservedAttributes.NONE,
)
def make_tmem_copy(context: Context, atom: CopyAtom, tmem_tensor: Tensor) -> Result[CopyAtom]:
    """A copy between tensor memory and the registers of four warps, or from shared memory into
    tensor memory. The latter is also written `make_utccp_copy` and `make_s2t_copy`.
    """
    tmem_tensor.require_space("tmem", "make_tmem_copy")
    address_layout, dtype = atom.traits.tmem_layout, tmem_tensor.pointer.dtype or atom.dtype
    if address_layout is None:
        raise LayoutError(f"{atom} does not access tensor memory")
    chain, thread_count = OperationChain(context), atom.thread_layout.size
    typed_atom = chain.unwrap_result(make_copy_atom(context, atom, dtype))
    value_layout = chain.coalesce(
        chain.unwrap_result(rescale_layout(context, address_layout, 1, dtype.bits))
    )
    # Each warp accesses its own 32 lanes.
    thread_layout = (
        Layout((32, 4), (0, 32 * TMEM_LANE_STRIDE_BITS // dtype.bits))
        if thread_count == 32
        else Layout(thread_count, 0)
    )
    tv = concatenate_layouts([thread_layout, value_layout])
    return make_cotiled_copy(context, typed_atom, tv, tmem_tensor.layout.strided_part).add_notes(
        *chain.broken_laws
    )


@operation(
    GROUP,
    "require_copy((4,2):(1,8), (4,2), Copy_Atom<UniversalCopy<uint128_t>, f32>)",
    PreservedAttributes.NONE,
)
def require_copy(src: Tensor, dst: Tensor, atom: CopyAtom | None = None) -> Result[Tensor]:
    """Returns `dst` if CuTe's `copy` would compile, and otherwise reports the error."""
    operand_layouts = {"source": src.mapping, "destination": dst.mapping}
    rest_sizes = [
        operand_layout.size // operand_layout.extents[0]
        if atom and operand_layout.rank > 1
        else operand_layout.size
        for operand_layout in operand_layouts.values()
    ]
    if rest_sizes[0] != rest_sizes[1]:
        raise LayoutError(
            f"the source has the shape {format_tuple(src.extents)} and the destination "
            f"{format_tuple(dst.extents)}, so their element counts differ"
        )
    for (label, layout), atom_layout in zip(
        operand_layouts.items(), atom.atom_layouts if atom else (), strict=False
    ):
        assert atom
        value_count = atom_layout.extents[1]
        value_mode = layout.modes[0] if layout.rank > 1 else layout
        if value_mode.size % value_count:
            raise LayoutError(
                f"{atom.entry.name} copies {value_count} values per instruction, but the first "
                "mode of the "
                f"{label} has {value_mode.size}"
            )
        # The elements of one register must be adjacent, even if the instruction gathers several
        # registers.
        vector_length = next(
            (extent for extent, stride in coalesce_leaves(atom_layout.modes[1]) if stride == 1), 1
        )
        if "matrix" in atom.traits.instruction and label != COPY_OPERANDS[atom.primary_operand]:
            vector_length = max(32 // atom.dtype.bits, 1)
        if (
            not isinstance(value_mode.offset, tuple)
            and (np.diff(value_mode.evaluate_at_index(np.arange(vector_length))) != 1).any()
        ):
            raise LayoutError(
                f"{atom.entry.name} copies {vector_length} adjacent elements per instruction, but "
                f"they are not adjacent in the {label}'s mode {value_mode}"
            )
        if has_dynamic_unit_stride(value_mode, vector_length):
            raise LayoutError(f"in the {label}, {atom.entry.name} {DYNAMIC_UNIT_STRIDE_MESSAGE}")
    return Result(dst)
