"""The interface through which the kernel screen displays a scan or an audit."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

from inspector.tui.jobs import Job
from inspector.tui.keys import KeyCommand
from inspector.tui.models.inline_results import InlineLabel
from layouts.core.findings import Finding, Span
from layouts.core.result import Result
from layouts.kernels.analysis.costs.access_sites import AccessSite
from layouts.kernels.results import AuditedKernel
from layouts.render.text.details import DetailLine
from layouts.render.text.entry_text import format_entry
from layouts.render.text.finding_text import SEVERITY_ROLES, format_finding_title
from layouts.render.views.charts import Chart
from layouts.render.views.finding_charts import build_finding_chart
from layouts.sheets.entries import Entry

# Runs a mutation of the view model on the UI thread, and then refreshes the screen.
PostUpdate = Callable[[Callable[[], object]], None]


@dataclass(frozen=True, eq=False)
class FindingRow:
    """A row of the list under the source: a finding, an access, a claim or a dataflow step."""

    span: Span
    label: InlineLabel
    finding: Finding | None = None
    kernel: AuditedKernel | None = None
    site: AccessSite | None = None
    build_chart: Callable[[], Chart | None] | None = None  # called on a background thread
    tile_index: int | None = None
    detail_lines: Sequence[str] = ()  # shown in the details pane
    is_claim: bool = False
    is_new: bool = False  # absent from the previous audit
    kernel_names: Sequence[str] = ()  # of every kernel entry that has the finding
    is_failure: bool = False  # part of the failure of a script or a compilation
    entry: Entry | None = None  # the value to display, instead of the last one on its line

    @property
    def labels_by_location(self) -> dict[tuple[str | None, int], InlineLabel]:
        """The labels of the row's line and its finding's related lines, by (file, line)."""
        related = reversed(self.finding.related) if self.finding else ()
        related_labels = {
            location.span[:2]: InlineLabel(
                f"◂ {location.message}", "◂ related", "warning", is_prose=True
            )
            for location in related
        }
        return related_labels | {self.span[:2]: self.label}

    @classmethod
    def from_finding(cls, finding: Finding, kernel: AuditedKernel | None = None) -> FindingRow:
        role, tile_index = SEVERITY_ROLES[finding.severity], finding.witness.get("tile")
        label = InlineLabel(format_finding_title(finding), finding.code, role, is_prose=True)
        build_chart = partial(build_finding_chart, finding, kernel) if kernel else None
        return cls(
            finding.span, label, finding, kernel, build_chart=build_chart, tile_index=tile_index
        )


class ViewModel(ABC):
    """The entries and list rows of a scan or an audit. `file` is the file to show first."""

    COMMANDS: ClassVar[Sequence[KeyCommand]]
    QUERY_HINT: ClassVar[str]  # the placeholder of the query input
    list_title: str
    file: str
    rows: Sequence[FindingRow] = ()
    is_stale = False  # a file has changed, and is being reloaded

    @property
    @abstractmethod
    def entries(self) -> Sequence[Entry]:
        """The values to label lines with. Of two on the same line, the later one is shown."""

    @property
    @abstractmethod
    def watched_files(self) -> Iterable[Path]:
        """The files whose changes trigger a reload."""

    @abstractmethod
    def get_file_text(self, file: str) -> str: ...

    @abstractmethod
    def get_title_parts(self) -> list[str]:
        """Return the strings that follow the file name in the editor's title."""

    @abstractmethod
    def get_extra_details(self, row: FindingRow | None, entry: Entry | None) -> list[DetailLine]:
        """Return the details to append to those of the selected `row` and `entry`."""

    @abstractmethod
    def reload(self, job: Job, cursor_line: int, post_update: PostUpdate) -> None:
        """Scan or audit the file again, and publish the results through `post_update`.

        This runs on a background thread. `cursor_line` is zero-based.
        """

    @abstractmethod
    def evaluate_expression(self, expression: str, line_number: int) -> Result[object]:
        """Evaluate `expression` with the names that are defined at `line_number`.

        This may block.
        """

    def load_initial(self, job: Job, cursor_line: int, post_update: PostUpdate) -> None:
        """Load the contents when the screen opens. The default calls `reload`."""
        self.reload(job, cursor_line, post_update)

    def export_sheet(self, entry: Entry) -> str:
        """Return the text of a sheet that defines `entry`. This may block."""
        return entry.sheet()

    def format_entry_summary(self, entry: Entry) -> str:
        return format_entry(entry)

    def close(self) -> None:  # noqa: B027  # overriding it is optional
        """Release any resources. The default has none."""
