"""Parsing of a source file and the files that it includes into one program."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from layouts.core.errors import LayoutError
from layouts.core.findings import Finding, Span
from layouts.core.limits import MAX_INCLUDED_FILE_COUNT
from layouts.frontend.ast import Expression, ParsedProgram, Statement
from layouts.frontend.cpp.macros import MacroTable
from layouts.frontend.cpp.parser import parse_cpp, parse_cpp_expression
from layouts.frontend.cpp.preprocessor import Preprocessor, UnresolvedConditional

_LIBRARY_HEADER_PATTERN = re.compile(r"cute/|cutlass/|cuda\w*\.h$|std\w+\.h$")


@dataclass
class TranslationUnitParser:
    """Preprocesses and parses a C++ file and, recursively, its quoted includes.

    `evaluate_condition` evaluates the condition of an `#if`. `overrides` holds the user's macro
    values.
    """

    read_file: Callable[[Path], str]
    evaluate_condition: Callable[[Expression], bool]
    macros: MacroTable
    overrides: Mapping[str, str]
    include_directories: Sequence[Path]
    _parsed_files: list[Path] = field(default_factory=list)
    _skipped_files: set[Path] = field(default_factory=set)  # in progress, or `#pragma once`
    _missing_includes: dict[str, Finding] = field(default_factory=dict)

    def parse_program(self, text: str, file: str | None) -> ParsedProgram:
        """Return the program whose main file is `file`, with the contents `text`."""
        statements = self._parse_file(text, file, None)
        uses_architecture, findings = (
            self.macros.uses_architecture,
            (*self._missing_includes.values(),),
        )
        return ParsedProgram(
            file,
            statements,
            parse_cpp_expression,
            (*dict.fromkeys(self._parsed_files),),
            uses_architecture,
            findings,
        )

    def _parse_file(
        self, text: str, file: str | None, conditional: UnresolvedConditional | None
    ) -> tuple[Statement, ...]:
        """Preprocess and parse `text`, which is included inside `conditional`, if any."""
        included_statements: list[tuple[Statement, ...]] = []

        def parse_include(
            name: str, line: int, conditional: UnresolvedConditional | None
        ) -> int | None:
            path = self._find_include(name, Span(file, line))
            if path is None or path.resolve() in self._skipped_files:
                return None
            included_statements.append(
                self._parse_file(self.read_file(path), str(path), conditional)
            )
            return len(included_statements) - 1

        current_file = [Path(file).resolve()] if file else []
        self._parsed_files += current_file
        if (
            len({*self._parsed_files}) > MAX_INCLUDED_FILE_COUNT
            or len(self._parsed_files) > 10 * MAX_INCLUDED_FILE_COUNT
        ):
            raise LayoutError(f"the includes exceed the limit of {MAX_INCLUDED_FILE_COUNT} files")
        self._skipped_files.update(current_file)
        source = Preprocessor(
            self.macros, self._is_true, self.overrides, parse_include, conditional
        ).preprocess_text(text)
        if not re.search(r"^\s*#\s*pragma\s+once", text, re.MULTILINE):
            self._skipped_files.difference_update(current_file)
        return parse_cpp(source, file, tuple(included_statements))

    def _is_true(self, condition: str) -> bool:
        return self.evaluate_condition(parse_cpp_expression(condition))

    def _find_include(self, name: str, span: Span) -> Path | None:
        """Return the path of the header `name` that is included at `span`, or None.

        CuTe's and CUTLASS's headers are never parsed. A missing header is recorded as a finding,
        unless it is a library's or the source has no file.
        """
        directories = (*([Path(span.file).parent] if span.file else []), *self.include_directories)
        include_path = next(
            (path for directory in directories if (path := directory / name).is_file()), None
        )
        if include_path is None and span.file and not _LIBRARY_HEADER_PATTERN.match(name):
            message = f"header {name} was not found, so its declarations and macros are unknown"
            fix = "pass the header's directory with -I"
            self._missing_includes.setdefault(
                name, Finding.from_code("missing-include", span, message, fix=fix)
            )
        return None if name.startswith(("cute/", "cutlass/")) else include_path
