"""Memory access costs of a cluster's first block, after the vectorization that ptxas does."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from layouts.core.arrays import AddressArray, LaneMask
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.table import IntArray
from layouts.hardware.transactions import BANK_BYTES
from layouts.kernels.analysis.costs.access_counters import AccessCounter
from layouts.kernels.analysis.costs.async_costs import compute_footprint_cost
from layouts.kernels.analysis.tensor_resolver import SharedTensorResolver
from layouts.kernels.ptx.effects import BulkCopy, Effect, LaneAccess, OpaqueAccess, WarpgroupMma
from layouts.kernels.ptx.instructions import Instruction
from layouts.kernels.ptx.vectorization import predict_vectorization
from layouts.kernels.simulator.events import (
    AsyncAccess,
    Event,
    LoopTruncation,
    MemoryAccess,
    UnresolvedAccess,
)
from layouts.kernels.simulator.kernel_program import KernelProgram
from layouts.kernels.simulator.lane_values import (
    LOOP_TRUNCATED,
    LaneValues,
    UnknownReason,
    reduce_flags,
)
from layouts.kernels.simulator.memory_map import CTA_RANK_SHIFT, SHARED_OFFSET_MASK

_COUNTED_SPACES = ("shared", "global")
_COUNTED_ASYNC_EFFECTS = (BulkCopy, WarpgroupMma)


def _get_cost_rule(instruction: Instruction, access: LaneAccess) -> str:
    """Return the name of the rule by which the wavefronts or sectors of `access` are counted."""
    if access.direction != "update":
        return access.op
    modifiers = instruction.mnemonic.modifiers
    # For an atomic add of 1, the hardware counts the lanes at each address and adds once.
    if "add" in modifiers and instruction.operands[-1] == 1 and access.width == 4:
        return "st"
    return "atom.cas" if "cas" in modifiers else "atom"


def _is_cas_loop(instruction: Instruction, access: LaneAccess) -> bool:
    """Return whether `access` is an atomic that has no native form in shared memory.

    ptxas emits a compare-and-swap loop for it, whose trip count depends on the data.
    """
    mnemonic = instruction.mnemonic
    is_32_bit_integer = mnemonic.is_integral and all(
        scalar_type.bits == 32 for scalar_type in mnemonic.types
    )
    return access.direction == "update" and not (
        is_32_bit_integer or {"exch", "cas"} & mnemonic.modifiers
    )


def _may_be_remote(event: MemoryAccess) -> bool:
    """Return whether `event` may access the shared memory of another block of the cluster."""
    if event.lane_access.space == "generic":
        return event.space == "shared"
    return "shared::cluster" in event.instruction.mnemonic.modifiers


def _has_common_warp(left_mask: LaneMask, right_mask: LaneMask) -> bool:
    """Return whether some warp has a lane in both `left_mask` and `right_mask`."""
    return bool(
        (left_mask.reshape(-1, WARP_SIZE).any(1) & right_mask.reshape(-1, WARP_SIZE).any(1)).any()
    )


class CostCounter:
    """Event consumer that counts the wavefronts and sectors of a cluster's first block.

    `lane_count` is the number of lanes in one block.
    """

    def __init__(
        self, program: KernelProgram, lane_count: int, tensor_resolver: SharedTensorResolver
    ) -> None:
        self.program, self._lane_count, self._tensor_resolver = program, lane_count, tensor_resolver
        blocks = [
            [
                instruction
                for instruction in block.body
                if instruction in program.register_reads or instruction.opcode == "call"
            ]
            for block in program.blocks
        ]
        symbols = {
            name: program.symbol_addresses[name]
            for name, variable in program.variables.items()
            if variable.space == "shared"
        }
        self._vectorized_accesses = predict_vectorization(
            blocks, program.effects, symbols, program.body
        )
        # For each access, one counter per state space and shared tensor index.
        self._counters: dict[
            tuple[Effect, Instruction], dict[tuple[str, int | None], AccessCounter]
        ] = {}
        self.loop_truncations: list[LoopTruncation] = []

    def handle_event(self, event: Event) -> None:
        """Count the shared or global access in `event`, or record its loop truncation."""
        if type(event) is MemoryAccess:
            if event.space in _COUNTED_SPACES and self._vectorized_accesses.get(
                event.instruction, True
            ):
                self._count_memory_access(event)
        elif (
            type(event) is UnresolvedAccess
            and event.access.space in _COUNTED_SPACES
            and (active_mask := self._slice_first_block(event.active_mask)).any()
        ):
            counter = self._record_execution(
                event.access, event.instruction, event.access.space, event, active_mask
            )
            if isinstance(event.access, _COUNTED_ASYNC_EFFECTS):
                counter.address_unknown_flags |= event.unknown_flags
        elif type(event) is AsyncAccess and event.issuer_lane < self._lane_count:
            self._count_async_access(event)
        elif type(event) is LoopTruncation:
            self.loop_truncations.append(event)

    def _slice_first_block(self, values: IntArray | UnknownReason) -> IntArray | UnknownReason:
        """Return the first block's part of the per-lane `values`.

        A uniform int is returned as is.
        """
        return values if type(values) is int else values[: self._lane_count]

    def _create_counter(
        self, access: LaneAccess | OpaqueAccess, instruction: Instruction, space: str
    ) -> AccessCounter:
        """Return an empty counter for `access`, with its width after vectorization."""
        if isinstance(access, OpaqueAccess):
            return AccessCounter(
                access.op,
                space,
                unsupported_reason=None
                if isinstance(access, _COUNTED_ASYNC_EFFECTS)
                else access.opaque_reason,
            )
        if access.op == "red.async":
            return AccessCounter(access.op, space, access.width, unsupported_reason="unmodelled")
        vectorized = self._vectorized_accesses.get(instruction)
        width = vectorized.width if vectorized else access.width
        is_cas_loop = space == "shared" and _is_cas_loop(instruction, access)
        rule, has_partners = _get_cost_rule(instruction, access), access.paired_address is not None
        return AccessCounter(
            access.op, space, width, rule, is_cas_loop=is_cas_loop, has_partners=has_partners
        )

    def _record_execution(
        self,
        access: LaneAccess | OpaqueAccess,
        instruction: Instruction,
        space: str,
        event: MemoryAccess | UnresolvedAccess | AsyncAccess,
        active_mask: LaneMask,
        address_range: range | None = None,
    ) -> AccessCounter:
        """Mark `access` as executed and return its counter, creating it on first use.

        `address_range` selects the shared tensor. The unknown flags of `active_mask` are added to
        the counter.
        """
        tile_index = (
            self._tensor_resolver.resolve_tensor(instruction, address_range)
            if space == "shared"
            else None
        )
        counters = self._counters.setdefault((access, instruction), {})
        if (counter := counters.get((space, tile_index))) is None:
            counter = counters[space, tile_index] = self._create_counter(access, instruction, space)
            counter.tile_index = tile_index
        counter.is_executed = True
        counter.is_truncated |= bool(event.truncation_flags)
        unknown_flags = (
            reduce_flags(self._slice_first_block(event.mask_unknown_flags), active_mask)
            | event.truncation_flags
        )
        # Counts from before the step budget was exhausted are exact for those iterations.
        counter.mask_unknown_flags |= (
            unknown_flags if counter.is_empty else unknown_flags & ~LOOP_TRUNCATED
        )
        return counter

    def _compute_shared_range(self, event: MemoryAccess, active_mask: LaneMask) -> range | None:
        """Return the range of shared offsets in `event`, or None if not shared or unknown."""
        if event.space != "shared" or reduce_flags(
            self._slice_first_block(event.addresses[1]), active_mask
        ):
            return None
        offsets = self._slice_first_block(event.addresses[0]) & SHARED_OFFSET_MASK
        offsets = offsets[active_mask] if len(offsets) > 1 else offsets
        return range(offsets.min(), offsets.max() + event.lane_access.width)

    def _count_memory_access(self, event: MemoryAccess) -> None:
        """Add the addresses of the first block's active lanes in `event` to their counter."""
        if not (active_mask := self._slice_first_block(event.active_mask)).any():
            return
        counter = self._record_execution(
            event.lane_access,
            event.instruction,
            event.space,
            event,
            active_mask,
            self._compute_shared_range(event, active_mask),
        )
        counters = self._counters[event.lane_access, event.instruction]
        if event.truncation_flags and (
            nonempty_counters := [
                candidate for candidate in counters.values() if not candidate.is_empty
            ]
        ):
            nonempty_counters[0].mask_unknown_flags |= counter.mask_unknown_flags & ~LOOP_TRUNCATED
            if counter.is_empty:  # its address no longer identifies the shared tensor
                del counters[event.space, counter.tile_index]
            return
        addresses = self._slice_first_block(event.addresses[0])
        if unknown_flags := reduce_flags(self._slice_first_block(event.addresses[1]), active_mask):
            counter.address_unknown_flags |= unknown_flags
            return
        if _may_be_remote(event) or event.lane_access.agent == "bulk":
            # Nsight Compute counts nothing for st.async, nor for an access to another block.
            local_mask = (
                active_mask
                & (addresses >> CTA_RANK_SHIFT == 0)
                & (event.lane_access.agent != "bulk")
            )
            is_wide_load = counter.rule == "ld" and counter.width > BANK_BYTES
            if is_wide_load and _has_common_warp(local_mask, active_mask ^ local_mask):
                # remote lanes still affect whether lanes read in pairs
                counter.unsupported_reason = "unmodelled"
            if not (active_mask := local_mask).any():
                counter.add_fixed_cost(0)
                return
        if vectorized := self._vectorized_accesses.get(event.instruction):
            addresses = addresses + vectorized.address_offset
        partners = (
            self._get_source_addresses(event, event.paired_addresses, active_mask, counter)
            if event.paired_addresses
            else None
        )
        counter.add_execution(addresses, active_mask, partners)

    def _count_async_access(self, event: AsyncAccess) -> None:
        """Add the cost of each footprint of `event` in shared or global memory to its counter."""
        if not isinstance(access := event.access, OpaqueAccess) or access.space != "shared":
            return
        # A multicast is counted once, in the block that issues it.
        footprints = {
            (candidate.role, candidate.space): candidate
            for candidate in reversed(event.footprints)
            if candidate.space in _COUNTED_SPACES
        }
        for footprint in footprints.values():
            start = footprint.address_range.start & SHARED_OFFSET_MASK
            counter = self._record_execution(
                access,
                event.instruction,
                footprint.space,
                event,
                self._slice_first_block(event.active_mask),
                range(start, start + len(footprint.address_range)),
            )
            if isinstance(access, _COUNTED_ASYNC_EFFECTS) and not (
                event.truncation_flags and counter.request_count
            ):
                counter.add_fixed_cost(compute_footprint_cost(footprint, event.footprints))

    def _get_source_addresses(
        self,
        event: MemoryAccess,
        source_addresses: LaneValues,
        active_mask: LaneMask,
        counter: AccessCounter,
    ) -> tuple[AddressArray, LaneMask]:
        """Return the global source addresses of a cp.async, and the mask of their lanes."""
        # If L1 is bypassed, a lane that only zero-fills is served together with its neighbors.
        source_mask = (
            active_mask
            if event.lane_access.op == "cp.async.cg"
            else self._slice_first_block(event.read_mask)
        )
        # Unknown source addresses are assumed to be contiguous.
        if unknown_flags := reduce_flags(self._slice_first_block(source_addresses[1]), source_mask):
            counter.partner_unknown_flags |= unknown_flags
            return np.arange(self._lane_count) % WARP_SIZE * event.lane_access.width, source_mask
        return self._slice_first_block(source_addresses[0]), source_mask

    def iter_counters(self) -> Iterator[tuple[Instruction, AccessCounter]]:
        """Yield each instruction with its flushed counters, in program order.

        Every access that remains after vectorization is included, whether or not it was executed.
        """
        truncated_instructions = {
            instruction
            for truncation in self.loop_truncations
            for block in truncation.loop.blocks
            for instruction in block.body
        }
        for instruction, effects in self.program.effects.items():
            accesses = [
                effect for effect in effects if isinstance(effect, LaneAccess | OpaqueAccess)
            ]
            for access in accesses if self._vectorized_accesses.get(instruction, True) else ():
                counters = self._counters.get((access, instruction), {}).values()
                space = "global" if access.space == "generic" else access.space
                if not counters and space in _COUNTED_SPACES:
                    counter = self._create_counter(access, instruction, space)
                    counter.tile_index = (
                        self._tensor_resolver.resolve_tensor(instruction, None)
                        if space == "shared"
                        else None
                    )
                    yield instruction, counter
                for counter in counters:
                    counter.is_truncated |= instruction in truncated_instructions
                    counter.flush_buffer()
                    yield instruction, counter
