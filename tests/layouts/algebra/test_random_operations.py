"""Random operations computed by the DSL and verified by brute force.

A result must be flagged exactly when the verifier rejects it, and only a case that violates a CuTe
precondition may raise. A case is a tuple of the expression, its verifier and, if the operation has
preconditions, whether they hold. Layouts here are (shape, stride) pairs. `make fuzz` runs 3,000
cases per operation.
"""

import collections
import itertools
import random

import pytest

from layouts import LayoutError
from layouts.core.errors import DslCrashError, DslMissingError
from layouts.core.tensor import get_layout
from tests.oracles import brute_force
from tests.oracles.brute_force import (
    compute_offset,
    compute_offsets,
    compute_size,
    format_shape_stride,
    format_tree,
    generate_layout,
    split_modes,
)
from tests.support.evaluation import evaluate_result


def to_shape_stride(layout):
    return layout.shape, layout.stride


def list_result_offsets(result):
    """Return the offsets of the Layout `result`, including its base offset."""
    return [result.offset + offset for offset in compute_offsets(to_shape_stride(result))]


def list_filtered_offsets(layout):
    """Return the offsets of `layout` without its modes of stride 0."""
    nonzero_modes = [
        (extent, stride)
        for extent, stride in zip(*map(brute_force.flatten_tree, layout), strict=True)
        if stride
    ]
    return compute_offsets(tuple(zip(*nonzero_modes, strict=True))) if nonzero_modes else [0]


def find_tile_starts(tile, index_count):
    """Place `tile` at each first uncovered index below `index_count`; return the starts.

    Return None if two tiles overlap below `index_count`.
    """
    covered, starts = set(), []
    for start in range(index_count):
        if start not in covered:
            starts.append(start)
            for index in (start + offset for offset in tile if start + offset < index_count):
                if index in covered:
                    return None
                covered.add(index)
    return starts


def generate_tiler(rng, layout):
    """Return a random tiler's text and a (mode of `layout`, tiler or None) pair per part."""
    if rng.random() < 0.5:
        tiler = generate_layout(rng, rng.randint(1, 2), max_size=12)
        return format_shape_stride(tiler), [(layout, tiler)]
    parts = split_modes(layout)
    tilers = [(rng.randint(2, 4), rng.choice([1, 1, 1, 2, 3])) for _ in parts]
    tilers = tilers[: rng.randint(1, len(parts))]
    source = "<" + ",".join(map(format_shape_stride, tilers)) + ">"
    return source, list(itertools.zip_longest(parts, tilers))


def iter_expected_offsets(grouping, factors):
    """Yield the offsets of a divide or product with `grouping`, in 1-D index order.

    Each of `factors` is (first extent, second extent, offset function) for one mode. An offset is
    None if any mode's offset is None.
    """
    axes = [(mode, half) for mode in range(len(factors)) for half in (0, 1)]
    if grouping != "logical":
        axes.sort(key=lambda axis: axis[1])
    for reversed_index in itertools.product(
        *(range(factors[mode][half]) for mode, half in axes[::-1])
    ):
        index = dict(zip(axes[::-1], reversed_index, strict=True))
        values = [factor[2](index[mode, 0], index[mode, 1]) for mode, factor in enumerate(factors)]
        yield None if None in values else sum(values)


def matches_offsets(actual, expected):
    """Return whether `actual` equals `expected`, in which None matches any offset."""
    expected = list(expected)
    return len(actual) == len(expected) and all(
        expected_offset in (None, actual_offset)
        for actual_offset, expected_offset in zip(actual, expected, strict=True)
    )


def coalesce_leaves(layout):
    """Return (extent, stride) of the leaf modes, with contiguous neighbors merged."""
    merged = []
    for extent, stride in zip(*map(brute_force.flatten_tree, layout), strict=True):
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = (merged[-1][0] * extent, merged[-1][1])
        elif extent > 1:
            merged.append((extent, stride))
    return merged


def sort_by_stride(layout):
    """Return the sorted (stride, extent) pairs of the coalesced modes of nonzero stride."""
    return sorted((stride, extent) for extent, stride in coalesce_leaves(layout) if stride)


def has_disjoint_modes(layout):
    """Return whether each mode starts past the end of the modes with smaller strides."""
    return all(
        next_stride >= stride * extent
        for (stride, extent), (next_stride, _) in itertools.pairwise(sort_by_stride(layout))
    )


