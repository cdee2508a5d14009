"""Tests of the verdicts, exit statuses and baselines of the `audit` command."""

import json
import shutil

import pytest
from click.testing import CliRunner

import layouts
from inspector.cli.commands import cli
from tests.support.evaluation import DATA_DIRECTORY
from tests.support.ptx_fragments import (
    BAR_SYNC,
    LOAD_OTHER_WARP,
    PTX_PROLOGUE,
    STORE_SHARED,
)


def invoke_audit(*arguments):
    return CliRunner().invoke(cli, ["audit", *map(str, arguments)])


@pytest.fixture
def ptx_arguments(tmp_path):
    """Return a function that writes a kernel of the PTX `lines` and returns its audit arguments."""

    def write_kernel(*lines):
        (tmp_path / "k.ptx").write_text(PTX_PROLOGUE + "\n".join(lines) + "\nret; }")
        return (
            tmp_path / "k.ptx",
            "--block",
            "128",
            "--param",
            "X=f32[128]",
            "--param",
            "Y=f32[128]",
        )

    return write_kernel


def emit_strided_store(byte_stride):
    return f"mad.lo.u32 %a, %t, {byte_stride}, %b; st.shared.u32 [%a], 0;"


def test_check_exit_status_respects_ignore_and_strict(ptx_arguments):
    assert invoke_audit(*ptx_arguments(emit_strided_store(8)), "--check").exit_code == 1
    assert (
        invoke_audit(
            *ptx_arguments(emit_strided_store(8)), "--check", "--ignore", "bank-conflict"
        ).exit_code
        == 0
    )
    assert (
        invoke_audit(*ptx_arguments(emit_strided_store(8)), "--check", "--ignore", "race").exit_code
        == 1
    )
    assert (
        invoke_audit(
            *ptx_arguments(emit_strided_store(8) + " // cute-inspect: ignore[race, bank-conflict]"),
            "--check",
        ).exit_code
        == 0
    )
    assert (
        invoke_audit(
            *ptx_arguments(emit_strided_store(8) + " // cute-inspect: ignore[race]"), "--check"
        ).exit_code
        == 1
    )
    with pytest.raises(layouts.LayoutError, match="unknown finding code 'conflict'"):
        layouts.audit(ptx_arguments()[0], ignore="conflict")
    unknown_arguments, warning_line = (
        ptx_arguments("ld.shared.u32 %u, [rest];"),
        "ld.local.u32 %u, [depot];",
    )
    assert [
        invoke_audit(*unknown_arguments, "--check", *flags).exit_code
        for flags in ((), ["--strict"])
    ] == [2, 2]
    assert [
        invoke_audit(*ptx_arguments(warning_line), "--check", *flags).exit_code
        for flags in ((), ["--strict"])
    ] == [0, 1]


def test_baseline_matches_findings_after_line_shift(ptx_arguments, tmp_path):
    (baseline_path := tmp_path / "old.json").write_text(
        invoke_audit(*ptx_arguments(emit_strided_store(16)), "--format", "json").stdout
    )

    def compare_with_baseline(*lines):
        result = invoke_audit(
            *ptx_arguments(*lines), "--check", "--baseline", baseline_path, "--format", "json"
        )
        return result.exit_code, [
            change["change"] for change in json.loads(result.stdout)["changes"]
        ]

    assert compare_with_baseline("", "", emit_strided_store(16)) == (0, [])
    assert compare_with_baseline(emit_strided_store(8)) == (0, ["better"])
    assert compare_with_baseline(emit_strided_store(32)) == (1, ["worse"])
    assert compare_with_baseline(emit_strided_store(4)) == (0, ["gone"])
    assert compare_with_baseline(emit_strided_store(8), BAR_SYNC, emit_strided_store(16)) == (
        1,
        ["new"],
    )


def test_sarif_contains_primary_and_related_locations(ptx_arguments):
    (sarif_run,) = json.loads(
        invoke_audit(*ptx_arguments(STORE_SHARED, LOAD_OTHER_WARP), "--format", "sarif").stdout
    )["runs"]
    (result,) = sarif_run["results"]
    lines = [
        location["physicalLocation"]["region"]["startLine"]
        for location in (*result["locations"], *result["relatedLocations"])
    ]
    assert (result["ruleId"], result["level"], lines) == ("race", "error", [11, 10])


def test_verdict_appears_on_first_and_last_line(ptx_arguments):
    first, finding, *_, last = invoke_audit(
        *ptx_arguments(STORE_SHARED, LOAD_OTHER_WARP)
    ).stdout.splitlines()
    assert first.endswith(last) and last == "FAIL: 1 error (race); k" and "error[race]" in finding
    assert (
        invoke_audit(*ptx_arguments("ld.shared.u32 %u, [rest];"))
        .stdout.splitlines()[-1]
        .startswith("UNKNOWN")
    )


def test_shared_memory_usage_is_checked_against_limit():
    file = DATA_DIRECTORY / "kernels" / "cuda-transpose-0.ptx"
    (kernel,) = layouts.audit(file, block=(32, 8), shared=1000).kernels
    assert (kernel.resources.shared, kernel.resources.shared_limit) == (5096, 232_448)
    assert kernel.resources.blocks_per_sm == (8 if shutil.which("ptxas") else None)
    finding = layouts.audit(file, block=(32, 8), shared=228_353).kernels[0].findings[0]
    assert (finding.code, finding.used, finding.limit) == ("over-limit", 232_449, 232_448)


def test_in_flag_resolves_names_from_header():
    header_flags = "--in", str(DATA_DIRECTORY / "source" / "traits.h"), "--format", "json"
    for row_count in (32, 64):
        result = CliRunner().invoke(
            cli, ["show", "size(Padded)", *header_flags, "--instance", f"Tile<{row_count},64>"]
        )
        assert json.loads(result.stdout)["value"] == row_count * 16
