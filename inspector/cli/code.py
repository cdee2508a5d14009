"""The `code` command."""

from __future__ import annotations

from typing import Any

import click

from inspector.cli.options import (
    add_scope_options,
    bytes_option,
    evaluate_last_value,
    is_sheet_path,
    load_sheet,
    make_format_option,
    set_option,
)
from inspector.cli.output import exit_if_failed, make_command_context, print_report, print_to_stderr
from layouts.codegen.sheet_code import WRITERS, generate_sheet_code, generate_statement_code
from layouts.codegen.writer import SwizzleUnits
from layouts.core.errors import LayoutError
from layouts.core.result import Result
from layouts.frontend.snippets import convert_paste, needs_source_interpreter
from layouts.hardware.conversions import ConversionReport
from layouts.render.export.tables import build_result_fields
from layouts.render.text.code import LANGUAGES, generate_result_code
from layouts.render.text.summary import format_warnings
from layouts.sheets.sheet import Sheet


def _has_several_definitions(sheet: Sheet) -> bool:
    """Return whether `sheet` defines several names, and is neither a log nor pasted source code."""
    if sheet.is_log or (not sheet.file and needs_source_interpreter("\n".join(sheet.lines))):
        return False
    return sum(bool(statement.name) for statement in sheet.statements) > 1


def _print_sheet_code(
    sheet: Sheet, lang: str, units: SwizzleUnits | None, output_format: str
) -> None:
    """Print the code for all of `sheet`, and exit with status 1 if it lacks a definition."""
    text, errors = generate_sheet_code(sheet, lang, make_command_context(), units)
    print_report(output_format, {"lang": lang, "code": text, "errors": errors}, [text])
    print_to_stderr(*(f"error: {name} is not exported: {error}" for name, error in errors.items()))
    if errors:
        raise click.exceptions.Exit(1)


def _is_statement_value(sheet: Sheet, index: int, result: Result[object]) -> bool:
    """Return whether `result` displays the statement `index`, and not a value of pasted code."""
    if not isinstance(sheet.get_cached_outcome(index), Result):
        return False
    is_check = sheet.statements[index].kind == "check"
    return not is_check and sheet.compute_display_result(index).value == result.value


@click.command()
@click.argument("expr")
@click.option("--lang", type=click.Choice(list(LANGUAGES)), default="formula", show_default=True)
@click.option(
    "--all/--last",
    "exports_all",
    default=None,
    help="With --lang dsl or cpp: every definition, or the last value. Default: all of a file.",
)
@click.option(
    "--units",
    type=click.Choice(["bytes", "elements"]),
    help="The units of a declared swizzle. Default: bytes for a pointer or a descriptor.",
)
@make_format_option()
@set_option
@bytes_option
@add_scope_options
def code(
    expr: str,
    lang: str,
    exports_all: bool | None,
    units: SwizzleUnits | None,
    output_format: str,
    overrides: dict[str, Any],
    swizzle_dtype: str | None,
) -> None:
    """Print the index arithmetic of EXPR, its constructor, or the shuffles of a conversion."""
    if (exports_all or units) and lang not in WRITERS:
        raise LayoutError(f"{'--all' if exports_all else '--units'} requires --lang dsl or cpp")
    if exports_all and swizzle_dtype:
        raise LayoutError("--bytes applies to one value; write as_bytes(layout, dtype) instead")
    sheet = load_sheet(expr, overrides)
    index = sheet.find_result_index()
    if exports_all is None and lang in WRITERS and not swizzle_dtype:
        exports_all = (is_sheet_path(expr) or expr == "-") and _has_several_definitions(sheet)
        if exports_all and isinstance(outcome := sheet.compute_outcome(index), Result):
            exports_all = not isinstance(outcome.report, ConversionReport)
    if exports_all:
        _print_sheet_code(sheet, lang, units, output_format)
        return
    _, result = evaluate_last_value(expr, overrides, swizzle_dtype, sheet)
    is_declaration = lang in WRITERS and not isinstance(result.report, ConversionReport)
    if is_declaration and not swizzle_dtype and not _is_statement_value(sheet, index, result):
        # Pasted source code: `result` has only one operand of an atom, and its sheet has the atom.
        values = {name: str(value) for name, value in overrides.items()}
        text = convert_paste("\n".join(sheet.lines), make_command_context(), values).text
        sheet = load_sheet(text, overrides)
        index = sheet.find_result_index()
        sheet.compute_outcome(index)
    if is_declaration and _is_statement_value(sheet, index, result):
        text = generate_statement_code(sheet, index, lang, make_command_context(), units)
    else:
        text = generate_result_code(result, lang, units)
    print_report(output_format, build_result_fields(result) | {"lang": lang, "code": text}, [text])
    print_to_stderr(*format_warnings(result))
    exit_if_failed(result)
