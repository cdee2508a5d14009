"""Triton's distributed encodings, which assign tensor elements to registers."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from layouts.core.dtypes import DType
from layouts.core.int_tuple import format_tuple, to_linear_index
from layouts.core.linear_layout import LinearLayout
from layouts.core.result import Result, make_info
from layouts.core.table import Table
from layouts.core.tensor import ThreadValueLayout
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

AMD_WARP_SIZE = 64


class DistributedBases(NamedTuple):
    """The tensor coordinate of each bit of the register index, lane index and warp index."""

    register: list[Sizes]
    lane: list[Sizes]
    warp: list[Sizes]

    def clamp_to_shape(self, shape: Sizes, *, keep_registers: bool) -> DistributedBases:
        """Return these bases with every basis that lies outside `shape` set to zero.

        A zero basis broadcasts. Such a register basis is removed instead, unless `keep_registers`.
        """

        def is_in_shape(basis: Sizes) -> bool:
            return all(component < extent for component, extent in zip(basis, shape, strict=True))

        register_bases = [basis for basis in self.register if keep_registers or is_in_shape(basis)]
        zero = (0,) * len(shape)
        return DistributedBases(
            *(
                [basis if is_in_shape(basis) else zero for basis in bases]
                for bases in (register_bases, *self[1:])
            )
        )


class DistributedEncoding(GluonEncoding):
    """The base class of the encodings of tensors in registers."""

    is_fragment = False  # True if an instruction fixes the register count, even for a small tensor

    @property
    @abstractmethod
    def tensor_rank(self) -> int: ...

    @abstractmethod
    def build_unclamped_bases(self, shape: Sizes) -> DistributedBases:
        """Return the bases, repeated in registers until they cover `shape`. They may exceed it."""

    def build_bases(self, shape: Sizes) -> DistributedBases:
        """Return the bases for a tensor of `shape`."""
        return self.build_unclamped_bases(shape).clamp_to_shape(
            shape, keep_registers=self.is_fragment
        )

    @property
    def natural_shape(self) -> Sizes:
        return compute_spanned_shape(
            itertools.chain(*self.build_unclamped_bases((1,) * self.tensor_rank)), self.tensor_rank
        )

    def build_table(
        self, shape: Sizes, dtype: DType | None, allocation_shape: Sizes = ()
    ) -> Result[Table]:
        require_rank(self.tensor_rank, **{"the tensor": shape})
        require_powers_of_two("the tensor's shape", shape)
        bases = self.build_bases(shape)
        require_condition(
            sum(map(len, bases)) <= MAX_INDEX_BITS,
            f"the layout exceeds the limit of 2^{MAX_INDEX_BITS} registers",
        )
        modes = tuple(
            tuple(to_linear_index(basis, shape) for basis in mode)
            for mode in (bases.lane + bases.warp, bases.register)
        )
        extents, warp_size = tuple(1 << len(mode) for mode in modes), 1 << len(bases.lane)
        linear_layout = LinearLayout(extents, modes, dtype, shape, warp_size)
        bases_text = "; ".join(
            f"{index_name} {format_as_list(tuple(index_bases))}"
            for index_name, index_bases in bases._asdict().items()
        )
        notes = (
            make_info(
                f"cells are column-major indices into the {format_tuple(shape)} tile, not offsets"
            ),
            make_info(f"Triton's bases: {bases_text}"),
        )
        if linear_layout.layout is None:
            return Result(
                linear_layout, (*notes, make_info(linear_layout.make_no_layout_error().message))
            )
        return Result(
            ThreadValueLayout(linear_layout.layout, shape, dtype, warp_size=warp_size), notes
        )


def _get_row_major_order(rank: int) -> range:
    """Return the dimensions of a tensor of `rank`, from last to first."""
    return range(rank)[::-1]


@dataclass(frozen=True)
class BlockedEncoding(DistributedEncoding):
    """Triton's `#ttg.blocked` encoding, Gluon's `BlockedLayout`."""

    size_per_thread: Sizes
    threads_per_warp: Sizes
    warps_per_cta: Sizes
    order: Sizes
    cga_layout: Vectors = ()

    ttgir_name, gluon_name = "blocked", "BlockedLayout"
    ttgir_keys = {
        "sizePerThread": "size_per_thread",
        "threadsPerWarp": "threads_per_warp",
        "warpsPerCTA": "warps_per_cta",
        "order": "order",
    }

    def __post_init__(self) -> None:
        for key, sizes in self.get_ttgir_fields().items():
            require_rank(len(self.order), **{key: sizes})
            require_powers_of_two(key, sizes * (key != "order"))
        require_permutation(self.order)
        require_single_cta(self.cga_layout)

    @property
    def tensor_rank(self) -> int:
        return len(self.order)

    def build_unclamped_bases(self, shape: Sizes, k_dim: int | None = None) -> DistributedBases:
        """Return the bases that cover `shape`.

        For a dot operand, `k_dim` is the K dimension, all of which is in each thread.
        """
        allocator, order = BasisAllocator(self.tensor_rank), self.order
        thread_shape = tuple(
            shape[k_dim] if dim == k_dim else extent
            for dim, extent in enumerate(self.size_per_thread)
        )
        register = allocator.allocate_dimensions(thread_shape, order)
        lane = allocator.allocate_dimensions(self.threads_per_warp, order, k_dim)
        warp = allocator.allocate_dimensions(self.warps_per_cta, order, k_dim)
        return DistributedBases(register + allocator.fill_shape(shape, order), lane, warp)

    def build_operand_bases(self, shape: Sizes, k_dim: int, _k_width: int) -> DistributedBases:
        """Return the bases of a dot operand whose K dimension is `k_dim`."""
        return self.build_unclamped_bases(shape, k_dim)


@dataclass(frozen=True)
class NvidiaMmaEncoding(DistributedEncoding):
    """The accumulator encoding of mma.sync (version 2) or wgmma (version 3)."""

    version: Sizes
    warps_per_cta: Sizes
    instr_shape: Sizes
    cga_layout: Vectors = ()

    ttgir_name, gluon_name = "nvidia_mma", "NVMMADistributedLayout"
    is_fragment = True
    ttgir_keys = {"warpsPerCTA": "warps_per_cta", "instrShape": "instr_shape"}

    def __post_init__(self) -> None:
        require_condition(
            self.version[:1] in ((2,), (3,)), "only versions 2 and 3 of nvidia_mma are supported"
        )
        require_rank(2, version=self.version)
        require_powers_of_two("warpsPerCTA", self.warps_per_cta)
        require_single_cta(self.cga_layout)
        if self.version[0] == 3:
            require_rank(2, warpsPerCTA=self.warps_per_cta)
            require_condition(
                len(self.instr_shape) == 3
                and self.instr_shape[0] == 16
                and self._warp_tile[1] >= 8,
                "the instrShape of version 3 must be [16, N, K], with N at least 8",
            )
            require_powers_of_two("the N of instrShape", self._warp_tile)
        else:
            require_condition(
                self.tensor_rank in (2, 3), "warpsPerCTA must have 2 dimensions, or 3 with a batch"
            )
            batch = (1,) * (self.tensor_rank - 2)
            require_condition(
                self.instr_shape in ((*batch, 16, 8), (*batch, 8, 8)),
                f"the instrShape of version 2 must be {format_as_list((*batch, 16, 8))}, or have 8 "
                "rows for f64",
            )

    def get_ttgir_fields(self) -> dict[str, Any]:
        major, minor = self.version
        return {"versionMajor": major, "versionMinor": minor} | super().get_ttgir_fields()

    @property
    def tensor_rank(self) -> int:
        return len(self.warps_per_cta)

    @property
    def _warp_tile(self) -> Sizes:
        """The (M, N) extents of one warp's instruction."""
        return self.instr_shape[:2] if self.version[0] == 3 else self.instr_shape[-2:]

    def _build_fragment_bases(
        self, shape: Sizes, inner_dim: int, vector_length: int, warp_tile: Sizes, k_dim: int | None
    ) -> DistributedBases:
        """Return the bases of an MMA fragment that covers `shape`.

        Four lanes have `vector_length` elements each along `inner_dim`, and eight such groups lie
        along the other matrix dimension. `warp_tile` is one warp's instruction, as (outer, inner).
        Warps broadcast along `k_dim`.
        """
        rank = self.tensor_rank
        allocator, outer_dim = BasisAllocator(rank), 2 * rank - 3 - inner_dim
        register = allocator.allocate_dimension(inner_dim, vector_length)
        lane = allocator.allocate_dimension(inner_dim, 4)
        lane += allocator.allocate_dimension(outer_dim, 8)
        register += allocator.allocate_dimension(outer_dim, warp_tile[0] // 8)
        register += allocator.allocate_dimension(inner_dim, warp_tile[1] // (4 * vector_length))
        order = range(rank) if self.version[0] == 3 else _get_row_major_order(rank)
        warp = allocator.allocate_dimensions(self.warps_per_cta, order, k_dim)
        return DistributedBases(
            register + allocator.fill_shape(shape, (inner_dim, outer_dim, *range(rank - 2))),
            lane,
            warp,
        )

    def build_unclamped_bases(self, shape: Sizes) -> DistributedBases:
        return self._build_fragment_bases(shape, self.tensor_rank - 1, 2, self._warp_tile, None)

    def build_operand_bases(self, shape: Sizes, k_dim: int, k_width: int) -> DistributedBases:
        """Return the bases of a dot operand whose K dimension is `k_dim`."""
        is_a = k_dim == self.tensor_rank - 1
        require_condition(is_a or self.version[0] == 2, "wgmma takes only operand 0 from registers")
        row_count = self._warp_tile[0]
        return self._build_fragment_bases(
            shape, k_dim, k_width, (row_count if is_a else 8, k_width * row_count // 2), k_dim
        )


@dataclass(frozen=True)
class AmdMfmaEncoding(DistributedEncoding):
    """The accumulator encoding of AMD's MFMA instructions, Triton's `#ttg.amd_mfma`."""

    version: int
    instr_shape: Sizes
    transposed: bool
    warps_per_cta: Sizes
    element_bitwidth: int = 32
    tiles_per_warp: Sizes = ()
    cga_layout: Vectors = ()

    ttgir_name, gluon_name = "amd_mfma", "amd.AMDMFMALayout"
    is_fragment = True
    ttgir_keys = {
        "version": "version",
        "warpsPerCTA": "warps_per_cta",
        "instrShape": "instr_shape",
        "isTransposed": "transposed",
        "tilesPerWarp": "tiles_per_warp",
        "elementBitWidth": "element_bitwidth",
    }

    def __post_init__(self) -> None:
        require_condition(
            self.tensor_rank in (2, 3), "warpsPerCTA must have 2 dimensions, or 3 with a batch"
        )
        require_rank(self.tensor_rank, tilesPerWarp=self._effective_tiles_per_warp)
        require_powers_of_two("warpsPerCTA", self.warps_per_cta)
        require_powers_of_two("tilesPerWarp", self._effective_tiles_per_warp)
        require_condition(
            self._effective_tiles_per_warp[:-2] in ((), (1,)),
            "tilesPerWarp must be 1 in the batch dimension",
        )
        require_condition(
            self.instr_shape[:2] in ((32, 32), (16, 16), (4, 64), (64, 4)),
            "an MFMA's instrShape must be 32x32, 16x16, 4x64 or 64x4",
        )
        require_condition(self.element_bitwidth in (32, 64), "elementBitWidth must be 32 or 64")
        require_single_cta(self.cga_layout)

    @property
    def tensor_rank(self) -> int:
        return len(self.warps_per_cta)

    @property
    def _effective_tiles_per_warp(self) -> Sizes:
        return self.tiles_per_warp or (1,) * self.tensor_rank

    def _build_fragment_bases(
        self, shape: Sizes, inner_dim: int, vector_length: int, k_dim: int | None
    ) -> DistributedBases:
        """Return the bases of an MFMA fragment that covers `shape`.

        Each lane has `vector_length` elements along `inner_dim`, and the low lane bits index the
        other matrix dimension. Warps broadcast along `k_dim`.
        """
        rank = self.tensor_rank
        allocator, outer_dim = BasisAllocator(rank), 2 * rank - 3 - inner_dim
        warp_tile = (1,) * (rank - 2) + self.instr_shape[:2]
        register = allocator.allocate_dimension(inner_dim, vector_length)
        lane = allocator.allocate_dimension(outer_dim, warp_tile[outer_dim])
        lane += allocator.allocate_dimension(inner_dim, AMD_WARP_SIZE // warp_tile[outer_dim])
        if k_dim is not None and warp_tile[outer_dim] == AMD_WARP_SIZE:
            # a 4x64 or 64x4 MFMA processes 16 blocks at once
            register += allocator.allocate_dimension(k_dim, 16)
        register += allocator.fill_shape(warp_tile if k_dim is None else shape, [inner_dim])
        warp = []
        for dim in _get_row_major_order(rank):
            register += allocator.allocate_dimension(
                dim, 1 if dim == k_dim else self._effective_tiles_per_warp[dim]
            )
            warp += allocator.allocate_dimensions(self.warps_per_cta, [dim], k_dim)
            register += allocator.fill_shape(shape, [dim])
        return DistributedBases(register, lane, warp)

    def build_unclamped_bases(self, shape: Sizes) -> DistributedBases:
        require_condition(
            self.instr_shape[0] < 64 or self.transposed, "a 64x4 result must be transposed"
        )
        inner_dim = self.tensor_rank - 2 + self.transposed
        return self._build_fragment_bases(
            shape, inner_dim, 4 if self.element_bitwidth == 32 else 1, None
        )

    def build_operand_bases(self, shape: Sizes, k_dim: int, k_width: int) -> DistributedBases:
        """Return the bases of a dot operand whose K dimension is `k_dim`."""
        return self._build_fragment_bases(shape, k_dim, k_width, k_dim)


@dataclass(frozen=True)
class DotOperandEncoding(DistributedEncoding):
    """Triton's `#ttg.dot_op`: an operand of a dot whose result has the encoding `parent`.

    Operand 0 is (M, K). Operand 1 is (K, N), whereas CuTe's B is (N, K).
    """

    operand_index: int
    parent: DistributedEncoding
    k_width: int = 0

    ttgir_name, gluon_name = "dot_op", "DotOperandLayout"
    is_fragment = True
    ttgir_keys = {"opIdx": "operand_index", "parent": "parent", "kWidth": "k_width"}

    def __post_init__(self) -> None:
        require_condition(self.operand_index in (0, 1), "opIdx must be 0 or 1")
        require_condition(
            isinstance(self.parent, BlockedEncoding | NvidiaMmaEncoding | AmdMfmaEncoding)
            and self.tensor_rank > 1,
            "a dot_op's parent must be blocked, nvidia_mma or amd_mfma, with at least 2 dimensions",
        )
        require_powers_of_two(
            "kWidth", [] if isinstance(self.parent, BlockedEncoding) else [self.k_width]
        )

    @property
    def tensor_rank(self) -> int:
        return self.parent.tensor_rank

    def build_unclamped_bases(self, shape: Sizes) -> DistributedBases:
        assert isinstance(self.parent, BlockedEncoding | NvidiaMmaEncoding | AmdMfmaEncoding)
        return self.parent.build_operand_bases(
            shape, self.tensor_rank - 1 - self.operand_index, self.k_width
        )


@dataclass(frozen=True)
class SliceEncoding(DistributedEncoding):
    """Triton's `#ttg.slice`: the encoding of `parent` after a reduction along `dim`."""

    dim: int
    parent: DistributedEncoding

    ttgir_name, gluon_name = "slice", "SliceLayout"
    ttgir_keys = {"dim": "dim", "parent": "parent"}

    def __post_init__(self) -> None:
        require_condition(self.tensor_rank, "a slice's parent must have at least 2 dimensions")
        require_condition(
            0 <= self.dim <= self.tensor_rank, f"the slice's parent has no dimension {self.dim}"
        )

    @property
    def tensor_rank(self) -> int:
        return self.parent.tensor_rank - 1

    def _drop_dimension(self, vectors: Iterable[Sizes]) -> list[Sizes]:
        """Return `vectors` without their component `dim`."""
        return [vector[: self.dim] + vector[self.dim + 1 :] for vector in vectors]

    def build_unclamped_bases(self, shape: Sizes) -> DistributedBases:
        parent_bases = self.parent.build_unclamped_bases(
            (*shape[: self.dim], 1, *shape[self.dim :])
        )
        register, lane, warp = map(self._drop_dimension, parent_bases)
        return DistributedBases([basis for basis in register if any(basis)], lane, warp)


@dataclass(frozen=True)
class LinearEncoding(DistributedEncoding):
    """Triton's `#ttg.linear`: explicit bases for the register, lane and warp indices."""

    reg_bases: Vectors
    lane_bases: Vectors
    warp_bases: Vectors
    block_bases: Vectors
    shape: Sizes = ()

    ttgir_name, gluon_name = "linear", "DistributedLinearLayout"
    ttgir_keys = {
        "register": "reg_bases",
        "lane": "lane_bases",
        "warp": "warp_bases",
        "block": "block_bases",
    }

    def __post_init__(self) -> None:
        require_single_cta(self.block_bases)
        require_valid_bases(self._all_bases)
        spanned_shape = compute_spanned_shape(self._all_bases, self.tensor_rank)
        require_condition(
            self.shape in ((), spanned_shape),
            f"the bases span the shape {format_as_list(spanned_shape)}, not "
            f"{format_as_list(self.shape)}",
        )

    @property
    def _all_bases(self) -> Vectors:
        return self.reg_bases + self.lane_bases + self.warp_bases

    @property
    def tensor_rank(self) -> int:
        return len(self._all_bases[0])

    @property
    def is_permutation(self) -> bool:
        """Whether each basis sets at most one bit of the coordinate, as Triton 3.9 requires."""
        return all(
            sum(component.bit_count() for component in basis) <= 1 for basis in self._all_bases
        )

    def build_unclamped_bases(self, shape: Sizes) -> DistributedBases:
        allocator = BasisAllocator(self.tensor_rank)
        allocator.covered_extents = list(compute_spanned_shape(self._all_bases, self.tensor_rank))
        # Repeat along the dimensions in the order in which the register bases first use them.
        register_dims = (
            dim for basis in self.reg_bases for dim, component in enumerate(basis) if component
        )
        repeat_bases = allocator.fill_shape(
            shape, dict.fromkeys((*register_dims, *_get_row_major_order(self.tensor_rank)))
        )
        return DistributedBases(
            [*self.reg_bases, *repeat_bases], [*self.lane_bases], [*self.warp_bases]
        )

    def build_table(
        self, shape: Sizes, dtype: DType | None, allocation_shape: Sizes = ()
    ) -> Result[Table]:
        require_condition(
            self.is_permutation or shape == self.natural_shape,
            "a layout with multi-bit bases requires the shape that they span, "
            f"{format_as_list(self.natural_shape)}",
        )
        spanned_shape = compute_spanned_shape(self._all_bases, self.tensor_rank)
        inverse = invert_bases([to_linear_index(basis, spanned_shape) for basis in self._all_bases])
        require_condition(
            len(inverse) == sum(map(compute_log2, spanned_shape)),
            "the bases are not surjective: some elements belong to no thread",
        )
        return super().build_table(shape, dtype, allocation_shape)
