// The policy for any call. Tiles are dequantised in shared memory, and their keys may come from a list. direct.cuh
// explains the interface.
//
// Wide heads are cut into slices of kWidth columns. Those of q . k, and then those of qv . v, take turns in the same
// two tiles. Each slice of out has a block of its own, which computes all the scores again.
#pragma once

#include "sm80/chosen_work.cuh"
#include "sm80/watched_product.cuh"

namespace tilewise::cuda::sm80 {

struct GeneralFormats {
  Source factors[2][2];    // {q, k} and {qv, v}
  int key_slices, slices;  // of q . k, and of the whole score
  bool out_in_fours;
};

template <class S>
class General {
  using T = typename S::T;
  using RowTile = Tile<T, S::kRows, S::kWidth>;
  using KeyValueTile = Tile<T, S::kKeys, S::kWidth>;
  static constexpr int kThreads = S::kThreads, kKeys = S::kKeys;
  static_assert(S::kStrips == 1 && S::kBound == Bound::kArithmetic, "every warp must come to the barriers here");

 public:
  using Work = ChosenWork<S::kRows, kKeys>;
  using Formats = GeneralFormats;
  using Bias = std::conditional_t<std::is_same_v<T, float>, Half, T>;  // float also serves a float16 q

  struct Shared {
    char q[RowTile::kBytes];
    char kv[2][KeyValueTile::kBytes];
    Spot rows[S::kRows];
    Spot keys[2][kKeys];  // of alternate tiles
  };

  static Formats formats_of(const Problem& p) {
    const tilewise_dtype dtype = sizeof(T) == 4            ? TILEWISE_FLOAT32
                                 : std::is_same_v<T, Half> ? TILEWISE_FLOAT16
                                                           : TILEWISE_BFLOAT16;
    const auto source = [&](const View& view, const Scale& scale, int columns) {
      return Source::of<T>(view, scale, columns, dtype);
    };
    const int key_slices = ceil_div(p.d, S::kWidth);
    return {{{source(p.q, p.q_scale, p.d), source(p.k, p.k_scale, p.d)},
             {source(p.qv, p.q_scale, p.dv), source(p.v, p.v_scale, p.dv)}},
            key_slices,
            key_slices + (p.qv ? ceil_div(p.dv, S::kWidth) : 0),
            has_runs_of(4, p.out, p.dv)};
  }

  TILEWISE_DEVICE General(const Problem& p, const Formats& formats, const Work& work, Shared& shared)
      : p(p), formats(formats), work(work), shared(shared) {}

  TILEWISE_DEVICE void start(int key) {
    if (const int r = threadIdx.x; r < S::kRows) {
      const Row row = work.row(r);
      shared.rows[r] = {unsigned(work.batch), row.head, int(work.sequence.q_begin) + row.query,
                        r < work.rows ? row.query : -1};
    }
    if (p.dropout.active) {
      TILEWISE_UNROLL
      for (int r = 0; r < 2; ++r) {
        const Row row = work.row(S::thread_row(0, r));
        draws[r] = DropoutHead::of(p.dropout, work.batch, row.head).row(row.query);
      }
    }
    locate(key, 0);
    __syncthreads();
    load<kK>(key, 0);
  }

  TILEWISE_DEVICE void locate(int first_key, int turn) {
    static_assert(kKeys <= kThreads);
    if (const int r = opaque(threadIdx.x); r < kKeys) shared.keys[turn][r] = work.spot_of(p, first_key + r);
  }

  template <Side kSide>
  TILEWISE_DEVICE void load(int key, int turn) {
    if (key >= work.end_key) return;
    if constexpr (kSide == kK) {
      fetch_factors(0, turn);
    } else {
      fetch<kThreads>(v_tile, values(), work.slice * S::kWidth, shared.keys[turn]);
    }
  }

