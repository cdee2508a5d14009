"""Export of two pages side by side, in each export format."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from layouts.core.result import Result
from layouts.core.table import Table
from layouts.render.export import graphics, tables
from layouts.render.export.page import ExportPage
from layouts.render.views.base import TableView
from layouts.render.views.pairs import ComparisonSummary

_PAGE_SEPARATOR = "    "


class PagePair(NamedTuple):
    """Two pages, the result of comparing them, and `remarks` that apply to both."""

    first: ExportPage
    second: ExportPage
    comparison: ComparisonSummary
    remarks: tuple[str, ...] = ()

    @property
    def summary_lines(self) -> list[str]:
        return [*self.comparison.format_lines(), *self.remarks]


def get_export_grid_shape(
    result: Result[object], view: TableView, format_name: str
) -> tuple[int, int]:
    """Return the row and column counts of `result` when `view` is exported as `format_name`.

    JSON contains each value's own table, regardless of the view used for the comparison.
    """
    assert isinstance(result.value, Table)
    return result.value.grid_shape if format_name == "json" else view.grid_shape


def render_text(
    pair: PagePair, max_width: int | None = None, *, use_color: bool = False
) -> Iterator[str]:
    """Yield the two tables side by side, or stacked if together they exceed `max_width`."""
    pages = pair.first, pair.second
    # The second line of a grid is its horizontal rule, which is as wide as its rows.
    left_width, right_width = (
        len([*itertools.islice(tables.iter_grid_lines(page, use_color=False), 2)][1]) - 1
        for page in pages
    )
    grids = [tables.iter_grid_lines(page, use_color=use_color) for page in pages]
    if max_width and left_width + len(_PAGE_SEPARATOR) + right_width > max_width:
        for page, grid in zip(pages, grids, strict=True):
            yield from (page.title + "\n", *grid, "\n")
    else:
        if len(pair.first.title) > left_width:
            yield from (f"left:  {pair.first.title}\n", f"right: {pair.second.title}\n")
        else:
            yield f"{pair.first.title:{left_width}}{_PAGE_SEPARATOR}{pair.second.title}\n"
        # ANSI escapes have no width, so the padding is computed from the uncolored lines.
        uncolored_grid = tables.iter_grid_lines(pair.first, use_color=False)
        for left_line, uncolored_line, right_line in itertools.zip_longest(
            grids[0], uncolored_grid, grids[1], fillvalue="\n"
        ):
            yield (
                left_line[:-1]
                + " " * (left_width + 1 - len(uncolored_line))
                + _PAGE_SEPARATOR
                + right_line
            ).rstrip() + "\n"
    notes = (note for page in pages for note in (*page.warnings, *page.legend_lines))
    yield from (f"# {note}\n" for note in dict.fromkeys((*notes, *pair.summary_lines)))


def render_markdown(pair: PagePair) -> Iterator[str]:
    """Yield the two Markdown tables one after the other, then the summary."""
    for page in (pair.first, pair.second):
        yield from (*tables.render_markdown(page), "\n")
    yield from (f"{tables.escape_markdown(line)}  \n" for line in pair.summary_lines)


def render_csv(pair: PagePair) -> Iterator[str]:
    """Yield the two matrices side by side, separated by an empty column."""
    pages = pair.first, pair.second
    rows = [
        (row for block in tables.render_csv(page) for row in block.splitlines()) for page in pages
    ]
    empty_rows = ["," * (len(page.columns) - 1) for page in pages]
    for left_row, right_row in itertools.zip_longest(*rows):
        yield f"{left_row or empty_rows[0]},,{right_row or empty_rows[1]}\n"


def render_json(pair: PagePair) -> Iterator[str]:
    """Yield one JSON object with the comparison, and the two pages under `a` and `b`."""
    comparison = pair.comparison
    fields = {
        "equal": None if comparison.difference_count is None else not comparison.difference_count,
        "elements": comparison.element_count,
        "differences": comparison.difference_count,
        "first": comparison.first_difference,
        "view": pair.second.view.name,
        "notes": pair.summary_lines,
    }
    yield json.dumps(fields)[:-1] + ', "a": '
    yield from tables.render_json(pair.first)
    yield ', "b": '
    yield from tables.render_json(pair.second)
    yield "}\n"


PAIR_WRITERS: dict[str, Callable[[PagePair], Iterator[str]]] = {
    "text": render_text,
    "markdown": render_markdown,
    "csv": render_csv,
    "json": render_json,
    "svg": lambda pair: graphics.render_svg(pair.first, pair.second, footer=pair.summary_lines),
    "latex": lambda pair: graphics.render_latex(pair.first, pair.second, footer=pair.summary_lines),
}
