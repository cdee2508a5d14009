"""Seeded random calls of the operations that have a derivation."""

from layouts.core.int_tuple import format_tuple

GROUPINGS = ("logical", "zipped", "tiled", "flat")
MMAS = (
    "SM80_16x8x16_F32F16F16F32_TN",
    "make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN, (2,2,1), (32,32,16))",
    "make_tiled_mma(SM80_16x8x8_F32F16F16F32_TN, (2,1,2):(2,0,1), (32,(2,4,2):(1,4,2),16))",
)
COPIES = (
    "make_tiled_copy_tv(Copy_Atom<UniversalCopy<uint128_t>, f16>, (16,8):(8,1), (1,8))",
    "make_tiled_copy_tv(Copy_Atom<UniversalCopy<f32>, f32>, (8,4):(1,8), (2,2))",
    f"make_tiled_copy_A(Copy_Atom<SM75_U32x4_LDSM_N, f16>, {MMAS[1]})",
)
TENSORS = (
    "(64,64):(64,1)",
    "(32,64,3):(1,40,4096)",
    "Sw<3,3,3> o (64,64):(64,1)",
    "(40,64):(1,40)",
)


def generate_layout(rng, max_leaf_count=4, *, is_compact=False):
    """Return the text of a layout with permuted strides, and some gaps, zeros and overlaps."""
    extents = rng.choices((1, 2, 2, 2, 3, 4, 4, 6, 8), k=rng.randint(1, max_leaf_count))
    strides, span = [0] * len(extents), 1
    for index in rng.sample(range(len(extents)), len(extents)):
        span *= 1 if is_compact else rng.choice((1, 1, 1, 2, 3))
        is_irregular = not is_compact and rng.random() < 0.1
        strides[index] = rng.choice((0, 1, 5, -2)) if is_irregular else span
        span *= extents[index]
    if len(extents) == 1:
        return f"{extents[0]}:{strides[0]}"
    if len(extents) > 2 and rng.random() < 0.5:
        extents, strides = ([items[0], tuple(items[1:])] for items in (extents, strides))
    return f"{format_tuple(tuple(extents))}:{format_tuple(tuple(strides))}"


def generate_calls(rng):
    """Return one random call of each operation that has a derivation."""

    def generate_operand():
        prefix = rng.choice(("", "", "", "", "Sw<1,1,2> o ", "7 o "))
        return prefix + generate_layout(rng)

    def generate_tiler():
        if rng.random() < 0.5:
            return generate_layout(rng, 2)
        modes = [rng.choice(("2", "4", generate_layout(rng, 2))) for _ in range(rng.randint(1, 2))]
        return f"({','.join(modes)},)"

    def generate_threads():
        return generate_layout(rng, 2, is_compact=True)

    return [
        f"coalesce({generate_operand()}{rng.choice(('', '', ', (1,1)'))})",
        f"filter({generate_operand()})",
        f"composition({generate_operand()}, {generate_tiler()})",
        f"recast_layout({rng.choice((8, 32))}, 16, {rng.choice(TENSORS)})",
        f"with_shape({generate_operand()}, (2,2))",
        f"complement({generate_layout(rng)}{rng.choice(('', ', 24', ', 100', ', (4,8)'))})",
        *(
            f"{name}({generate_operand()})"
            for name in ("right_inverse", "left_inverse", "nullspace")
        ),
        *(
            f"max_common_{name}({generate_threads()}, {generate_threads()})"
            for name in ("layout", "vector")
        ),
        *(
            f"{grouping}_{kind}({generate_operand()}, {generate_tiler()})"
            for grouping in GROUPINGS
            for kind in ("divide", "product")
        ),
        *(
            f"{kind}_product({generate_operand()}, {generate_layout(rng, 3)})"
            for kind in ("blocked", "raked")
        ),
        f"tile_to_shape({generate_operand()}, (48,96{rng.choice((')', '), (1,0)', ',2)'))})",
        f"local_tile({rng.choice(TENSORS)}, (8,{rng.choice((4, 16))}), "
        f"{rng.choice(('(1,2)', '(1,_)', '3', '(1,)', '(2,1), (1,X)'))})",
        f"local_partition({rng.choice(TENSORS)}, {generate_threads()}, {rng.randrange(4)})",
        *(
            f"{rng.choice(atoms)}.get_slice({rng.randrange(32)})"
            f".partition_{operand}({rng.choice(TENSORS)})"
            for operands, atoms in (("ABC", MMAS), ("SD", COPIES))
            for operand in operands
        ),
    ]
