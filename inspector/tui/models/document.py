"""The text being edited, its file, and the draft file that preserves unsaved text."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from pathlib import Path

import platformdirs

from inspector.files import write_text
from layouts.core import limits
from layouts.core.errors import LayoutError


def get_drafts_directory() -> Path:
    return platformdirs.user_state_path("cute-inspect") / "drafts"


def list_drafts() -> list[Path]:
    """Return the paths of the drafts, newest first. Their names start with a timestamp."""
    return sorted(get_drafts_directory().glob("*.cute"), reverse=True)


def _get_file_signature(path: Path | None) -> tuple[int, int] | None:
    """Return the modification time and size of `path`, or None if it cannot be accessed."""
    try:
        file_stat = path.stat() if path else None
    except OSError:
        return None
    return (file_stat.st_mtime_ns, file_stat.st_size) if file_stat else None


class SheetDocument:
    """The text of a sheet, with its file and its draft.

    `saved_text` is the text that needs no draft: that of the file, or of an example.
    """

    def __init__(self, text: str, path: Path | None = None, draft_path: Path | None = None) -> None:
        self.text, self.path = text, path
        self.saved_text = "" if draft_path else text
        draft_prefix = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(2).hex()}"
        draft_name = f"{draft_prefix}_{path.stem[:60] if path else 'untitled'}.cute"
        self.draft_path = draft_path or get_drafts_directory() / draft_name
        self._file_signature = _get_file_signature(path)
        self._draft_lock = threading.Lock()

    @property
    def is_dirty(self) -> bool:
        return self.text != self.saved_text

    @property
    def title(self) -> str:
        return (self.path.name if self.path else "sheet") + (" (unsaved)" if self.is_dirty else "")

    def save_to(self, path: Path) -> None:
        """Write the text to `path`, and make that the document's file.

        Raise LayoutError if the text is too large to open again. If another program has changed the
        file, raise it once, so that a second save overwrites the file.
        """
        text, signature = self.text, _get_file_signature(path)
        if len(text.encode("utf-8", "replace")) > limits.MAX_SHEET_BYTES:
            raise LayoutError(
                "not saved: the sheet exceeds the 1 MB limit; its text is kept as a draft"
            )
        if path == self.path and signature not in (None, self._file_signature):
            self._file_signature = signature
            raise LayoutError(f"another program changed {path}; save again to overwrite it")
        write_text(path, [text])
        self.path, self.saved_text, self._file_signature = path, text, _get_file_signature(path)
        with contextlib.suppress(LayoutError):  # the save itself has succeeded
            self.update_draft()

    def update_draft(self) -> Path | None:
        """Write the draft and return its path if there is unsaved text, or else delete it."""
        with self._draft_lock:
            if not self.is_dirty or not self.text.strip():
                with contextlib.suppress(OSError):
                    self.draft_path.unlink()
                return None
            try:
                self.draft_path.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise LayoutError(
                    f"cannot create {self.draft_path.parent}: {error.strerror}"
                ) from None
            write_text(self.draft_path, [self.text])
            return self.draft_path
