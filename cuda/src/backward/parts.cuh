// A block that owns keys walks over all the queries of every head of their group. With few KV heads or few keys, that
// leaves too few blocks to fill the GPU. Then the walk is cut into parts, whose dK and dV are added up afterwards:
// first between the heads of a group, and if that is not enough, into runs of queries.
#pragma once

#include "backward/rows.cuh"

namespace tilewise::cuda::gradient {

class Parts {
 public:
  // A kernel may have its own reason to limit the query heads of a part.
  Parts(const Problem& p, int64_t most_heads, Scratch& scratch);

  unsigned count() const { return head_parts_ * query_parts_; }
  unsigned query_parts() const { return query_parts_; }

  // The problem with a KV head for each part. Its KV head h reads head h / count() of k and v. For runs of queries, its
  // dk and dv are float32, because such parts may cancel. Parts are not yet multiplied by k_scale and v_scale.
  Problem split(Problem p) const;

  // Finishes dK and dV, after the kernels that own keys have run on split(p).
  void add_up(const Problem& p, cudaStream_t stream) const;

 private:
  int head_parts_, query_parts_;
  View dk_, dv_;
};

// Where a warp's 16 rows of a gradient go. Those from `rows` to `stored_rows` get zeros.
template <class T>
struct Destination {
  T* first;
  int64_t row_stride;
  int rows, stored_rows, columns;
};

// Writes the gradient of a run of queries.
template <int N>
TILEWISE_DEVICE void store_part(const float (&x)[N], float factor, const Destination<float>& to) {
  const int column = lane_index() % 4 * 2;
  TILEWISE_UNROLL
  for (int r = 0; r < 2; ++r) {
    const int row = lane_index() / 4 + 8 * r, end = row < to.stored_rows ? to.columns - column : 0;
    float* start = to.first + row * to.row_stride + column;
    TILEWISE_UNROLL
    for (int j = 0; j < N / 2; ++j) {
      const int i = element_of(r, j);
      if (column_step(i) < end) start[column_step(i)] = row < to.rows ? x[i] * factor : 0;
    }
  }
}

}  // namespace tilewise::cuda::gradient
