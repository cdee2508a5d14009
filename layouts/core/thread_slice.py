"""One thread's slice of a tensor, with the partitioning that gives all threads' slices."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from layouts.core import limits
from layouts.core.arrays import BoolArray
from layouts.core.errors import LayoutError
from layouts.core.index_map import IndexMap
from layouts.core.inverse_lookup import locate_offsets
from layouts.core.layout import Layout
from layouts.core.table import IntArray


@dataclass(frozen=True, eq=False)
class Partitioning:
    """The partitioning of a tensor over all threads.

    A slot is a thread's index in mode 0 of `cells`.
    """

    cells: Layout  # (slot, value) -> the tensor's cell
    index_map: IndexMap  # from `cells` to the unpartitioned tensor
    thread_layout: Layout  # thread coordinate in the tiling -> thread index
    slot_layout: Layout  # thread coordinate in the tiling -> slot
    instruction: str = ""  # the copy's instruction, if it has one, as `banks` names it
    max_bits: int = 128  # the widest access of one thread
    min_bits: int = 0  # the narrowest, if the atom's width is fixed
    unsupported_atom: str = ""  # the atom's name, if its accesses have no cost model

    def find_slots(self, thread_indices: IntArray) -> IntArray:
        """Return the slot of each of `thread_indices`, or -1 for a thread with no slot."""
        tiling_index = locate_offsets(self.thread_layout, thread_indices)[0]
        return np.where(
            tiling_index < 0, -1, self.slot_layout.evaluate_at_index(np.maximum(tiling_index, 0))
        )

    @cached_property
    def slot_by_thread(self) -> IntArray:
        """The slot of every thread index, or -1 for a thread with no slot."""
        limits.require_cell_limit(
            self.thread_layout.cosize, limits.MAX_ENUMERATED_CELLS, "a list of threads"
        )
        return self.find_slots(np.arange(self.thread_layout.cosize))


@dataclass(frozen=True, eq=False)
class ThreadSlice:
    """The slice of a `partitioning` that belongs to `thread`.

    Every thread's slice is sliced and regrouped in the same way, so `index_maps` applies to all
    threads.
    """

    partitioning: Partitioning
    thread: int
    index_maps: tuple[IndexMap, ...] = ()  # of the operations after partitioning, latest first
    is_traceable: bool = True  # False after an operation whose cells are not cells of its operand

    def apply_index_map(self, index_map: IndexMap | None) -> ThreadSlice:
        """Return the thread slice after an operation with `index_map`.

        It is no longer traceable if `index_map` is None or has an overhang.
        """
        if index_map is None or index_map.find_overhangs():
            return replace(self, is_traceable=False)
        return replace(self, index_maps=(index_map, *self.index_maps))

    @property
    def source_layout(self) -> Layout:
        """The layout of the unpartitioned tensor."""
        return self.partitioning.index_map.operand

    @property
    def size(self) -> int:
        return self.index_maps[0].size if self.index_maps else self.partitioning.cells.extents[1]

    def compute_indices(self, slots: IntArray) -> IntArray:
        """Return the 1-D indices in `partitioning.cells` for `slots`, as [slot, value]."""
        if not self.is_traceable:
            raise LayoutError(
                "the tensor is one thread's partition, but was recast or rebuilt after "
                "partitioning, so the other threads' partitions are unknown; pass the tensor "
                "from before that operation"
            )
        limits.require_cell_limit(
            self.size * len(slots), limits.MAX_ENUMERATED_CELLS, "a list of registers"
        )
        value_indices = np.arange(self.size)
        for index_map in self.index_maps:
            value_indices = index_map.to_operand_index(value_indices)
        return np.asarray(slots[:, None] + value_indices * self.partitioning.cells.extents[0])

    def compute_all_thread_indices(self) -> tuple[IntArray, BoolArray]:
        """Return `compute_indices` as [thread, value], and a mask of threads that have a slot."""
        slots = self.partitioning.slot_by_thread
        return self.compute_indices(np.maximum(slots, 0)), slots >= 0
