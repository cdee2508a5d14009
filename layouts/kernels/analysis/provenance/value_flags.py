"""The value flags of each tape node: whether it is zero, a constant, input data or unknown."""

from __future__ import annotations

import functools

import numpy as np

from layouts.core.table import IntArray
from layouts.kernels.analysis.provenance.tape import (
    ConstantOp,
    ElementwiseOp,
    InputOp,
    MatmulOp,
    MoveOp,
    OpaqueOp,
    Tape,
    UndefOp,
)

# Value flags. A known zero has none. `NON_POLYNOMIAL` marks input data that has passed through an
# operation other than a sum or a product.
INPUT_DATA, CONSTANT, MINUS_INFINITY, NON_POLYNOMIAL, OPAQUE, UNINITIALIZED = (
    1 << bit_index for bit_index in range(6)
)
_MINUS_INFINITY_BITS = 0xFF800000
_ZERO_PRESERVING_OPCODES = ("max", "min", "abs", "cvt", "sqrt", "tanh", "sin")


def _compute_elementwise_flags(op: ElementwiseOp, operand_flags: list[IntArray]) -> IntArray:
    """Return the value flags of the nodes of `op`, given its `operand_flags`."""
    opcode, first_flags = op.instruction.opcode, operand_flags[0]
    union_flags: IntArray = functools.reduce(np.bitwise_or, operand_flags)
    finite_flags = np.where(
        union_flags & MINUS_INFINITY,
        union_flags & ~np.uint8(MINUS_INFINITY) | CONSTANT,
        union_flags,
    )
    if op.kind in ("sum", "product", "quotient"):
        # An attention mask sets a score to minus infinity, which absorbs any addend or factor.
        absorbing_flags = (
            first_flags if opcode in ("sub", "div") else union_flags * (opcode != "neg")
        )
        flags = np.where(absorbing_flags & MINUS_INFINITY, MINUS_INFINITY, finite_flags)
        if op.kind == "quotient":
            return np.asarray(
                np.where(
                    first_flags == 0, 0, flags | (operand_flags[1] & INPUT_DATA) * NON_POLYNOMIAL
                )
            )
        return (
            flags * (functools.reduce(np.minimum, operand_flags) > 0)
            if op.kind == "product"
            else flags
        )
    if op.kind in ("packed", "conditional"):
        return union_flags | OPAQUE if op.kind == "conditional" else union_flags
    flags = finite_flags | (finite_flags & INPUT_DATA) * NON_POLYNOMIAL
    if opcode == "ex2":
        return np.asarray(np.where(first_flags == MINUS_INFINITY, 0, flags | CONSTANT))
    if opcode == "max":
        flags = np.where(
            functools.reduce(np.bitwise_and, operand_flags) & MINUS_INFINITY, MINUS_INFINITY, flags
        )
    return np.asarray(
        flags if opcode in _ZERO_PRESERVING_OPCODES or op.kind != "other" else flags | CONSTANT
    )


def _compute_matmul_flags(a_flags: IntArray, b_flags: IntArray) -> IntArray:
    """Return the value flags of a matrix product, ignoring terms with a factor of zero."""
    if a_flags.all() and b_flags.all():
        a_rows, b_columns = (
            np.bitwise_or.reduce(operand_flags, axis=2) for operand_flags in (a_flags, b_flags)
        )
        return np.asarray(a_rows[:, :, None] | b_columns[:, None])
    flags = np.zeros((*a_flags.shape[:2], b_flags.shape[1]), np.uint8)
    all_flags = np.bitwise_or.reduce(a_flags, None) | np.bitwise_or.reduce(b_flags, None)
    b_flags = b_flags.swapaxes(1, 2)
    a_rows, b_columns = (a_flags > 0).astype(np.float32), (b_flags > 0).astype(np.float32)
    for flag in (1 << bit_index for bit_index in range(6) if all_flags >> bit_index & 1):
        product_counts = (a_flags & flag > 0) @ b_columns + a_rows @ (b_flags & flag > 0)
        flags |= (product_counts > 0) * np.uint8(flag)
    return flags


def compute_value_flags(tape: Tape) -> IntArray:
    """Return the value flags of every node of `tape`."""
    flags = np.zeros(tape.node_count, np.uint8)
    for node_range, op in tape.ops:
        match op:
            case MoveOp():
                flags[node_range] = flags[op.source_node_ids]
            case MatmulOp():
                product_flags = _compute_matmul_flags(flags[op.a], flags[op.b])
                flags[node_range] = (product_flags | flags[op.c]).ravel()
            case ElementwiseOp():
                flags[node_range] = _compute_elementwise_flags(
                    op, [flags[operand] for operand in op.operands]
                ).ravel()
            case InputOp():
                flags[node_range] = INPUT_DATA
            case ConstantOp():
                flags[node_range] = np.where(
                    op.bits == _MINUS_INFINITY_BITS, MINUS_INFINITY, CONSTANT
                )
            case UndefOp() | OpaqueOp():
                is_certain = isinstance(op, UndefOp) and not op.unknown_flags
                flags[node_range] = INPUT_DATA | (UNINITIALIZED if is_certain else OPAQUE)
    return flags
