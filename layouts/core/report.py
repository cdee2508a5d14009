"""`Report`: the result of an analysis, as data.

Its text is generated last, for display only. No code parses it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from layouts.core.findings import Finding, Span
from layouts.core.layout import Layout
from layouts.core.notebook_repr import NotebookRepr

# A claim is "passed" or "failed". An access is "ideal" or "costly".
ReportStatus = Literal["passed", "failed", "ideal", "costly"]


class ReportLine(NamedTuple):
    """One line of a report's details, with the title of its section as `topic`."""

    topic: str
    text: str


def make_report_lines(topic: str, *texts: str) -> list[ReportLine]:
    """Return a `ReportLine` in the section `topic` for each of `texts`."""
    return [ReportLine(topic, text) for text in texts]


class Report(NotebookRepr, ABC):
    """An analysis attached to a value. Its attributes are named as its JSON keys."""

    kind: ClassVar[str]
    failure_code: ClassVar[str] = "mismatch"

    @property
    @abstractmethod
    def status(self) -> ReportStatus: ...

    @property
    @abstractmethod
    def headline(self) -> str:
        """The verdict, in one line."""

    @property
    @abstractmethod
    def brief(self) -> str:
        """The verdict in at most 15 characters, for a narrow margin."""

    def get_details(self) -> list[ReportLine]:
        """Return the lines that explain the verdict."""
        return []

    def format_lines(self) -> list[str]:
        """Return the headline, followed by the text of each detail line."""
        return [self.headline, *(detail.text for detail in self.get_details())]

    def to_finding(self, span: Span) -> Finding:
        """Return this failed report as a finding located at `span`."""
        fixes = [detail.text for detail in self.get_details() if detail.topic == "Fix"]
        witness, fix = self.to_json(), "; ".join(fixes) or None
        return Finding.from_code(self.failure_code, span, self.headline, witness=witness, fix=fix)

    @abstractmethod
    def _get_json_fields(self) -> dict[str, object]:
        """Return the report's JSON fields other than `kind` and `status`, as Python values."""

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "status": self.status, **to_json_value(self._get_json_fields())}


def to_json_value(value: object) -> Any:
    """Return `value`, a field of a report, converted recursively to JSON types."""
    if to_json := getattr(value, "to_json", None):
        return to_json()
    if isinstance(value, Mapping):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_json_value(item) for item in value]
    if isinstance(value, Layout):
        return value.text
    return value if isinstance(value, int | float | str | None) else str(value)
