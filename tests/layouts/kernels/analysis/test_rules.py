"""Tests of each correctness rule on a few lines of PTX, against the PTX manual."""

import pytest

import layouts
from layouts.render.text.audit_text import format_audit_verdict
from tests.support.ptx_fragments import (
    ARRIVE,
    BAR_SYNC,
    BULK_LOAD,
    BULK_STORE,
    BULK_WAIT,
    CLUSTER_SYNC,
    CP_ASYNC,
    FIRST_BODY_LINE,
    GATHER,
    LOAD_OTHER_WARP,
    MBARRIER_INIT,
    MMA_SETUP,
    MULTICAST_COMMIT,
    PROXY_FENCE,
    REMOTE_ARRIVE,
    REMOTE_LOAD,
    SHUFFLE,
    STORE_OUTPUT,
    STORE_SHARED,
    TMEM_ALLOC,
    TMEM_DEALLOC,
    TMEM_LOAD,
    UMMA,
    UMMA_COMMIT,
    WGMMA,
    WGMMA_FENCE,
    WGMMA_WAIT,
    audit_lines,
    format_spin_wait,
    list_errors,
)


def make_rule_case(name, lines, edit_index, faulty_line, code, error_index, **launch):
    """Return a test case in which `lines` is a correct kernel body.

    Replacing `lines[edit_index]` with `faulty_line` must yield the finding `code` at
    `lines[error_index]`.
    """
    return pytest.param(lines, edit_index, faulty_line, (code, error_index), launch, id=name)


