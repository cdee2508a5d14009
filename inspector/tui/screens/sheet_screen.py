"""The screen for editing a sheet, with its commands."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from inspector.tui import keys
from inspector.tui.jobs import Job
from inspector.tui.models.document import list_drafts
from inspector.tui.models.quick_fixes import LineEdit, make_unique_name
from inspector.tui.models.thread_selection import ThreadSelection, find_thread_selection
from inspector.tui.open_requests import OpenRequest, OpenSheetRequest, OpenTextRequest
from inspector.tui.screens import file_commands
from inspector.tui.screens.dialogs import (
    FormDialog,
    PickerDialog,
    PickerItem,
    TextDialog,
    make_item_search,
)
from inspector.tui.screens.file_picker import show_file_picker
from inspector.tui.screens.sheet_workspace import SheetWorkspace
from inspector.tui.widgets.editor import SheetEditor
from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.context import ProgressCallback
from layouts.core.errors import LayoutError
from layouts.core.pluralize import format_count
from layouts.core.result import Result
from layouts.frontend.snippets import PasteResult, convert_paste, needs_source_interpreter
from layouts.render.text.details import DetailLine, make_detail_lines
from layouts.render.views.plane import Coordinate
from layouts.render.views.view_selection import get_bank_costs
from layouts.sheets.log_import import convert_log_to_sheet
from layouts.syntax.brackets import mask_formula_conditionals
from layouts.syntax.ttgir import is_ttgir_module


class SheetScreen(SheetWorkspace):
    """A sheet workspace with paste handling and the actions of SHEET_COMMANDS."""

    BINDINGS = [*keys.build_bindings(keys.SHEET_COMMANDS)]

    def __init__(self, request: OpenTextRequest | OpenSheetRequest) -> None:
        text_request = request if isinstance(request, OpenTextRequest) else OpenTextRequest()
        super().__init__(text_request.text, text_request.path, text_request.overrides)
        self._path_to_open = request.path if isinstance(request, OpenSheetRequest) else None
        self._is_pasted, self._callback_path = text_request.is_pasted, text_request.callback_path
        self._quit_warnings: set[str] = set()

    def _handle_first_draw(self) -> None:
        super()._handle_first_draw()
        if self._path_to_open:
            file_commands.open_sheet(self, self._path_to_open)
        elif draft_paths := list_drafts():
            self.show_notification(
                f"{format_count(len(draft_paths), 'draft')} of unsaved text; open with ctrl+o."
            )

    def on_mount(self) -> None:
        if self._callback_path:
            self.set_callback_path(self._callback_path)
        if self._is_pasted:
            text = self.document.text
            normalized_text = (
                convert_paste(text, BLOCKING_CONTEXT).text
                if is_ttgir_module(text)
                else convert_log_to_sheet(text)
            )
            if normalized_text.splitlines() != self.editor.document.lines:
                self.editor.replace_lines(0, self.editor.document.line_count - 1, normalized_text)
                self.document.text = self.document.saved_text = self.editor.text
            self.editor.move_cursor(self.editor.document.end)
            self.call_after_refresh(self.editor.reset_scroll)

    def _require_result(self) -> Result[object]:
        """Return the result at the cursor. Raise LayoutError if there is none."""
        outcome = self.evaluation.get_current_outcome()
        if not isinstance(outcome, Result):
            raise LayoutError("the line under the cursor has no result")
        return outcome

    def on_sheet_editor_pasted(self, event: SheetEditor.Pasted) -> None:
        code = mask_formula_conditionals(event.text)
        if len(event.text) < 1 << 12 and not needs_source_interpreter(code):
            self._insert_pasted_text(event.text, convert_log_to_sheet(event.text))
        else:
            self._paste_source_code(event.text, {})

    def _paste_source_code(self, raw_text: str, overrides: Mapping[str, str]) -> None:
        """Convert the pasted `raw_text` in the background, insert it, and prompt for its unknowns.

        The text is inserted before the prompt opens, so that escape loses nothing.
        """

        def insert_converted(paste: PasteResult) -> None:
            start = min(self.editor.selection)
            self._insert_pasted_text(raw_text, paste.text)
            end, text_after_paste = self.editor.cursor_location, self.editor.text

            def handle_submit(answers: Mapping[str, str]) -> None:
                if self.editor.text == text_after_paste:
                    self.editor.selection = type(self.editor.selection)(start, end)
                    self._paste_source_code(
                        raw_text, {name: text for name, text in answers.items() if text}
                    )

            if paste.unknowns:
                fields = {**dict.fromkeys(paste.unknowns[:24], ""), **overrides}
                hint = (
                    "Undefined names in the pasted code. Enter a number, a type or an expression."
                )
                self.show_dialog(FormDialog("Values", hint, fields, handle_submit))

        self.run_in_background(
            lambda _: convert_paste(raw_text, BLOCKING_CONTEXT, overrides), insert_converted
        )

    def _insert_pasted_text(self, raw_text: str, text: str) -> None:
        """Insert `text`, the normalized `raw_text`, at the cursor or on a separate line."""
        editor = self.editor
        line_prefix = editor.text_before_cursor.rstrip() if editor.selection.is_empty else ""
        is_statement = re.match(r"\w+ = |check\b", text)
        is_layout = re.match(r"\s*(?:[\w.:]+[<(\[]|[(!])", text) and re.search(
            r"[)>}]$|#", line_prefix
        )
        if re.search(r"[(,=<]$|\so$", line_prefix) and "\n" not in text:  # inside an expression
            editor.insert_paste(
                raw_text, re.sub(r"^\w+ = ", "", text) if text != raw_text else text
            )
        elif line_prefix and (is_statement or is_layout):  # it would corrupt the current line
            editor.move_cursor(editor.get_cursor_line_end_location())
            editor.insert_paste(f"\n{raw_text}", f"\n{text}")
        elif (
            editor.text_after_selection.strip()
            and not line_prefix
            and (is_statement or "\n" in text)
        ):
            # above the current line
            editor.insert_paste(f"{raw_text.rstrip()}\n", f"{text.rstrip()}\n")
            editor.action_cursor_left()
        else:
            editor.insert_paste(raw_text, text)
        if (dropped_count := len(raw_text.splitlines()) - len(text.splitlines())) > 0:
            self.show_notification(
                f"Removed {format_count(dropped_count, 'line')} without a layout. "
                "ctrl+z restores the pasted text."
            )

    def action_show_help(self) -> None:
        from inspector.tui.screens.help_page import build_sheet_help

        self.show_dialog(TextDialog("Help", build_sheet_help()))

    def action_cancel(self) -> None:
        if not self.evaluation.cancel_statement():
            super().action_cancel()

    def action_go_to_next(self) -> None:
        """Go to the next difference, mismatch, thread or bank phase, depending on the view."""
        from inspector.tui.widgets import thread_navigation
        from layouts.formulas.comparison import find_next_mismatch
        from layouts.render.views.mismatches import CheckView
        from layouts.render.views.pairs import PinnedPair

        if isinstance(pair := self.viewer.pair, PinnedPair) and pair.is_comparable:
            self._go_to_next_difference(pair.find_next_difference)
            return
        if self.viewer.view.name != "check" and getattr(
            self._require_result().value, "thread_slice", None
        ):
            self.action_step_thread(1)
            return
        if not isinstance(view := self.viewer.view, CheckView):
            thread_navigation.step_thread_or_phase(self.viewer)
            return
        validation = view.validation
        if validation.ok:
            raise LayoutError("every cell matches")
        self._go_to_next_difference(
            partial(find_next_mismatch, validation.actual, validation.expected)
        )

    def _go_to_next_difference(
        self, find_next: Callable[[Coordinate, ProgressCallback], Coordinate | None]
    ) -> None:
        """Run `find_next` from the cursor in the background, and go to the cell that it returns.

        The search is cancelled if the displayed result changes.
        """
        result, start = self.viewer.result, self.viewer.cursor_coordinate
        start = start or (0,) * self.viewer.view.table.rank

        def find_difference(job: Job) -> Any:
            def check_progress(done_count: int, total_count: int) -> None:
                if self.viewer.result is not result:
                    job.stop_event.set()
                job.check_cancelled()

            if (coordinate := find_next(start, check_progress)) is None:
                raise LayoutError("no cell of this table differs")
            return coordinate

        self.run_in_background(
            find_difference,
            lambda coordinate: (
                self.viewer.go_to_coordinate(coordinate) if self.viewer.result is result else None
            ),
        )

    def action_step_thread(self, step: int) -> None:
        """Advance the displayed thread by `step`, wrapping around."""
        from inspector.tui.widgets import thread_navigation
        from layouts.render.views.threads import OwnerView

        view = self.viewer.view
        if isinstance(view, OwnerView):
            thread = view.isolated_threads.start + step if view.isolated_threads else 0
            thread_navigation.isolate_thread(
                self.viewer, thread % len(view.ownership.element_indices)
            )
            return
        selection = find_thread_selection(self.evaluation.sheet, self.evaluation.statement_index)
        self._switch_thread(selection, (selection.thread + step) % selection.thread_count)

    def _switch_thread(self, selection: ThreadSelection, thread: int) -> None:
        """Switch to `thread` by rewriting the literals of `selection`, or by setting `threadIdx.x`.

        The text thus always agrees with what is displayed.
        """
        if not 0 <= thread < selection.thread_count:
            raise LayoutError(f"thread {thread} is outside 0..{selection.thread_count - 1}")
        delta = thread - selection.thread
        with self.editor.prevent(SheetEditor.Changed, SheetEditor.SelectionChanged):
            for line, column, text, value in selection.literals:
                literal_text = ("_" if text.startswith("_") else "") + str(value + delta)
                self.editor.replace(literal_text, (line, column), (line, column + len(text)))
        self.handle_thread_change(self.evaluation.thread_index + delta * selection.uses_thread_idx)

    def on_cell_grid_clicked(self) -> None:
        """In a thread's slice, switch to the first thread that owns the clicked cell."""
        from layouts.render.views.thread_slice import ThreadSliceView

        view, coordinate = self.viewer.grid.view, self.viewer.cursor_coordinate
        if isinstance(view, ThreadSliceView) and coordinate and not self.viewer.grid.is_dimmed:
            owners = view.find_owner_threads(coordinate)
            if owners and owners[0] != view.thread_slice.thread:
                self.viewer.should_keep_cursor = True
                self.call_later(self.run_action, f"select_thread({owners[0]})")

    def action_select_thread(self, thread: int) -> None:
        from inspector.tui.widgets import thread_navigation
        from layouts.render.views.threads import OwnerView

        if isinstance(self.viewer.view, OwnerView):
            thread_navigation.isolate_thread(self.viewer, thread)
        else:
            self._switch_thread(
                find_thread_selection(self.evaluation.sheet, self.evaluation.statement_index),
                thread,
            )

    def action_apply_fix(self) -> None:
        fix = self.get_quick_fix()
        if fix is None:
            raise LayoutError("there is nothing to fix on this line")
        if not fix.prompt:
            self._apply_line_edit(fix.build_edit(""))
            return

        def handle_submit(answer: str) -> Any:
            self._apply_line_edit(fix.build_edit(answer))
            return self._offer_next_fix

        self.show_prompt(fix.prompt, fix.hint, handle_submit, fix.default_answer)

    def _offer_next_fix(self) -> None:
        """Evaluate the edited text, and start another fix if the line still has a fixable error."""
        self.handle_text_change()
        if isinstance(self.evaluation.get_current_outcome(), LayoutError) and self.get_quick_fix():
            self.action_apply_fix()

    def _apply_line_edit(self, edit: LineEdit) -> None:
        self.editor.replace_lines(edit.first_line, edit.last_line, edit.text)
        if edit.cursor_line is not None:
            self.editor.move_cursor((edit.cursor_line, len(self.editor.document[edit.cursor_line])))

    def action_measure_on_gpu(self) -> None:
        from inspector.gpu import measured_costs
        from layouts.hardware.tuner import TuningReport

        result = self._require_result()
        if not (costs := get_bank_costs(result)):
            raise LayoutError("measurement requires a banks(...) or tune(...) line")

        def run_measurement(_: Job) -> list[DetailLine]:
            if isinstance(result.report, TuningReport):
                measurement = measured_costs.measure_tuning(result.report)
                lines = measured_costs.format_tuning_measurement(result.report, measurement)
            else:
                measurement = measured_costs.measure_banks(costs[0])
                lines = measured_costs.format_bank_measurement(costs[0], measurement)
            return make_detail_lines(
                "Measured", lines, "good" if measurement.is_as_predicted else "bad"
            )

        def show_measurement(details: list[DetailLine]) -> None:
            self.measurement = result, details
            self.update_panes()

        self.run_in_background(run_measurement, show_measurement)

    def _insert_definition(self, stem: str, expression: str) -> None:
        """Define a new name, based on `stem`, as `expression` below the statement at the cursor."""
        sheet, index = self.evaluation.sheet, self.evaluation.statement_index
        line = self.editor.cursor_location[0]
        line = line if index is None else max(line, sheet.statements[index].last_line)
        self.editor.add_line(f"{make_unique_name(sheet, stem)} = {expression}", line)
        self.editor.focus()

    def action_insert_atom(self) -> None:
        from layouts.atoms.registry import search_atoms

        gpu = self.status_line.detection and self.status_line.detection.default_device

        def search_items(query: str) -> list[PickerItem]:
            return [
                PickerItem(
                    ("* " if gpu and entry.is_supported_on(gpu.capability) else "  ")
                    + entry.sheet_text,
                    f"{entry.architecture:8} {entry.family}",
                    entry,
                )
                for entry in search_atoms(query)
            ]

        title = f"Atoms (* runs on this {gpu.name})" if gpu else "Atoms"
        self.show_dialog(
            PickerDialog(
                title,
                search_items,
                lambda entry: self._insert_definition(entry.kind, entry.sheet_text),
            )
        )

    def action_insert_operation(self) -> None:
        from layouts.sheets.registry import OPERATION_REGISTRY

        items = [
            PickerItem(name, operation.summary, operation.example)
            for name, operation in OPERATION_REGISTRY.items()
        ]
        self.show_dialog(
            PickerDialog(
                "Operations",
                make_item_search(items),
                lambda example: self._insert_definition("result", example),
            )
        )

    def action_show_derivation(self) -> None:
        from inspector.tui.screens.derivation_screen import show_derivation

        show_derivation(self)

    def action_choose_callbacks(self) -> None:
        from inspector.tui.screens.callback_commands import choose_callbacks

        choose_callbacks(self)

    def action_open_template(self) -> None:
        from inspector.tui.screens.template_dialog import show_template_dialog

        show_template_dialog(self)

    def action_save_sheet(self, should_prompt: bool = False) -> None:
        file_commands.save_sheet(self, should_prompt=should_prompt)

    def action_open_file(self) -> None:
        show_file_picker(
            self, lambda path: file_commands.open_sheet(self, path), self.document.draft_path
        )

    def action_create_sheet(self) -> None:
        file_commands.open_sheet(self, None)

    def action_export_result(self) -> None:
        from inspector.tui.screens.export_menu import show_export_menu

        result = self._require_result()
        sheet, index = self.evaluation.sheet, self.evaluation.statement_index or 0
        statement = sheet.statements[index]
        show_export_menu(self, result, statement.label or statement.name, sheet, index)

    def request_switch(self, request: OpenRequest) -> None:
        """Save the draft, and switch to `request` only if that succeeds."""
        self.document.text = self.editor.text
        try:
            self.document.update_draft()
        except LayoutError as error:
            self.show_notification(f"{error}. Save the sheet first.", "error")
        else:
            super().request_switch(request)

    def confirm_quit(self) -> bool:
        """Save the draft, and return whether to quit.

        A failed save and a running export or audit each prevent quitting once, with a warning.
        """
        self.document.text = self.editor.text
        try:
            self.document.update_draft()
        except LayoutError as error:
            if self._warn_once(
                "draft", f"{error}. Save elsewhere, or quit again to print the text."
            ):
                return False
        busy_warning = "An export or an audit is still running. Quit again to cancel it."
        return not (self.long_job_thread.is_busy and self._warn_once("export", busy_warning))

    def _warn_once(self, warning_key: str, message: str) -> bool:
        """Show `message` and return True, unless `warning_key` has been warned about before."""
        if warning_key in self._quit_warnings:
            return False
        self._quit_warnings.add(warning_key)
        self.show_notification(message, "error")
        return True
