"""The commands that choose, create, reload and unload the file of Python callbacks."""

from __future__ import annotations

import glob
import itertools
import keyword
import operator
import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

from inspector.tui.models.quick_fixes import make_unique_name
from inspector.tui.screens.dialogs import PickerDialog, PickerItem, make_item_search
from inspector.tui.screens.sheet_workspace import SheetWorkspace
from layouts.core.errors import LayoutError, UnknownValueError
from layouts.core.layout import Layout
from layouts.core.result import Result
from layouts.core.tensor import get_layout
from layouts.formulas.index_code import generate_callback

MAX_LISTED_FILES = 200
_DEFAULT_LAYOUT = Layout((8, 8), (8, 1))
_FILE_DOCSTRING = '''"""Callbacks for cute-inspect. Saving this file checks the sheet again.

Each function takes one int for each top-level mode, and returns the offset at that coordinate.
"""'''


class _NewFunction(NamedTuple):
    """The function of a new file. `check_line`, if not empty, goes below the sheet's `line`."""

    name: str
    layout: Layout
    check_line: str = ""
    line: int = 0


def choose_callbacks(screen: SheetWorkspace) -> None:
    """Show a list that runs a Python file, creates one, or reloads or unloads the current one."""
    function = _plan_function(screen)
    directory = screen.document.path.parent if screen.document.path else Path()
    create_file = partial(_prompt_for_new_file, screen, directory, function)
    description = f"with {function.name}, for {function.layout.text}"
    commands = [PickerItem("Create a file…", description, create_file)]
    if session := screen.callback_session:
        name = session.file.path.name
        commands[:0] = [
            PickerItem(
                f"Reload {name}", ", ".join(session.function_names), screen.reload_callbacks
            ),
            PickerItem(f"Unload {name}", "", partial(screen.set_callback_path, None)),
        ]

    def make_file_items(*patterns: str) -> list[PickerItem]:
        paths = itertools.chain.from_iterable(map(glob.iglob, patterns))
        files = map(os.path.normpath, filter(os.path.isfile, paths))
        return [
            PickerItem(file, "run this file", partial(screen.set_callback_path, Path(file)))
            for file in sorted({*itertools.islice(files, MAX_LISTED_FILES)})
        ]

    nearby_files = make_file_items(os.path.join(glob.escape(str(directory)), "*.py"), "*.py")
    search_nearby = make_item_search([*commands, *nearby_files])

    def search_items(query: str) -> list[PickerItem]:
        """Return the files whose path starts with `query`, and then the other matches."""
        if not (query := query.strip()) or "\0" in query:
            return search_nearby(query)
        prefix = glob.escape(os.path.expanduser(query))
        items = make_file_items(prefix, f"{prefix}*.py")
        if query.endswith(".py") and not items:
            return [
                *search_nearby(query),
                PickerItem(f"Create {query}…", description, partial(create_file, query)),
            ]
        return list({item.text: item for item in [*items, *search_nearby(query)]}.values())

    screen.show_dialog(
        PickerDialog(
            "Python callbacks: choose a file or type its path", search_items, operator.call
        )
    )


def _plan_function(screen: SheetWorkspace) -> _NewFunction:
    """Return the function for the layout at the cursor, or else for the nearest one above it.

    If the line at the cursor is a check with one unknown name, the function gets that name.
    """
    sheet, index = screen.evaluation.sheet, screen.evaluation.statement_index
    if index is None:
        return _NewFunction("kernel_offset", _DEFAULT_LAYOUT)
    outcome, current = sheet.get_cached_outcome(index), sheet.statements[index]
    unknowns = outcome.unknowns if isinstance(outcome, UnknownValueError) else ()
    name = unknowns[0].name if len(unknowns) == 1 and current.kind == "check" else ""
    is_named = name.isidentifier() and not keyword.iskeyword(name)
    name = name if is_named else make_unique_name(sheet, "kernel_offset")
    operands = sheet.get_dependencies(index).values() if current.kind == "check" else ()
    for candidate in (*operands, *range(index, -1, -1)):
        result, statement = sheet.get_cached_outcome(candidate), sheet.statements[candidate]
        if isinstance(result, Result) and (layout := get_layout(result.value)):
            check_line = "" if is_named else f"check {statement.name or layout.text} == {name}"
            return _NewFunction(name, layout, check_line, current.last_line)
    return _NewFunction(name, _DEFAULT_LAYOUT)


def _prompt_for_new_file(
    screen: SheetWorkspace, directory: Path, function: _NewFunction, file_name: str = ""
) -> None:
    """Prompt for the path of a new file with `function`, then create it, run it and check it."""

    def handle_submit(text: str) -> None:
        if not text or "\0" in text:
            raise LayoutError("enter a file name")
        path = Path(os.path.expanduser(text if text.endswith(".py") else f"{text}.py"))
        _create_file(path, function)
        screen.set_callback_path(path)
        if function.check_line:
            screen.editor.add_line(function.check_line, function.line)
        screen.editor.focus()
        screen.show_notification(f"Created {path}. Saving it checks the sheet again.")

    suffixes = itertools.chain([""], itertools.count(2))
    paths = (directory / f"callbacks{suffix}.py" for suffix in suffixes)
    screen.show_prompt(
        "Create a callback file",
        f"A new file with the function {function.name}, which computes {function.layout.text}",
        handle_submit,
        file_name or str(next(path for path in paths if not os.path.lexists(path))),
    )


def _create_file(path: Path, function: _NewFunction) -> None:
    """Write `function` to the new file `path`. Raise LayoutError if it exists or on failure."""
    text = f"{_FILE_DOCSTRING}\n\n\n{generate_callback(function.layout, function.name)}\n"
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise LayoutError(f"{path} exists; enter another name") from None
    except OSError as error:
        raise LayoutError(f"cannot write {path}: {error.strerror}") from None
