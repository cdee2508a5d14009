"""The view of one thread's slice of a partitioned tensor, within the full tensor."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from layouts.atoms.predicates import PredicateMask
from layouts.core.dtypes import DType
from layouts.core.int_tuple import format_coordinate, format_tuple, split_index, to_linear_index
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.table import IntArray, broadcast_cells
from layouts.core.thread_slice import ThreadSlice
from layouts.render.views import palette
from layouts.render.views.base import EMPTY_LABEL, ElementMap, RenderedCells, TableView, add_marker
from layouts.render.views.plane import Coordinate, GridPlane
from layouts.render.views.threads import (
    MAX_LISTED_REGISTERS,
    format_register_lines,
    format_thread_title,
)


class ThreadSliceView(TableView):
    """A view that labels a thread's elements with their registers, and tints its warp's.

    A slot is a thread's index in the partitioning. `mask` is the predicate of each register, if
    there is one.
    """

    name = "thread"
    table_description = "the whole tensor"

    def __init__(
        self,
        thread_slice: ThreadSlice,
        plane: GridPlane,
        dtype: DType | None,
        mask: PredicateMask | None,
    ) -> None:
        super().__init__(thread_slice.source_layout, plane)
        self.thread_slice, self.dtype, self.mask = thread_slice, dtype, mask
        partitioning = thread_slice.partitioning
        first_thread = thread_slice.thread - thread_slice.thread % WARP_SIZE
        self._warp_slots = partitioning.slot_by_thread[first_thread : first_thread + WARP_SIZE]
        (self._partition_indices,) = thread_slice.compute_indices(
            partitioning.slot_by_thread[thread_slice.thread, None]
        )
        self._element_indices = partitioning.index_map.to_operand_index(self._partition_indices)
        self._sort_order = np.argsort(self._element_indices, kind="stable")
        self._is_masked = (
            ~mask.evaluate_registers(self._partition_indices) if mask else self._element_indices < 0
        )
        self.legend = f"registers of {format_thread_title(thread_slice.thread)}" + (
            ", x masked" if mask else ""
        )

    @property
    def element_map(self) -> ElementMap:
        return ElementMap(len(self._element_indices), self._element_indices.take)

    def _find_registers(self, element_indices: IntArray) -> IntArray:
        """Return the thread's first register for each of `element_indices`, or -1 for none."""
        sorted_positions = np.searchsorted(
            self._element_indices, element_indices, sorter=self._sort_order
        )
        registers = self._sort_order[np.minimum(sorted_positions, len(self._sort_order) - 1)]
        return np.asarray(
            np.where(self._element_indices[registers] == element_indices, registers, -1)
        )

    def _find_slots(self, element_indices: IntArray) -> IntArray:
        """Return a slot that owns each of `element_indices`.

        The slot is -1 if the element is not partitioned, or if later slicing removed it.
        """
        partitioning = self.thread_slice.partitioning
        partition_indices = partitioning.index_map.to_result_index(element_indices)
        values, slots = np.divmod(partition_indices, partitioning.cells.extents[0])
        is_in_slice = (
            np.isin(values, self._partition_indices // partitioning.cells.extents[0])
            if self.thread_slice.index_maps
            else True
        )
        return np.where((partition_indices >= 0) & is_in_slice, slots, -1)

    def render_cells(self, coordinate: list[IntArray]) -> RenderedCells:
        index = broadcast_cells(to_linear_index(coordinate, self.table.extents), coordinate)
        registers, slots = self._find_registers(index), self._find_slots(index)
        is_masked = (registers >= 0) & self._is_masked[registers]
        color_ids = np.where(
            np.isin(slots, self._warp_slots) & (slots >= 0), palette.MUTED_COLOR, palette.NO_COLOR
        )
        color_ids = np.where(
            is_masked,
            palette.ERROR_COLOR,
            np.where(registers < 0, color_ids, palette.HIGHLIGHT_COLOR),
        )

        def get_labels() -> list[list[str]]:
            labels = [
                [EMPTY_LABEL if register < 0 else str(register) for register in row]
                for row in registers.tolist()
            ]
            return add_marker(labels, is_masked, "x")

        return RenderedCells(color_ids, get_labels)

    def find_owner_threads(self, coordinate: Coordinate) -> list[int]:
        """Return the threads that own `coordinate`, with the displayed thread first."""
        index = np.array([to_linear_index(coordinate, self.table.extents)])
        slot, displayed_threads = (
            int(self._find_slots(index)[0]),
            [self.thread_slice.thread] * int(self._find_registers(index)[0] >= 0),
        )
        slot_threads = (
            np.flatnonzero(self.thread_slice.partitioning.slot_by_thread == slot).tolist()
            if slot >= 0
            else []
        )
        return list(dict.fromkeys([*displayed_threads, *slot_threads]))

    @property
    def focus_coordinate(self) -> Coordinate | None:
        valid_indices = self._element_indices[self._element_indices >= 0]
        return (
            tuple(split_index(int(valid_indices[0]), self.table.extents))
            if len(valid_indices)
            else None
        )

    def describe_coordinate(self, coordinate: Coordinate) -> list[str]:
        register = int(
            self._find_registers(np.array(to_linear_index(coordinate, self.table.extents)))
        )
        names = [f"T{thread}" for thread in self.find_owner_threads(coordinate)]
        if register >= 0:
            names[0] += f" V{register}"
        owners_text = ", ".join(names[:8]) + (
            f" and {len(names) - 8} more" if len(names) > 8 else ""
        )
        cell = format_tuple(self.table.get_cell(coordinate))
        return [f"{format_coordinate(coordinate)} -> {cell}: owned by {owners_text or 'no thread'}"]

    def list_registers(self, row: int, column: int) -> list[str]:
        return self._register_lines

    @cached_property
    def _register_lines(self) -> list[str]:
        partitioning, partition_indices = (
            self.thread_slice.partitioning,
            self._partition_indices[:MAX_LISTED_REGISTERS],
        )
        coordinates = np.stack(
            [
                mode_map.evaluate_at_index(partition_indices)
                for _, mode_map in partitioning.index_map.mode_maps
            ],
            -1,
        )
        cells = [
            partitioning.cells.unflatten_cell(cell)
            for cell in partitioning.cells.evaluate_at_index(partition_indices).tolist()
        ]
        annotation = "masked" if self.mask else "out of bounds"
        annotations = {int(register): annotation for register in np.flatnonzero(self._is_masked)}
        return format_register_lines(
            self.thread_slice.thread,
            self.thread_slice.size,
            coordinates,
            cells,
            self.dtype,
            annotations,
        )
