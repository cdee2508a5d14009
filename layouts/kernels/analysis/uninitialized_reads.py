"""Detection of reads of uninitialized shared or tensor memory whose values reach a sink."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator

import numpy as np

from layouts.core.findings import Finding, RelatedLocation
from layouts.core.table import IntArray
from layouts.kernels.analysis.coverage import CoverageGap
from layouts.kernels.analysis.provenance.tape import (
    BYTE_INDEX_BITS,
    ElementwiseOp,
    MatmulOp,
    MoveOp,
    OpaqueOp,
    Tape,
    UndefOp,
)
from layouts.kernels.analysis.provenance.tape_recorder import TapeRecorder
from layouts.kernels.analysis.symbolizer import Symbolizer, format_threads
from layouts.kernels.ptx.instructions import Instruction

_CERTAIN_BIT = 1 << 30  # set in a taint if the value certainly depends on the read


def _propagate_taints(tape: Tape) -> IntArray:
    """Return, for each node of `tape`, the first uninitialized read that it depends on, or 0.

    A read is encoded as its distance from the end of the tape, so that the maximum selects the
    first. A product with zero stays tainted, since uninitialized bits may be a NaN.
    """
    taints, latest_taint = np.zeros(tape.node_count, np.int32), 0
    for node_range, op in tape.ops:
        if isinstance(op, UndefOp):
            taints[node_range] = tape.node_count - np.arange(node_range.start, node_range.stop)
            latest_taint = taints[node_range.start]
            taints[node_range] |= 0 if op.unknown_flags else _CERTAIN_BIT
        elif not latest_taint:
            continue
        elif isinstance(op, OpaqueOp):
            taints[node_range] = latest_taint
        elif isinstance(op, MoveOp):
            taints[node_range] = taints[op.source_node_ids]
        elif isinstance(op, ElementwiseOp):
            operand_taints = functools.reduce(
                np.maximum, (taints[operand] for operand in op.operands)
            ).ravel()
            taints[node_range] = (
                operand_taints & ~_CERTAIN_BIT
                if op.kind in ("select", "conditional", "permuted")
                else operand_taints
            )
        elif isinstance(op, MatmulOp):
            row_taints, column_taints = taints[op.a].max(axis=2), taints[op.b].max(axis=2)
            taints[node_range] = np.maximum(
                np.maximum(row_taints[:, :, None], column_taints[:, None]), taints[op.c]
            ).ravel()
    return taints


def find_uninitialized_reads(
    recorder: TapeRecorder,
    symbolizer: Symbolizer,
    racing_instructions: Collection[Instruction],
    out_of_bounds_instructions: Collection[Instruction],
) -> Iterator[Finding | CoverageGap]:
    """Yield one finding or gap per tensor whose uninitialized contents may reach a sink.

    Reads by `racing_instructions` are skipped: they come too early, which is reported as a race.
    Reads by `out_of_bounds_instructions` yield a gap.
    """
    if not any(isinstance(op, UndefOp) for _, op in recorder.tape.ops):
        return
    taints, reported_keys = _propagate_taints(recorder.tape), set[object]()
    taints_by_sink = ((sink, taints[sink.byte_tags >> BYTE_INDEX_BITS]) for sink in recorder.sinks)
    tainted_sinks = [
        (sink, int(sink_taints.max()), int(sink_taints.argmax()))
        for sink, sink_taints in taints_by_sink
        if sink_taints.size and sink_taints.any()
    ]
    for sink, taint, byte_index in sorted(
        tainted_sinks, key=lambda entry: entry[1] < _CERTAIN_BIT or bool(entry[0].unknown_flags)
    ):
        read, chunk_index = recorder.tape.find_op(
            recorder.tape.node_count - (taint & ~_CERTAIN_BIT)
        )
        assert isinstance(read, UndefOp)
        read_address, span = int(read.addresses[chunk_index]), symbolizer.get_span(read.instruction)
        location = symbolizer.symbolize_address(read.space, read_address, read.instruction)
        keys = {location.tensor or span[:2], span}  # inlined instances of one read share its span
        if read.instruction in racing_instructions or keys & reported_keys:
            continue
        reported_keys |= keys
        sink_line = symbolizer.format_line(sink.instruction, read.instruction)
        if read.instruction in out_of_bounds_instructions:
            message = "initialisation is not checked for a read that is out of bounds"
            yield CoverageGap.from_span(
                ["uninitialised"], span, message, "fix the out-of-bounds access first"
            )
            continue
        if taint < _CERTAIN_BIT or sink.unknown_flags:
            message = f"{location.text} is read uninitialised, and its value may reach {sink_line}"
            yield CoverageGap.from_span(
                ["uninitialised"],
                span,
                message,
                f"initialise {location.tensor or 'the memory'} with zeros",
            )
            continue
        destination = "used in an address or a store"
        if sink.addresses is not None:
            row, byte_offset = divmod(byte_index, sink.byte_tags.shape[-1])
            address = int(sink.addresses.flat[row]) + byte_offset
            stored_location = symbolizer.symbolize_address("global", address, sink.instruction)
            destination = f"stored to {stored_location.text}"
        lane, cluster = int(read.lane_indices[chunk_index]), read.cluster
        thread_text = format_threads(
            cluster, [lane], with_block=any(cluster.cluster_id) or cluster.cta_count > 1
        )
        yield Finding.from_code(
            "uninitialised",
            span,
            f"{thread_text} reads uninitialised {location.text}",
            related=(
                RelatedLocation(
                    symbolizer.get_span(sink.instruction),
                    f"a value that depends on it is {destination}",
                ),
                RelatedLocation(span, "no write precedes this read"),
                *symbolizer.get_related_frames(read.instruction),
            ),
            witness=location.witness
            | {"space": read.space, "thread": lane % cluster.lanes_per_cta}
            | symbolizer.build_grid_witness(
                read.space,
                read.addresses,
                1,
                [read.lane_indices % cluster.lanes_per_cta],
                read.instruction,
            ),
            fix=(
                f"write every element of {location.tensor or 'the memory'} before this read; "
                "zero-fill those that a predicate skips"
            ),
        )
