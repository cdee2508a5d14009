"""Tests of PTX access costs and addresses.

The oracles are Nsight Compute's counters and the same arithmetic compiled for the CPU.
"""

import contextlib
import json
import operator
import os
import random
import re
import shutil
import subprocess

import numpy as np
import pytest

import layouts
from layouts import LayoutError
from layouts.core import limits
from layouts.kernels.analysis.source_map import SourceMap
from layouts.kernels.kernel_audit import audit_kernel
from layouts.kernels.ptx.parser import parse_ptx
from layouts.kernels.shared_tensors import build_worst_warp_result, tune_shared_tensor
from layouts.kernels.simulator.launch import Launch
from tests.oracles.cpp import CPP_SKIP_REASON, run_cpp
from tests.support.evaluation import DATA_DIRECTORY
from tests.support.ptx_kernels import build_kernel_ptx

KERNEL_DIRECTORY = DATA_DIRECTORY / "kernels"
H100_MODULE = parse_ptx((KERNEL_DIRECTORY / "h100-kernels.ptx").read_text(), "own.ptx")


def load_cases(file_name):
    return json.loads((DATA_DIRECTORY / file_name).read_text())


def audit_ptx(ptx, block=(32,), parameters=(), kernel_name=None):
    """Audit one CTA of `kernel_name`, or of the first kernel, in PTX text or a module."""
    module = parse_ptx(ptx, "a.ptx") if isinstance(ptx, str) else ptx
    function = module.functions[kernel_name] if kernel_name else module.kernels[0]
    return audit_kernel(
        module, function, Launch(tuple(block), (1,), parameters), SourceMap("a.ptx")
    )


def get_totals(result):
    """Return the wavefront and sector counts of `result`."""
    return result.wavefronts, result.sectors


def sort_accesses(result):
    """Return the accesses of `result` in source line order."""
    return sorted(result.accesses, key=lambda access: access.line)


@pytest.mark.parametrize(
    "case", load_cases("kernels.json") + load_cases("corners.json"), ids=lambda case: case["file"]
)
def test_totals_match_nsight_compute(case):
    result = audit_ptx((KERNEL_DIRECTORY / case["file"]).read_text(), case["block"], case["params"])
    assert get_totals(result) == (case["wavefronts"], case["sectors"]) and result.complete


@pytest.mark.parametrize("case", load_cases("h100-kernels.json"), ids=lambda case: case["kernel"])
def test_h100_kernel_totals_match_nsight_compute(case):
    result = audit_ptx(H100_MODULE, (256,), (None, None, case["n"]), case["kernel"])
    assert get_totals(result) == (case["wavefronts"], case["sectors"]) and result.complete


def test_atomic_wavefronts_match_h100():
    for case in load_cases("h100-atomics.json"):
        address_setup = "".join(
            f"setp.eq.u32 %q, %t, {lane}; "
            + ("@%q ret;" if address is None else f"@%q add.u32 %s, %b, {address};")
            for lane, address in enumerate(case["addresses"])
        )
        opcode, operation, type_name = case["op"].split(".")
        operands = "%r, " * (opcode == "atom") + f"[%s], {case['value'] or '%n'}"
        operands += ", %n" * (operation == "cas")
        body = f"{address_setup}\n{opcode}.shared.{operation}.{type_name} {operands};"
        assert get_totals(audit_ptx(build_kernel_ptx(body)))[0] == case["wavefronts"], case


