"""A kernel's use of SM resources, compared with the limits of its architecture."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from layouts.core.architectures import Architecture, get_static_shared_limit
from layouts.core.findings import Finding, RelatedLocation, Span
from layouts.hardware.occupancy import REGISTERS_PER_SM, compute_occupancy_limits
from layouts.kernels.analysis.symbolizer import Symbolizer
from layouts.kernels.ptx.instructions import Instruction
from layouts.kernels.simulator.events import Event, MemoryAccess, TmemAllocationChange
from layouts.kernels.simulator.launch import Launch
from layouts.kernels.simulator.memory_map import SHARED_BASE_OFFSET

_MAX_REPORTED_LINES = 8


class PtxasUsage(NamedTuple):
    """What ptxas reports of a kernel for `target`. A count that it does not report is None.

    `stack_bytes` is a thread's local memory, including its spills. `errors` are the
    messages with which ptxas rejects the module.
    """

    target: str
    stack_bytes: int | None = None
    spill_bytes: int | None = None
    register_count: int | None = None
    barrier_count: int | None = None
    errors: tuple[str, ...] = ()


@dataclass(frozen=True)
class MemoryRange:
    """The byte range of a named tensor in shared memory. The fields are JSON keys."""

    name: str
    start: int
    size: int


@dataclass(frozen=True)
class KernelResources:
    """A kernel's resource usage and occupancy. None means unknown.

    `shared` and `shared_limit` are bytes per block, `local` and `spills` bytes per thread,
    `registers` a count per thread, and `tmem` the peak number of columns. `limited_by` names the
    resources that determine `blocks_per_sm`. The fields are JSON keys.
    """

    shared: int | None = None
    shared_limit: int | None = None
    registers: int | None = None
    local: int | None = None
    spills: int | None = None
    tmem: int | None = None
    blocks_per_sm: int | None = None
    limited_by: tuple[str, ...] = ()
    map: tuple[MemoryRange, ...] = ()  # the tensors in shared memory, by address

    def to_json(self) -> dict[str, Any]:
        return {
            "shared": self.shared,
            "shared_limit": self.shared_limit,
            "registers": self.registers,
            "local": self.local,
            "spills": self.spills,
            "tmem": self.tmem,
            "blocks_per_sm": self.blocks_per_sm,
            "limited_by": [*self.limited_by],
            "map": [
                {"name": region.name, "start": region.start, "size": region.size}
                for region in self.map
            ],
        }


class ResourceTracker:
    """Event consumer that tracks the first cluster's use of local and tensor memory.

    `kernel_span` is where findings that belong to no instruction are reported.
    """

    def __init__(
        self, symbolizer: Symbolizer, launch: Launch, architecture: Architecture, kernel_span: Span
    ) -> None:
        self.symbolizer, self.launch, self.architecture = symbolizer, launch, architecture
        self.kernel_span, self._usage = kernel_span, PtxasUsage("")
        self._tmem_column_counts, self._peak_tmem_columns = Counter[int](), 0
        self._peak_instruction: Instruction | None = None
        self._local_instructions: dict[Instruction, None] = {}
        self._has_local_reads = any(
            (instruction.opcode, instruction.mnemonic.space) == ("ld", "local")
            for instruction in symbolizer.effect_instructions
        )
        shared_allocations = [
            allocation
            for allocation in symbolizer.memory_map.allocations
            if allocation.space == "shared"
        ]
        dynamic_allocations = [
            allocation
            for allocation in shared_allocations
            if allocation.start == shared_allocations[-1].start
            and allocation.size in (None, launch.dynamic_shared_bytes)
        ]
        self._static_shared_bytes = (
            max(
                (
                    allocation.start
                    + (0 if allocation in dynamic_allocations else allocation.size or 0)
                    for allocation in shared_allocations
                ),
                default=SHARED_BASE_OFFSET,
            )
            - SHARED_BASE_OFFSET
        )
        self._total_shared_bytes = (
            None
            if dynamic_allocations and launch.dynamic_shared_bytes is None
            else self._static_shared_bytes + (launch.dynamic_shared_bytes or 0)
        )

    def handle_event(self, event: Event) -> None:
        """Track the local-memory access or the tensor-memory allocation in `event`."""
        if type(event) is MemoryAccess and event.space == "local":
            self._local_instructions[event.instruction] = None
            self._has_local_reads |= event.lane_access.direction != "write"
        elif type(event) is TmemAllocationChange:
            self._tmem_column_counts[event.cta_rank] += (event.allocation.size or 0) * (
                -1 if event.is_dealloc else 1
            )
            if self._tmem_column_counts[event.cta_rank] > self._peak_tmem_columns:
                self._peak_tmem_columns, self._peak_instruction = (
                    self._tmem_column_counts[event.cta_rank],
                    event.instruction,
                )

    def compute_resources(self, usage: PtxasUsage | None) -> KernelResources:
        """Return the kernel's resources. `usage` is the report of ptxas, or None without one."""
        self._usage = usage = usage or self._usage
        thread_count, limits = math.prod(self.launch.block), self.architecture
        block_limits = compute_occupancy_limits(
            limits,
            thread_count,
            self._total_shared_bytes or 0,
            usage.register_count,
            usage.barrier_count,
        )
        blocks_per_sm = min(block_limits.values())
        is_barrier_limit_known = (
            limits.barrier_count == 0
            or usage.barrier_count in (0, 1)
            or None not in (limits.barrier_count, usage.barrier_count)
        )
        is_known = (
            self._total_shared_bytes is not None
            and not limits.is_estimate
            and (
                (usage.register_count is not None and is_barrier_limit_known) or blocks_per_sm <= 1
            )
        )
        memory_ranges = {
            MemoryRange(
                allocation.name, allocation.start - SHARED_BASE_OFFSET, allocation.size or 0
            ): None
            for allocation in filter(None, self.symbolizer.tensor_resolver.allocations)
        }
        return KernelResources(
            self._total_shared_bytes,
            None if limits.is_estimate else limits.max_shared_bytes,
            usage.register_count,
            sum(
                allocation.size or 0
                for allocation in self.symbolizer.memory_map.allocations
                if allocation.space == "local"
            )
            if usage.stack_bytes is None
            else usage.stack_bytes,
            usage.spill_bytes,
            self._peak_tmem_columns,
            blocks_per_sm if is_known else None,
            tuple(
                name for name, count in block_limits.items() if count == blocks_per_sm and is_known
            ),
            tuple(sorted(memory_ranges, key=lambda memory_range: memory_range.start)),
        )

    def _find_exceeded_limit(self, resources: KernelResources) -> Finding | None:
        """Return an `over-limit` finding for the first limit that `resources` exceeds, or None."""
        thread_count, limits = math.prod(self.launch.block), self.architecture
        # Registers are allocated in units, so a block can fail to fit with fewer than an SM has.
        block_registers = (
            max((resources.registers or 0) * thread_count, REGISTERS_PER_SM + 1)
            if resources.blocks_per_sm == 0 and "registers" in resources.limited_by
            else 0
        )
        for unit, used, limit, instruction, fix in (
            (
                "bytes of shared memory",
                resources.shared,
                limits.max_shared_bytes,
                None,
                "use fewer stages or smaller tiles",
            ),
            (
                "bytes of static shared memory",
                self._static_shared_bytes * (not self.symbolizer.source_map.stacks),
                get_static_shared_limit(self._usage.target),
                None,
                "use dynamic shared memory (extern __shared__)",
            ),
            (
                "columns of tensor memory",
                resources.tmem,
                limits.tmem_columns,
                self._peak_instruction,
                "deallocate columns before this allocation, or use a narrower accumulator",
            ),
            (
                "registers",
                block_registers,
                REGISTERS_PER_SM,
                None,
                f"launch fewer threads per block, or set __launch_bounds__({thread_count})",
            ),
        ):
            if (used or 0) > limit:
                return Finding.from_code(
                    "over-limit",
                    self.symbolizer.get_span(instruction) if instruction else self.kernel_span,
                    f"a block uses {used:,} {unit}, but the limit on {limits.family} is {limit:,}",
                    witness={"used": used, "limit": limit},
                    fix=fix,
                )
        return None

    def iter_findings(self, resources: KernelResources) -> Iterator[Finding]:
        """Yield findings for a limit that `resources` exceeds, ptxas's errors, and local memory."""
        errors = self._usage.errors
        if not self.architecture.is_estimate and (finding := self._find_exceeded_limit(resources)):
            yield finding
            errors = tuple(error for error in errors if "too much shared data" not in error)
        if errors:
            remainder = f" (and {len(errors) - 1:,} more)" if len(errors) > 1 else ""
            yield Finding.from_code(
                "invalid-launch",
                self.kernel_span,
                f"ptxas rejects the module for {self._usage.target}: {errors[0]}{remainder}",
                witness={"errors": [*errors[:_MAX_REPORTED_LINES]]},
            )
        # Local memory that is never read holds only the arguments of printf.
        if resources.local and (resources.spills or self._has_local_reads):
            # Unrolled copies of an access share one source line, and so one label.
            spans = map(self.symbolizer.get_span, self._local_instructions)
            labels = [
                RelatedLocation(span, "accesses local memory")
                for span in {span[:2]: span for span in spans}.values()
            ][:_MAX_REPORTED_LINES]
            spill_text = f", and spills {resources.spills:,} bytes" if resources.spills else ""
            yield Finding.from_code(
                "local-memory",
                labels[0].span if labels else self.kernel_span,
                f"each thread uses {resources.local:,} bytes of local memory{spill_text}",
                related=tuple(labels),
                witness={"bytes": resources.local, "spills": resources.spills},
                fix="index per-thread arrays with compile-time constants"
                if labels
                else "reduce the number of live values, or raise the register limit",
            )
