"""A scanner for the brackets and comments of one line, which runs before parsing."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from layouts.core import lazy_regex, limits

_DELIMITER_PATTERN = lazy_regex.compile_pattern(
    r"[(\[)\]]|<<|<|(?<![-=])>|//|/\*[^*]{0,200}\*/|(?:(?<![A-Za-z] )#|#(?!\d))(?!cute\.)"
)
# Most lines of a long log have no comment or template, and take a fast path of substitutions.
_SLOW_PATH_PATTERN = lazy_regex.compile_pattern(r"[#<>]|/[/*]")
_BRACKET_GROUP_PATTERN = lazy_regex.compile_pattern(
    r"\((?:[^()\[\]]|\((?:[^()\[\]]|\([^()\[\]]*\))*\))*\)|\[[^()\[\]]*\]"
)
_UNMATCHED_BRACKET_PATTERN = lazy_regex.compile_pattern(r"\((?!\))|(?<!\()\)|\[(?!\])|(?<!\[)\]")
_OPENER_BY_CLOSER = {")": "(", "]": "[", ">": "<"}
_INTEGER_CALL_PATTERN = lazy_regex.compile_pattern(
    r"\b(size|cosize|rank|depth|crd2idx|max_common_vector|min|max|ceil_div|int)(<>)?\(\)$"
)
_BEFORE_COMMENT_PATTERN = lazy_regex.compile_pattern(r"([-+*/%^&|=∘,;(\[<>}]|\b_-?\d+|[\s)>]o)$")
_CPP_DECLARATION_PATTERN = lazy_regex.compile_pattern(
    r"\s*(auto|using|constexpr|static|const|int)\b"
)
_FORMULA_WORD_PATTERN = lazy_regex.compile_pattern(
    r"\b(?:row|col|column|i|j|lambda|check|infer|tabulate)\b"
)
_CONDITION_TOKEN_PATTERN = lazy_regex.compile_pattern(
    r"(?P<skipped><\d+>\(|<<|>>)|(?P<end>[;{}#])|(?:(?<=[\w)\]>]\s)|(?<=[)\]>])|(?<=\s\s))if\b"
    r"|\b(?:else\b|and\b|or\b|not\b\s*)|[<>=!]=|[<>]"
)


class ScannedLine(NamedTuple):
    """The result of `scan_line`."""

    code: str  # the line with its comments blanked or removed
    open_brackets: str  # those that are still open at the end of the line
    skeleton: str  # the text outside brackets: `f() o ():()` for `f(a, b) o (4):(1)`


def pop_bracket(open_brackets: str, closer: str) -> str:
    """Return `open_brackets` after `closer`, or unchanged if it matches none.

    A `<` may be prose, so `)` and `]` discard any that are innermost.
    """
    remaining = open_brackets if closer == ">" else open_brackets.rstrip("<")
    return remaining[:-1] if remaining.endswith(_OPENER_BY_CLOSER[closer]) else open_brackets


def mask_conditionals(text: str) -> str:
    """Return `text` with the keywords and comparisons of each `a if b else c` as bit operators.

    Offsets are preserved. In the result, `<` is always a bracket, and no keyword looks like prose.
    """
    if "else" not in text or len(text) > limits.MAX_STATEMENT_LENGTH:
        return text
    characters = list(text)
    open_conditions: list[list[re.Match[str]]] = []  # the tokens since each unmatched `if`
    for token in _CONDITION_TOKEN_PATTERN.finditer(text):
        if token["end"]:
            open_conditions.clear()
        elif token[0] == "if":
            open_conditions.append([token])
        elif open_conditions and token[0] == "else":
            for masked in (*open_conditions.pop(), token):
                filler = "~" if masked[0].startswith("not") else "|"
                characters[masked.start() : masked.end()] = filler * len(masked[0])
        elif open_conditions and not token["skipped"]:
            open_conditions[-1].append(token)
    return "".join(characters)


def mask_formula_conditionals(text: str) -> str:
    """Return `text` with `mask_conditionals` applied to each line that looks like a formula.

    The conditionals that remain are evidence that `text` is Python source code.
    """
    return "\n".join(
        mask_conditionals(line) if _FORMULA_WORD_PATTERN.search(line) else line
        for line in text.split("\n")
    )


@lru_cache(maxsize=2048)
def scan_line(line: str, open_brackets: str, preceding_text: str) -> ScannedLine:
    """Remove the comments of `line`, and compute its skeleton and its open brackets.

    `open_brackets` and `preceding_text` summarize the previous lines of the statement.
    """
    masked_line = mask_conditionals(line)
    scanned = _scan_masked_line(masked_line, open_brackets, preceding_text)
    if masked_line == line:
        return scanned
    characters = zip(scanned.code, line, strict=False)
    return scanned._replace(
        code="".join(kept if kept == " " else original for kept, original in characters)
    )


def _scan_masked_line(line: str, open_brackets: str, preceding_text: str) -> ScannedLine:
    if not open_brackets and len(line) < 400 and not _SLOW_PATH_PATTERN.search(line):
        collapsed = _BRACKET_GROUP_PATTERN.sub(lambda group: group[0][0] + group[0][-1], line)
        if not _UNMATCHED_BRACKET_PATTERN.search(collapsed):
            return ScannedLine(line, "", collapsed)
    code: list[str] = []
    skeleton: list[str] = []
    position = 0
    for match in _DELIMITER_PATTERN.finditer(line):
        if position > limits.MAX_LOG_LINE_LENGTH:
            break  # the line is rejected later for its length
        delimiter, before = match[0], line[position : match.start()]
        position = match.end()
        code.append(before)
        if not open_brackets:
            skeleton.append(before)
        if delimiter == "#" or (
            delimiter == "//"
            and _is_comment_start(
                line, match.start(), open_brackets, [preceding_text, *skeleton[-40:]]
            )
        ):
            return ScannedLine("".join(code), open_brackets, "".join(skeleton))
        if delimiter.startswith("/*"):
            delimiter = " " * len(delimiter)
        code.append(delimiter)
        was_top_level = not open_brackets
        if delimiter in _OPENER_BY_CLOSER:
            open_brackets = pop_bracket(open_brackets, delimiter)
        elif delimiter in "([<":
            open_brackets += delimiter
            if len(open_brackets) > 2 * limits.MAX_DEPTH:
                break  # the parser rejects this depth
        if was_top_level or not open_brackets:
            skeleton.append(delimiter)
    remainder = line[position:]
    return ScannedLine(
        "".join(code) + remainder,
        open_brackets,
        "".join(skeleton) + ("" if open_brackets else remainder),
    )


def _is_comment_start(line: str, position: int, open_brackets: str, skeleton: list[str]) -> bool:
    """Return whether the `//` at `position` starts a comment.

    It is a floor division unless the text before it cannot be an integer.
    """
    before = line[max(position - 200, 0) : position].rstrip()
    if (
        not before
        or position > limits.MAX_STATEMENT_LENGTH
        or _BEFORE_COMMENT_PATTERN.search(before[-30:])
    ):
        return True
    if _CPP_DECLARATION_PATTERN.match(skeleton[0] or line):
        return True
    if open_brackets:
        return False
    left = "".join(skeleton)[-200:].rstrip().rpartition("=")[2].strip()
    if left.endswith(":"):
        return True
    if ":" in left.replace("::", "") and "lambda" not in left:
        # After a printed stride it starts a comment, but `8:N // 2` is a division.
        printed_stride = re.search(r":\s*-?[\d@?]+$", left) and line[position - 1].isspace()
        return bool(printed_stride) or re.search(r":\s*\(\)$", left) is not None
    if _INTEGER_CALL_PATTERN.search(left):
        return False
    is_tuple = left.endswith("()") and "," in before[before.rfind("(") :]
    return is_tuple or re.search(r"[\w>]\(\)$", left) is not None
