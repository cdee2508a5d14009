"""The scan of a TTGIR module: every layout, and the data movement of each conversion."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from layouts.core.context import Context
from layouts.core.errors import LayoutError, UnknownValueError
from layouts.core.findings import Span
from layouts.core.result import Result
from layouts.frontend.scan_result import Scan, ScanOptions
from layouts.sheets.entries import Entry
from layouts.sheets.evaluator import SheetEvaluator
from layouts.sheets.sheet import to_display_result
from layouts.sheets.values import Value, VerbatimText
from layouts.syntax.binding import QualifiedName
from layouts.syntax.normalize import normalize_text, require_sheet_size
from layouts.syntax.parser import parse_expression
from layouts.syntax.ttgir import LayoutOccurrence, convert_to_sheet_syntax, iter_layout_occurrences

_ALIAS_NAME_PATTERN = re.compile(r"#\w+")


def _format_sheet_line(occurrence: LayoutOccurrence, sequence_number: int) -> str:
    if occurrence.is_alias:
        return f"{occurrence.name} = {occurrence.expression}"
    stem = "moves" if occurrence.name.startswith("%") else "layout"
    return f"{stem}_{sequence_number} = {occurrence.expression}"


def convert_ttgir_to_sheet(text: str) -> str:
    """Return a sheet with the aliases, distinct types and conversions of the module `text`."""
    distinct = {
        (occurrence.name, occurrence.expression): occurrence
        for occurrence in iter_layout_occurrences(normalize_text(text))
    }.values()
    sequence_numbers = itertools.accumulate(int(not occurrence.is_alias) for occurrence in distinct)
    return "\n".join(map(_format_sheet_line, distinct, sequence_numbers))


def _evaluate_expression(evaluator: SheetEvaluator, text: str) -> Result[object]:
    """Return the result of the TTGIR attribute, type or conversion `text`."""
    try:
        return evaluator.evaluate_node(parse_expression(convert_to_sheet_syntax(text)))
    except RecursionError:
        raise LayoutError("the encoding is nested too deeply to evaluate") from None


class TtgirScan(Scan):
    """A scan of TTGIR text. `entries` lists each type only at its first occurrence."""

    def __init__(self, text: str, file: str, options: ScanOptions, context: Context) -> None:
        require_sheet_size(text)
        super().__init__(text, file, options)
        self.included_files, self._context = (Path(file),), context
        self._occurrences = [*iter_layout_occurrences(normalize_text(text))]
        if not self._occurrences:
            raise LayoutError("no layout encodings found; pass TTGIR, not TTIR")
        self._aliases = [candidate for candidate in self._occurrences if candidate.is_alias]
        self._outcomes: dict[tuple[str, int], Value | LayoutError] = {}
        self._line_entries = [*map(self._create_entry, self._occurrences)]
        first_entries: dict[object, Entry] = {}
        for occurrence, entry in zip(self._occurrences, self._line_entries, strict=True):
            first_entries.setdefault(
                self._make_cache_key(occurrence)
                if occurrence.name == occurrence.expression
                else entry,
                entry,
            )
        self.entries = [*first_entries.values()]

    def _get_preceding_aliases(self, occurrence: LayoutOccurrence) -> list[LayoutOccurrence]:
        """Return the alias definitions before `occurrence`.

        A dump of several modules redefines aliases.
        """
        return [alias for alias in self._aliases if alias.line < occurrence.line]

    def _make_cache_key(self, occurrence: LayoutOccurrence) -> tuple[str, int]:
        return occurrence.expression, len(self._get_preceding_aliases(occurrence))

    def _create_entry(self, occurrence: LayoutOccurrence) -> Entry:
        span = Span(self.file, occurrence.line)
        return Entry(
            occurrence.name, span, False, False, partial(self._compute_outcome, occurrence)
        )

    def _compute_outcome(self, occurrence: LayoutOccurrence) -> Value | LayoutError | None:
        """Return the value of `occurrence`, which is cached, or None for a memory-space alias."""
        if occurrence.is_alias and re.fullmatch(r"#\w+\.\w+_memory", occurrence.expression):
            return None
        occurrence = self._find_largest_use(occurrence) if occurrence.is_alias else occurrence
        if (key := self._make_cache_key(occurrence)) not in self._outcomes:
            self._outcomes[key] = self._evaluate_occurrence(occurrence)
        return self._outcomes[key]

    def _find_largest_use(self, alias: LayoutOccurrence) -> LayoutOccurrence:
        """Return the largest tensor type that uses `alias`, which has no shape of its own.

        Types of the lowest rank take precedence. If `alias` is unused, return it.
        """
        redefinition_lines = (
            other.line
            for other in self._aliases
            if other.name == alias.name and other.line > alias.line
        )
        end_line, sizes = next(redefinition_lines, math.inf), {}
        for occurrence in self._occurrences:
            type_match = re.match(
                rf"[!\w.]+<((?:\d{{1,18}}x)+)[^#]*{alias.name}\b", occurrence.name
            )
            if type_match and alias.line < occurrence.line < end_line:
                extents = type_match[1].split("x")[:-1]
                # prefer a type without a pipeline-stage dimension
                sizes[occurrence] = -len(extents), math.prod(map(int, extents))
        return max(sizes, key=sizes.__getitem__, default=alias)

    def _evaluate_occurrence(self, occurrence: LayoutOccurrence) -> Value | LayoutError:
        """Evaluate `occurrence`, after the aliases that it depends on, directly or indirectly."""
        required_names, aliases = (
            set(_ALIAS_NAME_PATTERN.findall(occurrence.expression)),
            list[LayoutOccurrence](),
        )
        for alias in reversed(self._get_preceding_aliases(occurrence)):
            if alias.name in required_names:
                required_names = required_names - {alias.name} | set(
                    _ALIAS_NAME_PATTERN.findall(alias.expression)
                )
                aliases.insert(0, alias)
        inputs: dict[QualifiedName, Result[object] | LayoutError] = {}
        evaluator = SheetEvaluator(self._context, inputs, {}, {})
        for alias in aliases:
            try:
                inputs[alias.name[1:],] = _evaluate_expression(evaluator, alias.expression)
            except LayoutError as error:
                inputs[alias.name[1:],] = error
        try:
            result = to_display_result(_evaluate_expression(evaluator, occurrence.expression))
        except UnknownValueError as error:
            return LayoutError(f"#{error.unknowns[0].name} is not defined above this line")
        except LayoutError as error:
            return error.root_cause or error
        preamble = tuple(_format_sheet_line(alias, 0) for alias in aliases)
        return Value(result, VerbatimText(occurrence.expression, preamble))

    @property
    def line_entries(self) -> Sequence[Entry]:
        return self._line_entries

    def find_entry(self, name: str) -> Entry:
        """Return the entry for `name`: an alias, a type, or an SSA value such as `%acc`.

        An SSA value denotes the last type on its line.
        """
        query = "".join(name.split())
        for spelling in (query, f"#{query}", f"%{query}"):
            pairs = zip(self._occurrences, self._line_entries, strict=True)
            matches = [
                entry
                for occurrence, entry in pairs
                if spelling in ("".join(occurrence.name.split()), occurrence.ssa_name)
            ]
            if len(matches) > 1 and spelling[0] in "#%":
                lines = ", ".join(str(entry.where.line) for entry in matches)
                raise LayoutError(f"{spelling} is ambiguous: it is defined on lines {lines}")
            if matches:
                return matches[0]
        raise LayoutError(f"no definition is named {name}")
