"""Tests of scanning without flags: dynamic sizes, thread 0, scripts and imports."""

import json
import re
import subprocess
import sys
import textwrap

import pytest

import layouts
from layouts.sheets.values import format_dynamic
from tests.oracles.cpp import CPP_SKIP_REASON, run_cpp
from tests.oracles.cute_dsl import run_in_dsl

CPP_PRELUDE = "#include <cute/tensor.hpp>\nusing namespace cute;\n"
PYTHON_PRELUDE = """import cutlass, cutlass.cute as cute, cutlass.utils as utils
from cutlass.cute.nvgpu import tcgen05
from cutlass.cute.runtime import from_dlpack
"""


def scan_files(directory, files, **options):
    """Write `files` (name to text) under `directory` and scan the first one."""
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True, parents=True)
        (directory / name).write_text(textwrap.dedent(text))
    return layouts.scan(directory / next(iter(files)), **options)


def get_entry_texts(scan, *names):
    return [scan.find_entry(name).text for name in names]


GEMM_SOURCE = f"""{CPP_PRELUDE}
template <class S> __global__ void kernel(S shape, float const* A, int ld) {{
  Tensor mA = make_tensor(make_gmem_ptr(A), shape, make_stride(_1{{}}, ld));
  Tensor gA = local_tile(mA, make_shape(_128{{}}, _8{{}}), make_coord(blockIdx.x, _));
  Tensor tAgA = local_partition(gA, Layout<Shape<_32,_8>>{{}}, threadIdx.x);
  Tensor tArA = make_fragment_like(tAgA(_,_,0));
  static_assert(size<0>(tAgA) == 4);
  auto wide = make_layout(size<2>(gA) > 3 ? 4 : 8);
}}
int main(int argc, char** argv) {{
  int m = 256, k = atoi(argv[1]);
  if (argc > 2) sscanf(argv[2], "%d", &m);
  kernel<<<1, 256>>>(make_shape(m, k), (float*)0, m);
}}"""


def test_dynamic_size_prints_as_question_mark(tmp_path):
    scan = scan_files(tmp_path, {"k.cu": GEMM_SOURCE})
    # Expected values are the output of CUTLASS's sgemm_1.cu, with ? for each dynamic integer.
    assert get_entry_texts(scan, "gA", "tAgA", "wide") == [
        "(128,8,?):(1,?,?)",
        "(4,1,?):(32,0,?)",
        "?:1",
    ]
    assert scan.find_entry("tArA").result.value.layout == layouts.evaluate("(4,1):(1,0)")
    assert [assertion.ok for assertion in scan.assertions] == [True]
    assert scan.assumptions == ["thread 0 and block 0 are assumed"]
    fields = scan.find_entry("gA").to_json()
    assert (fields["layout"], fields["error"], fields["unknowns"]) == (
        "(128,8,?):(1,?,?)",
        None,
        ["m", "k"],
    )


def test_only_concrete_result_requires_dynamic_values(tmp_path):
    with pytest.raises(layouts.LayoutError, match=r"m .*, k"):
        scan_files(tmp_path, {"k.cu": GEMM_SOURCE}).find_entry("gA").result  # noqa: B018
    scan = scan_files(tmp_path, {"k.cu": GEMM_SOURCE}, set={"m": 512, "k": 64, "threadIdx.x": 33})
    assert (str(scan.find_entry("tAgA").layout), scan.find_entry("tAgA").offset) == (
        "(4,1,8):(32,0,4096)",
        513,
    )


@pytest.mark.parametrize(
    "body",
    [
        "auto L = make_layout(Int<(N > 4)>{} + _1{});",
        "int x = mystery(3); auto L = make_layout(x);",
        "auto L = make_layout(whole);",
        "if (n > 100) return; auto L = make_layout(Int<n % 2 + 1>{});",
    ],
)
def test_unknown_other_than_dynamic_integer_is_error(tmp_path, body):
    text = f"{CPP_PRELUDE}template <int N, class S> void f(int n, S whole) {{ {body} }}"
    assert scan_files(tmp_path, {"k.cu": text}).find_entry("L").error


def test_placeholder_value_does_not_decide_comparisons(tmp_path):
    text = f"""{PYTHON_PRELUDE}
@cute.jit
def f(n: cutlass.Int32):
    least = cute.make_layout((min(n, 128), 2))
    tested = cute.make_layout((n > 0) + 1)
    inside = cute.make_layout(cute.elem_less(0, n) + 1)
    assert n > 5
"""
    scan = scan_files(tmp_path, {"k.py": text})
    assert get_entry_texts(scan, "least", "tested") == ["(?,2):(1,?)", "?:1"]
    assert scan.find_entry("inside").text in (None, "?:1") and scan.assertions[0].error


def test_branches_of_other_threads_are_listed(tmp_path):
    text = f"""{CPP_PRELUDE}__global__ void k() {{
      int rows = 2;
      if (threadIdx.x / 32 == 4) {{
        rows = 8;
        auto theirs = make_tensor((float*)0, Shape<_128,_4>{{}})(threadIdx.x - 128 * 1, _);
        auto plain = make_layout(Shape<_3,_4>{{}});
        assert(threadIdx.x >= 128);
      }}
      auto after = make_layout(rows);
    }}"""
    scan = scan_files(tmp_path, {"k.cu": text})
    assert get_entry_texts(scan, "plain", "after") == ["(3,4):(1,3)", "2:1"] and not scan.findings


