"""The grid widget, whose viewport follows its cursor. Only the visible cells are computed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding
from textual.geometry import Region, Size
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from inspector.tui.styles import get_text_style
from inspector.tui.widgets.border_renderer import BorderRenderer
from inspector.tui.widgets.grid_renderer import (
    CellFrame,
    CellStyle,
    GridCanvas,
    GridPosition,
    OverviewFrame,
    compute_grid_size,
    list_cell_styles,
)
from layouts.core.errors import LayoutError
from layouts.render.text.details import DetailLine
from layouts.render.views.base import TableView

if TYPE_CHECKING:
    from layouts.render.views.cell_sets import WindowMask

_UNBOUNDED = 1 << 63
MAX_LARGE_GRID_WIDTH = 68  # the size hints ignore large cell styles that are wider than this


class CellGrid(Widget, can_focus=True):
    """Displays a view as cells, or as an overview, with a cursor.

    It keeps its own integer scroll position, because Textual's offsets are floats, which are too
    imprecise for 2^60 rows.
    """

    ALLOW_SELECT = False
    DEFAULT_CLASSES = "pane"
    BINDINGS = [
        Binding("up,k", "step_cursor(-1, 0)", "Up", show=False),
        Binding("down,j", "step_cursor(1, 0)", "Down", show=False),
        Binding("left,h", "step_cursor(0, -1)", "Left", show=False),
        Binding("right,l", "step_cursor(0, 1)", "Right", show=False),
        Binding("pageup", "page_cursor(-1, 0)", "A page up", show=False),
        Binding("pagedown", "page_cursor(1, 0)", "A page down", show=False),
        Binding("ctrl+left", "page_cursor(0, -1)", "A page left", show=False),
        Binding("ctrl+right", "page_cursor(0, 1)", "A page right", show=False),
        Binding("enter", "select_cell", "Select the cell", show=False),
        Binding("home", f"step_cursor(0, -{_UNBOUNDED})", "The first column", show=False),
        Binding("end", f"step_cursor(0, {_UNBOUNDED})", "The last column", show=False),
        Binding(
            "ctrl+home,g",
            f"step_cursor(-{_UNBOUNDED}, -{_UNBOUNDED})",
            "The first cell",
            show=False,
        ),
        Binding(
            "ctrl+end,G", f"step_cursor({_UNBOUNDED}, {_UNBOUNDED})", "The last cell", show=False
        ),
        *(
            Binding(keys, f"extend_selection{arguments}", "Extend the selection", show=False)
            for keys, arguments in {
                "shift+up,K": (-1, 0),
                "shift+down,J": (1, 0),
                "shift+left,H": (0, -1),
                "shift+right,L": (0, 1),
                "shift+pageup": (-1, 0, True),
                "shift+pagedown": (1, 0, True),
                "ctrl+shift+left": (0, -1, True),
                "ctrl+shift+right": (0, 1, True),
                "shift+home": (0, -_UNBOUNDED),
                "shift+end": (0, _UNBOUNDED),
                "ctrl+shift+home": (-_UNBOUNDED, -_UNBOUNDED),
                "ctrl+shift+end": (_UNBOUNDED, _UNBOUNDED),
            }.items()
        ),
    ]

    class CursorMoved(Message):
        """Posted when the user moves the cursor of `grid`.

        With an `anchor`, the move selects the rectangle between that position and the cursor.
        """

        def __init__(self, grid: CellGrid, anchor: GridPosition | None = None) -> None:
            super().__init__()
            self.grid, self.anchor, self.cursor, self.view = grid, anchor, grid.cursor, grid.view

    class Clicked(Message):
        """Posted on enter or on a click on a cell, after the CursorMoved that the click caused."""

    class FirstDrawn(Message):
        """Posted when the grid is rendered for the first time."""

    class Resized(Message):
        """Posted after a resize, so that the title can be fitted to the new width."""

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.view: TableView | None = None
        self.cursor: GridPosition = (0, 0)
        self.selection_anchor: GridPosition | None = None  # the fixed corner of a range
        self._drag_start: GridPosition | None = None  # the cell on which the button was pressed
        self._has_dragged = False
        self._selection_mask: WindowMask | None = None
        self.is_cursor_visible = True
        self.is_dimmed = False
        self.zoom: int | None = None  # None outside the overview; each level halves the window
        self._top_left: GridPosition = (0, 0)
        self._cell_styles = [CellStyle()]
        self._label_width = 1
        self.placeholder: Sequence[DetailLine] = ()  # shown while there is no view
        self._frame: CellFrame | OverviewFrame | str | None = None
        self._canvas: GridCanvas | None = None
        self.titles: object = None
        self._border_renderer, self._was_drawn = BorderRenderer(self), False

    def set_view(self, view: TableView | None, cursor: GridPosition | None = None) -> None:
        """Display `view`, with `cursor` or else the current cursor clamped to its bounds."""
        if not (view and self.view and view.grid_shape == self.view.grid_shape):
            self.selection_anchor = self._drag_start = None
        self.view, self._label_width, self._selection_mask = view, 1, None
        try:
            self._cell_styles = list_cell_styles(view) if view else [CellStyle()]
        except LayoutError:  # rendering reports the error
            self._cell_styles = [CellStyle()]
        self.cursor, self._top_left = (
            self._clamp_position(cursor or self.cursor),
            self._clamp_position(self._top_left),
        )
        self.invalidate_frame()

    def set_selection_mask(self, mask: WindowMask | None) -> None:
        """Draw the cells of `mask` as selected, until the next `set_view`."""
        if mask is self._selection_mask:
            return
        self._selection_mask = mask
        try:
            if isinstance(self._frame, CellFrame | OverviewFrame):
                self._frame.mark_selection(mask, self.cursor)
        except LayoutError as error:
            self._frame = error.message
        self.refresh()

    def reset_cursor(self) -> None:
        self.cursor = self._top_left = (0, 0)

    def compute_full_sizes(self) -> tuple[Size, Size]:
        """Return the outer sizes of the entire table with the smallest and with large cells."""
        if self.view is None:
            sizes = [Size(64, len(self.placeholder))] * 2
        elif self.zoom is not None:
            sizes = [Size(_UNBOUNDED, _UNBOUNDED)] * 2
        else:
            sizes = [
                compute_grid_size(self.view, cell_style)
                for cell_style in self._cell_styles
                if cell_style.height <= 2
            ]
            large_size = next(
                (size for size in sizes if size.width <= MAX_LARGE_GRID_WIDTH), sizes[-1]
            )
            sizes = [sizes[-1], large_size]
        return sizes[0] + (2, 2), sizes[1] + (2, 2)

    def on_resize(self) -> None:
        self.post_message(self.Resized())

    def set_dimmed(self, is_dimmed: bool) -> None:
        if is_dimmed != self.is_dimmed:
            self.is_dimmed = is_dimmed
            self.invalidate_frame()

    def invalidate_frame(self) -> None:
        self._frame = None
        self.refresh()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._theme_and_style = "", Style()
        self._border_renderer.clear_cache(include_border=True)

    def _clamp_position(self, position: GridPosition) -> GridPosition:
        row_count, column_count = self.view.grid_shape if self.view else (1, 1)
        return min(max(position[0], 0), row_count - 1), min(max(position[1], 0), column_count - 1)

    @property
    def frame(self) -> CellFrame | OverviewFrame | str:
        """The current frame, rebuilt if necessary, or the error message if it cannot be built.

        It is the empty string if there is no view.
        """
        width, height = self.size
        is_dark, is_monochrome = self.app.current_theme.dark, self.app.no_color
        if self._theme_and_style[0] != self.app.theme:  # cached, since Textual recomputes it
            self._theme_and_style = self.app.theme, self.rich_style
        canvas = GridCanvas(
            max(width, 1),
            max(height, 2),
            self._theme_and_style[1],
            is_dark,
            self.is_dimmed,
            is_monochrome,
        )
        if self._frame is None or canvas != self._canvas:
            self._canvas = canvas
            self._border_renderer.clear_cache()
            try:
                self._frame = self._build_frame(self.view, canvas) if self.view else ""
                if self._selection_mask and not isinstance(self._frame, str):
                    self._frame.mark_selection(self._selection_mask, self.cursor)
            except LayoutError as error:
                self._frame = error.message
        return self._frame

    def _build_frame(self, view: TableView, canvas: GridCanvas) -> CellFrame | OverviewFrame:
        """Return a frame of `view` that contains the cursor.

        Outside the overview, use the largest cell style in which the entire table fits, or else
        scroll.
        """
        if self.zoom is not None:
            ranges = []
            for cursor_index, extent in zip(self.cursor, view.grid_shape, strict=True):
                window_size = min(max(extent >> self.zoom, canvas.height), extent)
                start = min(max(cursor_index - window_size // 2, 0), extent - window_size)
                ranges.append(range(start, start + window_size))
            return OverviewFrame(view, canvas, *ranges)
        for cell_style in self._cell_styles[:-1]:
            if (
                size := compute_grid_size(view, cell_style)
            ).width <= canvas.width and size.height <= canvas.height:
                return CellFrame(view, canvas, (0, 0), cell_style)
        (row, column), (top, left) = self.cursor, self._top_left
        while True:
            self._top_left = top, left = min(top, row), min(left, column)
            frame = CellFrame(view, canvas, self._top_left, CellStyle(min_width=self._label_width))
            self._label_width = frame.label_width
            if row in frame.rows and column in frame.columns:
                return frame
            top, left = (
                top + max(row - frame.rows[-1], 0),
                left + max(column - frame.columns[-1], 0),
            )

    def render_lines(self, crop: Region) -> list[Strip]:
        if not self._was_drawn:
            self._was_drawn = self.post_message(self.FirstDrawn())
        frame = self.frame
        if not isinstance(frame, CellFrame) or not self._border_renderer.can_render(crop):
            return super().render_lines(crop)
        cursor = self.cursor if self.is_cursor_visible else None
        row_keys = (frame.get_line_key(y, cursor) for y in range(crop.height - 2))
        return self._border_renderer.render_with_border(
            row_keys, lambda y: frame.render_segments(y, cursor)
        )

    def render_line(self, y: int) -> Strip:
        frame, base_style = self._frame or "", self._canvas.base_style if self._canvas else Style()
        width = self._canvas.width if self._canvas else 0
        if self.view is None:
            topic, text, role = (
                self.placeholder[y] if y < len(self.placeholder) else DetailLine("", "")
            )
            parts = ((f"  {topic:8}" if topic else "  ", "keyword"), (text, role))
            is_dark = self.app.current_theme.dark
            strip = Strip(
                Segment(part_text, base_style + get_text_style(part_role, is_dark))
                for part_text, part_role in parts
            )
        elif isinstance(frame, str):
            strip = Strip([Segment(frame[y * width : (y + 1) * width], base_style)])
        else:
            strip = frame.render_line(y, self.cursor if self.is_cursor_visible else None)
        return strip.adjust_cell_length(width, base_style)

    def move_cursor(self, position: GridPosition) -> None:
        """Move the cursor to `position`. If that is visible, repaint only two rows."""
        old_cursor, self.cursor, frame = self.cursor, self._clamp_position(position), self._frame
        self.selection_anchor = None
        if (
            isinstance(frame, CellFrame | OverviewFrame)
            and self.cursor[0] in frame.rows
            and self.cursor[1] in frame.columns
        ):
            cell_height = frame.cell_style.height if isinstance(frame, CellFrame) else 1
            for row in (old_cursor[0], self.cursor[0]):
                self.refresh(Region(0, frame.get_row_line(row), self.size.width, cell_height))
        else:
            self.invalidate_frame()

    def jump_cursor(self, position: GridPosition) -> None:
        """Move the cursor to `position`.

        A cell that is not visible scrolls to the top left, so that the cells after it are visible
        too.
        """
        if isinstance(frame := self.frame, CellFrame) and self.view:
            axes = zip(
                position,
                self._top_left,
                (frame.rows, frame.columns),
                self.view.grid_shape,
                strict=True,
            )
            top, left = (
                start if index in visible_range else max(min(index, extent - len(visible_range)), 0)
                for index, start, visible_range, extent in axes
            )
            self._top_left = top, left
        self.move_cursor(position)

    def _move_user_cursor(self, position: GridPosition, anchor: GridPosition | None = None) -> None:
        """Move the cursor to `position`, and select the rectangle from `anchor` if there is one."""
        self.move_cursor(position)
        self.selection_anchor = anchor
        self.post_message(self.CursorMoved(self, anchor))

    def _offset_cursor(self, row_delta: int, column_delta: int, is_page: bool) -> GridPosition:
        """Return the position that is these numbers of pages, pixels or cells from the cursor."""
        frame, steps = self.frame, (1, 1)
        if is_page and not isinstance(frame, str):
            steps = len(frame.rows), len(frame.columns)
        elif isinstance(frame, OverviewFrame):
            steps = frame.cells_per_pixel
        return self.cursor[0] + row_delta * steps[0], self.cursor[1] + column_delta * steps[1]

    def action_step_cursor(self, row_delta: int, column_delta: int) -> None:
        self._move_user_cursor(self._offset_cursor(row_delta, column_delta, is_page=False))

    def action_page_cursor(self, row_delta: int, column_delta: int) -> None:
        self._move_user_cursor(self._offset_cursor(row_delta, column_delta, is_page=True))

    def action_extend_selection(
        self, row_delta: int, column_delta: int, is_page: bool = False
    ) -> None:
        position = self._offset_cursor(row_delta, column_delta, is_page)
        self._move_user_cursor(position, self.selection_anchor or self.cursor)

    def action_select_cell(self) -> None:
        self.post_message(self.Clicked())

    def _find_pointed_cell(self, event: events.MouseEvent) -> GridPosition | None:
        offset, frame = event.get_content_offset(self), self.frame
        return None if offset is None or isinstance(frame, str) else frame.find_cell_at(*offset)

    def on_click(self, event: events.Click) -> None:
        if self._has_dragged or (cell := self._find_pointed_cell(event)) is None:
            return
        if event.shift:
            self._move_user_cursor(cell, self.selection_anchor or self.cursor)
        else:
            self._move_user_cursor(cell)
            self.post_message(self.Clicked())

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self._drag_start = self._find_pointed_cell(event) if event.button == 1 else None
        self._has_dragged = False
        if self._drag_start:
            self.capture_mouse()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        """During a drag, select up to the pointer. Past an edge, each move scrolls by one cell."""
        if self._drag_start is None or isinstance(frame := self.frame, str):
            return
        cell = frame.find_nearest_cell(*event.get_content_offset_capture(self))
        if cell != (self.cursor if self._has_dragged else self._drag_start):
            self._has_dragged = True
            self._move_user_cursor(cell, self._drag_start)

    def on_mouse_up(self) -> None:
        self._drag_start = None
        self.release_mouse()

    def _scroll_cells(self, row_delta: int, column_delta: int) -> None:
        """Move both the viewport and the cursor by `row_delta` and `column_delta`."""
        frame = self.frame
        if isinstance(frame, CellFrame) and self.view:
            remaining = (
                self.view.grid_shape[0] - frame.rows.stop,
                self.view.grid_shape[1] - frame.columns.stop,
            )
            top, left = self._top_left
            self._top_left = self._clamp_position(
                (top + min(row_delta, remaining[0]), left + min(column_delta, remaining[1]))
            )
            self.invalidate_frame()
        self.action_step_cursor(row_delta, column_delta)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._scroll_cells(*((0, 1) if event.shift or event.ctrl else (3, 0)))

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._scroll_cells(*((0, -1) if event.shift or event.ctrl else (-3, 0)))

    def on_mouse_scroll_right(self) -> None:
        self._scroll_cells(0, 1)

    def on_mouse_scroll_left(self) -> None:
        self._scroll_cells(0, -1)

    @property
    def zoom_level_count(self) -> int:
        extents = self.view.grid_shape if self.view else (0, 0)
        return (max(extents) // max(self.size.height, 1)).bit_length()

    def set_zoom(self, zoom: int | None) -> None:
        """Set the zoom level of the overview.

        None, or a level past the last, shows the cells instead.
        """
        self.zoom = None if zoom is None or zoom >= max(self.zoom_level_count, 1) else max(zoom, 0)
        self.invalidate_frame()
