"""The timeline of one block's pipeline: writes, waits, reads and releases of each stage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from layouts.core.arrays import LaneMask
from layouts.core.findings import Span
from layouts.core.int_tuple import format_ranges
from layouts.core.linear_layout import WARP_SIZE
from layouts.kernels.analysis.symbolizer import Symbolizer, symbolize_in_allocation
from layouts.kernels.analysis.tensor_elements import has_element_type
from layouts.kernels.ptx.instructions import Instruction
from layouts.kernels.simulator import events
from layouts.kernels.simulator.lane_values import reduce_flags
from layouts.kernels.simulator.launch import Cluster
from layouts.kernels.simulator.memory_map import CTA_RANK_SHIFT, SHARED_OFFSET_MASK

TimelineAction = Literal["fill", "read", "wait", "free", "arm", "sync", "drain", "HANG"]
MAX_EVENT_COUNT = 20_000
_ACTION_LABELS = {
    "fill": "write",
    "free": "arrive",
    "arm": "expect_tx",
    "sync": "barrier",
    "drain": "wait_group",
}
_TMA_LABELS = {"fill": "TMA load", "read": "TMA store"}
_UNIT_LABELS = {"bulk": "TMA", "tcgen05.ld": None, "tcgen05.st": None, "thread": None}


class _RecordedEvent(NamedTuple):
    """One event of the block.

    `address` is in shared memory. `unit` names the async unit that acts on behalf of `warps`, if
    any.
    """

    action: TimelineAction
    instruction: Instruction
    warps: frozenset[int]
    unit: str | None = None
    address: int | None = None


@dataclass
class TimelineEntry:
    """Consecutive events with the same rows, action and pipeline stage.

    `rows` are the labels of the warp roles or the async unit that act. `targets` name the tensors
    or barriers that they act on.
    """

    rows: tuple[str, ...]
    action: TimelineAction
    stage: int | None
    label: str  # `action` in the terms of PTX or of CUTLASS's pipelines
    spans: list[Span] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)


class TimelineRecorder:
    """Event consumer that records the pipeline events of the block with `rank` in `cluster`.

    `is_finished` is set after a deadlock, or after more than `MAX_EVENT_COUNT` events.
    """

    def __init__(self, symbolizer: Symbolizer, cluster: Cluster, rank: int) -> None:
        self.symbolizer, self.cluster, self.rank = symbolizer, cluster, rank
        self._records: list[_RecordedEvent] = []
        self.is_finished = False

    def _record_event(
        self,
        action: TimelineAction,
        instruction: Instruction,
        active_mask: LaneMask,
        agent: str = "thread",
        address: int | None = None,
    ) -> None:
        """Record `action` if `active_mask` includes a lane of the selected block."""
        warp_mask = active_mask.reshape(self.cluster.cta_count, -1, WARP_SIZE)[self.rank].any(
            axis=1
        )
        if warp_mask.any():
            warps, unit = (
                frozenset(np.flatnonzero(warp_mask).tolist()),
                _UNIT_LABELS.get(agent, agent),
            )
            self._records.append(_RecordedEvent(action, instruction, warps, unit, address))

    def handle_event(self, event: events.Event) -> None:
        """Record `event` if it is a shared-memory access or a synchronization of the block."""
        match event:
            case events.MemoryAccess(space="shared") if not reduce_flags(
                event.addresses[1], event.active_mask
            ):
                lowest_address = np.broadcast_to(event.addresses[0], event.active_mask.shape)[
                    event.active_mask
                ].min()
                action: TimelineAction = "read" if event.lane_access.direction == "read" else "fill"
                self._record_event(
                    action,
                    event.instruction,
                    event.active_mask,
                    event.lane_access.agent,
                    int(lowest_address),
                )
            case events.AsyncAccess():
                shared_footprints = (
                    candidate
                    for candidate in event.footprints
                    if candidate.space == "shared" and candidate.address_range
                )
                for footprint in (
                    candidate
                    for candidate in shared_footprints
                    if candidate.base >> CTA_RANK_SHIFT == self.rank
                ):
                    action, agent = (
                        "read" if footprint.direction == "read" else "fill",
                        getattr(event.access, "agent", "thread"),
                    )
                    self._record_event(
                        action,
                        event.instruction,
                        event.active_mask,
                        agent,
                        footprint.address_range.start,
                    )
            case events.BarrierArrival(is_blocking=True) if event.barrier.kind != "warp":
                self._record_event("sync", event.instruction, event.active_mask)
            case events.BarrierArrival() if event.agent != "bulk" and not event.is_blocking:
                action = "arm" if "expect_tx" in event.instruction.mnemonic.modifiers else "free"
                self._record_event(
                    action,
                    event.instruction,
                    event.active_mask,
                    event.agent,
                    _get_mbarrier_address(event.barrier),
                )
            case events.BarrierAcquire():
                self._record_event(
                    "wait",
                    event.instruction,
                    event.active_mask,
                    address=_get_mbarrier_address(event.barrier),
                )
            case events.WaitGroupCompletion() if _UNIT_LABELS.get(event.wait.agent, True):
                self._record_event("drain", event.instruction, event.active_mask)
            case events.Deadlock():
                for waiter in event.waiters:
                    self._record_event(
                        "HANG",
                        waiter.instruction,
                        waiter.active_mask,
                        address=_get_mbarrier_address(waiter.barrier),
                    )
                self.is_finished = True
        self.is_finished |= len(self._records) > MAX_EVENT_COUNT

    def _assign_roles(self) -> dict[int, str]:
        """Return a row label for each warp. Warps that execute the same instructions share one."""
        instructions_by_warp, warps_by_role = defaultdict(set), defaultdict(list)
        for record in self._records:
            for warp in record.warps:
                instructions_by_warp[warp].add(record.instruction)
        for warp, instructions in sorted(instructions_by_warp.items()):
            warps_by_role[frozenset(instructions)].append(warp)
        return {
            role_warp: f"warp{'s' * (len(warps) > 1)} {format_ranges(warps)}"
            for warps in warps_by_role.values()
            for role_warp in warps
        }

    def _iter_stages(self) -> Iterator[tuple[int | None, str]]:
        """Yield the pipeline stage (None if unknown) and the target name of each recorded event.

        For an mbarrier, the stage is its index in its array. For a tensor of rank 3 or more, it is
        the coordinate in the last mode. Otherwise it is the rank of the stage's start among the
        offsets that one source line writes.
        """
        symbolizer, offsets_by_line = self.symbolizer, defaultdict(set)
        tma_offsets: set[int] = set()
        for record in (candidate for candidate in self._records if candidate.address is not None):
            assert record.address is not None
            offsets_by_line[symbolizer.get_span(record.instruction)[:2], record.action].add(
                record.address & SHARED_OFFSET_MASK
            )
            tma_offsets |= (
                {record.address & SHARED_OFFSET_MASK}
                if record.action == "fill" and record.unit == "TMA"
                else set()
            )
        tma_starts, barrier_arrays = sorted(tma_offsets), list[set[int]]()
        for barrier_offsets in (
            offsets
            for (_, action), offsets in offsets_by_line.items()
            if action not in ("fill", "read")
        ):
            # The mbarriers that one source line uses are the stages of one array.
            barrier_arrays = [
                offsets for offsets in barrier_arrays if not offsets & barrier_offsets
            ] + [
                barrier_offsets.union(
                    *(offsets for offsets in barrier_arrays if offsets & barrier_offsets)
                )
            ]
        for record in self._records:
            if record.address is None:
                yield None, ""
                continue
            offset = record.address & SHARED_OFFSET_MASK
            if record.action not in ("fill", "read"):
                name = symbolizer.symbolize_mbarrier(offset, record.instruction)
                array_start = min(next(offsets for offsets in barrier_arrays if offset in offsets))
                is_pipeline = name.variable and name.variable.kind == "pipeline"
                yield name.element_index if is_pipeline else (offset - array_start) // 8, name.text
                continue
            tile_index = symbolizer.tensor_resolver.find_containing_tensor(
                record.instruction, range(offset, offset + 1)
            )
            allocation = (
                None if tile_index is None else symbolizer.tensor_resolver.allocations[tile_index]
            )
            coordinate = (
                symbolize_in_allocation(allocation, offset).coordinate
                if allocation and has_element_type(allocation)
                else None
            )
            if allocation and coordinate and len(coordinate) > 2:
                yield coordinate[-1], allocation.name
                continue
            stage_start = (
                tma_starts[max(int(np.searchsorted(tma_starts, offset, "right")) - 1, 0)]
                if tma_starts
                else None
            )
            stage_lists = (
                sorted(offsets)
                for (_, action), offsets in offsets_by_line.items()
                if action == "fill" and stage_start in offsets and len(offsets) > 1
            )
            is_staged = stage_start is not None and (
                record.unit or not allocation or stage_start >= allocation.start
            )
            yield (
                next(
                    (offsets.index(stage_start or 0) for offsets in stage_lists if is_staged), None
                ),
                allocation.name if allocation else "shared memory",
            )

    def build_entries(self) -> tuple[list[str], list[TimelineEntry]]:
        """Return the row labels (warp roles, then async units) and the entries of the timeline."""
        roles, entries = self._assign_roles(), list[TimelineEntry]()
        for record, (stage, target) in zip(self._records, self._iter_stages(), strict=True):
            rows = (
                (record.unit,)
                if record.unit
                else tuple(dict.fromkeys(roles[warp] for warp in sorted(record.warps)))
            )
            if not entries or (entries[-1].rows, entries[-1].action, entries[-1].stage) != (
                rows,
                record.action,
                stage,
            ):
                entries.append(
                    TimelineEntry(rows, record.action, stage, _format_action(record, target))
                )
            entry, span = entries[-1], self.symbolizer.get_span(record.instruction)
            entry.spans += [] if span in entry.spans else [span]
            entry.targets += [] if target in entry.targets or not target else [target]
        units = dict.fromkeys(record.unit for record in self._records if record.unit)
        return [*dict.fromkeys(roles[warp] for warp in sorted(roles)), *units], entries


def _format_action(record: _RecordedEvent, target: str) -> str:
    """Return the label of `record`, which acts on the tensor or barrier named `target`."""
    if record.action == "free" and ".empty[" in target:
        return "consumer_release"
    labels = _ACTION_LABELS | _TMA_LABELS if record.unit == "TMA" else _ACTION_LABELS
    return labels.get(record.action, record.action)


def _get_mbarrier_address(barrier: events.BarrierId) -> int | None:
    return barrier.barrier_index if barrier.kind == "mbarrier" else None
