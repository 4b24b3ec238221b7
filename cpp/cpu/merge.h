// The online softmax in scalar form: folding keys into a row's state, and joining finished results.
#pragma once

#include <cstdint>

#include "cpu/elements.h"

namespace tilewise::cpu {

// Folds scores[n] and values[n][dv] into one row's state. A score of -inf hides its key.
void merge_block(const float* scores, const float* values, int64_t n, int64_t dv, float& m, float& total, float* acc);

// Folds in a sink, and returns the factor that acc needs for it. That may be too small for a float.
double add_sink(float sink, float& m, float& total);

// Ends a row of q: adds its sink, writes its lse, and returns the factor that turns acc into out.
TILEWISE_INLINE double finish_row(const Problem& p, int64_t b, int64_t head, int64_t row, float m, float total) {
  const float sink = p.sinks ? *p.sinks.at<float>(b, head) : -kInfinity;
  float lse = sink;
  double factor = 0;
  if (total != 0) {
    const double rescale = p.sinks ? add_sink(sink, m, total) : 1;
    factor = rescale / total * p.dropout.gain;
    if (p.lse) lse = m + __builtin_logf(total);
  }
  if (p.lse) *p.lse.at<float>(b, head, row) = lse;
  return factor;
}

void merge(const MergeProblem& p);

}  // namespace tilewise::cpu
