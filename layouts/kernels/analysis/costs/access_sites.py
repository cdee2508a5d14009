"""Aggregation of instruction costs by source line, and findings for inefficient accesses."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

from layouts.core.errors import LayoutError
from layouts.core.findings import Finding, RelatedLocation, Span
from layouts.core.grouping import group_by
from layouts.core.layout import Layout
from layouts.core.pluralize import format_count
from layouts.formulas.dense_table import make_dense_table
from layouts.formulas.inference import infer_layout
from layouts.kernels.analysis.costs.access_counters import AccessCounter, WarpAddressPattern
from layouts.kernels.analysis.source_map import SourceMap
from layouts.kernels.ptx.instructions import Instruction
from layouts.kernels.simulator.lane_values import (
    UNKNOWN_LAUNCH_SIZE,
    clear_parameter_flags,
    format_unknown_reasons,
)

_UNSUPPORTED_REASONS = {
    "descriptor": "the cost of a tensor core's read through a descriptor is not modelled",
    "unmodelled": "the cost of this instruction is not modelled",
}
SiteStatus = Literal[
    "exact", "data-dependent", "needs-parameter", "unreached", "descriptor", "unmodelled"
]
SITE_STATUSES: tuple[SiteStatus, ...] = get_args(SiteStatus)


@dataclass(frozen=True)
class AccessSite:
    """The total cost of the memory instructions of one kind that one source line compiles to.

    It has `wavefronts` (shared) or `sectors` (global), with their minimum in `ideal`, or neither if
    an address is unknown. Unless `status` is "exact", they include every lane that may be active.

    `instructions` is a count. `cut` means that a loop around the site was truncated, and
    `ambiguous` that its callers in `stack` are uncertain. `rule` names the cost rule, and `worst`
    is the warp request with the largest excess. The fields are JSON keys.
    """

    file: str
    line: int
    op: str
    space: str
    width: int | None
    status: SiteStatus
    wavefronts: int | None = None
    sectors: int | None = None
    ideal: int | None = None
    instructions: int = 1
    requests: int = 0  # one per execution of an instruction by a warp
    reason: str | None = None  # why the status is not exact
    cut: bool = False
    ambiguous: bool = False
    misaligned: bool = False
    stack: tuple[tuple[str, int], ...] = ()  # innermost frame first
    tile: int | None = None  # an index into the kernel's shared tensors
    rule: str = ""
    worst: WarpAddressPattern | None = None
    patterns: tuple[WarpAddressPattern, ...] = ()
    column: int | None = None
    tensor: str | None = None  # the name of that shared tensor
    unavoidable: bool = False  # whether its excess is reported as a note instead of a finding

    @property
    def span(self) -> Span:
        return Span(self.file, self.line, self.column)

    @property
    def unroll_key(self) -> tuple[object, ...]:
        """The fields that all unrolled copies of one access share, apart from their location."""
        return self.tile, self.space, self.rule, self.op, self.width

    @property
    def transaction_count(self) -> int | None:
        """The wavefronts of a shared access or the sectors of a global one, or None if unknown."""
        return self.wavefronts if self.space == "shared" else self.sectors

    @cached_property
    def layout(self) -> Layout | None:
        """The worst request's layout from lane to offset, in units of `width`, if it has one."""
        if not self.worst or not self.width or self.misaligned:
            return None
        addresses = self.worst.active_addresses
        if None in self.worst.addresses[: len(addresses)]:
            return None
        start = min(addresses) // 1024 * 1024  # preserves the address bits that a swizzle reads
        try:
            layout = infer_layout(
                make_dense_table([(address - start) // self.width for address in addresses])
            )
        except LayoutError:
            return None
        return layout.replace_modes(layout.modes[0]) if isinstance(layout.shape, tuple) else layout

    @property
    def excess(self) -> int:
        """The number of wavefronts or sectors above `ideal`."""
        return (self.transaction_count or 0) - (self.ideal or 0)

    @property
    def unit(self) -> str:
        return "wavefronts" if self.space == "shared" else "sectors"


def _determine_status(counter: AccessCounter) -> tuple[SiteStatus, str | None]:
    """Return the status of `counter`, and the reason if it is not exact."""
    if not counter.is_executed:
        return "unreached", "no thread of block 0 executes this access"
    if unsupported_reason := counter.unsupported_reason:
        return unsupported_reason, _UNSUPPORTED_REASONS[unsupported_reason]
    if counter.is_cas_loop:
        return "data-dependent", "ptxas compiles this atomic to a compare-and-swap loop"
    flags_by_description = {
        "the address": counter.address_unknown_flags,
        "the source address": counter.partner_unknown_flags,
        "the active mask": counter.mask_unknown_flags,
    }
    for description, unknown_flags in flags_by_description.items():
        if unknown_flags:
            is_data_dependent = any(
                clear_parameter_flags(flags) & ~UNKNOWN_LAUNCH_SIZE
                for flags in flags_by_description.values()
            )
            reason = f"{description} depends on {format_unknown_reasons(unknown_flags)}"
            return "data-dependent" if is_data_dependent else "needs-parameter", reason
    return "exact", None


def _build_site(
    instruction: Instruction, counter: AccessCounter, source_map: SourceMap
) -> AccessSite:
    """Return the site for the single `instruction` that `counter` measured."""
    file, line, column = source_map.get_user_span(instruction)
    status, reason = _determine_status(counter)
    site = AccessSite(
        str(file),
        line,
        counter.op,
        counter.space,
        counter.width or None,
        status,
        reason=reason,
        cut=counter.is_truncated,
        ambiguous=instruction.debug_location.is_ambiguous,
        stack=tuple(
            (str(frame.file), frame.line) for frame in source_map.get_call_stack(instruction)
        ),
        tile=counter.tile_index,
        rule=counter.rule or counter.op,
        column=column,
    )
    if (
        counter.address_unknown_flags
        or counter.unsupported_reason
        or counter.is_cas_loop
        or not counter.request_count
    ):
        return site
    return replace(
        _replace_cost(site, counter.transaction_count),
        ideal=counter.ideal_count,
        requests=counter.request_count,
        misaligned=counter.is_misaligned,
        worst=counter.worst and counter.worst[1],
        patterns=tuple(counter.patterns or ()),
        unavoidable=counter.transaction_count > counter.ideal_count
        and not counter.has_avoidable_excess,
    )


def _replace_cost(site: AccessSite, cost: int) -> AccessSite:
    """Return `site` with `cost` as its wavefronts (shared) or sectors (global)."""
    return replace(site, wavefronts=cost) if site.space == "shared" else replace(site, sectors=cost)


def _merge_sites(sites: Sequence[AccessSite]) -> AccessSite:
    """Return one site with the summed costs and the combined patterns of `sites`."""
    merged_site = replace(
        sites[0],
        instructions=len(sites),
        cut=any(site.cut for site in sites),
        ambiguous=any(site.ambiguous for site in sites),
        misaligned=any(site.misaligned for site in sites),
    )
    if merged_site.transaction_count is None:
        return merged_site
    patterns: dict[object, WarpAddressPattern] = {}
    for pattern in (site_pattern for site in sites for site_pattern in site.patterns):
        first = patterns.get(key := (pattern.addresses, pattern.partners))
        patterns[key] = (
            replace(first, repeats=first.repeats + pattern.repeats) if first else pattern
        )
    worst_site = max(sites, key=lambda site: (site.misaligned, site.excess / site.requests))
    return replace(
        _replace_cost(merged_site, sum(site.transaction_count or 0 for site in sites)),
        ideal=sum(site.ideal or 0 for site in sites),
        requests=sum(site.requests for site in sites),
        unavoidable=bool(worst_site.excess)
        and all(site.unavoidable for site in sites if site.excess),
        worst=worst_site.worst,
        column=worst_site.column,
        patterns=tuple(patterns.values()) if all(site.patterns for site in sites) else (),
    )


def build_sites(
    counters: Iterable[tuple[Instruction, AccessCounter]], source_map: SourceMap
) -> list[AccessSite]:
    """Group `counters` into sites by source line, tensor and kind of access, worst excess first."""
    sites = (_build_site(instruction, counter, source_map) for instruction, counter in counters)
    groups = group_by(
        sites,
        lambda site: (
            site.file,
            site.line,
            site.unroll_key,
            site.status,
            site.transaction_count is None,
        ),
    )
    merged_sites = [*map(_merge_sites, groups.values())]
    # Loop unrolling duplicates a line for the remainder, and that copy may never execute.
    executed_keys = {
        (site.file, site.line, site.op, site.space)
        for site in merged_sites
        if site.status != "unreached"
    }
    reported_sites = (
        site
        for site in merged_sites
        if site.status != "unreached"
        or (site.file, site.line, site.op, site.space) not in executed_keys
    )
    return sorted(
        reported_sites,
        key=lambda site: (
            -site.excess,
            site.status == "unreached",
            SITE_STATUSES.index(site.status),
            site.file,
            site.line,
        ),
    )


def describe_unavoidable_cost(site: AccessSite) -> str:
    """Return the note that replaces the finding of `site`, whose excess is unavoidable."""
    cause = "the lanes access contiguous bytes that straddle a sector boundary"
    if site.space == "shared":
        cause = f"no swizzle or padding improves {(site.tensor or 'the tile').rpartition('.')[2]}"
    cost = f"{format_count(site.transaction_count or 0, site.unit[:-1])}, ideal {site.ideal:,}"
    return f"{site.op} at {os.path.basename(site.file)}:{site.line} takes {cost}; {cause}"


def build_cost_finding(site: AccessSite, fix: str | None = None) -> Finding | None:
    """Return the misaligned, bank-conflict or uncoalesced finding for `site`, or None.

    `fix` suggests a layout for the site's shared tensor.
    """
    is_costly = site.excess and not site.unavoidable
    if site.transaction_count is None or site.ideal is None or not (site.misaligned or is_costly):
        return None
    name = site.tensor.rpartition(".")[2] if site.tensor else f"{site.space} memory"
    cost = f"{format_count(site.transaction_count, site.unit[:-1])}, ideal {site.ideal:,}"
    if site.misaligned:
        code, problem = "misaligned", f"is not aligned to {site.width} bytes, so the kernel aborts"
        fix = f"make each lane's address a multiple of {site.width}, or use a narrower access"
    elif site.space == "shared":
        code, problem = "bank-conflict", f"has bank conflicts: {cost}"
    else:
        code, problem = "uncoalesced", f"is uncoalesced: {cost}"
    # The stack starts at the innermost frame, and the site's line may be an outer one.
    related = [
        RelatedLocation(Span(*frame), f"the {site.op} is inlined from here")
        for frame in site.stack[:1]
        if frame != (site.file, site.line)
    ]
    requests = format_count(site.requests, "warp request")
    label = RelatedLocation(
        site.span, f"{requests} of {format_count(site.width or 0, 'byte')} per lane"
    )
    witness = {"op": site.op, "space": site.space, "width": site.width, "tensor": site.tensor}
    witness |= {site.unit: site.transaction_count, "ideal": site.ideal, "status": site.status}
    return Finding.from_code(
        code,
        site.span,
        f"{site.op} in {name} {problem}",
        related=(*related, label),
        witness=witness,
        fix=fix,
    )
