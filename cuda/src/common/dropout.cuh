// Which weights dropout keeps, with the bits that docs/spec.md states. Queries and keys count within their sequence.
//
// Nothing here multiplies by Dropout::gain. A kernel applies that once, to its results.
#pragma once

#include "fragment.cuh"

namespace tilewise::cuda {

// The random bits of one query.
struct alignas(8) DropoutRow {
  static constexpr uint32_t kGolden = 0x9e3779b9;

  uint32_t a, folded_b;  // b ^ b >> 16, which is b's share of the first step of `mix`

  // The last step of `mix` changes only the low half. That matters only where the high half equals the threshold's, so
  // the threshold's can stand in for it.
  TILEWISE_INLINE bool keeps(uint32_t key, uint32_t threshold) const {
    uint32_t x = a + key * kGolden;
    x = (x ^ x >> 16 ^ folded_b) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return (x ^ threshold >> 16) >= threshold;
  }
};

// What the rows of one query head of one sequence have in common.
struct alignas(8) DropoutHead {
  uint32_t a, b;

  // This reads the seed if it lies in device memory.
  TILEWISE_INLINE static DropoutHead of(const Dropout& dropout, int batch, int head) {
    const uint64_t seed = dropout.seeds ? *dropout.seeds.at<const uint64_t>(0) : dropout.seed;
    return DropoutHead{uint32_t(seed), uint32_t(seed >> 32)}.absorb(0).absorb(batch).absorb(head);
  }

  TILEWISE_INLINE DropoutRow row(int query) const {
    const DropoutHead state = absorb(query);
    return {state.a, state.b ^ state.b >> 16};
  }

 private:
  TILEWISE_INLINE static uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
  }

  TILEWISE_INLINE DropoutHead absorb(uint32_t word) const {
    const uint32_t next = mix((a ^ word) + b + DropoutRow::kGolden);
    return {next, mix(b + next)};
  }
};

// Each of these calls use(i, is_kept) for the elements i of a fragment of N.

// The keys are the columns, `rows` are the thread's two, and its element 0 has this `key`.
template <int N, class Use>
TILEWISE_DEVICE void for_each_draw(const DropoutRow (&rows)[2], int key, uint32_t threshold, Use use) {
  TILEWISE_UNROLL
  for (int i = 0; i < N; ++i) use(i, rows[row_of(i)].keeps(uint32_t(key) + column_step(i), threshold));
}

// The keys are the rows, and the lanes share the work on the queries. The whole warp must call it.
template <int N, class Use>
TILEWISE_DEVICE void for_each_transposed_draw(DropoutHead head, Place<true> at, uint32_t threshold, Use use) {
  const int in_quad = lane_index() % 4 * 2;
  TILEWISE_UNROLL
  for (int first = 0; first < N; first += 16) {
    const DropoutRow own = head.row(at.query - in_quad + 2 * first + lane_index());
    TILEWISE_UNROLL
    for (int j = 0; j < 8; ++j) {
      const int i = element_of(0, j), lane = in_quad + column_step(i);
      if (first + i >= N) break;
      const DropoutRow row{__shfl_sync(kWholeWarp, own.a, lane), __shfl_sync(kWholeWarp, own.folded_b, lane)};
      use(first + i, row.keeps(at.key, threshold));
      use(first + i + 2, row.keeps(uint32_t(at.key) + 8, threshold));
    }
  }
}

// Zeroes the weights that are dropped, once the softmax has summed them. The keys are the columns.
template <int N>
TILEWISE_DEVICE void drop_weights(float (&weights)[N], const DropoutRow (&rows)[2], int key, uint32_t threshold) {
  for_each_draw<N>(rows, key, threshold, [&](int i, bool is_kept) {
    if (!is_kept) weights[i] *= 0;  // a selection would run on the integer units, which are the busy ones
  });
}

}  // namespace tilewise::cuda
