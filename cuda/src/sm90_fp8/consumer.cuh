// A consumer in FP8.
//
// The tensor core's accumulator is too short for a long sum. So each block's P V starts from zero, and is added to acc
// in float32 by the instruction that also rescales it. That product lives in the registers of the scores, so a
// warpgroup does one thing at a time, and it is the other warpgroups that keep the tensor cores busy meanwhile.
#pragma once

#include "sm90/output.cuh"
#include "transposer.cuh"
#include "wgmma.cuh"

namespace tilewise::cuda::sm90_fp8 {

using sm90::kNoBlock;

template <class Out, class S>
class Consumer {
 public:
  TILEWISE_DEVICE Consumer(const sm90::Params& params, Shared<S>& shared, int warp)
      : params_(params), shared_(shared), group_(warp / 4), warp_row_(warp % 4 * sm90::kWarpRows) {}

  TILEWISE_DEVICE void run() {
    if (group_ == S::kGroups - 1) pass_turn();
    while (true) {
      shared_.q_rings[group_].wait(q_);
      slot_ = q_.count % sm90::kTileSlots;
      part_ = shared_.parts[slot_][group_];
      if (uniform(part_.is_stop)) break;
      attend(shared_.tiles[slot_]);
    }
    wait_stores_read();
  }

 private:
  static constexpr bool kChanges = S::kScores != Scores::kPlain;

  using BlockScores = float[S::kKeys / 2];
  using Weights = uint32_t[S::kKeys / 8];
  using Chunk = float[kSquare / 2];

  const sm90::Params& params_;
  Shared<S>& shared_;
  const int group_, warp_row_;
  Cursor<S::kQueryStages> q_;
  Cursor<S::kStages> stage_;  // of both K and V

  int slot_;  // of the tile
  sm90::Part part_;
  int key_, next_key_;  // the first keys of the block that has arrived and of the next, or kNoBlock

  float acc_[S::kWidth / 2];
  GainedSoftmax softmax_;

  TILEWISE_DEVICE const Factors& factors() const { return shared_.notes[slot_][group_]; }

  // Of the thread's row r.
  TILEWISE_DEVICE Scaling scaling(const Tile& tile, int r) const {
    const Problem& p = params_.problem;
    if (!kChanges || !scales_queries(p)) return factors().scaling;
    const int query = clamp(place(0).query + 8 * r, 0, tile.band.queries - 1);
    const float own = *p.q_scale.runs.template at<const float>(tile.batch, tile.head, tile.q_begin + query);
    return Scaling::of(p, factors().of_scores * own);
  }

  // The tile's blocks come with falling keys. Those at either end may be there for the other warpgroups alone.
  TILEWISE_DEVICE void attend(const Tile& tile) {
    softmax_ = {};
    TILEWISE_UNROLL
    for (float& x : acc_) x = 0;
    next_key_ = uniform(part_.first_key);
    wait_for_keys(stage_);
    skip_down_to(uniform(part_.end_key));
    attend_visible(tile);
    skip_down_to(0);

    // The planner's records of the tile last as long as its queries are held.
    sm90::RowWriter<Out, S> writer(params_, shared_.out[group_][0], warp_row_);
    Softmax plain = softmax_.plain({scaling(tile, 0).unit, scaling(tile, 1).unit});
    scale_rows(acc_, {factors().of_out, factors().of_out});
    writer.prepare(tile, shared_.destinations[slot_][group_], plain);
    shared_.q_rings[group_].release(q_);
    writer.write(acc_, plain);
  }

  TILEWISE_DEVICE void attend_visible(const Tile& tile) {
    const auto alike = [](float x) { return kChanges ? x : __int_as_float(uniform(__float_as_int(x))); };
    const Scaling rows[2] = {scaling(tile, 0), scaling(tile, 1)};
    ScoreUnit unit[2] = {rows[0].unit, rows[1].unit};
    for (ScoreUnit& own : unit) own.base2 = alike(own.base2), own.slack = alike(own.slack);  // for uniform registers
    // Only the device knows the scales, so even a plain kernel must be ready for one that is not positive.
    const bool scales_early = uniform(__any_sync(kWholeWarp, rows[0].early != 1 || rows[1].early != 1));
    const bool scales_first = kChanges && uniform(__any_sync(kWholeWarp, rows[0].first != 1 || rows[1].first != 1));
    const int lowest = uniform(part_.lowest_key), lowest_inner = uniform(part_.lowest_inner),
              top_inner = uniform(part_.top_inner);
#pragma unroll 1
    while (key_ >= lowest) {
      BlockScores scores;
      take_turn();
      start_scores(scores);
      pass_turn();
      const int key = key_;
      const bool at_edge = key < lowest_inner || key > top_inner;
      wait_for_keys({stage_.count + 1});  // while there is nothing else to do
      mma_wait<0>();
      pin(scores);
      release(shared_.k_ring);

      if (kChanges || __builtin_expect(scales_early || at_edge, 0)) {
        if (has_key_scales()) {
          if (__builtin_expect(scales_first, 0)) scale_rows(scores, {scaling(tile, 0).first, scaling(tile, 1).first});
          scale_keys(scores);
        }
        if (scales_early) scale_rows(scores, {scaling(tile, 0).early, scaling(tile, 1).early});
        if constexpr (kChanges) change_scores(scores, tile, key);
        if (at_edge) tile.band.hide(scores, place(key));
      }
      float shrink[2];
      softmax_.merge_block(scores, unit, shrink);
      Weights weights;
      pack_permuted(weights, scores);
      pin(weights);
      wait_for_values();
      add_values(weights, shrink);
      stage_.advance();
    }
  }

