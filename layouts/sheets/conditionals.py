"""Python's conditional expression, with its comparisons and logical operators.

A constant condition selects one branch, of any type, and the other is never evaluated. A condition
with variables gives a formula, whose branches are evaluated only at the cells that take them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from layouts.core.errors import LayoutError
from layouts.core.result import Result
from layouts.formulas.formula import Term, make_binary_term, make_term
from layouts.sheets.value_types import format_value, to_int, unwrap_singleton
from layouts.syntax import ast

# Evaluates a node. The flag is set if only some cells evaluate it, which defers arithmetic errors.
type NodeEvaluator = Callable[[ast.Node, bool], Result[object]]
type _Branch = Callable[[bool], Result[object]]


def evaluate_conditional(
    evaluate: NodeEvaluator, node: ast.Conditional | ast.Condition, is_guarded: bool
) -> Result[object]:
    """Return the result of `node`. `is_guarded` is the flag to pass to `evaluate`."""
    if isinstance(node, ast.Conditional):
        return _select_branch(
            evaluate(node.condition, is_guarded),
            partial(evaluate, node.true_value),
            partial(evaluate, node.false_value),
            is_guarded,
        )
    first, symbol = evaluate(node.operands[0], is_guarded), node.operators[0]
    if symbol == "not":
        return _compare_operands("==", first, Result(0))
    remainder = ast.Condition(node.position, node.operators[1:], node.operands[1:])
    evaluate_rest = partial(evaluate, remainder if remainder.operators else node.operands[1])
    if symbol == "or":
        return _select_branch(first, lambda _: first, evaluate_rest, is_guarded)
    if symbol != "and":  # `a < b < c` is `a < b and b < c`
        first = _compare_operands(symbol, first, evaluate(node.operands[1], is_guarded))
        if not remainder.operators:
            return first
    return _select_branch(first, evaluate_rest, lambda _: Result(0), is_guarded)


def _to_operand(value: object) -> int | Term:
    value = unwrap_singleton(value)
    return value if isinstance(value, Term) else to_int(value)


def _compare_operands(symbol: str, left: Result[object], right: Result[object]) -> Result[object]:
    term = make_binary_term(symbol, _to_operand(left.value), _to_operand(right.value))
    return Result(term).inherit_notes([left, right])


def _select_branch(
    condition: Result[object], true_branch: _Branch, false_branch: _Branch, is_guarded: bool
) -> Result[object]:
    """Return the branch that a constant `condition` selects, or else a formula of both."""
    term = _to_operand(condition.value)
    if isinstance(term, int):
        return (true_branch if term else false_branch)(is_guarded).inherit_notes([condition])
    branches = true_branch(True), false_branch(True)
    value = _merge_branches(term, branches[0].value, branches[1].value)
    return Result(value).inherit_notes([condition, *branches])


def _merge_branches(condition: Term, true_value: object, false_value: object) -> object:
    """Return the term that selects between the values, or a tuple of terms for coordinates."""
    values = unwrap_singleton(true_value), unwrap_singleton(false_value)
    match values:
        case (int() | Term() as first, int() | Term() as second):
            return make_term("if", condition, first, second)
        case (tuple() as firsts, tuple() as seconds) if len(firsts) == len(seconds):
            return tuple(map(partial(_merge_branches, condition), firsts, seconds))
    descriptions = (
        f"a tuple of {len(value)}" if isinstance(value, tuple) else format_value(value)
        for value in values
    )
    raise LayoutError(
        "the condition depends on the coordinate, so both branches must be integers, or tuples "
        f"of equal length, not {' and '.join(descriptions)}"
    )
