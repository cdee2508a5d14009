"""Parser for tables of offsets: this tool's exports, spreadsheets and CuTe's printed grids."""

from __future__ import annotations

import itertools
import json
import math
import re
from typing import NamedTuple

import numpy as np

from layouts.core import limits
from layouts.core.errors import LayoutError
from layouts.core.pluralize import pluralize
from layouts.core.result import Remark, make_info, make_warning
from layouts.core.table import IntArray
from layouts.formulas.dense_table import DenseTable, make_dense_table
from layouts.formulas.table_rows import TextRow, is_comment, split_lines, split_rows
from layouts.syntax.normalize import normalize_text

_INDEX_COLUMN_HEADER = re.compile(r"(?i)|row\W*(col\w*)?|index|idx|i|r|m|#")
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.0*)?|0[xX][0-9a-fA-F]+)")
_FLOAT = re.compile(r"[-+]?\d(?:\.(\d{1,14}))?[eE]\+?(\d{1,2})")
_SPREADSHEET_ERROR = re.compile(r"(?i)#[\w/]+[!?]?|n/?a|nan|-?inf|null|none")
_INTEGERS = re.compile(r"-?\d{1,18}(?:\0-?\d{1,18})*")
_DIGIT_GROUPS = re.compile(r"[-+]?[1-9]\d{0,2}([.,' ])\d{3}(?:\1\d{3})*")


HEADER_MODES = ("both", "row", "column", "none")
MAX_REPORTED_LINES = 8


class ParsedTable(NamedTuple):
    """A parsed `table`, with `notes` on its size and on text that was not read as cells."""

    table: DenseTable
    notes: tuple[Remark, ...]


def parse_table(text: str, headers: str | None = None) -> ParsedTable:
    """Return the table of offsets in `text`.

    `headers`, one of `HEADER_MODES`, says whether the first row and the first column contain
    indices. If it is None, they are detected.
    """
    text = normalize_text(text)
    if text.lstrip().startswith("{"):
        table = _parse_json_table(text)
        return ParsedTable(table, (_make_size_note(table),))
    lines = split_lines(text)
    if any(re.match(r"-{4,}\s*$", row.text) for row in lines[2:-1]) and "ptr[" in text:
        raise LayoutError("the print_tensor output has rank 3 or more; pass one 2-D slice")
    rows, title, headers = _strip_titles(split_rows(lines), headers)
    if not any(re.search(r"\d", field) for row in rows for field in row.fields):
        raise LayoutError("the table has no numbers")
    limits.require_cell_limit(
        len(rows) * len(rows[-1].fields), limits.MAX_EXPORT_CELLS, "one table"
    )
    rows, order_notes = _sort_by_label(rows)
    rows, margin_notes = _strip_empty_columns(rows, title)
    is_boxed = any(row.text.lstrip().startswith("+-") for row in lines)
    column_count = len(rows[-1].fields)
    rows = _strip_headers(rows, "both" if is_boxed else headers)
    if not rows:
        raise LayoutError("the table has only its header")
    for row in rows:
        if len(row.fields) != len(rows[0].fields):
            raise row.make_error(
                f"the row has {len(row.fields)} cells, but line {rows[0].line_number} has "
                f"{len(rows[0].fields)}"
            )
    table = make_dense_table([_parse_row(row) for row in rows])
    _require_printed_size(text, table, rows[0])
    label_notes = (
        [make_info("the first column was read as row labels")]
        if len(rows[-1].fields) < column_count
        else []
    )
    return ParsedTable(
        table,
        (
            _make_size_note(table),
            *_make_skipped_lines_notes(lines, rows),
            *label_notes,
            *order_notes,
            *margin_notes,
        ),
    )


def _make_size_note(table: DenseTable) -> Remark:
    return make_info(f"the table was read as {'x'.join(map(str, table.grid_shape))}")


def _make_skipped_lines_notes(lines: list[TextRow], rows: list[TextRow]) -> list[Remark]:
    """Return a note that lists those of `lines` that have a digit but are not in `rows`."""
    parsed_lines = {row.line_number for row in rows}
    first_line = min(parsed_lines)
    skipped_lines = [
        str(row.line_number)
        for row in lines
        # After the first row, every line but a comment has cells, even if it only continues a long
        # list.
        if (row.line_number < first_line or is_comment(row)) and row.line_number not in parsed_lines
        if re.search(r"\d", row.text)
    ]
    if not skipped_lines:
        return []
    line_list = ", ".join(skipped_lines[:MAX_REPORTED_LINES]) + (
        ", ..." if len(skipped_lines) > MAX_REPORTED_LINES else ""
    )
    return [
        make_info(
            "skipped as a title, a header or a comment: "
            f"{pluralize('line', len(skipped_lines))} {line_list}"
        )
    ]


