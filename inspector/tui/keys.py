"""The tables of commands, from which the key bindings, palette and help page are built.

The manual's list of keys is tested against them.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from textual.binding import Binding


class KeyCommand(NamedTuple):
    """A Textual action with its key and its descriptions.

    A `key` of one character works only while the grid has focus. With an empty `key`, the command
    is only in the palette. A nonempty `footer` is its label in the key bar.
    """

    action: str
    key: str
    title: str
    help: str
    footer: str = ""

    @property
    def action_name(self) -> str:
        """The name of `action`, without its arguments."""
        return self.action.partition("(")[0]


SHEET_COMMANDS = (
    KeyCommand("show_help", "f1", "Help", "Keys, the sheet language and every operation", "Help"),
    KeyCommand(
        "call_viewer('show_next_view')",
        "f2",
        "Next view",
        "Offsets, memory order, banks, owners, a thread, tiles",
        "View",
    ),
    KeyCommand(
        "go_to_next",
        "f3",
        "Next mismatch, difference, phase or thread",
        "Go to the next item of the current view",
        "Next",
    ),
    KeyCommand(
        "apply_fix",
        "f4",
        "Fix this line",
        "Set a missing value, apply a swizzle to bytes, insert the inferred layout, or tune",
        "Fix",
    ),
    KeyCommand(
        "show_derivation",
        "f5",
        "Derivation",
        "Step through CuTe's definition of this line's operation",
        "Derive",
    ),
    KeyCommand(
        "choose_callbacks",
        "f6",
        "Python callbacks",
        "Choose or create a Python file whose functions become names in the sheet",
    ),
    KeyCommand(
        "open_template",
        "f7",
        "Template",
        "Generate a sheet for a GEMM, a copy or a transpose",
    ),
    KeyCommand(
        "measure_on_gpu",
        "f8",
        "Measure on the GPU",
        "Compare a banks or tune line's predicted cycles with measured ones",
    ),
    KeyCommand(
        "call_viewer('toggle_overview')",
        "f9",
        "Overview",
        "Toggle a colour map of the whole table",
    ),
    KeyCommand(
        "toggle_maximize",
        "f10",
        "Maximise the pane",
        "Toggle between the focused pane alone and all panes",
    ),
    KeyCommand("resize_pane(1)", "ctrl+up", "Larger pane", "Enlarge the focused pane"),
    KeyCommand("resize_pane(-1)", "ctrl+down", "Smaller pane", "Shrink the focused pane"),
    KeyCommand("reset_panes", "", "Reset pane sizes", "Size each pane to its contents"),
    KeyCommand(
        "toggle_pin", "f12", "Pin this line", "Compare other lines with this line, or unpin it"
    ),
    KeyCommand(
        "go_to",
        "ctrl+g",
        "Go to",
        "A coordinate such as (1,2), an offset such as 37, or a thread such as T37",
    ),
    KeyCommand("save_sheet", "ctrl+s", "Save", "Save the sheet", "Save"),
    KeyCommand("save_sheet(True)", "", "Save as", "Save the sheet under another name"),
    KeyCommand(
        "open_file",
        "ctrl+o",
        "Open",
        "A sheet, a kernel's source, a script to audit, an example, or a draft",
    ),
    KeyCommand(
        "create_sheet", "ctrl+n", "New sheet", "Open an empty sheet; unsaved text becomes a draft"
    ),
    KeyCommand(
        "export_result",
        "ctrl+r",
        "Export",
        "The table or selection as text, Markdown, CSV, JSON, SVG or LaTeX; the layout as code",
        "Export",
    ),
    KeyCommand(
        "insert_atom", "ctrl+t", "Insert an atom", "Search the MMA, copy and shared-memory atoms"
    ),
    KeyCommand(
        "insert_operation",
        "ctrl+l",
        "Insert an operation",
        "Search the operations, and insert an example",
    ),
    KeyCommand(
        "cancel",
        "escape",
        "Cancel",
        "Cancel a check, clear the selection, or return to the editor",
    ),
    KeyCommand("call_viewer('zoom_in')", "+", "Zoom in", "In the overview, zoom to the cursor"),
    KeyCommand(
        "call_viewer('zoom_out')", "-", "Zoom out", "Show more of the table, as a colour map"
    ),
    KeyCommand(
        "select_modes",
        "m",
        "Choose the modes",
        "Select the modes, at any depth, of the rows and the columns",
    ),
    KeyCommand(
        "select_whole_axes(False, True)",
        "r",
        "Select the row",
        "The cursor's row; shift+arrows or a drag select any range",
    ),
    KeyCommand(
        "select_whole_axes(True, False)",
        "c",
        "Select the column",
        "The cursor's column",
    ),
    KeyCommand(
        "select_whole_axes(True, True)",
        "a",
        "Select all",
        "Every cell of the displayed slice",
    ),
    KeyCommand(
        "select_cells_by_mode", "M", "Select a mode", "A mode at any depth, through the cursor"
    ),
    KeyCommand("select_tile", "T", "Select the tile", "The tile that contains the cursor"),
    KeyCommand(
        "select_tile(True)", "", "Select a tile by shape", "Enter the tile's rows and columns"
    ),
    KeyCommand(
        "call_viewer('step_slice', 1)",
        "]",
        "Next slice",
        "Increment the index of the hidden modes",
    ),
    KeyCommand(
        "call_viewer('step_slice', -1)",
        "[",
        "Previous slice",
        "Decrement the index of the hidden modes",
    ),
    KeyCommand(
        "toggle_isolation(False)",
        "t",
        "Isolate a thread",
        "Toggle between the cursor's thread and all threads",
    ),
    KeyCommand(
        "toggle_isolation(True)",
        "w",
        "Isolate a warp",
        "Toggle between the cursor's warp and all threads",
    ),
    KeyCommand(
        "step_thread(1)", "n", "Next thread", "Increment the thread index in every dependent line"
    ),
    KeyCommand("step_thread(-1)", "p", "Previous thread", "Decrement the thread index"),
    KeyCommand("step_thread(32)", "N", "Next warp", "The same lane of the next warp"),
    KeyCommand("step_thread(-32)", "P", "Previous warp", "The same lane of the previous warp"),
    KeyCommand(
        "select_dtype", "e", "Element type", "The type for the bank colours of a plain layout"
    ),
    KeyCommand(
        "show_devices",
        "",
        "GPUs",
        "Each GPU's name, compute capability, architecture, memory and driver",
    ),
    KeyCommand("app.toggle_dark", "", "Light or dark", "Switch the theme"),
    KeyCommand("show_palette", "ctrl+p", "Commands", "Search all commands", "Commands"),
    KeyCommand("app.quit", "ctrl+q", "Quit", "Unsaved text is saved as a draft", "Quit"),
)
_SHARED_ACTION_NAMES = (
    "show_help",
    "call_viewer",
    "toggle_pin",
    "go_to",
    "export_result",
    "select_modes",
    "select_cells_by_mode",
    "select_tile",
    "select_whole_axes",
    "step_thread",
    "select_dtype",
    "show_devices",
    "show_palette",
    "app.toggle_dark",
    "toggle_isolation",
    "toggle_maximize",
    "resize_pane",
    "reset_panes",
    "open_file",
    "cancel",
)
KERNEL_COMMANDS = (
    *(
        command._replace(footer="")
        if command.action in ("export_result", "show_palette")
        else command
        for command in SHEET_COMMANDS
        if command.action_name in _SHARED_ACTION_NAMES
    ),
    KeyCommand(
        "jump_to_line(-1)", "f6", "Previous line", "The previous line with a layout or a finding"
    ),
    KeyCommand(
        "jump_to_line(1)", "f7", "Next line", "The next line with a layout or a finding", "Jump"
    ),
    KeyCommand(
        "enter_query",
        "ctrl+l",
        "Query",
        "Evaluate an expression; in an audit, also a claim, an element or a block",
        "Query",
    ),
    KeyCommand(
        "open_as_sheet",
        "f5",
        "Open as a sheet",
        "Open a sheet that defines the current value",
        "Sheet",
    ),
    KeyCommand("app.quit", "ctrl+q", "Quit", "Exit the program", "Quit"),
)
SCAN_COMMANDS = (
    *KERNEL_COMMANDS,
    KeyCommand(
        "step_thread(1)", "f3", "Next thread", "Increment the thread index in every dependent line"
    ),
    KeyCommand("edit_values", "f4", "Values", "Set the unknown values and types", "Values"),
    KeyCommand("find_layout", "ctrl+f", "Find a layout", "Search every layout by its name"),
    KeyCommand("edit_instance", "ctrl+t", "Instance", "Edit the template arguments", "Instance"),
)
AUDIT_COMMANDS = (
    # The key bar omits F2 and F5, so that it fits in 80 columns.
    *(
        command._replace(footer="") if command.key in ("f2", "f5") else command
        for command in KERNEL_COMMANDS
        if command.action_name != "step_thread"
    ),
    KeyCommand(
        "go_to_next",
        "f3",
        "Next in the list",
        "The next finding or access; for a claim, the next mismatch",
        "Next",
    ),
    KeyCommand(
        "toggle_chart('timeline')",
        "f8",
        "Timeline",
        "The pipeline's stages in order, a row for each warp role and async unit",
        "Timeline",
    ),
    KeyCommand(
        "toggle_chart('tile_contents')",
        "ctrl+n",
        "Tile contents",
        "The element in each cell of this shared tile, at the cursor's line",
        "Contents",
    ),
    KeyCommand(
        "tune_tile", "f4", "Tune", "The best layout for this access's shared tensor", "Tune"
    ),
    KeyCommand("find_layout", "ctrl+t", "Layouts", "Search every layout by its name"),
)


def build_bindings(commands: Iterable[KeyCommand]) -> list[Binding]:
    """Return a Textual binding for each of `commands` that has a key.

    F5 to F7 and ctrl+f get priority, because the editor binds them too.
    """
    return [
        Binding(
            command.key,
            command.action,
            command.footer or command.title,
            show=bool(command.footer),
            priority=command.key in ("f5", "f6", "f7", "ctrl+f"),
        )
        for command in commands
        if command.key
    ]
