"""Atoms under their DSL names, such as `warp.MmaF16BF16Op(...)`, built by the DSL."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace

from layouts.atoms.atom import AtomOption
from layouts.atoms.constructors import build_atom
from layouts.atoms.copy_atoms import (
    CP_ASYNC_INSTRUCTIONS,
    CP_ASYNC_WIDTHS,
    TMEM_SHAPES,
    UNIVERSAL_COPY_WIDTHS,
    make_auto_vectorizing_traits,
)
from layouts.atoms.mma_atoms import get_tcgen05_storages
from layouts.atoms.registry import ATOMS
from layouts.atoms.traits import (
    DSL_TYPES,
    AtomEntry,
    CopyTraits,
    MmaOperand,
    MmaTraits,
    OperandStorage,
    TemplateArguments,
    get_dsl_type,
    make_constant_builder,
    make_dsl_enum,
    make_dsl_op,
)
from layouts.core.context import Context
from layouts.core.dsl_requests import DslAttributeQuery, DslCall, DslSymbol, make_cute_call
from layouts.core.dtypes import DTYPES, DType
from layouts.core.errors import DslRejectedError, LayoutError
from layouts.core.int_tuple import format_tuple, get_leaves
from layouts.core.result import Result

NVGPU_MODULES = ("warp", "warpgroup", "tcgen05", "cpasync")
# The module of each enum that is not defined in the op's module ("" is `cute.nvgpu`).
_ENUM_MODULES = {"OperandMajorMode": "", "LoadCacheMode": ""}
_UNIVERSAL_COPY_OPS = ("CopyUniversalOp", "CopyG2ROp", "CopyR2GOp", "CopyS2ROp", "CopyR2SOp")
DTYPES_BY_DSL_NAME = {dsl_name: DTYPES[dtype_name] for dtype_name, dsl_name in DSL_TYPES.items()}


def _infer_module(path: Sequence[str], argument_count: int) -> str:
    """Return the `cute.nvgpu` submodule of the op at `path`, or "" for `cute.nvgpu` itself.

    For an unqualified name, infer it from the name and `argument_count`. Raise LayoutError if it is
    ambiguous.
    """
    name = path[-1]
    if len(path) > 1 and path[-2] in NVGPU_MODULES:
        return path[-2]
    if name in (*_UNIVERSAL_COPY_OPS, "MmaUniversalOp"):
        return ""
    if name.startswith("Copy"):
        return "cpasync"
    if "Matrix" in name or (name.startswith("Mma") and argument_count <= 3):
        return "warp"
    if not name.startswith("Mma"):
        return "tcgen05"
    raise LayoutError(f"{name} is ambiguous; write warpgroup.{name} or tcgen05.{name}")


def _to_dsl_argument(module: str, value: object) -> object:
    """Convert the sheet value `value` to an argument of an op in `module`."""
    if isinstance(value, AtomOption):
        enum_module = _ENUM_MODULES.get(value.enum, module)
        return make_dsl_enum(".".join(filter(None, (enum_module, value.enum, value.member))))
    if isinstance(value, DType):
        return get_dsl_type(value)
    if value is None or all(isinstance(leaf, int) for leaf in get_leaves(value)):
        return value
    raise LayoutError(
        f"an op's arguments must be types, integers or enum members, not {format_tuple(value)}"
    )


def build_dsl_atom(
    context: Context, path: Sequence[str], arguments: Sequence[tuple[str | None, object]]
) -> Result[object]:
    """Build the atom for the DSL op at `path`.

    `arguments` are (keyword or None, value) pairs. A TMA op has no layouts without a tile, so its
    result is the `AtomOption` with its C++ name.
    """
    name, module = path[-1], _infer_module(path, len(arguments))
    dsl_arguments = [(key, _to_dsl_argument(module, value)) for key, value in arguments]
    if "Matrix" in name:  # a sheet parses True as 1, and the DSL requires a bool
        dsl_arguments = [
            (key, bool(value) if key == "transpose" or (position, key) == (0, None) else value)
            for position, (key, value) in enumerate(dsl_arguments)
        ]
    qualified_name = ".".join(filter(None, (module, name)))
    keywords = {key: value for key, value in dsl_arguments if key}
    op = make_dsl_op(
        qualified_name, *(value for key, value in dsl_arguments if not key), **keywords
    )
    option_names = {value.member for _, value in arguments if isinstance(value, AtomOption)}
    if "BulkTensorTile" in name:
        return Result(AtomOption("Tma", _get_cpp_tma_name(name, "TWO" in option_names)))
    entry = AtomEntry(
        qualified_name,
        "mma" if "Mma" in name else "copy",
        "DSL op",
        _infer_architecture(module, name),
        make_constant_builder(DslSymbol(qualified_name)),
    )
    if entry.kind == "mma":
        traits: MmaTraits | CopyTraits = _query_mma_traits(context, entry, op, module, option_names)
    else:
        traits = _query_copy_traits(context, entry, op, option_names)
    # Keywords may come in any order. Sorting by name puts A's major mode before B's.
    sorted_values = (
        value for _, value in sorted(arguments, key=lambda argument: argument[0] or "")
    )
    majors = [
        option.major
        for option in sorted_values
        if isinstance(option, AtomOption) and option.enum == "OperandMajorMode"
    ]
    return build_atom(
        context,
        replace(entry, build_traits=make_constant_builder(traits)),
        TemplateArguments(majors=majors),
    )


def _infer_architecture(module: str, op_name: str) -> str:
    """Return the architecture for which the DSL builds `op_name` of `module`."""
    if module != "tcgen05":
        return "sm_120a" if module == "warp" and re.search("MX|x8bOp", op_name) else "sm_90a"
    if op_name.startswith("SM"):
        return f"sm_{op_name[2:5]}a"
    return "sm_103a" if "Red" in op_name else "sm_100a"


def _get_cpp_tma_name(op_name: str, is_cta_pair: bool) -> str:
    """Return the name of the C++ TMA atom that is equivalent to the DSL op `op_name`."""
    if "G2S" not in op_name:
        return f"SM90_TMA_{'REDUCE_ADD' if 'Reduce' in op_name else 'STORE'}"
    load_name = "SM100_TMA_2SM_LOAD" if is_cta_pair else "SM90_TMA_LOAD"
    return f"{load_name}_MULTICAST" if "Multi" in op_name else load_name


def _query_mma_traits(
    context: Context, entry: AtomEntry, op: DslCall, module: str, option_names: set[str]
) -> MmaTraits:
    """Return the traits of the MMA `op`, with the shape and layouts that the DSL reports."""
    attribute_names = ("shape_mnk", "thr_id", "tv_layout_A", "tv_layout_B", "tv_layout_C")
    shape, thr_id, *layouts = context.send_request(
        DslAttributeQuery(make_cute_call("make_mma_atom", op), attribute_names),
        entry.dsl_architecture,
    )
    storages: tuple[OperandStorage, ...] = ("registers",) * 3
    if module == "warpgroup":
        storages = (
            "registers" if "RMEM" in option_names else "descriptor",
            "descriptor",
            "registers",
        )
    elif module == "tcgen05":
        storages = get_tcgen05_storages(thr_id.size, "TMEM" in option_names, "Sparse" in entry.name)
    dtypes = [
        _query_operand_dtype(context, entry, op, operand_name) for operand_name in ("a", "b", "acc")
    ]
    return MmaTraits(shape, thr_id, tuple(map(MmaOperand, layouts, dtypes, storages)), op)


def _query_operand_dtype(
    context: Context, entry: AtomEntry, op: DslCall, operand_name: str
) -> DType | None:
    """Return the element type of `operand_name` ("a", "b" or "acc") in `op`, or None.

    The attribute's name varies between ops, so `a_dtype`, `ab_dtype` and `abacc_dtype` are tried in
    that order.
    """
    for prefix in (operand_name, *(["ab"] if operand_name != "acc" else []), "abacc"):
        with contextlib.suppress(DslRejectedError):
            request = DslAttributeQuery(op, (f"{prefix}_dtype.__name__",))
            return DTYPES_BY_DSL_NAME.get(context.send_request(request, entry.dsl_architecture)[0])
    return None


def _query_copy_traits(
    context: Context, entry: AtomEntry, op: DslCall, option_names: set[str]
) -> CopyTraits:
    """Return the traits of the copy `op`, from the equivalent C++ atom where there is one."""
    name = entry.name.rpartition(".")[2]
    if name in _UNIVERSAL_COPY_OPS:
        return replace(make_auto_vectorizing_traits(128), allowed_widths=UNIVERSAL_COPY_WIDTHS)
    if name == "CopyG2SOp":
        cache_mode = "GLOBAL" if "GLOBAL" in option_names else "ALWAYS"
        return replace(
            make_auto_vectorizing_traits(128),
            instruction=CP_ASYNC_INSTRUCTIONS[cache_mode],
            allowed_widths=CP_ASYNC_WIDTHS[cache_mode],
        )
    if matrix_match := re.fullmatch(r"(Ld|St)Matrix\w+", name):
        matrix_count, is_transposed = context.send_request(
            DslAttributeQuery(op, ("num_matrices", "transpose")), entry.dsl_architecture
        )
        is_load = matrix_match[1] == "Ld"
        if name.endswith("8x8x16bOp"):
            register_suffix = f"U16x{2 * matrix_count}" if is_transposed else f"U32x{matrix_count}"
            generation, mnemonic = ("SM75", "LDSM") if is_load else ("SM90", "STSM")
            return _get_cpp_copy_traits(
                f"{generation}_{register_suffix}_{mnemonic}_{'T' if is_transposed else 'N'}"
            )
        matrix_count *= 2 if name.startswith("LdMatrix16x16") else 1
        instruction = f"{matrix_match[1].lower()}matrix.x{matrix_count}"
        return CopyTraits(None, None, 128, "dst" if is_load else "src", instruction, op)
    tmem_match = re.fullmatch(r"(Ld|St)(?:Red)?(\w+)Op", name)
    if tmem_match and tmem_match[2] in TMEM_SHAPES:
        (repeat,) = context.send_request(
            DslAttributeQuery(op, ("repeat.name",)), entry.dsl_architecture
        )
        suffix = "_16b" if any("PACK" in option_name for option_name in option_names) else ""
        direction = "LOAD" if tmem_match[1] == "Ld" else "STORE"
        return _get_cpp_copy_traits(
            f"SM100_TMEM_{direction}_{TMEM_SHAPES[tmem_match[2]][0]}{repeat[1:]}x{suffix}"
        )
    if utccp_match := re.fullmatch(r"Cp(\w+)x(\d+)b(\d*)Op", name):
        lanes, bits, order = utccp_match.groups()
        shape_name = f"{lanes}dp{bits}bit{order and f'lw{order}'}"
        return _get_cpp_copy_traits(f"SM100_UTCCP_{shape_name}_{1 + ('TWO' in option_names)}cta")
    raise LayoutError(f"unsupported op {entry.name}: no thread-value layouts are known for it")


def _get_cpp_copy_traits(cpp_name: str) -> CopyTraits:
    """Return the traits of the C++ copy atom `cpp_name`, or raise LayoutError."""
    traits = ATOMS[cpp_name].build_traits(TemplateArguments()) if cpp_name in ATOMS else None
    if not isinstance(traits, CopyTraits):
        raise LayoutError(f"invalid op arguments: CUTLASS has no atom {cpp_name}")
    return traits
