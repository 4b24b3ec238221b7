// Which tiles a thread block takes. Every block works that out for itself, from the real lengths.
//
// With shares, the units of all the sequences stand in a line, each as long as its cost, and the line is cut into equal
// pieces. A unit that lies across a cut is split into parts. If whole units would end about as soon, nothing is split.
#pragma once

#include "common/slots.cuh"
#include "layout.cuh"

namespace tilewise::cuda::sm90_wide {

struct Blocks {
  int first, end;
};

class Planner {
 public:
  TILEWISE_DEVICE Planner(const Params& params, Shared& shared)
      : params_(params), p_(params.problem), schedule_(params.schedule), shared_(shared) {}

  // The whole warpgroup calls this first, and then its first warp alone plans. It borrows the first stage.
  TILEWISE_DEVICE void find_share() const {
    if (!schedule_.in_shares) {
      if (threadIdx.x == kPlanningThread) shared_.share = {};
      __syncwarp();
      return;
    }
    Load* loads = reinterpret_cast<Load*>(shared_.stages);
    for (int b = threadIdx.x % kWarpgroup; b < p_.batch; b += kWarpgroup) {
      const Band band = place_of(b).band;
      const Blocks blocks = blocks_of(band, 0, band.queries);
      loads[b] = {int(p_.kv_heads) * units_of(band), kUnitCost + blocks.end - blocks.first};
    }
    if (threadIdx.x == kPlanningThread) params_.parts.later[block_number()].part = 0;
    __syncwarp();
    named_sync(kPartnerAlone, kWarpgroup);
    if (uniform(threadIdx.x / 32) == kPlanningThread / 32) cut_line(loads);
  }

  // One warp publishes the next tile, or that there is none.
  TILEWISE_DEVICE void publish_next() const {
    Share share = shared_.share;
    const Cursor<kTileSlots> slot{unsigned(uniform(share.published++))};
    shared_.tile_ring.empty[slot.stage()].wait(slot.parity() ^ 1);
    Tile& tile = shared_.tiles[slot.stage()];
    __syncwarp();
    const Work work = schedule_.in_shares ? next_of_share(share) : next_in_turn(share);
    if (lane_index() == 0) {
      shared_.share = share;
      tile.batch = work.batch;
      if (work.batch >= 0) describe(work, tile);
      shared_.tile_ring.full[slot.stage()].arrive();
    }
    __syncwarp();
  }

 private:
  static constexpr int kPlanningThread = 2 * kWarpgroup;

  struct Load {
    int units, cost;  // a sequence's units all count as equal
  };

  // A Sequence in 32 bits.
  struct Place {
    int q_begin, k_begin;
    Band band;
  };

  struct Work {
    int batch = -1, kv_head = 0, unit = 0;  // the unit counts within its bundle
    Place sequence = {};
    Blocks blocks = {0, kMaxLength};
    int part = 0, parts = 1;
  };

  const Params& params_;
  const Problem& p_;
  const Schedule& schedule_;
  Shared& shared_;

  TILEWISE_DEVICE int team() const { return block_number() / schedule_.team_size; }
  TILEWISE_DEVICE int units_of(const Band& band) const {
    return schedule_.team_size.covering(ceil_div(band.queries * params_.order.pitch.value, kRows));
  }

  TILEWISE_DEVICE Place place_of(int batch) const {
    const Sequence sequence = p_.sequence(batch);
    return {int(sequence.q_begin), int(sequence.k_begin), Band::of(p_, sequence)};
  }

  // The blocks that these queries need. Even if they see nothing they take one, in which every key is hidden.
  TILEWISE_DEVICE Blocks blocks_of(const Band& band, int query, int end_query) const {
    if (p_.has_key_indices) return {0, max(ceil_div(int(p_.index_count), kKeys), 1)};
    const int begin = min(band.first_key(query), band.keys), end = band.end_key(end_query - 1);
    return {begin / kKeys, max(begin < end ? ceil_div(end, kKeys) : 0, begin / kKeys + 1)};
  }

  // Each lane sums a run of sequences, and the lane in whose run this team's share begins looks for the place.
  TILEWISE_DEVICE void cut_line(const Load* loads) const {
    const int run = ceil_div(int(p_.batch), 32), first = lane_index() * run, end = min(first + run, int(p_.batch));
    int units = 0, cost = 0, dearest = 0;
    for (int b = first; b < end; ++b) {
      units += loads[b].units;
      cost += loads[b].units * loads[b].cost;
      dearest = max(dearest, loads[b].units ? loads[b].cost : 0);
    }
    __syncwarp();
    const int whole_size = ceil_div(__reduce_add_sync(kWholeWarp, units), schedule_.teams);
    const int split_size = max(ceil_div(__reduce_add_sync(kWholeWarp, cost), schedule_.teams), kSmallestShare);
    const int64_t whole_cost = int64_t{whole_size} * __reduce_max_sync(kWholeWarp, dearest);
    const bool splits = whole_cost > split_size + schedule_.split_cost;
    const int size = splits ? split_size : whole_size, own = splits ? cost : units;

    int through = own;
    for (int step = 1; step < 32; step *= 2) {
      const int earlier = __shfl_up_sync(kWholeWarp, through, step);
      if (lane_index() >= step) through += earlier;
    }
    if (lane_index() == 0) shared_.share = {};
    __syncwarp();
    int place = team() * size - (through - own);
    for (int b = first; b < end && place >= 0; ++b) {
      const int each = splits ? loads[b].cost : 1;
      if (place < loads[b].units * each) shared_.share = {b, place / each, place % each, size, size, 0, splits};
      place -= loads[b].units * each;
    }
    __syncwarp();
  }

