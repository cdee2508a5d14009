"""The shared memory that a block's tiles occupy, compared with an architecture's limit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from layouts.core.architectures import find_nearest_architecture, parse_compute_capability
from layouts.core.dtypes import DType
from layouts.core.layout import Layout
from layouts.core.properties import compute_offset_range
from layouts.core.report import ReportLine, make_report_lines
from layouts.descriptors.verdicts import LegalityReport, RuleViolation
from layouts.hardware.transactions import ROW_BYTES

_MAX_ALIGNMENT = 1024  # the period of the widest hardware swizzle, in bytes


@dataclass(frozen=True)
class SharedUsageReport(LegalityReport):
    """The report for tiles that occupy `bytes` of the `limit` that a block has on `arch`."""

    bytes: int
    limit: int
    arch: str

    kind = "smem_usage"

    @property
    def headline(self) -> str:
        return f"shared memory: {self.bytes} of the {self.limit} bytes of a block on {self.arch}"

    @property
    def brief(self) -> str:
        return f"{self.bytes} bytes"

    def get_details(self) -> list[ReportLine]:
        return make_report_lines(
            "Memory",
            f"{self.limit - self.bytes} bytes are free",
            f"each tile is aligned to its swizzle's period, from {ROW_BYTES} to {_MAX_ALIGNMENT} "
            "bytes",
        )

    def _get_json_fields(self) -> dict[str, object]:
        return {"legal": self.legal, "bytes": self.bytes, "limit": self.limit, "arch": self.arch}


class SharedUsageViolation(RuleViolation):
    """The report for tiles that exceed the shared memory of a block."""

    kind = "smem_usage"


def compute_shared_bytes(tiles: Sequence[Layout], dtype: DType) -> int:
    """Return the bytes that `tiles` of `dtype` occupy when they are allocated in that order."""
    end_address = 0
    for tile in tiles:
        swizzle = tile.swizzle
        period = 1 << (swizzle.bits + swizzle.base + abs(swizzle.shift)) if swizzle else 1
        alignment = min(max(period * dtype.bits // 8, ROW_BYTES), _MAX_ALIGNMENT)
        min_offset, max_offset = compute_offset_range(tile) or tile.bounds
        end_address += -end_address % alignment
        end_address += -(-(max_offset + 1 - min(min_offset, 0)) * dtype.bits // 8)
    return end_address


def check_shared_usage(byte_count: int, arch: str) -> SharedUsageReport | SharedUsageViolation:
    """Return whether a block on `arch` can allocate `byte_count` bytes of shared memory."""
    limit = find_nearest_architecture(parse_compute_capability(arch)).max_shared_bytes
    if byte_count > limit:
        return SharedUsageViolation(
            "capacity",
            f"the block needs {byte_count} bytes of shared memory, but {arch} allows {limit}",
        )
    return SharedUsageReport(byte_count, limit, arch)
