"""Evaluation of a sheet expression over the names of a source file or a traced script."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from layouts.core.errors import LayoutError
from layouts.core.result import Result
from layouts.sheets.entries import Entry, NoSuchNameError
from layouts.sheets.sheet import Outcome, Sheet


def create_outer_sheet(find_entry: Callable[[str], Entry]) -> Sheet:
    """Return an empty sheet that resolves names with `find_entry`, for use as `outer`."""

    def lookup_path(path: tuple[str, ...]) -> dict[tuple[str, ...], Outcome]:
        for prefix in (path[:end] for end in range(len(path), 0, -1)):
            with contextlib.suppress(NoSuchNameError):
                entry = find_entry("::".join(prefix))
                if isinstance(error := entry.outcome, LayoutError):
                    location = f"{entry.file}:{entry.line}: {entry.name}"
                    raise error.replace_message(f"{location}: {error.message}")
                return {prefix: entry.result} if entry.outcome else {}
        return {}

    return Sheet("", lookup=lookup_path)


def evaluate_with_entries(expression: str, find_entry: Callable[[str], Entry]) -> Result[object]:
    """Evaluate the sheet text `expression`, resolving its free names with `find_entry`."""
    sheet = Sheet(expression, outer=create_outer_sheet(find_entry))
    return sheet.compute_display_result(sheet.find_result_index())
