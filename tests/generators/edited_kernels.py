"""Test kernels with seeded mutations, and a recorder of their behaviour on a GPU.

On a Hopper GPU, `python -m tests.generators.edited_kernels KIND SEED [KERNEL...]` records one KIND
of mutation: `races` (racecheck's hazards) or `indices` (the incorrect output elements). The KIND
`occupancy` records threads, shared bytes, registers and resident blocks per SM.
`tests.benchmarks.edited_kernels` compares the audit's findings with such records.

This module imports nothing from the product. Every wait in these kernels is bounded.
"""

import base64
import ctypes
import json
import random
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

KERNEL_DIRECTORY = Path(__file__).parents[1] / "data" / "edited"
_NUMPY_DTYPES = {"f16": np.float16, "f32": np.float32, "i8": np.int8, "i32": np.int32}


class TensorOperand(NamedTuple):
    """A row-major tensor argument, passed as a tensor map if it has a `box` (innermost first)."""

    name: str
    dtype: str
    shape: tuple
    box: tuple = ()
    swizzle: int = 0

    @property
    def strides(self):
        """The byte strides, innermost first, without that of the contiguous dimension."""
        return np.empty(self.shape, _NUMPY_DTYPES[self.dtype]).strides[-2::-1]

    def __str__(self):
        if not self.box:
            return f"{self.name}={self.dtype}{[*self.shape]}"
        sizes = f"dims={self.shape[::-1]}, strides={self.strides}, box={self.box}"
        return f"{self.name}=tensor_map({self.dtype}, {sizes}, swizzle={self.swizzle})"


class KernelSpec(NamedTuple):
    """A kernel's launch and expected result: its last tensor is `einsum` of the other tensors."""

    grid: tuple
    block: tuple
    parameters: tuple
    claim: str
    einsum: str
    output_fill_byte: int = 0x7F  # initial value of each output byte


def _make_gemm_operands(dtype, m, n, k):
    return (
        TensorOperand("A", dtype, (m, k)),
        TensorOperand("B", dtype, (k, n)),
        TensorOperand("C", dtype, (m, n)),
    )


