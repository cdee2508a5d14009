"""Executes the instructions of the asynchronous units, and tracks the state of those units."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from layouts.core.arrays import LaneMask
from layouts.core.errors import HardwareRuleError, LayoutError
from layouts.core.linear_layout import WARP_SIZE
from layouts.descriptors.tensor_maps import TensorMap
from layouts.kernels.ptx import effects
from layouts.kernels.ptx.async_decoder import CANCEL_RESPONSE_BYTES
from layouts.kernels.ptx.effects import Agent
from layouts.kernels.ptx.instructions import Register
from layouts.kernels.simulator.async_units import async_footprints
from layouts.kernels.simulator.async_units.async_footprints import InstructionIssuer
from layouts.kernels.simulator.events import (
    AccumulatorRead,
    AsyncAccess,
    AsyncToken,
    EventLog,
    FenceExecution,
    TmemAllocationChange,
    UnresolvedAccess,
    WaitGroupCompletion,
)
from layouts.kernels.simulator.issued_instruction import IssuedInstruction, UnknownStateError
from layouts.kernels.simulator.lane_values import (
    DATA_DEPENDENT,
    U32_MASK,
    UNDEFINED_RESULT,
    UNSUPPORTED_OPCODE,
    LaneValues,
    group_lanes_by_value,
    make_uniform,
    reduce_flags,
)
from layouts.kernels.simulator.launch import Cluster
from layouts.kernels.simulator.memory.constant_bank import ConstantBank
from layouts.kernels.simulator.memory.footprints import (
    TMEM_CHUNK_BYTES,
    TMEM_COLUMN_BYTES,
    Footprint,
    make_contiguous_pattern,
)
from layouts.kernels.simulator.memory.memory_values import GlobalIndexTensors, SharedMemoryValues
from layouts.kernels.simulator.memory_map import (
    CTA_RANK_SHIFT,
    GENERIC_WINDOWS,
    SHARED_OFFSET_MASK,
    WINDOW_MASK,
    Allocation,
)

_GROUP_HISTORY_LENGTH = 64
_TENSOR_MAP_ATTRIBUTES = {"global_dim": "dims", "global_stride": "strides", "box_dim": "box"}
# An accumulator register contains this tag above bit 32, and the sequence number of the wgmma that
# writes it in the low 32 bits.
_ACCUMULATOR_TAG = 0x5A5A << 40
# The number of threads that issue one instruction collectively, if it is more than 1.
_THREADS_PER_ISSUE: dict[Agent, int] = {
    "wgmma": 4 * WARP_SIZE,
    "tcgen05.ld": WARP_SIZE,
    "tcgen05.st": WARP_SIZE,
}


def _strip_shared_window(address: int) -> int:
    """Return the shared address of a generic `address` in the shared window, else `address`."""
    return address & U32_MASK if address & WINDOW_MASK == GENERIC_WINDOWS["shared"] else address


def _replace_tensor_map_field(
    tensor_map: TensorMap, field: str, dimension: int, value: int
) -> TensorMap:
    """Return `tensor_map` with `field` set to `value`, as by `tensormap.replace`.

    A `dimension` beyond the map's rank has no effect. Raise KeyError if `field` is not modeled.
    """
    if field == "global_address":
        return replace(tensor_map, address=value)
    attribute = _TENSOR_MAP_ATTRIBUTES[field]
    value = value if attribute == "strides" else value & U32_MASK
    new_values: Any = tuple(
        value if index == dimension else old_value
        for index, old_value in enumerate(getattr(tensor_map, attribute))
    )
    return replace(tensor_map, **{attribute: new_values})


class _AsyncQueue:
    """The per-lane counts of one agent's issued operations and committed async-groups.

    `group_ends` is a ring buffer with the last sequence number of each recent group.
    """

    def __init__(self, lane_count: int) -> None:
        self.issued_counts, self.committed_counts = np.zeros((2, lane_count), np.int64)
        self.group_ends = np.zeros((_GROUP_HISTORY_LENGTH, lane_count), np.int64)


class AsyncUnits:
    """The state of cp.async, TMA, wgmma and tcgen05 in one cluster, and their effect handlers.

    An asynchronous operation always completes, so a `wait_group` never blocks. It only reports
    which operations are complete.
    """

    def __init__(
        self,
        cluster: Cluster,
        constant_bank: ConstantBank,
        event_log: EventLog,
        shared_values: SharedMemoryValues | None,
        index_tensors: GlobalIndexTensors | None,
    ) -> None:
        self.cluster, self.constant_bank, self.event_log = cluster, constant_bank, event_log
        self.shared_values, self.index_tensors = shared_values, index_tensors
        self._lane_indices = np.arange(len(cluster.live_weights))
        self._queues: dict[Agent, _AsyncQueue] = defaultdict(
            lambda: _AsyncQueue(len(self._lane_indices))
        )
        self._tmem_allocations: dict[int, list[Allocation]] = defaultdict(list)
        # By lane: 0 before the first wgmma.fence, 2 after a fence, and 1 after a later wait_group.
        self._wgmma_fence_states = np.zeros(len(self._lane_indices), np.int64)
        self.handlers: dict[
            type, Callable[[IssuedInstruction, Any], Sequence[LaneValues] | None]
        ] = {
            effects.GroupCommit: self._execute_commit_group,
            effects.GroupWait: self._execute_wait_group,
            effects.Fence: self._execute_fence,
            effects.TmemAllocate: self._execute_tmem_allocation,
            effects.ClusterCancelRequest: self._execute_try_cancel,
            effects.TensorMapCopy: self._execute_tensor_map_copy,
            effects.TensorMapReplace: self._execute_tensor_map_replace,
            effects.AccumulatorUse: self._execute_accumulator_use,
            effects.OpaqueAccess: self._execute_opaque_access,
            **dict.fromkeys(async_footprints.FOOTPRINT_FUNCTIONS, self._execute_opaque_access),
        }

    def issue_token(self, agent: Agent, active_mask: LaneMask) -> AsyncToken | None:
        """Count a new operation of `agent` in `active_mask`, and return its token.

        Return None if `agent` is the thread itself.
        """
        if agent == "thread":
            return None
        queue = self._queues[agent]
        queue.issued_counts = queue.issued_counts + active_mask
        return AsyncToken(queue.issued_counts, queue.committed_counts)

    def _execute_commit_group(self, issued: IssuedInstruction, effect: effects.GroupCommit) -> None:
        queue, lane_indices = self._queues[effect.agent], self._lane_indices[issued.active_mask]
        queue.committed_counts = queue.committed_counts + issued.active_mask
        queue.group_ends[
            queue.committed_counts[lane_indices] % _GROUP_HISTORY_LENGTH, lane_indices
        ] = queue.issued_counts[lane_indices]

    def _execute_wait_group(self, issued: IssuedInstruction, effect: effects.GroupWait) -> None:
        """Log a `WaitGroupCompletion` with the last operation that `effect` waits for per lane."""
        queue = self._queues[effect.agent]
        completed_counts = queue.committed_counts - min(effect.max_pending, U32_MASK)
        in_history_mask = (completed_counts > 0) & (effect.max_pending < _GROUP_HISTORY_LENGTH)
        sequence_numbers = np.where(
            in_history_mask,
            queue.group_ends[completed_counts % _GROUP_HISTORY_LENGTH, self._lane_indices],
            0,
        )
        if effect.agent == "wgmma":
            self._wgmma_fence_states = np.where(
                issued.active_mask,
                np.minimum(self._wgmma_fence_states, 1),
                self._wgmma_fence_states,
            )
        self.event_log.append(
            WaitGroupCompletion(
                issued.instruction,
                issued.active_mask,
                issued.mask_unknown_flags,
                effect,
                completed_counts,
                sequence_numbers,
            )
        )

    def _execute_fence(self, issued: IssuedInstruction, effect: effects.Fence) -> None:
        if effect.kind == "wgmma":
            self._wgmma_fence_states = np.where(issued.active_mask, 2, self._wgmma_fence_states)
        self.event_log.append(
            FenceExecution(
                issued.instruction, issued.active_mask, issued.mask_unknown_flags, effect
            )
        )

    def _execute_accumulator_use(
        self, issued: IssuedInstruction, effect: effects.AccumulatorUse
    ) -> None:
        """Log an `AccumulatorRead` for the lanes in which the register contains a wgmma result."""
        bits = issued.read_operand(effect.register)[0]
        if (tagged_mask := issued.active_mask & (bits & ~U32_MASK == _ACCUMULATOR_TAG)).any():
            sequence_numbers = np.broadcast_to(bits & U32_MASK, tagged_mask.shape)
            self.event_log.append(
                AccumulatorRead(
                    issued.instruction, tagged_mask, issued.mask_unknown_flags, sequence_numbers
                )
            )

    def _execute_tensor_map_copy(
        self, issued: IssuedInstruction, copy: effects.TensorMapCopy
    ) -> None:
        """Record the tensor map at the source of `copy`, if known, under its target address."""
        for issuer in self._iter_issuers(issued, WARP_SIZE):
            source, source_flags = issuer.read_operand(copy.source)
            target, target_flags = issuer.read_operand(copy.target)
            source = (
                source | GENERIC_WINDOWS["param"]
                if copy.is_parameter
                else _strip_shared_window(source)
            )
            with contextlib.suppress(UnknownStateError):  # the source may not be a tensor map
                if (
                    not source_flags
                    | target_flags
                    | issuer.get_lane_flags(issued.mask_unknown_flags)
                ):
                    self.constant_bank.copied_tensor_maps[_strip_shared_window(target)] = (
                        self.constant_bank.get_tensor_map(source)
                    )
                    continue
            if not copy.is_parameter:
                self.constant_bank.copied_tensor_maps.pop(_strip_shared_window(target), None)

    def _execute_tensor_map_replace(
        self, issued: IssuedInstruction, edit: effects.TensorMapReplace
    ) -> None:
        """Apply `edit` to a copied tensor map, which becomes unknown if `edit` is not modeled.

        If the address is unknown, every copied tensor map becomes unknown.
        """
        for issuer in self._iter_issuers(issued, 1):
            address, unknown_flags = issuer.read_operand(edit.address)
            if unknown_flags:
                self.constant_bank.copied_tensor_maps.clear()
            elif old_map := self.constant_bank.copied_tensor_maps.pop(
                _strip_shared_window(address), None
            ):
                with contextlib.suppress(UnknownStateError, LayoutError, KeyError):
                    issued.require_known_mask()
                    new_map = _replace_tensor_map_field(
                        old_map,
                        edit.field,
                        issuer.read_known_operand(edit.dimension),
                        issuer.read_known_operand(edit.value),
                    )
                    self.constant_bank.copied_tensor_maps[_strip_shared_window(address)] = new_map

    def _iter_issuers(
        self, issued: IssuedInstruction, group_size: int
    ) -> Iterator[InstructionIssuer]:
        """Return the first active thread of each aligned group of `group_size` threads."""
        lane_indices = self._lane_indices[issued.active_mask]
        if group_size > 1:
            group_starts = lane_indices - self.cluster.thread_indices[lane_indices] % group_size
            lane_indices = lane_indices[np.diff(group_starts, prepend=-1) != 0]
        return (
            InstructionIssuer(issued, lane, self.cluster, self.constant_bank)
            for lane in lane_indices.tolist()
        )

    def _iter_bulk_copy_issuers(
        self, issued: IssuedInstruction, copy: effects.BulkCopy
    ) -> Iterator[InstructionIssuer]:
        """Return the threads that issue `copy`.

        The CuTe DSL issues the same store from every lane of a warp. For a non-reducing store to
        global memory, one lane represents all lanes of its warp with equal operands.
        """
        if copy.is_reduction or copy.target_space != "global":
            return self._iter_issuers(issued, 1)
        operands = [issued.read_known_operand(Register(name)) for name in copy.source_registers]
        groups = group_lanes_by_value(
            issued.active_mask, self._lane_indices // WARP_SIZE, *operands
        )
        return (
            InstructionIssuer(issued, int(group_mask.argmax()), self.cluster, self.constant_bank)
            for _, group_mask in groups
        )

    def _execute_opaque_access(
        self, issued: IssuedInstruction, access: effects.OpaqueAccess
    ) -> list[LaneValues] | None:
        """Log an `AsyncAccess` per issuer, or an `UnresolvedAccess` if a footprint is unknown.

        For a wgmma, return the tagged values of its accumulator registers.
        """
        token = self.issue_token(access.agent, issued.active_mask)
        compute_footprints = async_footprints.FOOTPRINT_FUNCTIONS.get(type(access))
        try:
            if compute_footprints is None:
                raise UnknownStateError(UNSUPPORTED_OPCODE)
            issuers = self._iter_issuers(issued, _THREADS_PER_ISSUE.get(access.agent, 1))
            if isinstance(access, effects.BulkCopy):
                issuers = self._iter_bulk_copy_issuers(issued, access)
            for issuer in issuers:
                self._record_async_access(issuer, access, compute_footprints(issuer, access), token)
        except (UnknownStateError, LayoutError) as error:
            fault = error if isinstance(error, HardwareRuleError) else None
            unknown_flags = getattr(
                error, "unknown_flags", UNDEFINED_RESULT if fault else UNSUPPORTED_OPCODE
            )
            self.event_log.append(
                UnresolvedAccess(
                    issued.instruction,
                    access,
                    issued.active_mask,
                    issued.mask_unknown_flags,
                    issued.truncation_flags,
                    unknown_flags,
                    fault,
                )
            )
            if self.shared_values and access.agent == "thread":
                self.shared_values.invalidate_range()
        if access.agent == "wgmma" and token:
            return [(token.sequence_numbers | _ACCUMULATOR_TAG, DATA_DEPENDENT)] * len(
                issued.instruction.results
            )
        return None

    def _record_async_access(
        self,
        issuer: InstructionIssuer,
        access: effects.Effect,
        footprints: Sequence[Footprint],
        token: AsyncToken | None,
    ) -> None:
        """Log an `AsyncAccess` of `footprints`, and invalidate the known values they overwrite."""
        issued, is_missing_fence = issuer.issued, False
        for write in (footprint for footprint in footprints if footprint.direction != "read"):
            if self.shared_values and write.space == "shared":
                self.shared_values.invalidate_range(write.address_range)
            elif self.index_tensors and write.space == "global":
                self.index_tensors.invalidate_range(
                    write.address_range.start, write.address_range.stop - 1
                )
        accumulates = issuer.may_be_true(getattr(access, "accumulates", 0))
        if isinstance(access, effects.WarpgroupMma):
            is_wgmma_result = (
                issuer.read_operand(access.accumulator)[0] & ~U32_MASK == _ACCUMULATOR_TAG
            )
            needs_new_fence = access.a is None or (accumulates and not is_wgmma_result)
            is_missing_fence = bool(
                self._wgmma_fence_states[issuer.lane] < (2 if needs_new_fence else 1)
            )
        self.event_log.append(
            AsyncAccess(
                issued.instruction,
                access,
                issued.active_mask,
                issuer.lane,
                issuer.get_lane_flags(issued.mask_unknown_flags),
                issued.truncation_flags,
                tuple(footprints),
                token,
                accumulates,
                is_missing_fence,
            )
        )

    def _write_shared_result(
        self,
        issuer: InstructionIssuer,
        effect: effects.Effect,
        addresses: Sequence[int],
        size: int,
        value: int | None,
    ) -> None:
        """Record a write of `size` bytes at each of the shared `addresses`.

        The bytes equal `value`, or are unknown if it is None.
        """
        footprints = [
            Footprint("target", "shared", "write", address, make_contiguous_pattern(size, size))
            for address in addresses
        ]
        self._record_async_access(issuer, effect, footprints, None)
        if self.shared_values and value is not None:
            self.shared_values.store_values(
                (np.array(addresses), 0),
                np.ones(len(addresses), bool),
                0,
                size,
                [make_uniform(value)],
            )

    def _execute_try_cancel(
        self, issued: IssuedInstruction, effect: effects.ClusterCancelRequest
    ) -> None:
        """Write the response of a `clusterlaunchcontrol.try_cancel`.

        The request always fails, as it does once every cluster has launched, so each cluster
        processes only its own work.
        """
        for issuer in self._iter_issuers(issued, 1):
            if not issuer.read_operand(effect.response)[1]:
                addresses = issuer.resolve_shared_addresses(effect.response, effect.cta_mask)
                self._write_shared_result(issuer, effect, addresses, CANCEL_RESPONSE_BYTES, None)

    def _execute_tmem_allocation(
        self, issued: IssuedInstruction, effect: effects.TmemAllocate
    ) -> None:
        """Execute `tcgen05.alloc`, which takes the first free columns, or `tcgen05.dealloc`.

        If the address to deallocate is unknown, the most recent allocation of that size is freed.
        """
        bits, count_flags = issued.read_operand(effect.column_count)
        is_count_known = not reduce_flags(count_flags, issued.active_mask)
        for (cta_rank, column_count), group_mask in group_lanes_by_value(
            issued.active_mask, self.cluster.cta_ranks, bits & U32_MASK
        ):
            allocations = self._tmem_allocations[cta_rank]
            size = column_count if is_count_known else None
            issuer = InstructionIssuer(
                issued, int(group_mask.argmax()), self.cluster, self.constant_bank
            )
            address, address_flags = issuer.read_operand(effect.address)
            if effect.is_dealloc:
                matches = [
                    allocation
                    for allocation in allocations
                    if (
                        allocation.size == size
                        if address_flags
                        else allocation.start == address & U32_MASK
                    )
                ]
                self._release_tmem(issuer, effect, matches[-1:])
                continue
            start = 0
            for allocation in sorted(allocations, key=lambda allocation: allocation.start):
                if allocation.start < start + (size or U32_MASK):
                    start = allocation.start + (allocation.size or 0)
            allocations.append(Allocation("tensor memory", "tmem", start, size))
            self.event_log.append(
                TmemAllocationChange(issued.instruction, cta_rank, allocations[-1], False)
            )
            if not address_flags:
                result_address = cta_rank << CTA_RANK_SHIFT | address & SHARED_OFFSET_MASK
                self._write_shared_result(
                    issuer, effect, [result_address], 4, start if is_count_known else None
                )

    def _release_tmem(
        self, issuer: InstructionIssuer, effect: effects.Effect, allocations: Sequence[Allocation]
    ) -> None:
        """Free `allocations`, and record each as a write to all its columns."""
        for allocation in allocations:
            base = issuer.cta_rank << CTA_RANK_SHIFT | allocation.start * TMEM_COLUMN_BYTES
            pattern = make_contiguous_pattern(
                min(allocation.size or 0, 1024) * TMEM_COLUMN_BYTES, TMEM_CHUNK_BYTES
            )
            self._record_async_access(
                issuer, effect, [Footprint("target", "tmem", "write", base, pattern)], None
            )
            self._tmem_allocations[issuer.cta_rank].remove(allocation)
            self.event_log.append(
                TmemAllocationChange(issuer.issued.instruction, issuer.cta_rank, allocation, True)
            )
