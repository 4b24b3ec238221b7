// The warp that chooses the tiles of a block, and loads them.
#pragma once

#include "backward/sm90/layout.cuh"

namespace tilewise::cuda::gradient::hopper {

template <class S>
class Producer {
  using Own = Tiling<S::kKeysOwn, kOwn>;
  using Tiles = Walk<S::kKeysOwn, kOwn, S::kStream>;

 public:
  TILEWISE_DEVICE Producer(const Arguments& a, Shared<S>& shared) : a_(a), p_(a.problem), shared_(shared) {}

  // The whole warp runs it.
  TILEWISE_DEVICE void run() {
    for (unsigned index = blockIdx.x; index < a_.order.tiles_per_head * a_.order.heads; index = next_index()) {
      Tiles walk = walk_number(index);
      if (uniform(walk.stored_rows) == 0) continue;
      if (has_ranges()) narrow_to_ranges(walk);
      const bool has_steps = uniform(seek(walk));
      if (has_steps) prefetch_own(walk);
      // The first step can be loaded while the consumers still use the own tile before this one.
      for (bool first = true, more = has_steps; first || more; first = false) {
        if (more) more = load_step(walk);
        if (first) load_own(walk, has_steps);
      }
    }
    Barrier& full = shared_.own_ring.acquire(own_);
    in_one_lane([&] { shared_.work.stored_rows = 0, full.arrive(); });
  }

 private:
  const Arguments& a_;
  const Problem& p_;
  Shared<S>& shared_;
  Cursor<1> own_, tail_;
  Cursor<S::kFirstStages> first_;
  Cursor<S::kSecondStages> second_;
  Cursor<1> staged_[kConsumers];
  unsigned classes_ = 0;  // of the tile that `seek` found: for each consumer a byte of facts, with kAtRangeEdge

  TILEWISE_DEVICE bool has_ranges() const { return S::kTakesRanges && p_.range_count; }

  TILEWISE_DEVICE unsigned next_index() const {
    unsigned drawn = 0;
    if (lane_index() == 0) drawn = atomicAdd(a_.counter, 1);
    return gridDim.x + uniform(drawn);
  }

  TILEWISE_DEVICE Tiles walk_number(unsigned index) const {
    const Order& order = a_.order;
    const unsigned round = index / (order.heads_per_round * order.tiles_per_head);
    const unsigned first = min(round * order.heads_per_round, order.last_round);
    const unsigned count = first == order.last_round ? order.heads - first : order.heads_per_round;
    const unsigned rest = index - first * order.tiles_per_head, head = first + rest % count, rank = rest / count;
    const unsigned tile = S::kKeysOwn ? rank : order.tiles_per_head - 1 - rank, heads_each = Own::heads(p_);
    const Slot slot = Own::find(p_, head / heads_each * order.tiles_per_head + tile);
    return Tiles(p_, p_.sequence(slot.batch), slot, head % heads_each, a_.reach);
  }

  TILEWISE_DEVICE bool seek(Tiles& walk) {
    do {
      while (!walk.seek(p_)) {
        if (!walk.next_head(p_)) return false;
      }
    } while ((S::kExtras && skip_hidden(walk)) || (has_ranges() && skip_unseen(walk)));
    return true;
  }

  TILEWISE_DEVICE void narrow_to_ranges(Tiles& walk) const {
    if (a_.reach.every_query) return;
    const Span own{walk.own_position(), walk.own_position() + kOwn};
    const Span seen = S::kKeysOwn ? a_.ranges.queries_of(p_, walk.batch, walk.k_begin, walk.band, own)
                                  : a_.ranges.keys_of(p_, walk.batch, walk.q_begin, walk.band, own);
    __syncwarp();
    walk.confine({uniform(seen.begin), uniform(seen.end)});
  }

  // Moves past the tiles that key_ranges hides. Two lanes look at each, one for each consumer. False if there are none.
  TILEWISE_DEVICE bool skip_unseen(Tiles& walk) {
    const int own = walk.own_position() + lane_index() % 2 * 64,
              streamed = walk.position() + lane_index() / 2 * S::kStream;
    const Span of_own{own, own + 64}, of_stream{streamed, streamed + S::kStream};
    const auto sight = a_.ranges.at(p_, walk.batch, walk.q_begin, walk.band, S::kKeysOwn ? of_stream : of_own,
                                    S::kKeysOwn ? of_own : of_stream);
    __syncwarp();
    const int hidden = __clz(__brev(__ballot_sync(kWholeWarp, sight.some || a_.reach.every_query))) / 2;
    const unsigned mixed = __ballot_sync(kWholeWarp, !sight.all);
    classes_ = (S::kExtras ? classes_ : 0) | (mixed & 1 ? kAtRangeEdge : 0) | (mixed & 2 ? kAtRangeEdge << 8 : 0);
    walk.advance(hidden);
    return hidden > 0;
  }

