"""Verdicts, exit statuses, block coverage and baselines, on small PTX kernels."""

import itertools
import json
import shutil
import unicodedata
from dataclasses import replace

import pytest

import layouts
from inspector.tui.app import InspectorApp
from inspector.tui.open_requests import OpenAuditRequest
from layouts.kernels.analysis.coverage import CHECK_NAMES, CoverageGap
from layouts.kernels.analysis.races.race_detector import RaceDetector
from layouts.kernels.block_order import iter_selected_clusters
from layouts.kernels.serialization import serialize_audit
from layouts.kernels.simulator.launch import Launch
from tests.support.cli_runner import run_cli_in_process
from tests.support.tui_driver import get_details_text, get_screen_text, wait_until_idle

# %t is the thread index, %i the global index, %g is &X[%i], and %h is &Y[%i].
# The registers are not declared. A version newer than ptxas's keeps that from being an error.
PREAMBLE = """.version 99.0
.target sm_90a
.entry k(.param .u64 p, .param .u64 o) {
.shared .align 1024 .b8 tile[4096];
ld.param.u64 %p, [p]; ld.param.u64 %o, [o]; mov.u32 %t, %tid.x; mov.u32 %c, %ctaid.x;
mad.lo.u32 %i, %c, 32, %t; mad.wide.u32 %g, %i, 4, %p; mad.wide.u32 %h, %i, 4, %o;
mov.u32 %b, tile;
"""
LOAD, STORE = "ld.global.u32 %v, [%g];", "st.global.u32 [%h], %v;"
COPY = [LOAD, STORE]
OVERRUN = [LOAD, "st.global.u32 [%h+1048576], %v;"]
STRIDED = ["mad.wide.u32 %a, %t, 8, %p; ld.global.u32 %v, [%a];", STORE]
GATHER = "mad.wide.u32 %a, %v, 4, %p; ld.global.u32 %v, [%a];"
UNKNOWN = [LOAD, GATHER, STORE]
LOCAL = [".local .b8 depot[16];", "st.local.u32 [depot], %t; ld.local.u32 %v, [depot];", STORE]
CLAIM = "Y[i] = X[i]"
HUGE_GRID = 1 << 20


@pytest.fixture
def run_audit(tmp_path):
    """Return a function that audits `lines` by the command, and saves its JSON as audit.json."""

    def run(lines, *flags, grid=1):
        (tmp_path / "k.ptx").write_text(PREAMBLE + "\n".join(lines) + "\nret; }")
        launch = ["--block", 32, "--grid", grid, "--param", f"X=f32[{32 * grid + 4096}]"]
        launch += ["--param", f"Y=f32[{32 * grid}]"]
        process = run_cli_in_process(
            "audit", "k.ptx", *launch, "--format", "json", *flags, cwd=tmp_path
        )
        assert process.stdout, process.stderr
        (tmp_path / "audit.json").write_text(process.stdout)
        return process.returncode, json.loads(process.stdout)

    return run


@pytest.mark.parametrize(
    ("lines", "flags", "verdict", "expected_statuses"),
    [
        (COPY, [], "PASS", [0, 0, 0]),
        (OVERRUN, [], "FAIL", [1, 1, 1]),
        (OVERRUN, ["--ignore", "unknown"], "FAIL", [1, 1, 1]),
        (OVERRUN, ["--ignore", "out-of-bounds"], "PASS", [0, 0, 0]),
        (STRIDED, [], "WARN", [0, 1, 1]),
        (LOCAL, [], "WARN", [0, 0, 1]),
        (UNKNOWN, [], "UNKNOWN", [0, 2, 2]),
        (UNKNOWN, ["--ignore", "unknown"], "UNKNOWN", [0, 0, 0]),
        (UNKNOWN, ["--ignore", "unknown", "--expect", CLAIM], "UNKNOWN", [2, 2, 2]),
        (COPY, ["--expect", "Y[i] = X[i+1]"], "FAIL", [1, 1, 1]),
    ],
)
def test_exit_status_by_default_with_check_and_with_strict(
    run_audit, lines, flags, verdict, expected_statuses
):
    results = [run_audit(lines, *flags, *mode) for mode in ([], ["--check"], ["--strict"])]
    assert [status for status, _ in results] == expected_statuses
    assert {fields["verdict"] for _, fields in results} == {verdict}


