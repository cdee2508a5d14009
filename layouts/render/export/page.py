"""The content of an export: a window of a view, with a title and notes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from layouts.core.result import Result
from layouts.core.table import IntArray, to_index_array
from layouts.hardware.waves import Wave, get_assumed_wave
from layouts.render.text.summary import format_remarks, format_warnings
from layouts.render.views.base import TableView
from layouts.sheets.value_types import format_value

ROW_BLOCK_CELLS = 1 << 16


@dataclass(frozen=True)
class ExportPage:
    """The window of `rows` and `columns` of one `view` of `result`.

    `get_wave` returns the number of concurrent blocks, which the notes on a raster need.
    """

    result: Result[object]
    name: str | None  # the user's name or label for the result
    view: TableView
    rows: range
    columns: range
    is_dark: bool = False
    get_wave: Callable[[], Wave] = get_assumed_wave

    @property
    def title(self) -> str:
        text = format_value(self.result.value)
        return f"{self.name} = {text}" if self.name else text

    @property
    def warnings(self) -> list[str]:
        return format_warnings(self.result)

    @property
    def legend_lines(self) -> list[str]:
        """The plane's caption and the view's legend as one line, or no line if both are empty."""
        legend = " ".join(filter(None, (self.view.plane.caption, self.view.legend)))
        return [legend] if legend else []

    def format_notes(self) -> list[str]:
        """Return the lines that follow the grid: warnings, the legend and the result's remarks."""
        return [*self.warnings, *self.legend_lines, *format_remarks(self.result, self.get_wave)]

    def iter_row_blocks(self) -> Iterator[range]:
        """Return consecutive ranges of `rows`, each with about `ROW_BLOCK_CELLS` cells."""
        rows_per_block = max(ROW_BLOCK_CELLS // len(self.columns), 1)
        return (
            self.rows[start : start + rows_per_block]
            for start in range(0, len(self.rows), rows_per_block)
        )

    def iter_rendered_rows(self) -> Iterator[tuple[int, list[str], list[int]]]:
        """Yield the index, the labels and the palette indices of each row."""
        for block in self.iter_row_blocks():
            color_ids, get_labels = self.view.render_window(
                to_index_array(block), to_index_array(self.columns)
            )
            yield from zip(block, get_labels(), color_ids.tolist(), strict=True)

    def get_integer_cells(self, block: range) -> IntArray | None:
        """Return the rows in `block` as a 2-D array, or None if the view shows anything else."""
        if self.view.name not in ("offsets", "tiles", "waves"):
            return None
        coordinate = self.view.plane.to_coordinate(
            to_index_array(block)[:, None], to_index_array(self.columns)[None]
        )
        cells = self.view.table.evaluate_at(coordinate)
        return cells if type(cells) is np.ndarray and cells.ndim == 2 else None

    @cached_property
    def _border_periods(self) -> tuple[int, int]:
        return self.view.border_periods

    def has_border_before(self, axis: int, index: int) -> bool:
        """Return whether a tile border precedes row (`axis` 0) or column (`axis` 1) `index`."""
        period, first_index = self._border_periods[axis], (self.rows, self.columns)[axis].start
        return bool(period) and index % period == 0 and index != first_index

    def measure_label_width(self) -> int:
        """Return the width of the widest cell label or of the last column's header.

        Every row of a small page is measured. A large page is sampled at even intervals.
        """
        row_step = max(len(self.rows) * len(self.columns) // ROW_BLOCK_CELLS, 1)
        rows = to_index_array(self.rows[::-1][::row_step])
        columns = to_index_array(
            self.columns[::-1][:: max(len(self.columns) // ROW_BLOCK_CELLS, 1)]
        )
        labels = self.view.render_window(rows, columns).get_labels()
        return max(
            len(self.view.format_column_label(self.columns[-1])),
            *(max(map(len, row)) for row in labels),
        )

    def measure_row_label_width(self) -> int:
        """Return the width of the wider of the first and the last row label."""
        return max(len(self.view.format_row_label(row)) for row in (self.rows[0], self.rows[-1]))