  // Moves past the tiles in which `mask` and `bias` leave no weight. Each lane looks at one. False if there are none.
  TILEWISE_DEVICE bool skip_hidden(Tiles& walk) {
    const int ahead = lane_index() * S::kStream, query = walk.query + ahead;
    const auto class_for = [&](int consumer) {
      return a_.dense.classes.at<S::kStream>(walk.batch, walk.head, query, walk.key + 64 * consumer);
    };
    const unsigned left = class_for(0), right = class_for(1);
    bool needed = ((left | right) & kShowsSome) || a_.reach.every_query || query >= walk.band.queries;
    if (!needed && ((left | right) & kShowsLowest)) needed = a_.terms.has_coarse(terms_index(walk) + ahead);
    __syncwarp();
    const int hidden = __clz(__brev(__ballot_sync(kWholeWarp, needed)));
    classes_ = uniform(left | right << 8);
    walk.advance(hidden);
    return hidden > 0;
  }

  TILEWISE_DEVICE Corner query_corner(const Tiles& walk) const {
    return {0, walk.q_begin + walk.query, walk.head, p_.cu_seqlens_q ? 0 : walk.batch};
  }

  TILEWISE_DEVICE Corner key_corner(const Tiles& walk) const {
    const int head = S::kKeysOwn ? walk.own_head : walk.head / static_cast<unsigned>(p_.group);
    return {0, walk.k_begin + walk.key, head, p_.cu_seqlens_q ? 0 : walk.batch};
  }

  TILEWISE_DEVICE Corner own_corner(const Tiles& walk) const {
    Corner at = S::kKeysOwn ? key_corner(walk) : query_corner(walk);
    at.head = walk.own_head / a_.parts;
    return at;
  }

  TILEWISE_DEVICE int64_t terms_index(const Tiles& walk) const {
    return a_.terms.index(p_, walk.batch, S::kKeysOwn ? walk.head : walk.own_head, walk.q_begin) + walk.query;
  }

  TILEWISE_DEVICE void prefetch_own(const Tiles& walk) const {
    in_one_lane([&] {
      for (Corner at = own_corner(walk); at.column < S::kColumns; at.column += kPanelColumns) {
        tma_prefetch(a_.own.first, at);
        if (S::kFirst && at.column < S::kSecondColumns) tma_prefetch(a_.own.second, at);
      }
    });
  }

  TILEWISE_DEVICE void load_own(const Tiles& walk, bool has_steps) {
    Barrier& full = shared_.own_ring.acquire(own_);
    own_.advance();
    const Corner at = own_corner(walk);
    if (has_steps) {
      // The rows past the end are only ever hidden, except for K in dQ = dS K.
      load(shared_.own_first, a_.own.first, at, S::kFused ? walk.own_rows() : kOwn, S::kKeysOwn, full);
      if constexpr (S::kFirst) load(shared_.own_second.item[0], a_.own.second, at, kOwn, S::kKeysOwn, full);
    }
    in_one_lane([&] {
      shared_.work = {walk.band,
                      walk.batch,
                      walk.own_head,
                      a_.ranges.query_tile(walk.batch, walk.q_begin),
                      walk.own_position(),
                      at.row,
                      walk.own_rows(),
                      walk.stored_rows,
                      has_steps,
                      terms_index(walk),
                      p_.alibi_slopes ? p_.sequence(walk.batch).q_offset : 0};
      full.arrive();
    });
  }

