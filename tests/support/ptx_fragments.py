"""A PTX kernel prologue and fragments of its body, with functions that audit them."""

import layouts

# The registers are not declared. A version newer than ptxas's keeps that from being an error.
PTX_PROLOGUE = """.version 99.0
.target sm_100a
.extern .shared .align 16 .b8 rest[];
.entry k(.param .u64 p, .param .u64 o, .param .u32 n) {
.shared .align 1024 .b8 tile[4096]; .shared .align 8 .b8 gate[16]; .local .b8 depot[16];
ld.param.u64 %p, [p]; ld.param.u64 %o, [o]; ld.param.u32 %n, [n]; mov.u32 %t, %tid.x;
mov.u32 %b, tile; mad.lo.u32 %s, %t, 4, %b; xor.b32 %x, %s, 128; xor.b32 %y, %s, 4;
mad.wide.u32 %g, %t, 4, %p; mad.wide.u32 %h, %t, 4, %o; ld.global.u32 %v, [%g];
setp.lt.u32 %w, %t, 32; setp.eq.u32 %z, %t, 0; setp.eq.u32 %z2, %t, 32; mov.u32 %c, %ctaid.x;
"""
FIRST_BODY_LINE = PTX_PROLOGUE.count("\n") + 1
STORE_SHARED, LOAD_OTHER_WARP, STORE_OUTPUT = (
    "st.shared.u32 [%s], %v;",
    "ld.shared.u32 %u, [%x];",
    "st.global.u32 [%h], %u;",
)
MBARRIER_INIT = "@%z mbarrier.init.shared.b64 [gate], {}; bar.sync 0;"
ARRIVE = "mbarrier.arrive.shared.b64 _, [gate];"
BULK_LOAD = (
    "@%z mbarrier.arrive.expect_tx.shared.b64 _, [gate], {}; "
    "@%z cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%p], "
    "512, [gate];"
)
BULK_STORE = "@%z cp.async.bulk.global.shared::cta.bulk_group [%o], [tile], 512;"
BULK_WAIT = "cp.async.bulk.commit_group; cp.async.bulk.wait_group{} 0;"
CP_ASYNC = "cp.async.ca.shared.global [%s], [%g], 4; cp.async.commit_group;"
PROXY_FENCE, BAR_SYNC = "fence.proxy.async;", "bar.sync 0;"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
REMOTE_LOAD = (
    "xor.b32 %r, %c, 1; mapa.shared::cluster.u32 %a, %s, %r; ld.shared::cluster.u32 %u, [%a];"
)
REMOTE_ARRIVE = (
    "xor.b32 %r, %c, 1; mapa.shared::cluster.u32 %a, gate, %r; "
    "mbarrier.arrive{}.shared::cluster.b64 _, [%a];"
)
SHUFFLE = "shfl.sync.idx.b32 %j, %v, 0, 31, {};"
GATHER = "mad.wide.u32 %a, %v, 4, {}; ld.global.u32 %u, [%a];"
ZERO_FILL = "".join(f"st.shared.v4.u32 [%e+{offset}], {{0,0,0,0}};" for offset in (0, 2048))
MMA_SETUP = f"mad.lo.u32 %e, %t, 16, %b; {ZERO_FILL} {PROXY_FENCE} {BAR_SYNC} "
MMA_SETUP += "mov.b64 %d, 0x0000001000080040;"
WGMMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%u,%f1,%f2,%f3}, %d, %d, 0, 1, 1, 0, 0;"
WGMMA_FENCE, WGMMA_WAIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group; wgmma.wait_group {};"
TMEM_ALLOC = (
    "@%w tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [gate+8], 32; bar.sync 0; "
    "ld.shared.u32 %m, [gate+8];"
)
UMMA = "@%z tcgen05.mma.cta_group::1.kind::f16 [%m], %d, %d, 0x08020010, 0;"
UMMA_COMMIT = "@%z tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [gate];"
MULTICAST_COMMIT = UMMA_COMMIT.replace(".b64 [gate]", ".multicast::cluster.b64 [gate], 3")
TMEM_LOAD = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%u}}, [%m+{}]; tcgen05.wait::ld.sync.aligned;"
TMEM_DEALLOC = "@%w tcgen05.dealloc.cta_group::1.sync.aligned.b32 %m, 32;"


def format_spin_wait(parity=0, label="spin"):
    """Return a PTX loop that waits for phase `parity` of the mbarrier `gate`."""
    return f"{label}: mbarrier.try_wait.parity.shared.b64 %q, [gate], {parity}; @!%q bra {label};"


def audit_lines(tmp_path, lines, **launch):
    """Audit a kernel of PTX_PROLOGUE and `lines`, and return its kernel result.

    `launch` overrides the default of 128 threads and the f32[128] tensors X and Y.
    """
    (file := tmp_path / "k.ptx").write_text(PTX_PROLOGUE + "\n".join(lines) + "\nret; }")
    launch = {"block": 128, "param": ["X=f32[128]", "Y=f32[128]"]} | launch
    return layouts.audit(file, **launch).kernels[0]


def list_errors(kernel):
    """Return (code, index into the body's lines) for each error finding of `kernel`."""
    return [
        (finding.code, finding.line - FIRST_BODY_LINE)
        for finding in kernel.findings
        if finding.severity == "error"
    ]
