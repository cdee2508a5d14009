"""Grouping of a text's physical lines into logical lines."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from layouts.core import lazy_regex, limits
from layouts.syntax.brackets import scan_line
from layouts.syntax.logs import LAYOUT_PREFIX_REGEX
from layouts.syntax.ttgir import convert_to_sheet_syntax

CHECK_PATTERN = lazy_regex.compile_pattern(
    r"""\s*check\b(?!\s*=[^=])\s*(?:(?P<label>"[^"]*"|'[^']*')\s*:?)?"""
)
_LEADING_COMMENT_PATTERN = lazy_regex.compile_pattern(r"\s*//+[/!]?")
_ASSIGNMENT_PATTERN = lazy_regex.compile_pattern(r"(\s*)(?:\w+\s+){0,4}[^\W\d]\w*(\s*)=(?!=)")
_LABEL_PATTERN = lazy_regex.compile_pattern(r"\s*[^\W\d]\w*(?: \w+){0,3}\s*:\s")
_PROSE_PATTERN = lazy_regex.compile_pattern(
    r"\s*(?!(?:long|unsigned|const|typename|lambda)\b)[A-Za-z]\w+ "
    r"(?![ox]\b|if\b.*\belse\b)[A-Za-z]|\s*\S{1,200}:\d+:"
)
_CONDITIONAL_KEYWORD_PATTERN = lazy_regex.compile_pattern(r"\s+(?:\w+ )?(?:if|else|and|or)\b")
_TRAILING_OPERATOR_PATTERN = lazy_regex.compile_pattern(r"(?:[\w)]\s*(?:[-+*/^|&%]|<<)|=)$")
# A statement that ends with a composition operator continues even after blank lines.
_TRAILING_COMPOSITION_PATTERN = lazy_regex.compile_pattern(r"(?:(?:^|[\s)>])[o∘]|>_)$")
_LEADING_JOIN_PATTERN = lazy_regex.compile_pattern(r"\s*(?:[o∘](?:\s+[^=\s]|\s*$)|:(?!:))")
_LEADING_OPERATOR_PATTERN = lazy_regex.compile_pattern(r"\s*(?:[+*/%^|&]|<<|>>(?!>)|- )|\s+-")
# A logger's line prefix, such as `[rank0]: `, `kernel.cu:42: ` or `INFO:root:`.
_LOG_PREFIX_PATTERN = lazy_regex.compile_pattern(
    r"(?:\s*\[(?!with )(?=[^\]]{0,80}\])"
    r"(?:[^\]]*[A-Za-z][^\]]*|[\d. -]*:\d\d:[\d. ]*)\]:?(?=\s+[^\s:o])"
    r"|[\w./-]+\.[a-z]+:\d+(?::\d+)?:(?= )|[A-Z]{4,8}:[\w.]+:(?!:))+"
)
_BLOCK_COMMENT_PATTERN = lazy_regex.compile_pattern(r'(?:^|\s)(/\*)|^[ \t]*(""")', re.MULTILINE)
_LAYOUT_START_PATTERN = lazy_regex.compile_pattern(rf"\s*(?:{LAYOUT_PREFIX_REGEX}|[(_\d])")
_TENSOR_DATA_PATTERN = lazy_regex.compile_pattern(r"(?:,\s*data\s*=|(?<=\))\s*=(?![=\d])).*")
_VALUE_ROW_PATTERN = lazy_regex.compile_pattern(r"(?:[-+\s\d.,|()\[\]]|e[-+]\d|nan|inf)*")
_TABLE_LINE_PATTERN = lazy_regex.compile_pattern(
    r"\s*(?:\+-[-+]*|-{4,}|\d+\s+\|[-\s\d|(),]*\||`{3}\w*)\s*"
)


class LogicalLine(NamedTuple):
    """The physical lines `first_line` to `last_line` (0-based) that form one statement.

    In `code`, comments and log prefixes are blanked, so character offsets are preserved. `skeleton`
    is the text outside brackets.
    """

    first_line: int
    last_line: int
    code: str
    skeleton: str
    is_commented: bool  # it starts with `//`
    is_output: bool  # it has a log prefix, or is followed by a table or tensor values


def iter_logical_lines(lines: Sequence[str]) -> Iterator[LogicalLine]:
    """Yield the logical lines of `lines`, without blank lines, tables and tensor values."""
    lines = convert_to_sheet_syntax(_strip_block_comments("\n".join(lines))).split("\n")
    line_index = 0
    while line_index < len(lines):
        logical_line, line_index = _read_short_line(
            line_index, *lines[line_index : line_index + 4]
        ) or _read_logical_line(lines, line_index)
        if logical_line:
            yield logical_line


@functools.lru_cache(maxsize=limits.LINE_CACHE_SIZE)
def _read_short_line(first_line: int, *lines: str) -> tuple[LogicalLine | None, int] | None:
    """Return a cached `_read_logical_line` of `lines`, which start at the index `first_line`.

    The lookahead is two lines, so four `lines` determine a logical line of up to two. Return None
    if it is longer.
    """
    logical_line, end = _read_logical_line(lines, 0)
    if end > 2:
        return None
    relocated = logical_line and logical_line._replace(
        first_line=first_line, last_line=first_line + logical_line.last_line
    )
    return relocated, first_line + end