def test_baseline_accepts_only_the_same_unknowns(run_audit, tmp_path):
    run_audit(UNKNOWN)
    baseline = (tmp_path / "audit.json").rename(tmp_path / "baseline.json")
    status, fields = run_audit(["", *UNKNOWN], "--check", "--baseline", baseline)
    assert (status, fields["verdict"], fields["changes"]) == (0, "UNKNOWN", [])
    saved = tmp_path / "audit.json"
    assert layouts.audit(saved).is_unsettled
    assert not layouts.audit(saved, baseline=baseline).is_unsettled

    second_gather = GATHER.replace("%a", "%a2")
    status, fields = run_audit(
        [LOAD, second_gather, GATHER, STORE], "--check", "--baseline", baseline
    )
    changes = {(change["change"], change["code"], change["line"]) for change in fields["changes"]}
    assert (status, changes) == (2, {("new", "unknown", PREAMBLE.count("\n") + 2)})


def test_baseline_with_other_wording_accepts_only_the_same_lines(run_audit, tmp_path):
    # The gather from Y, which the kernel writes, leaves two checks unknown in one gap.
    lines = [LOAD, GATHER.replace("%p", "%o"), *OVERRUN[1:], STORE]
    _, fields = run_audit(lines)
    (kernel,) = fields["kernels"]
    assert kernel["findings"] and len(kernel["gaps"][0]["checks"]) > 1
    kernel["findings"] = [finding | {"message": "reworded"} for finding in kernel["findings"]]
    kernel["gaps"] = [
        gap | {"message": f"reworded {check}", "checks": [check]}
        for gap in kernel["gaps"]
        for check in gap["checks"]
    ]
    (baseline := tmp_path / "baseline.json").write_text(json.dumps(fields))
    status, result = run_audit(["", *lines], "--check", "--baseline", baseline)
    assert (status, result["changes"]) == (0, [])
    assert run_audit([*lines, GATHER], "--check", "--baseline", baseline)[0] == 2

    del kernel["gaps"][0]
    baseline.write_text(json.dumps(fields))
    assert run_audit(lines, "--check", "--baseline", baseline)[0] == 2


def test_baseline_without_a_mismatch_count_accepts_only_as_many(run_audit, tmp_path):
    flags = ["--expect", CLAIM]
    lines = [LOAD, "setp.lt.u32 %q, %t, 30;", f"@%q {STORE}"]
    _, fields = run_audit(lines, *flags)
    assert fields["kernels"][0]["findings"][0].pop("mismatches") == 2
    (baseline := tmp_path / "baseline.json").write_text(json.dumps(fields))
    flags += ["--check", "--baseline", baseline]
    assert run_audit(lines, *flags)[0] == 0
    assert run_audit([line.replace("30", "29") for line in lines], *flags)[0] == 1


@pytest.fixture
def overrun_kernel(run_audit, tmp_path):
    """Return the audit of `OVERRUN`, its kernel entry and its only finding."""
    run_audit(OVERRUN)
    (kernel,) = (audit := layouts.audit(tmp_path / "audit.json")).kernels
    (finding,) = kernel.findings
    return audit, kernel, finding


