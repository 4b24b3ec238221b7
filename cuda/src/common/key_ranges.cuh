// Which keys `key_ranges` leaves visible. Every range here has been cut to the band, so what passes these tests needs
// no test of the band.
#pragma once

#include "masking.cuh"

namespace tilewise::cuda {

// The half-open range [begin, end) of keys or of queries.
struct alignas(8) Span {
  int begin, end;

  // It meets nothing, and widens no other.
  TILEWISE_INLINE static constexpr Span none() { return {2 * kMaxLength, 0}; }

  TILEWISE_DEVICE bool is_empty() const { return end <= begin; }
  TILEWISE_DEVICE bool meets(int first, int count) const { return begin < first + count && first < end; }
  TILEWISE_DEVICE bool holds(int first, int count) const { return begin <= first && first + count <= end; }
  TILEWISE_DEVICE Span hull(Span other) const { return {min(begin, other.begin), max(end, other.end)}; }
  TILEWISE_DEVICE Span overlap(Span other) const { return {max(begin, other.begin), min(end, other.end)}; }

  // The same two over the lanes of a warp.
  TILEWISE_DEVICE Span warp_hull() const {
    return {__reduce_min_sync(kWholeWarp, begin), __reduce_max_sync(kWholeWarp, end)};
  }
  TILEWISE_DEVICE Span warp_overlap() const {
    return {__reduce_max_sync(kWholeWarp, begin), __reduce_min_sync(kWholeWarp, end)};
  }
};

// What the ranges with one number show to some queries. None of them sees a key outside `any`, and each sees `all`.
struct alignas(16) RangeBounds {
  Span any, all;
};

// The bits below number `count`, which may be 32 or more.
TILEWISE_DEVICE uint32_t low_bits(int count) { return __funnelshift_lc(~0u, 0, count); }

// Bit j says whether `keys` holds element j of a row of a fragment, whose element 0 is `key`.
TILEWISE_DEVICE uint32_t row_bits(Span keys, int key) {
  const auto before = [&](int end) {
    const unsigned columns = max(end, key) - key;
    return low_bits(columns / 8 * 2 + min(columns % 8, 2u));
  };
  return before(keys.end) & ~before(keys.begin);
}

template <int N>
TILEWISE_DEVICE void hide_in_row(float (&s)[N], int r, uint32_t visible, float fill = -INFINITY) {
  static_assert(N / 2 <= 32);
  TILEWISE_UNROLL
  for (int j = 0; j < N / 2; ++j) {
    if (!(visible >> j & 1)) s[element_of(r, j)] = fill;
  }
}

// The ranges of one sequence. It reads them anew for each call, and so takes no registers in between.
struct KeyRanges {
  const Problem& p;
  const Band& band;
  int batch, q_begin;

  // Range number r of a query. A query outside the sequence sees nothing.
  TILEWISE_DEVICE Span of(int query, int r) const {
    if (unsigned(query) >= unsigned(band.queries)) return Span::none();
    const View& view = p.key_ranges;
    const int64_t at = view.offset(batch, r, q_begin + query), next = at + view.stride[3];
    const auto narrow = [&](int64_t i) {
      return int(clamp<int64_t>(static_cast<int64_t*>(view.data)[i], 0, kMaxLength));
    };
    const int* words = static_cast<const int*>(view.data);
    const Span given = view.dtype == TILEWISE_INT32 ? Span{words[at], words[next]} : Span{narrow(at), narrow(next)};
    const Span cut = given.overlap({band.first_key(query), band.end_key(query)});
    return cut.is_empty() ? Span::none() : cut;
  }

  // Brings a query's ranges as far as L1, ahead of `hide`.
  TILEWISE_DEVICE void prefetch(int query) const {
    if (unsigned(query) >= unsigned(band.queries)) return;
    const View& view = p.key_ranges;
    const int64_t at = view.offset(batch, 0, q_begin + query) * (view.dtype == TILEWISE_INT32 ? 4 : 8);
    prefetch_to_l1(static_cast<const char*>(view.data) + at);
  }

