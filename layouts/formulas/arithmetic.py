"""Exact signed 64-bit arithmetic on integers and arrays.

An operation that C leaves undefined raises `UndefinedOperationError`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from layouts.core.limits import INT64_MAX, INT64_MIN


class UndefinedOperationError(Exception):
    """An operation has no well-defined result for the elements that are set in `mask`."""

    def __init__(self, cause: str, mask: Any) -> None:
        self.cause, self.mask = cause, mask


class BoundedValue(NamedTuple):
    """An integer or array with inclusive bounds `low` and `high`.

    The bounds usually prove an operation safe without a pass over the elements.
    """

    value: Any
    low: int
    high: int

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


def compute_bounds(value: Any) -> BoundedValue:
    """Return `value` with its exact minimum and maximum."""
    if isinstance(value, int):
        return BoundedValue(value, value, value)
    return BoundedValue(value, int(value.min()), int(value.max()))


def _divide_truncating(left: Any, right: Any) -> Any:
    """Return `left / right` rounded toward zero, as in C."""
    return left // right + ((left % right != 0) & ((left < 0) != (right < 0)))


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide_truncating,
    "//": operator.floordiv,
    "%": lambda left, right: left - left // right * right,  # NumPy's own % is several times slower
    "^": operator.xor,
    "&": operator.and_,
    "|": operator.or_,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "**": operator.pow,
}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


def apply_operator(symbol: str, left: BoundedValue, right: BoundedValue) -> BoundedValue:
    """Return `left <symbol> right` with bounds, or raise `UndefinedOperationError`.

    If the bounds cannot rule out overflow, the result is computed with Python integers and checked.
    """
    if symbol in _COMPARISONS:
        holds = _COMPARISONS[symbol](left.value, right.value)
        return BoundedValue(int(holds) if isinstance(holds, bool) else holds.astype(np.int64), 0, 1)
    _require_defined(symbol, left, right)
    if symbol == "/" and min(left.low, right.low) >= 0:
        symbol = "//"
    function = _OPERATORS[symbol]
    if isinstance(left.value, int) and isinstance(right.value, int):
        return compute_bounds(_require_int64(function(left.value, right.value)))
    low, high = _estimate_result_bounds(symbol, left, right)
    if low <= INT64_MIN or high > INT64_MAX:
        left, right = compute_bounds(left.value), compute_bounds(right.value)
        low, high = _estimate_result_bounds(symbol, left, right)
    if low > INT64_MIN and high <= INT64_MAX and left.low > INT64_MIN:
        return BoundedValue(function(left.value, right.value), low, high)
    exact = function(np.asarray(left.value).astype(object), np.asarray(right.value).astype(object))
    return compute_bounds(_require_int64(exact).astype(np.int64))


def _require_int64(value: Any) -> Any:
    """Return `value`, or raise `UndefinedOperationError` if it overflows signed 64 bits."""
    _raise_if_any((value < INT64_MIN) | (value > INT64_MAX), "signed 64-bit overflow")
    return value


def _raise_if_any(mask: Any, cause: str) -> None:
    """Raise `UndefinedOperationError` with `cause` if any element of `mask` is set."""
    if mask is not False and np.any(mask):
        raise UndefinedOperationError(cause, mask)


def _require_defined(symbol: str, left: BoundedValue, right: BoundedValue) -> None:
    """Raise `UndefinedOperationError` if `left <symbol> right` is not well defined.

    That covers division by zero, a remainder on which C and Python differ, and a shift or exponent
    outside 0..63.
    """
    a, b = left.value, right.value
    if symbol in ("/", "//", "%") and right.low <= 0 <= right.high:
        _raise_if_any(b == 0, "division by zero")
    if symbol == "%" and min(left.low, right.low) < 0:
        differs = (a % b != 0) & ((a < 0) != (b < 0))
        _raise_if_any(differs, "% of a negative number, where C and Python differ")
    if symbol in ("<<", ">>", "**") and not 0 <= right.low <= right.high < 64:
        operand_name = "exponent" if symbol == "**" else "shift"
        _raise_if_any(b < 0, f"a negative {operand_name}")
        _raise_if_any(b > 63, f"signed 64-bit overflow: the {operand_name} exceeds 63")


def _estimate_result_bounds(
    symbol: str, left: BoundedValue, right: BoundedValue
) -> tuple[int, int]:
    """Return conservative lower and upper bounds of `left <symbol> right`."""
    is_nonnegative = min(left.low, right.low) >= 0
    if symbol in ("+", "-", "*"):
        corners = [_OPERATORS[symbol](a, b) for a in left[1:] for b in right[1:]]
        return min(corners), max(corners)
    if symbol in ("<<", "**"):
        magnitude = _OPERATORS[symbol](max(left.magnitude, 1), min(max(right.high, 0), 63))
    elif symbol == "%":
        magnitude = right.magnitude
    elif symbol in ("^", "&", "|"):
        magnitude = 1 << max(left.magnitude, right.magnitude).bit_length()
    else:
        magnitude = left.magnitude
    return 0 if is_nonnegative else -magnitude, magnitude
