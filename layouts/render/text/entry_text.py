"""Text for the scan of a source file and for each of its entries."""

from __future__ import annotations

from collections.abc import Iterator

from layouts.atoms.conversion import LayoutConversion
from layouts.core.errors import LayoutError
from layouts.core.pluralize import format_count
from layouts.frontend.scan_result import Scan
from layouts.render.text.finding_text import iter_finding_lines
from layouts.sheets.entries import Entry
from layouts.sheets.value_types import format_value


def format_entry(entry: Entry) -> str:
    """Return the outcome of `entry`: its value, its report's headline, PASS, FAIL or an error."""
    if entry.outline:
        return str(entry.text)
    if isinstance(entry.outcome, LayoutError):
        status = "not checked" if entry.is_assertion else "not evaluated"
        return f"{'ILLEGAL' if entry.failed else status}: {entry.outcome.message}"
    if entry.is_assertion:
        return "FAIL" if entry.failed else "PASS"
    if isinstance(entry.result.value, LayoutConversion) and entry.report:
        return entry.report.headline
    if report := entry.report:
        return f"{report.headline}; {format_value(entry.result.value)}"
    return f"WRONG: {entry.text}" if entry.failed else str(entry.text)


def iter_scan_lines(scan: Scan) -> Iterator[str]:
    """Yield the text report of `scan`: entries, warnings, unbound names, findings and a summary.

    Assertions are listed only if they failed.
    """
    for entry in scan.visible_entries:
        if entry.failed or not entry.is_assertion:
            yield f"{entry.file}:{entry.line}: {entry.name}: {format_entry(entry)}"
    warnings = dict.fromkeys(text for entry in scan.values for text in entry.warnings)
    yield from (f"warning: {text}" for text in warnings)
    if unknowns := scan.unknowns:
        set_flags = " ".join(f"--set {name}=..." for name in unknowns[:12])
        set_flags += " and more" if len(unknowns) > 12 else ""
        blocks_evaluation = any(entry.error and entry.unknowns for entry in scan.values)
        yield (
            f"pass {set_flags}"
            if blocks_evaluation
            else f"each ? is a dynamic value; to tabulate the layout, pass {set_flags}"
        )
    yield from (
        line
        for finding in scan.findings
        for line in iter_finding_lines(finding, scan.get_source_line)
    )
    yield format_scan_summary(scan)


def format_scan_summary(scan: Scan) -> str:
    """Return one line with the entry counts, the notes and the assumptions of `scan`."""
    failed_count = sum(entry.failed for entry in scan.entries)
    skipped_count = len(scan.omitted_entries)
    parts = [
        f"{sum(not entry.error for entry in scan.values)} of {len(scan.values)} values evaluated",
        failed_count and f"{failed_count} failed",
        skipped_count
        and f"{format_count(skipped_count, 'line')} outside the instance not evaluated",
    ]
    return "; ".join(str(part) for part in (*parts, *scan.notes, *scan.assumptions) if part)
