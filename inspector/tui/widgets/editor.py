"""The sheet editor, with syntax highlighting, completion and inline results."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.geometry import Offset, Region, Size
from textual.message import Message
from textual.strip import Strip
from textual.widgets.text_area import TextAreaTheme

from inspector.tui.models.inline_results import InlineLabel
from inspector.tui.styles import get_text_style
from inspector.tui.textual_internals import FastTextArea
from inspector.tui.widgets.pane_sizing import SizeHint, SizeHints
from layouts.syntax.normalize import replace_control_characters
from layouts.syntax.ttgir import convert_to_sheet_syntax

_TOKEN_PATTERN = re.compile(
    r"""(?P<muted>\#.*)|(?P<string>"[^"]*")|(?P<keyword>\b(?:check|lambda|o)\b|[=!]=|∘)"""
    r"|(?P<number>(?<!\w)_?-?\d\w*)|(?P<call>\b[A-Za-z]\w*(?=[(<]))|(?P<strong>^\w+(?=\s*=[^=]))"
)
MAX_HIGHLIGHTED_COLUMNS = 2000
LABEL_COLUMN = 38
RESERVED_LABEL_WIDTH = 16  # lines wrap before these columns, so that a brief label fits
MAX_MEASURED_LINES = 300
_ERROR_STYLE = Style(reverse=True, underline=True)


def _overlay_text(strip: Strip, x: int, text: str, style: Style) -> Strip:
    """Return `strip` with `text` drawn over it from column `x`, on the existing background."""
    existing_style = next(iter(strip.crop(x, x + 1))).style or Style()
    overlay = Segment(text, existing_style.background_style + style)
    return Strip([*strip.crop(0, x), overlay, *strip.crop(x + overlay.cell_length)])


