// The backward kernel for every dtype, shape and option, on mma.sync. See passes.cuh for its terms.
//
// A warp owns 16 rows and is the only one to add to their gradients, so every run gives the same bits.
#pragma once

#include "backward/parts.cuh"
#include "backward/ranged_walk.cuh"
#include "backward/recompute.cuh"
#include "backward/square.cuh"
#include "sm80/watched_product.cuh"

namespace tilewise::cuda::gradient::general {

// The tensors of one side.
struct Side {
  Matrix first, second, first_gradient, second_gradient;
};

struct Arguments {
  Problem problem;
  RowTerms terms;
  RangeTable ranges;
  Side queries, keys;
  unsigned parts, query_parts;  // when the keys are the own side
  float* bias_sums;             // if set, gets the sum of dS along each own row: [batch, query head, own row]
};

// Tile sizes that keep a block within the 99 KB of shared memory that every GPU since 8.0 has.
template <class Element, int kWidth, Gradients kWanted, bool kIsExtended>
struct Shape : Roles<kWanted> {
  using T = Element;
  using Roles<kWanted>::kKeysOwn;
  static constexpr bool kSliced = false, kExtended = kIsExtended;
  static constexpr int kColumns = kWidth, kRowBytes = kWidth * sizeof(T), kOwn = kSquare, kThreads = kSquareThreads;
  // Longer steps load the own operands less often, where the registers have room.
  static constexpr bool kLongSteps = sizeof(T) == 2 && kWidth <= (kKeysOwn ? 64 : 128);
  static constexpr int kStream = kLongSteps ? 64 : kRowBytes <= 256 ? 32 : 16, kStages = 2;
  using OwnTile = sm80::Tile<T, kOwn, kWidth>;
  using StreamTile = sm80::Tile<T, kStream, kWidth>;
  static constexpr int kSharedBytes = 2 * OwnTile::kBytes + 2 * kStages * StreamTile::kBytes;
  static_assert(kSharedBytes <= 99 * 1024);
};

// For wider heads. A block forms a slice of the columns of one gradient, which blockIdx.y picks. It keeps no own tile:
// the operands of S and dP are read anew in each step, and only that slice of a streamed tile stays.
template <class Element, Gradients kWanted>
struct SlicedShape : Roles<kWanted> {
  using T = Element;
  static constexpr bool kSliced = true, kExtended = true;
  static constexpr int kColumns = 256, kOwn = kSquare, kThreads = kSquareThreads, kStream = 32;
  using OwnTile = sm80::Tile<T, kOwn, kColumns>;  // through which the gradient leaves
  using StreamTile = sm80::Tile<T, kStream, kColumns>;
  using Product = LongProduct<T, kStream>;
  static constexpr int kSharedBytes = StreamTile::kBytes + sizeof(Product);
  static_assert(OwnTile::kBytes <= kSharedBytes && kSharedBytes <= 99 * 1024);
};

template <class S>
class Block {
  using T = typename S::T;
  using OwnTile = typename S::OwnTile;
  using StreamTile = typename S::StreamTile;
  using Tiles = RangedWalk<S::kKeysOwn, S::kOwn, S::kStream, S::kExtended>;
  static constexpr int kSize = S::kStream / 2;

 public:
  TILEWISE_DEVICE Block(const Arguments& a, char* shared, Slot slot, int own_head, const Sequence& s)
      : a_(a),
        p_(a.problem),
        shared_(shared),
        walk_(p_, a.ranges, s, slot, own_head, {a.query_parts}),
        q_offset_(s.q_offset) {}

