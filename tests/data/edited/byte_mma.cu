// C = A B in 8-bit integers. B's bytes are gathered into words by shifts and masks.
extern "C" __global__ void k(const signed char* A, const signed char* B, int* C) {
  __shared__ unsigned b[64][2];
  int t = threadIdx.x, c[4] = {};
  for (int at = t; at < 128; at += 32) b[I(at / 2)][at % 2] = ((const unsigned*)B)[I(at)];
  __syncwarp();  // sync
  for (int base = 0; base < 64; base += 32) {
    unsigned x[4], y[2] = {};
#pragma unroll
    for (int at = 0; at < 4; ++at) x[at] = ((const unsigned*)A)[(I(t / 4) + at % 2 * 8) * 16 + base / 4 + at / 2 * 4 + I(t % 4)];
#pragma unroll
    for (int at = 0; at < 8; ++at)
      y[at / 4] |= (b[base + at / 4 * 16 + I(t % 4) * 4 + I(at % 4)][t / 16] >> I(t / 4) % 4 * 8 & 255) << I(at) % 4 * 8;
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(x[0]), "r"(x[I(1) % 4]), "r"(x[2]), "r"(x[3]), "r"(y[I(0) % 2]), "r"(y[1]));
  }
  ((int2*)C)[I(t)] = {c[0], c[I(1) % 4]};
  ((int2*)C)[32 + t] = {c[2], c[3]};
}
