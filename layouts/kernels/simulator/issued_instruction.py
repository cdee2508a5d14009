"""One dynamic instance of an instruction, with its active mask and operand values."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from layouts.core.arrays import LaneMask
from layouts.core.table import IntArray
from layouts.kernels.ptx.instructions import Instruction, ScalarOperand
from layouts.kernels.simulator.lane_values import LaneValues, UnknownReason, reduce_flags


class UnknownStateError(Exception):
    """Raised when the effect of an instruction depends on an unknown value or state."""

    def __init__(self, unknown_flags: int) -> None:
        self.unknown_flags = unknown_flags


class IssuedInstruction(NamedTuple):
    """An instruction issued for the lanes in `active_mask`, with a reader for its operands.

    `mask_unknown_flags` has the reasons why a lane of `active_mask` might not execute it.
    """

    instruction: Instruction
    active_mask: LaneMask
    mask_unknown_flags: UnknownReason
    read_operand: Callable[[ScalarOperand], LaneValues]
    truncation_flags: int = 0  # nonzero in the summary iteration of a truncated loop

    def read_known_operand(self, operand: ScalarOperand) -> IntArray:
        """Return the bits of `operand`. Raise UnknownStateError if unknown in an active lane."""
        bits, unknown_flags = self.read_operand(operand)
        if active_flags := reduce_flags(unknown_flags, self.active_mask):
            raise UnknownStateError(active_flags)
        return bits

    def require_known_mask(self) -> None:
        """Raise UnknownStateError if a lane of `active_mask` might not execute the instruction."""
        if active_flags := reduce_flags(self.mask_unknown_flags, self.active_mask):
            raise UnknownStateError(active_flags)
