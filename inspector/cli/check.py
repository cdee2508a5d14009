"""The `check` and `demo` commands."""

from __future__ import annotations

import contextlib
import re
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import click

from inspector.cli.hardware import build_device_fields
from inspector.cli.options import (
    add_scope_options,
    bytes_option,
    callbacks_option,
    evaluate_last_value,
    is_sheet_path,
    load_sheet,
    make_format_option,
    scan_source_file,
    set_option,
)
from inspector.cli.output import (
    get_exit_status,
    make_command_context,
    print_error,
    print_lines,
    print_report,
)
from inspector.cli.show import write_table
from inspector.files import TUTORIAL_PATH
from layouts.api import evaluate_expected
from layouts.core.errors import LayoutError
from layouts.core.findings import Span
from layouts.core.pluralize import format_count
from layouts.core.report import to_json_value
from layouts.core.result import Result
from layouts.core.tensor import get_layout
from layouts.hardware.devices import detect_gpus
from layouts.render.text.entry_text import format_entry
from layouts.render.text.finding_text import iter_finding_lines
from layouts.render.text.summary import format_warning, format_warnings
from layouts.sheets.checks import CheckReport, check_table
from layouts.sheets.log_import import format_expression
from layouts.sheets.sheet import Sheet
from layouts.sheets.value_types import format_value
from layouts.syntax.file_types import is_source_path

if TYPE_CHECKING:
    from layouts.sheets.entries import Entry

_MAX_UNEVALUATED_LISTED = 12


class _CheckRow(NamedTuple):
    """One entry of the output of `check`, as text `lines` and as JSON `fields`."""

    exit_status: int
    lines: list[str]
    fields: dict[str, Any]
    unevaluated: Sequence[Entry] = ()  # the values of a source file that could not be evaluated


def _build_row(
    label: str, result: Result[object], location_fields: dict[str, Any], location_text: str | None
) -> _CheckRow:
    """Return the row for `result`, which holds a check or a broken law.

    `location_text` is printed only if the result has failed.
    """
    check = result.report if isinstance(result.report, CheckReport) else None
    headline, *notes = (
        check.format_lines() if check else [f"FAIL: {result.broken_law and result.broken_law.text}"]
    )
    has_passed = not result.has_failed
    notes += [
        format_warning(note) for note in result.notes if note.level in ("warning", "ambiguous")
    ]
    fields = location_fields | {
        "label": label,
        "ok": has_passed,
        "verdict": headline,
        "notes": notes,
    }
    span = Span(location_fields.get("file"), location_fields.get("line", 1))
    fields["findings"] = to_json_value(result.to_findings(span))
    if check and check.validation is not None:
        check_fields = check.to_json()
        fields |= {
            key: check_fields[key] for key in ("cells", "mismatches", "first", "passing_layout")
        }
    details = [*([] if has_passed or not location_text else [location_text]), *notes]
    return _CheckRow(
        int(not has_passed),
        [f"{label}: {headline}", *(f"  {detail}" for detail in details)],
        fields,
    )


def _build_error_fields(error: LayoutError) -> dict[str, Any]:
    return {"ok": False, "error": error.message, "error_kind": error.kind}


def _iter_statement_rows(sheet: Sheet, index: int) -> Iterator[_CheckRow]:
    """Yield the row of statement `index` if it is a check, has an error, or breaks a law.

    An error is also printed to stderr.
    """
    file, statement = sheet.file, sheet.statements[index]
    outcome = sheet.compute_outcome(index, make_command_context())
    location_fields = {"file": file, "line": statement.first_line + 1}
    if isinstance(outcome, LayoutError):
        print_error(outcome)
        yield _CheckRow(
            get_exit_status(outcome), [], location_fields | _build_error_fields(outcome)
        )
    elif statement.kind == "check" or outcome.broken_law:
        source = format_expression(statement)
        location_text = (
            f"{file}:{statement.first_line + 1}" if file else f"line {statement.first_line + 1}"
        )
        yield _build_row(
            statement.label or statement.name or source,
            outcome,
            location_fields,
            f"{location_text}: {source}",
        )


