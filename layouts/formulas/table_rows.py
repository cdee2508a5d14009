"""Tokenization of a table's text into rows of fields, with row labels separated."""

from __future__ import annotations

import csv
import re
from typing import NamedTuple

from layouts.core.errors import LayoutError, SourcePosition

_BOX_BARS_TO_ASCII = str.maketrans("│┃", "||")
_HORIZONTAL_RULE = re.compile(r"[-+=:|\s─┼━╋]*")
# The call that PyTorch and NumPy print around their lists: tensor([[...]], device='cuda:0')
_CALL_START = re.compile(r"(?:\w+\.)?(?:tensor|array|asarray)\((?=\s*\[)")
_CALL_END = re.compile(r"(?<=\])(?:,\s*\w+=[^\[\]]*)?\)\s*;?\s*$")
_TRAILING_KEYWORDS = re.compile(
    r"\s*(?:dtype|device|shape|size|grad_fn|requires_grad)=[^\[\]]*\)\s*"
)
_LABEL = re.compile(
    r"\s*([^:=]*[^\s:=])\s*(?::|=|->)\s*(?=\[|[-+]?\d[^:]*$)|\s*([A-Za-z_]\w*) (?=\[[\s\[]*-?\d)"
)


class TextRow(NamedTuple):
    """One row of a table's text: its 1-based line number, the line's text, and its fields."""

    line_number: int
    text: str
    fields: list[str]
    label: str = ""  # the text before a `:` or `=`, as in `T0: 0 2`

    def make_error(self, message: str, field: str = "") -> LayoutError:
        """Return a `LayoutError` with `message`, positioned at `field` in this row."""
        error = LayoutError(message)
        error.position = SourcePosition(
            self.line_number, max(self.text.find(field), 0) + 1, self.text
        )
        return error


def split_lines(text: str) -> list[TextRow]:
    """Return a row without fields for each nonblank line of `text`."""
    lines = enumerate(text.translate(_BOX_BARS_TO_ASCII).splitlines(), 1)
    return [TextRow(line_number, line, []) for line_number, line in lines if line.strip()]


def is_comment(line: TextRow) -> bool:
    """Return whether `line` is a comment, or a Markdown quotation or code fence."""
    return line.text.lstrip().startswith(("# ", "> ", "`"))


def split_rows(lines: list[TextRow]) -> list[TextRow]:
    """Return `lines` split into fields, omitting comments and horizontal rules.

    A line of nested lists gives several rows.
    """
    lines = [
        row for row in lines if not is_comment(row) and not _HORIZONTAL_RULE.fullmatch(row.text)
    ]
    labelled_bodies = [_split_label(row.text) for row in lines]
    # Detect the delimiter on the middle line, which is data whatever surrounds the table.
    data_bodies = [body for _, body in labelled_bodies if not re.search(r"[A-Za-z]{2}|:", body)]
    middle_body = (data_bodies or [body for _, body in labelled_bodies] or [""])[
        len(data_bodies) // 2
    ].strip(" [],")
    delimiter = next((candidate for candidate in ";\t," if candidate in middle_body), None)
    rows: list[TextRow] = []
    list_depth = 0  # the number of unclosed lists
    for row, (label, body) in zip(lines, labelled_bodies, strict=True):
        if list_depth or body.lstrip().startswith("["):
            list_depth = _parse_lists(rows, row._replace(label=label), body, list_depth)
            continue
        if rows and "[" in rows[-1].text and _TRAILING_KEYWORDS.fullmatch(row.text):
            continue
        fields = (
            _split_fields(row, body, delimiter) if delimiter else body.replace("|", " ").split()
        )
        if any(fields):
            rows.append(row._replace(fields=fields, label=label))
    if list_depth:
        raise lines[-1].make_error("unclosed list; the table may be truncated")
    return rows


def _split_label(line: str) -> tuple[str, str]:
    """Return the label of `line` (or "") and the remaining text, without a `tensor(...)` call."""
    if not re.search(r"[^-\d\s,;]", line):
        return "", line
    unwrapped = _CALL_START.sub("", _CALL_END.sub("", line))
    label = _LABEL.match(unwrapped)
    # `4:1` and `(2,3):(3,1)` are not labels, but a layout printed above its table.
    if label is None or re.search(r"[\d)]:[-(_\d]", unwrapped):
        return "", unwrapped
    return label[1] or label[2], unwrapped[label.end() :]


def _parse_lists(rows: list[TextRow], row: TextRow, body: str, list_depth: int) -> int:
    """Append the bracketed lists in `body` to `rows`, and return the new `list_depth`.

    This reads Python's lists and NumPy's output, in which a long row continues over several lines.
    """
    for token in re.findall(r"[\[\]]|[^\s\[\],]+", body):
        if token == "[":
            list_depth += 1
            if list_depth > 2:
                raise row.make_error("the lists are nested three deep; expected a list of rows")
            if list_depth == 2 and rows and not rows[-1].fields:
                rows.pop()  # the outer list is the table, and its label is the table's name
            rows.append(row._replace(fields=[], label=row.label if list_depth == 1 else ""))
        elif token == "]":
            list_depth = max(list_depth - 1, 0)
        elif list_depth:
            rows[-1].fields.append(token)
        elif not re.fullmatch(r"\)?;?|\w+=\S+", token):
            raise row.make_error(f"unexpected {token!r} outside the lists", token)
    return list_depth


def _split_fields(row: TextRow, body: str, delimiter: str) -> list[str]:
    """Return the CSV fields of `body`. An error is positioned at `row`."""
    try:
        fields = next(csv.reader([body], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise row.make_error(f"invalid CSV row: {error}") from None
    return [field.strip() for field in fields]
