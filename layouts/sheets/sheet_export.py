"""Export of values as sheet text that reproduces them. The frontend never parses this text."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from layouts.core.layout import Layout
from layouts.sheets.values import LITERAL_TYPES, NamedValue, SourceExpression, Value, VerbatimText
from layouts.syntax import ast

_CLOSING_BRACKETS = {"(": ")", "<": ">", "[": "]"}
_RESERVED_NAMES = ("return", "check", "lambda", "o", "x")


def _format_literal(payload: object) -> str:
    if isinstance(payload, tuple):
        return f"({', '.join(map(_format_literal, payload))}{',' if len(payload) == 1 else ''})"
    if isinstance(payload, Layout):
        return f"({payload.text})"
    if payload is None:
        return "_"
    return str(payload) if isinstance(payload, LITERAL_TYPES) else "?"


def _substitute_dynamic_values(verbatim: VerbatimText) -> str:
    """Return the text of `verbatim` with each `?` replaced by its value.

    If `marks_static` is set, the static integers get a `_` prefix. A sheet that sees a `_4` treats
    unprefixed integers as dynamic, as C++ prints them.
    """
    text, dynamic_values = verbatim.text, iter(verbatim.dynamic_values)
    if verbatim.marks_static and verbatim.dynamic_values:
        head, layout, tail = text.rsplit('"', 2)
        text = '"'.join((head, re.sub(r"(?<![\w=@])(?=-?\d)", "_", layout), tail))
    return re.sub(
        r"\?(\{[^}]*\})?", lambda placeholder: str(next(dynamic_values, placeholder[0])), text
    )


def _iter_list_fragments(nodes: Iterable[ast.Node]) -> Iterator[str | NamedValue]:
    for index, node in enumerate(nodes):
        if index:
            yield ", "
        yield from _iter_fragments(node)


def _iter_value_fragments(value: Value) -> Iterator[str | NamedValue]:
    return (
        iter([_format_literal(value.payload)])
        if value.expression is None
        else _iter_fragments(value.expression)
    )


def _iter_fragments(expression: SourceExpression) -> Iterator[str | NamedValue]:
    """Yield the text of `expression` in fragments, with a `NamedValue` for each variable.

    The caller assigns the variable names later.
    """
    match expression:
        case NamedValue():
            yield expression
        case VerbatimText():
            yield _substitute_dynamic_values(expression)
        case ast.Name() | ast.Placeholder():
            yield expression.text
        case ast.String():
            yield f'"{expression.text}"'
        case ast.EvaluatedNode(frontend_value=Value() as value):
            yield from _iter_value_fragments(value)
        case ast.Attribute():
            yield from (*_iter_fragments(expression.target), f".{expression.name}")
        case ast.Keyword():
            yield from (f"{expression.name}=", *_iter_fragments(expression.value))
        case ast.Apply(target=target, opener=opener, items=items):
            yield from (
                *_iter_fragments(target),
                opener,
                *_iter_list_fragments(items),
                _CLOSING_BRACKETS[opener],
            )
        case ast.Bracket(items=items):
            yield from ("(", *_iter_list_fragments(items), ",)" if len(items) == 1 else ")")
        case ast.Unary():
            yield from (f"({expression.operator}", *_iter_fragments(expression.operand), ")")
        case ast.Infix(operators=((symbol, _),), operands=(left, right)):
            yield from ("(", *_iter_fragments(left), f" {symbol} ", *_iter_fragments(right), ")")
        case _:
            raise AssertionError(expression)


def format_as_expression(value: Value) -> str:
    """Return `value` as one sheet expression, with each variable's definition inlined."""
    fragments = _iter_value_fragments(value)
    return "".join(
        format_as_expression(fragment.value) if isinstance(fragment, NamedValue) else fragment
        for fragment in fragments
    )


def format_as_sheet(values: Sequence[Value]) -> str:
    """Return a sheet that defines `values` in order, each after its dependencies."""
    names: dict[NamedValue, str] = {}
    lines = [
        line
        for value in values
        if isinstance(value.expression, VerbatimText)
        for line in value.expression.preamble
    ]
    stack = [
        value.expression
        if isinstance(value.expression, NamedValue)
        else NamedValue("result", value)
        for value in values[::-1]
    ]
    while stack:
        current = stack[-1]
        fragments = [*_iter_value_fragments(current.value)]
        if undefined := [
            fragment
            for fragment in fragments
            if isinstance(fragment, NamedValue) and fragment not in names
        ]:
            stack += reversed(undefined)
        elif stack.pop() not in names:
            text = "".join(
                names[fragment] if isinstance(fragment, NamedValue) else fragment
                for fragment in fragments
            )
            stem = re.sub(r"\W", "_", current.name.removeprefix("self."))
            if stem in _RESERVED_NAMES or re.search(rf"\b{stem}\s*[(<]", text):
                stem += "_"
            # in a sheet these names are integers or the wildcard
            elif re.fullmatch(r"_m?\d*", stem):
                stem = f"v{stem}"
            if text == stem:  # a parameter that has the same name as its argument
                names[current] = stem
                continue
            candidates = (
                f"{stem}_{suffix}" if suffix > 1 else stem for suffix in itertools.count(1)
            )
            names[current] = next(
                candidate for candidate in candidates if candidate not in names.values()
            )
            lines.append(f"{names[current]} = {text}")
    return "\n".join(lines) + "\n"
