"""Detection of unordered accesses to the same bytes, at least one of which is a write."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from layouts.core.arrays import AddressArray, IndexArray
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.table import IntArray
from layouts.descriptors.shared_tile import CHUNK_BYTES
from layouts.kernels.analysis.provenance.tape import BYTE_INDEX_BITS
from layouts.kernels.analysis.provenance.tape_recorder import TapeRecorder
from layouts.kernels.analysis.races.hazards import Hazard, HazardKind, SyncHistory
from layouts.kernels.analysis.shadow_memory import (
    Accessor,
    AccessRecord,
    CompletionEpoch,
    ShadowMemory,
    find_overlaps,
    select_per_chunk,
)
from layouts.kernels.analysis.vector_clocks import VectorClocks
from layouts.kernels.ptx.effects import ClusterCancelRequest, LaneAccess, TmemAllocate
from layouts.kernels.ptx.instructions import Instruction
from layouts.kernels.simulator import events
from layouts.kernels.simulator.kernel_program import KernelProgram
from layouts.kernels.simulator.lane_values import is_known, reduce_flags
from layouts.kernels.simulator.launch import Cluster
from layouts.kernels.simulator.memory.footprints import TMEM_CHUNK_BYTES, Footprint
from layouts.kernels.simulator.memory_map import CTA_RANK_SHIFT, REGION_BITS

_ASYNC_PROXY_AGENTS = ("bulk", "wgmma", "tcgen05")
# The operations that one warp or thread issues to the agents of one set execute in order.
_IN_ORDER_AGENT_SETS = ({"tcgen05"}, {"tcgen05.ld", "tcgen05.st"})


def _compute_granularity(program: KernelProgram, space: str) -> int:
    """Return the shadow granularity for `space`: its narrowest access, at most `CHUNK_BYTES`."""
    effects = [
        effect for instruction_effects in program.effects.values() for effect in instruction_effects
    ]
    widths = [
        effect.width
        for effect in effects
        if isinstance(effect, LaneAccess) and effect.space in (space, "generic")
    ]
    has_tmem_alloc = space == "shared" and any(
        isinstance(effect, TmemAllocate) for effect in effects
    )
    return min([CHUNK_BYTES, *widths, *([4] if has_tmem_alloc else [])])


class RaceDetector:
    """Event consumer that finds data races with vector clocks and shadow memory.

    One instance checks successive clusters; call `start_cluster` before the events of each.
    Unordered writes are only a race if their values differ, so they are kept in
    `write_write_conflicts`. With a `recorder`, their values can be compared.
    """

    def __init__(self, program: KernelProgram, recorder: TapeRecorder | None = None) -> None:
        self.program, self.recorder = program, recorder
        self.hazards: dict[object, Hazard] = {}
        self.write_write_conflicts: dict[object, list[tuple[Hazard, IntArray, IntArray]]] = (
            defaultdict(list)
        )
        # for write-write conflicts or uninitialized reads
        self.clusters_needing_provenance: set[Cluster] = set()
        self._shadow_memories = {
            "global": ShadowMemory(_compute_granularity(program, "global"), None)
        }
        # Reads of a global region are deferred until its first write, which sets its entry to None.
        self._deferred_reads: dict[int, list[Callable[[], AccessRecord]] | None] = defaultdict(list)
        self._event_handlers: dict[type, Callable[[Any], object]] = {
            events.MemoryAccess: self._handle_memory_access,
            events.AsyncAccess: self._handle_async_access,
            events.AccumulatorRead: self._check_accumulator_use,
            events.BarrierInitialization: self._handle_barrier_init,
            events.BarrierArrival: self._handle_arrival,
            events.PhaseCompletion: lambda event: self.clocks.handle_phase_completion(event),
            events.BarrierAcquire: self._handle_acquire,
            events.WaitGroupCompletion: self._handle_wait_group,
            events.FenceExecution: lambda event: self.clocks.handle_fence(event),
            events.ThreadExit: lambda event: self.clocks.handle_exit(event.active_mask),
        }

    def start_cluster(self, cluster: Cluster) -> None:
        """Reset the clocks and the shadows of shared and tensor memory for `cluster`."""
        effects = (
            effect
            for instruction_effects in self.program.effects.values()
            for effect in instruction_effects
        )
        self.cluster, self.sync_history = cluster, SyncHistory(len(cluster.live_weights))
        self.clocks = VectorClocks(
            cluster, {getattr(effect, "agent", "thread") for effect in effects}
        )
        self._shadow_memories["shared"] = ShadowMemory(
            _compute_granularity(self.program, "shared"), cluster.cta_count
        )
        self._shadow_memories["tmem"] = ShadowMemory(TMEM_CHUNK_BYTES, cluster.cta_count)
        self._barrier_initializations: dict[events.BarrierId, AccessRecord] = {}
        self._bulk_arrivals: deque[tuple[events.BarrierArrival, int]] = deque(maxlen=4096)
        # the last expect_tx on each mbarrier, by its clock index
        self._expect_tx_events: dict[int, events.BarrierArrival] = {}
        self._remote_accesses: dict[object, AccessRecord] = {}
        self._recent_wgmmas: deque[AccessRecord] = deque(maxlen=512)
        self._pending_conflicts: list[tuple[Hazard, IntArray, IntArray]] = []

    def handle_event(self, event: events.Event) -> None:
        """Advance the logical time and dispatch `event`, if its type is relevant to races."""
        if handler := self._event_handlers.get(type(event)):
            self.clocks.advance_time()
            handler(event)

    def resolve_pending_conflicts(self) -> None:
        """Record the values of both writes of each pending write-write conflict.

        Call this after `recorder` has handled the event with the later write.
        """
        for hazard, old_values, new_locations in self._pending_conflicts if self.recorder else ():
            assert self.recorder
            if new_locations.ndim == 1:  # two lanes of one instruction
                old_values, new_values = (
                    self.recorder.last_stored_tags[old_values],
                    self.recorder.last_stored_tags[new_locations],
                )
            else:
                new_values = self.recorder.peek_tags(hazard.new.space, new_locations)
            self.write_write_conflicts[hazard.key].append((hazard, old_values, new_values))
        self._pending_conflicts = []

    def finish_cluster(self) -> None:
        """Report remote accesses that are not ordered before the exit of their target block.

        A block's shared memory is deallocated when its threads have exited.
        """
        for access in self._remote_accesses.values():
            target_blocks = access.addresses >> CTA_RANK_SHIFT
            for block, exit_clock in self.clocks.exit_clocks.items():
                unordered_mask = (target_blocks == block) & (
                    exit_clock[access.clock_indices] < access.timestamps
                )
                for chunk_index in np.flatnonzero(unordered_mask)[:1]:
                    self._record_hazard("exit", access, access, chunk_index, chunk_index)

    # Synchronization

    def _create_marker_access(
        self,
        instruction: Instruction,
        lane_indices: Any,
        address: int,
        unknown_flags: int = 0,
        epoch: CompletionEpoch | None = None,
    ) -> AccessRecord:
        """Return a record of `instruction` for use in a hazard, without entering shadow memory."""
        current_time, offsets = self.clocks.current_time, np.zeros(np.size(lane_indices), np.int64)
        accessor = Accessor(self.cluster, lane_indices, current_time, unknown_flags)
        epoch = epoch or CompletionEpoch(
            "thread", self.clocks.get_clock_indices("thread", lane_indices), current_time
        )
        return AccessRecord(
            instruction, "thread", "update", "shared", address, offsets, 8, *accessor, *epoch
        )

    def _create_barrier_access(
        self,
        instruction: Instruction,
        lane_indices: Any,
        barrier: events.BarrierId,
        unknown_flags: int = 0,
        epoch: CompletionEpoch | None = None,
    ) -> AccessRecord:
        """Return a marker access by `instruction` at the address of `barrier`."""
        address = barrier.cta_rank << CTA_RANK_SHIFT | barrier.barrier_index
        return self._create_marker_access(instruction, lane_indices, address, unknown_flags, epoch)

    def _handle_barrier_init(self, event: events.BarrierInitialization) -> None:
        self._barrier_initializations[event.barrier] = self._create_barrier_access(
            event.instruction, event.lane, event.barrier
        )

    def _check_barrier_initialized(
        self, event: events.BarrierArrival | events.BarrierAcquire
    ) -> None:
        """Report a hazard if the mbarrier's initialization does not happen before `event`."""
        if initialization := self._barrier_initializations.get(event.barrier):
            lane_indices = np.flatnonzero(event.active_mask)
            for chunk_index in np.flatnonzero(
                ~self.clocks.happens_before(
                    lane_indices, "thread", initialization.clock_indices, initialization.timestamps
                )
            )[:1]:
                self._record_hazard(
                    "init",
                    initialization,
                    self._create_barrier_access(event.instruction, lane_indices, event.barrier),
                    0,
                    chunk_index,
                )

    def _handle_arrival(self, event: events.BarrierArrival) -> None:
        self._check_barrier_initialized(event)
        if event.barrier.kind == "mbarrier" and self.cluster.cta_count > 1:
            self._record_remote_arrival(event)
        self.clocks.handle_arrival(event)
        self.sync_history.record_arrival(event, self.clocks.current_time)
        if event.agent == "bulk":
            self._bulk_arrivals.appendleft((event, self.clocks.current_time))
        elif "expect_tx" in event.instruction.mnemonic.modifiers:
            self._expect_tx_events[self.clocks.get_barrier_clock_index(event.barrier)] = event

    def _record_remote_arrival(self, event: events.BarrierArrival) -> None:
        """Record arrivals on another block's mbarrier, which must precede that block's exit."""
        lane_indices, block = np.flatnonzero(event.active_mask), event.barrier.cta_rank
        lane_indices, clocks = (
            lane_indices[lane_indices // self.cluster.lanes_per_cta != block],
            self.clocks,
        )
        if not len(lane_indices):
            return
        if event.agent == "thread":  # like a read, it is ordered without a release
            epoch = CompletionEpoch(
                "read", clocks.get_clock_indices("read", lane_indices), clocks.current_time
            )
        elif event.agent == "tcgen05" and event.agent in clocks.sequence_numbers:
            sequence_numbers = clocks.sequence_numbers[event.agent][lane_indices]
            epoch = CompletionEpoch(
                event.agent, clocks.get_clock_indices(event.agent, lane_indices), sequence_numbers
            )
        else:
            return
        access = self._create_barrier_access(
            event.instruction, lane_indices, event.barrier, event.mask_unknown_flags, epoch
        )
        self._remote_accesses[event.instruction, lane_indices[0], block] = access

    def _handle_acquire(self, event: events.BarrierAcquire) -> None:
        self._check_barrier_initialized(event)
        self.clocks.handle_acquire(event)
        self.sync_history.record_acquire(event)

    def _handle_wait_group(self, event: events.WaitGroupCompletion) -> None:
        self.clocks.handle_wait_group(event)
        self.sync_history.record_wait_group(event, self.clocks.current_time)

    # Accesses

    def _compute_completion_epoch(
        self,
        instruction: Instruction,
        agent: str,
        lane_indices: Any,
        token: events.AsyncToken | None,
        block: int,
        is_read: bool,
    ) -> CompletionEpoch:
        """Return the epoch at which the access by `agent` to the memory of `block` is complete.

        A bulk copy that signals an mbarrier completes with that mbarrier's phase, another async
        access at the sequence number in `token`, and a synchronous access at the current time.
        """
        candidates: list[tuple[int, int, events.BarrierId]] = []
        for arrival, arrival_time in self._bulk_arrivals if agent == "bulk" else ():
            if arrival.instruction is not instruction or len(candidates) >= self.cluster.cta_count:
                break
            if arrival.active_mask[select_per_chunk(lane_indices, 0)]:
                candidates.append(
                    (arrival.barrier.cta_rank ^ block, -arrival_time, arrival.barrier)
                )
        if candidates:  # prefer the mbarrier of `block` itself, then that of its CTA pair
            _, arrival_time, barrier = min(candidates)
            return CompletionEpoch(
                None, self.clocks.get_barrier_clock_index(barrier), -arrival_time
            )
        if token is None:
            clock_domain = "warp" if agent == "warp" else "read" if is_read else "thread"
            return CompletionEpoch(
                clock_domain,
                self.clocks.get_clock_indices(clock_domain, lane_indices),
                self.clocks.current_time,
            )
        clock_domain = "bulk.read" if agent == "bulk" and is_read else agent
        self.clocks.record_issue(agent, token.sequence_numbers)
        return CompletionEpoch(
            clock_domain,
            self.clocks.get_clock_indices(clock_domain, lane_indices),
            token.sequence_numbers[lane_indices],
            token,
        )

    def _handle_memory_access(self, event: events.MemoryAccess) -> None:
        """Check the lanes of `event` whose addresses are known."""
        lane_access, (address_bits, address_flags) = event.lane_access, event.addresses
        if event.space not in self._shadow_memories:
            return
        lane_indices = np.flatnonzero(
            event.active_mask
            if is_known(address_flags)
            else event.active_mask & (address_flags == 0)
        )
        if not len(lane_indices):
            return
        addresses = (
            address_bits[lane_indices]
            if len(address_bits) > 1
            else address_bits.repeat(len(lane_indices))
        ) & -lane_access.width
        if lane_access.agent == "bulk":  # each lane's st.async may signal a different mbarrier
            for index in range(len(lane_indices)):
                self._check_lane_accesses(
                    event, lane_indices[index : index + 1], addresses[index : index + 1]
                )
        else:
            self._check_lane_accesses(event, lane_indices, addresses)

    def _check_lane_accesses(
        self, event: events.MemoryAccess, lane_indices: IndexArray, addresses: AddressArray
    ) -> None:
        """Check the access of `lane_indices` to `addresses` against earlier accesses and itself."""
        lane_access, instruction, first_address = (
            event.lane_access,
            event.instruction,
            int(addresses[0]),
        )
        # Strong accesses, like atomics, do not race with each other.
        is_strong = {"relaxed", "release", "acquire"} & instruction.mnemonic.modifiers
        direction = "update" if is_strong else lane_access.direction
        agent = "warp" if instruction.opcode == "ldmatrix" else lane_access.agent
        epoch = self._compute_completion_epoch(
            instruction,
            agent,
            lane_indices,
            event.token,
            first_address >> CTA_RANK_SHIFT,
            direction == "read",
        )
        location_fields = event.space, 0, addresses, lane_access.width
        unknown_flags = (
            reduce_flags(event.mask_unknown_flags, event.active_mask) | event.truncation_flags
        )
        accessor = Accessor(self.cluster, lane_indices, self.clocks.current_time, unknown_flags)
        reported_agent = "st.async" if agent == "bulk" else lane_access.agent
        access = AccessRecord(
            instruction, reported_agent, direction, *location_fields, *accessor, *epoch
        )
        self._record_access(
            lambda: access, event.space, direction, first_address, int(addresses[-1])
        )
        if direction == "write" and len(lane_indices) > 1:
            sort_order = np.argsort(addresses, kind="stable")
            if len(duplicate_indices := np.flatnonzero(np.diff(addresses[sort_order]) == 0)):
                self._record_write_conflict(
                    access, access, sort_order[duplicate_indices], sort_order[duplicate_indices + 1]
                )
        if event.space == "shared" and self.cluster.cta_count > 1 and agent == "thread":
            remote_mask = addresses >> CTA_RANK_SHIFT != lane_indices // self.cluster.lanes_per_cta
            if remote_mask.any():
                self._remote_accesses[
                    instruction, lane_indices[0], first_address >> CTA_RANK_SHIFT
                ] = access

    def _handle_async_access(self, event: events.AsyncAccess) -> None:
        """Check each footprint of `event`, and report a wgmma that lacks its wgmma.fence."""
        agent = getattr(
            event.access,
            "agent",
            "bulk" if isinstance(event.access, ClusterCancelRequest) else "warp",
        )
        for footprint in (
            candidate for candidate in event.footprints if candidate.pattern.offset_range
        ):
            block, is_read = footprint.base >> CTA_RANK_SHIFT, footprint.direction == "read"
            epoch = self._compute_completion_epoch(
                event.instruction, agent, event.issuer_lane, event.token, block, is_read
            )
            build_access = self._make_access_factory(
                event, footprint, "thread" if agent == "warp" else agent, epoch
            )
            if agent == "wgmma" and footprint.role == "B":
                self._recent_wgmmas.appendleft(wgmma_access := build_access())
                if event.is_missing_fence:
                    self._record_hazard("wgmma.fence", wgmma_access, wgmma_access)
            accumulates = footprint.role == "D" and event.accumulates
            self._record_access(
                build_access,
                footprint.space,
                footprint.direction,
                footprint.address_range.start,
                footprint.address_range.stop - 1,
                accumulates,
            )

    def _make_access_factory(
        self, event: events.AsyncAccess, footprint: Footprint, agent: str, epoch: CompletionEpoch
    ) -> Callable[[], AccessRecord]:
        """Return a function that builds the record for `footprint`, since that may be deferred."""
        accessor = Accessor(
            self.cluster,
            event.issuer_lane,
            self.clocks.current_time,
            event.mask_unknown_flags | event.truncation_flags,
        )
        leading_fields = (
            event.instruction,
            agent,
            footprint.direction,
            footprint.space,
            footprint.base,
        )
        return lambda: AccessRecord(
            *leading_fields,
            footprint.pattern.chunk_offsets,
            footprint.pattern.chunk_size,
            *accessor,
            *epoch,
        )

    def _record_access(
        self,
        build_access: Callable[[], AccessRecord],
        space: str,
        direction: str,
        first_address: int,
        last_address: int,
        is_accumulating: bool = False,
    ) -> None:
        """Add the result of `build_access` to shadow memory, and check each conflicting access.

        A read of a global region that nothing has written yet is deferred instead.
        """
        regions = (
            {first_address >> REGION_BITS, last_address >> REGION_BITS}
            if space == "global"
            else set()
        )
        for region in regions:
            if (deferred_reads := self._deferred_reads[region]) is not None:
                if direction == "read" and len(regions) == 1:
                    deferred_reads.append(build_access)
                    return
                self._deferred_reads[region] = None
                for build_read in deferred_reads:
                    self._shadow_memories[space].record_access(build_read())
        conflicts, may_be_uninitialized = self._shadow_memories[space].record_access(
            access := build_access()
        )
        if may_be_uninitialized and space != "global" and (direction != "write" or is_accumulating):
            self.clusters_needing_provenance.add(self.cluster)
        accessor_clocks = (
            self.clocks.get_clocks(np.asarray(access.lane_indices)) if conflicts else {}
        )
        for old in conflicts:
            self._check_ordering(old, access, accessor_clocks)

    def _check_ordering(
        self, old: AccessRecord, new: AccessRecord, accessor_clocks: dict[int, IntArray]
    ) -> None:
        """Report a hazard if chunks of `old` overlap chunks of `new` and do not happen before them.

        `accessor_clocks` are the distinct clocks of the lanes of `new`, by clock id.
        """
        clocks, clock_domain, clock_indices = self.clocks, old.clock_domain, old.clock_indices
        is_same_cluster = old.cluster is new.cluster
        if (
            is_same_cluster
            and any({old.agent, new.agent} <= agents for agents in _IN_ORDER_AGENT_SETS)
            and old.lane_indices // WARP_SIZE == new.lane_indices // WARP_SIZE
        ):
            return
        # A thread's write becomes visible to the async proxy only through a proxy fence.
        needs_fence = (
            is_same_cluster
            and clock_domain == "thread"
            and old.direction != "read"
            and new.agent in _ASYNC_PROXY_AGENTS
        )
        if needs_fence:
            clock_domain, clock_indices = (
                "fenced",
                clocks.get_clock_indices("fenced", old.lane_indices),
            )
        elif (
            is_same_cluster
            and len(accessor_clocks) == 1
            and old.ordered_clock_id in accessor_clocks
        ):
            return
        if is_same_cluster and all(
            (clock[clock_indices] >= old.timestamps).all() for clock in accessor_clocks.values()
        ):
            old.ordered_clock_id = next(iter(accessor_clocks))
            return
        old_indices, new_indices = find_overlaps(old, new)
        new_lanes, timestamps = (
            select_per_chunk(new.lane_indices, new_indices),
            select_per_chunk(old.timestamps, old_indices),
        )
        unordered_mask = np.ones(len(old_indices), bool)
        if is_same_cluster:
            unordered_mask &= ~clocks.happens_before(
                new_lanes, clock_domain, select_per_chunk(clock_indices, old_indices), timestamps
            )
        if not unordered_mask.any():
            return
        old_indices, new_indices = old_indices[unordered_mask], new_indices[unordered_mask]
        if is_same_cluster:
            old_indices, new_indices = self._filter_unordered_pairs(
                old, new, old_indices, new_indices
            )
            if not len(old_indices):
                return
        if (
            needs_fence
            and clocks.happens_before(
                select_per_chunk(new.lane_indices, new_indices),
                "thread",
                select_per_chunk(old.clock_indices, old_indices),
                old.timestamps,
            ).all()
        ):
            self._record_hazard(
                "proxy", old, new, old_indices[0], new_indices[0], (old_indices, new_indices)
            )
        elif old.direction == new.direction == "write":
            self._record_write_conflict(old, new, old_indices, new_indices)
        else:
            self._record_hazard(
                "order", old, new, old_indices[0], new_indices[0], (old_indices, new_indices)
            )

    def _filter_unordered_pairs(
        self, old: AccessRecord, new: AccessRecord, old_indices: IndexArray, new_indices: IndexArray
    ) -> tuple[IndexArray, IndexArray]:
        """Return the chunk pairs that remain unordered, with those between different warps first.

        Pairs between warps are the most informative. A load completes for all its lanes at once, so
        any one of them may release its memory, through a barrier, to another warp or to an async
        unit. CUTLASS's pipelines rely on that.
        """
        old_lanes, new_lanes = (
            select_per_chunk(old.lane_indices, old_indices),
            select_per_chunk(new.lane_indices, new_indices),
        )
        cross_warp_mask = np.broadcast_to(
            old_lanes // WARP_SIZE != new_lanes // WARP_SIZE, old_indices.shape
        )
        pair_order = np.argsort(~cross_warp_mask, kind="stable")
        if old.clock_domain == "read":
            multi_lane_mask = np.bincount(old.lane_indices // WARP_SIZE)[old_lanes // WARP_SIZE] > 1
            released_mask = self.clocks.happens_before(
                new_lanes, None, self.clocks.get_clock_indices("warp", old_lanes), old.timestamps
            )
            released_mask = (
                released_mask & multi_lane_mask & (cross_warp_mask | (new.agent != "thread"))
            )
            pair_order = pair_order[~released_mask[pair_order]]
        return old_indices[pair_order], new_indices[pair_order]

    def _record_write_conflict(
        self, old: AccessRecord, new: AccessRecord, old_indices: IndexArray, new_indices: IndexArray
    ) -> None:
        """Record the unordered writes `old` and `new`, which race only if their values differ."""
        self.clusters_needing_provenance |= {old.cluster, new.cluster}
        start_addresses = np.maximum(old.addresses[old_indices], new.addresses[new_indices])
        byte_addresses = start_addresses[:, None] + np.arange(min(old.width, new.width))
        hazard = self._build_hazard("order", old, new, old_indices[0], new_indices[0])._replace(
            chunk_pairs=(old_indices, new_indices)
        )
        if not self.recorder:
            self.write_write_conflicts.setdefault(hazard.key, [(hazard, old_indices, new_indices)])
        elif old is new:
            self._pending_conflicts.append((hazard, old_indices, new_indices))
        else:
            self._pending_conflicts.append(
                (hazard, self.recorder.peek_tags(new.space, byte_addresses), byte_addresses)
            )

    def _check_accumulator_use(self, event: events.AccumulatorRead) -> None:
        """Report a hazard if `event` reads the accumulator of a wgmma without a wait for it."""
        lane_indices = np.flatnonzero(event.active_mask)
        clock_indices, sequence_numbers = (
            self.clocks.get_clock_indices("wgmma", lane_indices),
            event.sequence_numbers[lane_indices],
        )
        for index in np.flatnonzero(
            ~self.clocks.is_locally_complete(clock_indices, sequence_numbers)
        )[:1]:
            for old in (
                wgmma
                for wgmma in self._recent_wgmmas
                if wgmma.clock_indices == clock_indices[index]
                and wgmma.timestamps == sequence_numbers[index]
            ):
                unknown_flags = reduce_flags(event.mask_unknown_flags, event.active_mask)
                use = self._create_marker_access(
                    event.instruction, int(lane_indices[index]), 0, unknown_flags
                )
                self._record_hazard("accumulator", old, use)

    def _build_hazard(
        self, kind: HazardKind, old: AccessRecord, new: AccessRecord, old_index: int, new_index: int
    ) -> Hazard:
        """Return the hazard between chunk `old_index` of `old` and chunk `new_index` of `new`."""
        epoch = (
            select_per_chunk(old.clock_indices, old_index),
            select_per_chunk(old.timestamps, old_index),
        )
        has_local_epoch = old.cluster is new.cluster and old.clock_domain is not None
        is_locally_complete = has_local_epoch and bool(self.clocks.is_locally_complete(*epoch))
        return self.sync_history.build_hazard(
            kind, old, new, int(old_index), int(new_index), is_locally_complete=is_locally_complete
        )._replace(expect_tx=self._expect_tx_events.get(int(epoch[0])))

    def _record_hazard(
        self,
        kind: HazardKind,
        old: AccessRecord,
        new: AccessRecord,
        old_index: Any = 0,
        new_index: Any = 0,
        chunk_pairs: tuple[IndexArray, IndexArray] | None = None,
    ) -> None:
        """Keep one hazard per `kind` and pair of instructions.

        A certain hazard replaces an uncertain one, and one of cluster scope replaces any other.
        """
        key = kind, old.instruction, new.instruction
        existing = self.hazards.get(key)
        may_be_wider = existing and existing.scope != "cluster" and self.cluster.cta_count > 1
        if not existing or existing.unknown_flags or may_be_wider:
            hazard = self._build_hazard(kind, old, new, old_index, new_index)._replace(
                chunk_pairs=chunk_pairs
            )
            if not existing or (
                not hazard.unknown_flags and (existing.unknown_flags or hazard.scope == "cluster")
            ):
                self.hazards[key] = hazard

    def iter_differing_writes(self) -> Iterator[Hazard]:
        """Yield the write-write conflicts whose values differ, or may differ.

        It needs `recorder`.
        """
        assert self.recorder
        coarse_fingerprints, exact_fingerprints = (
            (self.recorder.tape.compute_fingerprints(exact=exact) for exact in (False, True))
            if self.write_write_conflicts
            else ((), ())
        )
        for conflicts in self.write_write_conflicts.values():
            for fingerprints, is_certain in (
                (coarse_fingerprints, True),
                (exact_fingerprints, False),
            ):
                comparisons = (
                    (
                        hazard,
                        (
                            fingerprints[old_values >> BYTE_INDEX_BITS]
                            != fingerprints[new_values >> BYTE_INDEX_BITS]
                        ).any(axis=1),
                    )
                    for hazard, old_values, new_values in conflicts
                )
                if difference := next(
                    (comparison for comparison in comparisons if comparison[1].any()), None
                ):
                    yield difference[0].select_pair(
                        int(difference[1].argmax()), is_certain=is_certain
                    )
                    break