def test_one_cause_in_several_kernel_entries_is_counted_once(overrun_kernel):
    audit, kernel, finding = overrun_kernel
    suppressed = replace(finding, witness={**finding.witness, "excused": "baseline"})
    instance = replace(finding, message="the same overrun, with other numbers")
    kernels = (
        replace(kernel, findings=(suppressed,)),
        replace(kernel, name="other", findings=(instance, instance)),
    )
    audit = replace(audit, kernels=kernels)
    assert audit.group_findings() == [(instance, ("k", "other"))]
    assert (audit.verdict, audit.failing) == ("FAIL", [instance])
    assert [len(entry["findings"]) for entry in serialize_audit(audit)["kernels"]] == [1, 2]


def test_suppressed_copy_does_not_hide_an_active_finding(overrun_kernel):
    audit, kernel, finding = overrun_kernel
    suppressed = replace(finding, witness={**finding.witness, "excused": "baseline"})
    audit = replace(audit, kernels=(replace(kernel, findings=(suppressed, finding)),))
    assert audit.failing == [finding]


def test_distinct_causes_on_one_line_are_not_grouped(overrun_kernel):
    audit, kernel, finding = overrun_kernel
    warning = replace(finding, code="uncoalesced", severity="warning")
    other_message = replace(finding, message="another overrun")
    other_tensor = replace(finding, witness={**finding.witness, "tensor": "X"})
    kernels = (
        replace(kernel, findings=(warning, finding, other_message)),
        replace(kernel, findings=(other_tensor,)),
    )
    assert replace(audit, kernels=kernels).failing == [
        finding,
        other_message,
        other_tensor,
        warning,
    ]


@pytest.mark.parametrize(
    ("flags", "lines", "expected_changes"),
    [
        ([], COPY, []),
        ([], ["mov.u32 %v, 0;", STORE], [("gone", "output")]),
        ([], [LOAD, "ex2.approx.f32 %v, %v;", STORE], [("gone", "output"), ("new", "output")]),
        (["--expect", CLAIM], COPY, [("gone", "claim")]),
    ],
)
def test_baseline_reports_formulas_and_claims(tmp_path, flags, lines, expected_changes):
    launch = ["--block", 32, "--param", "X=f32[32]", "--param", "Y=f32[32]", "--format", "json"]
    source, baseline = tmp_path / "k.ptx", tmp_path / "baseline.json"
    source.write_text(PREAMBLE + "\n".join(COPY) + "\nret; }")
    baseline.write_text(run_cli_in_process("audit", source, *launch, *flags).stdout)
    source.write_text(PREAMBLE + "\n".join(lines) + "\nret; }")
    changes = json.loads(
        run_cli_in_process("audit", source, *launch, "--baseline", baseline).stdout
    )["changes"]
    assert [(change["change"], change["code"]) for change in changes] == expected_changes


def test_baseline_reports_a_kernel_that_is_gone(run_audit, tmp_path):
    _, fields = run_audit(COPY)
    fields["kernels"].append(fields["kernels"][0] | {"name": "removed"})
    (tmp_path / "baseline.json").write_text(json.dumps(fields))
    (change,) = run_audit(COPY, "--baseline", "baseline.json")[1]["changes"]
    assert (change["change"], change["code"]) == ("gone", "kernel")
    assert change["message"].startswith("removed")


def test_audit_gap_is_unknown_and_survives_saving(run_audit, tmp_path):
    run_audit(COPY)
    saved = tmp_path / "audit.json"
    gap = CoverageGap(CHECK_NAMES, "main.cu", 7, "this launch was omitted")
    saved.write_text(json.dumps(serialize_audit(replace(layouts.audit(saved), gaps=(gap,)))))
    process = run_cli_in_process("audit", saved, "--check")
    assert process.returncode == 2 and gap.message in process.stdout
    assert process.stdout.splitlines()[-1].startswith("UNKNOWN")
    assert run_cli_in_process("audit", saved, "--check", "--baseline", saved).returncode == 0


