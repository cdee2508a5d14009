"""Fixed-width integer arithmetic of C++ and the DSL. A type's name is that of its `DType`.

An integer taken from a tuple or a layout has lost its type. An empty type name means some signed
type. For `UNKNOWN_SIGNEDNESS`, only results on which all types agree are returned.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence

from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import DynamicInt
from layouts.core.result import Result
from layouts.frontend.values import UNKNOWN_SIGNEDNESS
from layouts.sheets.values import TypeInfo, Value, make_infix_node, to_node
from layouts.syntax import ast

COMPARISON_OPERATORS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq, "!=": operator.ne,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
UNARY_OPERATORS: dict[str, Callable[[int], int]] = {
    "+": operator.pos,
    "-": operator.neg,
    "~": operator.inv,
}
# With Python's semantics.
BINARY_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv,
    "%": operator.mod, "<<": operator.lshift, ">>": operator.rshift,
    "&": operator.and_, "|": operator.or_, "^": operator.xor,
}  # fmt: skip


def is_integer_type(payload: object) -> bool:
    return isinstance(payload, DType) and bool(re.fullmatch(r"[iu]\d+|bool", payload.name))


def has_width(type_name: str) -> bool:
    """Return whether `type_name` includes a bit width, as `i32` does."""
    return type_name[1:].isdigit()


def wrap_integer(integer: int, type_name: str) -> int:
    """Return `integer` converted to the type `type_name`, with two's complement wraparound."""
    if type_name == "bool":
        return int(bool(integer))
    bit_width = int(type_name[1:])
    minimum = -(1 << bit_width - 1) if type_name[0] == "i" else 0
    return (integer - minimum) % (1 << bit_width) + minimum


def divide_truncating(dividend: int, divisor: int) -> int:
    """Return `dividend` divided by `divisor`, rounded toward zero as in C++."""
    return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)


def require_defined_operation(symbol: str, right: int, bit_width: int) -> None:
    """Raise `LayoutError` for a division by zero, or a shift count outside `range(bit_width)`."""
    if symbol in ("/", "//", "%") and not right:
        raise LayoutError("division by zero")
    if symbol in ("<<", ">>") and not 0 <= right < bit_width:
        raise LayoutError(f"shift count {right} is outside 0..{bit_width - 1}")


def require_uint31(*integers: int) -> None:
    """Raise `LayoutError` unless all `integers` are in 0..2**31-1, for any signedness."""
    if out_of_range := [integer for integer in integers if not 0 <= integer < 1 << 31]:
        raise LayoutError(
            f"the value {out_of_range[0]} depends on an unknown integer type; add an explicit cast"
        )


def may_be_unsigned(type_info: TypeInfo) -> bool:
    return type_info.name in ("u32", "u64", UNKNOWN_SIGNEDNESS)


def make_integer_result(
    symbol: str, operands: Sequence[Value], result: int, type_info: TypeInfo, *, is_static: bool
) -> Value:
    """Return the `Value` for `result`, which applying `symbol` to `operands` produced.

    It keeps the formula as its expression if sheet arithmetic yields the same result. Otherwise it
    is exported as a literal.
    """
    integers = [operand.payload for operand in operands if isinstance(operand.payload, int)]
    python_symbol, expression = "//" if symbol == "/" else symbol, None
    if (
        len(integers) == 1
        and symbol in UNARY_OPERATORS
        and UNARY_OPERATORS[symbol](integers[0]) == result
    ):
        expression = ast.Unary(0, symbol, to_node(operands[0]))
    elif (
        len(integers) == 2
        and python_symbol in BINARY_OPERATORS
        and BINARY_OPERATORS[python_symbol](*integers) == result
    ):
        is_exportable = min(integers) >= 0 or symbol in "+-*"
        expression = make_infix_node(symbol, *operands) if is_exportable else None  # type: ignore[assignment]
    return Value(
        Result(int(result) if is_static else DynamicInt(result)), expression, type_info
    ).inherit_notes(operands)
