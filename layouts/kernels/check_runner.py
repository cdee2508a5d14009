"""Runs the race, deadlock, bounds and uninitialized-read checks on a launch's clusters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from layouts.core import limits
from layouts.core.findings import Finding, Span
from layouts.kernels.analysis.bounds import BoundsChecker
from layouts.kernels.analysis.coverage import CHECK_NAMES, CoverageGap
from layouts.kernels.analysis.deadlocks import DeadlockDetector
from layouts.kernels.analysis.runner import EventConsumer, Runner, WorkBudget
from layouts.kernels.analysis.symbolizer import Symbolizer
from layouts.kernels.block_order import GridIndex, iter_clusters_within_budget
from layouts.kernels.coverage_tracker import CoverageTracker, GlobalAccessLog
from layouts.kernels.options import BlockSelection
from layouts.kernels.race_check import RaceCheck
from layouts.kernels.simulator.kernel_program import KernelProgram
from layouts.kernels.simulator.launch import Cluster
from layouts.kernels.simulator.scheduler import Simulator
from layouts.kernels.toolchain.demangle import get_unqualified_name


class CheckResults(NamedTuple):
    """What the checks found in one launch."""

    findings: list[Finding]
    gaps: list[CoverageGap]
    checked_clusters: list[GridIndex]  # the first block of each
    written_regions: set[int]  # of global memory, by stores and atomics


def describe_unresolved_calls(program: KernelProgram) -> list[str]:
    """Return a message for each call in `program` that could not be inlined."""
    return [
        f"the call to {get_unqualified_name(name)} is not simulated"
        for name in program.unresolved_calls
    ]


def run_checks(
    first_simulator: Simulator,
    observers: Sequence[EventConsumer],
    symbolizer: Symbolizer,
    blocks: BlockSelection,
    kernel_span: Span,
) -> CheckResults:
    """Run the checks on the clusters that `blocks` selects, with a work limit if it is None.

    `first_simulator` simulates the cluster of block 0. All of its events also go to `observers`,
    even if that cluster is not selected. Gaps of the whole kernel are reported at `kernel_span`.
    """
    program, first_cluster = first_simulator.program, first_simulator.cluster
    launch, report_progress = first_cluster.launch, first_simulator.report_progress
    if isinstance(blocks, tuple) and Cluster(launch, blocks).cluster_id != first_cluster.cluster_id:
        Runner(program, launch, report_progress).run_cluster(first_simulator, observers)
    budget = WorkBudget(
        cluster_limit=limits.MAX_CHECK_STEPS if blocks is None else math.inf,
        event_cost=8,
        setup_cost=80,
        interrupts_only_loops=True,
    )
    runner = Runner(program, launch, report_progress, budget)
    coverage, global_accesses = CoverageTracker(program, symbolizer), GlobalAccessLog()
    bounds_checker, race_check = BoundsChecker(symbolizer), RaceCheck(runner, coverage, kernel_span)
    checked_clusters, first_deadlock = [], None
    for block_index in iter_clusters_within_budget(launch, blocks, budget):
        is_first = Cluster(launch, block_index).cluster_id == first_cluster.cluster_id
        simulator = first_simulator if is_first else runner.create_simulator(block_index)
        deadlock_detector = DeadlockDetector(symbolizer, simulator.cluster)
        # `coverage` stops at a deadlock, and must see an event before `race_check` does.
        checks: list[EventConsumer] = [deadlock_detector, coverage, bounds_checker, race_check]
        run = (
            runner.run_cluster(simulator, checks, observers=[*observers, global_accesses])
            if is_first
            else runner.run_cluster(simulator, [global_accesses, *checks])
        )
        checked_clusters.append(block_index)
        race_check.finish_cluster(run)
        if run.is_over_budget:
            coverage.add_work_limit_gap(simulator)
        if deadlock_detector.finding and not first_deadlock:
            first_deadlock = deadlock_detector
    results: list[Finding | CoverageGap | None] = [
        CoverageGap.from_span(CHECK_NAMES, kernel_span, message, "compile the callee into this PTX")
        for message in describe_unresolved_calls(program)
    ]
    if first_deadlock:
        results.append(first_deadlock.finding)
        race_check.rerun_deadlocked_cluster(first_deadlock.cluster)
    results += [*coverage.gaps, *race_check.iter_results(bounds_checker.out_of_bounds_instructions)]
    findings = [result for result in results if isinstance(result, Finding)]
    gaps = [result for result in results if isinstance(result, CoverageGap)]
    # TMEM columns that are freed too early cause a race and an overrun. Keep only the race.
    tmem_spans = {finding.span for finding in findings if finding.witness.get("space") == "tmem"}
    findings += (
        finding for finding in bounds_checker.findings.values() if finding.span not in tmem_spans
    )
    return CheckResults(
        findings,
        [*gaps, *bounds_checker.gaps.values(), *coverage.iter_gather_gaps(global_accesses)],
        checked_clusters,
        {region for region, direction in global_accesses if direction != "read"},
    )
