// Hopper's warpgroup product in e4m3: acc[64, N] (+)= A[64, 32] B[32, N].
//
// A step is 32 bytes, as in 16 bits, so Operand describes these tiles too. But both operands must be summed over their
// columns, and the tensor core keeps only about 14 bits of acc.
#pragma once

#include "common/wgmma_sm90.cuh"

namespace tilewise::cuda::sm90_fp8 {

constexpr int kStepTerms = 32;

// clang-format off
#define TILEWISE_FP8_INSTRUCTION(N) \
  "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" TILEWISE_ACC_##N(TILEWISE_NAMES, TILEWISE_MORE_NAMES) "}, "

#define TILEWISE_FP8_WGMMA(N, ADD, B, A0, A1, A2, A3)                                                         \
  TILEWISE_DEVICE void wgmma_fp8(float (&acc)[N / 2], uint64_t a, uint64_t b, int add) {                      \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                                \
                 TILEWISE_FP8_INSTRUCTION(N) "%" #A0 ", %" #B ", p, 1, 1;}"                                   \
                 : TILEWISE_ACC_##N(TILEWISE_REGISTERS, TILEWISE_MORE_REGISTERS) : "r"(add), "l"(b), "l"(a)); \
  }                                                                                                           \
  TILEWISE_DEVICE void wgmma_fp8(float (&acc)[N / 2], const uint32_t* a, uint64_t b, int add) {               \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                                \
                 TILEWISE_FP8_INSTRUCTION(N) "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", p, 1, 1;}"   \
                 : TILEWISE_ACC_##N(TILEWISE_REGISTERS, TILEWISE_MORE_REGISTERS)                              \
                 : "r"(add), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                             \
  }

TILEWISE_FP8_WGMMA(64, 32, 33, 34, 35, 36, 37)
TILEWISE_FP8_WGMMA(128, 64, 65, 66, 67, 68, 69)
TILEWISE_FP8_WGMMA(192, 96, 97, 98, 99, 100, 101)
TILEWISE_FP8_WGMMA(256, 128, 129, 130, 131, 132, 133)
// clang-format on

// Rounds four numbers into one register, the first at the lowest address.
TILEWISE_DEVICE uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t four;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high};}"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

// Rounds a fragment to the left operand of the next product. That wants four neighbouring columns from each thread,
// which holds two pairs. So within each 16, the operand's columns are the fragment's 0 1 8 9, 2 3 10 11, and so on.
template <int N>
TILEWISE_DEVICE void pack_permuted(uint32_t (&packed)[N / 4], const float (&x)[N]) {
  TILEWISE_UNROLL
  for (int i = 0; i < N / 4; ++i) {
    const float* pair = x + i / 2 * 8 + i % 2 * 2;
    packed[i] = pack_e4m3(pair[0], pair[1], pair[4], pair[5]);
  }
}

}  // namespace tilewise::cuda::sm90_fp8
