"""Selects the clusters of a grid that are simulated, and their order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from layouts.core import limits
from layouts.kernels.analysis.runner import WorkBudget
from layouts.kernels.options import BlockSelection
from layouts.kernels.simulator.launch import Launch, pad_to_3d

_SMALL_GRID_BLOCKS = 16  # a grid of up to this size is simulated in launch order
_GOLDEN_RATIO_CONJUGATE = 0.6180339887

type GridIndex = tuple[int, ...]


def _get_cluster_grid(launch: Launch) -> GridIndex:
    """Return the number of clusters along x, y and z."""
    dimensions = zip(pad_to_3d(launch.grid or ()), pad_to_3d(launch.cluster or ()), strict=True)
    return tuple(-(-block_count // size) for block_count, size in dimensions)


def _list_corners(shape: GridIndex) -> list[GridIndex]:
    """Return the corners of `shape`. The origin is first, and the opposite corner second."""
    origin, *other_corners = dict.fromkeys(
        itertools.product(*((0, extent - 1) for extent in shape))
    )
    return [origin, *reversed(other_corners)]


def _iter_neighbours(index: GridIndex, shape: GridIndex) -> Iterator[GridIndex]:
    """Yield the indices within `shape` that differ from `index` by one along one axis."""
    for axis, step in itertools.product(range(3), (1, -1)):
        if 0 <= index[axis] + step < shape[axis]:
            yield (*index[:axis], index[axis] + step, *index[axis + 1 :])


def _unravel_index(linear_index: int, shape: GridIndex) -> GridIndex:
    """Return the (x, y, z) index of `linear_index` in `shape`, with x varying fastest."""
    row, x = divmod(linear_index, shape[0])
    return x, row % shape[1], row // shape[1]


def _iter_sampling_order(shape: GridIndex) -> Iterator[GridIndex]:
    """Yield every index of `shape`, with repeats, so that each prefix is a useful sample.

    Corners expose partial tiles, and adjacent clusters expose overlapping tiles. The remainder
    alternates between launch order and a low-discrepancy sequence over the whole grid.
    """
    corners, centre = _list_corners(shape), tuple(extent // 2 for extent in shape)
    yield from corners
    for index in (corners[0], centre, *corners[1:]):
        yield index
        yield from _iter_neighbours(index, shape)
    cluster_count = math.prod(shape)
    for linear_index in range(cluster_count):
        yield _unravel_index(linear_index, shape)
        fraction = linear_index * _GOLDEN_RATIO_CONJUGATE % 1
        yield _unravel_index(int(fraction * cluster_count), shape)


def _iter_distinct(indices: Iterator[GridIndex]) -> Iterator[GridIndex]:
    visited: set[GridIndex] = set()
    for index in indices:
        if index not in visited:
            visited.add(index)
            yield index


def iter_selected_clusters(launch: Launch, blocks: BlockSelection) -> Iterator[GridIndex]:
    """Yield the first block of each cluster of `launch` once, in simulation order.

    If `blocks` is a block index, yield only that.
    """
    if isinstance(blocks, tuple):
        yield blocks
        return
    shape, cluster_shape = _get_cluster_grid(launch), pad_to_3d(launch.cluster or ())
    indices = (
        (_unravel_index(index, shape) for index in range(math.prod(shape)))
        if blocks == "all" or math.prod(launch.grid or ()) <= _SMALL_GRID_BLOCKS
        else _iter_distinct(_iter_sampling_order(shape))
    )
    for index in indices:
        yield tuple(part * size for part, size in zip(index, cluster_shape, strict=True))


def iter_clusters_within_budget(
    launch: Launch, blocks: BlockSelection, budget: WorkBudget
) -> Iterator[GridIndex]:
    """Yield from `iter_selected_clusters` while `budget.used` allows another cluster.

    The caller runs each cluster before it requests the next. All are yielded unless `blocks` is
    None. A grid whose remaining clusters are estimated to exceed `GRID_STEPS` ends as unknown
    anyway, so only a sample of it is yielded: its corners, and then `SAMPLED_STEPS` of work.
    """
    shape, corner_work = _get_cluster_grid(launch), 0
    corner_count = len(_list_corners(shape))
    may_sample = blocks is None and math.prod(launch.grid or ()) > _SMALL_GRID_BLOCKS
    for run_count, block_index in enumerate(iter_selected_clusters(launch, blocks), 1):
        yield block_index
        mean_work = budget.used // run_count
        if run_count <= corner_count:
            corner_work = budget.used
        remaining_work = mean_work * (math.prod(shape) - run_count)
        if blocks is None and budget.used > limits.MAX_CHECK_STEPS:
            return
        if may_sample and run_count > 1 and remaining_work > limits.GRID_STEPS:
            # A quarter of the corners' work lets a kernel with long blocks run one neighbour.
            sample_limit = corner_work + corner_work // 4 + limits.SAMPLED_STEPS
            limit = limits.MAX_CHECK_STEPS // 2 if run_count < corner_count else sample_limit
            if budget.used + mean_work > limit:
                return
