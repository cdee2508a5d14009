"""Tests on CUDA kernels with a mutated index or a deleted line."""

import json

import pytest

from tests.benchmarks.edited_kernels import (
    audit_edited_kernel,
    collect_finding_lines,
    has_same_mismatches,
)
from tests.generators.edited_kernels import KERNELS, find_edited_lines
from tests.support.evaluation import DATA_DIRECTORY, needs_nvcc

RACECHECK_CASES = [
    *map(json.loads, (DATA_DIRECTORY / "h100-racecheck.jsonl").read_text().splitlines())
]
INDEX_MUTATION_CASES = [
    *map(json.loads, (DATA_DIRECTORY / "h100-indices.jsonl").read_text().splitlines())
]


@needs_nvcc
@pytest.mark.parametrize("edits", [{}, {"5": "({} ^ 1)"}, {"4": "({} ^ 2)"}], ids=str)
def test_failed_claim_reports_mutated_line(edits):
    case = {"kernel": "prmt_transpose", "edits": edits}
    result = audit_edited_kernel(case, expect=KERNELS[case["kernel"]].claim)
    assert result.claims[0].status == ("failed" if edits else "passed")
    assert collect_finding_lines(result, "mismatch") >= set(find_edited_lines(case))


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize(
    "case", RACECHECK_CASES, ids=lambda case: f"{case['kernel']}-{case.get('without')}"
)
def test_races_include_every_racecheck_line(case):
    result = audit_edited_kernel(case)
    assert result.checks["race"] == ("failed" if "without" in case else "passed")
    assert collect_finding_lines(result, "race") >= set(case["hazards"])


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
def test_mismatched_elements_match_h100(kernel):
    """Check only the first mutation with a definite result; the benchmark runs them all."""
    cases = (
        case
        for case in INDEX_MUTATION_CASES
        if case["kernel"] == kernel and (case["wrong"] or "").strip("A=")
    )
    assert next(is_match for is_match in map(has_same_mismatches, cases) if is_match is not None)
