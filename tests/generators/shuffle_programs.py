"""Random pairs of thread-value layouts, and a program that tests their generated shuffles.

`python -m tests.generators.shuffle_programs > shuffles.cu` writes the program for nvcc. Compiled
with g++, it emulates a warp on the CPU.
"""

import math
import random

from layouts import Layout
from tests.support.evaluation import evaluate_result

FP8_MMA_SHEET = "m = make_tiled_mma(SM89_16x8x32_F32E4M3E4M3F32_TN, (4,1,1), (64,32,32))\n"
FP8_WGMMA_SHEET = "m = make_tiled_mma(SM90_64x64x32_F32E4M3E4M3_RS_TN, (1,1,1), (64,64,64))\n"
# The value that a lane passes to `__shfl_sync` depends only on that lane's registers, so the CPU
# emulation records the values in a first pass and returns them in a second.
PROGRAM_PROLOGUE = r"""
#include <cstdio>
#include <cstring>
#ifdef __CUDACC__
#define RUN(body, threads) \
  { int* mismatches; cudaMallocManaged(&mismatches, 4); *mismatches = 0; \
    body<<<1, threads>>>(mismatches); \
    printf("%d\n", cudaDeviceSynchronize() ? -1 : *mismatches); }
#else
#define __device__
#define __global__
struct { int x; } threadIdx;
unsigned sent_words[1024][4096], call_count;
unsigned __shfl_sync(unsigned mask, unsigned word, int lane) {
  sent_words[threadIdx.x][call_count] = word;
  return mask >> lane & 1 ? sent_words[threadIdx.x / 32 * 32 + lane][call_count++] : ~0u;
}
void atomicAdd(int* sum, int value) { *sum += value; }
#define RUN(body, threads) { int mismatches; for (int pass : {0, 1}) \
  for (mismatches = threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) \
    call_count = 0, body(&mismatches); \
  printf("%d\n", mismatches); }
#include <initializer_list>
#endif
"""
CASE_TEMPLATE = """
namespace case{case_index} {{
{code}
__device__ const int initial[][{source_values}] = {initial};
__device__ const int expected[][{target_values}] = {expected};
template <class T> __global__ void test(int* mismatches) {{
  T from[{source_values}] = {{}}, to[{target_values}] = {{}};
  int thread = threadIdx.x;
  for (int i = 0; i < {source_values} && thread < {source_threads}; ++i)
    from[i] = T(initial[thread][i] * 0x9e3779b97f4a7c15 >> 3);
  convert(from, to, thread);
  for (int i = 0; i < {target_values} && thread < {target_threads}; ++i)
    atomicAdd(mismatches, to[i] != T(expected[thread][i] * 0x9e3779b97f4a7c15 >> 3));
}}
}}"""


def generate_layout_pair(rng):
    """Return two thread-value layouts that permute the same modes, some of them broadcast."""
    factors = [rng.choice([2, 2, 2, 2, 3, 4]) for _ in range(rng.randint(4, 8))]
    leaves = [(extent, math.prod(factors[:index])) for index, extent in enumerate(factors)]
    leaves += [(2, 0)] * rng.choice([0, 0, 1, 2])
    rng.shuffle(leaves)
    thread_mode_count = rng.randint(2, len(leaves) - 1)
    permuted_leaves, permutation_scope = list(leaves), rng.choice([0, 1, 2, 2, 3])
    indices_by_scope = [
        [],
        range(thread_mode_count, len(leaves)),
        [0, 1, *range(thread_mode_count, len(leaves))],
        range(len(leaves)),
    ]
    indices = list(indices_by_scope[permutation_scope])
    for index, leaf in zip(
        indices,
        rng.sample([permuted_leaves[index] for index in indices], len(indices)),
        strict=True,
    ):
        permuted_leaves[index] = leaf
    if rng.random() < 0.3:
        permuted_leaves[rng.randrange(len(permuted_leaves))] = (rng.choice([2, 3]), 0)
    flat_layouts = [
        Layout(*(tuple(zip(*modes, strict=True)))) for modes in (leaves, permuted_leaves)
    ]
    return [
        Layout(
            (layout.shape[:thread_mode_count], layout.shape[thread_mode_count:]),
            (layout.stride[:thread_mode_count], layout.stride[thread_mode_count:]),
        )
        for layout in flat_layouts
    ]


def iter_conversions(random_count):
    """Yield (sheet preamble, source, target) for conversions that stay within a warp.

    The two real FP8 conversions come first, followed by `random_count` random ones.
    """
    yield from ((preamble, "m.C", "m.A") for preamble in (FP8_MMA_SHEET, FP8_WGMMA_SHEET))
    rng = random.Random(1)
    while random_count:
        source, target = generate_layout_pair(rng)
        is_small = max(source.extents[0], target.extents[0]) <= 256 and source.extents[1] <= 64
        report = is_small and evaluate_result(f"convert({source}, {target})").report
        if report and report.moves in ("registers", "lanes"):
            random_count -= 1
            yield "", str(source), str(target)


def generate_shuffle_program(random_count):
    """Return a program that prints the mismatch count of each conversion and element size.

    It tests four element sizes, on the two FP8 conversions and `random_count` random ones.
    """
    cases, run_statements = [], []
    for case_index, (preamble, source, target) in enumerate(iter_conversions(random_count)):
        source_table, target_table = (
            evaluate_result(preamble + layout_text).value.table().tolist()
            for layout_text in (source, target)
        )
        code = evaluate_result(f"{preamble}convert({source}, {target})").report.code
        initializers = [
            str(table).replace("[", "{").replace("]", "}") for table in (source_table, target_table)
        ]
        sizes = {
            "source_values": len(source_table[0]),
            "target_values": len(target_table[0]),
            "source_threads": len(source_table),
        }
        cases.append(
            CASE_TEMPLATE.format(
                case_index=case_index,
                code=code,
                initial=initializers[0],
                expected=initializers[1],
                target_threads=len(target_table),
                **sizes,
            )
        )
        thread_count = max(len(source_table), len(target_table))
        for element_type in ("char", "short", "int", "long long"):
            run_statements.append(f"RUN(case{case_index}::test<{element_type}>, {thread_count})")
    return "\n".join([PROGRAM_PROLOGUE, *cases, "int main() {", *run_statements, "}"])


if __name__ == "__main__":
    print(generate_shuffle_program(100))
