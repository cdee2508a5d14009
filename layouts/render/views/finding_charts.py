"""Charts of findings and of pipeline timelines.

A finding's chart is built from its witness alone, so it is also available in a saved audit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from layouts.core.findings import Finding, Span
from layouts.core.layout import Layout
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.tensor import Tensor
from layouts.kernels.analysis.symbolizer import MAX_WITNESS_CELLS
from layouts.kernels.analysis.timeline import TimelineEntry
from layouts.kernels.results import AuditedKernel
from layouts.render.views import palette
from layouts.render.views.base import EMPTY_LABEL
from layouts.render.views.charts import Chart, ChartCell
from layouts.sheets.values import Value

# The heading of each column of a deadlock chart, by its key in a waiter's witness.
_DEADLOCK_COLUMNS = {
    "line": "line",
    "phase": "phase",
    "arrived": "arrived",
    "expected": "expected",
    "bytes": "tx-count",
}
_ACTION_PHRASES = {
    "fill": "writes",
    "read": "reads",
    "wait": "completes a wait on",
    "free": "arrives on",
    "arm": "executes expect_tx on",
    "sync": "passes a barrier",
    "drain": "completes a wait_group",
    "HANG": "deadlocks on",
}


def format_element_name(name: object, coordinate: Sequence[int]) -> str:
    return f"{name}[{','.join(map(str, coordinate))}]"


def get_tile_layout(
    kernel: AuditedKernel, tile_index: object, extents: Sequence[int]
) -> Layout | None:
    """Return the layout of shared tensor `tile_index` of `kernel` if it has these `extents`."""
    outcome = kernel.tiles[tile_index].entry.outcome if isinstance(tile_index, int) else None
    tensor = outcome.payload if isinstance(outcome, Value) else None
    return (
        tensor.mapping if isinstance(tensor, Tensor) and tensor.extents == tuple(extents) else None
    )


def _build_race_chart(finding: Finding, kernel: AuditedKernel) -> Chart:
    """Return a chart of the elements in a race, each labeled with its two threads."""
    name, extents = finding.picture, finding.sides
    chart_cells = {
        int(np.ravel_multi_index(coordinate, extents)): ChartCell(
            f"{first_thread}✗{second_thread}",
            palette.ERROR_COLOR,
            f"{format_element_name(name, coordinate)}: accessed by thread {first_thread}, "
            f"then by thread {second_thread}, without synchronization",
        )
        for *coordinate, first_thread, second_thread in finding.cells
    }
    legend = "a✗b: threads a and b race" + f"; first {MAX_WITNESS_CELLS:,} elements" * (
        len(chart_cells) >= MAX_WITNESS_CELLS
    )
    layout = get_tile_layout(kernel, finding.tile, extents)
    return Chart.from_cells("race", name, extents, chart_cells, legend=legend, layout=layout)


def _build_out_of_bounds_chart(finding: Finding, _: AuditedKernel) -> Chart:
    """Return a chart of the accessed elements, enlarged to include those out of bounds."""
    name, extents = finding.picture, np.array(finding.sides)
    shape = np.maximum(
        extents, np.max([cell_record[:-1] for cell_record in finding.cells], axis=0) + 1
    ).tolist()
    chart_cells = {}
    for *coordinate, thread in finding.cells:
        is_out_of_bounds = bool((coordinate >= extents).any())
        chart_cells[int(np.ravel_multi_index(coordinate, shape))] = ChartCell(
            f"{'✗' if is_out_of_bounds else 'T'}{thread}",
            palette.ERROR_COLOR if is_out_of_bounds else palette.HIGHLIGHT_COLOR,
            f"{format_element_name(name, coordinate)}: accessed by thread {thread}"
            + ", out of bounds" * is_out_of_bounds,
        )
    return Chart.from_cells(
        "bounds",
        f"{name}, {' x '.join(map(str, extents))}",
        shape,
        chart_cells,
        legend=f"{EMPTY_LABEL} in bounds, ✗ out-of-bounds thread",
        get_default_label=lambda cell: (
            EMPTY_LABEL if (np.unravel_index(cell, shape) < extents).all() else ""
        ),
        focus_cells=sorted(
            cell
            for cell, chart_cell in chart_cells.items()
            if chart_cell.color_id == palette.ERROR_COLOR
        ),
    )


def _build_uninitialized_chart(finding: Finding, kernel: AuditedKernel) -> Chart:
    """Return a chart of the elements that are read without having been written."""
    name, extents = finding.picture, finding.sides
    chart_cells = {
        int(np.ravel_multi_index(coordinate, extents)): ChartCell(
            "✗{}",
            palette.ERROR_COLOR,
            f"{format_element_name(name, coordinate)}: read by thread {thread} before any write",
        )
        for *coordinate, thread in finding.cells
    }
    layout = get_tile_layout(kernel, finding.tile, extents)
    return Chart.from_cells(
        "uninitialised",
        name,
        extents,
        chart_cells,
        legend="✗ read before any write",
        layout=layout,
    )


def _build_deadlock_chart(finding: Finding, kernel: AuditedKernel) -> Chart:
    """Return a chart with a row for each warp and barrier: the line and the barrier's state."""
    block_count = math.prod(kernel.cluster or ())
    warps_per_block = -(-math.prod(kernel.block or ()) // WARP_SIZE)
    rows: list[tuple[str, dict[str, Any] | None]] = []
    for warp in range(block_count * warps_per_block):
        name = (
            f"CTA {warp // warps_per_block}, " * (block_count > 1)
            + f"warp {warp % warps_per_block}"
        )
        waiters = [waiter for waiter in finding.waiters if warp in waiter["warps"]]
        rows += [(name, waiter) for waiter in waiters or [None]]
    chart_cells = {}
    for row, (name, waiter) in enumerate(rows):
        if waiter is None:
            chart_cells[row * len(_DEADLOCK_COLUMNS)] = ChartCell(
                "exited", description=f"{name} has exited"
            )
            continue
        description = (
            f"{name} waits on {waiter['barrier']} on line {waiter['line']}: {waiter['state']}"
        )
        color_id = palette.ERROR_COLOR if waiter == finding.waiters[0] else palette.MUTED_COLOR
        for column, key in enumerate(_DEADLOCK_COLUMNS):
            chart_cells[row * len(_DEADLOCK_COLUMNS) + column] = ChartCell(
                EMPTY_LABEL if waiter[key] is None else str(waiter[key]), color_id, description
            )

    def get_target(cell: int) -> Span | None:
        waiter = rows[cell // len(_DEADLOCK_COLUMNS)][1]
        return Span(waiter["file"], waiter["line"]) if waiter else None

    focus_cells = [
        cell
        for cell, chart_cell in chart_cells.items()
        if chart_cell.color_id == palette.ERROR_COLOR and not cell % len(_DEADLOCK_COLUMNS)
    ]
    return Chart.from_cells(
        "deadlock",
        "barrier state of each warp",
        (len(rows), len(_DEADLOCK_COLUMNS)),
        chart_cells,
        legend="enter goes to the source line",
        get_target=get_target,
        focus_cells=focus_cells,
        row_names=[name for name, _ in rows],
        column_names=[*_DEADLOCK_COLUMNS.values()],
    )


_CHART_BUILDERS = {
    "race": _build_race_chart,
    "out-of-bounds": _build_out_of_bounds_chart,
    "uninitialised": _build_uninitialized_chart,
    "deadlock": _build_deadlock_chart,
}


def build_finding_chart(finding: Finding, kernel: AuditedKernel) -> Chart | None:
    """Return the chart for `finding`, or None if its code or its witness does not allow one."""
    build_chart = _CHART_BUILDERS.get(finding.code)
    has_data = finding.witness.get("cells") or finding.code == "deadlock"
    try:
        return build_chart(finding, kernel) if build_chart and has_data else None
    except (AttributeError, LookupError, TypeError, ValueError):  # a saved witness may be malformed
        return None


def _find_faulty_entries(entries: Sequence[TimelineEntry], finding: Finding | None) -> list[int]:
    """Return the indices of the `entries` at which a warp deadlocks.

    If `finding` is a race, the indices of its two unordered accesses come first.
    """
    deadlocked = [index for index, entry in enumerate(entries) if entry.action == "HANG"]
    if finding is None or finding.code != "race":
        return deadlocked
    stage = (finding.witness.get("coordinate") or [None])[-1]

    def find_entries_on_line(span: Span) -> list[int]:
        """Return the indices of the entries on the line of `span`, preferring the race's stage."""
        matches = [
            index
            for index, entry in enumerate(entries)
            if span[:2] in (entry_span[:2] for entry_span in entry.spans)
        ]
        return [index for index in matches if entries[index].stage == stage] or matches

    earlier_span = finding.related[0].span if finding.related else finding.span
    first_indices = find_entries_on_line(earlier_span)
    for second_index in find_entries_on_line(finding.span):
        if earlier_indices := [index for index in first_indices if index < second_index]:
            return [earlier_indices[-1], second_index, *deadlocked]
    return deadlocked


def build_timeline_chart(
    row_names: Sequence[str], entries: Sequence[TimelineEntry], finding: Finding | None, title: str
) -> Chart:
    """Return a chart with one column for each of the timeline `entries`, colored by stage.

    Deadlocked entries, and the two accesses of `finding` if it is a race, are marked as errors.
    """
    faulty_indices, chart_cells = _find_faulty_entries(entries, finding), {}
    for column, entry in enumerate(entries):
        stage = "" if entry.stage is None else f" {entry.stage}"
        color_id = (
            palette.MUTED_COLOR
            if entry.stage is None
            else int(palette.map_to_bank_colors(np.array(4 * entry.stage)))
        )
        targets = " and ".join(entry.targets) + (f", stage{stage}" if stage else "")
        line_numbers = ", ".join(dict.fromkeys(str(span.line) for span in entry.spans))
        phrase = _ACTION_PHRASES[entry.action]
        is_faulty = column in faulty_indices
        for row_name in entry.rows:
            chart_cells[row_names.index(row_name) * len(entries) + column] = ChartCell(
                f"{'✗' * is_faulty}{entry.label}{stage}",
                palette.ERROR_COLOR if is_faulty else color_id,
                f"{row_name}: {phrase} {targets}".strip()
                + f", on line {line_numbers}"
                + "; not synchronized" * (is_faulty and entry.action != "HANG"),
            )
    return Chart.from_cells(
        "timeline",
        title,
        (len(row_names), len(entries)),
        chart_cells,
        row_names=row_names,
        get_default_label=lambda _: "",
        legend="one possible schedule; numbers are stages",
        focus_cells=sorted(cell for cell in chart_cells if cell % len(entries) in faulty_indices),
        get_target=lambda cell: entries[cell % len(entries)].spans[0],
    )