def _require_printed_size(text: str, table: DenseTable, first_row: TextRow) -> None:
    """Raise `LayoutError` if a `print_tensor` header in `text` disagrees with `table.size`."""
    if header := re.match(r".*ptr\[.* o ([(_\d][()_,\d]*):", text.lstrip()):
        printed_size = math.prod(map(int, re.findall(r"\d{1,18}", header[1])))
        if printed_size != table.size:
            raise first_row.make_error(
                f"the tensor has {printed_size} elements, but {table.size} were read: "
                "print_tensor prints five-digit numbers without a separator, or the "
                "text is truncated"
            )


def _parse_json_table(text: str) -> DenseTable:
    try:
        return make_dense_table(json.loads(text)["table"])
    except (json.JSONDecodeError, KeyError, RecursionError) as error:
        raise LayoutError(f'expected JSON with a "table", as show writes it: {error}') from None


def _strip_titles(
    rows: list[TextRow], headers: str | None
) -> tuple[list[TextRow], TextRow | None, str | None]:
    """Return `rows` without leading titles, the last title, and the header mode.

    If `headers` is None and that title names a column of consecutive indices, the mode is "column".
    """
    title_count = 0
    while title_count < len(rows) - 1 and _is_title(rows[title_count], rows[-1]):
        title_count += 1
    title, rows = rows[title_count - 1] if title_count else None, rows[title_count:]
    if (
        title
        and len(title.fields) == len(rows[0].fields) > 1
        and _INDEX_COLUMN_HEADER.fullmatch(title.fields[0])
    ):
        has_indices = _are_consecutive_indices([row.fields[0] for row in rows]) and len(rows) > 1
        headers = headers or ("column" if has_indices else None)
    return rows, title, headers


def _is_title(row: TextRow, last_row: TextRow) -> bool:
    """Return whether `row` is a title above the table that ends with `last_row`.

    A row with an invalid cell counts as data, so that it is reported as an error later.
    """
    nonempty_fields, column_count = (
        [field for field in row.fields if field],
        sum(map(bool, last_row.fields)),
    )
    words = [
        field
        for field in nonempty_fields
        if re.search(r"[^\W\d_]", field) and not _is_number_like(field)
    ]
    if re.search(r"[\d)]\s*:\s*[(_]|\d:-?\d", row.text) and not row.label:
        return True  # a printed layout, or a time of day
    if row.label:  # a title such as `size: 16`, unless it is as wide as the data rows
        return bool(words) or (
            len(nonempty_fields) != column_count
            and _get_label_pattern(row) != _get_label_pattern(last_row)
        )
    if not nonempty_fields or any(map(_SPREADSHEET_ERROR.fullmatch, nonempty_fields)):
        return False
    if len(words) == len(nonempty_fields):
        return True
    number_count = sum(map(_is_number_like, nonempty_fields))
    return nonempty_fields[0] in words and (
        number_count < column_count - 1
        or (len(nonempty_fields) > column_count + 1 and number_count < column_count)
    )


def _is_number_like(field: str) -> bool:
    """Return whether `field` is a number, possibly decorated: `(8)`, `$8`, `8px`."""
    return re.match(r"[\W_]*\d", field) is not None


def _get_label_pattern(row: TextRow) -> str:
    """Return the label of `row` with each number replaced by 0."""
    return re.sub(r"\d+", "0", row.label)


def _sort_by_label(rows: list[TextRow]) -> tuple[list[TextRow], list[Remark]]:
    """Return `rows` sorted by the numbers in their labels, and a note if the order changed.

    A kernel's threads print in any order, so `T1: ...` may precede `T0: ...`. Raise `LayoutError`
    if only some rows have labels, or if a numbered label is repeated.
    """
    for row in rows:
        if bool(row.label) != bool(rows[-1].label):
            labelled, unlabelled = (row, rows[-1]) if row.label else (rows[-1], row)
            raise labelled.make_error(
                f"the row is labelled {labelled.label[:40]!r}, but line {unlabelled.line_number} "
                "has no label; label every row, or remove the line that is not a row"
            )
    if len(set(map(_get_label_pattern, rows))) > 1 or not re.search(r"\d", rows[0].label):
        return rows, []
    sorted_rows = sorted(rows, key=lambda row: list(map(int, re.findall(r"\d{1,18}", row.label))))
    for row, next_row in itertools.pairwise(sorted_rows):
        if row.label == next_row.label:
            raise next_row.make_error(
                f"{row.label[:40]!r} is also the label of line {row.line_number}"
            )
    return sorted_rows, (
        [make_info("the rows were sorted by their labels")] if sorted_rows != rows else []
    )


