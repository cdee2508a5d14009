"""The dialogs that choose a template and its parameters, and open the generated sheet."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from inspector.tui.jobs import Job
from inspector.tui.screens.dialogs import FormDialog, PickerDialog, PickerItem, make_item_search
from inspector.tui.screens.file_commands import open_text
from inspector.tui.screens.sheet_workspace import SheetWorkspace
from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.templates.catalog import TEMPLATES


def show_template_dialog(screen: SheetWorkspace) -> None:
    """Show the list of templates, and then the form of the selected one."""
    items = [PickerItem(name, template.description, name) for name, template in TEMPLATES.items()]
    screen.show_dialog(
        PickerDialog(
            "New sheet from a template", make_item_search(items), partial(_show_form, screen)
        )
    )


def _show_form(screen: SheetWorkspace, name: str) -> None:
    """Show the fields of the template `name`. The form stays open if they are invalid."""
    template = TEMPLATES[name]
    field_by_label = {f"{field.name} ({field.metavar})": field for field in template.fields}

    def handle_submit(text_by_label: Mapping[str, str]) -> None:
        build_sheet = template.parse_fields(
            {field_by_label[label].name: text for label, text in text_by_label.items()}
        )

        def build_text(job: Job) -> str:
            return build_sheet(replace(BLOCKING_CONTEXT, checkpoint=job.check_cancelled))

        screen.show_notification(f"Building the {name} sheet…")
        screen.run_in_background(build_text, partial(_open_generated_sheet, screen))

    hint = f"{template.description}\narch is sm_80, sm_89, sm_90a, sm_100a or sm_120a."
    defaults = {label: field.default for label, field in field_by_label.items()}
    screen.show_dialog(FormDialog(f"Template: {name}", hint, defaults, handle_submit))


def _open_generated_sheet(screen: SheetWorkspace, text: str) -> None:
    """Open `text` with the cursor on its tiled MMA or first copy, so that a grid is shown."""
    screen.app.clear_notifications()
    open_text(screen, text)
    if screen.editor.text == text:  # otherwise the draft could not be written
        line_index = text[: text.index(" = make_tiled_")].count("\n")
        screen.editor.move_cursor((line_index, 0), center=True)
