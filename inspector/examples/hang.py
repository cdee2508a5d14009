"""A deadlock: a pipeline's `empty` barriers count the producer warp, which never arrives on them.

cute-inspect audit hang.py
"""

import cutlass
import cutlass.cute as cute
from cutlass.cute.runtime import make_fake_compact_tensor

STAGES = 2


@cute.kernel
def sum_rows(x: cute.Tensor, y: cute.Tensor) -> None:
    thread, _, _ = cute.arch.thread_idx()
    memory = cute.arch.alloc_smem(cutlass.Float32, 64 * STAGES)
    stages = cute.make_tensor(memory, cute.make_layout((32, 2, STAGES)))
    full = cute.arch.alloc_smem(cutlass.Int64, 2 * STAGES)
    empty = full + STAGES
    if thread < STAGES:
        cute.arch.mbarrier_init(full + thread, 32)
        cute.arch.mbarrier_init(empty + thread, 96)
    cute.arch.sync_threads()
    lane, warp = thread % 32, thread // 32
    if warp == 2:
        for k in range(6):
            cute.arch.mbarrier_wait(empty + k % STAGES, k // STAGES % 2 ^ 1)
            for half in cutlass.range_constexpr(2):
                stages[lane, half, k % STAGES] = x[k, lane + 32 * half]
            cute.arch.mbarrier_arrive(full + k % STAGES)
    else:
        total = cutlass.Float32(0)
        for k in range(6):
            cute.arch.mbarrier_wait(full + k % STAGES, k // STAGES % 2)
            total += stages[lane, warp, k % STAGES]
            cute.arch.mbarrier_arrive(empty + k % STAGES)
        y[thread] = total


@cute.jit
def launch(x: cute.Tensor, y: cute.Tensor) -> None:
    sum_rows(x, y).launch(grid=(1, 1, 1), block=(96, 1, 1))


if __name__ == "__main__":
    x = make_fake_compact_tensor(cutlass.Float32, (6, 64), stride_order=(1, 0))
    cute.compile(launch, x, make_fake_compact_tensor(cutlass.Float32, (64,)))
