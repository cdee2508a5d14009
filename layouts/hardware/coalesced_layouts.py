"""Search for a thread-value layout that accesses the same elements as an uncoalesced one."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from layouts.atoms.ownership import tabulate_tv_layout
from layouts.core import limits
from layouts.core.int_tuple import split_index
from layouts.core.inverse_lookup import sort_modes_by_stride
from layouts.core.layout import Layout, concatenate_layouts, make_flat_layout
from layouts.hardware.access_costs import SectorCost
from layouts.hardware.vector_access import (
    MAX_VECTOR_BITS,
    AccessedElements,
    VectorAccess,
    compute_unswizzled_offsets,
    plan_access,
)

type Leaf = tuple[int, int]  # an extent, and a stride in the data's 1-D index


class CoalescedLayout(NamedTuple):
    """A coalesced (thread, value) layout, whose values are 1-D indices in the data.

    `thread_leaves` are its thread mode, fastest first. Each thread accesses vectors of
    `vector_leaf`, and repeats them along the remaining value leaves.
    """

    layout: Layout
    thread_leaves: list[Leaf]
    vector_leaf: Leaf

    def split_by_mode(self, extents: tuple[int, ...]) -> tuple[Layout, tuple[int, ...]] | None:
        """Return the thread layout and value shape for `make_tiled_copy_tv` on data of `extents`.

        Return None unless the threads and one vector of each cover a rectangle of the data.
        """
        index_strides = {
            math.prod(extents[:mode]): mode for mode, extent in enumerate(extents) if extent > 1
        }
        vector_length, vector_stride = self.vector_leaf
        if vector_stride not in index_strides:
            return None
        value_shape, thread_shape = [1] * len(extents), [1] * len(extents)
        value_shape[vector_mode := index_strides.pop(vector_stride)] = vector_length
        if vector_length < extents[vector_mode]:
            index_strides[vector_stride * vector_length] = vector_mode
        thread_strides, thread_stride = [0] * len(extents), 1
        for extent, stride in self.thread_leaves:
            if (mode := index_strides.get(stride)) is None:
                return None
            thread_shape[mode], thread_strides[mode] = extent, thread_stride
            thread_stride *= extent
        return Layout(tuple(thread_shape), tuple(thread_strides)), tuple(value_shape)


def _find_accessed_leaves(data: Layout, access: VectorAccess) -> list[Leaf] | None:
    """Return the leaves that enumerate the elements of `access`, in order of increasing offset.

    Return None unless those elements are a strided box that starts at the first one of `data`.
    """
    indices = np.unique(access.indices)
    leaves = []
    for mode in sort_modes_by_stride(data):
        coordinates = np.unique(split_index(indices, (mode.index_stride, mode.extent, 1))[1])
        if len(coordinates) > 1:
            leaves.append((len(coordinates), int(coordinates[1]) * mode.index_stride))
    if not leaves or (box := make_flat_layout(leaves)).size != len(indices):
        return None
    box_indices = np.sort(box.evaluate_at_index(np.arange(box.size)))
    return leaves if np.array_equal(box_indices, indices) else None


def _distribute_leaves(
    leaves: list[Leaf], vector_length: int, thread_count: int
) -> CoalescedLayout | None:
    """Return the layout that gives `leaves` to a vector, then to threads, then to further values.

    Return None if `vector_length` or `thread_count` does not divide them.
    """
    (first_extent, first_stride), *other_leaves = leaves
    if first_extent % vector_length:
        return None
    vector_leaf = (vector_length, first_stride)
    thread_leaves, value_leaves = [], [vector_leaf]
    for extent, stride in [
        (first_extent // vector_length, first_stride * vector_length),
        *other_leaves,
    ]:
        if (factor := math.gcd(extent, thread_count)) > 1:
            thread_leaves.append((factor, stride))
        value_leaves.append((extent // factor, stride * factor))
        thread_count //= factor
    if thread_count > 1:
        return None
    modes = (
        make_flat_layout([leaf for leaf in mode_leaves if leaf[0] > 1] or [(1, 0)])
        for mode_leaves in (thread_leaves, value_leaves)
    )
    return CoalescedLayout(concatenate_layouts(list(modes)), thread_leaves, vector_leaf)


def find_coalesced_layout(
    access: VectorAccess, max_bits: int = MAX_VECTOR_BITS, min_bits: int = 0
) -> CoalescedLayout | None:
    """Return a layout with the threads and the elements of `access`, and no excess sector.

    It has the widest vector from `min_bits` to `max_bits` for which the cost model confirms that.
    Return None if there is none, or if `access` is masked or too large to search.
    """
    data, dtype = access.data, access.dtype
    if (
        not isinstance(data, Layout)
        or access.enabled_mask is not None
        or access.indices.size > limits.MAX_TUNE_CELLS
        or not (leaves := _find_accessed_leaves(data, access))
    ):
        return None
    vector_length = max(min(max_bits, MAX_VECTOR_BITS) // dtype.bits, 1)
    while vector_length >= max(min_bits // dtype.bits, 1):
        if candidate := _distribute_leaves(leaves, vector_length, len(access.indices)):
            indices = tabulate_tv_layout(candidate.layout)
            elements = AccessedElements(indices, compute_unswizzled_offsets(data, indices))
            planned = plan_access(data, elements, dtype, "ld", max_bits, access.base_address, 16)
            if (
                planned.vector_length >= vector_length
                and SectorCost.from_access(planned).status == "ideal"
            ):
                return candidate
        vector_length //= 2
    return None
