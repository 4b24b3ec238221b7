// A warpgroup that computes the gradients of 64 own rows.
//
// The fused kernel also forms dQ = dS K, which sums over the keys of both warpgroups. They meet in shared memory, and
// each takes half of the product, one step late. So neither waits for the other, and one can use the tensor cores
// while the other takes exponentials.
#pragma once

#include "backward/recompute.cuh"
#include "backward/sm90/layout.cuh"
#include "backward/sm90/staged.cuh"
#include "backward/sm90/store.cuh"

namespace tilewise::cuda::gradient::hopper {

template <class S>
class Consumer {
  using T = typename S::T;
  static constexpr int kSize = S::kStream / 2;

 public:
  TILEWISE_DEVICE Consumer(const Arguments& a, Shared<S>& shared, int warp)
      : a_(a), p_(a.problem), shared_(shared), warp_(warp), scale_log2_(p_.scale * kLog2e) {}

  TILEWISE_DEVICE void run() {
    for (Cursor<1> own;;) {
      shared_.own_ring.wait(own);
      if (uniform(shared_.work.stored_rows) == 0) break;
      TILEWISE_UNROLL
      for (float& x : first_gradient_) x = 0;
      TILEWISE_UNROLL
      for (float& x : second_gradient_) x = 0;
      if (uniform(shared_.work.has_steps)) sweep();
      const Work work = shared_.work;
      shared_.own_ring.release(own);
      if constexpr (S::kSecond) store(second_gradient_, S::kDrops ? p_.dropout.gain : 1, work, p_.dv_out, p_.dv);
      if constexpr (S::kFirst) store(first_gradient_, p_.scale, work, S::kKeysOwn ? p_.dk : p_.dq, p_.d);
      __syncwarp();  // see in_one_lane
    }
    if constexpr (S::kFused) wait_stores_read();
  }

 private:
  // The step whose dQ is still to come.
  struct Late {
    int place;  // its row tile, or its position if writes_dq(); negative if there is none
    int head;
  };

  const Arguments& a_;
  const Problem& p_;
  Shared<S>& shared_;
  const int warp_;
  const float scale_log2_;
  Cursor<S::kFirstStages> first_;
  Cursor<S::kSecondStages> second_;
  Cursor<1> staged_;
  float first_gradient_[S::kColumns / 2], second_gradient_[S::kSecondColumns / 2];
  float own_lse_[2], own_minus_delta_[2];  // when the own rows are queries
  bool own_coarse_;
  VisibleBits visible_;  // at the edge of a range
  uint32_t kept_[2];     // a bit for each weight that dropout keeps

  TILEWISE_DEVICE bool writes_dq() const { return S::kExtras && a_.reach.every_query; }
  TILEWISE_DEVICE int group() const { return warp_ / 4; }
  TILEWISE_DEVICE const Step& step() const { return shared_.step[first_.stage()]; }
  TILEWISE_DEVICE bool has_any(unsigned duties) const {
    return __any_sync(kWholeWarp, step().duties[group()] & duties);
  }

  TILEWISE_DEVICE Operand<Sum::kOverColumns, kOwn> own_rows(const void* tile) const {
    return Operand<Sum::kOverColumns, kOwn>(shared_address(tile) + group() * 64 * kPanelRowBytes);
  }
  template <Sum kSum>
  TILEWISE_DEVICE Operand<kSum, S::kStream> stream_first() const {
    return Operand<kSum, S::kStream>(shared_address(&shared_.first[first_.stage()]));
  }
  template <Sum kSum>
  TILEWISE_DEVICE Operand<kSum, S::kStream> stream_second() const {
    return Operand<kSum, S::kStream>(shared_address(&shared_.second[second_.stage()]));
  }

  TILEWISE_DEVICE bool has_coarse() const {
    return __any_sync(kWholeWarp, S::kKeysOwn ? shared_.coarse[first_.stage()].raised : own_coarse_);
  }

  // Where RowTerms has the query of this thread's element 0.
  TILEWISE_DEVICE int64_t terms_index() const {
    if (S::kKeysOwn) return int64_t{step().row_tile} * S::kStream + lane_index() % 4 * 2;
    return shared_.work.terms_index + 16 * warp_ + lane_index() / 4;
  }

