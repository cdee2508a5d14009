"""The view of a validation, in which each mismatch shows both values."""

from __future__ import annotations

import numpy as np

from layouts.core.table import IntArray
from layouts.formulas.comparison import compute_mismatch_mask
from layouts.formulas.validation import Validation
from layouts.render.views import palette
from layouts.render.views.base import RenderedCells, TableView
from layouts.render.views.plane import Coordinate, GridPlane


class CheckView(TableView):
    """A view of a validation's actual table, with the expected value beside each mismatch."""

    name = "check"

    def __init__(self, validation: Validation, plane: GridPlane) -> None:
        super().__init__(validation.actual, plane)
        self.validation = validation
        self.expected_view = TableView(validation.expected, plane)
        self.legend = "" if validation.ok else "mismatches show actual≠expected"

    def render_cells(self, coordinate: list[IntArray]) -> RenderedCells:
        actual = super().render_cells(coordinate)
        differs = compute_mismatch_mask(self.table, self.expected_view.table, coordinate)

        def get_labels() -> list[list[str]]:
            labels, expected = actual.get_labels(), self.expected_view
            expected_labels = expected.format_labels(expected.table.evaluate_at(coordinate))
            for row, column in np.argwhere(differs).tolist():
                labels[row][column] += f"≠{expected_labels[row][column]}"
            return labels

        return RenderedCells(np.where(differs, palette.ERROR_COLOR, actual.color_ids), get_labels)

    def describe_coordinate(self, coordinate: Coordinate) -> list[str]:
        actual, expected = (
            self.format_value(table.get_cell(coordinate))
            for table in (self.table, self.expected_view.table)
        )
        verdict = (
            "as expected" if actual == expected else f"MISMATCH: expected {expected}, got {actual}"
        )
        first_line, *other_lines = super().describe_coordinate(coordinate)
        return [f"{first_line}   {verdict}", *other_lines]