_GEMM_CLAIM_AND_EINSUM = "C[m,n] = A[m,k] * B[k,n]", "mk,kn->mn"
_TENSOR_MAP_INPUTS = (
    TensorOperand("A", "f16", (64, 56), (64, 64), 128),
    TensorOperand("B", "f16", (56, 16), (16, 64), 32),
)
_TRANSPOSE_OPERANDS = TensorOperand("X", "f16", (32, 64)), TensorOperand("Y", "f16", (64, 32))
_ROW_SUM_OPERANDS = TensorOperand("X", "f32", (4, 256)), TensorOperand("Y", "f32", (4,))
_COLUMN_SUM_OPERANDS = TensorOperand("X", "f32", (6, 64)), TensorOperand("Y", "f32", (64,)), 6
_MULTICAST_OPERANDS = (
    TensorOperand("A", "f16", (120, 88), (32, 64), 64),
    TensorOperand("B", "f16", (16, 88), (32, 8), 64),
    TensorOperand("C", "f32", (120, 16), (16, 64), 64),
)
_INT8_INPUTS = _make_gemm_operands("i8", 16, 8, 64)[:2]
_SQUARE_OPERANDS = TensorOperand("X", "f16", (32, 32)), TensorOperand("Y", "f16", (32, 32))
_GEMV_OPERANDS = (
    TensorOperand("A", "f16", (8, 384)),
    TensorOperand("X", "f16", (384,)),
    TensorOperand("Y", "f32", (8,)),
)
KERNELS = {
    "scalar_gemm": KernelSpec(
        (2, 2),
        (16, 16),
        (*_make_gemm_operands("f32", 20, 30, 40), 20, 30, 40),
        *_GEMM_CLAIM_AND_EINSUM,
    ),
    "prmt_transpose": KernelSpec((2,), (256,), _TRANSPOSE_OPERANDS, "Y[i,j] = X[j,i]", "ji->ij"),
    "cluster_sum": KernelSpec((8,), (64,), _ROW_SUM_OPERANDS, "Y[r] = X[r,c]", "rc->r"),
    "bulk_stages": KernelSpec((1,), (96,), _COLUMN_SUM_OPERANDS, "Y[c] = X[r,c]", "rc->c"),
    "warp_mma": KernelSpec(
        (1,), (64,), _make_gemm_operands("f16", 32, 16, 64), *_GEMM_CLAIM_AND_EINSUM
    ),
    "warpgroup_mma": KernelSpec(
        (1,),
        (128,),
        (*_TENSOR_MAP_INPUTS, TensorOperand("C", "f32", (64, 16))),
        *_GEMM_CLAIM_AND_EINSUM,
    ),
    "multicast_gemm": KernelSpec(
        (2,), (160,), _MULTICAST_OPERANDS, "C[m,n] = A[m,k] * B[n,k]", "mk,nk->mn"
    ),
    "split_k": KernelSpec(
        (3,),
        (32,),
        (*_make_gemm_operands("f32", 16, 8, 84), 84),
        *_GEMM_CLAIM_AND_EINSUM,
        output_fill_byte=0,
    ),
    "byte_mma": KernelSpec(
        (1,), (32,), (*_INT8_INPUTS, TensorOperand("C", "i32", (16, 8))), *_GEMM_CLAIM_AND_EINSUM
    ),
    "cluster_turn": KernelSpec((2,), (64,), _SQUARE_OPERANDS, "Y[i,j] = X[j,i]", "ji->ij"),
    "paired_gemv": KernelSpec((2,), (128,), _GEMV_OPERANDS, "Y[r] = A[r,c] * X[c]", "rc,c->r"),
    "register_tile": KernelSpec(
        (1,), (64,), (*_make_gemm_operands("f32", 32, 32, 24), 24), *_GEMM_CLAIM_AND_EINSUM
    ),
}
_INDEX_MUTATIONS = (
    "({} ^ 1)",
    "({} ^ 2)",
    "({} ^ 3)",
    "({} ^ 4)",
    "({} & ~1)",
    "({} | 2)",
    "({} / 2)",
)
_INDEX_MARKER = re.compile(r"\bI\(((?:[^()]|\([^()]*\))*)\)")


def build_edited_source(case):
    """Return the CUDA source of `case["kernel"]` with the mutations of `case` applied.

    `case["edits"]` maps the ordinal of an `I()` marker to a template for its index expression.
    `case["without"]` is the number of a line to blank.
    """
    text, edits, marker_indices = (
        (KERNEL_DIRECTORY / f"{case['kernel']}.cu").read_text(),
        case.get("edits", {}),
        iter(range(99)),
    )
    text = _INDEX_MARKER.sub(
        lambda match: edits.get(str(next(marker_indices)), "{}").format(f"({match[1]})"), text
    )
    lines = [
        "" if line_number == case.get("without") else line
        for line_number, line in enumerate(text.split("\n"), 1)
    ]
    return "\n".join(lines)


def find_edited_lines(case):
    """Return the line numbers of the `I()` markers that `case` edits, or of all without "edits"."""
    lines = (KERNEL_DIRECTORY / f"{case['kernel']}.cu").read_text().split("\n")
    marker_lines = [
        line_number
        for line_number, line in enumerate(lines, 1)
        for _ in _INDEX_MARKER.finditer(line)
    ]
    return (
        [marker_lines[int(marker_index)] for marker_index in case["edits"]]
        if "edits" in case
        else marker_lines
    )


def _iter_race_cases(_):
    """Yield each kernel unchanged, and then once without each of its `// sync` lines."""
    for name in KERNELS:
        lines = (KERNEL_DIRECTORY / f"{name}.cu").read_text().split("\n")
        yield {"kernel": name}
        yield from (
            {"kernel": name, "without": line_number}
            for line_number, line in enumerate(lines, 1)
            if "// sync" in line
        )


