"""The result types of an audit. Their attributes are named as the keys of its JSON."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from layouts.core.findings import Finding, RelatedLocation, Span
from layouts.core.notebook_repr import NotebookRepr
from layouts.core.report import to_json_value
from layouts.kernels.analysis.claims.claim_verifier import ARITHMETIC_NOTE, ClaimResult
from layouts.kernels.analysis.costs.access_sites import SITE_STATUSES, AccessSite, SiteStatus
from layouts.kernels.analysis.costs.resources import KernelResources
from layouts.kernels.analysis.coverage import (
    CHECK_NAMES,
    CheckOutcome,
    CoverageGap,
    compute_outcomes,
)
from layouts.kernels.analysis.provenance.dataflow_paths import DataflowPath
from layouts.kernels.queries import ProvenanceQueries
from layouts.kernels.recorders.protocol import FailurePhase
from layouts.kernels.shared_tensors import SharedTensor, TileFix
from layouts.kernels.traced_values import TracedEntry

# The warning codes on which `--check` fails, in addition to every error.
_CHECKED_WARNINGS = ("bank-conflict", "uncoalesced")
# The witness keys that distinguish causes with the same code on the same source lines.
_SUBJECT_WITNESS_KEYS = ("op", "space", "tensor", "claim", "limit")
Verdict = Literal["PASS", "WARN", "FAIL", "UNKNOWN"]


def compute_magnitude(finding: Finding) -> float:
    """Return a measure of how severe `finding` is, comparable only within its code."""
    witness = finding.witness
    if transaction_count := witness.get("wavefronts") or witness.get("sectors"):
        return float(transaction_count / max(witness.get("ideal") or 1, 1))
    return float(witness.get("used") or witness.get("bytes") or witness.get("mismatches") or 1)


def _rank_finding(finding: Finding) -> tuple[bool, bool, float]:
    return not finding.suppression, finding.severity == "error", compute_magnitude(finding)


class FindingGroup(NamedTuple):
    """The findings that have one cause, in any number of kernel entries.

    `finding` is the worst of them, and is suppressed only if all are. `kernel_names` has one name
    per entry, so the template instances and distinct launches of a kernel repeat its name.
    """

    finding: Finding
    kernel_names: tuple[str, ...]


@dataclass(frozen=True)
class BlockCount:
    """How many blocks of a launch were checked, out of `total`, which is None if unknown.

    `clusters` has the first block of each cluster that was checked, up to 64 of them. `chosen` is
    whether the user selected the cluster with `--blocks`.
    """

    checked: int = 0
    total: int | None = None
    clusters: tuple[tuple[int, ...], ...] = ()
    chosen: bool = False

    def find_gaps(self, span: Span) -> list[CoverageGap]:
        """Return a gap at `span` if any block was omitted other than by the user's choice."""
        if not self.checked:
            message, suggestion = "no block was checked", "audit the source again"
        elif self.total is None:
            message, suggestion = "the grid is unknown, so only block 0 is checked", "pass --grid"
        elif self.checked < self.total and not self.chosen:
            message = f"{self.total - self.checked:,} of {self.total:,} blocks were not checked"
            suggestion = "audit the source with --blocks all, or with a smaller problem"
        else:
            return []
        return [
            CoverageGap(CHECK_NAMES, span.file, span.line, message, suggestion, "unchecked-blocks")
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "checked": self.checked,
            "total": self.total,
            "clusters": [[*cluster] for cluster in self.clusters],
            "chosen": self.chosen,
        }


