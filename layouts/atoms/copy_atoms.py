"""CUTLASS's copy atoms under their C++ names, with layouts in units of bits."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from layouts.atoms.traits import (
    AtomEntry,
    CopyTraits,
    TemplateArguments,
    make_constant_builder,
    make_dsl_enum,
    make_dsl_op,
)
from layouts.core.arrays import IndexArray
from layouts.core.errors import LayoutError
from layouts.core.layout import Layout, concatenate_layouts, make_flat_layout

TMEM_LANE_STRIDE_BITS = 1 << 21  # the address stride between tensor-memory lanes, in bits
UNIVERSAL_COPY_WIDTHS = tuple(range(1, 1025))
CP_ASYNC_INSTRUCTIONS = {"ALWAYS": "cp.async.ca", "GLOBAL": "cp.async.cg"}
CP_ASYNC_WIDTHS = {"ALWAYS": (32, 64, 128), "GLOBAL": (128,)}


def _make_tv_layout(
    thread_leaves: list[tuple[int, int]], value_leaves: list[tuple[int, int]]
) -> Layout:
    """Build a (thread, value) layout from (extent, stride) leaves, omitting extents of 1."""
    return concatenate_layouts(
        make_flat_layout([leaf for leaf in mode_leaves if leaf[0] > 1])
        for mode_leaves in (thread_leaves, value_leaves)
    )


def make_vector_traits(bits: int, traits: CopyTraits) -> CopyTraits:
    """Return `traits` with layouts in which one thread copies `bits` contiguous bits."""
    layout = Layout((1, bits), (0, 1))
    return replace(traits, src=layout, dst=layout, bits=bits)


def make_auto_vectorizing_traits(max_bits: int) -> CopyTraits:
    """Return the traits of a one-element atom that vectorizes up to `max_bits`."""
    scalar_layout = Layout((1, 1), (0, 0))
    return CopyTraits(scalar_layout, scalar_layout, max_bits)


def _build_typed_traits(
    name: str, traits: CopyTraits, template_arguments: TemplateArguments
) -> CopyTraits:
    """Return `traits` with the width of the first type in `template_arguments`."""
    if not template_arguments.dtypes:
        raise LayoutError(f"{name} requires a type argument, as in {name}<uint128_t>")
    return make_vector_traits(template_arguments.dtypes[0].bits, traits)


def _build_aligned_traits(template_arguments: TemplateArguments) -> CopyTraits:
    """Return the traits of `AutoVectorizingCopyWithAssumedAlignment<bits>`."""
    alignment_bits = template_arguments.integers[0] if template_arguments.integers else 128
    if alignment_bits not in (8, 16, 32, 64, 128, 256):
        raise LayoutError(
            f"the assumed alignment must be 8, 16, 32, 64, 128 or 256 bits, not {alignment_bits}"
        )
    return make_auto_vectorizing_traits(alignment_bits)


def _iter_thread_copies() -> Iterator[AtomEntry]:
    """Yield the single-thread copies: cp.async, universal, auto-vectorizing and 256-bit."""
    for (cache_mode, widths), suffix in itertools.product(CP_ASYNC_WIDTHS.items(), ("", "_ZFILL")):
        op = make_dsl_op("cpasync.CopyG2SOp", make_dsl_enum(f"LoadCacheMode.{cache_mode}"))
        name = f"SM80_CP_ASYNC_CACHE{cache_mode}{suffix}"
        traits = CopyTraits(
            None,
            None,
            0,
            instruction=CP_ASYNC_INSTRUCTIONS[cache_mode],
            dsl_op=op,
            allowed_widths=widths,
        )
        yield AtomEntry(
            name,
            "copy",
            "cp.async",
            "sm_80",
            partial(_build_typed_traits, name, traits),
            "<uint128_t>",
        )
    universal_traits = CopyTraits(
        None, None, 0, dsl_op=make_dsl_op("CopyUniversalOp"), allowed_widths=UNIVERSAL_COPY_WIDTHS
    )
    build_traits = partial(_build_typed_traits, "UniversalCopy", universal_traits)
    yield AtomEntry("UniversalCopy", "copy", "universal copy", "sm_50", build_traits, "<uint128_t>")
    family = "auto-vectorizing copy"
    yield AtomEntry(
        "AutoVectorizingCopyWithAssumedAlignment",
        "copy",
        family,
        "sm_50",
        _build_aligned_traits,
        "<128>",
    )
    for name, bits in (("AutoVectorizingCopy", 128), ("DefaultCopy", 8)):
        yield AtomEntry(
            name, "copy", family, "sm_50", make_constant_builder(make_auto_vectorizing_traits(bits))
        )
    wide_traits = make_vector_traits(256, CopyTraits(None, None, 0, has_cost_model=False))
    for direction in ("LOAD", "STORE"):
        name = f"SM100_{direction}_256bit_CACHE_NOALLOCATION"
        yield AtomEntry(name, "copy", "256-bit copy", "sm_100a", make_constant_builder(wide_traits))


def _build_matrix_traits(
    matrix_count: int, chunk_bits: int, is_load: bool, _: TemplateArguments | None
) -> CopyTraits:
    """Return the traits of an ldmatrix or stmatrix of `matrix_count` matrices of 8 rows.

    A `chunk_bits` below the register width of 32 selects the transposing form.
    """
    smem_layout = _make_tv_layout([(8 * matrix_count, 128), (4 // matrix_count, 0)], [(128, 1)])
    register_layout = _make_tv_layout([(32, 32)], [(32, 1), (matrix_count, 1024)])
    if chunk_bits < 32:
        value_leaves = [(chunk_bits, 1), (2, 128), (16 // chunk_bits, 64), (matrix_count, 1024)]
        register_layout = _make_tv_layout([(4, 256), (8, chunk_bits)], value_leaves)
    if chunk_bits == 8 and is_load:
        smem_layout = _make_tv_layout(
            [(2, 128), (2, 1024), (4, 256), (2, 2048 * (matrix_count > 2))], [(128, 1)]
        )
    mnemonic = "ldmatrix" if is_load else "stmatrix"
    op = make_dsl_op(
        f"warp.{'Ld' if is_load else 'St'}Matrix8x8x16bOp", chunk_bits == 16, matrix_count
    )
    src, dst = (smem_layout, register_layout) if is_load else (register_layout, smem_layout)
    return CopyTraits(
        src,
        dst,
        128,
        "dst" if is_load else "src",
        f"{mnemonic}.x{matrix_count}",
        op if chunk_bits > 8 else None,
    )


@functools.cache
def compute_matrix_byte_map(matrix_count: int, chunk_bits: int, is_load: bool) -> IndexArray:
    """Map each [lane, register byte] of ldmatrix or stmatrix to a byte of the matrix rows.

    `chunk_bits` is the number of bits that stay contiguous: 32, or the element width if the
    instruction transposes.
    """
    traits = _build_matrix_traits(matrix_count, chunk_bits, is_load, None)
    smem_layout, register_layout = (traits.src, traits.dst) if is_load else (traits.dst, traits.src)
    assert smem_layout and register_layout
    row_bytes = smem_layout.table()[: 8 * matrix_count, ::8].ravel()
    byte_indices: IndexArray = np.argsort(row_bytes)[register_layout.table()[:, ::8] // 8]
    if chunk_bits == 8 and is_load:  # CuTe's atom swaps these byte pairs after the instruction
        return byte_indices.reshape(32, -1, 2, 2, 2).swapaxes(2, 3).reshape(32, -1)
    return byte_indices


def _iter_matrix_copies() -> Iterator[AtomEntry]:
    """Yield the ldmatrix and stmatrix atoms."""
    for matrix_count, chunk_bits, is_load in itertools.product(
        (1, 2, 4), (32, 16, 8), (True, False)
    ):
        if (matrix_count, chunk_bits, is_load) == (1, 8, True):
            continue
        generation = "100a" if chunk_bits == 8 else "75" if is_load else "90"
        suffix = f"{'LDSM' if is_load else 'STSM'}_{'N' if chunk_bits == 32 else 'T'}"
        name = (
            f"SM{generation.rstrip('a')}_U{chunk_bits}x{32 * matrix_count // chunk_bits}_{suffix}"
        )
        build_traits = partial(_build_matrix_traits, matrix_count, chunk_bits, is_load)
        yield AtomEntry(
            name, "copy", "ldmatrix" if is_load else "stmatrix", f"sm_{generation}", build_traits
        )
    for matrix_count, packed_bits in itertools.product((1, 2, 4), (4, 6)):
        name = f"SM100_SU{packed_bits}_DU8x16_x{matrix_count}_LDSM_N"
        yield AtomEntry(
            name,
            "copy",
            "ldmatrix",
            "sm_100a",
            partial(_build_matrix_traits, matrix_count, 32, True),
        )


def _iter_register_copies() -> Iterator[AtomEntry]:
    """Yield the register-to-register atoms: the 2x2 shuffle transposes and movmatrix."""
    pair_layout = Layout((32, 64), (64, 1))
    for xor_mask in (1, 4):
        lane_leaves = [(xor_mask, 64), (2, 32), (16 // xor_mask, 128 * xor_mask)]
        swapped_layout = _make_tv_layout(lane_leaves, [(32, 1), (2, 64 * xor_mask)])
        traits = CopyTraits(pair_layout, swapped_layout, 64, "src", has_cost_model=False)
        yield AtomEntry(
            f"SM50_Shuffle_U32_2x2Trans_XOR{xor_mask}",
            "copy",
            "shuffle",
            "sm_50",
            make_constant_builder(traits),
        )
    word_layout = Layout((32, 32), (32, 1))
    traits = CopyTraits(word_layout, word_layout, 128, has_cost_model=False)
    yield AtomEntry(
        "SM75_U32x1_MOVM_T", "copy", "movmatrix", "sm_75", make_constant_builder(traits)
    )


# tcgen05.ld and tcgen05.st shapes: DSL name -> (C++ name, lane count, bits per lane).
TMEM_SHAPES = {
    "16x256b": ("16dp256b", 16, 256),
    "16x128b": ("16dp128b", 16, 128),
    "16x64b": ("16dp64b", 16, 64),
    "16x32bx2": ("16dp32b", 16, 64),
    "32x32b": ("32dp32b", 32, 32),
}


def make_tmem_register_layout(shape: str, repeat_count: int) -> Layout:
    """Map (thread, register bit) to a bit of the lane-major tensor-memory block.

    `shape` is a key of `TMEM_SHAPES`, and `repeat_count` is the instruction's `.xN`.
    """
    _name, lane_count, lane_bits = TMEM_SHAPES[shape]
    row_bits = lane_bits * repeat_count
    if lane_bits > 64:
        return _make_tv_layout(
            [(4, lane_bits // 4), (8, row_bits)],
            [(lane_bits // 4, 1), (2, 8 * row_bits), (repeat_count, lane_bits)],
        )
    if shape == "16x64b":
        return _make_tv_layout(
            [(2, 8 * row_bits), (2, 32), (8, row_bits)], [(32, 1), (repeat_count, 64)]
        )
    return _make_tv_layout(
        [(lane_count, row_bits), (32 // lane_count, row_bits // 2)], [(32 * repeat_count, 1)]
    )


def _build_tmem_traits(
    shape: str, repeat_count: int, is_packed: bool, is_load: bool, _: TemplateArguments
) -> CopyTraits:
    """Return the traits of a tcgen05.ld or tcgen05.st.

    Every thread of the warp addresses the same tensor-memory block, and has a part of it in its
    registers.
    """
    _name, lane_count, lane_bits = TMEM_SHAPES[shape]
    row_bits = lane_bits * repeat_count
    register_layout = make_tmem_register_layout(shape, repeat_count)
    block_layout = Layout((32, lane_count * row_bits), (0, 1))
    column_layout = Layout((16, row_bits // 16), (1, 32)) if is_packed else Layout(row_bits, 1)
    address_layout = concatenate_layouts([column_layout, Layout(lane_count, TMEM_LANE_STRIDE_BITS)])
    pack_option = "Pack.PACK_16b_IN_32b" if is_load else "Unpack.UNPACK_32b_IN_16b"
    options = [f"Repetition.x{repeat_count}", *([pack_option] if is_packed else [])]
    op = make_dsl_op(
        f"tcgen05.{'Ld' if is_load else 'St'}{shape}Op",
        *(make_dsl_enum(f"tcgen05.{option}") for option in options),
    )
    src, dst = (block_layout, register_layout) if is_load else (register_layout, block_layout)
    return CopyTraits(
        src,
        dst,
        row_bits,
        "src" if is_load else "dst",
        "",
        op,
        address_layout,
        has_cost_model=False,
    )


def _iter_tmem_copies() -> Iterator[AtomEntry]:
    """Yield the tensor-memory load and store atoms."""
    for is_load, (shape, (cpp_shape, _, lane_bits)), log_repeat, is_packed in itertools.product(
        (True, False), TMEM_SHAPES.items(), range(8), (False, True)
    ):
        if (repeat_count := 1 << log_repeat) * lane_bits <= 8192:
            direction = "LOAD" if is_load else "STORE"
            name = f"SM100_TMEM_{direction}_{cpp_shape}{repeat_count}x{'_16b' if is_packed else ''}"
            build_traits = partial(_build_tmem_traits, shape, repeat_count, is_packed, is_load)
            yield AtomEntry(
                name,
                "copy",
                f"TMEM {direction.lower()}",
                "sm_100a",
                build_traits,
                is_listed=repeat_count in (1, 32) and not is_packed,
            )
    for repeat_count in (32, 128):
        build_traits = partial(_build_tmem_traits, "32x32b", repeat_count, False, True)
        yield AtomEntry(
            f"SM100_TMEM_LOAD_STAT_32dp32b{repeat_count}x",
            "copy",
            "TMEM load",
            "sm_103a",
            build_traits,
        )


def _build_utccp_traits(
    lane_count: int,
    bits: int,
    extra_modes: tuple[tuple[int, int, int], ...],
    cta_count: int,
    _: TemplateArguments,
) -> CopyTraits:
    """Return the traits of a tcgen05.cp from shared memory to tensor memory.

    Each of `extra_modes` is (extent, stride in the source, stride in lanes).
    """
    cta_layout = Layout(cta_count, 0)
    source_leaves = [
        (lane_count, 1),
        (bits, lane_count),
        *((extent, source_stride) for extent, source_stride, _ in extra_modes),
    ]
    src = concatenate_layouts([cta_layout, make_flat_layout(source_leaves)])
    dst = concatenate_layouts([cta_layout, Layout(src.size // cta_count, 1)])
    address_leaves = [
        (lane_count, TMEM_LANE_STRIDE_BITS),
        (bits, 1),
        *((extent, lane_stride * TMEM_LANE_STRIDE_BITS) for extent, _, lane_stride in extra_modes),
    ]
    if lane_count == 4:  # one lane in each group of 32
        src = dst = concatenate_layouts([cta_layout, Layout((4, bits), (32, 128))])
        address_leaves[0] = (128, TMEM_LANE_STRIDE_BITS)
    return CopyTraits(
        src if extra_modes else dst,
        dst,
        bits,
        tmem_layout=make_flat_layout(address_leaves),
        has_cost_model=False,
    )


def _build_bulk_traits(
    name: str, cta_count: int, template_arguments: TemplateArguments
) -> CopyTraits:
    """Return the traits of a TMA or bulk copy whose size in bits is its template argument."""
    if not template_arguments.integers:
        raise LayoutError(f"{name} requires its size in bits, as in {name}<1024>")
    bits = template_arguments.integers[0]
    layout = Layout((cta_count, bits), (bits * (cta_count - 1), 1))
    return CopyTraits(layout, layout, bits, has_cost_model=False)


def _iter_cta_copies() -> Iterator[AtomEntry]:
    """Yield the CTA-level copies: tcgen05.cp, TMA and bulk copies."""
    shapes = {
        "128dp256bit": (128, 256, ()),
        "128dp128bit": (128, 128, ()),
        "4dp256bit": (4, 256, ()),
        "4x32dp128bit": (32, 128, ((4, 0, 32),)),
        "2x64dp128bitlw0213": (64, 128, ((2, 0, 64),)),
        "2x64dp128bitlw0123": (32, 128, ((2, 4096, 64), (2, 0, 32))),
    }
    for (name, shape), cta_count in itertools.product(shapes.items(), (1, 2)):
        build_traits = partial(_build_utccp_traits, *shape, cta_count)
        yield AtomEntry(
            f"SM100_UTCCP_{name}_{cta_count}cta", "copy", "shared to TMEM", "sm_100a", build_traits
        )
    load_names = [
        f"LOAD{mode}{multicast}" for mode in ("", "_IM2COL") for multicast in ("", "_MULTICAST")
    ]
    gather_scatter_names = ("LOAD_2D_GATHER4", "LOAD_MULTICAST_2D_GATHER4", "STORE_2D_SCATTER4")
    for name in (
        *(
            f"SM90_TMA_{variant}"
            for variant in (*load_names, "STORE", "STORE_IM2COL", "REDUCE_ADD")
        ),
        "SM90_BULK_COPY_G2S",
        "SM90_BULK_COPY_S2G",
        *(f"SM100_TMA_2SM_{variant}" for variant in load_names),
        *(f"SM100_TMA_{variant}" for variant in gather_scatter_names),
    ):
        architecture = "sm_90" if name.startswith("SM90") else "sm_100a"
        build_traits = partial(_build_bulk_traits, name, 1 + ("2SM" in name))
        yield AtomEntry(name, "copy", "TMA", architecture, build_traits, "<1024>", is_listed=False)


def iter_copy_atoms() -> Iterator[AtomEntry]:
    """Return an iterator over the registry entry of every copy atom."""
    return itertools.chain(
        _iter_matrix_copies(),
        _iter_thread_copies(),
        _iter_register_copies(),
        _iter_tmem_copies(),
        _iter_cta_copies(),
    )
