"""Tests of claims on PTX fragments short enough to verify by hand."""

import re

import pytest

import layouts
from tests.support.ptx_fragments import (
    BAR_SYNC,
    FIRST_BODY_LINE,
    LOAD_OTHER_WARP,
    STORE_OUTPUT,
    STORE_SHARED,
    audit_lines,
    list_errors,
)

LOAD_NEIGHBOR = "xor.b64 %i, %g, 4; ld.global.u32 %j, [%i];"
WARP_SUM = "mov.b32 %u, %v;" + "".join(
    f"shfl.sync.bfly.b32 %j, %u, {step}, 31, -1; add.f32 %u, %u, %j;" for step in (1, 2, 4, 8, 16)
)
MATRIX_LAUNCH = {"param": ["X=f32[4,32]", "Y=f32[4,32]"]}
F16_LAUNCH = {"param": ["X=f16[256]", "Y=f16[256]"]}
MASKED_EXP = "setp.lt.u32 %q, %t, 999; selp.f32 %j, 0fFF800000, %j, %q; ex2.approx.f32 %j, %j;"


def verify_claim(tmp_path, lines, claim, **launch):
    """Audit `lines` and return the status, mismatch count and first mismatch of `claim`."""
    (result,) = audit_lines(tmp_path, [*lines, STORE_OUTPUT], expect=claim, **launch).claims
    return result.status, result.mismatches, result.first


PASSED, UNKNOWN = ("passed", 0, None), ("unknown", 0, None)
ALL_MISMATCHED = "failed", 128, (0,)


