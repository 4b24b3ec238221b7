// Turns 8-bit codes into 16-bit numbers, four at a time. Every code is exact in both float16 and bfloat16.
#pragma once

#include "common/dtypes.cuh"

namespace tilewise::cuda::sm80 {

struct Int8 {
  uint8_t bits;
};
struct Float8 {
  uint8_t bits;
};

// Codes 0 and 2 of a word, and codes 1 and 3.
struct Pairs {
  uint32_t even, odd;
};

// (x & mask) ^ flip in one instruction, which the compiler does not use for two constants.
TILEWISE_DEVICE uint32_t and_xor(uint32_t x, uint32_t mask, uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(flip));
  return x;
}

// a * b + c on pairs of T.
template <class T>
TILEWISE_DEVICE uint32_t fma_of_pairs(uint32_t a, uint32_t b, uint32_t c) {
  static_assert(kIs16Bit<T>);
  if constexpr (std::is_same_v<T, Half>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

constexpr uint32_t kBoth = 0x10001;  // times 16 bits, it makes a pair of them

// What the results of `widen` must be multiplied by.
template <class T>
TILEWISE_INLINE float gain_after_widening(tilewise_dtype dtype) {
  return std::is_same_v<T, BFloat16> && dtype == TILEWISE_INT8 ? 64 : 1;
}

// 128 + code becomes the last eight bits of a number, and the rest of that number is taken away. In float16 the number
// is 1024 more. bfloat16 has only seven bits of mantissa, but its first 256 numbers are evenly spaced, by 2^-133.
template <class T>
TILEWISE_DEVICE Pairs widen(Int8, uint32_t word) {
  const auto pair = [](uint32_t x) {
    if constexpr (std::is_same_v<T, Half>) {  // times 1, less 1152
      return fma_of_pairs<T>(and_xor(x, 0xff * kBoth, 0x6480 * kBoth), 0x3c00 * kBoth, 0xe480 * kBoth);
    } else {  // times 2^127, less 2
      return fma_of_pairs<T>(and_xor(x, 0xff * kBoth, 0x80 * kBoth), 0x7f00 * kBoth, 0xc000 * kBoth);
    }
  };
  return {pair(word), pair(word >> 8)};
}

// The two FP8 codes in one half of a word, as a pair of float16.
template <bool kUpper>
TILEWISE_DEVICE uint32_t float8_to_halves(uint32_t word) {
#if __CUDA_ARCH__ >= 890
  uint32_t pair;
  uint16_t half[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(half[0]), "=h"(half[1]) : "r"(word));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(half[kUpper]));
  return pair;
#else
  // Moved into place, a code's bits are 2^-8 of its value. The code for NaN then reads as 1.875, and no other as more
  // than 1.75. So it alone overflows when multiplied by 36,000, and 0 times infinity is NaN.
  const uint32_t high = __byte_perm(word, 0, kUpper ? 0x3424 : 0x1404);
  const uint32_t small = and_xor(high >> 1, 0x3f80 * kBoth, high & 0x8000 * kBoth);
  return fma_of_pairs<Half>(fma_of_pairs<Half>(small, 0x7865 * kBoth, 0), 0,
                            fma_of_pairs<Half>(small, 0x5c00 * kBoth, 0));
#endif
}

template <class T>
TILEWISE_DEVICE Pairs widen(Float8, uint32_t word) {
  if constexpr (std::is_same_v<T, Half>) {
    const uint32_t sorted = __byte_perm(word, 0, 0x3120);
    return {float8_to_halves<false>(sorted), float8_to_halves<true>(sorted)};
  } else {
    const float2 low = unpack<Half>(float8_to_halves<false>(word)), high = unpack<Half>(float8_to_halves<true>(word));
    const auto tops = [](float a, float b) { return __byte_perm(__float_as_uint(a), __float_as_uint(b), 0x7632); };
    return {tops(low.x, high.x), tops(low.y, high.y)};
  }
}

// Calls body with a value of the type that an 8-bit dtype names.
template <class Body>
TILEWISE_DEVICE void for_code_type(tilewise_dtype dtype, Body body) {
  if (dtype == TILEWISE_INT8) {
    body(Int8{});
  } else {
    body(Float8{});
  }
}

}  // namespace tilewise::cuda::sm80
