// Sums the rows of X. One warp fetches them into two stages with bulk copies, and two warps add them.
__device__ void await(unsigned barrier, unsigned parity) {
  unsigned done = 0;
  for (int tries = 0; tries < 2000 && !done; ++tries)
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2, 1000; selp.u32 %0, 1, 0, p;}" : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
}

extern "C" __global__ void k(const float* X, float* Y, int rows) {
  __shared__ __align__(128) float stages[2][64];
  __shared__ unsigned long long barriers[4];
  unsigned full = __cvta_generic_to_shared(barriers), empty = full + 16, t = threadIdx.x;
  if (t < 4) asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(full + 8 * t), "r"(t < 2 ? 1 : 64) : "memory");
  __syncthreads();  // sync
  float sum = 0;
  for (int row = 0; row < rows; ++row) {
    int s = row % 2;
    if (t == 64) {
      await(empty + 8 * s, row / 2 % 2 ^ 1);  // sync
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 256;" ::"r"(full + 8 * s) : "memory");
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];"
                   ::"r"((unsigned)__cvta_generic_to_shared(stages[s])), "l"(X + I(row) * 64), "r"(full + 8 * s) : "memory");
    } else if (t < 64) {
      await(full + 8 * s, row / 2 % 2);  // sync
      sum += stages[s][I(t)];
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(empty + 8 * s) : "memory");
    }
  }
  if (t < 64) Y[I(t)] = sum;
}
