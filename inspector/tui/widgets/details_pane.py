"""The details pane, which shows plain text grouped by topic."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from functools import lru_cache

from rich.segment import Segment
from rich.style import Style
from textual.binding import Binding
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from inspector.tui.styles import get_text_style
from inspector.tui.widgets.border_renderer import BorderRenderer
from inspector.tui.widgets.pane_sizing import SizeHint, SizeHints
from layouts.render.text.details import DetailLine

MAX_DETAIL_LENGTH = 4000
TOPIC_WIDTH = 10


@lru_cache(maxsize=256)
def _wrap_text(text: str, width: int) -> list[str]:
    """Return `text` wrapped to rows of `width` columns, with a hanging indent."""
    if len(text) <= width:
        return [text]
    # Indent a row of the help page past its key name.
    key_match = re.match(r"  \S.{0,13}?  +", text)
    indent = " " * (key_match.end() if key_match and width > 40 else 1)
    # Prefer to break at a gap of three spaces, and never break inside a coordinate.
    text = re.sub(r"(?<=\d,) (?=\d+[,)])", "\0", text[:MAX_DETAIL_LENGTH])
    return [
        row.replace("\0", " ")
        for part in ([text] if key_match else re.split(r"(?<=\S)   (?=\S)", text))
        for row in textwrap.wrap(part, width, subsequent_indent=indent, break_on_hyphens=False)
    ]


class DetailsPane(ScrollView, can_focus=True):
    """A scrollable pane of wrapped details, with each topic in a left column."""

    DEFAULT_CLASSES = "pane"
    BINDINGS = [
        Binding("ctrl+home", "scroll_home", show=False),
        Binding("ctrl+end", "scroll_end", show=False),
    ]

    def __init__(self, details: Sequence[DetailLine] = ()) -> None:
        super().__init__()
        self.details = details
        self._wrapped_rows: list[DetailLine] = []
        self._base_style: Style | None = None  # cached, since Textual recomputes it on each access
        self._border_renderer = BorderRenderer(self)

    def get_size_hints(self) -> SizeHints:
        # The hints ignore the text, or else the borders would move with each cursor movement.
        is_short = self.screen.has_class("-short")
        return SizeHint(30, 50, 64), SizeHint(3, 5 if is_short else 10, 13)

    def set_details(self, details: Sequence[DetailLine]) -> None:
        if details != self.details:
            self.details = details
            self.on_resize()

    def on_resize(self) -> None:
        topic_width = TOPIC_WIDTH * any(detail.topic for detail in self.details)
        width = max(self.size.width - 1 - topic_width, 10)  # reserve a column for the scrollbar
        rows, previous_topic = [], None
        for topic, text, role in self.details:
            for row in _wrap_text(text, width):
                rows.append(
                    DetailLine(
                        (topic if topic != previous_topic else "").ljust(topic_width), row, role
                    )
                )
                previous_topic = topic
        if rows != self._wrapped_rows:
            self.refresh()
        self._wrapped_rows = rows
        # A new virtual size triggers a screen layout, so it changes only when the rows overflow.
        self.virtual_size = Size(0, max(len(self._wrapped_rows), self.size.height))

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._base_style = None
        self._border_renderer.clear_cache(include_border=True)

    def _get_row(self, y: int) -> DetailLine:
        return self._wrapped_rows[y] if y < len(self._wrapped_rows) else DetailLine("", "")

    def _render_row(self, row: DetailLine, width: int) -> list[Segment]:
        self._base_style = base_style = self._base_style or self.rich_style
        parts, is_dark = ((row.topic, "topic"), (row.text, row.role)), self.app.current_theme.dark
        segments = [
            Segment(text, base_style + get_text_style(role, is_dark)) for text, role in parts
        ]
        return Segment.adjust_line_length(segments, width, base_style)

    def render_lines(self, crop: Region) -> list[Strip]:
        if not self._border_renderer.can_render(crop):
            return super().render_lines(crop)
        top = self.scroll_offset.y
        rows = [*map(self._get_row, range(top, top + crop.height - 2))]
        return self._border_renderer.render_with_border(
            rows, lambda y: self._render_row(rows[y], crop.width - 2)
        )

    def render_line(self, y: int) -> Strip:
        return Strip(self._render_row(self._get_row(y + self.scroll_offset.y), self.size.width))
