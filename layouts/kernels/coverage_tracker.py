"""Event consumers that track which parts of a simulation the checks can rely on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from layouts.core.pluralize import format_count
from layouts.kernels.analysis.coverage import (
    ACCESS_ADDRESS_DESCRIPTION,
    CHECK_NAMES,
    MEMORY_CHECK_NAMES,
    CoverageGap,
)
from layouts.kernels.analysis.runner import StopCluster
from layouts.kernels.analysis.symbolizer import Symbolizer, format_block
from layouts.kernels.ptx.effects import LaneAccess
from layouts.kernels.simulator import events
from layouts.kernels.simulator.kernel_program import KernelProgram, may_synchronize
from layouts.kernels.simulator.lane_values import reduce_flags
from layouts.kernels.simulator.launch import Cluster
from layouts.kernels.simulator.memory_map import REGION_BITS
from layouts.kernels.simulator.scheduler import Simulator, get_last_terminator

WORK_LIMIT_REMEDY = "audit a smaller problem, or pass --blocks to remove the limit"

type _GlobalAccess = tuple[int, str]  # a region of global memory, and a direction


def _iter_global_accesses(event: events.Event) -> Iterator[_GlobalAccess]:
    """Yield the region and direction of each global-memory access in `event`.

    For a per-lane access, only the first active lane's address is used.
    """
    if type(event) is events.MemoryAccess and event.space == "global":
        addresses = event.addresses[0]
        address = int(addresses[event.active_mask.argmax() if len(addresses) > 1 else 0])
        yield address >> REGION_BITS, event.lane_access.direction
    elif type(event) is events.AsyncAccess:
        yield from (
            (footprint.address_range.start >> REGION_BITS, footprint.direction)
            for footprint in event.footprints
            if footprint.space == "global"
        )


class GlobalAccessLog(set[_GlobalAccess]):
    """Event consumer that collects the region and direction of each global-memory access."""

    def handle_event(self, event: events.Event) -> None:
        self.update(_iter_global_accesses(event))


@dataclass
class CoverageTracker:
    """Event consumer that records the `gaps` of successive clusters, and stops at a deadlock.

    `is_order_known` is whether all synchronization in the current cluster has been modelled.
    `are_writes_known` is whether every shared-memory write of every cluster had a known address.
    """

    program: KernelProgram
    symbolizer: Symbolizer
    gaps: dict[CoverageGap, None] = field(default_factory=dict)  # an ordered set
    is_order_known: bool = True
    are_writes_known: bool = True
    # For global reads and atomics with unknown addresses, which race only with another access.
    _gather_gaps: dict[_GlobalAccess, CoverageGap] = field(default_factory=dict)
    _cluster_gathers: set[_GlobalAccess] = field(default_factory=set)

    def start_cluster(self, _cluster: Cluster) -> None:
        self.is_order_known, self._cluster_gathers = not self.program.unresolved_calls, set()

    def _add_gap(
        self,
        checks: Sequence[str],
        event: events.LoopTruncation | events.BarrierStateUnknown | events.BarrierArrival,
        subject: str,
        unknown_flags: int,
    ) -> None:
        """Record that `subject`, at the instruction of `event`, depends on an unknown value."""
        span = self.symbolizer.get_span(event.instruction)
        self.gaps.setdefault(CoverageGap.from_unknown_flags(checks, span, subject, unknown_flags))

    def handle_event(self, event: events.Event) -> None:
        """Record the gap that `event` causes, if any, and clear the flags that it invalidates."""
        match event:
            case events.LoopTruncation():
                self._add_gap(CHECK_NAMES, event, "the loop's exit condition", event.unknown_flags)
                self.are_writes_known = False
                self.is_order_known &= all(
                    not may_synchronize(instruction)
                    and all(
                        isinstance(effect, LaneAccess)
                        for effect in self.program.effects.get(instruction, ())
                    )
                    for block in event.loop.blocks
                    for instruction in block.body
                )
            case events.Deadlock():
                span = self.symbolizer.get_span(event.waiters[0].instruction)
                message = "the code after this deadlocked wait is not checked"
                self.gaps.setdefault(
                    CoverageGap.from_span(MEMORY_CHECK_NAMES, span, message, "fix the deadlock")
                )
                raise StopCluster
            case events.BarrierStateUnknown():
                self.is_order_known = self.are_writes_known = False
                checks = ("race", "deadlock", "uninitialised")
                self._add_gap(checks, event, "the barrier's state", event.unknown_flags)
            case events.BarrierArrival() if unknown_flags := event.mask_unknown_flags:
                self._add_gap(("race", "deadlock"), event, "arrival at the barrier", unknown_flags)
            case events.UnresolvedAccess():
                self.are_writes_known = False
            case events.MemoryAccess() if unknown_flags := reduce_flags(
                event.addresses[1], event.active_mask
            ):
                if event.space == "shared" and event.lane_access.direction != "read":
                    self.are_writes_known = False
                for access in set(_iter_global_accesses(event)) - self._cluster_gathers:
                    # `BoundsChecker` uses the same message, so that `merge_gaps` joins the two.
                    span = self.symbolizer.get_span(event.instruction)
                    gap = CoverageGap.from_unknown_flags(
                        ["race"], span, ACCESS_ADDRESS_DESCRIPTION, unknown_flags
                    )
                    if event.lane_access.direction == "write":
                        self.gaps.setdefault(gap)
                    else:
                        self._gather_gaps[access] = gap
                        self._cluster_gathers.add(access)

    def add_work_limit_gap(self, simulator: Simulator) -> None:
        """Record that the budget interrupted `simulator`, at its loop with the most iterations."""
        ((loop, trip_count),) = simulator.trip_counts.most_common(1)
        message = (
            f"checking of {format_block(simulator.cluster, 0)} reached the work limit "
            f"after {format_count(trip_count, 'iteration')} of this loop"
        )
        span = self.symbolizer.get_span(get_last_terminator(loop))
        gap = CoverageGap.from_span(CHECK_NAMES, span, message, WORK_LIMIT_REMEDY)
        self.gaps.setdefault(replace(gap, cause="work-limit"))

    def iter_gather_gaps(self, global_accesses: GlobalAccessLog) -> Iterator[CoverageGap]:
        """Yield the gap of each read or atomic with an unknown address that may race.

        It may conflict with any of `global_accesses` in another direction to its tensor. A pointer
        that was loaded from memory may point into any tensor.
        """
        tensor_regions = {
            allocation.start >> REGION_BITS
            for allocation in self.symbolizer.memory_map.allocations
            if allocation.space == "global"
        }
        for (region, direction), gap in self._gather_gaps.items():
            if any(
                other_region == region or region not in tensor_regions
                for other_region, other_direction in global_accesses
                if other_direction != direction
            ):
                yield gap