def _strip_empty_columns(
    rows: list[TextRow], title: TextRow | None
) -> tuple[list[TextRow], list[Remark]]:
    """Return `rows` without empty leading and trailing columns, and a warning about them.

    A spreadsheet pads with empty columns, but a data column may also have been cleared. Raise
    `LayoutError` if `title` names an empty column.
    """
    nonempty_columns = [
        [column for column, field in enumerate(row.fields) if field] or [0] for row in rows
    ]
    first_column, last_column = (
        min(columns[0] for columns in nonempty_columns),
        max(columns[-1] for columns in nonempty_columns),
    )
    column_count = min(len(row.fields) for row in rows)
    empty_columns = [
        column for column in range(column_count) if not first_column <= column <= last_column
    ]
    column_names = title.fields if title and sum(map(bool, title.fields)) > 1 else []
    for column in empty_columns:
        if (
            title
            and len(column_names) == column_count
            and column_names[column]
            and all(column_names[first_column : last_column + 1])
        ):
            raise title.make_error(
                f"the column {column_names[column][:40]!r} has no cells", column_names[column]
            )
    column_list = ", ".join(str(column + 1) for column in empty_columns[:8])
    notes = (
        [make_warning(f"skipped empty {pluralize('column', len(empty_columns))} {column_list}")]
        if empty_columns
        else []
    )
    return [row._replace(fields=row.fields[first_column : last_column + 1]) for row in rows], notes


def _are_consecutive_indices(fields: list[str]) -> bool:
    """Return whether `fields` is a nonempty run of consecutive nonnegative integers."""
    if not fields or not all(re.fullmatch(r"[0-9]{1,18}([.,]0{1,2})?", field) for field in fields):
        return False
    return bool((np.diff([int(re.split("[.,]", field)[0]) for field in fields]) == 1).all())


def _strip_headers(rows: list[TextRow], headers: str | None) -> list[TextRow]:
    """Return `rows` without the header row and column that `headers` selects.

    If `headers` is None, they are detected.
    """
    if headers == "column":
        return [row._replace(fields=row.fields[1:]) for row in rows]
    first_row, *body = rows
    if headers in ("none", "row"):
        return body if headers == "row" else rows
    if body:
        is_full_width = len(first_row.fields) == len(body[0].fields)
        labels = first_row.fields[1:] if is_full_width else first_row.fields
        has_corner = is_full_width and not re.fullmatch(r"[-+.,\d]+.*", first_row.fields[0])
        lacks_corner = len(first_row.fields) + 1 == len(body[0].fields)
        has_indices = _are_consecutive_indices(labels) and _are_consecutive_indices(
            [row.fields[0] for row in body]
        )
        if (has_indices and (has_corner or lacks_corner)) or (
            headers and (is_full_width or lacks_corner)
        ):
            return [row._replace(fields=row.fields[1:]) for row in body]
    if not any(re.match(r"[-+.\d]|$", row.fields[0]) for row in rows) and len(first_row.fields) > 1:
        return _strip_headers([row._replace(fields=row.fields[1:]) for row in rows], None)
    return rows


def _parse_row(row: TextRow) -> list[int]:
    if _INTEGERS.fullmatch("\0".join(row.fields)):
        return list(map(int, row.fields))
    return [_parse_cell(row, field, column) for column, field in enumerate(row.fields)]


def _parse_cell(row: TextRow, field: str, column: int) -> int:
    """Return the integer in `field`, or raise `LayoutError` naming `row` and `column`."""
    if digit_groups := _DIGIT_GROUPS.fullmatch(field):
        raise row.make_error(
            f"{field!r} is ambiguous: {digit_groups[1]!r} may be a thousands separator or a "
            "decimal point; save the table as plain integers",
            field,
        )
    if len(field) < 40 and _NUMBER.fullmatch(field.replace(",", ".")):
        return int(field, 16) if "x" in field.lower() else int(re.split(r"[.,]", field)[0])
    if scientific := _FLOAT.fullmatch(field):
        # print_tensor and spreadsheets round to two or more decimals; 8E+02 is exact.
        if int(scientific[2]) > len(scientific[1] or "") > 1:
            raise row.make_error(
                f"{field} is rounded, so the exact offset is unknown; print integers", field
            )
        if float(field).is_integer():
            return int(float(field))
    description = repr(field[:40]) if field else "empty"
    raise row.make_error(
        f"cell {column + 1} of the row is {description}, not an integer offset", field
    )


def find_header_alternatives(table: DenseTable) -> dict[str, DenseTable]:
    """Return `table` without each first row or column that could be an index header.

    Such a row or column counts up by 1 from 0 or 1. The keys are those of `HEADER_MODES` that
    apply.
    """
    cells = table.cells
    if cells.ndim != 2:
        return {}

    def is_index_sequence(edge: IntArray) -> bool:
        return len(edge) > 1 and edge[0] in (0, 1) and bool((np.diff(edge) == 1).all())

    alternatives = {
        "both": is_index_sequence(cells[0, 1:])
        and is_index_sequence(cells[1:, 0])
        and cells[1:, 1:],
        "row": is_index_sequence(cells[0]) and cells[1:],
        "column": is_index_sequence(cells[:, 0]) and cells[:, 1:],
    }
    return {
        header_mode: make_dense_table(body)
        for header_mode, body in alternatives.items()
        if body is not False
    }
