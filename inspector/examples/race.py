"""A race: a tile is overwritten while other warps still read it.

cute-inspect audit race.py
"""

import cutlass
import cutlass.cute as cute
from cutlass.cute.runtime import make_fake_compact_tensor


@cute.kernel
def sum_turned(x: cute.Tensor, y: cute.Tensor) -> None:
    thread, _, _ = cute.arch.thread_idx()
    row, column = thread // 32, thread % 32
    memory = cute.arch.alloc_smem(cutlass.Float32, 32 * 33)
    tile = cute.make_tensor(memory, cute.make_layout((32, 32), stride=(33, 1)))
    total = cutlass.Float32(0)
    for k in range(4):
        tile[row, column] = x[k, row, column]
        cute.arch.sync_threads()
        total += tile[column, row]
    y[row, column] = total


@cute.jit
def launch(x: cute.Tensor, y: cute.Tensor) -> None:
    sum_turned(x, y).launch(grid=(1, 1, 1), block=(1024, 1, 1))


if __name__ == "__main__":
    x = make_fake_compact_tensor(cutlass.Float32, (4, 32, 32), stride_order=(2, 1, 0))
    y = make_fake_compact_tensor(cutlass.Float32, (32, 32), stride_order=(1, 0))
    cute.compile(launch, x, y)
