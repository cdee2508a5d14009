"""The mapping between the elements of a tile and the (thread, value) pairs that own them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from layouts.core import limits
from layouts.core.basis import Basis
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import IntTuple, format_tuple, product, split_index, to_linear_index
from layouts.core.layout import Layout, make_compact_layout
from layouts.core.linear_layout import LinearLayout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.properties import compute_offset_range
from layouts.core.result import Result
from layouts.core.table import IntArray, Table
from layouts.core.tensor import ThreadValueLayout
from layouts.core.tiler import Tiler, get_tile_extents

GROUP = "Threads"


def unwrap_tv_layout(tv: Layout | ThreadValueLayout | LinearLayout) -> Layout | LinearLayout:
    """Return the layout of a `ThreadValueLayout`, or `tv` itself if it is another type."""
    return tv.layout if isinstance(tv, ThreadValueLayout) else tv


def tabulate_tv_layout(tv: Layout | LinearLayout) -> IntArray:
    """Return the values of `tv` as a [thread, value] array.

    A rank-1 layout has one value for each thread.
    """
    if isinstance(tv, Layout):
        tv.require_offsets()
    limits.require_cell_limit(tv.size, limits.MAX_ENUMERATED_CELLS, "a thread-value layout")
    return tv.table() if tv.rank > 1 else tv.table().T


def compute_tile_indices(tv: Layout | LinearLayout, tile_shape: Sequence[int]) -> IntArray:
    """Return `tv` as a [thread, value] array, after checking that it fits `tile_shape`."""
    indices = tabulate_tv_layout(tv)
    require_inside_tile(tv, tile_shape)
    return indices


def compute_tile_span(tv: ThreadValueLayout | LinearLayout) -> tuple[int, ...]:
    """Return the extents of the tensor block that contains the tile of `tv`.

    They exceed the tile's extents only if the tile's rows or columns are not adjacent.
    """
    assert tv.tile
    return (
        tuple(mode_layout.cosize for mode_layout in getattr(tv, "scatter_layouts", ())) or tv.tile
    )


def _compute_span_indices(tv: ThreadValueLayout | LinearLayout) -> IntArray:
    """Return the 1-D index of each [thread, value] of `tv` in `compute_tile_span(tv)`."""
    assert tv.tile
    indices = compute_tile_indices(unwrap_tv_layout(tv), tv.tile)
    if not isinstance(tv, ThreadValueLayout) or not tv.scatter_layouts:
        return indices
    mode_pairs = zip(tv.scatter_layouts, split_index(indices, tv.tile), strict=True)
    return make_compact_layout(compute_tile_span(tv)).evaluate_at(
        [mode_layout.evaluate_at_index(mode_index) for mode_layout, mode_index in mode_pairs]
    )


def require_inside_tile(tv: Layout | LinearLayout, tile_shape: Sequence[int]) -> None:
    """Raise LayoutError if `tv` produces an index outside a tile of `tile_shape`."""
    min_index, max_index = (isinstance(tv, Layout) and compute_offset_range(tv)) or tv.bounds
    if min_index < 0 or max_index >= math.prod(tile_shape):
        raise LayoutError(
            f"the thread-value layout produces index {min_index if min_index < 0 else max_index}, "
            "outside the "
            f"{math.prod(tile_shape)} elements of the {format_tuple(tuple(tile_shape))} tile"
        )


def compute_data_indices(data: Table, tv: Layout | ThreadValueLayout | LinearLayout) -> IntArray:
    """Return the 1-D index in `data` of each [thread, value] of `tv`.

    If `tv` has a tile, it repeats over `data`, and its values are numbered as in a partition.
    Otherwise it indexes `data` directly.
    """
    if isinstance(tv, Layout) or tv.tile is None:
        return compute_tile_indices(tv, data.extents)
    tile_shape = tv.tile + (1,) * (data.rank - len(tv.tile))
    if compute_tile_span(tv) != tv.tile:
        raise LayoutError("the copy's tile is not contiguous; use partition_S or partition_D")
    if len(tile_shape) > data.rank or any(
        data_extent % tile_extent
        for data_extent, tile_extent in zip(data.extents, tile_shape, strict=True)
    ):
        raise LayoutError(
            f"the data's shape {format_tuple(data.extents)} is not a multiple of the "
            f"thread-value layout's tile {format_tuple(tile_shape)}"
        )
    tile_counts = tuple(
        extent // tile_extent for extent, tile_extent in zip(data.extents, tile_shape, strict=True)
    )
    limits.require_cell_limit(
        tv.size * math.prod(tile_counts), limits.MAX_ENUMERATED_CELLS, "an access"
    )
    index_layout = make_compact_layout(data.extents)
    first_tile_indices = index_layout.evaluate_at(
        split_index(_compute_span_indices(tv), tile_shape)
    )
    tv_repeats = tv.repeat_counts if isinstance(tv, ThreadValueLayout) else ()
    repeats = tv_repeats + (1,) * (len(tile_shape) - len(tv_repeats))
    base_value_count = first_tile_indices.shape[1] // math.prod(repeats)
    # A register index has the digits (base value, mode 0 repeat, mode 0 tile, mode 1 repeat, ...).
    extents = [base_value_count, *itertools.chain(*zip(repeats, tile_counts, strict=True))]
    base_value, *outer_digits = split_index(np.arange(math.prod(extents)), extents)
    tile_origins = index_layout.evaluate_at(
        [
            tile_index * tile_extent
            for tile_index, tile_extent in zip(outer_digits[1::2], tile_shape, strict=True)
        ]
    )
    value_indices = to_linear_index([base_value, *outer_digits[::2]], [base_value_count, *repeats])
    return np.asarray(first_tile_indices[:, value_indices] + tile_origins)


@dataclass(frozen=True)
class OwnershipTable(Table):
    """A table from each tile element to the first (thread, value) that owns it.

    If `data` is given, `tv` repeats over it and the table has its extents.
    """

    tv: ThreadValueLayout | LinearLayout
    data: Layout | LinearLayout | None = None

    def __post_init__(self) -> None:
        limits.require_cell_limit(
            math.prod(self.extents), limits.MAX_ENUMERATED_CELLS, "an ownership view"
        )
        self.element_indices  # noqa: B018 - raises if `tv` does not fit the tile or `data`

    def __str__(self) -> str:
        text = self.tv.layout.text if isinstance(self.tv, ThreadValueLayout) else self.tv
        return f"owners({text}, {format_tuple(self.tv.tile)})"

    @property
    def extents(self) -> tuple[int, ...]:
        return self.data.extents if self.data else compute_tile_span(self.tv)

    @property
    def profile(self) -> IntTuple:
        return (0, 0)

    @cached_property
    def element_indices(self) -> IntArray:
        """The 1-D element index of each [thread, value]."""
        if self.data:
            return compute_data_indices(self.data, self.tv)
        return _compute_span_indices(self.tv)

    @cached_property
    def owner_counts(self) -> IntArray:
        """For each element, the number of (thread, value) pairs that own it."""
        return np.bincount(self.element_indices.ravel(), minlength=self.size)

    def find_first_owners(self, threads: range) -> IntArray:
        """Return each element's first (thread, value) among `threads`, masked if it has none."""
        selected_indices = self.element_indices[threads.start : threads.stop]
        elements, first_positions = np.unique(selected_indices, return_index=True)
        owner_pairs: IntArray = np.ma.masked_array(
            np.zeros((self.size, 2), dtype=np.int64), mask=True
        )
        thread, value = np.divmod(first_positions, selected_indices.shape[1])
        owner_pairs[elements] = np.stack([thread + threads.start, value], axis=-1)
        return owner_pairs

    @cached_property
    def first_owners(self) -> IntArray:
        return self.find_first_owners(range(len(self.element_indices)))

    def to_linear_index(self, coordinate: Sequence[IntArray]) -> IntArray:
        return make_compact_layout(self.extents).evaluate_at(coordinate)

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        return np.asanyarray(self.first_owners[self.to_linear_index(coordinate)])

    def format_summary(self) -> list[str]:
        """Return phrases for the thread and value counts, and for shared or unowned elements."""
        thread_count, value_count = self.element_indices.shape
        shared_count = np.count_nonzero(self.owner_counts > 1)
        uncovered_count = np.count_nonzero(self.owner_counts == 0)
        phrases = [
            f"{thread_count} threads x {value_count} values over {format_tuple(self.extents)}"
        ]
        if shared_count > 0:
            phrases.append(f"{shared_count} shared elements")
        if uncovered_count > 0:
            phrases.append(f"{uncovered_count} uncovered elements")
        return (
            phrases if shared_count or uncovered_count else [*phrases, "each element has one owner"]
        )


