"""Locates and diagnoses the failure of a DSL script, from what the recorder reported about it."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from layouts.core.architectures import parse_compute_capability
from layouts.core.dtypes import find_dtype
from layouts.core.errors import (
    DslError,
    DslRejectedError,
    HardwareRuleError,
    LayoutError,
    UnknownValueError,
)
from layouts.core.findings import Finding, RelatedLocation, Span
from layouts.core.layout import Layout
from layouts.descriptors.verdicts import RuleViolation
from layouts.formulas.declarations import format_dsl_swizzle
from layouts.kernels.inputs.shared_overflow import diagnose_shared_overflow
from layouts.kernels.options import AuditOptions, ProgressEvent
from layouts.kernels.recorders.protocol import (
    REJECTED_ATOM_NAME,
    FailedCall,
    RecordedValue,
    ScriptFailed,
    TraceRecovered,
)
from layouts.kernels.results import FailureDetails
from layouts.kernels.traced_values import TracedEntry, build_traced_entry, evaluate_verbatim
from layouts.sheets.entries import Entry
from layouts.sheets.values import VerbatimText
from layouts.syntax.file_types import read_source_file

_FAULT_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)
# The functions of the DSL that take the same positional arguments in a sheet.
_ALGEBRA_FUNCTION = re.compile(
    r"composition|complement|(logical|zipped|tiled|flat)_(divide|product)|(blocked|raked)_product"
    r"|(left|right)_inverse|tile_to_shape|local_tile|local_partition|slice_"
)


@dataclass
class FailureEvidence:
    """What the recorder reported about a failure. `record` is None after a crash or a timeout."""

    crash_log: str = ""
    record: ScriptFailed | None = None
    trace: TraceRecovered | None = None
    latest_function: str | None = None  # the last jit function whose trace was started


def _parse_crash_log(text: str) -> tuple[Any, list[RecordedValue]]:
    """Return the last phase and the variables in the crash log `text`."""
    phase, variables = "script", []
    for line in text.splitlines():
        with contextlib.suppress(ValueError, msgspec.ValidationError):  # a line of faulthandler's
            if isinstance(item := json.loads(line), str):
                phase = item
            else:
                variables.append(msgspec.convert(item, RecordedValue))
    return phase, [] if phase == "script" else variables


def _locate_crash(
    text: str, variables: Sequence[RecordedValue], script: str
) -> list[tuple[str, int]]:
    """Return the user's frames in the crash log `text`, or else the line of the last variable."""
    # faulthandler escapes each character that is not ASCII.
    files = {
        file.encode("ascii", "backslashreplace").decode(): file
        for file in (script, *(variable.file for variable in variables))
    }
    frames = [
        (files[file], int(line)) for file, line in _FAULT_FRAME.findall(text) if file in files
    ]
    return frames or [(variable.file, variable.line) for variable in variables[-1:]]


def _diagnose_algebra_call(
    call: FailedCall, entries: Sequence[TracedEntry], span: Span
) -> Iterator[Finding]:
    """Yield a finding at `span` if `call` is an operation of the algebra that has no result."""
    operands = [
        entries[operand].layout if isinstance(operand, int) else operand
        for operand in call.operands.values()
    ]
    if not _ALGEBRA_FUNCTION.fullmatch(call.function) or None in operands:
        return
    texts = (operand.text if isinstance(operand, Layout) else str(operand) for operand in operands)
    expression = f"{call.function}({', '.join(texts)})".replace("None", "_")
    try:
        yield from evaluate_verbatim(VerbatimText(expression)).result.to_findings(span)
    except LayoutError as error:
        if isinstance(error, DslRejectedError) or not isinstance(
            error, UnknownValueError | DslError
        ):
            witness = {"expression": expression}
            related = (RelatedLocation(span, expression),)
            yield Finding.from_code(
                "broken-law", span, error.message, related=related, witness=witness
            )


def _contradicts_trace(scanned: Entry, entries: Sequence[TracedEntry]) -> bool:
    """Return whether the trace has static layouts on the line of `scanned`, but not its shape."""
    traced_shapes = [
        entry.layout.shape
        for entry in entries
        if entry.where[:2] == scanned.where[:2]
        and entry.short_name == scanned.name.rpartition(".")[2]
        and isinstance(entry.layout, Layout)
    ]
    return (
        bool(traced_shapes)
        and isinstance(scanned.layout, Layout)
        and scanned.layout.shape not in traced_shapes
    )


def _list_scanned_findings(entry: Entry) -> list[Finding]:
    """Return the findings of `entry`, or the hardware rule that one of its operands violates."""
    if isinstance(error := entry.outcome, HardwareRuleError) and error.root_cause:
        message, witness = error.root_cause.message, {"rule": error.rule}
        return [Finding.from_code("illegal-descriptor", entry.where, message, witness=witness)]
    return entry.findings


