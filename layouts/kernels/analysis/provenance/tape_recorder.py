"""Tape recording, with shadow registers and shadow memory that hold byte tags."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layouts.atoms.copy_atoms import compute_matrix_byte_map
from layouts.atoms.mma_atoms import make_warpgroup_fragment_layout
from layouts.core.arrays import AddressArray, IndexArray, LaneMask, NodeIds
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.table import IntArray
from layouts.descriptors.shared_tile import CHUNK_BYTES
from layouts.kernels.analysis.provenance.tape import (
    BYTE_INDEX_BITS,
    ZERO_NODE,
    ElementwiseKind,
    ElementwiseOp,
    InputOp,
    MatmulOp,
    MoveOp,
    OpaqueOp,
    Tape,
    UndefOp,
    make_byte_tags,
)
from layouts.kernels.analysis.provenance.transfer_functions import (
    OperandTags,
    compute_result_tags,
    expand_to_byte_tags,
    gather_matrices,
    resize_tags,
    scatter_matrices,
)
from layouts.kernels.analysis.shadow_memory import ShadowPageTable, grow_array
from layouts.kernels.ptx import effects
from layouts.kernels.ptx.instructions import Instruction, ScalarType, StateSpace
from layouts.kernels.simulator.events import (
    AsyncAccess,
    Event,
    InstructionStart,
    MemoryAccess,
    UnresolvedAccess,
)
from layouts.kernels.simulator.kernel_program import KernelProgram, can_evaluate
from layouts.kernels.simulator.lane_values import is_known, reduce_flags
from layouts.kernels.simulator.launch import Cluster
from layouts.kernels.simulator.memory.footprints import Footprint
from layouts.kernels.simulator.memory_map import REGION_BITS, MemoryMap

_UNWRITTEN_TAG = -1  # the tag of a byte that was never written
_LOCAL_ADDRESS_BITS = 20


class Sink(NamedTuple):
    """Bytes that are observable outside the kernel: stored globally, or used as an address.

    `unknown_flags` gives the reasons why `instruction` may not really execute.
    """

    instruction: Instruction
    byte_tags: IntArray
    addresses: AddressArray | None  # one per row of `byte_tags`; None if the address is unknown
    unknown_flags: int


class _TagMemory:
    """The byte tags of one state space, indexed by arrays of byte addresses."""

    def __init__(self, block_count: int | None) -> None:
        self._page_table = ShadowPageTable(block_count)
        self._tags = np.full(self._page_table.size, _UNWRITTEN_TAG, np.int32)

    def _translate_addresses(self, addresses: AddressArray) -> IndexArray:
        """Return the shadow indices of `addresses`, growing the array to include them."""
        shadow_indices = self._page_table.translate_addresses(addresses)
        self._tags = grow_array(self._tags, self._page_table.size, _UNWRITTEN_TAG)
        return shadow_indices

    def __getitem__(self, addresses: AddressArray) -> IntArray:
        shadow_indices = self._translate_addresses(addresses)
        return self._tags[shadow_indices]

    def __setitem__(self, addresses: AddressArray, tags: IntArray) -> None:
        shadow_indices = self._translate_addresses(addresses)
        self._tags[shadow_indices] = tags


class TapeRecorder:
    """Event consumer that records on `tape` which values each register and byte depends on.

    One instance records successive clusters; call `start_cluster` before the events of each.
    `last_stored_tags` has the byte tags of the last store, by [lane, byte]. With `records_moves`,
    each element also gets a new node whenever it is moved.
    """

    def __init__(
        self, program: KernelProgram, memory_map: MemoryMap, *, records_moves: bool = False
    ) -> None:
        self.program, self.memory_map, self.records_moves = program, memory_map, records_moves
        self.tape, self.atomic_regions = Tape(), set[int]()  # global regions that atomics update
        self.cluster_first_node_ids: list[int] = []
        self.sinks: list[Sink] = []
        self.last_stored_tags = np.zeros((0, 0), np.int32)
        self._tag_memories = {"global": _TagMemory(None)}
        self._written_regions: set[int] = set()  # of global memory

    def start_cluster(self, cluster: Cluster) -> None:
        """Reset the registers and the shared, tensor and local memory for `cluster`."""
        self.cluster, self._register_tags = cluster, dict[str, IntArray]()
        self.cluster_first_node_ids.append(self.tape.node_count)
        self._tag_memories |= {
            "shared": _TagMemory(cluster.cta_count),
            "tmem": _TagMemory(cluster.cta_count),
            "local": _TagMemory(None),
        }

    def handle_event(self, event: Event) -> None:
        """Update the tape and the byte tags for `event`."""
        if type(event) is InstructionStart:
            self._operands = operands = OperandTags(self.tape, self._register_tags, event)
            if event.instruction.results and not any(
                isinstance(effect, effects.LaneAccess | effects.OpaqueAccess)
                for effect in self.program.effects.get(event.instruction, ())
            ):
                self._handle_register_instruction(operands)
        elif type(event) is MemoryAccess:
            self._handle_memory_access(event)
        elif type(event) is AsyncAccess:
            self._handle_async_access(event)
        elif type(event) is UnresolvedAccess:
            self._write_results(self._operands.make_opaque_results(), event.active_mask)

    def _handle_register_instruction(self, operands: OperandTags) -> None:
        """Apply the transfer function of an instruction that only writes registers.

        Results that the simulator computes itself need no tags.
        """
        event = operands.event
        if not event.active_mask.any():
            return
        is_evaluated = can_evaluate(event.instruction) and all(
            is_known(unknown_flags) for _, unknown_flags in event.sources
        )
        if event.instruction.opcode == "ld":  # a parameter or a constant
            for name in event.instruction.results:
                self._register_tags.pop(name, None)
        elif not is_evaluated or not is_known(event.mask_unknown_flags):
            results = [*compute_result_tags(operands)]
            if self.records_moves and event.instruction.opcode in ("shfl", "movmatrix"):
                lane_indices = np.arange(len(event.active_mask))[:, None]
                byte_indices = np.arange(len(results[0]))
                results[0] = self._record_move(
                    results[0].T, None, False, byte_indices, lane_indices, byte_indices
                ).T
            self._write_results(results, event.active_mask)

    def _write_results(self, result_tags: Sequence[IntArray], active_mask: LaneMask) -> None:
        """Write `result_tags` to the current instruction's result registers, under `active_mask`.

        A lane that may or may not be active gets a selection between its old and its new value.
        """
        operands, is_full_write = (
            self._operands,
            bool((active_mask | (self.cluster.live_weights == 0)).all()),
        )
        is_mask_unknown = bool(reduce_flags(operands.event.mask_unknown_flags, active_mask))
        for name, tags in zip(operands.instruction.results, result_tags, strict=False):
            if (old_tags := self._register_tags.get(name)) is not None and (
                is_mask_unknown or not is_full_write
            ):
                old_tags = resize_tags(old_tags, len(tags))
                if is_mask_unknown:
                    tags = np.where(
                        operands.event.mask_unknown_flags != 0,
                        self._select_between(old_tags, tags),
                        tags,
                    )
                tags = np.where(active_mask, tags, old_tags)
            self._register_tags[name] = tags

    def _select_between(
        self, old_tags: IntArray, new_tags: IntArray, kind: ElementwiseKind = "select"
    ) -> IntArray:
        """Return tags for bytes that are either `old_tags` or `new_tags`.

        The bytes of one element share one new node. Bytes with equal tags keep them.
        """
        keys = (old_tags >> BYTE_INDEX_BITS).astype(np.int64) << 32 | new_tags >> BYTE_INDEX_BITS
        pairs, inverse_indices = np.unique(keys, return_inverse=True)
        node_ids = self._operands.append_elementwise(
            kind, [(pairs >> 32).astype(np.int32), pairs.astype(np.int32)]
        )
        selected_tags = make_byte_tags(
            node_ids[inverse_indices].reshape(new_tags.shape),
            np.where(new_tags == ZERO_NODE, old_tags, new_tags) % 8,
        )
        return np.where(old_tags == new_tags, new_tags, selected_tags)

    def _record_move(
        self,
        tags: IntArray,
        space: StateSpace | None,
        is_write: bool,
        addresses: AddressArray,
        lane_indices: IndexArray | int,
        operand_offsets: AddressArray | None = None,
    ) -> IntArray:
        """Append a `MoveOp` for `tags`, and return the tags of the same bytes in its nodes.

        The last axis of `tags` is a run of contiguous bytes. Without `records_moves`, and for local
        memory, `tags` is returned unchanged.
        """
        if not self.records_moves or not tags.size or space == "local":
            return tags
        node_ids, element_start_mask = tags >> BYTE_INDEX_BITS, np.ones(tags.shape, bool)
        element_start_mask[..., 1:] = (node_ids[..., 1:] != node_ids[..., :-1]) | (
            (tags[..., 1:] <= tags[..., :-1]) & (tags[..., 1:] != ZERO_NODE)
        )

        def select_element_starts(values: IntArray | int, dtype: type) -> IntArray:
            return np.broadcast_to(values, tags.shape)[element_start_mask].astype(dtype)

        byte_counts = np.diff(np.flatnonzero(element_start_mask), append=tags.size).astype(np.int16)
        op = MoveOp(
            self._operands.instruction,
            space,
            is_write,
            self.cluster,
            node_ids[element_start_mask],
            select_element_starts(addresses, np.int64),
            byte_counts,
            select_element_starts(lane_indices, np.int16),
            None if operand_offsets is None else select_element_starts(operand_offsets, np.int16),
        )
        new_node_ids = (
            self.tape.append_op(op, byte_counts.shape).repeat(byte_counts).reshape(tags.shape)
        )
        return np.where(tags == ZERO_NODE, ZERO_NODE, new_node_ids << BYTE_INDEX_BITS | tags % 8)

    # Memory

    def peek_tags(self, space: StateSpace, addresses: AddressArray) -> IntArray:
        """Return the byte tags at `addresses` without recording a read. Unwritten bytes give 0."""
        return np.maximum(self._tag_memories[space][addresses], ZERO_NODE)

    def get_final_tags(self, addresses: AddressArray) -> IntArray:
        """Return the final byte tags at the global `addresses`, or -1 where never written."""
        return self._tag_memories["global"][addresses]

    def _read_memory(
        self,
        space: StateSpace,
        addresses: AddressArray,
        lane_indices: IndexArray | int,
        unknown_flags: int,
        is_atomic: bool = False,
    ) -> IntArray:
        """Return the byte tags at `addresses`, whose last axis has the bytes of one chunk.

        Unwritten bytes get new nodes: an `InputOp` in global memory, an `OpaqueOp` in local memory,
        and an `UndefOp` elsewhere.
        """
        operands, first_address = self._operands, int(addresses.flat[0])
        if space == "global":
            allocation = self.memory_map.find_allocation(space, first_address)
            dtype = allocation and allocation.tensor and allocation.tensor.pointer.dtype
            element_bytes = (
                max(dtype.bits // 8, 1)
                if dtype
                else min(operands.types[-1].total_bytes if operands.types else 2, 4)
            )
            byte_indices = (addresses - (allocation.start if allocation else 0)) % element_bytes
            start_addresses = (addresses - byte_indices)[..., ::element_bytes]
            fresh_tags = self.tape.append_op(
                InputOp(start_addresses, is_atomic), start_addresses.shape
            ).repeat(element_bytes, axis=-1)
            fresh_tags = make_byte_tags(fresh_tags[..., : addresses.shape[-1]], byte_indices)
            if first_address >> REGION_BITS not in self._written_regions:
                return fresh_tags
        tags = self._tag_memories[space][addresses]
        if tags.min() > _UNWRITTEN_TAG:
            return tags
        if space != "global":
            start_addresses = np.take_along_axis(addresses, tags.argmin(axis=-1)[..., None], -1)
            undef_op = UndefOp(
                operands.instruction,
                space,
                start_addresses.ravel(),
                np.broadcast_to(lane_indices, start_addresses.shape[:-1]).ravel(),
                unknown_flags,
                self.cluster,
            )
            fresh_tags = self.tape.append_op(
                undef_op if space != "local" else OpaqueOp(operands.instruction),
                start_addresses.shape,
            )
            fresh_tags = make_byte_tags(fresh_tags, addresses % 8)
        return np.where(tags == _UNWRITTEN_TAG, fresh_tags, tags)

    def _write_memory(
        self, space: StateSpace, addresses: AddressArray, tags: IntArray, unknown_flags: int
    ) -> None:
        """Store `tags` at `addresses`, and record a sink if `space` is global.

        If `unknown_flags` is set, the store may not execute, so the old contents remain possible.
        """
        if unknown_flags and addresses.size:
            tags = self._select_between(
                self._read_memory(space, addresses, 0, unknown_flags),
                np.broadcast_to(tags, addresses.shape),
                "conditional",
            )
        self._tag_memories[space][addresses] = tags
        if space == "global" and addresses.size:
            self._written_regions.add(int(addresses.flat[0]) >> REGION_BITS)
            self.sinks.append(
                Sink(self._operands.instruction, tags, addresses[..., 0].copy(), unknown_flags)
            )

    def _apply_atomic(
        self,
        space: StateSpace,
        addresses: AddressArray,
        tags: IntArray,
        element_bytes: int,
        unknown_flags: int,
    ) -> IntArray:
        """Combine `tags` atomically into memory at `addresses`, and return the previous tags.

        Chunks with the same address are applied one after another.
        """
        operands, modifiers = self._operands, self._operands.instruction.mnemonic.modifiers
        previous_tags, pending_indices = (
            np.zeros(addresses.shape, np.int32),
            np.arange(len(addresses)),
        )
        self.atomic_regions.update(addresses[:1, 0] >> REGION_BITS if space == "global" else ())
        while len(pending_indices):
            first_occurrences = np.unique(addresses[pending_indices, 0], return_index=True)[1]
            batch_indices, pending_indices = (
                pending_indices[first_occurrences],
                np.delete(pending_indices, first_occurrences),
            )
            previous_tags[batch_indices] = old_tags = self._read_memory(
                space, addresses[batch_indices], 0, unknown_flags, True
            )
            operand_node_ids = [
                operands.combine_tags(operand_tags.T, element_bytes)
                for operand_tags in (old_tags, tags[batch_indices])
            ]
            result_node_ids = (
                operand_node_ids[1]
                if "exch" in modifiers
                else operands.append_elementwise(
                    "sum" if "add" in modifiers else "other", operand_node_ids
                )
            )
            self._write_memory(
                space,
                addresses[batch_indices],
                expand_to_byte_tags(result_node_ids, element_bytes).T,
                unknown_flags,
            )
        return previous_tags

    def _handle_memory_access(self, event: MemoryAccess) -> None:
        """Record the load, store, atomic or cp.async in `event`.

        If an address is unknown, its base register becomes a sink and the results are opaque.
        """
        operands, access = self._operands, event.lane_access
        lane_indices = np.flatnonzero(event.active_mask)
        unknown_flags = (
            reduce_flags(event.mask_unknown_flags, event.active_mask) | event.truncation_flags
        )
        is_copy, is_matrix = access.paired_address is not None, "matrix" in access.op
        register_mask = operands.event.active_mask if is_matrix else event.active_mask
        if reduce_flags(event.addresses[1], event.active_mask):
            if (
                base_tags := self._register_tags.get(getattr(access.address.base, "name", ""))
            ) is not None:
                self.sinks.append(
                    Sink(event.instruction, base_tags[:, lane_indices], None, unknown_flags)
                )
            if access.direction != "read" and not is_copy and event.space == "global":
                self.sinks.append(
                    Sink(
                        event.instruction,
                        self._get_store_tags(access)[:, lane_indices],
                        None,
                        unknown_flags,
                    )
                )
            self._write_results(operands.make_opaque_results(), register_mask)
            return
        addresses = self._expand_byte_addresses(
            event.space, event.addresses[0], lane_indices, access.width
        )
        owner_lanes, operand_offsets = lane_indices[:, None], np.arange(access.width)
        if is_matrix and self.records_moves:
            owner_lanes, operand_offsets = self._compute_matrix_owners(
                int(access.op[-1]), register_mask
            )
        move_arguments = event.space, access.direction != "read", addresses, owner_lanes
        if is_copy:
            if access.direction == "write":
                self.last_stored_tags = self._record_move(
                    self._read_async_copy_source(event, lane_indices, unknown_flags),
                    *move_arguments,
                )
                self._write_memory("shared", addresses, self.last_stored_tags, unknown_flags)
        elif access.direction == "read":
            tags = self._read_memory(event.space, addresses, lane_indices, unknown_flags)
            self._write_loaded_tags(
                self._record_move(tags, *move_arguments, operand_offsets), register_mask, is_matrix
            )
        else:
            data_tags = self._get_store_tags(access)
            row_tags = (
                self._to_matrix_rows(data_tags, register_mask)
                if is_matrix
                else data_tags[:, lane_indices].T
            )
            self.last_stored_tags = self._record_move(row_tags, *move_arguments, operand_offsets)
            if access.direction == "write":
                self._write_memory(event.space, addresses, self.last_stored_tags, unknown_flags)
            else:
                element_bytes = operands.types[-1].element_bytes
                previous_tags = self._apply_atomic(
                    event.space, addresses, self.last_stored_tags, element_bytes, unknown_flags
                )
                self._write_loaded_tags(previous_tags, register_mask, False)

    def _compute_matrix_owners(
        self, matrix_count: int, active_mask: LaneMask
    ) -> tuple[IndexArray, IndexArray]:
        """Return the lane and the operand offset of each [row, byte] of an ldmatrix or stmatrix."""
        lane_indices, operand_offsets = np.divmod(
            np.argsort(self._get_matrix_byte_map(matrix_count).ravel()), 4 * matrix_count
        )
        first_lanes = np.flatnonzero(active_mask[::WARP_SIZE])[:, None] * WARP_SIZE
        return (
            (first_lanes + lane_indices).reshape(-1, 16),
            np.tile(operand_offsets, len(first_lanes)).reshape(-1, 16),
        )

    def _expand_byte_addresses(
        self, space: StateSpace, address_bits: AddressArray, lane_indices: IndexArray, width: int
    ) -> AddressArray:
        """Return the addresses of the `width` bytes of each lane, by [lane, byte].

        In local memory, each lane gets a separate address range.
        """
        start_addresses = (
            address_bits[lane_indices]
            if len(address_bits) > 1
            else address_bits.repeat(len(lane_indices))
        )
        shadow_addresses: AddressArray = start_addresses + (
            lane_indices << _LOCAL_ADDRESS_BITS if space == "local" else 0
        )
        return np.add.outer(shadow_addresses, np.arange(width))

    def _get_store_tags(self, access: effects.LaneAccess) -> IntArray:
        """Return the byte tags of a store's data registers, by [byte, lane]."""
        operands = self._operands
        register_count = (
            int(access.op[-1])
            if "matrix" in access.op
            else operands.instruction.mnemonic.vector_length
        )
        register_bytes = 4 if "matrix" in access.op else access.width // register_count
        first_operand = 2 if "cas" in operands.instruction.mnemonic.modifiers else 1
        return np.concatenate(
            [
                operands.get_tags(first_operand + index, register_bytes)
                for index in range(register_count)
            ]
        )

    def _get_matrix_byte_map(self, matrix_count: int) -> IntArray:
        """Return the offset in the matrices of each [lane, byte] of an ldmatrix or stmatrix."""
        mnemonic = self._operands.instruction.mnemonic
        element_bits = mnemonic.types[-1].bits if "trans" in mnemonic.modifiers else 32
        return compute_matrix_byte_map(matrix_count, element_bits, mnemonic.opcode == "ldmatrix")

    def _to_matrix_rows(self, data_tags: IntArray, active_mask: LaneMask) -> IntArray:
        """Rearrange the `data_tags` of an stmatrix from [byte, lane] to 16-byte matrix rows."""
        warp_tags = data_tags[:, active_mask].T.reshape(-1, WARP_SIZE, len(data_tags))
        row_tags = np.zeros((len(warp_tags), WARP_SIZE * len(data_tags)), np.int32)
        row_tags[:, self._get_matrix_byte_map(len(data_tags) // 4)] = warp_tags
        return row_tags.reshape(-1, 16)

    def _write_loaded_tags(self, tags: IntArray, active_mask: LaneMask, is_matrix: bool) -> None:
        """Write the loaded `tags`, by [lane, byte] or by matrix row, to the result registers."""
        if not (register_count := len(self._operands.instruction.results)):
            return
        if is_matrix:
            tags = tags.reshape(-1, 128 * register_count)[
                :, self._get_matrix_byte_map(register_count)
            ].reshape(-1, 4 * register_count)
        register_tags = np.zeros((tags.shape[1], len(active_mask)), np.int32)
        register_tags[:, active_mask] = tags.T
        self._write_results(np.split(register_tags, register_count), active_mask)

    def _read_async_copy_source(
        self, event: MemoryAccess, lane_indices: IndexArray, unknown_flags: int
    ) -> IntArray:
        """Return the tags that a cp.async writes, by [lane, byte].

        Bytes it does not read are zero.
        """
        assert event.paired_addresses is not None
        assert event.read_mask is not None
        width, read_mask = event.lane_access.width, event.read_mask[lane_indices]
        tags = np.zeros((len(lane_indices), width), np.int32)
        if reduce_flags(event.paired_addresses[1], event.read_mask):
            opaque_node_ids = self.tape.append_op(
                OpaqueOp(event.instruction), (len(lane_indices), 1)
            )
            return make_byte_tags(opaque_node_ids, np.arange(width) % 8)
        if read_mask.any():
            source_addresses = self._expand_byte_addresses(
                "global", event.paired_addresses[0], lane_indices[read_mask], width
            )
            source_tags = self._read_memory("global", source_addresses, 0, unknown_flags)
            tags[read_mask] = self._record_move(
                source_tags, "global", False, source_addresses, lane_indices[read_mask, None]
            )
        if event.source_sizes:
            self._truncate_to_source_size(
                event.instruction, tags, event.compute_bytes_read(lane_indices)[:, None]
            )
        return tags

    def _truncate_to_source_size(
        self, instruction: Instruction, tags: IntArray, source_sizes: IntArray
    ) -> None:
        """Zero the `tags` beyond each lane's entry in `source_sizes`, in place.

        An element that is only partly copied gets a new node, since its value has changed.
        """
        node_ids, width = tags >> BYTE_INDEX_BITS, tags.shape[1]
        boundary_node_ids = np.take_along_axis(node_ids, source_sizes.clip(max=width - 1), 1)
        tags[np.arange(width) >= source_sizes] = ZERO_NODE
        if (
            partial_mask := (source_sizes < width)
            & (node_ids == boundary_node_ids)
            & (tags != ZERO_NODE)
        ).any():
            partial_node_ids = node_ids[partial_mask]
            new_node_ids = self.tape.append_op(
                ElementwiseOp(instruction, "other", [partial_node_ids]), partial_node_ids.shape
            )
            tags[partial_mask] = make_byte_tags(new_node_ids, tags[partial_mask] % 8)

    # Async units

    def _get_footprint_addresses(self, footprint: Footprint) -> AddressArray:
        """Return the byte addresses of `footprint`, by the axes of its pattern and then by byte.

        An untyped run of bytes is split into rows of `CHUNK_BYTES`.
        """
        addresses: AddressArray = (footprint.base + footprint.pattern.offsets)[
            ..., None
        ] + np.arange(footprint.pattern.width)
        is_byte_run = footprint.pattern.is_byte_range and len(addresses)
        return addresses.reshape(-1, min(len(addresses), CHUNK_BYTES)) if is_byte_run else addresses

    def _read_footprint(self, footprint: Footprint, event: AsyncAccess) -> IntArray:
        """Return the byte tags of `footprint`, with zeros for out-of-bounds elements."""
        addresses, in_bounds_mask = (
            self._get_footprint_addresses(footprint),
            footprint.pattern.in_bounds_mask,
        )
        tags, selection = (
            np.zeros(addresses.shape, np.int32),
            ... if in_bounds_mask is None else in_bounds_mask,
        )
        if addresses[selection].size:
            source_tags = self._read_memory(
                footprint.space,
                addresses[selection],
                event.issuer_lane,
                event.mask_unknown_flags | event.truncation_flags,
            )
            tags[selection] = (
                source_tags
                if footprint.role == "D"
                else self._record_move(
                    source_tags, footprint.space, False, addresses[selection], event.issuer_lane
                )
            )
        return tags

    def _read_footprint_elements(self, footprint: Footprint, event: AsyncAccess) -> NodeIds:
        """Return the node id of each element of `footprint`."""
        tags = self._read_footprint(footprint, event)
        return self._operands.combine_tags(
            tags.reshape(-1, tags.shape[-1]).T, tags.shape[-1]
        ).reshape(tags.shape[:-1])

    def _write_footprint(self, footprint: Footprint, event: AsyncAccess, tags: IntArray) -> None:
        """Store or reduce `tags` into the in-bounds elements of `footprint`."""
        pattern, unknown_flags, addresses = (
            footprint.pattern,
            event.mask_unknown_flags | event.truncation_flags,
            self._get_footprint_addresses(footprint),
        )
        tags = np.broadcast_to(tags, addresses.shape)
        if pattern.in_bounds_mask is not None:
            addresses, tags = addresses[pattern.in_bounds_mask], tags[pattern.in_bounds_mask]
        if footprint.role != "D":
            tags = self._record_move(tags, footprint.space, True, addresses, event.issuer_lane)
        if footprint.direction == "update":
            element_bytes = (
                pattern.width if pattern.width > 1 else self._operands.types[-1].element_bytes
            )
            self._apply_atomic(footprint.space, addresses, tags, element_bytes, unknown_flags)
        else:
            self._write_memory(footprint.space, addresses, tags, unknown_flags)

    def _handle_async_access(self, event: AsyncAccess) -> None:
        """Record the MMA, copy or tensor-memory transfer in `event`.

        Any other async operation sets its shared footprints to known zeros.
        """
        access, footprints = event.access, event.footprints
        if isinstance(access, effects.WarpgroupMma):
            self._record_wgmma(event, access)
        elif isinstance(access, effects.Tcgen05Mma):
            self._record_tcgen05_mma(event)
        elif isinstance(access, effects.TmemTransfer):
            self._record_tmem_transfer(event, access)
        elif isinstance(access, effects.BulkCopy | effects.TmemCopy):
            tags = np.zeros(1, np.int32)
            for footprint in footprints:
                if footprint.role == "source":
                    tags = self._read_footprint(footprint, event)
                else:
                    self._write_footprint(footprint, event, tags)
        else:
            for footprint in (candidate for candidate in footprints if candidate.space == "shared"):
                self._write_footprint(footprint, event, np.zeros(1, np.int32))

    def _get_issuer_group(self, event: AsyncAccess, group_size: int) -> tuple[int, LaneMask]:
        """Return the first lane and the active mask of the issuer's group of `group_size` lanes."""
        first_lane = event.issuer_lane - event.issuer_lane % self.cluster.lanes_per_cta % group_size
        group_mask = np.zeros(len(event.active_mask), bool)
        group_mask[first_lane : first_lane + group_size] = event.active_mask[
            first_lane : first_lane + group_size
        ]
        return first_lane, group_mask

    def _record_wgmma(self, event: AsyncAccess, mma: effects.WarpgroupMma) -> None:
        """Record one warpgroup's `mma`, whose A is in shared memory or in registers."""
        operands, (first_lane, group_mask) = (
            self._operands,
            self._get_issuer_group(event, 4 * WARP_SIZE),
        )
        first_lanes, source_count, accumulator_type = (
            np.array([first_lane]),
            len(operands.instruction.sources),
            operands.types[0],
        )
        b, *shared_a = (
            self._read_footprint_elements(footprint, event)[None] for footprint in event.footprints
        )
        if shared_a:
            a = shared_a[0]
        else:
            layout = make_warpgroup_fragment_layout(b.shape[2], 32 // mma.element_bits)
            a = gather_matrices(
                operands, range(4), ScalarType("f", mma.element_bits), layout, 64, first_lanes
            )
        layout, c = (
            make_warpgroup_fragment_layout(mma.column_count, 2),
            np.zeros((1, 1, 1), np.int32),
        )
        if event.accumulates:
            c = gather_matrices(
                operands,
                range(source_count, len(operands.scalars)),
                accumulator_type,
                layout,
                64,
                first_lanes,
            )
        node_ids = self.tape.append_op(
            MatmulOp(event.instruction, a, b, c), (1, 64, mma.column_count)
        )
        self._write_results(
            scatter_matrices(operands, node_ids, accumulator_type, layout, first_lanes), group_mask
        )

    def _record_tcgen05_mma(self, event: AsyncAccess) -> None:
        """Record the tcgen05.mma in `event`, as one `MatmulOp` for each footprint of D."""
        by_role = {
            role: [footprint for footprint in event.footprints if footprint.role == role]
            for role in ("A", "B", "D", "scale")
        }
        b = np.concatenate(
            [self._read_footprint_elements(footprint, event) for footprint in by_role["B"]]
        )[None]
        for a_footprint, d_footprint in zip(by_role["A"], by_role["D"], strict=True):
            c = (
                self._read_footprint_elements(d_footprint, event)[None]
                if event.accumulates
                else np.zeros((1, 1, 1), np.int32)
            )
            op = MatmulOp(
                event.instruction, self._read_footprint_elements(a_footprint, event)[None], b, c
            )
            node_ids = self.tape.append_op(op, d_footprint.pattern.offsets.shape)
            if by_role["scale"]:  # the pairing of scale factors with products is not modeled
                node_ids = self._operands.append_elementwise("conditional", [node_ids])
            self._write_footprint(
                d_footprint, event, make_byte_tags(node_ids[..., None], np.arange(4))
            )

    def _record_tmem_transfer(self, event: AsyncAccess, transfer: effects.TmemTransfer) -> None:
        """Record one warp's tcgen05.ld or tcgen05.st."""
        (footprint,), operands = event.footprints, self._operands
        first_lane, warp_mask = self._get_issuer_group(event, WARP_SIZE)
        warp_lanes = slice(first_lane, first_lane + WARP_SIZE)
        addresses = self._get_footprint_addresses(footprint)
        register_count = footprint.pattern.offsets.shape[1] // 2
        word_addresses = addresses.reshape(WARP_SIZE, register_count, 4)
        owner_lanes = first_lane + np.arange(WARP_SIZE)[:, None, None]
        unknown_flags = event.mask_unknown_flags | event.truncation_flags
        if transfer.agent == "tcgen05.st":
            source_indices = range(len(operands.instruction.sources))[-register_count:]
            tags = np.concatenate(
                [operands.get_tags(index, 4)[:, warp_lanes] for index in source_indices]
            ).T.reshape(word_addresses.shape)
            tags = self._record_move(tags, "tmem", True, word_addresses, owner_lanes)
            self._write_memory("tmem", addresses, tags.reshape(addresses.shape), unknown_flags)
            return
        tags = self._read_memory("tmem", addresses, event.issuer_lane, unknown_flags)
        tags = self._record_move(
            tags.reshape(word_addresses.shape),
            "tmem",
            False,
            word_addresses,
            owner_lanes,
            np.arange(4 * register_count).reshape(register_count, 4),
        )
        register_tags = np.zeros((4 * register_count, len(warp_mask)), np.int32)
        register_tags[:, warp_lanes] = tags.reshape(WARP_SIZE, -1).T
        extra_results = (
            operands.make_opaque_results()[register_count:]
            if len(operands.instruction.results) > register_count
            else []
        )
        self._write_results([*np.split(register_tags, register_count), *extra_results], warp_mask)