@pytest.mark.parametrize(
    ("index", "is_avoidable"),
    [
        ("add.u32 %j, %t, 1;", False),
        ("sub.u32 %j, 32, %t;", False),
        ("shr.u32 %r, %t, 4; mad.lo.u32 %j, %r, 85, %t;", False),  # two rows of pitch 101
        ("add.u32 %j, %t, 33; rem.u32 %j, %j, 64;", False),  # the last lane wraps around
        ("mul.lo.u32 %j, %t, 2;", True),
        ("shr.u32 %r, %t, 2; mad.lo.u32 %j, %r, 60, %t;", True),  # rows of half a sector
        ("shr.u32 %r, %t, 4; mul.lo.u32 %j, %r, 64;", True),  # one element of each of two rows
    ],
)
def test_contiguous_global_access_is_a_note(run_audit, index, is_avoidable):
    lines = [index, "mad.wide.u32 %a, %j, 4, %p; ld.global.u32 %v, [%a];", STORE]
    status, fields = run_audit(lines, "--check")
    (kernel,) = fields["kernels"]
    assert kernel["sectors"] > kernel["ideal_sectors"]
    assert (status, fields["verdict"]) == ((1, "WARN") if is_avoidable else (0, "PASS"))
    assert any("contiguous" in note for note in kernel["notes"]) != is_avoidable


def test_conflict_that_a_swizzle_removes_fails_check(run_audit):
    lines = [*COPY, "mad.lo.u32 %a, %t, 128, %b; st.shared.u32 [%a], %v;"]
    status, fields = run_audit(lines, "--check")
    assert (status, fields["kernels"][0]["findings"][0]["code"]) == (1, "bank-conflict")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_conflict_that_no_layout_reduces_is_a_note(tmp_path):
    (source := tmp_path / "scan.cu").write_text("""
        #include <cub/block/block_scan.cuh>
        __global__ void scan(int* x) {
          using BlockScan = cub::BlockScan<int, 128>;
          __shared__ BlockScan::TempStorage storage;
          int value = x[threadIdx.x];
          BlockScan(storage).InclusiveSum(value, value);
          x[threadIdx.x] = value;
        }""")
    audit = layouts.audit(source, block=128, param=["x=i32[128]"], strict=True)
    (kernel,) = audit.kernels
    assert kernel.wavefronts > kernel.ideal
    assert (audit.verdict, audit.failing) == ("PASS", [])
    assert any("no swizzle or padding" in note for note in kernel.notes)


@pytest.mark.parametrize(
    ("grid", "cluster"), [((17,), (1,)), ((6, 5, 3), (2, 1, 1)), ((1, 40), (1,))]
)
def test_block_order_visits_each_cluster_once(grid, cluster):
    padded_grid, padded_cluster = ((*shape, 1, 1)[:3] for shape in (grid, cluster))
    ranges = (
        range(0, extent, step) for extent, step in zip(padded_grid, padded_cluster, strict=True)
    )
    order = iter_selected_clusters(Launch((32,), grid, cluster=cluster), None)
    assert sorted(order) == [*itertools.product(*ranges)]


