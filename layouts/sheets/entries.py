"""A named value or an assertion of a source file, and the lookup of one by name."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from layouts.atoms.atom import Atom
from layouts.atoms.conversion import LayoutConversion
from layouts.core.dtypes import DType
from layouts.core.dynamic import to_static_layout
from layouts.core.errors import HardwareRuleError, LayoutError, UnknownValueError
from layouts.core.findings import Finding, Span
from layouts.core.layout import Layout
from layouts.core.linear_layout import LinearLayout, TritonEncoding
from layouts.core.notebook_repr import NotebookRepr
from layouts.core.report import Report
from layouts.core.result import Result, make_warning
from layouts.core.swizzle import Swizzle
from layouts.core.tensor import Tensor, ThreadValueLayout, get_layout
from layouts.sheets.sheet import to_display_result
from layouts.sheets.sheet_export import format_as_sheet
from layouts.sheets.value_types import format_value
from layouts.sheets.values import Value, format_dynamic, needs_runtime_value


def _classify_value(value: object) -> str:
    """Return the `kind` of `value` as it appears in JSON."""
    if isinstance(value, Atom):
        return f"tiled {value.entry.kind}" if value.is_tiled else value.entry.kind
    if isinstance(value, Tensor) and not value.pointer.is_placeholder:
        return "tensor"
    if isinstance(value, LinearLayout):
        return "linear layout"
    if isinstance(value, LayoutConversion):
        return "conversion"
    kind_by_type = {
        TritonEncoding: "encoding",
        ThreadValueLayout: "thread-value layout",
        int: "integer",
        tuple: "tuple",
        DType: "type",
        Swizzle: "swizzle",
    }
    return next(
        (name for value_type, name in kind_by_type.items() if isinstance(value, value_type)),
        "layout",
    )


@dataclass(eq=False, repr=False)
class Entry(NotebookRepr):
    """A definition or an assertion of a source file, evaluated on first access.

    `outcome` is None for a definition that does not concern layouts, and `find_error` then returns
    why it has no value. The keys of `to_json` are attributes too.
    """

    name: str
    where: Span
    is_assertion: bool
    in_instance: bool
    compute_outcome: Callable[[], Value | LayoutError | None]
    find_error: Callable[[], LayoutError | None] = field(default=lambda: None, kw_only=True)
    is_outside_instance: bool = field(default=False, kw_only=True)
    compute_outline: Callable[[], Value | None] = field(default=lambda: None, kw_only=True)

    @cached_property
    def outcome(self) -> Value | LayoutError | None:
        outcome = self.compute_outcome()
        self._outline = (
            self.compute_outline()
            if needs_runtime_value(outcome) and not self.is_assertion
            else None
        )
        return outcome

    @property
    def outline(self) -> Value | None:
        """The value with placeholders for the run-time integers that it needs, if it needs any."""
        return self._outline if self.outcome else None

    @property
    def known(self) -> Value | LayoutError | None:
        """The `outcome` if it is already computed, else None. This never evaluates the entry."""
        return self.outcome if "outcome" in vars(self) else None

    @property
    def result(self) -> Result[object]:
        """The result of the evaluation. Raises `LayoutError` if the entry has no value."""
        if not isinstance(outcome := self.outcome, Value):
            raise (
                outcome
                or self.find_error()
                or LayoutError(f"{self.name} is not a layout and contains none")
            )
        return outcome.result

    @property
    def report(self) -> Report | None:
        """The hardware check's report, for a statement that builds a descriptor."""
        if not isinstance(outcome := self.outcome, Value):
            return None
        verdict = outcome.payload.legality_result if isinstance(outcome.payload, Atom) else None
        return (verdict or outcome.result).report

    @property
    def failed(self) -> bool:
        """Whether this is a false assertion, violates its law, or is rejected by the hardware."""
        outcome = self.outcome
        if isinstance(outcome, HardwareRuleError):
            return outcome.root_cause is None
        return isinstance(outcome, Value) and (
            outcome.result.has_failed or (self.is_assertion and not outcome.payload)
        )

    @property
    def findings(self) -> list[Finding]:
        if not self.failed:
            return []
        if isinstance(error := self.outcome, HardwareRuleError):
            witness = {"rule": error.rule}
            return [
                Finding.from_code("illegal-descriptor", self.where, error.message, witness=witness)
            ]
        findings = [*replace(self.result, report=self.report).to_findings(self.where)]
        if self.is_assertion and not self.result.value:
            message = f"assertion {self.name} is false"
            findings.insert(0, Finding.from_code("false-assertion", self.where, message))
        return findings

    @property
    def _value(self) -> Value | None:
        return self.outcome if isinstance(self.outcome, Value) else None

    @property
    def file(self) -> str | None:
        return self.where.file

    @property
    def line(self) -> int:
        return self.where.line

    @property
    def kind(self) -> str | None:
        if self.is_assertion:
            return "assertion"
        return _classify_value(value.payload) if (value := self._value or self.outline) else None

    @property
    def layout(self) -> Layout | str | None:
        """The value's layout, or its text if it contains a dynamic integer; None if it has none."""
        if self.outline:
            return self.text if get_layout(self.outline.payload) else None
        if self._value is None or isinstance(self._value.payload, tuple):
            return None
        layout = get_layout(to_display_result(self.result).value)
        return layout and to_static_layout(layout)

    @property
    def text(self) -> str | None:
        if self.outline:
            return format_dynamic(self.outline.payload)
        return format_value(self._value.payload) if self._value else None

    @property
    def offset(self) -> object:
        return layout.offset if isinstance(layout := self.layout, Layout) else None

    @property
    def ok(self) -> bool:
        return bool(self._value or self.outline) and not self.failed

    @property
    def warnings(self) -> list[str]:
        return value.result.warnings if (value := self._value or self.outline) else []

    @property
    def assumptions(self) -> list[str]:
        return value.result.assumptions if (value := self._value or self.outline) else []

    @property
    def error(self) -> str | None:
        return (
            error.message
            if isinstance(error := self.outcome, LayoutError) and not self.outline
            else None
        )

    @property
    def error_kind(self) -> str | None:
        return self.outcome.kind if isinstance(self.outcome, LayoutError) and self.error else None

    @property
    def unknowns(self) -> list[str]:
        error = self.outcome
        return (
            [unknown.name for unknown in error.unknowns]
            if isinstance(error, UnknownValueError)
            else []
        )

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "name": self.name,
            "file": self.file,
            "line": self.line,
            "kind": self.kind,
            "error": self.error,
            "layout": self.layout and str(self.layout),
        }
        if not (self._value or self.outline):
            fields |= {"error_kind": self.error_kind, "unknowns": self.unknowns}
            return fields | {"ok": False} if self.failed else fields
        fields |= {
            "text": self.text,
            "offset": self.offset,
            "ok": self.ok,
            "warnings": self.warnings,
        }
        if self._value is None:
            return fields | {"unknowns": self.unknowns}
        if self.report:
            fields["report"] = self.report.to_json()
        if isinstance(self._value.payload, LayoutConversion):
            fields["moves"] = str(self._value.payload.max_distance)
        return fields

    def __repr__(self) -> str:
        return f"<{self.file}:{self.line}: {self.name}: {self.error or self.text}>"

    def _get_display_value(self) -> object:
        return (self.result, self.name) if self._value else self

    def sheet(self) -> str:
        """Return the text of a sheet that evaluates to the same value."""
        # If the entry has no value, `self.result` raises the reason.
        return format_as_sheet([self.outline or self._value or Value(self.result)])


