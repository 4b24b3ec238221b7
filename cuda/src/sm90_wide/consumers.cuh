// The two warpgroups that compute. They share a tile's 64 rows, because neither could hold all 512 columns of acc.
//
// The scorer keeps Q in registers, computes the scores and the softmax, and leaves the weights in shared memory. Its
// partner holds most of acc. The tensor cores run Q K^T of one block, and then P V of the block before, first the
// scorer's columns and then the partner's. The softmax has the time of those two products.
#pragma once

#include "columns.cuh"
#include "common/scores.cuh"
#include "planner.cuh"

namespace tilewise::cuda::sm90_wide {

template <class T, bool kLatent>
class Scorer {
 public:
  TILEWISE_DEVICE Scorer(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  TILEWISE_DEVICE void run() {
    shared_.for_each_tile([&](const Tile& tile) { attend(tile); });
  }

 private:
  const Params& params_;
  Shared& shared_;
  Cursor<kStages> next_, shrink_;

  uint32_t queries_[kWide / 4];
  float scores_[kKeys / 2];
  Columns<T, 0, 1, kScorerColumns> columns_;
  Softmax softmax_;

  TILEWISE_DEVICE void attend(const Tile& tile) {
    load_queries();
    softmax_ = {};
    int block = uniform(tile.first_block);
    const int end = uniform(tile.end_block);
    Cursor<kStages> keys = take();
    start_scores(keys);
    weigh<true>(tile, block, keys);
    columns_.clear();

#pragma unroll 1
    for (++block; block < end; ++block) {
      Cursor<kStages> values = keys;
      keys = take();
      start_scores(keys);
      if (!kLatent) values = take();
      start_values(values, block - 1);
      const float2 shrink = weigh<false>(tile, block, keys);
      columns_.finish();
      release(values, 1);
      columns_.shrink(shrink);
    }

    const Cursor<kStages> values = kLatent ? keys : take();
    fence_async_proxy();
    __syncwarp();
    start_values(values, end - 1);
    const float2 last_factor = close(tile);
    meet();
    columns_.finish();
    columns_.write(params_, tile, last_factor, shared_.panel(values), [&] { release(values, 1); });
  }

  // Waits for the next stage. The fence shows wgmma what was gathered there, and the weights that were last written.
  TILEWISE_DEVICE Cursor<kStages> take() {
    const Cursor<kStages> at = next_;
    shared_.ring.wait(at);
    fence_async_proxy();
    __syncwarp();
    next_.advance();
    return at;
  }

  TILEWISE_DEVICE void release(Cursor<kStages> at, int warpgroups) {
    shared_.release(at, params_.schedule.is_paired, warpgroups);
  }

  TILEWISE_DEVICE void load_queries() {
    const Cursor<kStages> at = take();
    const unsigned thread = fresh_thread();
    if constexpr (kLatent) {
      TILEWISE_UNROLL
      for (int step = 0; step < kNarrow / 16; ++step) {
        uint32_t narrow[4];
        load_matrices(narrow, shared_.panel(at, kWidePanels) + own_offset(thread, step));
        store_matrices(shared_address(shared_.narrow_q) + own_offset(thread, step), narrow);
      }
    }
    TILEWISE_UNROLL
    for (int step = 0; step < kWide / 16; ++step)
      load_matrices(queries_ + 4 * step, shared_.panel(at) + own_offset(thread, step));
    pin(queries_);
    release(at, 2);
  }

  TILEWISE_DEVICE void start_scores(Cursor<kStages> keys) {
    using Tile64 = Operand<Sum::kOverColumns, kRows>;
    mma_fence();
    if constexpr (kLatent) {
      multiply<T, kNarrow>(scores_, Tile64(shared_address(shared_.narrow_q)), Tile64(shared_.panel(keys, kWidePanels)),
                           false);
    }
    multiply<T, kWide>(scores_, queries_, Tile64(shared_.panel(keys)), kLatent);
    mma_commit();
  }

  // Waits for the scores of a block, turns them into weights in shared memory, and gives what acc must then shrink by.
  template <bool kFirst>
  TILEWISE_DEVICE float2 weigh(const Tile& tile, int block, Cursor<kStages> keys) {
    const bool is_edge = uniform(block < tile.first_inner || block >= tile.end_inner) && !all_listed(keys);
    mma_wait<kFirst ? 0 : 1>();
    pin(scores_);
    meet();
    if (!params_.is_plain) scale_and_cap<T>(scores_, params_.problem);
    if (is_edge) {
      if (params_.problem.has_key_indices) hide_unlisted(keys);
      if (!params_.problem.has_key_indices) hide_outside_band(tile, block);
    }
    if (!kLatent) release(keys, 2);
    softmax_.merge_block<kFirst>(scores_, params_.unit);

    TILEWISE_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) {
      const float* x = scores_ + 8 * step;
      const uint32_t pairs[] = {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
      store_matrices(shared_.weights<kLatent>(keys, block) + own_offset(threadIdx.x % kWarpgroup, step), pairs);
    }
    float shrink[] = {1, 1, 1, 1};
    softmax_.rescale(shrink);
    float2* const factors = shared_.shrink[shrink_.stage()];
    shrink_.advance();
    return publish(factors, {shrink[0], shrink[2]});
  }

  TILEWISE_DEVICE static float2 publish(float2* factors, float2 own) {
    if (lane_index() % 4 == 0) factors[quad_index()] = own;
    __syncwarp();
    return own;
  }

  TILEWISE_DEVICE void hide_outside_band(const Tile& tile, int block) {
    const int upper = params_.order(tile, row_in_tile(0)).query;
    const int lower = params_.order(tile, row_in_tile(1)).query;
    tile.band.hide(scores_, MixedPlace{upper, block * kKeys + int(fresh_thread() % 4 * 2), lower - upper, 0});
  }

  TILEWISE_DEVICE uint2 listed(Cursor<kStages> keys) const {
    return *reinterpret_cast<const uint2*>(shared_.visible[keys.stage()]);
  }

  TILEWISE_DEVICE bool all_listed(Cursor<kStages> keys) const {
    return params_.problem.has_key_indices && __all_sync(kWholeWarp, (listed(keys).x & listed(keys).y) == ~0u);
  }

  TILEWISE_DEVICE void hide_unlisted(Cursor<kStages> keys) {
    const uint2 visible = listed(keys);
    const int shift = fresh_thread() % 4 * 2;
    const uint32_t own[] = {visible.x >> shift, visible.y >> shift};
    TILEWISE_UNROLL
    for (int i = 0; i < kKeys / 2; ++i) {
      if (!(own[column_step(i) / 32] >> column_step(i) % 32 & 1)) scores_[i] = -INFINITY;
    }
  }

  TILEWISE_DEVICE void start_values(Cursor<kStages> values, int block) {
    columns_.start(shared_.weights<kLatent>(values, block), shared_.panel(values));
  }

  // Writes each row's lse or mass, and gives the factors that turn acc into the output.
  TILEWISE_DEVICE float2 close(const Tile& tile) {
    const Problem& p = params_.problem;
    const Row rows[] = {params_.order(tile, row_in_tile(0)), params_.order(tile, row_in_tile(1))};
    const auto sink = [&](int r) { return tile.part == 0 && rows[r].exists ? sink_of(p, rows[r].head) : -INFINITY; };
    const float sinks[] = {sink(0), sink(1)};
    __syncwarp();
    Mass mass[2];
    float factor[] = {1, 1, 1, 1};
    softmax_.finish(factor, mass, params_.unit, sinks);
    TILEWISE_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (softmax_.total[r] == 0) factor[2 * r] = kEmptyRow;
      if (!rows[r].exists || lane_index() % 4 != 0) continue;
      if (tile.parts > 1) {
        params_.parts.masses[params_.parts.index(block_number(), tile.part, row_in_tile(r))] = mass[r];
      } else if (p.lse) {
        *p.lse.at<float>(tile.batch, rows[r].head, tile.q_begin + rows[r].query) = mass[r].lse();
      }
    }
    return publish(shared_.last_factor, {factor[0], factor[2]});
  }
};

// It has nothing to do until a tile's first weights are ready, so its first warp plans a later tile in that time.
template <class T, bool kLatent>
class Partner {
 public:
  TILEWISE_DEVICE Partner(const Params& params, Shared& shared, int warp)
      : params_(params), shared_(shared), planner_(params, shared), plans_(warp == 0) {}

