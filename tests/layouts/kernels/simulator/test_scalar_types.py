"""Tests of the PTX type parser, against the register sizes in the PTX manual."""

import pytest

from layouts.kernels.ptx.instructions import parse_mnemonic, parse_scalar_type


@pytest.mark.parametrize(
    ("name", "total_bytes", "element_bytes", "is_float"),
    [
        ("pred", 1, 1, False),
        ("s4", 1, 1, False),
        ("b128", 16, 16, False),
        ("u16x2", 4, 2, False),
        ("tf32", 4, 4, True),
        ("bf16x2", 4, 2, True),
        ("e4m3x4", 4, 1, True),
        ("e2m3x2", 2, 1, True),
        ("ue8m0x2", 2, 1, True),
        ("e2m1x2", 1, 1, True),
    ],
)
def test_type_has_documented_size(name, total_bytes, element_bytes, is_float):
    scalar_type = parse_scalar_type(name)
    assert scalar_type.total_bytes == total_bytes
    assert scalar_type.element_bytes == element_bytes
    assert scalar_type.is_float == is_float


def test_mnemonic_separates_types_from_modifiers():
    mnemonic = parse_mnemonic("cvt.rn.satfinite.e4m3x2.f32")
    assert [scalar_type.bits for scalar_type in mnemonic.types] == [16, 32]
    assert mnemonic.modifiers == {"rn", "satfinite"}
    assert not parse_mnemonic("ldmatrix.sync.aligned.m16n16.x1.trans.b8x16.b4x16_p64").types
