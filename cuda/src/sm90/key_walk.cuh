// Which blocks of keys a tile visits.
#pragma once

#include "layout.cuh"

namespace tilewise::cuda::sm90 {

// Walks backwards over the blocks of keys that a tile can see. Under `causal` the nearest keys come first: they tend
// to score highest, so `m` seldom has to move afterwards. The lanes of a warp look at 32 blocks at a time.
template <class S>
class KeyWalk {
 public:
  TILEWISE_DEVICE KeyWalk(const Params& params, const Tile& tile) : params_(params), tile_(tile) {
    const int begin = tile.begin_key, end = tile.end_key;
    lowest_ = uniform(begin / S::kKeys);
    top_ = uniform(end > begin ? (end - 1) / S::kKeys : -1) + 32;
  }

  // The first key of the next block, or kNoBlock.
  TILEWISE_DEVICE int next() {
    while (!pending_) {
      top_ -= 32;
      const unsigned in_ranges = has_ranges<S>(params_) && top_ >= lowest_ ? seek_in_ranges() : ~0u;
      if (top_ < lowest_) return kNoBlock;
      const int block = top_ - lane_index();
      bool visits = block >= lowest_ && (in_ranges >> lane_index() & 1) &&
                    (!params_.skips_blocks || is_visible(block * S::kKeys));
      if constexpr (S::kHasEntries) {
        classes_ = visits ? look_up_classes(block) : 0;
        visits = classes_ != 0;
      }
      pending_ = __ballot_sync(kWholeWarp, visits);
    }
    const int lane = __ffs(pending_) - 1;
    pending_ &= pending_ - 1;
    return (top_ - lane) * S::kKeys;
  }

  // The classes of the squares of the block that `next` has just returned, warpgroup by warpgroup.
  TILEWISE_DEVICE unsigned classes_of(int key) const {
    return __shfl_sync(kWholeWarp, classes_, top_ - key / S::kKeys);
  }

  TILEWISE_DEVICE bool at_most_left(int blocks) const {
    return __popc(pending_) + max(top_ - 31 - lowest_, 0) <= blocks;
  }

 private:
  const Params& params_;
  const Tile& tile_;
  int lowest_, top_;
  unsigned pending_ = 0;  // bit i: block top_ - i is still to be visited
  unsigned classes_ = 0;  // of the block that this lane looked at

  TILEWISE_DEVICE int last_row() const { return min(tile_.row + S::kRows, tile_.band.queries) - 1; }

  // Moves down to the next block that key_ranges may show, however far that is. Bit i of the result says the same of
  // block top_ - i. Each lane looks at one range of one warpgroup.
  TILEWISE_DEVICE unsigned seek_in_ranges() {
    const Problem& p = params_.problem;
    const int lane = opaque(lane_index()), group = lane / kMaxKeyRanges, r = lane % kMaxKeyRanges;
    const int query = query_in<S>(tile_, tile_.row + group * kGroupRows);
    Span keys = Span::none();
    if (group < S::kGroups && r < p.range_count && unsigned(query) < unsigned(tile_.band.queries)) {
      keys = params_.ranges.bounds_of(p, tile_.batch, tile_.q_begin, query)[r].any;
    }
    __syncwarp();
    const int first = unsigned(keys.begin) / S::kKeys, last = int(ceil_div(unsigned(keys.end), S::kKeys)) - 1;
    lowest_ = max(lowest_, __reduce_min_sync(kWholeWarp, first));
    top_ = min(top_, __reduce_max_sync(kWholeWarp, first <= top_ ? last : -1));
    return __reduce_or_sync(kWholeWarp, low_bits(max(top_ - first + 1, 0)) & ~low_bits(max(top_ - last, 0)));
  }

  // The class of a square that shows nothing, or lies outside the sequence, is 0.
  TILEWISE_DEVICE unsigned look_up_classes(int block) const {
    static_assert(S::kKeys % kSquareSide == 0 && S::kGroups * S::kSquares * kClassBits <= 32);
    unsigned classes = 0;
    TILEWISE_UNROLL
    for (int i = 0; i < S::kGroups * S::kSquares; ++i) {
      const int query = tile_.row + i / S::kSquares * kGroupRows,
                key = block * S::kKeys + i % S::kSquares * kSquareSide;
      const unsigned facts = params_.classes.at(tile_.batch, tile_.head, query, key);
      const bool inside = unsigned(query) < unsigned(tile_.band.queries) && key < tile_.band.keys;
      classes |= (inside && (facts & (kShowsSome | kShowsLowest)) ? facts : 0) << kClassBits * i;
    }
    return classes;
  }

  // Whether block_mask shows any of this block's keys to any of the tile's queries.
  TILEWISE_DEVICE bool is_visible(unsigned key) const {
    const unsigned rows = params_.block_rows, keys = params_.block_keys;
    const unsigned last_key = min(key + S::kKeys, tile_.band.keys) - 1;
#pragma unroll 1
    for (unsigned i = tile_.row / rows; i * rows <= last_row(); ++i) {
#pragma unroll 1
      for (unsigned j = key / keys; j * keys <= last_key; ++j) {
        if (*params_.problem.block_mask.template at<const uint8_t>(tile_.batch, tile_.head, i, j)) return true;
      }
    }
    return false;
  }
};

}  // namespace tilewise::cuda::sm90
