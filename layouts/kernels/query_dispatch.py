"""Dispatches each claim and each `--follow` element to the kernels that it concerns."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from layouts.core.errors import LayoutError
from layouts.core.findings import sort_by_severity
from layouts.kernels.analysis.claims.claim import ParsedClaim
from layouts.kernels.analysis.claims.fault_localization import add_layout_definition
from layouts.kernels.analysis.tensor_elements import parse_element
from layouts.kernels.queries import ProvenanceQueries
from layouts.kernels.results import Audit, AuditedKernel
from layouts.syntax.file_types import read_source_file


def _find_kernels_with_tensor(
    kernels: Sequence[AuditedKernel], tensor_name: str
) -> dict[int, ProvenanceQueries]:
    """Return the queries of the `kernels` that have `tensor_name`, by kernel index.

    Raise `LayoutError` if no kernel has that tensor.
    """
    queries_by_index = {
        index: kernel.queries for index, kernel in enumerate(kernels) if kernel.queries
    }
    if matches := {
        index: queries
        for index, queries in queries_by_index.items()
        if tensor_name in queries.tensors
    }:
        return matches
    tensor_names = "; ".join(
        dict.fromkeys(str(queries.tensors) for queries in queries_by_index.values())
    )
    raise LayoutError(
        f"no kernel has a tensor {tensor_name}; the tensors are {tensor_names or 'unknown'}"
    )


def _find_writer_indices(kernels: Sequence[AuditedKernel], tensor_name: str) -> list[int]:
    """Return the indices of the `kernels` that write the tensor `tensor_name`.

    If none writes it, return the last kernel that has it, which is presumed to be the intended
    writer.
    """
    candidates = _find_kernels_with_tensor(kernels, tensor_name)
    writer_indices = [
        index
        for index, queries in candidates.items()
        if queries.tensors.get_tensor(tensor_name).region in kernels[index].written_regions
    ]
    return writer_indices or [*candidates][-1:]


def infer_output_formulas(kernel: AuditedKernel) -> tuple[str, ...]:
    """Return the formulas inferred for the outputs of `kernel`.

    There are none for a saved kernel, or one with a gap other than unchecked blocks.
    """
    # Inference runs only the first cluster, so unchecked blocks do not affect it.
    has_gaps = any(gap.cause != "unchecked-blocks" for gap in kernel.gaps)
    return tuple(kernel.queries.infer_claims()) if kernel.queries and not has_gaps else ()


def _answer_kernel_queries(
    kernel: AuditedKernel, claims: Sequence[ParsedClaim], elements: Sequence[str]
) -> AuditedKernel:
    """Return `kernel` with the results of `claims` and the dataflow paths of `elements`.

    These replace its earlier results, paths and `mismatch` findings. A saved kernel is returned
    unchanged.
    """
    if not (queries := kernel.queries):
        return kernel
    verdicts, findings = [*map(queries.verify_claim, claims)], []
    for mismatch in (finding for _, finding in verdicts if finding):
        if (
            queries.symbolizer.source_map.stacks
            and (tile_index := mismatch.witness.get("tile")) is not None
        ):
            entry = kernel.tiles[tile_index].entry
            mismatch = add_layout_definition(mismatch, entry.where, entry.short_name)
        findings.append(mismatch)
    other_findings = [finding for finding in kernel.findings if finding.code != "mismatch"]
    return replace(
        kernel,
        claims=tuple(result for result, _ in verdicts),
        findings=tuple(sort_by_severity([*other_findings, *findings])),
        ways=tuple(map(queries.trace_element, elements)),
    )


def _dispatch_queries(
    kernels: Sequence[AuditedKernel], claims: Sequence[ParsedClaim], elements: Sequence[str]
) -> tuple[AuditedKernel, ...]:
    """Return `kernels` with the answers to `claims` and `elements`.

    A claim goes to the kernels that write its output, and an element to those that have its tensor.
    """
    claim_targets = [_find_writer_indices(kernels, claim.left.name) for claim in claims]
    element_targets = [
        _find_kernels_with_tensor(kernels, parse_element(element)[0]) for element in elements
    ]
    return tuple(
        _answer_kernel_queries(
            kernel,
            [*compress(claims, (index in indices for indices in claim_targets))],
            [*compress(elements, (index in indices for indices in element_targets))],
        )
        for index, kernel in enumerate(kernels)
    )


def _read_referenced_lines(audit: Audit) -> dict[str, dict[int, str]]:
    """Return the text of each source line that `audit` refers to, by file and line number."""
    numbers_by_file: dict[str, set[int]] = {}
    for kernel in audit.kernels:
        for file, line, _ in (
            *(site.span for site in kernel.accesses),
            *(entry.where for entry in kernel.values),
            *(finding.span for finding in kernel.findings),
            *(related.span for finding in kernel.findings for related in finding.related),
            *(gap.span for gap in kernel.gaps),
            *(step.span for path in kernel.ways for step in path.hops),
        ):
            numbers_by_file.setdefault(str(file), set()).add(line)
    spans = [gap.span for gap in audit.gaps]
    if details := audit.failure_details:
        spans += [*details.stack, *(entry.where for entry in details.values)]
        for finding in details.findings:
            spans += [finding.span, *(related.span for related in finding.related)]
    for span in spans:
        numbers_by_file.setdefault(str(span.file), set()).add(span.line)
    lines = {}
    for file, line_numbers in numbers_by_file.items():
        with contextlib.suppress(LayoutError):  # the source of a PTX file may be unreadable
            file_lines = re.split(r"\r?\n", read_source_file(file)) if os.path.isfile(file) else []
            lines[file] = {
                number: file_lines[number - 1]
                for number in sorted(line_numbers)
                if 0 < number <= len(file_lines)
            }
    return lines


def answer_queries(audit: Audit, claims: Sequence[ParsedClaim], elements: Sequence[str]) -> Audit:
    """Return `audit` with the answers to `claims` and `elements`, replacing earlier ones.

    Its `lines` are read again, to include those that the answers refer to.
    """
    if audit.kernels or not (audit.failure or audit.gaps):
        audit = replace(audit, kernels=_dispatch_queries(audit.kernels, claims, elements))
    return replace(audit, lines=_read_referenced_lines(audit))
