// The loader: a warpgroup that fills the stages ahead of the consumers.
//
// The copy engine loads a block of keys that is whole and lies in one piece. Everything else is gathered row by row:
// queries, listed keys, short pages, and the blocks at a sequence's ends. A row that must not be read arrives as zeros.
#pragma once

#include "codes.cuh"

namespace tilewise::cuda::sm90_wide {

template <class T, Form kForm>
class Loader {
  static constexpr bool kLatent = kForm != Form::kWide, kHasCodes = kForm == Form::kLatentCodes;

 public:
  TILEWISE_DEVICE Loader(const Params& params, Shared& shared, int warp)
      : params_(params), p_(params.problem), shared_(shared), warp_(warp) {}

  TILEWISE_DEVICE void run() {
    named_sync(kShareFound, 2 * kWarpgroup);
    shared_.for_each_tile([&](const Tile& tile) {
      load_queries(tile);
      const int first = uniform(tile.first_block), end = uniform(tile.end_block);
      if constexpr (kHasCodes) {
        load_codes(tile, first, end);
      } else {
        load_blocks(tile, first, end - first);
      }
    });
    // The other block of a pair must not arrive at the barriers of one that has ended.
    for (int i = 0; i < kStages; ++i, stage_.advance()) shared_.ring.acquire(stage_);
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

  TILEWISE_DEVICE void load_blocks(const Tile& tile, int first, int count) {
#pragma unroll 1
    for (int i = 0; i < (kLatent ? count : 2 * count); ++i) {
      const bool is_last = i == 2 * count - 1, values = kLatent || is_last || (i > 0 && i % 2 == 0);
      load_keys(tile, first + (kLatent ? i : (i + 1) / 2 - values), values);
    }
  }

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
      load_boxes(values ? params_.v : params_.k, locate(tile, first), values ? p_.dv : p_.d);
      return;
    }
    const int key = own_key(tile, block);
    const T* start = nullptr;
    if (key >= 0) {
      const Corner at = locate(tile, key);
      start = (values && !has_narrow_part() ? p_.v : p_.k).template at<const T>(at.batch, at.head, at.row);
    }
    __syncwarp();
    gather(start, values ? p_.dv : p_.d);
  }

  // The next block is looked up, and brought to L2, while the codes of this one are on their way.
  TILEWISE_DEVICE void load_codes(const Tile& tile, int first, int end) {
    const char*& start = shared_.code_starts[threadIdx.x];
    float& scale = shared_.code_scales[threadIdx.x];
#pragma unroll 1
    for (int block = first - 1; block < end; ++block) {
      const CodeRows rows(p_, shared_.panel(stage_), warp_);
      if (block >= first) {
        shared_.ring.acquire(stage_);
        rows.copy(start, scale);
        note_visible(start);
      }
      if (block + 1 < end) find_codes(tile, block + 1, start, scale);
      if (block < first) continue;
      sm80::for_code_type(p_.k.dtype, [&](auto code) { rows.widen<decltype(code)>(); });
      announce();
    }
  }

  TILEWISE_DEVICE void find_codes(const Tile& tile, int block, const char*& start, float& scale) const {
    const int key = own_key(tile, block);
    start = nullptr, scale = 0;
    if (key >= 0) {
      const Corner at = locate(tile, key);
      const char* row = (has_narrow_part() ? p_.k : p_.v).template at<const char>(at.batch, at.head, at.row);
      TILEWISE_UNROLL
      for (int byte = 0; byte < kWide; byte += 128) {
        if (byte < (has_narrow_part() ? p_.d : p_.dv)) prefetch_to_l2(row + byte);
      }
      const Scale& scales = has_narrow_part() ? p_.k_scale : p_.v_scale;
      start = row;
      scale = scales.runs ? *scales.runs.at<const float>(at.batch, at.head, at.row) : scales.number;
    }
    __syncwarp();
  }

  // This lane's key in the block, or -1 if it does not exist or its page may have been freed.
  TILEWISE_DEVICE int own_key(const Tile& tile, int block) const {
    const int key = block * kKeys + own_row();
    if (p_.has_key_indices) return listed_key(tile, key);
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

  TILEWISE_DEVICE Corner locate(const Tile& tile, int key) const {
    if (!p_.page_table) return {0, tile.k_begin + key, tile.kv_head, p_.packed ? 0 : tile.batch};
    return {0, key % params_.page_size, tile.kv_head, int(p_.physical_page(tile.batch, key / params_.page_size))};
  }

  // The warps of the block, or of the pair, take the panels in turn.
  TILEWISE_DEVICE void load_boxes(const CUtensorMap& map, Corner at, int columns) {
    const int used = ceil_div(unsigned(columns), kPanelColumns);
    Barrier& full = shared_.ring.acquire(stage_);
    if (used < kWidePanels) wipe_panels_from(used, full);
    in_one_lane([&] {
      const CachePolicy policy(params_.reads_once);
      full.arrive_expecting((used + kLatent) * (kPanelBytes / kWarps));
#pragma unroll 1
      for (int i = warp_ + kWarps * blockIdx.y; i < used + kLatent; i += kWarps * gridDim.y) {
        const bool is_narrow = kLatent && i == used;
        const int panel = is_narrow ? kWidePanels : i;
        const CUtensorMap& source = is_narrow ? params_.k : map;
        at.column = is_narrow ? 0 : i * kPanelColumns;
        if (params_.schedule.is_paired) {
          tma_load_to_pair(shared_.panel(stage_, panel), source, at, full, policy);
        } else {
          tma_load(shared_.panel(stage_, panel), source, at, full, policy);
        }
      }
    });
    stage_.advance();
  }

  // The copy engine would fill these with zeros too, but three such panels doubled the time of a call.
  TILEWISE_DEVICE void wipe_panels_from(int first, Barrier& full) {
#pragma unroll 1
    for (int panel = first; panel < kWidePanels; ++panel) {
      const uint32_t to = shared_.panel(stage_, panel) + 16 * threadIdx.x;
      TILEWISE_UNROLL
      for (int byte = 0; byte < kPanelBytes; byte += 16 * kWarpgroup) copy_async(to + byte, nullptr, /*absent=*/true);
    }
    hold_for_copies(full);
    __syncwarp();
  }

  // `start` is that of this lane's row, or null. Eight lanes copy a row of a panel.
  TILEWISE_DEVICE void gather(const T* start, int wide_columns) {
    const int chunk = lane_index() % 8;
    const auto copy = [&](uint32_t to, int lane, int columns, auto panels) {
      const auto from = reinterpret_cast<const char*>(pointer_of_lane(start, lane));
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
    __syncwarp();
    note_visible(start);
    announce();
  }

  TILEWISE_DEVICE void note_visible(const void* start) {
    const unsigned present = __ballot_sync(kWholeWarp, start != nullptr);
    in_one_lane([&] { shared_.visible[stage_.stage()][warp_] = present; });
  }

  // Codes were widened by every lane, so every lane speaks for itself.
  TILEWISE_DEVICE void announce() {
    Barrier& full = shared_.ring.full[stage_.stage()];
    if (kHasCodes) full.arrive();
    if (!kHasCodes) in_one_lane([&] { full.arrive(); });
    stage_.advance();
  }
};

}  // namespace tilewise::cuda::sm90_wide
