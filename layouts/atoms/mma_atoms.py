"""The MMA atoms of CUTLASS, under their C++ names. Each family is one rule."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import cache, partial

from layouts.atoms.traits import (
    AtomEntry,
    MmaTraits,
    Operand,
    Storage,
    Templates,
    dsl_enum,
    dsl_op,
    fixed,
)
from layouts.core.dsl_requests import DslCall
from layouts.core.dtypes import DTYPES, DType
from layouts.core.errors import LayoutError
from layouts.core.layout import Layout, concatenate, from_leaves

_K_MAJOR = (dsl_enum("OperandMajorMode.K"),) * 2
_HALVES = [("F16", "F16", "F16"), ("F32", "F16", "F16"), ("F32", "BF16", "BF16")]  # C, A, B
_FP8 = [*itertools.product(("F32", "F16"), *[("E4M3", "E5M2")] * 2)]
_INT8 = [*itertools.product(["S32"], *[("S8", "U8")] * 2)]
_INT4 = [*itertools.product(["S32"], *[("S4", "U4")] * 2)]
_TF32 = [("F32", "TF32", "TF32")]
_COMPLEX = {"C64": DTYPES["complex128"], "GC64": DType("gaussian complex", 192)}


def _types(names: tuple[str, ...]) -> list[DType]:
    return [_COMPLEX.get(name) or DTYPES[name.lower()] for name in names]


def _in_a_register(dtype: DType) -> int:
    return max(32 // dtype.bits, 1)


@cache
def in_a_warp(rows: int, columns: int, run: int) -> Layout:
    """Four lanes share a row, each with `run` neighbours. That pattern of 8 rows repeats down
    the operand, then across it.
    """
    values = [(run, rows), (rows // 8, 8), (columns // (4 * run), 4 * run * rows)]
    lanes = Layout((4, 8), (run * rows, 1))
    return concatenate([lanes, from_leaves([mode for mode in values if mode[0] > 1])])


def _warp_traits(
    shape: tuple[int, ...], dtypes: list[DType], recipe: DslCall | None, sparsity: int = 1
) -> MmaTraits:
    (m, n, k), (c, a, b) = shape, dtypes
    operands = (
        Operand(in_a_warp(m, k, sparsity * _in_a_register(a)), a),
        Operand(in_a_warp(n, k, _in_a_register(b)), b),
        Operand(in_a_warp(m, n, 2), c),
    )
    return MmaTraits(shape, Layout(32, 1), operands, recipe)


def _warp_mma(shape: tuple[int, ...], names: tuple[str, ...], _: Templates) -> MmaTraits:
    c, a, b = dtypes = _types(names)
    recipe = None
    if names in _HALVES:
        recipe = dsl_op("warp.MmaF16BF16Op", a, c, shape)
    elif names in _TF32:
        recipe = dsl_op("warp.MmaTF32Op", shape)
    elif names in _FP8 and a == b:
        recipe = dsl_op("warp.MmaFP8Op", a, c, shape)
    return _warp_traits(shape, dtypes, recipe)


def _warp_mmas() -> Iterator[AtomEntry]:
    doubles, saturating = [("F64",) * 3, ("C64",) * 3], ("", "_SATURATE")
    # The generation, the shapes as (M, K), the types and the endings of the name.
    families: list[tuple[int, list[tuple[int, int]], Sequence[tuple[str, ...]], Sequence[str]]] = [
        (80, [(16, 8), (16, 16)], _HALVES, [""]),
        (75, [(16, 8)], _HALVES[:2], [""]),
        (80, [(16, 4), (16, 8)], _TF32, [""]),
        (89, [(16, 32)], _FP8, [""]),
        (75, [(8, 16)], _INT8[:1], [""]),
        (80, [(8, 16), (16, 16), (16, 32)], _INT8, saturating),
        (80, [(8, 32), (16, 32), (16, 64)], _INT4, saturating),
        (80, [(8, 128), (16, 128), (16, 256)], [("S32", "U1", "U1")], ("_XORPOPC", "_ANDPOPC")),
        (80, [(8, 4)], [*doubles, ("GC64", "C64", "C64")], [""]),
        (90, [(16, 4), (16, 8), (16, 16)], doubles, [""]),
    ]
    for generation, shapes, types, endings in families:
        for (m, k), names, ending in itertools.product(shapes, types, endings):
            name = f"SM{generation}_{m}x8x{k}_{''.join(names)}{names[0]}_TN{ending}"
            listed = "SATURATE" not in name and names[1] == names[2]
            build = partial(_warp_mma, (m, 8, k), names)
            yield AtomEntry(name, "mma", "warp MMA", f"sm_{generation}", build, listed=listed)


def _sm120_mma(k: int, ab: str, sparsity: int, op: str, given: Templates) -> MmaTraits:
    """Types narrower than `ab` are padded to it in registers."""
    c = given.dtypes[2] if len(given.dtypes) > 2 else DTYPES["f32"]
    scaled = (DTYPES["e4m3" if ab == "u8" else "e2m1"], DTYPES["f32"], DTYPES["e8m0"])
    recipe = dsl_op(f"warp.{op}", *scaled) if op else None
    return _warp_traits((16, 8, k), [c, DTYPES[ab], DTYPES[ab]], recipe, sparsity)


def _sm120_mmas() -> Iterator[AtomEntry]:
    for name, k, ab, op in (
        ("16x8x32_TN", 32, "u8", ""),
        ("16x8x32_TN_VS", 32, "u8", "MmaMXF8Op"),
        ("16x8x64_TN_VS", 64, "u4", "MmaMXF4Op"),
        ("SPARSE_16x8x64_TN", 64, "u8", ""),
        ("SPARSE_16x8x64_TN_VS", 64, "u8", ""),
        ("SPARSE_16x8x128_TN_VS", 128, "u4", ""),
    ):
        sparse = "SPARSE" in name
        family = (
            f"{'sparse ' if sparse else ''}{'block-scaled ' if name.endswith('VS') else ''}warp MMA"
        )
        build = partial(_sm120_mma, k, ab, 1 + sparse, op)
        yield AtomEntry(f"SM120_{name}", "mma", family, "sm_120a", build)


def _quadpair_mmas() -> Iterator[AtomEntry]:
    """Volta's atom runs on lanes 0-3 and 16-19."""
    by_row, by_column = Layout((8, 4), (1, 8)), Layout(((4, 2), 4), ((8, 4), 1))
    accumulators = {
        "F16": Layout((8, 8), (1, 8)),
        "F32": Layout(((2, 2, 2), (2, 2, 2)), ((1, 16, 4), (8, 2, 32))),
    }
    for (c, layout), a, b in itertools.product(accumulators.items(), "TN", "NT"):
        operands = (
            Operand(by_row if a == "T" else by_column, DTYPES["f16"]),
            Operand(by_row if b == "N" else by_column, DTYPES["f16"]),
            Operand(layout, DTYPES[c.lower()]),
        )
        traits = MmaTraits((8, 8, 4), Layout((4, 2), (1, 16)), operands)
        yield AtomEntry(
            f"SM70_8x8x4_{c}F16F16{c}_{a}{b}", "mma", "quadpair MMA", "sm_70", fixed(traits)
        )


