"""Tests of source scanning, against g++ and the DSL running the same source."""

import json
from pathlib import Path

import numpy as np
import pytest

import layouts
from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.errors import LayoutError, UnknownValueError
from layouts.core.tensor import get_layout
from layouts.frontend.program_scan import ProgramScan
from layouts.frontend.scan_result import ScanOptions
from layouts.frontend.snippets import convert_paste
from tests.oracles.cpp import CPP_SKIP_REASON, run_cpp
from tests.oracles.cute_dsl import run_in_dsl
from tests.support.evaluation import DATA_DIRECTORY, evaluate_layout

SOURCE_DIRECTORY = DATA_DIRECTORY / "source"


def scan_source(file, instance=None, arch="sm_80", text=None, **overrides):
    """Scan `file` in SOURCE_DIRECTORY, or `text` under that name, with `overrides` set."""
    path = SOURCE_DIRECTORY / file
    options = ScanOptions(instance, {name: str(value) for name, value in overrides.items()}, arch)
    return ProgramScan(text or path.read_text(), str(path), options, Path.read_text)


def flatten_value(value):
    """Return a layout's extents followed by its offsets, or `[value]` for a non-layout."""
    layout = get_layout(value)
    if layout is None:
        return [value]
    return [*layout.extents, *layout.evaluate_at_index(np.arange(layout.size)).tolist()]


CPP_PROGRAM = r"""
#include <cute/tensor.hpp>
#include "%s"
using namespace cute;
template <class L> void dump(L l) {
  for_each(product_each(shape(l)), [](auto n) { printf("%%d ", int(n)); });
  for (int i = 0; i < size(l); ++i) printf("%%d ", int(l(i)));
  printf("\n");
}
int main() { %s }
"""
CONSTANT_NAMES = [
    "kThreads",
    "kRun",
    "kWidth",
    "kBits",
    "kPitch",
    "kTall",
    "kOctal",
    "kVector",
    "kBytes",
]
LAYOUT_NAMES = ["Swizzled", "Smem", "Padded", "Chosen", "Picked", "Accumulator", "Turned", "Row"]


@pytest.mark.skipif(bool(CPP_SKIP_REASON), reason=CPP_SKIP_REASON)
def test_traits_match_gpp():
    instances = [
        "demo::Tile<128,64>",
        "demo::Tile<64,96>",
        "demo::Tile<32,128,float,demo::Common<float,2>>",
    ]
    lines, actual = [], []
    for instance in instances:
        lines += [f'printf("%d\\n", int({instance}::{name}));' for name in CONSTANT_NAMES]
        lines += [f"dump({instance}::{name}{{}});" for name in LAYOUT_NAMES]
        source = scan_source("traits.h", instance)
        actual += [
            flatten_value(source.find_entry(name).result.value)
            for name in CONSTANT_NAMES + LAYOUT_NAMES
        ]
    output = run_cpp(CPP_PROGRAM % (SOURCE_DIRECTORY / "traits.h", "\n".join(lines)), "-O0")
    assert actual == [list(map(int, line.split())) for line in output.splitlines()]


def test_architecture_selects_preprocessor_branch():
    names = [
        str(scan_source("traits.h", "Tile<64,64>", arch).find_entry("Atom").result.value)
        for arch in ("sm_75", "sm_90a")
    ]
    assert names == ["SM75_16x8x8_F32F16F16F32_TN", "SM80_16x8x16_F32F16F16F32_TN"]


def test_unknowns_are_reported_together_and_accept_types():
    assert {"Rows", "Columns"} <= set(scan_source("traits.h").unknowns)
    overridden_scan = scan_source("traits.h", Rows=32, Columns=64, T="float")
    assert overridden_scan.find_entry("Tile::kWidth").result.value == 32


def test_static_assertion_is_evaluated_as_check():
    assertions = [
        next(entry for entry in scan_source("traits.h", instance).entries if entry.is_assertion)
        for instance in ("Tile<64,64>", "Tile<64,48>", None)
    ]
    assert [entry.failed for entry in assertions] == [False, True, False]
    assert isinstance(assertions[2].outcome, UnknownValueError)


THREAD_OVERRIDE = {"threadIdx.x": 37}


