"""The inline label, displayed result and title of an entry on the kernel screen."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence

from inspector.tui.models.inline_results import MAX_BRIEF_LENGTH, InlineLabel, format_brief_value
from layouts.core.errors import LayoutError, UnknownValueError
from layouts.core.result import Result
from layouts.kernels.traced_values import TracedEntry
from layouts.render.text.audit_text import format_traced_entry
from layouts.render.text.entry_text import format_entry
from layouts.sheets.entries import Entry
from layouts.sheets.sheet import to_display_result
from layouts.sheets.value_types import format_value
from layouts.sheets.values import Value

_LABEL_CACHE = weakref.WeakKeyDictionary[Entry, InlineLabel]()


def get_line_label(entries: Sequence[Entry]) -> InlineLabel | None:
    """Return the label of the last evaluated entry among a line's `entries`, or None."""
    entry = next(
        (candidate for candidate in reversed(entries) if candidate.known is not None), None
    )
    if entry and entry not in _LABEL_CACHE:
        _LABEL_CACHE[entry] = _build_entry_label(entry)
    return _LABEL_CACHE[entry] if entry else None


def _build_entry_label(entry: Entry) -> InlineLabel:
    if isinstance(entry, TracedEntry) and entry.unknowns:  # a launch's values cannot be overridden
        return InlineLabel(format_traced_entry(entry), "dynamic", "muted")
    if entry.outline:
        return InlineLabel(str(entry.text), "dynamic", "value")
    if isinstance(entry.known, UnknownValueError):
        needs_text = "needs " + ", ".join(unknown.name for unknown in entry.known.unknowns)
        brief = needs_text if len(needs_text) <= MAX_BRIEF_LENGTH else "needs a value"
        return InlineLabel(f"{needs_text} (F4)", brief, "warning", is_prose=True)
    text = format_entry(entry)
    if isinstance(entry.known, LayoutError):
        brief, role = ("ILLEGAL", "bad") if entry.failed else ("not evaluated", "muted")
        return InlineLabel(text, brief, role, is_prose=True)
    if entry.is_assertion:
        return InlineLabel(text, text, "bad" if entry.failed else "good")
    if entry.failed:
        return InlineLabel(f"✗ {text}", entry.report.brief if entry.report else "✗ WRONG", "bad")
    return InlineLabel(
        text,
        entry.report.brief if entry.report else format_brief_value(entry.result.value),
        "value",
    )


def get_display_result(entry: Entry | None) -> Result[object] | None:
    """Return the result to display for `entry`. An assertion or an error has none."""
    if entry is None or entry.is_assertion or not isinstance(entry.known, Value):
        return None
    with contextlib.suppress(LayoutError):  # a tuple that is not a shape
        return to_display_result(entry.result)
    return entry.result


def format_entry_title(entry: Entry, result: Result[object]) -> str:
    return f"{'WRONG  ' if entry.failed else ''}{entry.name}  {format_value(result.value)}"
