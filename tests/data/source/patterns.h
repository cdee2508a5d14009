// Types choose among specialisations and overloads here.
#include <cute/tensor.hpp>
#include <tuple>
using namespace cute;

#define ROW_MAJOR(M, N) Layout<Shape<Int<M>, Int<N>>, Stride<Int<N>, _1>>

template <class T> struct Pitch { static constexpr int value = 1; };
template <class S, class D> struct Pitch<Layout<S, D>> { static constexpr int value = 2; };
template <class S, int P> struct Pitch<Layout<S, Stride<Int<P>, _1>>> { static constexpr int value = P; };
template <int B, int M, int S, class O, class L>
struct Pitch<ComposedLayout<Swizzle<B, M, S>, O, L>> { static constexpr int value = 100 * B + Pitch<L>::value; };
template <class First, class... Rest> struct Pitch<Shape<First, Rest...>> {
  static constexpr int value = First::value + size(Shape<Rest...>{});
};

template <int N> struct Box { static constexpr int side = N; };
template <int N> struct Pitch<Box<N>> { static constexpr int value = 7 * N; };

template <class T> constexpr auto width(T) { return _3{}; }
template <class S, class D> constexpr auto width(Layout<S, D>) { return size<1>(S{}); }
template <int N> constexpr auto width(Int<N>) { return Int<2 * N>{}; }
constexpr auto width(int) { return _5{}; }

constexpr std::tuple<int, bool> plan(int bits) {
  if (bits == 16) { return {96, true}; }
  return {48, false};
}

struct Chosen {
  using Rows = ROW_MAJOR(4,
                         24);
  static constexpr int kPlain = Pitch<float>::value;
  static constexpr int kColumns = Pitch<Layout<Shape<_4, _8>>>::value;
  static constexpr int kRows = Pitch<Rows>::value;
  static constexpr int kSwizzled = Pitch<decltype(composition(Swizzle<2, 3, 3>{}, ROW_MAJOR(8, 32){}))>::value;
  static constexpr int kPack = Pitch<Shape<_2, _3, _5>>::value;
  static constexpr int kOwn = Pitch<Box<6>>::value;
  static constexpr int kAny = width(Shape<_2>{});
  static constexpr int kLayout = width(Rows{});
  static constexpr int kStatic = width(_8{});
  static constexpr int kNumber = width(8);
  static constexpr int kPlanned = std::get<0>(plan(16)) + std::get<1>(plan(8));
};