@pytest.mark.parametrize(
    ("lines", "claim", "launch", "expected"),
    [
        (["mov.b32 %u, %v;"], "Y[i] = X[i]", {}, PASSED),
        (["mov.b32 %u, %v;"], "Y[i] = X[i // 2 * 2 /* even */ + i % 2]", {}, PASSED),
        ([STORE_SHARED, BAR_SYNC, LOAD_OTHER_WARP], "Y[i] = X[i ^ 32]", {}, PASSED),
        (
            [STORE_SHARED, BAR_SYNC, LOAD_OTHER_WARP],
            "Y[i] = X[(i + 32) % 64]",
            {},
            ("failed", 64, (64,)),
        ),
        (
            [("mul.f32 %u, %v, 0f40400000; div.rn.f32 %u, %u, 0f40000000;")],
            "Y[i] = 1.5 * X[i]",
            {},
            PASSED,
        ),
        (["cvt.rn.f16.f32 %j, %v; cvt.f32.f16 %u, %j;"], "Y[i] = X[i]", {}, PASSED),
        (["add.f32 %u, %v, %v;"], "Y[i] = 2 * X[i]", {}, PASSED),
        (["ld.global.u32 %j, [%g]; add.f32 %u, %v, %j;"], "Y[i] = X[i]", {}, ALL_MISMATCHED),
        (["add.f32 %u, %v, 0f3F800000;"], "Y[i] = X[i]", {}, ALL_MISMATCHED),
        (["add.f32 %u, %v, 0f3F800000;"], "Y[i] = X[i] + 1", {}, PASSED),
        (["mov.b32 %u, %v;"], "Y[i] = X[i] + 1", {}, ALL_MISMATCHED),
        (["mul.f32 %u, %v, 0f00000000;"], "Y[i] = X[i]", {}, ALL_MISMATCHED),
        ([LOAD_NEIGHBOR, "fma.rn.f32 %u, %v, %j, %v;"], "Y[i] = X[i] * X[i^1] + X[i]", {}, PASSED),
        (
            [LOAD_NEIGHBOR, "fma.rn.f32 %u, %v, %j, %v;"],
            "Y[i] = X[i] * X[i^1] + X[i^1]",
            {},
            ALL_MISMATCHED,
        ),
        ([LOAD_NEIGHBOR, "fma.rn.f32 %u, %v, %j, %v;"], "Y[i] <- X[i], X[i^1]", {}, PASSED),
        ([LOAD_NEIGHBOR, "max.f32 %u, %v, %j;"], "Y[i] = X[i] + X[i^1]", {}, UNKNOWN),
        ([LOAD_NEIGHBOR, "max.f32 %u, %v, %j;"], "Y[i] = X[i]", {}, ALL_MISMATCHED),
        ([LOAD_NEIGHBOR, "max.f32 %u, %v, %j;"], "Y[i] <- X[i]", {}, ALL_MISMATCHED),
        ([LOAD_NEIGHBOR, MASKED_EXP, "fma.rn.f32 %u, %j, %j, %v;"], "Y[i] = X[i]", {}, PASSED),
        ([WARP_SUM], "Y[r,c] = X[r,j]", MATRIX_LAUNCH, PASSED),
        ([WARP_SUM], "Y[r,c] <- X[r,j]", MATRIX_LAUNCH, PASSED),
        # The missing terms are in the middle of the row, so an interval check would pass.
        (
            [WARP_SUM.replace("%u, 4,", "%u, 2,")],
            "Y[r,c] <- X[r,j]",
            MATRIX_LAUNCH,
            ("failed", 128, (0, 0)),
        ),
        (["prmt.b32 %u, %v, %v, 0x1032;"], "Y[i] = X[i ^ 1]", F16_LAUNCH, PASSED),
        (["prmt.b32 %u, %v, %v, 0x2310;"], "Y[i] = X[i]", F16_LAUNCH, ("failed", 128, (1,))),
        (["frobnicate.b32 %u, %v;"], "Y[i] = X[i]", {}, UNKNOWN),
        (
            [("setp.gt.u32 %q, %t, 99; @%q ret; mov.b32 %u, %v;")],
            "Y[i] = X[i]",
            {},
            ("failed", 28, (100,)),
        ),
        (["setp.gt.u32 %q, %v, 9; @%q ret; mov.b32 %u, %v;"], "Y[i] = X[i]", {}, UNKNOWN),
        ([STORE_SHARED, LOAD_OTHER_WARP], "Y[i] = X[i ^ 32]", {}, UNKNOWN),
        (["red.global.add.f32 [%o], %v; ret;"], "Y[0] = X[j]", {}, PASSED),
        (["mov.b32 %u, %v;"], {"Y": lambda i: ("X", i)}, {}, PASSED),
        (["mov.b32 %u, %v;"], {"Y": lambda i: ("X", min(i, 120))}, {}, ("failed", 7, (121,))),
        (
            [LOAD_NEIGHBOR, "fma.rn.f32 %u, %v, %j, %v;"],
            {"Y": lambda i: [(("X", i), ("X", i ^ 1)), ("X", i)]},
            {},
            PASSED,
        ),
    ],
)
def test_claim_yields_expected_verdict(tmp_path, lines, claim, launch, expected):
    assert verify_claim(tmp_path, lines, claim, **launch) == expected


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (
            {"expect": "C[i] = X[i]"},
            r"no kernel has a tensor C; the tensors are X\[128\], Y\[128\]",
        ),
        ({"expect": "Y[i] = A[i]"}, r"no tensor A; it has X\[128\], Y\[128\]"),
        ({"expect": "Y[i,j] = X[i]"}, "takes 1 indices, not 2"),
        ({"expect": "Y[2*i] = X[i]"}, "must be a distinct variable"),
        ({"expect": "Y[i] = X[i+j]"}, "the range of j is unknown"),
        ({"expect": "Y[i] = exp(X[i])"}, "has invalid syntax"),
        ({"expect": "Y[i] = X[i +]"}, "'i \\+' of X.* is not an integer expression"),
        ({"expect": "Y[i] = X[1/i]"}, "division by zero"),
        ({"expect": "Y[i] = X[i] + 2 * X[ i ] + 1 + 1"}, r"X\[i\] is added 2 times"),
        ({"expect": "Y"}, "is not a claim"),
        ({"expect": {"Y": lambda i: i}}, "callback returned 0"),
        ({"follow": "X[128]"}, r"no element \(128,\)"),
        ({"follow": "X"}, "not a tensor element"),
    ],
)
def test_invalid_claim_or_query_raises(tmp_path, options, expected_message):
    with pytest.raises(layouts.LayoutError, match=expected_message):
        audit_lines(tmp_path, ["mov.b32 %u, %v;", STORE_OUTPUT], **options)


