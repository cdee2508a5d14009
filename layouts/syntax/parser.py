"""Parsing of one expression to its syntax tree."""

from __future__ import annotations

import re
from functools import lru_cache

from layouts.core import limits
from layouts.core.errors import LayoutError
from layouts.core.import_lock import IMPORT_LOCK
from layouts.syntax import ast
from layouts.syntax.ast import Node

_LITERAL_TOKEN_PATTERN = re.compile(r"_?(?:0|[1-9][0-9]{0,17})(?!\w)|[^ ]")


def parse_layout_literal(source: str) -> Node | None:
    """Return the tree of `source` if it is a literal `shape:stride`, else None.

    The tree equals the grammar's. This fast path avoids loading the grammar, which takes half as
    long as importing NumPy.
    """
    stack: list[tuple[int, list[Node]]] = [(0, [])]  # each open bracket's offset and items
    expects_value = True
    for token in _LITERAL_TOKEN_PATTERN.finditer(source):
        text, position, is_nested = token[0], token.start(), len(stack) > 1
        if expects_value and text == "(" and len(stack) <= limits.MAX_DEPTH:
            stack.append((position, []))
        elif expects_value and text[-1] in "0123456789":
            stack[-1][1].append(ast.Number(position, int(text.lstrip("_")), text[0] == "_"))
        elif not expects_value and text == ")" and is_nested:
            start, items = stack.pop()
            stack[-1][1].append(ast.Bracket(start, tuple(items), len(items) == 1))
        elif expects_value or text != ("," if is_nested else ":"):
            return None
        expects_value = text in "(,:"
    operands = stack[0][1]
    is_complete = len(stack) == 1 and len(operands) == 2 and not expects_value
    return ast.ShapeStridePair(operands[0].position, *operands) if is_complete else None


@lru_cache(maxsize=512)
def parse_expression(source: str) -> Node:
    """Return the syntax tree of `source`, or raise `LayoutError` with the error's offset."""
    if len(source) > limits.MAX_STATEMENT_LENGTH:
        raise LayoutError(
            f"the statement exceeds the limit of {limits.MAX_STATEMENT_LENGTH:,} characters", 0
        )
    if literal := parse_layout_literal(source):
        return literal
    with IMPORT_LOCK:
        from layouts.syntax.grammar import parse_with_grammar

    return parse_with_grammar(source)
