// The work of a block whose call may have key_ranges, key_indices or dropout.
//
// With key_indices, the rows of a tile belong to one query, and what Work calls a key is a place in that query's list.
#pragma once

#include "common/dropout.cuh"
#include "common/key_ranges.cuh"
#include "sm80/source.cuh"
#include "sm80/work.cuh"

namespace tilewise::cuda::sm80 {

template <int kRows, int kKeys>
struct ChosenWork : Work<kRows, kKeys, true> {
  using Base = Work<kRows, kKeys, true>;
  using Base::band, Base::batch, Base::end_key, Base::first_query, Base::sequence;

  TILEWISE_DEVICE ChosenWork(const Problem& p, const Plan& plan, bool takes_turns)
      : Base(p, plan, takes_turns), ranges_(key_ranges(p), first_query, this->queries) {
    if (p.has_key_indices) {
      this->share_keys(plan, 0, p.index_count);
    } else if (p.range_count) {
      const Span seen = ranges_.hull();
      this->share_keys(plan, seen.begin, seen.end);
    }
  }

  template <class T>
  TILEWISE_DEVICE KeyTile next_tile(const Problem& p, int key) const {
    if (p.has_key_indices) return {key, false};
    for (;;) {
      const KeyTile tile = Base::template next_tile<T>(p, key);
      if (!p.range_count || tile.key >= end_key) return tile;
      key = ranges_.next_key(tile.key) / kKeys * kKeys;
      if (key == tile.key) return tile;
    }
  }

  // Where a key is stored. One that is outside the band of every row may be in a freed page, and is not looked up.
  TILEWISE_DEVICE Spot spot_of(const Problem& p, int key) const {
    constexpr Spot kNone{0, 0, 0, -1};
    if (key >= end_key) return kNone;
    if (p.has_key_indices) {
      const int64_t listed = p.key_indices.index(batch, this->kv_head, sequence.q_begin + first_query, key);
      key = clamp<int64_t>(listed, -1, kMaxLength);
      bool in_range = !p.range_count;
#pragma unroll 1
      for (int r = 0; r < p.range_count; ++r) in_range |= key_ranges(p).of(first_query, r).holds(key, 1);
      if (!in_range || key >= band.end_key(first_query)) return kNone;
    }
    if (key < band.first_key(first_query)) return kNone;
    if (!p.page_table) return {unsigned(batch), this->kv_head, int(sequence.k_begin) + key, key};
    const unsigned page_size = min(p.page_size, int64_t{kMaxLength});
    return {unsigned(p.physical_page(batch, key / page_size)), this->kv_head, int(key % page_size), key};
  }

  TILEWISE_DEVICE bool covers(const Problem& p, int key) const {
    return p.range_count ? ranges_.covers(key, kKeys) : Base::covers(p, key);
  }

  template <int N>
  TILEWISE_DEVICE void hide(float (&s)[N], const Problem& p, MixedPlace at) const {
    if (p.range_count) {
      key_ranges(p).hide(s, at);
    } else {
      band.hide(s, at);
    }
  }

  // Does to listed keys what ALiBi, bias and the masks do, and hides those that were not read. `own` is the spot of
  // element 0, and the rows are those of these heads.
  template <class Bias, int N>
  TILEWISE_DEVICE void apply_at_keys(float (&s)[N], const Problem& p, const Spot* own, const int (&head)[2]) const {
    if (p.alibi_slopes || p.bias || p.mask || p.block_mask) {
      float in_memory[N];  // so that one short loop can index them
      memcpy(in_memory, s, sizeof s);
#pragma unroll 1
      for (int i = 0; i < N; ++i) {
        const int key = own[column_step(i)].number;
        if (key >= 0) in_memory[i] = changed<Bias>(in_memory[i], p, row_of(i) ? head[1] : head[0], key);
      }
      __syncwarp();
      memcpy(s, in_memory, sizeof s);
    }
    TILEWISE_UNROLL
    for (int i = 0; i < N; ++i) s[i] = own[column_step(i)].number < 0 ? -INFINITY : s[i];
  }

 private:
  TileRanges ranges_;

  TILEWISE_DEVICE KeyRanges key_ranges(const Problem& p) const { return {p, band, batch, int(sequence.q_begin)}; }

  template <class Bias>
  TILEWISE_DEVICE float changed(float s, const Problem& p, int head, int key) const {
    const int batch = opaque(this->batch), query = opaque(first_query);
    if (p.alibi_slopes) {
      s = fmaf(-*p.alibi_slopes.at<const float>(batch, head), fabsf(float(sequence.q_offset + query - key)), s);
    }
    if (p.bias) {
      float bias;
      for_bias_type<Bias>(p, [&](auto type) { bias = to_float(*p.bias.at<decltype(type)>(batch, head, query, key)); });
      s = bias == -INFINITY ? -INFINITY : s + bias;
    }
    if (p.mask && !*p.mask.at<const uint8_t>(batch, head, query, key)) return -INFINITY;
    if (!p.block_mask) return s;
    const unsigned rows = min(p.block_rows, int64_t{kMaxLength}), keys = min(p.block_keys, int64_t{kMaxLength});
    return *p.block_mask.at<const uint8_t>(batch, head, query / rows, key / keys) ? s : -INFINITY;
  }
};

}  // namespace tilewise::cuda::sm80