  // All the steps of an own tile.
  TILEWISE_DEVICE void sweep() {
    if constexpr (!S::kKeysOwn) {
      const int64_t index = terms_index();
      own_coarse_ = a_.terms.has_coarse(index);
      TILEWISE_UNROLL
      for (int r = 0; r < 2; ++r) {
        own_lse_[r] = a_.terms.lse[index + 8 * r];
        own_minus_delta_[r] = a_.terms.minus_delta[index + 8 * r];
      }
    }
    Late late{-1, 0};
    bool last;
    do {
      uint32_t weights[kSize / 2], ds[kSize / 2];
      shared_.first_ring.wait(first_);
      recompute(weights, ds);
      if constexpr (S::kFused) {
        start_all_gradients(weights, ds, late);
        late = {uniform(writes_dq() ? step().position : step().row_tile), S::kExtras ? uniform(step().query_head) : 0};
      } else {
        start_own_gradients(weights, ds);
      }
      last = __any_sync(kWholeWarp, step().last);
      finish_step();
    } while (!last);

    if constexpr (S::kFused) {
      float dq[32];
      start_late_dq(dq);
      mma_wait<0>();
      hand_over(dq, late);
    }
  }

  // Forms P and dS of the current step, rounded for the products that follow.
  TILEWISE_DEVICE void recompute(uint32_t (&weights)[kSize / 2], uint32_t (&ds)[kSize / 2]) {
    float s[kSize], dp[kSize];
    mma_fence();
    multiply<T, S::kColumns>(s, own_rows(&shared_.own_first), stream_first<Sum::kOverColumns>(), false);
    mma_commit();
    if constexpr (S::kFirst) {
      shared_.second_ring.wait(second_);
      mma_fence();
      multiply<T, S::kSecondColumns>(dp, own_rows(&shared_.own_second), stream_second<Sum::kOverColumns>(), false);
      mma_commit();
    }
    const bool at_edge = has_any(kAtEdge | kAtRangeEdge);
    visible_ = {};
    if (S::kTakesRanges && at_edge && has_any(kAtRangeEdge)) {
      visible_ = a_.ranges.visible<kSize>(p_, shared_.work.range_tile, place());
    }
    if constexpr (S::kDrops) draw();

    if (has_coarse() || (S::kExtras && has_any(kMaskHides | kBiasAdds)) || p_.softcap != 0 || p_.alibi_slopes) {
      weigh_changed(s, dp, at_edge);
    } else {
      weigh_plain(s, dp, at_edge);
    }
    if constexpr (S::kFirst) pack_fragment<T>(ds, dp);
    if constexpr (S::kSecond) pack_fragment<T>(weights, s);
  }

  // Calls use(i, x) for each element of a fragment, with its query's term from the stages or else from `own`.
  template <class Use>
  TILEWISE_DEVICE void for_each_term(const float (*staged)[S::kStream], const float* own, Use use) const {
    for_each_row_term<S::kKeysOwn, kSize>(S::kKeysOwn ? staged[first_.stage()] + lane_index() % 4 * 2 : own, use, 1);
  }

  TILEWISE_DEVICE Place<S::kKeysOwn> place() const {
    const int own = shared_.work.position + 16 * warp_, streamed = step().position;
    return Place<S::kKeysOwn>::in_warp(S::kKeysOwn ? streamed : own, S::kKeysOwn ? own : streamed);
  }

  TILEWISE_DEVICE void draw() {
    kept_[0] = kept_[1] = 0;
    for_each_transposed_draw<kSize>(step().dropout, place(), p_.dropout.threshold, [&](int i, bool is_kept) {
      if (is_kept) kept_[i / 32] |= 1u << i % 32;
    });
    pin(kept_);
  }

  TILEWISE_DEVICE bool is_kept(int i) const { return !S::kDrops || kept_[i / 32] >> i % 32 & 1; }

  // dP - delta of element i, where dP has gone back through dropout.
  TILEWISE_DEVICE float centred(int i, float dp, float minus_delta) const {
    if constexpr (!S::kDrops) return dp + minus_delta;
    return is_kept(i) ? fmaf(dp, p_.dropout.gain, minus_delta) : minus_delta;
  }

  TILEWISE_DEVICE void finish_dp(float (&dp)[kSize]) {
    mma_wait<0>();
    if constexpr (S::kFirst) pin(dp);
    if constexpr (!S::kSecond) shared_.second_ring.release(second_);
  }

