"""Random shared-memory tiles and global tensors for the tests of TMA and wgmma."""

from typing import NamedTuple

from layouts import Layout, Swizzle
from layouts.core.dtypes import DTYPES

DTYPE_NAME_BY_BITS = {8: "u8", 16: "f16", 32: "f32", 64: "f64"}


class SwizzledTile(NamedTuple):
    """A swizzled shared-memory tile of `bits`-bit elements, contiguous along mode `major`.

    `unswizzled_layout` is in elements, and `swizzle` is the B of Sw<B,4,3> on byte addresses.
    """

    unswizzled_layout: Layout
    swizzle: int
    bits: int
    major: int

    @property
    def dtype(self):
        return DTYPES[DTYPE_NAME_BY_BITS[self.bits]]

    @property
    def layout(self):
        return self.unswizzled_layout.apply_swizzle(
            Swizzle(self.swizzle, 4, 3).recast_width(8, self.bits)
        )


def generate_tile(rng, bits, major, row_count, get_strip_count, gap=0):
    """Return a tile of 8-row swizzle atoms, in a random one of the two atom orders.

    `get_strip_count(row_length)` is the number of atoms along the contiguous mode. Each consecutive
    run of atoms is followed by `gap` atoms of padding.
    """
    swizzle = rng.randrange(4)
    row_length = (128 << swizzle) // bits
    strip_count, atom_size = get_strip_count(row_length), 8 * row_length
    row_group_stride, strip_stride = atom_size, atom_size * (row_count // 8 + gap)
    if rng.random() < 0.5:
        row_group_stride, strip_stride = atom_size * (strip_count + gap), atom_size
    modes = [
        ((row_length, strip_count), (1, strip_stride)),
        ((8, row_count // 8), (row_length, row_group_stride)),
    ][:: 1 - 2 * major]
    return SwizzledTile(Layout(*zip(*modes, strict=True)), swizzle, bits, major)


def generate_tma_copy(rng, bits):
    """Return a ragged global layout, sometimes with a batch mode, and a tile to copy it by."""
    major = rng.randrange(2)
    tile = generate_tile(rng, bits, major, rng.choice([8, 24, 64]), lambda _: rng.choice([1, 2, 3]))
    shape = [extent + rng.randrange(2 * extent) for extent in tile.unswizzled_layout.extents]
    pitch = (shape[major] * bits // 128 + rng.randint(1, 3)) * 128 // bits
    stride = [1 if mode == major else pitch for mode in range(2)]
    if rng.random() < 0.4:
        shape, stride = [*shape, 3], [*stride, pitch * shape[1 - major]]
    return Layout(tuple(shape), tuple(stride)), tile


def generate_wgmma_operand(rng, bits, major):
    """Return a tile of 64 or 128 rows by 4 or 8 k steps. `major` is 1 for K and 0 for MN."""
    row_count, k, gap = (
        rng.choice([64, 128]),
        rng.choice([1, 2]) * 1024 // bits,
        rng.choice([0, 0, 1]),
    )
    major_extent, minor_extent = (k, row_count) if major else (row_count, k)
    return generate_tile(
        rng, bits, major, minor_extent, lambda row_length: max(major_extent // row_length, 1), gap
    )