def _iter_sheet_rows(expr: str, overrides: dict[str, Any]) -> Iterator[_CheckRow]:
    """Yield the rows of the sheet `expr`, or one summary row if it has none.

    A bare `A == B` is treated as `check A == B`. Raise LayoutError if inline text has no check and
    no law.
    """
    file = expr if is_sheet_path(expr) else None
    if re.fullmatch(r"(?!\s*check\b)[^\n;#=]+==[^\n;#]+", expr):
        expr = f"check {expr}"
    try:
        sheet = load_sheet(expr, overrides)
    except LayoutError as error:
        print_error(error)
        yield _CheckRow(2, [], {"file": file} | _build_error_fields(error))
        return
    indices = range(len(sheet.statements))
    has_rows = False
    for row in (row for index in indices for row in _iter_statement_rows(sheet, index)):
        has_rows = True
        yield row
    if not has_rows:
        results = map(sheet.compute_result, indices)
        law_count = sum(len(result.laws) for result in results)
        if not (file or law_count):
            raise LayoutError(
                "nothing to check: pass --formula or --callback, or add a `check` line"
            )
        yield _CheckRow(0, [f"{file or 'EXPR'}: no check lines; laws verified: {law_count}"], {})


def _iter_source_rows(
    file: str, overrides: dict[str, Any], source_flags: dict[str, Any]
) -> Iterator[_CheckRow]:
    """Yield a row for each assertion and broken law in `file`, then its findings and a summary.

    An assertion that could not be evaluated fails with exit status 2.
    """
    scan = scan_source_file(file, overrides, **source_flags)
    for entry in (
        candidate
        for candidate in scan.visible_entries
        if candidate.is_assertion or candidate.failed
    ):
        location_fields = {"file": entry.file, "line": entry.line, "label": entry.name}
        lines = [f"{entry.file}:{entry.line}: {entry.name}: {format_entry(entry)}"]
        if isinstance(entry.outcome, LayoutError):
            yield _CheckRow(2, lines, location_fields | _build_error_fields(entry.outcome))
            continue
        notes = format_warnings(entry.result)
        fields = location_fields | {
            "ok": not entry.failed,
            "verdict": format_entry(entry),
            "notes": notes,
        }
        yield _CheckRow(
            int(entry.failed), lines, fields | {"findings": to_json_value(entry.findings)}
        )
    yield _CheckRow(
        0,
        [
            line
            for finding in scan.findings
            for line in iter_finding_lines(finding, scan.get_source_line)
        ],
        {},
    )
    unevaluated = [value for value in scan.values if value.error and not value.failed]
    evaluated_count = sum(not value.error for value in scan.values)
    lines = [f"{file}: {evaluated_count} of {len(scan.values)} values evaluated"]
    if dynamic_count := sum(bool(value.outline) for value in scan.values):
        lines.append(
            f"laws and descriptors not checked for {format_count(dynamic_count, 'dynamic value')}"
        )
    lines += scan.assumptions
    if unevaluated:
        lines.append("not evaluated, and so not checked:")
        lines += (
            f"  {value.file}:{value.line}: {value.name}: {value.error}"
            for value in unevaluated[:_MAX_UNEVALUATED_LISTED]
        )
    if len(unevaluated) > _MAX_UNEVALUATED_LISTED:
        lines.append(f"  and {len(unevaluated) - _MAX_UNEVALUATED_LISTED} more, which `scan` lists")
    if unevaluated and file.lower().endswith(".py"):
        lines.append("`cute-inspect audit` executes the script and records its actual values")
    yield _CheckRow(0, lines, {}, unevaluated)


def _print_rows_and_exit(
    rows: Iterator[_CheckRow], output_format: str, fields: dict[str, Any]
) -> None:
    """Print `rows` and the final verdict, and exit with the highest exit status among them."""
    exit_status, checks = 0, []
    unevaluated: list[Entry] = []
    for row in rows:
        exit_status = max(exit_status, row.exit_status)
        unevaluated += row.unevaluated
        if row.fields:
            checks.append(row.fields)
        if output_format == "text":
            print_lines(*row.lines)
    verdict = "FAIL" if exit_status else "PASS"
    summary = {"ok": not exit_status, "status": verdict, "checks": checks}
    final_line = f"FINAL STATUS: {verdict}"
    if unevaluated:
        summary["not_evaluated"] = to_json_value(unevaluated)
        final_line += (
            f", with {format_count(len(unevaluated), 'value')} not evaluated and so not checked"
        )
    print_report(output_format, fields | summary, [final_line])
    raise click.exceptions.Exit(exit_status)


