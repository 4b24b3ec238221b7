// The loader: a warpgroup that fills the stages ahead of the consumers.
//
// The copy engine loads a block of keys that is whole and lies in one piece. Everything else is gathered row by row:
// queries, listed keys, short pages, and the blocks at a sequence's ends. A row that must not be read arrives as zeros.
#pragma once

#include "layout.cuh"

namespace tilewise::cuda::sm90_wide {

template <class T, bool kLatent>
class Loader {
 public:
  TILEWISE_DEVICE Loader(const Params& params, Shared& shared, int warp)
      : params_(params), p_(params.problem), shared_(shared), warp_(warp) {}

  TILEWISE_DEVICE void run() {
    shared_.for_each_tile([&](const Tile& tile) {
      load_queries(tile);
      const int first = uniform(tile.first_block), count = uniform(tile.end_block) - first;
#pragma unroll 1
      for (int i = 0; i < (kLatent ? count : 2 * count); ++i) {
        const bool is_last = i == 2 * count - 1, values = kLatent || is_last || (i > 0 && i % 2 == 0);
        load_keys(tile, first + (kLatent ? i : (i + 1) / 2 - values), values);
      }
    });
  }

 private:
  const Params& params_;
  const Problem& p_;
  Shared& shared_;
  const int warp_;
  Cursor<kStages> stage_;

  // A warp gathers 16 rows. With qv, its upper lanes look after the narrow part of each, and its lower ones the wide.
  TILEWISE_DEVICE int own_row() const { return warp_ * kWarpRows + lane_index() % kWarpRows; }
  TILEWISE_DEVICE static bool has_narrow_part() { return kLatent && lane_index() >= kWarpRows; }

  TILEWISE_DEVICE void load_queries(const Tile& tile) {
    const Row row = params_.order(tile, own_row());
    const View& q = kLatent && !has_narrow_part() ? p_.qv : p_.q;
    const T* start = q.at<const T>(tile.batch, row.head, tile.q_begin + row.query);
    gather(row.exists ? start : nullptr, kLatent ? p_.dv : p_.d);
  }

  // Loads a block of K or of V, or with qv both.
  TILEWISE_DEVICE void load_keys(const Tile& tile, int block, bool values) {
    const int first = block * kKeys;
    if (params_.has_boxes && uniform(first >= tile.band.first_key(0) && first + kKeys <= tile.band.keys)) {
      load_boxes(values ? params_.v : params_.k, locate(tile, first));
      return;
    }
    const int key = p_.has_key_indices ? listed_key(tile, first + own_row()) : readable_key(tile, first + own_row());
    const T* start = nullptr;
    if (key >= 0) {
      const Corner at = locate(tile, key);
      start = (values && !has_narrow_part() ? p_.v : p_.k).template at<const T>(at.batch, at.head, at.row);
    }
    __syncwarp();
    gather(start, values ? p_.dv : p_.d);
  }

  // The key, or -1 if it does not exist or its page may have been freed.
  TILEWISE_DEVICE static int readable_key(const Tile& tile, int key) {
    return key >= tile.band.first_key(0) && key < tile.band.keys ? key : -1;
  }

  // The key in this slot of the query's list, or -1 if the query does not see it.
  TILEWISE_DEVICE int listed_key(const Tile& tile, int slot) const {
    if (slot >= p_.index_count || tile.query >= tile.band.queries) return -1;
    const View& list = p_.key_indices;
    const int bytes = list.dtype == TILEWISE_INT32 ? 4 : 8;
    const char* entry = static_cast<const char*>(list.data) +
                        list.offset(tile.batch, tile.kv_head, tile.q_begin + tile.query, slot) * bytes;
    if (slot + kKeys < p_.index_count) prefetch_to_l1(entry + kKeys * bytes * list.stride[3]);
    const int64_t key =
        bytes == 4 ? *reinterpret_cast<const int32_t*>(entry) : *reinterpret_cast<const int64_t*>(entry);
    return key >= tile.band.first_key(tile.query) && key < tile.band.end_key(tile.query) ? key : -1;
  }

  TILEWISE_DEVICE Corner locate(const Tile& tile, unsigned key) const {
    if (!p_.page_table) return {0, tile.k_begin + int(key), tile.kv_head, p_.packed ? 0 : tile.batch};
    const unsigned page_size = p_.page_size;
    return {0, int(key % page_size), tile.kv_head, int(p_.physical_page(tile.batch, key / page_size))};
  }

  // The warps of the block, or of the pair, take the panels in turn.
  TILEWISE_DEVICE void load_boxes(const CUtensorMap& map, Corner at) {
    constexpr int kPanels = kWidePanels + kLatent;
    Barrier& full = shared_.ring.acquire(stage_);
    in_one_lane([&] {
      const CachePolicy policy(params_.reads_once);
      full.arrive_expecting(kPanels * kPanelBytes / kWarps);
#pragma unroll 1
      for (int panel = warp_ + kWarps * blockIdx.y; panel < kPanels; panel += kWarps * gridDim.y) {
        const CUtensorMap& source = panel < kWidePanels ? map : params_.k;
        at.column = panel % kWidePanels * kPanelColumns;
        if (params_.schedule.is_paired) {
          tma_load_to_pair(shared_.panel(stage_, panel), source, at, full, policy);
        } else {
          tma_load(shared_.panel(stage_, panel), source, at, full, policy);
        }
      }
    });
    stage_.advance();
  }

  // `start` is that of this lane's row, or null. Eight lanes copy a row of a panel.
  TILEWISE_DEVICE void gather(const T* start, int wide_columns) {
    const int chunk = lane_index() % 8;
    const auto copy = [&](uint32_t to, int lane, int columns, auto panels) {
      const auto from =
          reinterpret_cast<const char*>(__shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(start), lane));
      const int left = from ? columns - 8 * chunk : 0;
      TILEWISE_UNROLL
      for (int panel = 0; panel < panels; ++panel) {
        copy_async(to + panel * kPanelBytes, from + 16 * chunk + panel * kPanelRowBytes, left <= panel * kPanelColumns);
      }
    };
    Barrier& full = shared_.ring.acquire(stage_);
#pragma unroll 1
    for (int step = 0; step < kWarpRows / 4; ++step) {
      const int row = 4 * step + lane_index() / 8;
      const uint32_t to = shared_.panel(stage_) + chunk_offset<kRows>(warp_ * kWarpRows + row, chunk);
      copy(to, row, wide_columns, std::integral_constant<int, kWidePanels>{});
      if (kLatent) copy(to + kWidePanels * kPanelBytes, kWarpRows + row, p_.d, std::integral_constant<int, 1>{});
    }
    hold_for_copies(full);
    const unsigned present = __ballot_sync(kWholeWarp, start != nullptr);
    __syncwarp();
    in_one_lane([&] {
      shared_.visible[stage_.stage()][warp_] = present;
      full.arrive();
    });
    stage_.advance();
  }
};

}  // namespace tilewise::cuda::sm90_wide