SWITCH_HEADER = f"""{CPP_PRELUDE}
#define BOOL_SWITCH(COND, NAME, ...) [&] {{ if (COND) {{ constexpr bool NAME = true; \\
  return __VA_ARGS__(); }} else {{ constexpr bool NAME = false; return __VA_ARGS__(); }} }}()
#define WIDE_SWITCH BOOL_SWITCH
template <int N, bool Wide, class P> __device__ void body(P const& p) {{
  auto tile = make_layout(make_shape(Int<Wide ? 2 * N : N>{{}}, p.rows));
}}
template <int N, bool Wide, class P> __global__ void kernel(P p) {{ body<N, Wide>(p); }}
template <int N, class P> void run(P& p) {{
  WIDE_SWITCH(p.is_wide, IsWide, [&] {{
    auto chosen = &kernel<N, IsWide, P>;
    chosen<<<1, 32>>>(p);
  }});
}}
template <int M> struct Other {{ using Unused = Layout<Int<M>>; }};
"""


def test_launch_is_traced_through_header_and_switch_macro(tmp_path):
    files = {
        "k.cu": '#include "run.h"\nvoid entry(Params& p) { run<16>(p); }',
        "run.h": SWITCH_HEADER,
    }
    tile = scan_files(tmp_path, files).find_entry("tile")
    assert (tile.text, tile.file.endswith("run.h")) == ("(32,?):(1,32)", True)
    assert any("Wide=1" in warning for warning in tile.warnings)
    for overrides in ({"IsWide": 0}, {"p.is_wide": 0}, {"Wide": 0}):
        tile = scan_files(tmp_path, files, set=overrides).find_entry("tile")
        assert (tile.text, tile.warnings) == ("(16,?):(1,16)", [])


def test_entries_unreachable_from_instance_are_omitted(tmp_path):
    scan = scan_files(tmp_path, {"run.h": SWITCH_HEADER}, instance="Other<4>")
    assert scan.values[-1].name == "Other::Unused" and not any(entry.error for entry in scan.values)
    assert [entry.name for entry in scan.omitted_entries] == ["body::tile"]


@pytest.mark.skipif(bool(CPP_SKIP_REASON), reason=CPP_SKIP_REASON)
def test_struct_sizes_and_overload_resolution_match_gpp(tmp_path):
    prelude = f"""{CPP_PRELUDE}
    template <class T, int N> struct Storage {{
      char flag;
      alignas(128) ArrayEngine<T, N> tile;
      uint64_t barriers[3];
      float* out;
      short last;
    }};
    struct alignas(64) Outer {{
      int count;
      Storage<half_t, 24> inner[2];
    }};
    template <class T> int pick(T const* p) {{ return 1; }}
    template <class A = int> int pick(float const* p) {{ return 2; }}
    """
    values = "sizeof(Storage<float, 5>), sizeof(Outer), pick((float const*)0)"
    line = f"auto L = make_shape({values});"
    output = run_cpp(f"{prelude} int main() {{ {line} print(L); }}")
    assert (
        scan_files(tmp_path, {"k.cu": f"{prelude} void f() {{ {line} }}"}).find_entry("L").text
        == output
    )


TENSOR_EXPRESSIONS = [
    "from_dlpack(x)",
    "from_dlpack(x).mark_layout_dynamic()",
    "from_dlpack(x.T).mark_layout_dynamic(leading_dim=0)",
    "from_dlpack(x).mark_compact_shape_dynamic(1, divisibility=2)",
    "from_dlpack(one).mark_compact_shape_dynamic(2, stride_order=(0, 1, 2))",
    "from_dlpack(one).mark_layout_dynamic().mark_compact_shape_dynamic(2, (0, 1, 2))",
    "cute.runtime.make_fake_compact_tensor(cutlass.Float16, (4, 2, 8), stride_order=(1, 2, 0))",
    "cute.runtime.make_fake_compact_tensor(cutlass.Float16, (4, cute.sym_int(), 8))",
]
NUMPY_PRELUDE = f"""{PYTHON_PRELUDE}import numpy
x, one = numpy.zeros((4, 8, 16), numpy.float32), numpy.zeros((4, 1, 16), numpy.float32)
"""


def test_script_tensor_layouts_match_dsl(tmp_path):
    body = "".join(
        f"t{index} = {expression}\ncute.compile(show, t{index})\n"
        for index, expression in enumerate(TENSOR_EXPRESSIONS)
    )
    text = f"{NUMPY_PRELUDE}@cute.jit\ndef show(t):\n    print(t.layout)\n{body}"
    scan = scan_files(tmp_path, {"k.py": text})
    process = subprocess.run([sys.executable, tmp_path / "k.py"], capture_output=True, text=True)
    dsl_layouts = parse_printed_layouts(process.stdout)
    assert len(dsl_layouts) == len(TENSOR_EXPRESSIONS), process.stderr
    for index, expected in enumerate(dsl_layouts):
        entry = scan.find_entry(f"t{index}")
        assert format_dynamic((entry.outline or entry.outcome).payload) == expected


