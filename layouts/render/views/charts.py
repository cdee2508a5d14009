"""Charts: tables whose cells show a verdict, an element's name or a step, not an offset."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from layouts.core.findings import Span
from layouts.core.int_tuple import format_coordinate
from layouts.core.layout import Layout
from layouts.core.table import IntArray, Table
from layouts.render.views import palette
from layouts.render.views.base import EMPTY_LABEL, RenderedCells, TableView
from layouts.render.views.plane import Coordinate, GridPlane, ModeChoice


class ChartCell(NamedTuple):
    """The label, the palette index and the description of one cell of a sparse chart.

    `{}` in `label` is replaced by the cell's default label.
    """

    label: str
    color_id: int = palette.NO_COLOR
    description: str = ""


@dataclass(frozen=True, eq=False)
class Chart(Table):
    """A table whose colors, labels and descriptions come from callbacks.

    The callbacks identify a cell by its row-major index. `focus_cells` holds the cells that
    navigation visits, in ascending order. `get_target` returns what selecting a cell leads to: an
    element's address, a source line or None. `layout` determines the tile borders.
    """

    name: str
    title: str
    shape: tuple[int, ...]
    get_color_ids: Callable[[IntArray], IntArray]
    get_labels: Callable[[IntArray], list[str]]
    describe_cell: Callable[[int], Sequence[str]]
    legend: str = ""
    focus_cells: Sequence[int] | IntArray = ()
    layout: Layout | None = None
    get_target: Callable[[int], int | Span | None] = lambda _: None
    row_names: Sequence[str] = field(default=())
    column_names: Sequence[str] = field(default=())

    @classmethod
    def from_cells(
        cls,
        name: str,
        title: str,
        shape: Sequence[int],
        chart_cells: Mapping[int, ChartCell],
        **options: Any,
    ) -> Chart:
        """Return a sparse chart of `chart_cells`, which is keyed by row-major index.

        `options` sets the other fields, and `focus_cells` defaults to all of `chart_cells`. Any
        other cell shows its offset if `options` has a `layout`, and otherwise the result of its
        `get_default_label`, or `EMPTY_LABEL`.
        """
        layout: Layout | None = options.get("layout")
        get_default_label = options.pop("get_default_label", lambda _: EMPTY_LABEL)
        marked_indices = np.array([*sorted(chart_cells), np.iinfo(np.int64).max])
        color_ids = np.array(
            [*(chart_cells[index].color_id for index in sorted(chart_cells)), palette.NO_COLOR]
        )

        def get_color_ids(cells: IntArray) -> IntArray:
            positions = marked_indices.searchsorted(cells)
            return np.asarray(
                np.where(marked_indices[positions] == cells, color_ids[positions], palette.NO_COLOR)
            )

        def get_labels(cells: IntArray) -> list[str]:
            default_labels = map(get_default_label, cell_list := cells.tolist())
            if layout:
                default_labels = map(
                    str, layout.evaluate_at(np.unravel_index(cells, shape)).tolist()
                )
            return [
                chart_cells[cell].label.replace("{}", default_label)
                if cell in chart_cells
                else default_label
                for cell, default_label in zip(cell_list, default_labels, strict=True)
            ]

        def describe_cell(cell: int) -> list[str]:
            return (
                [chart_cells[cell].description]
                if cell in chart_cells and chart_cells[cell].description
                else []
            )

        options.setdefault("focus_cells", marked_indices[:-1])
        return cls(name, title, tuple(shape), get_color_ids, get_labels, describe_cell, **options)

    def __str__(self) -> str:
        return self.title

    @property
    def extents(self) -> tuple[int, ...]:
        return self.shape

    @property
    def default_modes(self) -> ModeChoice:
        """The first two modes with extents above 1 if the rank exceeds 2, and otherwise "auto"."""
        nontrivial_paths = [(mode,) for mode, extent in enumerate(self.shape) if extent > 1]
        return (
            (nontrivial_paths[0], nontrivial_paths[1])
            if self.rank > 2 and len(nontrivial_paths) > 1
            else "auto"
        )

    def to_cell_indices(self, coordinate: Sequence[Any]) -> Any:
        """Return the row-major index of `coordinate`, whose components are ints or arrays."""
        return np.ravel_multi_index(tuple(np.broadcast_arrays(*coordinate)), self.shape)

    def to_coordinate(self, cell: int) -> Coordinate:
        return tuple(map(int, np.unravel_index(cell, self.shape)))

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        cells = np.asarray(self.to_cell_indices(coordinate))
        return np.array(self.get_labels(cells.ravel()), object).reshape(cells.shape)

    def find_next_focus(self, coordinate: Coordinate) -> Coordinate | None:
        """Return the first of `focus_cells` after `coordinate`, wrapping around, or None."""
        if not len(self.focus_cells):
            return None
        position = int(np.searchsorted(self.focus_cells, self.to_cell_indices(coordinate), "right"))
        return self.to_coordinate(int(self.focus_cells[position % len(self.focus_cells)]))


class ChartView(TableView):
    """A view of a `Chart`, which supplies its own colors, labels and descriptions."""

    def __init__(self, chart: Chart, plane: GridPlane) -> None:
        super().__init__(chart, plane)
        self.chart, self.name, self.legend = chart, chart.name, chart.legend
        self.is_coordinate_grid = not chart.row_names

    @property
    def offset_table(self) -> Table | None:
        return self.chart.layout

    def get_border_period(self, mode: int) -> int:
        return (
            TableView(self.chart.layout, self.plane).get_border_period(mode)
            if self.chart.layout
            else 0
        )

    @property
    def focus_coordinate(self) -> Coordinate | None:
        focus_cells = self.chart.focus_cells
        return (
            self.chart.to_coordinate(int(focus_cells[0]))
            if len(focus_cells)
            else (0,) * self.chart.rank
        )

    def format_row_label(self, row: int) -> str:
        names = self.chart.row_names
        return names[row].rjust(max(map(len, names))) if names else str(row)

    def format_column_label(self, column: int) -> str:
        return self.chart.column_names[column] if self.chart.column_names else str(column)

    def render_cells(self, coordinate: list[IntArray]) -> RenderedCells:
        color_ids = self.chart.get_color_ids(self.chart.to_cell_indices(coordinate))
        return RenderedCells(color_ids, lambda: self.chart.evaluate_at(coordinate).tolist())

    def describe_coordinate(self, coordinate: Coordinate) -> list[str]:
        return [*self.chart.describe_cell(int(self.chart.to_cell_indices(coordinate)))] or [
            format_coordinate(coordinate)
        ]
