"""Renders the visible window of a view, as labelled cells or as an overview of half blocks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from rich.segment import Segment
from rich.style import Style
from textual.geometry import Size
from textual.strip import Strip

from inspector.tui.styles import get_cell_styles, get_selection_style, get_text_style
from layouts.core.int_tuple import format_tuple
from layouts.core.table import to_index_array
from layouts.render.views import palette
from layouts.render.views.base import TableView

if TYPE_CHECKING:
    from layouts.render.views.cell_sets import WindowMask

GridPosition = tuple[int, int]
MAX_SMALL_EXTENT = 32
DEFAULT_LABEL_WIDTH = 4  # assumed for a table that is too large to measure
_CURSOR_STYLE = Style(reverse=True, bold=True)
_SHADES = "░▒▓█"
_SELECTED_SHADE = "#"
_SELECTED_COLOR = -1  # the last of the overview's colors


class GridCanvas(NamedTuple):
    """The size, in terminal cells, and the color settings of the area that a frame is drawn in."""

    width: int
    height: int
    base_style: Style
    is_dark: bool
    is_dimmed: bool
    is_monochrome: bool


class CellStyle(NamedTuple):
    """The size and annotations of the cells of a grid.

    `format_caption` returns the coordinate to show under a cell's label. With `has_headings`, the
    row and column headers also show coordinates.
    """

    height: int = 1
    min_width: int = 1
    format_caption: Callable[[int, int], str] | None = None
    has_headings: bool = False


def _fit_slots(
    start: int, stop: int, period: int, available: int, cell_size: int
) -> list[int | None]:
    """Return the row or column indices from `start` that fit entirely in `available` characters.

    None represents the separator before each multiple of `period`. The first index is included even
    if it does not fit.
    """
    slots: list[int | None] = []
    for index in range(start, stop):
        has_separator = bool(slots and period and index % period == 0)
        available -= cell_size + has_separator
        if available < 0 and slots:
            break
        slots += [None, index] if has_separator else [index]
    return slots


def _format_row_header(view: TableView, row: int, cell_style: CellStyle) -> str:
    heading = view.format_nested_header(0, row) if cell_style.has_headings else ""
    return f"{view.format_row_label(row)} {heading}".rstrip()


def compute_grid_size(view: TableView, cell_style: CellStyle) -> Size:
    """Return the size of the entire grid of `view`, if no label exceeds `cell_style.min_width`."""
    (row_count, column_count), periods = view.grid_shape, view.border_periods
    separator_counts = [
        (extent - 1) // period if period else 0
        for extent, period in zip(view.grid_shape, periods, strict=True)
    ]
    header_width = len(_format_row_header(view, row_count - 1, cell_style)) + 1
    header_height = 1 + bool(cell_style.has_headings and view.format_nested_header(1, 0))
    return Size(
        header_width + column_count * (cell_style.min_width + 2) + separator_counts[1],
        header_height + row_count * cell_style.height + separator_counts[0],
    )


def list_cell_styles(view: TableView) -> list[CellStyle]:
    """Return the possible cell styles of `view`, largest first.

    A large table has only the smallest.
    """
    row_count, column_count = view.grid_shape
    if max(row_count, column_count) > MAX_SMALL_EXTENT:
        return [CellStyle(min_width=DEFAULT_LABEL_WIDTH)]
    labels = view.render_window(
        to_index_array(range(row_count)), to_index_array(range(column_count))
    ).get_labels()
    label_width = max(
        len(view.format_column_label(column_count - 1)),
        *(len(label) for row in labels for label in row),
    )
    if not view.is_coordinate_grid:
        return [CellStyle(min_width=label_width)]

    def format_flat_coordinate(row: int, column: int) -> str:
        return format_tuple(view.to_coordinate(row, column))

    nested_width, flat_width = (
        max(label_width, len(formatter(row_count - 1, column_count - 1)))
        for formatter in (view.format_cell_caption, format_flat_coordinate)
    )
    heading_width = max(label_width, len(view.format_nested_header(1, column_count - 1)))
    return [
        CellStyle(4, nested_width + 4, view.format_cell_caption),
        CellStyle(2, nested_width, view.format_cell_caption),
        CellStyle(4, max(flat_width, heading_width) + 2, format_flat_coordinate, has_headings=True),
        CellStyle(2, max(flat_width, heading_width), format_flat_coordinate, has_headings=True),
        CellStyle(1, heading_width, has_headings=True),
        CellStyle(min_width=label_width),
    ]


class CellFrame:
    """One rendering of the cells of `view` that fit on `canvas`, from the top-left cell `corner`.

    Cells are never partly shown, and labels are never truncated. `rows` and `columns` are the
    visible ranges.
    """

    def __init__(
        self, view: TableView, canvas: GridCanvas, corner: GridPosition, cell_style: CellStyle
    ) -> None:
        self.view, self.canvas, self.cell_style = view, canvas, cell_style
        (top, left), (row_count, column_count), periods = (
            corner,
            view.grid_shape,
            view.border_periods,
        )
        self._header_height = 1 + bool(cell_style.has_headings and view.format_nested_header(1, 0))
        row_slots = _fit_slots(
            top, row_count, periods[0], canvas.height - self._header_height, cell_style.height
        )
        self._row_by_line = [
            slot for slot in row_slots for _ in range(1 if slot is None else cell_style.height)
        ]
        self.rows = range(top, (self._row_by_line[-1] or 0) + 1)
        self.header_width = (
            max(len(_format_row_header(view, row, cell_style)) for row in (top, self.rows[-1])) + 1
        )
        self.label_width = cell_style.min_width
        while True:
            available_width = canvas.width - self.header_width
            self._column_slots = _fit_slots(
                left, column_count, periods[1], available_width, self.label_width + 2
            )
            self.columns = range(left, (self._column_slots[-1] or 0) + 1)
            colors, get_labels = view.render_window(
                to_index_array(self.rows), to_index_array(self.columns)
            )
            self._labels, self._colors = get_labels(), colors.tolist()
            required_width = max(
                len(view.format_column_label(self.columns[-1])),
                *(max(map(len, row)) for row in self._labels),
            )
            if required_width <= self.label_width:
                break
            self.label_width = required_width
        self._is_too_narrow = self.header_width + self.label_width + 1 > canvas.width
        self._muted_style = canvas.base_style + get_text_style("muted", canvas.is_dark)
        self._selected_columns: dict[int | None, frozenset[int]] = {}  # by row

    def mark_selection(self, mask: WindowMask | None, cursor: GridPosition) -> None:
        """Draw the cells of `mask` as selected. Only an overview needs `cursor`."""
        self._selected_columns = {}
        if mask:
            columns = to_index_array(self.columns)
            is_selected = mask(to_index_array(self.rows), columns)
            self._selected_columns = {
                self.rows[index]: frozenset(columns[is_selected[index]].tolist())
                for index in np.flatnonzero(is_selected.any(axis=1))
            }

    def _align_label(self, text: str) -> str:
        return (
            text.center(self.label_width)
            if self.cell_style.format_caption
            else text.rjust(self.label_width)
        )

    def _format_column_header(self, y: int) -> str:
        """Return header line `y`: the column labels for 0, and the column coordinates for 1."""
        row_count, column_count = self.view.grid_shape
        scroll_arrows = ("↓" if self.rows.stop < row_count else "") + (
            "→" if self.columns.stop < column_count else ""
        )
        format_column = (
            partial(self.view.format_nested_header, 1) if y else self.view.format_column_label
        )
        headers = (
            " " if column is None else f" {self._align_label(format_column(column))} "
            for column in self._column_slots
        )
        return scroll_arrows.ljust(self.header_width) + "".join(headers)

    def get_line_key(self, y: int, cursor: GridPosition | None) -> Hashable:
        """Return a key that changes whenever `cursor` or the selection changes line `y`."""
        line = y - self._header_height
        row = self._row_by_line[line] if 0 <= line < len(self._row_by_line) else None
        return y, cursor if cursor and cursor[0] == row else None, self._selected_columns.get(row)

    def render_line(self, y: int, cursor: GridPosition | None) -> Strip:
        return Strip(self.render_segments(y, cursor))

    def render_segments(self, y: int, cursor: GridPosition | None) -> list[Segment]:
        """Return the segments of line `y`, padded or cropped to the width of the canvas."""
        runs, remaining_width = self._build_style_runs(y, cursor), self.canvas.width
        segments = []
        for text, style in (*runs, (" " * remaining_width, self.canvas.base_style)):
            segments.append(Segment(text[:remaining_width], style))
            if (remaining_width := remaining_width - len(text)) <= 0:
                break
        return segments

    def _build_style_runs(self, y: int, cursor: GridPosition | None) -> Sequence[Sequence[Any]]:
        """Return line `y` as (text, style) pairs, with adjacent cells of the same style merged."""
        muted_style = self._muted_style
        if y < self._header_height:
            return [(self._format_column_header(y), muted_style)]
        if y - self._header_height >= len(self._row_by_line):
            return []
        row = self._row_by_line[y - self._header_height]
        if row is None:
            separator = (
                "┼" if column_index is None else "─" * (self.label_width + 2)
                for column_index in self._column_slots
            )
            return [(" " * self.header_width + "".join(separator), muted_style)]
        if self._is_too_narrow:
            return [("too narrow", muted_style)]
        # In a tall cell, the label is on line 0 and the caption on line 1.
        line_in_cell = y - self.get_row_line(row) - (self.cell_style.height - 1) // 2
        texts, format_caption = self._labels[row - self.rows.start], self.cell_style.format_caption
        if line_in_cell:
            texts = [
                format_caption(row, column_index) if format_caption and line_in_cell == 1 else ""
                for column_index in self.columns
            ]
        styles = get_cell_styles(
            self.canvas.base_style, self.canvas.is_dark, is_faint=bool(line_in_cell)
        )
        if self.canvas.is_dimmed:
            styles = [muted_style] * len(styles)
        align, width = str.center if format_caption else str.rjust, self.label_width
        cells = zip(texts, self._colors[row - self.rows.start], strict=True)
        cursor_column = cursor[1] if cursor and cursor[0] == row else None
        row_header = "" if line_in_cell else _format_row_header(self.view, row, self.cell_style)
        selected_columns = self._selected_columns.get(row, ())
        selection_style = (
            muted_style
            if self.canvas.is_dimmed
            else get_selection_style(self.canvas.base_style, self.canvas.is_dark)
        )
        # fewer segments render faster
        run: list[Any] = [f"{row_header:>{self.header_width - 1}} ", muted_style]
        runs = [run]
        for column in self._column_slots:
            if column is None:
                text, style = "│", muted_style
            else:
                label, color = next(cells)
                text, style = f" {align(label, width)} ", styles[color]
                if column in selected_columns:
                    text, style = text if line_in_cell else f"‹{text[1:-1]}›", selection_style
                if column == cursor_column:
                    text, style = text if line_in_cell else f"[{text[1:-1]}]", style + _CURSOR_STYLE
            if run[1] is style:
                run[0] += text
            else:
                runs.append(run := [text, style])
        return runs

    def get_row_line(self, row: int) -> int:
        """Return the y of the first line of the visible `row`."""
        return self._row_by_line.index(row) + self._header_height

    def find_cell_at(self, x: int, y: int) -> GridPosition | None:
        """Return the row and column of the cell at the canvas position (`x`, `y`), or None."""
        y, x = y - self._header_height, x - self.header_width
        row = self._row_by_line[y] if 0 <= y < len(self._row_by_line) else None
        for column in self._column_slots:
            slot_width = 1 if column is None else self.label_width + 2
            if 0 <= x < slot_width:
                return None if row is None or column is None else (row, column)
            x -= slot_width
        return None

    def find_nearest_cell(self, x: int, y: int) -> GridPosition:
        """Return the cell at or before (`x`, `y`), or past an edge, the next cell beyond it."""
        column_by_x = [
            slot
            for slot in self._column_slots
            for _ in range(1 if slot is None else self.label_width + 2)
        ]
        return (
            _find_nearest_index(self._row_by_line, y - self._header_height, self.rows),
            _find_nearest_index(column_by_x, x - self.header_width, self.columns),
        )


def _find_nearest_index(slots: Sequence[int | None], position: int, visible: range) -> int:
    """Return the index in `slots` at or before `position`, or the one just outside `visible`."""
    if not 0 <= position < len(slots):
        return visible.start - 1 if position < 0 else visible.stop
    return next(slot for slot in slots[position::-1] if slot is not None)


@lru_cache(maxsize=8192)
def _get_half_block_style(
    upper_color: int, lower_color: int, base_style: Style, is_dark: bool
) -> Style:
    """Return the style of a `▀` from the palette indices of its two halves."""
    colors = [*palette.get_background_colors(is_dark), palette.SELECTION_COLORS[not is_dark][1]]
    return base_style + Style(
        color=colors[upper_color] or base_style.bgcolor, bgcolor=colors[lower_color]
    )


class OverviewFrame:
    """One rendering of `rows` and `columns` of `view`, scaled to fit `canvas`.

    Each half block is a pixel with the color of one sampled cell.
    """

    def __init__(self, view: TableView, canvas: GridCanvas, rows: range, columns: range) -> None:
        self.canvas, self.rows, self.columns = canvas, rows, columns
        pixel_counts = (2 * canvas.height, canvas.width)
        magnification = max(min(pixel_counts[0] // len(rows), pixel_counts[1] // len(columns)), 1)
        self._sampled_indices = [
            [
                axis_range.start + pixel * len(axis_range) // sample_count
                for pixel in range(sample_count)
            ]
            for axis_range, max_count in zip((rows, columns), pixel_counts, strict=True)
            for sample_count in [min(len(axis_range) * magnification, max_count)]
        ]
        colors = view.render_window(*map(np.array, self._sampled_indices)).color_ids
        # a rank-1 table has one row
        self._cell_colors = np.broadcast_to(colors, tuple(map(len, self._sampled_indices)))
        self.mark_selection(None, (0, 0))

    def mark_selection(self, mask: WindowMask | None, cursor: GridPosition) -> None:
        """Draw the cells of `mask` as selected.

        The row and the column of `cursor` are always sampled, so that a thin selection is visible.
        """
        colors = self._cell_colors
        if mask:
            samples = [np.array(indices) for indices in self._sampled_indices]
            for axis, index in enumerate(cursor):
                samples[axis][self._find_pixel(axis, index)] = index
            colors = np.where(mask(*samples), _SELECTED_COLOR, colors)
        self._colors = [*colors.tolist(), [palette.NO_COLOR] * len(self._sampled_indices[1])]

    @property
    def cells_per_pixel(self) -> GridPosition:
        """The number of rows and of columns that one pixel covers, rounded up."""
        row_step, column_step = (
            -(-len(axis_range) // len(samples))
            for axis_range, samples in zip(
                (self.rows, self.columns), self._sampled_indices, strict=True
            )
        )
        return row_step, column_step

    def _find_pixel(self, axis: int, index: int) -> int:
        """Return the pixel that covers the cell `index` along `axis`."""
        return max(int(np.searchsorted(self._sampled_indices[axis], index, side="right")) - 1, 0)

    def get_row_line(self, row: int) -> int:
        return self._find_pixel(0, row) // 2

    def render_line(self, y: int, cursor: GridPosition | None) -> Strip:
        canvas = self.canvas
        if 2 * y >= len(self._sampled_indices[0]):
            return Strip([])
        color_pairs = list(zip(*self._colors[2 * y : 2 * y + 2], strict=True))
        if canvas.is_monochrome or canvas.is_dimmed:
            style = canvas.base_style + get_text_style("muted", canvas.is_dark)
            segments = [
                Segment(_SELECTED_SHADE, canvas.base_style)
                if _SELECTED_COLOR in (upper, lower)
                else Segment(_SHADES[upper % 4] if upper else " ", style)
                for upper, lower in color_pairs
            ]
        else:
            segments = [
                Segment("▀", _get_half_block_style(*pair, canvas.base_style, canvas.is_dark))
                for pair in color_pairs
            ]
        if cursor and self.get_row_line(cursor[0]) == y:
            segments[self._find_pixel(1, cursor[1])] = Segment(
                "+", canvas.base_style + _CURSOR_STYLE
            )
        return Strip(segments).simplify()

    def find_cell_at(self, x: int, y: int) -> GridPosition | None:
        """Return the cell sampled by the upper half of the character at (`x`, `y`), or None."""
        rows, columns = self._sampled_indices
        return (rows[2 * y], columns[x]) if 2 * y < len(rows) and x < len(columns) else None

    def find_nearest_cell(self, x: int, y: int) -> GridPosition:
        """Return the cell sampled at (`x`, `y`), or past an edge, the next cell beyond it."""
        rows, columns = self._sampled_indices
        return (
            _find_nearest_index(rows, 2 * y, self.rows),
            _find_nearest_index(columns, x, self.columns),
        )
