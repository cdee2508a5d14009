"""Two shared tensors are read on one line: `tile` down its columns, and `scale` along its row."""

import cutlass
import cutlass.cute as cute
from cutlass.cute.runtime import make_fake_compact_tensor


@cute.kernel
def kernel(x: cute.Tensor, y: cute.Tensor):
    t, _, _ = cute.arch.thread_idx()
    allocator = cutlass.utils.SmemAllocator()
    tile = allocator.allocate_tensor(
        cutlass.Float32, cute.make_layout((32, 32), stride=(32, 1)), 128
    )
    scale = allocator.allocate_tensor(cutlass.Float32, cute.make_layout(32), 128)
    scale[t] = x[0, t]
    for j in cutlass.range_constexpr(32):
        tile[j, t] = x[j, t]
    cute.arch.sync_threads()
    for j in cutlass.range_constexpr(32):
        y[j, t] = tile[t, j] * scale[31 - t]


@cute.jit
def launch(x: cute.Tensor, y: cute.Tensor):
    kernel(x, y).launch(grid=(1, 1, 1), block=(32, 1, 1))


cute.compile(
    launch,
    *(
        make_fake_compact_tensor(cutlass.Float32, (32, 32), stride_order=(1, 0), assumed_align=16)
        for _ in "xy"
    ),
)
