"""SVG and LaTeX export of pages, with the same colors and tile borders as the TUI."""

from __future__ import annotations

import html
import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence

from layouts.core.errors import LayoutError
from layouts.render.export.page import ExportPage
from layouts.render.views import palette

CHARACTER_WIDTH, LINE_HEIGHT = 8.0, 20  # in pixels, for 13-pixel monospace text
MIN_FONT_POINTS = 6
_TEX_SYMBOLS = {"≠": r"$\neq$", "·": r"$\cdot$", "✗": r"$\times$", "•": r"$\bullet$", " ": r"\ "}


class _PageGeometry:
    """The positions of one page's captions and cells, in pixels from its top left corner.

    `left`, `right`, `top` and `bottom` are the edges of the grid of cells.
    """

    def __init__(self, page: ExportPage) -> None:
        self.page = page
        self.cell_width = CHARACTER_WIDTH * (page.measure_label_width() + 1.5)
        self.left = CHARACTER_WIDTH * (page.measure_row_label_width() + 2)
        self.right = self.left + self.cell_width * len(page.columns)
        self.width = (
            max(self.right, CHARACTER_WIDTH * min(len(page.title) + 1, 72), 360) + CHARACTER_WIDTH
        )
        self.captions = [
            line
            for text in (page.title, *page.warnings, *page.legend_lines)
            for line in textwrap.wrap(text, int(self.width / CHARACTER_WIDTH) - 2)
        ]
        self.top = LINE_HEIGHT * (len(self.captions) + 1.5)
        self.bottom = self.top + LINE_HEIGHT * len(page.rows)

    def iter_boxes(self) -> Iterator[tuple[float, float, int]]:
        """Yield the top left corner and the palette index of each colored cell."""
        for row_index, (_, _, color_ids) in enumerate(self.page.iter_rendered_rows()):
            for column_index, color_id in enumerate(color_ids):
                if color_id != palette.NO_COLOR:
                    yield (
                        self.left + column_index * self.cell_width,
                        self.top + row_index * LINE_HEIGHT,
                        color_id,
                    )

    def iter_texts(self) -> Iterator[tuple[float, float, bool, str]]:
        """Yield `(x, y, is_right_aligned, text)` for each caption, header and cell label.

        `y` is the middle of the line, and `x` is the right end of right-aligned text.
        """
        for line_index, caption in enumerate(self.captions):
            yield CHARACTER_WIDTH, LINE_HEIGHT * (line_index + 0.75), False, caption
        right_edges = [
            self.left + self.cell_width * (column_index + 1) - 5
            for column_index in range(len(self.page.columns))
        ]
        for x, column in zip(right_edges, self.page.columns, strict=True):
            yield x, self.top - LINE_HEIGHT / 2, True, self.page.view.format_column_label(column)
        for row_index, (row, labels, _) in enumerate(self.page.iter_rendered_rows()):
            y = self.top + LINE_HEIGHT * (row_index + 0.5)
            yield self.left - 5, y, True, self.page.view.format_row_label(row)
            yield from ((x, y, True, label) for x, label in zip(right_edges, labels, strict=True))

    def iter_borders(self) -> Iterator[tuple[float, float, float, float]]:
        """Yield the two endpoints of each tile border and of each outer edge of the grid."""
        page = self.page
        border_rows = [
            index for index, row in enumerate(page.rows) if page.has_border_before(0, row)
        ]
        border_columns = [
            index for index, column in enumerate(page.columns) if page.has_border_before(1, column)
        ]
        for y in (self.top + LINE_HEIGHT * index for index in (0, *border_rows, len(page.rows))):
            yield self.left, y, self.right, y
        for x in (
            self.left + self.cell_width * index for index in (0, *border_columns, len(page.columns))
        ):
            yield x, self.top, x, self.bottom


class _Figure:
    """Pages side by side, above footer lines that apply to all of them."""

    def __init__(self, pages: Sequence[ExportPage], footer: Sequence[str]) -> None:
        self.geometries, self.is_dark = [*map(_PageGeometry, pages)], pages[0].is_dark
        *self.x_offsets, self.width = itertools.accumulate(
            (geometry.width for geometry in self.geometries), initial=0.0
        )
        bottom = max(geometry.bottom for geometry in self.geometries)
        line_length = int(self.width / CHARACTER_WIDTH) - 2
        lines = [line for text in footer for line in textwrap.wrap(text, line_length)]
        self.footer = [
            (CHARACTER_WIDTH, bottom + LINE_HEIGHT * line_number, False, line)
            for line_number, line in enumerate(lines, 1)
        ]
        self.height = bottom + LINE_HEIGHT * (len(lines) + 0.5)

    def iter_boxes(self) -> Iterator[tuple[float, float, float, int]]:
        """Yield `(x, y, width, color_id)` for each colored cell of every page."""
        for x_offset, geometry in zip(self.x_offsets, self.geometries, strict=True):
            yield from (
                (x_offset + x, y, geometry.cell_width, color_id)
                for x, y, color_id in geometry.iter_boxes()
            )

    def iter_texts(self) -> Iterator[tuple[float, float, bool, str]]:
        """Yield `(x, y, is_right_aligned, text)` for the text of every page and of the footer."""
        for x_offset, geometry in zip(self.x_offsets, self.geometries, strict=True):
            yield from (
                (x_offset + x, y, is_right_aligned, text)
                for x, y, is_right_aligned, text in geometry.iter_texts()
            )
        yield from self.footer

    def iter_borders(self) -> Iterator[tuple[float, float, float, float]]:
        """Yield the two endpoints of each border of every page."""
        for x_offset, geometry in zip(self.x_offsets, self.geometries, strict=True):
            yield from (
                (x_offset + x, y, x_offset + x_end, y_end)
                for x, y, x_end, y_end in geometry.iter_borders()
            )


