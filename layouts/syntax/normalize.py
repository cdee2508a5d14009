"""Normalization of pasted text: ANSI escapes, HTML entities and typographic characters."""

from __future__ import annotations

from layouts.core import lazy_regex, limits
from layouts.core.errors import LayoutError

_ANSI_ESCAPE_PATTERN = lazy_regex.compile_pattern(r"(?:\x1b|\\x1b|\\033|\^\[)\[[0-9;]{0,40}[mK]")
# `html.unescape` is unsuitable: it would decode the `&para` of the formula `row&para`.
_HTML_ENTITY_PATTERN = lazy_regex.compile_pattern(r"&(?:amp;)?(lt|gt|amp|quot|nbsp|#39|#60|#62);")
_HTML_ENTITIES = {
    "lt": "<",
    "gt": ">",
    "amp": "&",
    "quot": '"',
    "nbsp": " ",
    "#39": "'",
    "#60": "<",
    "#62": ">",
}
_TYPOGRAPHY_TABLE = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2212\u2013\u00a0\u2009\u202f\u25cb\u25e6\uff08\uff09\uff0c\uff1a",
    "''\"\"--   \u2218\u2218(),:",
    "\ufeff\u200b",
)
_CONTROL_CHARACTER_PATTERN = lazy_regex.compile_pattern(
    "[\x00-\x08\x0e-\x1b\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]"
)
# The DSL truncates a swizzle's text to eight characters, which can drop the closing `>`.
_TRUNCATED_SWIZZLE_PATTERN = lazy_regex.compile_pattern(r"\b(S<\d+,\d+,-?\d+) (?=o\b)")


def require_sheet_size(text: str) -> None:
    """Raise `LayoutError` if `text` is longer than `MAX_SHEET_BYTES` in UTF-8."""
    if len(text.encode("utf-8", "replace")) > limits.MAX_SHEET_BYTES:
        raise LayoutError("the text exceeds the limit of 1 MB for a sheet")


def replace_control_characters(text: str) -> str:
    """Return `text` with U+FFFD for each control character that a terminal would interpret."""
    return _CONTROL_CHARACTER_PATTERN.sub("\ufffd", text)


def normalize_text(text: str) -> str:
    """Return `text` without ANSI escapes, HTML entities or typographic punctuation.

    Line numbers are preserved, and a truncated swizzle gets its closing bracket back.
    """
    text = replace_control_characters(_ANSI_ESCAPE_PATTERN.sub("", text))
    text = _HTML_ENTITY_PATTERN.sub(lambda match: _HTML_ENTITIES[match[1]], text)
    return _TRUNCATED_SWIZZLE_PATTERN.sub(
        r"\1>", text if text.isascii() else text.translate(_TYPOGRAPHY_TABLE)
    )