  TILEWISE_DEVICE void run() {
    if (walk_.stored_rows == 0) return;
    if constexpr (!S::kSliced) {
      load<S::kThreads, S::kExtended>(own_tile(0), own().first, own_rows());
      if (S::kFirst) load<S::kThreads, S::kExtended>(own_tile(1), own().second, own_rows());
    }
    do {
      float bias_sums[2] = {};
      sweep_head(bias_sums);
      if (S::kFirst && a_.bias_sums && first_column() == 0) store_bias_sums(bias_sums);
    } while (walk_.next_head(p_));
    if constexpr (S::kSliced) __syncthreads();
    if constexpr (S::kFirst) write(first_gradient_, p_.scale, own_tile(0), own().first_gradient);
    if constexpr (S::kSecond) write(second_gradient_, p_.dropout.gain, own_tile(1), own().second_gradient);
  }

 private:
  const Arguments& a_;
  const Problem& p_;
  char* shared_;
  Tiles walk_;
  int64_t q_offset_;
  float first_gradient_[1][S::kColumns / 2] = {}, second_gradient_[1][S::kColumns / 2] = {};
  sm80::WatchedProduct<S::kKeysOwn ? sm80::kMirrored : 0> scores_;
  sm80::WatchedProduct<> dp_;

  TILEWISE_DEVICE int warp_row() const { return threadIdx.x / 32 * 16; }
  TILEWISE_DEVICE int first_column() const { return S::kSliced ? blockIdx.y * S::kColumns : 0; }
  TILEWISE_DEVICE const Side& own() const { return S::kKeysOwn ? a_.keys : a_.queries; }
  TILEWISE_DEVICE const Side& stream() const { return S::kKeysOwn ? a_.queries : a_.keys; }

  TILEWISE_DEVICE OwnTile own_tile(int operand) const {
    return OwnTile::at(shared_ + (S::kSliced ? 0 : operand * OwnTile::kBytes));
  }
  TILEWISE_DEVICE StreamTile stream_tile(int stage, int operand) const {
    const int offset = 2 * OwnTile::kBytes + (2 * stage + operand) * StreamTile::kBytes;
    return StreamTile::at(shared_ + (S::kSliced ? 0 : offset));
  }

  TILEWISE_DEVICE Rows own_rows() const {
    const int64_t first = walk_.own_position() + (S::kKeysOwn ? walk_.k_begin : walk_.q_begin);
    return {walk_.batch, static_cast<int>(walk_.own_head / a_.parts), first, walk_.own_rows()};
  }
  TILEWISE_DEVICE Rows stream_rows(int head) const {
    return {walk_.batch, head, S::kKeysOwn ? walk_.query + walk_.q_begin : walk_.key + walk_.k_begin,
            walk_.stream_rows()};
  }

  TILEWISE_DEVICE void sweep_head(float (&bias_sums)[2]) {
    const int head = S::kKeysOwn ? walk_.head : walk_.head / static_cast<int>(p_.group);
    if constexpr (S::kSliced) {
      auto& product = *reinterpret_cast<typename S::Product*>(shared_ + StreamTile::kBytes);
      for (; walk_.seek(p_, a_.ranges); walk_.advance()) {
        const Rows rows = stream_rows(head);
        add_tile(walk_, 0, bias_sums, [&](auto& s, auto& dp) {
          __syncthreads();
          load<S::kThreads, S::kExtended>(stream_tile(0, 0), S::kFirst ? stream().first : stream().second, rows,
                                          first_column());
          product.template add_to<S::kKeysOwn>(s, own().first, own_rows(), stream().first, rows);
          if constexpr (S::kFirst) {
            __syncthreads();
            product.template add_to<false>(dp, own().second, own_rows(), stream().second, rows);
          }
        });
      }
    } else {
      // Each turn starts to load one tile, and works on the one before it.
      Tiles loaded = walk_;
      bool pending = false;
      for (int stage = 0;; stage = (stage + 1) % S::kStages) {
        const bool more = walk_.seek(p_, a_.ranges);
        const int ready = (stage + 1) % S::kStages;
        meet();
        if (more) {
          load<S::kThreads, S::kExtended>(stream_tile(stage, 0), stream().first, stream_rows(head));
          load<S::kThreads, S::kExtended>(stream_tile(stage, 1), stream().second, stream_rows(head));
        }
        if (pending) {
          add_tile(loaded, ready, bias_sums, [&](auto& s, auto& dp) {
            scores_.add_to(s, own_tile(0), warp_row(), stream_tile(ready, 0));
            if constexpr (S::kFirst) dp_.add_to(dp, own_tile(1), warp_row(), stream_tile(ready, 1));
          });
        }
        if (!more) break;
        loaded = walk_, pending = true;
        walk_.advance();
      }
    }
  }

