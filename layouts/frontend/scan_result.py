"""The options and the result of scanning a source file in any language."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from layouts.core.architectures import NEWEST_ARCHITECTURE
from layouts.core.context import Context
from layouts.core.findings import Finding, Span, sort_by_severity
from layouts.core.notebook_repr import NotebookRepr
from layouts.frontend.values import SELECTED_THREAD_NOTE
from layouts.sheets.entries import Entry


@dataclass(frozen=True)
class ScanOptions:
    """The user's settings for a scan.

    `instance` and the values of `overrides` are expressions in the file's own language.
    """

    instance: str | None = None
    overrides: Mapping[str, str] = field(default_factory=dict)
    architecture: str = NEWEST_ARCHITECTURE
    include_directories: tuple[Path, ...] = ()
    architecture_reason: str = ""  # how the architecture was selected; printed after its name
    # use thread 0 of block 0 for the indices that have no override
    assumes_thread_zero: bool = False
    records_launches: bool = False  # required by `ProgramScan.list_launches`


class Scan(NotebookRepr, ABC):
    """The definitions and assertions of a source file. Each entry is evaluated on first access."""

    entries: Sequence[Entry]  # including those that turn out not to concern layouts
    included_files: Sequence[Path]  # including the scanned file
    notes: Sequence[str] = ()
    file_findings: Sequence[Finding] = ()  # the findings that belong to no entry
    # the lines that call or instantiate each name, if there are several
    use_lines: Mapping[str, list[int]] = {}

    def __init__(self, text: str, file: str | None, options: ScanOptions) -> None:
        self.text, self.file, self.options = text, file, options

    @abstractmethod
    def find_entry(self, name: str) -> Entry:
        """Return the entry called `name`, or raise `LayoutError` if it is missing or ambiguous."""

    def preview_instance(self, instance: str, context: Context) -> Scan | None:
        """Return a quick scan of the struct `instance` alone, or None if unsupported."""
        return None

    @property
    def line_entries(self) -> Sequence[Entry]:
        """The entries that the kernel screen shows beside the source lines."""
        return self.entries

    @property
    def architecture(self) -> str:
        return self.options.architecture

    @cached_property
    def omitted_entries(self) -> list[Entry]:
        """The entries that cannot be evaluated and are not reachable from the selected instance."""
        return [
            entry
            for entry in self.entries
            if entry.is_outside_instance and entry.error and not entry.failed
        ]

    @cached_property
    def visible_entries(self) -> list[Entry]:
        return [
            entry
            for entry in self.entries
            if entry.outcome is not None and entry not in self.omitted_entries
        ]

    @property
    def assumptions(self) -> list[str]:
        texts = (text for entry in self.values for text in entry.assumptions)
        return [text for text in dict.fromkeys(texts) if text != SELECTED_THREAD_NOTE.text]

    @cached_property
    def values(self) -> list[Entry]:
        return [entry for entry in self.visible_entries if not entry.is_assertion]

    @cached_property
    def assertions(self) -> list[Entry]:
        return [entry for entry in self.visible_entries if entry.is_assertion]

    @cached_property
    def findings(self) -> list[Finding]:
        """All findings, most severe first. A violated law is reported once, at its first line."""
        unique_findings: dict[object, Finding] = {}
        for entry in self.entries:
            for finding in entry.findings:
                unique_findings.setdefault(
                    entry.result.broken_law if finding.code == "broken-law" else id(finding),
                    finding,
                )
        return sort_by_severity([*unique_findings.values(), *self.file_findings])

    @property
    def unknowns(self) -> list[str]:
        """The names of the missing values, ordered by how many values depend on each."""
        counts = Counter(name for entry in self.values for name in entry.unknowns)
        return [name for name, _ in counts.most_common()]

    def get_source_line(self, span: Span) -> str | None:
        """Return the text of the line at `span`, or None if it is not in the scanned file."""
        lines = self.text.split("\n") if span.file == self.file else []
        return lines[span.line - 1] if 0 < span.line <= len(lines) else None

    def to_json(self) -> dict[str, Any]:
        return {
            "values": [entry.to_json() for entry in self.values],
            "assertions": [entry.to_json() for entry in self.assertions],
            "findings": [finding.to_json() for finding in self.findings],
            "unknowns": self.unknowns,
            "architecture": self.architecture,
            "assumptions": self.assumptions,
        }

    def __repr__(self) -> str:
        return f"<scan of {self.file}>"
