"""The result viewer: a grid, an optional second grid beside it, and the selection of the view."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from textual import events
from textual.actions import SkipAction
from textual.app import ComposeResult
from textual.binding import Binding
from textual.content import Content
from textual.geometry import Size
from textual.message import Message

from inspector.tui.widgets.grid import CellGrid
from inspector.tui.widgets.grid_renderer import GridPosition
from inspector.tui.widgets.pane_sizing import SizeHint, SizeHints
from inspector.tui.widgets.panes import CoveredContainer
from layouts.core.cpp_differences import explain_cpp_difference
from layouts.core.errors import LayoutError
from layouts.core.result import Result
from layouts.core.tensor import get_layout
from layouts.hardware.devices import detect_gpu_wave
from layouts.render.text.details import DetailLine, make_detail_lines
from layouts.render.views.base import DIFFERENCE_MARKER, TableView
from layouts.render.views.plane import Coordinate
from layouts.render.views.view_selection import UNICODE_MARKERS, ViewSettings, get_view_factories

if TYPE_CHECKING:
    from layouts.render.views.cell_selection import CellSelection
    from layouts.render.views.pairs import ViewPair

SIDE_BY_SIDE_MIN_WIDTH = 100
STACKED_MIN_HEIGHT = 12  # in fewer rows, two stacked grids would show almost nothing
SMALL_PAIR_MAX_WIDTH = 78  # two grids that fit in this width prefer to be side by side
PREFERRED_TITLE_WIDTH = 64
MAX_SIZE_HINT = 1 << 12


class PinnedResult(NamedTuple):
    """A result that is pinned for comparison.

    `key`, such as its name, finds its line after an edit.
    """

    key: Hashable
    result: Result[object]
    title: str


def set_border_titles(
    widget: Any, title: str, subtitle: str = "", tabs: Content | None = None
) -> None:
    """Set the border title, followed by `tabs`, and the subtitle of `widget`, if they have changed.

    They are wrapped in Content, because a plain string would be parsed as markup.
    """
    if getattr(widget, "titles", None) != (title, subtitle, tabs):
        widget.titles = title, subtitle, tabs
        widget.border_title = Content(title) + (tabs or "")
        widget.border_subtitle = Content(subtitle)


class ResultViewer(CoveredContainer):
    """Displays a result in `grid`, and a related table in `secondary_grid` with a linked cursor.

    A method that a command calls raises LayoutError to explain why the command does not apply.
    """

    BINDINGS = [Binding("escape", "clear_selection", "Clear the selection", show=False)]

    class Changed(Message):
        """Posted when the cell at the cursor, or its details, have changed."""

    def __init__(self) -> None:
        super().__init__()
        # `secondary_grid` shows the pinned result, or else the result's operand.
        self.grid, self.secondary_grid = CellGrid("result"), CellGrid("other")
        self.pinned: PinnedResult | None = None
        self.pair: ViewPair | None = None
        self.selection: CellSelection | None = None  # of `result`, or of the pinned result
        self._link_warnings: list[str] = []  # one for each grid that cannot show the selection
        self.result: Result[object] | None = None
        self.title = ""
        self.settings = ViewSettings(
            modes="auto", markers=UNICODE_MARKERS, get_wave=detect_gpu_wave
        )
        # The name of the selected view, for each tuple of available view names.
        self._selected_views: dict[tuple[str, ...], str] = {}
        self._view_names: tuple[str, ...] = ()
        self._active_grid = self.grid
        self._line_key: Hashable = None
        self.should_keep_cursor = False  # for the next result only, which a click requested
        self.secondary_grid.display = False

    def compose(self) -> ComposeResult:
        yield self.secondary_grid
        yield self.grid

    def get_size_hints(self) -> SizeHints:
        (small_size, large_size), min_width = self.grid.compute_full_sizes(), 30
        if self.pair:
            size_pairs = zip(
                (small_size, large_size), self.secondary_grid.compute_full_sizes(), strict=True
            )
            small_size, large_size = (Size(*map(max, *pair)) for pair in size_pairs)
            is_wide = self.pinned and self.app.size.width >= SIDE_BY_SIDE_MIN_WIDTH
            if is_wide or (2 * small_size.width <= SMALL_PAIR_MAX_WIDTH and not self.pinned):
                small_size, large_size = (
                    size.with_width(2 * size.width) for size in (small_size, large_size)
                )
                min_width = (
                    small_size.width if small_size.width <= SMALL_PAIR_MAX_WIDTH else min_width
                )
            else:
                small_size, large_size = (
                    size.with_height(2 * size.height) for size in (small_size, large_size)
                )
        return (
            SizeHint(
                min_width,
                *(
                    min(max(size.width, PREFERRED_TITLE_WIDTH), MAX_SIZE_HINT)
                    for size in (small_size, large_size)
                ),
            ),
            SizeHint(
                min(small_size.height, 5),
                *(min(size.height, MAX_SIZE_HINT) for size in (small_size, large_size)),
            ),
        )

    def on_resize(self) -> None:
        self._update_orientation()

    def on_cell_grid_resized(self) -> None:
        self._update_titles()

    def _update_orientation(self) -> None:
        """Stack the two grids if they do not fit side by side and the viewer is tall enough."""
        width, height = self.size
        combined_width = 2 * max(
            grid.compute_full_sizes()[0].width for grid in (self.grid, self.secondary_grid)
        )
        fits_side_by_side = width >= SIDE_BY_SIDE_MIN_WIDTH or (
            width >= combined_width and not self.pinned
        )
        self.set_class(
            bool(self.pair) and not fits_side_by_side and height >= STACKED_MIN_HEIGHT, "-stacked"
        )

    @property
    def view(self) -> TableView:
        """The displayed view. Raises LayoutError if there is none."""
        if self.grid.view is None:
            raise LayoutError("there is no table yet; type a layout such as (4,8):(8,1)")
        return self.grid.view

    @property
    def cursor_coordinate(self) -> Coordinate | None:
        return self.grid.view.to_coordinate(*self.grid.cursor) if self.grid.view else None

    def clear_result(self) -> None:
        self.result, self.selection, self._active_grid = None, None, self.grid
        self._update_secondary_grid(None)
        self.grid.set_view(None, (0, 0))
        set_border_titles(self.grid, "")

    def set_dimmed(self, is_dimmed: bool) -> None:
        self.grid.set_dimmed(is_dimmed)
        self.secondary_grid.set_dimmed(is_dimmed)

    def show_result(self, result: Result[object], title: str, line_key: Hashable = None) -> None:
        """Display `result` under `title`, and go to the view's `focus_coordinate`, if any.

        The cursor returns to the origin only if both `line_key` and the table's extents have
        changed.
        """
        if (result, title) != (self.result, self.title):
            old_extents, new_extents = (
                getattr(candidate and candidate.value, "extents", None)
                for candidate in (self.result, result)
            )
            if line_key != self._line_key and old_extents != new_extents:
                self.grid.reset_cursor()
            if line_key == self._line_key:
                self._rebind_selection(self.result, result)
            self.result, self.title, self._line_key = result, title, line_key
            self._rebuild_view(notify=False)  # the caller updates the details next
            if not self.should_keep_cursor:
                self.go_to_focus_coordinate(notify=False)
        self.should_keep_cursor = False

    def go_to_focus_coordinate(self, *, notify: bool = True) -> None:
        if self.grid.view and (coordinate := self.grid.view.focus_coordinate):
            self.go_to_coordinate(coordinate, notify=notify)

    def update_settings(self, **changes: Any) -> None:
        """Replace the fields of `settings` that `changes` names, and rebuild the view."""
        self.settings = replace(self.settings, **changes)
        self._rebuild_view()

    def _rebuild_view(self, *, notify: bool = True) -> None:
        """Build the selected view of `result`, and display it. With `notify`, post Changed."""
        if self.result is None:
            return
        view_factories = get_view_factories(self.result, self.settings)
        self._view_names = tuple(view_factories)
        try:
            view = view_factories[self._selected_views.get(self._view_names, self._view_names[0])]()
        except LayoutError:  # for example, a thread-value layout too large to enumerate
            view = view_factories["offsets"]()
        self.grid.set_view(view)
        self._active_grid = self.grid
        self._update_secondary_grid(view)
        self._mark_selection()
        self._sync_cursors(notify=notify)
        self._update_titles()

    def set_pinned(self, pinned: PinnedResult | None) -> None:
        if pinned != self.pinned:
            if pinned and self.pinned and pinned.key == self.pinned.key:
                self._rebind_selection(self.pinned.result, pinned.result)
            self.pinned = pinned
            self._rebuild_view()

    def _update_secondary_grid(self, view: TableView | None) -> None:
        """Show the pinned result or the operand of `view` in `secondary_grid`, or hide it."""
        self.pair, title = None, ""
        if view and self.pinned and self.pinned.result is not self.result:
            from layouts.render.views.pairs import build_pinned_pair

            self.pair = build_pinned_pair(self.pinned.result, view, self.settings)
            title = f"pinned  {self.pinned.title}"
        elif view and self.result and self.result.index_map:
            from layouts.render.views.algebra import ResultView
            from layouts.render.views.pairs import OperationPair

            if isinstance(view, ResultView):
                self.pair, title = OperationPair(view), f"operand {view.index_map.operand.text}"
        if self.pair:
            self.secondary_grid.set_view(self.pair.first)
            set_border_titles(self.secondary_grid, title, self.pair.first.plane.caption)
        if self.secondary_grid.display != bool(self.pair):
            self.secondary_grid.display = bool(self.pair)
        if self.pair:
            self._update_orientation()

    def _update_titles(self) -> None:
        """Show the title and the view names above the grid, and the legend below it."""
        if (view := self.grid.view) is None:
            return
        zoom = self.grid.zoom
        difference_legend = f"{DIFFERENCE_MARKER} differs" if view.difference_mask else ""
        legend = view.legend if zoom is None else f"overview at {1 << zoom}x; + and - zoom"
        tab_labels = [
            (f" [{name}]", "$text-accent")
            if name == view.name
            else (f" {name}", "not bold $text-muted")
            for name in self._view_names
        ]
        available_width = (self.grid.outer_size.width or MAX_SIZE_HINT) - 7
        tabs = Content.assemble(" ", *tab_labels)
        if available_width - len(tabs) < 16:
            tabs = Content.assemble(" ", tab_labels[self._view_names.index(view.name)])
        is_pinned = self.pinned and self.pinned.result is self.result
        title = ("pinned  " if is_pinned else "") + self.title
        if len(title) > available_width - len(tabs):
            title = f"{title[: max(available_width - len(tabs) - 1, 0)]}…"
        set_border_titles(
            self.grid,
            title,
            " │ ".join(filter(None, (view.plane.caption, difference_legend, legend))),
            tabs,
        )

    def _sync_cursors(self, *, notify: bool = True) -> None:
        """Move the inactive grid's cursor to the cell that corresponds to the active grid's cursor.

        The cursor is hidden if there is no such cell. With `notify`, post Changed.
        """
        active_grid = self._active_grid
        self._set_cursor_visible(active_grid, True)
        if self.pair and active_grid.view:
            coordinate = active_grid.view.to_coordinate(*active_grid.cursor)
            linked_coordinate = coordinate and self.pair.map_coordinate(
                active_grid.view, coordinate
            )
            self._set_cursor_visible(
                self.secondary_grid if active_grid is self.grid else self.grid,
                bool(linked_coordinate),
            )
            if linked_coordinate and active_grid is self.secondary_grid:
                self._move_primary_cursor(linked_coordinate)
            elif linked_coordinate:
                self.secondary_grid.move_cursor(self.pair.first.to_grid_position(linked_coordinate))
        if notify:
            self.post_message(self.Changed())

    def _set_cursor_visible(self, grid: CellGrid, is_visible: bool) -> None:
        if grid.is_cursor_visible != is_visible:
            grid.is_cursor_visible = is_visible
            grid.refresh()

    def on_cell_grid_cursor_moved(self, event: CellGrid.CursorMoved) -> None:
        self._active_grid = event.grid
        if event.anchor and event.view and event.view is event.grid.view:
            self._select_range(event.anchor, event.cursor)
        self._sync_cursors()

    def _get_grid_result(self, grid: CellGrid) -> Result[object] | None:
        """Return the result that `grid` shows, or whose operand it shows."""
        return self.pinned.result if self.pinned and grid is self.secondary_grid else self.result

    def get_selection_target(self) -> tuple[Result[object], TableView, GridPosition]:
        """Return the result, the view and the cursor of the active grid."""
        grid = self._active_grid
        result, view = self._get_grid_result(grid), grid.view or self.view
        if result is None or grid.is_dimmed:
            raise LayoutError("the line under the cursor has no table")
        return result, view, grid.cursor

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if isinstance(event.widget, CellGrid) and event.widget is not self._active_grid:
            self._active_grid = event.widget
            self._sync_cursors()

    def _select_range(self, anchor: GridPosition, cursor: GridPosition) -> None:
        from layouts.render.views.cell_selection import select_range

        if not self._active_grid.is_dimmed:
            result, view, _ = self.get_selection_target()
            self.selection = select_range(result, view, anchor, cursor)
            self._mark_selection()

    def select_whole_axes(self, has_all_rows: bool, has_all_columns: bool) -> None:
        """Select the row or the column of the active grid's cursor, or the entire grid."""
        _, view, (row, column) = self.get_selection_target()
        first_row, last_row = (0, view.grid_shape[0] - 1) if has_all_rows else (row, row)
        first_column, last_column = (
            (0, view.grid_shape[1] - 1) if has_all_columns else (column, column)
        )
        self._active_grid.selection_anchor = None
        self._select_range((first_row, first_column), (last_row, last_column))
        self.post_message(self.Changed())

    def set_selection(self, selection: CellSelection | None) -> None:
        """Show `selection` in every grid, or clear the selection if it is None."""
        self.grid.selection_anchor = self.secondary_grid.selection_anchor = None
        self.selection = selection
        self._mark_selection()
        self.post_message(self.Changed())

    def action_clear_selection(self) -> None:
        if self.selection is None:
            raise SkipAction  # the screen handles escape
        self.set_selection(None)

    def _rebind_selection(self, old_result: Result[object] | None, result: Result[object]) -> None:
        """Move a selection of `old_result` to its edit `result`, or clear it if shapes differ."""
        if self.selection and self.selection.result is old_result is not result:
            self.selection = self.selection.rebind_result(result, self.settings)

    def _mark_selection(self) -> None:
        """Mark the selected elements in both grids. Clear a selection of a result that is gone."""
        grids = [self.grid, self.secondary_grid] if self.pair else [self.grid]
        selection, self._link_warnings = self.selection, []
        own_grids = [
            grid for grid in grids if selection and self._get_grid_result(grid) is selection.result
        ]
        if not (selection and own_grids):
            self.selection = self.grid.selection_anchor = self.secondary_grid.selection_anchor = (
                None
            )
            for grid in grids:
                grid.set_selection_mask(None)
            return
        from layouts.render.views.cell_sets import build_window_mask, map_to_compared_table

        for grid in grids:
            view, own_view = grid.view, (grid if grid in own_grids else own_grids[0]).view
            assert view
            assert own_view
            try:
                cells = map_to_compared_table(selection.map_to_view(own_view), view.table.extents)
                grid.set_selection_mask(build_window_mask(cells, view))
            except LayoutError as error:
                grid.set_selection_mask(None)
                self._link_warnings.append(f"not marked in the {view.name} view: {error.message}")

    def _build_selection_details(self) -> list[DetailLine]:
        if (selection := self.selection) is None:
            return []
        prefix = "" if selection.result is self.result else "pinned: "
        return [
            DetailLine("Selection", f"{prefix}{selection.layout_text}", "keyword"),
            DetailLine("Selection", selection.region_text),
            *make_detail_lines("Selection", self._link_warnings, "warning"),
        ]

    def build_cell_details(self, topic: str = "Cell") -> list[DetailLine]:
        """Return the details of the cell at the cursor under `topic`, and of the selection."""
        return self._build_cursor_details(topic) + self._build_selection_details()

    def _build_cursor_details(self, topic: str) -> list[DetailLine]:
        """Return the details of the cell at the cursor, in both grids if a result is pinned."""
        view, cursor = self._active_grid.view, self._active_grid.cursor
        try:
            if self.pinned and self.pair and self.pinned.result is not self.result:
                prefixed_grids = ((self.grid, ""), (self.secondary_grid, "pinned: "))
                return [
                    DetailLine("Cell", prefix + line, "strong")
                    for grid, prefix in prefixed_grids
                    if grid.view and grid.is_cursor_visible
                    for line in grid.view.describe_position(*grid.cursor)[:1]
                ]
            lines = view.describe_position(*cursor) if view else []
        except LayoutError as error:
            return [DetailLine("Cell", error.message)]
        details = make_detail_lines(topic, lines[:1], "strong") + make_detail_lines(
            topic, lines[1:]
        )
        if view and self.result and view is self.grid.view:
            details += make_detail_lines("Registers", view.list_registers(*cursor))
            is_result_layout = view.table is get_layout(self.result.value)
            if is_result_layout and (coordinate := view.to_coordinate(*cursor)):
                details += make_detail_lines(
                    "In C++", filter(None, [explain_cpp_difference(self.result.value, coordinate)])
                )
        return details

    def _move_primary_cursor(self, coordinate: Coordinate) -> None:
        """Move the cursor of `grid` to `coordinate`, switching slices if necessary."""
        if not self.view.plane.contains_coordinate(coordinate):
            active_grid, self.settings = (
                self._active_grid,
                replace(self.settings, slice_coordinate=coordinate),
            )
            assert self.result
            self.grid.set_view(get_view_factories(self.result, self.settings)[self.view.name]())
            self._update_secondary_grid(self.view)
            self._mark_selection()
            self._active_grid = active_grid
            self._update_titles()
        move_cursor = (
            self.grid.jump_cursor if self._active_grid is self.grid else self.grid.move_cursor
        )
        move_cursor(self.view.to_grid_position(coordinate))

    def go_to_coordinate(self, coordinate: Coordinate, *, notify: bool = True) -> None:
        """Make `grid` the active grid, and move its cursor to `coordinate`.

        With `notify`, post Changed.
        """
        self._active_grid = self.grid
        self._move_primary_cursor(coordinate)
        self._sync_cursors(notify=notify)

    def show_next_view(self) -> None:
        """Switch to the next view, and keep the cursor's coordinate if the extents are the same."""
        view, coordinate = self.view, self.cursor_coordinate
        self._selected_views[self._view_names] = self._view_names[
            (self._view_names.index(view.name) + 1) % len(self._view_names)
        ]
        self._rebuild_view()
        if coordinate and self.view.table.extents == view.table.extents:
            self.go_to_coordinate(coordinate)

    def toggle_overview(self) -> None:
        self._set_zoom(0 if self.grid.zoom is None else None)
        self.grid.focus()

    def zoom_in(self) -> None:
        self._set_zoom(None if self.grid.zoom is None else self.grid.zoom + 1)

    def zoom_out(self) -> None:
        zoom = self.grid.zoom
        self._set_zoom((self.grid.zoom_level_count if zoom is None else zoom) - 1)

    def _set_zoom(self, zoom: int | None) -> None:
        self.grid.set_zoom(zoom)
        self._update_titles()

    def step_slice(self, step: int) -> None:
        plane = self.view.plane
        if plane.slice_count == 1:
            raise LayoutError("the whole table is shown, so there is no other slice")
        self.update_settings(slice_coordinate=plane.compute_slice_coordinate(step))