def attach_tile(tv: Layout | ThreadValueLayout, tile_shape: tuple[int, ...]) -> ThreadValueLayout:
    """Return `tv` as a `ThreadValueLayout` that indexes a tile of `tile_shape`."""
    if isinstance(tv, Layout):
        return ThreadValueLayout(tv, tile_shape)
    return (
        tv
        if tile_shape == tv.tile
        else replace(tv, tile=tile_shape, repeat_counts=(), scatter_layouts=())
    )


def _make_identity_layout(extents: tuple[int, ...]) -> Layout:
    return Layout(extents, tuple(Basis(1, (mode,)) for mode in range(len(extents))))


@operation(
    GROUP, "owners(SM80_16x8x16_F32F16F16F32_TN.C, data=(16,8):(8,1))", PreservedAttributes.NONE
)
def owners(
    tv: Layout | ThreadValueLayout | LinearLayout,
    tile: Tiler | None = None,
    data: Layout | LinearLayout | None = None,
) -> Result[OwnershipTable]:
    """The (thread, value) that owns each element of the tile; with `data`, also the offsets. If
    `tv` has a tile and `tile` is larger, `tv` repeats over it.
    """
    extents = None if tile is None else get_tile_extents(tile)
    if extents and not isinstance(tv, Layout) and product(extents) > product(tv.tile or extents):
        return Result(OwnershipTable(tv, data or _make_identity_layout(extents)))
    if extents:
        tv = replace(tv, tile=extents) if isinstance(tv, LinearLayout) else attach_tile(tv, extents)
    if isinstance(tv, LinearLayout) and not tv.tile:
        raise LayoutError("owners requires a thread-value layout, but tv maps to offsets in memory")
    if isinstance(tv, Layout):
        if data is None:
            raise LayoutError(
                "pass the tile that the thread-value layout indexes, as in owners(tv, (16,8))"
            )
        tv = attach_tile(tv, data.extents)
    return Result(OwnershipTable(tv, data))
