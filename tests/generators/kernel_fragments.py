"""Generators of random CuTe kernel fragments, valid both as C++ and as a sheet.

Each fragment is a list of statements whose last one defines `r`.
"""

import math

DTYPE_BITS = {"half_t": 16, "float": 32, "int8_t": 8}
MMA_ATOMS = [  # (name, MNK shape, type of A and B, thread count)
    ("SM80_16x8x16_F32F16F16F32_TN", (16, 8, 16), "half_t", 32),
    ("SM80_16x8x16_F16F16F16F16_TN", (16, 8, 16), "half_t", 32),
    ("SM75_16x8x8_F32F16F16F32_TN", (16, 8, 8), "half_t", 32),
    ("SM80_16x8x8_F32TF32TF32F32_TN", (16, 8, 8), "float", 32),
    ("SM80_16x8x32_S32S8U8S32_TN", (16, 8, 32), "int8_t", 32),
    ("SM90_64x32x16_F32F16F16_RS<GMMA::Major::K,GMMA::Major::K>", (64, 32, 16), "half_t", 128),
    ("SM70_8x8x4_F32F16F16F32_NT", (8, 8, 4), "half_t", 8),
    ("UniversalFMA<float>", (1, 1, 1), "float", 1),
]
OPERAND_AXES = {"A": (0, 2), "B": (1, 2), "C": (0, 1)}


def format_int_tuple(template_name, numbers):
    """Return the C++ type `template_name<Int<n>,...>` of `numbers`."""
    return f"{template_name}<{','.join(f'Int<{number}>' for number in numbers)}>"


def format_layout_type(extents, strides):
    """Return the static C++ `Layout` type with `extents` and `strides`."""
    return f"Layout<{format_int_tuple('Shape', extents)},{format_int_tuple('Stride', strides)}>"


def generate_compact_layout(rng, extents):
    """Return a compact C++ `Layout` type of `extents` with a random stride order."""
    order = rng.sample(range(len(extents)), len(extents))
    strides = [
        math.prod(extents[inner_mode] for inner_mode in order[: order.index(mode)])
        for mode in range(len(order))
    ]
    return format_layout_type(extents, strides)


