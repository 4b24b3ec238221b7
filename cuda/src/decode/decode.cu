// The shapes for few queries, where reading K and V is all that takes time.
#include "families.h"
#include "sm80/direct.cuh"
#include "sm80/launch.cuh"

namespace tilewise::cuda::decode {
namespace {

constexpr int kTileBytes = 16384;

template <class T, int kWidth, int kWarps>
using Flat =
    sm80::Shape<sm80::Direct, T, kWidth, kWarps, 16, kTileBytes / (kWidth * sizeof(T)), 3, sm80::Bound::kMemory>;

// Elsewhere, 64 rows keep the tensor cores as busy as the shapes for many queries do.
bool has_four_warp_shape(const Problem& p) { return p.arithmetic != TILEWISE_FLOAT32 && std::max(p.d, p.dv) <= 128; }

// A block is normally a single warp, which waits for no other. A multiprocessor keeps several blocks' copies in flight.
sm80::Kernel kernel_for(const Problem& p) {
  return for_dtype(p.arithmetic, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 2) {
      if (sm80::bundle_rows(p) > 16 && has_four_warp_shape(p))
        return sm80::first_that_fits<Flat<T, 64, 4>, Flat<T, 128, 4>>(p);
    }
    return sm80::first_that_fits<Flat<T, 64, 1>, Flat<T, 128, 1>, Flat<T, kWidestHead, 1>>(p);
  });
}

sm80::Kernel choose(const Problem& p) {
  sm80::Kernel kernel = kernel_for(p);
  // With no pages to look up, two blocks keep up with memory on such a GPU. Fewer parts more often fit in a cluster.
  if (kernel.size.has_clusters && !p.page_table) kernel.size.per_multiprocessor = 2;
  // Padding leaves some parts with little to do. The longest must be short enough to end with the rest.
  if ((p.mask || p.bias) && kernel.size.rows == 16) kernel.size.per_multiprocessor = 4;
  return kernel;
}

}  // namespace

const char* obstacle(const Problem& p) {
  return sm80::bundle_rows(p) > (has_four_warp_shape(p) ? 64 : 32) ? "it takes only a few queries" : sm80::obstacle(p);
}

// Short pages, which are usual when decoding, slow the copy engine of sm90.
bool outruns_sm90(const Problem& p) {
  return !sm90::balances_better(p) && (p.page_table || sm80::outruns_sm90(p, choose(p).size));
}

size_t workspace_size(const Problem& p) { return choose(p).workspace_size(p); }

void forward(const Problem& p, void* workspace, cudaStream_t stream) { choose(p).run(p, workspace, stream); }

}  // namespace tilewise::cuda::decode
