"""The 64-bit matrix descriptor of a wgmma or tcgen05 operand in shared memory."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

from layouts.core.dtypes import DType
from layouts.core.errors import HardwareRuleError, LayoutError
from layouts.core.layout import Layout, concatenate_layouts, make_flat_layout
from layouts.descriptors.shared_tile import (
    CHUNK_BYTES,
    SHARED_ADDRESS_LIMIT,
    SWIZZLE_128B_ATOM_32B,
    SWIZZLE_MODES,
    SwizzleMode,
)

MmaUnit = Literal["wgmma", "tcgen05"]
MajorMode = Literal["K", "MN"]
MMA_K_BITS = 256  # the bits of each row that one instruction reads
MMA_ELEMENT_WIDTHS = {"wgmma": (8, 16, 32), "tcgen05": (4, 8, 16, 32)}
# The mask of the start address, LBO and SBO fields, which count 16-byte chunks
DESCRIPTOR_FIELD_MASK = (1 << 14) - 1
_VERSION_BIT, _BASE_OFFSET_BIT, _SWIZZLE_BIT = 46, 49, 61
_SWIZZLE_CODES = {0: "none", 1: "128B_ATOM_32B", 2: "128B", 4: "64B", 6: "32B"}


def parse_major_mode(text: str) -> MajorMode:
    if text not in ("K", "MN"):
        raise LayoutError(f'the major mode must be "K" or "MN", not "{text}"')
    return "K" if text == "K" else "MN"


def get_mma_unit(architecture: str) -> MmaUnit:
    """Return "wgmma" or "tcgen05" for `architecture`, or raise LayoutError."""
    if not re.fullmatch(r"sm_?(90|1[01]\d)[af]?", architecture):
        raise LayoutError(
            f'arch must be "sm_90" for wgmma or "sm_100" for tcgen05, not {architecture}'
        )
    return "wgmma" if "90" in architecture else "tcgen05"


def require_legal_major(
    unit: MmaUnit, major: MajorMode, swizzle_mode: SwizzleMode, dtype: DType
) -> None:
    """Raise HardwareRuleError unless `unit` supports `major` with `swizzle_mode` and `dtype`."""
    if swizzle_mode == SWIZZLE_128B_ATOM_32B and (unit, major) != ("tcgen05", "MN"):
        raise HardwareRuleError(
            "swizzle", f"{swizzle_mode.description} requires an MN-major tcgen05 operand"
        )
    if major == "MN" and dtype.bits not in ((16,) if unit == "wgmma" else (8, 16, 32)):
        raise HardwareRuleError("major", f"{unit} requires {dtype.bits}-bit operands to be K-major")
    if swizzle_mode == SWIZZLE_128B_ATOM_32B and dtype.bits != 32:
        raise HardwareRuleError(
            "swizzle", f"{swizzle_mode.description} requires 32-bit elements, not {dtype}"
        )
    if major == "MN" and dtype.bits == 32 and swizzle_mode != SWIZZLE_128B_ATOM_32B:
        raise HardwareRuleError(
            "swizzle",
            f"an MN-major operand of 32-bit elements requires {SWIZZLE_128B_ATOM_32B.description}",
        )


@dataclass(frozen=True)
class MatrixDescriptor:
    """The fields of a shared-memory matrix descriptor.

    `start_address`, the leading byte offset `lbo` and the stride byte offset `sbo` are in bytes.
    """

    unit: MmaUnit
    swizzle_mode: SwizzleMode
    start_address: int
    lbo: int
    sbo: int
    base_offset: int = 0  # the 128-byte row at which the swizzle pattern starts

    def __post_init__(self) -> None:
        for name, byte_count in (
            ("start", self.start_address),
            ("LBO", self.lbo),
            ("SBO", self.sbo),
        ):
            if byte_count % CHUNK_BYTES or not 0 <= byte_count < SHARED_ADDRESS_LIMIT:
                raise HardwareRuleError(
                    name,
                    f"a descriptor's {name} must be a multiple of {CHUNK_BYTES} bytes below 2^18, "
                    f"but the layout requires {byte_count}",
                )

    @property
    def encoded_bits(self) -> int:
        """The descriptor as the 64-bit integer that the instruction takes."""
        code = next(code for code, name in _SWIZZLE_CODES.items() if name == self.swizzle_mode.name)
        offsets = (
            self.start_address // CHUNK_BYTES
            | self.lbo // CHUNK_BYTES << 16
            | self.sbo // CHUNK_BYTES << 32
        )
        version = (self.unit == "tcgen05") << _VERSION_BIT
        return offsets | version | self.base_offset << _BASE_OFFSET_BIT | code << _SWIZZLE_BIT

    @classmethod
    def from_bits(cls, bits: int) -> MatrixDescriptor:
        """Decode the 64-bit value `bits`. Raise LayoutError if an unsupported bit is set."""
        if bits >> _SWIZZLE_BIT not in _SWIZZLE_CODES:
            raise HardwareRuleError(
                "swizzle", f"the descriptor has the invalid swizzle code {bits >> _SWIZZLE_BIT}"
            )
        start_address, lbo, sbo = (
            (bits >> shift & DESCRIPTOR_FIELD_MASK) * CHUNK_BYTES for shift in (0, 16, 32)
        )
        descriptor = cls(
            "tcgen05" if bits >> _VERSION_BIT & 1 else "wgmma",
            SWIZZLE_MODES[_SWIZZLE_CODES[bits >> _SWIZZLE_BIT]],
            start_address,
            lbo,
            sbo,
            base_offset=bits >> _BASE_OFFSET_BIT & 7,
        )
        if unknown_bits := bits ^ descriptor.encoded_bits:
            raise LayoutError(
                f"bit {unknown_bits.bit_length() - 1} of {bits:#018x} is set, but is in no "
                "supported field "
                "(start, LBO, SBO, base offset, swizzle)"
            )
        return descriptor

    def make_unswizzled_layout(
        self, dtype: DType, shape: tuple[int, int], major: MajorMode
    ) -> Layout:
        """Map (row, k) to the offset of the element read, before the swizzle.

        If `shape` is not a multiple of the swizzle atom, the layout's extents may exceed it.
        """
        row_length, lbo, sbo = (
            byte_count * 8 // dtype.bits
            for byte_count in (self.swizzle_mode.row_bytes, self.lbo, self.sbo)
        )
        group_rows = 4 if self.swizzle_mode == SWIZZLE_128B_ATOM_32B else 8
        # Only a swizzled MN-major operand has its LBO along M or N.
        is_swapped = major == "MN" and self.swizzle_mode.byte_swizzle
        mn_stride, k_stride = (lbo, sbo) if is_swapped else (sbo, lbo)
        inner_leaves = [(group_rows, row_length), (row_length, 1)][:: 1 if major == "K" else -1]
        modes = (
            make_flat_layout(
                [(inner_extent, stride), (-(-extent // inner_extent), outer_stride)]
                if extent > inner_extent
                else [(extent, stride)]
            )
            for extent, (inner_extent, stride), outer_stride in zip(
                shape, inner_leaves, (mn_stride, k_stride), strict=True
            )
        )
        return concatenate_layouts(modes).add_offset(self.start_address * 8 // dtype.bits)

    def make_layout(self, dtype: DType, shape: tuple[int, int], major: MajorMode) -> Layout:
        """Map (row, k) to the offset of the element read, with the swizzle and base offset."""
        base_shift = self.base_offset * 128 * 8 // dtype.bits
        unswizzled = self.make_unswizzled_layout(dtype, shape, major).add_offset(-base_shift)
        return replace(
            unswizzled, swizzle=self.swizzle_mode.to_element_swizzle(dtype), base=base_shift
        )
