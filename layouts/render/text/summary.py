"""The properties, warnings and notes of a result, shared by the TUI, the CLI and exports."""

from __future__ import annotations

from collections.abc import Callable

from layouts.core.cpp_differences import explain_swizzle_difference
from layouts.core.dynamic import format_dynamic_layout
from layouts.core.int_tuple import format_tuple
from layouts.core.properties import describe_properties
from layouts.core.report import ReportLine, make_report_lines
from layouts.core.result import NON_WARNING_LEVELS, Note, Result
from layouts.core.table import Table
from layouts.core.tensor import Tensor, get_layout, get_tile
from layouts.hardware.waves import Wave, get_assumed_wave


def describe_result_properties(
    result: Result[object], get_wave: Callable[[], Wave]
) -> list[ReportLine]:
    """Return the properties of the value of `result`, by topic. This may be slow.

    `get_wave` returns the number of concurrent blocks, and is called only for a raster.
    """
    value, labels = result.value, result.labels
    if isinstance(value, Table) and get_tile(value) and value.rank == 2:
        labels = labels or ("thread", "value")
    mode_labels = "; ".join(f"mode {mode}: {label}" for mode, label in enumerate(labels))
    lines = make_report_lines("Modes", mode_labels) if mode_labels else []
    if layout := get_layout(value):
        lines += make_report_lines("Layout", ", ".join(describe_properties(layout)))
        if pattern := format_dynamic_layout(layout):
            lines += make_report_lines("Layout", f"each ? is a dynamic value: {pattern}")
        if isinstance(value, Tensor) and not value.pointer.is_placeholder:
            lines += make_report_lines("Memory", f"a tensor of {value.pointer.description}")
        if isinstance(value, Tensor) and value.pointer.space == "tmem" and not result.report:
            from layouts.hardware.tmem import find_tmem_report

            if tmem_report := find_tmem_report(value):
                lines += [ReportLine("Memory", tmem_report.headline), *tmem_report.get_details()]
    elif isinstance(value, Table):
        lines += make_report_lines("Table", *_describe_table(value, get_wave))
    return lines


def _describe_table(table: Table, get_wave: Callable[[], Wave]) -> list[str]:
    """Return the properties of a `table` that is not a layout.

    The modules that define these tables are imported here to keep startup fast.
    """
    from layouts.atoms.conversion import LayoutConversion
    from layouts.atoms.ownership import OwnershipTable
    from layouts.tiling.raster import Raster, format_wave_report
    from layouts.tiling.tile_views import LoadedTile, TileView

    if isinstance(table, OwnershipTable | TileView):
        return [", ".join(table.format_summary())]
    if isinstance(table, LoadedTile):
        return table.describe_traffic()
    if isinstance(table, Raster):
        block_count, explanation = table.resolve_wave(get_wave)
        return [
            f"{block_count} concurrent blocks: {explanation}",
            *format_wave_report(table, block_count),
        ]
    if isinstance(table, LayoutConversion):
        return ["rows are the destination's threads, and columns its registers"]
    return [f"shape {format_tuple(table.extents)}, size {table.size}"]


def format_warning(note: Note) -> str:
    """Return the text of `note`, prefixed with `WRONG` or `warning` according to its level."""
    return f"{'WRONG' if note.level == 'wrong' else 'warning'}: {note.text}"


def format_warnings(result: Result[object]) -> list[str]:
    """Return one line for each note of `result` that is a warning or a broken law."""
    return [format_warning(note) for note in result.notes if note.level not in NON_WARNING_LEVELS]


def format_remarks(
    result: Result[object], get_wave: Callable[[], Wave] = get_assumed_wave
) -> list[str]:
    """Return the lines of the report, the properties and the non-warning notes of `result`."""
    report_lines = result.report.format_lines() if result.report else []
    notes = (note.text for note in result.notes if note.level in NON_WARNING_LEVELS)
    cpp_notes = filter(None, [explain_swizzle_difference(result.value)])
    return [
        *report_lines,
        *(line.text for line in describe_result_properties(result, get_wave)),
        *notes,
        *cpp_notes,
    ]
