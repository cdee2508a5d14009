"""The kernel screen of an audit, with claims, dataflow paths, the timeline and tuning."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from inspector.tui import keys
from inspector.tui.jobs import Job
from inspector.tui.models import audit_queries
from inspector.tui.models.audit_view_model import AuditViewModel
from inspector.tui.models.view_model import FindingRow
from inspector.tui.open_requests import OpenAuditRequest
from inspector.tui.screens.dialogs import TextDialog
from inspector.tui.screens.kernel_screen import ChartMode, KernelScreen
from inspector.tui.widgets import thread_navigation
from layouts.core.errors import LayoutError
from layouts.core.findings import Span
from layouts.core.result import Result
from layouts.kernels.results import AuditedKernel
from layouts.kernels.shared_tensors import TileFix, tune_shared_tensor
from layouts.kernels.traced_values import TracedEntry
from layouts.render.text import audit_text
from layouts.render.views.charts import Chart
from layouts.render.views.provenance_charts import build_thread_chart


class AuditScreen(KernelScreen):
    """A kernel screen for an audit, whose queries can also be claims, elements and blocks."""

    BINDINGS = [*keys.build_bindings(keys.AUDIT_COMMANDS)]
    model: AuditViewModel

    def __init__(self, request: OpenAuditRequest) -> None:
        super().__init__(AuditViewModel(request))
        self._contents_tile_index = 0  # the tile whose contents are shown

    @property
    def _current_kernel(self) -> AuditedKernel:
        """The kernel of the selected row, else of the current entry, else the first kernel.

        Raise LayoutError if the audit has none.
        """
        audit_queries.require_kernels(self.model.audit)
        entry_kernels = (
            kernel for kernel in self.model.audit.kernels if self.current_entry in kernel.values
        )
        return (self.selected_row and self.selected_row.kernel) or next(
            entry_kernels, self.model.audit.kernels[0]
        )

    @property
    def _current_tile_index(self) -> int | None:
        """The index of the shared tensor of the selected row or the current entry, or None."""
        if self.selected_row and self.selected_row.tile_index is not None:
            return self.selected_row.tile_index
        tiles = self._current_kernel.tiles
        return next(
            (index for index, tile in enumerate(tiles) if tile.entry is self.current_entry), None
        )

    def _get_chart_request(self) -> tuple[Callable[[], Chart | None] | None, object]:
        if not (self._chart_mode and self.model.audit.kernels):
            return super()._get_chart_request()
        kernel, span = self._current_kernel, Span(self.file, self.cursor_line + 1)
        if self._chart_mode == "timeline":
            finding = self.selected_row.finding if self.selected_row else None
            key = id(kernel), id(finding)
            return partial(audit_queries.build_kernel_timeline, kernel, finding), key
        if self._chart_mode == "tile_contents":
            if self._current_tile_index is not None:
                self._contents_tile_index = self._current_tile_index
            return (
                partial(
                    audit_queries.build_kernel_tile_contents,
                    kernel,
                    self._contents_tile_index,
                    span,
                ),
                (self._contents_tile_index, span),
            )
        return super()._get_chart_request()

    def _run_query(self, text: str) -> None:
        """Run `text`, which is an element, a claim, a selection of blocks or an expression."""
        if audit_queries.ELEMENT_PATTERN.fullmatch(text):
            self._show_dataflow_path(text)
        elif audit_queries.CLAIM_PATTERN.fullmatch(text):
            self.show_notification("Checking the claim…")
            self.run_in_background(lambda _: self.model.check_claim(text), self._show_claim_result)
        elif block_match := audit_queries.BLOCK_PATTERN.fullmatch(text):
            self.model.select_blocks(block_match[1].replace(" ", ""))
            self._load_model()
        else:
            super()._run_query(text)

    def action_select_thread(self, thread: int) -> None:
        if self.viewer.view.name == "owners":
            thread_navigation.isolate_thread(self.viewer, thread)
        else:
            self._show_thread_accesses(thread)

    def on_cell_grid_clicked(self) -> None:
        is_failure = not self.model.audit.kernels or (
            self.selected_row and self.selected_row.is_failure
        )
        if not is_failure and (coordinate := self.viewer.cursor_coordinate):
            self._go_to_cell_target(coordinate)

    def action_go_to_next(self) -> None:
        """Go to the chart's next marked cell if the grid has focus or a claim is selected.

        Otherwise, or if the chart has no such cell, select the next row of the list.
        """
        chart, coordinate = self._displayed_chart, self.viewer.cursor_coordinate
        should_step_chart = self.viewer.grid.has_focus or (
            self.selected_row and self.selected_row.is_claim
        )
        if (
            chart
            and coordinate
            and should_step_chart
            and (next_coordinate := chart.find_next_focus(coordinate))
        ):
            self.viewer.go_to_coordinate(next_coordinate)
        elif self._rows:
            self.finding_list.highlighted = ((self.finding_list.highlighted or 0) + 1) % len(
                self._rows
            )

    def action_toggle_chart(self, mode: ChartMode) -> None:
        """Show the chart of `mode`, or hide it if it is shown."""
        audit_queries.require_queries(self._current_kernel)
        is_shown = self._chart_mode == mode
        if mode == "tile_contents" and not is_shown and self._current_tile_index is None:
            raise LayoutError("move to a line that defines, reads or writes a shared tensor")
        self._chart_mode, self._query_result = None if is_shown else mode, None
        self.update_panes()

    def _show_claim_result(self, update_model: Callable[[], object]) -> None:
        update_model()
        self.app.clear_notifications()
        self._dataflow_list = self._chart_mode = None
        self._show_model()
        self.viewer.grid.focus()

    def _show_dataflow_path(self, element: str) -> None:
        """Trace `element` in the background, and list the steps of its dataflow path."""

        def trace_path(_: Job) -> tuple[str, Sequence[FindingRow], Chart | None]:
            title, rows = audit_queries.trace_element(kernels, element)
            return title, rows, rows[0].build_chart() if rows[0].build_chart else None

        def show_path(traced_path: tuple[str, Sequence[FindingRow], Chart | None]) -> None:
            """Update the list, the cursor's line and the chart in the same frame."""
            title, rows, chart = traced_path
            self._dataflow_list, self._chart_mode = (title, rows), None
            self._update_list()
            self._select_row(rows[0])
            self._chart_cache = rows[0], Result(chart) if chart else None
            self._go_to_span(rows[0].span)
            self.finding_list.focus()

        kernels = [self._current_kernel, *self.model.audit.kernels]
        self.run_in_background(trace_path, show_path)

    def _go_to_cell_target(self, coordinate: tuple[int, ...]) -> None:
        """Go to the source line or the dataflow path of the cell at `coordinate`."""
        kernel, result, tile_index, entry = (
            self._current_kernel,
            self.viewer.result,
            self._current_tile_index,
            self.current_entry,
        )
        span = Span(self.file, self.cursor_line + 1)

        def show_target(target: Span | str) -> None:
            if isinstance(target, Span):
                self._go_to_span(target)
            else:
                self._show_dataflow_path(target)

        if (
            result
            and not self.viewer.grid.is_dimmed
            and (self._displayed_chart or not self._query_result)
        ):
            tile_index = (
                self._contents_tile_index if self._chart_mode == "tile_contents" else tile_index
            )
            self.run_in_background(
                lambda _: audit_queries.resolve_cell_target(
                    kernel, result, coordinate, tile_index, entry, span
                ),
                show_target,
            )

    def _show_thread_accesses(self, thread: int) -> None:
        """Chart the accesses of `thread` on the current line.

        On the definition of a partitioned tensor, use the first line that reads or writes it.
        """
        queries = audit_queries.require_queries(self._current_kernel)
        span = Span(self.file, self.cursor_line + 1)
        if isinstance(self.current_entry, TracedEntry) and not (
            self.selected_row and self.selected_row.kernel
        ):
            span = self.model.find_first_access(self.current_entry)
        self.run_in_background(
            lambda _: build_thread_chart(queries, thread, span),
            lambda chart: self._show_query_result(Result(chart), str(chart)),
        )

    def action_tune_tile(self) -> None:
        """Tune the selected access's tile, and show and copy the new declaration."""
        kernel, tile_index = (
            self.selected_row and self.selected_row.kernel,
            self.selected_site and self.selected_site.tile,
        )
        if not kernel or not isinstance(tile_index, int):
            raise LayoutError("this line accesses no known shared tensor")

        def show_fix(fix: TileFix) -> None:
            lines = [*audit_text.iter_fix_lines(fix, kernel, show_declaration=True)]
            if not fix.is_improvement:
                self.show_notification(lines[0], "warning" if fix.error else "information")
                return
            self.app.copy_to_clipboard(fix.declaration)
            title = "Declaration (copied to the clipboard)"
            self.show_dialog(TextDialog(title, [(text, "") for text in lines]))

        self.run_in_background(
            lambda _: tune_shared_tensor(
                kernel.tiles[tile_index], tile_index, kernel.accesses, kernel.tiles
            ),
            show_fix,
        )
