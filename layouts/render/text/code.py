"""Source code for a result: index arithmetic, constructors, Triton layouts or CUDA shuffles."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from layouts.codegen.sheet_code import (
    WRITERS,
    generate_sheet_code,
    generate_statement_code,
    generate_value_code,
)
from layouts.codegen.writer import SwizzleUnits
from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.core.linear_layout import LinearLayout
from layouts.core.result import Result
from layouts.core.tensor import LayoutWrapper, get_layout
from layouts.formulas import index_code
from layouts.hardware.conversions import ConversionReport
from layouts.sheets.sheet import Sheet
from layouts.sheets.value_types import to_layout
from layouts.triton.printer import generate_triton_code

LANGUAGES = index_code.LANGUAGES | {"triton": "Gluon layout and TTGIR type"}


def get_code_languages(result: Result[object]) -> dict[str, str]:
    """Return the languages to offer for `result`, each mapped to its title."""
    if isinstance(result.report, ConversionReport):
        return {"cpp": "CUDA shuffles"} if result.report.moves in ("registers", "lanes") else {}
    if isinstance(result.value, LinearLayout):
        return {"triton": LANGUAGES["triton"]}
    return LANGUAGES if get_layout(result.value) else {}


def generate_result_code(
    result: Result[object], language: str, units: SwizzleUnits | None = None
) -> str:
    """Return `result` as code in `language`, or raise LayoutError if it has no such form.

    `units` forces the units of the swizzle in a declaration.
    """
    value, report = result.value, result.report
    if isinstance(report, ConversionReport):
        if language != "cpp":
            raise LayoutError("a layout conversion is generated only as CUDA; pass --lang cpp")
        if report.code is None:
            raise LayoutError(
                f"cannot generate shuffles: {report.strategy.failure_reason or report.headline}"
            )
        return report.code
    if language == "triton":
        return generate_triton_code(
            value if isinstance(value, LayoutWrapper | LinearLayout) else to_layout(value)
        )
    if language in WRITERS:
        return generate_value_code(result, language, units)
    return index_code.generate_code(to_layout(value), language)


class CodeExport(NamedTuple):
    """One item of an export menu. `generate_code` may raise LayoutError."""

    title: str
    language: str
    generate_code: Callable[[Context], str]


def get_code_exports(
    result: Result[object], sheet: Sheet | None = None, index: int = 0
) -> list[CodeExport]:
    """Return the code exports of `result`, which displays the statement `index` of `sheet`.

    An atom is displayed as one of its operands, so its constructor requires `sheet`.
    """

    def generate_code(language: str, context: Context) -> str:
        is_declaration = language in WRITERS and not isinstance(result.report, ConversionReport)
        if sheet and is_declaration and sheet.statements[index].kind != "check":
            return generate_statement_code(sheet, index, language, context)
        return generate_result_code(result, language)

    def generate_whole_sheet(sheet: Sheet, language: str, context: Context) -> str:
        return generate_sheet_code(sheet, language, context).text

    languages = {} if result.broken_law else get_code_languages(result)
    exports = [
        CodeExport(title, language, partial(generate_code, language))
        for language, title in languages.items()
    ]
    if sheet and len(sheet.statements) > 1:
        exports += [
            CodeExport(title, language, partial(generate_whole_sheet, sheet, language))
            for language, title in (("cpp", "Sheet as C++ CuTe"), ("dsl", "Sheet as CuTe DSL"))
        ]
    return exports
