// Transposes 16-bit elements in pairs: each thread turns a 2x2 block in its registers.
extern "C" __global__ void k(const unsigned* X, unsigned* Y) {
  __shared__ unsigned tile[32][17];
  int x = threadIdx.x % 16, y = threadIdx.x / 16, left = blockIdx.x * 16;
  unsigned upper = X[I(2 * y) * 32 + left + I(x)];
  unsigned lower = X[I(2 * y + 1) * 32 + left + I(x)];
  tile[I(2 * x)][I(y)] = __byte_perm(upper, lower, I(0x5410));
  tile[I(2 * x + 1)][I(y)] = __byte_perm(upper, lower, I(0x7632));
  __syncthreads();  // sync
  for (int row = y; row < 32; row += 16)
    Y[(2 * left + row) * 16 + x] = tile[I(row)][I(x)];
}
