"""The Open dialog of every screen, which lists sheets, source files and scripts to audit."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import layouts
from inspector.files import EXAMPLES
from inspector.tui.jobs import Job
from inspector.tui.models.document import get_drafts_directory, list_drafts
from inspector.tui.open_requests import OpenAuditRequest, OpenSourceRequest
from inspector.tui.screens.base_screen import BaseScreen
from inspector.tui.screens.dialogs import PickerDialog, PickerItem, make_item_search
from layouts.core import limits
from layouts.core.errors import LayoutError
from layouts.syntax.file_types import is_source_path, read_source_file, read_text_file

MAX_LISTED_FILES = 200


def read_sheet_file(path: Path) -> str:
    """Return the text of `path`. A draft has a higher size limit, since it may exceed a sheet's."""
    is_draft = path.parent == get_drafts_directory()
    return read_text_file(path, limits.MAX_TABLE_BYTES if is_draft else limits.MAX_SHEET_BYTES)


def _read_first_line(path: Path) -> str:
    """Return the first line of the sheet at `path` as a preview, or the error in reading it."""
    try:
        return next(iter(read_sheet_file(path).strip().splitlines()), "").lstrip("# ")[:100]
    except LayoutError as error:
        return error.message


def _open_source_file(screen: BaseScreen, path: Path) -> None:
    """Check in the background that `path` is readable, and then switch to its scan."""
    screen.run_in_background(
        lambda _: read_source_file(path),
        lambda _: screen.request_switch(OpenSourceRequest(str(path))),
    )


def _open_audit(screen: BaseScreen, path: Path) -> None:
    """Audit `path` in the background, and switch to the audit if it has a kernel or a failure."""

    def run_audit(job: Job) -> OpenAuditRequest:
        from layouts.kernels.subprocesses import PrewarmedProcess

        rerun_audit = partial(
            layouts.audit, path, _prewarmed_process=(prewarmed_process := PrewarmedProcess())
        )
        audit = rerun_audit(quiet=True, progress=lambda _: job.check_cancelled())
        if not (audit.kernels or audit.failure_details):
            raise LayoutError(f"{path.name} has no kernel to show: {audit.gaps[0].message}")
        return OpenAuditRequest(audit, rerun_audit, prewarmed_process)

    screen.show_notification(f"Auditing {path.name}…")
    screen.run_in_background(run_audit, screen.request_switch, screen.long_job_thread)


def show_file_picker(
    screen: BaseScreen, open_sheet: Callable[[Path], object], current_draft: Path | None
) -> None:
    """Show the Open dialog, with the working directory's files, the drafts and the examples.

    `open_sheet` is called for a selected sheet. `current_draft` is left out of the list.
    """

    def build_items(path: Path, name: str, description: str = "a sheet") -> list[PickerItem]:
        """Return an item for each action on `path`: open it as a sheet, scan it, or audit it."""
        if not is_source_path(str(path)):
            return [PickerItem(name, description, partial(open_sheet, path))]
        path_items = [
            PickerItem(
                name,
                "list its layouts without executing it",
                partial(_open_source_file, screen, path),
            )
        ]
        if path.suffix == ".py":  # other files need launch options, which only the CLI accepts
            description = "EXECUTES the script, and checks its kernels"
            path_items.append(
                PickerItem(f"audit {name}", description, partial(_open_audit, screen, path))
            )
        return path_items

    local_paths = sorted(Path().glob("*.cute")) + sorted(
        candidate for candidate in Path().glob("*") if is_source_path(str(candidate))
    )
    items = [
        item for path in local_paths[:MAX_LISTED_FILES] for item in build_items(path, path.name)
    ]
    for kind, paths in (
        ("unsaved", list_drafts()[:50]),
        ("example", sorted(EXAMPLES.glob("*.cute"))),
    ):
        for path in (path for path in paths if path != current_draft):
            items += build_items(path, f"{kind}: {path.stem}", _read_first_line(path))
    items += [
        item
        for path in sorted(EXAMPLES.glob("*.py"))
        for item in build_items(path, f"example: {path.name}")
    ]

    def search_items(query: str) -> list[PickerItem]:
        path = Path(os.path.expanduser(query.strip()))
        path_items = build_items(path, str(path)) if os.path.isfile(path) else []
        names = {item.text for item in path_items}
        return path_items + [
            item for item in make_item_search(items)(query) if item.text not in names
        ]

    screen.show_dialog(PickerDialog("Open (or type a path)", search_items, lambda action: action()))
