"""The event loop: simulates clusters, and sends their events to consumers within a budget.

Every analysis is an `EventConsumer`. No other module iterates over a simulator's events.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from layouts.kernels.simulator.events import Event
from layouts.kernels.simulator.kernel_program import KernelProgram
from layouts.kernels.simulator.launch import Launch
from layouts.kernels.simulator.scheduler import Simulator


class EventConsumer(Protocol):
    """An analysis of a simulator's events.

    One instance may receive successive clusters. If it has a method `start_cluster(cluster)`, the
    runner calls that before the events of each.
    """

    def handle_event(self, event: Event, /) -> None:
        """Process `event`. Raise `StopCluster` if the later events of its cluster are of no use."""


class StopCluster(Exception):
    """Raised by a consumer to end a cluster's run. Later consumers do not receive the event."""


class StopRule(NamedTuple):
    """A consumer that ends the run at the first event for which `predicate` is true.

    Only the consumers that precede it receive that event.
    """

    predicate: Callable[[Event], object]

    def handle_event(self, event: Event) -> None:
        if self.predicate(event):
            raise StopCluster


@dataclass
class WorkBudget:
    """A deterministic limit on work, which is measured in simulator steps.

    A cluster is interrupted once the cost of its steps and events exceeds `cluster_limit`, or the
    part of `total_limit` that remains. With `interrupts_only_loops`, that is deferred until a loop
    has iterated, since straight-line code always ends. By default there is no limit.
    """

    total_limit: float = math.inf
    cluster_limit: float = math.inf
    step_cost: int = 1
    event_cost: int = 0
    setup_cost: int = 0  # per cluster
    interrupts_only_loops: bool = False
    used: int = 0  # by the clusters that have been run


class ClusterRun(NamedTuple):
    """How the run of one cluster ended.

    `stop_event` is the event at which a consumer raised `StopCluster`, if any.
    """

    simulator: Simulator
    stop_event: Event | None
    is_over_budget: bool

    @property
    def is_complete(self) -> bool:
        """Whether the consumers received every event of the cluster."""
        return self.stop_event is None and not self.is_over_budget


@dataclass
class Runner:
    """Simulates clusters of `launch`, and charges their work to `budget`.

    `report_progress` is called with the work so far, and may raise to cancel.
    """

    program: KernelProgram
    launch: Launch
    report_progress: Callable[[int], None]
    budget: WorkBudget = field(default_factory=WorkBudget)

    def create_simulator(self, block_index: Sequence[int]) -> Simulator:
        """Return a simulator of the cluster that contains the block `block_index`."""
        return Simulator(
            self.program,
            self.launch,
            block_index,
            lambda step_count: self.report_progress(self.budget.used + step_count),
        )

    def run_cluster(
        self,
        simulator: Simulator,
        consumers: Sequence[EventConsumer],
        *,
        observers: Sequence[EventConsumer] = (),
        reverse_schedule: bool = False,
    ) -> ClusterRun:
        """Send each event of `simulator` to `observers` and then to `consumers`, in list order.

        `consumers` receive no more events once one raises `StopCluster` or the budget is exceeded.
        `observers` receive all events regardless, so they keep the simulation running to its end.
        """
        budget, all_consumers = self.budget, [*observers, *consumers]
        for consumer in all_consumers:
            if hasattr(consumer, "start_cluster"):
                consumer.start_cluster(simulator.cluster)
        handlers = [consumer.handle_event for consumer in all_consumers]
        limit = min(budget.cluster_limit, budget.total_limit - budget.used)
        events = simulator.iter_events(reverse_schedule=reverse_schedule)
        run, event_work = ClusterRun(simulator, None, is_over_budget=False), 0
        try:
            for event in events:
                event_work += budget.event_cost
                for handle_event in handlers:
                    handle_event(event)
                if budget.step_cost * simulator.step_count + event_work > limit and (
                    simulator.trip_counts or not budget.interrupts_only_loops
                ):
                    run = run._replace(is_over_budget=True)
                    break
        except StopCluster:
            run = run._replace(stop_event=event)
        for event in events if observers else ():
            for observer in observers:
                observer.handle_event(event)
        budget.used += budget.setup_cost + budget.step_cost * simulator.step_count + event_work
        return run

    def run_clusters(
        self, block_indices: Iterable[Sequence[int]], consumers: Sequence[EventConsumer]
    ) -> Iterator[ClusterRun]:
        """Run the cluster of each of `block_indices` for `consumers`, and yield how it ended.

        A cluster starts only when its run is requested, so the caller may stop after any.
        """
        for block_index in block_indices:
            yield self.run_cluster(self.create_simulator(block_index), consumers)
