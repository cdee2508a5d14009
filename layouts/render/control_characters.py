"""Keeps control characters from files and saved audits out of terminal output."""

from __future__ import annotations

from layouts.syntax.normalize import replace_control_characters

# `replace_control_characters` keeps these, since they separate the lines of a source file.
_LINE_SEPARATORS = dict.fromkeys(map(ord, "\r\v\f\x1c\x1d\x1e\x85"), "\ufffd")


def sanitize_text(text: str) -> str:
    """Return `text` with U+FFFD for each control character other than tab and line feed."""
    return (
        text if text.isprintable() else replace_control_characters(text).translate(_LINE_SEPARATORS)
    )


def sanitize_line(text: str) -> str:
    """Return `text` as a single line, with U+FFFD for each control character other than tab."""
    return sanitize_text(text).replace("\n", "\ufffd")
