"""Transfer functions: the byte tags of a register instruction's results, from its operands."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from layouts.atoms.mma_atoms import make_warp_fragment_layout
from layouts.core.arrays import IndexArray, NodeIds
from layouts.core.layout import Layout
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.table import IntArray
from layouts.kernels.analysis.provenance.tape import (
    BYTE_INDEX_BITS,
    ZERO_NODE,
    ConstantOp,
    ElementwiseKind,
    ElementwiseOp,
    MatmulOp,
    OpaqueOp,
    Tape,
    make_byte_tags,
)
from layouts.kernels.ptx.async_decoder import parse_mma_shape
from layouts.kernels.ptx.instructions import Instruction, Register, ScalarType
from layouts.kernels.simulator.events import InstructionStart
from layouts.kernels.simulator.instructions.warp_collectives import find_collective_evaluator
from layouts.kernels.simulator.lane_values import is_known, make_uniform, reduce_flags

_REPLICATE_32_BITS = 0x100000001


def expand_to_byte_tags(node_ids: NodeIds, element_bytes: int) -> IntArray:
    """Convert `node_ids` by [element, lane] to byte tags by [byte, lane]."""
    return make_byte_tags(node_ids[:, None], np.arange(element_bytes)[:, None]).reshape(
        -1, node_ids.shape[-1]
    )


def resize_tags(tags: IntArray, byte_count: int) -> IntArray:
    """Return `tags`, by [byte, lane], truncated or zero-extended to `byte_count` bytes."""
    if len(tags) >= byte_count:
        return tags[:byte_count]
    return np.concatenate([tags, np.zeros((byte_count - len(tags), tags.shape[1]), np.int32)])


def combine_byte_tags(
    tape: Tape, instruction: Instruction, tags: IntArray, element_bytes: int
) -> NodeIds:
    """Convert byte `tags` by [byte, lane] to node ids by [element, lane], ignoring zero bytes.

    An element whose bytes are not consecutive bytes of one node gets a new node on `tape`.
    """
    element_tags = tags.reshape(-1, element_bytes, tags.shape[-1])
    # Consecutive bytes of one element have equal tags once their byte indices are offset.
    aligned_tags = np.where(
        element_tags != ZERO_NODE,
        element_tags + np.arange(element_bytes, dtype=np.int32)[::-1, None],
        ZERO_NODE,
    )
    single_node_mask = (
        (aligned_tags == aligned_tags.max(axis=1)[:, None]) | (aligned_tags == ZERO_NODE)
    ).all(axis=1)
    node_ids: NodeIds = element_tags.max(axis=1) >> BYTE_INDEX_BITS
    if not single_node_mask.all():
        mixed_tags = element_tags.transpose(1, 0, 2)[:, ~single_node_mask]
        in_order = bool((mixed_tags % 8 == np.arange(element_bytes)[:, None]).all())
        op = ElementwiseOp(
            instruction, "packed" if in_order else "permuted", [*mixed_tags >> BYTE_INDEX_BITS]
        )
        node_ids[~single_node_mask] = tape.append_op(op, mixed_tags.shape[1:])
    return node_ids


class OperandTags:
    """The operands of one executed instruction, as byte tags and as nodes on `tape`.

    `register_tags` has each register's tags by [byte, lane]. An operand index counts the
    instruction's sources, and then its results.
    """

    def __init__(
        self, tape: Tape, register_tags: dict[str, IntArray], event: InstructionStart
    ) -> None:
        self.tape, self.register_tags, self.event = tape, register_tags, event
        self.instruction, self.lane_count = event.instruction, len(event.active_mask)
        self.types = self.instruction.mnemonic.types
        self.scalars = [*self.instruction.sources, *map(Register, self.instruction.results)]

    def _make_constant_tags(self, bits: IntArray, byte_count: int) -> IntArray:
        """Return tags by [byte, lane] for the low `byte_count` bytes of the known values `bits`."""
        bits = bits & (1 << 8 * min(byte_count, 7)) - 1 if byte_count < 8 else bits
        nonzero_mask = bits >> 8 * np.arange(min(byte_count, 8))[:, None] & 255 != 0
        if not nonzero_mask.any():
            return np.zeros((byte_count, self.lane_count), np.int32)
        tags = (
            expand_to_byte_tags(
                self.tape.append_op(ConstantOp(bits), bits.shape)[None], len(nonzero_mask)
            )
            * nonzero_mask
        )
        return resize_tags(np.broadcast_to(tags, (len(tags), self.lane_count)), byte_count)

    def get_known_value(self, operand_index: int) -> IntArray | None:
        """Return the operand's value if it is known in every active lane, or else None."""
        bits, unknown_flags = self.event.sources[operand_index]
        return None if reduce_flags(unknown_flags, self.event.active_mask) else bits

    def get_tags(self, operand_index: int, byte_count: int) -> IntArray:
        """Return the tags of the operand's low `byte_count` bytes, by [byte, lane]."""
        bits, unknown_flags = self.event.sources[operand_index]
        if is_known(unknown_flags):
            return self._make_constant_tags(bits, byte_count)
        name = getattr(self.scalars[operand_index], "name", "")
        # A name without tags, such as an unspecified parameter, gets a constant derived from it.
        if (tags := self.register_tags.get(name)) is None:
            constant = make_uniform(zlib.crc32(name.encode()) * _REPLICATE_32_BITS)[0]
            tags = self.register_tags[name] = self._make_constant_tags(constant, 8)
        tags = resize_tags(tags, byte_count)
        return (
            tags
            if type(unknown_flags) is int
            else np.where(unknown_flags != 0, tags, self._make_constant_tags(bits, byte_count))
        )

    def combine_tags(self, tags: IntArray, element_bytes: int) -> NodeIds:
        """Convert byte `tags` by [byte, lane] to node ids by [element, lane]."""
        return combine_byte_tags(self.tape, self.instruction, tags, element_bytes)

    def get_node_ids(self, operand_index: int, scalar_type: ScalarType) -> NodeIds:
        """Return the node ids of the operand's elements as a `scalar_type`, by [element, lane]."""
        return self.combine_tags(
            self.get_tags(operand_index, scalar_type.total_bytes), scalar_type.element_bytes
        )

    def append_elementwise(self, kind: ElementwiseKind, operands: Sequence[NodeIds]) -> NodeIds:
        """Append an `ElementwiseOp` of `kind` over `operands`, and return its node ids."""
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        return self.tape.append_op(ElementwiseOp(self.instruction, kind, operands), shape)

    def make_opaque_results(self) -> list[IntArray]:
        """Append an `OpaqueOp`, and return its byte tags for each result of the instruction."""
        node_ids = self.tape.append_op(OpaqueOp(self.instruction), (1, self.lane_count))
        return [expand_to_byte_tags(node_ids, 8)] * len(self.instruction.results)


