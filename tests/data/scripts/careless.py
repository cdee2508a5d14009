"""A kernel with six faults, for the finding codes that no example script has."""

import cutlass
import cutlass.cute as cute
from cutlass.cute.runtime import make_fake_compact_tensor


@cute.kernel
def careless(y: cute.Tensor):
    thread, _, _ = cute.arch.thread_idx()
    atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), cutlass.Float32)
    tiled = cute.make_tiled_copy_tv(atom, cute.make_layout(64), cute.make_layout(1))  # noqa: F841
    tile = cute.make_tensor(cute.arch.alloc_smem(cutlass.Float32, 32), 32)
    if thread < 16:
        tile[thread] = y[thread]
    cute.arch.sync_threads()
    kept = cute.make_rmem_tensor(64, cutlass.Float32)
    kept.fill(0.0)
    kept[thread] = tile[thread]
    y[thread * 8] = kept[thread] + kept[63 - thread]
    odd = cute.make_ptr(
        cutlass.Int32, y.iterator.toint() + 1018, cutlass.AddressSpace.gmem, assumed_align=4
    )
    cute.make_tensor(odd, 1)[0] = 0


@cute.jit
def launch(y: cute.Tensor):
    careless(y).launch(grid=(1, 1, 1), block=(32, 1, 1), smem=300_000)


if __name__ == "__main__":
    cute.compile(launch, make_fake_compact_tensor(cutlass.Float32, (256,)))
