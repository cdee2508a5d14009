"""The text report of an audit, and the parts of it that the TUI and notebooks reuse."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from layouts.core.findings import Finding, Span
from layouts.core.pluralize import format_count, pluralize
from layouts.kernels.analysis.claims.claim_verifier import ARITHMETIC_NOTE, ClaimResult
from layouts.kernels.analysis.costs.access_sites import AccessSite
from layouts.kernels.analysis.costs.resources import KernelResources
from layouts.kernels.analysis.coverage import CHECK_NAMES, CoverageGap
from layouts.kernels.analysis.provenance.dataflow_paths import DataflowPath
from layouts.kernels.results import Audit, AuditedKernel, FailureDetails
from layouts.kernels.shared_tensors import TileFix
from layouts.kernels.traced_values import TracedEntry
from layouts.render.control_characters import sanitize_line
from layouts.render.text.entry_text import format_entry
from layouts.render.text.finding_text import format_location, iter_excerpt_lines, iter_finding_lines

_MAX_PREFIX_WIDTH, _MAX_LISTED_GAPS, _MEMORY_MAP_WIDTH = 60, 6, 40
_STATUS_LABELS = {
    "needs-parameter": "dependent on an unknown parameter",
    "descriptor": "addressed by a descriptor",
    "unmodelled": "without a cost model",
}


def format_site_verdict(site: AccessSite) -> str:
    """Return the cost of `site` compared with the ideal, or its status if it was not counted."""
    if site.transaction_count is None or site.ideal is None:
        return _STATUS_LABELS.get(site.status, site.status)
    cost = format_count(site.transaction_count, site.unit[:-1])
    if site.misaligned:
        return f"MISALIGNED: the GPU would fault; {cost}"
    if not site.excess:
        return f"ok: {cost}"
    ratio = f"{site.transaction_count / max(site.ideal, 1):.3g}x"
    cause = "wasted sectors" if site.space == "global" else "bank conflicts"
    return f"{ratio} {cause}: {cost}, ideal {site.ideal:,}" + " (unavoidable)" * bool(
        site.unavoidable
    )


def format_short_verdict(site: AccessSite) -> str:
    """Return the verdict on `site` in a few characters, such as `ok` or `4x conflicts`."""
    if site.transaction_count is None or site.ideal is None:
        return "not reached" if site.status == "unreached" else "not counted"
    if site.misaligned or not site.excess:
        return "MISALIGNED" if site.misaligned else "ok"
    ratio = f"{site.transaction_count / max(site.ideal, 1):.3g}x"
    return f"{ratio} {'sectors' if site.space == 'global' else 'conflicts'}"


def format_site_operation(site: AccessSite) -> str:
    """Return the operation of `site` with its memory space, access width and tensor name."""
    words = [site.op]
    if "matrix" not in site.op:
        words += [site.space, f"{site.width}B"] if site.width else [site.space]
    return " ".join([*words, site.tensor.rpartition(".")[2]] if site.tensor else words)


def iter_site_warnings(site: AccessSite) -> Iterator[str]:
    """Yield each reason why the count or the source line of `site` may be inexact."""
    if site.reason and site.status not in ("unreached", "descriptor"):
        yield site.reason if site.transaction_count is None else f"not exact: {site.reason}"
    if site.cut:
        yield "the enclosing loop was truncated, so only its first iterations are counted"
    if site.ambiguous:
        yield "the compiler's line table is ambiguous, so the access may belong to another line"


def iter_site_details(site: AccessSite) -> Iterator[str]:
    """Yield the offsets that the worst warp of `site` accesses, and its inlined call stack."""
    if site.worst and site.layout:
        yield (
            f"the lanes of warp {site.worst.warp} access the offsets {site.layout.text}, "
            f"in units of {site.width} bytes"
        )
    if len(site.stack) > 1:
        yield "call stack, innermost first: " + ", ".join(
            f"{os.path.basename(file)}:{line}" for file, line in site.stack
        )


def iter_fix_lines(fix: TileFix, kernel: AuditedKernel, *, show_declaration: bool) -> Iterator[str]:
    """Yield the layout that `fix` proposes for a shared tensor of `kernel`, and its cost.

    If `show_declaration` is true, also yield the code that declares the layout.
    """
    if fix.layout is None:
        yield str(fix.error)
        return
    tile_entry = kernel.tiles[fix.tile].entry
    name = f"{tile_entry.short_name} ({format_location(tile_entry.where)})"
    cost = f"{format_count(fix.wavefronts, 'wavefront')}, ideal {fix.ideal:,}"
    if not fix.is_improvement:
        yield f"no swizzle or padding improves {name}: {cost}"
        return
    yield f"fix for {name}: {fix.layout_text} takes {cost}; currently {fix.given:,}"
    if fix.left_out:
        yield (
            f"  the count excludes the accesses on {pluralize('line', len(fix.left_out))} "
            + ", ".join(map(str, fix.left_out))
        )
    if show_declaration:
        yield from (f"  {line}" for line in fix.declaration.splitlines())


def format_checked_blocks(kernel: AuditedKernel) -> str:
    """Return how many blocks of `kernel` were checked, and which if not all of them were."""
    blocks = kernel.blocks
    if not blocks.checked:
        return "no block"
    if blocks.checked == blocks.total:
        return "the only block" if blocks.total == 1 else f"all {blocks.total:,} blocks"
    coordinates = [f"({','.join(map(str, cluster))})" for cluster in blocks.clusters]
    total_text = f"{blocks.total:,}" if blocks.total else "an unknown number of"
    prefix = "" if math.prod(kernel.cluster or ()) == 1 else "the clusters of "
    return (
        f"{blocks.checked:,} of {total_text} blocks: {prefix}{', '.join(coordinates[:8])}"
        + ", ..." * (len(coordinates) > 8)
    )


def format_check_outcomes(kernel: AuditedKernel) -> str:
    """Return the checks of `kernel` grouped by outcome, and the blocks that they covered."""
    parts = (
        f"{', '.join(names)} {label}"
        for outcome, label in (("failed", "FAILED"), ("unknown", "UNKNOWN"), ("passed", "passed"))
        if (names := [name for name, actual in kernel.checks.items() if actual == outcome])
    )
    return f"{'; '.join(parts)}, in {format_checked_blocks(kernel)}"


def format_gaps(gaps: Sequence[CoverageGap]) -> Iterator[str]:
    """Yield a line for each of `gaps`, grouped by remedy, and each remedy once after its group."""
    for remedy in dict.fromkeys(gap.remedy for gap in gaps):
        yield from (
            f"{format_location(gap.span)}: unknown[{', '.join(gap.checks)}]: {gap.message}"
            for gap in gaps
            if gap.remedy == remedy
        )
        if remedy:
            yield f"  help: {remedy}"


def format_claim_result(claim: ClaimResult) -> str:
    """Return PASS, FAIL or UNKNOWN for `claim`, with its first mismatch and its notes."""
    if claim.status == "failed":
        element = f"{claim.tensor}[{','.join(map(str, claim.first or ()))}]"
        text = (
            f"FAIL at {element}: {claim.message}; {claim.mismatches:,} of {claim.cells:,} "
            f"elements differ{'s' * (claim.mismatches == 1)}"
        )
    elif claim.status == "passed":
        text = f"PASS for {format_count(claim.cells, 'element')}"
    else:
        text = f"UNKNOWN: {claim.message}"
    return "; ".join([text, *claim.notes])


def format_inferred_formula(formula: str) -> str:
    return f"{formula}; {ARITHMETIC_NOTE}"


def format_path_endpoints(path: DataflowPath) -> str:
    """Return the outputs that `path` reaches or the inputs that it starts at, or "" for none."""
    verb = "flows into" if path.direction == "forwards" else "is computed from"
    return f"{path.element} {verb} {', '.join(path.ends)}" if path.ends else ""


def iter_dataflow_lines(
    path: DataflowPath, get_source_line: Callable[[Span], str | None]
) -> Iterator[str]:
    """Yield each step of the dataflow `path` with its source line, then the path's endpoints."""
    yield f"{path.element}, {path.direction}:"
    for step in path.hops:
        yield f"  {format_location(step.span)}: {step}"
        if source_line := get_source_line(step.span):
            yield from (f"    {line}" for line in iter_excerpt_lines(source_line, None))
    yield from (f"  {line}" for line in (format_path_endpoints(path), path.note) if line)


