"""Measure how much real source the frontend evaluates without flags, and check the results.

`python -m tests.tools.scan_corpus [cpp|python]` reads $CUTLASS and $FLASH_ATTENTION. The expected
C++ layouts are the types that nvcc deduces. The expected Python layouts come from the DSL's trace
of the script.
"""

import ast
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from pycxxfilt import demangle

import layouts
from tests.tools.audit_corpus import infer_architecture

CUTLASS_ROOT, FLASH_ATTENTION_ROOT = (
    Path(os.environ.get(variable, "")) for variable in ("CUTLASS", "FLASH_ATTENTION")
)
FLASH_TRAITS = "Flash_fwd_kernel_traits<128,128,64,4,false,false,cutlass::half_t>"
FLASH_FORWARD_INSTANCE = (
    f"compute_attn_1rowblock<{FLASH_TRAITS},false,true,false,false,false,true,false,false>"
)
PHILOX_STUB = """namespace at { struct PhiloxCudaState { unsigned long long seed, offset; }; }
namespace at::cuda::philox {
__device__ inline auto unpack(PhiloxCudaState x) { return std::tuple(x.seed, x.offset); } }
"""
TYPE_PROBE_HEADER = """#include <cute/tensor.hpp>
template <int, class, class> __device__ int probed;
template <int N, class S, class D> __host__ __device__ void probe_type(cute::Layout<S, D>) {
  int* volatile reference = &probed<N, S, D>; }
template <int N, class A, class O, class B> __host__ __device__
void probe_type(cute::ComposedLayout<A, O, B> x) { probe_type<N>(x.layout_b()); }
template <int N, class E, class L> __host__ __device__
void probe_type(cute::Tensor<E, L> const& x) { probe_type<N>(x.layout()); }
"""


def _normalize_layout_text(text):
    """Strip the swizzle, the offset, doubled parentheses and the constraints on each `?`."""
    text, substitution_count = re.sub(r"\{[^}]*\}", "", text.rpartition(" o ")[2]), 1
    while substitution_count:
        text, substitution_count = re.subn(r"\((\([^()]*\))\)", r"\1", text)
    return text


def _compute_mode_sizes(text):
    """Return the size of each top-level mode of the layout `text`, or 0 for a dynamic one."""
    shape = ast.literal_eval(_normalize_layout_text(text).partition(":")[0].replace("?", "0"))
    return [math.prod(map(int, re.findall(r"\d+", str(mode)))) for mode in shape]


def is_consistent(actual, expected):
    """Return whether the layout text `actual` matches the compiler's `expected`.

    A number in `actual` matches a `?` in `expected`, but not the reverse. C++ represents a thread's
    partition of a swizzled tile with dynamic strides instead of the swizzle, so only the mode sizes
    are compared in that case.
    """
    if re.fullmatch(
        re.escape(_normalize_layout_text(expected)).replace(r"\?", r"(\?|-?\d+)"),
        _normalize_layout_text(actual),
    ):
        return True
    return (
        "Sw<" in actual
        and "?" in expected
        and _compute_mode_sizes(actual) == _compute_mode_sizes(expected)
    )


def _format_cute_type(text):
    """Convert the demangled CuTe tuple types in `text` to CuTe's printed notation."""
    text = re.sub(r"cute::C<(?:\([\w ]+\))?(-?\d+)\w*>", r"\1", text)
    text = re.sub(r"(unsigned )?(int|long( long)?)", "?", text).replace(" ", "")
    for _ in range(3):
        text = re.sub(
            r"cute::ScaledBasis<([^<>]*)>",
            lambda match: "@".join([(parts := match[1].split(","))[0], *parts[:0:-1]]),
            text,
        )
    return text.replace("cute::tuple<", "(").replace(">", ")")


def _read_text_or_empty(*path_parts):
    return Path(*path_parts).read_text() if Path(*path_parts).exists() else ""


