"""The kernel screen of a scan, with controls for the instance, overrides and thread."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widgets import Input, Static

from inspector.tui import keys
from inspector.tui.models.scan_view_model import ScanViewModel
from inspector.tui.models.sheet_evaluation import THREAD_INDEX_NAME
from inspector.tui.open_requests import OpenSourceRequest
from inspector.tui.screens.dialogs import FormDialog
from inspector.tui.screens.kernel_screen import KernelScreen, is_layout_entry
from layouts.core.errors import LayoutError, UnknownValueError
from layouts.core.findings import Span
from layouts.render.views.thread_slice import ThreadSliceView

_INSTANCE_FIELD = "instance"


class ScanScreen(KernelScreen):
    """A kernel screen that scans its file again when the instance or an override changes."""

    BINDINGS = [*keys.build_bindings(keys.SCAN_COMMANDS)]
    model: ScanViewModel

    def __init__(self, request: OpenSourceRequest) -> None:
        super().__init__(ScanViewModel(request))
        hint = "a struct with its arguments, a call, or a launch's caller or line"
        self.instance_input = Input(None, hint, compact=True, select_on_focus=False)
        self.instance_input.cursor_blink = False

    def compose(self) -> ComposeResult:
        if self.model.supports_instance:
            yield Horizontal(Static("instance"), self.instance_input, id="instance")
        yield from super().compose()

    def on_mount(self) -> None:
        self.instance_input.value = self.model.request.instance or ""

    def _find_span_after_file(self, direction: int) -> Span | None:
        spans = [entry.where for entry in self.model.entries if is_layout_entry(entry)][::direction]
        current_file_indices = [index for index, span in enumerate(spans) if span.file == self.file]
        return next(iter([*spans[max(current_file_indices, default=-1) + 1 :], *spans]), None)

    def action_select_thread(self, thread: int) -> None:
        request = self.model.request
        self._rescan_with_options(
            request.instance, {**request.overrides, THREAD_INDEX_NAME: str(thread)}
        )

    def on_cell_grid_clicked(self) -> None:
        """In a thread's slice, switch to the first thread that owns the clicked cell."""
        view, coordinate, thread_text = (
            self.viewer.grid.view,
            self.viewer.cursor_coordinate,
            self.model.thread_index_text,
        )
        if isinstance(view, ThreadSliceView) and coordinate:
            owners = view.find_owner_threads(coordinate)
            if owners and owners[0] != view.thread_slice.thread and thread_text.isdigit():
                self.viewer.should_keep_cursor = True
                self.action_select_thread(int(thread_text) + owners[0] - view.thread_slice.thread)

    def _rescan_with_options(self, instance: str | None, overrides: Mapping[str, str]) -> None:
        self.model.request = replace(self.model.request, instance=instance, overrides=overrides)
        self._load_model()

    def on_input_changed(self, event: Input.Changed) -> None:
        text = event.value.strip() or None
        if event.input is self.instance_input and text != self.model.request.instance:
            self._rescan_with_options(text, self.model.request.overrides)

    def action_edit_instance(self) -> None:
        if not self.model.supports_instance:
            raise LayoutError("TTGIR has no templates, so there is no instance to select")
        self.instance_input.focus()

    def action_step_thread(self, step: int) -> None:
        view, thread_text = self.viewer.grid.view, self.model.thread_index_text
        if not isinstance(view, ThreadSliceView) or not thread_text.isdigit():
            raise LayoutError("this line is not a thread's slice of a tensor")
        self.action_select_thread(
            (int(thread_text) + step) % view.thread_slice.partitioning.thread_layout.cosize
        )

    def action_edit_values(self) -> None:
        """Show a form for the instance, the unknown names and the existing overrides.

        The unknown names of the current entry come first.
        """
        request, scan = self.model.request, self.model.scan
        entries = [
            *filter(None, [self.current_entry]),
            *itertools.chain(*self.entries_by_line.values()),
        ]
        errors = (entry.known for entry in entries if isinstance(entry.known, UnknownValueError))
        unknown_names = [
            *dict.fromkeys(unknown.name for error in errors for unknown in error.unknowns)
        ]
        fields = {
            _INSTANCE_FIELD: request.instance or "",
            **dict.fromkeys(unknown_names[:24], ""),
            **request.overrides,
        }

        def handle_submit(answers: Mapping[str, str]) -> None:
            overrides = {name: text for name, text in answers.items() if text}
            self._rescan_with_options(overrides.pop(_INSTANCE_FIELD, None), overrides)
            self.instance_input.value = self.model.request.instance or ""

        hint = (
            "Each value is a number, a type or an expression. The instance is a struct or a call."
        )
        for name, call_lines in [*scan.use_lines.items()][:3] if scan else ():
            lines_text = ", ".join(map(str, call_lines[:8]))
            hint += f"\n{name} is called on lines {lines_text}; enter one of them as the instance."
        self.show_dialog(FormDialog("Values", hint, fields, handle_submit))