def generate_expression(rng, depth):
    """Return a random unsigned C expression of `depth` levels over the variables t and n."""
    if not depth:
        return rng.choice(["t", "t", "n", f"{rng.randrange(1 << rng.choice([3, 9, 32]))}u"])
    left, right = generate_expression(rng, depth - 1), generate_expression(rng, depth - 1)
    candidates = [f"({left} {op} {right})" for op in "+-*^|&"] + [
        f"({left} / ({right} | 1))",
        f"({left} % ({right} | 1))",
        f"unsigned(int({left}) / int({right} % 99 + 2))",
        f"unsigned(int({left}) % {rng.randrange(2, 99)})",
        f"({left} << ({right} & 31))",
        f"({left} >> ({right} & 31))",
        f"unsigned(int({left}) >> ({right} & 31))",
        f"({left} >> {rng.randrange(9)} & {(1 << rng.randrange(1, 9)) - 1})",
        f"(int({left}) < int({right}) ? {left} : t)",
        f"({left} >= {right} && t % 3 ? n : {right})",
        f"unsigned((long long)int({left}) * int({right}) >> {rng.randrange(48)})",
        f"unsigned((((unsigned long long){left} << 29) + {right}) / 1000003)",
        f"unsigned(short({left}) * (signed char)({right}))",
        f"({left} << 7 | {left} >> 25)",
        f"unsigned(__builtin_popcount({left}))",
    ]
    return rng.choice(candidates)