def test_kernel_receives_launch_arguments():
    default_scan = scan_source("copy.cu", **THREAD_OVERRIDE)
    assert "pass --instance 33" in default_scan.find_entry("to").result.warnings[0]
    assert (
        flatten_value(default_scan.find_entry("to").result.value)[3] == 9 * 32 + 8
    )  # row 37/4, vector 37%4
    assert [unknown.name for unknown in default_scan.find_entry("from").outcome.unknowns] == [
        "pitch"
    ]
    for instance in ("wide", "33"):
        result = scan_source("copy.cu", instance, **THREAD_OVERRIDE).find_entry("from").result
        assert flatten_value(result.value)[3] == 4 * 4096 + 5 * 8 and not result.warnings


def test_evaluation_error_does_not_affect_other_entries():
    source = scan_source("copy.cu", "wide", **THREAD_OVERRIDE)
    assert "no_such_function" in source.find_entry("odd").outcome.message
    assert source.find_entry("after").result.value == layouts.Layout((2, 3), (1, 2))
    entry_names = [entry.name for entry in source.entries if entry.outcome is not None]
    assert "fill::buffer" not in entry_names and "fill::k" not in entry_names


@pytest.mark.parametrize(
    "mutation",
    [
        "for (int i = 0; i < argc; ++i) { n *= 2; }",
        "if (argc > 1) { n = 8; }",
        'sscanf(argv[1], "%d", &n);',
        'options.get("n", n);',
        "auto grow = [&] { n += 1; }; std::call_once(flag, grow);",
    ],
)
def test_mutated_variable_becomes_unknown(mutation):
    text = f"int main(int argc) {{ int n = 4; {mutation} auto A = make_layout(n); }}"
    assert [
        unknown.name for unknown in scan_source("a.cu", text=text).find_entry("A").outcome.unknowns
    ] == ["n"]


@pytest.mark.parametrize(
    ("file", "instance", "name"),
    [("traits.h", "Tile<64,96>", name) for name in LAYOUT_NAMES] + [("copy.cu", "wide", "from")],
)
def test_exported_sheet_includes_dependencies(file, instance, name):
    entry = scan_source(file, instance, **THREAD_OVERRIDE).find_entry(name)
    assert flatten_value(evaluate_layout(entry.sheet())) == flatten_value(entry.result.value), (
        entry.sheet()
    )


PYTHON_SOURCE = """
import math
import cutlass
import cutlass.cute as cute
from cutlass import const_expr
from cutlass.cute.nvgpu import cpasync

def copy_atom(dtype, count, is_async=False):
    op = cpasync.CopyG2SOp() if const_expr(is_async) else cute.nvgpu.CopyUniversalOp()
    return cute.make_copy_atom(op, dtype, num_bits_per_copy=min(128, count * dtype.width))

class Loader:
    def __init__(self, dtype, tile=(64, 32), threads=128):
        self.dtype, self.threads = dtype, threads
        self.rows, self.columns = tile
        self.stages = None

    def setup(self):
        self.stages = 3 if self.dtype.width < 32 else 2

    @property
    def run(self):
        return math.gcd(self.columns, 128 // self.dtype.width)

    def part(self, thread=37):
        self.setup()
        across = self.columns // self.run
        down, across = across, self.threads // across
        down, across = across, down
        order = (1, 0)
        if const_expr(self.dtype is cutlass.Float32 and not self.rows > 64):
            order = order[::-1]
        who = cute.make_ordered_layout((down, across), order=order)
        what = cute.make_layout((1, self.run))
        tiled = cute.make_tiled_copy_tv(copy_atom(self.dtype, self.run), who, what)
        shape = (*(self.rows, self.columns), self.stages)
        pitch = self.columns
        pitch += -3 % 11
        tensor = cute.make_tensor(0, cute.make_layout(shape, stride=(pitch, 1, pitch * shape[0])))
        return tiled.get_slice(thread).partition_S(tensor)
"""


def test_python_class_evaluation_matches_dsl():
    instances = [
        "Loader(cutlass.Float16)",
        "Loader(cutlass.Float32, threads=64)",
        "Loader(cutlass.Int8, (128, 64))",
    ]
    epilogue = "\nr = {}.part()\nanswer = [r.iterator, str(r.shape), str(r.stride)]"
    dsl_results = run_in_dsl(
        [PYTHON_SOURCE + epilogue.format(constructor) for constructor in instances]
    )
    for instance, (offset, shape, stride) in zip(instances, dsl_results, strict=True):
        actual = scan_source("a.py", instance, text=PYTHON_SOURCE).find_entry("part").result.value
        assert flatten_value(actual) == flatten_value(
            layouts.Layout(eval(shape), eval(stride), offset=offset)
        )


