"""Pasted C++ or Python that the sheet language cannot parse, such as `?:`, prints and loops."""

from __future__ import annotations

import contextlib
import re
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from layouts.core import lazy_regex
from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.core.result import Result, make_info, make_warning
from layouts.sheets.log_import import convert_log_to_sheet
from layouts.sheets.sheet import Sheet, to_display_result
from layouts.syntax.brackets import mask_formula_conditionals
from layouts.syntax.ttgir import is_ttgir_module

if TYPE_CHECKING:
    from layouts.frontend.scan_result import Scan
    from layouts.sheets.entries import Entry

_CPP_ONLY_PATTERN = lazy_regex.compile_pattern(
    r"\?.*:|\b(?:for|while|if|print\w*|copy|clear|static_assert)\s*\(|conditional_t|#if"
)
_PYTHON_ONLY_PATTERN = lazy_regex.compile_pattern(
    r"^\s*(?:(?:if|for|while|with|def|class) .*:\s*$|assert |\w+(?:, *\w+)+ = )"
    r"|^[^#\n]* if .* else |const_expr\(|\.width\b|SmemAllocator|printf?\(",
    re.MULTILINE,
)
_BRANCH_PATTERN = lazy_regex.compile_pattern(r"^[ \t]*#?if\b.*[:){]|^#if", re.MULTILINE)
_SPECIALIZATION_PATTERN = lazy_regex.compile_pattern(
    r"\b(?:struct|class)\s+(?:(?:::)?cute::)?(?:MMA|Copy)_Traits\s*<"
)
_TRAITS_MEMBER_PATTERN = lazy_regex.compile_pattern(r"\b(?:MMA|Copy)_Traits::")
PASTED_PYTHON_FILE = "pasted.py"
_STATEMENT_END_PATTERN = lazy_regex.compile_pattern(r";\s*(?://.*)?$", re.MULTILINE)


def evaluate_last_statement(
    sheet: Sheet, overrides: Mapping[str, int | str], context: Context
) -> tuple[str | None, Result[object]]:
    """Return the name and the result of the last value in `sheet`.

    Pasted code that branches, or that fails as a sheet, is interpreted as source code. Any other
    text keeps its meaning as a sheet.
    """
    last_index = sheet.find_result_index()
    statement, text = sheet.statements[last_index], "\n".join(sheet.lines)
    if is_ttgir_module(text) and not sheet.file:
        from layouts.frontend.ttgir_scan import convert_ttgir_to_sheet

        return evaluate_last_statement(
            Sheet(convert_ttgir_to_sheet(text), overrides), overrides, context
        )
    if (
        not sheet.file
        and _SPECIALIZATION_PATTERN.search(text)
        and (source_result := _evaluate_as_source(text, overrides, context, should_raise=True))
    ):
        return source_result
    # A sheet would use the last assignment, whichever branch is taken.
    if (
        not sheet.file
        and _BRANCH_PATTERN.search(text)
        and (source_result := _evaluate_as_source(text, overrides, context))
    ):
        return source_result
    try:
        return statement.label or statement.name, sheet.compute_display_result(last_index, context)
    except LayoutError as error:
        is_code = (
            _STATEMENT_END_PATTERN.search(text)
            or _PYTHON_ONLY_PATTERN.search(mask_formula_conditionals(text))
        ) and not sheet.file
        needs_interpreter = error.position is not None and needs_source_interpreter(
            error.position.text
        )
        # If only the source interpreter supports the text, its error is the one to report.
        source_result = (
            _evaluate_as_source(text, overrides, context, should_raise=needs_interpreter)
            if is_code
            else None
        )
        if source_result is None:
            raise
        return source_result


def _scan_snippet(text: str, overrides: Mapping[str, int | str], context: Context) -> Scan:
    """Scan `text` as C++ if a line ends with a semicolon, and else as Python."""
    from layouts.frontend.cpp.parse_tree import is_cpp_body
    from layouts.frontend.program_scan import ProgramScan
    from layouts.frontend.scan_result import ScanOptions

    is_python = not _STATEMENT_END_PATTERN.search(text)
    if not is_python and not is_cpp_body(text):
        raise LayoutError("the pasted text is not valid C++")
    options = ScanOptions(overrides={name: str(value) for name, value in overrides.items()})
    file = PASTED_PYTHON_FILE if is_python else None
    return ProgramScan(textwrap.dedent(text), file, options, lambda _: "", context)


def _list_definitions(scan: Scan) -> list[Entry]:
    """Return the definitions of `scan`, without the members of traits, which their atoms hold."""
    return [
        entry
        for entry in scan.entries
        if not entry.is_assertion and not _TRAITS_MEMBER_PATTERN.search(entry.name)
    ]