def _read_logical_line(lines: Sequence[str], first_line: int) -> tuple[LogicalLine | None, int]:
    """Return the logical line at `first_line`, or None, and the index where the next one starts."""
    line_index, open_brackets, has_values = first_line, "", False
    is_commented = _LEADING_COMMENT_PATTERN.match(lines[first_line]) is not None
    code: list[str] = []
    skeletons: list[str] = []
    while line_index < len(lines):
        line = _strip_prefix(lines[line_index], is_commented)
        if code and not (
            code[0].strip() and _is_continuation(code, skeletons, open_brackets, line)
        ):
            break
        line, has_values = _strip_tensor_values(line)
        check = None if code else CHECK_PATTERN.match(line)
        head = check[0] if check else ""  # a label may contain brackets and comment markers
        preceding_text = (code[0][:40] if code else "") + "".join(skeletons[-20:])[-60:]
        scanned = scan_line(line[len(head) :].removesuffix("\\"), open_brackets, preceding_text)
        code.append((head + scanned.code).ljust(len(lines[line_index])))
        skeletons.append(scanned.skeleton)
        open_brackets, line_index = scanned.open_brackets, line_index + 1
    last_line, skeleton = line_index - 1, " ".join(skeletons).strip()
    if last_line > first_line:
        skeleton = re.sub(r"([(\[<]) +", r"\1", skeleton)
    has_values |= skeleton.endswith(":") and skeleton.count(":") > 1
    while line_index < len(lines) and _is_data_line(lines, line_index, has_values):
        line_index += 1
    if not (skeleton or code[0].strip()) or _TABLE_LINE_PATTERN.fullmatch(code[0]):
        return None, line_index
    is_output = (
        line_index > last_line + 1 or _LOG_PREFIX_PATTERN.match(lines[first_line]) is not None
    )
    return LogicalLine(
        first_line, last_line, "\n".join(code), skeleton, is_commented, is_output
    ), line_index


def _strip_block_comments(text: str) -> str:
    """Return `text` with C's `/* */` comments and Python's docstrings replaced by spaces."""
    fragments, position = [], 0
    while opener := _BLOCK_COMMENT_PATTERN.search(text, position):
        closer = "*/" if opener[1] else '"""'
        start, end = opener.end() - len(closer), text.find(closer, opener.end())
        if end < 0:
            break
        fragments.append(text[position:start])
        position = end + len(closer)
        fragments.append(re.sub(".", " ", text[start:position]))
    return "".join(fragments) + text[position:]


def _strip_prefix(line: str, is_commented: bool) -> str:
    """Return `line` with its log prefix replaced by spaces.

    A leading `//` is a prefix only if the statement `is_commented`. Otherwise it starts a comment.
    """
    comment_marker = is_commented and _LEADING_COMMENT_PATTERN.match(line)
    prefix = comment_marker or _LOG_PREFIX_PATTERN.match(line)
    return " " * prefix.end() + line[prefix.end() :] if prefix else line


def _strip_tensor_values(line: str) -> tuple[str, bool]:
    """Return `line` without the values printed after a DSL tensor, and whether it had any."""
    tensor_match = "r(" in line and re.search(r"\b(?:raw_ptr|tensor)\(", line)
    data_match = tensor_match and _TENSOR_DATA_PATTERN.search(line, tensor_match.end())
    if not data_match:
        return line, False
    return line[: data_match.start()] + (")" if data_match[0].startswith(",") else ""), True


def _is_data_line(lines: Sequence[str], line_index: int, has_values: bool) -> bool:
    """Return whether line `line_index` is part of a printed table or of a tensor's values."""
    line = lines[line_index]
    if not line or line.isspace():
        return False
    if _TABLE_LINE_PATTERN.fullmatch(line):
        return True
    next_line = lines[line_index + 1] if line_index + 1 < len(lines) else ""
    is_table_header = next_line.lstrip().startswith("+-")
    return (has_values or is_table_header) and _VALUE_ROW_PATTERN.fullmatch(line) is not None


def _is_continuation(code: list[str], skeletons: list[str], open_brackets: str, line: str) -> bool:
    """Return whether `line` continues the statement whose lines so far are `code`."""
    if not open_brackets and skeletons[-1].rstrip().endswith("):()"):  # a complete layout
        return _LEADING_JOIN_PATTERN.match(line) is not None
    previous = next(
        (code_line.rstrip()[-200:] for code_line in reversed(code[-20:]) if code_line.strip()), ""
    )
    if "(" in open_brackets and "=" in code[0] and _CONDITIONAL_KEYWORD_PATTERN.match(line):
        return True
    if CHECK_PATTERN.match(line) or _LABEL_PATTERN.match(line) or _PROSE_PATTERN.match(line):
        return False
    if assignment := _ASSIGNMENT_PATTERN.match(line):
        # Inside a call, this may be a keyword argument.
        is_keyword = assignment[1] or not assignment[2] or "ttg." in "".join(code[:4])
        return bool(open_brackets and is_keyword and previous.endswith((",", "(", "<")))
    is_prose = _PROSE_PATTERN.match(code[0]) and not _ASSIGNMENT_PATTERN.match(code[0])
    if open_brackets:
        # An unmatched bracket in prose must not absorb the layouts on the following lines.
        return not is_prose or previous.endswith((",", "<", "(", ">"))
    if _TRAILING_COMPOSITION_PATTERN.search(previous[-20:]):
        return True
    if (
        not line.strip()
        or _TABLE_LINE_PATTERN.fullmatch(line)
        or _LEADING_COMMENT_PATTERN.match(line)
    ):
        return False
    if _LEADING_JOIN_PATTERN.match(line) or _TRAILING_OPERATOR_PATTERN.search(previous[-20:]):
        return True
    if previous.endswith(":"):
        has_stride = re.search(r"[\d)]\s*:\s*[-(_\d].*:$", " ".join(skeletons[-3:])[-200:].strip())
        return not has_stride and _LAYOUT_START_PATTERN.match(line) is not None
    return (
        bool(_LEADING_OPERATOR_PATTERN.match(line)) and not is_prose and not previous.endswith(";")
    )
