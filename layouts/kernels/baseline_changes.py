"""Compares the kernels, claims and inferred formulas of an audit with those of a baseline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from layouts.core.pluralize import format_count
from layouts.kernels.query_dispatch import infer_output_formulas
from layouts.kernels.results import Audit, AuditedKernel, Change

_CLAIM_RANKS = {"failed": 0, "unknown": 1, "passed": 2}


def _collect_claim_statuses(kernels: Sequence[AuditedKernel]) -> dict[str, str]:
    """Return the worst status of each claim in `kernels`, by its text."""
    claims = (claim for kernel in kernels for claim in kernel.claims)
    best_first = sorted(claims, key=lambda claim: -_CLAIM_RANKS[claim.status])
    return {claim.text: claim.status for claim in best_first}


def _compare_claims(
    kernels: Sequence[AuditedKernel], old_kernels: Sequence[AuditedKernel], source: str
) -> Iterator[Change]:
    """Yield a `Change` for each claim that was added, removed or changed in status."""
    name, statuses = kernels[0].name, _collect_claim_statuses(kernels)
    old_statuses = _collect_claim_statuses(old_kernels)
    for text in old_statuses | statuses:
        status, old_status = statuses.get(text), old_statuses.get(text)
        if status is None:
            yield Change("gone", "claim", source, 1, f"{name}: {text} is no longer checked")
        elif old_status is None:
            yield Change("new", "claim", source, 1, f"{name}: {text}: {status}")
        elif status != old_status:
            is_worse = _CLAIM_RANKS[status] < _CLAIM_RANKS[old_status]
            message = f"{name}: {text}: {old_status} in the baseline, {status} now"
            yield Change("worse" if is_worse else "better", "claim", source, 1, message)


def _collect_formulas(audit: Audit, kernels: Sequence[AuditedKernel]) -> Counter[str] | None:
    """Return the inferred formulas of `kernels`, or None if inference was not and cannot be run.

    An audit with claims skips inference, so it is run here.
    """
    formulas: Counter[str] = Counter()
    for kernel in kernels:
        if not kernel.queries and (audit.claims or not kernel.blocks.checked):
            return None
        formulas.update(infer_output_formulas(kernel) if audit.claims else kernel.outputs)
    return formulas


def compare_kernels(audit: Audit, baseline: Audit) -> Iterator[Change]:
    """Yield each kernel, claim and inferred formula that differs from `baseline`."""
    source = audit.source
    for name in dict.fromkeys(kernel.name for kernel in (*baseline.kernels, *audit.kernels)):
        kernels = [kernel for kernel in audit.kernels if kernel.name == name]
        old_kernels = [kernel for kernel in baseline.kernels if kernel.name == name]
        if len(kernels) != len(old_kernels):
            launches = format_count(len(kernels), "distinct launch")
            message = f"{name}: {launches} audited, {len(old_kernels):,} in the baseline"
            is_new = len(kernels) > len(old_kernels)
            yield Change("new" if is_new else "gone", "kernel", source, 1, message)
        if not (kernels and old_kernels):
            continue
        yield from _compare_claims(kernels, old_kernels, source)
        old_formulas = _collect_formulas(baseline, old_kernels)
        if old_formulas is None or (formulas := _collect_formulas(audit, kernels)) is None:
            continue
        for formula in old_formulas - formulas:
            yield Change("gone", "output", source, 1, f"{name}: {formula} is no longer inferred")
        for formula in formulas - old_formulas:
            yield Change("new", "output", source, 1, f"{name}: {formula} is now inferred")
