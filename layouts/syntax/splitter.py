"""Splitting of a sheet or a log into statements, each in the context of the previous ones."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Sequence

from layouts.core import lazy_regex, limits
from layouts.core.errors import LayoutError
from layouts.syntax.binding import QualifiedName, strip_block_names
from layouts.syntax.compiler_diagnostics import find_failed_call
from layouts.syntax.logical_lines import iter_logical_lines
from layouts.syntax.scope_tracker import ScopeTracker
from layouts.syntax.statements import SKIPPED_FIELD_PATTERN, SheetStatement, extract_statements
from layouts.syntax.tma_dumps import iter_tma_dumps

_DUMP_HEADING_PATTERN = lazy_regex.compile_pattern(r"(Tiled|Thr)[ _]?(Copy|MMA)|(Copy|MMA)[ _]Atom")
_OPERAND_FIELD_PATTERN = lazy_regex.compile_pattern(r"Layout([ABC])_TV|TV_Layout_([ABC])")
_CONDITIONAL_PATTERN = lazy_regex.compile_pattern(
    r"\s*(?:#(?:if|ifn?def|elif|else)\b|(?:\} ?)?(?:if|elif|else)\b.*[:{]\s*$)"
)
# A line that the user wrote, as opposed to compiler output.
_USER_STATEMENT_PATTERN = lazy_regex.compile_pattern(r"\w+ *=|check\b")
# A definition with no character that can affect other lines, such as a quote or a comment marker.
_SIMPLE_DEFINITION_PATTERN = lazy_regex.compile_pattern(r"\w+ = [\w (),:.<>+*-]+")
_INTEGER_TUPLE_PATTERN = lazy_regex.compile_pattern(r"\([\d\s,-]+\)")
_BARE_SWIZZLE_PATTERN = lazy_regex.compile_pattern(
    r"(?:Sw|S)<[-\d, ]+>(?:\s*o\s*(?:_?\d+|\w+\[\d+b\]\(\w+\)))?"
)


@functools.lru_cache(maxsize=1)
def _find_first_conditional(text: str) -> int:
    """Return the 1-based line of the first conditional in `text`, or one past the last line."""
    lines = text.split("\n")
    return next(
        (
            line_number
            for line_number, line in enumerate(lines, 1)
            if _CONDITIONAL_PATTERN.match(line)
        ),
        len(lines) + 1,
    )


def split_statements(lines: Sequence[str]) -> list[SheetStatement]:
    """Return the statements of `lines`, in order.

    Compiler output that contains a failed CuTe call becomes one statement, as does each dump of a
    TMA descriptor.
    """
    if len(lines) > limits.MAX_SHEET_LINES:
        raise LayoutError(f"the text exceeds the limit of {limits.MAX_SHEET_LINES:,} lines")
    text = "\n".join(lines)
    if (
        "static assertion failed" in text
        and not any(map(_USER_STATEMENT_PATTERN.match, lines))
        and (failed := find_failed_call(lines))
    ):
        return [
            SheetStatement(
                0,
                len(lines) - 1,
                0,
                failed.source,
                "failed",
                is_from_log=True,
                warning_text=failed.description,
            )
        ]
    dumps = [*iter_tma_dumps(lines)] if "globalDim " in text else []
    if dumps:
        dump_lines = {
            index
            for statement in dumps
            for index in range(statement.first_line, statement.last_line + 1)
        }
        # CuTe's failed assertion belongs to the dump.
        dump_lines |= {index for index, line in enumerate(lines) if "make_tma_copy_desc" in line}
        other_statements = split_statements(
            ["" if index in dump_lines else line for index, line in enumerate(lines)]
        )
        return sorted([*dumps, *other_statements], key=lambda statement: statement.first_line)
    statements: list[SheetStatement] = []
    defined_names: set[str] = set()
    dump_fields: dict[str, str] = {}
    qualified_names: set[QualifiedName] = set()
    tracker = ScopeTracker()
    for logical_line in (
        fragment
        for source_line in iter_logical_lines(lines)
        for fragment in tracker.split_line(source_line)
    ):
        if _DUMP_HEADING_PATTERN.fullmatch(logical_line.skeleton.rstrip(":")):
            if logical_line.skeleton.startswith(("Tiled", "Thr")):
                dump_fields.clear()
            continue
        for statement in extract_statements(logical_line, defined_names):
            name = statement.name
            if scope := tracker.scope:
                statement = statement._replace(scope=scope)
            if logical_line.is_commented:
                if not statement.has_layout or statement.kind != "value" or name in defined_names:
                    continue
                statement = statement._replace(is_commented=True)
            if name and statement.is_from_log:
                if SKIPPED_FIELD_PATTERN.fullmatch(name):
                    continue
                dump_fields[name] = statement.source
                statement = _attach_tile(statement, dump_fields)
            elif name and not logical_line.is_commented:
                full_name = strip_block_names(statement.qualified_name)
                if (
                    full_name in qualified_names
                    and (conditional_line := _find_first_conditional(text))
                    <= logical_line.first_line
                ):
                    cause = f"{name} is redefined after the conditional on line {conditional_line}"
                    statement = statement._replace(error_text=f"{cause}; keep one definition")
                defined_names.add(name)
                qualified_names.add(full_name)
            # a shape and its strides may be printed separately
            if statement.is_from_log or not name:
                if _classify_tuple(statement) == "stride":
                    statement = statement._replace(is_stride=True)
                if statements:
                    statement = _merge_shape_and_stride(statements, statement)
            statements.append(
                statement._replace(is_from_log=True) if logical_line.is_output else statement
            )
            if len(statements) > limits.MAX_SHEET_LINES:
                raise LayoutError(
                    f"the text exceeds the limit of {limits.MAX_SHEET_LINES:,} layouts"
                )
    return statements


def update_statements(
    lines: Sequence[str], old_lines: Sequence[str], old_statements: list[SheetStatement]
) -> list[SheetStatement]:
    """Return `split_statements(lines)`, reusing `old_statements`, those of `old_lines`.

    The fast path covers the most common edit, a change of one definition's value.
    """
    changed = [
        line_index
        for line_index, (new_text, old_text) in enumerate(zip(lines, old_lines, strict=False))
        if new_text != old_text
    ]
    if len(changed) != 1 or len(lines) != len(old_lines) or "{" in "".join(lines):
        return split_statements(lines)
    (line,) = changed
    index = bisect.bisect_left(old_statements, line, key=lambda statement: statement.first_line)
    if all(_SIMPLE_DEFINITION_PATTERN.fullmatch(version[line]) for version in (lines, old_lines)):
        # The lookahead is two lines. The statement must occupy one line, and not affect those two.
        before, after = (
            split_statements(version[line : line + 3]) for version in (old_lines, lines)
        )
        if before and after and before[1:] == after[1:] and not before[0].is_from_log:
            old_statement, new_statement = (
                window[0]._replace(first_line=line, last_line=line + window[0].last_line)
                for window in (before, after)
            )
            is_independent = (
                old_statement.last_line == line
                and [old_statement] == old_statements[index : index + 1]
            )
            if (
                is_independent
                and old_statement._replace(source=new_statement.source) == new_statement
            ):
                return [*old_statements[:index], new_statement, *old_statements[index + 1 :]]
    return split_statements(lines)


def _attach_tile(statement: SheetStatement, dump_fields: dict[str, str]) -> SheetStatement:
    """Set the `tile` of `statement` from `dump_fields`, if it is a thread-value layout.

    `dump_fields` holds the preceding fields of a printed TiledCopy or TiledMMA.
    """
    if statement.name in ("TiledLayout_TV", "TV_Layout_tiled"):
        return statement._replace(tile=dump_fields.get("Tiler_MN"))
    operand = _OPERAND_FIELD_PATTERN.fullmatch(statement.name or "")
    mnk = re.findall(r"\d+", dump_fields.get("Shape_MNK", "")) if operand else []
    if not operand or len(mnk) != 3:
        return statement
    m, n, k = mnk
    tiles = {"A": f"({m},{k})", "B": f"({n},{k})", "C": f"({m},{n})"}
    return statement._replace(tile=tiles[operand[1] or operand[2]])


def _merge_shape_and_stride(
    previous: list[SheetStatement], statement: SheetStatement
) -> SheetStatement:
    """Return `statement` merged with a separately printed shape or stride, if there is one.

    That counterpart, and any statement after it, is removed from `previous`. A layout that follows
    a bare swizzle is marked as an error.
    """
    if (
        not statement.name
        and not previous[-1].name
        and _BARE_SWIZZLE_PATTERN.fullmatch(previous[-1].source)
    ):
        return statement._replace(
            error_text="the swizzle on the previous line is not joined to the layout with o"
        )
    if not (role := _classify_tuple(statement)):
        return statement
    for distance in (1, 2)[: len(previous)]:  # `>>> x.stride()` may be between them
        other = previous[-distance]
        roles = {role: statement, _classify_tuple(other): other}
        strides = roles.get("stride") or ("torch" in roles and roles.get("tuple"))
        if (shape := roles.get("torch") or roles.get("shape")) and strides:
            del previous[-distance:]
            source = f"{shape.source}:{strides.source}"
            return statement._replace(source=source, name=None, is_from_log=True, is_stride=False)
    return statement


def _classify_tuple(statement: SheetStatement) -> str | None:
    """Return "torch", "shape", "stride" or "tuple" if `statement` may be a shape or strides."""
    name = (statement.name or "").lower()
    if statement.kind != "value" or (name and not statement.is_from_log):
        return None
    if statement.source.startswith("torch.Size") and ":" not in statement.source:
        return "torch"
    if not _INTEGER_TUPLE_PATTERN.fullmatch(statement.source):
        return None
    return "stride" if "stride" in name else "shape" if re.search("shape|size", name) else "tuple"