@dataclass(frozen=True, repr=False)
class AuditedKernel(NotebookRepr):
    """The result of auditing one distinct launch of a kernel.

    `findings` and `accesses` are sorted worst first. Access costs are those of block 0. `tiles` are
    the shared tensors, `values` the layouts and tensors that a script names, and `ways` the
    dataflow paths of the `--follow` elements.
    """

    name: str
    symbol: str
    block: tuple[int, ...] | None = None
    grid: tuple[int, ...] | None = None
    cluster: tuple[int, ...] | None = None
    dynamic_shared: int | None = None  # in bytes
    accesses: tuple[AccessSite, ...] = ()
    tiles: tuple[SharedTensor, ...] = ()
    values: tuple[TracedEntry, ...] = ()
    findings: tuple[Finding, ...] = ()
    fixes: tuple[TileFix, ...] = ()
    notes: tuple[str, ...] = ()
    missed: tuple[str, ...] = ()  # descriptions of what could not be simulated
    resources: KernelResources = field(default_factory=KernelResources)
    gaps: tuple[CoverageGap, ...] = ()
    claims: tuple[ClaimResult, ...] = ()
    outputs: tuple[str, ...] = ()  # a formula inferred for each output, if there is no claim
    ways: tuple[DataflowPath, ...] = ()
    queries: ProvenanceQueries | None = field(default=None, compare=False)  # None in a saved audit
    written_regions: tuple[int, ...] = ()  # of global memory; empty in a saved audit
    blocks: BlockCount = field(default_factory=BlockCount)
    launch_count: int = 1  # the number of identical launches that this entry represents
    config: Mapping[str, Any] | None = None  # the autotuning configuration of the launch

    @property
    def checks(self) -> dict[str, CheckOutcome]:
        return compute_outcomes(self.findings, [*self.gaps, *self.blocks.find_gaps(Span(None, 0))])

    @property
    def output_notes(self) -> tuple[str, ...]:
        """The qualifications that apply to each formula in `outputs`."""
        return (ARITHMETIC_NOTE,) if self.outputs else ()

    @property
    def wavefronts(self) -> int:
        return sum(site.wavefronts or 0 for site in self.accesses)

    @property
    def sectors(self) -> int:
        return sum(site.sectors or 0 for site in self.accesses)

    @property
    def ideal(self) -> int:
        """The minimum possible number of shared-memory wavefronts."""
        return sum(site.ideal or 0 for site in self.accesses if site.space == "shared")

    @property
    def ideal_sectors(self) -> int:
        """The minimum possible number of global-memory sectors."""
        return sum(site.ideal or 0 for site in self.accesses if site.space == "global")

    @property
    def statuses(self) -> dict[SiteStatus, int]:
        """The number of access sites with each status."""
        counts = Counter(site.status for site in self.accesses)
        return {status: counts[status] for status in SITE_STATUSES}

    @property
    def complete(self) -> bool:
        """Whether the cost totals include every access of the block."""
        is_exact = (
            site.status in ("exact", "unreached", "descriptor") and not site.cut
            for site in self.accesses
        )
        return all(is_exact) and not self.missed

    def __repr__(self) -> str:
        name = repr(self.name)[1:-1]  # escapes the control characters of a saved audit
        return f"<kernel {name}: {[finding.code for finding in self.findings] or 'no findings'}>"


@dataclass(frozen=True)
class Change:
    """A difference between an audit and its baseline.

    `code` is a finding's code, or one of `unknown`, `kernel`, `claim` and `output`.
    """

    change: Literal["new", "worse", "better", "gone"]
    code: str
    file: str | None
    line: int
    message: str


@dataclass(frozen=True)
class FailureDetails:
    """Where and why a script or a compilation failed.

    `stack` has the user's frames, innermost first, and is never empty. `function` is the jit
    function that failed, `values` the layouts and tensors that had been traced, and `operands` the
    indices in `values` of the failed call's arguments. `findings` are our diagnoses. `resources`
    has the map of shared memory, if that exceeds its limit.
    """

    phase: FailurePhase
    message: str
    stack: tuple[Span, ...]
    function: str | None = None
    suggestion: str | None = None  # the DSL's
    values: tuple[TracedEntry, ...] = ()
    operands: tuple[int, ...] = ()
    findings: tuple[Finding, ...] = ()
    resources: KernelResources | None = None

    @property
    def span(self) -> Span:
        """The failing line."""
        return self.stack[0]

    def to_finding(self) -> Finding:
        """Return the failure in the form of a finding, for display. It cannot be suppressed."""
        callers = tuple(RelatedLocation(span, "called from here") for span in self.stack[1:])
        return Finding(self.phase, "error", self.span, self.message, callers)

    def to_json(self) -> dict[str, Any]:
        return {
            "phase": self.phase,
            "message": self.message,
            "file": self.span.file,
            "line": self.span.line,
            "stack": [span.to_json() for span in self.stack],
            "function": self.function,
            "suggestion": self.suggestion,
            "findings": to_json_value(self.findings),
            "resources": to_json_value(self.resources),
            "operands": [*self.operands],
            "values": to_json_value(self.values),
        }


