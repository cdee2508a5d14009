"""Simulates one launch of a kernel, and collects the results of its analyses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from layouts.core import limits
from layouts.core.architectures import find_nearest_architecture, parse_compute_capability
from layouts.core.errors import LayoutError
from layouts.core.findings import Span, sort_by_severity
from layouts.core.grouping import group_by
from layouts.core.pluralize import format_count, pluralize
from layouts.kernels.analysis.costs.access_sites import (
    AccessSite,
    build_cost_finding,
    build_sites,
    describe_unavoidable_cost,
)
from layouts.kernels.analysis.costs.cost_counter import CostCounter
from layouts.kernels.analysis.costs.resources import PtxasUsage, ResourceTracker
from layouts.kernels.analysis.coverage import merge_gaps
from layouts.kernels.analysis.source_map import SourceMap
from layouts.kernels.analysis.symbolizer import Symbolizer
from layouts.kernels.check_runner import describe_unresolved_calls, run_checks
from layouts.kernels.options import BlockSelection
from layouts.kernels.ptx.parser import PtxFunction, PtxModule
from layouts.kernels.queries import CLAIM_CAVEATS, ProvenanceQueries
from layouts.kernels.results import AuditedKernel, BlockCount
from layouts.kernels.shared_addresses import (
    TracedSharedTensors,
    build_shared_tensors,
    build_tensor_resolver,
)
from layouts.kernels.shared_tensors import TileFix, tune_shared_tensor
from layouts.kernels.simulator.events import LoopTruncation
from layouts.kernels.simulator.kernel_program import KernelProgram
from layouts.kernels.simulator.lane_values import LOOP_TRUNCATED, format_unknown_reasons
from layouts.kernels.simulator.launch import Launch
from layouts.kernels.simulator.memory_map import POINTER_ALIGNMENT
from layouts.kernels.simulator.scheduler import Simulator
from layouts.kernels.toolchain.demangle import get_unqualified_name

_DEADLOCK_NOTE = "costs after the deadlock are counted as if every wait completed"


def _describe_loop_truncation(truncation: LoopTruncation, source_map: SourceMap) -> str:
    """Return a note on where and why the loop of `truncation` was truncated."""
    reason = f"its exit condition depends on {format_unknown_reasons(truncation.unknown_flags)}"
    if truncation.unknown_flags == LOOP_TRUNCATED:
        reason = (
            f"the simulator's limits are {limits.MAX_TRIP_COUNT:,} iterations "
            f"and {limits.MAX_PTX_STEPS:,} instructions"
        )
    file, line, _ = source_map.get_user_span(truncation.instruction)
    iterations = format_count(truncation.trip_count, "iteration")
    return f"the loop at {file}:{line} was truncated after {iterations}: {reason}"


def _iter_simulation_notes(
    simulator: Simulator, cost_counter: CostCounter, source_map: SourceMap
) -> Iterator[str]:
    """Yield notes on the pointers whose alignment was assumed, and on truncated loops."""
    if parameter_labels := [
        allocation.name.partition(" ")[2]
        for allocation in simulator.constant_bank.inferred_allocations
    ]:
        yield (
            f"{pluralize('parameter', len(parameter_labels))} {', '.join(parameter_labels)}: "
            f"a pointer with no specified value is assumed to be {POINTER_ALIGNMENT}-byte aligned"
        )
    last_truncations = {truncation.loop: truncation for truncation in cost_counter.loop_truncations}
    yield from dict.fromkeys(
        _describe_loop_truncation(truncation, source_map)
        for truncation in last_truncations.values()
    )


def audit_kernel(
    module: PtxModule,
    function: PtxFunction,
    launch: Launch,
    source_map: SourceMap,
    report_progress: Callable[[int], None] = lambda _: None,
    traced_tensors: TracedSharedTensors | None = None,
    blocks: BlockSelection = None,
    get_usage: Callable[[str], PtxasUsage | None] = lambda _: None,
) -> AuditedKernel:
    """Simulate `launch` of the kernel `function`, and return its costs and findings.

    Without `traced_tensors`, the tiles are the shared arrays that the PTX declares. `get_usage`
    returns what ptxas reports for a symbol. The result lacks fixes and cost findings, which
    `add_tile_fixes` and `add_cost_findings` add.
    """
    try:
        program = KernelProgram(module, function)
        simulator = Simulator(program, launch, report_progress=report_progress)
        tensor_resolver = build_tensor_resolver(simulator, source_map, traced_tensors)
        cost_counter = CostCounter(program, simulator.cluster.lanes_per_cta, tensor_resolver)
        symbolizer = Symbolizer(source_map, tensor_resolver, simulator.memory_map, program.effects)
        located_spans = (
            source_map.get_user_span(instruction)
            for instruction in program.body
            if instruction.debug_location.frames
        )
        kernel_span = next(located_spans, Span(source_map.file, 1))
        architecture = find_nearest_architecture(parse_compute_capability(module.target))
        resource_tracker = ResourceTracker(symbolizer, launch, architecture, kernel_span)
        results = run_checks(
            simulator, [cost_counter, resource_tracker], symbolizer, blocks, kernel_span
        )
    except LayoutError as error:
        raise error.replace_message(f"{source_map.file}: {error.message}") from None
    sites = build_sites(cost_counter.iter_counters(), source_map)
    tiles = build_shared_tensors(program, tensor_resolver, traced_tensors, sites, source_map.file)
    resources = resource_tracker.compute_resources(get_usage(function.name))
    codes = [finding.code for finding in results.findings]
    fault_code = next((code for code in codes if code in CLAIM_CAVEATS), None)
    deadlock_notes = [_DEADLOCK_NOTE] if "deadlock" in codes else []
    block_count = math.prod(launch.grid) if launch.grid else None
    checked_count = len(results.checked_clusters) * simulator.cluster.cta_count
    coverage = BlockCount(
        min(checked_count, block_count or checked_count),
        block_count,
        tuple(results.checked_clusters[:64]),
        chosen=isinstance(blocks, tuple),
    )
    return AuditedKernel(
        get_unqualified_name(function.name),
        function.name,
        launch.block,
        launch.grid,
        launch.cluster,
        launch.dynamic_shared_bytes,
        tuple(
            site if site.tile is None else replace(site, tensor=tiles[site.tile].name)
            for site in sites
        ),
        tuple(tiles),
        notes=tuple(_iter_simulation_notes(simulator, cost_counter, source_map)),
        missed=(*describe_unresolved_calls(program), *deadlock_notes),
        findings=(*results.findings, *resource_tracker.iter_findings(resources)),
        resources=resources,
        queries=ProvenanceQueries(
            program, launch, symbolizer, blocks, kernel_span, report_progress, fault_code
        ),
        written_regions=tuple(results.written_regions),
        gaps=merge_gaps([*coverage.find_gaps(kernel_span), *results.gaps]),
        blocks=coverage,
    )


def add_tile_fixes(kernel: AuditedKernel, *, tune_all: bool) -> AuditedKernel:
    """Return `kernel` with a fix for each tile that has an access above its ideal cost.

    With `tune_all`, every tile that is accessed is tuned.
    """
    tile_indices = (
        site.tile for site in kernel.accesses if site.tile is not None and (tune_all or site.excess)
    )
    fixes = (
        tune_shared_tensor(kernel.tiles[index], index, kernel.accesses, kernel.tiles)
        for index in dict.fromkeys(tile_indices)
    )
    return replace(kernel, fixes=tuple(fixes))


def _mark_unavoidable_conflicts(kernel: AuditedKernel) -> tuple[AccessSite, ...]:
    """Return the accesses of `kernel`, marking the conflicts that no layout of their tile reduces.

    A tile that could not be tuned, or an access that the tuner did not see, stays avoidable.
    """
    optimal_tiles = {fix.tile for fix in kernel.fixes if fix.layout and not fix.is_improvement}
    return tuple(
        replace(site, unavoidable=True)
        if site.excess and site.patterns and site.tile in optimal_tiles
        else site
        for site in kernel.accesses
    )


def add_cost_findings(kernel: AuditedKernel) -> AuditedKernel:
    """Return `kernel` with findings for its costly accesses and its illegal descriptors.

    `add_tile_fixes` must have been applied to `kernel`. A cost finding is dropped if its line
    already has a finding with the same code.
    """
    sites = _mark_unavoidable_conflicts(kernel)
    cost_notes = (describe_unavoidable_cost(site) for site in sites if site.unavoidable)
    kernel = replace(kernel, accesses=sites, notes=(*kernel.notes, *dict.fromkeys(cost_notes)))
    fixes_by_tile: dict[int | None, TileFix] = {
        fix.tile: fix for fix in kernel.fixes if fix.is_improvement
    }
    # Unrolled copies that differ in status are separate sites, but one access in the source.
    copies = group_by(kernel.accesses, lambda site: (site.span, site.unroll_key))
    worst_sites = (
        max(group, key=lambda site: (site.misaligned, not site.unavoidable, site.excess))
        for group in copies.values()
    )
    cost_findings = (
        build_cost_finding(
            site, fixes_by_tile[site.tile].advice if site.tile in fixes_by_tile else None
        )
        for site in worst_sites
    )
    descriptor_findings = (
        finding for entry in kernel.values if entry.is_descriptor for finding in entry.findings
    )
    reported_keys = {(finding.code, finding.span[:2]) for finding in kernel.findings}
    new_findings = (
        finding
        for finding in cost_findings
        if finding and (finding.code, finding.span[:2]) not in reported_keys
    )
    return replace(
        kernel,
        findings=tuple(sort_by_severity([*kernel.findings, *descriptor_findings, *new_findings])),
    )
