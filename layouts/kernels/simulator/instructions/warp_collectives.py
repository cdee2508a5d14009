"""Evaluators for the instructions whose result depends on the other lanes of the warp."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from layouts.core.arrays import LaneMask
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.table import IntArray
from layouts.kernels.ptx.instructions import Instruction
from layouts.kernels.simulator.lane_values import (
    U32_MASK,
    UNDEFINED_RESULT,
    LaneValues,
    UnknownReason,
    compute_ballots,
    is_known,
    normalize_flags,
)

# The arguments are the active mask, its unknown flags, the mask of the lanes that have not exited,
# and the source values.
CollectiveEvaluator = Callable[
    [LaneMask, UnknownReason, LaneMask, Sequence[LaneValues]], Sequence[LaneValues]
]


def _reduce_member_flags(
    unknown_flags: UnknownReason, member_bits: IntArray, active_mask: LaneMask
) -> UnknownReason:
    """Return, for each lane, the OR of `unknown_flags` over the active lanes in `member_bits`."""
    if is_known(unknown_flags):
        return 0
    warp_flags = np.repeat(
        np.where(active_mask, unknown_flags, 0).reshape(-1, WARP_SIZE), WARP_SIZE, axis=0
    )
    is_member = member_bits[:, None] >> np.arange(WARP_SIZE) & 1
    return normalize_flags(np.bitwise_or.reduce(warp_flags * is_member, axis=1))


def _resolve_members(
    active_mask: LaneMask, live_mask: LaneMask, membermask: Sequence[LaneValues]
) -> LaneValues:
    """Return, for each lane, the bits of the lanes that participate with it.

    If `membermask` is empty, these are the active lanes of its warp. The result is undefined in a
    lane that is not in its own membermask, or whose membermask names a live but inactive lane.
    """
    active_bits = compute_ballots(active_mask)
    if not membermask:
        return active_bits, 0
    member_bits = membermask[0][0] & compute_ballots(live_mask)
    self_member_mask = member_bits >> np.arange(len(active_mask)) % WARP_SIZE & 1 == 1
    undefined_mask = active_mask & (~self_member_mask | (member_bits & ~active_bits != 0))
    return member_bits, normalize_flags(
        np.where(undefined_mask, UNDEFINED_RESULT, 0) | membermask[0][1]
    )


def _evaluate_shfl(
    mode: str,
    active_mask: LaneMask,
    _mask_unknown_flags: UnknownReason,
    _live_mask: LaneMask,
    sources: Sequence[LaneValues],
) -> Sequence[LaneValues]:
    """Return the value and the in-range predicate of a `shfl` in `mode`."""
    (value, value_flags), (lane_operand, lane_flags), (control, control_flags), *membermask = (
        sources
    )
    lane_indices = np.arange(len(active_mask))
    lane_ids = lane_indices % WARP_SIZE
    lane_operand, segment_bits = lane_operand & 31, control >> 8 & 31
    boundary_ids = lane_ids & segment_bits | control & 31 & ~segment_bits
    source_ids = {
        "up": lane_ids - lane_operand,
        "down": lane_ids + lane_operand,
        "bfly": lane_ids ^ lane_operand,
        "idx": lane_ids & segment_bits | lane_operand & ~segment_bits,
    }[mode]
    in_range_mask = source_ids >= boundary_ids if mode == "up" else source_ids <= boundary_ids
    source_ids = np.where(in_range_mask, source_ids, lane_ids)
    source_indices, operand_flags = lane_indices - lane_ids + source_ids, lane_flags | control_flags
    # The result is undefined if the source lane is inactive or not in the membermask.
    member_bits, member_flags = membermask[0] if membermask else (np.array([U32_MASK]), 0)
    valid_source_mask = active_mask[source_indices] & (member_bits >> source_ids & 1 == 1)
    undefined_flags = normalize_flags(
        np.where(active_mask & ~valid_source_mask, UNDEFINED_RESULT, 0)
    )
    value, value_flags = (
        array[source_indices] if np.size(array) > 1 else array for array in (value, value_flags)
    )
    return [
        (value, value_flags | operand_flags | member_flags | undefined_flags),
        (in_range_mask.astype(np.int64), operand_flags),
    ]


def _evaluate_vote(
    mode: str,
    active_mask: LaneMask,
    mask_unknown_flags: UnknownReason,
    live_mask: LaneMask,
    sources: Sequence[LaneValues],
) -> Sequence[LaneValues]:
    (predicate, predicate_flags), *membermask = sources
    member_bits, member_flags = _resolve_members(active_mask, live_mask, membermask)
    vote_bits = compute_ballots(active_mask & (predicate & 1 == 1)) & member_bits
    result = {
        "all": vote_bits == member_bits,
        "any": vote_bits != 0,
        "uni": (vote_bits == member_bits) | (vote_bits == 0),
        "ballot": vote_bits,
    }[mode]
    vote_flags = _reduce_member_flags(
        predicate_flags | mask_unknown_flags, member_bits, active_mask
    )
    return [(result.astype(np.int64), member_flags | vote_flags)]


def _evaluate_match_any(
    bits: int,
    active_mask: LaneMask,
    mask_unknown_flags: UnknownReason,
    live_mask: LaneMask,
    sources: Sequence[LaneValues],
) -> Sequence[LaneValues]:
    """Return, for each lane, the bits of the member lanes that have the same value."""
    (value, value_flags), *membermask = sources
    member_bits, member_flags = _resolve_members(active_mask, live_mask, membermask)
    warp_values = np.broadcast_to(
        value & U32_MASK if bits == 32 else value, active_mask.shape
    ).reshape(-1, WARP_SIZE)
    equal_mask = (warp_values[:, :, None] == warp_values[:, None]).reshape(-1, WARP_SIZE)
    match_flags = _reduce_member_flags(value_flags | mask_unknown_flags, member_bits, active_mask)
    return [(equal_mask @ (1 << np.arange(WARP_SIZE)) & member_bits, member_flags | match_flags)]


def _evaluate_elect(
    active_mask: LaneMask,
    _mask_unknown_flags: UnknownReason,
    live_mask: LaneMask,
    membermask: Sequence[LaneValues],
) -> Sequence[LaneValues]:
    """Return the leader's lane ID and predicate. The GPU elects the lowest member lane."""
    member_bits, unknown_flags = _resolve_members(active_mask, live_mask, membermask)
    leader_ids = np.log2(np.maximum(member_bits & -member_bits, 1)).astype(np.int64)
    return [
        (leader_ids, unknown_flags),
        ((leader_ids == np.arange(len(active_mask)) % WARP_SIZE).astype(np.int64), unknown_flags),
    ]


