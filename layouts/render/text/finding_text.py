"""Formatting of a finding, as a compiler diagnostic or as detail lines."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from layouts.core.findings import Finding, RelatedLocation, Span
from layouts.core.grouping import group_by
from layouts.render.text.details import DetailLine, make_detail_lines

_EXCERPT_WIDTH = 100
SEVERITY_ROLES = {"error": "bad", "warning": "warning"}


def format_location(span: Span) -> str:
    """Return `span` as `file:line:column`, omitting the parts that it lacks.

    A path under the working directory is made relative to it.
    """
    path = span.file and span.file.removeprefix(os.getcwd() + os.sep)
    position = f"{span.line}:{span.column}" if span.column else f"{span.line}"
    return f"{path}:{position}" if path else f"line {position}"


def _cut_excerpt(text: str, column: int | None) -> tuple[str, int]:
    """Return the part of the source line `text` around the 1-based `column`, and its offset."""
    text = text.replace("\t", " ")
    indent = len(text) - len(text.lstrip())
    start = max(min(indent, column - 1), column - 1 - _EXCERPT_WIDTH // 2) if column else indent
    return text[start : start + _EXCERPT_WIDTH], start


def iter_excerpt_lines(text: str, column: int | None) -> Iterator[str]:
    """Yield the part of the source line `text` around `column`, then a caret unless it is None."""
    excerpt, start = _cut_excerpt(text, column)
    yield f"  {excerpt}"
    if column:
        yield " " * (column + 1 - start) + "^"


def format_finding_title(finding: Finding) -> str:
    return f"{finding.severity}[{finding.code}]: {finding.message}"


def format_kernel_names(kernel_names: Sequence[str]) -> str:
    """Return the distinct `kernel_names`, each with its number of occurrences if above 1."""
    return ", ".join(
        name if count == 1 else f"{name} ({count} instances or launches)"
        for name, count in Counter(kernel_names).items()
    )


def _group_labels_by_line(finding: Finding) -> list[list[RelatedLocation]]:
    """Return the labels of each source line of `finding`, starting with its primary line.

    The primary span gets an empty label unless a related location has the same span.
    """
    own_labels = [related for related in finding.related if related.span == finding.span]
    labels = dict.fromkeys([*(own_labels or [RelatedLocation(finding.span, "")]), *finding.related])
    groups = group_by(labels, lambda label: label.span[:2])
    return [*groups.values()]


def iter_finding_lines(
    finding: Finding,
    get_source_line: Callable[[Span], str | None],
    kernel_names: Sequence[str] = (),
) -> Iterator[str]:
    """Yield the diagnostic for `finding`: its headline, its labelled source lines and its fix.

    `get_source_line` returns the text of a span's line, or None if it is unavailable.
    `kernel_names` are the kernels to name as having the finding.
    """
    yield f"{format_location(finding.span)}: {format_finding_title(finding)}"
    gutter_width = 2 + len(str(max([finding.line, *(related.line for related in finding.related)])))
    current_file = finding.file
    for labels in _group_labels_by_line(finding):
        span = labels[0].span
        if not (source_line := get_source_line(span)):
            yield from (
                f"  {format_location(label.span)}: {label.message}"
                for label in labels
                if label.message
            )
            continue
        if span.file != current_file:
            current_file = span.file
            yield f"{'-->':>{gutter_width + 2}} {format_location(span)}"
        excerpt, start = _cut_excerpt(source_line, min(label.span.column or 0 for label in labels))
        yield f"{span.line:>{gutter_width}} | {excerpt}"
        for (_, _, column), message in labels:
            indent = " " * min(column - 1 - start if column else 0, len(excerpt))
            yield from (
                [f"{'':{gutter_width}} | {indent}^ {message}".rstrip()] if column or message else ()
            )
    yield from [f"  found in: {format_kernel_names(kernel_names)}"] if kernel_names else ()
    yield from [f"  fix: {finding.fix}"] if finding.fix else ()


def build_finding_details(finding: Finding) -> list[DetailLine]:
    """Return the headline, the labels and the fix of `finding`, for display beside its source."""
    labels = (
        format_location(Span(None, span.line) if span.file == finding.file else span)
        + f": {message}"
        for line_labels in _group_labels_by_line(finding)
        for span, message in line_labels
        if message
    )
    return [
        DetailLine("Finding", format_finding_title(finding), SEVERITY_ROLES[finding.severity]),
        *make_detail_lines("Lines", labels),
        *make_detail_lines("Fix", filter(None, [finding.fix]), "keyword"),
    ]
