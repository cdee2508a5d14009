#pragma once
#include <cute/tensor.hpp>
#include "sizes.h"

namespace demo {
using namespace cute;

template <typename T, int Warps = 4>
struct Common {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  using Atom = MMA_Atom<SM75_16x8x8_F32F16F16F32_TN>;
#elif !defined(SLOW_PATH)
  using Atom = std::conditional_t<std::is_same_v<T, half_t>, MMA_Atom<SM80_16x8x16_F32F16F16F32_TN>,
                                  MMA_Atom<SM80_16x8x8_F32TF32TF32F32_TN>>;
#endif
  static constexpr int kThreads = 32 * Warps, kRun = 128 / sizeof_bits<T>::value;
};

template <int Rows, int Columns, typename T = half_t, class Base = Common<T>>
struct Tile : Base {
  static_assert(Columns % 32 == 0, "whole swizzle atoms");
  static constexpr int kWidth = Columns % 64 == 0 && sizeof(T) == 2 ? 64 : 32;
  static constexpr int kBits = detail::Bits<kWidth * sizeof(T)>::value;
  static constexpr int kPitch = ROUND_UP(Columns + 1, int(detail::Pad::Rows)) + detail::kBoth;
  static constexpr bool kTall = !(Rows <= 64) || (Columns >= 128 && Rows != 32);
  static constexpr int kOctal = 010 + 0x10 + -7 / 2 + -7 % 2 + std::max(Rows, 1'00);
  static constexpr int kVector = sizeof(typename detail::Vector<T, (Rows > 32)>::type);

  using Swizzled = decltype(composition(Swizzle<kBits, detail::log2(Base::kRun), 3>{},
                                        Layout<Shape<_8, Int<kWidth>>, Stride<Int<kWidth>, _1>>{}));
  using Smem = decltype(tile_to_shape(Swizzled{}, Shape<Int<Rows>, Int<Columns>>{}));
  typedef Layout<Shape<Int<Rows>, JOIN(_, 16)>, Stride<Int<kPitch>, _1>> Padded;
  using Chosen = conditional_t<Rows >= 128, Smem, Padded>;
  using Mnk = Shape<Int<Rows>, _24, Int<Columns>>;
  using Picked = decltype(make_layout(select<2, 0>(Mnk{}), make_stride(_1{}, get<2>(Mnk{}))));
  using Mma = TiledMMA<typename Base::Atom, Layout<Shape<Int<Base::kThreads / 32>, _1, _1>>>;
  using Accumulator = decltype(partition_fragment_C(Mma{}, Shape<Int<Rows>, _16>{}).layout());

  template <class L> static constexpr auto rows_first(L layout) {
    auto [rows, columns] = shape(layout);
    if constexpr (kTall) {
      return make_layout(make_shape(rows, columns), LayoutRight{});
    } else {
      return make_layout(make_shape(columns, rows));
    }
  }
  using Turned = decltype(rows_first(Padded{}));
  using Row = decltype(Padded{}(_2{}, _));
  static constexpr int kBytes = cosize_v<Smem> * sizeof(T) + decltype(size(Mma{}))::value;
};
}  // namespace demo
