"""Source-level names for mbarriers, such as `full[1]` or `mainloop_pipeline.empty[0]`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from layouts.kernels.analysis.shared_locations import resolve_shared_location
from layouts.kernels.recorders.protocol import BarrierVariable
from layouts.kernels.simulator.memory_map import Allocation, MemoryMap
from layouts.kernels.simulator.sync.mbarriers import MBARRIER_BYTES


class BarrierName(NamedTuple):
    """An mbarrier's display `text` and, if known, its script `variable` and its index there."""

    text: str
    variable: BarrierVariable | None = None
    element_index: int | None = None


def find_barrier_variable(
    variables: Iterable[BarrierVariable], memory_map: MemoryMap, address: int
) -> BarrierName | None:
    """Return the mbarrier at the shared `address` as an element of one of a script's `variables`.

    A pipeline is preferred, then the variable that starts closest to `address`, then the first.
    """
    matches = []
    for variable in variables:
        if (start := resolve_shared_location(variable.location, memory_map)) is not None:
            index, remainder = divmod(address - start, MBARRIER_BYTES)
            if not remainder and 0 <= index < (variable.length or index + 1):
                matches.append((variable.kind != "pipeline", index, variable))
    if not matches:
        return None
    _, index, variable = min(matches, key=lambda match: match[:2])
    is_scalar = variable.kind == "scalar"
    return BarrierName(variable.name if is_scalar else f"{variable.name}[{index}]", variable, index)


def is_barrier_array(allocation: Allocation) -> bool:
    """Return whether each element of `allocation` has the size of one mbarrier."""
    dtype = allocation.tensor and allocation.tensor.pointer.dtype
    return dtype.bits == 8 * MBARRIER_BYTES if dtype else allocation.size == MBARRIER_BYTES
