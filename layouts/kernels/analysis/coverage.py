"""The four correctness checks of a kernel, their coverage gaps and their outcomes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from layouts.core.findings import Finding, Span
from layouts.kernels.simulator.lane_values import (
    LOOP_TRUNCATED,
    UNKNOWN_LAUNCH_SIZE,
    clear_parameter_flags,
    format_unknown_reasons,
)

CHECK_NAMES = ("race", "deadlock", "out-of-bounds", "uninitialised")
MEMORY_CHECK_NAMES = ("race", "out-of-bounds", "uninitialised")
# Several checks report an unknown address, and `merge_gaps` merges only equal messages.
ACCESS_ADDRESS_DESCRIPTION = "the address of this access"
CheckOutcome = Literal["passed", "failed", "unknown"]


@dataclass(frozen=True)
class CoverageGap:
    """A source line that could not be analyzed, which leaves `checks` unknown.

    `cause` identifies a gap whose `message` has counts that vary between audits. `excused` is the
    reason why `--check` accepts the gap.
    """

    checks: tuple[str, ...]
    file: str | None
    line: int
    message: str
    remedy: str | None = None  # the user action that would close the gap
    cause: Literal["unchecked-blocks", "work-limit"] | None = None
    excused: Literal["ignore", "baseline"] | None = None

    @classmethod
    def from_span(
        cls, checks: Sequence[str], span: Span, message: str, remedy: str | None = None
    ) -> CoverageGap:
        """Return a gap in `checks` at the file and line of `span`."""
        return cls(tuple(checks), span.file, span.line, message, remedy)

    @classmethod
    def from_unknown_flags(
        cls, checks: Sequence[str], span: Span, description: str, unknown_flags: int
    ) -> CoverageGap:
        """Return a gap stating that `description` depends on an unknown value.

        The message names the reasons in `unknown_flags`, which also select the remedy.
        """
        remedy = "check this line on a GPU, for example with compute-sanitizer"
        if unknown_flags == LOOP_TRUNCATED:
            remedy = "audit a smaller problem size"
        elif unknown_flags == UNKNOWN_LAUNCH_SIZE:
            remedy = "pass --grid, --cluster and --shared"
        elif not clear_parameter_flags(unknown_flags) & ~UNKNOWN_LAUNCH_SIZE:
            remedy = (
                "pass the parameter's value with --param, or call the kernel with real arguments"
            )
        return cls.from_span(
            checks,
            span,
            f"{description} depends on {format_unknown_reasons(unknown_flags)}",
            remedy,
        )

    @property
    def span(self) -> Span:
        return Span(self.file, self.line)

    def to_json(self) -> dict[str, Any]:
        return {
            "checks": [*self.checks],
            "file": self.file,
            "line": self.line,
            "message": self.message,
            "remedy": self.remedy,
            "cause": self.cause,
            "excused": self.excused,
        }


def merge_gaps(gaps: Iterable[CoverageGap]) -> tuple[CoverageGap, ...]:
    """Return one gap per span and message, with the union of the `checks` of its duplicates."""
    merged_gaps: dict[object, CoverageGap] = {}
    for gap in gaps:
        checks = {*gap.checks, *merged_gaps.get(key := (gap.span, gap.message), gap).checks}
        merged_gaps[key] = replace(
            gap, checks=tuple(check for check in CHECK_NAMES if check in checks)
        )
    return tuple(merged_gaps.values())


def compute_outcomes(
    findings: Iterable[Finding], gaps: Iterable[CoverageGap]
) -> dict[str, CheckOutcome]:
    """Return each check's outcome: failed with a finding, else unknown with a gap, else passed."""
    outcomes: dict[str, CheckOutcome] = {check: "unknown" for gap in gaps for check in gap.checks}
    outcomes |= {finding.code: "failed" for finding in findings}
    return {check: outcomes.get(check, "passed") for check in CHECK_NAMES}