  TILEWISE_DEVICE Work next_of_share(Share& share) const {
    for (; uniform(share.left > 0 && share.batch < p_.batch); ++share.batch, share.unit = 0) {
      const Place sequence = place_of(share.batch);
      const Band& band = sequence.band;
      const int units = units_of(band);
      if (uniform(share.unit >= units * int(p_.kv_heads))) continue;
      Work work{share.batch, share.unit / units, share.unit % units, sequence};
      const Blocks all = blocks_of(band, 0, band.queries);
      const int cost = share.splits ? kUnitCost + all.end - all.first : 1;
      const int begin = share.done, end = min(cost, begin + share.left);
      ++share.unit, share.done = 0, share.left -= end - begin;
      if (!uniform(share.splits)) return work;
      if (uniform(end) <= kUnitCost) break;  // all its keys are the next team's
      work.blocks = {all.first + max(begin - kUnitCost, 0), all.first + end - kUnitCost};
      // Sequences that overlap, as only bad indices make them, could have overflowed the sum of the costs.
      work.part = min(ceil_div(work.blocks.first - all.first, share.size), team());
      work.parts = work.part + min(1 + ceil_div(cost - end, share.size), schedule_.teams - team());
      return work;
    }
    return {};
  }

  // The order of the teams is reversed in every other turn, and that of the units in every other set of bundles. Costs
  // that rise along a sequence then come to about the same for every team, and the last units are the cheapest.
  TILEWISE_DEVICE Work next_in_turn(Share& share) const {
    while (true) {
      const int turn = uniform(share.unit++);
      const int number = turn * schedule_.teams + (turn % 2 ? schedule_.teams - 1 - team() : team());
      if (number >= schedule_.units) return {};
      const int set = number / schedule_.set_units, within = number % schedule_.set_units;
      const Divisor& members = schedule_.set_bundles[set + 1 == schedule_.sets];
      const int bundle = set * schedule_.set_bundles[0].value + within % members;
      const int last = schedule_.set_units.value / schedule_.set_bundles[0] - 1;
      const int unit = (schedule_.sets - set) % 2 ? last - within / members : within / members;
      const auto first_slot = [&](int b) {
        const int token = clamp<int64_t>(p_.cu_seqlens_q.index(b), 0, p_.nq);
        return token * params_.order.pitch.value / kRows / schedule_.team_size + b;
      };
      const Slot slot = p_.packed ? find_owner(p_.batch, unit, first_slot) : Slot{bundle / params_.kv_heads, unit};
      const Place sequence = place_of(slot.batch);
      if (uniform(slot.tile < units_of(sequence.band)))
        return {slot.batch, bundle % params_.kv_heads, slot.tile, sequence};
    }
  }

  TILEWISE_DEVICE void describe(const Work& work, Tile& tile) const {
    const Place& sequence = work.sequence;
    const Band& band = sequence.band;
    const Divisor& pitch = params_.order.pitch;
    const int unit_rows = schedule_.team_size.value * kRows, unit_row = work.unit * unit_rows;
    const int row = unit_row + block_number() % schedule_.team_size * kRows;
    const auto end_query = [&](int end_row) { return min(pitch.covering(end_row), band.queries); };
    tile.kv_head = work.kv_head;
    tile.query = row / pitch, tile.head = row % pitch;
    tile.q_begin = sequence.q_begin, tile.k_begin = sequence.k_begin;
    tile.band = band;

    // A part may lie outside what this unit sees. It then keeps one of its own blocks, which is all hidden.
    const Blocks seen = blocks_of(band, unit_row / pitch, end_query(unit_row + unit_rows));
    tile.first_block = clamp(seen.first, work.blocks.first, work.blocks.end - 1);
    tile.end_block = clamp(seen.end, tile.first_block + 1, work.blocks.end);
    tile.first_inner = ceil_div(band.first_key(end_query(row + kRows) - 1), kKeys);
    tile.end_inner = p_.has_key_indices ? 0 : max(band.end_key(tile.query), 0) / kKeys;
    tile.part = work.part, tile.parts = work.parts;
    if (work.part > 0) params_.parts.later[block_number()] = tile;
  }
};

}  // namespace tilewise::cuda::sm90_wide
