"""Run generated code in the CuTe DSL and in C++ CuTe, and compare its layouts with a sheet's."""

from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.atoms.atom import Atom, MmaAtom
from layouts.codegen.sheet_code import generate_sheet_code
from layouts.core.layout import coalesce_leaves
from layouts.descriptors.tma import TmaReport
from layouts.formulas.declarations import format_cpp_layout, format_dsl_layout
from layouts.sheets.sheet import Sheet
from tests.oracles import cpp
from tests.oracles.cute_dsl import run_in_dsl
from tests.support.evaluation import evaluate_layout

# The accessors of each operand's tiled layout: (the DSL's, C++'s).
OPERAND_ACCESSORS = {
    **{name: (f"tv_layout_{name}_tiled", f"get_layout{name}_TV()") for name in "ABC"},
    "src": ("layout_src_tv_tiled", "get_layoutS_TV()"),
    "dst": ("layout_dst_tv_tiled", "get_layoutD_TV()"),
}
ELEMENT_TYPES = {
    8: ("cutlass.Uint8", "uint8_t"),
    16: ("cutlass.Float16", "half_t"),
    32: ("cutlass.Float32", "float"),
}
CPP_PREAMBLE = """#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm100_tma.hpp>
using namespace cute;
#define SHOW(value) print(value), print("\\n")
template <class T, class L> void show_offsets(L layout) {
  alignas(1024) static T memory[1 << 18];
  auto tensor = make_tensor(make_smem_ptr(memory), layout);
  for (int i = 0; i < size(layout); i += 37) printf("%d,", int(&tensor(i) - memory));
  printf("\\n");
}
"""


def summarize_modes(layout):
    """Return the coalesced leaves of each mode of `layout`, which determine its function."""
    return [coalesce_leaves(mode) for mode in layout.modes]


def iter_probes(text, language):
    """Yield (an expression over the code for the sheet `text`, its kind, the expected value)."""
    sheet, column = Sheet(text), int(language == "cpp")
    for index, statement in enumerate(sheet.statements):
        if not statement.name or statement.kind == "check":
            continue
        name, result = statement.name, sheet.compute_result(index)
        atom = result.value[0] if isinstance(result.value, tuple) else result.value
        report = (getattr(atom, "legality_result", None) or result).report
        if isinstance(report, TmaReport):
            tiling = report.box_tiling
            element_type = ELEMENT_TYPES[tiling.tile.dtype.bits][column]
            if column:
                pointer = f"make_gmem_ptr<{element_type}>(nullptr)"
                copy = f"make_{name}(make_tensor({pointer}, {format_cpp_layout(tiling.gmem)}))"
                probe = f"size<1>(typename decltype({copy})::ValLayoutSrc{{}})"
            else:
                pointer = (
                    f"cute.make_ptr({element_type}, 0, cute.AddressSpace.gmem, assumed_align=16)"
                )
                copy = f"make_{name}(cute.make_tensor({pointer}, {format_dsl_layout(tiling.gmem)}))"
                probe = f"cute.size({copy}[0].layout_src_tv, mode=[1])"
            yield probe, "integer", tiling.box_size
        elif isinstance(atom, Atom) and atom.is_tiled:
            for operand_name in "ABC" if isinstance(atom, MmaAtom) else ("src", "dst"):
                expected = summarize_modes(atom.get_cute_operand(operand_name).value.layout)
                yield f"{name}.{OPERAND_ACCESSORS[operand_name][column]}", "layout", expected


def _assert_probes_match(probes, answers):
    assert probes
    for (expression, kind, expected), answer in zip(probes, answers, strict=True):
        if kind == "integer":
            assert int(answer.lstrip("_")) == expected, expression
        else:
            assert summarize_modes(evaluate_layout(answer)) == expected, expression


def generate_complete_code(text, language):
    """Return the code for the sheet `text`, and assert that it lacks no definition."""
    code = generate_sheet_code(Sheet(text), language, BLOCKING_CONTEXT)
    assert code.errors == {}
    return code.text


def assert_dsl_matches_sheets(texts, architecture):
    """Assert that the DSL builds the atoms of the sheets `texts` from their generated code."""
    sources, probes = [], []
    for text in texts:
        probes += (sheet_probes := [*iter_probes(text, "dsl")])
        expressions = ", ".join(f"str({expression})" for expression, _, _ in sheet_probes)
        sources.append(f"{generate_complete_code(text, 'dsl')}\nanswer = [{expressions}]")
    answers = run_in_dsl(sources, architecture)
    _assert_probes_match(probes, [answer for group in answers for answer in group])


def assert_cpp_matches_sheets(texts):
    """Assert that C++ CuTe builds the atoms of the sheets `texts` from their generated code."""
    blocks, probes = [], []
    for text in texts:
        probes += (sheet_probes := [*iter_probes(text, "cpp")])
        prints = "".join(f"SHOW(({expression}));\n" for expression, _, _ in sheet_probes)
        blocks.append(f"{{\n{generate_complete_code(text, 'cpp')}\n{prints}}}\n")
    output = cpp.run_cpp(f"{CPP_PREAMBLE}int main() {{\n{''.join(blocks)}}}")
    _assert_probes_match(probes, output.splitlines())
