"""Translation of threads, addresses and instructions into source-level terms."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from layouts.core.arrays import AddressArray, IndexArray
from layouts.core.dtypes import make_bits_dtype
from layouts.core.errors import LayoutError
from layouts.core.findings import RelatedLocation, Span
from layouts.core.int_tuple import format_ranges, format_tuple, idx2crd, split_index
from layouts.core.inverse_lookup import locate_offsets
from layouts.core.layout import Layout, coalesce_leaves
from layouts.core.pointer import Pointer
from layouts.core.tensor import Tensor
from layouts.hardware.tmem import TMEM_LANE_COUNT
from layouts.kernels.analysis.barrier_names import (
    BarrierName,
    find_barrier_variable,
    is_barrier_array,
)
from layouts.kernels.analysis.source_map import SourceMap
from layouts.kernels.analysis.tensor_elements import AllocatedTensor, has_element_type
from layouts.kernels.analysis.tensor_resolver import SharedTensorResolver
from layouts.kernels.ptx.instructions import Instruction, StateSpace
from layouts.kernels.simulator.launch import Cluster, pad_to_3d
from layouts.kernels.simulator.memory.footprints import TMEM_COLUMN_BYTES
from layouts.kernels.simulator.memory_map import (
    CTA_RANK_SHIFT,
    SHARED_OFFSET_MASK,
    Allocation,
    MemoryMap,
)

MAX_WITNESS_CELLS = 1024
# The spelling of each synchronization call in CUDA C++ and in the CuTe DSL.
_SYNC_CALLS = {
    "warp": ("__syncwarp()", "cute.arch.sync_warp()"),
    "block": ("__syncthreads()", "cute.arch.sync_threads()"),
    "cluster": ("cluster.sync()", "cute.arch.cluster_arrive() and cluster_wait()"),
    "proxy": ("fence.proxy.async", 'cute.arch.fence_proxy("async.shared", space="cta")'),
    "wgmma.fence": ("wgmma.fence", "warpgroup.fence()"),
    "cp.async": ("cp.async.wait_group {}", "cute.arch.cp_async_wait_group({})"),
    "bulk": ("cp.async.bulk.wait_group {}", "cute.arch.cp_async_bulk_wait_group({})"),
    "wgmma": ("wgmma.wait_group {}", "warpgroup.wait_group({})"),
    "tcgen05.ld": ("tcgen05.wait::ld", "cute.arch.fence_view_async_tmem_load()"),
    "tcgen05.st": ("tcgen05.wait::st", "cute.arch.fence_view_async_tmem_store()"),
}


class SymbolizedAddress(NamedTuple):
    """An address as display text and, where known, a tensor name and a coordinate.

    `tile_index` is the index of the tensor among the kernel's shared tensors.
    """

    text: str
    tensor: str | None = None
    coordinate: tuple[int, ...] | None = None
    tile_index: int | None = None

    @property
    def witness(self) -> dict[str, Any]:
        coordinate = self.coordinate and [*self.coordinate]
        return {"tensor": self.tensor, "coordinate": coordinate, "tile": self.tile_index}


def format_nested_coordinate(allocation: Allocation, coordinate: Sequence[int]) -> str:
    """Format `coordinate` as an element of `allocation`, such as 'sA[(1,2),3]'.

    A mode that does not coalesce to one leaf has a nested coordinate, as CuTe prints it.
    """
    pairs = zip(coordinate, allocation.layout.strided_part.modes, strict=True)
    mode_coordinates = (
        idx2crd(index, mode.shape) if len(coalesce_leaves(mode)) > 1 else index
        for index, mode in pairs
    )
    return f"{allocation.name}[{','.join(map(format_tuple, mode_coordinates))}]"


def symbolize_in_allocation(allocation: Allocation, address: int) -> SymbolizedAddress:
    """Return `address` as an element of `allocation`, or else as a byte offset into it."""
    tensor, byte_offset = allocation.tensor, address - allocation.start
    with contextlib.suppress(LayoutError):
        if tensor and tensor.pointer.dtype:
            offsets = np.array([byte_offset * 8 // tensor.pointer.dtype.bits])
            if (index := int(locate_offsets(allocation.layout, offsets)[0][0])) >= 0:
                coordinate = tuple(map(int, split_index(index, tensor.extents)))
                return SymbolizedAddress(
                    format_nested_coordinate(allocation, coordinate), allocation.name, coordinate
                )
    return SymbolizedAddress(
        f"byte {byte_offset:,} of {allocation.name}"
        if byte_offset
        else f"the start of {allocation.name}",
        allocation.name,
    )


def format_block(cluster: Cluster, rank: int) -> str:
    """Format the grid index of the block with `rank` in `cluster`, without trailing unit axes."""
    block_index = cluster.get_cta_id(rank)
    grid = pad_to_3d(cluster.launch.grid or ())
    dimension_count = max(
        axis + 1 for axis in range(3) if not axis or block_index[axis] or grid[axis] > 1
    )
    return (
        f"block {block_index[0]}"
        if dimension_count == 1
        else f"block ({','.join(map(str, block_index[:dimension_count]))})"
    )


def format_threads(cluster: Cluster, lane_indices: list[int], *, with_block: bool = False) -> str:
    """Format those of `lane_indices` that are in the same block as the first, as thread ranges."""
    rank = lane_indices[0] // cluster.lanes_per_cta
    thread_indices = [
        lane % cluster.lanes_per_cta
        for lane in lane_indices
        if lane // cluster.lanes_per_cta == rank
    ]
    range_texts = format_ranges(thread_indices).split(", ")
    indices_text = ", ".join(range_texts[:3]) + (", ..." if len(range_texts) > 3 else "")
    text = f"thread {indices_text}" if len(thread_indices) == 1 else f"threads {indices_text}"
    return f"{text} of {format_block(cluster, rank)}" if with_block else text


class Symbolizer:
    """Maps instructions to source spans and addresses to tensor elements, for diagnostics.

    `effect_instructions` are the kernel's instructions that have effects.
    """

    def __init__(
        self,
        source_map: SourceMap,
        tensor_resolver: SharedTensorResolver,
        memory_map: MemoryMap,
        effect_instructions: Iterable[Instruction],
    ) -> None:
        self.source_map, self.tensor_resolver = source_map, tensor_resolver
        self.memory_map, self.effect_instructions = memory_map, effect_instructions

    def _get_user_frames(self, instruction: Instruction) -> tuple[Span, ...]:
        """Return the frames of `instruction` in the kernel's own file, outermost first."""
        stack = self.source_map.get_call_stack(instruction)
        return tuple(span for span in reversed(stack) if span.file == stack[-1].file)

    @cached_property
    def _callee_lines(self) -> dict[tuple[Span, ...], set[int]]:
        """For each call stack prefix, the lines of the called function that have effects."""
        callee_lines: dict[tuple[Span, ...], set[int]] = defaultdict(set)
        for frames in set(map(self._get_user_frames, self.effect_instructions)):
            for depth in range(1, len(frames)):
                callee_lines[frames[:depth]].add(frames[depth].line)
        return callee_lines

    def get_span(self, instruction: Instruction) -> Span:
        """Return the source span at which to report `instruction`.

        If a function has only one line with effects, its call site is used, which is more
        informative.
        """
        frames = self._get_user_frames(instruction)
        while len(self._callee_lines.get(frames[:-1], ())) == 1:
            frames = frames[:-1]
        return frames[-1]

    def get_related_frames(self, *instructions: Instruction) -> list[RelatedLocation]:
        """Return the innermost and outermost frames of `instructions`, other than their spans."""
        related_by_line = {}
        for instruction in instructions:
            frames, span = self._get_user_frames(instruction), self.get_span(instruction)
            if frames[-1].line != span.line:
                related_by_line[frames[-1][:2]] = RelatedLocation(
                    frames[-1], f"inlined into line {span.line}"
                )
            if frames[0].line != span.line:
                related_by_line[frames[0][:2]] = RelatedLocation(
                    frames[0], f"this call leads to line {span.line}"
                )
        return [*related_by_line.values()]

    def format_insertion_point(self, first: Instruction, second: Instruction) -> str:
        """Describe the position after `first` and before `second`, for inserting a barrier.

        The lines are those of the function in which the two call stacks diverge.
        """
        frame_pairs = zip(self._get_user_frames(first), self._get_user_frames(second), strict=False)
        if diverging_lines := next(
            (
                (first_frame.line, second_frame.line)
                for first_frame, second_frame in frame_pairs
                if first_frame.line != second_frame.line
            ),
            None,
        ):
            return f"after line {diverging_lines[0]} and before line {diverging_lines[1]}" + (
                " in the next iteration" if diverging_lines[1] < diverging_lines[0] else ""
            )
        return f"after {self.format_line(first)}, before its next execution"

    def format_line(self, instruction: Instruction, relative_to: Instruction | None = None) -> str:
        """Return 'line N' for `instruction`, or 'file:N' if `relative_to` is in another file."""
        return self.format_span(self.get_span(instruction), relative_to)

    def format_span(self, span: Span, relative_to: Instruction | None = None) -> str:
        """Return 'line N' for `span`, or 'file:N' if `relative_to` is in another file."""
        file, line, _ = span
        is_same_file = relative_to is None or self.get_span(relative_to).file == file
        return f"line {line}" if is_same_file else f"{os.path.basename(str(file))}:{line}"

    def format_sync_call(self, name: str, pending_count: int = 0) -> str:
        """Return the synchronization call `name` in the kernel's language, CUDA C++ or the DSL.

        `pending_count` is the argument of a `wait_group`.
        """
        return _SYNC_CALLS[name][bool(self.source_map.stacks)].format(pending_count)

    def build_grid_witness(
        self,
        space: StateSpace,
        start_addresses: AddressArray,
        width: int,
        thread_arrays: Sequence[IndexArray],
        instruction: Instruction,
    ) -> dict[str, Any]:
        """Return the witness fields for drawing the `width`-byte chunks at `start_addresses`.

        Each entry of "cells" is a coordinate followed by one thread from each of `thread_arrays`.
        Memory without a suitable tensor layout is drawn as rows of 32 words.
        """
        offsets = start_addresses if space == "global" else start_addresses & SHARED_OFFSET_MASK
        tile_index = self.symbolize_address(space, int(start_addresses[0]), instruction).tile_index
        allocation = (
            self.memory_map.find_allocation(space, int(offsets[0]))
            if tile_index is None
            else self.tensor_resolver.allocations[tile_index]
        )
        if space == "tmem":
            tmem_layout = Layout(
                (TMEM_LANE_COUNT, int(offsets.max()) // TMEM_COLUMN_BYTES + 1), (1, TMEM_LANE_COUNT)
            )
            allocation = Allocation(
                "tensor memory", space, 0, None, Tensor(Pointer(make_bits_dtype(32)), tmem_layout)
            )
        elif not (allocation and has_element_type(allocation)) or (
            allocation.layout.rank == 1 and allocation.layout.size > 128 and space == "shared"
        ):
            start = (
                allocation.start
                if allocation and allocation.size
                else int(offsets.min()) // 128 * 128
            )
            word_layout = Layout((int(offsets.max() + width - start) // 128 + 1, 32), (32, 1))
            is_named = allocation and allocation.size and tile_index is not None
            name = (
                f"the words of {allocation.name if allocation and is_named else f'{space} memory'}"
            )
            allocation = Allocation(
                name, space, start, None, Tensor(Pointer(make_bits_dtype(32)), word_layout)
            )
        tensor = AllocatedTensor(allocation)
        element_offsets = np.arange(0, width, max(tensor.element_bits // 8, 1))
        cell_indices = tensor.compute_cell_indices(
            np.add.outer(offsets[:MAX_WITNESS_CELLS], element_offsets).ravel()
        )
        cell_indices, first_indices = np.unique(cell_indices, return_index=True)
        cell_fields = [
            *tensor.compute_coordinates(cell_indices[cell_indices >= 0]),
            *(
                thread_indices[first_indices[cell_indices >= 0] // len(element_offsets)]
                for thread_indices in thread_arrays
            ),
        ]
        return {
            "picture": allocation.name,
            "sides": [*map(int, tensor.extents)],
            "cells": np.stack(cell_fields, 1)[:MAX_WITNESS_CELLS].tolist(),
        }

    def symbolize_mbarrier(self, address: int, instruction: Instruction) -> BarrierName:
        """Return the name of the mbarrier at the shared `address`, or else its byte offset."""
        offset = address & SHARED_OFFSET_MASK
        if name := find_barrier_variable(
            self.source_map.barrier_variables, self.memory_map, offset
        ):
            return name
        location = self.symbolize_address("shared", offset, instruction)
        index = location.tile_index
        array = None if index is None else self.tensor_resolver.allocations[index]
        if array and is_barrier_array(array):
            return BarrierName(location.text if location.coordinate else array.name)
        return BarrierName(f"the mbarrier at {location.text}")

    def locate_tx_count(
        self, address: int, expect_tx: Instruction, expected_bytes: int | None = None
    ) -> tuple[str, Span]:
        """Return the name and span of the byte count that `expect_tx` passes to an mbarrier.

        That is the `tx_count` argument of the pipeline at `address`, unless there is none or it
        differs from `expected_bytes`.
        """
        variable = self.symbolize_mbarrier(address, expect_tx).variable
        line = variable and variable.argument_lines.get("tx_count")
        if variable and line and variable.tx_count and expected_bytes in (None, variable.tx_count):
            return "tx_count", Span(variable.file, line)
        return "the expect_tx byte count", self.get_span(expect_tx)

    def symbolize_address(
        self, space: StateSpace, address: int, instruction: Instruction
    ) -> SymbolizedAddress:
        """Return `address` in `space` in source-level terms.

        `instruction` chooses among shared tensors that alias.
        """
        offset = address & SHARED_OFFSET_MASK if address >> CTA_RANK_SHIFT < 16 else address
        if space == "tmem":
            column, byte_offset = divmod(offset, TMEM_COLUMN_BYTES)
            return SymbolizedAddress(
                f"column {column}, lane {byte_offset // 4} of tensor memory",
                "tensor memory",
                (byte_offset // 4, column),
            )
        if space != "shared":
            allocation = self.memory_map.find_allocation(space, address)
            return (
                symbolize_in_allocation(allocation, address)
                if allocation
                else SymbolizedAddress(f"{space} address {address:#x}")
            )
        tile_index = self.tensor_resolver.find_containing_tensor(
            instruction, range(offset, offset + 1)
        )
        if tile_index is not None and (allocation := self.tensor_resolver.allocations[tile_index]):
            return symbolize_in_allocation(allocation, offset)._replace(tile_index=tile_index)
        allocation = self.memory_map.find_allocation(space, offset)
        return SymbolizedAddress(
            f"byte {offset - (allocation.start if allocation else 0):,} of shared memory"
        )
