"""Incremental evaluation of a sheet while it is edited.

Fast statements are evaluated on the UI thread, and the others on background threads.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from inspector.tui.jobs import Job, JobThread, Throttle
from layouts.algebra.contexts import BLOCKING_CONTEXT, NONBLOCKING_CONTEXT, make_cache_only_context
from layouts.core.context import WouldBlock
from layouts.core.errors import CancelledError, LayoutError
from layouts.core.inverse_lookup import find_interleaved_modes, sort_modes_by_stride
from layouts.core.result import Result
from layouts.core.tensor import get_layout, get_tile
from layouts.hardware.devices import detect_gpu_wave
from layouts.render.text.details import DetailLine, build_explanation_details
from layouts.render.views.view_selection import ViewSettings, get_view_factories
from layouts.sheets.sheet import Outcome, Sheet

if TYPE_CHECKING:
    from layouts.algebra.cross_check import CrossCheck
    from layouts.formulas.callback_file import CallbackFile

MAX_FOREGROUND_CHARACTERS = 1 << 15  # longer text is parsed on a background thread
FOREGROUND_TIME_BUDGET = 0.005  # seconds for the other visible statements
DEBOUNCE_DELAY = 0.15  # seconds from a key press to work that is not visible
CROSS_CHECK_DELAY = 0.4
THREAD_STEP_TIMEOUT = 0.05
THREAD_INDEX_NAME = "threadIdx.x"


class ResultDescription(NamedTuple):
    """The explanation and the DSL cross-check of `result`, which are slow to compute."""

    result: Result[object]
    explanation: list[DetailLine]
    cross_check: CrossCheck | None = None


class _StatementCancelled(Exception):
    """Raised at a checkpoint after the user cancels a long-running statement."""


def _is_fast_to_describe(result: Result[object]) -> bool:
    """Return whether the layout of `result` is small, or its properties follow from its strides."""
    layout = get_layout(result.value)
    if layout is None or result.report or isinstance(layout.offset, tuple):
        return False
    return layout.size <= 1 << 14 or not (
        layout.swizzle or find_interleaved_modes(sort_modes_by_stride(layout))
    )


class SheetEvaluation:
    """Keeps a sheet evaluated as its text changes, starting with the statement under the cursor.

    `on_change` is called, from any thread, when there is something new to display.
    """

    def __init__(
        self,
        overrides: Mapping[str, int],
        on_change: Callable[[], object],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.sheet = Sheet("")
        self.sheet_error: LayoutError | None = None  # an error in the text as a whole
        self.cursor_line = 0
        self.callbacks: CallbackFile | None = None  # takes effect with the next `set_text`
        self.progress: tuple[int, float] | None = None  # (statement index, fraction done)
        self.description: ResultDescription | None = None
        self.is_stale = False  # `sheet` was parsed from an earlier text
        self._overrides, self._on_change = dict(overrides), on_change
        # The value of `threadIdx.x`, unless the text defines it.
        self.thread_index = self._overrides.get(THREAD_INDEX_NAME, 0)
        # Set once the first grid is drawn. Evaluating the other statements imports modules, which
        # would delay that.
        self.first_draw_event = threading.Event()
        self._is_cancel_requested = False
        self._described_result: Result[object] | None = None
        self._evaluation_thread, self._description_thread = (
            JobThread(on_failure),
            JobThread(on_failure),
        )

    @property
    def is_busy(self) -> bool:
        return self._evaluation_thread.is_busy or self._description_thread.is_busy

    @property
    def statement_index(self) -> int | None:
        """The index of the statement at the cursor, or None."""
        return self.sheet.find_statement_at(self.cursor_line)

    def close(self) -> None:
        self._evaluation_thread.replace_job(None)
        self._description_thread.replace_job(None)

    def set_text(self, text: str, timeout: float = 0) -> None:
        """Replace the sheet's text, and restart the background evaluation.

        With a `timeout`, first evaluate the statement at the cursor for up to that many seconds,
        using only cached DSL replies.
        """
        self.progress, self._is_cancel_requested = None, False
        self.is_stale = len(text) > MAX_FOREGROUND_CHARACTERS
        if not self.is_stale:
            self._parse_sheet(text)
        if timeout and not self.is_stale:
            with contextlib.suppress(WouldBlock):
                self.sheet.compute_outcome(
                    self.statement_index or 0, make_cache_only_context(timeout)
                )
        self._evaluation_thread.replace_job(
            partial(self._evaluate_all_statements, text if self.is_stale else None)
        )

    def set_thread_index(self, text: str, thread_index: int) -> None:
        """Evaluate `text` again with `threadIdx.x` set to `thread_index`.

        The DSL's replies are already cached, so the statement at the cursor is evaluated
        immediately and the grid is not dimmed.
        """
        self.thread_index = thread_index
        if THREAD_INDEX_NAME in self._overrides:
            self._overrides[THREAD_INDEX_NAME] = thread_index
        self.set_text(text, THREAD_STEP_TIMEOUT)

    def cancel_statement(self) -> bool:
        """Cancel the long-running statement, and return whether there is one."""
        if self.callbacks and self.callbacks.cancel_execution():
            return True
        self._is_cancel_requested = self.progress is not None
        return self._is_cancel_requested

    def get_current_outcome(self) -> Outcome | None:
        """Return the outcome of the statement at the cursor, or None if it is pending or absent.

        For a new result, also start computing `description`.
        """
        if self.sheet_error or self.is_stale or (index := self.statement_index) is None:
            return None if self.is_stale else self.sheet_error
        if len(self.sheet.lines) < MAX_FOREGROUND_CHARACTERS // 16:
            self.evaluate_nonblocking([index])
        if self.sheet.get_cached_outcome(index) is None:
            return None
        try:
            result = self.sheet.compute_display_result(index)
        except LayoutError as error:
            return error
        if result is not self._described_result:
            self._described_result = result
            if _is_fast_to_describe(result):  # so that it is drawn in the same frame as the grid
                self.description = ResultDescription(result, build_explanation_details(result))
            self._description_thread.replace_job(partial(self._describe_result, result))
        return result

    def evaluate_nonblocking(self, indices: Iterable[int]) -> None:
        """Evaluate the statements at `indices` that do not block, within FOREGROUND_TIME_BUDGET."""
        deadline = time.monotonic() + FOREGROUND_TIME_BUDGET
        for index in indices:
            with contextlib.suppress(WouldBlock):
                self.sheet.compute_outcome(index, NONBLOCKING_CONTEXT)
            if time.monotonic() > deadline:
                return

    def _parse_sheet(self, text: str, job: Job | None = None) -> None:
        """Replace `sheet` with one parsed from `text`, unless `job` has been cancelled."""
        try:
            sheet, sheet_error = (
                Sheet(
                    text,
                    self._overrides,
                    previous=self.sheet,
                    thread=self.thread_index,
                    callbacks=self.callbacks,
                ),
                None,
            )
        except LayoutError as error:
            sheet, sheet_error = Sheet(""), error
        if job:
            job.check_cancelled()
        self.sheet, self.sheet_error, self.is_stale = sheet, sheet_error, False

    def _evaluate_all_statements(self, text: str | None, job: Job) -> None:
        """Evaluate every statement: the one at the cursor first, and the checks last.

        `text` is parsed first, unless it is None.
        """
        if text is not None:
            job.check_cancelled(DEBOUNCE_DELAY)
            self._parse_sheet(text, job)
            self._on_change()
        sheet, throttle = self.sheet, Throttle(0.1)
        evaluation_order = sorted(
            range(len(sheet.statements)), key=lambda index: sheet.statements[index].kind == "check"
        )
        self._evaluate_statement(sheet, self.statement_index, job, is_at_cursor=True)
        job.check_cancelled(DEBOUNCE_DELAY)
        while not self.first_draw_event.wait(DEBOUNCE_DELAY):
            job.check_cancelled()
        has_changes = False
        for index in evaluation_order:
            self._evaluate_statement(sheet, self.statement_index, job, is_at_cursor=True)
            has_changes |= self._evaluate_statement(sheet, index, job)
            if has_changes and throttle:
                self._on_change()
                job.check_cancelled(0.01)
        if has_changes:
            self._on_change()

    def _evaluate_statement(
        self, sheet: Sheet, index: int | None, job: Job, *, is_at_cursor: bool = False
    ) -> bool:
        """Evaluate statement `index` unless it has an outcome. Return whether it ran."""
        job.check_cancelled()
        if (
            index is None
            or index >= len(sheet.statements)
            or sheet.get_cached_outcome(index) is not None
        ):
            return False
        throttle = Throttle(0.2)

        def check_cancelled() -> None:
            job.check_cancelled()
            if self._is_cancel_requested:
                raise _StatementCancelled

        def report_progress(done_count: int, total_count: int) -> None:
            if throttle:
                self.progress = index, done_count / total_count
                self._on_change()

        try:
            with contextlib.suppress(LayoutError):
                result = sheet.compute_display_result(
                    index,
                    replace(BLOCKING_CONTEXT, progress=report_progress, checkpoint=check_cancelled),
                )
                if is_at_cursor and get_tile(result.value):
                    # Build the first view, so that the owner threads are enumerated off the UI
                    # thread.
                    next(iter(get_view_factories(result, ViewSettings()).values()))()
        except _StatementCancelled:
            sheet.set_outcome(
                index, CancelledError("cancelled; edit the sheet to run this line again")
            )
        last_progress, self.progress, self._is_cancel_requested = self.progress, None, False
        if is_at_cursor or last_progress:
            self._on_change()
        return True

    def _describe_result(self, result: Result[object], job: Job) -> None:
        """Compute the explanation of `result`, and after a delay its DSL cross-check."""
        description = self.description
        if description is None or description.result is not result:
            try:
                description = ResultDescription(
                    result, build_explanation_details(result, detect_gpu_wave)
                )
            except LayoutError as error:
                description = ResultDescription(result, [DetailLine("Notes", error.message)])
            job.check_cancelled()
            self.description = description
            self._on_change()
        layout = get_layout(result.value)
        if layout is None or result.broken_law:
            return
        job.check_cancelled(CROSS_CHECK_DELAY)
        from layouts.algebra.cross_check import cross_check_layout

        cross_check = cross_check_layout(
            replace(BLOCKING_CONTEXT, checkpoint=job.check_cancelled), layout
        )
        job.check_cancelled()
        self.description = description._replace(cross_check=cross_check)
        self._on_change()