def _iter_index_cases(rng):
    """Yield each kernel unchanged, and then with one or two random index expressions mutated."""
    for name in KERNELS:
        marker_count = len(find_edited_lines({"kernel": name}))
        yield {"kernel": name, "edits": {}}
        for _ in range(20 if marker_count < 5 else 90):
            marker_indices = rng.sample(range(marker_count), rng.choice([1, 1, 2]))
            mutation = rng.choice(_INDEX_MUTATIONS)  # two identical mutations often cancel
            yield {"kernel": name, "edits": {str(index): mutation for index in marker_indices}}


def check_cuda(result):
    """Return the last item of a CUDA driver call's `result`, or raise if its status is an error."""
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[-1]


def _launch_kernel(case, cubin, seed):
    """Run `cubin` on random inputs, and return the input arrays followed by the output array.

    The inputs of arithmetic kernels are small integers, so that no sum is rounded.
    """
    from cuda.bindings import driver as cuda

    check_cuda(cuda.cuInit(0))
    check_cuda(cuda.cuCtxSetCurrent(check_cuda(cuda.cuDevicePrimaryCtxRetain(0))))
    kernel, rng = KERNELS[case["kernel"]], np.random.default_rng(seed)
    function = check_cuda(
        cuda.cuModuleGetFunction(check_cuda(cuda.cuModuleLoad(cubin.encode())), b"k")
    )
    operands = [
        parameter for parameter in kernel.parameters if isinstance(parameter, TensorOperand)
    ]
    arrays, arguments, argument_types = [], [], []
    for parameter in kernel.parameters:
        if isinstance(parameter, int):
            arguments.append(parameter), argument_types.append(ctypes.c_int)
            continue
        array = rng.integers(-5, 6, parameter.shape).astype(_NUMPY_DTYPES[parameter.dtype])
        if len(operands) == 2 and parameter.dtype == "f16":  # a copy must preserve every bit
            array = rng.integers(1, 0x7BFF, parameter.shape).astype(np.uint16).view(np.float16)
        if parameter is operands[-1]:
            array.view(np.uint8).fill(kernel.output_fill_byte)
        arrays.append(array)
        address = check_cuda(cuda.cuMemAlloc(array.nbytes))
        check_cuda(cuda.cuMemcpyHtoD(address, arrays[-1], array.nbytes))
        arguments.append(
            check_cuda(encode_tensor_map(cuda, parameter, address))
            if parameter.box
            else int(address)
        )
        argument_types.append(None if parameter.box else ctypes.c_void_p)
    dimensions = (*kernel.grid, 1, 1)[:3] + (*kernel.block, 1, 1)[:3]
    check_cuda(
        cuda.cuLaunchKernel(
            function, *dimensions, 0, 0, (tuple(arguments), tuple(argument_types)), 0
        )
    )
    check_cuda(cuda.cuMemcpyDtoH(arrays[-1], address, array.nbytes))
    return arrays


def encode_tensor_map(cuda, operand, address):
    """Return the result of `cuTensorMapEncodeTiled` for `operand` at the device `address`."""
    swizzle = cuda.CUtensorMapSwizzle([0, 32, 64, 128].index(operand.swizzle))
    geometry = (
        [*map(cuda.cuuint64_t, operand.shape[::-1])],
        [*map(cuda.cuuint64_t, operand.strides or (0,))],
        [*map(cuda.cuuint32_t, operand.box)],
        [cuda.cuuint32_t(1)] * len(operand.box),
    )
    l2_and_fill_modes = cuda.CUtensorMapL2promotion(0), cuda.CUtensorMapFloatOOBfill(0)
    dtype = cuda.CUtensorMapDataType({"f16": 6, "f32": 7}[operand.dtype])
    interleave = cuda.CUtensorMapInterleave(0)
    return cuda.cuTensorMapEncodeTiled(
        dtype, len(operand.box), int(address), *geometry, interleave, swizzle, *l2_and_fill_modes
    )


def _compute_mismatch_mask(case, cubin):
    """Return a base64 bit mask of the output elements that differ from the einsum.

    Index mutations run on 12 inputs, since an incorrect sum can match on one by coincidence.
    """
    mismatch_mask = False
    for seed in range(12 if "edits" in case else 1):
        *inputs, output = _launch_kernel(case, cubin, seed)
        mismatch_mask |= output != np.einsum(
            KERNELS[case["kernel"]].einsum, *(array.astype(float) for array in inputs)
        )
    return base64.b64encode(np.packbits(mismatch_mask)).decode()