TRY_WAIT = "mbarrier.try_wait.parity.shared.b64 %k, [gate], 0;"
UMMA_LINES = [
    MBARRIER_INIT.format(1),
    MMA_SETUP,
    TMEM_ALLOC,
    UMMA,
    UMMA_COMMIT + format_spin_wait(),
    TMEM_LOAD.format(0),
    STORE_OUTPUT,
    BAR_SYNC,
    TMEM_DEALLOC,
]
RULE_CASES = [
    make_rule_case(
        "barrier before read", [STORE_SHARED, BAR_SYNC, LOAD_OTHER_WARP], 1, "", "race", 2
    ),
    make_rule_case(
        "barrier before write",
        [STORE_SHARED, BAR_SYNC, LOAD_OTHER_WARP, BAR_SYNC, STORE_SHARED],
        3,
        "",
        "race",
        4,
    ),
    make_rule_case(
        "syncwarp before read",
        [STORE_SHARED, "bar.warp.sync -1;", "ld.shared.u32 %u, [%y];"],
        1,
        "",
        "race",
        2,
    ),
    make_rule_case(
        "syncwarp before write",
        [STORE_SHARED, BAR_SYNC, "ld.shared.u32 %u, [%y];", "bar.warp.sync -1;", STORE_SHARED],
        3,
        "",
        "race",
        4,
    ),
    *(
        make_rule_case(
            f"syncwarp before {name}",
            [MBARRIER_INIT.format(1) + "ld.shared.u32 %u, [%y];", "bar.warp.sync -1;", instruction],
            1,
            "",
            "race",
            2,
            block=32,
        )
        for name, instruction in (("cp.async", CP_ASYNC), ("bulk copy", BULK_LOAD.format(512)))
    ),
    make_rule_case(
        "syncwarp across warps",
        [STORE_SHARED, BAR_SYNC, LOAD_OTHER_WARP],
        1,
        "bar.warp.sync -1;",
        "race",
        2,
    ),
    make_rule_case(
        "shuffle instead of syncwarp",
        [STORE_SHARED, "bar.warp.sync -1;", "ld.shared.u32 %u, [%y];"],
        1,
        "shfl.sync.bfly.b32 %j, %t, 1, 31, -1;",
        "race",
        2,
    ),
    make_rule_case(
        "same-value writes", ["st.shared.u32 [tile], 7;"], 0, "st.shared.u32 [tile], %t;", "race", 0
    ),
    make_rule_case(
        "same-element writes",
        [("ld.global.u32 %u, [%p]; st.shared.u32 [tile], %u;")],
        0,
        "st.shared.u32 [tile], %v;",
        "race",
        0,
    ),
    make_rule_case(
        "atomics", ["red.global.add.u32 [%o], %v;"], 0, "st.global.u32 [%o], %v;", "race", 0
    ),
    make_rule_case(
        "writes from two CTAs",
        [("setp.eq.u32 %q, %c, 0; @%q st.global.u32 [%h], %c;")],
        0,
        "st.global.u32 [%h], %c;",
        "race",
        0,
        grid=2,
    ),
    make_rule_case(
        "cp.async wait_group count",
        [CP_ASYNC, "cp.async.wait_group 0;", BAR_SYNC, LOAD_OTHER_WARP],
        1,
        "cp.async.wait_group 1;",
        "race",
        3,
    ),
    make_rule_case(
        "cp.async wait is per thread",
        [CP_ASYNC, "cp.async.wait_all;", BAR_SYNC, LOAD_OTHER_WARP],
        2,
        "",
        "race",
        3,
    ),
    make_rule_case(
        "mbarrier wait",
        [MBARRIER_INIT.format(128), STORE_SHARED, ARRIVE, format_spin_wait(), LOAD_OTHER_WARP],
        3,
        "",
        "race",
        4,
    ),
    make_rule_case(
        "mbarrier phase parity",
        [MBARRIER_INIT.format(128), STORE_SHARED, ARRIVE, format_spin_wait(), LOAD_OTHER_WARP],
        3,
        format_spin_wait(1),
        "deadlock",
        3,
    ),
    make_rule_case(
        "try_wait without loop",
        [
            MBARRIER_INIT.format(128),
            STORE_SHARED,
            ARRIVE,
            TRY_WAIT,
            format_spin_wait(),
            LOAD_OTHER_WARP,
        ],
        4,
        "",
        "race",
        5,
    ),
    make_rule_case(
        "barrier after mbarrier init",
        [MBARRIER_INIT.format(128), ARRIVE],
        0,
        MBARRIER_INIT.format(128)[:-11],
        "race",
        1,
    ),
    make_rule_case(
        "tx_count too small",
        [MBARRIER_INIT.format(1), BULK_LOAD.format(512), format_spin_wait(), LOAD_OTHER_WARP],
        1,
        BULK_LOAD.format(0),
        "race",
        3,
    ),
    make_rule_case(
        "proxy fence", [STORE_SHARED, PROXY_FENCE, BAR_SYNC, BULK_STORE], 1, "", "race", 3
    ),
    make_rule_case(
        "proxy fence before write",
        [STORE_SHARED, PROXY_FENCE, BAR_SYNC, BULK_STORE],
        0,
        PROXY_FENCE + STORE_SHARED + BAR_SYNC + BULK_STORE + "ret;",
        "race",
        0,
    ),
    make_rule_case(
        "bulk store source",
        [
            STORE_SHARED,
            PROXY_FENCE + BAR_SYNC,
            BULK_STORE,
            BULK_WAIT.format(".read"),
            BAR_SYNC,
            STORE_SHARED,
        ],
        3,
        "",
        "race",
        5,
    ),
    make_rule_case(
        "bulk store destination",
        [
            STORE_SHARED,
            PROXY_FENCE + BAR_SYNC,
            BULK_STORE,
            BULK_WAIT.format(""),
            BAR_SYNC,
            "ld.global.u32 %u, [%h];",
        ],
        3,
        BULK_WAIT.format(".read"),
        "race",
        5,
    ),
    make_rule_case(
        "wgmma accumulator",
        [MMA_SETUP, WGMMA_FENCE, WGMMA, WGMMA_WAIT.format(0), STORE_OUTPUT],
        3,
        WGMMA_WAIT.format(1),
        "race",
        4,
    ),
    make_rule_case(
        "wgmma fence", [MMA_SETUP, WGMMA_FENCE, WGMMA, WGMMA_WAIT.format(0)], 1, "", "race", 2
    ),
    make_rule_case(
        "wgmma operand",
        [MMA_SETUP, WGMMA_FENCE, WGMMA, WGMMA_WAIT.format(0), STORE_SHARED],
        3,
        "",
        "race",
        4,
    ),
    make_rule_case(
        "cluster barrier",
        [STORE_SHARED, CLUSTER_SYNC, REMOTE_LOAD, CLUSTER_SYNC],
        1,
        BAR_SYNC,
        "race",
        2,
        cluster=2,
    ),
    make_rule_case(
        "CTA exit before remote load",
        [STORE_SHARED, CLUSTER_SYNC, REMOTE_LOAD, CLUSTER_SYNC],
        3,
        "",
        "race",
        2,
        cluster=2,
    ),
    *(
        make_rule_case(
            f"CTA exit before remote arrive{qualifier}",
            [
                MBARRIER_INIT.format(128),
                CLUSTER_SYNC,
                REMOTE_ARRIVE.format(qualifier),
                format_spin_wait(),
            ],
            3,
            "",
            "race",
            2,
            cluster=2,
        )
        for qualifier in ("", ".relaxed.cluster")
    ),
    make_rule_case("tcgen05 commit", UMMA_LINES, 4, BAR_SYNC, "race", 5),
    make_rule_case(
        "CTA exit before multicast commit",
        [
            MBARRIER_INIT.format(2) + CLUSTER_SYNC,
            MMA_SETUP,
            TMEM_ALLOC,
            UMMA,
            MULTICAST_COMMIT,
            format_spin_wait(),
        ],
        5,
        "",
        "race",
        4,
        cluster=2,
    ),
    make_rule_case("tensor memory dealloc", UMMA_LINES, 7, "", "race", 8),
    make_rule_case(
        "arrival count",
        [MBARRIER_INIT.format(128), ARRIVE, format_spin_wait()],
        0,
        MBARRIER_INIT.format(160),
        "deadlock",
        2,
    ),
    make_rule_case(
        "tx_count too large",
        [MBARRIER_INIT.format(1), BULK_LOAD.format(512), format_spin_wait()],
        1,
        BULK_LOAD.format(528),
        "deadlock",
        2,
    ),
    make_rule_case(
        "uninitialized mbarrier",
        [MBARRIER_INIT.format(128), ARRIVE, format_spin_wait()],
        0,
        "",
        "deadlock",
        2,
    ),
    make_rule_case(
        "shuffle member mask",
        [f"@%z {SHUFFLE.format(1)}", BAR_SYNC],
        0,
        f"@%z {SHUFFLE.format(-1)}",
        "deadlock",
        0,
    ),
    make_rule_case(
        "divergence", ["bar.sync 1;", "bar.sync 2;"], 0, "@%w bar.sync 1;", "deadlock", 0
    ),
    make_rule_case(
        "tensor overrun",
        ["st.global.u32 [%h], %v;"],
        0,
        "st.global.u32 [%h+4], %v;",
        "out-of-bounds",
        0,
    ),
    make_rule_case(
        "tensor underrun",
        ["ld.global.u32 %u, [%g];"],
        0,
        "ld.global.u32 %u, [%g+-4];",
        "out-of-bounds",
        0,
    ),
    make_rule_case(
        "static shared array",
        ["st.shared.u32 [%s+3584], 0;"],
        0,
        "st.shared.u32 [%s+3588], 0;",
        "out-of-bounds",
        0,
    ),
    make_rule_case(
        "dynamic shared size",
        ["st.shared.u32 [rest+60], 0;"],
        0,
        "st.shared.u32 [rest+64], 0;",
        "out-of-bounds",
        0,
        shared=64,
    ),
    make_rule_case(
        "local memory",
        ["st.local.u32 [depot+12], 0;"],
        0,
        "st.local.u32 [depot+16], 0;",
        "out-of-bounds",
        0,
    ),
    make_rule_case(
        "tensor memory columns",
        [TMEM_ALLOC, TMEM_LOAD.format(31)],
        1,
        TMEM_LOAD.format(32),
        "out-of-bounds",
        1,
    ),
    make_rule_case(
        "last CTA",
        ["setp.eq.u32 %q, %c, 99;", "@%q st.global.u32 [%h], 0;"],
        1,
        "@%q st.global.u32 [%h+4], 0;",
        "out-of-bounds",
        1,
        grid=100,
    ),
    make_rule_case(
        "alignment",
        ["@%z ld.global.v2.u32 {%u,%j}, [%p+8];"],
        0,
        "@%z ld.global.v2.u32 {%u,%j}, [%p+4];",
        "misaligned",
        0,
    ),
    make_rule_case(
        "uninitialized read",
        [STORE_SHARED, BAR_SYNC, LOAD_OTHER_WARP, STORE_OUTPUT],
        0,
        "@%w " + STORE_SHARED,
        "uninitialised",
        2,
    ),
    make_rule_case(
        "dead uninitialized read",
        [LOAD_OTHER_WARP, "mov.u32 %u, 1;", STORE_OUTPUT],
        1,
        "add.u32 %u, %u, 1;",
        "uninitialised",
        0,
    ),
    make_rule_case(
        "uninitialized tensor memory", UMMA_LINES, 5, TMEM_LOAD.format(8), "uninitialised", 5
    ),
]