  TILEWISE_DEVICE void multiply_keys(typename S::Scores& s, int turn) {
#pragma unroll 1
    for (int slice = 0; slice < formats.slices; ++slice) {
      if (slice > 0) {
        __syncthreads();
        fetch_factors(slice, turn);
        commit_copies();
        wait_for_copies();
        __syncthreads();
      }
      const auto [sources, column] = factors_of(slice);
      const bool converts_queries = !has_queries && sources[0].converted;
      if (converts_queries) convert<kThreads>(q_tile, sources[0], column, shared.rows);
      if (sources[1].converted) convert<kThreads>(k_tile, sources[1], column, shared.keys[turn]);
      if (converts_queries || sources[1].converted) __syncthreads();
      if (!has_queries) product.forget();
      if (has_rows()) product.add_to(s, q_tile, S::warp_row(), k_tile);
    }
    has_queries = formats.slices == 1;
  }

  // With key_indices, this follows the scale and the softcap.
  TILEWISE_DEVICE void apply_at_keys(typename S::Scores& s, int turn) const {
    const int head[2] = {shared.rows[S::thread_row(0, 0)].head, shared.rows[S::thread_row(0, 1)].head};
    work.template apply_at_keys<Bias>(s[0], p, own_keys(turn), head);
  }

  TILEWISE_DEVICE void rescale(float (&acc)[S::kWidth / 2], const Softmax& softmax) const { softmax.rescale(acc); }

  TILEWISE_DEVICE void multiply_values(typename S::Acc& acc, typename S::Scores& weights, int turn) const {
    if (p.dropout.active) {
      const Spot* own = own_keys(turn);
      TILEWISE_UNROLL
      for (int i = 0; i < kKeys / 2; ++i) {
        if (!draws[row_of(i)].keeps(own[column_step(i)].number, p.dropout.threshold)) weights[0][i] = 0;
      }
    }
    if (values().converted) {
      convert<kThreads>(v_tile, values(), work.slice * S::kWidth, shared.keys[turn]);
      __syncthreads();
    }
    if (has_rows()) multiply(acc, weights, v_tile);
  }

  TILEWISE_DEVICE void close(typename S::Acc& acc) const {
    if (p.dropout.active) scale_rows(acc[0], {p.dropout.gain, p.dropout.gain});
  }

  TILEWISE_DEVICE void write_out(const typename S::Acc& acc) {
    static_assert(S::kRows * S::kWidth * sizeof(float) <= sizeof shared.q + sizeof shared.kv);
    write_any_out<S>(p, work, acc, &shared, formats.out_in_fours);
  }

 private:
  struct Factors {
    const Source* sources;
    int column;
  };

  const Problem& p;
  const Formats& formats;
  const Work& work;
  Shared& shared;
  const RowTile q_tile = RowTile::at(shared.q);
  const KeyValueTile k_tile = KeyValueTile::at(shared.kv[kK]), v_tile = KeyValueTile::at(shared.kv[kV]);
  bool has_queries = false;        // they stay in their tile if they are a single slice
  WatchedProduct<kShort> product;  // most of a slice may be padding
  DropoutRow draws[2] = {};

  TILEWISE_DEVICE bool has_rows() const { return S::warp_row() < work.rows; }
  TILEWISE_DEVICE const Source& values() const { return formats.factors[1][1]; }
  TILEWISE_DEVICE const Spot* own_keys(int turn) const { return shared.keys[turn] + lane_index() % 4 * 2; }

  TILEWISE_DEVICE Factors factors_of(int slice) const {
    const bool latent = slice >= formats.key_slices;
    return {formats.factors[latent], (slice - latent * formats.key_slices) * S::kWidth};
  }

  TILEWISE_DEVICE void fetch_factors(int slice, int turn) const {
    const auto [sources, column] = factors_of(slice);
    if (!has_queries) fetch<kThreads>(q_tile, sources[0], column, shared.rows);
    fetch<kThreads>(k_tile, sources[1], column, shared.keys[turn]);
  }
};

}  // namespace tilewise::cuda::sm80
