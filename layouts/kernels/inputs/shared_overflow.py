"""Diagnoses a shared-memory overflow from a trace, for a kernel that has no PTX."""

from __future__ import annotations

import re
from collections.abc import Sequence

from layouts.core.architectures import find_nearest_architecture, parse_compute_capability
from layouts.core.findings import Finding, RelatedLocation, Span
from layouts.core.tensor import Tensor
from layouts.kernels.analysis.costs.resources import KernelResources, MemoryRange
from layouts.kernels.recorders.protocol import SharedLocation, TraceRecovered
from layouts.kernels.simulator.memory_map import make_tensor_allocation
from layouts.kernels.traced_values import TracedEntry
from layouts.sheets.values import Value

_DSL_OVERFLOW = re.compile(r"smem size in bytes (\d+) exceeds the accessible capacity (\d+)")
_MBARRIER_BYTES = 8


def _build_memory_map(
    trace: TraceRecovered, entries: Sequence[TracedEntry], kernel: str | None
) -> dict[MemoryRange, Span | None]:
    """Return the shared tensors and mbarriers of `kernel` by address, each with its definition.

    Static arrays are placed consecutively, without padding, and dynamic memory follows them.
    """
    items: list[tuple[str, SharedLocation, int, Span | None]] = [
        (barrier.name, barrier.location, _MBARRIER_BYTES * barrier.length, None)
        for barrier in trace.barriers
        if barrier.kernel == kernel and barrier.kind == "pipeline" and barrier.length
    ]
    for variable, entry in zip(trace.values, entries, strict=True):
        if variable.shared_location and variable.kernel == kernel:
            tensor = entry.outcome.payload if isinstance(entry.outcome, Value) else None
            size = make_tensor_allocation("", 0, tensor).size if isinstance(tensor, Tensor) else 0
            items.append((entry.short_name, variable.shared_location, size or 0, entry.where))
    array_sizes = {location.array_index: location.array_bytes for _, location, _, _ in items}

    def compute_address(location: SharedLocation) -> int:
        return location.offset + sum(
            size
            for index, size in array_sizes.items()
            if index is not None and (location.array_index is None or index < location.array_index)
        )

    return {
        MemoryRange(name, compute_address(location), size): span
        for name, location, size, span in sorted(items, key=lambda item: compute_address(item[1]))
    }


def _get_end_address(memory_map: dict[MemoryRange, Span | None]) -> int:
    return max((item.start + item.size for item in memory_map), default=0)


def diagnose_shared_overflow(
    trace: TraceRecovered,
    entries: Sequence[TracedEntry],
    message: str,
    architecture: str,
    span: Span,
) -> tuple[Finding, KernelResources] | tuple[None, None]:
    """Return the `over-limit` finding and the map of a kernel that has too much shared memory.

    `entries` are those of `trace.values`. `message` is the error that was reported at `span`. Its
    byte counts take precedence, since they include memory that no variable names.
    """
    kernels = dict.fromkeys(value.kernel for value in trace.values if value.shared_location)
    memory_maps = [_build_memory_map(trace, entries, kernel) for kernel in kernels]
    limits = find_nearest_architecture(parse_compute_capability(architecture))
    if match := _DSL_OVERFLOW.search(message):
        used, limit = map(int, match.groups())
        memory_maps = [item for item in memory_maps if _get_end_address(item) <= used]
    memory_map = max(memory_maps, key=_get_end_address, default={})
    if not match:
        used, limit = _get_end_address(memory_map), limits.max_shared_bytes
        if limits.is_estimate or used <= limit:
            return None, None
    labels = tuple(
        RelatedLocation(
            definition,
            f"{item.name}: {item.size:,} bytes at {item.start:,}"
            + ", which ends past the limit" * (item.start + item.size > limit),
        )
        for item, definition in memory_map.items()
        if definition
    )
    finding = Finding.from_code(
        "over-limit",
        span,
        f"a block uses {used:,} bytes of shared memory, "
        f"but the limit on {limits.family} is {limit:,}",
        related=labels,
        witness={"used": used, "limit": limit},
        fix=f"use fewer stages or smaller tiles, to free {used - limit:,} bytes",
    )
    return finding, KernelResources(used, limit, map=tuple(memory_map))
