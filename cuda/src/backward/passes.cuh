// The backward pass recomputes the weights a tile at a time. With delta = rowsum(dout * out) - dlse,
//
//   P = exp(S - lse)     dS = P * (dout V^T - delta)     dV = P^T dout     dK = scale dS^T Q     dQ = scale dS K
//
// Queries and keys play mirrored parts in this. So a block keeps a tile of its *own* side in shared memory, the other
// side *streams* past, and one kernel serves both ways round. Each side has two operands: `first` (Q or K) makes the
// scores, and `second` (dout or V) makes dP. Results have the own side along their rows:
//
//   S = own.first stream.first^T          the gradient of own.first += dS stream.first
//   dP = own.second stream.second^T       dV += P stream.second, when the keys are the own side
#pragma once

#include "common/key_ranges.cuh"
#include "common/slots.cuh"

namespace tilewise::cuda::gradient {

// The gradients that a kernel computes.
enum Gradients { kDq = 1, kDk = 2, kDv = 4, kDkDv = kDk | kDv, kDqDkDv = kDq | kDkDv };

template <Gradients kWanted>
struct Roles {
  static constexpr bool kKeysOwn = kWanted != kDq;
  static constexpr bool kFirst = kWanted & (kDq | kDk);  // it forms the gradient of own.first, and so needs dP and dS
  static constexpr bool kSecond = kWanted & kDv;         // it forms the gradient of own.second
};

// Calls body with the narrowest of the widths 64, 128 and 256 that holds D and Dv, as an integral_constant.
template <class Body>
void with_width(const Problem& p, Body body) {
  const int width = p.d > p.dv ? p.d : p.dv;
  if (width <= 64) return body(std::integral_constant<int, 64>{});
  if (width <= 128) return body(std::integral_constant<int, 128>{});
  body(std::integral_constant<int, 256>{});
}

// Calls body with the Gradients of each kernel, as an integral_constant, when no two blocks may add to one row.
template <int kWidth, class Body>
void for_each_split_pass(Body body) {
  body(std::integral_constant<Gradients, kDq>{});
  if constexpr (kWidth <= 128) {
    body(std::integral_constant<Gradients, kDkDv>{});
  } else {  // the registers hold only one gradient of this width
    body(std::integral_constant<Gradients, kDk>{});
    body(std::integral_constant<Gradients, kDv>{});
  }
}

// A weight is at most 1, whatever lse the caller gave.
TILEWISE_DEVICE float weight_from_log2(float x) {
  asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return fast_exp2(x);
}

// Cuts the queries, or the keys, of every sequence into numbered tiles.
template <bool kKeys, int kTile>
struct Tiling {
  TILEWISE_INLINE static const View& cumulative(const Problem& p) { return kKeys ? p.cu_seqlens_k : p.cu_seqlens_q; }
  TILEWISE_INLINE static int64_t rows(const Problem& p) { return kKeys ? p.nk : p.nq; }
  TILEWISE_INLINE static int64_t heads(const Problem& p) { return kKeys ? p.kv_heads : p.q_heads; }

  TILEWISE_INLINE static int64_t slots(const Problem& p) {
    return cumulative(p) ? slot_count(rows(p), p.batch, kTile) : p.batch * ceil_div(rows(p), kTile);
  }

  // The whole warp must call it.
  TILEWISE_DEVICE static Slot find(const Problem& p, unsigned slot) {
    if (cumulative(p)) return find_slot<kTile>(cumulative(p), p.batch, rows(p), slot);
    const unsigned tiles = ceil_div(rows(p), kTile);
    return {static_cast<int>(slot / tiles), static_cast<int>(slot % tiles)};
  }
};

// Which queries the block that owns some keys walks over.
struct Reach {
  unsigned query_parts = 1;  // it takes one of this many runs of them; see parts.cuh
  bool every_query = false;  // even those that see none of its keys, because it alone writes their dQ
};

// Visits the tiles that one own tile can see: for keys, in every query head of their group.
template <bool kKeysOwn, int kOwn, int kStream>
struct Walk {
  Band band;
  int batch, own_head, head;  // `head` is the query head of the current tile
  int query, key;             // its corner, counted from the start of the sequence
  int q_begin, k_begin;       // where the sequence starts in a packed tensor
  int stored_rows;            // how many own rows get a gradient; those past kv_lens do, and it is zero