  // Every warpgroup has one turn in each block of a tile, whether it works on it or not.
  TILEWISE_DEVICE void take_turn() const {
    if constexpr (S::kTakesTurns) named_sync(1 + group_, 2 * kWarpgroup);
  }
  TILEWISE_DEVICE void pass_turn() const {
    if constexpr (S::kTakesTurns) named_arrive(group_ == S::kGroups - 1 ? 1 : 2 + group_, 2 * kWarpgroup);
  }

  TILEWISE_DEVICE void release(Ring<S::kStages>& ring) const {
    Cursor<S::kStages> at = stage_;
    ring.release(at);
  }

  TILEWISE_DEVICE void skip_down_to(int key) {
    while (key_ >= key) {
      release(shared_.k_ring);
      take_turn();
      pass_turn();
      wait_for_values();
      if (has_key_scales()) shared_.scales_read[stage_.stage()].arrive();
      release(shared_.v_ring);
      stage_.advance();
      wait_for_keys(stage_);
    }
  }

  // Moves on to the next block, if there is one.
  TILEWISE_DEVICE void wait_for_keys(Cursor<S::kStages> at) {
    key_ = next_key_;
    if (key_ == kNoBlock) return;
    shared_.k_ring.wait(at);
    next_key_ = uniform(lane_index() == 0 ? shared_.next_key[at.stage()] : 0);  // the lane that releases K
  }

  TILEWISE_DEVICE void wait_for_values() { shared_.transposed[stage_.stage()].wait(stage_.parity()); }

  TILEWISE_DEVICE Place<> place(int key) const {
    return Place<>::in_warp(shared_.parts[slot_][group_].row + warp_row_, key);
  }

  TILEWISE_DEVICE void start_scores(BlockScores& scores) const {
    const Operand<Sum::kOverColumns, sm90::kGroupRows> queries(shared_address(shared_.q[q_.stage()][group_]));
    const Operand<Sum::kOverColumns, S::kKeys> keys(shared_address(shared_.k[stage_.stage()]));
    mma_fence();
    TILEWISE_UNROLL
    for (int i = 0; i < S::kWidth / kStepTerms; ++i)
      wgmma_fp8(scores, queries.descriptor(i), keys.descriptor(i), i > 0);
    mma_commit();
  }

  TILEWISE_DEVICE bool has_key_scales() const { return Shared<S>::kHasKeyScales && scales_keys(params_.problem); }

  TILEWISE_DEVICE void change_scores(BlockScores& scores, const Tile& tile, int key) {
    const Problem& p = params_.problem;
    if (p.softcap != 0) {
      TILEWISE_UNROLL
      for (float& s : scores) s = p.softcap * tanh_for<Out>(s);
    }
    if (p.alibi_slopes) add_alibi(scores, p, tile.batch, tile.head, tile.q_offset, place(key));
  }

  TILEWISE_DEVICE void scale_keys(BlockScores& scores) {
    wait_for_values();
    const float* scales = shared_.key_scales[stage_.stage()] + lane_index() % 4 * 2;
    TILEWISE_UNROLL
    for (int i = 0; i < S::kKeys / 2; i += 4) {
      const float2 pair = *reinterpret_cast<const float2*>(scales + column_step(i));
      scores[i] *= pair.x, scores[i + 1] *= pair.y, scores[i + 2] *= pair.x, scores[i + 3] *= pair.y;
    }
    shared_.scales_read[stage_.stage()].arrive();
  }

  // One chunk of the columns is added to acc while the next is computed.
  TILEWISE_DEVICE void add_values(const Weights& weights, const float (&shrink)[2]) {
    constexpr int kChunks = S::kWidth / kSquare;
    // If ptxas knew that a later chunk starts from zero, it would start it early, in registers that are not to be had.
    const bool never = params_.problem.dv < 0;
    Chunk chunks[2];
    start_values(chunks[0], weights, 0, false);
    TILEWISE_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      const bool is_last = c == kChunks - 1;
      if (!is_last) start_values(chunks[(c + 1) % 2], weights, (c + 1) * kSquare, c > 0 && never);
      is_last ? mma_wait<0>() : mma_wait<1>();
      pin(chunks[c % 2]);
      if (is_last) release(shared_.v_ring);
      Chunk& acc = reinterpret_cast<Chunk*>(acc_)[c];
      TILEWISE_UNROLL
      for (int i = 0; i < kSquare / 2; ++i) acc[i] = fmaf(acc[i], shrink[row_of(i)], chunks[c % 2][i]);
      pin(acc);
    }
  }

  TILEWISE_DEVICE void start_values(Chunk& chunk, const Weights& weights, int column, bool adds) const {
    const Operand<Sum::kOverColumns, kSquare> values(shared_address(shared_.v[stage_.stage()]));
    mma_fence();
    TILEWISE_UNROLL
    for (int key = 0; key < S::kKeys; key += kStepTerms) {
      // To the operand, a block is a row of panels of 64 rows, each of which holds two squares.
      const int offset = square_offset<S>(key - key % kSquare, column) + key % kSquare;
      const int step = offset / (kSquare * kPanelRowBytes) * 4 + offset % kPanelRowBytes / kStepTerms;
      wgmma_fp8(chunk, weights + key / 8, values.descriptor(step), adds || key > 0);
    }
    mma_commit();
  }
};

}  // namespace tilewise::cuda::sm90_fp8
