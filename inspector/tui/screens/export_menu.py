"""The export menu, which writes a table, an image or code to a file or the clipboard."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from inspector.files import write_text
from inspector.tui.jobs import Job
from inspector.tui.screens.base_screen import BaseScreen
from inspector.tui.screens.dialogs import PickerDialog, PickerItem, TextDialog, make_item_search
from inspector.tui.screens.file_commands import prompt_for_path
from inspector.tui.widgets.viewer import PinnedResult
from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.errors import LayoutError
from layouts.core.limits import require_cell_limit
from layouts.core.result import Result
from layouts.core.table import clip_window
from layouts.hardware.devices import detect_gpu_wave
from layouts.render.export.formats import EXPORT_FORMATS, ExportFormat
from layouts.render.export.page import ExportPage
from layouts.render.export.selections import SELECTION_WRITERS, SelectionPage
from layouts.render.export.side_by_side import PAIR_WRITERS, PagePair, get_export_grid_shape
from layouts.render.text.code import CodeExport, get_code_exports
from layouts.render.views.base import OffsetGridView
from layouts.render.views.cell_selection import CellSelection
from layouts.render.views.pairs import build_pinned_pair, describe_conversion
from layouts.render.views.view_selection import get_view_factories
from layouts.sheets.sheet import Sheet

MAX_CLIPBOARD_CELLS = 1 << 14  # terminals discard longer clipboard contents
_SUFFIX_BY_LANGUAGE = {
    "formula": ".txt",
    "c": ".c",
    "python": ".py",
    "cpp": ".hpp",
    "dsl": ".py",
    "triton": ".txt",
}
_PARTIAL_EXPORT_NOTE = "only the visible cells: the table exceeds the export limit"
_BROKEN_LAW_NOTE = "this result is WRONG: it violates its operation's law"


class _PreparedExport(NamedTuple):
    """An export whose text is generated on demand. `note` is a caveat for the user."""

    suffix: str
    generate_chunks: Callable[[bool], Iterable[str]]  # its argument is `for_clipboard`
    note: str = ""
    is_code: bool = False


def _prepare_table_export(
    screen: BaseScreen, result: Result[object], name: str | None, export_format: ExportFormat
) -> _PreparedExport:
    """Return the export of `result` in `export_format`.

    A table that exceeds the format's cell limit is reduced to the part on the screen.
    """
    displayed_view, frame = screen.viewer.view, screen.viewer.grid.frame
    view, note = displayed_view, ""
    # An image shows the displayed slice, and a text format has all slices.
    if export_format.suffix not in (".svg", ".tex"):
        view_factories = get_view_factories(result, replace(screen.viewer.settings, modes="all"))
        view = view_factories[
            "offsets"
            if export_format.suffix == ".json" and "offsets" in view_factories
            else displayed_view.name
        ]()
    rows, columns = map(range, view.grid_shape)
    if len(rows) * len(columns) > export_format.max_cells and not isinstance(frame, str):
        has_same_cells = (
            export_format.suffix != ".json" or displayed_view.grid_shape == view.grid_shape
        )
        view, rows, columns = (
            (displayed_view, frame.rows, frame.columns) if has_same_cells else (view, rows, columns)
        )
        note = _PARTIAL_EXPORT_NOTE
    if result.broken_law:
        note = _BROKEN_LAW_NOTE
    page = ExportPage(
        result, name, view, rows, columns, screen.app.current_theme.dark, detect_gpu_wave
    )

    def generate_chunks(for_clipboard: bool) -> Iterable[str]:
        _require_cell_limits(export_format, page, for_clipboard)
        return export_format.write(page)

    return _PreparedExport(export_format.suffix, generate_chunks, note)


def _prepare_comparison_export(
    screen: BaseScreen,
    pinned: PinnedResult,
    result: Result[object],
    name: str | None,
    format_name: str,
) -> _PreparedExport:
    """Return the export of `pinned` and `result` side by side, with their differences."""
    settings, view_name, export_format = (
        screen.viewer.settings,
        screen.viewer.view.name,
        EXPORT_FORMATS[format_name],
    )
    settings = settings if format_name in ("svg", "latex") else replace(settings, modes="all")
    is_dark = screen.app.current_theme.dark

    def generate_chunks(for_clipboard: bool) -> Iterable[str]:
        pair = build_pinned_pair(
            pinned.result, get_view_factories(result, settings)[view_name](), settings
        )
        operands = ((pinned.result, "pinned", pair.first), (result, name, pair.second))
        first_page, second_page = (
            ExportPage(
                operand,
                title,
                view,
                *clip_window(get_export_grid_shape(operand, view, format_name), None, None),
                is_dark,
                detect_gpu_wave,
            )
            for operand, title, view in operands
        )
        for page in (first_page, second_page):
            _require_cell_limits(export_format, page, for_clipboard)
        return PAIR_WRITERS[format_name](
            PagePair(
                first_page,
                second_page,
                pair.compare_tables(),
                describe_conversion(pinned.result, result),
            )
        )

    return _PreparedExport(export_format.suffix, generate_chunks)


def _prepare_selection_export(
    screen: BaseScreen, selection: CellSelection, name: str | None, format_name: str
) -> _PreparedExport:
    """Return the export of `selection`. Raise LayoutError if it exceeds the format's cell limit."""
    export_format = EXPORT_FORMATS[format_name]
    require_cell_limit(
        selection.size,
        export_format.max_cells,
        f"one {export_format.title} export",
        "select fewer cells",
    )
    page = SelectionPage.from_selection(selection, name, is_dark=screen.app.current_theme.dark)

    def generate_chunks(for_clipboard: bool) -> Iterable[str]:
        _require_cell_limits(export_format, page, for_clipboard)
        return SELECTION_WRITERS.get(format_name, export_format.write)(page)

    note = _BROKEN_LAW_NOTE if selection.result.broken_law else ""
    return _PreparedExport(export_format.suffix, generate_chunks, note)


