"""The cost of `cp.async`, which depends on both its global and its shared addresses.

docs/memory-model.md states the rules, and docs/validation.md how they were measured. Each array has
one row of 32 lanes for each instruction. A negative source address marks a lane that only writes
zeros.
"""

from __future__ import annotations

import numpy as np

from layouts.core.arrays import AddressArray, BoolArray, LaneMask
from layouts.core.table import IntArray

_LINE_BYTES, _SECTOR_BYTES, _HALF_SECTOR_BYTES = 128, 32, 16


def _compare_lanes(*keys: IntArray) -> BoolArray:
    """Return, as [row, lane, other lane], whether two lanes are equal in all of `keys`."""
    is_equal: BoolArray = keys[0][:, :, None] == keys[0][:, None, :]
    for key in keys[1:]:
        is_equal &= key[:, :, None] == key[:, None, :]
    return is_equal


def _is_group_leader(is_equal: BoolArray, lane_mask: LaneMask) -> LaneMask:
    """Return whether each lane is the lowest of `lane_mask` in its `is_equal` group."""
    is_lower_lane = np.tri(is_equal.shape[1], k=-1, dtype=bool)
    return np.asarray(lane_mask & ~(is_equal & is_lower_lane & lane_mask[:, None, :]).any(axis=2))


def count_ca_wavefronts(
    shared_addresses: AddressArray,
    active_mask: LaneMask,
    source_addresses: AddressArray,
    width: int,
) -> tuple[IntArray, IntArray]:
    """Return the actual and ideal wavefronts of each `cp.async.ca` instruction.

    The data passes through L1, so a lane is serialized with every lane that uses its shared-memory
    bank or its L1 bank.
    """
    instruction_count = len(shared_addresses)
    shared_addresses, active_mask, source_addresses = (
        array.reshape(-1, _LINE_BYTES // width)
        for array in (shared_addresses, active_mask, source_addresses)
    )
    both_active = active_mask[:, :, None] & active_mask[:, None, :]
    is_reading = active_mask & (source_addresses >= 0)
    same_l1_bank = (
        _compare_lanes(source_addresses % _LINE_BYTES)
        & is_reading[:, :, None]
        & is_reading[:, None, :]
    )
    actual = (
        (same_l1_bank | (_compare_lanes(shared_addresses % _LINE_BYTES) & both_active))
        .sum(axis=2)
        .max(axis=1)
    )
    ideal = np.maximum(same_l1_bank.sum(axis=2).max(axis=1), active_mask.any(axis=1))
    return (
        actual.reshape(instruction_count, -1).sum(axis=1),
        ideal.reshape(instruction_count, -1).sum(axis=1),
    )


def _find_l2_requests(
    shared_addresses: AddressArray, active_mask: LaneMask, source_addresses: AddressArray
) -> tuple[LaneMask, IntArray]:
    """Return the mask of the first lane of each L2 request, and the halves that each writes.

    `cp.async.cg` makes one request for each combination of global sector, shared sector, and
    whether their 16-byte halves are swapped. The halves are 0, 1, or 2 for both.
    """
    same_request = _compare_lanes(
        shared_addresses // _SECTOR_BYTES,
        source_addresses // _SECTOR_BYTES,
        (shared_addresses ^ source_addresses) & _HALF_SECTOR_BYTES,
    )
    sector_half = shared_addresses // _HALF_SECTOR_BYTES % 2
    writes_both_halves = (
        same_request & ~_compare_lanes(sector_half) & active_mask[:, None, :]
    ).any(axis=2)
    return _is_group_leader(same_request, active_mask), np.where(writes_both_halves, 2, sector_half)


def count_cg_wavefronts(
    shared_addresses: AddressArray, active_mask: LaneMask, source_addresses: AddressArray
) -> tuple[IntArray, IntArray]:
    """Return the actual and ideal wavefronts of each `cp.async.cg` instruction.

    Requests share a wavefront if they connect the same global line and shared row, with the same
    XOR of address bits 4 and 5, and write the same halves.
    """
    is_request, halves = _find_l2_requests(shared_addresses, active_mask, source_addresses)
    same_line = _compare_lanes(source_addresses // _LINE_BYTES)
    same_group = same_line & _compare_lanes(
        shared_addresses // _LINE_BYTES,
        (shared_addresses ^ source_addresses) & (_SECTOR_BYTES | _HALF_SECTOR_BYTES),
        halves,
    )
    same_group &= is_request[:, None, :]
    sector_repeats = np.maximum(
        *(
            (same_group & _compare_lanes(addresses // _SECTOR_BYTES)).sum(axis=2)
            for addresses in (shared_addresses, source_addresses)
        )
    )
    actual = (
        (same_group * sector_repeats[:, None, :]).max(axis=2)
        * _is_group_leader(same_group, is_request)
    ).sum(axis=1)
    # Ideally, each global line goes to one shared row, in one wavefront for each kind of request.
    is_other_half = (
        _compare_lanes(source_addresses // _SECTOR_BYTES)
        & ~_compare_lanes(source_addresses // _HALF_SECTOR_BYTES)
        & active_mask[:, None, :]
    )
    same_kind = same_line & _compare_lanes(
        np.where(is_other_half.any(axis=2), 2, source_addresses // _HALF_SECTOR_BYTES % 2)
    )
    return actual, np.minimum(_is_group_leader(same_kind, active_mask).sum(axis=1), actual)


def count_cg_sectors(
    shared_addresses: AddressArray, active_mask: LaneMask, source_addresses: AddressArray
) -> IntArray:
    """Return the number of L2 sector requests of each `cp.async.cg` instruction."""
    return np.asarray(
        _find_l2_requests(shared_addresses, active_mask, source_addresses)[0].sum(axis=1)
    )