def test_smem_allocator_swizzle_applies_to_bytes():
    text = """
smem = cutlass.utils.SmemAllocator()
s = smem.allocate_tensor(cutlass.Float16, cute.make_layout((8,64), stride=(64,1)), 1024,
                         swizzle=cute.make_swizzle(3,4,3))"""
    assert (
        str(scan_source("a.py", text=text).find_entry("s").result.value)
        == "Sw<3,3,3> o 0 o (8,64):(64,1)"
    )


def test_alloc_smem_returns_shared_memory_pointer():
    text = "s = cute.make_tensor(cute.arch.alloc_smem(cutlass.Float32, 32), cute.make_layout(32))"
    pointer = scan_source("a.py", text=text).find_entry("s").result.value.pointer
    assert (pointer.space, pointer.dtype.bits) == ("smem", 32)


def test_scan_does_not_execute_source(tmp_path):
    text = f"open({str(tmp_path / 'ran')!r}, 'w')\nA = cute.make_layout((2, 3))"
    assert scan_source("a.py", text=text).find_entry("A").result.value.size == 6
    assert not (tmp_path / "ran").exists()


def test_conditionally_reached_assertion_does_not_fail():
    text = (
        "def f(x, wide=False):\n    assert wide\ndef g(x):\n    if x:\n        assert 1 == "
        "2\nassert 2 == 3"
    )
    assert [entry.failed for entry in scan_source("a.py", text=text).entries] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("constexpr int f(int n) { return f(n + 1); }\nusing A = Layout<Int<f(0)>>;", "limit"),
        (
            "constexpr int f(int n) { return n < 2 ? n : f(n-1) + f(n-2); }\nusing A = "
            "Layout<Int<f(38)>>;",
            "limit",
        ),
        (
            "template <int N> struct S { using L = typename S<N + 1>::L; };\nusing A = "
            "decltype(coalesce(S<0>::L{}));",
            "limit",
        ),
        (
            "template <int N> struct S : S<N + 1> {};\nusing A = decltype(coalesce(S<0>::L{}));",
            "limit|too deep",
        ),
        ("using A = Layout<Shape<int, _4>>;", "dynamic integers"),
        (
            "auto f(int); auto g(int n) { return n; } auto g(long n) { return 2 * n; }\nauto A "
            "= make_layout(g(other()));",
            "overloads",
        ),
        ("auto A = make_layout(Shape<_2 _3>{});", "invalid C\\+\\+ syntax"),
    ],
)
def test_unsupported_source_raises(text, expected_message, monkeypatch):
    monkeypatch.setattr("layouts.frontend.interpreter.interpreter_state.MAX_STEP_COUNT", 10_000)
    with pytest.raises(LayoutError, match=expected_message):
        scan_source("a.cu", text=text).find_entry("A").result  # noqa: B018


def test_oversized_macro_or_file_raises():
    doubling_macros = "".join(f"#define M{n + 1} M{n} M{n}\n" for n in range(40))
    with pytest.raises(LayoutError, match="the expansion of M11 exceeds"):
        scan_source(
            "a.cu", text=f"#define M0 xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx\n{doubling_macros}M40"
        )
    with pytest.raises(LayoutError, match="1 MB"):
        scan_source("a.cu", text="int a;\n" * 200_000)


@pytest.mark.filterwarnings("ignore::layouts.LayoutWarning")
@pytest.mark.parametrize(
    "case",
    json.loads((DATA_DIRECTORY / "snippets.json").read_text()),
    ids=lambda case: case["kind"],
)
def test_snippet_matches_recorded_layout(case):
    if case["layout"] is None:
        with pytest.raises(LayoutError):
            layouts.evaluate(case["input"])
    else:
        assert str(layouts.evaluate(case["input"])).replace(" ", "") == case["layout"]


def test_override_replaces_launch_argument():
    source = scan_source("copy.cu", "wide", pitch=80, **THREAD_OVERRIDE)
    assert flatten_value(source.find_entry("from").result.value)[3] == 4 * 80 + 5 * 8


