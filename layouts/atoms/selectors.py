"""CUTLASS's selectors, which choose a shared-memory atom or an MMA for a tile."""

from __future__ import annotations

from collections.abc import Sequence

from layouts.atoms.atom import EXTENDED_SHAPES_MACRO, AtomOption, MmaAtom
from layouts.atoms.constructors import build_atom
from layouts.atoms.dsl_atoms import build_dsl_atom
from layouts.atoms.registry import ATOMS
from layouts.atoms.tiled_mma import make_tiled_mma
from layouts.atoms.tma_atoms import GROUP
from layouts.atoms.traits import TemplateArguments
from layouts.core.context import Context
from layouts.core.dtypes import DType
from layouts.core.errors import HardwareRuleError, LayoutError
from layouts.core.int_tuple import IntTuple, format_tuple, get_modes, product
from layouts.core.layout import make_compact_layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.result import Result, make_warning
from layouts.descriptors.matrix_descriptor import MMA_K_BITS, MajorMode, parse_major_mode
from layouts.descriptors.shared_tile import SWIZZLE_MODES

_ATOM_KIND_SUFFIXES = {
    "128B": "SW128",
    "64B": "SW64",
    "32B": "SW32",
    "none": "INTER",
    "128B_ATOM_32B": "SW128_32B",
}
_SWIZZLES_WIDEST_FIRST = ("128B", "64B", "32B", "none")
_DEFAULT_WGMMA_N = (256, 192, 128, 96, 64, 32, 16, 8)


def _select_atom_kind(
    major: MajorMode,
    dtype: DType,
    extent: int,
    swizzle_names: Sequence[str] = _SWIZZLES_WIDEST_FIRST,
) -> str:
    """Return the atom kind of the first of `swizzle_names` whose row divides `extent`.

    `extent` is the number of `dtype` elements in the contiguous mode. Raise HardwareRuleError if no
    swizzle fits.
    """
    for name in swizzle_names:
        if extent * dtype.bits % (8 * SWIZZLE_MODES[name].row_bytes) == 0:
            return f"{major}_{_ATOM_KIND_SUFFIXES[name]}"
    min_row_bytes = SWIZZLE_MODES[swizzle_names[-1]].row_bytes
    raise HardwareRuleError(
        "shape",
        f"{extent} x {dtype} along {major} is not a multiple of the atom's {min_row_bytes} bytes",
    )


def _select_smem_atom(
    context: Context,
    major_name: str,
    dtype: DType,
    tile: tuple[IntTuple, IntTuple],
    mn_swizzle_names: Sequence[str],
) -> Result[object]:
    """Build the widest shared-memory atom that fits `tile`, which is (M or N, K).

    An MN-major operand is restricted to `mn_swizzle_names`.
    """
    major = parse_major_mode(major_name)
    row_count, k = (product(get_modes(tile_mode)[0]) for tile_mode in tile)
    if row_count % 8 or k % 8:
        raise HardwareRuleError(
            "shape", f"both extents of the tile ({row_count},{k}) must be multiples of 8"
        )
    kind = (
        _select_atom_kind(major, dtype, k)
        if major == "K"
        else _select_atom_kind(major, dtype, row_count, mn_swizzle_names)
    )
    return build_atom(context, ATOMS[f"Layout_{kind}_Atom"], TemplateArguments(dtypes=[dtype]))


@operation(GROUP, "ss_smem_selector(K, f16, 128, 32)", PreservedAttributes.NONE)
def ss_smem_selector(
    context: Context, major: str, dtype: DType, blk_mn: IntTuple, blk_k: IntTuple
) -> Result[object]:
    """The widest swizzle atom that fits an operand which wgmma reads from shared memory."""
    return _select_smem_atom(context, major, dtype, (blk_mn, blk_k), _SWIZZLES_WIDEST_FIRST)


@operation(GROUP, "rs_smem_selector(MN, tf32, 128, 32)", PreservedAttributes.NONE)
def rs_smem_selector(
    context: Context,
    major: str,
    dtype: DType,
    blk_mn: IntTuple,
    blk_k: IntTuple,
    is_ws_transposed_b: int = 0,
) -> Result[object]:
    """The widest swizzle atom that fits a wgmma operand which is loaded into registers."""
    swizzle_names = _SWIZZLES_WIDEST_FIRST[2:] if dtype.bits >= 32 else _SWIZZLES_WIDEST_FIRST
    is_fixed = is_ws_transposed_b and dtype.bits != 16
    return _select_smem_atom(
        context, major, dtype, (blk_mn, blk_k), swizzle_names[:1] if is_fixed else swizzle_names
    )


@operation(GROUP, "sm100_smem_selector(MN, tf32, 128, 32)", PreservedAttributes.NONE)
def sm100_smem_selector(
    context: Context, major: str, dtype: DType, blk_mn: IntTuple, blk_k: IntTuple
) -> Result[object]:
    """The widest swizzle atom that fits an operand which tcgen05 reads from shared memory."""
    swizzle_names = ("128B_ATOM_32B",) if dtype.bits == 32 else _SWIZZLES_WIDEST_FIRST
    return _select_smem_atom(context, major, dtype, (blk_mn, blk_k), swizzle_names)


@operation(
    GROUP,
    "make_smem_layout_atom(get_smem_layout_atom(LayoutEnum.ROW_MAJOR, f16, 32), f16)",
    PreservedAttributes.NONE,
)
def get_smem_layout_atom(
    layout: AtomOption, element_type: DType, major_mode_size: int
) -> Result[AtomOption]:
    """The atom kind that the DSL selects for `make_smem_layout_atom` on Hopper."""
    return Result(
        AtomOption(
            "SmemLayoutAtomKind", _select_atom_kind(layout.major, element_type, major_mode_size)
        )
    )


