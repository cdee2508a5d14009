"""Transposes a matrix through shared memory, with a bank conflict to find and fix.

cute-inspect audit transpose.py
"""

import cutlass
import cutlass.cute as cute
from cutlass.cute.runtime import make_fake_compact_tensor


@cute.kernel
def transpose(source: cute.Tensor, target: cute.Tensor) -> None:
    thread, _, _ = cute.arch.thread_idx()
    x, y, _ = cute.arch.block_idx()
    tile_layout = cute.make_layout((32, 32), stride=(32, 1))
    tile = cute.make_tensor(cute.arch.alloc_smem(cutlass.Float32, 32 * 32), tile_layout)
    read = cute.local_tile(source, (32, 32), (x, y))
    written = cute.local_tile(target, (32, 32), (y, x))
    lane, warp = thread % 32, thread // 32
    for step in cutlass.range_constexpr(4):
        tile[warp + 8 * step, lane] = read[warp + 8 * step, lane]
    cute.arch.barrier()
    for step in cutlass.range_constexpr(4):
        written[warp + 8 * step, lane] = tile[lane, warp + 8 * step]


@cute.jit
def launch(source: cute.Tensor, target: cute.Tensor) -> None:
    grid = (source.shape[0] // 32, source.shape[1] // 32, 1)
    transpose(source, target).launch(grid=grid, block=(256, 1, 1))


if __name__ == "__main__":
    matrix = make_fake_compact_tensor(cutlass.Float32, (1024, 1024), stride_order=(1, 0))
    cute.compile(launch, matrix, matrix)