def _evaluate_as_source(
    text: str, overrides: Mapping[str, int | str], context: Context, *, should_raise: bool = False
) -> tuple[str, Result[object]] | None:
    """Interpret `text` as source code, and return the name and result of its last definition.

    Return None on failure, unless `should_raise` is set and that definition's outcome is an error.
    """
    try:
        scan = _scan_snippet(text, overrides, context)
    except LayoutError:
        return None
    # The last definition is the intended one, even if it cannot be evaluated.
    last_entry = next(reversed(_list_definitions(scan)), None)
    if should_raise and last_entry and isinstance(error := last_entry.outcome, LayoutError):
        first_failure = next(entry for entry in scan.entries if entry.error == error.message)
        raise error.replace_message(f"line {first_failure.line}: {error.message}")
    with contextlib.suppress(LayoutError):
        false_assertions = (
            entry.name for entry in scan.entries if entry.is_assertion and entry.failed
        )
        notes = [
            *(make_warning(f"the assertion {name} is false") for name in false_assertions),
            *map(make_info, scan.notes),
        ]
        return (
            (last_entry.name, to_display_result(last_entry.result).add_notes(*notes))
            if last_entry
            else None
        )
    return None


def needs_source_interpreter(text: str) -> bool:
    """Return whether `text` is a TTGIR module, or uses C++ or Python syntax that sheets lack."""
    is_cpp = _STATEMENT_END_PATTERN.search(text)
    return is_ttgir_module(text) or bool(
        (_CPP_ONLY_PATTERN if is_cpp else _PYTHON_ONLY_PATTERN).search(text)
        or _SPECIALIZATION_PATTERN.search(text)
    )


class PasteResult(NamedTuple):
    """The sheet text for a paste, and the names that prevented its evaluation as source code."""

    text: str
    # with values for these names, the paste could be evaluated as source code
    unknowns: tuple[str, ...] = ()


def _convert_specializations(scan: Scan, text: str) -> PasteResult | None:
    """Return the sheet for the C++ `text`, which specializes MMA_Traits or Copy_Traits.

    A sheet cannot parse the specializations, so they are converted even if other statements fail.
    Those statements follow as source text. An inconsistent atom is defined too, so that the sheet
    reports it on a line that the user can edit. Return None if an atom has no sheet expression.
    """
    from layouts.frontend.cpp.custom_atoms import InconsistentSpecializationError
    from layouts.sheets.sheet_export import format_as_sheet
    from layouts.sheets.values import Value

    values, statements, unknowns, lines = [], [], list[str](), text.splitlines()
    false_assertions = (entry for entry in scan.entries if entry.is_assertion and entry.failed)
    for entry in (*_list_definitions(scan), *false_assertions):
        outcome = entry.outcome
        statement = "\n".join(lines[entry.line - 1 :]).partition(";")[0].strip()
        if isinstance(outcome, InconsistentSpecializationError) and outcome.definition:
            values.append(outcome.definition)
        elif isinstance(outcome, Value) and not entry.is_assertion:
            values.append(outcome)
            continue
        elif outcome and _SPECIALIZATION_PATTERN.search(statement):
            return None
        if outcome and not _SPECIALIZATION_PATTERN.search(statement):
            statements.append(f"{statement};")
            unknowns += entry.unknowns
    if not values:
        return None
    sheet_text = format_as_sheet(values) + "\n".join(dict.fromkeys(statements))
    return PasteResult(sheet_text.rstrip(), tuple(dict.fromkeys(unknowns)))


def convert_paste(
    text: str, context: Context, overrides: Mapping[str, str] | None = None
) -> PasteResult:
    """Convert the pasted `text` to the text to insert in a sheet.

    Code that a sheet cannot parse becomes a sheet that reproduces its values, if all of them can be
    evaluated.
    """
    from layouts.sheets.sheet_export import format_as_sheet
    from layouts.sheets.values import Value

    if is_ttgir_module(text):
        from layouts.frontend.ttgir_scan import convert_ttgir_to_sheet

        return PasteResult(convert_ttgir_to_sheet(text))
    cleaned_text = convert_log_to_sheet(text)
    if not needs_source_interpreter(text):
        return PasteResult(cleaned_text)
    with contextlib.suppress(LayoutError):
        scan = _scan_snippet(text, overrides or {}, context)
        if _SPECIALIZATION_PATTERN.search(text) and (paste := _convert_specializations(scan, text)):
            return paste
        entries = _list_definitions(scan)
        outcomes = [entry.outcome for entry in entries if entry.outcome is not None]
        values = [outcome for outcome in outcomes if isinstance(outcome, Value)]
        if (
            values
            and len(values) == len(outcomes)
            and not any(entry.failed for entry in scan.entries)
        ):
            return PasteResult(format_as_sheet(values).rstrip())
        return PasteResult(cleaned_text, tuple(scan.unknowns))
    return PasteResult(cleaned_text)