def _register_op_selector(operand_sources: str) -> None:
    """Register `ss_op_selector` or `rs_op_selector`, for `operand_sources` "SS" or "RS"."""

    def select_wgmma(
        context: Context,
        a: DType,
        b: DType,
        c: DType,
        tile_mnk: IntTuple,
        *options: AtomOption,
        extended: int = 0,
    ) -> Result[object]:
        extents = tuple(map(product, get_modes(tile_mnk)))
        majors = [*(option.major for option in options if option.enum == "Major"), "K", "K"][:2]
        k = MMA_K_BITS // a.bits
        type_suffix = "".join(dtype.name.upper().replace("I", "S") for dtype in (c, a, b))
        if len(extents) != 3 or extents[0] % 64 or extents[1] % 8 or extents[2] % k:
            raise HardwareRuleError(
                "shape", f"the tile {format_tuple(extents)} is not a multiple of (64,8,{k})"
            )
        if "MN" in (majors if a.bits != 16 else majors[: operand_sources == "RS"]):
            raise HardwareRuleError(
                "major",
                f"an {operand_sources} wgmma of {a} requires {'A' if a.bits == 16 else 'A and B'} "
                "to be K-major",
            )
        name_suffix = f"x{k}_{type_suffix}_{operand_sources}{'_TN' if a.bits != 16 else ''}"
        names_by_n = {
            n: name
            for n in range(256, 0, -8)
            if extents[1] % n == 0 and (name := f"SM90_64x{n}{name_suffix}") in ATOMS
        }
        if not names_by_n:
            raise LayoutError(
                f"no wgmma has the operand types {a} and {b} with the accumulator type {c}"
            )
        max_n, default_n = max(names_by_n), max(n for n in names_by_n if n in _DEFAULT_WGMMA_N)
        result = build_atom(
            context,
            ATOMS[names_by_n[max_n if extended else default_n]],
            TemplateArguments(majors=majors),
        )
        extended_warning = make_warning(
            f"N is {default_n}, or {max_n} if the build defines {EXTENDED_SHAPES_MACRO}"
        )
        return result.add_notes(extended_warning) if default_n != max_n and not extended else result

    name = f"{operand_sources.lower()}_op_selector"
    a_location = "shared memory" if operand_sources == "SS" else "registers"
    select_wgmma.__doc__ = (
        f"The widest wgmma that fits a tile, with A in {a_location}. Optionally takes the major "
        "modes of A and B."
    )
    operation(GROUP, f"{name}(f16, f16, f32, (128,192,64))", PreservedAttributes.NONE, name=name)(
        select_wgmma
    )


_register_op_selector("SS")
_register_op_selector("RS")

# The parameters of the Hopper and Blackwell helpers, in an order consistent with both.
_TRIVIAL_MMA_PARAMETERS = [
    "ab_dtype",
    "a_dtype",
    "b_dtype",
    "a_leading_mode",
    "b_leading_mode",
    "acc_dtype",
    "atom_layout_mnk",
    "cta_group",
    "tiler_mn",
    "mma_tiler_mn",
    "a_source",
]


@operation(
    GROUP,
    f"make_trivial_tiled_mma(f16, f16, {'OperandMajorMode.K, ' * 2}f32, (2,1,1), (64,128))",
    PreservedAttributes.NONE,
)
def make_trivial_tiled_mma(context: Context, *given: object, **named: object) -> Result[MmaAtom]:
    """The DSL's tiled MMA helper: Blackwell's if an argument is a CtaGroup, else Hopper's."""
    values = [*given, *(named[name] for name in _TRIVIAL_MMA_PARAMETERS if name in named)]
    dtypes = [value for value in values if isinstance(value, DType)]
    shapes = [value for value in values if isinstance(value, tuple)]
    majors, cta_groups, operand_sources = (
        [value for value in values if isinstance(value, AtomOption) and value.enum == enum]
        for enum in ("OperandMajorMode", "CtaGroup", "OperandSource")
    )
    counts = (len(majors), len(shapes) + len(cta_groups), len(values) - len(given))
    if len(dtypes) not in (2, 3) or not shapes or counts != (2, 2, len(named)):
        raise LayoutError(
            "make_trivial_tiled_mma takes the types of A and B, two major modes, the accumulator "
            "type, an atom layout or a CtaGroup, and the tile (M, N)"
        )
    a, b, c = dtypes[0], dtypes[-2], dtypes[-1]
    is_integer = a.name in ("i8", "u8")
    if cta_groups:
        op_by_width = {16: ("F16BF16", [a, c]), 32: ("TF32", [])}
        kind, op_dtypes = (
            ("I8", [a]) if is_integer else op_by_width.get(a.bits, ("F8F6F4", [a, b, c]))
        )
    else:
        kind = "F16BF16" if a.bits == 16 else "I8" if is_integer else "F8"
        op_dtypes = [a, c] if a.bits == 16 else [a, b, c]
    shape = (*shapes[-1], MMA_K_BITS // max(a.bits, 8))
    arguments = [
        *op_dtypes,
        shape,
        *cta_groups,
        *(operand_sources or [AtomOption("OperandSource", "SMEM")]),
        *majors,
    ]
    path = ("tcgen05" if cta_groups else "warpgroup", f"Mma{kind}Op")
    atom = build_dsl_atom(context, path, [(None, value) for value in arguments])
    assert isinstance(atom.value, MmaAtom)
    return make_tiled_mma(
        context, atom.value, None if cta_groups else make_compact_layout(shapes[0])
    ).inherit_notes([atom])