def format_cost_summary(kernel: AuditedKernel) -> str:
    """Return the wavefront and sector totals of `kernel`, and its access counts by status."""
    status_parts = [
        f"{count} {_STATUS_LABELS.get(status, status)}"
        for status, count in kernel.statuses.items()
        if count
    ]
    if truncated_count := sum(site.cut for site in kernel.accesses):
        status_parts.append(f"{truncated_count} in a truncated loop")
    if illegal_count := sum(finding.code == "illegal-descriptor" for finding in kernel.findings):
        status_parts.append(f"{format_count(illegal_count, 'descriptor')} ILLEGAL")
    accesses = format_count(len(kernel.accesses), "access")
    return (
        f"{'' if kernel.complete else 'PARTLY COUNTED: '}"
        f"{format_count(kernel.wavefronts, 'wavefront')} (ideal {kernel.ideal:,}), "
        f"{format_count(kernel.sectors, 'sector')} (ideal {kernel.ideal_sectors:,}); "
    ) + (f"{accesses}: {', '.join(status_parts)}" if status_parts else accesses)


def format_traced_entry(entry: TracedEntry) -> str:
    """Return one line for a traced `entry`: a descriptor's report, or a layout's value."""
    if entry.is_descriptor and entry.report:
        return "; ".join(entry.report.format_lines()[: 2 if entry.failed else 1])
    if entry.unknowns and entry.pattern and not entry.is_descriptor:
        return f"run-time {entry.pattern}"
    return format_entry(entry)


