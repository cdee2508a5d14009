"""Finds where a kernel copies a tensor map out of its parameters in order to modify it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from layouts.kernels.ptx.effects import TensorMapCopy
from layouts.kernels.ptx.instructions import (
    AddressOperand,
    Instruction,
    find_definitions,
    get_register_names,
)


def find_tensor_map_copies(
    body: Sequence[Instruction],
) -> Iterator[tuple[Instruction, TensorMapCopy]]:
    """Yield a `TensorMapCopy` for each store of a word loaded from a parameter.

    Generic loads count too, since they may address a parameter. The copy of a map's first word
    represents the entire map. Nothing is yielded if `body` has no tensormap instruction or fence.
    """
    if not any(
        "tensormap" in instruction.mnemonic.components[0]
        or "tensormap::generic" in instruction.mnemonic.modifiers
        for instruction in body
    ):
        return
    definitions = find_definitions(body)
    for store in (
        instruction
        for instruction in body
        if instruction.opcode == "st" and len(instruction.sources) > 1
    ):
        name = next(iter(get_register_names(store.sources[1:2])), "")
        match definitions.get(name), store.sources[0]:
            case [
                Instruction(opcode="ld", sources=[AddressOperand() as source, *_]) as load
            ], AddressOperand() as target if load.results[0] == name and load.mnemonic.space in (
                "param",
                "generic",
            ):
                yield store, TensorMapCopy(target, source, load.mnemonic.space == "param")
