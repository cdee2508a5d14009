"""The list rows of a script or a compilation that failed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from inspector.tui.models.inline_results import InlineLabel
from inspector.tui.models.view_model import FindingRow
from layouts.core.findings import Finding
from layouts.kernels.results import FailureDetails
from layouts.kernels.traced_values import TracedEntry
from layouts.render.text.audit_text import format_traced_entry
from layouts.render.views.memory_map_chart import build_memory_map_chart


def _find_described_tensor(details: FailureDetails, finding: Finding) -> TracedEntry | None:
    """Return the shared tensor or layout for which the descriptor of `finding` was created."""
    locations = [location.span for location in finding.related]
    operands = [details.values[index] for index in details.operands]
    return next(
        (
            entry
            for entry in (*operands, *reversed(details.values))
            if not entry.is_descriptor
            and (entry.where in locations or ("smem" in entry.name and entry in operands))
        ),
        None,
    )


def _build_finding_row(details: FailureDetails, finding: Finding) -> FindingRow:
    row = replace(FindingRow.from_finding(finding), is_failure=True)
    if finding.code == "over-limit" and details.resources:
        return replace(row, build_chart=partial(build_memory_map_chart, details.resources))
    return replace(row, entry=_find_described_tensor(details, finding))


def iter_failure_rows(details: FailureDetails) -> Iterator[FindingRow]:
    """Yield rows for our diagnoses, the error, the failed call's operands, and its callers.

    The first row is on the failing line. A diagnosis of that line precedes the error, which is
    often raw MLIR.
    """
    rows = [_build_finding_row(details, finding) for finding in details.findings]
    leading_rows = [row for row in rows if row.span[:2] == details.span[:2]]
    operands = [details.values[index] for index in details.operands]
    yield from leading_rows
    yield replace(
        FindingRow.from_finding(details.to_finding()),
        label=InlineLabel(f"error: {details.message}", "FAILS HERE", "bad", is_prose=True),
        entry=operands[0] if operands else None,
        is_failure=True,
    )
    yield from (row for row in rows if row not in leading_rows)
    for entry in operands:
        text = f"operand {entry.name.partition('.')[2]}: {format_traced_entry(entry)}"
        label = InlineLabel(text, "operand", "value")
        yield FindingRow(details.span, label, entry=entry, is_failure=True)
    for span in details.stack[1:]:
        label = InlineLabel("called from here", "caller", "warning", is_prose=True)
        yield FindingRow(span, label, is_failure=True)
