"""Deadlock diagnostics: the blocked threads, their barrier, and why it never completes."""

from __future__ import annotations

from functools import partial

import numpy as np

from layouts.core.findings import Finding, RelatedLocation, Span
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.table import sort_unique
from layouts.kernels.analysis.symbolizer import Symbolizer, format_threads
from layouts.kernels.simulator.events import (
    ArrivalOverflow,
    BarrierAcquire,
    BarrierArrival,
    BarrierId,
    BarrierWaiter,
    Deadlock,
    Event,
    MbarrierHistory,
)
from layouts.kernels.simulator.launch import Cluster

_BARRIER_NAMES = {"warp": "warp synchronization", "cluster": "cluster barrier"}
# The argument of a pipeline's `create` that sets the arrival count of each side.
_GROUP_ARGUMENTS = {"full": "producer_group", "empty": "consumer_group"}


class DeadlockDetector:
    """Event consumer that reports a cluster's first deadlock or mbarrier arrival overflow."""

    def __init__(self, symbolizer: Symbolizer, cluster: Cluster) -> None:
        self.symbolizer, self.cluster = symbolizer, cluster
        self.finding: Finding | None = None
        # the first at each uninitialized mbarrier
        self._arrivals_before_init: dict[BarrierId, BarrierArrival] = {}
        # phases that a wait observed as complete
        self._acquired_phases: set[tuple[BarrierId, int]] = set()

    def handle_event(self, event: Event) -> None:
        """Track the barrier operation in `event`, and set `finding` at the first failure."""
        if type(event) is BarrierArrival and event.phase < 0:
            self._arrivals_before_init.setdefault(event.barrier, event)
        elif type(event) is BarrierAcquire:
            self._acquired_phases.add((event.barrier, event.phase))
        elif self.finding:  # a later deadlock is a consequence of this finding
            return
        elif type(event) is ArrivalOverflow:
            self.finding = self._build_finding([event.arrival], is_overflow=True)
        elif type(event) is Deadlock and event.waiters:
            self.finding = self._build_finding(
                sorted(event.waiters, key=partial(self._rank_waiter, event))
            )

    def _has_missed_phase(self, waiter: BarrierWaiter) -> bool:
        """Return whether the phase before that of `waiter` completed with no wait for it."""
        phase = waiter.history.phase if waiter.history else 0
        return phase > 0 and (waiter.barrier, phase - 1) not in self._acquired_phases

    def _rank_waiter(self, deadlock: Deadlock, waiter: BarrierWaiter) -> tuple[bool, ...]:
        """Return a sort key that is lowest for the waiter most likely to be the root cause."""
        # Idle threads wait at the kernel's last barrier for the threads that block earlier.
        is_idle = (
            waiter.instruction is deadlock.waiters[-1].instruction
            and waiter.history is None
            and waiter.expected_count
            in (self.cluster.lanes_per_cta, len(self.cluster.live_weights))
            and any(other_waiter.history for other_waiter in deadlock.waiters)
        )
        has_missed_phase = self._has_missed_phase(waiter)
        return (
            waiter.expected_count is not None,
            is_idle,
            not waiter.tx_count,
            not has_missed_phase,
            not waiter.arrival_count,
            # An mbarrier with no arrival in any phase starves those that had some.
            bool(waiter.history and (waiter.history.last_arrive or waiter.history.phase)),
        )

    def _format_barrier(self, waiter: BarrierWaiter) -> str:
        kind, _, number = waiter.barrier
        if kind == "mbarrier":
            return self.symbolizer.symbolize_mbarrier(number, waiter.instruction).text
        return _BARRIER_NAMES.get(kind, f"barrier {number}")

    def _format_barrier_state(self, waiter: BarrierWaiter) -> str:
        if waiter.expected_count is None:
            return "not initialised"
        if waiter.history and waiter.tx_count:
            expected_bytes = waiter.history.expect_tx_bytes
            return f"expect_tx {expected_bytes}, complete_tx {expected_bytes - waiter.tx_count}"
        return f"{waiter.arrival_count:,} of {waiter.expected_count:,} arrivals"

    def _describe_threads(self, waiter: BarrierWaiter, verb: str) -> str:
        """Return the threads of `waiter` as the subject of `verb`, such as 'thread 0 waits'."""
        lane_indices, cluster = np.flatnonzero(waiter.active_mask).tolist(), self.cluster
        threads = format_threads(
            cluster, lane_indices, with_block=cluster.cta_count > 1 or any(cluster.cluster_id)
        )
        return f"{threads} {verb}{'s' * threads.startswith('thread ')}"

    def _locate_arrival_count(
        self, waiter: BarrierWaiter, history: MbarrierHistory
    ) -> tuple[str, Span]:
        """Return the name and span of what sets the arrival count of the mbarrier of `waiter`."""
        variable = self.symbolizer.symbolize_mbarrier(
            waiter.barrier.barrier_index, waiter.instruction
        ).variable
        argument = _GROUP_ARGUMENTS.get(variable.name.rpartition(".")[2], "") if variable else ""
        if variable and (line := variable.argument_lines.get(argument)):
            return f"the arrival count of {argument}", Span(variable.file, line)
        return "the arrival count", self.symbolizer.get_span(history.init_instruction)

    def _locate_tx_count(self, waiter: BarrierWaiter, history: MbarrierHistory) -> tuple[str, Span]:
        """Return the name and span of what sets the bytes that the mbarrier of `waiter` expects."""
        return self.symbolizer.locate_tx_count(
            waiter.barrier.barrier_index,
            history.last_expect_tx or history.init_instruction,
            history.expect_tx_bytes // max(waiter.arrival_count, 1),
        )

    def _suggest_mbarrier_fix(
        self, waiter: BarrierWaiter, history: MbarrierHistory, is_overflow: bool
    ) -> str:
        """Return the edit that most likely completes the phase of the mbarrier of `waiter`."""
        format_line, barrier = self.symbolizer.format_line, self._format_barrier(waiter)
        count_name, count_span = self._locate_arrival_count(waiter, history)
        count_text = f"{count_name} ({self.symbolizer.format_span(count_span, waiter.instruction)})"
        if is_overflow:
            return (
                f"arrive from one elected thread, or include every arriving thread in {count_text}"
            )
        if early_arrival := self._arrivals_before_init.get(waiter.barrier):
            return (
                f"add a barrier after {format_line(history.init_instruction)}, since "
                f"{format_line(early_arrival.instruction)} arrives before {barrier} is initialised"
            )
        if history.last_complete_tx and waiter.tx_count and not history.expect_tx_bytes:
            return (
                "add an expect_tx or producer_acquire before the copy on "
                f"{format_line(history.last_complete_tx)}"
            )
        if waiter.tx_count:
            name, span = self._locate_tx_count(waiter, history)
            copied_bytes = history.expect_tx_bytes - waiter.tx_count
            # If a phase has completed early, the copies of several iterations share this one.
            is_one_iteration = waiter.arrival_count == 1 and (
                waiter.tx_count > 0 or not history.phase
            )
            value = (
                copied_bytes
                if is_one_iteration and copied_bytes
                else "the total bytes of one phase's copies"
            )
            fix = f"set {name} ({self.symbolizer.format_span(span, waiter.instruction)}) to {value}"
            return f"{fix}, or issue the missing copy" if waiter.tx_count > 0 else fix
        if waiter.arrival_count:
            is_excess = waiter.arrival_count > (waiter.expected_count or 0)
            alternative = "remove the extra" if is_excess else "add the missing"
            return f"set {count_text} to {waiter.arrival_count}, or {alternative} arrivals"
        if self._has_missed_phase(waiter):
            return (
                f"phase {history.phase - 1} completed with no waiter: check the parity of this "
                f"wait, the producer's wait, and {count_text}"
            )
        variable = self.symbolizer.symbolize_mbarrier(
            waiter.barrier.barrier_index, waiter.instruction
        ).variable
        arrival = f"an arrive on {barrier}"
        if variable and variable.kind == "pipeline":
            pipeline, _, side = variable.name.rpartition(".")
            producer_call = "producer_acquire" if variable.tx_count else "producer_commit"
            arrival = f"a {'consumer_release' if side == 'empty' else producer_call} for {pipeline}"
        return f"add {arrival}, or check the parity of this wait (a producer starts with parity 1)"

    def _suggest_fix(self, waiter: BarrierWaiter, other_waiters: list[BarrierWaiter]) -> str:
        """Return the edit that most likely unblocks `waiter`, which has no mbarrier history."""
        barrier = self._format_barrier(waiter)
        if waiter.expected_count is None:
            return f"initialise {barrier}, and add a barrier between that and its first use"
        if waiter.barrier.kind == "warp":
            return "include in the member mask only the lanes that reach this line"
        if waiter.barrier.kind != "bar" or any(
            other.barrier != waiter.barrier for other in other_waiters
        ):
            return f"make all {waiter.expected_count:,} threads reach {barrier}"
        return (
            f"set the thread count of {barrier} to {waiter.arrival_count}, "
            f"or make {waiter.expected_count:,} threads reach it"
        )

    def _label_history(
        self, waiter: BarrierWaiter, history: MbarrierHistory
    ) -> list[RelatedLocation]:
        """Return labels for the lines that set up and last updated the mbarrier of `waiter`."""
        if waiter.tx_count:
            name, span = self._locate_tx_count(waiter, history)
            labels = [(span, f"{name} is set here")] if history.last_expect_tx else []
            update, update_label = (
                history.last_complete_tx,
                "the last complete_tx is from this copy",
            )
        else:
            name, span = self._locate_arrival_count(waiter, history)
            labels = [(span, f"{name} is {waiter.expected_count:,}")]
            update, update_label = history.last_arrive, "the last arrival"
        labels += [(self.symbolizer.get_span(update), update_label)] if update else []
        return [RelatedLocation(*label) for label in labels]

    def _build_witness(self, waiters: list[BarrierWaiter]) -> dict[str, object]:
        """Return the state of each of `waiters`, and the counts and block of the first."""
        root, cluster = waiters[0], self.cluster
        waiter_states = [
            {
                **self.symbolizer.get_span(waiter.instruction).to_json(),
                "threads": format_threads(
                    cluster,
                    np.flatnonzero(waiter.active_mask).tolist(),
                    with_block=cluster.cta_count > 1,
                ),
                "barrier": self._format_barrier(waiter),
                "state": self._format_barrier_state(waiter),
                "warps": sort_unique(np.flatnonzero(waiter.active_mask) // WARP_SIZE).tolist(),
                "phase": waiter.history.phase if waiter.history else None,
                "arrived": waiter.arrival_count,
                "expected": waiter.expected_count,
                "bytes": waiter.tx_count,
            }
            for waiter in waiters
        ]
        witness: dict[str, object] = {
            "arrived": root.arrival_count,
            "expected": root.expected_count,
            "waiters": waiter_states,
            "block": [*cluster.get_cta_id(int(root.active_mask.argmax()) // cluster.lanes_per_cta)],
        }
        if root.history and root.tx_count:
            witness |= {
                "bytes_expected": root.history.expect_tx_bytes,
                "bytes_delivered": root.history.expect_tx_bytes - root.tx_count,
            }
        return witness

    def _build_finding(self, waiters: list[BarrierWaiter], *, is_overflow: bool = False) -> Finding:
        """Return a deadlock finding for the first of `waiters`, with labels for the others.

        If `is_overflow`, that is an arrival that exceeds the pending count of its mbarrier.
        """
        (root, *other_waiters), get_span = waiters, self.symbolizer.get_span
        history, span = root.history, get_span(root.instruction)
        failure = (
            f"phase {history.phase} never completes" if history else "the wait never completes"
        )
        failure = "too many arrivals, which aborts the kernel" if is_overflow else failure
        related = [
            RelatedLocation(
                span, f"{self._describe_threads(root, 'arrive' if is_overflow else 'wait')} here"
            )
        ]
        related += self._label_history(root, history) if history else []
        waiters_by_line = {
            get_span(waiter.instruction)[:2]: waiter
            for waiter in reversed(other_waiters)
            if get_span(waiter.instruction) != span
        }
        related += (
            RelatedLocation(
                get_span(waiter.instruction),
                f"{self._describe_threads(waiter, 'wait')} on {self._format_barrier(waiter)} "
                f"({self._format_barrier_state(waiter)})",
            )
            for waiter in waiters_by_line.values()
        )
        return Finding.from_code(
            "deadlock",
            span,
            f"{self._format_barrier(root)}: {failure} ({self._format_barrier_state(root)})",
            related=(*related, *self.symbolizer.get_related_frames(root.instruction)),
            witness=self._build_witness(waiters),
            fix=self._suggest_mbarrier_fix(root, history, is_overflow)
            if history
            else self._suggest_fix(root, other_waiters),
        )
