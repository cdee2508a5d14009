"""The C preprocessor's directives.

If an `#if` depends on a macro that only the compiler knows, all of its possible groups are kept.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from layouts.core.errors import LayoutError, UnknownValueError
from layouts.frontend.cpp.macros import (
    LINE_MARKER_PATTERN,
    LITERAL_REGEX,
    ExpansionLimitError,
    Macro,
    MacroTable,
    count_open_parentheses,
)

UNDEFINED = "undefined"  # as the override of a macro, it means that the macro is not defined
_COMMENT_PATTERN = re.compile(rf"{LITERAL_REGEX}|(//(?:[^\n\\]|\\\n?)*|/\*.*?\*/)", re.DOTALL)
_DIRECTIVE_PATTERN = re.compile(r"\s*#\s*(\w*)\s*(.*)", re.DOTALL)
_CONDITION_KEYWORDS = "true|false|and|or|not|not_eq|bitand|bitor|xor|compl"


_ALIGNMENT_PATTERN = re.compile(
    r"\b(?:alignas|__align__|CUTE_ALIGNAS|aligned)\s*\(([^()]*)\)|\b(?:alignas|__align__|packed)\b"
)


class UnresolvedConditional(NamedTuple):
    """A group of an `#if` that starts at `line` and depends on the unknown `macro`."""

    macro: str
    line: int


class PreprocessedSource(NamedTuple):
    """The preprocessor's output `text`, with the source line of each row in `line_numbers`.

    `conditionals` pairs each row that is in an unresolved group with that group.
    """

    text: str
    line_numbers: tuple[int, ...] = ()
    conditionals: tuple[tuple[int, UnresolvedConditional], ...] = ()
    alignments: tuple[tuple[int, str], ...] = ()  # by source line; empty text if unsupported

    def get_line_number(self, row: int) -> int:
        """Return the 1-based source line of the 0-based `row` of `text`."""
        return self.line_numbers[row] if row < len(self.line_numbers) else row + 1


@dataclass
class _IfSection:
    """The state of one open `#if` ... `#endif` section."""

    is_active: bool
    is_resolved: bool  # a group was taken, or the section is inside a skipped group
    conditional: UnresolvedConditional | None = None


@dataclass
class Preprocessor:
    """The preprocessor of one file.

    `evaluate_condition` evaluates the condition of an `#if`. `include_file` parses a header, and
    returns its index or, if it is skipped, None.
    """

    macros: MacroTable
    evaluate_condition: Callable[[str], bool]
    # each becomes a macro once a directive names it, and overrides any #define
    overrides: Mapping[str, str]
    include_file: Callable[[str, int, UnresolvedConditional | None], int | None]
    outer_conditional: UnresolvedConditional | None = None  # the one around this file's #include
    _if_sections: list[_IfSection] = field(default_factory=list)
    _rows: list[tuple[str, int]] = field(default_factory=list)
    _conditionals: dict[int, UnresolvedConditional] = field(default_factory=dict)  # by source line
    # of an unfinished macro invocation
    _pending_lines: list[tuple[str, int]] = field(default_factory=list)
    _alignments: dict[int, str] = field(default_factory=dict)
    _parenthesis_depth: int = 0
    _macro_stacks: dict[str, list[Macro | None]] = field(default_factory=dict)

    @property
    def _current_conditional(self) -> UnresolvedConditional | None:
        """The innermost unresolved conditional around the current line, or None."""
        return next(
            (section.conditional for section in reversed(self._if_sections) if section.conditional),
            self.outer_conditional,
        )

    def preprocess_text(self, text: str) -> PreprocessedSource:
        """Return `text` without comments, with its directives executed and its macros expanded."""
        text = _COMMENT_PATTERN.sub(_replace_comment, text.replace("\x01", " "))
        include_guards = re.findall(r"#\s*ifndef\s+(\w+)\s+#\s*define\s+\1[ \t\r]*\n", text)
        self.macros.definitions |= {
            guard: None
            for guard in include_guards
            if guard not in self.macros.definitions and not self.macros.find_macro(guard)
        }
        for line_number, line in _iter_logical_lines(text):
            try:
                self._process_line(line, line_number)
            except LayoutError as error:
                raise error.replace_message(f"line {line_number}: {error.message}") from None
        self._flush_pending_lines()
        line_numbers = tuple(line_number for _, line_number in self._rows)
        conditionals = (
            (row, self._conditionals[line_number])
            for row, line_number in enumerate(line_numbers)
            if line_number in self._conditionals
        )
        return PreprocessedSource(
            "\n".join(line for line, _ in self._rows),
            line_numbers,
            tuple(conditionals),
            (*self._alignments.items(),),
        )

    def _process_line(self, line: str, line_number: int) -> None:
        """Execute `line` if it is a directive. Otherwise, if it is not skipped, expand it.

        Expansion is deferred while the argument list of a macro is still open.
        """
        directive, is_active = (
            _DIRECTIVE_PATTERN.match(line),
            all(section.is_active for section in self._if_sections),
        )
        if directive and directive[1].startswith(("if", "el", "define")):
            identifiers = re.findall(r"\w+", directive[2])[
                : 1 if directive[1] == "define" else None
            ]
            for name in (identifier for identifier in identifiers if identifier in self.overrides):
                self.macros.definitions[name] = (
                    None if self.overrides[name] == UNDEFINED else Macro(self.overrides[name])
                )
        if directive and directive[1].startswith(("if", "el", "endif")):
            self._execute_conditional(directive[1], directive[2], line_number, is_active)
        elif directive and is_active:
            self._execute_directive(directive[1], directive[2].strip(), line_number)
        elif is_active and line:
            if self._current_conditional:
                self._conditionals[line_number] = self._current_conditional
            if re.search("(?i)align|packed", line) and (
                alignments := _ALIGNMENT_PATTERN.findall(line)
            ):
                is_unambiguous = len(alignments) == 1 and line.count(";") + line.count("{") <= 1
                self._alignments[line_number] = (
                    self.macros.expand_macros(alignments[0]) if is_unambiguous else ""
                )
            self._parenthesis_depth = (
                (self._parenthesis_depth if self._pending_lines else 0)
                + count_open_parentheses(line)
                if self._pending_lines or "(" in line
                else 0
            )
            self._pending_lines.append((line, line_number))
            if self._parenthesis_depth <= 0 or (
                len(self._pending_lines) == 1 and not self.macros.has_open_invocation(line)
            ):
                self._flush_pending_lines()

    def _flush_pending_lines(self) -> None:
        """Expand the pending lines, and append the resulting rows to the output.

        The lines of a macro argument keep their source line numbers, wherever they are substituted.
        """
        lines, self._pending_lines = self._pending_lines, []
        try:
            text = self.macros.expand_macros(
                "".join(f"\n\x01{line_number}\x01{line}" for line, line_number in lines)
            )
        except ExpansionLimitError:
            if len(lines) == 1:
                raise
            self._rows += (
                (self.macros.expand_macros(line), line_number) for line, line_number in lines
            )
        else:
            _, *fragments = LINE_MARKER_PATTERN.split(text)
            self._rows += zip(fragments[1::2], map(int, fragments[::2]), strict=True)

    def _execute_conditional(
        self, directive: str, condition: str, line_number: int, is_active: bool
    ) -> None:
        """Update `_if_sections` for `directive`, which opens, continues or closes a section."""
        if directive.startswith("if"):
            self._if_sections.append(_IfSection(False, not is_active))
        elif not self._if_sections:
            raise LayoutError(f"#{directive} without #if")
        if directive == "endif":
            self._if_sections.pop()
            return
        section = self._if_sections[-1]
        if directive.endswith("def"):
            condition = f"{'!' if directive.endswith('ndef') else ''}defined({condition.strip()})"
        section.conditional = section.conditional and section.conditional._replace(line=line_number)
        try:
            section.is_active = not section.is_resolved and (
                directive == "else" or self._is_true(condition)
            )
            section.is_resolved |= section.is_active
        except UnknownValueError as error:
            section.is_active, section.conditional = (
                True,
                UnresolvedConditional(error.unknowns[0].name, line_number),
            )

    def _is_true(self, condition: str) -> bool:
        """Evaluate the `#if` expression `condition`.

        Raise `UnknownValueError` if it depends on a macro that only the compiler knows.
        """

        def replace_defined(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            return self.macros.find_unresolved_macro(name) or str(
                int(self.macros.find_macro(name) is not None)
            )

        def replace_operand(match: re.Match[str]) -> str:
            return (
                (match[1] and f"{match[1].rstrip('lLuU')}{'u' if 'u' in match[1].lower() else ''}l")
                or self.macros.find_unresolved_macro(match[2])
                or "0l"
            )

        text = condition
        for _ in range(2):  # a macro may expand to `defined` too
            text = self.macros.expand_macros(
                re.sub(r"\bdefined\s*(?:\(\s*(\w+)\s*\)|(\w+))", replace_defined, text)
            )
        # In a condition, integers have 64 bits and an undefined identifier is 0.
        operand_regex = (
            rf"\b(\d[\w']*)|(?<!')\b(?!(?:{_CONDITION_KEYWORDS})\b)([A-Za-z_]\w*)(?:\s*\([^()]*\))?"
        )
        return self.evaluate_condition(re.sub(operand_regex, replace_operand, text))

    def _execute_directive(self, directive: str, operand: str, line_number: int) -> None:
        """Execute a `#define`, `#undef`, `#include` or `#pragma`, and ignore any other `directive`.

        A parsed header is left in the output as `#include "<index>"`.
        """
        if directive == "define" and (
            definition := re.match(r"(\w+)(?:\(([^)]*)\))?(.*)", operand, re.DOTALL)
        ):
            parameters = (
                None if definition[2] is None else tuple(re.findall(r"\w+|\.\.\.", definition[2]))
            )
            self._define_macro(definition[1], Macro(definition[3].strip(), parameters))
        elif directive == "undef":
            self._define_macro(operand, None)
        elif directive == "include" and (
            header_name := re.match(r'"([^"]+)"', self.macros.expand_macros(operand))
        ):
            if (
                include_index := self.include_file(
                    header_name[1], line_number, self._current_conditional
                )
            ) is not None:
                (self._pending_lines or self._rows).append(
                    (f'#include "{include_index}"', line_number)
                )
        elif directive == "pragma" and operand.startswith("pack"):
            self._alignments[0] = ""  # line 0 stands for every line
        elif directive == "pragma" and (
            pragma := re.match(r'(push|pop)_macro\s*\(\s*"(\w+)"', operand)
        ):
            saved_macros = self._macro_stacks.setdefault(pragma[2], [])
            if pragma[1] == "push":
                saved_macros.append(self.macros.find_macro(pragma[2]))
            elif saved_macros:
                self._define_macro(pragma[2], saved_macros.pop())

    def _define_macro(self, name: str, macro: Macro | None) -> None:
        """Define `name` as `macro`, or undefine it if that is None, unless it has an override."""
        if name in self.overrides:
            return
        self.macros.definitions[name] = macro
        self.macros.dependencies.pop(name, None)
        if conditional := self._current_conditional:
            self.macros.dependencies[name] = conditional.macro
            if macro and self.macros.expand_macros(macro.body).strip() not in ("", "inline"):
                # each use then becomes an unknown that the user can supply
                self.macros.definitions[name] = None


def _replace_comment(match: re.Match[str]) -> str:
    """Return whitespace with the same line count for a comment `match`, and a literal unchanged.

    In a directive the newlines are escaped, because a multi-line comment does not end it.
    """
    if not match[1]:
        return match[0]
    start = match.string.rfind("\n", 0, match.start()) + 1
    is_directive = match.string[start : match.start()].lstrip().startswith("#")
    return " " + ("\\\n" if is_directive else "\n") * match[0].count("\n")


def _iter_logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the first line number and the text of each line, with continuation lines spliced."""
    physical_lines: list[str] = []
    for line_number, line in enumerate([*text.split("\n"), ""], 1):
        line = line.rstrip()
        physical_lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield line_number - len(physical_lines) + 1, "".join(physical_lines)
            physical_lines = []
