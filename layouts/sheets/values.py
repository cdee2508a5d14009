"""Values from a source file or a traced script, each with a sheet expression that reproduces it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from layouts.atoms.atom import AtomOption
from layouts.core.basis import Basis
from layouts.core.context import Context
from layouts.core.dtypes import DType
from layouts.core.dynamic import format_dynamic_layout, format_dynamic_tuple
from layouts.core.errors import UnknownValueError
from layouts.core.layout import Layout
from layouts.core.result import Note, Result
from layouts.core.swizzle import Swizzle
from layouts.core.tensor import Tensor, get_layout
from layouts.sheets.evaluator import SheetEvaluator
from layouts.syntax import ast
from layouts.syntax.ast import Node

# The sheet language has a literal for each of these types.
LITERAL_TYPES = (tuple, Layout, int, DType, Basis, AtomOption, Swizzle, type(None))
# A sheet syntax tree whose leaves are other values. None means that the value is a literal.
type SourceExpression = Node | NamedValue | VerbatimText | None


class TypeInfo(NamedTuple):
    """The source-language type information that a value's payload does not carry.

    `name` is an integer's type, such as `u32`, or the spelling of an element type. For a DSL
    integer, `const` means that it is known at trace time.
    """

    name: str = ""
    const: bool = False
    reference: bool = False
    element: TypeInfo | None = None  # the pointee type, for a pointer


@dataclass(frozen=True, eq=False)
class Value:
    """An evaluation `result`, the sheet `expression` that reproduces it, and its `type`."""

    result: Result[object]
    expression: SourceExpression = None
    type: TypeInfo = TypeInfo()  # noqa: RUF009 - it is immutable

    @property
    def payload(self) -> object:
        """The object that `result` wraps, such as an integer, a tuple or a layout."""
        return self.result.value

    def with_name(self, name: str) -> Value:
        """Return this value as a reference to the variable `name`.

        A value that has neither an expression nor a sheet literal is returned unchanged.
        """
        is_exportable = self.expression is not None or isinstance(self.payload, LITERAL_TYPES)
        return Value(self.result, NamedValue(name, self), self.type) if is_exportable else self

    def with_type(self, type_info: TypeInfo | str) -> Value:
        return Value(
            self.result,
            self.expression,
            TypeInfo(type_info) if isinstance(type_info, str) else type_info,
        )

    def inherit_notes(self, sources: Iterable[Value]) -> Value:
        """Return this value with the notes of `sources`, from which it was computed."""
        result = self.result.inherit_notes(source.result for source in sources)
        return self if result is self.result else replace(self, result=result)

    def with_notes(self, *notes: Note) -> Value:
        return replace(self, result=self.result.add_notes(*notes))

    def with_payload(self, payload: object) -> Value:
        """Return a value with another `payload`, and the same notes, expression and type."""
        return Value(self.result.replace_value(payload), self.expression, self.type)


@dataclass(frozen=True, eq=False)
class NamedValue:
    """An expression that refers to the variable `name`, which holds `value`."""

    name: str
    value: Value


@dataclass(frozen=True, eq=False)
class VerbatimText:
    """An expression printed by another tool, which a sheet parses unchanged.

    `preamble` holds the sheet lines that `text` depends on, and `dynamic_values` the values of its
    `?` placeholders.
    """

    text: str
    preamble: tuple[str, ...] = ()
    dynamic_values: tuple[int, ...] = ()
    marks_static: bool = False  # whether the exported text must mark the other integers as static


def make_value(payload: object) -> Value:
    """Return a `Value` for `payload`, with no notes, expression or type information."""
    return Value(Result(payload))


def needs_runtime_value(outcome: object) -> bool:
    """Return whether `outcome` is an error that is caused by missing run-time values."""
    return isinstance(outcome, UnknownValueError) and outcome.has_only_variables


def format_dynamic(payload: object) -> str:
    """Format `payload` as the DSL prints it, with `?` for each dynamic integer.

    The offset is unknown, and is omitted where CuTe's notation allows.
    """
    if (layout := get_layout(payload)) is None:
        if isinstance(payload, tuple):
            return f"({','.join(map(format_dynamic, payload))})"
        return format_dynamic_tuple(payload)
    text = format_dynamic_layout(layout.strided_part) or str(layout.strided_part)
    has_layout_swizzle = layout.swizzle and not (
        isinstance(payload, Tensor) and payload.pointer.swizzle
    )
    return (
        f"{layout.swizzle} o {'?' if has_layout_swizzle else 0} o {text}"
        if layout.swizzle
        else text
    )


def to_node(item: Value | Node) -> Node:
    """Return `item` as a sheet syntax node, wrapping a `Value` in a leaf."""
    return ast.EvaluatedNode(0, item.result, item) if isinstance(item, Value) else item


def make_member_node(owner: Value | Node, name: str) -> Node:
    """Return the syntax node for `owner.name`."""
    return ast.Attribute(0, to_node(owner), name)


def make_path_node(root: str, *members: str) -> Node:
    """Return the syntax node for the dotted name that consists of `root` and `members`."""
    node: Node = ast.Name(0, root)
    for name in members:
        node = make_member_node(node, name)
    return node


def make_apply_node(target: str | Node, opener: str, items: Sequence[Value | Node]) -> Node:
    """Return the syntax node that applies `target` to `items`; `opener` is `(`, `<` or `[`."""
    node = make_path_node(target) if isinstance(target, str) else target
    return ast.Apply(0, node, opener, tuple(map(to_node, items)))


def make_call_node(target: str | Node, *arguments: Value | Node, **keywords: Value | Node) -> Node:
    """Return the syntax node for a call of `target` with `arguments` and `keywords`."""
    keyword_nodes = (ast.Keyword(0, key, to_node(argument)) for key, argument in keywords.items())
    return make_apply_node(target, "(", [*arguments, *keyword_nodes])


def make_infix_node(symbol: str, left: Value | Node, right: Value | Node) -> Node:
    return ast.Infix(0, ((symbol, 0),), (to_node(left), to_node(right)))


def evaluate_sheet_node(context: Context, node: Node) -> Value:
    """Evaluate `node` with the sheet evaluator, and keep it as the value's expression.

    CuTe's names therefore have the same meaning in source files as in sheets.
    """
    return Value(SheetEvaluator(context, {}, {}, {}).evaluate_node(node), node)
