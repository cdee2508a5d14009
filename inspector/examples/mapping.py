"""A wrong mapping: the writer swizzles a tile, and the reader does not.

cute-inspect audit mapping.py
"""
# cute-inspect: expect y[i,j] = x[j,i]

import cutlass
import cutlass.cute as cute
from cutlass.cute.runtime import make_fake_compact_tensor


@cute.kernel
def transpose(x: cute.Tensor, y: cute.Tensor) -> None:
    thread, _, _ = cute.arch.thread_idx()
    memory = cute.arch.alloc_smem(cutlass.Float32, 32 * 32)
    plain = cute.make_layout((32, 32), stride=(32, 1))
    swizzled = cute.make_composed_layout(cute.make_swizzle(5, 0, 5), 0, plain)
    written = cute.make_tensor(memory, swizzled)
    read = cute.make_tensor(memory, plain)
    lane, warp = thread % 32, thread // 32
    for step in cutlass.range_constexpr(4):
        written[warp + 8 * step, lane] = x[warp + 8 * step, lane]
    cute.arch.sync_threads()
    for step in cutlass.range_constexpr(4):
        y[warp + 8 * step, lane] = read[lane, warp + 8 * step]


@cute.jit
def launch(x: cute.Tensor, y: cute.Tensor) -> None:
    transpose(x, y).launch(grid=(1, 1, 1), block=(256, 1, 1))


if __name__ == "__main__":
    matrix = make_fake_compact_tensor(cutlass.Float32, (32, 32), stride_order=(1, 0))
    cute.compile(launch, matrix, matrix)
