#pragma once
#include "traits.h"  // a cycle
#define ROUND_UP(n, step) (((n) + (step) - 1) / (step) * (step))
#define JOIN(a, b) a##b

namespace demo::detail {
enum Side { kLeft, kRight = 4, kBoth };
enum class Pad { None, Rows = 8 };

template <int Bytes> struct Bits { static constexpr int value = 3; };
template <> struct Bits<64> { static constexpr int value = 2; };
template <class T, bool Wide> struct Vector { using type = T; };
template <class T> struct Vector<T, true> { using type = cute::uint128_t; };

CUTE_HOST_DEVICE constexpr int log2(int n) { return n <= 1 ? 0 : 1 + log2(n / 2); }
}  // namespace demo::detail