def is_composable(a, b):
    """Return whether `a` and `b` meet CuTe's stride and shape divisibility conditions."""
    # the last mode is unbounded, even if its extent is 1
    is_last_unbounded = brute_force.flatten_tree(a[0])[-1] > 1
    for count, step in zip(*map(brute_force.flatten_tree, b), strict=True):
        for extent, _ in coalesce_leaves(a)[: -1 if is_last_unbounded else None] if step else []:
            consumed = min(max(extent // step, 1), count)
            if (step % extent and extent % step) or count % consumed:
                return False
            count, step = count // consumed, -(-step // extent)
    return True


def compute_complement(layout, cotarget):
    """Return the complement of `layout` in `cotarget`, computed from its sorted strides."""
    gap_modes, span = [], 1
    for stride, extent in sort_by_stride(layout):
        gap_modes.append((stride // span, span))
        span = stride * extent
    return tuple(zip(*gap_modes, (-(-cotarget // span), span), strict=True))


def is_divisible(mode, tiler):
    """Return whether the preconditions of dividing `mode` by `tiler` hold."""
    complement = has_disjoint_modes(tiler) and compute_complement(tiler, compute_size(mode[0]))
    return bool(complement) and is_composable(mode, tiler) and is_composable(mode, complement)


def is_product_defined(block, tiler):
    """Return whether the preconditions of the product of `block` and `tiler` hold."""
    cotarget = compute_size(block[0]) * (max(compute_offsets(tiler)) + 1)
    return has_disjoint_modes(block) and is_composable(compute_complement(block, cotarget), tiler)


def generate_composition(rng):
    a, b = generate_layout(rng), generate_layout(rng, max_size=24)
    return (
        f"composition({format_shape_stride(a)}, {format_shape_stride(b)})",
        lambda result: (
            list_result_offsets(result)
            == [compute_offset(a, index) for index in compute_offsets(b)]
        ),
        is_composable(a, b),
    )


def generate_complement(rng):
    a, cotarget = generate_layout(rng, max_size=24), rng.randint(1, 96)

    def is_correct(result):
        sums = collections.Counter(
            x + y for x in list_filtered_offsets(a) for y in list_result_offsets(result)
        )
        is_increasing = list_result_offsets(result) == sorted(set(list_result_offsets(result)))
        return is_increasing and max(sums.values()) == 1 and max(sums) >= cotarget - 1

    return f"complement({format_shape_stride(a)}, {cotarget})", is_correct, has_disjoint_modes(a)


def generate_right_inverse(rng):
    a = generate_layout(rng)
    table = dict(enumerate(compute_offsets(a)))
    return (
        f"right_inverse({format_shape_stride(a)})",
        lambda result: (
            [table.get(index) for index in list_result_offsets(result)] == list(range(result.size))
        ),
    )


def generate_left_inverse(rng):
    a = generate_layout(rng)
    return (
        f"left_inverse({format_shape_stride(a)})",
        lambda result: (
            [
                compute_offset(a, compute_offset(to_shape_stride(result), offset))
                for offset in compute_offsets(a)
            ]
            == compute_offsets(a)
        ),
        all(
            next_stride % stride == 0
            for (stride, _), (next_stride, _) in itertools.pairwise(sort_by_stride(a))
        ),
    )


def generate_coalesce(rng):
    a = generate_layout(rng, strides=rng.choice([None, range(-4, 9)]))
    return (
        f"coalesce({format_shape_stride(a)})",
        lambda result: list_result_offsets(result) == compute_offsets(a),
    )


def generate_filter(rng):
    a, name = (
        generate_layout(rng, strides=[0, 0, 1, 2, 4, 8]),
        rng.choice(["filter", "filter_zeros"]),
    )
    return (
        f"{name}({format_shape_stride(a)})",
        lambda result: list_result_offsets(result) == list_filtered_offsets(a),
    )


def iter_divisions(mode, tiler, tile_count):
    """Yield each way in which `tile_count` tiles cover every element of `mode` once.

    Each is a factor for `iter_expected_offsets`. The tiles may overhang the end of any inner mode
    and restart after it.
    """
    mode_offsets = compute_offsets(mode)
    if tiler is None:
        yield 1, len(mode_offsets), lambda _, index: mode_offsets[index]
        return
    for segment_size in set(itertools.accumulate(brute_force.flatten_tree(mode[0]), int.__mul__)):
        starts, (tiles_per_segment, remainder) = (
            find_tile_starts(list_filtered_offsets(tiler), segment_size),
            divmod(tile_count * segment_size, len(mode_offsets)),
        )
        if starts is None or remainder or tiles_per_segment < len(starts):
            continue
        if segment_size < len(mode_offsets) and max(list_filtered_offsets(tiler)) >= segment_size:
            continue

        def compute_tiled_offset(
            index_in_tile,
            tile_index,
            segment_size=segment_size,
            tiles_per_segment=tiles_per_segment,
            starts=starts + [segment_size] * tiles_per_segment,
        ):
            index = compute_offset(tiler, index_in_tile) + starts[tile_index % tiles_per_segment]
            return (
                mode_offsets[index + tile_index // tiles_per_segment * segment_size]
                if index < segment_size
                else None
            )

        yield compute_size(tiler[0]), tile_count, compute_tiled_offset


def make_divide_generator(grouping):
    """Return the case generator for the divide with `grouping`."""

    def generate_case(rng):
        a = generate_layout(rng)
        source, parts = generate_tiler(rng, a)

        def is_correct(result):
            # The DSL chooses how many tiles overhang, so read the count from its logical_divide.
            logical = to_shape_stride(
                evaluate_result(f"logical_divide({format_shape_stride(a)}, {source})").value
            )
            logical_modes = split_modes(logical) if source[0] == "<" else [logical]
            tile_counts = [
                compute_size(brute_force.get_top_modes(shape)[-1]) for shape, _ in logical_modes
            ]
            options = [
                iter_divisions(*part, tile_count)
                for part, tile_count in zip(parts, tile_counts, strict=True)
            ]
            return any(
                matches_offsets(
                    list_result_offsets(result), iter_expected_offsets(grouping, factors)
                )
                for factors in itertools.product(*options)
            )

        is_defined = all(is_divisible(mode, tiler) for mode, tiler in parts if tiler)
        return f"{grouping}_divide({format_shape_stride(a)}, {source})", is_correct, is_defined

    return generate_case


def find_copy_starts(block, count):
    """Return the offsets of the first `count` copies of `block` in a product.

    The copies fill the gaps between the modes of `block`, then continue past its end.
    """
    starts, span = [0], 1
    for stride, extent in sorted(zip(*map(brute_force.flatten_tree, block[::-1]), strict=True)):
        if stride and extent > 1:
            starts = [start + step * span for step in range(stride // span) for start in starts]
            span = stride * extent
    return [start + step * span for step in range(count) for start in starts][:count]


def build_product_factor(mode, tiler):
    """Return the factor for `iter_expected_offsets` of the product of `mode` and `tiler`."""
    if tiler is None:
        return 1, compute_size(mode[0]), lambda _, index: compute_offset(mode, index)
    starts = find_copy_starts(mode, max(compute_offsets(tiler)) + 1)
    return (
        compute_size(mode[0]),
        compute_size(tiler[0]),
        lambda a, b: compute_offset(mode, a) + starts[compute_offset(tiler, b)],
    )


def make_product_generator(grouping):
    """Return the case generator for the product with `grouping`."""

    def generate_case(rng):
        a = generate_layout(rng, max_size=24)
        source, parts = generate_tiler(rng, a)
        return (
            f"{grouping}_product({format_shape_stride(a)}, {source})",
            lambda result: matches_offsets(
                list_result_offsets(result),
                iter_expected_offsets(grouping, [build_product_factor(*part) for part in parts]),
            ),
            all(is_product_defined(mode, tiler) for mode, tiler in parts if tiler),
        )

    return generate_case


def iter_interleaved_offsets(a, b, is_raked):
    """Yield the offsets of the blocked product of `a` and `b`, or raked if `is_raked`."""
    _, _, compute_offset = build_product_factor(a, b)
    sizes = [[compute_size(shape) for shape, _ in split_modes(operand)] for operand in (a, b)]
    axes = [
        (operand, mode)
        for mode in range(3)
        for operand in (is_raked, not is_raked)
        if mode < len(sizes[operand])
    ]
    for reversed_index in itertools.product(
        *(range(sizes[operand][mode]) for operand, mode in axes[::-1])
    ):
        index = [0, 0]
        for (operand, mode), digit in zip(axes[::-1], reversed_index, strict=True):
            index[operand] = index[operand] * sizes[operand][mode] + digit
        yield compute_offset(*index)


def make_interleaved_generator(name):
    """Return the case generator for the product `name`, "blocked" or "raked"."""

    def generate_case(rng):
        a, b = generate_layout(rng, max_size=16), generate_layout(rng, max_size=16)
        return (
            f"{name}_product({format_shape_stride(a)}, {format_shape_stride(b)})",
            lambda result: matches_offsets(
                list_result_offsets(result), iter_interleaved_offsets(a, b, name == "raked")
            ),
            is_product_defined(a, b),
        )

    return generate_case


def generate_tile_to_shape(rng):
    a = generate_layout(rng, 2, max_size=16)
    counts, is_row_major = (rng.randint(1, 3), rng.randint(1, 3)), rng.random() < 0.5
    target = tuple(count * compute_size(shape) for count, shape in zip(counts, a[0], strict=True))
    copies = counts, (counts[1], 1) if is_row_major else (1, counts[0])
    return (
        f"tile_to_shape({format_shape_stride(a)}, {target}, {(1, 0) if is_row_major else (0, 1)})",
        lambda result: matches_offsets(
            list_result_offsets(result), iter_interleaved_offsets(a, copies, False)
        ),
        is_product_defined(a, copies),
    )


def generate_slice(rng):
    a = generate_layout(rng, rng.randint(2, 3), strides=range(-5, 20))
    coord = [rng.choice([None, rng.randrange(compute_size(shape))]) for shape in a[0]]
    coord[rng.randrange(len(coord))] = None
    choices = [
        compute_offsets(mode) if index is None else [compute_offset(mode, index)]
        for mode, index in zip(split_modes(a), coord, strict=True)
    ]
    return (
        f"slice_({format_shape_stride(a)}, {format_tree(tuple(coord))})",
        lambda result: (
            list_result_offsets(result) == list(map(sum, itertools.product(*choices[::-1])))
        ),
    )


def iter_selected_offsets(a, indices):
    """Return the offsets of `a` at the product of per-mode `indices`; None out of range."""
    choices = [
        map(dict(enumerate(compute_offsets(mode))).get, mode_indices)
        for mode, mode_indices in zip(split_modes(a), indices, strict=True)
    ]
    return (None if None in terms else sum(terms) for terms in itertools.product(*choices[::-1]))


def generate_local_tile(rng):
    a = generate_layout(rng, 2, extents=(2, 4, 5, 6, 8), nesting_probability=0)
    tile = (rng.randint(1, 4), rng.randint(1, 4))
    coord = tuple(
        rng.randrange(-(-compute_size(shape) // extent))
        for shape, extent in zip(a[0], tile, strict=True)
    )
    indices = [
        range(tile_index * extent, tile_index * extent + extent)
        for tile_index, extent in zip(coord, tile, strict=True)
    ]
    return f"local_tile({format_shape_stride(a)}, {tile}, {coord})", lambda result: matches_offsets(
        list_result_offsets(result), iter_selected_offsets(a, indices)
    )


def generate_local_partition(rng):
    a = generate_layout(rng, 2, extents=(2, 4, 5, 6, 8), nesting_probability=0)
    shape = (rng.randint(1, 4), rng.randint(1, 4))
    threads, thread = (
        (shape, brute_force.generate_compact_strides(rng, shape)),
        rng.randrange(compute_size(shape)),
    )
    thread_coordinate = divmod(compute_offsets(threads).index(thread), shape[0])[::-1]
    indices = [
        range(start, start + -(-compute_size(mode_shape) // step) * step, step)
        for start, mode_shape, step in zip(thread_coordinate, a[0], shape, strict=True)
    ]
    return (
        f"local_partition({format_shape_stride(a)}, {format_shape_stride(threads)}, {thread})",
        lambda result: matches_offsets(
            list_result_offsets(result), iter_selected_offsets(a, indices)
        ),
    )


def generate_make_layout_tv(rng):
    shapes = [brute_force.generate_shape(rng, 2, (1, 2, 3, 4), 0.1) for _ in range(2)]
    thr, val = ((shape, brute_force.generate_compact_strides(rng, shape)) for shape in shapes)
    (tm, _), (vm, vn) = ([compute_size(mode) for mode in shape] for shape in shapes)
    expected = {}
    for (t, thread), (v, value) in itertools.product(
        *map(enumerate, map(compute_offsets, (thr, val)))
    ):
        row, column = t % tm * vm + v % vm, t // tm * vn + v // vm
        expected[thread + value * compute_size(thr[0])] = row + column * tm * vm
    return (
        f"make_layout_tv({format_shape_stride(thr)}, {format_shape_stride(val)})",
        lambda result: dict(enumerate(list_result_offsets(result))) == expected,
    )


def generate_recast_layout(rng):
    a, (new_bits, old_bits) = generate_layout(rng, max_size=48), rng.sample([8, 16, 32], 2)

    def to_byte_offsets(element_offsets, bits):
        return {
            offset * bits // 8 + byte for offset in element_offsets for byte in range(bits // 8)
        }

    return (
        f"recast_layout({new_bits}, {old_bits}, {format_shape_stride(a)})",
        lambda result: (
            to_byte_offsets(compute_offsets(a), old_bits)
            <= to_byte_offsets(list_result_offsets(result), new_bits)
        ),
        all(
            extent == 1
            or stride * old_bits % new_bits == 0
            or (stride == 1 and extent * old_bits % new_bits == 0)
            for extent, stride in zip(*map(brute_force.flatten_tree, a), strict=True)
        ),
    )


def generate_max_common_layout(rng):
    shape = brute_force.generate_shape(rng, extents=(2, 3, 4), nesting_probability=0.1)
    a, b = ((shape, brute_force.generate_compact_strides(rng, shape)) for _ in range(2))
    a = generate_layout(rng) if rng.random() < 0.3 else a
    steps = [1, *itertools.accumulate(brute_force.flatten_tree(shape), int.__mul__)]
    ordered = sorted(
        zip(brute_force.flatten_tree(b[1]), brute_force.flatten_tree(shape), steps, strict=False)
    )
    inverse = tuple(zip(*ordered, strict=True))[1:]
    inverse = tuple(zip(*coalesce_leaves(inverse), strict=True))
    return (
        f"max_common_layout({format_shape_stride(a)}, {format_shape_stride(b)})",
        lambda result: all(
            list(map(dict(enumerate(compute_offsets(operand))).get, list_result_offsets(result)))
            == list(range(result.size))
            for operand in (a, b)
        ),
        is_composable(a, inverse),
    )


GROUPINGS = ("logical", "zipped", "tiled", "flat")
CASE_GENERATORS = [
    generate_composition,
    generate_complement,
    generate_right_inverse,
    generate_left_inverse,
    generate_coalesce,
    generate_filter,
    generate_tile_to_shape,
]
CASE_GENERATORS += [
    generate_slice,
    generate_local_tile,
    generate_local_partition,
    generate_make_layout_tv,
    generate_recast_layout,
    generate_max_common_layout,
]
GENERATORS_BY_OPERATION = {
    generator.__name__.removeprefix("generate_"): generator for generator in CASE_GENERATORS
}
GENERATORS_BY_OPERATION |= {
    f"{grouping}_divide": make_divide_generator(grouping) for grouping in GROUPINGS
}
GENERATORS_BY_OPERATION |= {
    f"{grouping}_product": make_product_generator(grouping) for grouping in GROUPINGS
}
GENERATORS_BY_OPERATION |= {
    f"{name}_product": make_interleaved_generator(name) for name in ("blocked", "raked")
}


@pytest.mark.parametrize("name", GENERATORS_BY_OPERATION)
def test_result_is_flagged_iff_incorrect(name):
    rng, tally, failures = random.Random(name), collections.Counter(), []
    for _ in range(brute_force.RANDOM_CASE_COUNT):
        source, is_correct, *preconditions = GENERATORS_BY_OPERATION[name](rng)
        try:
            result = evaluate_result(source)
        except DslMissingError:
            raise
        except LayoutError as error:
            tally["refused"] += 1
            if all(preconditions) or isinstance(error, DslCrashError):
                failures.append(f"{source} is refused: {error}")
            continue
        tally["wrong" if result.broken_law else "warned" if result.warnings else "right"] += 1
        if is_correct(get_layout(result.value)) == bool(result.broken_law):
            failures.append(f"{source} = {result.value}: {result.wrong}")
    print(f"\n{name}: {dict(sorted(tally.items()))}")
    assert not failures, "\n".join(failures)
    assert tally["right"] + tally["warned"] > brute_force.RANDOM_CASE_COUNT // 8
