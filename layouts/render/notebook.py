"""HTML rendering of a value, a validation, a scan or an audit, for Jupyter.

Every style is inline, because Jupyter strips style sheets from an untrusted notebook. Colored cells
set their own text color and everything else inherits the page's, so the output is legible in light
and dark themes.
"""

from __future__ import annotations

import html
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from layouts.core.cpp_differences import explain_swizzle_difference
from layouts.core.errors import LayoutError
from layouts.core.findings import Finding, Span
from layouts.core.report import Report
from layouts.core.result import Result
from layouts.formulas.validation import Validation
from layouts.frontend.scan_result import Scan
from layouts.kernels.results import Audit, AuditedKernel
from layouts.kernels.shared_tensors import build_worst_warp_result
from layouts.render.control_characters import sanitize_text
from layouts.render.export.page import ExportPage
from layouts.render.text import audit_text
from layouts.render.text.details import (
    DetailLine,
    build_explanation_details,
    build_verdict_details,
    group_by_topic,
    make_detail_lines,
)
from layouts.render.text.entry_text import format_entry, format_scan_summary
from layouts.render.text.finding_text import SEVERITY_ROLES, format_location, iter_finding_lines
from layouts.render.views import palette
from layouts.render.views.base import TableView
from layouts.render.views.plane import Coordinate
from layouts.render.views.view_selection import UNICODE_MARKERS, ViewSettings, get_view_factories
from layouts.sheets.checks import CheckReport
from layouts.sheets.entries import Entry
from layouts.sheets.sheet import to_display_result
from layouts.sheets.value_types import format_value

WINDOW_SIZE = 32  # maximum number of rows, and of columns
MAX_DETAIL_LINES, MAX_TEXT_LENGTH = 60, 2000
_VIEW_SETTINGS = ViewSettings(modes="auto", markers=UNICODE_MARKERS)
_TEXT_STYLE = "text-align:left;vertical-align:top;padding:1px 6px;white-space:pre-wrap"
_CELL_STYLE = "text-align:right;padding:1px 5px;white-space:pre"
_HEADER_STYLE = f"{_CELL_STYLE};font-weight:normal;opacity:0.6"
_TABLE_STYLE = "border-collapse:collapse;table-layout:auto;margin:4px 0;font:inherit"
_ROW_TAG = '<tr style="background:none">'
_ROLE_COLOR_IDS = {
    "good": palette.HIGHLIGHT_COLOR,
    "bad": palette.ERROR_COLOR,
    "warning": palette.WARNING_COLOR,
}


def _escape_text(text: str) -> str:
    """Return `text` truncated to `MAX_TEXT_LENGTH`, sanitized and escaped for HTML."""
    return html.escape(
        sanitize_text(text[:MAX_TEXT_LENGTH]) + ("…" if len(text) > MAX_TEXT_LENGTH else "")
    )


def _format_color_style(color_id: int) -> str:
    """Return the CSS declarations for the palette entry `color_id`, if it has a color."""
    background = palette.get_background_colors(is_dark=False)[color_id]
    return (
        f";background-color:{background};color:{palette.get_text_color(is_dark=False)}"
        if background
        else ""
    )


def _select_window(index: int, extent: int) -> range:
    """Return at most `WINDOW_SIZE` consecutive indices below `extent` that include `index`."""
    start = min(index - index % WINDOW_SIZE, max(extent - WINDOW_SIZE, 0))
    return range(start, min(start + WINDOW_SIZE, extent))


def _find_focus_coordinate(result: Result[object], view: TableView) -> Coordinate | None:
    """Return the cell that the window must include: the first mismatch, conflict or register."""
    if isinstance(result.report, CheckReport) and result.report.first and view.name == "check":
        return tuple(result.report.first.coordinate)
    return view.focus_coordinate


def _build_page(result: Result[object], name: str | None) -> ExportPage | None:
    """Return the default view of `result`, windowed around its focus, or None if it has none."""
    if not (view_factories := get_view_factories(result, _VIEW_SETTINGS)):
        return None
    try:
        view = next(iter(view_factories.values()))()
    except LayoutError:  # for example, a thread-value layout too large to enumerate
        view = view_factories["offsets"]()
    focus = _find_focus_coordinate(result, view)
    if focus and not view.plane.contains_coordinate(focus):
        view = get_view_factories(result, replace(_VIEW_SETTINGS, slice_coordinate=focus))[
            view.name
        ]()
    rows, columns = map(
        _select_window, view.to_grid_position(focus) if focus else (0, 0), view.grid_shape
    )
    return ExportPage(result, name, view, rows, columns)


