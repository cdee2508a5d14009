"""Evaluates LLVM's scalar operations.

Every value is represented by its bits, as an unsigned integer.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from .llvm_parser import HostOperation, LlvmType, parse_type

_FLOAT_STRUCT_FORMATS = {32: "f", 64: "d"}
# The predicates of `icmp`, indexed by their enum values.
_ICMP_PREDICATES = ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"]


def to_signed(value: int, bit_width: int) -> int:
    return value - (1 << bit_width) if value >> bit_width - 1 else value


def _divide_toward_zero(dividend: int, divisor: int) -> int:
    return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)


def _keep_value(value: Any) -> Any:
    return value


_UNSIGNED_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "udiv": operator.floordiv,
    "urem": operator.mod,
    "shl": lambda a, b: a << min(b, 256),
    "lshr": operator.rshift,
    "intr.umin": min,
    "intr.umax": max,
    "intr.ctpop": int.bit_count,
    "uitofp": _keep_value,
    **dict.fromkeys(("zext", "trunc"), _keep_value),
}
_SIGNED_OPERATIONS: dict[str, Callable[..., Any]] = {
    "sdiv": _divide_toward_zero,
    "srem": lambda a, b: a - b * _divide_toward_zero(a, b),
    "ashr": operator.rshift,
    "intr.smin": min,
    "intr.smax": max,
    "intr.abs": abs,
    "sext": _keep_value,
    "sitofp": _keep_value,
}
_FLOAT_OPERATIONS: dict[str, Callable[..., Any]] = {
    "fadd": operator.add,
    "fsub": operator.sub,
    "fmul": operator.mul,
    "fdiv": operator.truediv,
    "fneg": operator.neg,
    "intr.ceil": math.ceil,
    "intr.floor": math.floor,
    "fptosi": math.trunc,
    "fptoui": math.trunc,
    "fpext": _keep_value,
    "fptrunc": _keep_value,
}


def encode_bits(value: float, llvm_type: LlvmType) -> int:
    """Return the bits that represent `value` in the scalar type `llvm_type`."""
    if not llvm_type.is_float:
        return int(value) % (1 << llvm_type.bits)
    return int.from_bytes(struct.pack(_FLOAT_STRUCT_FORMATS[llvm_type.bits], value), "little")


def _decode_float(bits: int, llvm_type: LlvmType) -> float:
    return float(
        struct.unpack(
            _FLOAT_STRUCT_FORMATS[llvm_type.bits], bits.to_bytes(llvm_type.size, "little")
        )[0]
    )


def _compute_result(operation: HostOperation, operands: Sequence[int]) -> float:
    """Return the numeric result of `operation`, before it is encoded in the result type."""
    name, operand_type = operation.name, parse_type(operation.operand_types)
    if name == "icmp":
        predicate = _ICMP_PREDICATES[int(operation.get_attribute_text("predicate").split()[0])]
        values = (
            [to_signed(operand, operand_type.bits) for operand in operands]
            if predicate[0] == "s"
            else operands
        )
        return int(getattr(operator, predicate[-2:])(*values))
    if name == "intr.ctlz":
        return operand_type.bits - operands[0].bit_length()
    if name in _SIGNED_OPERATIONS:
        return _SIGNED_OPERATIONS[name](  # type: ignore[no-any-return]
            *(to_signed(operand, operand_type.bits) for operand in operands)
        )
    if name in _FLOAT_OPERATIONS:
        return _FLOAT_OPERATIONS[name](  # type: ignore[no-any-return]
            *(_decode_float(operand, operand_type) for operand in operands)
        )
    return _UNSIGNED_OPERATIONS[name](*operands)  # type: ignore[no-any-return]


def evaluate_scalar_operation(operation: HostOperation, operands: Sequence[int]) -> int | None:
    """Return the bits of the result of `operation`, or None if it is unsupported or undefined."""
    try:
        if operation.name != "mlir.constant":
            return encode_bits(
                _compute_result(operation, operands), parse_type(operation.result_type)
            )
        literal, result_type = (
            operation.get_attribute_text("value").replace("}", " ").split()[0],
            parse_type(operation.result_type),
        )
        if literal in ("true", "false"):
            return int(literal == "true")
        if literal.startswith("0x"):
            return int(literal, 16)
        return encode_bits(float(literal) if result_type.is_float else int(literal), result_type)
    except (LookupError, ArithmeticError, ValueError):
        return None
