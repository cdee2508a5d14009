"""Tests of the notes on C++ CuTe's differing offsets, against a compiled program."""

import re

import pytest

from layouts.core.cpp_differences import explain_cpp_difference
from tests.oracles import cpp
from tests.support.evaluation import evaluate_result

SHEET_PRELUDE = """
atom = GMMA::Layout_K_SW32_Atom<half_t>
whole = make_tensor(make_smem_ptr<half_t>(), atom)
part = local_tile(smem_ptr[16b](0) o (8,16):(16,1), (4,8), (1,1))
"""
CPP_PROGRAM = """
#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>
using namespace cute;
alignas(1024) half_t buffer[128];
template <class L, class T> void list(L layout, T tensor) {
  for (int i = 0; i < size(layout); ++i) printf("%d,%d ", int(layout(i)), int(&tensor(i) - buffer));
  printf("\\n");
}
int main() {
  auto atom = GMMA::Layout_K_SW32_Atom<half_t>{};
  auto whole = make_tensor(make_smem_ptr(buffer), atom);
  auto rows = make_tensor(make_smem_ptr(buffer), Layout<Shape<_8,_16>, Stride<_16,_1>>{});
  auto part = local_tile(rows, Shape<_4,_8>{}, make_coord(1, 1));
  list(atom, whole), list(whole.layout(), whole), list(part.layout(), part);
}
"""


@pytest.mark.skipif(bool(cpp.CPP_SKIP_REASON), reason=cpp.CPP_SKIP_REASON)
def test_differing_cell_has_note_with_both_offsets():
    for name, line in zip(
        ("atom", "whole", "part"), cpp.run_cpp(CPP_PROGRAM).splitlines(), strict=True
    ):
        value = evaluate_result(SHEET_PRELUDE + name).value
        for index, pair in enumerate(line.split()):
            layout_offset, tensor_offset = pair.split(",")
            reported_offsets = re.findall(
                r"(?:returns|is at) (\d+)", explain_cpp_difference(value, index) or ""
            )
            assert reported_offsets == [layout_offset, tensor_offset] * (
                layout_offset != tensor_offset
            ), (name, index)


def test_layout_call_in_sheet_has_cpp_note():
    result = evaluate_result(SHEET_PRELUDE.splitlines()[1] + "\natom(4,0)")
    assert result.value == 72 and any(
        "layout(4,0) returns 64" in note.text for note in result.notes
    )
