"""Tests that a finding's layout is legal, and repairs the kernel when it is pasted as it is."""

import json
import re

from tests.support.cli_runner import run_cli_in_process
from tests.support.evaluation import DATA_DIRECTORY, evaluate_layout

SCRIPT = (DATA_DIRECTORY / "scripts" / "tma_rows.py").read_text()


def audit_script(directory, source):
    """Return the kernel of the JSON audit of `source`, and the fix of each finding by code."""
    (directory / "script.py").write_text(source)
    arguments = ("--arch", "sm_90a", "--expect", "y[i,j] = x[i,j]", "--format", "json")
    process = run_cli_in_process("audit", "script.py", *arguments, cwd=directory)
    (kernel,) = json.loads(process.stdout)["kernels"]
    return kernel, {finding["code"]: finding["fix"] for finding in kernel["findings"]}


def parse_swizzle_arguments(fix):
    (arguments,) = re.findall(r"Sw<(.*?)>", fix)
    return arguments


def test_the_fixes_of_a_tile_that_tma_writes_are_in_bytes(tmp_path):
    view = "view = cute.make_tensor(memory, cute.make_layout((64, 32), stride=(32, 1)))"
    source = SCRIPT.replace("view = tile", view)
    kernel, fixes = audit_script(tmp_path, source)
    assert fixes["bank-conflict"].endswith(", and likewise tile")
    arguments = parse_swizzle_arguments(fixes["bank-conflict"])
    (tile_fix,) = [fix for fix in kernel["fixes"] if "layout" in fix]
    swizzled = f"as_bytes(Sw<{arguments}> o (64,32):(32,1), f16)"
    assert evaluate_layout(swizzled) == evaluate_layout(tile_fix["layout"])

    # Only TMA's side is fixed, and the reader is padded, which TMA cannot write.
    source = source.replace("make_swizzle(0, 4, 3)", f"make_swizzle({arguments})")
    _, fixes = audit_script(tmp_path, source.replace(view, view.replace("(32, 1)", "(40, 1)")))
    assert "write" not in fixes["mismatch"]

    arguments = parse_swizzle_arguments(fixes["mismatch"])
    pointer = f"cute.recast_ptr(memory, cute.make_swizzle({arguments}))"
    _, fixes = audit_script(tmp_path, source.replace(view, view.replace("memory", pointer)))
    assert [*fixes] == ["uncoalesced"]