  TILEWISE_DEVICE void run() {
    planner_.find_share();
    named_arrive(kShareFound, 2 * kWarpgroup);
#pragma unroll 1
    for (int ahead = 0; plans_ && ahead < 2; ++ahead) planner_.publish_next();
    shared_.for_each_tile([&](const Tile& tile) { attend(tile); });
  }

 private:
  const Params& params_;
  Shared& shared_;
  const Planner planner_;
  const bool plans_;
  Cursor<kStages> values_, shrink_;
  Columns<T, kScorerColumns, 2, (kWide - kScorerColumns) / 2> columns_;

  TILEWISE_DEVICE void attend(const Tile& tile) {
    meet();
    if (plans_) planner_.publish_next();
    columns_.clear();
    const int end = uniform(tile.end_block);
    values_.count += kLatent ? 1 : 2;  // past the queries, and the first block of K
#pragma unroll 1
    for (int block = uniform(tile.first_block);; ++block) {
      if (!kLatent && block + 1 < end) values_.advance();
      meet();
      columns_.shrink(shared_.shrink[shrink_.stage()][quad_index()]);
      shrink_.advance();
      columns_.start(shared_.weights<kLatent>(values_, block), shared_.panel(values_));
      columns_.finish();
      if (block + 1 == end) break;
      release_values();
    }
    columns_.write(params_, tile, shared_.last_factor[fresh_thread() / 4], shared_.panel(values_),
                   [&] { release_values(); });
  }

  TILEWISE_DEVICE void release_values() {
    shared_.release(values_, params_.schedule.is_paired);
    values_.advance();
  }
};

}  // namespace tilewise::cuda::sm90_wide
