// C = A B by wgmma. TMA brings A with k adjacent, and B with n adjacent, so B's descriptor transposes.
#include <cuda.h>
__device__ unsigned long long describe(unsigned at, unsigned long long swizzle, unsigned long long stride) {
  return swizzle << 62 | stride << 32 | 1 << 16 | at >> 4 & 0x3fff;
}

extern "C" __global__ void k(const __grid_constant__ CUtensorMap A, const __grid_constant__ CUtensorMap B, float* C) {
  __shared__ __align__(1024) char memory[8192 + 2048];
  __shared__ unsigned long long barrier;
  unsigned a = __cvta_generic_to_shared(memory), b = a + 8192, full = __cvta_generic_to_shared(&barrier), t = threadIdx.x, done = 0;
  if (t == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full) : "memory");
  __syncthreads();
  if (t == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 10240;" ::"r"(full) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(a), "l"(&A), "r"(I(0) * 8), "r"(I(0)), "r"(full) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(b), "l"(&B), "r"(0), "r"(I(0)), "r"(full) : "memory");
  }
  for (int tries = 0; tries < 2000 && !done; ++tries)
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0, 1000; selp.u32 %0, 1, 0, p;}" : "=r"(done) : "r"(full) : "memory");
  float c[8] = {};
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < 4; ++step)
    asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7}, %8, %9, 1, 1, 1, 0, 1;"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])
                 : "l"(describe(a + I(step) * 32, I(1) % 4, I(8) * 8)), "l"(describe(b + I(step) * 512, I(3) % 4, I(2) * 8)));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int at = 0; at < 8; ++at) {
    asm volatile("" : "+f"(c[at])::"memory");
    C[(t / 32 * 16 + I(t % 32 / 4) + at / 2 % 2 * 8) * 16 + I(at / 4) * 8 + I(t % 4) * 2 + at % 2] = c[at];
  }
}
