"""Checks of an operation's result against its defining law."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from layouts.core import limits
from layouts.core.index_map import IndexMap
from layouts.core.int_tuple import format_tuple, prefix_product
from layouts.core.layout import Layout
from layouts.core.result import LawOutcome
from layouts.core.table import IntArray

MAX_EXHAUSTIVE_CELLS = 1 << 18
SAMPLE_CELLS = 1 << 13


def sample_indices(
    layout: Layout, max_exhaustive: int = MAX_EXHAUSTIVE_CELLS, sample_size: int = SAMPLE_CELLS
) -> IntArray:
    """Return every 1-D index of `layout`, or a sample if it exceeds `max_exhaustive` cells.

    The sample is seeded and ascending. In half of its `sample_size` draws, each mode is at or next
    to one of its ends, where carry errors appear.
    """
    if layout.size <= max_exhaustive:
        return np.arange(layout.size)
    limits.require_cell_limit(layout.size, 1 << 62, "an operation")
    rng = np.random.default_rng(0)
    extents = [extent for extent, _ in layout.leaves]
    boundary_indices = np.zeros(sample_size // 2, dtype=np.int64)
    for extent, index_stride in zip(extents, prefix_product(extents), strict=True):
        boundary_indices += index_stride * rng.choice(
            [0, min(1, extent - 1), extent - 1], len(boundary_indices)
        )
    uniform_indices = rng.integers(layout.size, size=sample_size // 2)
    return np.unique(np.concatenate([[0, layout.size - 1], boundary_indices, uniform_indices]))


def check_cells(
    law: str,
    result: Layout,
    expected_size: int,
    expected: Callable[[IntArray], IntArray],
    expected_template: str,
    expected_extents: tuple[int, ...] | None = None,
) -> LawOutcome:
    """Check the `law` that `result` has `expected_size` cells and maps i to `expected(i)`.

    Masked cells are exempt. `expected_template` names the expected cell in a counterexample, with
    `{i}` for the index. `expected_extents` are the required sizes of the top-level modes: the same
    cells in other rows and columns are a different table.
    """
    if result.size != expected_size:
        return LawOutcome(law, f"size(R) is {result.size}, not {expected_size}")
    if expected_extents is not None and result.extents != expected_extents:
        return LawOutcome(
            law,
            f"the modes of R have the sizes {format_tuple(result.extents)}, "
            f"not {format_tuple(expected_extents)}",
        )
    indices = sample_indices(result)
    actual_cells, expected_cells = result.evaluate_at_index(indices), expected(indices)
    if actual_cells.shape != expected_cells.shape:
        return LawOutcome(law, "the cells of R have the wrong number of components")
    differs = (
        np.ma.filled(actual_cells != expected_cells, False).reshape(len(indices), -1).any(axis=1)
    )
    if not differs.any():
        return LawOutcome(law, None, len(indices), expected_size)
    first_mismatch = int(differs.argmax())
    actual_text, expected_text = (
        format_tuple(result.unflatten_cell(cells[first_mismatch].tolist()))
        for cells in (actual_cells, expected_cells)
    )
    index = indices[first_mismatch]
    return LawOutcome(
        law,
        f"at i={index}, R({index}) = {actual_text} but "
        f"{expected_template.format(i=index)} = {expected_text}",
    )


def check_index_map(
    law: str,
    result: Layout,
    index_map: IndexMap,
    expected_template: str,
    expected_extents: tuple[int, ...] | None = None,
) -> LawOutcome:
    """Check the `law` that each cell of `result` is the operand's cell under `index_map`.

    Cells that map outside the operand are exempt. The other parameters are those of `check_cells`.
    """

    def compute_expected(index: IntArray) -> IntArray:
        operand_index = index_map.to_operand_index(index)
        cells = index_map.operand.evaluate_at_index(np.maximum(operand_index, 0))
        if operand_index.min() >= 0:
            return cells
        masked: IntArray = np.ma.masked_array(cells)
        masked[operand_index < 0] = np.ma.masked
        return masked

    return check_cells(
        law, result, index_map.size, compute_expected, expected_template, expected_extents
    )


def check_equal(law: str, actual: object, expected: object) -> LawOutcome:
    """Check the `law` that `actual` equals `expected`."""
    if actual == expected:
        return LawOutcome(law)
    return LawOutcome(law, f"expected {format_tuple(expected)}, got {format_tuple(actual)}")