def test_claim_over_budget_checks_sample_and_adds_note(tmp_path, monkeypatch):
    lines = ["mad.wide.u32 %g, %c, 512, %g; mad.wide.u32 %h, %c, 512, %h; ld.global.u32 %u, [%g];"]
    launch = {"param": ["X=f32[40,128]", "Y=f32[40,128]"], "grid": 40, "expect": "Y[b,i] = X[b,i]"}
    monkeypatch.setattr("layouts.core.limits.MAX_PROVENANCE_STEPS", 200)
    (sampled,) = audit_lines(tmp_path, [*lines, STORE_OUTPUT], **launch).claims
    assert sampled.status == "unknown" and 256 <= sampled.cells < sampled.total == 5120
    assert "of 40 blocks" in sampled.notes[0]
    (exhaustive,) = audit_lines(tmp_path, [*lines, STORE_OUTPUT], blocks="all", **launch).claims
    assert (exhaustive.cells, exhaustive.status) == (5120, "passed")


def test_duplicated_term_is_attributed_to_sum(tmp_path):
    lines = [WARP_SUM.replace("bfly", "up").replace("31, -1", "0, -1"), STORE_OUTPUT]
    kernel = audit_lines(tmp_path, lines, expect="Y[r,c] = X[r,j]", **MATRIX_LAUNCH)
    assert list_errors(kernel) == [("mismatch", 0)]


def build_two_tile_copy(first_mask, second_mask):
    """Return PTX lines that copy X to Y through two shared tiles.

    Each thread reads the tiles at its own address XOR `first_mask` and `second_mask`.
    """
    return [
        STORE_SHARED,
        BAR_SYNC,
        f"xor.b32 %i, %s, {first_mask}; ld.shared.u32 %j, [%i];",
        "st.shared.u32 [%s+1024], %j;",
        BAR_SYNC,
        f"xor.b32 %i, %s, {second_mask}; ld.shared.u32 %u, [%i+1024];",
        STORE_OUTPUT,
    ]


def test_mismatch_reports_layouts_of_faulty_tile(tmp_path):
    (finding,) = audit_lines(tmp_path, build_two_tile_copy(0, 4), expect="Y[i] = X[i]").findings
    assert finding.line - FIRST_BODY_LINE == 5
    write_layout, read_layout = (
        layouts.evaluate(finding.witness[key]) for key in ("written", "read")
    )
    assert [(write_layout(i), read_layout(i)) for i in range(128)] == [
        (i, i ^ 1) for i in range(128)
    ]


def get_labels(finding):
    """Return the labels of `finding`, by index of their line in the kernel's body."""
    return {label.line - FIRST_BODY_LINE: label.message for label in finding.related}


def test_mismatch_labels_writer_and_reader_once(tmp_path):
    (finding,) = audit_lines(tmp_path, build_two_tile_copy(0, 4), expect="Y[i] = X[i]").findings
    labels = get_labels(finding)
    assert finding.message == "Y[0] is computed from X[1] instead of X[0]"
    assert len(labels) == len(finding.related)
    assert labels[3].startswith("writes X[1] to ") and labels[3].endswith("(layout 128:1)")
    assert labels[5].endswith(f"expecting X[0] (layout {finding.read})")
    assert f"on line {FIRST_BODY_LINE + 3} with {finding.read}" in finding.fix


