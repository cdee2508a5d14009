"""Modal dialogs: a prompt, a form, a searchable list and a page of text."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from inspector.tui.textual_internals import SafeOptionList
from inspector.tui.widgets.details_pane import DetailsPane
from inspector.tui.widgets.viewer import set_border_titles
from layouts.core.errors import LayoutError
from layouts.render.text.details import DetailLine

StyledLine = tuple[str, str]  # the text and its palette role


class BaseDialog(ModalScreen[None]):
    """A modal screen with one bordered `box`, which escape closes."""

    BINDINGS = [Binding("escape", "close", "Close"), Binding("ctrl+q", "app.quit", "Quit")]

    def __init__(self, title: str, key_hint: str) -> None:
        super().__init__()
        self.box = Vertical(classes="box")
        set_border_titles(self.box, title, key_hint)

    @property
    def is_on_top(self) -> bool:
        """Whether this is the top screen.

        Queued keys still reach a dialog that an earlier key closed.
        """
        return self.app.screen_stack[-1:] == [self]

    def action_close(self) -> None:
        if self.is_on_top:
            self.dismiss()


class PromptDialog(BaseDialog):
    """A dialog that passes one line of input to `on_submit`.

    If that raises LayoutError, the dialog stays open and shows the message. If it returns a
    callable, that is called after the dialog closes.
    """

    def __init__(
        self, title: str, hint: str, on_submit: Callable[[str], object], initial_value: str = ""
    ) -> None:
        super().__init__(title, "enter accepts, esc closes")
        self._submit_callback, self._initial_value = on_submit, initial_value
        self._hint, self._error_label = Static(Content(hint)), Static()
        self._error_label.display = False

    def compose(self) -> ComposeResult:
        with self.box:
            yield Input(self._initial_value)
            yield self._error_label
            yield self._hint

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if not self.is_on_top:
            return
        try:
            follow_up = self._submit_callback(event.value.strip())
        except LayoutError as error:
            self._error_label.update(Content.styled(f"✗ {error.message}", "bold $text-error"))
            self._error_label.display = True
            return
        self.action_close()
        if callable(follow_up):
            self.app.call_later(follow_up)


class FormDialog(BaseDialog):
    """A dialog with an input for each of `fields`. Enter passes all of them to `on_submit`."""

    BINDINGS = [
        Binding("up", "app.focus_previous", show=False),
        Binding("down", "app.focus_next", show=False),
    ]

    def __init__(
        self,
        title: str,
        hint: str,
        fields: Mapping[str, str],
        on_submit: Callable[[Mapping[str, str]], object],
    ) -> None:
        super().__init__(title, "tab moves, enter accepts, esc closes")
        self._submit_callback, self._hint = on_submit, Static(Content(hint))
        self._inputs = {name: Input(value) for name, value in fields.items()}

    def compose(self) -> ComposeResult:
        with self.box:
            yield self._hint
            with VerticalScroll(can_focus=False):
                for name, field in self._inputs.items():
                    yield Horizontal(Static(Content(name)), field)

    def on_input_submitted(self) -> None:
        if not self.is_on_top:
            return
        try:
            self._submit_callback(
                {name: field.value.strip() for name, field in self._inputs.items()}
            )
        except LayoutError as error:
            self._hint.update(Content.styled(f"✗ {error.message}", "bold $text-error"))
            return
        self.action_close()


class PickerItem(NamedTuple):
    """An item of a PickerDialog. `description` is shown dimmed after `text`."""

    text: str
    description: str
    value: Any


class PickerDialog(BaseDialog):
    """A searchable list.

    `search` returns the items for a query, and `on_select` gets one's value.
    """

    BINDINGS = [
        Binding("up", "move_highlight(-1)", show=False),
        Binding("down", "move_highlight(1)", show=False),
        Binding("pageup", "page_highlight(-1)", show=False),
        Binding("pagedown", "page_highlight(1)", show=False),
    ]

    def __init__(
        self,
        title: str,
        search: Callable[[str], list[PickerItem]],
        on_select: Callable[[Any], object],
    ) -> None:
        super().__init__(title, "type to search, enter selects, esc closes")
        self._search, self._select_callback = search, on_select
        self._items: list[PickerItem] = []
        self._option_list = SafeOptionList()
        self._option_list.can_focus = False

    def compose(self) -> ComposeResult:
        with self.box:
            yield Input()
            yield self._option_list

    def on_mount(self) -> None:
        self._update_items("")

    def on_input_changed(self, event: Input.Changed) -> None:
        self._update_items(event.value)

    def _update_items(self, query: str) -> None:
        self._items = self._search(query)
        width = min(max((len(item.text) for item in self._items), default=0), 40)
        self._option_list.set_options(
            Content.assemble(item.text.ljust(width), "  ", (item.description, "dim"))
            for item in self._items
        )
        self._option_list.highlighted = 0 if self._items else None

    def action_move_highlight(self, step: int) -> None:
        if self._items:
            self._option_list.highlighted = ((self._option_list.highlighted or 0) + step) % len(
                self._items
            )

    def action_page_highlight(self, direction: int) -> None:
        # OptionList's own paging fails before the list is first drawn.
        if self._items:
            target_index = (self._option_list.highlighted or 0) + direction * max(
                self._option_list.size.height, 1
            )
            self._option_list.highlighted = min(max(target_index, 0), len(self._items) - 1)

    def on_input_submitted(self) -> None:
        self._select_item(self._option_list.highlighted)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self._select_item(event.option_index)

    def _select_item(self, index: int | None) -> None:
        if self.is_on_top and index is not None and index < len(self._items):
            self.dismiss()
            self.app.call_later(self._select_callback, self._items[index].value)


def make_item_search(items: list[PickerItem]) -> Callable[[str], list[PickerItem]]:
    """Return a search function that keeps the `items` that contain every word of the query.

    Exact matches of an item's text come first, then matches within the text, then the others.
    """

    def get_sort_key(text: str, words: list[str]) -> tuple[bool, bool]:
        is_exact = " ".join(words) in (text, text.rpartition(".")[2])
        return not is_exact, not all(word in text for word in words)

    def search_items(query: str) -> list[PickerItem]:
        words = query.lower().split()
        matches = [
            item
            for item in items
            if all(word in f"{item.text} {item.description}".lower() for word in words)
        ]
        return sorted(matches, key=lambda item: get_sort_key(item.text.lower(), words))

    return search_items


class TextDialog(BaseDialog):
    """A dialog that shows scrollable, read-only `lines`."""

    BINDINGS = [Binding("f1,q", "close", "Close")]

    def __init__(self, title: str, lines: list[StyledLine]) -> None:
        super().__init__(title, "arrows and page keys scroll, esc closes")
        self._styled_lines = lines

    def compose(self) -> ComposeResult:
        with self.box:
            yield DetailsPane([DetailLine("", *line) for line in self._styled_lines])
