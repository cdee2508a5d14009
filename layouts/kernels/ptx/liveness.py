"""Backward dataflow analysis of the registers that are live at each basic block."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from layouts.kernels.ptx.cfg import BasicBlock
from layouts.kernels.ptx.instructions import Instruction


def compute_live_registers(
    blocks: Sequence[BasicBlock], register_reads: Mapping[Instruction, Sequence[str]]
) -> dict[BasicBlock, set[str]]:
    """Return the registers that are live on entry to each of `blocks`.

    Only the instructions in `register_reads` count. A guarded instruction kills no register, since
    it may not execute.
    """
    live_in = {block: set[str]() for block in blocks}
    killed = {block: set[str]() for block in blocks}
    for block in blocks:
        for instruction in (*block.body, block.terminator):
            if instruction and instruction in register_reads:
                live_in[block] |= set(register_reads[instruction]) - killed[block]
                killed[block].update(() if instruction.guard else instruction.results)
    has_changed = True
    while has_changed:
        has_changed = False
        for block in reversed(blocks):
            previous_count = len(live_in[block])
            for successor in block.successors:
                live_in[block] |= live_in[successor] - killed[block]
            has_changed |= len(live_in[block]) != previous_count
    return live_in
