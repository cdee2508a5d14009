"""Per-instruction counters of lane addresses, and of their wavefronts or sectors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from layouts.core.arrays import AddressArray, BoolArray, LaneMask
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.table import IntArray
from layouts.hardware.async_copies import count_cg_sectors
from layouts.hardware.transactions import ROW_BYTES, SECTOR_BYTES, count_sectors, count_wavefronts

INACTIVE_ADDRESS = -1  # the address of an inactive lane
MAX_BUFFERED_LANES = 1 << 18  # over distinct executions, before a counter is flushed


@dataclass(frozen=True)
class WarpAddressPattern:
    """The 32 lane addresses of one warp request, which occurred `repeats` times.

    `partners` are the addresses on the other side of a cp.async. None marks an inactive lane. The
    fields are JSON keys.
    """

    repeats: int
    warp: int  # the first warp that used these addresses
    addresses: tuple[int | None, ...]
    partners: tuple[int | None, ...] = ()

    @property
    def active_addresses(self) -> list[int]:
        return [address for address in self.addresses if address is not None]


def to_address_array(rows: Iterable[Sequence[int | None]]) -> AddressArray:
    """Return `rows` as a 2-D array, with `INACTIVE_ADDRESS` in place of None."""
    return np.array(
        [[INACTIVE_ADDRESS if address is None else address for address in row] for row in rows]
    )


def _normalize_addresses(addresses: AddressArray, active_mask: LaneMask) -> AddressArray:
    """Return `addresses` shifted toward 0 by whole cache lines, with inactive lanes marked.

    Successive loop iterations then produce equal arrays.
    """
    lowest_address = np.where(active_mask, addresses, np.iinfo(np.int64).max).min()
    return np.asarray(
        np.where(active_mask, addresses - (lowest_address & -ROW_BYTES), INACTIVE_ADDRESS)
    )


def _is_contiguous(addresses: AddressArray, width: int) -> BoolArray:
    """Return, for each row of `addresses`, whether its lanes access contiguous ranges of bytes.

    That is one range of any size, or several of at least a sector each. Two of several may be
    shorter, because a warp can start and end in the middle of a tensor's row.
    """
    highest = addresses.max(axis=1, keepdims=True)
    ordered = np.sort(np.where(addresses == INACTIVE_ADDRESS, highest, addresses), axis=1)
    has_gap = np.diff(ordered, axis=1) > width
    is_start = np.pad(has_gap, ((0, 0), (1, 0)), constant_values=True)
    is_end = np.pad(has_gap, ((0, 0), (0, 1)), constant_values=True)
    range_starts = np.maximum.accumulate(np.where(is_start, ordered, 0), axis=1)
    short_counts = (is_end & (ordered + width - range_starts < SECTOR_BYTES)).sum(axis=1)
    range_counts = is_end.sum(axis=1)
    return np.asarray((range_counts == 1) | ((short_counts <= 2) & (short_counts < range_counts)))


@dataclass(eq=False)
class AccessCounter:
    """Accumulates the cost of one instruction's accesses to one state space and shared tensor.

    `transaction_count` and `ideal_count` are in wavefronts for shared memory and in sectors for
    global memory. The totals are only complete after `flush_buffer`.
    """

    op: str
    space: str
    width: int = 0
    rule: str = ""  # the name of the cost rule
    unsupported_reason: Literal["descriptor", "unmodelled"] | None = None  # why it has no cost
    is_cas_loop: bool = False  # ptxas emits a compare-and-swap loop for it
    has_partners: bool = False
    tile_index: int | None = None
    is_executed: bool = False
    address_unknown_flags: int = 0  # UnknownReason flags, as are the next two
    mask_unknown_flags: int = 0
    partner_unknown_flags: int = 0
    is_truncated: bool = False
    is_misaligned: bool = False
    has_avoidable_excess: bool = False
    request_count: int = 0
    transaction_count: int = 0
    ideal_count: int = 0
    worst: tuple[int, WarpAddressPattern] | None = None  # the largest excess cost, and its pattern
    # None if there are too many to keep.
    patterns: list[WarpAddressPattern] | None = field(default_factory=list)
    _buffered_executions: dict[bytes, int] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not self._buffered_executions and not self.request_count

    def add_execution(
        self,
        addresses: AddressArray,
        active_mask: LaneMask,
        partners: tuple[AddressArray, LaneMask] | None,
    ) -> None:
        """Buffer one execution in which the lanes of `active_mask` access `addresses`.

        `partners` has the addresses and the mask on the other side of a cp.async. Equal executions
        share one entry. If the buffer overflows, it is flushed and `patterns` is discarded.
        """
        lane_addresses = (
            _normalize_addresses(addresses, active_mask)
            if self.space == "global"
            else np.where(active_mask, addresses, INACTIVE_ADDRESS)
        )
        key = lane_addresses.tobytes() + (
            _normalize_addresses(*partners).tobytes() if partners else b""
        )
        self._buffered_executions[key] = self._buffered_executions.get(key, 0) + 1
        if len(self._buffered_executions) * len(lane_addresses) > MAX_BUFFERED_LANES:
            self.patterns = None
            self.flush_buffer()

    def add_fixed_cost(self, cost: int) -> None:
        """Add one request whose `cost` is also its ideal, such as that of an async unit."""
        self.request_count += 1
        self.transaction_count += cost
        self.ideal_count += cost

    def _compute_costs(
        self, addresses: AddressArray, partner_addresses: AddressArray
    ) -> tuple[IntArray, IntArray]:
        """Return the actual and ideal wavefronts or sectors of each warp's row of `addresses`."""
        active_mask = addresses != INACTIVE_ADDRESS
        if self.space == "shared":
            source_addresses = partner_addresses if partner_addresses.size else None
            return count_wavefronts(addresses, active_mask, self.rule, self.width, source_addresses)
        costs, ideal_costs = count_sectors(addresses, active_mask, self.width)
        if self.rule == "cp.async.cg":
            costs = count_cg_sectors(partner_addresses, active_mask, addresses)
        return costs, ideal_costs

    def _is_excess_avoidable(self, addresses: AddressArray, costs: IntArray) -> bool:
        """Return whether any row of `addresses` has a cost that its alignment does not explain.

        Each of `costs` exceeds its ideal. In shared memory, only the tuner can prove it minimal.
        """
        if self.space == "shared" or not _is_contiguous(addresses, self.width).all():
            return True
        # A cp.async.cg requests a sector twice if its destination splits that sector.
        active = addresses != INACTIVE_ADDRESS
        sector_counts = count_sectors(addresses, active, self.width)[0]
        lowest = np.where(active, addresses, addresses.max()).min(axis=1)
        return bool(((costs > sector_counts) & (lowest % SECTOR_BYTES == 0)).any())

    def flush_buffer(self) -> None:
        """Move the buffered executions into the totals, `worst` and `patterns`."""
        if not self._buffered_executions:
            return
        side_count, width = 2 if self.has_partners else 1, self.width
        executions = np.frombuffer(b"".join(self._buffered_executions), np.int64).reshape(
            len(self._buffered_executions), side_count, -1, WARP_SIZE
        )
        warp_count = executions.shape[2]
        rows = executions.transpose(0, 2, 1, 3).reshape(-1, side_count * WARP_SIZE)
        repeat_counts = np.repeat([*self._buffered_executions.values()], warp_count)
        active_row_indices = np.flatnonzero((rows[:, :WARP_SIZE] != INACTIVE_ADDRESS).any(axis=1))
        rows, repeat_counts = rows[active_row_indices], repeat_counts[active_row_indices]
        self._buffered_executions = {}
        addresses, partner_addresses = rows[:, :WARP_SIZE], rows[:, WARP_SIZE:]
        costs, ideal_costs = self._compute_costs(addresses, partner_addresses)
        self.request_count += int(repeat_counts.sum())
        self.transaction_count += int(costs @ repeat_counts)
        self.ideal_count += int(ideal_costs @ repeat_counts)
        self.is_misaligned |= bool(
            ((addresses != INACTIVE_ADDRESS) & (addresses % width != 0)).any()
        )
        if not self.has_avoidable_excess and (is_costly := costs > ideal_costs).any():
            self.has_avoidable_excess = self._is_excess_avoidable(
                addresses[is_costly], costs[is_costly]
            )

        def build_pattern(row: int) -> WarpAddressPattern:
            address_lists = (side[row].tolist() for side in (addresses, partner_addresses))
            address_tuples = (
                tuple(None if address == INACTIVE_ADDRESS else address for address in side)
                for side in address_lists
            )
            return WarpAddressPattern(
                int(repeat_counts[row]), int(active_row_indices[row] % warp_count), *address_tuples
            )

        worst_row = int((costs - ideal_costs).argmax())
        if not self.worst or costs[worst_row] - ideal_costs[worst_row] > self.worst[0]:
            self.worst = int(costs[worst_row] - ideal_costs[worst_row]), build_pattern(worst_row)
        if self.patterns is not None and self.space == "shared":
            self.patterns += map(build_pattern, range(len(rows)))
