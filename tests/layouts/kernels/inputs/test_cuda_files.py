"""Tests that a .cu file is audited with the launch in its own host code."""

import pytest

import layouts
from layouts.kernels.toolchain import nvcc
from tests.oracles.cpp import CPP_SKIP_REASON, CUTLASS_INCLUDE
from tests.support.evaluation import needs_nvcc

pytestmark = needs_nvcc
CUDA_SOURCE = """#include "tile.h"
#include <cstdio>
struct Sizes { char tag; long pitch; int rows; };
template <class T, int N> __global__ void scale(T const* in, T* out, Sizes sizes, float beta) {
  extern __shared__ char raw[];
  T* tile = reinterpret_cast<T*>(raw);
  int at = blockIdx.x * sizes.pitch + threadIdx.x;
  tile[threadIdx.x] = in[at];
  __syncthreads();
  out[at] = beta == 0 ? tile[threadIdx.x ^ 1] : tile[threadIdx.x] + beta * out[at];
}
__global__ void never(int* p) { *p = 1; }
void narrow(float* in, float* out, int rows) {
  scale<float, kWidth><<<rows, kWidth, kWidth * sizeof(float)>>>(in, out, Sizes{0,kWidth,rows},0.f);
}
void wide(float* in, float* out, int rows) {
  scale<float, 2 * kWidth><<<rows, 2 * kWidth, 64>>>(in, out, Sizes{0, 2 * kWidth, rows}, 1.f);
}
int main(int argc, char** argv) {
  int rows = atoi(argv[1]), spare = atoi(argv[2]);
  float *in, *out;
  cudaMalloc(&in, rows * kWidth * sizeof(float));
  cudaMalloc((void**)&out, (rows * kWidth + spare) * sizeof(float));
  narrow(in, out, rows);
  wide(in, out, rows);
}
"""


@pytest.fixture
def compilations(monkeypatch):
    """Return a list that gains one entry for each compiler invocation."""
    calls, original_run = [], nvcc._compile_uncached
    monkeypatch.setattr(
        nvcc, "_compile_uncached", lambda *arguments: calls.append(1) or original_run(*arguments)
    )
    return calls


def write_sources(directory, width=32):
    """Write k.cu and a header that sets kWidth to `width`; return the path of k.cu."""
    (directory / "tile.h").write_text(f"constexpr int kWidth = {width};")
    (directory / "k.cu").write_text(CUDA_SOURCE)
    return directory / "k.cu"


def test_launch_arguments_and_allocations_come_from_source(tmp_path, compilations):
    file, sizes = write_sources(tmp_path), {"rows": 3, "spare": 0}
    with pytest.raises(layouts.LayoutError, match="line 14, 17 needs rows"):
        layouts.audit(file)
    assert not compilations
    audit = layouts.audit(file, set=sizes, instance="narrow", expect="out[i] = in[i ^ 1]")
    (kernel,) = audit.kernels
    assert (kernel.grid[0], kernel.block[0], kernel.dynamic_shared) == (3, 32, 128)
    assert (kernel.complete, kernel.sectors, kernel.findings) == (True, 8, ())
    assert {*kernel.checks.values(), audit.claims[0].status} == {"passed"}

    (undersized_kernel,) = layouts.audit(file, set=sizes | {"spare": -1}, instance="narrow").kernels
    assert [(finding.code, finding.line) for finding in undersized_kernel.findings] == [
        ("out-of-bounds", 10)
    ]
    (wide_kernel,) = layouts.audit(file, set=sizes, instance="wide").kernels
    assert "Li64E" in wide_kernel.symbol and wide_kernel.checks["out-of-bounds"] == "failed"
    assert len(compilations) == 1

    assert layouts.audit(write_sources(tmp_path, 64), set=sizes).kernels[0].block[0] == 64
    layouts.audit(file, ["-DUNUSED"], set=sizes)
    assert len(compilations) == 3


def test_file_without_launch_requires_block_before_compiling(tmp_path, compilations):
    (tmp_path / "k.cu").write_text("__global__ void k(int* p) { p[threadIdx.x] = 1; }")
    with pytest.raises(layouts.LayoutError, match="--block"):
        layouts.audit(tmp_path / "k.cu")
    assert not compilations and layouts.audit(tmp_path / "k.cu", block=32).kernels[0].sectors == 4


CUTE_SOURCE = """#include <cute/tensor.hpp>
using namespace cute;
template <class From, class Shape, class Stride>
__global__ void turn(From X, Shape shape, Stride stride, float* Y) {
  Tensor mY = make_tensor(make_gmem_ptr(Y), shape, stride);
  for (int j = 0; j < size<1>(shape); ++j) mY(threadIdx.x, j) = X(j, threadIdx.x);
}
void run(float const* x, float* y, int m, int64_t pitch) {
  Tensor X = make_tensor(make_gmem_ptr(x), make_shape(_4{}, m), make_stride(pitch, 1));
  turn<<<1, m>>>(X, make_shape(m, 4), make_stride(_1{}, pitch), y);
}
"""


@pytest.mark.skipif(bool(CPP_SKIP_REASON), reason=CPP_SKIP_REASON)
def test_cute_argument_packing_matches_compiler(tmp_path):
    (tmp_path / "k.cu").write_text(CUTE_SOURCE)
    overrides = {"m": 32, "pitch": 40}
    audit = layouts.audit(
        tmp_path / "k.cu", [f"-I{CUTLASS_INCLUDE}"], set=overrides, expect="Y[i,j] = X[j,i]"
    )
    assert (audit.claims[0].status, audit.claims[0].cells) == ("passed", 128)
    assert {*audit.kernels[0].checks.values()} == {"passed"} and audit.kernels[0].sectors == 32
