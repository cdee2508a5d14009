"""Checks a launch's thread count against the kernel's tiled copies and tiled MMAs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from layouts.core.findings import Finding, RelatedLocation
from layouts.core.layout import Layout
from layouts.core.linear_layout import WARP_SIZE
from layouts.kernels.ptx.parser import PtxFunction
from layouts.kernels.traced_values import TracedEntry


def check_thread_count(
    entries: Iterable[TracedEntry], block: tuple[int, ...], function: PtxFunction
) -> Iterator[Finding]:
    """Yield a finding if `block` does not match the largest tiled copy or MMA in `entries`.

    Extra threads are allowed if `function` uses `mbarrier` or `setmaxnreg`, since it may be
    warp-specialized. Tilings of less than a warp are ignored.
    """
    counts = (
        (entry.layout.extents[0], entry)
        for entry in entries
        if entry.kind_override in ("tiled copy", "tiled mma") and isinstance(entry.layout, Layout)
    )
    entries_by_count = {count: entry for count, entry in counts if count >= WARP_SIZE}
    required_count, launched_count = max(entries_by_count, default=0), math.prod(block)
    is_warp_specialized = any(
        instruction.opcode in ("mbarrier", "setmaxnreg") for instruction in function.body
    )
    if (
        not entries_by_count
        or launched_count == required_count
        or (launched_count > required_count and is_warp_specialized)
    ):
        return
    entry = entries_by_count[required_count]
    consequence = (
        f"no thread processes the elements of threads {launched_count}..{required_count - 1}"
        if launched_count < required_count
        else f"threads {required_count}..{launched_count - 1} have no slice of the tile"
    )
    yield Finding.from_code(
        "thread-count",
        entry.where,
        f"{entry.short_name} is a {entry.kind_override} for {required_count} threads, "
        f"but the block has {launched_count}",
        related=(RelatedLocation(entry.where, consequence),),
        witness={"needed": required_count, "launched": launched_count},
        fix=f"launch {required_count} threads per block, "
        f"or define {entry.short_name} for {launched_count} threads",
    )
