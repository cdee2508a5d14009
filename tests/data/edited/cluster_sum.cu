// Two blocks sum half a row each. The first then adds the second's part, through its shared memory.
#include <cooperative_groups.h>
extern "C" __global__ void __cluster_dims__(2) k(const float* X, float* Y) {
  __shared__ float lanes[64];
  __shared__ float part[2];
  auto cluster = cooperative_groups::this_cluster();
  int t = threadIdx.x, rank = cluster.block_rank(), row = blockIdx.x / 2;
  float sum = X[row * 256 + I(rank) * 128 + I(t)] + X[row * 256 + rank * 128 + I(t + 64)];
  lanes[I(t)] = sum;
  __syncwarp();  // sync
  sum += lanes[I(t ^ 16)];
  for (int step = 8; step > 0; step /= 2)
    sum += __shfl_xor_sync(~0u, sum, I(step));
  if (t % 32 == 0) part[I(t / 32)] = sum;
  cluster.sync();  // sync
  if (rank == 0 && t == 0) {
    float* other = cluster.map_shared_rank(part, 1);
    Y[I(row)] = part[I(0)] + part[I(1)] + other[I(0)] + other[I(1)];
  }
  cluster.sync();  // sync
}
