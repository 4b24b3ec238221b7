// A warpgroup's columns of the output: their products with the weights, and how they are written.
#pragma once

#include "common/wgmma_sm90.cuh"
#include "layout.cuh"

namespace tilewise::cuda::sm90_wide {

// In place of the last factor of a row that saw no key.
constexpr float kEmptyRow = -1;

// The thread's number in its warpgroup, read afresh. Registers are short, and what a tile works out from this once must
// not be kept from tile to tile.
TILEWISE_DEVICE unsigned fresh_thread() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % kWarpgroup;
}

// The thread's row r, within its tile.
TILEWISE_DEVICE int row_in_tile(int r) {
  const unsigned thread = fresh_thread();
  return thread / 32 * kWarpRows + thread % 32 / 4 + 8 * r;
}

// The number of the thread's quad, within its warpgroup.
TILEWISE_DEVICE int quad_index() { return threadIdx.x % kWarpgroup / 4; }

// Where a thread points load_matrices or store_matrices, for its warp's rows and the columns from 16 * step on.
TILEWISE_DEVICE uint32_t own_offset(unsigned thread, int step) {
  const unsigned row = thread / 32 * kWarpRows + thread % 16;
  return step / 4 * kPanelBytes + ((row * kPanelRowBytes | (thread / 16 % 2 ^ row % 8) * 16) ^ step % 4 * 32);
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
    weights = uniform(opaque(weights)), values = uniform(opaque(values));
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

  // The rows pass through the values that were last used, so that whole lines reach memory. Then `release` is called.
  template <class Release>
  TILEWISE_DEVICE void write(const Params& params, const Tile& tile, float2 last_factor, uint32_t values,
                             Release release) {
    clear_empty_rows(last_factor);
    const float factor[] = {fabsf(last_factor.x), fabsf(last_factor.y)};
    if (uniform(tile.parts) > 1) {
      release();
      write_part<0>(params, tile, factor[0]);
      write_part<1>(params, tile, factor[1]);
      return;
    }
    named_sync(kFirst == 0 ? kScorerAlone : kPartnerAlone, kWarpgroup);
    const uint32_t staging = values + kFirst / kPanelColumns * kPanelBytes;
    stage(staging, factor);
    copy_rows(params, tile, staging);
    release();
  }

 private:
  static constexpr int kColumns = kPieces * kWidth;

  float acc_[kPieces][kWidth / 2];

  TILEWISE_DEVICE void pin_all() {
    TILEWISE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) pin(acc_[piece]);
  }

  // An empty row is 0, even if its zero weights met a value that is not finite.
  TILEWISE_DEVICE void clear_empty_rows(float2 factor) {
    if (!__any_sync(kWholeWarp, factor.x == kEmptyRow || factor.y == kEmptyRow)) return;
    TILEWISE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      TILEWISE_UNROLL
      for (int i = 0; i < kWidth / 2; ++i)
        acc_[piece][i] = (row_of(i) ? factor.y : factor.x) == kEmptyRow ? 0 : acc_[piece][i];
    }
  }

  TILEWISE_DEVICE void stage(uint32_t staging, const float (&factor)[2]) const {
    const unsigned thread = fresh_thread();
    TILEWISE_UNROLL
    for (int column = 0; column < kColumns; column += 16) {
      const float* x = acc_[column / kWidth] + column % kWidth / 2;
      uint32_t pairs[4];
      TILEWISE_UNROLL
      for (int i = 0; i < 4; ++i) pairs[i] = pack<T>(x[2 * i] * factor[i % 2], x[2 * i + 1] * factor[i % 2]);
      store_matrices(staging + own_offset(thread, column / 16), pairs);
    }
    fence_async_proxy();  // before the copy engine overwrites them
    __syncwarp();
  }

  // Each lane finds where one of the warp's rows goes, and eight lanes copy a row of a panel.
  TILEWISE_DEVICE static void copy_rows(const Params& params, const Tile& tile, uint32_t staging) {
    const Problem& p = params.problem;
    const unsigned thread = fresh_thread(), first_row = thread / 32 * kWarpRows, chunk = thread % 8;
    const Row own = params.order(tile, first_row + thread % kWarpRows);
    T* const start = own.exists ? p.out.at<T>(tile.batch, own.head, tile.q_begin + own.query) : nullptr;
#pragma unroll 1
    for (int step = 0; step < kWarpRows / 4; ++step) {
      const unsigned row = 4 * step + thread % 32 / 8;
      T* const out = pointer_of_lane(start, row);
      const int column = kFirst + 8 * chunk, left = out ? p.dv - column : 0;
      uint4 chunks[kColumns / kPanelColumns];
      TILEWISE_UNROLL
      for (int panel = 0; panel < kColumns / kPanelColumns; ++panel) {
        chunks[panel] = load_shared(staging + chunk_offset<kRows>(first_row + row, chunk) + panel * kPanelBytes);
      }
      TILEWISE_UNROLL
      for (int panel = 0; panel < kColumns / kPanelColumns; ++panel) {
        if (panel * kPanelColumns < left)
          __stwb(reinterpret_cast<uint4*>(out + column + panel * kPanelColumns), chunks[panel]);
      }
    }
  }

  template <int kRow>
  TILEWISE_DEVICE void write_part(const Params& params, const Tile& tile, float factor) const {
    const int row = row_in_tile(kRow), index = params.parts.index(block_number(), tile.part, row);
    const int first = opaque(index * kWide + kFirst + fresh_thread() % 4 * 4);
    if (params.order(tile, row).exists) {
      float* out = params.parts.out + first;
      TILEWISE_UNROLL
      for (int column = 0; column < kColumns; column += 16) {
        const float* x = acc_[column / kWidth] + column % kWidth / 2 + 2 * kRow;
        *reinterpret_cast<float4*>(out + column) = {x[0] * factor, x[1] * factor, x[4] * factor, x[5] * factor};
      }
    }
    __syncwarp();
  }
};

}  // namespace tilewise::cuda::sm90_wide
