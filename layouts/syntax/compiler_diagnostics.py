"""Parsing of g++ and nvcc diagnostics: template arguments, and the call that failed to compile."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from layouts.core import lazy_regex

_INSTANTIATION_PATTERN = lazy_regex.compile_pattern(r"cute::(\w+)\([^\[]*\[with (.*)\]")
_GCC_LOCATION_PATTERN = lazy_regex.compile_pattern(r"(\S+?):(\d+):\d+: +required from here")
_NVCC_LOCATION_PATTERN = lazy_regex.compile_pattern(r'\]" at line (\d+) of (\S+)')
_STATIC_ASSERTION_PATTERN = lazy_regex.compile_pattern(
    r'error: static assertion failed(?::| with)? ?"?([^"]*)'
)
# Functions whose template arguments are the types of their arguments, in order.
_SUPPORTED_FUNCTION_PATTERN = lazy_regex.compile_pattern(
    r"composition|complement|tile_to_shape|\w+_(divide|product|inverse)|copy"
)


class DiagnosticArgument(NamedTuple):
    """One template argument of a diagnostic, at the offsets `start` to `end` of its list.

    `is_merged` means that `source` was assembled from several consecutive arguments.
    """

    name: str
    source: str
    start: int
    end: int
    is_merged: bool = False


def _split_arguments(text: str) -> list[DiagnosticArgument]:
    """Split `text`, which is `A = x; B = y` from g++ or `A=x, B=y` from nvcc."""
    heads = list(re.finditer(r"(?:^|[;,] )(?:[\w:]+ )*(\w+) ?= ?", text))
    ends = [head.start() for head in heads[1:]] + [len(text)]
    return [
        DiagnosticArgument(head[1], text[head.end() : end], head.start(), end)
        for head, end in zip(heads, ends, strict=False)
    ]


def parse_template_arguments(text: str) -> list[DiagnosticArgument]:
    """Parse the list `text` that follows `[with`, merging the components of layouts and tensors.

    Components are recognized by their order, since g++ may name them differently in the signature.
    """
    items, arguments = _split_arguments(text), []
    while items:
        names, sources = [item.name for item in items], [item.source for item in items]
        count, template = 1, "{}"
        if names[:3] == ["B", "M", "S"] and len(items) > 4 and "Layout<" in sources[4]:
            count, template = 5, "ComposedLayout<Swizzle<{}, {}, {}>, {}, {}>"
        elif (
            len(items) > 2
            and re.match(r"(cute::)?Swizzle<", sources[0])
            and "Layout<" in sources[2]
        ):
            count, template = 3, "ComposedLayout<{}, {}, {}>"
        elif (
            len(items) > 1
            and "Shape" in names[0]
            and names[1] == names[0].replace("Shape", "Stride")
        ):
            count, template = 2, "Layout<{}, {}>"
        elif len(items) > 1 and "Engine" in names[0] and "Layout" in names[1]:
            count, template = 2, "Tensor<{}, {}>"
        arguments.append(
            DiagnosticArgument(
                names[0], template.format(*sources), items[0].start, items[count - 1].end, count > 1
            )
        )
        del items[:count]
    return arguments


class FailedCall(NamedTuple):
    """A CuTe call that a compiler rejected with a static assertion."""

    source: str  # the call in sheet syntax
    description: str  # the user's source line and the assertion's message


def find_failed_call(lines: Sequence[str]) -> FailedCall | None:
    """Return the user's call that leads to the first static assertion in `lines`, or None."""
    assertion = next(filter(None, map(_STATIC_ASSERTION_PATTERN.search, lines)), None)
    for index, line in enumerate(lines if assertion else ()):
        if (location := _GCC_LOCATION_PATTERN.search(line)) and index:
            frame, file, line_number = (
                _INSTANTIATION_PATTERN.search(lines[index - 1]),
                location[1],
                location[2],
            )
        elif (location := _NVCC_LOCATION_PATTERN.search(line)) and "include/cut" not in location[2]:
            frame, file, line_number = _INSTANTIATION_PATTERN.search(line), location[2], location[1]
        else:
            continue
        if not (frame and assertion and _SUPPORTED_FUNCTION_PATTERN.fullmatch(frame[1])):
            return None
        arguments = parse_template_arguments(frame[2])
        sources = [
            argument.source
            for argument in arguments
            if "Args" not in argument.name and "Policy" not in argument.name
        ]
        sources += [
            f"Copy_Atom<{argument.source[1:-1]}>"
            for argument in arguments
            if argument.name == "CopyArgs"
        ]
        assertion_text = (
            f' Static assertion: "{assertion[1].strip()}"' if assertion[1].strip() else ""
        )
        name = "require_copy" if frame[1] == "copy" else frame[1]
        description = (
            f"{frame[1]} on line {line_number} of {file} does not compile.{assertion_text}"
        )
        return FailedCall(f"{name}({', '.join(sources)})", description)
    return None
