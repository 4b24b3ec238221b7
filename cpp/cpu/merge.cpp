#include "cpu/merge.h"

#include <cmath>

#include "cpu/elements.h"

namespace tilewise::cpu {
namespace {

// Unlike std::max, it keeps a NaN from either side.
float maximum(float a, float b) { return a > b || a != a ? a : b; }

}  // namespace

void merge_block(const float* scores, const float* values, int64_t n, int64_t dv, float& m, float& total, float* acc) {
  float m_new = m;
  for (int64_t j = 0; j < n; ++j) m_new = maximum(m_new, scores[j]);
  if (m_new == -kInfinity) return;

  const float rescale = std::exp(m - m_new);
  m = m_new;
  total *= rescale;
  for (int64_t c = 0; c < dv; ++c) acc[c] *= rescale;

  for (int64_t j = 0; j < n; ++j) {
    if (scores[j] == -kInfinity) continue;
    const float weight = std::exp(scores[j] - m);
    total += weight;
    for (int64_t c = 0; c < dv; ++c) acc[c] += weight * values[j * dv + c];
  }
}

double add_sink(float sink, float& m, float& total) {
  const float m_new = maximum(m, sink);
  const double rescale = std::exp(double{m} - m_new);
  total = static_cast<float>(total * rescale + std::exp(sink - m_new));
  m = m_new;
  return rescale;
}

void merge(const MergeProblem& p) {
  for (int64_t row = 0; row < p.rows; ++row) {
    const float lse_a = *p.lse_a.at<float>(0, 0, row), lse_b = *p.lse_b.at<float>(0, 0, row);
    const bool has_a = lse_a != -kInfinity, has_b = lse_b != -kInfinity;
    const float m = maximum(lse_a, lse_b);
    const float weight_a = has_a ? std::exp(lse_a - m) : 0, weight_b = has_b ? std::exp(lse_b - m) : 0;
    const float total = weight_a + weight_b, share_a = weight_a / total, share_b = weight_b / total;
    *p.lse.at<float>(0, 0, row) = m + std::log(total);

    const Line a = line(p.out_a, 0, 0, row), b = line(p.out_b, 0, 0, row), out = line(p.out, 0, 0, row);
    for (int64_t c = 0; c < p.dv; ++c) out.set(c, (has_a ? share_a * a.get(c) : 0) + (has_b ? share_b * b.get(c) : 0));
  }
}

}  // namespace tilewise::cpu
