"""Inference of the simplest layout that produces a table.

Along one mode, a layout advances by a constant stride up to its first extent, and the cells at
multiples of that extent form a layout again. The coalesced layout can therefore be derived from the
table's edges, the cells at which all modes but one are 0. It is the only candidate: if it differs
at any cell, no layout exists. A swizzle is its own inverse, so each swizzle is tested by applying
it to the table and deriving a layout from the edges again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from layouts.core import limits
from layouts.core.context import ProgressCallback
from layouts.core.errors import LayoutError, NoLayoutError
from layouts.core.int_tuple import format_coordinate
from layouts.core.layout import Layout, concatenate_layouts, make_flat_layout
from layouts.core.swizzle import Swizzle, iter_swizzles
from layouts.core.table import IntArray, Table, iter_chunks
from layouts.formulas.comparison import Mismatch, iter_mismatches

SAMPLE_CELLS = 512
PREFILTER_SAMPLE_CELLS = 32
MAX_SWIZZLE_SPAN = 40  # the widest swizzle searched, in bits


class _IndivisibleRunError(Exception):
    """A constant-stride run along `mode` does not divide the extent that remains.

    The run has `run_length` cells that are `index_stride` apart, out of `remaining_extent`.
    """

    def __init__(
        self, mode: int, index_stride: int, run_length: int, remaining_extent: int
    ) -> None:
        self.mode, self.index_stride = mode, index_stride
        self.run_length, self.remaining_extent = run_length, remaining_extent


def infer_layout(table: Table, progress: ProgressCallback | None = None) -> Layout:
    """Return the simplest layout that equals `table`, verified at every cell.

    Raise `NoLayoutError`, naming the cells that rule a layout out, if there is none.
    """
    if isinstance(table.profile, tuple):
        raise LayoutError("infer requires a table of offsets, not of coordinates")
    limits.require_cell_limit(table.size, limits.MAX_CHECK_CELLS, "one inference")
    limits.require_cell_limit(max(table.extents), limits.MAX_EXPORT_CELLS, "one mode to infer")
    edges = [_evaluate_edge(table, mode) for mode in range(table.rank)]
    try:
        unswizzled = _infer_from_edges(edges, lambda cells: cells)
        mismatch = _find_first_mismatch(unswizzled, table, progress)
        if mismatch is None:
            return unswizzled
        reason, witness = _explain_mismatch(table, unswizzled, mismatch), mismatch.coordinate
    except _IndivisibleRunError as error:
        reason, witness = _explain_indivisible_run(table, error)
    swizzled, swizzle_count = _search_swizzles(table, edges, witness, progress)
    if swizzled:
        return swizzled
    raise NoLayoutError(
        f"no shape:stride layout exists for this mapping: {reason}. None of the "
        f"{swizzle_count} single swizzles searched matches either; compositions of "
        "several swizzles were not searched"
    )


def _evaluate_offsets(table: Table, coordinate: list[IntArray]) -> IntArray:
    """Return the cells of `table` at `coordinate`, or raise `NoLayoutError` for padding."""
    cells = table.evaluate_at(coordinate)
    if type(cells) is not np.ndarray and np.ma.is_masked(cells):
        raise NoLayoutError("no layout exists for this mapping: some cells have no offset")
    return np.asarray(cells)


def _evaluate_edge(table: Table, mode: int) -> IntArray:
    """Return the cells of `table` along `mode`, with the other modes at 0."""
    extents = [
        extent if mode_index == mode else 1 for mode_index, extent in enumerate(table.extents)
    ]
    return np.concatenate(
        [_evaluate_offsets(table, chunk).ravel() for chunk in iter_chunks(extents)]
    )


def _infer_from_edges(edges: list[IntArray], unswizzle: Callable[[Any], Any]) -> Layout:
    """Return the only candidate layout for `edges`, after `unswizzle` is applied to them."""
    origin = int(unswizzle(edges[0][0]))
    leaves_by_mode = [
        _infer_mode_leaves(mode, edge, unswizzle, origin) for mode, edge in enumerate(edges)
    ]
    modes = [make_flat_layout(leaves) for leaves in leaves_by_mode]
    return (
        modes[0] if len(modes) == 1 and len(leaves_by_mode[0]) < 2 else concatenate_layouts(modes)
    ).add_offset(origin)


def _infer_mode_leaves(
    mode: int, edge: IntArray, unswizzle: Callable[[Any], Any], origin: int
) -> list[tuple[int, int]]:
    """Return the (extent, stride) leaves that produce `edge`, whose first cell is `origin`.

    Raise `_IndivisibleRunError`, naming `mode`, if a run does not divide the remaining extent.
    """
    leaves, index_stride = [], 1
    while len(edge) > 1:
        stride = int(unswizzle(edge[1])) - origin
        run_length = _measure_constant_stride_run(edge, unswizzle)
        if len(edge) % run_length:
            raise _IndivisibleRunError(mode, index_stride, run_length, len(edge))
        leaves.append((run_length, stride))
        edge, index_stride = edge[::run_length], index_stride * run_length
    return leaves


def _measure_constant_stride_run(edge: IntArray, unswizzle: Callable[[Any], Any]) -> int:
    """Return the number of leading cells of `edge` with a constant stride after `unswizzle`.

    Most runs are short, so the window that is examined starts small and grows.
    """
    start, window_size = 0, 64
    while start + 2 < len(edge):
        cells = unswizzle(edge[start : start + window_size])
        differences = cells[1:] - cells[:-1]
        differs = differences != differences[0]
        if differs[first_change := int(differs.argmax())]:
            return start + first_change + 1
        start, window_size = start + window_size - 2, min(window_size * 4, 1 << 16)
    return len(edge)


def _find_first_mismatch(
    layout: Layout, table: Table, progress: ProgressCallback | None
) -> Mismatch | None:
    return next((mismatch for _, mismatch in iter_mismatches(layout, table, progress)), None)


def _search_swizzles(
    table: Table, edges: list[IntArray], witness: tuple[int, ...], progress: ProgressCallback | None
) -> tuple[Layout | None, int]:
    """Return the simplest swizzled layout equal to `table`, and the number of swizzles tried.

    The layout is None if there is none. Candidates are first tested on a sample that includes
    `witness`, a coordinate that ruled out the unswizzled layout.
    """
    rng = np.random.default_rng(0)
    sample = [
        np.append(rng.integers(extent, size=SAMPLE_CELLS), (witness_index, extent - 1))
        for extent, witness_index in zip(table.extents, witness, strict=True)
    ]
    sample_cells = _evaluate_offsets(table, sample)
    observed_cells = np.concatenate([sample_cells, *edges])
    # For part of the sample: the cell, followed by its projection onto each edge.
    prefilter_cells = np.stack(
        [sample_cells, *(edge[indices] for edge, indices in zip(edges, sample, strict=True))]
    )[:, -PREFILTER_SAMPLE_CELLS:]
    searched_swizzles = set()
    # Besides 0, try the two usual values of an offset that is added after the swizzle.
    for base in dict.fromkeys((0, int(observed_cells.min()), int(edges[0][0]))):
        rebased_edges = [edge - base for edge in edges]
        candidates = []
        for swizzle in _iter_candidate_swizzles(observed_cells - base):
            searched_swizzles.add(swizzle)
            if progress:
                progress(0, table.size)
            if not _is_additive(swizzle(prefilter_cells - base), swizzle(edges[0][:1] - base)):
                continue
            try:
                layout = _infer_from_edges(rebased_edges, swizzle).apply_swizzle(swizzle)
            except (_IndivisibleRunError, LayoutError):
                continue
            if np.array_equal(layout.evaluate_at(sample), sample_cells - base):
                candidates.append(layout)
        candidates.sort(key=_compute_complexity)
        while candidates:
            best = replace(candidates.pop(0), base=base)
            mismatch = _find_first_mismatch(best, table, progress)
            if mismatch is None:
                return best, len(searched_swizzles)
            # A cell that refutes one candidate usually refutes the others too.
            coordinate, expected = mismatch.coordinate, mismatch.expected
            candidates = [
                candidate
                for candidate in candidates
                if expected is not None and candidate.get_cell(coordinate) + base == expected
            ]
    return None, len(searched_swizzles)


def _is_additive(cells: IntArray, origin: IntArray) -> bool:
    """Return whether `cells[0]` is the sum of its edge projections `cells[1:]`, from `origin`.

    Every layout has this property, so the test rejects most swizzles quickly.
    """
    displacements = cells - origin
    return bool((displacements[0] == displacements[1:].sum(axis=0)).all())


def _iter_candidate_swizzles(offsets: IntArray) -> Iterator[Swizzle]:
    """Yield the swizzles that read only bits that can be set in `offsets`."""
    bit_width = max(int(offsets.max()), -int(offsets.min())).bit_length() + 1
    if offsets.min() < 0:
        bit_width += 4  # sign extension sets higher bits
    for swizzle in iter_swizzles(min(bit_width + 3, MAX_SWIZZLE_SPAN)):
        if swizzle.source_mask.bit_length() <= bit_width:
            yield swizzle


def _compute_complexity(layout: Layout) -> tuple[int, ...]:
    """Return a sort key that puts the simplest swizzled `layout` first."""
    assert layout.swizzle
    negative_stride_count = sum(stride < 0 for _, stride in layout.leaves)
    swizzle = layout.swizzle
    return (
        len(layout.leaves),
        negative_stride_count,
        layout.offset != 0,
        swizzle.bits,
        swizzle.shift < 0,
    )


def _make_edge_coordinate(table: Table, mode: int, index: int) -> tuple[int, ...]:
    """Return the coordinate of `table` that is `index` in `mode` and 0 elsewhere."""
    return tuple(index if mode_index == mode else 0 for mode_index in range(table.rank))


def _describe_cell(table: Table, coordinate: tuple[int, ...]) -> str:
    return f"{format_coordinate(coordinate)} is {table.get_cell(coordinate)}"


def _explain_indivisible_run(
    table: Table, error: _IndivisibleRunError
) -> tuple[str, tuple[int, ...]]:
    """Return the reason for `error` in terms of cells, and the coordinate that ends the run."""
    positions = (0, error.index_stride, error.index_stride * error.run_length)
    origin, second, run_end = (
        _make_edge_coordinate(table, error.mode, index) for index in positions
    )
    return (
        f"{_describe_cell(table, origin)} and {_describe_cell(table, second)}, and that stride "
        f"continues for {error.run_length} cells until {_describe_cell(table, run_end)}; a mode "
        f"of extent {error.run_length} does not divide {error.remaining_extent}"
    ), run_end


def _explain_mismatch(table: Table, candidate: Layout, mismatch: Mismatch) -> str:
    """Return why `table` has no unswizzled layout, given a `mismatch` of its `candidate`.

    The text names the cells whose offsets should add up to the mismatched cell.
    """
    coordinate = mismatch.coordinate
    nonzero_modes = [mode for mode, index in enumerate(coordinate) if index]
    if len(nonzero_modes) > 1:
        summands = [_make_edge_coordinate(table, mode, coordinate[mode]) for mode in nonzero_modes]
    else:  # split the single nonzero index at its lowest nonzero digit
        index, index_stride = coordinate[nonzero_modes[0]], 1
        for extent, _ in candidate.modes[nonzero_modes[0]].leaves:
            index_stride *= extent
            if index % index_stride:
                break
        low = index % index_stride if index > index_stride else 1
        summands = [
            _make_edge_coordinate(table, nonzero_modes[0], partial_index)
            for partial_index in (low, index - low)
        ]
    evidence = ", ".join(
        _describe_cell(table, known_coordinate)
        for known_coordinate in [(0,) * table.rank, *summands]
    )
    return (
        f"{evidence}, so {format_coordinate(coordinate)} would be "
        f"{mismatch.actual}, not {mismatch.expected}"
    )
