"""Views of each element's owning thread, its shared memory bank, and its register moves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layouts.atoms.conversion import LayoutConversion, ThreadRegister
from layouts.atoms.ownership import OwnershipTable
from layouts.core.dtypes import DType
from layouts.core.int_tuple import (
    IntTuple,
    format_coordinate,
    format_tuple,
    split_index,
    to_linear_index,
)
from layouts.core.layout import Layout, make_compact_layout
from layouts.core.linear_layout import WARP_SIZE, LinearLayout
from layouts.core.pluralize import format_count
from layouts.core.table import IntArray, Table, broadcast_cells
from layouts.hardware.access_costs import BankCost, BankPhase
from layouts.hardware.transactions import BANK_BYTES, BANK_COUNT, ROW_BYTES
from layouts.render.views import palette
from layouts.render.views.base import EMPTY_LABEL, ElementMap, RenderedCells, TableView, add_marker
from layouts.render.views.plane import Coordinate, GridPlane

MOVE_MARKERS = ("", "reg ", "lane ", "warp ")
MAX_LISTED_OWNERS = 32
MAX_LISTED_REGISTERS = 1 << 14


def _join_truncated(items: list[str]) -> str:
    """Return the first `MAX_LISTED_OWNERS` of `items`, with an ellipsis if there are more."""
    return " ".join(items[:MAX_LISTED_OWNERS]) + (" ..." if len(items) > MAX_LISTED_OWNERS else "")


def format_thread_title(thread: int, warp_size: int = WARP_SIZE) -> str:
    return f"T{thread} (warp {thread // warp_size}, lane {thread % warp_size})"


def format_register_lines(
    thread: int,
    register_count: int,
    coordinates: IntArray,
    cells: Sequence[IntTuple] | None,
    dtype: DType | None = None,
    annotations: Mapping[int, str] | None = None,
    warp_size: int = WARP_SIZE,
) -> list[str]:
    """Return a heading and one line per register of `thread`, with its coordinate.

    `cells` adds each register's offset, and `dtype` its byte offset. `annotations` maps a register
    to a suffix. `coordinates` may cover only the first of `register_count` registers.
    """
    lines = [
        f"{format_thread_title(thread, warp_size)} owns {format_count(register_count, 'register')}:"
    ]
    coordinate_texts = [
        f"({','.join(map(str, coordinate))})" for coordinate in coordinates.tolist()
    ]
    index_width, coordinate_width = (
        len(str(len(coordinate_texts) - 1)),
        max(map(len, coordinate_texts)),
    )
    for register, coordinate_text in enumerate(coordinate_texts):
        line = f"V{register:<{index_width}} {coordinate_text:{coordinate_width}}"
        if cells and isinstance(cell := cells[register], int):
            line += f" offset {cell}" + (f", byte {cell * dtype.bits // 8}" if dtype else "")
        elif cells and format_tuple(cell) != coordinate_text:
            line += f" is {format_tuple(cell)}"
        lines.append(
            f"{line} {annotations[register]}"
            if annotations and register in annotations
            else line.rstrip()
        )
    omitted_count = register_count - len(coordinate_texts)
    if omitted_count > 0:
        lines.append(f"and {omitted_count} more, over the limit of {MAX_LISTED_REGISTERS:,}")
    return lines


class OwnerView(TableView):
    """A view of the thread and the register that own each element of a tile.

    `isolated_threads` is the thread or the warp to show alone, or None to show all threads.
    """

    name = "owners"
    table_description = "the tile"

    def __init__(
        self, ownership: OwnershipTable, plane: GridPlane, isolated_threads: range | None
    ) -> None:
        super().__init__(ownership, plane)
        self.ownership, self.warp_size = ownership, ownership.tv.warp_size
        self.isolated_threads = (
            isolated_threads
            if isolated_threads and isolated_threads.start < len(ownership.element_indices)
            else None
        )
        self._first_owners = (
            ownership.find_first_owners(self.isolated_threads)
            if self.isolated_threads
            else ownership.first_owners
        )
        self.legend = (
            "thread and register"
            + (", * several owners" if ownership.owner_counts.max() > 1 else "")
            + (f", {EMPTY_LABEL} no owner" if ownership.owner_counts.min() == 0 else "")
        )
        if threads := self.isolated_threads:
            self.legend = (
                f"only T{threads[0]}"
                if len(threads) == 1
                else f"only warp {threads[0] // self.warp_size}"
            )

    @property
    def element_map(self) -> ElementMap:
        element_indices = self.ownership.element_indices
        thread_count = len(element_indices)
        return ElementMap(
            element_indices.size,
            lambda index: element_indices[index % thread_count, index // thread_count],
        )

    @property
    def offset_table(self) -> Table:
        """The data's offsets, or else the tile's 1-D indices, as in a thread-value layout."""
        return self.ownership.data or make_compact_layout(self.table.extents)

    def render_cells(self, coordinate: list[IntArray]) -> RenderedCells:
        index = self.ownership.to_linear_index(coordinate)
        owners = self._first_owners[index]
        is_unowned = np.ma.getmaskarray(owners)[..., 0]
        color_ids = np.where(
            is_unowned, palette.NO_COLOR, palette.map_to_categories(np.asarray(owners)[..., 0])
        )
        is_shared = (self.ownership.owner_counts[index] > 1) & ~is_unowned
        return RenderedCells(
            color_ids, lambda: add_marker(self.format_labels(owners), is_shared, "*")
        )

    def format_value(self, cell: Any) -> str:
        return EMPTY_LABEL if cell is None else "T{} V{}".format(*cell)

    def find_owner_thread(self, coordinate: Coordinate) -> int | None:
        """Return an isolated thread that owns `coordinate`, else its first owner, else None."""
        thread = self._first_owners[to_linear_index(coordinate, self.table.extents), 0]
        if thread is not np.ma.masked:
            return int(thread)
        cell = self.table.get_cell(coordinate)
        return None if cell is None else int(cell[0])

    def get_first_coordinate(self, thread: int) -> Coordinate:
        """Return the coordinate of the element in the first register of `thread`."""
        return tuple(
            split_index(int(self.ownership.element_indices[thread, 0]), self.table.extents)
        )

    def describe_coordinate(self, coordinate: Coordinate) -> list[str]:
        element_indices, data = self.ownership.element_indices, self.ownership.data
        owners = np.argwhere(element_indices == to_linear_index(coordinate, self.table.extents))[
            : MAX_LISTED_OWNERS + 1
        ]
        owners_text = _join_truncated(
            [f"T{thread} V{register}," for thread, register in owners.tolist()]
        ).rstrip(",")
        has_offsets = data is not None and not isinstance(data.profile, tuple)
        offset_text = f", offset {data.get_cell(coordinate)}" if data and has_offsets else ""
        return [
            f"{format_coordinate(coordinate)}{offset_text}: owned by {owners_text or 'no thread'}"
        ]

    def list_registers(self, row: int, column: int) -> list[str]:
        thread, data = (
            self.find_owner_thread(self.to_coordinate(row, column) or ()),
            self.ownership.data,
        )
        if thread is None:
            return []
        element_indices = self.ownership.element_indices[thread, :MAX_LISTED_REGISTERS]
        coordinates = np.stack(split_index(element_indices, self.table.extents), -1)
        cells = (
            [data.unflatten_cell(cell) for cell in data.evaluate_at_index(element_indices).tolist()]
            if data
            else None
        )
        return format_register_lines(
            thread,
            self.ownership.element_indices.shape[1],
            coordinates,
            cells,
            warp_size=self.warp_size,
        )


class BankView(TableView):
    """A view of the shared memory bank of each element.

    With a `cost` and a `phase`, the elements served in that phase are marked. `base_address` is the
    tensor's byte address modulo one row of banks. `markers` has one character for conflicting
    elements and one for the other served elements.
    """

    name = "banks"

    def __init__(
        self,
        layout: Layout | LinearLayout,
        dtype: DType,
        plane: GridPlane,
        base_address: int,
        cost: BankCost | None,
        phase: BankPhase | None,
        markers: str,
    ) -> None:
        super().__init__(layout, plane)
        self.dtype, self.base_address, self.cost, self.phase = dtype, base_address, cost, phase
        self.markers, self.legend = markers, f"bank of each {dtype}"
        self._served_indices = self._conflicting_indices = np.zeros(0, dtype=int)
        if cost and phase:
            active_lanes = [
                lane for lane in phase.lanes if cost.access.active_mask[phase.row, lane]
            ]
            self._served_indices = self._get_element_indices(active_lanes)
            self._conflicting_indices = self._get_element_indices(
                phase.conflicting_lanes if phase.wavefronts > 1 else []
            )
            if len(self._conflicting_indices):
                self.legend += f"; {markers[0]} conflict"
            if len(self._served_indices) > len(self._conflicting_indices):
                self.legend += f"; {markers[1]} served in this phase"

    def _get_element_indices(self, lanes: list[int]) -> IntArray:
        """Return the linear indices of the elements that `lanes` access in this phase."""
        assert self.cost and self.phase
        access, first_value = (
            self.cost.access,
            self.phase.instruction * self.cost.access.vector_length,
        )
        threads = self.phase.warp * WARP_SIZE + np.array(lanes, dtype=int)
        return access.indices[threads, first_value : first_value + access.vector_length].ravel()

    @property
    def focus_coordinate(self) -> Coordinate | None:
        return (
            tuple(split_index(int(self._served_indices[0]), self.table.extents))
            if len(self._served_indices)
            else None
        )

    def _compute_banks(self, offsets: Any) -> Any:
        """Return the bank of each of the element `offsets`, an int or an array."""
        byte_address = offsets % (8 * ROW_BYTES) * self.dtype.bits // 8 + self.base_address
        return byte_address // BANK_BYTES % BANK_COUNT

    def render_cells(self, coordinate: list[IntArray]) -> RenderedCells:
        banks = self._compute_banks(self.table.evaluate_at(coordinate))
        color_ids = palette.map_to_bank_colors(banks)
        if not self.phase:
            return RenderedCells(color_ids, lambda: self.format_labels(banks))
        index = broadcast_cells(to_linear_index(coordinate, self.table.extents), coordinate)
        is_served, is_conflicting = (
            np.isin(index, self._served_indices),
            np.isin(index, self._conflicting_indices),
        )
        return RenderedCells(
            np.where(is_conflicting, palette.ERROR_COLOR, color_ids),
            lambda: add_marker(
                add_marker(self.format_labels(banks), is_served & ~is_conflicting, self.markers[1]),
                is_conflicting,
                self.markers[0],
            ),
        )

    def describe_coordinate(self, coordinate: Coordinate) -> list[str]:
        offset = self.table.get_cell(coordinate)
        bank_text = f"byte {offset * self.dtype.bits // 8}, bank {self._compute_banks(offset)}"
        # The report already describes the worst phase.
        is_in_report = self.cost and self.cost.conflict == str(self.phase)
        phase_lines = [str(self.phase)] if self.phase and not is_in_report else []
        return [f"{super().describe_coordinate(coordinate)[0]}   {bank_text}", *phase_lines]


class MoveView(TableView):
    """A view of the source thread and register of each destination register of a conversion."""

    name = "moves"
    legend = "source and distance of each value"
    _DISTANCE_COLOR_IDS = np.array(
        [palette.NO_COLOR, palette.MUTED_COLOR, palette.HIGHLIGHT_COLOR, palette.ERROR_COLOR]
    )

    def __init__(self, conversion: LayoutConversion, plane: GridPlane) -> None:
        super().__init__(conversion, plane)
        self.conversion = conversion

    def get_border_period(self, mode: int) -> int:
        return 0 if mode else self.conversion.warp_size

    def render_cells(self, coordinate: list[IntArray]) -> RenderedCells:
        distances = self.conversion.distances[tuple(coordinate)]

        def get_labels() -> list[list[str]]:
            labels = self.format_labels(self.table.evaluate_at(coordinate))
            for distance, marker in enumerate(MOVE_MARKERS):
                add_marker(labels, distances == distance, marker)
            return labels

        return RenderedCells(self._DISTANCE_COLOR_IDS[distances], get_labels)

    def format_value(self, cell: Any) -> str:
        return str(ThreadRegister(*cell))

    def describe_coordinate(self, coordinate: Coordinate) -> list[str]:
        move, warp_size = (
            self.conversion.get_move(ThreadRegister(*coordinate)),
            self.conversion.warp_size,
        )
        source, destination = (
            f"{format_thread_title(endpoint.thread, warp_size)} V{endpoint.register}"
            for endpoint in move[1:]
        )
        return [f"{destination} receives {format_coordinate(move.element)} from {source}"]
