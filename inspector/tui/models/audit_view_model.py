"""The view model of an audit: its claims, findings and accesses as list rows, worst first."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from inspector.tui import keys
from inspector.tui.jobs import Job
from inspector.tui.models import audit_queries
from inspector.tui.models.audit_failure_rows import iter_failure_rows
from inspector.tui.models.derivations import build_derivation_sheet
from inspector.tui.models.inline_results import InlineLabel
from inspector.tui.models.view_model import FindingRow, PostUpdate, ViewModel
from inspector.tui.open_requests import OpenAuditRequest
from layouts.core import limits
from layouts.core.errors import LayoutError
from layouts.core.findings import Finding, Span
from layouts.core.result import Result
from layouts.frontend.expressions import evaluate_with_entries
from layouts.kernels.analysis.claims.claim import parse_claim
from layouts.kernels.analysis.claims.claim_verifier import ClaimResult
from layouts.kernels.analysis.costs.access_sites import AccessSite, build_cost_finding
from layouts.kernels.analysis.coverage import CoverageGap
from layouts.kernels.options import ProgressEvent
from layouts.kernels.query_dispatch import answer_queries, infer_output_formulas
from layouts.kernels.results import Audit, AuditedKernel, FailureDetails
from layouts.kernels.suppressions import match_findings
from layouts.kernels.traced_values import TracedEntry
from layouts.render.text import audit_text
from layouts.render.text.details import DetailLine, make_detail_lines
from layouts.render.text.finding_text import format_kernel_names
from layouts.render.views.memory_map_chart import build_memory_map_chart
from layouts.render.views.provenance_charts import build_claim_chart
from layouts.sheets.entries import Entry, NoSuchNameError
from layouts.syntax.file_types import read_source_file

_MAX_LISTED_GAPS = 20


def _get_site_role(site: AccessSite) -> str:
    """Return the palette role for the label of `site`."""
    if site.misaligned or (site.excess and not site.unavoidable):
        return "bad"
    if site.excess:
        return "muted"
    return {"exact": "good", "unreached": "muted", "descriptor": "muted"}.get(
        site.status, "warning"
    )


def _iter_kernel_rows(kernel: AuditedKernel) -> Iterator[FindingRow]:
    """Yield a row for each access, claim, other finding and coverage gap of `kernel`."""
    unlisted = [*kernel.findings]
    for site in kernel.accesses:
        finding = None
        # prefer the kernel's equal finding, which has the fix
        if site_finding := build_cost_finding(site):
            finding = next(
                (
                    candidate
                    for candidate in unlisted
                    if (candidate.span, candidate.witness)
                    == (site_finding.span, site_finding.witness)
                ),
                site_finding,
            )
            unlisted = [candidate for candidate in unlisted if candidate is not finding]
        text = f"{audit_text.format_site_operation(site)}  {audit_text.format_site_verdict(site)}"
        label = InlineLabel(text, audit_text.format_short_verdict(site), _get_site_role(site))
        yield FindingRow(site.span, label, finding, kernel, site, tile_index=site.tile)
    for claim in kernel.claims:
        finding = next(
            (candidate for candidate in unlisted if candidate.witness.get("claim") == claim.text),
            None,
        )
        unlisted = [candidate for candidate in unlisted if candidate is not finding]
        yield _build_claim_row(kernel, claim, finding)
    for candidate in unlisted:
        row, resources = FindingRow.from_finding(candidate, kernel), kernel.resources
        if candidate.code == "over-limit" and candidate.witness.get("used") == resources.shared:
            row = replace(row, build_chart=partial(build_memory_map_chart, resources))
        yield row
    yield from _build_gap_rows(kernel.gaps, kernel)


def _iter_audit_rows(audit: Audit) -> Iterator[FindingRow]:
    """Yield the rows of every kernel and gap of `audit`, with one for each group of findings."""
    names_by_id = {id(finding): kernel_names for finding, kernel_names in audit.group_findings()}
    for kernel in audit.kernels:
        duplicate_ids = {*map(id, kernel.findings)} - names_by_id.keys()
        yield from (
            replace(row, kernel_names=names_by_id.get(id(row.finding), ()))
            for row in _iter_kernel_rows(kernel)
            if row.is_claim or id(row.finding) not in duplicate_ids
        )
    yield from _build_gap_rows(audit.gaps, None)


def _build_gap_rows(
    gaps: Sequence[CoverageGap], kernel: AuditedKernel | None
) -> Iterator[FindingRow]:
    for gap in gaps[:_MAX_LISTED_GAPS]:
        label = InlineLabel(
            f"unknown[{', '.join(gap.checks)}]: {gap.message}", "unknown", "warning", is_prose=True
        )
        yield FindingRow(
            gap.span, label, kernel=kernel, detail_lines=(label.text, gap.remedy or "")
        )


def _build_claim_row(
    kernel: AuditedKernel, claim: ClaimResult, finding: Finding | None
) -> FindingRow:
    """Return the row of `claim`, at the line of `finding` or else of the last global store."""
    text, queries = f"{claim.text}: {audit_text.format_claim_result(claim)}", kernel.queries
    role = {"passed": "good", "failed": "bad", "unknown": "warning"}[claim.status]
    store_spans = (
        site.span
        for site in kernel.accesses
        if site.space == "global" and not site.op.startswith("ld")
    )
    span = (
        finding.span
        if finding
        else max(
            store_spans,
            key=lambda store_span: store_span.line,
            default=kernel.accesses[0].span if kernel.accesses else Span(None, 1),
        )
    )
    build_chart = (lambda: build_claim_chart(queries, parse_claim(claim.text))) if queries else None
    label = InlineLabel(text, f"claim {claim.status}", role, is_prose=True)
    return FindingRow(
        span, label, finding, kernel, build_chart=build_chart, detail_lines=(text,), is_claim=True
    )


def _get_row_sort_key(row: FindingRow) -> tuple[bool, bool, bool, int]:
    """Order claims first, then errors, and accesses without findings last; then by excess cost."""
    is_error = row.finding is not None and row.finding.severity == "error"
    is_clean = row.site is not None and row.finding is None
    return not row.is_claim, not is_error, is_clean, -row.site.excess if row.site else 0


def _build_failure_details(failure: FailureDetails, row: FindingRow | None) -> list[DetailLine]:
    """Return the DSL's suggestion for the error's `row`, or the error for an operand or caller."""
    if not row or not row.is_failure:
        return []
    if row.finding and row.finding.code == failure.phase:
        return make_detail_lines("Help", filter(None, [failure.suggestion]), "muted")
    return [] if row.finding else [DetailLine("Error", failure.message, "bad")]


def _evaluate_values(audit: Audit, job: Job) -> None:
    """Evaluate every traced value of `audit`, since the UI thread shows only cached outcomes."""
    for entry in audit.traced_values:
        job.check_cancelled()
        entry.outcome  # noqa: B018


class AuditViewModel(ViewModel):
    """The view model of an audit, which is run again when its source files change.

    `_audit_options` holds the claims and blocks that the user has entered, for those reruns.
    """

    COMMANDS = keys.AUDIT_COMMANDS
    QUERY_HINT = "a claim Y[i] = X[i], an element A[3,17], block 1,0, or an expression"

    def __init__(self, request: OpenAuditRequest) -> None:
        self._request, self._rerun_audit = request, request.rerun_audit
        self._audit_options: dict[str, Any] = {}
        self._current_step: ProgressEvent | None = None
        # keyed by the id() of a displayed kernel
        self._inferred_claims: dict[int, Sequence[str]] = {}
        self.audit = request.audit
        self._last_complete_audit: Audit | None = None
        self._set_audit(request.audit)
        self.file = str(self.entries[0].file) if self.entries else request.audit.source
        if details := request.audit.failure_details:
            self.file = str(details.span.file)

    def _set_audit(self, audit: Audit, *, mark_changes: bool = False) -> None:
        """Make `audit` the current audit, and rebuild the rows.

        With `mark_changes`, mark the findings that are new since the previous audit, and name the
        resolved ones in the list title.
        """
        # A failed audit is not compared, since the findings of a missing kernel are not resolved.
        previous_audit, details = self._last_complete_audit, audit.failure_details
        mark_changes = mark_changes and not details and previous_audit is not None
        self._last_complete_audit = previous_audit if details else audit
        previous_by_id, resolved_findings = (
            match_findings(audit, previous_audit) if mark_changes and previous_audit else ({}, [])
        )
        self.audit, self._current_step, self.is_stale = audit, None, False
        self._inferred_claims = {}
        rows = sorted(_iter_audit_rows(audit), key=_get_row_sort_key)
        self.list_title = "findings and accesses, worst first"
        if mark_changes:
            rows = [
                replace(row, is_new=bool(row.finding) and id(row.finding) not in previous_by_id)
                for row in rows
            ]
            resolved_text = (
                ", ".join(f"{finding.code} on line {finding.line}" for finding in resolved_findings)
                or "none"
            )
            self.list_title = (
                f"findings: {sum(row.is_new for row in rows)} new; resolved: {resolved_text}"
            )
        if details:
            self.list_title = f"failed {audit_text.describe_failure_phase(details)}"
            rows[:0] = iter_failure_rows(details)
        self.rows = rows

    def load_initial(self, job: Job, cursor_line: int, post_update: PostUpdate) -> None:
        _evaluate_values(self.audit, job)
        post_update(lambda: None)
        self._infer_output_claims(self.audit, job, post_update)

    def _infer_output_claims(self, audit: Audit, job: Job, post_update: PostUpdate) -> None:
        """Infer a claim for each output of `audit`, unless it already has claims.

        This takes another simulation, so it runs after the findings are displayed.
        """

        def store_claims(kernel: AuditedKernel, claims: Sequence[str]) -> None:
            if self.audit is audit:  # no claim has been entered since
                self._inferred_claims[id(kernel)] = claims

        for kernel in () if audit.claims else audit.kernels:
            job.check_cancelled()
            with contextlib.suppress(LayoutError):
                post_update(
                    partial(store_claims, kernel, kernel.outputs or infer_output_formulas(kernel))
                )

    def close(self) -> None:
        if self._request.prewarmed_process:
            self._request.prewarmed_process.close()

    def export_sheet(self, entry: Entry) -> str:
        assert isinstance(entry, TracedEntry)
        return build_derivation_sheet(entry, self.audit, self._request.script_args)

    def check_claim(self, text: str) -> Callable[[], object]:
        """Check the claim `text`, and return a callback that installs the updated audit.

        The claim replaces any earlier claim about the same output tensor.
        """
        claim = parse_claim(text)
        audit_queries.require_kernels(self.audit)
        for kernel in self.audit.kernels:
            audit_queries.require_queries(kernel)
        other_claims = [
            previous.text for previous in self.audit.claims if previous.tensor != claim.left.name
        ]
        claim_texts = [*dict.fromkeys([text, *other_claims])]
        audit = answer_queries(self.audit, [*map(parse_claim, claim_texts)], ())
        self._audit_options["expect"] = claim_texts
        return partial(self._set_audit, audit)

    def select_blocks(self, blocks: str) -> None:
        """Set the blocks that the next run checks.

        Raise LayoutError if the audit cannot be run again.
        """
        if not self._rerun_audit:
            raise LayoutError("a saved audit cannot check other blocks; audit the source file")
        self._audit_options["blocks"] = blocks

    def evaluate_expression(self, expression: str, line_number: int) -> Result[object]:
        def find_entry(name: str) -> Entry:
            """Return the nearest entry called `name`, preferably up to `line_number`."""
            matches = [
                entry
                for entry in self.entries
                if name.replace("::", ".") in (entry.name, entry.name.partition(".")[2])
            ]
            if not matches:
                raise NoSuchNameError(f"the audit has no value named {name}")
            return min(
                matches, key=lambda entry: (entry.line > line_number, abs(entry.line - line_number))
            )

        return evaluate_with_entries(expression, find_entry)

    def format_entry_summary(self, entry: Entry) -> str:
        assert isinstance(entry, TracedEntry)
        return audit_text.format_traced_entry(entry)

    def find_first_access(self, entry: TracedEntry) -> Span:
        """Return the first later access that names `entry` or a value derived from it."""
        lines, names = self.get_file_text(str(entry.file)).split("\n"), {entry.short_name}

        def has_tracked_name(line_number: int) -> bool:
            """Return whether the statement that starts at `line_number` contains one of `names`."""
            statement = "".join(lines[line_number - 1 : line_number])
            for continuation in lines[line_number : line_number + 30]:
                statement += continuation if statement.count("(") > statement.count(")") else ""
            return not names.isdisjoint(re.findall(r"\w+", statement))

        candidates = [
            (value.line, value.short_name) for value in self.entries if value.file == entry.file
        ]
        candidates += [
            (row.span.line, "") for row in self.rows if row.site and row.span.file == entry.file
        ]
        for line_number, name in sorted(candidates):
            if line_number > entry.line and has_tracked_name(line_number):
                if not name:
                    return Span(entry.file, line_number)
                names.add(name)
        raise LayoutError(
            f"found no access to {entry.short_name}; "
            "move to a line with a memory access, then select the thread"
        )

    @property
    def entries(self) -> Sequence[TracedEntry]:
        details, entries = self.audit.failure_details, self.audit.traced_values
        operands = [details.values[index] for index in details.operands] if details else []
        return [*operands, *(entry for entry in reversed(entries) if entry not in operands)]

    @property
    def watched_files(self) -> Iterable[Path]:
        return map(Path, (self.audit.source, *self.audit.lines)) if self._rerun_audit else ()

    def get_file_text(self, file: str) -> str:
        """Return the text of `file` if it is unchanged, or else the audit's recorded lines."""
        recorded_lines = self.audit.lines.get(file, {})
        with contextlib.suppress(LayoutError):
            lines = read_source_file(file).splitlines() if os.path.isfile(file) else []
            if lines and all(
                lines[line_number - 1 : line_number] == [text]
                for line_number, text in recorded_lines.items()
            ):
                return "\n".join(lines)
        row_lines = [row.span.line for row in self.rows if row.span.file == file]
        last_line = min(max([*recorded_lines, *row_lines, 1]), limits.MAX_SHEET_LINES)
        return "\n".join(
            recorded_lines.get(line_number, "") for line_number in range(1, last_line + 1)
        )

    def get_title_parts(self) -> list[str]:
        architecture = self.audit.architecture
        if self._current_step:
            return [architecture, f"auditing again: {self._current_step}"]
        if details := self.audit.failure_details:
            return [architecture, f"FAILED at line {details.span.line}"]
        return (
            [architecture, f"FAILED: {self.audit.failure}"]
            if self.audit.failure
            else [architecture, self.audit.verdict]
        )

    def get_extra_details(self, row: FindingRow | None, entry: Entry | None) -> list[DetailLine]:
        kernel_names = row.kernel_names if row and len(self.audit.kernels) > 1 else ()
        details = make_detail_lines("Found in", filter(None, [format_kernel_names(kernel_names)]))
        if failure := self.audit.failure_details:
            details += _build_failure_details(failure, row)
        elif self.audit.failure and row in self.rows[:1]:  # once, and not on every row
            message = f"the script did not run to completion: {self.audit.failure}"
            details.append(DetailLine("Error", message, "bad"))
        for kernel in [row.kernel] if row and row.kernel else self.audit.kernels:
            role = "bad" if "failed" in kernel.checks.values() else "muted"
            resources = kernel.resources
            summaries = [
                *([audit_text.format_resources(resources)] if resources.shared_limit else []),
                *map(audit_text.format_inferred_formula, self._inferred_claims.get(id(kernel), ())),
                f"{kernel.name}: {audit_text.format_cost_summary(kernel)}",
            ]
            details += [
                DetailLine("Kernel", audit_text.format_check_outcomes(kernel), role),
                *make_detail_lines("Kernel", summaries, "muted"),
                *make_detail_lines("Kernel", (*kernel.missed, *kernel.notes), "warning"),
            ]
        return details + make_detail_lines("Kernel", self.audit.notes, "warning")

    def _build_rejected_audit(self, message: str) -> Audit:
        """Return the audit to show after a rerun raised an error with `message` and no location."""
        if not self.audit.failure_details:  # keep showing the previous findings
            return replace(self.audit, failure=message)
        source = self.audit.source
        details = FailureDetails("script", message, (Span(os.path.abspath(source), 1),))
        return Audit(source, self.audit.architecture, (), message, failure_details=details)

    def reload(self, job: Job, cursor_line: int, post_update: PostUpdate) -> None:
        def report_progress(event: ProgressEvent) -> None:
            job.check_cancelled()
            if (step := event._replace(instructions=0)) != self._current_step:
                self._current_step, self.is_stale = step, True
                post_update(lambda: None)

        assert self._rerun_audit
        try:
            audit = self._rerun_audit(quiet=True, progress=report_progress, **self._audit_options)
        except LayoutError as error:
            audit = self._build_rejected_audit(error.message)
        _evaluate_values(audit, job)
        post_update(partial(self._set_audit, audit, mark_changes=True))
        self._infer_output_claims(audit, job, post_update)
