"""Printing of a layout as Triton code: an equivalent named encoding, or explicit bases."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator

from layouts.core.dtypes import DTYPES, DType
from layouts.core.errors import LayoutError, NoLayoutError
from layouts.core.int_tuple import format_tuple, split_index
from layouts.core.layout import Layout
from layouts.core.linear_layout import WARP_SIZE, LinearLayout, make_linear_layout
from layouts.core.tensor import LayoutWrapper, get_dtype, get_layout, get_tile, get_warp_size
from layouts.triton.distributed import (
    BlockedEncoding,
    DistributedBases,
    DistributedEncoding,
    DotOperandEncoding,
    LinearEncoding,
    NvidiaMmaEncoding,
)
from layouts.triton.encoding import Sizes, compute_log2, invert_bases
from layouts.triton.memory import (
    MemoryEncoding,
    NvmmaSharedEncoding,
    SharedLinearEncoding,
    SwizzledSharedEncoding,
)

_TRITON_TYPE_NAMES = {
    "e4m3": "f8E4M3FN",
    "e5m2": "f8E5M2",
    "tf32": "f32",
    "bool": "i1",
    **{name: name for name in ("f16", "bf16", "f32", "f64")},
}
_MAX_PERMUTED_RANK = 4  # every dimension order is tried up to this rank


def generate_triton_code(value: Layout | LayoutWrapper | LinearLayout) -> str:
    """Return the Gluon constructor and the TTGIR type that are equivalent to `value`.

    A layout without a tile is treated as a shared-memory layout.
    """
    layout, tile, dtype = get_layout(value), get_tile(value), get_dtype(value)
    if getattr(value, "scatter_layouts", ()):
        raise LayoutError("the copy's tile is not contiguous, so its elements have no coordinates")
    linear_layout = make_linear_layout(layout) if layout else value
    assert isinstance(linear_layout, LinearLayout)
    shape, element_type = tile or linear_layout.extents, dtype or DTYPES["f16"]
    if any(extent.bit_count() > 1 for extent in shape):
        raise NoLayoutError(
            f"Triton requires extents that are powers of two, not {format_tuple(shape)}"
        )
    shaped_type = "x".join(
        [*map(str, shape), _TRITON_TYPE_NAMES.get(element_type.name, f"i{element_type.bits}")]
    )
    comments = ["# The element type is not known, so f16 stands for it."] if dtype is None else []
    encoding: DistributedEncoding | MemoryEncoding
    if tile:
        encoding = _find_distributed_encoding(linear_layout, tile, get_warp_size(value))
        ttgir = f"tensor<{shaped_type}, {encoding}>"
    else:
        encoding = _find_shared_encoding(linear_layout, element_type)
        ttgir = f"!ttg.memdesc<{shaped_type}, {encoding}, #ttg.shared_memory, mutable>"
    if isinstance(encoding, LinearEncoding) and not encoding.is_permutation:
        comments.append("# Triton 3.9 refuses this: it wants each basis to be a single bit.")
    return "\n".join([*comments, f"layout = {encoding.gluon_constructor}", ttgir])


def _to_coordinates(indices: Iterable[int], shape: Sizes) -> list[Sizes]:
    return [tuple(split_index(index, shape)) for index in indices]


def _find_distributed_encoding(
    linear_layout: LinearLayout, tile_shape: Sizes, warp_size: int
) -> DistributedEncoding:
    """Return an MMA, dot-operand or blocked encoding equal to `linear_layout`.

    If there is none, return a linear encoding. Raise NoLayoutError unless the layout has whole
    warps and covers exactly `tile_shape`.
    """
    thread_bases, *value_bases = linear_layout.bases
    if len(thread_bases) < compute_log2(warp_size):
        raise NoLayoutError(
            f"Triton requires whole warps, but the layout has {linear_layout.extents[0]} threads"
        )
    all_bases = [*itertools.chain(*linear_layout.bases)]
    tile_size = math.prod(tile_shape)
    if max(all_bases) >= tile_size or len(invert_bases(all_bases)) < compute_log2(tile_size):
        raise NoLayoutError(
            "Triton requires the threads to cover exactly the whole tensor "
            f"{format_tuple(tile_shape)}"
        )
    index_groups = (
        itertools.chain(*value_bases),
        thread_bases[: compute_log2(warp_size)],
        thread_bases[compute_log2(warp_size) :],
    )
    bases = DistributedBases(*(_to_coordinates(indices, tile_shape) for indices in index_groups))
    candidates = itertools.chain(
        _iter_mma_candidates(bases, tile_shape) if warp_size == WARP_SIZE else (),
        _iter_blocked_candidates(bases, tile_shape),
    )
    return next(
        (candidate for candidate in candidates if candidate.build_bases(tile_shape) == bases),
        LinearEncoding(tuple(bases.register), tuple(bases.lane), tuple(bases.warp), (), tile_shape),
    )


def _iter_dimension_permutations(rank: int) -> Iterable[Sizes]:
    """Return every order of `rank` dimensions, or none if `rank` is too large."""
    return itertools.permutations(range(rank)[::-1]) if rank <= _MAX_PERMUTED_RANK else ()


def _iter_blocked_candidates(
    bases: DistributedBases, tile_shape: Sizes
) -> Iterator[DistributedEncoding]:
    """Yield the blocked encodings that might have `bases`.

    Broadcast lanes and warps may be counted along any dimension, so every dimension is tried.
    """
    dims = range(len(tile_shape))
    size_per_thread = tuple(
        min(basis[dim] or tile_shape[dim] for basis in bases.lane + bases.warp) for dim in dims
    )

    def count_per_dimension(index_bases: list[Sizes], broadcast_dim: int) -> Sizes:
        basis_dims = [
            next((dim for dim in dims if basis[dim]), broadcast_dim) for basis in index_bases
        ]
        return tuple(1 << basis_dims.count(dim) for dim in dims)

    for order, lane_broadcast_dim, warp_broadcast_dim in itertools.product(
        _iter_dimension_permutations(len(tile_shape)), dims, dims
    ):
        # a basis with several bits gives a size that is not a power of two
        with contextlib.suppress(LayoutError):
            yield BlockedEncoding(
                size_per_thread,
                count_per_dimension(bases.lane, lane_broadcast_dim),
                count_per_dimension(bases.warp, warp_broadcast_dim),
                order,
            )


def _iter_mma_candidates(
    bases: DistributedBases, tile_shape: Sizes
) -> Iterator[DistributedEncoding]:
    """Yield the NVIDIA accumulator and dot-operand encodings with the warp count of `bases`."""
    warp_bits = len(bases.warp)
    for m_bits in range(warp_bits + 1)[::-1] if len(tile_shape) == 2 else ():
        warps_per_cta = (1 << m_bits, 1 << warp_bits - m_bits)
        parents = [NvidiaMmaEncoding((2, 0), warps_per_cta, (16, 8))]
        parents += [
            NvidiaMmaEncoding((3, 0), warps_per_cta, (16, 8 << n_shift, 16))
            for n_shift in range(6)
            if m_bits > 1
        ]
        yield from parents
        for k_width in (1, 2, 4, 8, 16):
            yield from (DotOperandEncoding(0, parent, k_width) for parent in parents[:2])
            yield DotOperandEncoding(1, parents[0], k_width)


def _find_shared_encoding(linear_layout: LinearLayout, dtype: DType) -> MemoryEncoding:
    """Return a swizzled encoding equal to `linear_layout`, or else a shared linear encoding.

    Raise NoLayoutError unless the layout is a bijection onto its offsets.
    """
    shape, all_bases = linear_layout.extents, [*itertools.chain(*linear_layout.bases)]
    inverse = invert_bases(all_bases)
    if len(inverse) < len(all_bases) or max(all_bases, default=0) >= linear_layout.size:
        raise NoLayoutError(
            "Triton requires a shared layout to be one-to-one with no gaps; for a thread-value "
            "layout, attach its tile with make_tv"
        )
    bases = _to_coordinates(inverse.values(), shape)
    for candidate in _iter_shared_candidates(shape, dtype):
        with contextlib.suppress(LayoutError):  # `shape` is too small for this swizzle
            if candidate.build_bases(shape) == bases:
                return candidate
    return SharedLinearEncoding(tuple(bases))


def _iter_shared_candidates(shape: Sizes, dtype: DType) -> Iterator[MemoryEncoding]:
    """Yield the swizzled encodings to try for `shape` and `dtype`.

    The NVMMA encodings come first, because TMA and wgmma require that encoding by name.
    """
    if len(shape) == 2 and dtype.bits in (8, 16, 32, 64):
        for swizzle_bytes, transposed in itertools.product((128, 64, 32), (False, True)):
            yield NvmmaSharedEncoding(swizzle_bytes, dtype.bits, 2, transposed)
    for order in _iter_dimension_permutations(len(shape)):
        column_bits, row_bits = (*(compute_log2(shape[dim]) for dim in order), 0)[:2]
        for phase_bits in range(min(column_bits, row_bits) + 1):
            bit_counts = itertools.product(
                range(column_bits - phase_bits + 1), range(row_bits - phase_bits + 1)
            )
            yield from (
                SwizzledSharedEncoding(1 << vec_bits, 1 << per_phase_bits, 1 << phase_bits, order)
                for vec_bits, per_phase_bits in bit_counts
            )
