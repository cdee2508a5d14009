"""`Result`: a computed value with its notes, law checks and report."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from layouts.core.findings import Finding, RelatedLocation, Span
from layouts.core.index_map import IndexMap
from layouts.core.report import Report
from layouts.core.thread_slice import ThreadSlice

# "ambiguous" warns that a swizzle may be intended for bytes; an element type resolves it. "assumed"
# is not a warning, but it propagates to derived results as warnings do.
NoteLevel = Literal["info", "assumed", "warning", "ambiguous", "wrong"]
NON_WARNING_LEVELS = ("info", "assumed")


class Remark(NamedTuple):
    """A message about a result, with its `level`."""

    level: NoteLevel
    text: str


def make_info(text: str) -> Remark:
    return Remark("info", text)


def make_assumption(text: str) -> Remark:
    return Remark("assumed", text)


def make_warning(text: str) -> Remark:
    return Remark("warning", text)


@dataclass(frozen=True)
class LawOutcome:
    """The outcome of checking the DSL's result against its operation's defining `law`.

    `checked` of the result's `cells` were compared. Both are None if the law was decided exactly,
    without enumerating cells.
    """

    law: str
    witness: str | None = None  # the first counterexample
    checked: int | None = None
    cells: int | None = None
    operation_name: str = ""

    @property
    def status(self) -> Literal["holds", "sampled", "broken"]:
        if self.witness is not None:
            return "broken"
        return "holds" if self.checked == self.cells else "sampled"

    @property
    def level(self) -> NoteLevel:
        return "wrong" if self.status == "broken" else "info"

    @property
    def violation_headline(self) -> str:
        return f"the CuTe DSL's result violates the {self.operation_name or 'defining'} law"

    @property
    def text(self) -> str:
        if self.status == "broken":
            return f'{self.violation_headline} "{self.law}": {self.witness}'
        quantifier = "a sample of" if self.status == "sampled" else "all"
        scope = f" on {quantifier} {self.checked} cells" if self.checked else ""
        return f"{self.operation_name or 'law'} verified{scope}: {self.law}"

    def to_json(self) -> dict[str, Any]:
        return {
            "law": self.law,
            "status": self.status,
            "checked": self.checked,
            "cells": self.cells,
            "witness": self.witness,
        }


type Note = Remark | LawOutcome


@dataclass(frozen=True, eq=False)
class Result[Value]:
    """A `value` with the metadata of its computation.

    The value's own type says what it is. The other fields say only how it was derived.
    """

    value: Value
    notes: tuple[Note, ...] = ()
    labels: tuple[str, ...] = ()  # the meaning of each top-level mode
    index_map: IndexMap | None = None  # from the value's cells to an operand's
    report: Report | None = None
    # set on a layout that will become one thread's slice of a tensor
    thread_slice: ThreadSlice | None = None

    @property
    def laws(self) -> list[LawOutcome]:
        """The laws of the last operation, and any that an earlier operation broke."""
        return [note for note in self.notes if isinstance(note, LawOutcome)]

    @property
    def broken_law(self) -> LawOutcome | None:
        """The first law that was broken in computing this value, or None."""
        return next((law for law in self.laws if law.status == "broken"), None)

    @property
    def has_failed(self) -> bool:
        """Whether a law is broken or the report's status is "failed"."""
        return bool(self.broken_law or (self.report and self.report.status == "failed"))

    @property
    def warnings(self) -> list[str]:
        return [note.text for note in self.notes if note.level not in NON_WARNING_LEVELS]

    @property
    def assumptions(self) -> list[str]:
        return [note.text for note in self.notes if note.level == "assumed"]

    @property
    def is_ambiguous(self) -> bool:
        """Whether a swizzle may be intended for bytes instead of elements."""
        return any(note.level == "ambiguous" for note in self.notes)

    def to_findings(self, span: Span) -> list[Finding]:
        """Return a finding at `span` for the broken law, or else for a failed report."""
        if law := self.broken_law:
            witness = {"law": law.law, "checked": law.checked, "cells": law.cells}
            related = (RelatedLocation(span, f'"{law.law}" fails: {law.witness}'),)
            return [
                Finding.from_code(
                    "broken-law", span, law.violation_headline, related=related, witness=witness
                )
            ]
        return [self.report.to_finding(span)] if self.report and self.has_failed else []

    def replace_value[Other](self, value: Other) -> Result[Other]:
        """Return a result for `value` with the same notes, labels, index map and report."""
        return Result(value, self.notes, self.labels, self.index_map, self.report)

    def add_notes(self, *notes: Note) -> Result[Value]:
        """Return a copy with `notes` appended, without duplicates."""
        return replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))

    def attribute_laws(self, operation_name: str) -> Result[Value]:
        """Return a copy in which each law that names no operation has `operation_name`."""
        notes = (
            replace(note, operation_name=operation_name)
            if isinstance(note, LawOutcome) and not note.operation_name
            else note
            for note in self.notes
        )
        return replace(self, notes=tuple(notes))

    def inherit_notes(self, sources: Iterable[Result[object]]) -> Result[Value]:
        """Return a copy that starts with every note of `sources` above the level "info".

        A value that is derived from a result with a broken law is thus marked as wrong too.
        """
        inherited = [note for source in sources for note in source.notes if note.level != "info"]
        return (
            replace(self, notes=tuple(dict.fromkeys((*inherited, *self.notes))))
            if inherited
            else self
        )

    def clear_ambiguity(self) -> Result[Value]:
        """Return a copy without the warning that a swizzle may be intended for bytes."""
        return replace(self, notes=tuple(note for note in self.notes if note.level != "ambiguous"))
