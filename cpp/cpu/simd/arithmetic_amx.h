// Products of bfloat16 on Intel's matrix unit. arithmetic_float32.h says what each name means.
// Its eight registers hold 16 x 16 words each, so every side of a product is padded to 16 words.
#pragma once

#include "cpu/simd/arithmetic_bfloat16.h"

namespace tilewise::cpu::TILEWISE_TARGET {

struct AmxArithmetic : Bfloat16Arithmetic {
  static constexpr int kSide = 16;
  static constexpr int kGrain = 2 * kSide;

  using Codes = void;  // on these cores, a product of pairs takes longer than two of floats

  struct Scope {
    Scope() {
      struct alignas(64) Shapes {
        uint8_t palette, unused[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
      };
      static constexpr Shapes kSquares{1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
      _tile_loadconfig(&kSquares);
    }
    ~Scope() { _tile_release(); }
  };

  static int words(int n) { return round_up(n, kGrain) / 2; }

  static Left transposed(Matrix rows, int count, int columns, Matrix spare, Matrix turned) {
    transpose(stacked(rows, count, columns, spare), count / 2, columns, turned);
    return Left::of(turned);
  }

  static void multiply(const Product& product) {
    const Product x = product;
    __asm__ volatile("" ::: "memory");  // GCC does not know that the tile instructions touch memory
    for (int column = 0; column < x.columns; column += 2 * kSide) {
      for (int row = 0; row < x.rows; row += 2 * kSide) {
        multiply_block(x, row, column, row + kSide < x.rows, column + kSide < x.columns);
      }
    }
    __asm__ volatile("" ::: "memory");
  }

 private:
  // Registers 0 to 3 hold up to 2 x 2 squares of c, 4 and 5 those of a, and 6 and 7 those of b.
  TILEWISE_INLINE static void multiply_block(const Product& x, int row, int column, bool tall, bool wide) {
    const Matrix c = x.c.from(row, column), b = x.b.from(0, column);
    const int64_t c_step = 4 * c.stride, a_step = 4 * x.a.row_stride, b_step = 4 * b.stride;
    if (x.add) {
      _tile_loadd(0, c[0], c_step);
      if (wide) _tile_loadd(1, c[0] + kSide, c_step);
      if (tall) _tile_loadd(2, c[kSide], c_step);
      if (tall && wide) _tile_loadd(3, c[kSide] + kSide, c_step);
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }
    for (int depth = 0; depth < x.depth; depth += kSide) {
      x.meanwhile.step();
      _tile_loadd(4, x.a.from(row, depth).data, a_step);
      _tile_loadd(6, b[depth], b_step);
      _tile_dpbf16ps(0, 4, 6);
      if (wide) _tile_loadd(7, b[depth] + kSide, b_step);
      if (wide) _tile_dpbf16ps(1, 4, 7);
      if (tall) _tile_loadd(5, x.a.from(row + kSide, depth).data, a_step);
      if (tall) _tile_dpbf16ps(2, 5, 6);
      if (tall && wide) _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, c[0], c_step);
    if (wide) _tile_stored(1, c[0] + kSide, c_step);
    if (tall) _tile_stored(2, c[kSide], c_step);
    if (tall && wide) _tile_stored(3, c[kSide] + kSide, c_step);
  }
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