@pytest.mark.parametrize(("lines", "edit_index", "faulty_line", "expected", "launch"), RULE_CASES)
def test_correct_kernel_passes_and_faulty_kernel_is_reported(
    tmp_path, lines, edit_index, faulty_line, expected, launch
):
    correct = audit_lines(tmp_path, lines, **launch)
    assert (list_errors(correct), set(correct.checks.values())) == ([], {"passed"})
    faulty = audit_lines(
        tmp_path, [*lines[:edit_index], faulty_line, *lines[edit_index + 1 :]], **launch
    )
    assert expected in list_errors(faulty)
    (finding,) = (finding for finding in faulty.findings if finding.code == expected[0])
    assert len(finding.message) < 100 and finding.fix
    assert finding.span in [label.span for label in finding.related]


def test_single_lane_arrival_releases_warp_reads_only(tmp_path):
    lines = [
        MBARRIER_INIT.format(1),
        STORE_SHARED,
        BAR_SYNC,
        f"@%w {LOAD_OTHER_WARP}",
        f"@%z {ARRIVE}",
        format_spin_wait(),
        f"@!%w {STORE_SHARED}",
    ]
    assert list_errors(audit_lines(tmp_path, lines)) == []
    # writes are not released
    lines[3:] = [
        f"@%w {STORE_SHARED}",
        f"@%z {ARRIVE}",
        format_spin_wait(),
        f"@!%w {LOAD_OTHER_WARP}",
    ]
    assert list_errors(audit_lines(tmp_path, lines)) == [("race", 6)]


