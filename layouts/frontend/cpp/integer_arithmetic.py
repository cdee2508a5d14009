"""C++ integer arithmetic, including that of CuTe's static `Int<N>`."""

from __future__ import annotations

from collections.abc import Sequence

from layouts.core.errors import LayoutError
from layouts.core.int_tuple import DynamicInt
from layouts.frontend.interpreter.integers import (
    BINARY_OPERATORS,
    COMPARISON_OPERATORS,
    UNARY_OPERATORS,
    divide_truncating,
    has_width,
    make_integer_result,
    require_defined_operation,
    require_uint31,
    wrap_integer,
)
from layouts.frontend.interpreter.type_values import to_dynamic
from layouts.frontend.values import UNKNOWN_SIGNEDNESS, require_integer
from layouts.sheets.values import TypeInfo, Value, make_value

_TYPES_BY_RANK = ("i32", "u32", "i64", "u64")


def promote_integer_type(type_name: str) -> str:
    """Return `type_name` after integral promotion."""
    return (
        "i32"
        if type_name == "bool" or (has_width(type_name) and int(type_name[1:]) < 32)
        else type_name
    )


def find_common_type(*type_names: str) -> str:
    """Return the type that the usual arithmetic conversions yield for `type_names`.

    The empty name is an unspecified signed type.
    """
    promoted_names = {*map(promote_integer_type, type_names)}
    if promoted_names <= {*_TYPES_BY_RANK} or "u64" in promoted_names:
        return max(promoted_names & {*_TYPES_BY_RANK}, key=_TYPES_BY_RANK.index)
    if promoted_names <= {"", "i32", "i64"}:
        return "i64" if "i64" in promoted_names else ""
    return UNKNOWN_SIGNEDNESS


def get_integer_type_name(value: Value) -> str:
    """Return the type name of `value`. An untyped static integer is `i32` if it fits in one."""
    return value.type.name or (
        "i32" if type(value.payload) is int and abs(value.payload) >> 31 == 0 else ""
    )


def cast_integer(value: Value, type_name: str) -> Value:
    """Return `value` as a dynamic integer of the type `type_name`, with wraparound."""
    integer = require_integer(value)
    if type_name == UNKNOWN_SIGNEDNESS:
        require_uint31(integer)
    converted = (
        wrap_integer(integer, type_name) if type_name == "bool" or has_width(type_name) else integer
    )
    return to_dynamic(
        value if converted == integer else make_value(converted).inherit_notes([value])
    ).with_type(type_name)


def _is_static_zero(symbol: str, values: Sequence[Value]) -> bool:
    """Return whether CuTe yields a static 0 for these operands, as in `_0{} * n` or `n % _1{}`."""
    left, right = (operand.payload if type(operand.payload) is int else None for operand in values)
    if symbol in ("*", "&"):
        return 0 in (left, right)
    return (symbol in ("/", "%") and left == 0) or (symbol == "%" and right in (1, -1))


def _compute_exact_result(symbol: str, integers: Sequence[int]) -> int:
    """Apply `symbol` to `integers` with unbounded precision and truncating division."""
    if len(integers) == 1:
        return UNARY_OPERATORS[symbol](integers[0])
    left, right = integers
    if symbol in ("/", "%"):
        quotient = divide_truncating(left, right)
        return quotient if symbol == "/" else left - right * quotient
    return int((COMPARISON_OPERATORS | BINARY_OPERATORS)[symbol](left, right))


def apply_integer_operator(symbol: str, values: Sequence[Value]) -> Value:
    """Apply the unary or binary operator `symbol` to the integer `values`, as C++ does.

    The result is static if all operands are, or if CuTe yields a static 0. Raise `LayoutError` for
    signed overflow, a division by zero or an invalid shift count.
    """
    is_shift = symbol in ("<<", ">>")
    if symbol not in (
        UNARY_OPERATORS if len(values) == 1 else (*BINARY_OPERATORS, *COMPARISON_OPERATORS, "/")
    ):
        raise LayoutError(f"unsupported integer operator {symbol}")
    result_type = find_common_type(*map(get_integer_type_name, values[:1] if is_shift else values))
    integers = [*map(require_integer, values)]
    if result_type == UNKNOWN_SIGNEDNESS:
        require_uint31(*integers)
    elif result_type and not is_shift:
        integers = [wrap_integer(integer, result_type) for integer in integers]
    require_defined_operation(
        symbol, integers[-1], int(result_type[1:]) if has_width(result_type) else 32
    )
    result = _compute_exact_result(symbol, integers)
    if symbol in COMPARISON_OPERATORS:
        result_type = "bool"
    elif result_type == UNKNOWN_SIGNEDNESS or (symbol == "<<" and not result_type and result >> 31):
        require_uint31(result)
    elif result_type.startswith("u") or symbol == "<<":
        result = wrap_integer(result, result_type or "i64")
    elif wrap_integer(result, result_type or "i64") != result:
        raise LayoutError(f"signed overflow: {result} does not fit in {result_type or 'i64'}")
    is_static = DynamicInt not in {type(operand.payload) for operand in values}
    is_static |= len(values) == 2 and _is_static_zero(symbol, values)
    return make_integer_result(symbol, values, result, TypeInfo(result_type), is_static=is_static)
