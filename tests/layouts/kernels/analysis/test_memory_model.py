"""Memory-model rules on a few lines of PTX. The expected results follow from the PTX manual."""

import pytest

import layouts

# %t is the thread index, %v is X[%t], and %z and %z2 are true in threads 0 and 32.
PROLOGUE = """.version 8.7
.target sm_90a
.address_size 64
.visible .entry kernel(.param .u64 input, .param .u64 output) {
.reg .pred %z, %z2, %q; .reg .b32 %t, %b, %e, %i, %j, %u, %v; .reg .b64 %p, %o, %a;
.shared .align 16 .b8 tile[512]; .shared .align 8 .b8 barrier[8];
ld.param.u64 %p, [input]; ld.param.u64 %o, [output]; mov.u32 %t, %tid.x; mov.u32 %b, tile;
mad.wide.u32 %a, %t, 4, %p; ld.global.u32 %v, [%a]; setp.eq.u32 %z, %t, 0; setp.eq.u32 %z2, %t, 32;
"""
FIRST_LINE = PROLOGUE.count("\n") + 1
STORE_OUTPUT = "mad.wide.u32 %a, %t, 4, %o; st.global.u32 [%a], %u;"


def audit_lines(directory, lines, output_size=128, **flags):
    """Return the audited kernel of 128 threads whose body is `lines`."""
    (path := directory / "kernel.ptx").write_text(PROLOGUE + "\n".join(lines) + "\nret; }")
    parameters = ["X=f32[128]", f"Y=f32[{output_size}]"]
    return layouts.audit(path, block=128, param=parameters, **flags).kernels[0]


def get_errors(kernel):
    return [finding for finding in kernel.findings if finding.severity == "error"]


@pytest.mark.parametrize(("space", "address"), [("shared", "tile"), ("global", "%o")])
@pytest.mark.parametrize(
    ("store", "load"),
    [
        ("release.cta", "acquire.cta"),
        ("relaxed.cta", "acquire.cta"),
        ("release.cta", "relaxed.cta"),
    ],
)
def test_strong_accesses_to_one_flag_do_not_race(tmp_path, space, address, store, load):
    """Two morally strong accesses are no data race. Two weak accesses are one."""
    strong_lines = [
        f"@%z st.{store}.{space}.u32 [{address}], 1;",
        f"@%z2 ld.{load}.{space}.u32 %u, [{address}];",
    ]
    kernel = audit_lines(tmp_path, strong_lines)
    assert not get_errors(kernel) and kernel.checks["race"] == "passed"

    weak_lines = [line.replace(store, "weak").replace(load, "weak") for line in strong_lines]
    (finding,) = get_errors(audit_lines(tmp_path, weak_lines))
    assert (finding.code, finding.space, finding.threads) == ("race", space, [0, 32])
    assert {finding.line, finding.related[0].line} == {FIRST_LINE, FIRST_LINE + 1}


@pytest.mark.parametrize(
    ("fence", "semantics", "is_ordered"),
    [("", "release", True), ("fence.acq_rel.cta;", "relaxed", True), ("", "relaxed", False)],
)
def test_relaxed_arrive_releases_only_fenced_writes(tmp_path, fence, semantics, is_ordered):
    lines = [
        "@%z mbarrier.init.shared.b64 [barrier], 128; bar.sync 0;",
        "mad.lo.u32 %e, %t, 4, %b; st.shared.u32 [%e], %v;",
        f"{fence} mbarrier.arrive.{semantics}.cta.shared.b64 _, [barrier];",
        "spin: mbarrier.try_wait.parity.shared.b64 %q, [barrier], 0; @!%q bra spin;",
        "xor.b32 %i, %t, 32; mad.lo.u32 %e, %i, 4, %b; ld.shared.u32 %u, [%e];",
        STORE_OUTPUT,
    ]
    kernel = audit_lines(tmp_path, lines)
    assert kernel.checks["race"] == ("passed" if is_ordered else "failed")
    if not is_ordered:
        (finding,) = get_errors(kernel)
        assert (finding.code, finding.line) == ("race", FIRST_LINE + 4)
        assert finding.related[0].line == FIRST_LINE + 1
        assert finding.threads[0] ^ finding.threads[1] == 32


