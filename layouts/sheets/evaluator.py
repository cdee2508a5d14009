"""Evaluation of the syntax tree of one sheet statement."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from layouts.atoms.atom import OPTION_ENUMS, AtomOption
from layouts.core import lazy_regex, limits
from layouts.core.context import Context
from layouts.core.cpp_differences import explain_cpp_difference
from layouts.core.dtypes import find_dtype
from layouts.core.errors import LayoutError, UnboundName, UnknownValueError, evaluate_each
from layouts.core.import_lock import IMPORT_LOCK
from layouts.core.int_tuple import DynamicInt, UInt64, depth, get_leaves, mark_non_shape
from layouts.core.pointer import Pointer
from layouts.core.result import Result, make_info, make_warning
from layouts.core.swizzle import Swizzle
from layouts.core.tensor import get_layout
from layouts.formulas.formula import (
    GRID_MODE_BY_VARIABLE,
    MODE_BY_VARIABLE,
    Callback,
    Formula,
    UndefinedConstantError,
    make_variable,
)
from layouts.sheets.constructors import MAJOR_ORDER_NAMES, compose_chain, make_swizzle
from layouts.sheets.evaluator_protocol import CallArgument, find_node_dtype
from layouts.sheets.forms import FORMS
from layouts.sheets.members import apply_arithmetic, get_member
from layouts.sheets.pointer_forms import parse_pointer
from layouts.sheets.scopes import LIBRARY_NAMESPACES
from layouts.sheets.value_types import (
    TorchSize,
    build_strided_layout,
    convert_printed_tv,
    to_formula,
    to_int,
)
from layouts.syntax import ast
from layouts.syntax.ast import Apply, Node, get_qualified_name
from layouts.syntax.binding import QualifiedName
from layouts.syntax.parser import parse_expression
from layouts.syntax.statements import SheetStatement
from layouts.syntax.ttgir import GLUON_LAYOUT_PATTERN, TRITON_DIALECTS

if TYPE_CHECKING:
    from layouts.sheets.calls import CallDispatcher

_CONSTANTS: dict[str, object] = {
    "_": None,
    "None": None,
    "X": None,
    "Underscore": None,
    **MAJOR_ORDER_NAMES,
    "True": 1,
    "False": 0,
    "true": 1,
    "false": 0,
    "smem_ptr_flag": Pointer(find_dtype("b1"), "smem", is_placeholder=True),
}
_LAYOUT_MEMBERS = ("shape", "stride", "layout", "inner", "outer", "A", "B", "C")
_ATOM_NAME_PATTERN = lazy_regex.compile_pattern(
    r"SM\d+_|G?MMA_64x|Layout_(K|MN)_|(Universal(Copy|FMA)|DefaultCopy|AutoVectorizingCopy\w*)$"
    r"|(SM\d+\w*)?(Mma|Copy|Ld|St|Cp)[A-Z\d]\w*Op$"
)
_ATOM_METHOD_PATTERN = lazy_regex.compile_pattern(
    r"get_(thread_)?slice|partition_(fragment_)?[SDABC]|retile(_[SD])?"
)


def is_atom_name(name: str) -> bool:
    return _ATOM_NAME_PATTERN.match(name) is not None


def _is_triton_form(path: Sequence[str], node: Apply) -> bool:
    """Return whether `node`, whose target is `path`, is a TTGIR form or a Gluon constructor."""
    if node.opener == "(":
        return GLUON_LAYOUT_PATTERN.fullmatch(path[-1]) is not None
    first = node.items[0] if node.items else None
    has_shape = isinstance(first, ast.Name) and re.match(r"\d+x", first.text) is not None
    return (
        has_shape
        if path == ["tensor"]
        else len(path) > 1 and path[0].lstrip("!") in TRITON_DIALECTS
    )


@dataclass(frozen=True)
class SheetEvaluator:
    """Evaluates one statement, given the outcomes `names` of the names that it uses."""

    context: Context
    names: Mapping[QualifiedName, Result[object] | LayoutError]
    placeholders: Mapping[int, str]  # maps each dynamic integer's offset to its name, such as `?1`
    dynamic_values: Mapping[str, int]
    lambda_parameters: tuple[str, ...] = ()  # of the enclosing lambda
    base_offset: int = 0  # the offset of a quoted text within its statement
    # looks up a name that has no other meaning among the user's Python functions
    find_callback: Callable[[str], Callback | None] | None = None
    is_guarded: bool = False  # in a branch of a conditional that only some cells take

    def evaluate_statement(self, statement: SheetStatement) -> Result[object]:
        """Return the result of `statement`, with its tile and its warning applied."""
        if statement.error_text:
            raise LayoutError(statement.error_text)
        tree = parse_expression(statement.source)
        if statement.kind == "check":
            return self._dispatcher.evaluate_check(tree)
        try:
            result = self.evaluate_node(tree)
        except LayoutError as error:
            if not statement.warning_text:
                raise
            raise error.replace_message(f"{error.message} ({statement.warning_text})") from None
        if statement.tile:
            result = self.call_operation(
                "make_tv", [(None, result), (None, parse_expression(statement.tile))]
            )
        if statement.is_stride:
            result = result.replace_value(mark_non_shape(result.value))
        return (
            result.add_notes(make_warning(statement.warning_text))
            if statement.warning_text
            else result
        )

    @property
    def _dispatcher(self) -> CallDispatcher:
        """A `CallDispatcher`, imported on first use because operations are slow to import."""
        self.context.check_interruption()
        with IMPORT_LOCK:
            from layouts.sheets.calls import CallDispatcher

        return CallDispatcher(self)

    def call_operation(
        self, name: str, arguments: list[CallArgument], templates: Sequence[Node] = ()
    ) -> Result[object]:
        return self._dispatcher.call_operation(name, templates, arguments)

    def is_defined(self, path: Sequence[str]) -> bool:
        """Return whether `path` is a value of the sheet, or an attribute of one."""
        return any(tuple(path[:end]) in self.names for end in range(1, len(path) + 1))

    def evaluate_node(self, node: Node) -> Result[object]:
        """Return the result of `node`. An error that has no offset gets that of `node`."""
        try:
            return self._dispatch_node(node)
        except LayoutError as error:
            if error.char_offset is None or error.char_offset < 0:
                error.char_offset = node.position + self.base_offset
            raise

    def evaluate_all(self, nodes: Sequence[Node]) -> list[Result[object]]:
        """Evaluate `nodes`, continuing after a missing value so that one error lists them all."""
        return evaluate_each(nodes, self.evaluate_node)

    def evaluate_quoted(self, node: Node) -> Result[object]:
        """Parse and evaluate the string literal `node`, as found in an MLIR type."""
        if isinstance(node, ast.Bracket) and len(node.items) == 1:
            node = node.items[0]
        if not isinstance(node, ast.String):
            raise LayoutError("expected a quoted string", node.position + self.base_offset)
        base_offset = self.base_offset + node.position + 1
        try:
            tree = parse_expression(node.text)
        except LayoutError as error:
            raise LayoutError(error.message, base_offset + (error.char_offset or 0)) from None
        return replace(self, base_offset=base_offset).evaluate_node(tree)

    def _dispatch_node(self, node: Node) -> Result[object]:
        match node:
            case ast.Number() if limits.INT64_MAX < node.value < 1 << 64:
                return Result(UInt64(node.value))
            case ast.Number():
                if not limits.INT64_MIN <= node.value <= limits.INT64_MAX:
                    raise LayoutError(f"{node.value} exceeds the signed 64-bit range")
                return Result(node.value)
            case ast.String():
                return Result(node.text)
            case ast.EvaluatedNode():
                return node.result
            case ast.Name() | ast.Attribute() | ast.Placeholder() if (
                node.position + self.base_offset in self.placeholders
                and (isinstance(node, ast.Placeholder) or get_qualified_name(node))
            ):
                return self._evaluate_placeholder(node)
            case ast.Name():
                return self._evaluate_name(node)
            case ast.Placeholder():
                return Result(find_node_dtype(node))
            case ast.PrintedPointer():
                swizzle = node.swizzle and self.evaluate_node(node.swizzle).value
                if not isinstance(swizzle, Swizzle | None):
                    raise LayoutError("expected a swizzle before the pointer")
                return parse_pointer(node.text, swizzle)
            case ast.Bracket():
                return self._evaluate_bracket(node)
            case ast.ShapeStridePair():
                results = self.evaluate_all(ast.apply_cpp_convention([node.shape, node.stride]))
                return Result(
                    build_strided_layout(results[0].value, results[1].value)
                ).inherit_notes(results)
            case ast.Unary():
                operand = self.evaluate_node(node.operand)
                symbol, left = {"-": ("*", -1), "+": ("*", 1), "~": ("^", -1)}[node.operator]
                return Result(apply_arithmetic(symbol, left, operand.value)).inherit_notes(
                    [operand]
                )
            case ast.Infix():
                return self._evaluate_infix(node)
            case ast.Conditional() | ast.Condition():
                with IMPORT_LOCK:
                    from layouts.sheets.conditionals import evaluate_conditional

                return evaluate_conditional(self._evaluate_branch, node, self.is_guarded)
            case ast.Lambda():
                if len(set(node.parameters)) < len(node.parameters):
                    raise LayoutError("the lambda has a duplicate parameter")
                body = replace(self, lambda_parameters=node.parameters).evaluate_node(node.body)
                if isinstance(body.value, Callback):
                    raise LayoutError(
                        f"a lambda cannot call {body.value}; write {body.value.name}(row, col), "
                        "or its name alone"
                    )
                return Result(Formula(to_formula(body.value).body, node.parameters)).inherit_notes(
                    [body]
                )
            case ast.Attribute():
                return self._evaluate_attribute(node)
            case Apply():
                return self._evaluate_apply(node)
            case ast.Keyword():
                raise LayoutError(f"the keyword argument {node.name}= is valid only in a call")
        raise LayoutError("a comparison is valid only in a check: check A == B")

    def _evaluate_branch(self, node: Node, is_guarded: bool) -> Result[object]:
        return replace(self, is_guarded=is_guarded).evaluate_node(node)

    def _evaluate_name(self, node: ast.Name | ast.Attribute) -> Result[object]:
        """Return the lambda parameter, sheet value, builtin or callback that `node` names.

        Raise `UnknownValueError` if there is none.
        """
        path = tuple(get_qualified_name(node))
        if len(path) == 1 and path[0] in self.lambda_parameters:
            return Result(make_variable(path[0]))
        for end in range(len(path), 0, -1):
            if isinstance(outcome := self.names.get(path[:end]), LayoutError):
                raise outcome.make_dependent_error(path[end - 1])
            if outcome:
                return functools.reduce(get_member, path[end:], outcome)
        if builtin := self._find_builtin(path):
            return builtin
        if self.find_callback and len(path) == 1 and (callback := self.find_callback(path[0])):
            return Result(callback)
        name, position = ast.format_name(node), node.position + self.base_offset
        raise UnknownValueError((UnboundName(name, position, position + len(name)),))

    def _find_builtin(self, path: QualifiedName) -> Result[object] | None:
        """Return the predefined variable, constant, type or atom that `path` names, or None."""
        name, is_unqualified = path[-1], len(path) == 1
        if (
            is_unqualified
            and (name in MODE_BY_VARIABLE or name in GRID_MODE_BY_VARIABLE)
            and not self.lambda_parameters
        ):
            return Result(make_variable(path[0]))
        if name in _CONSTANTS and (is_unqualified or path[0] in LIBRARY_NAMESPACES):
            return Result(_CONSTANTS[name])
        if re.fullmatch(r"_m?\d{1,18}", name):  # cute::_4, and _m1 for -1
            return Result(int(name[1:].replace("m", "-")))
        if len(path) > 1 and path[-2] in OPTION_ENUMS:
            return Result(AtomOption(path[-2], name))
        if swizzle_match := re.fullmatch(r"SW_(\d{1,2})_(\d{1,2})_(\d{1,2})", name):
            return make_swizzle(*map(int, swizzle_match.groups()))
        if path[0] in TRITON_DIALECTS and name in ("shared_memory", "tensor_memory"):
            return Result(name.replace("_", " "))
        if name == "DescriptorIterator":
            note = make_warning(
                "the strides increment a matrix descriptor; they are not element offsets"
            )
            return Result(Pointer(space="descriptor"), (note,))
        if dtype := find_dtype(".".join(path)):
            return Result(dtype)
        return self._try_evaluate_atom(path, ())

    def _try_evaluate_atom(
        self, path: Sequence[str], items: Sequence[Node]
    ) -> Result[object] | None:
        """Return the atom `path` with the arguments `items`, or None if `path` is not an atom."""
        if not _ATOM_NAME_PATTERN.match(path[-1]) or self.is_defined(path):
            return None
        return self._dispatcher.evaluate_atom(path, items)

    def _evaluate_placeholder(
        self, node: ast.Placeholder | ast.Name | ast.Attribute
    ) -> Result[object]:
        """Return the user's value for the dynamic integer `node`, or raise `UnknownValueError`."""
        position = node.position + self.base_offset
        text = node.text if isinstance(node, ast.Placeholder) else ast.format_name(node)
        divisor_match = re.search(r"div=([1-9]\d{0,17})", text)
        unknown = UnboundName(
            self.placeholders[position],
            position,
            position + len(text),
            int(divisor_match[1]) if divisor_match else 1,
        )
        value = self.dynamic_values.get(unknown.name)
        if value is None:
            raise UnknownValueError((unknown,))
        unknown.require_divisible(value)
        return Result(DynamicInt(value))

    def _evaluate_bracket(self, node: ast.Bracket) -> Result[object]:
        results = self.evaluate_all(node.items)
        values = tuple(result.value for result in results)
        if node.may_be_grouping:
            # `(8)` is a one-tuple, as C++ prints it; `(4*2)` and `(2:1)` are only parenthesized.
            is_arithmetic = isinstance(node.items[0], ast.Infix | ast.Unary | ast.Conditional)
            if is_arithmetic or not isinstance(values[0], int | tuple | None):
                return results[0]
        if len(values) == 2 and isinstance(values[0], TorchSize):
            return Result(build_strided_layout(*values))
        if len(get_leaves(values)) > limits.MAX_MODES:
            raise LayoutError(f"the tuple exceeds the limit of {limits.MAX_MODES} modes")
        if depth(values) > limits.MAX_DEPTH:
            raise LayoutError(f"the tuple exceeds the nesting limit of {limits.MAX_DEPTH}")
        return Result(convert_printed_tv(values)).inherit_notes(results)

    def _evaluate_infix(self, node: ast.Infix) -> Result[object]:
        operands = self.evaluate_all(node.operands)
        symbols = {symbol for symbol, _ in node.operators}
        if symbols == {"o", "x"}:
            raise LayoutError("o and x together are ambiguous; add parentheses")
        if symbols == {"o"}:
            return compose_chain(self.context, operands)
        result = operands[0]
        for (symbol, position), right in zip(node.operators, operands[1:], strict=True):
            if symbol == "x":
                result = self.call_operation("logical_product", [(None, result), (None, right)])
                continue
            try:
                result = Result(apply_arithmetic(symbol, result.value, right.value))
            except LayoutError as error:
                if self.is_guarded and isinstance(error, UndefinedConstantError):
                    result = Result(error.term)
                    continue
                error.char_offset = position + self.base_offset
                raise
        return result if symbols == {"x"} else result.inherit_notes(operands)

    def _is_value(self, node: Node) -> bool:
        """Return whether `node` is a value with members, as opposed to a module such as `cute`."""
        path = get_qualified_name(node)
        return not path or self.is_defined(path) or any(map(_ATOM_NAME_PATTERN.match, path))

    def _evaluate_attribute(self, node: ast.Attribute) -> Result[object]:
        if tuple(get_qualified_name(node)) in self.names:
            return self._evaluate_name(node)
        if self._is_value(node.target):
            return get_member(self.evaluate_node(node.target), node.name)
        if node.name in _LAYOUT_MEMBERS and get_qualified_name(node.target) != ["self"]:
            self.evaluate_node(node.target)  # raises an error that names the owner as the unknown
        return self._evaluate_name(node)

    def _evaluate_apply(self, node: Apply) -> Result[object]:
        """Evaluate a call, template or subscript: a method, form, atom, index or operation."""
        target: Node = node.target
        templates: tuple[Node, ...] = ()
        if node.opener == "(" and isinstance(target, Apply) and target.opener == "<":
            is_method = isinstance(target.target, ast.Attribute) and self.is_defined(
                get_qualified_name(target.target.target)
            )
            if not node.items and not is_method:
                return self.evaluate_node(target)  # Int<4>()
            templates, target = target.items, target.target
        if isinstance(target, ast.Placeholder):
            target = ast.Name(target.position, "int")
        arguments: list[CallArgument] = [
            (item.name, item.value) if isinstance(item, ast.Keyword) else (None, item)
            for item in node.items
        ]
        if isinstance(target, ast.Attribute) and self._is_value(target.target):
            if node.opener == "(" and self._is_method(target, node):
                return self.call_operation(
                    target.name, [(None, target.target), *arguments], templates
                )
            return self._evaluate_index(target, node)
        if (
            isinstance(target, ast.Attribute)
            and _ATOM_METHOD_PATTERN.fullmatch(target.name)
            and (get_qualified_name(target)[0] not in LIBRARY_NAMESPACES)
        ):
            self.evaluate_node(target.target)  # raises an error that names the owner as the unknown
        path = get_qualified_name(target)
        if not path or node.opener == "[" or (not node.items and node.opener == "("):
            return self._evaluate_index(target, node)
        if _is_triton_form(path, node) and not (node.opener == "(" and self.is_defined(path)):
            self.context.check_interruption()
            with IMPORT_LOCK:
                from layouts.sheets.triton_forms import evaluate_triton_form

            return evaluate_triton_form(self, path, node)
        name = ("!" if path[0].startswith("!") else "") + path[-1]
        if name in FORMS and not (node.opener == "(" and self._may_be_layout(path)):
            return FORMS[name](self, node)
        if atom := self._try_evaluate_atom(path, node.items):
            return atom
        if name in ("composition", "compose") and not any(key for key, _ in arguments):
            results = self.evaluate_all(node.items)
            if len(results) in (2, 3) and isinstance(results[0].value, Swizzle):
                return compose_chain(self.context, results, is_element_swizzle=True)
            arguments = [(None, result) for result in results]
        if self._may_be_layout(path) and not self._dispatcher.is_operation(name):
            return self._evaluate_index(target, node)
        if node.opener == "(" and (callback := self._find_called_callback(path)):
            with IMPORT_LOCK:
                from layouts.sheets.callback_names import call_callback

            return call_callback(self.context, callback, self.evaluate_all(node.items))
        return self.call_operation(
            name, arguments + self._dispatcher.get_implicit_arguments(path), templates
        )

    def _find_called_callback(self, path: Sequence[str]) -> Callback | None:
        """Return the callback that a call of `path` means, or None. Operations take priority."""
        if not self.find_callback or len(path) > 1:
            return None
        if isinstance(outcome := self.names.get(tuple(path)), Result):
            return outcome.value if isinstance(outcome.value, Callback) else None
        is_operation = self._dispatcher.is_operation(path[0]) or self._dispatcher.is_method(path[0])
        return None if is_operation else self.find_callback(path[0])

    def _is_method(self, target: ast.Attribute, node: Apply) -> bool:
        """Return whether `node` calls the operation `target.name` as a method.

        A call with no arguments, such as `t.layout()`, is an attribute access instead.
        """
        is_defined = tuple(get_qualified_name(target)) in self.names
        has_arguments = node.items or node.target is not target
        return bool(has_arguments) and not is_defined and self._dispatcher.is_method(target.name)

    def _may_be_layout(self, path: Sequence[str]) -> bool:
        """Return whether `path` names a sheet value that has a layout or failed to evaluate."""
        outcome = self.names.get(tuple(path))
        return isinstance(outcome, LayoutError) or bool(outcome and get_layout(outcome.value))

    def _evaluate_index(self, target: Node, node: Apply) -> Result[object]:
        """Evaluate `A(1,_)`, `A[1,None]` or `A[1]`. Empty brackets return `target` unchanged."""
        owner = self.evaluate_node(target)
        if node.opener == "<":
            raise LayoutError(
                "unexpected '<' after a value; comparisons are valid only in a if condition else b"
            )
        if not node.items:
            return owner
        is_single = len(node.items) == 1
        index = self.evaluate_node(
            node.items[0] if is_single else ast.Bracket(node.position, node.items, False)
        )
        if node.opener == "[" and isinstance(owner.value, tuple):
            if not -len(owner.value) <= to_int(index.value) < len(owner.value):
                raise LayoutError(
                    f"the index {to_int(index.value)} is out of range for "
                    f"a tuple of length {len(owner.value)}"
                )
            return Result(owner.value[to_int(index.value)]).inherit_notes([owner, index])
        if not get_layout(owner.value):
            raise LayoutError("expected an operator before the bracket", node.items[0].position - 1)
        selects_mode = node.opener == "[" and isinstance(index.value, int)
        result = self.call_operation(
            "get" if selects_mode else "slice_", [(None, owner), (None, index)]
        )
        cpp_note = (
            explain_cpp_difference(owner.value, index.value)
            if isinstance(result.value, int)
            else None
        )
        return result.add_notes(make_info(cpp_note)) if cpp_note else result
