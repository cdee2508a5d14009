"""Computes the footprints of each asynchronous instruction from its operand values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from layouts.core import limits
from layouts.core.errors import HardwareRuleError
from layouts.core.int_tuple import format_tuple
from layouts.descriptors.matrix_descriptor import MMA_K_BITS, MajorMode
from layouts.descriptors.shared_tile import CHUNK_BYTES
from layouts.descriptors.tensor_maps import BOX_ALIGNMENT
from layouts.kernels.ptx.effects import BulkCopy, Tcgen05Mma, TmemCopy, TmemTransfer, WarpgroupMma
from layouts.kernels.ptx.instructions import AddressOperand, Register, ScalarOperand
from layouts.kernels.simulator.issued_instruction import IssuedInstruction, UnknownStateError
from layouts.kernels.simulator.lane_values import (
    U32_MASK,
    UNDEFINED_RESULT,
    UNKNOWN_LAUNCH_SIZE,
    UNSUPPORTED_OPCODE,
    UnknownReason,
)
from layouts.kernels.simulator.launch import Cluster
from layouts.kernels.simulator.memory.constant_bank import ConstantBank
from layouts.kernels.simulator.memory.footprints import (
    SWIZZLE_PERIOD,
    AccessPattern,
    Footprint,
    compute_packed_pattern,
    compute_shared_box_pattern,
    compute_tmem_copy_pattern,
    compute_tmem_fragment_pattern,
    compute_tmem_matrix_pattern,
    compute_tmem_offset,
    locate_global_box,
    locate_k96_matrix,
    locate_shared_matrix,
    make_contiguous_pattern,
)
from layouts.kernels.simulator.memory_map import CTA_RANK_SHIFT, SHARED_OFFSET_MASK

# The bits per element in shared memory for each MMA kind. Two 4-bit elements count as one.
_ELEMENT_BITS_BY_KIND = {
    "f16": 16,
    "tf32": 32,
    **dict.fromkeys(("f8f6f4", "i8", "mxf8f6f4", "mxf4", "mxf4nvf4"), 8),
}
_PACKED_BITS_BY_TYPE_CODE = {3: 6, 4: 6, 5: 4}  # codes of the instruction descriptor
_K96_BIT = 31  # in the instruction descriptor: K is 96 elements of 4 bits
_ABSOLUTE_LBO_BIT = 52  # in a matrix descriptor: the LBO field is an address
_WARPGROUP_SIZE = 128


class InstructionIssuer(NamedTuple):
    """The thread `lane` that issues an asynchronous instruction, with its scalar operands."""

    issued: IssuedInstruction
    lane: int
    cluster: Cluster
    constant_bank: ConstantBank

    @property
    def cta_rank(self) -> int:
        return self.lane // self.cluster.lanes_per_cta

    def get_lane_flags(self, unknown_flags: UnknownReason) -> int:
        """Return this thread's entry of `unknown_flags`."""
        return (
            unknown_flags
            if type(unknown_flags) is int
            else int(unknown_flags[self.lane if len(unknown_flags) > 1 else 0])
        )

    def read_operand(self, operand: ScalarOperand) -> tuple[int, int]:
        """Return the bits and the unknown flags of `operand` in this thread."""
        bits, unknown_flags = self.issued.read_operand(operand)
        return int(bits[self.lane if len(bits) > 1 else 0]), self.get_lane_flags(unknown_flags)

    def read_known_operand(self, operand: ScalarOperand) -> int:
        """Return the bits of `operand` in this thread. Raise UnknownStateError if unknown."""
        bits, unknown_flags = self.read_operand(operand)
        if unknown_flags:
            raise UnknownStateError(unknown_flags)
        return bits

    def may_be_true(self, predicate: ScalarOperand) -> bool:
        """Return whether `predicate`, a register or an immediate, is true or unknown."""
        bits, unknown_flags = self.read_operand(predicate)
        return bool(unknown_flags or bits & (1 if isinstance(predicate, Register) else U32_MASK))

    def resolve_shared_addresses(
        self, address: AddressOperand, cta_mask: ScalarOperand | None, space: str = ""
    ) -> list[int]:
        """Return the shared::cluster address of `address` in each CTA of `cta_mask`.

        If `cta_mask` is None, return one address, which is in this thread's CTA unless `space` is
        shared::cluster.
        """
        shared_address = self.read_known_operand(address) & U32_MASK
        if cta_mask is None and space == "shared::cluster":
            return [shared_address]
        cta_bits = 1 << self.cta_rank if cta_mask is None else self.read_known_operand(cta_mask)
        return [
            rank << CTA_RANK_SHIFT | shared_address & SHARED_OFFSET_MASK
            for rank in range(self.cluster.cta_count)
            if cta_bits >> rank & 1
        ]

    def get_cta_group_bases(self, cta_count: int) -> list[int]:
        """Return the base address of each CTA in this thread's `cta_group` of `cta_count` CTAs."""
        if cta_count > self.cluster.cta_count:
            raise UnknownStateError(UNKNOWN_LAUNCH_SIZE)
        return [
            (self.cta_rank & -cta_count) + index << CTA_RANK_SHIFT for index in range(cta_count)
        ]


