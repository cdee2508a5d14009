"""Copies a tile: TMA writes it to shared memory, and each thread reads one row."""

import cutlass
import cutlass.cute as cute
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import make_fake_compact_tensor


@cute.kernel
def copy_tile(atom: cute.CopyAtom, x: cute.Tensor, y: cute.Tensor, written: cute.ComposedLayout):
    thread, _, _ = cute.arch.thread_idx()
    allocator = cutlass.memory.SmemAllocator()
    barrier = allocator.allocate_array(cutlass.Int64, 1)
    memory = allocator.allocate_array(cutlass.Float16, 4096, byte_alignment=1024)
    tile = cute.make_tensor(cute.recast_ptr(memory, written.inner), written.outer)
    view = tile
    shared, source = cpasync.tma_partition(
        atom, 0, cute.make_layout(1), cute.group_modes(tile, 0, 2), cute.zipped_divide(x, (64, 32))
    )
    if thread == 0:
        cute.arch.mbarrier_init(barrier, 1)
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == 0:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, 4096)
        cute.copy(atom, source[None, 0], shared, tma_bar_ptr=barrier)
    cute.arch.mbarrier_wait(barrier, 0)
    for chunk in cutlass.range_constexpr(4):
        values = cute.local_tile(view, (1, 8), (thread, chunk)).load()
        cute.local_tile(y, (1, 8), (thread, chunk)).store(values)


@cute.jit
def launch(x: cute.Tensor, y: cute.Tensor):
    written = cute.make_composed_layout(
        cute.make_swizzle(0, 4, 3), 0, cute.make_layout((64, 32), stride=(32, 1))
    )
    atom, coordinates = cpasync.make_tiled_tma_atom(
        cpasync.CopyBulkTensorTileG2SOp(), x, written, (64, 32)
    )
    copy_tile(atom, coordinates, y, written).launch(grid=(1, 1, 1), block=(64, 1, 1))


x, y = (
    make_fake_compact_tensor(cutlass.Float16, (64, 32), stride_order=(1, 0), assumed_align=16)
    for _ in range(2)
)
cute.compile(launch, x, y)
