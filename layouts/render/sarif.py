"""An audit's findings as SARIF 2.1.0, in the subset that GitHub code scanning displays."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from layouts.core.findings import Finding, Span
from layouts.kernels.results import Audit
from layouts.render.text.finding_text import format_kernel_names


class RuleText(NamedTuple):
    """The title, the definition and the usual fix of one finding code."""

    title: str
    definition: str
    fix: str


RULE_TEXTS = {
    "deadlock": RuleText(
        "Deadlock",
        "Threads wait on a barrier or an mbarrier phase that never completes.",
        "Make the arrival count and the expected transaction bytes match what the threads do.",
    ),
    "race": RuleText(
        "Data race",
        "Two accesses to the same bytes, one a write, are not ordered by the PTX memory model.",
        "Add the barrier, wait or proxy fence that orders the two accesses.",
    ),
    "out-of-bounds": RuleText(
        "Out-of-bounds access",
        "An access falls outside its tensor, shared array or tensor memory allocation.",
        "Predicate the access, or correct its index or the size of the allocation.",
    ),
    "uninitialised": RuleText(
        "Read of uninitialised memory",
        "A value that nothing wrote to shared or tensor memory reaches an output or an address.",
        "Write or zero-fill the elements before they are read.",
    ),
    "misaligned": RuleText(
        "Misaligned address",
        "An address is not a multiple of the width of its access.",
        "Align the pointer and the strides, or use a narrower access.",
    ),
    "illegal-descriptor": RuleText(
        "Illegal descriptor",
        "The hardware rejects a tensor map, or the layout of a wgmma or tcgen05 operand.",
        "Use a stride, box and swizzle that the instruction supports.",
    ),
    "broken-law": RuleText(
        "Layout operation violates its postcondition",
        "The CuTe DSL returns a layout that does not satisfy the definition of the operation.",
        "Change the operands so that they meet the operation's divisibility conditions.",
    ),
    "false-assertion": RuleText(
        "False assertion",
        "A static_assert or an assert is false.",
        "Correct the layout or the assertion.",
    ),
    "mismatch": RuleText(
        "Output differs from its claim",
        "An output element is not computed from the input elements that the claim names.",
        "Make the layouts of the writer and the reader agree, or correct the claim.",
    ),
    "over-limit": RuleText(
        "Resource limit exceeded",
        "A block needs more shared memory, tensor memory or registers than the GPU has.",
        "Reduce the tile size, the stage count or the thread count.",
    ),
    "invalid-launch": RuleText(
        "Invalid launch",
        "CUDA would reject the launch, or ptxas the kernel.",
        "Correct the launch configuration, or the error that ptxas reports.",
    ),
    "thread-count": RuleText(
        "Thread count differs from the tiled atom's",
        "The block's thread count is not the one that a tiled copy or tiled MMA is built for.",
        "Launch the number of threads in the atom's thread layout.",
    ),
    "bank-conflict": RuleText(
        "Shared memory bank conflict",
        "A shared memory access takes more wavefronts than its bytes require.",
        "Swizzle or pad the shared tensor; `cute-inspect audit --tune` prints a layout.",
    ),
    "uncoalesced": RuleText(
        "Uncoalesced global access",
        "A global memory access touches more 32-byte sectors than its bytes require.",
        "Assign consecutive addresses to the consecutive lanes of a warp.",
    ),
    "local-memory": RuleText(
        "Local memory use",
        "An array or a spilled register is kept in local memory.",
        "Index register arrays with compile-time constants, or reduce register pressure.",
    ),
    "missing-include": RuleText(
        "Missing include",
        "A quoted include file was not found.",
        "Add the file's directory to the include path.",
    ),
}


def _build_rule(code: str, severity: str) -> dict[str, Any]:
    """Return the reportingDescriptor of the finding `code`, which may be from a later release."""
    title, definition, fix = RULE_TEXTS.get(code, RuleText(code, code, ""))
    suppression = f"The comment `cute-inspect: ignore[{code}]` suppresses the finding on its line."
    return {
        "id": code,
        "shortDescription": {"text": title},
        "fullDescription": {"text": definition},
        "help": {"text": f"{definition} {fix} {suppression}"},
        "defaultConfiguration": {"level": severity},
    }


def _build_location(span: Span, source_file: str) -> dict[str, Any]:
    """Return `span` as a location, in `source_file` if it names no file.

    A path under the working directory is relative, as GitHub expects of a repository's files.
    """
    path = Path(os.path.abspath(span.file or source_file))
    uri = path.as_uri()
    if path.is_relative_to(Path.cwd()):
        uri = quote(os.fsencode(path.relative_to(Path.cwd()).as_posix()))
    region = {"startLine": max(span.line, 1)}
    if span.column:
        region["startColumn"] = span.column
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}


def _escape_text(text: str) -> str:
    """Return `text` with whatever SARIF reads as a placeholder or a link escaped."""
    return re.sub(r"[{}]", r"\g<0>\g<0>", text).replace("](", "\\](")


def _format_link(text: str, location_id: int) -> str:
    """Return an embedded link with the label `text` to the related location `location_id`."""
    label = re.sub(r"[{}]", r"\g<0>\g<0>", re.sub(r"[][\\]", r"\\\g<0>", text))
    return f"[{label}]({location_id})"


def _build_result(
    finding: Finding, kernel_names: Sequence[str], source_file: str
) -> dict[str, Any]:
    """Return `finding` as a result whose message names `kernel_names`, if there are any.

    GitHub shows only the related locations that a message links. A label of the primary location is
    plain text.
    """
    labels = (related.message for related in finding.related if related.span == finding.span)
    others = (related for related in finding.related if related.span != finding.span)
    lines, related_locations = [*map(_escape_text, (finding.message, *labels))], []
    for location_id, related in enumerate(others, 1):
        lines.append(_format_link(f"line {related.line}: {related.message}", location_id))
        related_locations.append(
            {"id": location_id, "message": {"text": _escape_text(related.message)}}
            | _build_location(related.span, source_file)
        )
    footer = {"Found in": format_kernel_names(kernel_names), "Fix": finding.fix}
    lines += (f"{title}: {_escape_text(text)}" for title, text in footer.items() if text)
    return {
        "ruleId": finding.code,
        "level": finding.severity,
        "message": {"text": "\n".join(lines)},
        "locations": [_build_location(finding.span, source_file)],
        "relatedLocations": related_locations,
    }


def build_sarif_log(audit: Audit, version: str) -> dict[str, Any]:
    """Return the SARIF log of `audit`, made by this `version` of the tool.

    Suppressed findings are omitted, because GitHub ignores a result's `suppressions`.
    """
    groups = [group for group in audit.group_findings() if not group.finding.suppression]
    rules = {finding.code: _build_rule(finding.code, finding.severity) for finding, _ in groups}
    notifications: list[dict[str, Any]] = [
        {
            "level": "warning",
            "message": {"text": _escape_text(gap.message)},
            "locations": [_build_location(gap.span, audit.source)],
        }
        for gap in audit.all_gaps
    ]
    notifications += [
        {"level": "warning", "message": {"text": _escape_text(f"{claim.text}: {claim.message}")}}
        for claim in audit.claims
        if claim.status == "unknown"
    ]
    if audit.failure:
        notifications.append({"level": "error", "message": {"text": _escape_text(audit.failure)}})
    if details := audit.failure_details:
        notifications[-1]["locations"] = [_build_location(details.span, audit.source)]
        notifications += [
            {
                "level": finding.severity,
                "message": {"text": _escape_text(finding.message)},
                "locations": [_build_location(finding.span, audit.source)],
            }
            for finding in details.findings
        ]
    run = {
        "tool": {
            "driver": {"name": "cute-inspect", "version": version, "rules": [*rules.values()]}
        },
        "columnKind": "unicodeCodePoints",
        "invocations": [
            {"executionSuccessful": not audit.failure, "toolExecutionNotifications": notifications}
        ],
        "results": [
            _build_result(finding, kernel_names if len(audit.kernels) > 1 else (), audit.source)
            for finding, kernel_names in groups
        ],
    }
    return {
        "version": "2.1.0",
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "runs": [run],
    }
