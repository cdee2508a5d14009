// C = A B^T by a cluster of two. Each block multicasts half of B, A goes through registers, and C leaves by TMA.
#include <cuda.h>
__device__ void await(unsigned barrier, unsigned parity) {
  unsigned done = 0;
  for (int tries = 0; tries < 2000 && !done; ++tries)
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2, 1000; selp.u32 %0, 1, 0, p;}" : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
}

extern "C" __global__ void __cluster_dims__(2) k(const __grid_constant__ CUtensorMap A, const __grid_constant__ CUtensorMap B, const __grid_constant__ CUtensorMap C) {
  __shared__ __align__(1024) char memory[2 * 4096 + 2 * 1024 + 4096];
  __shared__ unsigned long long barriers[4];
  unsigned a = __cvta_generic_to_shared(memory), b = a + 8192, out = b + 2048, full = __cvta_generic_to_shared(barriers), empty = full + 16;
  unsigned t = threadIdx.x, lane = t % 32, rank = blockIdx.x;
  if (t < 4) asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(full + 8 * t), "r"(t < 2 ? 1 : 2) : "memory");
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  float c[8] = {};
  for (int tile = 0; tile < 3; ++tile) {
    int s = tile % 2;
    if (t == 128) {
      await(empty + 8 * s, tile / 2 % 2 ^ 1);  // sync
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 5120;" ::"r"(full + 8 * s) : "memory");
      asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(a + 4096 * s), "l"(&A), "r"(I(tile) * 32), "r"(I(rank * 64)), "r"(full + 8 * s) : "memory");
      asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], 3;" ::"r"(b + 1024 * s + 512 * (I(rank) % 2)), "l"(&B), "r"(I(tile * 4) * 8), "r"(I(rank * 8)), "r"(full + 8 * s) : "memory");
    } else if (t < 128) {
      await(full + 8 * s, tile / 2 % 2);  // sync
      for (int step = 0; step < 2; ++step) {
        unsigned x[4], row = t / 32 * 16 + I(lane % 16);
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(a + 4096 * s + row * 64 + (I(step * 2 + lane / 16) ^ I(row / 2 % 4)) % 4 * 16) : "memory");
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12, 1, 1, 1, 0;"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])
                     : "r"(x[I(0) % 4]), "r"(x[I(1) % 4]), "r"(x[2]), "r"(x[3]), "l"(2ull << 62 | 32ull << 32 | 1 << 16 | (b + 1024 * s + I(step) % 2 * 32) >> 4 & 0x3fff));
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
      }
      asm volatile("bar.sync 1, 128;" ::: "memory");  // sync
      if (t < 2) asm volatile("{.reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far];}" ::"r"(empty + 8 * s), "r"(t) : "memory");
    }
  }
  if (t < 128) {
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      unsigned row = t / 32 * 16 + I(lane / 4) + at / 2 % 2 * 8, column = at / 4 * 8 + I(lane % 4) * 2 + at % 2;
      asm volatile("st.shared.f32 [%0], %1;" ::"r"(out + row * 64 + (column / 4 ^ I(row / 2 % 4)) % 4 * 16 + I(column % 4) * 4), "f"(c[at]) : "memory");
    }
    asm volatile("fence.proxy.async;" ::: "memory");  // sync
    asm volatile("bar.sync 1, 128;" ::: "memory");  // sync
    if (t == 0) asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {0, %1}], [%2]; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::"l"(&C), "r"(I(rank) * 64), "r"(out) : "memory");
  }
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");  // sync
}
