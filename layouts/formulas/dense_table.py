"""A table that stores every cell in an array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layouts.core.errors import LayoutError, NoLayoutError
from layouts.core.limits import INT64_MAX
from layouts.core.table import IntArray, Table


@dataclass(frozen=True, eq=False)
class DenseTable(Table):
    """A table backed by the array `cells`, with one axis for each top-level mode."""

    cells: IntArray

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(self.cells.shape)

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        return np.asarray(self.cells[tuple(coordinate)])


def make_dense_table(rows: Any) -> DenseTable:
    """Return the table of `rows`, an array or nested lists of 64-bit integers.

    A single row gives rank 1, as in `Table.table`.
    """
    if np.ma.is_masked(rows):
        raise NoLayoutError("no layout exists for this mapping: some cells have no offset")
    try:
        cells = np.asarray(rows)
    except ValueError:
        raise LayoutError("the rows of the table differ in length") from None
    if cells.ndim == 0 or cells.size == 0:
        raise LayoutError("the table has no cells")
    has_exact_floats = cells.dtype.kind == "f" and (np.abs(cells) < 2**53).all()
    if not (cells.dtype.kind in "iu" or (has_exact_floats and (cells == np.floor(cells)).all())):
        raise LayoutError("each cell of the table must be a signed 64-bit integer")
    if int(cells.max()) > INT64_MAX:
        raise LayoutError(f"the offset {cells.max()} exceeds the signed 64-bit range")
    cells = cells.astype(np.int64, copy=False)
    return DenseTable(cells[0] if cells.ndim == 2 and len(cells) == 1 else cells)
