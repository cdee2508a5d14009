"""State of the barriers that count threads: `bar`, `bar.warp.sync` and `barrier.cluster`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from layouts.core.arrays import LaneMask
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.table import IntArray
from layouts.kernels.ptx.instructions import Instruction
from layouts.kernels.simulator.events import (
    BarrierAcquire,
    BarrierArrival,
    BarrierId,
    BarrierWaiter,
    EventLog,
)
from layouts.kernels.simulator.lane_values import (
    U32_MASK,
    LaneValues,
    compute_ballots,
    group_lanes_by_value,
    reduce_flags,
)
from layouts.kernels.simulator.launch import Cluster


@dataclass
class BarrierState:
    """The state of one CTA barrier.

    A warp counts as 32 arrivals once all its non-exited threads have arrived. `thread_count` is
    None if all threads of the CTA participate.
    """

    partial_arrival_mask: LaneMask  # arrived threads whose warps are incomplete
    thread_count: int | None = None
    phase: int = 0
    arrived_warps: list[tuple[int, bool]] = field(default_factory=list)  # (index, is blocking)


class CtaBarriers:
    """The `bar` barriers of every CTA in a cluster.

    After a `bar.red`, `participant_counts` and `true_counts` have the totals for each released
    thread.
    """

    def __init__(self, cluster: Cluster, event_log: EventLog) -> None:
        self.cluster, self.event_log = cluster, event_log
        lane_count = len(cluster.live_weights)
        self._states: dict[BarrierId, BarrierState] = defaultdict(
            lambda: BarrierState(np.zeros(lane_count, bool))
        )
        self.blocked_mask = np.zeros(lane_count, bool)
        # The threads whose most recent arrival also waits, as `bar.sync` does.
        self._blocking_arrival_mask = np.zeros(lane_count, bool)
        self._barrier_indices = np.zeros(lane_count, np.int64)  # where each thread last arrived
        self._reduction_predicates: LaneValues | None = None  # of a pending `bar.red`
        self.participant_counts, self.true_counts, self.reduction_flags = (
            np.zeros(lane_count, np.int64) for _ in range(3)
        )

    def _get_cta_slice(self, cta_rank: int) -> slice:
        return slice(
            cta_rank * self.cluster.lanes_per_cta, (cta_rank + 1) * self.cluster.lanes_per_cta
        )

    def is_entire_cta(self, active_mask: LaneMask, cta_rank: int) -> bool:
        """Return whether `active_mask` has every non-exited thread of the CTA `cta_rank`."""
        cta_slice = self._get_cta_slice(cta_rank)
        return bool(
            np.count_nonzero(active_mask[cta_slice])
            == np.count_nonzero(self.cluster.live_weights[cta_slice])
        )

    def record_arrival(
        self,
        instruction: Instruction,
        active_mask: LaneMask,
        barrier: BarrierId,
        thread_count: int | None,
        is_blocking: bool,
        predicate: LaneValues | None,
        mask_unknown_flags: int,
    ) -> None:
        """Record the arrival of `active_mask` at `barrier`, and complete any finished phase.

        `predicate` is the input of a `bar.red`.
        """
        state = self._states[barrier]
        self.event_log.append(
            BarrierArrival(
                instruction,
                active_mask,
                barrier,
                state.phase,
                is_blocking=is_blocking,
                mask_unknown_flags=mask_unknown_flags,
            )
        )
        state.thread_count = thread_count
        if predicate:
            bits, unknown_flags = self._reduction_predicates or predicate
            self._reduction_predicates = (
                np.where(active_mask, predicate[0] & 1, bits),
                np.where(active_mask, predicate[1], unknown_flags),
            )
        if (
            thread_count is None
            and is_blocking
            and not state.arrived_warps
            and self.is_entire_cta(active_mask, barrier.cta_rank)
        ):
            self._complete_phase(barrier, active_mask)  # fast path: the entire CTA at once
            return
        state.partial_arrival_mask = state.partial_arrival_mask | active_mask
        self._blocking_arrival_mask[active_mask] = is_blocking
        self._barrier_indices[active_mask] = barrier.barrier_index
        self.blocked_mask = self.blocked_mask | active_mask if is_blocking else self.blocked_mask
        self._advance_barrier(barrier)

    def release_ready_threads(self) -> None:
        """Complete the phases that no longer wait for any thread, as after threads exit."""
        for barrier, state in self._states.items():
            if state.arrived_warps or state.partial_arrival_mask.any():
                self._advance_barrier(barrier)

    def _advance_barrier(self, barrier: BarrierId) -> None:
        """Count the warps that have fully arrived at `barrier`, and complete finished phases."""
        state = self._states[barrier]
        live_mask = self.cluster.live_weights.reshape(-1, WARP_SIZE) > 0
        arrival_mask = state.partial_arrival_mask.reshape(-1, WARP_SIZE)
        complete_warp_mask = arrival_mask.any(axis=1) & (arrival_mask | ~live_mask).all(axis=1)
        for warp in np.flatnonzero(complete_warp_mask).tolist():
            blocking_mask = self._blocking_arrival_mask.reshape(-1, WARP_SIZE)[warp]
            state.arrived_warps.append((warp, bool(blocking_mask[arrival_mask[warp]].any())))
            arrival_mask[warp] = False
        while state.arrived_warps and len(state.arrived_warps) >= (
            required_count := self._count_required_warps(barrier)
        ):
            completed_warps = state.arrived_warps[:required_count]
            del state.arrived_warps[:required_count]
            released_mask: LaneMask = np.zeros_like(live_mask)
            released_mask[[warp for warp, is_blocking in completed_warps if is_blocking]] = True
            released_mask = released_mask.ravel() & self.blocked_mask
            self.blocked_mask = self.blocked_mask ^ released_mask
            self._complete_phase(barrier, released_mask)

    def _count_required_warps(self, barrier: BarrierId) -> int:
        """Return the number of warp arrivals that complete the current phase of `barrier`.

        A barrier that waits only for exited warps completes with the arrivals that it has.
        """
        state, cta_slice = self._states[barrier], self._get_cta_slice(barrier.cta_rank)
        live_warp_mask = self.cluster.live_weights[cta_slice].reshape(-1, WARP_SIZE).max(axis=1) > 0
        missing_warp_mask = live_warp_mask.copy()  # a warp that did not block may arrive again
        missing_warp_mask[
            [
                warp - cta_slice.start // WARP_SIZE
                for warp, is_blocking in state.arrived_warps
                if is_blocking
            ]
        ] = False
        expected_count = (
            len(live_warp_mask)
            if state.thread_count is None
            else -(-state.thread_count // WARP_SIZE)
        )
        if expected_count <= len(live_warp_mask) and not missing_warp_mask.any():
            return min(expected_count, len(state.arrived_warps))
        return expected_count

    def _complete_phase(self, barrier: BarrierId, released_mask: LaneMask) -> None:
        """Complete the phase of `barrier`, and store any `bar.red` totals for `released_mask`."""
        if self._reduction_predicates:
            bits, unknown_flags = self._reduction_predicates
            self.participant_counts[released_mask] = np.count_nonzero(released_mask)
            self.true_counts[released_mask] = np.count_nonzero(released_mask & (bits & 1 == 1))
            self.reduction_flags[released_mask] = reduce_flags(unknown_flags, released_mask)
            self._reduction_predicates = (
                self._reduction_predicates if self.blocked_mask.any() else None
            )
        state = self._states[barrier]
        self.event_log.record_phase_completion(
            barrier, state.phase, released_mask, includes_all_threads=state.thread_count is None
        )
        state.phase += 1

    def iter_waiters(
        self, instruction: Instruction, active_mask: LaneMask
    ) -> Iterator[BarrierWaiter]:
        """Yield a `BarrierWaiter` for each barrier at which lanes of `active_mask` are blocked."""
        for (cta_rank, barrier_index), group_mask in group_lanes_by_value(
            active_mask & self.blocked_mask, self.cluster.cta_ranks, self._barrier_indices
        ):
            state = self._states[barrier := BarrierId("bar", cta_rank, barrier_index)]
            arrival_count = WARP_SIZE * len(state.arrived_warps) + int(
                np.count_nonzero(state.partial_arrival_mask)
            )
            live_count = int(
                np.count_nonzero(self.cluster.live_weights[self._get_cta_slice(cta_rank)])
            )
            yield BarrierWaiter(
                instruction, group_mask, barrier, arrival_count, state.thread_count or live_count
            )


class WarpBarriers:
    """The warp-level synchronization state of a cluster.

    A lane blocks until every lane in its membermask has arrived with the same membermask or has
    exited.
    """

    def __init__(self, cluster: Cluster, event_log: EventLog) -> None:
        self.cluster, self.event_log = cluster, event_log
        self.blocked_mask = np.zeros(len(cluster.live_weights), bool)
        self._member_bits = np.zeros(len(cluster.live_weights), np.int64)
        self._memory_ordering_mask = np.zeros(len(cluster.live_weights), bool)
        self.warp_indices = np.arange(len(cluster.live_weights)) // WARP_SIZE

    def make_barrier_id(self, warp: int) -> BarrierId:
        return BarrierId("warp", warp * WARP_SIZE // self.cluster.lanes_per_cta, warp)

    def record_arrival(
        self, active_mask: LaneMask, member_bits: IntArray, has_memory_ordering: bool
    ) -> None:
        """Block `active_mask` until the lanes in `member_bits` have arrived or exited."""
        self.blocked_mask = self.blocked_mask | active_mask
        self._member_bits = np.where(active_mask, member_bits & U32_MASK, self._member_bits)
        self._memory_ordering_mask[active_mask] = has_memory_ordering
        self.release_ready_threads()

    def _compute_missing_bits(self, member_bits: int, arrived_mask: LaneMask) -> IntArray:
        """Return, for each lane, the live lanes of `member_bits` that are not in `arrived_mask`."""
        return np.asarray(
            member_bits & compute_ballots((self.cluster.live_weights > 0) & ~arrived_mask)
        )

    def release_ready_threads(self) -> None:
        """Release the blocked lanes whose members have all arrived or exited."""
        for (member_bits,), group_mask in group_lanes_by_value(
            self.blocked_mask, self._member_bits
        ):
            released_mask = group_mask & (self._compute_missing_bits(member_bits, group_mask) == 0)
            if released_mask.any():
                self.blocked_mask = self.blocked_mask ^ released_mask
                self.event_log.barrier_version += 1
                for (warp,), warp_mask in group_lanes_by_value(
                    released_mask & self._memory_ordering_mask, self.warp_indices
                ):
                    self.event_log.record_phase_completion(self.make_barrier_id(warp), 0, warp_mask)

    def iter_waiters(
        self, instruction: Instruction, active_mask: LaneMask
    ) -> Iterator[BarrierWaiter]:
        """Yield a `BarrierWaiter` for each warp and membermask blocked in `active_mask`."""
        for (warp, member_bits), group_mask in group_lanes_by_value(
            active_mask & self.blocked_mask, self.warp_indices, self._member_bits
        ):
            arrived_mask = self.blocked_mask & (self._member_bits == member_bits)
            arrival_count = int(np.count_nonzero(arrived_mask & (self.warp_indices == warp)))
            missing_count = int(
                self._compute_missing_bits(member_bits, arrived_mask)[warp * WARP_SIZE]
            ).bit_count()
            yield BarrierWaiter(
                instruction,
                group_mask,
                self.make_barrier_id(warp),
                arrival_count,
                arrival_count + missing_count,
            )


class ClusterBarrier:
    """The state of `barrier.cluster`, at which each thread alternately arrives and waits."""

    _BARRIER_ID = BarrierId("cluster", 0, 0)

    def __init__(self, cluster: Cluster, event_log: EventLog) -> None:
        self.cluster, self.event_log, self.phase = cluster, event_log, 0
        self._arrival_counts, self._wait_counts = (
            np.zeros(len(cluster.live_weights), np.int64) for _ in range(2)
        )

    @property
    def blocked_mask(self) -> LaneMask:
        """The threads that would block at their next `barrier.cluster.wait`."""
        return self._wait_counts >= self.phase

    def record_arrival(self, instruction: Instruction, active_mask: LaneMask) -> None:
        self.event_log.append(
            BarrierArrival(instruction, active_mask, self._BARRIER_ID, self.phase)
        )
        self._arrival_counts += active_mask
        self.release_ready_threads()

    def release_ready_threads(self) -> None:
        """Complete each phase in which all non-exited threads have arrived."""
        arrival_counts = self._arrival_counts[self.cluster.live_weights > 0]
        while arrival_counts.size and arrival_counts.min() > self.phase:
            self.event_log.record_phase_completion(
                self._BARRIER_ID, self.phase, includes_all_threads=True
            )
            self.phase += 1

    def finish_wait(self, instruction: Instruction, active_mask: LaneMask) -> None:
        """Log a `BarrierAcquire` of the phase that each lane of `active_mask` waited for."""
        for (phase,), group_mask in group_lanes_by_value(active_mask, self._wait_counts):
            self.event_log.append(BarrierAcquire(instruction, group_mask, self._BARRIER_ID, phase))
        self._wait_counts = self._wait_counts + active_mask

    def iter_waiters(
        self, instruction: Instruction, active_mask: LaneMask
    ) -> Iterator[BarrierWaiter]:
        """Yield one `BarrierWaiter` if any lane of `active_mask` is blocked."""
        live_mask = self.cluster.live_weights > 0
        arrival_count = int(np.count_nonzero(live_mask & (self._arrival_counts > self.phase)))
        if (blocked_mask := active_mask & self.blocked_mask).any():
            yield BarrierWaiter(
                instruction,
                blocked_mask,
                self._BARRIER_ID,
                arrival_count,
                int(np.count_nonzero(live_mask)),
            )
