"""Element types, by their DSL, C++, CUDA, PyTorch and NumPy names.

Only a type's width affects layouts.
"""

from __future__ import annotations

from dataclasses import dataclass

from layouts.core.errors import LayoutError


@dataclass(frozen=True)
class DType:
    """An element type: its canonical `name` and its size in memory, in `bits`."""

    name: str
    bits: int

    def __str__(self) -> str:
        return self.name

    @property
    def width(self) -> int:
        """The DSL's `width`: `bits`, except for bool, which is one bit in a register.

        A bool occupies a byte in memory.
        """
        return 1 if self.name == "bool" else self.bits


# Each string lists one type's aliases, canonical name first. Names are matched in lower case,
# without a `_t` suffix.
_NAMES_BY_BITS = {
    1: ["b1 u1 uint1 uint1b bin1"],
    2: ["i2 s2 int2 int2b", "u2 uint2 uint2b"],
    4: [
        "e2m1 f4 fp4 f4e2m1fn float4e2m1fn float_e2m1 float_e2m1_unpacksmem",
        "i4 s4 int4 int4b",
        "u4 uint4 uint4b",
    ],
    6: [
        "e2m3 f6e2m3fn float6e2m3fn float_e2m3 float_e2m3_unpacksmem",
        "e3m2 f6e3m2fn float6e3m2fn float_e3m2 float_e3m2_unpacksmem",
        "u6 uint6 uint6b",
    ],
    8: [
        "e4m3 f8 fp8 f8e4m3fn float8e4m3fn float8_e4m3fn float_e4m3 float_ue4m3 __nv_fp8_e4m3",
        "e5m2 f8e5m2 float8e5m2 float8_e5m2 float_e5m2 __nv_fp8_e5m2",
        "e8m0 f8e8m0fnu float8e8m0fnu float8_e8m0fnu float_ue8m0",
        "i8 s8 int8 char",
        "u8 ui8 uint8",
        "bool boolean",
    ],
    16: [
        "f16 fp16 float16 half __half",
        "bf16 bfloat16 __nv_bfloat16 nv_bfloat16",
        "i16 s16 int16 short",
        "u16 ui16 uint16",
    ],
    32: [
        "f32 fp32 float32 float",
        "tf32 tfloat32",
        "i32 s32 int32 int",
        "u32 ui32 uint32 unsigned",
        "half2 __half2",
        "bfloat162 __nv_bfloat162 nv_bfloat162",
        "complex32",
    ],
    64: [
        "f64 fp64 float64 double",
        "i64 s64 int64 long",
        "u64 ui64 uint64",
        "complex64 cfloat cucomplex cufloatcomplex",
    ],
    128: ["u128 uint128 i128 int128", "complex128 cdouble cudoublecomplex"],
    256: ["u256 uint256"],
}
DTYPES = {
    name: DType(aliases.split()[0], bits)
    for bits, alias_lists in _NAMES_BY_BITS.items()
    for aliases in alias_lists
    for name in aliases.split()
}
# CUDA's vector types are matched exactly: `uint4` is four 32-bit integers, whereas CuTe's `uint4_t`
# and the DSL's `Int4` have four bits.
_SCALAR_BITS = {"char": 8, "short": 16, "int": 32, "long": 64, "longlong": 64}
_SCALAR_BITS |= {f"u{name}": bits for name, bits in _SCALAR_BITS.items()}
_CUDA_VECTOR_TYPES = {
    f"{scalar}{component_count}": DType(f"{scalar}{component_count}", bits * component_count)
    for scalar, bits in (_SCALAR_BITS | {"float": 32, "double": 64}).items()
    for component_count in (1, 2, 3, 4)
}


def make_bits_dtype(bits: int) -> DType:
    """Return the untyped element type `b<bits>`, for a pointer that prints only a width."""
    if bits < 1:
        raise LayoutError(f"an element cannot be {bits} bits wide")
    return DType(f"b{bits}", int(bits))


def find_dtype(name: str) -> DType | None:
    """Return the element type called `name`, or None if there is none.

    `name` may be qualified by a module or namespace, which matters: `torch.uint4` is not CUDA's
    `uint4`.
    """
    module, _, name = name.replace("::", ".").rpartition(".")
    if name in _CUDA_VECTOR_TYPES and module != "torch":
        return _CUDA_VECTOR_TYPES[name]
    key = name.lower().removesuffix("_t")
    if key in ("b2", "b4", "b8", "b16", "b32", "b64", "b128", "b256"):
        return make_bits_dtype(int(key[1:]))
    return DTYPES.get(key)


def require_dtype(name: str) -> DType:
    """Return the element type called `name`, or raise `LayoutError`.

    Unlike `find_dtype`, this also accepts `complex<T>`.
    """
    template_name, _, component_name = name.replace(" ", "").removesuffix(">").partition("<")
    if template_name.endswith("complex") and component_name:
        return make_complex_dtype(require_dtype(component_name))
    dtype = find_dtype(name)
    if dtype is None:
        known_names = ", ".join(dict.fromkeys(known_dtype.name for known_dtype in DTYPES.values()))
        raise LayoutError(
            f"unknown element type {name!r}; use one of {known_names}, or "
            "a CUDA vector such as float4"
        )
    return dtype


def make_complex_dtype(component: DType) -> DType:
    """Return the complex type whose real and imaginary parts have the type `component`."""
    return DType(f"complex{2 * component.bits}", 2 * component.bits)
