"""Vector clocks for the happens-before relation of PTX's memory model within a cluster.

A clock has one component per thread and clock domain (the thread's own accesses, and its operations
in each async unit), and one per mbarrier. Threads with the same synchronization history share one
clock.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from layouts.core.arrays import BoolArray, IndexArray, LaneMask
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.table import IntArray, sort_unique
from layouts.kernels.simulator.events import (
    BarrierAcquire,
    BarrierArrival,
    BarrierId,
    FenceExecution,
    PhaseCompletion,
    WaitGroupCompletion,
)
from layouts.kernels.simulator.launch import Cluster

# The number of threads that share a component in each clock domain, if not 1. The domain `thread`
# has a thread's writes, `read` its reads, `warp` the loads that a whole warp executes at once, and
# `fenced` the writes that a proxy fence has made visible to the async units.
_LANES_PER_COMPONENT = {
    "warp": WARP_SIZE,
    "wgmma": 4 * WARP_SIZE,
    "tcgen05": WARP_SIZE,
    "tcgen05.ld": WARP_SIZE,
    "tcgen05.st": WARP_SIZE,
}
MAX_MBARRIER_COUNT = 2048
_MAX_TIMESTAMP = np.iinfo(np.int32).max


class VectorClocks:
    """The vector clocks of all threads of one cluster.

    A component holds a logical time or, in the domain of an async unit, a sequence number. `agents`
    are the kinds of accessor that the kernel uses.
    """

    def __init__(self, cluster: Cluster, agents: Collection[str]) -> None:
        self.cluster, self.current_time, lane_count = cluster, 0, len(cluster.live_weights)
        async_domains = sorted({*agents, *(["bulk.read"] if "bulk" in agents else [])} - {"thread"})
        self._domain_indices = {
            domain: domain_index
            for domain_index, domain in enumerate(
                ("thread", "fenced", "read", "warp", *async_domains)
            )
        }
        lane_indices = np.arange(lane_count)
        self._clock_indices = np.stack(
            [
                domain_index * lane_count
                + lane_indices
                - cluster.thread_indices % _LANES_PER_COMPONENT.get(domain, 1)
                for domain, domain_index in self._domain_indices.items()
            ]
        )
        self._first_barrier_index, self._barrier_slots = (
            self._clock_indices.size,
            dict[BarrierId, int](),
        )
        component_count = self._first_barrier_index + (
            MAX_MBARRIER_COUNT if "bulk" in agents else 0
        )
        # each component as its own threads see it
        self._local_timestamps = np.zeros(component_count, np.int32)
        self._local_timestamps[:lane_count] = self._local_timestamps[
            2 * lane_count : 4 * lane_count
        ] = _MAX_TIMESTAMP
        self._clocks, self._clock_count = np.zeros((16, component_count), np.int32), 1
        self._row_by_lane = np.zeros(lane_count, np.int64)
        self._clock_ids, self._last_clock_id = [0], 0  # a clock id is never reused
        self._last_fence_times = np.zeros(lane_count, np.int32)
        self.sequence_numbers: dict[str, IntArray] = {}
        self._arrival_clocks: dict[BarrierId, IntArray] = defaultdict(self._create_zero_clock)
        self._completion_clocks: dict[BarrierId, IntArray] = {}
        # by block rank
        self.exit_clocks: dict[int, IntArray] = defaultdict(self._create_zero_clock)

    def _create_zero_clock(self) -> IntArray:
        return np.zeros(len(self._local_timestamps), np.int32)

    def advance_time(self) -> None:
        self.current_time += 1

    def get_clock_indices(self, clock_domain: str, lane_indices: IndexArray | int) -> IndexArray:
        """Return the index of the component of each of `lane_indices` in `clock_domain`."""
        return self._clock_indices[self._domain_indices[clock_domain], lane_indices]  # type: ignore[no-any-return]

    def get_barrier_clock_index(self, barrier: BarrierId) -> int:
        """Return the index of the component of `barrier`, assigning it on first use.

        All mbarriers beyond `MAX_MBARRIER_COUNT` share the last component.
        """
        slot = self._barrier_slots.setdefault(barrier, len(self._barrier_slots))
        return self._first_barrier_index + min(slot, MAX_MBARRIER_COUNT - 1)

    def record_issue(self, agent: str, sequence_numbers: IntArray) -> None:
        """Record the per-lane `sequence_numbers` of the latest operation issued to `agent`."""
        self.sequence_numbers[agent] = sequence_numbers

    def is_locally_complete(
        self, clock_indices: IndexArray, timestamps: IntArray | int
    ) -> BoolArray:
        """Return a mask of the epochs that their own issuing threads have observed as complete."""
        return self._local_timestamps[clock_indices] >= timestamps

    def happens_before(
        self,
        lane_indices: IndexArray | int,
        clock_domain: str | None,
        clock_indices: IndexArray,
        timestamps: IntArray | int,
    ) -> BoolArray:
        """Return a mask of the epochs that happen before the current point of `lane_indices`.

        Epochs are (`clock_indices`, `timestamps`), paired elementwise with the lanes. If
        `clock_domain` is None, as for an mbarrier's component, only barriers give order, and
        program order does not.
        """
        ordered_mask: BoolArray = (
            self._clocks[self._row_by_lane[lane_indices], clock_indices] >= timestamps
        )
        if clock_domain is None:
            return ordered_mask
        ordered_mask |= (self.get_clock_indices(clock_domain, lane_indices) == clock_indices) & (
            self._local_timestamps[clock_indices] >= timestamps
        )
        return ordered_mask

    def get_clocks(self, lane_indices: IndexArray | int) -> dict[int, IntArray]:
        """Return the distinct clocks of `lane_indices`, by clock id."""
        return {
            self._clock_ids[row]: self._clocks[row]
            for row in find_distinct_values(np.asarray(self._row_by_lane[lane_indices]))
        }

    def _compute_release_clock(
        self, lane_indices: IndexArray, *, is_relaxed: bool = False
    ) -> IntArray:
        """Return the join of the clocks of `lane_indices`, including their own completed accesses.

        If `is_relaxed`, a thread's writes are only released up to its last fence.
        """
        first_clock, *other_clocks = self.get_clocks(lane_indices).values()
        release_clock = (
            np.maximum.reduce([first_clock, *other_clocks]) if other_clocks else first_clock.copy()
        )
        clock_indices = self._clock_indices[:, lane_indices]
        local_timestamps = np.minimum(self._local_timestamps[clock_indices], self.current_time)
        local_timestamps[0] = (
            self._last_fence_times[lane_indices] if is_relaxed else local_timestamps[0]
        )
        release_clock[clock_indices] = np.maximum(release_clock[clock_indices], local_timestamps)
        return release_clock

    def _acquire_clock(self, lane_indices: IndexArray, acquired_clock: IntArray | None) -> None:
        """Join `acquired_clock` into the clocks of `lane_indices`.

        None stands for a proxy fence, which copies the writes that these lanes have observed into
        the `fenced` domain. Unused clocks are discarded once they are the majority.
        """
        rows, lane_count = self._row_by_lane[lane_indices], len(self._row_by_lane)
        for row in find_distinct_values(rows):
            old_clock = self._clocks[row]
            new_clock = (
                old_clock.copy()
                if acquired_clock is None
                else np.maximum(old_clock, acquired_clock)
            )
            if acquired_clock is None:
                new_clock[lane_count : 2 * lane_count] = np.maximum(
                    old_clock[lane_count : 2 * lane_count], old_clock[:lane_count]
                )
            if not np.array_equal(old_clock, new_clock):
                self._row_by_lane[lane_indices[rows == row]] = self._append_clock(new_clock)
        if self._clock_count > 64 and self._clock_count > 2 * len(
            live_rows := sort_unique(self._row_by_lane)
        ):
            self._clocks[: len(live_rows)], self._clock_count = (
                self._clocks[live_rows],
                len(live_rows),
            )
            self._clock_ids = [self._clock_ids[row] for row in live_rows]
            self._row_by_lane = np.searchsorted(live_rows, self._row_by_lane)

    def _append_clock(self, clock: IntArray) -> int:
        """Store `clock` under a new clock id, and return its row."""
        if self._clock_count == len(self._clocks):
            self._clocks = np.concatenate([self._clocks, np.empty_like(self._clocks)])
        self._clocks[self._clock_count], self._clock_count, self._last_clock_id = (
            clock,
            self._clock_count + 1,
            self._last_clock_id + 1,
        )
        self._clock_ids.append(self._last_clock_id)
        return self._clock_count - 1

    def handle_arrival(self, event: BarrierArrival) -> None:
        """Release the clocks of the arriving lanes into the barrier of `event`."""
        # blocking arrivals are handled at phase completion
        if event.is_blocking or event.phase < 0:
            return
        lane_indices = np.flatnonzero(event.active_mask)
        release_clock = self._compute_release_clock(
            lane_indices, is_relaxed="relaxed" in event.instruction.mnemonic.modifiers
        )
        if event.agent != "bulk" and event.agent in self.sequence_numbers:
            release_clock[self.get_clock_indices(event.agent, lane_indices)] = (
                self.sequence_numbers[event.agent][lane_indices]
            )
        np.maximum(
            self._arrival_clocks[event.barrier],
            release_clock,
            out=self._arrival_clocks[event.barrier],
        )

    def handle_phase_completion(self, event: PhaseCompletion) -> None:
        """Join the arrivals of the completed phase, and give that clock to its released threads.

        If `event` releases no threads itself, the clock is stored for later waits.
        """
        barrier, kind = event.barrier, event.barrier.kind
        phase_clock = (
            self._arrival_clocks[barrier].copy()
            if kind in ("mbarrier", "cluster")
            else self._arrival_clocks.pop(barrier, None)
        )
        phase_clock = self._create_zero_clock() if phase_clock is None else phase_clock
        for block, exit_clock in self.exit_clocks.items() if event.includes_all_threads else ():
            if kind == "cluster" or block == barrier.cta_rank:
                np.maximum(phase_clock, exit_clock, out=phase_clock)
        if kind == "mbarrier" and "bulk" in self._domain_indices:
            phase_clock[self.get_barrier_clock_index(barrier)] = self.current_time
        if event.released_mask is None:
            self._completion_clocks[barrier] = phase_clock
        elif len(lane_indices := np.flatnonzero(event.released_mask)):
            np.maximum(phase_clock, self._compute_release_clock(lane_indices), out=phase_clock)
            self._row_by_lane[lane_indices] = self._row_by_lane[lane_indices[0]]
            self._acquire_clock(lane_indices, phase_clock)

    def handle_acquire(self, event: BarrierAcquire) -> None:
        """Acquire the clock of the barrier's last completed phase for the lanes of `event`."""
        if event.phase >= 0 and event.barrier in self._completion_clocks:
            self._acquire_clock(
                np.flatnonzero(event.active_mask), self._completion_clocks[event.barrier]
            )

    def handle_wait_group(self, event: WaitGroupCompletion) -> None:
        """Mark the async operations that `event` waited for as complete for their issuers."""
        lane_indices, agent = np.flatnonzero(event.active_mask), event.wait.agent
        clock_domains = (
            ["bulk.read", "bulk"][: 1 if event.wait.is_read_only else 2]
            if agent == "bulk"
            else [agent]
        )
        for clock_domain in (domain for domain in clock_domains if domain in self._domain_indices):
            np.maximum.at(
                self._local_timestamps,
                self.get_clock_indices(clock_domain, lane_indices),
                event.sequence_numbers[lane_indices].astype(np.int32),
            )

    def handle_fence(self, event: FenceExecution) -> None:
        """Record the time of the fence. A proxy fence also makes writes visible to async units."""
        lane_indices = np.flatnonzero(event.active_mask)
        self._last_fence_times[lane_indices] = self.current_time
        if event.fence.kind == "proxy":
            self._local_timestamps[self.get_clock_indices("fenced", lane_indices)] = (
                self.current_time
            )
            self._acquire_clock(lane_indices, None)

    def handle_exit(self, exit_mask: LaneMask) -> None:
        """Release the clocks of the lanes in `exit_mask` into their blocks' `exit_clocks`."""
        lane_indices = np.flatnonzero(exit_mask)
        for block in find_distinct_values(
            block_ranks := lane_indices // self.cluster.lanes_per_cta
        ):
            np.maximum(
                self.exit_clocks[block],
                self._compute_release_clock(lane_indices[block_ranks == block]),
                out=self.exit_clocks[block],
            )


def find_distinct_values(values: IntArray) -> list[int]:
    """Return the sorted distinct `values`, with a fast path for the usual case of only one."""
    if not values.size:
        return []
    minimum = int(values.min())
    return [minimum] if minimum == values.max() else sort_unique(values).tolist()
