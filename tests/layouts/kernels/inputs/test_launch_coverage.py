"""Each launch of a CUDA file is audited, or else reported as a gap."""

import pytest

import layouts
from layouts.kernels.inputs import launch_coverage
from tests.support.evaluation import needs_nvcc

pytestmark = needs_nvcc
KERNELS = """#include <cstdlib>
__global__ void fill(float* y, int n) { if (threadIdx.x < n) y[threadIdx.x] = 1.f; }
"""
CLEAR = "template <int N> __global__ void clear(float* y) { y[threadIdx.x + N] = 0.f; }"
MAIN_LINE = 5


@pytest.fixture
def audit_program(tmp_path):
    """Audit a `main` that allocates 32 floats as `y`, and has `body` on line `MAIN_LINE`."""

    def run_audit(body, definitions="", args=(), **flags):
        head = "int main(int argc, char** argv) { float* y; cudaMalloc(&y, 32 * sizeof(float));"
        (tmp_path / "k.cu").write_text(f"{KERNELS}{definitions}\n{head}\n{body}\n}}\n")
        return layouts.audit(tmp_path / "k.cu", args, **flags)

    return run_audit


def summarize_launches(audit):
    """Return the thread count, launch count and bounds outcome of each audited launch."""
    return [
        (kernel.block[0], kernel.launch_count, kernel.checks["out-of-bounds"])
        for kernel in audit.kernels
    ]


OK, OVERRUN = (32, 1, "passed"), (64, 1, "failed")


@pytest.mark.parametrize(
    ("body", "definitions", "expected"),
    [
        ("fill<<<1, 32>>>(y, 32);\nfill<<<1, 64>>>(y, 33);", "", [OK, OVERRUN]),
        (
            "run(y, 32); run(y, 64);",
            "void run(float* y, int n) { fill<<<1, n>>>(y, n); }",
            [OK, OVERRUN],
        ),
        ("for (int n = 32; n <= 64; n *= 2) fill<<<1, n>>>(y, n);", "", [OK, OVERRUN]),
        (
            "for (int i = 0; i < 2; i++) for (int j = 0; j < 3; j++) fill<<<1, 32>>>(y, 32);",
            "",
            [(32, 6, "passed")],
        ),
        ("for (int i = 0; i < atoi(argv[1]); i++) fill<<<1, 32>>>(y, 32);", "", [OK]),
        (
            "if (argc == 2) fill<<<1, 16 * argc>>>(y, 64); else fill<<<1, 64>>>(y, 64);",
            "",
            [OK, OVERRUN],
        ),
        ("auto run = [&](int n) { fill<<<1, n>>>(y, n); }; run(32); run(64);", "", [OK, OVERRUN]),
        (
            "fill<<<1, 32>>>(y, 32); clear<0><<<1, 32>>>(y); clear<1><<<1, 32>>>(y);",
            CLEAR,
            [OK, OK, (32, 1, "failed")],
        ),
        (
            "if (sizeof(float) == 4) fill<<<1, 32>>>(y, 32); else clear<1><<<1, 32>>>(y);",
            CLEAR,
            [OK],
        ),
        (
            "cudaFuncSetCacheConfig(fill, cudaFuncCachePreferL1); fill<<<1, 32>>>(y, 32);",
            "",
            [OK],
        ),
    ],
)
def test_every_evaluated_launch_is_audited(audit_program, body, definitions, expected):
    audit = audit_program(body, definitions)
    assert (summarize_launches(audit), audit.gaps) == (expected, ())


