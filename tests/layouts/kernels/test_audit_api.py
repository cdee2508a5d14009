"""Tests of `layouts.audit`: launch parameters, findings and saved audits."""

import json
import subprocess
import sys

import pytest

import layouts
from layouts.core.architectures import ARCHITECTURES
from layouts.kernels.serialization import serialize_audit
from layouts.kernels.toolchain.demangle import get_unqualified_name
from tests.support.evaluation import DATA_DIRECTORY
from tests.support.ptx_kernels import build_kernel_ptx

TRANSPOSE_PTX = DATA_DIRECTORY / "kernels" / "cuda-transpose-0.ptx"


def audit_ptx_body(directory, body, parameters=".param .u64 p, .param .u32 n", **options):
    """Audit a one-warp kernel with the PTX `body` and return its kernel result."""
    (directory / "a.ptx").write_text(build_kernel_ptx(body, parameters))
    return layouts.audit(directory / "a.ptx", block=32, **options).kernels[0]


def test_audit_attributes_match_json_keys():
    audit = layouts.audit(TRANSPOSE_PTX, block=(32, 8), param=[None, None, 128])
    fields, (kernel_result,) = serialize_audit(audit)["kernels"][0], audit.kernels
    assert all(hasattr(kernel_result, key) for key in fields)
    (finding,) = kernel_result.findings
    assert (finding.code, finding.severity, finding.wavefronts) == (
        "bank-conflict",
        "warning",
        1024,
    )
    assert all(hasattr(finding, key) for key in fields["findings"][0])
    assert "Sw<5,0,5>" in finding.fix


def test_saved_audit_round_trips(tmp_path):
    saved_json = json.dumps(
        serialize_audit(layouts.audit(TRANSPOSE_PTX, block="32,8", param=["_", "_", 128]))
    )
    (tmp_path / "a.json").write_text(saved_json)
    assert json.dumps(serialize_audit(layouts.audit(tmp_path / "a.json"))) == saved_json


@pytest.mark.parametrize(("offset", "exit_code"), [(0, 0), (4, 1)])
def test_check_flag_fails_on_conflict_free_misaligned_access(tmp_path, offset, exit_code):
    kernel_result = audit_ptx_body(tmp_path, f"ld.shared.v2.u32 {{%x, %y}}, [%b+{offset}];")
    assert [finding.code for finding in kernel_result.findings] == ["misaligned"][:exit_code]
    command = [sys.executable, "-m", "inspector", "audit", "a.ptx", "--block", "32", "--check"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == exit_code


def test_tensor_parameter_yields_known_pointer(tmp_path):
    kernel_result = audit_ptx_body(
        tmp_path, "ld.global.u32 %v, [%g];", param=["A=f32[(8,4):(1,8)]"]
    )
    assert (kernel_result.sectors, kernel_result.complete, kernel_result.notes) == (4, True, ())


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["A=f99[4]"], "f99"),
        (["_", "A=f16[4]"], "a pointer has 8 bytes"),
        (["A=tensor_map(f16, dims=(64,8), strides=(128,), box=(64,8))"], "128 bytes"),
        (["_", 1 << 32], "does not fit"),
    ],
)
def test_parameter_type_mismatch_raises(tmp_path, arguments, expected_message):
    with pytest.raises(layouts.LayoutError, match=expected_message):
        audit_ptx_body(tmp_path, "", param=arguments)


def test_scalar_argument_is_not_zero_extended_to_struct(tmp_path):
    body = "".join(
        f"ld.param.u32 %v, [s+{offset}]; mad.lo.u32 %a, %v, %t, %b; st.shared.u32 [%a], 0;\n"
        for offset in (0, 4)
    )
    parameters = ".param .align 4 .b8 s[8], .param .u64 p, .param .u32 n"
    accesses = sorted(
        audit_ptx_body(tmp_path, body, parameters, param=[8]).accesses,
        key=lambda access: access.line,
    )
    assert [(access.status, access.transaction_count) for access in accesses] == [
        ("exact", 2),
        ("needs-parameter", None),
    ]


@pytest.mark.parametrize(
    ("symbol", "expected_name"),
    [
        ("_ZZ9transposeILi32EEvPfPKfE4tile", "tile"),
        ("_ZN4demo6kernelILi4EfEEvPT0_", "kernel"),
        ("plain_c", "plain_c"),
    ],
)
def test_symbol_demangles_to_source_name(symbol, expected_name):
    assert get_unqualified_name(symbol) == expected_name


@pytest.mark.skipif(sys.platform == "darwin", reason="the DSL has no wheel for macOS")
def test_architecture_limits_match_dsl():
    source = """import json, cutlass.utils, cutlass.cute.arch as arch
from cutlass.memory.smem import SMEM_CAPACITY_MAP
print(json.dumps([SMEM_CAPACITY_MAP, arch.tmem.TMEM_MAX_ALLOC_COLUMNS_MAP]))"""
    smem_limits, tmem_limits = json.loads(subprocess.check_output([sys.executable, "-c", source]))
    assert len(smem_limits) > 6 and len(tmem_limits) > 2
    for name, limit in smem_limits.items():
        assert ARCHITECTURES[int(name[3:].rstrip("af"))].max_shared_bytes == limit, name
    tmem_limits |= {"sm_120": 0}  # the DSL lists sm_120, although it has no tcgen05 instructions
    for name, limit in tmem_limits.items():
        assert ARCHITECTURES[int(name[3:].rstrip("af"))].tmem_columns == limit, name


def test_split_array_symbol_demangles_to_array_name():
    assert get_unqualified_name("_ZZ1kE4tile_$_0") == "tile"
