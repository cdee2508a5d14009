"""The tape: a dataflow graph with integer node ids, recorded one instruction at a time.

No value is computed, and each query is one pass over the tape. Registers and memory hold byte tags:
a node id combined with the index of a byte in that node's element.
"""

from __future__ import annotations

import bisect
import functools
import math
import zlib
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from layouts.core.arrays import AddressArray, IndexArray, NodeIds
from layouts.core.table import IntArray
from layouts.kernels.ptx.instructions import Instruction, StateSpace
from layouts.kernels.simulator.launch import Cluster

ZERO_NODE = 0  # the node id, and the byte tag, of a known zero
BYTE_INDEX_BITS = 3  # a byte tag is `node_id << BYTE_INDEX_BITS | byte_index`
MAX_NODE_COUNT = 24_000_000
# `select` is one of its operands, and so is `conditional`, for a store that may not execute.
# `packed` has each byte at its original index, but from a node of its own. `permuted` has bytes at
# other indices.
ElementwiseKind = Literal[
    "sum", "product", "quotient", "other", "select", "conditional", "packed", "permuted"
]
_COMMUTATIVE_OPCODES = ("add", "mul", "max", "min", "and", "or", "xor")


class TapeFullError(Exception):
    """Raised when recording would exceed `MAX_NODE_COUNT` or the caller's step budget."""


class InputOp(NamedTuple):
    """Elements of global memory, with the values that they had before the launch."""

    addresses: AddressArray
    is_atomic_target: bool = False  # they are read by an atomic that updates them


class MoveOp(NamedTuple):
    """A copy of elements to or from memory, or between lanes. The arrays are per element.

    `byte_counts` are the elements' sizes, and `operand_offsets` their byte offsets in the thread's
    register operand. Zeros have entries too, but no later op uses those.
    """

    instruction: Instruction
    space: StateSpace | None  # None for an exchange between lanes
    is_write: bool
    cluster: Cluster
    source_node_ids: NodeIds
    addresses: AddressArray
    byte_counts: IntArray
    lane_indices: IndexArray
    operand_offsets: AddressArray | None


class ConstantOp(NamedTuple):
    """Known values that do not depend on any tensor."""

    bits: IntArray


class UndefOp(NamedTuple):
    """Reads of shared or tensor memory that nothing has written.

    `unknown_flags` gives the reasons why the read may not really execute.
    """

    instruction: Instruction
    space: StateSpace
    addresses: AddressArray
    lane_indices: IndexArray
    unknown_flags: int
    cluster: Cluster


class OpaqueOp(NamedTuple):
    """The results of an instruction without a transfer function, or of an unresolved load."""

    instruction: Instruction


class ElementwiseOp(NamedTuple):
    """An elementwise function of `operands`, which are broadcastable arrays of node ids."""

    instruction: Instruction
    kind: ElementwiseKind
    operands: Sequence[NodeIds]


class MatmulOp(NamedTuple):
    """A batched matrix multiply-accumulate over arrays of node ids.

    The node at [batch, m, n] is `c` plus the sum over k of `a[batch, m, k] * b[batch, n, k]`.
    """

    instruction: Instruction
    a: NodeIds
    b: NodeIds
    c: NodeIds


type TapeOp = InputOp | MoveOp | ConstantOp | UndefOp | OpaqueOp | ElementwiseOp | MatmulOp


def make_byte_tags(node_ids: NodeIds, byte_indices: IndexArray) -> IntArray:
    """Return the byte tags for `node_ids` and `byte_indices`. A known zero stays `ZERO_NODE`."""
    return np.where(
        node_ids != ZERO_NODE,
        node_ids << BYTE_INDEX_BITS | byte_indices.astype(np.int32),
        ZERO_NODE,
    )


def get_operands(op: TapeOp) -> Sequence[NodeIds]:
    """Return the arrays of node ids that `op` reads."""
    if isinstance(op, MatmulOp):
        return op.a, op.b, op.c
    if isinstance(op, MoveOp):
        return [op.source_node_ids]
    return op.operands if isinstance(op, ElementwiseOp) else ()


