// Kernels for the audit. tests/cases/h100-kernels.json has what Nsight Compute counted for each.
#include <cuda_fp16.h>
#define KERNEL(name) extern "C" __global__ void name(float* in, float* out, int n)

template <int T, int Pad, bool Turned> __device__ void product(float* in, float* out, int n) {
  __shared__ float a[T][T + Pad], b[T][T + Pad];
  int x = threadIdx.x % T, y = threadIdx.x / T;
  float sum = 0;
  for (int k = 0; k < n; k += T) {
    a[y][x] = in[y * n + k + x];
    b[y][x] = in[(k + y) * n + x];
    __syncthreads();
    for (int i = 0; i < T; ++i) sum += a[y][i] * (Turned ? b[x][i] : b[i][x]);
    __syncthreads();
  }
  out[y * n + x] = sum;
}
KERNEL(product_plain) { product<16, 0, false>(in, out, n); }
KERNEL(product_pad1) { product<16, 1, true>(in, out, n); }
KERNEL(product_pad2) { product<16, 2, true>(in, out, n); }
KERNEL(product_pad4) { product<16, 4, true>(in, out, n); }

KERNEL(register_tiles) {
  __shared__ float a[8][64], b[8][68];
  int x = threadIdx.x % 16, y = threadIdx.x / 16;
  float sum[4][4] = {};
  for (int k = 0; k < n; k += 8) {
    for (int i = threadIdx.x; i < 512; i += 256) {
      a[i % 8][i / 8] = in[i / 8 * n + k + i % 8];
      b[i / 64][i % 64] = in[(k + i / 64) * n + i % 64];
    }
    __syncthreads();
    for (int p = 0; p < 8; ++p)
      for (int i = 0; i < 4; ++i)
        for (int j = 0; j < 4; ++j) sum[i][j] += a[p][y * 4 + i] * b[p][x * 4 + j];
    __syncthreads();
  }
  for (int i = 0; i < 16; ++i) out[(y * 4 + i / 4) * n + x * 4 + i % 4] = sum[i / 4][i % 4];
}

template <class T, int Count, int Pitch> __device__ void fields(float* in, float* out) {
  __shared__ T s[256 * Pitch];
  for (int i = 0; i < Count; ++i) s[threadIdx.x * Pitch + i] = T(in[threadIdx.x + 256 * i]);
  __syncthreads();
  float sum = 1;
  for (int i = 0; i < Count; ++i) sum *= float(s[(255 - threadIdx.x) * Pitch + i]);
  out[threadIdx.x] = sum;
}
KERNEL(fields_2) { fields<float, 2, 2>(in, out); }
KERNEL(fields_3_of_4) { fields<float, 3, 4>(in, out); }
KERNEL(fields_6) { fields<float, 6, 6>(in, out); }
KERNEL(fields_8) { fields<float, 8, 8>(in, out); }
KERNEL(fields_double) { fields<double, 4, 4>(in, out); }
KERNEL(fields_half) { fields<__half, 4, 4>(in, out); }
KERNEL(fields_short) { fields<short, 8, 8>(in, out); }
KERNEL(fields_char) { fields<char, 4, 4>(in, out); }

KERNEL(scan) {
  __shared__ float s[512];
  int t = threadIdx.x, step = 1;
  s[2 * t] = in[2 * t], s[2 * t + 1] = in[2 * t + 1];
  for (int d = n; d > 0; d >>= 1, step *= 2) {
    __syncthreads();
    if (t < d && step * (2 * t + 2) <= 512) s[step * (2 * t + 2) - 1] += s[step * (2 * t + 1) - 1];
  }
  __syncthreads();
  out[t] = s[t];
}