def _require_alignment(description: str, value: int, alignment: int) -> None:
    """Raise HardwareRuleError about `description` unless `value` is a multiple of `alignment`."""
    if remainder := value % alignment:
        raise HardwareRuleError(
            "alignment",
            f"{description} is not a multiple of {alignment} bytes (remainder {remainder})",
        )


def _compute_bulk_copy_footprints(issuer: InstructionIssuer, copy: BulkCopy) -> list[Footprint]:
    """Return the source and destination footprints of `copy`.

    Raise HardwareRuleError for a misaligned address or size, or a store at a negative coordinate.
    """
    tensor_map, size = None, 0
    if copy.size is None:
        map_operand = copy.source if copy.source_space == "global" else copy.target
        tensor_map = issuer.constant_bank.get_tensor_map(issuer.read_known_operand(map_operand))
        if len(map_operand.coordinates) != len(tensor_map.dims):
            raise UnknownStateError(UNSUPPORTED_OPCODE)
    else:
        size = issuer.read_known_operand(copy.size) & U32_MASK
        _require_alignment("the size of a bulk copy", size, CHUNK_BYTES)
        limits.require_cell_limit(size, limits.MAX_ENUMERATED_CELLS, "a bulk copy")

    def iter_regions(
        address: AddressOperand, space: str, cta_mask: ScalarOperand | None
    ) -> Iterator[tuple[int, AccessPattern]]:
        """Yield (base address, pattern) for the operand `address`, once per multicast CTA."""
        if space == "global" and tensor_map:
            coordinates = [
                (issuer.read_known_operand(operand) + (1 << 31) & U32_MASK) - (1 << 31)
                for operand in address.coordinates
            ]
            _require_alignment(
                "the innermost start offset of a TMA box",
                coordinates[0] * tensor_map.dtype.bits // 8,
                CHUNK_BYTES,
            )
            if address is copy.target and min(coordinates) < 0:
                raise HardwareRuleError(
                    "corner",
                    f"TMA store at negative coordinates {format_tuple((*coordinates,))}, innermost "
                    "first; only a load may start before its tensor",
                )
            yield locate_global_box(tensor_map, coordinates)
            return
        for start in (
            [issuer.read_known_operand(address)]
            if space == "global"
            else issuer.resolve_shared_addresses(address, cta_mask, space)
        ):
            if tensor_map:
                _require_alignment("the shared memory address of a TMA box", start, BOX_ALIGNMENT)
                yield (
                    start - start % SWIZZLE_PERIOD,
                    compute_shared_box_pattern(tensor_map, start % SWIZZLE_PERIOD),
                )
            else:
                _require_alignment("the address of a bulk copy", start, CHUNK_BYTES)
                yield start, make_contiguous_pattern(size)

    sources = iter_regions(copy.source, copy.source_space, None)
    targets = iter_regions(copy.target, copy.target_space, copy.cta_mask)
    return [
        *(
            Footprint(
                "source", "global" if copy.source_space == "global" else "shared", "read", *region
            )
            for region in sources
        ),
        *(
            Footprint(
                "target",
                "global" if copy.target_space == "global" else "shared",
                "update" if copy.is_reduction else "write",
                *region,
            )
            for region in targets
        ),
    ]


def _locate_mma_operand(
    descriptor: int, element_bits: int, row_count: int, major: MajorMode
) -> tuple[int, AccessPattern]:
    """Return the base address and pattern of the shared MMA operand in `descriptor`."""
    shape = row_count, MMA_K_BITS // element_bits
    return locate_shared_matrix(descriptor, element_bits, shape, major)


