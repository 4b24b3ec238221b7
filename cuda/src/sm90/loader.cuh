// A loader: one warp that has the copy engine bring the blocks of K, or those of V, ahead of the consumers.
#pragma once

#include "key_walk.cuh"

namespace tilewise::cuda::sm90 {

// Calls body for each tile that the planner publishes.
template <class S, class Body>
TILEWISE_DEVICE void for_each_tile(Shared<S>& shared, Body body) {
  for (Cursor<kTileSlots> slot;; shared.tile_ring.release(slot)) {
    shared.tile_ring.wait(slot);
    const Tile& tile = shared.tiles[slot.stage()];
    if (uniform(tile.batch) < 0) return;
    body(tile);
    __syncwarp();
  }
}

template <class S>
class Loader {
 public:
  TILEWISE_DEVICE Loader(const Params& params, Shared<S>& shared, bool loads_values)
      : params_(params),
        shared_(shared),
        loads_values_(loads_values),
        map_(loads_values ? params.v : params.k),
        ring_(loads_values ? shared.v_ring : shared.k_ring) {}

  // The warp may do another loader's work too, block by block.
  template <class... Others>
  TILEWISE_DEVICE void run(Others... others) {
    for_each_tile(shared_, [&](const Tile& tile) { load_tile(tile, others...); });
  }

 private:
  // The next tile is drawn this many blocks before it is needed: early enough to hide the planning, and late enough
  // that the tile goes to a block that is about to be free.
  static constexpr int kNotice = 3;

  const Params& params_;
  Shared<S>& shared_;
  const bool loads_values_;
  const CUtensorMap& map_;
  Ring<S::kStages>& ring_;
  Cursor<S::kStages> stage_;
  Cursor<1> cleaned_;

  template <class... Others>
  TILEWISE_DEVICE void load_tile(const Tile& tile, Others&... others) {
    KeyWalk<S> walk(params_, tile);
    bool has_asked = loads_values_;  // the loader of K runs ahead, so it does the asking
    for (int key = walk.next();;) {
      if (!has_asked && walk.at_most_left(kNotice)) {
        in_one_lane([&] { shared_.tile_wanted.arrive(); });
        has_asked = true;
      }
      if (key == kNoBlock) return;
      const int next = walk.next();
      load_block(tile, key, next);
      (others.load_block(tile, key, next), ...);
      key = next;
    }
  }

  TILEWISE_DEVICE void load_block(const Tile& tile, int key, int next) {
    const bool paged = bool(params_.problem.page_table);
    const Corner at = paged
                          ? find_piece(tile, key + lane_index() * params_.piece_keys)
                          : Corner{0, tile.k_begin + key, tile.kv_head, params_.problem.cu_seqlens_k ? 0 : tile.batch};
    const bool must_clean = S::kLoaderWipes && loads_values_ && uniform(ends_in_garbage(tile, key));
    Barrier& full = ring_.acquire(stage_);
    Barrier& landed = must_clean ? shared_.v_landed : full;
    in_one_lane([&] {
      if (!loads_values_) shared_.next_key[stage_.stage()] = next;
      landed.arrive_expecting(block_bytes());
      if (!paged) load(tile, buffer(), at, landed);
    });
    if (paged) load_pieces(tile, key, at, landed);
    if (must_clean) clean_values(tile.band.keys - key, full);
    stage_.advance();
  }

  TILEWISE_DEVICE bool has_fewer_panels() const { return kValuePanels<S> < S::kPanels && loads_values_; }
  TILEWISE_DEVICE size_t block_bytes() const { return has_fewer_panels() ? sizeof shared_.v[0] : sizeof shared_.k[0]; }

  TILEWISE_DEVICE void load(const Tile& tile, uint32_t to, Corner at, Barrier& landed) const {
    has_fewer_panels() ? load<kValuePanels<S>>(tile, to, at, landed) : load<S::kPanels>(tile, to, at, landed);
  }

  template <int kPanels>
  TILEWISE_DEVICE void load(const Tile& tile, uint32_t to, Corner at, Barrier& landed) const {
    if constexpr (S::kListed) {
      const bool read_once = params_.listing.is_short(tile.band.queries) && params_.listing.bundles == 1;
      load_panels<kPanels, S::kKeys>(to, map_, at, landed, CachePolicy(read_once));
    } else {
      load_panels<kPanels, S::kKeys>(to, map_, at, landed);
    }
  }

  TILEWISE_DEVICE uint32_t buffer() const {
    return shared_address(loads_values_ ? shared_.v[0] : shared_.k[0]) + stage_.stage() * block_bytes();
  }

  // Where the piece from `key` on lies in the pages. One past the last key, or before the first query's window, is
  // placed outside, and arrives as zeros.
  TILEWISE_DEVICE Corner find_piece(const Tile& tile, unsigned key) const {
    const unsigned page_size = params_.problem.page_size;
    const bool is_unseen = int(key) >= tile.band.keys || int(key) + params_.piece_keys <= tile.band.first_key(0);
    if (is_unseen) return {0, int(page_size), tile.kv_head, 0};
    return {0, int(key % page_size), tile.kv_head, int(params_.problem.physical_page(tile.batch, key / page_size))};
  }

  // Each lane loads a piece. It has found its first one while the buffer was still in use.
  TILEWISE_DEVICE void load_pieces(const Tile& tile, int key, Corner at, Barrier& landed) {
#pragma unroll 1
    for (int row = lane_index() * params_.piece_keys; row < S::kKeys;) {
      load(tile, buffer() + row * kPanelRowBytes, at, landed);
      row += 32 * params_.piece_keys;
      if (row < S::kKeys) at = find_piece(tile, key + row);
    }
    __syncwarp();
  }

  // What follows a sequence's last key may be NaN, which a weight of zero would not remove from P V. Only at the end
  // of the tensor does the copy engine put zeros there.
  TILEWISE_DEVICE bool ends_in_garbage(const Tile& tile, int key) const {
    const Problem& p = params_.problem;
    return key + S::kKeys > tile.band.keys && (p.page_table || tile.k_begin + tile.band.keys < int(p.nk));
  }

  // Wipes the block from `row` on, and only then announces it.
  TILEWISE_DEVICE void clean_values(int row, Barrier& full) {
    shared_.v_landed.wait_or_trap(cleaned_.parity());
    cleaned_.advance();
    wipe_rows_from(shared_.v[stage_.stage()], row);
    in_one_lane([&] { full.arrive(); });
  }
};

}  // namespace tilewise::cuda::sm90