def _iter_grid_html(page: ExportPage) -> Iterator[str]:
    """Yield the HTML table for `page`, then its legend and the ranges that it is limited to."""
    yield f'<div style="overflow-x:auto"><table style="{_TABLE_STYLE}">{_ROW_TAG}<th></th>'
    yield from (f'<th style="{_HEADER_STYLE}">{column}</th>' for column in page.columns)
    for row, labels, color_ids in page.iter_rendered_rows():
        row_label = _escape_text(page.view.format_row_label(row))
        yield f'</tr>{_ROW_TAG}<th style="{_HEADER_STYLE}">{row_label}</th>'
        top_border = ";border-top:2px solid gray" if page.has_border_before(0, row) else ""
        for column, label, color_id in zip(page.columns, labels, color_ids, strict=True):
            left_border = ";border-left:2px solid gray" if page.has_border_before(1, column) else ""
            yield (
                f'<td style="{_CELL_STYLE}{_format_color_style(color_id)}'
                f'{top_border}{left_border}">'
                f"{_escape_text(label)}</td>"
            )
    yield "</tr></table></div>"
    window_ranges = [
        f"{axis_name} {window.start}..{window.stop - 1} of {extent:,}"
        for axis_name, window, extent in zip(
            ("rows", "columns"), (page.rows, page.columns), page.view.grid_shape, strict=True
        )
        if len(window) < extent
    ]
    if notes := [f"only {' and '.join(window_ranges)}"] * bool(window_ranges) + page.legend_lines:
        yield f'<div style="opacity:0.7">{_escape_text("; ".join(notes))}</div>'


def _iter_details_html(details: list[DetailLine]) -> Iterator[str]:
    """Yield an HTML table of the first `MAX_DETAIL_LINES` of `details`, headed by topic."""
    omitted_count, previous_topic = len(details) - MAX_DETAIL_LINES, None
    yield f'<table style="{_TABLE_STYLE}">'
    if omitted_count > 0:
        details = [*details[:MAX_DETAIL_LINES], DetailLine("", f"and {omitted_count} more lines")]
    for topic, text, role in details:
        title = _escape_text(topic) if topic != previous_topic else ""
        color_style = _format_color_style(_ROLE_COLOR_IDS.get(role, palette.NO_COLOR))
        yield f'{_ROW_TAG}<th style="{_TEXT_STYLE};white-space:pre;opacity:0.6">{title}</th>'
        yield f'<td style="{_TEXT_STYLE}{color_style}">{_escape_text(text)}</td></tr>'
        previous_topic = topic
    yield "</table>"


def _format_title_html(text: str) -> str:
    return f'<div style="font-weight:bold">{_escape_text(text)}</div>'


def _iter_result_html(result: Result[object], name: str | None) -> Iterator[str]:
    """Yield the HTML for `result`: its title, its verdict, its grid and its explanation."""
    text = format_value(result.value)
    yield _format_title_html(f"{name} = {text}" if name else text)
    result = to_display_result(result)
    if verdict := build_verdict_details(result):
        yield from _iter_details_html(verdict)
    try:
        grid_html = [*_iter_grid_html(page)] if (page := _build_page(result, name)) else []
        explanation = build_explanation_details(result) + make_detail_lines(
            "In C++", filter(None, [explain_swizzle_difference(result.value)])
        )
    except LayoutError as error:
        grid_html, explanation = [], [DetailLine("Notes", f"no table: {error.message}")]
    yield from grid_html
    yield from _iter_details_html(group_by_topic(verdict + explanation)[len(verdict) :])


def _iter_findings_html(
    findings: Iterable[Finding], get_source_line: Callable[[Span], str | None]
) -> Iterator[str]:
    """Yield the diagnostic of each of `findings` as the text report prints it."""
    for finding in findings:
        headline, *lines = iter_finding_lines(finding, get_source_line)
        yield from _iter_details_html(
            [
                DetailLine("Finding", headline, SEVERITY_ROLES[finding.severity]),
                *make_detail_lines("Finding", lines),
            ]
        )


