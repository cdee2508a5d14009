"""Random algebra on static and dynamic integers, against what C++ CuTe prints."""

import random
import re

import pytest

from layouts.core.errors import LayoutError
from layouts.core.int_tuple import DynamicInt, get_leaves
from tests.oracles.brute_force import RANDOM_CASE_COUNT
from tests.oracles.cpp import CPP_SKIP_REASON, get_compiler_errors, run_cpp
from tests.support.differential import OutcomeCounter, scan_program

CPP_PRELUDE = "#include <cute/tensor.hpp>\nusing namespace cute;\n"
BATCH_SIZE = min(60, RANDOM_CASE_COUNT // 3)


def generate_integer(rng, value, static_rate=0.6):
    """Return `value` as C++: a static `Int<>` with probability `static_rate`."""
    return f"Int<{value}>{{}}" if rng.random() < static_rate else str(value)


def generate_layout(rng, rank=None, static_rate=0.6, extents=(1, 2, 2, 4, 4, 8), zero_rate=0.08):
    """Return a random C++ `make_layout` call.

    Each integer is static with probability `static_rate`, and each stride is 0 with probability
    `zero_rate`.
    """
    leaf_counts = [rng.choice([1, 1, 1, 2]) for _ in range(rank or rng.randint(1, 3))]
    shape = [rng.choice(extents) for _ in range(sum(leaf_counts))]
    order = sorted(
        range(len(shape)), key=lambda index: index if rng.random() < 0.7 else rng.random()
    )
    stride, step = [0] * len(shape), rng.choice([1, 1, 1, 2])
    for index in order:
        stride[index] = 0 if rng.random() < zero_rate else step
        step *= shape[index] * rng.choice([1, 1, 1, 2])

    def format_tuple(constructor, values):
        items = iter(generate_integer(rng, value, static_rate) for value in values)
        parts = [
            next(items) if count == 1 else f"{constructor}({next(items)}, {next(items)})"
            for count in leaf_counts
        ]
        return parts[0] if len(parts) == 1 else f"{constructor}({', '.join(parts)})"

    stride_argument = "" if rng.random() < 0.2 else f", {format_tuple('make_stride', stride)}"
    return f"make_layout({format_tuple('make_shape', shape)}{stride_argument})"


def generate_tiler(rng, static_rate=0.85):
    """Return a random rank-2 C++ `make_shape` call."""
    extents = (generate_integer(rng, rng.choice([1, 2, 4]), static_rate) for _ in "mn")
    return f"make_shape({', '.join(extents)})"


def generate_tensor(rng, dtype="uint16_t", **layout_options):
    """Return a C++ `make_tensor` call over global memory with a random layout."""
    return f"make_tensor(make_gmem_ptr<{dtype}>(nullptr), {generate_layout(rng, **layout_options)})"


def generate_expression(rng):
    """Return a C++ expression that applies a random algebra operation."""
    grouping = rng.choice(["logical", "zipped", "tiled", "flat"])
    small_layout = generate_layout(rng, rng.randint(1, 2), 0.85, (1, 2, 2, 4), 0)
    large_options = {"rank": 2, "extents": (16, 32), "zero_rate": 0}
    copy = "Copy_Atom<UniversalCopy<uint16_t>, uint16_t>{}, Layout<Shape<_4,_4>>{}, Layout<_2>{}"
    mma = "make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN{})"
    return rng.choice(
        [
            f"{rng.choice(['coalesce', 'filter', 'filter_zeros', 'flatten'])}"
            f"({generate_layout(rng)})",
            f"coalesce({generate_layout(rng, 2)}, Step<_1, _1>{{}})",
            f"coalesce({rng.choice(['select<1,0>', 'group<0,2>', 'get<1>'])}"
            f"({generate_layout(rng, 3)}))",
            f"coalesce({generate_layout(rng, 3)}(_, 0, _))",
            f"composition({generate_layout(rng)}, {small_layout})",
            f"composition({generate_layout(rng, 2)}, {generate_tiler(rng)})",
            f"complement({small_layout}, {generate_integer(rng, 64)})",
            f"right_inverse({generate_layout(rng)})",
            f"max_common_layout({generate_layout(rng, static_rate=0.8)}, "
            f"{generate_layout(rng, static_rate=0.8)})",
            f"{grouping}_divide({generate_layout(rng)}, {small_layout})",
            f"{grouping}_divide({generate_layout(rng, rng.randint(2, 3))}, {generate_tiler(rng)})",
            f"{rng.choice([grouping, 'blocked', 'raked'])}_product"
            f"({small_layout}, {generate_layout(rng)})",
            f"tile_to_shape(Layout<Shape<_2,_4>>{{}}, make_shape(8, {generate_integer(rng, 8)}))",
            f"make_ordered_layout({generate_tiler(rng, 0.5)}, Step<_1, _0>{{}})",
            f"recast<uint{rng.choice([8, 32, 64])}_t>({generate_tensor(rng)}).layout()",
            f"{rng.choice(['up', 'down'])}cast<2>({generate_layout(rng)})",
            f"local_tile({generate_tensor(rng, rank=2)}, "
            f"{generate_tiler(rng)}, make_coord(0, _)).layout()",
            f"local_partition({generate_tensor(rng, **large_options)}, "
            f"Layout<Shape<_2,_4>>{{}}, 0).layout()",
            f"make_tiled_copy({copy}).get_slice(0)"
            f".partition_S({generate_tensor(rng, **large_options)}).layout()",
            f"{mma}.get_slice(0).partition_A({generate_tensor(rng, **large_options)}).layout()",
        ]
    )


def print_with_cpp(expressions):
    """Return what C++ prints for each of `expressions`, or "-" if it does not compile."""
    lines = [
        f'void f{index}() {{ print({expression}); puts(""); }}'
        for index, expression in enumerate(expressions)
    ]
    while errors := get_compiler_errors(CPP_PRELUDE + "\n".join(lines)):
        for line in {
            int(line_number) - 3 for line_number in re.findall(r"<stdin>:(\d+)", errors)
        } - {-2}:
            lines[line] = f'void f{line}() {{ puts("-"); }}'
    calls = "".join(f"f{index}();" for index in range(len(lines)))
    return run_cpp(CPP_PRELUDE + "\n".join([*lines, f"int main() {{ {calls} }}"]), "-O0").split()


def evaluate_in_cpp_notation(text):
    """Scan the expression `text` and format its layout with `_` before static integers.

    The integers of a layout that the DSL computed are not marked dynamic, so all get the prefix.
    """
    layout = scan_program(f"{CPP_PRELUDE}auto L = {text};", ".cu").find_entry("L").result.value
    layout = getattr(layout, "layout", layout)
    prefixes = iter(
        "" if type(leaf) is DynamicInt else "_"
        for leaf in get_leaves((layout.shape, layout.stride))
    )
    return re.sub(r"-?\d+", lambda match: next(prefixes) + match[0], str(layout.strided_part))


def evaluate_symbolically(text):
    """Scan `text` with a parameter for each dynamic integer; return the layout's text."""
    body = re.sub(r"(?<=[( ])[1-9]\d*(?=[,)])", "n", text)
    entry = scan_program(
        f"{CPP_PRELUDE}void probe(int n) {{ auto L = {body}; }}", ".cu"
    ).find_entry("L")
    return entry.text if entry.outline else str(entry.result.value)


def generate_dynamic_expression(rng):
    """Return a random expression that contains at least one dynamic integer."""
    while not re.search(r"[( ][1-9]\d*[,)]", text := generate_expression(rng)):
        pass
    return text


def can_evaluate(text):
    try:
        return bool(evaluate_in_cpp_notation(text))
    except LayoutError:
        return False


@pytest.mark.skipif(bool(CPP_SKIP_REASON), reason=CPP_SKIP_REASON)
def test_dynamic_integer_propagation_matches_cpp():
    rng, tally, symbolic_tally = random.Random(1), OutcomeCounter(), OutcomeCounter()
    for _ in range(max(RANDOM_CASE_COUNT // 3 // BATCH_SIZE, 1)):
        batch = [
            *filter(can_evaluate, (generate_dynamic_expression(rng) for _ in range(BATCH_SIZE)))
        ]
        tally["rejected"] += BATCH_SIZE - len(batch)
        for text, expected in zip(batch, print_with_cpp(batch), strict=True):
            if expected != "-":
                tally.compare_result(
                    text, expected, lambda text=text: evaluate_in_cpp_notation(text)
                )
                pattern = re.sub(r"(?<![_\d-])-?\d+", "?", expected).replace("_", "")
                symbolic_tally.compare_result(
                    text, pattern, lambda text=text: evaluate_symbolically(text)
                )
    tally.assert_accuracy("run-time algebra", 0.6)
    symbolic_tally.assert_accuracy("outlines", 0.6)
