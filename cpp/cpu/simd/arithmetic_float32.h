// How matrices are multiplied, and the form that their factors must have. This is the float32 way, which serves every
// dtype and instruction set. arithmetic_bfloat16.h and arithmetic_amx.h have two more behind the same names.
//
// A product sums over its depth, a word at a time. In a left factor the depth runs along a row of memory, and in a
// right factor it runs down the rows. With one float to a word, a matrix serves either way as it is.
#pragma once

#include "cpu/simd/math.h"
#include "cpu/simd/multiply.h"

namespace tilewise::cpu::TILEWISE_TARGET {

struct Float32Arithmetic {
  static constexpr int kPerWord = 1;      // elements
  static constexpr int kGrain = kChains;  // the keys of a tile are padded to a multiple of this

  using Codes = void;  // what multiplies 8-bit codes in decoding, if they are not to be widened to float32

  // Held around the products of a tile, for arithmetic with registers of its own to set up.
  struct Scope {};

  // The depth of a product that sums over n elements.
  static int words(int n) { return n; }

  // Reads rows of a tensor, and pads them with zeros to whole vectors of words.
  static void read(const Lines& from, int n, Matrix to) { read_floats(from, n, to); }

  // Rows from `read`, as the right factor of a sum over them. The result may lie in `spare`.
  static Matrix stacked(Matrix rows, int, int, Matrix) { return rows; }

  // Their transpose, as the left factor of such a sum. The result may lie in `spare` or in `turned`.
  static Left transposed(Matrix rows, int, int, Matrix, Matrix) { return Left::transpose_of(rows); }

  // Both store rows `row` and `row + 1` of a factor, from `column` on: of a left factor, and of a right one. They may
  // overwrite the floats that they were made from, or earlier ones.
  static void store_left(Vec first, Vec second, Matrix to, int row, int column) {
    store(first, to[row] + column);
    store(second, to[row + 1] + column);
  }
  static void store_right(Vec first, Vec second, Matrix to, int row, int column) {
    store_left(first, second, to, row, column);
  }

  TILEWISE_INLINE static Vec multiply_add(Vec a, Vec b, Vec acc) { return fma(a, b, acc); }
  static void multiply(const Product& x) { multiply_in_registers<Float32Arithmetic>(x); }
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
