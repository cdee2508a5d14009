"""The `tui` command, which is the default command."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import click

from inspector.cli.options import add_source_options, callbacks_option, is_sheet_path, set_option
from inspector.cli.output import print_lines, print_to_stderr
from inspector.files import TUTORIAL_PATH
from inspector.tui.open_requests import OpenRequest, OpenSourceRequest, OpenTextRequest
from layouts.core.errors import LayoutError
from layouts.syntax.file_types import is_source_path, read_text_file
from layouts.syntax.normalize import require_sheet_size


@click.command()
@click.argument("expr", required=False, metavar="[EXPR | FILE]")
@set_option
@callbacks_option
@add_source_options
def tui(
    expr: str | None, overrides: dict[str, Any], callback_path: Path | None, **flags: Any
) -> None:
    """Open the TUI on a sheet, or on a C++, CUDA or Python file. `tui` is the default command."""
    path = Path(expr) if expr and is_sheet_path(expr) else None
    if path:
        text = read_text_file(path) if path.exists() else ""
    elif expr is None or expr == "-" or is_source_path(expr):
        text = read_text_file(expr or TUTORIAL_PATH)
    else:
        text = expr
    require_sheet_size(text)
    if callback_path and expr and is_source_path(expr):
        raise LayoutError(f"--callbacks applies to a sheet, but {expr} is a source file")
    require_terminal()
    if expr and is_source_path(expr):
        overrides = {name: str(value) for name, value in overrides.items()}
        run_app(OpenSourceRequest(expr, flags.pop("instance"), overrides, flags))
    else:
        is_pasted = expr is not None and path is None
        run_app(OpenTextRequest(text, path, overrides, is_pasted, callback_path))


def require_terminal() -> None:
    """Raise LayoutError unless stdout is a terminal, and prepare the process for the TUI.

    If stdin is a pipe, it is reopened on the terminal.
    """
    if not sys.stdout.isatty():
        raise LayoutError("the TUI needs a terminal; `cute-inspect show EXPR` prints a table")
    if not sys.stdin.isatty():  # the text was piped in, so read keys from the terminal
        try:
            os.dup2(os.open(os.ttyname(1) if os.name == "posix" else "CONIN$", os.O_RDONLY), 0)
        except OSError as error:
            raise LayoutError(f"cannot read keys from the terminal: {error.strerror}") from None
    os.environ.setdefault("TEXTUAL_FPS", "240")  # key latency is up to one frame


def run_app(request: OpenRequest) -> None:
    """Run the TUI on `request`.

    On exit, save unsaved text as a draft, or print it if that fails.
    """
    from inspector.tui.app import InspectorApp

    app = InspectorApp(request)
    try:
        app.run()
    finally:
        if document := app.document:
            try:
                if draft_path := document.update_draft():
                    print_lines(
                        f"Unsaved text was saved as the draft {draft_path}", "Open it with ctrl+o."
                    )
            except LayoutError as error:
                print_to_stderr(f"error: {error}", "The unsaved text follows.")
                print_lines(document.text)
    if app.return_code:
        raise click.exceptions.Exit(app.return_code)