def generate_smem_tensor(rng, dtype, row_count, column_count):
    """Return a declaration of `t`, a compact, padded or swizzled shared-memory tensor.

    With probability 0.3 it has a third mode of stages.
    """
    stages = [rng.choice([2, 3])] * (rng.random() < 0.3)
    extents, variant = (
        [row_count, column_count, *stages],
        rng.choice(["plain", "padded", "swizzled", "gmma"]),
    )
    width = min(column_count & -column_count, 1024 // DTYPE_BITS[dtype])
    layout = generate_compact_layout(rng, extents) + "{}"
    if variant == "padded":
        layout = (
            format_layout_type(
                extents, [column_count + 8, 1, row_count * (column_count + 8)][: len(extents)]
            )
            + "{}"
        )
    elif (
        row_count >= 8
        and (row_count * column_count).bit_count() == 1
        and width * DTYPE_BITS[dtype] >= 256
        and variant != "plain"
    ):
        bits, base = (
            (width * DTYPE_BITS[dtype] // 128).bit_length() - 1,
            7 - DTYPE_BITS[dtype].bit_length() + 1,
        )
        atom_layout = format_layout_type([8, width], [width, 1])
        atom = f"composition(Swizzle<{bits},{base},3>{{}}, {atom_layout}{{}})"
        if variant == "gmma":
            atom = f"GMMA::Layout_K_SW{width * DTYPE_BITS[dtype] // 8}_Atom<{dtype}>{{}}"
        layout = f"tile_to_shape({atom}, {format_int_tuple('Shape', extents)}{{}})"
    return f"Tensor t = make_tensor(make_smem_ptr<{dtype}>(nullptr), {layout});"


def generate_tiled_mma(rng, atoms=MMA_ATOMS):
    """Return a declaration of `mma`, its MNK tile, its input type and a thread index."""
    name, shape, dtype, thread_count = rng.choice(atoms)
    atom_counts = rng.choice([(1, 1, 1), (2, 1, 1), (2, 2, 1), (1, 2, 2), (4, 1, 1), (3, 1, 1)])
    atom_counts = rng.choice([(2, 2, 1), (4, 2, 1)]) if thread_count < 32 else atom_counts
    tile, modes = [], []
    for extent, count in zip(shape, atom_counts, strict=True):
        repeat = rng.choice([1, 1, 2])
        tile.append(extent * count * repeat)
        permuted = format_layout_type([extent * count, repeat], [repeat, 1])
        modes.append(permuted if rng.random() < 0.25 else f"Int<{tile[-1]}>")
    declaration = (
        f"auto mma = make_tiled_mma({name}{{}}, {generate_compact_layout(rng, atom_counts)}{{}}, "
        f"Tile<{','.join(modes)}>{{}});"
    )
    return declaration, tile, dtype, rng.randrange(thread_count * math.prod(atom_counts))


def generate_mma_fragment(rng):
    """Return statements that partition a tensor with a tiled MMA, or get a TV layout."""
    declaration, tile, dtype, thread = generate_tiled_mma(rng)
    operand = rng.choice("ABC")
    rows, columns = (tile[axis] * rng.choice([1, 2, 4]) for axis in OPERAND_AXES[operand])
    calls = [f"mma.get_slice({thread}).partition_{operand}(t)", f"mma.get_layout{operand}_TV()"]
    if operand != "B" or "SM90" not in declaration:
        calls.append(f"mma.get_slice({thread}).partition_fragment_{operand}(t).layout()")
    return [
        declaration,
        generate_smem_tensor(rng, dtype, rows, columns),
        f"auto r = {rng.choice(calls)};",
    ]


def generate_ldmatrix_fragment(rng):
    """Return statements that partition or retile with a copy derived from a tiled MMA."""
    declaration, tile, dtype, thread = generate_tiled_mma(rng, MMA_ATOMS[:2])
    # With two atoms along K, CuTe's own TV layout of C is incorrect.
    operand = rng.choice("AB" if "Int<2>>,Stride" in declaration.split("Tile")[0] else "ABC")
    op = rng.choice(["SM75_U32x1_LDSM_N", "SM75_U32x2_LDSM_N", "SM75_U16x4_LDSM_T"])
    constructor = f"make_tiled_copy_{operand}"
    if operand == "C":
        op = rng.choice(["SM90_U32x2_STSM_N", "SM90_U16x2_STSM_T", "UniversalCopy<uint32_t>"])
        constructor += rng.choice(["", "_atom"])
    rows, columns = (tile[axis] * rng.choice([1, 2, 4]) for axis in OPERAND_AXES[operand])
    lines = [declaration, generate_smem_tensor(rng, dtype, rows, columns)]
    lines.append(f"auto tiled = {constructor}(Copy_Atom<{op}, half_t>{{}}, mma);")
    fragment = f"mma.get_slice({thread}).partition_fragment_{operand}(t)"
    call = rng.choice(["partition_S(t)", "partition_D(t)", "retile_D(f).layout()"])
    return [*lines, f"Tensor f = {fragment};", f"auto r = tiled.get_slice({thread}).{call};"]


def generate_copy_fragment(rng):
    """Return statements that partition a tensor with a tiled copy."""
    dtype = rng.choice(list(DTYPE_BITS))
    thread_shape = [rng.choice([1, 2, 3, 4, 8, 16]) for _ in range(2)]
    value_shape = [rng.choice([1, 1, 2]), rng.choice([1, 2, 4])]
    op = rng.choice(
        [f"UniversalCopy<uint_bit_t<{DTYPE_BITS[dtype] * value_shape[1]}>>", "DefaultCopy"]
    )
    value_layout = format_layout_type(value_shape, [value_shape[1], 1])
    arguments = f"{generate_compact_layout(rng, thread_shape)}{{}}, {value_layout}{{}}"
    rows, columns = (
        t * v * rng.choice([1, 2, 4]) for t, v in zip(thread_shape, value_shape, strict=True)
    )
    thread = rng.randrange(math.prod(thread_shape))
    partition = f"tiled.get_slice({thread}).partition_{rng.choice('SD')}(t)"
    calls = [
        partition,
        partition,
        f"make_fragment_like({partition}).layout()",
        f"make_tensor_like({partition}).layout()",
    ]
    return [
        f"auto tiled = make_tiled_copy(Copy_Atom<{op}, {dtype}>{{}}, {arguments});",
        generate_smem_tensor(rng, dtype, rows, columns),
        f"auto r = {rng.choice(calls)};",
    ]


def generate_tensor_fragment(rng):
    """Return statements that tile, partition, recast or reshape a tensor."""
    rows, columns = rng.choice([8, 16, 32]), rng.choice([16, 32, 64])
    thread_layout = generate_compact_layout(rng, [4, rng.choice([2, 8])])
    reshaped = format_int_tuple("Shape", [4, rows // 4, 8])
    tiler = format_int_tuple("Shape", [4, 8])
    calls = [
        f"local_tile(t, {tiler}{{}}, make_coord({rng.randrange(2)}, 1))",
        f"local_partition(t, {thread_layout}{{}}, {rng.randrange(8)})",
        "recast<uint32_t>(t)",
        "recast<uint8_t>(t)",
        "as_position_independent_swizzle_tensor(t)",
        "make_layout_like(get_nonswizzle_portion(t.layout()))",
        "right_inverse(as_position_independent_swizzle_tensor(t).layout())",
        "take<0,2>(t.layout())",
        f"make_tensor(t.data() + 1024, t.layout().with_shape({reshaped}{{}}))",
    ]
    return [generate_smem_tensor(rng, "half_t", rows, columns), f"auto r = {rng.choice(calls)};"]


def generate_tmem_fragment(rng):
    """Return statements that build a tensor-memory fragment and may partition its copy."""
    cta_count, m, n = rng.choice([1, 2]), rng.choice([64, 128]), rng.choice([32, 64, 128])
    operand_source, operand = rng.choice([("SS", "C"), ("TS", "C"), ("TS", "A")])
    name = f"SM100_MMA_F16BF16{'_2x1SM' * (cta_count - 1)}_{operand_source}"
    op = f"{name}<half_t,half_t,float,{m * cta_count},{n},UMMA::Major::K,UMMA::Major::K>"
    shape = format_int_tuple("Shape", [m * cta_count * rng.choice([1, 2]), n])
    lines = [f"auto mma = make_tiled_mma({op}{{}});"]
    lines.append(
        f"Tensor t = mma.make_fragment_{operand}(partition_shape_{operand}(mma, {shape}{{}}));"
    )
    if operand == "A" or rng.random() < 0.3:
        return [*lines, "auto r = t.layout();"]
    shapes = [
        "16dp256b1x",
        "16dp128b2x",
        "16dp64b4x",
        "16dp32b8x",
        *["32dp32b4x"] * (m * cta_count > 64),
    ]
    direction, side = rng.choice([("LOAD", "D"), ("STORE", "S")])
    lines.append(
        f"auto tiled = make_tmem_copy(SM100_TMEM_{direction}_{rng.choice(shapes)}{{}}, t);"
    )
    lines.append("Tensor c = make_tensor(make_smem_ptr<float>(nullptr), make_layout(shape(t)));")
    return [*lines, f"auto r = tiled.get_slice({rng.randrange(128)}).partition_{side}(c);"]


FRAGMENT_GENERATORS = [
    generate_mma_fragment,
    generate_mma_fragment,
    generate_ldmatrix_fragment,
    generate_copy_fragment,
    generate_tensor_fragment,
    generate_tmem_fragment,
]