@pytest.mark.parametrize(
    ("grid", "writer", "victim"),
    [(200, 77, 131), (HUGE_GRID, 0, 1), (HUGE_GRID, HUGE_GRID // 2, HUGE_GRID // 2 + 1)],
)
def test_race_between_two_blocks_is_found(run_audit, grid, writer, victim):
    stray_store = f"@%q st.global.u32 [%h+{128 * (victim - writer)}], %v;"
    status, fields = run_audit([*COPY, f"setp.eq.u32 %q, %c, {writer};", stray_store], grid=grid)
    assert (status, fields["kernels"][0]["checks"]["race"]) == (1, "failed")


def test_race_detection_is_linear_in_the_block_count(run_audit, monkeypatch):
    """Every block reads Y[0], which every other block updates."""
    compare, calls = RaceDetector._check_ordering, []
    monkeypatch.setattr(RaceDetector, "_check_ordering", lambda *args: calls.append(compare(*args)))
    lines = ["ld.global.u32 %v, [%o];", "red.global.add.u32 [%o], 1;"]
    status, fields = run_audit(lines, grid=200)
    assert (status, fields["kernels"][0]["blocks"]["checked"]) == (1, 200)
    assert len(calls) <= 4 * 200


def test_sampled_grid_is_unknown_unless_the_user_chose_the_blocks(run_audit):
    status, fields = run_audit(COPY, "--check", grid=HUGE_GRID)
    (kernel,) = fields["kernels"]
    assert (status, fields["verdict"], set(kernel["checks"].values())) == (
        2,
        "UNKNOWN",
        {"unknown"},
    )
    assert 2 < kernel["blocks"]["checked"] < 500
    assert "--blocks all" in kernel["gaps"][0]["remedy"]
    status, fields = run_audit(COPY, "--check", "--blocks", 5, grid=HUGE_GRID)
    assert (status, fields["verdict"]) == (0, "PASS")


def test_saved_pass_on_a_sample_reopens_as_unknown(run_audit, tmp_path):
    _, fields = run_audit(COPY, "--expect", CLAIM, grid=20)
    (kernel,) = fields["kernels"]
    assert fields["verdict"] == "PASS"
    assert kernel["claims"][0]["notes"] == ["constants and signs were ignored"]
    kernel["blocks"] = {"checked": 2, "total": 20, "clusters": [[0, 0, 0], [19, 0, 0]]}
    kernel["claims"][0]["cells"] = 64
    (saved := tmp_path / "sampled.json").write_text(json.dumps(fields))
    audit = layouts.audit(saved)
    assert (audit.verdict, audit.claims[0].status) == ("UNKNOWN", "unknown")
    assert set(audit.kernels[0].checks.values()) == {"unknown"}
    assert "18 of 20 blocks" in audit.kernels[0].gaps[0].message


def test_inferred_formula_says_that_signs_were_ignored(tmp_path):
    (source := tmp_path / "k.ptx").write_text(PREAMBLE + f"{LOAD} neg.s32 %v, %v; {STORE} ret; }}")
    command = ["audit", source, "--block", 32, "--param", "X=f32[32]", "--param", "Y=f32[32]"]
    assert "Y[m] = X[m]; constants and signs were ignored" in run_cli_in_process(*command).stdout
    (kernel,) = json.loads(run_cli_in_process(*command, "--format", "json").stdout)["kernels"]
    assert kernel["output_notes"] == ["constants and signs were ignored"]


CONTROL_CHARACTERS = "".join(
    chr(code) for code in range(0xA0) if unicodedata.category(chr(code)) == "Cc"
)


def find_control_characters(text):
    return set(text) & set(CONTROL_CHARACTERS) - {"\n", "\t"}


async def test_saved_control_characters_never_reach_the_terminal(run_audit, tmp_path):
    _, fields = run_audit(OVERRUN)
    (kernel,) = fields["kernels"]
    suffix = f"{CONTROL_CHARACTERS}\nforged"
    for owner, key in [(fields, "source"), (kernel, "name"), (kernel["findings"][0], "message")]:
        owner[key] += suffix
    fields["notes"], kernel["notes"], fields["failure"] = [suffix], [suffix], CONTROL_CHARACTERS
    (saved := tmp_path / "edited.json").write_text(json.dumps(fields))
    for flags in ([], ["--format", "json"], ["--format", "sarif"], ["--kernel", "absent"]):
        process = run_cli_in_process("audit", saved, *flags)
        assert not find_control_characters(process.stdout + process.stderr)
        assert "\nforged" not in process.stdout
    audit = layouts.audit(saved)
    assert not find_control_characters(repr(audit) + audit._repr_html_())
    async with InspectorApp(OpenAuditRequest(audit)).run_test(size=(200, 50)) as pilot:
        await wait_until_idle(pilot)
        assert "forged" in get_details_text(pilot)
        assert not find_control_characters(get_screen_text(pilot.app))
