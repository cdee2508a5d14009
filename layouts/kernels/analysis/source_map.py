"""The mapping from PTX instructions to the user's source lines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from layouts.core.findings import Span
from layouts.kernels.ptx.instructions import Instruction
from layouts.kernels.recorders.protocol import BarrierVariable


@dataclass(frozen=True)
class SourceMap:
    """Maps an instruction's debug location to its source-level call stack.

    In PTX traced from a script, the column of a `.loc` is a 1-based index into `stacks`, the call
    stacks that the recorder observed. `file` is used for instructions without debug information.
    """

    file: str
    stacks: Sequence[Sequence[Span]] = ()
    barrier_variables: Sequence[BarrierVariable] = ()  # of a script's kernel

    def get_stack_id(self, instruction: Instruction) -> int:
        """Return the 1-based index of `instruction` into `stacks`, or 0 if it has none."""
        _, line, stack_id = next(iter(instruction.debug_location.frames), ("", 0, 0))
        is_valid = 0 < stack_id <= len(self.stacks) and self.stacks[stack_id - 1][0].line <= line
        return stack_id if is_valid else 0

    def get_call_stack(self, instruction: Instruction) -> Sequence[Span]:
        """Return the call stack of `instruction`, innermost frame first."""
        if stack_id := self.get_stack_id(instruction):
            return self.stacks[stack_id - 1]
        frames = instruction.debug_location.frames
        spans = [
            Span(frame.file, frame.line, None if self.stacks else frame.column or None)
            for frame in frames
        ]
        return spans or [Span(self.file, instruction.line)]

    def get_user_span(self, instruction: Instruction) -> Span:
        """Return the innermost frame of `instruction` in the kernel's file, not a library."""
        stack = self.get_call_stack(instruction)
        return next(span for span in stack if span.file == stack[-1].file)