def _scan_failing_line(
    span: Span, entries: Sequence[TracedEntry], architecture: str
) -> list[Finding]:
    """Return the findings of a scan at `span`.

    A scan does not have the script's arguments, so return none if it contradicts `entries`.
    """
    # Imported lazily: they load the whole frontend.
    from layouts.frontend.program_scan import ProgramScan
    from layouts.frontend.scan_result import ScanOptions

    with contextlib.suppress(LayoutError):
        options = ScanOptions(architecture=architecture, assumes_thread_zero=True)
        scan = ProgramScan(read_source_file(str(span.file)), span.file, options, read_source_file)
        findings = [
            finding
            for entry in scan.entries
            if entry.where[:2] == span[:2]
            for finding in _list_scanned_findings(entry)
        ]
        if findings and not any(_contradicts_trace(entry, entries) for entry in scan.entries):
            return findings
    return []


def _add_byte_swizzle(finding: Finding, entry: TracedEntry, variable: RecordedValue) -> Finding:
    """Return `finding` with its swizzles also in bytes, as the script passes them to the DSL."""
    use = variable.tma or variable.operand
    dtype = find_dtype(use.element_type) if use else None
    type_text = variable.tma.shared_layout_type if variable.tma else variable.display.type
    report = entry.report
    nearest = report.nearest if isinstance(report, RuleViolation) else None
    if not (dtype and finding.fix and nearest and nearest.swizzle and dtype.bits != 8):
        return finding
    fix = f"{finding.fix}; on byte addresses, which the DSL swizzles, that is "
    fix += format_dsl_swizzle(nearest.swizzle.recast_width(dtype.bits, 8))
    if current := re.search(r"S<(\d+),(\d+),(\d+)>", type_text):
        fix += f", and the script has ({', '.join(current.groups())})"
    return replace(finding, fix=fix)


def _iter_descriptor_findings(
    trace: TraceRecovered, entries: Sequence[TracedEntry]
) -> Iterator[Finding]:
    """Yield a finding for each illegal descriptor, with the definition of its tensor."""
    for index, (entry, variable) in enumerate(zip(entries, trace.values, strict=True)):
        if not entry.is_descriptor:
            continue
        definitions = [
            RelatedLocation(other.where, f"{other.short_name} is defined here")
            for other in entries[:index]
            if other.short_name == entry.tensor and not other.is_descriptor
        ]
        for finding in entry.findings:
            located = replace(finding, related=(*finding.related, *definitions[-1:]))
            yield _add_byte_swizzle(located, entry, variable)
        # The DSL rejected this atom, so an error in its operands is no limit of our model.
        is_rejected = variable.name == REJECTED_ATOM_NAME and not entry.findings
        if is_rejected and type(entry.outcome) is LayoutError:
            yield Finding.from_code("illegal-descriptor", entry.where, entry.outcome.message)


def diagnose_script_failure(
    options: AuditOptions, architecture: str, failure: str, evidence: FailureEvidence
) -> FailureDetails:
    """Return the location, the traced values and our diagnoses of `failure`."""
    script = os.path.abspath(options.file)
    phase, variables = _parse_crash_log(evidence.crash_log)
    record = evidence.record or ScriptFailed(
        failure,
        phase=phase,
        function=None if phase == "script" else evidence.latest_function,
        stack=_locate_crash(evidence.crash_log, variables, script),
    )
    stack = tuple(Span(*frame) for frame in record.stack) or (Span(script, 1),)
    message = record.message if record.message and record.kind == "failure" else failure
    if variables and not evidence.record and not _FAULT_FRAME.search(evidence.crash_log):
        message += "; this is the last line whose layout was traced"
    details = FailureDetails(record.phase, message, stack, record.function, record.suggestion)
    if record.phase == "script":
        return details
    options.report_progress(ProgressEvent("reading", options.file))
    trace = evidence.trace or TraceRecovered(variables, [None] * len(variables), [])
    target = f"sm_{parse_compute_capability(architecture)}"
    entries = tuple(
        build_traced_entry(*pair, target)
        for pair in zip(trace.values, trace.dynamic_values, strict=True)
    )
    overflow, resources = diagnose_shared_overflow(trace, entries, message, architecture, stack[0])
    findings = [*filter(None, [overflow]), *_iter_descriptor_findings(trace, entries)]
    if trace.call:
        findings += _diagnose_algebra_call(trace.call, entries, stack[0])
    if not overflow and all(finding.span[:2] != stack[0][:2] for finding in findings):
        findings += _scan_failing_line(stack[0], entries, architecture)
    distinct_findings = {(finding.span, finding.message): finding for finding in findings}
    operands = trace.call.operands.values() if trace.call else ()
    return replace(
        details,
        values=entries,
        operands=tuple(operand for operand in operands if isinstance(operand, int)),
        findings=tuple(
            sorted(distinct_findings.values(), key=lambda finding: finding.span[:2] != stack[0][:2])
        ),
        resources=resources,
    )
