"""The events that the simulator yields to the analyses.

`active_mask` selects lanes of the cluster. `mask_unknown_flags` has the reasons why a selected
lane might not execute, as after a branch on loaded data. `truncation_flags` is nonzero in the
summary iteration that represents all remaining iterations of a truncated loop. No array is modified
after its event is yielded.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from layouts.core.arrays import IndexArray, LaneMask
from layouts.core.errors import HardwareRuleError
from layouts.core.table import IntArray
from layouts.kernels.ptx.cfg import CfgLoop
from layouts.kernels.ptx.effects import Agent, Effect, Fence, GroupWait, LaneAccess, OpaqueAccess
from layouts.kernels.ptx.instructions import Instruction, StateSpace
from layouts.kernels.simulator.lane_values import U32_MASK, LaneValues, UnknownReason
from layouts.kernels.simulator.memory.footprints import Footprint
from layouts.kernels.simulator.memory_map import Allocation


class AsyncToken(NamedTuple):
    """Identifies an asynchronous operation in each lane's queue for one agent.

    `sequence_numbers` count a lane's operations from 1. `group_indices` count its async-groups from
    0.
    """

    sequence_numbers: IntArray
    group_indices: IndexArray


class MemoryAccess(NamedTuple):
    """Each active lane accesses `lane_access.width` bytes at its address."""

    instruction: Instruction
    lane_access: LaneAccess
    space: StateSpace
    active_mask: LaneMask
    mask_unknown_flags: UnknownReason
    addresses: LaneValues
    truncation_flags: int
    token: AsyncToken | None = None  # set if the access is asynchronous
    paired_addresses: LaneValues | None = None  # the other addresses of a cp.async
    read_mask: LaneMask | None = None  # the lanes of a cp.async that do not only write zeros
    source_sizes: LaneValues | None = None  # the src-size operand of a cp.async, if it has one

    def compute_bytes_read(self, lane_selection: LaneMask | IndexArray) -> IntArray:
        """Return the bytes that each lane in `lane_selection` reads, given `source_sizes`.

        An H100 reduces a src-size above the copy size modulo that size.
        """
        assert self.source_sizes
        sizes = (
            np.broadcast_to(self.source_sizes[0], self.active_mask.shape)[lane_selection] & U32_MASK
        )
        return np.asarray(np.where(sizes > 0, (sizes - 1) % self.lane_access.width + 1, 0))


class UnresolvedAccess(NamedTuple):
    """An access whose addresses are unknown (`unknown_flags`) or illegal (`fault`)."""

    instruction: Instruction
    access: OpaqueAccess
    active_mask: LaneMask
    mask_unknown_flags: UnknownReason
    truncation_flags: int
    unknown_flags: int
    fault: HardwareRuleError | None = None


class AsyncAccess(NamedTuple):
    """The memory that an asynchronous unit accesses for one thread, warp or warpgroup.

    `issuer_lane` is the first lane of that thread, warp or warpgroup.
    """

    instruction: Instruction
    access: Effect
    active_mask: LaneMask  # includes the lanes of the other issuers
    issuer_lane: int
    mask_unknown_flags: int
    truncation_flags: int
    footprints: tuple[Footprint, ...]
    token: AsyncToken | None
    accumulates: bool = False
    is_missing_fence: bool = False  # a wgmma without the wgmma.fence that its registers require


class AccumulatorRead(NamedTuple):
    """Each active lane reads a register written by its wgmma in `sequence_numbers`."""

    instruction: Instruction
    active_mask: LaneMask
    mask_unknown_flags: UnknownReason
    sequence_numbers: IntArray


class InstructionStart(NamedTuple):
    """An instruction is about to execute. Only a program that traces values emits this.

    `sources` are the values of its source operands, followed for a wgmma by the previous values of
    its accumulators.
    """

    instruction: Instruction
    active_mask: LaneMask
    mask_unknown_flags: UnknownReason
    sources: Sequence[LaneValues]


class ThreadExit(NamedTuple):
    """The threads in `active_mask` exit the kernel."""

    active_mask: LaneMask


class BarrierId(NamedTuple):
    """Identifies a barrier within a cluster.

    `barrier_index` is the number of a `bar`, the shared offset of an mbarrier, or a warp's index in
    the cluster.
    """

    kind: Literal["bar", "mbarrier", "warp", "cluster"]
    cta_rank: int
    barrier_index: int


class BarrierArrival(NamedTuple):
    """An arrival or a tx-count operation on `barrier` during `phase`.

    If `agent` is not the thread, it takes effect when that agent's prior operations complete.
    `phase` is -1 for an uninitialized mbarrier.
    """

    instruction: Instruction
    active_mask: LaneMask
    barrier: BarrierId
    phase: int
    agent: Agent = "thread"
    is_blocking: bool = False
    mask_unknown_flags: int = 0


class BarrierInitialization(NamedTuple):
    """The thread `lane` initializes the mbarrier `barrier`."""

    instruction: Instruction
    lane: int
    barrier: BarrierId


class PhaseCompletion(NamedTuple):
    """A phase of `barrier` completes.

    `released_mask` selects the threads that arrived and waited with a single instruction.
    """

    barrier: BarrierId
    phase: int
    released_mask: LaneMask | None = None
    includes_all_threads: bool = False  # exited threads count as having arrived


class BarrierAcquire(NamedTuple):
    """The active threads observe that `barrier` completed all phases through `phase`."""

    instruction: Instruction
    active_mask: LaneMask
    barrier: BarrierId
    phase: int


class WaitGroupCompletion(NamedTuple):
    """A `wait_group` returns.

    In each active lane, the async-groups below `completed_group_counts` are complete, and so are
    the operations up to `sequence_numbers`.
    """

    instruction: Instruction
    active_mask: LaneMask
    mask_unknown_flags: UnknownReason
    wait: GroupWait
    completed_group_counts: IntArray
    sequence_numbers: IntArray


class FenceExecution(NamedTuple):
    """The active threads execute `fence`."""

    instruction: Instruction
    active_mask: LaneMask
    mask_unknown_flags: UnknownReason
    fence: Fence


class TmemAllocationChange(NamedTuple):
    """A CTA allocates tensor memory, or deallocates it if `is_dealloc`."""

    instruction: Instruction
    cta_rank: int
    allocation: Allocation
    is_dealloc: bool


class LoopTruncation(NamedTuple):
    """The simulator truncates `loop` after `trip_count` iterations, due to `unknown_flags`.

    `instruction` is the last terminator of the loop in the PTX text.
    """

    loop: CfgLoop
    instruction: Instruction
    trip_count: int
    unknown_flags: int


class BarrierStateUnknown(NamedTuple):
    """All barrier states are unknown from `instruction` on, so no later wait blocks."""

    instruction: Instruction
    unknown_flags: int


class MbarrierHistory(NamedTuple):
    """An mbarrier's current phase, and the last instruction of each kind to update it.

    `expect_tx_bytes` is the sum of the expect-tx operations in this phase.
    """

    phase: int
    expect_tx_bytes: int
    init_instruction: Instruction
    last_expect_tx: Instruction | None
    last_arrive: Instruction | None
    last_complete_tx: Instruction | None


class BarrierWaiter(NamedTuple):
    """Threads blocked at `barrier`, which has `arrival_count` of `expected_count` arrivals.

    `tx_count` is the number of bytes still pending. `expected_count` is None for an uninitialized
    mbarrier.
    """

    instruction: Instruction
    active_mask: LaneMask
    barrier: BarrierId
    arrival_count: int
    expected_count: int | None
    tx_count: int = 0
    history: MbarrierHistory | None = None


class ArrivalOverflow(NamedTuple):
    """The arrivals of one warp exceed the pending count of an mbarrier's phase.

    `arrival.arrival_count` is the phase's total, including those arrivals.
    """

    arrival: BarrierWaiter


class MisalignedBarrier(NamedTuple):
    """An mbarrier operation uses the shared offset `address`, which is not 8-byte aligned."""

    instruction: Instruction
    address: int


class Deadlock(NamedTuple):
    """No thread can make progress.

    The simulator then releases all `waiters`, so that the remaining code is still analyzed.
    """

    waiters: tuple[BarrierWaiter, ...]


type Event = (
    MemoryAccess
    | UnresolvedAccess
    | AsyncAccess
    | AccumulatorRead
    | InstructionStart
    | ThreadExit
    | BarrierInitialization
    | BarrierArrival
    | PhaseCompletion
    | BarrierAcquire
    | WaitGroupCompletion
    | FenceExecution
    | TmemAllocationChange
    | LoopTruncation
    | BarrierStateUnknown
    | ArrivalOverflow
    | MisalignedBarrier
    | Deadlock
)


class EventLog(list[Event]):
    """The events not yet yielded by the simulator.

    `barrier_version` is incremented by every state change that may unblock a thread.
    """

    barrier_version = 0

    def record_phase_completion(
        self,
        barrier: BarrierId,
        phase: int,
        released_mask: LaneMask | None = None,
        *,
        includes_all_threads: bool = False,
    ) -> None:
        """Append a `PhaseCompletion`, and increment `barrier_version`."""
        self.append(PhaseCompletion(barrier, phase, released_mask, includes_all_threads))
        self.barrier_version += 1