@pytest.mark.parametrize("element_count", [509, 510, 511, 512])
def test_vector_store_that_straddles_tensor_end_is_out_of_bounds(tmp_path, element_count):
    """Thread 127 stores elements 508 to 511, so its first byte is always in bounds."""
    lines = ["mad.wide.u32 %a, %t, 16, %o;", "st.global.v4.u32 [%a], {%v,%v,%v,%v};"]
    kernel = audit_lines(tmp_path, lines, output_size=element_count)
    assert kernel.checks["out-of-bounds"] == ("passed" if element_count == 512 else "failed")
    if element_count < 512:
        (finding,) = get_errors(kernel)
        assert (finding.code, finding.line, finding.thread) == (
            "out-of-bounds",
            FIRST_LINE + 1,
            127,
        )
        assert finding.tensor == "Y" and element_count <= finding.coordinate[0] < 512


@pytest.mark.parametrize("word_index", [3, 4, 5, 7, 8])
@pytest.mark.parametrize("is_vector_first", [True, False])
def test_accesses_of_different_widths_race_where_they_overlap(
    tmp_path, word_index, is_vector_first
):
    """One thread stores words 4 to 7 as a vector, and a thread of another warp stores one word."""
    stores = [
        "st.shared.v4.u32 [tile+16], {%v,%v,%v,%v};",
        f"st.shared.u32 [tile+{4 * word_index}], %v;",
    ]
    first_store, second_store = stores if is_vector_first else reversed(stores)
    kernel = audit_lines(tmp_path, [f"@%z {first_store}", f"@%z2 {second_store}"])
    assert kernel.checks["race"] == ("failed" if 4 <= word_index <= 7 else "passed")
    if 4 <= word_index <= 7:
        (finding,) = get_errors(kernel)
        assert (finding.code, finding.line, finding.threads) == ("race", FIRST_LINE + 1, [0, 32])
        assert finding.cells == [[0, word_index, 0, 32]]


@pytest.mark.parametrize(
    ("opcode", "claim", "expected_status"),
    [
        ("mul.f32", "Y[i] = X[i] * X[i^1]", "passed"),
        ("div.rn.f32", "Y[i] = X[i] * X[i^1]", "unknown"),
        ("div.rn.f32", "Y[i] <- X[i], X[i^1]", "passed"),
    ],
)
def test_quotient_does_not_satisfy_product_claim(tmp_path, opcode, claim, expected_status):
    lines = [
        "xor.b32 %i, %t, 1; mad.wide.u32 %a, %i, 4, %p; ld.global.u32 %j, [%a];",
        f"{opcode} %u, %v, %j;",
        STORE_OUTPUT,
    ]
    (result,) = audit_lines(tmp_path, lines, expect=claim).claims
    assert result.status == expected_status


@pytest.mark.parametrize(
    ("address", "index", "expected_status"),
    [
        ("tile+4", 127, "passed"),
        ("tile+4", 128, "failed"),
        ("%e", 127, "unknown"),
        ("%e", 128, "unknown"),
    ],
)
def test_store_to_unknown_address_invalidates_shared_values(
    tmp_path, address, index, expected_status
):
    """`%e` depends on data, so a store to it may overwrite the index in the first word."""
    lines = [
        f"@%z st.shared.u32 [tile], {index}; bar.sync 0;",
        f"and.b32 %j, %v, 60; add.u32 %e, %b, %j; @%z st.shared.u32 [{address}], %v; bar.sync 0;",
        "ld.shared.u32 %i, [tile]; mad.wide.u32 %a, %i, 4, %p;",
        "ld.global.u32 %u, [%a];",
        STORE_OUTPUT,
    ]
    kernel, load_line = audit_lines(tmp_path, lines), FIRST_LINE + 3
    (load,) = (access for access in kernel.accesses if access.line == load_line)
    has_gap = any(gap.line == load_line and "out-of-bounds" in gap.checks for gap in kernel.gaps)
    assert kernel.checks["out-of-bounds"] == expected_status
    assert has_gap == (load.status == "data-dependent") == (expected_status == "unknown")
    errors = [(finding.code, finding.line) for finding in get_errors(kernel)]
    assert errors == ([("out-of-bounds", load_line)] if expected_status == "failed" else [])
