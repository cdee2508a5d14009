"""Views of the panels of a derivation's step, in which corresponding cells share a color."""

from __future__ import annotations

import numpy as np

from layouts.core.int_tuple import split_index, to_linear_index
from layouts.core.inverse_lookup import locate_offsets
from layouts.core.table import IntArray, broadcast_cells
from layouts.derivations.steps import Figure, Panel, Step
from layouts.render.views import palette
from layouts.render.views.base import EMPTY_LABEL, ElementMap, RenderedCells, TableView, add_marker
from layouts.render.views.memory_order import MemoryView
from layouts.render.views.plane import Coordinate, GridPlane

MAX_PRINTED_OFFSETS = 64
FILLED_MARKER = "+"


class PanelView(TableView):
    """A view of `panel`, colored by the domain of `figure`. A cell outside it has no color."""

    def __init__(self, figure: Figure, panel: Panel) -> None:
        super().__init__(panel.layout, GridPlane.from_table(panel.layout))
        self.figure, self.panel = figure, panel

    @property
    def element_map(self) -> ElementMap | None:
        if (index_map := self.panel.index_map) is None:
            return None
        inverse = index_map.to_result_index if index_map.is_invertible else None
        return ElementMap(index_map.size, index_map.to_operand_index, inverse)

    def compute_color_ids(self, coordinate: list[IntArray], cells: IntArray) -> IntArray:
        domain, tile_index = self.figure.domain, self.figure.tile_index
        if domain is None or (self.panel.layout is domain and not tile_index):
            return super().compute_color_ids(coordinate, cells)
        domain_index = self.panel.to_domain_index(
            broadcast_cells(to_linear_index(coordinate, self.table.extents), coordinate)
        )
        values = (tile_index or domain).evaluate_at_index(np.maximum(domain_index, 0))
        if tile_index:
            color_ids = palette.map_to_categories(values)
        elif isinstance(domain.offset, tuple):
            color_ids = palette.map_to_categories(values[..., -1])
        else:
            color_ids = palette.map_to_gradient(values, *domain.bounds)
        return np.where(domain_index < 0, palette.NO_COLOR, color_ids)


class CoverageView(MemoryView):
    """A view of the offsets of `panel`, whose modes are (index in a layout, copy of the layout)."""

    legend = f"{EMPTY_LABEL} gap, {FILLED_MARKER} filled"

    def __init__(self, panel: Panel) -> None:
        super().__init__(panel.layout, GridPlane.from_table(panel.layout))
        self.max_offset = panel.offset_count - 1

    def render_window(self, rows: IntArray, columns: IntArray) -> RenderedCells:
        offsets = rows[:, None] * self.pitch + columns
        index = locate_offsets(self.layout, offsets)[0]
        copy_index = index // self.layout.extents[0]

        def get_labels() -> list[list[str]]:
            gap_labels = np.where(offsets > self.max_offset, "", EMPTY_LABEL)
            labels = np.where(index < 0, gap_labels, offsets.astype(str)).tolist()
            return add_marker(labels, copy_index > 0, FILLED_MARKER)

        color_ids = np.where(index < 0, palette.NO_COLOR, palette.map_to_categories(copy_index))
        return RenderedCells(color_ids, get_labels)

    def describe_coordinate(self, coordinate: Coordinate) -> list[str]:
        index, copy_index = coordinate
        return [f"{self.layout.get_cell(coordinate)} is index {index} of copy {copy_index}"]


def build_panel_view(figure: Figure, panel: Panel) -> TableView:
    return CoverageView(panel) if panel.offset_count else PanelView(figure, panel)


def find_domain_index(panel: Panel, view: TableView, position: tuple[int, int]) -> int | None:
    """Return the domain's index for the grid `position` in `view` of `panel`, or None."""
    if (coordinate := view.to_coordinate(*position)) is None:
        return None
    index = to_linear_index(coordinate, panel.layout.extents)
    domain_index = int(panel.to_domain_index(np.array([index]))[0])
    return None if domain_index < 0 else domain_index


def find_grid_position(panel: Panel, view: TableView, domain_index: int) -> tuple[int, int] | None:
    """Return the position in `view` of `panel` that corresponds to `domain_index`, or None."""
    index = int(panel.to_panel_index(np.array([domain_index]))[0])
    if not 0 <= index < panel.layout.size:
        return None
    return view.to_grid_position(tuple(split_index(index, panel.layout.extents)))


def format_offset_coverage(step: Step) -> str | None:
    """Return the offsets that a complement's `step` covers as one line, if there are few."""
    for panel in step.figure.panels:
        if 0 < panel.offset_count <= MAX_PRINTED_OFFSETS:
            view = CoverageView(panel)
            window = view.render_window(*map(np.arange, view.grid_shape))
            labels = " ".join(label for row in window.get_labels() for label in row)
            return f"offsets: {labels.rstrip()}   ({view.legend})"
    return None
