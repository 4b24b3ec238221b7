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
    const unsigned rounded = max(end + (7 - key), 7);
    return low_bits(rounded / 8 + (rounded - 1) / 8);  // the even columns and the odd ones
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

// Which scores of a fragment are visible. A kernel can work this out while the scores are still being summed.
//
// With the keys in up to 128 columns, word r has the row_bits of the thread's row r. With the keys in the rows, word w
// of a lane is for query 64 w + 2 lane and the next, and has 16 bits for each. The whole warp must call each function.
struct VisibleBits {
  uint32_t word[2];

  // The first query that this lane looks at.
  template <class At>
  TILEWISE_DEVICE static int first_query(At at) {
    return at.query + (At::kKeysInColumns ? 0 : lane_index() / 4 * 8);
  }

  // For a fragment of N at a Place or a MixedPlace. The query that lies `step` after first_query(at) sees
  // range_of(step, r), for each r below `count`.
  template <int N, class At, class RangeOf>
  TILEWISE_DEVICE static VisibleBits of(At at, int count, RangeOf range_of) {
    VisibleBits bits{};
    int r = 0;
#pragma unroll 1
    do {
      if constexpr (At::kKeysInColumns) {
        const Span upper = range_of(0, r), lower = range_of(at.query_step(2), r);
        bits.word[0] |= row_bits(upper, at.key), bits.word[1] |= row_bits(lower, at.key);
      } else {
        const auto before = [&](int end) { return low_bits(max(end - (at.key - lane_index() / 4), 0)); };
        const auto half = [&](Span keys) { return before(keys.end) & ~before(keys.begin); };
        TILEWISE_UNROLL
        for (int w = 0; w < ceil_div(N, 32); ++w) {
          const Span even = range_of(64 * w, r), odd = range_of(64 * w + 1, r);
          bits.word[w] |= __byte_perm(half(even), half(odd), 0x5410);
        }
      }
    } while (++r < count);
    return bits;
  }

  template <bool kTransposed = false, int N>
  TILEWISE_DEVICE void hide(float (&s)[N], float fill = -INFINITY) const {
    static_assert(N <= 64);
    if constexpr (kTransposed) {
      TILEWISE_UNROLL
      for (int i = 0; i < N; i += 4) {
        const uint32_t bits = __shfl_sync(kWholeWarp, word[i / 32], i % 32 + lane_index() % 4) >> lane_index() / 4;
        TILEWISE_UNROLL
        for (int j = 0; j < 4; ++j) {
          if (!(bits >> (16 * (j % 2) + row_step(j)) & 1)) s[i + j] = fill;
        }
      }
    } else {
      hide_in_row(s, 0, word[0], fill);
      hide_in_row(s, 1, word[1], fill);
    }
  }
};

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

  // For a fragment of up to 64. The whole warp must call it.
  template <int N, class At>
  TILEWISE_DEVICE void hide(float (&s)[N], At at, float fill = -INFINITY) const {
    const auto range_of = [&](int step, int r) { return of(VisibleBits::first_query(at) + step, r); };
    const VisibleBits bits = VisibleBits::of<N>(at, p.range_count, range_of);
    __syncwarp();
    bits.hide<!At::kKeysInColumns>(s, fill);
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

 private:
  RangeBounds own_{Span::none(), Span::none()};
};

}  // namespace tilewise::cuda
