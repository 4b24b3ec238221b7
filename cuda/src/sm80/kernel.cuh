// The forward pass on mma.sync, for every dtype and option. Each warp owns strips of 16 rows and walks along their
// keys a tile at a time. V arrives while Q K^T is computed, and the next K while P V is. The shape's policy loads the
// tiles and multiplies them.
#pragma once

#include <algorithm>

#include "common/scores.cuh"
#include "decode/parts.cuh"
#include "sm80/shape.cuh"
#include "sm80/work.cuh"

namespace tilewise::cuda::sm80 {

template <class S>
using ArgumentsOf = Arguments<typename S::Policy::Formats>;

template <class S>
class Block {
  using T = typename S::T;
  using Policy = typename S::Policy;
  using Bias = typename Policy::Bias;
  using Scores = typename S::Scores;
  static constexpr int kThreads = S::kThreads, kStrips = S::kStrips, kKeys = S::kKeys;
  static constexpr bool kGeneral = Policy::Work::kGeneral;
  static_assert(sizeof(typename Policy::Shared) <= 99 * 1024, "compute capabilities 8.6 and 8.9 have no more");

 public:
  TILEWISE_DEVICE Block(const ArgumentsOf<S>& arguments, typename Policy::Shared& shared,
                        const typename Policy::Work& work)
      : a(arguments), p(a.p), shared(shared), work(work), policy(p, a.formats, work, shared) {}

  TILEWISE_DEVICE void run() {
    if (work.rows <= 0) return;
    KeyTile tile = next_tile(work.begin_key);
    policy.start(tile.key);
    commit_copies();

    const bool has_rows = S::kBound == Bound::kArithmetic || S::warp_row() < work.rows;
    const int step = S::kBound == Bound::kMemory && a.takes_turns ? a.plan.parts * kKeys : kKeys;
    for (int turn = 0; tile.key < work.end_key; turn ^= 1) {
      load_and_await_other<kV>(tile.key, turn);
      const KeyTile next = next_tile(tile.key + step);
      policy.locate(next.key, turn ^ 1);
      Scores s = {};
      if (has_rows) policy.multiply_keys(s, turn);
      load_and_await_other<kK>(next.key, turn ^ 1);
      if (has_rows) merge_block(s, tile, turn);
      tile = next;
    }
    finish();
  }

 private:
  const ArgumentsOf<S>& a;
  const Problem& p;
  typename Policy::Shared& shared;
  const typename Policy::Work& work;  // if the policy pointed into this object, all of it would leave the registers
  Policy policy;
  Softmax softmax[kStrips];
  typename S::Acc acc = {};

  TILEWISE_DEVICE static int thread_row(int strip, int r) { return S::thread_row(strip, r); }
  TILEWISE_DEVICE bool has_listed_keys() const { return kGeneral && p.has_key_indices; }

  TILEWISE_DEVICE KeyTile next_tile(int key) const {
    if (S::kTestsMasksOnce && !a.has_masks) return {key, false};
    return work.template next_tile<Bias>(p, key);
  }

  // Starts to refill one side once no warp reads it, and returns when the other side has arrived.
  template <Side kSide>
  TILEWISE_DEVICE void load_and_await_other(int key, int turn) {
    if (S::kBound == Bound::kArithmetic) wait_for_copies();
    __syncthreads();
    policy.template load<kSide>(key, turn);
    commit_copies();
    if (S::kBound == Bound::kMemory) {
      wait_for_copies<1>();
      __syncthreads();
    }
  }

  TILEWISE_DEVICE void merge_block(Scores& s, KeyTile tile, int turn) {
    if (!a.plain || tile.checked) apply_options(s, tile);
    if (!has_listed_keys() && !work.covers(p, tile.key)) hide_edges(s, tile.key);
    if constexpr (kGeneral) {
      if (has_listed_keys()) policy.apply_at_keys(s, turn);
    }
    if constexpr (S::kRows == 8) {  // a constant in each thread's second row removes nearly all the work on it
      TILEWISE_UNROLL
      for (int j = 0; j < kKeys / 4; ++j) s[0][element_of(1, j)] = 0;
    }
    TILEWISE_UNROLL
    for (int i = 0; i < kStrips; ++i) {
      softmax[i].merge_block(s[i], a.unit);
      policy.rescale(acc[i], softmax[i]);
    }
    policy.multiply_values(acc, s, turn);
  }

  TILEWISE_DEVICE MixedPlace place(int strip, int key) const {
    const Row upper = work.row(opaque(thread_row(strip, 0))), lower = work.row(opaque(thread_row(strip, 1)));
    return {upper.query, key + lane_index() % 4 * 2, lower.query - upper.query, lower.head - upper.head};
  }

