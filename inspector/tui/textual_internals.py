"""Every use of Textual's private names. Review this module when Textual is upgraded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TextIO

from textual import events
from textual.app import App
from textual.document._wrapped_document import WrappedDocument
from textual.driver import Driver
from textual.geometry import Region
from textual.screen import Screen
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import OptionList, TextArea


def count_notifications(app: App[Any]) -> int:
    return len(app._notifications)


def clear_styles_cache(widget: Widget) -> None:
    """Discard the styled lines that Textual has cached for `widget`, including its border."""
    widget._styles_cache.clear()


def rearrange_children(widget: Widget) -> None:
    """Lay out the children of `widget`, whose regions Textual caches until a style changes."""
    widget._clear_arrangement_cache()
    widget.refresh(layout=True)


class BatchingScreen(Screen[None]):
    """A screen that is not drawn during a batch update, in which Textual discards the frame."""

    def _compositor_refresh(self) -> None:
        if not self.app._batch_count:
            super()._compositor_refresh()


class SafeOptionList(OptionList):
    """An OptionList that ignores clicks on removed rows, and paging while it has no area."""

    def on_click(self, event: events.Click) -> None:
        # A click can refer to a row that was drawn just before a key press shortened the list.
        if event.style.meta.get("option", 0) >= self.option_count:
            event.prevent_default()

    def _move_page(self, direction: Any) -> None:
        if self.scrollable_content_region:  # with no area, no rows have been laid out
            super()._move_page(direction)


class _FastHeightDocument(WrappedDocument):
    """A WrappedDocument with a constant-time height. Textual sums all lines for each row drawn."""

    @property
    def height(self) -> int:
        return len(self._offset_to_line_info)


class FastTextArea(TextArea):
    """A TextArea that avoids redundant wrapping and rendering.

    `keyboard_edit_callback` is called synchronously after each edit by a key, so that the result is
    drawn in the same frame as the key. A message would arrive one frame later.
    """

    keyboard_edit_callback: Callable[[], object] | None = None
    _last_wrap_width = -1

    @property
    def line_infos(self) -> Sequence[tuple[int, int]]:
        """For each wrapped row, the index of its line and its index within that line."""
        return self.wrapped_document._offset_to_line_info

    def render_with_cache(
        self, crop: Region, key_by_row: Mapping[int, object], row_cache: dict[object, Strip]
    ) -> list[Strip]:
        """Render `crop`, reusing and updating the rows that `row_cache` has for `key_by_row`."""
        cache = self._styles_cache
        for y, key in key_by_row.items():
            if key in row_cache:
                cache._cache[y] = row_cache[key]
                cache._dirty_lines.discard(y)
        strips = Widget.render_lines(self, crop)  # bypass TextArea, which would recompute its theme
        row_cache |= {key: cache._cache[y] for y, key in key_by_row.items()}
        return strips

    def on_resize(self, event: events.Resize) -> None:
        # TextArea would rewrap the whole text even when only the height changes.
        event.prevent_default()
        if self.wrap_width != self._last_wrap_width:
            self._last_wrap_width = self.wrap_width
            self._rewrap_and_refresh_virtual_size()
        self.scroll_cursor_visible()

    def _set_document(self, text: str, language: str | None) -> None:
        super()._set_document(text, language)
        self.wrapped_document.__class__ = _FastHeightDocument

    def _replace_via_keyboard(self, *arguments: Any, **keywords: Any) -> Any:
        return self._notify_keyboard_edit(super()._replace_via_keyboard(*arguments, **keywords))

    def _delete_via_keyboard(self, *arguments: Any, **keywords: Any) -> Any:
        return self._notify_keyboard_edit(super()._delete_via_keyboard(*arguments, **keywords))

    def _notify_keyboard_edit(self, edit: object) -> object:
        """Call `keyboard_edit_callback` if `edit` was applied, and return `edit`."""
        if edit and self.keyboard_edit_callback:
            self.keyboard_edit_callback()
        return edit


class _ErrorIgnoringStream:
    """A wrapper of a text stream that suppresses OSError in `write` and `flush`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.fileno = stream, stream.fileno

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()


def make_error_ignoring_driver(driver_class: type[Driver]) -> type[Driver]:
    """Return a subclass of `driver_class` that ignores errors in writing to the terminal.

    Textual writes frames from a thread, through a bounded queue. If the terminal closes, a failed
    write ends that thread, the queue fills, and the app blocks forever instead of exiting.
    """

    class ErrorIgnoringDriver(driver_class):  # type: ignore[valid-type, misc]
        _file: Any

        def start_application_mode(self) -> None:
            self._file = _ErrorIgnoringStream(self._file)
            super().start_application_mode()

    return ErrorIgnoringDriver
