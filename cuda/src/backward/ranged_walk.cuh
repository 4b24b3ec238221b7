// A Walk for kernels in which every warp finds the tiles itself. It also skips those outside `key_ranges`.
#pragma once

#include "backward/recompute.cuh"
#include "common/range_table.cuh"

namespace tilewise::cuda::gradient {

// The whole warp must call each function.
template <bool kKeysOwn, int kOwn, int kStream, bool kExtended = true>
struct RangedWalk : Walk<kKeysOwn, kOwn, kStream> {
  using Base = Walk<kKeysOwn, kOwn, kStream>;
  using OwnStrip = Strip<kKeysOwn, kExtended>;
  using Base::band, Base::batch, Base::head, Base::key, Base::q_begin, Base::query;

  TILEWISE_DEVICE RangedWalk(const Problem& p, const RangeTable& table, const Sequence& s, Slot slot, int own_head,
                             Reach reach)
      : Base(p, s, slot, own_head, reach) {
    if (!OwnStrip::has_ranges(p)) return;
    this->confine(kKeysOwn ? table.queries_of(p, batch, this->k_begin, band, {key, key + kOwn})
                           : TileRanges({p, band, batch, q_begin}, query, kOwn).hull());
  }

  // Moves to the first tile from here on, in this head, that may show something. False if there is none.
  TILEWISE_DEVICE bool seek(const Problem& p, const RangeTable& table) {
    while (Base::seek(p)) {
      if (!OwnStrip::has_ranges(p)) return true;
      const bool shows = sight(p, table, opaque(lane_index()) * kStream).some;
      const int hidden = __clz(__brev(__ballot_sync(kWholeWarp, shows)));
      if (hidden == 0) return true;
      this->advance(hidden);
    }
    return false;
  }

  // Of the current tile: 16 own rows from `own`, and kCount streamed rows from `streamed`.
  template <int kCount>
  TILEWISE_DEVICE OwnStrip strip(const Problem& p, const RangeTable& table, int own, int streamed) const {
    const int first_query = query + (kKeysOwn ? streamed : own), first_key = key + (kKeysOwn ? own : streamed);
    const bool covered = OwnStrip::has_ranges(p)
                             ? sight(p, table, 0).all
                             : band.covers(first_query, kKeysOwn ? kCount : 16, first_key, kKeysOwn ? 16 : kCount);
    return {batch,    head,
            q_begin,  Place<kKeysOwn>::in_warp(first_query, first_key),
            !covered, p.block_mask && !this->in_one_block(p)};
  }

 private:
  // Of the tile that lies so many rows ahead.
  TILEWISE_DEVICE RangeTable::Sight sight(const Problem& p, const RangeTable& table, int ahead) const {
    const int first_query = opaque(query) + (kKeysOwn ? ahead : 0), first_key = opaque(key) + (kKeysOwn ? 0 : ahead);
    return table.at(p, opaque(batch), q_begin, band, {first_query, first_query + (kKeysOwn ? kStream : kOwn)},
                    {first_key, first_key + (kKeysOwn ? kOwn : kStream)});
  }
};

}  // namespace tilewise::cuda::gradient
