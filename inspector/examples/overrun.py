"""An out-of-bounds store: the rows of the last tile are predicated, and its columns are not.

cute-inspect audit overrun.py
"""

import cutlass
import cutlass.cute as cute
from cutlass.cute.runtime import make_fake_tensor


@cute.kernel
def clear(y: cute.Tensor) -> None:
    thread, _, _ = cute.arch.thread_idx()
    down, across, _ = cute.arch.block_idx()
    row, column = down * 8 + thread // 8, across * 8 + thread % 8
    if row < y.shape[0]:
        y[row, column] = 0.0


@cute.jit
def launch(y: cute.Tensor) -> None:
    clear(y).launch(grid=(2, 2, 1), block=(64, 1, 1))


if __name__ == "__main__":
    cute.compile(launch, make_fake_tensor(cutlass.Float32, (10, 13), (16, 1)))
