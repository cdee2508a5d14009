"""Tests of element type widths, against C++ and the DSL."""

import pytest

import layouts
from layouts.core.dtypes import require_dtype
from tests.oracles import cpp
from tests.oracles.cute_dsl import run_in_dsl

CPP_TYPES = [
    *[
        "uint1",
        "uint2",
        "uint4",
        "int1",
        "int2",
        "int3",
        "int4",
        "float2",
        "float4",
        "double2",
        "char4",
        "uchar2",
        "short4",
    ],
    *[
        "ulonglong2",
        "half2",
        "__half2",
        "__nv_bfloat162",
        "cuFloatComplex",
        "cuDoubleComplex",
        "size_t",
    ],
    *[
        "uint1_t",
        "uint2_t",
        "uint4_t",
        "int4_t",
        "int2b_t",
        "uint4b_t",
        "uint6_t",
        "uint128_t",
        "uint256_t",
    ],
    *["float_e2m1_t", "float_e2m3_t", "float_e3m2_t", "float_ue8m0_t", "tfloat32_t", "bfloat16_t"],
    *("complex<float>", "complex<double>", "complex<half_t>", "cutlass::Array<half_t, 8>"),
    *("uint_bit_t<64>", "uint_byte_t<2*8>", "unsigned char", "long long", "short unsigned int"),
]


@pytest.mark.skipif(bool(cpp.CPP_SKIP_REASON), reason=cpp.CPP_SKIP_REASON)
def test_bit_widths_match_cpp():
    print_statements = "".join(f'printf("%d ", int(sizeof_bits_v<{name}>));' for name in CPP_TYPES)
    prelude = (
        "#include <cute/tensor.hpp>\n#include <cute/numeric/complex.hpp>\nusing namespace cute;"
    )
    expected = map(int, cpp.run_cpp(f"{prelude}\nint main() {{ {print_statements} }}").split())
    actual = (layouts.evaluate(f"n = sizeof_bits_v<{name}>") for name in CPP_TYPES)
    assert dict(zip(CPP_TYPES, actual, strict=True)) == dict(zip(CPP_TYPES, expected, strict=True))


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("bool", 8),  # its size in memory; CUTLASS counts 1 bit
        ("uint4", 128),
        ("uint1", 32),
        ("uint4_t", 4),
        ("cutlass.Int4", 4),
        ("torch.uint4", 4),
        ("Float6E3M2FN", 6),
        ("torch.complex64", 64),
        ("cute::complex<double>", 128),
    ],
)
def test_dtype_name_has_same_width_in_flag_and_sheet(name, bits):
    assert require_dtype(name).bits == layouts.evaluate(f"n = sizeof_bits_v<{name}>") == bits


def test_boolean_width_matches_dsl():
    (width,) = run_in_dsl(["answer = cutlass.Boolean.width"])
    assert layouts.evaluate("A = cute.make_layout(3 * cutlass.Boolean.width)").size == 3 * width
