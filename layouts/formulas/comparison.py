"""Cell-by-cell comparison of two tables, in chunks that bound memory use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from layouts.core import limits
from layouts.core.arrays import BoolArray
from layouts.core.context import ProgressCallback
from layouts.core.int_tuple import format_coordinate, format_tuple, split_index, to_linear_index
from layouts.core.table import (
    CHUNK_CELLS,
    IntArray,
    Table,
    broadcast_cells,
    find_first_coordinate,
    iter_chunks,
)


class Mismatch(NamedTuple):
    """A `coordinate` at which two tables differ, with both cells. None is padding."""

    coordinate: tuple[int, ...]
    expected: Any
    actual: Any

    def __str__(self) -> str:
        expected, actual = ("nothing" if cell is None else format_tuple(cell) for cell in self[1:])
        return f"at {format_coordinate(self.coordinate)}: expected {expected}, got {actual}"


def compare_cells(actual: IntArray, expected: IntArray, has_components: bool) -> BoolArray:
    """Return a mask of where the arrays `actual` and `expected` differ.

    Padding equals only padding. If `has_components` is set, the last axis has a cell's components.
    """
    differs: BoolArray = np.asarray(actual) != np.asarray(expected)
    if type(actual) is not np.ndarray or type(expected) is not np.ndarray:
        actual_padding, expected_padding = np.ma.getmaskarray(actual), np.ma.getmaskarray(expected)
        differs = np.where(
            actual_padding | expected_padding, actual_padding != expected_padding, differs
        )
    return np.asarray(differs.any(axis=-1)) if has_components else differs


def compute_mismatch_mask(
    actual: Table, expected: Table, coordinate: Sequence[IntArray]
) -> BoolArray:
    """Return a mask of where the tables `actual` and `expected` differ at `coordinate`."""
    has_components = isinstance(actual.profile, tuple)
    return compare_cells(
        actual.evaluate_at(coordinate), expected.evaluate_at(coordinate), has_components
    )


def iter_mismatches(
    actual: Table, expected: Table, progress: ProgressCallback | None = None
) -> Iterator[tuple[int, Mismatch]]:
    """Yield the mismatch count and the first mismatch of each chunk that differs.

    `actual` and `expected` are compared in row-major order.
    """
    limits.require_cell_limit(actual.size, limits.MAX_CHECK_CELLS, "one check")
    done_count = 0
    for coordinate in iter_chunks(actual.extents):
        actual_cells, expected_cells = (
            actual.evaluate_at(coordinate),
            expected.evaluate_at(coordinate),
        )
        mask = compare_cells(actual_cells, expected_cells, isinstance(actual.profile, tuple))
        if mismatch_count := int(np.count_nonzero(mask)):
            first_position = np.unravel_index(int(mask.argmax()), mask.shape)
            cells = (
                actual.unflatten_cell(chunk[first_position].tolist())
                for chunk in (expected_cells, actual_cells)
            )
            yield mismatch_count, Mismatch(find_first_coordinate(mask, coordinate), *cells)
        done_count += mask.size
        if progress:
            progress(done_count, actual.size)


def find_next_mismatch(
    actual: Table,
    expected: Table,
    start_coordinate: Sequence[int],
    progress: ProgressCallback | None = None,
) -> tuple[int, ...] | None:
    """Return the next coordinate after `start_coordinate` at which the tables differ.

    The search is in row-major order and wraps around. Return None if the tables are equal.
    """
    extents = actual.extents
    start = 1 + to_linear_index(start_coordinate[::-1], extents[::-1])
    for done_count in range(0, actual.size, CHUNK_CELLS):
        row_major_indices = (
            start + done_count + np.arange(min(CHUNK_CELLS, actual.size - done_count))
        ) % actual.size
        coordinate = split_index(row_major_indices, extents[::-1])[::-1]
        mask = broadcast_cells(compute_mismatch_mask(actual, expected, coordinate), coordinate)
        if mask.any():
            return find_first_coordinate(mask, coordinate)
        if progress:
            progress(done_count, actual.size)
    return None
