"""Tests of generated index code: formulas, Python, C and layout declarations."""

import random
import re
import shutil
import subprocess

import numpy as np
import pytest

import layouts
from layouts.formulas.index_code import generate_code
from tests.oracles import brute_force
from tests.support.evaluation import evaluate_layout

EDGE_CASE_LAYOUTS = [
    "(4,2):(2147483648,1)",
    "Sw<2,31,2> o (4,4):(8589934592,1)",
    "(2,2,2,3,2):(1,0,7,-2,50)",
    "(3,2):(0,0)",
    "(2,2):(1073741824,1073741824)",
    "Sw<3,4,3>_smem_ptr[16b](0x7f80) o (8,16):(64,1)",
]


def generate_layouts(seed, count=120):
    """Return `count` random layouts followed by EDGE_CASE_LAYOUTS."""
    rng = random.Random(seed)
    texts = [brute_force.generate_mapping(rng)[0] for _ in range(count)]
    return [evaluate_layout(text) for text in texts + EDGE_CASE_LAYOUTS]


def list_row_major_offsets(layout):
    return [layout.get_cell(index) for index in np.ndindex(layout.extents)]


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        ("(4,4):(4,1)", "row*4 + col"),
        ("((2,2),4):((4,8),1)", "row*4 + col"),
        ("(4,1,8):(1,9,0)", "i"),
        ("((2,2),2):((1,4),2)", "(row/2)*4 + row%2 + col*2"),
        ("3 o 4:-1", "3 - i"),
        ("(2,3):(1@1,64@0)", "(col*64, row)"),
    ],
)
def test_generated_formula_is_simplified(text, formula):
    assert generate_code(layouts.evaluate(text), "formula") == formula


def test_generated_formula_validates_against_layout():
    for layout in generate_layouts(1):
        formula = generate_code(layout, "formula")
        assert layouts.validate(layout, formula).ok, formula
        assert not re.search(r"\*1\b|\+ 0\b|[%/]1\b", formula)


def test_generated_python_accepts_ints_and_arrays():
    for layout in generate_layouts(2):
        namespace = {}
        exec(generate_code(layout, "python"), namespace)
        expected = list_row_major_offsets(layout)
        assert [namespace["offset"](*index) for index in np.ndindex(layout.extents)] == expected
        assert namespace["offset"](*np.indices(layout.extents)).ravel().tolist() == expected


@pytest.mark.parametrize("language", ["cpp", "dsl"])
def test_declarations_round_trip(language):
    coordinates = ["(7,0) o (2,3):(1@1,64@0)", "(2,3):(1@1@0,-2@0@1)"]
    for layout in generate_layouts(3) + list(map(layouts.evaluate, coordinates)):
        if layout.base or (layout.swizzle and layout.swizzle.bit_span > 31):
            continue  # covered by test_declarations.py
        assert evaluate_layout(generate_code(layout, language)) == layout


def test_generated_c_yields_expected_offsets(tmp_path):
    compiler = shutil.which("cc")
    if not compiler:
        pytest.skip("there is no C compiler")
    functions, calls, expected = ["#include <stdio.h>"], [], []
    for index, layout in enumerate(generate_layouts(4)):
        functions.append(generate_code(layout, "c").replace(" offset(", f" f{index}("))
        names = [f"i{mode}" for mode in range(layout.rank)]
        loops = (
            f"for (int {name} = 0; {name} < {extent}; {name}++)"
            for name, extent in zip(names, layout.extents, strict=True)
        )
        calls.append(
            f'{" ".join(loops)} printf("%lld\\n", (long long)f{index}({",".join(names)}));'
        )
        expected += list_row_major_offsets(layout)
    source, program = tmp_path / "offsets.c", tmp_path / "offsets"
    source.write_text("\n".join([*functions, "int main(void) {", *calls, "}"]))
    subprocess.run([compiler, "-Wall", "-Werror", "-ftrapv", source, "-o", program], check=True)
    output = subprocess.run([program], check=True, capture_output=True).stdout
    assert list(map(int, output.split())) == expected
