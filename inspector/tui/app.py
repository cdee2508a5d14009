"""The Textual application, which shows one screen for each kind of open request."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import Sequence
from typing import Any

from textual.app import App
from textual.driver import Driver
from textual.filter import LineFilter

from inspector.tui.control_filter import CONTROL_CHARACTER_FILTER
from inspector.tui.models.document import SheetDocument
from inspector.tui.open_requests import (
    OpenRequest,
    OpenSheetRequest,
    OpenSourceRequest,
    OpenTextRequest,
)
from inspector.tui.screens.base_screen import BaseScreen
from inspector.tui.screens.sheet_screen import SheetScreen
from inspector.tui.textual_internals import make_error_ignoring_driver
from layouts.core.errors import LayoutError

TALL_SCREEN_MIN_ROWS = 34


class InspectorApp(App[None]):
    """The application. `main_screen` shows the open sheet, scan or audit, under any dialog."""

    CSS_PATH = "inspector.tcss"
    # Textual's palette crashes on a key that arrives early, so a PickerDialog replaces it.
    ENABLE_COMMAND_PALETTE = False
    TITLE = "CuTe layout inspector"
    VERTICAL_BREAKPOINTS = [(0, "-short"), (TALL_SCREEN_MIN_ROWS, "-tall")]

    def __init__(self, request: OpenRequest) -> None:
        super().__init__()
        self._initial_request = request
        self._sheet_screen: SheetScreen | None = None
        self.main_screen: BaseScreen

    @property
    def document(self) -> SheetDocument | None:
        """The document of the most recent sheet screen, or None if there has been none."""
        return self._sheet_screen.document if self._sheet_screen else None

    def _create_screen(self, request: OpenRequest) -> BaseScreen:
        if isinstance(request, OpenTextRequest | OpenSheetRequest):
            self._sheet_screen = SheetScreen(request)
            return self._sheet_screen
        if isinstance(request, OpenSourceRequest):
            from inspector.tui.screens.scan_screen import ScanScreen

            return ScanScreen(request)
        from inspector.tui.screens.audit_screen import AuditScreen

        return AuditScreen(request)

    async def on_mount(self) -> None:
        self.animation_level = "none"
        with contextlib.suppress(NotImplementedError, AttributeError, RuntimeError, ValueError):
            # only on POSIX, on the main thread
            for signal_number in (signal.SIGHUP, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(
                    signal_number, self._handle_termination_signal
                )
        self.main_screen = self._create_screen(self._initial_request)
        await self.push_screen(self.main_screen)

    async def on_base_screen_switch_requested(self, event: BaseScreen.SwitchRequested) -> None:
        """Close any dialogs, and replace the main screen with one for `event.request`."""
        if event.source_screen is not self.main_screen:  # an earlier request has replaced it
            return
        while self.screen is not self.main_screen:
            await self.pop_screen()
        self.main_screen = self._create_screen(event.request)
        await self.switch_screen(self.main_screen)

    def _handle_termination_signal(self) -> None:
        """Save the draft and exit, on SIGHUP or SIGTERM."""
        if document := self.document:
            with contextlib.suppress(LayoutError):
                document.update_draft()  # before anything writes to the closed terminal
        self.exit()

    async def action_quit(self) -> None:
        if self.main_screen.confirm_quit():
            self.exit()

    async def run_action(self, *arguments: Any, **keywords: Any) -> bool:
        """Run an action, and show a LayoutError that it raises as a warning notification."""
        try:
            return await super().run_action(*arguments, **keywords)
        except LayoutError as error:
            self.main_screen.show_notification(error.message, "warning")
            return True

    def get_driver_class(self) -> type[Driver]:
        return make_error_ignoring_driver(super().get_driver_class())

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), CONTROL_CHARACTER_FILTER]