class SheetEditor(FastTextArea):
    """A text area that shows an inline label beside each line.

    A sheet's lines wrap. Those of a source file, which is `read_only`, do not.
    """

    DEFAULT_CLASSES = "pane"
    BINDINGS = [
        Binding("tab", "accept_completion", "Complete, or go to the grid", show=False),
        Binding("ctrl+home", "move_to_boundary(False)", "The start of the text", show=False),
        Binding("ctrl+end", "move_to_boundary(True)", "The end of the text", show=False),
    ]

    class Pasted(Message):
        """Posted with the pasted text, which the screen is responsible for inserting."""

        def __init__(self, text: str) -> None:
            super().__init__()
            self.text = text

    def __init__(self, text: str, *, read_only: bool) -> None:
        super().__init__(text, soft_wrap=not read_only, read_only=read_only, show_line_numbers=True)
        self.labels: dict[int, InlineLabel] = {}
        self._render_state: object = None
        self._base_style = Style()
        self._row_cache: dict[object, Strip] = {}
        self.cursor_blink = False
        # The default style of the cursor line would override its syntax highlighting.
        self.register_theme(TextAreaTheme("sheet", cursor_line_style=Style()))
        self.theme = "sheet"

    def validate_virtual_size(self, size: Size) -> Size:
        # Each new size triggers a screen layout, so round the width up to a multiple of 128.
        return Size(size.width + -size.width % 128, size.height)

    @property
    def wrap_width(self) -> int:
        width = super().wrap_width
        return max(width - RESERVED_LABEL_WIDTH + 1, width // 2)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.get_content_offset(self) is None:  # on the border, where a drag resizes the panes
            event.prevent_default()

    def get_size_hints(self) -> SizeHints:
        max_line_length = max(map(len, self.document.lines[:MAX_MEASURED_LINES]))
        width = max(max_line_length + self.gutter_width + RESERVED_LABEL_WIDTH + 3, 72)
        width += -width % 8  # round up, so that typing seldom moves a border
        height = max(self.wrapped_document.height + 1, 3) + self.gutter.height
        return (SizeHint(40, width, width + 16), SizeHint(min(height, 4), height, max(height, 8)))

    def action_move_to_boundary(self, to_end: bool) -> None:
        self.move_cursor(self.document.end if to_end else (0, 0))

    def set_labels(self, labels: dict[int, InlineLabel]) -> None:
        if labels != self.labels:
            self.labels = labels
            self.refresh()

    @property
    def visible_line_range(self) -> tuple[int, int]:
        """The indices of the first and last visible lines."""
        top, height = self.scroll_offset.y, self.size.height or self.app.size.height
        return self._get_line_info(top)[0], self._get_line_info(top + height)[0]

    def _get_line_info(self, row: int) -> tuple[int, int]:
        """Return the line of the wrapped `row`, and the row's index within that line."""
        return self.line_infos[min(row, len(self.line_infos) - 1)]

    def get_line(self, line_index: int) -> Text:
        line, is_dark = super().get_line(line_index), self.app.current_theme.dark
        if not line.plain.isprintable():
            line.plain = replace_control_characters(self.document[line_index])
        for match in _TOKEN_PATTERN.finditer(
            convert_to_sheet_syntax(line.plain[:MAX_HIGHLIGHTED_COLUMNS])
        ):
            line.stylize(get_text_style(str(match.lastgroup), is_dark), *match.span())
        return line

    def render_lines(self, crop: Region) -> list[Strip]:
        """Render `crop`, reusing cached rows.

        TextArea would render every row again after each key.
        """
        size, top = self.size, self.content_offset.y
        render_state = (
            self.scroll_offset.x,
            size,
            self.gutter_width,
            self.app.theme,
            self.has_focus,
        )
        if render_state != self._render_state or len(self._row_cache) > 500:
            self._render_state, self._row_cache, self._base_style = (
                render_state,
                {},
                self.rich_style,
            )
            return super().render_lines(crop)
        key_by_row = {
            top + y: key
            for y, key in self._iter_row_keys(size.height)
            if top + y in crop.line_range
        }
        return self.render_with_cache(crop, key_by_row, self._row_cache)

    def _iter_row_keys(self, height: int) -> Iterator[tuple[int, object]]:
        """Yield each cacheable row's y, and a key of everything that its appearance depends on.

        Lines with the cursor, the selection or the matching bracket are not cacheable.
        """
        line_infos, scroll_y = self.line_infos, self.scroll_offset.y
        first_selected, last_selected = sorted(row for row, _ in self.selection)
        bracket_line = (self.matching_bracket_location or (-1, 0))[0]
        for y in range(height - 1):  # the last row may show the label of a line that continues
            if y + scroll_y >= len(line_infos):
                yield y, None
                continue
            line, section = line_infos[y + scroll_y]
            if not first_selected <= line <= last_selected and line != bracket_line:
                wrap_offsets = tuple(self.wrapped_document.get_offsets(line))
                yield y, (line, section, wrap_offsets, self.document[line], self.labels.get(line))

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._render_state = None

    def render_line(self, y: int) -> Strip:
        row = y + self.scroll_offset.y
        if row >= self.wrapped_document.height:
            return Strip.blank(self.size.width, self._base_style)
        line = self._get_line_info(row)[0]
        strip, label = super().render_line(y), self.labels.get(line)
        if label is None:
            return strip
        width = self.scrollable_content_region.width
        strip = strip.adjust_cell_length(width, self._base_style)
        style = get_text_style(label.role, self.app.current_theme.dark)
        if label.error_column is not None:
            x, row = self._get_viewport_offset(line, label.error_column)
            if row == y and self.gutter_width <= x < width:
                strip = _overlay_text(strip, x, strip.crop(x, x + 1).text, style + _ERROR_STYLE)
        end, row = self._get_viewport_offset(line, len(self.document[line]))
        # The line continues. Show its label here only if its end is below the viewport.
        if row != y:
            if y != self.size.height - 1:
                return strip
            end = width - RESERVED_LABEL_WIDTH - 1
        end += len(self.suggestion) * (line == self.cursor_location[0])
        start = max(end + 1, min(LABEL_COLUMN, width // 2))
        text = label.fit_to_width(width - start - 1)
        if text and width - len(text) <= end:  # in a source file, the label covers the line's end
            text = f"… {text}"
        start = max(min(start + 1, width - len(text)), 0)
        return _overlay_text(strip, start, text, style).crop(0, width) if text else strip

    def _get_viewport_offset(self, line: int, column: int) -> Offset:
        """Return the position in the viewport of the character at `line` and `column`."""
        document_offset = self.wrapped_document.location_to_offset(
            (line, min(column, len(self.document[line])))
        )
        return document_offset + Offset(self.gutter_width, 0) - self.scroll_offset

    @property
    def text_before_cursor(self) -> str:
        line, column = self.cursor_location
        return self.document[line][:column]

    @property
    def text_after_selection(self) -> str:
        line, column = max(self.selection)
        return self.document[line][column:]

    def action_accept_completion(self) -> None:
        """Insert the suggested completion, or focus the grid if there is none."""
        if self.suggestion:
            self.insert(self.suggestion)
        else:
            self.screen.query_one("#result").focus()

    def on_paste(self, event: events.Paste) -> None:
        event.prevent_default()
        event.stop()
        # A terminal sends pasted line endings as carriage returns.
        self.post_message(self.Pasted(re.sub(r"\r\n?", "\n", event.text)))

    def reset_scroll(self) -> None:
        """Scroll from the origin to the cursor.

        This undoes scrolling that was done before the editor had a size.
        """
        self.scroll_to(0, 0, animate=False, immediate=True)
        self.scroll_cursor_visible()

    def replace_selection(self, text: str) -> None:
        """Replace the selection with `text`, as one undo step."""
        self.history.checkpoint()
        self.move_cursor(self.replace(text, *self.selection).end_location)
        self.history.checkpoint()

    def insert_paste(self, raw_text: str, normalized_text: str) -> None:
        """Insert `raw_text`, and then replace it with `normalized_text`.

        These are two undo steps, so that the first undo restores the text as it was pasted.
        """
        start = min(self.selection)
        self.replace_selection(raw_text)
        if normalized_text.splitlines() != raw_text.splitlines():
            self.selection = type(self.selection)(start, self.cursor_location)
            self.replace_selection(normalized_text)

    def replace_lines(self, first_line: int, last_line: int, text: str) -> None:
        """Replace the lines `first_line` to `last_line`, inclusive, with `text`."""
        self.selection = type(self.selection)(
            (first_line, 0), (last_line, len(self.document[last_line]))
        )
        self.replace_selection(text)

    def add_line(self, text: str, line_index: int) -> None:
        """Insert `text` on line `line_index` if that is blank, or else on a new line below it."""
        existing = self.document[line_index]
        self.move_cursor((line_index, len(existing)))
        self.replace_selection(f"\n{text}" if existing.strip() else text)
