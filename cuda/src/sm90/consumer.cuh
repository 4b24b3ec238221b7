// A consumer: a warpgroup that takes 64 queries through the blocks of keys that the loaders bring.
//
// Two things keep the tensor cores busy while exponentials are computed. A warpgroup does the softmax of one block
// while its P V of the block before is running, and the warpgroups take turns at starting their products.
#pragma once

#include "common/dropout.cuh"
#include "common/wgmma_sm90.cuh"
#include "entries.cuh"
#include "output.cuh"

namespace tilewise::cuda::sm90 {

template <class T, class S>
class Consumer {
 public:
  TILEWISE_DEVICE Consumer(const Params& params, Shared<S>& shared, int warp)
      : params_(params), shared_(shared), group_(warp / 4), warp_row_(warp % 4 * kWarpRows) {}

  TILEWISE_DEVICE void run() {
    if (group_ == S::kGroups - 1) pass_turn();
    while (true) {
      shared_.q_rings[group_].wait(q_);
      slot_ = q_.count % kTileSlots;
      part_ = shared_.parts[slot_][group_];
      if (uniform(part_.is_stop)) break;
      attend(shared_.tiles[slot_]);
    }
    wait_stores_read();
  }

 private:
  const Params& params_;
  Shared<S>& shared_;
  const int group_, warp_row_;
  Cursor<S::kQueryStages> q_;
  Cursor<S::kStages> k_, v_;
  EntryReader<T, S> entries_{params_, shared_, group_, warp_row_};

  int slot_;  // of the tile
  Part part_;
  int next_key_;  // the first key of the next block, or kNoBlock

  uint32_t queries_[S::kWidth / 4];
  float scores_[S::kKeys / 2];
  uint32_t weights_[S::kKeys / 4];
  float acc_[S::kValueWidth / 2] = {};
  Softmax softmax_;
  VisibleBits visible_;  // of a block at the edge of a range
  DropoutRow draws_[2];

  // The tile's blocks come with falling keys. Those at either end may be there for the other warpgroups alone.
  TILEWISE_DEVICE void attend(const Tile& tile) {
    Writer<T, S> writer(params_, shared_.out[group_][0], warp_row_);
    softmax_ = {};
    next_key_ = uniform(part_.first_key);
    skip_down_to(uniform(part_.end_key));
    if (has_next()) {
      attend_visible(tile);  // leaves the last P V running
      writer.prepare(tile, shared_.destinations[slot_][group_], softmax_);
      finish_values();
      if (next_key_ != kNoBlock) waive_turn();
    } else {
      release_queries();
      writer.prepare(tile, shared_.destinations[slot_][group_], softmax_);
    }
    skip_down_to(0);
    if constexpr (S::kDrops) scale_rows(acc_, {params_.problem.dropout.gain, params_.problem.dropout.gain});
    writer.write(acc_, softmax_);
  }

  TILEWISE_DEVICE void attend_visible(const Tile& tile) {
    if constexpr (S::kQueriesInRegisters) load_queries();
    int key = wait_for_keys();
    start_scores();
    if constexpr (S::kDrops) seed_rows(tile);
    find_edge(tile, key);
    mma_wait<0>();
    weigh<true>(tile, key);
    pack_fragment<T>(weights_, scores_);

    bool has_acc = false;
#pragma unroll 1
    for (; has_next(); has_acc = true) {
      key = wait_for_keys();
      find_edge(tile, key);
      take_turn();
      start_scores();
      start_values(has_acc);  // of the block before
      pass_turn();
      mma_wait<1>();
      weigh<false>(tile, key);
      finish_values();
      pack_fragment<T>(weights_, scores_);
      softmax_.rescale(acc_);
    }
    start_values(has_acc);
    if constexpr (S::kQueryStages > 1) release_queries();
  }

  TILEWISE_DEVICE bool has_next() const { return next_key_ >= uniform(part_.lowest_key); }

  // Every warpgroup has one turn between any two blocks of a tile, whether it works on them or not.
  TILEWISE_DEVICE void take_turn() const {
    if constexpr (S::kGroups > 1) named_sync(1 + group_, 2 * kWarpgroup);
  }
  TILEWISE_DEVICE void pass_turn() const {
    if constexpr (S::kGroups > 1) named_arrive(group_ == S::kGroups - 1 ? 1 : 2 + group_, 2 * kWarpgroup);
  }
  TILEWISE_DEVICE void waive_turn() const {
    take_turn();
    pass_turn();
  }

  TILEWISE_DEVICE void skip_down_to(int key) {
    while (next_key_ >= key) {
      wait_for_keys();
      shared_.k_ring.release(k_);
      if constexpr (S::kHasEntries) entries_.skip();
      shared_.v_ring.wait(v_);
      shared_.v_ring.release(v_);
      if (next_key_ != kNoBlock) waive_turn();
    }
  }

  // Returns the first key of the block that has arrived.
  TILEWISE_DEVICE int wait_for_keys() {
    const int key = next_key_;
    shared_.k_ring.wait(k_);
    next_key_ = uniform(lane_index() == 0 ? shared_.next_key[k_.stage()] : 0);  // the lane that releases K
    return key;
  }

  TILEWISE_DEVICE uint32_t query_address() const {
    // The widest kernels that change scores have no registers in which to keep Q's descriptors from block to block.
    constexpr bool kRecomputes = S::kPanels == 4 && S::kScores != Scores::kPlain;
    const uint32_t address = shared_address(shared_.q[q_.stage()][group_]);
    return kRecomputes ? uniform(opaque(address)) : address;
  }

