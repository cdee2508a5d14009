"""Compare the audit with a GPU record of edited kernels, and print the cases that differ.

Usage: python -m tests.benchmarks.edited_kernels KIND RECORD.jsonl

`tests.generators.edited_kernels` writes the record.
"""

import base64
import collections
import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import layouts
from layouts.kernels.analysis.claims.claim import parse_claim
from layouts.kernels.analysis.claims.claim_verifier import VERDICT_MISMATCH
from tests.generators.edited_kernels import KERNELS, build_edited_source


def audit_edited_kernel(case, **options):
    kernel = KERNELS[case["kernel"]]
    launch = {"grid": kernel.grid, "block": kernel.block, "param": [*map(str, kernel.parameters)]}
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, "k.cu")).write_text(build_edited_source(case))
        return layouts.audit(file, arch="sm_90a", **launch, **options).kernels[0]


def collect_finding_lines(kernel, code):
    """Return the primary and related lines of the findings of `kernel` that have `code`."""
    findings = (finding for finding in kernel.findings if finding.code == code)
    return {span.line for finding in findings for span in (finding, *finding.related)}


def _reports_recorded_hazards(case):
    """Return whether the audit reports a race on every line that racecheck did."""
    return collect_finding_lines(audit_edited_kernel(case), "race") >= set(case["hazards"])


def has_same_mismatches(case):
    """Return whether the audit and the GPU record find the same incorrect output elements.

    Return None if the edit causes an error other than a mismatch, since the output is then
    undefined.
    """
    kernel = audit_edited_kernel(case, expect=KERNELS[case["kernel"]].claim)
    if any(
        finding.severity == "error" and finding.code != "mismatch" for finding in kernel.findings
    ):
        return None
    (claim,) = kernel.claims
    if case["wrong"] is None or claim.status == "unknown":
        return False
    gpu_mismatches = np.flatnonzero(
        np.unpackbits(np.frombuffer(base64.b64decode(case["wrong"]), np.uint8))
    )
    bound_claim, verdicts = kernel.queries.compute_element_verdicts(parse_claim(claim.text))
    matching_indices = bound_claim.compute_positions(
        verdicts.cell_indices[verdicts.codes != VERDICT_MISMATCH]
    )
    return np.array_equal(
        gpu_mismatches, np.setdiff1d(np.arange(bound_claim.cell_count), matching_indices)
    )


def _classify_case(kind, case):
    comparators = {"races": _reports_recorded_hazards, "indices": has_same_mismatches}
    if (agrees := comparators[kind](case)) is False:
        print(case, flush=True)
    return {True: "agree", False: "differ", None: "excluded"}[agrees]


def main(kind, record_path):
    cases = [*map(json.loads, Path(record_path).read_text().splitlines())]
    with ProcessPoolExecutor() as pool:
        print(dict(collections.Counter(pool.map(_classify_case, [kind] * len(cases), cases))))


if __name__ == "__main__":
    main(*sys.argv[1:])
