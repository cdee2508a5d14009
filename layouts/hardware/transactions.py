"""Memory transaction counts: wavefronts in shared memory, sectors in global memory.

docs/memory-model.md states the rules, and docs/validation.md how they were measured.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable

import numpy as np

from layouts.core.arrays import AddressArray, LaneMask
from layouts.core.errors import LayoutError, LayoutWarning
from layouts.core.limits import INT64_MAX
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.table import IntArray
from layouts.hardware import async_copies

BANK_COUNT = 32
BANK_BYTES = 4
ROW_BYTES = BANK_COUNT * BANK_BYTES  # the period of both banks and sectors
SECTOR_BYTES = 32
ACCESS_WIDTHS = (1, 2, 4, 8, 16)
_PAIRWISE_BATCH_SIZE = 1024  # instructions per batch, where every pair of lanes is compared
REFERENCE_GPU = "NVIDIA H100 (compute capability 9.0)"
# For each op, how many lanes supply an address. ldmatrix and stmatrix use 8 per 8x8 matrix.
ADDRESS_LANE_COUNTS = dict.fromkeys(("ld", "st", "cp.async.ca", "cp.async.cg"), WARP_SIZE) | {
    f"{op}{suffix}": lane_count
    for op in ("ldmatrix", "stmatrix")
    for suffix, lane_count in (("", 32), (".x4", 32), (".x2", 16), (".x1", 8))
}


def require_known_op(op: str) -> None:
    if op not in ADDRESS_LANE_COUNTS:
        raise LayoutError(f"unknown access {op!r}; use one of {', '.join(ADDRESS_LANE_COUNTS)}")


def compute_phase_sizes(
    addresses: AddressArray, active_mask: LaneMask, op: str, width: int
) -> IntArray:
    """Return how many consecutive lanes one phase serves, for each row of `addresses`.

    A row is the 32 lanes of one instruction. A load wider than 4 bytes serves twice as many lanes
    if active lanes that differ in bit 0, or in bit 1, always have equal addresses.
    """
    phase_sizes = np.full(len(addresses), WARP_SIZE * BANK_BYTES // max(width, BANK_BYTES))
    if op == "ld" and width > BANK_BYTES:
        is_paired = np.zeros(len(addresses), dtype=bool)
        for bit in (1, 2):
            partner = np.arange(WARP_SIZE) ^ bit
            has_no_partner = ~(active_mask & active_mask[:, partner])
            is_paired |= (has_no_partner | (addresses == addresses[:, partner])).all(axis=1)
        phase_sizes[is_paired] *= 2
    return phase_sizes


def compute_phase_costs(
    addresses: AddressArray, active_mask: LaneMask, width: int, phase_size: int
) -> IntArray:
    """Return the maximum number of distinct words in one bank, as [instruction, phase]."""
    word_bytes = max(width, BANK_BYTES)  # an aligned wide access loads all of its banks equally
    bank_group_count = BANK_COUNT * BANK_BYTES // word_bytes
    inactive_marker = np.iinfo(np.int64).max
    words = np.where(
        active_mask, addresses >> (word_bytes.bit_length() - 1), inactive_marker
    ).reshape(-1, phase_size)
    words.sort(axis=1)
    is_distinct = words != inactive_marker
    is_distinct[:, 1:] &= words[:, 1:] != words[:, :-1]
    bin_indices = words & (bank_group_count - 1)
    bin_indices += bank_group_count * np.arange(len(words))[:, None]
    bank_loads = np.bincount(bin_indices[is_distinct], minlength=bank_group_count * len(words))
    return np.asarray(bank_loads.reshape(len(addresses), -1, bank_group_count).max(axis=2))


def _count_pairwise(
    addresses: AddressArray,
    active_mask: LaneMask,
    op: str,
    width: int,
    source_addresses: AddressArray,
) -> tuple[IntArray, IntArray]:
    """Return the actual and ideal wavefronts of a cp.async or atomic `op`."""
    if op == "cp.async.cg":
        return async_copies.count_cg_wavefronts(addresses, active_mask, source_addresses)
    if op == "cp.async.ca":
        return async_copies.count_ca_wavefronts(addresses, active_mask, source_addresses, width)
    # An atomic serializes the lanes that use one bank, even if they have the same address.
    actual, ideal = async_copies.count_ca_wavefronts(
        addresses, active_mask, np.full_like(addresses, -1), max(width, BANK_BYTES)
    )
    return (2 * actual, 2 * ideal) if op == "atom.cas" else (actual, ideal)


def count_wavefronts(
    addresses: AddressArray,
    active_mask: LaneMask,
    op: str,
    width: int,
    source_addresses: AddressArray | None = None,
) -> tuple[IntArray, IntArray]:
    """Return each instruction's wavefronts, and the minimum for any shared layout.

    `addresses` has a row of 32 byte addresses for each instruction, and `width` is the bytes per
    lane. If `source_addresses` is None, the lanes of a cp.async read consecutive bytes from the
    start of a line.
    """
    if op.startswith(("cp.async", "atom")):
        global_addresses = np.broadcast_to(
            np.arange(WARP_SIZE) * width if source_addresses is None else source_addresses,
            addresses.shape,
        )
        batches = (
            slice(start, start + _PAIRWISE_BATCH_SIZE)
            for start in range(0, len(addresses), _PAIRWISE_BATCH_SIZE)
        )
        batch_counts = [
            _count_pairwise(
                addresses[batch], active_mask[batch], op, width, global_addresses[batch]
            )
            for batch in batches
        ]
        actual, ideal = map(np.concatenate, zip(*batch_counts, strict=True))
        return actual, ideal
    actual, ideal = (np.zeros(len(addresses), dtype=np.int64) for _ in range(2))
    phase_sizes = compute_phase_sizes(addresses, active_mask, op, width)
    for phase_size in {int(phase_sizes.min()), int(phase_sizes.max())}:
        row_mask = phase_sizes == phase_size
        costs = compute_phase_costs(addresses[row_mask], active_mask[row_mask], width, phase_size)
        actual[row_mask], ideal[row_mask] = costs.sum(axis=1), (costs > 0).sum(axis=1)
    return actual, ideal


def count_cycles(addresses: AddressArray, active_mask: LaneMask, op: str, width: int) -> IntArray:
    """Return the cycles that timing measures for each instruction.

    Except for ldmatrix and stmatrix, an instruction with any active lane takes at least one cycle
    for each phase.
    """
    wavefront_counts, _ = count_wavefronts(addresses, active_mask, op, width)
    if "matrix" in op:
        return wavefront_counts
    phase_counts = WARP_SIZE // compute_phase_sizes(addresses, active_mask, op, width)
    return np.asarray(np.maximum(wavefront_counts, phase_counts * active_mask.any(axis=1)))


def count_sectors(
    addresses: AddressArray, active_mask: LaneMask, width: int
) -> tuple[IntArray, IntArray]:
    """Return the sectors that each instruction accesses, and the minimum for its bytes."""

    def count_distinct(values: IntArray) -> IntArray:
        """Return the number of distinct `values` among the active lanes of each row."""
        min_active = np.where(active_mask, values, values.max()).min(axis=1, keepdims=True)
        sorted_values = np.sort(np.where(active_mask, values, min_active), axis=1)
        change_counts = (np.diff(sorted_values, axis=1) != 0).sum(axis=1)
        return np.asarray(change_counts + active_mask.any(axis=1))

    byte_counts = count_distinct(addresses) * width
    return count_distinct(addresses // SECTOR_BYTES), -(-byte_counts // SECTOR_BYTES)


def require_cp_async_width(op: str, width: int) -> None:
    """Raise LayoutError if `op` is a cp.async that cannot copy `width` bytes per lane."""
    allowed_widths = {"cp.async.cg": (16,), "cp.async.ca": (4, 8, 16)}.get(op, ACCESS_WIDTHS)
    if op.startswith("cp.async") and width not in allowed_widths:
        raise LayoutError(
            f"{op} copies {' or '.join(map(str, allowed_widths))} bytes per lane, not {width}"
        )


def wavefronts(
    addresses: Iterable[int | None],
    op: str = "ld",
    width: int | None = None,
    source: Iterable[int | None] | None = None,
) -> int:
    """Return the shared-memory wavefronts of one warp's access.

    `addresses` has a byte address for each of 32 lanes, or None for an inactive lane. `width` is
    the bytes per lane: 4 by default, and always 16 for `ldmatrix`, `stmatrix` and `cp.async.cg`.
    `source` has the global addresses of a `cp.async`. Without it, the lanes are assumed to read
    consecutive bytes from the start of a 128-byte line, and a warning is issued.
    """
    require_known_op(op)
    is_matrix = "matrix" in op
    width = (16 if is_matrix or op == "cp.async.cg" else 4) if width is None else width
    require_cp_async_width(op, width)
    if is_matrix and width != 16:
        raise LayoutError(f"{op} accesses 16 bytes per address, not {width}")
    lane_addresses, active_mask = _parse_warp_addresses(addresses, width, ADDRESS_LANE_COUNTS[op])
    if is_matrix and not active_mask[0, : ADDRESS_LANE_COUNTS[op]].all():
        raise LayoutError(
            f"{op} needs an address from each of its first {ADDRESS_LANE_COUNTS[op]} lanes"
        )
    source_addresses = None
    if source is not None:
        if not op.startswith("cp.async"):
            raise LayoutError(f"source applies only to cp.async, not to {op}")
        source_addresses, source_mask = _parse_warp_addresses(source, width, WARP_SIZE)
        if (active_mask & ~source_mask).any():
            raise LayoutError("every active lane needs a source address")
    elif op.startswith("cp.async"):
        warnings.warn(
            "without source, lanes are assumed to read consecutive bytes of aligned lines",
            LayoutWarning,
            stacklevel=2,
        )
    return int(
        count_wavefronts(lane_addresses, active_mask, op, int(width), source_addresses)[0][0]
    )


def sectors(addresses: Iterable[int | None], width: int = 4) -> int:
    """Return the number of 32-byte sectors in one warp's global access.

    `addresses` and `width` are as in `wavefronts`.
    """
    return int(count_sectors(*_parse_warp_addresses(addresses, width, WARP_SIZE), int(width))[0][0])


def _parse_warp_addresses(
    addresses: Iterable[int | None], width: int, used_lane_count: int
) -> tuple[AddressArray, LaneMask]:
    """Validate one warp's `addresses`, and return them and the active mask as 1 x 32 arrays.

    Lanes from `used_lane_count` on are inactive.
    """
    if width not in ACCESS_WIDTHS:
        raise LayoutError(f"width must be 1, 2, 4, 8 or 16 bytes, not {width}")
    try:
        lane_addresses = [
            None if address is None else operator.index(address) for address in addresses
        ]
    except TypeError:
        raise LayoutError("each address must be an integer, or None for an inactive lane") from None
    if len(lane_addresses) not in (WARP_SIZE, used_lane_count):
        raise LayoutError(
            f"a warp has 32 lanes, not {len(lane_addresses)}; pass None for an inactive lane"
        )
    lane_addresses = lane_addresses[:used_lane_count] + [None] * (WARP_SIZE - used_lane_count)
    for lane, address in enumerate(lane_addresses):
        if address is not None and not 0 <= address <= INT64_MAX:
            raise LayoutError(f"lane {lane} has the address {address}, outside 0..2^63-1")
        if address is not None and address % width:
            raise LayoutError(
                f"lane {lane} has the address {address}, not aligned to {width} bytes"
            )
    return (
        np.array([[address or 0 for address in lane_addresses]]),
        np.array([[address is not None for address in lane_addresses]]),
    )
