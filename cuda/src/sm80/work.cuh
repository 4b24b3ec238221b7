// What one thread block of the forward pass computes: its rows, and the tiles of keys that they see.
#pragma once

#include "common/scores.cuh"
#include "common/slots.cuh"
#include "sm80/plan.h"

namespace tilewise::cuda::sm80 {

struct Row {
  int query, head;
};

struct KeyTile {
  int key;       // the first
  bool checked;  // mask, bias or block_mask changes some of it, or may
};

// Only a general one has slices of out, or tiles that end with their query.
template <int kRows, int kKeys, bool kGeneralValue = false>
struct Work {
  static constexpr bool kGeneral = kGeneralValue;

  int slice;
  int batch, first_head, kv_head, bundle_heads;
  int first_row, rows;  // in the bundle; there is nothing to do unless rows > 0
  int first_query, queries;
  int begin_key, end_key;
  Sequence sequence;
  Band band;

  TILEWISE_DEVICE Work(const Problem& p, const Plan& plan, bool takes_turns) : bundle_heads(plan.bundle_heads) {
    const unsigned block = kGeneral ? blockIdx.x / plan.slices : blockIdx.x;
    slice = kGeneral ? blockIdx.x % plan.slices : 0;
    const bool by_query = kGeneral && plan.query_tiles;

    // Blocks go through the units that fit the L2 cache, from the last tile, which under a causal mask is the longest.
    const unsigned first_unit = block / (plan.tiles * plan.units_together) * plan.units_together;
    const unsigned index = block - first_unit * plan.tiles;
    const unsigned together = min(plan.units_together, int(plan.units - first_unit));
    const unsigned unit = first_unit + index % together;
    Slot slot{int(unit / plan.bundles), int(plan.tiles - 1 - index / together)};
    if (p.cu_seqlens_q) {
      slot = by_query ? find_slot<1>(p.cu_seqlens_q, p.batch, p.nq, slot.tile, plan.query_tiles)
                      : find_slot<kRows>(p.cu_seqlens_q, p.batch, p.nq, slot.tile, bundle_heads);
    }

    batch = slot.batch;
    first_head = unit % plan.bundles * bundle_heads;
    kv_head = unsigned(first_head) / unsigned(p.group);
    sequence = p.sequence(batch);
    band = Band::of(p, sequence);
    first_row = min(slot.tile, kMaxLength / kRows) * kRows;
    rows = min(band.queries * bundle_heads - first_row, kRows);
    if (by_query) {
      const int query = min(slot.tile / plan.query_tiles, band.queries), head = slot.tile % plan.query_tiles * kRows;
      first_row = query * bundle_heads + head;
      rows = query < band.queries ? min(bundle_heads - head, kRows) : 0;
    }
    first_query = row(0).query;
    queries = row(kRows - 1).query + 1 - first_query;
    share_keys(plan, band.first_key(first_query), band.end_key(first_query + queries - 1), takes_turns);
  }

  // The parts share the tiles of the keys [first, end) evenly.
  TILEWISE_DEVICE void share_keys(const Plan& plan, int first, int end, bool takes_turns = false) {
    const int begin = first / kKeys * kKeys;
    const int part_keys = first < end ? ceil_div(ceil_div(end - begin, kKeys), plan.parts) * kKeys : 0;
    begin_key = begin + blockIdx.y * (takes_turns ? kKeys : part_keys);
    end_key = takes_turns && first < end ? end : min(begin_key + part_keys, end);
  }

  // What to read in place of a hidden key at an edge of the work, whose page may have been freed or never filled.
  TILEWISE_DEVICE int nearest_readable(int key) const { return min(max(key, first_query + band.lower), end_key - 1); }

  // Whether the tile from `key` on needs no `hide`.
  TILEWISE_DEVICE bool covers(const Problem&, int key) const { return band.covers(first_query, queries, key, kKeys); }

  template <int N>
  TILEWISE_DEVICE void hide(float (&s)[N], const Problem&, MixedPlace at) const {
    band.hide(s, at);
  }

  // Rows past the end repeat the last one, so that all of them lie inside the tensors.
  TILEWISE_DEVICE Row row(int r) const {
    const unsigned index = first_row + min(r, rows - 1);
    return {int(index / bundle_heads), first_head + int(index % bundle_heads)};
  }

