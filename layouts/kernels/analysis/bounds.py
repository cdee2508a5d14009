"""Detection of misaligned accesses, and of accesses outside their tensor or allocation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from layouts.core.arrays import AddressArray, BoolArray, IndexArray
from layouts.core.dtypes import make_bits_dtype
from layouts.core.findings import Finding, RelatedLocation
from layouts.core.int_tuple import prefix_product
from layouts.core.inverse_lookup import locate_offsets, sort_modes_by_stride
from layouts.core.layout import Layout
from layouts.core.pluralize import format_count
from layouts.core.pointer import Pointer
from layouts.core.table import IntArray
from layouts.core.tensor import Tensor
from layouts.kernels.analysis.coverage import (
    ACCESS_ADDRESS_DESCRIPTION,
    MEMORY_CHECK_NAMES,
    CoverageGap,
)
from layouts.kernels.analysis.symbolizer import (
    MAX_WITNESS_CELLS,
    Symbolizer,
    format_threads,
    symbolize_in_allocation,
)
from layouts.kernels.analysis.tensor_elements import AllocatedTensor, has_element_type
from layouts.kernels.ptx.instructions import Instruction, StateSpace
from layouts.kernels.simulator.events import (
    AsyncAccess,
    BarrierInitialization,
    BarrierStateUnknown,
    Event,
    MemoryAccess,
    MisalignedBarrier,
    TmemAllocationChange,
    UnresolvedAccess,
)
from layouts.kernels.simulator.lane_values import U32_MASK, LaneValues, reduce_flags
from layouts.kernels.simulator.launch import Cluster
from layouts.kernels.simulator.memory.footprints import TMEM_COLUMN_BYTES, Footprint
from layouts.kernels.simulator.memory_map import (
    CTA_RANK_SHIFT,
    REGION_BITS,
    SHARED_OFFSET_MASK,
    Allocation,
)
from layouts.kernels.simulator.sync.mbarriers import MBARRIER_BYTES

# The start addresses, end addresses and lanes of the chunks that one instruction accesses.
type _Chunks = tuple[AddressArray, AddressArray, IndexArray]

_BOUNDS_CHECK_NAMES = ["out-of-bounds"]
# in bytes; an address that is closer to a tensor belongs to it
_MAX_TENSOR_DISTANCE = 1 << REGION_BITS - 1
_CODE_BY_RULE = {"alignment": "misaligned", "corner": "out-of-bounds"}  # for async units' faults
_ABORT_LABEL = "aborts the kernel with a misaligned address error"
_VERBS = {"read": "reads", "write": "writes", "update": "updates"}


def _suggest_larger_allocation(tile: Allocation, allocation: Allocation) -> str | None:
    """Return a fix if `tile` extends past the end of `allocation`, or else None.

    This happens when a layout is padded and its allocation is not.
    """
    required_bytes = tile.start + (tile.size or 0) - allocation.start
    if required_bytes <= (allocation.size or 0):
        return None
    return f"allocate {required_bytes:,} bytes, which the layout of {tile.name} spans"


def _compute_out_of_bounds_mask(
    allocation: Allocation, start_addresses: AddressArray, end_addresses: AddressArray
) -> BoolArray:
    """Return a mask of the byte ranges that are not inside `allocation`.

    If its tensor is a strided view of a larger one, a range that starts or ends between its rows is
    outside too.
    """
    out_of_bounds_mask: BoolArray = (start_addresses < allocation.start + allocation.min_offset) | (
        end_addresses > allocation.start + (allocation.size or 0)
    )
    if allocation.has_gaps and allocation.tensor and allocation.tensor.pointer.dtype:
        for addresses in (start_addresses, end_addresses - 1):
            out_of_bounds_mask |= (
                locate_offsets(
                    allocation.layout,
                    (addresses - allocation.start) * 8 // allocation.tensor.pointer.dtype.bits,
                )[0]
                < 0
            )
    return out_of_bounds_mask


def _list_footprint_chunks(footprint: Footprint, lane: int) -> _Chunks:
    """Return the chunks of `footprint` that its async unit does not clip, issued by `lane`."""
    offsets = footprint.pattern.accessed_offsets
    start_addresses = footprint.base + offsets.ravel()
    return (
        start_addresses,
        start_addresses + footprint.pattern.width,
        np.full(len(start_addresses), lane),
    )


def _make_proximity_key(address: int) -> Callable[[Allocation], tuple[bool, int]]:
    """Return a sort key that puts first the allocation to which `address` most likely belongs.

    Allocations that start at or below `address` come first, since most overruns go upwards.
    """
    return lambda allocation: (allocation.start > address, abs(address - allocation.start))


def _describe_overrun(allocation: Allocation, address: int) -> tuple[str, list[int] | None]:
    """Return a description of the out-of-bounds `address`, and its extrapolated coordinate.

    The coordinate is the one that `address` would have if the tensor of `allocation` continued past
    its end. It is None for swizzled or untyped memory.
    """
    tensor, byte_offset = allocation.tensor, address - allocation.start
    if not (tensor and tensor.pointer.dtype) or tensor.mapping.swizzle:
        size_text = format_count(allocation.size or 0, "byte")
        return f"byte {byte_offset:,} of {allocation.name}, which has {size_text}", None
    element_offset, index_strides = (
        byte_offset * 8 // tensor.pointer.dtype.bits,
        prefix_product(tensor.extents),
    )
    coordinate = [0] * len(tensor.extents)
    for mode in reversed(sort_modes_by_stride(allocation.layout)):
        digit, element_offset = divmod(element_offset, mode.stride)
        top_level_mode = max(
            mode_index
            for mode_index in range(len(coordinate))
            if index_strides[mode_index] <= mode.index_stride
        )
        coordinate[top_level_mode] += digit * mode.index_stride // index_strides[top_level_mode]
    coordinate[-1] += element_offset
    shape_text = " x ".join(map(str, tensor.extents))
    shape_text += " element" if shape_text == "1" else " elements"
    return (
        f"{allocation.name}[{','.join(map(str, coordinate))}], outside its {shape_text}",
        coordinate,
    )


def _build_overrun_witness(
    allocation: Allocation,
    chunks: _Chunks,
    address: int,
    lanes_per_block: int,
) -> dict[str, Any]:
    """Return the witness fields for drawing the accessed cells that are nearest to `address`.

    `chunks` has the start addresses, end addresses and lanes of one instruction. Each entry of
    "cells" is a coordinate followed by its thread.
    """
    if allocation.space == "tmem" or not allocation.size:
        return {}
    if (
        not has_element_type(allocation)
        or allocation.layout.swizzle
        or (allocation.layout.rank == 1 and allocation.space == "shared")
    ):
        word_tensor = Tensor(
            Pointer(make_bits_dtype(32)), Layout((-(-allocation.size // 128), 32), (32, 1))
        )
        allocation = replace(allocation, name=f"the words of {allocation.name}", tensor=word_tensor)
    element_bytes, cells = max(AllocatedTensor(allocation).element_bits // 8, 1), list[list[int]]()
    for chunk_index in np.argsort(abs(chunks[0] - address), kind="stable")[:MAX_WITNESS_CELLS]:
        start, end, lane = (int(chunk_field[chunk_index]) for chunk_field in chunks)
        coordinates = (
            _describe_overrun(allocation, element_address)[1]
            for element_address in range(start, end, element_bytes)
            if len(cells) < MAX_WITNESS_CELLS
        )
        cells += [
            [*coordinate, lane % lanes_per_block]
            for coordinate in coordinates
            if coordinate and min(coordinate) >= 0
        ]
    return {"picture": allocation.name, "sides": [*allocation.layout.extents], "cells": cells}


class BoundsChecker:
    """Event consumer that reports out-of-bounds and misaligned accesses.

    One instance checks successive clusters; call `start_cluster` before the events of each.
    `out_of_bounds_instructions` are the instructions that certainly access memory out of bounds.
    """

    def __init__(self, symbolizer: Symbolizer) -> None:
        self.symbolizer = symbolizer
        self.findings: dict[object, Finding] = {}
        self._finding_keys: dict[object, object] = {}  # into `findings`, by allocation and by span
        self._labelled_overruns: set[object] = set()  # each line and allocation name
        self.gaps: dict[object, CoverageGap] = {}
        self.out_of_bounds_instructions: set[Instruction] = set()
        self._global_allocations = [
            allocation
            for allocation in symbolizer.memory_map.allocations
            if allocation.space == "global"
        ]
        self._allocations_by_region: dict[int, list[Allocation]] = {}

    def start_cluster(self, cluster: Cluster) -> None:
        """Reset the per-cluster state before the events of `cluster`."""
        self.cluster = cluster
        self._tmem_unknown_flags = 0  # why the set of allocated TMEM columns is unknown
        self._tmem_allocations: dict[int, list[Allocation]] = defaultdict(list)

    def handle_event(self, event: Event) -> None:
        """Check the accesses of `event`, or track its allocation of tensor memory."""
        if type(event) is MemoryAccess:
            self._check_memory_access(event)
        elif type(event) is AsyncAccess:
            for footprint in event.footprints:
                if footprint.pattern.offset_range:
                    self._check_bounds(
                        event.instruction,
                        footprint.space,
                        footprint.direction,
                        footprint.address_range,
                        partial(_list_footprint_chunks, footprint, event.issuer_lane),
                        event.mask_unknown_flags
                        | event.truncation_flags
                        | (self._tmem_unknown_flags if footprint.space == "tmem" else 0),
                        is_async=True,
                    )
        elif type(event) is TmemAllocationChange:
            block_allocations = self._tmem_allocations[event.cta_rank]
            update = block_allocations.remove if event.is_dealloc else block_allocations.append
            update(event.allocation)
        elif type(event) is UnresolvedAccess:
            self._handle_unresolved_access(event)
        elif type(event) is BarrierInitialization:
            self._check_mbarrier_init(event)
        elif type(event) is MisalignedBarrier:
            self._report_misaligned_mbarrier(event)
        elif type(event) is BarrierStateUnknown:
            self._tmem_unknown_flags = event.unknown_flags

    def _record_gap(
        self,
        instruction: Instruction,
        gap_factory: Callable[..., CoverageGap],
        checks: Sequence[str],
        *arguments: object,
    ) -> None:
        """Record the gap that `gap_factory` builds, once per instruction and factory."""
        if (instruction, gap_factory) not in self.gaps:
            self.gaps[instruction, gap_factory] = gap_factory(
                checks, self.symbolizer.get_span(instruction), *arguments
            )

    def _check_mbarrier_init(self, event: BarrierInitialization) -> None:
        address_range = range(
            event.barrier.barrier_index, event.barrier.barrier_index + MBARRIER_BYTES
        )
        chunks = (
            np.array([address_range.start]),
            np.array([address_range.stop]),
            np.array([event.lane]),
        )
        self._check_bounds(event.instruction, "shared", "write", address_range, lambda: chunks, 0)

    def _report_misaligned_mbarrier(self, event: MisalignedBarrier) -> None:
        span, misalignment = (
            self.symbolizer.get_span(event.instruction),
            event.address % MBARRIER_BYTES,
        )
        location = self.symbolizer.symbolize_address(
            "shared", event.address - misalignment, event.instruction
        )
        message = f"misaligned mbarrier, {format_count(misalignment, 'byte')} after {location.text}"
        fix = f"align each mbarrier to {MBARRIER_BYTES} bytes"
        related = (RelatedLocation(span, _ABORT_LABEL),)
        finding = Finding.from_code(
            "misaligned", span, message, related=related, witness=location.witness, fix=fix
        )
        self.findings.setdefault(("misaligned", span[:2]), finding)

    def _handle_unresolved_access(self, event: UnresolvedAccess) -> None:
        """Record a gap for `event`, and report its fault if its lanes certainly execute it."""
        if event.fault and not reduce_flags(event.mask_unknown_flags, event.active_mask):
            code = _CODE_BY_RULE.get(event.fault.rule, "illegal-descriptor")
            span = self.symbolizer.get_span(event.instruction)
            self.findings.setdefault(
                (code, span[:2]), Finding.from_code(code, span, event.fault.message)
            )
        self._record_gap(
            event.instruction,
            CoverageGap.from_unknown_flags,
            MEMORY_CHECK_NAMES,
            f"the address range of this {event.access.op}",
            event.unknown_flags,
        )

    def _check_memory_access(self, event: MemoryAccess) -> None:
        """Check the alignment and bounds of `event`, and record a gap for unknown addresses."""
        (addresses, address_flags), width, active_mask = (
            event.addresses,
            event.lane_access.width,
            event.active_mask,
        )
        if unknown_reasons := reduce_flags(address_flags, active_mask):
            checks = MEMORY_CHECK_NAMES if event.space == "shared" else _BOUNDS_CHECK_NAMES
            self._record_gap(
                event.instruction,
                CoverageGap.from_unknown_flags,
                checks,
                ACCESS_ADDRESS_DESCRIPTION,
                unknown_reasons,
            )
            if not (active_mask := active_mask & (address_flags == 0)).any():
                return
        start_addresses, unknown_flags = (
            addresses[active_mask] if len(addresses) > 1 else addresses,
            reduce_flags(event.mask_unknown_flags, active_mask) | event.truncation_flags,
        )
        byte_counts: IntArray | int = width
        if event.source_sizes and event.lane_access.direction == "read":
            byte_counts = event.compute_bytes_read(active_mask)
            self._check_source_sizes(event, event.source_sizes)

        def get_chunks() -> _Chunks:
            lane_indices = np.flatnonzero(active_mask)
            return (
                np.broadcast_to(start_addresses, lane_indices.shape),
                np.broadcast_to(start_addresses + byte_counts, lane_indices.shape),
                lane_indices,
            )

        if np.bitwise_or.reduce(start_addresses) & width - 1:
            self._report_misaligned_access(event, get_chunks(), unknown_flags)
        if (
            event.space == "shared"
            and 0 < start_addresses.max() >> CTA_RANK_SHIFT < self.cluster.cta_count
        ):
            start_addresses = start_addresses & SHARED_OFFSET_MASK
        address_range = range(start_addresses.min(), (start_addresses + byte_counts).max())
        self._check_bounds(
            event.instruction,
            event.space,
            event.lane_access.direction,
            address_range,
            get_chunks,
            unknown_flags,
        )

    def _check_source_sizes(self, event: MemoryAccess, source_sizes: LaneValues) -> None:
        """Report a cp.async whose `source_sizes` exceed the copy's width in some lane."""
        requested_sizes, width = (
            np.broadcast_to(source_sizes[0] & U32_MASK, event.active_mask.shape),
            event.lane_access.width,
        )
        oversized_mask = (
            event.active_mask
            & (requested_sizes > width)
            & ((source_sizes[1] | event.mask_unknown_flags | event.truncation_flags) == 0)
        )
        for lane in np.flatnonzero(oversized_mask)[:1]:
            span, size = (
                self.symbolizer.get_span(event.instruction),
                requested_sizes[lane].astype(np.int32),
            )
            message = f"cp.async src-size {size:,} is outside 0..{width}, which is undefined in PTX"
            copied_bytes = event.compute_bytes_read(oversized_mask)[0]
            label = f"{self._format_thread(int(lane))} copies {copied_bytes} bytes on an H100"
            related, fix = (RelatedLocation(span, label),), f"clamp src-size to 0..{width}"
            finding = Finding.from_code("out-of-bounds", span, message, related=related, fix=fix)
            self.findings.setdefault(("out-of-bounds", span[:2]), finding)

    def _report_misaligned_access(
        self, event: MemoryAccess, chunks: _Chunks, unknown_flags: int
    ) -> None:
        """Report the first misaligned chunk, once per line, unless `unknown_flags` is set."""
        (start_addresses, _, lane_indices), width, span = (
            chunks,
            event.lane_access.width,
            self.symbolizer.get_span(event.instruction),
        )
        if unknown_flags or ("misaligned", span[:2]) in self.findings:
            return
        index = int((start_addresses % width).astype(bool).argmax())
        location = self.symbolizer.symbolize_address(
            event.space, int(start_addresses[index]), event.instruction
        )
        message = f"misaligned {width}-byte {event.lane_access.direction} at {location.text}"
        label = (
            f"in {self._format_thread(int(lane_indices[index]))}, address % {width} is "
            f"{start_addresses[index] % width}, which {_ABORT_LABEL}"
        )
        witness = location.witness | {
            "op": event.lane_access.op,
            "space": event.space,
            "width": width,
        }
        fix = f"align the base address and the strides to {width} bytes, or use a narrower access"
        self.findings["misaligned", span[:2]] = Finding.from_code(
            "misaligned",
            span,
            message,
            related=(RelatedLocation(span, label),),
            witness=witness,
            fix=fix,
        )

    def _format_thread(self, lane: int) -> str:
        return format_threads(
            self.cluster, [lane], with_block=max(self.cluster.launch.grid or (1,)) > 1
        )

    def _find_candidate_allocations(
        self, instruction: Instruction, space: StateSpace, address_range: range
    ) -> Sequence[Allocation]:
        """Return the allocations to which `address_range` may belong, most likely first."""
        memory_map = self.symbolizer.memory_map
        if space == "tmem":
            tmem_allocations = self._tmem_allocations[address_range.start >> CTA_RANK_SHIFT & 15]
            base = address_range.start & ~SHARED_OFFSET_MASK
            return [
                replace(
                    allocation,
                    start=base + allocation.start * TMEM_COLUMN_BYTES,
                    size=allocation.size and allocation.size * TMEM_COLUMN_BYTES,
                )
                for allocation in tmem_allocations
            ] or [Allocation("tensor memory", "tmem", base, 0)]
        if space == "global":
            regions = {
                (address + _MAX_TENSOR_DISTANCE) >> REGION_BITS
                for address in (address_range.start, address_range.stop)
            }
            for region in regions - self._allocations_by_region.keys():
                self._allocations_by_region[region] = [
                    allocation
                    for allocation in self._global_allocations
                    if (allocation.start + _MAX_TENSOR_DISTANCE) >> REGION_BITS == region
                ]
            return sorted(
                (
                    allocation
                    for region in regions
                    for allocation in self._allocations_by_region[region]
                ),
                key=_make_proximity_key(address_range.start),
            )
        space_allocations = [
            allocation for allocation in memory_map.allocations if allocation.space == space
        ]
        referenced_allocations = (
            [
                self.symbolizer.tensor_resolver.allocations[index]
                for index in self.symbolizer.tensor_resolver.get_referenced_indices(instruction)
            ]
            if space == "shared"
            else []
        )
        if referenced_allocations and all(referenced_allocations):
            return [*filter(None, referenced_allocations)]
        return sorted(space_allocations, key=_make_proximity_key(address_range.start))

    def _check_bounds(
        self,
        instruction: Instruction,
        space: StateSpace,
        direction: str,
        address_range: range,
        get_chunks: Callable[[], _Chunks],
        unknown_flags: int,
        *,
        is_async: bool = False,
    ) -> None:
        """Report the first chunk of an access that lies outside all its candidate allocations.

        `get_chunks` returns the start addresses, end addresses and lanes. It is only called if
        `address_range`, which covers them all, does not prove that the access is in bounds.
        """
        block_base = (
            address_range.start & ~SHARED_OFFSET_MASK
            if is_async
            and space == "shared"
            and address_range.start >> CTA_RANK_SHIFT < self.cluster.cta_count
            else 0
        )
        address_range = range(address_range.start - block_base, address_range.stop - block_base)
        allocations = self._find_candidate_allocations(instruction, space, address_range)
        # A shared tensor must itself lie inside the shared memory of the launch.
        enclosing_allocation = (
            self.symbolizer.memory_map.find_allocation(space, allocations[0].start)
            if allocations and space == "shared"
            else None
        )
        if space == "shared" and allocations and enclosing_allocation is None:
            enclosing_allocation = next(
                (
                    candidate
                    for candidate in reversed(self.symbolizer.memory_map.allocations)
                    if candidate.space == space
                ),
                None,
            )
        for candidates in (
            (allocations, [enclosing_allocation])
            if enclosing_allocation
            and enclosing_allocation not in allocations
            and len(allocations) == 1
            else (allocations,)
        ):
            if any(
                candidate.contains_range(address_range) and not candidate.has_gaps
                for candidate in candidates
            ):
                continue
            if not candidates or any(candidate.size is None for candidate in candidates[:1]):
                self._record_unknown_size(instruction, space, candidates)
                continue
            start_addresses, end_addresses, lane_indices = get_chunks()
            start_addresses, end_addresses = (
                start_addresses - block_base,
                end_addresses - block_base,
            )
            out_of_bounds_mask = np.logical_and.reduce(
                [
                    _compute_out_of_bounds_mask(candidate, start_addresses, end_addresses)
                    for candidate in candidates
                    if candidate.size is not None
                ]
            )
            if out_of_bounds_mask.any():
                index = int(out_of_bounds_mask.argmax())
                sized_candidates = (
                    candidate for candidate in candidates if candidate.size is not None
                )
                allocation = (
                    min(sized_candidates, key=_make_proximity_key(int(start_addresses[index])))
                    if space == "shared"
                    else candidates[0]
                )
                is_start_invalid = _compute_out_of_bounds_mask(
                    allocation,
                    start_addresses[index : index + 1],
                    start_addresses[index : index + 1] + 1,
                )[0]
                address = int(
                    start_addresses[index] if is_start_invalid else end_addresses[index] - 1
                )
                fix = None
                # the compiler's symbol name would be uninformative
                if candidates is not allocations:
                    allocation = replace(allocation, name=f"the memory of {allocations[0].name}")
                    fix = _suggest_larger_allocation(allocations[0], allocation)
                self._report_out_of_bounds(
                    instruction,
                    allocation,
                    address,
                    int(lane_indices[index]),
                    direction,
                    unknown_flags,
                    (start_addresses, end_addresses, lane_indices),
                    fix,
                )
                return

    def _record_unknown_size(
        self, instruction: Instruction, space: StateSpace, allocations: Sequence[Allocation]
    ) -> None:
        """Record a gap for an access to shared or global memory whose size is unknown."""
        if space == "shared":
            self._record_gap(
                instruction,
                CoverageGap.from_span,
                _BOUNDS_CHECK_NAMES,
                "the size of dynamic shared memory is unknown",
                "pass --shared BYTES",
            )
        elif space == "global":
            tensor_name = allocations[0].name if allocations else "the accessed buffer"
            suggestion = (
                "pass a tensor instead of a pointer"
                if self.symbolizer.source_map.stacks
                else "pass its shape, as in --param 'A=f16[128,64]'"
            )
            self._record_gap(
                instruction,
                CoverageGap.from_span,
                _BOUNDS_CHECK_NAMES,
                f"the size of {tensor_name} is unknown",
                suggestion,
            )

    def _report_out_of_bounds(
        self,
        instruction: Instruction,
        allocation: Allocation,
        address: int,
        lane: int,
        direction: str,
        unknown_flags: int,
        chunks: _Chunks,
        fix: str | None,
    ) -> None:
        """Report that `lane` accesses `address` outside `allocation`.

        Accesses to one allocation share a finding, as do the inlined instances of one access. If
        `unknown_flags` is set, a gap is recorded instead.
        """
        if unknown_flags:
            self._record_gap(
                instruction,
                CoverageGap.from_unknown_flags,
                _BOUNDS_CHECK_NAMES,
                f"whether this access stays inside {allocation.name}",
                unknown_flags,
            )
            return
        self.out_of_bounds_instructions.add(instruction)
        span, own_key = self.symbolizer.get_span(instruction), (allocation.name, allocation.space)
        # Without a column, different accesses on one line have equal spans.
        key = self._finding_keys.setdefault(own_key, self._finding_keys.get(span, own_key))
        self._finding_keys.setdefault(span if span.column else own_key, key)
        if existing_finding := self.findings.get(key):
            if (span[:2], allocation.name) not in self._labelled_overruns:
                self._labelled_overruns.add((span[:2], allocation.name))
                label = RelatedLocation(span, f"also out of bounds of {allocation.name}")
                self.findings[key] = replace(
                    existing_finding, related=(*existing_finding.related, label)
                )
            return
        self._labelled_overruns.add((span[:2], allocation.name))
        location_text, coordinate = _describe_overrun(allocation, address)
        fix = fix or f"add a bounds check for {allocation.name}, or correct the index"
        rank, block_count = address >> CTA_RANK_SHIFT, self.cluster.cta_count
        if allocation.space == "shared" and block_count <= rank < 256 and block_count > 1:
            location_text = (
                f"{allocation.name} of CTA {rank}, but the cluster has {block_count} CTAs"
            )
            fix, coordinate = f"map the address to a CTA rank from 0 to {block_count - 1}", None
        elif allocation.space == "tmem":
            column = (address & SHARED_OFFSET_MASK) // TMEM_COLUMN_BYTES
            location_text = (
                f"column {column} of tensor memory, "
                f"which has {(allocation.size or 0) // TMEM_COLUMN_BYTES} allocated columns"
            )
            fix = f"allocate more columns before line {span.line}, and deallocate them after it"
        elif allocation.space == "local":  # the compiler merges all local arrays into one symbol
            location_text = (
                f"byte {address - allocation.start:,} of local memory, "
                f"which has {allocation.size:,} bytes"
            )
            fix = "keep the index inside the local array"
        elif (
            allocation.space == "shared"
            and allocation.size == self.cluster.launch.dynamic_shared_bytes
        ):
            launch_fix = "launch with more dynamic shared memory"
            fix = f"{fix}, or {launch_fix}" if allocation.tensor else launch_fix
            if not allocation.tensor:
                location_text = (
                    f"byte {address - allocation.start:,} of dynamic shared memory, "
                    f"but the launch allocates {allocation.size:,} bytes"
                )
        tile_index = next(
            (
                index
                for index, candidate in enumerate(self.symbolizer.tensor_resolver.allocations)
                if candidate is allocation
            ),
            None,
        )
        witness = symbolize_in_allocation(allocation, address)._replace(
            tile_index=tile_index
        ).witness | {
            "coordinate": coordinate,
            "space": allocation.space,
        }
        witness |= {
            "extents": [*allocation.tensor.extents] if allocation.tensor else [allocation.size],
            "thread": lane % self.cluster.lanes_per_cta,
        }
        witness |= _build_overrun_witness(allocation, chunks, address, self.cluster.lanes_per_cta)
        witness["block"] = [*self.cluster.get_cta_id(lane // self.cluster.lanes_per_cta)]
        message = f"{self._format_thread(lane)} {_VERBS[direction]} {location_text}"
        related = (
            RelatedLocation(span, f"out-of-bounds {direction}"),
            *self.symbolizer.get_related_frames(instruction),
        )
        self.findings[key] = Finding.from_code(
            "out-of-bounds", span, message, related=related, witness=witness, fix=fix
        )