  // Loads the walk's current tile, and moves on. False if that was the last.
  TILEWISE_DEVICE bool load_step(Tiles& walk) {
    const Corner at = S::kKeysOwn ? query_corner(walk) : key_corner(walk);
    const int rows = walk.stream_rows(), stage = first_.stage();
    Step step{walk.position(),
              walk.head,
              static_cast<int>(terms_index(walk) / S::kStream),
              {duties(walk, 0), duties(walk, 1)}};
    if constexpr (S::kDrops) step.dropout = DropoutHead::of(p_.dropout, walk.batch, walk.head);
    if (S::kTakesRanges && (step.duties[0] | step.duties[1]) & kAtRangeEdge) prefetch_ranges(walk);
    walk.advance();
    step.last = !uniform(seek(walk));

    Barrier& first_full = shared_.first_ring.acquire(first_);
    load(shared_.first[stage], a_.stream.first, at, rows, !S::kKeysOwn, first_full);
    in_one_lane([&] {
      shared_.step[stage] = step;
      constexpr int kBytes = S::kStream * sizeof(float), kFlagBytes = sizeof(RowTerms::Flag);
      first_full.arrive_expecting(S::kKeysOwn ? 2 * kBytes + kFlagBytes : 0);
      if constexpr (S::kKeysOwn) {
        const auto* flag = a_.terms.coarse + unsigned(step.row_tile) / (kRowTile / S::kStream);
        bulk_load(shared_address(&shared_.coarse[stage]), flag, kFlagBytes, first_full);
        bulk_load(shared_address(shared_.lse[stage]), a_.terms.lse + int64_t{step.row_tile} * S::kStream, kBytes,
                  first_full);
        bulk_load(shared_address(shared_.minus_delta[stage]),
                  a_.terms.minus_delta + int64_t{step.row_tile} * S::kStream, kBytes, first_full);
      }
    });
    Barrier& second_full = shared_.second_ring.acquire(second_);
    load(shared_.second[second_.stage()], a_.stream.second, at, S::kKeysOwn ? rows : S::kStream, !S::kKeysOwn,
         second_full);
    in_one_lane([&] { second_full.arrive(); });
    first_.advance(), second_.advance();
    if constexpr (S::kExtras) {
      TILEWISE_UNROLL
      for (int i = 0; i < kConsumers; ++i) {
        if (uniform(step.duties[i] & kStaged)) load_staged(i, {walk.key + 64 * i, at.row, at.head, at.batch});
      }
    }
    return !step.last;
  }

  TILEWISE_DEVICE void prefetch_ranges(const Tiles& walk) const {
    const int tile = a_.ranges.query_tile(walk.batch, walk.q_begin) + unsigned(walk.query) / RangeTable::kSide;
    a_.ranges.prefetch(p_, tile, (S::kKeysOwn ? S::kStream : kOwn) / RangeTable::kSide);
  }

  TILEWISE_DEVICE void load_staged(int consumer, Corner at) {
    if (a_.dense.staged == kMaskHides) at.column /= 2;  // the map takes two bytes for an element
    Barrier& full = shared_.staged_ring[consumer].acquire(staged_[consumer]);
    staged_[consumer].advance();
    in_one_lane([&] {
      full.arrive_expecting(sizeof shared_.staged.item[0]);
      tma_load(shared_address(&shared_.staged.item[consumer]), a_.dense.staged_map, at, full);
    });
  }

  TILEWISE_DEVICE uint8_t duties(const Tiles& walk, int consumer) const {
    // The ranges have been cut to the band, but do not hide the queries past the end.
    const unsigned of_ranges = S::kTakesRanges ? classes_ >> 8 * consumer & kAtRangeEdge : 0;
    const bool tests_band = of_ranges ? S::kKeysOwn && walk.stream_rows() < S::kStream : at_edge(walk, consumer);
    const unsigned edge = of_ranges | (tests_band ? kAtEdge : 0);
    if (!S::kExtras) return edge;
    const unsigned reads = classes_ >> 8 * consumer & (kMaskHides | kBiasAdds);
    return edge | (reads & ~a_.dense.staged) | (reads & a_.dense.staged ? kStaged : 0);
  }

  TILEWISE_DEVICE static bool at_edge(const Tiles& walk, int consumer) {
    if (!S::kKeysOwn) return !walk.band.covers(walk.query + 64 * consumer, 64, walk.key, S::kStream);
    return !walk.band.covers(walk.query, S::kStream, walk.key + 64 * consumer, 64) || walk.stream_rows() < S::kStream;
  }

  // Makes `full` wait for a tile in which all but the first `rows` rows are zero. The copy engine zeroes what is past
  // the end of the tensor. What is only past the end of the sequence may be NaN, which a weight of 0 would not hide.
  template <int kRows, int kPanels>
  TILEWISE_DEVICE void load(Panels<kRows, kPanels>& tile, const CUtensorMap& map, Corner at, int rows, bool of_keys,
                            Barrier& full) {
    const bool has_tail = uniform(rows < kRows && at.row + rows < static_cast<int>(of_keys ? p_.nk : p_.nq));
    Barrier& landed = has_tail ? shared_.tail_landed : full;
    in_one_lane([&] {
      landed.expect(sizeof tile);
      TILEWISE_UNROLL
      for (int i = 0; i < kPanels; ++i) {
        tma_load(shared_address(tile.panel[i]), map, {i * kPanelColumns, at.row, at.head, at.batch}, landed);
      }
      if (has_tail) landed.arrive();
    });
    if (!has_tail) return;
    landed.wait_or_trap(tail_.parity());
    tail_.advance();
    wipe_rows_from(tile.panel, rows);
  }
};

}  // namespace tilewise::cuda::gradient::hopper
