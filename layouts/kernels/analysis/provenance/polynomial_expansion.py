"""Expansion of a tape node into monomials, with the moves that delivered each factor."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from layouts.kernels.analysis.provenance.kernel_provenance import KernelProvenance
from layouts.kernels.analysis.provenance.tape import (
    ElementwiseOp,
    InputOp,
    MatmulOp,
    MoveOp,
    TapeOp,
)
from layouts.kernels.analysis.provenance.value_flags import INPUT_DATA

MAX_MONOMIAL_COUNT = 1 << 16


class MoveRecord(NamedTuple):
    """A move, and the address at which it accessed one element."""

    op: MoveOp
    address: int


class FactorUse(NamedTuple):
    """One factor of a monomial: the input element at `address`, or another value if that is 0.

    `moves` lead backwards from its use to the op that defines the value.
    """

    address: int
    moves: tuple[MoveRecord, ...]


class Monomial(NamedTuple):
    """A product of `factors`. A constant has none."""

    factors: tuple[FactorUse, ...]
    product_op: ElementwiseOp | MatmulOp | None = None  # the op that multiplied the factors

    @property
    def sorted_addresses(self) -> tuple[int, ...]:
        return tuple(sorted(factor.address for factor in self.factors))


def trace_moves(
    provenance: KernelProvenance, node_id: int
) -> tuple[tuple[MoveRecord, ...], TapeOp, int]:
    """Return the moves that led to `node_id`, latest first, and where its value is defined.

    The definition is an op and a node index in it. For a moved zero, that op is the move.
    """
    moves = []
    op, node_index = provenance.tape.find_op(node_id)
    while isinstance(op, MoveOp):
        moves.append(MoveRecord(op, int(op.addresses[node_index])))
        if not op.source_node_ids[node_index]:
            break
        op, node_index = provenance.tape.find_op(int(op.source_node_ids[node_index]))
    return tuple(moves), op, node_index


def get_operand_node_ids(op: ElementwiseOp, node_index: int) -> list[int]:
    """Return the operands of the node at `node_index` in `op`."""
    shape = np.broadcast_shapes(*(operand.shape for operand in op.operands))
    return [int(np.broadcast_to(operand, shape).flat[node_index]) for operand in op.operands]


def expand_monomials(
    provenance: KernelProvenance, node_id: int, window: slice = slice(None)
) -> list[Monomial]:
    """Return the monomials of `node_id`, earliest first, for the terms that `window` selects.

    The traversal stops after `MAX_MONOMIAL_COUNT` terms. A constant is a monomial without factors.
    """
    terms: list[
        Monomial | tuple[ElementwiseOp | MatmulOp, list[int]]
    ] = []  # products are expanded last
    value_flags, pending = provenance.value_flags, [node_id]
    while pending and len(terms) < MAX_MONOMIAL_COUNT:
        if not value_flags[node_id := pending.pop()] & INPUT_DATA:
            terms += [Monomial(())] if value_flags[node_id] else []
            continue
        moves, op, node_index = trace_moves(provenance, node_id)
        if isinstance(op, MatmulOp):
            batch, row, column = np.unravel_index(node_index, (*op.a.shape[:2], op.b.shape[1]))
            factor_pairs = np.stack([op.a[batch, row], op.b[batch, column]], axis=1)[::-1]
            terms += (
                (op, factor_pair)
                for factor_pair in factor_pairs[value_flags[factor_pairs].all(axis=1)].tolist()
            )
            pending.append(int(op.c.flat[node_index % op.c.size]))
        elif isinstance(op, ElementwiseOp) and op.kind == "sum":
            pending += sorted(get_operand_node_ids(op, node_index))
        elif isinstance(op, ElementwiseOp) and op.kind in ("product", "quotient"):
            data_operands = [
                operand
                for operand in get_operand_node_ids(op, node_index)
                if value_flags[operand] & INPUT_DATA
            ]
            if len(data_operands) == 1:
                pending += data_operands
            else:
                terms.append((op, data_operands))
        elif not (isinstance(op, InputOp) and op.is_atomic_target):
            address = int(op.addresses.flat[node_index]) if isinstance(op, InputOp) else 0
            terms.append(Monomial((FactorUse(address, moves),)))
    expanded_terms = (
        [term] if isinstance(term, Monomial) else _expand_product(provenance, *term)
        for term in terms[::-1][window]
    )
    return [*itertools.chain(*expanded_terms)]


def _expand_product(
    provenance: KernelProvenance, op: ElementwiseOp | MatmulOp, node_ids: list[int]
) -> list[Monomial]:
    """Return the first `MAX_MONOMIAL_COUNT` monomials of the product of `node_ids` by `op`."""
    combinations = itertools.product(
        *(expand_monomials(provenance, node_id) for node_id in node_ids)
    )
    return [
        Monomial(tuple(factor for monomial in combination for factor in monomial.factors), op)
        for combination in itertools.islice(combinations, MAX_MONOMIAL_COUNT)
    ]