def _build_entry_details(entries: Iterable[Entry]) -> list[DetailLine]:
    """Return one detail line for each of `entries`, with its location as the topic."""
    return [
        DetailLine(
            format_location(Span(entry.file, entry.line)),
            f"{entry.name}: {format_entry(entry)}",
            "bad" if entry.failed else "",
        )
        for entry in entries
    ]


def _iter_kernel_html(
    kernel: AuditedKernel, get_source_line: Callable[[Span], str | None]
) -> Iterator[str]:
    """Yield the HTML for `kernel`: findings, the first costly access, costs, verdicts and notes."""
    yield _format_title_html(audit_text.format_kernel_title(kernel))
    yield from _iter_findings_html(kernel.findings, get_source_line)
    costly_site = next((site for site in kernel.accesses if site.excess), None)
    site_result = costly_site and build_worst_warp_result(
        costly_site, kernel.tiles, kernel.accesses
    )
    if costly_site and site_result and (page := _build_page(site_result, None)):
        yield _format_title_html(
            f"line {costly_site.line}: {audit_text.format_site_operation(costly_site)}, worst warp"
        )
        yield from _iter_grid_html(page)
    yield from _iter_details_html(
        [
            DetailLine(
                format_location(site.span),
                f"{audit_text.format_site_operation(site)}  {audit_text.format_site_verdict(site)}",
            )
            for site in kernel.accesses
        ]
    )
    claims = (f"{claim.text}: {audit_text.format_claim_result(claim)}" for claim in kernel.claims)
    dataflow_lines = (
        line
        for path in kernel.ways
        for line in audit_text.iter_dataflow_lines(path, lambda _: None)
    )
    yield from _iter_details_html(
        [
            *make_detail_lines("Verdict", [*claims, audit_text.format_check_outcomes(kernel)]),
            *make_detail_lines("Value", dataflow_lines),
            *make_detail_lines("Warning", audit_text.format_gaps(kernel.gaps), "warning"),
            *make_detail_lines("Notes", kernel.notes),
            *make_detail_lines("Warning", kernel.missed, "warning"),
            DetailLine("Kernel", audit_text.format_cost_summary(kernel)),
        ]
    )


def _iter_object_html(value: object) -> Iterator[str]:
    """Yield the HTML fragments for `value`, according to its type."""
    match value:
        case Report():
            report_details = [DetailLine(*report_line) for report_line in value.get_details()]
            yield from _iter_details_html(
                group_by_topic(build_verdict_details(Result(None, report=value)) + report_details)
            )
        case Validation():
            yield from _iter_result_html(Result(value.actual, report=CheckReport(value)), None)
        case Finding():
            yield from _iter_findings_html([value], lambda _: None)
        case Entry():
            yield from _iter_details_html(_build_entry_details([value]))
        case Scan():
            yield _format_title_html(f"{value.file}: {format_scan_summary(value)}")
            yield from _iter_findings_html(value.findings, value.get_source_line)
            yield from _iter_details_html(_build_entry_details(value.values))
        case AuditedKernel():
            yield from _iter_kernel_html(value, lambda _: None)
        case Audit():
            yield _format_title_html(audit_text.format_audit_title(value))
            failure = make_detail_lines("Error", filter(None, [value.failure]), "bad")
            gaps = make_detail_lines("Warning", audit_text.format_gaps(value.gaps), "warning")
            yield from _iter_details_html(failure + gaps + make_detail_lines("Notes", value.notes))
            for kernel in value.kernels:
                yield from _iter_kernel_html(kernel, value.get_line_text)
        case (Result() as result, str() | None as name):
            yield from _iter_result_html(result, name)
        case _:
            yield from _iter_result_html(Result(value), None)


def render_html(value: object) -> str:
    """Return the HTML for `value`, which is a `NotebookRepr` or a `(result, name)` pair."""
    # These classes stop MathJax from typesetting the text between two dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="font-family:monospace;font-size:12px">'
        f"{''.join(_iter_object_html(value))}</div>"
    )
