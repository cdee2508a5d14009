"""The Lark parser for the full expression grammar, and its conversion to syntax nodes."""

from __future__ import annotations

import contextlib
import re
from functools import cache
from pathlib import Path
from typing import Any, cast

import platformdirs
from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken

from layouts.core.errors import LayoutError
from layouts.core.import_lock import IMPORT_LOCK
from layouts.syntax import ast
from layouts.syntax.ast import Node
from layouts.syntax.postlexer import SheetPostLexer


def _get_position(item: Any) -> int:
    """Return the character offset of `item`, a token or a node."""
    return int((item.start_pos or 0) if isinstance(item, Token) else item.position)


def _parse_integer(token: Token) -> int:
    """Return the value of the integer literal `token`. A leading 0 is rejected as ambiguous."""
    digits = token.removeprefix("_").rstrip("uUlL")
    if len(digits) > 70:
        raise LayoutError(
            "the integer literal exceeds the signed 64-bit range", _get_position(token)
        )
    if digits[0] == "0" and digits.strip("0").isdigit():
        raise LayoutError(
            f"{digits} is ambiguous: C reads a leading 0 as octal; remove the 0",
            _get_position(token),
        )
    return int(digits, 0 if digits.lstrip("-0")[:1].isalpha() else 10)


class _NodeBuilder(Transformer[Token, Any]):
    """Builds syntax nodes. Lark calls the method that is named after each rule of grammar.lark."""

    def number(self, children: list[Any]) -> Node:
        return ast.Number(
            _get_position(children[0]), _parse_integer(children[0]), children[0].startswith("_")
        )

    def mixed_bits(self, children: list[Any]) -> Node:
        return self.number([children[0].update(value=children[0].rpartition("=")[2])])

    def name(self, children: list[Any]) -> Node:
        return ast.Name(_get_position(children[0]), str(children[0]))

    def enum_cast(self, children: list[Any]) -> Node:
        enum, _, number = children[0][1:].partition(")")
        return ast.Name(_get_position(children[0]), f"{enum}::member{number.replace('-', '_')}")

    def string(self, children: list[Any]) -> Node:
        return ast.String(_get_position(children[0]), children[0][1:-1])

    def placeholder(self, children: list[Any]) -> Node:
        return ast.Placeholder(_get_position(children[0]), str(children[0]))

    def pointer(self, children: list[Any]) -> Node:
        return ast.PrintedPointer(_get_position(children[0]), str(children[0]))

    def swizzled_pointer(self, children: list[Any]) -> Node:
        return ast.PrintedPointer(_get_position(children[0]), str(children[1]), children[0])

    def items(self, children: list[Any]) -> list[Any]:
        return children

    def names(self, children: list[Any]) -> tuple[str, ...]:
        return tuple(map(str, children))

    def bracket(self, children: list[Any]) -> Node:
        opener, items = children[0], children[1] or []
        return ast.Bracket(
            _get_position(opener), tuple(items[::2]), opener == "(" and len(items) == 1
        )

    def call(self, children: list[Any]) -> Node:
        return ast.Apply(
            _get_position(children[0]),
            children[0],
            str(children[1]),
            tuple((children[2] or [])[::2]),
        )

    subscript = template = call

    def attribute(self, children: list[Any]) -> Node:
        return ast.Attribute(_get_position(children[0]), children[0], str(children[1]))

    def keyword(self, children: list[Any]) -> Node:
        return ast.Keyword(_get_position(children[0]), str(children[0]), children[1])

    def unary(self, children: list[Any]) -> Node:
        return ast.Unary(_get_position(children[0]), str(children[0]), children[1])

    def cast(self, children: list[Any]) -> Node:
        position, name = _get_position(children[0]), re.sub(r"\bconst\b|[()*\s]", "", children[0])
        function = ast.Apply(
            position, ast.Name(position, "recast_ptr"), "<", (ast.Name(position, name),)
        )
        return ast.Apply(position, function, "(", (children[1],))

    def chain(self, children: list[Any]) -> Node:
        ascii_symbols = {"∘": "o", "×": "x"}
        operators = tuple(
            (ascii_symbols.get(token, str(token)), _get_position(token)) for token in children[1::2]
        )
        return ast.Infix(_get_position(children[0]), operators, tuple(children[::2]))

    bit_or = bit_xor = bit_and = shift = sum = term = power = basis = chain

    def pair(self, children: list[Any]) -> Node:
        return ast.ShapeStridePair(_get_position(children[0]), children[0], children[1])

    def function(self, children: list[Any]) -> Node:
        return ast.Lambda(_get_position(children[0]), children[1] or (), children[2])

    def conditional(self, children: list[Any]) -> Node:
        return ast.Conditional(_get_position(children[0]), *children[::2])

    def relation(self, children: list[Any]) -> Node:
        operators = tuple(map(str, children[1::2]))
        return ast.Condition(_get_position(children[0]), operators, tuple(children[::2]))

    disjunction = conjunction = relation

    def negation(self, children: list[Any]) -> Node:
        return ast.Condition(_get_position(children[0]), ("not",), (children[1],))

    def comparison(self, children: list[Any]) -> Node:
        return ast.Comparison(
            _get_position(children[1]), children[0], children[1] == "==", children[2]
        )


@cache
def _load_parser() -> Lark:
    # Building the parse tables takes as long as importing NumPy, so Lark caches them on disk.
    cache_directory = platformdirs.user_cache_path("cute-inspect")
    with contextlib.suppress(OSError):
        cache_directory.mkdir(parents=True, exist_ok=True)
    return Lark(
        Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8"),
        parser="lalr",
        lexer="basic",
        postlex=SheetPostLexer(),
        transformer=_NodeBuilder(),
        cache=str(cache_directory / "grammar"),
    )


def parse_with_grammar(source: str) -> Node:
    """Return the syntax tree of `source`, or raise `LayoutError` with the error's offset."""
    try:
        with IMPORT_LOCK:  # Lark imports more modules on first use
            parser = _load_parser()
        tree = cast("Node", parser.parse(source))
    except UnexpectedCharacters as error:
        is_quote = error.char in "\"'"
        message = "unterminated string" if is_quote else f"unexpected {error.char!r}"
        raise LayoutError(message, error.pos_in_stream) from None
    except UnexpectedToken as error:
        if error.token.type == "$END":
            raise LayoutError("unexpected end of expression", len(source.rstrip())) from None
        expected = "a value" if "NUMBER" in error.expected else "an operator, a comma or the end"
        message = f"expected {expected}, not {str(error.token)[:40]!r}"
        raise LayoutError(message, error.token.start_pos) from None
    return tree
