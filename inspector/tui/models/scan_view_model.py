"""The view model of a scanned source file, which is parsed and never executed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import layouts
from inspector.tui import keys
from inspector.tui.jobs import Job, Throttle
from inspector.tui.models.saved_options import merge_saved_options, save_options
from inspector.tui.models.sheet_evaluation import DEBOUNCE_DELAY, THREAD_INDEX_NAME
from inspector.tui.models.view_model import FindingRow, PostUpdate, ViewModel
from inspector.tui.open_requests import OpenSourceRequest
from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.context import Context
from layouts.core.errors import LayoutError, UnknownValueError
from layouts.core.result import Result
from layouts.frontend.expressions import evaluate_with_entries
from layouts.frontend.scan_result import Scan
from layouts.render.text.details import DetailLine
from layouts.sheets.entries import Entry
from layouts.syntax.file_types import TTGIR_SUFFIXES, read_source_file


class ScanViewModel(ViewModel):
    """The view model of a scan. `request` holds the current instance and overrides."""

    COMMANDS = keys.SCAN_COMMANDS
    QUERY_HINT = "an expression, such as banks(SmemLayoutQ, half_t, GmemTiledCopy)"
    list_title = "findings, worst first"

    def __init__(self, request: OpenSourceRequest) -> None:
        self.file, self._initial_text = request.file, ""
        self.request = self._saved_request = merge_saved_options(request)
        self.scan: Scan | None = None
        self._scan_error: LayoutError | None = None
        self._save_warning: str | None = None
        self._included_texts: dict[str, str] = {}  # by path, for included files that have entries
        with contextlib.suppress(LayoutError):  # the scan reports the error
            self._initial_text = read_source_file(self.file)

    @property
    def supports_instance(self) -> bool:
        return not self.file.lower().endswith(TTGIR_SUFFIXES)

    @property
    def thread_index_text(self) -> str:
        return self.request.overrides.get(THREAD_INDEX_NAME, "0")

    @property
    def entries(self) -> Sequence[Entry]:
        return self.scan.line_entries if self.scan and not self._scan_error else ()

    @property
    def watched_files(self) -> Iterable[Path]:
        return (Path(self.file), *(self.scan.included_files if self.scan else ()))

    def get_file_text(self, file: str) -> str:
        if file != self.file:
            return self._included_texts.get(file, "")
        return self.scan.text if self.scan else self._initial_text

    def get_title_parts(self) -> list[str]:
        if self.scan is None:
            return []
        uses_thread = re.search("threadIdx|thread_idx", self.scan.text)
        return (
            [f"{THREAD_INDEX_NAME} = {self.thread_index_text}", *self.scan.notes]
            if uses_thread
            else [*self.scan.notes]
        )

    def get_extra_details(self, row: FindingRow | None, entry: Entry | None) -> list[DetailLine]:
        if self._scan_error:
            return [DetailLine("Error", self._scan_error.message, "bad")]
        if self.scan is None:
            return [DetailLine("Value", "reading…", "muted")]
        details = (
            [DetailLine("Warning", self._save_warning, "warning")] if self._save_warning else []
        )
        if entry and isinstance(entry.known, UnknownValueError):
            hint = f"F4 prompts for {', '.join(entry.unknowns)}"
            details.append(DetailLine("Fix", hint, "keyword"))
        return details

    def evaluate_expression(self, expression: str, line_number: int) -> Result[object]:
        if self.scan is None:
            raise LayoutError("the file has not been read yet")
        return evaluate_with_entries(expression, self.scan.find_entry)

    def _set_scan(self, scan: Scan, rows: Sequence[FindingRow] = ()) -> None:
        self.scan, self._scan_error, self.rows = scan, None, rows

    def _set_error(self, error: LayoutError) -> None:
        self._scan_error, self.rows = error, ()

    def _try_partial_scan(
        self, request: OpenSourceRequest, cursor_line: int, context: Context
    ) -> Scan | None:
        """Return a fast, partial scan for `request`, with `cursor_line` evaluated, or None.

        This applies only if nothing but the instance has changed, and the new instance has entries
        on that line, none of them with a report.
        """
        old_options = self.scan and self.scan.options
        if (
            not (self.scan and old_options and request.instance)
            or old_options.instance == request.instance
            or old_options.overrides != request.overrides
        ):
            return None
        partial_scan = self.scan.preview_instance(request.instance, context)
        location = self.file, cursor_line + 1
        entries = partial_scan.entries if partial_scan else ()
        line_entries = [entry for entry in entries if entry.where[:2] == location]
        is_usable = line_entries and all(
            entry.outcome and not entry.report for entry in line_entries
        )
        return partial_scan if is_usable else None

    def reload(self, job: Job, cursor_line: int, post_update: PostUpdate) -> None:
        request, context = self.request, replace(BLOCKING_CONTEXT, checkpoint=job.check_cancelled)
        with contextlib.suppress(LayoutError):  # the full scan reports the error
            if partial_scan := self._try_partial_scan(request, cursor_line, context):
                post_update(partial(self._set_scan, partial_scan, self.rows))
                job.check_cancelled(DEBOUNCE_DELAY)  # let the UI thread draw it
        try:
            scan = layouts.scan(
                self.file,
                instance=request.instance,
                set=request.overrides,
                _context=context,
                **request.scan_options,
            )
        except LayoutError as error:
            post_update(partial(self._set_error, error))
            return
        entries = [*scan.line_entries]
        with contextlib.suppress(LayoutError):
            files = {entry.file for entry in entries if entry.file and entry.file != self.file}
            self._included_texts = {file: read_source_file(file) for file in files}
        # Evaluate the cursor's line first, and update the screen only once its outcome is known.
        entries.sort(key=lambda entry: (entry.file != self.file, abs(entry.line - 1 - cursor_line)))
        throttle = Throttle(0.1)
        for index, entry in enumerate(entries):
            job.check_cancelled()
            if entry.report:  # computing its suggested fix can be slow, so do it on this thread
                entry.report.format_lines()
            if index == 0 or throttle:
                post_update(partial(self._set_scan, scan, self.rows))
                job.check_cancelled(0.01 if index else DEBOUNCE_DELAY)  # let the UI thread draw it
        rows = [FindingRow.from_finding(finding) for finding in scan.findings]
        if request != self._saved_request:  # options are saved only after a successful scan
            self._saved_request, self._save_warning = request, None
            try:
                save_options(request)
            except LayoutError as error:
                self._save_warning = f"the values could not be saved: {error.message}"
        post_update(partial(self._set_scan, scan, rows))