def load_callback(reference: str) -> Callable[..., Any]:
    """Execute the file in `reference`, which is FILE.py:FUNC, and return its function FUNC."""
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise LayoutError(f"--callback {reference} is not FILE.py:FUNC")
    sys.path.insert(0, str(Path(file).parent))  # as `python FILE.py` does
    try:
        with contextlib.redirect_stdout(sys.stderr):
            function = runpy.run_path(file).get(name)
    except (Exception, SystemExit) as error:
        raise LayoutError(f"cannot load {file}: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise LayoutError(f"{file} has no function {name}")
    return cast("Callable[..., Any]", function)


def load_expected(
    formula: str | None, callback: str | None, overrides: dict[str, Any], sheet: Sheet | None = None
) -> Any:
    """Return the value of `formula` or the function that `callback` names.

    `formula` may use the names of `sheet`, and `callback` may be the name of one of its callbacks.
    Raise LayoutError if both are specified.
    """
    if formula is not None and callback is not None:
        raise LayoutError("pass --formula or --callback, not both")
    if callback is not None and callback.isidentifier() and sheet and sheet.callbacks:
        if function := sheet.callbacks.find_callback(make_command_context(), callback):
            return function
        raise LayoutError(f"{sheet.callbacks.path} has no function {callback}")
    if callback is not None:
        return load_callback(callback)
    try:
        return evaluate_expected(formula or "", overrides, sheet)
    except LayoutError as error:
        raise error.replace_message(f"in --formula: {error.message}") from None


@click.command()
@click.argument("exprs", nargs=-1, required=True, metavar="EXPR | FILE...")
@click.option("--formula", metavar="F", help="A formula or another layout.")
@click.option("--callback", metavar="FILE.py:FUNC", help="A function of one int for each mode.")
@make_format_option()
@set_option
@bytes_option
@callbacks_option
@add_scope_options
def check(
    exprs: tuple[str, ...],
    formula: str | None,
    callback: str | None,
    output_format: str,
    overrides: dict[str, Any],
    swizzle_dtype: str | None,
    **flags: Any,
) -> None:
    """Check EXPR against a formula or a callback, or run the checks of sheets and source files."""

    if formula is None and callback is None:
        row_groups = (
            _iter_source_rows(expr, overrides, flags)
            if is_source_path(expr)
            else _iter_sheet_rows(expr, overrides)
            for expr in exprs
        )
        _print_rows_and_exit((row for rows in row_groups for row in rows), output_format, {})

    def compare_with_expected(expr: str) -> _CheckRow:
        sheet = load_sheet(expr, overrides)
        name, result = evaluate_last_value(expr, overrides, swizzle_dtype, sheet)
        expected = load_expected(formula, callback, overrides, sheet)
        with contextlib.redirect_stdout(sys.stderr):  # a callback may print
            outcome = check_table(make_command_context(), result, expected)
            expected_text = callback or " ".join(str(formula).split())
            label = f"{name or format_value(result.value)} == {expected_text}"
            return _build_row(label, outcome, {}, None)

    _print_rows_and_exit(map(compare_with_expected, exprs), output_format, {})


@click.command()
@click.argument("file", default=str(TUTORIAL_PATH), metavar="[FILE.cute]")
@make_format_option()
def demo(file: str, output_format: str) -> None:
    """Run the tutorial sheet: the GPU, each table and each check."""
    sheet = load_sheet(file, {})
    sheet.file = Path(file).name

    def iter_rows() -> Iterator[_CheckRow]:
        for index, statement in enumerate(sheet.statements):
            outcome = sheet.compute_outcome(index)
            is_layout = isinstance(outcome, Result) and get_layout(outcome.value)
            if output_format == "text" and is_layout and statement.kind == "value":
                print_lines("")
                write_table(sheet.compute_result(index), statement.name, output_format)
            yield from _iter_statement_rows(sheet, index)
        if output_format == "text":
            print_lines("")

    if output_format == "text":
        print_lines(
            *detect_gpus().format_lines(),
            *([] if detect_gpus().devices else ["Compute capability: none"]),
        )
    _print_rows_and_exit(iter_rows(), output_format, build_device_fields())
