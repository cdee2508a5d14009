"""Export of a selection, in which every format keeps the table's own coordinates."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layouts.core.errors import LayoutError
from layouts.core.table import IntArray, to_index_array, to_nested_lists
from layouts.render.export.page import ExportPage
from layouts.render.export.tables import list_unmarked_labels
from layouts.render.views.base import OffsetGridView, RenderedCells, TableView
from layouts.render.views.cell_selection import CellSelection
from layouts.render.views.plane import PlaneAxis
from layouts.sheets.value_types import format_value


class _TrueIndexView(TableView):
    """`view`, with headers that show a nested mode's cells by their index in the top-level mode."""

    def __init__(self, view: TableView) -> None:
        super().__init__(view.table, view.plane)
        self._view, self.name, self.legend = view, view.name, view.legend

    @property
    def border_periods(self) -> tuple[int, int]:
        return 0, 0

    def render_window(self, rows: IntArray, columns: IntArray) -> RenderedCells:
        return self._view.render_window(rows, columns)

    def format_row_label(self, row: int) -> str:
        row_axis = self.plane.row_axis
        return str(self.plane.to_coordinate(row, 0)[row_axis.mode]) if row_axis else ""

    def format_column_label(self, column: int) -> str:
        return str(self.plane.to_coordinate(0, column)[self.plane.column_axes[0].mode])


def _has_separate_nested_modes(view: TableView) -> bool:
    """Return whether rows and columns each lie in their own top-level mode, and one is nested."""
    plane = view.plane
    row_axes: list[PlaneAxis] = [plane.row_axis] if plane.row_axis else []
    column_modes = {axis.mode for axis in plane.column_axes}
    return (
        not isinstance(view, OffsetGridView)
        and any(len(axis.path) > 1 for axis in (*row_axes, *plane.column_axes))
        and len(column_modes) == 1
        and not any(axis.mode in column_modes for axis in row_axes)
    )


@dataclass(frozen=True)
class SelectionPage(ExportPage):
    """The page of `selection`, whose notes give its coordinates and its layout."""

    selection: CellSelection = field(kw_only=True)

    @classmethod
    def from_selection(
        cls, selection: CellSelection, name: str | None, *, is_dark: bool = False
    ) -> SelectionPage:
        view = selection.view
        return cls(
            selection.result,
            name,
            _TrueIndexView(view) if _has_separate_nested_modes(view) else view,
            selection.rows,
            selection.columns,
            is_dark,
            selection=selection,
        )

    @property
    def legend_lines(self) -> list[str]:
        view = self.view
        if isinstance(view, _TrueIndexView):
            row_axis, column_axis = view.plane.row_axis, view.plane.column_axes[0]
            caption = f"mode {row_axis.mode} down, " if row_axis else ""
            caption += f"mode {column_axis.mode} across"
        else:
            caption = "" if isinstance(view, OffsetGridView) else view.plane.caption
        lines = (f"selection: {self.selection.region_text}", self.selection.layout_text)
        return [*lines, *filter(None, (caption, view.legend))]

    def format_notes(self) -> list[str]:
        """Return the warnings and the legend. The result's remarks describe the whole table."""
        return [*self.warnings, *self.legend_lines]


def _list_coordinates(page: SelectionPage, block: range) -> list[Any]:
    """Return the coordinate of each cell in the rows `block`, row by row, or None for no cell."""
    view = page.selection.view
    if isinstance(view, OffsetGridView):
        return [view.to_coordinate(row, column) for row in block for column in page.columns]
    coordinate = view.plane.to_coordinate(
        to_index_array(block)[:, None], to_index_array(page.columns)[None, :]
    )
    return list(
        np.stack(np.broadcast_arrays(*coordinate), -1).reshape(-1, len(coordinate)).tolist()
    )


def _iter_records(page: SelectionPage) -> Iterator[list[tuple[Any, Any]]]:
    """Yield blocks of (coordinate, cell) for the selected cells that have a coordinate."""
    table = page.view.table
    for block in page.iter_row_blocks():
        if coordinates := [*filter(None, _list_coordinates(page, block))]:
            cells = table.evaluate_at(list(np.array(coordinates).T)).tolist()
            yield [*zip(coordinates, map(table.unflatten_cell, cells), strict=True)]


def render_selection_csv(page: SelectionPage) -> Iterator[str]:
    """Yield a header, and a line for each selected cell: its index in each mode, and its label."""
    view = page.selection.view
    yield ",".join([*(f"mode{mode}" for mode in range(view.table.rank)), "value"]) + "\n"
    if isinstance(view, OffsetGridView):  # its labels are the coordinates
        blocks = _iter_records(page)
    else:
        blocks = (
            [
                *zip(
                    _list_coordinates(page, block),
                    (label for row in list_unmarked_labels(page, block) for label in row),
                    strict=True,
                )
            ]
            for block in page.iter_row_blocks()
        )
    for records in blocks:
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="\n").writerows(
            (*coordinate, label) for coordinate, label in records
        )
        yield buffer.getvalue()


def render_selection_json(page: SelectionPage) -> Iterator[str]:
    """Yield the selection's layout, and the coordinate and the value of each of its cells."""
    selection, broken_law = page.selection, page.result.broken_law
    fields: dict[str, Any] = {
        "source": format_value(page.result.value),
        "wrong": broken_law.text if broken_law else None,
        "selection": selection.region_text,
    }
    try:
        layout = selection.derive_layout()
    except LayoutError:
        fields |= {"layout": None, "reason": selection.layout_text}
    else:
        offset = to_nested_lists(layout.offset)
        fields |= {"layout": str(layout), "offset": offset, "text": layout.text}
    yield json.dumps(fields)[:-1] + ', "cells": ['
    for block_index, records in enumerate(_iter_records(page)):
        yield "," * bool(block_index) + ",".join(
            "\n" + json.dumps({"coordinate": coordinate, "value": cell})
            for coordinate, cell in records
        )
    yield "\n]}\n"


# The other formats have row and column headers, so their usual writers keep the coordinates.
SELECTION_WRITERS: dict[str, Callable[[SelectionPage], Iterator[str]]] = {
    "csv": render_selection_csv,
    "json": render_selection_json,
}
