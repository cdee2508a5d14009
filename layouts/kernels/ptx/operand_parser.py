"""Parser for the operand list of a PTX instruction, including constant expressions."""

from __future__ import annotations

import ast
import functools
import operator
import re
from collections.abc import Callable, Iterator

from layouts.core.errors import LayoutError
from layouts.kernels.ptx.instructions import (
    AddressOperand,
    PtxOperand,
    Register,
    ScalarOperand,
    flatten_operands,
)

IDENTIFIER_PATTERN = r"[A-Za-z_$%][\w$]*"
_REGISTER_PATTERN = re.compile(rf"(!?)\s*({IDENTIFIER_PATTERN}(?:\.\w+)?)")
_BASE_OFFSET_PATTERN = re.compile(rf"({IDENTIFIER_PATTERN})\s*([-+].*)?", re.DOTALL)
_NUMBER_PATTERN = re.compile(r"\b(?:0[xXfFdD]([\da-fA-F]{1,16})|0[bB]([01]{1,64})|(\d{1,20}))U?\b")
_CLOSING_BRACKETS = {"[": "]", "{": "}", "(": ")"}
# Python gives these operators the same precedence as C. The results of >>, / and % depend on
# signedness, so `_evaluate_expression` rejects negative operands for them.
_OPERATORS: dict[type, Callable[..., int]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}


def _convert_literal_to_decimal(literal_match: re.Match[str]) -> str:
    """Return the decimal text of a hexadecimal, binary, octal or decimal PTX literal.

    A floating-point literal such as `0f3F800000` yields its bit pattern.
    """
    hexadecimal, binary, decimal = literal_match.groups()
    if decimal:
        return str(int(decimal, 8 if decimal[0] == "0" and max(decimal) < "8" else 10))
    return str(int(hexadecimal, 16) if hexadecimal else int(binary, 2))


def _evaluate_expression(node: ast.expr) -> int:
    """Return the integer value of `node`. Raise ValueError or KeyError if unsupported."""
    match node:
        case ast.Constant(value=int() as value):
            return value
        case ast.Name(id="WARP_SZ"):
            return 32
        case ast.UnaryOp():
            return _OPERATORS[type(node.op)](_evaluate_expression(node.operand))
        case ast.BinOp():
            operands = _evaluate_expression(node.left), _evaluate_expression(node.right)
            depends_on_signedness = isinstance(node.op, ast.RShift | ast.Div | ast.Mod)
            if not depends_on_signedness or all(0 <= operand < 1 << 63 for operand in operands):
                return _OPERATORS[type(node.op)](*operands)
    raise ValueError


def _parse_constant(text: str) -> int | None:
    """Return the value of a constant expression such as `4*8`, or None if unsupported."""
    decimal_text = _NUMBER_PATTERN.sub(
        _convert_literal_to_decimal, text if len(text) <= 200 else ""
    )
    try:
        return _evaluate_expression(ast.parse(" ".join(decimal_text.split()), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None


def _split_top_level_commas(text: str) -> Iterator[str]:
    """Yield the parts of `text` between the commas that are not inside brackets."""
    start, expected_closers = 0, list[str]()
    for delimiter in re.finditer(r"[\[\]{}(),]", text):
        if delimiter[0] in _CLOSING_BRACKETS:
            expected_closers.append(_CLOSING_BRACKETS[delimiter[0]])
            if len(expected_closers) > 8:
                raise LayoutError("the brackets of an operand are nested more than 8 levels deep")
        elif delimiter[0] != ",":
            if not expected_closers or expected_closers.pop() != delimiter[0]:
                raise LayoutError(f"unmatched {delimiter[0]!r} in an operand")
        elif not expected_closers:
            yield text[start : delimiter.start()].strip()
            start = delimiter.end()
    if expected_closers:
        raise LayoutError(f"expected {expected_closers[-1]!r} before the end of the operands")
    if start or text.strip():
        yield text[start:].strip()


def _parse_address(text: str, coordinates: tuple[ScalarOperand, ...] = ()) -> AddressOperand | None:
    """Parse `text` as a constant or as `name+offset`. Return None if it is neither."""
    if (absolute_address := _parse_constant(text)) is not None:
        return AddressOperand(None, absolute_address, coordinates)
    if (address_match := _BASE_OFFSET_PATTERN.fullmatch(text)) and (
        offset := _parse_constant(address_match[2] or "0")
    ) is not None:
        return AddressOperand(Register(address_match[1]), offset, coordinates)
    return None


@functools.lru_cache(maxsize=1 << 16)
def _parse_operand(text: str) -> PtxOperand:
    """Parse one operand.

    Unrecognized `text` becomes a register that no instruction writes, so its value is unknown.
    """
    if register_match := _REGISTER_PATTERN.fullmatch(text):
        return Register(register_match[2], bool(register_match[1]))
    if not text:
        raise LayoutError("expected an operand next to ','")
    if text[0] == "[" and text[-1] == "]":
        address_text, *coordinate_texts = [*_split_top_level_commas(text[1:-1])] or [""]
        coordinates = tuple(flatten_operands(map(_parse_operand, coordinate_texts)))
        return _parse_address(address_text, coordinates) or AddressOperand(Register(text), 0)
    if (constant := _parse_constant(text)) is not None:
        return constant
    if len(pair := text.split("|")) == 2:
        return tuple(flatten_operands(_parse_operand(part.strip()) for part in pair))
    if text[0] in "{(" and text[-1] == _CLOSING_BRACKETS[text[0]]:
        return tuple(flatten_operands(map(_parse_operand, _split_top_level_commas(text[1:-1]))))
    if re.search(r"[\w\]})]\s+[\w@.%$]", text):
        raise LayoutError(f"expected ',' or ';' in {' '.join(text.split())[:60]!r}")
    return _parse_address(text) or Register(text)


def parse_operands(text: str) -> tuple[PtxOperand, ...]:
    """Parse the comma-separated operand list `text`."""
    return tuple(map(_parse_operand, _split_top_level_commas(text)))
