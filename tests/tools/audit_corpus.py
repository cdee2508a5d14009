"""Audit CUTLASS's single-GPU DSL examples, flash-attention and quack, and print a summary.

Command-line arguments select the jobs whose titles contain one of them.
"""

import collections
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import layouts
from tests.tools import library_calls

DSL_EXAMPLES = Path(os.environ.get("CUTLASS", ""), "examples/python/CuTeDSL")
# Substring of the path -> architecture. The first match applies.
ARCHITECTURES = {"ampere": "sm_80", "geforce": "sm_120a", "sm103": "sm_103a", "rubin": "sm_107a"}
ARCHITECTURES |= {"blackwell": "sm_100a", "primitives": "sm_100a", "": "sm_90a"}


def infer_architecture(path):
    return next(arch for substring, arch in ARCHITECTURES.items() if substring in str(path))


def collect_jobs():
    """Return a mapping from job title to (script, architecture, arguments)."""
    scripts = (
        path
        for directory in ("cute", "experimental/primitives")
        for path in (DSL_EXAMPLES / directory).rglob("*.py")
    )
    paths = sorted(
        path
        for path in scripts
        if "__main__" in path.read_text() and "distributed" not in str(path)
    )
    examples = {
        f"cutlass/{path.relative_to(DSL_EXAMPLES)}": (path, infer_architecture(path), [])
        for path in paths
    }
    return examples | {
        f"library/{name} {arch}": (library_calls.__file__, arch, [name])
        for name in library_calls.CALLS
        for arch in ("sm_90a", "sm_100a")
    }


def classify_audit(audit):
    """Return the reason for the verdict of `audit`, and the messages that support it."""
    if audit.failure:
        return "did not run to completion", [audit.failure]
    errors = [finding for finding in audit.active_findings if finding.severity == "error"]
    block_gaps = [gap for gap in audit.all_gaps if gap.cause == "unchecked-blocks"]
    other_gaps = [gap for gap in audit.all_gaps if gap.cause != "unchecked-blocks"]
    diagnostics = *errors, *(other_gaps or block_gaps)[:1]
    messages = [f"{diagnostic.line}: {diagnostic.message}" for diagnostic in diagnostics]
    if audit.verdict != "UNKNOWN":
        return "error" if errors else "passed", messages
    if block_gaps and not other_gaps:
        return "unknown only for unchecked blocks", messages
    return "unknown for another reason", messages


def run_job(job):
    """Audit `job` and return its summary categories and the messages to print."""
    path, arch, args = job
    try:
        python = os.environ.get("AUDIT_PYTHON")
        audit = layouts.audit(path, args=args, arch=arch, python=python, quiet=True)
    except layouts.LayoutError as error:
        return ["rejected"], [error.message]
    reason, messages = classify_audit(audit)
    if audit.kernels and not audit.failure and all(kernel.complete for kernel in audit.kernels):
        return [reason, "complete cost totals"], messages
    return [reason], messages


def main(filters):
    selected_jobs = {
        title: job
        for title, job in collect_jobs().items()
        if not filters or any(substring in title for substring in filters)
    }
    counts_by_group = collections.defaultdict(collections.Counter)
    with ProcessPoolExecutor() as pool:
        for title, (categories, messages) in zip(
            selected_jobs, pool.map(run_job, selected_jobs.values()), strict=True
        ):
            counts_by_group[title.partition("/")[0]].update(["total", *categories])
            print(f"{title}: {', '.join(categories)}", *messages, sep="\n    ", flush=True)
    for group, counts in counts_by_group.items():
        print(f"{group}:")
        for category, count in counts.most_common():
            print(f"    {category}: {count}")


if __name__ == "__main__":
    main(sys.argv[1:])