KERNEL(uneven_trips) {
  __shared__ float s[1024];
  for (int i = threadIdx.x; i < 1024; i += blockDim.x) s[i] = in[i * 3 % n];
  __syncthreads();
  float sum = 0;
#pragma unroll 1
  for (int i = 0; i < threadIdx.x % 7; ++i) {
    if (threadIdx.x & 1) sum += s[(threadIdx.x * 6 + i) % 1024];
    else sum *= in[threadIdx.x * i];
  }
  out[threadIdx.x] = sum;
}

__noinline__ __device__ float fetch(const float* p, int i, int n) { return p[i * 17 % n]; }
KERNEL(generic_call) {
  __shared__ float s[256];
  s[threadIdx.x] = fetch(in, threadIdx.x, n);
  __syncthreads();
  out[threadIdx.x] = fetch(s, threadIdx.x * 2, n);
}

KERNEL(warp_sums) {
  __shared__ float s[32];
  float v = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n * 9; i += gridDim.x * blockDim.x) v += in[i];
  for (int d = 16; d; d /= 2) v += __shfl_down_sync(~0u, v, d);
  int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  unsigned below = __popc(__ballot_sync(~0u, threadIdx.x % 3 == 0) & (1u << threadIdx.x % 32) - 1);
  if (threadIdx.x % 32 == 0) s[warp] = v;
  __syncthreads();
  out[below * 5 + __brev(threadIdx.x) / (1 << 24)] = s[threadIdx.x % 8];
}

KERNEL(histogram) {
  __shared__ int s[256];
  s[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&s[threadIdx.x * n % 37], n);
  atomicAdd(&s[threadIdx.x / 4 * 32 % 256], 1);
  atomicMax(&s[threadIdx.x / 2], threadIdx.x);
  __syncthreads();
  atomicAdd(&out[threadIdx.x * 2], s[threadIdx.x]);
}

template <int Bytes, int Pitch> __device__ void staged(float* in, float* out, int n) {
  __shared__ __align__(128) char s[64 * Pitch];
  int row = threadIdx.x / 8, column = threadIdx.x % 8 * Bytes;
  unsigned to = __cvta_generic_to_shared(s + row * Pitch + column);
  char* from = (char*)(in + row * n) + column;
  if (Bytes == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from));
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to + 32 * Pitch), "l"(from), "n"(Bytes));
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  out[threadIdx.x] = s[threadIdx.x];
}
KERNEL(async_plain) { staged<16, 128>(in, out, n); }
KERNEL(async_padded) { staged<16, 144>(in, out, n); }
KERNEL(async_narrow) { staged<8, 72>(in, out, n); }

KERNEL(window) {
  extern __shared__ float dynamic[];
  dynamic[threadIdx.x] = in[threadIdx.x];
  if (threadIdx.x < 8) dynamic[256 + threadIdx.x] = in[256 + threadIdx.x];
  __syncthreads();
  float sum = 0;
  for (int i = 0; i < 5; ++i) sum += dynamic[threadIdx.x + i] * dynamic[i];
  if (threadIdx.x < n) out[threadIdx.x] = sum;
}

KERNEL(cases) {
  __shared__ float s[1024];
  s[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  float v = 0;
  switch ((threadIdx.x / 8 + n) % 6) {
    case 0: v = s[threadIdx.x * 2]; break;
    case 1: v = in[threadIdx.x * 4]; break;
    case 2: v = s[threadIdx.x * 4] * 3; break;
    case 3: return;
    case 4: s[512 + threadIdx.x] = 1; break;
  }
  out[threadIdx.x] = v;
}

KERNEL(mat_vec) {
  __shared__ float m[32][32], v[32];
  int x = threadIdx.x % 32, y = threadIdx.x / 32;
  for (int i = y; i < 32; i += 8) m[i][x] = in[i * n + x];
  if (y == 0) v[x] = in[x];
  __syncthreads();
  if (y < 2) {
    float sum = 0;
    for (int i = 0; i < n / 4; ++i) sum += m[x][i] * v[i];
    out[threadIdx.x] = sum;
  }
}
