"""Extraction of layouts from unstructured text: logs, compiler errors and IR dumps."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator
from typing import NamedTuple

from layouts.core import lazy_regex, limits
from layouts.syntax.brackets import pop_bracket
from layouts.syntax.compiler_diagnostics import parse_template_arguments

# The prefixes with which a layout can start, other than its shape.
LAYOUT_PREFIX_REGEX = (
    r"(?:::)?(?:cute::)?(?:Layout|ComposedLayout|Tensor|FakeTensor|Swizzle|Sw|S|tensor"
    r"|tensor_value)\s?<"
    r"|!cute\.(?:layout|composed_layout|memref|coord_tensor|tiled_copy)<"
    r"|(?:cute::)?(?:GMMA|UMMA)::Layout_|SW_\d|UMMA::DescriptorIterator"
    r"|\w{0,40}(?:<\d+>\w{1,40})?\[\d+b\]|raw_ptr(?:_\d+b)?\("
    r"|(?:ArithTuple|counting_iter|ComposedLayout|Layout|\(?Swizzle)\(|torch\.Size\("
    r"|(?:cute::|cute\.)?(?:decltype|composition|tile_to_shape|make_\w{0,10}layout)\((?!const |\))"
)
_SHAPE_LABEL_REGEX = (
    r"(?i:(?:shape|sizes?)\w{0,20})(?:\(\))?\s?[=:]?\s*(?=[(\[]|torch\.|cute::tuple)"
)
_LAYOUT_START_PATTERN = lazy_regex.compile_pattern(
    rf"(?<![\w:.])(?:(?P<opening>{LAYOUT_PREFIX_REGEX})|_-?\d+:_-?\d)|\b(?P<word>{_SHAPE_LABEL_REGEX})"
    r"|(?<=[=:] )(?P<scalar>\d+:-?\d+(?=[,;]?\s*$))|(?P<shape>\((?=[\s(]{0,12}[\d_?]))"
)
_BRACKET_PATTERN = lazy_regex.compile_pattern(r"[(\[<)\]>]")
_WORD_PATTERN = lazy_regex.compile_pattern(r"-?!?[\w?@]+(?:(?:::|\.)\w+)*|\{[^{}]{0,40}\}| (?=<)")
_MIXED_BITS_PATTERN = lazy_regex.compile_pattern(r"M_\d+\|\(\d+&\d+\)=\d+")
_JOIN_OPERATOR_PATTERN = lazy_regex.compile_pattern(
    r"\s*:\s*(?=[(_\d?-])|['\"]?\s+[o∘]\s+['\"]?|\s*∘\s*|\s+x\s+(?=[(_\d])"
)
_STRIDE_SEPARATOR_PATTERN = lazy_regex.compile_pattern(
    r"[\s,;:]*(?:(?:and|with)\s+)?(?:dtype\W{1,3}[\w.]+\W{1,3})?"
    r"(?P<word>(?:\w+\.)?(?i:strides?\w*)(?:\(\))?\s?[=:]?\s*)?(?=[(\[]|cute::tuple)"
)
_LABEL_PATTERN = lazy_regex.compile_pattern(
    r"(?<![\w.])([^\W\d]\w*)(?:[(\[][^()\[\]]*[)\]])?\s*[=:]?\s*['\"]?$"
)
_PRECEDING_OPERATOR_PATTERN = lazy_regex.compile_pattern(
    r"(?:(?:^|[\s)>])[o∘]|[\d)]\s*[,*+/]|\(|\)\s*:)\s*$"
)
_FOLLOWING_OPERATOR_PATTERN = lazy_regex.compile_pattern(
    r"\s*(?:[o∘]\s*$|[*+/%^@]\s*[\d(]|[=!]=|\(\s*[\d_]+\s*[,)])"
)
_STORAGE_OFFSET_PATTERN = lazy_regex.compile_pattern(r"storage_offset\W{1,5}(\d+)")
_DTYPE_PATTERN = lazy_regex.compile_pattern(r"\b((?:u?int|b?float|complex)\d+|bool)\b")


class LayoutMatch(NamedTuple):
    """The text `source` of a layout at the offset `start` of a line, with its label `name`.

    `error_text`, if set, is the reason why `source` must not be evaluated.
    """

    start: int
    source: str
    name: str | None
    error_text: str | None = None
    numpy_dtype: str | None = None  # set if strides may be in bytes; "" if the text names no dtype


def find_layouts(line: str) -> Iterator[LayoutMatch]:
    """Yield the layouts in `line`, from left to right."""
    template_matches, remaining_text = (
        _extract_template_layouts(line) if "[with " in line else ([], line)
    )
    yield from sorted(
        [*template_matches, *_iter_printed_layouts(remaining_text)], key=lambda match: match.start
    )


def _extract_template_layouts(line: str) -> tuple[list[LayoutMatch], str]:
    """Return the layouts that a compiler lists as separate template arguments in `line`.

    Also return `line` with those arguments replaced by spaces.
    """
    signature, opener, suffix = line.partition("[with ")
    list_start, matches = len(signature + opener), []
    for argument in parse_template_arguments(suffix.rpartition("]")[0] or suffix):
        if argument.is_merged:
            start, end = list_start + argument.start, list_start + argument.end
            matches.append(LayoutMatch(start, argument.source, None))
            line = line[:start] + " " * (end - start) + line[end:]
    return matches, line


def _iter_printed_layouts(line: str) -> Iterator[LayoutMatch]:
    """Yield the layouts that `line` prints directly, or as a labeled shape and strides."""
    bracket_ends: dict[int, int] | None = None
    call_boundaries: list[int] = []
    position = previous_end = 0
    while match := _LAYOUT_START_PATTERN.search(line, position):
        if bracket_ends is None:
            bracket_ends = _match_brackets(line)
            call_boundaries = _find_call_boundaries(line, bracket_ends)
        start = match.end() if match["word"] else match.start()
        end = (
            bracket_ends.get(start, len(line))
            if match["shape"]
            else _find_operand_end(line, start, bracket_ends)
        )
        position = match.end()
        preceding_text = line[max(match.start() - 80, previous_end) : match.start()]
        label = preceding_text.rstrip(" '\"").endswith(("=", ":")) and _LABEL_PATTERN.search(
            preceding_text
        )
        name = label[1] if label else None
        is_torch = line.startswith("torch.Size", start)
        separator = (
            _STRIDE_SEPARATOR_PATTERN.match(line, end) if match["word"] or is_torch else None
        )
        if separator and separator.end() > end and (separator["word"] or is_torch):
            position = previous_end = _find_operand_end(line, separator.end(), bracket_ends)
            strides = line[separator.end() : position]
            source = line[start:end] + ":".ljust(separator.end() - end) + strides
            is_numpy = not is_torch and re.search(r"\bstrides\b", separator["word"]) is not None
            dtype = _DTYPE_PATTERN.search(line[max(start - 200, 0) : position + 200])
            if offset := _STORAGE_OFFSET_PATTERN.search(line, position, position + 100):
                start, source = start - len(offset[1]) - 3, f"{offset[1]} o {source}"
            yield LayoutMatch(
                start, source, name, None, (dtype[1] if dtype else "") if is_numpy else None
            )
            continue
        if match["word"]:
            continue
        first_operand_end = end
        while (
            join := _JOIN_OPERATOR_PATTERN.match(line, end)
        ) and end - start <= limits.MAX_STATEMENT_LENGTH:
            end = _find_operand_end(line, join.end(), bracket_ends)
        if (
            match["shape"]
            and end == first_operand_end
            and (start in bracket_ends or ":" not in line[start:end])
        ):
            position = start + 1 if start in bracket_ends else end
            continue  # a tuple with no stride after it
        position = previous_end = max(end, position)
        source = re.sub(r"['\"](?=\s+[o∘]\s)|(?<=\s[o∘]\s)['\"]", " ", line[start:end])
        is_type = bool(match["opening"]) and source.endswith(">")
        if is_type and "[with " in line and not re.search(r"\d|\bint\b", source):
            continue  # template parameter names, such as Layout<Shape, Stride>
        is_argument = bisect.bisect(call_boundaries, start) % 2 == 1
        is_call = (
            match["shape"]
            and line[start - 1 : start].isalnum()
            and not line.startswith(":", first_operand_end)
        )
        is_continued = _has_trailing_operator(preceding_text) or _FOLLOWING_OPERATOR_PATTERN.match(
            line, end
        )
        is_fragment = not is_type and (is_argument or is_call or is_continued)
        error_text = (
            "the layout is part of a longer expression that cannot be parsed"
            if is_fragment
            else None
        )
        yield LayoutMatch(start, source, name, error_text)


def _has_trailing_operator(preceding_text: str) -> bool:
    """Return whether `preceding_text` makes the layout after it part of a longer expression.

    A comma directly after another layout does not.
    """
    return (
        _PRECEDING_OPERATOR_PATTERN.search(preceding_text.rstrip()[-8:]) is not None
        and preceding_text.strip() != "("
    )


def _match_brackets(line: str) -> dict[int, int]:
    """Map the offset of each matched opening bracket in `line` to the offset after its closer."""
    bracket_ends, positions, open_brackets = {}, [], ""
    for match in _BRACKET_PATTERN.finditer(line):
        if match[0] in "([<":
            if len(open_brackets) > 2 * limits.MAX_DEPTH:
                break
            open_brackets += match[0]
            positions.append(match.start())
        elif (remaining := pop_bracket(open_brackets, match[0])) != open_brackets:
            open_brackets = remaining
            bracket_ends[positions[len(open_brackets)]] = match.end()
            del positions[len(open_brackets) :]
    return bracket_ends


def _find_call_boundaries(line: str, bracket_ends: dict[int, int]) -> list[int]:
    """Return the alternating start and end offsets of the outermost argument lists in `line`."""
    boundaries: list[int] = []
    for call in re.finditer(r"[A-Za-z_>]\(", line):
        if call.end() - 1 in bracket_ends and (not boundaries or call.end() > boundaries[-1]):
            boundaries += [call.end(), bracket_ends[call.end() - 1]]
    return boundaries


def _find_operand_end(line: str, position: int, bracket_ends: dict[int, int]) -> int:
    """Return the end of the sequence of words and bracketed groups that starts at `position`.

    An unclosed bracket extends to the end of `line`.
    """
    while position < len(line):
        if line[position] in "([<":
            position = bracket_ends.get(position, len(line))
        elif word := _MIXED_BITS_PATTERN.match(line, position) or _WORD_PATTERN.match(
            line, position
        ):
            position = word.end()
        else:
            break
    return position