  // Turns scores into weights. `factor` takes them to base 2, in which lse is held.
  TILEWISE_DEVICE void weigh(float (&s)[kSize], float factor, bool at_edge) const {
    for_each_term(shared_.lse, own_lse_, [&](int i, float lse) { s[i] = weight_from_log2(fmaf(s[i], factor, -lse)); });
    if (!at_edge) return;
    if (!S::kTakesRanges || has_any(kAtEdge)) Band(shared_.work.band).hide(s, place(), 0);
    if (S::kTakesRanges && has_any(kAtRangeEdge)) visible_.hide<S::kKeysOwn>(s, 0);
  }

  // Multiplies the scores by `factor`, and applies the staged tile to them.
  TILEWISE_DEVICE void apply_staged(float (&s)[kSize], float factor) {
    if constexpr (S::kExtras) {
      const char* tile = shared_.staged.item[group()].panel[0];
      shared_.staged_ring[group()].wait(staged_);
      if (a_.dense.staged == kBiasAdds) {
        add_staged_bias<T>(s, factor, tile, warp_ % 4);
      } else {
        hide_by_staged_mask(s, factor, tile, warp_ % 4);
      }
      pin(s);
      shared_.staged_ring[group()].release(staged_);
    }
  }

  // The exponentials are taken while dP is still being summed.
  TILEWISE_DEVICE void weigh_plain(float (&s)[kSize], float (&dp)[kSize], bool at_edge) {
    const bool staged = S::kExtras && has_any(kStaged);
    mma_wait<S::kFirst ? 1 : 0>(), pin(s);
    if (staged) apply_staged(s, p_.scale);
    weigh(s, staged ? kLog2e : scale_log2_, at_edge);
    if constexpr (S::kFirst) {
      pin(s), finish_dp(dp);
      if (at_edge || staged) {  // the dP of a hidden pair may have overflowed
        TILEWISE_UNROLL
        for (int i = 0; i < kSize; ++i) dp[i] = s[i] == 0 ? 0 : dp[i];
      }
      for_each_term(shared_.minus_delta, own_minus_delta_, [&](int i, float x) {
        dp[i] = s[i] * centred(i, dp[i], x);
        if (!is_kept(i)) s[i] = 0;
      });
    }
  }

  // With every option. The slope of the softcap goes straight into dP, because no registers are left to keep it.
  TILEWISE_DEVICE void weigh_changed(float (&s)[kSize], float (&dp)[kSize], bool at_edge) {
    finish_dp(dp), pin(s);
    for_each_term(shared_.minus_delta, own_minus_delta_,
                  [&](int i, float x) { dp[i] = S::kFirst ? centred(i, dp[i], x) : 0; });
    scale_and_cap<T>(s, p_);
    const float per_cap = inverse_cap(p_);
    TILEWISE_UNROLL
    for (int i = 0; i < kSize; ++i) dp[i] *= cap_slope(s[i], per_cap);
    if (p_.alibi_slopes) add_alibi(s, p_, shared_.work.batch, step().query_head, shared_.work.q_offset, place());
    if constexpr (S::kExtras) {
      if (has_any(kStaged)) apply_staged(s, 1);
      if (has_any(kBiasAdds)) add_bias<T>(s, p_, shared_.work.batch, step().query_head, shared_.work.band, place());
      if (has_any(kMaskHides)) hide_by_mask(s, p_, shared_.work.batch, step().query_head, shared_.work.band, place());
    }
    if (has_coarse()) subtract_peaks<S::kKeysOwn>(s, a_.terms.peak + terms_index());
    weigh(s, kLog2e, at_edge);
    TILEWISE_UNROLL
    for (int i = 0; i < kSize; ++i) {
      dp[i] = s[i] == 0 ? 0 : s[i] * dp[i];
      if (!is_kept(i)) s[i] = 0;
    }
  }

  TILEWISE_DEVICE void start_second_gradient(uint32_t (&weights)[kSize / 2]) {
    multiply<T, S::kStream>(second_gradient_, weights, stream_second<Sum::kOverRows>(), true);
    mma_commit();
  }

  TILEWISE_DEVICE void start_first_gradient(uint32_t (&ds)[kSize / 2]) {
    multiply<T, S::kStream>(first_gradient_, ds, stream_first<Sum::kOverRows>(), true);
    mma_commit();
  }

  TILEWISE_DEVICE void finish_step() {
    mma_wait<0>();
    if constexpr (S::kFirst) pin(first_gradient_);
    if constexpr (S::kSecond) pin(second_gradient_), shared_.second_ring.release(second_);
    shared_.first_ring.release(first_);
  }