def _compute_wgmma_footprints(issuer: InstructionIssuer, mma: WarpgroupMma) -> list[Footprint]:
    """Return the shared memory footprints of B, and of A unless it is in registers."""
    cta_base, lanes_per_cta = issuer.cta_rank << CTA_RANK_SHIFT, issuer.cluster.lanes_per_cta
    # The result is undefined if the CTA ends within this warpgroup.
    if issuer.lane % lanes_per_cta // _WARPGROUP_SIZE >= lanes_per_cta // _WARPGROUP_SIZE:
        raise UnknownStateError(UNDEFINED_RESULT)
    start, pattern = _locate_mma_operand(
        issuer.read_known_operand(mma.b), mma.element_bits, mma.column_count, mma.majors[1]
    )
    footprints = [Footprint("B", "shared", "read", cta_base + start, pattern)]
    if mma.a is not None:
        start, pattern = _locate_mma_operand(
            issuer.read_known_operand(mma.a), mma.element_bits, 64, mma.majors[0]
        )
        footprints.append(Footprint("A", "shared", "read", cta_base + start, pattern))
    return footprints


def _locate_tcgen05_operand(
    issuer: InstructionIssuer, mma: Tcgen05Mma, operand_index: int, row_count: int
) -> tuple[int, AccessPattern]:
    """Return the shared base address and pattern of A (`operand_index` 0) or B (1)."""
    instruction_descriptor = issuer.read_known_operand(mma.instruction_descriptor)
    descriptor = issuer.read_known_operand((mma.a, mma.b)[operand_index])
    major: MajorMode = "MN" if instruction_descriptor >> (15 + operand_index) & 1 else "K"
    is_k96 = instruction_descriptor >> _K96_BIT & 1
    has_absolute_lbo = descriptor >> _ABSOLUTE_LBO_BIT & 1
    if is_k96 != has_absolute_lbo or (is_k96 and (major == "MN" or "mxf4" not in mma.kind)):
        raise UnknownStateError(UNSUPPORTED_OPCODE)
    if is_k96:
        return locate_k96_matrix(descriptor, row_count)
    start, pattern = _locate_mma_operand(
        descriptor, _ELEMENT_BITS_BY_KIND[mma.kind], row_count, major
    )
    packed_bits = (
        _PACKED_BITS_BY_TYPE_CODE.get(instruction_descriptor >> (7 + 3 * operand_index) & 7)
        if "f8f6f4" in mma.kind
        else None
    )
    return start, compute_packed_pattern(pattern, packed_bits) if packed_bits else pattern


