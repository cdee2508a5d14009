"""Brute-force layout evaluation and random layouts, sharing no code with the library.

A layout here is a (shape, stride) pair of nested tuples.
"""

import math
import os

RANDOM_CASE_COUNT = int(os.environ.get("CASES", "60"))


def flatten_tree(tree):
    return (
        [leaf for child in tree for leaf in flatten_tree(child)]
        if isinstance(tree, tuple)
        else [tree]
    )


def compute_size(shape):
    return math.prod(flatten_tree(shape))


def get_top_modes(tree):
    """Return the top-level elements of `tree`. An integer has one."""
    return list(tree) if isinstance(tree, tuple) else [tree]


def format_tree(tree):
    """Return `tree` in CuTe's notation, with `_` for None."""
    if isinstance(tree, tuple):
        return "(" + ",".join(map(format_tree, tree)) + ("," if len(tree) == 1 else "") + ")"
    return "_" if tree is None else str(tree)


def format_shape_stride(layout):
    return f"{format_tree(layout[0])}:{format_tree(layout[1])}"


def compute_offset(layout, index):
    """Return the offset of `layout` at the 1-D `index`. As in CuTe, the last mode is unbounded."""
    *leading_modes, (_, last_stride) = zip(
        flatten_tree(layout[0]), flatten_tree(layout[1]), strict=True
    )
    offset = 0
    for extent, stride in leading_modes:
        index, coordinate = divmod(index, extent)
        offset += coordinate * stride
    return offset + index * last_stride


def compute_offsets(layout):
    """Return the offset of `layout` at every 1-D index."""
    return [compute_offset(layout, index) for index in range(compute_size(layout[0]))]


def split_modes(layout):
    """Return the top-level modes of `layout` as (shape, stride) pairs."""
    return list(zip(get_top_modes(layout[0]), get_top_modes(layout[1]), strict=True))


def apply_swizzle(offset, bits, base, shift):
    """Apply `Sw<bits,base,shift>` to `offset`, one bit at a time."""
    source_bit, target_bit = (base + shift, base) if shift > 0 else (base, base - shift)
    for bit in range(bits):
        offset ^= (offset >> (source_bit + bit) & 1) << (target_bit + bit)
    return offset


def reshape_to_grid(cells, shape):
    """Return `cells`, which are in 1-D index order, as one row per coordinate of mode 0."""
    row_count = compute_size(shape[0]) if isinstance(shape, tuple) and len(shape) > 1 else 1
    return [cells[row::row_count] for row in range(row_count)]


def generate_shape(rng, rank=None, extents=(1, 2, 2, 3, 4, 4, 6), nesting_probability=0.25):
    """Return a random nested shape whose leaves are drawn from `extents`."""

    def generate_mode(depth):
        if depth and rng.random() < nesting_probability:
            return tuple(generate_mode(depth - 1) for _ in range(rng.randint(1, 2)))
        return rng.choice(extents)

    rank = rank or rng.randint(1, 3)
    return (
        generate_mode(0)
        if rank == 1 and rng.random() < 0.7
        else tuple(generate_mode(2) for _ in range(rank))
    )


def unflatten_like(shape, leaves):
    """Return the next items of the iterator `leaves`, nested like `shape`."""
    return (
        tuple(unflatten_like(mode, leaves) for mode in shape)
        if isinstance(shape, tuple)
        else next(leaves)
    )


def generate_layout(rng, rank=None, strides=None, max_size=200, **shape_options):
    """Return a random layout of at most `max_size` elements, with strides drawn from `strides`.

    If `strides` is None, half of the layouts are compact in a random mode order and the others have
    arbitrary strides.
    """
    shape = generate_shape(rng, rank, **shape_options)
    while compute_size(shape) > max_size:
        shape = generate_shape(rng, rank, **shape_options)
    extents = flatten_tree(shape)
    if strides is None and rng.random() < 0.5:
        return shape, generate_compact_strides(rng, shape)
    return shape, unflatten_like(shape, (rng.choice(strides or range(13)) for _ in extents))


def generate_compact_strides(rng, shape):
    """Return compact strides for `shape`, with its leaves in a random order."""
    extents = flatten_tree(shape)
    strides, stride = [0] * len(extents), 1
    for leaf_index in rng.sample(range(len(extents)), len(extents)):
        strides[leaf_index], stride = stride, stride * extents[leaf_index]
    return unflatten_like(shape, iter(strides))


def generate_swizzle(rng):
    """Return random (bits, base, shift) parameters of a valid swizzle."""
    bits = rng.randint(1, 3)
    return bits, rng.randint(0, 3), rng.choice([1, 1, -1]) * rng.randint(bits, bits + 2)


def generate_mapping(rng, **layout_options):
    """Return the text, shape and 1-D offsets of a random layout with a base offset.

    Half of the layouts are swizzled.
    """
    layout = generate_layout(rng, strides=rng.choice([None, range(-9, 40)]), **layout_options)
    offset = rng.choice([0, 0, rng.randint(-20, 99)])
    cells = [offset + cell for cell in compute_offsets(layout)]
    source = f"{offset} o {format_shape_stride(layout)}"
    if rng.random() < 0.5:
        swizzle = generate_swizzle(rng)
        cells = [apply_swizzle(cell, *swizzle) for cell in cells]
        source = "Sw<{},{},{}> o ".format(*swizzle) + source
    return source, layout[0], cells
