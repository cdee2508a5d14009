"""Suppresses findings and gaps by code, by a source comment, or by a baseline."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from layouts.core.errors import LayoutError
from layouts.core.findings import SEVERITY_BY_CODE, Finding
from layouts.kernels.analysis.coverage import CoverageGap
from layouts.kernels.baseline_changes import compare_kernels
from layouts.kernels.results import Audit, AuditedKernel, Change, compute_magnitude

_IGNORE_COMMENT = re.compile(r"cute-inspect:\s*ignore\[([^]]*)\]")
_IDENTIFYING_WITNESS_KEYS = ("op", "space", "width", "tensor", "claim")
_UNKNOWN_CODE = "unknown"  # matches every gap in `--ignore`


def validate_codes(codes: Collection[str]) -> None:
    """Raise `LayoutError` if any of `codes` is neither a finding code nor `unknown`."""
    valid_codes = [*SEVERITY_BY_CODE, _UNKNOWN_CODE]
    for code in set(codes).difference(valid_codes):
        raise LayoutError(f"unknown finding code {code!r}; the codes are {', '.join(valid_codes)}")


def _has_ignore_comment(audit: Audit, finding: Finding) -> bool:
    """Return whether a `cute-inspect: ignore[...]` on the line of `finding` lists its code."""
    code_lists = _IGNORE_COMMENT.findall(audit.get_line_text(finding.span) or "")
    return finding.code in re.findall(r"[\w-]+", " ".join(code_lists))


def _make_finding_key(kernel: AuditedKernel, finding: Finding) -> tuple[object, ...]:
    """Return a key for `finding` that does not change when its line is moved or edited."""
    return (
        kernel.name,
        finding.code,
        *(str(finding.witness.get(key)) for key in _IDENTIFYING_WITNESS_KEYS),
    )


def _get_normalized_line(audit: Audit, item: Finding | CoverageGap) -> str:
    """Return the source line of `item`, without whitespace or a trailing comment."""
    return re.split(r"#|//", "".join((audit.get_line_text(item.span) or "").split()))[0]


type _KeyedItems[T] = list[tuple[object, T]]


def _match_by_key[T](
    items: _KeyedItems[T], old_items: _KeyedItems[T], rules: Sequence[Callable[[T, T], bool]]
) -> tuple[dict[int, T], _KeyedItems[T]]:
    """Return the match in `old_items` of each of `items`, by its id, and the unmatched old items.

    Two items match if their keys are equal and a rule accepts (item, old item). Each of `rules` is
    applied to all items before the next. An old item matches at most once.
    """
    unmatched, matches = defaultdict(list), dict[int, T]()
    for key, old_item in old_items:
        unmatched[key].append(old_item)
    for rule in rules:
        for key, item in items:
            indices = (index for index, old in enumerate(unmatched[key]) if rule(item, old))
            if id(item) not in matches and (index := next(indices, None)) is not None:
                matches[id(item)] = unmatched[key].pop(index)
    return matches, [(key, old_item) for key, group in unmatched.items() for old_item in group]


def _list_keyed_findings(audit: Audit) -> _KeyedItems[Finding]:
    return [
        (_make_finding_key(kernel, finding), finding)
        for kernel in audit.kernels
        for finding in sorted(kernel.findings, key=lambda finding: finding.line)
    ]


def _list_keyed_gaps(audit: Audit) -> _KeyedItems[CoverageGap]:
    """Return each gap of `audit` with the name of its kernel, or None if it has no kernel."""
    owners = [(None, audit.gaps), *((kernel.name, kernel.gaps) for kernel in audit.kernels)]
    return [(name, gap) for name, gaps in owners for gap in sorted(gaps, key=lambda gap: gap.line)]


def match_findings(audit: Audit, baseline: Audit) -> tuple[dict[int, Finding], list[Finding]]:
    """Match the findings of `audit` with those of `baseline`.

    Return the baseline's finding for the `id` of each matched one, and the baseline's unmatched
    findings. Those on lines with the same text are matched first, and the rest in line order.
    """

    def has_same_line(finding: Finding, old_finding: Finding) -> bool:
        return _get_normalized_line(audit, finding) == _get_normalized_line(baseline, old_finding)

    rules = [has_same_line, lambda *_: True]
    matches, removed = _match_by_key(
        _list_keyed_findings(audit), _list_keyed_findings(baseline), rules
    )
    return matches, [finding for _, finding in removed]


def _compare_gaps(audit: Audit, baseline: Audit) -> tuple[list[CoverageGap], list[CoverageGap]]:
    """Return the gaps that only `audit` has, and those that only `baseline` has.

    Gaps with the same checks and reason are matched first, even if their line has been edited. A
    baseline from another release has other wording, and may divide a line's checks among its gaps
    differently. So the remaining gaps are compared by the checks that are unknown on each line.
    """

    def has_same_line(gap: CoverageGap, old_gap: CoverageGap) -> bool:
        text, old_text = _get_normalized_line(audit, gap), _get_normalized_line(baseline, old_gap)
        return text == old_text if text and old_text else gap.line == old_gap.line

    def has_same_reason(gap: CoverageGap, old_gap: CoverageGap) -> bool:
        old_reason = old_gap.cause or old_gap.message
        return gap.checks == old_gap.checks and (gap.cause or gap.message) == old_reason

    rules = [lambda *pair: has_same_reason(*pair) and has_same_line(*pair), has_same_reason]
    matches, old_gaps = _match_by_key(
        gaps := _list_keyed_gaps(audit), _list_keyed_gaps(baseline), rules
    )
    new_gaps, reworded_ids = [], set[int]()
    for name, gap in (item for item in gaps if id(item[1]) not in matches):
        candidates = [
            old_gap
            for old_name, old_gap in old_gaps
            if (old_name, old_gap.cause) == (name, gap.cause) and has_same_line(gap, old_gap)
        ]
        if {check for old_gap in candidates for check in old_gap.checks}.issuperset(gap.checks):
            reworded_ids.update(map(id, candidates))
        else:
            new_gaps.append(gap)
    return new_gaps, [old_gap for _, old_gap in old_gaps if id(old_gap) not in reworded_ids]


def _iter_finding_changes(
    audit: Audit, matches: dict[int, Finding], removed_findings: list[Finding]
) -> Iterator[Change]:
    """Yield a `Change` for each finding that is new, worse, better or removed.

    `matches` and `removed_findings` are the results of `match_findings`.
    """
    for finding in (finding for kernel in audit.kernels for finding in kernel.findings):
        if (old_finding := matches.get(id(finding))) is None:
            yield Change("new", finding.code, finding.file, finding.line, finding.message)
        elif (now := compute_magnitude(finding)) != (before := compute_magnitude(old_finding)):
            message = (
                f"{finding.message}; magnitude {round(before, 2):,.10g} in the baseline, "
                f"{round(now, 2):,.10g} now"
            )
            yield Change(
                "worse" if now > before else "better", finding.code, *finding.span[:2], message
            )
    yield from (
        Change("gone", finding.code, finding.file, finding.line, finding.message)
        for finding in removed_findings
    )


def apply_suppressions(
    audit: Audit, ignored_codes: Collection[str], baseline: Audit | None
) -> Audit:
    """Return `audit` with its suppressed findings and gaps marked, and its baseline changes.

    A finding is suppressed if its code is in `ignored_codes` or in a comment on its line, or if it
    is no worse than its match in `baseline`. A gap is suppressed by the code `unknown`, or by a
    match in `baseline`. Earlier marks are replaced.
    """
    finding_matches, removed_findings = match_findings(audit, baseline) if baseline else ({}, [])

    def mark_finding(finding: Finding) -> Finding:
        old_finding, witness = finding_matches.get(id(finding)), {**finding.witness}
        witness.pop("excused", None)
        if finding.code in ignored_codes or _has_ignore_comment(audit, finding):
            witness["excused"] = "ignore" if finding.code in ignored_codes else "comment"
        elif old_finding and compute_magnitude(finding) <= compute_magnitude(old_finding):
            witness["excused"] = "baseline"
        return replace(finding, witness=witness)

    new_gaps, removed_gaps = _compare_gaps(audit, baseline) if baseline else (audit.all_gaps, [])
    new_gap_ids, changes = set(map(id, new_gaps)), None

    def mark_gaps(gaps: tuple[CoverageGap, ...]) -> tuple[CoverageGap, ...]:
        if _UNKNOWN_CODE in ignored_codes:
            return tuple(replace(gap, excused="ignore") for gap in gaps)
        return tuple(
            replace(gap, excused=None if id(gap) in new_gap_ids else "baseline") for gap in gaps
        )

    if baseline:
        changes = (
            *dict.fromkeys(_iter_finding_changes(audit, finding_matches, removed_findings)),
            *(Change("new", _UNKNOWN_CODE, gap.file, gap.line, gap.message) for gap in new_gaps),
            *(
                Change("gone", _UNKNOWN_CODE, gap.file, gap.line, gap.message)
                for gap in removed_gaps
            ),
            *compare_kernels(audit, baseline),
        )
    kernels = tuple(
        replace(
            kernel, findings=tuple(map(mark_finding, kernel.findings)), gaps=mark_gaps(kernel.gaps)
        )
        for kernel in audit.kernels
    )
    return replace(audit, kernels=kernels, gaps=mark_gaps(audit.gaps), changes=changes)
