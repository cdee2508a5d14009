"""The syntax tree of sheet expressions.

A node's `position` is the character offset in its statement to which an error points.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from layouts.core import int_tuple
from layouts.core.result import Result


class Number(NamedTuple):
    """An integer literal. `is_static` marks C++'s `_4`."""

    position: int
    value: int
    is_static: bool = False


class Name(NamedTuple):
    """An identifier. `text` includes any C++ namespaces, as in `cute::Layout`."""

    position: int
    text: str


class EvaluatedNode(NamedTuple):
    """A leaf with an already computed `result`. Only the source front end creates these."""

    position: int
    result: Result[object]
    frontend_value: object  # the front end's value that `result` belongs to


class String(NamedTuple):
    """A string literal. `text` excludes the quotes."""

    position: int
    text: str


class Placeholder(NamedTuple):
    """`?`, `?{div=8}`, or an integer type, which may denote a dynamic integer."""

    position: int
    text: str

    @property
    def is_type(self) -> bool:
        return not self.text.startswith("?")


class PrintedPointer(NamedTuple):
    """A pointer as CuTe prints it. `swizzle` is the prefix of `Sw<3,4,3>_smem_ptr[16b](...)`."""

    position: int
    text: str
    swizzle: Node | None = None


class Bracket(NamedTuple):
    """`(a, b)`, `[a; b]` or `<a, b>`.

    `may_be_grouping` marks `(a)`, which is either a one-tuple or a parenthesized expression.
    """

    position: int
    items: tuple[Node, ...]
    may_be_grouping: bool


class Keyword(NamedTuple):
    """The keyword argument `name=value`."""

    position: int
    name: str
    value: Node


class Apply(NamedTuple):
    """`target(items)`, `target<items>` or `target[items]`, distinguished by `opener`."""

    position: int
    target: Node
    opener: str
    items: tuple[Node, ...]


class Attribute(NamedTuple):
    """The member access `target.name`."""

    position: int
    target: Node
    name: str


class Unary(NamedTuple):
    """A prefix operator and its operand."""

    position: int
    operator: str
    operand: Node


class Infix(NamedTuple):
    """A chain of operators of equal precedence, stored flat so that long sums do not nest."""

    position: int
    operators: tuple[tuple[str, int], ...]  # each with its position
    operands: tuple[Node, ...]


class ShapeStridePair(NamedTuple):
    """The layout `shape:stride`."""

    position: int
    shape: Node
    stride: Node


class Lambda(NamedTuple):
    """The formula `lambda parameters: body`."""

    position: int
    parameters: tuple[str, ...]
    body: Node


class Comparison(NamedTuple):
    """`left == right` if `is_equality`, else `left != right`."""

    position: int
    left: Node
    is_equality: bool
    right: Node


class Conditional(NamedTuple):
    """`true_value if condition else false_value`."""

    position: int
    true_value: Node
    condition: Node
    false_value: Node


class Condition(NamedTuple):
    """`not a`, or a chain of `and`, of `or` or of comparisons, which is evaluated lazily."""

    position: int
    operators: tuple[str, ...]
    operands: tuple[Node, ...]


type Node = (
    "Number | Name | String | Placeholder | PrintedPointer | Bracket | Keyword | Apply | Attribute"
    " | Unary | EvaluatedNode | Infix | ShapeStridePair | Lambda | Comparison | Conditional"
    " | Condition"
)


def get_qualified_name(node: Node) -> list[str]:
    """Return the components of a name such as `cute::GMMA::Atom` or `cute.make_layout`.

    Return an empty list if `node` is not a name.
    """
    if isinstance(node, Name):
        return node.text.removeprefix("::").split("::")
    if isinstance(node, Attribute) and (owner := get_qualified_name(node.target)):
        return [*owner, node.name]
    return []


def format_name(node: Name | Attribute) -> str:
    """Return the name `node` as it is written, without a leading `::`."""
    if isinstance(node, Name):
        return node.text.removeprefix("::")
    assert isinstance(node.target, Name | Attribute)
    return f"{format_name(node.target)}.{node.name}"


def get_children(node: Node) -> tuple[Node, ...]:
    match node:
        case Bracket():
            return node.items
        case Apply():
            return (node.target, *node.items)
        case Infix() | Condition():
            return node.operands
        case Conditional():
            return node.true_value, node.condition, node.false_value
        case ShapeStridePair():
            return node.shape, node.stride
        case Comparison():
            return node.left, node.right
        case Keyword(value=child) | Attribute(target=child) | Unary(operand=child):
            return (child,)
        case Lambda():
            return (node.body,)
    return ()


def _iter_literals(node: Node) -> Iterator[Number]:
    if isinstance(node, Number):
        yield node
    elif isinstance(node, Bracket):
        for item in node.items:
            yield from _iter_literals(item)


def mark_dynamic_literals(node: Node) -> Node:
    """Return the integer or tuple `node` with each literal that has no `_` prefix made dynamic.

    This is the meaning of such literals in C++.
    """
    if isinstance(node, Number) and not node.is_static:
        return node._replace(value=int_tuple.DynamicInt(node.value))
    if isinstance(node, Bracket):
        return node._replace(items=tuple(map(mark_dynamic_literals, node.items)))
    return node


def apply_cpp_convention(nodes: list[Node]) -> list[Node]:
    """Return `nodes` with their bare integers made dynamic, if any literal has a `_` prefix.

    A bare integer is static in the DSL's output, and only C++ prints `_4`.
    """
    if any(number.is_static for node in nodes for number in _iter_literals(node)):
        return list(map(mark_dynamic_literals, nodes))
    return nodes