  TILEWISE_DEVICE void start_own_gradients(uint32_t (&weights)[kSize / 2], uint32_t (&ds)[kSize / 2]) {
    if constexpr (!S::kFirst) shared_.second_ring.wait(second_);
    if constexpr (S::kSecond) pin(weights), pin(second_gradient_);
    if constexpr (S::kFirst) pin(ds), pin(first_gradient_);
    mma_fence();
    if constexpr (S::kSecond) start_second_gradient(weights);
    if constexpr (S::kFirst) start_first_gradient(ds);
  }

  // On a tile's first step there is no late dQ. The product runs all the same, and is dropped: a branch around it would
  // make the compiler wait for every product in turn.
  TILEWISE_DEVICE void start_all_gradients(uint32_t (&weights)[kSize / 2], uint32_t (&ds)[kSize / 2], Late late) {
    float dq[32];
    pin(weights), pin(ds), pin(first_gradient_), pin(second_gradient_);
    start_late_dq(dq);
    start_second_gradient(weights);
    // This buffer held the dS of two steps ago. A warp that announced the last dS had finished with that one.
    const uint32_t tile = shared_address(&shared_.ds.item[first_.count % 2]);
    TILEWISE_UNROLL
    for (int i = 0; i < kSize / 8; ++i) store_matrices(tile + fragment_offset<kOwn>(16 * warp_, i), ds + 4 * i);
    start_first_gradient(ds);

    mma_wait<2>();
    hand_over(dq, late);
    if (lane_index() == 0) shared_.ds_written.arrive();
  }

  // This warpgroup's half of dS K for the step before the current one: half the columns, or else half the queries.
  TILEWISE_DEVICE void start_late_dq(float (&dq)[32]) {
    const int late = (first_.count + 1) % 2;
    shared_.ds_written.wait(late);
    const Operand<Sum::kOverRows, kOwn> ds(shared_address(shared_.ds.item[late].panel[S::kPanels == 1 ? group() : 0]));
    const Operand<Sum::kOverRows, kOwn> keys(shared_address(shared_.own_first.panel[S::kPanels == 1 ? 0 : group()]));
    mma_fence();
    multiply<T, kOwn>(dq, ds, keys, false);
    mma_commit();
  }

  // Sends the warp's share of dQ on its way. Also makes its other writes to shared memory visible to wgmma.
  TILEWISE_DEVICE void hand_over(float (&dq)[32], Late late) {
    pin(dq);
    float4* share = shared_.dq.item[warp_];
    wait_stores_read();
    __syncwarp();
    if (writes_dq()) {
      scale_rows(dq, {p_.scale, p_.scale});
      uint32_t rounded[16];
      pack_fragment<T>(rounded, dq);
      TILEWISE_UNROLL
      for (int i = 0; i < 4; ++i) store_matrices(shared_address(share) + fragment_offset<16>(0, i), rounded + 4 * i);
    } else {
      TILEWISE_UNROLL
      for (int i = 0; i < 32; i += 4) share[8 * i + lane_index()] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
    }
    fence_async_proxy();
    __syncwarp();
    if (late.place < 0) return;
    in_one_lane([&] {
      if (writes_dq()) {
        const int row = late.place + 16 * warp_ % S::kStream, column = 16 * warp_ / S::kStream * kPanelColumns;
        tma_store(shared_address(share), a_.dq_map, {column, row, late.head, shared_.work.batch});
      } else {
        const int columns = S::kPanels == 1 || group() == 0 ? kPanelColumns : S::kColumns - kPanelColumns;
        bulk_add(a_.dq_sums + (int64_t{late.place} * kConsumerWarps + warp_) * kShareFloats, shared_address(share),
                 16 * columns * sizeof(float));
      }
      commit_stores();
    });
  }

  template <int N>
  TILEWISE_DEVICE void store(const float (&gradient)[N], float factor, const Work& work, const View& to,
                             int columns) const {
    const int row = 16 * warp_;
    const auto destination = [&](auto element) {
      using Element = decltype(element);
      return Destination<Element>{to.at<Element>(work.batch, work.head, work.row + row), to.stride[2], work.rows - row,
                                  work.stored_rows - row, columns};
    };
    if (S::kKeysOwn && a_.reach.query_parts > 1) {
      store_part(gradient, factor, destination(float{}));
    } else {
      store_gradient(gradient, factor, destination(T{}));
    }
  }
};

}  // namespace tilewise::cuda::gradient::hopper
