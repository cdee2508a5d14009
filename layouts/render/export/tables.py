"""Text, Markdown, CSV and JSON export of a page."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from layouts.core.dynamic import format_dynamic_layout
from layouts.core.linear_layout import LinearLayout
from layouts.core.result import Result
from layouts.core.table import IntArray, Table, to_index_array, to_nested_lists
from layouts.core.tensor import Tensor, get_layout, get_tile
from layouts.hardware.waves import Wave, get_assumed_wave
from layouts.render.export.page import ExportPage
from layouts.render.text.summary import format_remarks
from layouts.render.views import palette
from layouts.render.views.base import DIFFERENCE_MARKER, EMPTY_LABEL
from layouts.sheets.value_types import format_value


def render_text(page: ExportPage, *, use_color: bool = False) -> Iterator[str]:
    """Yield the title, the grid and the notes of `page`. `use_color` adds ANSI colors."""
    yield page.title + "\n"
    yield from iter_grid_lines(page, use_color=use_color)
    yield from (f"# {note}\n" for note in page.format_notes())


def iter_grid_lines(page: ExportPage, *, use_color: bool) -> Iterator[str]:
    """Yield the column headers, a horizontal rule and the rows of `page`, with tile borders."""
    label_width, row_label_width = page.measure_label_width(), page.measure_row_label_width()
    border_columns = [
        index for index, column in enumerate(page.columns) if page.has_border_before(1, column)
    ]

    def join_row(prefix: str, cells: list[str], border: str) -> str:
        """Return `prefix` and `cells` as one line, with `border` before each border column."""
        for index in border_columns:
            cells[index] = border + cells[index]
        return (prefix + "".join(cells)).rstrip() + "\n"

    def apply_color(text: str, color_id: int) -> str:
        """Return `text` in black on the light palette's `color_id`, using ANSI escapes."""
        background = palette.get_background_colors(is_dark=False)[color_id]
        if not background:
            return text
        red, green, blue = bytes.fromhex(background[1:])
        return f"\x1b[38;2;0;0;0m\x1b[48;2;{red};{green};{blue}m{text}\x1b[0m"

    yield join_row(
        " " * (row_label_width + 2),
        [f" {page.view.format_column_label(column):>{label_width}} " for column in page.columns],
        " ",
    )
    rule_cells = ["-" * (label_width + 2)] * len(page.columns)
    yield (rule := join_row("-" * (row_label_width + 1) + "+", rule_cells, "+"))
    for row, labels, color_ids in page.iter_rendered_rows():
        if page.has_border_before(0, row):
            yield rule
        cells = [f" {label:>{label_width}} " for label in labels]
        if use_color:
            cells = list(map(apply_color, cells, color_ids))
        yield join_row(f"{page.view.format_row_label(row):>{row_label_width}} |", cells, "|")


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_{}\[\]<>|&~$!#])", r"\\\1", text)


def render_markdown(page: ExportPage) -> Iterator[str]:
    """Yield `page` as a Markdown table, with its title as code and its notes as a quote."""
    fence = "`" * (1 + max(map(len, re.findall("`+", page.title)), default=0))
    padding = " " if len(fence) > 1 else ""
    yield f"{fence}{padding}{page.title}{padding}{fence}\n\n"
    yield f"| | {' | '.join(map(page.view.format_column_label, page.columns))} |\n"
    yield "|" + "---:|" * (len(page.columns) + 1) + "\n"
    for row, labels, _ in page.iter_rendered_rows():
        cells = escape_markdown("\0".join(labels)).replace("\0", " | ")
        yield f"| {page.view.format_row_label(row)} | {cells} |\n"
    yield "\n"
    yield from (f"> {escape_markdown(note.strip())}  \n" for note in page.format_notes())


def render_csv(page: ExportPage) -> Iterator[str]:
    """Yield only the cells of `page`, without their markers.

    The file then loads as a matrix and contains no user-supplied text.
    """
    for block in page.iter_row_blocks():
        if (cells := page.get_integer_cells(block)) is not None:
            yield _format_block(cells, ",".join(["%d"] * len(page.columns)) + "\n")
            continue
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="\n").writerows(list_unmarked_labels(page, block))
        yield buffer.getvalue()


def list_unmarked_labels(page: ExportPage, block: range) -> list[list[str]]:
    """Return the labels of the rows in `block` without their markers, and "" for an empty cell."""
    rows = page.view.render_window(to_index_array(block), to_index_array(page.columns)).get_labels()
    has_markers = page.view.name in ("offsets", "tiles", "banks", "moves")
    view_markers = r"(?:[~*!>✗•]|reg |lane |warp )*" if has_markers else ""
    marker_pattern = re.compile(f"^{DIFFERENCE_MARKER}?{view_markers}")
    return [
        ["" if label == EMPTY_LABEL else marker_pattern.sub("", label) for label in row]
        for row in rows
    ]


def _format_block(cells: IntArray, row_format: str) -> str:
    """Return every row of `cells` formatted with `row_format`, in a single `%` operation.

    Many short rows then cost no more than a few long ones.
    """
    return row_format * len(cells) % tuple(cells.ravel().tolist())


def build_result_fields(
    result: Result[object], get_wave: Callable[[], Wave] = get_assumed_wave
) -> dict[str, Any]:
    """Return the JSON fields of `result`, without its table."""
    value, layout = result.value, get_layout(result.value)
    fields: dict[str, Any] = {"layout": None, "offset": 0, "size": None}
    if isinstance(value, Table):
        fields |= {"layout": str(value), "size": value.size, "extents": value.extents}
    else:
        fields["value"] = json.loads(json.dumps(value, default=format_value))
    if layout:
        fields["offset"] = to_nested_lists(layout.offset)
    broken_law = result.broken_law.text if result.broken_law else None
    fields |= {"text": format_value(value), "wrong": broken_law, "warnings": result.warnings}
    optional_fields = {
        "tile": get_tile(value),
        "pointer": value.pointer.to_json() if isinstance(value, Tensor) else None,
        "bases": value.bases if isinstance(value, LinearLayout) else None,
        "run_time": layout and format_dynamic_layout(layout),
        "report": result.report and result.report.to_json(),
        "laws": [law.to_json() for law in result.laws],
    }
    return (
        fields
        | {key: field_value for key, field_value in optional_fields.items() if field_value}
        | {"notes": format_remarks(result, get_wave)}
    )


def render_json(page: ExportPage) -> Iterator[str]:
    """Yield `page` as JSON, with the value's own table regardless of the view."""
    table = page.result.value
    assert isinstance(table, Table)
    rows, columns = page.rows, page.columns
    window = {"window": [[rows.start, rows.stop], [columns.start, columns.stop]]}
    yield (
        json.dumps(build_result_fields(page.result, page.get_wave) | window)[:-1] + ', "table": [\n'
    )
    for block in page.iter_row_blocks():
        cells = table.table(block, columns)
        if type(cells) is np.ndarray and cells.ndim == 2 and cells.dtype != object:
            text = _format_block(cells, f"[{', '.join(['%d'] * len(columns))}],\n")
        else:
            nested_rows = cells.tolist()
            if isinstance(table.profile, tuple):
                nested_rows = [
                    [None if None in cell else cell for cell in row] for row in nested_rows
                ]
            text = "".join(json.dumps(row) + ",\n" for row in nested_rows)
        yield text[:-2] + "\n" if block[-1] == rows[-1] else text
    yield "]}\n"
