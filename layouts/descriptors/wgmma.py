"""Derivation of the matrix descriptors that read an operand tile, or of the violated rule."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace

import numpy as np

from layouts.core import limits
from layouts.core.arrays import AddressArray
from layouts.core.dtypes import DType
from layouts.core.errors import HardwareRuleError, LayoutError
from layouts.core.int_tuple import format_tuple
from layouts.core.layout import Layout
from layouts.core.report import ReportLine, make_report_lines
from layouts.core.tensor import Tensor, make_placeholder_tensor
from layouts.descriptors.matrix_descriptor import (
    MMA_ELEMENT_WIDTHS,
    MMA_K_BITS,
    MajorMode,
    MatrixDescriptor,
    MmaUnit,
    require_legal_major,
)
from layouts.descriptors.shared_tile import (
    CHUNK_BYTES,
    HOPPER_SWIZZLE_MODES,
    SWIZZLE_128B_ATOM_32B,
    SharedTile,
    format_byte_size,
    iter_tiled_atoms,
    require_element_width,
)
from layouts.descriptors.verdicts import NOT_MEASURED_NOTE, LegalityReport, RuleViolation

MAX_DESCRIPTOR_ROWS = 256
_MAX_LISTED_DESCRIPTORS = 16


@dataclass(frozen=True)
class WgmmaReport(LegalityReport):
    """The report for an operand tile that wgmma or tcgen05 descriptors can read.

    `rows` is the number of rows that one descriptor reads. `start_addresses` has a byte address for
    each [row block, k step, stage].
    """

    first_descriptor: MatrixDescriptor
    major: MajorMode
    rows: int
    start_addresses: AddressArray = field(compare=False)

    kind = "wgmma"

    @property
    def unit(self) -> MmaUnit:
        return self.first_descriptor.unit

    @property
    def swizzle(self) -> str:
        return self.first_descriptor.swizzle_mode.name

    @property
    def lbo(self) -> int:
        return self.first_descriptor.lbo

    @property
    def sbo(self) -> int:
        return self.first_descriptor.sbo

    @property
    def descriptors(self) -> list[str]:
        """The hexadecimal descriptor of each k step, for the first row block and stage."""
        addresses = self.start_addresses[0, :, 0].tolist()
        return [
            f"{replace(self.first_descriptor, start_address=address).encoded_bits:#018x}"
            for address in addresses
        ]

    @property
    def headline(self) -> str:
        return (
            f"legal for {self.unit}: {self.major}-major, "
            f"{self.first_descriptor.swizzle_mode.description}, LBO {self.lbo}, SBO {self.sbo} "
            "bytes"
        )

    def get_details(self) -> list[ReportLine]:
        descriptors = self.descriptors
        lines = [f"each descriptor reads {self.rows} rows; by k step:"]
        lines += [
            f"  {step}: {descriptor}"
            for step, descriptor in enumerate(descriptors[:_MAX_LISTED_DESCRIPTORS])
        ]
        if len(descriptors) > _MAX_LISTED_DESCRIPTORS:
            lines.append(f"  and {len(descriptors) - _MAX_LISTED_DESCRIPTORS} more")
        for label, addresses in (
            ("row block", self.start_addresses[:, 0, 0]),
            ("stage", self.start_addresses[0, 0]),
        ):
            if len(addresses) > 1:
                lines.append(
                    f"for the next {label}, add {(addresses[1] - addresses[0]) // CHUNK_BYTES:#x}"
                )
        period_bytes = self.first_descriptor.swizzle_mode.period_bytes
        lines.append(
            f"add the tile's address / {CHUNK_BYTES}; the address must be aligned to "
            f"{period_bytes} bytes"
        )
        return make_report_lines("Reads", *lines) + (
            make_report_lines("Basis", NOT_MEASURED_NOTE) if self.unit == "tcgen05" else []
        )

    def _get_json_fields(self) -> dict[str, object]:
        return {
            "legal": self.legal,
            "unit": self.unit,
            "major": self.major,
            "swizzle": self.swizzle,
            "lbo": self.lbo,
            "sbo": self.sbo,
            "rows": self.rows,
            "descriptors": self.descriptors,
        }


class WgmmaViolation(RuleViolation):
    """The report for an operand tile that no matrix descriptor can read."""

    kind = "wgmma"


def compute_operand_extents(layout: Layout, dtype: DType) -> tuple[int, int, int, int | None]:
    """Return (rows, K, stages, rows per instruction) of the operand `layout`.

    The last item is None unless an MMA has partitioned `layout`.
    """
    instruction_k, extents = MMA_K_BITS // dtype.bits, layout.extents
    atom_mode = layout.modes[0]
    while atom_mode.rank == 1 and isinstance(atom_mode.shape, tuple):
        atom_mode = atom_mode.modes[0]
    if layout.rank > 2 and extents[1] % instruction_k and atom_mode.extents[1:] == (instruction_k,):
        row_count, k = atom_mode.extents[0] * extents[1], instruction_k * extents[2]
        return row_count, k, layout.size // (row_count * k), atom_mode.extents[0]
    if layout.rank < 2:
        raise LayoutError(f"an operand must have the modes (M or N, K), but {layout} has 1 mode")
    return extents[0], extents[1], layout.size // (extents[0] * extents[1]), None


def _tabulate_operand(unswizzled_layout: Layout, dtype: DType) -> AddressArray:
    """Return the offsets of `unswizzled_layout` as a [row, k, stage] array."""
    limits.require_cell_limit(unswizzled_layout.size, limits.MAX_ENUMERATED_CELLS, "an operand")
    row_count, k, stage_count, instruction_rows = compute_operand_extents(unswizzled_layout, dtype)
    offsets = unswizzled_layout.evaluate_at_index(np.arange(unswizzled_layout.size))
    if instruction_rows:
        partitioned_shape = (
            instruction_rows,
            MMA_K_BITS // dtype.bits,
            row_count // instruction_rows,
            -1,
            stage_count,
        )
        offsets = offsets.reshape(partitioned_shape, order="F").transpose(0, 2, 1, 3, 4)
    return offsets.reshape((row_count, k, stage_count), order="F")


def _infer_major_mode(offsets: AddressArray) -> MajorMode:
    """Return "MN" if the first two rows of `offsets` are adjacent in memory, else "K"."""
    return "MN" if len(offsets) > 1 and offsets[1, 0, 0] - offsets[0, 0, 0] == 1 else "K"


def _derive_descriptor(
    tile: SharedTile, block_offsets: AddressArray, major: MajorMode, unit: MmaUnit
) -> MatrixDescriptor:
    """Return the only descriptor that could read the [row, k] array `block_offsets`.

    As in CuTe, an unused LBO or SBO is 0 or 16. Raise HardwareRuleError if the first row or column
    does not have the strides of the swizzle atom.
    """
    row_length = tile.to_element_count(tile.swizzle_mode.row_bytes)
    group_rows = 4 if tile.swizzle_mode == SWIZZLE_128B_ATOM_32B else 8
    atom_extents = (group_rows, row_length) if major == "K" else (row_length, group_rows)
    axis_offsets = (
        block_offsets[:, 0] - block_offsets[0, 0],
        block_offsets[0] - block_offsets[0, 0],
    )
    for axis_name, offsets, atom_extent, stride in zip(
        ("rows", "k indices"),
        axis_offsets,
        atom_extents,
        (row_length, 1) if major == "K" else (1, row_length),
        strict=True,
    ):
        atom_offsets = offsets[:atom_extent]
        for index in np.flatnonzero(atom_offsets != stride * np.arange(len(atom_offsets)))[:1]:
            actual_text = format_byte_size(offsets[index] - offsets[index - 1], tile.dtype)
            expected_text = (
                "adjacent" if stride == 1 else f"{tile.swizzle_mode.row_bytes} bytes apart"
            )
            raise HardwareRuleError(
                "contiguity" if stride == 1 else "pitch",
                f"{major}-major with {tile.swizzle_mode.description} requires {axis_name} to be "
                f"{expected_text} in each group of {len(atom_offsets)}, but {axis_name} "
                f"{index - 1} and {index} are {actual_text} apart",
            )
    mn_stride, k_stride = (
        int(offsets[atom_extent]) * tile.dtype.bits // 8 if len(offsets) > atom_extent else 0
        for offsets, atom_extent in zip(axis_offsets, atom_extents, strict=True)
    )
    lbo, sbo = (
        (mn_stride, k_stride)
        if major == "MN" and tile.swizzle_mode.byte_swizzle
        else (k_stride, mn_stride)
    )
    lbo = CHUNK_BYTES if major == "K" and tile.swizzle_mode.byte_swizzle else lbo
    return MatrixDescriptor(
        unit, tile.swizzle_mode, int(block_offsets[0, 0]) * tile.dtype.bits // 8, lbo, sbo
    )


def _verify_descriptors(
    tile: SharedTile, offsets: AddressArray, major: MajorMode, unit: MmaUnit, descriptor_rows: int
) -> WgmmaReport:
    """Return the report for descriptors that each read `descriptor_rows` rows of `offsets`.

    Raise HardwareRuleError unless one descriptor, with only its start address changed, reads every
    block.
    """
    instruction_k, (row_count, k, stage_count) = MMA_K_BITS // tile.dtype.bits, offsets.shape
    if (
        descriptor_rows % 8
        or not 0 < descriptor_rows <= MAX_DESCRIPTOR_ROWS
        or row_count % descriptor_rows
        or k % instruction_k
    ):
        raise HardwareRuleError(
            "shape",
            f"an instruction reads {instruction_k} x {tile.dtype} along K from 8 to "
            f"{MAX_DESCRIPTOR_ROWS} rows in steps of 8, so the tile {format_tuple((row_count, k))} "
            f"cannot be read in blocks of {format_tuple((descriptor_rows, instruction_k))}",
        )
    blocks = offsets.reshape(
        -1, descriptor_rows, k // instruction_k, instruction_k, stage_count
    ).transpose(0, 2, 4, 1, 3)
    first_descriptor = _derive_descriptor(tile, blocks[0, 0, 0], major, unit)
    relative_offsets = first_descriptor.make_unswizzled_layout(
        tile.dtype, (descriptor_rows, instruction_k), major
    ).strided_part.table(range(descriptor_rows), range(instruction_k))
    expected = blocks[..., :1, :1] + relative_offsets
    for index in map(tuple, np.argwhere(blocks != expected)[:1].tolist()):
        coordinate = (index[0] * descriptor_rows + index[3], index[1] * instruction_k + index[4])
        raise HardwareRuleError(
            "spacing",
            f"a descriptor's row groups are evenly spaced, so element {coordinate} must be at "
            f"unswizzled offset {expected[index]}, but the layout has it at {blocks[index]}",
        )
    start_addresses = blocks[..., 0, 0] * tile.dtype.bits // 8
    for address in start_addresses[start_addresses % CHUNK_BYTES != 0][:1]:
        # raises HardwareRuleError for the misaligned address
        replace(first_descriptor, start_address=int(address))
    return WgmmaReport(first_descriptor, major, descriptor_rows, start_addresses)


def find_descriptors(
    tile: SharedTile,
    unit: MmaUnit = "wgmma",
    major: MajorMode | None = None,
    descriptor_rows: int | None = None,
) -> WgmmaReport:
    """Return the descriptors with which `unit` reads `tile`, or raise HardwareRuleError.

    `descriptor_rows` defaults to the instruction's rows in a partitioned tile. Otherwise one
    descriptor reads all rows if it can, and 64 rows if it cannot.
    """
    offsets = _tabulate_operand(tile.unswizzled_layout, tile.dtype)
    major, row_count = major or _infer_major_mode(offsets), len(offsets)
    require_legal_major(unit, major, tile.swizzle_mode, tile.dtype)
    descriptor_rows = (
        descriptor_rows or compute_operand_extents(tile.unswizzled_layout, tile.dtype)[3]
    )
    if descriptor_rows is None and row_count % 64 == 0:
        with contextlib.suppress(HardwareRuleError):
            return _verify_descriptors(tile, offsets, major, unit, row_count)
        descriptor_rows = 64
    return _verify_descriptors(tile, offsets, major, unit, descriptor_rows or row_count)


def check_wgmma_legality(
    smem: Tensor,
    dtype: DType,
    unit: MmaUnit = "wgmma",
    major: MajorMode | None = None,
    descriptor_rows: int | None = None,
    architecture: str = "sm_90",
) -> WgmmaReport | WgmmaViolation:
    """Return the descriptors that read `smem`, or the violated rule.

    A violation suggests the first tiled-atom layout of the same extents that is legal, if any.
    """
    require_element_width(dtype, unit, MMA_ELEMENT_WIDTHS[unit])
    row_count, k, stage_count, _ = compute_operand_extents(smem.layout, dtype)
    try:
        return find_descriptors(
            SharedTile.from_tensor(smem, dtype, architecture), unit, major, descriptor_rows
        )
    except HardwareRuleError as error:
        violation = WgmmaViolation(error.rule, error.message)
    inferred_major = _infer_major_mode(_tabulate_operand(smem.layout.strided_part, dtype))
    extents = (row_count, k, *([stage_count] if stage_count > 1 else []))
    for candidate_major in [major] if major else [inferred_major, "K"]:
        for layout in iter_tiled_atoms(
            extents,
            int(candidate_major == "K"),
            dtype,
            (*HOPPER_SWIZZLE_MODES, SWIZZLE_128B_ATOM_32B),
        ):
            with contextlib.suppress(HardwareRuleError):
                find_descriptors(
                    SharedTile.from_tensor(make_placeholder_tensor(layout, dtype), dtype),
                    unit,
                    candidate_major,
                    descriptor_rows,
                )
                return replace(violation, nearest=layout, nearest_for="smem")
    return violation
