"""Tests of generated declarations, run in C++ CuTe and the DSL, against brute force."""

import random

import pytest

from layouts.core.errors import LayoutError
from layouts.core.int_tuple import split_index
from layouts.formulas.index_code import generate_code
from tests.oracles import brute_force, cpp
from tests.oracles.cute_dsl import run_in_dsl
from tests.support.evaluation import evaluate_layout

LARGE_OFFSET_LAYOUTS = [
    ((65536, 65536), (65536, 1)),
    ((2, 2), (2**30, 2**30)),
    ((3, 2), (-(2**30) - 1, 1)),
    ((2**33, 2), (1, 2**33)),
    (((4, 2**20), 2**12), ((1, 4), 2**22)),
]
SWIZZLED_TENSOR = "Sw<3,4,3>_smem_ptr[16b](0x7f0000000c80) o (_8,_64):(_64,_1)"


def iter_cases(random_count):
    """Yield a layout's text and a map from some of its 1-D indices to their offsets.

    `random_count` random layouts are followed by layouts whose offsets approach or exceed 32 bits.
    """
    rng = random.Random(5)
    for _ in range(random_count):
        text, _, offsets = brute_force.generate_mapping(rng, max_size=24)
        yield text, dict(enumerate(offsets))
    for layout in LARGE_OFFSET_LAYOUTS:
        last_index = brute_force.compute_size(layout[0]) - 1
        offsets = {
            index: brute_force.compute_offset(layout, index)
            for index in (1, last_index // 3, last_index)
        }
        yield brute_force.format_shape_stride(layout), offsets
        yield (
            f"{2**31 - 2} o {brute_force.format_shape_stride(layout)}",
            {index: offset + 2**31 - 2 for index, offset in offsets.items()},
        )
        swizzled = {
            index: brute_force.apply_swizzle(offset, 3, 3, 3) for index, offset in offsets.items()
        }
        yield f"Sw<3,3,3> o {brute_force.format_shape_stride(layout)}", swizzled
    yield (
        "Sw<1,28,2> o 4:536870912",
        {index: brute_force.apply_swizzle(index << 29, 1, 28, 2) for index in range(4)},
    )


@pytest.mark.skipif(bool(cpp.CPP_SKIP_REASON), reason=cpp.CPP_SKIP_REASON)
def test_cpp_declaration_yields_expected_offsets():
    blocks, expected = [], []
    for text, offsets in [
        *iter_cases(30),
        (SWIZZLED_TENSOR, dict(enumerate([8, 80, 152, 224, 296, 368]))),
    ]:
        layout = evaluate_layout(text)
        expected += offsets.values()
        # Index with `int` literals wherever the coordinate fits, as a kernel does.
        coordinates = (", ".join(map(str, split_index(index, layout.extents))) for index in offsets)
        print_statements = "".join(
            f'printf("%lld ", (long long) layout({coordinate}));' for coordinate in coordinates
        )
        blocks.append(f"{{ {generate_code(layout, 'cpp')} {print_statements} }}")
    prelude = "#include <cute/tensor.hpp>\nusing namespace cute;\n"
    output = cpp.run_cpp(prelude + "int main() {\n" + "\n".join(blocks) + "\n}")
    assert list(map(int, output.split())) == expected


def test_dsl_declaration_yields_expected_offsets():
    cases = list(iter_cases(120))
    lookup = "layout[i] if isinstance(layout, cute.Tensor) else layout(i)"
    sources = [
        f"{generate_code(evaluate_layout(text), 'dsl')}\n"
        f"answer = [{lookup} for i in {list(offsets)}]"
        for text, offsets in cases
    ]
    for (text, offsets), actual in zip(cases, run_in_dsl(sources), strict=True):
        assert actual == list(offsets.values()), text


def test_coordinate_layout_declaration_runs_in_dsl():
    source = generate_code(evaluate_layout("(7,0) o (2,3):(1@1,64@0)"), "dsl")
    assert run_in_dsl([source + "\nanswer = layout[1, 2]"]) == [[135, 1]]


def test_swizzle_declaration_uses_cpp_composition():
    assert generate_code(evaluate_layout("Sw<3,3,3> o (8,64):(64,1)"), "cpp") == (
        "auto layout = composition(Swizzle<3,3,3>{}, Layout<Shape<_8,_64>, Stride<_64,_1>>{});"
    )


@pytest.mark.parametrize(
    ("text", "language", "expected_message"),
    [
        ("Sw<2,30,2> o (4,4):(4294967296,1)", "cpp", "31 bits"),
        ("Sw<2,30,2> o (4,4):(4294967296,1)", "dsl", "31 bits"),
        (SWIZZLED_TENSOR, "dsl", "after a swizzle"),
    ],
)
def test_layout_inexpressible_in_language_raises(text, language, expected_message):
    with pytest.raises(LayoutError, match=expected_message):
        generate_code(evaluate_layout(text), language)