  // The code for the options is long, so it is compiled once, for a piece of a strip. Registers cannot be indexed at
  // run time, so the scores queue: each turn takes the piece at the front and puts it at the back.
  TILEWISE_DEVICE void apply_options(Scores& s, KeyTile tile) const {
    constexpr int kSize = kKeys / 2, kPiece = std::min(kSize, 16), kAll = kStrips * kSize;
    const auto score = [&](int i) -> float& { return s[i / kSize][i % kSize]; };
#pragma unroll 1
    for (unsigned first = 0; first < kAll; first += kPiece) {
      float piece[kPiece];
      TILEWISE_UNROLL
      for (int i = 0; i < kPiece; ++i) piece[i] = score(i);
      const MixedPlace at = place(first / kSize, tile.key + 2 * (first % kSize));
      const int batch = opaque(work.batch), head = work.row(opaque(thread_row(first / kSize, 0))).head;
      if (!a.plain) scale_and_cap<T>(piece, p);
      if (p.alibi_slopes && !has_listed_keys()) add_alibi(piece, p, batch, head, work.sequence.q_offset, at);
      if (tile.checked) {
        if (p.bias) add_bias<Bias>(piece, p, batch, head, work.band, at);
        if (p.mask) hide_by_mask(piece, p, batch, head, work.band, at);
        if (p.block_mask) hide_by_block_mask(piece, p, batch, head, work.band, at);
      }
      TILEWISE_UNROLL
      for (int i = 0; i < kAll; ++i) score(i) = i + kPiece < kAll ? score(i + kPiece) : piece[i % kPiece];
    }
  }

  TILEWISE_DEVICE void hide_edges(Scores& s, int key) const {
    TILEWISE_UNROLL
    for (int i = 0; i < kStrips; ++i) work.hide(s[i], p, place(i, key));
  }

  TILEWISE_DEVICE bool in_cluster() const { return S::kJoinsParts && a.plan.in_cluster; }

  TILEWISE_DEVICE void finish() {
    policy.close(acc);
    if (in_cluster()) __syncthreads();  // the part is about to overwrite the tiles
    TILEWISE_UNROLL
    for (int i = 0; i < kStrips; ++i) {
      const Row row[2] = {work.row(thread_row(i, 0)), work.row(thread_row(i, 1))};
      const auto sink = [&](int r) { return blockIdx.y == 0 ? sink_of(p, row[r].head) : -INFINITY; };
      Mass mass[2];
      softmax[i].finish(acc[i], mass, a.unit, {sink(0), sink(1)});
      TILEWISE_UNROLL
      for (int r = 0; r < 2; ++r) {
        if (8 * r >= S::kRows || thread_row(i, r) >= work.rows) continue;
        if (a.plan.parts > 1) {
          (in_cluster() ? in_shared(thread_row(i, r)) : in_workspace(row[r])).store(acc[i], r, mass[r]);
        } else if (p.lse && lane_index() % 4 == 0 && work.slice == 0) {
          *work.template start_of<float>(p.lse, row[r]) = mass[r].lse();
        }
      }
    }
    if constexpr (S::kJoinsParts) {
      if (in_cluster()) join_parts();
    }
    if (a.plan.parts == 1) policy.write_out(acc);
  }

  TILEWISE_DEVICE decode::PartRow in_workspace(Row row) const {
    const int64_t head = (p.cu_seqlens_q ? 0 : work.batch * p.q_heads) + row.head;
    const int64_t part = (head * p.nq + work.sequence.q_begin + row.query) * a.plan.parts + blockIdx.y;
    const decode::PartRow whole = decode::in_workspace(a.workspace, a.plan, part);
    return {whole.out + work.slice * S::kWidth, whole.mass};  // every slice writes the same mass
  }

  TILEWISE_DEVICE decode::PartRow in_shared(int r) const {
    static_assert(!S::kJoinsParts || S::kRows * S::kWidth * sizeof(float) <= sizeof shared.kv);
    return {reinterpret_cast<float*>(shared.kv) + r * S::kWidth, reinterpret_cast<Mass*>(shared.q) + r};
  }

  // The threads of the whole cluster share out the tile's rows, four columns at a time.
  TILEWISE_DEVICE void join_parts() const {
    constexpr int kPerRow = S::kWidth / 4;
    decode::sync_cluster();
#pragma unroll 1
    for (int i = blockIdx.y * kThreads + threadIdx.x; i < work.rows * kPerRow; i += a.plan.parts * kThreads) {
      const int column = i % kPerRow * 4;
      const decode::PartRow own = in_shared(i / kPerRow);
      const decode::FourColumns joined = decode::join_columns(a.plan.parts, column, [&](int part) {
        return decode::PartRow{decode::in_block(part, own.out), decode::in_block(part, own.mass)};
      });
      const Row row = work.row(i / kPerRow);
      policy.for_out_type(
          [&](auto type) { joined.store(p, work.template start_of<decltype(type)>(p.out, row), column); });
      if (column == 0 && p.lse) *work.template start_of<float>(p.lse, row) = joined.lse();
    }
    decode::sync_cluster();  // a block's shared memory ends with it
  }
};

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kBlocks)
    forward_kernel(const __grid_constant__ ArgumentsOf<S> arguments) {
  extern __shared__ __align__(128) char memory[];
  if constexpr (S::kStart == Start::kEarly) wait_for_earlier_kernels();
  if (arguments.plan.parts > 1) let_next_kernel_start();
  const typename S::Policy::Work work(arguments.p, arguments.plan,
                                      S::kBound == Bound::kMemory && arguments.takes_turns);
  Block<S>(arguments, *reinterpret_cast<typename S::Policy::Shared*>(memory), work).run();
}

}  // namespace tilewise::cuda::sm80
