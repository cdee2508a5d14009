"""Minimal Textual apps that serve as baselines for the TUI benchmarks."""

import importlib
import os
import sys

from textual.app import App
from textual.widgets import Static


class EmptyApp(App):
    def compose(self):
        yield Static("ready")


class EchoApp(App):
    def compose(self):
        from textual.widgets import TextArea

        editor = TextArea(" ready")
        editor.cursor_blink = False
        yield editor


def create_echo_app_with_imports():
    """Return an `EchoApp` after importing the third-party libraries that the first grid needs."""
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "TEXTUAL_FPS": "240"}
    for name in ("numpy", "click"):
        importlib.import_module(name)
    return EchoApp()


class DataTableApp(App):
    """An app that refills a 128x128 `DataTable` on every key press."""

    def compose(self):
        from textual.widgets import DataTable

        self.table = DataTable()
        yield self.table

    def on_mount(self):
        self.fill_table(1)

    def on_key(self, event):
        self.fill_table(11 if event.key == "1" else 1)

    def fill_table(self, stride):
        self.table.clear(columns=True)
        self.table.add_columns(*map(str, range(128)))
        self.table.add_rows(
            [row * 128 + column * stride for column in range(128)] for row in range(128)
        )


if __name__ == "__main__":
    {
        "empty": EmptyApp,
        "echo": EchoApp,
        "imports": create_echo_app_with_imports,
        "table": DataTableApp,
    }[sys.argv[1]]().run()