@pytest.mark.parametrize(
    ("lines", "launch", "unknown_checks", "remedy"),
    [
        (
            ["add.u32 %a, %b, %v; st.shared.u32 [%a], 0;"],
            {},
            {"race", "out-of-bounds", "uninitialised"},
            "GPU",
        ),
        (
            ["add.u32 %a, %b, %n; ld.shared.u32 %u, [%a];"],
            {},
            {"race", "out-of-bounds", "uninitialised"},
            "--param",
        ),
        (
            ["mad.wide.u32 %a, %v, 4, %o; st.global.u32 [%a], %t;"],
            {},
            {"race", "out-of-bounds"},
            "GPU",
        ),
        (
            [
                "@%z st.volatile.shared.u32 [tile], 1; @%w ret;",
                "spin: ld.volatile.shared.u32 %u, [tile]; setp.eq.u32 %q, %u, 0; @%q bra spin;",
            ],
            {},
            {"race", "deadlock", "out-of-bounds", "uninitialised"},
            "GPU",
        ),
        ([GATHER.format("%p"), STORE_OUTPUT], {}, {"out-of-bounds"}, "GPU"),
        ([GATHER.format("%o"), STORE_OUTPUT], {}, {"race", "out-of-bounds"}, "GPU"),
        (
            [
                "setp.eq.u32 %q, %v, 0;",
                f"@%q {STORE_SHARED}",
                BAR_SYNC,
                LOAD_OTHER_WARP,
                STORE_OUTPUT,
            ],
            {},
            {"uninitialised"},
            "zeros",
        ),
        (["ld.shared.u32 %u, [rest];"], {}, {"out-of-bounds"}, "--shared"),
        ([], {"param": []}, {"out-of-bounds"}, "A=f16"),
        (["frobnicate.shared.u32 [%s];"], {}, {"race", "out-of-bounds", "uninitialised"}, "GPU"),
        ([STORE_SHARED, "setp.eq.u32 %q, %v, 0;", f"@%q {LOAD_OTHER_WARP}"], {}, {"race"}, "GPU"),
        (
            [("more: bar.sync 0; add.u32 %v, %v, 1; setp.lt.u32 %q, %v, 9; @%q bra more;")],
            {},
            {"race", "deadlock", "out-of-bounds", "uninitialised"},
            "GPU",
        ),
    ],
)
def test_unmodeled_behavior_yields_unknown_status(tmp_path, lines, launch, unknown_checks, remedy):
    kernel = audit_lines(tmp_path, lines, **launch)
    assert {name for name, status in kernel.checks.items() if status != "passed"} == unknown_checks
    assert not list_errors(kernel) and remedy in kernel.gaps[0].remedy


