"""The calls of layout operations that a sheet statement makes, with their evaluated arguments."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.core.operation import Operation
from layouts.core.result import Result
from layouts.core.tensor import get_layout
from layouts.derivations.definitions import DEFINITIONS
from layouts.sheets.calls import bind_arguments, find_operation, normalize_cpp_call
from layouts.sheets.coercion import coerce_argument
from layouts.sheets.constructors import compose_chain
from layouts.sheets.evaluator import SheetEvaluator
from layouts.sheets.evaluator_protocol import CallArgument
from layouts.sheets.sheet import Outcome, Sheet
from layouts.syntax import ast
from layouts.syntax.parser import parse_expression

# The operations of these groups take only integers, tuples and layouts.
_ALGEBRA_GROUPS = ("Regroup", "Slice", "Sizes and coordinates")


class Call(NamedTuple):
    """A call of `operation` with the converted `arguments`, and its `outcome`."""

    operation: Operation
    arguments: inspect.BoundArguments
    outcome: Outcome


@dataclass(frozen=True)
class _RecordingEvaluator(SheetEvaluator):
    """An evaluator that appends each call of the algebra to `calls`, innermost first."""

    calls: list[Call] = field(default_factory=list)

    def evaluate_node(self, node: ast.Node) -> Result[object]:
        if not (isinstance(node, ast.Infix) and {symbol for symbol, _ in node.operators} == {"o"}):
            return super().evaluate_node(node)
        first, *others = self.evaluate_all(node.operands)
        if not get_layout(first.value):  # a swizzle, a pointer or an offset
            return compose_chain(self.context, [first, *others])
        rhs = compose_chain(self.context, others)
        return self.call_operation("composition", [(None, first), (None, rhs)])

    def call_operation(
        self, name: str, arguments: list[CallArgument], templates: Sequence[ast.Node] = ()
    ) -> Result[object]:
        operation = find_operation(name)
        if operation.name not in DEFINITIONS and operation.group not in _ALGEBRA_GROUPS:
            return super().call_operation(name, arguments, templates)
        operation, arguments = normalize_cpp_call(self, operation, list(templates), arguments)
        arguments = [
            (key, item if isinstance(item, Result) else self.evaluate_node(item))
            for key, item in arguments
        ]
        outcome: Outcome
        try:
            outcome = super().call_operation(operation.name, arguments)
        except LayoutError as error:
            outcome = error
        with contextlib.suppress(LayoutError):  # an argument of the wrong type has no derivation
            self.calls.append(Call(operation, _convert_arguments(operation, arguments), outcome))
        if isinstance(outcome, LayoutError):
            raise outcome
        return outcome


def _convert_arguments(
    operation: Operation, arguments: list[CallArgument]
) -> inspect.BoundArguments:
    """Return the evaluated `arguments`, converted to the parameter types of `operation`."""
    bound = bind_arguments(operation, arguments)
    for key, item in bound.arguments.items():
        parameter = operation.parameters.parameters[key]
        bound.arguments[key] = (
            tuple(coerce_argument(result, parameter.annotation) for result in item)
            if parameter.kind is parameter.VAR_POSITIONAL
            else coerce_argument(item, parameter.annotation)
        )
    return bound


def record_calls(sheet: Sheet, index: int, context: Context) -> tuple[list[Call], Outcome]:
    """Evaluate the statement `index` of `sheet`, and return its calls and its outcome.

    A name stands for its definition, a failed operand for the statement that failed, and a
    comparison for the first of its sides that calls an operation.
    """
    outcome = sheet.compute_outcome(index, context)
    statement = sheet.statements[index]
    try:
        tree = parse_expression(statement.source)
    except LayoutError:
        return [], outcome
    dependencies = sheet.get_dependencies(index)
    for dependency in dependencies.values():
        operand = sheet.compute_outcome(dependency, context)
        if isinstance(operand, LayoutError) or operand.broken_law:
            return record_calls(sheet, dependency, context)
    for node in (tree.left, tree.right) if isinstance(tree, ast.Comparison) else (tree,):
        if (definition := dependencies.get(tuple(ast.get_qualified_name(node)))) is not None:
            calls, node_outcome = record_calls(sheet, definition, context)
        else:
            calls, node_outcome = _evaluate_with_recorder(sheet, index, node, context)
        if calls:
            # The sheet's error has the source position.
            are_errors = isinstance(outcome, LayoutError) and isinstance(node_outcome, LayoutError)
            return calls, outcome if are_errors else node_outcome
    return [], outcome


def _evaluate_with_recorder(
    sheet: Sheet, index: int, node: ast.Node, context: Context
) -> tuple[list[Call], Outcome]:
    """Return the calls and the outcome of `node`, a part of the statement `index` of `sheet`."""
    placeholders, dynamic_values = sheet.number_placeholders(index, sheet.find_placeholders(index))
    inputs = sheet.collect_inputs(index, context)
    evaluator = _RecordingEvaluator(context, inputs, placeholders, dynamic_values)
    try:
        return evaluator.calls, evaluator.evaluate_node(node)
    except LayoutError as error:
        return evaluator.calls, error