  TILEWISE_DEVICE void release_queries() { shared_.q_rings[group_].release(q_); }

  TILEWISE_DEVICE void load_queries() {
    TILEWISE_UNROLL
    for (int step = 0; step < S::kWidth / 16; ++step) {
      load_matrices(queries_ + 4 * step, query_address() + fragment_offset<kGroupRows>(warp_row_, step));
    }
    pin(queries_);
  }

  TILEWISE_DEVICE void start_scores() {
    const Operand<Sum::kOverColumns, S::kKeys> keys(shared_address(shared_.k[k_.stage()]));
    mma_fence();
    if constexpr (S::kQueriesInRegisters) {
      multiply<T, S::kWidth>(scores_, queries_, keys, false);
    } else {
      multiply<T, S::kWidth>(scores_, Operand<Sum::kOverColumns, kGroupRows>(query_address()), keys, false);
    }
    mma_commit();
  }

  TILEWISE_DEVICE void seed_rows(const Tile& tile) {
    const DropoutHead head = DropoutHead::of(params_.problem.dropout, tile.batch, tile.head);
    TILEWISE_UNROLL
    for (int r = 0; r < 2; ++r) draws_[r] = head.row(row_of_thread(r));
  }

  TILEWISE_DEVICE bool is_at_edge(int key) const { return uniform(key < part_.lowest_inner || key > part_.top_inner); }

  // Reads the ranges early, while the warpgroup would only wait.
  TILEWISE_DEVICE void find_edge(const Tile& tile, int key) {
    visible_ = {};
    if (!has_ranges<S>(params_) || !is_at_edge(key)) return;
    const int first = params_.ranges.query_tile(tile.batch, tile.q_begin);
    visible_ = params_.ranges.visible<S::kKeys / 2>(params_.problem, first, place(tile, key));
  }

  // Turns the finished q . k of the block at `key` into weights.
  template <bool kFirst>
  TILEWISE_DEVICE void weigh(const Tile& tile, int key) {
    pin(scores_);
    shared_.k_ring.release(k_);
    // With a single buffer for Q, the next tile's load should start the moment that this tile can do without it.
    if (S::kQueryStages == 1 && (S::kQueriesInRegisters ? kFirst : !has_next())) release_queries();

    if constexpr (S::kScores != Scores::kPlain) change_scores(tile, key);
    if (!has_ranges<S>(params_) && is_at_edge(key)) tile.band.hide(scores_, place(tile, key));
    if (has_ranges<S>(params_) && is_at_edge(key)) visible_.hide(scores_);
    softmax_.merge_block<kFirst>(scores_, params_.unit);
    if constexpr (S::kDrops) drop_weights(scores_, draws_, place(tile, key).key, params_.problem.dropout.threshold);
    pin(scores_);
  }

  TILEWISE_DEVICE void change_scores(const Tile& tile, int key) {
    const Problem& p = params_.problem;
    // A scale that is all there is before the bias can wait, and be applied by the instruction that adds it.
    const bool scales_now = S::kHasEntries ? p.softcap != 0 || p.alibi_slopes : !params_.is_plain;
    if (scales_now) {
      scale_and_cap<T>(scores_, p);
      if (p.alibi_slopes) add_alibi(scores_, p, tile.batch, head_of(tile, 0), tile.q_offset, place(tile, key));
    }
    if constexpr (S::kHasEntries) {
      entries_.apply(scores_, scales_now || params_.is_plain ? 1 : p.scale, tile, place(tile, key), next_key_);
    }
    if constexpr (S::kScores == Scores::kAny) {
      if (params_.tests_blocks) hide_by_block_mask(scores_, p, tile.batch, tile.head, tile.band, place(tile, key));
    }
  }

  // The thread's row r, within the tile's sequence.
  TILEWISE_DEVICE int row_of_thread(int r) const { return part_.row + warp_row_ + lane_index() / 4 + 8 * r; }

  // A bundle's unused rows stand in for its last head.
  TILEWISE_DEVICE int head_of(const Tile& tile, int r) const {
    return S::kListed ? tile.head + min(tile.cut.head_of(row_of_thread(r)), tile.cut.heads - 1) : tile.head;
  }

  TILEWISE_DEVICE auto place(const Tile& tile, int key) const {
    const auto at = Place<>::in_warp(part_.row + warp_row_, key);
    if constexpr (S::kListed) {
      const int upper = tile.cut.query_of(row_of_thread(0)), lower = tile.cut.query_of(row_of_thread(1));
      return MixedPlace{upper, at.key, lower - upper, head_of(tile, 1) - head_of(tile, 0)};
    } else {
      return at;
    }
  }

  TILEWISE_DEVICE void start_values(bool has_acc) {
    shared_.v_ring.wait(v_);
    const Operand<Sum::kOverRows, S::kKeys> values(shared_address(shared_.v[v_.stage()]));
    pin(acc_);
    pin(weights_);
    mma_fence();
    multiply<T, S::kKeys>(acc_, weights_, values, has_acc);
    mma_commit();
  }

  TILEWISE_DEVICE void finish_values() {
    mma_wait<0>();
    pin(acc_);
    shared_.v_ring.release(v_);
  }
};

}  // namespace tilewise::cuda::sm90
