// One of the two warpgroups that share an own tile. Each forms P or dS for half of the streamed rows. They exchange
// those through shared memory, and each then adds to one panel of each slab of the gradient.
#pragma once

#include "backward/sm90/store.cuh"
#include "backward/sm90_wide/layout.cuh"

namespace tilewise::cuda::gradient::wide {

TILEWISE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)

template <class S>
class Consumer {
  using T = typename S::T;
  static constexpr int kHalf = kRows / kConsumers, kSize = kHalf / 2;

 public:
  TILEWISE_DEVICE Consumer(const Arguments& a, Shared<S>& shared, const typename S::Tiles& walk, int64_t q_offset,
                           int warp)
      : a_(a),
        p_((S::kKeysOwn ? a.keys : a.queries).problem),
        shared_(shared),
        walk_(walk),
        q_offset_(q_offset),
        group_(warp / 4),
        warp_(warp % 4) {}

  TILEWISE_DEVICE void run() {
    shared_.own_landed.wait(0);
    do {
      for (; uniform(walk_.seek(p_, a_.ranges)); walk_.advance()) {
        uint32_t half[kSize / 2], whole[kSize];
        recompute_half(half);
        exchange(whole, half);
        add_to_gradient(whole);
      }
    } while (uniform(walk_.next_head(p_)));
    store();
  }

 private:
  const Arguments& a_;
  const Problem& p_;
  Shared<S>& shared_;
  typename S::Tiles walk_;
  const int64_t q_offset_;
  const int group_, warp_;
  Cursor<S::kStages> next_, oldest_;  // the slabs in between have landed, and are not yet handed back
  Cursor<2> exchanged_;
  float gradient_[kSlabs][kPanelColumns / 2] = {};

  TILEWISE_DEVICE int columns() const { return S::kFirst ? p_.d : p_.dv; }

  // The product of an own operand and this warpgroup's half of the streamed one, a slab at a time.
  template <bool kPassing>
  TILEWISE_DEVICE void multiply_slabs(float (&acc)[kSize], int operand) {
    using Factor = Operand<Sum::kOverColumns, kRows>;
    const int slabs = slabs_of(operand == 0 ? p_.d : p_.dv);
    int slab = 0;
#pragma unroll 1
    do {
      const Factor own(shared_address(&shared_.own[operand][slab]));
      const Factor streamed(shared_address(&shared_.streamed[next_.stage()]) + group_ * kHalf * kPanelRowBytes);
      shared_.ring.wait(next_), next_.advance();
      mma_fence();
      TILEWISE_UNROLL
      for (int i = 0; i < kSlabColumns / 16; ++i) {
        wgmma<T, Sum::kOverColumns, Sum::kOverColumns>(acc, own.descriptor(i), streamed.descriptor(i), slab + i > 0);
      }
      mma_commit();
      if constexpr (kPassing) {
        mma_wait<1>();
        if (slab > 0) shared_.ring.release(oldest_);
      }
    } while (++slab < slabs);
    mma_wait<0>(), pin(acc);
    if constexpr (kPassing) shared_.ring.release(oldest_);
  }

  TILEWISE_DEVICE void recompute_half(uint32_t (&half)[kSize / 2]) {
    auto strip = walk_.template strip<kHalf>(p_, a_.ranges, 16 * warp_, kHalf * group_);
    strip.at_edge |= walk_.stream_rows() < kRows;  // the rows past a sequence's end may hold anything
    const StripTerms terms(a_.terms, a_.terms.index(p_, walk_.batch, walk_.head, walk_.q_begin) + strip.at.query);
    float s[kSize], dp[kSize], dp_start[kSize], lse[kSize];
    terms.read(lse, dp_start, p_, strip);
    if constexpr (S::kFirst) multiply_slabs<true>(dp, 1);
    multiply_slabs<!S::kFirst>(s, 0);
    TILEWISE_UNROLL
    for (int i = 0; i < kSize; ++i) dp[i] = S::kFirst ? dp[i] + dp_start[i] : 0;
    recompute<T>(s, dp, lse, p_, walk_.band, q_offset_, strip, terms, [](int, float) {});
    __syncwarp();  // see in_one_lane
    pack_fragment<T>(half, S::kFirst ? dp : s);
  }

  // Also makes the held slabs ready for the gradient.
  TILEWISE_DEVICE void exchange(uint32_t (&whole)[kSize], const uint32_t (&half)[kSize / 2]) {
    const int thread = threadIdx.x % kWarpgroup, rows = uniform(walk_.stream_rows());
    auto& terms = shared_.terms[exchanged_.stage()];
    exchanged_.advance();
    TILEWISE_UNROLL
    for (int i = 0; i < kSize / 2; i += 4) {
      terms[group_ * kHalf / 16 + i / 4][thread] = {half[i], half[i + 1], half[i + 2], half[i + 3]};
    }
    if constexpr (!S::kFirst) {
#pragma unroll 1
      for (int slab = 0; slab < slabs_of(columns()); ++slab) shared_.ring.wait(next_), next_.advance();
    }
    meet();
    TILEWISE_UNROLL
    for (int i = 0; i < kSize; i += 4) {
      const uint4 words = terms[i / 4][thread];
      whole[i] = words.x, whole[i + 1] = words.y, whole[i + 2] = words.z, whole[i + 3] = words.w;
    }
    if (rows < kRows) {  // a weight of 0 would not hide a NaN past the end of the sequence
      Slab& slab = shared_.streamed[(oldest_.count + warp_) % S::kStages];
      if (warp_ < slabs_of(columns())) wipe_rows_from(slab.panel[group_], rows);
      meet();
    }
  }

  TILEWISE_DEVICE static void meet() { named_sync(1, kConsumers * kWarpgroup); }

  // While a warpgroup waits for a product, the other one keeps the tensor cores busy.
  TILEWISE_DEVICE void add_to_gradient(uint32_t (&terms)[kSize]) {
    TILEWISE_UNROLL
    for (int slab = 0; slab < kSlabs && slab < slabs_of(columns()); ++slab) {
      const Operand<Sum::kOverRows, kRows> held(shared_address(shared_.streamed[oldest_.stage()].panel[group_]));
      pin(terms), pin(gradient_[slab]);
      mma_fence();
      multiply<T, kRows>(gradient_[slab], terms, held, true);
      mma_commit();
      mma_wait<0>(), pin(gradient_[slab]);
      shared_.ring.release(oldest_);
    }
  }

  TILEWISE_DEVICE void store() const {
    const View& to = !S::kKeysOwn ? p_.dq : S::kFirst ? p_.dk : p_.dv_out;
    const float factor = S::kFirst ? p_.scale : p_.dropout.gain;
    const int row = 16 * warp_, first = walk_.own_position() + (S::kKeysOwn ? walk_.k_begin : walk_.q_begin) + row;
    TILEWISE_UNROLL
    for (int i = 0; i < kSlabs; ++i) {
      const int column = i * kSlabColumns + group_ * kPanelColumns;
      const auto destination = [&](auto element) {
        using Element = decltype(element);
        return Destination<Element>{to.at<Element>(walk_.batch, walk_.own_head, first) + column, to.stride[2],
                                    walk_.own_rows() - row, walk_.stored_rows - row, columns() - column};
      };
      if (S::kKeysOwn && a_.keys.query_parts > 1) {
        store_part(gradient_[i], factor, destination(float{}));
      } else {
        hopper::store_gradient(gradient_[i], factor, destination(T{}));
      }
    }
  }
};

}  // namespace tilewise::cuda::gradient::wide
