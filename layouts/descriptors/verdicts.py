"""Base classes of the reports that say whether the hardware accepts a layout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from layouts.core.errors import HardwareRuleError
from layouts.core.layout import Layout
from layouts.core.report import Report, ReportLine, ReportStatus, make_report_lines

NOT_MEASURED_NOTE = "checked against C++ CuTe and the DSL, but not measured on a Blackwell GPU"


class LegalityReport(Report):
    """A report that a sheet's `legal(...)` check can test."""

    legal: ClassVar[bool] = True
    failure_code = "illegal-descriptor"

    @property
    def status(self) -> ReportStatus:
        return "passed" if self.legal else "failed"

    @property
    def brief(self) -> str:
        return "legal" if self.legal else "ILLEGAL"


@dataclass(frozen=True)
class RuleViolation(LegalityReport):
    """A report that a layout violates the hardware rule `rule`.

    `nearest` is a legal layout to substitute for the argument named `nearest_for`.
    """

    rule: str
    reason: str
    nearest: Layout | None = None
    nearest_for: str | None = None

    legal = False

    @property
    def headline(self) -> str:
        return f"ILLEGAL for {self.kind}: {self.reason}"

    def to_error(self) -> HardwareRuleError:
        """Return this violation as an error, for an operation that requires a descriptor."""
        return HardwareRuleError(self.rule, "; ".join([self.reason, *self.format_lines()[1:]]))

    def get_details(self) -> list[ReportLine]:
        if self.nearest is None:
            return []
        return make_report_lines(
            "Fix", f"the nearest legal {self.nearest_for}: {self.nearest.text}"
        )

    def _get_json_fields(self) -> dict[str, object]:
        return {
            "legal": self.legal,
            "rule": self.rule,
            "reason": self.reason,
            "nearest": self.nearest,
            "nearest_for": self.nearest_for,
        }
