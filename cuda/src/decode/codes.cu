// The shapes for 8-bit caches. They are compiled with those for decoding, so that newer GPUs convert FP8 in hardware.
#include "feature_set.h"
#include "sm80/codes.cuh"
#include "sm80/launch.cuh"

namespace tilewise::cuda::sm80 {
namespace {

constexpr int kTileBytes = 8192;

// Converting takes time, so a multiprocessor needs two warps for each of its schedulers.
template <class T, int kWidth, int kRows>
using Flat = Shape<Codes, T, kWidth, 1, kRows, kTileBytes / kWidth, 8, Bound::kMemory>;

template <class T, int kWidth, int kBlocks>
using Tall = Shape<Codes, T, kWidth, 4, 16, 64, kBlocks, Bound::kArithmetic>;

template <class T>
Kernel kernel_for(const Problem& p) {
  const int64_t rows = bundle_rows(p);
  if (rows > 32) return first_that_fits<Tall<T, 128, 3>, Tall<T, 256, 2>>(p);
  if (rows > 8) return first_that_fits<Flat<T, 128, 16>, Flat<T, 256, 8>>(p);
  return first_that_fits<Flat<T, 64, 8>, Flat<T, 128, 8>, Flat<T, 256, 8>>(p);
}

}  // namespace

bool suits_codes(const Problem& p) {
  if (element_size(p.k.dtype) != 1 || p.arithmetic == TILEWISE_FLOAT32) return false;
  if (!asks_only_for(p, kFp8Arithmetic | kNarrowCache | kOutDtype | kScales)) return false;
  const bool whole_groups = p.k_scale.span % kGroup == 0 && p.v_scale.span % kGroup == 0;
  const bool aligned = has_runs_of(4, p.q, p.d) && has_runs_of(16, p.k, p.d) && has_runs_of(16, p.v, p.dv);
  return aligned && whole_groups && p.q_scale.span == kMaxHeadDim;
}

// An FP8 q is exact in float16, into which codes are converted faster.
Kernel codes_kernel(const Problem& p) {
  return p.arithmetic == TILEWISE_BFLOAT16 ? kernel_for<BFloat16>(p) : kernel_for<Half>(p);
}

}  // namespace tilewise::cuda::sm80