@dataclass(frozen=True)
class Audit(NotebookRepr):
    """The result of auditing the file `source`.

    `lines` has the text of each referenced source line, by file and line number, so that a saved
    audit can be read without its source. `gaps` describes the launches and kernels that were not
    audited. `changes` is None without a baseline.
    """

    source: str
    architecture: str
    kernels: tuple[AuditedKernel, ...]
    failure: str | None = None  # why the script did not run to completion
    notes: tuple[str, ...] = ()
    lines: Mapping[str, Mapping[int, str]] = field(default_factory=dict, repr=False)
    changes: tuple[Change, ...] | None = None
    strict: bool = False
    gaps: tuple[CoverageGap, ...] = ()
    failure_details: FailureDetails | None = None  # absent from audits of earlier releases

    @property
    def traced_values(self) -> list[TracedEntry]:
        """The values of every kernel, and then those of a function that failed."""
        failed_values = self.failure_details.values if self.failure_details else ()
        return [*(entry for kernel in self.kernels for entry in kernel.values), *failed_values]

    def group_findings(self) -> list[FindingGroup]:
        """Return one group per cause, errors first, including those that are suppressed.

        Findings have one cause if they have the same code, source spans and subject, such as the
        tensor. Within one kernel entry, their messages must be equal too.
        """
        groups: dict[object, list[tuple[int, Finding]]] = defaultdict(list)
        ordinals_by_message: dict[object, dict[str, int]] = defaultdict(dict)
        for kernel_index, kernel in enumerate(self.kernels):
            for finding in kernel.findings:
                spans = frozenset([finding.span, *(related.span for related in finding.related)])
                subject = (str(finding.witness.get(key)) for key in _SUBJECT_WITNESS_KEYS)
                cause = (finding.code, finding.span, spans, *subject)
                ordinals = ordinals_by_message[kernel_index, cause]
                ordinal = ordinals.setdefault(finding.message, len(ordinals))
                groups[cause, ordinal].append((kernel_index, finding))
        unsorted_groups = (
            FindingGroup(
                max((finding for _, finding in members), key=_rank_finding),
                tuple(self.kernels[kernel_index].name for kernel_index in dict(members)),
            )
            for members in groups.values()
        )
        return sorted(unsorted_groups, key=lambda group: group.finding.severity != "error")

    @property
    def active_findings(self) -> list[Finding]:
        """One finding for each cause that is not suppressed, errors first."""
        return [finding for finding, _ in self.group_findings() if not finding.suppression]

    @property
    def all_gaps(self) -> list[CoverageGap]:
        """The gaps of the audit and of its kernels."""
        return [*self.gaps, *(gap for kernel in self.kernels for gap in kernel.gaps)]

    @property
    def has_unknown_claim(self) -> bool:
        return any(claim.status == "unknown" for claim in self.claims)

    @property
    def verdict(self) -> Verdict:
        """FAIL, else UNKNOWN, else WARN, else PASS. An accepted gap is still UNKNOWN."""
        findings = self.active_findings
        if any(finding.severity == "error" for finding in findings):
            return "FAIL"
        if self.is_unsettled or self.all_gaps or not self.kernels:
            return "UNKNOWN"
        return "WARN" if findings else "PASS"

    @property
    def failing(self) -> list[Finding]:
        """The findings that `--check` fails on."""
        return [
            finding
            for finding in self.active_findings
            if self.strict or finding.severity == "error" or finding.code in _CHECKED_WARNINGS
        ]

    @property
    def fails_check(self) -> bool:
        return bool(self.failing)

    @property
    def is_unsettled(self) -> bool:
        """Whether the script failed, a claim is unknown, or a gap is not accepted."""
        has_active_gap = any(not gap.excused for gap in self.all_gaps)
        return bool(self.failure) or self.has_unknown_claim or has_active_gap

    @property
    def claims(self) -> list[ClaimResult]:
        return [claim for kernel in self.kernels for claim in kernel.claims]

    def get_line_text(self, span: Span) -> str | None:
        """Return the text of the source line at `span`, or None if it was not recorded."""
        return self.lines.get(span.file or "", {}).get(span.line)
