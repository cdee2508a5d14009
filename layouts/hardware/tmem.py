"""Blackwell tensor memory: 128 lanes of 512 or more 32-bit columns."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from layouts.core.architectures import (
    ARCHITECTURES,
    find_nearest_architecture,
    parse_compute_capability,
)
from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import format_ranges
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.report import ReportLine, make_report_lines
from layouts.core.tensor import Tensor
from layouts.descriptors.verdicts import NOT_MEASURED_NOTE, LegalityReport, RuleViolation

TMEM_LANE_COUNT = 128
_SM100_COLUMN_COUNT = ARCHITECTURES[100].tmem_columns
_LARGEST_TMEM_ARCHITECTURE = max(
    ARCHITECTURES, key=lambda sm_number: ARCHITECTURES[sm_number].tmem_columns
)
TMEM_LANE_STRIDE = 1 << 16  # an address is (lane << 16) + column
_MIN_ALLOCATION_COLUMNS = 32


@dataclass(frozen=True)
class TmemReport(LegalityReport):
    """The report for a tensor that fits in tensor memory.

    `lanes` are the lanes that it occupies, and `columns` is one past its last column.
    """

    lanes: tuple[int, ...]
    columns: int

    kind = "tmem"
    measured = False

    @property
    def allocate(self) -> int:
        """The number of columns to allocate."""
        if self.columns > _SM100_COLUMN_COUNT:
            return self.columns + -self.columns % _MIN_ALLOCATION_COLUMNS
        return max(1 << (self.columns - 1).bit_length(), _MIN_ALLOCATION_COLUMNS)

    @property
    def warps(self) -> list[int]:
        """The warps of a warpgroup that access the tensor. Each accesses only its own 32 lanes."""
        return sorted({lane // WARP_SIZE for lane in self.lanes})

    @property
    def headline(self) -> str:
        usage_text = f"{self.columns} columns of {len(self.lanes)} lanes"
        architecture_text = (
            f", which only sm_{_LARGEST_TMEM_ARCHITECTURE} has"
            if self.columns > _SM100_COLUMN_COUNT
            else ""
        )
        return f"tensor memory: {usage_text}; allocate {self.allocate} columns{architecture_text}"

    @property
    def brief(self) -> str:
        return f"{self.allocate} columns"

    def get_details(self) -> list[ReportLine]:
        warp_lines = (
            f"warp {warp} of a warpgroup accesses lanes "
            + format_ranges([lane for lane in self.lanes if lane // WARP_SIZE == warp])
            for warp in self.warps
        )
        rule = (
            f"an allocation is a power of two from {_MIN_ALLOCATION_COLUMNS} to "
            f"{_SM100_COLUMN_COUNT} columns"
        )
        return [
            *make_report_lines("Memory", rule, *warp_lines),
            *make_report_lines("Basis", NOT_MEASURED_NOTE),
        ]

    def _get_json_fields(self) -> dict[str, object]:
        return {
            "legal": self.legal,
            "lanes": self.lanes,
            "columns": self.columns,
            "allocate": self.allocate,
            "warps": self.warps,
            "measured": self.measured,
        }


class TmemViolation(RuleViolation):
    """The report for a tensor that exceeds the lanes or the columns of tensor memory."""

    kind = "tmem"


def check_tmem_legality(
    tensor: Tensor, dtype: DType, architecture: str
) -> TmemReport | TmemViolation:
    """Return the lanes and columns that `tensor` occupies, or the limit that it exceeds.

    Each mode advances along either lanes or columns, so the strides alone determine the result.
    """
    layout, lane_stride = tensor.mapping, TMEM_LANE_STRIDE * 32 // dtype.bits
    if (
        layout.swizzle
        or min(layout.integer_offset, *(leaf_stride for _, leaf_stride in layout.leaves)) < 0
    ):
        raise LayoutError("a tensor-memory layout cannot have a swizzle or a negative stride")
    first_lane, last_element = divmod(layout.integer_offset, lane_stride)
    lanes = {first_lane}
    for extent, stride in layout.leaves:
        lane_delta, element_delta = divmod(stride, lane_stride)
        lanes = {
            lane + lane_delta * index
            for lane in lanes
            for index in range(min(extent, TMEM_LANE_COUNT + 1))
        }
        last_element += element_delta * (extent - 1)
        if max(lanes) >= TMEM_LANE_COUNT:
            return TmemViolation("lanes", f"the tensor exceeds the {TMEM_LANE_COUNT} lanes")
    column_count = last_element * dtype.bits // 32 + 1
    max_columns = find_nearest_architecture(parse_compute_capability(architecture)).tmem_columns
    if column_count > max_columns:
        return TmemViolation(
            "columns",
            f"the tensor needs {column_count} columns, but {architecture} has {max_columns}",
        )
    return TmemReport(tuple(sorted(lanes)), column_count)


def find_tmem_report(value: object) -> TmemReport | TmemViolation | None:
    """Return the report for `value` if it is a typed tensor in tensor memory, else None.

    It is checked against the architecture with the most columns.
    """
    if isinstance(value, Tensor) and value.pointer.space == "tmem" and value.pointer.dtype:
        with contextlib.suppress(LayoutError):
            return check_tmem_legality(
                value, value.pointer.dtype, f"sm_{_LARGEST_TMEM_ARCHITECTURE}"
            )
    return None
