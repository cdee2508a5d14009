"""Converts an audit to and from JSON. Later releases must read these formats (docs/audit.md)."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from layouts.core.errors import LayoutError
from layouts.core.findings import Finding, RelatedLocation, Severity, Span
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.report import to_json_value
from layouts.core.tensor import TensorCoreRead
from layouts.hardware.transactions import ADDRESS_LANE_COUNTS
from layouts.kernels.analysis.claims.claim_verifier import ARITHMETIC_NOTE, ClaimResult
from layouts.kernels.analysis.costs.access_counters import WarpAddressPattern
from layouts.kernels.analysis.costs.access_sites import AccessSite
from layouts.kernels.analysis.costs.resources import KernelResources
from layouts.kernels.analysis.coverage import CoverageGap
from layouts.kernels.analysis.provenance.dataflow_paths import DataflowPath
from layouts.kernels.kernel_audit import add_cost_findings, add_tile_fixes
from layouts.kernels.recorders.protocol import FailurePhase
from layouts.kernels.results import Audit, AuditedKernel, BlockCount, FailureDetails
from layouts.kernels.shared_tensors import SharedTensor
from layouts.kernels.traced_values import TracedEntry, evaluate_verbatim
from layouts.sheets.values import VerbatimText

AUDIT_FORMAT_VERSION = 2
_BANK_RULES = {*ADDRESS_LANE_COUNTS, "atom", "atom.cas"}
NonNegativeInt = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


def _serialize_pattern(pattern: WarpAddressPattern) -> dict[str, Any]:
    return {
        "repeats": pattern.repeats,
        "warp": pattern.warp,
        "addresses": pattern.addresses,
        "partners": pattern.partners,
    }


def _serialize_site(site: AccessSite) -> dict[str, Any]:
    return {
        "file": site.file,
        "line": site.line,
        "op": site.op,
        "space": site.space,
        "width": site.width,
        "status": site.status,
        site.unit: site.transaction_count,
        "ideal": site.ideal,
        "instructions": site.instructions,
        "requests": site.requests,
        "reason": site.reason,
        "cut": site.cut,
        "ambiguous": site.ambiguous,
        "misaligned": site.misaligned,
        "stack": site.stack,
        "tile": site.tile,
        "rule": site.rule,
        "worst": site.worst and _serialize_pattern(site.worst),
        # Only tuning needs the patterns, and it needs a tile.
        "patterns": [] if site.tile is None else [*map(_serialize_pattern, site.patterns)],
        "column": site.column,
        "tensor": site.tensor,
        "unavoidable": site.unavoidable,
        "layout": site.layout and site.layout.text,
    }


def _serialize_kernel(kernel: AuditedKernel) -> dict[str, Any]:
    return {
        "name": kernel.name,
        "symbol": kernel.symbol,
        "block": kernel.block,
        "grid": kernel.grid,
        "cluster": kernel.cluster,
        "dynamic_shared": kernel.dynamic_shared,
        "findings": kernel.findings,
        "wavefronts": kernel.wavefronts,
        "ideal": kernel.ideal,
        "sectors": kernel.sectors,
        "ideal_sectors": kernel.ideal_sectors,
        "complete": kernel.complete,
        "statuses": kernel.statuses,
        "values": kernel.values,
        "tiles": kernel.tiles,
        "fixes": kernel.fixes,
        "notes": kernel.notes,
        "missed": kernel.missed,
        "checks": kernel.checks,
        "blocks": kernel.blocks,
        "gaps": kernel.gaps,
        "claims": kernel.claims,
        "outputs": kernel.outputs,
        "output_notes": kernel.output_notes,
        "ways": kernel.ways,
        "resources": kernel.resources,
        "launch_count": kernel.launch_count,
        "config": kernel.config,
        "accesses": [*map(_serialize_site, kernel.accesses)],
    }


def serialize_audit(audit: Audit) -> dict[str, Any]:
    """Return `audit` as a JSON-serializable dict in the current format."""
    changes = [
        {
            "change": change.change,
            "code": change.code,
            "file": change.file,
            "line": change.line,
            "message": change.message,
        }
        for change in audit.changes or ()
    ]
    return {
        "audit_format": AUDIT_FORMAT_VERSION,
        "verdict": audit.verdict,
        "source": audit.source,
        "architecture": audit.architecture,
        "failure": audit.failure,
        "failure_details": to_json_value(audit.failure_details),
        "notes": audit.notes,
        "gaps": to_json_value(audit.gaps),
        **({} if audit.changes is None else {"changes": changes}),
        "kernels": to_json_value([*map(_serialize_kernel, audit.kernels)]),
        "lines": audit.lines,
    }


class _SavedValue(msgspec.Struct, frozen=True):
    """The saved fields of a `TracedEntry`."""

    name: str
    file: str
    line: NonNegativeInt
    source: str
    kind: str | None = None
    remark: str | None = None
    pattern: str | None = None
    tensor: str | None = None

    def to_entry(self) -> TracedEntry:
        """Return the `TracedEntry`, which evaluates `source` on first use."""
        pattern = self.pattern
        if pattern is None and "?" in self.source and self.source.count('"') > 1:
            pattern = self.source.rsplit('"', 2)[1]  # format 1 stores it only within `source`
        evaluate, span = (
            partial(evaluate_verbatim, VerbatimText(self.source)),
            Span(self.file, self.line),
        )
        entry = TracedEntry.from_evaluator(
            self.name, span, evaluate, self.source, self.kind, self.remark, pattern
        )
        entry.tensor = self.tensor
        return entry


class _SavedTensorCoreRead(msgspec.Struct, frozen=True):
    """The saved fields of a `TensorCoreRead`."""

    unit: Literal["wgmma", "tcgen05"]
    major: Literal["K", "MN"]
    rows: NonNegativeInt


class _SavedSharedTensor(_SavedValue, frozen=True):
    """The saved fields of a `SharedTensor`."""

    start: NonNegativeInt | None = None
    reads: tuple[_SavedTensorCoreRead, ...] = ()
    is_array: bool | None = None  # absent in format 1, where only an array has a `start`

    def to_shared_tensor(self) -> SharedTensor:
        reads = tuple(
            TensorCoreRead(read.unit, read.major, read.rows, False) for read in self.reads
        )
        is_array = self.start is not None if self.is_array is None else self.is_array
        return SharedTensor(self.to_entry(), self.start, reads, is_array)


class _SavedLocation(msgspec.Struct, frozen=True):
    """A saved source location with its message."""

    file: str | None
    line: NonNegativeInt
    column: NonNegativeInt | None
    message: str

    @property
    def span(self) -> Span:
        return Span(self.file, self.line, self.column)


class _SavedFinding(_SavedLocation, frozen=True):
    """The saved fields that every `Finding` has."""

    code: str
    severity: Severity
    related: tuple[_SavedLocation, ...]
    fix: str | None


def _deserialize_finding(fields: dict[str, Any], claims: Sequence[ClaimResult]) -> Finding:
    """Return the finding in `fields`. Keys that `_SavedFinding` lacks form its witness.

    An earlier release saved the count of a `mismatch` only in its entry of `claims`.
    """
    saved = msgspec.convert(fields, _SavedFinding)
    related = tuple(RelatedLocation(location.span, location.message) for location in saved.related)
    witness = {
        key: value for key, value in fields.items() if key not in _SavedFinding.__struct_fields__
    }
    for claim in claims:
        if claim.text == witness.get("claim"):
            witness.setdefault("mismatches", claim.mismatches)
    return Finding(
        saved.code, saved.severity, saved.span, saved.message, related, witness, saved.fix
    )


def _validate_claim(claim: ClaimResult) -> ClaimResult:
    """Return the saved `claim`, as unknown if it passed on a sample of its elements."""
    if claim.status != "passed":
        return claim
    if claim.cells < claim.total:
        message = f"only {claim.cells:,} of {claim.total:,} elements were checked"
        return dataclasses.replace(claim, status="unknown", message=message)
    return dataclasses.replace(claim, notes=tuple(dict.fromkeys([*claim.notes, ARITHMETIC_NOTE])))


class _SavedKernel(msgspec.Struct, frozen=True):
    """The saved fields of an `AuditedKernel`."""

    name: str
    symbol: str
    block: tuple[NonNegativeInt, ...] | None
    grid: tuple[NonNegativeInt, ...] | None
    accesses: tuple[AccessSite, ...]
    tiles: tuple[_SavedSharedTensor, ...]
    values: tuple[_SavedValue, ...]
    notes: tuple[str, ...]
    missed: tuple[str, ...]
    cluster: tuple[NonNegativeInt, ...] | None = None
    dynamic_shared: NonNegativeInt | None = None
    findings: tuple[dict[str, Any], ...] | None = None  # absent in format 1
    gaps: tuple[CoverageGap, ...] = ()
    claims: tuple[ClaimResult, ...] = ()
    outputs: tuple[str, ...] = ()
    ways: tuple[DataflowPath, ...] = ()
    resources: KernelResources = KernelResources()
    blocks: BlockCount = BlockCount()
    launch_count: NonNegativeInt = 1
    config: dict[str, Any] | None = None

    def to_audited_kernel(self, source: str, tune_all: bool) -> AuditedKernel:
        """Validate the saved fields, and return the `AuditedKernel` of the file `source`.

        Tile fixes are computed again, for every accessed tile if `tune_all` is set. Findings are
        computed only for format 1, which has none.
        """
        for site in self.accesses:
            if not _is_valid_site(site, len(self.tiles)):
                raise msgspec.ValidationError(
                    f"the access on line {site.line} has inconsistent fields"
                )
        fields = msgspec.structs.asdict(self)
        fields["tiles"] = tuple(tile.to_shared_tensor() for tile in self.tiles)
        fields["values"] = tuple(value.to_entry() for value in self.values)
        fields["findings"] = tuple(
            _deserialize_finding(finding, self.claims) for finding in self.findings or ()
        )
        fields["claims"] = tuple(map(_validate_claim, self.claims))
        if not any(gap.cause == "unchecked-blocks" for gap in self.gaps):
            span = self.accesses[0].span if self.accesses else Span(source, 1)
            fields["gaps"] = (*self.blocks.find_gaps(span), *self.gaps)
        kernel = add_tile_fixes(AuditedKernel(**fields), tune_all=tune_all)
        return add_cost_findings(kernel) if self.findings is None else kernel


class _SavedSpan(msgspec.Struct, frozen=True):
    """The saved fields of a `Span`."""

    file: str
    line: NonNegativeInt
    column: NonNegativeInt | None = None


class _SavedFailureDetails(msgspec.Struct, frozen=True):
    """The saved fields of a `FailureDetails`."""

    phase: FailurePhase
    message: str
    stack: Annotated[tuple[_SavedSpan, ...], msgspec.Meta(min_length=1)]
    function: str | None = None
    suggestion: str | None = None
    values: tuple[_SavedValue, ...] = ()
    operands: tuple[NonNegativeInt, ...] = ()
    findings: tuple[dict[str, Any], ...] = ()
    resources: KernelResources | None = None

    def to_failure_details(self) -> FailureDetails:
        if any(index >= len(self.values) for index in self.operands):
            raise msgspec.ValidationError(
                f"the operands {[*self.operands]} are not indices of the {len(self.values)} values"
            )
        fields = msgspec.structs.asdict(self)
        fields["stack"] = tuple(Span(span.file, span.line, span.column) for span in self.stack)
        fields["values"] = tuple(value.to_entry() for value in self.values)
        fields["findings"] = tuple(_deserialize_finding(finding, ()) for finding in self.findings)
        return FailureDetails(**fields)


class _SavedVersion(msgspec.Struct, frozen=True):
    """The format version alone, which is decoded before the other fields."""

    audit_format: NonNegativeInt


class _SavedAudit(msgspec.Struct, frozen=True):
    """The saved fields of an `Audit`."""

    source: str
    architecture: str
    kernels: tuple[_SavedKernel, ...]
    notes: tuple[str, ...]
    lines: dict[str, dict[int, str]]
    failure: str | None = None
    failure_details: _SavedFailureDetails | None = None
    gaps: tuple[CoverageGap, ...] = ()


def _is_valid_pattern(pattern: WarpAddressPattern) -> bool:
    """Return whether `pattern` has 32 lanes, an active one, and only values in range."""
    numbers = [
        number
        for number in (pattern.repeats, *pattern.addresses, *pattern.partners)
        if number is not None
    ]
    has_all_lanes = len(pattern.addresses) == WARP_SIZE and len(pattern.partners) in (0, WARP_SIZE)
    is_in_range = all(0 <= number < 1 << 63 for number in numbers) and 0 <= pattern.warp < WARP_SIZE
    return has_all_lanes and is_in_range and bool(pattern.active_addresses)


def _is_valid_site(site: AccessSite, tile_count: int) -> bool:
    """Return whether the saved `site` is consistent, in a kernel with `tile_count` tiles."""
    numbers = (site.line, site.transaction_count or 0, site.ideal or 0, site.requests)
    is_drawable = site.width in (1, 2, 4, 8, 16, 32) and (
        site.space != "shared" or site.rule in _BANK_RULES
    )
    patterns = [*filter(None, [site.worst]), *site.patterns]
    return (
        (site.tile is None or 0 <= site.tile < tile_count)
        and (site.transaction_count is None) == (site.ideal is None)
        and all(0 <= number < 1 << 63 for number in numbers)
        and (not patterns or (is_drawable and all(map(_is_valid_pattern, patterns))))
    )


def deserialize_audit(json_text: str, file: str, *, tune_all: bool) -> Audit:
    """Return the audit saved as `json_text`. `tune_all` also tunes conflict-free tiles.

    Raise `LayoutError`, naming `file`, if the text is invalid or has a newer format.
    """
    try:
        version = msgspec.json.decode(json_text, type=_SavedVersion).audit_format
        if version > AUDIT_FORMAT_VERSION:
            raise LayoutError(
                f"{file} has audit format {version}, but this release reads only formats up to "
                f"{AUDIT_FORMAT_VERSION}"
            )
        saved = msgspec.json.decode(json_text, type=_SavedAudit)
        kernels = tuple(
            saved_kernel.to_audited_kernel(saved.source, tune_all) for saved_kernel in saved.kernels
        )
        details = (
            saved.failure_details.to_failure_details()
            if saved.failure and saved.failure_details
            else None
        )
    except (msgspec.DecodeError, RecursionError) as error:
        raise LayoutError(f"{file} is not a valid saved audit: {error}") from None
    fields: dict[str, Any] = msgspec.structs.asdict(saved) | {
        "kernels": kernels,
        "failure_details": details,
    }
    return Audit(**fields)