class NoSuchNameError(LayoutError):
    """No entry has the requested name."""


def _split_qualified_name(name: str) -> list[str]:
    return re.split(r"::|\.", name)


def _is_name_match(entry: Entry, query_path: list[str]) -> bool:
    """Return whether `query_path` is a suffix of a name of `entry`, which is not an assertion.

    A function's name denotes its return value. An attribute's name may omit its method, or both its
    method and `self`.
    """
    path = _split_qualified_name(entry.name)
    spellings = [path, path[:-1]] if path[-1] == "return" else [path]
    if "self" in path:
        spellings += [[*path[:-3], *path[-2:]], [*path[:-3], path[-1]]]
    return not entry.is_assertion and any(
        spelling[-len(query_path) :] == query_path for spelling in spellings
    )


def find_entry(entries: Sequence[Entry], name: str, instance_path: Sequence[str]) -> Entry:
    """Return the entry called `name`, which may be unqualified if that is unambiguous.

    Entries of the selected instance take precedence. `instance_path` is the instance's qualified
    name, whose members hide those of its bases. Of several definitions of one name, the last is
    returned, with a warning.
    """
    query_path = _split_qualified_name(name)
    matches = [entry for entry in entries if _is_name_match(entry, query_path)]
    if not matches:
        suggestions = difflib.get_close_matches(
            query_path[-1], {_split_qualified_name(entry.name)[-1] for entry in entries}, 1
        )
        raise NoSuchNameError(
            f"no definition is named {name}"
            + "".join(f"; did you mean {suggestion}?" for suggestion in suggestions)
        )
    matches = [entry for entry in matches if entry.in_instance] or matches
    matches = [
        entry
        for entry in matches
        if instance_path
        and _split_qualified_name(entry.name)[:-1][-len(instance_path) :] == [*instance_path]
    ] or matches
    matches = [
        entry for entry in matches if _split_qualified_name(entry.name) == query_path
    ] or matches
    if len(names := dict.fromkeys(entry.name for entry in matches)) > 1:
        raise LayoutError(f"{name} is ambiguous: {', '.join(names)}")
    last_outcome = matches[-1].outcome
    if len(matches) == 1 or not isinstance(last_outcome, Value):
        return matches[-1]
    lines = ", ".join(str(entry.where.line) for entry in matches)
    redefinition_warning = make_warning(
        f"{name} is defined on lines {lines}; showing the last definition"
    )
    return replace(
        matches[-1], compute_outcome=lambda: last_outcome.with_notes(redefinition_warning)
    )
