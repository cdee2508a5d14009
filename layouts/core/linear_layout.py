"""Triton's linear layouts: each coordinate bit has a basis, and a cell is their XOR."""

from __future__ import annotations

import functools
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from layouts.core.dtypes import DType
from layouts.core.errors import NoLayoutError
from layouts.core.int_tuple import format_coordinate, format_tuple, split_index
from layouts.core.layout import Layout, coalesce_leaves, concatenate_layouts, make_flat_layout
from layouts.core.result import Result
from layouts.core.swizzle import iter_swizzles
from layouts.core.table import IntArray, Table, broadcast_cells

WARP_SIZE = 32


@dataclass(frozen=True)
class LinearLayout(Table):
    """A linear map over GF(2).

    `bases[mode][bit]` is the cell at the coordinate in which only that bit is set. With a `tile`
    this is a thread-value layout, whose cells are column-major indices in that tile. Without one,
    the cells are element offsets. A mode's extent may be less than `2 ** len(bases[mode])`.
    """

    shape: tuple[int, ...]
    bases: tuple[tuple[int, ...], ...]
    dtype: DType | None = None
    tile: tuple[int, ...] | None = None
    warp_size: int = WARP_SIZE

    def __str__(self) -> str:
        bases = ", ".join(str(list(mode_bases)).replace(" ", "") for mode_bases in self.bases)
        return f"{format_tuple(self.shape)} with XOR bases {bases}"

    @property
    def extents(self) -> tuple[int, ...]:
        return self.shape

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, functools.reduce(operator.or_, itertools.chain(*self.bases), 0)

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        cells: Any = 0
        for mode_bases, index in zip(self.bases, coordinate, strict=True):
            terms = ((index >> bit & 1) * basis for bit, basis in enumerate(mode_bases) if basis)
            cells = cells ^ functools.reduce(operator.xor, terms, 0)
        return broadcast_cells(cells, coordinate)

    def evaluate_at_index(self, index: IntArray) -> IntArray:
        """Return the cells at the 1-D indices in `index`."""
        return self.evaluate_at(split_index(index, self.shape))

    @cached_property
    def layout(self) -> Layout | None:
        """The simplest CuTe layout with these cells and at most one swizzle, or None.

        A CuTe layout adds where a linear layout XORs, so the two agree exactly if no two bases
        share a bit. A swizzle is linear and its own inverse, so each swizzle is tested by applying
        it to the bases.
        """
        all_bases = [*itertools.chain(*self.bases)]
        if _are_bitwise_disjoint(all_bases):
            return self.to_strided_layout(lambda basis: basis)
        # A swizzle must not change the bits of a stage mode (whose extent is not a power of two),
        # or the stages would not be evenly spaced.
        stage_bases = [
            basis
            for extent, mode_bases in zip(self.shape, self.bases, strict=True)
            if extent & extent - 1
            for basis in mode_bases
        ]
        swizzles = iter_swizzles(
            min([self.bounds[1], *(basis - 1 for basis in stage_bases)]).bit_length()
        )
        candidates = [
            self.to_strided_layout(swizzle).apply_swizzle(swizzle)
            for swizzle in swizzles
            if _are_bitwise_disjoint(map(swizzle, all_bases))
        ]
        return min(candidates, key=_compute_complexity, default=None)

    def to_strided_layout(self, basis_to_stride: Callable[[int], int]) -> Layout:
        """Return the layout in which each coordinate bit has stride `basis_to_stride(basis)`."""
        modes = []
        for extent, bases in zip(self.shape, self.bases, strict=True):
            leaves = coalesce_leaves(
                make_flat_layout([(2, basis_to_stride(basis)) for basis in bases])
            )
            if extent.bit_count() > 1:  # only a stage count is not a power of two
                leaves = [(extent, leaves[0][1])]
            modes.append(make_flat_layout(leaves))
        return modes[0] if len(modes) == 1 and modes[0].rank == 1 else concatenate_layouts(modes)

    def make_no_layout_error(self) -> NoLayoutError:
        """Return the error that explains why `layout` is None.

        It names two cells whose sum differs from their XOR.
        """
        bits = [(mode, bit) for mode, bases in enumerate(self.bases) for bit in range(len(bases))]
        for pair in itertools.combinations(bits, 2):
            first_basis, second_basis = (self.bases[mode][bit] for mode, bit in pair)
            if first_basis & second_basis:
                break
        first, second, both = (
            format_coordinate(
                tuple(
                    sum(1 << bit for bit_mode, bit in bits if bit_mode == mode)
                    for mode in range(self.rank)
                )
            )
            for bits in (pair[:1], pair[1:], pair)
        )
        return NoLayoutError(
            f"no CuTe layout equals this linear layout: {first} maps to {first_basis} and "
            f"{second} to {second_basis}, so strides would map {both} to their sum, "
            f"{first_basis + second_basis}, but it maps to their XOR, "
            f"{first_basis ^ second_basis}; no single swizzle corrects every such pair"
        )


def _are_bitwise_disjoint(bases: Iterable[int]) -> bool:
    values = list(bases)
    return sum(values) == functools.reduce(operator.or_, values, 0)


def _compute_complexity(layout: Layout) -> tuple[int, ...]:
    """Return a sort key that puts the simplest swizzled `layout` first."""
    assert layout.swizzle
    non_power_of_two_count = sum(stride.bit_count() > 1 for _, stride in layout.leaves)
    return non_power_of_two_count, len(layout.leaves), layout.swizzle.shift < 0, layout.swizzle.bits


def make_linear_layout(layout: Layout) -> LinearLayout:
    """Return `layout` as a `LinearLayout`.

    Raise `NoLayoutError`, naming the extent or the cell at fault, if it is not linear over GF(2).
    """
    layout.require_offsets()
    if invalid_extents := [extent for extent in layout.extents if extent.bit_count() > 1]:
        raise NoLayoutError(
            f"the extents of a linear layout must be powers of two, not {invalid_extents[0]}"
        )
    bit_count = layout.size.bit_length() - 1
    cells = layout.evaluate_at_index(
        np.array([0, *(1 << bit for bit in range(bit_count))])
    ).tolist()
    if cells[0] or min(cells) < 0:
        raise NoLayoutError("a linear layout must map index 0 to 0, and have no negative offsets")
    # The swizzle is linear, so the offsets before the swizzle must be linear too.
    unswizzled = [*map(layout.swizzle, cells[1:])] if layout.swizzle else cells[1:]
    for (i, first_stride), (j, second_stride) in itertools.combinations(enumerate(unswizzled), 2):
        if first_stride & second_stride:
            coordinate = format_coordinate(tuple(split_index(1 << i | 1 << j, layout.extents)))
            raise NoLayoutError(
                f"the layout is not linear over GF(2): {coordinate} adds the strides "
                f"{first_stride} and {second_stride}, whose sum is not their XOR"
            )
    if layout.swizzle and (layout.offset or layout.base):
        raise NoLayoutError("a linear layout cannot have both a swizzle and an offset")
    bases = iter(cells[1:])
    modes = (tuple(itertools.islice(bases, extent.bit_length() - 1)) for extent in layout.extents)
    return LinearLayout(layout.extents, tuple(modes))


class TritonEncoding(ABC):
    """A Triton layout attribute, which becomes a table when it is given a tensor shape."""

    noun = "a Triton layout"

    @abstractmethod
    def build_sample_table(self) -> Result[Table]:
        """Return the table for the smallest shape that shows the encoding's whole pattern."""
