"""Evaluation of `check` statements, and the operations for formulas and claims."""

from __future__ import annotations

from dataclasses import dataclass

from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.atoms.atom import Atom
from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import format_tuple, get_leaves
from layouts.core.layout import Layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.properties import analyze_injectivity
from layouts.core.report import Report, ReportLine, ReportStatus, make_report_lines
from layouts.core.result import LawOutcome, Result, make_info
from layouts.core.table import Table
from layouts.core.tensor import get_layout, get_tile
from layouts.descriptors.verdicts import LegalityReport, RuleViolation
from layouts.formulas.callback import CallbackTable, get_output_notes
from layouts.formulas.comparison import Mismatch
from layouts.formulas.formula import Callback, Formula
from layouts.formulas.inference import infer_layout
from layouts.formulas.validation import Validation, validate_table
from layouts.hardware.access_costs import AccessCost
from layouts.hardware.conversions import ConversionReport
from layouts.sheets.value_types import is_formula, to_formula, to_layout, to_table
from layouts.tiling.raster import LaunchOrder, Raster, build_launch_order

GROUP = "Formulas"
_CONVERT_HINT = (
    "both operands are thread-value layouts: convert(a, b) reports the data movement between "
    "them, and check local(convert(a, b)) asserts that it stays within each thread"
)


@dataclass(frozen=True)
class ClaimReport(Report):
    """The boolean outcome `ok` of a claim, with its explanation in `grounds`."""

    ok: bool
    grounds: str

    kind = "claim"

    @property
    def status(self) -> ReportStatus:
        return "passed" if self.ok else "failed"

    @property
    def verdict(self) -> str:
        return "PASS" if self.ok else f"FAIL: {self.grounds}"

    @property
    def headline(self) -> str:
        return f"{'yes' if self.ok else 'no'}: {self.grounds}"

    @property
    def brief(self) -> str:
        return "yes" if self.ok else "no"

    def explain_failure(self) -> list[str]:
        return []

    def _get_json_fields(self) -> dict[str, object]:
        return {"ok": self.ok, "grounds": self.grounds}


@dataclass(frozen=True)
class CheckReport(Report):
    """The report of a `check` statement. `wanted`, a JSON key, is False for `!=`.

    `broken_law` is a law that was violated in computing either operand; it fails any check.
    """

    outcome: Validation | ClaimReport
    wanted: bool = True
    broken_law: LawOutcome | None = None
    # both operands are thread-value layouts, so no stride is suggested
    is_thread_value: bool = False

    kind = "check"

    @property
    def ok(self) -> bool:
        return self.outcome.ok == self.wanted and not self.broken_law

    @property
    def status(self) -> ReportStatus:
        return "passed" if self.ok else "failed"

    @property
    def validation(self) -> Validation | None:
        return self.outcome if isinstance(self.outcome, Validation) else None

    @property
    def cells(self) -> int | None:
        return None if self.validation is None else self.validation.cells

    @property
    def mismatches(self) -> int | None:
        return None if self.validation is None else self.validation.mismatches

    @property
    def first(self) -> Mismatch | None:
        return None if self.validation is None else self.validation.first

    @property
    def passing_layout(self) -> Layout | None:
        diagnosis = None if self.ok or self.validation is None else self.validation.diagnosis
        return diagnosis.layout if diagnosis else None

    @property
    def headline(self) -> str:
        if self.broken_law:
            return f"FAIL: {self.broken_law.text}"
        if self.outcome.ok and not self.wanted:
            return "FAIL: a mismatch was expected, but every cell is equal"
        return self.outcome.verdict

    @property
    def brief(self) -> str:
        return "FAIL" if not self.ok else "PASS" if self.wanted else "PASS: differs"

    def get_details(self) -> list[ReportLine]:
        if self.broken_law or self.outcome.ok:
            return []
        if self.wanted and self.is_thread_value:
            return make_report_lines("Why", *self.outcome.explain_failure()[:1], _CONVERT_HINT)
        if self.wanted:
            return make_report_lines("Why", *self.outcome.explain_failure())
        summary = "" if self.validation is None else f" ({self.validation.mismatch_summary})"
        return make_report_lines("Why", f"the check expects a mismatch{summary}")

    def _get_json_fields(self) -> dict[str, object]:
        return {
            "ok": self.ok,
            "wanted": self.wanted,
            "broken_law": self.broken_law,
            "cells": self.cells,
            "mismatches": self.mismatches,
            "first": self.first
            and {
                "coordinate": self.first.coordinate,
                "expected": self.first.expected,
                "actual": self.first.actual,
            },
            "passing_layout": self.passing_layout,
        }


def build_expected_table(
    actual: Table, expected: object, context: Context = BLOCKING_CONTEXT
) -> Table:
    """Convert `expected`, a formula, a callback or a table, to a table to compare with `actual`."""
    if isinstance(expected, Table):
        return get_layout(expected) or expected
    if isinstance(expected, Callback):
        return expected.compute_table(context, actual.extents, actual.profile)
    if callable(expected):
        return CallbackTable(expected, actual.extents, actual.profile)
    formula = to_formula(expected)
    if isinstance(actual, Raster | LaunchOrder) and isinstance(formula.body, tuple):
        return build_launch_order(actual.extents[1], actual.extents[0], formula)
    if formula.parameters is None and not isinstance(actual, Raster | LaunchOrder):
        _reject_grid_variables(formula)
    return formula.to_table(actual.extents)


def _reject_grid_variables(formula: Formula) -> None:
    """Raise `LayoutError` if `formula` uses `x` or `y`, which exist only on a launch grid."""
    if {"x", "y"} & set(formula.variables):
        raise LayoutError(
            "x and y index modes only of a launch grid; use row and col, or lambda x, y: ..."
        )