def test_grid_size_and_blocks_option_select_checked_ctas(tmp_path):
    lines = ["setp.eq.u32 %q, %c, 7; @%q st.global.u32 [%h+4], 0;"]

    def summarize_coverage(**launch):
        kernel = audit_lines(tmp_path, lines, **launch)
        return kernel.blocks.checked, kernel.blocks.total, kernel.checks["out-of-bounds"]

    assert summarize_coverage(grid=16) == (16, 16, "failed")
    assert summarize_coverage(grid=17) == (17, 17, "failed")
    assert summarize_coverage(grid=17, blocks="all") == (17, 17, "failed")
    assert summarize_coverage(grid=18, cluster=2, blocks=6) == (2, 18, "failed")
    with pytest.raises(layouts.LayoutError, match="no block"):
        summarize_coverage(grid=17, blocks=17)


def test_finding_reports_counts_and_fix(tmp_path):
    (deadlock,) = audit_lines(
        tmp_path, [MBARRIER_INIT.format(1), BULK_LOAD.format(528), format_spin_wait()]
    ).findings
    assert deadlock.message == (
        "the mbarrier at the start of gate: phase 0 never completes "
        "(expect_tx 528, complete_tx 512)"
    )
    assert f"byte count (line {FIRST_BODY_LINE + 1}) to 512" in deadlock.fix
    lines = [
        CP_ASYNC,
        "cp.async.commit_group;",
        "cp.async.wait_group 2;",
        BAR_SYNC,
        LOAD_OTHER_WARP,
    ]
    (race,) = audit_lines(tmp_path, lines).findings
    assert race.fix == f"change line {FIRST_BODY_LINE + 2} to cp.async.wait_group 1"
    (overrun,) = audit_lines(tmp_path, ["st.global.u32 [%h+8], %v;"]).findings[:1]
    assert (overrun.thread, overrun.coordinate, overrun.extents) == (126, [128], [128])


@pytest.mark.parametrize(("twice", "once"), [("@%w", "@!%w"), ("@!%w", "@%w")])
def test_warp_may_sync_on_barrier_after_arrive(tmp_path, twice, once):
    """Two of the four warps remain, and the barrier expects three warp arrivals."""
    lines = [
        "setp.ge.u32 %q, %t, 64; @%q ret;",
        f"{twice} bar.arrive 1, 96; {once} bar.sync 1, 96; {once} {LOAD_OTHER_WARP}",
        f"{twice} {STORE_SHARED} {twice} bar.sync 1, 96;",
    ]
    assert set(audit_lines(tmp_path, lines).checks.values()) == {"passed"}


