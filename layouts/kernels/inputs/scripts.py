"""Audits the kernels that a DSL script compiles and launches."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from layouts.algebra.contexts import prestart_worker
from layouts.core.architectures import parse_compute_capability
from layouts.core.errors import HardwareRuleError, LayoutError
from layouts.core.findings import Span
from layouts.core.tensor import Tensor, TensorCoreRead
from layouts.descriptors.tensor_maps import TensorMap, from_driver_arguments
from layouts.descriptors.tma import TensorMapReport
from layouts.kernels.analysis.costs.resources import PtxasUsage
from layouts.kernels.analysis.coverage import CHECK_NAMES, CoverageGap, merge_gaps
from layouts.kernels.analysis.source_map import SourceMap
from layouts.kernels.inputs.diverted_writes import DivertedWrites
from layouts.kernels.inputs.launch_keys import (
    ObservedInputs,
    find_observed_inputs,
    find_region_bases,
    make_launch_key,
)
from layouts.kernels.inputs.recorder_client import AbnormalExit, CrashLogText, record_script
from layouts.kernels.inputs.script_failures import FailureEvidence, diagnose_script_failure
from layouts.kernels.inputs.thread_counts import check_thread_count
from layouts.kernels.kernel_audit import audit_kernel
from layouts.kernels.options import AuditOptions, ProgressEvent
from layouts.kernels.ptx.parser import PtxFunction, PtxModule, parse_ptx
from layouts.kernels.recorders.protocol import (
    CallsOmitted,
    CallsRepeated,
    DslMissing,
    FunctionCalled,
    FunctionCompiled,
    HostLaunch,
    ParameterPart,
    ProcessUntraced,
    PythonUnsupported,
    ScriptFailed,
    TmaAtomCreated,
    TraceRecovered,
    TraceStarted,
)
from layouts.kernels.results import Audit, AuditedKernel
from layouts.kernels.shared_addresses import TracedSharedTensors
from layouts.kernels.shared_tensors import SharedTensor
from layouts.kernels.simulator.launch import IndexTensorData, Launch, ParameterField
from layouts.kernels.simulator.memory_map import REGION_BITS, Allocation, make_tensor_allocation
from layouts.kernels.toolchain.ptxas import start_ptxas
from layouts.kernels.traced_values import TracedEntry, build_traced_entry
from layouts.sheets.values import Value

_MAX_DISTINCT_LAUNCHES = 16  # the number audited per compiled kernel
_FEWER_LAUNCHES_SUGGESTION = "audit the script with fewer distinct launches at a time"
_NEVER_CALLED_NOTE = (
    "the script never launches this kernel, so it is audited with the arguments of cute.compile"
)
_FAILURE_MESSAGES = {
    "failure": "{}",
    "driver": "{}the script calls the CUDA driver, but this machine has no GPU; remove that call, "
    "or audit on a machine with a GPU",
    "comparison": "an audit runs no kernel, so the script stopped at its check of the results ({})",
    "afterwards": "an audit runs no kernel, and the script stopped after its last launch ({})",
}


def _normalize_dimensions(dimensions: Sequence[int] | None) -> tuple[int, ...] | None:
    """Return `dimensions` with each at least 1, or None if there are none."""
    return tuple(max(extent, 1) for extent in dimensions) if dimensions else None


class _JitCall:
    """One `call` of a compiled `@cute.jit` function, with the entries of its variables."""

    def __init__(
        self,
        options: AuditOptions,
        compiled: FunctionCompiled,
        module: PtxModule,
        call: FunctionCalled,
    ) -> None:
        self.options, self.compiled, self.call = options, compiled, call
        self.module = module
        target = f"sm_{parse_compute_capability(self.module.target)}"
        dynamic_values = call.dynamic_values or [None] * len(compiled.values)
        self.entries = [
            build_traced_entry(*pair, target)
            for pair in zip(compiled.values, dynamic_values, strict=True)
        ]
        for index, address in call.addresses.items():
            self.entries[index].address = address
        self.stacks = [[Span(*frame) for frame in stack] for stack in compiled.stacks]

    def audit_launch(
        self,
        symbol: str,
        name: str,
        host_launch: HostLaunch | None,
        get_usage: Callable[[str], PtxasUsage | None],
    ) -> AuditedKernel:
        """Return the audit of the kernel `symbol`. `host_launch` is None if it was not captured."""
        pairs = [*zip(self.entries, self.compiled.values, strict=True)]
        distinct_entries = {
            (entry.name, entry.where, entry.source, entry.tensor): entry
            for entry, variable in pairs
            if variable.kernel in (None, symbol)
        }
        function = self.module.functions[symbol]
        kernel = self._simulate_kernel(function, name, host_launch, get_usage)
        kernel_entries = (entry for entry, variable in pairs if variable.kernel == symbol)
        thread_count_findings = (
            check_thread_count(kernel_entries, kernel.block, function) if kernel.block else ()
        )
        findings = (*kernel.findings, *thread_count_findings)
        return replace(
            kernel, name=name, values=tuple(distinct_entries.values()), findings=findings
        )

    def _simulate_kernel(
        self,
        function: PtxFunction,
        name: str,
        host_launch: HostLaunch | None,
        get_usage: Callable[[str], PtxasUsage | None],
    ) -> AuditedKernel:
        """Audit `function` with `host_launch`, or else with unknown parameters.

        If the block size is unknown as well, return a kernel that only has the reason in `missed`.
        """
        cause = self.call.stop_reason or "the kernel was not launched"
        if host_launch and (
            block := _normalize_dimensions(host_launch.block) or function.required_block
        ):
            launch = self._build_launch(host_launch, block, function)
            notes = [_NEVER_CALLED_NOTE] if self.call.uses_compile_arguments else []
        elif function.required_block:
            launch = Launch(function.required_block, cluster=function.required_cluster or None)
            notes = [f"the kernel's parameters are unknown: {cause}"]
        else:
            message = f"the kernel is not simulated, because its block size is unknown: {cause}"
            return AuditedKernel(name, function.name, missed=(message,))
        barriers = [
            barrier for barrier in self.compiled.barriers if barrier.kernel == function.name
        ]
        kernel = audit_kernel(
            self.module,
            function,
            launch,
            SourceMap(self.options.file, self.stacks, barriers),
            self.options.start_kernel_progress(name),
            self._collect_shared_tensors(function.name),
            self.options.blocks,
            get_usage,
        )
        return replace(kernel, notes=(*notes, *kernel.notes))

    def _build_launch(
        self, host_launch: HostLaunch, block: tuple[int, ...], function: PtxFunction
    ) -> Launch:
        parameters = tuple(
            tuple(filter(None, map(self._build_field, parts))) for parts in host_launch.parameters
        )
        cluster = function.required_cluster or _normalize_dimensions(host_launch.cluster)
        grid, tensors = _normalize_dimensions(host_launch.grid), tuple(self._iter_allocations())
        tables = tuple(
            IndexTensorData(
                table.address, np.array(table.elements).astype(f"<i{table.element_bytes}").tobytes()
            )
            for table in self.call.index_tensors
        )
        return Launch(
            block, grid, parameters, cluster, host_launch.dynamic_shared_bytes, tensors, tables
        )

    def _iter_allocations(self) -> Iterator[Allocation]:
        """Yield an allocation for each tensor argument, and for each buffer that has none.

        A buffer that is passed as a raw pointer is named after the first tensor created at its
        address.
        """
        call = self.call
        argument_allocations = [
            _build_allocation(self.entries[index], call.addresses[index])
            for index in call.argument_indices
            if index in call.addresses
        ]
        yield from argument_allocations
        for start, size in ((buffer.address, buffer.size) for buffer in call.buffers):
            if not any(
                0 <= allocation.start - start < size and allocation.size
                for allocation in argument_allocations
            ):
                candidates = (
                    _build_allocation(self.entries[index], address)
                    for index, address in call.addresses.items()
                    if address == start and not self.entries[index].is_descriptor
                )
                first_tensor = next(candidates, Allocation("a buffer", "global", start, size))
                is_within_buffer = (
                    first_tensor.size and first_tensor.size <= size and not first_tensor.has_gaps
                )
                yield replace(
                    first_tensor,
                    size=size,
                    tensor=first_tensor.tensor if is_within_buffer else None,
                )

    def _build_field(self, part: ParameterPart) -> ParameterField | None:
        """Return the parameter field for `part`, or None if its value is unknown.

        A tensor map that the hardware would reject is unknown.
        """
        value: int | TensorMap | None = part.value
        if part.tma_value_index is not None:
            report, start = (
                self.entries[part.tma_value_index].report,
                self.call.addresses.get(part.tma_value_index),
            )
            if isinstance(report, TensorMapReport):
                # If its tensor's address is unknown, use one that overlaps no other allocation.
                value = replace(
                    report.tensor_map, address=start or (1 << 53) + (part.tma_value_index << 41)
                )
        elif part.map_arguments:
            with contextlib.suppress(HardwareRuleError):
                value = from_driver_arguments(**vars(part.map_arguments))
        return None if value is None else ParameterField(part.offset, part.size, value)

    def _collect_shared_tensors(self, symbol: str) -> TracedSharedTensors:
        """Return the shared tensors that the kernel `symbol` allocates or accesses."""
        accessed_by_stack = self.compiled.accessed_tensors.get(symbol, {})
        variables = self.compiled.values
        allocated_indices = {
            index
            for index, variable in enumerate(variables)
            if variable.shared_location and variable.kernel == symbol
        }
        variable_indices = sorted(
            allocated_indices
            | {
                index
                for indices in accessed_by_stack.values()
                for index in indices
                if index is not None
            }
        )
        tiles = []
        for index in variable_indices:
            reads = (
                TensorCoreRead(read.unit, read.major, read.row_count, False)
                for read in variables[index].operand_reads
            )
            tiles.append(SharedTensor(self.entries[index], reads=tuple(dict.fromkeys(reads))))
        indices_by_stack = {
            stack_id: {variable_indices.index(index) for index in indices if index is not None}
            for stack_id, indices in accessed_by_stack.items()
            if None not in indices
        }
        return TracedSharedTensors(
            tiles,
            [variables[index].shared_location for index in variable_indices],
            indices_by_stack,
        )


def _build_allocation(entry: TracedEntry, address: int) -> Allocation:
    """Return the global allocation of `entry` at `address`, unbounded if it is no tensor."""
    if isinstance(entry.outcome, Value) and isinstance(entry.outcome.payload, Tensor):
        return make_tensor_allocation(entry.short_name, address, entry.outcome.payload)
    return Allocation(entry.short_name, "global", address, None)


def _describe_abnormal_exit(abnormal_exit: AbnormalExit, timeout: float) -> str:
    if abnormal_exit.status is None:
        return f"the script timed out after {timeout:g} s; pass a larger --timeout"
    with contextlib.suppress(ValueError):
        return f"the script was killed by {signal.Signals(-abnormal_exit.status).name}"
    return f"the script's process exited early with status {abnormal_exit.status}"


def _build_process_gap(span: Span, command: str | None) -> CoverageGap:
    """Return the gap for the Python program `command`, or for a worker process if it is None."""
    if command:
        message = f"the kernels of a Python subprocess are not audited: {command}"
        return CoverageGap.from_span(CHECK_NAMES, span, message, "audit that program separately")
    message = (
        "a worker process compiles or launches a kernel, and only the main process is fully audited"
    )
    return CoverageGap.from_span(
        CHECK_NAMES, span, message, "call the worker's function in the main process"
    )


@dataclass
class _AuditedLaunch:
    """The audit of one distinct launch, and the `count` of launches that it represents."""

    kernel: AuditedKernel
    regions: list[int]  # of its call's pointers, in the order of the arguments
    count: int


@dataclass
class _KernelLaunches:
    """The distinct launches of one kernel, by their keys, and the number that were omitted."""

    name: str
    audited: dict[Hashable, _AuditedLaunch] = field(default_factory=dict)
    observed: ObservedInputs | None = None
    omitted_count: int = 0
    first_omission: tuple[Span, HostLaunch] | None = None


class _FunctionAuditor:
    """Audits the distinct launches of one compiled function.

    `written_regions` has the regions that earlier kernels may write, whose contents are unknown.
    """

    def __init__(
        self,
        options: AuditOptions,
        compiled: FunctionCompiled,
        written_regions: set[int],
        stack: contextlib.ExitStack,
    ) -> None:
        self.options, self.compiled, self.written_regions = options, compiled, written_regions
        self.module = parse_ptx(compiled.ptx, options.file)
        self.get_usage = stack.enter_context(start_ptxas(compiled.ptx, self.module.target))
        symbols = [kernel.name for kernel in self.module.kernels]
        source_names = {
            symbol: name for symbol, name in compiled.kernel_names.items() if symbol in symbols
        }
        self.names = source_names | {
            symbol: symbol for symbol in symbols if symbol not in source_names
        }
        self.launches = {
            symbol: _KernelLaunches(name)
            for symbol, name in self.names.items()
            if options.is_kernel_selected(name, symbol)
        }
        self.first_call: FunctionCalled | None = None
        self._gaps: list[CoverageGap] = []

    def add_call(self, call: FunctionCalled, count: int = 1) -> None:
        """Audit the launches of `count` consecutive calls with the arguments of `call`."""
        self.first_call = self.first_call or call
        for launch in call.launches:
            # The first launch may write an index tensor that the later ones read.
            self._add_launch(call, launch, 1)
            if repeat_count := launch.launch_count * count - 1:
                self._add_launch(call, launch, repeat_count)
        if call.stop_reason:
            self.written_regions.update(find_region_bases(call))
            extent = "any launch after the first" if call.launches else "the launches"
            captured_count = sum(launch.launch_count for launch in call.launches)
            extent += f" {captured_count:,}" if captured_count > 1 else ""
            message = f"{extent} of this call could not be captured: {call.stop_reason}"
            self.add_gap(Span(call.file, call.line), message)

    def add_gap(self, span: Span, message: str, suggestion: str | None = None) -> None:
        """Record a gap in all checks, unless `--kernel` excludes every kernel of the function."""
        if self.launches:
            self._gaps.append(CoverageGap.from_span(CHECK_NAMES, span, message, suggestion))

    def _add_launch(self, call: FunctionCalled, launch: HostLaunch, count: int) -> None:
        """Record `count` occurrences of `launch`, and add the regions that it may write.

        It is audited unless it repeats an earlier launch, `--kernel` excludes it, or its kernel
        already has `_MAX_DISTINCT_LAUNCHES`.
        """
        regions = [*find_region_bases(call)]
        if not (launches := self.launches.get(launch.kernel)):
            self.written_regions.update(regions)
            return
        tables = [
            table
            for table in call.index_tensors
            if table.address >> REGION_BITS not in self.written_regions
        ]
        call, span = replace(call, index_tensors=tables), Span(call.file, call.line)
        key = launches.observed and make_launch_key(call, launch, launches.observed)
        if duplicate := launches.audited.get(key):
            duplicate.count += count
            pairs = zip(duplicate.regions, regions, strict=False)
            self.written_regions.update(
                new for old, new in pairs if old in duplicate.kernel.written_regions
            )
        elif len(launches.audited) >= _MAX_DISTINCT_LAUNCHES:
            launches.omitted_count += count
            launches.first_omission = launches.first_omission or (span, launch)
            self.written_regions.update(regions)
        else:
            kernel = self._audit_launch(call, launch.kernel, launch)
            if kernel.queries and not launches.observed:
                launches.observed = find_observed_inputs(kernel.queries.program)
                key = make_launch_key(call, launch, launches.observed)
            if launches.audited:
                launch_number = 1 + sum(audited.count for audited in launches.audited.values())
                note = f"launch {launch_number:,} of the kernel, called at {span.file}:{span.line}"
                kernel = replace(kernel, notes=(note, *kernel.notes))
            launches.audited[key] = _AuditedLaunch(kernel, regions, count)
            self.written_regions.update(kernel.written_regions)

    def _audit_launch(
        self, call: FunctionCalled, symbol: str, launch: HostLaunch | None
    ) -> AuditedKernel:
        jit_call = _JitCall(self.options, self.compiled, self.module, call)
        return jit_call.audit_launch(symbol, self.names[symbol], launch, self.get_usage)

    def collect_kernels(self) -> Iterator[AuditedKernel]:
        """Yield each distinct launch. A kernel with none is audited with unknown parameters."""
        call = self.first_call or FunctionCalled(self.compiled.function_id, False)
        for symbol, launches in self.launches.items():
            if not launches.audited:
                yield self._audit_launch(call, symbol, None)
            for audited in launches.audited.values():
                yield replace(audited.kernel, launch_count=audited.count)

    def collect_gaps(self) -> Iterator[CoverageGap]:
        """Yield the recorded gaps, and one for each kernel with too many distinct launches."""
        yield from self._gaps
        for launches in self.launches.values():
            if launches.first_omission:
                span, launch = launches.first_omission
                message = (
                    f"only {_MAX_DISTINCT_LAUNCHES} distinct launches of {launches.name} are "
                    f"audited, which omits {launches.omitted_count:,} more; the first of those "
                    f"has grid {_normalize_dimensions(launch.grid)} "
                    f"and block {_normalize_dimensions(launch.block)}"
                )
                yield CoverageGap.from_span(CHECK_NAMES, span, message, _FEWER_LAUNCHES_SUGGESTION)


def audit_script(options: AuditOptions, architecture: str) -> Audit:
    """Run the script `options.file` for `architecture`, and audit the kernels that it compiles.

    Each call is audited while the script continues. If the script fails, the results up to the
    failure are kept.
    """
    auditors, calls = dict[str, _FunctionAuditor](), dict[str, FunctionCalled]()
    failure, notes, progress_event = None, [], ProgressEvent("starting", options.file)
    written_regions, process_gaps = set[int](), dict[Span, CoverageGap]()
    evidence, crash_log = FailureEvidence(), ""
    with contextlib.ExitStack() as stack:
        for record in stack.enter_context(contextlib.closing(record_script(options, architecture))):
            match record:
                case PythonUnsupported():
                    raise LayoutError(
                        f"{options.python} is Python {record.version}, and tracing a script needs "
                        "3.12 or later; pass a newer interpreter with --python"
                    )
                case DslMissing():
                    raise LayoutError(
                        f"{options.python} has no supported CuTe DSL ({record.cause}); "
                        "pass an interpreter that has one with --python"
                    )
                case TraceStarted():
                    progress_event = ProgressEvent("compiling", record.function)
                    evidence.latest_function = record.function
                case TmaAtomCreated():
                    prestart_worker()  # a tensor map needs the algebra worker
                case FunctionCompiled():
                    auditors[record.function_id] = _FunctionAuditor(
                        options, record, written_regions, stack
                    )
                    progress_event = ProgressEvent("running", options.file)
                case FunctionCalled():
                    calls[record.call_id] = record
                    auditors[record.function_id].add_call(record)
                case CallsRepeated():
                    for identifier, count in record.counts.items():
                        auditors[calls[identifier].function_id].add_call(calls[identifier], count)
                case CallsOmitted():
                    message = (
                        "this call and later ones are not audited: the limit is "
                        f"{record.limit:,} calls with distinct arguments per function"
                    )
                    span = Span(record.file, record.line)
                    auditors[record.function_id].add_gap(span, message, _FEWER_LAUNCHES_SUGGESTION)
                case ProcessUntraced():
                    span = Span(record.file or options.file, record.line or 1)
                    process_gaps.setdefault(span, _build_process_gap(span, record.command))
                case DivertedWrites():
                    notes += record.notes
                case ScriptFailed(kind="comparison" | "afterwards"):
                    notes.append(_FAILURE_MESSAGES[record.kind].format(record.cause))
                case ScriptFailed():
                    failure = _FAILURE_MESSAGES[record.kind].format(record.cause)
                    evidence = FailureEvidence(crash_log, record)
                case TraceRecovered():
                    evidence.trace = record
                case CrashLogText():
                    crash_log = record.text
                # The recorder may crash on the invalid IR of a failure that it has reported.
                case AbnormalExit() if not evidence.record or evidence.record.phase == "script":
                    failure = _describe_abnormal_exit(record, options.timeout)
                    evidence = FailureEvidence(crash_log, latest_function=evidence.latest_function)
            options.report_progress(progress_event)
        kernels = tuple(
            kernel for auditor in auditors.values() for kernel in auditor.collect_kernels()
        )
    names = [name for auditor in auditors.values() for name in auditor.names.values()]
    if not (names or failure or process_gaps):
        raise LayoutError(f"{options.file} finished without compiling a CuTe DSL kernel")
    if names and not kernels:
        raise LayoutError(f"no kernel matches --kernel; the script compiles {', '.join(names)}")
    call_gaps = (gap for auditor in auditors.values() for gap in auditor.collect_gaps())
    gaps = merge_gaps([*call_gaps, *process_gaps.values()])
    details = diagnose_script_failure(options, architecture, failure, evidence) if failure else None
    return Audit(
        options.file,
        architecture,
        kernels,
        failure,
        tuple(notes),
        gaps=gaps,
        failure_details=details,
    )
