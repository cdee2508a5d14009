"""Conversion of a pasted log or dump to a sheet with one definition for each layout."""

from __future__ import annotations

import re

from layouts.core import lazy_regex
from layouts.core.errors import LayoutError
from layouts.sheets.sheet import Sheet
from layouts.syntax.binding import strip_block_names
from layouts.syntax.parser import parse_expression
from layouts.syntax.statements import SheetStatement
from layouts.syntax.ttgir import convert_to_sheet_syntax

# This does not match a log's `thread #3`, `#include` or `https://`.
_COMMENT_PATTERN = lazy_regex.compile_pattern(r"(?:^|\s)(?:#+(?!\d|include\b)|//+)(.*)")
_BLOCK_COMMENT_PATTERN = lazy_regex.compile_pattern(r'(?:^|\s)(?:/\*|""")')


def format_expression(statement: SheetStatement) -> str:
    """Return the expression of `statement` on one line, without `cute::` or `cutlass::`."""
    source = re.sub(r"(?<![\w:])(?:cute|cutlass)::", "", " ".join(statement.source.split()))
    return f"make_tv({source}, {statement.tile})" if statement.tile else source


def format_definitions(sheet: Sheet, *, keep_user_text: bool = False) -> list[str]:
    """Return the lines of `sheet` as definitions, omitting those unrelated to layouts.

    An invalid line that contains a layout is retained unchanged, so that its error is shown.
    `keep_user_text` also retains comments and unused definitions.
    """
    lines: list[str] = []
    name_counts: dict[str, int] = {}
    retained: set[int] = set()
    for index in reversed(range(len(sheet.statements))):
        if (
            index in retained
            or not sheet.is_noise(index)
            or (keep_user_text and _is_parsable_definition(sheet.statements[index]))
        ):
            retained |= {index, *sheet.get_dependencies(index).values()}
    statements = [sheet.statements[index] for index in sorted(retained)]
    if any(
        _is_user_definition(statement) and strip_block_names(statement.scope)
        for statement in statements
    ):
        return sheet.lines  # source code, whose names depend on their scopes
    for statement in statements:
        is_definition = _is_user_definition(statement)
        if statement.kind != "value" or statement.error_text:
            lines += sheet.lines[statement.first_line : statement.last_line + 1]
            continue
        stem = ".".join((*statement.qualifier, statement.name or "layout"))
        name_counts[stem] = count = name_counts.get(stem, 0) + 1
        # A definition keeps its name, because later lines may use it.
        keeps_name = is_definition or (count == 1 and statement.name)
        comments = [
            statement.warning_text,
            *(_extract_comments(sheet, statement) if keep_user_text else []),
        ]
        suffix = "".join(f"  # {comment}" for comment in comments if comment)
        lines.append(
            f"{stem if keeps_name else f'{stem}_{count}'} = {format_expression(statement)}{suffix}"
        )
    return lines


def _is_user_definition(statement: SheetStatement) -> bool:
    """Return whether `statement` is a definition, as opposed to program output."""
    return statement.kind == "value" and bool(statement.name) and not statement.is_from_log


def _is_parsable_definition(statement: SheetStatement) -> bool:
    """Return whether `statement` is a definition that parses, unlike a log's `loss=0.3`."""
    try:
        return _is_user_definition(statement) and bool(parse_expression(statement.source))
    except (LayoutError, RecursionError):
        return False


def _strip_ttgir_markers(lines: list[str]) -> list[str]:
    """Return `lines` without the `#` of TTGIR, so that every remaining `#` starts a comment."""
    return convert_to_sheet_syntax("\n".join(lines)).split("\n")


def _extract_comments(sheet: Sheet, statement: SheetStatement) -> list[str]:
    matches = map(
        _COMMENT_PATTERN.search,
        _strip_ttgir_markers(sheet.lines[statement.first_line : statement.last_line + 1]),
    )
    return [comment[1].strip() for comment in matches if comment]


def convert_log_to_sheet(text: str) -> str:
    """Return the pasted `text` as a sheet. Unless it is a log, it is only normalized."""
    sheet = Sheet(text)
    lines = format_definitions(sheet, keep_user_text=True) if _is_pure_log(sheet) else []
    if lines:
        return "\n".join(lines)
    return "\n".join(sheet.lines) + ("\n" if text.endswith(("\n", "\r")) else "")


def _is_pure_log(sheet: Sheet) -> bool:
    """Return whether `sheet` is program output with no sign of manual editing.

    Such signs are a check, and a comment that the conversion would drop.
    """
    statements = sheet.statements
    if not any(statement.is_from_log for statement in statements) or any(
        statement.kind == "check" for statement in statements
    ):
        return False
    retained_lines = {
        line
        for index, statement in enumerate(statements)
        if statement.kind == "value" and not statement.is_commented and not sheet.is_noise(index)
        for line in range(statement.first_line, statement.last_line + 1)
    }
    lines = enumerate(_strip_ttgir_markers(sheet.lines))
    return not any(
        _BLOCK_COMMENT_PATTERN.search(line)
        or (line_index not in retained_lines and _COMMENT_PATTERN.search(line))
        for line_index, line in lines
    )