def check_comparison(
    context: Context, left: Result[object], right: Result[object], expects_equal: bool
) -> Result[object]:
    """Evaluate `check left == right`, or `check left != right` if `expects_equal` is False."""
    if is_formula(left.value) or (isinstance(right.value, Table) and isinstance(left.value, int)):
        left, right = right, left
    if is_formula(left.value):
        raise LayoutError(
            "one operand of a check must be a layout or a table, which defines the shape"
        )
    if all(isinstance(leaf, int) for leaf in get_leaves((left.value, right.value))):
        explanation = f"expected {format_tuple(right.value)}, got {format_tuple(left.value)}"
        check = CheckReport(
            ClaimReport(left.value == right.value, explanation),
            expects_equal,
            left.broken_law or right.broken_law,
        )
        return Result(left.value, report=check).inherit_notes([left, right])
    actual, expected = to_table(left.value), right.value
    if isinstance(expected, tuple) and not is_formula(expected):
        expected = to_layout(expected)
    return check_table(
        context, Result(actual).inherit_notes([left, right]), expected, expects_equal
    )


def check_table(
    context: Context, actual: Result[object], expected: object, expects_equal: bool = True
) -> Result[Table]:
    """Compare every cell of `actual` with `expected`, and attach a `CheckReport`."""
    table = get_layout(actual.value) or to_table(actual.value)
    expected_table = build_expected_table(table, expected, context)
    validation = validate_table(table, expected_table, context.report_progress)
    is_thread_value = bool(get_tile(actual.value) and get_tile(expected))
    report = CheckReport(validation, expects_equal, actual.broken_law, is_thread_value)
    return Result(table, tuple(get_output_notes(expected_table)), report=report).inherit_notes(
        [actual]
    )


def check_claim(result: Result[object]) -> Result[object]:
    """Evaluate a `check` that has no comparison, whose `result` must have a `ClaimReport`."""
    if not isinstance(result.report, ClaimReport):
        raise LayoutError("a check needs == or !=, or a claim such as one_to_one(layout)")
    return Result(
        result.value, report=CheckReport(result.report, True, result.broken_law)
    ).inherit_notes([result])


@operation(GROUP, "infer((4,8), ((row/2)*2+col/4)*8+(row%2)*4+col%4)", PreservedAttributes.NONE)
def infer(context: Context, shape: Table, formula: object = None) -> Result[Layout]:
    """The simplest layout that equals a formula over a shape, or a table."""
    table = shape if formula is None else build_expected_table(shape, formula, context)
    layout = infer_layout(table, context.report_progress)
    return Result(layout, (make_info(f"verified on all {layout.size} cells"),))


@operation(GROUP, "tabulate((4,4), row*4 + (col ^ row))", PreservedAttributes.NONE)
def tabulate(context: Context, shape: Layout, formula: Formula | Callback) -> Result[Table]:
    """The table of a formula's values over a shape."""
    if isinstance(formula, Callback):
        table = formula.compute_table(context, shape.extents, None)
        return Result(table, tuple(get_output_notes(table)))
    return Result(build_expected_table(shape, formula))


@operation(GROUP, "one_to_one((4,4):(1,3))", PreservedAttributes.ALL)
def one_to_one(table: Table) -> Result[Table]:
    """For `check`: the layout is injective, so no two coordinates map to the same offset."""
    if isinstance(table, LaunchOrder):
        return Result(
            table,
            report=ClaimReport(
                not table.violation, table.violation or "each tile has exactly one block"
            ),
        )
    distinct_count, collision = analyze_injectivity(get_layout(table) or table)
    if distinct_count is None and collision is None:
        raise LayoutError(f"the table has {table.size:,} cells, too many for one_to_one to test")
    return Result(
        table, report=ClaimReport(not collision, str(collision or "all cells are distinct"))
    )


@operation("Memory", "ideal(banks(32:33, f32))", PreservedAttributes.ALL)
def ideal(cost: Result[object]) -> Result[object]:
    """For `check`: `banks` reports no conflict, or `coalescing` reports no excess sector."""
    report = cost.report
    if report is None or report.status not in ("ideal", "costly"):
        raise LayoutError("ideal takes the result of banks or coalescing")
    return Result(cost.value, report=ClaimReport(report.status == "ideal", report.headline))


@operation("Memory", "legal(wgmma(Sw<3,3,3> o (64,64):(64,1), f16))", PreservedAttributes.ALL)
def legal(result: Result[object]) -> Result[object]:
    """For `check`: a result of `tma`, `wgmma`, `tensor_map`, `tmem`, `smem_usage` or `banks`, or a
    TMA atom, satisfies the hardware's constraints.
    """
    verdict = result.value.legality_result or result if isinstance(result.value, Atom) else result
    if not isinstance(verdict.report, LegalityReport | AccessCost):
        raise LayoutError(
            "legal takes the result of tma, wgmma, tensor_map, tmem, smem_usage or banks"
        )
    explanation = "; ".join(
        verdict.report.format_lines()[: 1 + isinstance(verdict.report, RuleViolation)]
    )
    return Result(verdict.value, report=ClaimReport(verdict.report.status != "failed", explanation))


@operation(
    "Conversions",
    "local(convert((32,(2,2)):(1,(32,64)), (32,(2,2)):(1,(64,32))))",
    PreservedAttributes.ALL,
)
def local(conversion: Result[object]) -> Result[object]:
    """For `check`: a result of `convert` moves no element between threads."""
    report = conversion.report
    if not isinstance(report, ConversionReport):
        raise LayoutError("local takes the result of convert")
    explanation = report.headline + ("" if report.is_local else f"; {report.witness}")
    return Result(conversion.value, report=ClaimReport(report.is_local, explanation))