  // add_products(s, dp) adds the tile's q . k and its dP to those fragments.
  template <class AddProducts>
  TILEWISE_DEVICE void add_tile(const Tiles& tile, int stage, float (&bias_sums)[2], AddProducts add_products) {
    const auto strip = tile.template strip<S::kStream>(p_, a_.ranges, warp_row(), 0);
    const StripTerms terms(a_.terms, a_.terms.index(p_, tile.batch, tile.head, tile.q_begin) + strip.at.query);
    float s[1][kSize] = {}, dp[1][kSize], lse[kSize];
    terms.read(lse, dp[0], p_, strip);
    add_products(s, dp);
    recompute<T>(s[0], dp[0], lse, p_, tile.band, q_offset_, strip, terms,
                 [&](int i, float x) { bias_sums[row_of(i)] += x; });
    if constexpr (S::kSecond) sm80::multiply(second_gradient_, s, stream_tile(stage, 1));
    if constexpr (S::kFirst) sm80::multiply<sm80::kLifted>(first_gradient_, dp, stream_tile(stage, 0));
  }

  TILEWISE_DEVICE void store_bias_sums(const float (&sums)[2]) const {
    const int64_t length = S::kKeysOwn ? p_.nk : p_.nq;
    float* to = a_.bias_sums + (walk_.batch * p_.q_heads + walk_.head) * length + walk_.own_position();
    TILEWISE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = warp_row() + lane_index() / 4 + 8 * r;
      const float sum = quad_sum(sums[r]);
      if (lane_index() % 4 == 0 && row < walk_.stored_rows) to[row] = sum;
    }
  }

  // Goes through the own tile, where each warp reads only its own rows, so that global memory sees whole lines.
  TILEWISE_DEVICE void write(float (&gradient)[1][S::kColumns / 2], float factor, OwnTile tile,
                             const Matrix& to) const {
    const int64_t row = own_rows().first;
    if (S::kKeysOwn && sizeof(T) == 2 && a_.query_parts > 1) {
      float* first = to.view.at<float>(walk_.batch, walk_.own_head, row + warp_row()) + first_column();
      return store_part(gradient[0], factor,
                        {first, to.view.stride[2], walk_.own_rows() - warp_row(), walk_.stored_rows - warp_row(),
                         to.format.columns - first_column()});
    }
    const int existing = walk_.own_rows() - warp_row() - lane_index() / 4;
    TILEWISE_UNROLL
    for (int i = 0; i < S::kColumns / 2; ++i) gradient[0][i] = row_step(i) < existing ? gradient[0][i] * factor : 0;
    __syncwarp();
    sm80::store_result(tile, gradient, warp_row());
    __syncthreads();
    store<S::kThreads, S::kExtended>(tile, to, {walk_.batch, walk_.own_head, row, walk_.stored_rows}, first_column());
  }
};

// A block for each own tile of each head. Under a causal mask, the tiles with the most work start first.
template <class S>
__global__ void __launch_bounds__(S::kThreads) tile_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) char shared[];
  using Own = Tiling<S::kKeysOwn, S::kOwn>;
  const unsigned slots = Own::slots(a.problem), rank = blockIdx.x % slots;
  const Slot slot = Own::find(a.problem, S::kKeysOwn ? rank : slots - 1 - rank);
  Block<S>(a, shared, slot, blockIdx.x / slots, a.problem.sequence(slot.batch)).run();
}

}  // namespace tilewise::cuda::gradient::general