  // Of `count` queries from `query` on, as far as they exist. The whole warp must call it.
  TILEWISE_DEVICE RangeBounds bounds(int query, int count, int r) const {
    Span any = Span::none(), all{0, kMaxLength};
#pragma unroll 1
    for (int first = max(query, 0), end = min(query + count, band.queries); first < end; first += 32) {
      const Span keys = of(min(first + lane_index(), end - 1), r);
      __syncwarp();
      any = any.hull(keys), all = all.overlap(keys);
    }
    any = any.warp_hull();
    return {any, all.warp_overlap().overlap(any)};
  }

  // The row_bits of everything that a query sees.
  TILEWISE_DEVICE uint32_t visible_in_row(int query, int key) const {
    uint32_t visible = 0;
#pragma unroll 1
    for (int r = 0; r < p.range_count; ++r) visible |= row_bits(of(query, r), key);
    return visible;
  }

  // For a Place or a MixedPlace, and up to 128 keys. The whole warp must call it.
  template <int N, class At>
  TILEWISE_DEVICE void hide(float (&s)[N], At at, float fill = -INFINITY) const {
    TILEWISE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const uint32_t visible = visible_in_row(at.query + at.query_step(2 * r), at.key);
      __syncwarp();
      hide_in_row(s, r, visible, fill);
    }
  }

  // Each lane tests two queries against the warp's 16 keys, and the threads that hold those queries fetch its bits.
  template <int N>
  TILEWISE_DEVICE void hide(float (&s)[N], Place<true> at, float fill = -INFINITY) const {
    const int lane = lane_index(), key = at.key - lane / 4;
    const auto before = [&](int end) { return low_bits(clamp(end - key, 0, 16)); };
    TILEWISE_UNROLL
    for (int first = 0; first < N; first += 32) {
      const int query = at.query + 2 * first + lane / 4 * 8;
      uint32_t own = 0;
#pragma unroll 1
      for (int i = 0; i < 2 * p.range_count; ++i) {
        const Span keys = of(query + i % 2, i / 2);
        own |= (before(keys.end) & ~before(keys.begin)) << 16 * (i % 2);
      }
      __syncwarp();
      TILEWISE_UNROLL
      for (int i = first; i < min(first + 32, N); i += 4) {
        const uint32_t visible = __shfl_sync(kWholeWarp, own, i - first + lane % 4) >> lane / 4;
        TILEWISE_UNROLL
        for (int j = 0; j < 4; ++j) {
          if (!(visible >> (16 * (j % 2) + row_step(j)) & 1)) s[i + j] = fill;
        }
      }
    }
  }
};

// What a tile of queries sees, for a kernel that walks over its keys. Lane r keeps the bounds of range r, so the whole
// warp must call every function. A kernel that walks over queries uses range_table.cuh.
class TileRanges {
 public:
  TILEWISE_DEVICE TileRanges(const KeyRanges& ranges, int query, int count) {
#pragma unroll 1
    for (int r = 0; r < ranges.p.range_count; ++r) {
      const RangeBounds bounds = ranges.bounds(query, count, r);
      if (lane_index() == r) own_ = bounds;
    }
  }

  // No query sees a key outside this.
  TILEWISE_DEVICE Span hull() const { return own_.any.warp_hull(); }

  // The first key from `key` on that a query may see, or 2 * kMaxLength.
  TILEWISE_DEVICE int next_key(int key) const {
    return __reduce_min_sync(kWholeWarp, key < own_.any.end ? max(key, own_.any.begin) : 2 * kMaxLength);
  }

  // Whether each query sees each of these keys. Such a tile need not be hidden.
  TILEWISE_DEVICE bool covers(int key, int count) const { return __any_sync(kWholeWarp, own_.all.holds(key, count)); }

  TILEWISE_DEVICE const RangeBounds& of_lane() const { return own_; }

 private:
  RangeBounds own_{Span::none(), Span::none()};
};

}  // namespace tilewise::cuda
