// Each consumer warp writes its own 16 rows.
#pragma once

#include "layout.cuh"

namespace tilewise::cuda::sm90 {

// The rows pass through shared memory, so that whole lines reach global memory.
template <class T, class S>
class RowWriter {
 public:
  // `staging` is the warpgroup's tile, in which this warp has the rows from `warp_row` on.
  TILEWISE_DEVICE RowWriter(const Params& params, char* staging, int warp_row)
      : params_(params), staging_(staging + warp_row * kPanelRowBytes), warp_row_(warp_row) {}

  // Everything that can be done before acc is complete.
  TILEWISE_DEVICE void prepare(const Tile&, const Destination& destination, Softmax& softmax) {
    const Destination to = destination;
    corner_ = to.out;
    corner_.row += warp_row_;
    rows_ = uniform(to.rows - warp_row_);
    Mass mass[2];
    softmax.close(mass, params_.unit, {to.sink, to.sink});

    // The first two lanes of a quad write the lse of one row each.
    const int r = lane_index() % 4, row = lane_index() / 4 + 8 * r;
    lse_ = r == 0 ? mass[0].lse() : mass[1].lse();
    lse_address_ =
        to.lse && r < 2 && row < rows_ ? to.lse + (warp_row_ + row) * params_.problem.lse.stride[2] : nullptr;
  }

  TILEWISE_DEVICE void write(float (&acc)[S::kValueWidth / 2], const Softmax& softmax) const {
    if (rows_ <= 0) return;
    softmax.normalise(acc);
    TILEWISE_UNROLL
    for (int first = 0; first < S::kValueWidth; first += kStagedColumns) {
      wait_stores_read();
      __syncwarp();
      stage(acc, first);
      fence_async_proxy();
      __syncwarp();
      // The copy engine stores whole boxes, which would run on into the next packed sequence.
      if (rows_ >= kWarpRows) {
        in_one_lane([&] { store(first); });
      } else {
        copy_last_rows(first);
      }
    }
    if (lse_address_) *lse_address_ = lse_;  // last, or the fence would wait for it
    __syncwarp();                            // see in_one_lane
  }

 private:
  static constexpr int kStagedColumns = S::kOutPanels * kPanelColumns;

  const Params& params_;
  char* const staging_;
  const int warp_row_;
  Corner corner_;
  int rows_;  // from the warp's first to the end of the sequence
  float lse_;
  float* lse_address_;

  TILEWISE_DEVICE void stage(const float (&acc)[S::kValueWidth / 2], int first) const {
    TILEWISE_UNROLL
    for (int step = 0; step < kStagedColumns / 16; ++step) {
      if (first + 16 * step >= S::kValueWidth) break;
      const float* x = acc + first / 2 + 8 * step;
      const uint32_t pairs[] = {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
      store_matrices(shared_address(staging_) + fragment_offset<kGroupRows>(0, step), pairs);
    }
  }

  TILEWISE_DEVICE void store(int first) const {
    TILEWISE_UNROLL
    for (int panel = 0; panel < S::kOutPanels; ++panel) {
      const Corner at{first + panel * kPanelColumns, corner_.row, corner_.head, corner_.batch};
      if (at.column >= S::kValueWidth) break;
      tma_store(shared_address(staging_) + panel * Shared<S>::kQueryPanelBytes, params_.out, at);
    }
    commit_stores();
  }

  TILEWISE_DEVICE void copy_last_rows(int first) const {
    constexpr int kChunks = kStagedColumns / 8;
    const Problem& p = params_.problem;
    const int chunk = lane_index() % kChunks, column = first + 8 * chunk;
#pragma unroll 1
    for (int row = lane_index() / kChunks; row < rows_ && column < p.dv; row += 32 / kChunks) {
      *reinterpret_cast<uint4*>(p.out.at<T>(corner_.batch, corner_.head, corner_.row + row) + column) =
          *reinterpret_cast<const uint4*>(staging_ + chunk_offset<kGroupRows>(row, chunk));
    }
    __syncwarp();
  }
};

// A listed tile may be a bundle, or one part of a split. Its rows are then few or far apart, and each thread writes its
// own share of them.
template <class T, class S>
class ListedWriter {
 public:
  TILEWISE_DEVICE ListedWriter(const Params& params, char* staging, int warp_row)
      : params_(params), regular_(params, staging, warp_row) {}

  TILEWISE_DEVICE void prepare(const Tile& tile, const Destination& destination, Softmax& softmax) {
    tile_ = &tile;
    is_regular_ = uniform(tile.cut.shift == 0 && tile.cut.parts == 1);
    if (is_regular_) regular_.prepare(tile, destination, softmax);
  }

  TILEWISE_DEVICE void write(float (&acc)[S::kValueWidth / 2], Softmax& softmax) const {
    is_regular_ ? regular_.write(acc, softmax) : scatter(acc, softmax);
  }

 private:
  const Params& params_;
  RowWriter<T, S> regular_;
  const Tile* tile_;
  bool is_regular_;

  TILEWISE_DEVICE void scatter(float (&acc)[S::kValueWidth / 2], Softmax& softmax) const {
    const Problem& p = params_.problem;
    const Tile& tile = *tile_;
    const Cut cut = tile.cut;
    const int upper = tile.row + (threadIdx.x - kWarpgroup) / 32 * kWarpRows + lane_index() / 4;
    const auto query = [&](int r) { return cut.query_of(upper + 8 * r); };
    const auto head = [&](int r) { return tile.head + cut.head_of(upper + 8 * r); };
    const auto exists = [&](int r) {
      return unsigned(query(r)) < unsigned(tile.band.queries) && head(r) < tile.head + cut.heads;
    };
    if (!__any_sync(kWholeWarp, exists(0) || exists(1))) return;

    const auto sink = [&](int r) { return cut.part == 0 && exists(r) ? sink_of(p, head(r)) : -INFINITY; };
    Mass mass[2];
    softmax.finish(acc, mass, params_.unit, {sink(0), sink(1)});
    TILEWISE_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (exists(r) && cut.parts > 1) {
        const int index = cut.first_part_row + (query(r) * int(p.q_heads) + head(r)) * cut.parts + cut.part;
        params_.listing.part_row(index).store(acc, r, mass[r]);
      } else if (exists(r)) {
        store(acc, r, mass[r], head(r), tile.q_begin + query(r));
      }
      __syncwarp();
    }
  }

  TILEWISE_DEVICE void store(const float (&acc)[S::kValueWidth / 2], int r, Mass mass, int head, int token) const {
    const Problem& p = params_.problem;
    T* first = p.out.at<T>(0, head, token) + lane_index() % 4 * 2;
    TILEWISE_UNROLL
    for (int i = 2 * r; i < S::kValueWidth / 2; i += 4) {
      if (column_step(i) < p.dv) *reinterpret_cast<uint32_t*>(first + column_step(i)) = pack<T>(acc[i], acc[i + 1]);
    }
    if (p.lse && lane_index() % 4 == 0) *p.lse.at<float>(0, head, token) = mass.lse();
  }
};

template <class T, class S>
using Writer = std::conditional_t<S::kListed, ListedWriter<T, S>, RowWriter<T, S>>;

}  // namespace tilewise::cuda::sm90
