"""The arrangement of the panes, and their resizing and maximizing by the user."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from textual import events
from textual.geometry import Offset, Region, Size, Spacing
from textual.layout import ArrangeResult, Layout, WidgetPlacement
from textual.strip import Strip
from textual.widget import Widget

from inspector.tui.textual_internals import rearrange_children
from inspector.tui.widgets.pane_sizing import (
    PaneDivider,
    PaneSplit,
    SizeHints,
    iter_placements,
    list_pane_names,
)

MEDIUM_SCREEN_WIDTH, WIDE_SCREEN_WIDTH = 110, 150
RESIZE_STEP = (4, 2)  # columns and rows per key press


def build_split_tree(
    width: int, text_node: PaneSplit | str, *, is_source: bool, has_pin: bool
) -> PaneSplit:
    """Return the arrangement of the panes for a screen of `width` columns.

    `text_node` is the editor, with the list under it if there is one.
    """
    if width >= WIDE_SCREEN_WIDTH and is_source:
        return PaneSplit(
            0, 0.58, text_node, PaneSplit(1, 0.62, "viewer", "details"), ignores_second_hints=True
        )
    if width >= WIDE_SCREEN_WIDTH:
        return PaneSplit(
            0, 0.48, PaneSplit(1, 0.55, text_node, "details"), "viewer", ignores_second_hints=True
        )
    if width >= MEDIUM_SCREEN_WIDTH and not has_pin:  # two grids need the full width
        return PaneSplit(
            1, 0.48 if is_source else 0.42, text_node, PaneSplit(0, 0.58, "viewer", "details")
        )
    text_ratio, viewer_ratio = (
        (0.2, 0.78) if has_pin else (0.55, 0.68) if is_source else (0.36, 0.66)
    )
    return PaneSplit(1, text_ratio, text_node, PaneSplit(1, viewer_ratio, "viewer", "details"))


class _PaneLayout(Layout):
    """A Textual layout that puts each pane in the region that its PaneContainer computes."""

    name = "panes"

    def arrange(
        self, parent: Widget, children: list[Widget], size: Size, greedy: bool = True
    ) -> ArrangeResult:
        assert isinstance(parent, PaneContainer)
        parent.regions = parent.compute_regions(size)
        return [
            WidgetPlacement(region, Offset(), Spacing(), parent.panes[name])
            for name, region in parent.regions.items()
        ]


_PANE_LAYOUT = _PaneLayout()


class CoveredContainer(Widget):
    """A container that its children cover entirely, so it skips rendering its own lines."""

    def render_lines(self, crop: Region) -> list[Strip]:
        return []


class PaneContainer(CoveredContainer):
    """Arranges named panes by their `get_size_hints()`, and lets the user move the dividers.

    The screen is laid out again only when a pane's region changes.
    """

    def __init__(self, panes: Mapping[str, Any], build_tree: Callable[[int], PaneSplit]) -> None:
        super().__init__(*panes.values())
        self.panes, self._build_tree = panes, build_tree
        self.regions: dict[str, Region] = {}
        self.is_pane_maximized = False
        self._active_pane = next(iter(panes))  # the pane that has focus, or had it last
        self._user_ratios: dict[PaneSplit, float] = {}
        self._dragged_divider: PaneDivider | None = None

    @property
    def layout(self) -> Layout:
        return _PANE_LAYOUT

    def _compute_placements(self, size: Size) -> list[tuple[str, Region] | PaneDivider]:
        """Return the (name, region) of each visible pane, and each divider, within `size`."""
        if self.is_pane_maximized:
            return [(self._active_pane, size.region)]
        size_hints: dict[str, SizeHints] = {
            name: pane.get_size_hints() for name, pane in self.panes.items()
        }
        return list(
            iter_placements(
                self._build_tree(size.width), size.region, size_hints, self._user_ratios
            )
        )

    def compute_regions(self, size: Size) -> dict[str, Region]:
        return dict(
            placement
            for placement in self._compute_placements(size)
            if not isinstance(placement, PaneDivider)
        )

    def _compute_dividers(self) -> list[PaneDivider]:
        return [
            placement
            for placement in self._compute_placements(self.size)
            if isinstance(placement, PaneDivider)
        ]

    def update_layout(self) -> None:
        """Lay the panes out again if their size hints or ratios now result in different regions."""
        if self.regions and self.compute_regions(self.size) != self.regions:
            rearrange_children(self)

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        ancestors = event.widget.ancestors_with_self
        self._active_pane = next(name for name, pane in self.panes.items() if pane in ancestors)
        self.update_layout()

    def set_maximized(self, is_maximized: bool) -> None:
        self.is_pane_maximized = is_maximized
        self.update_layout()

    def resize_active_pane(self, step_count: int) -> None:
        """Grow the active pane by `step_count` steps, or shrink it if that is negative."""
        self.is_pane_maximized = False
        for divider in self._compute_dividers():
            split = divider.split
            if self._active_pane in list_pane_names(split):
                sign = 1 if self._active_pane in list_pane_names(split.first) else -1
                self._user_ratios[split] = (
                    divider.first_size + sign * step_count * RESIZE_STEP[split.axis]
                ) / divider.total_size
        self.update_layout()

    def reset_sizes(self) -> None:
        self._user_ratios.clear()
        self.set_maximized(False)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        position = event.screen_offset - self.region.offset
        is_on_border = not any(
            pane.content_region.contains_point(event.screen_offset) for pane in self.query(".pane")
        )
        for divider in self._compute_dividers() if is_on_border else ():
            axis = divider.split.axis
            distance = position[axis] - divider.region.offset[axis] - divider.first_size
            if distance in (-1, 0) and divider.region.contains_point(position):
                self._dragged_divider = divider
                self.capture_mouse()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if divider := self._dragged_divider:
            position = event.screen_offset - self.region.offset - divider.region.offset
            self._user_ratios[divider.split] = position[divider.split.axis] / divider.total_size
            self.update_layout()

    def on_mouse_up(self) -> None:
        if self._dragged_divider:
            self._dragged_divider = None
            self.release_mouse()
