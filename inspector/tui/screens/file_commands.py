"""The commands that save and open sheets."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from inspector.files import EXAMPLES
from inspector.tui.models.document import SheetDocument, get_drafts_directory
from inspector.tui.screens.base_screen import BaseScreen
from inspector.tui.screens.dialogs import PromptDialog
from inspector.tui.screens.file_picker import read_sheet_file
from inspector.tui.screens.sheet_workspace import SheetWorkspace
from layouts.core.errors import LayoutError


def prompt_for_path(
    screen: BaseScreen, title: str, default_name: str, on_submit: Callable[[Path], object]
) -> None:
    """Prompt for a file name, and pass its path to `on_submit`.

    A name without a suffix gets that of `default_name`. The name of an existing file must be
    submitted twice.
    """
    warned_paths: list[Path] = []

    def handle_submit(text: str) -> None:
        if not text or "\0" in text:
            raise LayoutError("enter a file name")
        path = Path(os.path.expanduser(text))
        path = path if path.suffix or not path.name else path.with_suffix(Path(default_name).suffix)
        if os.path.exists(path) and warned_paths != [path]:
            warned_paths[:] = [path]
            raise LayoutError(f"{path} exists; press enter again to overwrite it")
        on_submit(path)

    screen.show_dialog(PromptDialog(title, "A file name", handle_submit, default_name))


def _save_to_path(screen: SheetWorkspace, path: Path) -> None:
    """Save the sheet to `path` on the UI thread: a sheet is small, and no job may delay a save."""
    screen.document.text = screen.editor.text
    screen.document.save_to(path)
    screen.show_notification(f"Saved {path}")
    screen.update_panes()


def save_sheet(screen: SheetWorkspace, *, should_prompt: bool) -> None:
    """Save the sheet to its file. Prompt for a file if it has none, or if `should_prompt`."""
    if (path := screen.document.path) and not should_prompt:
        _save_to_path(screen, path)
    else:
        prompt_for_path(
            screen, "Save as", str(path or "sheet.cute"), partial(_save_to_path, screen)
        )


def open_sheet(screen: SheetWorkspace, path: Path | None) -> None:
    """Save any unsaved text as a draft, and open `path`, or an empty sheet if it is None.

    An example or a draft opens without a file path, so that saving cannot overwrite it.
    """
    _replace_document(screen, path, lambda: read_sheet_file(path) if path else "")


def open_text(screen: SheetWorkspace, text: str) -> None:
    """Save any unsaved text as a draft, and open `text` as a sheet that has no file."""
    _replace_document(screen, None, lambda: text)


def _replace_document(
    screen: SheetWorkspace, path: Path | None, read_text: Callable[[], str]
) -> None:
    """Write the draft, and then open the result of `read_text` as the sheet at `path`."""
    try:
        draft_path = screen.document.update_draft()
        text = read_text()
    except LayoutError as error:
        screen.show_notification(error.message, "error")
        return
    screen.editor.load_text(text)
    is_draft = path is not None and path.parent == get_drafts_directory()
    document_path = path if path and not is_draft and path.parent != EXAMPLES else None
    screen.document = SheetDocument(screen.editor.text, document_path, path if is_draft else None)
    screen.viewer.clear_result()
    screen.handle_text_change()
    screen.editor.focus()
    if draft_path and draft_path != path:
        screen.show_notification("Unsaved text was saved as a draft. ctrl+o opens it.")
