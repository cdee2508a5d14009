"""C++ CuTe's spelling of element types and of the ops of MMA and copy atoms."""

from __future__ import annotations

import re

from layouts.atoms.atom import AtomOption, CopyAtom, MmaAtom
from layouts.atoms.custom_traits import CUSTOM_FAMILY
from layouts.atoms.registry import ATOMS
from layouts.atoms.traits import AtomEntry, TemplateArguments
from layouts.codegen.dsl_ops import OpArguments
from layouts.core.dtypes import DTYPES, DType
from layouts.core.errors import LayoutError

_CPP_TYPES = {
    "f16": "half_t",
    "bf16": "bfloat16_t",
    "f32": "float",
    "tf32": "tfloat32_t",
    "f64": "double",
    "e8m0": "float_ue8m0_t",
    "bool": "bool",
    "complex64": "complex<float>",
    "complex128": "complex<double>",
    **{name: f"float_{name}_t" for name in ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1")},
    **{f"i{bits}": f"int{bits}_t" for bits in (4, 8, 16, 32, 64)},
    **{
        f"{prefix}{bits}": f"uint{bits}_t"
        for prefix in "ub"
        for bits in (4, 8, 16, 32, 64, 128, 256)
    },
}
# The DSL's tcgen05 op -> the kind in the C++ name, for the ops that C++ has.
_TCGEN05_KINDS = {
    "F16BF16": "F16BF16",
    "TF32": "TF32",
    "I8": "S8",
    "FP8": "F8F6F4",
    "F8F6F4": "F8F6F4",
    "MXF8": "MXF8F6F4",
    "MXF8F6F4": "MXF8F6F4",
    "MXF4": "MXF4",
    "MXF4NVF4": "MXF4",
}
# The values of N for which CuTe declares a wgmma without its macro for extended shapes.
DEFAULT_WGMMA_N = (8, 16, 32, 64, 96, 128, 192, 256)


def format_cpp_dtype(dtype: DType | None) -> str:
    """Return CuTe's type for `dtype`. A type that has only a width is an unsigned integer type."""
    if dtype is None:
        raise LayoutError("C++ CuTe requires an element type that the atom does not specify")
    if dtype.name in _CPP_TYPES:
        return _CPP_TYPES[dtype.name]
    if re.fullmatch(r"b\d+|complex\d+|[iu]\d", dtype.name):
        raise LayoutError(f"C++ CuTe has no element type {dtype}")
    return {"bfloat162": "__nv_bfloat162"}.get(dtype.name, dtype.name)  # a CUDA vector type


def _make_missing_op_error(name: str) -> LayoutError:
    return LayoutError(f"C++ CuTe has no atom that is equivalent to {name}; pass --lang dsl")


def _find_cpp_mma_entry(mma: MmaAtom) -> AtomEntry:
    """Return the registry entry of the C++ atom for the DSL op of `mma`."""
    module, _, op_name = mma.entry.name.rpartition(".")
    kind = op_name.removeprefix("Mma").removesuffix("Op")
    shape = "x".join(map(str, mma.traits.shape))
    a, b, c = (re.sub("^I", "S", str(operand.dtype).upper()) for operand in mma.traits.operands)
    a_storage = mma.traits.operands[0].storage
    names = []
    if kind == "Universal":
        names = ["UniversalFMA"]
    elif module == "warp" and kind.startswith("MX"):
        names = [f"SM120_{shape}_TN_VS"]
    elif module == "warp" and "Sparse" not in kind:
        types = "F32TF32TF32F32" if kind == "TF32" else c + a + b + c
        names = [f"SM{generation}_{shape}_{types}_TN" for generation in (80, 89)]
    elif module == "warpgroup":
        sources = "RS" if a_storage == "registers" else "SS"
        names = [f"SM90_{shape}_{c}{a}{b}_{sources}{suffix}" for suffix in ("", "_TN")]
    elif module == "tcgen05" and kind in _TCGEN05_KINDS:
        pair = "_2x1SM" if mma.traits.thr_id.size > 1 else ""
        names = [
            f"SM100_MMA_{_TCGEN05_KINDS[kind]}{pair}_{'SS' if a_storage == 'descriptor' else 'TS'}"
        ]
    for name in names:
        if name in ATOMS:
            return ATOMS[name]
    raise _make_missing_op_error(f"{mma.entry.name} of the shape {shape}")


def _format_scale_arguments(
    mma: MmaAtom, name: str, dtypes: list[DType], integers: list[int]
) -> tuple[str, int]:
    """Return the scale factors' type and vector size for the block-scaled C++ atom `name`.

    `dtypes` and `integers` are the arguments with which `mma` is written.
    """
    is_dsl_op = mma.entry.family == "DSL op"
    if is_dsl_op:
        is_nvf4 = "NVF4" in mma.entry.name
        scale_dtypes = [dtype for dtype in dtypes if is_nvf4 and dtype.bits == 8]
        scale_dtype = scale_dtypes[-1] if scale_dtypes else DTYPES["e4m3" if is_nvf4 else "e8m0"]
    else:
        scale_dtype = dtypes[3] if len(dtypes) > 3 else DTYPES["e8m0"]
        is_nvf4 = scale_dtype.name == "e4m3"
    written_sizes = [] if is_dsl_op else integers[0 if name.startswith("SM120") else 2 :]
    vector_size = written_sizes[0] if written_sizes else (16 if is_nvf4 else 32)
    if not written_sizes and "SPARSE" in name:
        vector_size *= 2
    return f"float_u{scale_dtype}_t", vector_size


def format_cpp_mma_op(mma: MmaAtom, op_arguments: OpArguments | None) -> str:
    """Return the C++ op of `mma`, which is written with `op_arguments`, or None if unknown."""
    is_dsl_op = mma.entry.family == "DSL op"
    entry = _find_cpp_mma_entry(mma) if is_dsl_op else mma.entry
    if entry.family == CUSTOM_FAMILY:
        return entry.name
    name, operands = entry.name, mma.traits.operands
    values = [value for _, value in op_arguments or ()]
    dtypes = [value for value in values if isinstance(value, DType)]
    integers = [value for value in values if isinstance(value, int)]
    namespace = "GMMA" if "warpgroup" in entry.family else "UMMA"
    majors = [f"{namespace}::Major::{operand.major or 'K'}" for operand in operands[:2]]
    options = [
        f"{namespace}::{value.enum}::{value.member}"
        for value in values
        if isinstance(value, AtomOption) and value.enum != "Major" and not is_dsl_op
    ]
    if op_arguments is None and re.search("SM120|MXF4|SCALED", name):
        raise LayoutError(
            f"the template arguments of {name} are unknown; write the atom in a sheet, with its "
            "arguments"
        )
    a, b, c = (operand.dtype for operand in operands)
    if is_dsl_op and "TF32" in name:
        a, b, c = DTYPES["tf32"], DTYPES["tf32"], DTYPES["f32"]
    arguments: list[object]
    if name == "UniversalFMA":
        default_dtypes = [c] if a == b == c else [c, a, b, c]
        arguments = [format_cpp_dtype(dtype) for dtype in dtypes or default_dtypes]
    elif "warpgroup" in entry.family:
        is_sparse = "sparse" in entry.family
        if "_S32" in name and not is_sparse:
            return name
        arguments = [*([] if "_TN" in name else majors), *options]
        name = f"SM90::GMMA::SPARSE::{name}" if is_sparse else name
    elif name.startswith("SM120"):
        if not is_dsl_op:
            default_dtype = DTYPES["e4m3" if a and a.bits == 8 else "e2m1"]
            a, b = dtypes[:2] if len(dtypes) > 2 else (default_dtype, default_dtype)
        arguments = [*map(format_cpp_dtype, (a, b, c))]
        namespaces = ["SM120", *["BLOCKSCALED"] * ("_VS" in name), *["SPARSE"] * ("SPARSE" in name)]
        if "_VS" in name:
            arguments += _format_scale_arguments(mma, name, dtypes, integers)
        name = "::".join([*namespaces, name]) if len(namespaces) > 1 else name
    elif "tcgen05" in entry.family:
        if "INTERLEAVED" in name:
            arguments = [*mma.traits.shape[:2], *majors, *options]
        else:
            arguments = [*map(format_cpp_dtype, (a, b, c))]
            sizes = list(mma.traits.shape[:2])
            if "MX" in name:
                scale_type, vector_size = _format_scale_arguments(mma, name, dtypes, integers)
                arguments.append(scale_type)
                sizes += [vector_size] if "MXF4" in name else []
            scale_c = (integers[2:3] or [0]) if "SCALED" in name else []
            arguments += [*sizes, *majors, *scale_c, *options]
        name = f"SM103::{name}" if name.startswith("SM103") else name
    else:
        return name
    return f"{name}<{', '.join(map(str, arguments))}>"


def _find_cpp_copy_name(copy: CopyAtom) -> str:
    """Return the name of the C++ op for the DSL op of `copy`, without template arguments."""
    traits = copy.traits
    if traits.instruction.startswith("cp.async"):
        if traits.src and traits.src.size == 1:
            raise LayoutError(
                f"C++ CuTe requires the width of {copy.entry.name}; pass num_bits_per_copy"
            )
        return f"SM80_CP_ASYNC_CACHE{'GLOBAL' if traits.instruction.endswith('cg') else 'ALWAYS'}"
    if traits.allowed_widths:
        return "UniversalCopy" if traits.src and traits.src.size > 1 else "AutoVectorizingCopy"
    for entry in ATOMS.values() if "Red" not in copy.entry.name else ():
        is_candidate = re.search("LDSM|STSM|TMEM|UTCCP", entry.name)
        if is_candidate and entry.build_traits(TemplateArguments()) == traits:
            return entry.name
    raise _make_missing_op_error(copy.entry.name)


def format_cpp_copy_atom(copy: CopyAtom, dtype: DType) -> str:
    """Return the C++ type of the untiled atom of `copy` for `dtype`."""
    name = _find_cpp_copy_name(copy) if copy.entry.family == "DSL op" else copy.entry.name
    bits = copy.traits.bits
    if copy.entry.family == CUSTOM_FAMILY:
        return f"Copy_Atom<{name}, {format_cpp_dtype(dtype)}>"
    if copy.entry.family == "TMA":
        raise LayoutError(
            f"{name} requires a global tensor and a tile; build it with make_tma_atom"
        )
    if name == "UniversalCopy" or name.startswith("SM80_CP_ASYNC"):
        is_integer = bits in (8, 16, 32, 64, 128, 256)
        name += f"<uint{bits}_t>" if is_integer else f"<array<uint8_t, {bits // 8}>>"
        if bits % 8:
            raise LayoutError(f"C++ CuTe copies whole bytes, not {bits} bits")
    elif name == "AutoVectorizingCopyWithAssumedAlignment":
        name += f"<{bits}>"
    return f"Copy_Atom<{name}, {format_cpp_dtype(dtype)}>"