def render_svg(*pages: ExportPage, footer: Sequence[str] = ()) -> Iterator[str]:
    """Yield an SVG document with `pages` side by side, above the lines of `footer`."""
    figure = _Figure(pages, footer)
    backgrounds, text_color = (
        palette.get_background_colors(figure.is_dark),
        palette.get_text_color(figure.is_dark),
    )
    size = f'width="{figure.width:.0f}" height="{figure.height:.0f}"'
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-size="13" '
        f'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" fill="{text_color}">\n'
        f'<rect {size} fill="{"#1e1e1e" if figure.is_dark else "#ffffff"}"/>\n'
    )
    for x, y, width, color_id in figure.iter_boxes():
        box = f'x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{LINE_HEIGHT}"'
        yield f'<rect {box} fill="{backgrounds[color_id]}"/>\n'
    for x, y, is_right_aligned, text in figure.iter_texts():
        anchor = ' text-anchor="end"' if is_right_aligned else ""
        yield f'<text x="{x:.0f}" y="{y + 4.5:.1f}"{anchor}>{html.escape(text)}</text>\n'
    path = "".join("M{:.0f} {:.0f}L{:.0f} {:.0f}".format(*line) for line in figure.iter_borders())
    yield (
        f'<path d="{path}" stroke="{text_color}" stroke-width="1.5" stroke-linecap="square"/>\n'
        "</svg>\n"
    )


def _escape_tex(text: str) -> str:
    """Return `text` with each character that TeX would interpret replaced by its code.

    A non-ASCII character outside `_TEX_SYMBOLS` becomes `[U+XXXX]`, because plain LaTeX supports
    few of them.
    """

    def escape_match(match: re.Match[str]) -> str:
        symbol = match[0]
        if symbol in _TEX_SYMBOLS:
            return _TEX_SYMBOLS[symbol]
        return rf"\symbol{{{ord(symbol)}}}" if "!" <= symbol <= "~" else f"[U+{ord(symbol):04X}]"

    return re.sub(r"[^A-Za-z0-9(),.:;=+*/@\[\]-]", escape_match, text)


def render_latex(*pages: ExportPage, footer: Sequence[str] = ()) -> Iterator[str]:
    """Yield a standalone LaTeX document with `pages` side by side, in the light palette.

    Its `picture` environment can be pasted into any document that loads xcolor. Raise LayoutError
    if it would fit TeX's largest page only with a font below `MIN_FONT_POINTS`.
    """
    figure, backgrounds = _Figure(pages, footer), palette.get_background_colors(is_dark=False)
    height, page = figure.height, pages[-1]
    # TeX's maximum length is 16383 pt
    points_per_pixel = min(0.65, 16000 / max(figure.width, height))
    if 15 * points_per_pixel < MIN_FONT_POINTS:
        raise LayoutError(
            f"a {len(page.rows)}x{len(page.columns)} table fits TeX's largest page only with a "
            f"font under {MIN_FONT_POINTS} pt; pass --window, or export SVG"
        )
    yield (
        "\\documentclass{standalone}\n\\usepackage{xcolor}\n\\begin{document}\n"
        f"{{\\setlength{{\\unitlength}}{{{points_per_pixel:.4f}pt}}\\linethickness{{1pt}}"
        f"\\fontsize{{{15 * points_per_pixel:.2f}}}{{{LINE_HEIGHT * points_per_pixel:.2f}}}"
        "\\ttfamily%\n"
        f"\\begin{{picture}}({figure.width:.0f},{height:.0f})\n"
    )
    for x, y, width, color_id in figure.iter_boxes():
        rule = f"\\rule{{{width:.0f}\\unitlength}}{{{LINE_HEIGHT}\\unitlength}}"
        color = f"\\textcolor[HTML]{{{str(backgrounds[color_id])[1:].upper()}}}"
        yield f"\\put({x:.0f},{height - y - LINE_HEIGHT:.0f}){{{color}{{{rule}}}}}\n"
    for x, y, is_right_aligned, text in figure.iter_texts():
        command = "\\llap" if is_right_aligned else "\\rlap"
        yield f"\\put({x:.0f},{height - y - 4.5:.1f}){{{command}{{{_escape_tex(text)}}}}}\n"
    for x, y, x_end, y_end in figure.iter_borders():
        direction = f"(1,0){{{x_end - x:.0f}}}" if y == y_end else f"(0,-1){{{y_end - y:.0f}}}"
        yield f"\\put({x:.0f},{height - y:.0f}){{\\line{direction}}}\n"
    yield "\\end{picture}}\n\\end{document}\n"
