// C = A B with a 4x4 tile in each thread's registers, two buffers, and A turned on its way in.
extern "C" __global__ void k(const float* A, const float* B, float* C, int depth) {
  __shared__ float4 a[2][8][8], b[2][8][8];
  int t = threadIdx.x, x = t % 8, y = t / 8;
  float sum[4][4] = {};
  for (int tile = 0; tile < depth / 8; ++tile) {
    int s = tile % 2;
    float4 own = ((const float4*)A)[I(t / 2) * (depth / 4) + I(tile * 2 + t % 2)];
#pragma unroll
    for (int at = 0; at < 4; ++at) ((float*)a[s][I(t % 2 * 4 + at) % 8])[I(t / 2)] = (&own.x)[I(at) % 4];
    b[s][I(y)][x ^ y] = ((const float4*)B)[I(tile * 8 + y) * 8 + x];
    __syncthreads();  // sync
#pragma unroll 2
    for (int step = 0; step < 8; ++step) {
      float4 left = a[s][I(step)][y], right = b[s][I(step)][I(x ^ step)];
#pragma unroll
      for (int at = 0; at < 16; ++at) sum[at / 4][at % 4] += (&left.x)[I(at / 4) % 4] * (&right.x)[at % 4];
    }
  }
#pragma unroll
  for (int at = 0; at < 4; ++at) ((float4*)C)[I(y * 4 + at) * 8 + I(x)] = {sum[at][0], sum[at][I(1) % 4], sum[at][2], sum[at][3]};
}
