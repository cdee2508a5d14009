"""Classifies a kernel's mbarrier polls as spin waits or nonblocking polls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from layouts.kernels.ptx.cfg import CfgLoop
from layouts.kernels.ptx.effects import EffectsByInstruction, MbarrierPoll
from layouts.kernels.ptx.instructions import Instruction


def iter_spin_waits(
    loops: Sequence[CfgLoop], effects: EffectsByInstruction
) -> Iterator[Instruction]:
    """Yield each mbarrier poll that is the only instruction with `effects` in one of `loops`."""
    for loop in loops:
        match [instruction for instruction in loop.instructions if instruction in effects]:
            case [poll] if isinstance(effects[poll][0], MbarrierPoll):
                yield poll


def find_nonblocking_polls(
    loops: Sequence[CfgLoop],
    effects: EffectsByInstruction,
    spin_waits: set[Instruction],
    sliced_registers: set[str],
) -> set[Instruction]:
    """Return each `try_wait` that the simulator lets time out on every other execution.

    These are all but `spin_waits` and a standalone poll that only reports its barrier's state: one
    in none of `loops`, with a result in `sliced_registers`, in a kernel without spin waits.
    """
    loop_instructions = {instruction for loop in loops for instruction in loop.instructions}
    return {
        poll
        for poll in effects.keys() - spin_waits
        if "try_wait" in poll.mnemonic.modifiers
        and (spin_waits or poll in loop_instructions or sliced_registers.isdisjoint(poll.results))
    }