def _one_thread(shape: tuple[int, ...], names: str, given: Templates) -> MmaTraits:
    m, n, k = shape
    dtypes = [DTYPES[name] for name in names.split()]
    if not dtypes:  # UniversalFMA<D, A = D, B = A, C = D>
        if not given.dtypes:
            raise LayoutError("UniversalFMA needs its type, as in UniversalFMA<float>")
        d, a, b = (*given.dtypes, given.dtypes[-1], given.dtypes[-1])[:3]
        dtypes = [a, b, given.dtypes[3] if len(given.dtypes) > 3 else d]
    layouts = (Layout((1, size), (0, int(size > 1))) for size in (m * k, n * k, m * n))
    return MmaTraits(shape, Layout(1, 0), tuple(map(Operand, layouts, dtypes)))


def _thread_mmas() -> Iterator[AtomEntry]:
    for name, architecture, shape, types in (
        ("UniversalFMA", "sm_50", (1, 1, 1), ""),
        ("SM61_DP4A", "sm_61", (1, 1, 4), "i8 i8 i32"),
        ("SM61_DP2A", "sm_61", (1, 1, 2), "i16 i16 i32"),
        ("SM100_2x1x1_F32F32F32F32", "sm_100a", (2, 1, 1), "f32 f32 f32"),
        ("SM100_1x2x1_F32F32F32F32", "sm_100a", (1, 2, 1), "f32 f32 f32"),
    ):
        build = partial(_one_thread, shape, types)
        yield AtomEntry(
            name, "mma", "one-thread MMA", architecture, build, "" if types else "<float>"
        )