def _iter_scale_footprints(
    issuer: InstructionIssuer, mma: Tcgen05Mma, row_counts: tuple[int, int]
) -> Iterator[Footprint]:
    """Yield the tensor memory footprints of the scale factors of A and B.

    A column contains four scale factors for each of 32 rows, replicated in the lanes of every warp.
    """
    instruction_descriptor = issuer.read_known_operand(mma.instruction_descriptor)
    for address, row_count, id_shift in zip(mma.scale_addresses, row_counts, (29, 4), strict=False):
        # With K = 96 the scale factors may extend into the next group of four, which is stored
        # after the first group of all rows.
        last_scale_index = (
            (instruction_descriptor >> id_shift & 3) + 96 // mma.scale_block_size - 1
            if instruction_descriptor >> _K96_BIT & 1
            else 0
        )
        for group_index in range(last_scale_index // 4 + 1):
            group_offset = group_index * 4 * math.ceil(row_count / 128)
            column = (issuer.read_known_operand(address) & 0x00FF_FFFF) + group_offset
            pattern = compute_tmem_matrix_pattern(128, math.ceil(row_count / 32), 4)
            yield Footprint("scale", "tmem", "read", compute_tmem_offset(column), pattern)


def _compute_tcgen05_mma_footprints(issuer: InstructionIssuer, mma: Tcgen05Mma) -> list[Footprint]:
    """Return the footprints of A, B, D and the scale factors in each CTA of the `cta_group`.

    Each CTA of a pair has its own rows of A and D, and half of B.
    """
    instruction_descriptor = issuer.read_known_operand(mma.instruction_descriptor)
    element_bits = _ELEMENT_BITS_BY_KIND.get(mma.kind)
    row_count = (instruction_descriptor >> 24 & 31) * 16 // mma.cta_count
    column_count = (instruction_descriptor >> 17 & 63) * 8
    is_a_in_tmem = isinstance(mma.a, AddressOperand)
    # These bits select other K extents, which are not modeled.
    has_unsupported_k = instruction_descriptor >> (3 if mma.scale_addresses else 29) & 1 or (
        is_a_in_tmem and instruction_descriptor >> _K96_BIT & 1
    )
    if (
        not element_bits
        or row_count not in (64, 128)
        or not column_count
        or has_unsupported_k
        or any(map(issuer.read_known_operand, mma.disabled_lane_masks))
    ):
        raise UnknownStateError(UNSUPPORTED_OPCODE)
    footprints = [
        Footprint(
            "B",
            "shared",
            "read",
            *_locate_tcgen05_operand(issuer, mma, 1, column_count // mma.cta_count),
        )
    ]
    if is_a_in_tmem:
        pattern = compute_tmem_matrix_pattern(
            row_count, MMA_K_BITS // element_bits, element_bits // 8, mma.cta_count
        )
        footprints.append(
            Footprint(
                "A", "tmem", "read", compute_tmem_offset(issuer.read_known_operand(mma.a)), pattern
            )
        )
    else:
        footprints.append(
            Footprint("A", "shared", "read", *_locate_tcgen05_operand(issuer, mma, 0, row_count))
        )
    footprints += _iter_scale_footprints(
        issuer, mma, (row_count, column_count if row_count == 128 else column_count // 2)
    )
    accumulator = compute_tmem_matrix_pattern(
        row_count, column_count, 4, mma.cta_count, is_accumulator=True
    )
    footprints.append(
        Footprint(
            "D", "tmem", "write", compute_tmem_offset(issuer.read_known_operand(mma.d)), accumulator
        )
    )
    return [
        footprint._replace(base=base + footprint.base)
        for base in issuer.get_cta_group_bases(mma.cta_count)
        for footprint in footprints
    ]


def _compute_tmem_copy_footprints(issuer: InstructionIssuer, copy: TmemCopy) -> list[Footprint]:
    """Return the shared source and tensor memory destination of `copy` in each CTA."""
    source_start, source_pattern = locate_shared_matrix(
        issuer.read_known_operand(copy.source), 8, (copy.row_count, copy.row_bits // 8), "K"
    )
    target_start = compute_tmem_offset(issuer.read_known_operand(copy.target))
    target_pattern = compute_tmem_copy_pattern(
        copy.row_count, copy.row_bits, copy.has_sequential_rows
    )
    return [
        footprint
        for base in issuer.get_cta_group_bases(copy.cta_count)
        for footprint in (
            Footprint(
                "source",
                "shared",
                "read",
                base + source_start,
                compute_packed_pattern(source_pattern, copy.packed_bits),
            ),
            Footprint("target", "tmem", "write", base + target_start, target_pattern),
        )
    ]


def _compute_tmem_transfer_footprints(
    issuer: InstructionIssuer, transfer: TmemTransfer
) -> list[Footprint]:
    """Return the tensor memory footprint of one warp's `tcgen05.ld` or `tcgen05.st`."""
    pattern = compute_tmem_fragment_pattern(
        transfer.shape, transfer.repeat_count, transfer.is_packed, transfer.half_split_offset
    )
    address = issuer.read_known_operand(transfer.address) & U32_MASK
    # A warp accesses its own 32 of the 128 lanes, regardless of the upper lane bits of the address.
    address = address & 0x1F_FFFF | issuer.lane % issuer.cluster.lanes_per_cta % 128 // 32 << 21
    base = (issuer.cta_rank << CTA_RANK_SHIFT) + compute_tmem_offset(address)
    if transfer.agent == "tcgen05.ld":
        return [Footprint("source", "tmem", "read", base, pattern)]
    return [Footprint("target", "tmem", "write", base, pattern)]


FOOTPRINT_FUNCTIONS: dict[type, Callable[[InstructionIssuer, Any], list[Footprint]]] = {
    BulkCopy: _compute_bulk_copy_footprints,
    WarpgroupMma: _compute_wgmma_footprints,
    Tcgen05Mma: _compute_tcgen05_mma_footprints,
    TmemCopy: _compute_tmem_copy_footprints,
    TmemTransfer: _compute_tmem_transfer_footprints,
}
