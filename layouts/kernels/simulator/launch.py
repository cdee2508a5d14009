"""The launch configuration of a kernel, and the initial state of a cluster's threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layouts.core.arrays import IndexArray
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import format_tuple, split_index
from layouts.core.linear_layout import WARP_SIZE
from layouts.descriptors.tensor_maps import TensorMap
from layouts.kernels.simulator.lane_values import (
    SCHEDULE_DEPENDENT,
    UNKNOWN_LAUNCH_SIZE,
    LaneValues,
    LaneWeights,
    make_uniform,
)
from layouts.kernels.simulator.memory_map import Allocation

MAX_THREADS_PER_CTA = 1024
MAX_CTAS_PER_CLUSTER = 16
_SCHEDULE_DEPENDENT_REGISTERS = (
    "clock clock_hi clock64 globaltimer globaltimer_lo globaltimer_hi smid warpid"
)


class ParameterField(NamedTuple):
    """A known field of a struct parameter passed by value. `offset` and `size` are bytes."""

    offset: int
    size: int
    value: int | TensorMap


class IndexTensorData(NamedTuple):
    """The initial bytes of an integer tensor, such as sequence lengths, at `address`."""

    address: int
    data: bytes


# An integer specifies all bytes of a parameter. None means that the argument is unknown.
type KernelArgument = int | tuple[ParameterField, ...] | None


@dataclass(frozen=True)
class Launch:
    """The dimensions and arguments of one kernel launch.

    `grid`, `cluster` and `dynamic_shared_bytes` are None if unknown. `tensors` are the allocations
    that the parameters point to.
    """

    block: tuple[int, ...]
    grid: tuple[int, ...] | None = None
    parameters: tuple[KernelArgument, ...] = ()
    cluster: tuple[int, ...] | None = (1,)
    dynamic_shared_bytes: int | None = None
    tensors: tuple[Allocation, ...] = ()
    index_tensors: tuple[IndexTensorData, ...] = ()

    def __post_init__(self) -> None:
        for name, dimensions in {
            "block": self.block,
            "grid": self.grid,
            "cluster": self.cluster,
        }.items():
            if dimensions is not None and not (
                1 <= len(dimensions) <= 3 and all(1 <= extent < 1 << 31 for extent in dimensions)
            ):
                raise LayoutError(
                    f"the {name} must have 1 to 3 dimensions, each from 1 to 2^31 - 1; "
                    f"got {format_tuple(tuple(dimensions))}"
                )
        if (size := math.prod(self.block)) > MAX_THREADS_PER_CTA:
            raise LayoutError(f"a block has at most {MAX_THREADS_PER_CTA} threads, got {size}")
        if (size := math.prod(self.cluster or ())) > MAX_CTAS_PER_CLUSTER:
            raise LayoutError(f"a cluster has at most {MAX_CTAS_PER_CLUSTER} blocks, got {size}")


def pad_to_3d(dimensions: Sequence[int]) -> tuple[int, ...]:
    """Return `dimensions` as (x, y, z), with 1 for each missing extent."""
    return (*dimensions, 1, 1, 1)[:3]


class Cluster:
    """The threads of one cluster, numbered as lanes in CTA rank order.

    Each CTA is padded to a multiple of the warp size. `thread_indices`, `lane_ids` and `cta_ranks`
    are indexed by lane; `cta_ranks` has length 1 if there is only one CTA.
    """

    def __init__(self, launch: Launch, block: Sequence[int]) -> None:
        """Build the cluster of `launch` that contains the CTA at grid coordinates `block`."""
        self.launch, self.dimensions = launch, pad_to_3d(launch.cluster or ())
        cta_id, grid = (*block, 0, 0, 0)[:3], pad_to_3d(launch.grid or ())
        if (
            len(block) > 3
            or min(cta_id) < 0
            or (launch.grid and np.greater_equal(cta_id, grid).any())
        ):
            raise LayoutError(
                f"the grid {format_tuple(grid)} has no block {format_tuple(tuple(block))}"
            )
        self.cluster_id = tuple(
            coordinate // extent for coordinate, extent in zip(cta_id, self.dimensions, strict=True)
        )
        thread_count = math.prod(launch.block)
        self.cta_count = math.prod(self.dimensions)
        self.lanes_per_cta = thread_count + -thread_count % WARP_SIZE
        lane_indices = np.arange(self.cta_count * self.lanes_per_cta)
        self.thread_indices = lane_indices % self.lanes_per_cta
        self.lane_ids = lane_indices % WARP_SIZE
        self.cta_ranks: IndexArray = (
            lane_indices // self.lanes_per_cta if self.cta_count > 1 else lane_indices[:1]
        )
        # The path weight of each thread that has not exited: 0 for padding and after an exit.
        self.live_weights: LaneWeights = (self.thread_indices < thread_count).astype(float)

    def get_cta_id(self, rank: int) -> tuple[int, ...]:
        """Return the grid coordinates of the CTA with cluster rank `rank`."""
        axes = zip(
            self.cluster_id, self.dimensions, split_index(rank, self.dimensions), strict=True
        )
        return tuple(
            int(cluster_index * extent + local_index) for cluster_index, extent, local_index in axes
        )

    def build_special_registers(self) -> dict[str, LaneValues]:
        """Return the per-lane values of the special registers, such as `%tid.x`, by name."""
        launch, registers = self.launch, dict[str, LaneValues]()
        block, grid = pad_to_3d(launch.block), pad_to_3d(launch.grid or ())
        grid_flags, cluster_flags = (
            0 if dimensions else UNKNOWN_LAUNCH_SIZE for dimensions in (launch.grid, launch.cluster)
        )
        for axis_index, axis in enumerate("xyz"):
            extent = self.dimensions[axis_index]
            local_indices = self.cta_ranks // math.prod(self.dimensions[:axis_index]) % extent
            registers |= {
                f"%tid.{axis}": (
                    self.thread_indices // math.prod(block[:axis_index]) % block[axis_index],
                    0,
                ),
                f"%ntid.{axis}": make_uniform(block[axis_index]),
                f"%ctaid.{axis}": (self.cluster_id[axis_index] * extent + local_indices, 0),
                f"%nctaid.{axis}": make_uniform(grid[axis_index], grid_flags),
                f"%clusterid.{axis}": make_uniform(self.cluster_id[axis_index]),
                f"%nclusterid.{axis}": make_uniform(
                    -(-grid[axis_index] // extent), grid_flags | cluster_flags
                ),
                f"%cluster_ctaid.{axis}": (local_indices, 0),
                f"%cluster_nctaid.{axis}": make_uniform(extent, cluster_flags),
            }
        lane_bits = 1 << self.lane_ids
        lanemasks = {
            "eq": lane_bits,
            "lt": lane_bits - 1,
            "le": 2 * lane_bits - 1,
            "ge": -lane_bits,
            "gt": -2 * lane_bits,
        }
        return registers | {
            **{f"%lanemask_{name}": (mask, 0) for name, mask in lanemasks.items()},
            **{
                f"%{name}": make_uniform(0, SCHEDULE_DEPENDENT)
                for name in _SCHEDULE_DEPENDENT_REGISTERS.split()
            },
            "%laneid": (self.lane_ids, 0),
            "%cluster_ctarank": (self.cta_ranks, 0),
            "%cluster_nctarank": make_uniform(self.cta_count, cluster_flags),
            "%dynamic_smem_size": make_uniform(
                launch.dynamic_shared_bytes or 0,
                UNKNOWN_LAUNCH_SIZE if launch.dynamic_shared_bytes is None else 0,
            ),
            "WARP_SZ": make_uniform(WARP_SIZE),
        }
