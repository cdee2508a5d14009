"""A sheet's values with the constructor calls that built them, which the values do not retain."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from layouts.atoms.atom import Atom
from layouts.core.context import Context
from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.layout import Layout
from layouts.core.result import Result
from layouts.core.tensor import ThreadValueLayout, get_dtype
from layouts.descriptors.tma import TensorMapReport
from layouts.sheets.calls import find_operation
from layouts.sheets.evaluator import SheetEvaluator, is_atom_name
from layouts.sheets.sheet import Sheet
from layouts.syntax import ast
from layouts.syntax.parser import parse_expression

# The forms that return their first argument, with any others as its template arguments.
_ATOM_WRAPPERS = ("MMA_Atom", "make_mma_atom", "MMA_Traits", "Copy_Traits", "decltype")
# The parameters that take a shared-memory layout which a descriptor addresses.
_DESCRIPTOR_PARAMETERS = ("smem", "slayout", "smem_layout")


class LayoutUse(NamedTuple):
    """The element type of a layout's accesses, and whether TMA or a tensor core makes one."""

    dtype: DType | None = None
    has_descriptor: bool = False


NO_USE = LayoutUse()


@dataclass(frozen=True, eq=False)
class Expression:
    """A `result`, and the call of the operation `function` on `arguments` that computed it.

    `function` is empty for any other value. `arguments` is keyed by parameter name, and a variadic
    argument by its position among its kind: "0", "1". `op_arguments` are the (keyword, value) pairs
    with which an atom's op is written. `definition` is the index of the statement that names the
    value.
    """

    result: Result[object]
    function: str = ""
    arguments: Mapping[str, Expression] = field(default_factory=dict)
    op_arguments: tuple[tuple[str | None, object], ...] | None = None
    definition: int | None = None

    @property
    def value(self) -> object:
        return self.result.value

    def get_argument(self, *names: str) -> Expression | None:
        """Return the argument for the first of the parameter `names` that has one, or None."""
        return next((self.arguments[name] for name in names if name in self.arguments), None)


