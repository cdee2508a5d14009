"""Provenance queries on one audited kernel: claims, dataflow paths and timelines."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from layouts.core import limits
from layouts.core.findings import Finding, Span
from layouts.kernels.analysis.claims.claim import Claim, ParsedClaim
from layouts.kernels.analysis.claims.claim_inference import infer_claims
from layouts.kernels.analysis.claims.claim_verifier import (
    ARITHMETIC_NOTE,
    VERDICT_MISMATCH,
    VERDICT_UNKNOWN,
    ClaimResult,
    ElementVerdicts,
    compute_verdicts,
    find_first_mismatch,
)
from layouts.kernels.analysis.claims.fault_localization import FaultLocalizer
from layouts.kernels.analysis.provenance.dataflow_paths import DataflowPath, DataflowSlicer
from layouts.kernels.analysis.provenance.kernel_provenance import KernelProvenance
from layouts.kernels.analysis.provenance.tape import (
    MAX_NODE_COUNT,
    ElementwiseOp,
    OpaqueOp,
    TapeFullError,
    UndefOp,
)
from layouts.kernels.analysis.provenance.tape_recorder import TapeRecorder
from layouts.kernels.analysis.provenance.value_flags import OPAQUE
from layouts.kernels.analysis.runner import Runner, StopRule, WorkBudget
from layouts.kernels.analysis.symbolizer import Symbolizer, format_block
from layouts.kernels.analysis.tensor_elements import GlobalTensors, parse_element
from layouts.kernels.analysis.timeline import TimelineEntry, TimelineRecorder
from layouts.kernels.block_order import iter_selected_clusters
from layouts.kernels.options import BlockSelection
from layouts.kernels.ptx.instructions import Instruction
from layouts.kernels.simulator import events
from layouts.kernels.simulator.kernel_program import KernelProgram
from layouts.kernels.simulator.lane_values import format_unknown_reasons, reduce_flags
from layouts.kernels.simulator.launch import Launch

# By finding code, why a claim that holds in the simulation may not hold on a GPU.
CLAIM_CAVEATS = {
    "race": "the claim holds in the simulated thread order, but the kernel has a race",
    "uninitialised": "the claim holds only if the uninitialized memory has no NaN or infinity",
    "deadlock": "the claim holds in the simulation, but the kernel deadlocks",
    "misaligned": "the claim holds in the simulation, but a misaligned access aborts the kernel",
}
_WORK_LIMIT_REASON = "one cluster exceeds the work limit; audit a smaller problem"


def _find_unknown_writes(event: events.Event | None) -> tuple[Instruction, str] | None:
    """Return an instruction and a reason if the kernel's writes are unknown after `event`."""
    if type(event) is events.InstructionStart:  # most events
        return None
    if isinstance(event, events.Deadlock):
        return event.waiters[0].instruction, "deadlocks"
    if isinstance(event, events.LoopTruncation):
        reasons = format_unknown_reasons(event.unknown_flags)
        return event.instruction, f"has a loop exit that depends on {reasons}"
    if isinstance(event, events.BarrierStateUnknown | events.UnresolvedAccess):
        return event.instruction, f"depends on {format_unknown_reasons(event.unknown_flags)}"
    if (
        isinstance(event, events.MemoryAccess)
        and event.lane_access.direction != "read"
        and (unknown_flags := reduce_flags(event.addresses[1], event.active_mask))
    ):
        reasons = format_unknown_reasons(unknown_flags)
        return event.instruction, f"writes to an address that depends on {reasons}"
    return None


