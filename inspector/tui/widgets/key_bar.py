"""The line of key hints at the bottom of the screen.

Textual's Footer has a widget for each key, and renders every one of them on each repaint.
"""

from __future__ import annotations

from collections.abc import Sequence

from textual.content import Content
from textual.style import Style
from textual.widgets import Static

from inspector.tui.keys import KeyCommand


class KeyBar(Static):
    """One line with a clickable hint for each command that has a `footer` label."""

    ALLOW_SELECT = False

    def __init__(self, commands: Sequence[KeyCommand]) -> None:
        ordered = sorted(
            (command for command in commands if command.footer),
            key=lambda command: "~" if "+" in command.key else command.key,
        )
        super().__init__(Content(" ").join(map(_build_key_button, ordered)))
        self.auto_links = False  # the link style would override the keys' color


def _build_key_button(command: KeyCommand) -> Content:
    key = command.key.replace("ctrl+", "^")
    text = Content.assemble((key, "bold $footer-key-foreground"), f" {command.footer}")
    return text.stylize(
        Style.from_meta(
            {
                "@click": command.action
                if "app." in command.action_name
                else f"screen.{command.action}"
            }
        )
    )
