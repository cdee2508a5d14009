"""Per-lane register values, with a flag for each reason why a value is unknown."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layouts.core.arrays import LaneMask
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.pluralize import pluralize
from layouts.core.table import IntArray

# Bit flags for why a value is unknown. Each unspecified kernel parameter has a higher bit.
DATA_DEPENDENT, UNSUPPORTED_OPCODE, UNKNOWN_LAUNCH_SIZE, LOOP_TRUNCATED = 1, 2, 4, 8
UNDEFINED_RESULT = 16  # PTX leaves the result undefined, as for a division by zero
UNKNOWN_BARRIER_STATE = 32  # a barrier was polled after its state became unknown
OPAQUE_MBARRIER_STATE = 64  # returned by mbarrier.arrive; only a poll can use it
SCHEDULE_DEPENDENT = 128  # a special register for when or where the GPU runs a thread
# Bits 8 to 17 identify an unsupported instruction. Every code sets exactly 5 of them, so the OR of
# different codes is never mistaken for a code.
_INSTRUCTION_CODE_FLAGS = [1 << bit for bit in range(8, 18)]
_unused_instruction_codes = map(sum, itertools.combinations(_INSTRUCTION_CODE_FLAGS, 5))
_mnemonics_by_code: dict[int, str] = {}
_FIRST_PARAMETER_BIT, _MAX_PARAMETER_INDEX = 18, 44
_REASON_DESCRIPTIONS = {
    DATA_DEPENDENT: "loaded or floating-point data",
    UNSUPPORTED_OPCODE: "an unsupported instruction or operand",
    UNKNOWN_LAUNCH_SIZE: "the unspecified launch configuration",
    LOOP_TRUNCATED: "a truncated loop",
    UNDEFINED_RESULT: "a result that PTX leaves undefined",
    UNKNOWN_BARRIER_STATE: "an unknown barrier state",
    OPAQUE_MBARRIER_STATE: "the opaque state of an mbarrier",
    SCHEDULE_DEPENDENT: "a clock, %smid or %warpid",
}
U32_MASK = 0xFFFFFFFF

# Reason flags: 0 if the value is known, else one integer for all lanes or an array by lane.
type UnknownReason = Any
# (bits, unknown flags). The bits are int64, and are arbitrary above the register's width. A value
# that is uniform across lanes may be an array of length 1.
type LaneValues = tuple[IntArray, UnknownReason]
# By lane: 1 if the thread is certainly on a path, 0 if it is not, and a fraction if it may be.
type LaneWeights = NDArray[np.float64]


@functools.cache
def get_unsupported_flags(mnemonic: str) -> int:
    """Return the unknown flags that name the unsupported instruction `mnemonic` in this process.

    Once all 252 codes are assigned, return `UNSUPPORTED_OPCODE`, which names no instruction.
    """
    _mnemonics_by_code[code := next(_unused_instruction_codes, UNSUPPORTED_OPCODE)] = mnemonic
    return code


def get_parameter_flag(index: int) -> int:
    """Return the unknown flag of the unspecified kernel parameter `index`.

    All parameters from `_MAX_PARAMETER_INDEX` on share one flag.
    """
    return 1 << _FIRST_PARAMETER_BIT + min(index, _MAX_PARAMETER_INDEX)


def clear_parameter_flags(unknown_flags: int) -> int:
    """Return `unknown_flags` without the flags of unspecified kernel parameters."""
    return unknown_flags & get_parameter_flag(0) - 1


def format_unknown_reasons(unknown_flags: int) -> str:
    """Describe the reasons in `unknown_flags` as a phrase for a message."""
    descriptions = [text for flag, text in _REASON_DESCRIPTIONS.items() if unknown_flags & flag]
    if code := unknown_flags & sum(_INSTRUCTION_CODE_FLAGS):
        descriptions.append(
            f"unsupported instruction {_mnemonics_by_code[code]}"
            if code in _mnemonics_by_code
            else "several unsupported instructions"
        )
    if indices := [
        str(index) if index < _MAX_PARAMETER_INDEX else f"{index} or later"
        for index in range(_MAX_PARAMETER_INDEX + 1)
        if unknown_flags & get_parameter_flag(index)
    ]:
        descriptions.append(f"{pluralize('parameter', len(indices))} {', '.join(indices)}")
    return " and ".join(descriptions)


def make_uniform(value: int, unknown_flags: int = 0) -> LaneValues:
    """Return lane values that equal `value`, modulo 2**64, in every lane."""
    return np.array([value % (1 << 64)], np.uint64).view(np.int64), unknown_flags


def is_known(unknown_flags: UnknownReason) -> bool:
    """Return whether `unknown_flags` is the integer 0. An array never counts as known."""
    return type(unknown_flags) is int and not unknown_flags


def normalize_flags(unknown_flags: IntArray) -> UnknownReason:
    """Return `unknown_flags`, or the integer 0 if no flag is set, which enables fast paths."""
    return unknown_flags if unknown_flags.any() else 0


def reduce_flags(unknown_flags: UnknownReason, lane_mask: LaneMask) -> int:
    """Return the bitwise OR of `unknown_flags` over the lanes in `lane_mask`."""
    if type(unknown_flags) is int:
        return unknown_flags if unknown_flags and lane_mask.any() else 0
    return int(np.bitwise_or.reduce(np.where(lane_mask, unknown_flags, 0)))


def select_values(predicate: LaneValues, if_true: LaneValues, if_false: LaneValues) -> LaneValues:
    """Return `if_true` in the lanes where `predicate` is true, and `if_false` elsewhere.

    Where `predicate` is unknown, the result is known only if both values are known and equal.
    """
    true_mask = (predicate[0] & 1).astype(bool)
    bits = np.where(true_mask, if_true[0], if_false[0])
    if is_known(predicate[1]) and is_known(if_true[1]) and is_known(if_false[1]):
        return bits, 0
    merged_flags = np.where(if_true[0] != if_false[0], predicate[1], 0) | if_true[1] | if_false[1]
    return bits, normalize_flags(
        np.where(predicate[1], merged_flags, np.where(true_mask, if_true[1], if_false[1]))
    )


def apply_predicate(active_mask: LaneMask, predicate: LaneValues) -> LaneMask:
    """Return the lanes of `active_mask` in which `predicate` is true or unknown."""
    true_mask = (predicate[0] & 1).astype(bool)
    return np.asarray(
        active_mask & (true_mask if is_known(predicate[1]) else true_mask | (predicate[1] != 0))
    )


def compute_ballots(lane_mask: LaneMask) -> IntArray:
    """Return, for each lane, the 32-bit ballot of `lane_mask` over that lane's warp."""
    return np.repeat(
        np.packbits(lane_mask, bitorder="little").view("<u4").astype(np.int64), WARP_SIZE
    )


def group_lanes_by_value(
    lane_mask: LaneMask, *value_arrays: IntArray
) -> Iterator[tuple[list[int], LaneMask]]:
    """Partition `lane_mask` into groups of lanes that agree in all `value_arrays`.

    Yield each group's values and its mask, in the order of the groups' first lanes.
    """
    varying_arrays = [array for array in value_arrays if len(array) > 1]
    while lane_mask[first_lane := int(lane_mask.argmax())]:
        group_mask = lane_mask
        for array in varying_arrays:
            group_mask = group_mask & (array == array[first_lane])
        yield (
            [int(array[first_lane if len(array) > 1 else 0]) for array in value_arrays],
            group_mask,
        )
        if not varying_arrays:
            return
        lane_mask = lane_mask ^ group_mask
