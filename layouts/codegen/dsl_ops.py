"""The CuTe DSL's spelling of element types and of the ops of MMA, copy and TMA atoms."""

from __future__ import annotations

import re
from collections.abc import Sequence

from layouts.atoms.atom import AtomOption, CopyAtom, MmaAtom
from layouts.atoms.custom_traits import CUSTOM_FAMILY
from layouts.atoms.traits import get_dsl_type, make_dsl_enum, make_dsl_op
from layouts.core.dsl_requests import DslCall, DslSymbol
from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError

type OpArguments = Sequence[tuple[str | None, object]]

_TMA_OPS = {
    "SM90_TMA_LOAD": "CopyBulkTensorTileG2SOp()",
    "SM90_TMA_LOAD_MULTICAST": "CopyBulkTensorTileG2SMulticastOp()",
    "SM90_TMA_STORE": "CopyBulkTensorTileS2GOp()",
    "SM90_TMA_REDUCE_ADD": "CopyReduceBulkTensorTileS2GOp()",
    "SM100_TMA_2SM_LOAD": "CopyBulkTensorTileG2SOp(cute.nvgpu.tcgen05.CtaGroup.TWO)",
    "SM100_TMA_2SM_LOAD_MULTICAST": (
        "CopyBulkTensorTileG2SMulticastOp(cute.nvgpu.tcgen05.CtaGroup.TWO)"
    ),
}
_MAJOR_MODE_PATH = "cute.nvgpu.OperandMajorMode."


def format_dsl_dtype(dtype: DType) -> str:
    """Return the DSL's class for `dtype`. A type that has only a width is an integer type."""
    if dtype.name in ("b4", "b8", "b16", "b32", "b64", "b128", "u128"):
        return f"cutlass.Int{dtype.bits}"
    return f"cutlass.{get_dsl_type(dtype).path}"


def _format_request(request: object) -> str:
    """Return the Python expression for a DSL `request` or for one of its arguments."""
    if isinstance(request, DslSymbol):
        return request.path if request.path.startswith("cute.") else f"cutlass.{request.path}"
    if isinstance(request, DslCall):
        arguments = [
            *map(_format_request, request.arguments),
            *(f"{name}={_format_request(value)}" for name, value in request.keywords),
        ]
        return f"{_format_request(request.function)}({', '.join(arguments)})"
    return repr(request)


def _rebuild_written_op(op_name: str, op_arguments: OpArguments) -> DslCall:
    """Return the request for the DSL op `op_name` with the `op_arguments` that the sheet gave."""
    module = op_name.rpartition(".")[0]

    def convert_argument(position: int, keyword: str | None, value: object) -> object:
        if isinstance(value, AtomOption):
            is_common = value.enum in ("OperandMajorMode", "LoadCacheMode")
            return make_dsl_enum(str(value) if is_common else f"{module}.{value}")
        is_transpose = keyword == "transpose" or (position, keyword) == (0, None)
        return bool(value) if "Matrix" in op_name and is_transpose else value

    pairs = [
        (keyword, convert_argument(position, keyword, value))
        for position, (keyword, value) in enumerate(op_arguments)
    ]
    return make_dsl_op(
        op_name,
        *(value for keyword, value in pairs if not keyword),
        **{keyword: value for keyword, value in pairs if keyword},
    )


def _make_missing_op_error(name: str) -> LayoutError:
    return LayoutError(f"the CuTe DSL has no op that is equivalent to {name}; pass --lang cpp")