@pytest.mark.parametrize(
    ("components", "status"), [("xy", "passed"), ("rg", "passed"), ("yx", "failed")]
)
def test_vector_register_aliases_components(tmp_path, components, status):
    lines = [
        "mad.wide.u32 %g, %t, 8, %p; mad.wide.u32 %h, %t, 8, %o;",
        "{ .reg .v2 .u32 a, b; mov.u32 a.x, 0; ld.global.v2.u32 a, [%g];",
        "mov.u32 b.x, a.{}; mov.u32 b.y, a.{};".format(*components),
        "st.global.v2.u32 [%h], b; }",
    ]
    assert audit_lines(tmp_path, lines, block=64, expect="Y[i] = X[i]").claims[0].status == status


ADDRESS_SETUP = "mad.wide.u32 %g, %t, 8, %p; mad.wide.u32 %h, %t, 8, %o; mad.lo.u32 %s, %t, 8, %b;"
ROW_SETUP = "and.b32 %r, %t, 15; mad.lo.u32 %r, %r, 16, %b; ld.global.v2.u32 {%u,%j}, [%g];"
REGISTER_PAIR = "{%u,%j}"


@pytest.mark.parametrize(
    ("store", "load", "claim"),
    [
        (
            f"st.shared.v2.u32 [%s], {REGISTER_PAIR};",
            f"ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {REGISTER_PAIR}, [%r];",
            "Y[t,v] = X[(t%4*4 + v%4)*2 + v/4, t/4]",
        ),
        (
            f"stmatrix.sync.aligned.m16n8.x2.trans.shared.b8 [%r], {REGISTER_PAIR};",
            f"ld.shared.v2.u32 {REGISTER_PAIR}, [%s];",
            "Y[t,v] = X[v*4 + t%16/4, t/16*4 + t%2*2 + t/2%2]",
        ),
    ],
)
def test_b8_matrix_transpose_matches_ptx_manual(tmp_path, store, load, claim):
    lines = [
        ADDRESS_SETUP,
        ROW_SETUP,
        store,
        BAR_SYNC,
        load,
        f"st.global.v2.u32 [%h], {REGISTER_PAIR};",
    ]
    kernel = audit_lines(
        tmp_path, lines, block=32, param=["X=u8[32,8]", "Y=u8[32,8]"], expect=claim
    )
    assert (kernel.claims[0].status, set(kernel.checks.values())) == ("passed", {"passed"})


def test_out_of_bounds_read_is_not_reported_as_uninitialized(tmp_path):
    kernel = audit_lines(
        tmp_path, [STORE_SHARED, BAR_SYNC, "ld.shared.u32 %u, [%s+-4];", STORE_OUTPUT]
    )
    assert list_errors(kernel) == [("out-of-bounds", 2)]
    assert kernel.checks["uninitialised"] == "unknown"


def test_access_to_cta_outside_cluster_reports_rank(tmp_path):
    lines = [STORE_SHARED, CLUSTER_SYNC, REMOTE_LOAD.replace("%c, 1", "%c, 2"), CLUSTER_SYNC]
    (finding,) = audit_lines(tmp_path, lines, cluster=2).findings
    assert finding.message.endswith("reads tile of CTA 2, but the cluster has 2 CTAs")


def test_deadlock_is_attributed_to_wait_on_incorrect_phase(tmp_path):
    """Warp 0 waits at a barrier for the other warps, which wait on the wrong parity."""
    lines = [MBARRIER_INIT.format(1), f"@%z {ARRIVE}", BAR_SYNC, "@%w bra last;"]
    lines += [format_spin_wait(1), "bar.arrive 1, 128; ret;", "last: bar.sync 1, 128;"]
    (deadlock,) = audit_lines(tmp_path, lines).findings
    assert (
        deadlock.line - FIRST_BODY_LINE == 4 and "phase 0 completed with no waiter" in deadlock.fix
    )


def test_fix_suggests_named_barrier_in_warp_specialized_kernel(tmp_path):
    (uniform,) = audit_lines(tmp_path, [BAR_SYNC, STORE_SHARED, LOAD_OTHER_WARP]).findings
    (specialized,) = audit_lines(
        tmp_path, ["bar.sync 1, 128;", STORE_SHARED, LOAD_OTHER_WARP]
    ).findings
    assert "named" in specialized.fix and "named" not in uniform.fix