@pytest.mark.parametrize(
    ("body", "definitions", "expected_line", "expected_text"),
    [
        (
            "cudaLaunchConfig_t c = {}; cudaLaunchKernelEx(&c, clear<0>, y);",
            CLEAR,
            MAIN_LINE,
            "call of cudaLaunchKernelEx",
        ),
        (
            "int n = 64; void* a[] = {&y, &n}; cudaLaunchCooperativeKernel((void*)fill, 1, 64, a);",
            "",
            MAIN_LINE,
            "cudaLaunchCooperativeKernel",
        ),
        (
            "cudaKernelNodeParams p = {}; p.func = (void*)fill; "
            "cudaGraphAddKernelNode(0, 0, 0, 0, &p);",
            "",
            MAIN_LINE,
            "cudaGraphAddKernelNode",
        ),
        ("int n = atoi(argv[1]); fill<<<1, n>>>(y, n);", "", MAIN_LINE, "needs n"),
        ("for (int i = 0; i < argc; i++) fill<<<1, 32>>>(y, i);", "", MAIN_LINE, "needs i"),
        (
            "auto run = [=] { fill<<<1, 32>>>(y, 32); }; run(); repeat(run);",
            "template <class F> void repeat(F f);",
            MAIN_LINE,
            "call of repeat",
        ),
        ("external<<<1, 32>>>(y);", "__global__ void external(float*);", MAIN_LINE, "external"),
        (
            "Job job; Job* p = &job; p->run(y);",
            "struct Job { virtual void run(float* y) { fill<<<1, 64>>>(y, 64); } };",
            MAIN_LINE,
            "virtual",
        ),
        (
            "clear<0><<<1, 32>>>(y);",
            f"{CLEAR} template __global__ void clear<1>(float*);",
            3,
            "clear is compiled but not audited",
        ),
    ],
)
def test_every_omitted_launch_is_a_gap(
    audit_program, body, definitions, expected_line, expected_text
):
    audit = audit_program(f"fill<<<1, 32>>>(y, 32); {body}", definitions)
    (gap,) = audit.gaps
    assert gap.line == expected_line and expected_text in gap.message
    assert audit.verdict == "UNKNOWN"


def test_launches_beyond_the_limit_are_a_gap(audit_program, monkeypatch):
    monkeypatch.setattr(launch_coverage, "MAX_LAUNCHES_PER_LINE", 2)
    audit = audit_program("for (int n = 1; n <= 5; n++) fill<<<1, 32>>>(y, n);")
    assert len(audit.kernels) == 2 and "3 of the 5 distinct launches" in audit.gaps[0].message


def test_launches_that_the_user_excludes_are_not_gaps(audit_program):
    body = (
        "fill<<<1, 32>>>(y, 32);\ncudaLaunchConfig_t c = {}; cudaLaunchKernelEx(&c, clear<0>, y);"
    )
    for flags in ({"kernel": "fill"}, {"instance": str(MAIN_LINE)}):
        audit = audit_program(body, CLEAR, **flags)
        assert (summarize_launches(audit), audit.verdict) == ([OK], "PASS")


@pytest.mark.parametrize("instance", ["unused", "99", "absent"])
def test_unmatched_instance_is_refused_with_the_choices(audit_program, instance):
    with pytest.raises(layouts.LayoutError, match=f"choose from: main, {MAIN_LINE}$"):
        audit_program("fill<<<1, 32>>>(y, 32);", "void unused() {}", instance=instance)


def test_kernels_of_an_included_file_are_audited_or_are_gaps(audit_program, tmp_path):
    (tmp_path / "library.h").write_text(
        f"{CLEAR}\ninline void run_clear(float* y) {{ clear<1><<<1, 32>>>(y); }}"
    )
    program = "fill<<<1, 32>>>(y, 32); run_clear(y);", '#include "library.h"'
    assert sorted(summarize_launches(audit_program(*program))) == [(32, 1, "failed"), OK]
    (gap,) = audit_program(*program, block=32, param=["y=f32[32]", 32]).gaps
    assert "clear is compiled but not audited" in gap.message


def test_source_reader_receives_the_macros_of_an_options_file(audit_program, tmp_path):
    (tmp_path / "options").write_text("--define-macro WIDTH=(2*32)")
    default = "#ifndef WIDTH\n#define WIDTH 32\n#endif"
    audit = audit_program("fill<<<1, WIDTH>>>(y, 64);", default, ["-optf", f"{tmp_path}/options"])
    assert summarize_launches(audit) == [OVERRUN]
