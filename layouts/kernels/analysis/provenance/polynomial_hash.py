"""The hash of each tape node as a polynomial in the input elements.

A polynomial is hashed by evaluating it with each input element replaced by an odd hash of its
address. Two different polynomials collide less than once in 2^50. No result of the kernel is
computed: the hashes are unrelated to the contents of its tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import numpy as np

from layouts.core.arrays import AddressArray
from layouts.core.table import IntArray
from layouts.kernels.analysis.provenance.tape import (
    ElementwiseOp,
    InputOp,
    MatmulOp,
    MoveOp,
    Tape,
    hash_mix64,
)
from layouts.kernels.analysis.provenance.value_flags import INPUT_DATA
from layouts.kernels.simulator.memory_map import REGION_BITS


def compute_input_hashes(addresses: AddressArray) -> IntArray:
    """Return an odd 64-bit hash of each of `addresses`. Address 0 is padding, and hashes to 0."""
    return np.where(addresses != 0, hash_mix64(addresses) | np.uint64(1), np.uint64(0))


def compute_polynomial_hashes(
    tape: Tape,
    value_flags: IntArray,
    remap_by_region: Mapping[int, Callable[[AddressArray], AddressArray]],
) -> IntArray:
    """Return the polynomial hash of every node of `tape`.

    A nonzero value that depends on no tensor hashes to 1, so constant factors are ignored. Atomic
    targets are assumed to start as zero. `remap_by_region` substitutes other elements for the
    inputs of a region.
    """
    hashes = np.zeros(tape.node_count, np.uint64)
    for node_range, op in tape.ops:
        match op:
            case MoveOp():
                hashes[node_range] = hashes[op.source_node_ids]
                continue
            case InputOp():
                addresses = op.addresses * (not op.is_atomic_target)
                remap = remap_by_region.get(int(addresses.flat[0]) >> REGION_BITS, np.asarray)
                op_hashes = compute_input_hashes(remap(addresses))
            case MatmulOp():
                op_hashes = hashes[op.a] @ hashes[op.b].swapaxes(1, 2) + hashes[op.c]
            case ElementwiseOp(kind="sum" | "product" | "quotient"):
                operand_hashes = [hashes[operand] for operand in op.operands]
                op_hashes = functools.reduce(
                    np.add if op.kind == "sum" else np.multiply, operand_hashes
                )
            case ElementwiseOp(kind="packed"):
                first_hashes, *other_hashes = (hashes[operand] for operand in op.operands)
                op_hashes = np.where(
                    np.all([byte_hashes == first_hashes for byte_hashes in other_hashes], axis=0),
                    first_hashes,
                    np.uint64(2),
                )
            case _:
                op_hashes = np.array([2], np.uint64)
        hashes[node_range] = np.where(
            value_flags[node_range] & INPUT_DATA, op_hashes.ravel(), value_flags[node_range] > 0
        )
    return hashes
