"""Keeps the panes of the sheet screen in sync with the text. The commands are in sheet_screen."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from textual.widgets import TextArea

from inspector.tui.jobs import Job, JobThread
from inspector.tui.keys import SHEET_COMMANDS
from inspector.tui.models.completion import complete_name
from inspector.tui.models.document import SheetDocument
from inspector.tui.models.inline_results import (
    InlineLabel,
    build_statement_labels,
    is_same_as_source,
)
from inspector.tui.models.quick_fixes import QuickFix, find_quick_fix
from inspector.tui.models.sheet_evaluation import SheetEvaluation
from inspector.tui.screens.base_screen import BaseScreen
from inspector.tui.widgets.viewer import set_border_titles
from layouts.core.errors import LayoutError, UnknownValueError
from layouts.core.result import Result
from layouts.core.table import Table
from layouts.render.text.details import DetailLine, build_verdict_details, make_detail_lines
from layouts.sheets.value_types import format_value
from layouts.syntax.statements import SheetStatement

if TYPE_CHECKING:
    from inspector.tui.models.callback_session import CallbackSession
    from layouts.formulas.callback_file import CallbackFile

DRAFT_DELAY = 0.4
# Seconds to leave to Textual's writer thread, which cannot write a frame while the UI thread holds
# the GIL.
FRAME_WRITE_DELAY = 0.004
CALLBACK_HINT = "F6 chooses or creates a Python file with this function"
EMPTY_SHEET_HINTS = (
    DetailLine("", ""),
    DetailLine("Type", "a layout, such as (4,8):(8,1)"),
    DetailLine("Paste", "a CuTe print, a C++ type or a whole log"),
    DetailLine("Open", "a kernel or an example, with ctrl+o"),
    DetailLine("", ""),
    DetailLine("", "F1 lists every key and operation.", "muted"),
)


def _get_statement_key(statement: SheetStatement) -> str:
    return statement.label or statement.name or statement.source


def _format_result_title(statement: SheetStatement, result: Result[object]) -> str:
    name, prefix = statement.label or statement.name or "", ("WRONG  " if result.broken_law else "")
    return f"{prefix}{name}  {format_value(result.value)}".strip()


class SheetWorkspace(BaseScreen):
    """A screen that evaluates the editor's text, displays the results, and autosaves a draft."""

    def __init__(self, text: str, path: Path | None, overrides: Mapping[str, int]) -> None:
        super().__init__(text, SHEET_COMMANDS)
        self.document = SheetDocument(self.editor.text, path)
        self.evaluation = SheetEvaluation(
            overrides, self.schedule_update, self._report_internal_error
        )
        self.measurement: tuple[Result[object], list[DetailLine]] | None = None
        self.callback_session: CallbackSession | None = None
        self._draft_thread = JobThread(self._report_internal_error)
        self._call_signature = ""
        self._evaluated_text: str | None = None
        self._displayed_selection: object = None
        self.editor.keyboard_edit_callback = self.handle_text_change
        self.viewer.grid.placeholder = EMPTY_SHEET_HINTS
        self._is_update_pending = self._is_draft_pending = self._has_draft_failed = False

    def on_mount(self) -> None:
        for attribute in ("scroll_y", "virtual_size"):
            self.watch(self.editor, attribute, self.schedule_update, init=False)
        self.evaluation.set_text(self.document.text)
        self.update_panes()
        # in case the terminal is too small to draw the grid
        self.set_timer(1, self.on_cell_grid_first_drawn)

    def on_cell_grid_first_drawn(self) -> None:
        if not self.evaluation.first_draw_event.is_set():
            self.evaluation.first_draw_event.set()
            self._handle_first_draw()

    def _handle_first_draw(self) -> None:
        self.schedule_update()

    def on_unmount(self) -> None:
        self.evaluation.close()
        self._draft_thread.replace_job(None)
        if self.callback_session:
            self.callback_session.close()

    @property
    def is_busy(self) -> bool:
        is_loading = self.callback_session is not None and self.callback_session.is_busy
        return is_loading or self.evaluation.is_busy or super().is_busy or self._is_update_pending

    def set_callback_path(self, path: Path | None) -> None:
        """Execute the file `path` and evaluate the sheet with its functions. None unloads them."""
        from inspector.tui.models.callback_session import CallbackSession

        previous = self.callback_session
        self.callback_session = (
            None
            if path is None
            else CallbackSession(
                path,
                lambda: self.post_callback(self.reload_callbacks),
                lambda file: self.post_callback(lambda: self._handle_callbacks_loaded(file)),
                self._report_internal_error,
            )
        )
        self._evaluate_with_callbacks()
        if previous:
            previous.close()

    def reload_callbacks(self) -> None:
        """Execute the callback file again, if there is one, and evaluate the sheet with it."""
        if self.callback_session:
            self.callback_session.reload_file()
            self._evaluate_with_callbacks()

    def _evaluate_with_callbacks(self) -> None:
        self.evaluation.callbacks = self.callback_session.file if self.callback_session else None
        self.evaluation.set_text(self.document.text)
        self.schedule_update()

    def _handle_callbacks_loaded(self, file: CallbackFile) -> None:
        if file is self.evaluation.callbacks and file.load_error:
            self.show_notification(file.load_error.message, "error")
        self.update_panes()

    def on_text_area_changed(self) -> None:
        if self.editor.text != self._evaluated_text:
            self.handle_text_change()

    def handle_text_change(self) -> None:
        """Evaluate the editor's text, schedule a draft, and update the completion and the panes."""
        self._evaluated_text = self.document.text = self.editor.text
        self.evaluation.set_text(self.document.text)
        self._schedule_draft()
        self._update_completion(is_after_edit=True)
        self.update_panes()

    def handle_thread_change(self, thread_index: int) -> None:
        """Evaluate the text for `thread_index`, and update the grid before the other panes."""
        self._evaluated_text = self.document.text = self.editor.text
        self.evaluation.set_thread_index(self.document.text, thread_index)
        self._schedule_draft()
        self._update_viewer()
        # A new thread changes all details and labels, so they are updated one frame later.
        self._is_update_pending = True
        self.call_after_refresh(self.set_timer, FRAME_WRITE_DELAY, self.update_panes)

    def _schedule_draft(self) -> None:
        if not self._is_draft_pending:  # further key presses do not postpone the draft
            self._is_draft_pending = True
            self._draft_thread.enqueue_job(self._write_draft)

    def on_text_area_selection_changed(self, event: TextArea.SelectionChanged) -> None:
        has_moved = self.editor.selection != self._displayed_selection
        # after an edit, the Changed event does the update
        if has_moved and self.editor.text == self.document.text:
            self._update_completion(is_after_edit=False)
            self.update_panes()

    def on_result_viewer_changed(self) -> None:
        self._update_details()

    def _write_draft(self, job: Job) -> None:
        """Write the draft after DRAFT_DELAY. Only the first failure is reported."""
        job.check_cancelled(DRAFT_DELAY)
        self._is_draft_pending = False
        try:
            self.document.update_draft()
        except LayoutError as error:
            if not self._has_draft_failed:
                message = f"Cannot save the draft: {error}"
                self.post_callback(lambda: self.show_notification(message, "error"))
            self._has_draft_failed = True

    def _update_completion(self, *, is_after_edit: bool) -> None:
        """Update the editor's suggestion and the call signature in its title.

        A new suggestion appears only if `is_after_edit`, and not after a cursor movement.
        """
        line, column = self.editor.cursor_location
        names = (
            statement.name
            for statement in self.evaluation.sheet.statements
            if statement.name and statement.last_line < line
        )
        function_names = self.callback_session.function_names if self.callback_session else []
        suffix, operation = complete_name(self.editor.text_before_cursor, [*names, *function_names])
        is_at_end = not self.editor.document[line][column : column + 1].strip(" ),")
        self.editor.suggestion = (
            suffix if is_at_end and (is_after_edit or suffix == self.editor.suggestion) else ""
        )
        self._call_signature = operation.signature if operation else ""

    def schedule_update(self) -> None:
        """Schedule `update_panes` unless it is already pending.

        This can be called from any thread.
        """
        if not self._is_update_pending:
            self._is_update_pending = True
            self.post_callback(self.update_panes)

    def _update_viewer(self) -> Result[object] | None:
        """Display and return the result at the cursor.

        If it is not a table, dim the previous one.
        """
        evaluation, displayed = self.evaluation, None
        self._displayed_selection = self.editor.selection
        evaluation.cursor_line = self.editor.cursor_location[0]
        outcome, index = evaluation.get_current_outcome(), evaluation.statement_index
        if isinstance(outcome, Result) and isinstance(outcome.value, Table) and index is not None:
            displayed = outcome
            self.viewer.show_result(
                displayed,
                _format_result_title(evaluation.sheet.statements[index], displayed),
                index,
            )
        self._update_pinned_result()
        self.viewer.set_dimmed(displayed is None)
        return displayed

    def update_panes(self) -> None:
        """Update the viewer, labels, details, status line and title for the line at the cursor."""
        self._is_update_pending = False
        if not self.editor.is_attached:  # the screen is closing
            return
        evaluation, displayed = self.evaluation, self._update_viewer()
        self._update_labels()
        self._update_details()
        description = evaluation.description
        self.status_line.update_status(
            description if description and description.result is displayed else None
        )
        thread_hint = (
            f"threadIdx.x = {evaluation.thread_index} (F3: next)"
            if evaluation.sheet.needs_thread_index
            else ""
        )
        callback_title = self.callback_session.title if self.callback_session else ""
        titles = self.document.title, thread_hint, self._call_signature or callback_title
        set_border_titles(self.editor, "   ".join(filter(None, titles)))

    def get_line_key(self) -> str:
        return _get_statement_key(
            self.evaluation.sheet.statements[self.evaluation.statement_index or 0]
        )

    def _update_pinned_result(self) -> None:
        """Refresh the pinned result from its statement.

        Keep the previous table while it has none.
        """
        sheet, pinned = self.evaluation.sheet, self.viewer.pinned
        if pinned is None or self.evaluation.is_stale:
            return
        indices = [
            index
            for index, statement in enumerate(sheet.statements)
            if _get_statement_key(statement) == pinned.key
        ]
        # If the name is defined several times, it is unknown which definition was pinned.
        if len(indices) == 1:
            self.evaluation.evaluate_nonblocking(indices)
            with contextlib.suppress(LayoutError):
                result = (
                    sheet.compute_display_result(indices[0])
                    if sheet.get_cached_outcome(indices[0])
                    else None
                )
                if result and isinstance(result.value, Table):
                    title = _format_result_title(sheet.statements[indices[0]], result)
                    self.viewer.set_pinned(pinned._replace(result=result, title=title))

    def _update_labels(self) -> None:
        """Rebuild the inline labels of the visible statements."""
        evaluation, sheet = self.evaluation, self.evaluation.sheet
        labels: dict[int, InlineLabel] = {}
        if sheet.statements and not evaluation.is_stale:
            first_index, last_index = (
                sheet.find_statement_at(line) or 0 for line in self.editor.visible_line_range
            )
            # The other statements must not delay the first grid.
            if evaluation.first_draw_event.is_set():
                evaluation.evaluate_nonblocking(range(first_index, last_index + 1))
            for index in range(first_index, last_index + 1):
                labels |= build_statement_labels(sheet, index, evaluation.progress)
        self.editor.set_labels(labels)

    def get_quick_fix(self) -> QuickFix | None:
        """Return the fix that F4 would apply, or None.

        A result has none until it has been described.
        """
        evaluation = self.evaluation
        outcome, index, description = (
            evaluation.get_current_outcome(),
            evaluation.statement_index,
            evaluation.description,
        )
        is_described = not isinstance(outcome, Result) or (
            description and description.result is outcome
        )
        if outcome is None or index is None or not is_described:
            return None
        return find_quick_fix(evaluation.sheet, index, outcome)

    def _update_details(self) -> None:
        evaluation = self.evaluation
        outcome, description, fix = (
            evaluation.get_current_outcome(),
            evaluation.description,
            self.get_quick_fix(),
        )
        details = make_detail_lines("Fix", [f"F4 {fix.description}"] if fix else [], "keyword")
        if isinstance(outcome, LayoutError):
            if isinstance(outcome, UnknownValueError) and self._is_comparison_with(outcome):
                details.append(DetailLine("Fix", CALLBACK_HINT, "keyword"))
            details.append(DetailLine("Error", str(outcome), "bad"))
        elif isinstance(outcome, Result):
            details += build_verdict_details(outcome)
            if not self._is_value_visible(outcome):
                details.append(DetailLine("Value", format_value(outcome.value)))
            if outcome is self.viewer.result:
                details += self.viewer.build_cell_details() + self.get_comparison_details()
            if self.measurement and self.measurement[0] is outcome:
                details += self.measurement[1]
            if description and description.result is outcome:
                details += description.explanation
        elif evaluation.statement_index is not None:
            details.append(DetailLine("Value", "evaluating…", "muted"))
        self.show_details(details)

    def _is_comparison_with(self, error: UnknownValueError) -> bool:
        """Return whether the statement at the cursor ends with `== NAME`, an unknown of `error`."""
        source = self.evaluation.sheet.statements[self.evaluation.statement_index or 0].source
        return "==" in source and source.rpartition("==")[2].strip() == error.unknowns[-1].name

    def _is_value_visible(self, result: Result[object]) -> bool:
        """Return whether the value of `result` is visible in its source line or its report."""
        source = self.evaluation.sheet.statements[self.evaluation.statement_index or 0].source
        is_table = isinstance(result.value, Table)
        return result.report is not None or (is_table and is_same_as_source(result.value, source))
