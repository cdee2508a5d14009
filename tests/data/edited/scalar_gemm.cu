// C = A B in 16x16 tiles, for any sizes.
extern "C" __global__ void k(const float* A, const float* B, float* C, int rows, int columns, int depth) {
  __shared__ float a[16][17];
  __shared__ float b[16][16];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
  float sum = 0;
  for (int base = 0; base < depth; base += 16) {
    a[I(y)][I(x)] = row < rows && base + x < depth ? A[row * depth + base + I(x)] : 0;
    b[I(y)][I(x)] = column < columns && base + y < depth ? B[(base + I(y)) * columns + column] : 0;
    __syncthreads();  // sync
    for (int step = 0; step < 16; ++step)
      sum += a[I(y)][I(step)] * b[I(step)][I(x)];
    __syncthreads();  // sync
  }
  if (row < rows && column < columns) C[row * columns + column] = sum;
}
