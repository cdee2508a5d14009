"""Computes the value that each dynamic `?` of a traced layout has in a particular call.

The DSL's own type inference is run again, operation by operation, with the known values substituted
as static integers.
"""

from __future__ import annotations

import contextlib
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .def_use import RESULT_REGION, DefUseGraph, IrValue
from .dsl_hooks import ir

DYNAMIC_LEAF = re.compile(r"\?(?:\{[^}]*\})?")
_LAST_QUOTED_PART = re.compile(r'"([^"]*)">$')
_LEAF = re.compile(r"(\?(?:\{[^}]*\})?|-?\d+)((?:@\d+)*)")
_ARITHMETIC_OPERATIONS: dict[str, Callable[..., int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.floordivsi": operator.floordiv,
    "arith.minsi": min,
    "arith.maxsi": max,
    **dict.fromkeys(("arith.extsi", "arith.trunci", "cute.assume"), int),
}
# An operation whose result has the dynamic values of its operands, concatenated.
_FORWARDING_OPERATION = re.compile(
    r"cute\.(make_(shape|stride|int_tuple|coord|view)|to_int_tuple|get_layout)"
)
# The values of the `?`s in a type, in order, or None if they are unknown.
DynamicValues = list[int] | None


def get_layout_text(type_text: str) -> str:
    """Return the last quoted part of `type_text`: for a tensor, its layout without its origin."""
    return match[1] if (match := _LAST_QUOTED_PART.search(type_text)) else ""


def _substitute_values(type_text: str, values: Sequence[int]) -> str:
    """Return `type_text` with the `?`s of its layout replaced by `values`, in order."""
    remaining = iter(values)
    return _LAST_QUOTED_PART.sub(
        lambda match: DYNAMIC_LEAF.sub(lambda _: str(next(remaining)), match[0]), type_text
    )


def _compute_layout_size(type_text: str) -> int:
    """Return the product of the integers in the shape of `type_text`'s layout."""
    shape = get_layout_text(type_text).rpartition(" o ")[2].rpartition(":")[0]
    return math.prod(map(int, re.findall(r"\d+", shape)))


@dataclass(eq=False)
class _ValueNode:
    """A copy of an IR value and its operation, which outlives the lowering that destroys the
    original.
    """

    type: Any
    operation_name: str = ""  # empty for an argument or an unsupported operation
    position: int = -1  # among the operation's results, or among the host function's arguments
    operands: Sequence[_ValueNode] = ()
    attributes: dict[str, Any] | None = None

    @property
    def dynamic_count(self) -> int:
        """The number of dynamic values: 1 for an integer, or the number of `?`s in the layout."""
        type_text = str(self.type)
        return (
            1
            if re.fullmatch(r"i\d+|!cute\.i\d+<.*", type_text)
            else len(DYNAMIC_LEAF.findall(get_layout_text(type_text)))
        )


class DynamicValueEvaluator:
    """The expressions for the dynamic parts of `values`, which can be evaluated after lowering."""

    def __init__(self, graph: DefUseGraph, values: Sequence[IrValue]) -> None:
        self._nodes: dict[IrValue, _ValueNode] = {}
        self.context = graph.host_function.handle.context
        self.roots = [self._build_node(graph, value) for value in values]
        self._nodes = {}

    def _build_node(self, graph: DefUseGraph, value: IrValue) -> _ValueNode:
        """Return the node for `value`, with nodes for the operands that its dynamic parts depend
        on.
        """
        if not (node := _ValueNode(value.type)).dynamic_count:
            return node
        if (value := graph.find_definition(value)) in self._nodes:
            return self._nodes[value]
        self._nodes[value] = node
        operation, region, position = value
        if region != RESULT_REGION:
            node.position = position if operation is graph.host_function else -1
        elif operation.name.startswith(("cute", "arith.")) and "memref.load" not in operation.name:
            attributes = operation.handle.attributes
            node.operation_name, node.position = operation.name, position
            names = (
                attribute if isinstance(attribute, str) else attribute.name
                for attribute in attributes
            )
            node.attributes = {name: attributes[name] for name in names}
            node.operands = [self._build_node(graph, operand) for operand in operation.operands]
        return node

    def evaluate_roots(self, arguments: Sequence[DynamicValues]) -> list[DynamicValues]:
        """Return the dynamic values of each root, from those of the host `arguments`."""
        cache: dict[_ValueNode, DynamicValues] = {}

        def evaluate_node(node: _ValueNode) -> DynamicValues:
            if node not in cache:
                argument_values = (
                    arguments[node.position]
                    if not node.operation_name and node.position >= 0
                    else None
                )
                values = (
                    _evaluate_operation(node, [*map(evaluate_node, node.operands)])
                    if node.operation_name
                    else argument_values
                )
                cache[node] = values if values and len(values) == node.dynamic_count else None
            return cache[node] if node.dynamic_count else []

        with self.context, ir.Location.unknown():
            module = ir.Module.create()
            with ir.InsertionPoint(module.body):
                return [*map(evaluate_node, self.roots)]


def _evaluate_operation(node: _ValueNode, operands: list[DynamicValues]) -> DynamicValues:
    """Return the dynamic values of `node` from those of its `operands`, or None if they are
    unknown.
    """
    flat_values = (
        None if None in operands else [value for values in operands for value in values or ()]
    )
    if node.operation_name == "arith.constant":
        return [int((node.attributes or {})["value"].value)]
    if node.operation_name in _ARITHMETIC_OPERATIONS:
        with contextlib.suppress(ZeroDivisionError):
            return flat_values and [_ARITHMETIC_OPERATIONS[node.operation_name](*flat_values)]
    if node.operation_name == "cute.get_scalars" and flat_values:
        return (
            flat_values[node.position :][:1]
            if "only_dynamic" in (node.attributes or {}) or len(flat_values) == 1
            else None
        )
    if node.operation_name == "cute.make_view":
        return operands[-1]
    if _FORWARDING_OPERATION.fullmatch(node.operation_name) or (
        node.operation_name,
        len(operands),
    ) == ("cute.make_layout", 2):
        return flat_values
    if not node.operation_name.startswith("cute") or not any(operands):
        return None
    static_operands = []
    for operand, values in zip(node.operands, operands, strict=True):
        static_type_text = _substitute_values(str(operand.type), values) if values else ""
        # the DSL aborts if a static size overflows int64
        if _compute_layout_size(static_type_text) >> 63:
            return None
        operand_type = ir.Type.parse(static_type_text) if static_type_text else operand.type
        placeholder = ir.Operation.create(
            "builtin.unrealized_conversion_cast", [operand_type]
        ).result
        static_operands.append(
            placeholder if isinstance(placeholder, ir.Value) else placeholder.value
        )
    try:
        inferred = ir.Operation.create(
            node.operation_name, None, static_operands, node.attributes, infer_type=True
        )
    except (ValueError, ir.MLIRError):
        return None
    return _extract_dynamic_values(
        get_layout_text(str(node.type)), get_layout_text(str(inferred.results.types[node.position]))
    )


def _extract_dynamic_values(dynamic_layout: str, static_layout: str) -> DynamicValues:
    """Return the integers that `static_layout` has where `dynamic_layout` has a `?`.

    Return None if the layouts differ otherwise. A static leaf of 0 matches anything, since a static
    mode of size 1 may lose its stride.
    """
    if _LEAF.sub("", dynamic_layout) != _LEAF.sub("", static_layout):
        return None
    values = []
    for (dynamic_leaf, dynamic_basis), (static_leaf, static_basis) in zip(
        _LEAF.findall(dynamic_layout), _LEAF.findall(static_layout), strict=True
    ):
        if static_leaf.startswith("?") or (
            static_leaf != "0"
            and (
                dynamic_basis != static_basis
                or (dynamic_leaf[0] != "?" and dynamic_leaf != static_leaf)
            )
        ):
            return None
        if dynamic_leaf.startswith("?"):
            values.append(int(static_leaf))
    return values
