"""The screen that steps through a derivation, with each step's operands and result linked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from textual.app import ComposeResult
from textual.binding import Binding

from inspector.tui.keys import KeyCommand
from inspector.tui.textual_internals import BatchingScreen
from inspector.tui.widgets.derivation_panes import DerivationPanes
from inspector.tui.widgets.grid import CellGrid
from inspector.tui.widgets.grid_renderer import GridPosition
from inspector.tui.widgets.key_bar import KeyBar
from inspector.tui.widgets.viewer import set_border_titles
from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.errors import LayoutError
from layouts.core.import_lock import IMPORT_LOCK
from layouts.core.result import Result
from layouts.render.text.details import DetailLine, make_detail_lines

if TYPE_CHECKING:
    from inspector.tui.screens.base_screen import BaseScreen
    from inspector.tui.screens.sheet_workspace import SheetWorkspace
    from layouts.derivations.steps import Derivation, Panel, Step
    from layouts.render.views.base import TableView
    from layouts.sheets.sheet import Sheet

DERIVATION_COMMANDS = (
    KeyCommand("advance_step(1)", "f5", "Next step", "After the last step, the first", "Next"),
    KeyCommand("advance_step(-1)", "f4", "Previous step", "The step before this one", "Previous"),
    KeyCommand("advance_step(-1)", "shift+f5", "Previous step", "The step before this one"),
    KeyCommand("expand_step", "enter", "Expand", "Derive the step's own operation", "Expand"),
    KeyCommand("close", "escape", "Back", "Return to the previous screen", "Back"),
    KeyCommand("toggle_overview", "f9", "Overview", "Toggle a color map of the focused grid"),
    KeyCommand("toggle_maximize", "f10", "Maximize", "Show the focused pane alone", "Maximize"),
    KeyCommand("app.focus_next", "tab", "Next pane", "Focus the next grid or pane", "Pane"),
    KeyCommand("app.quit", "ctrl+q", "Quit", "Exit the program"),
)


def show_derivation(screen: SheetWorkspace) -> None:
    """Derive the statement at the cursor of `screen` in the background, and show its steps."""
    sheet, index = screen.evaluation.sheet, screen.evaluation.statement_index
    if index is None:
        raise LayoutError("the sheet is empty; type an operation such as complement(4:2, 24)")
    _open_derivation(screen, sheet, index)


def _open_derivation(main_screen: BaseScreen, sheet: Sheet, index: int) -> None:
    """Derive the statement `index` of `sheet`, and show it unless the top screen has changed."""
    top_screen = main_screen.app.screen

    def compute_derivation(_job: object) -> Derivation:
        with IMPORT_LOCK:
            import layouts.render.views.derivations  # noqa: F401  # the screen draws with it
            from layouts.derivations.derive import derive_statement

        derivation = derive_statement(sheet, index, BLOCKING_CONTEXT)
        if not (derivation.definition or derivation.failure) and len(derivation.steps) == 1:
            raise LayoutError(
                f"{derivation.expression} has no steps: only compositions, complements, inverses, "
                "divides, products and partitions are defined by other operations"
            )
        return derivation

    def push_screen(derivation: Derivation) -> None:
        if main_screen.app.screen is top_screen:
            main_screen.app.push_screen(DerivationScreen(main_screen, derivation))

    main_screen.run_in_background(compute_derivation, push_screen)


class DerivationScreen(BatchingScreen):
    """Shows the list of the steps of `derivation`, and the grids and details of one step."""

    AUTO_FOCUS = ""
    BINDINGS = [
        Binding(command.key, command.action, command.title, show=False, priority=True)
        for command in DERIVATION_COMMANDS
    ]

    def __init__(self, main_screen: BaseScreen, derivation: Derivation) -> None:
        super().__init__()
        self._main_screen, self.derivation, self.step_index = main_screen, derivation, 0
        self.panes = DerivationPanes(len(derivation.steps))
        self._drawn_panels: Sequence[tuple[Panel, CellGrid]] = ()
        self._selection_lines: list[str] = []  # empty if nothing is selected

    @property
    def step(self) -> Step:
        return self.derivation.steps[self.step_index]

    def compose(self) -> ComposeResult:
        yield self.panes
        yield KeyBar(DERIVATION_COMMANDS)

    def on_mount(self) -> None:
        self._show_step()

    def on_resize(self) -> None:
        self.call_after_refresh(self._update_step_list)

    def _show_step(self) -> None:
        """Draw the figure of the current step, with the cursors at its first cell."""
        from layouts.render.views.derivations import build_panel_view

        figure, self._selection_lines = self.step.figure, []
        grids = self.panes.show_views([build_panel_view(figure, panel) for panel in figure.panels])
        self._drawn_panels = list(zip(figure.panels, grids, strict=True))
        for panel, grid in self._drawn_panels:
            title = panel.name if panel.offset_count else f"{panel.name} = {panel.layout.text}"
            set_border_titles(grid, title, grid.view.legend if grid.view else "")
        if not grids:
            self.set_focus(self.panes.details_pane)
        elif self.focused not in grids:
            self.set_focus(grids[-1], scroll_visible=False)
        self._update_step_list()
        self._link_cursors(grids[-1] if grids else None)

    def _update_step_list(self) -> None:
        """List the steps around the current one, each cut to one row."""
        steps, step_list = self.derivation.steps, self.panes.step_list
        width, row_count = step_list.size.width - 1, self.panes.visible_step_count
        first = max(min(self.step_index - row_count // 2, len(steps) - row_count), 0)
        rows = []
        for index, step in enumerate(steps[first : first + row_count], first):
            is_current = index == self.step_index
            prefix = f"{'▸' if is_current else ' '}{index + 1:{len(str(len(steps)))}}. "
            suffix = "  FAIL" if step.failure else ""
            text = f"{prefix}{step.equation}{suffix}"
            if len(text) > width:  # the details have the expression
                text = f"{prefix}{step.symbol} = {step.value_text or step.expression}{suffix}"
            text = text if len(text) <= width else f"{text[: max(width - 1, 0)]}…"
            role = "bad" if step.failure else "strong" if is_current else "muted"
            rows.append(DetailLine("", text, role))
        step_list.set_details(rows)
        title = f"step {self.step_index + 1} of {len(steps)}: {self.derivation.expression}"
        set_border_titles(step_list, title, self.derivation.definition)

    def _link_cursors(self, active_grid: CellGrid | None) -> None:
        """Move each grid's cursor to the cell that corresponds to the cursor of `active_grid`.

        A cursor is hidden if its grid has no such cell.
        """
        from layouts.render.views.derivations import find_domain_index, find_grid_position

        cell_lines, domain_index = [], None
        try:
            for panel, grid in self._drawn_panels:
                if grid is active_grid and grid.view and self.step.figure.domain:
                    domain_index = find_domain_index(panel, grid.view, grid.cursor)
            for panel, grid in self._drawn_panels:
                assert grid.view
                position: GridPosition | None = grid.cursor
                if grid is not active_grid:
                    position = None
                    if domain_index is not None:
                        position = find_grid_position(panel, grid.view, domain_index)
                if grid.is_cursor_visible != (position is not None):
                    grid.is_cursor_visible = position is not None
                    grid.refresh()
                if position is not None:
                    if position != grid.cursor:
                        grid.move_cursor(position)
                    cell_lines.append(f"{panel.name}: {grid.view.describe_position(*position)[0]}")
        except LayoutError as error:  # the search for a cell exceeds its limit
            cell_lines.append(error.message)
        self._update_details(cell_lines)

    def _update_details(self, cell_lines: Sequence[str]) -> None:
        step = self.step
        result = self.derivation.outcome if step is self.derivation.steps[-1] else step.result
        warnings = result.warnings if isinstance(result, Result) and not step.failure else []
        self.panes.details_pane.set_details(
            [
                *make_detail_lines("Fails", filter(None, [step.failure]), "bad"),
                *make_detail_lines("Selection", self._selection_lines, "keyword"),
                DetailLine("Why", step.explanation),
                *make_detail_lines(
                    "Cell", ["   ".join(cell_lines)] if cell_lines else [], "strong"
                ),
                DetailLine("Step", step.equation, "value"),
                *make_detail_lines("Warning", warnings, "warning"),
            ]
        )

    def on_cell_grid_cursor_moved(self, event: CellGrid.CursorMoved) -> None:
        if event.grid.view and event.view is event.grid.view:  # otherwise the step has changed
            if event.anchor:
                self._select_range(event.grid.view, event.anchor, event.cursor)
            self._link_cursors(event.grid)

    def _select_range(self, view: TableView, anchor: GridPosition, cursor: GridPosition) -> None:
        """Select the rectangle of `view`, and mark the same elements in the other grids."""
        from layouts.render.views.cell_selection import select_range
        from layouts.render.views.cell_sets import build_window_mask, map_between_views

        selection = select_range(Result(view.table), view, anchor, cursor)
        domain = self.step.figure.domain
        self._selection_lines = [selection.layout_text, selection.region_text]
        for panel, grid in self._drawn_panels:
            assert grid.view
            mask = None
            try:
                if grid.view is view:
                    mask = build_window_mask(selection.cells, view)
                elif domain:
                    cells = map_between_views(selection.cells, view, grid.view, domain.extents)
                    mask = build_window_mask(cells, grid.view)
            except LayoutError as error:
                self._selection_lines.append(f"not marked in {panel.name}: {error.message}")
            grid.set_selection_mask(mask)

    def action_advance_step(self, step_count: int) -> None:
        self.step_index = (self.step_index + step_count) % len(self.derivation.steps)
        self._show_step()

    def action_expand_step(self) -> None:
        from layouts.sheets.sheet import Sheet

        _open_derivation(self._main_screen, Sheet(self.step.expression), 0)

    def action_toggle_overview(self) -> None:
        if isinstance(grid := self.focused, CellGrid):
            grid.set_zoom(0 if grid.zoom is None else None)

    def action_toggle_maximize(self) -> None:
        self.panes.set_maximized(not self.panes.is_pane_maximized)

    def action_close(self) -> None:
        """Clear the selection, or else restore the panes, or else close the screen."""
        if self._selection_lines:
            self._show_step()
        elif self.panes.is_pane_maximized:
            self.panes.set_maximized(False)
        elif self.app.screen is self:  # a queued key can reach a screen that is already closed
            self.dismiss()
