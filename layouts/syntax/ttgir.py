"""Text processing of Triton's IR: conversion to sheet syntax, and the layouts of a module."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from layouts.core import lazy_regex, limits

TRITON_DIALECTS = ("ttg", "ttng", "triton_gpu", "triton_nvidia_gpu", "tt")
GLUON_LAYOUT_PATTERN = lazy_regex.compile_pattern(
    r"(Blocked|Slice|DotOperand|DistributedLinear|NVMMADistributed|AMDMFMA|AMDWMMA|NVMMAShared"
    r"|SwizzledShared|SharedLinear|PaddedShared|TensorMemory)Layout"
)
_ATTRIBUTE_REGEX = rf"#(?:{'|'.join(TRITON_DIALECTS)})\.\w+"
_ALIAS_PATTERN = lazy_regex.compile_pattern(
    rf"^[ \t]*#(\w+)[ \t]*=[ \t]*{_ATTRIBUTE_REGEX}", re.MULTILINE
)
_CONSTRUCT_START_PATTERN = lazy_regex.compile_pattern(
    rf"{_ALIAS_PATTERN.pattern}|(?:^|[=,(])[ \t]*{_ATTRIBUTE_REGEX}"
    r"|(?:tensor|memdesc|tensordesc)(?=<\d+x)",
    re.MULTILINE,
)
_ANGLE_BRACKET_PATTERN = lazy_regex.compile_pattern(r"[<>]|\n[ \t]*\n")
_OPERATION_PATTERN = lazy_regex.compile_pattern(
    r"^[ \t]*%[\w:#.-]+(?:, *%[\w.-]+)* = \"?[a-z_]+\.\w", re.MULTILINE
)
_TYPE_START_PATTERN = lazy_regex.compile_pattern(
    r"(?:!\w+\.(?:memdesc|tensordesc)|\btensor|(?<=[ (]))(?=<\d+x)"
)
_STRING_OR_COMMENT_PATTERN = lazy_regex.compile_pattern(r'"[^"]*"|//.*')


def _find_bracket_end(text: str, start: int) -> int:
    """Return the offset after the `<...>` at `start`, or `start` if there is none.

    An unclosed bracket extends to the end of its line.
    """
    if not text.startswith("<", start):
        return start
    depth = 0
    for match in _ANGLE_BRACKET_PATTERN.finditer(text, start, start + limits.MAX_STATEMENT_LENGTH):
        if match[0] not in "<>":
            break
        depth += 1 if match[0] == "<" else -1
        if not depth:
            return match.end()
    return end if (end := text.find("\n", start)) >= 0 else len(text)


def convert_to_sheet_syntax(text: str) -> str:
    """Return `text` with the `#` and the braces of TTGIR's attributes replaced by spaces.

    A sheet would parse them as a comment and a block. Character offsets are preserved, and the
    alias `#mma` becomes the name `mma`.
    """
    if "#" not in text:
        return text
    fragments, copied_end, position = [], 0, 0
    while match := _CONSTRUCT_START_PATTERN.search(text, position):
        start, position = match.start(), _find_bracket_end(text, match.end())
        line_start = text.rfind("\n", copied_end, start) + 1
        if "#" in text[max(line_start, copied_end) : start]:  # it is inside a comment
            position = end if (end := text.find("\n", start)) >= 0 else len(text)
            continue
        span = text[start:position].replace("] {", "], ")  # padded_shared has no comma there
        fragments += [text[copied_end:start], re.sub(r"[{}]|#(?=\w)", " ", span)]
        copied_end = position
    return "".join(fragments) + text[copied_end:]


def is_ttgir_module(text: str) -> bool:
    """Return whether `text` contains operations on Triton's tensors, and not only their types."""
    return "#" in text and bool(
        _OPERATION_PATTERN.search(text) and re.search(r"<\d+x[^#\n]*, *#", text)
    )


class LayoutOccurrence(NamedTuple):
    """An alias, a type or a `convert_layout` in a module, with its sheet `expression`."""

    line: int  # 1-based
    name: str
    expression: str
    is_alias: bool = False
    ssa_name: str | None = None  # the value that its line defines, if it is last on that line


def iter_layout_occurrences(text: str) -> Iterator[LayoutOccurrence]:
    """Yield each alias, encoded type and layout conversion of the module `text`, in order."""
    for line_number, raw_line in enumerate(text.splitlines(), 1):
        line = _STRING_OR_COMMENT_PATTERN.sub(
            lambda match: match[0] if "convert_layout" in match[0][:30] else "", raw_line
        )
        if alias := _ALIAS_PATTERN.match(line):
            yield LayoutOccurrence(
                line_number, f"#{alias[1]}", line.partition("=")[2].strip(), is_alias=True
            )
            continue
        types = [*_iter_encoded_types(line)]
        occurrences = [LayoutOccurrence(line_number, type_text, type_text) for type_text in types]
        definition = re.match(r"\s*(%[\w.-]+) = ", line)
        if (
            definition
            and len(types) == 2
            and re.match(r'"?\w+\.convert_layout\b', line[definition.end() :])
        ):
            occurrences.append(
                LayoutOccurrence(line_number, definition[1], "convert({}, {})".format(*types))
            )
        yield from occurrences[:-1]
        yield from (
            occurrence._replace(ssa_name=definition and definition[1])
            for occurrence in occurrences[-1:]
        )


def _iter_encoded_types(line: str) -> Iterator[str]:
    """Yield the text of each tensor or descriptor type in `line` that has an encoding."""
    position = 0
    while match := _TYPE_START_PATTERN.search(line, position):
        position = _find_bracket_end(line, match.end())
        # If the operation implies a memdesc, only the angle brackets are printed.
        type_text = (match[0] or "!ttg.memdesc") + line[match.end() : position]
        if "#" in type_text:
            yield type_text
