"""The race and uninitialized-read checks, which may need a second simulation of a cluster."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from layouts.core import limits
from layouts.core.findings import Finding, Span
from layouts.kernels.analysis.coverage import CoverageGap
from layouts.kernels.analysis.provenance.tape import TapeFullError
from layouts.kernels.analysis.provenance.tape_recorder import TapeRecorder
from layouts.kernels.analysis.races.hazards import iter_race_findings
from layouts.kernels.analysis.races.race_detector import RaceDetector
from layouts.kernels.analysis.runner import ClusterRun, Runner, StopRule, WorkBudget
from layouts.kernels.analysis.uninitialized_reads import find_uninitialized_reads
from layouts.kernels.coverage_tracker import WORK_LIMIT_REMEDY, CoverageTracker
from layouts.kernels.ptx.instructions import Instruction
from layouts.kernels.simulator.events import BarrierStateUnknown, Deadlock, Event, LoopTruncation
from layouts.kernels.simulator.lane_values import DATA_DEPENDENT
from layouts.kernels.simulator.launch import Cluster

_RECORDED_EVENT_COST = 4  # in simulator steps
_STOP_AT_UNKNOWN_ORDER = StopRule(lambda event: type(event) in (Deadlock, BarrierStateUnknown))
_STOP_AT_TRUNCATION = StopRule(lambda event: type(event) is LoopTruncation)


class _WriteComparer(RaceDetector):
    """A race detector that also drives its `recorder`, to compare the values of racing writes."""

    recorder: TapeRecorder

    def start_cluster(self, cluster: Cluster) -> None:
        super().start_cluster(cluster)
        self.recorder.start_cluster(cluster)

    def handle_event(self, event: Event) -> None:
        super().handle_event(event)
        self.recorder.handle_event(event)
        self.resolve_pending_conflicts()


class RaceCheck:
    """Event consumer that detects races for as long as `coverage` knows the order of threads.

    `runner` is that of the first simulation. Its budget also limits the reruns.
    """

    def __init__(self, runner: Runner, coverage: CoverageTracker, kernel_span: Span) -> None:
        self._runner, self._coverage, self._kernel_span = runner, coverage, kernel_span
        self._detector = RaceDetector(runner.program)
        self._is_every_order_known = True

    def start_cluster(self, cluster: Cluster) -> None:
        self._detector.start_cluster(cluster)

    def handle_event(self, event: Event) -> None:
        if self._coverage.is_order_known:
            self._detector.handle_event(event)

    def finish_cluster(self, run: ClusterRun) -> None:
        """Check the accesses that race with a block's exit, if `run` reached it."""
        self._is_every_order_known &= self._coverage.is_order_known
        if self._coverage.is_order_known and run.is_complete:
            self._detector.finish_cluster()

    def rerun_deadlocked_cluster(self, cluster: Cluster) -> None:
        """Simulate `cluster` with the reverse schedule, if a race may explain its deadlock.

        A reader that omits a wait may run so far ahead that its writer deadlocks and never writes.
        Their race appears only if the writer is scheduled first.
        """
        if cluster in self._detector.clusters_needing_provenance and not self._detector.hazards:
            budget = self._runner.budget
            runner = replace(
                self._runner, budget=WorkBudget(budget.cluster_limit, used=budget.used)
            )
            detector = RaceDetector(runner.program)
            runner.run_cluster(
                runner.create_simulator(cluster.get_cta_id(0)),
                [_STOP_AT_UNKNOWN_ORDER, _STOP_AT_TRUNCATION, detector],
                reverse_schedule=True,
            )
            self._detector.hazards = detector.hazards

    def _rerun_with_provenance(self, comparer: _WriteComparer) -> bool:
        """Simulate the undecided clusters for `comparer`, and return whether the budget sufficed.

        At least half of the work limit is available. Without write-write conflicts, only the
        recorder of `comparer` runs.
        """
        budget = WorkBudget(
            total_limit=self._runner.budget.cluster_limit,
            step_cost=0,
            event_cost=_RECORDED_EVENT_COST,
            used=min(self._runner.budget.used, limits.MAX_CHECK_STEPS // 2),
        )
        clusters = sorted(
            self._detector.clusters_needing_provenance, key=lambda cluster: cluster.cluster_id
        )
        consumer = comparer if self._detector.write_write_conflicts else comparer.recorder
        runs = replace(self._runner, program=comparer.program, budget=budget).run_clusters(
            (cluster.get_cta_id(0) for cluster in clusters), [_STOP_AT_UNKNOWN_ORDER, consumer]
        )
        try:
            return not any(run.is_over_budget for run in runs)
        except TapeFullError:
            return False

    def iter_results(
        self, out_of_bounds_instructions: set[Instruction]
    ) -> Iterator[Finding | CoverageGap]:
        """Yield the findings and gaps for uninitialized reads, and then those for races.

        Unordered writes race only if their values differ, and an uninitialized read matters only if
        its value is used. So the clusters that have either are simulated again, recording values.
        """
        detector, symbolizer = self._detector, self._coverage.symbolizer
        hazards, conflicts = [*detector.hazards.values()], detector.write_write_conflicts
        if detector.clusters_needing_provenance:
            program = self._runner.program.build_value_tracing_program()
            comparer = _WriteComparer(program, TapeRecorder(program, symbolizer.memory_map))
            if not self._rerun_with_provenance(comparer):
                yield CoverageGap.from_span(
                    ("race", "uninitialised") if conflicts else ("uninitialised",),
                    self._kernel_span,
                    "value tracing reached the work limit before the end of the kernel",
                    WORK_LIMIT_REMEDY,
                )
            if self._coverage.are_writes_known:
                racing_instructions = {
                    access.instruction for hazard in hazards for access in (hazard.old, hazard.new)
                }
                yield from find_uninitialized_reads(
                    comparer.recorder, symbolizer, racing_instructions, out_of_bounds_instructions
                )
            hazards += (
                hazard for hazard in comparer.iter_differing_writes() if hazard.key in conflicts
            )
        # A volatile flag that a truncated loop polls may be synchronization, and not a race.
        hazards = [
            hazard._replace(extra_unknown_flags=DATA_DEPENDENT)
            if hazard.is_volatile and not self._is_every_order_known
            else hazard
            for hazard in hazards
        ]
        yield from iter_race_findings(hazards, symbolizer)
