// C += A B in tf32. Each block takes a third of k, through three stages of cp.async that fill the ragged end with zeros.
#define SHARED(x) (unsigned)__cvta_generic_to_shared(&(x))
extern "C" __global__ void k(const float* A, const float* B, float* C, int depth) {
  __shared__ __align__(16) float a[3][16][12];
  __shared__ __align__(16) float b[3][8][8];
  int t = threadIdx.x, first = blockIdx.x * 32;
  float c[4] = {};
  for (int tile = 0; tile < 6; ++tile) {
    if (int from = first + tile * 8, s = tile % 3; tile < 4) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SHARED(a[s][I(t / 2)][t % 2 * 4])), "l"(A + t / 2 * depth + min(from + I(t % 2) * 4, depth - 4)), "r"(from + I(t % 2 * 4) < depth ? 16 : 0) : "memory");
      asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(SHARED(b[s][t / 4][I(t % 4) * 2])), "l"(B + min(from + I(t / 4), depth - 1) * 8 + t % 4 * 2), "r"(from + t / 4 < depth ? 8 : 0) : "memory");
    }
    asm volatile("cp.async.commit_group;" ::: "memory");  // sync
    asm volatile("cp.async.wait_group 2;" ::: "memory");  // sync
    __syncwarp();  // sync
    if (int s = (tile + 1) % 3; tile >= 2)
      asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                   : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                   : "r"(__float_as_uint(a[s][I(t / 4)][I(t % 4)])), "r"(__float_as_uint(a[s][t / 4 + 8][t % 4])), "r"(__float_as_uint(a[s][t / 4][I(t % 4 + 4)])), "r"(__float_as_uint(a[s][I(t / 4 + 8)][t % 4 + 4])),
                     "r"(__float_as_uint(b[s][I(t % 4)][t / 4])), "r"(__float_as_uint(b[s][t % 4 + 4][I(t / 4)])));
    __syncwarp();  // sync
  }
#pragma unroll
  for (int at = 0; at < 4; ++at) atomicAdd(&C[(I(t / 4) + at / 2 * 8) * 8 + I(t % 4 * 2 + at % 2)], c[I(at) % 4]);
}