@np.errstate(over="ignore")
def hash_mix64(values: IntArray) -> IntArray:
    """Return a 64-bit hash of each of `values`."""
    values = (values.astype(np.uint64) ^ np.uint64(0x9E3779B97F4A7C15)) * np.uint64(
        0xBF58476D1CE4E5B9
    )
    values = (values ^ values >> np.uint64(29)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(32)  # type: ignore[no-any-return]


class Tape:
    """An append-only list of `ops`, each paired with the range of node ids that it defines."""

    def __init__(self) -> None:
        self.ops: list[tuple[slice, TapeOp]] = []
        self.node_count = 1
        self._first_node_ids: list[int] = []

    def append_op(self, op: TapeOp, shape: tuple[int, ...]) -> NodeIds:
        """Append `op`, and return its new node ids as an array of `shape`.

        Raise TapeFullError if the tape would exceed `MAX_NODE_COUNT` nodes.
        """
        node_range = slice(self.node_count, self.node_count + math.prod(shape))
        if node_range.stop > MAX_NODE_COUNT:
            raise TapeFullError
        self.ops.append((node_range, op))
        self._first_node_ids.append(self.node_count)
        self.node_count = node_range.stop
        return np.arange(node_range.start, node_range.stop, dtype=np.int32).reshape(shape)

    def find_op(self, node_id: int) -> tuple[TapeOp, int]:
        """Return the op that defines `node_id`, and the node's index among that op's nodes."""
        node_range, op = self.ops[bisect.bisect(self._first_node_ids, node_id) - 1]
        return op, node_id - node_range.start

    def compute_fingerprints(self, *, exact: bool) -> IntArray:
        """Return a hash for each node. With `exact`, nodes with equal hashes hold equal values.

        Without `exact`, nodes with different hashes certainly depend on different elements or
        constants: the order of a sum is ignored, and all undefined or opaque values hash alike.
        """
        fingerprints = np.zeros(self.node_count, np.uint64)
        for node_range, op in self.ops:
            match op:
                case InputOp():
                    fingerprints[node_range] = hash_mix64(op.addresses).ravel()
                case MoveOp():
                    fingerprints[node_range] = fingerprints[op.source_node_ids]
                case ConstantOp():
                    fingerprints[node_range] = hash_mix64(~op.bits)
                case UndefOp() | OpaqueOp():
                    fingerprints[node_range] = (
                        hash_mix64(np.arange(node_range.start, node_range.stop) << 3)
                        if exact
                        else 1
                    )
                case ElementwiseOp():
                    fingerprints[node_range] = _fingerprint_elementwise(
                        op, [fingerprints[operand] for operand in op.operands], exact
                    ).ravel()
                case MatmulOp():
                    products = np.einsum("bmk,bnk->bmn", fingerprints[op.a], fingerprints[op.b])
                    fingerprints[node_range] = (fingerprints[op.c] + products).ravel()
        return fingerprints


def _fingerprint_elementwise(
    op: ElementwiseOp, fingerprints: list[IntArray], exact: bool
) -> IntArray:
    """Return the fingerprints of the nodes of `op`, given the `fingerprints` of its operands."""
    opcode = op.instruction.opcode
    if op.kind == "packed":
        return functools.reduce(np.maximum, fingerprints)
    if not exact and opcode in ("add", "max", "min") and op.kind != "permuted":
        return functools.reduce(np.add if opcode == "add" else np.maximum, fingerprints)
    if opcode not in _COMMUTATIVE_OPCODES or op.kind == "permuted":
        fingerprints = [
            fingerprint + np.uint64(operand_index)
            for operand_index, fingerprint in enumerate(fingerprints)
        ]
    instruction_hash = np.uint64(zlib.crc32(f"{op.instruction}{op.kind}".encode()))
    return hash_mix64(functools.reduce(np.add, map(hash_mix64, fingerprints)) + instruction_hash)
