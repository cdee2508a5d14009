// C = A B by two warps, with B transposed by ldmatrix, and C leaving through stmatrix.
#include <cuda_fp16.h>
#define SHARED(x) (unsigned)__cvta_generic_to_shared(&(x))
extern "C" __global__ void k(const half* A, const half* B, half* C) {
  __shared__ __align__(16) half a[32][40];
  __shared__ __align__(16) half b[32][16];
  __shared__ __align__(16) half c[32][16];
  int t = threadIdx.x, lane = t % 32, warp = t / 32;
  float sum[2][4] = {};
  for (int base = 0; base < 64; base += 32) {
    for (int at = t; at < 128; at += 64)
      asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(SHARED(a[I(at / 4)][I(at % 4) * 8])), "l"(A + at / 4 * 64 + base + I(at % 4) * 8) : "memory");
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(SHARED(b[I(t / 2)][I(t % 2) * 8])), "l"(B + (base + I(t / 2)) * 16 + t % 2 * 8) : "memory");
    asm volatile("cp.async.wait_all;" ::: "memory");  // sync
    __syncthreads();  // sync
    for (int step = 0; step < 2; ++step) {
      unsigned x[4], y[4];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(SHARED(a[warp * 16 + I(lane % 16)][I(step * 2 + lane / 16) * 8])) : "memory");
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(y[0]), "=r"(y[1]), "=r"(y[2]), "=r"(y[3]) : "r"(SHARED(b[I(step * 16 + lane % 16)][I(lane / 16) * 8])) : "memory");
#pragma unroll
      for (int n = 0; n < 2; ++n)
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                     : "+f"(sum[n][0]), "+f"(sum[n][1]), "+f"(sum[n][2]), "+f"(sum[n][3])
                     : "r"(x[I(0) % 4]), "r"(x[I(1) % 4]), "r"(x[2]), "r"(x[3]), "r"(y[I(2 * n) % 4]), "r"(y[2 * n + 1]));
    }
    __syncthreads();  // sync
  }
  half2 pairs[4];
#pragma unroll
  for (int at = 0; at < 4; ++at) pairs[at] = __floats2half2_rn(sum[at / 2][I(at % 2 * 2) % 4], sum[at / 2][at % 2 * 2 + 1]);
  unsigned* words = (unsigned*)pairs;
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(SHARED(c[warp * 16 + I(lane % 16)][I(lane / 16) * 8])), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
  __syncthreads();  // sync
  ((uint4*)C)[t % 32 * 2 + t / 32] = *(uint4*)&c[I(t % 32)][I(t / 32) * 8];
}
