"""Costs of bulk copies, wgmma and distributed shared memory, against Nsight Compute.

The counts were recorded on an H100.
"""

import json

import pytest

from layouts.kernels.analysis.source_map import SourceMap
from layouts.kernels.inputs.ptx_arguments import parse_arguments
from layouts.kernels.kernel_audit import audit_kernel
from layouts.kernels.ptx.parser import parse_ptx
from layouts.kernels.simulator.launch import Launch
from tests.generators.async_unit_kernels import (
    TENSOR_BYTES,
    build_case_ptx,
    build_map_operand,
    get_block_count,
)
from tests.support.evaluation import DATA_DIRECTORY

RECORDED_CASES = [*map(json.loads, (DATA_DIRECTORY / "h100-units.jsonl").read_text().splitlines())]


def audit_case(case):
    """Generate and audit the kernel that `case` describes."""
    module = parse_ptx(build_case_ptx(case), "a.ptx")
    (function,) = module.kernels
    parameter_specs = f"P=u8[{TENSOR_BYTES}]", build_map_operand(case)
    arguments, tensors = parse_arguments(function.parameters, parameter_specs)
    grid = (get_block_count(case),)
    launch = Launch((case["lanes"],), grid, arguments, grid, tensors=tensors)
    return audit_kernel(module, function, launch, SourceMap("a.ptx"))


def count_costs(case):
    """Return (wavefronts, bulk sectors) for `case`, or None if the audit is incomplete."""
    result = audit_case(case)
    if not result.complete:
        return None
    bulk_sectors = (access.sectors or 0 for access in result.accesses if "bulk" in access.op)
    return result.wavefronts, sum(bulk_sectors)


def is_unmodeled(case):
    """Return whether `case` is a load wider than 4 bytes whose lanes address both CTAs."""
    return case["op"] == "ld" and case["width"] > 4 and case["far"] not in (0, 0xFFFFFFFF)


@pytest.mark.parametrize("step", [4, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("op", sorted({case["op"] for case in RECORDED_CASES}))
def test_wavefronts_and_sectors_match_nsight_compute(op, step):
    cases = [case for case in RECORDED_CASES if case["op"] == op][::step]
    assert len(cases) > 20
    expected = [
        None if is_unmodeled(case) else (case["wavefronts"], case["sectors"]) for case in cases
    ]
    assert [*map(count_costs, cases)] == expected


@pytest.mark.parametrize("op", ["load", "store", "reduce"])
@pytest.mark.parametrize("corner", [(-8, 0), (0, -1), (0, -8), (80, 0), (0, 60)])
def test_only_tma_write_at_negative_coordinate_is_out_of_bounds(op, corner):
    """An H100 aborts the kernel in exactly these cases."""
    box = {"dims": (72, 50), "box": (32, 8), "corner": corner, "shared": 0, "lanes": 1}
    aborts = op != "load" and min(corner) < 0
    assert audit_case(box | {"op": op}).checks["out-of-bounds"] == (
        "failed" if aborts else "passed"
    )