def test_verdict_reports_unchecked_ctas(tmp_path):
    audit_lines(tmp_path, [])
    launch = {"block": 128, "param": ["X=f32[128]", "Y=f32[128]"]}
    audits = (
        layouts.audit(tmp_path / "k.ptx", grid=cta_count, **launch) for cta_count in (17, 1_000_000)
    )
    full_verdict, sampled_verdict = map(format_audit_verdict, audits)
    assert "blocks" not in full_verdict and "of 1,000,000 blocks checked" in sampled_verdict


@pytest.mark.parametrize(
    ("load", "codes"), [("", []), ("ld.local.u32 %u, [depot];", ["local-memory"])]
)
def test_write_only_local_memory_yields_no_warning(tmp_path, load, codes):
    """printf passes its arguments through local memory that the kernel only writes."""
    kernel = audit_lines(tmp_path, [f"st.local.u32 [depot], %t; {load}"])
    assert [finding.code for finding in kernel.findings] == codes


def test_warpid_register_is_unknown(tmp_path):
    body = "mov.u32 %j, %warpid; mad.lo.u32 %a, %j, 4, %b; st.shared.u32 [%a], 0;"
    assert "%warpid" in audit_lines(tmp_path, [body]).gaps[0].message


# (mbarrier arrival count, arriving threads, whether an H100 aborted the kernel)
ARRIVAL_CASES = [(32, 32, False), (32, 64, False), (32, 96, False), (1, 2, True), (1, 32, True)]
ARRIVAL_CASES += [(16, 32, True), (31, 32, True), (48, 64, True), (63, 64, True)]


@pytest.mark.parametrize(("arrival_count", "thread_count", "aborts"), ARRIVAL_CASES)
def test_arrival_overflow_within_warp_is_reported(tmp_path, arrival_count, thread_count, aborts):
    lines = [
        MBARRIER_INIT.format(arrival_count),
        f"setp.lt.u32 %k, %t, {thread_count}; @%k {ARRIVE}",
    ]
    kernel = audit_lines(tmp_path, [*lines, "st.global.u32 [%h], %v;"], expect="Y[i] = X[i]")
    assert list_errors(kernel) == ([("deadlock", 1)] if aborts else [])
    assert kernel.claims[0].status == ("unknown" if aborts else "passed")


@pytest.mark.parametrize("offset", [0, 1, 4, 8])
def test_mbarrier_requires_8_byte_alignment(tmp_path, offset):
    kernel = audit_lines(tmp_path, [MBARRIER_INIT.format(1).replace("gate", f"gate+{offset}")])
    assert list_errors(kernel) == ([("misaligned", 0)] if offset % 8 else [])


def test_mbarrier_outside_array_is_out_of_bounds(tmp_path):
    kernel = audit_lines(tmp_path, [MBARRIER_INIT.format(1).replace("gate", "gate+16")], shared=0)
    assert list_errors(kernel) == [("out-of-bounds", 0)]


def test_deadlock_is_not_attributed_to_final_barrier(tmp_path):
    lines = [MBARRIER_INIT.format(1), "@!%w bra end;", format_spin_wait(), f"end: {BAR_SYNC}"]
    assert list_errors(audit_lines(tmp_path, lines)) == [("deadlock", 2)]


@pytest.mark.parametrize("extra_instruction", ["", BAR_SYNC])
def test_try_wait_with_ignored_result_does_not_synchronize(tmp_path, extra_instruction):
    poll_once = f"again: {TRY_WAIT} {extra_instruction} "
    poll_once += "selp.u32 %j, 1, 1, %k; setp.eq.u32 %q, %j, 0; @%q bra again;"
    assert list_errors(
        audit_lines(
            tmp_path, [MBARRIER_INIT.format(1), BULK_LOAD.format(512), poll_once, LOAD_OTHER_WARP]
        )
    ) == [("race", 3)]


