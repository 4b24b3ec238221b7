// The policy for plain calls: q, k, v and out have the dtype of the products, so tiles are copied as they are.
#pragma once

#include "sm80/shape.cuh"
#include "sm80/watched_product.cuh"
#include "sm80/work.cuh"

namespace tilewise::cuda::sm80 {

struct DirectFormats {
  RowFormat q, k, v, out;
};

template <class S>
class Direct {
  using T = typename S::T;
  using RowTile = Tile<T, S::kRows, S::kWidth>;
  using KeyValueTile = Tile<T, S::kKeys, S::kWidth>;
  static constexpr int kThreads = S::kThreads, kKeys = S::kKeys;

 public:
  using Work = sm80::Work<S::kRows, kKeys>;
  using Formats = DirectFormats;
  using Bias = T;  // the dtype of a bias that is not float32

  struct Shared {
    char q[RowTile::kBytes];           // and in the end, out; in a cluster, the part's masses
    char kv[2][KeyValueTile::kBytes];  // and in a cluster, the part's out
    T* rows[S::kRows];                 // where each row of q, and then of out, starts
    const T* paged_rows[2][2][kKeys];  // the same for pages: [alternate tiles][k or v][key]
  };

  static Formats formats_of(const Problem& p) {
    return {row_format<T>(p.q, p.d), row_format<T>(p.k, p.d), row_format<T>(p.v, p.dv), row_format<T>(p.out, p.dv)};
  }

  TILEWISE_DEVICE Direct(const Problem& p, const Formats& formats, const Work& work, Shared& shared)
      : p(p), formats(formats), work(work), shared(shared) {}

  // Starts to load the queries and the first tile of K.
  TILEWISE_DEVICE void start(int key) {
    locate_rows(p.q);
    locate(key, 0);
    __syncthreads();
    if (key < work.end_key) gather_tile<kThreads>(q_tile, formats.q, work.rows, [&](int r) { return shared.rows[r]; });
    load<kK>(key, 0);
  }

  // Looks up where a tile's keys are. A barrier comes before they are loaded. `turn` alternates from tile to tile.
  TILEWISE_DEVICE void locate(int first_key, int turn) {
    if (!p.page_table || first_key >= work.end_key) return;
    // The shapes for decoding spill if these addresses are kept between tiles, and the others spill more if not.
    const auto fresh = [](int x) { return S::kBound == Bound::kMemory ? opaque(x) : x; };
    TILEWISE_UNROLL
    for (int i = 0; i < ceil_div(kKeys, kThreads); ++i) {
      const int r = i * kThreads + fresh(threadIdx.x), kv_head = fresh(work.kv_head);
      if (r >= kKeys) break;
      const unsigned key = work.nearest_readable(first_key + r), page_size = p.page_size;
      const int64_t page = p.physical_page(fresh(work.batch), key / page_size);
      shared.paged_rows[turn][kK][r] = p.k.at<const T>(page, kv_head, key % page_size);
      shared.paged_rows[turn][kV][r] = p.v.at<const T>(page, kv_head, key % page_size);
    }
  }

  // Starts the copies of a tile. Keys past end_key become zeros, whatever the tensor holds there.
  template <Side kSide>
  TILEWISE_DEVICE void load(int key, int turn) {
    if (key >= work.end_key) return;
    const View& view = kSide == kK ? p.k : p.v;
    const RowFormat& format = kSide == kK ? formats.k : formats.v;
    const auto tile = kSide == kK ? k_tile : v_tile;
    if (p.page_table) {
      gather_tile<kThreads, S::kReuse>(tile, format, work.end_key - key,
                                       [&](int r) { return shared.paged_rows[turn][kSide][r]; });
    } else {
      const T* first = view.at<const T>(work.batch, work.kv_head, work.sequence.k_begin + key);
      load_tile<kThreads, S::kReuse>(tile, format, work.end_key - key, first, view.stride[2]);
    }
  }

  TILEWISE_DEVICE void multiply_keys(typename S::Scores& s, int /*turn*/) {
    product.add_to(s, q_tile, S::warp_row(), k_tile);
  }

  TILEWISE_DEVICE void rescale(float (&acc)[S::kWidth / 2], const Softmax& softmax) const { softmax.rescale(acc); }

  TILEWISE_DEVICE void multiply_values(typename S::Acc& acc, typename S::Scores& weights, int /*turn*/) const {
    multiply(acc, weights, v_tile);
  }

  // Leaves acc as the fragment of the sum of the weighted values.
  TILEWISE_DEVICE void close(typename S::Acc&) const {}

  // Calls body with a value of the element type of out.
  template <class Body>
  TILEWISE_DEVICE void for_out_type(Body body) const {
    body(T{});
  }

  // Passing through shared memory makes the stores 16 bytes wide. A warp overwrites only its own rows of q.
  TILEWISE_DEVICE void write_out(const typename S::Acc& acc) {
    locate_rows(p.out);
    store_result(q_tile, acc, S::warp_row());
    __syncthreads();
    scatter_tile<kThreads>(q_tile, formats.out, work.rows, [&](int r) { return shared.rows[r]; });
  }

 private:
  const Problem& p;
  const Formats& formats;
  const Work& work;
  Shared& shared;
  const RowTile q_tile = RowTile::at(shared.q);
  const KeyValueTile k_tile = KeyValueTile::at(shared.kv[kK]), v_tile = KeyValueTile::at(shared.kv[kV]);
  WatchedProduct<> product;

  TILEWISE_DEVICE void locate_rows(const View& view) {
    static_assert(S::kRows <= kThreads);
    if (threadIdx.x < S::kRows) shared.rows[threadIdx.x] = work.template start_of<T>(view, work.row(threadIdx.x));
  }
};

}  // namespace tilewise::cuda::sm80
