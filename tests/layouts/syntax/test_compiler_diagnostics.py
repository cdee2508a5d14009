"""Tests of parsing the installed compiler's diagnostics for invalid CuTe code."""

import numpy as np
import pytest

from layouts.sheets.log_import import convert_log_to_sheet
from tests.oracles.cpp import CPP_SKIP_REASON, get_compiler_errors, run_cpp
from tests.support.evaluation import capture_layout_error, evaluate_layout

GLOBAL_TENSOR = (
    "auto s = make_tensor(make_gmem_ptr<float>(nullptr), Layout<Shape<_4,_2>,Stride<{}>>{{}});"
)
VECTOR_COPY = (
    "auto d = make_tensor<float>(Shape<_4,{}>{{}}); "
    "copy(Copy_Atom<UniversalCopy<uint128_t>,float>{{}}, s, d);"
)


@pytest.mark.skipif(bool(CPP_SKIP_REASON), reason=CPP_SKIP_REASON)
@pytest.mark.parametrize(
    ("code", "call", "reason"),
    [
        (
            "composition(Layout<Shape<_4,_6>,Stride<_6,_1>>{}, Layout<_6,_1>{});",
            "composition",
            "divi",
        ),
        (
            "zipped_divide(Layout<Shape<_8,_8>>{}, Shape<_2,_2,_2>{});",
            "zipped_divide",
            "has rank 3",
        ),
        ("tile_to_shape(Layout<Shape<_8,_64>>{}, Shape<_128,_32>{});", "tile_to_shape", "32"),
        (
            GLOBAL_TENSOR.format("_8,_1") + VECTOR_COPY.format("_2"),
            "copy",
            "not adjacent in the source's mode 4:8",
        ),
        (
            GLOBAL_TENSOR.format("_1,_4") + VECTOR_COPY.format("_3"),
            "copy",
            "(4,2) and the destination (4,3)",
        ),
    ],
)
def test_static_assertion_converts_to_failing_call(code, call, reason):
    output = get_compiler_errors(
        f"#include <cute/tensor.hpp>\nusing namespace cute;\nint main() {{\n{code}\n}}"
    )
    explanation, _, suffix = capture_layout_error(output).message.partition(
        f" ({call} on line 4 of "
    )
    assert reason in explanation and "does not compile" in suffix
    (line,) = convert_log_to_sheet(output).splitlines()
    assert capture_layout_error(line).message == explanation


def test_nvcc_diagnostic_format_is_parsed():
    output = """include/cute/layout.hpp(1792): error: static assertion failed with "no"
  detected during instantiation of "auto cute::tile_to_shape(const cute::Layout<Shape, Stride> &) \
[with Shape=cute::tuple<cute::_8, cute::_64>, Stride=cute::tuple<cute::_64, cute::_1>, \
TrgShape=cute::tuple<cute::C<128>, cute::C<32>>, ModeOrder=cute::LayoutLeft]" at line 5 of k.cu"""
    assert "tile_to_shape on line 5 of k.cu" in capture_layout_error(output).message


def test_shape_and_stride_are_paired_despite_parameter_names():
    line = (
        "required from 'auto cute::f(const Layout<ShapeA, StrideA>&) [with LShape = C<8>; "
        "LStride = C<2>]'"
    )
    assert str(evaluate_layout(line)) == "8:2"


def test_enum_printed_as_cast_is_parsed():
    atom = (
        "SM100_MMA_F16BF16_SS<half_t, half_t, float, 128, 64, (cute::UMMA::Major)0, "
        "(cute::UMMA::Major)1>"
    )
    assert evaluate_layout(atom).extents == (1, 128 * 64)


@pytest.mark.skipif(bool(CPP_SKIP_REASON), reason=CPP_SKIP_REASON)
def test_rational_stride_matches_cpp():
    layout_text, coordinates = run_cpp(
        """#include <cute/tensor.hpp>
        using namespace cute;
        int main() {
          auto A = make_layout(Shape<_8,_3>{}, make_stride(ScaledBasis<R<1,4>,0>{}, E<1>{}));
          print(A); print("\\n");
          for (int i = 0; i < 24; ++i) printf("%d %d ", int(get<0>(A(i))), int(get<1>(A(i))));
        }"""
    ).splitlines()
    assert evaluate_layout(layout_text).evaluate_at_index(np.arange(24)).ravel().tolist() == list(
        map(int, coordinates.split())
    )