@pytest.mark.parametrize(("source_size", "status"), [(4, "passed"), (3, "failed"), (0, "failed")])
def test_partially_copied_element_fails_claim(tmp_path, source_size, status):
    copy = f"cp.async.ca.shared.global [%s], [%g], 4, {source_size}; cp.async.wait_all;"
    kernel = audit_lines(
        tmp_path, [copy, "ld.shared.u32 %u, [%s];", STORE_OUTPUT], expect="Y[i] = X[i]"
    )
    assert kernel.claims[0].status == status


def test_mask_within_one_byte_drops_dependency_on_other_bytes(tmp_path):
    lines, param = ["and.b32 %u, %v, 127;", STORE_OUTPUT], ["X=u8[512]", "Y=u32[128]"]
    assert (
        audit_lines(tmp_path, lines, param=param, expect="Y[i] <- X[4*i]").claims[0].status
        == "passed"
    )


# (src-size of a 16-byte copy, number of its four words that an H100 copied)
@pytest.mark.parametrize(
    ("source_size", "word_count"), [(8, 2), (16, 4), (20, 1), (32, 4), (40, 2), (-4, 3)]
)
def test_source_size_above_copy_size_is_reported(tmp_path, source_size, word_count):
    lines = [
        f"mad.wide.u32 %g, %t, 16, %p; mad.lo.u32 %s, %t, 16, %b; mov.u32 %k, {source_size};",
        "cp.async.ca.shared.global [%s], [%g], 16, %k; cp.async.wait_all; bar.sync 0;",
        "mad.lo.u32 %s, %t, 4, %b; ld.shared.u32 %u, [%s];" + STORE_OUTPUT,
    ]
    kernel = audit_lines(tmp_path, lines, param=["X=f32[512]", "Y=f32[128]"], expect="Y[i] = X[i]")
    overruns = [finding for finding in kernel.findings if finding.code == "out-of-bounds"]
    message = f"cp.async src-size {source_size} is outside 0..16, which is undefined in PTX"
    label = f"thread 0 copies {4 * word_count} bytes on an H100"
    expected = [] if 0 <= source_size <= 16 else [(message, label)]
    assert [(finding.message, finding.related[0].message) for finding in overruns] == expected
    assert kernel.claims[0].mismatches == 32 * (4 - word_count)


COMPLETE_TX = "mbarrier::complete_tx::bytes"
CLUSTER_COPIES = [
    f"cp.async.bulk.shared::cluster.global.{COMPLETE_TX} [%a], [%p], 16, [%m];",
    f"cp.async.bulk.shared::cluster.shared::cta.{COMPLETE_TX} [%a], [tile+64], 16, [%m];",
    f"st.async.weak.shared::cluster.{COMPLETE_TX}.v4.b32 [%a], {{%v,%v,%v,%v}}, [%m];",
]


@pytest.mark.parametrize("copy", CLUSTER_COPIES)
@pytest.mark.parametrize(("destination_rank", "mbarrier_rank"), [(1, 1), (1, 0), (0, 1)])
def test_cluster_copy_signals_mbarrier_of_destination_cta(
    tmp_path, copy, destination_rank, mbarrier_rank
):
    """On an H100 the other CTA's wait never ended, whichever mbarrier the copy named."""

    barrier = f"mapa.shared::cluster.u32 %m, gate, {mbarrier_rank};"

    def list_errors_for_waiter(waiter_rank):
        lines = [
            f"{STORE_SHARED} {PROXY_FENCE} {MBARRIER_INIT.format(1)} "
            f"mapa.shared::cluster.u32 %a, tile, {destination_rank};",
            f"@%z mbarrier.arrive.expect_tx.shared.b64 _, [gate], 16; {barrier}",
            f"{CLUSTER_SYNC} setp.eq.and.u32 %k, %c, 0, %z; @%k {copy}",
            f"setp.ne.u32 %k, %c, {waiter_rank}; @%k bra end; "
            f"{format_spin_wait()} {LOAD_OTHER_WARP}",
            f"end: {CLUSTER_SYNC}",
        ]
        return list_errors(audit_lines(tmp_path, lines, cluster=2))

    assert list_errors_for_waiter(destination_rank) == [] and (
        "deadlock",
        3,
    ) in list_errors_for_waiter(1 - destination_rank)
