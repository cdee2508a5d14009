"""The panes of a derivation: the list of steps, a grid for each panel, and the details."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from textual.geometry import Region, Size

from inspector.tui.widgets.details_pane import DetailsPane
from inspector.tui.widgets.grid import CellGrid
from inspector.tui.widgets.pane_sizing import PaneDivider, PaneSplit
from inspector.tui.widgets.panes import PaneContainer
from inspector.tui.widgets.viewer import set_border_titles
from layouts.render.views.base import TableView

GRID_COUNT = 4  # three operands and the result
MIN_GRID_SIZE = Size(20, 4)


def _share_length(length: int, demands: Sequence[int]) -> list[int]:
    """Return a share of `length` for each of `demands`. Small demands are met first."""
    shares = [0] * len(demands)
    for position, index in enumerate(sorted(range(len(demands)), key=demands.__getitem__)):
        shares[index] = min(demands[index], (length - sum(shares)) // (len(demands) - position))
    surplus, remainder = divmod(length - sum(shares), len(demands))
    return [share + surplus + (index < remainder) for index, share in enumerate(shares)]


def _arrange_rows(area: Region, rows: Sequence[Sequence[Size]]) -> list[Region]:
    """Return a region of `area` for each of the sizes in `rows`, in reading order."""
    heights = _share_length(area.height, [max(size.height for size in row) for row in rows])
    regions, top = [], area.y
    for row, height in zip(rows, heights, strict=True):
        left = area.x
        for width in _share_length(area.width, [size.width for size in row]):
            regions.append(Region(left, top, width, height))
            left += width
        top += height
    return regions


def arrange_grids(area: Region, sizes: Sequence[Size]) -> list[Region]:
    """Return the regions of grids of `sizes`, in the rows that show the most of each grid."""
    sizes = [Size(*map(max, size, MIN_GRID_SIZE)) for size in sizes]

    def compute_score(regions: list[Region]) -> tuple[bool, float]:
        fractions = (
            min((region.width - 5) / (size.width - 5), 1)
            * min((region.height - 3) / (size.height - 3), 1)
            for region, size in zip(regions, sizes, strict=True)
        )
        return all(region.height >= MIN_GRID_SIZE.height for region in regions), sum(fractions)

    candidates = (
        _arrange_rows(
            area, [sizes[start:stop] for start, stop in itertools.pairwise((0, *cuts, len(sizes)))]
        )
        for cut_count in range(len(sizes))
        for cuts in itertools.combinations(range(1, len(sizes)), cut_count)
    )
    return max(candidates, key=compute_score, default=[])


class DerivationPanes(PaneContainer):
    """Arranges `step_list` above the grids that have a view, and `details_pane` below them."""

    def __init__(self, step_count: int) -> None:
        self.step_list, self.details_pane = DetailsPane(), DetailsPane()
        self.step_list.can_focus = False
        set_border_titles(self.details_pane, "details")
        self.grids = [CellGrid(f"grid-{index}") for index in range(GRID_COUNT)]
        grids = {f"grid-{index}": grid for index, grid in enumerate(self.grids)}
        super().__init__(
            {"steps": self.step_list, **grids, "details": self.details_pane},
            lambda _: PaneSplit(1, 0.5, "steps", "details"),
        )
        self._step_count = step_count
        self._grid_sizes: dict[str, Size] = {}

    def _count_step_rows(self, height: int) -> int:
        return min(self._step_count, max(height // 5 - 1, 1))

    @property
    def visible_step_count(self) -> int:
        return self._count_step_rows(self.size.height)

    def show_views(self, views: Sequence[TableView]) -> list[CellGrid]:
        """Display `views`, and return their grids. The last view is always in the last grid."""
        unused_count = GRID_COUNT - len(views)
        self._grid_sizes = {}
        for grid, view in zip(self.grids, [*[None] * unused_count, *views], strict=True):
            grid.can_focus = view is not None
            grid.reset_cursor()
            grid.set_view(view)
            if view:
                self._grid_sizes[str(grid.id)] = grid.compute_full_sizes()[0]
        self.update_layout()
        return self.grids[unused_count:]

    def _compute_placements(self, size: Size) -> list[tuple[str, Region] | PaneDivider]:
        if self.is_pane_maximized:
            return super()._compute_placements(size)
        has_bottom_border = not self.screen.has_class("-short")
        list_height = self._count_step_rows(size.height) + 1 + has_bottom_border
        details_height = min(max(size.height // 4 + 1, 3), 9)
        grid_height = max(size.height - list_height - details_height, 0) * bool(self._grid_sizes)
        area = Region(0, list_height, size.width, grid_height)
        grid_regions = arrange_grids(area, [*self._grid_sizes.values()])
        return [
            ("steps", Region(0, 0, size.width, list_height)),
            *zip(self._grid_sizes, grid_regions, strict=True),
            ("details", Region(0, area.bottom, size.width, max(size.height - area.bottom, 0))),
        ]