@dataclass(eq=False)
class ProvenanceQueries:
    """Answers queries about the values that one launch of a kernel computes.

    The first query that needs provenance simulates the kernel again, recording a tape.
    `kernel_span` is the kernel's first source line.
    """

    program: KernelProgram
    launch: Launch
    symbolizer: Symbolizer
    blocks: BlockSelection
    kernel_span: Span
    report_progress: Callable[[int], None]
    fault_code: str | None = None  # of a finding due to which a GPU may compute other values

    def _record_provenance(
        self, block_indices: Iterable[tuple[int, ...]], max_steps: float, *, records_moves: bool
    ) -> KernelProvenance:
        """Simulate the clusters that contain `block_indices`, and return their provenance.

        Stop before a cluster that is estimated to exceed `max_steps` in total or 90% of the tape,
        and at any event after which the writes are unknown. `records_moves` also records data
        movement, which dataflow paths need.
        """
        program, clusters = self.program.build_value_tracing_program(), []
        recorder = TapeRecorder(program, self.symbolizer.memory_map, records_moves=records_moves)
        budget = WorkBudget(cluster_limit=max_steps)
        runs = Runner(program, self.launch, self.report_progress, budget).run_clusters(
            block_indices, [StopRule(_find_unknown_writes), recorder]
        )
        incomplete_reason = "a call is not simulated" if program.unresolved_calls else None
        try:
            for run in () if incomplete_reason else runs:
                if run.is_over_budget:
                    raise TapeFullError
                clusters.append(run.simulator.cluster)
                if unknown_writes := _find_unknown_writes(run.stop_event):
                    instruction, reason = unknown_writes
                    incomplete_reason = f"{self.symbolizer.format_line(instruction)} {reason}"
                growth_factor = 1 + 1 / len(clusters)
                if (
                    incomplete_reason
                    or budget.used * growth_factor > max_steps
                    or recorder.tape.node_count * growth_factor > 0.9 * MAX_NODE_COUNT
                ):
                    break
        except TapeFullError:
            incomplete_reason = _WORK_LIMIT_REASON
        block_count = sum(cluster.cta_count for cluster in clusters)
        grid_size = math.prod(self.launch.grid) if self.launch.grid else math.inf
        is_complete = not incomplete_reason and block_count >= grid_size
        return KernelProvenance(recorder, self.symbolizer, clusters, is_complete, incomplete_reason)

    @cached_property
    def slicer(self) -> DataflowSlicer:
        """The dataflow slicer over the selected clusters, which are simulated on first use."""
        max_steps = limits.MAX_PROVENANCE_STEPS if self.blocks is None else math.inf
        return DataflowSlicer(
            self._record_provenance(
                iter_selected_clusters(self.launch, self.blocks), max_steps, records_moves=True
            )
        )

    @cached_property
    def tensors(self) -> GlobalTensors:
        return GlobalTensors(self.symbolizer.memory_map.allocations)

    def infer_claims(self) -> list[str]:
        """Return formulas for the outputs, inferred from the first cluster alone.

        Return none if that cluster's provenance is incomplete, as when it exceeds the step limit
        for inference, or if `fault_code` is set.
        """
        if not self.tensors.typed_tensors or self.fault_code:
            return []
        provenance = self._record_provenance(
            [(0,)], limits.MAX_CLAIM_INFERENCE_STEPS, records_moves=False
        )
        return [] if provenance.incomplete_reason else [*infer_claims(provenance)]

    def trace_element(self, element_text: str) -> DataflowPath:
        """Return the dataflow path of the element `element_text`, such as `A[3,5]`."""
        element = self.tensors.get_element(*parse_element(element_text))
        path, reason = self.slicer.trace_element(element), self.slicer.provenance.incomplete_reason
        return replace(path, note=f"the path is incomplete: {reason}") if reason else path

    def build_timeline(
        self, block: tuple[int, ...] | None
    ) -> tuple[list[str], list[TimelineEntry], str]:
        """Simulate `block`, and return the row labels, entries and title of its timeline.

        If `block` is None, use the block that `--blocks` selected, or else block 0.
        """
        block_index = block or (self.blocks if isinstance(self.blocks, tuple) else (0,))
        runner = Runner(self.program, self.launch, self.report_progress)
        cluster = (simulator := runner.create_simulator(block_index)).cluster
        rank = next(
            block_rank
            for block_rank in range(cluster.cta_count)
            if cluster.get_cta_id(block_rank) == (*block_index, 0, 0)[:3]
        )
        timeline = TimelineRecorder(self.symbolizer, cluster, rank)
        run = runner.run_cluster(simulator, [timeline, StopRule(lambda _: timeline.is_finished)])
        is_truncated = not (run.is_complete or isinstance(run.stop_event, events.Deadlock))
        title = format_block(cluster, rank) + (", first events only" if is_truncated else "")
        return *timeline.build_entries(), title

    def compute_element_verdicts(self, parsed_claim: ParsedClaim) -> tuple[Claim, ElementVerdicts]:
        """Return `parsed_claim` bound to the kernel's tensors, and its verdict per element."""
        claim = Claim(parsed_claim, self.tensors)
        return claim, compute_verdicts(self.slicer.provenance, claim)

    def verify_claim(self, parsed_claim: ParsedClaim) -> tuple[ClaimResult, Finding | None]:
        """Return the result of `parsed_claim`, and a `mismatch` finding if it fails.

        A claim passes only if every block was simulated. In that case, an element that was never
        written counts as a mismatch.
        """
        claim, provenance = Claim(parsed_claim, self.tensors), self.slicer.provenance
        result = ClaimResult(
            claim.text, "unknown", total=claim.cell_count, tensor=claim.output.name
        )
        tensors = [claim.output, *(factor.tensor for term in claim.terms for factor in term)]
        if sub_byte_names := [tensor.name for tensor in tensors if tensor.element_bits < 8]:
            message = f"{sub_byte_names[0]} has sub-byte elements, and values are traced per byte"
            return replace(result, message=message), None
        if provenance.incomplete_reason:
            return replace(result, message=provenance.incomplete_reason), None
        verdicts = compute_verdicts(provenance, claim)
        cell_count = claim.cell_count if provenance.is_complete else len(verdicts.cell_indices)
        mismatch_count = (
            int((verdicts.codes == VERDICT_MISMATCH).sum())
            + cell_count
            - len(verdicts.cell_indices)
        )
        result = replace(
            result,
            cells=cell_count,
            mismatches=mismatch_count,
            notes=tuple(self._iter_claim_notes(claim)),
        )
        if first_mismatch := find_first_mismatch(provenance, claim, verdicts):
            summary, finding = FaultLocalizer(
                self.slicer, claim, verdicts, first_mismatch
            ).build_finding(self.kernel_span)
            finding = replace(finding, witness={**finding.witness, "mismatches": mismatch_count})
            return replace(result, status="failed", first=first_mismatch, message=summary), finding
        reason = self._explain_unknown_result(verdicts)
        if reason or not provenance.is_complete:
            message = reason or self._describe_sample(cell_count, claim.cell_count)
            return replace(result, message=message), None
        return replace(result, status="passed", notes=(*result.notes, ARITHMETIC_NOTE)), None

    def _describe_sample(self, checked_count: int, cell_count: int) -> str:
        """Return the message of a claim that holds in the simulated part of the grid."""
        suggestion = "pass --blocks all, or audit a smaller problem"
        if self.launch.grid is None:
            suggestion = "pass --grid"
        elif self.blocks == "all":
            suggestion = "audit a smaller problem"
        return (
            f"the claim holds for {checked_count:,} of {cell_count:,} elements, "
            f"but not every block was simulated ({suggestion})"
        )

    def _iter_claim_notes(self, claim: Claim) -> Iterator[str]:
        """Yield the limitations and assumptions under which `claim` is verified."""
        provenance = self.slicer.provenance
        if not provenance.is_complete:
            block_count = sum(cluster.cta_count for cluster in provenance.clusters)
            total_text = f"{math.prod(self.launch.grid):,}" if self.launch.grid else "the"
            yield f"only the elements that {block_count:,} of {total_text} blocks write are checked"
        if claim.output.region in provenance.recorder.atomic_regions:
            yield f"{claim.output.name} is updated by atomics, so it is assumed to start as zeros"

    def _explain_unknown_result(self, verdicts: ElementVerdicts) -> str | None:
        """Return why a claim with no mismatch in `verdicts` is unknown, or None if it is not."""
        if self.fault_code:
            return CLAIM_CAVEATS[self.fault_code]
        if not len(verdicts.cell_indices):
            return (
                "the simulated blocks write no element of the output; select others with --blocks"
            )
        if not len(undecided_node_ids := verdicts.node_ids[verdicts.codes == VERDICT_UNKNOWN]):
            return None
        backward_slice = self.slicer.slice_backwards(undecided_node_ids[:1])
        is_opaque = self.slicer.provenance.value_flags[undecided_node_ids[0]] & OPAQUE
        for _, op in (self.slicer.ops[op_index] for op_index in sorted(backward_slice)):
            if not isinstance(op, ElementwiseOp | OpaqueOp | UndefOp):
                continue
            location = f"{op.instruction.opcode} on {self.symbolizer.format_line(op.instruction)}"
            kind = op.kind if isinstance(op, ElementwiseOp) else None
            if is_opaque and kind in (None, "conditional"):
                return f"values cannot be traced through {location}"
            if not is_opaque and kind not in (None, "sum", "product", "packed"):
                return (
                    f"the output depends on the claimed elements, but {location} is not a sum or "
                    "product; write the claim with <- instead of ="
                )
        return "blocks that were not simulated may add to the output; pass --blocks all"
