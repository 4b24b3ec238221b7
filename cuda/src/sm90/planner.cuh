// The planner: one warp that finds the next tile, describes it to the others, and loads its queries.
#pragma once

#include "key_walk.cuh"
#include "tile_source.cuh"

namespace tilewise::cuda::sm90 {

// The union of two spans if that is one, and otherwise the longer.
TILEWISE_DEVICE Span longest_in(Span a, Span b) {
  if (max(a.begin, b.begin) <= min(a.end, b.end)) return a.hull(b);
  return a.end - a.begin >= b.end - b.begin ? a : b;
}

// What all the ranges together show to the tile of queries that holds this one.
TILEWISE_DEVICE RangeBounds join_ranges(const Params& params, const Tile& tile, int query) {
  const RangeBounds* bounds = params.ranges.bounds_of(params.problem, tile.batch, tile.q_begin, query);
  RangeBounds keys{Span::none(), Span::none()};
#pragma unroll 1
  for (int r = 0; r < params.problem.range_count; ++r) {
    keys = {keys.any.hull(bounds[r].any), longest_in(keys.all, bounds[r].all)};
  }
  return keys;
}

template <class S>
TILEWISE_DEVICE Part plan_part(const Params& params, const Tile& tile, int row, int first_key) {
  const Band& band = tile.band;
  const int first = query_in<S>(tile, row), last = min(query_in<S>(tile, row + kGroupRows), band.queries) - 1;
  const bool has_queries = row >= 0 && first <= last;
  RangeBounds keys{{band.first_key(first), band.end_key(last)}, {band.first_key(last), band.end_key(first)}};
  if (has_ranges<S>(params) && has_queries) keys = join_ranges(params, tile, first);
  const int end_key = has_queries && !keys.any.is_empty() ? keys.any.end : 0;
  return {row, first_key, keys.any.begin - S::kKeys + 1, end_key, keys.all.begin, keys.all.end - S::kKeys, false};
}

TILEWISE_DEVICE Destination plan_destination(const Problem& p, const Tile& tile, int row) {
  return {{0, tile.q_begin + row, tile.head, p.cu_seqlens_q ? 0 : tile.batch},
          p.lse ? p.lse.at<float>(tile.batch, tile.head, tile.q_begin + row) : nullptr,
          row < 0 ? 0 : tile.band.queries - row,
          sink_of(p, tile.head)};
}

template <class S>
class Planner {
 public:
  TILEWISE_DEVICE Planner(const Params& params, Shared<S>& shared) : params_(params), shared_(shared) {}

  TILEWISE_DEVICE void run() {
    std::conditional_t<S::kListed, ListedTiles<S>, RegularTiles<S>> source(params_);
    Tile tile;
    for (int number = source.first(); number != kNoTile; number = source.after(number)) {
      if (!source.locate(number, tile)) continue;
      const int parity = slot_.count % 2;
      const int slot = publish(tile);
      plan_parts(shared_.tiles[slot], slot);
      load_queries(shared_.tiles[slot]);
      if (has_ranges<S>(params_)) prefetch_ranges(shared_.tiles[slot]);
      shared_.tile_wanted.wait_or_trap(parity);
    }
    tile.batch = -1;
    const int slot = publish(tile);
    if (lane_index() < S::kGroups) shared_.parts[slot][lane_index()].is_stop = true;
    for (int group = 0; group < S::kGroups; ++group) announce(group, shared_.q_rings[group].acquire(q_));
  }

 private:
  const Params& params_;
  Shared<S>& shared_;
  Cursor<kTileSlots> slot_;
  Cursor<S::kQueryStages> q_;

  // Sets the loaders going, and returns the tile's slot.
  TILEWISE_DEVICE int publish(const Tile& tile) {
    const int slot = slot_.stage();
    Barrier& full = shared_.tile_ring.acquire(slot_);
    in_one_lane([&] {
      shared_.tiles[slot] = tile;
      full.arrive();
    });
    slot_.advance();
    return slot;
  }

  // A lane for each warpgroup.
  TILEWISE_DEVICE void plan_parts(const Tile& tile, int slot) {
    const int first_key = KeyWalk<S>(params_, tile).next();
    if (const int group = lane_index(); group < S::kGroups) {
      const int row = tile.row + group * kGroupRows;
      shared_.parts[slot][group] = plan_part<S>(params_, tile, row, first_key);
      shared_.destinations[slot][group] = plan_destination(params_.problem, tile, row);
      if constexpr (!std::is_empty_v<typename S::Note>) shared_.notes[slot][group] = S::Note::of(params_.problem, tile);
    }
    __syncwarp();
  }

  // The lane that wrote a warpgroup's records arrives for them. racecheck does not accept another lane's word for it.
  TILEWISE_DEVICE static void announce(int group, Barrier& full) {
    if (lane_index() == group) full.arrive();
    __syncwarp();
  }

  TILEWISE_DEVICE void load_queries(const Tile& tile) {
    const bool is_bundle = S::kListed && uniform(tile.cut.shift) > 0;
    const int batch = params_.problem.cu_seqlens_q ? 0 : tile.batch;
    if constexpr (S::kHoldsQueries) {
      if (!is_bundle) prefetch_queries({0, tile.q_begin + tile.row, tile.head, batch});
    }
#pragma unroll 1
    for (int group = 0; group < S::kGroups; ++group) {
      const int query = query_in<S>(tile, tile.row + group * kGroupRows), token = tile.q_begin + query;
      const bool has_rows = uniform(unsigned(query) < unsigned(tile.band.queries));
      const Corner at = is_bundle ? Corner{0, tile.head, token, batch} : Corner{0, token, tile.head, batch};
      Barrier& full = shared_.q_rings[group].acquire(q_);
      if (has_rows) {
        in_one_lane([&] {
          const uint32_t buffer = shared_address(shared_.q[q_.stage()][group]);
          full.expect(sizeof shared_.q[0][0]);
          load_panels<S::kPanels, kGroupRows>(buffer, is_bundle ? params_.bundled_q : params_.q, at, full);
        });
      }
      announce(group, full);
    }
    q_.advance();
  }

  TILEWISE_DEVICE void prefetch_ranges(const Tile& tile) const {
    const int first = uniform(query_in<S>(tile, max(tile.row, 0)) / RangeTable::kSide);
    const int end =
        uniform(ceil_div(min(query_in<S>(tile, tile.row + S::kRows), tile.band.queries), RangeTable::kSide));
    params_.ranges.prefetch(params_.problem, params_.ranges.query_tile(tile.batch, tile.q_begin) + first, end - first);
  }

  // While the tile before holds on to the buffer, the queries can at least come as far as L2.
  TILEWISE_DEVICE void prefetch_queries(Corner at) const {
    in_one_lane([&] {
      for (int i = 0; i < S::kGroups * S::kPanels; ++i) {
        const int column = i % S::kPanels * kPanelColumns, row = at.row + i / S::kPanels * kGroupRows;
        tma_prefetch(params_.q, {column, row, at.head, at.batch});
      }
    });
  }
};

}  // namespace tilewise::cuda::sm90
