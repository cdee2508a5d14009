"""Resolves a location that a script's trace recorded to a simulated shared memory address."""

from __future__ import annotations

from layouts.kernels.recorders.protocol import SharedLocation
from layouts.kernels.simulator.memory_map import MemoryMap

_DYNAMIC_ARRAY_PREFIX = "__dynamic_shmem"  # the DSL's symbol for dynamic shared memory


def resolve_shared_location(location: SharedLocation, memory_map: MemoryMap) -> int | None:
    """Return the shared address of `location`, or None unless exactly one array matches it."""
    is_dynamic = location.array_index is None
    arrays = [
        array
        for array in memory_map.allocations
        if array.space == "shared" and array.name.startswith(_DYNAMIC_ARRAY_PREFIX) == is_dynamic
    ]
    if location.array_index is not None and len(arrays) == location.array_count:
        # The compiler numbers static arrays in allocation order, and omits unused ones.
        arrays = [
            sorted(arrays, key=lambda array: (len(array.name), array.name))[location.array_index]
        ]
    starts = {array.start for array in arrays if is_dynamic or array.size == location.array_bytes}
    return starts.pop() + location.offset if len(starts) == 1 else None
