"""The base class of the sheet and kernel screens: panes, background jobs and viewer commands."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.message import Message
from textual.widget import Widget

from inspector.tui.jobs import Job, JobThread
from inspector.tui.keys import KeyCommand
from inspector.tui.open_requests import OpenRequest
from inspector.tui.screens.dialogs import (
    BaseDialog,
    PickerDialog,
    PickerItem,
    PromptDialog,
    TextDialog,
    make_item_search,
)
from inspector.tui.textual_internals import BatchingScreen, count_notifications
from inspector.tui.widgets.details_pane import DetailsPane
from inspector.tui.widgets.editor import SheetEditor
from inspector.tui.widgets.key_bar import KeyBar
from inspector.tui.widgets.pane_sizing import PaneSplit
from inspector.tui.widgets.panes import PaneContainer, build_split_tree
from inspector.tui.widgets.status_line import StatusLine
from inspector.tui.widgets.viewer import PinnedResult, ResultViewer, set_border_titles
from layouts.core.dtypes import require_dtype
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import format_tuple
from layouts.hardware.devices import GpuDetection, detect_gpus
from layouts.render.text.details import DetailLine, group_by_topic, make_detail_lines

SHUTDOWN_TIMEOUT = 5


class BaseScreen(BatchingScreen):
    """A screen with an editor, a viewer, a details pane, a status line and a key bar.

    An action raises LayoutError to explain why it does not apply.
    """

    IS_SOURCE: ClassVar[bool] = False  # the editor shows the user's source file, read-only

    class SwitchRequested(Message):
        """Posted to replace `source_screen` with a screen for `request`."""

        def __init__(self, source_screen: BaseScreen, request: OpenRequest) -> None:
            super().__init__()
            self.source_screen, self.request = source_screen, request

    class RunCallback(Message, bubble=False):
        """Posted from any thread to run `callback` on the UI thread."""

        def __init__(self, callback: Callable[[], object]) -> None:
            super().__init__()
            self.callback = callback

    def __init__(
        self, text: str, commands: Sequence[KeyCommand], list_pane: Widget | None = None
    ) -> None:
        """Create the panes. `list_pane` goes under the editor whenever it is displayed."""
        super().__init__()
        self._commands, self._list_pane = commands, list_pane
        self.editor = SheetEditor(text, read_only=self.IS_SOURCE)
        self.viewer, self.details_pane = ResultViewer(), DetailsPane()
        set_border_titles(self.details_pane, "details")
        panes = {
            "editor": self.editor,
            "listing": list_pane,
            "viewer": self.viewer,
            "details": self.details_pane,
        }
        self.panes = PaneContainer(
            {name: pane for name, pane in panes.items() if pane is not None}, self._build_split_tree
        )
        self.status_line = StatusLine()
        self._background_thread, self._comparison_thread = (
            JobThread(self._report_internal_error),
            JobThread(self._report_internal_error),
        )
        self._requested_comparison: object = None
        self._finished_comparison: tuple[object, list[DetailLine]] = None, []
        # Exports and audits can take long, so they have a thread on which they delay no other job.
        self.long_job_thread = JobThread(self._report_internal_error)

    def _build_split_tree(self, width: int) -> PaneSplit:
        has_pin = self.viewer.pinned is not None
        has_list = self._list_pane is not None and self._list_pane.display
        text_node: PaneSplit | str = (
            PaneSplit(1, 0.72, "editor", "listing") if has_list else "editor"
        )
        return build_split_tree(width, text_node, is_source=self.IS_SOURCE, has_pin=has_pin)

    def compose(self) -> ComposeResult:
        yield self.panes
        yield self.status_line
        yield KeyBar(self._commands)

    def show_details(self, details: Iterable[DetailLine]) -> None:
        """Show `details`, and update the pane layout. This is the last step of showing a line."""
        self.details_pane.set_details(group_by_topic(details))
        self.panes.update_layout()

    def update_panes(self) -> None:
        """Update every pane for the line at the cursor."""
        raise NotImplementedError

    def action_select_thread(self, thread: int) -> None:
        """Display the data of `thread`."""
        raise NotImplementedError

    @property
    def is_busy(self) -> bool:
        return (
            self._background_thread.is_busy
            or self._comparison_thread.is_busy
            or self.long_job_thread.is_busy
        )

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.editor.refresh())
        self.call_after_refresh(
            self.run_in_background, lambda _: detect_gpus(), self._show_gpu_detection
        )

    def on_unmount(self) -> None:
        self._background_thread.replace_job(None)
        self._comparison_thread.replace_job(None)
        self.long_job_thread.shut_down(SHUTDOWN_TIMEOUT)

    def on_resize(self) -> None:
        self.call_after_refresh(self.update_panes)

    def _show_gpu_detection(self, detection: GpuDetection) -> None:
        self.status_line.detection = detection
        self.update_panes()

    def on_base_screen_run_callback(self, event: RunCallback) -> None:
        if self.app.is_running and self.editor.is_attached:  # otherwise the screen is closing
            event.callback()

    def post_callback(self, callback: Callable[[], object]) -> None:
        """Schedule `callback` on the UI thread. This can be called from any thread."""
        with contextlib.suppress(RuntimeError):  # the app has exited
            self.post_message(self.RunCallback(callback))

    def _report_internal_error(self, error: Exception) -> None:
        self.post_callback(lambda: self.show_notification(f"internal error: {error!r}", "error"))

    def show_notification(self, text: str, severity: Any = "information") -> None:
        if count_notifications(self.app) > 2:  # more notifications would cover the panes
            self.app.clear_notifications()
        self.notify(text, severity=severity, markup=False, timeout=10 if severity == "error" else 5)

    def show_prompt(self, title: str, hint: str, on_submit: Any, initial_value: str = "") -> None:
        self.show_dialog(PromptDialog(title, hint, on_submit, initial_value))

    def run_in_background(
        self,
        function: Callable[[Job], Any],
        on_result: Callable[[Any], object],
        thread: JobThread | None = None,
    ) -> None:
        """Run `function` in the background, and call `on_result` on the UI thread.

        A LayoutError is shown as a warning notification instead.
        """

        def run_job(job: Job) -> None:
            try:
                result = function(job)
            except LayoutError as error:
                message = error.message
                self.post_callback(lambda: self.show_notification(message, "warning"))
            else:
                self.post_callback(lambda: on_result(result))

        (thread or self._background_thread).enqueue_job(run_job)

    def action_call_viewer(self, method_name: str, *arguments: int) -> None:
        """Call the viewer's `method_name`. Raise LayoutError if no table is displayed."""
        self.viewer.view  # noqa: B018  # raises if there is no table
        getattr(self.viewer, method_name)(*arguments)

    def action_toggle_isolation(self, is_warp: bool) -> None:
        from inspector.tui.widgets import thread_navigation

        thread_navigation.toggle_isolation(self.viewer, is_warp=is_warp)

    def action_select_whole_axes(self, has_all_rows: bool, has_all_columns: bool) -> None:
        self.viewer.select_whole_axes(has_all_rows, has_all_columns)

    def action_select_cells_by_mode(self) -> None:
        from inspector.tui.screens import selection_commands

        selection_commands.select_mode(self.viewer)

    def action_select_tile(self, should_prompt: bool = False) -> None:
        from inspector.tui.screens import selection_commands

        selection_commands.select_tile(self.viewer, self.show_prompt, should_prompt=should_prompt)

    def show_dialog(self, dialog: BaseDialog) -> None:
        self.app.push_screen(dialog)

    def request_switch(self, request: OpenRequest) -> None:
        """Ask the app to replace this screen with one for `request`."""
        self.post_message(self.SwitchRequested(self, request))

    def confirm_quit(self) -> bool:
        """Return whether the app may exit now. An override can warn the user and return False."""
        return True

    def action_toggle_maximize(self) -> None:
        self.panes.set_maximized(not self.panes.is_pane_maximized)

    def action_resize_pane(self, step_count: int) -> None:
        self.panes.resize_active_pane(step_count)

    def action_reset_panes(self) -> None:
        self.panes.reset_sizes()

    def action_cancel(self) -> None:
        if self.viewer.selection:
            self.viewer.set_selection(None)
            return
        self.panes.set_maximized(False)
        self.editor.focus()

    def get_line_key(self) -> Hashable:
        """Return a key that identifies the line at the cursor across edits."""
        raise NotImplementedError

    def action_toggle_pin(self) -> None:
        viewer = self.viewer
        if viewer.pinned:
            viewer.set_pinned(None)
        elif viewer.result is None or viewer.grid.is_dimmed:
            raise LayoutError("the line under the cursor has no table to pin")
        else:
            viewer.set_pinned(PinnedResult(self.get_line_key(), viewer.result, viewer.title))
            self.show_notification("Pinned. Move to another line to compare the two; F12 unpins.")

    def get_comparison_details(self) -> list[DetailLine]:
        """Return the differences between the displayed result and the pinned one.

        They are counted on a background thread, and the list is empty until that has finished.
        """
        pair, pinned, result = self.viewer.pair, self.viewer.pinned, self.viewer.result
        if not (pair and pinned and result) or pinned.result is result:
            return []
        from layouts.render.views.pairs import PinnedPair, describe_conversion

        assert isinstance(pair, PinnedPair)
        key = (pinned.result, result, pair.second.name)

        def count_differences(job: Job) -> None:
            try:
                lines = pair.compare_tables(lambda *_: job.check_cancelled()).format_lines()
                lines += describe_conversion(pinned.result, result)
            except LayoutError as error:
                lines = [f"cannot count the differences: {error.message}"]
            self._finished_comparison = key, make_detail_lines("Compared", lines, "keyword")
            self.post_callback(self.update_panes)

        if self._requested_comparison != key:
            self._requested_comparison = key
            self._comparison_thread.replace_job(count_differences)
        return self._finished_comparison[1] if self._finished_comparison[0] == key else []

    def action_show_palette(self) -> None:
        choices = [
            PickerItem(command.title, f"{command.key:9} {command.help}", command.action)
            for command in self._commands
            if command.action != "show_palette"
        ]
        self.show_dialog(PickerDialog("Commands", make_item_search(choices), self.run_action))

    def action_show_devices(self) -> None:
        self.run_in_background(
            lambda _: detect_gpus().format_lines(),
            lambda lines: self.show_dialog(TextDialog("GPUs", [(line, "") for line in lines])),
        )

    def action_go_to(self) -> None:
        """Prompt for a coordinate, an offset or a thread, and go to it."""
        from inspector.tui.models.goto_parser import parse_goto_target

        table = self.viewer.view.table

        def handle_submit(text: str) -> Any:
            if thread_match := re.fullmatch(r"\s*[Tt]\s*([0-9]{1,9})\s*", text):
                self.action_select_thread(int(thread_match[1]))
            else:
                self.viewer.go_to_coordinate(parse_goto_target(table, text))
            return self.viewer.grid.focus

        hint = (
            f"A coordinate in {format_tuple(table.extents)} such as (1,2), an offset such as 6, "
            "or a thread such as T37"
        )
        self.show_prompt("Go to", hint, handle_submit)

    def action_select_modes(self) -> None:
        from inspector.tui.models.goto_parser import format_mode_list, parse_mode_selection

        view = self.viewer.view
        row_axis, column_axis = (
            view.plane.row_axis or view.plane.column_axes[0],
            view.plane.column_axes[0],
        )
        hint = (
            "The row mode, then the column mode.\n"
            "`all` maps every mode but the first to columns; `auto` is the default.\n\n"
        )

        current_modes = (
            f"{row_axis.name}, {column_axis.name}" if row_axis != column_axis else "auto"
        )
        self.show_prompt(
            "Modes to show",
            hint + format_mode_list(view.table),
            lambda text: self.viewer.update_settings(modes=parse_mode_selection(view.table, text)),
            current_modes,
        )

    def action_select_dtype(self) -> None:
        self.show_prompt(
            "Element type",
            "For the banks view: f16, f32, e4m3, ...",
            lambda text: self.viewer.update_settings(dtype=require_dtype(text)),
            self.viewer.settings.dtype.name,
        )