def _format_dimensions(dimensions: tuple[int, ...] | None) -> str:
    """Return `dimensions` as in `32x4`, without trailing ones, or `?` if they are unknown."""
    return "x".join(map(str, dimensions or "?")).removesuffix("x1").removesuffix("x1")


def format_kernel_title(kernel: AuditedKernel) -> str:
    """Return the name of `kernel` with its block, grid and cluster dimensions."""
    title = f"grid {_format_dimensions(kernel.grid)}, block {_format_dimensions(kernel.block)}"
    if kernel.cluster and max(kernel.cluster) > 1:
        title += f", cluster {_format_dimensions(kernel.cluster)}"
    if kernel.launch_count > 1:
        title += f", launched {kernel.launch_count:,} times"
    return f"kernel {kernel.name}: {title}"


def format_resources(resources: KernelResources) -> str:
    """Return the memory use, the register count and the occupancy in `resources`."""

    def format_number(number: int | None) -> str:
        return "?" if number is None else f"{number:,}"

    parts = [
        f"{format_number(resources.shared)} of {format_number(resources.shared_limit)} bytes "
        "of shared memory",
        f"{format_number(resources.registers)} registers"
        + (f", {resources.spills:,} bytes spilled" if resources.spills else ""),
    ]
    parts += [f"{resources.local:,} bytes of local memory"] if resources.local else []
    parts += [f"{resources.tmem} columns of tensor memory"] if resources.tmem else []
    if resources.blocks_per_sm is not None:
        parts.append(
            f"{format_count(resources.blocks_per_sm, 'block')} per SM, "
            f"limited by {' and '.join(resources.limited_by)}"
        )
    return "; ".join(parts)


def iter_memory_map_lines(resources: KernelResources) -> Iterator[str]:
    """Yield one bar per shared tensor on a common scale, so that aliased tensors line up."""
    end_address = max([resources.shared or 1, *(item.start + item.size for item in resources.map)])
    name_width = max((len(memory_range.name) for memory_range in resources.map), default=0)
    for memory_range in resources.map:
        start, size = memory_range.start, memory_range.size
        left, right = (
            address * _MEMORY_MAP_WIDTH // end_address for address in (start, start + size)
        )
        bar = " " * left + "#" * max(right - left, 1)
        range_text = f"{size:,} bytes at {start:,}" if size else f"from byte {start:,}"
        yield f"  {memory_range.name:{name_width}} |{bar:{_MEMORY_MAP_WIDTH}}| {range_text}"


def _iter_entry_lines(entries: Iterable[TracedEntry]) -> Iterator[str]:
    """Yield one line for each of `entries`, in source order."""
    for entry in sorted(entries, key=lambda entry: entry.where[:2]):
        name = f"{entry.name} of {entry.tensor}" if entry.tensor else entry.name
        yield f"  {format_location(entry.where)}: {name}: {format_traced_entry(entry)}"