def parse_printed_layouts(text):
    """Return the layouts printed in `text`, without annotations such as `{div=2}`."""
    return re.sub(r"\{[^}]*\}", "", text).split()


def test_script_uses_empty_argv_and_aliases_share_mutations(tmp_path):
    text = f"""{PYTHON_PRELUDE}import argparse, sys, torch
def pair(text):
    return tuple(int(x) for x in text.split(","))
parser = argparse.ArgumentParser()
parser.add_argument("--sizes", type=pair, default="8,16")
parser.add_argument("--col-major", action="store_true")
args = parser.parse_args()
x = torch.empty(*args.sizes, dtype=torch.uint8, device="cuda")
x = x.t() if args.col_major else x
first = second = from_dlpack(x.cuda())
first.element_type = cutlass.Float8E4M3FN
bits = cute.make_layout(second.element_type.width + second.element_type.is_float)
whole = cute.make_tensor(second.iterator, second.layout)
rows = int(sys.argv[1])
tiles = cute.zipped_divide(from_dlpack(torch.ones(rows, 64)).mark_layout_dynamic(), (8, 8))
x.transpose_(0, 1)
stale = cute.make_layout(x.shape)
"""
    scan = scan_files(tmp_path, {"k.py": text})
    assert (
        get_entry_texts(scan, "bits", "whole") == ["9:1", "(8,16):(16,1)"]
        and scan.find_entry("stale").error
    )
    assert scan.find_entry("tiles").text == "((8,8),(?,?)):((?,1),(?,8))"
    assert "no command-line arguments" in scan.notes[0]
    assert scan_files(tmp_path, {"k.py": text}, set={"col_major": True}).find_entry(
        "whole"
    ).text == ("(16,8):(1,16)")


def test_blackwell_helpers_match_dsl(tmp_path):
    lines = """
epilogue = utils.sm100.compute_epilogue_tile_shape(
    (128,128,64), False, utils.LayoutEnum.ROW_MAJOR, cutlass.Float16)
load = utils.sm100.get_tmem_load_op(
    (128,128,64), utils.LayoutEnum.ROW_MAJOR, cutlass.Float16, cutlass.Float32, epilogue, False)
source = load.layout_src_tv
target = load.layout_dst_tv
"""
    epilogue = """pointer = cute.arch.retrieve_tmem_ptr(cutlass.Float32, 16, None)
kept = cute.make_tensor(pointer, cute.make_layout((128, 8), stride=(65536, 1)))"""
    scan = scan_files(tmp_path, {"k.py": PYTHON_PRELUDE + lines + epilogue})
    (expected,) = run_in_dsl(
        [f"{PYTHON_PRELUDE}{lines}answer = [str(source), str(target)]"], "sm_100a"
    )
    assert get_entry_texts(scan, "source", "target") == expected
    assert scan.find_entry("kept").result.value.pointer.space == "tmem"


PROJECT_FILES = {
    "app/main.py": f"""{PYTHON_PRELUDE}
import shapes.config as config
import shapes.patch
from shapes import tiles
from shapes.base import Base
from missing import elsewhere
class Kernel(Base):
    def __init__(self):
        super().__init__()
        self.tile = tiles.square(self.side)
if unknown:
    early = tiles.square(2)
config.SIDE *= 2
made = Kernel().tile
lost = cute.make_layout(elsewhere(3))
""",
    "shapes/__init__.py": "",
    "shapes/config.py": "SIDE = 4\nif __name__ == '__main__':\n    SIDE = 5",
    "shapes/patch.py": "",
    "shapes/tiles.py": "from cutlass import cute\nfrom .base import *\n"
    "def square(n):\n    return cute.make_layout((n, n * SCALE))",
    "shapes/base.py": "from . import config\nSCALE = 3\n"
    "class Base:\n    def __init__(self):\n        self.side = config.SIDE",
}


def test_project_imports_are_resolved(tmp_path):
    scan = scan_files(tmp_path, PROJECT_FILES)
    assert get_entry_texts(scan, "early", "made") == ["(2,6):(1,2)", "(8,24):(1,8)"]
    assert scan.find_entry("lost").error and tmp_path / "shapes/tiles.py" in scan.included_files


def test_scan_output_lists_assumptions(tmp_path):
    text = f"{CPP_PRELUDE}#if __CUDA_ARCH__ >= 900\nauto L = make_layout(threadIdx.x + 1);\n#endif"
    scan_files(tmp_path, {"k.cu": text})
    command = [sys.executable, "-m", "inspector", "scan", tmp_path / "k.cu"]
    last_line = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()[-1]
    assert "thread 0 and block 0" in last_line and re.search(
        "this GPU's|no --arch or GPU", last_line
    )
    fields = json.loads(subprocess.check_output([*command, "--format", "json"]))
    assert fields["assumptions"] == ["thread 0 and block 0 are assumed"]
