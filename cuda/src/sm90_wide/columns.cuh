// A warpgroup's columns of the output: their products with the weights, and how they are written.
#pragma once

#include "common/wgmma_sm90.cuh"
#include "layout.cuh"

namespace tilewise::cuda::sm90_wide {

// In place of the last factor of a row that saw no key.
constexpr float kEmptyRow = -1;

// The thread's row r, within its tile.
TILEWISE_DEVICE int row_in_tile(int r) { return threadIdx.x % kWarpgroup / 32 * kWarpRows + lane_index() / 4 + 8 * r; }

// The number of the thread's quad, within its warpgroup.
TILEWISE_DEVICE int quad_index() { return threadIdx.x % kWarpgroup / 4; }

// Lane i of a quad gets what its lanes had in x[i].
TILEWISE_DEVICE void transpose_in_quad(uint32_t (&x)[4]) {
  TILEWISE_UNROLL
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_upper = lane_index() & bit;
    TILEWISE_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const uint32_t other = __shfl_xor_sync(kWholeWarp, is_upper ? x[i] : x[i + bit], bit);
      x[i] = is_upper ? other : x[i];
      x[i + bit] = is_upper ? x[i + bit] : other;
    }
  }
}

// kPieces runs of kWidth columns, from column kFirst on.
template <class T, int kFirst, int kPieces, int kWidth>
class Columns {
 public:
  TILEWISE_DEVICE void clear() {
    TILEWISE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      TILEWISE_UNROLL
      for (int i = 0; i < kWidth / 2; ++i) acc_[piece][i] = 0;
    }
  }

  // Starts acc += weights values. Both are addresses in shared memory.
  TILEWISE_DEVICE void start(uint32_t weights, uint32_t values) {
    pin_all();
    mma_fence();
    TILEWISE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint32_t own = values + (kFirst + piece * kWidth) / kPanelColumns * kPanelBytes;
      multiply<T, kKeys>(acc_[piece], Operand<Sum::kOverColumns, kRows>(weights), Operand<Sum::kOverRows, kKeys>(own),
                         true);
    }
    mma_commit();
  }

  TILEWISE_DEVICE void finish() {
    mma_wait<0>();
    pin_all();
  }

  TILEWISE_DEVICE void shrink(float2 factor) {
    if (!__any_sync(kWholeWarp, factor.x != 1 || factor.y != 1)) return;
    TILEWISE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) scale_rows(acc_[piece], {factor.x, factor.y});
  }

  TILEWISE_DEVICE void write(const Params& params, const Tile& tile, float2 last_factor) {
    const Problem& p = params.problem;
    normalise(last_factor);
    TILEWISE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const Row row = params.order(tile, row_in_tile(r));
      if (!__any_sync(kWholeWarp, row.exists)) continue;
      if (uniform(tile.part) == kWholeTile) {
        write_row(r, p.out.at<T>(tile.batch, row.head, tile.q_begin + row.query), row.exists ? p.dv : 0);
      } else if (row.exists) {
        write_part(r, params.parts.out + (tile.part * params.parts.rows + row_in_tile(r)) * kWide);
      }
      __syncwarp();
    }
  }

 private:
  float acc_[kPieces][kWidth / 2];

  TILEWISE_DEVICE void pin_all() {
    TILEWISE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) pin(acc_[piece]);
  }

  // An empty row is 0, even if its zero weights met a value that is not finite.
  TILEWISE_DEVICE void normalise(float2 factor) {
    TILEWISE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) scale_rows(acc_[piece], {factor.x, factor.y});
    if (!__any_sync(kWholeWarp, factor.x == kEmptyRow || factor.y == kEmptyRow)) return;
    TILEWISE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      TILEWISE_UNROLL
      for (int i = 0; i < kWidth / 2; ++i)
        acc_[piece][i] = (row_of(i) ? factor.y : factor.x) == kEmptyRow ? 0 : acc_[piece][i];
    }
  }

  // A quad trades its shares of 32 columns, so that each lane writes 16 bytes.
  TILEWISE_DEVICE void write_row(int r, T* out, int columns) const {
    const int own = kFirst + lane_index() % 4 * 8;
    TILEWISE_UNROLL
    for (int column = 0; column < kPieces * kWidth; column += 32) {
      const float* x = acc_[column / kWidth] + column % kWidth / 2 + 2 * r;
      uint32_t pairs[] = {pack<T>(x[0], x[1]), pack<T>(x[4], x[5]), pack<T>(x[8], x[9]), pack<T>(x[12], x[13])};
      transpose_in_quad(pairs);
      if (column < columns - own)
        *reinterpret_cast<uint4*>(out + own + column) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

  TILEWISE_DEVICE void write_part(int r, float* out) const {
    out += kFirst + lane_index() % 4 * 2;
    TILEWISE_UNROLL
    for (int column = 0; column < kPieces * kWidth; column += 8) {
      const float* x = acc_[column / kWidth] + column % kWidth / 2 + 2 * r;
      *reinterpret_cast<float2*>(out + column) = {x[0], x[1]};
    }
  }
};

}  // namespace tilewise::cuda::sm90_wide
