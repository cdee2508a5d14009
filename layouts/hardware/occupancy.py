"""The number of resident blocks per SM, by the rules of CUDA's occupancy calculator."""

from __future__ import annotations

from layouts.core.architectures import Architecture
from layouts.core.linear_layout import WARP_SIZE

REGISTERS_PER_SM = 1 << 16  # also the maximum for one block
_SM_PARTITION_COUNT = 4  # a warp's registers are all in one partition of the SM
_REGISTER_GRANULARITY = 256


def _round_up(number: int, granularity: int) -> int:
    return number + -number % granularity


def compute_occupancy_limits(
    architecture: Architecture,
    thread_count: int,
    shared_bytes: int,
    registers_per_thread: int | None,
    barrier_count: int | None = None,
) -> dict[str, int]:
    """Return the blocks per SM that each resource alone allows. The minimum applies.

    `thread_count` and `shared_bytes` are per block, and `barrier_count` is the number of named
    barriers that ptxas allocates to it. A limit is omitted if its count is None.
    """
    warp_count, reserved_bytes = -(-thread_count // WARP_SIZE), architecture.reserved_shared_bytes
    block_limits = {
        "threads": architecture.max_threads_per_sm // WARP_SIZE // warp_count,
        "the most blocks of an SM": architecture.max_blocks_per_sm,
    }
    if allocated_bytes := _round_up(shared_bytes + reserved_bytes, architecture.shared_granularity):
        sm_shared_bytes = (
            architecture.sm_shared_bytes or architecture.max_shared_bytes + reserved_bytes
        )
        block_limits["shared memory"] = (
            sm_shared_bytes // allocated_bytes * (shared_bytes <= architecture.max_shared_bytes)
        )
    if registers_per_thread:
        registers_per_warp = _round_up(registers_per_thread * WARP_SIZE, _REGISTER_GRANULARITY)
        block_fits = (
            registers_per_warp * _round_up(warp_count, _SM_PARTITION_COUNT) <= REGISTERS_PER_SM
        )
        partition_count = architecture.register_partition_count
        resident_warps = REGISTERS_PER_SM // partition_count // registers_per_warp * partition_count
        block_limits["registers"] = resident_warps // warp_count if block_fits else 0
    # Every architecture has at least one barrier for each resident block.
    if architecture.barrier_count and barrier_count and barrier_count > 1:
        block_limits["barriers"] = architecture.barrier_count // barrier_count
    return block_limits
