"""`Table`, the base of layouts, tile views and rasters: a lazily computed array of cells."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from layouts.core import limits
from layouts.core.arrays import BoolArray
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import IntTuple, depth, split_index, unflatten
from layouts.core.notebook_repr import NotebookRepr

type IntArray = np.ndarray[Any, np.dtype[Any]]
CHUNK_CELLS = 1 << 16  # small enough that a formula's temporaries stay in the CPU cache


class Table(NotebookRepr, ABC):
    """A mapping from a coordinate, one index for each top-level mode, to a cell."""

    @property
    @abstractmethod
    def extents(self) -> tuple[int, ...]:
        """The size of each top-level mode."""

    @abstractmethod
    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        """Return the cells at `coordinate`: one index array per mode, broadcast together.

        Padding cells are masked. Cells with several components add a last axis.
        """

    @property
    def profile(self) -> IntTuple:
        """The nesting of a cell's components. It is an integer unless cells are coordinates."""
        return 0

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def rank(self) -> int:
        return len(self.extents)

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The (row count, column count) of the 2-D display.

        Mode 0 indexes the rows, and the other modes the columns. A table of rank 1 is one row.
        """
        row_count = self.extents[0] if self.rank > 1 else 1
        return row_count, self.size // row_count

    def get_cell(self, coordinate: Sequence[int]) -> Any:
        """Return the cell at `coordinate` as an int, a nested tuple, or None for padding."""
        return self.unflatten_cell(
            self.evaluate_at([np.array([index]) for index in coordinate]).tolist()[0]
        )

    def unflatten_cell(self, cell: Any) -> Any:
        """Return `cell`, an item of `tolist()`, with its components nested like `profile`."""
        if not isinstance(cell, list):
            return cell
        return None if None in cell else unflatten(cell, self.profile)

    def make_grid_coordinate(self, rows: IntArray, columns: IntArray) -> list[IntArray]:
        """Return the index arrays for `evaluate_at` that select `rows` and `columns`."""
        if self.rank == 1:
            return [columns[None, :]]
        return [rows[:, None], *split_index(columns[None, :], self.extents[1:])]

    def table(self, rows: range | None = None, columns: range | None = None) -> IntArray:
        """Return the cells in `rows` and `columns` (all by default) as `table[row][column]`."""
        rows, columns = clip_window(self.grid_shape, rows, columns)
        cells = self.evaluate_at(
            self.make_grid_coordinate(to_index_array(rows), to_index_array(columns))
        )
        if depth(self.profile) < 2:
            return cells
        nested_cells = np.empty(cells.shape[:2], dtype=object)
        for row, column in np.ndindex(nested_cells.shape):
            nested_cells[row, column] = to_nested_lists(
                self.unflatten_cell(cells[row, column].tolist())
            )
        return nested_cells


def clip_window(
    grid_shape: tuple[int, int], rows: range | None, columns: range | None
) -> tuple[range, range]:
    """Return `rows` and `columns` clipped to `grid_shape`. None selects the whole axis.

    Raise `LayoutError` if the window is empty or exceeds the export limit.
    """
    window = []
    for requested, extent, axis_name in zip(
        (rows, columns), grid_shape, ("rows", "columns"), strict=True
    ):
        requested = range(extent) if requested is None else requested
        if requested.step < 1 or not 0 <= requested.start < min(requested.stop, extent):
            raise LayoutError(
                f"the window's {axis_name} {requested.start}:{requested.stop} select none of the "
                f"table's {axis_name} 0:{extent}"
            )
        window.append(range(requested.start, min(requested.stop, extent), requested.step))
    limits.require_cell_limit(
        math.prod(map(len, window)),
        limits.MAX_EXPORT_CELLS,
        "one table",
        "select a window with --window",
    )
    return window[0], window[1]


def to_nested_lists(tree: Any) -> Any:
    return [to_nested_lists(branch) for branch in tree] if isinstance(tree, tuple) else tree


def to_index_array(index_range: range) -> IntArray:
    # arange(start, stop, step) computes its length in floating point, which is inexact for large
    # values.
    return index_range.start + index_range.step * np.arange(len(index_range), dtype=np.int64)


def broadcast_cells(cells: Any, coordinate: Sequence[IntArray]) -> IntArray:
    """Return `cells`, which may not depend on every mode, at the full shape of `coordinate`."""
    shape = np.broadcast_shapes(*{np.shape(index) for index in coordinate})
    return np.asarray(cells) if np.shape(cells) == shape else np.full(shape, cells, dtype=np.int64)


def iter_chunks(extents: Sequence[int], chunk_size: int = CHUNK_CELLS) -> Iterator[list[IntArray]]:
    """Yield every coordinate of `extents` in row-major order (last mode fastest).

    Each chunk is a list of 2-D index arrays for `Table.evaluate_at`, with at most `chunk_size`
    cells.
    """
    split = max(len(extents) - 1, 0)
    while split > 0 and math.prod(extents[split - 1 :]) <= chunk_size:
        split -= 1
    if split == 0 and len(extents) > 1:
        split = 1  # keep two axes, so that work on one mode is not repeated for each cell
    row_extents, column_extents = extents[:split][::-1], extents[split:][::-1]
    row_count, column_count = math.prod(row_extents), math.prod(column_extents)
    rows_per_chunk = max(chunk_size // column_count, 1)
    for first_row in range(0, row_count, rows_per_chunk):
        row_coordinate = split_index(
            to_index_array(range(first_row, min(first_row + rows_per_chunk, row_count)))[:, None],
            row_extents,
        )[::-1]
        for first_column in range(0, column_count, chunk_size):
            columns = to_index_array(
                range(first_column, min(first_column + chunk_size, column_count))
            )[None, :]
            yield [*row_coordinate, *split_index(columns, column_extents)[::-1]]


def find_first_coordinate(mask: BoolArray, coordinate: Sequence[IntArray]) -> tuple[int, ...]:
    """Return the first coordinate of a chunk, in row-major order, at which `mask` is set."""
    mask = broadcast_cells(mask, coordinate)
    position = np.unravel_index(int(mask.argmax()), mask.shape)
    return tuple(int(np.broadcast_to(index, mask.shape)[position]) for index in coordinate)


def sort_unique(values: IntArray) -> IntArray:
    """Return the distinct `values` in ascending order, like `np.unique`.

    The hashing in `np.unique` takes up to ten times as long as this sort.
    """
    sorted_values = np.sort(values, axis=None)
    is_first = np.ones(len(sorted_values), bool)
    is_first[1:] = sorted_values[1:] != sorted_values[:-1]
    return sorted_values[is_first]
