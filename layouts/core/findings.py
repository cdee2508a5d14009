"""`Finding`: a located diagnostic about a user's file, shared by every kind of check."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from layouts.core.notebook_repr import NotebookRepr

Severity = Literal["error", "warning"]
# Every finding code, most severe first. docs/findings.md describes each.
SEVERITY_BY_CODE: dict[str, Severity] = {
    "deadlock": "error",
    "race": "error",
    "out-of-bounds": "error",
    "uninitialised": "error",
    "misaligned": "error",
    "illegal-descriptor": "error",
    "broken-law": "error",
    "false-assertion": "error",
    "mismatch": "error",
    "over-limit": "error",
    "invalid-launch": "error",
    "thread-count": "warning",
    "bank-conflict": "warning",
    "uncoalesced": "warning",
    "local-memory": "warning",
    "missing-include": "warning",
}


class Span(NamedTuple):
    """A 1-based location in a file. `column` is None if the line table has no column."""

    file: str | None
    line: int
    column: int | None = None

    def to_json(self) -> dict[str, Any]:
        return {"file": self.file, "line": self.line, "column": self.column}


class RelatedLocation(NamedTuple):
    """A secondary location of a finding, with a `message` that describes its role."""

    span: Span
    message: str

    @property
    def file(self) -> str | None:
        return self.span.file

    @property
    def line(self) -> int:
        return self.span.line


@dataclass(frozen=True)
class Finding(NotebookRepr):
    """A diagnostic with its code, severity, location and suggested `fix`.

    `witness` holds the evidence as JSON values. Its keys are also readable as attributes.
    """

    code: str
    severity: Severity
    span: Span
    message: str
    related: tuple[RelatedLocation, ...] = ()
    witness: Mapping[str, Any] = field(default_factory=dict)
    fix: str | None = None

    @classmethod
    def from_code(cls, code: str, span: Span, message: str, **fields: Any) -> Finding:
        """Return a finding with the default severity of `code`."""
        return cls(code, SEVERITY_BY_CODE[code], span, message, **fields)

    @property
    def file(self) -> str | None:
        return self.span.file

    @property
    def line(self) -> int:
        return self.span.line

    @property
    def column(self) -> int | None:
        return self.span.column

    @property
    def suppression(self) -> str | None:
        """What suppresses it under `--check`: `ignore`, `comment`, `baseline` or None."""
        return self.witness.get("excused")

    def to_json(self) -> dict[str, Any]:
        fields = {
            "code": self.code,
            "severity": self.severity,
            **self.span.to_json(),
            "message": self.message,
            "related": [{**note.span.to_json(), "message": note.message} for note in self.related],
            "fix": self.fix,
        }
        return fields | {name: value for name, value in self.witness.items() if name not in fields}

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("witness", ()):
            raise AttributeError(f"Finding has no attribute or witness key {name!r}")
        return self.witness[name]


def sort_by_severity(findings: Iterable[Finding]) -> list[Finding]:
    """Return `findings` with errors before warnings, otherwise in their original order."""
    return sorted(findings, key=lambda finding: finding.severity != "error")
