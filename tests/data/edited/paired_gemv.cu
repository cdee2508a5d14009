// y = A x in pairs of halves, with a warp for each row and a tree of shuffles.
#include <cuda_fp16.h>
extern "C" __global__ void k(const half* A, const half* X, float* Y) {
  __shared__ __align__(16) half x[384];
  int t = threadIdx.x, lane = t % 32, row = blockIdx.x * 4 + t / 32;
  for (int at = t; at < 384; at += 128) x[I(at)] = X[I(at)];
  __syncthreads();  // sync
  half2 pair = __float2half2_rn(0);
  for (int at = lane; at < 96; at += 32) {
    uint2 own = ((const uint2*)A)[I(row) * 96 + I(at)];
    pair = __hfma2(*(half2*)&own.x, ((half2*)x)[I(2 * at)], pair);
    pair = __hfma2(__lowhigh2highlow(*(half2*)&own.y), __halves2half2(x[4 * at + I(3)], x[I(4 * at + 2)]), pair);
  }
  float sum = __low2float(pair) + __high2float(pair);
  for (int step = 16; step > 0; step /= 2) sum += __shfl_down_sync(~0u, sum, I(step));
  if (lane == I(0)) Y[I(row)] = sum;
}
