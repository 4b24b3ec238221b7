// The planner: one warp that finds the next tile, describes it to the others, and loads its queries.
#pragma once

#include "common/slots.cuh"
#include "key_walk.cuh"

namespace tilewise::cuda::sm90 {

// Hands out tile numbers. Who computes a tile has no bearing on its result.
class TileQueue {
 public:
  // The workspace arrives uninitialised. Rather than spend a launch on clearing it, block 0 opens the counter, the
  // others wait for that before their first draw, and the last draw closes it again.
  TILEWISE_DEVICE explicit TileQueue(const Schedule& schedule) : schedule_(schedule) {
    if (schedule.counter && blockIdx.x == 0 && lane_index() == 0) {
      schedule.counter->drawn = 0;
      asm volatile("st.release.gpu.u64 [%0], %1;" ::"l"(&schedule.counter->state), "l"(kOpen) : "memory");
    }
    __syncwarp();
  }

  // A block's first tile has the number of the block.
  TILEWISE_DEVICE int after(int tile) const {
    TileCounter* counter = schedule_.counter;
    if (!counter) return tile + gridDim.x;
    while (tile == blockIdx.x && !__all_sync(kWholeWarp, is_open())) {
    }
    int drawn = 0;
    if (lane_index() == 0) {
      drawn = atomicAdd(&counter->drawn, 1);
      if (drawn == schedule_.tiles - 1) counter->state = 0;  // every tile is followed by exactly one draw
    }
    return uniform(drawn) + gridDim.x;
  }

 private:
  static constexpr uint64_t kOpen = 0x9d3c5e71a84bf206;  // arbitrary: a value that stale memory will not hold
  const Schedule& schedule_;

  TILEWISE_DEVICE bool is_open() const {
    uint64_t state;
    asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(state) : "l"(&schedule_.counter->state) : "memory");
    return state == kOpen;
  }
};

// Describes tile `number`, or returns false if it is a spare slot of a packed sequence. Within each set of heads that
// are taken together the last rows come first, so that a causal call ends on its shortest tiles.
template <class S>
TILEWISE_DEVICE bool locate_tile(const Params& params, unsigned number, Tile& tile) {
  const Problem& p = params.problem;
  const Schedule& schedule = params.schedule;
  const unsigned per_set = schedule.heads_together * schedule.row_tiles, within = number % per_set;
  const unsigned first_head = number / per_set * schedule.heads_together;
  const unsigned set_size = min(schedule.heads_together, schedule.heads - first_head);
  const unsigned head = first_head + within % set_size, q_heads = p.q_heads;

  Slot slot{int(head / q_heads), int(schedule.row_tiles - 1 - within / set_size)};
  if (p.cu_seqlens_q) slot = find_slot<S::kRows>(p.cu_seqlens_q, p.batch, p.nq, slot.tile);
  const Sequence sequence = p.sequence(slot.batch);
  const int queries = sequence.queries, row_tiles = ceil_div(queries, S::kRows);
  if (uniform(slot.tile >= row_tiles)) return false;

  const int overhang = schedule.rows_from_end ? row_tiles * S::kRows - ceil_div(queries, kGroupRows) * kGroupRows : 0;
  tile.band = Band::of(p, sequence);
  tile.batch = slot.batch;
  tile.head = head % q_heads;
  tile.kv_head = head % q_heads / unsigned(p.group);
  tile.row = slot.tile * S::kRows - overhang;
  tile.q_begin = sequence.q_begin;
  tile.k_begin = sequence.k_begin;
  tile.q_offset = sequence.q_offset;
  return true;
}

template <class S>
TILEWISE_DEVICE Part plan_part(const Band& band, int row, int first_key) {
  const int last_row = min(row + kGroupRows, band.queries) - 1;
  const int begin = band.first_key(row), end = band.end_key(last_row);
  const bool sees_keys = row >= 0 && row <= last_row && begin < end;
  return {row,
          first_key,
          begin - S::kKeys + 1,
          sees_keys ? end : 0,
          band.first_key(last_row),
          band.end_key(row) - S::kKeys,
          false};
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
    const TileQueue queue(params_.schedule);
    Tile tile;
    for (int number = blockIdx.x; number < params_.schedule.tiles; number = queue.after(number)) {
      if (!locate_tile<S>(params_, number, tile)) continue;
      const int parity = slot_.count % 2;
      const int slot = publish(tile);
      plan_parts(shared_.tiles[slot], slot);
      load_queries(shared_.tiles[slot]);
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
      shared_.parts[slot][group] = plan_part<S>(tile.band, row, first_key);
      shared_.destinations[slot][group] = plan_destination(params_.problem, tile, row);
    }
    __syncwarp();
  }

  // The lane that wrote a warpgroup's records arrives for them. racecheck does not accept another lane's word for it.
  TILEWISE_DEVICE static void announce(int group, Barrier& full) {
    if (lane_index() == group) full.arrive();
    __syncwarp();
  }

  TILEWISE_DEVICE void load_queries(const Tile& tile) {
    Corner at{0, tile.q_begin + tile.row, tile.head, params_.problem.cu_seqlens_q ? 0 : tile.batch};
    if constexpr (S::kHoldsQueries) prefetch_queries(at);
#pragma unroll 1
    for (int group = 0; group < S::kGroups; ++group, at.row += kGroupRows) {
      Barrier& full = shared_.q_rings[group].acquire(q_);
      in_one_lane([&] {
        full.expect(sizeof shared_.q[0][0]);
        load_panels<S::kPanels, kGroupRows>(shared_address(shared_.q[q_.stage()][group]), params_.q, at, full);
      });
      announce(group, full);
    }
    q_.advance();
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