def _compile_layouts(file, entries, arch, entry_kernel):
    """Return, for each of `entries`, the set of layouts that nvcc deduces for that variable."""
    lines = file.read_text().split("\n")
    for entry_index, entry in enumerate(entries):
        last_line = next(
            index
            for index in range(entry.line - 1, len(lines))
            if ";" in lines[index].split("//")[0]
        )
        code, _, _ = lines[last_line].partition("//")
        lines[last_line] = f"{code} probe_type<{entry_index}>({entry.name.rpartition('::')[2]});"
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(file.parent, directory, dirs_exist_ok=True)
        Path(directory, file.name).write_text("\n".join(lines))
        Path(directory, "philox_unpack.cuh").write_text(PHILOX_STUB)
        Path(directory, "flash.h").write_text(
            re.sub("#include <ATen.*", "", _read_text_or_empty(directory, "flash.h"))
        )
        Path(directory, "all.cu").write_text(
            f'{TYPE_PROBE_HEADER}#include "{file.name}"\n{entry_kernel}'
        )
        includes = [
            f"-I{CUTLASS_ROOT / subdirectory}" for subdirectory in ("include", "tools/util/include")
        ]
        flags = ["-ptx", "-w", "-rdc=true", "--expt-relaxed-constexpr", f"-arch={arch}", *includes]
        subprocess.run(["nvcc", *flags, "all.cu"], cwd=directory, check=True)
        symbols = {*re.findall(r"_Z6probedI\w+", Path(directory, "all.ptx").read_text())}
    layouts_by_entry = [set() for _ in entries]
    for text in (_format_cute_type(demangle(symbol).partition("<")[2][:-1]) for symbol in symbols):
        entry_index, _, shape_and_stride = text.partition(",")
        comma_index = next(
            index
            for index, character in enumerate(shape_and_stride)
            if character == ","
            and shape_and_stride[:index].count("(") == shape_and_stride[:index].count(")")
        )
        layouts_by_entry[int(entry_index)].add(
            f"{shape_and_stride[:comma_index]}:{shape_and_stride[comma_index + 1 :]}"
        )
    return layouts_by_entry


FLASH_ENTRY_KERNEL = f"""#include "flash.h"
__global__ void k(flash::Flash_fwd_params p) {{ flash::{FLASH_FORWARD_INSTANCE}(p, 0, 0, 0); }}"""


def scan_cpp_file(file):
    """Return the scanned values of `file`, and (value, nvcc's layouts) for the comparable ones."""
    is_flash = file.suffix == ".h"
    arch = "sm_100a" if "sm100" in file.name else "sm_90a" if "sm90" in file.name else "sm_80"
    values = layouts.scan(
        file, arch=arch, instance=FLASH_FORWARD_INSTANCE if is_flash else None
    ).values
    lines = file.read_text().split("\n")
    entries = [
        entry
        for entry in values
        if entry.layout
        and entry.kind in ("layout", "tensor")
        and entry.file == str(file)
        and re.match(
            rf"\s*(auto|Tensor|Layout)\b[^=]*\b{entry.name.rpartition('::')[2]}\b",
            lines[entry.line - 1],
        )
    ]
    expected_sets = _compile_layouts(file, entries, arch, FLASH_ENTRY_KERNEL if is_flash else "")
    return values, [
        (entry, expected)
        for entry, expected in zip(entries, expected_sets, strict=True)
        if expected
    ]


def scan_python_file(file):
    """Return the scanned values of `file`, and (value, traced layouts) for the comparable ones."""
    arch = infer_architecture(file)
    values = layouts.scan(file, arch=arch).values
    traced_layouts = {}
    for kernel in layouts.audit(
        file, arch=arch, python=os.environ.get("AUDIT_PYTHON"), quiet=True, blocks="0"
    ).kernels:
        for traced_value in (
            value
            for value in kernel.values
            if value.file == str(file) and value.kind in ("layout", "tensor")
        ):
            text = (traced_value.pattern or str(traced_value.layout)).rpartition(" o ")[2]
            traced_layouts.setdefault(
                (traced_value.line, traced_value.name.rpartition(".")[2]), set()
            ).add(text)
    pairs = (
        (value, traced_layouts.get((value.line, value.name.rpartition(".")[2])))
        for value in values
        if value.layout
    )
    return values, [(value, expected) for value, expected in pairs if expected]


def compare_file(file):
    """Print and return the counts of evaluated, total, compared and mismatched values of `file`."""
    values, compared = (scan_python_file if file.suffix == ".py" else scan_cpp_file)(file)
    mismatches = [
        f"  {value.line}: {value.name} is {value.layout}, not {' or '.join(expected)}"
        for value, expected in compared
        if not any(is_consistent(str(value.layout), layout_text) for layout_text in expected)
    ]
    counts = sum(not value.error for value in values), len(values), len(compared), len(mismatches)
    print(file.name, *counts, *(f"\n{mismatch}" for mismatch in mismatches), flush=True)
    return counts


def main(language="cpp python", path_filter=""):
    examples = CUTLASS_ROOT / "examples"
    groups = {
        "cpp: CuTe's tutorials": sorted(examples.glob("cute/tutorial/**/*.cu")),
        "cpp: flash-attention's forward": [
            FLASH_ATTENTION_ROOT / "csrc/flash_attn/src/flash_fwd_kernel.h"
        ],
        "python: the DSL's dense GEMMs": sorted(
            examples.glob("python/CuTeDSL/cute/*[erl]/kernel/dense_gemm/*gemm.py")
        ),
    }
    print("file, evaluated, values, compared, mismatched")
    for title, files in (
        group for group in groups.items() if group[0].partition(":")[0] in language
    ):
        with ProcessPoolExecutor() as pool:
            rows = [*pool.map(compare_file, (file for file in files if path_filter in str(file)))]
        print(title, *map(sum, zip(*rows, strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
