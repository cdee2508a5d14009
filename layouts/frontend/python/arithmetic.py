"""Arithmetic on Python's numbers, and on the DSL's wrapping integers such as `Int32`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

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
from layouts.frontend.values import MAYBE_TRACED, UNKNOWN_SIGNEDNESS
from layouts.sheets.values import TypeInfo, Value, make_value

_BINARY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **BINARY_OPERATORS,
    **COMPARISON_OPERATORS,
    "/": operator.truediv,
    "**": operator.pow,
}


def to_dsl_integer(value: Value, type_name: str) -> Value:
    """Return `value` converted to the DSL integer type `type_name`, as by `Int32(value)`."""
    if not isinstance(value.payload, int | float):
        raise LayoutError(f"expected a number, not {str(value.payload)[:60]}")
    integer = wrap_integer(int(value.payload), type_name)
    is_constant = value.type.const or not value.type.name or value.type.name == "bool"
    converted = (
        value
        if integer == value.payload and isinstance(value.payload, int)
        else make_value(integer).inherit_notes([value])
    )
    return converted.with_type(TypeInfo(type_name, const=is_constant and type_name != "bool"))


def _infer_result_type(values: Sequence[Value]) -> TypeInfo:
    """Return the type to which the DSL promotes the operands `values`."""
    type_names = {value.type.name for value in values} - {"", "bool"}
    fixed_width_names = sorted(
        (name for name in type_names if has_width(name)), key=lambda name: (int(name[1:]), name[0])
    )
    if UNKNOWN_SIGNEDNESS in type_names or not fixed_width_names:
        return TypeInfo(
            UNKNOWN_SIGNEDNESS
            if UNKNOWN_SIGNEDNESS in type_names
            else MAYBE_TRACED
            if type_names
            else ""
        )
    if int(fixed_width_names[-1][1:]) < 32 and len({value.type.name for value in values}) > 1:
        return TypeInfo(
            "i32", all(value.type.const or not has_width(value.type.name) for value in values)
        )
    return TypeInfo(
        fixed_width_names[-1],
        MAYBE_TRACED not in type_names
        and all(value.type.const for value in values if has_width(value.type.name)),
    )


def _compute_exact(symbol: str, numbers: Sequence[Any]) -> Any:
    """Apply the operator `symbol` to `numbers` with Python's semantics.

    Raise `LayoutError` if the operation is undefined or its result is too large.
    """
    if symbol in ("**", "<<") and abs(numbers[1]) > 256:
        raise LayoutError(f"the result of {symbol} {numbers[1]} exceeds 64 bits")
    try:
        result = (
            UNARY_OPERATORS[symbol](*numbers)
            if len(numbers) == 1
            else _BINARY_FUNCTIONS[symbol](*numbers)
        )
    except (ArithmeticError, TypeError, ValueError, KeyError) as error:
        raise LayoutError(
            "division by zero"
            if isinstance(error, ZeroDivisionError)
            else f"unsupported operands for {symbol}: {', '.join(map(str, numbers))}"
        ) from None
    if isinstance(result, complex) or abs(result) >= 1 << 128:
        raise LayoutError(f"the result of {symbol} is complex or exceeds 64 bits")
    return result


def evaluate_arithmetic(symbol: str, values: Sequence[Value]) -> Value:
    """Return the result of the operator `symbol` on `values`, wrapped to their promoted type.

    Raise `LayoutError` if the result depends on an operand type that is unknown.
    """
    numbers: list[Any] = [value.payload for value in values]
    result_type = _infer_result_type(values)
    is_floating = symbol == "/" or any(isinstance(value, float) for value in numbers)
    if result_type.name and is_floating:
        raise LayoutError("floating-point arithmetic on DSL values is not evaluated")
    if result_type.name == UNKNOWN_SIGNEDNESS or (
        result_type.name.startswith("u") and symbol not in "+-*~" and min(numbers) < 0
    ):
        require_uint31(*numbers)
    if has_width(result_type.name):
        require_defined_operation(symbol, numbers[-1], int(result_type.name[1:]))
        if any(
            wrap_integer(operand, result_type.name) != operand and abs(operand) >> 31
            for operand in numbers
        ):
            raise LayoutError(
                f"an operand of {symbol} does not fit in {result_type.name}; add an explicit cast"
            )
    result = _compute_exact(symbol, numbers)
    if symbol in COMPARISON_OPERATORS or (
        symbol in "&|^" and all(value.type.name == "bool" for value in values)
    ):
        return make_value(int(result)).with_type("bool").inherit_notes(values)
    if isinstance(result, float):
        return make_value(result).inherit_notes(values)
    if symbol == "%" and result_type.name and not result_type.const and min(numbers) < 0:
        # At run time, the DSL's remainder has the sign of the dividend.
        truncated = numbers[0] - numbers[1] * divide_truncating(*numbers)
        if truncated != result and MAYBE_TRACED in (value.type.name for value in values):
            raise LayoutError(
                "% of a negative number differs for int and Int32, and the "
                "operand's type is unknown"
            )
        result = truncated
    if result_type.name == UNKNOWN_SIGNEDNESS or (
        result_type.name == MAYBE_TRACED and wrap_integer(result, "i32") != result
    ):
        require_uint31(result)
    return make_integer_result(
        symbol,
        values,
        wrap_integer(result, result_type.name) if has_width(result_type.name) else result,
        result_type,
        is_static=DynamicInt not in map(type, numbers),
    )