def _list_selection_items(screen: BaseScreen, name: str | None) -> list[PickerItem]:
    """Return a menu item for each table format of the selection, if there is a selection.

    The cells have the labels of the displayed view, if that has the selection's coordinates.
    """
    viewer = screen.viewer
    if (selection := viewer.selection) is None:
        return []
    view, views = selection.view, (selection.view, viewer.view)
    if selection.result is not viewer.result:
        name = "pinned"
    elif not any(other.element_map or isinstance(other, OffsetGridView) for other in views):
        view = viewer.view
    selection = replace(selection, view=view.replace_plane(selection.view.plane))
    return [
        PickerItem(
            f"selection as {export_format.title}",
            selection.region_text,
            partial(_prepare_selection_export, screen, selection, name, format_name),
        )
        for format_name, export_format in EXPORT_FORMATS.items()
    ]


def _require_cell_limits(
    export_format: ExportFormat, page: ExportPage, for_clipboard: bool
) -> None:
    """Raise LayoutError if `page` exceeds the cell limit of `export_format` or of the clipboard."""
    export_format.require_window_fits(page.rows, page.columns)
    if for_clipboard and len(page.rows) * len(page.columns) > MAX_CLIPBOARD_CELLS:
        raise LayoutError(f"the clipboard limit is {MAX_CLIPBOARD_CELLS:,} cells; export to a file")


def _prepare_code_export(export: CodeExport) -> _PreparedExport:
    return _PreparedExport(
        _SUFFIX_BY_LANGUAGE[export.language],
        lambda _for_clipboard: [export.generate_code(BLOCKING_CONTEXT), "\n"],
        is_code=True,
    )


def show_export_menu(
    screen: BaseScreen,
    result: Result[object],
    name: str | None,
    sheet: Sheet | None = None,
    statement_index: int = 0,
) -> None:
    """Prompt for a format and a destination, and export the displayed `result`.

    If `result` is that of a statement of `sheet`, its constructor and the sheet are offered too.
    """
    if result is not screen.viewer.result:
        raise LayoutError("the line under the cursor has no table")
    items, viewer = _list_selection_items(screen, name), screen.viewer
    pinned, view = viewer.pinned, viewer.view
    # Only the selected export builds its view.
    for format_name, export_format in EXPORT_FORMATS.items():
        if pinned and pinned.result is not result:
            prepare_comparison = partial(
                _prepare_comparison_export, screen, pinned, result, name, format_name
            )
            items.append(
                PickerItem(
                    export_format.title, "both tables, with their differences", prepare_comparison
                )
            )
            continue
        description = f"the {view.name} view"
        if result.broken_law or math.prod(view.grid_shape) > export_format.max_cells:
            description = _BROKEN_LAW_NOTE if result.broken_law else _PARTIAL_EXPORT_NOTE
        items.append(
            PickerItem(
                export_format.title,
                description,
                partial(_prepare_table_export, screen, result, name, export_format),
            )
        )
    items += (
        PickerItem(export.title, "code", partial(_prepare_code_export, export))
        for export in get_code_exports(result, sheet, statement_index)
    )
    stem = re.sub(r"\W+", "_", name or "").strip("_") or "layout"
    screen.show_dialog(
        PickerDialog(
            "Export", make_item_search(items), partial(_show_destination_menu, screen, stem)
        )
    )


def _show_destination_menu(
    screen: BaseScreen, stem: str, prepare_export: Callable[[], _PreparedExport]
) -> None:
    """Call `prepare_export`, and offer to send the export to a file or to the clipboard.

    `stem` is the stem of the suggested file name.
    """
    try:
        export = prepare_export()
    except LayoutError as error:
        screen.show_notification(error.message, "warning")
        return
    note_suffix = f" ({export.note})" if export.note else ""

    def export_to_file(path: Path) -> None:
        message = f"Wrote {path}{note_suffix}"
        screen.run_in_background(
            partial(write_file, path),
            lambda _: screen.show_notification(message),
            screen.long_job_thread,
        )

    def write_file(path: Path, job: Job) -> None:
        def iter_chunks() -> Iterable[str]:
            for chunk in export.generate_chunks(False):
                job.check_cancelled()
                yield chunk

        write_text(path, iter_chunks())

    def copy_to_clipboard(text: str) -> None:
        screen.app.copy_to_clipboard(text)
        if export.is_code:
            screen.show_dialog(
                TextDialog("Copied to the clipboard", [(line, "") for line in text.splitlines()])
            )
        else:
            screen.show_notification(
                f"Copied to the clipboard{note_suffix}. If pasting fails, export to a file."
            )

    destinations = [
        PickerItem(
            "To a file",
            "",
            partial(prompt_for_path, screen, "Export to", stem + export.suffix, export_to_file),
        ),
        PickerItem(
            "To the clipboard",
            "blocked by some terminals, and by tmux by default",
            partial(
                screen.run_in_background,
                lambda _: "".join(export.generate_chunks(True)),
                copy_to_clipboard,
            ),
        ),
    ]
    screen.show_dialog(
        PickerDialog("Export", make_item_search(destinations), lambda action: action())
    )