def _iter_site_lines(sites: Sequence[AccessSite]) -> Iterator[str]:
    """Yield the aligned verdict of each of `sites`, followed by its warnings and details."""
    prefixes = [
        f"{format_location(Span(site.file, site.line))}: {format_site_operation(site)}"
        for site in sites
    ]
    width = min(max(map(len, prefixes), default=0), _MAX_PREFIX_WIDTH)
    for prefix, site in zip(prefixes, sites, strict=True):
        yield f"  {prefix:{width}}  {format_site_verdict(site)}"
        extra_lines = (*iter_site_warnings(site), *(iter_site_details(site) if site.excess else ()))
        yield from (f"      {line}" for line in extra_lines)


def _is_clean_site(site: AccessSite) -> bool:
    """Return whether `site` is aligned, has no excess cost and has no incomplete count."""
    is_counted = site.status in ("exact", "unreached", "descriptor") and not site.cut
    return is_counted and not site.excess and not site.misaligned


def _iter_kernel_lines(
    kernel: AuditedKernel, audit: Audit, show_declarations: bool, list_all: bool
) -> Iterator[str]:
    """Yield the section of the report for `kernel`.

    Layouts and clean accesses are listed only if `list_all` is true. `show_declarations` adds the
    code of each proposed layout.
    """
    yield format_kernel_title(kernel)
    yield from (f"{claim.text}: {format_claim_result(claim)}" for claim in kernel.claims)
    for formula in kernel.outputs:
        yield f"inferred from the first block: {format_inferred_formula(formula)}"
    yield from (
        line for path in kernel.ways for line in iter_dataflow_lines(path, audit.get_line_text)
    )
    yield f"checks: {format_check_outcomes(kernel)}"
    yield from format_gaps(kernel.gaps[:_MAX_LISTED_GAPS])
    if omitted_gap_count := len(kernel.gaps[_MAX_LISTED_GAPS:]):
        yield f"and {omitted_gap_count} more unknown results; --format json lists all"
    if kernel.resources.shared_limit:
        yield f"resources: {format_resources(kernel.resources)}"
        yield from iter_memory_map_lines(kernel.resources)
    layouts = [entry for entry in kernel.values if not entry.is_descriptor]
    for title, entries in (
        ("layouts:", layouts if list_all else []),
        ("descriptors:", [entry for entry in kernel.values if entry.is_descriptor]),
    ):
        yield from (title, *_iter_entry_lines(entries)) if entries else ()
    yield f"costs of block 0: {format_cost_summary(kernel)}"
    listed_sites = [site for site in kernel.accesses if list_all or not _is_clean_site(site)]
    yield from _iter_site_lines(listed_sites)
    yield from (
        line
        for fix in kernel.fixes
        for line in iter_fix_lines(fix, kernel, show_declaration=show_declarations)
    )
    if not list_all:
        clean_summary = format_count(len(kernel.accesses) - len(listed_sites), "clean access")
        yield f"--list shows {format_count(len(layouts), 'layout')} and {clean_summary}"
    yield from (f"note: {note}" for note in kernel.notes)
    yield from (f"warning: {warning}" for warning in kernel.missed)


def describe_failure_phase(details: FailureDetails) -> str:
    """Return what was running at the failure of `details`, as in `while tracing launch`."""
    if details.phase == "script":
        return "in the script, outside any jit function"
    verb = "tracing" if details.phase == "tracing" else "compiling"
    return f"while {verb} {details.function or 'the file'}"


def _iter_failure_lines(details: FailureDetails, audit: Audit) -> Iterator[str]:
    """Yield the section of the report for a failure: the traced layouts, then the diagnostics."""
    operands = [details.values[index] for index in details.operands]
    others = [entry for entry in details.values if entry not in operands]
    yield f"failed {describe_failure_phase(details)}"
    if others:
        yield from ("layouts traced before the failure:", *_iter_entry_lines(others))
    yield from iter_finding_lines(details.to_finding(), audit.get_line_text)
    for entry in operands:
        yield f"  operand {entry.name.partition('.')[2]}: {format_traced_entry(entry)}"
    if details.suggestion and not details.findings:
        yield f"  help: {details.suggestion}"
    for finding in details.findings:
        yield from iter_finding_lines(finding, audit.get_line_text)
    if details.resources:
        yield from ("shared memory:", *iter_memory_map_lines(details.resources))