  template <class T>
  TILEWISE_DEVICE T* start_of(const View& view, Row row) const {
    return view.at<T>(batch, row.head, sequence.q_begin + row.query);
  }

  // The first tile from `key` on that is not wholly hidden, or one past end_key. The whole warp must call it.
  template <class T>
  TILEWISE_DEVICE KeyTile next_tile(const Problem& p, int key) const {
    for (;; key += kKeys) {
      const KeyTile tile = next_in_blocks(p, key);
      key = tile.key;
      if ((!p.mask && !p.bias) || key >= end_key) return tile;
      const Visibility shown = by_entries<T>(p, key);
      if (shown != kNone) return {key, tile.checked || shown == kSome};
    }
  }

 private:
  enum Visibility : int { kNone, kSome, kAll };

  // The same, as far as block_mask tells.
  TILEWISE_DEVICE KeyTile next_in_blocks(const Problem& p, int key) const {
    if (!p.block_mask) return {key, false};
    for (; key < end_key; key += 32 * kKeys) {
      const Visibility mine = by_blocks(p, key + opaque(lane_index()) * kKeys);
      const unsigned shown = __ballot_sync(kWholeWarp, mine != kNone);
      if (shown == 0) continue;
      const int lane = __ffs(shown) - 1;
      return {key + lane * kKeys, __shfl_sync(kWholeWarp, mine, lane) == kSome};
    }
    return {key, false};
  }

  // What `mask` and `bias` do to a tile; kAll means nothing at all. It looks only where the rows share a few rows of
  // entries, as they do when decoding and under key padding.
  template <class T>
  TILEWISE_DEVICE Visibility by_entries(const Problem& p, int key) const {
    constexpr int kMostRows = 8;
    const int distinct = p.mask.stride[2] || p.bias.stride[2] ? queries : 1;
    if (distinct > kMostRows || (bundle_heads > 1 && (p.mask.stride[1] || p.bias.stride[1]))) return kSome;
    bool shows = false, changes = false;
#pragma unroll 1
    for (int i = 0; i < distinct; ++i) {
      const int query = opaque(first_query + i), lane = opaque(lane_index());
      float added[ceil_div(kKeys, 32)] = {};
      const auto read = [&](const View& view, auto type, auto use) {
        const auto* row = view.at<const decltype(type)>(opaque(batch), opaque(first_head), query);
        const auto entry = [&](int ahead) { return row + min(key + ahead, end_key - 1) * view.stride[3]; };
        TILEWISE_UNROLL
        for (int j = 0; j < ceil_div(kKeys, 32); ++j) use(added[j], *entry((32 * j + lane) % kKeys));
        prefetch_to_l1(entry(kKeys + 32 * lane));  // for the tiles to come
      };
      if (p.bias) {
        for_bias_type<T>(p, [&](auto type) { read(p.bias, type, [](float& x, auto bias) { x = to_float(bias); }); });
      }
      if (p.mask) read(p.mask, uint8_t{}, [](float& x, uint8_t visible) { x = visible ? x : -INFINITY; });
      for (const float x : added) shows |= x != -INFINITY, changes |= x != 0;
    }
    return !__any_sync(kWholeWarp, shows) ? kNone : __any_sync(kWholeWarp, changes) ? kSome : kAll;
  }

  TILEWISE_DEVICE Visibility by_blocks(const Problem& p, int key) const {
    if (key >= end_key) return kNone;
    const unsigned block_rows = opaque(min(p.block_rows, int64_t{kMaxLength}));
    const unsigned block_keys = opaque(min(p.block_keys, int64_t{kMaxLength}));
    const int query = opaque(first_query), top = query / block_rows;
    const int height = (query + queries - 1) / block_rows + 1 - top;
    const int left = key / block_keys, width = (min(key + kKeys, end_key) - 1) / block_keys + 1 - left;
    if (height * width > 64) return kSome;  // looking at such small blocks would cost as much as the tile
    int shown = 0;
#pragma unroll 1
    for (int i = 0; i < height * width; ++i) {
      shown +=
          *p.block_mask.at<const uint8_t>(opaque(batch), opaque(first_head), top + i / width, left + i % width) != 0;
    }
    return shown == 0 ? kNone : shown < height * width ? kSome : kAll;
  }
};

}  // namespace tilewise::cuda::sm80