def test_pasted_cpp_converts_to_sheet():
    text = (
        "constexpr int n = 80;\nconstexpr int c = n % 32 ? 16 : 32;\nauto A = Layout<Shape<_4, "
        "Int<c>>>{};\nprint(A);"
    )
    assert convert_paste(text, BLOCKING_CONTEXT).text.splitlines() == [
        "n = 80",
        "c = 16",
        "A = Layout<Shape<_4, Int<c>>>",
    ]
    text_with_unknown = text.replace("80", "kOther")
    assert convert_paste(text_with_unknown, BLOCKING_CONTEXT) == (text_with_unknown, ("kOther",))
    assert "c = 32" in convert_paste(text_with_unknown, BLOCKING_CONTEXT, {"kOther": "64"}).text


@pytest.mark.parametrize("instance", ["7", "Nothing<4>", "nothing", "Tile<"])
def test_invalid_instance_raises(instance):
    with pytest.raises(LayoutError):
        scan_source("copy.cu", instance)


def test_python_semantics_match_dsl():
    texts = [
        "t = cute.slice_((8, 4, 2), (None, 0, None))\nA = "
        "cute.zipped_divide(cute.make_layout((16, 4)), t)",
        "A = cute.make_layout(cute.dice((8, (4, 3), 2), (1, (None, 1), None)))",
        "A = cute.make_layout(cute.append(cute.select((8, 4, 2), mode=[2, 0]), 3))",
        "n = 5\nclass C:\n    n = 7\n    def f(self):\n        return n\nA = "
        "cute.make_layout(C().f())",
        "from typing import NamedTuple\nclass C(NamedTuple):\n    m: int\n    n: int = 3\n"
        "A = cute.make_layout((C(2).n, C(2, n=5).n, C(4).m))",
        "n = 2\nB = cute.make_layout(n)\nn = 6\nA = cute.make_layout((cute.size(B), n, n "
        "or 9, 0 or 3))",
    ]
    dsl_results = run_in_dsl([f"{text}\nanswer = [str(A.shape), str(A.stride)]" for text in texts])
    for text, dsl_result in zip(texts, dsl_results, strict=True):
        expected = layouts.Layout(*map(eval, dsl_result))
        assert scan_source("a.py", text=text).find_entry("A").result.value == expected, text


def test_escaped_object_attribute_becomes_unknown():
    text = "class C:\n    n = 2\nc = C()\ntune(c)\nA = cute.make_layout(c.n)"
    entry = scan_source("a.py", text=text).find_entry("A")
    assert entry.unknowns == ["self.n"] and "line 4" in entry.error


def test_override_applies_to_macros_and_uppercase_names():
    text = """#define ROWS 4
template <int COLUMNS = 2> struct S {
#ifdef WIDE
  using A = Layout<Shape<Int<ROWS>, Int<WIDE * COLUMNS>>>;
#endif
};"""
    assert scan_source("a.h", text=text, ROWS=8, COLUMNS=3, WIDE=2).find_entry(
        "A"
    ).result.value.shape == (8, 6)


def test_nonviable_overload_falls_back_to_cute_function():
    text = (
        "auto coalesce(int a, int b, int c) { return a; }\nauto A = "
        "coalesce(Layout<Shape<_2,_3>>{});"
    )
    assert str(scan_source("a.cu", text=text).find_entry("A").result.value) == "6:1"


def test_pasted_tuple_function_returns_tuple():
    text = (
        "auto s = Shape<_8,_4,_2>{};\nauto A = make_layout(select<0,2>(s), "
        "make_stride(_2{}, _1{}));"
    )
    assert str(layouts.evaluate(text)) == "(8,2):(2,1)"


def test_arity_error_does_not_affect_other_entries():
    text = "def f(a):\n    return cute.make_layout(a)\nB = f(1, 2)\nA = cute.make_layout(4)"
    assert scan_source("a.py", text=text).find_entry("A").result.value.size == 4


