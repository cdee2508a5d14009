"""Finds the uses of registers that `wgmma` or `tcgen05.ld` writes asynchronously."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from layouts.kernels.ptx.cfg import BasicBlock
from layouts.kernels.ptx.effects import (
    AccumulatorUse,
    Effect,
    EffectsByInstruction,
    GroupCommit,
    GroupWait,
    TmemTransfer,
    WarpgroupMma,
)
from layouts.kernels.ptx.instructions import Instruction, Register, get_register_names
from layouts.kernels.ptx.propagation import propagate_sets


def _find_async_producers(
    body: Sequence[Instruction], effects: EffectsByInstruction, effect_type: type
) -> dict[str, frozenset[Instruction]]:
    """Map each register to the instructions with an `effect_type` effect that may define it.

    Definitions propagate through register moves, because ptxas removes those.
    """
    producers: dict[str, frozenset[Instruction]] = {}
    for producer, producer_effects in effects.items():
        for name in producer.results if isinstance(producer_effects[0], effect_type) else ():
            producers[name] = producers.get(name, frozenset()) | {producer}
    moves = [
        (instruction.results[0], name)
        for instruction in body
        if _is_register_move(instruction)
        for name in get_register_names(instruction.sources)
    ]
    return propagate_sets(producers, moves)


def _is_register_move(instruction: Instruction) -> bool:
    return instruction.opcode == "mov" and len(instruction.results) == len(instruction.sources) == 1


def _iter_first_uses(
    blocks: Sequence[BasicBlock], effects: EffectsByInstruction, effect_type: type
) -> Iterator[tuple[Instruction, str]]:
    """Yield (instruction, register) for the first use of each `effect_type` result in a block.

    After each producing instruction, one use represents all registers with the same producers.
    """
    producers = _find_async_producers(
        [instruction for block in blocks for instruction in block.body], effects, effect_type
    )
    for block in blocks if producers else ():
        reported: set[frozenset[Instruction]] = set()
        for instruction in block.body:
            if instruction in effects and isinstance(effects[instruction][0], effect_type):
                reported.clear()
            elif not _is_register_move(instruction):
                for name in get_register_names(instruction.sources):
                    if name in producers and producers[name] not in reported:
                        reported.add(producers[name])
                        yield instruction, name


def iter_async_result_effects(
    blocks: Sequence[BasicBlock], effects: EffectsByInstruction
) -> Iterator[tuple[Instruction, Effect]]:
    """Yield the effect to attach to each first use of an asynchronous result.

    A `wgmma` accumulator gets an `AccumulatorUse`, since it requires an explicit wait. A
    `tcgen05.ld` gets an implicit commit and wait, since it is complete once its result is used.
    """
    for instruction, name in _iter_first_uses(blocks, effects, WarpgroupMma):
        yield instruction, AccumulatorUse(Register(name))
    for instruction, _ in _iter_first_uses(blocks, effects, TmemTransfer):
        yield instruction, GroupCommit("tcgen05.ld")
        yield instruction, GroupWait("tcgen05.ld", 0)
