"""The short result that is displayed beside each line of a sheet."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from layouts.atoms.atom import Atom
from layouts.core.errors import LayoutError, UnknownValueError
from layouts.core.linear_layout import TritonEncoding
from layouts.core.report import Report
from layouts.core.result import Result
from layouts.core.table import Table
from layouts.core.tensor import get_layout, get_tile
from layouts.render.text.details import STATUS_ROLES, format_report_verdict
from layouts.sheets.sheet import Sheet
from layouts.sheets.value_types import format_value

MAX_BRIEF_LENGTH = 15


class InlineLabel(NamedTuple):
    """The text beside a line of the editor, with its palette `role`.

    `brief` replaces `text` where that does not fit. `error_column` is the column that an error
    points to.
    """

    text: str
    brief: str
    role: str
    error_column: int | None = None
    is_prose: bool = False  # Prose is still informative when truncated, unlike a layout.

    def fit_to_width(self, width: int) -> str:
        """Return `text` if it fits in `width` columns, or else a truncation of it or `brief`."""
        if len(self.text) <= width:
            return self.text
        can_truncate = self.is_prose and width > 2 * MAX_BRIEF_LENGTH
        return f"{self.text[: width - 1]}…" if can_truncate else self.brief


def format_brief_value(value: object) -> str:
    """Return a description of `value` in a few characters."""
    if isinstance(value, Atom):
        return f"{'tiled ' if value.is_tiled else ''}{value.entry.kind.replace('mma', 'MMA')}"
    if isinstance(value, TritonEncoding):
        return "a Triton layout"
    texts = (
        (_format_extents(value), "a large table")
        if isinstance(value, Table)
        else (format_value(value), "a value")
    )
    return next(text for text in texts if len(text) <= MAX_BRIEF_LENGTH)


def _format_extents(table: Table) -> str:
    tile = get_tile(table)
    return "x".join(map(str, tile or table.extents)) + (" tile" if tile else " cells")


def build_statement_labels(
    sheet: Sheet, index: int, progress: tuple[int, float] | None
) -> dict[int, InlineLabel]:
    """Return the label of statement `index`, keyed by its zero-based line.

    `progress` is the index and completed fraction of the statement that is being evaluated.
    """
    statement, outcome = sheet.statements[index], sheet.get_cached_outcome(index)
    if outcome is None:
        percentage = f"{progress[1]:.0%}" if progress and progress[0] == index else ""
        return {
            statement.last_line: InlineLabel(
                f"{percentage} (esc cancels)" if percentage else "…", percentage or "…", "muted"
            )
        }
    if not isinstance(outcome, LayoutError):
        return {statement.last_line: _build_result_label(outcome, statement.source)}
    if sheet.is_noise(index):
        return {statement.last_line: InlineLabel("no layout here", "no layout", "muted")}
    line, column = (
        (outcome.position.line - 1, outcome.position.column - 1)
        if outcome.position
        else (statement.last_line, None)
    )
    if isinstance(outcome, UnknownValueError):
        return {line: InlineLabel(f"{outcome.message} (F4)", "needs a value", "warning", column)}
    return {line: InlineLabel(f"✗ {outcome.message}", "✗ error", "bad", column, is_prose=True)}


def is_same_as_source(value: object, source: str) -> bool:
    """Return whether `value` prints as `source`, ignoring whitespace."""
    return "".join(format_value(value).split()) == "".join(source.split())


@lru_cache(maxsize=256)
def _build_result_label(result: Result[object], source: str) -> InlineLabel:
    """Return the label of `result`, without repeating a value that `source` already spells out."""
    value, report = result.value, result.report
    if result.broken_law:
        return InlineLabel(f"✗ WRONG: {format_value(value)}", "✗ WRONG", "bad")
    if report:
        return _build_report_label(report, has_warnings=bool(result.warnings))
    text = format_value(value)
    is_literal = is_same_as_source(value, source)
    if isinstance(value, Table) and (is_literal or not get_layout(value)):
        text = _format_extents(value)
    elif is_literal:
        text = ""
    return (
        InlineLabel(f"⚠ {text or 'warning'}", "⚠ warning", "warning")
        if result.warnings
        else InlineLabel(text, text and format_brief_value(value), "value")
    )


def _build_report_label(report: Report, *, has_warnings: bool = False) -> InlineLabel:
    text, role = format_report_verdict(report), STATUS_ROLES[report.status]
    if has_warnings and role == "good":
        return InlineLabel(f"⚠ {text}", report.brief, "warning")
    return InlineLabel(text, report.brief, role)
