#include <cute/tensor.hpp>
using namespace cute;

template <class T, class Smem, class Copy>
__global__ __launch_bounds__(128) void fill(T const* in, int pitch, Smem smem_layout, Copy copy) {
  __shared__ T buffer[cosize_v<Smem>];
  Tensor g = make_tensor(make_gmem_ptr(in), shape(smem_layout), make_stride(pitch, _1{}));
  Tensor s = make_tensor(make_smem_ptr(buffer), smem_layout);
  auto mine = copy.get_slice(threadIdx.x);
  Tensor from = mine.partition_S(g); Tensor to = mine.partition_D(s);
  CUTE_STATIC_ASSERT_V(size<1>(from) == size<1>(to));
  if (thread0()) { print(from); print("\n"); }
  int row = 0;
  CUTE_UNROLL
  for (int k = 0; k < size<1>(to); ++k) {
    Tensor step = to(_, row, _);
    cute::copy(copy, from(_, k, _), step);
    ++row;
  }
  auto odd = make_layout(no_such_function(3));
  auto after = make_layout(Shape<_2, _3>{});
}

void narrow(half_t const* in, int pitch) {
  auto copy = make_tiled_copy(Copy_Atom<UniversalCopy<uint128_t>, half_t>{},
                              Layout<Shape<_32, _4>, Stride<_4, _1>>{}, Layout<Shape<_1, _8>>{});
  fill<<<1, size(copy)>>>(in, pitch, Layout<Shape<_64, _32>, Stride<_32, _1>>{}, copy);
}

void wide(half_t const* in) {
  auto copy = make_tiled_copy(Copy_Atom<UniversalCopy<uint128_t>, half_t>{},
                              Layout<Shape<_16, _8>, Stride<_8, _1>>{}, Layout<Shape<_1, _8>>{});
  fill<<<1, size(copy)>>>(in, 4096, Layout<Shape<_64, _64>, Stride<_64, _1>>{}, copy);
}
