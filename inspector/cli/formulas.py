"""The `infer` command."""

from __future__ import annotations

import contextlib
import re
import sys
from pathlib import Path
from typing import Any

import click

from inspector.cli.check import load_expected
from inspector.cli.options import (
    callbacks_option,
    load_callback_file,
    make_format_option,
    set_option,
)
from inspector.cli.output import ProgressPrinter, make_command_context, print_report
from layouts.core import limits
from layouts.core.errors import LayoutError, NoLayoutError
from layouts.core.layout import Layout
from layouts.core.result import Result, make_info
from layouts.core.table import Table
from layouts.formulas.inference import infer_layout
from layouts.formulas.table_text import HEADER_MODES, find_header_alternatives, parse_table
from layouts.render.export.tables import build_result_fields
from layouts.render.text.summary import format_warning
from layouts.sheets.checks import build_expected_table
from layouts.sheets.sheet import Sheet
from layouts.sheets.value_types import to_int_tuple, to_layout
from layouts.syntax.file_types import read_text_file


def _infer_from_table_file(file: str, headers: str | None) -> Result[Layout]:
    """Return the layout inferred from the table of offsets in `file`.

    If no layout matches, raise NoLayoutError. If one would match without the first row or column
    and `headers` is None, raise a LayoutError that suggests `--headers` instead.
    """
    table, notes = parse_table(read_text_file(file, limits.MAX_TABLE_BYTES), headers)
    try:
        return Result(infer_layout(table, ProgressPrinter()), notes)
    except NoLayoutError as error:
        alternatives = {} if headers else find_header_alternatives(table)
        matching_flags = [
            f"--headers {header_mode}"
            for header_mode, stripped_table in alternatives.items()
            if _has_layout(stripped_table)
        ]
        if not matching_flags:
            parse_notes = "; ".join(note.text for note in notes)
            raise NoLayoutError(f"{error.message} ({parse_notes})") from None
    raise LayoutError(
        "the first row or column may be index headers: a layout matches the table only without "
        f"them. Pass {', '.join(matching_flags)} or --headers none"
    )


def _has_layout(table: Table) -> bool:
    """Return whether a layout can be inferred for `table`."""
    try:
        infer_layout(table)
    except NoLayoutError:
        return False
    return True


@click.command()
@click.option("--shape", metavar="4,8", help="The shape for a formula or a callback.")
@click.option("--formula", metavar="F")
@click.option("--callback", metavar="FILE.py:FUNC")
@click.option("--table", metavar="FILE", help="A table of offsets; - is standard input.")
@click.option(
    "--headers",
    type=click.Choice(HEADER_MODES),
    help="Which of the first row and column are index headers.",
)
@make_format_option()
@set_option
@callbacks_option
def infer(
    shape: str | None,
    formula: str | None,
    callback: str | None,
    table: str | None,
    headers: str | None,
    output_format: str,
    overrides: dict[str, Any],
    callback_path: Path | None,
) -> None:
    """Find the simplest layout for a formula, a callback or a table."""
    has_mapping = formula is not None or callback is not None
    if (shape is not None, has_mapping) != (table is None,) * 2:
        raise LayoutError("pass --shape with --formula or --callback, or only --table")
    try:
        if table is not None:
            result = _infer_from_table_file(table, headers)
        else:
            shape_sheet = Sheet(
                f"({re.sub(r'(?<=[0-9])[x×](?=[0-9])', ',', str(shape))},)", overrides
            )
            value = to_int_tuple(shape_sheet.compute_result(shape_sheet.find_result_index()).value)
            domain = to_layout(value[0] if isinstance(value, tuple) and len(value) == 1 else value)
            scope = Sheet("", callbacks=load_callback_file(callback_path))
            with contextlib.redirect_stdout(sys.stderr):  # a callback may print
                mapping = load_expected(formula, callback, overrides, scope)
                expected = build_expected_table(domain, mapping, make_command_context())
                result = Result(infer_layout(expected, ProgressPrinter()))
    except NoLayoutError as error:
        print_report(output_format, {"layout": None, "reason": error.message}, [error.message])
        raise click.exceptions.Exit(1) from None
    result = Result(
        result.value, (make_info(f"verified on all {result.value.size} cells"), *result.notes)
    )
    notes = (note.text if note.level == "info" else format_warning(note) for note in result.notes)
    print_report(
        output_format,
        build_result_fields(result),
        [result.value.text, *(f"# {note}" for note in notes)],
    )