class ExpressionBuilder:
    """Builds the `Expression` of each statement of `sheet`.

    `uses` maps the index of a statement to the way in which the statements built so far access its
    layout.
    """

    def __init__(self, sheet: Sheet, context: Context) -> None:
        self.sheet, self.context = sheet, context
        self.uses: dict[int, LayoutUse] = {}
        self._expressions: dict[int, Expression] = {}

    def build_statement(self, index: int) -> Expression:
        """Return the expression of the statement `index`, or raise its error."""
        if override := self.sheet.overrides.get((self.sheet.statements[index].name or "",)):
            return Expression(override)
        result = self.sheet.compute_result(index, self.context)
        pending = [index]  # explicit, so that a long dependency chain needs no recursion
        while pending:
            dependencies = self.sheet.get_dependencies(current := pending[-1]).values()
            if missing := [other for other in dependencies if other not in self._expressions]:
                pending += missing
            elif pending.pop() not in self._expressions:
                self._expressions[current] = self._build_root(current)
        return replace(self._expressions[index], result=result)

    def _build_root(self, index: int) -> Expression:
        outcome = self.sheet.compute_outcome(index, self.context)
        if isinstance(outcome, LayoutError):
            return Expression(Result(None))
        tree = parse_expression(self.sheet.statements[index].source)
        evaluator = SheetEvaluator(
            self.context, self.sheet.collect_inputs(index, self.context), {}, {}
        )
        expression = self._build_node(tree, index, evaluator, outcome)
        is_tuned_for_descriptor = expression.function == "tune" and any(
            _requires_descriptor(name, argument.value)
            for name, argument in expression.arguments.items()
        )
        if is_tuned_for_descriptor or isinstance(outcome.report, TensorMapReport):
            self._record_use(replace(expression, definition=index), expression, has_descriptor=True)
        return replace(expression, result=outcome)

    def _record_use(self, layout: Expression, call: Expression, has_descriptor: bool) -> None:
        """Record that `call` accesses `layout`, and so the layouts that it slices or tiles."""
        values = [call.value, *(argument.value for argument in call.arguments.values())]
        dtypes = (value if isinstance(value, DType) else get_dtype(value) for value in values)
        dtype = next(filter(None, dtypes), None)
        current: Expression | None = layout
        while current and dtype:
            if current.definition is not None and (
                has_descriptor or current.definition not in self.uses
            ):
                self.uses[current.definition] = LayoutUse(dtype, has_descriptor)
            is_derived = current.function in ("slice_", "tile_to_shape", "tile_to_mma_shape")
            current = current.get_argument("src", "atom") if is_derived else None

    def _build_node(
        self,
        node: ast.Node,
        index: int,
        evaluator: SheetEvaluator,
        result: Result[object] | None = None,
    ) -> Expression:
        """Return the expression of `node` in the statement `index`; `result` is its result."""
        path = tuple(ast.get_qualified_name(node))
        if result is None:
            try:
                result = evaluator.evaluate_node(node)
            except LayoutError:  # an unquoted string, which only its operation can interpret
                result = Result(None)
        if (definition := self.sheet.get_dependencies(index).get(path)) is not None:
            return replace(self._expressions[definition], definition=definition)
        if isinstance(node, ast.Comparison):
            for operand in (node.left, node.right):
                self._build_node(operand, index, evaluator)
        if not isinstance(node, ast.Apply):
            is_bare_op = path and is_atom_name(path[-1]) and not evaluator.is_defined(path)
            return Expression(result, op_arguments=() if is_bare_op else None)
        target, items = node.target, list(node.items)
        if isinstance(target, ast.Apply) and node.opener == "(" and target.opener == "<":
            items += target.items
            target = target.target
        target_path = ast.get_qualified_name(target)
        name = target.name if isinstance(target, ast.Attribute) else "".join(target_path[-1:])
        if node.opener == "[" or tuple(target_path) in evaluator.names or not name:
            owner = self._build_node(target, index, evaluator)
            if isinstance(result.value, Atom):  # the atom of the DSL's (atom, tensor)
                return replace(owner, result=result, definition=None)
            return Expression(result, "slice_", {"src": owner})
        if name in _ATOM_WRAPPERS and len(items) == 1:
            return self._build_node(_get_item_value(items[0]), index, evaluator, result)
        if name in _ATOM_WRAPPERS or is_atom_name(name):
            op_arguments = (
                (_get_keyword(item), evaluator.evaluate_node(_get_item_value(item)).value)
                for item in items[name in _ATOM_WRAPPERS :]
            )
            return Expression(result, op_arguments=tuple(op_arguments))
        if isinstance(target, ast.Attribute) and (
            not target_path or evaluator.is_defined(target_path[:-1])
        ):
            items.insert(0, target.target)
        with contextlib.suppress(LayoutError):
            return self._build_call(name, items, index, evaluator, result)
        return Expression(result)

    def _build_call(
        self,
        name: str,
        items: list[ast.Node],
        index: int,
        evaluator: SheetEvaluator,
        result: Result[object],
    ) -> Expression:
        """Return the call of `name` on `items`, or raise LayoutError if it is no operation."""
        operation = find_operation(name)
        values = [self._build_node(_get_item_value(item), index, evaluator) for item in items]
        if operation.name == "make_tiled_copy" and _is_thread_value_pair(values):
            operation = find_operation("make_tiled_copy_tv")
        parameter_names = [
            parameter.name
            for parameter in operation.parameters.parameters.values()
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ] + [str(position) for position in range(len(items))]
        arguments = {
            _get_keyword(item) or parameter_name: value
            for item, parameter_name, value in zip(items, parameter_names, values, strict=False)
        }
        arguments = {key.rstrip("_"): value for key, value in arguments.items()}  # smem_layout_
        call = Expression(result, operation.name, arguments)
        if "tmem" not in operation.name and (layout := call.get_argument(*_DESCRIPTOR_PARAMETERS)):
            self._record_use(layout, call, has_descriptor=True)
        elif operation.name in ("banks", "tune") and (
            layout := call.get_argument("layout", "tile")
        ):
            self._record_use(layout, call, has_descriptor=False)
        return call


def _requires_descriptor(parameter_name: str, value: object) -> bool:
    """Return whether the argument `value` of `tune` restricts it to a descriptor's layouts."""
    if isinstance(value, ThreadValueLayout):
        return value.tensor_core_read is not None
    return parameter_name in ("tma", "wgmma") and bool(value)


def _is_thread_value_pair(arguments: list[Expression]) -> bool:
    """Return whether `make_tiled_copy` has C++'s `arguments`: a thread and a value layout."""
    return len(arguments) == 3 and isinstance(arguments[2].value, Layout)


def _get_keyword(item: ast.Node) -> str | None:
    return item.name if isinstance(item, ast.Keyword) else None


def _get_item_value(item: ast.Node) -> ast.Node:
    return item.value if isinstance(item, ast.Keyword) else item
