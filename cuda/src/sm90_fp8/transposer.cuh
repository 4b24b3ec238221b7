// A transposer: a warp that turns each block of V over, in place, between the copy engine and the consumers.
//
// The FP8 product wants the keys along the rows of shared memory. So each square of 64 keys and 64 columns is replaced
// by its transpose, with the keys in the order of pack_permuted. A square is 4 x 4 cells of 16 x 16 bytes, and one
// step exchanges a cell with its mirror image.
#pragma once

#include "layout.cuh"
#include "sm90/loader.cuh"

namespace tilewise::cuda::sm90_fp8 {

constexpr int kSquare = 64;

// Where the square of these keys and columns lies in a block.
template <class S>
TILEWISE_DEVICE constexpr int square_offset(int key, int column) {
  return (column / kPanelRowBytes * S::kKeys + key) * kPanelRowBytes + column % kPanelRowBytes;
}

template <class S>
class Transposer {
 public:
  TILEWISE_DEVICE Transposer(const sm90::Params& params, Shared<S>& shared, int number)
      : params_(params), shared_(shared), number_(number) {}

  TILEWISE_DEVICE void run() {
    sm90::for_each_tile<S>(shared_, [&](const Tile& tile) {
      sm90::KeyWalk<S> walk(params_, tile);
      for (int key = walk.next(); key != sm90::kNoBlock; key = walk.next()) {
        if constexpr (Shared<S>::kHasKeyScales) {
          if (scales_keys(params_.problem)) bring_scales(tile, key);
        }
        shared_.v_ring.wait(stage_);
        if (const int keys = uniform(tile.band.keys - key); keys < S::kKeys) wipe_from(keys);
        transpose(shared_address(shared_.v[stage_.stage()]));
        fence_async_proxy();
        shared_.transposed[stage_.stage()].arrive();
        stage_.advance();
      }
    });
  }

 private:
  static constexpr int kWipedBarrier = 1 + S::kGroups;  // the consumers take their turns at those before it
  static constexpr int kSteps = 8;                      // of a square
  static constexpr int kDown = S::kKeys / kSquare, kSquares = kDown * (S::kWidth / kSquare);
  static constexpr int kAtOnce = S::kGroups == 2 && kSquares % 4 == 0 ? 4 : 2;  // as the registers allow

  const sm90::Params& params_;
  Shared<S>& shared_;
  const int number_;
  Cursor<S::kStages> stage_;

  // What follows a sequence's last key may be NaN, which a weight of zero would not remove from P V.
  TILEWISE_DEVICE void wipe_from(int row) {
    if (number_ == 0) wipe_rows_from(shared_.v[stage_.stage()], row);
    named_sync(kWipedBarrier, kTransposers * 32);
  }

  TILEWISE_DEVICE void transpose(uint32_t block) const {
    // A transposing load leaves a lane two neighbouring columns. Half of the lanes store the odd one first, so that
    // the eight rows of a store fall into different banks.
    const unsigned lane = lane_index();
    const uint32_t first = lane < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
    const auto in_first_cell = [](unsigned row) { return row * kPanelRowBytes + row % 8 * 16; };
    const uint32_t from_row = in_first_cell(lane % 16),
                   to_row = in_first_cell(lane % 8 * 2 + (lane / 4 ^ lane / 8) % 2);
#pragma unroll 1
    for (unsigned step = number_; step < kSteps; step += kTransposers) {
      // Each half of the warp points at one cell, (down, down ^ apart). Two cells on the diagonal share a step.
      constexpr unsigned kCellDown = 16 * kPanelRowBytes, kCellAcross = 16;
      const unsigned apart = step / 2, flip = max(apart, 1u);
      const unsigned down = step % 2 * (flip % 2 + 1) ^ (lane < 16 ? 0 : flip);
      const uint32_t diagonal = down * (kCellDown + kCellAcross);
      const uint32_t from = block + (from_row ^ diagonal ^ apart * kCellAcross);
      const uint32_t to = block + (to_row ^ diagonal ^ apart * kCellDown);
      TILEWISE_UNROLL
      for (int begin = 0; begin < kSquares; begin += kAtOnce) {
        uint32_t x[kAtOnce][4];
        TILEWISE_UNROLL
        for (int i = 0; i < kAtOnce; ++i) load_matrices<true>(x[i], in_square(from, begin + i));
        __syncwarp();
        TILEWISE_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          const uint32_t rows[] = {__byte_perm(x[i][0], x[i][1], first), __byte_perm(x[i][0], x[i][1], second),
                                   __byte_perm(x[i][2], x[i][3], first), __byte_perm(x[i][2], x[i][3], second)};
          store_matrices(in_square(to, begin + i), rows);
        }
      }
    }
  }

  // The same place in square number n. Within a row, the swizzle makes that an exclusive or.
  TILEWISE_DEVICE static uint32_t in_square(uint32_t address, int n) {
    const int offset = square_offset<S>(n % kDown * kSquare, n / kDown * kSquare);
    return (address ^ offset % kPanelRowBytes) + offset / kPanelRowBytes * kPanelRowBytes;
  }

  // The scales of keys that no query sees are never read, and neither are their pages.
  TILEWISE_DEVICE void bring_scales(const Tile& tile, int key) {
    const Problem& p = params_.problem;
    shared_.scales_read[stage_.stage()].wait_or_trap(stage_.parity() ^ 1);
#pragma unroll 1
    for (int i = number_ * 32 + lane_index(); i < S::kKeys; i += kTransposers * 32) {
      float scale = 1;
      if (key + i >= tile.band.first_key(0) && key + i < tile.end_key) {
        const unsigned own = key + i, page_size = p.page_size;
        const int64_t outer = p.page_table ? p.physical_page(tile.batch, own / page_size) : tile.batch;
        const int row = p.page_table ? own % page_size : tile.k_begin + own;
        scale = *p.k_scale.runs.template at<const float>(outer, tile.kv_head, row);
      }
      shared_.key_scales[stage_.stage()][i] = scale;
    }
    __syncwarp();
  }
};

}  // namespace tilewise::cuda::sm90_fp8