def test_mismatch_labels_writer_and_reader_on_one_line(tmp_path):
    lines = [" ".join(build_two_tile_copy(0, 4))]
    (finding,) = audit_lines(tmp_path, lines, expect="Y[i] = X[i]").findings
    assert re.fullmatch(r"writes X\[1\] .*; reads .*, expecting X\[0\] .*", get_labels(finding)[0])


def test_mismatch_is_attributed_to_last_use_of_expected_element(tmp_path):
    lines = build_two_tile_copy(0, 0)
    lines[2] = "and.b32 %i, %s, -5; ld.shared.u32 %j, [%i];"  # drops every odd element
    assert list_errors(audit_lines(tmp_path, lines, expect="Y[i] = X[i]")) == [("mismatch", 2)]
    lines = ["and.b64 %i, %g, -5; ld.global.u32 %v, [%i];", *build_two_tile_copy(0, 0)]
    finding = audit_lines(tmp_path, lines, expect="Y[i] = X[i]").findings[0]
    assert finding.line == FIRST_BODY_LINE
    assert get_labels(finding)[7] == "stores to Y[1]; check this index too"


def test_permuted_products_are_attributed_to_store(tmp_path):
    lines = ["ld.global.u32 %j, [%g+512]; mul.f32 %u, %v, %j;", "xor.b64 %h, %h, 4;", STORE_OUTPUT]
    tensors = {"param": ["X=f32[2,128]", "Y=f32[128]"]}
    (finding,) = audit_lines(tmp_path, lines, expect="Y[i] = X[0,i] * X[1,i]", **tensors).findings
    assert finding.line - FIRST_BODY_LINE == 2
    assert finding.message == "Y[0] has the value that belongs in Y[1]"


def test_extraneous_element_is_attributed_to_load(tmp_path):
    lines = [
        "ld.global.u32 %v, [%g+512];",
        STORE_SHARED,
        BAR_SYNC,
        LOAD_OTHER_WARP,
        "ex2.approx.f32 %u, %u;",
        STORE_OUTPUT,
    ]
    tensors = {"param": ["X=f32[2,128]", "Y=f32[128]"]}
    assert list_errors(audit_lines(tmp_path, lines, expect="Y[i] <- X[0,i^32]", **tensors)) == [
        ("mismatch", 0)
    ]
    assert list_errors(audit_lines(tmp_path, lines, expect="Y[i] <- X[1,i]", **tensors)) == [
        ("mismatch", 3)
    ]


def test_noninjective_layout_is_not_suggested_for_write(tmp_path):
    lines = [STORE_SHARED, BAR_SYNC, "and.b32 %i, %s, -5; ld.shared.u32 %u, [%i];", STORE_OUTPUT]
    (finding,) = audit_lines(tmp_path, lines, expect="Y[i] = X[i]").findings
    assert finding.fix.startswith(f"read X[0..127] on line {finding.line} with layout 128:1")
    assert "write" not in finding.fix


def test_swizzle_is_inferred_for_tile_starting_mid_period(tmp_path):
    swizzle_ptx = "shr.u32 %j, {0}, 3; and.b32 %j, %j, 112; xor.b32 {0}, {0}, %j;"
    lines = [
        f"add.u32 %i, %s, 128; {swizzle_ptx.format('%i')} st.shared.u32 [%i], %v;",
        BAR_SYNC,
        f"xor.b32 %i, %s, 32; add.u32 %i, %i, 128; {swizzle_ptx.format('%i')}",
        "ld.shared.u32 %u, [%i];",
        STORE_OUTPUT,
    ]
    (finding,) = audit_lines(tmp_path, lines, expect="Y[r,c] = X[r,c]", **MATRIX_LAUNCH).findings
    assert finding.witness["written"] == "Sw<3,2,3> o 32 o (4,32):(32,1)"