  TILEWISE_DEVICE Walk(const Problem& p, const Sequence& s, Slot slot, int own_head, Reach reach = {})
      : band(Band::of(p, s)), batch(slot.batch), own_head(own_head), q_begin(s.q_begin), k_begin(s.k_begin) {
    const int64_t begin = int64_t{slot.tile} * kOwn;
    const Range own{begin, min(begin + kOwn, kKeysOwn ? s.keys : s.queries)};
    const bool all = kKeysOwn && reach.every_query;
    const Range seen = all ? Range{0, s.queries} : kKeysOwn ? p.rows_of_any(s, own) : p.keys_of_any(s, own);
    const bool empty = (own.begin >= own.end && !all) || seen.begin >= seen.end || p.group == 0;
    begin_ = empty ? 0 : seen.begin / kStream * kStream;
    end_ = empty ? 0 : seen.end;
    stored_rows = clamp<int64_t>((kKeysOwn ? s.k_rows : s.queries) - begin, 0, kOwn);
    head = own_head;
    if (kKeysOwn && reach.query_parts > 1) {
      const int run = ceil_div(unsigned(end_ - begin_), kStream * reach.query_parts) * kStream;
      begin_ += own_head % reach.query_parts * run;
      end_ = min(end_, begin_ + run);
      head = own_head / reach.query_parts;
    }
    if (kKeysOwn) head *= p.group;
    end_head_ = head + p.group;
    query = key = min(begin, int64_t{kMaxLength});
    position() = begin_;
  }

  TILEWISE_DEVICE int own_position() const { return kKeysOwn ? key : query; }
  TILEWISE_DEVICE int& position() { return kKeysOwn ? query : key; }

  // How many rows of the own tile, and of the current streamed one, exist.
  TILEWISE_DEVICE int own_rows() const { return clamp(kKeysOwn ? band.keys - key : band.queries - query, 0, kOwn); }
  TILEWISE_DEVICE int stream_rows() const { return min(kKeysOwn ? band.queries - query : band.keys - key, kStream); }

  // Leaves out the tiles that lie outside these streamed rows. Call it before the first step.
  TILEWISE_DEVICE void confine(Span rows) {
    position() = begin_ = max(begin_, rows.begin / kStream * kStream);
    end_ = min(end_, rows.end);
  }

  // Moves to the first tile from here on, in this head, that block_mask does not hide. False if there is none.
  TILEWISE_DEVICE bool seek(const Problem& p) {
    while (p.block_mask && position() < end_ && in_one_block(p) && !block_is_visible(p)) {
      const unsigned size = narrow(kKeysOwn ? p.block_rows : p.block_keys);
      position() = (position() / size + 1) * size / kStream * kStream;
    }
    return position() < end_;
  }

  TILEWISE_DEVICE void advance(int tiles = 1) { position() += tiles * kStream; }

  // Starts again in the next query head of the group. False if there is none.
  TILEWISE_DEVICE bool next_head(const Problem& p) {
    position() = begin_;
    return kKeysOwn && ++head < end_head_;
  }

  TILEWISE_DEVICE bool in_one_block(const Problem& p) const {
    return query % narrow(p.block_rows) + (kKeysOwn ? kStream : kOwn) <= narrow(p.block_rows) &&
           key % narrow(p.block_keys) + (kKeysOwn ? kOwn : kStream) <= narrow(p.block_keys);
  }

 private:
  int begin_, end_, end_head_;

  TILEWISE_DEVICE static unsigned narrow(int64_t block_size) { return min(block_size, int64_t{kMaxLength}); }

  TILEWISE_DEVICE bool block_is_visible(const Problem& p) const {
    return *p.block_mask.at<const uint8_t>(batch, head, query / narrow(p.block_rows), key / narrow(p.block_keys));
  }
};

}  // namespace tilewise::cuda::gradient
