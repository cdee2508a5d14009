"""Triton's encodings of tensors in shared memory and in tensor memory."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, replace

from layouts.core.dtypes import DType, make_bits_dtype
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import to_linear_index
from layouts.core.linear_layout import LinearLayout
from layouts.core.pointer import Pointer
from layouts.core.result import Result, make_info
from layouts.core.table import Table
from layouts.core.tensor import Tensor
from layouts.descriptors.shared_tile import CHUNK_BYTES
from layouts.descriptors.tensor_maps import MAX_BOX_EXTENT
from layouts.triton.encoding import (
    MAX_INDEX_BITS,
    BasisAllocator,
    GluonEncoding,
    Sizes,
    Vectors,
    compute_log2,
    compute_spanned_shape,
    format_as_list,
    invert_bases,
    require_condition,
    require_permutation,
    require_powers_of_two,
    require_rank,
    require_single_cta,
    require_valid_bases,
)

_ROW_BYTES = 128

_SUBSLICE_NOTE = "the type does not specify the subslice's offset, so offset 0 is assumed"


def _invert_offset_bases(bases: list[Sizes], shape: Sizes) -> list[list[int]]:
    """Return, for each dimension of `shape`, the offset of each bit of its coordinate.

    `bases` has the coordinate of each offset bit. Raise LayoutError unless every element has
    exactly one offset.
    """
    inverse = invert_bases([to_linear_index(basis, shape) for basis in bases])
    require_condition(
        1 << len(inverse) == math.prod(shape),
        "the bases are not surjective: some elements have no offset",
    )
    require_condition(
        len(inverse) == sum(map(any, bases)),
        "the bases are not injective: some elements have several offsets",
    )
    offsets = iter(inverse.values())
    return [[next(offsets) for _ in range(compute_log2(extent))] for extent in shape]


class MemoryEncoding(GluonEncoding):
    """The base class of the shared-memory and tensor-memory encodings.

    Triton maps an offset to a coordinate. The table built here maps a coordinate to an offset, as
    CuTe does.
    """

    @property
    def tensor_rank(self) -> int:
        return len(self.natural_shape)

    @abstractmethod
    def build_bases(self, shape: Sizes) -> list[Sizes]:
        """Return the coordinate in `shape` of each offset bit. A zero basis is padding."""

    def build_linear_layout(
        self, shape: Sizes, dtype: DType | None, allocation_shape: Sizes
    ) -> LinearLayout:
        """Return the linear layout from a coordinate in `shape` to an offset.

        If `shape` has one more dimension than the encoding, the first indexes pipeline stages.
        """
        rank = self.tensor_rank
        require_rank(rank + (len(shape) > rank), **{"the tensor": shape})
        stage_extents, tile_shape = shape[:-rank], shape[-rank:]
        buffer_shape = (allocation_shape or shape)[-rank:]
        require_rank(rank, **{"the buffer": buffer_shape})
        require_powers_of_two("the tensor's shape", tile_shape + buffer_shape)
        require_condition(
            all(map(int.__le__, tile_shape, buffer_shape)), "the tensor is larger than its buffer"
        )
        size = math.prod(stage_extents + buffer_shape)
        require_condition(
            0 < size <= 1 << MAX_INDEX_BITS, f"a buffer must have 1 to 2^{MAX_INDEX_BITS} elements"
        )
        bases = self.build_bases(buffer_shape)
        modes = [
            [1 << len(bases) + bit for bit in range((stage_count - 1).bit_length())]
            for stage_count in stage_extents
        ]
        offsets = _invert_offset_bases(bases, buffer_shape)
        modes += [
            bit_offsets[: compute_log2(extent)]
            for bit_offsets, extent in zip(offsets, tile_shape, strict=True)
        ]
        return LinearLayout(shape, tuple(map(tuple, modes)), dtype)

    def build_table(
        self, shape: Sizes, dtype: DType | None, allocation_shape: Sizes = ()
    ) -> Result[Table]:
        linear_layout = self.build_linear_layout(shape, dtype, allocation_shape)
        buffer_shape = (allocation_shape or shape)[-self.tensor_rank :]
        notes = [
            make_info(
                f"Triton's bases: offset {format_as_list(tuple(self.build_bases(buffer_shape)))}"
            )
        ]
        if buffer_shape != shape[-self.tensor_rank :]:
            notes.append(make_info(_SUBSLICE_NOTE))
        if linear_layout.layout is None:
            return Result(
                linear_layout, (*notes, make_info(linear_layout.make_no_layout_error().message))
            )
        pointer = Pointer(dtype, "smem", is_placeholder=True)
        return Result(Tensor(pointer, linear_layout.layout), tuple(notes))


def _make_swizzled_basis(row_basis: Sizes, dim: int, xor_value: int) -> Sizes:
    """Return `row_basis` for a row whose coordinates along `dim` are XORed with `xor_value`."""
    return (*row_basis[:dim], xor_value, *row_basis[dim + 1 :])


@dataclass(frozen=True)
class SwizzledSharedEncoding(MemoryEncoding):
    """Triton's `#ttg.swizzled_shared`: vectors of `vec` elements, XORed with the row's phase."""

    vec: int
    per_phase: int
    max_phase: int
    order: Sizes
    cga_layout: Vectors = ()

    ttgir_name, gluon_name = "swizzled_shared", "SwizzledSharedLayout"
    ttgir_keys = {"vec": "vec", "perPhase": "per_phase", "maxPhase": "max_phase", "order": "order"}

    def __post_init__(self) -> None:
        for key, size in list(self.get_ttgir_fields().items())[:3]:
            require_powers_of_two(key, [size])
        require_rank(len(self.order))
        require_permutation(self.order)
        require_single_cta(self.cga_layout)

    @property
    def natural_shape(self) -> Sizes:
        extents = (self.vec * self.max_phase, self.per_phase * self.max_phase)
        extent_by_dim = dict(zip(self.order, extents, strict=False))
        return tuple(extent_by_dim.get(dim, 1) for dim in range(len(self.order)))

    def compute_phase(self, row: int) -> int:
        """Return the value that is XORed into the vector indices of `row`."""
        return row // self.per_phase % self.max_phase

    def build_bases(self, shape: Sizes) -> list[Sizes]:
        allocator, inner_dim = BasisAllocator(len(shape)), self.order[0]
        column_bases = allocator.fill_shape(shape, [inner_dim])
        row_bases = [
            _make_swizzled_basis(
                basis, inner_dim, self.vec * self.compute_phase(max(basis)) % shape[inner_dim]
            )
            for basis in allocator.fill_shape(shape, self.order[1:2])
        ]
        return column_bases + row_bases + allocator.fill_shape(shape, self.order)


@dataclass(frozen=True)
class RotatingSharedEncoding(SwizzledSharedEncoding):
    """AMD's rotating swizzle, which also XORs each phase with the index of its phase cycle."""

    ttgir_name, gluon_name = "amd_rotating_shared", ""

    def compute_phase(self, row: int) -> int:
        return super().compute_phase(row) ^ super().compute_phase(row // self.max_phase)


@dataclass(frozen=True)
class NvmmaSharedEncoding(MemoryEncoding):
    """The layout that TMA writes and wgmma reads: consecutive boxes as wide as the swizzle."""

    swizzle_byte_width: int
    element_bitwidth: int
    rank: int = 2
    transposed: bool = False
    fp4_padded: bool = False
    cga_layout: Vectors = ()

    ttgir_name, gluon_name = "nvmma_shared", "NVMMASharedLayout"
    ttgir_keys = {
        "swizzlingByteWidth": "swizzle_byte_width",
        "transposed": "transposed",
        "elementBitWidth": "element_bitwidth",
        "fp4Padded": "fp4_padded",
        "rank": "rank",
    }

    def __post_init__(self) -> None:
        swizzle_bytes, bits = self.swizzle_byte_width, self.element_bitwidth
        require_condition(
            swizzle_bytes in (0, 32, 64, 128), "swizzlingByteWidth must be 0, 32, 64 or 128"
        )
        require_condition(bits in (8, 16, 32, 64), "elementBitWidth must be 8, 16, 32 or 64")
        require_rank(self.rank)
        require_condition(
            self.rank > 1 or not swizzle_bytes, "a swizzle requires at least 2 dimensions"
        )
        require_condition(
            self.rank < 3 or not self.transposed, "transposed is supported only up to rank 2"
        )
        require_condition(
            not self.fp4_padded or (swizzle_bytes, bits) == (128, 8),
            "fp4Padded needs 8-bit elements and the 128-byte swizzle",
        )
        require_single_cta(self.cga_layout)

    def get_explicit_fields(self) -> dict[str, object]:
        # TTGIR requires this key
        return super().get_explicit_fields() | {"transposed": self.transposed}

    @property
    def _contiguous_dim(self) -> int:
        return 0 if self.transposed else self.rank - 1

    def _to_element_count(self, byte_count: int) -> int:
        """Return the number of elements in `byte_count` bytes.

        Padded FP4 leaves half of each 16-byte chunk empty.
        """
        return byte_count * 8 // self.element_bitwidth >> self.fp4_padded

    @property
    def natural_shape(self) -> Sizes:
        row_length = self._to_element_count(self.swizzle_byte_width or CHUNK_BYTES)
        shape = (*[1] * self.rank, 8, row_length)[-self.rank :]
        return shape[::-1] if self.transposed else shape

    def build_bases(self, shape: Sizes) -> list[Sizes]:
        allocator = BasisAllocator(self.rank)
        inner_dim, swizzle_bytes = self._contiguous_dim, self.swizzle_byte_width
        box = [min(extent, MAX_BOX_EXTENT) for extent in shape]
        row_major_order = range(self.rank)[::-1]
        if not swizzle_bytes:
            box_bases = allocator.fill_shape(box, [inner_dim, *row_major_order])
            return box_bases + allocator.fill_shape(shape, row_major_order)
        box[inner_dim] = self._to_element_count(swizzle_bytes)
        if shape[inner_dim] < box[inner_dim] or math.prod(box) < 8 * box[inner_dim]:
            raise LayoutError(
                f"the {swizzle_bytes}-byte swizzle needs at least 8 rows of {box[inner_dim]} "
                "elements, "
                f"but the tensor is {format_as_list(shape)}"
            )
        column_bases = allocator.fill_shape(box, [inner_dim])
        column_bases[3:3] = [(0,) * self.rank] if self.fp4_padded else []
        # The hardware XORs the index of the 128-byte row into the index of the 16-byte chunk.
        row_bases = [
            _make_swizzled_basis(
                row_basis,
                inner_dim,
                (swizzle_bytes << bit)
                // _ROW_BYTES
                * self._to_element_count(CHUNK_BYTES)
                % box[inner_dim],
            )
            for bit, row_basis in enumerate(allocator.fill_shape(box, row_major_order))
        ]
        return column_bases + row_bases + allocator.fill_shape(shape, range(self.rank))

    def build_table(
        self, shape: Sizes, dtype: DType | None, allocation_shape: Sizes = ()
    ) -> Result[Table]:
        return super().build_table(
            shape, dtype or make_bits_dtype(self.element_bitwidth), allocation_shape
        )


@dataclass(frozen=True)
class SharedLinearEncoding(MemoryEncoding):
    """Triton's `#ttg.shared_linear`: an explicit coordinate for each bit of the offset."""

    offset_bases: Vectors
    block_bases: Vectors = ()
    alignment: int = 16

    ttgir_name, gluon_name = "shared_linear", "SharedLinearLayout"
    ttgir_keys = {"offset": "offset_bases", "block": "block_bases", "alignment": "alignment"}

    def __post_init__(self) -> None:
        require_valid_bases(self.offset_bases)
        require_single_cta(self.block_bases)

    def __str__(self) -> str:
        bases_text = format_as_list(self.offset_bases)
        return f"#ttg.shared_linear<{{offset = {bases_text}}}, alignment = {self.alignment}>"

    @property
    def natural_shape(self) -> Sizes:
        return compute_spanned_shape(self.offset_bases, len(self.offset_bases[0]))

    def build_bases(self, shape: Sizes) -> list[Sizes]:
        require_condition(
            shape == self.natural_shape,
            f"the bases span the shape {format_as_list(self.natural_shape)}, not "
            f"{format_as_list(shape)}",
        )
        return list(self.offset_bases)


@dataclass(frozen=True)
class PaddedSharedEncoding(MemoryEncoding):
    """Triton's `#ttg.padded_shared`: a linear layout with padding after each interval."""

    interval_padding_pairs: Vectors
    offset_bases: Vectors
    cga_layout: Vectors = ()
    shape: Sizes = ()

    ttgir_name, gluon_name = "padded_shared", "PaddedSharedLayout"
    ttgir_keys = {"offset": "offset_bases", "block": "cga_layout"}

    def __post_init__(self) -> None:
        require_valid_bases(self.offset_bases)
        require_single_cta(self.cga_layout)
        for pair in self.interval_padding_pairs:
            require_condition(len(pair) == 2, "each padding must be a pair (interval, padding)")
            require_powers_of_two("a padding", pair)

    def __str__(self) -> str:
        pairs_text = ", ".join("{}:+{}".format(*pair) for pair in self.interval_padding_pairs)
        bases_text = format_as_list(self.offset_bases)
        return f"#ttg.padded_shared<[{pairs_text}] {{offset = {bases_text}, block = []}}>"

    @property
    def natural_shape(self) -> Sizes:
        return SharedLinearEncoding(self.offset_bases).natural_shape

    def build_bases(self, shape: Sizes) -> list[Sizes]:
        return SharedLinearEncoding(self.offset_bases).build_bases(shape)

    def build_table(
        self, shape: Sizes, dtype: DType | None, allocation_shape: Sizes = ()
    ) -> Result[Table]:
        unpadded = super().build_table(shape, dtype, allocation_shape)
        tensor = unpadded.value
        if not isinstance(tensor, Tensor) or tensor.layout.swizzle:
            raise LayoutError("a padded layout whose bases share a bit is not supported")
        pairs = self.interval_padding_pairs
        padded = self.build_linear_layout(shape, dtype, allocation_shape).to_strided_layout(
            lambda offset: offset + sum(offset // interval * padding for interval, padding in pairs)
        )
        return unpadded.replace_value(replace(tensor, layout=padded))


@dataclass(frozen=True)
class TensorMemoryEncoding(MemoryEncoding):
    """The encoding of a Blackwell accumulator in tensor memory.

    In the result of `build_bases`, the lowest seven bits of an offset are its lane.
    """

    block: Sizes
    col_stride: int
    cga_layout: Vectors = ()
    two_ctas: bool = False

    ttgir_name, gluon_name = "tensor_memory_encoding", "nvidia.blackwell.TensorMemoryLayout"
    ttgir_keys = {"colStride": "col_stride", "twoCTAs": "two_ctas"}

    def __post_init__(self) -> None:
        require_condition(
            len(self.block) == 2 and self.block[0] in (64, 128), "blockM must be 64 or 128"
        )
        require_powers_of_two("blockN and colStride", (self.block[1], self.col_stride))
        require_single_cta(self.cga_layout + (((),) if self.two_ctas else ()))

    def __str__(self) -> str:
        return "#ttng.tensor_memory_encoding<blockM = {}, blockN = {}, colStride = {}>".format(
            *self.block, self.col_stride
        )

    @property
    def natural_shape(self) -> Sizes:
        return self.block

    def build_bases(self, shape: Sizes) -> list[Sizes]:
        require_condition(
            shape[0] >= self.block[0],
            f"the tensor has {shape[0]} rows, but blockM is {self.block[0]}",
        )
        allocator = BasisAllocator(2)
        lane_bases = allocator.allocate_dimension(0, self.block[0])
        column_bases = allocator.allocate_dimension(1, min(self.block[1], shape[1]))
        repeat_bases = allocator.fill_shape(shape, (0, 1))
        # a block uses 16 lanes of each warp, and the next block the other 16
        if self.block[0] == 64:
            lane_bases.insert(4, repeat_bases.pop(0) if repeat_bases else (0, 0))
        return lane_bases + [(0, 0)] * compute_log2(self.col_stride) + column_bases + repeat_bases

    def build_table(
        self, shape: Sizes, dtype: DType | None, allocation_shape: Sizes = ()
    ) -> Result[Table]:
        dtype = dtype or make_bits_dtype(32)
        require_condition(dtype.bits <= 32, f"{dtype} is wider than a 32-bit tensor-memory column")
        # As in CuTe, an address is (lane << 16) + column, here in units of elements.
        lane_stride = (32 << 16) // dtype.bits
        layout = self.build_linear_layout(shape, dtype, allocation_shape).to_strided_layout(
            lambda offset: offset % 128 * lane_stride + offset // 128
        )
        notes = [make_info(_SUBSLICE_NOTE)] if allocation_shape[-2:] not in ((), shape[-2:]) else []
        return Result(Tensor(Pointer(dtype, "tmem"), layout), tuple(notes))