def _evaluate_activemask(
    active_mask: LaneMask,
    mask_unknown_flags: UnknownReason,
    _live_mask: LaneMask,
    _: Sequence[LaneValues],
) -> Sequence[LaneValues]:
    active_bits = compute_ballots(active_mask)
    return [(active_bits, _reduce_member_flags(mask_unknown_flags, active_bits, active_mask))]


# Maps (opcode, mode, and the width if it matters) to the source count without the membermask, and
# the evaluator.
_COLLECTIVES: dict[tuple[str | int, ...], tuple[int, CollectiveEvaluator]] = {
    **{
        ("shfl", mode): (3, partial(_evaluate_shfl, mode)) for mode in ("up", "down", "bfly", "idx")
    },
    **{
        ("vote", mode): (1, partial(_evaluate_vote, mode))
        for mode in ("all", "any", "uni", "ballot")
    },
    **{("match", "any", bits): (1, partial(_evaluate_match_any, bits)) for bits in (32, 64)},
    ("elect",): (0, _evaluate_elect),
    ("activemask",): (0, _evaluate_activemask),
}


def find_collective_evaluator(instruction: Instruction) -> CollectiveEvaluator | None:
    """Return the evaluator of `instruction` if it is a supported warp collective, else None."""
    modifiers, types = instruction.mnemonic.modifiers, instruction.mnemonic.types
    key = instruction.opcode, *modifiers - {"sync"}
    entry = _COLLECTIVES.get(key) or _COLLECTIVES.get(
        (*key, *(scalar_type.bits for scalar_type in types))
    )
    source_count, evaluator = entry or (-1, None)
    return evaluator if len(instruction.sources) == source_count + ("sync" in modifiers) else None