def _translate_mma_op(mma: MmaAtom, op_arguments: OpArguments) -> DslCall:
    """Return the DSL op for the C++ atom `mma` with the template arguments `op_arguments`.

    The op in the atom's traits has the right layouts, but default element types and major modes.
    """
    name, op, operands = mma.entry.name, mma.traits.dsl_op, mma.traits.operands
    a, b, c = (operand.dtype for operand in operands)
    values = [value for _, value in op_arguments]
    dtypes = [value for value in values if isinstance(value, DType)]
    for option in values:
        if isinstance(option, AtomOption) and option.member in ("Neg", "True", "Saturate"):
            raise _make_missing_op_error(f"{name} with {option}")
    if name == "UniversalFMA" and a == b == c:
        return make_dsl_op("MmaUniversalOp", c)
    if name == "SM120_16x8x32_TN" and len(dtypes) == 3:
        if dtypes[0] != dtypes[1] or dtypes[0].bits != 8:
            raise _make_missing_op_error(f"{name} of {dtypes[0]} and {dtypes[1]}")
        return make_dsl_op("warp.MmaFP8Op", dtypes[0], c, mma.traits.shape)
    if op is None or "SATURATE" in name:
        raise _make_missing_op_error(name)
    op_name = op.function.path.removeprefix("cute.nvgpu.")
    arguments = list(op.arguments)
    if len(dtypes) > 3 and "MXF4" in op_name and dtypes[3].name == "e4m3":
        op_name = op_name.replace("MXF4", "MXF4NVF4")
        arguments = [dtypes[3], *arguments] if name.startswith("SM100") else arguments
    if name.startswith("SM120") and len(dtypes) > 3:
        if dtypes[0] != dtypes[1] or ("MXF8" in op_name and dtypes[0].bits != 8):
            raise _make_missing_op_error(f"{name} of {dtypes[0]} and {dtypes[1]}")
        arguments = [dtypes[0], dtypes[2], dtypes[3]]
    if name.startswith("SM100") and "MXF4" not in op_name:
        kind = op_name.removeprefix("tcgen05.Mma").removesuffix("Op")
        if kind in ("F16BF16", "I8") and a != b:
            raise _make_missing_op_error(f"{name} of {a} and {b}")
        op_dtypes = {"F16BF16": [a, c], "I8": [a], "F8F6F4": [a, b, c], "MXF8F6F4": [a, b]}
        arguments[: len(op_dtypes.get(kind, []))] = op_dtypes.get(kind, [])
    if isinstance(last := arguments[-1], DslSymbol) and last.path.startswith(_MAJOR_MODE_PATH):
        majors = [operand.major or "K" for operand in operands[:2]]
        arguments[-2:] = [DslSymbol(_MAJOR_MODE_PATH + major) for major in majors]
    return make_dsl_op(op_name, *arguments)


def format_dsl_mma_op(mma: MmaAtom, op_arguments: OpArguments | None) -> str:
    """Return the DSL op of `mma`, which is written with `op_arguments`, or None if unknown."""
    if mma.entry.family == "DSL op":
        return _format_request(mma.traits.dsl_op)
    if mma.entry.family == CUSTOM_FAMILY:
        raise _make_missing_op_error(mma.entry.name)
    if op_arguments is None and re.search("SM120|MXF4", mma.entry.name):
        raise LayoutError(
            f"the element types of {mma.entry.name} are unknown; write the atom in a sheet, with "
            "its template arguments"
        )
    return _format_request(_translate_mma_op(mma, op_arguments or ()))


def _find_copy_op(copy: CopyAtom, op_arguments: OpArguments | None) -> DslCall | None:
    """Return the DSL op of `copy`, which is written with `op_arguments`, or None."""
    name, traits = copy.entry.name, copy.traits
    if copy.entry.family == "DSL op":
        if op_arguments is not None:
            return _rebuild_written_op(name, op_arguments)
        if traits.instruction.startswith("cp.async"):
            cache_mode = "GLOBAL" if traits.instruction.endswith("cg") else "ALWAYS"
            return make_dsl_op(name, make_dsl_enum(f"LoadCacheMode.{cache_mode}"))
        if "." not in name:
            return make_dsl_op(name)
        return traits.dsl_op if traits.dsl_op and name in traits.dsl_op.function.path else None
    if copy.entry.family == "auto-vectorizing copy":
        return make_dsl_op("CopyUniversalOp")
    if match := re.fullmatch(r"SM100_UTCCP_(\w+?)dp(\d+)bit(?:lw(\d+))?_(\d)cta", name):
        cta_group = make_dsl_enum(f"tcgen05.CtaGroup.{'ONE' if match[4] == '1' else 'TWO'}")
        return make_dsl_op(f"tcgen05.Cp{match[1]}x{match[2]}b{match[3] or ''}Op", cta_group)
    # These share their layouts, and so the op of their traits, with a different instruction.
    return None if re.search("ZFILL|_STAT_|_SU[46]_", name) else traits.dsl_op


def format_dsl_copy_atom(copy: CopyAtom, dtype: DType, op_arguments: OpArguments | None) -> str:
    """Return the DSL's untiled atom of `copy` for `dtype`."""
    if (op := _find_copy_op(copy, op_arguments)) is None:
        raise _make_missing_op_error(copy.entry.name)
    traits = copy.traits
    has_width = traits.allowed_widths and traits.src and traits.src.size > 1
    if traits.instruction.startswith("cp.async") and not has_width:
        raise LayoutError(f"{copy.entry.name} requires a width; pass num_bits_per_copy")
    width = f", num_bits_per_copy={traits.bits}" if has_width else ""
    return f"cute.make_copy_atom({_format_request(op)}, {format_dsl_dtype(dtype)}{width})"


def format_dsl_tma_op(cpp_name: str) -> str:
    """Return the DSL op that is equivalent to the C++ TMA op `cpp_name`."""
    if cpp_name not in _TMA_OPS:
        raise _make_missing_op_error(cpp_name)
    return f"cute.nvgpu.cpasync.{_TMA_OPS[cpp_name]}"
