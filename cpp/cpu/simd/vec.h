// The vector type that every SIMD kernel is written in.
//
// The files of this folder are compiled once per instruction set, each time into the namespace TILEWISE_TARGET. They
// call no inline function of the standard library: the linker could hand its AVX-512 copy to every other caller.
#pragma once

#include <utility>

#include "cpu/elements.h"

#include TILEWISE_ISA_HEADER

// Accumulators stay in registers only if the loops over them are unrolled, whatever the optimisation level.
#define TILEWISE_UNROLL _Pragma("GCC unroll 16")

namespace tilewise::cpu::TILEWISE_TARGET {

template <class T>
TILEWISE_INLINE constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
TILEWISE_INLINE constexpr T max(T a, T b) {
  return a > b ? a : b;
}

template <class T>
TILEWISE_INLINE constexpr T round_up(T x, int step) {
  return ceil_div(x, step) * step;
}

TILEWISE_INLINE Vec load(const void* from) {
  Vec x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

TILEWISE_INLINE void store(Vec x, void* to) { __builtin_memcpy(to, &x, sizeof x); }

TILEWISE_INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffffu); }

using Lanes = std::make_integer_sequence<int, kLanes>;

template <int... i>
TILEWISE_INLINE Vec lane_numbers(std::integer_sequence<int, i...>) {
  return Vec{i...};
}

// {first, first + 1, ...}
TILEWISE_INLINE Vec count_from(float first) { return lane_numbers(Lanes{}) + first; }

// Lane numbers from kLanes on choose from b.
template <int... lane>
TILEWISE_INLINE Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, lane...);
#else
  return __builtin_shuffle(a, b, Bits{lane...});
#endif
}

// Swaps a's odd runs of kRun lanes with b's even ones: one step of a transposition.
template <int kRun, int... i>
TILEWISE_INLINE void exchange(Vec& a, Vec& b, std::integer_sequence<int, i...>) {
  const Vec evens = shuffle<(i & kRun ? kLanes + i - kRun : i)...>(a, b);
  b = shuffle<(i & kRun ? kLanes + i : i + kRun)...>(a, b);
  a = evens;
}

// Within each run of four lanes, a takes the first two of a and b in turn, and b the last two.
template <int... i>
TILEWISE_INLINE void interleave(Vec& a, Vec& b, std::integer_sequence<int, i...>) {
  const Vec first = shuffle<(i % 2 * kLanes + i / 4 * 4 + i % 4 / 2)...>(a, b);
  b = shuffle<(i % 2 * kLanes + i / 4 * 4 + i % 4 / 2 + 2)...>(a, b);
  a = first;
}

// Transposes kLanes vectors. The last two steps interleave, which takes one instruction where `exchange` may take more.
template <int kRun = kLanes / 2>
TILEWISE_INLINE void transpose(Vec* x) {
  TILEWISE_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (!(i & kRun)) kRun > 2 ? exchange<kRun>(x[i], x[i + kRun], Lanes{}) : interleave(x[i], x[i + kRun], Lanes{});
  }
  if constexpr (kRun > 1) transpose<kRun / 2>(x);
}

template <int kFirst, int... i>
TILEWISE_INLINE Vec every_other(Vec a, Vec b, std::integer_sequence<int, i...>) {
  return shuffle<(kFirst + 2 * i)...>(a, b);
}

// Takes into `hand` those of cards kFirst, kFirst + n, ... that lie in x[kFrom] and after it.
template <int kFirst, int kFrom, int n, int... i>
TILEWISE_INLINE Vec collect(Vec hand, const Vec (&x)[n], std::integer_sequence<int, i...> lanes) {
  hand = shuffle<((kFirst + n * i) / kLanes == kFrom ? kLanes + (kFirst + n * i) % kLanes
                  : kFrom == 1                       ? (kFirst + n * i) % kLanes
                                                     : i)...>(hand, x[kFrom]);
  if constexpr (kFrom + 1 < n) return collect<kFirst, kFrom + 1>(hand, x, lanes);
  return hand;
}

// Deals the lanes of n vectors out to them in turn, like cards.
template <int n, int... player>
TILEWISE_INLINE void deal(Vec (&x)[n], std::integer_sequence<int, player...>) {
  if constexpr ((n & (n - 1)) == 0) {
    TILEWISE_UNROLL for (int step = 1; step < n; step *= 2) {
      const Vec y[] = {every_other<2 * player / n>(x[2 * player % n], x[(2 * player + 1) % n], Lanes{})...};
      ((x[player] = y[player]), ...);
    }
  } else {
    const Vec y[] = {collect<player, 1>(x[0], x, Lanes{})...};
    ((x[player] = y[player]), ...);
  }
}

// Lane i of the result is the sum of the lanes of x[i]. It overwrites those kLanes vectors.
template <int kRun = 1>
TILEWISE_INLINE Vec sum_each(Vec* x) {
  TILEWISE_UNROLL for (int i = 0; i < kLanes; i += 2 * kRun) {
    kRun > 1 ? exchange<kRun>(x[i], x[i + kRun], Lanes{}) : interleave(x[i], x[i + kRun], Lanes{});
    x[i] += x[i + kRun];
  }
  if constexpr (2 * kRun < kLanes) return sum_each<2 * kRun>(x);
  return x[0];
}

// Joins all lanes of x, and leaves the result in each.
template <int kRun = kLanes / 2, class Join>
TILEWISE_INLINE Vec reduce(Vec x, Join join) {
  Vec other = x;
  exchange<kRun>(x, other, Lanes{});
  if constexpr (kRun > 1) return reduce<kRun / 2>(join(x, other), join);
  return join(x, other);
}

TILEWISE_INLINE float sum_of_lanes(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return a + b; })[0];
}

TILEWISE_INLINE Vec max_of_lanes(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return max(a, b); });
}

}  // namespace tilewise::cpu::TILEWISE_TARGET
