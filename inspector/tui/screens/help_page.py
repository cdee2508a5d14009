"""The text of the F1 help page, built from the tables of commands and operations."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from inspector.tui.keys import SHEET_COMMANDS, KeyCommand
from inspector.tui.screens.dialogs import StyledLine
from layouts.sheets.registry import OPERATION_REGISTRY

_SHEET_INTRODUCTION = """\
The grid shows the sheet's line under the cursor.
Paste a CuTe print, a type, a compiler error or a whole log.
  tab            Complete a name, or move between the sheet, the grid and the details
  arrows, mouse  Move the cursor in the grid; also the page keys, home and end
  drag           Drag the border between two panes to resize them"""
_SHEET_SYNTAX_EXAMPLES = """\
  N = 64                              an integer
  A = (8,N):(N,1)                     a layout, shape:stride
  S = Sw<3,3,3> o A                   a swizzle, in elements
  T = zipped_divide(A, (4,8))         an operation
  expected = row*N + col              a formula; or i, j, k, or a lambda
  check "rows": A == expected         a check; != expects a mismatch"""


def _build_key_help(introduction: str, commands: Sequence[KeyCommand]) -> list[StyledLine]:
    """Return `introduction`, then the `commands` that work anywhere, then those for the grid."""
    lines: list[StyledLine] = [(line, "") for line in introduction.splitlines()]
    grid_commands = [command for command in commands if len(command.key) == 1]
    global_commands = [command for command in commands if command not in grid_commands]
    for heading, group in (("Keys", global_commands), ("Keys in the grid", grid_commands)):
        lines += [("", ""), (heading, "keyword")]
        lines += [
            (f"  {command.key or 'palette':9}  {command.title}: {command.help}", "")
            for command in group
        ]
    return lines


def build_kernel_help(commands: Sequence[KeyCommand]) -> list[StyledLine]:
    introduction = (
        "The grid shows the line under the cursor, or the nearest above it.\n"
        "The file is read-only here. Edit it in your own editor."
    )
    return _build_key_help(introduction, commands)


def build_sheet_help() -> list[StyledLine]:
    lines = _build_key_help(_SHEET_INTRODUCTION, SHEET_COMMANDS)
    lines += [
        ("", ""),
        ("A sheet", "keyword"),
        *((line, "") for line in _SHEET_SYNTAX_EXAMPLES.splitlines()),
    ]
    for group, operations in itertools.groupby(
        OPERATION_REGISTRY.values(), lambda operation: operation.group
    ):
        lines += [("", ""), (group, "keyword")]
        for operation in operations:
            lines += [(operation.signature, "call"), (f"  {operation.summary}", "")]
    return lines