TransferFunction = Callable[[OperandTags], Sequence[IntArray] | None]


def _propagate_move(operands: OperandTags) -> Sequence[IntArray]:
    byte_count = operands.types[0].total_bytes * operands.instruction.mnemonic.vector_length
    source_count = len(operands.instruction.sources)
    tags = np.concatenate(
        [operands.get_tags(index, byte_count // source_count) for index in range(source_count)]
    )
    return np.split(tags, len(operands.instruction.results))


def _propagate_select(operands: OperandTags) -> Sequence[IntArray]:
    """Return the result tags of `selp`. An unknown predicate yields a `select` node."""
    scalar_type, (predicate, unknown_flags) = operands.types[0], operands.event.sources[2]
    choices = [operands.get_tags(index, scalar_type.total_bytes) for index in (0, 1)]
    selected_tags = np.where(predicate & 1, *choices)
    if not reduce_flags(unknown_flags, operands.event.active_mask):
        return [selected_tags]
    predicate_node_ids = operands.combine_tags(operands.get_tags(2, 1), 1)
    node_ids = operands.append_elementwise(
        "select",
        [
            *(operands.combine_tags(tags, scalar_type.total_bytes) for tags in choices),
            predicate_node_ids,
        ],
    )
    return [
        np.where(
            unknown_flags != 0,
            expand_to_byte_tags(node_ids, scalar_type.total_bytes),
            selected_tags,
        )
    ]


def _propagate_convert(operands: OperandTags) -> Sequence[IntArray] | None:
    """Return the result tags of `cvt`, or None for a form that is not modeled.

    A conversion keeps its operand's node, unless a float result saturates, clamps or packs sub-byte
    elements, or a float is rounded to an integer.
    """
    target_type, source_type = operands.types[:2]
    modifiers = operands.instruction.mnemonic.modifiers
    if not (target_type.is_float or source_type.is_float or {"sat", "pack"} & modifiers):
        return [resize_tags(operands.get_tags(0, source_type.total_bytes), target_type.total_bytes)]
    source_count = target_type.element_count // source_type.element_count
    if "pack" in modifiers or len(operands.instruction.sources) != source_count:
        return None
    node_ids = np.concatenate(
        [operands.get_node_ids(index, source_type) for index in reversed(range(source_count))]
    )
    if {"relu", "sat"} & modifiers or (
        source_type.is_float and any(modifier.endswith("i") for modifier in modifiers)
    ):
        node_ids = operands.append_elementwise("other", [node_ids])
    if len(node_ids) > target_type.total_bytes:  # two elements share a byte
        node_ids = operands.append_elementwise("other", [node_ids[::2], node_ids[1::2]])
    return [expand_to_byte_tags(node_ids, target_type.total_bytes // len(node_ids))]


def _gather_bytes(tags: IntArray, byte_indices: IndexArray) -> IntArray:
    """Return the bytes of `tags` at `byte_indices`, with zeros for indices out of range."""
    padded_tags = resize_tags(tags, len(tags) + 1)
    byte_indices = np.where(
        (byte_indices >= 0) & (byte_indices < len(tags)), byte_indices, len(tags)
    )
    return np.take_along_axis(
        padded_tags, np.broadcast_to(byte_indices, (len(byte_indices), tags.shape[1])), 0
    )


def _propagate_permute(operands: OperandTags) -> Sequence[IntArray] | None:
    """Return the result tags of `prmt`, or None if it has a mode or an unknown selector."""
    if (selector := operands.get_known_value(2)) is None or operands.instruction.mnemonic.modifiers:
        return None
    # a selector of 8 or more replicates a sign bit
    byte_indices = selector >> 4 * np.arange(4)[:, None] & 15
    return [
        _gather_bytes(
            np.concatenate([operands.get_tags(index, 4) for index in (0, 1)]), byte_indices
        )
    ]


def _get_byte_counts(operands: OperandTags, *operand_indices: int) -> list[IntArray] | None:
    """Return the bit counts at `operand_indices` in bytes, or None unless known multiples of 8."""
    bit_counts = [operands.get_known_value(index) for index in operand_indices]
    if any(
        bit_count is None or (bit_count % 8 * operands.event.active_mask).any()
        for bit_count in bit_counts
    ):
        return None
    return [(bit_count & 255) // 8 for bit_count in bit_counts if bit_count is not None]


def _propagate_shift(operands: OperandTags) -> Sequence[IntArray] | None:
    """Return the result tags of a shift or a bit-field operation, which may move whole bytes."""
    byte_count, opcode = operands.types[0].total_bytes, operands.instruction.opcode
    result_indices = np.arange(byte_count)[:, None]
    bit_count_operands = {"shf": (2,), "bfe": (1, 2), "bfi": (2, 3)}.get(opcode, (1,))
    if not (byte_counts := _get_byte_counts(operands, *bit_count_operands)):
        return _propagate_arithmetic(operands)
    tags = np.concatenate(
        [
            operands.get_tags(index, byte_count)
            for index in range(2 if opcode in ("shf", "bfi") else 1)
        ]
    )
    if opcode == "bfi":
        field_mask = (result_indices >= byte_counts[0]) & (
            result_indices < byte_counts[0] + byte_counts[1]
        )
        return [
            _gather_bytes(
                tags,
                np.where(field_mask, result_indices - byte_counts[0], result_indices + byte_count),
            )
        ]
    source_indices = (
        result_indices - byte_counts[0] + len(tags) - byte_count
        if opcode == "shl" or "l" in operands.instruction.mnemonic.modifiers
        else result_indices + byte_counts[0]
    )
    return [
        _gather_bytes(
            tags,
            np.where(result_indices < byte_counts[1], source_indices, -1)
            if opcode == "bfe"
            else source_indices,
        )
    ]


def _propagate_logic(operands: OperandTags) -> Sequence[IntArray] | None:
    """Return the result tags of `and`, `or` or `xor`.

    Masking or merging whole bytes only moves them. Any other operation creates new nodes.
    """
    byte_count = operands.types[0].total_bytes
    a, b = (operands.get_tags(index, byte_count) for index in (0, 1))
    if operands.instruction.opcode != "and":
        return (
            [a | b]
            if not ((a != ZERO_NODE) & (b != ZERO_NODE) & operands.event.active_mask).any()
            else _propagate_bitwise(operands)
        )
    for mask_operand, tags in ((1, a), (0, b)):
        if byte_count > 1 and (bit_mask := operands.get_known_value(mask_operand)) is not None:
            byte_masks = bit_mask >> 8 * np.arange(byte_count)[:, None] & 255
            tags = np.where(byte_masks, tags, ZERO_NODE)
            if not ((byte_masks == 0) | (byte_masks == 255)).all():
                node_ids = operands.append_elementwise("other", [operands.combine_tags(tags, 2)])
                tags = np.where(byte_masks, expand_to_byte_tags(node_ids, 2), ZERO_NODE)
            return [tags]
    return _propagate_bitwise(operands)


def _propagate_bitwise(operands: OperandTags) -> Sequence[IntArray]:
    """Return new nodes for a bitwise operation, one per 16 bits, so packed halves stay separate."""
    byte_count = operands.types[0].total_bytes
    element_bytes = min(byte_count, 2)
    operand_node_ids = [
        operands.combine_tags(operands.get_tags(index, byte_count), element_bytes)
        for index in range(len(operands.instruction.sources))
    ]
    return [
        expand_to_byte_tags(operands.append_elementwise("other", operand_node_ids), element_bytes)
    ]


_KIND_BY_OPCODE: dict[str, ElementwiseKind] = {
    "add": "sum",
    "sub": "sum",
    "neg": "sum",
    "mul": "product",
    "div": "quotient",
}


def _propagate_arithmetic(operands: OperandTags) -> Sequence[IntArray] | None:
    """Return the result tags of an elementwise instruction, or None without types or sources."""
    instruction, opcode = operands.instruction, operands.instruction.opcode
    if not operands.types or not instruction.sources:
        return None
    operand_node_ids = [
        operands.get_node_ids(index, operands.types[-1])
        for index in range(len(instruction.sources))
    ]
    is_unmodified = not {"relu", "sat", "hi"} & instruction.mnemonic.modifiers
    if opcode == "add" and is_unmodified and instruction.sources[0] == instruction.sources[1]:
        # compilers emit 2 * x as x + x
        node_ids = operands.append_elementwise("sum", operand_node_ids[:1])
    elif opcode in ("fma", "mad") and is_unmodified:
        node_ids = operands.append_elementwise(
            "sum",
            [operands.append_elementwise("product", operand_node_ids[:2]), operand_node_ids[2]],
        )
    else:
        node_ids = operands.append_elementwise(
            _KIND_BY_OPCODE.get(opcode, "other") if is_unmodified else "other", operand_node_ids
        )
    result_bytes = operands.types[0].element_bytes * (
        2 if "wide" in instruction.mnemonic.modifiers else 1
    )
    return [expand_to_byte_tags(node_ids, result_bytes)] * len(instruction.results)


def _propagate_shuffle(operands: OperandTags) -> Sequence[IntArray] | None:
    """Return the result tags of `shfl`, which are opaque where the source lane is unknown."""
    event, collective = operands.event, find_collective_evaluator(operands.instruction)
    if collective is None:
        return None
    lane_id_values = np.arange(operands.lane_count), 0
    (source_lanes, unknown_flags), _ = collective(
        event.active_mask, 0, event.active_mask, [lane_id_values, *event.sources[1:]]
    )
    tags = operands.get_tags(0, 4)[:, source_lanes]
    return [
        np.where(unknown_flags != 0, operands.make_opaque_results()[0][:4], tags)
        if reduce_flags(unknown_flags, event.active_mask)
        else tags
    ]


def _propagate_warp_reduction(operands: OperandTags) -> Sequence[IntArray]:
    """Return the result tags of `vote` or `redux`, which depend on all active lanes of a warp."""
    node_ids = np.where(
        operands.event.active_mask, operands.combine_tags(operands.get_tags(0, 4), 4)[0], ZERO_NODE
    ).reshape(-1, WARP_SIZE)
    reduced_node_ids = operands.append_elementwise(
        "sum" if "add" in operands.instruction.mnemonic.modifiers else "other", [*node_ids.T]
    )
    return [expand_to_byte_tags(reduced_node_ids.repeat(WARP_SIZE)[None], 4)]


def _propagate_movmatrix(operands: OperandTags) -> Sequence[IntArray]:
    """Return the result tags of `movmatrix`, which transposes each warp's 8x8 matrix."""
    # The axes are [half, byte, warp, row, pair of columns].
    halves = operands.get_tags(0, 4).reshape(2, 2, -1, 8, 4)
    matrix = halves.transpose(1, 2, 3, 4, 0).reshape(2, -1, 8, 8).swapaxes(2, 3)
    return [matrix.reshape(2, -1, 8, 4, 2).transpose(4, 0, 1, 2, 3).reshape(4, -1)]


@functools.lru_cache(maxsize=256)
def _invert_fragment_layout(layout: Layout, row_count: int) -> tuple[IndexArray, IndexArray]:
    """Return the thread and value indices in `layout` of each [row, column] of an MMA operand."""
    table = layout.table()
    thread_indices, value_indices = np.divmod(
        np.argsort(table.ravel()).reshape(-1, row_count).T, table.shape[1]
    )
    return thread_indices, value_indices


def gather_matrices(
    operands: OperandTags,
    operand_indices: range,
    scalar_type: ScalarType,
    layout: Layout,
    row_count: int,
    first_lanes: IndexArray,
) -> NodeIds:
    """Return the node ids of the MMA fragments at `operand_indices`, by [group, row, column].

    `layout` is the fragment's thread-value layout, and `first_lanes` has the first lane of each
    warp or warpgroup.
    """
    register_bytes = max(scalar_type.element_bytes, 4)
    node_ids = operands.combine_tags(
        np.concatenate([operands.get_tags(index, register_bytes) for index in operand_indices]),
        scalar_type.element_bytes,
    )
    thread_indices, value_indices = _invert_fragment_layout(layout, row_count)
    return node_ids[value_indices, first_lanes[:, None, None] + thread_indices]  # type: ignore[no-any-return]


def scatter_matrices(
    operands: OperandTags,
    node_ids: NodeIds,
    scalar_type: ScalarType,
    layout: Layout,
    first_lanes: IndexArray,
) -> Sequence[IntArray]:
    """Return the byte tags of each result register, from `node_ids` by [group, row, column]."""
    thread_indices, value_indices = _invert_fragment_layout(layout, node_ids.shape[1])
    fragment_node_ids = np.zeros((layout.extents[1], operands.lane_count), np.int32)
    fragment_node_ids[value_indices, first_lanes[:, None, None] + thread_indices] = node_ids
    return np.split(
        expand_to_byte_tags(fragment_node_ids, scalar_type.element_bytes),
        len(operands.instruction.results),
    )


def _propagate_mma(operands: OperandTags) -> Sequence[IntArray] | None:
    """Return the result tags of a warp-level `mma`, or None for a form that is not modeled."""
    instruction, shape = operands.instruction, parse_mma_shape(operands.instruction)
    if (
        len(instruction.operands) != 4
        or len(operands.types) != 4
        or not shape
        or (shape[2] == 4 and operands.types[1].bits == 16)
    ):
        return None
    (m, n, _), (d_type, a_type, b_type, c_type) = shape, operands.types
    register_counts = [
        len(ptx_operand) if isinstance(ptx_operand, tuple) else 1
        for ptx_operand in instruction.operands[1:]
    ]
    first_lanes = np.flatnonzero(operands.event.active_mask[::WARP_SIZE]) * WARP_SIZE
    run_length = max(4 // a_type.element_bytes, 1)  # elements per register
    k = register_counts[1] * run_length * WARP_SIZE // n  # in bytes for a sub-byte type
    operand_bounds = np.cumsum([0, *register_counts])
    fragments = (a_type, m, k, run_length), (b_type, n, k, run_length), (c_type, m, n, 2)
    matrices = [
        gather_matrices(
            operands,
            range(operand_bounds[index], operand_bounds[index + 1]),
            scalar_type,
            make_warp_fragment_layout(row_count, column_count, fragment_run),
            row_count,
            first_lanes,
        )
        for index, (scalar_type, row_count, column_count, fragment_run) in enumerate(fragments)
    ]
    node_ids = operands.tape.append_op(MatmulOp(instruction, *matrices), (len(first_lanes), m, n))
    return scatter_matrices(
        operands, node_ids, d_type, make_warp_fragment_layout(m, n, 2), first_lanes
    )


_ELEMENTWISE_OPCODES = (
    "add sub mul fma mad neg abs min max div rem rcp sqrt rsqrt ex2 lg2 sin cos tanh "
    "copysign setp set testp popc clz bfind brev sad mul24 mad24 cnot addc subc slct"
)
_TRANSFER_FUNCTIONS: dict[str, TransferFunction] = {
    **dict.fromkeys(_ELEMENTWISE_OPCODES.split(), _propagate_arithmetic),
    **dict.fromkeys(("shl", "shr", "shf", "bfe", "bfi"), _propagate_shift),
    **dict.fromkeys(("and", "or", "xor"), _propagate_logic),
    **dict.fromkeys(("not", "lop3"), _propagate_bitwise),
    **dict.fromkeys(("vote", "redux"), _propagate_warp_reduction),
    **dict.fromkeys(("mov", "cvta"), _propagate_move),
    "selp": _propagate_select,
    "cvt": _propagate_convert,
    "prmt": _propagate_permute,
    "shfl": _propagate_shuffle,
    "movmatrix": _propagate_movmatrix,
    "mma": _propagate_mma,
}


def compute_result_tags(operands: OperandTags) -> Sequence[IntArray]:
    """Return the byte tags of each result register, which are opaque if no rule applies."""
    transfer_function = _TRANSFER_FUNCTIONS.get(operands.instruction.opcode)
    with contextlib.suppress(IndexError, ValueError):  # operands that ptxas would reject
        if transfer_function and (results := transfer_function(operands)):
            return results
    return operands.make_opaque_results()