@pytest.mark.skipif(bool(CPP_SKIP_REASON), reason=CPP_SKIP_REASON)
def test_template_specialization_choice_matches_gpp():
    source = scan_source("patterns.h")
    names = [entry.name for entry in source.entries if entry.name.startswith("Chosen::k")]
    lines = "".join(f'printf("%d\\n", {name});' for name in names)
    output = run_cpp(CPP_PROGRAM % (SOURCE_DIRECTORY / "patterns.h", lines), "-O0").split()
    assert len(names) == 11
    assert [source.find_entry(name).result.value for name in names] == list(map(int, output))


def test_struct_template_uses_instantiation_in_file():
    text = """template <int N> struct S { using L = Layout<Int<N>>; };
template <int M> struct T { using Inner = S<M + 1>; };
using A = T<4>;
using B = T<8>;"""
    result = scan_source("a.h", text=text).find_entry("L").result
    assert result.value.size == 5
    assert "as instantiated on line 3" in result.warnings[0]
    assert scan_source("a.h", "4", text=text).find_entry("L").result.value.size == 9


def test_instance_includes_instantiated_structs():
    text = '#include "traits.h"\ntemplate <int N> void run() { using T = demo::Tile<N, 2 * N>; }'
    entry = scan_source("a.cu", "run<32>", text=text).find_entry("Padded")
    assert (entry.where.line, str(entry.result.value)) == (32, "(32,16):(77,1)")


def test_overload_of_cute_function_warns_when_viable():
    viable_overload = "template <class T> auto coalesce(T) { return Layout<_7>{}; }\n"
    call = "auto A = coalesce(Layout<Shape<_2,_3>>{});"
    assert (
        "not to CuTe's function of the same name"
        in scan_source("a.cu", text=viable_overload + call).find_entry("A").result.warnings[0]
    )
    pointer_overload = viable_overload.replace("(T)", "(T*)")
    assert (
        str(scan_source("a.cu", text=pointer_overload + call).find_entry("A").result.value) == "6:1"
    )


def test_container_element_type_is_deduced():
    text = """template <class T> void run(T const* p) { auto A = make_layout(Int<sizeof(T)>{}); }
int main(int n) { thrust::device_vector<double> d(n * n); run(d.data().get()); }"""
    assert scan_source("a.cu", text=text).find_entry("A").result.value.size == 8


def test_cute_struct_field_returns_tensor():
    text = """
@cute.struct
class Storage:
    sA: cute.struct.Align[cute.struct.MemRange[cutlass.Float16, 512], 1024]
storage = cutlass.utils.SmemAllocator().allocate(Storage)
s = storage.sA.get_tensor(cute.make_layout((8,64), stride=(64,1)), swizzle=cute.make_swizzle(3,4,3))
"""
    assert (
        str(scan_source("a.py", text=text).find_entry("s").result.value)
        == "Sw<3,3,3> o 0 o (8,64):(64,1)"
    )


@pytest.mark.parametrize(
    "text",
    [
        "n = 4\nif const_expr(n > 2):\n    A = cute.make_layout(6)\nelse:\n    A = "
        "cute.make_layout(9)",
        "    m, n = 2, 3\n    A = cute.make_layout(m * n if m else 9)",
        "int n = 9;\nif (n > 2) { n = 6; } else {\n n = 7;\n}\nauto A = make_layout(n);",
    ],
)
def test_pasted_conditional_is_evaluated(text):
    assert layouts.evaluate(text).size == 6


BLACKWELL_SOURCE = """
using namespace cute;
void kernel(uint32_t base) {
  auto mma = make_tiled_mma(
      SM100_MMA_F16BF16_SS<half_t, half_t, float, 128, 96, UMMA::Major::K, UMMA::Major::K>{});
  Tensor acc = partition_fragment_C(mma, Shape<_128, _96>{});
  acc.data() = base;
  auto placed = acc;
  acc.data() = acc.data() + 8;
  auto moved = coalesce(acc);
  auto place = Layout<Shape<_2, Shape<_2, _3>>, Stride<_6, Stride<_1, _2>>>{}.get_flat_coord(9);
  auto at = make_layout(make_shape(get<0>(place), get<1>(place)));
  auto rows = Layout<Shape<_256, _64>, Stride<_64, _1>>{};
  Tensor g = make_tensor(make_gmem_ptr<half_t>(nullptr), rows);
  auto fits = make_tma_copy(SM90_TMA_LOAD{}, g, Layout<Shape<_32, _64>, Stride<_64, _1>>{});
  auto padded = make_tma_copy(SM90_TMA_LOAD{}, g, Layout<Shape<_32, _64>, Stride<Int<68>, _1>>{});
}
"""


