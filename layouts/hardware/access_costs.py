"""Cost reports: bank conflicts in shared memory, and sectors in global memory."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from layouts.core.int_tuple import format_ranges
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.pluralize import format_count, pluralize
from layouts.core.report import Report, ReportLine, ReportStatus, make_report_lines
from layouts.core.table import IntArray
from layouts.hardware import transactions
from layouts.hardware.transactions import BANK_BYTES, BANK_COUNT
from layouts.hardware.vector_access import VectorAccess

MAX_WARP_LINES = 16
ASSUMED_SOURCE_NOTE = (
    "without source=, each warp is assumed to read consecutive bytes from the start of a 128-byte "
    "line; pass source=GMEM to count the actual global addresses"
)


@dataclass(frozen=True, eq=False)
class AccessCost(Report):
    """The base class of the cost reports of an access, in wavefronts or sectors.

    `actual_counts` and `ideal_counts` have one entry for each instruction of each warp.
    """

    access: VectorAccess
    actual_counts: IntArray
    ideal_counts: IntArray

    unit: ClassVar[str]

    @property
    def total(self) -> int:
        return int(self.actual_counts.sum())

    @property
    def ideal(self) -> int:
        return int(self.ideal_counts.sum())

    @property
    def status(self) -> ReportStatus:
        return "ideal" if self.total == self.ideal else "costly"

    @property
    def width(self) -> int:
        return self.access.width

    @property
    def vector(self) -> int:
        return self.access.vector_length

    @property
    def limit(self) -> str | None:
        return self.access.limit_reason

    @property
    def instructions(self) -> int:
        return self.access.instruction_count

    @property
    def warps(self) -> list[dict[str, int]]:
        return [{self.unit: total, "ideal": ideal} for total, ideal in self.compute_warp_totals()]

    def compute_warp_totals(self) -> list[tuple[int, int]]:
        """Return the (actual, ideal) cost of each warp."""
        sums = (
            counts.reshape(self.access.warp_count, -1).sum(axis=1)
            for counts in (self.actual_counts, self.ideal_counts)
        )
        return list(zip(*(warp_sums.tolist() for warp_sums in sums), strict=True))

    def _describe_access(self) -> list[ReportLine]:
        """Return report lines for the vector width, the masked values and the cost of each warp."""
        access, unit = self.access, self.unit.removesuffix("s")
        instructions_text = format_count(access.instruction_count, "instruction")
        lines = [access.format_vector()]
        if access.enabled_mask is not None:
            lines.append(
                f"{(~access.enabled_mask).sum()} of {access.enabled_mask.size} values are masked"
            )
        details = make_report_lines("Access", *lines)
        warps_by_cost: dict[tuple[int, int], list[int]] = {}
        for warp, totals in enumerate(self.compute_warp_totals()):
            warps_by_cost.setdefault(totals, []).append(warp)
        for (cost, ideal), warps in itertools.islice(warps_by_cost.items(), MAX_WARP_LINES):
            warps_text = (
                f"warp {warps[0]}"
                if len(warps) == 1
                else f"each of warps {format_ranges(warps)[:200]}"
            )
            cost_text = f"{cost} {pluralize(unit, cost)} in {instructions_text}, ideal {ideal}"
            details.append(ReportLine("Cost", f"{warps_text}: {cost_text}"))
        return details

    def _get_json_fields(self) -> dict[str, object]:
        return {
            "ideal": self.ideal,
            "width": self.width,
            "vector": self.vector,
            "limit": self.limit,
            "instructions": self.instructions,
            "warps": self.warps,
        }


class BankPhase(NamedTuple):
    """The lanes of one instruction that are served together, and their most loaded bank.

    `wavefronts` is the number of distinct words that the lanes access in `bank`.
    """

    row: int  # the row of `VectorAccess.addresses`
    warp: int
    instruction: int
    phase_index: int
    lanes: range
    wavefronts: int
    bank: int
    conflicting_lanes: list[int]  # the lanes that access `bank`

    def __str__(self) -> str:
        location = (
            f"warp {self.warp}, instruction {self.instruction}, phase {self.phase_index} "
            f"(lanes {self.lanes[0]}-{self.lanes[-1]})"
        )
        if self.wavefronts < 2:
            return f"{location}: no conflict"
        return (
            f"{location}: lanes {format_ranges(self.conflicting_lanes)} access {self.wavefronts} "
            "different words of "
            f"bank {self.bank}"
        )


class BankCost(AccessCost):
    """The shared-memory wavefronts of an access."""

    kind = "banks"
    unit = "wavefronts"

    @property
    def wavefronts(self) -> int:
        return self.total

    @property
    def op(self) -> str:
        return self.access.op

    @property
    def ways(self) -> int:
        """The wavefronts of the worst phase, such as 8 for an 8-way conflict."""
        return self.worst_phase.wavefronts

    @property
    def conflict(self) -> str | None:
        return str(self.worst_phase) if self.status == "costly" else None

    def compute_phases(self, row: int) -> list[BankPhase]:
        """Return the phases that have an active lane, for `row` of `access.addresses`."""
        access = self.access
        addresses, active = access.addresses[row], access.active_mask[row]
        phase_size = int(
            transactions.compute_phase_sizes(
                addresses[None], active[None], access.op, access.width
            )[0]
        )
        phases = []
        for phase_index, first_lane in enumerate(range(0, WARP_SIZE, phase_size)):
            lanes = range(first_lane, first_lane + phase_size)
            word_by_lane = {
                lane: int(addresses[lane]) // BANK_BYTES for lane in lanes if active[lane]
            }
            if word_by_lane:
                bank_loads = np.bincount([word % BANK_COUNT for word in set(word_by_lane.values())])
                bank = int(bank_loads.argmax())
                conflicting_lanes = [
                    lane for lane, word in word_by_lane.items() if word % BANK_COUNT == bank
                ]
                warp, instruction = divmod(row, access.instruction_count)
                phases.append(
                    BankPhase(
                        row,
                        warp,
                        instruction,
                        phase_index,
                        lanes,
                        int(bank_loads[bank]),
                        bank,
                        conflicting_lanes,
                    )
                )
        return phases

    @cached_property
    def worst_phase(self) -> BankPhase:
        """The costliest phase of the instruction that exceeds its ideal cost the most."""
        row = int(np.where(self.actual_counts, self.actual_counts - self.ideal_counts, -1).argmax())
        return max(self.compute_phases(row), key=lambda phase: phase.wavefronts)

    @property
    def headline(self) -> str:
        count_text = f"{self.total} {pluralize('wavefront', self.total)}"
        return f"{self.brief}: {count_text}, ideal {self.ideal} ({self.access.op})"

    @property
    def brief(self) -> str:
        return "no conflict" if self.status == "ideal" else f"{self.ways}-way conflict"

    def get_details(self) -> list[ReportLine]:
        conflict = (
            make_report_lines("Why", f"worst: {self.conflict}") if self.total > self.ideal else []
        )
        basis = f"predicted by a model validated on an {transactions.REFERENCE_GPU}"
        return [*conflict, *self._describe_access(), ReportLine("Basis", basis)]

    def _get_json_fields(self) -> dict[str, object]:
        return {
            "wavefronts": self.wavefronts,
            **super()._get_json_fields(),
            "op": self.op,
            "ways": self.ways,
            "conflict": self.conflict,
        }


class AsyncCopyCost(BankCost):
    """The shared-memory wavefronts of a cp.async.

    They also depend on its global addresses, so no single phase or bank explains them.
    """

    @property
    def source(self) -> str:
        return "assumed" if self.access.source_addresses is None else "given"

    @property
    def ways(self) -> int:
        row = self.worst_phase.row
        return -(-int(self.actual_counts[row]) // max(int(self.ideal_counts[row]), 1))

    @property
    def conflict(self) -> str | None:
        if self.status == "ideal":
            return None
        phase = self.worst_phase
        cause = (
            "lanes that use the same shared-memory bank or L1 bank are serialized"
            if self.op == "cp.async.ca"
            else "the shared rows and global lines do not align sector for sector"
        )
        return (
            f"warp {phase.warp}, instruction {phase.instruction} takes "
            f"{self.actual_counts[phase.row]} wavefronts, ideal {self.ideal_counts[phase.row]}: "
            f"{cause}"
        )

    @property
    def brief(self) -> str:
        ratio = f"{self.total / max(self.ideal, 1):.3g}x the ideal"
        return "no conflict" if self.status == "ideal" else ratio

    @property
    def headline(self) -> str:
        source_text = ", source assumed" if self.access.source_addresses is None else ""
        return f"{self.brief}: {self.total} wavefronts, ideal {self.ideal} ({self.op}{source_text})"

    def get_details(self) -> list[ReportLine]:
        return super().get_details() + (
            make_report_lines("Basis", ASSUMED_SOURCE_NOTE)
            if self.access.source_addresses is None
            else []
        )

    def _get_json_fields(self) -> dict[str, object]:
        return {**super()._get_json_fields(), "source": self.source}


def compute_bank_cost(access: VectorAccess) -> BankCost:
    report_class = AsyncCopyCost if access.op.startswith("cp.async") else BankCost
    return report_class(
        access, *access.count_wavefronts_at(access.data.evaluate_at_index(access.start_indices))
    )


class SectorCost(AccessCost):
    """The 32-byte global-memory sectors of an access."""

    kind = "coalescing"
    unit = "sectors"

    @property
    def sectors(self) -> int:
        return self.total

    @classmethod
    def from_access(cls, access: VectorAccess) -> SectorCost:
        return cls(
            access, *transactions.count_sectors(access.addresses, access.active_mask, access.width)
        )

    @property
    def brief(self) -> str:
        return "coalesced" if self.total == self.ideal else "not coalesced"

    @property
    def headline(self) -> str:
        count_text = f"{self.total} {pluralize('sector', self.total)}"
        return f"{self.brief}: {count_text} of 32 bytes, fewest possible {self.ideal}"

    def get_details(self) -> list[ReportLine]:
        sector_offset = self.access.base_address % transactions.SECTOR_BYTES
        offset_text = f"{sector_offset} bytes into" if sector_offset else "at the start of"
        basis = f"counted for each instruction, with offset 0 {offset_text} a sector"
        return [*self._describe_access(), ReportLine("Basis", basis)]

    def _get_json_fields(self) -> dict[str, object]:
        return {"sectors": self.sectors, **super()._get_json_fields()}
