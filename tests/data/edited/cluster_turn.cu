// Y = X^T by two blocks. movmatrix turns each 8x8, st.async sends it to its block, and a bulk copy stores that half.
extern "C" __global__ void __cluster_dims__(2) k(const unsigned* X, unsigned* Y) {
  __shared__ __align__(16) unsigned turned[16][16];
  __shared__ unsigned long long barrier;
  unsigned full = __cvta_generic_to_shared(&barrier), t = threadIdx.x, lane = t % 32, warp = t / 32, rank = blockIdx.x, done = 0;
  if (t == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full) : "memory");
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  if (t == 0) asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 1024;" ::"r"(full) : "memory");
#pragma unroll
  for (int tile = 0; tile < 4; ++tile) {
    unsigned word = X[(rank * 16 + I(warp) * 8 + I(lane / 4)) * 16 + I(tile) * 4 + I(lane % 4)];
    word = __shfl_sync(~0u, __shfl_xor_sync(~0u, word, 5), I(lane ^ 5));
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
    asm volatile("{.reg .b32 far, gate; mapa.shared::cluster.u32 far, %0, %2; mapa.shared::cluster.u32 gate, %1, %2; st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [far], %3, [gate];}"
                 ::"r"((unsigned)__cvta_generic_to_shared(&turned[I(tile % 2 * 8 + lane / 4) % 16][I(rank * 2 + warp) % 4 * 4 + I(lane) % 4])), "r"(full), "r"(tile / 2), "r"(word) : "memory");
  }
  for (int tries = 0; tries < 2000 && !done; ++tries) asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0, 1000; selp.u32 %0, 1, 0, p;}" : "=r"(done) : "r"(full) : "memory");  // sync
  asm volatile("fence.proxy.async;" ::: "memory");
  if (t < 16) asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 64; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::"l"(Y + I(rank * 16 + t) * 16), "r"((unsigned)__cvta_generic_to_shared(turned[I(t)])) : "memory");
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