@cache
def in_a_warpgroup(columns: int, run: int) -> Layout:
    """The pattern of one warp, on 16 rows for each of the four."""
    values = ([(run, 64)] if run > 1 else []) + [(2, 8), (columns // (4 * run), 256 * run)]
    return concatenate([Layout((4, 8, 4), (64 * run, 1, 16)), from_leaves(values)])


def _warpgroup_mma(
    shape: tuple[int, ...], names: tuple[str, ...], source: str, sparse: bool, _: Templates
) -> MmaTraits:
    (m, n, k), (c, a, b) = shape, _types(names)

    def shared(rows: int) -> Layout:
        return Layout((128, (rows, k)), (0, (1, rows)))

    first = Operand(shared(m), a, "sparse" if sparse else "descriptor")
    if source == "RS":
        first = Operand(in_a_warpgroup(k, (1 + sparse) * _in_a_register(a)), a)
    operands = (first, Operand(shared(n), b, "descriptor"), Operand(in_a_warpgroup(n, 2), c))
    recipe = None
    if not sparse and names not in _TF32 and not (names in _INT8 and a != b):
        op = "F16BF16" if names in _HALVES else "F8" if names in _FP8 else "I8"
        memory = dsl_enum(f"warpgroup.OperandSource.{source[0]}MEM")
        dtypes = (a, c) if names in _HALVES else (a, b, c)
        recipe = dsl_op(f"warpgroup.Mma{op}Op", *dtypes, shape, memory, *_K_MAJOR)
    return MmaTraits(shape, Layout(128, 1), operands, recipe)


def _warpgroup_mmas() -> Iterator[AtomEntry]:
    kinds: list[tuple[int, tuple[str, ...], str]] = [(16, names, "") for names in _HALVES]
    kinds += [(8, names, "_TN") for names in _TF32]
    kinds += [(32, names, "_TN") for names in _FP8 + _INT8]
    kinds += [(32, names, "_TN_SATURATE") for names in _INT8]
    for sparse, (dense_k, names, ending), n, source in itertools.product(
        (False, True), kinds, range(8, 257, 8), ("SS", "RS")
    ):
        if names in _INT8 and n > 32 and n % 16:
            continue
        k = dense_k * (1 + sparse)
        name = f"{'GMMA' if sparse else 'SM90'}_64x{n}x{k}_{''.join(names)}_{source}{ending}"
        is_plain = not any(part in name for part in ("E5M2", "U8", "SATURATE"))
        listed = is_plain and n in ((128,) if sparse else (8, 64, 128, 256))
        build = partial(_warpgroup_mma, (64, n, k), names, source, sparse)
        yield AtomEntry(
            name, "mma", f"{'sparse ' if sparse else ''}warpgroup MMA", "sm_90a", build, "", listed
        )


# For each kind of tcgen05 MMA: K when dense, and the types of A, B and C where none are given.
_TCGEN05 = {
    "F16BF16": (16, "f16 f16 f32"),
    "TF32": (8, "tf32 tf32 f32"),
    "S8": (32, "i8 i8 i32"),
    "F8F6F4": (32, "e4m3 e4m3 f32"),
    "MXF8F6F4": (32, "e4m3 e4m3 f32"),
    "MXF4": (64, "e2m1 e2m1 f32"),
    "MXF4NVF4": (64, "e2m1 e2m1 f32"),
    "MXF4_ULTRA": (96, "e2m1 e2m1 f32"),
}
_COMPLEX_FORM = "TS_INTERLEAVED_CF32CTF32CTF32CF32_TN"


def _tcgen05_recipe(kind: str, blocks: int, form: str, shape: tuple[int, ...]) -> DslCall | None:
    if form not in ("SS", "TS"):
        return None
    a, b, c = (DTYPES[name] for name in _TCGEN05[kind][1].split())
    dtypes = {"F16BF16": (a, c), "S8": (a,), "F8F6F4": (a, b, c), "MXF8F6F4": (a, b)}.get(kind, ())
    group = dsl_enum(f"tcgen05.CtaGroup.{'TWO' if blocks > 1 else 'ONE'}")
    source = dsl_enum(f"tcgen05.OperandSource.{form[0]}MEM")
    majors = () if kind == "MXF4" else _K_MAJOR
    op = f"tcgen05.Mma{kind.replace('S8', 'I8')}Op"
    return dsl_op(op, *dtypes, shape, group, source, *majors)


def _step_of_n(kind: str, blocks: int, form: str, m: int, n: int) -> int:
    """CUTLASS asks more of N than the layouts do, for some forms."""
    is_strict = form.startswith("TS") or (kind == "F8F6F4" and "SPARSE" in form)
    if kind == "S8":
        return 8 if (n, blocks) == (8, 1) else 16 * blocks
    if is_strict and (blocks > 1 or m == 128):
        return 16 * blocks
    return 16 if "ULTRA" in kind else 8 * blocks


def tcgen05_storages(blocks: int, a_in_tmem: bool, sparse: bool) -> tuple[Storage, ...]:
    if a_in_tmem:
        return (
            ("apart", "descriptor", "apart")
            if blocks == 1
            else ("duplicated", "descriptor", "interleaved")
        )
    return "sparse" if sparse else "descriptor", "descriptor", "interleaved"


def _tcgen05_mma(name: str, kind: str, blocks: int, form: str, given: Templates) -> MmaTraits:
    """A "thread" is a whole block, and a pair of blocks halves each operand's rows."""
    if len(given.numbers) < 2:
        raise LayoutError(f"{name} needs its M and N, as in {name}<{128 * blocks},128>")
    (m, n), (k, defaults) = given.numbers[:2], _TCGEN05[kind]
    heights = (
        (128 * blocks,) if kind.startswith("MX") and blocks == 1 else (64 * blocks, 128 * blocks)
    )
    if m not in heights or not 0 < n <= 256 or n % (8 * blocks):
        raise LayoutError(
            f"{name} takes an M of {' or '.join(map(str, heights))} and an N that is a multiple of "
            f"{8 * blocks} up to 256, not {m} and {n}"
        )
    dtypes = [*given.dtypes[:3]] if len(given.dtypes) > 2 else [DTYPES[x] for x in defaults.split()]
    k *= 1 + ("SPARSE" in form)
    if form == _COMPLEX_FORM:
        k, dtypes = k // 2, [DTYPES["complex64"]] * 3
    layouts = (
        Layout((blocks, (rows // blocks, columns)), (rows // 2 * (blocks - 1), (1, rows)))
        for rows, columns in ((m, k), (n, k), (m, n))
    )
    storages = tcgen05_storages(blocks, form.startswith("TS"), "SPARSE" in form)
    step = _step_of_n(kind, blocks, form, m, n)
    caution = (
        f"CUTLASS compiles this atom only for an N that is a multiple of {step}" if n % step else ""
    )
    operands = tuple(map(Operand, layouts, dtypes, storages))
    recipe = _tcgen05_recipe(kind, blocks, form, (m, n, k))
    return MmaTraits((m, n, k), Layout(blocks, blocks - 1), operands, recipe, caution)


def _tcgen05_mmas() -> Iterator[AtomEntry]:
    unscaled = ["SS", "TS", "SS_SPARSE"]
    forms = {
        "F16BF16": [*unscaled, "SS_SCALED", "TS_SCALED"],
        "TF32": [*unscaled, "SS_SCALED", "TS_SCALED", _COMPLEX_FORM],
        "S8": unscaled,
        "F8F6F4": unscaled,
        "MXF8F6F4": ["SS", "SS_SPARSE"],
        "MXF4": ["SS"],
        "MXF4NVF4": ["SS_SPARSE"],
        "MXF4_ULTRA": ["SS_VS"],
    }
    for kind, blocks in itertools.product(forms, (1, 2)):
        for form in forms[kind]:
            prefix, architecture = (
                ("SM103", "sm_103a") if "ULTRA" in kind else ("SM100_MMA", "sm_100a")
            )
            name = f"{prefix}_{kind}{'_2x1SM' * (blocks - 1)}_{form}"
            family = "block-scaled tcgen05 MMA" if "MX" in kind else "tcgen05 MMA"
            if "SPARSE" in form:
                family = f"sparse {family}"
            build = partial(_tcgen05_mma, name, kind, blocks, form)
            listed = "SCALED" not in form and form != _COMPLEX_FORM
            yield AtomEntry(
                name, "mma", family, architecture, build, f"<{128 * blocks},128>", listed
            )


def mma_atoms() -> Iterator[AtomEntry]:
    for family in (
        _warp_mmas,
        _sm120_mmas,
        _warpgroup_mmas,
        _tcgen05_mmas,
        _quadpair_mmas,
        _thread_mmas,
    ):
        yield from family()