@pytest.mark.skipif(bool(CPP_SKIP_REASON) or not shutil.which("nvcc"), reason="needs nvcc and g++")
def test_simulated_addresses_match_cpu(tmp_path):
    rng = random.Random(int(os.environ.get("SEED", 0)))
    indices = [f"{generate_expression(rng, 3)} % 1021" for _ in range(150)]
    stores = "\n".join(f"s[{index}] = 0;" for index in indices).replace(
        "__builtin_popcount", "__popc"
    )
    (tmp_path / "a.cu").write_text(
        "__global__ void k(unsigned n) { __shared__ volatile int s[1024]; unsigned t = threadIdx.x;"
        f"\n{stores} }}"
    )
    subprocess.run(["nvcc", "-w", "-ptx", "-lineinfo", "a.cu"], cwd=tmp_path, check=True)
    print_loops = "".join(
        f'for (t = 0; t < 32; ++t) printf("%u ", {index}); puts("");' for index in indices
    )
    output = run_cpp(
        f"#include <cstdio>\nint main() {{ unsigned t, n = 4000000123u; {print_loops} }}"
    )
    accesses = sort_accesses(audit_ptx((tmp_path / "a.ptx").read_text(), parameters=(4000000123,)))
    actual = [[(address - 1024) // 4 for address in access.worst.addresses] for access in accesses]
    assert actual == [list(map(int, line.split())) for line in output.splitlines()]


def test_access_status_reflects_address_knowledge():
    result = audit_ptx(
        build_kernel_ptx("""st.shared.u32 [%s], %t;
ld.global.u32 %i, [%g];
add.u32 %a, %b, %i; st.shared.u32 [%a], %t;
mad.lo.u32 %a, %t, %n, %b; st.shared.u32 [%a], %t;
setp.gt.u32 %q, %t, 99; @%q st.shared.u32 [%s], %t;
wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%f,%f1,%f2,%f3}, 0, 0, 1, 1, 1, 0, 0;
wmma.load.a.sync.aligned.row.m16n16k16.shared.f16 {%f}, [%s], 16;
frobnicate.u32 %a, %s; st.shared.u32 [%a], %t;
setp.gt.u32 %q, %i, 0; @%q st.shared.u32 [%s], %t;
mov.u32 %z, %ctaid.x; mad.lo.u32 %a, %z, %n, %s; st.shared.u32 [%a], %t;""")
    )
    assert [(access.status, access.transaction_count) for access in sort_accesses(result)] == [
        ("exact", 1),
        ("exact", 4),
        ("data-dependent", None),
        ("needs-parameter", None),
        ("unreached", None),
        ("data-dependent", None),  # one warp is an incomplete warpgroup
        ("unmodelled", None),
        ("data-dependent", None),
        ("data-dependent", 1),
        ("exact", 1),
    ]
    assert not result.complete and "256-byte aligned" in result.notes[0]


def test_unknown_branch_runs_both_paths_and_reconverges():
    result = audit_ptx(
        build_kernel_ptx("""setp.gt.u32 %q, %n, 0; mov.u32 %a, %s; @%q bra other;
add.u32 %a, %s, 128; st.shared.u32 [%a], %t; bra end;
other: st.shared.u32 [%a], %t;
end: ld.shared.u32 %v, [%s];
ld.shared.u32 %v, [%a];""")
    )
    assert [(access.status, access.transaction_count) for access in sort_accesses(result)] == [
        ("needs-parameter", 1),
        ("needs-parameter", 1),
        ("exact", 1),
        ("needs-parameter", None),
    ]


LOOP_BODY = """mov.u32 %i, 0;
again: st.shared.u32 [%s], %t; add.u32 %i, %i, 4; setp.lt.u32 %q, %i, %n; @%q bra again;
add.u32 %a, %s, %i; ld.shared.u32 %v, [%a];
ld.shared.u32 %v, [%s];"""


def test_loop_with_unknown_trip_count_is_truncated():
    in_loop, counter_dependent, after_loop = sort_accesses(
        result := audit_ptx(build_kernel_ptx(LOOP_BODY))
    )
    assert in_loop.cut and in_loop.transaction_count == 1 and not result.complete
    assert (counter_dependent.status, after_loop.status, after_loop.cut) == (
        "needs-parameter",
        "exact",
        False,
    )
    assert get_totals(audit_ptx(build_kernel_ptx(LOOP_BODY), parameters=(None, 40)))[0] == 12


def test_long_loop_is_truncated_and_infinite_loop_raises(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TRIP_COUNT", 50)
    result = audit_ptx(build_kernel_ptx(LOOP_BODY), parameters=(None, 1 << 30))
    assert (
        sort_accesses(result)[0].cut
        and "after 50 iterations" in result.notes[0]
        and not result.complete
    )
    with pytest.raises(LayoutError, match="infinite loop"):
        audit_ptx(build_kernel_ptx("again: st.shared.u32 [%s], %t; bra again;"))


def test_unresolved_call_is_reported():
    result = audit_ptx(build_kernel_ptx("call.uni elsewhere, ();"))
    assert not result.complete and "elsewhere" in result.missed[0]


def test_misaligned_access_is_flagged():
    assert audit_ptx(build_kernel_ptx("ld.shared.v2.u32 {%x, %y}, [%s];")).accesses[0].misaligned


def test_cost_finding_has_one_label_for_all_unrolled_copies(tmp_path):
    loads = " ".join(f"ld.volatile.shared.u32 %v, [%a+{4 * column}];" for column in range(4))
    (tmp_path / "k.ptx").write_text(build_kernel_ptx(f"mad.lo.u32 %a, %t, 128, %b; {loads}"))
    (kernel,) = layouts.audit(tmp_path / "k.ptx", block=32).kernels
    (finding,) = (finding for finding in kernel.findings if finding.code == "bank-conflict")
    assert finding.message == "ld in tile has bank conflicts: 128 wavefronts, ideal 4"
    assert finding.related == ((finding.span, "4 warp requests of 4 bytes per lane"),)


def test_unrolled_copies_that_differ_in_status_have_one_cost_finding(tmp_path):
    load = "ld.volatile.shared.u32 %v, [%a];"
    guard = "ld.global.u32 %i, [%g]; setp.gt.u32 %q, %i, 0;"
    body = f"{guard} mad.lo.u32 %a, %t, 128, %b; {load} {load} @%q {load}"
    (tmp_path / "k.ptx").write_text(build_kernel_ptx(body))
    (kernel,) = layouts.audit(tmp_path / "k.ptx", block=32).kernels
    assert [site.status for site in kernel.accesses if site.excess] == ["exact", "data-dependent"]
    assert [finding.message for finding in kernel.findings if finding.code == "bank-conflict"] == [
        "ld in tile has bank conflicts: 64 wavefronts, ideal 2"
    ]


def test_inlined_access_maps_to_call_site_and_flags_ambiguity():
    def format_inlined_loc(callee_location, call_site):
        return f".loc {callee_location} 1, function_name f, inlined_at {call_site} 1\n"

    store = "st.volatile.shared.u32 [%s], %t;\n"
    body = "".join(
        f".loc 1 {line} 1\n{format_inlined_loc('2 50', f'1 {line}')}"
        f"{format_inlined_loc('2 90', '2 50')}{store}"
        for line in (7, 8)
    )
    body += format_inlined_loc("2 91", "2 50") + "ld.shared.u32 %v, [%s];"
    result = audit_ptx(build_kernel_ptx(f"\n{body}") + '\n.file 1 "mine.cu"\n.file 2 "library.h"')
    assert [
        (access.file, access.line, access.op, access.ambiguous) for access in sort_accesses(result)
    ] == [
        ("mine.cu", 7, "st", False),
        ("mine.cu", 8, "st", False),
        ("mine.cu", 8, "ld", True),
    ]


def test_unrolled_access_maps_to_call_site_with_same_address_base():
    def format_inlined_load(base, line=None):
        chain = f".loc 1 {line} 1\n.loc 2 50 1, function_name f, inlined_at 1 {line} 1\n"
        leaf = ".loc 2 90 1, function_name g, inlined_at 2 50 1\n"
        return f"{chain if line else ''}{leaf}ld.volatile.shared.u32 %v, [{base}];\n"

    body = "\nadd.u32 %one, %s, 0; add.u32 %other, %s, 512;\n"
    body += f"{format_inlined_load('%one', 7)}{format_inlined_load('%other', 8)}"
    body += ".loc 1 9 1\nadd.u32 %next, %one, 128;\n"
    body += 2 * format_inlined_load("%next")
    result = audit_ptx(build_kernel_ptx(body) + '\n.file 1 "mine.cu"\n.file 2 "library.h"')
    assert [(access.line, access.wavefronts) for access in sort_accesses(result)] == [
        (7, 3),
        (8, 1),
    ]


@pytest.mark.parametrize("comparison", ["eq", "ne", "lt", "ge", "neu", "gtu"])
@pytest.mark.parametrize("number", [0.0, -0.0, 1.5, -2.0, float("nan")], ids=str)
def test_float_parameter_resolves_branch(comparison, number):
    body = f"mov.b32 %f, %n; setp.{comparison}.f32 %q, %f, 0f00000000; @%q st.shared.u32 [%s], %t;"
    bits = int(np.float32(number).view(np.uint32))
    is_taken = (
        comparison.endswith("u")
        if number != number
        else getattr(operator, comparison[:2])(number, 0)
    )
    result = audit_ptx(build_kernel_ptx(body), (32,), (None, bits))
    assert result.complete and result.wavefronts == int(is_taken)
    assert not audit_ptx(build_kernel_ptx(body), (32,), (None, None)).complete


def test_inline_assembly_maps_to_first_source_line():
    result = audit_ptx(
        (KERNEL_DIRECTORY / "triton-product-32.ptx").read_text(), (128,), (0, 1 << 20, 128)
    )
    assert {
        access.line for access in result.accesses if (access.op, access.space) == ("ld", "global")
    } == {25}


def test_shared_array_is_named_rendered_and_tuned():
    result = audit_ptx(
        (KERNEL_DIRECTORY / "cuda-transpose-0.ptx").read_text(), (32, 8), (None, None, 128)
    )
    worst = result.accesses[0]
    assert result.tiles[worst.tile].name == "tile" and str(worst.layout) == "32:32"
    assert build_worst_warp_result(worst, result.tiles, result.accesses).report.ways == 32
    # Nsight Compute counted 1,056 wavefronts for this kernel and 64 for the swizzled version.
    fix = tune_shared_tensor(result.tiles[0], 0, result.accesses)
    assert (fix.given, fix.wavefronts) == (1056, 64)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("hello", "no .target"),
        (build_kernel_ptx("")[:-3], "may be truncated"),
        (build_kernel_ptx("bra nowhere;"), "undefined label 'nowhere'"),
        (build_kernel_ptx("ld.shared.u32 %v, %s;"), "requires an address operand"),
        (build_kernel_ptx("ld.shared %v, [%s];"), "requires a type of"),
        (build_kernel_ptx("add.u32 %a, %s, 4\nst.shared.u32 [%a], %t;"), "expected ',' or ';'"),
    ],
)
def test_malformed_ptx_raises(text, expected_message):
    with pytest.raises(LayoutError, match=expected_message):
        audit_ptx(text)


def test_damaged_ptx_never_crashes(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TRIP_COUNT", 20)
    rng, audited_count = random.Random(0), 0
    texts = [(KERNEL_DIRECTORY / case["file"]).read_text() for case in load_cases("kernels.json")]
    for _ in range(int(os.environ.get("CASES", 150))):
        tokens = re.findall(r"\s+|[\w%$]+|.", rng.choice(texts))
        for _ in range(rng.randrange(1, 4)):
            replacements = [
                "",
                "-1",
                "9" * 19,
                "{",
                "}",
                "[",
                ";",
                ",",
                "|",
                "!",
                "b64",
                "pred",
                "v4",
                "0",
            ]
            tokens[rng.randrange(len(tokens))] = rng.choice(
                [rng.choice(replacements), rng.choice(tokens)]
            )
        with contextlib.suppress(LayoutError):
            result = audit_ptx("".join(tokens), (64,))
            audited_count += (
                len(
                    [
                        build_worst_warp_result(access, result.tiles, result.accesses)
                        for access in result.accesses
                    ]
                )
                > 0
            )
    assert audited_count > 30


@pytest.mark.parametrize(
    ("separator", "widths"), [("", [8]), ("bar.sync 0;", [4]), ("bar.warp.sync -1;", [4])]
)
def test_barrier_prevents_vectorization(separator, widths):
    loads = f"ld.shared.u32 %x, [%a]; {separator} ld.shared.u32 %y, [%a+4];"
    result = audit_ptx(build_kernel_ptx(f"shl.b32 %a, %t, 3; add.u32 %a, %a, %b; {loads}"))
    assert [access.width for access in result.accesses] == widths


@pytest.mark.parametrize(
    "body",
    [
        "ld.shared.u32 %v, [%s+4*8];",
        "ld.shared.u32\n  %v, [%s];",
        "div.u32 %q, %t, 1; mad.lo.u32 %a, %q, 4, %b; ld.shared.u32 %v, [%a];",
    ],
)
def test_unusual_syntax_valid_for_ptxas_is_accepted(body):
    text = build_kernel_ptx(body).replace(") {", ') .pragma "nounroll"; {', 1)
    assert [(access.status, access.transaction_count) for access in audit_ptx(text).accesses] == [
        ("exact", 1)
    ]


def test_division_by_zero_yields_unknown():
    (access,) = audit_ptx(build_kernel_ptx("div.u32 %a, %s, 0; ld.shared.u32 %v, [%a];")).accesses
    assert access.transaction_count is None and "undefined" in access.reason


def test_call_passes_arguments_by_value():
    callee = """.func put(.reg .b32 step, .reg .b32 at) {
mad.lo.u32 at, %tid.x, step, at; st.shared.u32 [at], 0; ret; }
.visible"""
    text = build_kernel_ptx("call put, (8, %b);\nst.shared.u32 [%b], 0;").replace(
        ".visible", callee
    )
    callee_access, caller_access = sort_accesses(audit_ptx(text))
    assert callee_access.worst.active_addresses == [1024 + 8 * lane for lane in range(32)]
    assert caller_access.worst.active_addresses == [1024] * 32