_COMMAND_PREFIXES = {"races": ["compute-sanitizer", "--tool", "racecheck"], "indices": []}


def _record_case(kind, case):
    """Compile `case`, run it in a subprocess, and return it with the observed result added."""
    with tempfile.TemporaryDirectory() as directory:
        source, cubin = Path(directory, "k.cu"), f"{directory}/k.cubin"
        source.write_text(build_edited_source(case))
        subprocess.run(
            ["nvcc", "-cubin", "-w", "-lineinfo", "-arch=sm_90a", source, "-o", cubin], check=True
        )
        command = [
            sys.executable,
            "-m",
            "tests.generators.edited_kernels",
            "run",
            json.dumps(case),
            cubin,
        ]
        process = subprocess.run(
            [*_COMMAND_PREFIXES[kind], *command],
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
    if kind != "indices" or process.returncode:
        print(case, process.stdout, process.stderr, file=sys.stderr)
    if kind == "races":
        lines = re.findall(r"access at .* in k\.cu:(\d+)", process.stdout)
        return case | {"hazards": sorted({*map(int, lines)})}
    return case | {"wrong": None if process.returncode else process.stdout.strip()}


_HIGH_REGISTER_KERNEL = """extern "C" __global__ void k(float* p) {
__shared__ float s[100]; float x[240];
_Pragma("unroll") for (int i = 0; i < 240; ++i) x[i] = p[i * threadIdx.x];
s[threadIdx.x % 100] = x[0]; __syncthreads();
_Pragma("unroll") for (int i = 0; i < 240; ++i) p[i] = x[i] * s[i % 100] + x[239 - i]; }"""


def _iter_occupancies(rng):
    """Yield [threads, shared bytes, registers, blocks per SM] from the driver's occupancy API.

    No kernel is launched.
    """
    from cuda.bindings import driver as cuda

    cuda.cuInit(0)
    cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(0)[1])
    for max_registers in (24, 32, 41, 56, 70, 96, 129, 168, 255):
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "k.cu").write_text(_HIGH_REGISTER_KERNEL)
            subprocess.run(
                ["nvcc", "-cubin", "-arch=sm_90a", f"-maxrregcount={max_registers}", "k.cu"],
                cwd=directory,
                check=True,
            )
            kernel = cuda.cuModuleGetFunction(
                cuda.cuModuleLoad(f"{directory}/k.cubin".encode())[1], b"k"
            )[1]
        static_bytes, register_count = (
            cuda.cuFuncGetAttribute(cuda.CUfunction_attribute(attribute), kernel)[1]
            for attribute in (1, 4)
        )
        cuda.cuFuncSetAttribute(kernel, cuda.CUfunction_attribute(8), (227 << 10) - static_bytes)
        for _ in range(40):
            thread_count, dynamic_bytes = (
                rng.randint(1, rng.choice([128, 1024])),
                rng.randrange(rng.choice([1, 20_000, 230_000])),
            )
            block_count = cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                kernel, thread_count, dynamic_bytes
            )[1]
            yield [thread_count, static_bytes + dynamic_bytes, register_count, block_count]


def main(kind, seed, *kernel_names):
    if kind == "occupancy":
        print(*map(json.dumps, _iter_occupancies(random.Random(seed))), sep="\n")
        return
    iter_cases = {"races": _iter_race_cases, "indices": _iter_index_cases}[kind]
    selected_cases = (
        case
        for case in iter_cases(random.Random(seed))
        if case["kernel"] in (kernel_names or KERNELS)
    )
    unique_cases = {json.dumps(case): case for case in selected_cases}
    with ThreadPoolExecutor(10) as pool:
        for record in pool.map(lambda case: _record_case(kind, case), unique_cases.values()):
            print(json.dumps(record), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "run":
        print(_compute_mismatch_mask(json.loads(sys.argv[2]), sys.argv[3]))
    else:
        main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
