"""Nsight Compute's counts for TMA, bulk copies and wgmma, as measured on an H100."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from layouts.descriptors.shared_tile import CHUNK_BYTES
from layouts.hardware.transactions import ROW_BYTES, SECTOR_BYTES
from layouts.kernels.simulator.memory.footprints import AccessPattern, Footprint


@functools.lru_cache(maxsize=256)
def _count_copy_sectors(
    global_pattern: AccessPattern,
    global_phase: int,
    shared_pattern: AccessPattern,
    shared_phase: int,
    is_load: bool,
) -> int:
    """Return the number of global sectors of a bulk copy between the two patterns.

    A request ends at the end of a row of the box or of shared memory, and each request counts its
    sectors separately. The phases are the base addresses modulo a sector and a shared-memory row.
    """
    chunk_starts = np.arange(0, global_pattern.offsets.size, CHUNK_BYTES // global_pattern.width)
    in_bounds_mask = (
        np.ones(len(chunk_starts), bool)
        if global_pattern.in_bounds_mask is None
        else global_pattern.in_bounds_mask[chunk_starts]
    )
    shared_offsets = shared_pattern.offsets[chunk_starts] + shared_phase
    # The out-of-bounds fill of a load is counted too, by its shared-memory offset.
    sectors = (
        np.where(
            in_bounds_mask, global_pattern.offsets[chunk_starts] + global_phase, shared_offsets
        )
        // SECTOR_BYTES
    )
    keys = np.stack(
        [
            chunk_starts // global_pattern.row_length,
            shared_offsets // ROW_BYTES,
            in_bounds_mask,
            sectors,
        ]
    )
    new_sector_mask = np.diff(keys, prepend=-1).any(axis=0)
    return int((new_sector_mask & (in_bounds_mask | is_load)).sum())


def compute_footprint_cost(footprint: Footprint, footprints: Sequence[Footprint]) -> int:
    """Return the wavefronts or sectors of `footprint`, one of an instruction's `footprints`."""
    if footprint.space == "shared":
        # wgmma has no bank conflicts, and the shared side of a bulk copy takes no wavefronts.
        byte_count = footprint.pattern.offsets.size * footprint.pattern.width
        return byte_count // ROW_BYTES if footprint.role in ("A", "B") else 0
    shared_footprint = next(candidate for candidate in footprints if candidate.space == "shared")
    return _count_copy_sectors(
        footprint.pattern,
        footprint.base % SECTOR_BYTES,
        shared_footprint.pattern,
        shared_footprint.base % ROW_BYTES,
        footprint.role == "source",
    )
