"""The PTX cache, the target architecture, and what ptxas receives and reports."""

import re
import subprocess

import pytest

import layouts
from layouts.core.architectures import get_static_shared_limit
from layouts.kernels.toolchain import nvcc
from tests.support.evaluation import needs_nvcc

STRIDED = """#include <stride.h>
#if __has_include("override.h")
#include "override.h"
#endif
__global__ void k(float* y) { y[threadIdx.x * STRIDE] = 1.f; }
"""


def format_ptx(body="", target="sm_90", version="8.0", parameters=".param .u64 p", head=""):
    return f""".version {version}
.target {target}
.address_size 64
{head}
.visible .entry k({parameters}) {{ .reg .b32 %t; .reg .b64 %p; mov.u32 %t, %tid.x;
{body}
ret; }}"""


def format_shared_array(byte_count):
    return f".shared .align 4 .b8 s[{byte_count}]; st.volatile.shared.u32 [s], 0;"


@pytest.fixture
def audit_ptx(tmp_path):
    def run_audit(ptx, block=1, **flags):
        (tmp_path / "k.ptx").write_text(ptx)
        return layouts.audit(tmp_path / "k.ptx", block=block, **flags)

    return run_audit


def get_codes(audit):
    return [finding.code for finding in audit.kernels[0].findings]


@needs_nvcc
def test_cache_misses_whenever_nvcc_would_produce_other_ptx(tmp_path, monkeypatch):
    compilations, run = [], nvcc._compile_uncached
    monkeypatch.setattr(
        nvcc, "_compile_uncached", lambda *args: compilations.append(1) or run(*args)
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-optf outer")
    (tmp_path / "first").mkdir()
    (tmp_path / "second").mkdir()
    (tmp_path / "k.cu").write_text(STRIDED)
    (tmp_path / "second/stride.h").write_text("")
    (tmp_path / "outer").write_text("-Ifirst -Isecond --options-file inner")
    edits = [
        ("inner", "-DSTRIDE=1", 4, 1),
        ("unrelated.h", "", 4, 1),
        ("inner", "-DSTRIDE=2", 8, 2),
        ("first/stride.h", "#undef STRIDE\n#define STRIDE 4", 16, 3),
        ("override.h", "#undef STRIDE\n#define STRIDE 8", 32, 4),
        ("inner", "-DSTRIDE=2 --use_fast_math", 32, 5),
    ]
    for name, text, sector_count, compilation_count in edits:
        (tmp_path / name).write_text(text)
        (kernel,) = layouts.audit("k.cu", block=32).kernels
        assert (kernel.sectors, len(compilations)) == (sector_count, compilation_count), name


@needs_nvcc
@pytest.mark.parametrize("flags", [["-maxrregcount=32"], ["-Xptxas", "-O3,--maxrregcount=32"]])
def test_register_limit_reaches_ptxas(tmp_path, flags):
    (tmp_path / "k.cu").write_text("""__global__ void k(volatile float* y) { float v[48];
        _Pragma("unroll") for (int i = 0; i < 48; i++) v[i] = y[i];
        _Pragma("unroll") for (int i = 0; i < 48; i++) y[i] = v[47 - i]; }""")
    resources = layouts.audit(tmp_path / "k.cu", flags, block=1).kernels[0].resources
    assert resources.registers == 32 and resources.spills > 0


def test_ptx_has_the_limits_of_its_target_unless_arch_is_given(audit_ptx):
    ptx = format_ptx(target="sm_75")
    audit = audit_ptx(ptx, shared=65 << 10)
    assert (get_codes(audit), audit.kernels[0].resources.shared_limit) == (["over-limit"], 64 << 10)
    audit = audit_ptx(ptx, shared=65 << 10, arch="sm_90")
    assert (audit.architecture, get_codes(audit)) == ("sm_90", [])


@pytest.mark.parametrize(
    ("target", "arch"), [("sm_90", "sm_80"), ("sm_90a", "sm_100a"), ("sm_100f", "sm_120")]
)
def test_arch_that_cannot_run_the_ptx_is_refused(audit_ptx, target, arch):
    with pytest.raises(layouts.LayoutError, match=f"{target} cannot run on --arch {arch}"):
        audit_ptx(format_ptx(target=target), arch=arch)


def test_unlisted_architecture_has_unknown_limits(audit_ptx):
    audit = audit_ptx(format_ptx(target="sm_990"), shared=200 << 10)
    resources = audit.kernels[0].resources
    assert (resources.shared_limit, resources.blocks_per_sm, get_codes(audit)) == (None, None, [])
    assert audit.verdict == "UNKNOWN"


@needs_nvcc
@pytest.mark.parametrize("target", ["sm_75", "sm_90", "sm_90a", "sm_100f", "sm_100a", "sm_120a"])
def test_static_shared_limit_equals_that_of_ptxas(audit_ptx, tmp_path, target):
    limit = get_static_shared_limit(target)
    for byte_count, expected in ((limit, []), (limit + 4, ["over-limit"])):
        audit = audit_ptx(format_ptx(format_shared_array(byte_count), target, "8.8"))
        command = ["ptxas", f"-arch={target}", "k.ptx"]
        status = subprocess.run(command, cwd=tmp_path, capture_output=True).returncode
        assert (get_codes(audit), bool(status)) == (expected, bool(expected))


@needs_nvcc
def test_module_that_ptxas_rejects_is_an_invalid_launch(audit_ptx):
    audit = audit_ptx(format_ptx("wgmma.fence.sync.aligned;", "sm_80"), block=128)
    (finding,) = audit.kernels[0].findings
    assert (finding.code, audit.verdict) == ("invalid-launch", "FAIL")
    assert re.search("PTX line 6: .*wgmma.fence", finding.message)


@needs_nvcc
@pytest.mark.parametrize(
    "ptx",
    [
        format_ptx("fence.future.gpu;", version="99.0"),
        format_ptx(target="sm_107a"),
        format_ptx(target="sm_52"),
        format_ptx("call linked;", head=".extern .func linked();"),
    ],
)
def test_ptxas_version_and_linking_are_no_faults_of_the_kernel(audit_ptx, ptx):
    assert get_codes(audit_ptx(ptx)) == []


@needs_nvcc
def test_named_barriers_limit_occupancy(audit_ptx):
    resources = audit_ptx(format_ptx("bar.sync 15;"), block=32).kernels[0].resources
    assert (resources.blocks_per_sm, resources.limited_by) == (4, ("barriers",))


def test_integer_fills_an_aligned_parameter_of_eight_bytes(audit_ptx):
    body = "ld.param.u64 %p, [p]; mad.wide.u32 %p, %t, 4, %p; st.global.u32 [%p], 0;"
    ptx = format_ptx(body, parameters=".param .align 8 .b8 p[8]")
    (kernel,) = audit_ptx(ptx, block=32, param=[4096 + 16]).kernels
    assert (kernel.sectors, kernel.complete) == (5, True)
