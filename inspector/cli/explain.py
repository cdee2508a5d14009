"""The `explain` command."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

from inspector.cli.options import (
    add_scope_options,
    bytes_option,
    load_sheet,
    make_format_option,
    set_option,
)
from inspector.cli.output import get_exit_status, make_command_context, print_error, print_report
from layouts.core.dtypes import require_dtype
from layouts.core.errors import LayoutError
from layouts.derivations.derive import add_byte_swizzle_step, derive_statement
from layouts.derivations.steps import Derivation
from layouts.render.export.tables import build_result_fields
from layouts.render.text.summary import format_warnings
from layouts.render.views.derivations import format_offset_coverage


def iter_derivation_lines(derivation: Derivation) -> Iterator[str]:
    """Yield the text report of `derivation`: its definition, its steps and its warnings."""
    yield derivation.expression
    if derivation.definition:
        yield f"definition: {derivation.definition}"
    number_width = len(str(len(derivation.steps)))
    for number, step in enumerate(derivation.steps, 1):
        yield ""
        yield f"{number:{number_width}}. {step.equation}"
        failure_line = step.failure and f"FAIL: {step.failure}"
        for line in filter(None, (step.explanation, format_offset_coverage(step), failure_line)):
            yield " " * (number_width + 2) + line
    if not derivation.failure and not isinstance(derivation.outcome, LayoutError):
        yield from (f"# {warning}" for warning in format_warnings(derivation.outcome))


@click.command()
@click.argument("expr")
@make_format_option()
@set_option
@bytes_option
@add_scope_options
def explain(
    expr: str, output_format: str, overrides: dict[str, Any], swizzle_dtype: str | None
) -> None:
    """Print the steps by which CuTe's definitions compute EXPR."""
    sheet = load_sheet(expr, overrides)
    context = make_command_context()
    derivation = derive_statement(sheet, sheet.find_result_index(), context)
    if swizzle_dtype:
        derivation = add_byte_swizzle_step(derivation, require_dtype(swizzle_dtype), context)
    outcome = derivation.outcome
    fields = {"layout": None} if isinstance(outcome, LayoutError) else build_result_fields(outcome)
    fields |= {
        "expression": derivation.expression,
        "definition": derivation.definition or None,
        "steps": [step.to_json() for step in derivation.steps],
        "ok": derivation.failure is None,
        "failure": derivation.failure,
    }
    print_report(output_format, fields, iter_derivation_lines(derivation))
    if isinstance(outcome, LayoutError):
        print_error(outcome)
        raise click.exceptions.Exit(get_exit_status(outcome))
    if derivation.failure or outcome.has_failed:
        raise click.exceptions.Exit(1)
