"""The table of export formats."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from layouts.core import limits
from layouts.render.export import graphics, tables
from layouts.render.export.page import ExportPage


class ExportFormat(NamedTuple):
    """An export format: its title, file suffix, writer and maximum number of cells."""

    title: str
    suffix: str
    write: Callable[[ExportPage], Iterator[str]]
    max_cells: int = limits.MAX_EXPORT_CELLS

    def require_window_fits(self, rows: range, columns: range) -> None:
        """Raise LayoutError if the window of `rows` and `columns` exceeds `max_cells`."""
        cell_count = len(rows) * len(columns)
        limits.require_cell_limit(
            cell_count, self.max_cells, f"one {self.title} export", "pass --window"
        )


EXPORT_FORMATS = {
    "text": ExportFormat("text", ".txt", tables.render_text),
    "markdown": ExportFormat("Markdown", ".md", tables.render_markdown),
    "csv": ExportFormat("CSV", ".csv", tables.render_csv),
    "json": ExportFormat("JSON", ".json", tables.render_json),
    "svg": ExportFormat("SVG", ".svg", graphics.render_svg, limits.MAX_IMAGE_CELLS),
    "latex": ExportFormat("LaTeX", ".tex", graphics.render_latex, limits.MAX_LATEX_CELLS),
}
