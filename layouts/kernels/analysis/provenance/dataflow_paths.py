"""The dataflow path of one element: forwards from an input, or backwards from an output."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from layouts.core.arrays import AddressArray, IndexArray, NodeIds
from layouts.core.findings import Span
from layouts.core.pluralize import pluralize
from layouts.core.table import sort_unique
from layouts.kernels.analysis.provenance.kernel_provenance import KernelProvenance
from layouts.kernels.analysis.provenance.tape import (
    ElementwiseOp,
    InputOp,
    MatmulOp,
    MoveOp,
    TapeOp,
    get_operands,
)
from layouts.kernels.analysis.provenance.value_flags import INPUT_DATA
from layouts.kernels.analysis.symbolizer import format_nested_coordinate, format_threads
from layouts.kernels.analysis.tensor_elements import (
    AllocatedTensor,
    TensorElement,
    format_bounding_box,
    has_element_type,
)
from layouts.kernels.simulator.memory.footprints import TMEM_COLUMN_BYTES
from layouts.kernels.simulator.memory_map import REGION_BITS, SHARED_OFFSET_MASK

# A set of nodes: for each op index, the indices of those nodes among that op's nodes.
TapeSlice = dict[int, IndexArray]
_MAX_LISTED_CELLS = 4096


@dataclass(frozen=True)
class PathStep:
    """Everything that one source line does with an element on its dataflow path.

    `cells` are the first `_MAX_LISTED_CELLS` coordinates that the line accesses in `tensor`, and
    `tile` is that tensor's index among the shared tensors. The fields are JSON keys.
    """

    file: str | None
    line: int
    action: Literal["reads", "writes", "exchanges", "computes"]
    op: str
    threads: str | None = None
    registers: tuple[int, ...] = ()  # indices into the instruction's register operand
    space: str | None = None
    tensor: str | None = None
    place: str | None = None  # the accessed cells as display text
    cells: tuple[tuple[int, ...], ...] = field(default=(), repr=False)
    tile: int | None = None

    @property
    def span(self) -> Span:
        return Span(self.file, self.line)

    def __str__(self) -> str:
        if self.action == "computes":
            return f"operand of {self.op}"
        registers = ", ".join(map(str, self.registers[:4])) + ", ..." * (len(self.registers) > 4)
        register_text = (
            f"; {pluralize('register', len(self.registers))} {registers}" if registers else ""
        )
        return (
            f"{self.op} {self.action} {self.place or 'the value'} ({self.threads}{register_text})"
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "file": self.file,
            "line": self.line,
            "action": self.action,
            "op": self.op,
            "threads": self.threads,
            "registers": [*self.registers],
            "space": self.space,
            "tensor": self.tensor,
            "place": self.place,
            "cells": [[*cell] for cell in self.cells],
            "tile": self.tile,
        }


@dataclass(frozen=True)
class DataflowPath:
    """The dataflow path of `element`, with its steps in `hops`, ordered by `direction`.

    `ends` describe the cells of global tensors at the other end of the path. The fields are JSON
    keys.
    """

    element: str
    direction: Literal["forwards", "backwards"]
    hops: tuple[PathStep, ...]
    ends: tuple[str, ...]
    note: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "element": self.element,
            "direction": self.direction,
            "hops": [hop.to_json() for hop in self.hops],
            "ends": [*self.ends],
            "note": self.note,
        }


def _broadcast_accumulator(op: MatmulOp) -> NodeIds:
    """Return the accumulator node ids of `op`, broadcast to the shape of its result."""
    shape = *op.a.shape[:2], op.b.shape[1]
    return op.c if np.shape(op.c) == shape else np.broadcast_to(op.c, shape)


class DataflowSlicer:
    """Computes forward and backward slices of a tape, and summarizes them as paths.

    An index from each op to its users means that only the ops in a slice are visited.
    """

    def __init__(self, provenance: KernelProvenance) -> None:
        self.provenance, self.ops = provenance, provenance.tape.ops
        self._first_node_ids = np.array([node_range.start for node_range, _ in self.ops])

    @cached_property
    def _users_by_op(self) -> dict[int, list[int]]:
        """For each op index, the indices of the ops that use its nodes."""
        node_counts = [1, *(node_range.stop - node_range.start for node_range, _ in self.ops)]
        op_index_by_node = np.arange(-1, len(self.ops), dtype=np.int32).repeat(node_counts)
        users = defaultdict(list)
        for op_index, (_, op) in enumerate(self.ops):
            for operand in get_operands(op):
                producer_indices = op_index_by_node[operand].ravel()
                run_end_mask = np.append(producer_indices[1:] != producer_indices[:-1], True)
                for producer_index in set(producer_indices[run_end_mask].tolist()):
                    users[producer_index].append(op_index)
        return users

    @cached_property
    def _input_nodes(self) -> tuple[AddressArray, NodeIds]:
        """Parallel arrays of the address and the node id of every input element."""
        inputs = [
            (node_range, op.addresses.ravel())
            for node_range, op in self.ops
            if isinstance(op, InputOp)
        ]
        node_ids = [
            np.arange(node_range.start, node_range.stop, dtype=np.int32) for node_range, _ in inputs
        ]
        return (
            np.concatenate([[0], *(addresses for _, addresses in inputs)]),
            np.concatenate([[0], *node_ids]),
        )

    def _group_by_op(self, node_ids: NodeIds) -> Iterator[tuple[int, IndexArray]]:
        """Yield each op index with the indices of the nonzero `node_ids` within that op."""
        node_ids = sort_unique(node_ids[node_ids > 0])
        op_indices, start = self._first_node_ids.searchsorted(node_ids, "right") - 1, 0
        while start < len(node_ids):
            end = op_indices.searchsorted(op_index := int(op_indices[start]), "right")
            yield op_index, node_ids[start:end] - self._first_node_ids[op_index]
            start = int(end)

    def slice_forwards(self, address: int) -> TapeSlice:
        """Return the nodes that depend on the input element at `address`."""
        addresses, input_node_ids = self._input_nodes
        return self._slice_from_nodes(input_node_ids[addresses == address])

    def find_output_address(self, node_id: int) -> int | None:
        """Return the address of the first stored element that depends on `node_id`, or None."""
        stores = self._select_global_moves(
            self._slice_from_nodes(np.array([node_id])), True
        ).values()
        return next((int(op.addresses[node_indices[0]]) for op, node_indices in stores), None)

    def _slice_from_nodes(self, seed_node_ids: NodeIds) -> TapeSlice:
        """Return the forward slice of `seed_node_ids`, excluding products with zero."""
        value_flags = self.provenance.value_flags
        slice_mask = np.zeros(len(value_flags), bool)
        slice_mask[seed_node_ids] = True
        tape_slice = dict(self._group_by_op(seed_node_ids))
        pending = sorted(
            queued := {
                user_index
                for seed_index in tape_slice
                for user_index in self._users_by_op.get(seed_index, ())
            }
        )
        while pending:
            node_range, op = self.ops[op_index := heapq.heappop(pending)]
            if isinstance(op, MatmulOp):
                a_mask, b_mask = slice_mask[op.a], slice_mask[op.b]
                node_mask = slice_mask[_broadcast_accumulator(op)]
                node_mask = (
                    node_mask | a_mask @ (value_flags[op.b] > 0).swapaxes(1, 2)
                    if a_mask.any()
                    else node_mask
                )
                node_mask = (
                    node_mask | (value_flags[op.a] > 0) @ b_mask.swapaxes(1, 2)
                    if b_mask.any()
                    else node_mask
                )
            else:
                node_mask = np.any(
                    np.broadcast_arrays(*(slice_mask[operand] for operand in get_operands(op))),
                    axis=0,
                )
            if (node_mask := node_mask.ravel() & (value_flags[node_range] & INPUT_DATA > 0)).any():
                slice_mask[node_range], tape_slice[op_index] = node_mask, np.flatnonzero(node_mask)
                for user_index in set(self._users_by_op.get(op_index, ())) - queued:
                    queued.add(user_index)
                    heapq.heappush(pending, user_index)
        return tape_slice

    def slice_backwards(self, node_ids: NodeIds, within: TapeSlice | None = None) -> TapeSlice:
        """Return the backward slice of `node_ids`.

        It only includes nodes of the slice `within` or, if that is None, nodes that depend on input
        data.
        """
        indices_by_op: dict[int, list[IndexArray]] = defaultdict(list)
        pending: list[int] = []
        tape_slice: TapeSlice = {}
        within_mask = np.zeros(len(value_flags := self.provenance.value_flags), bool)
        for op_index, node_indices in (within or {}).items():
            within_mask[self._first_node_ids[op_index] + node_indices] = True
        while True:
            node_ids = node_ids[
                value_flags[node_ids] & INPUT_DATA > 0 if within is None else within_mask[node_ids]
            ]
            for op_index, node_indices in self._group_by_op(node_ids):
                if op_index not in indices_by_op:
                    heapq.heappush(pending, -op_index)
                indices_by_op[op_index].append(node_indices)
            if not pending:
                return tape_slice
            index_arrays = indices_by_op.pop(op_index := -heapq.heappop(pending))
            tape_slice[op_index] = (
                index_arrays[0]
                if len(index_arrays) == 1
                else sort_unique(np.concatenate(index_arrays))
            )
            node_ids = self._get_source_node_ids(self.ops[op_index][1], tape_slice[op_index])

    def find_input_addresses(self, node_id: int) -> AddressArray:
        """Return the sorted addresses of the input elements on which `node_id` depends."""
        address_arrays = (
            op.addresses.ravel()[node_indices]
            for op_index, node_indices in self.slice_backwards(np.array([node_id])).items()
            if isinstance(op := self.ops[op_index][1], InputOp) and not op.is_atomic_target
        )
        return sort_unique(np.concatenate([[0], *address_arrays]))[1:]

    def _get_source_node_ids(self, op: TapeOp, node_indices: IndexArray) -> NodeIds:
        """Return the operands of the nodes at `node_indices` in `op`, without products by zero."""
        if isinstance(op, MatmulOp):
            accumulator, value_flags = _broadcast_accumulator(op), self.provenance.value_flags
            batch, row, column = np.unravel_index(node_indices, accumulator.shape)
            a, b = op.a[batch, row], op.b[batch, column]
            nonzero_mask = (value_flags[a] > 0) & (value_flags[b] > 0)
            return np.concatenate(
                [a[nonzero_mask], b[nonzero_mask], accumulator[batch, row, column]]
            )
        if isinstance(op, ElementwiseOp):
            return np.concatenate(
                [operand.ravel()[node_indices] for operand in np.broadcast_arrays(*op.operands)]
            )
        return op.source_node_ids[node_indices] if isinstance(op, MoveOp) else node_indices[:0]

    def build_path_steps(self, tape_slice: TapeSlice) -> list[PathStep]:
        """Group `tape_slice` into steps by source line and memory, in order of first execution."""
        groups: dict[object, list[tuple[Any, IndexArray]]] = defaultdict(list)
        get_span = self.provenance.symbolizer.get_span
        for op_index, node_indices in sorted(tape_slice.items()):
            op = self.ops[op_index][1]
            if isinstance(op, MoveOp):
                region = op.space == "global" and op.addresses[node_indices[0]] >> REGION_BITS
                tile_index = op.space == "shared" and self._find_tile_index(op, node_indices)
                groups[
                    get_span(op.instruction)[:2], op.space, op.is_write, region, tile_index
                ].append((op, node_indices))
            elif isinstance(op, MatmulOp) or (
                isinstance(op, ElementwiseOp) and op.kind != "packed"
            ):
                groups[get_span(op.instruction)[:2]].append((op, node_indices))
        return [*map(self._build_path_step, groups.values())]

    def _find_tile_index(self, op: MoveOp, node_indices: IndexArray) -> int | None:
        """Return the index of the shared tensor that `op` accesses at `node_indices[0]`."""
        offset = int(op.addresses[node_indices[0]]) & SHARED_OFFSET_MASK
        return self.provenance.symbolizer.tensor_resolver.find_containing_tensor(
            op.instruction, range(offset, offset + 1)
        )

    def _build_path_step(self, members: list[tuple[Any, IndexArray]]) -> PathStep:
        """Summarize `members`, the ops of one source line with their node indices, as one step."""
        op, first_indices = members[0]
        file, line, _ = self.provenance.symbolizer.get_span(op.instruction)
        if not isinstance(op, MoveOp):
            op_names = dict.fromkeys(_format_op_name(member) for member, _ in members)
            return PathStep(file, line, "computes", ", ".join([*op_names][:4]))
        cluster_members = [
            (member, node_indices)
            for member, node_indices in members
            if member.cluster is op.cluster
        ]
        lane_indices = sort_unique(
            np.concatenate(
                [member.lane_indices[node_indices] for member, node_indices in cluster_members]
            )
        ).tolist()
        has_multiple_blocks = len(self.provenance.clusters) * op.cluster.cta_count > 1
        threads = format_threads(op.cluster, lane_indices, with_block=has_multiple_blocks)
        threads += " and of other blocks" if len(cluster_members) < len(members) else ""
        register_indices = [
            member.operand_offsets[node_indices] // 4
            for member, node_indices in cluster_members
            if member.operand_offsets is not None
        ]
        registers = (
            tuple(sort_unique(np.concatenate(register_indices)).tolist())
            if register_indices
            else ()
        )
        if op.space is None:
            return PathStep(file, line, "exchanges", _format_op_name(op), threads)
        listed_members = members if op.space == "global" else cluster_members
        addresses = sort_unique(
            np.concatenate(
                [member.addresses[node_indices] for member, node_indices in listed_members]
            )
        )
        tile_index = self._find_tile_index(op, first_indices) if op.space == "shared" else None
        tensor_name, text, cells = self._describe_addresses(op, addresses, tile_index)
        return PathStep(
            file, line, "writes" if op.is_write else "reads", _format_op_name(op), threads,
            registers, op.space, tensor_name, text, cells, tile_index,
        )  # fmt: skip

    def _describe_addresses(
        self, op: MoveOp, addresses: AddressArray, tile_index: int | None
    ) -> tuple[str | None, str, tuple[tuple[int, ...], ...]]:
        """Return the tensor name, the display text and the coordinates of `addresses`."""
        symbolizer, space = self.provenance.symbolizer, op.space or "shared"
        offsets = addresses if space == "global" else sort_unique(addresses & SHARED_OFFSET_MASK)
        allocation = (
            None if tile_index is None else symbolizer.tensor_resolver.allocations[tile_index]
        )
        if space == "global":
            allocation = symbolizer.memory_map.find_allocation(space, int(offsets[0]))
        coordinates: Sequence[IndexArray]
        if space == "tmem":
            name, coordinates = (
                "tensor memory",
                (offsets % TMEM_COLUMN_BYTES // 4, offsets // TMEM_COLUMN_BYTES),
            )
        elif (
            allocation
            and has_element_type(allocation)
            and (cell_indices := AllocatedTensor(allocation).compute_cell_indices(offsets)).max()
            >= 0
        ):
            name, coordinates = (
                allocation.name,
                AllocatedTensor(allocation).compute_coordinates(cell_indices[cell_indices >= 0]),
            )
        else:
            suffix = f" and {len(offsets) - 1:,} more" if len(offsets) > 1 else ""
            return (
                allocation.name if allocation else None,
                symbolizer.symbolize_address(space, int(addresses[0]), op.instruction).text
                + suffix,
                (),
            )
        text = format_bounding_box(name, coordinates)
        if allocation and space == "shared" and len(offsets) == 1:
            text = format_nested_coordinate(
                allocation, [int(indices[0]) for indices in coordinates]
            )
            text += f", byte {offsets[0] - allocation.start:,}"
        return (
            name,
            text,
            tuple(
                zip(*(indices[:_MAX_LISTED_CELLS].tolist() for indices in coordinates), strict=True)
            ),
        )

    def _format_endpoints(self, tape_slice: TapeSlice, *, is_write: bool) -> tuple[str, ...]:
        """Format the cells of each global tensor that `tape_slice` writes (`is_write`) or reads."""
        moves = self._select_global_moves(tape_slice, is_write).values()
        addresses = np.concatenate([[0], *(op.addresses[indices] for op, indices in moves)])
        return tuple(
            format_bounding_box(
                tensor.name, tensor.compute_coordinates(cell_indices[cell_indices >= 0])
            )
            for tensor in self.provenance.tensors.typed_tensors
            if (cell_indices := tensor.compute_cell_indices(addresses)).max() >= 0
        )

    def _select_global_moves(
        self, tape_slice: TapeSlice, is_write: bool
    ) -> dict[int, tuple[MoveOp, IndexArray]]:
        """Return the global stores (`is_write`) or loads in `tape_slice`, by op index."""
        return {
            op_index: (op, node_indices)
            for op_index, node_indices in tape_slice.items()
            if isinstance(op := self.ops[op_index][1], MoveOp)
            and (op.space, op.is_write) == ("global", is_write)
        }

    def trace_element(self, element: TensorElement) -> DataflowPath:
        """Return the path of `element`: backwards if the kernel writes it, else forwards."""
        provenance, tensor = self.provenance, self.provenance.tensors.get_tensor(element.name)
        cell_index = np.ravel_multi_index(element.coordinate, tensor.extents)
        output = provenance.outputs.get(element.name)
        if output and (node_ids := output.node_ids[output.cell_indices == cell_index]).size:
            tape_slice = self.slice_backwards(node_ids) or dict(self._group_by_op(node_ids))
            path_steps = self.build_path_steps(tape_slice)[::-1]
            endpoints = self._format_endpoints(tape_slice, is_write=False)
            note = None if endpoints else f"{element} depends on no input tensor"
            return DataflowPath(str(element), "backwards", tuple(path_steps), endpoints, note)
        tape_slice = self.slice_forwards(element.address)
        if stores := [
            self._first_node_ids[op_index] + node_indices
            for op_index, (_, node_indices) in self._select_global_moves(tape_slice, True).items()
        ]:
            # drop nodes that reach no store
            tape_slice = self.slice_backwards(np.concatenate(stores), tape_slice)
        path_steps = self.build_path_steps(tape_slice)
        note = f"{element} is never {'written' if output else 'read'}"
        if path_steps:
            note = f"{element} is traced only" if stores else f"no output depends on {element}"
        if not provenance.is_complete:
            note += " in the simulated blocks; select others with --blocks"
        return DataflowPath(
            str(element),
            "forwards",
            tuple(path_steps),
            self._format_endpoints(tape_slice, is_write=True),
            None if stores and provenance.is_complete else note,
        )


def _format_op_name(op: MoveOp | ElementwiseOp | MatmulOp) -> str:
    words = op.instruction.mnemonic.components
    if "bulk" in words:
        return "TMA" if "tensor" in words else "a bulk copy"
    return ".".join(words[: 2 if words[0] in ("cp", "tcgen05") else 1])
