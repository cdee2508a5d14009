"""Executes the arrive and wait instructions on the barriers of one cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from layouts.core.arrays import AddressArray, LaneMask
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.table import IntArray
from layouts.kernels.ptx.effects import (
    BarrierArrive,
    BarrierWait,
    BlockingEffect,
    ClusterArrive,
    ClusterWait,
    MbarrierInit,
    MbarrierPoll,
    MbarrierSignal,
    WarpArrive,
    WarpWait,
)
from layouts.kernels.ptx.instructions import AddressOperand, Instruction
from layouts.kernels.simulator.events import (
    ArrivalOverflow,
    BarrierAcquire,
    BarrierArrival,
    BarrierId,
    BarrierInitialization,
    BarrierStateUnknown,
    BarrierWaiter,
    EventLog,
    MisalignedBarrier,
    PhaseCompletion,
)
from layouts.kernels.simulator.issued_instruction import IssuedInstruction, UnknownStateError
from layouts.kernels.simulator.kernel_program import KernelProgram
from layouts.kernels.simulator.lane_values import (
    OPAQUE_MBARRIER_STATE,
    U32_MASK,
    UNDEFINED_RESULT,
    UNKNOWN_BARRIER_STATE,
    UNKNOWN_LAUNCH_SIZE,
    LaneValues,
    group_lanes_by_value,
    make_uniform,
    normalize_flags,
    reduce_flags,
)
from layouts.kernels.simulator.launch import Cluster
from layouts.kernels.simulator.memory.constant_bank import ConstantBank
from layouts.kernels.simulator.memory_map import CTA_RANK_SHIFT, SHARED_OFFSET_MASK
from layouts.kernels.simulator.sync.barriers import (
    ClusterBarrier,
    CtaBarriers,
    WarpBarriers,
)
from layouts.kernels.simulator.sync.mbarriers import MAX_MBARRIER_COUNT, MBARRIER_BYTES, Mbarrier

BARRIERS_PER_CTA = 16


def _split_arrivals_by_phase(
    active_mask: LaneMask, arrivals_per_lane: int, mbarrier: Mbarrier
) -> Iterator[LaneMask]:
    """Yield subsets of `active_mask` whose arrivals each fit in one phase of `mbarrier`.

    The caller must apply each subset to `mbarrier` before it requests the next.
    """
    while (
        0 < mbarrier.pending_count < arrivals_per_lane * int(np.count_nonzero(active_mask))
        and not mbarrier.tx_count
    ):
        phase_mask = active_mask & (
            active_mask.cumsum() <= max(mbarrier.pending_count // arrivals_per_lane, 1)
        )
        active_mask = active_mask ^ phase_mask
        yield phase_mask
    if active_mask.any():
        yield active_mask


class BarrierExecutor:
    """Executes barrier effects, and reports which lanes they block.

    After one unknown arrival, the state of every barrier is unknown and no wait blocks.
    `state_unknown_flags` then has the reason.
    """

    def __init__(
        self,
        cluster: Cluster,
        constant_bank: ConstantBank,
        event_log: EventLog,
        program: KernelProgram,
    ) -> None:
        self.cluster, self.constant_bank, self.event_log = cluster, constant_bank, event_log
        self.spin_waits, self.nonblocking_polls = program.spin_waits, program.nonblocking_polls
        self._timed_out_polls: set[Instruction] = set()
        self._unexecuted_spin_waits = {
            poll for poll in self.spin_waits if "try_wait" in poll.mnemonic.modifiers
        }
        self.cta_barriers = CtaBarriers(cluster, event_log)
        self.warp_barriers = WarpBarriers(cluster, event_log)
        self.cluster_barrier = ClusterBarrier(cluster, event_log)
        self.mbarriers: dict[BarrierId, Mbarrier] = {}
        self.state_unknown_flags = 0
        self._handlers: dict[
            type, Callable[[IssuedInstruction, Any], Sequence[LaneValues] | None]
        ] = {
            BarrierArrive: self._execute_cta_arrive,
            BarrierWait: self._execute_cta_wait,
            WarpArrive: self._execute_warp_arrive,
            WarpWait: lambda *_: None,
            ClusterArrive: self._execute_cluster_arrive,
            ClusterWait: self._execute_cluster_wait,
            MbarrierInit: self._execute_mbarrier_init,
            MbarrierSignal: self._execute_mbarrier_signal,
            MbarrierPoll: self._execute_mbarrier_poll,
        }
        self._barriers_by_wait_type: dict[type, CtaBarriers | WarpBarriers | ClusterBarrier] = {
            BarrierWait: self.cta_barriers,
            WarpWait: self.warp_barriers,
            ClusterWait: self.cluster_barrier,
        }

    def execute_effect(
        self, issued: IssuedInstruction, effect: object
    ) -> Sequence[LaneValues] | None:
        """Execute `effect`, and return the instruction's results if the effect produces them.

        If the effect depends on an unknown value, mark the barrier state as unknown.
        """
        try:
            return self._handlers[type(effect)](issued, effect)
        except UnknownStateError as error:
            self.mark_state_unknown(issued.instruction, error.unknown_flags)
        if isinstance(effect, MbarrierPoll):  # a spin wait succeeds eventually
            return [
                make_uniform(
                    1, 0 if issued.instruction in self.spin_waits else UNKNOWN_BARRIER_STATE
                )
            ]
        return (
            [make_uniform(0, OPAQUE_MBARRIER_STATE)] if isinstance(effect, MbarrierSignal) else None
        )

    def mark_state_unknown(self, instruction: Instruction, unknown_flags: int) -> None:
        """Stop modeling barriers from `instruction` on. Only the first call has an effect."""
        if not self.state_unknown_flags:
            self.state_unknown_flags = unknown_flags
            self.event_log.append(BarrierStateUnknown(instruction, unknown_flags))
            self.event_log.barrier_version += 1

    def handle_thread_exit(self) -> None:
        """Release the CTA, warp and cluster barriers that waited only for exited threads."""
        for barriers in self._barriers_by_wait_type.values():
            barriers.release_ready_threads()

    def find_blocked_lanes(
        self, issued: IssuedInstruction, effect: BlockingEffect
    ) -> LaneMask | None:
        """Return the mask of the lanes of `issued` that `effect` blocks, or None if it is empty."""
        if self.state_unknown_flags:
            return None
        if not isinstance(effect, MbarrierPoll):
            blocked_mask = (
                issued.active_mask & self._barriers_by_wait_type[type(effect)].blocked_mask
            )
            return blocked_mask if blocked_mask.any() else None
        try:
            blocked_masks = [
                group_mask
                for _, group_mask, is_complete in self._evaluate_poll(issued, effect)
                if not is_complete
            ]
        except UnknownStateError as error:
            self.mark_state_unknown(issued.instruction, error.unknown_flags)
            return None
        return np.logical_or.reduce(blocked_masks) if blocked_masks else None

    def iter_waiters(
        self, issued: IssuedInstruction, effect: BlockingEffect
    ) -> Iterator[BarrierWaiter]:
        """Yield a `BarrierWaiter` for each barrier at which `effect` blocks lanes of `issued`."""
        if not isinstance(effect, MbarrierPoll):
            yield from self._barriers_by_wait_type[type(effect)].iter_waiters(
                issued.instruction, issued.active_mask
            )
            return
        for barrier_id, group_mask, is_complete in self._evaluate_poll(issued, effect):
            if (mbarrier := self.mbarriers.get(barrier_id)) is None:
                yield BarrierWaiter(issued.instruction, group_mask, barrier_id, 0, None)
            elif not is_complete:
                counts = (
                    mbarrier.expected_count - mbarrier.pending_count,
                    mbarrier.expected_count,
                    mbarrier.tx_count,
                )
                yield BarrierWaiter(
                    issued.instruction, group_mask, barrier_id, *counts, mbarrier.get_history()
                )

    def _require_known_state(self, issued: IssuedInstruction | None = None) -> None:
        """Raise UnknownStateError if the barrier state, or the mask of `issued`, is unknown."""
        if unknown_flags := self.state_unknown_flags or (
            issued and reduce_flags(issued.mask_unknown_flags, issued.active_mask)
        ):
            raise UnknownStateError(unknown_flags)

    def _execute_cta_arrive(self, issued: IssuedInstruction, effect: BarrierArrive) -> None:
        thread_counts = (
            []
            if effect.thread_count is None
            else [issued.read_known_operand(effect.thread_count) & U32_MASK]
        )
        barrier_indices = issued.read_known_operand(effect.barrier_index) & U32_MASK
        predicate = issued.read_operand(effect.predicate) if effect.predicate else None
        if predicate:
            # The result of a `bar.red` is unknown until its phase completes.
            self.cta_barriers.reduction_flags[issued.active_mask] = (
                self.state_unknown_flags or UNKNOWN_BARRIER_STATE
            )
        for (cta_rank, barrier_index, *optional_count), group_mask in group_lanes_by_value(
            issued.active_mask, self.cluster.cta_ranks, barrier_indices, *thread_counts
        ):
            if barrier_index >= BARRIERS_PER_CTA or optional_count == [0]:
                raise UnknownStateError(UNDEFINED_RESULT)
            # An entire CTA that passes a barrier at once leaves no pending state, so it does not
            # matter whether its mask is known.
            if optional_count or not self.cta_barriers.is_entire_cta(group_mask, cta_rank):
                self._require_known_state(issued)
            self.cta_barriers.record_arrival(
                issued.instruction,
                group_mask,
                BarrierId("bar", cta_rank, barrier_index),
                optional_count[0] if optional_count else None,
                effect.is_blocking,
                predicate,
                reduce_flags(issued.mask_unknown_flags, group_mask),
            )

    def _execute_cta_wait(
        self, issued: IssuedInstruction, effect: BarrierWait
    ) -> list[LaneValues] | None:
        """Return the result of a `bar.red`, or None if `effect` has no reduction."""
        if not effect.reduction:
            return None
        true_counts = self.cta_barriers.true_counts
        results = {
            "popc": true_counts,
            "and": true_counts == self.cta_barriers.participant_counts,
            "or": true_counts > 0,
        }
        # The total is unknown if some threads may have exited or may be on another path.
        unknown_flags = self.cta_barriers.reduction_flags | reduce_flags(
            issued.mask_unknown_flags, issued.active_mask
        )
        return [(results[effect.reduction].astype(np.int64), normalize_flags(unknown_flags))]

    def _execute_warp_arrive(self, issued: IssuedInstruction, effect: WarpArrive) -> None:
        """Record a warp-level arrival.

        If the active mask or the membermask is unknown, the lanes do not block. That cannot affect
        the count of any other barrier.
        """
        member_bits, member_flags = issued.read_operand(effect.member_mask)
        unknown_flags = reduce_flags(member_flags | issued.mask_unknown_flags, issued.active_mask)
        if not self.state_unknown_flags and not unknown_flags:
            self.warp_barriers.record_arrival(
                issued.active_mask, member_bits, effect.has_memory_ordering
            )
        elif effect.has_memory_ordering and not self.state_unknown_flags:
            for (warp,), warp_mask in group_lanes_by_value(
                issued.active_mask, self.warp_barriers.warp_indices
            ):
                barrier = self.warp_barriers.make_barrier_id(warp)
                self.event_log.append(
                    BarrierArrival(
                        issued.instruction,
                        warp_mask,
                        barrier,
                        0,
                        is_blocking=True,
                        mask_unknown_flags=unknown_flags,
                    )
                )
                self.event_log.append(PhaseCompletion(barrier, 0, warp_mask))

    def _execute_cluster_arrive(self, issued: IssuedInstruction, _: ClusterArrive) -> None:
        self._require_known_state(issued)
        self.cluster_barrier.record_arrival(issued.instruction, issued.active_mask)

    def _execute_cluster_wait(self, issued: IssuedInstruction, _: ClusterWait) -> None:
        self._require_known_state(issued)
        self.cluster_barrier.finish_wait(issued.instruction, issued.active_mask)

    def _resolve_mbarrier_addresses(
        self, issued: IssuedInstruction, address: AddressOperand
    ) -> AddressArray:
        """Return each lane's mbarrier `address` as a shared::cluster address.

        Raise UnknownStateError if one is unknown, or misaligned, which also logs a
        `MisalignedBarrier`.
        """
        addresses = issued.read_known_operand(address)
        if (misaligned_mask := issued.active_mask & (addresses % MBARRIER_BYTES != 0)).any():
            misaligned_address = int(
                addresses[misaligned_mask.argmax() if len(addresses) > 1 else 0]
            )
            issued.require_known_mask()
            self.event_log.append(
                MisalignedBarrier(issued.instruction, misaligned_address & SHARED_OFFSET_MASK)
            )
            raise UnknownStateError(UNDEFINED_RESULT)
        return self._to_cluster_addresses(issued, addresses)

    def _to_cluster_addresses(
        self, issued: IssuedInstruction, addresses: AddressArray
    ) -> AddressArray:
        """Convert `addresses` to shared::cluster. A shared::cta address gets its lane's rank."""
        mnemonic = issued.instruction.mnemonic
        if "shared::cluster" in mnemonic.modifiers or mnemonic.space != "shared":
            return addresses & U32_MASK
        return addresses & SHARED_OFFSET_MASK | self.cluster.cta_ranks << CTA_RANK_SHIFT

    def _resolve_signal_addresses(
        self, issued: IssuedInstruction, effect: MbarrierSignal
    ) -> AddressArray:
        """Return, for each lane, the address of the mbarrier that `effect` signals.

        PTX requires a copy's mbarrier to be in the destination's CTA, and an H100 uses that CTA
        whichever one the mbarrier operand names.
        """
        barrier_addresses = self._resolve_mbarrier_addresses(issued, effect.barrier)
        if effect.target is None or self.cluster.cta_count == 1:
            return barrier_addresses
        target_addresses, unknown_flags = issued.read_operand(effect.target)
        rank_bits = (
            np.where(
                unknown_flags == 0,
                self._to_cluster_addresses(issued, target_addresses),
                barrier_addresses,
            )
            & ~SHARED_OFFSET_MASK
        )
        return barrier_addresses & SHARED_OFFSET_MASK | rank_bits

    def _make_mbarrier_id(self, address: int) -> BarrierId:
        """Return the ID of the mbarrier at `address`. Raise UnknownStateError if in no CTA."""
        if address >> CTA_RANK_SHIFT >= self.cluster.cta_count:
            raise UnknownStateError(UNKNOWN_LAUNCH_SIZE)
        return BarrierId("mbarrier", address >> CTA_RANK_SHIFT, address & SHARED_OFFSET_MASK)

    def _execute_mbarrier_init(self, issued: IssuedInstruction, effect: MbarrierInit) -> None:
        self._require_known_state(issued)
        counts = issued.read_known_operand(effect.count) & MAX_MBARRIER_COUNT
        for (address, count), group_mask in group_lanes_by_value(
            issued.active_mask, self._resolve_mbarrier_addresses(issued, effect.barrier), counts
        ):
            barrier_id = self._make_mbarrier_id(address)
            self.mbarriers.pop(barrier_id, None)
            if count:
                self.mbarriers[barrier_id] = Mbarrier(
                    barrier_id, self.event_log, issued.instruction, count, count
                )
                self.event_log.append(
                    BarrierInitialization(issued.instruction, int(group_mask.argmax()), barrier_id)
                )
        self.event_log.barrier_version += 1

    def _compute_box_bytes(self, issued: IssuedInstruction, tensor_map: AddressOperand) -> IntArray:
        """Return, for each lane, the size in bytes of the box of its `tensor_map`."""
        sizes = np.zeros(len(issued.active_mask), np.int64)
        for (address,), group_mask in group_lanes_by_value(
            issued.active_mask, issued.read_known_operand(tensor_map)
        ):
            sizes[group_mask] = self.constant_bank.get_tensor_map(address).transaction_bytes
        return sizes

    def _resolve_multicast_targets(
        self, address: int, cta_mask: int | None, is_cta_pair: bool
    ) -> list[BarrierId]:
        """Return the mbarriers at the offset of `address` in each CTA of `cta_mask`.

        If `cta_mask` is None, return only the one at `address`. If `is_cta_pair`, each signal goes
        to the CTA of its pair whose rank has the same parity as the rank in `address`.
        """
        if cta_mask is None:
            return [self._make_mbarrier_id(address)]
        cta_ranks = [rank for rank in range(self.cluster.cta_count) if cta_mask >> rank & 1]
        if is_cta_pair:
            cta_ranks = [rank & ~1 | address >> CTA_RANK_SHIFT & 1 for rank in cta_ranks]
        return [
            self._make_mbarrier_id(rank << CTA_RANK_SHIFT | address & SHARED_OFFSET_MASK)
            for rank in cta_ranks
        ]

    def _execute_mbarrier_signal(
        self, issued: IssuedInstruction, effect: MbarrierSignal
    ) -> list[LaneValues]:
        """Apply the tx-count and arrive operations of `effect`, and return the opaque state.

        An asynchronous agent's signal takes effect immediately. The event records the agent, so
        analyses can still order it.
        """
        self._require_known_state(issued)
        operands = (effect.arrival_count, effect.expect_tx, effect.complete_tx)
        counts = [issued.read_known_operand(operand) & MAX_MBARRIER_COUNT for operand in operands]
        if effect.tensor_map:
            counts[-1] = self._compute_box_bytes(issued, effect.tensor_map)
        cta_masks = [] if effect.cta_mask is None else [issued.read_known_operand(effect.cta_mask)]
        states = np.zeros(len(issued.active_mask), np.int64)
        groups = group_lanes_by_value(
            issued.active_mask, self._resolve_signal_addresses(issued, effect), *counts, *cta_masks
        )
        for (
            address,
            arrivals_per_lane,
            expect_tx,
            complete_tx,
            *optional_cta_mask,
        ), group_mask in groups:
            for barrier_id in self._resolve_multicast_targets(
                address, optional_cta_mask[0] if optional_cta_mask else None, effect.is_cta_pair
            ):
                mbarrier = self.mbarriers.get(barrier_id)
                if mbarrier is None:  # uninitialized; reported for any thread that waits on it
                    self.event_log.append(
                        BarrierArrival(issued.instruction, group_mask, barrier_id, -1, effect.agent)
                    )
                    continue
                if effect.agent == "thread":
                    self._check_arrival_overflow(
                        issued.instruction, group_mask, arrivals_per_lane, mbarrier
                    )
                for phase_mask in _split_arrivals_by_phase(group_mask, arrivals_per_lane, mbarrier):
                    thread_count = int(np.count_nonzero(phase_mask))
                    states[phase_mask] = mbarrier.phase
                    self.event_log.append(
                        BarrierArrival(
                            issued.instruction, phase_mask, barrier_id, mbarrier.phase, effect.agent
                        )
                    )
                    if expect_tx or complete_tx:
                        mbarrier.update_tx_count(
                            issued.instruction, thread_count * expect_tx, thread_count * complete_tx
                        )
                    mbarrier.record_arrivals(
                        issued.instruction, thread_count * arrivals_per_lane, is_drop=effect.is_drop
                    )
        return [(states, OPAQUE_MBARRIER_STATE)]

    def _check_arrival_overflow(
        self,
        instruction: Instruction,
        active_mask: LaneMask,
        arrivals_per_lane: int,
        mbarrier: Mbarrier,
    ) -> None:
        """Log an `ArrivalOverflow` if one warp's arrivals exceed the pending count of a phase.

        The lanes of a warp arrive as one operation, and the GPU faults if the phase cannot accept
        them all.
        """
        if arrivals_per_lane * np.count_nonzero(active_mask) <= mbarrier.pending_count:
            return
        arrivals_by_warp = (
            arrivals_per_lane * active_mask.reshape(-1, WARP_SIZE).sum(axis=1)
        ).tolist()
        if overflow := mbarrier.find_overflowing_batch(arrivals_by_warp):
            warp_mask = active_mask & (self.warp_barriers.warp_indices == overflow[0])
            counts = overflow[1], mbarrier.expected_count, 0, mbarrier.get_history()
            self.event_log.append(
                ArrivalOverflow(BarrierWaiter(instruction, warp_mask, mbarrier.barrier_id, *counts))
            )

    def _evaluate_poll(
        self, issued: IssuedInstruction, poll: MbarrierPoll
    ) -> list[tuple[BarrierId, LaneMask, bool]]:
        """Return (mbarrier ID, lane mask, is complete) for each mbarrier and phase in `poll`."""
        phases, phase_flags = issued.read_operand(poll.phase)
        if unknown_flags := reduce_flags(phase_flags, issued.active_mask) & ~(
            0 if poll.is_parity else OPAQUE_MBARRIER_STATE
        ):
            raise UnknownStateError(unknown_flags)
        outcomes = []
        for (address, phase), group_mask in group_lanes_by_value(
            issued.active_mask, self._resolve_mbarrier_addresses(issued, poll.barrier), phases
        ):
            mbarrier = self.mbarriers.get(barrier_id := self._make_mbarrier_id(address))
            is_complete = bool(mbarrier and mbarrier.is_phase_complete(phase, poll.is_parity))
            outcomes.append((barrier_id, group_mask, is_complete))
        return outcomes

    def _execute_mbarrier_poll(
        self, issued: IssuedInstruction, poll: MbarrierPoll
    ) -> list[LaneValues]:
        """Return the result predicate of `poll`, and log a `BarrierAcquire` where it is true."""
        self._require_known_state()
        # A `try_wait` may time out, so every other execution of a nonblocking poll fails. The
        # blocking wait that follows it is then simulated too.
        if issued.instruction in self.nonblocking_polls:
            self._timed_out_polls ^= {issued.instruction}
            if issued.instruction in self._timed_out_polls:
                return [make_uniform(0)]
        # The first execution of a spin wait also fails, to verify that its loop retries.
        elif issued.instruction in self._unexecuted_spin_waits:
            self._unexecuted_spin_waits.remove(issued.instruction)
            return [make_uniform(0)]
        outcomes = self._evaluate_poll(issued, poll)
        for barrier_id, group_mask, is_complete in outcomes:
            if is_complete:
                self.event_log.append(
                    BarrierAcquire(
                        issued.instruction,
                        group_mask,
                        barrier_id,
                        self.mbarriers[barrier_id].phase - 1,
                    )
                )
        if failed_masks := [mask for _, mask, is_complete in outcomes if not is_complete]:
            return [((~np.logical_or.reduce(failed_masks)).astype(np.int64), 0)]
        return [make_uniform(1)]
