"""Tracking of the structs, namespaces, classes and functions in pasted source code."""

from __future__ import annotations

import re
from collections.abc import Iterator

from layouts.core import lazy_regex
from layouts.syntax.binding import BLOCK_NAME_PREFIX, QualifiedName
from layouts.syntax.brackets import scan_line
from layouts.syntax.logical_lines import LogicalLine

_STRING_PATTERN = lazy_regex.compile_pattern(r'"[^"\n]*"')
_PYTHON_SCOPE_PATTERN = lazy_regex.compile_pattern(r"(?:async +)?(?:def|class) +(\w+) *[(:]")
_NAMED_SCOPE_PATTERN = lazy_regex.compile_pattern(
    r"\b(?:struct|class|union|namespace)\s+(?:\w+\(\)\s+)?([^\W\d][\w:]*\w|\w)[^=(]*$"
)
_FUNCTION_HEADER_PATTERN = lazy_regex.compile_pattern(
    r"(?<![\w.])(?!(?:if|for|while|switch|catch|constexpr)\b)(\w+) ?\(\)[\w\s]*$"
)
_TRANSPARENT_SCOPE_PATTERN = lazy_regex.compile_pattern(
    r'\b(?:namespace|extern\s*"\s*"|enum(?:\s+\w+)?)\s*$'
)
_DELIMITER_PATTERN = lazy_regex.compile_pattern(r"\{[^{};]*\}|[{};()]")
_DECLARATION_PATTERN = lazy_regex.compile_pattern(
    r"(?:struct|class|namespace|template)\b|(?:[\w:]+[&*]? +)*\w+ *=[^=]"
)
_STATEMENT_DELIMITERS = frozenset("{};")
MAX_HEADER_LENGTH = 1000


class ScopeTracker:
    """Tracks the current scope by braces and by indentation. It must see every line, in order."""

    def __init__(self) -> None:
        self._brace_scopes: list[QualifiedName] = []
        self._indent_scopes: list[tuple[int, str]] = []
        self._header = ""  # the text since the last `;` or brace, which may name the next scope

    @property
    def scope(self) -> QualifiedName:
        """The qualified name of the current scope."""
        if not self._brace_scopes and not self._indent_scopes:
            return ()
        brace_names = (part for name in self._brace_scopes for part in name)
        return (*brace_names, *(name for _, name in self._indent_scopes))

    def split_line(self, logical_line: LogicalLine) -> Iterator[LogicalLine]:
        """Yield `logical_line`, split into its C++ statements if it has several.

        At each yield, `scope` is that of the yielded statement.
        """
        self._update_indent_scopes(logical_line.code)
        is_code = not (logical_line.is_commented or logical_line.is_output)
        if not is_code or _STATEMENT_DELIMITERS.isdisjoint(logical_line.code):
            self._header = f"{self._header} {logical_line.skeleton}"[-MAX_HEADER_LENGTH:]
            yield logical_line
            return
        ends = list(_iter_statement_ends(logical_line.code))
        spans = list(zip([0, *ends], [*ends, len(logical_line.code)], strict=True))
        texts = [logical_line.code[start:end].strip(" \t\n;{}") for start, end in spans]
        has_multiple = sum(map(bool, texts)) > 1 and _is_cpp_source(texts)
        is_line_pending = not has_multiple
        for (start, end), text in zip(spans, texts, strict=True):
            code = logical_line.code[start:end]
            skeleton = scan_line(" ".join(code.split()), "", "").skeleton
            if has_multiple and text and not code.endswith("{"):
                padding = re.sub(r".", " ", logical_line.code[:start])
                yield logical_line._replace(
                    code=padding + code.removesuffix("}" if _has_closing_brace(code) else ""),
                    skeleton=skeleton,
                )
            elif is_line_pending and text:
                is_line_pending = False
                yield logical_line
            self._update_brace_scopes(code, skeleton, logical_line.first_line)
        if is_line_pending:
            yield logical_line

    def _update_indent_scopes(self, code: str) -> None:
        text = code.lstrip()
        indent = len(code) - len(text)
        while (
            self._indent_scopes
            and indent <= self._indent_scopes[-1][0]
            and not text.startswith(")")
        ):
            self._indent_scopes.pop()
        if (opener := _PYTHON_SCOPE_PATTERN.match(text)) and not re.search("[{;]|: *public ", text):
            self._indent_scopes.append((indent, opener[1]))

    def _update_brace_scopes(self, code: str, skeleton: str, line_index: int) -> None:
        """Open or close a scope if `code` ends with a brace, and update the pending header."""
        header = f"{self._header} {skeleton}"[-MAX_HEADER_LENGTH:]
        self._header = "" if code.endswith(("{", ";")) or _has_closing_brace(code) else header
        if code.endswith("{"):
            self._brace_scopes.append(
                _parse_scope_name(_STRING_PATTERN.sub('""', header.removesuffix("{")), line_index)
            )
        elif _has_closing_brace(code) and self._brace_scopes:
            self._brace_scopes.pop()


def _has_closing_brace(code: str) -> bool:
    """Return whether `code` ends with a `}` that closes an enclosing block."""
    return code.endswith("}") and code.count("}") > code.count("{")


def _iter_statement_ends(code: str) -> Iterator[int]:
    """Yield the offset after each `;`, `{` and `}` outside calls, strings and initializers."""
    depth = 0
    for delimiter in _DELIMITER_PATTERN.finditer(
        _STRING_PATTERN.sub(lambda string: " " * len(string[0]), code)
    ):
        depth = max(depth + (delimiter[0] == "(") - (delimiter[0] == ")"), 0)
        if not depth and delimiter[0] in ("{", "}", ";"):
            yield delimiter.end()


def _is_cpp_source(texts: list[str]) -> bool:
    """Return whether the fragments `texts` of one line are C++ statements.

    A compiler's `[with A = ...; B = ...]` and a log's `a: 1; b: 2` are not.
    """
    is_diagnostic = any("[with " in text for text in texts)
    return not is_diagnostic and any(map(_DECLARATION_PATTERN.match, texts))


def _parse_scope_name(header: str, line_index: int) -> QualifiedName:
    """Return the name of the scope that `header` opens. A block is named after `line_index`."""
    if match := _NAMED_SCOPE_PATTERN.search(header):
        return tuple(match[1].split("::"))
    if _TRANSPARENT_SCOPE_PATTERN.search(header):
        return ()  # its names belong to the enclosing scope
    match = _FUNCTION_HEADER_PATTERN.search(header)
    return (match[1] if match else f"{BLOCK_NAME_PREFIX}{line_index}",)
