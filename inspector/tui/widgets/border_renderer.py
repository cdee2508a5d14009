"""Fast rendering of a pane's lines inside its border.

Textual styles and filters each line of a widget, which takes far longer than building our lines.
They need neither, so only the border is rendered by Textual.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

from rich.segment import Segment
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from inspector.tui.control_filter import remove_control_characters
from inspector.tui.textual_internals import clear_styles_cache


class BorderRenderer:
    """Caches the border of `pane`, and the lines that it has enclosed in that border."""

    def __init__(self, pane: Widget) -> None:
        self._pane = pane
        self._border_key: object = None
        self._border_strips: list[Strip] = []
        self._line_cache: dict[Hashable, Strip] = {}

    def clear_cache(self, *, include_border: bool = False) -> None:
        """Discard the cached lines, and also the cached border if `include_border`."""
        self._line_cache, self._border_key = {}, None if include_border else self._border_key

    def can_render(self, crop: Region) -> bool:
        """Return whether `crop` is the entire pane, with no padding and no color filter."""
        pane = self._pane
        needs_color_filter = pane.app.no_color or pane.app.current_theme.ansi
        is_entire_pane = crop == pane.outer_size.region and crop.height > 2
        return is_entire_pane and not needs_color_filter and pane.styles.gutter == (1, 1, 1, 1)

    def render_with_border(
        self, row_keys: Iterable[Hashable], render_row: Callable[[int], Iterable[Segment]]
    ) -> list[Strip]:
        """Return all lines of the pane: the border, around one row for each of `row_keys`.

        `render_row(y)` is called only for a row whose key is not in the cache.
        """
        pane, (width, height) = self._pane, self._pane.outer_size
        border_key = (getattr(pane, "titles", None), pane.has_focus, pane.app.theme, width, height)
        if border_key != self._border_key or len(self._line_cache) > 500:
            clear_styles_cache(pane)
            regions = (Region(0, y, width, 1) for y in (0, 1, height - 1))
            self._border_strips = [Widget.render_lines(pane, region)[0] for region in regions]
            self._border_key, self._line_cache = border_key, {}
        top, (left, *_, right), bottom = self._border_strips
        lines = []
        for y, row_key in enumerate(row_keys):
            if row_key not in self._line_cache:
                self._line_cache[row_key] = Strip(
                    remove_control_characters([left, *render_row(y), right]), width
                )
            lines.append(self._line_cache[row_key])
        return [top, *lines, bottom]
