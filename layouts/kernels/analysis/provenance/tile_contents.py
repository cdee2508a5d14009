"""The contents of a shared tensor at a source line, and a thread's accesses on that line."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from layouts.core.arrays import AddressArray, NodeIds
from layouts.core.findings import Span
from layouts.kernels.analysis.provenance.kernel_provenance import KernelProvenance
from layouts.kernels.analysis.provenance.tape import MoveOp
from layouts.kernels.analysis.tensor_elements import AllocatedTensor
from layouts.kernels.simulator.memory_map import CTA_MEMORY_SPAN, CTA_RANK_SHIFT

UNINITIALIZED_NODE = -1


def _iter_first_cluster_moves(provenance: KernelProvenance) -> Iterator[tuple[slice, MoveOp]]:
    """Yield the node range and the `MoveOp` of each move in the first recorded cluster."""
    for node_range, op in provenance.tape.ops:
        if isinstance(op, MoveOp):
            if op.cluster is not provenance.clusters[0]:
                return
            yield node_range, op


def compute_tile_contents(
    provenance: KernelProvenance, tile: AllocatedTensor, line: Span
) -> NodeIds:
    """Return the node id in each cell of `tile` in the first block, after `line` first executes.

    If `line` moves no data, the contents are those just before the next line that does. Unwritten
    cells have `UNINITIALIZED_NODE`.
    """
    moves, get_span = [*_iter_first_cluster_moves(provenance)], provenance.symbolizer.get_span
    move_lines = [
        move_span.line if move_span.file == line.file else 0
        for move_span in (get_span(op.instruction) for _, op in moves)
    ]
    stop_line = min((move_line for move_line in move_lines if move_line >= line.line), default=None)
    move_count = move_lines.index(stop_line) if stop_line else len(moves)
    while stop_line == line.line and move_lines[move_count : move_count + 1] == [stop_line]:
        move_count += 1
    node_id_by_byte = np.full(CTA_MEMORY_SPAN, UNINITIALIZED_NODE, np.int32)
    for node_range, op in moves[:move_count]:
        if op.space == "shared" and op.is_write:
            node_ids = np.where(
                op.source_node_ids == 0, 0, np.arange(node_range.start, node_range.stop)
            ).repeat(op.byte_counts)
            base_addresses = op.addresses - (op.byte_counts.cumsum() - op.byte_counts)
            byte_addresses = base_addresses.repeat(op.byte_counts) + np.arange(len(node_ids))
            first_block_mask = byte_addresses < CTA_MEMORY_SPAN
            node_id_by_byte[byte_addresses[first_block_mask]] = node_ids[first_block_mask]
    return node_id_by_byte.take(
        tile.compute_addresses(tile.compute_coordinates(np.arange(np.prod(tile.extents)))),
        mode="clip",
    )


def find_thread_accesses(
    provenance: KernelProvenance, thread: int, line: Span
) -> tuple[MoveOp, AddressArray] | None:
    """Return the first move on `line`, and the addresses that `thread` accesses there, in order.

    Shared memory takes precedence over global memory. Return None if `line` accesses neither.
    """
    get_span = provenance.symbolizer.get_span
    accesses_by_space: dict[object, list[tuple[MoveOp, AddressArray]]] = {}
    for _, op in _iter_first_cluster_moves(provenance):
        if op.space in ("shared", "global") and get_span(op.instruction)[:2] == line[:2]:
            thread_mask = (op.lane_indices == thread) & (
                (op.space == "global") | (op.addresses >> CTA_RANK_SHIFT == 0)
            )
            accesses_by_space.setdefault(op.space, []).append((op, op.addresses[thread_mask]))
    accesses = accesses_by_space.get("shared") or accesses_by_space.get("global")
    return (
        (accesses[0][0], np.concatenate([addresses for _, addresses in accesses]))
        if accesses
        else None
    )
