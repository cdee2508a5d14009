"""A minimal PTX kernel around a given body."""


def build_kernel_ptx(body, parameters=".param .u64 p, .param .u32 n"):
    """Return a PTX module with one kernel that runs `body`.

    `%s` and `%g` hold the address of the thread's own word in shared and global memory.
    """
    # The registers are not declared. A version newer than ptxas's keeps that from being an error.
    return f""".version 99.0
.target sm_90
.visible .entry k({parameters}) {{ .shared .align 16 .b8 tile[8192];
ld.param.u64 %p, [p]; ld.param.u32 %n, [n]; mov.u32 %t, %tid.x; mov.u32 %b, tile;
mad.lo.u32 %s, %t, 4, %b; mad.wide.u32 %g, %t, 4, %p;
{body}
ret; }}"""
