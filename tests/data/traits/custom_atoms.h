// Specializations of MMA_Traits and Copy_Traits: explicit, partial and inherited.
#include <cute/tensor.hpp>
#include <cute/atom/mma_atom.hpp>
#include <cute/atom/copy_atom.hpp>

namespace demo {
struct Quadpair {};
template <int N, class Element> struct Outer {};
template <class Operation> struct Wrapped {};
struct Transposed {};
struct Accumulating {};
template <cute::GMMA::Major major> struct Warpgroup {};
struct Rotate {};
struct Matrix {};
struct Prefetching {};
template <class Vector> struct Streaming {
  static void copy(Vector const& source, unsigned destination) {
#if defined(__CUDA_ARCH__)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(destination), "l"(&source));
#endif
  }
};
}  // namespace demo

using EarlyAtom = cute::MMA_Atom<demo::Quadpair>;

namespace cute {
template <> struct MMA_Traits<demo::Quadpair> {
  using ValTypeD = float;
  using ValTypeA = half_t;
  using ValTypeB = half_t;
  using ValTypeC = float;
  using FrgTypeA = uint16_t;
  using Shape_MNK = Shape<_8, _8, _4>;
  using ThrID = SM70_QuadPair;
  using ALayout = SM70_8x4_Col;
  using BLayout = SM70_8x4_Row;
  using CLayout = SM70_8x8_32b;
};

template <int N, class Element> struct MMA_Traits<demo::Outer<N, Element>> {
  static constexpr int kRepeats = N / 4;
  using ValTypeD = Element;
  using ValTypeA = Element;
  using ValTypeB = Element;
  using ValTypeC = Element;
  using Shape_MNK = Shape<_8, Int<N>, _1>;
  using ThrID = Layout<_32>;
  using ALayout = Layout<Shape<Shape<_8, _4>, _1>, Stride<Stride<_1, _0>, _0>>;
  using BLayout = Layout<Shape<Shape<_8, _4>, Int<kRepeats>>, Stride<Stride<_0, _1>, _4>>;
  using CLayout = Layout<Shape<_32, Int<kRepeats>>>;
};

// More specialized than the previous one.
template <int N> struct MMA_Traits<demo::Outer<N, double>> : MMA_Traits<demo::Outer<N, float>> {
  using ValTypeA = double;
  using CLayout = Layout<Shape<_32, Int<N / 4>>, Stride<Int<N / 4>, _1>>;
};

template <class Operation> struct MMA_Traits<demo::Wrapped<Operation>> : MMA_Traits<Operation> {};

template <> struct MMA_Traits<demo::Transposed> : MMA_Traits<SM80_16x8x16_F16F16F16F16_TN> {
  using Base = MMA_Traits<SM80_16x8x16_F16F16F16F16_TN>;
  using Shape_MNK = Shape<_8, _16, _16>;
  using ALayout = typename Base::BLayout;
  using BLayout = typename Base::ALayout;
  using CLayout = Layout<Shape<Shape<_4, _8>, Shape<_2, _2>>, Stride<Stride<_2, _8>, Stride<_1, _64>>>;
};

template <GMMA::Major major> struct MMA_Traits<demo::Warpgroup<major>> {
  using ValTypeD = float;
  using ValTypeA = half_t;
  using ValTypeB = half_t;
  using ValTypeC = float;
  using FrgTypeB = GMMA::smem_desc<major>;
  using Shape_MNK = Shape<_64, _32, _16>;
  using ThrID = Layout<_128>;
  using ALayout = GMMA::ALayout_64x16;
  using BLayout = GMMA::ABLayout<32, 16>;
  using CLayout = GMMA::CLayout_64x32;
};

// The reference layout is neither the source nor the destination.
template <> struct Copy_Traits<demo::Rotate> {
  using ThrID = Layout<_4>;
  using SrcLayout = Layout<Shape<_4, _64>, Stride<_64, _1>>;
  using DstLayout = Layout<Shape<_4, Shape<_16, _4>>, Stride<_16, Stride<_1, _64>>>;
  using RefLayout = Layout<Shape<_4, Shape<_32, _2>>, Stride<_32, Stride<_1, _128>>>;
};

template <> struct Copy_Traits<demo::Matrix> : Copy_Traits<SM75_U32x4_LDSM_N> {};
template <> struct Copy_Traits<demo::Prefetching>
    : Copy_Traits<SM80_CP_ASYNC_CACHEALWAYS<uint64_t>> {};

template <class Vector> struct Copy_Traits<demo::Streaming<Vector>> {
  using ThrID = Layout<_1>;
  using SrcLayout = Layout<Shape<_1, Int<sizeof_bits<Vector>::value>>>;
  using DstLayout = SrcLayout;
  using RefLayout = SrcLayout;
};
}  // namespace cute

template <> struct cute::MMA_Traits<demo::Accumulating> : cute::MMA_Traits<demo::Transposed> {
  using ValTypeD = float;
  using ValTypeC = float;
};

using namespace cute;
using namespace demo;

using QuadpairMma = TiledMMA<EarlyAtom, Layout<Shape<_2, _2, _1>>, Tile<_32, _16, _4>>;
using OuterMma = decltype(make_tiled_mma(Outer<8, float>{}, Layout<Shape<_2, _2>>{}));
using DoubleMma = TiledMMA<MMA_Atom<MMA_Traits<Outer<16, double>>>, Layout<Shape<_2, _1, _1>>>;
using WrappedMma = decltype(make_tiled_mma(
    MMA_Atom<Wrapped<SM80_16x8x16_F32F16F16F32_TN>>{}, Layout<Shape<_2, _2, _1>>{}, Tile<_32, _32, _16>{}));
using NestedMma = decltype(make_tiled_mma(Wrapped<Wrapped<Accumulating>>{}, Layout<Shape<_4, _1>>{}));
using WarpgroupMma = decltype(make_tiled_mma(Warpgroup<GMMA::Major::K>{}));
using LibraryMma = decltype(make_tiled_mma(MMA_Atom<MMA_Traits<SM80_16x8x8_F32F16F16F32_TN>>{}));

using RotateCopy = decltype(make_tiled_copy(
    Copy_Atom<Rotate, half_t>{}, Layout<Shape<_8, _4>, Stride<_4, _1>>{}, Layout<Shape<_1, _8>>{}));
using StreamingCopy = decltype(make_tiled_copy(
    Copy_Atom<Streaming<uint128_t>, half_t>{}, Layout<Shape<_8, _4>, Stride<_4, _1>>{}, Layout<Shape<_1, _8>>{}));
using PrefetchingCopy = decltype(make_tiled_copy(
    Copy_Atom<Copy_Traits<Prefetching>, float>{}, Layout<Shape<_16, _2>>{}, Layout<Shape<_2, _1>>{}));
using CopyA = decltype(make_tiled_copy_A(Copy_Atom<Matrix, half_t>{}, WrappedMma{}));
using CopyB = decltype(make_tiled_copy_B(Copy_Atom<Matrix, half_t>{}, NestedMma{}));
using CopyC = decltype(make_tiled_copy_C(Copy_Atom<Rotate, half_t>{}, NestedMma{}));
