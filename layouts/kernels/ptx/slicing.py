"""Backward slicing: the instructions that a kernel's effects and branches depend on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from layouts.kernels.ptx.cfg import BasicBlock
from layouts.kernels.ptx.effects import Effect, EffectsByInstruction, WarpArrive
from layouts.kernels.ptx.instructions import Instruction, find_definitions, get_register_names


def is_warp_collective(effects: Sequence[Effect]) -> bool:
    """Return whether `effects` belong to a warp collective such as a shuffle or a vote.

    Such an instruction is evaluated only if its result is in the slice.
    """
    return any(
        isinstance(effect, WarpArrive) and not effect.has_memory_ordering for effect in effects[:1]
    )


class BackwardSlice:
    """A subset of `body` that includes every definition of each register that it reads.

    An instruction reads its guard, the operands of its `effects`, and the registers that
    `get_value_inputs` returns for it.
    """

    def __init__(
        self,
        body: Sequence[Instruction],
        effects: EffectsByInstruction,
        get_value_inputs: Callable[[Instruction], list[str]],
    ) -> None:
        self._effects, self._get_value_inputs = effects, get_value_inputs
        self._definitions = find_definitions(body)
        self.register_reads: dict[Instruction, list[str]] = {}  # by instruction in the slice
        self.registers: set[str] = set()  # the union of `register_reads`

    def add_instructions(self, instructions: Iterable[Instruction]) -> None:
        """Add `instructions` and their transitive dependencies to the slice."""
        worklist = [*instructions]
        while worklist:
            if (instruction := worklist.pop()) not in self.register_reads:
                names = self._get_effect_inputs(instruction) + self._get_value_inputs(instruction)
                self.register_reads[instruction] = names
                worklist += self._add_registers(names)

    def add_warp_syncs(self, block: BasicBlock) -> None:
        """Add the implicit wait of each warp collective in `block` whose result is not sliced.

        The first collective with a given guard and membermask represents the later ones.
        """
        visited_keys: set[object] = set()
        for instruction in block.body:
            if is_warp_collective(self._effects.get(instruction, ())):
                key = instruction.guard, instruction.sources[-1]
                if instruction not in self.register_reads and key not in visited_keys:
                    names = self._get_effect_inputs(instruction)
                    self.add_instructions(self._add_registers(names))
                    self.register_reads.setdefault(instruction, names)
                visited_keys.add(key)

    def _get_effect_inputs(self, instruction: Instruction) -> list[str]:
        """Return the registers that the guard and the effects of `instruction` read."""
        return get_register_names([instruction.guard]) + [
            name
            for effect in self._effects.get(instruction, ())
            for name in effect.source_registers
        ]

    def _add_registers(self, names: Sequence[str]) -> list[Instruction]:
        """Add `names` to `registers`, and return the definitions of those that are new."""
        new_names = set(names) - self.registers
        self.registers |= new_names
        return [definition for name in new_names for definition in self._definitions.get(name, ())]
