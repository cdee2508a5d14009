"""A Hopper kernel with one fault, which the first argument selects. `none` compiles."""

import sys

import cutlass
import cutlass.cute as cute
from cutlass.cute.nvgpu import cpasync, warpgroup
from cutlass.cute.runtime import make_fake_compact_tensor

FAULT = sys.argv[1]


def select_row(tile):
    return tile[0, 0, 0]  # rank


@cute.kernel
def kernel(x: cute.Tensor):
    half, major = cutlass.Float16, cute.nvgpu.OperandMajorMode.K
    stage_count = 40 if FAULT == "overflow" else 1
    staged = cute.make_layout((64, 64, 1), stride=(64, 1, 4096))
    swizzle = cute.make_swizzle(3, 3 if FAULT == "swizzle" else 4, 3)
    allocator = cutlass.utils.SmemAllocator()
    tile = allocator.allocate_tensor(half, cute.slice_(staged, (None, None, 0)), 1024, swizzle)
    extra = allocator.allocate_tensor(half, cute.make_layout((4096, stage_count)), 1024)
    for k in range(2):
        block = cute.local_tile(x, (64, 64), (0, k))
        extra[cute.arch.thread_idx()[0] + 128 * k] = block[0]
        if cutlass.const_expr(FAULT == "rank"):
            select_row(block)
    if cutlass.const_expr(FAULT == "name"):
        extra[0] = undefined_name  # noqa: F821
    if cutlass.const_expr(FAULT == "composition"):
        rows = cute.make_layout((6, 4), stride=(1, 8))
        cute.composition(rows, cute.make_layout(8, stride=1))
    op = warpgroup.MmaF16BF16Op(
        half, half, (64, 64, 16), warpgroup.OperandSource.SMEM, major, major
    )
    mma = cute.make_tiled_mma(op)
    a = mma.make_fragment_A(mma.get_slice(0).partition_A(tile))
    b = mma.make_fragment_B(mma.get_slice(0).partition_B(tile))
    total = mma.make_fragment_C(mma.partition_shape_C((64, 64)))
    warpgroup.fence()
    cute.gemm(mma, total, a, b, total)
    warpgroup.commit_group()
    warpgroup.wait_group(0)


@cute.jit
def launch(x: cute.Tensor):
    load = cpasync.CopyBulkTensorTileG2SOp()
    if cutlass.const_expr(FAULT == "box"):
        padded = cute.make_layout((64, 48), stride=(48, 1))
        cpasync.make_tiled_tma_atom(load, x, padded, (64, 64))
    if cutlass.const_expr(FAULT == "abort"):  # the DSL aborts on a box that has no unit stride
        source = cute.make_tensor(x.iterator, cute.make_layout((64, 128), stride=(128, 1)))
        sparse = cute.make_layout((64, 64, 2), stride=(2, 128, 8192))
        atom, _ = cpasync.make_tiled_tma_atom(load, source, sparse, (64, 64))  # noqa: RUF059
    kernel(x).launch(grid=(1, 1, 1), block=(128, 1, 1))


cute.compile(launch, make_fake_compact_tensor(cutlass.Float16, (64, 128), stride_order=(1, 0)))
