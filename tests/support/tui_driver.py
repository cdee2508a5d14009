"""Drive the TUI and read its screen through Textual's pilot."""

import contextlib
import re

from inspector.tui.app import InspectorApp
from inspector.tui.open_requests import OpenTextRequest


async def wait_until_idle(pilot):
    """Wait until the app's background threads are idle on two consecutive polls."""
    idle_poll_count = 0
    while idle_poll_count < 2:
        await pilot.pause(0.01)
        idle_poll_count = 0 if pilot.app.main_screen.is_busy else idle_poll_count + 1


async def wait_until(pilot, condition):
    """Poll until `condition(screen_text)` is true, and fail after 1,500 polls.

    Use this for updates that Textual defers, such as filling the footer or the command palette.
    """
    for _ in range(1500):
        if condition(get_screen_text(pilot.app)):
            return
        await pilot.pause(0.02)
    raise AssertionError(get_screen_text(pilot.app))


async def press_keys(pilot, *keys):
    """Press `keys`, waiting for the app to be idle after each named key and at the end."""
    for key in keys:
        await pilot.press(key)
        if len(key) > 1:
            await wait_until_idle(pilot)
    await wait_until_idle(pilot)


async def go_to_line(pilot, prefix):
    """Move the editor's cursor to the end of the first line that starts with `prefix`."""
    lines = pilot.app.main_screen.editor.document.lines
    line_index = next(index for index, line in enumerate(lines) if line.startswith(prefix))
    pilot.app.main_screen.editor.move_cursor((line_index, len(lines[line_index])))
    await wait_until_idle(pilot)


@contextlib.asynccontextmanager
async def run_sheet_app(text="", path=None, size=(160, 44), **options):
    """Start the app on the sheet `text` and yield its pilot once the app is idle."""
    async with InspectorApp(OpenTextRequest(text, path, **options)).run_test(
        size=size, notifications=True
    ) as pilot:
        await wait_until_idle(pilot)
        yield pilot


def get_widget_text(widget):
    """Return the text that `widget` renders on the screen."""
    region = widget.outer_size.region
    return "\n".join(strip.text.rstrip() for strip in widget.render_lines(region))


def get_screen_text(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


def get_cell_labels(pilot, grid_name="grid"):
    """Return the cell labels of each visible row of the viewer's grid named `grid_name`.

    A row is read from the screen line that has the row number in its margin.
    """
    grid = getattr(pilot.app.main_screen.viewer, grid_name)
    lines, margin = get_widget_text(grid).splitlines()[2:-1], 1 + grid.frame.header_width
    rows = (line[margin:] for line in lines if re.search(r"\d", line[:margin]))
    return [re.sub(r"[│┃\[\]]", " ", row).split() for row in rows]


def get_details_text(pilot, *topics):
    """Return the details pane's lines for `topics`, or all lines if none is specified."""
    lines = pilot.app.main_screen.details_pane.details
    return "\n".join(line.text for line in lines if line.topic in topics or not topics)


def get_cursor_labels(grid):
    """Return the labels that `grid` draws inside cursor brackets."""
    return re.findall(r"\[ *(.*?) *\]", "\n".join(get_widget_text(grid).splitlines()[1:-1]))
