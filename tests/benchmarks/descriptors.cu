// Runs tensor maps and wgmma descriptors for tests/benchmarks/descriptors.py.
#include <cuda.h>
#include <cstdint>

constexpr int SHARED_BYTES = 128 * 1024;
struct Box { int shared_offset, coordinate[5]; };
__device__ unsigned char image[SHARED_BYTES];
__device__ uint32_t product[128 * 32];
__device__ Box boxes[4096];
__device__ unsigned char tensor_buffer[1 << 25];

__device__ uint32_t load_shared_image(unsigned char*& tile) {
  extern __shared__ unsigned char memory[];
  uint32_t start = __cvta_generic_to_shared(memory), padding = -start % 1024;
  tile = memory + padding;
  for (int i = threadIdx.x; i < SHARED_BYTES; i += blockDim.x) tile[i] = image[i];
  asm volatile("fence.proxy.async;");
  __syncthreads();
  return start + padding;
}

#define LOAD(rank, operands)                                                                       \
  asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx"      \
               "::bytes [%0], [%1, {" operands "}], [%2];" ::"r"(start + boxes[i].shared_offset),  \
               "l"(&map), "r"(barrier), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]))

// The barrier completes only if exactly `expected_bytes` arrive.
__global__ void load(const __grid_constant__ CUtensorMap map, int rank, int box_count,
                     int expected_bytes) {
  __shared__ uint64_t mbarrier_state;
  unsigned char* tile;
  uint32_t start = load_shared_image(tile), barrier = __cvta_generic_to_shared(&mbarrier_state), done = 0;
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(barrier));
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 ::"r"(barrier), "r"(expected_bytes));
    for (int i = 0; i < box_count; ++i) {
      int* c = boxes[i].coordinate;
      if (rank == 1) LOAD(1, "%3");
      if (rank == 2) LOAD(2, "%3, %4");
      if (rank == 3) LOAD(3, "%3, %4, %5");
    }
    for (int i = 0; i < 100000 && !done; ++i)
      asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], 0;"
                   "selp.u32 %0, 1, 0, p;}" : "=r"(done) : "r"(barrier) : "memory");
    product[0] = done;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < SHARED_BYTES; i += blockDim.x) image[i] = tile[i];
}

#define ACCUMULATORS_X8(n) "+r"(d[n]), "+r"(d[n + 1]), "+r"(d[n + 2]), "+r"(d[n + 3]),             \
                 "+r"(d[n + 4]), "+r"(d[n + 5]), "+r"(d[n + 6]), "+r"(d[n + 7])
#define MMA(types, extra_operands)                                                                 \
  asm volatile("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n64" types               \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,"      \
               "%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, %32, %33, 1" extra_operands ";"      \
               "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"                 \
               : ACCUMULATORS_X8(0), ACCUMULATORS_X8(8), ACCUMULATORS_X8(16), ACCUMULATORS_X8(24) : "l"(a), "l"(b) : "memory")

// `transposed` is 1 if A is MN-major, and 2 if B is.
__global__ void multiply(uint64_t a, uint64_t b, int bits, int transposed) {
  unsigned char* tile;
  uint32_t start = load_shared_image(tile) / 16, d[32] = {};
  a += start, b += start;
  if (bits == 8) MMA("k32.s32.u8.u8", "");
  else if (bits == 32) MMA("k8.f32.tf32.tf32", ", 1, 1");
  else if (transposed == 0) MMA("k16.f32.f16.f16", ", 1, 1, 0, 0");
  else if (transposed == 1) MMA("k16.f32.f16.f16", ", 1, 1, 1, 0");
  else MMA("k16.f32.f16.f16", ", 1, 1, 0, 1");
  for (int i = 0; i < 32; ++i) product[threadIdx.x * 32 + i] = d[i];
}

typedef int Encode(void* address, CUtensorMap* output_map);

extern "C" int run_load(Encode* encode, void* tensor, size_t size, Box* host_boxes,
                        int box_count, int rank, int expected_bytes, void* shared) {
  void* address;
  CUtensorMap map;
  cudaGetSymbolAddress(&address, tensor_buffer);
  cudaMemcpy(address, tensor, size, cudaMemcpyHostToDevice);
  if (int status = encode(address, &map)) return status;
  cudaMemcpyToSymbol(boxes, host_boxes, box_count * sizeof(Box));
  cudaMemcpyToSymbol(image, shared, SHARED_BYTES);
  cudaFuncSetAttribute(load, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES + 1024);
  load<<<1, 256, SHARED_BYTES + 1024>>>(map, rank, box_count, expected_bytes);
  uint32_t done = 0;
  cudaMemcpyFromSymbol(&done, product, 4);
  int status = cudaMemcpyFromSymbol(shared, image, SHARED_BYTES);
  return status ? status : done ? 0 : -1;
}

extern "C" int run_multiply(void* shared, uint64_t a, uint64_t b, int bits, int transposed, void* d) {
  cudaMemcpyToSymbol(image, shared, SHARED_BYTES);
  cudaFuncSetAttribute(multiply, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES + 1024);
  multiply<<<1, 128, SHARED_BYTES + 1024>>>(a, b, bits, transposed);
  return cudaMemcpyFromSymbol(d, product, sizeof(product));
}
