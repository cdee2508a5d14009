"""Tests of checks and claims on CUDA kernels, against results recorded on a GPU."""

import json
import re

import pytest
from click.testing import CliRunner

import layouts
from inspector.cli.audit import audit
from tests.support.evaluation import DATA_DIRECTORY, needs_nvcc

pytestmark = needs_nvcc
FAULT_CASES = json.loads((DATA_DIRECTORY / "faults.json").read_text())


def inject_fault(tmp_path, case):
    """Write the kernel of `case` with its replacements applied, and return the path."""
    text = (DATA_DIRECTORY / "faults" / case["file"]).read_text()
    for old, new in case["replace"]:
        text = text.replace(old, new)
    (file := tmp_path / case["file"]).write_text(text)
    return str(file)


@pytest.mark.parametrize("case", FAULT_CASES, ids=lambda case: f"{case['file']}: {case['edit']}")
def test_injected_fault_is_reported_and_correct_kernel_passes(tmp_path, case):
    result = CliRunner().invoke(
        audit, [inject_fault(tmp_path, case), "--format", "json", *case["flags"]]
    )
    (kernel,) = json.loads(result.stdout)["kernels"]
    (claim,), gpu = kernel["claims"], case["gpu"]
    errors = [finding for finding in kernel["findings"] if finding["severity"] == "error"]
    assert not any(re.search(r"%\w", finding["message"]) for finding in errors)
    if case["fault"] is None:
        assert (errors, {*kernel["checks"].values(), claim["status"]}) == ([], {"passed"})
        assert result.exit_code == 0
    elif case["fault"] == "mismatch":
        assert (claim["mismatches"], claim["first"]) == (gpu["wrong_cells"], gpu["first"])
        assert result.exit_code == 1 and "mismatch" in [finding["code"] for finding in errors]
    else:
        assert [finding["code"] for finding in errors].count(case["fault"]) == 1
        assert kernel["checks"][case["fault"]] == "failed"
    (saved_path := tmp_path / "saved.json").write_text(result.stdout)
    assert json.loads(
        CliRunner().invoke(audit, [str(saved_path), "--format", "json"]).stdout
    ) == json.loads(result.stdout)


@pytest.mark.parametrize(
    ("edit", "message", "fix"),
    [
        (
            "too many bytes are expected",
            "barriers[0]: phase 0 never completes (expect_tx 16384, complete_tx 12288)",
            "(line 48) to 12288",
        ),
        (
            "the empty barrier counts the producer's warp too",
            "barriers[2]: phase 0 never completes (128 of 160 arrivals)",
            "(line 40) to 128",
        ),
    ],
)
def test_deadlock_names_shared_variable_and_line_of_wrong_value(tmp_path, edit, message, fix):
    case = next(candidate for candidate in FAULT_CASES if candidate["edit"] == edit)
    result = CliRunner().invoke(
        audit, [inject_fault(tmp_path, case), "--format", "json", *case["flags"]]
    )
    finding = json.loads(result.stdout)["kernels"][0]["findings"][0]
    assert finding["message"] == message and fix in finding["fix"]


def test_inlined_overrun_of_two_tensors_is_one_finding(tmp_path):
    (file := tmp_path / "clear.cu").write_text(
        """__device__ void clear(float* p) {
  p[threadIdx.x] = 0;
  p[threadIdx.x + 32] = 0;
}
__global__ void kernel(float* A, float* B) {
  clear(A);
  clear(B);
}"""
    )
    (kernel,) = layouts.audit(file, block=32, param=["A=f32[48]", "B=f32[48]"]).kernels
    (finding,) = kernel.findings
    assert (finding.line, finding.tensor) == (3, "A")
    assert finding.related[-1].message == "also out of bounds of B"


def test_hopper_gemm_costs_match_nsight_compute(tmp_path):
    case = next(candidate for candidate in FAULT_CASES if candidate["file"] == "gemm_tma.cu")
    result = CliRunner().invoke(
        audit, [inject_fault(tmp_path, case), "--format", "json", *case["flags"]]
    )
    (kernel,) = json.loads(result.stdout)["kernels"]
    assert (kernel["wavefronts"], kernel["sectors"]) == (736, 1920 + 256)
    assert "line 73 accesses the array through a descriptor" in kernel["fixes"][0]["error"]


GEMM_LAUNCH = {"arch": "sm_90a", "grid": (2, 2), "block": 128, "shared": 24576}
GEMM_LAUNCH["param"] = ["A=f16[128,160]", "B=f16[128,160]", "C=f32[128,128]", 128, 160]


def test_swizzle_mismatch_reports_write_and_read_layouts(tmp_path):
    case = next(
        candidate for candidate in FAULT_CASES if candidate["edit"] == "the writer does not swizzle"
    )
    (kernel,) = layouts.audit(
        inject_fault(tmp_path, case), expect=case["flags"][-1], **GEMM_LAUNCH
    ).kernels
    finding = kernel.findings[0]
    # The source's byte offset is `row * 64 + (chunk ^ (row >> 1 & 3)) * 16`; the fault replaces it
    # with `at * 16`.
    assert layouts.validate(finding.written, lambda row, k: row * 32 + k)
    assert layouts.validate(
        finding.read, lambda row, k: row * 32 + (k // 8 ^ row >> 1 & 3) * 8 + k % 8
    )
    assert (finding.line, finding.related[0].line) == (45, 29) and 9 in [
        location.line for location in finding.related
    ]
    assert finding.fix.endswith("and likewise A; the claim then holds")


def test_element_is_traced_forward_and_backward(tmp_path):
    file = inject_fault(tmp_path, FAULT_CASES[9])
    (kernel,) = layouts.audit(file, follow=["A[3,17]", "C[70,5]"], **GEMM_LAUNCH).kernels
    forward, backward = kernel.ways
    assert [(step.line, step.action) for step in forward.hops] == [
        (28, "reads"), (28, "writes"), (42, "reads"), (18, "computes"), (54, "writes"),
    ]  # fmt: skip
    # Thread 14 stores chunk 2 of row 3 at 3 * 64 + (2 ^ 1) * 16. mma assigns k = 1 to lane 12.
    assert forward.hops[1].threads.startswith("thread 14 ") and "byte 242" in forward.hops[1].place
    assert forward.hops[2].threads.startswith("thread 12 ") and forward.hops[2].registers == (0,)
    assert forward.ends == ("C[3,0..127]",)
    assert backward.ends == ("A[70,0..159]", "B[5,0..159]")
    assert kernel.outputs == ("C[m,n] = A[m,k] * B[n,k]",)
