"""Tests of parsing CuTe's TMA descriptor error dump and the DSL's raw IR values."""

import pytest

import layouts
from layouts.core.errors import HardwareRuleError

TMA_DUMP = """TMA Desc Addr:   0x7ffd5c3a1b40
format         6
dim            2
gmem_address   0x7f3a00000000
globalDim      (4096,512,1,1,1)
globalStrides  (2,8192,0,0,0)
boxDim         (64,64,1,1,1)
elementStrides (1,1,1,1,1)
interleave     0
swizzle        3
l2Promotion    2
oobFill        0
Error: Failed to initialize the TMA descriptor 1
a.out: copy_traits_sm90_tma.hpp:1086: auto cute::detail::make_tma_copy_desc(X) [with GLayout = \
cute::Layout<cute::tuple<int, int>, cute::tuple<cute::C<1>, int> >]: Assertion `false' failed.
"""


@pytest.mark.parametrize("prefix", ["", "[rank0]: "])
@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("(64,64,", "(128,64,", "boxDim[0]"),
        ("(64,64,", "(64,512,", "boxDim[1]"),
        ("8192", "8200", "globalStrides[0]"),
        ("0x7f3a00000000", "0x7f3a00000008", "globalAddress"),
        ("(4096,512", "(4096,0", "globalDim[1]"),
    ],
)
def test_rejected_tensor_map_reports_violated_rule(prefix, old, new, rule):
    with pytest.raises(HardwareRuleError) as raised:
        layouts.evaluate(
            "\n".join(prefix + line for line in TMA_DUMP.replace(old, new).splitlines())
        )
    assert raised.value.rule == rule


def test_4_bit_tensor_map_is_validated_unless_padded():
    assert layouts.inspect(TMA_DUMP.replace("format         6", "format 13")).report.bytes == 2048
    with pytest.raises(layouts.LayoutError, match="padded 4-bit or 6-bit elements"):
        layouts.evaluate(TMA_DUMP.replace("format         6", "format 14"))


def test_legal_tensor_map_with_other_error_code_warns():
    inspection = layouts.inspect(TMA_DUMP.replace("descriptor 1", "descriptor 201"))
    assert inspection.report.status == "passed" and "201" in inspection.warnings[0]
    with pytest.raises(layouts.LayoutError, match="lacks swizzle"):
        layouts.evaluate(TMA_DUMP.replace("swizzle        3\n", ""))


@pytest.mark.parametrize("prefix", ["", "x = ", "x: ", "the layout is "])
def test_raw_dsl_value_parses_to_result_type(prefix):
    """The input is in the format that DSL 4.8 prints."""
    line = (
        'Value(%6 = "cute.logical_divide"(%4, %5) : (!cute.layout<"(?,8):(8,1)">, '
        '!cute.tile<"[2:1;2:1]">) -> !cute.layout<"((2,?),(2,4)):((8,16),(1,2))">)'
    )
    assert str(layouts.evaluate(prefix + line, {"?1": 3})) == "((2,3),(2,4)):((8,16),(1,2))"
