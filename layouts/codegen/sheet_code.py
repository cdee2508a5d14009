"""The code for one value of a sheet, or for all of its definitions."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from layouts.atoms.atom import Atom, AtomOption, CopyAtom
from layouts.codegen.cpp_writer import CppWriter
from layouts.codegen.dsl_writer import DslWriter
from layouts.codegen.expressions import NO_USE, Expression, ExpressionBuilder, LayoutUse
from layouts.codegen.tma_calls import find_tma_call
from layouts.codegen.writer import CodeWriter, SwizzleUnits
from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.core.result import Result
from layouts.core.tensor import get_dtype
from layouts.descriptors.verdicts import LegalityReport
from layouts.sheets.sheet import Sheet
from layouts.sheets.value_types import TorchSize, is_shape, to_layout

WRITERS: dict[str, type[CodeWriter]] = {"dsl": DslWriter, "cpp": CppWriter}
# The operations that report on their arguments, and construct nothing that a kernel declares.
_ANALYSES = {"banks", "coalescing", "wgmma", "tmem", "smem_usage", "ideal", "legal", "local"}
_ANALYSES |= {"owners", "convert", "one_to_one", "require_copy"}


class SheetCode(NamedTuple):
    """The `text` for a sheet. `errors` maps each definition that it lacks to the reason."""

    text: str
    errors: dict[str, str]


def _write_single_value(
    expression: Expression,
    language: str,
    units: SwizzleUnits | None,
    use: LayoutUse = NO_USE,
) -> str:
    """Return the code for `expression` alone, in a variable that is named after its kind."""
    value, name = expression.value, "layout"
    if find_tma_call(expression):
        name = "tma"
    elif isinstance(value, Atom):
        kind = value.entry.kind
        name = f"tiled_{kind}" if value.is_tiled else f"{kind}_atom"
        name = name if value.thread_index is None else f"thr_{kind}"
    else:
        if isinstance(expression.result.report, LegalityReport) and expression.function != "tmem":
            use = LayoutUse(get_dtype(value), has_descriptor=True)
        if isinstance(value, int | TorchSize) or is_shape(value):
            expression = Expression(Result(to_layout(value)))
    lines = WRITERS[language](units).write_declaration(name, expression, None, use)
    return "\n".join(lines)


def generate_value_code(
    result: Result[object], language: str, units: SwizzleUnits | None = None
) -> str:
    """Return the code that constructs `result` in `language`, or raise LayoutError.

    `units` forces the units of a layout's swizzle.
    """
    return _write_single_value(Expression(result), language, units)


def _build_expressions(builder: ExpressionBuilder) -> None:
    """Build every statement that has a value, to find the layouts that descriptors address."""
    for index in range(len(builder.sheet.statements)):
        with contextlib.suppress(LayoutError):
            builder.build_statement(index)


def generate_statement_code(
    sheet: Sheet, index: int, language: str, context: Context, units: SwizzleUnits | None = None
) -> str:
    """Return the code that constructs the statement `index` of `sheet`, or raise LayoutError."""
    builder = ExpressionBuilder(sheet, context)
    expression = builder.build_statement(index)
    _build_expressions(builder)
    definition = index if expression.definition is None else expression.definition
    use = builder.uses.get(index) or builder.uses.get(definition, NO_USE)
    return _write_single_value(expression, language, units, use)


def _is_incomplete_op(expression: Expression) -> bool:
    """Return whether `expression` is an option, or a copy op that has no element type yet."""
    is_copy_op = isinstance(expression.value, CopyAtom) and expression.op_arguments is not None
    return is_copy_op or isinstance(expression.value, AtomOption)


def generate_sheet_code(
    sheet: Sheet, language: str, context: Context, units: SwizzleUnits | None = None
) -> SheetCode:
    """Return the code that declares each value of `sheet` under its name, in order.

    Checks and analyses are omitted. A comment replaces each value that `language` cannot
    construct. Raise the error of the first definition that has no value.
    """
    builder, writer = ExpressionBuilder(sheet, context), WRITERS[language](units)
    _build_expressions(builder)
    lines, analysis_names, op_names, errors = [], [], [], {}
    indices = range(len(sheet.statements))
    used_indices = {used for index in indices for used in sheet.get_dependencies(index).values()}
    for index, statement in enumerate(sheet.statements):
        if statement.kind == "check" or statement.is_commented or sheet.is_noise(index):
            continue
        expression = builder.build_statement(index)
        name = statement.name or f"line_{statement.first_line + 1}"
        if expression.function in _ANALYSES:
            analysis_names.append(name)
            continue
        if index in used_indices and _is_incomplete_op(expression):
            op_names.append(name)
            continue
        try:
            lines += writer.write_declaration(
                name, expression, index, builder.uses.get(index, NO_USE)
            )
        except LayoutError as error:
            errors[name] = error.message
            lines.append(writer.format_comment(f"{name} is not exported: {error.message}"))
    for heading, names in (
        ("These ops are inlined where they are used", op_names),
        ("These analyses have no code", analysis_names),
    ):
        if names:
            lines.append(writer.format_comment(f"{heading}: {', '.join(names)}"))
    return SheetCode("\n".join(lines), errors)
