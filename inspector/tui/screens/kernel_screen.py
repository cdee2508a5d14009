"""The kernel screen: a read-only source file, annotated with the results of a scan or an audit."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.content import Content
from textual.widgets import Input, OptionList, Static

from inspector.tui.file_watcher import FileWatcher
from inspector.tui.jobs import Job, JobThread
from inspector.tui.models.entry_labels import format_entry_title, get_display_result, get_line_label
from inspector.tui.models.inline_results import InlineLabel
from inspector.tui.models.view_model import FindingRow, PostUpdate, ViewModel
from inspector.tui.open_requests import OpenSheetRequest, OpenTextRequest
from inspector.tui.screens.base_screen import BaseScreen
from inspector.tui.screens.dialogs import (
    PickerDialog,
    PickerItem,
    TextDialog,
    make_item_search,
)
from inspector.tui.screens.export_menu import show_export_menu
from inspector.tui.screens.file_picker import show_file_picker
from inspector.tui.screens.help_page import build_kernel_help
from inspector.tui.textual_internals import SafeOptionList
from inspector.tui.widgets.pane_sizing import SizeHint, SizeHints
from inspector.tui.widgets.viewer import set_border_titles
from layouts.atoms.atom import Atom
from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.findings import Span
from layouts.core.result import Result
from layouts.core.table import Table
from layouts.kernels.analysis.costs.access_sites import AccessSite
from layouts.kernels.shared_tensors import build_worst_warp_result
from layouts.render.text import audit_text
from layouts.render.text.details import (
    DetailLine,
    build_explanation_details,
    build_verdict_details,
    make_detail_lines,
)
from layouts.render.text.entry_text import format_entry
from layouts.render.text.finding_text import build_finding_details
from layouts.render.views.charts import Chart
from layouts.sheets.entries import Entry
from layouts.sheets.sheet import Sheet
from layouts.sheets.value_types import format_value
from layouts.sheets.values import Value

ChartMode = Literal["timeline", "tile_contents"]
_COLOR_BY_ROLE = {
    "bad": "$text-error",
    "good": "$text-success",
    "warning": "$text-warning",
    "value": "$text",
}


class FindingList(SafeOptionList):
    """The list of findings, accesses, claims or dataflow steps under the source."""

    def get_size_hints(self) -> SizeHints:
        height = self.option_count + self.gutter.height
        return SizeHint(40, 72, 72), SizeHint(min(height, 3), height, height)


def is_layout_entry(entry: Entry) -> bool:
    """Return whether `entry` has been evaluated, and is not an assertion, an integer or a dtype."""
    outcome = entry.known
    is_scalar = isinstance(outcome, Value) and isinstance(outcome.payload, int | DType)
    return outcome is not None and not entry.is_assertion and not is_scalar


class KernelScreen(BaseScreen):
    """A screen that displays a ViewModel.

    The model is loaded on a background thread. The UI thread shows only what is already evaluated.
    """

    IS_SOURCE = True

    def __init__(self, model: ViewModel) -> None:
        self.model = model
        self.file, self.finding_list = (
            self.model.file,
            FindingList(id="finding-list", classes="pane", compact=True),
        )
        super().__init__(
            self.model.get_file_text(self.file), self.model.COMMANDS, self.finding_list
        )
        self.query_input = Input(None, self.model.QUERY_HINT, compact=True, select_on_focus=False)
        self.query_input.cursor_blink = False
        self.viewer.grid.placeholder = (
            DetailLine("", ""),
            DetailLine("F7", "goes to the next layout"),
        )
        self.finding_list.display = False
        self.entries_by_line: dict[int, list[Entry]] = {}
        self.cursor_line = 0
        self._labels: dict[int, InlineLabel] = {}
        self.selected_row: FindingRow | None = None  # the displayed row, if the line has any
        self._rows: Sequence[FindingRow] = ()
        self._labelled_rows: object = None  # the rows from which `_labels` was built
        # The title and rows of a dataflow path, which temporarily replace the model's list.
        self._dataflow_list: tuple[str, Sequence[FindingRow]] | None = None
        # A query's result stays in the grid until the line changes, and a chart mode until escape.
        self._query_result: tuple[Result[object], str] | None = None
        self._chart_mode: ChartMode | None = None
        self._chart_cache: tuple[object, Result[object] | None] = None, None
        self._access_result: Result[object] | None = None  # the table of the selected row's access
        self._explanation_cache: tuple[object, list[DetailLine]] = None, []
        self._described_entry: object = None
        self._description_thread, self._load_thread = (
            JobThread(self._report_internal_error),
            JobThread(self._report_internal_error),
        )
        self._file_watcher = FileWatcher(
            partial(self.post_callback, self._load_model), self._report_internal_error
        )

    def compose(self) -> ComposeResult:
        query_bar = Horizontal(Static("query"), self.query_input, id="query-bar")
        query_bar.display = False
        yield query_bar
        yield from super().compose()

    @property
    def is_busy(self) -> bool:
        return (
            self._load_thread.is_busy
            or self._description_thread.is_busy
            or self._file_watcher.is_starting
            or super().is_busy
        )

    def on_mount(self) -> None:
        self._show_model()
        self._load_model(self.model.load_initial)
        (self.finding_list if self._rows else self.editor).focus()

    def on_unmount(self) -> None:
        self._description_thread.replace_job(None)
        self._file_watcher.close()
        self._load_thread.shut_down(1)
        self.model.close()

    def _load_model(self, load: Callable[[Job, int, PostUpdate], None] | None = None) -> None:
        """Replace the current load job with `load`, by default the model's `reload`."""

        def apply_update(update: Callable[[], object]) -> None:
            old_rows = self.model.rows
            update()
            self._dataflow_list = self._dataflow_list if old_rows is self.model.rows else None
            self._show_model()

        def post_update(update: Callable[[], object]) -> None:
            self.post_callback(partial(apply_update, update))

        self._load_thread.replace_job(
            lambda job: (load or self.model.reload)(job, self.cursor_line, post_update)
        )

    def _show_model(self) -> None:
        """Refresh the watched files, the list and the source from the model."""
        self._file_watcher.add_files(self.model.watched_files)
        self._update_list()
        self._show_file(self.file)

    def _update_list(self) -> None:
        """Show the current dataflow path in the list, or else the model's rows."""
        title, rows = self._dataflow_list or (self.model.list_title, self.model.rows)
        set_border_titles(self.finding_list, title)
        self.finding_list.set_class(self.model.is_stale, "-stale")
        if self._rows is not rows:
            self._set_list_rows(rows)

    def _set_list_rows(self, rows: Sequence[FindingRow]) -> None:
        self._rows, self.selected_row, self.finding_list.display = rows, None, bool(rows)
        self._query_result, self._chart_cache = None, (None, None)
        is_single_file = len({row.span.file for row in rows}) == 1
        digit_count = max((len(str(row.span.line)) for row in rows), default=0)
        self.finding_list.set_options(
            Content.assemble(
                ("new ", "bold $text-accent") if row.is_new else "",
                "line " if is_single_file else f"{os.path.basename(str(row.span.file))}:",
                f"{row.span.line:<{digit_count}}  ",
                (row.label.text, _COLOR_BY_ROLE.get(row.label.role, "$text-muted")),
            )
            for row in rows
        )
        if rows and (rows[0].kernel or rows[0].is_failure):  # a scan's rows do not move the cursor
            self.finding_list.highlighted = 0

    def _show_file(self, file: str, *, should_update: bool = True) -> None:
        """Load `file` into the editor, keeping the cursor, and rebuild its entries and labels."""
        text, self.file, self.entries_by_line = self.model.get_file_text(file), file, {}
        if text.splitlines() != self.editor.text.splitlines():
            cursor, scroll_offset = self.editor.cursor_location, self.editor.scroll_offset
            self.editor.load_text(text)
            self.editor.move_cursor(cursor)
            self.editor.scroll_to(*scroll_offset, animate=False)
        for entry in (entry for entry in self.model.entries if entry.file == file):
            self.entries_by_line.setdefault(entry.line - 1, []).append(entry)
        labels = {
            line: label
            for line, entries in self.entries_by_line.items()
            if (label := get_line_label(entries))
        }
        file_rows = (
            row
            for row in reversed(self._rows)
            if (row.site or row.kernel or row.is_failure) and row.span.file == file
        )
        self._labels = labels | {row.span.line - 1: row.label for row in file_rows}
        self._labelled_rows = self._rows
        if should_update:
            self.update_panes()

    def _go_to_span(self, span: Span) -> None:
        if span.file != self.file or self._labelled_rows is not self._rows:
            self._show_file(str(span.file), should_update=False)
        self.editor.move_cursor((span.line - 1, 0), center=True)
        self.update_panes()

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        if event.option_index < len(self._rows):
            row = self._rows[event.option_index]
            if row is self.selected_row and row.span[:2] == (self.file, self.cursor_line + 1):
                return
            self._go_to_span(row.span)
            self._select_row(row)
            self.update_panes()

    def on_option_list_option_selected(self) -> None:
        self.viewer.grid.focus()

    def _select_row(self, row: FindingRow | None) -> None:
        if row is not self.selected_row:
            self.selected_row, self._access_result, self._query_result = row, None, None
            if row and row.kernel and row.site:
                self._access_result = build_worst_warp_result(
                    row.site, row.kernel.tiles, row.kernel.accesses
                )

    def on_text_area_selection_changed(self) -> None:
        self.update_panes()

    def on_result_viewer_changed(self) -> None:
        self._update_details()

    @property
    def current_entry(self) -> Entry | None:
        """The selected row's entry, or the last evaluated one on or above the cursor's line."""
        if self.selected_row and self.selected_row.entry:
            return self.selected_row.entry
        entries_upwards = (
            self.entries_by_line.get(line, []) for line in range(self.cursor_line, -1, -1)
        )
        return next(
            (
                entry
                for entries in entries_upwards
                for entry in reversed(entries)
                if entry.known is not None
            ),
            None,
        )

    @property
    def selected_site(self) -> AccessSite | None:
        return self.selected_row.site if self.selected_row else None

    def update_panes(self) -> None:
        if not self.editor.is_attached:  # the screen is closing
            return
        if self.cursor_line != (line := self.editor.cursor_location[0]):
            self.cursor_line, self._query_result = line, None
        location = self.file, self.cursor_line + 1
        if not (self.selected_row and location in self.selected_row.labels_by_location):
            self._select_row(next((row for row in self._rows if row.span[:2] == location), None))
        row_labels = self.selected_row.labels_by_location.items() if self.selected_row else ()
        self.editor.set_labels(
            self._labels
            | {
                line_number - 1: label
                for (file, line_number), label in row_labels
                if file == self.file
            }
        )
        if titled_result := self._query_result or self._get_chart_result():
            self.viewer.show_result(*titled_result, titled_result[1])
            self.viewer.set_dimmed(self.model.is_stale)
        elif site := self.selected_site:
            if self._access_result and site.worst:
                operation = audit_text.format_site_operation(site)
                title = f"line {site.line}  {operation}, warp {site.worst.warp}"
                self.viewer.show_result(self._access_result, title, title)
            self.viewer.set_dimmed(not self._access_result)
        else:
            self._show_current_entry()
        set_border_titles(
            self.editor, "   ".join([os.path.basename(self.file), *self.model.get_title_parts()])
        )
        self.status_line.update_status(None)
        self._update_details()

    def _get_chart_request(self) -> tuple[Callable[[], Chart | None] | None, object]:
        """Return the function that builds the current chart, or None, and its cache key."""
        return self.selected_row.build_chart if self.selected_row else None, self.selected_row

    def _get_chart_result(self) -> tuple[Result[object], str] | None:
        """Return the chart to display with its title, or None.

        A new chart is built on a background thread, and the previous one is returned until it is
        ready.
        """
        build_chart, key = self._get_chart_request()
        if not build_chart:
            return None
        if key != self._chart_cache[0]:
            self._chart_cache = key, self._chart_cache[1]
            self._described_entry = None
            self._description_thread.replace_job(lambda _: self._run_chart_job(key, build_chart))
        result = self._chart_cache[1]
        return (result, str(result.value)) if result else None

    def _run_chart_job(self, key: object, build_chart: Callable[[], Chart | None]) -> None:
        """Call `build_chart`, and display its chart on the UI thread if `key` is still current."""

        def show_chart(chart: Chart | None, error_message: str | None = None) -> None:
            if key == self._chart_cache[0]:
                self._chart_cache = key, Result(chart) if chart else None
                if error_message:
                    self._chart_mode = None
                    self.show_notification(error_message, "warning")
                self.update_panes()

        try:
            self.post_callback(partial(show_chart, build_chart()))
        except LayoutError as error:
            self.post_callback(partial(show_chart, None, error.message))

    @property
    def _displayed_chart(self) -> Chart | None:
        value = self.viewer.result and self.viewer.result.value
        return value if isinstance(value, Chart) and not self.viewer.grid.is_dimmed else None

    def _show_current_entry(self) -> None:
        """Display the current entry's table or dim the viewer, and refresh the pinned result."""
        entry, result = self.current_entry, get_display_result(self.current_entry)
        is_table = result is not None and isinstance(result.value, Table)
        if entry and result and is_table:
            self.viewer.show_result(result, format_entry_title(entry, result), self.get_line_key())
        self.viewer.set_dimmed(not is_table)
        # The pinned result follows changes of the instance and thread, as long as it stays on its
        # line.
        pinned = self.viewer.pinned
        for candidate in itertools.chain(*self.entries_by_line.values()) if pinned else ():
            result = (
                get_display_result(candidate)
                if pinned and pinned.key == (candidate.where, candidate.name)
                else None
            )
            if pinned and result and isinstance(result.value, Table):
                self.viewer.set_pinned(
                    pinned._replace(result=result, title=format_entry_title(candidate, result))
                )

    def get_line_key(self) -> Hashable:
        return (
            (self.current_entry.where, self.current_entry.name)
            if self.current_entry and not self.selected_site
            else None
        )

    def _update_details(self) -> None:
        row, entry = self.selected_row, self.current_entry
        details = build_finding_details(row.finding) if row and row.finding else []
        details += make_detail_lines(
            "Value", filter(None, row.detail_lines if row else ()), "strong"
        )
        if self._query_result and not self._displayed_chart:
            result = self._query_result[0]
            details = [
                *build_verdict_details(result),
                *self.viewer.build_cell_details(),
                *build_explanation_details(result),
            ]
        elif self._displayed_chart:
            details += self.viewer.build_cell_details()
        elif row and row.site:
            details += self._build_site_details(row, row.site)
        elif entry and not (row and row.kernel):
            details += self._build_entry_details(entry)
        self.show_details(details + self.model.get_extra_details(row, entry))

    def _build_site_details(self, row: FindingRow, site: AccessSite) -> list[DetailLine]:
        details = (
            []
            if row.finding
            else [DetailLine("Verdict", audit_text.format_site_verdict(site), row.label.role)]
        )
        details += make_detail_lines("Warning", audit_text.iter_site_warnings(site), "warning")
        if row.finding and row.finding.fix:
            details.append(DetailLine("Fix", "F4 shows the declaration to paste", "keyword"))
        if access_result := self._access_result:
            # A result with no report has no tile, and its cells are the warp's lanes.
            details += (
                self.viewer.build_cell_details("Cell" if access_result.report else "Lane")
                + self.get_comparison_details()
            )
            reasons = access_result.report.get_details() if access_result.report else []
            details += [DetailLine(*reason) for reason in reasons if reason.topic == "Why"]
        return details + make_detail_lines("Access", audit_text.iter_site_details(site))

    def _build_entry_details(self, entry: Entry) -> list[DetailLine]:
        if isinstance(entry.known, LayoutError) or entry.is_assertion:
            role = (
                "bad" if entry.failed else "good" if isinstance(entry.known, Value) else "warning"
            )
            if entry.outline:
                return [DetailLine("Value", f"{entry.name}: {entry.text}", "strong")]
            return [DetailLine("Verdict", f"{entry.name}: {format_entry(entry)}", role)]
        result = replace(get_display_result(entry) or entry.result, report=entry.report)
        cell_details = (
            []
            if self.viewer.grid.is_dimmed
            else self.viewer.build_cell_details() + self.get_comparison_details()
        )
        return [
            DetailLine("Value", f"{entry.name}: {entry.text}", "strong"),
            *build_verdict_details(result),
            *cell_details,
            *self._get_explanation(entry, result),
        ]

    def _get_explanation(self, entry: Entry, result: Result[object]) -> list[DetailLine]:
        """Return the explanation of `result`. It is empty until a background job computes it."""

        def compute_explanation(_: Job) -> None:
            try:
                explanation = build_explanation_details(result)
            except LayoutError as error:
                explanation = [DetailLine("Notes", error.message)]
            self._explanation_cache = entry, explanation
            self.post_callback(self.update_panes)

        if entry is not self._described_entry:
            self._described_entry = entry
            self._description_thread.replace_job(compute_explanation)
        return self._explanation_cache[1] if self._explanation_cache[0] is entry else []

    def action_open_file(self) -> None:
        show_file_picker(self, lambda path: self.request_switch(OpenSheetRequest(path)), None)

    def action_jump_to_line(self, direction: int) -> None:
        """Move to the next line in `direction`, 1 or -1, that has a layout or a list row."""
        lines = {
            line
            for line, entries in self.entries_by_line.items()
            if any(map(is_layout_entry, entries))
        }
        lines |= {row.span.line - 1 for row in self._rows if row.span.file == self.file}
        row = self.selected_row
        if row and row.kernel and len(row.labels_by_location) > 1:  # stay within the finding
            lines = {line - 1 for file, line in row.labels_by_location if file == self.file}
        ordered_lines = sorted(lines)[::direction]
        lines_ahead = [line for line in ordered_lines if (line - self.cursor_line) * direction > 0]
        if not lines_ahead and (next_span := self._find_span_after_file(direction)):
            self._go_to_span(next_span)
            return
        if not ordered_lines:
            raise LayoutError("this file has no evaluated layout")
        self.editor.move_cursor(((lines_ahead or ordered_lines)[0], 0), center=True)

    def _find_span_after_file(self, direction: int) -> Span | None:
        """Return the target of a jump past the end of this file, or None to wrap around."""
        return None

    def action_show_help(self) -> None:
        self.show_dialog(TextDialog("Help", build_kernel_help(self.model.COMMANDS)))

    def action_export_result(self) -> None:
        if not self.viewer.result or self.viewer.grid.is_dimmed:
            raise LayoutError("the line under the cursor has no table")
        name = (
            f"line {self.selected_site.line}"
            if self.selected_site
            else self.current_entry and self.current_entry.name
        )
        entry = None if self._displayed_chart or self.selected_site else self.current_entry
        # An atom is displayed as one operand, so its constructor comes from the entry's sheet.
        is_atom = entry and isinstance(entry.known, Value) and isinstance(entry.result.value, Atom)
        sheet = Sheet(entry.sheet()) if entry and is_atom else None
        show_export_menu(
            self,
            self.viewer.result,
            None if self._displayed_chart else name or None,
            sheet,
            sheet.find_result_index() if sheet else 0,
        )

    def action_open_as_sheet(self) -> None:
        """Switch to a sheet that defines the current entry, or the tile of the selected access."""
        row, entry = self.selected_row, self.current_entry
        if row and row.kernel and row.site and row.site.tile is not None:
            entry = row.kernel.tiles[row.site.tile].entry
        if entry is None or entry.is_assertion:
            raise LayoutError("there is no value on this line")
        self.run_in_background(
            lambda _: OpenTextRequest(self.model.export_sheet(entry), is_pasted=True),
            self.request_switch,
        )

    def action_find_layout(self) -> None:
        entries = [entry for entry in self.model.entries if is_layout_entry(entry)]
        items = [
            PickerItem(entry.name, self.model.format_entry_summary(entry), entry.where)
            for entry in sorted(entries, key=lambda entry: entry.line)
        ]
        self.show_dialog(PickerDialog("Layouts", make_item_search(items), self._go_to_span))

    def action_enter_query(self) -> None:
        self.query_one("#query-bar").display = True
        self.query_input.focus()

    def action_cancel(self) -> None:
        """Close the query input, or else its result or chart, or else the dataflow path."""
        if self.query_input.has_focus:
            self.query_one("#query-bar").display = False
        elif self._chart_mode or self._query_result:
            self._chart_mode = self._query_result = None
        elif self._dataflow_list:
            self._dataflow_list = None
        else:
            super().action_cancel()
            return
        self._show_model()
        (self.finding_list if self._rows else self.editor).focus()

    def _show_query_result(self, result: Result[object], title: str) -> None:
        """Display `result` in the viewer if it is a table, or else in a notification."""
        if not isinstance(result.value, Table):
            self.show_notification(f"{title} = {format_value(result.value)}")
            return
        self._query_result = result, title
        self.update_panes()
        self.viewer.grid.focus()

    def _run_query(self, text: str) -> None:
        """Evaluate the expression `text` in the background, and show its result."""
        model, line_number = self.model, self.cursor_line + 1
        if text:
            self.run_in_background(
                lambda _: model.evaluate_expression(text, line_number),
                lambda result: self._show_query_result(result, text),
            )

    def on_input_submitted(self, event: Input.Submitted) -> None:
        try:
            if event.input is self.query_input:
                self._run_query(event.value.strip())
            else:
                self.editor.focus()
        except LayoutError as error:
            self.show_notification(error.message, "warning")
