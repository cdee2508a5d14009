"""Location of a statement's dynamic integers, which are written as `?` or as a type."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from layouts.core.errors import LayoutError
from layouts.syntax import ast
from layouts.syntax.ast import Node
from layouts.syntax.binding import QualifiedName
from layouts.syntax.parser import parse_expression

# Inside these templates, C++ writes an integer type for a dynamic integer. Elsewhere, as in
# `UniversalCopy<uint32_t>`, the type is an element type.
_INTEGER_TEMPLATES = frozenset(
    [
        "tuple",
        "Shape",
        "Stride",
        "Step",
        "Coord",
        "Tile",
        "Layout",
        "ComposedLayout",
        "ArithmeticTuple",
        "ScaledBasis",
    ]
)
_INTEGER_TYPE_PATTERN = re.compile(
    r"\b(?:int|long|short|unsigned|char|u?int\d+_t|size_t|ptrdiff_t)\b"
)


def is_integer_type_name(expression: str) -> bool:
    """Return whether `expression` is exactly a C++ integer type, such as `unsigned long`."""
    try:
        tree = _INTEGER_TYPE_PATTERN.search(expression[:40]) and parse_expression(expression)
    except LayoutError:
        return False
    return isinstance(tree, ast.Placeholder) and tree.is_type


def find_placeholders(source: str, integer_types: frozenset[QualifiedName]) -> list[int]:
    """Return the offsets of the dynamic integers in `source`, in order.

    `integer_types` holds the names in `source` that are aliases of integer types.
    """
    positions = [match.start() for match in re.finditer(r"\?", source)]
    if integer_types or _INTEGER_TYPE_PATTERN.search(source):
        try:
            positions += _iter_type_placeholders(
                parse_expression(source), integer_types.__contains__, False
            )
        except (LayoutError, RecursionError):
            return positions
    return sorted(positions)


def _iter_type_placeholders(
    node: Node, is_type: Callable[[QualifiedName], bool], expects_integer: bool
) -> Iterator[int]:
    """Yield the offset of each integer type in `node` that is used where an integer is expected."""
    path = tuple(ast.get_qualified_name(node))
    if (isinstance(node, ast.Placeholder) and node.is_type) or (path and is_type(path)):
        if expects_integer:
            yield node.position
        return
    has_integer_children = isinstance(node, ast.ShapeStridePair) or (
        expects_integer and isinstance(node, ast.Bracket)
    )
    if isinstance(node, ast.Apply):
        yield from _iter_type_placeholders(node.target, is_type, False)
        has_integer_children = (
            "".join(ast.get_qualified_name(node.target)[-1:]) in _INTEGER_TEMPLATES
        )
    for child in node.items if isinstance(node, ast.Apply) else ast.get_children(node):
        yield from _iter_type_placeholders(child, is_type, has_integer_children)