def _format_finding_counts(findings: Sequence[Finding], noun: str) -> list[str]:
    """Return one string with the count and the codes of `findings`, or none if it is empty."""
    codes = ", ".join(dict.fromkeys(finding.code for finding in findings))
    return [f"{format_count(len(findings), noun)} ({codes})"] if findings else []


def format_audit_verdict(audit: Audit) -> str:
    """Return the one-line verdict on all kernels of `audit`.

    It is PASS only if there is no unsuppressed finding, no failed claim and nothing unknown.
    """
    kernels, groups = audit.kernels, audit.group_findings()
    statuses = [claim.status for claim in audit.claims]
    findings = [finding for finding, _ in groups]
    errors, warnings = (
        [
            finding
            for finding in findings
            if finding.severity == severity and not finding.suppression
        ]
        for severity in ("error", "warning")
    )
    parts = [
        *_format_finding_counts(errors, "error"),
        *_format_finding_counts(warnings, "warning"),
    ] or ["no findings"] * bool(kernels or not audit.failure)
    parts += _format_finding_counts(
        [finding for finding in findings if finding.suppression], "suppressed finding"
    )
    parts += [
        f"{format_count(statuses.count(status), 'claim')} {status}"
        for status in dict.fromkeys(statuses)
    ]
    gaps = [gap for kernel in kernels for gap in kernel.gaps]
    failed = {finding.code for finding in errors}
    unknown_checks = [
        check
        for check in CHECK_NAMES
        if check not in failed and any(check in gap.checks for gap in gaps)
    ]
    parts += [f"{', '.join(unknown_checks)} unknown"] if unknown_checks else []
    block_counts = [
        kernel.blocks for kernel in kernels if kernel.blocks.checked and kernel.blocks.total
    ]
    checked_count = sum(blocks.checked for blocks in block_counts)
    if checked_count < (total_count := sum(blocks.total or 0 for blocks in block_counts)):
        parts.append(f"{checked_count:,} of {total_count:,} blocks checked")
    caveats = {
        "PARTLY COUNTED": not all(kernel.complete for kernel in kernels),
        "the script did not run to completion": audit.failure,
        "not every launch was audited": audit.gaps,
    }
    parts += [caveat for caveat, applies in caveats.items() if applies]
    if accepted_count := sum(bool(gap.excused) for gap in audit.all_gaps):
        parts.append(f"{format_count(accepted_count, 'unknown')} accepted")
    scope = kernels[0].name if len(kernels) == 1 else f"{len(kernels)} kernels"
    scope = "no kernel was audited" if audit.failure and not kernels else scope
    kernel_names = dict.fromkeys(
        name for finding, names in groups if not finding.suppression for name in names
    )
    scope += f", with findings in {', '.join(kernel_names)}" * (
        len(kernels) > 1 and bool(kernel_names)
    )
    return f"{audit.verdict}: {'; '.join(parts)}; {scope}"


def format_audit_title(audit: Audit) -> str:
    return f"{audit.source}, for {audit.architecture}: {format_audit_verdict(audit)}"


def iter_audit_lines(
    audit: Audit, *, show_declarations: bool, list_all: bool = False
) -> Iterator[str]:
    """Return the lines of the text report. No string in `audit` can add a line or an escape.

    `show_declarations` adds the code of each proposed layout. `list_all` adds the layouts, the
    clean accesses and the suppressed findings.
    """
    return map(sanitize_line, _iter_report_lines(audit, show_declarations, list_all))


def _iter_report_lines(audit: Audit, show_declarations: bool, list_all: bool) -> Iterator[str]:
    yield format_audit_title(audit)
    for finding, kernel_names in audit.group_findings():
        if list_all or not finding.suppression:
            yield from iter_finding_lines(
                finding, audit.get_line_text, kernel_names if len(audit.kernels) > 1 else ()
            )
    yield from format_gaps(audit.gaps)
    for kernel in audit.kernels:
        yield from ("", *_iter_kernel_lines(kernel, audit, show_declarations, list_all))
    if audit.failure_details:
        yield from ("", *_iter_failure_lines(audit.failure_details, audit))
    yield from ("", *(f"note: {note}" for note in audit.notes))
    if audit.changes is not None:
        yield "since the baseline:" if audit.changes else "nothing has changed since the baseline"
        yield from (
            f"  {change.change}: {format_location(Span(change.file, change.line))}: "
            f"[{change.code}] {change.message}"
            for change in audit.changes
        )
    yield format_audit_verdict(audit)
