"""Groups of threads that share a program counter and execute together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from layouts.core.linear_layout import WARP_SIZE
from layouts.kernels.ptx.cfg import CfgLoop
from layouts.kernels.simulator.lane_values import (
    DATA_DEPENDENT,
    LaneValues,
    LaneWeights,
    UnknownReason,
    is_known,
    make_uniform,
    normalize_flags,
    reduce_flags,
)

UNINITIALIZED_VALUE = make_uniform(0, DATA_DEPENDENT)


class RegisterFile(dict[str, LaneValues]):
    """Lane values by register name. A register that was never written reads as unknown."""

    def __missing__(self, name: str) -> LaneValues:
        return UNINITIALIZED_VALUE


class LoopIteration(NamedTuple):
    """The completed iteration count of a loop, and the weights that began the current one."""

    completed_count: int
    entry_weights: LaneWeights


class ThreadGroup:
    """Threads at one program counter, with their path weights and registers.

    At a branch on an unknown predicate, a thread follows both paths with half its weight. A weight
    of 1 means that the thread is certainly here, and 0 that it is not. `active_mask` selects the
    nonzero weights.
    """

    def __init__(
        self,
        weights: LaneWeights,
        registers: RegisterFile,
        iterations: Mapping[CfgLoop, LoopIteration],
        branch_unknown_flags: int = 0,
    ) -> None:
        self.registers, self.iterations = registers, iterations
        self.branch_unknown_flags = branch_unknown_flags  # why some weights are fractional
        self.set_weights(weights)

    def set_weights(self, weights: LaneWeights) -> None:
        """Replace the weights, and recompute the active mask and its unknown flags."""
        self.weights, self.active_mask = weights, weights > 0
        self.mask_unknown_flags: UnknownReason = 0  # by lane
        if self.branch_unknown_flags:
            self.mask_unknown_flags = normalize_flags(
                np.where(self.active_mask & (weights < 1), self.branch_unknown_flags, 0)
            )
            self.branch_unknown_flags = (
                0 if is_known(self.mask_unknown_flags) else self.branch_unknown_flags
            )
        self._warp_bitset: int | None = None
        self.blocked_version = -1  # the `barrier_version` at which all its threads were blocked

    @property
    def warp_bitset(self) -> int:
        """An integer with one bit set for each warp that has an active thread in this group."""
        if self._warp_bitset is None:
            bits = np.packbits(
                self.active_mask.reshape(-1, WARP_SIZE).any(axis=1), bitorder="little"
            )
            self._warp_bitset = int.from_bytes(bits.tobytes(), "little")
        return self._warp_bitset

    def split_by_predicate(
        self, predicate: LaneValues
    ) -> tuple[ThreadGroup | None, ThreadGroup | None]:
        """Return the groups in which `predicate` is true and false, with None for an empty one.

        A thread whose `predicate` is unknown joins both with half its weight.
        """
        bits, unknown_flags = predicate
        if is_known(unknown_flags) and len(bits) == 1:
            return (self, None) if bits[0] & 1 else (None, self)
        true_weights = self.weights * (
            bits & 1 if is_known(unknown_flags) else np.where(unknown_flags, 0.5, bits & 1)
        )
        if not true_weights.any():
            return None, self
        if not (false_weights := self.weights - true_weights).any():
            return self, None
        branch_flags = self.branch_unknown_flags | reduce_flags(unknown_flags, self.active_mask)
        return (
            ThreadGroup(true_weights, RegisterFile(self.registers), self.iterations, branch_flags),
            ThreadGroup(false_weights, self.registers, self.iterations, branch_flags),
        )

    def merge_group(self, other: ThreadGroup, live_registers: Iterable[str]) -> None:
        """Merge the threads of `other`, and their `live_registers`, into this group.

        For a thread that is in both groups, a register whose two values differ becomes unknown.
        """
        overlap_mask = self.active_mask & other.active_mask
        branch_flags = self.branch_unknown_flags | other.branch_unknown_flags
        has_overlap = overlap_mask.any()
        for name in live_registers:
            left, right = self.registers.get(name), other.registers.get(name)
            if right is None or left is right:
                continue
            if left is None:
                self.registers[name] = right
                continue
            unknown_flags: UnknownReason = 0
            if has_overlap or not is_known(left[1]) or not is_known(right[1]):
                unknown_flags = normalize_flags(
                    np.where(self.active_mask, left[1], 0)
                    | np.where(other.active_mask, right[1], 0)
                    | np.where(overlap_mask & (left[0] != right[0]), branch_flags, 0)
                )
            is_same_uniform = len(left[0]) == len(right[0]) == 1 and left[0][0] == right[0][0]
            bits = left[0] if is_same_uniform else np.where(self.active_mask, left[0], right[0])
            self.registers[name] = bits, unknown_flags
        if self.iterations is not other.iterations:
            self.iterations = {
                **other.iterations,
                **{loop: self._merge_iteration(loop, other) for loop in self.iterations},
            }
        self.branch_unknown_flags = branch_flags
        self.set_weights(self.weights + other.weights)

    def _merge_iteration(self, loop: CfgLoop, other: ThreadGroup) -> LoopIteration:
        """Return the maximum of the two groups' iteration counts and entry weights for `loop`."""
        left, right = self.iterations[loop], other.iterations.get(loop)
        if right is None or right is left:
            return left
        return LoopIteration(
            max(left.completed_count, right.completed_count),
            np.maximum(left.entry_weights, right.entry_weights),
        )