def test_descriptor_entries_report_hardware_legality():
    entries = {
        entry.name.split("::")[-1]: entry
        for entry in scan_source("k.cu", arch="sm_100a", text=BLACKWELL_SOURCE).entries
    }
    assert (entries["fits"].report.box, entries["fits"].failed) == ((64, 32), False)
    assert entries["padded"].failed
    assert entries["placed"].result.value.mapping.size == 128 * 96
    assert isinstance(entries["moved"].outcome, UnknownValueError)
    assert entries["at"].result.value.extents == (1, 3)  # 9 is 1*6 + 1*1 + 1*2


def test_layout_enum_override_supports_methods():
    text = "import cutlass.cute as cute\ndef f(a):\n    L = cute.make_layout(4 + a.is_m_major_a())"
    for member, size in (("ROW_MAJOR", 4), ("COL_MAJOR", 5)):
        entries = scan_source("k.py", text=text, a=f"LayoutEnum.{member}").entries
        assert entries[-1].result.value.size == size


def test_thread_slice_keeps_index_and_selector_accepts_named_extents():
    source = scan_source("threads.cu", "k<64,32,_16>", "sm_90a", **{"threadIdx.x": 5})
    assert all(entry.ok for entry in source.values)
    assert [source.find_entry(name).offset for name in "xzw"] == [65] * 3  # row 5 % 4, column 5 / 4
    assert (
        source.find_entry("mma").text
        == source.find_entry("mma2").text
        == "tiled SM90_64x32x16_F32F16F16_SS"
    )
    # the sheet uses a variable named `_1`
    assert evaluate_layout(source.find_entry("u").sheet()).shape == (5, 5)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("a.cu", "void f() { print(make_layout(make_shape(2, 3))); }"),
        ("a.cu", "void f() { auto A{mystery(make_layout(2))}; }"),
        ("a.cu", "void f() { FOR_ALL(i) { auto A = make_layout(i); } }"),
        ("a.py", "def f(n):\n    print(cute.make_layout(n))"),
        ("a.py", "def f():\n    yield\n    A = mystery(cute.make_layout(2))"),
    ],
)
def test_statement_constructing_layout_is_listed(file, text):
    assert len(scan_source(file, text=text).values) == 1


def test_compiler_or_cutlass_macro_is_unknown():
    text = "#ifdef CUTLASS_WIDE\n#define N 8\n#else\n#define N 2\n#endif\nauto A = make_layout(N);"
    assert scan_source("a.cu", text=text).find_entry("A").unknowns
    for override, size in (("1", 8), ("undefined", 2)):
        assert (
            scan_source("a.cu", text=text, CUTLASS_WIDE=override).find_entry("A").layout.size
            == size
        )


def test_missing_include_yields_finding():
    (finding,) = scan_source(
        "a.cu", text='#include "cute/tensor.hpp"\n#include "gone.h"\n'
    ).findings
    assert (finding.code, finding.span.line) == ("missing-include", 2)


def test_comment_accepts_non_utf8_bytes(tmp_path):
    path = tmp_path / "a.cu"
    path.write_bytes("// caf\xe9\nauto A = make_layout(4);".encode("latin-1"))
    assert layouts.scan(path).values[0].layout.size == 4
    path.write_text("auto A = make_layout(4);", "utf-16")
    with pytest.raises(LayoutError, match="UTF-8"):
        layouts.scan(path)


def test_prints_on_one_line_do_not_suppress_error():
    with pytest.raises(LayoutError, match="line 1: unknown name rows"):
        layouts.evaluate("auto a = make_layout(rows);\nauto b = coalesce(a);\nprint(a); print(b);")


def test_illegal_layout_invalidates_only_dependents():
    source = scan_source(
        "a.py", text="A = cute.make_layout(0)\nB = cute.coalesce(A)\nC = cute.make_layout(2)"
    )
    assert [entry.ok for entry in source.values] == [False, False, True]


def test_recast_of_dynamic_stride_violates_law():
    text = "auto A = recast<int>(make_tensor((char*)nullptr, make_shape(24), make_stride(1)));"
    assert [finding.code for finding in scan_source("a.cu", text=text).findings] == ["broken-law"]
